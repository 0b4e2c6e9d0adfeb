"""benchmark/speed.py with no timing, and what every tool needs on other platforms."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import gymnasium
import pytest
from helpers import ROOT, SCRIPT, TINY

from benchmark import speed
from benchmark.evaluating.loading import import_script
from benchmark.timing import demonstrating, sections, training, updates

WITHOUT_POSIX = """
import os, signal, sys
import torch, metaworld, psutil, tyro, filelock, subprocess  # these know their platforms
for module, names in ((os, "fork sched_setaffinity sched_getaffinity sysconf"), (signal, "SIGUSR2 SIGHUP")):
    for name in names.split():
        delattr(module, name)
sys.modules["fcntl"] = None
from benchmark import evaluate, launch, report, speed, video
from benchmark.evaluating import filming
for tool in (evaluate, launch, report, speed, video):
    try:
        sys.argv = ["tool", "--help"]
        tool.main()
    except SystemExit as stop:
        assert stop.code == 0
sys.argv = ["run.sh", "tests/stand_in_script.py", "--seeds", "1", "--out", os.environ["OUT"]]
launch.main()
"""


@pytest.fixture
def run_speed(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["speed.py", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            speed.main()
        return stop.value.code or 0, "".join(capsys.readouterr())

    return run


def test_variants_train_in_turns_and_are_set_beside_their_baselines(run_speed, monkeypatch, tmp_path):
    speeds, order = {"other.py": 1000, "mtsac_mt.py": 990, "wrapped_mtsac_mt.py": 495}, []

    def pretend(script, flags):
        order.append(script.name)
        return SimpleNamespace(steps_per_second=speeds[script.name])

    monkeypatch.setattr(training, "watch_training", pretend)
    (tmp_path / "other.py").touch()
    for _ in range(2):  # the second call replaces the file of the first
        assert run_speed("--only", "variants,variants", "--against", tmp_path / "other.py", "--json", tmp_path / "s")[0] == 0
    assert order == 2 * [*speeds, *reversed(speeds)]
    assert [row[1:] for row in json.loads((tmp_path / "s").read_bytes())["rows"]] == [
        ["495 steps/s", "990 steps/s, the bare environment", "0.50"],
        ["990 steps/s", "1,000 steps/s, that version", "0.99"],
    ]


def test_the_whole_command_is_set_beside_another_versions(run_speed, monkeypatch, tmp_path):
    (other := tmp_path / "other.py").write_text("raise SystemExit('no such flag')")
    with pytest.raises(training.UserError, match="no such flag"):
        training.command_seconds(other)
    monkeypatch.setattr(sections, "command_seconds", lambda script, flags=(): 200 if script == other else 70)
    assert run_speed("--only", "command", "--against", other, "--json", tmp_path / "s")[0] == 0
    assert [row[1:] for row in json.loads((tmp_path / "s").read_bytes())["rows"][1:]] == [
        ["70 s", "200 s, another version", "0.35"]
    ]


def test_the_wrapped_copy_has_a_wrapper_that_does_nothing(tmp_path):
    script = import_script(training.wrapped_copy(SCRIPT, tmp_path), tmp_path)
    env = script.make_env("reach-v3", script.Args())
    assert type(env) is gymnasium.Wrapper and isinstance(env.env, script.LeanEnv)


def test_the_measured_update_is_the_scripts_own():
    flags = [*TINY, "--policy-frequency", "1"]
    assert updates.update_flops([*flags, "--batch-size", "32"]) == 2 * updates.update_flops(flags) > 0


def test_recording_is_measured_beside_a_replay_of_its_episodes():
    pytest.importorskip("minari")
    run = ROOT / "tests/released/format1/mtsac_mt"
    recording = demonstrating.watch_recording(run, episodes=2, length=5)
    assert recording.peak_bytes > 1e6 and min(recording.steps_per_second, recording.simulator_steps_per_second) > 0


def test_memory_is_the_unique_set_where_there_is_no_proportional_one():
    def process(**sizes):
        return SimpleNamespace(memory_full_info=lambda: SimpleNamespace(**sizes))

    assert (training.memory_bytes(process(pss=5, uss=3)), training.memory_bytes(process(uss=3))) == (5, 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [("--only mt11", "choose from wrapper"), ("--against nothing.py", "there is no script"), ("--json mine", "be replaced")],
)
def test_bad_input_is_refused_before_any_measuring(run_speed, monkeypatch, tmp_path, line, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sections, "expert_step_seconds", None)
    (tmp_path / "mine").write_text("notes")
    code, output = run_speed(*line.split())
    assert code == 2 and message in output and (tmp_path / "mine").read_text() == "notes"


def test_the_tools_import_print_and_launch_without_posix_names_or_utf8(tmp_path):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "OUT": str(tmp_path / "RL²")}
    done = subprocess.run([sys.executable, "-c", WITHOUT_POSIX], cwd=ROOT, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.count(b"usage:") == 5 and (tmp_path / "RL²/report/summary.md").exists()
    assert f"are in {tmp_path}/RL²/report" in done.stderr.decode()

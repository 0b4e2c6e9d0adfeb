"""benchmark/speed.py and gpu_check.py with no timing, and what every tool needs on other platforms."""

import contextlib
import importlib
import json
import os
import subprocess
import sys

import joblib
import pytest
import torch
from helpers import ROOT, SCRIPT, TINY, call, read_config

from benchmark import gpu_check, speed
from benchmark.common.errors import UserError
from benchmark.common.scripts import BUNDLED
from benchmark.timing import sections, simulation, training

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
sys.argv = ["run.sh", "tests/benchmark/stand_in_script.py", "--seeds", "1", "--out", os.environ["OUT"]]
launch.main()
"""


def test_scripts_train_in_turns_and_are_set_beside_their_baselines(monkeypatch, tmp_path):
    other = tmp_path / "other.py"
    other.touch()
    speeds = {other: 1000, SCRIPT: 990, "-m": 495}

    def pretend(arguments, cores, side):
        return cores * speeds[arguments[0]] / 2, 0  # it has run for half of the time

    monkeypatch.setattr(training, "train", pretend)
    monkeypatch.setattr(sections.joblib, "cpu_count", lambda: 8)
    for _ in range(2):  # the second call replaces the file of the first
        assert call(speed, "--only", "variants,variants", "--against", other, "--json", tmp_path / "s") == 0
    written = json.loads((tmp_path / "s").read_bytes())
    assert list(written) == ["versions", "hardware", "header", "rows"]
    rows = {measure: cells for measure, *cells in written["rows"]}
    assert len(rows) == len(written["rows"]) == 5
    assert rows["Training with a do-nothing wrapper, MT-SAC, MT10"][::2] == ["990 steps/s", "0.50"]
    assert rows["Training, MT-SAC, MT50, two cores"] == ["1,980 steps/s", "2,000 steps/s, another version", "0.99"]


@pytest.mark.parametrize("section", ["command", "command-mt50"])
def test_the_whole_command_is_set_beside_another_versions(monkeypatch, tmp_path, section):
    other = tmp_path / "other.py"
    other.touch()
    monkeypatch.setattr(sections, "watch", lambda arguments: (200 if arguments[0] == other else 70, [0, 5, 2, 1, 3, 3, 4, 0]))
    assert call(speed, "--only", section, "--against", other, "--json", tmp_path / "s") == 0
    seconds, memory = json.loads((tmp_path / "s").read_bytes())["rows"]
    assert seconds[1:] == ["70 s", "200 s, another version", "0.35"]
    assert memory[1] == "5.00 GB, 2.00 GB, 3.00 GB, 4.00 GB"


@pytest.mark.skipif(sys.platform == "win32", reason="listens for a POSIX signal")
def test_a_command_with_a_side_is_paused_and_resumed_until_it_ends():
    program = "import signal; signal.signal(signal.SIGCONT, lambda *_: exit(7)); [signal.pause() for _ in range(9)]"
    with pytest.raises(UserError, match="exit code 7"):
        training.watch(["-c", program], time_limit=60, side=1)


def test_every_script_has_a_training_row():
    assert {script for _, script, _, _ in sections.TRAININGS.values()} == set(BUNDLED)


@pytest.mark.slow
def test_the_wrapped_program_trains_with_a_wrapper_and_is_measured_from_its_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(training.tempfile, "TemporaryDirectory", lambda: contextlib.nullcontext(str(tmp_path)))
    steps_per_second, memory = training.train(["-m", "benchmark.timing.wrapped", *TINY])
    assert "Wrapper" in read_config(tmp_path)["run"]["environment"]
    assert steps_per_second > 0 and memory > 0.01


def test_a_command_that_fails_or_hangs_is_reported():
    with pytest.raises(UserError, match="exit code 1:\nno such flag"):
        training.watch(["-c", "raise SystemExit('no such flag')"])
    with pytest.raises(UserError, match="took more than"):
        training.watch(["-c", "import time; time.sleep(100)"], time_limit=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the affinity as Linux gives it")
def test_a_command_is_pinned_to_its_cores():
    with pytest.raises(UserError, match="\n1 cores"):
        training.watch(["-c", "import os, sys, time; time.sleep(0.5); sys.exit(f'{len(os.sched_getaffinity(0))} cores')"], 1)


@pytest.mark.parametrize("experts", [False, True])
def test_both_simulators_are_measured(experts):
    ours, stock = simulation.simulate(["reach-v3", "push-v3"], 3, experts)
    assert ours > 0 and stock > 0


@pytest.mark.parametrize(
    ("line", "message"),
    [("--only mt11", "choose from wrapper"), ("--against nothing.py", "there is no script"), ("--json mine", "be replaced")],
)
def test_bad_input_is_refused_before_any_measuring(monkeypatch, capsys, tmp_path, line, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sections, "simulate", None)
    (tmp_path / "mine").write_text("notes")
    assert call(speed, *line.split()) == 2
    assert message in capsys.readouterr().err and (tmp_path / "mine").read_text() == "notes"


@pytest.mark.parametrize("gpu", [False, True])
def test_gpu_check_writes_every_row_though_one_fails(monkeypatch, tmp_path, gpu):
    def pretend(arguments, time_limit):
        if arguments[0] == BUNDLED["template"] and "--amp" in arguments and "--compile" in arguments:
            raise UserError("a traceback\nits cause")
        if arguments[0] != "-m":  # the script must accept the flags
            script = importlib.import_module(f"cleanmeta.{arguments[0].stem}")
            assert script.parse_args(list(map(str, arguments[1:]))).device == ("cuda" if gpu else "cpu")
        return 1234, 1

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a pretend GPU")
    monkeypatch.setattr(gpu_check.joblib, "cpu_count", lambda: 16 if gpu else 2)
    monkeypatch.setattr(gpu_check.joblib, "Parallel", lambda *_, **__: joblib.parallel.Parallel(1))  # tyro is not thread-safe
    monkeypatch.setattr(gpu_check, "train", pretend)
    monkeypatch.setattr(gpu_check, "watch", pretend)
    assert call(gpu_check) == 1
    (table,) = (path.read_text(encoding="utf-8").replace("\\", "") for path in tmp_path.glob("runs/*.md"))
    assert table.count("failed") == 1 and "| template.py --compile --amp | failed | its cause |" in table
    assert all(f"| {script}.py | passed |" in table for script in BUNDLED)
    assert table.count("1,234 steps/s") == (5 if gpu else 2)
    assert ("The CUDA tests" in table) == ("template.py --amp" in table) == gpu


@pytest.mark.slow
def test_the_tools_import_print_and_launch_without_posix_names_or_utf8(tmp_path):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "OUT": str(tmp_path / "RL²")}
    done = subprocess.run([sys.executable, "-c", WITHOUT_POSIX], cwd=ROOT, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.count(b"usage:") == 5 and (tmp_path / "RL²/report/summary.md").exists()
    assert f"are in {tmp_path}/RL²/report" in done.stderr.decode()

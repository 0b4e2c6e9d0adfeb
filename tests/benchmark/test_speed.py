"""benchmark/speed.py and gpu_check.py with no timing, and what every tool needs on other platforms."""

import importlib
import json
import os
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import joblib
import psutil
import pytest
import torch
from helpers import ROOT, TINY, call, wait_for
from torch.utils.tensorboard import SummaryWriter

from benchmark import gpu_check, speed
from benchmark.common import runs
from benchmark.common.errors import UserError
from benchmark.common.scripts import BUNDLED
from benchmark.timing import programs, sections, simulation, training

WITHOUT_POSIX = """
import os, signal, sys
import torch, metaworld, psutil, tyro, filelock, subprocess  # these know their platforms
for module, names in ((os, "fork sched_setaffinity sched_getaffinity sysconf"), (signal, "SIGUSR2 SIGHUP")):
    for name in names.split():
        delattr(module, name)
sys.modules["fcntl"] = None
from benchmark import evaluate, launch, report, speed, video
for tool in (evaluate, launch, report, speed, video):
    try:
        sys.argv = ["tool", "--help"]
        tool.main()
    except SystemExit as stop:
        assert stop.code == 0
sys.argv = ["run.sh", "tests/benchmark/stand_in_script.py", "--seeds", "1", "--out", os.environ["OUT"]]
launch.main()
"""
# A program whose worker writes a number of dots to a file, one at a time.
COUNTER = """
import subprocess, sys
count = "import sys, time\\nfor _ in range(int(sys.argv[1])): open(sys.argv[2], 'a').write('.'); time.sleep(0.01)"
subprocess.call([sys.executable, "-c", count, *sys.argv[1:]])
"""


@pytest.fixture
def other_checkout(tmp_path):
    (tmp_path / "other/cleanmeta").mkdir(parents=True)
    for name in BUNDLED:
        (tmp_path / f"other/cleanmeta/{name}.py").touch()
    return tmp_path / "other"


@pytest.fixture
def measured(monkeypatch, tmp_path):
    """Runs speed.py on pretended measurements, in which our scripts are twice as quick. Returns the rows of its JSON."""

    def is_ours(arguments):
        return arguments[0] in BUNDLED.values()

    def run(arguments):
        return SimpleNamespace(seconds=70 if is_ours(arguments) else 140, peak_gigabytes=1.2 if is_ours(arguments) else 0.8)

    def train_in_turns(scripts, flags, cores=1):
        return [cores * (1000 if is_ours(script) else 500) for script in scripts]

    def measure(*arguments):
        assert call(speed, *arguments, "--json", tmp_path / "speed.json") == 0
        return json.loads((tmp_path / "speed.json").read_bytes())["rows"]

    monkeypatch.setattr(sections, "run_alone", run)
    monkeypatch.setattr(sections, "run_in_turns", lambda commands: [run(command) for command in commands])
    monkeypatch.setattr(sections, "train_in_turns", train_in_turns)
    monkeypatch.setattr(sections, "train_alone", lambda arguments: training.Training(3000, 0.5, ["reach-v3"]))
    monkeypatch.setattr(sections, "stock_speed", lambda tasks, steps: 2000)
    monkeypatch.setattr(sections, "usable_cores", lambda: 8)
    return measure


def fields(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_training_is_set_beside_stock_metaworld_and_a_second_call_replaces_the_file(measured):
    measured("--only", "maml")
    speed_row, memory_row = measured("--only", "mt10,mt10")
    assert speed_row == {
        "section": "mt10",
        "measure": "Training",
        "subject": "MT-SAC, MT10",
        "unit": "steps/s",
        "value": 3000,
        "baseline": "stock Meta-World",
        "baseline_value": 2000,
        "ratio": 1.5,
    }
    assert fields([memory_row], "measure", "value", "ratio") == [("Peak memory", 0.5, None)]


@pytest.mark.parametrize("folder", ["", "cleanmeta"])
def test_every_script_is_set_beside_that_of_another_checkout(measured, other_checkout, folder):
    assert {run.script for run in sections.TRAININGS.values()} == set(BUNDLED)
    rows = measured("--only", *sections.TRAININGS, "--against", other_checkout / folder)
    assert fields(rows, "section", "baseline", "ratio") == [(name, "another version", 2) for name in sections.TRAININGS]


@pytest.mark.parametrize(("name", "compared"), [("my_sac.py", "mt10"), ("maml_trpo_ml.py", "maml")])
def test_one_file_is_compared_with_the_script_that_it_is_a_version_of(measured, tmp_path, name, compared):
    (tmp_path / name).touch()
    rows = measured("--only", "mt10", "maml", "pearl", "--against", tmp_path / name)
    assert [row["section"] for row in rows if row["baseline"] == "another version"] == [compared]


def test_the_variants_are_a_wrapper_and_the_other_version_on_one_core_and_on_two(measured, other_checkout):
    rows = measured("--only", "variants", "--against", other_checkout)
    assert fields(rows, "subject", "value", "ratio") == [
        ("MT-SAC, MT10, with a wrapper that does nothing", 1000, 0.5),
        ("MT-SAC, MT10, one core", 1000, 2),
        ("MT-SAC, MT10, two cores", 2000, 2),
        ("MT-SAC, MT50, one core", 1000, 2),
        ("MT-SAC, MT50, two cores", 2000, 2),
    ]


def test_whole_commands_are_set_beside_another_versions(measured, other_checkout, capsys):
    rows = measured("--only", "command", "command-mt50", "--against", other_checkout)
    assert fields(rows, "subject", "unit", "value", "baseline_value") == [
        ("MT-SAC, MT10", "s", 70, 140),
        ("MT-SAC, MT50", "s", 70, 140),
        ("MT-SAC, MT50", "GB", 1.2, 0.8),
    ]
    assert capsys.readouterr().out.split()[-7:] == "1.20 GB another version 0.80 GB 1.50".split()
    assert fields(measured("--only", "command"), "value", "ratio") == [(70, None), (1.2, None)]


@pytest.mark.parametrize("name", sections.TRAININGS)
def test_each_script_accepts_the_flags_of_its_short_run(name):
    run = sections.TRAININGS[name]
    script = importlib.import_module(f"cleanmeta.{run.script}")
    assert script.parse_args(list(map(str, [*run.flags(), *training.NO_EVALUATION]))).total_timesteps == run.steps


def test_a_paused_program_stands_still_with_its_workers_and_its_clock(tmp_path):
    count = tmp_path / "count"
    with closing(programs.Program(["-c", COUNTER, 10**6, count], cores=None)) as program:
        while not count.exists():
            program.run_for(0.05)
        program.pause()
        wait_for(lambda: [member.status() for member in program.members] == [psutil.STATUS_STOPPED] * 2)
        counted = count.stat().st_size
        seconds = program.seconds
        time_of_pause = time.time()
        time.sleep(0.1)
        assert count.stat().st_size == counted
        program.resume()
        wait_for(lambda: count.stat().st_size > counted)
        program.run_for(0.05)
        assert program.seconds_at(time_of_pause + 0.05) == seconds < program.seconds
    wait_for(lambda: not any(member.is_running() and member.status() != psutil.STATUS_ZOMBIE for member in program.members))


def test_programs_in_turns_all_run_to_their_end(tmp_path):
    counts = {tmp_path / "short": 3, tmp_path / "long": 60}
    programs.run_in_turns([["-c", COUNTER, count, path] for path, count in counts.items()])
    assert {path: path.stat().st_size for path in counts} == counts


def test_memory_counts_a_programs_workers(tmp_path):
    worker = "import sys, time; held = b'x' * 200_000_000; open(sys.argv[1], 'w'); time.sleep(1000)"
    parent = "import subprocess, sys; subprocess.call([sys.executable, '-c', *sys.argv[1:]])"
    with closing(programs.Program(["-c", parent, worker, tmp_path / "ready"], cores=None)) as program:
        wait_for((tmp_path / "ready").exists)
        program.sample_memory()
    assert 0.2 < program.peak_gigabytes < 0.3


def test_speed_is_that_of_the_second_half_by_the_programs_own_clock(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step, time_of_day in [(100, 1000), (200, 1001), (300, 1005), (400, 1009)]:
            writer.add_scalar("charts/SPS", 0, step, walltime=time_of_day)
    paused_half_of_the_time = SimpleNamespace(seconds_at=lambda time_of_day: time_of_day / 2)
    assert training.steps_per_second(paused_half_of_the_time, tmp_path) == 200 / 4


@pytest.mark.slow
def test_the_wrapped_program_trains_with_a_wrapper_and_is_measured_from_its_folder(monkeypatch):
    records = []

    def read_config(folder):
        records.append(runs.read_config(folder).run)
        return runs.read_config(folder)

    monkeypatch.setattr(training, "read_config", read_config)
    found = training.train_alone(["-m", "benchmark.timing.wrapped", *TINY])
    assert "Wrapper" in records[0].environment
    assert found.steps_per_second > 0 and found.peak_gigabytes > 0.01 and found.tasks == ["reach-v3", "push-v3"]


def test_a_command_that_fails_or_hangs_is_reported():
    with pytest.raises(UserError, match="exit code 1:\nno such flag"):
        programs.run_in_turns([["-c", "import time; time.sleep(1000)"], ["-c", "raise SystemExit('no such flag')"]])
    with pytest.raises(UserError, match="took more than"):
        programs.run_alone(["-c", "import time; time.sleep(1000)"], time_limit=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the affinity as Linux gives it")
def test_a_command_is_pinned_to_its_cores():
    with pytest.raises(UserError, match="\n1 cores"):
        programs.run_alone(
            ["-c", "import os, sys, time; time.sleep(0.5); sys.exit(f'{len(os.sched_getaffinity(0))} cores')"], 1
        )


def test_both_simulators_are_measured():
    tasks = ["reach-v3", "push-v3"]
    assert min(*simulation.speeds_with_experts(tasks, 3), simulation.stock_speed(tasks, 3)) > 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--only mt11", "choose from wrapper"),
        ("--against nothing.py", "there is no script"),
        ("--against .", "has none of cleanmeta's scripts"),
        ("--json mine", "be replaced"),
    ],
)
def test_bad_input_is_refused_before_any_measuring(monkeypatch, capsys, tmp_path, line, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sections.Benchmark, "measure", None)
    (tmp_path / "mine").write_text("notes")
    assert call(speed, *line.split()) == 2
    assert message in capsys.readouterr().err and (tmp_path / "mine").read_text() == "notes"


@pytest.mark.parametrize("gpu", [False, True])
def test_gpu_check_writes_every_row_though_one_fails(monkeypatch, tmp_path, gpu):
    trained = []

    def pretend(arguments, time_limit):
        if arguments[0] == BUNDLED["template"] and "--amp" in arguments and "--compile" in arguments:
            raise UserError("a traceback\nits cause")
        trained.append(arguments)
        return training.Training(1234, 1, [])

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a pretend GPU")
    monkeypatch.setattr(joblib, "cpu_count", lambda: 16 if gpu else 2)
    monkeypatch.setattr(gpu_check, "train_alone", pretend)
    monkeypatch.setattr(gpu_check, "run_alone", lambda arguments, time_limit: None)
    assert call(gpu_check) == 1
    (table,) = (path.read_text(encoding="utf-8").replace("\\", "") for path in tmp_path.glob("runs/*.md"))
    assert table.count("failed") == 1 and "| template.py --compile --amp | failed | its cause |" in table
    assert all(f"| {script}.py | passed |" in table for script in BUNDLED)
    assert table.count("1,234 steps/s") == (5 if gpu else 2)
    assert ("The CUDA tests" in table) == ("template.py --amp" in table) == gpu
    for path, *flags in trained:
        script = importlib.import_module(f"cleanmeta.{path.stem}")
        assert script.parse_args(list(map(str, flags))).device == ("cuda" if gpu else "cpu")


@pytest.mark.slow
def test_the_tools_import_print_and_launch_without_posix_names_or_utf8(tmp_path):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "OUT": str(tmp_path / "RL²")}
    done = subprocess.run([sys.executable, "-c", WITHOUT_POSIX], cwd=ROOT, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.count(b"usage:") == 5 and (tmp_path / "RL²/report/summary.md").exists()
    assert f"are in {tmp_path}/RL²/report" in done.stderr.decode()

"""benchmark/run.sh on this machine."""

import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, SCRIPT, tool, wait_for

from benchmark import launch
from benchmark.launching import local
from benchmark.launching.jobs import plan_jobs
from benchmark.launching.progress import Progress

STAND_IN = Path(__file__).with_name("stand_in_script.py")


def history(folder):
    return [json.loads(line) for line in (folder / "history").read_text().splitlines()]


def events(folder):
    return [entry["event"] for entry in history(folder)]


@pytest.fixture
def run_sh(monkeypatch, capsys):
    """The launcher in this process. Returns its exit code and output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["run.sh", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            launch.main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


def test_a_dry_run_prints_the_grid_from_any_folder(tmp_path):
    sweeps = "--sweep", "gamma=0.9,a/b", "--sweep", "amp=true,false"
    done = tool(
        "run.sh",
        "cleanmeta/mtsac_mt.py",
        "--seeds",
        1,
        2,
        "--out",
        "a b",
        *sweeps,
        "--dry-run",
        "--",
        "--tau",
        1,
        cwd=tmp_path,
    )
    commands = [shlex.split(line) for line in done.stdout.splitlines()]
    assert len({command[-1] for command in commands}) == 8
    flags = "--tau 1 --gamma a/b --no-amp --seed 2 --run-dir".split()
    assert commands[-1][1:] == [str(SCRIPT), *flags, f"{tmp_path}/a b/gamma=a%2Fb,amp=false/seed2"]
    assert not list(tmp_path.iterdir())


def test_a_failed_seed_is_shown_and_only_it_runs_again(run_sh, tmp_path):
    arguments = STAND_IN, "--seeds", 1, 2, 3, "--out", tmp_path / "my runs", "--", "--fail-seed", 1
    for _ in range(2):
        code, output = run_sh(*arguments)
        assert code == 1 and "seed1 failed" in output and "the stand-in broke" in output and "50.0 [50.0, 50.0]" in output
    assert [events(tmp_path / f"my runs/seed{seed}") for seed in (1, 2, 3)] == [
        ["started"] * 2,
        *[["started", "finished"]] * 2,
    ]


def test_changed_flags_go_to_the_script_even_for_a_finished_run(run_sh, tmp_path):
    for gamma in (0.5, 0.5, 0.6):
        assert run_sh(STAND_IN, "--seeds", 1, "--out", tmp_path, "--", "--gamma", gamma)[0] == 0
    assert events(tmp_path / "seed1").count("started") == 2


@pytest.mark.parametrize(("gpus", "resource"), [([], "cores"), (["5"], "gpu"), (["5", "7"], "gpu")])
def test_runs_that_overlap_share_nothing(tmp_path, monkeypatch, gpus, resource):
    monkeypatch.setattr(local, "available_gpus", lambda: gpus)
    jobs = plan_jobs(STAND_IN, [1, 2, 3], [], [], tmp_path)
    local.run_locally(jobs, Progress(jobs), None, 1)
    assert [job.status() for job in jobs] == ["finished"] * 3
    for (start, end), (other_start, other_end) in itertools.combinations([history(job.folder) for job in jobs], 2):
        assert not gpus or start["gpu"] in gpus
        if start["time"] < other_end["time"] and other_start["time"] < end["time"]:
            assert not set(start[resource]) & set(other_start[resource])


def test_ctrl_c_saves_every_run_and_the_same_command_resumes(tmp_path):
    arguments = [STAND_IN, "--seeds", "1", "2", "--out", tmp_path, "--", "--wait-for", tmp_path / "go"]
    environment = os.environ | {"PYTHON": sys.executable}
    process = subprocess.Popen([ROOT / "benchmark/run.sh", *arguments], env=environment, start_new_session=True)
    started = [tmp_path / f"seed{seed}" for seed in (1, 2)][: len(local.available_cores())]
    try:
        wait_for(lambda: all((folder / "history").exists() for folder in started))
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
        assert all(events(folder) == ["started", "saved"] for folder in started)
    finally:
        (tmp_path / "go").touch()
    assert tool("run.sh", *arguments).returncode == 0
    assert events(tmp_path / "seed1") == ["started", "saved", "started", "finished"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nothing.py", "there is no script nothing.py"),
        ("mtsac_mt --seeds 1 1", "repeats a seed"),
        ("mtsac_mt --sweep gamma", "FLAG=A,B"),
        ("mtsac_mt --sweep gamma=1,1", "repeats"),
        ("mtsac_mt --sweep q-lr=1,2 -- --q_lr=3", "both swept and given"),
        ("mtsac_mt -- --seed 3", "use --seeds"),
        ("mtsac_mt --benchmark mt10", "go after --"),
        ("mtsac_mt --launcher slurm", "needs sbatch"),
    ],
)
def test_bad_input(run_sh, tmp_path, monkeypatch, line, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    code, output = run_sh("--out", tmp_path / "out", *line.split())
    assert code == 2 and message in output and not (tmp_path / "out").exists()


@pytest.mark.parametrize(("text", "minutes"), [("90", 90), ("01:30:00", 90), ("1-00:00:01", 1441)])
def test_slurm_times(text, minutes):
    assert launch.minutes(text) == minutes

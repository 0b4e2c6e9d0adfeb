"""benchmark/run.sh on this machine."""

import itertools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, SCRIPT, tool, wait_for

from benchmark import launch
from benchmark.common.files import script_hash
from benchmark.common.flags import parse_flags
from benchmark.launching import hardware, local, slurm
from benchmark.launching.plan import plan_jobs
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
    monkeypatch.setattr(hardware, "available_gpus", lambda: gpus)
    jobs = plan_jobs(STAND_IN, [1, 2, 3], [], [], tmp_path)
    local.run_locally(jobs, Progress(jobs), None, 1)
    assert [job.status() for job in jobs] == ["finished"] * 3
    for (start, end), (other_start, other_end) in itertools.combinations([history(job.folder) for job in jobs], 2):
        assert not gpus or start["gpu"] in gpus
        if start["time"] < other_end["time"] and other_start["time"] < end["time"]:
            assert not set(start[resource]) & set(other_start[resource])


def test_ctrl_c_saves_every_run_and_the_same_command_resumes(run_sh, tmp_path):
    arguments = [STAND_IN, "--seeds", "1", "2", "--out", tmp_path, "--", "--wait-for", tmp_path / "go"]
    environment = os.environ | {"PYTHON": sys.executable}
    process = subprocess.Popen([ROOT / "benchmark/run.sh", *arguments], env=environment, start_new_session=True)
    started = [tmp_path / f"seed{seed}" for seed in (1, 2)][: len(hardware.available_cores())]
    try:
        wait_for(lambda: all((folder / "history").exists() for folder in started))
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
        assert all(events(folder) == ["started", "saved"] for folder in started)
    finally:
        (tmp_path / "go").touch()
    assert run_sh(*arguments)[0] == 0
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
        ("mtsac_mt --seeds 1-3 --seeds 2", "repeats a seed"),
        ("mtsac_mt --seeds 3-1", "1,2,3 or 1-3"),
        ("mtsac_mt --seeds -1", "from 0 to 4294967294"),
        ("mtsac_mt --seeds 4294967295", "from 0 to 4294967294"),
        ("mtsac_mt --seeds", "at least one value"),
        ("mtsac_mt --seeds 1-1000000000", "more than 1,000 seeds"),
        ("mtsac_mt " + " ".join(f"--sweep flag{i}=1,2,3" for i in range(40)), "more than 10,000 runs"),
        ("mtsac_mt --sweep gamma=" + "9" * 300, "over 255 characters"),
        ("mtsac_mt --partition " + "x" * 100_000, "longer than 4,096"),
        ("mtsac_mt --seed 1", "--seeds 1 2 3"),
        ("mtsac_mt --env-id push-v3", "-- --benchmark NAME"),
        ("mtsac_mt --dry-run=maybe", "true or false"),
        ("mtsac_mt --time 2h", "HH:MM:SS"),
        ("mtsac_mt --cpus 1e9", "from 1 to 1024"),
        ("mtsac_mt --gpus -1", "from 0 to 64"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input(run_sh, tmp_path, monkeypatch, line, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    code, output = run_sh("--out", tmp_path / "out", *line.split())
    assert code == 2 and message in output and not (tmp_path / "out").exists()
    assert len(output) < 1000


@pytest.mark.parametrize(("text", "minutes"), [("90", 90), ("01:30:00", 90), ("1-00:00:01", 1441)])
def test_slurm_times(text, minutes):
    assert slurm.minutes(text) == minutes


@pytest.mark.parametrize(
    "typed",
    ["1 2 3", "1,2,3", "1, 2, 3", "[1,2,3]", "1-3", "1..3", "1-2,3", "1 --seeds 2 --seeds=3", "1 --dry_run --seeds 2-3"],
)
def test_seeds_as_people_type_them(run_sh, tmp_path, typed):
    code, output = run_sh(STAND_IN, "--out", tmp_path, "--seeds", *typed.split(), "--dry-run=True")
    assert (code, [shlex.split(line)[3] for line in output.splitlines()]) == (0, ["1", "2", "3"])


@pytest.mark.parametrize("typed", ["--dry-run=False", "--dry-run false", "--no-dry-run=true", "--dry-run --dry_run=0"])
def test_booleans_as_people_type_them(typed):
    assert parse_flags(launch.Options, [*typed.split(), "script", "--out", "out"]).dry_run is False


def test_a_huge_or_deep_config_is_refused(run_sh, tmp_path):
    for content, message in (("[" * 100_000, "nested more than 20 deep"), (" " * 10_000_001, "limit of 10 MB")):
        (tmp_path / "settings.json").write_text(content)
        code, output = run_sh(STAND_IN, "--out", tmp_path / "out", "--", "--config", tmp_path / "settings.json")
        assert code == 2 and message in output


@pytest.mark.parametrize("name", ["report/summary.md", "seed1/launch.json"])
def test_a_users_file_in_the_way_is_refused_before_training(run_sh, tmp_path, name):
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text('{"my": "notes"}')
    code, output = run_sh(STAND_IN, "--out", tmp_path)
    assert code == 2 and name in output
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ['{"my": "notes"}']


def test_a_finished_seed_of_different_code_is_named_and_reported_apart(run_sh, tmp_path):
    script = Path(shutil.copy(STAND_IN, tmp_path))
    assert run_sh(script, "--seeds", 1, "--out", tmp_path / "out")[0] == 0
    assert "warning" not in run_sh(script, "--seeds", 1, "--out", tmp_path / "out", "--dry-run")[1]
    before = script_hash(script)[:8]
    script.write_text(script.read_text() + "# changed\n")
    after = script_hash(script)[:8]
    code, output = run_sh(script, "--seeds", 1, 2, "--out", tmp_path / "out")
    assert code == 0 and events(tmp_path / "out/seed1") == ["started", "finished"]
    assert f"warning: seed1: trained by different code ({before}) than stand_in_script.py has now ({after})" in output
    assert f"kept apart: {before}, {after}" in output


def test_a_record_of_the_first_release_still_counts(run_sh, tmp_path):
    folder = shutil.copytree(ROOT / "tests/released/format1/mtsac_mt", tmp_path / "seed1")
    settings = tmp_path / "settings.json"
    settings.write_text("{}")
    command = ["mtsac_mt.py", "--config", str(settings), "--seed", "1", "7b7d"]
    (folder / "launch.json").write_text(json.dumps({"status": "finished", "command": command}))
    output = run_sh("mtsac_mt", "--seeds", 1, "--out", tmp_path, "--dry-run", "--", "--config", settings)[1]
    assert output.startswith("# finished: ")


def test_a_restarted_launcher_follows_a_seed_that_still_trains(tmp_path):
    (job,) = plan_jobs(STAND_IN, [1], [], ["--wait-for", str(tmp_path / "go")], tmp_path)
    survivor, shown = job.start(), []  # as a killed launcher leaves it

    class FinishesOnceFollowed:
        def show(self, job, status):
            shown.append(status)
            (tmp_path / "go").touch()

    try:
        wait_for((job.folder / "history").exists)
        local.run_locally([job], FinishesOnceFollowed(), None, 1)
    finally:
        (tmp_path / "go").touch()
        survivor.wait()
    assert shown[0] == f"still training as process {survivor.pid}; following it"
    assert (job.status(), events(job.folder)) == ("finished", ["started", "finished"])


@pytest.fixture
def placed(tmp_path, monkeypatch):
    """The cores and the GPU of each run that starts at once, on a pretend machine with six cores and two GPUs."""
    monkeypatch.setattr(hardware, "available_cores", lambda: list(range(6)))
    monkeypatch.setattr(hardware, "available_gpus", lambda: ["5", "7"])
    monkeypatch.setattr(hardware, "start_on", lambda *_: None)

    def place(seeds, flags=(), runs_per_gpu=launch.Options.runs_per_gpu):
        jobs = plan_jobs(STAND_IN, seeds, [], list(flags), tmp_path)
        queue = local.Queue(jobs, Progress(jobs), None, runs_per_gpu)
        queue.start_what_fits()
        return [(run.cores, run.gpu) for run in queue.running]

    return place


def test_seeds_share_gpus_evenly(placed, tmp_path):
    assert placed([1, 2, 3]) == [([0, 1], "5"), ([2, 3], "7"), ([4, 5], "5")]
    assert placed([1, 2, 3], ["--device", "cuda:1"]) == [([0, 1], "7"), ([2, 3], "7"), ([4, 5], "7")]
    assert placed([1, 2, 3], runs_per_gpu=1) == [([0, 1, 2], "5"), ([3, 4, 5], "7")]
    (tmp_path / "settings.json").write_text('{"device": "cpu"}')
    assert placed([1], ["--config", str(tmp_path / "settings.json")]) == [([0, 1, 2, 3, 4, 5], None)]


def test_under_a_cpu_quota_runs_are_told_their_share_and_not_pinned(tmp_path, monkeypatch):
    own_cores = sorted(os.sched_getaffinity(0))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(1000, 1064)))
    monkeypatch.setattr(hardware, "usable_cores", lambda: 6)
    jobs = plan_jobs(STAND_IN, [1, 2], [], [], tmp_path)
    local.run_locally(jobs, Progress(jobs), None, 1)
    assert [(history(job.folder)[0]["cores"], history(job.folder)[0]["workers"]) for job in jobs] == [(own_cores, 2)] * 2


def test_a_terminal_shows_a_live_line_for_each_running_job(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    (job,) = plan_jobs(STAND_IN, [1], [], [], tmp_path)
    job.record("running")
    progress = Progress([job])
    for line in ("step 1 {of} 2", "step 2 {of} 2"):
        (job.folder / "output.log").write_text(line)
        progress.show(job, "running")
    progress.show(job, "finished")
    drawn = [line.strip() for line in capsys.readouterr().out.split("\r") if line.strip()]
    assert drawn == ["seed1  running   step 1 {of} 2", "seed1  running   step 2 {of} 2", "seed1  finished"]

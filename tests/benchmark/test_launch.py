"""benchmark/run.sh on this machine."""

import importlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import joblib
import pytest
from helpers import ROOT, SCRIPT, TINY, call, read_config, tool, wait_for

from benchmark import baselines, launch
from benchmark.common.flags import parse_flags
from benchmark.launching import jobs, local, plan
from benchmark.launching.options import minutes
from benchmark.reporting import figures

STAND_IN = Path(__file__).with_name("stand_in_script.py")


def history(folder):
    return [json.loads(line) for line in (folder / "history").read_text().splitlines()]


def events(folder):
    return [entry["event"] for entry in history(folder)]


@pytest.fixture
def run_sh(monkeypatch, capsys):
    """The launcher in this process, with no GPU and no figures, which are slow. Returns its exit code and output."""
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    monkeypatch.setattr(local, "available_gpus", list)
    monkeypatch.setattr(figures, "save_figures", lambda *_, **__: None)
    return lambda *arguments: (call(launch, *arguments), "".join(capsys.readouterr()))


def commands_in(output):
    """The flags of each command of a dry run."""
    return [shlex.split(line)[2:] for line in output.splitlines()]


def start_launcher(*arguments):
    command = [ROOT / "benchmark/run.sh", *map(str, arguments)]
    environment = os.environ | {"PYTHON": sys.executable}
    return subprocess.Popen(command, env=environment, start_new_session=True, stdout=subprocess.PIPE, text=True)


def test_launching_imports_neither_torch_nor_mujoco(tmp_path):
    done = tool("launch.py", STAND_IN, "--seeds", 1, "--out", tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and list((tmp_path / "report").glob("*.png"))
    assert "tyro" in imported and not imported & {"torch", "mujoco", "metaworld"}


def test_a_real_script_is_trained_reported_and_extended(run_sh, tmp_path):
    for budget in (160, 240):
        code, output = run_sh("mtsac_mt", "--seeds", 1, "--out", tmp_path, "--", *TINY, "--total-timesteps", budget)
        assert code == 0 and "warning" not in output, output
        assert json.loads((tmp_path / "seed1/result.json").read_bytes())["env_steps"] == budget
        assert len((tmp_path / "report/seeds.csv").read_text().splitlines()) == 2


def test_a_dry_run_prints_the_grid_from_any_folder(tmp_path):
    sweeps = "--sweep", "gamma=0.9,a/b", "--sweep", "amp=true,false"
    flags = "--seeds", 1, 2, "--out", "a b", *sweeps, "--dry-run", "--", "--tau", 1
    done = tool("run.sh", "cleanmeta/mtsac_mt.py", *flags, cwd=tmp_path)
    commands = [shlex.split(line) for line in done.stdout.splitlines()]
    assert len({command[-1] for command in commands}) == 8
    flags = "--tau 1 --gamma a/b --no-amp --seed 2 --run-dir".split()
    assert commands[-1][1:] == [str(SCRIPT), *flags, f"{tmp_path}/a b/gamma=a%2Fb,amp=false/seed2"]
    assert not list(tmp_path.iterdir())


def test_a_failed_seed_is_shown_and_only_it_runs_again(run_sh, tmp_path):
    arguments = STAND_IN, "--seeds", 1, 2, 3, "--out", tmp_path / "my runs", "--", "--fail-seed", 1
    for _ in range(2):
        code, output = run_sh(*arguments)
        assert code == 1 and "seed1 failed" in output and "the stand-in broke" in output and "50.0" in output
    assert [events(tmp_path / f"my runs/seed{seed}") for seed in (1, 2, 3)] == [
        ["started"] * 2,
        *[["started", "finished"]] * 2,
    ]


def test_changed_flags_go_to_the_script_even_for_a_finished_run(run_sh, tmp_path):
    for gamma in (0.5, 0.5, 0.6):
        assert run_sh(STAND_IN, "--seeds", 1, "--out", tmp_path, "--", "--gamma", gamma)[0] == 0
    assert events(tmp_path / "seed1").count("started") == 2


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("[16,16],[32,32]", [["16", "16"], ["32", "32"]]),
        ("(16, 16), (32,)", [["16", "16"], ["32"]]),
        ("[],64", [[], ["64"]]),
        ("16,32", [["16"], ["32"]]),
        ("['push-v3', 'reach-v3']", [["push-v3", "reach-v3"]]),
    ],
)
def test_a_list_in_brackets_is_one_value_of_a_sweep(run_sh, tmp_path, typed, values):
    output = run_sh(STAND_IN, "--seeds", 1, "--out", tmp_path, "--sweep", f"policy-layers={typed}", "--dry-run")[1]
    folders = [str(tmp_path / f"policy-layers={'+'.join(value)}/seed1") for value in values]
    expected = [["--policy-layers", *value, "--seed", "1", "--run-dir"] for value in values]
    assert commands_in(output) == [[*flags, folder] for flags, folder in zip(expected, folders, strict=True)]


def test_each_point_of_a_sweep_has_a_group_in_weights_and_biases_and_can_be_the_baseline(run_sh, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_RUN_GROUP", raising=False)
    sweeps = "--sweep", "gamma=0.8,0.9", "--sweep", "policy_layers=[4,4]", "--baseline", "policy-layers=[4, 4], gamma=0.9"
    assert run_sh(STAND_IN, "--seeds", 1, 2, "--out", tmp_path / "sweep", *sweeps)[0] == 0
    groups = [history(run)[0]["group"] for run in sorted(tmp_path.glob("sweep/*/seed?"))]
    assert groups == [f"stand_in_script__sweep__gamma={gamma},policy-layers=4+4" for gamma in (0.8, 0.8, 0.9, 0.9)]
    assert "gamma=0.8" in (tmp_path / "sweep/report/comparison.csv").read_text().splitlines()[1]
    assert run_sh(STAND_IN, "--seeds", 1, "--out", tmp_path / "alone")[0] == 0
    assert history(tmp_path / "alone/seed1")[0]["group"] is None  # the script names it


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ("--seeds 1-3", [(1, "5"), (1, "7"), (1, "5")]),
        ("--seeds 1-2 -- --torch-threads 2", [(1, "5"), (1, "7")]),
        ("--seeds 1-2 -- --num-workers 9", [(9, "5"), (9, "7")]),
        ("--seeds 1-2 -- --device cuda:1", [(2, None), (2, None)]),
        ("--seeds 1 -- --config cpu.json", [(5, None)]),
    ],
)
def test_each_run_gets_its_share_of_six_cores_and_two_gpus(run_sh, tmp_path, monkeypatch, options, shares):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 6)
    monkeypatch.setattr(local, "available_gpus", lambda: ["5", "7"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.chdir(tmp_path)
    Path("cpu.json").write_text('{"device": "cpu"}')
    assert run_sh(STAND_IN, "--out", "out", *options.split())[0] == 0
    starts = [history(run)[0] for run in sorted(tmp_path.glob("out/seed*"))]
    assert [(start["workers"], start["gpu"]) for start in starts] == shares


@pytest.mark.parametrize(("cores", "options"), [(1, ""), (6, "--max-parallel 1"), (6, "--runs-per-gpu 1")])
def test_runs_that_do_not_fit_wait(run_sh, tmp_path, monkeypatch, cores, options):
    monkeypatch.setattr(joblib, "cpu_count", lambda: cores)
    monkeypatch.setattr(local, "available_gpus", lambda: ["5"])
    assert run_sh(STAND_IN, "--out", tmp_path, *options.split())[0] == 0
    times = [entry["time"] for seed in (1, 2, 3) for entry in history(tmp_path / f"seed{seed}")]
    assert len(times) == 6 and times == sorted(times)
    assert history(tmp_path / "seed3")[0]["workers"] == cores - 1


def test_ctrl_c_saves_every_run_and_the_same_command_resumes(run_sh, tmp_path):
    arguments = STAND_IN, "--seeds", 1, 2, "--out", tmp_path, "--", "--wait-for", tmp_path / "go", "--device", "cpu"
    process = start_launcher(*arguments)
    started = [tmp_path / f"seed{seed}" for seed in (1, 2)][: joblib.cpu_count()]
    try:
        wait_for(lambda: all((folder / "history").exists() for folder in started))
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
        assert all(events(folder) == ["started", "saved"] for folder in started)
    finally:
        (tmp_path / "go").touch()
    assert run_sh(*arguments)[0] == 0
    assert events(tmp_path / "seed1") == ["started", "saved", "started", "finished"]


@pytest.mark.parametrize(("interrupted", "code", "last_event"), [(False, 0, "finished"), (True, 130, "saved")])
def test_a_new_launcher_follows_the_run_of_a_killed_one(run_sh, tmp_path, monkeypatch, interrupted, code, last_event):
    arguments = STAND_IN, "--seeds", 1, "--out", tmp_path, "--", "--wait-for", tmp_path / "go", "--device", "cpu"

    def show(job, status):
        if status == "running" and interrupted:
            signal.raise_signal(signal.SIGINT)
        elif status == "running":
            (tmp_path / "go").touch()

    monkeypatch.setattr(jobs.Job, "show", show)
    first = start_launcher(*arguments)
    try:
        wait_for((tmp_path / "seed1/history").exists)
        first.stdout.readline()
        first.kill()
        first.wait()
        assert run_sh(*arguments)[0] == code
    finally:
        (tmp_path / "go").touch()
    assert events(tmp_path / "seed1") == ["started", last_event]


def test_a_long_run_shows_the_last_line_of_its_log_twice_a_minute(tmp_path, monkeypatch, capsys):
    (job,) = plan.plan_jobs(STAND_IN, [1], [], [], tmp_path)
    job.record("running")
    (job.folder / "output.log").write_text("\r 10%\r 20%")
    for seconds, status in ((0, "running"), (10, "running"), (31, "running"), (32, "finished")):
        monkeypatch.setattr(jobs.time, "monotonic", lambda now=seconds: now)
        job.show(status)
    assert capsys.readouterr().out.splitlines() == ["seed1  running", "seed1  running   20%", "seed1  finished"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nothing.py", "there is no script nothing.py"),
        ("mtsac_mt --seeds 1 1", "repeats a seed"),
        ("mtsac_mt --sweep gamma", "FLAG=A,B"),
        ("mtsac_mt --sweep gamma=1,1", "repeats"),
        ("mtsac_mt --sweep q-lr=1,2 -- --q_lr=3", "both swept and given"),
        ("mtsac_mt --sweep no-amp=true,false -- --amp", "both swept and given"),
        ("mtsac_mt --sweep no-amp=true --sweep amp=true", "repeats a flag"),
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
        ("mtsac_mt --seed 1", "unknown option --seed"),
        ("mtsac_mt --dry-run=maybe", "maybe"),
        ("mtsac_mt --sweep policy-layers=[16,16", "FLAG=[A,B],[C,D]"),
        ("mtsac_mt --sweep policy-layers=[[16],[32]]", "FLAG=[A,B],[C,D]"),
        ("mtsac_mt --sweep gamma=1,2 --baseline gamma=3", "neither a folder nor a point"),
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


@pytest.mark.parametrize(("text", "expected"), [("90", 90), ("01:30:00", 90), ("1-00:00:01", 1441)])
def test_slurm_times(text, expected):
    assert minutes(text) == expected


@pytest.mark.parametrize(
    "typed",
    ["1 2 3", "1,2,3", "1, 2, 3", "[1,2,3]", "1-3", "1..3", "1-2,3", "1 --seeds 2 --seeds=3", "1 --dry_run --seeds 2-3"],
)
def test_seeds_as_people_type_them(run_sh, tmp_path, typed):
    code, output = run_sh(STAND_IN, "--out", tmp_path, "--seeds", *typed.split(), "--dry-run=True")
    assert (code, [shlex.split(line)[3] for line in output.splitlines()]) == (0, ["1", "2", "3"])


@pytest.mark.parametrize("flag", ["--dry-run", "--dry_run", "--no-dry-run", "--no_dry_run"])
@pytest.mark.parametrize(
    ("value", "says_yes"),
    [("", True), ("=true", True), (" True", True), ("=1", True), ("=False", False), (" false", False), ("=off", False)],
)
@pytest.mark.parametrize("earlier", ["--dry-run", "--no-dry-run"])
def test_a_switch_means_what_it_last_says(earlier, flag, value, says_yes):
    options = parse_flags(launch.Options, f"{earlier} {flag}{value} script --out out".split())
    assert options.dry_run is (says_yes != flag.startswith("--no"))


@pytest.mark.parametrize(("flag", "expected"), [("track", ["--track", "--no-track"]), ("no-track", ["--no-track", "--track"])])
def test_a_swept_switch_means_what_it_says(run_sh, tmp_path, flag, expected):
    output = run_sh(STAND_IN, "--seeds", 1, "--out", tmp_path, "--sweep", f"{flag}=True,false", "--dry-run")[1]
    assert [flags[0] for flags in commands_in(output)] == expected


@pytest.mark.parametrize(("granted", "seeds", "workers"), [("2", "1", [1]), ("4", "1-2", [1, 1]), ("128", "1", [15])])
def test_within_a_slurm_job_runs_share_only_the_cores_that_it_was_granted(
    run_sh, tmp_path, monkeypatch, granted, seeds, workers
):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 64)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", granted)
    assert run_sh(STAND_IN, "--seeds", seeds, "--out", tmp_path)[0] == 0
    assert [history(run)[0]["workers"] for run in sorted(tmp_path.glob("seed*"))] == workers


def test_a_huge_or_deep_config_is_refused(run_sh, tmp_path):
    for content, message in (("[" * 100_000, "nested too deeply"), (" " * 10_000_001, "limit of 10 MB")):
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
    script.write_text(script.read_text() + "# changed\n")
    code, output = run_sh(script, "--seeds", 1, 2, "--out", tmp_path / "out")
    assert code == 0 and events(tmp_path / "out/seed1") == ["started", "finished"]
    assert "warning: other code trained seed1" in output and "other code trained seed2" not in output
    assert len((tmp_path / "out/report/summary.csv").read_text().splitlines()) == 3


def test_a_file_that_imports_a_script_is_other_code_only_once_it_has_changed(run_sh, finished, tmp_path):
    mine = tmp_path / "mine.py"
    copy_the_run = f"shutil.copytree({str(finished)!r}, sys.argv[sys.argv.index('--run-dir') + 1], dirs_exist_ok=True)"
    mine.write_text(f"import shutil, sys; {copy_the_run}")  # which names MT-SAC as its code, as if this file had imported it
    arguments = mine, "--seeds", 1, "--out", tmp_path / "out"
    assert run_sh(*arguments)[0] == 0
    assert "warning" not in run_sh(*arguments)[1]
    mine.write_text(mine.read_text() + "# changed")
    assert "warning: other code trained seed1" in run_sh(*arguments)[1]


@pytest.mark.parametrize(("words", "out"), [([], "runs/baselines"), (["meta"], "runs/meta-baselines")])
def test_make_baselines_states_its_cost_and_would_repeat_our_runs(tmp_path, monkeypatch, capsys, words, out):
    monkeypatch.chdir(tmp_path)
    assert call(baselines, *words, "--dry-run") == 0
    cost, *commands = capsys.readouterr().out.splitlines()
    seconds = 0
    for _, script, *flags, _, folder in map(shlex.split, commands):
        run = ROOT / "benchmark/results" / Path(folder).relative_to(tmp_path / out)
        settings = importlib.import_module(f"cleanmeta.{Path(script).stem}").parse_args(flags).model_dump(mode="json")
        published = read_config(run)
        compared = published.keys() - {"run", "num_workers"}  # the number of workers never changes a run
        compared -= {"init_from", "frozen_rounds"} - settings.keys()  # these act only in a warm start, which some scripts lack
        assert {name for name in compared if published[name] != settings[name]} == set(), run
        assert settings["preset"] == "plain"
        seconds += json.loads((run / "result.json").read_bytes())["wall_seconds"]
    assert cost.startswith(f"{len(commands)} runs take about {seconds / 3600:.0f} core-hours")
    assert not list(tmp_path.iterdir())


def test_make_baselines_compares_each_method_with_plain_sac(tmp_path, monkeypatch, run_sh):
    for each in baselines.SAC_BASELINES:
        run = Path(each.script, each.folder)
        shutil.copytree(ROOT / "benchmark/results" / run, tmp_path / run, ignore=shutil.ignore_patterns("*.pt"))
    monkeypatch.setattr(baselines, "train_and_report", lambda *_: 0)
    assert call(baselines, "--out", tmp_path) == 0
    assert "moore" in (tmp_path / "report/comparison.csv").read_text()


def test_the_sac_baselines_share_their_budget_and_those_named_basic_their_learner():
    settings = {}
    for each in baselines.SAC_BASELINES:
        args = importlib.import_module(f"cleanmeta.{each.script}").parse_args(each.flags.split())
        settings[each.method] = args.total_timesteps, args.steps_per_update, args.priority_power, args.next_state_weight
    for method, values in settings.items():
        assert values == ((2_000_000, 40, 0, 0) if method.endswith("(basic)") else (2_000_000, 20, 0.6, 0.1))


@pytest.fixture
def planned_baselines(tmp_path, monkeypatch, capsys):
    """The line that states the cost, and each command's flags by its folder."""
    monkeypatch.chdir(tmp_path)

    def plan_them(line):
        assert call(baselines, *line.split()) == 0
        cost, commands = capsys.readouterr().out.split("\n", 1)
        assert not list(tmp_path.iterdir())
        return cost, {Path(flags[-1]).relative_to(tmp_path): flags[:-2] for flags in commands_in(commands)}

    return plan_them


@pytest.mark.parametrize("line", ["meta --dry-run=true", "--dry-run True meta", "meta --no-dry-run=false"])
def test_make_baselines_takes_a_dry_run_however_it_is_spelled(planned_baselines, line):
    assert planned_baselines(line) == planned_baselines("meta --dry-run")


def test_make_baselines_gives_each_run_its_own_folder_under_out(planned_baselines):
    cost, runs = planned_baselines("--dry-run --out mine")
    assert cost.startswith("30 runs") and cost.endswith("mine.")
    assert len(runs) == 30 and {folder.parts[0] for folder in runs} == {"mine"}


@pytest.mark.parametrize(("seeds", "cost"), [(["1"], "9 runs take about 6 "), (["4", "5"], "18 runs take about 11 ")])
def test_make_baselines_trains_only_the_seeds_that_are_given(planned_baselines, seeds, cost):
    stated, runs = planned_baselines(f"--dry-run --seeds {' '.join(seeds)}")
    assert stated.startswith(cost)
    assert [flags[-1] for flags in runs.values()] == seeds * 9


def test_make_baselines_passes_flags_after_the_dashes_to_every_script(planned_baselines):
    _, runs = planned_baselines("meta --dry-run -- --device cpu --exp-name meta")
    assert len(runs) == sum(each.seeds for each in baselines.META_BASELINES)
    assert all(flags[:-2] == "--preset plain --device cpu --exp-name meta".split() for flags in runs.values())


@pytest.mark.parametrize(
    ("line", "message"),
    [("--device cpu", "go after --"), ("metal", "metal"), ("--seeds 1 1", "repeats a seed"), ("-- --seed 2", "use --seeds")],
)
def test_make_baselines_refuses_bad_input(run_sh, tmp_path, capsys, line, message):
    assert call(baselines, "--out", tmp_path / "out", *line.split()) == 2
    assert message in "".join(capsys.readouterr()) and not (tmp_path / "out").exists()


def test_make_baselines_trains_the_meta_rl_methods_and_scores_each_runs_control(run_sh, tmp_path, monkeypatch):
    scored = []
    monkeypatch.setattr(baselines, "BUNDLED", dict.fromkeys(baselines.BUNDLED, STAND_IN))
    monkeypatch.setattr(baselines, "score_without_adapting", lambda run: scored.append(run) or 0)
    assert call(baselines, "meta", "--seeds", 7, "--out", tmp_path) == 0
    assert scored == [tmp_path / each.script / "plain-ml10/seed7" for each in baselines.META_BASELINES]
    assert all(events(run) == ["started", "finished"] for run in scored)
    assert (tmp_path / "report/summary.md").exists()

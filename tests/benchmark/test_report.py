"""The report: reading run folders, pooling, tables, figures and comparisons."""

import cProfile
import csv
import io
import json
import pstats
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, call, template, tool, train_with
from matplotlib import rc_context

from benchmark import evaluate
from benchmark import report as command
from benchmark.common.errors import UserError
from benchmark.common.tables import Estimate, Table
from benchmark.reporting import figures
from benchmark.reporting.comparison import paired_parts
from benchmark.reporting.curves import curves
from benchmark.reporting.groups import group_runs
from benchmark.reporting.output import report
from benchmark.reporting.runs import find_runs

RESULTS = ROOT / "benchmark/results"
STEADY = np.array([[0.50, 0.2], [0.52, 0.2], [0.48, 0.2]])
OFFICIAL = "meta-rl/20-goals/500-steps/last-3-of-13-episodes/scored-without-rewards"


def write_run(
    folder, seed, scores=(1.0, 0.5), protocol="standard", done=True, steps=(100, 200), goals="abc", run=(), **settings
):
    folder.mkdir(parents=True)
    about = {"format": 2, "train_tasks": ["a", "b"], "goals_sha256": goals} | dict(run)
    config = {"benchmark": "mt10", "exp_name": "sac", "seed": seed, "gamma": 0.99, "num_workers": seed, "run": about}
    (folder / "config.json").write_text(json.dumps(config | settings))
    final = {
        "wall_seconds": 120,
        "success": np.mean(scores),
        "by_task": dict(zip("ab", scores, strict=True)),
        "protocol": protocol,
    }
    rows = [final | {"env_steps": steps[0], "wall_seconds": 60, "success": 0.0}, final | {"env_steps": steps[1]}]
    (folder / "evals.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if done:
        (folder / "result.json").write_text(json.dumps(rows[-1]))


def groups(folder):
    return {group.label: [run.config.seed for run in group.runs] for group in group_runs(find_runs([folder]))}


def test_seeds_pool_but_settings_protocols_and_goals_do_not(tmp_path):
    for seed in (1, 2, 10):
        write_run(tmp_path / f"seed{seed}", seed)
    write_run(tmp_path / "gamma", 3, gamma=0.9)
    write_run(tmp_path / "other", 4, exp_name="mine")
    assert groups(tmp_path) == {"sac mt10 gamma=0.99": [1, 2, 10], "sac mt10 gamma=0.9": [3], "mine mt10": [4]}
    write_run(tmp_path / "x1", 5, exp_name="mine", protocol="short")
    write_run(tmp_path / "x2", 6, exp_name="mine", goals="xyz")
    assert groups(tmp_path)["mine mt10 protocol=short goals=abc"] == [5]
    assert groups(tmp_path)["mine mt10 protocol=standard goals=xyz"] == [6]


def test_runs_that_do_not_count_are_listed(tmp_path, capsys):
    write_run(tmp_path / "done", 1)
    write_run(tmp_path / "same-seed", 1)
    write_run(tmp_path / "going", 2, scores=(0, 0), done=False)
    (tmp_path / "crashed").mkdir()
    (tmp_path / "crashed/launch.json").write_text('{"status": "failed"}')
    (tmp_path / "config.json").write_text('{"gamma": 0.99}')  # a settings file, not a run
    assert report([tmp_path, tmp_path / "done"], None) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2] == "sac mt10 1 75.0 75.0 200 2.0 standard"
    assert lines[-3:-1] == [
        f"{tmp_path}/crashed failed (see output.log)",
        f"{tmp_path}/going unfinished, last evaluated at step 200 with 0.0%",
    ]
    assert "same-seed same settings and seed as" in lines[-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_half_written_last_line_is_tolerated(tmp_path, encoding):
    write_run(tmp_path / "run", 1)
    path = tmp_path / "run/evals.jsonl"
    path.write_bytes((path.read_text().replace("\n", "\r\n") + '{"env_steps": 3').encode(encoding))
    (run,) = find_runs([tmp_path])
    assert (len(run.evals), run.problem) == (2, "")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("evals.jsonl", '{"env_st\n{}\n', "evals.jsonl line 1 is not valid JSON"),
        ("result.json", "", "result.json is not valid JSON"),
        ("result.json", '{"env_steps": 1, "wall_seconds": 1, "success": NaN}', "has no valid success"),
        ("result.json", '{"env_steps": 1, "wall_seconds": 1, "success": 1, "by_task": {"a": "1"}}', "has no valid by_task"),
        ("config.json", "[]", "config.json is not a JSON object"),
        ("config.json", '{"benchmark": "mt10", "run": {"train_tasks": [], "format": 3}}', "has format 3"),
        ("config.json", '{"benchmark": "mt10", "run": {"train_tasks": [], "format": 2, "code": [1]}}', "no valid run.code"),
        ("config.json", '{"benchmark": "mt10", "run": {"train_tasks": [], "format": 2, "script": 1}}', "no valid run.script"),
        ("config.json", '{"a":' * 100_000, "config.json is nested too deeply"),
        (
            "config.json",
            '{"benchmark": "mt10", "run": {"format": 2, "train_tasks": []}, "a": ' + "[" * 500 + "]" * 500 + "}",
            "no valid a.list",
        ),
        ("result.json", '{"success": 1, "by_task": {"a": 1}, "env_steps": 1, "wall_seconds": 1, "test": {}}', "no valid test"),
        ("evals.jsonl", "[" * 100_000 + "\n", "line 1 is nested too deeply"),
        ("result.json", " " * 10_000_001, "larger than the limit of 10 MB"),
    ],
    ids=lambda text: text[:30],
)
def test_other_damage_is_named(tmp_path, capsys, name, content, message):
    write_run(tmp_path / "good", 1)
    write_run(tmp_path / "bad", 2)
    (tmp_path / "bad" / name).write_text(content)
    assert report([tmp_path], None) == 1
    assert message in capsys.readouterr().out
    assert groups(tmp_path) == {"sac mt10": [1]}


def test_a_folder_without_runs_is_refused(tmp_path):
    with pytest.raises(UserError, match="no runs in"):
        find_runs([tmp_path / "missing"])


def test_names_stay_text():
    table = Table(["Name", "Score"], [["=1+2 a_b|*c* 5% $\\x\n_d_", Estimate(0.5, 0.25, 0.75)], ["[x]", Estimate(1)]])
    assert table.markdown().splitlines()[2] == r"| =1+2 a_b\|\*c\* 5% \$\\x \_d\_ | 50.0 [25.0, 75.0] |"
    assert table.latex().splitlines()[4:6] == [
        r"=1+2 a\_b\textbar{}{*}c{*} 5\% \$\textbackslash{}x \_d\_ & 50.0 {[}25.0, 75.0{]} \\",
        r"{[}x{]} & 100.0 \\",
    ]
    assert list(csv.reader(io.StringIO(table.csv()))) == [
        ["Name", "Score", "Score low", "Score high"],
        ["'=1+2 a_b|*c* 5% $\\x _d_", "50.0", "25.0", "75.0"],
        ["[x]", "100", "", ""],
    ]


def test_curves_interpolate_between_seeds(tmp_path):
    write_run(tmp_path / "1", 1, scores=(1, 1), steps=(100, 300))
    write_run(tmp_path / "2", 2, scores=(0.5, 0.5), steps=(200, 300))
    x, success = curves(group_runs(find_runs([tmp_path]))[0], "env_steps")
    assert (x.tolist(), success.tolist()) == ([200, 300], [[0.5, 1], [0, 0.5]])


def test_the_command_writes_every_format_and_the_figures(tmp_path):
    for seed in (1, 2):
        write_run(tmp_path / f"my runs/{seed}", seed, scores=(1, seed / 2), exp_name="_a $\\bad$ RL² \udcc2\udcb2")
    (tmp_path / "my runs/²").mkdir()
    (tmp_path / "my runs/²/launch.json").write_text('{"status": "failed"}')
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = tool("report.py", "my runs", "--format", "csv", "--out", "out", cwd=tmp_path, env=ascii_only)
    assert done.returncode == 0, done.stderr
    (row,) = csv.DictReader(io.StringIO(done.stdout))
    assert [row[f"Mean success (%){part}"] for part in ("", " low", " high")] == ["87.5", "", ""]
    assert row["Experiment"] == "_a $\\bad$ RL² ² mt10"
    assert "my runs/²" in (tmp_path / "out/not-counted.md").read_text(encoding="utf-8")
    expected = {"summary.md", "summary.csv", "summary.tex", "tasks.txt", "mt10-success.png", "mt10-tasks.pdf"}
    assert expected <= {path.name for path in (tmp_path / "out").iterdir() if path.stat().st_size}


def trained_by(*hashes, environment=None, **more):
    code = [{"sha256": sha256, "environment": environment, "from_step": 0} for sha256 in hashes]
    return {"format": 2, "script_sha256": hashes[-1], "code": code, "environment": environment, "departures": {}} | more


def printed(folder, capsys):
    assert report([folder], None) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_different_code_is_kept_apart_and_said_to_be(tmp_path, capsys):
    for seed, hashes in enumerate([["aa"], ["aa"], ["bb"], [None, "bb"]], 1):
        write_run(tmp_path / str(seed), seed, run=trained_by(*hashes))
    assert groups(tmp_path) == {"sac mt10 code=aa": [1, 2], "sac mt10 code=bb": [3], "sac mt10 code=unrecorded+bb": [4]}
    assert printed(tmp_path, capsys)[-2:] == [
        "sac mt10 code=unrecorded+bb kept apart from namesakes, since the code differs: aa, bb, unrecorded+bb",
        "sac mt10 code=unrecorded+bb the code changed during training: unrecorded+bb",
    ]


def test_what_leaves_the_benchmark_is_named_beside_the_result(tmp_path, capsys):
    write_run(tmp_path / "1", 1, run=trained_by("aa"))
    write_run(tmp_path / "2", 2, run=trained_by("aa"), reward_function_version="v2", train_goals=50)
    write_run(tmp_path / "3", 3, run=trained_by("aa"), reward_function_version="sparse", train_goals="fresh")
    write_run(tmp_path / "4", 4, run=trained_by("aa", environment="Penalty(lean)"), train_goals=5)
    assert groups(tmp_path) == {
        "sac mt10": [1, 2],
        "sac mt10 (sparse rewards, fresh training goals)": [3],
        "sac mt10 (changed make_env, 5 training goals)": [4],
    }
    assert printed(tmp_path, capsys)[-1].endswith("make_env returned Penalty(lean)")


def test_a_preset_is_named_with_its_departures(tmp_path, capsys):
    write_run(tmp_path / "1", 1, run=trained_by("aa"), preset="fast", width=1)
    write_run(tmp_path / "2", 1, run=trained_by("aa", departures={"gamma": 0.9}), preset="reference", width=2, gamma=0.9)
    assert printed(tmp_path, capsys)[2:4] == [
        "sac mt10 preset=fast 1 75.0 75.0 200 2.0 standard fast",
        "sac mt10 preset=reference gamma=0.9 1 75.0 75.0 200 2.0 standard reference, departing in gamma",
    ]


def test_a_report_replaces_an_earlier_one_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmark.reporting.figures.save_figures", lambda *_: None)
    write_run(tmp_path / "runs/1", 1)
    out = tmp_path / "out"
    out.mkdir()
    for name, text in (("tasks.csv", "Task,Owner"), ("mt10-success.png", "mine")):
        (out / name).write_text(text)
        with pytest.raises(UserError, match=f"{name} is not from a report"):
            report([tmp_path / "runs"], out)
        assert [path.read_text() for path in out.iterdir()] == [text]
        (out / name).unlink()

    report([tmp_path / "runs"], out)
    write_run(tmp_path / "runs/2", 2)
    report([tmp_path / "runs"], out)
    assert "sac mt10,2," in (out / "summary.csv").read_text()
    (out / "notes.md").write_text("My notes")
    with pytest.raises(UserError, match="notes.md is not from a report"):
        report([tmp_path / "runs"], out)


def test_links_that_form_loops_are_followed_once(tmp_path):
    write_run(tmp_path / "run", 1)
    for name in "abc":
        (tmp_path / name).symlink_to(tmp_path)
    assert [run.folder for run in find_runs([tmp_path])] == [tmp_path / "run"]


def test_the_report_imports_neither_torch_nor_mujoco(tmp_path):
    write_run(tmp_path / "run", 1)
    program = (
        "import sys, pathlib, benchmark.report, benchmark.reporting.figures;"
        "benchmark.report.report([pathlib.Path(sys.argv[1])], None);"
        "sys.exit(sorted({'torch', 'mujoco', 'metaworld'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_an_older_format_is_refused_with_the_upgrade_command(tmp_path, capsys):
    write_run(tmp_path / "my run", 1, run={"format": 1})
    assert call(command, tmp_path) == 2
    assert f"python benchmark/upgrade.py '{tmp_path}/my run'" in capsys.readouterr().err


def test_an_earlier_result_inside_a_run_counts_only_when_it_is_named(tmp_path):
    write_run(tmp_path / "run", 1, done=False)
    write_run(tmp_path / "run/finished-200-abc", 1)
    assert groups(tmp_path) == {} and groups(tmp_path / "run/finished-200-abc") == {"sac mt10": [1]}


def test_mujoco_versions_are_kept_apart(tmp_path):
    old, new = {"versions": {"mujoco": "3.3.0"}}, {"versions": {"mujoco": "3.17.0"}}
    for seed, record in enumerate([old, old | {"code": [old]}, new, old | {"code": [old, new]}], 1):
        write_run(tmp_path / str(seed), seed, run=record)
    assert groups(tmp_path) == {
        "sac mt10 mujoco=3.3.0": [1, 2],
        "sac mt10 mujoco=3.17.0": [3],
        "sac mt10 mujoco=3.3.0+3.17.0": [4],
    }


def test_warm_starts_are_pooled_by_the_parents_hash(tmp_path):
    for seed, (path, policy) in enumerate([("here", "aa"), ("moved", "aa"), ("here", "bb")], 1):
        write_run(tmp_path / str(seed), seed, init_from=path, run={"parent": {"path": path, "policy_sha256": policy}})
    assert groups(tmp_path) == {"sac mt10 (warm start) init_from=aa": [1, 2], "sac mt10 (warm start) init_from=bb": [3]}


def test_both_environments_and_unrepeatable_runs_are_named(tmp_path, capsys):
    record = {"environment": "Force(lean)", "training_environment": "Shaped(Force(lean))", "repeatable": False}
    write_run(tmp_path / "run", 1, run=record)
    name = "sac mt10 (changed make_env, changed training_env)"
    *_, scored, trained, unrepeatable = printed(tmp_path, capsys)
    assert (scored, trained) == (f"{name} make_env returned Force(lean)", f"{name} training_env returned Shaped(Force(lean))")
    assert unrepeatable.startswith(f"{name} not exactly repeatable")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_tasks_may_have_any_name(tmp_path):
    for name in ("mine", "base"):
        write_run(tmp_path / name, 1, benchmark="mt1", tasks=["far/reach $_{"], exp_name=name)
        edit(tmp_path / name / "result.json", by_task={"far/reach $_{": 1.0})
    assert report([tmp_path / "mine"], tmp_path / "out", baseline=str(tmp_path / "base")) == 0
    assert (tmp_path / "out/tasks.csv").read_text().splitlines()[1] == "far/reach $_{,100.0,100.0"


def write_meta_run(folder, seed=1, **record):
    write_run(folder, seed, benchmark="ml25", run={"id": "ours", "train_tasks": ["a"], "test_tasks": ["a", "b", "c"]} | record)
    trials = {"a": [1, 1], "b": [0, 0.5], "c": [0.2, 0]}
    test = {"success": 0.5, "by_task": {"a": 1, "b": 0.5, "c": 0}, "by_episode": [0.4, 0.5], "by_task_and_episode": trials}
    edit(folder / "result.json", train={"success": 1, "by_task": {"a": 1}, "by_episode": [1, 1]}, test=test)


def test_meta_rl_is_reported_by_split_by_episode_and_on_unseen_tasks(tmp_path, capsys):
    write_meta_run(tmp_path / "run")
    lines = printed(tmp_path, capsys)
    assert lines[2].startswith("sac ml25, train split 1 100.0 ")
    assert lines[3].startswith("sac ml25, test split 1 50.0 ")
    assert lines[4].startswith("sac ml25, test split, unseen tasks only 1 25.0 ")
    assert lines[-1] == "sac ml25, test split, unseen tasks only 10.0 25.0"


def test_a_task_that_any_ancestor_trained_on_is_not_unseen(tmp_path):
    write_meta_run(tmp_path / "some", parent={"train_tasks": ["z"], "parent": {"train_tasks": ["b"]}})
    write_meta_run(tmp_path / "all", parent={"train_tasks": ["a", "b", "c"]})
    parts = {name: group_runs(find_runs([tmp_path / name]))[0].parts()[1:] for name in ("some", "all")}
    assert [(part.label.partition(", ")[2], part.tasks) for part in parts["some"] + parts["all"]] == [
        ("test split (an ancestor trained on 1 of its 3 tasks)", ["a", "b", "c"]),
        ("test split, unseen tasks only", ["c"]),
        ("test split (an ancestor trained on 3 of its 3 tasks)", ["a", "b", "c"]),
    ]


@pytest.mark.parametrize(
    ("changes", "is_shown"),
    [
        ({}, True),
        ({"run_id": "ours", "env_steps": 200, "goal_seed": 42, "settings": {}}, True),
        ({"run_id": "theirs"}, False),
        ({"env_steps": 100}, False),
        ({"goal_seed": 1000}, False),
        ({"settings": {"mass_scale": 5}}, False),
        ({"protocol": OFFICIAL + "/chosen-tasks"}, False),
    ],
)
def test_official_scores_are_shown_only_for_the_runs_own_policy_and_problem(tmp_path, capsys, changes, is_shown):
    write_meta_run(tmp_path / "run")
    scores = {"success": 0.4, "by_task": {"a": 0.9, "b": 0.2, "c": 0.1}, "protocol": OFFICIAL}
    (tmp_path / "run/mine.json").write_text(json.dumps({"policy test": scores | changes}))
    rows = ["sac ml25, test split adapted 40.0 40.0 20", "sac ml25, test split, unseen tasks only adapted 15.0 15.0 20"]
    assert [line for line in printed(tmp_path, capsys) if "adapted" in line] == (rows if is_shown else [])


def test_scores_that_do_not_name_their_step_are_dropped_once_the_run_goes_on(tmp_path, capsys):
    run = shutil.copytree(RESULTS / "rl2_transformer_ml/ml45/seed1", tmp_path / "run", ignore=shutil.ignore_patterns("*.pt"))
    for path in run.glob("scores/*.json"):  # as an earlier release wrote them
        entries = json.loads(path.read_text())
        for entry in entries.values():
            entry.pop("env_steps", None)
        path.write_text(json.dumps(entries))
    assert "rl2_transformer_ml ml45, test split adapted 33.3 33.3 20" in printed(run, capsys)
    (run / "finished-100-abc").mkdir()
    assert not [line for line in printed(run, capsys) if "adapted" in line]


def test_a_second_report_leaves_only_its_own_files(tmp_path):
    write_meta_run(tmp_path / "meta")
    write_run(tmp_path / "multi", 1)
    report([tmp_path / "meta"], tmp_path / "out")
    assert (tmp_path / "out/ml25-episodes.png").exists()
    (tmp_path / "out/paper.tex").write_text("mine")
    report([tmp_path / "multi"], tmp_path / "out")
    names = {path.stem for path in (tmp_path / "out").iterdir()}
    assert names == {"summary", "seeds", "tasks", "notes", "not-counted", "mt10-success", "mt10-tasks", "paper"}


@pytest.mark.parametrize("extras", [True, False])
def test_the_published_lines_and_the_minutes_are_optional_and_no_text_covers_a_curve(tmp_path, extras):
    write_run(tmp_path / "run", 1, exp_name="_mine")
    with rc_context(figures.STYLE):
        figure = figures.overall_figure(group_runs(find_runs([tmp_path])), published=extras, minutes=extras)
        figure.draw_without_rendering()
    (legend,) = figure.legends
    assert (len(figure.axes), len(legend.texts)) == ((2, 6) if extras else (1, 1))
    assert not any(axes.texts or legend.get_window_extent().overlaps(axes.bbox) for axes in figure.axes)


def experiment(folder, scores, **settings):
    for seed, row in enumerate(scores):
        write_run(folder / f"seed{seed}", seed, tuple(row), exp_name=folder.name, **settings)


def compared(capsys, *arguments):
    assert call(command, *arguments, "--format", "csv") == 0
    return {row["Experiment"]: row for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}


def test_verdicts_and_the_tasks_that_changed(tmp_path, capsys):
    experiment(tmp_path / "base", STEADY)
    experiment(tmp_path / "up", STEADY + [0.4, -0.1])
    experiment(tmp_path / "down", STEADY - 0.1, steps=(100, 205))
    experiment(tmp_path / "two", STEADY[:2] + 0.4)
    experiment(tmp_path / "noisy", [[0.9, 0.9], [0.5, 0.2], [0.6, 0.3]])
    experiment(tmp_path / "shaped", STEADY + 0.4, run={"training_environment": "Shaped(lean)"})
    rows = compared(capsys, tmp_path, "--baseline", tmp_path / "base")
    assert {name.split()[0]: row["Verdict"] for name, row in rows.items()} == {
        "up": "better",
        "down": "worse",
        "two": "too few seeds to tell",
        "noisy": "too few seeds to tell",
        "shaped": "better",
    }
    assert [rows["down mt10"][name] for name in ("Difference (points)", "Steps", "Baseline's steps")] == [
        "-10.0",
        "205",
        "200",
    ]
    assert rows["up mt10"]["Probability of improvement (%)"] == "50.0"
    assert compared(capsys, tmp_path / "up", "--baseline", tmp_path / "base") == {"up mt10": rows["up mt10"]}

    assert call(command, tmp_path / "base", tmp_path / "up", "--out", tmp_path / "report", "--baseline", "base mt10") == 0
    changes = (tmp_path / "report/changes.md").read_text().splitlines()[2:]
    assert changes == ["| up mt10 | a | 50.0 | 90.0 | 40.0 |", "| up mt10 | b | 20.0 | 10.0 | -10.0 |"]
    assert "15.0 {[}" in (tmp_path / "report/comparison.tex").read_text()
    assert (tmp_path / "report/mt10-differences.pdf").stat().st_size


@pytest.mark.parametrize(
    ("named", "changes"),
    [
        ("steps", {"steps": (100, 2000)}),
        ("goals", {"goals": "other"}),
        ("goals", {"train_goals": 5}),
        ("goals", {"show_goal": True}),
        ("evaluation protocol", {"protocol": "short"}),
        ("rewards", {"reward_function_version": "v1"}),
        ("tasks", {"run": {"train_tasks": ["a", "b", "c"]}}),
        ("environment", {"run": {"environment": "LooseSuccess(lean)"}}),
        ("environment", {"run": {"environment": "LooseSuccess(lean)", "environment_sha256": "aa"}}),
        ("MuJoCo version", {"run": {"versions": {"mujoco": "3.17.0"}}}),
        ("training before a warm start", {"run": {"parent": {"env_steps": 10**6}}}),
    ],
)
def test_another_problem_gets_no_verdict(tmp_path, capsys, named, changes):
    experiment(tmp_path / "base", STEADY)
    experiment(tmp_path / "mine", STEADY + 0.4, **changes)
    (row,) = compared(capsys, tmp_path, "--baseline", tmp_path / "base").values()
    assert row["Verdict"] == f"not comparable: differs in {named}"


def test_changed_environments_compare_when_their_digests_agree(tmp_path, capsys):
    for name, digest, gain in (("base", "aa", 0), ("same", "aa", 0.4), ("heavier", "bb", 0.4)):
        experiment(tmp_path / name, STEADY + gain, run=trained_by(name, environment="Mass(lean)", environment_sha256=digest))
    rows = compared(capsys, tmp_path, "--baseline", tmp_path / "base").values()
    assert [row["Verdict"] for row in rows] == ["not comparable: differs in environment", "better"]


def test_runs_with_other_budgets_compare_at_a_common_step(tmp_path, capsys):
    final = "multi-task/50-goals/500-steps"
    experiment(tmp_path / "base", STEADY, protocol=final)
    experiment(tmp_path / "long", STEADY + 0.4, protocol=final, steps=(200, 2000))
    for path in tmp_path.glob("long/*/evals.jsonl"):
        logged = {"success": 0.1, "by_task": {"a": 0.2, "b": 0}, "protocol": "multi-task/5-goals/500-steps"}
        path.write_text(json.dumps(logged | {"env_steps": 200, "wall_seconds": 1}) + "\n")
    (row,) = compared(capsys, tmp_path, "--baseline", tmp_path / "base", "--at-steps", "2e2").values()
    assert (row["Difference (points)"], row["Steps"], row["Verdict"]) == (
        "-25.0",
        "200",
        "worse, on as few as 5 goals per task",
    )
    assert call(command, tmp_path, "--at-steps", 2000) == 0
    assert "not evaluated at step 2,000; the nearest evaluation is at 200" in capsys.readouterr().out


def test_a_copy_of_a_script_compares_with_one_of_our_runs(tmp_path, capsys):
    ours = RESULTS / "mtsac_mt/plain-mt10"
    for path in shutil.copytree(ours, tmp_path / "mine", ignore=shutil.ignore_patterns("*.pt")).glob("*/config.json"):
        config = json.loads(path.read_text())
        config["run"] |= {"code": [{"sha256": "edited"}], "training_environment": None, "environment_sha256": None}
        config.pop("critic", None)
        path.write_text(json.dumps(config))
    (row,) = compared(capsys, tmp_path, "--baseline", ours).values()
    assert (row["Experiment"], row["Difference (points)"]) == ("mtsac_mt mt10 code=edited", "0.0")
    assert row["Verdict"] == "too few seeds to tell"


def test_short_labels_replace_names_which_the_notes_keep(tmp_path, capsys):
    for name in "ab":
        experiment(tmp_path / name, STEADY)
    labels = "--label", tmp_path / "a", "Ours, tuned", "--label", "b mt10", "SAC"
    assert compared(capsys, tmp_path, *labels, "--baseline", "SAC")["Ours, tuned"]["Baseline"] == "SAC"
    assert call(command, tmp_path, *labels) == 0 and "stands for a mt10" in capsys.readouterr().out
    assert call(command, tmp_path, "--label", tmp_path / "a", "b mt10") == 2
    assert "the same label" in capsys.readouterr().err


def test_a_baseline_must_be_one_experiment(tmp_path, capsys):
    for name in "ab":
        experiment(tmp_path / name, STEADY)
    for baseline, message in ((tmp_path, "holds 2 experiments"), ("c", "is no finished experiment")):
        assert call(command, tmp_path, "--baseline", baseline) == 2
        assert f"{message}; give one's folder, or its name: a mt10; b mt10" in capsys.readouterr().err


def test_methods_of_one_script_are_named_by_the_method_alone(tmp_path, capsys):
    for index, (name, pcgrad) in enumerate([("multihead", False), ("multihead", True), ("moore", False)]):
        method = {"architecture": name, "pcgrad": pcgrad}
        write_run(tmp_path / str(index), 1, run={"method": method}, width=index, **method)
    assert list(compared(capsys, tmp_path, "--baseline", tmp_path / "0")) == ["sac mt10 multihead pcgrad", "sac mt10 moore"]


def test_the_runs_that_the_scripts_write_are_reported(finished, finished_meta_rl, capsys):
    assert [row["Seeds"] for row in compared(capsys, finished, finished_meta_rl).values()] == ["1"] * 3


def test_the_work_grows_in_proportion_to_the_experiments(tmp_path, capsys):
    calls = []
    for count in (20, 200):
        folder = tmp_path / str(count)
        for index in range(count):
            write_run(folder / str(index), 1, gamma=index, run=trained_by(f"{index:08}"))
        with cProfile.Profile() as profile:
            assert report([folder], None, baseline=str(folder / "0")) == 0
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] < 12 * calls[0]


def test_the_tasks_that_forward_transfer_leaves_out_are_counted(capsys):
    assert report([RESULTS / "sac_cw/cw10/clonex"], None, style="markdown") == 0
    header, _, row = re.search(r"^.*Forward transfer.*\n.*\n.*", capsys.readouterr().out, re.MULTILINE)[0].splitlines()
    assert header.endswith("| Tasks left out of forward transfer |") and row.endswith("| 2 |")


# ---- LaTeX ----


def widest_tabular(latex):
    """In characters, with two between columns."""
    widths = []
    for tabular in re.findall(r"\\toprule\n(.*?)\\end", latex, re.DOTALL):
        tabular = re.sub(r"\\multicolumn{\d+}{l}{\\footnotesize|\\(mid|bottom)rule|[\\{}]", "", tabular)
        rows = [[len(cell.strip()) for cell in line.split(" & ")] for line in tabular.splitlines()]
        columns = zip(*(row for row in rows if len(row) > 1), strict=True)
        widths += [sum(max(column) + 2 for column in columns), *(row[0] for row in rows)]
    return max(widths)


@pytest.mark.parametrize("folders", ["*/plain-mt10", "*/plain-ml10", "sac_cw/cw10", "mtsac_mt/ablation"])
def test_every_latex_table_fits_a_page(capsys, folders):
    folders = sorted(RESULTS.glob(folders))
    first = group_runs(find_runs(folders))[0].name
    assert report(folders, None, style="latex", baseline=first, labels=[(first, "Ours")]) == 0
    assert widest_tabular(capsys.readouterr().out) <= 90


@pytest.mark.parametrize("seed", range(20))
def test_a_latex_table_of_any_shape_fits_a_page_and_keeps_every_number(seed):
    rng = np.random.default_rng(seed)
    names = [" ".join("x" * length for length in rng.integers(1, 60, 3)) for _ in range(rng.integers(2, 30))]
    numbers = rng.choice(np.arange(100, 1000), (3, len(names) - 1), replace=False).tolist()
    latex = Table(names, [[names[0], *row] for row in numbers]).latex()
    assert widest_tabular(latex) <= 90
    assert sorted(map(int, re.findall(r"\d{3}", latex))) == sorted(sum(numbers, []))


# ---- Figures ----


def figures_of(*folders):
    return figures.benchmark_figures(group_runs(find_runs(folders)), published=True, minutes=False)


def legend_of(figure):
    return [text.get_text().strip() for text in figure.legends[0].texts]


def lines_named(axes, beginning):
    return [line for line in axes.lines if line.get_label().startswith(beginning)]


@pytest.mark.parametrize(("folder", "benchmark"), [("rl2_transformer_ml/ml45", "ml45"), ("te_ppo_mt50/mt50", "mt50")])
def test_tasks_get_final_scores_in_place_of_curves_that_rest_on_a_goal_or_two(folder, benchmark):
    drawn = figures_of(RESULTS / folder)
    (axes,) = drawn[f"{benchmark}-tasks"].axes
    assert axes.get_xlabel().startswith("Final success") and len(axes.get_yticks()) == 50
    assert re.search("[12] goals? per task before the last point", legend_of(drawn[f"{benchmark}-success"])[0])


def test_the_curves_of_tasks_name_the_goals_that_they_rest_on():
    figure = figures_of(RESULTS / "mtsac_mt/mt10")["mt10-tasks"]
    assert len(figure.axes) == 10 and "10 goals per task before the last point" in legend_of(figure)[0]
    assert figure.get_suptitle() == "Last point: multi-task/50-goals/500-steps"


def test_a_continual_runs_switches_of_task_are_marked():
    drawn = figures_of(RESULTS / "sac_cw/cw10/clonex")
    switches = lines_named(drawn["cw10-success"].axes[0], "A switch of task")
    assert sorted(line.get_xdata()[0] for line in switches) == list(range(150_000, 1_500_000, 150_000))
    assert "While training on this task" in legend_of(drawn["cw10-tasks"])


def test_equal_curves_and_the_published_lines_can_be_told_apart(tmp_path):
    for name in ("first", "second"):
        write_run(tmp_path / name, 1, exp_name=name)
    figure = figures_of(tmp_path)["mt10-success"]
    first, second, *published = figure.axes[0].lines
    assert len(published) == 5 and len({line.get_color() for line in figure.axes[0].lines}) == 7
    assert second.is_dashed() and first.get_marker() != second.get_marker()
    assert not any("band" in text for text in legend_of(figure))


@pytest.mark.parametrize(("seeds", "has_intervals"), [(1, False), (3, True)])
def test_the_figure_of_differences_speaks_of_intervals_only_if_it_has_some(tmp_path, seeds, has_intervals):
    experiment(tmp_path / "base", STEADY[:seeds])
    experiment(tmp_path / "mine", STEADY[:seeds] + 0.1)
    base, mine = group_runs(find_runs([tmp_path]))
    (axes,) = figures.difference_figure(paired_parts([base, mine], base), [base, mine]).axes
    assert ("interval" in axes.get_xlabel(), bool(axes.collections)) == (has_intervals, has_intervals)


def test_adapt_is_marked_and_each_method_has_one_colour_in_every_panel_of_every_figure():
    folders = RESULTS / "maml_trpo_ml/plain-ml10", RESULTS / "pearl_ml/plain-ml10"
    drawn = figures_of(*folders)
    for axes in drawn["ml10-episodes"].axes:
        assert [line.get_xdata()[0] for line in lines_named(axes, "adapt() is called")] == [10.5]
    experiments = group_runs(find_runs(folders))
    differences = figures.difference_figure(paired_parts(experiments, experiments[0]), experiments)
    panels = [axes for figure in [*drawn.values(), differences] for axes in figure.axes]
    maml, pearl = ({line.get_color() for axes in panels for line in lines_named(axes, name)} for name in ("maml", "pearl"))
    assert len(maml) == len(pearl) == 1 and maml != pearl


# ---- Outside agents, saved policies and adaptation curves ----


def write_outside_agent(folder, seed, scores=(1.0, 0.5), steps=200):
    record = {"outside": {"file": "theirs.py", "path": f"model{seed}.zip"}}
    write_run(folder, seed, scores, exp_name="theirs", run=record)
    (folder / "evals.jsonl").unlink()
    result = {"env_steps": steps, "success": np.mean(scores), "by_task": dict(zip("ab", scores, strict=True))}
    (folder / "result.json").write_text(json.dumps(result | {"protocol": "standard"}))


@pytest.mark.parametrize(
    ("steps", "verdict"),
    [
        (200, "better"),
        (900, "not comparable: differs in steps"),
        (None, "not comparable: differs in steps, which an outside agent does not declare"),
    ],
)
def test_an_outside_agents_seeds_are_pooled_and_set_beside_our_runs(tmp_path, capsys, steps, verdict):
    experiment(tmp_path / "ours", STEADY)
    for seed, scores in enumerate(STEADY + 0.4):
        write_outside_agent(tmp_path / f"theirs/{seed}", seed, scores, steps)
    row = compared(capsys, tmp_path)["theirs mt10 (outside agent)"]
    assert (row["Seeds"], row["Mean success (%)"], row["Steps"], row["Minutes"]) == ("3", "75.0", str(steps or ""), "")
    (row,) = compared(capsys, tmp_path, "--baseline", tmp_path / "ours").values()
    assert row["Verdict"] == verdict
    (line,) = lines_named(figures_of(tmp_path)["mt10-success"].axes[0], "theirs")
    assert line.get_ydata()[-1] == pytest.approx(75) and (steps is None or list(line.get_xdata()) == [steps])


def test_outside_agents_that_declare_other_steps_are_not_pooled(tmp_path):
    for seed, steps in enumerate([100, 100, 200, None]):
        write_outside_agent(tmp_path / str(seed), seed, steps=steps)
    assert list(groups(tmp_path).values()) == [[0, 1], [2], [3]]


def test_the_folders_that_evaluate_writes_compare_with_a_run_on_the_same_goals(finished, tmp_path, capsys):
    problem = "--benchmark mt-custom --tasks reach-v3 push-v3 --goals 2 --episode-length 12 --env-steps 800".split()
    for seed in (1, 2):
        assert call(evaluate, "--agent", "random", *problem, "--seed", seed, "--out", tmp_path / str(seed)) == 0
    capsys.readouterr()
    (row,) = compared(capsys, tmp_path, "--baseline", finished).values()
    assert (row["Experiment"], row["Seeds"]) == ("random mt-custom (outside agent)", "2")
    assert row["Verdict"] == "too few seeds to tell"


def test_runs_with_and_without_outcomes_by_goal_are_pooled(tmp_path):
    for seed in (1, 2):
        write_run(tmp_path / str(seed), seed)
    edit(tmp_path / "2/result.json", by_goal={"a": [1.0, 1.0], "b": [0.0, 1.0]})
    assert groups(tmp_path) == {"sac mt10": [1, 2]}


def test_saved_policies_count_only_when_they_are_named_and_pool_by_their_step(tmp_path, capsys):
    for seed in (1, 2):
        train_with(template, tmp_path / f"seed{seed}", "--seed", seed, "--save-every", 80)
    assert groups(tmp_path) == {"template mt-custom": [1, 2]}
    capsys.readouterr()
    rows = compared(capsys, tmp_path, *sorted(tmp_path.glob("*/step-*")))
    assert {name: (row["Seeds"], row["Steps"]) for name, row in rows.items()} == {
        "template mt-custom": ("2", "240"),
        **{f"template mt-custom at step {step}": ("2", str(step)) for step in (80, 160, 240)},
    }


def test_the_curve_over_adaptation_episodes_pools_seeds_and_starts_at_the_stronger_control(tmp_path, capsys):
    def scores(rate, episodes):
        protocol = OFFICIAL.replace("13", str(episodes + 3)) + ("" if episodes else "/memory-wiped")
        by_task = dict.fromkeys("abc", rate)
        return {"success": rate, "by_task": by_task, "protocol": protocol, "adaptation_episodes": episodes}

    for seed in (1, 2):
        write_meta_run(tmp_path / str(seed), seed)
        control = scores(0.1, 0) | {"by_actions": {"mean": scores(0.1, 0), "sampled": scores(0.2, 0)}}
        entries = {"0 episodes": control, "1 episode": scores(0.2 * seed, 1), "10 episodes": scores(0.9, 10)}
        saved = {f"policy test, after {count}": entry for count, entry in entries.items()}
        (tmp_path / f"{seed}/adaptation.json").write_text(json.dumps(saved))
    assert "sac ml25, test split 1 2 30.0 " + OFFICIAL.replace("13", "4") in printed(tmp_path, capsys)
    (line,) = figures_of(tmp_path)["ml25-adaptation"].axes[0].lines
    assert line.get_xydata() == pytest.approx(np.array([[0, 20], [1, 30], [10, 90]]))


def test_the_adaptation_curve_that_evaluate_saves_is_drawn(finished_meta_rl, tmp_path):
    run = shutil.copytree(finished_meta_rl, tmp_path / "run")
    flags = "--adaptation-episodes 0 1 3 --split test --goals 1 --episode-length 12".split()
    assert call(evaluate, run, *flags, "--json", run / "adaptation.json") == 0
    (axes,) = figures_of(run)["ml-custom-adaptation"].axes
    assert (axes.get_title(), list(axes.lines[0].get_xdata())) == ("Test split", [0, 1, 3])

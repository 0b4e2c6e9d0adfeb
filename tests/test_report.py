"""Reading run folders, statistics, tables and figures."""

import csv
import hashlib
import io
import json
import shutil

import numpy as np
import pytest
from helpers import tool

from benchmark.common.errors import UserError
from benchmark.common.scripts import FORMAT_1_HASHES
from benchmark.common.tables import Estimate, Table
from benchmark.reporting.figures import curves
from benchmark.reporting.groups import group_runs
from benchmark.reporting.intervals import estimate, interquartile_mean
from benchmark.reporting.output import report
from benchmark.reporting.runs import find_runs


def write_run(
    folder, seed, scores=(1.0, 0.5), protocol="standard", done=True, steps=(100, 200), goals="abc", run=(), **settings
):
    folder.mkdir(parents=True)
    about = {"format": 1, "train_tasks": ["a", "b"], "goals_sha256": goals} | dict(run)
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
    return {group.label: [run.config["seed"] for run in group.runs] for group in group_runs(find_runs([folder]))}


def test_estimates_match_numbers_worked_by_hand():
    scores = np.array([[0.0, 0.2, 0.6, 1.0], [0.0, 0.4, 1.0, 1.0]])
    assert estimate(scores) == pytest.approx((0.525, 0.45, 0.6))  # each extreme has chance 1/16, above 2.5%
    assert estimate(scores, interquartile_mean).value == pytest.approx(0.55)
    assert estimate(scores[:1]) == (pytest.approx(0.45), None, None)
    assert estimate(np.ones((3, 10))) == (1, 1, 1)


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
    assert (len(run.evals), run.problem) == (2, None)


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
        ("config.json", '{"benchmark": "mt10", "run": {"train_tasks": [], "format": 1, "script": 1}}', "no valid run.script"),
        ("config.json", '{"a":' * 100_000, "config.json is nested more than 20 deep"),
        ("config.json", '{"a":' * 30 + "1" + "}" * 30, "config.json is nested more than 20 deep"),
        ("evals.jsonl", "[" * 100_000 + "\n", "line 1 is nested more than 20 deep"),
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
    assert (x.tolist(), success.tolist()) == ([200, 300], [[50, 100], [0, 50]])


def test_the_command_writes_every_format_and_the_figures(tmp_path):
    for seed in (1, 2):
        write_run(tmp_path / f"my runs/{seed}", seed, scores=(1, seed / 2), exp_name="_a $\\bad$ RL² \udcc2\udcb2")
    (tmp_path / "my runs/²").mkdir()
    (tmp_path / "my runs/²/launch.json").write_text('{"status": "failed"}')
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = tool("report.py", "my runs", "--format", "csv", "--out", "out", cwd=tmp_path, env=ascii_only)
    assert done.returncode == 0, done.stderr
    (row,) = csv.DictReader(io.StringIO(done.stdout))
    assert [float(row[f"Mean success (%){part}"]) for part in ("", " low", " high")] == [87.5, 75, 100]
    assert row["Experiment"] == "_a $\\bad$ RL² ² mt10"
    assert "my runs/²" in (tmp_path / "out/not-counted.md").read_text(encoding="utf-8")
    expected = {"summary.md", "summary.csv", "summary.tex", "tasks.txt", "mt10-success.png", "mt10-tasks.pdf"}
    assert expected <= {path.name for path in (tmp_path / "out").iterdir() if path.stat().st_size}


def test_meta_rl_runs_are_reported_by_split_and_by_episode(finished_meta_rl, tmp_path):
    for seed, by_episode in ((1, [0.0, 0.5]), (2, [0.5, 1.0])):
        run = shutil.copytree(finished_meta_rl, tmp_path / "runs" / str(seed))
        config, result = (json.loads((run / name).read_text()) for name in ("config.json", "result.json"))
        result["train"] |= {"by_episode": by_episode, "by_task": dict.fromkeys(config["tasks"], by_episode[-1])}
        (run / "config.json").write_text(json.dumps(config | {"seed": seed, "show_goal": True}))
        (run / "result.json").write_text(json.dumps(result))
    assert report([tmp_path / "runs"], out := tmp_path / "report") == 0
    label = "rl2_transformer_ml ml-custom (goal shown), train split"
    assert list(csv.reader((out / "episodes.csv").read_text().splitlines()))[1] == [label, "25.0", "75.0"]
    assert list(csv.reader((out / "summary.csv").read_text().splitlines()))[1][:3] == [label, "2", "75.0"]
    assert (out / "ml-custom-episodes.png").exists()

    (run / "result.json").write_text(json.dumps(result | {"test": {"success": 0.5}}))
    assert "no valid test split" in find_runs([run])[0].problem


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
        "sac mt10 trained by different code, so kept apart: aa, bb, unrecorded+bb",
        "sac mt10 code=unrecorded+bb the code changed during training: unrecorded+bb",
    ]


def test_an_edited_copy_that_wrote_format_1_is_kept_apart_from_its_namesake(tmp_path, capsys):
    (tmp_path / "mtsac_mt.py").write_bytes(b"edited")
    for seed, script in enumerate(["../cleanmeta/mtsac_mt.py", "..\\cleanmeta\\mtsac_mt.py", "../mtsac_mt.py"], 1):
        write_run(tmp_path / str(seed), seed, run={"script": script})
    released, edited = FORMAT_1_HASHES["mtsac_mt.py"][:8], hashlib.sha256(b"edited").hexdigest()[:8]
    assert groups(tmp_path) == {f"sac mt10 code={released}": [1, 2], f"sac mt10 code={edited}": [3]}
    assert printed(tmp_path, capsys)[-1].endswith("not every run recorded its code")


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
        "sac mt10 gamma=0.9 preset=reference 1 75.0 75.0 200 2.0 standard reference, departing in gamma",
    ]


def test_test_tasks_that_are_not_training_tasks_get_a_row_of_their_own(tmp_path, capsys):
    write_run(tmp_path / "run", 1, benchmark="ml25", run={"train_tasks": ["a"], "test_tasks": ["a", "b", "c"]})
    result = json.loads((tmp_path / "run/result.json").read_text())
    trials = {"a": [1, 1], "b": [0, 0.5], "c": [0.2, 0]}
    test = {"success": 0.5, "by_task": {"a": 1, "b": 0.5, "c": 0}, "by_episode": [0.4, 0.5], "by_task_and_episode": trials}
    train = {"success": 1, "by_task": {"a": 1}, "by_episode": [1, 1]}
    (tmp_path / "run/result.json").write_text(json.dumps(result | {"train": train, "test": test}))
    lines = printed(tmp_path, capsys)
    assert lines[3].startswith("sac ml25, test split 1 50.0 ")
    assert lines[4].startswith("sac ml25, test split, unseen tasks only 1 25.0 ")
    assert lines[-1] == "sac ml25, test split, unseen tasks only 10.0 25.0"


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

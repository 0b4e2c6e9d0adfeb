"""Reading run folders, statistics, tables and figures."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
from conftest import tool

from benchmark.common.errors import UserError
from benchmark.common.runs import find_runs, group_runs
from benchmark.common.tables import Table
from benchmark.report import report
from benchmark.reporting.figures import curves
from benchmark.reporting.intervals import Estimate, estimate, interquartile_mean


def write_run(folder, seed, scores=(1.0, 0.5), protocol="standard", done=True, steps=(100, 200), goals="abc", **settings):
    folder.mkdir(parents=True)
    about = {"format": 1, "train_tasks": ["a", "b"], "goals_sha256": goals}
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
        ("config.json", '{"benchmark": "mt10", "run": {"train_tasks": [], "format": 2}}', "has format 2"),
    ],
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
        write_run(tmp_path / f"my runs/{seed}", seed, scores=(1, seed / 2), exp_name="_a $\\bad$")
    done = tool("report.py", "my runs", "--format", "csv", "--out", "out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (row,) = csv.DictReader(io.StringIO(done.stdout))
    assert [float(row[f"Mean success (%){part}"]) for part in ("", " low", " high")] == [87.5, 75, 100]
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

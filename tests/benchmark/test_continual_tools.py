"""The three metrics of continual learning, their figure, and the other tools on a continual run."""

import csv
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, TINY_CONTINUAL, call, contents, edited_copy, read_config, train_with

from benchmark import evaluate, forward_transfer, report
from benchmark.common.runs import Evaluation
from benchmark.reporting import figures
from benchmark.reporting.continual import metrics
from benchmark.reporting.groups import group_runs
from benchmark.reporting.runs import find_runs
from cleanmeta import sac_cw as cw

SEQUENCE = "--tasks", "reach-v3", "push-v3", "reach-v3", "--total-timesteps", 120, "--num-workers", 0


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("continual")
    for method, penalty in [("clonex", 1), ("l2", 2)]:
        train_with(cw, folder / method, *SEQUENCE, "--method", method, "--penalty", penalty)
    return folder


def seed(ours, alone, learned=(0.8, 0.6), final=(0.2, 0.6)):
    """Each of a stage's curves is one point, which is then its area."""
    stages = dict(sequence=["a", "b"], when_learned=list(learned), by_stage=list(final))
    curves = dict(learning_curves=[[area] for area in ours], curves_alone=[[area] for area in alone])
    return Evaluation(success=0.4, by_task={"a": 0.2, "b": 0.6}, env_steps=2, wall_seconds=1, **stages, **curves)


def change_result(folder, **changes):
    (folder / "result.json").write_text(json.dumps(json.loads((folder / "result.json").read_bytes()) | changes))


def test_the_metrics_by_hand():
    assert [cell.value for cell in metrics([seed((0.5, 0.4), (0.5, 0.2))])] == pytest.approx([0.4, 0.3, 0.125])


def test_seeds_are_averaged_before_the_division():
    seeds = [seed((0.5, 0.5), (0.9, 0.9)), seed((0.5, 0.5), (0.1, 0.1))]
    assert metrics(seeds)[2].value == pytest.approx(0)


def test_transfer_leaves_out_tasks_that_leave_no_room_and_needs_every_seeds_control():
    assert metrics([seed((0.9, 0.6), (1.0, 0.2))])[2].value == pytest.approx(0.5)
    assert metrics([seed((0.9, 0.6), (1.0, 1.0))])[2] is None
    assert metrics([seed((0.5, 0.4), (0.5, 0.2)), seed((0.5, 0.4), ())])[2] is None


def test_the_intervals_of_three_seeds_cover_the_truth():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        draws = [[rng.normal(centre, 0.08, 2).tolist() for centre in (0.6, 0.4, 0.6, 0.5)] for _ in range(3)]
        cells = metrics([seed(*draw) for draw in draws])
        covered.append([cell.low <= truth <= cell.high for cell, truth in zip(cells, (0.5, 0.1, 1 / 3), strict=True)])
    assert (np.mean(covered, 0) >= 0.9).all()


def test_the_report_has_the_metrics_and_leaves_transfer_empty(trained, tmp_path):
    for _ in range(2):  # the second replaces the first
        assert call(report, trained, "--out", tmp_path) == 0
    rows = list(csv.DictReader((tmp_path / "continual.csv").open()))
    assert [row["Experiment"] for row in rows] == ["sac_cw cw-custom clonex", "sac_cw cw-custom l2"]
    assert all(row["Forgetting (points)"] and not row["Forward transfer (%)"] for row in rows)
    assert (tmp_path / "cw-custom-tasks.png").exists()


def shaded(axes):
    return sorted(tuple(patch.get_path().get_extents(patch.get_patch_transform()).intervalx) for patch in axes.patches)


def test_the_figure_marks_where_each_task_was_trained(trained, tmp_path):
    change_result(shutil.copytree(trained / "l2", tmp_path / "run"), learning_curves=[[0.25, 0], [0.5, 0], [0.75, 0]])
    reach, push = figures.per_task_figure(group_runs(find_runs([tmp_path]))).axes
    assert shaded(reach) == [(0, 40), (80, 120)]
    assert shaded(push) == [(40, 80)]
    assert {(20, 25), (100, 75)} <= set(map(tuple, reach.lines[0].get_xydata()))


def test_another_order_of_tasks_gets_no_verdict(trained, tmp_path, capsys):
    train_with(cw, tmp_path, *SEQUENCE, "--tasks", "reach-v3", "reach-v3", "push-v3")
    assert call(report, tmp_path, "--baseline", trained / "l2") == 0
    assert "not comparable: differs in sequence" in capsys.readouterr().out


@pytest.mark.parametrize("damage", [{"by_stage": [1]}, {"learning_curves": [[0], [], [0]]}, {"curves_alone": [[0, 0]]}])
def test_a_result_whose_stages_do_not_agree_is_damaged(trained, tmp_path, capsys, damage):
    change_result(shutil.copytree(trained / "l2", tmp_path / "run"), **damage)
    assert call(report, tmp_path) == 1
    assert "every stage" in capsys.readouterr().out


@pytest.mark.slow
def test_one_command_trains_each_task_alone_once_and_adds_the_transfer(trained, tmp_path):
    runs = shutil.copytree(trained, tmp_path / "runs")
    change_result(runs / "l2", learning_curves=[[0.5, 0.5]] * 3)
    assert call(forward_transfer, runs, "--out", tmp_path / "alone") == 0
    alone = [run.config.settings for run in find_runs([tmp_path / "alone"])]
    assert sorted((each["tasks"], each["total_timesteps"], each["actor_width"]) for each in alone) == [
        (["push-v3"], 40, 16),
        (["reach-v3"], 40, 16),
    ]
    result = json.loads((runs / "l2/result.json").read_bytes())
    assert (result["curves_alone"], result["forward_transfer"]) == ([[0, 0]] * 3, 0.5)
    before = contents(runs / "clonex")
    train_with(cw, runs / "clonex", *SEQUENCE, "--penalty", 1)
    assert contents(runs / "clonex") == before


def test_transfer_refuses_runs_without_a_sequence(finished, tmp_path, capsys):
    assert call(forward_transfer, finished, "--out", tmp_path) == 2
    assert "two tasks or more" in capsys.readouterr().err and not contents(tmp_path)


def test_transfer_refuses_a_file_that_starts_no_run(trained, tmp_path, capsys):
    (tmp_path / "mine.py").write_text("print('hello')")
    assert call(forward_transfer, trained, "--out", tmp_path / "alone", "--script", tmp_path / "mine.py") == 2
    assert re.search(r"started no run .*hello.* as --script", capsys.readouterr().err)
    assert not (tmp_path / "alone").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"script_sha256": "0"}, "other code"),
        ({"versions": {"mujoco": "3.0.0"}}, "trained with mujoco 3.0.0"),
        ({"training_environment": "changed <TimeLimit>"}, "trained in changed <TimeLimit>"),
        ({"environment_sha256": "0"}, "another environment"),
        ({"code": [{"environment": "changed <TimeLimit>"}, {"environment": None}]}, "resumed in another environment"),
    ],
)
def test_no_control_trains_if_any_run_had_another_problem(trained, tmp_path, capsys, change, message):
    runs = shutil.copytree(trained, tmp_path / "runs")
    config = read_config(runs / "l2")
    config["run"].update(change)
    (runs / "l2/config.json").write_text(json.dumps(config))
    before = contents(tmp_path)
    assert call(forward_transfer, runs, "--out", tmp_path / "alone") == 2
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


LOOSER_SUCCESS = """
import gymnasium
from cleanmeta import sac_cw

class Loose(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"success": True}

sac_cw.make_env = lambda task, args: Loose(sac_cw.lean_env(task))
if __name__ == "__main__":
    sac_cw.main()
"""
ONE_TASK_TWICE = ["--tasks", "push-v3", "push-v3", "--total-timesteps", "80", "--num-workers", "0"]


@pytest.mark.slow
def test_controls_play_the_environment_of_a_file_that_imports_the_script(tmp_path, monkeypatch, capsys):
    """Against controls in the stock environment, this run's transfer would be 100%."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    script = tmp_path / "loose.py"
    script.write_text(LOOSER_SUCCESS)
    run = tmp_path / "run"
    subprocess.run([sys.executable, script, *TINY_CONTINUAL, *ONE_TASK_TWICE, "--run-dir", run], check=True)

    assert call(forward_transfer, run, "--out", tmp_path / "alone") == 2
    assert re.search("trained in changed <Loose.* as --script", capsys.readouterr().err)
    assert call(forward_transfer, run, "--out", tmp_path / "alone", "--script", script) == 0
    result = json.loads((run / "result.json").read_bytes())
    assert result["curves_alone"] == result["learning_curves"] == [[1, 1], [1, 1]]
    assert result["forward_transfer"] is None


@pytest.mark.slow
def test_the_run_of_a_copy_gets_its_controls_by_the_refusals_advice(tmp_path, capsys):
    script = edited_copy(cw, tmp_path / "my_cw.py", ("MAX_REWARD = 10 ", "MAX_REWARD = 20 "))
    run = tmp_path / "run"
    script.train(script.parse_args([*TINY_CONTINUAL, *ONE_TASK_TWICE, "--run-dir", str(run)]))

    assert call(forward_transfer, run, "--out", tmp_path / "alone") == 2
    advised = re.search(r"give (\S+) as --script", capsys.readouterr().err)[1]
    assert call(forward_transfer, run, "--out", tmp_path / "alone", "--script", advised) == 0
    (control,) = find_runs([tmp_path / "alone"])
    assert control.config.run.script_sha256 == read_config(run)["run"]["script_sha256"]


def test_evaluate_repeats_a_runs_own_score(trained, tmp_path):
    assert call(evaluate, trained / "l2", "--goals", 2, "--episode-length", 12, "--json", tmp_path / "scores.json") == 0
    scores, result = json.loads((tmp_path / "scores.json").read_bytes()), json.loads((trained / "l2/result.json").read_bytes())
    assert scores["policy"]["return_by_task"] == result["return_by_task"]

"""benchmark/evaluate.py on multi-task runs, and with the reference agents."""

import json
import pickle
import shutil

import gymnasium
import metaworld
import numpy as np
import pytest
from helpers import call, contents, read_config, train
from metaworld.policies import ENV_POLICY_MAP
from playing import BRIEF, MT10, copy_with, read_result, score

from benchmark import evaluate, report
from benchmark.common import simulator
from benchmark.evaluating.inspection import InspectedSimulator
from benchmark.evaluating.problem import StockArgs
from cleanmeta import mtsac_mt as sac

AS_LOGGED = "--goals", 2, "--episode-length", 12


def test_own_goals_repeat_the_logged_score_and_fresh_ones_differ(finished):
    logged = read_result(finished)
    own = score(finished, *AS_LOGGED)["policy"]
    fresh = score(finished, *AS_LOGGED, "--goal-seed", 1)["policy"]
    assert all(own[key] == logged[key] for key in ("by_task", "by_goal", "return_by_task", "protocol"))
    assert fresh["return_by_task"] != logged["return_by_task"]
    assert own["settings"] == {} and not any("changed" in note for note in own["conditions"])


def test_a_policy_that_save_every_kept_opens_as_a_run(tmp_path):
    train(tmp_path, "--total-timesteps", 240, "--save-every", 160)
    kept = tmp_path / "step-160"
    scores = score(kept, "--goals", 1, "--episode-length", 12, "--script", kept / "script.py")["policy"]
    assert (scores["env_steps"], scores["return_by_task"]) == (160, read_result(kept)["return_by_task"])
    assert score(kept, "--goals", 1, "--episode-length", 12)["policy"] == scores


def test_reference_rows():
    scores = score("--benchmark", "window-open-v3", "--goals", 10, "--episode-length", 150)
    assert (scores["expert"]["success"], scores["random"]["success"]) == (1, 0)
    assert scores["expert"]["by_goal"] == {"window-open-v3": [1] * 10}


@pytest.mark.parametrize("task", simulator.STOCK_TASKS[::5])
def test_the_expert_acts_as_in_stock_metaworld_even_if_the_goal_is_hidden(task):
    args = StockArgs(show_goal=False)
    (goal,) = simulator.draw_goals(simulator.make_env, task, args, np.random.RandomState(0), 1)
    ours = InspectedSimulator(simulator.make_env, simulator.make_env, args)
    ours.start({0: (task, goal, 0)}, training=False)
    stock = metaworld.ALL_V3_ENVIRONMENTS[task]()
    stock.set_task(
        metaworld.Task(task, pickle.dumps({"env_cls": type(stock), "rand_vec": goal, "partially_observable": False}))
    )
    obs, _ = stock.reset()
    for _ in range(30):
        action = ENV_POLICY_MAP[task]().get_action(obs.copy())
        assert np.allclose(ours.expert_actions([task])[0], action, atol=1e-6)
        action = action.clip(-1, 1).astype(np.float32)
        obs = stock.step(action)[0]
        ours.step(action[None], [1])


def test_the_experts_scores_make_a_folder_for_the_report(tmp_path, capsys):
    assert call(evaluate, "--agent", "expert", "--benchmark", "reach-v3", "--goals", 2, "--out", tmp_path / "expert") == 0
    assert read_result(tmp_path / "expert")["by_goal"] == {"reach-v3": [1, 1]}
    capsys.readouterr()
    assert call(report, tmp_path) == 0 and "expert" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "policy.pt").unlink(), "policy.pt is missing"),
        (lambda run: (run / "policy.pt").write_text("x"), "damaged"),
        (lambda run: (run / "config.json").unlink(), "not a run folder"),
    ],
)
def test_bad_runs(finished, tmp_path, capsys, damage, message):
    run = shutil.copytree(finished, tmp_path / "run")
    damage(run)
    assert score(run) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--protocol official", "--wipe-memory", "--adaptation-episodes 0", "--rehearse"])
def test_meta_rl_options_are_refused_for_a_multi_task_run(finished, capsys, flags):
    assert score(finished, *flags.split()) == 2
    assert "is for meta-RL" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--benchmark button-press-v2-goal-observable", "did you mean 'button-press-v3'"),
        ("--benchmark Meta-World/MT10", "did you mean 'mt10'"),
        ("--benchmark ML-45", "did you mean 'ml45'"),
        ("--benchmark cw10", "mt-custom with --tasks"),
        ("--benchmark mt1", "add --tasks"),
        ("run --mass-scale 3", "own settings go after --"),
        ("--benchmark mt10 -- --reward-function-version v1", "need a run folder"),
        ("run --goals 1e9", "from 1 to 50"),
        ("run --goal-seed -1", "from 0 to 4294967294"),
        ("run --adaptation-episodes 1 -1", "from 0 to 100"),
        ("run --benchmark mt10", "either a run folder"),
        ("", "either a run folder"),
        ("--benchmark ml10 --wipe-memory", "needs a run folder"),
        ("--benchmark mt10 --out new", "one agent's scores"),
        ("run --out new", "is for --benchmark"),
        ("--agent mine.py", "add --benchmark"),
        ("--agent expret --benchmark mt10", "or expert, or random"),
    ],
)
def test_bad_flags(capsys, line, message):
    assert score(*line.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["evals.jsonl", "policy.pt", "script.py", "launch.json", "notes.json", "link", "replay"])
def test_json_replaces_no_file_but_earlier_scores(finished, tmp_path, name):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / "notes.json").write_text('{"policy": "mine"}')
    (run / "link").symlink_to(run / "output.log")
    before = contents(run)
    assert call(evaluate, run, "--json", run / name) == 2 and contents(run) == before


def test_json_names_its_run_and_replaces_only_that_runs_scores(finished, tmp_path, capsys):
    out = tmp_path / "scores.json"
    other = copy_with(finished, tmp_path / "other", id="another")
    assert call(evaluate, finished, *BRIEF, "--json", out) == call(evaluate, finished, *BRIEF, "--json", out) == 0
    saved = json.loads(out.read_text())
    about = {"run": str(finished), "run_id": read_config(finished)["run"]["id"], "env_steps": 800, "settings": {}}
    assert saved["policy"].items() >= about.items()
    assert call(evaluate, other, *BRIEF, "--json", out) == 2 and "for this run" in capsys.readouterr().err
    assert json.loads(out.read_text()) == saved

    del saved["policy"]["run_id"]  # such a file belongs to the run whose folder holds it
    (other / "scores.json").write_text(json.dumps(saved))
    assert [call(evaluate, run, *BRIEF, "--json", other / "scores.json") for run in (finished, other)] == [2, 0]


def test_chosen_tasks_keep_their_one_hots_and_goals(finished, capsys):
    logged = read_result(finished)["return_by_task"]
    for tasks in (["push-v3"], ["push-v3", "reach-v3"]):
        scores = score(finished, *AS_LOGGED, "--tasks", ",".join(tasks).upper())["policy"]
        assert list(scores["return_by_task"].items()) == [(task, logged[task]) for task in tasks]
        assert scores["protocol"].endswith("/chosen-tasks")
    for task, message in (("door-open-v3", "no one-hot for door-open-v3"), ("push-v2", "did you mean 'push-v3'")):
        assert score(finished, "--tasks", task) == 2 and message in capsys.readouterr().err


def test_a_new_task_with_more_observations_and_an_early_end_is_scored_as_in_training(tmp_path, monkeypatch, capsys):
    built = []
    closed = []

    class Changed(gymnasium.wrappers.TimeLimit):
        def close(self):
            closed.append(self)

    def make_env(task, args):
        env = sac.lean_env(metaworld.ALL_V3_ENVIRONMENTS["reach-v3"] if task == "Far-Reach" else task)
        built.append(Changed(gymnasium.wrappers.FrameStackObservation(env, 2), 7))
        return built[-1]

    monkeypatch.setattr(sac, "make_env", make_env)
    logged = train(tmp_path / "run", "--tasks", "Far-Reach", "push-v3", "--features", "raw", "--total-timesteps", 50)
    monkeypatch.setattr(sac, "training_env", None)
    scores = score(tmp_path / "run", *AS_LOGGED)["policy"]
    assert (scores["return_by_task"], scores["protocol"]) == (logged["return_by_task"], "multi-task/2-goals/7-steps")
    assert scores["settings"] == {} and set(built) == set(closed)
    assert score(tmp_path / "run", "--reference", "expert") == 2 and "no scripted expert" in capsys.readouterr().err


def test_the_expert_sees_metaworlds_observation_under_any_wrapper(monkeypatch):
    def make_env(task, args):
        return gymnasium.wrappers.TransformObservation(sac.lean_env(task), np.negative, None)

    monkeypatch.setattr(sac, "make_env", make_env)
    scores = score(MT10, "--tasks", "reach-v3", "--goals", 2, "--episode-length", 80, "--reference", "expert")
    assert (scores["expert"]["success"], scores["policy"]["success"]) == (1, 0)
    assert list(scores["policy"]["settings"]) == ["script"]


def test_an_environment_that_cannot_be_scored_is_refused(finished, monkeypatch, capsys):
    monkeypatch.setattr(sac, "make_env", lambda task, args: gymnasium.wrappers.NormalizeObservation(sac.lean_env(task)))
    assert score(finished) == 2 and "depend on earlier episodes" in capsys.readouterr().err

"""benchmark/evaluate.py on meta-RL runs: splits, protocols, controls, curves, and what counts as unseen."""

import numpy as np
import pytest
from helpers import call, maml, on_each, pearl, rl2, train_meta_rl, train_with
from playing import BRIEF, RESULTS, CallRecorder, agent_file, copy_with, read_result, score

from benchmark import evaluate
from benchmark.common.simulator import Start
from benchmark.evaluating.recording import Recorder, Recording
from benchmark.evaluating.scoring import restricted, strongest
from benchmark.evaluating.subjects import open_player

OFFICIAL_TEST = "--protocol", "official", "--split", "test", "--goals", 1
AS_LOGGED = "--goals", 2, "--episode-length", 12


def test_a_run_is_scored_on_both_splits_and_by_the_official_protocol(finished_meta_rl):
    logged = read_result(finished_meta_rl)
    scores = score(finished_meta_rl, *AS_LOGGED, "--reference", "random")
    assert scores.keys() == {"policy train", "policy test", "random train", "random test"}
    assert all(scores[f"policy {split}"].items() >= logged[split].items() for split in ("train", "test"))
    name = "meta-rl/40-goals/2-steps/last-3-of-13-episodes/scored-without-rewards"
    (official,) = score(finished_meta_rl, "--protocol", "official", "--split", "test", "--episode-length", 2).values()
    assert (official["protocol"], len(official["by_episode"])) == (name, 13)


@on_each([maml, pearl])
def test_the_tools_record_the_episode_that_is_scored(script, tmp_path, capsys):
    logged = train_with(script, tmp_path, "--total-timesteps", 96)
    player = open_player(evaluate.Options(run=tmp_path), adaptation_episodes=None)
    problem = player.subject.problem
    goal = problem.goals(split="test")["window-close-v3"][0]
    with problem.workers() as workers:
        recorder = Recorder(workers, player.rules, Recording(episodes=3))
        (episodes,) = recorder.play(player.agent(workers), [Start("window-close-v3", goal, 0)], 12)
    assert np.mean([sum(episode.rewards) for episode in episodes]) == pytest.approx(logged["return"], abs=0.006)
    assert call(evaluate, tmp_path, "--protocol", "trial") == 2 and "--protocol official" in capsys.readouterr().err


def test_finetuning_gets_a_column(finished_meta_rl, monkeypatch):
    agents = {False: CallRecorder(), True: CallRecorder()}
    monkeypatch.setattr(rl2, "load_agent", lambda run_dir, finetune=False: agents[finetune])
    scores = score(finished_meta_rl, *OFFICIAL_TEST, "--episode-length", 1, "--finetune=True")
    assert scores.keys() == {"policy test", "finetuned test"}
    assert [agent.calls for agent in agents.values()] == ["i" + 10 * "xs" + "a" + 3 * "e"] * 2


def test_the_control_for_finetuning_rehearses_with_no_gradient_steps(finished_meta_rl, monkeypatch):
    asked = []
    monkeypatch.setattr(rl2, "load_agent", lambda run_dir, **options: asked.append(options) or CallRecorder())
    scores = score(finished_meta_rl, *OFFICIAL_TEST, "--episode-length", 1, "--rehearse")
    assert scores.keys() == {"policy test", "rehearsed test"}
    assert asked == [{}, {"finetune": True, "finetune_updates": 0}]


def test_finetuning_is_refused_where_it_cannot_work(finished_meta_rl, capsys):
    assert score(finished_meta_rl, "--finetune") == 2 and "add --protocol official" in capsys.readouterr().err
    assert score(RESULTS / "maml_trpo_ml/ml1-reach-v3/seed1", "--finetune") == 2 and "finetune" in capsys.readouterr().err


CLOSES_THE_DRAWER = """
def pushing(obs):
    from metaworld.policies import ENV_POLICY_MAP
    return np.array([ENV_POLICY_MAP["drawer-close-v3"]().get_action(row) for row in obs])
"""
DRAWER = "--benchmark", "drawer-close-v3", "--split", "test", "--goals", 2, "--episode-length", 100


@pytest.mark.parametrize("protocol", ["official", "trial"])
@pytest.mark.parametrize(
    ("better", "method"),
    [
        ("mean", "eval_action = lambda self, obs: pushing(obs)"),
        ("sampled", "adapt_action = lambda self, obs: (pushing(obs), {})"),
    ],
)
def test_the_control_is_the_higher_of_mean_and_sampled_actions(tmp_path, protocol, better, method):
    file = agent_file(tmp_path, f"{CLOSES_THE_DRAWER}\nclass Mine(Learner):\n    {method}")
    control = score("--agent", file, *DRAWER, "--protocol", protocol, "--wipe-memory")["policy test"]
    assert (control["success"], control["actions"]) == (1, better)
    assert sorted(scores["success"] for scores in control["by_actions"].values()) == [0, 1]
    shape = "last-3-of-3-episodes/scored-without-rewards" if protocol == "official" else "last-1-of-1-episodes"
    assert control["protocol"] == f"meta-rl/2-goals/100-steps/{shape}/memory-wiped"


def test_a_control_under_the_official_protocol_gets_no_rewards(monkeypatch):
    agent = CallRecorder()
    monkeypatch.setattr(maml, "load_agent", lambda run_dir: agent)
    score(RESULTS / "maml_trpo_ml/ml1-reach-v3/seed1", *OFFICIAL_TEST, "--episode-length", 1, "--wipe-memory")
    assert agent.calls == "iaxxx" + "iaeee"


@pytest.mark.parametrize("method", ["maml_trpo_ml", "pearl_ml", "rl2_transformer_ml"])
def test_each_methods_control_plays_two_different_ways(method):
    run = RESULTS / method / "ml1-reach-v3/seed1"
    ways = score(run, *OFFICIAL_TEST, "--episode-length", 20, "--wipe-memory")["policy test"]["by_actions"]
    assert ways["mean"]["return"] != ways["sampled"]["return"]


def test_the_stronger_control_is_chosen_anew_for_a_part_of_the_tasks():
    def scores(first, second):
        by_task = {"first": first, "second": second}
        return {"success": (first + second) / 2, "by_task": by_task, "return_by_task": by_task, "protocol": "own"}

    control = strongest({"mean": scores(1, 0.2), "sampled": scores(0, 0.4)}) | {"protocol": "own/memory-wiped"}
    part = restricted(control, ["second"])
    assert (control["actions"], part["actions"], part["success"], part["protocol"]) == (
        "mean",
        "sampled",
        0.4,
        "own/memory-wiped",
    )


def test_a_curve_scores_the_agent_after_each_number_of_episodes(tmp_path):
    learns_in_three = """
class Mine(Learner):
    def init(self):
        self.seen = self.learned = 0

    def step(self, timestep):
        self.seen += timestep.truncated[0]

    def adapt(self):
        self.learned = self.seen

    def eval_action(self, obs):
        return pushing(obs) * (self.learned >= 3)
"""
    file = agent_file(tmp_path, CLOSES_THE_DRAWER + learns_in_three)
    scores = score("--agent", file, *DRAWER, "--adaptation-episodes", "3,0", 1, 2)
    assert list(scores) == [f"policy test, after {count}" for count in ("0 episodes", "1 episode", "2 episodes", "3 episodes")]
    assert [(entry["adaptation_episodes"], entry["success"]) for entry in scores.values()] == [(0, 0), (1, 0), (2, 0), (3, 1)]


def test_a_curve_passes_through_the_runs_own_score(finished_meta_rl):
    (point,) = score(finished_meta_rl, *AS_LOGGED, "--split", "test", "--adaptation-episodes", 1).values()
    assert point.items() >= read_result(finished_meta_rl)["test"].items()


def test_test_tasks_that_are_not_training_tasks_are_scored_apart():
    scores = score("--benchmark", "ML25", "--split", "test", "--reference", "random", *BRIEF)
    returns = scores["random test"]["return_by_task"]
    unseen = scores["random test, unseen tasks only"]
    del returns["basketball-v3"]
    assert (unseen["return_by_task"], unseen["return"]) == (returns, pytest.approx(np.mean([*returns.values()]), abs=0.01))
    assert unseen["by_goal"].keys() == returns.keys()


def test_a_run_is_scored_with_its_own_rewards_and_protocol_and_they_are_named(tmp_path):
    flags = "--reward-function-version", "v1", "--train-goals", 5, "--protocol", "official", "--eval-episode-length", 3
    logged = train_meta_rl(tmp_path / "run", *flags, "--total-timesteps", 96)
    scores = score(tmp_path / "run", "--split", "test", "--goals", 2, "--episode-length", 3, "--reference", "random,random")
    assert (scores["policy test"]["return"], scores["policy test"]["protocol"]) == (logged["return"], logged["protocol"])
    assert scores["policy test"]["conditions"][:2] == ["v1 rewards", "5 training goals"]
    assert scores["policy test"]["conditions"][2].startswith("preset fast, departing in ")
    assert scores["random test"]["conditions"] == ["v1 rewards"]


def test_a_run_is_scored_on_any_tasks(finished_meta_rl):
    logged = read_result(finished_meta_rl)
    (scores,) = score(finished_meta_rl, *AS_LOGGED, "--tasks", "door-open-v3", "window-close-v3").values()
    assert scores["return_by_task"]["window-close-v3"] == logged["test"]["return"] and "door-open-v3" in scores["by_task"]
    assert "trained on 0 of these 2 tasks" in scores["conditions"]
    on_push = score(finished_meta_rl, *AS_LOGGED, "--tasks", "push-v3")["policy train"]
    assert on_push["return"] == logged["train"]["return_by_task"]["push-v3"]


def test_a_test_split_on_training_goals_is_refused_also_for_an_ancestors(tmp_path, capsys):
    run = RESULTS / "rl2_transformer_ml/ml1-reach-v3/seed1"
    assert score(run, "--goal-seed", 41) == 2 and "trained on 50 of these test goals" in capsys.readouterr().err
    grandparent = {"train_tasks": ["reach-v3"], "benchmark": "ml1", "goal_seed": 43, "train_goals": 3}
    child = copy_with(run, tmp_path / "child", parent={"train_tasks": ["push-v3"], "parent": grandparent})
    assert score(child) == 2 and "trained on 3 of these test goals" in capsys.readouterr().err
    scores = score(child, *BRIEF, "--goal-seed", 43)
    assert "trained on 1 of these goals" in scores["policy train"]["conditions"]
    assert not any("trained on" in note for note in scores["policy test"]["conditions"])


def test_an_ancestors_tasks_are_not_unseen(tmp_path):
    parent = {"train_tasks": ["reach-v3"], "parent": {"train_tasks": ["door-close-v3", "lever-pull-v3"], "goal_seed": 7}}
    run = copy_with(RESULTS / "rl2_transformer_ml/ml10/seed1", tmp_path / "run", parent=parent)
    scores = score(run, *BRIEF, "--split", "test")
    assert "trained on 2 of these 5 tasks" in scores["policy test"]["conditions"]
    assert list(scores["policy test, unseen tasks only"]["by_task"]) == ["drawer-open-v3", "shelf-place-v3", "sweep-into-v3"]

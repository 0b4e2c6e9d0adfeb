"""The search over a multi-task policy's skills: its parts, its agent, and the tool that scores it."""

import csv
import json
import shutil

import metaworld
import numpy as np
import pytest
from helpers import (
    ROOT,
    TINY_RUNS,
    UNSCORED,
    call,
    contents,
    edited_copy,
    mtppo,
    on_each,
    ppo,
    sac,
    tool,
    train,
    train_with,
    variants,
)
from metaworld.evaluation import Timestep
from playing import MT10, RESULTS, code_blocks, copy_with, score

from benchmark import report, skill_search
from benchmark.common.simulator import VectorEnv
from benchmark.evaluating import trials
from benchmark.searching import scoring
from benchmark.searching.agent import SkillSearchAgent
from benchmark.searching.goals import RewardMap
from benchmark.searching.problems import HiddenGoalProblem, open_trained
from benchmark.searching.skills import GOAL, HAND, OBJECT, Option, Repertoire, Skill

ML10 = RESULTS / "mtsac_mt/ml10-train/seed1"
REACH = RESULTS / "mtsac_mt/mt1/reach-v3/seed1"
BRIEF = "--goals", 1, "--episode-length", 2


@pytest.fixture(scope="module")
def trained():
    return open_trained(ML10)


def searched(run, tmp_path, *flags):
    """The content of the tool's --json, or the exit code of a refusal."""
    out = tmp_path / "searched.json"
    return call(skill_search, run, "--json", out, *flags) or json.loads(out.read_bytes())


# The benchmarks that it trains on


@pytest.mark.parametrize("name", ["ml10", "ml25", "ml45"])
@on_each([sac, variants, mtppo, ppo])
def test_a_benchmarks_training_tasks_are_a_multi_task_benchmark(script, name):
    args = script.parse_args(["--benchmark", f"{name.upper()}-train"])
    assert script.task_names(args) == list(getattr(metaworld.env_dict, f"{name.upper()}_V3")["train"])


def test_their_goals_are_those_of_mt1_for_the_scripts_and_the_tools(trained):
    goals = sac.goals_by_split(sac.parse_args(["--benchmark", "ml10-train"])).train
    alone = sac.goals_by_split(sac.parse_args(["--benchmark", "sweep-v3"])).train
    assert np.array_equal(goals["sweep-v3"], alone["sweep-v3"])
    assert np.array_equal(trained.problem.goals(["sweep-v3"])["sweep-v3"], alone["sweep-v3"])
    assert score(ML10, *BRIEF)["policy"]["protocol"].startswith("multi-task")
    assert len(score("--agent", "random", "--benchmark", "ml10-train", *BRIEF)["random"]["by_task"]) == 10


# Its parts


@pytest.mark.parametrize("seed", range(5))
def test_the_likeliest_goal_is_near_the_true_one_whatever_the_shape_of_the_reward(seed):
    rng = np.random.default_rng(seed)
    goal = rng.uniform(-0.3, 0.3, 3)
    power = rng.uniform(0.5, 3)
    rewards = RewardMap()
    for point in goal + rng.normal(0.04, 0.06, (60, 3)):
        reward = 10 / (1 + (10 * np.linalg.norm(point - goal)) ** power)
        rewards.add(point, reward)
        rewards.add(point, 0.3 * reward)  # with a worse grasp
    assert rewards.fit(goal[None]) == pytest.approx(1)
    assert np.linalg.norm(rewards.likeliest_goal(rng).goal - goal) < 0.04


def test_a_moved_and_mirrored_scene_keeps_its_distances():
    obs = np.random.default_rng(0).uniform(-1, 1, 39)
    skill = Skill(0, origin=obs[OBJECT], anchor=np.array([0.1, 0.6, 0.02]), signs=np.array([-1, 1, 1]))
    seen = Option(skill, goal=obs[OBJECT] + [0.2, 0.1, 0]).show(obs)
    assert seen[OBJECT] == pytest.approx([0.1, 0.6, 0.02]) and seen[GOAL] == pytest.approx([-0.1, 0.7, 0.02])
    assert seen[HAND] - seen[OBJECT] == pytest.approx((obs[HAND] - obs[OBJECT]) * [-1, 1, 1])


def test_a_familiar_scene_gets_its_own_skill_first_with_the_goal_that_belongs_to_it(trained):
    door = trained.problem.config.run.train_tasks.index("door-open-v3")
    obs = trained.examples[door, 0]
    repertoire = Repertoire(trained.examples[:, 1:], obs, frozenset(["familiar-skills"]), np.random.default_rng(0))
    skill = repertoire.draw(obs)
    assert skill.task == door and np.allclose(repertoire.usual_goals(skill), obs[GOAL], atol=1e-3)


# The agent


class Mover:
    """A policy that moves the hand to the goal."""

    def reset(self, env_mask):
        pass

    def eval_action(self, rows):
        return np.hstack([(30 * (rows[:, GOAL] - rows[:, HAND])).clip(-1, 1), np.zeros((len(rows), 1))])


def toy_trials(rows, lengths, steps=900):
    """Each row has a hidden goal for the hand, and episodes of its own length. Returns how near a scored one gets."""
    rng = np.random.default_rng(0)
    firsts = np.zeros((3, 39))
    firsts[:, OBJECT] = rng.uniform(0, 0.1, (3, 3))
    goals = rng.uniform(0.1, 0.3, (3, 3))[rows]
    examples = np.zeros((1, 5, 39))
    examples[..., GOAL] = rng.uniform(0, 0.3, (5, 3))
    agent = SkillSearchAgent(Mover(), examples)
    obs = firsts[rows]
    for step in range(1, steps + 1):
        actions, extras = agent.adapt_action(obs)
        next_obs = obs.copy()
        next_obs[:, HAND] += 0.01 * actions[:, :3]
        distances = np.linalg.norm(next_obs[:, HAND] - goals, axis=1)
        has_ended = step % np.array(lengths) == 0
        agent.step(Timestep(obs, actions, 10 / (1 + 5 * (distances - 0.03).clip(0)), has_ended, has_ended & False, extras))
        obs = np.where(has_ended[:, None], firsts[rows], next_obs)
    agent.adapt()
    obs = firsts[rows]
    nearest = np.full(len(rows), np.inf)
    for _ in range(300):
        obs[:, HAND] += 0.01 * agent.eval_action(obs)[:, :3]
        nearest = np.minimum(nearest, np.linalg.norm(obs[:, HAND] - goals, axis=1))
    return nearest


def test_rows_that_end_at_different_times_find_their_goals_as_they_would_alone():
    lengths = [130, 200, 290]
    together = toy_trials([0, 1, 2], lengths)
    assert together.tolist() == [toy_trials([row], [lengths[row]])[0] for row in range(3)]
    assert (together < 0.031).all() and (toy_trials([0, 1, 2], lengths, steps=0) > 0.031).any()


@pytest.mark.parametrize(
    ("obs", "reward", "cause"),
    [
        (np.zeros((2, 42)), 1, "39 numbers"),
        (np.zeros(39), 1, "39 numbers"),
        (np.full((2, 39), np.nan), 1, "non-finite"),
        (np.zeros((2, 39)), -0.2, "from 0 to 10"),
        (np.zeros((2, 39)), 1500, "from 0 to 10"),
        (np.zeros((2, 39)), np.nan, "from 0 to 10"),
    ],
)
def test_the_agent_refuses_what_it_cannot_read(trained, obs, reward, cause):
    agent = SkillSearchAgent(trained.policy, trained.examples)
    with pytest.raises(ValueError, match=cause):
        actions, extras = agent.adapt_action(obs)
        agent.step(Timestep(obs, actions, np.full(2, reward), np.zeros(2), np.zeros(2), extras))


def test_the_agent_ignores_a_goal_that_is_shown(trained):
    shown = trained.examples[:, 0]
    hidden = np.hstack([shown[:, :36], np.zeros((10, 3))])
    actions = [SkillSearchAgent(trained.policy, trained.examples).eval_action(obs) for obs in (shown, hidden)]
    assert np.array_equal(*actions)


def test_scoring_along_the_way_and_stopping_early_give_the_official_protocols_scores(trained):
    problem = HiddenGoalProblem(trained.problem, "ml10")
    goals = problem.goals(["pick-place-v3", "faucet-open-v3"], split="train")
    agent = SkillSearchAgent(trained.policy, trained.examples)
    points = [scoring.Point(0, 1), scoring.Point(2, 1, 0.2), scoring.Point(10, 3)]
    with problem.workers() as workers:
        quick = scoring.score(agent, VectorEnv(workers), goals, 2, 150, points)[points[-1]]
        official = trials.evaluate(agent, VectorEnv(workers), goals, 2, 150, **trials.OFFICIAL)
    assert quick.items() <= official.items() and quick["success"] > 0


@pytest.mark.slow
def test_the_documented_example_finds_hidden_goals_in_metaworlds_own_evaluator(monkeypatch):
    monkeypatch.chdir(ROOT)
    variables = {}
    exec(code_blocks("skill_search.md", "The agent")[0], variables)
    assert variables["success"] == 1


def test_it_plays_as_an_outside_agent_but_not_on_test_tasks_that_it_trained_on(capsys):
    flags = "--agent", ROOT / "benchmark/skill_search.py", "--benchmark", "ml10", "--split", "test", *BRIEF
    assert "last-3-of-13" in score(ML10, *flags)["policy test"]["protocol"]
    assert score(MT10, *flags) == 2
    assert "trained on drawer-open-v3" in capsys.readouterr().err


# The tool


def test_adapting_solves_what_the_controls_do_not(tmp_path):
    flags = "--tasks", "pick-place-wall-v3", "--goals", 2, "--episode-length", 250
    success = {label: entry["success"] for label, entry in searched(ML10, tmp_path, *flags).items()}
    assert success["skill search, test"] == 1 > success["no adaptation, test"]
    assert success["random actions, test"] == 0


@pytest.mark.slow
def test_its_scores_are_left_for_the_report(tmp_path):
    run = shutil.copytree(REACH, tmp_path / "run", ignore=shutil.ignore_patterns("scores"))
    flags = "--goals", 1, "--split", "test"
    assert call(skill_search, run, *flags) == 0
    assert call(skill_search, run, *flags, "--no-random-actions") == 0  # which keeps that control
    for others in (["--goal-seed", 1000], ["--without", "shortening"], ["--episode-length", 5]):  # which the report leaves out
        assert call(skill_search, run, *flags, *others, "--no-random-actions", "--json", run / f"{others[0][2:]}.json") == 0
    assert call(report, run, "--out", tmp_path / "report") == 0
    with (tmp_path / "report/skill-search.csv").open(encoding="utf-8") as file:
        rows = {row["Agent"]: row["By seed (%)"] for row in csv.DictReader(file)}
    assert list(rows) == ["skill search", "no adaptation", "random actions", "disturbed actions"]
    assert rows["skill search"] == "100.0" and (tmp_path / "report/mt1-skill-search.png").exists()


@on_each([variants, mtppo, ppo])
def test_it_searches_around_any_multi_task_script(script, tmp_path):
    train_with(script, tmp_path / "run", *UNSCORED, "--total-timesteps", 1)
    scores = searched(tmp_path / "run", tmp_path, "--benchmark", "ml1", "--split", "test", *BRIEF)
    assert list(scores["skill search, test"]["by_task"]) == ["reach-v3", "push-v3"]


def test_ml25s_test_task_that_is_also_a_training_task_is_left_out(tmp_path):
    scores = searched(REACH, tmp_path, "--benchmark", "ml25", "--split", "test", *BRIEF)
    assert list(scores["skill search, test"]["by_task"]) == ["door-close-v3", "shelf-place-v3", "sweep-v3", "button-press-v3"]


def test_tasks_and_goals_that_were_trained_on_are_no_test(tmp_path, capsys):
    child = copy_with(ML10, tmp_path / "child", parent={"train_tasks": ["lever-pull-v3"]})
    before = contents(child)
    refused = {
        "trained on drawer-open-v3": [MT10, "--benchmark", "ml10"],
        "trained on lever-pull-v3": [child],
        "trained on push-v3": [ML10, "--tasks", "Push-v3"],
        "of these test goals": [REACH, "--goal-seed", 41],
        "add --benchmark": [MT10],
    }
    for cause, arguments in refused.items():
        assert call(skill_search, *arguments, *BRIEF) == 2
        assert cause in capsys.readouterr().err
    assert contents(child) == before


def test_runs_that_it_cannot_read_are_refused(tmp_path, finished_meta_rl, capsys):
    train(tmp_path / "sparse", *UNSCORED, "--total-timesteps", 1, "--reward-function-version", "sparse")
    for run, cause in [(finished_meta_rl, "is a meta-RL run"), (tmp_path / "sparse", "reads v2 rewards")]:
        assert call(skill_search, run, "--benchmark", "ml1", *BRIEF) == 2
        assert cause in capsys.readouterr().err


CHANGES = {
    "TransformObservation(ENV, lambda obs: np.append(obs, 0), Box(-np.inf, np.inf, (40,), float))": "gives shape (40,)",
    "TransformObservation(ENV, lambda obs: 5 * obs, Box(-np.inf, np.inf, (39,), float))": "Meta-World's own observations",
    "TransformReward(ENV, lambda reward: reward - 20)": "from 0 to 10",
}


@pytest.mark.parametrize(("wrapper", "cause"), CHANGES.items(), ids=["longer", "scaled", "negative"])
def test_environments_that_it_cannot_read_are_refused(tmp_path, capsys, wrapper, cause):
    lean = "lean_env(task, args.reward_function_version)"
    edit = f"    return {lean}\n", f"    return gymnasium.wrappers.{wrapper.replace('ENV', lean)}\n"
    copy = edited_copy(sac, tmp_path / "changed.py", edit)
    flags = [*TINY_RUNS[sac], *map(str, UNSCORED), "--features", "raw", "--total-timesteps", "1", "--num-workers", "0"]
    copy.train(copy.parse_args([*flags, "--run-dir", str(tmp_path / "run")]))
    assert call(skill_search, tmp_path / "run", "--script", tmp_path / "changed.py", "--benchmark", "ml1", *BRIEF) == 2
    assert cause in capsys.readouterr().err


def test_it_runs_as_a_file_from_any_folder(tmp_path):
    done = tool("skill_search.py", REACH, "--split", "test", *BRIEF, cwd=tmp_path)
    assert done.returncode == 0 and "no adaptation" in done.stdout and "Warning" not in done.stderr

"""RL² from outside: its splits, trials, agent and learning."""

import json
import pickle
import sys

import metaworld
import numpy as np
import pytest
import torch
from conftest import learned, train_meta_rl
from metaworld.evaluation import Timestep

from benchmark.stock import stock_env
from cleanmeta import rl2_transformer_ml as rl2


def splits_of(line):
    return rl2.resolve_splits(rl2.parse_args(line.split()))


@pytest.mark.parametrize(
    ("line", "benchmark", "test_tasks"),
    [
        ("", "ml10", rl2.TEST_SUITES["ml10"]),
        ("--benchmark ML45", "ml45", rl2.TEST_SUITES["ml45"]),
        ("--benchmark reach-v3", "ml1", ["reach-v3"]),
        ("--tasks reach-v3 push-v3", "ml-custom", ["reach-v3", "push-v3"]),
        ("--tasks reach-v3 push-v3 --test-tasks Sweep-V3", "ml-custom", ["sweep-v3"]),
        ("--test-tasks soccer-v3", "ml-custom", ["soccer-v3"]),
    ],
)
def test_task_choices(line, benchmark, test_tasks):
    args, _, test_names = splits = splits_of(line)
    assert (args.benchmark, test_names) == (benchmark, test_tasks)
    assert rl2.resolve_splits(args) == splits  # so that a run's config.json gives the same run


def test_another_benchmark_drops_both_task_lists_of_a_config_file(finished_meta_rl):
    args = rl2.parse_args(["--config", str(finished_meta_rl / "config.json"), "--benchmark", "ml10"])
    assert (args.tasks, args.test_tasks) == ((), ())


@pytest.mark.parametrize("line", ["--benchmark ml10", "--benchmark push-v3"])
def test_both_splits_have_stocks_goals(line):
    args, names, test_names = splits_of(line)
    stock = metaworld.ML10(seed=7) if args.benchmark == "ml10" else metaworld.ML1("push-v3", seed=7)
    goals = rl2.make_splits(args.benchmark, names, test_names, 7, show_goal=False)[1]
    expected = [pickle.loads(task.data)["rand_vec"].tolist() for task in stock.train_tasks + stock.test_tasks]
    assert [goal.tolist() for task_goals in goals for goal in task_goals] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--benchmark mt10", "meta-RL script cannot run mt10"),
        ("--test-tasks push-v3", "push-v3 is listed twice"),
        ("--test-tasks soccer-v3 soccer-v3", "listed twice"),
        ("--test-tasks soccer-v2", "did you mean 'soccer-v3'"),
        ("--gammas", "at least one discount"),
        ("--gammas 0.9 1", "--gammas must be"),
        ("--memory-size 30", "multiple of --attention-heads"),
        ("--buffer-size 10", "one round"),
        ("--buffer-size 1e13", "lower --buffer-size"),
        ("--k 0", "--k must be"),
    ],
)
def test_bad_flags(monkeypatch, capsys, tmp_path, flags, message):
    monkeypatch.setattr(sys, "argv", ["rl2_transformer_ml.py", "--run-dir", str(tmp_path / "run"), *flags.split()])
    with pytest.raises(SystemExit, match="2"):
        rl2.main()
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_training_hides_the_goal_fixes_it_within_a_trial_and_never_plays_a_test_task(tmp_path, monkeypatch):
    resets, steps, reset, step_wait = [], [], rl2.VectorEnv.reset, rl2.VectorEnv.step_wait

    def record_reset(envs, task_ids, goal_ids):
        if not (tmp_path / "policy.pt").exists():  # written just before the final evaluation
            resets.append((task_ids.tolist(), goal_ids.tolist()))
        return reset(envs, task_ids, goal_ids)

    def record_step(envs):
        outcome = step_wait(envs)
        assert not outcome[0][:, 36:].any()
        steps.append(envs.rows["repeat"][: envs.size].sum())
        return outcome

    monkeypatch.setattr(rl2.VectorEnv, "reset", record_reset)
    monkeypatch.setattr(rl2.VectorEnv, "step_wait", record_step)
    result = train_meta_rl(tmp_path, "--eval-every", 0)
    assert len(resets) == 8 and resets[::2] == resets[1::2] and resets[0] != resets[2]
    assert {task for task_ids, _ in resets for task in task_ids} == {0, 1}
    assert sum(steps) == result["env_steps"] + 3 * 2 * 2 * 12  # the evaluation's tasks, goals, episodes and steps


def test_the_agent_builds_the_tokens_that_training_stored(tmp_path, monkeypatch):
    """Plays a stored trial's actions again, on stock Meta-World."""
    goals, reset, tokens, make_tokens = [], rl2.Task.reset, [], rl2.make_tokens
    monkeypatch.setattr(rl2.Task, "reset", lambda task, goal: (goals.append(goal), reset(task, goal))[1])
    train_meta_rl(tmp_path, "--total-timesteps", 1, "--episode-length", 11, "--num-workers", 0)
    trial = {name: array[0] for name, array in torch.load(next(tmp_path.glob("replay/*")))["episodes"].items()}
    agent, env = rl2.load_agent(tmp_path), stock_env("reach-v3", goals[0], show_goal=False)
    monkeypatch.setattr(rl2, "make_tokens", lambda *arguments: (tokens.append(make_tokens(*arguments)), tokens[-1])[1])
    for _ in range(2):
        obs = env.reset()[0]
        for step in range(11):
            agent.adapt_action(obs[None])
            agent.actions[0] = trial["action"][len(tokens) - 1]
            obs, reward = env.step(agent.actions[0].copy())[:2]
            agent.step(Timestep(None, None, np.array([reward]), np.array([False]), np.array([step == 10]), {}))
    assert torch.allclose(torch.cat(tokens).float(), trial["tokens"][:-1], atol=1e-5)


def play(agent, obs, rewards, ends):
    agent.init()
    actions = []
    for step_obs, reward, end in zip(obs, rewards, ends, strict=True):
        actions.append(agent.adapt_action(step_obs)[0])
        agent.step(Timestep(step_obs, actions[-1], reward, np.zeros_like(end), end, {}))
    return np.array(actions)


def test_the_agent_ignores_the_goal_and_the_other_rows(finished_meta_rl):
    agent, rng = rl2.load_agent(finished_meta_rl), np.random.default_rng(0)
    obs, rewards, ends = rng.random((40, 5, 39)), rng.random((40, 5)), rng.random((40, 5)) < 0.1
    together = play(agent, obs, rewards, ends)
    obs[..., 36:] = 0
    for row in range(5):
        assert np.array_equal(play(agent, obs[:, [row]], rewards[:, [row]], ends[:, [row]]), together[:, [row]])


def test_memory_lasts_across_reset_and_not_across_init(finished_meta_rl):
    agent, obs = rl2.load_agent(finished_meta_rl), np.random.default_rng(0).random((2, 39))
    agent.reset(np.ones(2, bool))
    first = agent.eval_action(obs)
    agent.adapt()
    agent.reset(np.array([True, False]))
    assert (agent.eval_action(obs) == first).all(1).tolist() == [False, True]  # the second row still holds its action
    with pytest.raises(ValueError, match="call init"):
        agent.eval_action(obs[:1])
    with pytest.raises(ValueError, match="call init"):
        agent.reset(np.ones(3, bool))
    agent.init()
    assert np.array_equal(agent.eval_action(obs[:1]), first[:1])
    with pytest.raises(ValueError, match="rows of 39"):
        agent.eval_action(np.zeros((1, 49)))


def test_the_result_is_the_last_episode_on_the_test_split(finished_meta_rl):
    result = json.loads((finished_meta_rl / "result.json").read_text())
    assert list(result["train"]["by_task"]) == ["reach-v3", "push-v3"] and list(result["by_task"]) == ["window-close-v3"]
    assert result["success"] == result["test"]["by_episode"][-1] and len(result["train"]["by_episode"]) == 2
    assert result["protocol"] == "meta-rl/2-goals/12-steps/last-1-of-2-episodes"


@pytest.mark.parametrize("preset", ["fast", "reference"])
def test_a_run_resumes_exactly_whatever_its_workers_and_evaluations(tmp_path, preset):
    train_meta_rl(tmp_path / "a", "--preset", preset, "--total-timesteps", 192, "--num-workers", 0)
    train_meta_rl(tmp_path / "a", "--preset", preset, "--eval-every", 0)
    train_meta_rl(tmp_path / "b", "--preset", preset)
    assert learned(tmp_path / "a") == learned(tmp_path / "b")


@pytest.mark.parametrize(
    "flags",
    [
        "--hide-rl2s",
        "--show-goal",
        "--no-summary",
        "--traj-encoder rnn",
        "--traj-encoder ff",
        "--agent-type agent",
        "--agent-type multitask",
        "--exploration-steps 100",
        "--value-span trial",
        "--amp",
    ],
)
def test_each_switch_trains_and_changes_the_run(finished_meta_rl, tmp_path, flags):
    result = train_meta_rl(tmp_path, *flags.split())
    assert result["protocol"].endswith("goal-shown") == (flags == "--show-goal")
    assert learned(tmp_path)["learner"] != learned(finished_meta_rl)["learner"]


class HiddenSide:
    """An episode's first action must go to the goal's side. Only the reward of its second action hints at the side."""

    def reset(self, goal):
        return rl2.Episode({"side": goal}, None, None, None, np.zeros(39))

    def step(self, episode, action, repeat):
        step, side = episode.obs[0], episode.attributes["side"]
        solved, episode.obs = step == 0 and action[0] * side > 0, episode.obs + np.eye(39)[0]
        return 10.0 * (solved or (step == 1 and side > 0)), solved


@pytest.mark.parametrize("preset", ["fast", "reference"])
def test_on_a_hidden_goal_the_second_episode_beats_the_first_and_needs_the_memory(tmp_path, monkeypatch, preset):
    tasks, goals = [HiddenSide()], [np.resize([-1, 1], 50)]
    monkeypatch.setattr(rl2, "make_tasks", lambda *arguments, **options: (tasks, goals))
    flags = "--tasks reach-v3 --test-tasks --no-summary --episode-length 3 --eval-episode-length 3 --action-repeat 1 "
    flags += "--envs-per-task 20 --total-timesteps 7200 --buffer-size 7200 --steps-per-update 12 --batch-size 32 "
    flags += "--gammas 0.1 0.5 --num-bins 16 --num-critics 2 --learning-rate 3e-3 --warmup-updates 10 --tau 0.05 "
    result = train_meta_rl(tmp_path, "--preset", preset, *flags.split(), "--eval-every", 0, "--num-workers", 0)
    assert result["test"]["by_episode"] == [0.5, 1]

    agent, envs = rl2.load_agent(tmp_path), rl2.VectorEnv(tasks, goals, 2, 0)
    assert rl2.evaluate(agent, envs, {"toy": 0}, 2, 3, episodes=2)["by_episode"] == [0.5, 1]
    step = agent.step
    agent.step = lambda timestep: agent.init() if timestep.truncated.any() else step(timestep)
    assert rl2.evaluate(agent, envs, {"toy": 0}, 2, 3, episodes=2)["by_episode"] == [0.5, 0.5]

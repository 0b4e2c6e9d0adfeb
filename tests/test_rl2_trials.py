"""RL² from outside: its splits, trials, agent and learning."""

import json
import pickle
import sys

import gymnasium
import metaworld
import numpy as np
import pytest
import torch
from helpers import ROOT, learned, train_meta_rl
from metaworld.evaluation import Timestep, metalearning_evaluation

from benchmark.common.stock import stock_env
from cleanmeta import rl2_transformer_ml as rl2

REACH = ROOT / "benchmark/results/rl2_transformer_ml/ml1-reach-v3/seed1"


@pytest.mark.parametrize(
    ("line", "benchmark", "test_tasks"),
    [
        ("", "ml10", rl2.TEST_SUITES["ml10"]),
        ("--benchmark ml25", "ml25", rl2.TEST_SUITES["ml25"]),
        ("--benchmark ML45", "ml45", rl2.TEST_SUITES["ml45"]),
        ("--benchmark reach-v3", "ml1", ["reach-v3"]),
        ("--tasks reach-v3 push-v3", "ml-custom", ["reach-v3", "push-v3"]),
        ("--tasks reach-v3 push-v3 --test-tasks Sweep-V3", "ml-custom", ["sweep-v3"]),
        ("--test-tasks soccer-v3", "ml-custom", ["soccer-v3"]),
    ],
)
def test_task_choices(line, benchmark, test_tasks):
    args = rl2.parse_args(line.split())
    assert (args.benchmark, rl2.task_splits(vars(args))["test"]) == (benchmark, test_tasks)
    assert rl2.settle(args) == args  # so that a run's config.json gives the same run


def test_another_benchmark_drops_both_task_lists_of_a_config_file(finished_meta_rl):
    args = rl2.parse_args(["--config", str(finished_meta_rl / "config.json"), "--benchmark", "ml10"])
    assert (args.tasks, args.test_tasks) == ((), ())


@pytest.mark.parametrize("line", ["--benchmark ml10", "--benchmark push-v3"])
def test_both_splits_have_stocks_goals(line):
    args, goals = rl2.parse_args(line.split()), []
    stock = metaworld.ML10(seed=7) if args.benchmark == "ml10" else metaworld.ML1("push-v3", seed=7)
    for split, names in rl2.task_splits(vars(args)).items():
        seed, one_stream = rl2.goal_stream(args.benchmark, split, 7)
        goals += rl2.make_tasks(names, seed, False, one_stream)[1]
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
        ("--context window --memory-size 30", "multiple of --attention-heads"),
        ("--buffer-size 10", "one round"),
        ("--buffer-size 1e13", "lower --buffer-size"),
        ("--blind-trials 2", "--blind-trials must be"),
        ("--k 0", "--k must be"),
    ],
)
def test_bad_flags(monkeypatch, capsys, tmp_path, flags, message):
    monkeypatch.setattr(sys, "argv", ["rl2_transformer_ml.py", "--run-dir", str(tmp_path / "run"), *flags.split()])
    with pytest.raises(SystemExit, match="2"):
        rl2.main()
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_training_hides_the_goal_fixes_it_within_a_trial_and_never_plays_a_test_task(tmp_path, monkeypatch):
    resets, steps, start, step_wait = [], [], rl2.VectorEnv.start, rl2.VectorEnv.step_wait

    def record_start(envs, task_ids, goals, *seed):
        if not (tmp_path / "policy.pt").exists():  # written just before the final evaluation
            resets.append((task_ids.tolist(), [goal.tolist() for goal in goals]))
        return start(envs, task_ids, goals, *seed)

    def record_step(envs):
        outcome = step_wait(envs)
        assert not outcome[0][:, 36:].any()
        steps.append(envs.rows["repeat"][: envs.size].sum())
        return outcome

    monkeypatch.setattr(rl2.VectorEnv, "start", record_start)
    monkeypatch.setattr(rl2.VectorEnv, "step_wait", record_step)
    result = train_meta_rl(tmp_path, "--eval-every", 0)
    assert len(resets) == 8 and resets[::2] == resets[1::2] and resets[0] != resets[2]
    assert {task for task_ids, _ in resets for task in task_ids} == {0, 1}
    assert sum(steps) == result["env_steps"] + 3 * 2 * 2 * 12  # the evaluation's tasks, goals, episodes and steps


@pytest.mark.parametrize("blind", [0, 1])
def test_the_agent_builds_the_tokens_that_training_stored(tmp_path, monkeypatch, blind):
    """Plays a stored trial's actions again, on stock Meta-World."""
    goals, start, tokens, make_tokens = [], rl2.VectorEnv.start, [], rl2.make_tokens
    monkeypatch.setattr(rl2.VectorEnv, "start", lambda *arguments: (goals.extend(arguments[2]), start(*arguments))[1])
    train_meta_rl(tmp_path, "--total-timesteps", 1, "--episode-length", 11, "--num-workers", 0, "--blind-trials", blind)
    trial = {name: array[0] for name, array in torch.load(next(tmp_path.glob("replay/*")))["episodes"].items()}
    agent, env = rl2.load_agent(tmp_path), stock_env("reach-v3", goals[0], show_goal=False)
    monkeypatch.setattr(rl2, "make_tokens", lambda *arguments: (tokens.append(make_tokens(*arguments)), tokens[-1])[1])
    for episode in range(2):
        obs = env.reset()[0]
        for step in range(11):
            agent.eval_action(obs[None])
            agent.actions[0] = trial["action"][len(tokens) - 1]
            obs, reward = env.step(agent.actions[0].copy())[:2]
            if not (blind and episode):
                agent.step(Timestep(None, None, np.array([reward]), np.array([False]), np.array([step == 10]), {}))
    assert torch.allclose(torch.cat(tokens).float(), trial["tokens"][:-1], atol=1e-5)


def play(agent, obs, rewards, ends):
    agent.init()
    actions = []
    for step_obs, reward, end in zip(obs, rewards, ends, strict=True):
        actions.append(agent.adapt_action(step_obs)[0])
        agent.step(Timestep(step_obs, actions[-1], reward, np.zeros_like(end), end, {}))
    return np.array(actions)


def quick_agent(folder, finetune):
    agent = rl2.load_agent(folder, finetune=finetune)
    agent.args.finetune_updates = 4
    return agent


@pytest.mark.parametrize("finetune", [False, True])
def test_the_agent_ignores_the_goal_the_other_rows_and_earlier_trials(finished_meta_rl, finetune):
    agent, rng, random_state = quick_agent(finished_meta_rl, finetune), np.random.default_rng(0), torch.get_rng_state()
    obs, rewards, ends = rng.random((40, 3, 39)), rng.random((40, 3)), rng.random((40, 3)) < 0.1
    together = play(agent, obs, rewards, ends)
    obs[..., 36:] = 0
    for row in range(3):
        assert np.array_equal(play(agent, obs[:, [row]], rewards[:, [row]], ends[:, [row]]), together[:, [row]])
    assert torch.equal(torch.get_rng_state(), random_state)


@torch.no_grad()
def test_finetuning_scores_with_the_best_rehearsals_weights_in_closed_loop(finished_meta_rl):
    agent, obs = quick_agent(finished_meta_rl, finetune=True), np.random.default_rng(0).random((9, 2, 39))
    rewards = np.repeat([[8.0, 8], [1, 5], [5, 1], [2, 2]], 9, axis=0)  # by episode and row
    ends = np.repeat(np.arange(36)[:, None] % 9 == 8, 2, axis=1)
    rehearsed = play(agent, np.tile(obs, (4, 1, 1)), rewards, ends).reshape(4, 9, 2, 4)
    assert [tuner.updates for tuner in agent.tuners] == [12, 12]
    assert not torch.equal(*(tuner.actor.net[0].weight for tuner in agent.tuners))

    def scored(episode):
        agent.reset(np.ones(2, bool))
        return np.array([agent.eval_action(step_obs) for step_obs in episode])

    agent.adapt()
    for _ in range(2):
        assert np.array_equal(scored(obs), np.stack([rehearsed[2, :, 0], rehearsed[1, :, 1]], 1))
    assert not np.allclose(scored(obs + 0.01), scored(obs))


def test_finetuning_leaves_a_solved_trial_alone_and_needs_the_critics(finished_meta_rl):
    agent, ends = quick_agent(finished_meta_rl, finetune=True), np.repeat(np.arange(9)[:, None] % 3 == 2, 2, axis=1)
    play(agent, np.zeros((9, 2, 39)), np.tile([10.0, 1], (9, 1)), ends)
    assert [tuner.updates for tuner in agent.tuners] == [0, 8]
    with pytest.raises(rl2.Refusal, match="needs the critics"):
        rl2.load_agent(ROOT / "tests/released/format1/rl2_transformer_ml", finetune=True)


@pytest.fixture(scope="module")
def reach_benchmark():
    return metaworld.ML1("reach-v3", seed=42)


def metaworlds_envs(benchmark, goals, **options):
    return metaworld._make_ml_envs_inner(benchmark, 1, seed=42, total_tasks_per_cls=goals, split="test", **options)


def test_the_published_agent_finds_hidden_goals_in_metaworlds_own_evaluator(reach_benchmark):
    envs = metaworlds_envs(reach_benchmark, 2, task_select="pseudorandom")
    assert metalearning_evaluation(rl2.load_agent(REACH), envs, num_evals=2, adaptation_episodes=2)[0] > 0.8


@pytest.mark.parametrize("finetune", [False, True])
@pytest.mark.parametrize("recurrent_info", [False, True])
def test_metaworlds_evaluator_and_ours_give_one_return(finished_meta_rl, reach_benchmark, recurrent_info, finetune):
    agent = quick_agent(finished_meta_rl, finetune)
    theirs = metaworlds_envs(reach_benchmark, 1, max_episode_steps=11, recurrent_info_in_obs=recurrent_info)
    ours = rl2.VectorEnv(*rl2.make_tasks(["reach-v3"], 43, False, False), 1, 0)
    expected = rl2.evaluate_trials(agent, ours, {"reach-v3": 0}, 1, 11, 13, 3, blind=True)["return"]
    assert metalearning_evaluation(agent, theirs, num_evals=1)[1] == pytest.approx(expected, abs=0.006)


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


def test_the_result_is_the_last_episode_on_the_test_split(tmp_path, monkeypatch):
    class Scripted(HiddenSide):
        """A test task succeeds in every second episode, and a training task in the others."""

        episodes = 0

        def reset(self, **options):
            self.episodes += 1
            return super().reset(**options)

        def step(self, action):
            return self.obs, 0.0, False, False, {"success": (self.episodes % 2 == 0) == (self.task == "window-close-v3")}

    monkeypatch.setattr(rl2, "make_env", Scripted)
    train_meta_rl(tmp_path, "--total-timesteps", 1, "--num-workers", 0)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["train"]["by_episode"], result["train"]["by_task"]) == ([1, 0], {"reach-v3": 0, "push-v3": 0})
    assert (result["test"]["by_episode"], result["by_task"], result["success"]) == ([0, 1], {"window-close-v3": 1}, 1)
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
        "--summary",
        "--context window",
        "--blind-trials 0",
        "--hindsight-weight 0",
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


class HiddenSide(gymnasium.Env):
    """An episode's first action must go to the goal's side. Only the reward of its second action hints at the side."""

    observation_space, action_space = gymnasium.spaces.Box(-np.inf, np.inf, (39,)), gymnasium.spaces.Box(-1, 1, (4,))

    def __init__(self, task, args):
        self.task = task

    def set_task(self, task):
        self.side = np.sign(pickle.loads(task.data)["rand_vec"][-3])

    def reset(self, **options):
        self.obs = np.zeros(39)
        return self.obs, {}

    def step(self, action):
        step, self.obs = self.obs[0], self.obs + np.eye(39)[0]
        solved = step == 0 and action[0] * self.side > 0
        return self.obs, 10.0 * (solved or (step == 1 and self.side > 0)), False, False, {"success": solved}


@pytest.mark.parametrize("preset", ["fast", "reference"])
def test_on_a_hidden_goal_the_second_episode_beats_the_first_and_needs_the_memory(tmp_path, monkeypatch, preset):
    monkeypatch.setattr(rl2, "make_env", HiddenSide)
    flags = "--tasks reach-v3 --test-tasks --episode-length 3 --eval-episode-length 3 --action-repeat 1 --retry-noise 0 "
    flags += "--envs-per-task 20 --total-timesteps 7200 --buffer-size 7200 --steps-per-update 12 --batch-size 32 "
    flags += "--gammas 0.1 0.5 --num-bins 16 --num-critics 2 --learning-rate 3e-3 --warmup-updates 10 --tau 0.05 "
    train_meta_rl(tmp_path, "--preset", preset, *flags.split(), "--eval-every", 0, "--num-workers", 0)

    tasks, goals = rl2.make_tasks(["reach-v3"], 0, False, False)[0], [np.array([[-1.0, 0, 0], [1, 0, 0]])]
    trial = rl2.load_agent(tmp_path), rl2.VectorEnv(tasks, goals, 2, 0), {"toy": 0}, 2, 3, 2
    assert rl2.evaluate_trials(*trial, blind=True)["by_episode"] == [0.5, 1]
    assert rl2.evaluate_trials(*trial, wipe_memory=True)["by_episode"] == [0.5, 0.5]

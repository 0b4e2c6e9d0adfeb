"""RL² from outside: its splits, trials, agent and learning."""

import copy
import json
import pickle
import re
import shutil
import sys
from contextlib import closing, contextmanager

import gymnasium
import metaworld
import numpy as np
import pytest
import torch
from helpers import ROOT, TINY_META_RL, UNSCORED, learned, read_config, read_evals, train_meta_rl, without_aids
from metaworld.evaluation import Timestep, metalearning_evaluation

from cleanmeta import rl2_transformer_ml as rl2

REACH = ROOT / "benchmark/results/rl2_transformer_ml/ml1-reach-v3/seed1"
ONE_ROUND = "--total-timesteps", 1


@contextmanager
def new_envs(num_workers=0):
    simulator = rl2.Simulator(rl2.make_env, rl2.training_env, rl2.Args())
    with closing(rl2.Workers(simulator, num_workers)) as workers:
        yield rl2.VectorEnv(workers)


def reach_goals():
    return rl2.goals_by_split(rl2.parse_args(["--benchmark", "reach-v3"])).test


def wrap(monkeypatch, wrapper, builder="make_env"):
    monkeypatch.setattr(rl2, builder, lambda task, args: wrapper(rl2.lean_env(task)))
    if isinstance(wrapper, type) and issubclass(wrapper, Scripted):  # its observations are made up, on purpose
        monkeypatch.setattr(rl2, "check_observations", lambda *arguments: None)


def stored_trials(folder):
    return torch.load(next(folder.glob("replay/*")))["episodes"]


class Scripted(gymnasium.Wrapper):
    """Plays no physics. The first observed number counts the episode's steps, and `outcome` decides the rest."""

    def reset(self, **options):
        self.env.reset(**options)
        self.steps, self.goal = 0, self.unwrapped._last_rand_vec
        return np.zeros(39), {}

    def step(self, action):
        self.steps += 1
        reward, terminated, truncated, success = self.outcome(action)
        return self.steps * np.eye(39)[0], reward, terminated, truncated, {"success": success}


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
def test_task_choices(monkeypatch, line, benchmark, test_tasks):
    monkeypatch.setattr(rl2, "draw_goals", lambda *arguments: None)
    args = rl2.parse_args(line.split())
    assert (args.benchmark, list(rl2.goals_by_split(args).test)) == (benchmark, test_tasks)
    assert rl2.settle(args) == args  # so that a run's config.json gives the same run


def test_another_benchmark_drops_both_task_lists_of_a_config_file(finished_meta_rl):
    args = rl2.parse_args(["--config", str(finished_meta_rl / "config.json"), "--benchmark", "ml10"])
    assert (args.tasks, args.test_tasks) == ((), ())


@pytest.mark.parametrize("line", ["--benchmark ml10", "--benchmark push-v3"])
def test_both_splits_have_stocks_goals(line):
    args = rl2.parse_args([*line.split(), "--goal-seed", "7"])
    stock = metaworld.ML10(seed=7) if args.benchmark == "ml10" else metaworld.ML1("push-v3", seed=7)
    for goals, tasks in zip(rl2.goals_by_split(args), (stock.train_tasks, stock.test_tasks), strict=True):
        expected = [pickle.loads(task.data)["rand_vec"].tolist() for task in tasks]
        assert [goal.tolist() for task_goals in goals.values() for goal in task_goals] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--benchmark mt10", "this script has ml10, ml25, ml45"),
        ("--test-tasks push-v3", "push-v3 is listed twice"),
        ("--test-tasks soccer-v3 soccer-v3", "listed twice"),
        ("--test-tasks soccer-v2", "did you mean 'soccer-v3'"),
        ("--gammas", "at least 1 item"),
        ("--gammas 0.9 1", "--gammas"),
        ("--context window --memory-size 30", "multiple of --attention-heads"),
        ("--buffer-size 10", "one iteration"),
        ("--buffer-size 1e13", "lower --buffer-size"),
        ("--blind-trials 2", "--blind-trials"),
        ("--k 0", "--k"),
        ("--reward-range 1 10", "--reward-range"),
        ("--benchmark ml1", "one task"),
    ],
)
def test_bad_flags(monkeypatch, capsys, tmp_path, flags, message):
    flags = f"--tasks push-v3 {flags}" if "--benchmark" not in flags else flags
    monkeypatch.setattr(sys, "argv", ["rl2_transformer_ml.py", "--run-dir", str(tmp_path / "run"), *flags.split()])
    with pytest.raises(SystemExit, match="2"):
        rl2.main()
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_training_hides_the_goal_fixes_it_within_a_trial_and_never_plays_a_test_task(tmp_path, monkeypatch):
    episodes = []

    class Recording(gymnasium.Wrapper):
        def step(self, action):
            obs, *outcome = self.env.step(action)
            assert not obs[36:].any()
            if self.unwrapped.curr_path_length == 12:
                episodes.append((type(self.unwrapped).__name__, self.unwrapped._last_rand_vec.tolist()))
            return obs, *outcome

    wrap(monkeypatch, Recording, "training_env")
    result = train_meta_rl(tmp_path)
    episodes = episodes[3:]  # the check of the environment plays each task once
    assert result["env_steps"] == 12 * len(episodes)  # so evaluation did not play `training_env`
    lockstep = [episodes[start : start + 4] for start in range(0, 32, 4)]
    assert lockstep[::2] == lockstep[1::2] and lockstep[0] != lockstep[2]
    assert {task for task, _ in episodes} == {"SawyerReachEnvV3", "SawyerPushEnvV3"}


class EndsEarly(gymnasium.Wrapper):
    """Terminates or truncates after 4 to 14 steps, by the goal and the action."""

    def step(self, action):
        obs, reward, _, _, info = self.env.step(action)
        limit = 4 + int(1e4 * abs(self.unwrapped._last_rand_vec[-3])) % 10 + int(action[0] > 0)
        ended = self.unwrapped.curr_path_length >= limit
        return obs, reward, ended and action[1] > 0, ended and action[1] <= 0, info


@pytest.mark.parametrize("wrapper", [gymnasium.Wrapper, EndsEarly])
@pytest.mark.parametrize("blind", [0, 1])
def test_evaluation_gives_the_agent_the_tokens_that_training_stored(tmp_path, monkeypatch, blind, wrapper):
    """Plays each stored trial's actions again."""
    starts, start = [], rl2.VectorEnv.start
    wrap(monkeypatch, wrapper)
    monkeypatch.setattr(rl2.VectorEnv, "start", lambda envs, *a, **k: (starts.extend(a[0]), start(envs, *a, **k))[1])
    train_meta_rl(tmp_path, *ONE_ROUND, "--episode-length", 11, "--blind-trials", blind)
    trials, agent = stored_trials(tmp_path), rl2.load_agent(tmp_path)
    assert trials["unplayed"].any() == trials["terminated"].any() == (wrapper is EndsEarly)
    for row, (task, goal, _) in enumerate(starts[:4]):
        agent.choose = lambda *_, actions=trials["action"][row]: actions[agent.num_tokens - 1]
        with new_envs() as envs:
            rl2.evaluate(agent, envs, {task: [goal]}, 1, 11, episodes=2, blind=bool(blind))
        length = 8 - int(trials["unplayed"][row])
        assert agent.num_tokens[0] == length
        assert torch.allclose(agent.memory[0, :length].float(), trials["tokens"][row, :length], atol=1e-5)


@pytest.mark.parametrize("flags", ["--traj-encoder rnn", "--traj-encoder mamba", "--context window", "--summary"])
def test_in_training_a_row_that_waits_for_the_others_remembers_only_its_own_steps(tmp_path, monkeypatch, flags):
    finished, finish = [], rl2.Rollout.finish
    wrap(monkeypatch, EndsEarly)
    monkeypatch.setattr(rl2.Rollout, "finish", lambda trials, obs: (finished.append(trials), finish(trials, obs))[1])
    train_meta_rl(tmp_path, *ONE_ROUND, *flags.split())
    stored, model = stored_trials(tmp_path), finished[0].learner.model
    assert len(stored["unplayed"].unique()) > 1
    for tokens, unplayed, played_memory in zip(stored["tokens"], stored["unplayed"], finished[0].memory, strict=True):
        memory = model.with_room(model.blank_memory(1), 8)
        with torch.no_grad():
            for index in range(8 - int(unplayed)):
                model.step(tokens[None, index], memory, torch.tensor([index]))
        assert torch.allclose(memory[0], played_memory, atol=1e-5)


class PaysByStep(Scripted):
    """Step n pays n. Reach terminates at step 4, and the other tasks go on."""

    def outcome(self, action):
        return float(self.steps), self.steps == 4 and "Reach" in str(self.unwrapped), False, False


@pytest.mark.parametrize(
    ("flags", "terminated", "to_best"),
    [
        ("", [0, 1, 0, 1], [4, 1, 4, 1]),
        ("--value-span trial --hindsight-span past", [0, 0, 0, 1], [0, 0, 4, 1]),  # only the trial's end is terminal
    ],
)
def test_a_trial_with_early_ends_matches_numbers_worked_by_hand(tmp_path, monkeypatch, flags, terminated, to_best):
    wrap(monkeypatch, PaysByStep)
    result = train_meta_rl(
        tmp_path, *ONE_ROUND, "--envs-per-task", 1, "--episode-length", 9, "--blind-trials", 0, *flags.split()
    )
    reach, push = ({name: array[row] for name, array in stored_trials(tmp_path).items()} for row in range(2))
    assert result["env_steps"] == 2 * 4 + 2 * 9 and learned(tmp_path)["statistics"]["steps"] == [8, 18]
    assert (reach["unplayed"], push["unplayed"]) == (2, 0)
    assert reach["reward"][:4].tolist() == pytest.approx([2, 4 / 3, 2, 4 / 3])  # the two steps that were cut off earn 0
    assert (5 * reach["tokens"][:5, -3]).tolist() == pytest.approx([0, 2, 4, 2, 4])  # the agent sees the mean of those played
    assert reach["tokens"][:5, -8].tolist() == [1, 0, 1, 0, 0]  # the flag of an episode's first observation
    assert reach["terminated"][:4].tolist() == terminated and not push["terminated"].any()
    assert reach["to_best"][:4, 0].tolist() == to_best
    assert push["reward"].tolist() == [2, 5, 8, 2, 5, 8]


@pytest.mark.parametrize(("span", "to_best"), [("trial", [3, 2, 1, 3, 2, 1]), ("past", [0, 0, 0, 3, 2, 1])])
def test_a_blind_episode_hides_its_rewards_from_tokens_and_not_from_the_replay(tmp_path, monkeypatch, span, to_best):
    wrap(monkeypatch, PaysByStep)
    flags = f"--episode-length 3 --action-repeat 1 --envs-per-task 20 --blind-trials 0.5 --hindsight-span {span}"
    train_meta_rl(tmp_path, *ONE_ROUND, *flags.split())
    trials = stored_trials(tmp_path)
    is_blind = trials["tokens"][:, -1, -1] > 0
    assert (trials["reward"] == torch.tensor([1, 2, 3, 1, 2, 3])).all() and 10 < is_blind.sum() < 30
    for tokens, blind in zip(trials["tokens"], is_blind, strict=True):
        assert (5 * tokens[:, -4]).tolist() == pytest.approx([0, 1, 2, 3, 0, 0, 0] if blind else [0, 1, 2, 3, 1, 2, 3])
    assert trials["to_best"][0, :, 0].tolist() == to_best  # the best reward came at an episode's last pose


def play(agent, obs, rewards, ends):
    agent.init()
    actions = []
    for step_obs, reward, end in zip(obs, rewards, ends, strict=True):
        actions.append(agent.adapt_action(step_obs)[0])
        agent.step(Timestep(step_obs, actions[-1], reward, np.zeros_like(end), end, {}))
    return np.array(actions)


def quick_agent(folder, finetune):
    return rl2.load_agent(folder, finetune=finetune, finetune_updates=4)


@pytest.mark.parametrize("finetune", [False, True])
def test_the_agent_ignores_the_goal_the_other_rows_and_earlier_trials(finished_meta_rl, finetune):
    agent, rng, random_state = quick_agent(finished_meta_rl, finetune), np.random.default_rng(0), torch.get_rng_state()
    obs, rewards, ends = rng.random((40, 3, 39)), rng.random((40, 3)), rng.random((40, 3)) < 0.1
    together = play(agent, obs, rewards, ends)
    obs[..., 36:] = 0
    for row in range(3):
        assert np.array_equal(play(agent, obs[:, [row]], rewards[:, [row]], ends[:, [row]]), together[:, [row]])
    assert torch.equal(torch.get_rng_state(), random_state)


def rehearse(agent, rewards):
    """Episodes that all show the same observations, with `rewards` (episode, step, row). Returns those, and the actions."""
    episodes, steps, rows = rewards.shape
    obs = np.random.default_rng(0).random((steps, rows, 39))
    ends = np.repeat(np.arange(episodes * steps)[:, None] % steps == steps - 1, rows, axis=1)
    actions = play(agent, np.tile(obs, (episodes, 1, 1)), rewards.reshape(-1, rows), ends)
    return obs, actions.reshape(episodes, steps, rows, 4)


def scored_actions(agent, obs):
    agent.adapt()
    agent.reset(np.ones(obs.shape[1], bool))
    return np.array([agent.eval_action(step_obs) for step_obs in obs])


@pytest.mark.parametrize("best", range(5))
@torch.no_grad()
def test_a_scored_episode_repeats_the_one_with_the_highest_peak_in_closed_loop(finished_meta_rl, best):
    agent, rewards = quick_agent(finished_meta_rl, finetune=True), 3 + np.random.default_rng(best).random((5, 12, 2))
    rewards[best, :, 0] = [1] * 6 + [6] * 3 + [2] * 3  # its mean is the lowest
    rewards[4 - best, :, 1] += 2
    obs, rehearsed = rehearse(agent, rewards)
    assert not torch.equal(*(tuner.actor.net[0].weight for tuner in agent.tuners))
    expected = np.stack([rehearsed[best, :, 0], rehearsed[4 - best, :, 1]], 1)
    for _ in range(2):
        assert np.array_equal(scored_actions(agent, obs), expected)
    obs[3] += 0.01
    moved = (scored_actions(agent, obs) != expected).any(2)  # (step, row)
    assert not moved[:3].any() and moved[3].all() and moved[4:].any(0).all()  # it reacts at once, and later from its memory


@pytest.mark.parametrize(("peak", "followed"), [(1, 1), (2, 2), (5, 3)])
def test_every_second_rehearsal_follows_the_best_to_its_peak_or_for_half_its_length(finished_meta_rl, peak, followed):
    rewards = np.ones((4, 6, 1))
    rewards[0, peak] = 5
    _, actions = rehearse(quick_agent(finished_meta_rl, finetune=True), rewards.repeat(3, axis=1))
    assert (actions[1:, ::3] == actions[0, ::3]).all((2, 3)).sum(1).tolist() == [0, followed, 0]


def test_with_no_episodes_the_finetuning_agent_acts_unadapted(finished_meta_rl):
    obs = np.random.default_rng(0).random((9, 2, 39))
    plain, tuned = (scored_actions(quick_agent(finished_meta_rl, finetune), obs) for finetune in (False, True))
    assert np.allclose(plain, tuned, atol=1e-5)


def test_finetuning_leaves_a_solved_trial_alone_and_needs_the_critics(finished_meta_rl):
    agent, ends = quick_agent(finished_meta_rl, finetune=True), np.repeat(np.arange(9)[:, None] % 3 == 2, 2, axis=1)
    play(agent, np.zeros((9, 2, 39)), np.tile([10.0, 1], (9, 1)), ends)
    assert [tuner.learner.updates for tuner in agent.tuners] == [0, 8]
    with pytest.raises(rl2.Refusal, match="needs the critics"):
        rl2.load_agent(REACH, finetune=True)


def test_finetuning_learns_from_a_termination_and_not_past_it(finished_meta_rl):
    agent, obs = quick_agent(finished_meta_rl, finetune=True), np.zeros((1, 39))
    for step in range(1, 10):  # an episode that terminates at step 4, one that is truncated after 4 more, and a third
        agent.adapt_action(obs)
        agent.step(Timestep(obs, None, np.array([3.0]), np.array([step == 4]), np.array([step == 8]), {}))
    _, _, reward, terminated, valid = agent.tuners[0].transitions
    assert torch.equal(reward, rl2.magnified(torch.tensor([3.0, 1, 3, 3]), agent.args))
    assert (terminated.tolist(), valid.tolist()) == ([0, 1, 0, 0], [1, 1, 1, 0])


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
    with new_envs() as ours:
        expected = rl2.evaluate(agent, ours, reach_goals(), 1, 11, 13, 3, blind=True)["return"]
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
    with pytest.raises(ValueError, match="add an axis"):
        agent.eval_action(obs[0])


def noise_in_actions(agent, episodes, steps):
    """The actions (episodes, actions, 4) of an agent whose policy is made to have a mean of 0, whatever it sees."""
    weights = agent.weights["actor"] if isinstance(agent, rl2.FinetuningAgent) else agent.actor.state_dict()
    weights["net.6.weight"].zero_()
    weights["net.6.bias"].zero_()
    rewards = np.linspace(0, 1, episodes * steps).reshape(episodes, steps, 1)
    _, actions = rehearse(agent, rewards)
    return actions[:, :: agent.args.action_repeat, 0]


@pytest.mark.parametrize(("episodes", "steps", "repeat"), [(10, 500, 1), (10, 500, 3), (40, 50, 1)])
def test_no_noise_of_a_trial_comes_twice_and_every_trial_has_the_same(finished_meta_rl, episodes, steps, repeat):
    agent = rl2.load_agent(finished_meta_rl, noise_correlation=0, action_repeat=repeat)
    agent.model.step = lambda tokens, memory, count: tokens.new_zeros(1, agent.model.state_size)
    noise = noise_in_actions(agent, episodes, steps).reshape(-1, 4)
    assert len(np.unique(noise, axis=0)) == len(noise) > 1000
    assert np.array_equal(noise_in_actions(agent, 1, steps)[0], noise[: len(noise) // episodes])


def test_a_rehearsal_has_new_noise_wherever_it_does_not_follow_the_best(finished_meta_rl):
    agent = rl2.load_agent(finished_meta_rl, finetune=True, finetune_updates=0, noise_correlation=0, action_repeat=1)
    noise = noise_in_actions(agent, episodes=3, steps=200)  # the third follows the second for 100 actions
    assert np.array_equal(noise[2, :100], noise[1, :100])
    assert len(np.unique(noise.reshape(-1, 4), axis=0)) == 500


def test_with_mean_actions_the_agent_has_no_noise(finished_meta_rl):
    assert noise_in_actions(rl2.load_agent(finished_meta_rl), 2, 6).all()
    assert not noise_in_actions(rl2.load_agent(finished_meta_rl, mean_actions=True), 2, 6).any()


@pytest.mark.parametrize("finetune", [False, True])
def test_a_copy_of_an_agent_goes_on_as_the_agent_does(finished_meta_rl, finetune):
    agent = quick_agent(finished_meta_rl, finetune)
    obs, _ = rehearse(agent, np.ones((2, 6, 2)))
    actions = []
    for each in (copy.deepcopy(agent), pickle.loads(pickle.dumps(agent)), agent):
        actions.append([each.adapt_action(step_obs)[0] for step_obs in obs])
    assert np.array_equal(actions[0], actions[2]) and np.array_equal(actions[1], actions[2])


def test_a_misspelt_option_of_load_agent_is_refused(finished_meta_rl):
    with pytest.raises(rl2.Refusal, match="did you mean 'finetune_updates'"):
        rl2.load_agent(finished_meta_rl, finetune=True, finetune_update=0)


def test_the_result_is_the_last_episode_on_the_test_split(tmp_path, monkeypatch):
    class Alternating(Scripted):
        """A test task succeeds in a trial's second episode, and a training task in its first."""

        def reset(self, seed):
            self.is_second = seed >= 50  # in evaluation, a first episode's seed is its goal's number
            return super().reset(seed=seed)

        def outcome(self, action):
            return 0.0, False, False, self.is_second == ("WindowClose" in str(self.unwrapped))

    wrap(monkeypatch, Alternating)
    train_meta_rl(tmp_path, *ONE_ROUND)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["train"]["by_episode"], result["train"]["by_task"]) == ([1, 0], {"reach-v3": 0, "push-v3": 0})
    assert (result["test"]["by_episode"], result["by_task"], result["success"]) == ([0, 1], {"window-close-v3": 1}, 1)
    assert result["protocol"] == "meta-rl/2-goals/12-steps/last-1-of-2-episodes"
    assert result["seen_in_training"] == {}


@pytest.mark.parametrize(("preset", "wrapper"), [("fast", None), ("plain", None), ("reference", None), ("fast", EndsEarly)])
def test_a_run_resumes_exactly_whatever_its_workers_and_evaluations(tmp_path, monkeypatch, preset, wrapper):
    if wrapper:
        wrap(monkeypatch, wrapper)
    train_meta_rl(tmp_path / "a", "--preset", preset, "--total-timesteps", 192)
    train_meta_rl(tmp_path / "a", "--preset", preset, "--eval-every", 0)
    train_meta_rl(tmp_path / "b", "--preset", preset, "--num-workers", 1)
    assert learned(tmp_path / "a") == learned(tmp_path / "b")


def test_the_reward_scales_survive_resuming_and_pass_to_a_warm_start(tmp_path):
    train_meta_rl(tmp_path / "a", *UNSCORED, "--scale-rewards", "--total-timesteps", 192)
    for name in "ab":
        train_meta_rl(tmp_path / name, *UNSCORED, "--scale-rewards")
    train_meta_rl(tmp_path / "unscaled", *UNSCORED)
    assert learned(tmp_path / "a") == learned(tmp_path / "b")
    assert learned(tmp_path / "a")["learner"] != learned(tmp_path / "unscaled")["learner"]

    parent = torch.load(tmp_path / "a/policy.pt")
    parent["tasks"]["best_return"][:] = 1000
    torch.save(parent, tmp_path / "a/policy.pt")
    train_meta_rl(tmp_path / "child", *UNSCORED, *ONE_ROUND, "--init-from", tmp_path / "a")
    assert torch.load(tmp_path / "child/policy.pt")["tasks"]["best_return"].tolist() == [1000, 1000]


def test_finetuning_scales_a_trials_rewards_as_training_would(tmp_path):
    train_meta_rl(tmp_path, *UNSCORED, *ONE_ROUND, "--scale-rewards", "--log-rewards", 0)
    agent = quick_agent(tmp_path, finetune=True)
    ends = np.repeat(np.arange(7)[:, None] == 5, 2, axis=1)
    play(agent, np.zeros((7, 2, 39)), np.tile([0.5, 4], (7, 1)), ends)
    for tuner in agent.tuners:
        assert tuner.sample().reward.unique().tolist() == pytest.approx([10], rel=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        "--hide-rl2s",
        "--show-goal",
        "--summary",
        "--whiten",
        "--recall-stride 2",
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


@pytest.mark.parametrize("preset", ["plain", "reference"])
def test_without_its_aids_the_script_trains_and_its_policy_loads_in_the_whole_script(tmp_path, preset):
    textbook = without_aids(rl2, tmp_path / "textbook_rl2.py")
    assert not hasattr(textbook, "FinetuningAgent")
    for steps in (96, 288):
        flags = [*TINY_META_RL, *UNSCORED, "--preset", preset, "--total-timesteps", steps, "--num-workers", 0]
        result = textbook.train(textbook.parse_args([*map(str, flags), "--run-dir", str(tmp_path / str(steps))]))
    assert result["env_steps"] == 288
    before, after = learned(tmp_path / "96")["learner"], learned(tmp_path / "288")["learner"]
    assert all(
        before[name] != after[name] for name in ("model.embed.0.weight", "actor.net.0.weight", "critics.nets.0.0.weight")
    )
    obs = np.random.default_rng(0).random((2, 39))
    assert np.array_equal(*(script.load_agent(tmp_path / "288").eval_action(obs) for script in (textbook, rl2)))


def test_the_policy_keeps_no_autograd_graph_while_it_acts(tmp_path, monkeypatch):
    tracked = []
    act = rl2.SquashedGaussian.act
    monkeypatch.setattr(
        rl2.SquashedGaussian, "act", lambda policy, noise: tracked.append(policy.mean.requires_grad) or act(policy, noise)
    )
    train_meta_rl(tmp_path, *UNSCORED, "--total-timesteps", 192)
    rehearse(quick_agent(tmp_path, finetune=True), np.ones((2, 6, 1)))
    assert set(tracked) == {False}


class HiddenSide(Scripted):
    """An episode's first action must go to the goal's side. Only the reward of its second action hints at the side."""

    def outcome(self, action):
        side = np.sign(self.goal[-3])
        solved = self.steps == 1 and action[0] * side > 0
        return 10.0 * (solved or (self.steps == 2 and side > 0)), False, False, solved


@pytest.mark.parametrize("preset", ["fast", "reference"])
def test_on_a_hidden_goal_the_second_episode_beats_the_first_and_needs_the_memory(tmp_path, monkeypatch, preset):
    wrap(monkeypatch, HiddenSide)
    flags = "--tasks reach-v3 --test-tasks --episode-length 3 --eval-episode-length 3 --action-repeat 1 --retry-noise 0 "
    flags += "--envs-per-task 20 --total-timesteps 7200 --buffer-size 7200 --steps-per-update 12 --batch-size 32 "
    flags += "--gammas 0.1 0.5 --num-bins 16 --num-critics 2 --learning-rate 3e-3 --warmup-updates 10 --tau 0.05 "
    train_meta_rl(tmp_path, "--preset", preset, *flags.split(), "--eval-every", 0)

    goals = reach_goals()["reach-v3"]
    both_sides = {"reach-v3": goals[[goals[:, -3].argmin(), goals[:, -3].argmax()]]}
    with new_envs() as envs:
        trial = rl2.load_agent(tmp_path), envs, both_sides, 2, 3
        assert rl2.evaluate(*trial, episodes=2, blind=True)["by_episode"] == [0.5, 1]
        assert rl2.evaluate(*trial, episodes=1, blind=True)["by_episode"] == [0.5]


# The evaluation protocols


class RecordingAgent:
    """Writes down what a protocol tells it."""

    def __init__(self):
        self.calls = []

    def init(self):
        self.calls.append("init")

    def adapt(self):
        self.calls.append("adapt")

    def adapt_action(self, observations):
        return np.zeros((len(observations), 4)), {}

    def step(self, timestep):
        self.calls.append((timestep.reward.tolist(), timestep.terminated.tolist(), timestep.truncated.tolist()))

    def reset(self, env_mask):
        self.calls.append(env_mask.tolist())

    def eval_action(self, observations):
        self.calls.append("act")
        return np.zeros((len(observations), 4))


class ReachSucceeds(Scripted):
    """Each step pays 2. Reach succeeds at step 3 alone, and the other tasks never do."""

    terminates = False

    def outcome(self, action):
        solved = self.steps == 3 and "Reach" in str(self.unwrapped)
        return 2.0, solved and self.terminates, False, solved


class EndsAtSuccess(ReachSucceeds):
    terminates = True


@pytest.fixture(scope="module")
def two_tasks():
    return rl2.goals_by_split(rl2.parse_args(["--tasks", "reach-v3", "push-v3"])).test


def test_the_official_protocol_gives_ten_episodes_of_rewards_then_none(monkeypatch, two_tasks):
    wrap(monkeypatch, ReachSucceeds)
    agent, no, yes = RecordingAgent(), [False, False], [True, True]
    with new_envs() as envs:
        scores = rl2.evaluate(agent, envs, two_tasks, 1, 4, 13, 3, blind=True)
    episode = [([2, 2], no, no)] * 3 + [([2, 2], no, yes)]
    adaptation = ["init", *episode * 10, "adapt", yes]
    assert agent.calls[: len(adaptation)] == adaptation
    # The first row's episodes end with its successes, after 3, 6 and 9 steps, and the second's after 4, 8 and 12.
    first, second, act = [True, False], [False, True], "act"
    scored = [act, act, act, first, act, second, act, act, first, act, act, second, act, first, act, act, act]
    assert agent.calls[len(adaptation) :] == scored
    assert (scores["success"], scores["by_episode"], scores["return"]) == (0.5, [0.5] * 13, 7)
    assert scores["protocol"] == "meta-rl/1-goals/4-steps/last-3-of-13-episodes/scored-without-rewards"


@pytest.mark.parametrize("workers", [0, 2])
def test_an_episode_that_ends_early_is_followed_at_once_by_the_next(monkeypatch, two_tasks, workers):
    wrap(monkeypatch, EndsAtSuccess)
    agent = RecordingAgent()
    with new_envs(workers) as envs:
        scores = rl2.evaluate(agent, envs, two_tasks, 1, 4, episodes=2)
    rewards, terminated, truncated = (np.array(column) for column in zip(*agent.calls[1:], strict=True))
    assert rewards.T.tolist() == [[2] * 6 + [0] * 2, [2] * 8]
    assert (np.argwhere(terminated).tolist(), np.argwhere(truncated).tolist()) == ([[2, 0], [5, 0]], [[3, 1], [7, 1]])
    assert scores["return_by_task"] == {"reach-v3": 6, "push-v3": 8} and "/4-steps/" in scores["protocol"]


@pytest.mark.parametrize("finetune", [False, True])
@pytest.mark.parametrize("protocol", [{}, {"blind": True}], ids=str)
def test_with_early_ends_a_trial_scores_as_it_does_alone(finished_meta_rl, monkeypatch, two_tasks, protocol, finetune):
    wrap(monkeypatch, EndsEarly)
    agent = quick_agent(finished_meta_rl, finetune)
    with new_envs() as envs:
        together = rl2.evaluate(agent, envs, two_tasks, 1, 12, 4, 2, **protocol)["return_by_task"]
        for task, goals in two_tasks.items():
            assert rl2.evaluate(agent, envs, {task: goals}, 1, 12, 4, 2, **protocol)["return"] == together[task]


def test_stopping_a_solved_last_episode_changes_neither_success_nor_return(monkeypatch, two_tasks):
    wrap(monkeypatch, ReachSucceeds)
    with new_envs() as envs:
        scores = rl2.evaluate(RecordingAgent(), envs, {"reach-v3": two_tasks["reach-v3"]}, 7, 9, episodes=2)
        assert envs.env_steps == 7 * 9 + 5 * 9 + 2 * 3
    assert (scores["by_episode"], scores["return"]) == ([1, 1], 18)


def test_the_protocol_names_the_time_limit_that_applied(tmp_path, monkeypatch):
    wrap(monkeypatch, lambda env: gymnasium.wrappers.TimeLimit(env, 7))
    result = train_meta_rl(tmp_path, *ONE_ROUND)
    assert (result["protocol"], result["env_steps"]) == ("meta-rl/2-goals/7-steps/last-1-of-2-episodes", 4 * 2 * 7)


def test_each_episode_of_a_trial_has_its_own_random_numbers_and_every_evaluation_the_same(monkeypatch):
    hands = []

    class RandomStart(gymnasium.Wrapper):
        def reset(self, **options):
            self.unwrapped.hand_init_pos = np.array([0, 0.6, 0.2]) + self.np_random.uniform(-0.05, 0.05, 3)
            obs, info = self.env.reset(**options)
            hands.append(tuple(obs[:3]))
            return obs, info

    goals = reach_goals()
    wrap(monkeypatch, RandomStart)
    with new_envs() as envs:
        for _ in range(2):
            rl2.evaluate(RecordingAgent(), envs, goals, 1, 1, 13, 3, blind=True)
    assert len(set(hands)) == 13 and hands[:13] == hands[13:]


# A changed problem, or a changed model


def resized(size):
    """Meta-World's numbers, cut short or followed by ones."""

    def wrapper(env):
        space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float64)
        return gymnasium.wrappers.TransformObservation(env, lambda obs: np.append(obs, np.ones(size))[:size], space)

    return wrapper


@pytest.mark.parametrize(
    ("wrapper", "shape", "flags"),
    [
        (resized(42), (42,), "--summary"),
        (resized(3), (3,), "--features raw"),
        (lambda env: gymnasium.wrappers.FrameStackObservation(env, 2), (2, 39), "--features raw"),
    ],
)
def test_observations_of_any_size_train_load_and_reach_the_networks(tmp_path, monkeypatch, wrapper, shape, flags):
    wrap(monkeypatch, wrapper)
    train_meta_rl(tmp_path, "--total-timesteps", 192, *flags.split())
    agent, obs = rl2.load_agent(tmp_path), np.zeros((2, *shape))
    obs.reshape(2, -1)[1, -1] = 1
    actions = agent.eval_action(obs)
    assert not np.array_equal(*actions)
    agent.init()
    assert np.array_equal(agent.eval_action(np.hstack([obs.reshape(2, -1), np.ones((2, 6))])), actions)


def reversed_numbers(env):
    return gymnasium.wrappers.TransformObservation(env, np.flip, gymnasium.spaces.Box(-np.inf, np.inf, (39,), np.float64))


@pytest.mark.parametrize("wrapper", [resized(3), reversed_numbers], ids=["fewer", "reversed"])
def test_the_summary_needs_metaworlds_observation(tmp_path, monkeypatch, wrapper):
    wrap(monkeypatch, wrapper)
    with pytest.raises(rl2.Refusal, match="--summary needs"):
        train_meta_rl(tmp_path, "--features", "raw", "--summary")


def test_a_buffer_that_early_ends_fill_too_soon_says_so_with_a_size_that_works(tmp_path, monkeypatch, capsys):
    train_meta_rl(tmp_path / "whole", *UNSCORED)  # 384 steps overflow the buffer of 240, as was asked for
    assert "warning" not in capsys.readouterr().err

    wrap(monkeypatch, lambda env: gymnasium.wrappers.TimeLimit(env, 3), "training_env")
    train_meta_rl(tmp_path / "short", *UNSCORED, "--total-timesteps", 240)
    [size] = re.findall(r"full after 72 steps.* hold 240 steps, train with --buffer-size (\d+)", capsys.readouterr().err)
    train_meta_rl(tmp_path / "larger", *UNSCORED, "--total-timesteps", 240, "--buffer-size", size)
    assert "warning" not in capsys.readouterr().err
    assert len(stored_trials(tmp_path / "larger")["task"]) * 2 * 3 == 240


def test_raw_observations_may_be_normalised_by_constants(tmp_path, monkeypatch):
    wrap(monkeypatch, lambda env: gymnasium.wrappers.TransformObservation(env, lambda obs: 2 * obs - 1, None))
    assert train_meta_rl(tmp_path, *ONE_ROUND, *UNSCORED, "--features", "raw")["env_steps"] == 96


@pytest.mark.parametrize("release", ["format1", "format2"])
def test_a_config_file_that_lacks_todays_aids_is_refused_and_does_not_turn_them_on(release):
    with pytest.raises(rl2.Refusal, match=r"upgrade\.py"):
        rl2.parse_args(["--config", str(ROOT / "tests/released" / release / "rl2_transformer_ml/config.json")])


def test_training_and_test_tasks_may_have_any_name(tmp_path, monkeypatch):
    classes = {"Far-Reach": "reach-v3", "my_push": "push-v3"}
    monkeypatch.setattr(rl2, "make_env", lambda task, args: rl2.lean_env(classes[task]))
    result = train_meta_rl(tmp_path, *ONE_ROUND, "--tasks", "Far-Reach", "--test-tasks", "my_push")
    assert (list(result["train"]["by_task"]), list(result["by_task"])) == (["Far-Reach"], ["my_push"])
    assert rl2.load_agent(tmp_path).task_names == ["Far-Reach"]


def test_a_goal_observable_class_trains_with_its_goal_hidden(tmp_path, monkeypatch):
    class GoalIsHidden(gymnasium.ObservationWrapper):
        def observation(self, obs):
            assert not obs[36:].any()
            return obs

    classes = metaworld.env_dict.ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE
    monkeypatch.setattr(rl2, "make_env", lambda task, args: GoalIsHidden(classes[f"{task}-goal-observable"](seed=0)))
    result = train_meta_rl(tmp_path, *ONE_ROUND, "--tasks", "reach-v3", "--test-tasks", "--final-eval-goals", 1)
    assert result["protocol"] == "meta-rl/1-goals/12-steps/last-1-of-2-episodes"


@pytest.mark.parametrize("preset", ["fast", "reference"])
@pytest.mark.parametrize(("reward", "reward_range"), [(-2.0, "-2,10"), (1e6, "0,1e6")])
def test_returns_outside_the_bins_are_refused_with_the_flag_that_widens_them(
    tmp_path, monkeypatch, capsys, preset, reward, reward_range
):
    wrap(monkeypatch, lambda env: gymnasium.wrappers.TransformReward(env, lambda _: reward), "training_env")
    with pytest.raises(rl2.Refusal, match="widen --reward-range"):
        train_meta_rl(tmp_path, "--preset", preset)
    train_meta_rl(tmp_path, "--preset", preset, "--reward-range", reward_range)
    assert "warning" not in capsys.readouterr().err


def test_returns_that_leave_the_bins_later_get_a_warning(tmp_path, monkeypatch, capsys):
    train_meta_rl(tmp_path, *ONE_ROUND)
    wrap(monkeypatch, lambda env: gymnasium.wrappers.TransformReward(env, lambda _: -2.0), "training_env")
    train_meta_rl(tmp_path, "--total-timesteps", 192)
    assert "warning at step 96: returns run from -33.7 to -33.7" in capsys.readouterr().err  # -1 / (1 - 0.99³)


def test_a_large_bonus_whose_returns_fit_the_bins_is_accepted(tmp_path, monkeypatch):
    class Bonus(Scripted):
        def outcome(self, action):
            return 300.0 * (self.steps == 5), self.steps == 5, False, self.steps == 5

    wrap(monkeypatch, Bonus)
    assert train_meta_rl(tmp_path, *ONE_ROUND)["return"] == 300


@pytest.mark.parametrize(
    ("layer", "method", "faulty", "flags"),
    [
        ("GruLayer", "step", lambda self, x, memory, count: x + self.cell(x, memory), "--traj-encoder rnn"),
        ("FeedForwardLayer", "forward", lambda self, x: x + x.flip(1), "--traj-encoder ff"),
        ("TrialAttentionLayer", "recall", lambda self, query, position, keys: query + keys.tokens.mean(), ""),
    ],
)
def test_a_layer_whose_step_disagrees_with_its_forward_is_refused(tmp_path, monkeypatch, layer, method, faulty, flags):
    monkeypatch.setattr(getattr(rl2, layer), method, faulty)
    with pytest.raises(rl2.Refusal, match=f"`step` and `forward` of {layer} disagree"):
        train_meta_rl(tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()


# Warm starts


def test_a_test_task_that_any_ancestor_trained_on_is_named_as_seen(finished_meta_rl, tmp_path, capsys):
    parent = shutil.copytree(finished_meta_rl, tmp_path / "parent")  # it trained on reach and push
    train_meta_rl(tmp_path / "child", *ONE_ROUND, "--init-from", parent, "--tasks", "soccer-v3")
    shutil.rmtree(parent)
    flags = "--tasks sweep-v3 --test-tasks push-v3 soccer-v3 window-close-v3".split()
    capsys.readouterr()
    result = train_meta_rl(tmp_path / "run", *ONE_ROUND, "--init-from", tmp_path / "child", *flags)
    expected = {"push-v3": "on other goals", "soccer-v3": "on other goals"}
    assert result["seen_in_training"] == read_evals(tmp_path / "run")[-1]["seen_in_training"] == expected
    printed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "is not a new task" in line]
    assert printed == list(expected)


def test_test_goals_that_an_ancestor_trained_on_are_named_as_seen(finished_meta_rl, tmp_path):
    goal_seed = read_config(finished_meta_rl)["goal_seed"] - 1  # ML1 tests on the next seed's goals
    flags = "--tasks", "reach-v3", "--test-tasks", "--goal-seed", goal_seed
    result = train_meta_rl(tmp_path, *ONE_ROUND, "--init-from", finished_meta_rl, *flags)
    assert result["seen_in_training"] == {"reach-v3": "perhaps on these goals"}


@pytest.mark.parametrize("flags", ["--retry-noise 0", "--eval-noise 0.5", "--reward-function-version v1"])
def test_a_warm_start_may_change_how_its_agent_explores_and_is_rewarded(finished_meta_rl, tmp_path, flags):
    train_meta_rl(tmp_path, *ONE_ROUND, "--init-from", finished_meta_rl, *flags.split())
    ours, theirs = (torch.load(folder / "policy.pt")["actor"] for folder in (tmp_path, finished_meta_rl))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

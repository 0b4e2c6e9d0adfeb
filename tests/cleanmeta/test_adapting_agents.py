"""What MAML and PEARL have in common: agents that record episodes, and learn from them in `adapt()`."""

import copy
import json
import pickle
from contextlib import closing, contextmanager

import gymnasium
import metaworld
import numpy as np
import pytest
import torch
from helpers import (
    TINY_RUNS,
    UNSCORED,
    call,
    learned,
    maml,
    needs_cuda,
    on_each,
    pearl,
    read_config,
    rl2,
    train_with,
    without_aids,
    wrap_envs,
)
from metaworld.evaluation import Timestep, metalearning_evaluation

from benchmark import evaluate

both = on_each([maml, pearl])
OBS = np.random.default_rng(0).uniform(-1, 1, (24, 3, 39))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folders = {script: tmp_path_factory.mktemp("finished") / "run" for script in (maml, pearl)}
    for script, folder in folders.items():
        train_with(script, folder, "--eval-every", 0)
    return folders


@contextmanager
def new_envs(script):
    simulator = script.Simulator(script.make_env, script.training_env, script.Args())
    with closing(script.Workers(simulator, num_workers=0)) as workers:
        yield script.VectorEnv(workers)


def reach_test_goals(script):
    return script.goals_by_split(script.parse_args(["--benchmark", "reach-v3"])).test


def adapted_actions(agent, rows, steps=24):
    """Each row's episodes have their own length, and its rewards depend on its actions."""
    agent.init()
    for step, obs in enumerate(OBS[:steps, rows], 1):
        actions, extras = agent.adapt_action(obs)
        rewards = actions[:, 0] + obs[:, 0]
        terminated = step % (5 + rows) == 0
        agent.step(Timestep(obs, actions, rewards, terminated, np.zeros(len(rows)), extras))
    agent.adapt()
    return agent.eval_action(OBS[0, rows])


@on_each([maml, pearl, rl2])
@pytest.mark.parametrize("benchmark", ["reach-v3", "ml10", "ml45"])
def test_the_plain_preset_has_no_hand_made_aids(script, benchmark):
    args = dict(script.parse_args(["--benchmark", benchmark, "--preset", "plain"]))
    plain = dict(features="raw", action_repeat=1, episode_length=500, protocol="official", show_goal=False, train_goals=50)
    plain |= dict(focus=0, hindsight_weight=0, retry_noise=0, log_rewards=0, noise_correlation=0, summary=False)
    assert {name: args.get(name, value) for name, value in plain.items()} == plain
    assert script is rl2 or script.parse_args([]).preset == "plain"


@both
def test_with_no_data_adapting_changes_nothing_and_init_undoes_it(script, runs):
    agent = script.load_agent(runs[script])
    rows = np.arange(3)
    unadapted = agent.eval_action(OBS[0])
    agent.adapt()
    assert np.array_equal(agent.eval_action(OBS[0]), unadapted)
    assert not np.isclose(adapted_actions(agent, rows), unadapted).all(1).any()
    assert np.array_equal(adapted_actions(agent, rows, steps=0), unadapted)


@both
def test_a_trial_does_not_depend_on_the_others_or_on_their_order(script, runs):
    agent = script.load_agent(runs[script])
    random_state = torch.get_rng_state()
    together = adapted_actions(agent, np.arange(3))
    assert np.allclose(adapted_actions(agent, np.array([2, 0])), together[[2, 0]], atol=1e-6)
    assert torch.equal(torch.get_rng_state(), random_state)


@both
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_agent_adapts_where_gradients_are_switched_off(script, runs, mode):
    agent = script.load_agent(runs[script])
    expected = adapted_actions(agent, np.arange(3))
    with mode():
        assert np.array_equal(adapted_actions(agent, np.arange(3)), expected)
        assert np.array_equal(adapted_actions(script.load_agent(runs[script]), np.arange(3)), expected)


def pickled(agent):
    return pickle.loads(pickle.dumps(agent))


@both
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_of_an_agent_acts_alike_and_learns_apart(script, runs, duplicate):
    agent = script.load_agent(runs[script])
    new_copy = duplicate(agent)
    adapted = adapted_actions(agent, np.arange(3))
    adapted_copy = duplicate(agent)
    assert np.array_equal(adapted_actions(new_copy, np.arange(3)), adapted)
    agent.init()
    assert np.array_equal(adapted_copy.eval_action(OBS[0]), adapted)


@both
def test_however_long_a_trial_is_its_noise_never_repeats(script):
    noise = script.FixedNoise(4, seed=0)
    first = noise.at(np.arange(10))
    drawn = noise.at(np.arange(100_000))
    assert len(drawn.unique()) == drawn.numel()
    assert torch.equal(drawn[:10], first) and torch.equal(script.FixedNoise(4, seed=0).at(np.array([99_999])), drawn[-1:])


@both
def test_each_episode_of_a_trial_explores_differently_and_a_new_trial_repeats_them(script, runs):
    agent = script.load_agent(runs[script])
    trials = []
    for _ in range(2):
        agent.init()
        first_actions = []
        for _ in range(120):
            agent.reset(np.ones(1, bool))
            first_actions.append(tuple(agent.adapt_action(OBS[0, :1])[0][0]))
        trials.append(first_actions)
    assert trials[0] == trials[1]
    assert len(set(trials[0])) >= 115  # a few are clipped to the same corner


def test_pearls_belief_is_the_prior_until_it_adapts(runs):
    agent = pearl.load_agent(runs[pearl])
    agent.reset(np.ones(3, bool))
    assert agent.belief.mean.tolist() == [[0] * 7] * 3 and agent.belief.stddev.tolist() == [[1] * 7] * 3
    adapted_actions(agent, np.arange(3))
    assert len(agent.belief.mean.unique(dim=0)) == 3 and (agent.belief.stddev < 1).all()
    assert not agent.belief.mean.requires_grad


@both
@pytest.mark.parametrize("adaptation_episodes", [0, 1, 3])
def test_an_agent_adapts_on_any_number_of_episodes(script, runs, adaptation_episodes):
    agent = script.load_agent(runs[script])
    unadapted = agent.eval_action(OBS[0, :2])
    with new_envs(script) as envs:
        scores = script.evaluate(agent, envs, reach_test_goals(script), 2, 6, episodes=adaptation_episodes + 1, blind=True)
    assert len(scores["by_episode"]) == adaptation_episodes + 1 and np.isfinite(scores["return"])
    assert np.array_equal(agent.eval_action(OBS[0, :2]), unadapted) == (adaptation_episodes == 0)


@both
def test_a_batch_of_the_wrong_shape_is_named(script, runs):
    agent = script.load_agent(runs[script])
    with pytest.raises(ValueError, match="rows of 39 numbers"):
        agent.eval_action(np.zeros(39))
    agent.eval_action(OBS[0])
    with pytest.raises(ValueError, match="call init"):
        agent.eval_action(OBS[0, :2])


@both
@pytest.mark.parametrize("recurrent_info", [False, True])
def test_metaworlds_evaluator_and_ours_give_one_return(script, runs, reach_benchmark, recurrent_info):
    options = dict(total_tasks_per_cls=1, split="test", max_episode_steps=11, recurrent_info_in_obs=recurrent_info)
    theirs = metaworld._make_ml_envs_inner(reach_benchmark, 1, seed=42, **options)
    agent = script.load_agent(runs[script])
    with new_envs(script) as ours:
        expected = script.evaluate(agent, ours, reach_test_goals(script), 1, 11, **script.OFFICIAL)["return"]
    assert metalearning_evaluation(agent, theirs, num_evals=1)[1] == pytest.approx(expected, abs=0.006)


class EndsEarly(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, _, _, info = self.env.step(action)
        ended = self.unwrapped.curr_path_length >= 4 + int(1e4 * abs(self.unwrapped._last_rand_vec[-3])) % 10
        return obs, reward, ended and action[1] > 0, ended and action[1] <= 0, info


@pytest.mark.parametrize("wrapper", [gymnasium.Wrapper, EndsEarly])
def test_the_agent_records_what_training_would(tmp_path, monkeypatch, wrapper):
    """Plays the actions of each stored episode again."""
    starts = []
    start_episode = pearl.start_episode

    def noting_start_episode(env, args, start):
        starts.append(start)
        return start_episode(env, args, start)

    wrap_envs(monkeypatch, pearl, wrapper)
    monkeypatch.setattr(pearl, "start_episode", noting_start_episode)
    train_with(pearl, tmp_path, *UNSCORED, "--total-timesteps", 1, "--episode-length", 11, "--action-repeat", 3)
    training_starts = [start for start in starts if start.seed > 10**5]  # those of checks and evaluations are small
    stored = torch.load(next(tmp_path.glob("replay/*")))["episodes"]
    agent = pearl.load_agent(tmp_path)
    assert stored["terminated"].any() == (not stored["played"].all()) == (wrapper is EndsEarly)
    for row, (task, goal, _) in enumerate(training_starts[:4]):
        agent.choose = lambda *_, actions=stored["action"][row]: actions[agent.begun - 1, agent.steps // 3].double()
        with new_envs(pearl) as envs:
            pearl.evaluate(agent, envs, {task: [goal]}, 1, 11, episodes=2)
        played = stored["played"][row] > 0
        for name, seen in agent.seen._asdict().items():
            assert torch.allclose(seen[0, :, :4][played].float(), stored[name][row, :, :4][played], atol=1e-6), name
        assert torch.equal(agent.seen.played[0] > 0, played)


class HiddenSide(gymnasium.Wrapper):
    """Plays no physics. It pays for pushing towards the side of the hidden goal."""

    def reset(self, **options):
        self.env.reset(**options)
        return np.zeros(39), {}

    def step(self, action):
        push = action[0] * np.sign(self.unwrapped._last_rand_vec[-3])
        return np.zeros(39), 1 + push, False, False, {"success": push > 0.2}


@both
def test_on_a_hidden_goal_it_succeeds_only_after_adapting(script, tmp_path, monkeypatch):
    wrap_envs(monkeypatch, script, HiddenSide)
    flags = "--tasks reach-v3 --test-tasks --envs-per-task 10 --gamma 0 --no-whiten "
    if script is maml:
        flags += "--total-timesteps 720 --inner-lr 0.5"
    else:
        flags += "--total-timesteps 2400 --steps-per-update 6 --pairs-per-batch 10 --reward-scale 1 --learning-rate 3e-3 "
        flags += "--encoder-width 32 --critic-width 32 --actor-width 32 --buffer-size 2400"
    train_with(script, tmp_path, *UNSCORED, *flags.split())
    goals = reach_test_goals(script)["reach-v3"]
    both_sides = {"reach-v3": goals[[goals[:, -3].argmin(), goals[:, -3].argmax()]]}
    with new_envs(script) as envs:
        trial = script.load_agent(tmp_path), envs, both_sides, 2, 12
        assert script.evaluate(*trial, **script.OFFICIAL)["success"] == 1
        assert script.evaluate(*trial, episodes=1, blind=True)["success"] <= 0.5


@both
def test_without_its_aids_the_script_trains_the_same_unwhitened_run(script, tmp_path):
    textbook = without_aids(script, tmp_path / "textbook.py")
    assert not hasattr(textbook, "Whitening")
    flags = [*map(str, UNSCORED), "--no-whiten", "--num-workers", "0"]
    textbook.train(textbook.parse_args([*TINY_RUNS[script], *flags, "--run-dir", str(tmp_path / "textbook")]))
    train_with(script, tmp_path / "whole", *flags)
    assert learned(tmp_path / "textbook") == learned(tmp_path / "whole")


@both
def test_a_normalising_wrapper_is_refused_and_the_flag_that_is_named_works(script, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(script.Refusal, match="normalise with --whiten"):
        wrap_envs(patch, script, gymnasium.wrappers.NormalizeObservation)
        train_with(script, tmp_path, "--no-whiten")
    train_with(script, tmp_path, *UNSCORED, "--whiten")
    assert script.load_agent(tmp_path).policy.whitening.count == 288


@both
def test_a_run_that_records_an_unused_warm_start_option_resumes_but_a_warm_started_one_only_loads(script, tmp_path):
    train_with(script, tmp_path, *UNSCORED, "--total-timesteps", 96)
    config = read_config(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({**config, "init_from": "parent", "frozen_rounds": 5}))
    assert script.load_agent(tmp_path).eval_action(OBS[0]).shape == (3, 4)
    with pytest.raises(script.Refusal, match=r"its own .*script\.py"):
        train_with(script, tmp_path, *UNSCORED)
    (tmp_path / "config.json").write_text(json.dumps({**config, "init_from": None, "frozen_rounds": 5}))
    assert train_with(script, tmp_path, *UNSCORED)["env_steps"] == 288


@both
def test_evaluate_refuses_a_protocol_that_never_calls_adapt(script, runs, capsys):
    assert call(evaluate, runs[script], "--protocol", "trial") == 2
    assert "--protocol official" in capsys.readouterr().err


@needs_cuda
@both
@pytest.mark.parametrize("flags", ["", "--compile --amp"])
def test_cuda_trains_resumes_and_loads_on_the_cpu(script, tmp_path, flags):
    torch.compiler.reset()
    flags = ["--device", "cuda", *flags.split()]
    if script is pearl:
        flags += ["--steps-per-update", 4]  # enough updates to record both CUDA graphs, and to replay them
    train_with(script, tmp_path, *flags)
    assert train_with(script, tmp_path, *flags, "--total-timesteps", 480)["env_steps"] == 480
    assert np.isfinite(adapted_actions(script.load_agent(tmp_path), np.arange(3))).all()

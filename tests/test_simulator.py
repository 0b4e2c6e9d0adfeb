"""The lean simulator against unmodified Meta-World."""

import multiprocessing
import pickle
import subprocess
import sys
import warnings

import metaworld
import numpy as np
import pytest
from helpers import ROOT
from metaworld.policies import ENV_POLICY_MAP
from metaworld.utils import reward_utils
from scipy.spatial.transform import Rotation

from cleanmeta import mtsac_mt as sac


def stock_episodes(name, goals, show_goal, lengths, version="v2"):
    """(first observation, [(action, observation, reward, success), ...]) for each goal, under a noisy expert."""
    warnings.simplefilter("ignore")
    env, expert, rng = (
        metaworld.ALL_V3_ENVIRONMENTS[name](reward_function_version=version),
        ENV_POLICY_MAP[name](),
        np.random.default_rng(0),
    )
    episodes = []
    for goal, length in zip(goals, lengths, strict=True):
        env.set_task(
            metaworld.Task(name, pickle.dumps(dict(env_cls=type(env), rand_vec=goal, partially_observable=not show_goal)))
        )
        first = obs = env.reset()[0]
        steps = []
        for _ in range(length):
            action = expert.get_action(np.concatenate([obs[:36], env._target_pos])) + 0.2 * rng.normal(size=4)
            action = action.clip(-1.1, 1.1).astype(np.float32)  # a little out of range, which stock clips only in part
            obs, reward, _, _, info = env.step(action)
            steps.append((action, obs, float(reward), bool(info["success"])))
        episodes.append((first, steps))
    return episodes


@pytest.fixture(scope="module")
def stock_process():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield pool


@pytest.mark.parametrize("show_goal", [True, False])
@pytest.mark.parametrize("name", sac.SUITES["mt50"])
def test_equals_stock(stock_process, name, show_goal):
    (task,), (goals,) = sac.make_tasks([name], 7, show_goal, one_stream=False)
    expected = stock_process.apply(stock_episodes, (name, goals[:2], show_goal, (200, 100) if show_goal else (100, 40)))
    used = task.reset(goals[0])  # so that the first episode below comes from the cache, after use
    task.step(used, np.ones(4, np.float32), repeat=5)
    episodes = [task.reset(goal) for goal in goals[:2]]
    for episode, (first, _) in zip(episodes, expected, strict=True):
        assert np.abs(episode.obs - first).max() <= 1e-9
        assert episode.obs[36:].any() == show_goal
    for step in range(len(expected[0][1])):  # in turns, as they share one simulator
        for episode, (_, steps) in zip(episodes, expected, strict=True):
            if step < len(steps):
                action, obs, reward, success = steps[step]
                assert task.step(episode, action) == (pytest.approx(reward, abs=1e-9, rel=0), success)
                assert np.abs(episode.obs - obs).max() <= 1e-9


@pytest.mark.parametrize("name", sac.SUITES["mt50"])
def test_v1_equals_stock_in_a_plain_loop(stock_process, name):
    """v1 rewards keep state, so this also plays the lean environment as a wrapper would: with real resets, and no sharing."""
    (task,), (goals,) = sac.make_tasks([name], 7, True, False, sac.Args(reward_function_version="v1"))
    expected = stock_process.apply(stock_episodes, (name, goals[:2], True, (150, 40), "v1"))
    for goal, (first, steps) in zip(goals, expected, strict=False):
        episode = task.reset(goal)
        assert np.abs(episode.obs - first).max() <= 1e-9
        for action, obs, reward, success in steps:
            assert task.step(episode, action) == (pytest.approx(reward, abs=1e-9, rel=1e-12), success)
            assert np.abs(episode.obs - obs).max() <= 1e-9


def test_a_sparse_reward_is_ten_on_a_success(stock_process):
    (task,), (goals,) = sac.make_tasks(["drawer-close-v3"], 7, True, False, sac.Args(reward_function_version="sparse"))
    ((_, steps),) = stock_process.apply(stock_episodes, ("drawer-close-v3", goals[:1], True, (150,)))
    episode = task.reset(goals[0])
    rewards = [task.step(episode, action)[0] for action, *_ in steps]
    assert rewards == [10 * success for *_, success in steps] and set(rewards) == {0, 10}


def test_the_lean_environment_takes_stocks_tasks_and_has_its_time_limit():
    env, stock = sac.make_env("reach-v3", sac.Args()), metaworld.ALL_V3_ENVIRONMENTS["reach-v3"]()
    goal = metaworld.Task(
        "reach-v3",
        pickle.dumps(dict(env_cls=type(stock), rand_vec=np.array([0, 0.6, 0, 0, 0.9, 0.2]), partially_observable=False)),
    )
    env.set_task(goal)
    assert env.reset()[0][36:].tolist() == [0, 0.9, 0.2]
    assert [env.step(np.zeros(4, np.float32))[3] for _ in range(500)] == [False] * 499 + [True]
    with pytest.raises(AssertionError):
        sac.make_env("push-v3", sac.Args()).set_task(goal)


@pytest.mark.parametrize("name", sac.SUITES["mt50"])
def test_an_episode_can_change_simulators_at_any_step(name):
    home, *others = (sac.make_task(name, True, sac.Args()) for _ in range(3))
    rng, expert, goal = np.random.default_rng(0), ENV_POLICY_MAP[name](), home.draw_goals(np.random.RandomState(0))[0]
    settled, copies = home.reset(goal), [task.reset(goal) for task in others]
    state, obs = np.zeros(len(settled.physics) + 5), settled.obs
    for step in range(50):
        with warnings.catch_warnings(action="ignore"):
            action = (expert.get_action(obs.copy()) + 0.2 * rng.normal(size=4)).astype(np.float32)
        task, episode = others[step % 2], copies[step % 2]
        if step:
            task.restore(episode, state, obs)
        assert task.step(episode, action, 3) == home.step(settled, action, 3)
        assert np.array_equal(obs := episode.obs, settled.obs)
        task.save(state)


def vectors(stock_tasks):
    return np.concatenate([pickle.loads(task.data)["rand_vec"] for task in stock_tasks])


def drawn(names, seed, one_stream):
    return np.concatenate([goals.ravel() for goals in sac.make_tasks(names, seed, True, one_stream)[1]])


def test_a_suite_has_stocks_goals():
    assert np.array_equal(drawn(sac.SUITES["mt10"], 42, True), vectors(metaworld.MT10(seed=42).train_tasks))


def test_a_custom_set_has_the_goals_of_mt1_and_another_seed_has_others():
    names = ["box-close-v3", "soccer-v3"]
    stock = np.concatenate([vectors(metaworld.MT1(name, seed=3).train_tasks) for name in names])
    assert np.array_equal(drawn(names, 3, False), stock)
    assert not np.array_equal(drawn(names, 4, False), stock)


def test_a_repeated_action_equals_single_steps():
    (task,), (goals,) = sac.make_tasks(["push-v3"], 0, True, False)
    held, single = task.reset(goals[0]), task.reset(goals[0])
    for action in np.random.default_rng(0).uniform(-1, 1, (20, 4)).astype(np.float32):
        assert task.step(held, action, 3)[0] == pytest.approx(sum(task.step(single, action)[0] for _ in range(3)), rel=1e-14)
        assert np.array_equal(held.obs, single.obs)


def test_scalar_helpers_equal_the_originals():
    for rotation in Rotation.random(300, rng=0):
        matrix = rotation.as_matrix()
        assert sac.rotation_from_matrix(matrix).as_quat() == pytest.approx(Rotation.from_matrix(matrix).as_quat(), abs=1e-12)
    for x, low, width, margin in np.random.default_rng(0).uniform(0, 1, (300, 4)).round(1):  # rounding hits the edges
        for sigmoid in ("gaussian", "long_tail"):
            arguments = x, (low, low + width), margin, sigmoid
            assert sac.scalar_tolerance(*arguments) == pytest.approx(reward_utils.tolerance(*arguments), abs=1e-12)


def test_nothing_in_metaworld_or_the_process_changes(finished):
    program = f"""
import os, signal, sys, metaworld, numpy, torch
def state():
    modules = [module for name, module in sys.modules.items() if name.startswith("metaworld")]
    spaces = [vars(module) for module in modules]
    spaces += [vars(value) for space in spaces for value in space.values() if isinstance(value, type)]
    return ([{{name: id(value) for name, value in space.items() if name != "__warningregistry__"}} for space in spaces],
            torch.get_num_threads(), torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(),
            signal.getsignal(signal.SIGTERM), os.listdir())
before = state()
from cleanmeta import mtsac_mt
mtsac_mt.load_agent({str(finished)!r})
mtsac_mt.make_tasks(["stick-push-v3"], 0, True, False)
assert state() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)

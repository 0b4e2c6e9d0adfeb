"""The vector environment, and evaluation on it."""

import os
import signal
from contextlib import closing

import numpy as np
import psutil
import pytest

from cleanmeta import mtsac_mt as sac

NAMES = ["reach-v3", "push-v3", "bin-picking-v3"]


@pytest.fixture(scope="module")
def world():
    return sac.make_tasks(NAMES, 0, True, False)


def play(world, workers, busy_seconds):
    rng, history = np.random.default_rng(0), []
    with closing(sac.VectorEnv(*world, capacity=7, num_workers=workers)) as envs:
        for rows in (7, 2, 5):
            history.append(envs.reset(rng.integers(3, size=rows), rng.integers(4, size=rows), busy_seconds))
            for _ in range(10):
                envs.step_async(rng.uniform(-1, 1, (rows, 4)), repeat=2)
                history += envs.step_wait()
    return np.concatenate([part.ravel() for part in history])


@pytest.mark.parametrize(("workers", "busy_seconds"), [(1, 0), (1, 10), (3, 0.001)])
def test_outcome_does_not_depend_on_who_steps(world, workers, busy_seconds):
    assert np.array_equal(play(world, workers, busy_seconds), play(world, 0, 0))


def test_an_idle_caller_simulates_and_a_busy_one_does_not(world):
    with closing(sac.VectorEnv(*world, capacity=6, num_workers=2)) as envs:
        envs.reset(np.zeros(6, int), np.zeros(6, int))
        assert np.bincount(envs.rows["owner"]).tolist() == [2, 2, 2]
        envs.reset(np.zeros(6, int), np.zeros(6, int), busy_seconds=10)
        assert np.bincount(envs.rows["owner"]).tolist() == [0, 3, 3]


def test_a_dead_or_failing_worker_is_named(world):
    with closing(sac.VectorEnv(*world, capacity=2, num_workers=1)) as envs:
        with pytest.raises(sac.Fault, match="IndexError"):
            envs.reset(np.zeros(2, int), np.full(2, 99), busy_seconds=10)
        os.kill(envs.workers[0].pid, signal.SIGKILL)
        with pytest.raises(sac.Fault, match="died with exit code -9"):
            envs.reset(np.zeros(2, int), np.zeros(2, int))


@pytest.mark.parametrize("cores", [1, 2, 3, 64])
@pytest.mark.parametrize(("threads", "workers"), [(1, None), (1, 0), (2, None), (1, 8), (99, 99)])
def test_threads_and_workers_fit_the_cores(monkeypatch, cores, threads, workers):
    set_threads = []
    monkeypatch.setattr(sac, "usable_cores", lambda: cores)
    monkeypatch.setattr(sac.torch, "set_num_threads", set_threads.append)
    started = sac.share_cores(sac.Args(torch_threads=threads, num_workers=workers), num_envs=20)
    assert set_threads[0] >= 1 and set_threads[0] + started <= cores
    assert started == 0 or workers != 0


class ToyTask:
    """Only goal 0 is ever solved, and only at its third step. Every step pays 2."""

    def reset(self, goal):
        return sac.Episode({"goal": goal, "step": 0}, None, None, None, np.zeros(39))

    def step(self, episode, action, repeat):
        episode.attributes["step"] += 1
        return 2.0, episode.attributes == {"goal": 0, "step": 3}


class StillAgent:
    def reset(self, env_mask):
        pass

    def eval_action(self, observations):
        return np.zeros((len(observations), 4))


@pytest.mark.parametrize("capacity", [1, 2, 3, 5, 16])
def test_one_goal_of_five_scores_a_fifth(capacity):
    envs = sac.VectorEnv([ToyTask(), ToyTask()], [np.arange(5), np.arange(1, 6)], capacity, 0)
    scores = sac.evaluate(StillAgent(), envs, ["a", "b"], num_goals=5, horizon=7)
    assert scores["by_task"] == {"a": 0.2, "b": 0.0}
    assert (scores["success"], scores["return"]) == (0.1, 14)  # whole episodes, raw rewards


def test_stopping_solved_episodes_changes_neither_success_nor_return():
    envs = sac.VectorEnv([ToyTask()], [np.array([0, 1, 1, 1, 1, 0, 0, 1])], 8, 0)
    scores = sac.evaluate(StillAgent(), envs, ["a"], num_goals=8, horizon=7)
    assert (scores["success"], scores["return"]) == (3 / 8, 14)
    assert envs.rows["steps"].tolist() == [7, 7, 7, 7, 7, 3, 3, 7]


@pytest.mark.parametrize(("horizon", "success"), [(2, 0), (3, 1), (9, 1)])
def test_success_at_any_step_within_the_horizon_counts(horizon, success):
    envs = sac.VectorEnv([ToyTask()], [np.arange(1)], 1, 0)
    assert sac.evaluate(StillAgent(), envs, ["a"], 1, horizon)["success"] == success


def test_memory_is_flat_across_evaluations(world):
    envs, sizes = sac.VectorEnv(*world, capacity=9, num_workers=0), []
    for _ in range(25):
        sac.evaluate(StillAgent(), envs, NAMES, 3, 5)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[2] < 1e6

"""The vector environment, and evaluation on it."""

import gc
import itertools
import os
import signal
import weakref
from contextlib import closing

import numpy as np
import psutil
import pytest

from cleanmeta import mtsac_mt as sac
from cleanmeta import template

NAMES = ["reach-v3", "push-v3", "bin-picking-v3"]


@pytest.fixture(scope="module")
def world():
    return sac.make_tasks(NAMES, 0, True, False)


def play(world, workers, caller_waits=(False,)):
    """Also returns who stepped each row. A caller that waits leaves all rows to the workers."""
    rng, history, owners, waits = np.random.default_rng(0), [], [], itertools.cycle(caller_waits)
    with closing(sac.VectorEnv(*world, capacity=7, num_workers=workers)) as envs:
        for rows in (7, 2, 5):
            history.append(envs.reset(rng.integers(3, size=rows), rng.integers(4, size=rows)))
            for _ in range(10):
                envs.step_async(rng.uniform(-1, 1, (rows, 4)), repeat=rng.integers(3, size=rows))
                if next(waits):
                    assert all(pipe.poll(60) for pipe in envs.pipes)
                history += envs.step_wait()
                owners += envs.rows["owner"].tolist()
    return np.concatenate([part.ravel() for part in history]), set(owners)


@pytest.mark.parametrize(("workers", "caller_waits"), [(1, [False]), (1, [True, False]), (3, [False, False, True])])
def test_outcome_does_not_depend_on_who_steps(world, workers, caller_waits):
    assert np.array_equal(play(world, workers, caller_waits)[0], play(world, 0)[0])


def test_workers_take_the_rows_of_a_busy_caller(world):
    assert play(world, 2, caller_waits=[True])[1] - {-1} in ({1}, {2}, {1, 2})


def test_garbage_collection_leaves_forked_memory_shared(world):
    gc.collect()  # empties the free lists that earlier tests filled, which a collection also writes to
    with closing(sac.VectorEnv(*world, capacity=2, num_workers=1)) as envs:
        envs.reset(np.zeros(2, int), np.zeros(2, int))
        private = psutil.Process().memory_full_info().uss
        gc.collect()
        assert psutil.Process().memory_full_info().uss - private < 10e6


def test_older_garbage_is_collected_after_closing(world):
    class Cycle:
        def __init__(self):
            self.itself = self

    cycle = Cycle()
    watched = weakref.ref(cycle)
    with closing(sac.VectorEnv(*world, capacity=2, num_workers=1)):
        del cycle
    gc.collect()
    assert watched() is None


def test_the_caller_takes_the_rows_of_a_slow_worker(world):
    with closing(sac.VectorEnv(*world, capacity=4, num_workers=1)) as envs:
        envs.reset(np.zeros(4, int), np.zeros(4, int))
        os.kill(envs.workers[0].pid, signal.SIGSTOP)
        os.waitpid(envs.workers[0].pid, os.WUNTRACED)
        envs.step_async(np.ones((4, 4)))
        envs._execute(0, b"step")
        os.kill(envs.workers[0].pid, signal.SIGCONT)
        envs.step_wait()
        assert envs.rows["owner"].tolist() == [0, 0, 0, 0]


def test_two_processes_that_claim_one_row_write_the_same_outcome(world):
    with closing(sac.VectorEnv(*world, capacity=3, num_workers=1)) as envs:
        envs.reset(np.arange(3), np.zeros(3, int))
        for action in np.random.default_rng(0).uniform(-1, 1, (5, 3, 4)):
            envs.step_async(action, repeat=2)
            assert envs.pipes[0].poll(60)
            workers_rows, envs.rows["waiting"] = envs.rows.copy(), True
            envs.step_wait()
            assert (workers_rows["owner"].tolist(), envs.rows["owner"].tolist()) == ([1, 1, 1], [0, 0, 0])
            for field in ("obs", "state", "reward", "success"):
                assert np.array_equal(envs.rows[field], workers_rows[field], equal_nan=True)


def test_a_dead_or_failing_worker_is_named(world):
    with closing(sac.VectorEnv(*world, capacity=2, num_workers=1)) as envs:
        envs.reset(np.zeros(2, int), np.zeros(2, int))
        envs.rows["task"] = 99
        envs.step_async(np.zeros((2, 4)))
        assert envs.pipes[0].poll(60)
        envs.rows["waiting"] = False
        with pytest.raises(sac.Fault, match="IndexError"):
            envs.step_wait()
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

    def reset(self, goal, slot, seed):
        return sac.Episode({"goal": goal[0], "step": 0}, np.zeros(39))

    def step(self, episode, action, repeat):
        episode.env["step"] += 1
        return 2.0, episode.env == {"goal": 0, "step": 3}


def toy_envs(goals, capacity):
    return sac.VectorEnv([ToyTask() for _ in goals], [np.array(row, float)[:, None] for row in goals], capacity, 0)


class StillAgent:
    def reset(self, env_mask):
        pass

    def eval_action(self, observations):
        return np.zeros((len(observations), 4))


@pytest.mark.parametrize("capacity", [1, 2, 3, 5, 16])
def test_one_goal_of_five_scores_a_fifth(capacity):
    envs = toy_envs([range(5), range(1, 6)], capacity)
    scores = sac.evaluate(StillAgent(), envs, ["a", "b"], num_goals=5, horizon=7)
    assert scores["by_task"] == {"a": 0.2, "b": 0.0}
    assert (scores["success"], scores["return"]) == (0.1, 14)  # whole episodes, raw rewards


def test_stopping_solved_episodes_changes_neither_success_nor_return():
    envs = toy_envs([[0, 1, 1, 1, 1, 0, 0, 1]], 8)
    scores = sac.evaluate(StillAgent(), envs, ["a"], num_goals=8, horizon=7)
    assert (scores["success"], scores["return"]) == (3 / 8, 14)
    assert envs.rows["steps"].tolist() == [7, 7, 7, 7, 7, 3, 3, 7]


@pytest.mark.parametrize(("horizon", "success"), [(2, 0), (3, 1), (9, 1)])
def test_success_at_any_step_within_the_horizon_counts(horizon, success):
    envs = toy_envs([[0]], 1)
    assert sac.evaluate(StillAgent(), envs, ["a"], 1, horizon)["success"] == success


def test_memory_is_flat_across_evaluations(world):
    envs, sizes = sac.VectorEnv(*world, capacity=9, num_workers=0), []
    for _ in range(25):
        sac.evaluate(StillAgent(), envs, NAMES, 3, 5)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[2] < 1e6


class RecordingAgent(StillAgent):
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
        self.calls.append((timestep.reward.tolist(), timestep.truncated.tolist()))

    def reset(self, env_mask):
        self.calls.append(env_mask.tolist())

    def eval_action(self, observations):
        self.calls.append("act")
        return super().eval_action(observations)


@pytest.mark.parametrize("wipe_memory", [False, True])
def test_the_official_protocol_gives_ten_episodes_of_rewards_then_none(wipe_memory):
    agent, trial = RecordingAgent(), (template.OFFICIAL_EPISODES, template.OFFICIAL_SCORED)
    scores = template.evaluate_trials(
        agent, toy_envs([[0, 1]], 2), {"a": 0}, 2, 4, *trial, blind=True, wipe_memory=wipe_memory
    )
    episode = [([2, 2], [False, False])] * 3 + [([2, 2], [True, True])]
    adaptation = ["init", *episode * 10, *["init"] * wipe_memory, "adapt", [True, True]]
    assert agent.calls[: len(adaptation)] == adaptation
    # The first row's episodes end with its successes, after 3, 6 and 9 steps, and the second's after 4, 8 and 12.
    first, second, act = [True, False], [False, True], "act"
    scored = [act, act, act, first, act, second, act, act, first, act, act, second, act, first, act, act, act, second]
    assert agent.calls[len(adaptation) :] == scored
    assert (scores["success"], scores["by_episode"], scores["return"]) == (0.5, [0.5] * 13, 7)


@pytest.mark.parametrize("workers", [0, 2])
def test_restarting_a_row_leaves_the_others_playing(world, workers):
    with closing(sac.VectorEnv(*world, capacity=3, num_workers=workers)) as envs:
        history = [envs.reset(np.ones(3, int), np.zeros(3, int))]
        for step in range(6):
            if step == 3:
                assert np.array_equal(envs.restart(np.array([False, True, False]))[1], history[0][0])
            envs.step_async(np.ones((3, 4)))
            history.append(envs.step_wait()[0])
    assert np.array_equal(history[6][1], history[3][0]) and not np.array_equal(history[6][0], history[3][0])

"""The vector environment, and evaluation on it."""

import os
import signal
import sys
from contextlib import closing, contextmanager

import gymnasium
import numpy as np
import psutil
import pytest
from helpers import goals_of

from cleanmeta import template

GOALS = {name: goals_of(name, 0) for name in ["reach-v3", "push-v3", "bin-picking-v3"]}


@contextmanager
def vector_env(num_workers=0, make_env=template.make_env, caller_learns=False):
    simulator = template.Simulator(make_env, make_env, template.Args())
    with closing(template.Workers(simulator, num_workers, caller_learns)) as workers:
        yield template.VectorEnv(workers)


def play(workers, caller_learns=False):
    rng, history = np.random.default_rng(0), []
    with vector_env(workers, caller_learns=caller_learns) as envs:
        for rows in (7, 2, 5):
            starts = [(task, GOALS[task][rng.integers(4)], 0) for task in rng.choice(list(GOALS), rows)]
            history.append(envs.start(starts, horizon=11, repeat=2))
            envs.steps_left[0] = 3
            while envs.steps_left.any():
                envs.step_async(rng.uniform(-1, 1, (rows, 4)))
                history += envs.step_wait()
            assert envs.steps.tolist() == [3] + [11] * (rows - 1)
    return np.concatenate([part.ravel() for part in history])


@pytest.mark.parametrize("caller_learns", [False, True])
@pytest.mark.parametrize("workers", [1, 3])  # some of the latter get no environment
def test_outcome_does_not_depend_on_who_steps(workers, caller_learns):
    assert np.array_equal(play(workers, caller_learns), play(0))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these priorities")
@pytest.mark.parametrize("caller_learns", [False, True])
def test_workers_give_way_only_to_a_learner(caller_learns):
    with vector_env(1, caller_learns=caller_learns) as envs:
        niceness = {psutil.Process(worker.pid).nice() for worker in envs.workers.processes.values()}
    assert niceness == {min(os.nice(0) + 5 * caller_learns, 19)}


def test_a_held_action_equals_single_steps():
    start, action = [("push-v3", GOALS["push-v3"][0], 0)], np.full((1, 4), 0.5)
    with vector_env() as envs:
        envs.start(start, 3, repeat=3)
        envs.step_async(action)
        held_obs, held_reward = envs.step_wait()
        envs.start(start, 3)
        for _ in range(3):
            envs.step_async(action)
            obs, _ = envs.step_wait()
    assert np.array_equal(held_obs, obs) and held_reward == pytest.approx(envs.returns / 3)


@pytest.mark.parametrize("index", [0, -1])
def test_a_dead_worker_is_named(index):
    with vector_env(2) as envs:
        worker = list(envs.workers.processes.values())[index]
        os.kill(worker.pid, signal.SIGKILL)
        with pytest.raises(ChildProcessError, match=f"worker {worker.pid} died"):
            envs.start([("reach-v3", GOALS["reach-v3"][0], 0)] * 2, 1)


class Scripted(gymnasium.Wrapper):
    """Only the first goal of reach is ever solved, and only at its third step. Every step pays 2."""

    def step(self, action):
        obs, _, terminated, truncated, _ = self.env.step(action)
        env = self.unwrapped
        success = np.array_equal(env._last_rand_vec, GOALS["reach-v3"][0]) and env.curr_path_length == 3
        return obs, 2.0, terminated, truncated, {"success": success}


class StillAgent:
    def reset(self, env_mask):
        pass

    def eval_action(self, observations, tasks):
        return np.zeros((len(observations), 4))


def scripted_scores(goals, num_goals, horizon):
    with vector_env(make_env=lambda task, args: Scripted(template.lean_env(task))) as envs:
        return template.evaluate(StillAgent(), envs, goals, num_goals, horizon)


@pytest.mark.parametrize("rows", [1, 3, 16])
def test_one_goal_of_five_scores_a_fifth_at_any_number_of_environments(monkeypatch, rows):
    monkeypatch.setattr(template, "EVAL_ROWS", rows)
    scores = scripted_scores({task: GOALS[task] for task in ("reach-v3", "push-v3")}, 5, 7)
    assert scores["by_task"] == {"reach-v3": 0.2, "push-v3": 0.0}
    assert (scores["success"], scores["return"]) == (0.1, 14)  # whole episodes, raw rewards


def test_stopping_solved_episodes_changes_neither_success_nor_return():
    scores = scripted_scores({"reach-v3": GOALS["reach-v3"][[0, 1, 1, 1, 1, 0, 0, 1]]}, 8, 7)
    assert (scores["success"], scores["return"]) == (3 / 8, 14)
    assert scores["by_goal"] == {"reach-v3": [1, 0, 0, 0, 0, 1, 1, 0]}


@pytest.mark.parametrize(("horizon", "success"), [(2, 0), (3, 1), (9, 1)])
def test_success_at_any_step_within_the_horizon_counts(horizon, success):
    assert scripted_scores({"reach-v3": GOALS["reach-v3"]}, 1, horizon)["success"] == success


def test_memory_is_level_while_rows_change_their_tasks():
    rng, sizes = np.random.default_rng(0), []
    with vector_env() as envs:
        for index in range(24):
            task = list(GOALS)[index % 3]  # every environment is replaced
            envs.start([(task, GOALS[task][rng.integers(2)], 0)] * 20, 1)
            sizes.append(psutil.Process().memory_info().rss)
    # The heap swings by about 40 MB. Each iteration's environments take over 100, so a leak of them would add over 1,000.
    assert max(sizes[12:]) - max(sizes[:12]) < 100e6

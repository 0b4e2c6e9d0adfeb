"""The speed of simulation alone, on one core."""

import pickle
import time
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import gymnasium
import metaworld
import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from ..common import simulator

EXPERT_NOISE = 0.2  # the standard deviation


class Speeds(NamedTuple):
    """Steps per second, on the same actions."""

    lean: float
    stock: float


def draw_goal(task: str, rng: np.random.RandomState) -> metaworld.Task:
    (goal,) = simulator.draw_goals(simulator.make_env, task, simulator.Args(), rng, count=1)
    description = {"env_cls": metaworld.ALL_V3_ENVIRONMENTS[task], "rand_vec": goal, "partially_observable": False}
    return metaworld.Task(task, pickle.dumps(description))


def noisy_expert_actions(goal: metaworld.Task, steps: int, rng: np.random.RandomState) -> np.ndarray:
    """An episode's actions (steps, 4). They grasp and push, which costs more to simulate than random ones."""
    expert = ENV_POLICY_MAP[goal.env_name]()
    env = simulator.lean_env(goal.env_name)
    env.get_wrapper_attr("set_task")(goal)
    obs, _ = env.reset()
    actions = []
    with env, warnings.catch_warnings(action="ignore"):  # the experts warn of their own large actions
        for _ in range(steps):
            noisy = expert.get_action(obs.copy()) + EXPERT_NOISE * rng.normal(size=4)
            action = noisy.clip(-1, 1).astype(np.float32)
            obs, *_ = env.step(action)
            actions.append(action)
    return np.array(actions)


def seconds_to_play(env: gymnasium.Env, goal: metaworld.Task, actions: np.ndarray) -> float:
    with env:
        env.get_wrapper_attr("set_task")(goal)
        env.reset()
        started = time.perf_counter()
        for action in actions:
            env.step(action)
        seconds = time.perf_counter() - started
    return seconds


def speeds_with_experts(tasks: Sequence[str], steps: int) -> Speeds:
    rng = np.random.RandomState(0)
    lean_seconds = 0.0
    stock_seconds = 0.0
    for task in tasks:
        goal = draw_goal(task, rng)
        actions = noisy_expert_actions(goal, steps, rng)
        lean_seconds += seconds_to_play(simulator.lean_env(task), goal, actions)
        stock_seconds += seconds_to_play(metaworld.ALL_V3_ENVIRONMENTS[task](), goal, actions)
    total_steps = len(tasks) * steps
    return Speeds(lean=total_steps / lean_seconds, stock=total_steps / stock_seconds)


def stock_speed(tasks: Sequence[str], steps: int) -> float:
    """Steps per second of stock Meta-World, under random actions."""
    rng = np.random.RandomState(0)
    seconds = 0.0
    for task in tasks:
        goal = draw_goal(task, rng)
        actions = rng.uniform(-1, 1, (steps, 4)).astype(np.float32)
        seconds += seconds_to_play(metaworld.ALL_V3_ENVIRONMENTS[task](), goal, actions)
    return len(tasks) * steps / seconds

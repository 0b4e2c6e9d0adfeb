"""Unmodified Meta-World, and agents' episodes on it. An episode yields the success flag after each step."""

import pickle
from collections.abc import Iterator
from typing import Any

import metaworld
import numpy as np
from metaworld.evaluation import Timestep

HORIZON = 500


def stock_env(name: str, goal: np.ndarray, show_goal: bool = True, **options: Any) -> Any:
    env = metaworld.ALL_V3_ENVIRONMENTS[name](**options)
    task = {"env_cls": type(env), "rand_vec": goal, "partially_observable": not show_goal}
    env.set_task(metaworld.Task(name, pickle.dumps(task)))
    return env


def multi_task_episode(agent: Any, env: Any, one_hot: np.ndarray) -> Iterator[bool]:
    obs = env.reset()[0]
    agent.reset(np.ones(1, bool))
    for _ in range(HORIZON):
        obs, _, _, _, info = env.step(np.asarray(agent.eval_action(np.hstack([obs, one_hot])[None])[0], np.float32))
        yield bool(info["success"])


def last_episode_of_trial(agent: Any, env: Any, episodes: int) -> Iterator[bool]:
    agent.init()
    for episode in range(episodes):
        obs = env.reset()[0]
        for _ in range(HORIZON):
            actions, extras = agent.adapt_action(obs[None])
            next_obs, reward, terminated, truncated, info = env.step(np.asarray(actions[0], np.float32))
            agent.step(Timestep(obs[None], actions, np.array([reward]), np.array([terminated]), np.array([truncated]), extras))
            obs = next_obs
            if episode == episodes - 1:
                yield bool(info["success"])

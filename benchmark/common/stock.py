"""Unmodified Meta-World, to compare with."""

import pickle
from typing import Any

import metaworld
import numpy as np


def stock_env(name: str, goal: np.ndarray, show_goal: bool = True, **options: Any) -> Any:
    env = metaworld.ALL_V3_ENVIRONMENTS[name](**options)
    task = {"env_cls": type(env), "rand_vec": goal, "partially_observable": not show_goal}
    env.set_task(metaworld.Task(name, pickle.dumps(task)))
    return env

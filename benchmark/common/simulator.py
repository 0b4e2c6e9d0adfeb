"""The template's public names: a simulator that plays any script's `make_env`. No other tool module imports the template."""

from typing import Any

import numpy as np
from metaworld import env_dict

from cleanmeta.template import *  # noqa: F403

Goals = dict[str, np.ndarray]  # each task's, as (goals, 3 or 6)

SUITES = {"mt10": list(env_dict.MT10_V3), "mt25": list(env_dict.MT25_V3), "mt50": list(env_dict.MT50_V3)}
META_SUITES = {"ml10": env_dict.ML10_V3, "ml25": env_dict.ML25_V3, "ml45": env_dict.ML45_V3}
TRAIN_TASKS = SUITES | {name: list(splits["train"]) for name, splits in META_SUITES.items()}
TEST_TASKS = {name: list(splits["test"]) for name, splits in META_SUITES.items()}
SHOWN_TRAIN_TASKS = {f"{name}-train": TRAIN_TASKS[name] for name in META_SUITES}  # multi-task, with MT1's goals
STOCK_TASKS = SUITES["mt50"]


def shows_goal(args: Any) -> bool:
    """Only the meta-RL scripts have a setting for it."""
    return getattr(args, "show_goal", True)

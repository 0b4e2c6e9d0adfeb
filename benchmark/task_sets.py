"""The tasks and goals that a run is scored on."""

from typing import Any

import numpy as np

from cleanmeta.mtsac_mt import SUITES, Task, make_tasks

from .errors import UserError


def tasks_and_goals(config: dict[str, Any], goal_seed: int) -> tuple[list[Task], list[np.ndarray]]:
    benchmark, names = config["benchmark"], config["run"]["train_tasks"]
    if benchmark.startswith("ml"):
        raise UserError(f"{benchmark} is a meta-RL benchmark, and this tool handles multi-task runs only")
    if unknown := [name for name in names if name not in SUITES["mt50"]]:
        raise UserError(f"the run's config.json names tasks that Meta-World lacks: {', '.join(map(str, unknown))}")
    if not 0 <= goal_seed < 2**32:
        raise UserError(f"--goal-seed must be from 0 to {2**32 - 1}, not {goal_seed}")
    return make_tasks(names, goal_seed, show_goal=True, one_stream=SUITES.get(benchmark) == names)

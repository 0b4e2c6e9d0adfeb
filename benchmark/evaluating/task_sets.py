"""The tasks and goals that a run is scored on."""

from typing import Any, NamedTuple

import numpy as np

from cleanmeta import mtsac_mt as multi_task
from cleanmeta import rl2_transformer_ml as meta_rl

from ..common.errors import UserError


class TaskSet(NamedTuple):
    names: list[str]
    tasks: list[multi_task.Task]
    goals: list[np.ndarray]


def benchmark_config(benchmark: str) -> dict[str, Any]:
    """What the config.json of a run on `benchmark` would say about its tasks."""
    try:
        if benchmark.lower().startswith("ml"):
            args, names, test_names = meta_rl.resolve_splits(meta_rl.Args(benchmark=benchmark))
            name = args.benchmark
        else:
            resolved, names = multi_task.resolve_tasks(multi_task.Args(benchmark=benchmark), multi_task.SUITES)
            name, test_names = resolved.benchmark, []
    except (multi_task.Refusal, meta_rl.Refusal) as error:
        raise UserError(error) from None
    return {"benchmark": name, "goal_seed": multi_task.Args.goal_seed, "run": {"train_tasks": names, "test_tasks": test_names}}


def task_set(config: dict[str, Any], split: str, goal_seed: int, show_goal: bool) -> TaskSet:
    benchmark, names = config["benchmark"], config["run"].get(f"{split}_tasks")
    if not names:
        raise UserError(f"this {benchmark} run has no {split} split; leave --split out")
    if unknown := [name for name in names if name not in multi_task.SUITES["mt50"]]:
        raise UserError(f"the run's config.json names tasks that Meta-World lacks: {', '.join(map(str, unknown))}")
    if not 0 <= goal_seed < 2**32 - 1:
        raise UserError(f"--goal-seed must be from 0 to {2**32 - 2}, not {goal_seed}")
    suites = meta_rl.TEST_SUITES if split == "test" else multi_task.SUITES | meta_rl.SUITES
    standard = suites.get(benchmark) == names  # otherwise each task has its own stream, and test goals use the next seed
    return TaskSet(names, *multi_task.make_tasks(names, goal_seed + (split == "test" and not standard), show_goal, standard))

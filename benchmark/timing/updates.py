"""The speed of an update alone, in MT-SAC and its variants."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from cleanmeta import mtsac_mt as sac
from cleanmeta import mtsac_variants_mt as variants
from cleanmeta import template


def filled_learner(flags: list[str]) -> tuple[Any, int, Callable[[], None]]:
    """A learner whose replay is full of random numbers, its number of tasks, and what it plans once a round."""
    script: Any = variants if "--architecture" in flags else sac
    args = script.parse_args(flags) if script is variants else sac.resolve_critic(sac.parse_args(flags))
    names, device = template.task_splits(vars(args))["train"], template.choose_device(args.device)
    replay = script.Replay(len(names), args, device)
    for array in replay.arrays.values():
        array.uniform_()
    replay.count, plan = replay.capacity, replay.plan
    if script is sac:
        replay.arrays["task"][:] = torch.arange(replay.capacity) % len(names)
        plan = functools.partial(replay.plan, np.ones(len(names)), 0.5)
    plan()
    return script.Learner(len(names), args, replay, device), len(names), plan


def update_seconds(flags: list[str], updates: int) -> float:
    """The time of one update, with its share of the planning that comes once a round."""
    learner, num_tasks, plan = filled_learner(flags)
    args = learner.args
    for _ in range(8 if args.compile else 2):
        learner.update()
    learner.metrics()  # waits for a GPU
    started = time.perf_counter()
    plan()
    planned = time.perf_counter()
    for _ in range(updates):
        learner.update()
    learner.metrics()
    updates_per_round = num_tasks * args.envs_per_task * args.episode_length / args.steps_per_update
    return (time.perf_counter() - planned) / updates + (planned - started) / updates_per_round


def update_flops(flags: list[str]) -> int:
    """Of the matrix products in one update."""
    learner = filled_learner(flags)[0]
    with FlopCounterMode(display=False) as counter:
        learner.update()
    return counter.get_total_flops()


def matmul_flops_per_second() -> float:
    matrix, seconds = torch.rand(2048, 2048), []
    for _ in range(5):
        started = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(seconds)

"""Plays a policy's episodes a batch at a time, until each task has its share."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..common.runs import GOALS_PER_TASK


def record_episodes(play: Callable, envs: Any, starts: list) -> Iterator[dict]:
    """An episode for each start, as the fields of Minari's EpisodeBuffer. Its infos have an entry for each observation."""
    obs, actions, rewards, successes = (np.stack(column, 1) for column in zip(*play(starts), strict=True))  # (rows, steps)
    for row, ((task, goal, _), length) in enumerate(zip(starts, envs.steps, strict=True)):
        is_last = np.arange(length) == length - 1
        infos = {"task": np.full(length + 1, task.encode()), "goal": np.tile(goal, (length + 1, 1))}
        yield {
            "observations": np.vstack([obs[row, :length], envs.obs[row]]),
            "actions": actions[row, :length],
            "rewards": rewards[row, :length],
            "terminations": is_last & envs.terminated[row],
            "truncations": is_last & ~envs.terminated[row],
            "infos": infos | {"success": np.append(False, successes[row, :length])},
        }


def fill_shares(record: Callable, goals: dict, total: int, successes_only: bool, rows: int) -> Iterator[list[dict]]:
    """Each task walks through its goals. One that fails on all of them in a row is given up, and the others take its share."""
    going, played, kept, failures = list(goals), Counter[str](), Counter[str](), Counter[str]()
    while missing := Counter({task: len(range(place, total, len(going))) for place, task in enumerate(going)}) - kept:
        tries = {task: min(max(missing[task], failures[task]), rows) for task in missing}  # more, after failures
        numbers = [(task, played[task] + offset) for task in tries for offset in range(tries[task])][:rows]
        starts, batch = [(task, goals[task][number % GOALS_PER_TASK], number) for task, number in numbers], []
        for (task, _), episode in zip(numbers, record(starts), strict=True):
            if not missing[task] or task not in going:
                continue
            played[task] += 1
            failures[task] += 1
            if episode["infos"]["success"].any() or not successes_only:
                failures[task] = 0
                kept[task] += 1
                missing[task] -= 1
                batch.append(episode)
            elif failures[task] == GOALS_PER_TASK:
                print(f"warning: gave up on {task}, which failed on {GOALS_PER_TASK} goals in a row", file=sys.stderr)
                going.remove(task)
                total -= kept[task]
        yield batch

"""Finds latents with which a frozen TE-PPO policy solves tasks that it never saw, from rewards alone.

python benchmark/transfer.py benchmark/results/te_ppo_mt50/mt10/seed1 --tasks faucet-open-v3 handle-press-v3
"""

if not __package__:
    from _checkout import run_as_module

    run_as_module(__file__)

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from tqdm import trange
from tyro.conf import Positional, arg

from cleanmeta.template import GOALS_PER_TASK

from .common.errors import UserError, command
from .common.flags import HIGHEST_SEED, parse_flags, whole
from .common.outputs import check_json_output, write_json
from .common.tables import Cell, Estimate, Table
from .evaluating.subsets import known_tasks
from .latents.search import LatentSearch
from .latents.skills import Skills

MILESTONES = 0, 10, 25, 50  # episodes after which the best latent is scored


@dataclass
class Options:
    __doc__ = __doc__

    run: Annotated[Positional[Path], arg(metavar="RUN")]
    """a run folder of te_ppo_mt50.py"""
    tasks: tuple[str, ...]
    """tasks that the run was not trained on"""
    episodes: Annotated[int, whole(1, 500)] = 100
    """that the search may play on each task; they are as long as the run's training episodes"""
    goals: Annotated[int, whole(1, GOALS_PER_TASK)] = GOALS_PER_TASK
    """goals per task in the scores; the search plays on others"""
    episode_length: Annotated[int, whole(1, 500)] = 500
    """steps in a scored episode"""
    seed: Annotated[int, whole(0, HIGHEST_SEED)] = 0
    """of the search"""
    script: str | None = None
    """execute this script, and use its agent and environment; by default cleanmeta's own"""
    json: Path | None = None
    """also write the scores and the latents to this file"""


def search(skills: Skills, names: list[str], options: Options) -> Iterator[tuple[int, np.ndarray]]:
    """At each milestone, the episodes used and the best latents (tasks, latent). The tasks' searches share nothing."""
    searches = [LatentSearch(skills.embeddings, np.random.default_rng(options.seed)) for _ in names]
    simulator, tasks = skills.on_goals(names, (skills.config["goal_seed"] + 1) % HIGHEST_SEED)
    with simulator.envs(tasks, len(names)) as envs:
        for used in trange(options.episodes, desc="Searching", leave=False, disable=None):
            if used in MILESTONES:
                yield used, np.array([each.best() for each in searches])
            latents, goal_ids = np.array([each.propose() for each in searches]), np.full(len(names), used % GOALS_PER_TASK)
            played = skills.play(envs, np.arange(len(names)), goal_ids, latents, skills.config["episode_length"])
            for each, latent, episode_return in zip(searches, latents, played.returns, strict=True):
                each.record(latent, episode_return)
    yield options.episodes, np.array([each.best() for each in searches])


def is_transfer(content: dict[str, Any]) -> bool:
    return content.keys() == {"seed", "frozen_embeddings", "by_episodes"}


@command
def main() -> None:
    options = parse_flags(Options, sys.argv[1:])
    names = known_tasks(options.tasks)
    if options.json:
        check_json_output(options.json, is_transfer)
    torch.set_num_threads(1)
    skills = Skills.load(options.run, options.script)
    if seen := [name for name in names if name in skills.names]:
        raise UserError(f"this run was trained on {seen[0]}, so it is no transfer; score it with benchmark/evaluate.py")

    scores = {}
    for used, latents in list(search(skills, names, options)):
        scores[used] = skills.score(names, latents, options.goals, options.episode_length)
        scores[used]["latents"] = dict(zip(names, latents.tolist(), strict=True))
    rows: list[list[Cell]] = [[name, *(Estimate(entry["by_task"][name]) for entry in scores.values())] for name in names]
    rows.append(["mean", *(Estimate(entry["success"]) for entry in scores.values())])
    print(Table(["Success (%) after", *(f"{used} episodes" for used in scores)], rows).terminal(), end="")
    if options.json:
        frozen = skills.config.get("freeze_embeddings", False)
        write_json(options.json, {"seed": options.seed, "frozen_embeddings": frozen, "by_episodes": scores})


if __name__ == "__main__":
    main()

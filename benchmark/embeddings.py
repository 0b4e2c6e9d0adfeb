"""Shows what a TE-PPO run's embeddings mean: which tasks lie together, and what the latent changes.

python benchmark/embeddings.py benchmark/results/te_ppo_mt50/mt10/seed1
"""

if not __package__:
    from _checkout import run_as_module

    run_as_module(__file__)

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from tyro.conf import Positional, arg

from cleanmeta.template import GOALS_PER_TASK

from .common.errors import UserError, command
from .common.flags import HIGHEST_SEED, parse_flags, whole
from .common.outputs import check_json_output, write_json
from .common.tables import Cell, Estimate, Table
from .latents.controls import inference_accuracies, neighbours, swapped_successes
from .latents.skills import Skills


@dataclass
class Options:
    __doc__ = __doc__

    run: Annotated[Positional[Path], arg(metavar="RUN")]
    """a run folder of te_ppo_mt50.py"""
    goals: Annotated[int, whole(1, GOALS_PER_TASK)] = 10
    """goals per task in each test"""
    episode_length: Annotated[int, whole(1, 500)] = 500
    """steps in a scored episode"""
    seed: Annotated[int, whole(0, HIGHEST_SEED)] = 0
    """chooses the random latents"""
    script: str | None = None
    """execute this script, and use its agent and environment; by default cleanmeta's own"""
    json: Path | None = None
    """also write the figures to this file"""


def are_controls(content: dict[str, Any]) -> bool:
    return content.keys() == {"goals", "nearest", "success", "latent_named"}


def print_controls(nearest: dict[str, str], success: dict[str, dict[str, float]], named: dict[str, float]) -> None:
    rows: list[list[Cell]] = [
        [task, other, *(Estimate(column[task]) for column in success.values())] for task, other in nearest.items()
    ]
    rows.append(["mean", "", *(Estimate(sum(column.values()) / len(column)) for column in success.values())])
    print(Table(["Task", "Nearest", "At its own latent (%)", "The nearest's (%)", "A random other's (%)"], rows).terminal())
    rows = [
        [title, *(Estimate(named[key]) if key in named else None for key in (f"{scene}_inference", f"{scene}_first_frame"))]
        for scene, title in (("own_scene", "in its task's scene"), ("any_scene", "in any scene"))
    ]
    print(Table(["The latent is named", "By the inference network (%)", "By the first frame (%)"], rows).terminal(), end="")


@command
def main() -> None:
    options = parse_flags(Options, sys.argv[1:])
    if options.json:
        check_json_output(options.json, are_controls)
    torch.set_num_threads(1)
    skills, rng = Skills.load(options.run, options.script), np.random.default_rng(options.seed)
    if len(skills.names) < 2:
        raise UserError("this run has one task, and so no other embedding to compare; give a run of two or more")
    named = inference_accuracies(skills, options.goals, rng)
    success = swapped_successes(skills, options.goals, options.episode_length, rng)
    nearest = {
        name: skills.names[other] for name, other in zip(skills.names, neighbours(skills.embeddings)[:, 0], strict=True)
    }
    print_controls(nearest, success, named)
    if options.json:
        write_json(options.json, {"goals": options.goals, "nearest": nearest, "success": success, "latent_named": named})


if __name__ == "__main__":
    main()

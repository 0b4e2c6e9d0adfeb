"""Shows what a TE-PPO run's embeddings mean: which tasks lie together, and what the latent changes.

python benchmark/embeddings.py benchmark/results/te_ppo_mt50/mt10/seed1
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import sys
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from .common.errors import UserError, command
from .common.flags import parse_flags
from .common.outputs import check_json_output, print_rates, write_json
from .evaluating.options import GOALS_PER_TASK, GoalCount, ScoreOptions, Seed
from .evaluating.problem import Goals, clean_refusals
from .latents.skills import Skills


class Options(ScoreOptions):
    __doc__ = __doc__
    goals: GoalCount = 10  # goals per task in each test
    seed: Seed = 0  # the seed that chooses the random latents


def inference_accuracies(skills: Skills, envs: Any, goals: Goals, rng: np.random.Generator) -> dict[str, float]:
    """How often the played latent is named: in each task's own scene, and with latents dealt to the scenes at random."""
    tasks, hits = np.arange(len(goals)), dict[str, list]()
    first_frames = [envs.start([(task, goals[task][goal], goal) for task in goals], 1) for goal in range(GOALS_PER_TASK)]
    for goal in range(skills.options.goals):  # the first frame names the task of the nearest one among the other goals
        first_frame_guess = cdist(first_frames[goal], np.concatenate(np.delete(first_frames, goal, 0))).argmin(1) % len(tasks)
        for scene, lenders in (("own_scene", tasks), ("any_scene", rng.integers(len(tasks), size=len(tasks)))):
            hits.setdefault(f"{scene}_first_frame", []).append(first_frame_guess == lenders)
            obs = skills.play(envs, goals, goal, skills.embeddings[lenders])
            if (guesses := skills.script.infer_latents(skills.options.run, obs)) is not None:
                hits.setdefault(f"{scene}_inference", []).append(cdist(guesses, skills.embeddings).argmin(1) == lenders)
    return {name: float(np.mean(values)) for name, values in hits.items()}


@command
@clean_refusals()
def main() -> None:
    options = parse_flags(Options, sys.argv[1:])
    check_json_output(options.json, lambda content: {"nearest", "latent_named"} <= content.keys(), options.run)
    skills, rng = Skills(options), np.random.default_rng(options.seed)
    goals, latents, tasks = skills.problem.goals(), skills.embeddings, np.arange(len(skills.embeddings))
    if len(goals) < 2:
        raise UserError("this run has one task, and so no other embedding to compare; give a run of two or more")
    others = (cdist(latents, latents) + np.diag(np.full(len(tasks), np.inf))).argsort(1)  # nearest first, and itself last
    with skills.problem.envs() as envs:
        named = inference_accuracies(skills, envs, goals, rng)
        at_random = others[tasks, rng.integers(len(tasks) - 1, size=len(tasks))]
        lenders = {"own": tasks, "nearest": others[:, 0], "random": at_random}
        success = {name: skills.score(envs, goals, latents[ids])["by_task"] for name, ids in lenders.items()}
    nearest = {task: list(goals)[other] for task, other in zip(goals, others[:, 0], strict=True)}
    rows = {name: {f"{task} ({nearest[task]})": rate for task, rate in rates.items()} for name, rates in success.items()}
    columns = {f"At the {name} latent (%)": rates | {"mean": np.mean([*rates.values()])} for name, rates in rows.items()}
    print_rates("Task (and the nearest)", columns)
    print_rates("Scene and guess", {"The played latent is named (%)": {name.replace("_", " "): named[name] for name in named}})
    write_json(options.json, skills.about | {"nearest": nearest, "success": success, "latent_named": named})


if __name__ == "__main__":
    main()

"""Finds latents with which a frozen TE-PPO policy solves tasks that it never saw, from rewards alone.

python benchmark/transfer.py benchmark/results/te_ppo_mt50/mt10/seed1 --tasks faucet-open-v3 handle-press-v3
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import sys
from typing import Annotated

import numpy as np

from .common.errors import UserError, command
from .common.flags import HIGHEST_SEED, parse_flags, whole
from .common.outputs import check_json_output, print_rates, write_json
from .evaluating.options import GOALS_PER_TASK, GoalCount, ScoreOptions, Seed
from .evaluating.problem import clean_refusals
from .latents.search import LatentSearch
from .latents.skills import Skills

MILESTONES = 0, 10, 25, 50  # episodes after which the best latent is scored


class Options(ScoreOptions):
    __doc__ = __doc__
    tasks: tuple[str, ...]  # tasks that neither the run nor any ancestor was trained on
    episodes: Annotated[int, whole(1, 500)] = 100  # episodes that the search plays on each task, as long as in training
    goals: GoalCount = GOALS_PER_TASK  # goals per task in the scores; the search plays on others
    seed: Seed = 0  # the seed of the search


@command
@clean_refusals()
def main() -> None:
    options = parse_flags(Options, sys.argv[1:])
    check_json_output(options.json, lambda content: {"frozen_embeddings", "by_episodes"} <= content.keys(), options.run)
    skills, scores = Skills(options), dict[int, dict]()
    goals = skills.problem.goals(options.tasks, any_task=True)
    if seen := skills.config.run.trained_tasks() & goals.keys():
        raise UserError(f"this run or an ancestor was trained on {min(seen)}, so it is no transfer; leave it out of --tasks")
    search_goals = skills.problem.draw(list(goals), [], (skills.config.goal_seed + 1) % HIGHEST_SEED)
    searches = [LatentSearch(skills.embeddings, np.random.default_rng(options.seed)) for _ in goals]  # they share nothing
    with skills.problem.envs() as envs:
        for used in range(options.episodes + 1):
            if used in (*MILESTONES, options.episodes):
                best = np.array([search.best() for search in searches])
                scores[used] = skills.score(envs, goals, best) | {"latents": dict(zip(goals, best.tolist(), strict=True))}
            if used < options.episodes:
                latents = np.array([search.propose() for search in searches])
                skills.play(envs, search_goals, used % GOALS_PER_TASK, latents)
                for search, *outcome in zip(searches, latents, envs.returns, strict=True):
                    search.tried.append(outcome)
    columns = {f"{used} episodes": entry["by_task"] | {"mean": entry["success"]} for used, entry in scores.items()}
    print_rates("Success (%) after", columns)
    frozen = skills.problem.args().freeze_embeddings
    write_json(options.json, skills.about | {"frozen_embeddings": frozen, "by_episodes": scores})


if __name__ == "__main__":
    main()

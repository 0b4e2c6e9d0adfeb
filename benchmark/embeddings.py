"""Shows what a TE-PPO run's embeddings mean: which tasks lie together, and what the latent changes.

python benchmark/embeddings.py benchmark/results/te_ppo_mt50/mt10/seed1
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import sys
from collections import defaultdict
from statistics import fmean

import numpy as np
from scipy.spatial.distance import cdist

from .common.errors import UserError, command
from .common.files import Json
from .common.flags import parse_flags
from .common.outputs import check_json_output, print_rates, write_json
from .common.runs import GOALS_PER_TASK
from .common.simulator import Goals, Start, VectorEnv, Workers
from .evaluating.options import GoalCount, LatentOptions, Seed
from .evaluating.problem import clean_refusals
from .evaluating.recording import Episode
from .evaluating.skills import Skills


class Options(LatentOptions):
    __doc__ = __doc__

    goals: GoalCount = 10  # goals per task in each test
    seed: Seed = 0  # the seed that chooses the random latents


def first_frames(workers: Workers, goals: Goals) -> np.ndarray:
    """The first observation on every goal, (goals, tasks, numbers)."""
    envs = VectorEnv(workers)
    frames = []
    for goal in range(GOALS_PER_TASK):
        starts = [Start(task, goals[task][goal], seed=goal) for task in goals]
        frames.append(envs.start(starts, horizon=1))
    return np.array(frames)


def guess_from_first_frame(frames: np.ndarray, goal: int) -> np.ndarray:
    """For each task, the task of the nearest first frame among the other goals."""
    others = np.concatenate(np.delete(frames, goal, axis=0))
    return cdist(frames[goal], others).argmin(axis=1) % frames.shape[1]


def guess_by_inference(skills: Skills, episodes: list[Episode]) -> np.ndarray | None:
    """For each episode, the task whose embedding is nearest to the inference network's guess. None if the run has none."""
    longest = max(episode.steps for episode in episodes)
    obs = [episode.observations + episode.observations[-1:] * (longest - episode.steps) for episode in episodes]
    latents = skills.script.infer_latents(skills.run, np.array(obs))
    if latents is None:
        return None
    return cdist(latents, skills.embeddings).argmin(axis=1)


def naming_rates(skills: Skills, workers: Workers, goals: Goals, count: int, rng: np.random.Generator) -> dict[str, float]:
    """How often the played latent is named: in each task's own scene, and with latents dealt to the scenes at random."""
    frames = first_frames(workers, goals)
    hits = defaultdict(list)
    for goal in range(count):
        lenders_by_scene = {"own_scene": np.arange(len(goals)), "any_scene": rng.integers(len(goals), size=len(goals))}
        for scene, lenders in lenders_by_scene.items():
            hits[f"{scene}_first_frame"].append(guess_from_first_frame(frames, goal) == lenders)
            guesses = guess_by_inference(skills, skills.play(workers, goals, goal, skills.embeddings[lenders]))
            if guesses is not None:
                hits[f"{scene}_inference"].append(guesses == lenders)
    return {name: float(np.mean(values)) for name, values in hits.items()}


def choose_lenders(embeddings: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """For each task, the task whose embedding it plays: its own, the nearest other, or any other."""
    tasks = np.arange(len(embeddings))
    distances = cdist(embeddings, embeddings)
    np.fill_diagonal(distances, np.inf)
    others = distances.argsort(axis=1)  # nearest first, and itself last
    at_random = others[tasks, rng.integers(len(tasks) - 1, size=len(tasks))]
    return {"own": tasks, "nearest": others[:, 0], "random": at_random}


def print_results(nearest: dict[str, str], success: dict[str, dict[str, float]], named: dict[str, float]) -> None:
    columns = {}
    for latent, by_task in success.items():
        rows = {f"{task} ({nearest[task]})": rate for task, rate in by_task.items()}
        columns[f"At the {latent} latent (%)"] = rows | {"mean": fmean(by_task.values())}
    print_rates("Task (and the nearest)", columns)
    rates = {name.replace("_", " "): rate for name, rate in named.items()}
    print_rates("Scene and guess", {"The played latent is named (%)": rates})


def is_our_output(content: Json) -> bool:
    return {"nearest", "latent_named"} <= content.keys()


@command
@clean_refusals()
def main() -> None:
    options = parse_flags(Options, sys.argv[1:])
    check_json_output(options.json, is_our_output, options.run)
    skills = Skills(options)
    goals = skills.problem.goals()
    if len(goals) < 2:
        raise UserError("this run has one task, and so no other embedding to compare; give a run of two or more")

    rng = np.random.default_rng(options.seed)
    with skills.problem.workers() as workers:
        named = naming_rates(skills, workers, goals, options.goals, rng)
        lenders = choose_lenders(skills.embeddings, rng)
        scores = {name: skills.score(workers, goals, options.goals, skills.embeddings[ids]) for name, ids in lenders.items()}
    tasks = list(goals)
    nearest = {task: tasks[lender] for task, lender in zip(tasks, lenders["nearest"], strict=True)}
    success = {name: entry["by_task"] for name, entry in scores.items()}
    by_goal = {name: entry["by_goal"] for name, entry in scores.items()}
    print_results(nearest, success, named)
    results = {"nearest": nearest, "success": success, "by_goal": by_goal, "latent_named": named}
    write_json(options.json, skills.about(options.seed, options.goals) | results)


if __name__ == "__main__":
    main()

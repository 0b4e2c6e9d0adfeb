"""Finds latents with which a frozen TE-PPO policy solves tasks that it never saw, from rewards alone.

python benchmark/transfer.py benchmark/results/te_ppo_mt50/mt10/seed1 --tasks faucet-open-v3 handle-press-v3
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import sys
from typing import Annotated

import numpy as np
from scipy.spatial.distance import cdist, pdist

from .common.errors import UserError, command
from .common.files import Json
from .common.flags import HIGHEST_SEED, parse_flags, whole
from .common.outputs import check_json_output, print_rates, write_json
from .common.runs import GOALS_PER_TASK
from .common.simulator import Goals
from .evaluating.options import GoalCount, LatentOptions, Seed
from .evaluating.problem import clean_refusals
from .evaluating.skills import Skills

MILESTONES = (0, 10, 25, 50)  # episodes after which the best latent is scored
NOISE = 0.1  # the share of the returns' variance that is put down to the goal, and not to the latent
NEW_CANDIDATES = 200
LONGEST_STEP = 0.5  # as a share of the difference between two embeddings
EMBEDDING_OPTIMISM = 3  # standard deviations; an embedding is known to be a skill, and other candidates get 1


class Options(LatentOptions):
    __doc__ = __doc__

    tasks: tuple[str, ...]  # tasks that neither the run nor any ancestor was trained on
    episodes: Annotated[int, whole(1, 500)] = 100  # episodes that the search plays on each task, as long as in training
    goals: GoalCount = GOALS_PER_TASK  # goals per task in the scores; the search plays on others
    seed: Seed = 0  # the seed of the search


class LatentSearch:
    """Bayesian optimisation of one task's latent. Its Gaussian process gains if latents that are near behave alike."""

    def __init__(self, embeddings: np.ndarray, rng: np.random.Generator) -> None:
        self.embeddings = embeddings
        self.rng = rng
        distances = pdist(embeddings)
        self.scale = float(np.median(distances[distances > 0])) if distances.any() else 1.0  # so that units do not matter
        self.latents: list[np.ndarray] = []  # those that were tried
        self.returns: list[float] = []

    def observe(self, latent: np.ndarray, episode_return: float) -> None:
        self.latents.append(latent)
        self.returns.append(episode_return)

    def kernel(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.exp(-2 * cdist(first, second, "sqeuclidean") / self.scale**2)

    def predict(self, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of each candidate's standardised return."""
        tried = np.array(self.latents)
        returns = np.array(self.returns)
        standardised = (returns - returns.mean()) / (returns.std() or 1.0)
        similarity = self.kernel(tried, candidates)  # (tried, candidates)
        weights = np.linalg.solve(self.kernel(tried, tried) + NOISE * np.eye(len(tried)), similarity)
        variance = 1 - (weights * similarity).sum(axis=0)
        return standardised @ weights, np.sqrt(variance.clip(0))

    def best(self) -> np.ndarray:
        """The tried latent with the highest predicted return, which one lucky goal cannot decide; at first, the centre."""
        if not self.latents:
            return self.embeddings.mean(axis=0)
        mean, _ = self.predict(np.array(self.latents))
        return self.latents[mean.argmax()]

    def propose(self) -> np.ndarray:
        """The most promising of the embeddings, and of steps from the best latent along their differences."""
        if not self.latents:
            return self.best()
        first, second = self.embeddings[self.rng.integers(len(self.embeddings), size=(2, NEW_CANDIDATES))]
        steps = self.rng.uniform(0, LONGEST_STEP, (NEW_CANDIDATES, 1)) * (first - second)
        candidates = np.vstack([self.embeddings, self.best() + steps])
        mean, std = self.predict(candidates)
        is_embedding = np.arange(len(candidates)) < len(self.embeddings)
        upper_bounds = mean + np.where(is_embedding, EMBEDDING_OPTIMISM, 1) * std
        return candidates[upper_bounds.argmax()]


def search_and_score(skills: Skills, goals: Goals, options: Options) -> dict[int, Json]:
    """The scores of each task's best latent, by the number of episodes that its search had played."""
    problem = skills.problem
    search_goals = problem.draw(list(goals), suite=[], seed=(problem.config.goal_seed + 1) % HIGHEST_SEED)
    searches = [LatentSearch(skills.embeddings, np.random.default_rng(options.seed)) for _ in goals]  # they share nothing
    scores = {}
    with problem.workers() as workers:
        for played in range(options.episodes + 1):
            if played in (*MILESTONES, options.episodes):
                best = np.array([search.best() for search in searches])
                scores[played] = skills.score(workers, goals, options.goals, best)
                scores[played]["latents"] = dict(zip(goals, best.tolist(), strict=True))
            if played < options.episodes:
                latents = np.array([search.propose() for search in searches])
                episodes = skills.play(workers, search_goals, played % GOALS_PER_TASK, latents)
                for search, latent, episode in zip(searches, latents, episodes, strict=True):
                    search.observe(latent, sum(episode.rewards))
    return scores


def is_our_output(content: Json) -> bool:
    return {"frozen_embeddings", "by_episodes"} <= content.keys()


@command
@clean_refusals()
def main() -> None:
    options = parse_flags(Options, sys.argv[1:])
    check_json_output(options.json, is_our_output, options.run)
    skills = Skills(options)
    goals = skills.problem.goals(options.tasks, any_task=True)
    seen = skills.problem.config.run.trained_tasks() & goals.keys()
    if seen:
        raise UserError(f"this run or an ancestor was trained on {min(seen)}, so it is no transfer; leave it out of --tasks")

    scores = search_and_score(skills, goals, options)
    columns = {f"{played} episodes": entry["by_task"] | {"mean": entry["success"]} for played, entry in scores.items()}
    print_rates("Success (%) after", columns)
    results = {"frozen_embeddings": skills.problem.args().freeze_embeddings, "by_episodes": scores}
    write_json(options.json, skills.about(options.seed, options.goals) | results)


if __name__ == "__main__":
    main()

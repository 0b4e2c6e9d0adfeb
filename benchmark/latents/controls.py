"""Tests of whether a TE-PPO policy's latents mean anything. Each has a figure beside it that needs no latent."""

import numpy as np
import torch
from scipy.spatial.distance import cdist

from cleanmeta.template import GOALS_PER_TASK, POLICY, load_tensors

from .skills import Skills


def neighbours(embeddings: np.ndarray) -> np.ndarray:
    """(tasks, tasks - 1): for each task the others, nearest first."""
    return (cdist(embeddings, embeddings) + np.diag(np.full(len(embeddings), np.inf))).argsort(1)[:, :-1]


def inferred_tasks(skills: Skills, weights: dict[str, torch.Tensor], obs: np.ndarray) -> np.ndarray:
    """For episodes (rows, steps + 1, 39), the task whose embedding is nearest to the mean guess over their windows."""
    script = skills.script
    args = script.Args(**script.RunFolder(skills.folder).settings())
    inference, frames = script.Inference(args).requires_grad_(False), obs[:, :: args.action_repeat]
    inference.load_state_dict(weights)
    features = torch.from_numpy(script.extract_features(frames.reshape(-1, frames.shape[2]), args.features)).float()
    windows = features.unflatten(0, frames.shape[:2]).unfold(1, min(args.window, frames.shape[1]), 1).transpose(2, 3)
    return cdist(inference(windows).mean.mean(1).numpy(), skills.embeddings).argmin(1)


def inference_accuracies(skills: Skills, goals: int, rng: np.random.Generator) -> dict[str, float]:
    """How often the played latent is named: in each task's own scene, and with latents dealt to the scenes at random."""
    simulator, tasks = skills.on_goals(skills.names)
    task_ids, hits = np.arange(len(skills.names)), dict[str, list[np.ndarray]]()
    weights = load_tensors(skills.folder / POLICY).get("inference")  # format 1 has none
    with simulator.envs(tasks, len(task_ids)) as envs:
        # The first-frame guess is the task of the nearest first frame, among those of the other goals.
        starts = np.stack([envs.reset(task_ids, np.full_like(task_ids, goal)) for goal in range(GOALS_PER_TASK)])
        for goal in range(goals):
            others = np.delete(starts, goal, 0).reshape(-1, starts.shape[2])
            first_frame_guess = cdist(starts[goal], others).argmin(1) % len(task_ids)
            for scene, lenders in (("own_scene", task_ids), ("any_scene", rng.integers(len(task_ids), size=len(task_ids)))):
                hits.setdefault(f"{scene}_first_frame", []).append(first_frame_guess == lenders)
                if weights:
                    latents, goal_ids = skills.embeddings[lenders], np.full_like(task_ids, goal)
                    obs = skills.play(envs, task_ids, goal_ids, latents, skills.config["episode_length"]).obs
                    hits.setdefault(f"{scene}_inference", []).append(inferred_tasks(skills, weights, obs) == lenders)
    return {name: float(np.mean(values)) for name, values in hits.items()}


def swapped_successes(skills: Skills, goals: int, horizon: int, rng: np.random.Generator) -> dict[str, dict[str, float]]:
    """Each task's success at its own embedding, at the nearest other task's, and at a random other's."""
    order, tasks = neighbours(skills.embeddings), np.arange(len(skills.names))
    lenders = {"own": tasks, "nearest": order[:, 0], "random": order[tasks, rng.integers(len(tasks) - 1, size=len(tasks))]}
    return {
        name: skills.score(skills.names, skills.embeddings[ids], goals, horizon)["by_task"] for name, ids in lenders.items()
    }

"""A picture of the task embeddings that a TE-PPO run learned."""

import numpy as np
from matplotlib.figure import Figure

from benchmark.reporting.runs import Run


def embedding_figure(run: Run) -> Figure:
    """The final means, and their paths on the plane in which the final ones spread most."""
    logged = [dict(row)["embeddings"] for row in run.evals]
    names = list(logged[-1])
    means = np.array([[row[name]["mean"] for name in names] for row in logged])  # (evals, tasks, latent)
    centred = means - means[-1].mean(0)
    _, spreads, directions = np.linalg.svd(centred[-1], full_matrices=False)
    paths = centred @ directions[:2].T
    shares = spreads**2 / (spreads**2).sum()
    figure = Figure(figsize=(11.5, 3.8))
    table, plane = figure.subplots(1, 2)
    figure.colorbar(table.imshow(means[-1], cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto"), label="Mean latent")
    table.set_yticks(range(len(names)), names)
    table.set_xlabel("Dimension")
    table.locator_params("x", integer=True)
    for name, trail in zip(names, paths.swapaxes(0, 1), strict=True):
        plane.plot(*trail.T, marker="o", markevery=[-1], linewidth=1, label=name.removesuffix("-v3"))
    figure.legend(loc="outside right center", fontsize=8, frameon=False)
    plane.set(xlabel=f"First principal component ({shares[0]:.0%})", ylabel=f"Second ({shares[1]:.0%})")
    return figure

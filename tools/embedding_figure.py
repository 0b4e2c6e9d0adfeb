"""A picture of the task embeddings that a TE-PPO run learned."""

from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmark.reporting.figures import STYLE
from benchmark.reporting.runs import Run


def save_embedding_figure(run: Run, path: Path) -> None:
    """The final means, and their paths on the plane in which the final ones spread most."""
    names = list(run.evals[-1]["embeddings"])
    means = np.array([[row["embeddings"][name]["mean"] for name in names] for row in run.evals])  # (evals, tasks, latent)
    centred = means - means[-1].mean(0)
    _, spreads, directions = np.linalg.svd(centred[-1], full_matrices=False)
    paths, shares = centred @ directions[:2].T, spreads**2 / (spreads**2).sum()
    with rc_context(STYLE):
        figure = Figure(figsize=(11.5, 3.8), layout="constrained")
        table, plane = figure.subplots(1, 2)
        figure.colorbar(table.imshow(means[-1], cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto"), label="Mean latent")
        table.set_yticks(range(len(names)), names)
        table.set_xlabel("Dimension")
        table.locator_params("x", integer=True)
        for name, trail in zip(names, paths.swapaxes(0, 1), strict=True):
            plane.plot(*trail.T, marker="o", markevery=[-1], linewidth=1, label=name.removesuffix("-v3"))
        figure.legend(loc="outside right center", fontsize=8, frameon=False)
        plane.set(xlabel=f"First principal component ({shares[0]:.0%})", ylabel=f"Second ({shares[1]:.0%})")
        figure.savefig(path, dpi=110)

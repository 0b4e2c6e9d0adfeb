"""Continual World's three metrics (Wołczyk et al., 2021)."""

import numpy as np

from ..common.runs import Evaluation
from ..common.tables import Cell, Table
from .groups import Group
from .intervals import mean, with_interval

METRICS = "Average performance (%)", "Forgetting (points)", "Forward transfer (%)"


def forward_transfer(seeds: list[Evaluation]) -> float | None:
    """Seeds are averaged before the division. A task that is solved alone at every point leaves nothing to divide by."""
    ours = np.mean([seed.learning_curves for seed in seeds], (0, 2))  # (stages,)
    alone = np.mean([seed.curves_alone for seed in seeds], (0, 2))
    has_room = alone < 1
    return float(np.mean((ours - alone)[has_room] / (1 - alone[has_room]))) if has_room.any() else None


def metrics(seeds: list[Evaluation]) -> list[Cell]:
    final = np.array([seed.by_stage for seed in seeds])  # (seeds, stages)
    lost = np.mean([seed.when_learned for seed in seeds] - final, 1)
    cells: list[Cell] = [mean(final), with_interval(lost.mean(), lost), None]
    if all(seed.curves_alone for seed in seeds) and (transfer := forward_transfer(seeds)) is not None:
        without_each = [forward_transfer(seeds[:left] + seeds[left + 1 :] or seeds) or 0 for left in range(len(seeds))]
        cells[2] = with_interval(transfer, (len(seeds) - 1) * np.array(without_each), lowest=-np.inf)  # the jackknife
    return cells


def continual_table(groups: list[Group]) -> Table:
    results = [(group.label, [run.result for run in group.runs]) for group in groups]
    rows: list[list[Cell]] = [[label, len(seeds), *metrics(seeds)] for label, seeds in results if seeds[0].sequence]
    return Table(["Experiment", "Seeds", *METRICS], rows, METRICS)

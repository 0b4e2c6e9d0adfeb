"""Continual World's three metrics (Wołczyk et al., 2021)."""

from typing import NamedTuple

import numpy as np

from ..common.runs import Evaluation
from ..common.tables import Estimate, Table
from .groups import Group
from .intervals import mean, with_interval

METRICS = ("Average performance (%)", "Forgetting (points)", "Forward transfer (%)")
LEFT_OUT = "Tasks left out of forward transfer"


class Metrics(NamedTuple):
    """Each with its interval over the seeds."""

    average_performance: Estimate
    forgetting: Estimate
    forward_transfer: Estimate | None  # it needs every seed's single-task runs


def stages_with_room(seeds: list[Evaluation]) -> np.ndarray:
    """A mask (stages,). A task that is solved alone at every point of its curve leaves nothing to divide by."""
    return np.mean([seed.curves_alone for seed in seeds], axis=(0, 2)) < 1


def forward_transfer(seeds: list[Evaluation]) -> float | None:
    """The share of the area above the single-task curve that was gained. Seeds are averaged before the division."""
    has_room = stages_with_room(seeds)
    if not has_room.any():
        return None
    in_sequence = np.mean([seed.learning_curves for seed in seeds], axis=(0, 2))[has_room]
    alone = np.mean([seed.curves_alone for seed in seeds], axis=(0, 2))[has_room]
    return float(np.mean((in_sequence - alone) / (1 - alone)))


def has_controls(seeds: list[Evaluation]) -> bool:
    return all(seed.curves_alone for seed in seeds)


def transfer_estimate(seeds: list[Evaluation]) -> Estimate | None:
    """Its spread is the jackknife's, which leaves out one seed at a time."""
    transfer = forward_transfer(seeds) if has_controls(seeds) else None
    if transfer is None:
        return None
    if len(seeds) == 1:
        return Estimate(transfer)
    without_each = [forward_transfer(seeds[:left] + seeds[left + 1 :]) or 0 for left in range(len(seeds))]
    return with_interval(transfer, (len(seeds) - 1) * np.array(without_each), lowest=-np.inf)


def metrics(seeds: list[Evaluation]) -> Metrics:
    final = np.array([seed.by_stage for seed in seeds])  # (seeds, stages)
    when_learned = np.array([seed.when_learned for seed in seeds])
    lost = (when_learned - final).mean(1)
    return Metrics(mean(final), with_interval(lost.mean(), lost), transfer_estimate(seeds))


def continual_table(groups: list[Group]) -> Table:
    table = Table(["Experiment", "Seeds", *METRICS, LEFT_OUT], [], intervals=METRICS, footnotes=(LEFT_OUT,))
    for group in groups:
        seeds = [run.result for run in group.runs]
        if seeds[0].sequence:
            left_out = int((~stages_with_room(seeds)).sum()) if has_controls(seeds) else None
            table.rows.append([group.label, len(seeds), *metrics(seeds), left_out])
    return table

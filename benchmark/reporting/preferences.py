"""What a run that learns from preferences has spent, and how well its reward model ranks."""

from ..common.tables import Estimate, Table
from .groups import Group
from .intervals import mean


def counts_labels(group: Group) -> bool:
    return group.runs[0].result.labels is not None


def has_teacher(group: Group) -> bool:
    return counts_labels(group) and not group.settings.get("true_rewards")


def teacher_of(group: Group) -> str | None:
    """None for a run that learns from the environment's rewards."""
    return str(group.settings.get("teacher")) if has_teacher(group) else None


def label_budget(group: Group) -> tuple[object, float] | None:
    """The labels that the runs might ask for, and those that they did."""
    return (group.settings.get("max_labels"), group.mean("labels")) if has_teacher(group) else None


def reward_accuracy(group: Group) -> Estimate | None:
    accuracies = [run.result.reward_accuracy for run in group.runs]
    return None if None in accuracies else Estimate(group.mean("reward_accuracy"))


def preference_table(groups: list[Group]) -> Table:
    header = ["Experiment", "Seeds", "Teacher", "Labels", "Success (%)", "Accuracy on new pairs (%)"]
    table = Table(header, [], intervals=("Success (%)",))
    for group in filter(counts_labels, groups):
        teacher = teacher_of(group) or "none: true rewards"
        labels = round(group.mean("labels"))
        table.rows.append([group.label, len(group.runs), teacher, labels, mean(group.scores()), reward_accuracy(group)])
    return table

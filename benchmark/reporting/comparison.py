"""Each experiment against a baseline. A verdict needs the same problem on both sides."""

import math
from typing import NamedTuple

from ..common.runs import GOAL_COUNT
from ..common.tables import Cell, Estimate, Table
from .groups import Group
from .intervals import difference, probability_of_improvement
from .preferences import label_budget, teacher_of
from .runs import STEP_TOLERANCE

AMPLE_SEEDS = 10
TASKS_LISTED = 3
DIFFERENCE = "Difference (points)"
IMPROVEMENT = "Probability of improvement (%)"


class Pair(NamedTuple):
    """An experiment and its baseline, or one part of each in meta-RL."""

    group: Group
    baseline: Group

    def shared_tasks(self) -> list[str]:
        theirs = set(self.baseline.tasks)
        return [task for task in self.group.tasks if task in theirs]

    def task_differences(self) -> dict[str, Estimate]:
        return {task: difference(self.group.scores([task]), self.baseline.scores([task])) for task in self.shared_tasks()}


def paired_parts(groups: list[Group], baseline: Group) -> list[Pair]:
    """A meta-RL experiment is compared split by split. One that shares no split with the baseline still gets a row."""
    theirs = {part.part: part for part in baseline.parts()}
    pairs = []
    for group in groups:
        if group is baseline:
            continue
        parts = group.parts()
        matched = [Pair(part, theirs[part.part]) for part in parts if part.part in theirs]
        pairs += matched or [Pair(parts[0], next(iter(theirs.values())))]
    return pairs


def problem_of(group: Group, logged: bool) -> dict[str, object]:
    """What must be equal on both sides, by the name that the verdict gives it."""
    config = group.config
    record = config.run
    environment: object = record.environment_sha256
    if not environment and record.history("environment"):  # without a digest, only the same code proves it the same
        environment = (group.settings["environment"], group.settings["code"])
    return {
        "evaluation protocol": GOAL_COUNT.sub("", group.protocol) if logged else group.protocol,
        "tasks": (set(group.tasks), set(record.train_tasks)),
        "sequence": config.tasks if "steps_per_task" in group.settings else None,
        "goals": (record.goals_sha256, config.train_goals, bool(group.settings.get("show_goal"))),
        "environment": environment,
        "rewards": config.reward_function_version,
        "teacher": teacher_of(group),
        "labels": label_budget(group),
        "MuJoCo version": group.settings["mujoco"],
        "training before a warm start": [(parent.env_steps, set(parent.train_tasks)) for parent in record.ancestors()],
    }


def differences_in_problem(group: Group, baseline: Group, logged: bool) -> list[str]:
    ours = problem_of(group, logged)
    theirs = problem_of(baseline, logged)
    differing = [name for name in ours if ours[name] != theirs[name]]
    our_steps = group.steps()
    their_steps = baseline.steps()
    if our_steps is None or their_steps is None:
        differing.append("steps, which an outside agent does not declare")
    elif not math.isclose(our_steps, their_steps, rel_tol=STEP_TOLERANCE):
        differing.append("steps")
    return differing


def verdict(group: Group, baseline: Group, logged: bool = False) -> str:
    """`logged` scores come from evaluations during training, whose numbers of goals may differ."""
    differing = differences_in_problem(group, baseline, logged)
    if differing:
        return f"not comparable: differs in {', '.join(differing)}"
    gap = difference(group.scores(), baseline.scores(group.tasks))
    if gap.low is not None and gap.low > 0:
        finding = "better"
    elif gap.high is not None and gap.high < 0:
        finding = "worse"
    elif min(len(group.runs), len(baseline.runs)) < AMPLE_SEEDS:
        finding = "too few seeds to tell"
    else:
        finding = "no clear difference"
    goal_counts = [int(count) for count in GOAL_COUNT.findall(group.protocol + baseline.protocol)]
    if logged and goal_counts:
        return f"{finding}, on as few as {min(goal_counts)} goals per task"
    return finding


def comparison_table(pairs: list[Pair], logged: bool) -> Table:
    header = ["Experiment", "Baseline", "Seeds", "Baseline's seeds", "Tasks"]
    header += [DIFFERENCE, IMPROVEMENT, "Verdict", "Steps", "Baseline's steps"]
    footnotes = ("Baseline", "Baseline's seeds", "Tasks", "Steps", "Baseline's steps")
    table = Table(header, [], intervals=(DIFFERENCE, IMPROVEMENT), footnotes=footnotes)
    for pair in pairs:
        group, baseline = pair
        tasks = pair.shared_tasks()
        row: list[Cell] = [group.label, baseline.label, len(group.runs), len(baseline.runs), len(tasks)]
        for statistic in (difference, probability_of_improvement):
            row.append(statistic(group.scores(tasks), baseline.scores(tasks)) if tasks else None)
        row += [verdict(group, baseline, logged), group.steps(), baseline.steps()]
        table.rows.append(row)
    return table


def changes_table(pairs: list[Pair]) -> Table:
    """The tasks that gained most, and those that lost most."""
    table = Table(["Experiment", "Task", "Baseline (%)", "Experiment (%)", DIFFERENCE], [])
    for pair in pairs:
        gaps = {task: round(gap.value, 9) for task, gap in pair.task_differences().items()}  # rounding errors are no change
        order = sorted(gaps, key=lambda task: -gaps[task])
        gained = [task for task in order if gaps[task] > 0]
        lost = [task for task in order if gaps[task] < 0]
        for task in gained[:TASKS_LISTED] + lost[-TASKS_LISTED:]:
            before = Estimate(pair.baseline.scores([task]).mean())
            after = Estimate(pair.group.scores([task]).mean())
            table.rows.append([pair.group.label, task, before, after, Estimate(gaps[task])])
    return table

"""Each experiment against a baseline. A verdict needs the same problem on both sides."""

import math
import re
from typing import Any

from ..common.tables import Cell, Estimate, Table
from .groups import Group
from .intervals import difference, probability_of_improvement
from .runs import STEP_TOLERANCE

AMPLE_SEEDS = 10
TASKS_LISTED = 3
FIGURES = "Difference (points)", "Probability of improvement (%)"
GOAL_COUNT = re.compile(r"(\d+)-goals/")  # in a protocol's name


def paired_parts(groups: list[Group], baseline: Group) -> list[tuple[Group, Group]]:
    """A meta-RL experiment is compared split by split."""
    return [pair for group in groups if group is not baseline for pair in zip(group.parts(), baseline.parts(), strict=False)]


def shared_tasks(group: Group, baseline: Group) -> list[str]:
    return [task for task in group.tasks if task in baseline.tasks]


def problem_of(group: Group, logged: bool) -> dict[str, Any]:
    record = group.config.run
    environment: Any = record.environment_sha256
    if not environment and record.history("environment"):  # without a digest, only the same code proves it the same
        environment = group.settings["environment"], group.settings["code"]
    protocol = group.runs[0].result.protocol
    return {
        "evaluation protocol": GOAL_COUNT.sub("", protocol) if logged else protocol,
        "tasks": (set(group.tasks), set(record.train_tasks)),
        "sequence": group.config.tasks if "steps_per_task" in group.settings else None,
        "goals": (record.goals_sha256, group.config.train_goals, bool(group.settings.get("show_goal"))),
        "environment": environment,
        "rewards": group.config.reward_function_version,
        "MuJoCo version": group.settings["mujoco"],
        "training before a warm start": [(parent.env_steps, set(parent.train_tasks)) for parent in record.ancestors()],
    }


def verdict(group: Group, baseline: Group, logged: bool = False) -> str:
    """`logged` scores come from evaluations during training, whose numbers of goals may differ."""
    ours, theirs = problem_of(group, logged), problem_of(baseline, logged)
    differing = [name for name in ours if ours[name] != theirs[name]]
    if not math.isclose(group.mean("env_steps"), baseline.mean("env_steps"), rel_tol=STEP_TOLERANCE):
        differing.append("steps")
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
    goals = GOAL_COUNT.findall(group.runs[0].result.protocol + baseline.runs[0].result.protocol)
    return f"{finding}, on as few as {min(goals, key=int)} goals per task" if logged and goals else finding


def task_differences(group: Group, baseline: Group) -> dict[str, Estimate]:
    return {task: difference(group.scores([task]), baseline.scores([task])) for task in shared_tasks(group, baseline)}


def largest_changes(group: Group, baseline: Group) -> list[list[Cell]]:
    gaps = {task: round(gap.value, 9) for task, gap in task_differences(group, baseline).items()}
    order = sorted(gaps, key=lambda task: -gaps[task])
    gained = [task for task in order if gaps[task] > 0]
    lost = [task for task in order if gaps[task] < 0]
    return [
        [group.label, task, *(Estimate(side.scores([task]).mean()) for side in (baseline, group)), Estimate(gaps[task])]
        for task in gained[:TASKS_LISTED] + lost[-TASKS_LISTED:]
    ]


def comparison_tables(pairs: list[tuple[Group, Group]], logged: bool) -> dict[str, Table]:
    header = ["Experiment", "Baseline", "Seeds", "Baseline's seeds", "Tasks", *FIGURES, "Verdict", "Steps", "Baseline's steps"]
    comparison = Table(header, [], FIGURES)
    changes = Table(["Experiment", "Task", "Baseline (%)", "Experiment (%)", FIGURES[0]], [])
    for group, baseline in pairs:
        tasks = shared_tasks(group, baseline)
        ours, theirs = group.scores(tasks), baseline.scores(tasks)
        figures = [statistic(ours, theirs) if tasks else None for statistic in (difference, probability_of_improvement)]
        sizes = [len(group.runs), len(baseline.runs), len(tasks)]
        steps = [round(side.mean("env_steps")) for side in (group, baseline)]
        comparison.rows.append([group.label, baseline.label, *sizes, *figures, verdict(group, baseline, logged), *steps])
        changes.rows += largest_changes(group, baseline)
    return {"comparison": comparison, "changes": changes}

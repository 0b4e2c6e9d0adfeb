"""The report's figures. Each says what its points rest on, and keeps its text outside the axes."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ..common.tables import readable
from .comparison import Pair
from .curves import Curve, curve_goals, curves, has_curve, stages
from .drawing import (
    GREY,
    STYLE,
    Look,
    Looks,
    captioned,
    counted,
    draw_band,
    draw_range,
    legend_label,
    nth_look,
    set_success_axis,
    task_label,
)
from .groups import Group, by_split
from .official import adaptation_curve, protocol_but_for_adaptation
from .preferences import has_teacher
from .published import PUBLISHED
from .skill_search import search_curve, search_groups

X_LABELS = {"env_steps": "Environment steps", "wall_seconds": "Minutes"}
FEWEST_GOALS = 5  # with fewer in each evaluation, the curve of a single task shows only chance
TASKS_ACROSS = 5  # panels
LAST_POINT = slice(-1, None)
EVERY_POINT = slice(None)


class ScoredTask(NamedTuple):
    """In meta-RL one task may be scored in both splits."""

    task: str
    split: str

    def label(self) -> str:
        return f"{task_label(self.task)} ({self.split})" if self.split else task_label(self.task)


def by_part(groups: list[Group]) -> dict[str, list[Group]]:
    """The groups of each panel, by its title. Outside meta-RL there is one, and it has no title."""
    panels: dict[str, list[Group]] = {}
    for group in sorted(groups, key=lambda group: group.split == "test"):
        panels.setdefault(group.part.capitalize(), []).append(group)
    return panels


def by_task(groups: list[Group]) -> dict[ScoredTask, list[Group]]:
    """The groups that were scored on each task. A part of unseen tasks only repeats some of its split's."""
    found: dict[ScoredTask, list[Group]] = {}
    for group in sorted(groups, key=lambda group: group.split == "test"):
        if not group.part.endswith("unseen tasks only"):
            for task in group.tasks:
                found.setdefault(ScoredTask(task, group.split), []).append(group)
    return found


def protocols(groups: list[Group]) -> list[str]:
    return [group.protocol for group in groups]


# ---- Learning curves ----


def curve_label(group: Group) -> str:
    goals = curve_goals(group)
    if goals is None:
        return legend_label(group)
    return legend_label(group, f"{counted(goals, 'goal')} per task before the last point")


def draw_curves(axes: Axes, groups: list[Group], looks: Looks, x_key: str, task: str | None = None) -> None:
    for group in groups:
        look = looks.of(group)
        has_no_x = group.steps() is None or (group.is_outside and x_key == "wall_seconds")
        if has_no_x:  # an outside agent's score is then a level
            level = 100 * group.scores([task] if task else None).mean()
            axes.axhline(level, color=look.colour, linestyle=(0, look.dashes), label=curve_label(group))
        else:
            draw_band(axes, curves(group, x_key, task), look, curve_label(group), marked=LAST_POINT)
    set_success_axis(axes)
    axes.set_xlim(0, None)
    if x_key == "env_steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def draw_published(axes: Axes, benchmark: str, first_look: int) -> None:
    for index, line in enumerate(PUBLISHED.get(benchmark, [])):
        budget = f"{line.steps} steps" if line.steps else "budget unknown"
        label = f"Published {line.method}: {100 * line.success:.1f} ({line.statistic}, {budget})"
        look = nth_look(first_look + index)
        axes.axhline(100 * line.success, color=look.colour, linestyle=(0, look.dashes), linewidth=1.1, zorder=1, label=label)


def mark_task_switches(axes: Axes, groups: list[Group]) -> None:
    """If the continual runs all follow one schedule, their tasks are named above the axes."""
    schedules = {tuple((stage.task, stage.start, stage.end) for stage in stages(group.runs[0])) for group in groups} - {()}
    for step in {start for schedule in schedules for _, start, _ in schedule if start > 0}:
        axes.axvline(step, color=GREY, linewidth=0.6, zorder=0, label="A switch of task")
        axes.grid(False, axis="x")
    if len(schedules) == 1:
        (schedule,) = schedules
        middles = [(start + end) / 2 for _, start, end in schedule]
        names = [task_label(task) for task, _, _ in schedule]
        top = axes.secondary_xaxis("top")
        top.set_xticks(middles, names, rotation=90, size=7)
        top.tick_params(length=0)


def overall_figure(groups: list[Group], published: bool, minutes: bool) -> Figure:
    """Success against steps, and against minutes. In meta-RL each split has a row."""
    benchmark = groups[0].config.benchmark
    x_keys = list(X_LABELS) if minutes else ["env_steps"]
    looks = Looks(groups)
    rows = by_part(groups)
    is_continual = any(group.runs[0].result.sequence for group in groups)
    row_height = 3.7 if is_continual else 2.6  # inches, with room for the names of the tasks
    figure = Figure(figsize=(3 + 3 * len(x_keys), 0.7 + row_height * len(rows)))
    grid = figure.subplots(len(rows), len(x_keys), sharey=True, squeeze=False)
    for panels, (title, members) in zip(grid, rows.items(), strict=True):
        for axes, x_key in zip(panels, x_keys, strict=True):
            draw_curves(axes, members, looks, x_key)
            axes.set(title=title, xlabel=X_LABELS[x_key])
            if published and members[0].split != "train":  # the papers' meta-RL scores are on the test split
                draw_published(axes, benchmark, first_look=len(looks))
        mark_task_switches(panels[0], members)
        panels[0].set_ylabel(f"Success on {readable(benchmark.upper())} (%)")
    return captioned(figure, "Last point", protocols(groups))


def label_figure(groups: list[Group]) -> Figure:
    """Success against the labels spent. Training goes on after the last label, so the last point is the final score."""
    figure = Figure(figsize=(6, 3.3))
    axes = figure.subplots()
    draw_curves(axes, list(filter(has_teacher, groups)), Looks(groups), "labels")
    axes.set(xlabel="Labels", ylabel="Success (%)")
    return captioned(figure, "Last point", protocols(groups))


def per_task_figure(groups: list[Group]) -> Figure:
    """A learning curve for each task. In continual RL, the stages that trained on it are grey."""
    tasks = by_task(groups)
    looks = Looks(groups)
    columns = min(len(tasks), TASKS_ACROSS)
    rows = math.ceil(len(tasks) / columns)
    figure = Figure(figsize=(max(5, 2.3 * columns), 1.5 * rows + 0.8))
    for index, (scored, members) in enumerate(tasks.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        draw_curves(axes, members, looks, "env_steps", scored.task)
        trained = {
            (stage.start, stage.end) for group in members for stage in stages(group.runs[0]) if stage.task == scored.task
        }
        for start, end in trained:
            axes.axvspan(start, end, color="0.88", zorder=0, label="While training on this task")
        axes.set_title(scored.label(), size=8)
        if index % columns == 0:
            axes.set_ylabel("Success (%)")
        if index + columns >= len(tasks):
            axes.set_xlabel("Steps")
        axes.locator_params(nbins=3)
    return captioned(figure, "Last point", protocols(groups))


def has_task_curves(groups: list[Group]) -> bool:
    """Whether some task has a curve, and every curve rests on enough goals to show more than chance."""
    goal_counts = [curve_goals(group) for group in groups if has_curve(group)]
    return bool(goal_counts) and all(count is None or count >= FEWEST_GOALS for count in goal_counts)


# ---- A row for each task ----


def task_rows(figure: Figure, tasks: list[ScoredTask], marks_per_row: int) -> Axes:
    """Fills the figure with one pair of axes, with the first task at the top."""
    row_height = 0.12 + 0.05 * min(marks_per_row, 10)  # inches
    figure.set_size_inches(6.5, 1.2 + len(tasks) * row_height)
    axes = figure.subplots()
    axes.set_yticks(range(len(tasks)), [scored.label() for scored in tasks], size=8)
    axes.set_ylim(max(len(tasks), 1) - 0.5, -0.5)
    axes.grid(alpha=0.25)
    return axes


def offset_in_row(index: int, count: int) -> float:
    """Spreads the marks of one row, so that equal scores do not hide each other."""
    return 0.7 * ((index + 0.5) / count - 0.5)


def final_task_figure(groups: list[Group]) -> Figure:
    """The final score on each task, with a line from the lowest seed to the highest."""
    tasks = by_task(groups)
    looks = Looks(groups)
    figure = Figure()
    axes = task_rows(figure, list(tasks), len(looks))
    for row, (scored, members) in enumerate(tasks.items()):
        for index, group in enumerate(members):
            percent = 100 * group.scores([scored.task])
            height = row + offset_in_row(index, len(members))
            look = looks.of(group)
            axes.hlines(height, percent.min(), percent.max(), color=look.colour, linewidth=1, alpha=0.6)
            axes.plot(percent.mean(), height, look.marker, color=look.colour, markersize=4, label=legend_label(group))
    has_ranges = any(len(group.runs) > 1 for group in groups)
    axes.set_xlabel("Final success (%)" + (", with the range of the seeds" if has_ranges else ""))
    axes.set_xlim(-2, 102)
    return captioned(figure, "Final evaluation", protocols(groups))


def difference_figure(pairs: list[Pair], groups: list[Group]) -> Figure:
    """Among `groups`, each experiment has the look that it has in the baseline's other figures."""
    benchmark = pairs[0].baseline.config.benchmark
    looks = Looks(sorted(groups, key=lambda group: group.config.benchmark != benchmark))
    pairs = [pair for pair in pairs if not pair.group.part.endswith("unseen tasks only")]  # their split has those tasks
    tasks = list(dict.fromkeys(ScoredTask(task, pair.group.split) for pair in pairs for task in pair.shared_tasks()))
    compared = Looks(pair.group for pair in pairs)
    figure = Figure()
    axes = task_rows(figure, tasks, len(compared))
    axes.axvline(0, color=GREY, linewidth=0.8)
    has_intervals = False
    for pair in pairs:
        look = looks.of(pair.group)
        label = f"{legend_label(pair.group)} − {legend_label(pair.baseline)}"
        for task, gap in pair.task_differences().items():
            row = tasks.index(ScoredTask(task, pair.group.split))
            height = row + offset_in_row(compared.index(pair.group), len(compared))
            axes.plot(100 * gap.value, height, look.marker, color=look.colour, markersize=4, label=label)
            if gap.low is not None and gap.high is not None:
                axes.hlines(height, 100 * gap.low, 100 * gap.high, color=look.colour, linewidth=1, alpha=0.6)
                has_intervals = True
    axes.set_xlabel("Difference in success (points)" + ("; a line is a 95% interval" if has_intervals else ""))
    return captioned(figure, "Final evaluation", protocols([side for pair in pairs for side in pair]))


# ---- Adaptation in meta-RL ----


def split_panels(figure: Figure, titles: list[str], x_label: str) -> dict[str, Axes]:
    """Fills the figure with panels, side by side."""
    figure.set_size_inches(1.5 + 3 * len(titles), 3.2)
    panels = figure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
    for axes, title in zip(panels, titles, strict=True):
        set_success_axis(axes)
        axes.set(title=title, xlabel=x_label)
        axes.locator_params("x", integer=True, min_n_ticks=1)
    panels[0].set_ylabel("Success (%)")
    return dict(zip(titles, panels, strict=True))


def per_episode_figure(parts: list[Group]) -> Figure:
    """Success in each episode of a trial."""
    looks = Looks(parts)
    parts = [part for part in parts if part.split]
    members = by_part(parts)
    figure = Figure()
    panels = split_panels(figure, list(members), "Episode of the trial")
    for title, axes in panels.items():
        adapts_after = set()
        for part in members[title]:
            success = np.array([run.result.by_episode for run in part.runs])  # (seeds, episodes)
            episodes = np.arange(success.shape[1]) + 1
            draw_band(axes, Curve(episodes, success), looks.of(part), legend_label(part), marked=EVERY_POINT)
            if "scored-without-rewards" in part.protocol:  # the other protocol never calls adapt()
                adapts_after.add(part.runs[0].result.unscored_episodes())
        for episode in adapts_after:
            if episode:
                label = "adapt() is called; the later episodes are scored, and give no rewards"
                axes.axvline(episode + 0.5, color=GREY, linewidth=0.8, label=label)
    return captioned(figure, "Final evaluation", protocols(parts))


def draw_adaptation(axes: Axes, points: dict[int, Group], look: Look) -> None:
    """The mean and the range of the seeds, after each number of episodes."""
    by_point = [group.scores().mean(1) for group in points.values()]  # some may have fewer seeds than others
    sparsest = min(points.values(), key=lambda group: len(group.runs))
    means = [100 * seeds.mean() for seeds in by_point]
    lowest = [100 * seeds.min() for seeds in by_point]
    highest = [100 * seeds.max() for seeds in by_point]
    axes.plot(list(points), means, label=legend_label(sparsest), **look.line())
    draw_range(axes, list(points), lowest, highest, look)


def adaptation_figure(parts: list[Group]) -> Figure:
    """The score after each number of adaptation episodes, for the parts that have an `adaptation_curve`."""
    members = by_part([part for part in parts if part.split and adaptation_curve(part)])
    looks = Looks(parts)
    figure = Figure()
    panels = split_panels(figure, list(members), "Adaptation episodes")
    used_protocols = []
    for title, axes in panels.items():
        for part in members[title]:
            points = adaptation_curve(part)
            draw_adaptation(axes, points, looks.of(part))
            used_protocols.append(protocol_but_for_adaptation(points[max(points)].runs[0].result))
    return captioned(figure, "After adapting", used_protocols)


def skill_search_figure(groups: list[Group]) -> Figure:
    """The same for the skill search around multi-task runs, with a panel for each split of a benchmark."""
    curves_by_title: dict[str, list[tuple[Group, dict[int, Group]]]] = {}
    for group in groups:
        for setting, agents in search_groups(group).items():
            title = f"{readable(setting.benchmark.upper())}, {setting.split} split"
            curves_by_title.setdefault(title, []).append((group, search_curve(agents)))
    looks = Looks(groups)
    figure = Figure()
    used_protocols = []
    for title, axes in split_panels(figure, list(curves_by_title), "Adaptation episodes").items():
        for group, points in curves_by_title[title]:
            if points:
                draw_adaptation(axes, points, looks.of(group))
                used_protocols.append(points[max(points)].protocol)
    return captioned(figure, "Skill search, last point", used_protocols)


# ---- All of them ----


def benchmark_figures(groups: list[Group], published: bool, minutes: bool) -> dict[str, Figure]:
    by_benchmark: dict[str, list[Group]] = {}
    for part in by_split(groups):
        by_benchmark.setdefault(part.config.benchmark, []).append(part)
    figures = {}
    for benchmark, parts in by_benchmark.items():
        figures[f"{benchmark}-success"] = overall_figure(parts, published, minutes)
        figures[f"{benchmark}-tasks"] = per_task_figure(parts) if has_task_curves(parts) else final_task_figure(parts)
        if any(map(has_teacher, parts)):
            figures[f"{benchmark}-labels"] = label_figure(parts)
        if any(part.split for part in parts):
            figures[f"{benchmark}-episodes"] = per_episode_figure(parts)
        if any(part.split and adaptation_curve(part) for part in parts):
            figures[f"{benchmark}-adaptation"] = adaptation_figure(parts)
        if any(map(search_groups, parts)):
            figures[f"{benchmark}-skill-search"] = skill_search_figure(parts)
    return figures


@rc_context(STYLE)
def save_figures(groups: list[Group], pairs: list[Pair], folder: Path, published: bool, minutes: bool) -> None:
    figures = benchmark_figures(groups, published, minutes)
    if pairs:
        figures[f"{pairs[0].baseline.config.benchmark}-differences"] = difference_figure(pairs, groups)
    for name, figure in figures.items():
        for suffix in (".png", ".pdf"):
            figure.savefig(folder / (re.sub(r"[^\w-]", "_", name) + suffix))

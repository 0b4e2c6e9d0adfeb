"""Rebuilds the tables and figures of the README and the docs from benchmark/results/: `make results`.

A table lives between `<!-- begin NAME -->` and `<!-- end NAME -->`.
"""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmark.common.runs import SPLITS
from benchmark.common.tables import Cell, Estimate, Table
from benchmark.reporting.figures import STYLE, save_figures
from benchmark.reporting.groups import Group, group_runs
from benchmark.reporting.intervals import estimate, interquartile_mean
from benchmark.reporting.published import PUBLISHED, PUBLISHED_ON_TRAINING_TASKS, Published
from benchmark.reporting.runs import Run, find_runs
from benchmark.reporting.summaries import scores, task_table

from .embedding_figure import save_embedding_figure

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmark" / "results"
METHODS = {"mtsac_mt": "MT-SAC", "te_ppo_mt50": "TE-PPO"}
RL2, META_BENCHMARKS = "rl2_transformer_ml", ("ml1-reach-v3", "ml1-push-v3", "ml10", "ml25", "ml45")
META_RECIPES = {".": "default", "ff": "feed-forward", "reference": "reference, small", "summary": "summary"}  # by folder
META_RECIPES |= {"summary-hide-rl2s": "summary, no action or reward"}
HEADLINE_RECIPES = "default", "summary"
OFFICIAL = "last-3-of-13-episodes/scored-without-rewards"
META_COLUMNS = {  # each one's agent and protocol
    "Third episode, with rewards (%)": ("policy", "last-1-of-3-episodes"),
    "Official, in context (%)": ("policy", OFFICIAL),
    "Official, with gradient steps (%)": ("finetuned", OFFICIAL),
    "Official, memory wiped (%)": ("policy", f"{OFFICIAL}/memory-wiped"),
}
MARKED = re.compile(r"(<!-- begin ([\w-]+) -->\n).*?(<!-- end \2 -->)", re.DOTALL)


def load(script: str, *folders: str) -> list[Group]:
    runs = find_runs([RESULTS / script / folder for folder in folders])
    groups = group_runs(runs)
    if problems := [f"{run.folder}: {run.problem}" for run in runs if run.problem]:
        raise ValueError("every published run must count:\n" + "\n".join(problems))
    return groups


def mean(group: Group, key: str) -> float:
    return float(np.mean([result[key] for result in group.results]))


def percents(values: list[float]) -> str:
    return ", ".join(f"{100 * value:.1f}" for value in values)


def fresh_success(run: Run) -> float:
    return json.loads((run.folder / "fresh-goals.json").read_bytes())["policy"]["success"]


def comparison(title: str, groups: list[Group], published: list[Published]) -> list[list[Cell]]:
    """Our runs on one benchmark, then what others have published on it."""
    rows: list[list[Cell]] = []
    for group in groups:
        cores = max(run.config["run"]["hardware"]["cores"] for run in group.runs)
        cost = f"{mean(group, 'wall_seconds') / 3600:.1f} hours on {cores} CPU core{'s' * (cores > 1)}"
        raw = group.settings["features"] == "raw"
        method = f"cleanmeta {METHODS[Path(group.settings['script']).stem]}" + (", raw observations" if raw else "")
        steps = f"{mean(group, 'env_steps') / 1e6:.1f}M"
        rows.append([None if rows else title, method, estimate(scores(group)), len(group.runs), steps, cost])
    for method, success, steps, seeds, cost in published:
        rows.append([None, f"{method}, published", Estimate(success), seeds, steps, cost])
    return rows


def headline(multi_task: list[Group]) -> Table:
    rows: list[list[Cell]] = []
    for name in dict.fromkeys(group.settings["benchmark"] for group in multi_task):
        rows += comparison(
            name.upper(), [group for group in multi_task if group.settings["benchmark"] == name], PUBLISHED[name]
        )
    return Table(["Benchmark", "Method", "Success (%)", "Seeds", "Steps", "One run"], rows)


def score_table(groups: list[Group], extra_title: str, extra: Callable[[Run], float]) -> Table:
    rows: list[list[Cell]] = [
        [
            group.settings["benchmark"].upper(),
            estimate(scores(group)),
            estimate(scores(group), interquartile_mean),
            percents([result["success"] for result in group.results]),
            percents([extra(run) for run in group.runs]),
            round(mean(group, "env_steps")),
            mean(group, "wall_seconds") / 60,
        ]
        for group in groups
    ]
    return Table(["Benchmark", "Mean (%)", "IQM (%)", "By seed (%)", extra_title, "Steps", "Minutes"], rows)


def meta_groups() -> list[Group]:
    """Every published meta-RL experiment, labelled by its recipe."""
    groups = []
    for benchmark in META_BENCHMARKS:
        for folder, recipe in META_RECIPES.items():
            if (RESULTS / RL2 / folder / benchmark).is_dir():
                (group,) = load(RL2, f"{folder}/{benchmark}")
                groups.append(Group(group.settings, group.runs, recipe))
    return groups


def benchmark_name(group: Group) -> str:
    return " ".join([group.settings["benchmark"].upper(), *group.settings["tasks"]])


def meta_scores(run: Run, split: str, column: str) -> dict[str, Any] | None:
    """One column's scores on the most goals, from result.json or from evaluate.py's files in scores/."""
    agent, protocol = META_COLUMNS[column]
    result = run.result or {}
    files = [json.loads(path.read_bytes()) for path in sorted(run.folder.glob("scores/*.json"))]
    files.append({f"policy {split}": result[split] | {"protocol": result["protocol"]}})
    found = []
    for entry in (file[f"{agent} {split}"] for file in files if f"{agent} {split}" in file):
        if match := re.fullmatch(rf"meta-rl/(\d+)-goals/500-steps/{protocol}", entry["protocol"]):
            found.append(entry | {"goals": int(match[1])})
    return max(found, key=lambda entry: entry["goals"], default=None)


def meta_cells(runs: list[Run], split: str, columns: Iterable[str]) -> list[Cell]:
    """Each column's mean over the seeds, if all have it. The last cell lists their goals per task."""
    cells: list[Cell] = []
    goals = []
    for column in columns:
        entries = [meta_scores(run, split, column) or {} for run in runs]
        if all(entries):
            cells.append(estimate(np.array([list(entry["by_task"].values()) for entry in entries])))
            goals.append(str(min(entry["goals"] for entry in entries)))
        else:
            cells.append(None)
    return [*cells, ", ".join(goals)]


def meta_headline(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = []
    columns = list(META_COLUMNS)[:3]
    for name in ("ml10", "ml45"):
        for split, published in (("train", PUBLISHED_ON_TRAINING_TASKS[name]), ("test", PUBLISHED[name])):
            title: Cell = f"{name.upper()} {split}"
            for group in groups:
                if group.settings["benchmark"] == name and group.label in HEADLINE_RECIPES:
                    cells = meta_cells(group.runs, split, columns)
                    steps = f"{mean(group, 'env_steps') / 1e6:.1f}M"
                    rows.append([title, f"cleanmeta RL², {group.label}", *cells, len(group.runs), steps])
                    title = None
            for method, success, steps, seeds, _ in published:
                cells = [None] * 4
                cells[2 if method == "MAML" else 1] = Estimate(success)  # it adapts by gradient steps
                rows.append([None, f"{method}, published", *cells, seeds, steps])
    return Table(["Benchmark", "Method", *columns, "Goals", "Seeds", "Steps"], rows)


def meta_table(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = []
    for group in groups:
        for run, result in zip(group.runs, group.results, strict=True):
            about: list[Cell] = [benchmark_name(group), group.label, run.config["seed"]]
            cost: list[Cell] = [f"{result['env_steps'] / 1e6:.2f}M", f"{result['wall_seconds'] / 60:.0f}"]
            for split in SPLITS:
                rows.append([*about, split, *meta_cells([run], split, META_COLUMNS), *cost])
                about, cost = [None] * 3, [None] * 2
    return Table(["Benchmark", "Recipe", "Seed", "Split", *META_COLUMNS, "Goals", "Steps", "Minutes"], rows)


def meta_task_table(group: Group, split: str) -> Table:
    """Each task's mean over the seeds, in every column that they all have."""
    entries = {column: [meta_scores(run, split, column) or {} for run in group.runs] for column in META_COLUMNS}
    entries = {column: seeds for column, seeds in entries.items() if all(seeds)}
    rows: list[list[Cell]] = [
        [task, *(Estimate(np.mean([seed["by_task"][task] for seed in seeds])) for seeds in entries.values())]
        for task in group.split(split).tasks
    ]
    return Table(["Task", *entries], rows)


def save_episode_figure(group: Group, path: Path) -> None:
    """Success in each episode of the official protocol: the mean, and a band from the lowest seed to the highest."""
    with rc_context(STYLE):
        figure = Figure(figsize=(7, 3.2), layout="constrained")
        panels = figure.subplots(1, 2, sharey=True)
        for axes, split in zip(panels, SPLITS, strict=True):
            axes.axvspan(10.5, 13.5, color="0.92", label="Scored, without rewards")
            for column in list(META_COLUMNS)[1:3]:
                if entries := [entry for run in group.runs if (entry := meta_scores(run, split, column))]:
                    success, episodes = 100 * np.array([entry["by_episode"] for entry in entries]), np.arange(1, 14)
                    axes.plot(episodes, success.mean(0), marker="o", markersize=3, label=column.removesuffix(" (%)"))
                    axes.fill_between(episodes, success.min(0), success.max(0), alpha=0.15)
            axes.set(title=f"{benchmark_name(group)} {split}", xlabel="Episode", xticks=range(1, 14, 2), ylim=(-2, 102))
        panels[0].set_ylabel("Success (%)")
        figure.legend(*panels[1].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, dpi=110)


def weak_tasks(group: Group, below: float) -> Table:
    columns = [Group(group.settings, [run], f"Seed {run.config['seed']} (%)") for run in group.runs]
    table, lowest = task_table(columns), scores(group).min(0)
    return Table(table.header, [row for row, success in zip(table.rows, lowest, strict=True) if success < below])


def ablation_table(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = []
    for group in groups:
        during = [np.mean([row["success"] for row in run.evals[:-1]]) for run in group.runs]
        stuck = [task for task, success in zip(group.tasks, scores(group).min(0), strict=True) if success < 0.5]
        rows.append(
            [group.label, percents([result["success"] for result in group.results]), percents(during), ", ".join(stuck)]
        )
    return Table(["Variant", "Final success (%)", "Mean during training (%)", "Tasks that a seed left below 50%"], rows)


def ablation_groups() -> list[Group]:
    (full,) = load("mtsac_mt", "mt10")
    variants = load("mtsac_mt", "ablation")
    for group in variants:
        group.label = group.runs[0].folder.parent.name
    return [Group(full.settings, full.runs[:2], "default"), *variants]


def tables() -> dict[str, Table]:
    sac, ppo = (load(script, "mt10", "mt50") for script in ("mtsac_mt", "te_ppo_mt50"))
    meta = meta_groups()
    ml10, ml45 = (next(group for group in meta if group.settings["benchmark"] == name) for name in ("ml10", "ml45"))
    speed, variants = (json.loads((RESULTS / name).read_bytes()) for name in ("speed.json", "speed-variants.json"))
    return {
        "headline": headline(sac + load("mtsac_mt", "ablation/raw-observations") + ppo),
        "scores": score_table(sac, "On fresh goals (%)", fresh_success),
        "weak-tasks": weak_tasks(sac[1], below=0.9),
        "te-ppo-scores": score_table(ppo, "Task inferred (%)", lambda run: run.evals[-1]["inference_accuracy"]),
        "te-ppo-weak-tasks-mt50": weak_tasks(ppo[1], below=0.5),
        "meta-headline": meta_headline(meta),
        "rl2-scores": meta_table(meta),
        "rl2-train-tasks-ml10": meta_task_table(ml10, "train"),
        "rl2-test-tasks-ml10": meta_task_table(ml10, "test"),
        "rl2-test-tasks-ml45": meta_task_table(ml45, "test"),
        "ablation": ablation_table(ablation_groups()),
        "speed": Table(speed["header"], speed["rows"]),
        "speed-variants": Table(variants["header"], variants["rows"]),
    }


def stale_pages() -> dict[Path, str]:
    """The pages whose tables differ from the results, each with its corrected text."""
    current, stale = tables(), {}
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        text = page.read_text(encoding="utf-8")
        if (rebuilt := MARKED.sub(lambda match: match[1] + current[match[2]].markdown() + match[3], text)) != text:
            stale[page] = rebuilt
    return stale


if __name__ == "__main__":
    for path, corrected in stale_pages().items():
        path.write_text(corrected, encoding="utf-8")
        print(f"Updated {path.relative_to(ROOT)}")
    figures = ROOT / "docs" / "figures"
    figures.mkdir(exist_ok=True)
    save_figures(load("mtsac_mt", "mt10", "mt50"), figures, formats=("png",))
    save_figures(load("te_ppo_mt50", "mt10", "mt50"), figures, formats=("png",), prefix="te-ppo-")
    save_embedding_figure(load("te_ppo_mt50", "mt10")[0].runs[0], figures / "te-ppo-embeddings.png")
    suites = [group for group in meta_groups() if group.settings["benchmark"] != "ml1"]
    save_figures(suites, figures, formats=("png",), prefix="rl2-", x_keys=["env_steps"])
    save_episode_figure(suites[0], figures / "rl2-ml10-official.png")
    # These runs had different processors and loads, so their minutes do not compare.
    save_figures(ablation_groups(), figures, formats=("png",), prefix="ablation-", x_keys=["env_steps"])

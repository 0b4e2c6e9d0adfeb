"""Rebuilds the tables and figures of the README and the docs from benchmark/results/: `make results`.

A table lives between `<!-- begin NAME -->` and `<!-- end NAME -->`.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path

from benchmark.common.tables import Cell, Estimate, Table
from benchmark.reporting.figures import save_figures
from benchmark.reporting.groups import Group
from benchmark.reporting.intervals import estimate, interquartile_mean
from benchmark.reporting.published import PUBLISHED, Published
from benchmark.reporting.runs import Run
from benchmark.reporting.summaries import scores, task_table

from .baseline_results import baseline_tables
from .embedding_figure import save_embedding_figure
from .meta_results import meta_tables, save_meta_figures
from .published_runs import RESULTS, ROOT, load, mean, percents
from .reuse_results import reuse_tables

METHODS = {"mtsac_mt": "MT-SAC", "te_ppo_mt50": "TE-PPO", "mtppo_mt": "MT-PPO"}
NAMED_AIDS = {"rescue": "rescue", "reach_bonus": "a reach bonus"}  # those that change the rewards
MARKED = re.compile(r"(<!-- begin ([\w-]+) -->\n).*?(<!-- end \2 -->)", re.DOTALL)


def fresh_success(run: Run) -> float:
    return json.loads((run.folder / "fresh-goals.json").read_bytes())["policy"]["success"]


def method_name(group: Group) -> str:
    return METHODS[Path(group.settings["script"]).stem]


def comparison(title: str, groups: list[Group], published: list[Published]) -> list[list[Cell]]:
    """Our runs on one benchmark, then what others have published on it."""
    rows: list[list[Cell]] = []
    for group in groups:
        cores = max(run.config["run"]["hardware"]["cores"] for run in group.runs)
        cost = f"{mean(group, 'wall_seconds') / 60:.0f} minutes on {cores} CPU core{'s' * (cores > 1)}"
        aids = "".join(f", with {title}" for name, title in NAMED_AIDS.items() if group.settings.get(name))
        method = f"cleanmeta {method_name(group)}{aids}"
        steps = f"{mean(group, 'env_steps') / 1e6:.2f}M"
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


def score_table(groups: list[Group], extras: dict[str, Callable[[Run], float]]) -> Table:
    rows: list[list[Cell]] = [
        [
            f"{group.settings['benchmark'].upper()}, {method_name(group)}",
            estimate(scores(group)),
            estimate(scores(group), interquartile_mean),
            percents([result["success"] for result in group.results]),
            *(percents([extra(run) for run in group.runs]) for extra in extras.values()),
            round(mean(group, "env_steps")),
            mean(group, "wall_seconds") / 60,
        ]
        for group in groups
    ]
    return Table(["Runs", "Mean (%)", "IQM (%)", "By seed (%)", *extras, "Steps", "Minutes"], rows)


def weak_tasks(group: Group, below: float) -> Table:
    columns = [Group(group.settings, [run], f"Seed {run.config['seed']} (%)") for run in group.runs]
    table, lowest = task_table(columns), scores(group).min(0)
    return Table(table.header, [row for row, success in zip(table.rows, lowest, strict=True) if success < below])


def pace_table(group: Group) -> Table:
    """Success at each periodic evaluation, and the first that reached 95%."""
    steps = [row["env_steps"] for row in group.runs[0].evals[:-1]]
    rows: list[list[Cell]] = []
    for run in group.runs:
        first = next((f"{row['env_steps'] // 1000}k" for row in run.evals if round(row["success"], 6) >= 0.95), "never")
        rows.append([run.config["seed"], *(Estimate(row["success"]) for row in run.evals[:-1]), first])
    return Table(["Seed", *(f"{count // 1000}k (%)" for count in steps), "First at 95%"], rows)


def ablation_table(default: Group, variants: list[Group]) -> Table:
    """The variants end early, so the default's row is its evaluation at that step."""
    steps, seeds = variants[0].results[0]["env_steps"], len(variants[0].runs)
    results = {"default": [row for run in default.runs[:seeds] for row in run.evals if row["env_steps"] == steps]}
    results |= {group.runs[0].folder.parent.name: group.results for group in variants}
    rows: list[list[Cell]] = []
    for name, by_seed in results.items():
        stuck = [task for task in default.tasks if min(result["by_task"][task] for result in by_seed) < 0.5]
        rows.append([name, percents([result["success"] for result in by_seed]), ", ".join(stuck)])
    return Table(["Variant", "Success by seed (%)", "Tasks that a seed left below 50%"], rows)


def rescue_table(default: Group, control: Group) -> Table:
    """The same seed with and without rescue: the mean, and the tasks that either left below 90%."""
    results = default.results[0], control.results[0]
    weak = [task for task in default.tasks if min(result["by_task"][task] for result in results) < 0.9]
    rows: list[list[Cell]] = [[task, *(Estimate(result["by_task"][task]) for result in results)] for task in weak]
    rows.append(["All 50", *(Estimate(result["success"]) for result in results)])
    return Table(["Task", "With rescue (%)", "Without (%)"], rows)


def tables() -> dict[str, Table]:
    sac, ppo = (load(script, "mt10", "mt50") for script in ("mtsac_mt", "te_ppo_mt50"))
    control = load("mtppo_mt", "mt10")
    speed, variants = (json.loads((RESULTS / name).read_bytes()) for name in ("speed.json", "speed-variants.json"))
    return (
        {
            "headline": headline(sac + ppo + control),
            "scores": score_table(sac, {"On fresh goals (%)": fresh_success}),
            "weak-tasks": weak_tasks(sac[1], below=0.95),
            "pace": pace_table(sac[0]),
            "te-ppo-scores": score_table([ppo[0], *control, ppo[1]], {}),
            "te-ppo-weak-tasks-mt50": weak_tasks(ppo[1], below=0.7),
            "ablation": ablation_table(sac[0], load("mtsac_mt", "ablation")),
            "rescue": rescue_table(sac[1], load("mtsac_mt", "no-rescue")[0]),
            "speed": Table(speed["header"], speed["rows"]),
            "speed-variants": Table(variants["header"], variants["rows"]),
        }
        | baseline_tables()
        | meta_tables()
        | reuse_tables()
    )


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
    save_meta_figures(figures)

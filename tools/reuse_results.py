"""The tables of TE-PPO's controls, of latent search, and of warm starts."""

import json
from statistics import fmean
from typing import Any

from benchmark.common.tables import Cell, Estimate, Table
from benchmark.reporting.runs import Run

from .published_runs import load, percents

CODES = {"learned": "Learned", "frozen": "Frozen random codes"}


def saved_scores(run: Run, name: str) -> dict[str, Any]:
    return json.loads((run.folder / "scores" / f"{name}.json").read_bytes())


def first_step_at(run: Run, success: float) -> int | None:
    return next((row["env_steps"] for row in run.evals if round(row["success"], 6) >= success), None)


def controls_table(runs: dict[str, Run]) -> Table:
    rows: list[list[Cell]] = []
    for title, run in runs.items():
        figures = saved_scores(run, "embeddings")
        success = [fmean(figures["success"][latent].values()) for latent in ("own", "nearest", "random")]
        named = [
            figures["latent_named"][f"{scene}_scene_{by}"] for scene in ("own", "any") for by in ("inference", "first_frame")
        ]
        rows.append([title, *map(Estimate, success + named)])
    header = ["Run", "Success at its own latent", "At the nearest task's", "At a random task's"]
    return Table([*header, "Named in its own scene", "By the first frame", "Named in any scene", "By the first frame"], rows)


def relatives_table(runs: dict[str, Run]) -> Table:
    """Tasks are related if their names begin with the same word, which no embedding was told."""
    rows: list[list[Cell]] = []
    for title, run in runs.items():
        nearest = saved_scores(run, "embeddings")["nearest"]
        family = {task: task.split("-")[0] for task in nearest}
        kin = {task: [*family.values()].count(family[task]) - 1 for task in nearest}
        tasks = [task for task in nearest if kin[task]]
        hits = sum(family[nearest[task]] == family[task] for task in tasks)
        rows.append([title, len(tasks), hits, sum(kin.values()) / (len(nearest) - 1)])
    return Table(["Run", "Tasks that have a relative", "Nearest to one", "Expected by chance"], rows)


def transfer_tables(runs: dict[str, Run]) -> dict[str, Table]:
    searches = {title: saved_scores(run, "transfer")["by_episodes"] for title, run in runs.items()}
    means: list[list[Cell]] = [
        [title, Estimate(runs[title].evals[-1]["success"]), *(Estimate(entry["success"]) for entry in search.values())]
        for title, search in searches.items()
    ]
    budgets, last = list(searches[CODES["learned"]]), [[*search.values()][-1]["by_task"] for search in searches.values()]
    return {
        "transfer": Table(["Embeddings", "Training tasks (%)", *(f"{used} episodes (%)" for used in budgets)], means),
        "transfer-tasks": Table(
            ["Task", *(f"{title} (%)" for title in runs)],
            [[task, *(Estimate(each[task]) for each in last)] for task in last[0]],
        ),
    }


def warm_start_table() -> Table:
    rows: list[list[Cell]] = []
    for folder, title in (("scratch", "From scratch"), ("warm", "From MT10's policy")):
        runs = load("mtsac_mt", f"warm-start/{folder}")[0].runs
        steps = [first_step_at(run, 0.9) for run in runs]
        by_seed = ", ".join(f"{count // 1000}k" if count else "not reached" for count in steps)
        rows.append([title, by_seed, runs[0].evals[-1]["env_steps"], percents([run.evals[-1]["success"] for run in runs])])
    return Table(["Start", "Steps to 90%, by seed", "Budget", "Final success, by seed (%)"], rows)


def reuse_tables() -> dict[str, Table]:
    mt40 = {title: load("te_ppo_mt50", f"mt40/{folder}")[0].runs[0] for folder, title in CODES.items()}
    runs = {"MT50": load("te_ppo_mt50", "mt50")[0].runs[0]} | {f"MT40, {title.lower()}": run for title, run in mt40.items()}
    tables = {
        "latent-controls": controls_table(runs),
        "latent-relatives": relatives_table(runs),
        "warm-start": warm_start_table(),
    }
    return tables | transfer_tables(mt40)

"""The tables of TE-PPO's controls, of latent search, and of warm starts."""

from statistics import fmean

from benchmark.common.files import read_object
from benchmark.common.tables import Estimate, Table
from benchmark.reporting.runs import Run
from benchmark.reporting.summaries import by_seed

from .published_runs import load, seed_one

CODES = {"Learned": "te_ppo_mt50/mt40/learned", "Frozen random codes": "te_ppo_mt50/mt40/frozen"}


def first_step_at(run: Run, success: float) -> str:
    return next((f"{row.env_steps // 1000}k" for row in run.evals if round(row.success, 6) >= success), "not reached")


def embedding_tables() -> dict[str, Table]:
    header = ["Run", "Success at its own latent", "At the nearest task's", "At a random task's"]
    controls = Table([*header, "Named in its own scene", "By the first frame", "Named in any scene", "By the first frame"], [])
    folders = {"MT50": "te_ppo_mt50/mt50"} | {f"MT40, {title.lower()}": folder for title, folder in CODES.items()}
    for title, folder in folders.items():
        saved = read_object(seed_one(folder).folder / "scores/embeddings.json")
        success = [fmean(saved["success"][latent].values()) for latent in ("own", "nearest", "random")]
        keys = [f"{scene}_scene_{by}" for scene in ("own", "any") for by in ("inference", "first_frame")]
        controls.rows.append([title, *map(Estimate, success), *(Estimate(saved["latent_named"][key]) for key in keys)])
    return {"latent-controls": controls}


def transfer_tables() -> dict[str, Table]:
    runs = {title: seed_one(folder) for title, folder in CODES.items()}
    searches = {title: read_object(run.folder / "scores/transfer.json")["by_episodes"] for title, run in runs.items()}
    means = Table(["Embeddings", "Training tasks (%)", *(f"{used} episodes (%)" for used in searches["Learned"])], [])
    for title, search in searches.items():
        successes = [runs[title].result.success, *(each["success"] for each in search.values())]
        means.rows.append([title, *map(Estimate, successes)])
    longest = [search[max(search, key=int)]["by_task"] for search in searches.values()]
    tasks = Table(["Task", *(f"{title} (%)" for title in runs)], [])
    tasks.rows = [[task, *(Estimate(by_task[task]) for by_task in longest)] for task in longest[0]]
    return {"transfer": means, "transfer-tasks": tasks}


def reuse_tables() -> dict[str, Table]:
    warm_start = Table(["Start", "Steps to 90%, by seed", "Budget", "Final success, by seed (%)"], [])
    for folder, title in {"scratch": "From scratch", "warm": "From MT10's policy"}.items():
        group = load(f"mtsac_mt/warm-start/{folder}", title)
        steps = ", ".join(first_step_at(run, 0.9) for run in group.runs)
        warm_start.rows.append([title, steps, round(group.mean("env_steps")), by_seed(group)])
    return embedding_tables() | transfer_tables() | {"warm-start": warm_start}

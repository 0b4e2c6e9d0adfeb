"""The tables of MT-SAC's ablations, of TE-PPO's embeddings, and of transfer to new tasks."""

from dataclasses import replace
from statistics import fmean

from benchmark.common.files import read_object
from benchmark.common.tables import Cell, Estimate, Table
from benchmark.reporting.groups import Group
from benchmark.reporting.runs import Run, cut_at

from .committed_runs import each_seed, load, seed_one

# The folders in benchmark/results/mtsac_mt/ablation/, with the aid that each leaves out.
ABLATIONS = {
    "raw-observations": "Hand-made features",
    "long-episodes": "Short episodes",
    "no-curriculum": "Task prioritisation and borrowing",
    "no-action-repeat": "Action repeat",
    "linear-rewards": "Reward compression",
    "no-elite": "Replay of the best episodes",
    "no-rescue": "Success bonus and perturbations",
    "no-average": "Weight averaging",
}
ABLATION_SEEDS = (1, 2)
ABLATION_STEPS = 250_000

HELD_OUT_RUNS = {"Learned": "te_ppo_mt50/mt40/learned", "Frozen random": "te_ppo_mt50/mt40/frozen"}
EMBEDDING_RUNS = {"MT50": "te_ppo_mt50/mt50", "MT40": "te_ppo_mt50/mt40/learned", "MT40, frozen": "te_ppo_mt50/mt40/frozen"}

WARM_STARTS = {"From scratch": "mtsac_mt/warm-start/scratch", "From the MT10 policy": "mtsac_mt/warm-start/warm"}
SOLVED = 0.9  # the success rate that the table of warm starts waits for


def departing_flags(group: Group) -> str:
    """The flags by which a run's config.json says that it left its preset."""
    flags = []
    for name, value in group.config.run.departures.items():
        flag = name.replace("_", "-")
        if value is False:
            flags.append(f"--no-{flag}")
        elif isinstance(value, float):
            flags.append(f"--{flag} {value:g}")
        else:
            flags.append(f"--{flag} {value}")
    return " ".join(flags)


def default_at_ablation_budget() -> Group:
    """The ablations end early, so they are compared with what the same seeds of the default logged at that step."""
    default = load("mtsac_mt/mt10")
    early = []
    for run in default.runs:
        if run.config.seed in ABLATION_SEEDS:
            cut = cut_at(run, ABLATION_STEPS)
            if not isinstance(cut, Run):
                raise ValueError(f"{run.folder}: {cut.problem}")
            early.append(cut)
    return replace(default, runs=early, label="Nothing")


def ablation_table() -> Table:
    groups = [default_at_ablation_budget()]
    groups += [load(f"mtsac_mt/ablation/{folder}", aid) for folder, aid in ABLATIONS.items()]
    table = Table(["Left out", "Flags", *(f"Seed {seed} (%)" for seed in ABLATION_SEEDS)], [])
    for group in groups:
        scores = [Estimate(run.result.success) for run in group.runs]
        table.rows.append([group.label, departing_flags(group), *scores])
    return table


def rescue_table() -> Table:
    """MT50 with and without the success flag: the mean, and each task that either run left unsolved."""
    results = [seed_one("mtsac_mt/mt50").result, seed_one("mtsac_mt/no-rescue/mt50").result]
    table = Table(["Task", "Default (%)", "--no-rescue (%)"], [])
    table.rows.append(["All 50", *(Estimate(result.success) for result in results)])
    for task in results[0].by_task:
        scores = [result.by_task[task] for result in results]
        if min(scores) < SOLVED:
            table.rows.append([task, *map(Estimate, scores)])
    return table


def embedding_table() -> Table:
    measures = [
        "Success at the task's own latent",
        "Success at the nearest task's",
        "Success at a random task's",
        "Latent identified in its own scene",
        "The same, from the first frame",
        "Latent identified in any scene",
        "The same, from the first frame",
    ]
    columns = []
    for folder in EMBEDDING_RUNS.values():
        saved = read_object(seed_one(folder).folder / "scores/embeddings.json")
        column = [fmean(saved["success"][latent].values()) for latent in ("own", "nearest", "random")]
        for scene in ("own", "any"):
            column.append(saved["latent_named"][f"{scene}_scene_inference"])
            column.append(saved["latent_named"][f"{scene}_scene_first_frame"])
        columns.append(column)

    table = Table(["Measure (%)", *EMBEDDING_RUNS], [])
    for measure, *values in zip(measures, *columns, strict=True):
        table.rows.append([measure, *map(Estimate, values)])
    return table


def search_table() -> Table:
    rows: list[list[Cell]] = []
    for embeddings, folder in HELD_OUT_RUNS.items():
        run = seed_one(folder)
        by_episodes = read_object(run.folder / "scores/transfer.json")["by_episodes"]
        found = [Estimate(scores["success"]) for scores in by_episodes.values()]
        rows.append([embeddings, Estimate(run.result.success), *found])
    return Table(["Embeddings", "Training tasks (%)", *(f"{episodes} episodes" for episodes in by_episodes)], rows)


def steps_until_solved(run: Run) -> str:
    for evaluation in run.evals:
        if round(evaluation.success, 6) >= SOLVED:
            return f"{evaluation.env_steps // 1000}k"
    return "never"


def warm_start_table() -> Table:
    table = Table(["Start", "Seed", f"Steps to {SOLVED:.0%}", "Final success (%)", "Budget"], [])
    for start, folder in WARM_STARTS.items():
        for seed in each_seed(load(folder)):
            run = seed.runs[0]
            budget = f"{run.result.env_steps // 1000}k"
            table.rows.append([start, run.config.seed, steps_until_solved(run), Estimate(run.result.success), budget])
    return table


def control_tables() -> dict[str, Table]:
    return {
        "ablation": ablation_table(),
        "rescue": rescue_table(),
        "embeddings": embedding_table(),
        "search": search_table(),
        "warm-start": warm_start_table(),
    }

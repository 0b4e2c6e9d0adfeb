"""The rows of the speed table. Each is measured beside its baseline."""

import importlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import joblib
import numpy as np

from ..common.scripts import BUNDLED
from ..common.simulator import SUITES
from .simulation import simulate
from .training import train, train_in_turns, watch

SAC = BUNDLED["mtsac_mt"]
TRAININGS = {  # the method, its script, the benchmark and the steps
    "mt10": ("MT-SAC", "mtsac_mt", "mt10", 150_000),
    "mt50": ("MT-SAC", "mtsac_mt", "mt50", 300_000),
    "multihead": ("multi-head SAC", "mtsac_variants_mt", "mt10", 100_000),
    "mt-ppo": ("MT-PPO", "mtppo_mt", "mt10", 180_000),
    "te-ppo": ("TE-PPO", "te_ppo_mt50", "mt10", 180_000),
    "rl2": ("RL²", "rl2_transformer_ml", "ml10", 72_000),
    "maml": ("MAML-TRPO", "maml_trpo_ml", "ml10", 120_000),
    "pearl": ("PEARL", "pearl_ml", "ml10", 80_000),
    "cw": ("ClonEx-SAC, one task after another", "sac_cw", "mt10", 240_000),
    "cw10": ("ClonEx-SAC, a whole run", "sac_cw", "cw10", 1_500_000),
    "template": ("the template", "template", "mt10", 96_000),
}
TURNS = {"MT10": ["--total-timesteps", 50_000], "MT50": ["--benchmark", "mt50", "--total-timesteps", 60_000]}
Rows = Iterator[list]


def row(measure: str, ours: float, baseline: float, unit: str, baseline_name: str) -> list:
    first, second = (f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}" for value in (ours, baseline))
    return [measure, first, f"{second}, {baseline_name}", f"{ours / baseline:.2f}"]


def simulation() -> Rows:
    yield row("Simulation, 50 tasks, noisy experts", *simulate(SUITES["mt50"], 200, experts=True), "steps/s", "stock")


def training(method: str, script: str, benchmark: str, steps: int) -> Rows:
    own_suites = importlib.import_module(f"cleanmeta.{script}").SUITES
    tasks = ["--benchmark", benchmark] if benchmark in own_suites else ["--tasks", *SUITES[benchmark]]
    speed, memory = train([BUNDLED[script], *tasks, "--total-timesteps", steps, "--device", "cpu"])
    _, stock = simulate((SUITES | own_suites)[benchmark], 500, experts=False)
    yield row(f"Training, {method}, {benchmark.upper()}", speed, stock, "steps/s", "stock with no learning")
    yield [f"Memory of all processes, {method}, {benchmark.upper()}", f"{memory:.2f} GB", "", ""]


def variants(against: Path | None, turns: int) -> Rows:
    """MT-SAC beside itself with a wrapper, and beside another version on one core and on two."""
    most_cores = min(joblib.cpu_count(), 2)
    wrapped, bare = train_in_turns(["-m", f"{__package__}.wrapped"], [SAC], TURNS["MT10"], most_cores, turns)
    yield row("Training with a do-nothing wrapper, MT-SAC, MT10", wrapped, bare, "steps/s", "the bare environment")
    if not against:
        return
    for benchmark, flags in TURNS.items():
        for cores in range(1, most_cores + 1):
            speed, other_speed = train_in_turns([SAC], [against], flags, cores, turns)
            name = f"Training, MT-SAC, {benchmark}, {'one core' if cores == 1 else 'two cores'}"
            yield row(name, speed, other_speed, "steps/s", "another version")


def whole_command(benchmark: str, against: Path | None) -> Rows:
    measure = f"The whole default command, MT-SAC, {benchmark.upper()}"
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--benchmark", benchmark, "--device", "cpu", "--run-dir"]
        seconds, memory = watch([SAC, *flags, Path(folder, "ours")])
        if against:
            other_seconds, _ = watch([against, *flags, Path(folder, "other")])
    yield row(measure, seconds, other_seconds, "s", "another version") if against else [measure, f"{seconds:.0f} s", "", ""]
    yield ["Its peak memory, by quarter", ", ".join(f"{part.max():.2f} GB" for part in np.array_split(memory, 4)), "", ""]


def sections(against: Path | None, turns: int) -> dict[str, Rows]:
    """Nothing is measured until a section's rows are read."""
    found = {"wrapper": simulation(), "variants": variants(against, turns)}
    found |= {"command": whole_command("mt10", against), "command-mt50": whole_command("mt50", against)}
    return found | {name: training(*details) for name, details in TRAININGS.items()}

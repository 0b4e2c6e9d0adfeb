"""Measures speed and memory, each beside its baseline in the same run. Run nothing else meanwhile.

python benchmark/speed.py
python benchmark/speed.py --only wrapper update
"""

if not __package__:
    from _checkout import run_as_module

    run_as_module(__file__)

import argparse
import importlib.util
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import metaworld
import torch

from cleanmeta import mtsac_mt as sac
from cleanmeta import rl2_transformer_ml as rl2
from cleanmeta import te_ppo_mt50 as ppo

from .common.errors import command
from .common.tables import Table
from .timing.simulation import expert_step_seconds, random_steps_per_second
from .timing.training import matmul_flops_per_second, update_flops, update_seconds, watch_training

HEADER = ["Measure", "cleanmeta", "Baseline", "Ratio"]
Rows = Iterator[list[str]]


def row(measure: str, ours: float, baseline: float, unit: str, baseline_name: str) -> list[str]:
    def text(value: float) -> str:
        return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"

    return [measure, text(ours), f"{text(baseline)}, {baseline_name}", f"{ours / baseline:.2f}"]


def wrapper() -> Rows:
    seconds, measure = expert_step_seconds(steps=200), "50 tasks, noisy experts"
    yield row(f"Simulation, {measure}", 1 / seconds["lean"], 1 / seconds["stock"], "steps/s", "stock")
    yield row(f"Time of a step, {measure}", 1e6 * seconds["lean"], 1e6 * seconds["physics"], "µs", "physics alone")


def envpool() -> Rows:
    if not importlib.util.find_spec("envpool"):
        print("Skipping EnvPool, which is optional: pip install envpool")
        return
    lean, peer = (random_steps_per_second(sac.SUITES["mt10"], simulator) for simulator in ("lean", "envpool"))
    yield row("Simulation, MT10, random actions", lean, peer, "steps/s", "EnvPool")


def training(method: str, script: Any, benchmark: str, steps: int) -> Rows:
    name, cores = f"{method}, {benchmark.upper()}", sac.usable_cores()
    run = watch_training(Path(script.__file__), ["--benchmark", benchmark, "--device", "cpu", "--total-timesteps", str(steps)])
    stock = random_steps_per_second(script.SUITES[benchmark], "stock")
    yield row(f"Training, {name}", run.steps_per_second, stock, "steps/s", "stock with no learning")
    yield row(f"Cores at work, {name}", run.busy_cores, cores, "cores", "usable")
    yield [f"Memory of all processes, {name}", f"{run.peak_bytes / 1e9:.2f} GB", "", ""]
    if script is sac and benchmark == "mt10":
        started = time.perf_counter()
        metaworld.MT10()
        seconds = time.perf_counter() - started
        yield row(f"Command to first step, {name}", run.seconds_to_first_step, seconds, "s", "metaworld.MT10()")


def update() -> Rows:
    flags = ["--preset", "reference", "--device", "cpu"]
    speed = update_flops(flags) / update_seconds(flags, updates=20)
    yield row(
        "Reference preset's update, MT-SAC, MT10", speed / 1e9, matmul_flops_per_second() / 1e9, "GFLOP/s", "a 2048² product"
    )


def replay() -> Rows:
    size, flags = (
        sac.parse_args(["--benchmark", "mt50"]).buffer_size,
        ["--benchmark", "mt50", "--device", "cpu", "--buffer-size"],
    )
    # In turns, so that a slow spell of the host falls on both.
    turns = [[update_seconds([*flags, str(factor * size)], updates=300) for factor in (10, 1)] for _ in range(4)]
    large, default = (len(seconds) / sum(seconds) for seconds in zip(*turns, strict=True))
    yield row("Updates with ten times the replay, MT-SAC, MT50", large, default, "per s", "the default replay")


def cuda() -> Rows:
    if not torch.cuda.is_available():
        print("Skipping CUDA: there is no GPU")
        return
    for preset in ("fast", "reference"):
        flags = ["--preset", preset, "--device", "cuda"]
        eager = 1 / update_seconds(flags, updates=500)
        for options in (["--compile"], ["--compile", "--amp"]):
            speed = 1 / update_seconds(flags + options, updates=500)
            yield row(f"Updates on a GPU, MT-SAC, {preset} preset, {' '.join(options)}", speed, eager, "per s", "eager")
    for method, script in (("TE-PPO", ppo), ("RL²", rl2)):
        flags = ["--device", "cuda", "--total-timesteps", "240000"]
        eager, speed = (
            watch_training(Path(str(script.__file__)), flags + more).steps_per_second for more in ([], ["--compile"])
        )
        yield row(f"Training on a GPU, {method}, --compile", speed, eager, "steps/s", "eager")


SECTIONS = {
    "wrapper": wrapper,
    "envpool": envpool,
    "mt10": lambda: training("MT-SAC", sac, "mt10", 150_000),
    "mt50": lambda: training("MT-SAC", sac, "mt50", 300_000),
    "te-ppo": lambda: training("TE-PPO", ppo, "mt10", 180_000),
    "rl2": lambda: training("RL²", rl2, "ml10", 72_000),
    "update": update,
    "replay": replay,
    "cuda": cuda,
}


@command
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="default: all, in about 8 minutes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows and the hardware to this file")
    args = parser.parse_args()
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    torch.set_num_threads(1)
    rows: list[list[str]] = []
    for name in args.only:
        print(f"Measuring {name}", flush=True)
        rows += SECTIONS[name]()
    print("\n" + Table(HEADER, [[*cells] for cells in rows]).terminal(), end="")
    if args.json:
        machine = sac.describe_run([], [], [], sac.choose_device("auto"))
        content = {"hardware": machine["hardware"], "versions": machine["versions"], "header": HEADER, "rows": rows}
        args.json.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()

"""The rows of the speed table. Each is measured beside its baseline."""

import importlib.util
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import metaworld
import torch

from cleanmeta import mtppo_mt as mtppo
from cleanmeta import mtsac_mt as sac
from cleanmeta import mtsac_variants_mt as sac_variants
from cleanmeta import rl2_transformer_ml as rl2
from cleanmeta import te_ppo_mt50 as ppo
from cleanmeta.template import SUITES, usable_cores

from .demonstrating import watch_recording
from .simulation import expert_step_seconds, random_steps_per_second
from .training import command_seconds, speeds_in_turns, watch_training, wrapped_copy
from .updates import matmul_flops_per_second, update_flops, update_seconds

HEADER = ["Measure", "cleanmeta", "Baseline", "Ratio"]
MT10_FLAGS = "--benchmark", "mt10", "--device", "cpu", "--total-timesteps", "150000"
METHODS = {name: ["--architecture", name] for name in ("multihead", "soft-modules", "paco", "moore")}
METHODS["pcgrad"] = [*METHODS["multihead"], "--pcgrad"]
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
    lean, peer = (random_steps_per_second(SUITES["mt10"], simulator) for simulator in ("lean", "envpool"))
    yield row("Simulation, MT10, random actions", lean, peer, "steps/s", "EnvPool")


def training(method: str, script: Any, benchmark: str, steps: int) -> Rows:
    name, cores = f"{method}, {benchmark.upper()}", usable_cores()
    run = watch_training(Path(script.__file__), ["--benchmark", benchmark, "--device", "cpu", "--total-timesteps", str(steps)])
    stock = random_steps_per_second(SUITES[benchmark], "stock")
    yield row(f"Training, {name}", run.steps_per_second, stock, "steps/s", "stock with no learning")
    yield row(f"Cores at work, {name}", run.busy_cores, cores, "cores", "usable")
    yield [f"Memory of all processes, {name}", f"{run.peak_bytes / 1e9:.2f} GB", "", ""]
    if script is sac and benchmark == "mt10":
        started = time.perf_counter()
        metaworld.MT10()
        seconds = time.perf_counter() - started
        yield row(f"Command to first step, {name}", run.seconds_to_first_step, seconds, "s", "metaworld.MT10()")


def variants(against: Path | None, turns: int, flags: Sequence[str] = MT10_FLAGS) -> Rows:
    """MT-SAC as it is, with a wrapper in make_env, and in another version."""
    script = Path(sac.__file__)
    with tempfile.TemporaryDirectory() as folder:
        scripts = ([against] if against else []) + [script, wrapped_copy(script, Path(folder))]
        *other, bare, wrapped = speeds_in_turns(scripts, list(flags), turns)
    yield row("Training with a do-nothing wrapper, MT-SAC, MT10", wrapped, bare, "steps/s", "the bare environment")
    for speed in other:
        yield row("Training beside another version, MT-SAC, MT10", bare, speed, "steps/s", "that version")


def whole_command(against: Path | None) -> Rows:
    flags = "--total-timesteps", "250000", "--eval-every", "0", "--final-eval-goals", "10"
    seconds = command_seconds(Path(sac.__file__), flags)
    yield ["The command for 250k steps and a score on 10 goals, MT-SAC, MT10", f"{seconds:.0f} s", "", ""]
    measure, seconds = "The whole default command, MT-SAC, MT10", command_seconds(Path(sac.__file__))
    if against:
        yield row(measure, seconds, command_seconds(against), "s", "another version")
    else:
        yield [measure, f"{seconds:.0f} s", "", ""]


def update() -> Rows:
    flags = ["--preset", "reference", "--device", "cpu"]
    speed = update_flops(flags) / update_seconds(flags, updates=20)
    yield row(
        "Reference preset's update, MT-SAC, MT10", speed / 1e9, matmul_flops_per_second() / 1e9, "GFLOP/s", "a 2048² product"
    )


def architectures() -> Rows:
    for name, method in METHODS.items():
        flags = [*method, "--preset", "reference", "--device", "cpu", "--buffer-size", "1e5"]
        speed, peak = update_flops(flags) / update_seconds(flags, updates=6), matmul_flops_per_second()
        yield row(f"Reference preset's update, {name}, MT10", speed / 1e9, peak / 1e9, "GFLOP/s", "a 2048² product")


def replay() -> Rows:
    size, flags = (
        sac.parse_args(["--benchmark", "mt50"]).buffer_size,
        ["--benchmark", "mt50", "--device", "cpu", "--buffer-size"],
    )
    # In turns, so that a slow spell of the host falls on both.
    turns = [[update_seconds([*flags, str(factor * size)], updates=300) for factor in (10, 1)] for _ in range(4)]
    large, default = (len(seconds) / sum(seconds) for seconds in zip(*turns, strict=True))
    yield row("Updates with ten times the replay, MT-SAC, MT50", large, default, "per s", "the default replay")


def demonstrations() -> Rows:
    run = Path(__file__).parents[1] / "results" / "mtsac_mt" / "mt50" / "seed1"
    if not (run.is_dir() and importlib.util.find_spec("minari")):
        print("Skipping demonstrations, which need a clone's published runs, and Minari")
        return
    few, many = (watch_recording(run, episodes) for episodes in (200, 1000))
    measure, simulator = "1,000 demonstrations, MT50, the whole command", many.simulator_steps_per_second
    yield row(measure, many.steps_per_second, simulator, "steps/s", "their simulation alone on one core")
    yield row("Memory of all processes, 1,000 demonstrations", many.peak_bytes / 1e9, few.peak_bytes / 1e9, "GB", "for 200")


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
    for name, chosen in METHODS.items():
        flags = [*chosen, "--preset", "reference", "--device", "cuda"]
        eager, speed = (1 / update_seconds(flags + more, updates=500) for more in ([], ["--compile"]))
        yield row(f"Updates on a GPU, {name}, reference preset, --compile", speed, eager, "per s", "eager")
    for method, script in (("MT-PPO", mtppo), ("TE-PPO", ppo), ("RL²", rl2)):
        flags = ["--device", "cuda", "--total-timesteps", "240000"]
        eager, speed = (
            watch_training(Path(str(script.__file__)), flags + more).steps_per_second for more in ([], ["--compile"])
        )
        yield row(f"Training on a GPU, {method}, --compile", speed, eager, "steps/s", "eager")


def sections(against: Path | None, turns: int) -> dict[str, Rows]:
    """Nothing is measured until a section's rows are read."""
    return {
        "wrapper": wrapper(),
        "envpool": envpool(),
        "mt10": training("MT-SAC", sac, "mt10", 150_000),
        "variants": variants(against, turns),
        "command": whole_command(against),
        "mt50": training("MT-SAC", sac, "mt50", 300_000),
        "multihead": training("multi-head SAC, plain", sac_variants, "mt10", 100_000),
        "mt-ppo": training("MT-PPO", mtppo, "mt10", 180_000),
        "te-ppo": training("TE-PPO", ppo, "mt10", 180_000),
        "rl2": training("RL²", rl2, "ml10", 72_000),
        "update": update(),
        "architectures": architectures(),
        "replay": replay(),
        "demonstrations": demonstrations(),
        "cuda": cuda(),
    }

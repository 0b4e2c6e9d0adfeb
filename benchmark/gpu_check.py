"""Checks a GPU, or else the CPU: runs the CUDA tests, trains each script briefly, and times several worker counts."""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import joblib
import torch
import tyro

from .common.errors import command
from .common.scripts import BUNDLED
from .common.tables import Table
from .timing.training import train, watch

TIME_LIMIT = 1800  # seconds for any one row
STEPS = 24_000  # every script has begun to learn by then


def check(name: str, measure: Callable, arguments: list, result: str = "") -> list:
    """One row of the table. `result` formats the measured value. A failure is printed, and the other rows go on."""
    try:
        value, _ = measure(arguments, time_limit=TIME_LIMIT)
    except Exception as error:
        print(f"{name}: {error}\n", file=sys.stderr, flush=True)
        return [name, "failed", str(error).strip().rpartition("\n")[2]]
    print(f"{name}: passed", flush=True)
    return [name, "passed", result.format(value)]


def checks(device: str) -> list[tuple]:
    """Those that can run at the same time, the slowest first."""
    found: list[tuple] = []
    if device == "cuda":
        found.append(training("rl2_transformer_ml", device, "--compile --context window --max-seq-len 256"))
        found.append(training("rl2_transformer_ml", device, "--compile --traj-encoder rnn"))
    modes = ["--compile --amp", "--compile", "--amp", ""] if device == "cuda" else ["--compile --amp", ""]
    return found + [training(script, device, mode) for mode in modes for script in BUNDLED]


def training(script: str, device: str, mode: str) -> tuple:
    benchmark = {"ml": "ml10", "cw": "cw10"}.get(script[-2:], "mt10")
    flags = ["--benchmark", benchmark, "--total-timesteps", STEPS, "--num-workers", 0]
    flags += ["--episode-length", 150] if benchmark == "ml10" else []  # or one round would take the whole budget
    return f"{script}.py {mode}".strip(), train, [BUNDLED[script], *flags, "--device", device, *mode.split()]


@command
def main() -> int:
    tyro.cli(lambda: None, description=__doc__)  # it has no flags but --help
    device, cores = "cuda" if torch.cuda.is_available() else "cpu", min(joblib.cpu_count(), 16)
    path = Path("runs", time.strftime("gpu-check-%Y%m%d-%H%M%S.md"))
    path.parent.mkdir(exist_ok=True)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the checks already fill the cores
    tests = ["-m", "pytest", "-q", "tests/cleanmeta", "-k", "test_cuda", "--numprocesses", cores, "--dist", "worksteal"]
    rows = [check("The CUDA tests", watch, tests)] if device == "cuda" else []
    rows += joblib.Parallel(cores, prefer="threads")(joblib.delayed(check)(*each) for each in checks(device))
    for workers in [count for count in (0, 1, 3, 7, 15) if count < cores]:  # one at a time, because these are timed
        arguments = [BUNDLED["mtsac_mt"], "--total-timesteps", 2 * STEPS, "--device", device, "--num-workers", workers]
        rows.append(check(f"mtsac_mt.py --num-workers {workers}", train, arguments, "{:,.0f} steps/s"))
    hardware = torch.cuda.get_device_name() if device == "cuda" else "no GPU"
    table = Table([f"Check ({hardware}, {cores} cores, torch {torch.__version__})", "Outcome", "Details"], rows)
    print(f"\n{table.terminal()}\nThe table is in {path}")
    path.write_text(table.markdown(), encoding="utf-8")
    return 1 if any(outcome == "failed" for _, outcome, _ in rows) else 0


if __name__ == "__main__":
    main()

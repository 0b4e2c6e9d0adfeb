"""Checks a GPU, or else the CPU: runs the CUDA tests, trains each script briefly, and times several worker counts."""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from .common.errors import command
from .common.flags import parse_flags
from .common.machine import usable_cores
from .common.scripts import BUNDLED
from .common.tables import Table
from .timing.programs import Arguments, run_alone
from .timing.training import train_alone

TIME_LIMIT = 1800  # seconds for any one check
STEPS = 24_000  # every script has begun to learn by then
MOST_CORES = 16
WORKER_COUNTS = (0, 1, 3, 7, 15)
PROBLEMS: dict[str, Arguments] = {  # by the ending of a script's name
    "ml": ["--benchmark", "ml10", "--episode-length", 150],  # with longer episodes, an iteration takes the whole budget
    "cw": ["--benchmark", "cw10"],
    "mt1": ["--benchmark", "drawer-open-v3"],
}
MULTI_TASK_PROBLEM = ["--benchmark", "mt10"]


@dataclass
class Options:
    __doc__ = __doc__


class Check(NamedTuple):
    """A program that must end well."""

    name: str
    arguments: Arguments
    kind: Literal["tests", "training", "timed training"]


class Finding(NamedTuple):
    """A row of the table."""

    name: str
    outcome: Literal["passed", "failed"]
    details: str = ""


def run_check(check: Check) -> Finding:
    """A failure is printed, and the other checks go on."""
    details = ""
    try:
        if check.kind == "tests":
            run_alone(check.arguments, time_limit=TIME_LIMIT)
        else:
            training = train_alone(check.arguments, time_limit=TIME_LIMIT)
            if check.kind == "timed training":
                details = f"{training.steps_per_second:,.0f} steps/s"
    except Exception as error:
        print(f"{check.name}: {error}\n", file=sys.stderr, flush=True)
        last_line = str(error).strip().rpartition("\n")[2]
        return Finding(check.name, "failed", last_line)
    print(f"{check.name}: passed", flush=True)
    return Finding(check.name, "passed", details)


def cuda_tests(cores: int) -> Check:
    pytest = ["-m", "pytest", "-q", "tests/cleanmeta", "-k", "test_cuda", "--numprocesses", cores, "--dist", "worksteal"]
    return Check("The CUDA tests", pytest, "tests")


def training_check(script: str, device: str, mode: str) -> Check:
    problem = PROBLEMS.get(script.rpartition("_")[2], MULTI_TASK_PROBLEM)
    flags = [*problem, "--total-timesteps", STEPS, "--num-workers", 0, "--device", device, *mode.split()]
    return Check(f"{script}.py {mode}".strip(), [BUNDLED[script], *flags], "training")


def training_checks(device: str) -> list[Check]:
    """They run at the same time, so the slowest come first."""
    checks = []
    modes = ["--compile --amp", ""]
    if device == "cuda":
        checks.append(training_check("rl2_transformer_ml", device, "--compile --context window --max-seq-len 256"))
        checks.append(training_check("rl2_transformer_ml", device, "--compile --traj-encoder rnn"))
        modes = ["--compile --amp", "--compile", "--amp", ""]
    for mode in modes:
        checks += [training_check(script, device, mode) for script in BUNDLED]
    return checks


def worker_check(device: str, workers: int) -> Check:
    arguments = [BUNDLED["mtsac_mt"], "--total-timesteps", 2 * STEPS, "--device", device, "--num-workers", workers]
    return Check(f"mtsac_mt.py --num-workers {workers}", arguments, "timed training")


@command
def main() -> int:
    parse_flags(Options, sys.argv[1:])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cores = min(usable_cores(), MOST_CORES)
    path = Path("runs", time.strftime("gpu-check-%Y%m%d-%H%M%S.md"))
    path.parent.mkdir(exist_ok=True)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the checks already fill the cores

    findings = []
    if device == "cuda":
        findings.append(run_check(cuda_tests(cores)))
    with ThreadPoolExecutor(cores) as threads:
        findings += threads.map(run_check, training_checks(device))
    for workers in WORKER_COUNTS:  # one at a time, because these are timed
        if workers < cores:
            findings.append(run_check(worker_check(device, workers)))

    hardware = torch.cuda.get_device_name() if device == "cuda" else "no GPU"
    header = [f"Check ({hardware}, {cores} cores, torch {torch.__version__})", "Outcome", "Details"]
    table = Table(header, [[*finding] for finding in findings])
    print(f"\n{table.terminal()}\nThe table is in {path}")
    path.write_text(table.markdown(), encoding="utf-8")
    return 1 if any(finding.outcome == "failed" for finding in findings) else 0


if __name__ == "__main__":
    main()

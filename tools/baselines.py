"""Trains the baselines under published conditions, and compares them with MT-SAC at the variants' settings: `make baselines`.

Run it again to resume. Its arguments go to every launch, as in `make baselines ARGS="--dry-run"`.
"""

import importlib
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cleanmeta.template import usable_cores

ROOT = Path(__file__).resolve().parents[1]
OUT = ROOT / "runs" / "baselines"
STEPS_PER_CORE_HOUR = 4.4e6  # the mean over these methods, roughly, on a server's core


class Baseline(NamedTuple):
    method: str
    script: str
    folder: str
    flags: str
    seeds: int = 3

    @property
    def path(self) -> Path:
        return OUT / self.script / self.folder

    def steps(self) -> int:
        return self.seeds * importlib.import_module(f"cleanmeta.{self.script}").parse_args(self.flags.split()).total_timesteps


ARCHITECTURES = {"multihead": "Multi-head SAC", "soft-modules": "Soft Modules", "paco": "PaCo", "moore": "MOORE"}
CONTROL = Baseline("MT-SAC", "mtsac_mt", "plain-mt10", "--preset plain")
MT10 = [
    CONTROL,
    Baseline("MT-SAC, double updates", "mtsac_mt", "plain-mt10-double-updates", "--preset plain --steps-per-update 20"),
    *(
        Baseline(method, "mtsac_variants_mt", f"plain-mt10/{name}", f"--architecture {name}")
        for name, method in ARCHITECTURES.items()
    ),
    Baseline("PCGrad", "mtsac_variants_mt", "plain-mt10/pcgrad", "--architecture multihead --pcgrad"),
    Baseline("MT-PPO", "mtppo_mt", "plain-mt10", "--preset plain", seeds=2),
]
BASELINES = [*MT10, Baseline("MT-SAC", "mtsac_mt", "plain-mt50", "--preset plain --benchmark mt50", seeds=1)]


def cost() -> str:
    runs, steps = sum(each.seeds for each in BASELINES), sum(each.steps() for each in BASELINES)
    hours = steps / STEPS_PER_CORE_HOUR
    return f"{runs} runs, {steps / 1e6:.0f}M steps: about {hours:.0f} core-hours, and there are {usable_cores()} cores here"


def tool(name: str, *arguments: object) -> None:
    with subprocess.Popen([sys.executable, ROOT / "benchmark" / name, *map(str, arguments)]) as process:
        while process.returncode is None:
            with suppress(KeyboardInterrupt):  # the launcher got it too, and needs time to save its runs
                process.wait()
    if process.returncode:
        sys.exit(process.returncode)


def main(options: list[str]) -> None:
    print(f"{cost()}. They go to {OUT}. Ctrl-C saves, and the same command resumes.", flush=True)
    for each in BASELINES:
        tool("launch.py", each.script, "--seeds", f"1-{each.seeds}", "--out", each.path, *options, "--", *each.flags.split())
    if "--dry-run" not in options:
        tool("report.py", *(each.path for each in BASELINES), "--baseline", CONTROL.path, "--out", OUT / "report")


if __name__ == "__main__":
    main(sys.argv[1:])

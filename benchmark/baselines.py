"""Trains the baselines with the plain preset, and compares them with MT-SAC. Flags such as --dry-run go to every launch."""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import sys
from pathlib import Path
from typing import NamedTuple

from .common.errors import command
from .launch import launch
from .reporting.output import report

OUT = Path("runs", "baselines")
CORE_HOURS = 14  # what the published runs took, which a test checks


class Baseline(NamedTuple):
    method: str
    script: str
    folder: str
    flags: str
    seeds: int = 3


CONTROL = Baseline("MT-SAC", "mtsac_mt", "plain-mt10", "--preset plain")
BASELINES = [
    CONTROL,
    Baseline("MT-SAC, double updates", "mtsac_mt", "plain-mt10-double-updates", "--preset plain --steps-per-update 20"),
    Baseline("Multi-head SAC", "mtsac_variants_mt", "plain-mt10/multihead", "--architecture multihead"),
    Baseline("Soft Modules", "mtsac_variants_mt", "plain-mt10/soft-modules", "--architecture soft-modules"),
    Baseline("PaCo", "mtsac_variants_mt", "plain-mt10/paco", "--architecture paco"),
    Baseline("MOORE", "mtsac_variants_mt", "plain-mt10/moore", "--architecture moore"),
    Baseline("Multi-head SAC with PCGrad", "mtsac_variants_mt", "plain-mt10/pcgrad", "--architecture multihead --pcgrad"),
    Baseline("MT-PPO", "mtppo_mt", "plain-mt10", "--preset plain", seeds=2),
    Baseline("MT-SAC", "mtsac_mt", "plain-mt50", "--preset plain --benchmark mt50", seeds=1),
]


@command
def main() -> int:
    print(f"{sum(each.seeds for each in BASELINES)} runs take about {CORE_HOURS} core-hours. They go to {OUT}.", flush=True)
    for each in BASELINES:
        options = ["--seeds", f"1-{each.seeds}", "--out", str(OUT / each.script / each.folder), *sys.argv[1:]]
        if exit_code := launch([each.script, *options, "--", *each.flags.split()]):
            return exit_code
    control = OUT / CONTROL.script / CONTROL.folder
    return 0 if "--dry-run" in sys.argv else report([OUT], OUT / "report", baseline=str(control))


if __name__ == "__main__":
    main()

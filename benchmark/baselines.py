"""Trains the multi-task baselines with the plain preset, or after `meta` the meta-RL ones. Other flags go to every launch."""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from .common.errors import command
from .common.runs import read_config
from .launch import launch
from .reporting.output import report

OUT = Path("runs", "baselines")
CORE_HOURS = {"multi-task": 14, "meta": 6}  # from the times of the published runs


class Baseline(NamedTuple):
    method: str
    script: str
    folder: str
    flags: str
    seeds: int = 3
    control: str = ""  # the method that differs from it in one thing


SAC, VARIANTS = "mtsac_mt", "mtsac_variants_mt"
HEADS, TWICE = "--architecture multihead", "--preset plain --steps-per-update 20"
SAC_BASELINES = [
    Baseline("MT-SAC", SAC, "plain-mt10", "--preset plain"),
    Baseline("Multi-head SAC", VARIANTS, "plain-mt10/multihead", HEADS, control="MT-SAC"),
    Baseline("Soft Modules", VARIANTS, "plain-mt10/soft-modules", "--architecture soft-modules", control="MT-SAC"),
    Baseline("PaCo", VARIANTS, "plain-mt10/paco", "--architecture paco", control="MT-SAC"),
    Baseline("MOORE", VARIANTS, "plain-mt10/moore", "--architecture moore", control="MT-SAC"),
    Baseline("Multi-head SAC with PCGrad", VARIANTS, "plain-mt10/pcgrad", f"{HEADS} --pcgrad", control="Multi-head SAC"),
    Baseline("MT-SAC, twice the updates", SAC, "plain-mt10-double-updates", TWICE, control="MT-SAC"),
]
LONGER_BASELINES = [
    Baseline("MT-PPO on MT10", "mtppo_mt", "plain-mt10", "--preset plain", seeds=2),
    Baseline("MT-SAC on MT50", SAC, "plain-mt50", "--preset plain --benchmark mt50", seeds=1),
]
META_SCRIPTS = {"RL²": "rl2_transformer_ml", "PEARL": "pearl_ml", "MAML-TRPO": "maml_trpo_ml"}
META_BASELINES = [Baseline(name, script, "plain-ml10", "--preset plain", seeds=2) for name, script in META_SCRIPTS.items()]


def score_without_adapting(run: Path) -> int:
    """On the goals of the run's final evaluation. Returns the exit code."""
    flags = ["--wipe-memory", "--goals", read_config(run).settings["final_eval_goals"], "--json", run / "no-adaptation.json"]
    return subprocess.call(list(map(str, [sys.executable, Path(__file__).with_name("evaluate.py"), run, *flags])))


@command
def main() -> int:
    is_meta, flags = "meta" in sys.argv[1:], [word for word in sys.argv[1:] if word != "meta"]
    chosen, out = (META_BASELINES, OUT.with_name("meta-baselines")) if is_meta else (SAC_BASELINES + LONGER_BASELINES, OUT)
    hours = CORE_HOURS["meta" if is_meta else "multi-task"]
    print(f"{sum(each.seeds for each in chosen)} runs take about {hours} core-hours. They go to {out}.", flush=True)
    for each in chosen:
        options = ["--seeds", f"1-{each.seeds}", "--out", str(out / each.script / each.folder), *flags]
        if exit_code := launch([each.script, *options, "--", *each.flags.split()]):
            return exit_code
    if "--dry-run" in flags:
        return 0
    if is_meta:
        exit_code = max(score_without_adapting(path.parent) for path in out.glob("*/*/*/result.json"))
    return report([out], out / "report", baseline=None if is_meta else str(out / SAC / "plain-mt10")) or exit_code


if __name__ == "__main__":
    main()

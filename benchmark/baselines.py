"""Trains the baselines with the plain preset, and reports on them. Flags after -- go to every script.

python benchmark/baselines.py meta --seeds 4 5 -- --device cpu
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from tyro.conf import Positional, arg

from .common.errors import command
from .common.flags import parse_flags, split_at_dashes
from .common.runs import read_config
from .common.scripts import BUNDLED
from .launching.experiment import train_and_report
from .launching.jobs import Job
from .launching.options import LaunchOptions
from .launching.plan import parse_seeds, plan_jobs
from .reporting.folder import check_report_folder
from .reporting.output import report

EVALUATE_TOOL = Path(__file__).with_name("evaluate.py")


class Options(LaunchOptions):
    __doc__ = __doc__

    family: Positional[Literal["multi-task", "meta"]] = "multi-task"  # which baselines to train
    out: Path | None = None  # by default runs/baselines, or runs/meta-baselines
    seeds: Annotated[tuple[str, ...], arg(metavar="N [N ...]")] = ()  # for every method; by default those of our runs


class Baseline(NamedTuple):
    """An experiment of ours in benchmark/results/SCRIPT/FOLDER."""

    method: str
    script: str
    folder: str
    flags: str
    minutes: int  # that one of our runs took, on one core
    seeds: int = 3
    control: str = ""  # the method that it is compared with

    def folder_in(self, out: Path) -> Path:
        return out / self.script / self.folder


SAC = "mtsac_mt"
VARIANTS = "mtsac_variants_mt"
PLAIN = "--preset plain"
# The basic learner is the control of what the plain preset adds to SAC.
BASIC = "--gamma 0.99 --steps-per-update 40 --priority-power 0 --next-state-weight 0"
BASIC_SAC = Baseline("MT-SAC (basic)", SAC, "plain-mt10-basic", f"{PLAIN} {BASIC}", minutes=24)
MT_SAC = Baseline("MT-SAC", SAC, "plain-mt10", PLAIN, minutes=30, seeds=5, control=BASIC_SAC.method)


def variant(method: str, folder: str, flags: str, minutes: int, seeds: int = 3, control: str = "MT-SAC") -> Baseline:
    return Baseline(method, VARIANTS, f"plain-mt10/{folder}", flags, minutes, seeds, control)


SAC_BASELINES = [
    MT_SAC,
    variant("Multi-head SAC", "multihead", "--architecture multihead", minutes=24, seeds=5),
    variant("Multi-head SAC with PCGrad", "pcgrad", "--architecture multihead --pcgrad", minutes=34, control="Multi-head SAC"),
    variant("Soft Modules", "soft-modules", "--architecture soft-modules", minutes=27),
    variant("PaCo", "paco", "--architecture paco", minutes=25),
    variant("MOORE", "moore", "--architecture moore", minutes=29, seeds=5),
    BASIC_SAC,
]
LONGER_BASELINES = [
    Baseline("MT-PPO on MT10", "mtppo_mt", "plain-mt10", PLAIN, minutes=55, seeds=2),
    Baseline("MT-SAC on MT50", SAC, "plain-mt50", f"{PLAIN} --benchmark mt50", minutes=84, seeds=1),
]
META_BASELINES = [
    Baseline("RL²", "rl2_transformer_ml", "plain-ml10", PLAIN, minutes=81, seeds=2),
    Baseline("PEARL", "pearl_ml", "plain-ml10", PLAIN, minutes=50, seeds=2),
    Baseline("MAML-TRPO", "maml_trpo_ml", "plain-ml10", PLAIN, minutes=58, seeds=2),
]
FAMILIES = {"multi-task": SAC_BASELINES + LONGER_BASELINES, "meta": META_BASELINES}
DEFAULT_OUT = {"multi-task": Path("runs", "baselines"), "meta": Path("runs", "meta-baselines")}


def plan(baseline: Baseline, seeds: list[int], script_flags: list[str], out: Path) -> list[Job]:
    """The user's flags come last, and so override the baseline's."""
    our_seeds = list(range(1, baseline.seeds + 1))
    flags = [*baseline.flags.split(), *script_flags]
    return plan_jobs(BUNDLED[baseline.script], seeds or our_seeds, [], flags, baseline.folder_in(out))


def print_cost(plans: dict[Baseline, list[Job]], out: Path) -> None:
    runs = sum(len(jobs) for jobs in plans.values())
    hours = sum(baseline.minutes * len(jobs) for baseline, jobs in plans.items()) / 60
    print(f"{runs} runs take about {hours:.0f} core-hours at the scripts' own budgets. They go to {out}.", flush=True)


def score_without_adapting(run: Path) -> int:
    """The control of a meta-RL run, on the goals of its final evaluation. Returns the exit code."""
    goals = str(read_config(run).settings["final_eval_goals"])
    flags = ["--wipe-memory", "--goals", goals, "--json", str(run / "no-adaptation.json")]
    return subprocess.call([sys.executable, EVALUATE_TOOL, run, *flags])


@command
def main() -> int:
    own_flags, script_flags = split_at_dashes(sys.argv[1:])
    options = parse_flags(Options, own_flags, otherwise="see --help; the scripts' own flags go after --")
    out = (options.out or DEFAULT_OUT[options.family]).expanduser().absolute()
    seeds = parse_seeds(options.seeds)
    plans = {baseline: plan(baseline, seeds, script_flags, out) for baseline in FAMILIES[options.family]}
    check_report_folder(out / "report")
    print_cost(plans, out)

    for baseline, jobs in plans.items():
        exit_code = train_and_report(jobs, baseline.folder_in(out), options)
        if exit_code:
            return exit_code
    if options.dry_run:
        return 0
    if options.family == "multi-task":
        return report([out], out / "report", baseline=str(MT_SAC.folder_in(out)))
    exit_codes = [score_without_adapting(job.folder) for jobs in plans.values() for job in jobs]
    return report([out], out / "report") or max(exit_codes)


if __name__ == "__main__":
    main()

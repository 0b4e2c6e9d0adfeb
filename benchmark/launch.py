"""Runs a script on several seeds, then prints the report. Run it again to resume. The script's own flags go after --.

benchmark/run.sh cleanmeta/mtsac_mt.py --seeds 1 2 3 --out runs/mt10 -- --benchmark mt10
"""

if not __package__:
    from _checkout import run_as_module

    run_as_module(__file__)

import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import unquote

from tyro.conf import Positional, UseAppendAction, arg

from .common.errors import UserError, command, shortened
from .common.files import LAUNCH_LOG, script_hash
from .common.flags import flag_name, parse_flags, whole
from .common.scripts import find_script
from .evaluating.rendering import choose_backend
from .launching.jobs import Job
from .launching.local import run_locally
from .launching.plan import MOST_RUNS, code_so_far, code_warnings, parse_seeds, plan_jobs
from .launching.progress import Progress
from .launching.slurm import minutes, run_on_slurm
from .reporting.comparison import choose_baseline
from .reporting.groups import group_runs
from .reporting.output import check_report_folder, report
from .reporting.runs import find_runs

# Flags of the scripts, and of CleanRL's and AMAGO's launchers.
HINTS = dict.fromkeys(("seed", "num-seeds", "start-seed", "trials"), "list the seeds, as in --seeds 1 2 3 or --seeds 1-3")
HINTS |= dict.fromkeys(("env-id", "env-ids", "env-name"), "use -- --benchmark NAME, or --sweep benchmark=A,B")
HINTS |= {"run-dir": "use --out", "workers": "use --max-parallel", "cuda": "use -- --device cuda"}


@dataclass
class Options:
    __doc__ = __doc__

    script: Annotated[Positional[str], arg(metavar="SCRIPT")]
    """a path, or the name of one of cleanmeta's scripts"""
    out: Path
    """gets a folder for each run, and report/"""
    seeds: Annotated[tuple[str, ...], arg(metavar="N [N ...]")] = ("1", "2", "3")
    """as 1 2 3, 1,2,3 or 1-3"""
    sweep: Annotated[UseAppendAction[list[str]], arg(metavar="FLAG=A,B")] = field(default_factory=list)
    """values to try; several make a grid"""
    dry_run: bool = False
    """print the commands and do nothing"""
    capture_video: bool = False
    """render each finished run"""
    launcher: Literal["local", "slurm"] = "local"
    """where the runs go"""
    max_parallel: Annotated[int | None, whole(1, MOST_RUNS)] = None
    """runs at once; by default as many as fit"""
    runs_per_gpu: Annotated[int, whole(1, MOST_RUNS)] = 4
    """the most runs that share a GPU of this machine"""
    partition: str | None = None
    """Slurm: the partition"""
    account: str | None = None
    """Slurm: the account"""
    time: str = "120"
    """Slurm: minutes or HH:MM:SS for each job, which is then requeued"""
    cpus: Annotated[int, whole(1, 1024)] = 2
    """Slurm: cores for each job"""
    gpus: Annotated[int, whole(0, 64)] = 0
    """Slurm: GPUs for each job"""
    mem: str | None = None
    """Slurm: memory for each job, such as 4G; by default the cluster's"""
    baseline: str | None = None
    """compare the others with this point of the sweep, such as architecture=mlp, or with a folder of finished runs"""


def settings_in(point: str) -> set[tuple[str, str]]:
    return {(flag_name(pair.strip()), pair.partition("=")[2].strip()) for pair in point.split(",")}


def baseline_folder(name: str, jobs: list[Job], out: Path) -> Path:
    points = list(dict.fromkeys(job.folder.parent for job in jobs))
    for point in points:
        if settings_in(unquote(point.name)) == settings_in(name):
            return point
    folder = Path(os.path.expanduser(name)).absolute()
    if folder not in points:
        if not os.path.isdir(folder):
            choices = "; ".join(point.name for point in points if point != out) or "there is no --sweep"
            raise UserError(f"--baseline {shortened(name)} is neither a folder nor a point of the sweep ({choices})")
        choose_baseline(group_runs(find_runs([folder])), str(folder))
    return folder


def run_jobs(jobs: list[Job], options: Options, out: Path) -> int:
    """Returns the signal that stopped the launch, or 0."""
    if options.launcher == "local":
        return run_locally(jobs, Progress(jobs), options.max_parallel, options.runs_per_gpu)
    request = {"partition": options.partition, "account": options.account, "time": minutes(options.time), "mem": options.mem}
    request |= {"cpus_per_task": options.cpus, "gpus_per_node": options.gpus, "array_parallelism": options.max_parallel}
    return run_on_slurm(jobs, Progress(jobs), out, request)


def capture_video(job: Job) -> bool:
    """Returns whether it went well."""
    grid = job.folder / "videos" / "grid.gif"
    if grid.exists() and grid.stat().st_mtime >= job.result.stat().st_mtime:
        return True
    tool, code = [sys.executable, str(Path(__file__).with_name("video.py")), str(job.folder)], code_so_far(job)
    if code and code.hashes[-1] == script_hash(job.script):
        tool += ["--script", str(job.script)]
    return subprocess.run(tool).returncode == 0


@command
def main() -> int:
    argv = sys.argv[1:]
    split = argv.index("--") if "--" in argv else len(argv)
    options = parse_flags(Options, argv[:split], HINTS, otherwise="the script's own flags go after --")
    out = Path(os.path.expanduser(options.out)).absolute()
    minutes(options.time)  # a dry run refuses a bad one too
    jobs = plan_jobs(find_script(options.script), parse_seeds(options.seeds), options.sweep, argv[split + 1 :], out)
    baseline = baseline_folder(options.baseline, jobs, out) if options.baseline else None
    finished = [job.name for job in jobs if job.status() == "finished"]
    for warning in code_warnings(jobs):
        print(f"warning: {warning}", file=sys.stderr)
    if options.dry_run:
        for job in jobs:
            print(("# finished: " if job.name in finished else "") + shlex.join(job.command))
        return 0

    check_report_folder(out / "report")  # these two fail now, not after hours of training
    if options.capture_video:
        choose_backend()
    if finished:
        print(f"Skipping finished runs: {', '.join(finished)}", flush=True)
    pending = [job for job in jobs if job.name not in finished]
    stop_signal = run_jobs(pending, options, out) if pending else 0

    failed = [job for job in jobs if job.status() == "failed"]
    for job in failed:
        print(f"\n{job.name} failed. The end of {job.folder / LAUNCH_LOG}:", *job.log_tail(15), sep="\n    ", flush=True)
    if stop_signal:
        print("\nStopped, and saved. Run the same command again to resume.")
        return 128 + stop_signal
    print()
    has_baseline = baseline and any(run.result for run in find_runs([baseline]))  # its runs may all have failed
    incomplete = report([out], out / "report", baseline=str(baseline) if has_baseline else None)
    filmed = [capture_video(job) for job in jobs if options.capture_video and job.status() == "finished"]
    return int(bool(failed or incomplete or not all(filmed)))


if __name__ == "__main__":
    main()

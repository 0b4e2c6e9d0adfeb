"""Runs a script on several seeds, then prints the report. Run it again to resume. The script's own flags go after --.

benchmark/run.sh cleanmeta/mtsac_mt.py --seeds 1 2 3 --out runs/mt10 -- --benchmark mt10
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import importlib.util
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel
from tyro.conf import Positional, UseAppendAction, arg

from .common.errors import UserError, command, shortened
from .common.files import LAUNCH_LOG, RESULT, script_hash
from .common.flags import parse_flags, whole
from .common.runs import read_config
from .common.scripts import find_script
from .evaluating.rendering import choose_backend
from .launching.jobs import Job
from .launching.local import run_locally
from .launching.plan import MOST_RUNS, OUTER_COMMA, folder_part, minutes, parse_seeds, parse_sweeps, plan_jobs
from .reporting.folder import check_report_folder
from .reporting.groups import choose_group, group_runs
from .reporting.output import report
from .reporting.runs import find_runs


class Options(BaseModel):
    __doc__ = __doc__

    script: Annotated[Positional[str], arg(metavar="SCRIPT")]  # a path, or the name of one of cleanmeta's scripts
    out: Path  # the folder that gets a subfolder for each run, and report/
    seeds: Annotated[tuple[str, ...], arg(metavar="N [N ...]")] = ("1", "2", "3")  # given as 1 2 3, 1,2,3 or 1-3
    sweep: Annotated[UseAppendAction[list[str]], arg(metavar="FLAG=A,B")] = []  # values to try; a list goes in brackets
    baseline: str | None = None  # compare with this point of the sweep, such as architecture=mlp, or with a folder of runs
    dry_run: bool = False  # print the commands, and run nothing
    capture_video: bool = False  # render a video of each finished run
    launcher: Literal["local", "slurm"] = "local"  # run on this machine, or submit a Slurm job array
    max_parallel: Annotated[int | None, whole(1, MOST_RUNS)] = None  # the most runs at once; by default as many as fit
    runs_per_gpu: Annotated[int, whole(1, MOST_RUNS)] = 4  # the most runs that share a GPU of this machine
    partition: str | None = None  # Slurm's partition
    account: str | None = None  # Slurm's account
    time: str = "120"  # Slurm's time limit, in minutes or HH:MM:SS; a job that reaches it is requeued
    cpus: Annotated[int, whole(1, 1024)] = 2  # cores for each Slurm job
    gpus: Annotated[int, whole(0, 64)] = 0  # GPUs for each Slurm job
    mem: str | None = None  # memory for each Slurm job, such as 4G; by default the cluster's


def baseline_folder(name: str, jobs: list[Job]) -> Path:
    points = {job.folder.parent for job in jobs}
    with suppress(UserError):  # it may be a folder
        settings = parse_sweeps([pair.strip() for pair in re.split(OUTER_COMMA, name)])
        parts = {folder_part(flag, values[0]) for flag, values in settings.items()}
        name = next((str(point) for point in points if set(point.name.split(",")) == parts), name)
    folder = Path(name).expanduser().absolute()
    if folder not in points:
        if not folder.is_dir():
            raise UserError(f"--baseline {shortened(name)} is neither a folder nor a point of the sweep, such as FLAG=A")
        choose_group(group_runs(find_runs([folder])), str(folder), "--baseline")
    return folder


def run_jobs(jobs: list[Job], options: Options, out: Path) -> int:
    """Returns the signal that stopped the launch, or 0."""
    if options.launcher == "local":
        return run_locally(jobs, options.max_parallel, options.runs_per_gpu)
    if not (shutil.which("sbatch") and importlib.util.find_spec("submitit")):
        raise UserError("--launcher slurm needs sbatch on PATH, as on a cluster's login node, and `pip install submitit`")
    from .launching.slurm import run_on_slurm

    request = {"partition": options.partition, "account": options.account, "time": minutes(options.time), "mem": options.mem}
    request |= {"cpus_per_task": options.cpus, "gpus_per_node": options.gpus, "array_parallelism": options.max_parallel}
    return run_on_slurm(jobs, out, request)


def capture_video(job: Job) -> bool:
    """Returns whether it went well."""
    grid = job.folder / "videos" / "grid.gif"
    is_current = grid.exists() and grid.stat().st_mtime >= (job.folder / RESULT).stat().st_mtime
    video = [sys.executable, Path(__file__).with_name("video.py"), job.folder, "--script", job.script]
    return is_current or subprocess.run(list(map(str, video))).returncode == 0


def launch(argv: list[str]) -> int:
    own_flags = argv[: argv.index("--")] if "--" in argv else argv
    options = parse_flags(Options, own_flags, otherwise="see --help; the script's own flags go after --")
    out = options.out.expanduser().absolute()
    minutes(options.time)  # a dry run refuses a bad one too
    jobs = plan_jobs(find_script(options.script), parse_seeds(options.seeds), options.sweep, argv[len(own_flags) + 1 :], out)
    baseline = baseline_folder(options.baseline, jobs) if options.baseline else None
    for job in jobs:
        with suppress(UserError):  # it has not started; or the script, or the report, names the damage
            if any(stage.sha256 != script_hash(job.script) for stage in read_config(job.folder).run.code):
                print(f"warning: other code trained {job.name}. To train it afresh, choose another --out.", file=sys.stderr)
        if job.status() == "finished":
            print(f"# finished: {shlex.join(job.command) if options.dry_run else job.name}")
        elif options.dry_run:
            print(shlex.join(job.command))
    if options.dry_run:
        return 0

    check_report_folder(out / "report")  # these two fail now, not after hours of training
    if options.capture_video:
        choose_backend()
    pending = [job for job in jobs if job.status() != "finished"]
    stop_signal = run_jobs(pending, options, out) if pending else 0
    failed = [job for job in jobs if job.status() == "failed"]
    for job in failed:
        print(f"\n{job.name} failed. The end of {job.folder / LAUNCH_LOG}:", *job.log_tail(15), sep="\n    ", flush=True)
    if stop_signal:
        print("\nStopped, and saved. Run the same command again to resume.")
        return 128 + stop_signal
    has_baseline = baseline and any(run.result for run in find_runs([baseline]))  # its runs may all have failed
    incomplete = report([out], out / "report", baseline=str(baseline) if has_baseline else None)
    filmed = [capture_video(job) for job in jobs if options.capture_video and job.status() == "finished"]
    return 1 if failed or incomplete or not all(filmed) else 0


main = command(lambda: launch(sys.argv[1:]))

if __name__ == "__main__":
    main()

"""Takes planned jobs from the checks before training to the report after it."""

import importlib.util
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from ..common.errors import UserError
from ..common.files import LAUNCH_LOG, RESULT, script_hash
from ..common.runs import read_config
from ..common.scripts import BUNDLED
from ..filming.backend import choose_backend
from ..reporting.folder import check_report_folder
from ..reporting.output import report
from ..reporting.runs import Run, find_runs
from .jobs import Job
from .local import run_locally
from .options import LaunchOptions, minutes

VIDEO_TOOL = Path(__file__).parents[1] / "video.py"
LINES_OF_A_FAILURE = 15


def was_trained_by_other_code(job: Job) -> bool:
    try:
        record = read_config(job.folder).run
    except UserError:  # it has not started; or the script, or the report, names the damage
        return False
    todays_hashes = {script_hash(job.script)}
    imported = BUNDLED.get(Path(record.script).stem)
    if imported and job.begun_by() in todays_hashes:  # a run records the script that a launched file imports
        todays_hashes.add(script_hash(imported))
    return any(stage.sha256 not in todays_hashes for stage in record.code)


def announce(job: Job, dry_run: bool) -> None:
    if was_trained_by_other_code(job):
        print(f"warning: other code trained {job.name}. To train it afresh, choose another --out.", file=sys.stderr)
    is_finished = job.status() == "finished"
    if dry_run:
        prefix = "# finished: " if is_finished else ""
        print(prefix + shlex.join(job.command))
    elif is_finished:
        print(f"# finished: {job.name}")


def run_jobs(jobs: list[Job], out: Path, options: LaunchOptions) -> int:
    """Returns the signal that stopped the launch, or 0."""
    if not jobs:
        return 0
    if options.launcher == "local":
        return run_locally(jobs, options.max_parallel, options.runs_per_gpu)
    if not (shutil.which("sbatch") and importlib.util.find_spec("submitit")):
        raise UserError("--launcher slurm needs sbatch on PATH, as on a cluster's login node, and `pip install submitit`")
    from .slurm import run_on_slurm  # submitit is optional

    return run_on_slurm(jobs, out, options)


def capture_video(job: Job) -> bool:
    """Returns whether it went well."""
    grid = job.folder / "videos" / "grid.gif"
    if grid.exists() and grid.stat().st_mtime >= (job.folder / RESULT).stat().st_mtime:
        return True
    return subprocess.call([sys.executable, VIDEO_TOOL, job.folder, "--script", job.script]) == 0


def report_on(out: Path, baseline: Path | None) -> int:
    """The baseline's runs may all have failed, and the others are then reported without it."""
    if baseline and any(isinstance(run, Run) for run in find_runs([baseline])):
        return report([out], out / "report", baseline=str(baseline))
    return report([out], out / "report")


def train_and_report(jobs: list[Job], out: Path, options: LaunchOptions, baseline: Path | None = None) -> int:
    """Trains the jobs that are not finished, and reports on all of `out`. Returns the exit code."""
    minutes(options.time)  # a dry run refuses a bad one too
    for job in jobs:
        announce(job, options.dry_run)
    if options.dry_run:
        return 0
    check_report_folder(out / "report")  # these two fail now, not after hours of training
    if options.capture_video:
        choose_backend()

    stop_signal = run_jobs([job for job in jobs if job.status() != "finished"], out, options)
    failed = [job for job in jobs if job.status() == "failed"]
    for job in failed:
        heading = f"\n{job.name} failed. The end of {job.folder / LAUNCH_LOG}:"
        print(heading, *job.log_tail(LINES_OF_A_FAILURE), sep="\n    ", flush=True)
    if stop_signal:
        print("\nStopped, and saved. Run the same command again to resume.")
        return 128 + stop_signal

    is_complete = report_on(out, baseline) == 0 and not failed
    for job in jobs:
        if options.capture_video and job.status() == "finished":
            is_complete &= capture_video(job)
    return 0 if is_complete else 1

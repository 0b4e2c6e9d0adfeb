"""Runs jobs as a Slurm array, through submitit. A job that is preempted or times out saves, is requeued and resumes."""

import getpass
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..common.errors import UserError, shortened
from ..common.files import read_object
from .jobs import Job
from .progress import Progress
from .signals import catch_signals, existing_signals

LONGEST_MINUTES = 365 * 24 * 60
STOP_CODES = {code for number in existing_signals("SIGTERM", "SIGUSR2") for code in (-number, 128 + number)}


class Trainer:
    """What an array task runs. Slurm signals the script directly; this waits for it to save."""

    def __init__(self, job: Job) -> None:
        self.job, self.pid = job, 0

    def __call__(self) -> None:
        process = self.job.start(env=os.environ | {"PYTHONUNBUFFERED": "1"})
        self.pid = process.pid
        code = process.wait()
        self.job.record_exit(code, asked_to_stop=code in STOP_CODES)

    def checkpoint(self) -> Any:
        """submitit calls this from its handler for the time limit's warning, and then requeues the job."""
        from submitit.helpers import DelayedSubmission

        if self.pid:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self.pid, signal.SIGTERM)
                os.waitpid(self.pid, 0)  # not Popen.wait, whose lock the interrupted call holds
        self.job.record("stopped")
        return DelayedSubmission(Trainer(self.job))


def minutes(text: str) -> int:
    """Minutes, or Slurm's [DAYS-]HOURS:MINUTES:SECONDS."""
    total = 0
    if re.fullmatch(r"\d{1,9}", text):
        total = int(text)
    elif clock := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}):(\d{1,9}):(\d{1,9})", text):
        days, hours, whole_minutes, seconds = map(int, clock.groups("0"))
        total = (days * 24 + hours) * 60 + whole_minutes + math.ceil(seconds / 60)
    if not 1 <= total <= LONGEST_MINUTES:
        raise UserError(f"--time must be minutes or [DAYS-]HH:MM:SS, from a minute to a year, not {shortened(text)!r}")
    return total


def queued_states() -> dict[str, str]:
    """By job id. Without accounting submitit never sees a killed job end, so the queue is the judge."""
    command = ["squeue", "--noheader", "--array", "--user", getpass.getuser(), "--format", "%i %T"]
    for _ in range(12):  # a busy controller times out now and then
        answer = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
        if answer.returncode == 0:
            return dict(line.split() for line in answer.stdout.splitlines())
        time.sleep(5)
    raise UserError(f"squeue fails: {answer.stderr.strip()}\nSubmitted jobs go on; run this command again to follow them.")


def submit(jobs: list[Job], folder: Path, options: dict[str, Any]) -> dict[str, str]:
    import submitit

    executor = submitit.SlurmExecutor(folder, max_num_timeout=10_000)
    package_root = Path(__file__).resolve().parents[__name__.count(".")]  # the task unpickles this module by name
    executor.update_parameters(
        job_name=jobs[0].script.stem,
        signal_delay_s=min(90, options["time"] * 60 // 6),
        setup=[f'export PYTHONPATH={shlex.quote(str(package_root))}"${{PYTHONPATH:+:$PYTHONPATH}}"'],
        additional_parameters={"requeue": True},  # some clusters' default is never to
        srun_args=[f"--cpus-per-task={options['cpus_per_task']}"],  # some versions of srun do not inherit it from sbatch
        **{name: value for name, value in options.items() if value},
    )
    for job in jobs:
        job.record("waiting")
    try:
        submitted = executor.submit_array([Trainer(job) for job in jobs])
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the job: {str(error).strip()}") from None
    return {job.name: task.job_id for job, task in zip(jobs, submitted, strict=True)}


def run_on_slurm(jobs: list[Job], progress: Progress, out: Path, options: dict[str, Any]) -> int:
    """Returns the signal that stopped the launch, or 0. If the launcher dies the jobs go on, and a new one follows them."""
    if not shutil.which("sbatch"):
        raise UserError("--launcher slurm needs sbatch on PATH; run it on a cluster's login node")
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise UserError("--launcher slurm needs submitit: pip install submitit") from None
    id_file, queue = out / "slurm" / "jobs.json", queued_states()
    ids = read_object(id_file) if id_file.exists() else {}
    with catch_signals("SIGINT", "SIGTERM") as stop:
        if unsubmitted := [job for job in jobs if ids.get(job.name) not in queue]:
            ids |= submit(unsubmitted, id_file.parent, options)
            id_file.write_text(json.dumps(ids, indent=2) + "\n")
        print(f"Slurm jobs {', '.join(ids[job.name] for job in jobs)}; their own logs are in {id_file.parent}", flush=True)
        cancelled = False
        while True:
            queue = queued_states()
            states = {job.name: queue[ids[job.name]].lower() for job in jobs if ids[job.name] in queue}
            if not states:
                break
            if stop and not cancelled:
                cancelled = (
                    subprocess.run(["scancel", *(ids[name] for name in states)], start_new_session=True).returncode == 0
                )
            for job in jobs:
                progress.show(job, states.get(job.name) or job.status())
            time.sleep(1 if stop else 5)
    for job in jobs:
        if job.status() in ("waiting", "running") or (job.status() == "stopped" and not stop):  # killed, or cancelled
            job.record("stopped" if stop else "failed")
        progress.show(job, job.status())
    return stop[0] if stop else 0

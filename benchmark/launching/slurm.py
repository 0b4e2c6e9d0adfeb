"""Runs jobs as a Slurm array, through submitit. A job that is preempted or times out saves, is requeued and resumes."""

import getpass
import json
import os
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import submitit

from ..common.errors import UserError
from ..common.files import read_object
from .jobs import Job, catch_signals
from .options import LaunchOptions, minutes

POLL_SECONDS = 5
SQUEUE_TRIES = 12  # a busy controller times out now and then
MOST_REQUEUES = 10_000
LONGEST_WARNING = 90  # seconds before the time limit, in which a job saves


@dataclass
class Trainer:
    """What an array task runs. Slurm signals the script directly; this waits for it to save."""

    job: Job
    cores: int
    pid: int = 0

    def __call__(self) -> None:
        process = self.job.start(self.cores)
        self.pid = process.pid
        code = process.wait()
        signal_number = abs(code) % 128  # the script exits with 128 more, unless the signal kills it
        self.job.record_exit(code, asked_to_stop=signal_number in (signal.SIGTERM, signal.SIGUSR2))

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """submitit calls this from its handler for the time limit's warning, and then requeues the job."""
        if self.pid:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self.pid, signal.SIGTERM)
                os.waitpid(self.pid, 0)  # not Popen.wait, whose lock the interrupted call holds
        self.job.record("stopped")
        return submitit.helpers.DelayedSubmission(Trainer(self.job, self.cores))


def queued_states() -> dict[str, str]:
    """By job id. Without accounting submitit never sees a killed job end, so the queue is the judge."""
    command = ["squeue", "--noheader", "--array", "--user", getpass.getuser(), "--format", "%i %T"]
    for _ in range(SQUEUE_TRIES):
        answer = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
        if answer.returncode == 0:
            return dict(line.split() for line in answer.stdout.splitlines())
        time.sleep(POLL_SECONDS)
    raise UserError(f"squeue fails: {answer.stderr.strip()}\nSubmitted jobs go on; run this command again to follow them.")


def submit(jobs: list[Job], folder: Path, options: LaunchOptions) -> dict[str, str]:
    """Returns Slurm's id for each job's name."""
    limit = minutes(options.time)
    package_root = Path(__file__).resolve().parents[__name__.count(".")]  # the task unpickles this module by name
    if_given = {
        "partition": options.partition,
        "account": options.account,
        "mem": options.mem,
        "gpus_per_node": options.gpus,
        "array_parallelism": options.max_parallel,
    }
    executor = submitit.SlurmExecutor(folder, max_num_timeout=MOST_REQUEUES)
    executor.update_parameters(
        job_name=jobs[0].script.stem,
        time=limit,
        cpus_per_task=options.cpus,
        signal_delay_s=min(LONGEST_WARNING, 60 * limit // 6),  # a short job keeps five sixths of its time
        setup=[f'export PYTHONPATH={shlex.quote(str(package_root))}"${{PYTHONPATH:+:$PYTHONPATH}}"'],
        additional_parameters={"requeue": True},  # some clusters' default is never to
        srun_args=[f"--cpus-per-task={options.cpus}"],  # some versions of srun do not inherit it from sbatch
        **{name: value for name, value in if_given.items() if value},
    )
    for job in jobs:
        job.record("waiting")
    try:
        submitted = executor.submit_array([Trainer(job, options.cpus) for job in jobs])
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the job: {str(error).strip()}") from None
    return {job.name: task.job_id for job, task in zip(jobs, submitted, strict=True)}


def follow(jobs: list[Job], ids: dict[str, str], signals: list[int]) -> None:
    """Shows the jobs' states until all have left the queue. Once `signals` holds one, it cancels them."""
    while True:
        states = queued_states()
        queued = [ids[job.name] for job in jobs if ids[job.name] in states]
        if not queued:
            return
        if signals:
            subprocess.run(["scancel", "--quiet", *queued], start_new_session=True)
        for job in jobs:
            job.show(states.get(ids[job.name], job.status()).lower())
        time.sleep(1 if signals else POLL_SECONDS)


def record_end(job: Job, was_cancelled: bool) -> None:
    """A job that Slurm killed has recorded nothing."""
    if job.status() in ("waiting", "running", "stopped"):
        job.record("stopped" if was_cancelled else "failed")
    job.show(job.status())


def run_on_slurm(jobs: list[Job], out: Path, options: LaunchOptions) -> int:
    """Returns the signal that stopped the launch, or 0. If the launcher dies the jobs go on, and a new one follows them."""
    id_file = out / "slurm" / "jobs.json"
    ids = read_object(id_file) if id_file.exists() else {}
    states = queued_states()
    unsubmitted = [job for job in jobs if ids.get(job.name) not in states]
    with catch_signals("SIGINT", "SIGTERM") as signals:
        if unsubmitted:
            ids |= submit(unsubmitted, id_file.parent, options)
            id_file.write_text(json.dumps(ids, indent=2) + "\n")
        listed = ", ".join(ids[job.name] for job in jobs)
        print(f"Slurm jobs {listed}; their own logs are in {id_file.parent}", flush=True)
        follow(jobs, ids, signals)
    for job in jobs:
        record_end(job, was_cancelled=bool(signals))
    return signals[0] if signals else 0

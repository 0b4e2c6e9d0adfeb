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
from typing import Any

import submitit

from ..common.errors import UserError
from ..common.files import read_object
from .jobs import Job, catch_signals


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
        self.job.record_exit(code, asked_to_stop=abs(code) % 128 in (signal.SIGTERM, signal.SIGUSR2))

    def checkpoint(self) -> Any:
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
    for _ in range(12):  # a busy controller times out now and then
        answer = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
        if answer.returncode == 0:
            return dict(line.split() for line in answer.stdout.splitlines())
        time.sleep(5)
    raise UserError(f"squeue fails: {answer.stderr.strip()}\nSubmitted jobs go on; run this command again to follow them.")


def submit(jobs: list[Job], folder: Path, options: dict[str, Any]) -> dict[str, str]:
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
        submitted = executor.submit_array([Trainer(job, options["cpus_per_task"]) for job in jobs])
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the job: {str(error).strip()}") from None
    return {job.name: task.job_id for job, task in zip(jobs, submitted, strict=True)}


def run_on_slurm(jobs: list[Job], out: Path, options: dict[str, Any]) -> int:
    """Returns the signal that stopped the launch, or 0. If the launcher dies the jobs go on, and a new one follows them."""
    id_file = out / "slurm" / "jobs.json"
    queue = queued_states()
    ids = read_object(id_file) if id_file.exists() else {}
    with catch_signals("SIGINT", "SIGTERM") as stop:
        if unsubmitted := [job for job in jobs if ids.get(job.name) not in queue]:
            ids |= submit(unsubmitted, id_file.parent, options)
            id_file.write_text(json.dumps(ids, indent=2) + "\n")
        ours = [ids[job.name] for job in jobs]
        print(f"Slurm jobs {', '.join(ours)}; their own logs are in {id_file.parent}", flush=True)
        while states := {name: state for name, state in queued_states().items() if name in ours}:
            if stop:
                subprocess.run(["scancel", "--quiet", *states], start_new_session=True)
            for job in jobs:
                job.show(states.get(ids[job.name], job.status()).lower())
            time.sleep(1 if stop else 5)
    for job in jobs:
        if job.status() in ("waiting", "running") or (job.status() == "stopped" and not stop):  # killed, or cancelled
            job.record("stopped" if stop else "failed")
        job.show(job.status())
    return stop[0] if stop else 0

"""The Slurm launcher against a real one-node Slurm, on loopback. Needs root: `make test-slurm`."""

import json
import re
import signal
import socket
import subprocess
import sys

import pytest
from helpers import ROOT, SCRIPT, TINY, learned, read_evals, train, wait_for

pytestmark = pytest.mark.slurm
LONG = "--total-timesteps", "24000", "--eval-every", "800", "--checkpoint-seconds", "9999"
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
KillWait=10
JobRequeue=0
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,bf_interval=2
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
"""


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    assert socket.gethostname() == "localhost", "run `make test-slurm`, which gives Slurm a private network"
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    subprocess.run(["mungekey", "--create", "--keyfile", folder / "key"], check=True)
    files = {"key-file": "key", "socket": "munge.sock", "pid-file": "munge.pid", "seed-file": "seed"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PYTHON", sys.executable)
        daemons = [subprocess.Popen(["munged", "--foreground", "--force", *(f"--{k}={folder / v}" for k, v in files.items())])]
        try:
            wait_for((folder / "munge.sock").exists)
            daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
            wait_for(lambda: output("sinfo", "--noheader", "--format", "%t") == "idle", 60)
            yield
        finally:
            if len(daemons) > 1:
                output("scancel", "--user", "root")
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


def launch(out, *options, flags=()):
    launcher = [ROOT / "benchmark/run.sh", SCRIPT, "--launcher", "slurm", "--cpus", "1", "--out", out, *options]
    command = [*launcher, "--", *TINY, *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=out.parent)


def evaluations(folder):
    return len(read_evals(folder)) if (folder / "evals.jsonl").exists() else 0


def resumptions(folder):
    return len(re.findall("from step [1-9]", (folder / "output.log").read_text()))


def test_a_job_survives_preemption_and_its_time_limit(tmp_path):
    out, run = tmp_path / "my runs", tmp_path / "my runs/seed1"
    process = launch(out, "--seeds", "1", "--partition", "low", "--time", "00:30:00", flags=LONG)
    wait_for(lambda: evaluations(run) >= 2)
    output("sbatch", "--partition", "high", "--exclusive", "--output", "/dev/null", "--wrap", "true")
    wait_for(lambda: resumptions(run) == 1, 240)
    done = evaluations(run)
    wait_for(lambda: evaluations(run) > done)
    output("scancel", "--signal", "USR2", json.loads((out / "slurm/jobs.json").read_text())["seed1"])  # the limit's warning
    printed = process.communicate(timeout=400)[0]
    assert process.returncode == 0, printed
    assert resumptions(run) == 2
    train(tmp_path / "straight", *LONG)
    assert learned(run) == learned(tmp_path / "straight")


def test_an_array_reports_its_failed_and_its_finished_runs(tmp_path):
    process = launch(tmp_path / "out", "--seeds", "1", "--sweep", "gamma=0.9,7")
    printed = process.communicate(timeout=200)[0]
    assert process.returncode == 1 and "gamma=7/seed1 failed" in printed and "--gamma 7" in printed
    assert (tmp_path / "out/gamma=0.9/seed1/result.json").exists()
    (submission,) = (tmp_path / "out/slurm").glob("*_submission.sh")
    (srun,) = (line for line in submission.read_text().splitlines() if line.startswith("srun "))
    assert "--cpus-per-task=1" in srun.split()


def test_a_new_launcher_follows_running_jobs_and_ctrl_c_saves_them(tmp_path):
    first = launch(tmp_path / "out", "--seeds", "1", flags=(*LONG, "--total-timesteps", "1e7"))
    announcement = first.stdout.readline()
    wait_for(lambda: evaluations(tmp_path / "out/seed1") >= 1)
    first.kill()
    second = launch(tmp_path / "out", "--seeds", "1", flags=(*LONG, "--total-timesteps", "1e7"))
    assert second.stdout.readline() == announcement
    second.send_signal(signal.SIGINT)
    assert second.wait(60) == 130
    assert (tmp_path / "out/seed1/checkpoint.pt").exists() and output("squeue", "--noheader") == ""


def test_an_unknown_partition_is_refused(tmp_path):
    process = launch(tmp_path / "out", "--partition", "nowhere")
    assert "invalid partition" in process.communicate(timeout=60)[0] and process.returncode == 2

"""`train(args, on_evaluation=f)` in a caller's program: a thread, a notebook, a study or a W&B run."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, TINY_RUNS, every_script, learned, read_evals, sac, template
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def tiny_args(script, folder, *flags):
    return script.parse_args([*TINY_RUNS[script], "--num-workers", "0", "--run-dir", str(folder), *flags])


def logged_steps(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [event.step for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


class Pruned(Exception):
    pass


@every_script
def test_the_callback_gets_each_line_and_its_exception_leaves_a_run_that_resumes(script, tmp_path):
    def prune(line):
        raise Pruned

    lines = []
    flags = "--eval-every", "80", "--eval-episode-length", "2"
    result = script.train(tiny_args(script, tmp_path / "whole", *flags), on_evaluation=lines.append)
    assert len(lines) >= 2 and lines == read_evals(tmp_path / "whole") and result.items() >= lines[-1].items()

    with pytest.raises(Pruned):
        script.train(tiny_args(script, tmp_path / "pruned", *flags), on_evaluation=prune)
    assert torch.load(tmp_path / "pruned/checkpoint.pt")["env_steps"] == lines[0]["env_steps"]
    later = []
    script.train(script.Args(run_dir=str(tmp_path / "pruned")), on_evaluation=later.append)
    assert [line["env_steps"] for line in later] == [line["env_steps"] for line in lines[1:]]
    assert learned(tmp_path / "pruned") == learned(tmp_path / "whole")
    assert logged_steps(tmp_path / "pruned") == logged_steps(tmp_path / "whole")


def test_a_callback_cannot_change_the_run(finished, tmp_path):
    def meddle(line):
        line["by_task"].clear()
        torch.manual_seed(0)
        np.random.seed(0)
        sac.load_agent(finished)

    sac.train(tiny_args(sac, tmp_path), on_evaluation=meddle)
    assert learned(tmp_path) == learned(finished)
    assert all(line["by_task"] for line in read_evals(tmp_path))


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_thread_trains_the_same_run(finished, tmp_path, workers):
    with ThreadPoolExecutor() as threads:
        threads.submit(sac.train, tiny_args(sac, tmp_path, "--num-workers", workers)).result()
    assert learned(tmp_path) == learned(finished)


def test_a_second_run_at_once_is_refused_and_harms_nothing(finished, tmp_path):
    def train_another(line):
        with ThreadPoolExecutor() as threads, pytest.raises(template.Refusal, match="use a process each"):
            threads.submit(template.train, tiny_args(template, tmp_path / "second")).result()

    sac.train(tiny_args(sac, tmp_path / "first"), on_evaluation=train_another)
    assert learned(tmp_path / "first") == learned(finished) and not (tmp_path / "second").exists()
    assert template.train(tiny_args(template, tmp_path / "second"))["env_steps"] == 240


def test_the_caller_gets_its_process_back_as_it_was(tmp_path):
    def state():
        return {
            "torch": torch.get_rng_state().tolist(),
            "numpy": np.random.get_state()[1].tolist(),
            "threads": torch.get_num_threads(),
            "handler": signal.getsignal(signal.SIGINT),
            "priority": os.getpriority(os.PRIO_PROCESS, 0),
        }

    before = state()
    sac.train(tiny_args(sac, tmp_path, "--torch-threads", "2", "--total-timesteps", "160", "--num-workers", "1"))
    assert [name for name, value in state().items() if value != before[name]] == []


NOTEBOOK = """
import asyncio, io, sys, gymnasium
from cleanmeta import mtsac_mt as sac

flags = sys.argv[1:]
sys.argv = ["ipykernel_launcher.py", "-f", "kernel.json"]
sys.stdout = sys.stderr = io.StringIO()  # as in a kernel, these have no file descriptor

class InACell(gymnasium.Wrapper):
    pass

sac.make_env = lambda task, args: InACell(sac.lean_env(task))

async def cell():
    sac.train(sac.parse_args(flags), on_evaluation=lambda line: print(line["env_steps"], file=sys.__stdout__))

asyncio.run(cell())
"""


def test_it_trains_as_a_notebook_would_call_it(finished, tmp_path):
    command = [sys.executable, "-c", NOTEBOOK, *TINY, "--num-workers", "1", "--run-dir", tmp_path]
    output = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert output.split() == ["240", "480", "720", "800"] and learned(tmp_path) == learned(finished)


def test_it_logs_to_the_callers_wandb_run_and_leaves_it_open(tmp_path):
    wandb = pytest.importorskip("wandb")
    with wandb.init(dir=tmp_path, config={"mine": 1}) as run:
        template.train(tiny_args(template, tmp_path / "run", "--track"))
        run.log({"afterwards": 1})
        assert wandb.run is run and (run.config["mine"], run.config["episode_length"]) == (1, 20)
    wandb.teardown()
    (record,) = tmp_path.rglob("offline-run-*/*.wandb")
    assert all(text in record.read_bytes() for text in (b"eval/success", b"afterwards"))

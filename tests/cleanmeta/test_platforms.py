"""Machines other than this one: a GPU, and what macOS and Windows lack."""

import multiprocessing
import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, TINY, every_extendable_script, learned, sac, train, train_with
from pretend_gpu import CUDA, PretendGpu, give_pretend_gpu, on_gpu, tensors


def test_the_pretend_gpu_catches_what_cuda_would():
    with PretendGpu():
        gpu, cpu = torch.ones(3, device=CUDA), torch.ones(3)
        assert (2 * gpu[cpu.long()] + cpu.to(gpu) + cpu.sum()).device == CUDA and gpu.cpu().numpy().sum() == 3
        for mistake in (
            lambda: gpu[1:].exp() + cpu[1:],
            lambda: cpu[gpu.long()],
            gpu.numpy,
            lambda: torch.nn.Linear(3, 1)(gpu),
        ):
            with pytest.raises((RuntimeError, TypeError), match="GPU"):
                mistake()


@every_extendable_script
@pytest.mark.parametrize("preset", [[], ["--preset", "reference"]], ids=["default", "reference"])
def test_training_resuming_and_evaluating_mix_no_devices_and_save_for_the_cpu(script, preset, tmp_path, monkeypatch):
    saved, devices, save, keep = [], set(), script.save_tensors, script.Run.keep

    def record_devices(run, replay=None, **parts):
        devices.update(
            weight.device for part in parts.values() if isinstance(part, torch.nn.Module) for weight in part.parameters()
        )
        keep(run, replay, **parts)

    give_pretend_gpu(monkeypatch, script)
    monkeypatch.setattr(script, "save_tensors", lambda path, content: (saved.extend(tensors(content)), save(path, content)))
    monkeypatch.setattr(script.Run, "keep", record_devices)
    with PretendGpu():
        for budget in (1, 160):
            result = train_with(script, tmp_path, *preset, "--total-timesteps", budget)
    assert result["env_steps"] >= 160 and devices == {CUDA}
    assert saved and not any(map(on_gpu, saved))


def run_elsewhere(folder, inside_the_guard):
    """Trains as macOS and Windows would, with a make_env that is replaced outside or inside the __main__ guard."""
    replacement = "sac.make_env = wrapped"
    (folder / "elsewhere.py").write_text(f"""
import os, signal, sys
import filelock, joblib, metaworld, psutil, torch  # these choose their ways by the platform, which is still Linux
sys.modules["fcntl"] = None
del os.fork, os.sched_getaffinity, signal.SIGUSR2
import gymnasium, multiprocessing
from cleanmeta import mtppo_mt, mtsac_mt as sac, mtsac_variants_mt, rl2_transformer_ml, sac_cw, te_ppo_mt50, template
from cleanmeta import maml_trpo_ml, pearl_ml
def wrapped(task, args):
    return gymnasium.Wrapper(sac.lean_env(task))
{"" if inside_the_guard else replacement}
if __name__ == "__main__":
    {replacement}
    multiprocessing.set_start_method("spawn")
    sac.main()
""")
    command = [sys.executable, "elsewhere.py", *TINY, "--run-dir", "run", "--num-workers", "1"]
    return subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)


def test_without_unixs_names_every_script_imports_and_spawned_workers_give_the_same_run(finished, tmp_path):
    done = run_elsewhere(tmp_path, inside_the_guard=False)
    assert done.returncode == 0, done.stderr
    assert learned(tmp_path / "run") == learned(finished)


@pytest.mark.slow
def test_a_spawned_worker_refuses_an_environment_that_it_cannot_rebuild(tmp_path):
    done = run_elsewhere(tmp_path, inside_the_guard=True)
    assert done.returncode == 1 and "imports another make_env" in done.stderr


def test_linux_forks_its_workers_though_python_defaults_to_a_fork_server(finished, tmp_path, monkeypatch):
    """From Python 3.14 on, any library's use of multiprocessing fixes that default."""
    monkeypatch.setattr(sac, "make_env", lambda task, args: sac.lean_env(task))  # only a fork can carry this
    usual = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("forkserver", force=True)
    try:
        train(tmp_path, "--num-workers", 1)
    finally:
        multiprocessing.set_start_method(usual, force=True)
    assert learned(tmp_path) == learned(finished)

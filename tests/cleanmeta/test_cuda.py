"""What a GPU must compute. A CUDA graph that reads stale memory raises no error, so it is compared with plain updates."""

import pytest
import torch
from helpers import TINY_RUNS, cw, every_script, needs_cuda, rl2, train_with, variants

CASES = [(script, "") for script in TINY_RUNS if hasattr(script, "CudaGraphed")]
CASES += [(script, "--preset reference") for script, _ in CASES if script is not cw]
CASES += [(variants, f"--architecture {name}") for name in ("soft-modules", "paco", "moore", "multihead --pcgrad")]
CASES += [(cw, f"--method {name}") for name in ("finetune", "l2", "ewc", "packnet", "clonex", "replay")]
CASES += [(rl2, flags) for flags in ("--preset plain", "--traj-encoder rnn", "--traj-encoder mamba")]


def policy(script, folder, *flags):
    train_with(script, folder, "--device", "cuda", *flags)
    return torch.load(folder / "policy.pt")


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=1e-4, rtol=1e-3)  # a GPU sums in no fixed order


@needs_cuda
@pytest.mark.parametrize(("script", "flags"), CASES, ids=lambda value: getattr(value, "__name__", value))
def test_cuda_graphs_learn_what_plain_updates_do(script, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)  # its kernels draw other random numbers
    graphed = policy(script, tmp_path / "graphed", *flags.split(), "--compile")
    assert_same(graphed, policy(script, tmp_path / "plain", *flags.split()))


@needs_cuda
@every_script
def test_cuda_resumes_to_the_same_run(script, tmp_path, monkeypatch):
    whole, poll = policy(script, tmp_path / "whole"), script.Run.poll

    def signalled(run):
        run.stop_signal = 15 if run.envs.env_steps >= 0.7 * run.args.total_timesteps else 0
        poll(run)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(script.Run, "poll", signalled)
        policy(script, tmp_path / "resumed")
    assert_same(policy(script, tmp_path / "resumed"), whole)

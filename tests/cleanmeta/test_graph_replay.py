"""What a CUDA graph would compute, without a GPU: replaying one recorded update must learn what plain updates do."""

import pytest
import torch
from helpers import TINY_RUNS, UNSCORED, cw, learned, mtppo, pearl, pebble, ppo, rl2, sac, train_with, variants
from pretend_gpu import CUDA, PretendGpu, give_pretend_gpu
from pretend_graph import CaptureError, PretendGraph, pretend_cuda_graphs

GRAPHED = [script for script in TINY_RUNS if hasattr(script, "CudaGraphed")]
FLAGS = {sac: "--total-timesteps 320", variants: "--total-timesteps 320", pearl: "--total-timesteps 384"}
OPTIONS = [(script, "--preset reference") for script in GRAPHED]
OPTIONS += [(script, "--preset plain") for script in (sac, mtppo, rl2)]
OPTIONS += [(variants, f"--architecture {name}") for name in ("soft-modules", "paco", "moore", "multihead --pcgrad")]
OPTIONS += [(cw, f"--method {name}") for name in ("finetune", "l2", "ewc", "packnet", "replay")]  # each switches its task
OPTIONS += [(rl2, f"--traj-encoder {name}") for name in ("rnn", "mamba")]
OPTIONS += [(pebble, f"--method {name}") for name in ("rune", "qpa", "surf")]
CASES = [(script, "") for script in GRAPHED] + [pytest.param(*case, marks=pytest.mark.slow) for case in OPTIONS]


def assert_replays_learn_the_same(script, folder, monkeypatch, *flags):
    flags = *UNSCORED, *FLAGS.get(script, "").split(), *flags, "--compile"
    give_pretend_gpu(monkeypatch, script)
    pretend_cuda_graphs(monkeypatch)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    with PretendGpu():
        train_with(script, folder / "graphed", *flags)
        monkeypatch.setattr(script, "CudaGraphed", lambda update: update)
        train_with(script, folder / "plain", *flags)
    assert PretendGraph.replays >= 3
    assert learned(folder / "graphed") == learned(folder / "plain")


def test_every_script_with_many_small_updates_uses_a_graph():
    assert set(GRAPHED) == {sac, variants, mtppo, ppo, rl2, pearl, cw, pebble}


@pytest.mark.parametrize(("script", "flags"), CASES, ids=lambda value: getattr(value, "__name__", value))
def test_replays_learn_what_plain_updates_do(script, flags, tmp_path, monkeypatch):
    assert_replays_learn_the_same(script, tmp_path, monkeypatch, *flags.split())


@pytest.mark.slow
@pytest.mark.parametrize("script", [sac, variants, mtppo, ppo, rl2], ids=lambda script: script.__name__)
def test_replays_follow_a_warm_starts_schedule(script, tmp_path, monkeypatch):
    train_with(script, tmp_path / "parent", *UNSCORED, "--total-timesteps", 1)
    flags = "--init-from", tmp_path / "parent", "--frozen-rounds", 2, "--total-timesteps", 480
    assert_replays_learn_the_same(script, tmp_path, monkeypatch, *flags)


class Descent:
    """Gradient descent on one weight, with a learning rate that halves before each step."""

    def __init__(self):
        self.weight = torch.ones(2, device=CUDA, requires_grad=True)
        self.rate = torch.ones((), device=CUDA)

    def update(self):
        (gradient,) = torch.autograd.grad(self.weight.square().sum(), self.weight)
        with torch.no_grad():
            self.weight -= self.rate * (gradient + torch.rand_like(gradient))

    def final_weight(self, wrap, is_rebound):
        torch.manual_seed(0)
        update = wrap(self.update)
        for _ in range(8):
            self.rate = self.rate / 2 if is_rebound else self.rate.div_(2)
            update()
        return self.weight.tolist()


@pytest.mark.parametrize("is_rebound", [False, True])
def test_the_stand_in_catches_a_rebound_learning_rate(monkeypatch, is_rebound):
    pretend_cuda_graphs(monkeypatch)
    with PretendGpu():
        graphed = Descent().final_weight(sac.CudaGraphed, is_rebound)
        plain = Descent().final_weight(lambda update: update, is_rebound)
    assert (graphed != plain) == is_rebound


MISTAKES = {
    "item": lambda x: x.sum().item(),
    "a condition": lambda x: x.sum() > 0 or None,
    "a mask": lambda x: x[x > 0],
    "a copy to the host": lambda x: x.cpu(),
    "a list": lambda x: x * torch.tensor([1.0, 2.0], device=CUDA),
    "a draw on the host": lambda x: x[torch.randint(2, (1,))],
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_stand_in_catches_waiting_for_the_host(monkeypatch, name):
    pretend_cuda_graphs(monkeypatch)
    with PretendGpu():
        values = torch.ones(2, device=CUDA)
        with pytest.raises(CaptureError, match="waits for the host"), torch.cuda.graph(PretendGraph()):
            MISTAKES[name](values)


def test_the_stand_in_catches_a_live_autograd_graph(monkeypatch):
    pretend_cuda_graphs(monkeypatch)
    belief = torch.ones(2, requires_grad=True).exp()
    with pytest.raises(CaptureError, match="alive at capture"), torch.cuda.graph(PretendGraph()):
        belief.detach()

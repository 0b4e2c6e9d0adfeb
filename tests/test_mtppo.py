"""The losses, baselines and switches of mtppo_mt.py."""

import math

import numpy as np
import pytest
import torch
from helpers import (
    compile_and_count_graphs,
    last_gradient,
    learned,
    needs_cuda,
    read_config,
    score_on_stock_metaworld,
    train_with,
)
from torch._subclasses import FakeTensorMode

from cleanmeta import mtppo_mt as ppo

CPU = torch.device("cpu")
every_preset = pytest.mark.parametrize("preset", ["fast", "plain", "reference", "reference --benchmark mt25"])


def filled_learner(flags="", device=CPU):
    sizes = "--policy-layers 8 --value-layers 8 --episode-length 12 --envs-per-task 2 --num-minibatches 2 --update-epochs 2"
    args = ppo.parse_args(f"{sizes} {flags}".split())
    torch.manual_seed(0)
    rollout = ppo.Rollout(3, args, device)
    for values in (rollout.obs, rollout.action, rollout.reward):
        values.uniform_()
    learner = ppo.Learner(3, args, rollout, device)
    learner.schedule(1_000_000, 1)
    return learner


def whole_batch(learner):
    return learner.rollout.batch(torch.arange(learner.rollout.rows).expand(len(learner.rows), -1))


def test_advantages_match_numbers_worked_by_hand():
    rewards, values = torch.tensor([[1.0, 2]]), torch.tensor([[0.0, 2, 8]])  # errors 2 and 4: the last value counts
    assert ppo.advantages(rewards, values, 0.5, 0.5).tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "has_gradient"),
    [(1.1, 2, -2.2, True), (1.5, 2, -2.4, False), (1.5, -2, 3, True), (0.5, -2, 1.6, False), (0.5, 2, -1, True)],
)
def test_the_clipped_loss_matches_numbers_worked_by_hand(ratio, advantage, loss, has_gradient):
    learner = filled_learner()
    learner.assess()
    batch = whole_batch(learner)
    batch = batch._replace(log_prob=batch.log_prob - math.log(ratio), advantage=torch.full_like(batch.advantage, advantage))
    value = ppo.policy_loss(learner.policy, batch, 0.2, 0)[0]
    value.backward()
    assert value.item() == pytest.approx(loss, abs=1e-4) and last_gradient(learner.policy).any() == has_gradient
    bonus = value - ppo.policy_loss(learner.policy, batch, 0.2, 0.5, "none")[0]
    assert torch.allclose(bonus, torch.tensor(math.log(2 * math.pi * math.e)), atol=0.01)  # half of four normals' entropy


def test_the_value_loss_matches_numbers_worked_by_hand():
    learner = filled_learner()
    learner.baseline.mean.fill_(3), learner.baseline.std.fill_(2)  # it predicts 3
    batch = whole_batch(learner)
    batch = batch._replace(value=batch.value + 1, value_target=batch.value + 5)
    assert [ppo.value_loss(learner.baseline, batch, clip).item() for clip in (None, 0.5, 2)] == [0.5, 1.5**2 / 2, 0.5]


@every_preset
def test_the_ratio_to_the_policy_that_played_starts_at_1(preset):
    learner, played = filled_learner(f"--preset {preset}"), []
    learner.learn(lambda: None)
    learner.policy.net[-1].weight.data.normal_(std=0.1)
    for step in range(learner.rollout.length):
        learner.rollout.action[:, :, step] = action = learner.explore(step)
        mean, log_std = learner.policy.actions(learner.policy.inputs(learner.rollout.obs[:, :, step], learner.rollout.task))
        played.append(torch.distributions.Normal(mean, log_std.exp()).log_prob(action).sum(2))
    ratios = []
    learner.update = lambda: ratios.append(learner.losses(whole_batch(learner))[1])
    learner.learn(lambda: None)
    assert ratios[0].abs().max() < 1e-5 and torch.allclose(learner.rollout.log_prob, torch.stack(played, 2), atol=1e-4)


def test_the_ratio_starts_at_1_in_bfloat16_too():
    learner = filled_learner("--amp")
    learner.policy.net[-1].weight.data.normal_(std=0.1)
    learner.assess()
    assert learner.losses(whole_batch(learner))[1].abs().max() < 1e-5


def test_advantages_are_standardised_within_each_task():
    learner = filled_learner()
    learner.rollout.reward[0] *= 1000
    learner.assess()
    std, mean = torch.std_mean(learner.rollout.advantage, (1, 2), correction=0)
    assert std.tolist() == pytest.approx([1] * 3, abs=1e-4) and mean.abs().max() < 1e-5


def test_new_value_units_change_no_prediction():
    baseline, inputs = filled_learner().baseline.requires_grad_(False), torch.rand(3, 5, ppo.count_features("relative") + 3)
    baseline.weight.normal_()
    before = baseline(inputs, None)
    baseline.prepare(torch.rand(3, 5) * torch.tensor([[1.0], [100], [1000]]))
    assert torch.allclose(baseline(inputs, None), before, atol=1e-3) and baseline.std[2] > 50 * baseline.std[0]


def test_the_linear_baseline_fits_each_tasks_own_squares_and_time():
    baseline, inputs, time = filled_learner("--preset reference").baseline, torch.rand(3, 300, 42), 500 * torch.rand(3, 300)
    returns = torch.tensor([[1.0], [-2], [5]]) * (inputs[..., 0] ** 2 + (time / 100) ** 3) + inputs[..., 1] + 4
    baseline.fit(inputs, time, returns)
    assert torch.allclose(baseline(inputs, time), returns, atol=1e-2)


def test_the_rate_falls_to_a_tenth_over_its_own_length():
    learner = filled_learner("--anneal-lr --anneal-steps 100 --learning-rate 1")
    assert [learner.schedule(steps, 0.5) for steps in (0, 50, 100, 1000)] == pytest.approx([1, 0.55, 0.1, 0.1])
    assert [group["lr"].item() for group in learner.optimizer.param_groups] == pytest.approx([0.05, 0.1])


def test_extending_a_run_keeps_its_schedule(tmp_path):
    for budget in (80, 160):
        train_with(ppo, tmp_path, "--anneal-lr", "--total-timesteps", budget)
    assert read_config(tmp_path)["anneal_steps"] == 80


SWITCHES = "--anneal-lr,--no-norm-adv,--norm-adv-over minibatch,--clip-vloss --clip-coef 1e-4,--entropy-in loss,--vf-coef 0"
SWITCHES += ",--max-grad-norm 1e-6,--target-kl 1e-12,--baseline network,--whiten,--network published,--gae-lambda 0"


@pytest.mark.parametrize("flags", SWITCHES.split(","))
def test_each_switch_changes_the_update(flags):
    results = []
    for given in (flags, flags.removeprefix("--clip-vloss") if "vloss" in flags else ""):
        learner = filled_learner(given)
        learner.learn(lambda: None)
        results.append(torch.nn.utils.parameters_to_vector(learner.parameters()).tolist())
    assert results[0] != results[1]


@pytest.mark.parametrize("flags", ["--preset plain --num-steps 5", "--preset reference --squash"])
def test_a_run_resumes_exactly_whatever_its_workers(tmp_path, flags):
    train_with(ppo, tmp_path / "a", *flags.split(), "--total-timesteps", 80, "--num-workers", 0)
    train_with(ppo, tmp_path / "a", *flags.split())
    train_with(ppo, tmp_path / "b", *flags.split())
    assert learned(tmp_path / "a") == learned(tmp_path / "b")
    rollouts = 3 * (4 if "--num-steps" in flags else 1)
    assert learned(tmp_path / "a")["learner"]["_extra_state"]["moments"][0]["step"] == rollouts * 2 * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-steps 2048", "raise --envs-per-task"),
        ("--num-steps 10", "whole actions of 3 steps"),
        ("--num-minibatches 15", "to 14 or less"),
        ("--anneal-steps 100", "no effect without --anneal-lr"),
        ("--baseline linear --clip-vloss", "other than linear"),
        ("--frozen-rounds 2", "add --init-from"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(tmp_path, flags, message):
    with pytest.raises(ppo.Refusal, match=message):
        train_with(ppo, tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", ["--preset plain --amp --clip-vloss", "--preset reference --benchmark mt25"])
def test_the_losses_compile_with_no_graph_break(monkeypatch, flags):
    graphs, results = compile_and_count_graphs(monkeypatch), []
    for compiled in (" --compile", ""):
        learner = filled_learner(flags + compiled)
        learner.learn(lambda: None)
        results.append(last_gradient(learner))
    assert len(graphs) == 1 and (results[0] - results[1]).norm() < (0.05 if "amp" in flags else 1e-4) * results[1].norm()


@every_preset
def test_an_update_reads_no_value_and_stays_on_its_device(monkeypatch, preset):
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: None)  # PyTorch's own fused kernel has no meta version
    learner = filled_learner(f"--preset {preset} --max-grad-norm 0", device := torch.device("meta"))
    with FakeTensorMode(allow_non_fake_inputs=True):
        learner.assess()
        learner._update()
    assert {weight.grad.device for weight in learner.parameters() if weight.requires_grad} == {device}


@needs_cuda
@pytest.mark.parametrize("flags", ["", "--preset plain --compile --amp", "--preset reference --compile"])
def test_cuda_trains_resumes_and_loads_on_the_cpu(tmp_path, flags):
    torch.compiler.reset()
    train_with(ppo, tmp_path, "--device", "cuda", *flags.split())
    assert train_with(ppo, tmp_path, "--device", "cuda", "--total-timesteps", 480, *flags.split())["env_steps"] == 480
    assert np.isfinite(ppo.load_agent(tmp_path).eval_action(np.zeros((3, 39)), "push-v3")).all()


def test_a_short_run_learns_and_its_policy_repeats_the_score_on_stock_metaworld(tmp_path):
    """A random policy never opens the window."""
    flags = "--benchmark window-open-v3 --total-timesteps 24000 --envs-per-task 8 --final-eval-goals 10 --device cpu"
    result = ppo.train(ppo.parse_args([*flags.split(), "--eval-episode-length", "150", "--run-dir", str(tmp_path)]))
    assert result["success"] >= 0.7
    on_stock = score_on_stock_metaworld(ppo.load_agent(tmp_path), "window-open-v3")
    assert on_stock == pytest.approx((result["success"], result["return"]), abs=0.01)

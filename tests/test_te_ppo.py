"""TE-PPO's rollout, losses and agent."""

import json
import math
import sys

import numpy as np
import pytest
import torch
from helpers import (
    TINY_PPO,
    compile_and_count_graphs,
    last_gradient,
    learned,
    needs_cuda,
    read_evals,
    score_on_stock_metaworld,
    train_with,
)
from torch._subclasses.fake_tensor import FakeTensorMode

from cleanmeta import mtppo_mt
from cleanmeta import te_ppo_mt50 as ppo

CPU = torch.device("cpu")
PRESETS = ["fast", "reference"]


def train(folder, *flags):
    return ppo.train(ppo.parse_args([*TINY_PPO, "--run-dir", str(folder), *map(str, flags)]))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("te_ppo"))
    return folder


def small(preset="fast", **changes):
    sizes = dict(episode_length=12, envs_per_task=2, update_epochs=2, num_minibatches=2, policy_layers=(16,))
    return ppo.Args(**ppo.preset_settings(preset, 3) | sizes | changes)


def filled_learner(args, device=CPU):
    torch.manual_seed(0)
    rollout = ppo.Rollout(3, args, device)
    learner = ppo.Learner(3, args, rollout, device)
    for array in (rollout.obs, rollout.action, rollout.reward, rollout.latent_noise):
        array.normal_()
    rollout.latent[:] = learner.policy.latents(rollout.task, rollout.latent_noise).detach()
    return learner


def whole_batch(learner):
    learner.assess()
    return learner.rollout.batch(torch.arange(learner.rollout.rows).expand(3, -1))


def weights(module):
    return torch.nn.utils.parameters_to_vector(module.parameters())


def test_advantages_match_numbers_worked_by_hand():
    rewards, values = torch.tensor([[1.0, 2, 4], [0, 0, 0]]), torch.tensor([[2.0, 4, 0, 8], [0, 0, 0, 32]])
    # The errors are 1, -2, 8 and 0, 0, 16: the last value counts, and no episode reaches into another.
    assert ppo.advantages(rewards, values, discount=0.5, gae_lambda=0.5).tolist() == [[1, 0, 8], [1, 4, 16]]


def test_the_reward_is_augmented_by_nearness_entropy_and_the_played_latents_likelihood():
    learner = filled_learner(small(gamma=0.0, ent_coef=0.5, inference_coef=0.25, reach_bonus=2.0))
    obs = np.zeros((6, 39))
    obs[:, 4:6] = 0.27, 0.36  # the object is 45 cm from the hand, for a nearness of a quarter
    for step in range(4):
        learner.rollout.add(step, torch.zeros(3, 2, 4), obs, np.arange(6.0))
    batch = whole_batch(learner)
    mean, log_std = learner.inference(batch.window)
    likelihood = torch.distributions.Normal(mean, log_std.exp()).log_prob(batch.latent).sum(2)
    expected = learner.rollout.reward.flatten(1) + 2 * 0.25 - 0.5 * batch.log_prob + 0.25 * likelihood
    assert torch.allclose(batch.value_target, expected, atol=1e-4)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_ratio_to_the_behaviour_policy_is_1_before_the_first_update(tmp_path, monkeypatch, preset):
    played, first_ratios, at, update = [], [], ppo.Gaussian.at, ppo.Learner._update

    def record_action(gaussian, noise):
        if gaussian.mean.shape == (2, 3, 4):  # the actions of 2 tasks with 3 episodes each
            played.append(gaussian.log_prob(at(gaussian, noise)))
        return at(gaussian, noise)

    def record_ratio(learner):
        if played:
            batch = learner.rollout.batch(torch.arange(learner.rollout.rows).expand(2, -1))
            first_ratios.append(
                ppo.policy_loss(learner.policy, batch._replace(log_prob=torch.stack(played, 2).flatten(1)), 0.2, 0)[1].exp()
            )
            first_ratios.append(ppo.policy_loss(learner.policy, batch, 0.2, 0)[1].exp())
            played.clear()
        update(learner)

    monkeypatch.setattr(ppo.Gaussian, "at", record_action)
    monkeypatch.setattr(ppo.Learner, "_update", record_ratio)
    train(tmp_path, "--preset", preset, "--envs-per-task", 3, "--latent-size", 5)
    assert len(first_ratios) == 4  # two rounds
    assert all(torch.allclose(ratio, torch.ones_like(ratio), atol=1e-4) for ratio in first_ratios)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_ratio_starts_at_1_in_bfloat16_too(preset):
    learner = filled_learner(small(preset, amp=True))
    learner.policy.actor.head.weight.data.normal_(std=0.1)  # as large as a trained policy's
    learner.assess()
    batch = learner.rollout.batch(torch.arange(learner.rollout.rows).expand(len(learner.rows), -1))
    assert learner.losses(batch)[1].abs().max() < 1e-5


@pytest.mark.parametrize("preset", PRESETS)
def test_the_encoder_gets_gradient_from_the_policy_loss_and_from_its_entropy(preset):
    learner = filled_learner(small(preset))
    batch, bias = whole_batch(learner), learner.policy.encoder.head.bias
    (from_policy,) = torch.autograd.grad(ppo.policy_loss(learner.policy, batch, 0.2, 0)[0], bias)
    assert (from_policy != 0).all()  # for each mean and each std
    idle = batch._replace(advantage=torch.zeros_like(batch.advantage))
    for_means, for_stds = torch.autograd.grad(ppo.policy_loss(learner.policy, idle, 0.2, 1)[0], bias)[0].chunk(2)
    assert (for_means == 0).all() and (for_stds < 0).all()


@pytest.mark.parametrize("coefficient", ["ent_coef", "inference_coef", "encoder_ent_coef"])
@pytest.mark.parametrize("preset", PRESETS)
def test_each_coefficient_changes_the_update(preset, coefficient):
    def policy_after_a_round(**changes):
        learner = filled_learner(small(preset, **changes))
        learner.learn(lambda: None)
        return weights(learner.policy)

    assert torch.equal(policy_after_a_round(), policy_after_a_round())
    assert not torch.equal(policy_after_a_round(), policy_after_a_round(**{coefficient: 0.0}))


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "has_gradient"),
    [(1.1, 2, -2.2, True), (1.5, 2, -2.4, False), (1.5, -2, 3, True), (0.5, 2, -1, True), (0.5, -2, 1.6, False)],
)
def test_the_clipped_loss_matches_numbers_worked_by_hand(ratio, advantage, loss, has_gradient):
    learner = filled_learner(small())
    batch = whole_batch(learner)
    batch = batch._replace(log_prob=batch.log_prob - math.log(ratio), advantage=torch.full_like(batch.advantage, advantage))
    value = ppo.policy_loss(learner.policy, batch, clip_coef=0.2, encoder_ent_coef=0)[0]
    assert value.item() == pytest.approx(loss, abs=1e-4)
    assert torch.autograd.grad(value, learner.policy.actor.head.bias)[0].any() == has_gradient


def test_standard_deviations_start_at_their_nominal_values():
    learner = filled_learner(small("reference"))
    gaussians = learner.policy.encoder, learner.inference.gaussian, learner.policy.actor
    stds = [gaussian(torch.zeros(gaussian.net[0].in_features)).log_std.exp().mean().item() for gaussian in gaussians]
    assert stds == pytest.approx([0.1, 2, 1])


def test_the_policy_knows_the_task_only_through_the_latent():
    policy, obs = filled_learner(small()).policy, torch.rand(1, ppo.count_features("relative")).expand(3, -1)
    assert len(policy(obs, torch.arange(3)).unique(dim=0)) == 3
    policy.encoder.head.weight.data[:, 1] = policy.encoder.head.weight.data[:, 0]
    assert torch.allclose(*policy(obs, torch.arange(3))[:2], atol=1e-7)


def test_windows_look_forward_and_reach_the_last_observation():
    rollout = ppo.Rollout(1, small(episode_length=4, action_repeat=1, window=3), CPU)
    rollout.obs[:] = torch.arange(10.0).view(1, 2, 5, 1)  # episodes 0 to 4 and 5 to 9
    windows = rollout.batch(torch.arange(8)[None]).window[0, :, :, 0].tolist()
    assert windows == [[0, 1, 2], [1, 2, 3], [2, 3, 4], [2, 3, 4], [5, 6, 7], [6, 7, 8], [7, 8, 9], [7, 8, 9]]


def test_an_epoch_uses_each_row_of_each_task_once():
    learner, minibatches = filled_learner(small(update_epochs=1)), []
    learner.update = lambda: minibatches.append(learner.rows.clone())
    learner.learn(lambda: None)
    assert torch.cat(minibatches, 1).sort(1).values.tolist() == [list(range(8))] * 3


def test_advantages_are_standardised_per_task_or_per_step():
    for norm_adv, over in (("task", (1, 2)), ("step", (0, 1))):
        learner = filled_learner(small(norm_adv=norm_adv))
        learner.rollout.reward[0] *= 1000
        learner.assess()
        std, mean = torch.std_mean(learner.rollout.advantage, over, correction=0)
        assert torch.allclose(std, torch.tensor(1.0), atol=1e-4) and mean.abs().max() < 1e-4


def focused_learner(tasks, **changes):
    learner = filled_learner(small(focus=1.0, **changes))
    learner.rollout.task[:, 0] = torch.tensor(tasks)
    learner.rollout.lender[:] = learner.rollout.task
    learner.draw_latents()
    return learner


@pytest.mark.parametrize("baseline", ["network", "linear"])
def test_each_group_trains_the_embedding_of_its_own_task(baseline):
    learner = focused_learner([2, 2, 0], baseline=baseline)
    loss, log_ratio = ppo.policy_loss(learner.policy, whole_batch(learner), 0.2, 0.1, "none")
    gradients = [torch.autograd.grad(each.sum(), learner.policy.encoder.head.weight, retain_graph=True)[0] for each in loss]
    assert [gradient.any(0).nonzero().item() for gradient in gradients] == [2, 2, 0] and log_ratio.abs().max() < 1e-4


def test_the_groups_of_a_task_are_standardised_together_and_an_absent_task_keeps_its_units():
    learner = focused_learner([2, 2, 0], gamma=0.0)
    learner.rollout.reward[0] += 100
    batch = whole_batch(learner)
    for groups in (batch.advantage[:2], batch.advantage[2]):
        assert torch.stack(torch.std_mean(groups, correction=0)).tolist() == pytest.approx([1, 0], abs=1e-4)
    assert batch.advantage[0].min() > 0.9
    targets = batch.value_target[2].mean().item(), 0, batch.value_target[:2].mean().item()
    assert learner.baseline.mean[:, 0].tolist() == pytest.approx([0.2 * target for target in targets], abs=1e-4)
    assert learner.baseline.std[1] == 1
    (gradient,) = torch.autograd.grad(ppo.value_loss(learner.baseline, batch), learner.baseline.bias)
    assert gradient.any(1).tolist() == [True, False, True]


def test_a_task_gets_episodes_in_proportion_to_its_share():
    borrowing = ppo.Borrowing(4, small(focus=6.0, borrow=0.0), np.random.default_rng(0))
    borrowing.success[:] = 1, 0, 0.5, 1  # shares of 1, 7, 4 and 1
    counts = np.zeros(4)
    for _ in range(1300):
        tasks = borrowing.choose_tasks()
        counts += np.bincount(tasks, minlength=4)
        assert (borrowing.choose_lenders() == tasks[:, None]).all()
    assert counts / 400 == pytest.approx([1, 7, 4, 1], rel=0.1)


def test_a_focused_run_resumes_exactly_and_counts_each_tasks_steps(tmp_path):
    flags = "--focus", 1e6, "--tasks", "drawer-close-v3", "push-v3"
    train(tmp_path / "a", *flags, "--total-timesteps", 80)
    for name in "ab":
        train(tmp_path / name, *flags)
    assert learned(tmp_path / "a") == learned(tmp_path / "b") and sum(learned(tmp_path / "a")["borrowing"]["steps"]) == 240


@pytest.mark.parametrize("script", [ppo, mtppo_mt])
def test_the_saved_policy_is_the_moving_average_and_plays_no_part_in_training(tmp_path, script):
    def bias(folder, average_over, steps):
        train_with(script, tmp_path / folder, "--average-over", average_over, "--total-timesteps", steps)
        return [*torch.load(tmp_path / folder / "policy.pt")["policy"].values()][-1]

    first, second = bias("a", 151, 80), bias("a", 151, 160)  # the span is 1, and then 1 + 150 / 50
    assert torch.allclose(first, bias("b", 1, 80), atol=1e-8)  # nothing of the untrained policy is left
    latest = bias("b", 1, 160)
    assert not torch.equal(second, latest) and torch.allclose(second, 0.75 * first + 0.25 * latest, atol=1e-8)


@torch.no_grad()
def test_new_value_units_change_no_prediction():
    baseline, inputs = ppo.ValueNetwork(3, small()), (torch.rand(3, 5, ppo.count_features("relative")), torch.rand(3, 5, 16))
    baseline.weight.normal_()
    before = baseline(*inputs)
    baseline.prepare(*inputs, torch.rand(3, 5) * torch.tensor([[1.0], [10], [100]]))
    assert torch.allclose(baseline(*inputs), before, atol=1e-4) and baseline.std[2] > 10 * baseline.std[0]


def test_the_linear_baseline_fits_squares_and_an_offset_per_task():
    torch.manual_seed(0)
    baseline, obs, latent = ppo.LinearBaseline(3, small("reference")), torch.randn(3, 200, 39), torch.randn(3, 200, 4)
    returns = 2 * obs[..., 0] + latent[..., 1] ** 2 + torch.tensor([[0.0], [5], [-3]])
    baseline.prepare(obs, latent, returns)
    assert torch.allclose(baseline(obs, latent), returns, atol=1e-3)


def test_inference_accuracy_counts_windows_nearest_to_their_own_embedding():
    learner = filled_learner(small())
    head = learner.inference.gaussian.head
    head.weight.data.zero_()
    head.bias.data[:16] = learner.policy.embeddings().mean[1].detach().atanh()  # always names task 1
    assert learner.assess()["inference/accuracy"].item() == pytest.approx(1 / 3)


@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("preset", PRESETS)
def test_the_losses_compile_with_no_graph_break(monkeypatch, preset, amp):
    graphs, results = compile_and_count_graphs(monkeypatch), []
    for compiled in (True, False):
        learner = filled_learner(small(preset, compile=compiled, amp=amp))
        learner.learn(lambda: None)
        results.append([last_gradient(network) for network in (learner.policy, learner.inference)])
    assert len(graphs) == 1
    for compiled, eager in zip(*results, strict=True):  # not the weights, which Adam moves by at most its rate
        assert (compiled - eager).norm() < (0.05 if amp else 1e-4) * eager.norm()


@pytest.mark.parametrize("preset", PRESETS)
def test_an_update_reads_no_value_and_stays_on_its_device(monkeypatch, preset):
    """Tensors on the meta device have no values, and fake ones refuse to mix devices."""
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: None)  # PyTorch's own fused kernel has no meta version
    device, clip = torch.device("meta"), torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *arguments, foreach: clip(*arguments))  # nor has foreach
    learner = filled_learner(small(preset), device)
    with FakeTensorMode(allow_non_fake_inputs=True):
        learner.assess()
        learner._update()
    assert {weight.grad.device for weight in learner.parameters() if weight.requires_grad} == {device}


@needs_cuda
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("preset", PRESETS)
def test_cuda_updates_never_wait_for_the_host(preset, compiled):
    torch.compiler.reset()
    learner = filled_learner(small(preset, compile=compiled, update_epochs=4), torch.device("cuda", 0))
    learner.learn(lambda: None)
    before = weights(learner.policy)
    torch.cuda.set_sync_debug_mode("error")
    try:
        learner.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(weights(learner.policy), before) and learner.latest.isfinite().all()


@needs_cuda
@pytest.mark.parametrize("flags", ["", "--compile --amp", "--preset reference --compile"])
def test_cuda_trains_resumes_and_loads_on_the_cpu(tmp_path, flags):
    torch.compiler.reset()
    train(tmp_path, "--device", "cuda", *flags.split())
    assert train(tmp_path, "--device", "cuda", "--total-timesteps", 480, *flags.split())["env_steps"] == 480
    assert np.isfinite(ppo.load_agent(tmp_path).eval_action(np.zeros((3, 39)), "push-v3")).all()


@pytest.mark.parametrize("preset", PRESETS)
def test_a_run_resumes_exactly_whatever_its_workers_and_evaluations(tmp_path, preset):
    train(tmp_path / "a", "--preset", preset, "--total-timesteps", 80, "--num-workers", 0)
    train(tmp_path / "a", "--preset", preset, "--eval-every", 0)
    train(tmp_path / "b", "--preset", preset)
    assert learned(tmp_path / "a") == learned(tmp_path / "b")


def test_a_signal_in_the_middle_of_an_update_loses_only_that_round(finished, tmp_path, monkeypatch):
    calls, update = [], ppo.Learner._update

    def update_and_signal(learner):
        calls.append(update(learner))
        if len(calls) == 6:
            ppo.signal.raise_signal(ppo.signal.SIGTERM)

    monkeypatch.setattr(ppo.Learner, "_update", update_and_signal)
    with pytest.raises(ppo.Stopped):
        train(tmp_path)
    assert torch.load(tmp_path / "checkpoint.pt")["env_steps"] == 80
    train(tmp_path)
    assert learned(tmp_path) == learned(finished)


@pytest.mark.parametrize(
    "flags",
    ["--features raw", "--action-repeat 1", "--network garage", "--baseline linear", "--reach-bonus 1", "--amp"],
)
def test_each_switch_trains_and_changes_the_run(finished, tmp_path, flags):
    assert train(tmp_path, *flags.split())["env_steps"] == 240
    assert learned(tmp_path)["learner"] != learned(finished)["learner"]


def test_evaluations_record_the_embeddings(finished):
    result, policy = json.loads((finished / "result.json").read_text()), ppo.load_agent(finished).policy
    assert result["embeddings"]["push-v3"]["mean"] == pytest.approx(policy.embeddings().mean[1].tolist(), abs=1e-4)


def test_an_evaluation_records_the_last_rounds_inference_accuracy(tmp_path, monkeypatch):
    accuracies, assess = iter([0.125, 0.25, 0.75]), ppo.Learner.assess
    monkeypatch.setattr(
        ppo.Learner, "assess", lambda self: assess(self) | {"inference/accuracy": torch.tensor(next(accuracies))}
    )
    train(tmp_path)
    assert [row["inference_accuracy"] for row in read_evals(tmp_path)] == [0.25, 0.75]


def test_a_loss_gives_one_value_per_sample_or_their_mean():
    learner = filled_learner(small())
    batch = whole_batch(learner)
    for loss in (
        lambda *rest: ppo.policy_loss(learner.policy, rest[0], 0.2, 0.5, *rest[1:])[0],
        lambda *rest: ppo.inference_loss(learner.inference, *rest),
        lambda *rest: ppo.value_loss(learner.baseline, *rest),
    ):
        each = loss(batch, "none")
        assert each.shape == (3, 8) and torch.allclose(each.mean(), loss(batch))
        assert torch.allclose(each[:, :2], loss(ppo.Batch(*(field[:, :2] for field in batch)), "none"), atol=1e-4)


def test_defaults_and_the_reference_preset():
    assert ppo.parse_args([]) == ppo.Args() and ppo.Args().benchmark == "mt50"
    args = ppo.parse_args(["--preset", "reference"])
    assert (args.latent_size, args.window, args.policy_layers, args.baseline) == (6, 6, (32, 16), "linear")
    assert (args.ent_coef, args.inference_coef, args.encoder_ent_coef) == (0.02, 0.05, 2e-4)
    assert args.update_epochs * args.num_minibatches == 40
    assert (args.focus, args.reach_bonus, args.borrow, args.encoder_speed, args.average_over) == (0, 0, 0, 1, 1)


def test_mtppo_has_the_same_settings_on_mt10():
    ours, control = (vars(script.parse_args(["--benchmark", "mt10"])) for script in (ppo, mtppo_mt))
    named_otherwise = {"exp_name", "baseline", "norm_adv"}
    assert {name for name in ours.keys() & control.keys() if ours[name] != control[name]} == named_otherwise
    assert ours["focus"] == ours["reach_bonus"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--window 99", "--window must fit"),
        ("--num-minibatches 9999", "lower --num-minibatches"),
        ("--envs-per-task 1e9", "--envs-per-task must be"),
        ("--envs-per-task 1000 --latent-size 8000 --episode-length 500", "lower --envs-per-task"),
        ("--policy-layers 8 0", "--policy-layers must be"),
        ("--benchmark ml10", "cannot run ml10"),
    ],
)
def test_bad_flags(monkeypatch, capsys, tmp_path, flags, message):
    monkeypatch.setattr(sys, "argv", ["te_ppo_mt50.py", "--run-dir", str(tmp_path / "run"), *flags.split()])
    with pytest.raises(SystemExit, match="2"):
        ppo.main()
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_short_run_learns_and_its_policy_repeats_the_score_on_stock_metaworld(tmp_path):
    """A random policy never opens the window."""
    flags = "--benchmark window-open-v3 --total-timesteps 24000 --envs-per-task 8 --final-eval-goals 10 --device cpu"
    result = ppo.train(ppo.parse_args([*flags.split(), "--eval-episode-length", "150", "--run-dir", str(tmp_path)]))
    assert result["success"] >= 0.7
    score = score_on_stock_metaworld(ppo.load_agent(tmp_path), "window-open-v3")
    assert score == pytest.approx((result["success"], result["return"]), abs=0.01)

"""TE-PPO's rollout, losses and agent."""

import copy
import itertools
import json
import math
import signal
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from helpers import (
    TINY_PPO,
    compile_and_count_graphs,
    last_gradient,
    learned,
    needs_cuda,
    read_config,
    read_evals,
    score_on_stock_metaworld,
    train_with,
    without_aids,
    wrap_envs,
)

from cleanmeta import mtppo_mt
from cleanmeta import te_ppo_mt50 as ppo

CPU = torch.device("cpu")
PRESETS = ["fast", "reference"]


def train(folder, *flags):
    return train_with(ppo, folder, *flags)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("te_ppo"))
    return folder


def small(preset="fast", **changes):
    sizes = dict(envs_per_task=2, update_epochs=2, num_minibatches=2, policy_layers=(16,), window=3)
    return ppo.with_preset(dict(benchmark="mt10", preset=preset) | sizes | changes)


def new_learner(args, device=CPU):
    torch.manual_seed(0)
    learner = ppo.AidedLearner(3, args, device)
    learner.start_iteration(0, iteration=0)
    return learner


def made_up_rollout(learner, tasks=(0, 1, 2), lenders=None):
    """Three groups with two episodes of four actions each."""
    generator = torch.Generator().manual_seed(1)
    device = learner.policy.one_hots.device
    lender = torch.tensor(lenders or tasks)[:, None].repeat(1, 2).to(device)
    latent_noise = torch.randn(3, 2, learner.args.latent_size, generator=generator).to(device)
    rollout = ppo.Rollout(
        task=torch.tensor(tasks)[:, None].repeat(1, 2),
        lender=lender,
        latent_noise=latent_noise,
        latent=learner.policy.embeddings(lender).at(latent_noise).detach(),
        obs=torch.randn(3, 2, 5, ppo.count_features(learner.args), generator=generator),
        action=torch.randn(3, 2, 4, 4, generator=generator),
        reward=torch.randn(3, 2, 4, generator=generator),
        played=torch.ones(3, 2, 4),
        alive=torch.ones(3, 2, 4),
    )
    return ppo.Rollout(*(field.to(device) for field in rollout))


def whole_batch(learner, **options):
    return learner.make_batch(made_up_rollout(learner, **options))


def learn(learner, rollout=None):
    """What `train` does with a rollout. Returns the metrics."""
    batch = learner.make_batch(rollout or made_up_rollout(learner))
    for _ in range(learner.args.update_epochs):
        for minibatch in ppo.minibatches(batch, learner.args.num_minibatches):
            learner.update(minibatch)
    return {tag: value.item() for tag, value in learner.metrics.items()}


def weights(module):
    return torch.nn.utils.parameters_to_vector(module.parameters())


def test_advantages_match_numbers_worked_by_hand():
    rewards, values = torch.tensor([[1.0, 2, 4], [0, 0, 0]]), torch.tensor([[2.0, 4, 0, 8], [0, 0, 0, 32]])
    # The errors are 1, -2, 8 and 0, 0, 16: the last value counts, and no episode reaches into another.
    assert ppo.advantages(rewards, values, discount=0.5, gae_lambda=0.5).tolist() == [[1, 0, 8], [1, 4, 16]]


def test_the_reward_is_augmented_by_entropy_and_the_played_latents_likelihood():
    learner = new_learner(small(gamma=0.0, ent_coef=0.5, inference_coef=0.25))
    rollout = made_up_rollout(learner)
    batch = learner.make_batch(rollout)
    mean, log_std = learner.inference(batch.window)
    likelihood = torch.distributions.Normal(mean, log_std.exp()).log_prob(batch.latent).sum(2)
    expected = rollout.reward.flatten(1) - 0.5 * batch.log_prob + 0.25 * likelihood
    assert torch.allclose(batch.value_target, expected, atol=1e-4)


def test_the_reach_bonus_is_learned_from_and_left_out_of_the_returns(tmp_path, monkeypatch):
    rollouts = []
    make_batch = ppo.Learner.make_batch

    def record(learner, rollout):
        rollouts.append(rollout)
        return make_batch(learner, rollout)

    monkeypatch.setattr(ppo.Learner, "make_batch", record)
    returns = []
    for bonus in (0, 2):  # the first iteration plays the same episodes in both
        train(tmp_path / str(bonus), "--features", "raw", "--reach-bonus", bonus, "--total-timesteps", 80)
        returns.append(torch.load(tmp_path / str(bonus) / "checkpoint.pt")["last_row"]["charts/episodic_return"])
    plain, shaped = rollouts
    distance = (plain.obs[:, :, 1:, 4:7] - plain.obs[:, :, 1:, :3]).norm(dim=3)
    assert torch.allclose(shaped.reward - plain.reward, 2 * 0.15 / (0.15 + distance), atol=1e-5)
    assert returns[0] == returns[1]


@pytest.mark.parametrize("preset", PRESETS)
def test_the_ratio_to_the_policy_that_played_starts_at_1(tmp_path, monkeypatch, preset):
    log_probs = []
    errors = []
    sample = ppo.Gaussian.sample
    make_batch = ppo.Learner.make_batch

    def record_action(gaussian):
        action = sample(gaussian)
        log_probs.append(gaussian.log_prob(action))
        return action

    def record_ratio(learner, rollout):
        batch = make_batch(learner, rollout)
        as_played = batch._replace(log_prob=torch.stack(log_probs, 2).flatten(1))
        errors.append([ppo.policy_loss(learner.policy, each, 0.2, 0)[1].abs().max().item() for each in (batch, as_played)])
        log_probs.clear()
        return batch

    monkeypatch.setattr(ppo.Gaussian, "sample", record_action)
    monkeypatch.setattr(ppo.Learner, "make_batch", record_ratio)
    train(tmp_path, "--preset", preset, "--envs-per-task", 3)
    assert len(errors) == 2 and np.max(errors) < 1e-4


@pytest.mark.parametrize("preset", PRESETS)
def test_the_ratio_starts_at_1_in_bfloat16_too(preset):
    learner = new_learner(small(preset, amp=True))
    learner.policy.actor.head.weight.data.normal_(std=0.1)  # as large as a trained policy's
    assert learner.fast_losses(whole_batch(learner)).log_ratio.abs().max() < 1e-5


@pytest.mark.parametrize("preset", PRESETS)
def test_the_encoder_gets_gradient_from_the_policy_loss_and_from_its_entropy(preset):
    learner = new_learner(small(preset))
    batch, bias = whole_batch(learner), learner.policy.encoder.head.bias
    (from_policy,) = torch.autograd.grad(ppo.policy_loss(learner.policy, batch, 0.2, 0)[0].mean(), bias)
    assert (from_policy != 0).all()  # for each mean and each std
    idle = batch._replace(advantage=torch.zeros_like(batch.advantage))
    for_means, for_stds = torch.autograd.grad(ppo.policy_loss(learner.policy, idle, 0.2, 1)[0].mean(), bias)[0].chunk(2)
    assert (for_means == 0).all() and (for_stds < 0).all()


@pytest.mark.parametrize("coefficient", ["ent_coef", "inference_coef", "encoder_ent_coef"])
@pytest.mark.parametrize("preset", PRESETS)
def test_each_coefficient_changes_the_update(preset, coefficient):
    def policy_after_learning(**changes):
        learner = new_learner(small(preset, **changes))
        learn(learner)
        return weights(learner.policy)

    assert torch.equal(policy_after_learning(), policy_after_learning())
    assert not torch.equal(policy_after_learning(), policy_after_learning(**{coefficient: 0.0}))


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "has_gradient"),
    [(1.1, 2, -2.2, True), (1.5, 2, -2.4, False), (1.5, -2, 3, True), (0.5, 2, -1, True), (0.5, -2, 1.6, False)],
)
def test_the_clipped_loss_matches_numbers_worked_by_hand(ratio, advantage, loss, has_gradient):
    learner = new_learner(small())
    batch = whole_batch(learner)
    batch = batch._replace(log_prob=batch.log_prob - math.log(ratio), advantage=torch.full_like(batch.advantage, advantage))
    value = ppo.policy_loss(learner.policy, batch, clip_coef=0.2, encoder_ent_coef=0)[0].mean()
    assert value.item() == pytest.approx(loss, abs=1e-4)
    assert torch.autograd.grad(value, learner.policy.actor.head.bias)[0].any() == has_gradient


def test_standard_deviations_start_at_their_nominal_values():
    learner = new_learner(small("reference"))
    gaussians = learner.policy.encoder, learner.inference.gaussian, learner.policy.actor
    stds = [gaussian(torch.zeros(gaussian.net[0].in_features)).log_std.exp().mean().item() for gaussian in gaussians]
    assert stds == pytest.approx([0.1, 2, 1])


def test_the_policy_knows_the_task_only_through_the_latent():
    policy, obs = new_learner(small()).policy, torch.rand(1, ppo.count_features(small())).expand(3, -1)
    assert len(policy(obs, torch.arange(3)).unique(dim=0)) == 3
    policy.encoder.head.weight.data[:, 1] = policy.encoder.head.weight.data[:, 0]
    assert torch.allclose(*policy(obs, torch.arange(3))[:2], atol=1e-7)


def test_windows_look_forward_and_end_at_the_last_observation_that_was_played():
    learner = new_learner(small())
    rollout = made_up_rollout(learner)
    rollout.obs[:] = torch.arange(5.0)[:, None]
    rollout.played[0, 1, 3:] = rollout.played[1, 0, 1:] = 0
    windows = learner.make_batch(rollout).window[..., 0].tolist()
    assert windows[0][:4] == [[0, 1, 2], [1, 2, 3], [2, 3, 4], [2, 3, 4]]
    assert windows[0][4:7] == [[0, 1, 2], [1, 2, 3], [1, 2, 3]]
    assert windows[1][0] == [0, 0, 1]  # an episode that is shorter than the window


def test_early_ends_match_numbers_worked_by_hand():
    args = small(gamma=0.5, action_repeat=1, gae_lambda=1, ent_coef=0, inference_coef=0, focus=1)
    learner = new_learner(args)
    learner.baseline.mean.fill_(8)  # every value is 8
    rollout = made_up_rollout(learner, tasks=(0, 0, 2))
    rollout.reward[:] = 2
    rollout.played[:2] = torch.tensor([1.0, 0, 0, 0])  # three of task 0's episodes are truncated after one step
    rollout.played[0, 0, 1], rollout.alive[0, 0, 1:] = 1, 0  # and one terminates after two
    batch = learner.make_batch(rollout)
    is_played = batch.played[:2] > 0
    targets = np.array([3, 2, 6, 6, 6])
    assert batch.value_target[:2][is_played].tolist() == targets.tolist()
    assert batch.advantage[:2][is_played].tolist() == pytest.approx((targets - 4.6) / math.sqrt(3.04), abs=1e-5)
    mean = 0.8 * 8 + 0.2 * 4.6
    assert learner.baseline.mean[:2, 0].tolist() == pytest.approx([mean, 8])  # task 1 was absent, and keeps its units
    assert learner.baseline.std[:2, 0].tolist() == pytest.approx([math.sqrt(0.8 + 0.2 * np.mean((targets - mean) ** 2)), 1])


@pytest.mark.parametrize("preset", PRESETS)
def test_steps_that_were_not_played_change_nothing(preset):
    def after_learning(junk):
        learner = new_learner(small(preset, focus=1))
        rollout = made_up_rollout(learner, tasks=(0, 0, 2))
        rollout.played[:, :, 3:] = 0  # no episode reaches this step
        for group, episode, length in [(0, 0, 1), (2, 1, 2)]:
            rollout.played[group, episode, length:] = 0
            rollout.obs[group, episode, length + 1 :] = junk
            rollout.reward[group, episode, length:] = junk
            rollout.action[group, episode, length:] = junk
        figures = [learn(learner, rollout) for _ in range(2)][-1]
        return figures, [network.state_dict() for network in (learner.policy, learner.inference, learner.baseline)]

    torch.testing.assert_close(after_learning(0), after_learning(3), rtol=0, atol=0)


def test_an_epoch_uses_each_sample_of_each_group_once():
    batch = whole_batch(new_learner(small()))
    actions = torch.cat([minibatch.action[..., 0] for minibatch in ppo.minibatches(batch, 2)], 1)
    assert torch.equal(actions.sort(1).values, batch.action[..., 0].sort(1).values)


@pytest.mark.parametrize(("norm_adv", "over"), [("task", (1, 2)), ("step", (0, 1))])
def test_advantages_are_standardised_per_task_or_per_step(norm_adv, over):
    learner = new_learner(small(norm_adv=norm_adv))
    rollout = made_up_rollout(learner)
    rollout.reward[0] *= 1000
    std, mean = torch.std_mean(learner.make_batch(rollout).advantage.view(3, 2, 4), over, correction=0)
    assert torch.allclose(std, torch.tensor(1.0), atol=1e-4) and mean.abs().max() < 1e-4


@pytest.mark.parametrize("baseline", ["network", "linear"])
def test_a_group_trains_the_embedding_of_its_own_task_and_a_borrowed_one_trains_none(baseline):
    learner = new_learner(small(focus=1, baseline=baseline))
    loss, log_ratio = ppo.policy_loss(learner.policy, whole_batch(learner, tasks=(2, 2, 0), lenders=(2, 1, 0)), 0.2, 0)
    gradients = [torch.autograd.grad(each.sum(), learner.policy.encoder.head.weight, retain_graph=True)[0] for each in loss]
    assert [gradient.any(0).nonzero().flatten().tolist() for gradient in gradients] == [[2], [], [0]]
    assert log_ratio.abs().max() < 1e-4


def test_a_group_trains_the_value_head_of_its_own_task():
    learner = new_learner(small(focus=1))
    loss = ppo.value_loss(learner.baseline, whole_batch(learner, tasks=(2, 2, 0)))
    assert torch.autograd.grad(loss.mean(), learner.baseline.bias)[0].any(1).tolist() == [True, False, True]


def test_a_task_gets_episodes_in_proportion_to_its_share():
    explorer = ppo.AidedExplorer(4, small(focus=6.0, borrow=0.0), np.random.default_rng(0))
    explorer.success[:] = 1, 0, 0.5, 1  # shares of 1, 7, 4 and 1
    tasks, lenders = np.hstack([explorer.plan() for _ in range(1300)])
    assert np.bincount(tasks) / 800 == pytest.approx([1, 7, 4, 1], rel=0.1) and (lenders == tasks).all()


@pytest.mark.parametrize("encoder_layers", [(), (8,)])
def test_a_failing_task_adopts_the_latent_that_earns_it_most(encoder_layers):
    args = small(borrow=0.5, encoder_layers=encoder_layers)
    policy = ppo.Policy(4, args)
    explorer = ppo.AidedExplorer(4, args, np.random.default_rng(0))
    earns = np.array([[100, 120, 400, 10], [0, 900, 0, 0], [0, 0, 900, 0], [0, 0, 0, 900]])  # [task, lender]
    before = policy.embeddings().mean.detach()
    for _ in range(30):
        plan = explorer.plan()
        returns = earns[plan.tasks, plan.lenders]
        explorer.end_iteration(plan, SimpleNamespace(solved=returns == 900, returns=returns), policy)
    assert torch.allclose(policy.embeddings().mean, before[[2, 1, 2, 3]])
    tasks, lenders = explorer.plan()
    assert (lenders[2:] == tasks[2:]).all()


def test_the_encoders_first_step_is_its_speed_times_the_actors():
    learner = new_learner(small(encoder_speed=5.0, num_minibatches=1, update_epochs=1))
    heads = learner.policy.encoder.head.weight, learner.policy.actor.head.weight
    before = [weight.detach().clone() for weight in heads]
    learn(learner)
    moves = [(weight - old).abs().max().item() for weight, old in zip(heads, before, strict=True)]
    assert moves == pytest.approx([5 * 2e-4, 2e-4], rel=0.01)  # Adam's first step is its rate


def test_frozen_embeddings_stay_at_far_apart_codes_while_the_actor_learns(tmp_path):
    first = train(tmp_path, "--freeze-embeddings", "--total-timesteps", 80)
    actor = learned(tmp_path)["learner"]["policy.actor.net.0.weight"]
    assert train(tmp_path)["embeddings"] == first["embeddings"]
    assert math.dist(*(each["mean"] for each in first["embeddings"].values())) > 2
    assert learned(tmp_path)["learner"]["policy.actor.net.0.weight"] != actor
    assert ppo.RANDOM_CODES.items() <= read_config(tmp_path).items()


def test_an_agent_plays_any_latent_by_its_name_or_its_one_hot(finished):
    agent, obs = ppo.load_agent(finished), np.random.default_rng(0).uniform(0, 0.5, (2, 39))
    swapped = ppo.mean_latents(agent)[::-1]
    by_name = ppo.at_latents(agent, swapped, ["new", "other"]).eval_action(obs, ["new", "other"])
    by_one_hot = ppo.at_latents(agent, swapped).eval_action(np.hstack([obs, np.eye(2)]))
    assert by_name.tolist() == by_one_hot.tolist() == agent.eval_action(obs, ["push-v3", "reach-v3"]).tolist()
    assert by_name.tolist() != ppo.load_agent(finished).eval_action(obs, ["reach-v3", "push-v3"]).tolist()


def test_the_inferred_latent_is_the_mean_guess_over_the_windows_of_one_frame_per_action(finished):
    args, obs = ppo.load_agent(finished).args, np.random.default_rng(0).uniform(0, 0.5, (1, 13, 39))
    inference = ppo.Inference(args)
    inference.load_state_dict(torch.load(finished / "policy.pt")["inference"])
    features = torch.tensor(ppo.extract_features(obs[0], args.features)).float()
    guesses = inference(features[torch.tensor([[0, 3, 6, 9], [3, 6, 9, 12]])]).mean
    assert ppo.infer_latents(finished, obs)[0] == pytest.approx(guesses.mean(0).tolist(), abs=1e-6)


def test_a_run_that_focuses_and_borrows_resumes_exactly(tmp_path):
    flags = "--focus", 1e6, "--borrow", 1, "--cool-down", "--tasks", "drawer-close-v3", "push-v3"
    train(tmp_path / "a", *flags, "--total-timesteps", 80)
    for name in "ab":
        train(tmp_path / name, *flags)
    assert learned(tmp_path / "a") == learned(tmp_path / "b") and learned(tmp_path / "a")["borrowing"]["tries"][0][1] > 0


@pytest.mark.parametrize("script", [ppo, mtppo_mt])
def test_the_saved_policy_is_the_moving_average_and_plays_no_part_in_training(tmp_path, script):
    def bias(folder, average_over, steps):
        train_with(script, tmp_path / folder, "--average-over", average_over, "--total-timesteps", steps, "--cool-down")
        return [*torch.load(tmp_path / folder / "policy.pt")["policy"].values()][-1]

    first, second = bias("a", 151, 80), bias("a", 151, 160)  # the span is 1, and then 1 + 150 / 50
    assert torch.allclose(first, bias("b", 1, 80), atol=1e-8)  # nothing of the untrained policy is left
    latest = bias("b", 1, 160)
    assert not torch.equal(second, latest) and torch.allclose(second, 0.75 * first + 0.25 * latest, atol=1e-8)


@torch.no_grad()
def test_new_value_units_change_no_prediction():
    learner = new_learner(small())
    baseline, batch = learner.baseline, whole_batch(learner)
    baseline.weight.normal_()
    before = baseline(batch.obs, batch.latent, torch.arange(3))
    baseline.prepare(batch._replace(value_target=torch.rand(3, 8) * torch.tensor([[1.0], [10], [1000]])))
    assert torch.allclose(baseline(batch.obs, batch.latent, torch.arange(3)), before, atol=1e-3)
    assert baseline.std[2] > 10 * baseline.std[0]


def test_the_linear_baseline_fits_squares_and_an_offset_per_task():
    torch.manual_seed(0)
    baseline, task = ppo.LinearBaseline(3, small("reference")), torch.arange(3)
    obs, latent = torch.randn(3, 200, 39), torch.randn(3, 200, 4)
    returns = 2 * obs[..., 0] + latent[..., 1] ** 2 + torch.tensor([[0.0], [5], [-3]])
    baseline.prepare(
        SimpleNamespace(obs=obs, latent=latent, task=task[:, None], value_target=returns, played=torch.ones(3, 200))
    )
    assert torch.allclose(baseline(obs, latent, task), returns, atol=1e-3)


def test_inference_accuracy_counts_windows_nearest_to_their_own_embedding():
    learner = new_learner(small())
    head = learner.inference.gaussian.head
    head.weight.data.zero_()
    head.bias.data[:16] = learner.policy.embeddings().mean[1].detach().atanh()  # always names task 1
    assert learn(learner)["inference/accuracy"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("preset", PRESETS)
def test_the_losses_compile_with_no_graph_break(monkeypatch, preset, amp):
    graphs, results = compile_and_count_graphs(monkeypatch), []
    for compiled in (True, False):
        learner = new_learner(small(preset, compile=compiled, amp=amp))
        learn(learner)
        results.append([last_gradient(network) for network in (learner.policy, learner.inference)])
    assert len(graphs) == 1
    for compiled, eager in zip(*results, strict=True):  # not the weights, which Adam moves by at most its rate
        assert (compiled - eager).norm() < (0.05 if amp else 1e-4) * eager.norm()


@needs_cuda
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("preset", PRESETS)
def test_cuda_updates_never_wait_for_the_host(preset, compiled):
    torch.compiler.reset()
    learner = new_learner(small(preset, compile=compiled, update_epochs=4), torch.device("cuda", 0))
    learn(learner)
    before = weights(learner.policy)
    minibatch = next(ppo.minibatches(whole_batch(learner), learner.args.num_minibatches))
    torch.cuda.set_sync_debug_mode("error")
    try:
        learner.update(minibatch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(weights(learner.policy), before) and weights(learner.policy).isfinite().all()


@needs_cuda
@pytest.mark.parametrize("flags", ["", "--compile --amp", "--preset reference --compile"])
def test_cuda_trains_resumes_and_loads_on_the_cpu(tmp_path, flags):
    torch.compiler.reset()
    train(tmp_path, "--device", "cuda", *flags.split())
    assert train(tmp_path, "--device", "cuda", "--total-timesteps", 480, *flags.split())["env_steps"] == 480
    assert np.isfinite(ppo.load_agent(tmp_path).eval_action(np.zeros((3, 39)), "push-v3")).all()


@pytest.mark.parametrize("preset", PRESETS)
def test_a_run_resumes_exactly_whatever_its_workers_and_evaluations(tmp_path, preset):
    train(tmp_path / "a", "--preset", preset, "--total-timesteps", 80, "--cool-down")
    train(tmp_path / "a", "--preset", preset, "--eval-every", 0)
    train(tmp_path / "b", "--preset", preset, "--cool-down", "--num-workers", 1)
    assert learned(tmp_path / "a") == learned(tmp_path / "b")


def test_a_signal_among_the_updates_loses_only_that_iteration(finished, tmp_path, monkeypatch):
    updates = itertools.count(1)
    update = ppo.Learner.update

    def update_and_signal(learner, minibatch):
        update(learner, minibatch)
        if next(updates) == 6:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(ppo.Learner, "update", update_and_signal)
    with pytest.raises(SystemExit):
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


def test_an_evaluation_records_the_last_iterations_inference_accuracy(tmp_path, monkeypatch):
    accuracies = iter([0.125, 0.25, 0.75])
    monkeypatch.setattr(ppo.Learner, "measure", lambda self, *_: self.metrics.update({"inference/accuracy": next(accuracies)}))
    train(tmp_path)
    assert [row["inference_accuracy"] for row in read_evals(tmp_path)] == [0.25, 0.75]


def test_a_loss_gives_one_value_per_sample():
    learner = new_learner(small())
    batch = whole_batch(learner)
    first_rows = ppo.Batch(*(field[:, :2] for field in batch))
    for loss, of_first_rows in zip(learner.losses(batch), learner.losses(first_rows), strict=True):
        assert loss.shape == (3, 8) and torch.allclose(loss[:, :2], of_first_rows, atol=1e-4)


def test_defaults_and_the_reference_preset():
    assert dict(ppo.parse_args([])) == dict(ppo.Args()) and ppo.Args().benchmark == "mt50"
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
    ("flags", "remedy"),
    [
        ("--window 99", "--window 8"),
        ("--num-minibatches 9999", "--num-minibatches 14"),
        ("--freeze-embeddings --borrow 0.5 --encoder-speed 9", "--borrow 0 --first-latent-spread 1 --encoder-speed 1"),
        ("--network garage --first-latent-spread 0.5", "--first-latent-spread 1"),
    ],
)
def test_a_refusal_writes_nothing_and_its_remedy_trains(tmp_path, flags, remedy):
    run = tmp_path / "run"
    with pytest.raises(ppo.Refusal, match=remedy):
        train(run, *flags.split())
    assert not run.exists()
    assert train(run, *flags.split(), *remedy.split(), "--total-timesteps", 80)["env_steps"] == 80


def test_a_rollout_that_memory_cannot_hold_is_refused(tmp_path):
    with pytest.raises(ppo.Refusal, match="lower --envs-per-task"):
        train(
            tmp_path / "run",
            "--envs-per-task",
            1000,
            "--latent-size",
            8000,
            "--episode-length",
            500,
            "--action-repeat",
            1,
            "--tasks",
            *ppo.SUITES["mt10"],
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("change", [lambda obs: obs[:7], lambda obs: np.append(np.ones(3), obs)], ids=["cut", "shifted"])
def test_the_reach_bonus_is_refused_where_it_would_misread_the_observation(tmp_path, monkeypatch, change):
    space = gymnasium.spaces.Box(-np.inf, np.inf, change(np.zeros(39)).shape, np.float64)
    wrap_envs(monkeypatch, ppo, lambda env: gymnasium.wrappers.TransformObservation(env, change, space))
    with pytest.raises(ppo.Refusal, match="use --reach-bonus 0"):
        train(tmp_path / "run", "--features", "raw", "--reach-bonus", 0.3)
    assert train(tmp_path / "run", "--features", "raw", "--reach-bonus", 0, "--total-timesteps", 80)["env_steps"] == 80


def test_freezing_the_embeddings_selects_its_defaults_from_python_and_over_a_runs_config(finished, tmp_path):
    def codes(args):
        return args.model_dump(include=set(ppo.RANDOM_CODES))

    assert codes(ppo.settle(ppo.Args(freeze_embeddings=True))) == ppo.RANDOM_CODES
    train(tmp_path, "--config", finished / "config.json", "--freeze-embeddings", "--total-timesteps", 80)
    assert ppo.RANDOM_CODES.items() <= read_config(tmp_path).items()
    thawed = ppo.parse_args(["--config", str(tmp_path / "config.json"), "--no-freeze-embeddings"])
    assert codes(thawed) == codes(ppo.Args()) != ppo.RANDOM_CODES


def test_without_its_aids_the_script_trains_the_same_reference_policy(tmp_path):
    textbook = without_aids(ppo, tmp_path / "textbook_te_ppo.py")
    flags = [*TINY_PPO, *"--preset reference --num-workers 0 --run-dir".split()]
    textbook.train(textbook.parse_args([*flags, str(tmp_path / "textbook")]))
    ppo.train(ppo.parse_args([*flags, str(tmp_path / "whole")]))
    assert not hasattr(textbook, "AidedLearner") and not hasattr(textbook, "cooling")
    assert learned(tmp_path / "textbook") == learned(tmp_path / "whole")


def test_a_copy_of_an_agent_acts_alike(finished):
    agent = ppo.load_agent(finished)
    obs = np.random.default_rng(0).uniform(0, 0.5, (2, 39))
    for original in (agent, ppo.at_latents(agent, ppo.mean_latents(agent)[::-1], agent.task_names)):
        assert copy.deepcopy(original).eval_action(obs, "push-v3").tolist() == original.eval_action(obs, "push-v3").tolist()


@pytest.mark.slow
def test_a_short_run_learns_and_its_policy_repeats_the_score_on_stock_metaworld(tmp_path):
    """A random policy never opens the window. The threshold leaves room, since a run differs between CPUs and versions."""
    flags = (
        "--benchmark window-open-v3 --total-timesteps 36000 --envs-per-task 12 --episode-length 75 --learning-rate 1e-3 "
        "--policy-layers 64 64 --value-layers 64 64 --final-eval-goals 10 --eval-episode-length 150 --device cpu"
    )
    result = ppo.train(ppo.parse_args([*flags.split(), "--num-workers", "0", "--run-dir", str(tmp_path)]))
    assert result["success"] >= 0.7
    on_stock = score_on_stock_metaworld(ppo.load_agent(tmp_path), "window-open-v3")
    assert on_stock == pytest.approx((result["success"], result["return"]), abs=0.01)

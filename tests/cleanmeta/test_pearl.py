"""PEARL's posterior, replay and losses, against numbers worked by hand."""

import pytest
import torch
from helpers import compile_and_count_graphs, pearl, train_with
from torch._subclasses.fake_tensor import FakeTensorMode

CPU = torch.device("cpu")


def small(**changes):
    sizes = dict(episode_length=4, buffer_size=48, encoder_width=8, actor_width=8, critic_width=8, whiten=False)
    return pearl.Args(**sizes | dict(pairs_per_batch=40, batch_size=30, context_size=20, policy_frequency=1) | changes)


def filled_replay(args, pairs=(7, 8, 7), lengths=4, terminated=0, device=CPU):
    """An observation begins with the visit's number, the episode and the step. The rewards are 1, 2, 3 and 4."""
    torch.manual_seed(0)
    replay, visits = pearl.Replay(args, device), pearl.blank_episodes(len(pairs), 2, 39, args)
    places = torch.meshgrid(torch.arange(1, len(pairs) + 1), torch.arange(2), torch.arange(5), indexing="ij")
    visits.obs[..., :3], visits.reward[:] = torch.stack(places, 3), torch.arange(1, 5)
    visits.played[..., :lengths], visits.terminated[..., lengths - 1] = 1, terminated
    about = {"pair": torch.tensor(pairs), "task": torch.tensor(pairs) % 2, "number": torch.arange(1, len(pairs) + 1)}
    replay.add(visits._asdict() | about | {"length": visits.played.sum(2)})
    return replay


def random_context(steps=6):
    torch.manual_seed(0)
    context = pearl.blank_episodes(3, 1, 39, small(episode_length=steps))
    return pearl.Episodes(*(torch.rand_like(field[:, :, :steps]) for field in context))._replace(played=context.played + 1)


def test_the_product_of_gaussians_and_its_kl_divergence_by_hand():
    means, variances = torch.tensor([[[0.0], [2]], [[1], [3]]]).split(1)
    belief = pearl.product_of_gaussians(means, variances, torch.ones(1, 2))
    assert (belief.mean.item(), belief.variance.item()) == pytest.approx((0.5, 0.75))
    assert pearl.kl_loss(belief).item() == pytest.approx(0.1438, abs=1e-4)
    prior = pearl.product_of_gaussians(means, variances, torch.zeros(1, 2))
    assert (prior.mean.item(), prior.variance.item(), pearl.kl_loss(prior).item()) == (0, 1, 0)


def test_order_changes_nothing_and_a_doubled_context_halves_the_variance_up_to_its_size_in_training():
    policy, context = pearl.Policy(small(context_size=12)), random_context()
    belief, shuffled = policy.infer(context), policy.infer(pearl.Episodes(*(field.flip(2) for field in context)))
    torch.testing.assert_close((shuffled.mean, shuffled.variance), (belief.mean, belief.variance))
    for copies in (2, 10):
        repeated = policy.infer(pearl.joined([context] * copies))
        torch.testing.assert_close((repeated.mean, repeated.variance), (belief.mean, belief.variance / 2))


def test_a_context_is_from_the_prior_episodes_of_the_latest_visit_and_a_batch_from_all_of_the_pairs_visits():
    context, batch = filled_replay(small()).sample()
    for task, latest, visits in [(1, 3, {1, 3}), (0, 2, {2})]:
        assert context.obs[batch.task == task][..., :2].flatten(0, 2).unique(dim=0).tolist() == [[latest, 0]]
        drawn = batch.obs[batch.task == task][..., :2].flatten(0, 1).unique(dim=0).tolist()
        assert drawn == [[visit, episode] for visit in sorted(visits) for episode in (0, 1)]
    assert torch.equal(context.reward, context.obs[..., 2] + 1)  # unscaled


def test_a_full_buffer_forgets_its_oldest_visits():
    replay = filled_replay(small(buffer_size=24))
    replay.add({name: array[1:2].clone() for name, array in replay.arrays.items()} | {"number": torch.tensor([4])})
    assert set(replay.sample()[1].obs[..., 0].flatten().tolist()) == {2, 3}


@pytest.mark.parametrize("terminated", [0, 1])
def test_n_step_windows_stop_with_their_episode_and_only_a_termination_stops_bootstrapping(terminated):
    _, batch = filled_replay(small(n_step=2, gamma=0.5, reward_scale=10), lengths=3, terminated=terminated).sample()
    rows = torch.stack([batch.obs[..., 2], batch.reward, batch.discount, batch.next_obs[..., 2]], 2).flatten(0, 1)
    goes_on = 1 - terminated
    assert rows.unique(dim=0).tolist() == [[0, 20, 0.25, 2], [1, 35, 0.25 * goes_on, 3], [2, 30, 0.5 * goes_on, 3]]


def test_the_losses_by_hand():
    def actor(obs, z):
        return torch.zeros(1, 1, 4), torch.full((1, 1), -2.0)

    def critics(obs, z, action):
        return torch.tensor([5.0, 3]).view(2, 1, 1)

    z, alpha = torch.zeros(1, 1, 7), torch.full((1, 1), 0.5)
    batch = pearl.Batch(z, z, torch.ones(1, 1), torch.full((1, 1), 0.25), z, torch.zeros(1))
    target = pearl.td_targets(actor, critics, z, alpha, batch)
    assert target.item() == 1 + 0.25 * (3 + 1)
    assert pearl.critic_loss(critics, z, batch, target).item() == 9 + 1
    assert pearl.actor_loss(actor, critics, z, alpha, batch)[0].item() == -1 - 3


def test_only_the_critics_loss_trains_the_encoder():
    args = small()
    (context, batch), policy, critics = filled_replay(args).sample(), pearl.Policy(args), pearl.Critics(args)
    z, alpha = policy.infer(context).rsample()[:, None].expand(-1, args.batch_size, -1), torch.ones(1)
    pearl.actor_loss(policy.actor, critics, z, alpha, batch)[0].mean().backward()
    assert all(weight.grad is None for weight in policy.encoder.parameters())
    target = pearl.td_targets(policy.actor, critics, z, alpha, batch)
    pearl.critic_loss(critics, z, batch, target).mean().backward()
    assert not target.requires_grad and all(weight.grad.any() for weight in policy.encoder.parameters())


def test_the_actors_update_does_not_move_the_critics_or_the_encoder():
    weights = []
    for policy_frequency in (1, 2):
        args = small(policy_frequency=policy_frequency)
        learner = pearl.Learner(2, args, filled_replay(args), CPU)
        learner.update()
        weights.append([*learner.critics.parameters(), *learner.policy.encoder.parameters()])
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_visits_to_one_goal_of_one_task_are_one_pair(tmp_path):
    train_with(pearl, tmp_path, "--train-goals", 1, "--total-timesteps", 192, "--eval-every", 0)
    visits = torch.load(next(tmp_path.glob("replay/*")))["episodes"]
    assert len(visits["pair"].unique()) == len(torch.stack([visits["pair"], visits["task"]]).unique(dim=1).T) == 2
    assert visits["number"].tolist() == list(range(1, 9))


def test_the_losses_compile_with_no_graph_break(monkeypatch):
    graphs, results = compile_and_count_graphs(monkeypatch), []
    for compiled in (True, False):
        args = small(compile=compiled, whiten=True)
        learner = pearl.Learner(2, args, filled_replay(args), CPU)
        for _ in range(2):
            learner.update()
        results.append(learner.latest)
    assert len(graphs) == 2 and torch.allclose(*results, rtol=1e-4)


def test_an_update_reads_no_value_and_stays_on_its_device(monkeypatch):
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: None)  # PyTorch's own fused kernel has no meta version
    args, device = small(), torch.device("meta")
    learner = pearl.Learner(2, args, pearl.Replay(args, device), device)
    with FakeTensorMode(allow_non_fake_inputs=True):
        learner._update(train_actor=True)
    assert {weight.grad.device for weight in learner.parameters() if weight.requires_grad} == {device}

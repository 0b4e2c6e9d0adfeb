"""PEARL's posterior, replay and losses, against numbers worked by hand."""

import gymnasium
import numpy as np
import pytest
import torch
from helpers import UNSCORED, compile_and_count_graphs, learned, pearl, train_with, wrap_envs
from metaworld.evaluation import Timestep
from torch._subclasses.fake_tensor import FakeTensorMode

CPU = torch.device("cpu")
SIZES = dict(episode_length=4, prior_episodes=1, buffer_size=48, encoder_width=8, actor_width=8, critic_width=8, whiten=False)
BATCHES = dict(pairs_per_batch=40, batch_size=30, context_size=20, policy_frequency=1)


def small(**changes):
    return pearl.Args(**{**SIZES, **BATCHES, **changes})


def made_up_visits(args, pairs, first_number=1, length=4, terminated=0):
    """An observation begins with the visit's number, the episode and the step. The rewards are 1, 2, 3 and 4."""
    visits = pearl.blank_visits(len(pairs), args)
    numbers = first_number + torch.arange(len(pairs))
    visits.obs[..., :3] = torch.stack(torch.meshgrid(numbers, torch.arange(2), torch.arange(5), indexing="ij"), dim=3)
    visits.reward[:] = torch.arange(1, 5)
    visits.played[..., :length] = 1
    visits.terminated[..., length - 1] = terminated
    visits.length[:] = length
    visits.steps_cut[:] = 2 * (4 - length)
    visits.pair[:] = torch.tensor(pairs)
    visits.task[:] = visits.pair % 2
    visits.number[:] = numbers
    return visits


def filled_replay(args, **options):
    torch.manual_seed(0)
    replay = pearl.Replay(args, CPU)
    replay.store(made_up_visits(args, pairs=[7, 8, 7], **options))
    return replay


def new_learner(args):
    replay = filled_replay(args)
    return pearl.Learner(pearl.AidedPolicy(args), replay, args, CPU)


def random_context(steps=6):
    torch.manual_seed(0)
    blank = pearl.blank_episodes(3, 1, 39, small(episode_length=steps))
    context = pearl.Episodes(*(torch.rand_like(field[:, :, :steps]) for field in blank))
    return context._replace(played=torch.ones_like(context.played))


def test_the_product_of_gaussians_and_its_kl_divergence_by_hand():
    means, variances = torch.tensor([[[0.0], [2]], [[1], [3]]]).split(1)
    belief = pearl.product_of_gaussians(means, variances, torch.ones(1, 2))
    assert (belief.mean.item(), belief.variance.item()) == pytest.approx((0.5, 0.75))
    assert pearl.kl_loss(belief).item() == pytest.approx(0.1438, abs=1e-4)
    prior = pearl.product_of_gaussians(means, variances, torch.zeros(1, 2))
    assert (prior.mean.item(), prior.variance.item(), pearl.kl_loss(prior).item()) == (0, 1, 0)


def test_order_changes_nothing_and_a_doubled_context_halves_the_variance_up_to_its_size_in_training():
    policy = pearl.Policy(small(context_size=12))
    context = random_context()
    belief = policy.infer(context)
    shuffled = policy.infer(pearl.Episodes(*(field.flip(2) for field in context)))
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
    step, next_step = context.obs[..., 2].chunk(2, dim=2)
    assert torch.equal(context.reward, step + 1)  # unscaled
    assert torch.equal(next_step, step + 1)


@pytest.mark.parametrize("sees_next_obs", [False, True])
def test_where_a_transition_led_changes_the_belief_only_if_the_encoder_sees_that(sees_next_obs):
    policy = pearl.Policy(small(next_obs_in_context=sees_next_obs))
    context, _ = filled_replay(small()).sample()
    belief = policy.infer(context)
    context.obs[:, :, 1] += 1
    assert torch.equal(policy.infer(context).mean, belief.mean) != sees_next_obs


def test_an_agent_that_sees_next_observations_leaves_out_the_transitions_whose_end_is_hidden(tmp_path):
    train_with(pearl, tmp_path, *UNSCORED, "--next-obs-in-context", "--total-timesteps", 192)
    agent = pearl.load_agent(tmp_path)

    def belief(rewards):
        agent.init()
        for step, reward in enumerate(rewards, 1):
            obs = np.full((1, 39), 0.1 * step)
            actions, extras = agent.adapt_action(obs)
            agent.step(Timestep(obs, actions, np.array([reward]), np.zeros(1), np.array([step == len(rewards)]), extras))
        agent.adapt()
        return agent.belief.mean.tolist()

    assert belief([1, 2, 3]) == belief([1, 2, 9]) != belief([1, 9, 3])


def test_a_full_buffer_forgets_its_oldest_visits():
    replay = filled_replay(small(buffer_size=24))
    replay.store(made_up_visits(replay.args, pairs=[8], first_number=4))
    _, batch = replay.sample()
    assert batch.obs[..., 0].unique().tolist() == [2, 3, 4]


@pytest.mark.parametrize("seed", range(5))
def test_the_buffer_forgets_only_when_it_would_hold_more_steps_than_its_size(seed):
    rng = np.random.default_rng(seed)
    args = small(buffer_size=int(rng.integers(16, 60)))
    replay = pearl.Replay(args, CPU)
    steps = {}  # of each visit that the buffer holds, by its number
    for first in range(1, 41, 2):
        length = 4 if first < 10 else int(rng.integers(1, 4))  # they get shorter after the ring has gone round
        replay.store(made_up_visits(args, pairs=[7, 8], first_number=first, length=length))
        steps.update({first: 2 * length, first + 1: 2 * length})
        is_filled = replay.stored.number > 0
        held = sorted(replay.stored.obs[is_filled, 0, 0, 0].tolist())
        assert held == list(steps)[-len(held) :]
        assert len(held) == len(steps) or sum(steps.values()) > args.buffer_size
        steps = {number: steps[number] for number in held}


def test_with_short_episodes_the_buffer_keeps_every_transition_and_the_run_resumes_exactly(tmp_path, monkeypatch):
    wrap_envs(monkeypatch, pearl, lambda env: gymnasium.wrappers.TimeLimit(env, 3), "training_env")
    flags = [*UNSCORED, "--buffer-size", 120, "--steps-per-update", 8]
    train_with(pearl, tmp_path / "resumed", *flags, "--total-timesteps", 120)
    chunks = [torch.load(path)["episodes"] for path in tmp_path.glob("resumed/replay/*")]
    assert sum(chunk["played"].sum() for chunk in chunks) == 120
    for name in ("resumed", "straight"):
        train_with(pearl, tmp_path / name, *flags, "--total-timesteps", 240)
    assert learned(tmp_path / "resumed") == learned(tmp_path / "straight")


def test_a_buffer_too_small_for_an_iteration_is_refused_and_the_size_that_is_named_works(tmp_path):
    with pytest.raises(pearl.Refusal, match="raise it to 96 or more"):
        train_with(pearl, tmp_path / "run", "--buffer-size", 95)
    assert not (tmp_path / "run").exists()
    assert train_with(pearl, tmp_path / "run", *UNSCORED, "--buffer-size", 96)["env_steps"] == 288


@pytest.mark.parametrize("terminated", [0, 1])
def test_n_step_windows_stop_with_their_episode_and_only_a_termination_stops_bootstrapping(terminated):
    _, batch = filled_replay(small(n_step=2, gamma=0.5, reward_scale=10), length=3, terminated=terminated).sample()
    rows = torch.stack([batch.obs[..., 2], batch.reward, batch.discount, batch.next_obs[..., 2]], 2).flatten(0, 1)
    goes_on = 1 - terminated
    assert rows.unique(dim=0).tolist() == [[0, 20, 0.25, 2], [1, 35, 0.25 * goes_on, 3], [2, 30, 0.5 * goes_on, 3]]


@pytest.mark.parametrize("terminated", [0, 1])
def test_each_tasks_rewards_are_scaled_by_its_own_largest_return(terminated):
    args = small(n_step=1, gamma=0.5)
    visits = made_up_visits(args, pairs=[0, 1], terminated=terminated)
    visits.reward[0] = 10
    visits.reward[1] = 100
    visits.reward[1, 1] = 400  # in the episode under the posterior
    replay = pearl.Replay(args, CPU)
    replay.store(visits)
    replay.store(made_up_visits(args, pairs=[2], first_number=3)._replace(reward=torch.zeros(1, 2, 4)))  # a worse visit
    context, batch = replay.sample()
    horizon = 1 + 0.5 + 0.25 + 0.125 if terminated else 2
    assert batch.reward[batch.task == 0].unique().tolist() == pytest.approx([0, 9 / horizon])
    assert batch.reward[batch.task == 1].unique().tolist() == pytest.approx([9 / horizon / 4, 9 / horizon])
    assert context.reward.unique().tolist() == [0, 10, 100]


def test_the_losses_by_hand():
    def actor(obs, z):
        return torch.zeros(1, 1, 4), torch.full((1, 1), -2.0)

    def critics(obs, z, action):
        return torch.tensor([5.0, 3]).view(2, 1, 1)

    z = torch.zeros(1, 1, 7)
    alpha = torch.full((1, 1), 0.5)
    batch = pearl.Batch(z, z, torch.ones(1, 1), torch.full((1, 1), 0.25), z, torch.zeros(1))
    target = pearl.td_targets(actor, critics, z, alpha, batch)
    assert target.item() == 1 + 0.25 * (3 + 1)
    assert pearl.critic_loss(critics, z, batch, target).item() == 9 + 1
    assert pearl.actor_loss(actor, critics, z, alpha, batch)[0].item() == -1 - 3


def test_only_the_critics_loss_trains_the_encoder():
    args = small()
    context, batch = filled_replay(args).sample()
    policy = pearl.Policy(args)
    critics = pearl.Critics(policy.obs_size, args)
    z = policy.infer(context).rsample()[:, None].expand(-1, args.batch_size, -1)
    alpha = torch.ones(1)
    pearl.actor_loss(policy.actor, critics, z, alpha, batch)[0].mean().backward()
    assert all(weight.grad is None for weight in policy.encoder.parameters())
    target = pearl.td_targets(policy.actor, critics, z, alpha, batch)
    pearl.critic_loss(critics, z, batch, target).mean().backward()
    assert not target.requires_grad and all(weight.grad.any() for weight in policy.encoder.parameters())


def test_the_actors_update_does_not_move_the_critics_or_the_encoder():
    weights = []
    for policy_frequency in (1, 2):
        learner = new_learner(small(policy_frequency=policy_frequency))
        learner.update()
        weights.append([*learner.critics.parameters(), *learner.policy.encoder.parameters()])
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_visits_to_one_goal_of_one_task_are_one_pair(tmp_path):
    train_with(pearl, tmp_path, "--train-goals", 1, "--total-timesteps", 192, *UNSCORED)
    visits = torch.load(next(tmp_path.glob("replay/*")))["episodes"]
    assert len(visits["pair"].unique()) == len(torch.stack([visits["pair"], visits["task"]]).unique(dim=1).T) == 2
    assert visits["number"].tolist() == list(range(1, 9))


def test_acting_builds_no_autograd_graph(tmp_path):
    """One that outlived acting would still be alive when an update is recorded as a CUDA graph."""
    saved_for_backward = []
    with torch.autograd.graph.saved_tensors_hooks(saved_for_backward.append, lambda _: None):
        result = train_with(pearl, tmp_path, *UNSCORED, "--total-timesteps", 96)  # the first iteration has no update
    assert result["env_steps"] == 96 and saved_for_backward == []


def test_a_run_that_diverges_says_so(tmp_path):
    with pytest.raises(FloatingPointError, match="lower the learning rates"):
        train_with(pearl, tmp_path, *UNSCORED, "--learning-rate", 1e15, "--no-layer-norm", "--steps-per-update", 4)


def test_the_losses_compile_with_no_graph_break(monkeypatch):
    graphs = compile_and_count_graphs(monkeypatch)
    results = []
    for compiled in (True, False):
        learner = new_learner(small(compile=compiled, whiten=True))
        for _ in range(2):
            learner.update()
        results.append(learner.latest)
    assert len(graphs) == 2 and torch.allclose(*results, rtol=1e-4)


def test_an_update_reads_no_value_and_stays_on_its_device(monkeypatch):
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: None)  # PyTorch's own fused kernel has no meta version
    args = small()
    device = torch.device("meta")
    learner = pearl.Learner(pearl.Policy(args), pearl.Replay(args, device), args, device)
    with FakeTensorMode(allow_non_fake_inputs=True):
        learner.update()
    assert {weight.grad.device for weight in learner.parameters() if weight.requires_grad} == {device}

"""MAML-TRPO's advantages, inner step and outer step, against numbers worked by hand."""

import pytest
import torch
from helpers import compile_and_count_graphs, maml
from torch import nn


class UnitGaussian(nn.Module):
    """N(θ, 1) over one action, whatever the observation."""

    def __init__(self):
        super().__init__()
        self.theta = nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, obs, weights):
        mean = weights["theta"][:, None].expand(-1, obs.shape[1], 1)
        return maml.Gaussian(mean, torch.zeros_like(mean))


def one_pair(actions, advantages):
    action, advantage = torch.tensor([actions, advantages], dtype=torch.float64)[:, None]
    return maml.Batch(torch.zeros_like(action)[..., None], action[..., None], advantage, torch.ones_like(action))


BEFORE, AFTER = one_pair([1, -1], [2, 0]), one_pair([1.1], [1])
WORKED = dict(inner_lr=0.1, max_kl=0.01, damping=1e-12, hessian_stride=1)


def random_problem(pairs=3, **changes):
    torch.manual_seed(0)
    args = maml.Args(width=5, whiten=False, hessian_stride=1, **changes)
    shapes = (pairs, 7, 39), (pairs, 7, 4), (pairs, 7)
    batches = [maml.Batch(*(torch.randn(shape).double() for shape in shapes), torch.ones(pairs, 7).double()) for _ in "ab"]
    return maml.Policy(args).double(), *batches, args


def weights_of(policy):
    return nn.utils.parameters_to_vector(policy.parameters()).detach()


@pytest.mark.parametrize(("first_order", "slope", "step"), [(False, 0.9, 0.1571), (True, 1, 0.1414)])
def test_the_worked_example(first_order, slope, step):
    policy, args = UnitGaussian(), maml.Args(**WORKED, first_order=first_order)
    adapted = maml.adapt(policy, maml.unadapted(policy, 1), BEFORE, args, keep_graph=True)["theta"]
    assert adapted.item() == pytest.approx(0.1)
    assert torch.autograd.grad(adapted, policy.theta)[0].item() == pytest.approx(slope)
    assert maml.kl_curvature(policy, BEFORE, AFTER, args)(torch.ones(1).double()).item() == pytest.approx(slope**2)
    figures = maml.meta_update(policy, BEFORE, AFTER, args)
    assert figures["losses/gradient_norm"] == pytest.approx(slope)
    assert policy.theta.item() == pytest.approx(step * figures["losses/step_share"], abs=1e-4)
    assert figures["losses/step_share"] >= 0.8  # the full step lands on the limit itself


def test_with_no_inner_step_it_is_trpo():
    policy = UnitGaussian()
    figures = maml.meta_update(policy, BEFORE, AFTER, maml.Args(**WORKED | {"inner_lr": 0}))
    assert (figures["losses/gradient_norm"], figures["losses/inner_kl"]) == pytest.approx((1.1, 0))


def test_the_meta_gradient_matches_finite_differences():
    policy, before, after, args = random_problem()
    start, direction = weights_of(policy), torch.randn_like(weights_of(policy))

    def adapted_at(weights):
        maml.set_weights(policy, weights)
        return maml.adapt(policy, maml.unadapted(policy, 3), before, args, keep_graph=True)

    old = maml.Gaussian(*(part.detach() for part in policy(after.obs, adapted_at(start))))
    low, high, middle = (
        maml.outer_losses(policy, adapted_at(start + size * direction), after, old)[0].mean() for size in (-1e-6, 1e-6, 0)
    )
    assert (maml.flat_gradient(middle, policy) @ direction).item() == pytest.approx((high - low).item() / 2e-6, rel=1e-6)


def test_a_pairs_inner_step_does_not_depend_on_the_other_pairs():
    policy, before, _, args = random_problem()
    together = maml.adapt(policy, maml.unadapted(policy, 3), before, args)
    alone = maml.adapt(policy, maml.unadapted(policy, 1), maml.Batch(*(field[2:] for field in before)), args)
    torch.testing.assert_close({name: weight[2:] for name, weight in together.items()}, alone)


@pytest.mark.parametrize("max_kl", [1e-4, 0.01, 0.5])
def test_an_outer_step_lowers_the_loss_within_the_trust_region(max_kl):
    policy, before, after, args = random_problem(max_kl=max_kl)
    start = weights_of(policy)
    figures = maml.meta_update(policy, before, after, args)
    assert figures["losses/policy_loss"] < -after.advantage.mean() and 0 < figures["losses/kl"] <= max_kl
    assert not torch.equal(weights_of(policy), start)


def test_with_nothing_to_gain_the_weights_stay():
    policy, before, after, args = random_problem()
    start = weights_of(policy)
    assert maml.meta_update(policy, before, after._replace(advantage=0 * after.advantage), args)["losses/step_share"] == 0
    assert torch.equal(weights_of(policy), start)


def test_conjugate_gradients_solve_a_linear_system():
    matrix = torch.tensor([[4.0, 1], [1, 3]])
    assert maml.conjugate_gradient(matrix.mv, torch.tensor([1.0, 2]), 10).tolist() == pytest.approx([1 / 11, 7 / 11])


@pytest.mark.parametrize(
    ("terminated", "bootstrap", "expected"), [(0, True, [3, 4, 0]), (1, True, [2, 2, 0]), (0, False, [2, 2, 0])]
)
def test_a_time_limit_bootstraps_and_a_termination_does_not(monkeypatch, terminated, bootstrap, expected):
    monkeypatch.setattr(maml, "linear_baseline", lambda episodes, returns, args: 0 * returns)
    args = maml.Args(episode_length=3, gamma=0.5, gae_lambda=1, bootstrap=bootstrap)
    episodes = maml.blank_episodes(1, 1, 39, args)
    episodes.reward[:], episodes.played[:] = torch.tensor([1, 2, 99]), torch.tensor([1, 1, 0])
    episodes.terminated[..., 1] = terminated
    assert maml.advantages(episodes, args).flatten().tolist() == expected


def test_gae_by_hand(monkeypatch):
    monkeypatch.setattr(maml, "linear_baseline", lambda episodes, returns, args: torch.tensor([[[1.0, 4]]]))
    args = maml.Args(episode_length=2, gamma=0.5, gae_lambda=0.5, bootstrap=False)
    episodes = maml.blank_episodes(1, 1, 39, args)
    episodes.reward[:], episodes.played[:] = torch.tensor([1, 2]), 1
    assert maml.advantages(episodes, args).flatten().tolist() == [2 + 0.25 * -2, -2]


def test_each_pairs_baseline_fits_its_own_returns_and_skips_what_was_not_played():
    torch.manual_seed(0)
    args = maml.Args(episode_length=30, baseline_ridge=1e-5)
    episodes = maml.blank_episodes(2, 3, 2, args)
    episodes.obs.normal_()
    episodes.played[:, :, :25] = 1
    first, second = episodes.obs[:, :, :-1].double().unbind(3)
    returns = torch.tensor([3, -5])[:, None, None] * first + second.square() + torch.arange(30) / 10
    fitted = maml.linear_baseline(episodes, returns + 99 * (1 - episodes.played), args)
    assert torch.allclose(fitted, returns * episodes.played, atol=1e-2)


@pytest.mark.parametrize(("delay", "sees_rewards", "fits"), [(1, True, True), (1, False, False), (0, True, False)])
def test_the_baseline_may_see_the_previous_reward_but_never_that_of_its_own_action(delay, sees_rewards, fits):
    torch.manual_seed(0)
    args = maml.Args(episode_length=100, baseline_reward=sees_rewards)
    episodes = maml.blank_episodes(1, 3, 2, args)
    episodes.reward[..., :-1], episodes.played[:] = torch.rand(3, 99), 1
    returns = episodes.reward.double().roll(delay, 2)
    assert torch.allclose(maml.linear_baseline(episodes, returns, args), returns, atol=0.01) == fits


def test_advantages_are_standardised_within_each_pair():
    torch.manual_seed(0)
    args = maml.Args(episode_length=30)
    episodes = maml.blank_episodes(2, 3, 2, args)
    episodes.reward[:], episodes.played[:] = torch.rand(2, 3, 30) * torch.tensor([1, 1000])[:, None, None], 1
    std, mean = torch.std_mean(maml.make_batch(episodes, args).advantage, 1, correction=0)
    assert [*std, *mean] == pytest.approx([1, 1, 0, 0], abs=1e-5)


def test_the_outer_losses_compile_to_the_same_step(monkeypatch):
    graphs, results = compile_and_count_graphs(monkeypatch), []
    for compiled in (True, False):
        policy, before, after, args = random_problem(compile=compiled)
        maml.meta_update(policy, before, after, args, maml.accelerated(maml.outer_losses, args, torch.device("cpu")))
        results.append(weights_of(policy))
    assert len(graphs) == 1 and torch.allclose(*results)


def test_a_round_that_cannot_fit_in_memory_is_refused(tmp_path):
    flags = "--benchmark reach-v3 --envs-per-task 1000 --adapt-episodes 64 --width 8192 --device cpu --run-dir"
    with pytest.raises(maml.Refusal, match="lower --envs-per-task"):
        maml.train(maml.parse_args([*flags.split(), str(tmp_path / "run")]))
    assert not (tmp_path / "run").exists()

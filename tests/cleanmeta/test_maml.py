"""MAML-TRPO's advantages, inner step and outer step, against numbers worked by hand."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import UNSCORED, call, compile_and_count_graphs, maml, train_with
from metaworld.evaluation import Timestep
from torch import nn

from benchmark import evaluate


class UnitGaussian(nn.Module):
    """N(θ, 1) over one action, whatever the observation."""

    def __init__(self):
        super().__init__()
        self.theta = nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, obs, weights):
        mean = weights["theta"][:, None].expand(-1, obs.shape[1], 1)
        return maml.Gaussian(mean, torch.zeros_like(mean))


def one_pair(actions, advantages):
    action = torch.tensor([actions], dtype=torch.float64)
    advantage = torch.tensor([advantages], dtype=torch.float64)
    return maml.Batch(torch.zeros_like(action)[..., None], action[..., None], advantage, torch.ones_like(action))


BEFORE = one_pair([1, -1], [2, 0])
AFTER = one_pair([1.1], [1])
WORKED = dict(inner_lr=0.1, max_kl=0.01, damping=1e-12, hessian_stride=1)


def random_batch(pairs=3, samples=7):
    return maml.Batch(
        obs=torch.randn(pairs, samples, 39).double(),
        action=torch.randn(pairs, samples, 4).double(),
        advantage=torch.randn(pairs, samples).double(),
        played=torch.ones(pairs, samples).double(),
    )


def random_problem(**changes):
    torch.manual_seed(0)
    args = maml.Args(width=5, whiten=False, hessian_stride=1, **changes)
    before = random_batch()
    after = random_batch()
    return maml.Policy(args).double(), before, after, args


def weights_of(policy):
    return nn.utils.parameters_to_vector(policy.parameters()).detach()


@pytest.mark.parametrize(("first_order", "slope", "step"), [(False, 0.9, 0.1571), (True, 1, 0.1414)])
def test_the_worked_example(first_order, slope, step):
    policy = UnitGaussian()
    args = maml.Args(**WORKED, first_order=first_order)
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


def test_two_inner_steps_by_hand():
    """θ goes from 0 to 0.1 on the first batch. The second adds 0.1 (1.1 - θ), so the slopes of the two steps multiply."""
    policy = UnitGaussian()
    args = maml.Args(**WORKED, inner_steps=2)
    before = maml.concatenated([BEFORE, one_pair([1.1, 1.1], [1, 1])])
    adapted = maml.adapt(policy, maml.unadapted(policy, 1), before, args, keep_graph=True)["theta"]
    assert adapted.item() == pytest.approx(0.2)
    assert torch.autograd.grad(adapted, policy.theta)[0].item() == pytest.approx(0.9 * 0.9)
    assert maml.kl_curvature(policy, before, AFTER, args)(torch.ones(1).double()).item() == pytest.approx(0.81**2)


def test_each_inner_step_of_training_plays_episodes_of_its_own_on_the_same_goals(tmp_path, monkeypatch):
    goals = []
    start_episodes = maml.Run.start_episodes

    def recorded(run, *arguments, **options):
        first_obs = start_episodes(run, *arguments, **options)
        goals.append([start.goal.tolist() for start in run.starts])
        return first_obs

    monkeypatch.setattr(maml.Run, "start_episodes", recorded)
    result = train_with(maml, tmp_path, *UNSCORED, "--inner-steps", 3, "--hessian-stride", 5, "--total-timesteps", 1)
    assert result["env_steps"] == (3 + 1) * 4 * 12
    assert goals == [goals[0]] * 4


def play(agent, episodes, rows, lengths=(3, 5)):
    """Each row has episodes of its own length, and the first row ends after `episodes` of them."""
    obs = np.full((len(rows), 39), 0.1)
    for step in range(1, episodes * lengths[rows[0]] + 1):
        actions, extras = agent.adapt_action(obs)
        has_ended = np.array([step % lengths[row] == 0 for row in rows])
        agent.step(Timestep(obs, actions, actions[:, 0], np.zeros(len(rows), bool), has_ended, extras))
    return obs


def test_an_agent_shares_the_protocols_episodes_among_its_inner_steps(tmp_path):
    train_with(maml, tmp_path, *UNSCORED, "--total-timesteps", 1)
    by_hand = maml.load_agent(tmp_path)
    for episodes in (3, 3, 4):
        obs = play(by_hand, episodes, rows=[0])
        by_hand.adapt()

    actions = {}
    for inner_steps in (1, 3):
        agent = maml.load_agent(tmp_path, inner_steps=inner_steps)
        both_obs = play(agent, 10, rows=[0, 1])  # the second row takes its steps at other times
        agent.adapt()
        actions[inner_steps] = agent.eval_action(both_obs)[0]
    expected = by_hand.eval_action(obs)[0]
    assert actions[3] == pytest.approx(expected, abs=1e-6) and actions[1] != pytest.approx(expected, abs=1e-4)


def test_a_score_with_other_inner_steps_says_so(tmp_path, finished, capsys):
    train_with(maml, tmp_path / "run", *UNSCORED, "--total-timesteps", 1)
    flags = "--goals", 1, "--episode-length", 3, "--split", "test", "--inner-steps", 2
    assert call(evaluate, tmp_path / "run", *flags, "--json", tmp_path / "scores.json") == 0
    assert "scored with inner_steps=2" in json.loads((tmp_path / "scores.json").read_bytes())["policy test"]["conditions"]
    assert call(evaluate, finished, "--inner-steps", 2) == 2
    assert "is for runs of maml_trpo_ml.py" in capsys.readouterr().err


@pytest.mark.parametrize("inner_steps", [1, 3])
def test_the_meta_gradient_matches_finite_differences(inner_steps):
    policy, before, after, args = random_problem(inner_steps=inner_steps)
    before = maml.concatenated([before, *(random_batch() for _ in range(inner_steps - 1))])
    start = weights_of(policy)
    direction = torch.randn_like(start)

    def adapted_at(weights):
        maml.set_weights(policy, weights)
        return maml.adapt(policy, maml.unadapted(policy, 3), before, args, keep_graph=True)

    old = maml.Gaussian(*(part.detach() for part in policy(after.obs, adapted_at(start))))

    def loss_at(distance):
        return maml.outer_losses(policy, adapted_at(start + distance * direction), after, old).surrogate.mean()

    slope = (loss_at(1e-6) - loss_at(-1e-6)).item() / 2e-6
    assert (maml.flat_gradient(loss_at(0), policy) @ direction).item() == pytest.approx(slope, rel=1e-6)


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
    episodes.reward[:] = torch.tensor([1, 2, 99])
    episodes.played[:] = torch.tensor([1, 1, 0])
    episodes.terminated[..., 1] = terminated
    assert maml.advantages(episodes, args).flatten().tolist() == expected


def test_gae_by_hand(monkeypatch):
    monkeypatch.setattr(maml, "linear_baseline", lambda episodes, returns, args: torch.tensor([[[1.0, 4]]]))
    args = maml.Args(episode_length=2, gamma=0.5, gae_lambda=0.5, bootstrap=False)
    episodes = maml.blank_episodes(1, 1, 39, args)
    episodes.reward[:] = torch.tensor([1, 2])
    episodes.played[:] = 1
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
    episodes.reward[..., :-1] = torch.rand(3, 99)
    episodes.played[:] = 1
    returns = episodes.reward.double().roll(delay, 2)
    assert torch.allclose(maml.linear_baseline(episodes, returns, args), returns, atol=0.01) == fits


@pytest.mark.parametrize("ridge", [1e-5, 1e-15, 1e-300])
def test_a_tiny_ridge_gives_the_least_squares_fit_even_of_repeated_inputs(ridge):
    torch.manual_seed(0)
    inputs = torch.randn(2, 20, 3).double()
    inputs[0, :, 2] = inputs[0, :, 1]
    targets = inputs @ torch.tensor([[1.0], [-2], [3]]).double()
    torch.testing.assert_close(inputs @ maml.ridge_regression(inputs, targets, ridge), targets, atol=1e-4, rtol=0)


def test_a_run_with_a_tiny_ridge_finishes(tmp_path):
    assert train_with(maml, tmp_path, "--baseline-ridge", 1e-15, "--eval-every", 0)["env_steps"] == 288


def test_advantages_are_standardised_within_each_pair():
    torch.manual_seed(0)
    args = maml.Args(episode_length=30)
    episodes = maml.blank_episodes(2, 3, 2, args)
    episodes.reward[:] = torch.rand(2, 3, 30) * torch.tensor([1, 1000])[:, None, None]
    episodes.played[:] = 1
    std, mean = torch.std_mean(maml.make_batch(episodes, args).advantage, 1, correction=0)
    assert [*std, *mean] == pytest.approx([1, 1, 0, 0], abs=1e-5)


def test_the_outer_losses_compile_to_the_same_step(monkeypatch):
    graphs = compile_and_count_graphs(monkeypatch)
    results = []
    for compiled in (True, False):
        policy, before, after, args = random_problem(compile=compiled)
        maml.meta_update(policy, before, after, args, maml.accelerated(maml.outer_losses, args, torch.device("cpu")))
        results.append(weights_of(policy))
    assert len(graphs) == 1 and torch.allclose(*results)


@pytest.mark.parametrize("lowered", ["--envs-per-task", "--adapt-episodes", "--outer-episodes", "--width"])
def test_an_update_that_cannot_fit_in_memory_is_refused_and_each_remedy_works(tmp_path, monkeypatch, lowered):
    monkeypatch.setattr(maml.psutil, "virtual_memory", lambda: SimpleNamespace(total=400_000))
    flags = [*UNSCORED, "--adapt-episodes", 2, "--outer-episodes", 2, "--total-timesteps", 1]
    with pytest.raises(maml.Refusal, match=f"lower .*{lowered}"):
        train_with(maml, tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()
    assert train_with(maml, tmp_path / "run", *flags, lowered, 1)["env_steps"] > 0

"""The losses, baselines and switches of mtppo_mt.py."""

import copy
import math

import numpy as np
import pytest
import torch
from helpers import (
    TINY_PPO,
    compile_and_count_graphs,
    last_gradient,
    learned,
    needs_cuda,
    score_on_stock_metaworld,
    train_with,
    without_aids,
)

from cleanmeta import mtppo_mt as ppo

CPU = torch.device("cpu")
every_preset = pytest.mark.parametrize("preset", ["fast", "plain", "reference", "reference --benchmark mt25"])


def new_learner(flags=""):
    sizes = "--policy-layers 8 --value-layers 8 --envs-per-task 2 --num-minibatches 2 --update-epochs 2"
    args = ppo.parse_args(f"{sizes} {flags}".split())
    torch.manual_seed(0)
    learner = ppo.AidedLearner(ppo.AidedPolicy(3, args), args, CPU)
    learner.start_iteration(1_000_000, iteration=0)
    return learner


def made_up_rollout(learner):
    """Three tasks with two episodes of four actions each."""
    generator = torch.Generator().manual_seed(1)
    return ppo.Rollout(
        obs=torch.rand(3, 2, 5, ppo.count_features(learner.args), generator=generator),
        time=torch.rand(3, 2, 5, generator=generator),
        action=torch.rand(3, 2, 4, 4, generator=generator),
        reward=torch.rand(3, 2, 4, generator=generator),
        played=torch.ones(3, 2, 4),
        alive=torch.ones(3, 2, 4),
    )


def whole_batch(learner):
    return learner.make_batch(made_up_rollout(learner))


def learn(learner, rollout=None):
    """What `train` does with a rollout. Returns the metrics."""
    rollout = rollout or made_up_rollout(learner)
    batch = learner.make_batch(rollout)
    for _ in range(learner.args.update_epochs):
        for minibatch in ppo.minibatches(batch, learner.args.num_minibatches):
            learner.update(minibatch)
    learner.end_rollout(rollout)
    return {tag: value.item() for tag, value in learner.metrics.items()}


def test_advantages_match_numbers_worked_by_hand():
    rewards, values = torch.tensor([[1.0, 2]]), torch.tensor([[0.0, 2, 8]])  # errors 2 and 4: the last value counts
    assert ppo.advantages(rewards, values, 0.5, 0.5).tolist() == [[3, 4]]


@pytest.mark.parametrize("seed", range(5))
def test_masked_moments_are_those_of_the_played_values(seed):
    generator = torch.Generator().manual_seed(seed)
    values = 100 * torch.randn(3, 20, generator=generator)
    played = torch.arange(20) < torch.randint(1, 21, (3, 1), generator=generator)
    moments = ppo.played_moments(values, played.float(), over=(1,))
    for task in range(3):
        variance, mean = torch.var_mean(values[task, played[task]], correction=0)
        assert moments.mean[task].item() == pytest.approx(mean.item(), abs=1e-3)
        assert moments.variance[task].item() == pytest.approx(variance.item(), rel=1e-4, abs=1e-3)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "has_gradient"),
    [(1.1, 2, -2.2, True), (1.5, 2, -2.4, False), (1.5, -2, 3, True), (0.5, -2, 1.6, False), (0.5, 2, -1, True)],
)
def test_the_clipped_loss_matches_numbers_worked_by_hand(ratio, advantage, loss, has_gradient):
    learner = new_learner()
    batch = whole_batch(learner)
    batch = batch._replace(log_prob=batch.log_prob - math.log(ratio), advantage=torch.full_like(batch.advantage, advantage))
    value = ppo.policy_loss(learner.policy, batch, 0.2, 0)[0].mean()
    value.backward()
    assert value.item() == pytest.approx(loss, abs=1e-4) and last_gradient(learner.policy).any() == has_gradient
    bonus = value - ppo.policy_loss(learner.policy, batch, 0.2, 0.5)[0]
    assert torch.allclose(bonus, torch.tensor(math.log(2 * math.pi * math.e)), atol=0.01)  # half of four normals' entropy


def test_the_value_loss_matches_numbers_worked_by_hand():
    learner = new_learner()
    batch = whole_batch(learner)
    learner.baseline.bias.data.zero_(), learner.baseline.mean.fill_(3), learner.baseline.std.fill_(2)  # it predicts 3
    batch = batch._replace(value=torch.full((3, 8), 1.0), value_target=torch.full((3, 8), 5.0))
    assert [ppo.value_loss(learner.baseline, batch, clip).mean().item() for clip in (None, 0.5, 2)] == [0.5, 1.5**2 / 2, 0.5]


@pytest.mark.parametrize("flags", ["", "--preset plain --num-steps 10", "--preset reference --squash"])
def test_the_ratio_to_the_policy_that_played_starts_at_1(tmp_path, monkeypatch, flags):
    log_probs = []
    errors = []
    sample = ppo.Gaussian.sample
    make_batch = ppo.Learner.make_batch

    def record_action(gaussian):
        action = sample(gaussian)
        log_probs.append(torch.distributions.Normal(gaussian.mean, gaussian.log_std.exp()).log_prob(action).sum(2))
        return action

    def record_ratio(learner, rollout):
        batch = make_batch(learner, rollout)
        as_played = batch._replace(log_prob=torch.stack(log_probs, 2).flatten(1))
        errors.append([ppo.policy_loss(learner.policy, each, 0.2, 0)[1].abs().max().item() for each in (batch, as_played)])
        log_probs.clear()
        return batch

    monkeypatch.setattr(ppo.Gaussian, "sample", record_action)
    monkeypatch.setattr(ppo.Learner, "make_batch", record_ratio)
    train_with(ppo, tmp_path, *flags.split())
    assert len(errors) >= 3 and np.max(errors[1:]) < 1e-4  # the first rollout is followed by the first whitening


def test_the_ratio_starts_at_1_in_bfloat16_too():
    learner = new_learner("--amp")
    learner.policy.net[-1].weight.data.normal_(std=0.1)
    assert learner.fast_losses(whole_batch(learner)).log_ratio.abs().max() < 1e-5


def test_advantages_are_standardised_within_each_task():
    learner = new_learner()
    rollout = made_up_rollout(learner)
    rollout.reward[0] *= 1000
    std, mean = torch.std_mean(learner.make_batch(rollout).advantage, 1, correction=0)
    assert std.tolist() == pytest.approx([1] * 3, abs=1e-4) and mean.abs().max() < 1e-5


def test_early_ends_match_numbers_worked_by_hand():
    learner = new_learner("--gamma 0.5 --action-repeat 1 --gae-lambda 1 --ent-coef 0")
    learner.baseline.mean.fill_(8)  # every value is 8
    rollout = made_up_rollout(learner)
    rollout.reward[:] = 2
    rollout.played[0] = torch.tensor([[1.0, 1, 0, 0], [1, 0, 0, 0]])  # one terminates, and one is truncated
    rollout.alive[0, 0, 1:] = 0
    rollout.played[1] = 0  # its episodes ended in an earlier rollout
    batch = learner.make_batch(rollout)
    assert batch.value_target[0, [0, 1, 4]].tolist() == [3, 2, 6]
    assert batch.advantage[0].tolist() == pytest.approx(np.array([-2, -5, 0, 0, 7, 0, 0, 0]) / math.sqrt(26), abs=1e-5)
    mean = 0.8 * 8 + 0.2 * 11 / 3
    variance = 0.8 + 0.2 * np.mean((np.array([3, 2, 6]) - mean) ** 2)
    assert learner.baseline.mean[:2, 0].tolist() == pytest.approx([mean, 8])
    assert learner.baseline.std[:2, 0].tolist() == pytest.approx([math.sqrt(variance), 1])


@every_preset
def test_steps_that_were_not_played_change_nothing(preset):
    def after_learning(junk):
        learner = new_learner(f"--preset {preset}")
        rollout = made_up_rollout(learner)
        for task, episode, length in [(0, 0, 1), (1, 1, 3), (2, 0, 0), (2, 1, 0)]:
            rollout.played[task, episode, length:] = 0
            rollout.reward[task, episode, length:] = rollout.action[task, episode, length:] = junk
            rollout.obs[task, episode, length + 1 if length else 0 :] = junk
        figures = [learn(learner, rollout) for _ in range(2)][-1]
        return figures, learner.policy.state_dict(), learner.baseline.state_dict()

    torch.testing.assert_close(after_learning(0), after_learning(3), rtol=0, atol=0)


def test_a_loss_is_the_mean_over_the_played_steps():
    learner = new_learner("--num-minibatches 1 --update-epochs 1 --no-norm-adv --gamma 0 --ent-coef 0")
    rollout = made_up_rollout(learner)
    rollout.reward[:], rollout.played[..., 1:] = 3, 0
    assert learn(learner, rollout)["losses/policy_loss"] == pytest.approx(-3, abs=1e-4)


def test_new_value_units_change_no_prediction():
    learner = new_learner()
    baseline, inputs = learner.baseline.requires_grad_(False), whole_batch(learner).inputs
    baseline.weight.normal_()
    before = baseline(inputs, None)
    baseline.rescale(torch.rand(3, 5) * torch.tensor([[1.0], [100], [1000]]), torch.ones(3, 5))
    assert torch.allclose(baseline(inputs, None), before, atol=1e-3) and baseline.std[2] > 50 * baseline.std[0]


def test_the_linear_baseline_fits_each_tasks_own_squares_and_time():
    baseline, inputs, time = new_learner("--preset reference").baseline, torch.rand(3, 300, 42), 500 * torch.rand(3, 300)
    returns = torch.tensor([[1.0], [-2], [5]]) * (inputs[..., 0] ** 2 + (time / 100) ** 3) + inputs[..., 1] + 4
    baseline.fit(inputs, time, returns, torch.ones(3, 300))
    assert torch.allclose(baseline(inputs, time), returns, atol=1e-2)


def test_every_rate_falls_to_a_tenth_over_the_annealing_steps():
    learner = new_learner("--anneal-lr --anneal-steps 100 --learning-rate 1")
    for env_steps, rate in [(0, 1), (50, 0.55), (100, 0.1), (1000, 0.1)]:
        learner.start_iteration(env_steps, iteration=0)
        assert [group["lr"].item() for group in learner.optimizer.param_groups] == pytest.approx([rate, rate])
        assert learner.metrics["charts/learning_rate"].item() == pytest.approx(rate)


SWITCHES = [
    "--anneal-lr",
    "--no-norm-adv",
    "--norm-adv-over minibatch",
    "--clip-vloss --clip-coef 1e-4",
    "--entropy-in loss",
    "--vf-coef 0",
    "--max-grad-norm 1e-6",
    "--baseline network",
    "--whiten",
    "--gae-lambda 0",
    "--network published",
]


@pytest.mark.parametrize("flags", SWITCHES)
def test_each_switch_changes_the_update(flags):
    results = []
    for given in (flags, flags.removeprefix("--clip-vloss") if "vloss" in flags else ""):
        learner = new_learner(given)
        learn(learner)
        results.append(torch.nn.utils.parameters_to_vector(learner.parameters()).tolist())
    assert results[0] != results[1]


@pytest.mark.parametrize("flags", ["--preset plain --num-steps 5", "--preset reference --squash"])
def test_a_run_resumes_exactly_whatever_its_workers(tmp_path, flags):
    train_with(ppo, tmp_path / "a", *flags.split(), "--total-timesteps", 80)
    train_with(ppo, tmp_path / "a", *flags.split())
    train_with(ppo, tmp_path / "b", *flags.split(), "--num-workers", 1)
    assert learned(tmp_path / "a") == learned(tmp_path / "b")
    rollouts = 3 * (4 if "--num-steps" in flags else 1)
    assert learned(tmp_path / "a")["learner"]["_extra_state"]["moments"][0]["step"] == rollouts * 2 * 2


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--num-steps 2048", "--num-steps 20"),
        ("--num-steps 10", "--num-steps 20"),
        ("--num-minibatches 15", "--num-minibatches 14"),
        ("--anneal-steps 100", "--anneal-lr"),
        ("--anneal-steps 100", "--anneal-steps None"),
        ("--cool-down 9 5", "--cool-down 1e6 2e6"),
    ],
)
def test_a_refusal_writes_nothing_and_its_remedy_trains(tmp_path, flags, remedy):
    run = tmp_path / "run"
    with pytest.raises(ppo.Refusal, match=remedy):
        train_with(ppo, run, *flags.split())
    assert not run.exists()
    assert train_with(ppo, run, *flags.split(), *remedy.split(), "--total-timesteps", 80)["env_steps"] == 80


def test_a_value_network_needs_a_hidden_layer():
    with pytest.raises(ppo.Refusal, match="--value-layers.*at least 1 item"):
        ppo.parse_args(["--value-layers"])


def test_a_target_kl_stops_the_epochs_once_it_is_passed(tmp_path):
    for target, updates in [(1e-12, 2), (1, 6)]:
        folder = tmp_path / str(updates)
        train_with(ppo, folder, "--target-kl", target, "--update-epochs", 3, "--total-timesteps", 80)
        assert learned(folder)["learner"]["_extra_state"]["moments"][0]["step"] == updates


def test_without_its_aids_the_script_trains_the_same_reference_policy(tmp_path):
    textbook = without_aids(ppo, tmp_path / "textbook_mtppo.py")
    flags = [*TINY_PPO, *"--preset reference --policy-layers 16 --num-workers 0 --run-dir".split()]
    textbook.train(textbook.parse_args([*flags, str(tmp_path / "textbook")]))
    ppo.train(ppo.parse_args([*flags, str(tmp_path / "whole")]))
    assert not hasattr(textbook, "AidedLearner") and not hasattr(textbook, "Whitening")
    assert learned(tmp_path / "textbook") == learned(tmp_path / "whole")


def test_a_copy_of_an_agent_acts_alike_and_on_its_own(tmp_path):
    train_with(ppo, tmp_path, "--whiten", "--total-timesteps", 80)
    agent = ppo.load_agent(tmp_path)
    first, second = np.random.default_rng(0).uniform(0, 0.5, (2, 1, 39))
    twin = copy.deepcopy(agent)
    action = agent.eval_action(first, "push-v3")
    assert copy.deepcopy(agent).eval_action(second, "push-v3").tolist() == action.tolist()  # it goes on holding that action
    assert twin.eval_action(second, "push-v3").tolist() == ppo.load_agent(tmp_path).eval_action(second, "push-v3").tolist()


def test_the_defaults_are_the_fast_presets_on_mt10():
    assert dict(ppo.parse_args([])) == dict(ppo.Args())


@pytest.mark.parametrize("flags", ["--preset plain --amp --clip-vloss", "--preset reference --benchmark mt25"])
def test_the_losses_compile_with_no_graph_break(monkeypatch, flags):
    graphs, results = compile_and_count_graphs(monkeypatch), []
    for compiled in (" --compile", ""):
        learner = new_learner(flags + compiled)
        learn(learner)
        results.append(last_gradient(learner))
    assert len(graphs) == 1 and (results[0] - results[1]).norm() < (0.05 if "amp" in flags else 1e-4) * results[1].norm()


@needs_cuda
@pytest.mark.parametrize("flags", ["", "--preset plain --compile --amp", "--preset reference --compile"])
def test_cuda_trains_resumes_and_loads_on_the_cpu(tmp_path, flags):
    torch.compiler.reset()
    train_with(ppo, tmp_path, "--device", "cuda", *flags.split())
    assert train_with(ppo, tmp_path, "--device", "cuda", "--total-timesteps", 480, *flags.split())["env_steps"] == 480
    assert np.isfinite(ppo.load_agent(tmp_path).eval_action(np.zeros((3, 39)), "push-v3")).all()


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

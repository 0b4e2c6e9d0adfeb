"""MT-SAC's replay, losses, curriculum and agent."""

import gc
import json
import math
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import ROOT, compile_and_count_graphs, last_gradient, learned, needs_cuda, score_on_stock_metaworld, train
from torch._subclasses.fake_tensor import FakeTensorMode

from cleanmeta import mtsac_mt as sac

CPU = torch.device("cpu")
VARIANTS = {"fast": {"critic": "scalar"}, "reference": {"preset": "reference"}, "categorical": {"critic": "categorical"}}


def small(preset="fast", **changes):
    sizes = dict(episode_length=12, buffer_size=120, batch_size=12, actor_width=16, critic_width=16)
    return sac.Args(**sac.preset_settings(preset, 3) | sizes | changes)


def filled_replay(args, device=CPU, tasks=(0, 1, 2, 2, 2)):
    torch.manual_seed(0)
    replay = sac.Replay(3, args, device)
    episodes = {name: torch.rand(len(tasks), *array.shape[1:]) for name, array in replay.arrays.items()}
    replay.add(episodes | {"task": torch.tensor(tasks)})
    replay.plan(np.ones(3), 0.5)
    return replay


def test_windows_match_numbers_worked_by_hand():
    args = small(episode_length=6, action_repeat=2, n_step=2, gamma=0.5**0.5, batch_size=200, buffer_size=12)
    replay = sac.Replay(1, replace(args, rescue=False, reward_power=1), CPU)
    obs = torch.arange(8.0).view(2, 4, 1).expand(-1, -1, sac.count_features("relative"))  # episodes 0 1 2 3 and 4 5 6 7
    rewards = torch.tensor([[1.0, 2, 4], [0, 3, 6]])
    replay.add({"obs": obs, "action": obs[:, :3, :4], "reward": rewards, "task": torch.zeros(2)})
    replay.stats["best_return"][:] = 4.5  # a scale of 2
    replay.plan(np.ones(1), 0.5)
    batch = replay.sample()
    rows = torch.stack([batch.obs[:, 0], batch.action[:, 0], batch.reward, batch.discount, batch.next_obs[:, 0]], 1)
    assert rows.round(decimals=4).unique(dim=0).tolist() == [
        [0, 0, 4, 0.25, 2],
        [1, 1, 8, 0.25, 3],
        [2, 2, 8, 0.5, 3],  # the time limit: one reward, then the true last observation, undamped
        [4, 4, 3, 0.25, 6],
        [5, 5, 12, 0.25, 7],
        [6, 6, 12, 0.5, 7],
    ]
    assert torch.equal(replay.arrays["reward"], rewards)


@pytest.mark.parametrize("preset", ["fast", "reference"])
def test_saved_replay_holds_raw_rewards(tmp_path, preset):
    train(tmp_path, "--preset", preset, "--total-timesteps", 80, "--tasks", "reach-v3", "--action-repeat", 1)
    episodes = torch.load(next(tmp_path.glob("replay/*")))["episodes"]
    (task,), (goals,) = sac.make_tasks(["reach-v3"], 42, True, False)
    features = sac.preset_settings(preset, 1).get("features", "relative")
    starts = sac.extract_features(np.array([task.reset(goal).obs for goal in goals]), features)
    episode = task.reset(goals[np.abs(starts - episodes["obs"][0, 0].numpy()).sum(1).argmin()])
    rewards = [task.step(episode, action)[0] for action in episodes["action"][0].numpy()]
    assert episodes["reward"][0].tolist() == pytest.approx(rewards)
    assert episodes["obs"][0, -1].tolist() == pytest.approx(sac.extract_features(episode.obs[None], features)[0], abs=1e-6)


def test_reward_statistics_match_numbers_worked_by_hand():
    by_return = sac.Replay(2, small(action_repeat=1, gamma=0.5), CPU)
    by_return.track_rewards(torch.tensor([1]), torch.tensor([[0.0, 16, 2, 2, 2, 2, 2]]))
    assert by_return.reward_scales().tolist() == pytest.approx([9 / 5, 9 / 18])  # the floor, and 16 + 0.5 * 4
    by_std = sac.Replay(2, small("reference"), CPU)
    by_std.track_rewards(torch.tensor([0]), torch.tensor([[10.0]]))
    assert by_std.reward_scales().tolist() == pytest.approx([(0.999 + 0.001 * 9.99**2) ** -0.5, 1])
    by_std.track_rewards(torch.tensor([1]), torch.ones(1, 30_000))
    assert by_std.reward_scales()[1] == pytest.approx(100)  # a constant reward stays bounded


def test_batches_are_equal_per_task_however_uneven_the_replay():
    replay = filled_replay(small())
    for _ in range(20):
        batch = replay.sample()
        assert batch.task.bincount().tolist() == [4, 4, 4]
        for task, action in zip(batch.task, batch.action, strict=True):
            assert (replay.arrays["action"][:5][replay.arrays["task"][:5] == task] == action).all(2).any()


def test_a_task_with_no_episodes_gets_no_rows():
    assert filled_replay(small(), tasks=(0, 2)).sample().task.bincount().tolist() == [6, 0, 6]


def test_spread_is_proportional():
    rng = np.random.default_rng(0)
    for _ in range(300):
        shares, count = rng.uniform(1, 5, rng.integers(1, 51)), rng.integers(1, 400)
        counts = np.bincount(sac.spread(shares, count, rng.random()), minlength=len(shares))
        assert np.abs(counts - count * shares / shares.sum()).max() < 1


def test_projection_keeps_mass_and_mean():
    torch.manual_seed(0)
    atoms, probs, returns = torch.linspace(-1, 10, 51), torch.randn(64, 51).softmax(1), torch.rand(64, 51) * 15 - 3
    projected = sac.project(returns, probs)
    assert torch.allclose(projected.sum(1), torch.ones(64))
    assert torch.allclose(projected @ atoms, (returns.clamp(-1, 10) * probs).sum(1), atol=1e-5)


def test_log_probabilities_match_torch_distributions():
    torch.manual_seed(0)
    actor, obs, task = sac.Actor(3, small("reference")), torch.rand(32, 39), torch.randint(3, (32,))
    action, log_prob = actor.sample(obs, task, noise=torch.rand(32, 4) - 0.5)
    mean, log_std = actor.net(torch.cat([obs, torch.eye(3)[task]], 1)).chunk(2, 1)
    normal = torch.distributions.Normal(mean, log_std.exp())
    squashed = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    assert torch.allclose(log_prob, squashed.log_prob(action).sum(1), atol=1e-3)


class FixedActor:
    def sample(self, obs, task):
        return torch.zeros(len(obs), 4), torch.full((len(obs),), -2.0)


def constant_critics(args, outputs):
    critics = sac.Critics(3, args)
    for net, output in zip(critics.nets, outputs, strict=True):
        net[-1].weight.data.zero_()
        net[-1].bias.data[:] = output
    return critics


def one_row(args, reward, discount):
    obs = torch.zeros(1, sac.count_features(args.features))
    return sac.Batch(obs, torch.tensor([1]), torch.zeros(1, 4), torch.tensor([reward]), torch.tensor([discount]), obs)


LOG_ALPHA = torch.tensor([9.0, 0.25, 9.0]).log()


def test_scalar_losses_match_numbers_worked_by_hand():
    args = small("reference")
    critics, targets, batch = constant_critics(args, [1, 5]), constant_critics(args, [7, 3]), one_row(args, 1.0, 0.5)
    loss, target = sac.scalar_critic_loss(FixedActor(), critics, targets, LOG_ALPHA, batch)
    assert target.item() == pytest.approx(2.75)  # 1 + 0.5 * (min(7, 3) + 0.25 * 2)
    assert loss.item() == pytest.approx(1.75**2 + 2.25**2)
    losses = sac.actor_loss(FixedActor(), critics, LOG_ALPHA, batch, target_entropy=-4)
    assert [value.item() for value in losses] == pytest.approx([-0.5 - 1, 6 * math.log(0.25), 2])


def test_categorical_loss_matches_numbers_worked_by_hand():
    args, logits = small(num_critics=2), torch.arange(51.0) / 10
    targets = constant_critics(args, 100 * torch.eye(51)[[0, 50]])  # certain of -1 and of 10, so averaged to 4.5
    loss, target = sac.categorical_critic_loss(
        FixedActor(), constant_critics(args, [logits] * 2), targets, LOG_ALPHA, one_row(args, 1.0, 0.5)
    )
    assert target.item() == pytest.approx(3.5)  # 1 + 0.5 * (4.5 + 0.25 * 2)
    assert loss.item() == pytest.approx(2 * (logits.logsumexp(0).item() - 0.1 * (3.5 + 1) / 0.22), rel=1e-5)


@pytest.mark.parametrize("loss", [sac.scalar_critic_loss, sac.categorical_critic_loss, sac.actor_loss])
def test_a_loss_gives_one_value_per_sample_or_their_mean(loss):
    args = small(critic="categorical" if loss is sac.categorical_critic_loss else "scalar", num_critics=2)
    learner = sac.Learner(3, args, filled_replay(args), CPU)
    batch, networks = learner.replay.sample(), (FixedActor(), learner.critics)

    def values(rows, *reduction):
        part = sac.Batch(*(field[rows] for field in batch))
        inputs = (LOG_ALPHA, part, -2.0) if loss is sac.actor_loss else (learner.targets, LOG_ALPHA, part)
        return torch.stack(loss(*networks, *inputs, *reduction))

    each = values(slice(None), "none")
    assert torch.allclose(each, torch.stack([values([row]) for row in range(12)], 1), atol=1e-4)
    assert torch.allclose(each.mean(1), values(slice(None)))


def test_a_change_to_sampling_reaches_the_agent(finished, monkeypatch):
    agent = sac.load_agent(finished)
    monkeypatch.setattr(sac.Actor, "sample", lambda actor, obs, task, noise: (noise + 0.25, None))
    assert (agent.eval_action(np.ones((1, 39)), "push-v3") == 0.25).all()


def test_a_temperature_moves_only_with_its_tasks_samples():
    args = small(policy_frequency=1)
    learner = sac.Learner(3, args, filled_replay(args, tasks=(0, 2)), CPU)
    for _ in range(5):
        learner.update()
    assert (learner.log_alpha != math.log(args.alpha)).tolist() == [True, False, True]


def test_the_curriculum_favours_failing_tasks_and_good_lenders():
    curriculum, tasks = sac.Curriculum(3, small(focus=4.0, borrow=1.0), np.random.default_rng(0)), np.arange(3)
    for _ in range(100):
        curriculum.record(tasks, tasks, np.array([False, True, True]), np.zeros(3))
    curriculum.record(np.array([0, 0]), np.array([1, 2]), np.array([True, True]), np.array([5.0, 50.0]))
    assert curriculum.shares() == pytest.approx([5, 1, 1], abs=1e-3)  # a borrowed success is not the task's own
    assert np.bincount(curriculum.choose_lenders(np.zeros(2000, int))) / 2000 == pytest.approx([0, 0.25, 0.75], abs=0.04)
    assert (curriculum.choose_lenders(np.ones(100, int)) == 1).all()


@pytest.mark.parametrize(
    "flags",
    [
        "--features raw",
        "--action-repeat 1",
        "--noise-correlation 0",
        "--focus 0 --borrow 0",
        "--network garage",
        "--critic categorical",
        "--reward-scaling std",
        "--n-step 1",
        "--no-rescue",
        "--elite 0",
        "--reward-power 1",
        "--no-autotune",
        "--amp",
    ],
)
def test_each_switch_trains_and_changes_the_run(finished, tmp_path, flags):
    assert train(tmp_path, *flags.split())["env_steps"] == 800
    assert learned(tmp_path)["learner"] != learned(finished)["learner"]


@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_losses_compile_with_no_graph_break(monkeypatch, variant, amp):
    graphs, gradients = compile_and_count_graphs(monkeypatch), []
    for compiled in (True, False):
        args = small(**VARIANTS[variant], compile=compiled, amp=amp)
        learner = sac.Learner(3, args, filled_replay(args), CPU)
        for _ in range(4):
            learner.update()
        gradients.append([last_gradient(network) for network in (learner.actor, learner.critics)])
    assert len(graphs) == 2  # one for each loss, and no recompiling
    for compiled, eager in zip(*gradients, strict=True):  # not the weights, which Adam moves by at most its rate
        assert (compiled - eager).norm() < (0.05 if amp else 1e-4) * eager.norm()


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_update_reads_no_value_and_stays_on_its_device(monkeypatch, variant):
    """Tensors on the meta device have no values, and fake ones refuse to mix devices."""
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: None)  # PyTorch's own fused kernel has no meta version
    args, device = small(**VARIANTS[variant]), torch.device("meta")
    learner = sac.Learner(3, args, sac.Replay(3, args, device), device)
    with FakeTensorMode(allow_non_fake_inputs=True):
        learner._update(train_actor=True)
    assert {weight.grad.device for weight in learner.actor_weights + learner.critic_weights} == {device}


@needs_cuda
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_cuda_updates_never_wait_for_the_host(variant, compiled):
    torch.compiler.reset()
    args, device = small(**VARIANTS[variant], compile=compiled), torch.device("cuda", 0)
    learner = sac.Learner(3, args, filled_replay(args, device), device)
    for _ in range(10):
        learner.update()
    before = learner.log_alpha.detach().clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(4):
            learner.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (learner.log_alpha != before).all() and learner.latest.isfinite().all()


@needs_cuda
@pytest.mark.parametrize("flags", ["", "--compile --amp", "--preset reference --compile", "--critic categorical --compile"])
def test_cuda_trains_resumes_and_loads_on_the_cpu(tmp_path, flags):
    torch.compiler.reset()
    train(tmp_path, "--device", "cuda", *flags.split())
    assert train(tmp_path, "--device", "cuda", "--total-timesteps", 1600, *flags.split())["env_steps"] == 1600
    assert np.isfinite(sac.load_agent(tmp_path).eval_action(np.zeros((3, 39)), "push-v3")).all()


def test_the_agent_holds_actions_per_row_in_batches_of_any_size(finished):
    agent, obs = sac.load_agent(finished), np.random.default_rng(0).uniform(0, 1, (4, 5, 41))
    obs[..., 39:] = np.eye(2)[[0, 1, 1, 0, 1]]

    def fresh(rows):
        return sac.load_agent(finished).eval_action(rows)

    first = agent.eval_action(obs[0])
    agent.reset(np.arange(5) == 4)
    assert np.array_equal(agent.eval_action(obs[1]), [*first[:4], *fresh(obs[1, 4:])])
    agent.eval_action(obs[2])
    assert np.array_equal(agent.eval_action(obs[3]), [*fresh(obs[3, :4]), *fresh(obs[1, 4:])])
    assert np.array_equal(agent.eval_action(obs[0, :2]), first[:2])
    with pytest.raises(ValueError, match="one-hot of 2"):
        agent.eval_action(np.zeros((1, 39)))


def test_a_short_run_learns_and_its_policy_repeats_the_score_on_stock_metaworld(tmp_path):
    """A random policy never opens the window."""
    name, run, shipped = "window-open-v3", tmp_path / "run", tmp_path / "shipped"
    flags = "--total-timesteps 24000 --envs-per-task 4 --steps-per-update 12 --final-eval-goals 10 --eval-episode-length 150"
    command = [sys.executable, ROOT / "cleanmeta/mtsac_mt.py", "--benchmark", name, "--device", "cpu", "--run-dir", run]
    subprocess.run([*command, *flags.split()], check=True)
    result = json.loads((run / "result.json").read_text())
    assert result["success"] >= 0.7

    shutil.copytree(run, shipped, ignore=lambda _, names: set(names) - {"config.json", "policy.pt"})
    score = score_on_stock_metaworld(sac.load_agent(shipped), name)
    assert score == pytest.approx((result["success"], result["return"]), abs=0.01)


def test_a_success_adds_its_bonus_only_when_sampled():
    args = small(episode_length=3, action_repeat=1, n_step=2, gamma=0.5, batch_size=100, buffer_size=3, reward_power=1)
    replay, episodes = sac.Replay(1, args, CPU), sac.Episodes(np.zeros(1, int), np.zeros((1, 39)), args)
    for step, (reward, success) in enumerate([(1.0, False), (2.0, True), (4.0, False)]):
        episodes.add(torch.full((1, 4), step), np.zeros((1, 39)), np.array([reward]), np.array([success]))
    replay.add_round(episodes)
    # The episode goes on at its mean of 17/3 a step. From its second step: 12 + 4/2 + (34/3)/4.
    assert replay.stats["best_return"].item() == pytest.approx(14 + 17 / 6)
    replay.stats["best_return"][:] = sac.BEST_RETURN
    replay.plan(np.ones(1), 0.5)
    batch = replay.sample()
    assert set(zip(batch.action[:, 0].tolist(), batch.reward.tolist(), strict=True)) == {(0, 7), (1, 14), (2, 4)}
    assert replay.arrays["reward"].tolist() == [[1, 2, 4]]


def test_the_reward_power_keeps_0_10_and_the_sign():
    replay = sac.Replay(1, small(rescue=False, reward_power=0.5), CPU)
    assert replay.shaped({"reward": torch.tensor([0, 0.1, 2.5, 10, -0.4])}).tolist() == pytest.approx([0, 1, 5, 10, -2])


@pytest.mark.parametrize(("rescue", "share"), [(True, 1 / 4 + 3 / 4 / 10), (False, 1 / 10)])
def test_a_rare_success_gets_a_quarter_of_its_tasks_rows(rescue, share):
    args = small(rescue=rescue, elite=0, batch_size=4000, buffer_size=240)
    replay, tasks = sac.Replay(2, args, CPU), torch.arange(20) % 2
    episodes = {name: torch.zeros(20, *array.shape[1:]) for name, array in replay.arrays.items()}
    episodes["action"] += torch.arange(20)[:, None, None]  # tells the episodes apart
    if rescue:
        episodes["success"][7, 2] = 1
    replay.add(episodes | {"task": tasks})
    replay.plan(np.ones(2), 0.5)
    torch.manual_seed(0)
    batch = replay.sample()
    episode = batch.action[:, 0].long()
    assert torch.equal(tasks[episode], batch.task) and len(episode.unique()) == 20
    assert (episode[batch.task == 1] == 7).float().mean().item() == pytest.approx(share, abs=0.03)


def test_the_best_episodes_by_return_get_a_quarter_of_their_tasks_rows():
    replay = sac.Replay(3, small(elite=0.1, batch_size=12000, buffer_size=12 * 42), CPU)
    tasks = torch.tensor([0, 1] * 20 + [2, 2])  # elites of 3 + 2 episodes, and a task with fewer than 3
    episodes = {name: torch.zeros(42, *array.shape[1:]) for name, array in replay.arrays.items()}
    episodes["action"] += torch.arange(42)[:, None, None]
    episodes["reward"][:, 1] = torch.arange(42) * (1 - 2 * tasks)  # task 0 improves, and task 1 gets worse
    replay.add(episodes | {"task": tasks})
    replay.plan(np.ones(3), 0.5)
    torch.manual_seed(0)
    shares = replay.sample().action[:, 0].long().bincount() / 4000
    expected = torch.tensor([3 / 4 / 20] * 40 + [1 / 2] * 2)
    expected[[30, 32, 34, 36, 38, 1, 3, 5, 7, 9]] += 1 / 4 / 5
    assert torch.allclose(shares, expected, atol=0.02)


def test_only_a_task_that_fails_at_a_level_return_is_pushed_off_course():
    curriculum, tasks = sac.Curriculum(3, small(), np.random.default_rng(0)), np.arange(3)  # stalled, improving, solved
    for episode in range(100):
        curriculum.record(tasks, tasks, np.array([False, False, True]), np.array([500, 10 * episode, 900]))
        assert episode >= sac.PATIENCE or not curriculum.detours(tasks, 50).any()
    pushes = curriculum.detours(tasks.repeat(500), 50).unflatten(1, (3, 500))  # (length, tasks, episodes, 4)
    assert pushes.any(3).any(0).float().mean(1).tolist() == pytest.approx([0.7, 0, 0], abs=0.06)
    assert not pushes[:15].any() and not pushes[..., 3].any()


def test_the_replay_holds_the_pushed_actions_that_were_played(tmp_path, monkeypatch):
    push = torch.tensor([9.0, -9, 0, 0])
    monkeypatch.setattr(sac.Curriculum, "detours", lambda _, tasks, length: push.expand(length, len(tasks), 4))
    train(tmp_path, "--total-timesteps", 80, "--features", "raw")
    episodes = torch.load(next(tmp_path.glob("replay/*")))["episodes"]
    assert (episodes["action"][..., :2] == torch.tensor([1, -1])).all()
    assert (episodes["obs"][:, -1, 0] > episodes["obs"][:, 0, 0] + 0.05).all()


def test_the_saved_policy_is_the_moving_average_of_the_actor(tmp_path):
    args = small(average_over=4, policy_frequency=1)
    learner = sac.Learner(3, args, filled_replay(args), CPU)
    expected = learner.actor.net[0].weight.detach().clone()
    for _ in range(3):
        learner.update()
        expected = 0.75 * expected + 0.25 * learner.actor.net[0].weight
    assert torch.allclose(learner.average.net[0].weight, expected, atol=1e-7)

    for average_over in (1, 4):
        train(tmp_path / str(average_over), "--average-over", average_over, "--whiten")
    last, averaged = (learned(tmp_path / name)["learner"] for name in "14")
    assert last["actor.net.0.weight"] == averaged["actor.net.0.weight"]  # it only watches
    saved = torch.load(tmp_path / "4" / "policy.pt")["actor"]
    assert saved["net.0.weight"].tolist() == averaged["average.net.0.weight"] != last["actor.net.0.weight"]
    assert saved["whitening.matrix"].tolist() == last["actor.whitening.matrix"]


@pytest.mark.parametrize("preset", ["plain", "reference"])
def test_published_conditions_have_none_of_the_fast_presets_aids(preset):
    args = sac.parse_args(["--preset", preset])
    assert (args.rescue, args.elite, args.reward_power, args.average_over) == (False, 0, 1, 1)


def test_nothing_piles_up_from_round_to_round(tmp_path, monkeypatch):
    counts, end_round = {}, sac.Run._end_round

    def counting(run):
        end_round(run)
        if run.env_steps in (800, 4800):  # the replay is full by the first
            gc.collect()
            counts[run.env_steps] = len(gc.get_objects())

    monkeypatch.setattr(sac.Run, "_end_round", counting)
    train(
        tmp_path,
        "--total-timesteps",
        4800,
        "--train-goals",
        1,
        "--eval-every",
        0,
        "--num-workers",
        0,
        "--checkpoint-seconds",
        0,
    )
    assert counts[4800] - counts[800] < 50  # under one object a round

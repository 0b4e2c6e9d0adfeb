"""MT-SAC's replay buffer, losses, aids and agent."""

import copy
import functools
import gc
import json
import math
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    UNSCORED,
    compile_and_count_graphs,
    goals_of,
    last_gradient,
    learned,
    needs_cuda,
    on_each,
    score_on_stock_metaworld,
    started,
    train,
    train_with,
    variants,
    without_aids,
    wrap_envs,
)
from torch._subclasses.fake_tensor import FakeTensorMode

from cleanmeta import mtsac_mt as sac

CPU = torch.device("cpu")
PRESETS = ["fast", "plain", "reference"]


def small(preset="fast", **changes):
    sizes = dict(episode_length=12, buffer_size=120, batch_size=12, actor_width=16, critic_width=16)
    return sac.Args(**sac.preset_settings(sac.Args(preset=preset), 3) | sizes | changes)


def blank(replay, tasks):
    return replay.blank_episodes(len(tasks))._replace(task=torch.as_tensor(tasks).float())


def filled_replay(args, device=CPU, tasks=(0, 1, 2, 2, 2), kind=sac.AidedReplay):
    torch.manual_seed(0)
    replay = kind(3, args, device)
    episodes = blank(replay, tasks)
    for field in (episodes.obs, episodes.action, episodes.reward, episodes.success):
        field.uniform_()
    replay.store(episodes)
    replay.plan(np.ones(3), 0.5)
    return replay


def test_windows_match_numbers_worked_by_hand():
    args = small(episode_length=6, action_repeat=2, n_step=2, gamma=0.5**0.5, batch_size=200, buffer_size=12)
    replay = sac.Replay(1, args, CPU)
    obs = torch.arange(8.0).view(2, 4, 1).expand(-1, -1, sac.count_features(args))  # episodes 0 1 2 3 and 4 5 6 7
    rewards = torch.tensor([[1.0, 2, 4], [0, 3, 6]])
    replay.store(blank(replay, [0, 0])._replace(obs=obs, action=obs[:, :3, :4], reward=rewards))
    replay.scaler.best_return[:] = 4.5  # a scale of 2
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
    assert torch.equal(replay.stored.reward, rewards)


def test_batches_are_equal_per_task_however_uneven_the_replay():
    replay = filled_replay(small())
    for _ in range(20):
        batch = replay.sample()
        assert batch.task.bincount().tolist() == [4, 4, 4]
        for task, action in zip(batch.task, batch.action, strict=True):
            assert (replay.stored.action[:5][replay.stored.task[:5] == task] == action).all(2).any()


def test_a_task_with_no_episodes_gets_no_samples():
    assert filled_replay(small(), tasks=(0, 2)).sample().task.bincount().tolist() == [6, 0, 6]


def test_spread_is_proportional():
    rng = np.random.default_rng(0)
    for _ in range(300):
        shares, count = rng.uniform(1, 5, rng.integers(1, 51)), rng.integers(1, 400)
        counts = np.bincount(sac.spread(shares, count, rng.random()), minlength=len(shares))
        assert np.abs(counts - count * shares / shares.sum()).max() < 1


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
    obs = torch.zeros(1, sac.count_features(args))
    task, action = torch.tensor([1]), torch.zeros(1, 4)
    return sac.Batch(obs, task, action, torch.tensor([reward]), torch.tensor([discount]), obs, obs, None)


LOG_ALPHA = torch.tensor([9.0, 0.25, 9.0]).log()


def test_scalar_losses_match_numbers_worked_by_hand():
    args = small("reference")
    critics, targets, batch = constant_critics(args, [1, 5]), constant_critics(args, [7, 3]), one_row(args, 1.0, 0.5)
    loss, target, _ = sac.scalar_critic_loss(FixedActor(), critics, targets, LOG_ALPHA, batch)
    assert target.item() == pytest.approx(2.75)  # 1 + 0.5 * (min(7, 3) + 0.25 * 2)
    assert loss.item() == pytest.approx(1.75**2 + 2.25**2)
    losses = sac.actor_loss(FixedActor(), critics, LOG_ALPHA, batch, target_entropy=-4)
    assert [value.item() for value in losses] == pytest.approx([-0.5 - 1, 6 * math.log(0.25), 2])


def test_a_change_to_sampling_reaches_the_agent(finished, monkeypatch):
    agent = sac.load_agent(finished)
    monkeypatch.setattr(sac.Actor, "sample", lambda actor, obs, task, noise: (noise + 0.25, None))
    assert (agent.eval_action(np.ones((1, 39)), "push-v3") == 0.25).all()


def test_a_temperature_moves_only_with_its_tasks_samples():
    args = small(policy_frequency=1)
    learner = sac.SAC(3, args, filled_replay(args, tasks=(0, 2)), CPU)
    for _ in range(5):
        learner.update()
    assert (learner.log_alpha != math.log(args.alpha)).tolist() == [True, False, True]


@pytest.mark.parametrize(
    "flags",
    [
        "--features raw",
        "--action-repeat 1",
        "--noise-correlation 0",
        "--focus 0 --borrow 0",
        "--network garage",
        "--reward-scaling std",
        "--n-step 1",
        "--priority-power 0.6",
        "--next-state-weight 0.1",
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
@pytest.mark.parametrize("preset", PRESETS)
def test_the_losses_compile_with_no_graph_break(monkeypatch, preset, amp):
    graphs, gradients = compile_and_count_graphs(monkeypatch), []
    for compiled in (True, False):
        args = small(preset, compile=compiled, amp=amp)
        learner = sac.AidedSAC(3, args, filled_replay(args), CPU)
        for _ in range(4):
            learner.update()
        gradients.append([last_gradient(network) for network in (learner.actor, learner.critics)])
    assert len(graphs) == 2  # one for each loss, and no recompiling
    for compiled, eager in zip(*gradients, strict=True):  # not the weights, which Adam moves by at most its rate
        assert (compiled - eager).norm() < (0.05 if amp else 1e-4) * eager.norm()


@pytest.mark.parametrize("preset", PRESETS)
def test_an_update_reads_no_value_and_stays_on_its_device(monkeypatch, preset):
    """Tensors on the meta device have no values, and fake ones refuse to mix devices."""
    monkeypatch.setattr(sac.FusedAdamW, "step", lambda self: None)  # PyTorch's own fused kernel has no meta version
    args, device = small(preset), torch.device("meta")
    learner = sac.AidedSAC(3, args, sac.AidedReplay(3, args, device), device)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for _ in range(args.policy_frequency):
            learner.update()
    assert {
        weight.grad.device for weight in [*learner.actor.parameters(), *learner.critics.parameters(), learner.log_alpha]
    } == {device}


@needs_cuda
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("preset", PRESETS)
def test_cuda_updates_never_wait_for_the_host(preset, compiled):
    torch.compiler.reset()
    args, device = small(preset, compile=compiled), torch.device("cuda", 0)
    learner = sac.AidedSAC(3, args, filled_replay(args, device), device)
    for _ in range(10):
        learner.update()
    before = learner.log_alpha.detach().clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(4):
            learner.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (learner.log_alpha != before).all()
    assert all(map(math.isfinite, learner.metrics().values()))


@needs_cuda
@pytest.mark.parametrize("flags", ["", "--compile --amp", "--preset reference --compile"])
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
    with pytest.raises(ValueError, match="one-hot"):
        agent.eval_action(np.zeros((1, 39)))


@pytest.mark.slow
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


def test_the_reward_power_keeps_0_10_and_the_sign():
    replay = sac.AidedReplay(1, small(rescue=False, reward_power=0.5), CPU)
    assert replay.shape_rewards(torch.tensor([0, 0.1, 2.5, 10, -0.4]), torch.ones(5)).tolist() == pytest.approx(
        [0, 1, 5, 10, -2]
    )


@pytest.mark.parametrize(("rescue", "share"), [(True, 1 / 4 + 3 / 4 / 10), (False, 1 / 10)])
def test_a_rare_success_gets_a_quarter_of_its_tasks_samples(rescue, share):
    args = small(rescue=rescue, elite=0, batch_size=4000, buffer_size=240)
    replay = sac.AidedReplay(2, args, CPU)
    tasks = torch.arange(20) % 2
    episodes = blank(replay, tasks)
    episodes.action.add_(torch.arange(20)[:, None, None])  # tells the episodes apart
    episodes.success[7, 2] = 1
    replay.add(episodes)
    replay.plan(np.ones(2), 0.5)
    torch.manual_seed(0)
    batch = replay.sample()
    episode = batch.action[:, 0].long()
    assert torch.equal(tasks[episode], batch.task) and len(episode.unique()) == 20
    assert (episode[batch.task == 1] == 7).float().mean().item() == pytest.approx(share, abs=0.03)


def test_the_best_episodes_by_return_get_a_quarter_of_their_tasks_samples():
    replay = sac.AidedReplay(3, small(elite=0.1, batch_size=12000, buffer_size=12 * 42), CPU)
    tasks = torch.tensor([0, 1] * 20 + [2, 2])  # elites of 3 + 2 episodes, and a task with fewer than 3
    episodes = blank(replay, tasks)
    episodes.action.add_(torch.arange(42)[:, None, None])
    episodes.reward[:, 1] = torch.arange(42) * (1 - 2 * tasks)  # task 0 improves, and task 1 gets worse
    replay.add(episodes)
    replay.plan(np.ones(3), 0.5)
    torch.manual_seed(0)
    shares = replay.sample().action[:, 0].long().bincount() / 4000
    expected = torch.tensor([3 / 4 / 20] * 40 + [1 / 2] * 2)
    expected[[30, 32, 34, 36, 38, 1, 3, 5, 7, 9]] += 1 / 4 / 5
    assert torch.allclose(shares, expected, atol=0.02)


def test_the_replay_holds_the_pushed_actions_that_were_played(tmp_path, monkeypatch):
    push = torch.tensor([9.0, -9, 0, 0])
    monkeypatch.setattr(sac.AidedExplorer, "_perturb_stalled_tasks", lambda explorer, _: explorer.perturbations.add_(push))
    train(tmp_path, "--total-timesteps", 80, "--features", "raw")
    episodes = torch.load(next(tmp_path.glob("replay/*")))["episodes"]
    assert (episodes["action"][..., :2] == torch.tensor([1, -1])).all()
    assert (episodes["obs"][:, -1, 0] > episodes["obs"][:, 0, 0] + 0.05).all()


def test_the_saved_policy_is_the_moving_average_of_the_actor(tmp_path):
    args = small(average_over=4, policy_frequency=1)
    learner = sac.AidedSAC(3, args, filled_replay(args), CPU)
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


def test_nothing_piles_up_from_iteration_to_iteration(tmp_path):
    counts = {}

    def count_objects(scores):
        gc.collect()
        counts[scores["env_steps"]] = len(gc.get_objects())

    flags = "--total-timesteps 4880 --eval-every 1600 --train-goals 1 --num-workers 0 --checkpoint-seconds 0".split()
    sac.train(sac.parse_args([*TINY, *flags, "--run-dir", str(tmp_path)]), on_evaluation=count_objects)
    assert counts[4800] - counts[1600] < 40  # under one object an iteration, once the replay buffer is full


@pytest.mark.parametrize("preset", ["fast", "reference"])
def test_saved_replay_holds_raw_rewards(tmp_path, preset):
    flags = "--tasks reach-v3 --action-repeat 1 --train-goals 1 --features raw --total-timesteps 80".split()
    train(tmp_path, "--preset", preset, *flags)
    episodes = torch.load(next(tmp_path.glob("replay/*")))["episodes"]
    env, _ = started("reach-v3", goals_of("reach-v3")[0])
    observations, rewards, *_ = zip(*map(env.step, episodes["action"][0].numpy()), strict=True)
    assert episodes["reward"][0].tolist() == pytest.approx(rewards)
    assert episodes["obs"][0, 1:].numpy() == pytest.approx(np.array(observations), abs=1e-6)


def episode(task, rewards, success=None, unplayed=0, terminated=0):
    """One episode whose observations and actions count its steps."""
    steps = torch.arange(len(rewards) + 1.0)[None, :, None]
    values = (rewards, success or [0] * len(rewards), task, unplayed, terminated)
    return sac.Episodes(steps, steps[:, :-1], *(torch.tensor([value]).float() for value in values))


def test_scaling_by_the_largest_return_matches_numbers_worked_by_hand():
    replay = sac.Replay(4, small(episode_length=7, action_repeat=1, gamma=0.5), CPU)
    replay.add(episode(1, [0, 16, 2, 2, 2, 2, 2]))
    replay.add(episode(2, [8, 8, 0, 0, 0, 0, 0], unplayed=5, terminated=1))
    replay.add(episode(3, [8, 8, 0, 0, 0, 0, 0], unplayed=5))
    # The floor; 16 + 4/2; 8 + 8/2 and no more; 8 at every step for ever.
    assert replay.scaler.scales().tolist() == pytest.approx([9 / 5, 9 / 18, 9 / 12, 9 / 16])


def test_scaling_by_the_standard_deviation_matches_numbers_worked_by_hand():
    replay = sac.Replay(2, small("reference", episode_length=300, buffer_size=300), CPU)
    replay.add(episode(0, [10] + [0] * 299, unplayed=299))
    assert replay.scaler.scales().tolist() == pytest.approx([(0.999 + 0.001 * 9.99**2) ** -0.5, 1])
    for _ in range(100):
        replay.add(episode(1, [1] * 300))
    assert replay.scaler.scales()[1] == pytest.approx(100)  # a constant reward stays bounded


def windows(replay):
    """Every (first step, reward, discount, last step) that the replay gives, with rewards unscaled."""
    replay.scaler.best_return[:] = sac.BEST_RETURN
    replay.plan(np.ones(1), 0.5)
    batch = replay.sample()
    return torch.stack([batch.obs[:, 0], batch.reward, batch.discount, batch.next_obs[:, 0]], 1).unique(dim=0).tolist()


@pytest.mark.parametrize(
    ("terminated", "expected"),
    [(1, [[0, 2, 0.25, 2], [1, 4, 0, 3], [2, 4, 0, 3]]), (0, [[0, 2, 0.25, 2], [1, 4, 0.25, 3], [2, 4, 0.5, 3]])],
)
def test_a_termination_stops_bootstrapping_and_a_truncation_does_not(terminated, expected):
    replay = sac.Replay(1, small(episode_length=5, action_repeat=1, gamma=0.5, batch_size=200, reward_power=1), CPU)
    replay.add(episode(0, [1, 2, 4, 99, 99], unplayed=2, terminated=terminated))
    assert windows(replay) == expected


def test_an_early_end_reaches_the_replay_and_only_played_steps_count(tmp_path, monkeypatch):
    class EndsAtSeven(gymnasium.Wrapper):
        def step(self, action):
            obs, _, _, truncated, info = self.env.step(action)
            return obs, 3.0, self.unwrapped.curr_path_length == 7, truncated, info

    wrap_envs(monkeypatch, sac, EndsAtSeven, "training_env")
    assert train(tmp_path, "--total-timesteps", 1, "--whiten")["env_steps"] == 4 * 7
    episodes = torch.load(next(tmp_path.glob("replay/*")))["episodes"]
    assert episodes["reward"].tolist() == [[3, 3, 1, 0, 0, 0, 0]] * 4  # the third action earns for one step of its three
    assert episodes["unplayed"].tolist() == [4] * 4 and episodes["terminated"].all()
    assert learned(tmp_path)["learner"]["actor.whitening.count"] == 4 * 4


def test_a_success_adds_its_bonus_only_when_sampled():
    replay = sac.AidedReplay(1, small(episode_length=3, action_repeat=1, gamma=0.5, batch_size=100, reward_power=1), CPU)
    replay.add(episode(0, [1, 2, 4], success=[0, 1, 0]))
    assert [reward for _, reward, *_ in windows(replay)] == [7, 14, 4]
    assert replay.stored.reward[0].tolist() == [1, 2, 4]


def aided_explorer(args, num_envs=3):
    return sac.AidedExplorer(
        SimpleNamespace(args=args, rng=np.random.default_rng(0), num_tasks=3, num_envs=num_envs, device=CPU)
    )


def record(explorer, tasks, lenders, solved, returns):
    """Tells the explorer of some episodes, in place of those that it planned."""
    planned = explorer.tasks
    explorer.tasks = np.array(tasks)
    explorer.lenders = np.array(lenders)
    explorer.end_iteration(SimpleNamespace(steps=np.ones(len(tasks), int), succeeding=solved, returns=returns))
    explorer.tasks = planned


def test_failing_tasks_and_good_lenders_are_favoured():
    explorer = aided_explorer(small(focus=4.0, borrow=1.0), num_envs=2800)
    for _ in range(100):
        record(explorer, [0, 1, 2], [0, 1, 2], [False, True, True], [0, 0, 0])
    record(explorer, [0, 0], [1, 2], [True, True], [5, 50])  # a borrowed success is not the task's own
    explorer.start_iteration(length=4)
    assert np.bincount(explorer.tasks) == pytest.approx([2000, 400, 400], abs=1)
    assert np.bincount(explorer.lenders[explorer.tasks == 0]) / 2000 == pytest.approx([0, 0.25, 0.75], abs=0.04)
    assert set(explorer.lenders[explorer.tasks == 1]) == {1}


def test_only_a_task_that_fails_at_a_level_return_is_pushed_off_course():
    explorer = aided_explorer(small(focus=0.0, borrow=0.0), num_envs=1500)
    tasks = np.arange(3)  # stalled, improving, solved
    for index in range(100):
        if index == sac.PATIENCE:
            explorer.start_iteration(length=50)
            assert not explorer.perturbations.any()
        record(explorer, tasks, tasks, [False, False, True], [500, 10 * index, 900])
    explorer.start_iteration(length=50)
    pushes = explorer.perturbations.unflatten(1, (3, 500))  # (length, tasks, episodes, 4)
    assert pushes.any(3).any(0).float().mean(1).tolist() == pytest.approx([0.7, 0, 0], abs=0.06)
    assert not pushes[:15].any() and not pushes[..., 3].any()


def test_without_its_aids_the_script_trains_resumes_and_warm_starts(tmp_path):
    textbook = without_aids(sac, tmp_path / "textbook_sac.py")
    assert not any(name.startswith("Aided") for name in vars(textbook))

    def run(name, *flags):
        flags = [*TINY, "--preset", "plain", "--num-workers", 0, "--run-dir", tmp_path / name, *flags]
        textbook.train(textbook.parse_args(list(map(str, flags))))
        return learned(tmp_path / name)

    early = run("resumed", "--total-timesteps", 160)["learner"]
    whole = run("whole", "--total-timesteps", 320)
    assert run("resumed", "--total-timesteps", 320) == whole
    assert whole["learner"]["actor.net.0.weight"] != early["actor.net.0.weight"]
    child = run("child", "--total-timesteps", 80, "--init-from", tmp_path / "whole")["learner"]  # too short for an update
    assert child["actor.net.0.weight"] == whole["learner"]["actor.net.0.weight"]
    assert child["targets.nets.0.0.weight"] == whole["learner"]["critics.nets.0.0.weight"]


def test_with_every_aid_off_the_aided_classes_learn_what_the_textbooks_do():
    args = small("plain")
    states = []
    for learner_class, replay_class in [(sac.SAC, sac.Replay), (sac.AidedSAC, sac.AidedReplay)]:
        learner = learner_class(3, args, filled_replay(args, kind=replay_class), CPU)
        for _ in range(4):
            learner.update()
        states.append(learner.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(3))
def test_the_optimiser_equals_pytorchs_and_each_resumes_from_the_others_state(seed):
    def descend(*kinds):
        """Takes three steps with each kind of optimiser in turn. The second weight has a gradient only at times."""
        torch.manual_seed(seed)
        weights = [torch.randn(size, requires_grad=True) for size in (37, 5, 2)]
        state = {}
        for kind in kinds:
            groups = [{"params": weights[:2]}, {"params": weights[2:], "weight_decay": 0.0}]
            optimizer = kind(groups, lr=0.1, weight_decay=0.3)
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
            for step in range(3):
                optimizer.zero_grad()
                used = weights if step == 1 else weights[::2]
                torch.cat(used).sin().sum().backward()
                optimizer.step()
            state = optimizer.state_dict()["state"]
        return weights, state

    pytorchs = functools.partial(torch.optim.AdamW, fused=True)
    expected = descend(pytorchs, pytorchs, pytorchs)
    torch.testing.assert_close(descend(sac.FusedAdamW, pytorchs, sac.FusedAdamW), expected, rtol=0, atol=0)


@on_each([sac, variants])
@pytest.mark.parametrize(("time_limit", "warnings"), [(5, 1), (20, 0)])
def test_a_buffer_that_short_episodes_fill_early_gets_one_warning(script, time_limit, warnings, tmp_path, monkeypatch, capsys):
    wrap_envs(monkeypatch, script, lambda env: gymnasium.wrappers.TimeLimit(env, time_limit), "training_env")
    train_with(script, tmp_path, *UNSCORED, "--buffer-size", 170, "--total-timesteps", 4 * 4 * time_limit)
    assert capsys.readouterr().err.count("replay buffer is full after 60 steps") == warnings


@on_each([sac, variants])
@pytest.mark.parametrize(("name", "value"), [("--buffer-size", 79), ("--batch-size", 1)])
def test_following_a_refusals_advice_trains(script, name, value, tmp_path):
    flags = [*UNSCORED, "--total-timesteps", 160, name]
    with pytest.raises(script.Refusal, match=name) as refusal:
        train_with(script, tmp_path / "run", *flags, value)
    assert not (tmp_path / "run").exists()
    advised = re.search(r"\d+", str(refusal.value))[0]
    assert train_with(script, tmp_path / "run", *flags, advised)["env_steps"] == 160


def test_a_deep_copy_of_the_agent_plays_on_by_itself(finished):
    agent = sac.load_agent(finished)
    obs = np.random.default_rng(0).random((5, 1, 39))
    agent.eval_action(obs[0], "push-v3")
    twin = copy.deepcopy(agent)
    expected = [agent.eval_action(rows, "push-v3") for rows in obs[1:]]
    assert np.array_equal([twin.eval_action(rows, "push-v3") for rows in obs[1:]], expected)

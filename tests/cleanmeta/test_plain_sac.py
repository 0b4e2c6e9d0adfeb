"""Prioritised replay and the next-state loss, which MT-SAC and its variants share."""

import numpy as np
import pytest
import torch
from helpers import learned, on_each, read_config, sac, train_with, variants

CPU = torch.device("cpu")
TASKS = ["reach-v3", "push-v3"]
LENGTH = 5
both_scripts = on_each([sac, variants])


def learner_of(script, *flags, unplayed=0):
    """It has one episode of each task. Every feature of task i's step t is 100 i + t²."""
    torch.manual_seed(0)
    sizes = f"--episode-length {LENGTH} --buffer-size 10 --batch-size 400 --n-step 3 --actor-width 8 --critic-width 32"
    args = script.parse_args(["--preset", "plain", "--tasks", *TASKS, *sizes.split(), *flags])
    replay = script.Replay(2, args, CPU)
    obs = 100 * torch.arange(2.0)[:, None] + torch.arange(LENGTH + 1.0) ** 2
    episodes = {
        "obs": obs[..., None].expand(-1, -1, 39),
        "action": torch.rand(2, LENGTH, 4),
        "reward": torch.zeros(2, LENGTH),
        "unplayed": torch.full((2,), float(unplayed)),
        "terminated": torch.zeros(2),
    }
    if script is sac:
        episodes = sac.Episodes(**episodes, success=torch.zeros(2, LENGTH), task=torch.arange(2.0))
        replay.add(episodes)
        replay.plan(np.ones(2), 0.5)
    else:
        episodes = variants.Episodes(**{name: field[None] for name, field in episodes.items()})
        replay.add(episodes)
        replay.plan()
    return script.SAC(2, args, replay, CPU), episodes


def shares(replay):
    """How often each step of each task is replayed, as a share of that task's samples: (tasks, steps)."""
    features = torch.cat([replay.sample().obs[..., 0].flatten() for _ in range(100)]).long()
    places = features // 100 * LENGTH + (features % 100).sqrt().long()
    return 2 * places.bincount(minlength=2 * LENGTH).view(2, LENGTH) / len(places)


@both_scripts
def test_a_step_is_replayed_in_proportion_to_a_power_of_its_error_and_each_task_keeps_its_share(script):
    replay = learner_of(script, "--priority-power", "0.5")[0].replay
    replay.priorities.update(torch.arange(10), torch.tensor([1.0, 1, 4, 4, 16, 900, 900, 900, 900, 900]))
    found = shares(replay)
    assert found.sum(dim=1).tolist() == pytest.approx([1, 1])
    assert found.flatten().tolist() == pytest.approx([0.1, 0.1, 0.2, 0.2, 0.4, *[0.2] * 5], abs=0.02)


@both_scripts
def test_steps_after_an_early_end_are_never_replayed_and_those_without_error_still_are(script):
    replay = learner_of(script, unplayed=2)[0].replay
    replay.priorities.update(torch.arange(10), torch.tensor([0.0, 1, 1, 99, 99] * 2))
    assert (shares(replay) > 0).tolist() == [[True, True, True, False, False]] * 2


@both_scripts
def test_a_new_episode_does_not_inherit_the_priorities_of_the_one_that_it_overwrites(script):
    learner, episodes = learner_of(script)
    learner.replay.priorities.update(torch.arange(10), torch.tensor([0.0, 0, 0, 0, 50] * 2))
    learner.replay.add(episodes)
    assert shares(learner.replay).flatten().tolist() == pytest.approx([0.2] * 10, abs=0.02)


@both_scripts
def test_learning_turns_to_the_step_that_the_critics_get_wrong(script):
    learner, _ = learner_of(script, "--n-step", "1", "--q-lr", "1e-9")
    learner.replay.stored.reward[..., 2] = 100
    learner.update()
    assert (shares(learner.replay)[:, 2] > 0.8).all()


@both_scripts
def test_the_change_is_that_of_one_action_whatever_the_window(script):
    batch = learner_of(script)[0].replay.sample()
    step = (batch.obs % 100).sqrt()
    assert torch.equal(batch.change, 2 * step + 1)


def test_the_next_state_loss_matches_numbers_worked_by_hand():
    prediction = torch.tensor([[[1.0, 0], [3, 4]]])  # of two critics
    change = torch.tensor([[0.1, 2]])
    assert sac.next_state_loss(prediction, change, torch.nn.Identity()).item() == pytest.approx((0.81 + 4 + 8.41 + 4) / 4)
    whitening = sac.Whitening(2)
    whitening.mean += 7
    whitening.matrix *= 10  # the change becomes 1, and 20 clipped to 5
    assert sac.next_state_loss(prediction, change, whitening).item() == pytest.approx((0 + 25 + 4 + 1) / 4)


@both_scripts
def test_the_critics_learn_to_predict_the_change(script):
    learner, _ = learner_of(script, "--q-lr", "0.01", "--no-whiten")
    learner.replay.stored.obs.copy_(torch.arange(LENGTH + 1.0)[:, None] * torch.randn(39))  # a steady drift

    def error():
        batch = learner.replay.sample()
        _, prediction = learner.critics(batch.obs, batch.task, batch.action)
        return script.next_state_loss(prediction, batch.change, learner.actor.whitening).mean()

    before = error()
    for _ in range(150):
        learner.update()
    assert error() < before / 10


@both_scripts
def test_a_run_resumes_with_its_priorities(script, tmp_path):
    train_with(script, tmp_path / "resumed", "--preset", "plain", "--total-timesteps", 240)
    for name in ("resumed", "whole"):
        train_with(script, tmp_path / name, "--preset", "plain", "--total-timesteps", 400)
    assert read_config(tmp_path / "whole")["priority_power"] > 0
    assert learned(tmp_path / "resumed") == learned(tmp_path / "whole")

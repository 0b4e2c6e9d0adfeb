"""Both PPO scripts on a changed problem: episodes that end early, and longer observations."""

import gymnasium
import numpy as np
import pytest
import torch
from helpers import learned, train_with

from cleanmeta import mtppo_mt, te_ppo_mt50

both_scripts = pytest.mark.parametrize("script", [mtppo_mt, te_ppo_mt50], ids=lambda script: script.__name__)


class EndsEarly(gymnasium.Wrapper):
    """Reach terminates after 5 steps, and any other task is truncated after 7."""

    def step(self, action):
        obs, reward, _, _, info = self.env.step(action)
        steps, is_reach = self.unwrapped.curr_path_length, "Reach" in str(self.unwrapped)
        return obs, reward, is_reach and steps == 5, not is_reach and steps == 7, info


@both_scripts
def test_termination_stops_bootstrapping_and_truncation_does_not(script):
    rewards, values = torch.tensor([[1.0, 2, 99]] * 2), torch.tensor([[0.0, 2, 8, 99]] * 2)
    played, alive = torch.tensor([[1.0, 1, 0]] * 2), torch.tensor([[1.0, 0, 0], [1, 1, 1]])
    # The errors are 2 and 0 with the termination, and 2 and 4 with the truncation.
    assert script.advantages(rewards, values, 0.5, 0.5, played, alive).tolist() == [[2, 0, 0], [3, 4, 0]]


@pytest.mark.parametrize(
    ("script", "flags"),
    [(mtppo_mt, ""), (mtppo_mt, "--whiten --baseline linear --episode-length 12 --num-steps 6"), (te_ppo_mt50, "--borrow 0")],
)
def test_only_played_steps_are_learned_from_and_counted(script, flags, tmp_path, monkeypatch):
    rollouts = []
    make_batch = script.Learner.make_batch

    def record(learner, rollout):
        rollouts.append(rollout)
        return make_batch(learner, rollout)

    monkeypatch.setattr(script, "training_env", lambda task, args: EndsEarly(script.make_env(task, args)))
    monkeypatch.setattr(script.Learner, "make_batch", record)
    for folder, budget in [("whole", 72), ("parts", 24), ("parts", 72)]:
        result = train_with(script, tmp_path / folder, *flags.split(), "--total-timesteps", budget, "--cool-down")
    assert result["env_steps"] == 72 and learned(tmp_path / "parts") == learned(tmp_path / "whole")
    row = torch.load(tmp_path / "parts/checkpoint.pt")["last_row"]
    assert (row["steps/reach-v3"], row["steps/push-v3"]) == (30, 42)

    first_iteration = rollouts[: 2 if "--num-steps" in flags else 1]
    played = torch.cat([rollout.played[:, 0] for rollout in first_iteration], 1)
    alive = torch.cat([rollout.alive[:, 0] for rollout in first_iteration], 1)
    assert played[:, :4].tolist() == [[1, 1, 0, 0], [1, 1, 1, 0]]  # each action is held for 3 steps
    assert alive[:, :3].tolist() == [[1, 0, 0], [1, 1, 1]]
    if "--whiten" in flags:  # in an iteration, 2 episodes with 3 observations and 2 with 3 + 2, over two rollouts
        assert learned(tmp_path / "parts")["learner"]["policy.inputs.whitening.count"] == 3 * 16


@both_scripts
@pytest.mark.parametrize(("features", "size"), [("relative", 42), ("raw", 3)])
def test_observations_of_another_size_reach_the_policy(script, tmp_path, monkeypatch, features, size):
    def make_env(task, args):
        space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float64)
        return gymnasium.wrappers.TransformObservation(script.lean_env(task), lambda obs: np.resize(obs, size), space)

    monkeypatch.setattr(script, "make_env", make_env)
    train_with(script, tmp_path, "--features", features)
    obs = np.zeros((2, size))
    obs[1, -1] = 1
    first, second = script.load_agent(tmp_path).eval_action(obs, "push-v3")
    assert (first != second).any()

"""A simulator that also answers what only the inside of an environment can tell."""

import warnings

import numpy as np
from metaworld.policies import ENV_POLICY_MAP
from metaworld.sawyer_xyz_env import SawyerXYZEnv

from ..common import simulator
from ..filming.poses import Pose, pose_of


def stock_observation(env: SawyerXYZEnv) -> np.ndarray:
    """Meta-World's own, with the goal shown. The experts do not read its previous frame."""
    frame = env._get_curr_obs_combined_no_goal()
    goal = env._get_pos_goal()
    if env.curr_path_length > 0:  # Meta-World clips the observations of steps, and not that of a reset
        space = env.sawyer_observation_space
        frame = frame.clip(space.low[: len(frame)], space.high[: len(frame)])
        goal = goal.clip(env.goal_space.low, env.goal_space.high)
    return np.concatenate([frame, frame, goal])


class InspectedSimulator(simulator.Simulator):
    """Each method answers for this process's share of the environments, by their indices."""

    def expert_actions(self, tasks: list[str]) -> dict[int, np.ndarray]:
        actions = {}
        with warnings.catch_warnings(action="ignore"):  # the experts warn whenever they ask for more than an action holds
            for index, env in self.playing.items():
                expert = ENV_POLICY_MAP[tasks[index]]()
                actions[index] = expert.get_action(stock_observation(env.unwrapped))
        return actions

    def poses(self, indices: list[int]) -> dict[int, Pose]:
        return {index: pose_of(env.unwrapped) for index, env in self.playing.items() if index in indices}

"""The state of an environment, as far as a camera can see it. A pose is recorded while playing, and rendered later."""

import pickle
import re
from typing import Any, NamedTuple

import mujoco
import numpy as np

# Tasks move bodies and sites when they reset, and a user's wrapper may change any of these.
VISIBLE_FIELD = r"(body|geom|site|cam|light|mat)_(pos|quat|size|rgba|fovy|dir|active|ambient|diffuse|specular)"
VISIBLE_FIELDS = [name for name in dir(mujoco.MjModel) if re.fullmatch(VISIBLE_FIELD, name)]


class Pose(NamedTuple):
    """One moment of an episode."""

    qpos: np.ndarray
    mocap_pos: np.ndarray
    mocap_quat: np.ndarray
    goal: np.ndarray  # its position
    goal_sites: list[str]  # those that the task itself says should mark it
    looks: bytes  # the model's visible fields by name, pickled, so that equal ones are quickly found and stored once


def pose_of(env: Any) -> Pose:
    """Of a Meta-World task, which it leaves as it is."""
    return Pose(
        qpos=env.data.qpos.copy(),
        mocap_pos=env.data.mocap_pos.copy(),
        mocap_quat=env.data.mocap_quat.copy(),
        goal=np.array(env._target_pos),
        goal_sites=[name for name, _ in env._target_site_config],
        looks=pickle.dumps({name: getattr(env.model, name) for name in VISIBLE_FIELDS}),
    )

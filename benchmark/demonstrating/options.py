"""The flags of demonstrations.py."""

from typing import Annotated, Literal

from ..common.flags import whole
from ..evaluating.options import HORIZON, AgentOptions, EpisodeCount, Steps

USUAL_SIZE = 96


class DatasetOptions(AgentOptions):
    """What to record."""

    dataset_id: str  # the name that minari.load_dataset takes, such as mt10-v0
    episodes: Annotated[int, whole(1, 10**6)] = 100  # episodes in all, shared equally among the tasks
    episode_length: Steps = HORIZON  # steps in an episode
    noise: float = 0.0  # the standard deviation of Gaussian noise on each step's action, up to 10
    successes_only: bool = False  # play on until that many episodes have succeeded, and keep only those
    split: Literal["train", "test"] = "train"  # meta-RL: the split to record
    adaptation_episodes: EpisodeCount | None = None  # meta-RL: episodes before the recorded one; by default the protocol's
    camera: tuple[str, ...] = ()  # also store images: corner, corner2, corner3, corner4, topview, behindGripper, gripperPOV
    size: Annotated[int, whole(32, 1024)] = USUAL_SIZE  # pixels on a side of an image
    lossless: bool = False  # store images as raw arrays, and not as JPEG, which blurs small things
    shadows: bool = False  # draw shadows, reflections and smooth edges, as Meta-World does; in software it is much slower

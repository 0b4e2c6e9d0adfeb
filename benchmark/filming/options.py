"""The flags of video.py."""

from pathlib import Path
from typing import Annotated, Literal

from ..common.flags import whole
from ..evaluating.options import HORIZON, AgentOptions, EpisodeCount, Steps

USUAL_STEPS = 200
USUAL_FAILURES = 10


class VideoOptions(AgentOptions):
    """What to film, and how."""

    out: Path | None = None  # the folder for the videos; by default RUN/videos, or for another agent videos/AGENT-BENCHMARK
    split: Literal["train", "test"] | None = None  # meta-RL: the split to film, by default test
    goal: tuple[int, ...] = ()  # which of each task's 50 goals to play; by default 0, or with --failures all
    failures: Annotated[int, whole(1, 100)] | None = None  # film only goals that fail, up to this many; with no number, 10
    trial: bool = False  # meta-RL: film every episode of the trial, side by side
    adaptation_episodes: EpisodeCount | None = None  # meta-RL: episodes before the scored ones; by default the protocol's
    steps: Steps | None = None  # the most steps to film of an episode; by default 200, or 500 with --failures or --trial
    frame_every: Steps = 5  # steps between frames
    size: Annotated[int, whole(32, 2048)] = 320  # pixels on a side; a grid's tiles have half as many
    camera: str = "corner2"  # corner, corner2, corner3, corner4, topview, behindGripper or gripperPOV
    zoom: Annotated[int, whole(1, 8)] = 1  # magnifies the middle of the picture
    format: Literal["gif", "mp4"] = "gif"  # mp4 needs imageio-ffmpeg

    def filmed_steps(self) -> int:
        if self.steps:
            return self.steps
        return HORIZON if self.failures or self.trial else USUAL_STEPS

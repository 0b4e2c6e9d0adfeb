"""The flags of video.py. They are read before mujoco is imported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from ..common.flags import HIGHEST_SEED, whole

# Flags of the scripts, of CleanRL and of AMAGO.
HINTS = dict.fromkeys(("ckpt", "run-dir", "model-path"), "give the run's folder, without a flag")
HINTS |= dict.fromkeys(("env-id", "env-name", "benchmark"), "choose among the run's tasks with --tasks")
HINTS |= {"seed": "use --goal or --goal-seed", "episode-length": "use --steps"}


@dataclass
class Options:
    """Films a saved policy: a video for each task, and a grid of them all. Needs no display.

    python benchmark/video.py benchmark/results/mtsac_mt/mt10/seed1
    """

    run: Annotated[Positional[Path], arg(metavar="RUN")]
    """a run folder"""
    out: Path | None = None
    """by default RUN/videos"""
    tasks: tuple[str, ...] = ()
    """by default all in the split"""
    split: Literal["train", "test"] | None = None
    """meta-RL films a trial's last episode, by default on the test split"""
    goal: Annotated[int, whole(0, 49)] = 0
    """which of the 50 goals"""
    goal_seed: Annotated[int | None, whole(0, HIGHEST_SEED)] = None
    """by default the run's own"""
    steps: Annotated[int, whole(1, 500)] = 200
    """the longest episode; one ends soon after success"""
    frame_every: Annotated[int, whole(1, 500)] = 5
    """steps between frames"""
    size: Annotated[int, whole(32, 2048)] = 320
    """pixels on a side; a grid's tiles have half"""
    camera: Literal["corner", "corner2", "corner3", "corner4", "topview", "behindGripper", "gripperPOV"] = "corner2"
    """one of Meta-World's"""
    format: Literal["gif", "mp4"] = "gif"
    """mp4 needs imageio-ffmpeg"""
    script: str | None = None
    """execute this script, and use its agent and environment; by default cleanmeta's own"""

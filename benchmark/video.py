"""Films a saved policy: a video for each task, and a grid of them all. It needs no display.

python benchmark/video.py benchmark/results/mtsac_mt/mt10/seed1
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import importlib.util
import os
import sys
from pathlib import Path
from typing import Annotated, Literal

from .common.errors import UserError, command
from .common.flags import parse_flags, whole
from .evaluating.options import RunOptions, Seed, Steps
from .evaluating.rendering import choose_backend


class Options(RunOptions):
    __doc__ = __doc__
    out: Path | None = None  # the folder for the videos; by default RUN/videos
    tasks: tuple[str, ...] = ()  # the tasks to film; by default all in the split
    split: Literal["train", "test"] | None = None  # meta-RL: the split to film, by default test
    goal: Annotated[int, whole(0, 49)] = 0  # which of each task's 50 goals to play
    goal_seed: Seed | None = None  # selects the 50 goals; by default the run's own
    steps: Steps = 200  # the most steps to film; a video ends soon after success
    frame_every: Steps = 5  # steps between frames
    size: Annotated[int, whole(32, 2048)] = 320  # pixels on a side; the grid's tiles have half as many
    camera: Literal["corner", "corner2", "corner3", "corner4", "topview", "behindGripper", "gripperPOV"] = "corner2"
    zoom: Annotated[int, whole(1, 8)] = 1  # magnifies the middle of the picture
    format: Literal["gif", "mp4"] = "gif"  # mp4 needs imageio-ffmpeg


@command
def main() -> None:
    options = parse_flags(Options, sys.argv[1:])
    if options.format == "mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
        raise UserError("--format mp4 needs ffmpeg: pip install imageio-ffmpeg")
    os.environ["MUJOCO_GL"] = choose_backend()
    from .evaluating.filming import film_run  # imports MuJoCo, which reads the backend

    film_run(options)


if __name__ == "__main__":
    main()

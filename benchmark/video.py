"""Films a saved policy: a video for each task, and a grid of them all. Needs no display.

python benchmark/video.py benchmark/results/mtsac_mt/mt10/seed1
"""

if not __package__:
    from _checkout import run_as_module

    run_as_module(__file__)

import importlib.util
import os
import sys

from .common.errors import UserError, command
from .common.flags import parse_flags
from .evaluating.rendering import choose_backend
from .evaluating.video_options import HINTS, Options


@command
def main() -> None:
    options = parse_flags(Options, sys.argv[1:], HINTS)
    if options.format == "mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
        raise UserError("--format mp4 needs ffmpeg: pip install imageio-ffmpeg")
    os.environ["MUJOCO_GL"] = choose_backend()
    from .evaluating.filming import film_run  # imports mujoco, which reads the backend

    film_run(options)


if __name__ == "__main__":
    main()

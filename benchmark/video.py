"""Films a saved policy, or an agent from outside: a video for each task, and a grid of them all. It needs no display.

python benchmark/video.py benchmark/results/mtsac_mt/mt10/seed1

python benchmark/video.py benchmark/results/mtsac_mt/mt50/seed1 --failures 5
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import importlib.util
import sys

from .common.errors import UserError, command
from .common.flags import parse_flags
from .filming.backend import choose_backend
from .filming.options import USUAL_FAILURES, VideoOptions


class Options(VideoOptions):
    __doc__ = __doc__


def with_number_of_failures(argv: list[str]) -> list[str]:
    """--failures may come without its number."""
    words = []
    for word, next_word in zip(argv, [*argv[1:], ""], strict=False):
        words.append(word)
        if word == "--failures" and not next_word.removeprefix("-")[:1].isdigit():
            words.append(str(USUAL_FAILURES))
    return words


@command
def main() -> None:
    options = parse_flags(Options, with_number_of_failures(sys.argv[1:]))
    if options.format == "mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
        raise UserError("--format mp4 needs ffmpeg: pip install imageio-ffmpeg")
    backend = choose_backend()
    from .filming.videos import film  # only now, since importing MuJoCo fails if MUJOCO_GL names a missing backend

    film(options, backend)


if __name__ == "__main__":
    main()

"""Films a saved policy, or an agent from outside: a video for each task, and a grid of them all. It needs no display.

python benchmark/video.py benchmark/results/mtsac_mt/mt10/seed1

python benchmark/video.py benchmark/results/mtsac_mt/mt50/seed1 --failures 5
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import importlib.util
import itertools
import re
import sys

from .common.errors import UserError, command
from .common.flags import flag_name, parse_flags, typed_flags
from .common.runs import GOALS_PER_TASK
from .evaluating.options import check_numbers
from .filming.backend import choose_backend
from .filming.options import USUAL_FAILURES, VideoOptions

NUMBERS = re.compile(r"[-\d.,\[\] ]+")  # one, or a list


class Options(VideoOptions):
    __doc__ = __doc__


def respelled(argv: list[str]) -> list[str]:
    """--failures may come without its number, and the run may come after --goal's numbers."""
    start, *flags = typed_flags(argv)
    words = start.following
    for flag in flags:
        numbers = list(itertools.takewhile(NUMBERS.fullmatch, flag.following))
        others = flag.following[len(numbers) :]
        name = flag_name(flag.word)
        if flag.word == "--failures" and not numbers:
            numbers = [str(USUAL_FAILURES)]
        if name == "goal" and (numbers or "=" in flag.word):
            words = [*others, *words, flag.word, *numbers]
        else:
            words += [flag.word, *numbers, *others]
    return words


@command
def main() -> None:
    options = parse_flags(Options, respelled(sys.argv[1:]))
    check_numbers("--goal", options.goal, GOALS_PER_TASK - 1)
    if options.format == "mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
        raise UserError("--format mp4 needs ffmpeg: pip install imageio-ffmpeg")
    backend = choose_backend()
    from .filming.videos import film  # only now, since importing MuJoCo fails if MUJOCO_GL names a missing backend

    film(options, backend)


if __name__ == "__main__":
    main()

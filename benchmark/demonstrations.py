"""Records an agent's episodes as a Minari dataset, under $MINARI_DATASETS_PATH or ~/.minari/datasets.

python benchmark/demonstrations.py benchmark/results/mtsac_mt/mt10/seed1 --dataset-id mt10-v0 --episodes 100

python benchmark/demonstrations.py --agent expert --benchmark push-v3 --dataset-id push-v0 --camera corner2 gripperPOV
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import importlib.util
import sys

from .common.errors import UserError, command
from .common.flags import parse_flags
from .demonstrating.options import USUAL_SIZE, DatasetOptions
from .filming.backend import choose_backend

MOST_NOISE = 10
MOST_PIXELS = 200_000_000  # in one episode's images, which are in memory together


class Options(DatasetOptions):
    __doc__ = __doc__


def check_options(options: Options) -> None:
    if not 0 <= options.noise <= MOST_NOISE:
        raise UserError(f"--noise must be from 0 to {MOST_NOISE}, not {options.noise}")
    if not options.camera and (options.size != USUAL_SIZE or options.shadows or options.lossless):
        raise UserError("--size, --shadows and --lossless are for images; add --camera, such as corner2")
    if (options.episode_length + 1) * len(options.camera) * options.size**2 > MOST_PIXELS:
        raise UserError("an episode's images need too much memory; lower --size or --episode-length, or give fewer cameras")
    if not all(map(importlib.util.find_spec, ("minari", "h5py"))):
        raise UserError("demonstrations need Minari: pip install 'minari[hdf5]'")


@command
def main() -> int:
    options = parse_flags(Options, sys.argv[1:])
    check_options(options)
    backend = choose_backend() if options.camera else None
    from .demonstrating.recording import record  # only now, since it needs Minari, and MuJoCo a backend that exists

    count = record(options, backend)
    return 0 if count == options.episodes else 1


if __name__ == "__main__":
    main()

"""Measures speed and memory, each beside its baseline in the same run. Run nothing else meanwhile.

python benchmark/speed.py --only command mt10 maml --against ../another-checkout
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Annotated

import torch

from .common.errors import UserError, command, shortened
from .common.files import Json
from .common.flags import parse_flags, whole
from .common.machine import usable_cores
from .common.outputs import check_json_output, write_json
from .common.scripts import BUNDLED, find_script
from .timing.rows import Row, table
from .timing.sections import SAC, SECTIONS, Benchmark

LIBRARIES = ("torch", "numpy", "gymnasium", "metaworld", "mujoco")


@dataclass
class Options:
    __doc__ = __doc__

    only: tuple[str, ...] = SECTIONS  # the sections to measure
    against: str | None = None  # another version to compare with: the folder of a checkout, or a copy of one script
    turns: Annotated[int, whole(1, 100)] = 2  # how many times each pair of scripts in `variants` trains
    json: Path | None = None  # also write the rows and the hardware to this file


def other_scripts(against: str) -> dict[str, Path]:
    """By the name of the script that each is a version of. A file with a name of its own is taken for MT-SAC."""
    path = Path(against).expanduser().absolute()
    if not path.is_dir():
        script = find_script(against)
        name = script.stem if script.stem in BUNDLED else SAC
        return {name: script}
    candidates = [*path.glob("*.py"), *path.glob("cleanmeta/*.py")]
    scripts = {script.stem: script for script in candidates if script.stem in BUNDLED}
    if not scripts:
        raise UserError(f"--against {shortened(against, 200)} has none of cleanmeta's scripts; give a checkout, or one script")
    return scripts


def is_speed_table(content: Json) -> bool:
    return {"versions", "hardware", "rows"} <= content.keys()


def as_json(rows: list[Row]) -> Json:
    return {
        "versions": {name: metadata.version(name) for name in LIBRARIES},
        "hardware": {"cpu": torch.cpu.get_capabilities()["cpu_name"], "cores": usable_cores(), "gpu": None},
        "rows": [row._asdict() for row in rows],
    }


@command
def main() -> None:
    options = parse_flags(Options, sys.argv[1:])
    for section in options.only:
        if section not in SECTIONS:
            raise UserError(f"--only has no section {shortened(section)!r}; choose from {', '.join(SECTIONS)}")
    check_json_output(options.json, is_speed_table)
    benchmark = Benchmark(other_scripts(options.against) if options.against else {}, options.turns)

    rows: list[Row] = []
    try:
        for section in dict.fromkeys(options.only):
            print(f"Measuring {section}", flush=True)
            rows += benchmark.measure(section)
    finally:  # a failure or Ctrl-C must not hide the sections that took minutes before it
        print("\n" + table(rows).terminal(), end="")
    write_json(options.json, as_json(rows))


if __name__ == "__main__":
    main()

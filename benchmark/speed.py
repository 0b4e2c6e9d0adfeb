"""Measures speed and memory, each beside its baseline in the same run. Run nothing else meanwhile."""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Annotated

import joblib
import torch

from .common.errors import UserError, command, shortened
from .common.flags import parse_flags, whole
from .common.outputs import check_json_output, write_json
from .common.scripts import find_script
from .common.tables import Table
from .timing.sections import sections

HEADER = ["Measure", "cleanmeta", "Baseline", "Ratio"]
NAMES = tuple(sections(None, 0))


@dataclass
class Options:
    __doc__ = __doc__

    only: tuple[str, ...] = NAMES  # the sections to measure
    against: str | None = None  # another version of mtsac_mt.py, for the sections `variants` and `command` to compare with
    turns: Annotated[int, whole(1, 100)] = 2  # how many times each pair of scripts in `variants` trains
    json: Path | None = None  # also write the rows and the hardware to this file


@command
def main() -> None:
    options = parse_flags(Options, sys.argv[1:])
    if unknown := [name for name in options.only if name not in NAMES]:
        raise UserError(f"--only has no section {shortened(unknown[0])!r}; choose from {', '.join(NAMES)}")
    check_json_output(options.json, lambda content: content.keys() == {"versions", "hardware", "header", "rows"})
    against = find_script(options.against) if options.against else None
    chosen = [*options.only, "variants"] if against and not {"command", "command-mt50"} & set(options.only) else options.only
    rows_by_section = sections(against, options.turns)
    rows: list[list] = []
    for name in dict.fromkeys(chosen):
        print(f"Measuring {name}", flush=True)
        rows += rows_by_section[name]
    print("\n" + Table(HEADER, rows).terminal(), end="")
    versions = {name: metadata.version(name) for name in ("torch", "numpy", "gymnasium", "metaworld", "mujoco")}
    hardware = {"cpu": torch.cpu.get_capabilities()["cpu_name"], "cores": joblib.cpu_count(), "gpu": None}
    write_json(options.json, {"versions": versions, "hardware": hardware, "header": HEADER, "rows": rows})


if __name__ == "__main__":
    main()

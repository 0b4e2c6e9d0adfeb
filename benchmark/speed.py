"""Measures speed and memory, each beside its baseline in the same run. Run nothing else meanwhile.

python benchmark/speed.py --only wrapper update

python benchmark/speed.py --only variants --against my_sac.py
"""

if not __package__:
    from _checkout import run_as_module

    run_as_module(__file__)

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from tyro.conf import arg

from cleanmeta.template import choose_device, describe_machine

from .common.errors import UserError, command, shortened
from .common.flags import parse_flags, whole
from .common.outputs import check_json_output, write_json
from .common.scripts import find_script
from .common.tables import Table
from .timing.sections import HEADER, sections

NAMES = tuple(sections(None, 0))


@dataclass
class Options:
    __doc__ = __doc__

    only: Annotated[tuple[str, ...], arg(metavar="SECTION [SECTION ...]")] = NAMES
    """what to measure; all of it takes about a quarter of an hour"""
    against: Annotated[str | None, arg(metavar="SCRIPT")] = None
    """another version of mtsac_mt.py, which joins the sections `variants` and `command`"""
    turns: Annotated[int, whole(1, 100)] = 2
    """how often each of the variants trains"""
    json: Path | None = None
    """also write the rows and the hardware to this file"""


def are_speeds(content: dict[str, Any]) -> bool:
    return content.keys() == {"hardware", "versions", "header", "rows"}


@command
def main() -> None:
    options = parse_flags(Options, sys.argv[1:])
    if unknown := [name for name in options.only if name not in NAMES]:
        raise UserError(f"--only has no section {shortened(unknown[0])!r}; choose from {', '.join(NAMES)}")
    if options.json:
        check_json_output(options.json, are_speeds)
    against = find_script(options.against) if options.against else None
    chosen = dict.fromkeys([*options.only, *(["variants"] if against and "command" not in options.only else [])])

    torch.set_num_threads(1)
    rows_by_section, rows = sections(against, options.turns), list[list[str]]()
    for name in chosen:
        print(f"Measuring {name}", flush=True)
        rows += rows_by_section[name]
    print("\n" + Table(HEADER, [[*cells] for cells in rows]).terminal(), end="")
    if options.json:
        write_json(options.json, describe_machine(choose_device("auto")) | {"header": HEADER, "rows": rows})


if __name__ == "__main__":
    main()

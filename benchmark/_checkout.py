"""Lets `python benchmark/TOOL.py` run the tool as a member of its package, from any folder and with nothing installed."""

import runpy
import sys
from pathlib import Path
from typing import NoReturn


def run_as_module(file: str) -> NoReturn:
    path = Path(file).resolve()
    package = ["cleanmeta", "benchmark"] if (path.parents[1] / "mtsac_mt.py").exists() else ["benchmark"]  # installed or not
    sys.path[0] = str(path.parents[len(package)])
    runpy.run_module(".".join([*package, path.stem]), run_name="__main__", alter_sys=True)
    sys.exit()

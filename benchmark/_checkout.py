"""Lets `python benchmark/TOOL.py` run the tool as a member of its package, from any folder and with nothing installed."""

import runpy
import sys
from pathlib import Path

tool = Path(sys.argv[0]).resolve()
package = ["cleanmeta", "benchmark"] if (tool.parents[1] / "mtsac_mt.py").exists() else ["benchmark"]  # installed or not
sys.path[0] = str(tool.parents[len(package)])
runpy.run_module(".".join([*package, tool.stem]), run_name="__main__", alter_sys=True)
sys.exit()

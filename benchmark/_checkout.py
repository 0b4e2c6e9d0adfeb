"""Lets `python benchmark/TOOL.py` run the tool as a member of its package, from any folder and with nothing installed."""

import runpy
import signal
import sys
from pathlib import Path

tool = Path(sys.argv[0]).resolve()
is_installed = (tool.parents[1] / "mtsac_mt.py").exists()
package = ["cleanmeta", "benchmark"] if is_installed else ["benchmark"]
sys.path[0] = str(tool.parents[len(package)])
try:
    runpy.run_module(".".join([*package, tool.stem]), run_name="__main__", alter_sys=True)
except KeyboardInterrupt:  # while the tool was still importing torch, which takes seconds
    sys.exit(128 + signal.SIGINT)
sys.exit()

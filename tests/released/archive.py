"""The scripts of earlier releases, which scripts.tar.xz holds as RELEASE/NAME.py."""

import importlib.util
import sys
import tarfile
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent


@cache
def released_source(release, script):
    with tarfile.open(FOLDER / "scripts.tar.xz") as archive:
        return archive.extractfile(f"{release}/{script}.py").read()


def import_released(release, script, folder, monkeypatch):
    """Unpacks the script into the folder, and imports it until the test ends."""
    path = folder / release / f"{script}.py"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(released_source(release, script))
    spec = importlib.util.spec_from_file_location("released_script", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    return module

"""Copies the common blocks of template.py into the other scripts that carry them: `make sync`."""

import re
import sys
from pathlib import Path

ORIGINAL = "template.py"
BLOCK = re.compile(r"# --- begin common block: ([^\n]+) ---\n.*?# --- end common block: \1 ---", re.DOTALL)


def blocks(path: Path) -> dict[str, str]:
    text = path.read_text(encoding="utf-8")
    found = {match[1]: match[0] for match in BLOCK.finditer(text)}
    if len(re.findall(r"# --- (?:begin|end) common block", text)) != 2 * len(found):
        raise ValueError(f"{path}: each common block needs one begin and one end comment, with the same name")
    return found


def stale_scripts(folder: Path) -> dict[Path, str]:
    """The scripts whose blocks differ from the original's, each with its corrected text."""
    originals, stale = blocks(folder / ORIGINAL), {}
    for path in sorted(folder.glob("*.py")):
        if unknown := blocks(path).keys() - originals.keys():
            raise ValueError(f"{path}: {ORIGINAL} has no common block named {', '.join(sorted(unknown))}")
        text = path.read_text(encoding="utf-8")
        if (synced := BLOCK.sub(lambda match: originals[match[1]], text)) != text:
            stale[path] = synced
    return stale


if __name__ == "__main__":
    try:
        for script, corrected in stale_scripts(Path(__file__).resolve().parents[1] / "cleanmeta").items():
            script.write_text(corrected, encoding="utf-8")
            print(f"Updated {script.name}")
    except ValueError as error:
        sys.exit(f"error: {error}")

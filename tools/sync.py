"""Copies each shared block into the other scripts that carry it: `make sync`.

A block runs from its `# --- shared: NAME ---` line to the next `# ---` line. Its original is in template.py or, if the
template has no use for it, in the first of the scripts below that has.
"""

import re
from pathlib import Path

ORIGINALS = ["template.py", "mtsac_mt.py", "mtppo_mt.py", "rl2_transformer_ml.py", "maml_trpo_ml.py"]
BLOCK = re.compile(r"^ *# --- shared: ([^\n]+) ---\n.*?(?=^ *# --- |\Z)", re.DOTALL | re.MULTILINE)


def stale_scripts(folder: Path) -> dict[Path, str]:
    """The scripts whose blocks differ from the originals, each with its corrected text."""
    originals: dict[str, str] = {}
    stale = {}
    for path in [*(folder / name for name in ORIGINALS), *sorted(folder.glob("*.py"))]:
        text = path.read_text(encoding="utf-8")
        synced = BLOCK.sub(lambda block: originals.setdefault(block[1], block[0]), text)
        if synced != text:
            stale[path] = synced
    return stale


if __name__ == "__main__":
    for script, corrected in stale_scripts(Path(__file__).resolve().parents[1] / "cleanmeta").items():
        script.write_text(corrected, encoding="utf-8")
        print(f"Updated {script.name}")

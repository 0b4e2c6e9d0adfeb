"""Copies each shared block into the other files that carry it: `make sync`.

A block runs from its `# --- shared: NAME ---` line to the next `# ---` line. Its original is in template.py or, if the
template has no use for it, in the first of the scripts below that has.
"""

import re
from pathlib import Path

ORIGINALS = ["template.py", "mtsac_mt.py", "sac_cw.py", "mtppo_mt.py", "rl2_transformer_ml.py", "maml_trpo_ml.py"]
CARRIERS = ["cleanmeta/*.py", "benchmark/evaluating/*.py"]
BLOCK = re.compile(r"^ *# --- shared: ([^\n]+) ---\n.*?(?=^ *# --- |\Z)", re.DOTALL | re.MULTILINE)


def stale_files(root: Path) -> dict[Path, str]:
    """The files whose blocks differ from the originals, each with its corrected text."""
    paths = [root / "cleanmeta" / name for name in ORIGINALS]
    for pattern in CARRIERS:
        paths += sorted(root.glob(pattern))
    originals: dict[str, str] = {}  # the first block that is met of each name
    stale = {}
    for path in paths:
        text = path.read_text(encoding="utf-8")
        synced = BLOCK.sub(lambda block: originals.setdefault(block[1], block[0]), text)
        if synced != text:
            stale[path] = synced
    return stale


if __name__ == "__main__":
    for stale_path, corrected in stale_files(Path(__file__).resolve().parents[1]).items():
        stale_path.write_text(corrected, encoding="utf-8")
        print(f"Updated {stale_path.name}")

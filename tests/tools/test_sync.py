"""The scripts' shared blocks agree."""

from helpers import ROOT

from tools.sync import ORIGINALS, stale_scripts


def test_shared_blocks_agree():
    assert not stale_scripts(ROOT / "cleanmeta"), "run `make sync`"


def test_sync_corrects_only_the_blocks_and_takes_each_from_the_first_script_that_has_it(tmp_path):
    def block(name, body):
        return f"# --- shared: {name} ---\n{body}\n"

    (tmp_path / "template.py").write_text(block("a", r"new = '\1'") + block("unused", "x"))
    (tmp_path / "mtsac_mt.py").write_text(block("b", "replay"))
    for name in ORIGINALS[2:]:
        (tmp_path / name).write_text("")
    (tmp_path / "a_script.py").write_text("own\n" + block("a", "old") + "# --- end ---\nown\n" + block("b", "old"))
    synced = "own\n" + block("a", r"new = '\1'") + "# --- end ---\nown\n" + block("b", "replay")
    assert stale_scripts(tmp_path) == {tmp_path / "a_script.py": synced}

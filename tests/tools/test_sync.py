"""The shared blocks agree in every file that carries them."""

from helpers import ROOT

from tools.sync import ORIGINALS, stale_files


def test_shared_blocks_agree():
    assert not list(stale_files(ROOT)), "run `make sync`"


def test_sync_corrects_only_the_blocks_and_takes_each_from_the_first_script_that_has_it(tmp_path):
    def block(name, body):
        return f"# --- shared: {name} ---\n{body}\n"

    scripts, tools = tmp_path / "cleanmeta", tmp_path / "benchmark/evaluating"
    scripts.mkdir()
    tools.mkdir(parents=True)
    (scripts / "template.py").write_text(block("a", r"new = '\1'") + block("unused", "x"))
    (scripts / "mtsac_mt.py").write_text(block("b", "replay"))
    for name in ORIGINALS[2:]:
        (scripts / name).write_text("")
    (scripts / "a_script.py").write_text("own\n" + block("a", "old") + "# --- end ---\nown\n" + block("b", "old"))
    (tools / "a_tool.py").write_text(block("b", "old"))
    assert stale_files(tmp_path) == {
        scripts / "a_script.py": "own\n" + block("a", r"new = '\1'") + "# --- end ---\nown\n" + block("b", "replay"),
        tools / "a_tool.py": block("b", "replay"),
    }

"""A clone is small, and our runs in it still name their code."""

import hashlib
import subprocess

import pytest
from helpers import ROOT, read_config

RUNS = [path.parent for path in sorted((ROOT / "benchmark/results").rglob("config.json"))]
pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=True).stdout


@pytest.mark.parametrize(("files", "megabytes"), [(".", 40), (":!benchmark/results", 12)])
def test_the_tracked_files_are_small(files, megabytes):
    paths = [ROOT / name for name in git("ls-files", "-z", files).decode().split("\0")]
    assert 0 < sum(path.stat().st_size for path in paths if path.is_file()) < megabytes * 1e6


def test_each_of_our_runs_names_a_commit_that_holds_its_code():
    if git("rev-parse", "--is-shallow-repository").strip() == b"true":
        pytest.skip("needs the history")
    assert RUNS
    for run in RUNS:
        record = read_config(run)["run"]
        in_its_folder = record["commit"].startswith("6b67535")
        path = f"{run.relative_to(ROOT).as_posix()}/script.py" if in_its_folder else f"cleanmeta/{record['script']}"
        digest = hashlib.sha256(git("show", f"{record['commit']}:{path}")).hexdigest()
        assert record["script_sha256"] in (digest, None), run  # the oldest runs recorded no hash
        assert not (run / "script.py").exists()


def test_git_ignores_none_of_our_runs():
    ignored = subprocess.run(["git", "check-ignore", "--no-index", *RUNS], cwd=ROOT, capture_output=True, text=True)
    assert (ignored.stdout, ignored.stderr) == ("", "")

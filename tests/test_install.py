"""Scripts stand alone, their common blocks agree, and the package installs."""

import ast
import cProfile
import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

from tools.sync import stale_scripts

SCRIPTS = sorted((ROOT / "cleanmeta").glob("[!_]*.py"))
# Only flags that every script has.
BRIEF = "--benchmark reach-v3 --total-timesteps 400 --episode-length 10 --envs-per-task 2 --learning-starts 0 --device cpu"
BRIEF += " --final-eval-goals 1 --eval-episode-length 5 --run-dir run"
CLEAN_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_script_copied_alone_trains(script, tmp_path):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            assert not {module.split(".")[0] for module in modules} & {"", "cleanmeta", "benchmark", "tools"}
    shutil.copy(script, tmp_path)
    flags = (
        BRIEF.split() if "    learning_starts: " in script.read_text() else BRIEF.replace("--learning-starts 0", "").split()
    )
    subprocess.run([sys.executable, script.name, *flags], cwd=tmp_path, env=CLEAN_ENVIRONMENT, check=True)
    assert (tmp_path / "run/result.json").exists()


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_script_reads_its_flags_under_a_profiler(script):
    """A profiler runs a script under its own module's name, where annotations kept as text cannot be looked up."""
    namespace = {"__name__": cProfile.__name__, "__file__": str(script)}
    exec(compile(script.read_text(), script, "exec"), namespace)
    assert namespace["parse_args"](["--seed", "3"]).seed == 3


def test_common_blocks_agree():
    assert not stale_scripts(ROOT / "cleanmeta"), "run `make sync`"


def test_sync_corrects_only_the_blocks(tmp_path):
    def block(name, body):
        return f"# --- begin common block: {name} ---\n{body}\n# --- end common block: {name} ---\n"

    (tmp_path / "template.py").write_text(block("a", r"new = '\1'") + block("b", "unused"))
    (tmp_path / "other.py").write_text("own\n" + block("a", "old") + "own\n")
    assert stale_scripts(tmp_path) == {tmp_path / "other.py": "own\n" + block("a", r"new = '\1'") + "own\n"}
    for text in (block("c", ""), block("a", "").replace("end", "and")):
        (tmp_path / "other.py").write_text(text)
        with pytest.raises(ValueError, match="other.py"):
            stale_scripts(tmp_path)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installing_gives_the_scripts_and_the_tools(tmp_path, source):
    def run(*command, cwd=tmp_path):
        environment = CLEAN_ENVIRONMENT | {"PYTHONPATH": str(site)}
        done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    checkout, site, pip = tmp_path / "checkout", tmp_path / "site", (sys.executable, "-m", "pip")
    shutil.copytree(
        ROOT, checkout, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "replay", "__pycache__")
    )
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", checkout)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit --no-gpg-sign -m test"):
            run("git", *command.split(), cwd=checkout)
        requirement = f"git+{checkout.as_uri()}"
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, requirement)
    shutil.rmtree(checkout)

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "cleanmeta"}
    assert not list(site.rglob("*.pt"))
    assert {path.name for path in (site / "bin").iterdir()} == {
        f"cleanmeta-{name}" for name in "run report evaluate video speed demonstrations transfer embeddings".split()
    }
    if source == "git":
        assert all((site / "cleanmeta" / script.name).read_bytes() == script.read_bytes() for script in SCRIPTS)
        assert "--benchmark" in run(sys.executable, "-m", "cleanmeta.mtsac_mt", "--help")
        assert "RUN" in run(sys.executable, site / "cleanmeta/benchmark/video.py", "--help")  # as --capture-video calls it
    else:
        assert "reach-v3" in run(
            site / "bin/cleanmeta-run", "mtsac_mt", "--seeds", 1, "--out", "out", "--", *BRIEF.split()[:-2]
        )
        assert "policy" in run(site / "bin/cleanmeta-evaluate", "out/seed1", "--goals", 1, "--episode-length", 5)

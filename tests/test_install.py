"""Scripts stand alone, and the package installs."""

import ast
import cProfile
import os
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from helpers import ROOT
from packaging.requirements import Requirement

SCRIPTS = sorted((ROOT / "cleanmeta").glob("[!_]*.py"))
# Only flags that every script has.
BRIEF = "--benchmark reach-v3 --total-timesteps 400 --episode-length 50 --envs-per-task 2 --learning-starts 0 --device cpu"
BRIEF += " --final-eval-goals 1 --eval-episode-length 5 --run-dir run"
CLEAN_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_script_imports_nothing_from_the_project(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            assert not {module.split(".")[0] for module in modules} & {"", "cleanmeta", "benchmark", "tools"}


RUN_EACH = """import runpy, sys
for command in sys.argv[1:]:
    sys.argv = command.split()
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_each_script_copied_alone_trains(tmp_path):
    """One Python runs them all, since importing torch takes longer than these runs."""
    commands = []
    for script in SCRIPTS:
        (tmp_path / script.stem).mkdir()
        shutil.copy(script, tmp_path / script.stem)
        flags = BRIEF if "    learning_starts: " in script.read_text() else BRIEF.replace("--learning-starts 0", "")
        commands.append(f"{script.stem}/{script.name} {flags}/{script.stem}")
    subprocess.run([sys.executable, "-c", RUN_EACH, *commands], cwd=tmp_path, env=CLEAN_ENVIRONMENT, check=True)
    assert {path.parent.name for path in tmp_path.glob("run/*/result.json")} == {script.stem for script in SCRIPTS}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_script_reads_its_flags_under_a_profiler(script):
    """A profiler runs a script under its own module's name, where annotations kept as text cannot be looked up."""
    namespace = {"__name__": cProfile.__name__, "__file__": str(script)}
    exec(compile(script.read_text(), script, "exec"), namespace)
    assert namespace["parse_args"](["--seed", "3"]).seed == 3


@pytest.mark.parametrize("source", [pytest.param("wheel", marks=pytest.mark.slow), "git"])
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
    tools = (
        "run report evaluate video speed demonstrations transfer forward-transfer embeddings baselines upgrade skill-search"
    )
    assert {path.name for path in (site / "bin").iterdir()} == {f"cleanmeta-{name}" for name in tools.split()}
    if source == "git":
        assert all((site / "cleanmeta" / script.name).read_bytes() == script.read_bytes() for script in SCRIPTS)
        assert "--benchmark" in run(sys.executable, "-m", "cleanmeta.mtsac_mt", "--help")
        assert "RUN" in run(sys.executable, site / "cleanmeta/benchmark/video.py", "--help")  # as --capture-video calls it
    else:
        assert "reach-v3" in run(
            site / "bin/cleanmeta-run", "mtsac_mt", "--seeds", 1, "--out", "out", "--", *BRIEF.split()[:-2]
        )
        assert "policy" in run(site / "bin/cleanmeta-evaluate", "out/seed1", "--goals", 1, "--episode-length", 5)


def test_every_package_of_the_tools_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [f"cleanmeta.benchmark.{path.parent.name}" for path in ROOT.glob("benchmark/*/__init__.py")]
    assert sorted(listed) == sorted(["cleanmeta", "cleanmeta.benchmark", *found])


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14"])
def test_the_pinned_mujoco_has_a_wheel_and_suits_metaworld(python):
    def mujoco_under(lines):
        requirements = [Requirement(line) for line in lines if line.startswith("mujoco")]
        markers = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
        return [wanted for wanted in requirements if not wanted.marker or wanted.marker.evaluate(markers)]

    lines = [line.partition("#")[0] for line in (ROOT / "requirements.txt").read_text().splitlines()]
    (pin,) = mujoco_under(lines)
    version = str(pin.specifier).removeprefix("==")
    assert all(version in wanted.specifier for wanted in mujoco_under(metadata.requires("metaworld")))
    assert (version == "3.3.0") == (python != "3.14")  # its wheels end at 3.13

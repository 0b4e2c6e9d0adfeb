"""The docs' links lead somewhere, and their commands and examples run."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import pytest
from helpers import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
SOURCES = [source for folder in ("cleanmeta", "benchmark", "tools") for source in (ROOT / folder).rglob("*.py")]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
TUTORIAL = ROOT / "docs/tutorial.md"
INSTALLING = ("git clone", "make install", "source .venv")  # which the environment that runs the tests has behind it
TINY_BUDGET = (
    "--total-timesteps 400 --episode-length 10 --learning-starts 200 --eval-every 0 --final-eval-goals 1 "
    "--eval-episode-length 10 --num-workers 0 --device cpu"
).split()

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(path):
    return path.read_text(encoding="utf-8")


def blocks(page, language):
    return [code for kind, code in FENCED.findall(read(page)) if kind == language]


def anchors(page):
    """Those that GitHub gives the page's headings."""
    seen = Counter()
    found = set()
    for heading in re.findall(r"^#+ (.+)$", FENCED.sub("", read(page)), re.MULTILINE):
        slug = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return found


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose)


def resolves(link, page):
    path, _, anchor = unquote(link).partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_a_broken_link_or_anchor_is_found(tmp_path):
    page = tmp_path / "page.md"
    good = ["#the-run_dir-of-mt-sacs-runs", "page.md#twice", "#twice-1"]
    bad = ["other.md", "page.md#missing", "#comment", "#twice-2"]
    headings = "# The `run_dir` of MT-SAC's runs\n## Twice\n## Twice\n```bash\n# comment\n```\n"
    page.write_text(headings + " ".join(f"[a\nlink]({link})" for link in good + bad), encoding="utf-8")
    assert [link for link in links(page) if not resolves(link, page)] == bad


@every_page
def test_every_link_and_anchor_resolves(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_pages_that_the_code_names_exist():
    named = {(source.name, link) for source in SOURCES for link in re.findall(r"docs/\w+\.md(?:#[\w-]+)?", read(source))}
    assert named
    assert {(source, link) for source, link in named if not resolves(link, ROOT / "README.md")} == set()


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_every_figure_is_used():
    linked = {(page.parent / link).resolve() for page in PAGES for link in links(page)}
    assert set(ROOT.glob("docs/figures/*")) - linked == set()


def test_the_readme_is_short():
    assert len(read(ROOT / "README.md").splitlines()) <= 100


def test_one_version_is_named_everywhere():
    version = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]["version"]
    assert f"\nversion: {version}\n" in read(ROOT / "CITATION.cff")
    assert re.search(r"^## (.+)$", read(ROOT / "CHANGELOG.md"), re.MULTILINE)[1] == version


def run_example(name, monkeypatch):
    """Runs the Python block of runs.md that imports this script, and returns its variables."""
    (code,) = [block for block in blocks(ROOT / "docs/runs.md", "python") if f"cleanmeta.{name} " in block]
    monkeypatch.chdir(ROOT)
    variables = {}
    exec(code, variables)
    return variables


def test_the_example_of_loading_a_policy_solves_its_task(monkeypatch):
    assert run_example("mtsac_mt", monkeypatch)["solved"] >= 9


@pytest.mark.slow
def test_the_example_of_loading_a_meta_rl_policy_solves_its_task(monkeypatch):
    assert run_example("maml_trpo_ml", monkeypatch)["success"] >= 0.5


def tutorial_commands():
    lines = "".join(blocks(TUTORIAL, "bash")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if not line.startswith(INSTALLING)]


def at_a_tiny_budget(command):
    """Flags that come last override the tutorial's own."""
    if command[0] == "tensorboard":
        return [*command, "--inspect"]  # which reads the logs, and serves nothing
    if "benchmark/video.py" in command:
        return [*command, "--steps", "5", "--size", "64"]
    return [*command, *TINY_BUDGET]


def wording(line):
    """A line's columns, without the numbers and the outcomes that the budget decides."""
    line = re.sub(r"(not )?solved.*?(?= \(goal)|worse", "", line)
    line = re.sub(r"(?<![\w.])-?\d[\d,.]*", "0", line)
    return re.split(r" {2,}", line.strip())


@pytest.mark.slow
def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path):
    for folder in ("cleanmeta", "benchmark"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHON": sys.executable}
    printed = ""
    for command in tutorial_commands():
        done = subprocess.run(at_a_tiny_budget(command), cwd=tmp_path, env=environment, capture_output=True, text=True)
        if done.returncode == 2 and "OpenGL" in done.stderr:
            pytest.skip("the tutorial films, and there is no OpenGL backend")
        assert done.returncode == 0, f"{shlex.join(command)}\n{done.stdout}{done.stderr}"
        printed += done.stdout

    real_lines = [set(wording(line)) for line in printed.splitlines()]
    for line in "".join(blocks(TUTORIAL, "text")).splitlines():
        assert any(set(wording(line)) <= real for real in real_lines), line  # the tutorial leaves out some columns
    tags = set(re.findall(r"`((?:charts|eval|losses)/\w+)`", read(TUTORIAL)))
    assert tags and tags <= set(printed.split())
    files = re.findall(r"`(runs/[\w/.-]+)`", read(TUTORIAL))
    assert files and all((tmp_path / name).exists() for name in files)

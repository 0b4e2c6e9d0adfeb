"""The published runs, and the docs that quote them."""

import json
import re

import pytest
from conftest import ROOT

from cleanmeta import mtsac_mt as sac
from tools.results import RESULTS, stale_pages

RUNS = sorted(RESULTS.glob("mtsac_mt/mt*/seed*"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_tables_are_current():
    assert not stale_pages(), "run `make results`"


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")
def test_published_runs_have_todays_defaults(run):
    published = vars(sac.parse_args(["--config", str(run / "config.json")]))
    default = vars(sac.parse_args(["--benchmark", run.parent.name, "--seed", run.name.removeprefix("seed")]))
    assert published | {"config": None} == default


def test_a_published_policy_still_loads_and_solves_its_tasks():
    run, names = RESULTS / "mtsac_mt/mt10/seed1", sac.SUITES["mt10"]
    tasks, goals = sac.make_tasks(names, 42, True, True)
    recorded = json.loads((run / "config.json").read_bytes())["run"]["goals_sha256"]
    assert sac.describe_run(names, [], goals, sac.choose_device("cpu"))["goals_sha256"] == recorded
    assert sac.evaluate(sac.load_agent(run), sac.VectorEnv(tasks, goals, 20, 0), names, 2, 150)["success"] >= 0.9


def test_every_flag_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in vars(sac.Args()) if f"`--{name.replace('_', '-')}" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []

"""The published runs, and the docs that quote them."""

import importlib
import json
import re
import shutil

import metaworld
import numpy as np
import pytest
from helpers import ROOT, call

from benchmark.baselines import LONGER_BASELINES, SAC_BASELINES
from benchmark.common.runs import FREE_SETTINGS, RESULT_SETTINGS
from tools import published_runs
from tools.published_runs import RESULTS
from tools.results import MARKED, stale_pages, tables

BASELINES = SAC_BASELINES + LONGER_BASELINES
RUNS = sorted(RESULTS.glob("*/m[tl]*/seed*"))
MULTI_TASK = [(each.script, each.folder) for each in BASELINES] + [("mtsac_mt", "mt10"), ("te_ppo_mt50", "mt10")]
OWN_PAGES = {"mtsac_variants_mt": "mtsac_variants.md", "mtppo_mt": "mtppo.md"}
OWN_PAGES |= {"mtsac_mt": "mtsac.md", "te_ppo_mt50": "te_ppo.md", "rl2_transformer_ml": "rl2.md", "template": "modifying.md"}
OWN_PAGES |= {"sac_cw": "continual.md", "maml_trpo_ml": "maml.md", "pearl_ml": "pearl.md"}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def current():
    return tables()


def test_the_tables_are_current():
    assert not stale_pages(), "run `make results`"


def test_no_table_is_empty(current):
    assert [name for name, table in current.items() if not table.rows] == []


def test_the_readme_is_short_and_has_one_table_of_results(current):
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    assert len(text.splitlines()) <= 100
    assert [mark[2] for mark in MARKED.finditer(text)] == ["headline"] and len(current["headline"].rows) <= 12


def test_the_plain_table_compares_like_with_like(current):
    differences = {
        method: (control, round(100 * gap.value, 1)) for method, control, gap, _ in current["plain-differences"].rows
    }
    assert differences["Multi-head SAC with PCGrad"] == ("Multi-head SAC", 7.5)
    assert not [row for row in current["plain-differences"].rows if "not comparable" in row[-1]]
    rates = {
        each.folder: published_runs.load(f"{each.script}/{each.folder}", "").settings["steps_per_update"]
        for each in BASELINES
        if "sac" in each.script and "mt10" in each.folder
    }
    assert rates.pop("plain-mt10-double-updates") == 20 and set(rates.values()) == {40}


def test_every_seed_of_every_baseline_is_in_the_plain_tables(current):
    rows = current["plain-scores"].rows + current["plain-other-budgets"].rows
    assert sum(len(row[2].split(", ")) for row in rows) == len(list(RESULTS.glob("*/plain-mt*/**/result.json")))


def test_seeds_from_different_code_are_refused_unless_known_to_train_alike(monkeypatch):
    monkeypatch.setattr(published_runs, "SAME_TRAINING", set())
    with pytest.raises(ValueError, match="mtppo_mt/plain-mt10 differ"):
        published_runs.load("mtppo_mt/plain-mt10", "")


def test_no_table_can_lose_a_seed_that_has_other_settings(tmp_path, monkeypatch):
    config = shutil.copytree(RESULTS / "mtppo_mt/plain-mt10", tmp_path / "mixed") / "seed2/config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"gamma": 0.5}))
    monkeypatch.setattr(published_runs, "RESULTS", tmp_path)
    with pytest.raises(ValueError, match=r"mixed differ: .*gamma=0\.5"):
        published_runs.load("mixed", "")


@pytest.mark.parametrize("run", RUNS, ids=lambda run: "-".join(run.parts[-3:]))
def test_published_runs_have_todays_defaults(run):
    script = importlib.import_module(f"cleanmeta.{run.parts[-3]}")
    flags = ["--benchmark", run.parent.name.removeprefix("ml1-"), "--seed", run.name.removeprefix("seed")]
    flags += ["--preset", "fast"]
    default = vars(script.parse_args(flags))
    published = vars(script.parse_args(["--config", str(run / "config.json")]))
    assert {name for name in default if default[name] != published[name]} <= FREE_SETTINGS - RESULT_SETTINGS


@pytest.mark.parametrize("run", sorted(RESULTS.glob("sac_cw/cw*/*/seed*")), ids=lambda run: "-".join(run.parts[-3:]))
def test_published_continual_runs_have_todays_defaults(run):
    script = importlib.import_module("cleanmeta.sac_cw")
    default = script.parse_args(
        ["--benchmark", run.parts[-3], "--method", run.parts[-2], "--seed", run.name.removeprefix("seed")]
    )
    published = script.parse_args(["--config", str(run / "config.json")])
    assert {name for name, value in default if value != dict(published)[name]} <= {"config", "num_workers"}


@pytest.fixture(scope="module")
def unseen_window():
    return metaworld.MT1("window-open-v3", seed=1000).train_tasks[0]


@pytest.mark.parametrize(("script", "folder"), MULTI_TASK)
def test_a_published_policy_still_opens_the_window_in_stock_metaworld(unseen_window, script, folder):
    """A random policy never does."""
    agent = importlib.import_module(f"cleanmeta.{script}").load_agent(RESULTS / script / folder / "seed1")
    env = metaworld.ALL_V3_ENVIRONMENTS["window-open-v3"]()
    env.set_task(unseen_window)
    obs, info = env.reset()[0], {"success": False}
    agent.reset(np.ones(1, bool))
    while env.curr_path_length < 500 and not info["success"]:
        obs, _, _, _, info = env.step(agent.eval_action(obs[None], "window-open-v3")[0])
    assert info["success"]


@pytest.mark.parametrize(
    ("folder", "flags", "least"),
    [
        ("mtsac_mt/mt10", ["--goals", 2], 0.85),
        ("te_ppo_mt50/mt10", ["--goals", 2], 0.83),
        ("sac_cw/cw10/clonex", ["--goals", 2], 0.85),
        ("rl2_transformer_ml/ml1-reach-v3", ["--goals", 10, "--split", "test"], 0.7),
        ("maml_trpo_ml/ml1-reach-v3", ["--goals", 4, "--split", "train"], 0.75),
    ],
)
def test_a_published_policy_still_solves_its_tasks(tmp_path, folder, flags, least):
    """On few goals, and in short episodes."""
    evaluate = importlib.import_module("benchmark.evaluate")
    assert call(evaluate, RESULTS / folder / "seed1", *flags, "--episode-length", 150, "--json", tmp_path / "scores.json") == 0
    scores = json.loads((tmp_path / "scores.json").read_bytes())
    assert next(iter(scores.values()))["success"] >= least


@pytest.mark.parametrize("script", OWN_PAGES)
def test_every_flag_is_documented(script):
    pages = ["runs.md", "reuse.md", OWN_PAGES[script], *(["meta_baselines.md"] if script.endswith("_ml") else [])]
    text = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in pages)
    flags = vars(importlib.import_module(f"cleanmeta.{script}").parse_args([]))
    assert [name for name in flags if f"`--{name.replace('_', '-')}" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []

"""The published runs, and the docs that quote them."""

import hashlib
import importlib
import json
import re
import shutil

import metaworld
import numpy as np
import pytest
from helpers import ROOT

from cleanmeta import mtsac_mt as sac
from cleanmeta import rl2_transformer_ml as rl2
from tools import baseline_results, published_runs
from tools.baselines import BASELINES
from tools.published_runs import RESULTS
from tools.results import stale_pages, tables

RUNS = sorted(RESULTS.glob("*/m[tl]*/seed*"))
PUBLISHED_BASELINES = [each for each in BASELINES if (RESULTS / each.script / each.folder).is_dir()]
OWN_PAGES = {"mtsac_variants_mt": "mtsac_variants.md", "mtppo_mt": "mtppo.md"}
OWN_PAGES |= {"mtsac_mt": "mtsac.md", "te_ppo_mt50": "te_ppo.md", "rl2_transformer_ml": "rl2.md", "template": "modifying.md"}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_tables_are_current():
    assert not stale_pages(), "run `make results`"


def test_no_table_is_empty():
    assert [name for name, table in tables().items() if not table.rows] == []


@pytest.mark.parametrize("run", RUNS, ids=lambda run: "-".join(run.parts[-3:]))
def test_published_runs_have_todays_defaults(run):
    script = importlib.import_module(f"cleanmeta.{run.parts[-3]}")
    published = vars(script.parse_args(["--config", str(run / "config.json")]))
    if run.parent.name == "ml25":  # stopped early, as its page says
        published["total_timesteps"] = script.parse_args(["--benchmark", "ml25"]).total_timesteps
    default = vars(
        script.parse_args(["--benchmark", run.parent.name.removeprefix("ml1-"), "--seed", run.name.removeprefix("seed")])
    )
    if (script, run.parent.name) == (sac, "mt10"):  # evaluated more often, which changes no run
        default |= {"eval_every": 50_000, "eval_goals": 10}
    assert published | {"config": None} == default | ({"critic": "scalar"} if script is sac else {})  # what auto settles on


@pytest.mark.parametrize("baseline", PUBLISHED_BASELINES, ids=lambda each: f"{each.script}-{each.folder}")
def test_every_published_seed_of_a_baseline_is_in_its_row(baseline):
    folders = (RESULTS / baseline.script / baseline.folder).glob("seed*")
    assert [run.folder.name for run in baseline_results.all_seeds(baseline).runs] == sorted(folder.name for folder in folders)


def test_seeds_from_different_code_are_refused_unless_known_to_train_alike(monkeypatch):
    monkeypatch.setattr(baseline_results, "SAME_TRAINING", set())
    with pytest.raises(ValueError, match="mtppo_mt/plain-mt10 differ"):
        baseline_results.published_baselines()


@pytest.mark.parametrize("same_training", [set(), {"0c2ab37d", "a81da298"}])
def test_no_table_can_lose_a_seed_that_has_other_settings(tmp_path, monkeypatch, same_training):
    config = shutil.copytree(RESULTS / "mtppo_mt/plain-mt10", tmp_path / "mtppo_mt/mixed") / "seed2/config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"gamma": 0.5}))
    monkeypatch.setattr(published_runs, "RESULTS", tmp_path)
    with pytest.raises(ValueError, match=r"mtppo_mt/mixed differ: .*gamma=0\.5"):
        published_runs.load("mtppo_mt", "mixed", same_training=same_training)


def test_make_baselines_would_repeat_the_published_plain_runs():
    runs = [(each, run) for each in BASELINES for run in (RESULTS / each.script / each.folder).glob("seed*")]
    assert runs
    for each, run in runs:
        script = importlib.import_module(f"cleanmeta.{each.script}")
        published = vars(script.parse_args(["--config", str(run / "config.json")]))
        command = vars(script.parse_args([*each.flags.split(), "--seed", run.name.removeprefix("seed")]))
        assert published | {"config": None} == command | ({"critic": "scalar"} if script is sac else {}), run


@pytest.mark.parametrize("script", ["mtsac_mt", "te_ppo_mt50"])
def test_a_published_policy_still_loads_and_solves_its_tasks(script):
    run, names = RESULTS / script / "mt10/seed1", sac.SUITES["mt10"]
    tasks, goals = sac.make_tasks(names, 42, True, True)
    recorded = json.loads((run / "config.json").read_bytes())["run"]["goals_sha256"]
    assert hashlib.sha256(b"".join(task_goals.tobytes() for task_goals in goals)).hexdigest() == recorded
    agent = importlib.import_module(f"cleanmeta.{script}").load_agent(run)
    success = sac.evaluate(agent, sac.VectorEnv(tasks, goals, 20, 0), names, 2, 150)["success"]
    assert success >= json.loads((run / "result.json").read_bytes())["success"] - 0.15  # on few goals, in short episodes


@pytest.mark.parametrize("baseline", PUBLISHED_BASELINES, ids=lambda each: f"{each.script}-{each.folder}")
def test_a_published_baseline_still_opens_the_window_in_stock_metaworld(baseline):
    """A random policy never does."""
    agent = importlib.import_module(f"cleanmeta.{baseline.script}").load_agent(
        RESULTS / baseline.script / baseline.folder / "seed1"
    )
    env = metaworld.ALL_V3_ENVIRONMENTS["window-open-v3"]()
    env.set_task(metaworld.MT1("window-open-v3", seed=1000).train_tasks[0])
    obs, info = env.reset()[0], {"success": False}
    agent.reset(np.ones(1, bool))
    while env.curr_path_length < 500 and not info["success"]:
        obs, _, _, _, info = env.step(agent.eval_action(obs[None], "window-open-v3")[0])
    assert info["success"]


def test_a_published_rl2_policy_still_loads_and_finds_hidden_goals():
    tasks, goals = rl2.make_tasks(["reach-v3"], 43, False, False)
    agent = rl2.load_agent(RESULTS / "rl2_transformer_ml/ml1-reach-v3/seed1")
    assert rl2.evaluate_trials(agent, rl2.VectorEnv(tasks, goals, 10, 0), {"reach-v3": 0}, 10, 150, 2)["success"] >= 0.9


@pytest.mark.parametrize("script", OWN_PAGES)
def test_every_flag_is_documented(script):
    text = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("runs.md", OWN_PAGES[script]))
    flags = vars(importlib.import_module(f"cleanmeta.{script}").Args())
    assert [name for name in flags if f"`--{name.replace('_', '-')}" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []

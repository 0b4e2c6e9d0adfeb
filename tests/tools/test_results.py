"""The runs in benchmark/results/, and the docs that quote them."""

import importlib
import json
import shutil

import metaworld
import numpy as np
import pytest
from helpers import ROOT, call

from benchmark.baselines import LONGER_BASELINES, SAC_BASELINES
from benchmark.common.runs import FREE_SETTINGS, RESULT_SETTINGS
from benchmark.reporting.comparison import verdict
from benchmark.reporting.published import PUBLISHED
from tools import committed_runs
from tools.committed_runs import RESULTS
from tools.multi_task_tables import PLAIN_SAC, variant_pairs
from tools.results import MARKED, PAGES, filled_in, generated_texts, stale_pages, tables
from tools.speed_tables import measurements, speed_tables

BASELINES = SAC_BASELINES + LONGER_BASELINES
RUNS = sorted(RESULTS.glob("*/m[tl]*/seed*"))
PEARL_FLAGS = (
    "--total-timesteps 6e5 --episode-length 100 --gamma 0.95 --n-step 2 --reward-scale per-task --kl-weight 1e-3 "
    "--prior-episodes 3"
)
MAML_FLAGS = (
    "--total-timesteps 1.5e6 --episode-length 100 --envs-per-task 10 --adapt-episodes 5 --outer-episodes 5 --inner-lr 0.1 "
    "--baseline-ridge 0.1"
)
DOCUMENTED_FLAGS = {
    ("mtsac_mt", "ml45-train"): "--total-timesteps 1500000 --final-eval-goals 10",
    ("rl2_transformer_ml", "ml1-pick-place-v3"): "--total-timesteps 6e5",
    ("pearl_ml", "ml1-push-v3"): PEARL_FLAGS,
    ("pearl_ml", "ml1-pick-place-v3"): PEARL_FLAGS,
    ("maml_trpo_ml", "ml1-push-v3"): MAML_FLAGS,
    ("maml_trpo_ml", "ml1-pick-place-v3"): MAML_FLAGS,
}
MULTI_TASK = [(each.script, each.folder) for each in BASELINES] + [("mtsac_mt", "mt10"), ("te_ppo_mt50", "mt10")]


@pytest.fixture(scope="module")
def current():
    return tables()


@pytest.fixture(scope="module")
def generated(current):
    return generated_texts(current)


def column(table, name):
    return [row[table.header.index(name)] for row in table.rows]


def test_the_tables_are_current(generated):
    assert not stale_pages(generated), "run `make results`"


def test_only_what_is_marked_is_rewritten():
    page = "It takes <!-- begin time -->{}<!-- end time --> s.\n<!-- begin table -->{}<!-- end table -->\nAfter.\n"
    generated = {"time": "7", "table": "\n| new \\1 |\n"}
    assert filled_in(page.format("9", "\n| stale |\n"), generated) == page.format(*generated.values())


def test_every_table_of_scores_has_rows(current):
    assert {name for name, table in current.items() if not table.rows} <= set(speed_tables())


def test_every_table_and_phrase_stands_once(generated):
    shown = [mark["name"] for page in PAGES for mark in MARKED.finditer(page.read_text(encoding="utf-8"))]
    assert sorted(shown) == sorted(generated)


def test_every_measurement_of_speed_is_in_one_table():
    shown = [row for table in speed_tables().values() for row in table.rows]
    measured = [row for measurement in measurements() for row in measurement["rows"]]
    assert len(shown) == len(measured)


def test_the_plain_table_compares_like_with_like(current):
    differences = {}
    for method, control, gap, *_ in current["variant-differences"].rows:
        differences[method] = (control, round(100 * gap.value, 1))
    assert differences["Multi-head SAC with PCGrad"] == ("Multi-head SAC", 9.0)
    verdicts = dict(zip(differences, (verdict(*pair) for pair in variant_pairs()), strict=True))
    assert verdicts.pop("Multi-head SAC with PCGrad") == "better"
    assert set(verdicts.values()) == {"too few seeds to tell"}
    for folder, method in PLAIN_SAC.items():
        assert committed_runs.load(folder).settings["steps_per_update"] == (40 if method.endswith("(basic)") else 20)


@pytest.mark.parametrize("benchmark", ["ml10", "ml45"])
def test_rl2_is_within_ten_points_of_the_best_published_test_score_as_the_docs_say(current, benchmark):
    table = current[benchmark]
    scores = zip(column(table, "Method"), column(table, "Test (%)"), strict=True)
    ours = [score.value for method, score in scores if method == "RL²"]
    assert max(ours) == pytest.approx(max(score.success for score in PUBLISHED[benchmark]), abs=0.1)


def test_every_seed_of_every_baseline_is_in_the_tables(current):
    multi_task = current["mt10"].rows + current["mt50"].rows
    seeds = sum(count for _, preset, count, *_ in multi_task if preset == "plain")
    assert seeds == len(list(RESULTS.glob("*/plain-mt*/**/result.json")))
    assert column(current["ml10"], "Preset").count("plain") == len(list(RESULTS.glob("*/plain-ml10/*/result.json")))


def test_seeds_from_different_code_are_refused_unless_known_to_train_alike(monkeypatch):
    monkeypatch.setattr(committed_runs, "SAME_TRAINING", set())
    with pytest.raises(ValueError, match="mtppo_mt/plain-mt10 differ"):
        committed_runs.load("mtppo_mt/plain-mt10")


def test_no_table_can_lose_a_seed_that_has_other_settings(tmp_path, monkeypatch):
    config = shutil.copytree(RESULTS / "mtppo_mt/plain-mt10", tmp_path / "mixed") / "seed2/config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"gamma": 0.5}))
    monkeypatch.setattr(committed_runs, "RESULTS", tmp_path)
    with pytest.raises(ValueError, match=r"mixed differ: .*gamma=0\.5"):
        committed_runs.load("mixed")


@pytest.mark.parametrize("run", RUNS, ids=lambda run: "-".join(run.parts[-3:]))
def test_committed_runs_have_todays_defaults(run):
    script = importlib.import_module(f"cleanmeta.{run.parts[-3]}")
    flags = ["--benchmark", run.parent.name.removeprefix("ml1-"), "--seed", run.name.removeprefix("seed")]
    flags += ["--preset", "fast", *DOCUMENTED_FLAGS.get(run.parts[-3:-1], "").split()]
    default = vars(script.parse_args(flags))
    committed = vars(script.parse_args(["--config", str(run / "config.json")]))
    assert {name for name in default if default[name] != committed[name]} <= FREE_SETTINGS - RESULT_SETTINGS


def test_the_config_of_every_committed_run_can_train_it_again():
    for config in RESULTS.rglob("config.json"):
        script = importlib.import_module(f"cleanmeta.{config.relative_to(RESULTS).parts[0]}")
        assert script.parse_args(["--config", str(config)]).seed == json.loads(config.read_bytes())["seed"]


def test_the_results_page_has_the_flags_by_which_runs_depart():
    words = (ROOT / "docs/results.md").read_text(encoding="utf-8").replace("\\\n", "").split()
    assert [flags for flags in DOCUMENTED_FLAGS.values() if flags not in " ".join(words)] == []


@pytest.mark.parametrize("run", sorted(RESULTS.glob("*/plain-ml10/seed*")), ids=lambda run: "-".join(run.parts[-3:]))
def test_committed_plain_meta_rl_runs_have_todays_preset(run):
    script = importlib.import_module(f"cleanmeta.{run.parts[-3]}")
    committed = script.parse_args(["--config", str(run / "config.json")])
    assert script.departures(committed, script.FREE_SETTINGS - script.RESULT_SETTINGS) == {}


@pytest.mark.parametrize("run", sorted(RESULTS.glob("sac_cw/cw*/*/seed*")), ids=lambda run: "-".join(run.parts[-3:]))
def test_committed_continual_runs_have_todays_defaults(run):
    script = importlib.import_module("cleanmeta.sac_cw")
    default = script.parse_args(
        ["--benchmark", run.parts[-3], "--method", run.parts[-2], "--seed", run.name.removeprefix("seed")]
    )
    committed = script.parse_args(["--config", str(run / "config.json")])
    assert {name for name, value in default if value != dict(committed)[name]} <= {"config", "num_workers"}


@pytest.mark.parametrize("run", sorted(RESULTS.glob("pebble_mt1/*/*/seed*")), ids=lambda run: "-".join(run.parts[-3:]))
def test_committed_pebble_runs_have_todays_defaults_and_spent_their_labels(run):
    script = importlib.import_module("cleanmeta.pebble_mt1")
    committed = script.parse_args(["--config", str(run / "config.json")])
    recorded = json.loads((run / "config.json").read_bytes())
    assert script.departures(committed, script.FREE_SETTINGS - script.RESULT_SETTINGS) == {}
    assert all(recorded[name] == value for name, value in committed if name not in ("config", "tasks"))
    labels = json.loads((run / "result.json").read_bytes())["labels"]
    assert labels == (0 if committed.true_rewards else committed.max_labels)


@pytest.fixture(scope="module")
def unseen_window():
    return metaworld.MT1("window-open-v3", seed=1000).train_tasks[0]


@pytest.mark.parametrize(("script", "folder"), MULTI_TASK)
def test_a_committed_policy_still_opens_the_window_in_stock_metaworld(unseen_window, script, folder):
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
        ("pebble_mt1/sweep-into-v3/rune", ["--goals", 10], 0.7),
        ("sac_cw/cw10/clonex", ["--goals", 2], 0.85),
        ("rl2_transformer_ml/ml1-reach-v3", ["--goals", 10, "--split", "test"], 0.7),
        ("rl2_transformer_ml/ml1-pick-place-v3", ["--goals", 10, "--split", "test"], 0.5),
        ("pearl_ml/ml1-push-v3", ["--goals", 4, "--split", "test"], 0.75),
        ("maml_trpo_ml/ml1-reach-v3", ["--goals", 4, "--split", "train"], 0.75),
    ],
)
def test_a_committed_policy_still_solves_its_tasks(tmp_path, folder, flags, least):
    """On few goals, and in short episodes."""
    evaluate = importlib.import_module("benchmark.evaluate")
    assert call(evaluate, RESULTS / folder / "seed1", *flags, "--episode-length", 150, "--json", tmp_path / "scores.json") == 0
    scores = json.loads((tmp_path / "scores.json").read_bytes())
    assert next(iter(scores.values()))["success"] >= least

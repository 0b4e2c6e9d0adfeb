"""Reports on runs that learn from preferences."""

import csv

import pytest
from helpers import UNSCORED, call, pebble, train_with

from benchmark import report
from benchmark.reporting.curves import curves
from benchmark.reporting.groups import group_runs
from benchmark.reporting.runs import find_runs

EXPERIMENTS = {
    "oracle": ["--eval-every", 80],
    "qpa": ["--method", "qpa"],
    "mistake": ["--teacher", "mistake"],
    "fewer": ["--max-labels", 8],
    "ceiling": ["--true-rewards"],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, flags in EXPERIMENTS.items():
        train_with(pebble, folder / name, *UNSCORED, *flags)
    return folder


@pytest.fixture(scope="module")
def out(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    assert call(report, runs, "--baseline", runs / "oracle", "--out", folder) == 0
    return folder


def column(path, name):
    with path.open(encoding="utf-8") as file:
        return {row["Experiment"].removeprefix("pebble_mt1 reach-v3 "): row[name] for row in csv.DictReader(file)}


def test_there_is_no_verdict_across_teachers_or_label_budgets(out):
    assert column(out / "comparison.csv", "Verdict") == {
        "qpa oracle max_labels=16": "too few seeds to tell",
        "rune mistake max_labels=16": "not comparable: differs in teacher",
        "rune oracle max_labels=8": "not comparable: differs in labels",
        "true_rewards": "not comparable: differs in teacher, labels",
    }


def test_the_table_counts_labels_and_gives_the_accuracy(out):
    labels = column(out / "preferences.csv", "Labels")
    accuracy = column(out / "preferences.csv", "Accuracy on new pairs (%)")
    assert (labels["rune oracle max_labels=8"], labels["true_rewards"]) == ("8", "0")
    assert accuracy.pop("true_rewards") == "" and all(0 < float(percent) <= 100 for percent in accuracy.values())


def test_success_is_drawn_against_steps_and_against_labels(runs, out):
    assert (out / "mt1-success.png").exists() and (out / "mt1-labels.png").exists()
    (group,) = group_runs(find_runs([runs / "oracle"]))
    assert curves(group, "labels").x.tolist() == [0, 6, 12, 16]

"""The report's comparison with a baseline."""

import csv
import io

import numpy as np
import pytest
from helpers import ROOT, call
from test_report import write_run

from benchmark import launch, report
from benchmark.reporting import comparison

STEADY = np.array([[0.50, 0.2], [0.52, 0.2], [0.48, 0.2]])


def experiment(folder, scores, **settings):
    for seed, row in enumerate(scores):
        write_run(folder / f"seed{seed}", seed, tuple(row), exp_name=folder.name, **settings)


def compared(capsys, *arguments):
    assert call(report, *arguments, "--format", "csv") == 0
    return {row["Experiment"]: row for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}


def test_figures_match_numbers_worked_by_hand():
    ours, theirs = np.array([[0.2, 1.0], [0.6, 1.0]]), np.array([[0.0, 1.0], [0.4, 1.0]])
    assert comparison.paired_estimate(comparison.difference, ours, theirs) == pytest.approx((0.1, -0.1, 0.3))
    assert comparison.probability_of_improvement(ours, theirs) == (3 / 4 + 1 / 2) / 2
    assert comparison.paired_estimate(comparison.difference, ours[:1], theirs) == (pytest.approx(0), None, None)


def test_pairing_cancels_how_hard_each_task_is():
    tasks = np.tile(np.linspace(0, 0.9, 10), (3, 1))
    assert comparison.paired_estimate(comparison.difference, tasks + 0.05, tasks) == pytest.approx((0.05,) * 3)


def test_equal_methods_are_rarely_told_apart():
    rng = np.random.default_rng(0)
    pairs = rng.normal(0.5, 0.1, (400, 2, 3, 1)) + rng.normal(0, 0.05, (400, 2, 3, 10))  # a seed's luck reaches all its tasks
    assert np.mean([comparison.seeds_differ(*pair) for pair in pairs]) < 0.07


def test_verdicts_and_the_tasks_that_changed(tmp_path, capsys):
    experiment(tmp_path / "base", STEADY)
    experiment(tmp_path / "up", STEADY + [0.4, -0.1])
    experiment(tmp_path / "down", STEADY - 0.1, goals="other")
    experiment(tmp_path / "two", STEADY[:2] + 0.4)
    experiment(tmp_path / "noisy", [[0.9, 0.9], [0.5, 0.2], [0.6, 0.3]])
    experiment(tmp_path / "short", STEADY, protocol="short")
    rows = compared(capsys, tmp_path, "--baseline", tmp_path / "base")
    assert {name.split()[0]: row["Verdict"] for name, row in rows.items()} == {
        "up": "better",
        "down": "worse, on other goals",
        "two": "too few seeds to tell",
        "noisy": "too few seeds to tell",
        "short": "not comparable: another evaluation protocol",
    }
    assert (
        float(rows["down mt10"]["Difference (points)"]) == -10 and rows["up mt10"]["Probability of improvement (%)"] == "50.0"
    )
    assert compared(capsys, tmp_path / "up", "--baseline", tmp_path / "base") == {"up mt10": rows["up mt10"]}

    folders = tmp_path / "base", tmp_path / "up", "--out", tmp_path / "report"
    assert call(report, *folders, "--baseline", "base mt10") == 0
    changes = (tmp_path / "report/changes.md").read_text().splitlines()[2:]
    assert changes == ["| up mt10 | a | 50.0 | 90.0 | 40.0 |", "| up mt10 | b | 20.0 | 10.0 | -10.0 |"]
    assert "15.0 [" in (tmp_path / "report/comparison.tex").read_text().replace("{[}", "[")
    assert call(report, *folders) == 0 and not list((tmp_path / "report").glob("c*"))


def test_a_baseline_must_be_one_experiment(tmp_path, capsys):
    for name in "ab":
        experiment(tmp_path / name, STEADY)
    for baseline, message in ((tmp_path, "holds 2 experiments"), ("c", "is no finished experiment")):
        assert call(report, tmp_path, "--baseline", baseline) == 2
        assert f"{message}; give one's folder, or its name: a mt10; b mt10" in capsys.readouterr().err


def test_methods_of_one_script_are_named_by_the_method_alone(tmp_path, capsys):
    for index, (name, pcgrad) in enumerate([("multihead", False), ("multihead", True), ("moore", False)]):
        method = {"architecture": name, "pcgrad": pcgrad}
        write_run(tmp_path / str(index), 1, run={"method": method}, width=index, **method)
    assert list(compared(capsys, tmp_path, "--baseline", tmp_path / "0")) == ["sac mt10 multihead pcgrad", "sac mt10 moore"]


def test_the_launcher_checks_its_baseline_before_training(tmp_path, capsys):
    sweep = [ROOT / "cleanmeta/mtsac_variants_mt.py", "--out", tmp_path, "--dry-run", "--sweep", "architecture=mlp,paco"]
    assert call(launch, *sweep, "--sweep", "q_lr=1e-3,3e-4", "--baseline", "q_lr=3e-4, architecture=mlp") == 0
    assert call(launch, *sweep, "--baseline", "architecture=moore") == 2
    assert "(architecture=mlp; architecture=paco)" in capsys.readouterr().err

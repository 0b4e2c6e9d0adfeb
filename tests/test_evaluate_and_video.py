"""benchmark/evaluate.py and benchmark/video.py."""

import json
import shutil
import sys

import numpy as np
import pytest
from conftest import SCRIPT, TINY, tool
from PIL import Image

from benchmark import evaluate
from benchmark.common.errors import UserError
from benchmark.evaluating.rendering import choose_backend


@pytest.fixture
def score(monkeypatch, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["evaluate.py", *map(str, arguments), "--json", str(tmp_path / "scores.json")])
        with pytest.raises(SystemExit) as stop:
            evaluate.main()
        return stop.value.code or json.loads((tmp_path / "scores.json").read_text())

    return run


def test_own_goals_repeat_the_logged_score_and_fresh_ones_differ(score, finished):
    logged, protocol = json.loads((finished / "result.json").read_text()), ("--goals", 2, "--episode-length", 12)
    own, fresh = (score(finished, *protocol, *seed)["policy"] for seed in ((), ("--goal-seed", 1)))
    assert all(own[key] == logged[key] for key in ("by_task", "return_by_task", "protocol"))
    assert fresh["return_by_task"] != logged["return_by_task"]


def test_reference_rows(score):
    scores = score("--benchmark", "window-open-v3", "--goals", 10, "--episode-length", 150)
    assert (scores["expert"]["success"], scores["random"]["success"]) == (1, 0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "policy.pt").unlink(), "no policy.pt"),
        (lambda run: (run / "policy.pt").write_text("x"), "damaged"),
        (lambda run: (run / "config.json").unlink(), "not a run folder"),
    ],
)
def test_bad_runs(score, finished, tmp_path, capsys, damage, message):
    damage(run := shutil.copytree(finished, tmp_path / "run"))
    assert score(run) == 2
    assert message in capsys.readouterr().err


def test_a_meta_rl_run_is_scored_on_both_splits_and_by_the_official_protocol(score, finished_meta_rl):
    logged, short = json.loads((finished_meta_rl / "result.json").read_text()), ("--episode-length", 12)
    scores = score(finished_meta_rl, "--goals", 2, *short, "--reference", "random")
    assert scores.keys() == {"policy train", "policy test", "random train", "random test"}
    assert all(scores[f"policy {split}"].items() >= logged[split].items() for split in ("train", "test"))
    assert scores["policy test"]["protocol"] == logged["protocol"]
    (official,) = score(finished_meta_rl, "--protocol", "official", "--split", "test", "--episode-length", 2).values()
    assert (official["protocol"], len(official["by_episode"])) == ("meta-rl/40-goals/2-steps/last-3-of-13-episodes", 13)


def test_meta_rl_options_are_refused_for_a_multi_task_run(score, finished, capsys):
    assert score(finished, "--protocol", "official") == 2
    assert "are for meta-RL" in capsys.readouterr().err


@pytest.fixture
def backend():
    try:
        choose_backend()
    except UserError as error:
        pytest.skip(str(error))


def test_a_meta_rl_run_is_filmed_on_its_test_split(backend, finished_meta_rl, tmp_path):
    done = tool("video.py", finished_meta_rl, "--out", tmp_path, "--steps", 6, "--size", 32)
    assert done.returncode == 0, done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"window-close-v3.gif", "grid.gif"}


def test_a_missing_backend_says_what_to_install_before_any_work(finished, monkeypatch):
    done = tool("video.py", finished, env={"MUJOCO_GL": "disable"})
    assert done.returncode == 2 and "apt-get install libosmesa6" in done.stderr and "Traceback" not in done.stderr
    assert not (finished / "videos").exists()


def test_a_changed_copy_is_launched_filmed_upright_and_scored_with_its_own_code(backend, score, tmp_path):
    copy = tmp_path / "my copy.py"
    copy.write_text(SCRIPT.read_text().replace("15 * (item - hand)", "-99 * (item - hand)"))
    flags = *TINY, "--tasks", "door-open-v3"
    done = tool("run.sh", copy.name, "--seeds", 1, "--out", "my runs", "--capture-video", "--", *flags, cwd=tmp_path)
    assert done.returncode == 0 and "my copy door-open-v3" in done.stdout, done.stdout + done.stderr

    run = tmp_path / "my runs/seed1"
    assert Image.open(run / "videos/grid.gif").n_frames > 1
    red, _, blue = np.asarray(Image.open(run / "videos/door-open-v3.gif").convert("RGB"), int).transpose(2, 0, 1)
    assert np.nonzero(red - blue > 25)[0].mean() > len(red) / 2  # the table and the robot are below the grey sky

    logged = json.loads((run / "result.json").read_text())["return"]
    assert score(run, "--goals", 2, "--episode-length", 12)["policy"]["return"] == logged

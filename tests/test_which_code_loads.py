"""Which script the tools execute for a run, in whose environment they score it, and copies of the first release's scripts."""

import gzip
import json
import shutil

import pytest
from helpers import ROOT, SCRIPT, TINY, train
from PIL import Image
from test_evaluate_and_video import backend, score  # noqa: F401
from test_launch import run_sh  # noqa: F401

from benchmark.common.files import script_hash
from benchmark.common.runs import read_config
from benchmark.common.scripts import FORMAT_1_HASHES
from benchmark.evaluating.environments import Simulator
from benchmark.evaluating.loading import import_script
from cleanmeta import mtsac_mt as sac

# ruff: noqa: F811
RELEASED = ROOT / "tests" / "released"
needs_released_mujoco = pytest.mark.skipif(sac.mujoco.__version__ != "3.3.0", reason="format 1 ran on MuJoCo 3.3.0 alone")
AS_LOGGED = "--goals", 2, "--episode-length", 12
BONUS = "gymnasium.wrappers.TransformReward(lean_env(task), lambda reward: reward + 1)"


def released_copy(name, path, old="", new=""):
    path.write_bytes(gzip.decompress((RELEASED / f"{name}.py.gz").read_bytes()))
    assert script_hash(path) == FORMAT_1_HASHES[f"{name}.py"]
    return edit(path, path, old, new)


def edit(source, path, old, new):
    text = source.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")
    return path


def record_script(run, script):
    config = json.loads((run / "config.json").read_bytes())
    config["run"]["script"] = script
    (run / "config.json").write_text(json.dumps(config))


def logged_return(run):
    return json.loads((run / "result.json").read_bytes())["return"]


def train_copy(tmp_path, old, new):
    script = import_script(edit(SCRIPT, tmp_path / "mine.py", old, new), tmp_path)
    script.train(script.parse_args([*TINY, "--total-timesteps", "160", "--run-dir", str(tmp_path / "run")]))
    return tmp_path / "run"


@pytest.mark.parametrize("named", ["script.py", "../mtsac_mt.py"])
@pytest.mark.parametrize("run_format", [1, 2])
def test_no_file_that_a_run_names_is_executed(score, finished, tmp_path, capsys, named, run_format):
    run = shutil.copytree(finished if run_format == 2 else RELEASED / "format1/mtsac_mt", tmp_path / "run")
    (run / named).write_text(f"open({str(tmp_path / 'executed')!r}, 'w').close()")
    record_script(run, named)
    outcome = score(run, *AS_LOGGED)
    if run_format == 2:
        assert outcome["policy"]["return"] == logged_return(run)
    else:
        assert outcome == 2 and f"--script {(run / named).resolve()}" in capsys.readouterr().err
    assert not (tmp_path / "executed").exists()


def test_another_activation_is_refused_until_its_script_is_named(score, tmp_path, capsys):
    run = train_copy(tmp_path, "nn.ReLU(inplace=True)", "nn.Tanh()")
    assert score(run, *AS_LOGGED) == 2 and f"--script {run / 'script.py'}" in capsys.readouterr().err
    assert score(run, *AS_LOGGED, "--script", run / "script.py")["policy"]["return"] == logged_return(run)
    assert not (run / "__pycache__").exists()


def test_a_changed_make_env_is_refused_until_its_script_is_named_and_then_used(score, tmp_path, capsys):
    run = train_copy(tmp_path, "return lean_env(task, args.reward_function_version)", f"return {BONUS}")
    assert score(run, *AS_LOGGED) == 2 and f"--script {run / 'script.py'}" in capsys.readouterr().err
    scores = score(run, *AS_LOGGED, "--script", run / "script.py")["policy"]
    assert scores["return"] == logged_return(run) > 12
    assert scores["conditions"][0] == "changed make_env" and "TransformReward" in scores["conditions"][-1]


def test_a_make_env_that_was_set_from_outside_the_script_is_not_dropped(score, tmp_path, capsys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sac, "make_env", lambda task, args: sac.gymnasium.Wrapper(sac.lean_env(task)))
        train(tmp_path / "run", "--total-timesteps", 80)
    assert score(tmp_path / "run", *AS_LOGGED) == 2
    assert "give --script the file that sets make_env" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["mtsac_mt", "te_ppo_mt50", "rl2_transformer_ml"])
@needs_released_mujoco
def test_a_released_run_that_has_moved_repeats_its_score(score, tmp_path, name):
    run = shutil.copytree(RELEASED / "format1" / name, tmp_path / "run")
    config = json.loads((run / "config.json").read_bytes())
    scores = score(run, "--goals", config["final_eval_goals"], "--episode-length", config["eval_episode_length"])
    assert scores.get("policy", scores.get("policy test"))["return"] == logged_return(run)


@needs_released_mujoco
def test_a_released_run_needs_no_script_if_an_exact_copy_trained_it(score, tmp_path, capsys):
    run = shutil.copytree(RELEASED / "format1/mtsac_mt", tmp_path / "run")
    record_script(run, "../mine.py")
    assert score(run, *AS_LOGGED) == 2 and "give --script the path of the mine.py" in capsys.readouterr().err
    released_copy("mtsac_mt", tmp_path / "mine.py")
    assert score(run, *AS_LOGGED)["policy"]["return"] == logged_return(run)


@needs_released_mujoco
def test_a_released_copy_plays_the_official_protocol_as_the_bundled_script_does(score, tmp_path):
    copy = released_copy("rl2_transformer_ml", tmp_path / "mine.py")
    flags = RELEASED / "format1/rl2_transformer_ml", "--protocol", "official", "--split", "test", *AS_LOGGED
    assert score(*flags, "--script", copy) == score(*flags)


@needs_released_mujoco
def test_an_edited_released_copy_is_launched_filmed_and_scored_in_its_own_simulator(backend, run_sh, score, tmp_path, capsys):
    copy = released_copy("mtsac_mt", tmp_path / "mine.py", "total_reward + float(reward)", "total_reward + float(reward) + 1")
    flags = *TINY, "--tasks", "reach-v3", "--total-timesteps", 80
    code, output = run_sh(copy, "--seeds", 1, "--out", tmp_path, "--capture-video", "--", *flags)
    assert code == 0 and "mine reach-v3" in output, output
    run = tmp_path / "seed1"
    assert Image.open(run / "videos/reach-v3.gif").n_frames > 1
    assert score(run, *AS_LOGGED) == 2 and f"--script {copy}" in capsys.readouterr().err
    assert score(run, *AS_LOGGED, "--script", copy)["policy"]["return"] == logged_return(run) > 12


@pytest.mark.parametrize(("method", "workers"), [("fork", 1), ("spawn", 0)])
def test_a_named_script_has_workers_only_where_they_can_find_it(finished, monkeypatch, method, workers):
    monkeypatch.setattr("cleanmeta.template.usable_cores", lambda: 2)
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none: method)
    config, named = read_config(finished), import_script(finished / "script.py", finished)
    assert Simulator.of(named, finished, config, None).spare_cores() == workers
    assert Simulator.of(sac, finished, config, None).spare_cores() == 1

"""Which script the tools execute for a run, and in whose environment and under which settings they score it."""

import json
import shutil
import tarfile

import pytest
from helpers import ROOT, TINY, call, edited_copy, imported, read_config, train

from benchmark import evaluate, upgrade
from cleanmeta import mtsac_mt as sac

RELEASED = ROOT / "tests" / "released"
LEAN = "return lean_env(task, args.reward_function_version)"
SETTINGS = "    gamma: Discount ="
needs_released_mujoco = pytest.mark.skipif(sac.mujoco.__version__ != "3.3.0", reason="the folders are of MuJoCo 3.3.0")


@pytest.fixture
def score(tmp_path):
    """The policy's entry in --json, or the exit code of a refusal."""

    def run(folder, *arguments):
        config, out = read_config(folder), tmp_path / "scores.json"
        out.unlink(missing_ok=True)
        as_logged = "--goals", config["final_eval_goals"], "--episode-length", config["eval_episode_length"]
        if code := call(evaluate, folder, "--json", out, *as_logged, *arguments):
            return code
        scores = json.loads(out.read_text())
        return scores.get("policy") or scores["policy test"]

    return run


def runs_of(release):
    return [f"{release}/{run.name}" for run in sorted((RELEASED / release).iterdir()) if (run / "result.json").exists()]


def released_source(name):
    with tarfile.open(RELEASED / "scripts.tar.xz") as archive:
        return archive.extractfile(f"{name.removesuffix('-categorical')}.py").read()


def record_script(run, script):
    config = read_config(run)
    config["run"]["script"] = script
    (run / "config.json").write_text(json.dumps(config))


def logged_return(run):
    return json.loads((run / "result.json").read_bytes())["return"]


def train_copy(folder, *edits):
    script = edited_copy(sac, folder / "mine.py", *edits)
    script.train(script.parse_args([*TINY, "--total-timesteps", "160", "--run-dir", str(folder / "run")]))
    return folder / "run"


@pytest.mark.parametrize("named", ["script.py", "../mine.py"])
def test_no_file_that_a_run_names_is_executed(score, finished, tmp_path, named):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / named).write_text(f"open({str(tmp_path / 'executed')!r}, 'w').close()")
    record_script(run, named)
    assert score(run)["return"] == logged_return(run)
    assert not (tmp_path / "executed").exists()


def test_another_network_is_refused_until_its_script_is_named(score, tmp_path, capsys):
    run = train_copy(tmp_path, ("\nclass Args(", "\nnn = SimpleNamespace(**vars(nn) | {'ReLU': nn.ELU})\n\n\nclass Args("))
    assert score(run) == 2 and f"--script {run / 'script.py'}" in capsys.readouterr().err
    assert score(run, "--script", run / "script.py")["return"] == logged_return(run)
    assert not (run / "__pycache__").exists()


def test_a_changed_make_env_is_refused_until_its_script_is_named_and_then_used(score, tmp_path, capsys):
    run = train_copy(tmp_path, (LEAN, "return gymnasium.wrappers.TransformReward(lean_env(task), lambda reward: reward + 1)"))
    assert score(run) == 2 and f"--script {run / 'script.py'}" in capsys.readouterr().err
    scores = score(run, "--script", run / "script.py")
    assert scores["return"] == logged_return(run) > 12 and scores["settings"] == {}
    assert scores["conditions"][0] == "changed make_env" and "TransformReward" in scores["conditions"][-1]
    assert score(run, "--script", "mtsac_mt")["settings"] == {"script": sac.__file__}


def test_a_make_env_that_was_set_from_outside_the_script_is_not_dropped(score, tmp_path, capsys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sac, "make_env", lambda task, args: sac.gymnasium.Wrapper(sac.lean_env(task)))
        train(tmp_path / "run", "--total-timesteps", 80)
    assert score(tmp_path / "run") == 2 and "the file that sets make_env" in capsys.readouterr().err


@needs_released_mujoco
@pytest.mark.parametrize("name", [*runs_of("6b67535"), *runs_of("3ff24a3"), "format2/mtsac_mt", "format2/rl2_transformer_ml"])
def test_an_earlier_releases_run_repeats_its_score_with_todays_script_and_with_its_own(score, tmp_path, name):
    run = shutil.copytree(RELEASED / name, tmp_path / "run")
    (run / "script.py").write_bytes(released_source(name))
    assert call(upgrade, run) == 0
    scores = score(run)
    assert scores["return_by_task"] == json.loads((run / "result.json").read_bytes())["return_by_task"]
    assert scores["settings"] == {} and scores == score(run, "--script", run / "script.py")


@needs_released_mujoco
def test_an_upgraded_run_with_a_changed_make_env_is_scored_by_following_the_advice(score, tmp_path, capsys):
    source = released_source("6b67535/rl2_transformer_ml").decode()
    changed = source.replace(LEAN, "return gymnasium.wrappers.TransformReward(lean_env(task), lambda reward: reward + 1)")
    script = imported(changed, tmp_path / "my_rl2.py")
    run = tmp_path / "run"
    settings = RELEASED / "6b67535/rl2_transformer_ml/config.json"
    script.train(script.parse_args(["--config", str(settings), "--run-dir", str(run), "--num-workers", "0"]))
    assert call(upgrade, run) == 0
    assert score(run) == 2 and f"--script {run / 'script.py'}" in capsys.readouterr().err
    scores = score(run, "--script", run / "script.py")
    assert (scores["return"], scores["settings"]) == (logged_return(run), {})


def test_a_runs_own_script_that_fails_is_not_advised_again(score, finished, tmp_path, capsys):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / "config.json").write_text(json.dumps(read_config(run) | {"actor_width": 8}))
    assert score(run, "--script", run / "script.py") == 2
    message = capsys.readouterr().err
    assert "does not reproduce" in message and "--script" not in message


@needs_released_mujoco
@pytest.mark.parametrize("name", ["mtsac_mt-categorical", "te_ppo_mt50", "rl2_transformer_ml"])
def test_a_format_1_run_is_scored_once_upgraded_unless_unknown_code_trained_it(score, tmp_path, capsys, name):
    run = shutil.copytree(RELEASED / "format1" / name, tmp_path / "run")
    assert score(run) == 2 and "upgrade.py" in capsys.readouterr().err
    assert call(upgrade, run) == 0 and score(run)["return"] == logged_return(run)
    record_script(run, "../mine.py")  # and it stored no actions, by which other code would be noticed
    assert score(run) == 2 and "--script FILE" in capsys.readouterr().err
    (tmp_path / "mine.py").write_bytes(released_source(f"format1/{name}"))
    assert score(run, "--script", tmp_path / "mine.py")["return"] == logged_return(run)


@pytest.fixture(scope="module")
def adjustable(tmp_path_factory):
    """A run whose script has settings for its environment: one read at each step, one for the size, one for training."""
    settings = "    bonus: float = 0.0\n    frames: int = 1\n    shaping: float = 0.0\n"
    make_env = """env = gymnasium.wrappers.FrameStackObservation(lean_env(task, args.reward_function_version), args.frames)
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward + args.bonus)"""
    training = "return gymnasium.wrappers.TransformReward(make_env(task, args), lambda reward: reward + args.shaping)"
    edits = (SETTINGS, settings + SETTINGS), (LEAN, make_env), ("return make_env(task, args)", training)
    return train_copy(tmp_path_factory.mktemp("adjustable"), *edits)


def test_the_scripts_own_settings_apply_to_one_evaluation_and_are_recorded(score, adjustable, capsys):
    scores = score(adjustable, "--script", adjustable / "script.py", "--", "--bonus", 5)
    assert scores["return"] == pytest.approx(logged_return(adjustable) + 5 * 12, abs=0.02)
    assert scores["settings"] == {"bonus": 5} and "scored with bonus=5.0" in capsys.readouterr().out
    assert read_config(adjustable)["bonus"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--frames 2", "shapes the networks"),
        ("--actor-width 32", "--actor-width"),
        ("--bonus 1 --shaping 1", "--shaping would be ignored"),
        ("--goal-seed=1", "would be ignored"),
        ("--mass-scale 5", "has no setting --mass-scale"),
        ("--bonus nan", "--bonus"),
        ("5", "5"),
    ],
)
def test_a_setting_that_shapes_the_networks_or_has_no_effect_is_refused(score, adjustable, capsys, flags, message):
    assert score(adjustable, "--script", adjustable / "script.py", "--", *flags.split()) == 2
    assert message in capsys.readouterr().err

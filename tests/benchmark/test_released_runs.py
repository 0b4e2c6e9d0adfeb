"""Run folders that earlier releases wrote, and benchmark/upgrade.py.

Never regenerate the folders in tests/released/. Beside them, scripts.tar.xz holds each release's scripts.
"""

import importlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import mujoco
import pytest
import torch
from helpers import ROOT, TINY, call, contents, learned, read_config, read_evals, sac
from released.archive import import_released, released_source

from benchmark import evaluate, report, upgrade

RELEASED = ROOT / "tests" / "released"
RUNS = [result.parent.relative_to(RELEASED).as_posix() for result in sorted(RELEASED.glob("*/*/result.json"))]
LATEST = "3ff24a3"  # its folders need no upgrade
CATEGORICAL = "format1/mtsac_mt-categorical"
STOPPED = "3ff24a3/sac_cw-stopped"  # in its second stage; a finished continual run cannot be extended
CONTINUABLE = [name for name in RUNS if name not in (CATEGORICAL, "3ff24a3/sac_cw")]


def release_and_script(name):
    release, folder = name.split("/")
    return release, folder.partition("-")[0]


def todays_script(name):
    return importlib.import_module(f"cleanmeta.{release_and_script(name)[1]}")


def copy_of(name, folder):
    """The folder as its release left it."""
    shutil.copytree(RELEASED / name, folder)
    if not name.startswith("format1"):
        (folder / "script.py").write_bytes(released_source(*release_and_script(name)))
    return folder


def edit_config(folder, run=(), **settings):
    config = read_config(folder) | settings
    config["run"].update(run)
    (folder / "config.json").write_text(json.dumps(config))


def read_result(folder):
    return json.loads((folder / "result.json").read_bytes())


def resume(script, folder, *flags):
    return script.train(script.parse_args([*map(str, flags), "--run-dir", str(folder), "--num-workers", "0"]))


def weights(folder):
    """The policy's networks that every release saved."""
    saved = torch.load(folder / "policy.pt")
    return {part: dict(saved[part]) for part in saved.keys() & {"actor", "policy", "model"}}


@pytest.fixture
def released_script(tmp_path, monkeypatch):
    return lambda name: import_released(*release_and_script(name), tmp_path, monkeypatch)


@pytest.mark.parametrize("name", CONTINUABLE)
def test_a_released_run_resumes_to_what_its_release_would_have_trained(tmp_path, released_script, name):
    if name.startswith("format1") and hasattr(mujoco.MjSpec, "delete"):
        pytest.skip("that release's own script, which gives the expected run, fails on this newer MuJoCo")
    theirs = copy_of(name, tmp_path / "theirs")
    budget = 2 * read_config(theirs)["total_timesteps"]
    expected = resume(released_script(name), theirs, "--config", theirs / "config.json", "--total-timesteps", budget)

    finished = copy_of(name, tmp_path / "runs/finished")
    stopped = copy_of(name, tmp_path / "runs/stopped")
    edit_config(stopped, total_timesteps=budget)
    (stopped / "result.json").unlink()
    (stopped / "evals.jsonl").write_text("".join(json.dumps(line) + "\n" for line in read_evals(stopped)[:-1]))
    if not name.startswith(LATEST):
        assert call(upgrade, tmp_path / "runs") == 0

    script = todays_script(name)
    tolerance = 1e-5 if name in ("format1/te_ppo_mt50", "format2/te_ppo_mt50") else 0  # those releases rounded differently
    assert resume(script, finished) == read_result(RELEASED / name)
    for folder, flags in ((finished, ["--total-timesteps", budget]), (stopped, [])):
        result = resume(script, folder, *flags)
        torch.testing.assert_close(weights(folder), weights(theirs), rtol=0, atol=tolerance)
        assert (result["env_steps"], result["return_by_task"]) == (expected["env_steps"], expected["return_by_task"])
        assert read_evals(folder)[0] == read_evals(RELEASED / name)[0]
        config = read_config(folder)
        original = read_config(RELEASED / name)
        assert (config["preset"], config["run"]["id"]) == (original["preset"], original["run"]["id"])
        assert config["run"]["code"][0]["sha256"] == original["run"].get("script_sha256")


def test_a_stopped_continual_run_resumes_to_what_its_release_would_have_trained(tmp_path, released_script):
    theirs = copy_of(STOPPED, tmp_path / "theirs")
    ours = copy_of(STOPPED, tmp_path / "ours")
    expected = resume(released_script(STOPPED), theirs)
    result = resume(todays_script(STOPPED), ours)
    assert learned(ours) == learned(theirs)
    for key in ("env_steps", "return_by_task", "when_learned", "learning_curves"):
        assert result[key] == expected[key]


@pytest.mark.parametrize("name", [name for name in RUNS if name.startswith(LATEST)])
def test_a_run_of_the_latest_release_scores_as_it_did_and_is_left_as_it_is(tmp_path, name):
    folder = copy_of(name, tmp_path / "run")
    before = contents(folder)
    config = read_config(folder)
    protocol = "--goals", config["final_eval_goals"], "--episode-length", config["eval_episode_length"]
    assert call(evaluate, folder, *protocol, "--json", tmp_path / "scores.json") == 0
    scores = json.loads((tmp_path / "scores.json").read_bytes())
    result = read_result(folder)
    expected = {"policy train": result["train"], "policy test": result["test"]} if "test" in result else {"policy": result}
    drift = 0 if mujoco.__version__ == config["run"]["versions"]["mujoco"] else 0.02  # versions simulate a little differently
    for label, recorded in expected.items():
        assert scores[label]["by_task"] == recorded["by_task"]
        assert scores[label]["return_by_task"] == pytest.approx(recorded["return_by_task"], rel=drift, abs=0.011)  # rounded
    assert call(upgrade, folder) == 0
    assert before.items() <= contents(folder).items()


def actions_of(agent):
    obs = torch.linspace(0, 0.6, 39).double().numpy()[None]
    if hasattr(agent, "adapt_action"):
        agent.init()
        return agent.adapt_action(obs)[0].tolist()
    return agent.eval_action(torch.tensor([[*obs[0], 0, 1]]).numpy()).tolist()


@pytest.mark.parametrize("name", RUNS)
def test_a_released_policy_acts_as_it_did(tmp_path, released_script, name):
    folder = copy_of(name, tmp_path / "run")
    expected = actions_of(released_script(name).load_agent(folder))
    if not name.startswith(("6b67535", LATEST)):  # those need no upgrade to load
        assert call(upgrade, folder) == 0
    assert actions_of(todays_script(name).load_agent(folder)) == expected


@pytest.mark.parametrize("release", ["format1", "format2", "6b67535", LATEST])
def test_released_runs_are_reported(tmp_path, capsys, release):
    runs = shutil.copytree(RELEASED / release, tmp_path / "runs", ignore=shutil.ignore_patterns("*-stopped"))
    if release == "format1":
        assert call(report, runs) == 2 and "upgrade.py" in capsys.readouterr().err
        assert call(upgrade, runs) == 0
    assert call(report, runs) == 0
    output = capsys.readouterr().out
    assert "Not counted" not in output and all(run.name.removesuffix("-categorical") in output for run in runs.iterdir())


def test_upgrading_changes_only_the_settings_keeps_the_earlier_ones_and_can_be_repeated(tmp_path):
    runs = shutil.copytree(RELEASED, tmp_path / "my runs")
    before = contents(runs)
    assert call(upgrade, *runs.glob("format1/*"), runs / "format2", runs) == 0
    after = contents(runs)
    for path, content in before.items():
        assert content == after[path] or (path.name, content) == ("config.json", after[path.with_name(upgrade.BACKUP)])
    assert call(upgrade, runs) == 0 and contents(runs) == after


@pytest.mark.parametrize("renames", [0, 1])
def test_an_interrupted_upgrade_leaves_the_run_as_it_was_and_can_be_finished(tmp_path, monkeypatch, renames):
    folder = copy_of("format1/mtsac_mt", tmp_path / "run")
    original = (folder / "config.json").read_bytes()
    allowed = [Path.replace] * renames

    def replace(path, target):
        if not allowed:
            raise KeyboardInterrupt
        allowed.pop()(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        assert call(upgrade, folder) == 130
    assert (folder / "config.json").read_bytes() == original
    assert call(upgrade, folder) == 0 and read_config(folder)["run"]["format"] == 2
    assert (folder / upgrade.BACKUP).read_bytes() == original and not list(folder.glob("*.partial"))


def test_a_format_1_run_keeps_its_preset_and_gets_its_departures_from_todays(tmp_path):
    folder = copy_of("format1/mtsac_mt", tmp_path / "run")
    assert call(upgrade, folder) == 0
    config = read_config(folder)
    departures = config["run"]["departures"]
    assert (config["preset"], config["run"]["script"]) == ("fast", "mtsac_mt.py")
    assert {"gamma": 0.99, "focus": 4.0, "rescue": False, "actor_width": 4}.items() <= departures.items()
    assert not {"n_step", "critic", "total_timesteps", "tasks", "device"} & departures.keys()
    resume(sac, folder, "--total-timesteps", 320)
    assert (read_config(folder)["preset"], read_config(folder)["run"]["departures"]) == ("fast", departures)


@pytest.mark.parametrize(("edit", "recorded"), [(b"", "mtsac_mt.py"), (b"# changed\n", "../mine.py")])
def test_only_an_exact_copy_of_a_released_script_counts_as_cleanmetas(tmp_path, edit, recorded):
    folder = copy_of("format1/mtsac_mt", tmp_path / "run")
    (tmp_path / "mine.py").write_bytes(released_source("format1", "mtsac_mt") + edit)
    edit_config(folder, run={"script": "../mine.py"})
    assert call(upgrade, folder) == 0
    assert (read_config(folder)["run"]["script"], read_config(folder)["rescue"]) == (recorded, False)


def test_a_categorical_run_trains_on_by_the_printed_commands(tmp_path, capsys, released_script):
    folder = copy_of(CATEGORICAL, tmp_path / "my run")
    assert call(upgrade, folder) == 0
    *_, fetch, train = capsys.readouterr().out.splitlines()
    assert "git show 6b67535:cleanmeta/mtsac_mt.py > old/mtsac_mt.py" in fetch
    assert shlex.split(train) == ["python", "old/mtsac_mt.py", "--run-dir", str(folder)]
    assert resume(released_script("6b67535/mtsac_mt"), folder, "--total-timesteps", 880)["env_steps"] == 880
    assert read_config(folder)["critic"] == "categorical"


def refusal_of(capsys, *flags):
    """MT-SAC's message, which must name no file that is missing."""
    capsys.readouterr()
    assert call(sac, *flags, "--num-workers", 0) == 2
    message = capsys.readouterr().err
    assert [path for path in re.findall(r"(?<!\S)/\S+\.(?:py|json|pt)", message) if not Path(path).exists()] == []
    return message


@pytest.mark.parametrize("release", ["format1", "6b67535"])
def test_an_upgraded_categorical_run_is_refused_for_its_critic(tmp_path, capsys, released_script, release):
    folder = tmp_path / "run"
    if release == "format1":
        copy_of(CATEGORICAL, folder)
    else:
        resume(released_script("6b67535/mtsac_mt"), folder, *TINY, "--critic", "categorical", "--total-timesteps", 160)
    assert call(upgrade, folder) == 0
    resuming = "--run-dir", folder, "--total-timesteps", 2000
    repeating = "--config", folder / "config.json", "--run-dir", tmp_path / "new"
    warm_starting = *TINY, "--init-from", folder, "--run-dir", tmp_path / "new"
    has_critics = "critics" in torch.load(folder / "policy.pt")
    for flags in (resuming, repeating, warm_starting) if has_critics else (resuming, repeating):
        message = refusal_of(capsys, *flags)
        assert "critic" in message and "upgrade.py" not in message and "task_axis" not in message
    if not has_critics:  # format 1 kept only the actor, which fits
        assert sac.train(sac.parse_args([*map(str, warm_starting), "--total-timesteps", "80"]))["env_steps"] == 80


def test_a_run_in_use_is_left_alone_and_the_others_are_upgraded(tmp_path, capsys):
    busy, old_and_busy, idle = (copy_of("format1/mtsac_mt", tmp_path / name) for name in "abc")
    old_lock = "import fcntl; file = open('.lock', 'w'); fcntl.lockf(file, fcntl.LOCK_EX); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        filelock.FileLock(busy / ".lock"),
        subprocess.Popen([sys.executable, "-c", old_lock], cwd=old_and_busy, **pipes) as old,
    ):
        old.stdout.readline()
        assert call(upgrade, tmp_path) == 2
        old.communicate(b"\n")
    assert capsys.readouterr().err.count("another process is using") == 2
    assert [read_config(folder)["run"]["format"] for folder in (busy, old_and_busy, idle)] == [1, 1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no runs in"),
        ("{", "not valid JSON"),
        ('{"gamma": 0.9}', "no valid benchmark"),
        ('{"benchmark": "mt10", "run": {"format": 3, "train_tasks": []}}', "format 3"),
    ],
)
def test_what_is_not_an_older_run_is_refused_and_kept(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "config.json").write_text(content)
    assert call(upgrade, tmp_path) == 2 and message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.glob("config*")] == ([content] if content else [])


def test_upgrade_needs_a_folder(capsys):
    assert call(upgrade) == 2 and "give one or more run folders" in capsys.readouterr().err


def test_a_run_of_today_is_left_as_it_is(finished, tmp_path, capsys):
    folder = shutil.copytree(finished, tmp_path / "run")
    before = contents(folder)
    assert call(upgrade, folder) == 0 and "already up to date" in capsys.readouterr().out
    assert contents(folder) == before

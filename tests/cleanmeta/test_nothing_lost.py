"""A run never costs a user a file or a result."""

import errno
import fcntl
import json
import os
import shutil
import stat

import pytest
import torch
from helpers import TINY, contents, learned, read_config, train

from cleanmeta import mtsac_mt as sac


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize("flags", ["--total-timesteps 1e15", "--buffer-size 1e13", "--device cuda:99", "--track"])
def test_a_refused_extension_touches_nothing(run, monkeypatch, flags):
    monkeypatch.setitem(sac.sys.modules, "wandb", None)
    before = contents(run)
    with pytest.raises((sac.Refusal, ImportError)):
        train(run, "--total-timesteps", 1600, *flags.split())
    assert contents(run) == before


def test_a_raised_budget_can_be_lowered_again(run, finished, monkeypatch):
    result = train(run)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(sac.SAC, "update", lambda self: sac.signal.raise_signal(sac.signal.SIGTERM))
        train(run, "--total-timesteps", "1e12")
    assert train(run)["return_by_task"] == result["return_by_task"]
    assert learned(run) == learned(finished)


def test_a_users_files_among_the_replay_stay(run):
    theirs = [run / "replay" / name for name in ("expert-demos.pt", "2024-01.pt", "1-2.pt.bak")]
    for path in theirs:
        path.write_text("mine")
    train(run, "--total-timesteps", 1360)
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert len(list((run / "replay").iterdir())) == 4


@pytest.mark.parametrize("name", [*sac.RESULT_FILES, sac.CHECKPOINT])
def test_a_file_in_a_folder_that_is_not_a_run_stays(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(sac.Refusal, match=name):
        train(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.glob("[!.]*")] == [(name, "{}")]


def test_an_unfinished_run_whose_checkpoint_was_deleted_is_refused(run):
    for name in ("checkpoint.pt", "result.json"):
        (run / name).unlink()
    before = contents(run)
    with pytest.raises(sac.Refusal, match="checkpoint.pt is missing"):
        train(run)
    assert contents(run) == before


@pytest.mark.parametrize("damage", [lambda path: path.write_text("x"), os.unlink], ids=["damaged", "missing"])
def test_a_policy_is_rebuilt_from_the_checkpoint(run, damage):
    before = contents(run)
    damage(run / "policy.pt")
    train(run)
    assert (run / "policy.pt").read_bytes() == before[run / "policy.pt"]


def test_a_run_that_diverged_before_its_first_checkpoint_frees_its_folder(finished, tmp_path):
    with pytest.raises(FloatingPointError, match="non-finite"):
        train(tmp_path, "--q-lr", "1e15", "--policy-lr", "1e15")
    train(tmp_path, "--q-lr", "2e-3", "--policy-lr", "2e-3")
    assert learned(tmp_path) == learned(finished)


def test_the_folder_is_synced_after_a_rename(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.append((stat.S_ISDIR(os.fstat(file).st_mode), (tmp_path / "a").exists()))
    )
    sac.write_atomically(tmp_path / "a", b"x")
    assert synced == [(False, False), (True, True)]


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_named_and_works(tmp_path, monkeypatch, capsys, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    train(tmp_path, "--total-timesteps", 80)
    assert "has no locks" in capsys.readouterr().err
    assert torch.load(tmp_path / "checkpoint.pt")["env_steps"] == 80


def test_default_folders_are_distinct_and_flat(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        sac.train(sac.parse_args([*TINY, "--exp-name", "ppo/lr", "--total-timesteps", "1"]))
    assert len(list(tmp_path.glob("runs/mt-custom__ppo_lr__1__*/result.json"))) == 2


@pytest.mark.parametrize("flags", ["--total-timesteps 1e9", "--total-timesteps 1e9 --final-eval-goals 1"])
def test_an_interrupted_extension_keeps_the_finished_result_and_its_policy(run, finished, monkeypatch, flags):
    update = sac.SAC.update

    def update_then_interrupt(learner):
        update(learner)
        if learner.updates > 100:
            sac.signal.raise_signal(sac.signal.SIGINT)

    monkeypatch.setattr(sac.SAC, "update", update_then_interrupt)
    with pytest.raises(SystemExit):
        train(run, *flags.split())
    (kept,) = run.glob("finished-800-*")
    for name in ("result.json", "policy.pt", "config.json", "evals.jsonl"):
        assert (kept / name).read_bytes() == (finished / name).read_bytes()
    assert sac.load_agent(kept).task_names == ["reach-v3", "push-v3"]
    with pytest.raises(sac.Refusal, match="finished-"):
        train(run)


def test_scoring_again_on_other_goals_keeps_the_first_result(run, finished):
    assert train(run, "--final-eval-goals", 1)["protocol"] == "multi-task/1-goals/12-steps"
    (kept,) = run.glob("finished-800-*/result.json")
    assert json.loads(kept.read_text())["protocol"] == "multi-task/2-goals/12-steps"


def test_a_run_that_died_before_its_first_checkpoint_keeps_its_settings(finished, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(sac.SAC, "update", lambda _: 1 / 0)
        train(tmp_path)
    sac.train(sac.parse_args(["--run-dir", str(tmp_path)]))
    assert learned(tmp_path) == learned(finished) and read_config(tmp_path)["tasks"] == ["reach-v3", "push-v3"]

"""A run never costs a user a file or a result."""

import errno
import fcntl
import os
import shutil
import stat

import pytest
import torch
from helpers import TINY, contents, learned, train

from cleanmeta import mtsac_mt as sac


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize("flags", ["--total-timesteps 1e15", "--buffer-size 1e13", "--device cuda:99", "--track", "--compile"])
def test_a_refused_extension_touches_nothing(run, monkeypatch, flags):
    monkeypatch.setitem(sac.sys.modules, "wandb", None)
    monkeypatch.setenv("CXX", "no-such-compiler")
    before = contents(run)
    with pytest.raises(sac.Refusal):
        train(run, "--total-timesteps", 1600, *flags.split())
    assert contents(run) == before


def test_a_raised_budget_can_be_lowered_again(run, finished, monkeypatch):
    result = train(run)
    with monkeypatch.context() as patch, pytest.raises(sac.Stopped):
        patch.setattr(sac.Learner, "update", lambda self: sac.signal.raise_signal(sac.signal.SIGTERM))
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


@pytest.mark.parametrize("name", sac.RUN_FILES)
def test_a_file_in_a_folder_that_is_not_a_run_stays(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(sac.Refusal, match=name):
        train(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.glob("[!.]*")] == [(name, "{}")]


def test_default_folders_are_distinct_and_flat(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sac.time, "time", lambda: 7.0)
    paths = [sac.RunFolder.new(sac.parse_args([*TINY, "--exp-name", "ppo/lr"])).path for _ in range(2)]
    assert list(map(str, paths)) == ["runs/mt-custom__ppo_lr__1__7", "runs/mt-custom__ppo_lr__1__8"]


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
    assert contents(run) == before


def test_a_run_that_diverged_before_its_first_checkpoint_frees_its_folder(finished, tmp_path, capsys):
    with pytest.raises(sac.Fault, match="non-finite"):
        train(tmp_path, "--q-lr", "1e15", "--policy-lr", "1e15")
    train(tmp_path)
    assert "starts again from step 0" in capsys.readouterr().err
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

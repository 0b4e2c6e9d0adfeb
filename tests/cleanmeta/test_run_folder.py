"""What a run writes, and how it stops, resumes and fails."""

import errno
import json
import os
import pty
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import termios
from unittest.mock import Mock

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from helpers import (
    SCRIPT,
    TINY,
    UNSCORED,
    call,
    contents,
    every_extendable_script,
    every_script,
    fixed_schedule,
    learned,
    read_config,
    read_evals,
    start,
    train,
    train_with,
    wait_for,
    wrap_envs,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cleanmeta import mtsac_mt as sac
from cleanmeta import te_ppo_mt50 as ppo

LONG = "--total-timesteps", 1360
INTERRUPTIBLE = "--total-timesteps", 4000  # lasts until a signal arrives


def logged(folder):
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def outcome(folder):
    """All that a run produced, apart from times."""
    curves = {
        tag: [step for step, _ in rows] if "time/" in tag or "SPS" in tag else rows for tag, rows in logged(folder).items()
    }
    return learned(folder), [row | {"wall_seconds": 0} for row in read_evals(folder)], curves


def workers_of(process):
    """Its forks. From Python 3.14 on, multiprocessing's resource tracker is a child too."""
    parent = psutil.Process(process.pid)
    return [child for child in parent.children() if child.cmdline() == parent.cmdline()]


def has_evaluated(folder):
    return lambda: (folder / "evals.jsonl").exists() and len(read_evals(folder)) >= 2


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    train(folder, *LONG)
    return outcome(folder)


@pytest.fixture(scope="module")
def unsignalled(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("unsignalled"), *INTERRUPTIBLE)
    return outcome(folder)


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_files(finished):
    config, result = (json.loads((finished / name).read_text()) for name in ("config.json", "result.json"))
    assert config.keys() == {*vars(sac.Args()), "run"}
    assert config["run"].keys() >= {"format", "train_tasks", "test_tasks", "goals_sha256", "versions", "hardware"}
    assert [row["env_steps"] for row in read_evals(finished)] == [240, 480, 720, 800]
    assert result.items() >= read_evals(finished)[-1].items()
    assert result["protocol"] == "multi-task/2-goals/12-steps"
    assert logged(finished).keys() >= {
        "charts/SPS",
        "charts/simulation_SPS",
        "success/push-v3",
        "return/push-v3",
        "time/learning",
    }
    assert all(torch.load(path, weights_only=True)["format"] == 2 for path in finished.rglob("*.pt"))


@pytest.mark.parametrize(
    "flags",
    ["--num-workers 1", "--eval-every 0", "--eval-every 80 --eval-goals 2", "--checkpoint-seconds 0", "--num-workers 3"],
)
def test_one_seed_gives_one_run(finished, tmp_path, flags):
    train(tmp_path, *flags.split())
    assert learned(tmp_path) == learned(finished)


def test_another_seed_gives_another_run(finished, tmp_path):
    train(tmp_path, "--seed", 2)
    assert learned(tmp_path)["learner"] != learned(finished)["learner"]


@pytest.mark.parametrize("first_budget", [80, 720, 800])
def test_a_larger_budget_extends_a_run(tmp_path, uninterrupted, first_budget):
    seconds = train(tmp_path, "--total-timesteps", first_budget)["wall_seconds"]
    assert train(tmp_path, *LONG)["wall_seconds"] > seconds
    assert outcome(tmp_path) == uninterrupted


def test_the_reference_preset_resumes_exactly(tmp_path):
    train(tmp_path / "a", "--preset", "reference", "--total-timesteps", 240)
    for name in "ab":
        train(tmp_path / name, "--preset", "reference")
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGKILL])
def test_resuming_after_a_signal(tmp_path, unsignalled, number):
    seconds = 0.1 if number == signal.SIGKILL else 999
    process = start(tmp_path, *INTERRUPTIBLE, "--checkpoint-seconds", seconds, start_new_session=True)
    wait_for(has_evaluated(tmp_path))
    workers = workers_of(process)
    os.kill(process.pid, number) if number == signal.SIGKILL else os.killpg(process.pid, number)
    output = process.communicate(timeout=60)[0]  # returns only when the workers, too, have closed the pipe
    assert not any(
        worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, 1)[1]
    )
    assert not (tmp_path / "result.json").exists()
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number and "Traceback" not in output
        assert torch.load(tmp_path / "checkpoint.pt")["env_steps"] >= 480
    train(tmp_path, *INTERRUPTIBLE)
    assert outcome(tmp_path) == unsignalled


def test_a_signal_abandons_an_evaluation_and_the_printed_command_resumes(tmp_path):
    flags = *TINY, "--final-eval-goals", "8", "--eval-episode-length", "500", "--eval-every", "0"
    process = subprocess.Popen([sys.executable, SCRIPT, *flags], cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    wait_for(lambda: list(tmp_path.glob("runs/mt-custom__mtsac_mt__1__*/policy.pt")))
    process.terminate()
    command = process.communicate(timeout=60)[0].splitlines()[-1]
    (folder,) = (tmp_path / "runs").iterdir()
    assert read_evals(folder) == []
    subprocess.run([*shlex.split(command), "--final-eval-goals", "1"], cwd=tmp_path, check=True)
    assert [row["env_steps"] for row in read_evals(folder)] == [800]


def test_a_folder_in_use_is_refused_and_a_dead_worker_ends_the_run(tmp_path):
    process = start(tmp_path, "--total-timesteps", "1e7", "--checkpoint-seconds", 0, "--num-workers", 1)
    try:
        wait_for(has_evaluated(tmp_path))
        with pytest.raises(sac.Refusal, match="is in use"):
            train(tmp_path, "--total-timesteps", "1e7")
        workers_of(process)[0].kill()
        output = process.communicate(timeout=60)[0]
    finally:
        process.kill()
    assert process.returncode == 1 and "died" in output and "Traceback" not in output
    assert sac.load_tensors(tmp_path / "checkpoint.pt")["env_steps"] >= 480


@pytest.mark.slow
def test_a_frozen_worker_does_not_block_a_stop(tmp_path):
    process = start(tmp_path, "--total-timesteps", "1e7", "--num-workers", 1)
    wait_for(has_evaluated(tmp_path))
    worker = workers_of(process)[0]
    try:
        worker.suspend()
        process.terminate()
        process.communicate(timeout=60)
    finally:
        process.kill()
    assert process.returncode == 143 and not worker.is_running()
    assert sac.load_tensors(tmp_path / "checkpoint.pt")["env_steps"] >= 480


@every_extendable_script
def test_settings_that_a_command_leaves_out_are_the_folders_own(script, tmp_path):
    flags = "--seed", 5, *UNSCORED, *fixed_schedule(script)
    steps = train_with(script, tmp_path / "a", *flags, "--total-timesteps", 160)["env_steps"]
    script.train(script.parse_args(["--run-dir", str(tmp_path / "a"), "--total-timesteps", str(steps + 1)]))
    script.train(script.Args(run_dir=str(tmp_path / "a"), total_timesteps=2 * steps))
    train_with(script, tmp_path / "b", *flags, "--total-timesteps", 2 * steps)
    assert learned(tmp_path / "a") == learned(tmp_path / "b")


def test_another_preset_or_script_is_refused_in_a_runs_folder(run):
    before = contents(run)
    with pytest.raises(sac.Refusal, match="--preset was fast, now reference"):
        train(run, "--preset", "reference")
    with pytest.raises(ppo.Refusal, match="under its own .*script.py"):
        train_with(ppo, run)
    assert contents(run) == before


def test_a_finished_run_is_left_alone(run):
    before = contents(run)
    assert train(run) == json.loads((run / "result.json").read_text())
    assert contents(run) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gamma 0.5 --seed 9", "--seed was 1, now 9, --gamma was 0.98, now 0.5"),
        ("--total-timesteps 80", "has trained for 800 steps"),
    ],
)
def test_other_settings_are_refused(run, flags, message):
    before = contents(run)
    with pytest.raises(sac.Refusal, match=message):
        train(run, *flags.split())
    assert contents(run) == before


@pytest.mark.parametrize("name", ["checkpoint.pt", "replay/*.pt"])
@pytest.mark.parametrize("damage", ["truncated", "flipped", "missing"])
def test_damage_is_refused_and_nothing_is_lost(run, name, damage):
    path = next(run.glob(name))
    content = bytearray(path.read_bytes())
    if damage == "flipped":
        content[len(content) // 2 : len(content) // 2 + 400] = b"\xff" * 400
    path.write_bytes(content[:-100] if damage == "truncated" else content)
    if damage == "missing":
        path.unlink()
    before = contents(run)
    with pytest.raises(sac.Refusal, match=f"{path.name}.*missing or damaged"):
        train(run, *LONG)
    assert contents(run) == before


def test_replay_chunks_are_written_once_and_dropped_when_stale(tmp_path, monkeypatch):
    written, write = [], sac.write_atomically
    monkeypatch.setattr(sac, "write_atomically", lambda path, content: (written.append(path), write(path, content)))
    train(tmp_path, "--checkpoint-seconds", 0)

    def episodes_in(paths):
        return sorted(tuple(map(int, path.name.split("-")[:2])) for path in paths if path.parent.name == "replay")

    assert episodes_in(written) == [(first, first + 4) for first in range(0, 40, 4)]
    assert episodes_in(tmp_path.glob("replay/*")) == [(first, first + 4) for first in range(20, 40, 4)]


def test_a_copy_that_relabels_stored_rewards_resumes_exactly(tmp_path, monkeypatch):
    store = sac.EpisodeStore.store

    def relabel_and_store(replay, episodes):
        replay.stored.reward[: replay.count] += 1
        store(replay, episodes)

    monkeypatch.setattr(sac.EpisodeStore, "store", relabel_and_store)
    train(tmp_path / "stopped", "--total-timesteps", 320, "--checkpoint-seconds", 0)
    for name in ("stopped", "whole"):
        train(tmp_path / name)
    assert learned(tmp_path / "stopped") == learned(tmp_path / "whole")


@pytest.mark.parametrize("failing", ["*-*.pt", "policy.pt", "checkpoint.pt", "result.json"])
def test_a_full_disk_keeps_the_last_checkpoint(run, uninterrupted, monkeypatch, failing):
    def fsync(descriptor):
        if [path for path in run.rglob(f"{failing}.partial") if "finished" not in path.parent.name]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        train(run, *LONG)
    assert not list(run.rglob("*.partial"))
    train(run, *LONG)
    assert outcome(run) == uninterrupted
    policy = torch.load(run / "policy.pt")["actor"]
    assert all(weights.tolist() == uninterrupted[0]["learner"][f"average.{name}"] for name, weights in policy.items())


def test_a_log_that_cannot_grow_ends_the_run_with_the_cause(tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    process = start(tmp_path, "--total-timesteps", "1e7", "--eval-every", 0, preexec_fn=limit_file_size)
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 1 and "File too large" in output and "Traceback" not in output


def test_a_non_finite_loss_keeps_the_last_checkpoint(run, monkeypatch):
    before = (run / "checkpoint.pt").read_bytes()
    sample = sac.Replay.sample
    monkeypatch.setattr(sac.Replay, "sample", lambda self: sample(self)._replace(reward=torch.tensor(np.nan)))
    with pytest.raises(FloatingPointError, match="non-finite"):
        train(run, *LONG, "--checkpoint-seconds", 0)
    assert (run / "checkpoint.pt").read_bytes() == before


@pytest.mark.slow
def test_tracking_offline(tmp_path):
    process = start(tmp_path, "--track", "--wandb-project-name", "a-project")
    assert process.wait(120) == 0, process.stdout.read()
    record = next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert all(text in record for text in (b"a-project", b"mt-custom__mtsac_mt", b"global_step", b"eval/success"))


@pytest.mark.slow
def test_a_tracked_run_stops_quietly_at_a_signal(tmp_path):
    process = start(tmp_path, "--track", "--total-timesteps", "1e7")
    wait_for(has_evaluated(tmp_path))
    process.terminate()
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 143 and "Traceback" not in output and "To resume" in output


def test_ctrl_c_while_a_run_is_set_up_exits_quietly(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sac, "make_env", lambda task, args: signal.raise_signal(signal.SIGINT))
    assert call(sac, "--benchmark", "mt50", "--run-dir", tmp_path / "run") == 130
    assert capsys.readouterr().err == "" and not (tmp_path / "run").exists()


def test_little_address_space_gives_a_run_or_one_line(tmp_path):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (2_000_000 * 1024,) * 2)

    process = start(tmp_path, "--tasks", "reach-v3", "--envs-per-task", 40, "--buffer-size", 800, preexec_fn=limit_memory)
    output = process.communicate(timeout=120)[0]
    if "Traceback" in output and "main()" not in output:
        pytest.skip("this build of PyTorch cannot be imported in 2 GB")
    assert "Traceback" not in output
    assert process.returncode == 0 or (process.returncode == 2 and "out of memory" in output)


@pytest.mark.parametrize(("granted", "workers"), [("2", 1), ("1", 0), ("", 15)])
def test_the_default_workers_fit_the_cores_that_slurm_grants(tmp_path, monkeypatch, granted, workers):
    monkeypatch.setattr(sac.joblib, "cpu_count", lambda: 64)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", granted)
    monkeypatch.setattr(sac, "Workers", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        sac.train(sac.Args(benchmark="reach-v3", envs_per_task=20, run_dir=str(tmp_path)))
    assert sac.Workers.call_args.args[1] == workers


@every_script
def test_save_every_keeps_policies_that_load_as_runs_and_changes_no_learning(script, tmp_path):
    train_with(script, tmp_path / "plain", *UNSCORED)
    train_with(script, tmp_path / "saved", *UNSCORED, "--save-every", 80)
    assert learned(tmp_path / "saved") == learned(tmp_path / "plain")
    kept = sorted((tmp_path / "saved").glob("step-*"), key=lambda folder: int(folder.name.removeprefix("step-")))
    results = [json.loads((folder / "result.json").read_text()) for folder in kept]
    assert len(kept) >= 2 and [folder.name for folder in kept] == [f"step-{result['env_steps']}" for result in results]
    for result in results:
        assert {task: np.mean(goals) for task, goals in result["by_goal"].items()} == pytest.approx(result["by_task"])
    assert script.load_agent(kept[0])
    assert (kept[0] / "policy.pt").read_bytes() != (tmp_path / "saved/policy.pt").read_bytes()


def test_a_kept_policy_is_that_of_a_run_with_that_budget(tmp_path):
    train(tmp_path / "long", "--save-every", 320)
    train(tmp_path / "short", "--total-timesteps", 320)
    kept, final = (torch.load(tmp_path / folder / "policy.pt") for folder in ("long/step-320", "short"))
    torch.testing.assert_close(kept, final, atol=0, rtol=0)


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(tmp_path):
    near, far = pty.openpty()
    termios.tcsetwinsize(far, (24, 120))
    subprocess.run([sys.executable, SCRIPT, *TINY, "--run-dir", tmp_path], stdout=far, stderr=far, check=True)
    screen = os.read(near, 65536).decode()
    assert "100%|" in screen and "success 0.0%" in screen


def test_logged_steps_are_real_and_all_goals_are_visited(tmp_path, monkeypatch):
    goals = []

    class Counting(gymnasium.Wrapper):
        def step(self, action):
            goals.append(self.unwrapped._last_rand_vec.tobytes())
            return self.env.step(action)

    wrap_envs(monkeypatch, sac, Counting, "training_env")
    monkeypatch.setattr(sac, "check_problem", lambda *_: {})
    flags = "--tasks reach-v3 --episode-length 4 --envs-per-task 20 --total-timesteps 1990 --eval-every 0 --num-workers 0"
    assert train(tmp_path, *flags.split())["env_steps"] == 2000 == len(goals) == logged(tmp_path)["steps/reach-v3"][-1][1]
    assert len(set(goals)) == 50


def test_a_newer_format_is_refused(run):
    config = read_config(run)
    (run / "config.json").write_text(json.dumps(config | {"run": config["run"] | {"format": 3}}))
    with pytest.raises(sac.Refusal, match="not of format 2"):
        train(run)


@pytest.mark.parametrize("part", [{"size": 0}, {"sizes": np.zeros(2)}, [0], 0])
def test_state_that_could_not_be_restored_is_refused_at_once(part):
    with sac.Run(sac.parse_args(TINY)) as run, pytest.raises(sac.Refusal, match="cannot restore counts"):
        run.keep(counts=part)


def test_resuming_under_another_mujoco_records_both_versions(run, monkeypatch):
    first, version = read_config(run)["run"]["versions"]["mujoco"], sac.metadata.version
    monkeypatch.setattr(sac.metadata, "version", lambda name: "9.9" if name == "mujoco" else version(name))
    train(run, "--total-timesteps", 880)
    code = read_config(run)["run"]["code"]
    assert [(part["versions"]["mujoco"], part["from_step"]) for part in code] == [(first, 0), ("9.9", 800)]

"""Machines other than this one: a GPU, cgroups, and what macOS and Windows lack."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import pytest
import torch
from helpers import ROOT, TINY, TINY_META_RL, every_script, learned, train_with
from pretend_gpu import CUDA, PretendGpu, on_gpu, tensors

from cleanmeta import mtsac_mt as sac


def test_the_pretend_gpu_catches_what_cuda_would():
    with PretendGpu():
        gpu, cpu = torch.ones(3, device=CUDA), torch.ones(3)
        assert (2 * gpu[cpu.long()] + cpu.to(gpu) + cpu.sum()).device == CUDA and gpu.cpu().numpy().sum() == 3
        for mistake in (
            lambda: gpu[1:].exp() + cpu[1:],
            lambda: cpu[gpu.long()],
            gpu.numpy,
            lambda: torch.nn.Linear(3, 1)(gpu),
        ):
            with pytest.raises((RuntimeError, TypeError), match="GPU"):
                mistake()


@every_script
@pytest.mark.parametrize("preset", ["fast", "reference"])
def test_training_resuming_and_evaluating_mix_no_devices_and_save_for_the_cpu(script, preset, tmp_path, monkeypatch):
    saved, devices, save, keep = [], set(), script.save_tensors, script.Run.keep

    def record_devices(run, replay=None, **parts):
        devices.update(
            weight.device for part in parts.values() if isinstance(part, torch.nn.Module) for weight in part.parameters()
        )
        keep(run, replay, **parts)

    monkeypatch.setattr(script, "choose_device", lambda name: CUDA)
    monkeypatch.setattr(script, "save_tensors", lambda path, content: (saved.extend(tensors(content)), save(path, content)))
    monkeypatch.setattr(script.Run, "keep", record_devices)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=10**10, name="GPU"))
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: torch.zeros(1))
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: None)
    with PretendGpu():
        for budget in (1, 160):
            result = train_with(script, tmp_path, "--preset", preset, "--total-timesteps", budget, "--num-workers", 0)
    assert result["env_steps"] >= 160 and devices == {CUDA}
    assert saved and not any(map(on_gpu, saved))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU works")
def test_a_gpu_that_is_visible_but_unusable(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert sac.choose_device("auto").type == "cpu" and "uses the CPU" in capsys.readouterr().err
    with pytest.raises(sac.Refusal, match="unusable"):
        sac.choose_device("cuda")


V1 = "4:cpu,cpuacct:/job/step\n3:memory:/job/step\n"
CGROUPS = {
    "v2 parent": (
        "0::/job/step\n",
        {"job/step/cpu.max": "max 100000", "job/cpu.max": "350000 100000", "job/memory.max": "1000"},
    ),
    "v2 container": ("0::/\n", {"cpu.max": "300000 100000", "memory.max": "1000"}),
    "v1": (
        V1,
        {f"cpu,cpuacct/{group}/cpu.cfs_period_us": "100000" for group in ("job", "job/step")}
        | {"cpu,cpuacct/job/cpu.cfs_quota_us": "300000", "cpu,cpuacct/job/step/cpu.cfs_quota_us": "-1"}
        | {"memory/job/memory.limit_in_bytes": "1000", "memory/job/step/memory.limit_in_bytes": str(2**63 - 4096)},
    ),
}


@pytest.mark.parametrize("layout", CGROUPS)
def test_the_limits_of_cgroups(tmp_path, monkeypatch, layout):
    listing, files = CGROUPS[layout]
    for name, text in {"proc/self/cgroup": listing, **{f"sys/fs/cgroup/{name}": text for name, text in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(sac, "Path", lambda path: Path(f"{tmp_path}{path}" if path.startswith(("/proc", "/sys")) else path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    assert sac.usable_cores() == 3
    sac.check_memory(1000, torch.device("cpu"), "replay", "--buffer-size")
    with pytest.raises(sac.Refusal):
        sac.check_memory(1001, torch.device("cpu"), "replay", "--buffer-size")


def test_without_unixs_names_every_script_imports_and_spawned_workers_give_the_same_run(finished, tmp_path):
    (tmp_path / "elsewhere.py").write_text("""
import os, signal, sys
import filelock, metaworld, psutil, torch  # these choose their ways by the platform, which is still Linux
sys.modules["fcntl"] = None
del os.fork, os.sysconf, os.sched_getaffinity, signal.SIGUSR2
import gymnasium, multiprocessing
from cleanmeta import mtsac_mt as sac, rl2_transformer_ml, te_ppo_mt50, template
lean, close = sac.make_env, sac.VectorEnv.close
sac.make_env = lambda task, args: gymnasium.Wrapper(lean(task, args)) if task == "push-v3" else lean(task, args)
sac.usable_cores = lambda: 2
sac.VectorEnv.close = lambda envs: (print(envs.workers), close(envs))
if __name__ == "__main__":
    sac.main()
    print(sac.load_agent("run").eval_action([[0] * 40 + [1]]).shape)
""")
    command, environment = [sys.executable, "elsewhere.py", *TINY, "--run-dir", "run"], os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "SpawnProcess" in done.stdout and "(1, 4)" in done.stdout, done.stdout + done.stderr
    assert learned(tmp_path / "run") == learned(finished)


def test_an_ascii_terminal(tmp_path):
    script, environment = (
        ROOT / "cleanmeta/rl2_transformer_ml.py",
        {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
    )
    for flags in (["--help"], [*TINY_META_RL, "--total-timesteps", "1", "--exp-name", "RL²"]):
        done = subprocess.run(
            [sys.executable, script, *flags], cwd=tmp_path, env=os.environ | environment, capture_output=True
        )
        assert done.returncode == 0 and b"Traceback" not in done.stderr, done.stderr


def test_a_spawned_worker_refuses_an_environment_that_it_cannot_rebuild(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sac, "make_env", lambda task, args: gymnasium.Wrapper(sac.lean_env(task)))
        sent = pickle.dumps(sac.make_task("reach-v3", True, sac.Args()))
        assert pickle.loads(sent).description
    with pytest.raises(SystemExit, match="imports another make_env"):
        pickle.loads(sent)

"""The images in a dataset of benchmark/demonstrations.py."""

import os
import subprocess
import sys
from contextlib import closing

import metaworld
import numpy as np
import pytest
from helpers import call, sac, wrap_envs
from playing import working_backend

from benchmark import demonstrations, video
from benchmark.common import simulator
from benchmark.filming import studio
from benchmark.filming.poses import pose_of
from benchmark.filming.rendering import View
from benchmark.filming.scenes import stock_scene

minari = pytest.importorskip("minari")
# Replays a dataset's first episode in stock Meta-World, and saves what env.render() shows of its last step.
STOCK_FRAMES = """
import sys, metaworld, minari, numpy as np
episode = minari.load_dataset("test-v0")[0]
benchmark = metaworld.MT1("drawer-open-v3", seed=42)
frames = {}
for camera in ("corner2", "gripperPOV"):
    env = benchmark.train_classes["drawer-open-v3"](render_mode="rgb_array", camera_name=camera, width=64, height=64)
    env.set_task(benchmark.train_tasks[0])
    env.reset()
    for action in episode.actions:
        env.step(action)
    frames[camera] = env.render()
    env.close()
np.savez(sys.argv[1], **frames)
"""


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    backend = working_backend()
    monkeypatch.setattr(demonstrations, "choose_backend", lambda: backend)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


def record(*flags, name="test-v0"):
    assert call(demonstrations, *flags, "--dataset-id", name) == 0
    return minari.load_dataset(name)


def distance(first, second):
    return np.abs(first.astype(int) - second).mean()


def test_images_lie_beside_the_same_states_and_follow_the_episode(capsys):
    flags = "--agent", "expert", "--benchmark", "mt-custom", "--tasks", "push-v3", "door-open-v3"
    flags += "--episodes", 3, "--episode-length", 20
    dataset = record(*flags, "--camera", "corner2,topview", "--size", 48)
    assert "3/3 [" in capsys.readouterr().err
    for episode, plain in zip(dataset, record(*flags, name="plain-v0"), strict=True):
        assert np.array_equal(episode.observations["state"], plain.observations)
        for camera in ("corner2", "topview"):
            frames = episode.observations[camera]
            assert (frames.shape, frames.dtype) == ((21, 48, 48, 3), np.uint8)
            assert distance(frames[0], frames[1]) < distance(frames[0], frames[-1])
    first, same_task, other_task = (episode.observations["topview"][0] for episode in dataset)
    assert distance(first, same_task) < distance(first, other_task)


@pytest.mark.slow
def test_images_are_stock_metaworlds_turned_upright(tmp_path):
    flags = "--agent", "expert", "--benchmark", "drawer-open-v3", "--episodes", 1, "--episode-length", 12
    ours = record(*flags, "--camera", "corner2", "gripperPOV", "--size", 64, "--shadows", "--lossless")[0].observations
    variables = os.environ | {"MUJOCO_GL": working_backend()}
    subprocess.run([sys.executable, "-c", STOCK_FRAMES, tmp_path / "stock.npz"], env=variables, check=True)
    stock = np.load(tmp_path / "stock.npz")
    assert distance(ours["corner2"][-1], stock["corner2"][::-1, ::-1]) < 1 < distance(ours["corner2"][-1], stock["corner2"])
    assert distance(ours["gripperPOV"][-1], stock["gripperPOV"]) < 1 < distance(ours["gripperPOV"][0], stock["gripperPOV"])


def with_blue_puck(env):
    env.model.geom("objGeom").rgba[:] = 0, 0, 1, 1
    env.model.geom("objGeom").size[0] = 0.08
    return env


def stock_with_blue_textures(env):
    stock = metaworld.ALL_V3_ENVIRONMENTS["push-v3"]()
    stock.model.tex_data.reshape(-1, 3)[:] = 0, 0, 255
    return stock


@pytest.mark.parametrize("change", [with_blue_puck, stock_with_blue_textures])
def test_images_show_the_scene_that_make_env_changed(finished, monkeypatch, change):
    wrap_envs(monkeypatch, sac, change)
    flags = "--tasks", "push-v3", "--episodes", 1, "--episode-length", 1, "--camera", "corner2"
    red, green, blue = record(finished, *flags)[0].observations["corner2"][0].astype(int).transpose(2, 0, 1)
    assert (blue > np.maximum(red, green) + 15).any()  # nothing in the stock scene is blue


def test_a_change_that_would_not_show_is_refused_in_a_dataset_and_named_in_a_video(
    finished, datasets, tmp_path, monkeypatch, capsys
):
    def with_larger_hidden_geom(env):
        env.model.geom_size[np.flatnonzero(env.model.geom_group > 2)[0]] *= 1.1
        return env

    wrap_envs(monkeypatch, sac, with_larger_hidden_geom)
    assert call(demonstrations, finished, "--dataset-id", "test-v0", "--camera", "corner2") == 2
    assert "the stock scene would not show" in capsys.readouterr().err and not list(datasets.iterdir())
    assert call(video, finished, "--tasks", "push-v3", "--steps", 1, "--size", 32, "--out", tmp_path / "videos") == 0
    assert "warning: make_env reshapes" in capsys.readouterr().err


def test_rendering_keeps_the_order_and_runs_only_a_little_ahead(monkeypatch, capfd):
    monkeypatch.setattr(studio, "usable_cores", lambda: 2)
    monkeypatch.setattr(studio, "POSES_PER_JOB", 2)
    args = simulator.Args()
    env = simulator.lean_env("reach-v3")
    (goal,) = simulator.draw_goals(simulator.make_env, "reach-v3", args, np.random.RandomState(0), 1)
    simulator.start_episode(env, args, simulator.Start("reach-v3", goal, 0))
    taken = []

    def takes():
        for number in range(12):
            taken.append(number)
            yield studio.Take(number, "reach-v3", [pose_of(env)] * (1 + number % 3))

    with closing(studio.Studio(working_backend(), View(("corner2",), 32))) as ours:
        ours.scenes["reach-v3"] = stock_scene(env)
        filmed = [(number, len(frames), len(taken)) for number, frames in ours.film(takes())]
    assert [(number, count) for number, count, _ in filmed] == [(number, 1 + number % 3) for number in range(12)]
    assert max(asked - number for number, _, asked in filmed) <= 5
    assert "Traceback" not in capfd.readouterr().err  # the processes end quietly


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--camera corner9", "one of topview, corner"),
        ("--camera state", "no camera 'state'"),
        ("--size 64", "add --camera"),
        ("--camera corner2 --size 16", "from 32 to 1024"),
        ("--camera corner2 --size 1024", "too much memory"),
    ],
)
def test_bad_flags_are_refused(finished, datasets, capsys, flags, message):
    assert call(demonstrations, finished, "--dataset-id", "test-v0", *flags.split()) == 2
    assert message in capsys.readouterr().err and not list(datasets.glob("*"))

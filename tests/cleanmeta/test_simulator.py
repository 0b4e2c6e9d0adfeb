"""The lean simulator against unmodified Meta-World."""

import multiprocessing
import pickle
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import metaworld
import mujoco
import numpy as np
import pytest
from helpers import ROOT, goals_of, started
from metaworld.policies import ENV_POLICY_MAP
from metaworld.utils import reward_utils
from scipy.spatial.transform import Rotation

from cleanmeta import mtsac_mt as sac


def stock_episodes(name, goals, show_goal, lengths, version="v2"):
    """(first observation, [(action, observation, reward, success), ...]) for each goal, under a noisy expert."""
    warnings.simplefilter("ignore")
    env, expert, rng = (
        metaworld.ALL_V3_ENVIRONMENTS[name](reward_function_version=version),
        ENV_POLICY_MAP[name](),
        np.random.default_rng(0),
    )
    episodes = []
    for goal, length in zip(goals, lengths, strict=True):
        env.set_task(
            metaworld.Task(name, pickle.dumps(dict(env_cls=type(env), rand_vec=goal, partially_observable=not show_goal)))
        )
        first = obs = env.reset()[0]
        steps = []
        for _ in range(length):
            action = expert.get_action(np.concatenate([obs[:36], env._target_pos])) + 0.2 * rng.normal(size=4)
            action = action.clip(-1.1, 1.1).astype(np.float32)  # a little out of range, which stock clips only in part
            obs, reward, _, _, info = env.step(action)
            steps.append((action, obs, float(reward), bool(info["success"])))
        episodes.append((first, steps))
    return episodes


@pytest.fixture(scope="module")
def stock_process():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield pool


def test_the_lean_environment_takes_stocks_tasks_and_has_its_time_limit():
    env, stock = sac.make_env("reach-v3", sac.Args()), metaworld.ALL_V3_ENVIRONMENTS["reach-v3"]()
    goal = metaworld.Task(
        "reach-v3",
        pickle.dumps(dict(env_cls=type(stock), rand_vec=np.array([0, 0.6, 0, 0, 0.9, 0.2]), partially_observable=False)),
    )
    env.set_task(goal)
    assert env.reset()[0][36:].tolist() == [0, 0.9, 0.2]
    assert [env.step(np.zeros(4, np.float32))[3] for _ in range(500)] == [False] * 499 + [True]
    with pytest.raises(AssertionError):
        sac.make_env("push-v3", sac.Args()).set_task(goal)


def vectors(stock_tasks):
    return np.concatenate([pickle.loads(task.data)["rand_vec"] for task in stock_tasks])


def test_scalar_helpers_equal_the_originals():
    for rotation in Rotation.random(300, rng=0):
        matrix = rotation.as_matrix()
        assert sac.FastRotation.from_matrix(matrix).as_quat() == pytest.approx(
            Rotation.from_matrix(matrix).as_quat(), abs=1e-12
        )
    for x, low, width, margin in np.random.default_rng(0).uniform(0, 1, (300, 4)).round(1):  # rounding hits the edges
        for sigmoid in ("gaussian", "long_tail"):
            arguments = x, (low, low + width), margin, sigmoid
            assert sac.scalar_tolerance(*arguments) == pytest.approx(reward_utils.tolerance(*arguments), abs=1e-12)


def test_nothing_in_metaworld_or_the_process_changes(finished):
    program = f"""
import os, signal, sys, metaworld, numpy, torch
def state():
    modules = [module for name, module in sys.modules.items() if name.startswith("metaworld")]
    spaces = [vars(module) for module in modules]
    spaces += [vars(value) for space in spaces for value in space.values() if isinstance(value, type)]
    return ([{{name: id(value) for name, value in space.items() if name != "__warningregistry__"}} for space in spaces],
            torch.get_num_threads(), torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(),
            signal.getsignal(signal.SIGTERM), os.listdir())
before = state()
from cleanmeta import mtsac_mt
mtsac_mt.load_agent({str(finished)!r})
mtsac_mt.goals_by_split(mtsac_mt.Args(tasks=("stick-push-v3", "door-open-v3")))
assert state() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


@pytest.mark.parametrize(
    ("version", "show_goal", "lengths"), [("v2", True, (200, 60)), ("v2", False, (80, 20)), ("v1", True, (120, 20))]
)
@pytest.mark.parametrize("name", sac.SUITES["mt50"])
def test_equals_stock_whatever_was_played_before(stock_process, name, version, show_goal, lengths):
    goals = sac.draw_goals(sac.make_env, name, sac.Args(), np.random.RandomState(7), 2)
    expected = stock_process.apply(stock_episodes, (name, goals, show_goal, lengths, version))
    env, args, plays = sac.lean_env(name, version), SimpleNamespace(show_goal=show_goal), []
    for index in (1, 0, 1):  # the last start comes from the memo, in a used environment
        first, steps = expected[index]
        obs = sac.start_episode(env, args, sac.Start(name, goals[index], 0))
        assert np.abs(obs - first).max() <= 1e-9 and obs[36:].any() == show_goal
        plays.append([])
        for action, stock_obs, stock_reward, stock_success in steps:
            obs, reward, _, _, info = env.step(action)
            assert np.abs(obs - stock_obs).max() <= 1e-9 and env.observation_space.contains(obs)
            assert (reward, info["success"]) == (pytest.approx(stock_reward, abs=1e-9, rel=1e-12), stock_success)
            plays[-1].append([*obs, reward])
    assert plays[0] == plays[2]  # to the bit, or a run would depend on which process had which environment


def test_a_sparse_reward_is_ten_on_a_success(stock_process):
    goals = goals_of("drawer-close-v3")
    ((_, steps),) = stock_process.apply(stock_episodes, ("drawer-close-v3", goals[:1], True, (150,)))
    env, _ = started("drawer-close-v3", goals[0], reward_function_version="sparse")
    rewards = [env.step(action)[1] for action, *_ in steps]
    assert rewards == [10 * success for *_, success in steps] and set(rewards) == {0, 10}


def drawn(*flags):
    return np.concatenate([goals.ravel() for goals in sac.goals_by_split(sac.parse_args(flags)).train.values()])


def test_a_suite_has_stocks_goals():
    assert np.array_equal(drawn("--benchmark", "mt10"), vectors(metaworld.MT10(seed=42).train_tasks))


def test_a_custom_set_has_the_goals_of_mt1_and_another_seed_has_others():
    names = ["box-close-v3", "soccer-v3"]
    stock = np.concatenate([vectors(metaworld.MT1(name, seed=3).train_tasks) for name in names])
    assert np.array_equal(drawn("--tasks", *names, "--goal-seed", "3"), stock)
    assert not np.array_equal(drawn("--tasks", *names, "--goal-seed", "4"), stock)


def test_bodies_geoms_and_forces_that_are_looked_up_by_name_are_stocks():
    lean, stock = sac.lean_env("push-v3"), metaworld.ALL_V3_ENVIRONMENTS["push-v3"]()
    for env in (lean, stock):
        sac.start_episode(env, sac.Args(), sac.Start("push-v3", goals_of("push-v3")[0], 0))
        for _ in range(30):
            env.step(np.array([0, 0, -1, 1], np.float32))
    assert lean.data.geom("objGeom").xpos == pytest.approx(stock.data.geom("objGeom").xpos, abs=1e-9)
    assert lean.data.body("obj").cfrc_ext == pytest.approx(stock.data.body("obj").cfrc_ext, abs=1e-6)
    assert lean.data.body("obj").cfrc_ext.any()


def test_the_models_of_mt50s_hundred_environments_fit_in_400_mb():
    assert 2 * sum(sac.lean_env(name).model.nbuffer for name in sac.SUITES["mt50"]) < 400e6


@pytest.mark.parametrize("mesh", ["eGripperBase", "l6"])
def test_a_ray_meets_the_wrist_where_it_does_in_stock(mesh):
    def distances(env):
        sac.start_episode(env, sac.Args(), sac.Start("reach-v3", goals_of("reach-v3")[0], 0))
        is_mesh = env.model.geom_type == int(mujoco.mjtGeom.mjGEOM_MESH)
        geom = np.flatnonzero(is_mesh & (env.model.geom_dataid == env.model.mesh(mesh).id) & (env.model.geom_contype > 0))[0]
        rng = np.random.default_rng(0)
        for direction in Rotation.random(200, rng=rng).apply([1, 0, 0]):
            start = env.data.geom_xpos[geom] - direction + rng.uniform(-0.05, 0.05, 3)
            yield mujoco.mj_rayMesh(env.model, env.data, geom, start, direction)

    lean = np.array(list(distances(sac.lean_env("reach-v3"))))
    stock = np.array(list(distances(metaworld.ALL_V3_ENVIRONMENTS["reach-v3"]())))
    assert lean == pytest.approx(stock, abs=1e-9)
    assert (stock >= 0).sum() > 20 and (stock < 0).any()  # some hit, and some miss


def test_a_task_with_a_model_file_of_its_own_equals_stock(tmp_path):
    stock_class = metaworld.ALL_V3_ENVIRONMENTS["push-v3"]
    assets = Path(metaworld.__file__).parent / "assets"
    for folder in ("objects", "scene", "textures"):
        (tmp_path / folder).symlink_to(assets / folder)
    own_file = tmp_path / "my tasks/push.xml"
    own_file.parent.mkdir()
    own_file.write_text((assets / "sawyer_xyz/sawyer_push_v3.xml").read_text().replace('mass=".75"', 'mass="2"'))
    own_class = type("OwnPush", (stock_class,), {"model_name": str(own_file)})
    plays = []
    for env in sac.lean_env(own_class), own_class():
        sac.start_episode(env, sac.Args(), sac.Start("push-v3", goals_of("push-v3")[0], 0))
        plays.append([env.step(np.array([0, 0.1, -1, 1], np.float32))[0] for _ in range(40)])
        assert env.model.body("obj").mass == 2
    assert np.abs(np.subtract(*plays)).max() <= 1e-9

"""Whatever `make_env` returns plays as it would in a plain Gymnasium loop, or is refused."""

import pickle
import random
from contextlib import closing

import gymnasium
import metaworld
import numpy as np
import pytest
import torch
from helpers import edited_copy, every_script, learned, read_config, read_evals, train, train_with
from metaworld import env_dict

from cleanmeta import mtsac_mt as sac

StockPush = metaworld.ALL_V3_ENVIRONMENTS["push-v3"]


class Impatient(StockPush):
    """Overrides `step`, reads the step count, and keeps state."""

    def reset(self, **options):
        self.best = 0.0
        return super().reset(**options)

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        gain, self.best = reward - self.best, max(self.best, reward)
        return obs, gain - self.curr_path_length, terminated, truncated, info


class Smoothed(gymnasium.Wrapper):
    """Keeps the caller's action, and sets a mass that depends on the goal."""

    def reset(self, **options):
        env, self.previous = self.unwrapped, np.zeros(4, np.float32)
        env.model.body("hand").mass[:] = 1 + 100 * abs(env._last_rand_vec[0])
        return super().reset(**options)

    def step(self, action):
        mean, self.previous = (action + self.previous) / 2, action
        obs, reward, *rest = super().step(mean)
        return obs, reward - self.unwrapped.curr_path_length, *rest


class Noisy(gymnasium.RewardWrapper):
    """Draws from every generator that a user might reach for, and counts across episodes."""

    steps = 0

    def reward(self, reward):
        self.steps += 1
        return self.steps + self.np_random.random() + np.random.rand() + random.random() + torch.rand(()).item()


def retuned(env):
    env.action_scale *= 2
    return env


def reweighted(env):
    env.model.opt.gravity[2] = 5
    return env


CHANGES = {
    "stock": lambda build: StockPush(),
    "subclass": lambda build: Impatient(),
    "wrapper": lambda build: Smoothed(build()),
    "attribute": lambda build: retuned(build()),
    "model": lambda build: reweighted(build()),
}


def change_envs(monkeypatch, change, script=sac):
    make_env = script.make_env
    monkeypatch.setattr(script, "make_env", lambda task, args: change(lambda: make_env(task, args)))


def plain_loop(env, goal, actions):
    data = {"env_cls": StockPush, "rand_vec": goal, "partially_observable": False}
    env.unwrapped.set_task(metaworld.Task("push-v3", pickle.dumps(data)))
    env.reset()
    steps = [env.step(action.copy()) for action in actions]
    return np.array([[*obs, reward] for obs, reward, *_ in steps])


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_environment_gives_what_a_plain_loop_on_stock_metaworld_gives(monkeypatch, name):
    change_envs(monkeypatch, CHANGES[name])
    tasks, goals = sac.make_tasks(["push-v3"], 0, True, False)
    actions = np.random.default_rng(0).uniform(-1, 1, (2, 12, 4)).astype(np.float32)
    expected = [plain_loop(CHANGES[name](StockPush), goals[0][row], actions[row]) for row in range(2)]
    assert tasks[0].description
    for workers in (2, 0):
        with closing(sac.VectorEnv(tasks, goals, 2, workers)) as envs:
            envs.reset(np.zeros(2, int), np.arange(2))
            for step in range(12):
                envs.step_async(actions[:, step])
                obs, rewards, _ = envs.step_wait()
                assert np.column_stack([obs, rewards]) == pytest.approx(np.array(expected)[:, step], abs=1e-9)


def test_a_class_that_replaces_metaworlds_or_is_patched_takes_effect(monkeypatch):
    monkeypatch.setitem(env_dict.ALL_V3_ENVIRONMENTS, "push-v3", Impatient)
    monkeypatch.setattr(env_dict.ALL_V3_ENVIRONMENTS["reach-v3"], "compute_reward", lambda *_: (-1.0, 1.0, 0.0))
    for task, goals in zip(*sac.make_tasks(["push-v3", "reach-v3"], 0, True, False), strict=True):
        assert task.step(task.reset(goals[0]), np.zeros(4, np.float32))[0] == pytest.approx(-1, abs=0.2)


def test_changed_goals_reach_the_workers():
    tasks, goals = sac.make_tasks(["reach-v3"], 0, True, False)
    with closing(sac.VectorEnv(tasks, goals, 1, 1)) as envs:
        goals[0][0, 3:] = 0.05, 0.85, 0.25
        envs.reset(np.zeros(1, int), np.zeros(1, int))
        envs.step_async(np.zeros((1, 4)))
        assert envs.pipes[0].poll(60)
        assert envs.step_wait()[0][0, 36:].tolist() == [0.05, 0.85, 0.25]


@every_script
def test_a_wrapper_that_does_nothing_gives_the_same_run_and_is_recorded(script, tmp_path, monkeypatch):
    bare = train_with(script, tmp_path / "bare", "--total-timesteps", 192, "--eval-every", 0)
    change_envs(monkeypatch, lambda build: gymnasium.Wrapper(build()), script)
    wrapped = train_with(script, tmp_path / "wrapped", "--total-timesteps", 192, "--eval-every", 0)
    assert learned(tmp_path / "bare") == learned(tmp_path / "wrapped") and bare["return"] == wrapped["return"]
    environments = [read_config(tmp_path / name)["run"]["environment"] for name in ("bare", "wrapped")]
    assert environments == [None, "changed <Wrapper<SawyerReachEnvV3>>"]


def test_a_random_wrapper_with_state_gives_one_run_whatever_the_workers_and_evaluations(tmp_path, monkeypatch):
    change_envs(monkeypatch, lambda build: Noisy(build()))
    train(tmp_path / "a", "--total-timesteps", 240, "--num-workers", 0, "--eval-every", 0)
    train(tmp_path / "b", "--total-timesteps", 240, "--eval-every", 80)
    assert learned(tmp_path / "a") == learned(tmp_path / "b")
    returns = [read_evals(tmp_path / name)[-1]["return"] for name in "ab"]
    assert returns[0] == returns[1] == pytest.approx(sum(range(13)) + 12 * 2, abs=5)  # from new environments


def test_an_evaluation_stops_where_the_environment_ends_an_episode(tmp_path, monkeypatch):
    def limited(build):
        return gymnasium.wrappers.TimeLimit(gymnasium.wrappers.TransformReward(build(), lambda _: 1.0), 20)

    change_envs(monkeypatch, limited)
    assert train(tmp_path, "--total-timesteps", 80, "--eval-episode-length", 30)["return"] == 20


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda build: None, [], "must return a Gymnasium environment"),
        (lambda build: gymnasium.wrappers.TimeAwareObservation(gymnasium.wrappers.TimeLimit(build(), 99)), [], "39 observed"),
        (lambda build: gymnasium.wrappers.TimeLimit(build(), 7), [], "ended an episode early"),
        (lambda build: StockPush(), ["--reward-function-version", "sparse"], "ignores --reward-function-version"),
    ],
)
def test_what_cannot_take_effect_is_refused(tmp_path, monkeypatch, change, flags, message):
    change_envs(monkeypatch, change)
    with pytest.raises(sac.Refusal, match=message):
        train(tmp_path, "--tasks", "push-v3", *flags)


@pytest.mark.parametrize(("train_goals", "distinct", "known"), [("3", 3, 3), ("fresh", 40, 0)])
def test_train_goals(tmp_path, monkeypatch, train_goals, distinct, known):
    seen, start = set(), sac.VectorEnv.start

    def record(envs, task_ids, goals, training_seed=None):
        seen.update(goal.tobytes() for goal in goals if training_seed is not None)
        return start(envs, task_ids, goals, training_seed)

    monkeypatch.setattr(sac.VectorEnv, "start", record)
    train(tmp_path, "--tasks", "reach-v3", "--episode-length", 2, "--total-timesteps", 80, "--train-goals", train_goals)
    goals = sac.make_tasks(["reach-v3"], 42, True, False)[1][0]
    assert (len(seen), sum(goal.tobytes() in seen for goal in goals[:3])) == (distinct, known)


@every_script
def test_other_rewards_and_fresh_goals_train_and_resume_exactly(script, tmp_path):
    flags = "--reward-function-version", "v1", "--train-goals", "fresh", "--eval-every", 0, "--tasks", "reach-v3"
    train_with(script, tmp_path / "a", *flags, "--total-timesteps", 1, "--num-workers", 0)
    results = [train_with(script, tmp_path / name, *flags, "--total-timesteps", 144) for name in "ab"]
    assert learned(tmp_path / "a") == learned(tmp_path / "b")
    assert results[0]["return"] == results[1]["return"] and read_config(tmp_path / "a")["run"]["environment"] is None


def test_the_shipped_lean_environment_counts_as_bare():
    assert sac.lean_checksum() == sac.LEAN_CHECKSUM, "check that SharedTask still holds, then update LEAN_CHECKSUM"


def test_an_edit_or_a_patch_of_the_lean_environment_counts_as_a_change(tmp_path, monkeypatch):
    counting = (
        "        if self.sparse:\n",
        "        self.steps = reward = getattr(self, 'steps', 0) + 1\n        if self.sparse:\n",
    )
    copy = edited_copy(sac, tmp_path / "mine.py", counting)
    tasks, goals = copy.make_tasks(["reach-v3"], 0, True, False)
    with closing(copy.VectorEnv(tasks, goals, 2, 1)) as envs:
        envs.reset(np.zeros(2, int), np.arange(2))
        for step in range(1, 9):
            envs.step_async(np.zeros((2, 4)))
            assert envs.step_wait()[1].tolist() == [step, step]
    assert tasks[0].description
    monkeypatch.setattr(sac.LeanEnv, "touching_object", lambda *_: True)
    assert sac.make_task("reach-v3", True, sac.Args()).description

"""The user's own problem: whatever `make_env` returns plays as in a plain Gymnasium loop, or is refused."""

import json
import os
import pickle
from contextlib import closing

import gymnasium
import metaworld
import numpy as np
import pytest
from gymnasium import wrappers
from helpers import (
    META_RL,
    UNSCORED,
    cw,
    every_extendable_script,
    every_script,
    fixed_schedule,
    goals_of,
    learned,
    on_each,
    read_config,
    read_evals,
    rl2,
    train,
    train_with,
    wrap_envs,
)
from metaworld.wrappers import AutoTerminateOnSuccessWrapper, RandomTaskSelectWrapper

from cleanmeta import mtsac_mt as sac

StockPush, StockReach = (metaworld.ALL_V3_ENVIRONMENTS[name] for name in ("push-v3", "reach-v3"))
BRIEF = "--total-timesteps", 192, "--eval-every", 0


class Impatient(StockPush):
    """Overrides `step` and `set_xyz_action`, reads the step count, and keeps state."""

    def reset(self, **options):
        self.best = 0.0
        return super().reset(**options)

    def set_xyz_action(self, action):
        super().set_xyz_action(action / 2)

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


def retuned(env):
    env.action_scale *= 2
    return env


def reweighted(env):
    env.model.opt.gravity[2] = 5
    return env


CHANGES = {
    "stock": lambda build: StockPush(),
    "subclass": lambda build: build(Impatient),
    "wrapper": lambda build: Smoothed(build(StockPush)),
    "attribute": lambda build: retuned(build(StockPush)),
    "model": lambda build: reweighted(build(StockPush)),
}


def plain_loop(env, goal, actions):
    data = {"env_cls": StockPush, "rand_vec": goal, "partially_observable": False}
    env.unwrapped.set_task(metaworld.Task("push-v3", pickle.dumps(data)))
    env.reset()
    steps = [env.step(action.copy()) for action in actions]
    return np.array([[*obs, reward] for obs, reward, *_ in steps])


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_environment_is_named_and_gives_what_a_plain_loop_on_stock_metaworld_gives(monkeypatch, name):
    monkeypatch.setattr(sac, "make_env", lambda task, args: CHANGES[name](sac.lean_env))
    goals, actions = goals_of("push-v3")[:2], np.random.default_rng(0).uniform(-1, 1, (2, 12, 4)).astype(np.float32)
    expected = np.array([plain_loop(CHANGES[name](lambda cls: cls()), goals[row], actions[row]) for row in range(2)])
    assert sac.check_problem(sac.Args(), {"push-v3": goals})["environment"].startswith("changed")
    for num_workers in (1, 0):
        with closing(sac.Workers(sac.Simulator(sac.make_env, sac.training_env, sac.Args()), num_workers)) as workers:
            envs = sac.VectorEnv(workers)
            envs.start([("push-v3", goal, 0) for goal in goals], 12)
            for step in range(12):
                envs.step_async(actions[:, step])
                assert np.column_stack(envs.step_wait()) == pytest.approx(expected[:, step], abs=1e-9)


def test_a_class_that_replaces_metaworlds_or_is_patched_takes_effect_and_is_named(monkeypatch):
    monkeypatch.setitem(metaworld.ALL_V3_ENVIRONMENTS, "push-v3", Impatient)
    monkeypatch.setattr(StockReach, "compute_reward", lambda *_: (-1.0, 1.0, 0.0))
    for task in ("push-v3", "reach-v3"):
        env, goals = sac.lean_env(task), goals_of(task)
        sac.start_episode(env, sac.Args(), sac.Start(task, goals[0], 0))
        assert env.step(np.zeros(4, np.float32))[1] == pytest.approx(-1, abs=0.2)
        assert sac.check_problem(sac.Args(), {task: goals})["environment"]


def test_the_stock_environment_is_recognised_however_its_settings_were_read(monkeypatch):
    monkeypatch.setattr(sac, "make_env", lambda task, args: sac.lean_env(task, json.loads('"v2"')))
    assert sac.check_problem(sac.Args(), {"push-v3": goals_of("push-v3")})["environment"] is None


def test_the_digest_tells_problems_apart(monkeypatch):
    def digest(limit):
        monkeypatch.setattr(sac, "make_env", lambda task, args: wrappers.TimeLimit(sac.lean_env(task), limit))
        return sac.check_problem(sac.Args(), {"push-v3": goals_of("push-v3")})["environment_sha256"]

    assert digest(20) == digest(20) != digest(30)


@every_script
def test_a_wrapper_that_does_nothing_gives_the_same_run_and_is_recorded(script, tmp_path, monkeypatch):
    bare = train_with(script, tmp_path / "bare", *BRIEF)
    wrap_envs(monkeypatch, script, gymnasium.Wrapper)
    wrapped = train_with(script, tmp_path / "wrapped", *BRIEF)
    assert learned(tmp_path / "bare") == learned(tmp_path / "wrapped") and bare["return"] == wrapped["return"]
    records = [read_config(tmp_path / name)["run"] for name in ("bare", "wrapped")]
    assert records[0]["environment"] is None and "changed <Wrapper<" in records[1]["environment"]
    assert [(record["training_environment"], record["repeatable"]) for record in records] == [(None, True)] * 2


@every_script
def test_training_env_is_for_training_only(script, tmp_path, monkeypatch):
    wrap_envs(monkeypatch, script, lambda env: wrappers.TransformReward(env, lambda _: 1.0))
    wrap_envs(monkeypatch, script, lambda env: wrappers.TransformReward(env, lambda _: 0.25), "training_env")
    logged = []
    monkeypatch.setattr(script.Logger, "write", lambda _, metrics, step: logged.append(metrics.get("charts/episodic_return")))
    assert train_with(script, tmp_path, *BRIEF, "--episode-length", 12)["return"] == 12 and 3 in logged
    assert read_config(tmp_path)["run"]["training_environment"].count("TransformReward") == 2


class RandomStart(gymnasium.Wrapper):
    def reset(self, **options):
        self.unwrapped.hand_init_pos = np.array([0, 0.6, 0.2]) + self.np_random.uniform(-0.05, 0.05, 3)
        return self.env.reset(**options)


def test_a_random_wrapper_gives_one_run_whatever_the_workers_evaluations_and_interruptions(tmp_path, monkeypatch):
    wrap_envs(monkeypatch, sac, RandomStart)
    train(tmp_path / "a", "--total-timesteps", 80, "--eval-every", 0)
    train(tmp_path / "a", "--total-timesteps", 240, "--eval-every", 0)
    train(tmp_path / "b", "--total-timesteps", 240, "--num-workers", 2, "--eval-every", 80)
    assert learned(tmp_path / "a") == learned(tmp_path / "b")
    assert read_evals(tmp_path / "a")[-1]["return_by_task"] == read_evals(tmp_path / "b")[-1]["return_by_task"]


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeReward, lambda env: wrappers.TransformReward(env, np.random.normal)])
def test_rewards_may_depend_on_earlier_episodes_and_that_is_recorded(tmp_path, monkeypatch, wrapper):
    wrap_envs(monkeypatch, sac, wrapper, "training_env")
    train(tmp_path, *BRIEF)
    about = read_config(tmp_path)["run"]
    assert (about["repeatable"], about["environment"]) == (False, None)


OTHER_GOALS = goals_of("reach-v3", 5)


def other_goals(env):
    task = {"env_cls": StockReach.__base__, "partially_observable": False}
    goals = [metaworld.Task("", pickle.dumps(task | {"rand_vec": goal})) for goal in OTHER_GOALS]
    return RandomTaskSelectWrapper(env, goals)


class MovesTarget(gymnasium.Wrapper):
    def reset(self, **options):
        result = self.env.reset(**options)
        self.unwrapped._target_pos = self.np_random.uniform(0.1, 0.3, 3)
        return result


class NoSuccess(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {}


def observed(env, change, size=39):
    return wrappers.TransformObservation(env, change, gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float64))


UNSCORABLE = {
    "normalised": (wrappers.NormalizeObservation, "depend on earlier episodes.*normalise with"),
    "global noise": (lambda env: observed(env, lambda obs: np.random.normal(obs)), "self.np_random"),
    "redrawn goal": (other_goals, "draws its own goals"),
    "moved target": (MovesTarget, "draws its own goals"),
    "no success": (NoSuccess, r'info\["success"\]'),
    "undeclared size": (lambda env: observed(env, lambda obs: np.append(obs, 0)), "gives 40 numbers"),
    "dict": (lambda env: wrappers.TimeAwareObservation(wrappers.TimeLimit(env, 99), flatten=False), "in a Box"),
    "shifted": (lambda env: observed(env, lambda obs: np.roll(obs, 3)), "--features raw"),
    "nothing": (lambda env: None, "must give a Meta-World task"),
    "actions from 0 to 1": (lambda env: wrappers.RescaleAction(env, 0, 1), "policies act from -1 to 1"),
    "actions up to 10": (lambda env: wrappers.RescaleAction(env, -10, 10), "policies act from -1 to 1"),
    "pixels": (lambda env: observed(env, lambda obs: np.resize(obs, 64) * 0 + 128, 64), "--features raw|same size"),
    "numbers first": (lambda env: observed(env, lambda obs: np.append([1, 2, 3], obs), 42), "--features raw|same size"),
}


@on_each([sac, rl2, cw])  # the check is one shared block, which meets three kinds of benchmark
@pytest.mark.parametrize("builder", ["make_env", "training_env"])
@pytest.mark.parametrize("name", UNSCORABLE)
def test_what_cannot_give_a_true_score_is_refused_before_anything_is_written(script, tmp_path, monkeypatch, name, builder):
    wrapper, message = UNSCORABLE[name]
    wrap_envs(monkeypatch, script, wrapper, builder)
    with pytest.raises(script.Refusal, match=message):
        train_with(
            script, tmp_path / "run", "--tasks", "reach-v3", *(["--test-tasks", "push-v3"] if script in META_RL else [])
        )
    assert not (tmp_path / "run").exists()


def check(monkeypatch, wrapper, task="push-v3", **settings):
    wrap_envs(monkeypatch, sac, wrapper)
    return sac.check_problem(sac.Args(tasks=(task,), **settings), {task: goals_of(task)})


class Noisy(gymnasium.ObservationWrapper):
    def __init__(self, env, std):
        super().__init__(env)
        self.std = std

    def observation(self, obs):
        return obs + self.np_random.normal(0, self.std, obs.shape)


HARMLESS = {
    "slight noise": lambda env: Noisy(env, 0.005),
    "heavy noise": lambda env: Noisy(env, 0.3),
    "float32": lambda env: wrappers.DtypeObservation(env, np.float32),
    "flattened": wrappers.FlattenObservation,
    "time appended": lambda env: wrappers.TimeAwareObservation(wrappers.TimeLimit(env, 99)),
    "delayed": lambda env: wrappers.DelayObservation(env, 1),
    "clipped actions": wrappers.ClipAction,
    "sticky actions": lambda env: wrappers.StickyAction(env, 0.25),
    "rescaled and back": lambda env: wrappers.RescaleAction(wrappers.RescaleAction(env, 0, 1), -1, 1),
    "skipped frames": lambda env: wrappers.MaxAndSkipObservation(env, 2),
    "clipped rewards": lambda env: wrappers.ClipReward(env, 0, 1),
    "statistics": wrappers.RecordEpisodeStatistics,
    "order enforced": wrappers.OrderEnforcing,
    "rounded": lambda env: observed(env, lambda obs: obs.round(2)),
}
ANOTHER_LAYOUT = {
    "in centimetres": lambda env: observed(env, lambda obs: 100 * obs),
    "reversed": lambda env: observed(env, lambda obs: obs[::-1]),
    "goal first": lambda env: observed(env, lambda obs: np.roll(obs, 3)),
    "goal from the hand": lambda env: observed(env, lambda obs: np.append(obs[:36], obs[36:] - obs[:3])),
    "squashed": lambda env: observed(env, np.tanh),
    "standardised": lambda env: observed(env, lambda obs: (obs - 0.3) / 0.2),
    "as an image": lambda env: wrappers.ReshapeObservation(observed(env, lambda obs: np.resize(obs[3:], 64), 64), (8, 8)),
}
OTHER_ACTIONS = {
    "one axis": lambda env: wrappers.RescaleAction(env, np.float32([-1, -1, -1, 0]), np.float32([1, 1, 1, 1])),
    "half": lambda env: wrappers.RescaleAction(env, -0.5, 0.5),
    "discrete": lambda env: wrappers.TransformAction(env, lambda action: action - 1, gymnasium.spaces.MultiDiscrete([3] * 4)),
    "whole numbers": lambda env: wrappers.TransformAction(env, np.float32, gymnasium.spaces.Box(-1, 1, (4,), int)),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_wrapper_that_keeps_the_layout_passes(monkeypatch, name):
    assert check(monkeypatch, HARMLESS[name])["environment"].startswith("changed")


@pytest.mark.parametrize("name", ANOTHER_LAYOUT)
def test_another_layout_passes_only_with_raw_features(monkeypatch, name):
    assert check(monkeypatch, ANOTHER_LAYOUT[name], features="raw")["environment"]
    with pytest.raises(sac.Refusal, match="--features raw"):
        check(monkeypatch, gymnasium.Wrapper)


@pytest.mark.parametrize("name", OTHER_ACTIONS)
def test_any_other_action_space_is_refused(monkeypatch, name):
    with pytest.raises(sac.Refusal, match="policies act from -1 to 1"):
        check(monkeypatch, OTHER_ACTIONS[name])


@pytest.mark.parametrize("features", ["relative", "raw"])
def test_a_goal_that_is_clipped_to_copied_bounds_is_shown_or_refused(monkeypatch, features):
    def clipped(env):
        env = wrappers.DtypeObservation(env, np.float32)
        low, high = env.observation_space.low.copy(), env.observation_space.high.copy()
        return observed(env, lambda obs: obs.clip(low, high))

    assert check(monkeypatch, clipped, "reach-v3", features=features)["environment"]
    with pytest.raises(sac.Refusal, match="blanks the goal.*lean_env"):
        check(monkeypatch, lambda _: clipped(StockReach()), "reach-v3", features=features)


def test_metaworlds_own_gym_id_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sac, "make_env", lambda task, args: gymnasium.make("Meta-World/MT1", env_name=task, seed=0))
    monkeypatch.setattr(metaworld, "_N_GOALS", 2)  # each takes a slow reset
    with pytest.raises(sac.Refusal, match="draws its own goals"):
        train(tmp_path, "--tasks", "reach-v3")


def test_a_reward_version_that_make_env_ignores_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sac, "make_env", lambda task, args: sac.lean_env(task))
    with pytest.raises(sac.Refusal, match="ignores --reward-function-version"):
        train(tmp_path, "--reward-function-version", "sparse")


def test_relative_features_refuse_fewer_numbers_than_metaworlds(tmp_path, monkeypatch):
    wrap_envs(monkeypatch, sac, lambda env: observed(env, lambda obs: obs[:18], 18))
    with pytest.raises(sac.Refusal, match="use --features raw"):
        train(tmp_path)


@every_script
@pytest.mark.parametrize(
    ("wrapper", "features", "shape"),
    [
        (lambda env: observed(env, lambda obs: np.append(obs, [1, 2, 0]), 42), "relative", (42,)),
        (lambda env: wrappers.FrameStackObservation(env, 2), "raw", (2, 39)),
        (lambda env: observed(env, lambda obs: obs[:7], 7), "raw", (7,)),
    ],
    ids=["appended", "stacked", "fewer"],
)
def test_observations_of_any_size_train_load_and_act(script, tmp_path, monkeypatch, wrapper, features, shape):
    wrap_envs(monkeypatch, script, wrapper)
    train_with(script, tmp_path, *BRIEF, *UNSCORED, "--features", features)
    obs = np.zeros((2, *shape))
    obs[1].flat[-1] = 1
    agent = script.load_agent(tmp_path)
    actions = agent.eval_action(obs, *([] if script in META_RL else agent.task_names[-1:]))
    assert actions.shape == (2, 4)
    assert script in META_RL or not np.array_equal(*actions)  # the last number reaches the policy


@every_extendable_script
def test_the_protocol_names_the_horizon_that_applied_and_only_played_steps_count(script, tmp_path, monkeypatch):
    wrap_envs(monkeypatch, script, lambda env: wrappers.TimeLimit(wrappers.TransformReward(env, lambda _: 1.0), 5))
    result = train_with(script, tmp_path, "--total-timesteps", 50, "--eval-every", 0)
    assert "/5-steps" in result["protocol"] and result["return"] == 5
    assert result["env_steps"] == (80 if script in META_RL else 60)


@every_extendable_script
def test_ending_at_success_trains_and_resumes_exactly(script, tmp_path, monkeypatch):
    class Lucky(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"success": self.np_random.random() < 0.15}

    wrap_envs(monkeypatch, script, lambda env: AutoTerminateOnSuccessWrapper(Lucky(env)))
    train_with(script, tmp_path / "a", "--total-timesteps", 60, *UNSCORED, *fixed_schedule(script))
    results = [train_with(script, tmp_path / name, *BRIEF, *fixed_schedule(script)) for name in "ab"]
    assert learned(tmp_path / "a") == learned(tmp_path / "b") and results[0]["success"] == results[1]["success"] > 0


@pytest.mark.parametrize("build", [sac.lean_env, lambda task: StockReach()], ids=["lean", "stock"])
def test_clipping_to_the_observation_space_keeps_the_goal(build):
    def make_env(task, args):
        env = build(task)
        return observed(env, lambda obs: obs.clip(env.observation_space.low, env.observation_space.high))

    goal = goals_of("reach-v3")[0]
    env = sac.build_env(make_env, "reach-v3", sac.Args())
    assert np.array_equal(sac.start_episode(env, sac.Args(), sac.Start("reach-v3", goal, 0))[36:], goal[3:])


@every_script
def test_every_environment_is_closed(script, tmp_path, monkeypatch):
    class Tracked(gymnasium.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.mark = tmp_path / f"open-{os.urandom(8).hex()}"
            self.mark.touch()

        def close(self):
            self.mark.rename(tmp_path / self.mark.name.replace("open-", "closed-"))

    wrap_envs(monkeypatch, script, Tracked)
    train_with(script, tmp_path / "run", *BRIEF, "--num-workers", 1)
    assert list(tmp_path.glob("closed-*")) and not list(tmp_path.glob("open-*"))


@every_script
def test_a_task_of_any_name(script, tmp_path, monkeypatch):
    class FarReach(StockReach):
        def __init__(self):
            super().__init__()
            self._random_reset_space.low[4] = 0.88

    monkeypatch.setattr(script, "make_env", lambda task, args: script.lean_env(FarReach if task == "Far Reach" else task))
    flags = "--total-timesteps 200 --envs-per-task 2 --episode-length 50 --final-eval-goals 1 --eval-episode-length 2"
    args = script.parse_args(["--benchmark", "Far Reach", "--run-dir", str(tmp_path), "--device", "cpu", *flags.split()])
    assert list(script.train(args)["by_task"]) == ["Far Reach"] and script.load_agent(tmp_path)
    assert script.goals_by_split(args).train["Far Reach"][:, 4].min() >= 0.88


@pytest.mark.parametrize(("train_goals", "distinct", "known"), [("3", 3, 3), ("fresh", 40, 0)])
def test_train_goals(tmp_path, monkeypatch, train_goals, distinct, known):
    seen = set()

    class Watched(gymnasium.Wrapper):
        def step(self, action):
            seen.add(self.unwrapped._last_rand_vec.tobytes())
            return self.env.step(action)

    wrap_envs(monkeypatch, sac, Watched, "training_env")
    monkeypatch.setattr(sac, "check_problem", lambda *_: {})
    flags = "--tasks reach-v3 --episode-length 2 --total-timesteps 80 --num-workers 0 --train-goals".split()
    train(tmp_path, *flags, train_goals)
    assert (len(seen), sum(goal.tobytes() in seen for goal in goals_of("reach-v3")[:3])) == (distinct, known)


@every_extendable_script
def test_other_rewards_and_fresh_goals_train_and_resume_exactly(script, tmp_path):
    flags = "--reward-function-version", "v1", "--train-goals", "fresh", "--eval-every", 0, "--tasks", "reach-v3"
    flags += fixed_schedule(script)
    train_with(script, tmp_path / "a", *flags, "--total-timesteps", 1)
    results = [train_with(script, tmp_path / name, *flags, "--total-timesteps", 144, "--num-workers", 1) for name in "ab"]
    assert learned(tmp_path / "a") == learned(tmp_path / "b")
    assert results[0]["return"] == results[1]["return"] and read_config(tmp_path / "a")["run"]["environment"] is None

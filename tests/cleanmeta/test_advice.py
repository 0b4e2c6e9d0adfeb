"""Each kind of refusal names a remedy that the script has, and following it gives a run."""

import re

import gymnasium
import metaworld
import numpy as np
import pytest
from gymnasium import wrappers
from helpers import META_RL, TINY_RUNS, UNSCORED, every_extendable_script, every_script, on_each, read_config, train_with

with_a_buffer = on_each([script for script in TINY_RUNS if "buffer_size" in script.Args.model_fields])


@pytest.fixture
def attempt(script, tmp_path, monkeypatch):
    """Trains for an iteration on one task, in the environment that `make` returns for that task."""

    def train(*flags, make=script.lean_env, folder="run"):
        monkeypatch.setattr(script, "make_env", lambda task, args: make(task))
        brief = ["--tasks", "reach-v3", "--total-timesteps", 40, *UNSCORED, *(["--test-tasks"] if script in META_RL else [])]
        return train_with(script, tmp_path / folder, *brief, *flags)

    return train


@pytest.fixture
def advice(script, attempt):
    """The message of an attempt that is refused. The script has every flag that it names."""

    def refused(*flags, **options):
        with pytest.raises(script.Refusal) as refusal:
            attempt(*flags, **options)
        message = str(refusal.value)
        own_flags = {"--help", *map(script.flag, script.Args.model_fields)}
        assert set(re.findall(r"--[a-z-]+", message.replace("--no-", "--"))) <= own_flags, message
        return message

    return refused


def observed(env, change, size=39):
    return wrappers.TransformObservation(env, change, gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float64))


@every_script
def test_normalised_observations(script, advice, attempt):
    message = advice(make=lambda task: wrappers.NormalizeObservation(script.lean_env(task)))
    if "--whiten" in message:
        assert attempt("--whiten")
    else:
        assert "normalise with constants" in message and "--features raw" in message
        assert attempt("--features", "raw", make=lambda task: observed(script.lean_env(task), lambda obs: 5 * (obs - 0.3)))


@every_script
def test_noise_from_the_global_generator(script, advice, attempt):
    def with_own_noise(task):
        env = script.lean_env(task)
        return observed(env, lambda obs: env.np_random.normal(obs, 0.01))

    assert "self.np_random" in advice(make=lambda task: observed(script.lean_env(task), np.random.normal))
    assert attempt(make=with_own_noise)


@every_script
def test_another_action_space(script, advice, attempt):
    def rescaled(task):
        return wrappers.RescaleAction(script.lean_env(task), 0, 1)

    assert "RescaleAction(env, -1, 1)" in advice(make=rescaled)
    assert attempt(make=lambda task: wrappers.RescaleAction(rescaled(task), -1, 1))


@every_script
def test_another_layout(script, advice, attempt):
    def with_numbers_first(task):
        return observed(script.lean_env(task), lambda obs: np.append([1, 2, 3], obs), 42)

    assert "use --features raw" in advice("--features", "relative", make=with_numbers_first)
    assert attempt("--features", "raw", make=with_numbers_first)


@on_each([script for script in TINY_RUNS if script not in META_RL])
def test_a_blanked_goal(script, advice, attempt):
    message = advice(make=lambda task: observed(script.lean_env(task), lambda obs: np.append(obs[:36], np.zeros(3))))
    assert "cut its numbers off and use --features raw" in message
    assert attempt("--features", "raw", make=lambda task: observed(script.lean_env(task), lambda obs: obs[:36], 36))


@on_each(META_RL)
def test_a_leaked_goal(script, advice, attempt):
    def leaking(task):
        env = script.lean_env(task)
        return observed(env, lambda obs: np.append(obs, env._target_pos), 42)

    assert "--show-goal" in advice(make=leaking)
    assert attempt("--show-goal", make=leaking)["protocol"].endswith("goal-shown")


@every_script
def test_a_wrapper_that_resets_as_it_is_made(script, advice, attempt, monkeypatch):
    """AddRenderObservation does."""
    monkeypatch.setattr(metaworld, "_N_GOALS", 1)  # each takes a slow reset
    first_goal = metaworld.MT1("reach-v3").train_tasks[0]

    def resetting(task, goal=None):
        env = script.lean_env(task)
        if goal:
            env.set_task(goal)
        env.reset()
        return env

    assert "env.set_task(metaworld.MT1(task).train_tasks[0])" in advice(make=resetting)
    assert attempt(make=lambda task: resetting(task, first_goal))


@every_script
def test_a_reward_version_that_is_ignored(script, advice, attempt):
    assert "pass it on to lean_env" in advice("--reward-function-version", "sparse")
    assert attempt("--reward-function-version", "sparse", make=lambda task: script.lean_env(task, "sparse"))


@every_script
def test_a_misspelt_task_and_a_missing_device(script, advice, attempt):
    meant = re.search("did you mean '(.*)'", advice("--tasks", "reach-v2"))[1]
    device = re.search(r"use --device (\w+)", advice("--device", "cuda:99"))[1]
    assert attempt("--tasks", meant, "--device", device)


@with_a_buffer
def test_a_buffer_that_is_too_large_or_too_small(script, advice, attempt):
    assert "lower --buffer-size" in advice("--buffer-size", "1e13")
    assert "--buffer-size" in advice("--buffer-size", 1)
    assert attempt("--buffer-size", 1000)


@every_script
def test_a_folder_that_holds_another_run(script, advice, attempt, tmp_path):
    attempt()
    assert "use a new --run-dir" in advice("--seed", 2)
    attempt("--seed", 2, folder="new")
    assert [read_config(tmp_path / name)["seed"] for name in ("run", "new")] == [1, 2]


@every_extendable_script
def test_a_budget_below_the_steps_already_taken(script, advice, attempt):
    attempt("--total-timesteps", 120)
    steps = re.search(r"trained for (\d+) steps; raise --total-timesteps to that", advice("--total-timesteps", 1))[1]
    assert attempt("--total-timesteps", steps)["env_steps"] == int(steps)

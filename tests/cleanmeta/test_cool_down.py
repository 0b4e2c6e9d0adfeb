"""The schedules of both PPO scripts."""

import pytest
import torch
from helpers import learned, read_config, train_with

from cleanmeta import mtppo_mt, te_ppo_mt50

both_scripts = pytest.mark.parametrize("script", [mtppo_mt, te_ppo_mt50], ids=lambda script: script.__name__)


def recorded(folder, name="cool_down"):
    """The setting, and whether it is a departure from the preset."""
    config = read_config(folder)
    return config[name], name in config["run"]["departures"]


def policy_rate(script, flags, env_steps, rounds=0):
    learner = script.Learner(1, script.Args(learning_rate=1, **flags), torch.device("cpu"))
    learner.schedule(env_steps, rounds)
    return float(learner.optimizer.param_groups[1 if script is te_ppo_mt50 else 0]["lr"])


@both_scripts
@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("--benchmark mt10", (1_000_000, 1_800_000)),
        ("--benchmark mt50", (6_000_000, 8_000_000)),
        ("--benchmark mt10 --total-timesteps 2e7", (11_111_111, 20_000_000)),
        ("--benchmark push-v3 --total-timesteps 5e5", (277_777, 500_000)),
        ("--benchmark mt25 --total-timesteps 2e7", (15_000_000, 20_000_000)),
        ("--total-timesteps 1", (0, 1)),
        ("--total-timesteps 2e7 --cool-down 1e6,1.8e6", (1_000_000, 1_800_000)),
        ("--total-timesteps 2e7 --cool-down", ()),
        ("--total-timesteps 2e7 --preset reference", ()),
    ],
)
def test_the_default_follows_the_budget(script, flags, steps):
    assert script.parse_args(flags.split()).cool_down == steps


@both_scripts
def test_it_follows_a_budget_that_is_given_in_python(script):
    args = script.Args(benchmark="mt10", total_timesteps=900)
    assert args.cool_down == (500, 900)
    args.total_timesteps = 90
    assert script.settle(args).cool_down == (50, 90)


@both_scripts
def test_the_rate_falls_to_a_tenth_between_the_two_steps(script):
    rates = [policy_rate(script, {"cool_down": (100, 300)}, steps) for steps in (0, 100, 200, 300, 900)]
    assert rates == pytest.approx([1, 1, 0.55, 0.1, 0.1])


@both_scripts
def test_an_inherited_policy_is_frozen_and_then_speeds_up(script):
    rates = [policy_rate(script, {"init_from": "parent", "frozen_rounds": 2}, 0, rounds) for rounds in range(5)]
    assert rates == [0, 0, 0.5, 1, 1]


@both_scripts
def test_a_cooled_round_equals_one_with_a_lower_rate_and_entropy_reward(script, tmp_path, monkeypatch):
    """The linear baseline has no rate of its own. TE-PPO's inference network has, so it is kept out of the reward."""

    def policy(name, *flags):
        apart = ["--inference-coef", 0] if script is te_ppo_mt50 else []
        train_with(script, tmp_path / name, "--baseline", "linear", "--eval-every", 0, *apart, *flags)
        return {key: value for key, value in learned(tmp_path / name)["learner"].items() if key.startswith("policy.")}

    expected = policy("lower", "--learning-rate", 2**-10, "--ent-coef", 1, "--cool-down")
    monkeypatch.setattr(script.np, "interp", lambda *_: 0.125)
    assert policy("cooled", "--learning-rate", 2**-7, "--ent-coef", 8) == expected != {}


@both_scripts
def test_an_extension_keeps_the_first_budgets_schedule_which_is_no_departure(script, tmp_path):
    for budget in (160, 240):
        train_with(script, tmp_path / "parts", "--total-timesteps", budget)
        assert recorded(tmp_path / "parts") == ([88, 160], False)
    train_with(script, tmp_path / "whole", "--cool-down", 88, 160)
    train_with(script, tmp_path / "never", "--cool-down")
    assert learned(tmp_path / "parts") == learned(tmp_path / "whole") != learned(tmp_path / "never")
    train_with(script, tmp_path / "whole", "--total-timesteps", 320)
    assert (recorded(tmp_path / "whole"), recorded(tmp_path / "never")) == (([88, 160], True), ([], True))


@both_scripts
def test_an_extension_may_move_it_but_a_finished_run_may_not(script, tmp_path):
    train_with(script, tmp_path / "parts", "--total-timesteps", 80)
    with pytest.raises(script.Refusal, match="--cool-down was"):
        train_with(script, tmp_path / "parts", "--total-timesteps", 80, "--cool-down", 133, 240)
    train_with(script, tmp_path / "parts", "--cool-down", 133, 240)
    train_with(script, tmp_path / "whole")
    assert read_config(tmp_path / "parts")["cool_down"] == [133, 240]
    assert learned(tmp_path / "parts") == learned(tmp_path / "whole")


def test_annealing_follows_the_first_budget_too(tmp_path):
    for budget in (80, 160):
        train_with(mtppo_mt, tmp_path, "--anneal-lr", "--total-timesteps", budget)
        assert recorded(tmp_path, "anneal_steps") == (80, False)
    train_with(mtppo_mt, tmp_path, "--anneal-steps", 240)
    assert read_config(tmp_path)["anneal_steps"] == 240


@both_scripts
@pytest.mark.parametrize("steps", ["5", "5 5", "9 5", "1 2 3"])
def test_anything_but_two_rising_steps_is_refused(script, tmp_path, steps):
    with pytest.raises(script.Refusal, match="a first step and a later one"):
        train_with(script, tmp_path / "run", "--cool-down", *steps.split())
    assert not (tmp_path / "run").exists()

"""The schedules of both PPO scripts."""

import json

import pytest
import torch
from helpers import TINY_PPO, learned, read_config, train_with

from cleanmeta import mtppo_mt, te_ppo_mt50

both_scripts = pytest.mark.parametrize("script", [mtppo_mt, te_ppo_mt50], ids=lambda script: script.__name__)


def recorded(folder, name="cool_down"):
    """The setting, and whether it is a departure from the preset."""
    config = read_config(folder)
    return config[name], name in config["run"]["departures"]


def policy_rate(script, settings, env_steps, iteration=0):
    args = script.Args(learning_rate=1, **settings)
    if script is te_ppo_mt50:
        learner = script.AidedLearner(1, args, torch.device("cpu"))
        group = learner.optimizer.param_groups[1]
    else:
        learner = script.AidedLearner(script.AidedPolicy(1, args), args, torch.device("cpu"))
        group = learner.optimizer.param_groups[0]
    learner.start_iteration(env_steps, iteration)
    return float(group["lr"])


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
    assert script.settle(args).cool_down == (500, 900)
    args.total_timesteps = 90
    assert script.settle(args).cool_down == (50, 90)


@both_scripts
def test_with_a_runs_config_it_follows_the_new_budget_and_preset_unless_that_run_chose_it(script, tmp_path):
    def cool_down(run, *flags):
        return script.parse_args(["--config", str(tmp_path / run / "config.json"), *flags]).cool_down

    train_with(script, tmp_path / "usual", "--total-timesteps", 80)
    train_with(script, tmp_path / "chosen", "--total-timesteps", 80, "--cool-down", 10, 20)
    assert cool_down("usual") == (44, 80)
    assert cool_down("usual", "--total-timesteps", "900") == (500, 900)
    assert cool_down("usual", "--benchmark", "mt50") == (60, 80)
    assert cool_down("usual", "--preset", "reference") == ()
    assert cool_down("chosen", "--total-timesteps", "900") == (10, 20)


@both_scripts
def test_the_rate_falls_to_a_tenth_between_the_two_steps(script):
    rates = [policy_rate(script, {"cool_down": (100, 300)}, steps) for steps in (0, 100, 200, 300, 900)]
    assert rates == pytest.approx([1, 1, 0.55, 0.1, 0.1])


@both_scripts
def test_an_inherited_policy_is_frozen_and_then_speeds_up(script):
    rates = [policy_rate(script, {"init_from": "parent", "frozen_rounds": 2}, 0, iteration) for iteration in range(5)]
    assert rates == [0, 0, 0.5, 1, 1]


@both_scripts
def test_a_cooled_iteration_equals_one_with_a_lower_rate_and_entropy_reward(script, tmp_path, monkeypatch):
    """The linear baseline has no rate of its own. TE-PPO's inference network has, so it is kept out of the reward."""

    def policy(name, *flags):
        apart = ["--inference-coef", 0] if script is te_ppo_mt50 else []
        train_with(script, tmp_path / name, "--baseline", "linear", "--eval-every", 0, *apart, *flags)
        return {key: value for key, value in learned(tmp_path / name)["learner"].items() if key.startswith("policy.")}

    expected = policy("lower", "--learning-rate", 2**-10, "--ent-coef", 1, "--cool-down")
    monkeypatch.setattr(script, "cooling", lambda *_: 0.125)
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
    assert recorded(tmp_path / "parts") == ([133, 240], True)
    assert learned(tmp_path / "parts") == learned(tmp_path / "whole")


def test_annealing_follows_the_first_budget_too(tmp_path):
    for budget in (80, 160):
        train_with(mtppo_mt, tmp_path, "--anneal-lr", "--total-timesteps", budget)
        assert recorded(tmp_path, "anneal_steps") == (80, False)
    train_with(mtppo_mt, tmp_path, "--anneal-steps", 240)
    assert recorded(tmp_path, "anneal_steps") == (240, True)


def test_annealing_can_be_switched_on_in_a_file_and_off_over_one(tmp_path):
    settings = tmp_path / "settings.json"
    settings.write_text(json.dumps({"anneal_lr": True, "anneal_steps": None}))
    train_with(mtppo_mt, tmp_path / "run", "--config", settings, "--total-timesteps", 80)
    assert recorded(tmp_path / "run", "anneal_steps") == (80, False)
    assert mtppo_mt.parse_args(["--config", str(tmp_path / "run/config.json"), "--no-anneal-lr"]).anneal_steps is None


@both_scripts
def test_a_run_that_was_stopped_may_move_it(script, tmp_path):
    def stop(scores):
        raise InterruptedError

    flags = [*TINY_PPO, "--num-workers", "0", "--run-dir", str(tmp_path / "parts")]
    with pytest.raises(InterruptedError):
        script.train(script.parse_args([*flags, "--cool-down"]), on_evaluation=stop)  # after 160 steps
    for name in ("parts", "whole"):
        train_with(script, tmp_path / name, "--cool-down", 159, 160)
    assert recorded(tmp_path / "parts") == ([159, 160], True)
    assert learned(tmp_path / "parts") == learned(tmp_path / "whole")


@both_scripts
@pytest.mark.parametrize("steps", ["5", "5 5", "9 5", "1 2 3"])
def test_anything_but_two_rising_steps_is_refused(script, tmp_path, steps):
    with pytest.raises(script.Refusal, match="a first step and a later one"):
        train_with(script, tmp_path / "run", "--cool-down", *steps.split())
    assert not (tmp_path / "run").exists()

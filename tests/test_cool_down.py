"""--cool-down, in both PPO scripts."""

import pytest
from helpers import learned, train_with

from cleanmeta import mtppo_mt, te_ppo_mt50

pytestmark = pytest.mark.parametrize("script", [mtppo_mt, te_ppo_mt50], ids=lambda script: script.__name__)


def test_the_share_falls_to_a_tenth_between_the_two_steps(script):
    args = script.parse_args("--cool-down 100 300".split())
    assert [script.cooling(args, steps) for steps in (0, 100, 200, 300, 900)] == pytest.approx([1, 1, 0.55, 0.1, 0.1])
    assert script.cooling(script.parse_args(["--preset", "reference"]), 10**9) == 1


def test_a_cooled_round_equals_one_with_a_lower_rate_and_entropy_reward(script, tmp_path, monkeypatch):
    """The linear baseline has no rate of its own. TE-PPO's inference network has, so it is kept out of the reward."""

    def policy(name, *flags):
        apart = ["--inference-coef", 0] if script is te_ppo_mt50 else []
        train_with(script, tmp_path / name, "--baseline", "linear", "--eval-every", 0, *apart, *flags)
        return {key: value for key, value in learned(tmp_path / name)["learner"].items() if key.startswith("policy.")}

    expected = policy("lower", "--learning-rate", 2**-10, "--ent-coef", 1)
    monkeypatch.setattr(script, "cooling", lambda args, env_steps: 0.125)
    assert policy("cooled", "--learning-rate", 2**-7, "--ent-coef", 8) == expected != {}


def test_a_run_resumes_exactly_while_it_cools(script, tmp_path):
    train_with(script, tmp_path / "never", "--cool-down")
    train_with(script, tmp_path / "whole", "--cool-down", 0, 200)
    for budget in (160, 240):
        train_with(script, tmp_path / "parts", "--cool-down", 0, 200, "--total-timesteps", budget)
    assert learned(tmp_path / "parts") == learned(tmp_path / "whole") != learned(tmp_path / "never")


@pytest.mark.parametrize("steps", ["5", "5 5", "9 5", "1 2 3"])
def test_anything_but_two_rising_steps_is_refused(script, tmp_path, steps):
    with pytest.raises(script.Refusal, match="a first step and a later one"):
        train_with(script, tmp_path / "run", "--cool-down", *steps.split())
    assert not (tmp_path / "run").exists()

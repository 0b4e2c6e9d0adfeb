"""The plain preset keeps the published environment, and whitening is what it says."""

import pytest
import torch
from helpers import learned, train

from cleanmeta import mtppo_mt, mtsac_mt, mtsac_variants_mt


@pytest.mark.parametrize("script", [mtsac_mt, mtsac_variants_mt, mtppo_mt], ids=lambda script: script.__name__)
@pytest.mark.parametrize("benchmark", ["mt10", "mt25", "mt50", "reach-v3"])
def test_plain_has_none_of_the_aids(script, benchmark):
    args = script.parse_args(["--preset", "plain", "--benchmark", benchmark])
    assert (args.preset, args.features, args.action_repeat, args.episode_length) == ("plain", "raw", 1, 500)
    assert (args.reward_function_version, args.train_goals) == ("v2", 50)
    assert not any(getattr(args, name, 0) for name in ("focus", "borrow", "noise_correlation"))


def test_mtsac_and_the_variants_share_their_settings():
    sac, mlp = mtsac_mt.parse_args(["--preset", "plain"]), mtsac_variants_mt.parse_args(["--architecture", "mlp"])
    assert {name for name, value in vars(mlp).items() if getattr(sac, name, value) != value} == {"exp_name"}


def test_whitening_decorrelates_all_that_it_has_seen_and_shows_movement():
    torch.manual_seed(0)
    position = torch.randn(4000, 1) / 4 + 0.6
    features = torch.cat([position, position + 0.02 * torch.randn(4000, 1), torch.ones(4000, 1)], 1)
    whitening = mtsac_mt.Whitening(3)
    for part in features[position[:, 0].argsort()].split([1000, 3000]):
        whitening.track(part.view(10, -1, 3))
    with torch.autocast("cpu", torch.bfloat16):
        white, close_up = whitening(features).chunk(2, 1)
    assert torch.allclose(white.T @ white / 4000, torch.diag(torch.tensor([1.0, 1, 0])), atol=0.01)
    assert torch.equal(close_up, (3 * white).tanh()) and not white[:, 2].any()  # exact zeros, since tiny numbers are slow


def test_a_whitened_run_resumes_exactly_and_its_networks_share_the_statistics(tmp_path):
    train(tmp_path / "a", "--preset", "plain", "--total-timesteps", 160)
    for folder in "ab":
        train(tmp_path / folder, "--preset", "plain", "--total-timesteps", 320)
    state = learned(tmp_path / "a")["learner"]
    assert learned(tmp_path / "a") == learned(tmp_path / "b") and state["actor.whitening.count"] == 4 * 4 * 21
    assert state["actor.whitening.matrix"] == state["critics.whitening.matrix"] == state["targets.whitening.matrix"]

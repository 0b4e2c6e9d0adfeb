"""Run folders that earlier releases wrote. Those in released/ hold the tiny runs of the other tests; never regenerate them."""

import json
import shutil

import numpy as np
import pytest
from conftest import ROOT, TINY, TINY_META_RL, learned, read_evals, train
from test_te_ppo import TINY as TINY_PPO

from benchmark.runs import find_runs, group_runs
from cleanmeta import mtsac_mt as sac
from cleanmeta import rl2_transformer_ml as rl2
from cleanmeta import te_ppo_mt50 as ppo

RELEASED = ROOT / "tests" / "released" / "format1"
NARROW_PPO = [*TINY_PPO, "--policy-layers", "16", "--value-layers", "16", "--inference-layers", "16"]
SCRIPTS = {"mtsac_mt": (sac, TINY), "te_ppo_mt50": (ppo, NARROW_PPO), "rl2_transformer_ml": (rl2, TINY_META_RL)}


def critic_of(folder):
    return json.loads((folder / "config.json").read_bytes())["critic"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_command_that_wrote_a_run_opens_and_extends_it(tmp_path, name):
    (script, flags), folder = SCRIPTS[name], shutil.copytree(RELEASED / name, tmp_path / "run")
    flags, result, evals = (
        [*flags, "--run-dir", str(folder)],
        json.loads((folder / "result.json").read_bytes()),
        read_evals(folder),
    )
    assert script.train(script.parse_args(flags)) == result
    longer = script.train(script.parse_args([*flags, "--total-timesteps", str(2 * result["env_steps"])]))
    assert longer["env_steps"] == 2 * result["env_steps"]
    assert read_evals(folder)[: len(evals) - 1] == evals[:-1] != []


def test_released_runs_are_reported_and_their_policies_load():
    assert len(group_runs(find_runs([RELEASED]))) == len(SCRIPTS)
    for name in ("mtsac_mt", "te_ppo_mt50"):
        assert np.abs(SCRIPTS[name][0].load_agent(RELEASED / name).eval_action(np.ones((1, 41)))).sum() > 0
    agent = rl2.load_agent(RELEASED / "rl2_transformer_ml")
    tasks, goals, splits = rl2.make_splits("ml1", ["reach-v3"], ["reach-v3"], 42, False)
    assert rl2.evaluate(agent, rl2.VectorEnv(tasks, goals, 1, 0), splits["test"], 1, 12, 2)["return"] > 0


def test_a_new_run_is_scalar_and_a_resumed_one_keeps_its_critic(finished, tmp_path):
    folder = shutil.copytree(RELEASED / "mtsac_mt", tmp_path / "run")
    with pytest.raises(sac.Refusal, match="--critic was categorical, now scalar"):
        train(folder, "--critic", "scalar")
    updates = learned(folder)["learner"]["_extra_state"]["updates"]
    train(folder, "--total-timesteps", 880)
    assert learned(folder)["learner"]["_extra_state"]["updates"] == updates + 8
    assert (critic_of(finished), critic_of(folder)) == ("scalar", "categorical")

"""Run folders that earlier releases wrote. Those in released/ hold the tiny runs of the other tests; never regenerate them."""

import json
import shutil

import pytest
from helpers import ROOT, TINY, TINY_META_RL, TINY_PPO, learned, read_config, read_evals, train

from benchmark.reporting.groups import group_runs
from benchmark.reporting.runs import find_runs
from cleanmeta import mtppo_mt as mtppo
from cleanmeta import mtsac_mt as sac
from cleanmeta import mtsac_variants_mt as variants
from cleanmeta import rl2_transformer_ml as rl2
from cleanmeta import te_ppo_mt50 as ppo

RELEASED = ROOT / "tests" / "released" / "format1"
every_format = pytest.mark.parametrize("released", [RELEASED, RELEASED.with_name("format2")], ids=lambda path: path.name)
NARROW_PPO = [*TINY_PPO, "--policy-layers", "16", "--value-layers", "16", "--inference-layers", "16"]
SCRIPTS = {"mtsac_mt": (sac, TINY), "te_ppo_mt50": (ppo, NARROW_PPO), "rl2_transformer_ml": (rl2, TINY_META_RL)}
LATER_SCRIPTS = {"mtppo_mt": (mtppo, NARROW_PPO[:-2]), "mtsac_variants_mt": (variants, TINY)}  # these began with format 2
every_run = pytest.mark.parametrize("run", sorted(RELEASED.parent.glob("format*/*")), ids=lambda run: "-".join(run.parts[-2:]))
RELEASED_NAMES = {
    "mtsac_mt": "actor_loss categorical_critic_loss scalar_critic_loss",
    "te_ppo_mt50": "advantages inference_loss policy_loss",
    "rl2_transformer_ml": "actor_loss critic_loss td_targets",
}


def critic_of(folder):
    return json.loads((folder / "config.json").read_bytes())["critic"]


@every_run
def test_the_command_that_wrote_a_run_opens_and_extends_it(tmp_path, run):
    (script, flags), folder = (SCRIPTS | LATER_SCRIPTS)[run.name], shutil.copytree(run, tmp_path / "run")
    flags, result, evals = (
        [*flags, "--run-dir", str(folder)],
        json.loads((folder / "result.json").read_bytes()),
        read_evals(folder),
    )
    assert script.train(script.parse_args(flags)) == result
    longer = script.train(script.parse_args([*flags, "--total-timesteps", str(2 * result["env_steps"])]))
    assert longer["env_steps"] == 2 * result["env_steps"]
    assert read_evals(folder)[: len(evals) - 1] == evals[:-1] != []
    code = read_config(folder)["run"]["code"]
    assert (code[0]["sha256"], code[0]["from_step"]) == (read_config(run)["run"].get("script_sha256"), 0)
    assert code[-1]["sha256"] == script.SOURCE_SHA256


@every_format
def test_released_runs_are_reported(released):
    assert len(group_runs(find_runs([released]))) == len([*released.iterdir()])


@every_run
def test_a_released_policy_repeats_its_score(run):
    script, result = (SCRIPTS | LATER_SCRIPTS)[run.name][0], json.loads((run / "result.json").read_bytes())
    agent, names = script.load_agent(run), list(result["by_task"])
    envs = script.VectorEnv(*script.make_tasks(names, 43 if script is rl2 else 42, script is not rl2, False), 4, 0)
    if script is rl2:
        scores = rl2.evaluate_trials(agent, envs, {names[0]: 0}, 2, 12, 2)
    else:
        scores = script.evaluate(agent, envs, names, 2, 12)
    same_physics = read_config(run)["run"]["versions"]["mujoco"] == script.mujoco.__version__
    assert scores["return_by_task"] == pytest.approx(result["return_by_task"], abs=0.011 if same_physics else 0.1)


@pytest.mark.parametrize("name", SCRIPTS)
def test_released_flags_and_names_remain(name):
    script, config = SCRIPTS[name][0], read_config(RELEASED / name)
    assert config.keys() - {"run"} <= vars(script.Args()).keys()
    for public in [*RELEASED_NAMES[name].split(), "Args", "load_agent", "main", "parse_args", "train"]:
        assert public in script.__all__ and callable(getattr(script, public))
    assert all(hasattr(script, documented) for documented in ("Count", "Fraction", "Learner", "mlp"))


def test_a_new_run_is_scalar_and_a_resumed_one_keeps_its_critic(finished, tmp_path):
    folder = shutil.copytree(RELEASED / "mtsac_mt", tmp_path / "run")
    with pytest.raises(sac.Refusal, match="--critic was categorical, now scalar"):
        train(folder, "--critic", "scalar")
    updates = learned(folder)["learner"]["_extra_state"]["updates"]
    train(folder, "--total-timesteps", 880)
    assert learned(folder)["learner"]["_extra_state"]["updates"] == updates + 8
    assert (critic_of(finished), critic_of(folder)) == ("scalar", "categorical")

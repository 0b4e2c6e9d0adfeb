"""Each recipe of docs/extending.md applies and takes effect."""

import functools
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY_RUNS, call, edited_copy, goals_of, learned, read_config, recipe, train_with

from benchmark import evaluate, report
from cleanmeta import mtsac_mt as sac
from cleanmeta import rl2_transformer_ml as rl2
from cleanmeta import sac_cw as cw
from cleanmeta import template

SECTIONS = re.findall(r"### (.*?)\n(.*?)(?=\n##|\Z)", (ROOT / "docs/extending.md").read_text(encoding="utf-8"), re.DOTALL)
DIFFS = {title: text.split("```diff")[1].split("```")[0] for title, text in SECTIONS if "```diff" in text}


@pytest.fixture
def cook(tmp_path):
    def train_copy(script, title, *flags, folder="run"):
        copy = edited_copy(script, tmp_path / "mine.py", *recipe(title))
        flags = "--num-workers", 0, "--run-dir", tmp_path / folder, *flags
        return copy, copy.train(copy.parse_args([*TINY_RUNS[script], *map(str, flags)]))

    return train_copy


def replay_of(folder):
    return torch.load(next(folder.glob("replay/*")))["episodes"]


@pytest.mark.parametrize("title", DIFFS)
def test_a_recipe_stays_above_the_marked_line(title):
    methods = [Path(script.__file__).read_text(encoding="utf-8").split("Below this line")[0] for script in TINY_RUNS]
    assert any(all(old in method for old, _ in recipe(title)) for method in methods)


@pytest.mark.parametrize("title", list(DIFFS)[:5])
def test_a_change_to_the_problem_applies_to_every_script(title):
    for script in TINY_RUNS:
        text = Path(script.__file__).read_text(encoding="utf-8")
        assert all(text.count(old) == 1 for old, _ in recipe(title)), script.__name__


def test_an_added_observation(cook, tmp_path):
    copy, _ = cook(sac, "An added observation", "--total-timesteps", 160)
    assert replay_of(tmp_path / "run")["obs"].shape[2] == sac.count_features(sac.Args()) + 6
    env = copy.make_env("push-v3", copy.Args())
    copy.start_episode(env, copy.Args(), copy.Start("push-v3", goals_of("push-v3")[0], 0))
    pressing_down = [env.step(np.array([0, 0, -1, 1], np.float32))[0] for _ in range(60)]
    assert not pressing_down[0][39:].any() and pressing_down[-1][39:].any()


def test_ending_at_success(tmp_path):
    copy = edited_copy(sac, tmp_path / "mine.py", *recipe("Ending at success"))
    env = copy.training_env("reach-v3", copy.Args())
    obs, terminated, rewards = (
        copy.start_episode(env, copy.Args(), copy.Start("reach-v3", goals_of("reach-v3")[0], 0)),
        False,
        [],
    )
    while not terminated and len(rewards) < 200:
        obs, reward, terminated, _, info = env.step(np.append(10 * (obs[36:] - obs[:3]), 0).astype(np.float32))
        rewards.append(reward)
    assert terminated and info["success"] and max(rewards[:-1]) <= 10 < 500 < rewards[-1]
    copy.train(copy.parse_args([*TINY_RUNS[sac], "--run-dir", str(tmp_path / "run"), "--total-timesteps", "160"]))
    assert "EndAtSuccess" in read_config(tmp_path / "run")["run"]["training_environment"]


def test_a_new_task(cook, tmp_path, capsys):
    _, result = cook(sac, "A new task", "--tasks", "high-reach", "push-v3", "--total-timesteps", 80, "--features", "raw")
    heights = replay_of(tmp_path / "run")["obs"][:, -1, 38]
    assert list(result["by_task"]) == ["high-reach", "push-v3"] and heights[:2].min() > 0.3 > heights[2:].max()
    capsys.readouterr()
    assert call(evaluate, tmp_path / "run", "--script", tmp_path / "mine.py", "--goals", 1, "--episode-length", 2) == 0
    assert "high-reach" in capsys.readouterr().out


def test_randomised_mass_and_friction(cook, tmp_path, capsys):
    copy, _ = cook(sac, "Randomised mass and friction", "--tasks", "push-v3", "pick-place-v3", "--total-timesteps", 80)
    env, masses = copy.training_env("push-v3", copy.Args()), []
    for seed in (0, 1, 0):
        copy.start_episode(env, copy.Args(), copy.Start("push-v3", goals_of("push-v3")[0], seed))
        masses.append(env.unwrapped.model.body("obj").mass.item())
    assert masses[0] == masses[2] != masses[1] and read_config(tmp_path / "run")["run"]["environment"] is None
    capsys.readouterr()
    flags = "--script", tmp_path / "mine.py", "--goals", 1, "--episode-length", 2, "--", "--mass-scale", 5
    assert call(evaluate, tmp_path / "run", *flags) == 0
    assert re.search("mass.scale.*5", capsys.readouterr().out)


def test_a_shaped_reward_for_training_only(cook, tmp_path):
    _, shaped = cook(sac, "A shaped reward for training only", "--total-timesteps", 1)
    original = train_with(sac, tmp_path / "original", "--total-timesteps", 1)
    assert (replay_of(tmp_path / "run")["reward"] > replay_of(tmp_path / "original")["reward"]).all()
    assert shaped["return_by_task"] == original["return_by_task"]


def test_a_new_loss_term(cook, tmp_path):
    copy, _ = cook(template, "A new loss term", "--calm", "100", "--learning-rate", "5e-3")
    train_with(template, tmp_path / "original", "--learning-rate", "5e-3")
    obs = np.append(np.zeros(39), [1, 0])[None]
    calm, original = copy.load_agent(tmp_path / "run"), template.load_agent(tmp_path / "original")
    assert np.square(calm.eval_action(obs)).sum() < 0.8 * np.square(original.eval_action(obs)).sum()
    assert read_config(tmp_path / "run")["run"]["departures"]["calm"] == 100


@pytest.mark.slow
def test_td3_improves_on_reach_and_resumes_exactly(cook, tmp_path):
    for folder, budget in [("a", 80), ("a", 240), ("b", 240)]:
        copy, _ = cook(
            template,
            "TD3 from the template",
            "--updates-per-round",
            4,
            "--buffer-size",
            50,
            "--total-timesteps",
            budget,
            folder=folder,
        )
    assert learned(tmp_path / "a") == learned(tmp_path / "b")
    flags = (
        "--final-eval-goals 10 --eval-episode-length 100 --eval-every 0 --device cpu --total-timesteps 1e4 --run-dir".split()
    )
    assert copy.train(copy.parse_args([*flags, str(tmp_path / "long")]))["success"] >= 0.5


def test_a_continual_learning_method(cook, tmp_path):
    copy, _ = cook(cw, "A continual learning method", "--method", "agem")
    train_with(cw, tmp_path / "control", "--method", "finetune")
    ours, control = (learned(tmp_path / name)["learner"] for name in ("run", "control"))
    assert np.any(ours["method.obs"]) and ours["actor.net.trunk.0.weight"] != control["actor.net.trunk.0.weight"]
    assert read_config(tmp_path / "run")["run"]["method"] == {"method": "agem"} and copy.load_agent(tmp_path / "run")


def test_comparing_with_our_runs(capsys):
    published = ROOT / "benchmark/results/mtsac_mt"
    assert call(report, published / "plain-mt10-basic", "--baseline", published / "plain-mt10") == 0
    output = capsys.readouterr().out
    assert "-21.1 [-51.1, 8.9]" in output and "not comparable" not in output


def test_another_sequence_model(cook, tmp_path):
    copy, _ = cook(rl2, "Another sequence model", "--traj-encoder", "mingru", "--total-timesteps", 192, "--num-workers", 0)
    agent = copy.load_agent(tmp_path / "run")
    agent.eval_action(np.zeros((1, 39)))
    assert isinstance(agent.model.layers[0], copy.MinGruLayer) and agent.memory.any()


def run_program(title, monkeypatch, tmp_path):
    """Runs a recipe's Python at a tiny size, and returns its variables."""
    train = sac.train
    tiny = dict(total_timesteps=240, eval_every=80, episode_length=20, learning_starts=80, steps_per_update=40, num_workers=0)
    tiny |= dict(envs_per_task=4, eval_goals=1, final_eval_goals=1, eval_episode_length=2, device="cpu")
    monkeypatch.setattr(sac, "train", lambda args, **options: train(args.model_copy(update=tiny), **options))
    monkeypatch.chdir(tmp_path)
    variables = {}
    exec(re.search(r"```python\n(.*?)```", dict(SECTIONS)[title], re.DOTALL)[1], variables)
    return variables


def test_an_optuna_study_with_pruning(monkeypatch, tmp_path):
    optuna = pytest.importorskip("optuna")
    falling = itertools.count(1000, -1)  # tiny runs all score 0, which would prune none
    score = sac.evaluate
    monkeypatch.setattr(sac, "evaluate", lambda *arguments: score(*arguments) | {"success": next(falling) / 1000})
    study = run_program("An Optuna study with pruning", monkeypatch, tmp_path)["study"]
    states = optuna.trial.TrialState
    assert [trial.state for trial in study.trials] == [states.COMPLETE] * 2 + [states.PRUNED] * 4
    runs = sorted((tmp_path / "runs").iterdir())
    assert [read_config(run)["q_lr"] for run in runs] == [trial.params["q_lr"] for trial in study.trials]
    assert [torch.load(run / "checkpoint.pt")["env_steps"] for run in runs] == [240] * 2 + [80] * 4


def test_a_wandb_sweeps_function(monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    init = wandb.init

    def agent(sweep, function, count):
        """As W&B's does, it calls the function in a thread for each choice."""
        for index in range(2):
            choice = {name: options["values"][index] for name, options in sweep["parameters"].items()}
            monkeypatch.setattr(wandb, "init", functools.partial(init, config=choice, dir=tmp_path))
            with ThreadPoolExecutor() as threads:
                threads.submit(function).result()

    monkeypatch.setattr(wandb, "sweep", lambda sweep, project: sweep)
    monkeypatch.setattr(wandb, "agent", agent)
    run_program("A W&B sweep's function", monkeypatch, tmp_path)
    wandb.teardown()
    configs = [read_config(run) for run in sorted((tmp_path / "runs").iterdir())]
    assert [(config["q_lr"], config["batch_size"]) for config in configs] == [(1e-3, 128), (3e-3, 256)]
    records = [path.read_bytes() for path in tmp_path.rglob("offline-run-*/*.wandb")]
    assert len(records) == 2 and all(b"eval/success" in record and b"final_success" in record for record in records)

"""--init-from, and asking an agent for a task by name."""

import shutil

import numpy as np
import pytest
import torch
from helpers import (
    META_RL,
    ROOT,
    TINY,
    UNSCORED,
    edited_copy,
    fixed_schedule,
    goals_of,
    learned,
    on_each,
    ppo,
    read_config,
    started,
    train,
    train_with,
)

from cleanmeta import mtppo_mt
from cleanmeta import mtsac_mt as sac
from cleanmeta import mtsac_variants_mt as variants
from cleanmeta import rl2_transformer_ml as rl2

OBS = np.array([started("push-v3", goal)[1] for goal in goals_of("push-v3")[:4]])
OTHER_TASKS = "--tasks door-open-v3 push-v3 reach-v3 window-open-v3".split()  # the parents have reach, then push
PUBLISHED = ROOT / "benchmark/results"


def actions(script, folder, task):
    agent = script.load_agent(folder)
    return agent.eval_action(OBS) if script in META_RL else agent.eval_action(OBS, task)


@on_each([sac, variants, mtppo_mt, ppo, rl2])
def test_a_warm_start_keeps_its_old_tasks_in_any_order_then_learns_and_resumes_exactly(script, tmp_path):
    parent, whole = tmp_path / "parent", tmp_path / "whole"
    train_with(script, parent, "--total-timesteps", 240, *UNSCORED)
    flags = [*OTHER_TASKS, "--init-from", parent, "--seed", 2, "--frozen-rounds", 2, *UNSCORED, *fixed_schedule(script)]
    train_with(script, tmp_path / "child", *flags, "--total-timesteps", 300)
    for task in ("reach-v3", "push-v3"):
        assert np.allclose(actions(script, tmp_path / "child", task), actions(script, parent, task), atol=1e-6)
    train_with(script, whole, *flags, "--total-timesteps", 700)
    assert not np.allclose(actions(script, whole, "push-v3"), actions(script, parent, "push-v3"))

    record = read_config(parent)["run"]
    shutil.rmtree(parent)
    train_with(script, tmp_path / "child", *flags, "--total-timesteps", 700)
    assert learned(tmp_path / "child") == learned(whole)
    recorded = read_config(tmp_path / "child")["run"]["parent"]
    assert (recorded["id"], recorded["train_tasks"]) == (record["id"], record["train_tasks"]) and recorded["env_steps"] >= 240


def test_sizes_come_from_the_parent_and_others_are_refused_by_name(finished, tmp_path):
    args = sac.parse_args(["--init-from", str(finished), "--benchmark", "mt50"])
    assert (args.actor_width, args.critic_width, args.batch_size) == (16, 16, 384)
    refusals = {
        "--actor-width is 16 in .*, and 32 here": [finished, "--actor-width", 32],
        "--features is relative in .*, and raw here": [finished, "--preset", "plain"],
        "cannot read .*config.json": [finished.parent],
        "options that this script lacks.*the script that trained it": [PUBLISHED / "te_ppo_mt50/mt10/seed1"],
    }
    for message, flags in refusals.items():
        with pytest.raises(sac.Refusal, match=message):
            train(tmp_path / "run", "--init-from", *flags)
    assert not (tmp_path / "run").exists()


def test_weights_of_single_tasks_that_are_not_marked_are_refused(finished, tmp_path):
    copy = edited_copy(sac, tmp_path / "unmarked.py", ('if key.endswith(".0.weight"):', "if False:"))
    flags = [*TINY, "--tasks", "push-v3", "reach-v3", "--init-from", str(finished), "--run-dir", str(tmp_path / "run")]
    with pytest.raises(copy.Refusal, match="would act differently.*task_axis"):
        copy.train(copy.parse_args(flags))


def test_an_agent_is_asked_for_a_task_by_name_and_refuses_rows_with_no_one_hot(finished):
    def act(*arguments):
        return sac.load_agent(finished).eval_action(*arguments)

    assert sac.load_agent(finished).task_names == ["reach-v3", "push-v3"]
    assert np.array_equal(act(OBS[:2], ["push-v3", "reach-v3"]), act(np.hstack([OBS[:2], [[0, 1], [1, 0]]])))
    for one_hot in ([0, 0], [1, 1], [0.5, 0.5], [2, 0], [1, np.nan]):
        with pytest.raises(ValueError, match="each with a one-hot"):
            act(np.hstack([OBS[:2], [[1, 0], one_hot]]))
    with pytest.raises(ValueError, match="a name among .'reach-v3', 'push-v3'"):
        act(OBS, "door-open-v3")
    with pytest.raises(ValueError, match="add an axis"):
        act(OBS[0], "push-v3")


@pytest.mark.parametrize("script", [sac, variants], ids=["mtsac", "variants"])
def test_the_frozen_rounds_wait_for_the_first_update(script, tmp_path):
    train_with(script, tmp_path / "parent", "--total-timesteps", 160)
    flags = "--init-from", tmp_path / "parent", "--learning-starts", 400, "--frozen-rounds", 2
    train_with(script, tmp_path / "child", *flags, "--total-timesteps", 480)
    assert learned(tmp_path / "child")["learner"]["_extra_state"]["updates"] == 8
    assert np.allclose(*(actions(script, tmp_path / run, "push-v3") for run in ("parent", "child")), atol=1e-6)


@pytest.mark.parametrize("script", [sac, variants, rl2], ids=lambda script: script.__name__)
def test_the_anchor_holds_the_parents_tasks_alone(script, tmp_path, monkeypatch):
    mean_only = ["--eval-noise", 0] if script is rl2 else []
    train_with(script, tmp_path / "parent", "--total-timesteps", 1, *mean_only)
    drifts, weights, schedule = [], [], script.warm_start_schedule

    def stronger(*arguments, **named):
        usual = schedule(*arguments, **named)
        weights.append(usual.anchor_weights)
        return usual._replace(anchor_weights=100 * usual.anchor_weights)

    monkeypatch.setattr(script, "warm_start_schedule", stronger)
    for rounds in ("0", "2"):
        flags = [*OTHER_TASKS, "--init-from", tmp_path / "parent", "--frozen-rounds", 0, "--anchor-rounds", rounds, *mean_only]
        train_with(script, tmp_path / rounds, *flags, "--total-timesteps", 480, "--steps-per-update", 6, *UNSCORED)
        drifts.append(np.abs(actions(script, tmp_path / rounds, "push-v3") - actions(script, tmp_path / "parent", "push-v3")))
    assert drifts[1].mean() < drifts[0].mean() / 2 and weights[-1].tolist() == [0, 0.5, 0.5, 0]


@pytest.mark.parametrize(
    ("script", "flags"),
    [(sac, "--preset plain")] + [(variants, f"--architecture {name}") for name in ("mlp", "soft-modules", "paco", "moore")],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_the_critics_and_each_tasks_figures_follow_a_reordering(tmp_path, script, flags):
    train_with(script, tmp_path / "parent", *flags.split(), "--total-timesteps", 240)
    taken = []
    for tasks in (["reach-v3", "push-v3"], ["push-v3", "reach-v3"]):
        args = script.parse_args(["--init-from", str(tmp_path / "parent"), "--tasks", *tasks])
        task, obs = torch.tensor([tasks.index("reach-v3"), tasks.index("push-v3")]), torch.tensor(OBS).float()
        learner = script.SAC(2, args, script.Replay(2, args, torch.device("cpu")), torch.device("cpu"))
        networks = {"actor": learner.actor, "critics": learner.critics, "tasks": {"log_alpha": torch.zeros(2)}}
        script.inherit(networks, args)
        obs = obs[:2] if script is sac else obs[:2, None]
        values, predictions = networks["critics"](obs, task, obs[..., :4])
        taken.append(torch.cat([values.flatten(), predictions.flatten(), networks["tasks"]["log_alpha"][task]]))
    assert taken[0].all() and torch.allclose(taken[0], taken[1], atol=1e-5)


@pytest.mark.parametrize("script", [sac, mtppo_mt, rl2], ids=lambda script: script.__name__)
def test_a_folder_of_the_last_release_is_a_parent(tmp_path, script):
    parent = next((ROOT / "tests/released/6b67535").glob(script.__name__.removeprefix("cleanmeta.") + "*"))
    flags = "--total-timesteps 1 --episode-length 12 --envs-per-task 2 --final-eval-goals 1 --eval-episode-length 2".split()
    script.train(script.parse_args([*flags, *OTHER_TASKS, "--init-from", str(parent), "--run-dir", str(tmp_path)]))
    assert np.allclose(actions(script, tmp_path, "push-v3"), actions(script, parent, "push-v3"), atol=1e-6)


def test_every_ancestor_is_recorded(finished, tmp_path):
    train(tmp_path / "child", "--init-from", finished, "--tasks", "door-open-v3", "--total-timesteps", 80, "--goal-seed", 7)
    train(tmp_path / "grandchild", "--init-from", tmp_path / "child", "--total-timesteps", 80)
    parent = read_config(tmp_path / "grandchild")["run"]["parent"]
    assert (parent["train_tasks"], parent["goal_seed"], parent["env_steps"]) == (["door-open-v3"], 7, 80)
    assert (parent["parent"]["train_tasks"], parent["parent"]["env_steps"]) == (["reach-v3", "push-v3"], 800)

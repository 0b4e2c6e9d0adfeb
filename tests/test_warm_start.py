"""--init-from, and asking an agent for a task by name."""

import importlib
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, edited_copy, every_script, learned, read_config, train, train_with

from benchmark.reporting.output import report
from cleanmeta import mtppo_mt, template
from cleanmeta import mtsac_mt as sac
from cleanmeta import mtsac_variants_mt as variants
from cleanmeta import rl2_transformer_ml as rl2

(PUSH,), (GOALS,) = template.make_tasks(["push-v3"], 42, True, False)
OBS = np.array([PUSH.reset(goal).obs for goal in GOALS[:4]])
OTHER_TASKS = "--tasks door-open-v3 push-v3 reach-v3 window-open-v3".split()  # the parents have reach, then push
PUBLISHED = ROOT / "benchmark/results"


def actions(script, folder, task):
    agent = script.load_agent(folder)
    return agent.eval_action(OBS) if script is rl2 else agent.eval_action(OBS, task)


@every_script
def test_a_warm_start_keeps_its_old_tasks_in_any_order_then_learns_and_resumes_exactly(script, tmp_path):
    parent, whole = tmp_path / "parent", tmp_path / "whole"
    train_with(script, parent, "--total-timesteps", 240)
    flags = [*OTHER_TASKS, "--init-from", parent, "--seed", 2, "--eval-every", 0]
    flags += ["--learning-rate", 1e-12] if script is template else ["--frozen-rounds", 2]
    train_with(script, tmp_path / "child", *flags, "--total-timesteps", 300)
    for task in ("reach-v3", "push-v3"):
        assert np.allclose(actions(script, tmp_path / "child", task), actions(script, parent, task), atol=1e-6)
    train_with(script, whole, *flags, "--total-timesteps", 700)
    assert script is template or not np.allclose(actions(script, whole, "push-v3"), actions(script, parent, "push-v3"))

    record = read_config(parent)["run"]
    shutil.rmtree(parent)
    train_with(script, tmp_path / "child", *flags, "--total-timesteps", 700)
    assert learned(tmp_path / "child") == learned(whole)
    recorded = read_config(tmp_path / "child")["run"]["parent"]
    assert (recorded["id"], recorded["train_tasks"]) == (record["id"], record["train_tasks"]) and recorded["env_steps"] >= 240


@pytest.mark.parametrize("script", [sac, variants, rl2], ids=lambda script: script.__name__)
def test_the_anchor_holds_the_parents_tasks_alone(script, tmp_path, monkeypatch):
    mean_only = ["--eval-noise", 0] if script is rl2 else []
    train_with(script, tmp_path / "parent", "--total-timesteps", 1, *mean_only)
    drifts, weights, anchors = [], [], script.Run.anchors
    monkeypatch.setattr(script.Run, "anchors", lambda *arguments: weights.append(anchors(*arguments)) or 100 * weights[-1])
    for rounds in ("0", "2"):
        flags = [*OTHER_TASKS, "--init-from", tmp_path / "parent", "--frozen-rounds", 0, "--anchor-rounds", rounds, *mean_only]
        train_with(script, tmp_path / rounds, *flags, "--total-timesteps", 480, "--steps-per-update", 6, "--eval-every", 0)
        drifts.append(np.abs(actions(script, tmp_path / rounds, "push-v3") - actions(script, tmp_path / "parent", "push-v3")))
    assert drifts[1].mean() < drifts[0].mean() / 2 and weights[-1].tolist() == [0, 0.5, 0.5, 0]


def test_entries_are_copied_by_name_and_new_tasks_keep_their_own():
    layer = torch.nn.Linear(5, 1, bias=False)  # a feature, three tasks, an action
    sac.by_task(layer, weight=(1, 1))
    layer.weight.data[:] = -torch.arange(5)
    sac.copy_by_task(layer, {"weight": torch.tensor([[1.0, 10, 20, 30, 40, 2]])}, ["d", "new", "a"], list("abcd"))
    assert layer.weight.tolist() == [[1, 40, -2, 10, 2]]


@pytest.mark.parametrize(
    ("script", "flags"),
    [(sac, "--preset plain"), (mtppo_mt, "--preset reference"), (mtppo_mt, "--preset plain")]
    + [(variants, f"--architecture {name}") for name in ("mlp", "soft-modules", "paco", "moore")],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_the_critics_and_each_tasks_figures_follow_a_reordering(tmp_path, script, flags):
    train_with(script, tmp_path / "parent", *flags.split(), "--total-timesteps", 240)
    taken = []
    for tasks in (["reach-v3", "push-v3"], ["push-v3", "reach-v3"]):
        args = script.parse_args(["--init-from", str(tmp_path / "parent"), "--tasks", *tasks])
        task, obs = torch.tensor([tasks.index("reach-v3"), tasks.index("push-v3")]), torch.tensor(OBS).float()
        if script is mtppo_mt:
            learner = script.Learner(2, args, script.Rollout(2, args, cpu := torch.device("cpu")), cpu)
            script.inherit({"policy": learner.policy, "baseline": learner.baseline}, args, tasks)
            inputs = learner.policy.inputs(obs.expand(2, -1, -1), torch.arange(2)[:, None])
            taken.append(learner.baseline(inputs, torch.ones(2, 4))[task])
            continue
        networks = {"actor": script.Actor(2, args), "critics": script.Critics(2, args), "tasks": {"log_alpha": torch.zeros(2)}}
        script.inherit(networks, args, tasks)
        obs = obs[:2] if script is sac else obs[:2, None]
        values = networks["critics"](obs, task, obs[..., :4])
        taken.append(torch.cat([values.flatten(), networks["tasks"]["log_alpha"][task]]))
    assert taken[0].all() and torch.allclose(taken[0], taken[1], atol=1e-5)


def test_sizes_come_from_the_parent_and_others_are_refused_by_name(finished, tmp_path):
    args = sac.parse_args(["--init-from", str(finished), "--benchmark", "mt50"])
    assert (args.actor_width, args.critic_width, args.batch_size) == (16, 16, 384)
    refusals = {
        "--actor-width is 16 there, and 32 here": [finished, "--actor-width", 32],
        "--features is relative there, and raw here": [finished, "--preset", "plain"],
        "give the folder of one seed": [finished.parent],
        "another script's run": [PUBLISHED / "te_ppo_mt50/mt10/seed1"],
    }
    for message, flags in refusals.items():
        with pytest.raises(sac.Refusal, match=message):
            train(tmp_path / "run", "--init-from", *flags)
    assert not (tmp_path / "run").exists()


def test_weights_of_single_tasks_that_are_not_marked_are_refused(finished, tmp_path):
    copy = edited_copy(sac, tmp_path / "unmarked.py", ("by_task(self.net[0], weight=(1, count_inputs(args)))", ""))
    flags = [*TINY, "--tasks", "push-v3", "reach-v3", "--init-from", str(finished), "--run-dir", str(tmp_path / "run")]
    with pytest.raises(copy.Refusal, match="would act differently.*by_task"):
        copy.train(copy.parse_args(flags))


@pytest.mark.parametrize("name", ["mtsac_mt", "te_ppo_mt50", "rl2_transformer_ml"])
@pytest.mark.parametrize("released", ["format1", "format2"])
def test_released_folders_are_parents(tmp_path, name, released):
    script, parent = importlib.import_module(f"cleanmeta.{name}"), ROOT / "tests/released" / released / name
    flags = "--total-timesteps 1 --episode-length 12 --envs-per-task 1 --final-eval-goals 1 --eval-episode-length 2".split()
    flags += ["--num-minibatches", "1"] if "ppo" in name else []
    script.train(script.parse_args([*flags, *OTHER_TASKS, "--init-from", str(parent), "--run-dir", str(tmp_path)]))
    assert np.allclose(actions(script, tmp_path, "push-v3"), actions(script, parent, "push-v3"), atol=1e-6)


def test_the_report_never_shows_a_warm_start_as_trained_from_scratch(finished, tmp_path, capsys):
    train(tmp_path / "child", "--init-from", finished, "--seed", 2)
    train(tmp_path / "grandchild", "--init-from", tmp_path / "child", "--seed", 3)
    capsys.readouterr()
    report([finished, tmp_path], None)
    printed = capsys.readouterr().out
    assert [row.count("(warm start)") for row in printed.split("\n\n")[0].splitlines()[2:]] == [0, 1, 1]
    assert f"from {tmp_path / 'child'} (800 steps), itself from {finished} (800 steps)" in printed


def test_an_agent_is_asked_for_a_task_by_name_and_refuses_rows_with_no_one_hot(finished):
    def act(*arguments):
        return sac.load_agent(finished).eval_action(*arguments)

    assert sac.load_agent(finished).task_names == ["reach-v3", "push-v3"]
    assert np.array_equal(act(OBS[:2], ["push-v3", "reach-v3"]), act(np.hstack([OBS[:2], [[0, 1], [1, 0]]])))
    for one_hot in ([0, 0], [1, 1], [0.5, 0.5], [2, 0], [1, np.nan]):
        with pytest.raises(ValueError, match="row 1 does not end in a one-hot"):
            act(np.hstack([OBS[:2], [[1, 0], one_hot]]))
    with pytest.raises(ValueError, match="no task 'door-open-v3'; its tasks are reach-v3, push-v3"):
        act(OBS, "door-open-v3")
    with pytest.raises(ValueError, match="39 numbers for each"):
        act(OBS, ["push-v3"])


@pytest.mark.parametrize("script", [sac, variants], ids=["mtsac", "variants"])
def test_the_frozen_rounds_wait_for_the_first_update(script, tmp_path):
    train_with(script, tmp_path / "parent", "--total-timesteps", 160)
    flags = "--init-from", tmp_path / "parent", "--learning-starts", 400, "--frozen-rounds", 2
    train_with(script, tmp_path / "child", *flags, "--total-timesteps", 480)
    assert learned(tmp_path / "child")["learner"]["_extra_state"]["updates"] == 8
    assert np.allclose(*(actions(script, tmp_path / run, "push-v3") for run in ("parent", "child")), atol=1e-6)

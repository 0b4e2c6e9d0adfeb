"""SAC on a sequence of tasks: the protocol, each method, and resuming."""

import copy
import gc
import json
import math
import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import NormalizeObservation, TimeLimit, TransformObservation, TransformReward
from helpers import (
    TINY_CONTINUAL,
    compile_and_count_graphs,
    contents,
    edited_copy,
    learned,
    needs_cuda,
    read_evals,
    train_with,
    without_aids,
    wrap_envs,
)
from metaworld.wrappers import AutoTerminateOnSuccessWrapper
from pretend_gpu import CUDA, PretendGpu, on_gpu, tensors
from torch.nn.utils import parameters_to_vector

from cleanmeta import sac_cw as cw

METHODS = ["finetune", "l2", "ewc", "packnet", "clonex", "replay"]
THREE = "--tasks", "reach-v3", "push-v3", "window-open-v3", "--total-timesteps", 180  # stages of three iterations
CPU = torch.device("cpu")
every_method = pytest.mark.parametrize("method", METHODS)


def train(folder, *flags):
    return train_with(cw, folder, *flags)


def stop_at(folder, steps, *flags):
    """Trains until a signal arrives in the iteration that passes this step."""
    poll = cw.Run.poll

    def signalled(run):
        run.stop_signal = 15 if run.envs.env_steps >= steps else 0
        poll(run)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(cw.Run, "poll", signalled)
        train(folder, *flags)
    assert stop.value.code == 143


def filled_learner(*flags, script=cw):
    """A learner with ten made-up episodes of the first stage."""
    torch.manual_seed(0)
    args = script.parse_args([*TINY_CONTINUAL, *map(str, [*THREE, *flags])])
    replay = script.AidedReplay(args, CPU)
    episodes = replay.blank_episodes(10)
    for field in (episodes.obs, episodes.action, episodes.reward):
        field.uniform_()
    episodes.played.fill_(replay.length)
    replay.store(episodes)
    replay.plan(torch.zeros(args.batch_size, dtype=torch.long))
    return script.AidedLearner(args, replay, CPU, poll=lambda: None)


def episodes_on_disk(folder):
    chunks = [torch.load(path)["episodes"] for path in folder.glob("replay/*")]
    return cw.Episodes(**{name: torch.cat([chunk[name] for chunk in chunks]) for name in cw.Episodes._fields})


def with_method(tmp_path, source):
    """A copy of the script with one more method, placed as the recipe places it."""
    anchor = 'class PackNet(Method, name="packnet"):'
    return edited_copy(cw, tmp_path / "my_cw.py", (anchor, f"{source}\n\n{anchor}"))


def train_copy(script, folder, *flags):
    return script.train(script.parse_args([*TINY_CONTINUAL, *map(str, ["--num-workers", 0, "--run-dir", folder, *flags])]))


def test_the_benchmarks_are_continual_worlds():
    cw10 = "hammer push-wall faucet-close push-back stick-pull handle-press-side push shelf-place window-close peg-unplug-side"
    assert cw.sequence(cw.parse_args([])) == [f"{name}-v3" for name in cw10.split()]
    assert cw.sequence(cw.parse_args(["--benchmark", "CW20"])) == 2 * cw.sequence(cw.parse_args([]))


@pytest.mark.parametrize(
    ("flags", "budgets"),
    [
        ("--steps-per-task 5e4", (50_000, 500_000)),
        ("--total-timesteps 5e5", (50_000, 500_000)),
        ("--tasks push-v3,reach-v3,push-v3 --steps-per-task 1e4", (10_000, 30_000)),
        ("--benchmark cw20 --preset reference", (1_000_000, 20_000_000)),
    ],
)
def test_either_budget_sets_the_other(flags, budgets):
    args = cw.parse_args(flags.split())
    assert (args.steps_per_task, args.total_timesteps) == budgets


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method agem", "choose from finetune, l2"),
        ("--steps-per-task 60", "not 2 times --steps-per-task"),
        ("--total-timesteps 40", "two iterations"),
        ("--method replay --buffer-size 100", "raise it to 160"),
        ("--benchmark door-open-v3", "list the whole sequence in --tasks"),
        ("--tasks reach-v3 psh-v3", "unknown task"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, flags, message):
    with pytest.raises(cw.Refusal, match=message):
        train(tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "advice", "new_flags"),
    [
        ("--method agem", r"choose from (\w+)", "--method {}"),
        ("--steps-per-task 60", r"add (--steps-per-task \d+)", "{}"),
        ("--total-timesteps 40", r"raise the budget to (.*) or more", "{}"),
        ("--total-timesteps 40 --steps-per-task 20", r"raise the budget to (.*) or more", "{}"),
        ("--method replay --buffer-size 100", r"raise it to (\d+)", "--buffer-size {}"),
        ("--buffer-size 5", r"raise it to (\d+)", "--buffer-size {}"),
        ("--benchmark door-open-v3", r"whole sequence in (--tasks)", "--benchmark cw-custom {} door-open-v3 reach-v3"),
    ],
)
def test_following_a_refusals_advice_trains(tmp_path, flags, advice, new_flags):
    with pytest.raises(cw.Refusal) as refusal:
        train(tmp_path, *flags.split())
    remedy = new_flags.format(re.search(advice, str(refusal.value))[1])
    assert len(train(tmp_path, *flags.split(), *remedy.split())["by_stage"]) == 2


def test_the_advice_against_running_statistics_needs_no_flag_that_this_script_lacks(tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(cw.Refusal, match="normalise with constants") as refusal:
        wrap_envs(patch, cw, NormalizeObservation)
        train(tmp_path, "--features", "raw")
    assert "--whiten" not in str(refusal.value)
    with pytest.MonkeyPatch.context() as patch:
        wrap_envs(patch, cw, lambda env: TransformObservation(env, lambda obs: (obs - 0.3) / 2, env.observation_space))
        assert train(tmp_path, "--features", "raw")["env_steps"] == 160


def test_a_sequence_has_no_warm_start(tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        train(tmp_path / "run", "--init-from", "elsewhere")
    assert stop.value.code == 2 and "--init-from" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_finished_sequence_is_not_extended_or_scored_otherwise(tmp_path):
    train(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(cw.Refusal, match="needs a new --run-dir"):
        train(tmp_path, "--total-timesteps", 320)
    for flags in ("--total-timesteps 320 --steps-per-task 160", "--eval-goals 2", "--final-eval-goals 1"):
        with pytest.raises(cw.Refusal, match="use a new --run-dir"):
            train(tmp_path, *flags.split())
    assert contents(tmp_path) == before


def test_another_method_preset_or_benchmark_on_a_runs_config_gets_its_own_defaults():
    config = Path(__file__).parents[2] / "benchmark/results/sac_cw/cw10/clonex/seed2/config.json"
    others = ["--preset reference", "--preset reference --method ewc", "--benchmark cw20", "--steps-per-task 1e4"]
    for flags in [*(f"--method {method}" for method in METHODS), *others]:
        from_config = cw.parse_args(["--config", str(config), *flags.split()])
        from_flags = cw.parse_args(["--seed", "2", *flags.split()])
        assert {name for name, value in from_config if value != dict(from_flags)[name]} <= {"config", "num_workers"}
    assert cw.parse_args(["--config", str(config), "--method", "packnet"]).retrain_updates == 1_600


def test_a_runs_config_keeps_its_choices_for_another_sequence(tmp_path):
    train(tmp_path)
    args = cw.parse_args(["--config", str(tmp_path / "config.json"), "--benchmark", "cw10", "--method", "packnet"])
    assert (args.steps_per_task, args.total_timesteps, args.eval_every, args.retrain_updates) == (80, 800, 80, 3)


@every_method
def test_resuming_around_a_switch_gives_the_same_run(tmp_path, method):
    flags = *THREE, "--method", method
    straight = train(tmp_path / "straight", *flags, "--num-workers", 1, "--eval-every", 0)
    for steps in (50, 60, 70, 130):  # in a stage's last iteration, while its end is scored, and in later stages
        stop_at(tmp_path / "stopped", steps, *flags)
    resumed = train(tmp_path / "stopped", *flags)
    assert learned(tmp_path / "straight") == learned(tmp_path / "stopped")
    assert all(straight[key] == resumed[key] for key in ("return", "by_stage", "when_learned", "learning_curves"))


def test_early_ends_count_only_played_steps_and_resume_exactly(tmp_path, monkeypatch):
    class Lucky(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"success": self.np_random.random() < 0.15}

    wrap_envs(monkeypatch, cw, lambda env: AutoTerminateOnSuccessWrapper(Lucky(env)))
    flags = "--train-goals", "fresh", "--reward-function-version", "v1"
    stop_at(tmp_path / "a", 100, *flags)
    results = [train(tmp_path / name, *flags) for name in "ab"]
    assert learned(tmp_path / "a") == learned(tmp_path / "b")
    assert 160 < results[0]["env_steps"] < 180 and results[0]["success"] > 0


@every_method
def test_training_plays_only_the_current_task_and_knows_no_later_one(tmp_path, monkeypatch, method):
    played = []

    class Watched(gymnasium.Wrapper):
        def step(self, action):
            played.append(type(self.unwrapped).__name__)
            return self.env.step(action)

    wrap_envs(monkeypatch, cw, Watched, "training_env")
    monkeypatch.setattr(cw, "check_problem", lambda *_: {})
    for last in ("door-open-v3", "window-open-v3"):
        played.clear()
        stop_at(tmp_path / last, 130, *THREE, "--method", method, "--tasks", "reach-v3", "push-v3", last)
    assert played[:120] == 60 * ["SawyerReachEnvV3"] + 60 * ["SawyerPushEnvV3"]
    assert set(played[120:]) == {"SawyerWindowOpenEnvV3"}
    assert learned(tmp_path / "door-open-v3")["learner"] == learned(tmp_path / "window-open-v3")["learner"]


@every_method
def test_only_replay_keeps_or_learns_from_old_transitions(tmp_path, monkeypatch, method):
    sample, batches = cw.Replay.sample, set()

    def watched(replay):
        batch = sample(replay)
        stored = replay.stored.stage[: replay.count][replay.stored.played[: replay.count] > 0]
        batches.add((int(stored.max()), frozenset(batch.stage.tolist())))
        return batch

    monkeypatch.setattr(cw.Replay, "sample", watched)
    train(tmp_path, *THREE, "--method", method, "--checkpoint-seconds", 0)
    episodes = episodes_on_disk(tmp_path)
    on_disk = {int(stage) for stage in episodes.stage[episodes.obs.flatten(1).any(1)]}
    assert on_disk == ({0, 1, 2} if method == "replay" else {2})
    assert {stage for latest, stages in batches if latest == 2 for stage in stages} == on_disk
    memory = torch.load(tmp_path / "checkpoint.pt")["state"]["learner"].get("method.obs")
    assert memory.shape[:2] == (2, 8) if method == "clonex" else memory is None


def test_perfect_memory_keeps_every_transition_of_episodes_that_end_early(tmp_path, monkeypatch):
    wrap_envs(monkeypatch, cw, lambda env: TimeLimit(env, 3), "training_env")
    flags = "--method", "replay", "--buffer-size", 160, "--action-repeat", 1
    result = train(tmp_path / "straight", *flags)
    episodes = episodes_on_disk(tmp_path / "straight")
    steps_by_stage = episodes.stage.long().bincount(weights=episodes.played).tolist()
    assert steps_by_stage == [84, 78] and result["env_steps"] == 162

    for steps in (70, 130):  # the buffer has grown by then
        stop_at(tmp_path / "stopped", steps, *flags)
    train(tmp_path / "stopped", *flags)
    assert learned(tmp_path / "stopped") == learned(tmp_path / "straight")


def test_packnet_never_changes_a_finished_tasks_actions(tmp_path):
    obs, actions = np.random.default_rng(0).uniform(0, 0.5, (5, 39)), {}
    for method in ("packnet", "finetune"):
        stop_at(tmp_path / method, 70, *THREE, "--method", method)
        early = cw.load_agent(tmp_path / method).eval_action(obs, "reach-v3")
        train(tmp_path / method, *THREE, "--method", method)
        actions[method] = early, cw.load_agent(tmp_path / method).eval_action(obs, "reach-v3")
    assert np.array_equal(*actions["packnet"]) and not np.allclose(*actions["finetune"], atol=1e-4)
    owners = torch.load(tmp_path / "packnet/policy.pt")["actor"]["net.trunk.3.owner"]
    assert owners.flatten().bincount().tolist() == [85, 85, 86]


def test_l2_gains_a_unit_of_importance_with_each_task():
    learner = filled_learner("--method", "l2")
    for _ in range(2):
        learner.end_task()
    learner.actor.net.trunk[0].bias.data[:3] += 0.5
    learner.actor.net.heads.bias.data += 1  # heads are free
    assert learner.method.penalty(learner.actor, 2).item() == pytest.approx(2 * 3 * 0.25)


def test_ewcs_importance_is_the_curvature_of_the_policys_kl_divergence(monkeypatch):
    learner = filled_learner("--method", "ewc")
    actor, obs, stage = learner.actor, learner.replay.states(8), torch.zeros(8, dtype=torch.long)
    monkeypatch.setattr(learner.replay, "states", lambda count: obs)
    learner.end_task()

    def policy():
        mean, log_std = actor.gaussian(obs.double(), stage)
        return torch.distributions.Normal(mean, log_std.exp())

    actor.double()
    before, weights = policy(), parameters_to_vector(actor.net.trunk.parameters()).detach()
    for index in learner.method.importance.topk(5).indices:
        torch.nn.utils.vector_to_parameters(
            weights + 1e-5 * (torch.arange(len(weights)) == index), actor.net.trunk.parameters()
        )
        divergence = torch.distributions.kl_divergence(before, policy()).sum(1).mean().item()
        assert 2 * divergence / 1e-10 == pytest.approx(learner.method.importance[index].item(), rel=0.02)


def test_clonex_pays_the_kl_divergence_from_its_stored_policy():
    learner = filled_learner()
    learner.end_task()
    assert learner.method.penalty(learner.actor, 1).item() == pytest.approx(0, abs=1e-6)
    learner.method.mean[0] += 2 * learner.method.log_std[0].exp()  # two standard deviations, in each of 4 actions
    assert learner.method.penalty(learner.actor, 1).item() == pytest.approx(4 * 2**2 / 2, rel=1e-3)


@pytest.mark.parametrize("method", ["l2", "ewc", "clonex"])
def test_a_penalty_holds_the_first_tasks_actions(method):
    def drift(penalty):
        learner = filled_learner("--method", method, "--penalty", penalty)
        learner.end_task()
        obs, stage = learner.replay.states(32), torch.zeros(32, dtype=torch.long)
        before = learner.actor.gaussian(obs, stage)[0]
        learner.set_stage(1)
        learner.replay.row_stage[:] = 1
        for _ in range(40):
            learner.update()
        return (learner.actor.gaussian(obs, stage)[0] - before).abs().mean().item()

    assert drift(1e4) < drift(0) / 3


@pytest.mark.parametrize("explorer_class", [cw.Explorer, cw.AidedExplorer])
def test_clonex_opens_with_each_old_head_and_then_the_best(explorer_class):
    args = cw.parse_args("--benchmark cw20 --envs-per-task 2 --episode-length 10 --opening-steps 60".split())
    explorer = explorer_class(args, np.random.default_rng(0))
    heads = []

    def gaussian(obs, stage, acting):
        heads.append(stage.tolist())
        return torch.zeros(2, 4), torch.zeros(2, 4)

    for stage_steps in (15, 35, 55):  # the stage before ran 15 steps over
        explorer.start_iteration(3, stage_steps)
        for step in range(4):
            explorer.act(SimpleNamespace(gaussian=gaussian), torch.zeros(2, 1), step)
        explorer.end_iteration(SimpleNamespace(succeeding=[False, False], returns=[[5, 9, 7][head] for head in heads[-1]]))
    assert heads == 4 * [[0, 1]] + 4 * [[2, 1]] + 4 * [[1, 1]]


RELEASED_RECIPE = """
class MAS(L2, name="mas"):
    fast, reference = dict(penalty=0.1, memory_size=512), dict(penalty=1e4, memory_size=2_560)

    def task_importance(self, learner: "Learner", stage: int) -> Tensor:
        total, weights = torch.zeros_like(self.importance), [*learner.actor.net.trunk.parameters()]
        for obs in learner.replay.states(self.args.memory_size):
            outputs = torch.cat(learner.actor.gaussian(obs[None], learner.replay.row_stage[:1]))
            total += parameters_to_vector(torch.autograd.grad(outputs.square().sum(), weights)).abs()
        return total / self.args.memory_size
"""

AGEM = """
class AGEM(Method, name="agem"):
    def __init__(self, actor, args):
        super().__init__(actor, args)
        self.obs = nn.Buffer(torch.zeros(args.batch_size, count_features(args)))

    def end_task(self, learner, stage):
        assert learner is self.learner
        self.obs[:] = learner.replay.states(self.args.batch_size)

    def old_loss(self, actor, stage):
        batch = Batch(self.obs, torch.full((len(self.obs),), stage - 1), None, None, None, None)
        return actor_loss(actor, self.learner.critics, self.learner.log_alpha, batch).policy.mean()

    def penalty(self, actor, stage):
        return self.old_loss(actor, stage)

    def edit_gradients(self, actor, stage):
        if stage > 0:
            weights = list(actor.net.trunk.parameters())
            for weight, old in zip(weights, torch.autograd.grad(self.old_loss(actor, stage), weights)):
                weight.grad -= (weight.grad * old).sum().clamp(max=0) / old.square().sum() * old
"""

SHRINK = """
class Shrink(Method, name="shrink"):
    def end_task(self, learner, stage):
        learner.actor.net.trunk[0].weight.data *= 0.5
"""


def test_a_method_in_the_style_of_the_last_release_trains(tmp_path):
    script = with_method(tmp_path, RELEASED_RECIPE)
    train_copy(script, tmp_path / "run", "--method", "mas")
    assert len(set(learned(tmp_path / "run")["learner"]["method.importance"])) > 100


def test_every_hook_of_training_reaches_the_critics(tmp_path):
    script = with_method(tmp_path, AGEM)
    train_copy(script, tmp_path / "agem", "--method", "agem")
    train(tmp_path / "finetune", "--method", "finetune")
    ours = learned(tmp_path / "agem")["learner"]
    control = learned(tmp_path / "finetune")["learner"]
    assert ours.keys() - control.keys() == {"method.obs"}
    assert ours["actor.net.trunk.0.weight"] != control["actor.net.trunk.0.weight"]
    assert np.isfinite(script.load_agent(tmp_path / "agem").eval_action(np.zeros((1, 39)), "push-v3")).all()


def test_a_methods_change_to_the_weights_outlasts_the_switch(tmp_path):
    learner = filled_learner("--method", "shrink", script=with_method(tmp_path, SHRINK))
    learner.update()
    before = learner.policy().net.trunk[0].weight.clone()
    learner.end_task()
    for actor in (learner.actor, learner.policy()):
        assert torch.equal(actor.net.trunk[0].weight, before / 2)


@pytest.fixture(scope="module")
def textbook(tmp_path_factory):
    return without_aids(cw, tmp_path_factory.mktemp("textbook") / "textbook_cw.py")


@every_method
def test_the_script_trains_without_its_aids(textbook, tmp_path, method):
    result = train_copy(textbook, tmp_path, "--preset", "reference", "--method", method)
    state = learned(tmp_path)
    assert not hasattr(textbook, "AidedLearner") and not any(name.startswith("average.") for name in state["learner"])
    assert state["actor_optimizer"]["state"] and 1 not in state["learner"]["log_alpha"]  # both stages have been updated
    assert len(result["by_stage"]) == 2
    assert cw.load_agent(tmp_path).eval_action(np.zeros((1, 39)), "push-v3").any()


def test_without_aids_the_update_is_the_textbooks():
    """The aided buffer lists a stage's episodes by their rewards. These episodes are in that order already."""
    args = cw.parse_args([*TINY_CONTINUAL, "--preset", "reference"])
    weights = []
    for replay_class, learner_class in [(cw.Replay, cw.Learner), (cw.AidedReplay, cw.AidedLearner)]:
        torch.manual_seed(0)
        learner = learner_class(args, replay_class(args, CPU), CPU, poll=lambda: None)
        for stage in (0, 1):
            episodes = learner.replay.blank_episodes(3)
            episodes.obs.uniform_()
            episodes.reward[:] = torch.tensor([[10.0], [5.0], [2.5]])
            episodes.played.fill_(learner.replay.length)
            episodes.stage.fill_(stage)
            learner.set_stage(stage)
            learner.remember(episodes)
            learner.plan_batches()
            for _ in range(5):
                learner.update()
            if stage == 0:
                learner.end_task()
        weights.append(parameters_to_vector(learner.policy().parameters()))
    assert torch.equal(*weights)


@pytest.mark.parametrize(("terminated", "discount"), [(0, 0.5), (1, 0)])
def test_a_window_stops_at_the_end_and_only_a_termination_stops_bootstrapping(terminated, discount):
    flags = "--gamma 0.5 --action-repeat 1 --episode-length 4 --reward-power 1 --no-scale-rewards --success-bonus 10"
    replay = cw.AidedReplay(cw.parse_args(flags.split()), CPU)
    episode = dict(reward=[[1, 2, 4, 99]], success=[[0, 0, 1, 0]], played=[3], terminated=[terminated])
    replay.store(replay.blank_episodes(1)._replace(**{name: torch.tensor(value) for name, value in episode.items()}))
    replay.plan(torch.zeros(replay.args.batch_size, dtype=torch.long))
    batch = replay.sample()
    found = {(round(reward, 4), rest) for reward, rest in zip(batch.reward.tolist(), batch.discount.tolist(), strict=True)}
    assert found == {(1 + 2 / 2, 0.25), (2 + 14 / 2, discount / 2), (14, discount)}


def test_the_losses_by_hand():
    batch = cw.Batch(None, torch.tensor([1]), None, reward=torch.tensor([1.0]), discount=torch.tensor([0.5]), next_obs=None)
    actor = SimpleNamespace(sample=lambda *_: (None, torch.tensor([-3.0])), args=SimpleNamespace(target_entropy=-2))
    log_alpha = torch.tensor([9.0, math.log(2)])

    def critics(*_):
        return torch.tensor([[5.0], [4.0]])

    target = 1 + 0.5 * (4 + 2 * 3)
    assert cw.critic_loss(actor, critics, critics, log_alpha, batch).item() == pytest.approx(
        (5 - target) ** 2 + (4 - target) ** 2
    )
    losses = [loss.item() for loss in cw.actor_loss(actor, critics, log_alpha, batch)]
    assert losses == pytest.approx([2 * -3 - 4, math.log(2) * 5, 3])


def test_the_metrics_compare_each_stages_end_with_the_final_policy(tmp_path, monkeypatch):
    """Reach comes twice. Each head's score is made up: it is 0.8 at the end of its stage, and then falls."""

    steps = []
    wrap_envs(monkeypatch, cw, lambda env: TransformReward(env, lambda reward: steps.append(1) or reward), "training_env")
    monkeypatch.setattr(cw, "check_problem", lambda *_: {})

    def made_up(agent, envs, goals, num_goals, horizon):
        heads = dict(zip(agent.task_names, agent.policy.latest_stage.tolist(), strict=True))
        by_task = {task: 0.8 - 0.2 * max(len(steps) // 60 - 1 - heads[task], 0) for task in goals}
        return {"success": np.mean([*by_task.values()]), "by_task": by_task, "return": 0, "return_by_task": {}, "protocol": ""}

    monkeypatch.setattr(cw, "evaluate", made_up)
    result = train(tmp_path, *THREE, "--tasks", "reach-v3", "push-v3", "reach-v3")
    assert result["by_task"] == pytest.approx({"reach-v3": 0.8, "push-v3": 0.6})
    assert result["by_stage"] == pytest.approx([0.4, 0.6, 0.8]) and result["when_learned"] == [0.8] * 3
    assert (result["average_performance"], result["forgetting"]) == pytest.approx((0.6, 0.2))
    assert result["forward_transfer"] is None and result["learning_curves"] == [[0.8, 0.8]] * 3
    assert [row["env_steps"] for row in read_evals(tmp_path)] == [60, 120, 180]
    assert result == json.loads((tmp_path / "result.json").read_bytes())


def test_scoring_a_long_sequence_takes_episodes_in_proportion_to_its_length(tmp_path, monkeypatch):
    episodes = []

    def counted(agent, envs, goals, num_goals, horizon):
        episodes.append(len(goals) * num_goals)
        return {"success": 0, "by_task": dict.fromkeys(goals, 0), "return": 0, "return_by_task": {}, "protocol": ""}

    monkeypatch.setattr(cw, "evaluate", counted)
    totals = []
    monkeypatch.setattr(cw, "MOST_DEFAULT_EVALUATIONS", 4)  # which keeps the sequences short
    for stages in (4, 12):
        episodes.clear()
        flags = "--episode-length", 1, "--envs-per-task", 1, "--evals-per-task", 1, "--total-timesteps", 2 * stages
        train(tmp_path / str(stages), "--tasks", *stages * ["reach-v3"], *flags)
        totals.append(sum(episodes))
        assert len(read_evals(tmp_path / str(stages))) == 4
    assert totals[1] <= 3 * totals[0]


def test_save_every_keeps_scored_policies_and_changes_no_learning(tmp_path):
    flags = *THREE, "--method", "packnet"
    result = train(tmp_path / "kept", *flags, "--save-every", 80)
    control = train(tmp_path / "control", *flags)
    assert learned(tmp_path / "kept") == learned(tmp_path / "control")
    assert all(result[key] == control[key] for key in ("return", "by_stage", "when_learned", "learning_curves"))

    assert sorted(path.name for path in tmp_path.glob("kept/step-*")) == ["step-160", "step-80"]
    early = tmp_path / "kept/step-80"
    scores = json.loads((early / "result.json").read_bytes())
    assert scores["env_steps"] == 80 and len(scores["by_stage"]) == 3 and "forgetting" not in scores
    obs = np.zeros((1, 39))
    for task, is_finished in [("reach-v3", True), ("push-v3", False)]:
        then = cw.load_agent(early).eval_action(obs, task)
        assert np.array_equal(then, cw.load_agent(tmp_path / "kept").eval_action(obs, task)) == is_finished


@every_method
def test_an_agent_can_be_copied_and_pickled(method):
    learner = filled_learner("--method", method)
    learner.update()
    learner.end_task()
    agent = cw.make_agent({"actor": learner.policy().state_dict()}, learner.args)
    obs = np.random.default_rng(0).uniform(0, 0.5, (4, 2, 39))
    agent.eval_action(obs[0], "reach-v3")
    agents = [agent, copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))]
    actions = [[each.eval_action(rows, "reach-v3").tolist() for rows in obs] for each in agents]
    assert actions[0] == actions[1] == actions[2]


def test_a_repeated_task_plays_its_latest_head_unless_a_stage_is_named(tmp_path):
    train(tmp_path, *THREE, "--tasks", "reach-v3", "push-v3", "reach-v3")
    obs = np.zeros((1, 39))
    latest, third, first = (cw.load_agent(tmp_path, stage=stage).eval_action(obs, "reach-v3") for stage in (None, 2, 0))
    assert np.array_equal(latest, third) and not np.array_equal(latest, first)
    for stage in (-1, 3):
        with pytest.raises(cw.Refusal, match="from 0 to 2"):
            cw.load_agent(tmp_path, stage=stage)


@pytest.mark.slow
def test_clonex_learns_two_tasks_in_turn_and_keeps_the_first(tmp_path):
    """A random policy solves neither."""
    flags = "--tasks window-open-v3 drawer-close-v3 --steps-per-task 15000 --episode-length 100 --envs-per-task 4"
    flags += " --steps-per-update 20 --final-eval-goals 10 --eval-episode-length 150 --evals-per-task 1 --eval-every 0"
    result = cw.train(cw.parse_args([*flags.split(), "--device", "cpu", "--num-workers", "0", "--run-dir", str(tmp_path)]))
    assert min(result["by_stage"]) >= 0.6


def tensors_with_a_history():
    gc.collect()
    return [value for value in gc.get_objects() if type(value) is torch.Tensor and value.grad_fn is not None]


def test_no_autograd_graph_outlives_acting_an_update_or_a_switch():
    """One that did would break the recording of the next CUDA graph."""
    from_other_tests = tensors_with_a_history()
    alive = []
    for method in METHODS:
        learner = filled_learner("--method", method)
        learner.update()
        learner.end_task()
        learner.set_stage(1)
        learner.update()
        explorer = cw.AidedExplorer(learner.args, np.random.default_rng(0))
        explorer.start_iteration(1, stage_steps=20)
        alive += [learner, explorer, explorer.act(learner.actor, learner.replay.states(2), step=0)]
    assert len(tensors_with_a_history()) == len(from_other_tests)


@every_method
def test_a_cuda_graph_is_never_replayed_once_what_it_holds_was_replaced(tmp_path, monkeypatch, method):
    """Episodes end early, so that perfect memory's buffer grows."""
    graphs = []

    class Graph:
        def __init__(self, update):
            self.update = update
            self.recorded = None
            graphs.append(self)

        def __call__(self):
            learner = self.update.__self__
            replay = learner.replay
            self.update()
            moments = tensors(list(learner.actor_optimizer.state.values()), list(learner.critic_optimizer.state.values()))
            held = tensors(list(learner.state_dict().values()), list(replay.stored), list(vars(replay).values()), moments)
            addresses = [learner.stage, *(tensor.data_ptr() for tensor in held)]
            if self.recorded is None:
                self.recorded = addresses
                self.held = held  # so that no other tensor gets their addresses
            assert addresses == self.recorded

    class Graphed(cw.AidedLearner):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.is_graphed = True

    wrap_envs(monkeypatch, cw, lambda env: TimeLimit(env, 6), "training_env")
    monkeypatch.setattr(cw, "CudaGraphed", Graph)
    monkeypatch.setattr(cw, "AidedLearner", Graphed)
    train(tmp_path, *THREE, "--method", method, "--buffer-size", 180)
    assert {graph.recorded[0] for graph in graphs} == {0, 1, 2}
    # Besides one for each stage, PackNet has one for each retraining, and perfect memory one for growing within a stage.
    assert len(graphs) == {"packnet": 5, "replay": 4}.get(method, 3)


def test_switches_compile_nothing_anew(tmp_path, monkeypatch):
    graphs = compile_and_count_graphs(monkeypatch)
    train(tmp_path, *THREE, "--compile", "--amp")
    assert len(graphs) == 2


@pytest.mark.parametrize("flags", [*(f"--method {method}" for method in METHODS), "--preset reference"])
def test_training_and_resuming_mix_no_devices_and_save_for_the_cpu(tmp_path, monkeypatch, flags):
    saved, save = [], cw.save_tensors
    monkeypatch.setattr(cw, "choose_device", lambda name: CUDA)
    monkeypatch.setattr(cw, "save_tensors", lambda path, content: (saved.extend(tensors(content)), save(path, content)))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=10**10, name="GPU"))
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: torch.zeros(1))
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: None)
    with PretendGpu():
        stop_at(tmp_path, 90, *flags.split())
        assert train(tmp_path, *flags.split())["env_steps"] == 160
    assert saved and not any(map(on_gpu, saved))


@needs_cuda
@pytest.mark.parametrize("flags", ["", *(f"--compile --amp --method {method}" for method in METHODS)])
def test_cuda_trains_resumes_and_loads_on_the_cpu(tmp_path, flags):
    torch.compiler.reset()
    stop_at(tmp_path, 130, "--device", "cuda", *flags.split())
    assert train(tmp_path, "--device", "cuda", *flags.split())["env_steps"] == 160
    assert np.isfinite(cw.load_agent(tmp_path).eval_action(np.zeros((3, 39)), "push-v3")).all()

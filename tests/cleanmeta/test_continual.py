"""SAC on a sequence of tasks: the protocol, each method, and resuming."""

import json
import math
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from helpers import TINY_CONTINUAL, compile_and_count_graphs, contents, learned, needs_cuda, read_evals, train_with, wrap_envs
from metaworld.wrappers import AutoTerminateOnSuccessWrapper
from pretend_gpu import CUDA, PretendGpu, on_gpu, tensors
from torch.nn.utils import parameters_to_vector

from cleanmeta import sac_cw as cw

METHODS = ["finetune", "l2", "ewc", "packnet", "clonex", "replay"]
THREE = "--tasks", "reach-v3", "push-v3", "window-open-v3", "--total-timesteps", 180  # stages of three rounds
CPU = torch.device("cpu")
every_method = pytest.mark.parametrize("method", METHODS)


def train(folder, *flags):
    return train_with(cw, folder, *flags)


def stop_at(folder, steps, *flags):
    """Trains until a signal arrives in the round that passes this step."""
    poll = cw.Run.poll

    def signalled(run):
        run.stop_signal = 15 if run.envs.env_steps >= steps else 0
        poll(run)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(cw.Run, "poll", signalled)
        train(folder, *flags)
    assert stop.value.code == 143


def filled_learner(*flags, device=CPU):
    """A learner with ten made-up episodes of the first stage."""
    torch.manual_seed(0)
    args = cw.parse_args([*TINY_CONTINUAL, *map(str, [*THREE, *flags])])
    replay = cw.Replay(args, device)
    episodes = {name: torch.rand(10, *replay.shapes[name]) for name in ("obs", "action", "reward")}
    replay.add(episodes | {"played": torch.full((10,), replay.length)})
    replay.plan(torch.zeros(args.batch_size, dtype=torch.long))
    return cw.Learner(args, replay, device, poll=lambda: None)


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
        ("--total-timesteps 40", "two rounds"),
        ("--method replay --buffer-size 100", "raise it to 160"),
        ("--init-from elsewhere", "starts from scratch"),
        ("--tasks reach-v3 psh-v3", "unknown task"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, flags, message):
    with pytest.raises(cw.Refusal, match=message):
        train(tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()


def test_a_finished_sequence_is_not_extended(tmp_path):
    train(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(cw.Refusal, match="for a new run"):
        train(tmp_path, "--total-timesteps", 320)
    assert contents(tmp_path) == before


@every_method
def test_resuming_around_a_switch_gives_the_same_run(tmp_path, method):
    flags = *THREE, "--method", method
    straight = train(tmp_path / "straight", *flags, "--num-workers", 1, "--eval-every", 0)
    for steps in (50, 60, 70, 130):  # in a stage's last round, while its end is scored, and in later stages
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
        stored = replay.arrays["stage"][: replay.count][replay.arrays["played"][: replay.count] > 0]
        batches.add((int(stored.max()), frozenset(batch.stage.tolist())))
        return batch

    monkeypatch.setattr(cw.Replay, "sample", watched)
    train(tmp_path, *THREE, "--method", method, "--checkpoint-seconds", 0)
    chunks = [torch.load(path)["episodes"] for path in tmp_path.glob("replay/*")]
    on_disk = {int(stage) for chunk in chunks for stage in chunk["stage"][chunk["obs"].flatten(1).any(1)]}
    assert on_disk == ({0, 1, 2} if method == "replay" else {2})
    assert {stage for latest, stages in batches if latest == 2 for stage in stages} == on_disk
    memory = torch.load(tmp_path / "checkpoint.pt")["state"]["learner"].get("method.obs")
    assert memory.shape[:2] == (2, 8) if method == "clonex" else memory is None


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
        learner.stage = learner.replay.row_stage[:] = 1
        for _ in range(40):
            learner.update()
        return (learner.actor.gaussian(obs, stage)[0] - before).abs().mean().item()

    assert drift(1e4) < drift(0) / 3


def test_clonex_opens_with_each_old_head_and_then_the_best():
    args = cw.parse_args("--benchmark cw20 --envs-per-task 2 --episode-length 10 --opening-steps 60".split())
    explorer, lenders = cw.Explorer(args, np.random.default_rng(0)), []
    for stage_steps in (15, 35, 55):  # the stage before ran 15 steps over
        heads = explorer.plan(3, stage_steps, length=4)
        assert (heads == heads[0]).all()
        lenders += heads[0].tolist()
        explorer.record(SimpleNamespace(succeeding=[False, False], returns=[[5, 9, 7][head] for head in heads[0]]), 3)
    assert lenders == [0, 1, 2, 1, 1, 1]


@pytest.mark.parametrize(("terminated", "discount"), [(0, 0.5), (1, 0)])
def test_a_window_stops_at_the_end_and_only_a_termination_stops_bootstrapping(terminated, discount):
    flags = "--gamma 0.5 --action-repeat 1 --episode-length 4 --reward-power 1 --no-scale-rewards --success-bonus 10"
    replay = cw.Replay(cw.parse_args(flags.split()), CPU)
    episode = dict(reward=[[1, 2, 4, 99]], success=[[0, 0, 1, 0]], played=[3], terminated=[terminated])
    replay.add({name: torch.tensor(value) for name, value in episode.items()})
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

    def made_up(agent, envs, goals, num_goals, horizon):
        heads = dict(zip(agent.task_names, agent.policy.latest_stage.tolist(), strict=True))
        by_task = {task: 0.8 - 0.2 * max(envs.env_steps // 60 - 1 - heads[task], 0) for task in goals}
        return {"success": np.mean([*by_task.values()]), "by_task": by_task, "return": 0, "return_by_task": {}, "protocol": ""}

    monkeypatch.setattr(cw, "evaluate", made_up)
    result = train(tmp_path, *THREE, "--tasks", "reach-v3", "push-v3", "reach-v3")
    assert result["by_task"] == pytest.approx({"reach-v3": 0.8, "push-v3": 0.6})
    assert result["by_stage"] == pytest.approx([0.4, 0.6, 0.8]) and result["when_learned"] == [0.8] * 3
    assert (result["average_performance"], result["forgetting"]) == pytest.approx((0.6, 0.2))
    assert result["forward_transfer"] is None and result["learning_curves"] == [[0.8, 0.8]] * 3
    assert [row["env_steps"] for row in read_evals(tmp_path)] == [60, 120, 180]
    assert result == json.loads((tmp_path / "result.json").read_bytes())


def test_a_repeated_task_plays_its_latest_head_unless_a_stage_is_named(tmp_path):
    train(tmp_path, *THREE, "--tasks", "reach-v3", "push-v3", "reach-v3")
    obs = np.zeros((1, 39))
    latest, third, first = (cw.load_agent(tmp_path, stage=stage).eval_action(obs, "reach-v3") for stage in (None, 2, 0))
    assert np.array_equal(latest, third) and not np.array_equal(latest, first)


@pytest.mark.slow
def test_clonex_learns_two_tasks_in_turn_and_keeps_the_first(tmp_path):
    """A random policy solves neither."""
    flags = "--tasks window-open-v3 drawer-close-v3 --steps-per-task 15000 --episode-length 100 --envs-per-task 4"
    flags += " --steps-per-update 20 --final-eval-goals 10 --eval-episode-length 150 --evals-per-task 1 --eval-every 0"
    result = cw.train(cw.parse_args([*flags.split(), "--device", "cpu", "--num-workers", "0", "--run-dir", str(tmp_path)]))
    assert min(result["by_stage"]) >= 0.6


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

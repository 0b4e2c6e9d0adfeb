"""The architectures, PCGrad and the update of mtsac_variants_mt.py."""

import copy
import json
import math

import gymnasium
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    TINY,
    compile_and_count_graphs,
    edited_copy,
    last_gradient,
    learned,
    needs_cuda,
    read_config,
    train_with,
    without_aids,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch._subclasses import FakeTensorMode

from cleanmeta import mtsac_variants_mt as variants

CPU, TASKS = torch.device("cpu"), 3
NAMES = ["mlp", "multihead", "soft-modules", "paco", "moore"]
every_architecture = pytest.mark.parametrize("name", NAMES)
every_method = pytest.mark.parametrize("method", [*NAMES, "multihead --pcgrad"])


def small(method, flags=""):
    sizes = "--actor-width 8 --critic-width 8 --batch-size 12 --episode-length 5 --buffer-size 60 --policy-frequency 1"
    sizes += " --module-width 6" * ("soft-modules" in method)
    return variants.parse_args(f"--architecture {method} --tasks reach-v3 push-v3 door-open-v3 {sizes} {flags}".split())


def filled_learner(args, device=CPU):
    torch.manual_seed(0)
    replay = variants.Replay(TASKS, args, device)
    for name, array in replay.stored._asdict().items():
        array.uniform_(0, 0 if name in ("unplayed", "terminated") else 1)
    replay.filled.fill_(replay.capacity)
    return variants.AidedSAC(TASKS, args, replay, device)


def network(name, flags=""):
    """With random weights throughout, since first ones hide mistakes behind zeros and copies."""
    torch.manual_seed(0)
    net = variants.ARCHITECTURES[name](5, 8, 2, TASKS, small(name, f"--preset reference {flags}"))
    for weight in net.parameters():
        weight.data.normal_(std=0.5)
    return net, torch.randn(TASKS, 4, 5), torch.arange(TASKS)


def logged(folder, tag):
    return [event.value for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


@every_architecture
def test_a_sample_depends_on_its_own_input_and_task_alone(name):
    net, x, task = network(name)
    together = net(x, task)
    assert together.shape == (TASKS, 4, 2) and not torch.allclose(together, net(x, task.roll(1)), atol=1e-4)
    assert torch.allclose(net(x[[2, 0], 1:2], task[[2, 0]]), together[[2, 0], 1:2], atol=1e-5)


@pytest.mark.parametrize("name", ["multihead", "moore"])
def test_a_batch_of_one_task_gives_the_other_heads_no_gradient(name):
    net, x, task = network(name)
    net(x[:1], task[1:2]).sum().backward()
    assert [weight.grad.flatten(1).any(1).tolist() for weight in net.heads.parameters()] == [[False, True, False]] * 2


def test_soft_modules_follows_the_authors_code_step_by_step():
    net, x, task = network("soft-modules", "--module-layers 3 --num-experts 3")
    encoded = net.encoder(x[1, 2])
    state, routes, inputs = net.router(encoded * net.embeddings[1]), [], [encoded.relu()] * 3
    for index, layer in enumerate(net.layers):
        seen = state * net.route_inputs[index - 1](torch.cat(routes).flatten()) if index else state
        routes.append(net.route_heads[index](seen.relu()).view(-1, 3).softmax(1))
        outputs = torch.stack([inputs[j] @ layer.weight[j] + layer.bias[j, 0] for j in range(3)])
        inputs = (routes[-1] @ outputs).relu()  # the ReLU comes after the mixing
    assert torch.allclose(net(x, task)[1, 2], net.head(inputs[0]), atol=1e-5)


def test_balancing_weights_each_task_by_the_inverse_of_its_temperature():
    def head_gradients(flags):
        learner = filled_learner(small("multihead", flags))
        learner.log_alpha.data[:] = torch.tensor([1, 1 / 2, 1 / 3]).log()
        learner.update()
        return learner.critics.nets[0].heads.bias.grad[:, 0, 0]

    assert (head_gradients("--balance-losses") / head_gradients("")).tolist() == pytest.approx([0.5, 1, 1.5])


def test_paco_is_a_plain_network_that_holds_the_tasks_mix():
    net, x, task = network("paco")
    hidden = x[1]
    for layer in net.layers:
        weight, bias = (sum(w * one for w, one in zip(net.mixing[1], sets, strict=True)) for sets in layer.parameters())
        hidden = F.linear(hidden if layer is net.layers[0] else hidden.relu(), weight.T, bias[0])
    assert len(net.layers) == 4 and torch.allclose(net(x, task)[1], hidden, atol=1e-4)


def test_pacos_sets_start_equal_and_one_optimiser_moves_the_shared_mix():
    learner = filled_learner(small("paco", "--preset reference"))
    mixing = learner.actor.net.mixing
    assert all((sets == sets[0]).all() for sets in learner.actor.net.layers.parameters())
    assert all(net.mixing is mixing for net in learner.critics.nets) and learner.targets.nets[0].mixing is not mixing
    assert sum(weight is mixing for each in learner.optimizers.values() for weight in each.param_groups[0]["params"]) == 1
    batch, before = learner.replay.sample(), mixing.clone()
    assert not any(output.requires_grad for output in learner.judge(batch.obs, batch.task, batch.action))
    learner.update()
    assert (mixing != before).all()


def test_a_task_over_the_loss_limit_is_dropped_and_gets_a_blend_of_the_other_mixes():
    learners = [filled_learner(small("paco", "--preset reference")) for _ in range(2)]
    for learner, reward in zip(learners, (1e3, 1e6), strict=True):
        learner.replay.stored.reward[:, 1] = reward
        torch.manual_seed(1)
        learner.update()
    assert torch.equal(*(last_gradient(learner.critics) for learner in learners)) and learner.log_alpha[1] == 0
    net = learner.actor.net
    blend = torch.linalg.lstsq(net.mixing[[0, 2]].T, net.mixing[1, :, None]).solution[:, 0]
    assert (blend > 0).all() and torch.allclose(blend @ net.mixing[[0, 2]], net.mixing[1], atol=1e-5)
    assert blend.sum().item() == pytest.approx(1, abs=1e-4)
    assert learner.metrics()["losses/skipped_share"] == pytest.approx(1 / 3)


def test_a_loss_limit_that_every_task_exceeds_skips_none():
    results = []
    for limit in (1e-9, 1e9):
        learner = filled_learner(small("paco", f"--loss-limit {limit}"))
        learner.update()
        results.append(torch.nn.utils.parameters_to_vector(learner.parameters()))
        assert learner.metrics()["losses/skipped_share"] == 0
    assert torch.equal(*results)


def test_paco_learns_from_unscaled_rewards_and_logs_what_it_skips(tmp_path):
    flags = ["--architecture", "paco", "--reward-scaling", "none", "--seed", "2"]
    assert (variants.parse_args(flags).loss_limit, variants.parse_args(flags[:2]).loss_limit) == (3000, 30)
    train_with(variants, tmp_path / "one", *flags, "--tasks", "reach-v3", "--loss-limit", 30)
    assert set(logged(tmp_path / "one", "losses/skipped_share")) == {0}
    losses = logged(tmp_path / "one", "losses/qf_loss")
    assert losses[-1] < losses[0]
    train_with(variants, tmp_path / "two", *flags, "--loss-limit", 2)  # reach pays far more than push
    assert logged(tmp_path / "two", "losses/skipped_share")[-1] == 0.5


def test_moores_basis_is_orthonormal_for_every_sample():
    torch.manual_seed(0)
    for vectors in (torch.randn(4, 3, 7, 16), torch.randn(4, 3, 7, 16).bfloat16()):
        basis = torch.stack(variants.orthonormal(vectors), 2)
        assert torch.allclose(basis @ basis.mT, torch.eye(4), atol=1e-5)
    by_hand = variants.orthonormal(torch.tensor([[3.0, 4], [5, 0]]))
    assert torch.allclose(torch.stack(by_hand), torch.tensor([[0.6, 0.8], [0.8, -0.6]]))
    equal = torch.tensor([[1.0, 0], [1, 0]], requires_grad=True)
    sum(variants.orthonormal(equal)).sum().backward()
    assert equal.grad.isfinite().all()


def test_pcgrad_matches_numbers_worked_by_hand():
    def projected(*gradients):
        gradients = torch.tensor(gradients)
        return (variants.pcgrad_weights(gradients @ gradients.T) @ gradients).tolist()

    assert projected([1.0, 0], [-1, 1]) == [[0.5, 0.5], [0, 1]]
    assert projected([1.0, 0], [1, 1], [0, 0]) == [[1, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize("seed", range(5))
def test_pcgrad_equals_the_papers_loop_on_the_original_gradients(seed):
    gradients = torch.randn(6, 4, generator=torch.manual_seed(seed))
    torch.manual_seed(seed)
    orders, expected = torch.rand(6, 6).argsort(1), gradients.clone()
    for task, order in enumerate(orders):
        for other in gradients[order[order != task]]:
            expected[task] -= (expected[task] @ other).clamp(max=0) * other / (other @ other)
    torch.manual_seed(seed)
    assert torch.allclose(variants.pcgrad_weights(gradients @ gradients.T) @ gradients, expected, atol=1e-5)


@every_architecture
def test_pcgrad_projects_each_tasks_true_gradient(name):
    learner = filled_learner(small(name, "--pcgrad"))
    batch, weights, signs = learner.replay.sample(), [*learner.critics.parameters()], torch.tensor([1.0, -1, 2])

    def losses(critics):
        values, predictions = critics(batch.obs, batch.task, batch.action)
        return signs * (values.mean((1, 2)) + predictions.mean((1, 2, 3)))

    by_task = [torch.autograd.grad(losses(learner.critics)[task], weights) for task in range(TASKS)]
    gradients = torch.stack([torch.cat([part.flatten() for part in parts]) for parts in by_task])
    torch.manual_seed(1)
    expected = (variants.pcgrad_weights(gradients @ gradients.T) @ gradients).mean(0)
    torch.manual_seed(1)
    learner.critic_descent.step(losses(learner.critic_descent.forward))
    assert torch.allclose(last_gradient(learner.critics), expected, atol=1e-5)
    assert not torch.allclose(expected, gradients.mean(0), atol=1e-5)
    assert torch.allclose(losses(learner.critic_descent.forward), losses(learner.critics), atol=1e-6)  # after the step too


def test_losses_match_numbers_worked_by_hand():
    def actor(obs, task, noise):  # at 1 it plays 1 with log-probability -1; at 2, 2 with -2
        return obs.expand(-1, -1, 4), -obs[..., 0]

    def critics(obs, task, action):
        return torch.stack([obs[..., 0] + action[..., 0], 5 * obs[..., 0]], 2), None

    ones, log_alpha = torch.ones(2, 1), torch.tensor([0.5, 2]).log()
    obs = ones[..., None]
    batch = variants.Batch(obs, torch.arange(2), torch.zeros(2, 1, 4), ones, ones / 2, 2 * obs, obs, None)
    loss, target, _ = variants.critic_loss(actor, critics, critics, log_alpha, batch)
    assert target[:, 0].tolist() == [1 + (4 + 1) / 2, 1 + (4 + 4) / 2] and loss[:, 0].tolist() == [(2.5**2 + 1.5**2) / 2, 8]
    policy_loss, alpha_loss, entropy = (
        values[:, 0].tolist() for values in variants.actor_loss(actor, critics, log_alpha, batch, -4)
    )
    assert policy_loss == [-2.5, -4] and entropy == [1, 1]
    assert alpha_loss == pytest.approx([5 * math.log(0.5), 5 * math.log(2)])


@pytest.mark.parametrize("preset", ["plain", "reference"])
def test_the_policy_starts_near_a_standard_normal_and_gives_its_true_log_probability(preset):
    actor, obs, task = filled_learner(small("mlp", f"--preset {preset}")).actor, torch.rand(3, 4, 39), torch.arange(3)
    noise = torch.randn(3, 4, 4)
    mean, ahead, (action, log_prob) = (actor(obs, task, z) for z in (0 * noise, 0 * noise + 1, noise))
    normal = torch.distributions.Normal(mean[0].atanh(), ahead[0].atanh() - mean[0].atanh())
    assert normal.loc.abs().max() < 0.02 and (normal.scale - 1).abs().max() < 0.03
    assert torch.allclose(log_prob, (normal.log_prob(action.atanh()) - (1 - action**2).log()).sum(2), atol=1e-3)


class Scripted(gymnasium.Wrapper):
    """Shows its step count and its reward, which is constant. It may end early."""

    def __init__(self, env, reward, terminates_at=None, truncates_at=None):
        super().__init__(env)
        self.reward, self.terminates_at, self.truncates_at = reward, terminates_at, truncates_at
        self.observation_space = gymnasium.spaces.Box(0, 100, (2,))

    def reset(self, **options):
        self.count = 0
        return np.array([0.0, self.reward]), self.env.reset(**options)[1]

    def step(self, action):
        self.count += 1
        ends = self.count == self.terminates_at, self.count == self.truncates_at
        return np.array([self.count, self.reward]), self.reward, *ends, {"success": False}


def test_early_ends_reach_the_targets_the_scales_and_the_counts_as_worked_by_hand(tmp_path, monkeypatch):
    scripts = {"reach-v3": (2.0, None, None), "push-v3": (4.0, 3, None), "door-open-v3": (6.0, None, 2)}
    monkeypatch.setattr(variants, "make_env", lambda task, args: Scripted(variants.lean_env(task), *scripts[task]))
    batches, loss = [], variants.critic_loss
    monkeypatch.setattr(variants, "critic_loss", lambda *inputs: batches.append(inputs[-1]) or loss(*inputs))
    flags = ["--tasks", *scripts, "--episode-length", 5, "--n-step", 2, "--gamma", 0.5, "--batch-size", 300]
    flags += ["--learning-starts", 0]
    train_with(variants, tmp_path, *flags, "--total-timesteps", 20)
    assert train_with(variants, tmp_path, *flags, "--total-timesteps", 40)["env_steps"] == 2 * 2 * (5 + 3 + 2)
    assert [logged(tmp_path, f"steps/{task}")[-1] for task in scripts] == [20, 12, 8]

    # The largest returns are the floor of 5, then 4 + 2 + 1, then 6 / (1 - 0.5). Each is scaled to 9.
    reach, push, door = 2 * 9 / 5, 4 * 9 / 7, 6 * 9 / 12
    expected = [  # for each first step: the last step, the reward and the discount
        {
            0: (2, 1.5 * reach, 0.25),
            1: (3, 1.5 * reach, 0.25),
            2: (4, 1.5 * reach, 0.25),
            3: (5, 1.5 * reach, 0.25),
            4: (5, reach, 0.5),
        },
        {0: (2, 1.5 * push, 0.25), 1: (3, 1.5 * push, 0), 2: (3, push, 0)},
        {0: (2, 1.5 * door, 0.25), 1: (2, door, 0.5)},
    ]
    batch = batches[-1]
    found = torch.stack([batch.next_obs[..., 0], batch.reward, batch.discount], 2)
    for task, by_start in enumerate(expected):
        starts = batch.obs[task, :, 0].tolist()
        assert set(starts) == set(by_start) and (batch.obs[task, :, 1] == 2 * (task + 1)).all()
        assert torch.allclose(found[task], torch.tensor([by_start[start] for start in starts]))
    whitening = torch.load(tmp_path / "policy.pt")["actor"]
    assert whitening["whitening.count"] == 4 * (6 + 4 + 3)  # only the observations that were played
    assert whitening["whitening.mean"][0].item() == pytest.approx((15 + 6 + 3) / 13)


@pytest.mark.parametrize("features", ["raw", "relative"])
def test_appended_observations_train_load_and_warm_start(tmp_path, monkeypatch, features):
    def make_env(task, args):
        space = gymnasium.spaces.Box(-np.inf, np.inf, (42,))
        return gymnasium.wrappers.TransformObservation(variants.lean_env(task), lambda obs: np.append(obs, [1, 2, 3]), space)

    monkeypatch.setattr(variants, "make_env", make_env)
    flags = ["--features", features, "--no-whiten", "--total-timesteps", 160]
    train_with(variants, tmp_path / "parent", *flags)
    agent, obs = variants.load_agent(tmp_path / "parent"), np.zeros((2, 42))
    obs[1, -1] = 1
    assert not np.array_equal(*agent.eval_action(obs, "push-v3"))
    train_with(variants, tmp_path / "child", *flags, "--init-from", tmp_path / "parent", "--tasks", "door-open-v3", "push-v3")
    assert np.allclose(variants.load_agent(tmp_path / "child").eval_action(obs, "push-v3"), agent.eval_action(obs, "push-v3"))


def test_a_wrapper_of_training_env_changes_training_and_not_the_scores(tmp_path, monkeypatch):
    def training_env(task, args):
        return gymnasium.wrappers.TransformReward(variants.make_env(task, args), lambda reward: -1)

    monkeypatch.setattr(variants, "training_env", training_env)
    result = train_with(variants, tmp_path, "--total-timesteps", 160)
    assert set(logged(tmp_path, "charts/episodic_return")) == {-20} and result["return"] > 0


def test_the_reference_preset_has_the_published_sizes():
    def actor_size(name, *flags):
        args = variants.parse_args(["--architecture", name, "--preset", "reference", *flags])
        return sum(weight.numel() for weight in variants.Actor(10, args).parameters())

    hidden, head = 2 * 401 * 400, 401 * 8
    assert actor_size("mlp") == 50 * 400 + hidden + head
    assert actor_size("multihead") == 50 * 400 + hidden + 10 * head
    assert actor_size("paco") == 5 * (40 * 400 + hidden + head) + 10 * 5
    assert actor_size("moore") == 4 * (40 * 400 + hidden) + 10 * 4 + 10 * head
    router = 10 * 400 + 401 * 256 + 257 * 256 + 257 * (4 + 2) + 5 * 256
    assert actor_size("soft-modules") == 40 * 400 + 401 * 400 + router + 2 * (401 + 257) * 256 + 257 * 8
    assert [variants.parse_args(["--architecture", name, "--benchmark", "mt50"]).num_experts for name in NAMES[3:]] == [20, 6]


@every_method
def test_a_run_resumes_exactly_and_its_agent_takes_any_batch(tmp_path, method):
    flags = ["--architecture", *method.split(), "--total-timesteps", 240]
    train_with(variants, tmp_path / "a", *flags, "--total-timesteps", 160)
    train_with(variants, tmp_path / "a", *flags)
    train_with(variants, tmp_path / "b", *flags, "--num-workers", 1)
    assert learned(tmp_path / "a") == learned(tmp_path / "b")
    assert read_config(tmp_path / "a")["run"]["method"] == {"architecture": flags[1], "pcgrad": "--pcgrad" in flags}
    agent, obs = variants.load_agent(tmp_path / "a"), np.random.default_rng(0).random((5, 39))
    tasks = [agent.task_names[index] for index in (1, 0, 1, 1, 0)]
    alone = [agent.eval_action(row[None], task)[0] for row, task in zip(obs, tasks, strict=True)]
    assert np.allclose(agent.eval_action(obs, tasks), alone, atol=1e-7)
    assert np.array_equal(copy.deepcopy(agent).eval_action(obs, tasks), agent.eval_action(obs, tasks))


def test_without_its_aids_the_script_learns_the_same_from_scratch(tmp_path):
    textbook = without_aids(variants, tmp_path / "textbook_variants.py")
    assert not hasattr(textbook, "AidedSAC")
    flags = [*TINY, "--architecture", "paco", "--total-timesteps", "240", "--num-workers", "0"]
    for script, name in [(textbook, "textbook"), (variants, "aided")]:
        script.train(script.parse_args([*flags, "--run-dir", str(tmp_path / name)]))
    assert learned(tmp_path / "textbook") == learned(tmp_path / "aided")


@pytest.mark.parametrize("flags", ["--balance-losses", "--bound-alpha --alpha 2", "--max-grad-norm 1e-9", "--no-autotune"])
def test_each_switch_changes_the_update(flags):
    results = []
    for given in (flags, "--alpha 2" * ("alpha 2" in flags)):
        learner = filled_learner(small("mlp", given))
        learner.log_alpha.data[0] -= 1
        learner.update()
        results.append(torch.nn.utils.parameters_to_vector(learner.parameters()))
    assert not torch.equal(*results)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--architecture care", "one of mlp, multihead, soft-modules, paco, moore"),
        ("--num-experts 3", "multihead has no use for --num-experts"),
        ("--architecture moore --module-width 8", "no use for --module-width"),
        ("--batch-size 15", "use 14"),
        ("--tasks reach-v3 push-v3 door-open-v3 --batch-size 250000", "use 249999"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(tmp_path, flags, message):
    with pytest.raises(variants.Refusal, match=message):
        train_with(variants, tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()


def test_the_documented_architecture_is_one_more_class(tmp_path):
    page = (ROOT / "docs/mtsac.md").read_text(encoding="utf-8")
    code, place = page.split("```python\n")[1].split("```")[0], "def task_axis("
    mine = edited_copy(variants, tmp_path / "mine.py", (place, code + place))

    def train(name, *flags):
        mine.train(
            mine.parse_args(
                [*TINY, "--num-workers", "0", "--total-timesteps", "160", "--run-dir", str(tmp_path / name), *flags]
            )
        )
        return torch.load(tmp_path / name / "policy.pt")["actor"]["net.gains"]

    parent = train("run", "--architecture", "film", "--pcgrad")
    child = train("child", "--init-from", str(tmp_path / "run"), "--tasks", "push-v3", "door-open-v3")
    assert parent[1].any() and torch.equal(child[0], parent[1]) and not child[1].any()
    with pytest.raises(variants.Refusal, match="--script"):
        variants.load_agent(tmp_path / "run")


@every_architecture
def test_a_warm_start_gives_each_task_its_own_weights_in_the_critics_too(tmp_path, name):
    train_with(variants, tmp_path / "parent", "--architecture", name, "--total-timesteps", 160)
    flags = ["--tasks", "push-v3", "reach-v3", "--total-timesteps", 80]  # too short for an update
    train_with(variants, tmp_path / "child", "--init-from", tmp_path / "parent", *flags)
    obs, action, values = torch.rand(2, 3, 39), torch.rand(2, 3, 4), []
    for folder, tasks in (("parent", [0, 1]), ("child", [1, 0])):
        args = variants.parse_args(["--run-dir", str(tmp_path / folder)])
        critics = variants.Critics(2, args, variants.Actor(2, args))
        critics.load_state_dict(torch.load(tmp_path / folder / "policy.pt")["critics"])
        values.append(critics(obs, torch.tensor(tasks), action))
    torch.testing.assert_close(*values, atol=1e-6, rtol=1e-5)


def test_a_run_of_a_preset_that_is_gone_loads_and_names_its_own_script_for_training(tmp_path):
    train_with(variants, tmp_path, "--features", "relative", "--no-whiten", "--action-repeat", 3, "--total-timesteps", 160)
    obs = np.random.default_rng(0).random((2, 39))
    expected = variants.load_agent(tmp_path).eval_action(obs, "push-v3")
    (tmp_path / "config.json").write_text(json.dumps(read_config(tmp_path) | {"preset": "fast"}))
    assert np.array_equal(variants.load_agent(tmp_path).eval_action(obs, "push-v3"), expected)
    with pytest.raises(variants.Refusal, match="script.py"):
        variants.parse_args(["--run-dir", str(tmp_path)])


@pytest.mark.parametrize("name", ["multihead", "soft-modules", "paco", "moore", "pcgrad"])
def test_a_published_policy_loads_and_acts_as_its_probe_recorded(name):
    agent = variants.load_agent(ROOT / "benchmark/results/mtsac_variants_mt/plain-mt10" / name / "seed1")
    assert agent.eval_action(np.zeros((10, 39)), agent.task_names).shape == (10, 4)


@pytest.mark.parametrize("method", ["soft-modules", "paco --amp", "moore --amp", "multihead --pcgrad"])
def test_the_losses_compile_with_no_graph_break(monkeypatch, method):
    graphs, results = compile_and_count_graphs(monkeypatch), []
    for flags in ("--compile", ""):
        learner = filled_learner(small(method, flags))
        learner.update()
        compiled_at_first = len(graphs)
        learner.update()
        assert len(graphs) == compiled_at_first >= 2
        results.append(torch.cat([last_gradient(learner.critics), last_gradient(learner.actor)]))
    assert (results[0] - results[1]).norm() < (0.05 if "amp" in method else 1e-4) * results[1].norm()


@every_method
def test_an_update_reads_no_value_and_stays_on_its_device(monkeypatch, method):
    """Tensors on the meta device have no values, and fake ones refuse to mix devices."""
    monkeypatch.setattr(variants.FusedAdamW, "step", lambda self: None)  # PyTorch's own fused kernel has no meta version
    learner = filled_learner(small(method), device := torch.device("meta"))
    with FakeTensorMode(allow_non_fake_inputs=True):
        learner.update()
    assert {weight.grad.device for weight in learner.parameters() if weight.requires_grad} == {device}


@needs_cuda
@every_method
@pytest.mark.parametrize("flags", ["", "--compile", "--compile --amp"])
def test_cuda_trains_resumes_and_loads_on_the_cpu(tmp_path, method, flags):
    torch.compiler.reset()
    flags = ["--device", "cuda", "--architecture", *method.split(), *flags.split()]
    train_with(variants, tmp_path, *flags)
    assert train_with(variants, tmp_path, *flags, "--total-timesteps", 960)["env_steps"] == 960
    assert np.isfinite(variants.load_agent(tmp_path).eval_action(np.zeros((3, 39)), "push-v3")).all()

"""The architectures, PCGrad and the update of mtsac_variants_mt.py."""

import math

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
)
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
    for array in replay.arrays.values():
        array.uniform_()
    replay.count = replay.capacity
    replay.plan()
    return variants.Learner(TASKS, args, replay, device)


def network(name, flags=""):
    """With random weights throughout, since first ones hide mistakes behind zeros and copies."""
    torch.manual_seed(0)
    net = variants.make_network(5, 8, 2, TASKS, small(name, f"--preset reference {flags}"))
    for weight in net.parameters():
        weight.data.normal_(std=0.5)
    return net, torch.randn(TASKS, 4, 5), torch.arange(TASKS)


@every_architecture
def test_a_row_depends_on_its_own_input_and_task_alone(name):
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
    routes = net.routes(net.encoder(x), task)
    assert [route.shape[1:] for route in routes] == [(3, 3), (3, 3), (1, 3)]
    assert torch.allclose(torch.cat(routes, 1).sum(2), torch.tensor(1.0))


def test_balancing_weights_match_numbers_worked_by_hand():
    assert variants.balancing_weights(torch.tensor([1.0, 1 / 3]).log()).tolist() == pytest.approx([0.5, 1.5])
    assert variants.balancing_weights(torch.full((5,), -2.0)).tolist() == pytest.approx([1] * 5)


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
    assert sum(weight is mixing for optimizer in learner.optimizers for weight in optimizer.param_groups[0]["params"]) == 1
    batch, before = learner.replay.sample(), mixing.clone()
    assert not learner.judge(batch.obs, batch.task, batch.action).requires_grad
    learner.update()
    assert (mixing != before).all()


def test_a_task_over_the_loss_limit_is_dropped_and_gets_a_blend_of_the_other_mixes():
    learners = [filled_learner(small("paco", "--preset reference")) for _ in range(2)]
    for learner, reward in zip(learners, (1e3, 1e6), strict=True):
        learner.replay.arrays["reward"][:, 1] = reward
        torch.manual_seed(1)
        learner.update()
    assert torch.equal(*(last_gradient(learner.critics) for learner in learners)) and learner.log_alpha[1] == 0
    net = learner.actor.net
    blend = torch.linalg.lstsq(net.mixing[[0, 2]].T, net.mixing[1, :, None]).solution[:, 0]
    assert (blend > 0).all() and torch.allclose(blend @ net.mixing[[0, 2]], net.mixing[1], atol=1e-5)
    assert blend.sum().item() == pytest.approx(1, abs=1e-4)
    before = net.mixing.clone()
    with torch.no_grad():
        net.recover(torch.ones(TASKS, dtype=torch.bool))
    assert torch.equal(net.mixing, before)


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
        return signs * critics(batch.obs, batch.task, batch.action).mean((1, 2))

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
        return torch.stack([obs[..., 0] + action[..., 0], 5 * obs[..., 0]], 2)

    ones, log_alpha = torch.ones(2, 1), torch.tensor([0.5, 2]).log()
    batch = variants.Batch(ones[..., None], torch.arange(2), torch.zeros(2, 1, 4), ones, ones / 2, 2 * ones[..., None])
    loss, target = variants.critic_loss(actor, critics, critics, log_alpha, batch, "none")
    assert target[:, 0].tolist() == [1 + (4 + 1) / 2, 1 + (4 + 4) / 2] and loss[:, 0].tolist() == [(2.5**2 + 1.5**2) / 2, 8]
    expected = (-2.5 - 4) / 2, 5 * (math.log(0.5) + math.log(2)) / 2, 1
    assert variants.actor_loss(actor, critics, log_alpha, batch, -4) == pytest.approx(expected)


@pytest.mark.parametrize("preset", ["plain", "reference"])
def test_the_policy_starts_near_a_standard_normal_and_gives_its_true_log_probability(preset):
    actor, obs, task = filled_learner(small("mlp", f"--preset {preset}")).actor, torch.rand(3, 4, 39), torch.arange(3)
    noise = torch.randn(3, 4, 4)
    mean, ahead, (action, log_prob) = (actor(obs, task, z) for z in (0 * noise, 0 * noise + 1, noise))
    normal = torch.distributions.Normal(mean[0].atanh(), ahead[0].atanh() - mean[0].atanh())
    assert normal.loc.abs().max() < 0.02 and (normal.scale - 1).abs().max() < 0.03
    assert torch.allclose(log_prob, (normal.log_prob(action.atanh()) - (1 - action**2).log()).sum(2), atol=1e-3)


def test_each_task_gets_its_own_transitions_and_scale():
    args = small("mlp", "--n-step 2 --gamma 0.5 --envs-per-task 2 --batch-size 300")
    replay, task = variants.Replay(TASKS, args, CPU), np.arange(6) // 2
    episodes = variants.Episodes(np.tile(10.0 * task[:, None], 39), args)
    for step in range(1, 6):
        episodes.add(torch.zeros(3, 2, 4), np.tile(10.0 * task[:, None] + step, 39), 9.0 * (task + 1))
    replay.add_round(episodes)
    replay.plan()
    batch = replay.sample()
    start, end = (obs[..., 0] - 10 * torch.arange(3)[:, None] for obs in (batch.obs, batch.next_obs))
    assert all(set(row) == {0, 1, 2, 3, 4} for row in start.tolist()) and torch.equal(end, (start + 2).clamp(max=5))
    assert torch.equal(batch.discount, 0.5 ** (end - start))
    assert torch.allclose(batch.reward, torch.where(start == 4, 4.5, 6.75))  # every task's return is scaled to 9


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
    train_with(variants, tmp_path / "a", *flags, "--total-timesteps", 160, "--num-workers", 0)
    train_with(variants, tmp_path / "a", *flags)
    train_with(variants, tmp_path / "b", *flags)
    assert learned(tmp_path / "a") == learned(tmp_path / "b")
    assert read_config(tmp_path / "a")["run"]["method"] == {"architecture": flags[1], "pcgrad": "--pcgrad" in flags}
    agent, obs = variants.load_agent(tmp_path / "a"), np.random.default_rng(0).random((5, 39))
    tasks = [agent.task_names[index] for index in (1, 0, 1, 1, 0)]
    alone = [agent.eval_action(row[None], task)[0] for row, task in zip(obs, tasks, strict=True)]
    assert np.allclose(agent.eval_action(obs, tasks), alone, atol=1e-7)


@pytest.mark.parametrize(
    "flags", ["--balance-losses", "--bound-alpha --alpha 2", "--max-grad-norm 1e-9", "--loss-limit 1e-9", "--no-autotune"]
)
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
        ("--batch-size 15", "use 16"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(tmp_path, flags, message):
    with pytest.raises(variants.Refusal, match=message):
        train_with(variants, tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()


def test_the_documented_architecture_is_one_more_class(tmp_path):
    page = (ROOT / "docs/mtsac_variants.md").read_text(encoding="utf-8")
    code, place = page.split("```python\n")[1].split("```")[0], "# Networks. Their"
    copy = edited_copy(variants, tmp_path / "mine.py", (place, code + place))
    copy.train(copy.parse_args([*TINY, "--architecture", "film", "--pcgrad", "--run-dir", str(tmp_path / "run")]))
    assert copy.load_agent(tmp_path / "run").policy.actor.net.gains.any()
    with pytest.raises(variants.Refusal, match="--script"):
        variants.load_agent(tmp_path / "run")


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
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: None)  # PyTorch's own fused kernel has no meta version
    learner = filled_learner(small(method), device := torch.device("meta"))
    with FakeTensorMode(allow_non_fake_inputs=True):
        learner._update(train_actor=True)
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

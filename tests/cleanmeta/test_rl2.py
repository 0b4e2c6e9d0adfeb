"""RL²'s tokens, sequence models, replay and losses."""

import math

import numpy as np
import pytest
import torch
from helpers import compile_and_count_graphs, needs_cuda, train_meta_rl
from pretend_gpu import CUDA, PretendGpu
from torch._subclasses.fake_tensor import FakeTensorMode

from cleanmeta import rl2_transformer_ml as rl2

CPU = torch.device("cpu")
PRESETS = ["fast", "reference"]
MODELS = [{"context": "trial"}, {"context": "window"}, *({"traj_encoder": name} for name in ("rnn", "mamba", "ff"))]


def small(preset="fast", **changes):
    sizes = dict(episode_length=12, buffer_size=360, batch_size=6, max_seq_len=3, memory_size=16, memory_layers=1)
    sizes |= dict(token_layers=(), actor_width=16, critic_width=16, warmup_updates=1)
    return rl2.Args(**rl2.preset_settings(rl2.Args(preset=preset), 3) | sizes | changes)


def filled_replay(args, device=CPU, tasks=(0, 1, 2, 2, 2)):
    torch.manual_seed(0)
    replay = rl2.AidedReplay(args, device)
    trials = replay.blank_trials(len(tasks))
    for field in (trials.tokens, trials.action, trials.reward, trials.to_best):
        field.uniform_()
    is_first = torch.arange(replay.length + 1) % (replay.length // args.k) == 0
    is_first[-1] = False
    trials.tokens[..., replay.layout.is_first] = is_first.float()
    replay.store(trials._replace(task=torch.tensor(tasks)))
    replay.plan(np.ones(3))
    return replay


def new_learner(args, replay=None, device=CPU):
    replay = replay or filled_replay(args, device)
    return rl2.AidedLearner(rl2.make_model(args), 3, args, replay.sample, device)


def weights(module):
    return torch.nn.utils.parameters_to_vector(module.parameters())


def walk(args, hands, rewards, firsts, actions=None):
    """The tokens of one row whose hand visits `hands`, and its history afterwards."""
    tokenizer = rl2.make_tokenizer(1, args)
    tokens = []
    for step, (hand, reward, first) in enumerate(zip(hands, rewards, firsts, strict=True)):
        obs, action = np.zeros((1, 39)), np.zeros((1, 4)) if actions is None else actions[step, None]
        obs[0, :3] = hand
        tokens.append(tokenizer(rl2.Percept(np.arange(1), obs, np.array([first]), action, np.array([reward]))))
    return torch.cat(tokens), tokenizer.history[0]


def test_a_reference_token_is_the_observation_a_reset_flag_and_the_previous_action_and_reward():
    tokens, _ = walk(small("reference"), [(1, 2, 3)], [7.0], [True], np.full((1, 4), 0.5))
    assert tokens[0].tolist() == [1, 2, 3, *[0] * 36, 1, 0.5, 0.5, 0.5, 0.5, 7]


def test_the_summary_finds_the_slope_of_the_log_reward():
    hands, slope = np.random.default_rng(0).uniform(0, 0.03, (30, 3)), np.array([4.0, -2, 0])
    _, history = walk(small(action_repeat=1, summary=True), hands, np.exp(hands @ slope), np.arange(30) == 0)
    per_centimetre = np.linalg.lstsq(history["move_by_move"], history["move_by_gain"])[0]
    assert 100 * per_centimetre[:3] == pytest.approx(slope, abs=0.01)


def test_the_best_pose_outlasts_an_episode_and_is_never_a_resets():
    hands, firsts = np.arange(6)[:, None] * np.ones(3), [True, False, False, True, False, False]
    rewards = [0, 5, 1, 9, 2, 2]  # the 9 was earned before the reset
    _, history = walk(small(action_repeat=1, summary=True), hands, rewards, firsts)
    assert history["best_pose"][:3].tolist() == [1, 1, 1]


@pytest.mark.parametrize("preset", PRESETS)
def test_hide_rl2s_hides_actions_and_rewards_from_the_whole_token(preset):
    rng, firsts = np.random.default_rng(0), np.arange(8) % 4 == 0
    hands = rng.random((8, 3))
    for hide in (True, False):
        args = small(preset, hide_rl2s=hide, summary=preset == "fast")
        one, other = (walk(args, hands, rng.random(8), firsts, rng.random((8, 4)))[0] for _ in "ab")
        assert torch.equal(one, other) == hide


def test_a_token_says_when_no_reward_was_given():
    hands, firsts = np.zeros((4, 3)), [True, False, False, False]
    tokens, _ = walk(small(), hands, [np.nan, 3, np.nan, 5], firsts)
    assert tokens[:, -1].tolist() == [0, 0, 1, 0]
    assert tokens[:, -4].tolist() == [0, 0.6, 0, 1] and not tokens[:, -2].any()  # no gain is measured across the gap
    unflagged = [walk(small(blind_trials=0), hands, [0, 3, missing, 5], firsts)[0] for missing in (np.nan, 0)]
    assert torch.equal(*unflagged)


def random_model(rows, length, preset="fast", **changes):
    """A model in float64 whose attention depends strongly on its queries, and tokens with no flag set."""
    torch.manual_seed(0)
    args = small(preset, **changes)
    model, tokens = rl2.make_model(args).double(), torch.randn(rows, length, rl2.token_layout(args).size, dtype=torch.float64)
    for weight in model.parameters():
        weight.data.normal_(0, 0.3)
    tokens[..., [rl2.count_features(args), -1]] = 0
    return model, tokens


def full_pass(model, tokens):
    positions = torch.arange(tokens.shape[1]).expand(len(tokens), -1)
    return model(tokens, rl2.Context(tokens, torch.arange(len(tokens))[:, None], positions))


@pytest.mark.parametrize("changes", MODELS, ids=str)
@pytest.mark.parametrize("preset", PRESETS)
@torch.no_grad()
def test_stepping_equals_a_full_pass_with_staggered_resets_and_past_the_context(preset, changes):
    model, tokens = random_model(3, 20, preset, memory_layers=2, max_seq_len=4, **changes)
    model.track(2 * tokens.flatten(0, 1) + 1)
    memory = model.with_room(model.blank_memory(3), 20)
    count, resets, states = torch.zeros(3, dtype=torch.long), [0, 3, 9], []
    for step in range(20):
        if step in resets:
            count[resets.index(step)] = 0
            is_recurrent = changes.get("traj_encoder") in ("rnn", "mamba")
            memory[resets.index(step)] = 0 if is_recurrent else 7  # attention must ignore stale rows
        states.append(model.step(tokens[:, step], memory, count))
        count += 1
    stepped = torch.stack(states, 1)
    for row, reset in enumerate(resets):
        assert (stepped[row, reset:] - full_pass(model, tokens[None, row, reset:])[0]).abs().max() < 1e-10
    forgetful = torch.cat([full_pass(model, token) for token in tokens.split(1, 1)], 1)
    assert ((stepped - forgetful)[0, 1:].abs().amax(1).min() > 1e-3) == (changes.get("traj_encoder") != "ff")


@torch.no_grad()
def test_mambas_recurrence_by_hand(monkeypatch):
    """With A = -1, Δ = ln 2, one state with B = C = 1, no skip and an open gate."""
    monkeypatch.setattr(torch.nn.functional, "silu", lambda x: x)
    layer = rl2.MambaLayer(rl2.Args(memory_size=1))
    for weight in layer.parameters():
        weight.zero_()
    layer.convolve.weight[..., -1] = layer.output.weight[0, 0] = 1
    layer.widen.forward = lambda x: torch.cat([x, x, torch.ones(1, 3, 2)], 2)
    layer.select.forward = lambda x: (torch.arange(33) % 16 == 1).float().expand(1, 3, 33)
    x = torch.tensor([1.0, 0, 2]).view(1, 3, 1)
    assert ((layer(x) - x) / np.log(2)).flatten().tolist() == pytest.approx([1, 0.5, 2.25])


def test_mamba_has_the_published_size_and_first_step_sizes():
    layer = rl2.MambaLayer(rl2.Args(memory_size=256))
    assert sum(weight.numel() for weight in layer.parameters()) == 437_760 + 2 * 256  # and its LayerNorm
    least, most = torch.nn.functional.softplus(layer.to_delta.bias).aminmax()
    assert 0.00099 < least < 0.002 and 0.05 < most < 0.101


SEEN = [range(12), [9, 10, 11], range(12), range(12), [11]]


@pytest.mark.parametrize(("changes", "seen"), [*zip(MODELS, SEEN, strict=True)], ids=str)
def test_what_a_state_depends_on(changes, seen):
    model, tokens = random_model(1, 15, **changes)
    full_pass(model, tokens.requires_grad_())[0, 11, 0].backward()
    assert tokens.grad[0].any(1).nonzero().flatten().tolist() == list(seen)


def test_with_a_stride_a_state_depends_on_the_recent_tokens_and_on_every_nth():
    model, tokens = random_model(1, 25, recall_stride=5)
    model.layers[0].log_greed.data.zero_()
    full_pass(model, tokens.requires_grad_())[0, 21, 0].backward()
    assert tokens.grad[0].any(1).nonzero().flatten().tolist() == [0, 5, 10, *range(14, 22)]


@pytest.mark.parametrize(("heads", "stride"), [(1, 1), (8, 1), (4, 3), (4, 500)])
@torch.no_grad()
def test_learning_gives_a_window_the_states_that_acting_gave(heads, stride):
    args = small(batch_size=50, attention_heads=heads, recall_stride=stride)
    learner = new_learner(args)
    batch = learner.sample()
    trials, slot, position = batch.context
    trial = trials[slot[:, 0]]
    memory = learner.model.with_room(learner.model.blank_memory(50), 13)
    acted = torch.stack([learner.model.step(trial[:, i], memory, torch.full((50,), i)) for i in range(13)], 1)
    assert position[:, 0].max() > rl2.RECENT_TOKENS
    assert torch.allclose(learner.model(batch.tokens, batch.context), acted[torch.arange(50)[:, None], position], atol=1e-3)


@pytest.mark.parametrize("changes", MODELS, ids=str)
def test_checking_a_sequence_model_draws_no_random_numbers(changes):
    random_state = torch.get_rng_state()
    rl2.check_model(small(**changes))
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("changes", [{"context": "window"}, {"traj_encoder": "rnn"}], ids=str)
@torch.no_grad()
def test_on_a_gpu_attention_is_aligned_and_the_gru_is_not_fused_and_the_states_are_the_cpus(monkeypatch, changes):
    model, tokens = random_model(2, 17, max_seq_len=16, **changes)
    expected = model(tokens)
    attention = torch.nn.functional.scaled_dot_product_attention

    def aligned_attention(query, key, value, bias):
        assert bias.shape[-1] % 16 == 0
        return attention(query, key, value, bias)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", aligned_attention)
    monkeypatch.delattr(torch.nn.GRUCell, "forward")
    with PretendGpu():
        states = model.to(CUDA)(tokens.to(CUDA)).cpu()
    assert torch.allclose(states, expected, atol=1e-10)


@pytest.mark.parametrize("flag", ["first", "blind"])
@torch.no_grad()
def test_recall_finds_the_best_reward_among_thirteen_episodes_and_skips_tokens_without_one(flag):
    torch.manual_seed(0)
    model, length = rl2.make_model(small()), 13 * 167
    layer, recalled = model.layers[0], []
    trial = 0.9 * layer.reward_axis.expand(1, length, -1).clone()
    trial[0, 5] = layer.reward_axis + torch.eye(45)[0]  # the best, marked by its first number
    trial[0, 900] = 2 * layer.reward_axis + torch.eye(45)[rl2.count_features(small()) if flag == "first" else -1]
    layer.output.register_forward_pre_hook(lambda module, inputs: recalled.append(inputs[0].view(8, 45)))
    model(trial[:, -1:], rl2.Context(trial, torch.tensor([[0]]), torch.tensor([[length - 1]])))
    assert recalled[0][-1, 0] > 0.99 and not recalled[0][:4, 0].any()


def test_the_hindsight_loss_matches_numbers_worked_by_hand_and_trains_the_sequence_model():
    batch = two_steps()._replace(to_best=torch.tensor([math.sinh(0.5), math.sinh(3)]).view(1, 2, 1).expand(-1, -1, 7) / 40)
    assert rl2.hindsight_loss(torch.zeros(1, 2, 7), batch)[0].tolist() == pytest.approx([0.125, 2.5])
    gradients = []
    for weight in (1.0, 2.0):
        args = small(hindsight_weight=weight)
        learner = new_learner(args)
        learner.update()
        gradients.append(learner.model.layers[0].output.weight.grad)
    assert not torch.allclose(*gradients)


def test_a_poor_episode_brings_a_new_shift_and_the_best_one_is_kept():
    retries, shifts = rl2.Retries(2, small()), []
    for rewards in ([10.0, 0], [10, 1], [10, 10], [10, 2]):
        shifts.append(retries.shift.copy())
        retries.start_episodes(np.ones(2, bool))
        retries.add(np.array(rewards))
        for row in range(2):
            retries.end_episode(row, steps=1)
    content, searching = np.stack(shifts, 1)
    assert not content.any() and not searching[0].any()
    assert np.abs(searching[1] - searching[2]).max() > 0.5 and (searching[3] == searching[2]).all()
    assert (retries.best_shift[1] == searching[2]).all()


def test_raw_tokens_are_standardised_unless_they_are_constant():
    model, tokens = rl2.make_model(small("reference")), 3 + 5 * torch.randn(4, 500, 45)
    tokens[..., 0] = 0
    for part in tokens:
        model.track(part)
    std, mean = torch.std_mean(model.scaled(tokens).flatten(0, 1), 0)
    assert mean.abs().max() < 0.01 and (std[1:] - 1).abs().max() < 0.01 and std[0] == 0


@pytest.mark.parametrize("changes", MODELS, ids=str)
@torch.no_grad()
def test_a_whitened_state_shows_the_movement_between_two_frames(changes):
    model, tokens = random_model(4, 500, "plain", whiten=True, **changes)
    movement = 0.01 * torch.randn(4, 500)
    tokens[..., 18] = tokens[..., 0] - movement
    model.track(tokens.flatten(0, 1))
    white = full_pass(model, tokens)[..., -78:-39].flatten(0, 1)
    assert torch.allclose(white.T.cov(), torch.eye(39).double(), atol=0.03)
    assert np.corrcoef(white[:, 0] - white[:, 18], movement.flatten())[0, 1] > 0.95


@pytest.mark.parametrize(("span", "skipped"), [("trial", []), ("episode", [3, 7])])
def test_windows_cover_every_step_equally_and_stay_in_their_trial(span, skipped):
    replay = filled_replay(small(batch_size=40_000, value_span=span))  # trials of 12 actions
    replay.stored.tokens[..., 0] = torch.arange(13) + 100 * torch.arange(replay.capacity)[:, None]
    batch = replay.sample()
    here, following = batch.tokens[:, :-1, 0][batch.valid > 0], batch.tokens[:, 1:, 0][batch.valid > 0]
    assert (following == here + 1).all()
    expected = [0 if step in skipped else 40_000 * 3 / 14 for step in range(12)]
    assert (here % 100).long().bincount().tolist() == pytest.approx(expected, rel=0.05)
    assert batch.task.bincount().tolist() == pytest.approx([40_000 / 3] * 3, rel=0.05)  # however uneven the replay


def test_windows_of_trials_that_ended_early_cover_every_played_step_equally_and_no_other():
    replay = filled_replay(small(batch_size=40_000, value_span="trial"), tasks=(0, 0))
    replay.stored.unplayed[1] = 8  # trials of 12 and 4 actions, in which 14 and 6 windows can start
    replay.stored.tokens[..., 0] = torch.arange(13) + 12 * torch.arange(replay.capacity)[:, None]
    replay.plan(np.ones(1))
    batch = replay.sample()
    assert batch.tokens[..., 0].max() == 16  # the second trial's last observation
    drawn = batch.tokens[:, :-1, 0][batch.valid > 0].long().bincount()
    assert drawn.tolist() == pytest.approx([40_000 * 3 / 20] * 16, rel=0.05)


def test_a_transition_into_a_reset_is_learned_from_only_if_it_terminated():
    replay = filled_replay(small(batch_size=500), tasks=(0,))  # episodes end with actions 3, 7 and 11
    replay.stored.terminated[0, 3] = 1
    replay.stored.tokens[..., 0] = torch.arange(13)
    batch = replay.sample()
    steps = batch.tokens[:, :-1, 0]
    assert steps[batch.valid > 0].unique().tolist() == [0, 1, 2, 3, 4, 5, 6, 8, 9, 10, 11]
    assert steps[batch.terminated > 0].unique().tolist() == [3]


@pytest.mark.parametrize(("log_rewards", "faint"), [(0.0, 0.25), (0.5, 2.483), (1.0, 4.716)])  # 10 ln(26) / ln(1001)
def test_replay_holds_raw_rewards_and_shapes_them_when_sampling(log_rewards, faint):
    replay = rl2.AidedReplay(small(log_rewards=log_rewards, batch_size=50), CPU)
    replay.store(replay.blank_trials(1)._replace(reward=torch.tensor([[0, 0.25, 10] * 4])))
    replay.plan(np.ones(1))
    assert replay.sample().reward.unique().tolist() == pytest.approx([0, faint, 10], abs=1e-3)
    assert replay.stored.reward[0].tolist() == [0, 0.25, 10] * 4


@pytest.mark.parametrize(("n_step", "expected"), [(1, [5, 10, 20, 0, 56]), (2, [6, 12, 20, 0, 56]), (3, [7, 12, 20, 0, 56])])
def test_targets_match_numbers_worked_by_hand(n_step, expected):
    reward, valid = torch.tensor([[1.0, 2, 4, 99, 16]]), torch.tensor([[1.0, 1, 1, 0, 1]])
    next_value = torch.tensor([8.0, 16, 32, 99, 80]).view(1, 5, 1).expand(-1, -1, 2)
    target = rl2.td_targets(reward, valid, next_value, torch.tensor([0.5, 0.0]), n_step) * valid[..., None]
    assert target[0].T.tolist() == [expected, [1, 2, 4, 0, 16]]  # the last step bootstraps too


def constant_critics(logits, **changes):
    """Bins at 0, 11 and 22, unless they are logarithmic."""
    args = small("reference", **dict(gammas=(0.5,), num_bins=3, bins="linear", num_critics=len(logits)) | changes)
    critics = rl2.Critics(2, args)
    for net, output in zip(critics.nets, logits, strict=True):
        net[-1].weight.data.zero_()
        net[-1].bias.data[:] = output
    return critics


def two_steps(actions=(0.0, 0.0), valid=(1.0, 1.0)):
    action = torch.tensor(actions).view(1, 2, 1).expand(-1, -1, 4)
    return rl2.Batch(None, action, torch.zeros(1, 2), torch.zeros(1, 2), torch.tensor([valid]), None)


PROBS = torch.tensor([0.5, 0.3, 0.2])


@pytest.mark.parametrize(
    ("bins", "target", "label"),
    [
        ("linear", 2.75, [0.75, 0.25, 0]),
        ("linear", 99, [0, 0, 1]),
        ("linear", -1, [1, 0, 0]),
        ("log", 23**0.75 - 1, [0, 0.5, 0.5]),
    ],
)
def test_the_critic_loss_matches_numbers_worked_by_hand(bins, target, label):
    critics, targets = constant_critics([PROBS.log(), torch.zeros(3)], bins=bins), torch.tensor([target, 7.0])
    two_hot = critics.project(targets.view(1, 2, 1, 1), torch.ones(1, 2, 1, 1))
    batch = two_steps(valid=(1.0, 0.0))
    losses = rl2.critic_loss(critics, torch.zeros(1, 2, 2), batch, two_hot)
    loss = rl2.valid_mean(losses, batch)
    assert losses.shape == (1, 2)
    assert loss.item() == pytest.approx((math.log(3) - (torch.tensor(label) * PROBS.log()).sum().item()) / 2, rel=1e-5)


@pytest.mark.parametrize(("bins", "value"), [("linear", 7.7), ("log", 23**0.35 - 1)])
def test_a_value_is_the_mean_on_the_bins_own_scale(bins, value):
    assert constant_critics([PROBS], bins=bins).value(PROBS.log()).item() == pytest.approx(value)


class NarrowActor:
    """Its actions are all but 0."""

    def __call__(self, state):
        return rl2.SquashedGaussian(*(torch.full((*state.shape[:2], 1, 4), x) for x in (0.0, -3.0)))


@pytest.mark.parametrize(
    ("agent_type", "expected"), [("multitask", {0: 0.25, 11: 0.5, 22: 0.25}), ("agent", {0: 0.75, 22: 0.25})]
)
def test_two_hot_targets_draw_two_critics_with_replacement(agent_type, expected):
    torch.manual_seed(0)
    critics, zeros = constant_critics(100 * torch.eye(3)[[0, 2]]), torch.zeros(50, 100)
    batch = rl2.Batch(None, None, zeros, zeros, zeros + 1, None)
    returns, _ = rl2.target_returns(
        NarrowActor(), critics, torch.zeros(50, 100, 2), batch, small("reference", agent_type=agent_type)
    )
    values = returns / 0.5  # the discount
    seen, counts = values.round().unique(return_counts=True)
    assert dict(zip(seen.tolist(), (counts / 5000).tolist(), strict=True)) == pytest.approx(expected, abs=0.03)


def test_a_target_distribution_shifts_the_bins_of_the_state_that_it_bootstraps_from():
    critics, next_probs = constant_critics([PROBS]), torch.tensor([[1.0, 0, 0], [0, 0.5, 0.5]])
    critics.forward = lambda state, action: next_probs.log().view(1, 1, 2, 1, 3)
    batch = two_steps()._replace(reward=torch.tensor([[1.0, 4]]))
    returns, probs = rl2.target_returns(NarrowActor(), critics, torch.zeros(1, 2, 2), batch, small(n_step=2))
    assert returns[0, :, 0].tolist() == [[3, 5.75, 8.5], [4, 9.5, 15]]
    assert probs[0, :, 0].tolist() == [[0, 0.5, 0.5]] * 2


@pytest.mark.parametrize("targets", ["distribution", "two-hot"])
@pytest.mark.parametrize(
    ("terminated", "expected"), [((0, 0), [1 + 2 + 7.7 / 4, 4 + 7.7 / 2]), ((0, 1), [1 + 2, 4]), ((1, 0), [1, 4 + 7.7 / 2])]
)
def test_a_termination_stops_an_n_step_target_and_a_time_limit_does_not(targets, terminated, expected):
    critics = constant_critics([PROBS.log()])  # every value is 7.7, and the discount is 0.5
    batch = two_steps()._replace(reward=torch.tensor([[1.0, 4]]), terminated=torch.tensor([terminated]))
    returns, probs = rl2.target_returns(NarrowActor(), critics, torch.zeros(1, 2, 2), batch, small(n_step=2, targets=targets))
    assert (returns * probs).sum(-1).flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("bins", ["linear", "log"])
def test_the_bins_cover_the_returns_of_the_reward_range(bins):
    critics = constant_critics([PROBS], bins=bins, reward_range=(-5, 20))
    assert critics.from_bin_scale(critics.centres[[0, -1]]).tolist() == pytest.approx([-11, 44])
    label = critics.project(torch.tensor([[-7.0]]), torch.ones(1, 1))
    assert critics.value(label.log()).item() == pytest.approx(-7, abs=1e-4)
    rewards = rl2.magnified(torch.tensor([-5.0, -1, 0, 20]), small(reward_range=(-5, 20)))
    assert rewards.tolist() == pytest.approx([-5, -1, 0, 20])


@pytest.mark.parametrize("lowest", [0, -5])
def test_projection_keeps_the_mass_and_the_mean(lowest):
    torch.manual_seed(0)
    critics = constant_critics([PROBS], reward_range=(lowest, 10))
    returns, probs = torch.empty(100, 7).uniform_(2.2 * lowest, 22), torch.randn(100, 7).softmax(1)
    label = critics.project(returns, probs)
    assert label.min() >= 0 and torch.allclose(label.sum(1), torch.ones(100))
    assert torch.allclose(label @ critics.centres, (returns * probs).sum(1), atol=1e-4)


class SlopedCritics(torch.nn.Module):
    """Two critics that give 4 and 6, plus the action's first number."""

    discounts = torch.tensor([0.75])

    def forward(self, state, action):
        return torch.stack([4 + action[..., 0], 6 + action[..., 0]])

    def value(self, outputs):
        return outputs


@pytest.mark.parametrize(
    ("agent_type", "gradient_weight", "cloning_weight"), [("gradient", 1, 0), ("agent", 1, 0.1), ("multitask", 0, 1)]
)
def test_the_actor_loss_matches_numbers_worked_by_hand(monkeypatch, agent_type, gradient_weight, cloning_weight):
    monkeypatch.setattr(torch, "randn", torch.zeros)
    at_zero, step = 4 * (3 - 0.5 * math.log(2 * math.pi)), math.exp(-3)  # the log-density at the mean, and one std
    at_step = at_zero - 4 * (0.5 + math.log(1 - math.tanh(step) ** 2))
    batch = two_steps(actions=(math.tanh(step), -0.5))  # only the first beats the policy
    loss, log_prob = rl2.actor_loss(
        NarrowActor(), SlopedCritics(), torch.zeros(1, 2, 2), batch, rl2.ACTOR_WEIGHTS[agent_type], torch.tensor([0.5])
    )
    usual = 0.5 * at_zero - gradient_weight * 0.25 * 4
    assert loss[0].tolist() == pytest.approx([usual - cloning_weight * at_step, usual], abs=1e-4)
    assert log_prob.flatten().tolist() == pytest.approx([at_zero] * 2)


def test_the_actor_loss_trains_the_actor_and_the_sequence_model_but_no_critic():
    args = small("reference")
    learner = new_learner(args)
    batch = learner.sample()
    state = learner.model(batch.tokens)[:, :-1]
    loss, _ = rl2.actor_loss(learner.actor, learner.critics, state, batch, rl2.ACTOR_WEIGHTS["agent"], torch.zeros(6))
    loss.mean().backward()
    assert all(weight.grad.any() for weight in [*learner.actor.parameters(), *learner.model.parameters()])
    assert all(weight.grad is None for weight in learner.critics.parameters())


def test_a_temperature_moves_only_with_its_tasks_samples():
    args = small(policy_frequency=1)
    learner = new_learner(args, filled_replay(args, tasks=(0, 2)))
    for _ in range(5):
        learner.update()
    assert (learner.log_alpha != 0).tolist() == [True, False, True]


@pytest.mark.parametrize(("env_steps", "index", "std"), [(0, 0, 1), (0, 6, 0.9), (100, 0, 0.05), (900, 6, 0.03)])
def test_exploration_noise_falls_over_training_and_within_a_trial(monkeypatch, env_steps, index, std):
    args = small("reference", exploration_steps=100, episode_length=4)  # trials of 12 actions
    replay = filled_replay(args)
    learner = new_learner(args, replay)
    learner.actor.forward = lambda state: rl2.SquashedGaussian(torch.zeros(1, 1, 4), torch.full((1, 1, 4), -99.0))
    rollout = rl2.Rollout(np.zeros(1, int), learner, replay)
    rollout.turn = index
    rollout.boldness = torch.ones(1, 1)
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    assert rollout.explore(np.ones(1, bool), env_steps)[0].tolist() == pytest.approx([std] * 4)


@pytest.mark.parametrize("changes", [MODELS[0], *MODELS[2:4], {"preset": "reference", "amp": True}], ids=str)
def test_the_losses_compile_with_no_graph_break(monkeypatch, changes):
    graphs, results, random_states = compile_and_count_graphs(monkeypatch), [], []
    for compiled in (True, False):
        args = small(**changes, compile=compiled, policy_frequency=1, num_critics=2)
        learner = new_learner(args)
        for _ in range(2):
            learner.update()
        results.append(learner.latest)
        random_states.append(torch.get_rng_state())
    assert len(graphs) == 1
    assert torch.equal(*random_states)  # no draw was merged with another
    assert torch.allclose(*results, atol=0, rtol=0.03 if args.amp else 1e-4)


@pytest.mark.parametrize("preset", PRESETS)
def test_an_update_reads_no_value_and_stays_on_its_device(monkeypatch, preset):
    """Tensors on the meta device have no values, and fake ones refuse to mix devices."""
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: None)  # PyTorch's own fused kernel has no meta version
    args, device = small(preset), torch.device("meta")
    learner = new_learner(args, rl2.AidedReplay(args, device), device)
    with FakeTensorMode(allow_non_fake_inputs=True):
        learner.gradient_step(trains_actor=True)
    assert {weight.grad.device for weight in [*learner.model.parameters(), *learner.critics.parameters()]} == {device}


@needs_cuda
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("preset", PRESETS)
def test_cuda_updates_never_wait_for_the_host(preset, compiled):
    torch.compiler.reset()
    args, device = small(preset, compile=compiled), torch.device("cuda", 0)
    learner = new_learner(args, device=device)
    for _ in range(10):
        learner.update()
    before = weights(learner.actor)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(4):
            learner.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(weights(learner.actor), before) and learner.latest.isfinite().all()


@needs_cuda
@pytest.mark.parametrize(
    "flags", ["", "--compile --amp", "--preset reference --compile", "--traj-encoder rnn --compile", "--traj-encoder mamba"]
)
def test_cuda_trains_resumes_and_loads_on_the_cpu(tmp_path, flags):
    torch.compiler.reset()
    train_meta_rl(tmp_path, "--device", "cuda", *flags.split())
    assert train_meta_rl(tmp_path, "--device", "cuda", "--total-timesteps", 768, *flags.split())["env_steps"] == 768
    assert np.isfinite(rl2.load_agent(tmp_path).eval_action(np.zeros((3, 39)))).all()


def sampled_rewards(reward_by_task, **settings):
    """What the critics learn from, if each task always gives the same reward."""
    replay = rl2.Replay(small("plain", gammas=(0.9,), batch_size=100, **settings), CPU)
    trials = replay.blank_trials(len(reward_by_task))
    trials.reward[:] = torch.tensor(reward_by_task)[:, None]
    trials.task[:] = torch.arange(len(reward_by_task))
    replay.store(trials)
    replay.plan(np.ones(len(reward_by_task)))
    batch = replay.sample()
    return [batch.reward[batch.task == task].unique().item() for task in range(len(reward_by_task))]


def test_scaling_lifts_each_tasks_rewards_to_the_top_of_their_range_but_not_the_faintest():
    rewards = [10, 2, 0.6, 0.01, 0]
    assert sampled_rewards(rewards, scale_rewards=False) == pytest.approx(rewards)
    assert sampled_rewards(rewards, scale_rewards=True) == pytest.approx([10, 10, 10, 0.2, 0], rel=1e-4)


def test_scaling_keeps_negative_rewards_within_their_range():
    scaled = sampled_rewards([10, -1, 1], scale_rewards=True, reward_range=(-4, 10))
    assert scaled == pytest.approx([10, -4, 4], rel=1e-4)

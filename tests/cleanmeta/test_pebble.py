"""PEBBLE's teachers, reward model and methods, and that training sees neither true rewards nor the success flag."""

import math
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from helpers import ROOT, TINY_PEBBLE, UNSCORED, edited_copy, learned, pebble, read_evals, train_with, without_aids, wrap_envs

from benchmark.common.errors import UserError
from benchmark.filming.backend import choose_backend

CPU = torch.device("cpu")
METHODS = list(pebble.METHODS)


def train(folder, *flags):
    return train_with(pebble, folder, *UNSCORED, *flags)


def policy(folder):
    return {name: weight.tolist() for name, weight in torch.load(folder / "policy.pt")["actor"].items()}


@pytest.fixture
def feedbacks(monkeypatch):
    """Collects the Feedback of each run that a test trains."""
    made = []

    class Collected(pebble.Feedback):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(self)

    monkeypatch.setattr(pebble, "Feedback", Collected)
    return made


# Teachers


def answers(name, first, second, times=1, action_repeat=1):
    """In the latest episodes, a segment has typically returned 50."""
    teacher = pebble.TEACHERS[name](pebble.Args(action_repeat=action_repeat), np.random.default_rng(0))
    teacher.typical_return = 50
    clips = [pebble.Clip(np.array(rewards, float), None, None) for rewards in (first, second)]
    return [teacher.prefer(*clips) for _ in range(times)]


@pytest.mark.parametrize(
    ("name", "first", "second", "expected"),
    [
        ("oracle", [1, 2], [2, 2], 0),
        ("oracle", [5, 0], [2, 2], 1),
        ("oracle", [1, 3], [2, 2], 1),  # a tie
        ("myopic", [10, 0], [0, 9.1], 0),
        ("myopic", [10, 0], [0, 8.9], 1),
        ("skip", [2, 2.9], [0, 0], None),
        ("skip", [0, 0], [2, 3.1], 0),
        ("equal", [20, 4.9], [20, 0], 0.5),
        ("equal", [20, 5.1], [20, 0], 1),
    ],
)
def test_each_teacher_on_small_segments(name, first, second, expected):
    assert answers(name, first, second) == [expected]


def test_the_myopic_teacher_forgets_by_the_step_and_not_by_the_action():
    assert answers("myopic", [10, 0], [0, 7.4], action_repeat=3) == [0]
    assert answers("myopic", [10, 0], [0, 7.2], action_repeat=3) == [1]


@pytest.mark.parametrize(("name", "chance"), [("stochastic", 1 / (1 + math.exp(-1))), ("mistake", 0.9), ("random", 0.5)])
def test_how_often_a_noisy_teacher_prefers_the_better_segment(name, chance):
    assert np.mean(answers(name, [2, 1], [1, 1], times=4000)) == pytest.approx(chance, abs=0.02)


def test_a_clip_plays_again_with_the_rewards_that_the_teacher_was_told(tmp_path, feedbacks):
    train(tmp_path, "--train-goals", "fresh", "--episode-length", 21, "--buffer-size", 1000)
    (feedback,) = feedbacks
    for number, first in feedback.labels.pairs[:, 0]:
        clip = feedback.clip(number, first)
        with pebble.make_env("reach-v3", feedback.args) as env:
            pebble.start_episode(env, feedback.args, clip.start)
            rewards = [pebble.hold_action(env, action, 3).reward for action in clip.actions]
        assert len(clip.rewards) == 3 and rewards[-3:] == pytest.approx(clip.rewards)


def own_teacher():
    page = (ROOT / "docs/pebble.md").read_text(encoding="utf-8")
    return re.search(r"```python\n(class Person.*?)```", page, re.DOTALL)[1]


def opengl_backend():
    try:
        return choose_backend()
    except UserError as error:
        pytest.skip(str(error))


def test_the_recipe_for_a_teacher_of_your_own(tmp_path, monkeypatch):
    edits = [("TEACHERS: dict", f"{own_teacher()}\n\nTEACHERS: dict"), ('"random": Guessing', '"person": Person')]
    copy = edited_copy(pebble, tmp_path / "own_teacher.py", *edits, ('"equal", "random"]', '"equal", "person"]'))
    films = []
    monkeypatch.setattr(copy.Person, "film", lambda self, clip: films.append(clip) or [np.zeros((8, 8, 3), np.uint8)] * 2)
    typed = iter(["a", "what?", " B ", "=", "s"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed))
    monkeypatch.chdir(tmp_path)
    flags = "--teacher person --max-labels 4 --total-timesteps 400 --unsupervised-steps 0 --episode-length 50"
    flags += " --envs-per-task 4 --final-eval-goals 1 --eval-episode-length 1 --num-workers 0 --run-dir run"
    result = copy.train(copy.parse_args(flags.split() + ["--labels-per-feedback", "4", "--steps-per-update", "100"]))
    assert (result["labels"], result["labels_skipped"], len(films)) == (4, 1, 8)
    assert learned(tmp_path / "run")["feedback"]["preference"][:3] == [1, 0, 0.5]


@pytest.mark.slow
def test_the_recipe_films_the_segment_alone():
    program = f"""
import numpy as np
from cleanmeta.pebble_mt1 import Args, Clip, Oracle, Start, hold_action, metaworld, ndarray, start_episode
{own_teacher()}
start = Start("reach-v3", np.array([0, 0.6, 0.02, 0.1, 0.85, 0.2]), 0)
first, second = Person(Args(), None).film(Clip(np.zeros(2), start, np.ones((5, 4), np.float32)))
assert first.shape == (240, 240, 3) and (first != second).any()
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=os.environ | {"MUJOCO_GL": opengl_backend()}, check=True)


def test_a_teachers_impossible_answer_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(pebble.Oracle, "prefer", lambda self, first, second: 2)
    with pytest.raises(pebble.Refusal, match="from 0 to 1, or None"):
        train(tmp_path)


# The reward model


def random_segments(seed):
    torch.manual_seed(seed)
    return pebble.Segments(torch.randn(5, 2, 4, 39), torch.randn(5, 2, 4, 4), torch.ones(5, 2, 4))


@pytest.mark.parametrize("seed", range(3))
def test_the_loss_ignores_the_order_of_a_pair_and_a_constant_reward(seed):
    segments = random_segments(seed)
    network = pebble.RewardNetwork(pebble.Args(tasks=["reach-v3"], features="raw"))
    preference = torch.tensor([0, 1, 0.5, 1, 0])
    loss = pebble.preference_loss(pebble.preference_logits(network, segments), preference)
    swapped = pebble.Segments(*(field.flip(1) for field in segments))
    torch.testing.assert_close(pebble.preference_loss(pebble.preference_logits(network, swapped), 1 - preference), loss)
    raised = pebble.preference_logits(lambda obs, action: network(obs, action) + 3, segments)
    torch.testing.assert_close(pebble.preference_loss(raised, preference), loss)


def test_the_loss_by_hand():
    logits = torch.full((3,), math.log(3))  # a chance of 3/4
    expected = [math.log(4 / 3), math.log(4), math.log(16 / 3) / 2]
    assert pebble.preference_loss(logits, torch.tensor([1, 0, 0.5])).tolist() == pytest.approx(expected)


def numbered_replay(lengths, terminated=0, **settings):
    """An observation begins with the episode's number and the step. The reward is the step, counted from 1."""
    args = pebble.Args(
        tasks=["reach-v3"], features="raw", action_repeat=1, episode_length=10, buffer_size=60, batch_size=2000, **settings
    )
    replay = pebble.Replay(args, CPU)
    for number, length in enumerate(lengths):
        episode = replay.blank_episodes(1)
        episode.obs[..., 0] = number
        episode.obs[..., 1] = torch.arange(11)
        episode.played[:, :length] = 1
        episode.terminated[:] = terminated
        replay.store(episode)
    replay.reward[:] = torch.arange(1, 11)
    torch.manual_seed(0)
    return replay


@pytest.mark.parametrize("terminated", [0, 1])
def test_n_step_windows_stop_at_the_episodes_end(terminated):
    replay = numbered_replay([3], terminated, gamma=0.5, n_step=2)
    replay.plan(recent_rows=0, recent_episodes=1)
    batch = replay.sample()
    rows = torch.stack([batch.obs[:, 1], batch.next_obs[:, 1], batch.reward, batch.discount], dim=1).unique(dim=0)
    goes_on = 1 - terminated
    assert rows.tolist() == [[0, 2, 2, 0.25], [1, 3, 3.5, 0.25 * goes_on], [2, 3, 3, 0.5 * goes_on]]


def test_the_recent_rows_of_a_batch_come_from_the_latest_episodes():
    replay = numbered_replay([10] * 8)  # the ring holds six
    replay.plan(recent_rows=1000, recent_episodes=2)
    recent, others = replay.sample().obs[:, 0].split(1000)
    assert (recent.unique().tolist(), others.unique().tolist()) == ([6, 7], [2, 3, 4, 5, 6, 7])


def test_segments_cover_the_played_steps_of_recent_episodes_and_no_others():
    replay = numbered_replay([10, 10, 6, 2], segment_length=4, query_window=30)
    method = pebble.PEBBLE(replay.args, replay, np.random.default_rng(0))
    segments = pebble.cut_segments(replay, method.draw_recent_pairs(200), method.length)
    seen = segments.obs[segments.played > 0][:, :2].unique(dim=0).tolist()
    assert seen == [[number, step] for number, length in [(1, 10), (2, 6), (3, 2)] for step in range(length)]


def test_pebble_asks_where_its_networks_disagree():
    replay = numbered_replay([10] * 6, segment_length=4)
    method = pebble.PEBBLE(replay.args, replay, np.random.default_rng(0))
    chosen = method.chances(method.choose_queries(20)).std(axis=0)
    assert chosen.min() > np.median(method.chances(method.draw_recent_pairs(200)).std(axis=0))


def test_runes_bonus_is_the_disagreement_and_fades():
    replay = numbered_replay([10], rune_bonus=0.05)
    rune = pebble.RUNE(replay.args, replay, np.random.default_rng(0))
    predictions = torch.tensor([[0.2, 0.5], [0.6, 0.5]])
    assert rune.reward(predictions, 0).tolist() == pytest.approx([0.4 + 0.05 * 0.2, 0.5])
    assert rune.reward(predictions, 100_000)[0].item() == pytest.approx(0.4 + 0.05 * 0.2 / math.e, abs=1e-6)


def test_surfs_crops_stay_near_the_segment_that_was_judged():
    args = pebble.Args(tasks=["reach-v3"], features="raw", action_repeat=1, episode_length=100, buffer_size=100)
    replay = pebble.Replay(args, CPU)
    episode = replay.blank_episodes(1)
    episode.obs[..., 1] = torch.arange(101)
    replay.store(episode)
    surf = pebble.SURF(args, replay, np.random.default_rng(0))
    crops = [surf.cropped(np.array([[[0, 20], [0, 20]]])).obs[0, :, :, 1] for _ in range(300)]
    assert {crop.shape[1] for crop in crops} == set(range(45, 56))
    assert (min(crop.min() for crop in crops), max(crop.max() for crop in crops)) == (15, 74)
    assert any(crop[0, 0] != crop[1, 0] for crop in crops)


@pytest.mark.parametrize("method", ["pebble", "qpa", "surf"])
def test_every_stored_reward_is_the_latest_models(tmp_path, feedbacks, method):
    train(tmp_path, "--method", method)
    (feedback,) = feedbacks
    stored = feedback.replay.stored
    predictions = torch.stack([network(stored.obs[:, :-1], stored.action) for network in feedback.method.networks])
    torch.testing.assert_close(feedback.replay.reward, predictions.mean(dim=0))


def test_before_the_first_feedback_the_reward_is_the_distance_to_the_fifth_nearest_state(tmp_path, feedbacks):
    train(tmp_path, "--total-timesteps", 80)
    replay = feedbacks[0].replay
    states = replay.stored.obs[:4, 1:].flatten(0, 1)
    distances = (states[:, None] - states).norm(dim=2).sort().values[:, 5]
    torch.testing.assert_close(replay.reward[:4].flatten(), distances / distances.std(correction=0), atol=1e-3, rtol=1e-3)


def test_the_oracles_labels_teach_the_reward_and_random_ones_do_not(tmp_path):
    flags = "--max-labels", 300, "--labels-per-feedback", 100, "--reward-updates", 150, "--reward-batch-size", 32
    accuracy = {name: train(tmp_path / name, *flags, "--teacher", name)["reward_accuracy"] for name in ("oracle", "random")}
    assert accuracy["oracle"] > 0.75 > accuracy["random"]


# What training may see


class HiddenSuccess(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"success": False}


class LuckySuccess(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"success": action[0] > 0}


@pytest.mark.parametrize("method", METHODS)
def test_scaled_rewards_and_a_hidden_success_flag_leave_the_policy_as_it_is(tmp_path, monkeypatch, method):
    wrap_envs(monkeypatch, pebble, LuckySuccess, "training_env")  # so that there is something to hide
    train(tmp_path / "seen", "--method", method)
    wrap_envs(monkeypatch, pebble, lambda env: HiddenSuccess(wrappers.TransformReward(env, lambda r: 3.7 * r)), "training_env")
    train(tmp_path / "hidden", "--method", method)
    wrap_envs(monkeypatch, pebble, lambda env: wrappers.TransformReward(env, lambda r: -r), "training_env")
    train(tmp_path / "reversed", "--method", method)
    assert policy(tmp_path / "seen") == policy(tmp_path / "hidden") != policy(tmp_path / "reversed")


def test_the_random_teachers_run_does_not_depend_on_the_rewards_at_all(tmp_path, monkeypatch):
    train(tmp_path / "usual", "--teacher", "random")
    wrap_envs(monkeypatch, pebble, lambda env: wrappers.TransformReward(env, lambda r: -r), "training_env")
    train(tmp_path / "reversed", "--teacher", "random")
    assert policy(tmp_path / "usual") == policy(tmp_path / "reversed")


def test_true_rewards_need_no_labels(tmp_path, feedbacks):
    result = train(tmp_path, "--true-rewards", "--true-reward-scale", 2)
    assert (result["labels"], result["reward_accuracy"]) == (0, None)
    assert torch.equal(feedbacks[0].replay.reward, 2 * feedbacks[0].replay.stored.true_reward)


# Runs


def test_each_evaluation_counts_the_labels_so_far_and_changes_nothing(tmp_path):
    train(tmp_path / "often", "--eval-every", 80)
    assert [line["labels"] for line in read_evals(tmp_path / "often")] == [0, 0, 6, 12, 16, 16]
    train(tmp_path / "never")
    assert learned(tmp_path / "often") == learned(tmp_path / "never")


def test_a_teacher_that_skips_everything_spends_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(pebble, "NOTICEABLE_SHARE", 100)
    result = train(tmp_path, "--teacher", "skip")
    assert (result["labels"], result["labels_skipped"]) == (16, 16)


@pytest.mark.parametrize(
    ("method", "teacher", "call"),
    [("pebble", "mistake", 2), ("rune", "equal", 7), ("qpa", "stochastic", 6), ("surf", "skip", 9)],
)
def test_a_run_that_is_stopped_while_its_reward_model_trains_resumes_exactly(tmp_path, monkeypatch, method, teacher, call):
    flags = "--method", method, "--teacher", teacher
    train(tmp_path / "whole", *flags)
    update = pebble.Feedback.update
    calls = []

    def signalled(feedback, batches):
        calls.append(batches)
        if len(calls) == call:
            feedback.run.stop_signal = 15
        return update(feedback, batches)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(pebble.Feedback, "update", signalled)
        train(tmp_path / "stopped", *flags)
    assert len(calls) == call
    train(tmp_path / "stopped", *flags)
    assert learned(tmp_path / "stopped") == learned(tmp_path / "whole")


def test_labels_on_overwritten_episodes_are_not_trained_on():
    replay = numbered_replay([10] * 8)  # episodes 0 and 1 are gone
    labels = pebble.Labels(3)
    for numbers in [(1, 5), (2, 7), (6, 0)]:
        labels.add(np.array([[numbers[0], 0], [numbers[1], 0]]), 1.0)
    assert labels.usable(replay).tolist() == [1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tasks reach-v3 push-v3", "one task, and these are 2"),
        ("--segment-length 21", "lower --segment-length to 20"),
        ("--buffer-size 320", "until the last feedback: raise it to 400"),
        ("--true-rewards --teacher mistake", "leave them out"),
    ],
)
def test_settings_that_do_not_fit_are_refused_before_anything_is_written(tmp_path, flags, cause):
    with pytest.raises(pebble.Refusal, match=cause):
        train(tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("preset", ["plain", "reference"])
def test_the_presets_without_aids_have_the_published_environment(preset):
    args = pebble.parse_args(["--preset", preset, "--max-labels", "10000"])
    assert (args.features, args.action_repeat, args.episode_length) == ("raw", 1, 500)
    assert (args.noise_correlation, args.perturbed_share, args.average_over) == (0, 0, 1)
    assert (args.labels_per_feedback, args.feedback_every, args.segment_length) == (50, 5000, 50)


def test_only_a_share_of_the_early_episodes_is_perturbed():
    args = pebble.Args(tasks=["reach-v3"], features="raw", perturbed_share=0.3)
    run = SimpleNamespace(args=args, env_steps=0)
    explorer = pebble.AidedExplorer(run)
    still = SimpleNamespace(sample=lambda obs, noise: (torch.zeros(10, 4), None))
    torch.manual_seed(0)
    actions = torch.stack([explorer.act(still, torch.zeros(10, 39), step) for step in range(42)])  # (steps, envs, 4)
    assert actions[..., :3].any(dim=(0, 2)).tolist() == [True] * 3 + [False] * 7
    assert not actions[:12, :, :3].any() and not actions[:, 3:].any()
    assert actions[0, :3, 3].all() and (actions[..., 3] == actions[0, :, 3]).all()
    run.env_steps = args.perturbed_steps
    assert not any(explorer.act(still, torch.zeros(10, 39), step).any() for step in range(42))


def test_it_trains_without_its_aids(tmp_path):

    textbook = without_aids(pebble, tmp_path / "textbook.py")
    flags = [*TINY_PEBBLE, "--preset", "plain", "--num-workers", "0", "--run-dir", str(tmp_path / "run")]
    assert textbook.train(textbook.parse_args(flags))["labels"] == 16


@pytest.mark.slow
def test_it_learns_to_open_the_window_from_preferences(tmp_path):
    flags = "--benchmark window-open-v3 --max-labels 400 --seed 100 --eval-every 0 --final-eval-goals 10 --num-workers 0"
    assert pebble.train(pebble.parse_args([*flags.split(), "--run-dir", str(tmp_path)]))["success"] >= 0.7

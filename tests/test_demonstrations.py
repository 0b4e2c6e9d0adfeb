"""benchmark/demonstrations.py, and the docs' behaviour cloning."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, call, contents, read_config

from benchmark import demonstrations
from benchmark.common.stock import stock_env
from benchmark.demonstrating.playing import Player, Quotas

minari = pytest.importorskip("minari")
MT10 = ROOT / "benchmark/results/mtsac_mt/mt10/seed1"


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


def record(run, flags, name="lab/test-v0"):
    assert call(demonstrations, run, "--dataset-id", name, *flags.split()) == 0
    dataset = minari.load_dataset(name)
    return dataset, list(dataset.storage.get_episode_metadata(dataset.episode_indices))


def assert_replays_in_stock_metaworld(episode, about, show_goal=True):
    env = stock_env(about["task"], about["goal"], show_goal)
    first = env.reset()[0]
    obs, rewards, terminations, _, infos = zip(*map(env.step, episode.actions), strict=True)
    assert np.allclose([first, *obs], episode.observations, rtol=0, atol=1e-9)
    assert np.allclose(rewards, episode.rewards, rtol=0, atol=1e-9) and list(terminations) == episode.terminations.tolist()
    assert [False, *(bool(info["success"]) for info in infos)] == episode.infos["success"].tolist()
    assert about["success"] == episode.infos["success"].any() and episode.truncations.nonzero()[0].tolist() == [len(obs) - 1]


def test_noisy_episodes_replay_in_stock_metaworld_and_name_their_run():
    dataset, labels = record(MT10, "--tasks push-v3,door-open-v3 --episodes 3 --episode-length 100 --noise 0.1")
    assert [about["task"] for about in labels] == ["push-v3", "push-v3", "door-open-v3"] and dataset.total_steps == 300
    for episode, about in zip(dataset, labels, strict=True):
        assert_replays_in_stock_metaworld(episode, about)
    assert sum(about["success"] for about in labels) >= 2 and (dataset[0].actions[0] != dataset[0].actions[1]).any()
    assert dataset.storage.metadata["cleanmeta"]["config"] == read_config(MT10)
    assert list(minari.list_local_datasets()) == ["lab/test-v0"]


def test_a_meta_rl_run_gives_the_last_episode_of_each_trial():
    run = ROOT / "benchmark/results/rl2_transformer_ml/ml1-reach-v3/seed1"
    dataset, labels = record(run, "--episodes 2 --episode-length 100 --successes-only")
    assert_replays_in_stock_metaworld(dataset[1], labels[1], show_goal=False)
    assert [about["success"] for about in labels] == [True, True]


@pytest.mark.parametrize("seed", range(5))
def test_successes_fill_equal_shares_and_a_hopeless_task_passes_its_share_on(seed):
    rng, wanted = np.random.default_rng(seed), 7 + 60 * seed
    solvable = rng.random((4, 50)) < [[1], [0], [0.3], [0.8]]

    def play(tasks, goals):
        return [SimpleNamespace(task=t, goal=g, successes=solvable[t, g]) for t, g in zip(tasks, goals, strict=True)]

    quotas = Quotas(4, wanted, successes_only=True)
    kept = sum(quotas.batches(SimpleNamespace(play=play, envs=SimpleNamespace(capacity=16))), [])
    counts = np.bincount([episode.task for episode in kept])
    assert (
        counts.sum() == wanted and np.ptp(counts[[0, 2, 3]]) <= 1 and quotas.given_up.tolist() == [False, True, False, False]
    )
    goals = [episode.goal for episode in kept if episode.task == 2]
    assert goals == np.resize(np.flatnonzero(solvable[2]), len(goals)).tolist()


def test_with_no_success_or_after_an_interruption_nothing_is_left(finished, datasets, monkeypatch, capsys):
    flags = finished, "--dataset-id", "test-v0", "--episode-length", 2
    assert call(demonstrations, *flags, "--tasks", "push-v3", "--successes-only") == 1
    assert "gave up on push-v3" in capsys.readouterr().err
    play, calls = Player.play, iter([True, False])
    monkeypatch.setattr(
        Player, "play", lambda *arguments: play(*arguments) if next(calls) else exec("raise KeyboardInterrupt")
    )
    assert call(demonstrations, *flags, "--episodes", 101) == 130
    assert list(datasets.iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset-id taken-v0", "would be replaced"),
        ("--dataset-id mt10", "must look like mt10-v0"),
        ("--dataset-id ../up-v0", "must look like mt10-v0"),
        ("--dataset-id new-v0 --noise nan", "from 0 to 10"),
        ("--dataset-id new-v0 --episodes 1e7", "from 1 to 1000000"),
        ("--dataset-id new-v0 --tasks door-open-v3", "no one-hot"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_lost(finished, datasets, capsys, flags, message):
    (datasets / "taken-v0").mkdir(parents=True)
    (datasets / "taken-v0/notes.txt").write_text("mine")
    assert call(demonstrations, finished, *flags.split()) == 2 and message in capsys.readouterr().err
    assert list(contents(datasets).values()) == [b"mine"]


def test_the_documented_behaviour_cloning_solves_its_task():
    section = (ROOT / "docs/reuse.md").read_text(encoding="utf-8").partition("### Behaviour cloning")[2]
    run, *flags = section.split("```bash\n")[1].split("```")[0].replace("\\\n", "").split()[2:]
    assert call(demonstrations, ROOT / run, *flags) == 0
    exec(section.split("```python\n")[1].split("```")[0], names := {})
    assert names["solved"] >= 8

"""benchmark/demonstrations.py, and the recipes of docs/data.md."""

import pickle
import shlex
import shutil
from collections import Counter

import gymnasium
import metaworld
import numpy as np
import pytest
from helpers import ROOT, call, contents, read_config, train, train_meta_rl
from playing import MT10, agent_file, code_blocks

from benchmark import demonstrations
from benchmark.demonstrating.shares import Shares
from benchmark.evaluating.recording import Episode
from cleanmeta import mtsac_mt as sac
from cleanmeta import rl2_transformer_ml as rl2
from cleanmeta import template

minari = pytest.importorskip("minari")


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


def record(run, flags, name="lab/test-v0"):
    assert call(demonstrations, run, "--dataset-id", name, *flags.split()) == 0
    dataset = minari.load_dataset(name)
    return dataset, list(dataset.storage.get_episode_metadata(dataset.episode_indices))


def assert_replays_in_stock_metaworld(episode, about, show_goal=True):
    env = metaworld.ALL_V3_ENVIRONMENTS[about["task"]]()
    task = {"env_cls": type(env), "rand_vec": about["goal"], "partially_observable": not show_goal}
    env.set_task(metaworld.Task(about["task"], pickle.dumps(task)))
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


def test_task_and_goal_survive_when_datasets_are_combined(finished):
    parts = [
        record(finished, f"--tasks {task} --episodes 1 --episode-length 3", f"{task}-v0") for task in ("push-v3", "reach-v3")
    ]
    combined = minari.combine_datasets([dataset for dataset, _ in parts], "both-v0")
    for episode, (_, [about]) in zip(combined, parts, strict=True):
        assert episode.infos["task"].astype(str).tolist() == [about["task"]] * 4
        assert episode.infos["goal"].tolist() == [about["goal"].tolist()] * 4


class EndsByGoal(gymnasium.Wrapper):
    """Terminates after 3 steps if the goal is on the left, and otherwise after 5."""

    def step(self, action):
        obs, reward, _, truncated, info = self.env.step(action)
        return obs, reward, self.unwrapped.curr_path_length >= (3 if self.unwrapped._target_pos[0] < 0 else 5), truncated, info


@pytest.mark.parametrize(("script", "train_script"), [(sac, train), (rl2, train_meta_rl)])
def test_episodes_have_the_size_and_the_ends_of_make_env(tmp_path, monkeypatch, script, train_script):
    def make_env(task, args):
        return EndsByGoal(gymnasium.wrappers.TimeAwareObservation(gymnasium.wrappers.TimeLimit(script.lean_env(task), 99)))

    monkeypatch.setattr(script, "make_env", make_env)
    train_script(tmp_path / "run", "--total-timesteps", 10)
    dataset, _ = record(tmp_path / "run", "--tasks reach-v3 --episodes 6 --episode-length 4")
    ends = {(len(episode), episode.terminations.sum(), episode.truncations.sum()) for episode in dataset}
    assert ends == {(3, 1, 0), (4, 0, 1)} and dataset.observation_space.shape == (40,)
    assert all(episode.observations[:, 39].tolist() == list(range(len(episode) + 1)) for episode in dataset)


@pytest.mark.parametrize("seed", range(5))
def test_successes_fill_equal_shares_and_a_hopeless_task_passes_its_share_on(seed, capsys):
    wanted = 7 + 60 * seed
    goals = dict.fromkeys("abcd", range(50))
    solvable = dict(zip(goals, np.random.default_rng(seed).random((4, 50)) < [[1], [0], [0.3], [0.8]], strict=True))

    def play(starts):
        return [Episode(start, [], solved_at=1 if solvable[start.task][start.goal] else None) for start in starts]

    kept = [episode.start for episode in Shares(goals, wanted, successes_only=True).fill(play)]
    counts = Counter(start.task for start in kept)
    assert counts.total() == wanted and np.ptp([counts[task] for task in "acd"]) <= 1
    assert capsys.readouterr().err == "warning: gave up on b, which failed on 50 goals in a row\n"
    played = [start.goal for start in kept if start.task == "c"]
    assert played == np.resize(np.flatnonzero(solvable["c"]), len(played)).tolist()


def test_with_no_success_nothing_is_left(finished, datasets, capsys):
    flags = "--dataset-id", "test-v0", "--episode-length", 2, "--tasks", "push-v3", "--successes-only"
    assert call(demonstrations, finished, *flags) == 1
    assert "gave up on push-v3" in capsys.readouterr().err and list(datasets.iterdir()) == []


def test_an_interruption_leaves_nothing_and_a_rerun_clears_what_a_kill_left(finished, datasets, tmp_path):
    fill = Shares.fill

    def interrupted(*arguments):
        yield from fill(*arguments)
        shutil.copytree(datasets, tmp_path / "killed")
        assert call(demonstrations, finished, "--dataset-id", "test-v0") == 2  # it is being recorded
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Shares, "fill", interrupted)
        assert call(demonstrations, finished, "--dataset-id", "test-v0", "--episode-length", 2) == 130
    assert list(datasets.iterdir()) == [] and any((tmp_path / "killed").rglob("*.hdf5"))
    shutil.copytree(tmp_path / "killed", datasets, dirs_exist_ok=True)
    dataset, _ = record(finished, "--episodes 2 --episode-length 2", "test-v0")
    assert len(dataset) == 2 and [path.name for path in datasets.iterdir()] == ["test-v0"]


@pytest.mark.parametrize("flags", ["--episodes 60 --episode-length 10", "--episodes 4 --episode-length 500"])
def test_a_dataset_that_would_not_fit_on_the_disk_is_refused(finished, datasets, monkeypatch, capsys, flags):
    record(finished, flags, "first-v0")
    usage = shutil.disk_usage(datasets)._replace(free=sum(map(len, contents(datasets).values())) - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert call(demonstrations, finished, "--dataset-id", "second-v0", *flags.split()) == 2
    assert "is free; lower --episodes" in capsys.readouterr().err and len(list(datasets.iterdir())) == 1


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


@pytest.mark.parametrize(("benchmark", "show_goal"), [("push-v3", True), ("ml1 --tasks push-v3 --split test", False)])
def test_the_expert_is_recorded_with_the_benchmarks_observations(benchmark, show_goal):
    dataset, labels = record("--agent=expert", f"--benchmark {benchmark} --episodes 2 --episode-length 100")
    assert_replays_in_stock_metaworld(dataset[1], labels[1], show_goal)
    assert all(about["success"] for about in labels) and dataset.storage.metadata["algorithm_name"] == "expert"


def test_the_random_agent_follows_its_seed():
    flags = "--benchmark reach-v3 --episodes 1 --episode-length 50 --seed"
    datasets = [record("--agent=random", f"{flags} {seed}", f"random-v{number}")[0] for number, seed in enumerate([1, 1, 2])]
    first, again, other = (dataset[0].actions for dataset in datasets)
    assert np.array_equal(first, again) and not np.array_equal(first, other) and 0.5 < first.std() < 0.65


def test_an_outside_meta_rl_agent_gives_its_first_scored_episode(tmp_path):
    counts_episodes = """
class Mine(Learner):
    def init(self):
        self.seen = 0

    def step(self, timestep):
        self.seen += timestep.truncated[0]

    def eval_action(self, obs):
        return np.full((len(obs), 4), self.seen / 16)
"""
    agent = f"--agent={agent_file(tmp_path, counts_episodes)}"
    flags = "--benchmark reach-v3 --episodes 2 --episode-length 3"
    official, _ = record(agent, flags)
    early, _ = record(agent, flags + " --adaptation-episodes 2", "early-v0")
    assert (official[1].actions == 10 / 16).all() and (early[1].actions == 2 / 16).all()
    assert official.storage.metadata["cleanmeta"]["outside"]["file"] == str(tmp_path / "mine.py")


def test_the_documented_behaviour_cloning_solves_its_task():
    command, program = code_blocks("data.md", "Behaviour cloning")
    run, *flags = command.replace("\\\n", "").split()[2:]
    assert call(demonstrations, ROOT / run, *flags) == 0
    names = {}
    exec(program, names)
    assert names["solved"] >= 8


@pytest.mark.slow
def test_the_documented_datasets_rise_in_quality(tmp_path, monkeypatch):
    command, program = code_blocks("data.md", "Datasets of mixed quality")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "benchmark").symlink_to(ROOT / "benchmark")
    template.train(template.parse_args(shlex.split(command)[2:]))
    names = {}
    exec(program, names)
    qualities = "random", "medium", "mixed", "expert"
    returns = [np.mean([episode.rewards.sum() for episode in names[quality]]) for quality in qualities]
    assert returns == sorted(returns) and len(names["mixed"]) == 100

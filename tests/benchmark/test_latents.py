"""benchmark/transfer.py and benchmark/embeddings.py."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, call, goals_of, read_config, train_with

from benchmark import embeddings, transfer
from benchmark.evaluating.skills import Skills
from benchmark.transfer import LatentSearch
from cleanmeta import te_ppo_mt50 as ppo

MT10 = ROOT / "benchmark/results/te_ppo_mt50/mt10/seed1"
QUICK = "--goals", 1, "--episode-length", 5


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train_with(ppo, folder := tmp_path_factory.mktemp("latents"), "--total-timesteps", 80)
    return folder


def test_at_its_own_embeddings_the_agent_acts_as_ever(tmp_path):
    train_with(ppo, finished := tmp_path, "--borrow", 0)
    agent, obs = ppo.load_agent(finished), np.random.default_rng(0).uniform(0, 0.5, (2, 39))
    swapped = ppo.at_latents(agent, ppo.mean_latents(agent)[::-1].copy())
    actions = swapped.eval_action(np.hstack([obs, np.eye(2)]))
    assert np.array_equal(actions, agent.eval_action(obs, ["push-v3", "reach-v3"]))
    assert not np.array_equal(actions, ppo.load_agent(finished).eval_action(obs, ["reach-v3", "push-v3"]))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("units", [1e-3, 1e3])
def test_the_search_gets_nearer_to_a_noisy_peak_than_any_embedding(seed, units):
    rng = np.random.default_rng(seed)
    known = rng.normal(size=(12, 4)) * units
    peak, search = known[:2].mean(0), LatentSearch(known, rng)
    for _ in range(60):
        latent = search.propose()
        search.observe(latent, np.exp(-np.linalg.norm(latent - peak) / units) + 0.01 * rng.normal())
    assert np.linalg.norm(search.best() - peak) < np.linalg.norm(known - peak, axis=1).min()


def test_the_search_copes_with_one_embedding_and_no_reward():
    search = LatentSearch(np.ones((1, 4)), np.random.default_rng(0))
    for _ in range(3):
        search.observe(search.propose(), 0.0)
    assert search.best().tolist() == [1] * 4


def test_a_task_is_not_its_own_neighbour_even_at_the_same_place(finished, tmp_path, monkeypatch):
    latents = ppo.mean_latents(ppo.load_agent(finished))
    monkeypatch.setattr(ppo, "mean_latents", lambda agent: np.zeros_like(latents))
    assert call(embeddings, finished, *QUICK, "--json", tmp_path / "c") == 0
    assert json.loads((tmp_path / "c").read_bytes())["nearest"] == {"reach-v3": "push-v3", "push-v3": "reach-v3"}


def test_transfer_plays_its_budget_on_other_goals_and_scores_what_it_found(finished, tmp_path, monkeypatch, capsys):
    played, play = [], Skills.play

    def watched(skills, workers, goals, goal, latents):
        played.append((goals["faucet-open-v3"][goal].tolist(), latents[0].tolist()))
        return play(skills, workers, goals, goal, latents)

    monkeypatch.setattr(Skills, "play", watched)
    for _ in range(2):  # the second replaces the file of the first
        assert call(transfer, finished, "--tasks", "Faucet-Open-v3", "--episodes", 12, *QUICK, "--json", tmp_path / "t") == 0
    goals, latents = zip(*played[:12], strict=True)
    assert played[:12] == played[12:] and not any(goal in goals_of("faucet-open-v3").tolist() for goal in goals)
    scores = json.loads((tmp_path / "t").read_bytes())["by_episodes"]
    assert list(scores) == ["0", "10", "12"] and scores["10"]["latents"]["faucet-open-v3"] in latents[:10]
    assert "12 episodes" in capsys.readouterr().out
    assert call(transfer, MT10, "--tasks", "faucet-open-v3", "--json", tmp_path / "t") == 2  # another run's


def test_an_ancestors_task_is_no_transfer(finished, tmp_path, capsys):
    config = read_config(run := shutil.copytree(finished, tmp_path / "run"))
    config["run"]["parent"] = {"train_tasks": ["push-v3"], "parent": {"train_tasks": ["faucet-open-v3"]}}
    (run / "config.json").write_text(json.dumps(config))
    assert call(transfer, run, "--tasks", "faucet-open-v3") == 2 and "trained on faucet-open-v3" in capsys.readouterr().err


def test_the_controls_of_a_published_run(tmp_path):
    assert call(embeddings, MT10, "--goals", 1, "--episode-length", 120, "--json", tmp_path / "c") == 0
    figures = json.loads((tmp_path / "c").read_bytes())
    assert figures["by_goal"]["own"] == {task: [rate] for task, rate in figures["success"]["own"].items()}
    assert sum(figures["success"]["own"].values()) >= 9 > sum(figures["success"]["random"].values())
    named = figures["latent_named"]
    assert named["own_scene_first_frame"] >= 0.6 > named["any_scene_first_frame"]


def test_an_inference_network_that_always_names_one_task_is_right_for_that_task_alone(tmp_path, monkeypatch):
    train_with(ppo, tmp_path / "run", "--freeze-embeddings", "--tasks", "reach-v3", "door-open-v3")
    first = torch.from_numpy(ppo.mean_latents(ppo.load_agent(tmp_path / "run"))[0])

    def always_the_first(inference, windows):
        assert windows.shape[:3] == (2, 4, 4)  # 7 frames hold 4 windows of 4
        return ppo.Gaussian(first.expand(2, 4, -1), None)

    monkeypatch.setattr(ppo.Inference, "forward", always_the_first)
    assert call(embeddings, tmp_path / "run", *QUICK, "--json", tmp_path / "c") == 0
    named = json.loads((tmp_path / "c").read_bytes())["latent_named"]
    assert (named["own_scene_inference"], named["own_scene_first_frame"]) == (0.5, 1)


@pytest.mark.parametrize(
    ("tool", "run", "flags", "message"),
    [
        (transfer, MT10, "--tasks push-v3", "was trained on push-v3"),
        (transfer, MT10, "--tasks faucet-opn-v3", "faucet-open-v3"),
        (transfer, ROOT / "benchmark/results/mtsac_mt/mt10/seed1", "--tasks faucet-open-v3", "takes no latents"),
        (embeddings, MT10, f"--json {MT10 / 'result.json'}", "a run's own file"),
    ],
)
def test_bad_input_is_refused(capsys, tool, run, flags, message):
    assert call(tool, run, *flags.split()) == 2
    assert message in capsys.readouterr().err

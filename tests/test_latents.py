"""TE-PPO's embeddings: how they move, and the tools that search and test them."""

import json

import numpy as np
import pytest
import torch
from helpers import ROOT, call, learned, train_with

from benchmark import embeddings, transfer
from benchmark.latents.controls import neighbours
from benchmark.latents.search import LatentSearch
from benchmark.latents.skills import Skills
from cleanmeta import te_ppo_mt50 as ppo

MT10 = ROOT / "benchmark/results/te_ppo_mt50/mt10/seed1"
QUICK = "--goals", 1, "--episode-length", 5


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train_with(ppo, folder := tmp_path_factory.mktemp("latents"), "--borrow", 1)
    return folder


def means(result):
    return np.array([each["mean"] for each in result["embeddings"].values()])


def test_frozen_embeddings_stay_at_far_apart_codes_while_the_actor_learns(tmp_path):
    first = train_with(ppo, tmp_path, "--freeze-embeddings", "--total-timesteps", 80)
    actor = learned(tmp_path)["learner"]["policy.actor.net.0.weight"]
    last = train_with(ppo, tmp_path)
    assert first["embeddings"] == last["embeddings"] and np.linalg.norm(np.diff(means(last), axis=0)) > 2
    assert learned(tmp_path)["learner"]["policy.actor.net.0.weight"] != actor
    config = json.loads((tmp_path / "config.json").read_bytes())
    assert (config["borrow"], config["first_latent_spread"], config["encoder_speed"]) == (0, 1, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--freeze-embeddings --borrow 0.5", "--borrow is about learning"),
        ("--freeze-embeddings --encoder-speed 9", "--encoder-speed is about learning"),
        ("--network garage --first-latent-spread 0.5", "leave --first-latent-spread out"),
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(tmp_path, flags, message):
    with pytest.raises(ppo.Refusal, match=message):
        train_with(ppo, tmp_path, *flags.split())


def test_the_encoders_first_step_is_its_speed_times_the_actors():
    args = ppo.Args(encoder_speed=5.0, episode_length=12, num_minibatches=1, update_epochs=1)
    torch.manual_seed(0)
    learner = ppo.Learner(2, args, rollout := ppo.Rollout(2, args, torch.device("cpu")), torch.device("cpu"))
    for array in (rollout.obs, rollout.action, rollout.reward):
        array.normal_()
    learner.draw_latents()
    heads = learner.policy.encoder.head.weight, learner.policy.actor.head.weight
    before = [weight.detach().clone() for weight in heads]
    learner.learn(lambda: None)
    moves = [(weight - old).abs().max().item() for weight, old in zip(heads, before, strict=True)]
    assert moves == pytest.approx([5 * args.learning_rate, args.learning_rate], rel=0.01)  # Adam's first step is its rate


def test_a_borrowed_episode_has_a_ratio_of_1_and_moves_no_embedding():
    args = ppo.Args(episode_length=12)
    learner = ppo.Learner(3, args, rollout := ppo.Rollout(3, args, torch.device("cpu")), torch.device("cpu"))
    for array in (rollout.obs, rollout.action, rollout.reward):
        array.normal_()
    rollout.lender[0] = 1
    learner.draw_latents()
    learner.assess()
    loss, log_ratio = ppo.policy_loss(learner.policy, rollout.batch(torch.arange(rollout.rows).expand(3, -1)), 0.2, 0, "none")
    assert log_ratio.abs().max() < 1e-4
    gradients = [torch.autograd.grad(each.sum(), learner.policy.encoder.head.weight, retain_graph=True)[0] for each in loss]
    assert [gradient.any(0).tolist() for gradient in gradients] == [[False] * 3, [False, True, False], [False, False, True]]


@pytest.mark.parametrize("encoder_layers", [(), (8,)])
def test_a_failing_task_adopts_the_latent_that_earns_it_most(encoder_layers):
    args = ppo.Args(borrow=0.5, encoder_layers=encoder_layers)
    policy, borrowing = ppo.Policy(4, args), ppo.Borrowing(4, args, np.random.default_rng(0))
    earns = np.array([[100, 120, 400, 10], [0, 900, 0, 0], [0, 0, 900, 0], [0, 0, 0, 900]])  # [task, lender]
    before, tasks = policy.embeddings().mean.detach(), np.arange(4)[:, None]
    for _ in range(12):
        lenders = borrowing.choose_lenders()
        borrowing.record(lenders, (earns[tasks, lenders] == 900).ravel(), earns[tasks, lenders].ravel())
    borrowing.adopt(policy)
    assert torch.allclose(policy.embeddings().mean, before[[2, 1, 2, 3]])
    assert (borrowing.choose_lenders()[1:] == tasks[1:]).all()


def test_a_run_that_borrows_resumes_exactly(finished, tmp_path):
    train_with(ppo, tmp_path, "--borrow", 1, "--total-timesteps", 80)
    train_with(ppo, tmp_path)
    assert learned(tmp_path) == learned(finished) and learned(finished)["borrowing"]["tries"][0][1] > 0


def test_at_its_own_embeddings_the_agent_acts_as_ever(tmp_path):
    train_with(ppo, finished := tmp_path, "--borrow", 0)
    agent, obs = ppo.load_agent(finished), np.random.default_rng(0).uniform(0, 0.5, (2, 39))
    swapped = ppo.at_latents(agent, Skills.load(finished, None).embeddings[::-1].copy())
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
        search.record(latent, np.exp(-np.linalg.norm(latent - peak) / units) + 0.01 * rng.normal())
    assert np.linalg.norm(search.best() - peak) < np.linalg.norm(known - peak, axis=1).min()


def test_the_search_copes_with_one_embedding_and_no_reward():
    search = LatentSearch(np.ones((1, 4)), np.random.default_rng(0))
    for _ in range(3):
        search.record(search.propose(), 0.0)
    assert search.best().tolist() == [1] * 4


def test_a_task_is_not_its_own_neighbour_even_at_the_same_place():
    assert neighbours(np.array([[0.0], [0], [3], [2]]))[:, 0].tolist() == [1, 0, 3, 2]


def test_transfer_plays_its_budget_on_other_goals_and_scores_what_it_found(finished, tmp_path, monkeypatch, capsys):
    played, play = [], Skills.play

    def watched(skills, envs, task_ids, goal_ids, latents, steps):
        played.append((envs.goals[0][goal_ids[0]].tolist(), latents[0].tolist()))
        return play(skills, envs, task_ids, goal_ids, latents, steps)

    monkeypatch.setattr(Skills, "play", watched)
    for _ in range(2):  # the second replaces the file of the first
        assert call(transfer, finished, "--tasks", "Faucet-Open-v3", "--episodes", 12, *QUICK, "--json", tmp_path / "t") == 0
    goals, latents = zip(*played[:12], strict=True)
    scored_goals = Skills.load(finished, None).on_goals(["faucet-open-v3"])[1].goals[0].tolist()
    assert played[:12] == played[12:] and not any(goal in scored_goals for goal in goals)
    scores = json.loads((tmp_path / "t").read_bytes())["by_episodes"]
    assert list(scores) == ["0", "10", "12"] and scores["10"]["latents"]["faucet-open-v3"] in latents[:10]
    assert "12 episodes" in capsys.readouterr().out


def test_the_controls_of_a_published_run(tmp_path):
    assert call(embeddings, MT10, "--goals", 1, "--episode-length", 120, "--json", tmp_path / "c") == 0
    figures = json.loads((tmp_path / "c").read_bytes())
    assert sum(figures["success"]["own"].values()) >= 9 > sum(figures["success"]["random"].values())
    named = figures["latent_named"]
    assert named["own_scene_first_frame"] >= 0.6 > named["any_scene_first_frame"]


def test_an_inference_network_that_always_names_one_task_is_right_for_that_task_alone(tmp_path, monkeypatch):
    train_with(ppo, tmp_path / "run", "--freeze-embeddings", "--tasks", "reach-v3", "door-open-v3")
    first = torch.from_numpy(Skills.load(tmp_path / "run", None).embeddings[0])

    def always_the_first(inference, windows):
        assert windows.shape == (2, 4, 4, ppo.count_features("relative"))  # 7 frames hold 4 windows of 4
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

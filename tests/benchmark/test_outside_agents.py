"""Agents that are not runs of ours: how they are played, what they may do wrong, and their folders in a report."""

import json
import shlex

import metaworld
import numpy as np
import pytest
from helpers import call, contents, read_config
from playing import BRIEF, LEFT_REACHER, MT10, RESULTS, agent_file, code_blocks, read_result, score

from benchmark import evaluate, report

SCORES = ("success", "return", "by_task", "return_by_task", "by_goal", "protocol")


def wrapper_of(script, folder):
    (folder / "wrapper.py").write_text(f"from cleanmeta.{script} import load_agent\n")
    return folder / "wrapper.py"


def test_a_wrapped_policy_scores_as_its_run_on_the_same_goals(tmp_path):
    flags = "--goals", 2, "--episode-length", 50
    own = score(MT10, *flags)["policy"]
    assert 0 < own["success"] < 1
    file = wrapper_of("mtsac_mt", tmp_path)
    outside = score(MT10, "--agent", file, "--benchmark", "MT10", *flags, "--out", tmp_path / "out")["policy"]
    assert all(outside[key] == own[key] == read_result(tmp_path / "out")[key] for key in SCORES)
    assert outside["conditions"] == ["outside agent"] and outside["agent"]["path"] == str(MT10)
    assert read_config(tmp_path / "out")["run"]["goals_sha256"] == read_config(MT10)["run"]["goals_sha256"]


@pytest.mark.parametrize(("script", "protocol"), [("pearl_ml", "official"), ("rl2_transformer_ml", "trial")])
def test_a_wrapped_meta_rl_policy_scores_as_its_run(tmp_path, script, protocol):
    run = RESULTS / script / "ml1-reach-v3/seed1"
    flags = "--goals", 2, "--episode-length", 8, "--protocol", protocol
    own = score(run, *flags)
    assert (
        call(
            evaluate, run, "--agent", wrapper_of(script, tmp_path), "--benchmark", "reach-v3", *flags, "--out", tmp_path / "o"
        )
        == 0
    )
    result = read_result(tmp_path / "o")
    assert all(result[split][key] == own[f"policy {split}"][key] for split in ("train", "test") for key in SCORES)
    config = read_config(tmp_path / "o")
    assert (config["benchmark"], config["run"]["goals_sha256"]) == ("ml1", read_config(run)["run"]["goals_sha256"])


def test_by_goal_says_which_goals_fail(tmp_path, reach_benchmark):
    scores = score(
        "--agent", agent_file(tmp_path, LEFT_REACHER), "--benchmark", "reach-v3", "--goals", 8, "--episode-length", 80
    )
    env = metaworld.ALL_V3_ENVIRONMENTS["reach-v3"]()
    is_left = []
    for goal in reach_benchmark.train_tasks[:8]:
        env.set_task(goal)
        env.reset()
        is_left.append(env._target_pos[0] < 0)
    assert scores["policy"]["by_goal"]["reach-v3"] == is_left and 0 < sum(is_left) < 8


@pytest.mark.parametrize(
    ("kind", "flags", "check"),
    [
        ("Agent", "--benchmark mt10 --tasks push-v3", "(obs[:, 39:] == np.eye(10)[1]).all() and obs[:, 36:39].any()"),
        ("Agent", "--benchmark mt-custom --tasks push-v3 reach-v3", "(obs[:, 39:] == np.eye(2)).all()"),
        ("Learner", "--benchmark ml10 --split test", "obs.shape[1] == 39 and not obs[:, 36:].any()"),
        ("Learner", "--benchmark ml1 --tasks push-v3", "obs.shape[1] == 39 and not obs[:, 36:].any()"),
    ],
)
def test_a_multi_task_agent_sees_the_goal_and_the_task_and_a_meta_rl_agent_neither(tmp_path, kind, flags, check):
    code = f"class Mine({kind}):\n    def eval_action(self, obs):\n        assert {check}\n        return [[0] * 4] * len(obs)"
    assert call(evaluate, "--agent", agent_file(tmp_path, code), *flags.split(), *BRIEF) == 0


def test_actions_are_clipped_and_an_agent_cannot_change_what_is_scored(tmp_path):
    def returns(action):
        code = "class Mine(Agent):\n    def eval_action(self, obs):\n        obs[:] = 0\n"
        code += f"        return np.full((1, 4), {action})"
        return score("--agent", agent_file(tmp_path, code), "--benchmark", "push-v3", "--goals", 1, "--episode-length", 20)

    assert returns(1e300)["policy"]["return"] == returns(1)["policy"]["return"]


def test_the_seed_makes_a_sampling_agent_repeat(tmp_path):
    file = agent_file(tmp_path, "class Mine(Agent):\n    eval_action = lambda self, obs: np.random.uniform(-1, 1, (1, 4))")
    flags = "--agent", file, "--benchmark", "reach-v3", "--goals", 1, "--episode-length", 30
    first, again, other = (score(*flags, "--seed", seed)["policy"]["return"] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("method", "body", "message"),
    [
        ("eval_action", "1 / 0", "eval_action() raised ZeroDivisionError at {file}, line"),
        ("eval_action", "np.zeros(4)", "eval_action() gave shape (4,); it must give an array of shape (1, 4)"),
        ("eval_action", "None", "eval_action() gave None"),
        ("eval_action", "(np.zeros((1, 4)), None)", "eval_action() gave a tuple"),
        ("eval_action", "np.full((1, 4), np.nan)", "eval_action() gave a non-finite action"),
        ("adapt_action", "np.zeros((1, 4))", "adapt_action() gave a ndarray; it must give a pair"),
        ("adapt_action", "(np.full((1, 4), np.inf), {})", "adapt_action() gave a non-finite action"),
        ("reset", "{}['key']", "reset() raised KeyError"),
        ("init", "__import__('sys').exit(0)", "init() raised SystemExit"),
        ("step", "1 / 0", "step() raised ZeroDivisionError"),
        ("adapt", "1 / 0", "adapt() raised ZeroDivisionError"),
    ],
)
def test_an_agents_fault_names_the_method_and_leaves_no_folder(tmp_path, capsys, method, body, message):
    file = agent_file(tmp_path, f"class Mine(Learner):\n    {method} = lambda *_: {body}")
    assert call(evaluate, "--agent", file, "--benchmark", "reach-v3", *BRIEF, "--out", tmp_path / "out") == 2
    assert message.format(file=file) in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import a_missing_package", "raised ModuleNotFoundError"),
        ("def load_agent(", "raised SyntaxError"),
        ("", "has no load_agent"),
        ("def load_agent(): pass", "load_agent(None) raised TypeError"),
        ("def load_agent(path): pass", "gave a NoneType, which has no reset()"),
    ],
)
def test_a_file_that_gives_no_agent_is_refused(tmp_path, capsys, text, message):
    (tmp_path / "mine.py").write_text(text)
    assert score("--agent", tmp_path / "mine.py", "--benchmark", "mt10") == 2 and message in capsys.readouterr().err


def test_a_meta_rl_benchmark_refuses_an_agent_that_cannot_adapt(tmp_path, capsys):
    assert score("--agent", agent_file(tmp_path), "--benchmark", "ml10") == 2 and "has no init()" in capsys.readouterr().err


def test_the_report_pools_seeds_beside_our_runs(finished, tmp_path, capsys):
    flags = (
        "--agent",
        agent_file(tmp_path),
        "--benchmark",
        "mt-custom",
        "--tasks",
        "reach-v3",
        "push-v3",
        "--name",
        "my method",
    )
    for seed in (1, 2, 3):
        out = "--out", tmp_path / f"runs/seed{seed}", "--seed", seed, "--env-steps", "8e2"
        assert call(evaluate, *flags, "--goals", 2, "--episode-length", 12, *out) == 0
    capsys.readouterr()
    assert call(report, tmp_path / "runs", finished, "--baseline", finished) == 0
    output = capsys.readouterr().out
    assert "my method" in output and "outside agent" in output
    assert "Not counted" not in output and "not comparable" not in output
    assert call(report, tmp_path / "runs", "--format", "csv") == 0
    header, row = capsys.readouterr().out.splitlines()
    assert dict(zip(header.split(","), row.split(","), strict=False))["Seeds"] == "3"


def test_a_curve_is_saved_beside_the_protocols_score_and_reported(tmp_path):
    flags = "--benchmark", "reach-v3", *BRIEF, "--adaptation-episodes", 0, 1, "--out", tmp_path / "run"
    assert call(evaluate, "--agent", agent_file(tmp_path, "Mine = Learner"), *flags) == 0
    assert "last-3-of-13" in read_result(tmp_path / "run")["protocol"] and read_result(tmp_path / "run")["env_steps"] is None
    assert len(json.loads((tmp_path / "run/scores/adaptation.json").read_bytes())) == 4
    assert call(report, tmp_path / "run", "--out", tmp_path / "report") == 0
    assert (tmp_path / "report/ml1-adaptation.png").exists()


def test_no_earlier_result_is_replaced(tmp_path, capsys):
    flags = "--benchmark", "reach-v3", *BRIEF
    mine = "--agent", agent_file(tmp_path)
    other = "--agent", agent_file(tmp_path, name="other.py")
    assert call(evaluate, *mine, *flags, "--out", tmp_path / "run", "--json", tmp_path / "scores.json") == 0
    assert call(evaluate, *mine, *flags, "--json", tmp_path / "scores.json") == 0
    before = contents(tmp_path)
    assert call(evaluate, *mine, *flags, "--out", tmp_path / "run") == 2
    assert call(evaluate, *mine, *flags, "--out", tmp_path / "scores.json/run") == 2
    assert call(evaluate, *other, *flags, "--json", tmp_path / "scores.json") == 2
    assert call(evaluate, "other.zip", *mine, *flags, "--json", tmp_path / "scores.json") == 2
    assert contents(tmp_path) == before
    capsys.readouterr()
    assert score(tmp_path / "run") == 2 and "--agent" in capsys.readouterr().err


def test_the_documented_stable_baselines3_policy_scores_as_in_stock_metaworld(tmp_path, monkeypatch, capsys):
    sb3 = pytest.importorskip("stable_baselines3")
    training, agent, commands = code_blocks("tools.md", "A Stable-Baselines3 policy")
    monkeypatch.chdir(tmp_path)
    exec(training.replace("102_400", "2048"), {})
    (tmp_path / "sb3_agent.py").write_text(agent)
    _, scoring, reporting = (shlex.split(line)[2:] for line in commands.splitlines())
    assert call(evaluate, *scoring, "--goals", 2, "--episode-length", 50) == 0
    capsys.readouterr()
    assert call(report, *reporting) == 0 and "sb3_agent" in capsys.readouterr().out

    model = sb3.PPO.load("model.zip", device="cpu")
    env = metaworld.ALL_V3_ENVIRONMENTS["reach-v3"]()
    rewards = []
    for goal in metaworld.MT1("reach-v3", seed=42).train_tasks[:2]:
        env.set_task(goal)
        obs, _ = env.reset()
        for _ in range(50):
            obs, reward, *_ = env.step(model.predict(obs, deterministic=True)[0])
            rewards.append(reward)
    assert read_result(tmp_path / "runs/sb3/seed1")["return"] == pytest.approx(np.sum(rewards) / 2, abs=0.02)

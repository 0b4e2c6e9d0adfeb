"""What MAML and PEARL have in common: agents that record episodes, and learn from them in `adapt()`."""

import json
import shutil
from contextlib import closing

import gymnasium
import metaworld
import numpy as np
import pytest
import torch
from helpers import ROOT, call, maml, needs_cuda, on_each, pearl, read_config, rl2, train_with, wrap_envs
from metaworld.evaluation import Timestep, metalearning_evaluation

from benchmark import baselines, evaluate
from benchmark.evaluating.loading import open_run

both = on_each([maml, pearl])
OBS = np.random.default_rng(0).uniform(-1, 1, (24, 3, 39))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folders = {script: tmp_path_factory.mktemp("finished") / "run" for script in (maml, pearl)}
    for script, folder in folders.items():
        train_with(script, folder, "--eval-every", 0)
    return folders


def new_envs(script):
    return closing(script.VectorEnv(script.Simulator(script.make_env, script.training_env, script.Args()), 0))


def adapted_actions(agent, rows, steps=24):
    """Each row's episodes have their own length, and its rewards depend on its actions."""
    agent.init()
    for step, obs in enumerate(OBS[:steps, rows], 1):
        actions, extras = agent.adapt_action(obs)
        agent.step(Timestep(obs, actions, actions[:, 0] + obs[:, 0], step % (5 + rows) == 0, np.zeros(len(rows)), extras))
    agent.adapt()
    return agent.eval_action(OBS[0, rows])


@on_each([maml, pearl, rl2])
@pytest.mark.parametrize("benchmark", ["reach-v3", "ml10", "ml45"])
def test_the_plain_preset_has_no_hand_made_aids(script, benchmark):
    args = dict(script.parse_args(["--benchmark", benchmark, "--preset", "plain"]))
    plain = dict(features="raw", action_repeat=1, episode_length=500, protocol="official", show_goal=False, train_goals=50)
    plain |= dict(focus=0, hindsight_weight=0, retry_noise=0, log_rewards=0, noise_correlation=0, summary=False)
    assert {name: args.get(name, value) for name, value in plain.items()} == plain
    assert script is rl2 or script.parse_args([]).preset == "plain"


@both
def test_with_no_data_adapting_changes_nothing_and_init_undoes_it(script, runs):
    agent, rows = script.load_agent(runs[script]), np.arange(3)
    unadapted = agent.eval_action(OBS[0])
    agent.adapt()
    assert np.array_equal(agent.eval_action(OBS[0]), unadapted)
    assert not np.isclose(adapted_actions(agent, rows), unadapted).all(1).any()
    assert np.array_equal(adapted_actions(agent, rows, steps=0), unadapted)


@both
def test_a_trial_does_not_depend_on_the_others_or_on_their_order(script, runs):
    agent, random_state = script.load_agent(runs[script]), torch.get_rng_state()
    together = adapted_actions(agent, np.arange(3))
    assert np.allclose(adapted_actions(agent, np.array([2, 0])), together[[2, 0]], atol=1e-6)
    assert torch.equal(torch.get_rng_state(), random_state)


@both
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_agent_adapts_where_gradients_are_switched_off(script, runs, mode):
    agent = script.load_agent(runs[script])
    expected = adapted_actions(agent, np.arange(3))
    with mode():
        assert np.array_equal(adapted_actions(agent, np.arange(3)), expected)


@both
def test_a_batch_of_the_wrong_shape_is_named(script, runs):
    agent = script.load_agent(runs[script])
    with pytest.raises(ValueError, match="rows of 39 numbers"):
        agent.eval_action(np.zeros(39))
    agent.eval_action(OBS[0])
    with pytest.raises(ValueError, match="call init"):
        agent.eval_action(OBS[0, :2])


@both
@pytest.mark.parametrize("recurrent_info", [False, True])
def test_metaworlds_evaluator_and_ours_give_one_return(script, runs, reach_benchmark, recurrent_info):
    options = dict(total_tasks_per_cls=1, split="test", max_episode_steps=11, recurrent_info_in_obs=recurrent_info)
    theirs = metaworld._make_ml_envs_inner(reach_benchmark, 1, seed=42, **options)
    agent, goals = script.load_agent(runs[script]), script.goals_by_split(script.parse_args(["--benchmark", "reach-v3"]))
    with new_envs(script) as ours:
        expected = script.evaluate(agent, ours, goals["test"], 1, 11, **script.OFFICIAL)["return"]
    assert metalearning_evaluation(agent, theirs, num_evals=1)[1] == pytest.approx(expected, abs=0.006)


class EndsEarly(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, _, _, info = self.env.step(action)
        ended = self.unwrapped.curr_path_length >= 4 + int(1e4 * abs(self.unwrapped._last_rand_vec[-3])) % 10
        return obs, reward, ended and action[1] > 0, ended and action[1] <= 0, info


@pytest.mark.parametrize("wrapper", [gymnasium.Wrapper, EndsEarly])
def test_the_agent_records_what_training_would(tmp_path, monkeypatch, wrapper):
    """Plays the actions of each stored episode again."""
    starts, start = [], pearl.VectorEnv.start
    wrap_envs(monkeypatch, pearl, wrapper)
    monkeypatch.setattr(pearl.VectorEnv, "start", lambda envs, *a, **k: (starts.extend(a[0]), start(envs, *a, **k))[1])
    train_with(pearl, tmp_path, "--total-timesteps", 1, "--episode-length", 11, "--action-repeat", 3)
    stored, agent = torch.load(next(tmp_path.glob("replay/*")))["episodes"], pearl.load_agent(tmp_path)
    assert stored["terminated"].any() == (not stored["played"].all()) == (wrapper is EndsEarly)
    for row, (task, goal, _) in enumerate(starts[:4]):
        agent.choose = lambda *_, actions=stored["action"][row]: actions[agent.begun - 1, agent.steps // 3].double()
        with new_envs(pearl) as envs:
            pearl.evaluate(agent, envs, {task: [goal]}, 1, 11, episodes=2)
        played = stored["played"][row] > 0
        for name, seen in agent.seen._asdict().items():
            assert torch.allclose(seen[0, :, :4][played].float(), stored[name][row, :, :4][played], atol=1e-6), name
        assert torch.equal(agent.seen.played[0] > 0, played)


class HiddenSide(gymnasium.Wrapper):
    """Plays no physics. It pays for pushing towards the side of the hidden goal."""

    def reset(self, **options):
        self.env.reset(**options)
        return np.zeros(39), {}

    def step(self, action):
        push = action[0] * np.sign(self.unwrapped._last_rand_vec[-3])
        return np.zeros(39), 1 + push, False, False, {"success": push > 0.2}


@both
def test_on_a_hidden_goal_it_succeeds_only_after_adapting(script, tmp_path, monkeypatch):
    wrap_envs(monkeypatch, script, HiddenSide)
    flags = "--tasks reach-v3 --test-tasks --envs-per-task 10 --gamma 0 --no-whiten --eval-every 0 --num-workers 0 "
    if script is maml:
        flags += "--total-timesteps 720 --inner-lr 0.5"
    else:
        flags += "--total-timesteps 2400 --steps-per-update 6 --pairs-per-batch 10 --reward-scale 1 --learning-rate 3e-3 "
        flags += "--encoder-width 32 --critic-width 32 --actor-width 32 --buffer-size 2400"
    train_with(script, tmp_path, *flags.split())
    goals = script.goals_by_split(script.parse_args(["--benchmark", "reach-v3"]))["test"]["reach-v3"]
    both_sides = {"reach-v3": goals[[goals[:, -3].argmin(), goals[:, -3].argmax()]]}
    with new_envs(script) as envs:
        trial = script.load_agent(tmp_path), envs, both_sides, 2, 12
        assert script.evaluate(*trial, **script.OFFICIAL)["success"] == 1
        assert script.evaluate(*trial, episodes=1, blind=True)["success"] <= 0.5


@both
def test_the_tools_play_the_episode_that_is_scored(script, runs, capsys):
    problem, agent = open_run(runs[script], None)
    goal = problem.goals(split="test")["window-close-v3"][0]
    with problem.envs(parallel=False) as envs:
        rewards = [reward for _, _, reward, _ in problem.play(agent, envs, [("window-close-v3", goal, 0)], 12)]
    assert np.sum(rewards) == pytest.approx(json.loads((runs[script] / "result.json").read_bytes())["return"], abs=0.006)
    assert call(evaluate, runs[script], "--protocol", "trial") == 2 and "--protocol official" in capsys.readouterr().err


def test_make_baselines_meta_shows_each_policy_beside_itself_with_no_adaptation(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(baselines, "OUT", tmp_path / "baselines")
    monkeypatch.setattr(baselines, "launch", lambda _: 0)
    shutil.copytree(ROOT / "benchmark/results/maml_trpo_ml/ml1-reach-v3", tmp_path / "meta-baselines/maml/reach")
    (run,) = tmp_path.glob("meta-baselines/maml/reach/seed1")
    shutil.rmtree(run / "scores")
    for other in set(run.parent.iterdir()) - {run}:
        shutil.rmtree(other)
    (run / "config.json").write_text(json.dumps(read_config(run) | {"final_eval_goals": 1}))
    assert call(baselines, "meta") == 0
    assert capsys.readouterr().out.startswith("6 runs take about ")
    rows = [line.split(",")[-4] for line in (tmp_path / "meta-baselines/report/official.csv").read_text().splitlines()]
    assert rows[1:] == ["adapted", "no adaptation"] * 2


@needs_cuda
@both
@pytest.mark.parametrize("flags", ["", "--compile --amp"])
def test_cuda_trains_resumes_and_loads_on_the_cpu(script, tmp_path, flags):
    torch.compiler.reset()
    train_with(script, tmp_path, "--device", "cuda", *flags.split())
    assert train_with(script, tmp_path, "--device", "cuda", *flags.split(), "--total-timesteps", 480)["env_steps"] == 480
    assert np.isfinite(adapted_actions(script.load_agent(tmp_path), np.arange(3))).all()

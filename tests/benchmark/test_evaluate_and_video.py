"""benchmark/evaluate.py and benchmark/video.py."""

import json
import re
import shutil

import gymnasium
import metaworld
import mujoco
import numpy as np
import pytest
from helpers import ROOT, SCRIPT, TINY, call, contents, read_config, tool, train, train_meta_rl
from PIL import Image

from benchmark import evaluate, video
from benchmark.common import simulator
from benchmark.common.errors import UserError
from benchmark.evaluating import clips, filming
from benchmark.evaluating.rendering import choose_backend
from cleanmeta import mtsac_mt as sac
from cleanmeta import rl2_transformer_ml as rl2

MT10 = ROOT / "benchmark/results/mtsac_mt/mt10/seed1"
BRIEF = "--goals", 1, "--episode-length", 2


@pytest.fixture
def score(tmp_path):
    """The content of --json, or the exit code of a refusal."""

    def run(*arguments):
        (out := tmp_path / "scores.json").unlink(missing_ok=True)
        return call(evaluate, "--json", out, *arguments) or json.loads(out.read_text())

    return run


def copy_with(run, folder, **record):
    """A copy of the run, whose record says something else."""
    config = read_config(shutil.copytree(run, folder))
    (folder / "config.json").write_text(json.dumps(config | {"run": config["run"] | record}))
    return folder


def test_own_goals_repeat_the_logged_score_and_fresh_ones_differ(score, finished):
    logged, protocol = json.loads((finished / "result.json").read_text()), ("--goals", 2, "--episode-length", 12)
    own, fresh = (score(finished, *protocol, *seed)["policy"] for seed in ((), ("--goal-seed", 1)))
    assert all(own[key] == logged[key] for key in ("by_task", "return_by_task", "protocol"))
    assert fresh["return_by_task"] != logged["return_by_task"]


def test_reference_rows(score):
    scores = score("--benchmark", "window-open-v3", "--goals", 10, "--episode-length", 150)
    assert (scores["expert"]["success"], scores["random"]["success"]) == (1, 0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "policy.pt").unlink(), "policy.pt is missing"),
        (lambda run: (run / "policy.pt").write_text("x"), "damaged"),
        (lambda run: (run / "config.json").unlink(), "not a run folder"),
    ],
)
def test_bad_runs(score, finished, tmp_path, capsys, damage, message):
    damage(run := shutil.copytree(finished, tmp_path / "run"))
    assert score(run) == 2
    assert message in capsys.readouterr().err


def test_a_meta_rl_run_is_scored_on_both_splits_and_by_the_official_protocol(score, finished_meta_rl):
    logged, short = json.loads((finished_meta_rl / "result.json").read_text()), ("--episode-length", 12)
    scores = score(finished_meta_rl, "--goals", 2, *short, "--reference", "random")
    assert scores.keys() == {"policy train", "policy test", "random train", "random test"}
    assert all(scores[f"policy {split}"].items() >= logged[split].items() for split in ("train", "test"))
    name = "meta-rl/40-goals/2-steps/last-3-of-13-episodes/scored-without-rewards"
    (official,) = score(finished_meta_rl, "--protocol", "official", "--split", "test", "--episode-length", 2).values()
    assert (official["protocol"], len(official["by_episode"])) == (name, 13)


def test_meta_rl_options_are_refused_for_a_multi_task_run(score, finished, capsys):
    assert score(finished, "--protocol", "official") == 2
    assert "are for meta-RL" in capsys.readouterr().err


class Recorder:
    """A meta-RL agent that notes its calls, by their first letters."""

    def __init__(self):
        self.calls = ""

    def init(self):
        self.calls += "i"

    def adapt_action(self, obs):
        return np.zeros((len(obs), 4)), {}

    def step(self, timestep):
        self.calls += "s"

    def adapt(self):
        self.calls += "a"

    def reset(self, mask):
        pass

    def eval_action(self, obs):
        self.calls += "e"
        return np.zeros((len(obs), 4))


def test_finetuning_gets_a_column_and_wiped_memory_is_named(score, finished_meta_rl, monkeypatch):
    agents = {False: Recorder(), True: Recorder()}
    monkeypatch.setattr(rl2, "load_agent", lambda run_dir, finetune=False: agents[finetune])
    flags = finished_meta_rl, "--protocol", "official", "--split", "test", "--goals", 1, "--episode-length", 1
    assert score(*flags, "--finetune=True").keys() == {"policy test", "finetuned test"}
    assert [agent.calls for agent in agents.values()] == ["i" + 10 * "s" + "a" + 3 * "e"] * 2

    agents[False].calls = ""
    assert score(*flags, "--wipe-memory")["policy test"]["protocol"].endswith("/scored-without-rewards/memory-wiped")
    assert agents[False].calls == "ia" + 3 * "e"


def test_the_control_for_finetuning_rehearses_with_no_gradient_steps(score, finished_meta_rl, monkeypatch):
    updates = []
    monkeypatch.setattr(rl2.Finetuner, "update", lambda tuner: updates.append(tuner))
    flags = finished_meta_rl, "--protocol", "official", "--split", "test", "--goals", 1, "--episode-length", 4
    assert score(*flags, "--rehearse").keys() == {"policy test", "rehearsed test"} and not updates
    assert "finetuned test" in score(*flags, "--finetune") and updates


def test_finetuning_is_refused_where_it_cannot_work(score, finished_meta_rl, monkeypatch, capsys):
    assert score(finished_meta_rl, "--finetune") == 2 and "add --protocol official" in capsys.readouterr().err
    monkeypatch.setattr(rl2, "load_agent", lambda run_dir: Recorder())
    assert score(finished_meta_rl, "--finetune", "--protocol", "official") == 2
    assert "finetune" in capsys.readouterr().err


def test_test_tasks_that_are_not_training_tasks_are_scored_apart(score):
    scores = score("--benchmark", "ML25", "--split", "test", "--reference", "random", "--goals", 1, "--episode-length", 2)
    returns, unseen = scores["random test"]["return_by_task"], scores["random test, unseen tasks only"]
    del returns["basketball-v3"]
    assert (unseen["return_by_task"], unseen["return"]) == (returns, pytest.approx(np.mean([*returns.values()]), abs=0.01))


def test_a_run_is_scored_with_its_own_rewards_and_protocol_and_they_are_named(score, tmp_path):
    flags = "--reward-function-version", "v1", "--train-goals", 5, "--protocol", "official", "--eval-episode-length", 3
    logged = train_meta_rl(tmp_path / "run", *flags, "--total-timesteps", 96)
    scores = score(tmp_path / "run", "--split", "test", "--goals", 2, "--episode-length", 3, "--reference", "random,random")
    assert (scores["policy test"]["return"], scores["policy test"]["protocol"]) == (logged["return"], logged["protocol"])
    assert scores["policy test"]["conditions"][:2] == ["v1 rewards", "5 training goals"]
    assert scores["policy test"]["conditions"][2].startswith("preset fast, departing in ")
    assert scores["random test"]["conditions"] == ["v1 rewards"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--benchmark button-press-v2-goal-observable", "did you mean 'button-press-v3'"),
        ("--benchmark Meta-World/MT10", "did you mean 'mt10'"),
        ("run --mass-scale 3", "own settings go after --"),
        ("--benchmark mt10 -- --reward-function-version v1", "need a run folder"),
        ("run --goals 1e9", "from 1 to 50"),
        ("run --goal-seed -1", "from 0 to 4294967294"),
        ("run --benchmark mt10", "either a run folder"),
        ("", "either a run folder"),
        ("--benchmark ml10 --wipe-memory", "need a run folder"),
    ],
)
def test_bad_flags(score, capsys, line, message):
    assert score(*line.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["evals.jsonl", "policy.pt", "script.py", "launch.json", "notes.json", "link", "replay"])
def test_json_replaces_no_file_but_earlier_scores(finished, tmp_path, name):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / "notes.json").write_text('{"policy": "mine"}')
    (run / "link").symlink_to(run / "output.log")
    before = contents(run)
    assert call(evaluate, run, "--json", run / name) == 2 and contents(run) == before


def test_json_names_its_run_and_replaces_only_that_runs_scores(finished, tmp_path, capsys):
    out, other = tmp_path / "scores.json", copy_with(finished, tmp_path / "other", id="another")
    assert call(evaluate, finished, *BRIEF, "--json", out) == call(evaluate, finished, *BRIEF, "--json", out) == 0
    saved = json.loads(out.read_text())
    about = {"run": str(finished), "run_id": read_config(finished)["run"]["id"], "env_steps": 800, "settings": {}}
    assert saved["policy"].items() >= about.items()
    assert call(evaluate, other, *BRIEF, "--json", out) == 2 and "for this run" in capsys.readouterr().err
    assert json.loads(out.read_text()) == saved

    del saved["policy"]["run_id"]  # such a file belongs to the run whose folder holds it
    (other / "scores.json").write_text(json.dumps(saved))
    assert [call(evaluate, run, *BRIEF, "--json", other / "scores.json") for run in (finished, other)] == [2, 0]


@pytest.mark.parametrize("suffix", ["gif", "mp4"])
def test_a_video_replaces_no_file_but_an_earlier_video(tmp_path, suffix):
    path, frames = tmp_path / f"grid.{suffix}", [Image.new("RGB", (32, 32), colour) for colour in ("red", "blue")]
    clips.save(frames, path, 10)
    clips.check_replaceable(path, in_own_folder=False)
    path.write_bytes(path.read_bytes().replace(b"cleanmeta", b"some user"))
    clips.check_replaceable(path, in_own_folder=True)
    with pytest.raises(UserError, match="would be replaced"):
        clips.check_replaceable(path, in_own_folder=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": ("mw-push",)}, "did you mean 'push-v3'"),
        ({"tasks": ("sweep-v3",)}, "choose --tasks from reach-v3, push-v3"),
        ({"size": 2048, "steps": 500, "frame_every": 1}, "too much memory"),
        ({}, "grid.gif is not a video from this tool"),
    ],
)
def test_a_video_is_refused_before_any_work(finished, tmp_path, options, message):
    (tmp_path / "grid.gif").write_text("mine")
    with pytest.raises(UserError, match=message):
        filming.film_run(video.Options(run=finished, out=tmp_path, **options))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", simulator.SUITES["mt50"])
def test_goal_markers_are_drawn_at_the_goal_and_filming_changes_nothing(name):
    args, action = simulator.Args(), np.full((2, 4), 0.5)
    (goal,) = simulator.draw_goals(simulator.make_env, name, args, np.random.RandomState(0), 1)
    envs = simulator.VectorEnv(simulator.Simulator(simulator.make_env, simulator.make_env, args), 0)
    obs = envs.start([(name, goal, 0)] * 2, 2)
    filmed, _ = envs.simulator.pool.values()
    model = mujoco.MjModel.from_xml_path(filmed.fullpath)
    data, scene = filming.posed(model, filmed), mujoco.MjvScene(model, 1000)
    mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, mujoco.MjvCamera(), mujoco.mjtCatBit.mjCAT_ALL, scene)
    sites = [geom for geom in scene.geoms[: scene.ngeom] if geom.objtype == mujoco.mjtObj.mjOBJ_SITE]
    pattern = "^goal$" if name.startswith("peg-") else "goal|pegTop|^hole"  # their holes are not their goals
    markers = [geom.pos for geom in sites if re.search(pattern, model.site(geom.objid).name)]
    assert markers or name == "bin-picking-v3"
    assert all(np.allclose(position, filmed._target_pos, atol=1e-3) for position in markers)
    assert np.allclose(data.body("hand").xpos, obs[0, :3], atol=1e-3)
    envs.step_async(action)
    assert all(np.array_equal(*rows) for rows in envs.step_wait())


@pytest.fixture
def backend():
    try:
        choose_backend()
    except UserError as error:
        pytest.skip(str(error))


def test_a_missing_backend_says_what_to_install_before_any_work(finished):
    done = tool("video.py", finished, env={"MUJOCO_GL": "disable"})
    assert done.returncode == 2 and "apt-get install libosmesa6" in done.stderr and "Traceback" not in done.stderr
    assert not (finished / "videos").exists()


@pytest.mark.slow
def test_a_changed_copy_is_launched_filmed_upright_and_scored_with_its_own_code(backend, score, tmp_path):
    copy = tmp_path / "my copy.py"
    copy.write_text(SCRIPT.read_text().replace("nn.ReLU(", "nn.ELU("))
    flags = *TINY, "--tasks", "door-open-v3"
    done = tool("run.sh", copy.name, "--seeds", 1, "--out", "my runs", "--capture-video", "--", *flags, cwd=tmp_path)
    assert done.returncode == 0 and "my copy door-open-v3" in done.stdout, done.stdout + done.stderr

    run = tmp_path / "my runs/seed1"
    assert Image.open(run / "videos/grid.gif").n_frames > 1
    red, _, blue = np.asarray(Image.open(run / "videos/door-open-v3.gif").convert("RGB"), int).transpose(2, 0, 1)
    assert np.nonzero(red - blue > 25)[0].mean() > len(red) / 2  # the table and the robot are below the grey sky

    logged = json.loads((run / "result.json").read_text())["return"]
    assert score(run, "--goals", 2, "--episode-length", 12, "--script", run / "script.py")["policy"]["return"] == logged


def test_chosen_tasks_keep_their_one_hots_and_goals(score, finished, capsys):
    logged = json.loads((finished / "result.json").read_bytes())["return_by_task"]
    for tasks in (["push-v3"], ["push-v3", "reach-v3"]):
        scores = score(finished, "--goals", 2, "--episode-length", 12, "--tasks", ",".join(tasks).upper())["policy"]
        assert list(scores["return_by_task"].items()) == [(task, logged[task]) for task in tasks]
        assert scores["protocol"].endswith("/chosen-tasks")
    for task, message in (("door-open-v3", "no one-hot for door-open-v3"), ("push-v2", "did you mean 'push-v3'")):
        assert score(finished, "--tasks", task) == 2 and message in capsys.readouterr().err


def test_a_meta_rl_run_is_scored_on_any_tasks(score, finished_meta_rl):
    logged = json.loads((finished_meta_rl / "result.json").read_bytes())
    brief = finished_meta_rl, "--goals", 2, "--episode-length", 12, "--tasks"
    (scores,) = score(*brief, "door-open-v3", "window-close-v3").values()
    assert scores["return_by_task"]["window-close-v3"] == logged["test"]["return"] and "door-open-v3" in scores["by_task"]
    assert "trained on 0 of these 2 tasks" in scores["conditions"]
    assert score(*brief, "push-v3")["policy train"]["return"] == logged["train"]["return_by_task"]["push-v3"]


def test_a_meta_rl_run_is_filmed_on_its_test_split_in_its_make_env_until_that_ends(backend, finished_meta_rl, tmp_path):
    (tmp_path / "short.py").write_text(
        "from gymnasium.wrappers import TimeLimit\n"
        "from cleanmeta import rl2_transformer_ml as rl2\n"
        "from cleanmeta.rl2_transformer_ml import load_agent\n"
        "rl2.make_env = lambda task, args: TimeLimit(rl2.lean_env(task), 7)\n"
        "rl2.training_env = None\n"
    )
    done = tool("video.py", finished_meta_rl, "--out", tmp_path / "out", "--size", 32, "--script", tmp_path / "short.py")
    assert "window-close-v3: not solved in 7 steps" in done.stdout, done.stderr
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"window-close-v3.gif", "grid.gif"}


def test_a_test_split_on_training_goals_is_refused_also_for_an_ancestors(score, tmp_path, capsys):
    run = ROOT / "benchmark/results/rl2_transformer_ml/ff/ml1-reach-v3/seed1"
    assert score(run, "--goal-seed", 41) == 2 and "trained on 50 of these test goals" in capsys.readouterr().err
    grandparent = {"train_tasks": ["reach-v3"], "benchmark": "ml1", "goal_seed": 43, "train_goals": 3}
    child = copy_with(run, tmp_path / "child", parent={"train_tasks": ["push-v3"], "parent": grandparent})
    assert score(child) == 2 and "trained on 3 of these test goals" in capsys.readouterr().err
    scores = score(child, *BRIEF, "--goal-seed", 43)
    assert "trained on 1 of these goals" in scores["policy train"]["conditions"]
    assert not any("trained on" in note for note in scores["policy test"]["conditions"])


def test_an_ancestors_tasks_are_not_unseen(score, tmp_path):
    parent = {"train_tasks": ["reach-v3"], "parent": {"train_tasks": ["door-close-v3", "lever-pull-v3"], "goal_seed": 7}}
    run = copy_with(ROOT / "benchmark/results/rl2_transformer_ml/ml10/seed1", tmp_path / "run", parent=parent)
    scores = score(run, *BRIEF, "--split", "test")
    assert "trained on 2 of these 5 tasks" in scores["policy test"]["conditions"]
    assert list(scores["policy test, unseen tasks only"]["by_task"]) == ["drawer-open-v3", "shelf-place-v3", "sweep-into-v3"]


def test_a_new_task_with_more_observations_and_an_early_end_is_scored_as_in_training(score, tmp_path, monkeypatch, capsys):
    built, closed = [], []

    class Changed(gymnasium.wrappers.TimeLimit):
        def close(self):
            closed.append(self)

    def make_env(task, args):
        env = sac.lean_env(metaworld.ALL_V3_ENVIRONMENTS["reach-v3"] if task == "Far-Reach" else task)
        built.append(Changed(gymnasium.wrappers.FrameStackObservation(env, 2), 7))
        return built[-1]

    monkeypatch.setattr(sac, "make_env", make_env)
    logged = train(tmp_path / "run", "--tasks", "Far-Reach", "push-v3", "--features", "raw", "--total-timesteps", 50)
    monkeypatch.setattr(sac, "training_env", None)
    scores = score(tmp_path / "run", "--goals", 2, "--episode-length", 12)["policy"]
    assert (scores["return_by_task"], scores["protocol"]) == (logged["return_by_task"], "multi-task/2-goals/7-steps")
    assert scores["settings"] == {} and set(built) == set(closed)
    assert score(tmp_path / "run", "--reference", "expert") == 2 and "no scripted expert" in capsys.readouterr().err


def test_the_expert_sees_metaworlds_observation_under_any_wrapper(score, monkeypatch):
    def make_env(task, args):
        return gymnasium.wrappers.TransformObservation(sac.lean_env(task), np.negative, None)

    monkeypatch.setattr(sac, "make_env", make_env)
    scores = score(MT10, "--tasks", "reach-v3", "--goals", 2, "--episode-length", 80, "--reference", "expert")
    assert (scores["expert"]["success"], scores["policy"]["success"]) == (1, 0)
    assert list(scores["policy"]["settings"]) == ["script"]


def test_an_environment_that_cannot_be_scored_is_refused(score, finished, monkeypatch, capsys):
    monkeypatch.setattr(sac, "make_env", lambda task, args: gymnasium.wrappers.NormalizeObservation(sac.lean_env(task)))
    assert score(finished) == 2 and "depend on earlier episodes" in capsys.readouterr().err

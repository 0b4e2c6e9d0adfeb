"""benchmark/evaluate.py and benchmark/video.py."""

import json
import re
import shutil
import sys

import gymnasium
import metaworld
import mujoco
import numpy as np
import pytest
from helpers import SCRIPT, TINY, tool, train_meta_rl
from PIL import Image

from benchmark import evaluate
from benchmark.common.errors import UserError
from benchmark.evaluating import clips, filming
from benchmark.evaluating.camera import Stage
from benchmark.evaluating.rendering import choose_backend
from benchmark.evaluating.video_options import Options as VideoOptions
from cleanmeta import rl2_transformer_ml as rl2
from cleanmeta import template


@pytest.fixture
def score(monkeypatch, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["evaluate.py", *map(str, arguments), "--json", str(tmp_path / "scores.json")])
        with pytest.raises(SystemExit) as stop:
            evaluate.main()
        return stop.value.code or json.loads((tmp_path / "scores.json").read_text())

    return run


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
        (lambda run: (run / "policy.pt").unlink(), "no policy.pt"),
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
    assert scores["policy test"]["protocol"] == logged["protocol"]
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
    assert agents[False].calls == "i" + 10 * "s" + "ia" + 3 * "e"


def test_finetuning_is_refused_where_it_cannot_work(score, finished_meta_rl, monkeypatch, capsys):
    assert score(finished_meta_rl, "--finetune") == 2 and "add --protocol official" in capsys.readouterr().err
    monkeypatch.setattr(rl2, "load_agent", lambda run_dir: Recorder())
    assert score(finished_meta_rl, "--finetune", "--protocol", "official") == 2
    assert "cannot fine-tune" in capsys.readouterr().err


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
        ("--benchmark ML10-train", "did you mean 'ml10'"),
        ("--env-id push-v3", "use --benchmark"),
        ("run --ckpt 3", "give the run's folder"),
        ("run --goal 3", "did you mean --goals"),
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
def test_json_replaces_no_file_but_earlier_scores(finished, tmp_path, monkeypatch, name):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / "notes.json").write_text('{"policy": "mine"}')
    (run / "link").symlink_to(run / "output.log")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    monkeypatch.setattr(sys, "argv", ["evaluate.py", str(run), "--json", str(run / name)])
    with pytest.raises(SystemExit, match="2"):
        evaluate.main()
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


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
        ({"tasks": ("sweep-v3",)}, "choose from reach-v3, push-v3"),
        ({"size": 2048, "steps": 500, "frame_every": 1}, "too much memory"),
        ({}, "grid.gif is not a video from this tool"),
    ],
)
def test_a_video_is_refused_before_any_work(finished, tmp_path, options, message):
    (tmp_path / "grid.gif").write_text("mine")
    with pytest.raises(UserError, match=message):
        filming.film_run(VideoOptions(finished, out=tmp_path, **options))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", template.SUITES["mt50"])
def test_goal_markers_are_drawn_at_the_goal_and_filming_changes_nothing(name):
    task = template.make_task(name, True, template.Args())
    (goal,), action = task.draw_goals(np.random.RandomState(0), 1), np.full(4, 0.5, np.float32)
    unseen, filmed = task.reset(goal), task.reset(goal)
    expected = [task.step(unseen, action) for _ in range(2)]
    first, stage = task.step(filmed, action), Stage(task)
    stage.update()
    scene = mujoco.MjvScene(stage.model, 1000)
    mujoco.mjv_updateScene(
        stage.model, stage.data, mujoco.MjvOption(), None, mujoco.MjvCamera(), mujoco.mjtCatBit.mjCAT_ALL, scene
    )
    sites = [geom for geom in scene.geoms[: scene.ngeom] if geom.objtype == mujoco.mjtObj.mjOBJ_SITE]
    markers = [geom.pos for geom in sites if re.search("goal|pegTop|^hole", stage.model.site(geom.objid).name)]
    if name.startswith("peg-"):  # their holes are not their goals
        markers = [geom.pos for geom in sites if stage.model.site(geom.objid).name == "goal"]
    assert markers or name == "bin-picking-v3"
    assert all(np.allclose(position, task.env._target_pos, atol=1e-3) for position in markers)
    assert np.allclose(stage.data.body("hand").xpos, filmed.obs[:3])
    assert [first, task.step(filmed, action)] == expected and (filmed.obs == unseen.obs).all()


@pytest.mark.parametrize(
    "build", [template.lean_env, lambda task: metaworld.ALL_V3_ENVIRONMENTS[task]()], ids=["lean", "stock"]
)
def test_what_is_filmed_is_the_environment_of_make_env(monkeypatch, build):
    monkeypatch.setattr(
        template, "make_env", lambda task, args: gymnasium.wrappers.TransformAction(build(task), np.negative, None)
    )
    (task,), goals = template.make_tasks(["sweep-v3"], 0, True, True)
    envs = template.VectorEnv([task], goals, 1, 0)
    start = envs.reset(np.array([0]), np.array([0]))[0]
    envs.step_async(np.array([[0, 0, -1, 0]]), repeat=10)
    obs, stage = envs.step_wait()[0][0], Stage(task)
    stage.update()
    assert stage.model.ntex > 0 and obs[2] > start[2]
    assert np.allclose([stage.data.body("hand").xpos, stage.data.site("goal").xpos], [obs[:3], obs[36:]])


@pytest.fixture
def backend():
    try:
        choose_backend()
    except UserError as error:
        pytest.skip(str(error))


def test_a_meta_rl_run_is_filmed_on_its_test_split(backend, finished_meta_rl, tmp_path):
    done = tool("video.py", finished_meta_rl, "--out", tmp_path, "--steps", 6, "--size", 32)
    assert done.returncode == 0, done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"window-close-v3.gif", "grid.gif"}


def test_a_missing_backend_says_what_to_install_before_any_work(finished, monkeypatch):
    done = tool("video.py", finished, env={"MUJOCO_GL": "disable"})
    assert done.returncode == 2 and "apt-get install libosmesa6" in done.stderr and "Traceback" not in done.stderr
    assert not (finished / "videos").exists()


def test_a_changed_copy_is_launched_filmed_upright_and_scored_with_its_own_code(backend, score, tmp_path):
    copy = tmp_path / "my copy.py"
    copy.write_text(SCRIPT.read_text().replace("15 * (item - hand)", "-99 * (item - hand)"))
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

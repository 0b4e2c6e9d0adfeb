"""benchmark/video.py."""

import re

import gymnasium
import mujoco
import numpy as np
import pytest
from helpers import SCRIPT, TINY, call, contents, rl2, tool, wrap_envs
from PIL import Image
from playing import LEFT_REACHER, MT10, agent_file, read_result, score, working_backend

from benchmark import video
from benchmark.common import simulator
from benchmark.common.errors import UserError
from benchmark.filming import clips, videos
from benchmark.filming.poses import pose_of
from benchmark.filming.scenes import apply_pose, mark_goal, match_geoms, stock_scene

SMALL = "--size", 64, "--frame-every", 20


@pytest.fixture
def captions(monkeypatch):
    """Collects those of the frames that are drawn. It also spares each command the search for a backend."""
    drawn = []
    backend = working_backend()
    monkeypatch.setattr(video, "choose_backend", lambda: backend)
    monkeypatch.setattr(videos, "captioned", lambda *frame: drawn.append(frame[1]) or clips.captioned(*frame))
    return drawn


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_each_goal_has_its_own_video_whose_captions_give_the_goal_and_the_step(captions, tmp_path):
    flags = "--tasks", "reach-v3", "--out", tmp_path, *SMALL
    assert call(video, "--goal", 0, 3, MT10, *flags) == 0
    assert names(tmp_path) == {"reach-v3.gif", "grid.gif", "reach-v3-goal3.gif", "grid-goal3.gif"}
    details = [caption.detail for caption in captions]
    assert details[:2] == ["goal 0, step 0", "goal 0, step 20"] and "goal 3, step 0" in details
    assert not captions[0].is_solved and captions[-1].is_solved

    before = contents(tmp_path)
    assert call(video, MT10, *flags, "--goal-seed", 7) == 0
    assert before.items() < contents(tmp_path).items() and "reach-v3-seed7.gif" in names(tmp_path)


def test_the_failures_that_are_filmed_are_the_evaluations_first(captions, tmp_path, capsys):
    agent = "--agent", agent_file(tmp_path, LEFT_REACHER), "--benchmark", "reach-v3"
    by_goal = score(*agent, "--goals", 10)["policy"]["by_goal"]["reach-v3"]
    failed = [goal for goal, success in enumerate(by_goal) if not success][:2]
    assert call(video, *agent, "--failures", 2, "--out", tmp_path / "out", "--size", 32, "--frame-every", 250) == 0
    expected = {f"reach-v3-goal{goal}.gif" if goal else "reach-v3.gif" for goal in failed}
    assert names(tmp_path / "out") == expected | {"grid-failures.gif"}
    assert captions[-1].detail == f"goal {failed[1]}, step 500" and not any(caption.is_solved for caption in captions)
    assert capsys.readouterr().out.count("not solved in 500 steps") == 2


def test_with_no_failure_nothing_is_written(captions, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert call(video, "--agent", "expert", "--benchmark", "reach-v3", "--failures", "--goal", "1,2") == 0
    assert "No goal failed" in capsys.readouterr().out and not names(tmp_path)


def test_a_meta_rl_run_is_filmed_on_its_test_split_in_its_make_env_and_as_a_whole_trial(
    captions, finished_meta_rl, tmp_path, monkeypatch, capsys
):
    wrap_envs(monkeypatch, rl2, lambda env: gymnasium.wrappers.TimeLimit(env, 7))
    flags = finished_meta_rl, "--out", tmp_path, *SMALL
    assert call(video, *flags) == 0
    assert "window-close-v3: not solved in 7 steps" in capsys.readouterr().out
    captions.clear()
    assert call(video, *flags, "--trial", "--protocol", "official", "--adaptation-episodes", 2) == 0
    assert names(tmp_path) == {"window-close-v3.gif", "grid.gif", "window-close-v3-after2-trial.gif"}
    episodes = ["adapting 1", "adapting 2", "scored 1", "scored 2", "scored 3"]
    assert [caption.detail for caption in captions] == [f"goal 0, {name}, step {step}" for name in episodes for step in (0, 7)]
    assert Image.open(tmp_path / "window-close-v3-after2-trial.gif").size == (5 * 32, 32)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--failures run", "--failures 10 run"),
        ("run --failures", "run --failures 10"),
        ("--failures 2024-run", "--failures 10 2024-run"),
        ("--failures 3 run", "--failures 3 run"),
        ("--goal 3 4 run --size 64", "run --goal 3 4 --size 64"),
        ("--goal=3 run", "run --goal=3"),
    ],
)
def test_the_run_may_come_anywhere(typed, meant):
    assert video.respelled(typed.split()) == meant.split()


@pytest.mark.parametrize("suffix", ["gif", "mp4"])
def test_a_video_replaces_no_file_but_an_earlier_video(tmp_path, suffix):
    path = tmp_path / f"grid.{suffix}"
    clips.save([Image.new("RGB", (32, 32), colour) for colour in ("red", "blue")], path, 10)
    clips.check_replaceable(path, in_own_folder=False)
    path.write_bytes(path.read_bytes().replace(b"cleanmeta", b"some user"))
    clips.check_replaceable(path, in_own_folder=True)
    with pytest.raises(UserError, match="would be replaced"):
        clips.check_replaceable(path, in_own_folder=False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tasks mw-push", "did you mean 'push-v3'"),
        ("--tasks sweep-v3", "choose --tasks from reach-v3, push-v3"),
        ("--size 2048 --steps 500 --frame-every 1", "too much memory"),
        ("--goal 50", "from 0 to 49"),
        ("--trial", "is for meta-RL"),
        ("--reference expert random", "one agent at a time"),
        ("--tasks reach-v3 --camera corner9", "one of topview, corner"),
        ("--goal 0 4", "push-v3-goal4.gif is not a video from this tool"),
    ],
)
def test_a_video_is_refused_before_any_work(captions, finished, tmp_path, capsys, flags, message):
    (tmp_path / "push-v3-goal4.gif").write_text("mine")
    assert call(video, finished, "--out", tmp_path, *flags.split()) == 2 and message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("task", simulator.STOCK_TASKS)
def test_a_pose_shows_the_hand_and_the_goal_and_taking_it_changes_nothing(task):
    args = simulator.Args()
    (goal,) = simulator.draw_goals(simulator.make_env, task, args, np.random.RandomState(0), 1)
    filmed = simulator.lean_env(task)
    unfilmed = simulator.lean_env(task)
    obs, _ = (simulator.start_episode(env, args, simulator.Start(task, goal, 0)) for env in (filmed, unfilmed))
    model = stock_scene(filmed).load()
    data = mujoco.MjData(model)
    apply_pose(model, data, stock_scene(filmed), pose_of(filmed))
    mark_goal(model, data, pose_of(filmed))

    drawn = mujoco.MjvScene(model, 1000)
    mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, mujoco.MjvCamera(), mujoco.mjtCatBit.mjCAT_ALL, drawn)
    sites = [geom for geom in drawn.geoms[: drawn.ngeom] if geom.objtype == mujoco.mjtObj.mjOBJ_SITE]
    pattern = "^goal$" if task.startswith("peg-") else "goal|pegTop|^hole"  # their holes are not their goals
    markers = [geom.pos for geom in sites if re.search(pattern, model.site(geom.objid).name)]
    assert markers or task == "bin-picking-v3"
    assert all(np.allclose(position, filmed._target_pos, atol=1e-3) for position in markers)
    assert np.allclose(data.body("hand").xpos, obs[:3], atol=1e-3)
    assert np.array_equal(model.geom_size[list(match_geoms(filmed.model, model))], filmed.model.geom_size)
    assert np.array_equal(filmed.step(np.full(4, 0.5))[0], unfilmed.step(np.full(4, 0.5))[0])


def test_a_missing_backend_says_what_to_install_before_any_work(finished):
    done = tool("video.py", finished, env={"MUJOCO_GL": "disable"})
    assert done.returncode == 2 and "apt-get install libosmesa6" in done.stderr and "Traceback" not in done.stderr
    assert not (finished / "videos").exists()


@pytest.mark.slow
def test_a_changed_copy_is_launched_filmed_upright_and_scored_with_its_own_code(tmp_path):
    working_backend()
    copy = tmp_path / "my copy.py"
    copy.write_text(SCRIPT.read_text().replace("nn.ReLU(", "nn.ELU("))
    flags = *TINY, "--tasks", "door-open-v3"
    done = tool("run.sh", copy.name, "--seeds", 1, "--out", "my runs", "--capture-video", "--", *flags, cwd=tmp_path)
    assert done.returncode == 0 and "my copy door-open-v3" in done.stdout, done.stdout + done.stderr

    run = tmp_path / "my runs/seed1"
    assert Image.open(run / "videos/grid.gif").n_frames > 1
    red, _, blue = np.asarray(Image.open(run / "videos/door-open-v3.gif").convert("RGB"), int).transpose(2, 0, 1)
    assert np.nonzero(red - blue > 25)[0].mean() > len(red) / 2  # the table and the robot are below the grey sky

    scores = score(run, "--goals", 2, "--episode-length", 12, "--script", run / "script.py")
    assert scores["policy"]["return"] == read_result(run)["return"]

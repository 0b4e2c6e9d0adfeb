"""Turns poses into frames. It runs in the processes of a `Studio`, which import little else."""

import atexit
import functools
import signal
from typing import NamedTuple

import mujoco
import numpy as np

from .poses import Pose
from .scenes import Scene, apply_pose, mark_goal


class View(NamedTuple):
    """How a scene is drawn."""

    cameras: tuple[str, ...]
    size: int  # pixels on a side
    zoom: int = 1
    marks_goal: bool = False  # draw the goal's marker at the goal, also where Meta-World does not
    shadows: bool = False  # and reflections and smooth edges, which in software take most of a frame's time


class Painter:
    """Draws one scene."""

    def __init__(self, scene: Scene, view: View) -> None:
        self.scene = scene
        self.view = view
        self.model = scene.load()
        self.data = mujoco.MjData(self.model)
        self.model.vis.global_.offwidth = view.size
        self.model.vis.global_.offheight = view.size
        if not view.shadows:
            self.model.vis.quality.offsamples = 0
            self.model.vis.quality.shadowsize = 0  # its map alone takes 64 MB
        self.renderer = mujoco.Renderer(self.model, view.size, view.size)
        self.renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = view.shadows
        self.renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = view.shadows

    def paint(self, pose: Pose) -> np.ndarray:
        """An upright frame from each camera, (cameras, size, size, 3)."""
        apply_pose(self.model, self.data, self.scene, pose)  # which also restores the cameras' angles
        self.model.cam_fovy /= self.view.zoom
        if self.view.marks_goal:
            mark_goal(self.model, self.data, pose)
        frames = []
        for camera in self.view.cameras:
            self.renderer.update_scene(self.data, camera)
            frame = self.renderer.render()
            is_upside_down = self.renderer.scene.camera[0].up[2] < -0.1  # as Meta-World's corner cameras are
            frames.append(np.rot90(frame, 2) if is_upside_down else frame)
        return np.array(frames)


class Easel:
    """Keeps one painter, since each holds a whole model and an OpenGL context."""

    def __init__(self) -> None:
        self.painter: Painter | None = None

    def painter_for(self, scene: Scene, view: View) -> Painter:
        if self.painter is not None and (self.painter.scene, self.painter.view) != (scene, view):
            self.clear()
        if self.painter is None:
            self.painter = Painter(scene, view)
            atexit.unregister(self.clear)
            atexit.register(self.clear)  # the latest runs first, and so before MuJoCo shuts EGL down
        return self.painter

    def clear(self) -> None:
        if self.painter is not None:
            self.painter.renderer.close()
        self.painter = None


@functools.cache
def this_process_easel() -> Easel:
    return Easel()


def render(scene: Scene, view: View, poses: list[Pose]) -> np.ndarray:
    """Frames (poses, cameras, size, size, 3)."""
    painter = this_process_easel().painter_for(scene, view)
    return np.array([painter.paint(pose) for pose in poses])


def ignore_interrupts() -> None:
    """A terminal signals every process, and the main one decides when to stop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

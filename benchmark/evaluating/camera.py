"""Pictures of a task's simulation. Taking one changes nothing in it."""

from typing import Any

import mujoco
import numpy as np
from PIL import Image


class Stage:
    """A copy of the simulation that a task is playing, with the textures that the lean environment leaves out."""

    def __init__(self, task: Any) -> None:
        if hasattr(task, "data"):  # its episodes share one simulator
            self.env, self.live_data = task.env, task.data
        else:
            (wrapped,) = task.envs.values()
            self.env, self.live_data = wrapped.unwrapped, wrapped.unwrapped.data
        self.model = self.env.model if self.env.model.ntex else mujoco.MjModel.from_xml_path(self.env.fullpath)
        self.data = mujoco.MjData(self.model)

    def update(self) -> None:
        for name in ("body_pos", "body_quat", "site_pos"):
            getattr(self.model, name)[:] = getattr(self.env.model, name)
        for name in ("qpos", "mocap_pos", "mocap_quat"):
            getattr(self.data, name)[:] = getattr(self.live_data, name)
        mujoco.mj_forward(self.model, self.data)
        # Meta-World leaves some markers at the origin, or where another task of the same scene has its goal.
        self.data.site_xpos[self.goal_markers()] = self.env._target_pos

    def goal_markers(self) -> list[int]:
        declared = [name for name, _ in self.env._target_site_config]
        sites = map(self.model.site, range(self.model.nsite))
        return [site.id for site in sites if "goal" in site.name or site.name in declared]


class Camera(mujoco.Renderer):
    def __init__(self, stage: Stage, name: str, size: int) -> None:
        visual = stage.model.vis
        visual.global_.offwidth = visual.global_.offheight = size
        visual.quality.offsamples = 0  # software rendering is slow enough without this, shadows and reflections
        super().__init__(stage.model, size, size)
        self.scene.flags[[mujoco.mjtRndFlag.mjRND_SHADOW.value, mujoco.mjtRndFlag.mjRND_REFLECTION.value]] = 0
        self.stage, self.name = stage, name

    def picture(self) -> Image.Image:
        self.stage.update()
        self.update_scene(self.stage.data, self.name)
        height_of_up = np.reshape(self.stage.data.camera(self.name).xmat, (3, 3))[2, 1]
        return Image.fromarray(self.render()).rotate(180 if height_of_up < -0.1 else 0)

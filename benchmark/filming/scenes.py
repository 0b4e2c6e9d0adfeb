"""What a task looks like. The lean environment has no textures, so its poses are put on the model that it was cut from."""

import pickle
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np

from ..common.errors import UserError, shortened
from .poses import Pose

LAST_DRAWN_GROUP = 2  # MuJoCo hides the geoms of higher groups
SHAPE_FIELDS = ("geom_size", "geom_pos", "geom_quat")
KIND_FIELDS = ("geom_bodyid", "geom_type", "geom_group")
OWN_MODEL_ADVICE = "let make_env start from metaworld.ALL_V3_ENVIRONMENTS[task](), whose own model is then drawn"


class Scene(NamedTuple):
    """A model that has all that a camera sees."""

    file: str  # XML, or MuJoCo's binary format
    geoms: tuple[int, ...] | None  # its geom for each of the environment's; None if the environment's are left as they are

    def load(self) -> mujoco.MjModel:
        if self.file.endswith(".mjb"):
            return mujoco.MjModel.from_binary_path(self.file)
        return mujoco.MjModel.from_xml_path(self.file)


def geom_kind(model: mujoco.MjModel, geom: int) -> list:
    return [model.geom(geom).name, *(getattr(model, name)[geom] for name in KIND_FIELDS)]


def match_geoms(lean: mujoco.MjModel, full: mujoco.MjModel) -> tuple[int, ...] | None:
    """The lean model's geoms are some of the full one's, in the same order. None if they are not."""
    if (lean.nq, lean.nbody, lean.nsite, lean.ncam) != (full.nq, full.nbody, full.nsite, full.ncam):
        return None
    matches: list[int] = []
    for geom in range(full.ngeom):
        if len(matches) < lean.ngeom and geom_kind(full, geom) == geom_kind(lean, len(matches)):
            matches.append(geom)
    return tuple(matches) if len(matches) == lean.ngeom else None


def reshaped_geom_that_cannot_show(lean: mujoco.MjModel, full: mujoco.MjModel, geoms: tuple[int, ...]) -> str | None:
    """Meta-World draws many objects as meshes, which do not follow the geoms that collide."""
    for ours, theirs in enumerate(geoms):
        is_same = all(np.allclose(getattr(lean, name)[ours], getattr(full, name)[theirs]) for name in SHAPE_FIELDS)
        is_hidden = full.geom_group[theirs] > LAST_DRAWN_GROUP or full.geom_rgba[theirs, 3] == 0
        if not is_same and (is_hidden or full.geom_type[theirs] == mujoco.mjtGeom.mjGEOM_MESH):
            return lean.geom(ours).name or f"a geom of {lean.body(lean.geom_bodyid[ours]).name}"
    return None


def check_cameras(model: mujoco.MjModel, cameras: tuple[str, ...]) -> None:
    known = [model.camera(camera).name for camera in range(model.ncam)]
    for camera in cameras:
        if camera not in known:
            raise UserError(f"there is no camera {shortened(camera)!r}; give --camera one of {', '.join(known)}")


def stock_scene(env: Any) -> Scene:
    return Scene(env.fullpath, geoms=None)


class HiddenChange(UserError):
    """The stock scene can take the environment's poses, but would not show all that has changed."""


def changed_scene(env: Any, spare_file: Path) -> Scene:
    """The scene of a Meta-World task that `make_env` has changed. If the task has textures, they go to `spare_file`."""
    if env.model.ntex:
        mujoco.mj_saveModel(env.model, str(spare_file))
        return Scene(str(spare_file), tuple(range(env.model.ngeom)))
    full = stock_scene(env).load()
    geoms = match_geoms(env.model, full)
    if geoms is None:
        raise UserError(f"the model of {env} has no textures, and is not that of {env.fullpath}; {OWN_MODEL_ADVICE}")
    reshaped = reshaped_geom_that_cannot_show(env.model, full, geoms)
    if reshaped:
        raise HiddenChange(f"make_env reshapes {reshaped}, which the stock scene would not show; {OWN_MODEL_ADVICE}")
    return Scene(env.fullpath, geoms)


def apply_looks(model: mujoco.MjModel, scene: Scene, looks: bytes) -> None:
    for name, values in pickle.loads(looks).items():
        if name.startswith("geom_"):
            if scene.geoms is not None:
                getattr(model, name)[list(scene.geoms)] = values
        elif len(values):  # the lean model has no materials
            getattr(model, name)[:] = values


def apply_pose(model: mujoco.MjModel, data: mujoco.MjData, scene: Scene, pose: Pose) -> None:
    apply_looks(model, scene, pose.looks)
    data.qpos = pose.qpos
    data.mocap_pos = pose.mocap_pos
    data.mocap_quat = pose.mocap_quat
    mujoco.mj_fwdPosition(model, data)


def mark_goal(model: mujoco.MjModel, data: mujoco.MjData, pose: Pose) -> None:
    """Meta-World leaves some markers at the origin, or where another task of the same scene has its goal."""
    for site in map(data.site, range(model.nsite)):
        if "goal" in site.name or site.name in pose.goal_sites:
            site.xpos = pose.goal

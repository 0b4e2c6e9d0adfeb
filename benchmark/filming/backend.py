"""Finds an OpenGL backend that works without a display."""

import os
import subprocess
import sys

from ..common.errors import UserError

PROBE = "import mujoco; r = mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8); r.render(); r.close()"
BACKENDS = {"darwin": ["cgl"], "win32": ["glfw"]}
LINUX_BACKENDS = ["egl", "osmesa"]


def choose_backend() -> str:
    """Tries each in a process of its own, because mujoco reads MUJOCO_GL once, on import, and fails only on a frame."""
    candidates = BACKENDS.get(sys.platform, LINUX_BACKENDS)
    if os.environ.get("MUJOCO_GL"):
        candidates = [os.environ["MUJOCO_GL"]]
    probe = [sys.executable, "-P", "-c", PROBE]  # -P: the current folder may be a downloaded run
    for backend in candidates:
        if subprocess.run(probe, env=os.environ | {"MUJOCO_GL": backend}, capture_output=True).returncode == 0:
            return backend
    raise UserError(f"no OpenGL backend works among {candidates}; unset MUJOCO_GL, or on Debian: apt-get install libosmesa6")

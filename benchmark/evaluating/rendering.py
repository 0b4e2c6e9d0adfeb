"""Finds an OpenGL backend that works without a display."""

import os
import subprocess
import sys

from ..common.errors import UserError

PROBE = "import mujoco; r = mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8); r.render(); r.close()"


def choose_backend() -> str:
    """Tries each in a process of its own, because mujoco reads MUJOCO_GL once, on import, and fails only on a frame."""
    chosen = os.environ.get("MUJOCO_GL")
    candidates = [chosen] if chosen else ["cgl"] if sys.platform == "darwin" else ["egl", "osmesa"]
    for backend in candidates:
        environment = os.environ | {"MUJOCO_GL": backend}
        if subprocess.run([sys.executable, "-c", PROBE], env=environment, capture_output=True).returncode == 0:
            return backend
    raise UserError(
        f"no OpenGL backend works (tried {', '.join(candidates)}). On Debian or Ubuntu: apt-get install libosmesa6"
        + (", and unset MUJOCO_GL" if chosen else "")
    )

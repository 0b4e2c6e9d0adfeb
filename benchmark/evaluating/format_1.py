"""Lets the vector environment of a script that writes format 1 play the official protocol."""

from typing import Any

import numpy as np


class RestartableEnvs:
    """Adds the template's `restart` and `ended` to one that has no workers."""

    def __init__(self, envs: Any) -> None:
        self.envs = envs

    def __getattr__(self, name: str) -> Any:
        return getattr(self.envs, name)

    @property
    def rows(self) -> dict[str, np.ndarray]:
        return {"steps": self.envs.rows["steps"], "ended": np.zeros(self.envs.capacity, bool)}

    def restart(self, mask: np.ndarray) -> np.ndarray:
        rows = self.envs.rows[: self.envs.size]
        for i in np.flatnonzero(mask).tolist():
            task = rows["task"][i]
            self.envs.episodes[i] = self.envs.tasks[task].reset(self.envs.goals[task][rows["goal"][i]])
            rows["obs"][i], rows["steps"][i] = self.envs.episodes[i].obs, 0
        return rows["obs"].copy()

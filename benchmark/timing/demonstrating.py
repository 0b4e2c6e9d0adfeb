"""Speed and memory of demonstrations.py, and of the simulator alone on the episodes that it wrote."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from cleanmeta import template

from ..common.errors import UserError
from .training import memory_bytes

TOOL = Path(__file__).parents[1] / "demonstrations.py"


class Recording(NamedTuple):
    steps_per_second: float  # from start to exit
    peak_bytes: int
    simulator_steps_per_second: float  # on one core


def replay_speed(data: Path) -> float:
    """Plays the actions of one episode of each task again."""
    import minari

    dataset = minari.MinariDataset(data)
    chosen = {label["task"]: label for label in dataset.storage.get_episode_metadata(range(len(dataset)))}
    tasks, _ = template.make_tasks(list(chosen), 42, show_goal=True, one_stream=True)
    steps, seconds = 0, 0.0
    for task, label in zip(tasks, chosen.values(), strict=True):
        actions, episode = dataset[int(label["id"])].actions, task.reset(np.asarray(label["goal"]))
        started = time.perf_counter()
        for action in actions:
            task.step(episode, action)
        steps, seconds = steps + len(actions), seconds + time.perf_counter() - started
    return steps / seconds


def watch_recording(run: Path, episodes: int, length: int = 500) -> Recording:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(TOOL), str(run), "--dataset-id", "speed-v0"]
        command += ["--episodes", str(episodes), "--episode-length", str(length)]
        environment, started, peak = os.environ | {"MINARI_DATASETS_PATH": folder}, time.perf_counter(), 0
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            while process.returncode is None:
                with suppress(psutil.Error):
                    family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
                    peak = max(peak, sum(map(memory_bytes, family)))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(2)
        if process.returncode:
            raise UserError(f"{' '.join(command)} failed")
        speed = episodes * length / (time.perf_counter() - started)
        return Recording(speed, peak, replay_speed(Path(folder, "speed-v0", "data")))

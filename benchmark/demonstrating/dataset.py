"""Writes a Minari dataset. It appears whole or not at all."""

import io
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.storage import get_dataset_path
from PIL import Image
from tqdm import tqdm

from ..common.errors import UserError, shortened
from ..common.files import Json
from ..evaluating.agents import ACTION_DIM
from ..evaluating.recording import Episode

STATE = "state"  # the key of the observations, beside each camera's images
EPISODE_OVERHEAD = 30_000  # bytes of HDF5's own
SIZE_MARGIN = 1.2
BYTES_PER_WRITE = 2_000_000  # each write opens the file, and so takes several episodes if they are small


class Demonstration(NamedTuple):
    """An episode, and what the cameras saw of it."""

    episode: Episode
    images: dict[str, np.ndarray]  # by camera, (observations, size, size, 3)


def observation_space(demonstration: Demonstration) -> spaces.Space:
    state = spaces.Box(-np.inf, np.inf, demonstration.episode.observations[0].shape, np.float64)
    if not demonstration.images:
        return state
    cameras = {camera: spaces.Box(0, 255, frames.shape[1:], np.uint8) for camera, frames in demonstration.images.items()}
    return spaces.Dict({STATE: state, **cameras})


def episode_buffer(demonstration: Demonstration) -> EpisodeBuffer:
    """Its infos have an entry for each observation."""
    episode, images = demonstration
    states = np.array(episode.observations)
    is_last = np.arange(episode.steps) == episode.steps - 1
    return EpisodeBuffer(
        observations={STATE: states, **images} if images else states,
        actions=np.array(episode.actions),
        rewards=np.array(episode.rewards),
        terminations=is_last & episode.terminated,
        truncations=is_last & (not episode.terminated),
        infos={
            "task": np.full(len(states), episode.start.task.encode()),
            "goal": np.tile(episode.start.goal, (len(states), 1)),
            "success": np.array([False, *episode.successes]),
        },
    )


def label(episode: Episode) -> dict[str, Any]:
    return {"task": episode.start.task, "goal": episode.start.goal, "success": episode.solved_at is not None}


def jpeg_bytes(frame: np.ndarray) -> int:
    jpeg = io.BytesIO()
    Image.fromarray(frame).save(jpeg, "JPEG")
    return jpeg.tell()


def estimated_bytes(demonstration: Demonstration, as_jpeg: bool) -> float:
    """On the disk."""
    episode = demonstration.episode
    step_bytes = episode.observations[0].nbytes + episode.start.goal.nbytes + len(episode.start.task.encode())
    step_bytes += episode.actions[0].nbytes + np.dtype(float).itemsize
    for frames in demonstration.images.values():
        step_bytes += jpeg_bytes(frames[0]) if as_jpeg else frames[0].nbytes
    return SIZE_MARGIN * step_bytes * len(episode.observations) + EPISODE_OVERHEAD


class Writer:
    """Appends to the dataset in `folder`, which is to have `total` episodes."""

    def __init__(self, folder: Path, total: int, about: Json, as_jpeg: bool) -> None:
        self.folder = folder
        self.total = total
        self.about = about
        self.as_jpeg = as_jpeg
        self.storage: MinariStorage | None = None  # the first episode gives its spaces
        self.count = 0  # of the episodes on the disk
        self.waiting: list[Demonstration] = []
        self.waiting_bytes = 0.0

    def add(self, demonstration: Demonstration) -> None:
        self.waiting.append(demonstration)
        self.waiting_bytes += estimated_bytes(demonstration, self.as_jpeg)
        if self.waiting_bytes >= BYTES_PER_WRITE:
            self.flush()

    def flush(self) -> None:
        if not self.waiting:
            return
        self._check_space()
        if self.storage is None:
            actions = spaces.Box(-1, 1, (ACTION_DIM,), np.float32)
            observations = observation_space(self.waiting[0])
            self.storage = MinariStorage.new(self.folder / "data", observations, actions, jpeg_encoding=self.as_jpeg)
            self.storage.update_metadata({"minari_version": minari.__version__} | self.about)
        self.storage.update_episodes(map(episode_buffer, self.waiting))
        labels = [label(demonstration.episode) for demonstration in self.waiting]
        self.storage.update_episode_metadata(labels, range(self.count, self.count + len(labels)))
        self.count += len(labels)
        self.waiting = []
        self.waiting_bytes = 0.0

    def _check_space(self) -> None:
        """HDF5 does not survive a full disk."""
        needed = (self.total - self.count) * self.waiting_bytes / len(self.waiting)
        if needed > shutil.disk_usage(self.folder).free:
            raise UserError(f"the dataset needs another {needed / 1e6:,.1f} MB, which is more than is free; lower --episodes")


def check_dataset_id(dataset_id: str) -> None:
    if not re.fullmatch(r"([\w-]{2,100}/){0,8}[\w-]{1,100}-v\d{1,9}", dataset_id, re.ASCII):
        raise UserError(f"--dataset-id must look like mt10-v0 or my-lab/mt10-v0, not {shortened(dataset_id)!r}")
    folder = get_dataset_path(dataset_id)
    if folder.exists() or folder.is_symlink():
        raise UserError(f"{folder} exists, and would be replaced; give --dataset-id another name or version")


@contextmanager
def scratch_folder(dataset_id: str) -> Iterator[Path]:
    """A hidden, empty folder beside the datasets, which no other command uses meanwhile."""
    scratch = get_dataset_path() / f".partial-{sha256(dataset_id.encode()).hexdigest():.12}"
    try:
        lock = filelock.FileLock(scratch / ".lock", blocking=False).acquire()
    except filelock.Timeout:
        raise UserError(f"another command is recording {dataset_id}; give --dataset-id another name or version") from None
    with lock:
        try:
            shutil.rmtree(scratch / "dataset", ignore_errors=True)  # of a command that was killed
            (scratch / "dataset").mkdir()
            yield scratch / "dataset"
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def write_dataset(dataset_id: str, demonstrations: Iterable[Demonstration], total: int, about: Json, as_jpeg: bool) -> int:
    """Shows the time left, and returns the number of episodes. With none, it writes nothing."""
    folder = get_dataset_path(dataset_id)
    interval = 0.1 if sys.stderr.isatty() else 10  # a log file needs few lines
    with scratch_folder(dataset_id) as scratch, tqdm(total=total, unit="episode", mininterval=interval, smoothing=0) as bar:
        check_dataset_id(dataset_id)  # another command may have finished it since the first check
        writer = Writer(scratch, total, about | {"dataset_id": dataset_id}, as_jpeg)
        for demonstration in demonstrations:
            writer.add(demonstration)
            bar.update()
        writer.flush()
        if writer.count:
            folder.parent.mkdir(parents=True, exist_ok=True)
            scratch.rename(folder)
    print(f"Wrote {writer.count:,} episodes to {folder}" if writer.count else "No episode succeeded, so nothing was written")
    return writer.count

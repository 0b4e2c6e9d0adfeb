"""Writes a Minari dataset. It appears whole or not at all."""

import pickle
import re
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from hashlib import sha256
from pathlib import Path

import filelock
import minari
import numpy as np
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.storage import get_dataset_path

from ..common.errors import UserError, shortened

EPISODE_OVERHEAD = 30_000  # bytes of HDF5's own


def write_batches(data: Path, batches: Iterable[list[dict]], total: int, about: dict) -> int:
    count = 0
    for batch in filter(None, batches):
        needed = (total - count) * (1.2 * len(pickle.dumps(batch)) / len(batch) + EPISODE_OVERHEAD)
        if needed > shutil.disk_usage(data.parent).free:  # HDF5 does not survive a full disk
            raise UserError(f"the dataset needs another {needed / 1e6:,.1f} MB, which is more than is free; lower --episodes")
        if count == 0:
            observations = Box(-np.inf, np.inf, batch[0]["observations"].shape[1:], np.float64)
            storage = MinariStorage.new(data, observations, Box(-1, 1, (4,), np.float32), data_format="hdf5")
            storage.update_metadata({"minari_version": minari.__version__} | about)
        storage.update_episodes(EpisodeBuffer(**episode) for episode in batch)
        infos = [episode["infos"] for episode in batch]
        labels = [{"task": row["task"][0].decode(), "goal": row["goal"][0], "success": row["success"].any()} for row in infos]
        storage.update_episode_metadata(labels, range(count, count + len(batch)))
        count += len(batch)
    return count


def write_dataset(dataset_id: str, batches: Iterable[list[dict]], total: int, about: dict) -> int:
    """Returns the number of episodes. With none, it writes nothing."""
    if not re.fullmatch(r"([\w-]{2,100}/){0,8}[\w-]{1,100}-v\d{1,9}", dataset_id, re.ASCII):
        raise UserError(f"--dataset-id must look like mt10-v0 or my-lab/mt10-v0, not {shortened(dataset_id)!r}")
    folder = get_dataset_path(dataset_id)
    scratch = get_dataset_path() / f".partial-{sha256(dataset_id.encode()).hexdigest():.12}"
    if folder.exists() or folder.is_symlink():
        raise UserError(f"{folder} exists, and would be replaced; give --dataset-id another name or version")
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(scratch / ".lock", blocking=False))
        except filelock.Timeout:
            raise UserError(f"another command is recording {dataset_id}; give --dataset-id another name or version") from None
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        shutil.rmtree(scratch / "dataset", ignore_errors=True)  # of a command that was killed
        (scratch / "dataset").mkdir()
        if count := write_batches(scratch / "dataset/data", batches, total, about | {"dataset_id": dataset_id}):
            folder.parent.mkdir(parents=True, exist_ok=True)
            (scratch / "dataset").rename(folder)
    print(f"Wrote {count:,} episodes to {folder}" if count else "No episode succeeded, so nothing was written")
    return count

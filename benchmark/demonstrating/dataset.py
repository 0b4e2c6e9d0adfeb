"""Writes a Minari dataset. It appears whole or not at all."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.storage import get_dataset_path

from cleanmeta.template import ACTION_DIM, OBS_DIM

from ..common.errors import UserError, shortened
from .playing import Demonstration

BYTES_PER_STEP = 8 * OBS_DIM + 4 * ACTION_DIM + 11


def dataset_folder(dataset_id: str, steps: int) -> Path:
    """Where Minari will look for the dataset. Call it before any work."""
    if not re.fullmatch(r"([\w-]{2,100}/){0,8}[\w-]{1,100}-v\d{1,9}", dataset_id, re.ASCII):
        raise UserError(f"--dataset-id must look like mt10-v0 or my-lab/mt10-v0, not {shortened(dataset_id)!r}")
    folder = get_dataset_path(dataset_id)
    if os.path.lexists(folder):
        raise UserError(f"{folder} exists, and would be replaced; give --dataset-id another name or version")
    if (needed := steps * BYTES_PER_STEP) > (free := shutil.disk_usage(get_dataset_path()).free):
        raise UserError(f"the dataset needs {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free; lower --episodes")
    return folder


def episode_buffer(episode: Demonstration) -> EpisodeBuffer:
    steps = len(episode.actions)
    columns: dict[str, Any] = {"observations": episode.observations, "actions": episode.actions, "rewards": episode.rewards}
    columns |= {"terminations": np.zeros(steps, bool), "truncations": np.arange(steps) == steps - 1}
    return EpisodeBuffer(**columns, infos={"success": np.append(False, episode.successes)})  # the first is the reset's


def write_dataset(folder: Path, dataset_id: str, batches: Iterable[list[Demonstration]], about: dict[str, Any]) -> int:
    """Returns the number of episodes. With none, it writes nothing."""
    spaces = Box(-np.inf, np.inf, (OBS_DIM,), np.float64), Box(-1, 1, (ACTION_DIM,), np.float32)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=get_dataset_path()) as scratch:
        (unfinished := Path(scratch, "dataset")).mkdir()
        storage, count = MinariStorage.new(unfinished / "data", *spaces, data_format="hdf5"), 0
        storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__} | about)
        for batch in filter(None, batches):
            storage.update_episodes(map(episode_buffer, batch))
            labels = [{"task": each.task, "goal": each.goal, "success": each.successes.any()} for each in batch]
            storage.update_episode_metadata(labels, range(count, count + len(batch)))
            count += len(batch)
        if count:
            folder.parent.mkdir(parents=True, exist_ok=True)
            unfinished.rename(folder)
    return count

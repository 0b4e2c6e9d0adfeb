"""Writes an outside agent's scores as a folder that report.py reads like a run."""

import json
import os
from hashlib import sha256
from importlib import metadata
from pathlib import Path

from ..common.errors import UserError
from ..common.files import CONFIG, RESULT, Json
from ..common.runs import RUN_FORMAT
from ..launching.folders import write_atomically
from .problem import Problem

LIBRARIES = ("torch", "numpy", "gymnasium", "metaworld", "mujoco")
HEADLINE_SCORES = ("success", "return", "by_task", "return_by_task", "by_goal", "protocol")
SPLIT_SCORES = (*HEADLINE_SCORES, "by_episode", "by_task_and_episode")
OTHER_SCORES = "scores/adaptation.json"


def check_out_folder(folder: Path) -> None:
    """Call it before any work."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder, and nothing in it will be replaced; give --out a new folder")
    nearest = next(path for path in [folder, *folder.absolute().parents] if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"cannot write in {nearest}; give --out a folder that is writable")


def goals_digest(problem: Problem) -> str:
    """The same as a run's on these goals, by which a report knows that the two can be compared."""
    goals = list(problem.goals(split="train").values())
    if problem.is_meta_rl:
        goals += problem.goals(split="test").values()
    return sha256(b"".join(array.tobytes() for array in goals)).hexdigest()


def describe(problem: Problem, outside: Json, name: str, seed: int) -> Json:
    """The content of config.json."""
    record = problem.config.run
    return problem.config.settings | {
        "exp_name": name,
        "seed": seed,
        "run": {
            "format": RUN_FORMAT,
            "id": None,
            "outside": outside,
            "script": Path(outside.get("file", "")).name,
            "script_sha256": outside.get("sha256"),
            "train_tasks": record.train_tasks,
            "test_tasks": record.test_tasks,
            "goals_sha256": goals_digest(problem),
            "versions": {library: metadata.version(library) for library in LIBRARIES},
        },
    }


def result_of(by_split: dict[str, Json], env_steps: int | None) -> Json:
    """The content of result.json. In meta-RL, its top level repeats the test split's scores."""
    headline = by_split.get("test") or by_split["train"]
    result = {"env_steps": env_steps} | {key: headline[key] for key in HEADLINE_SCORES}
    if "test" in by_split:
        for split, scores in by_split.items():
            result[split] = {key: scores[key] for key in SPLIT_SCORES if key in scores}
    return result


def write_folder(folder: Path, config: Json, result: Json, other_scores: Json) -> None:
    """The result comes last, since it marks the folder as finished."""
    check_out_folder(folder)  # another command may have written there meanwhile
    for name, content in {CONFIG: config, OTHER_SCORES: other_scores, RESULT: result}.items():
        if content:
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, (json.dumps(content, indent=2, default=str) + "\n").encode())

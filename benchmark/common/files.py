"""The files of a run folder, and how to read ones that may be damaged, huge or someone else's."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from .errors import UserError, shortened

CONFIG = "config.json"
EVALS = "evals.jsonl"
RESULT = "result.json"
POLICY = "policy.pt"
CHECKPOINT = "checkpoint.pt"
SCRIPT = "script.py"
RUN_FILES = (CONFIG, EVALS, RESULT, POLICY, CHECKPOINT, SCRIPT)
LAUNCH_RECORD = "launch.json"
LAUNCH_LOG = "output.log"
LARGEST_FILE = 10_000_000  # bytes
LARGEST_LAUNCH_RECORD = 3 * LARGEST_FILE  # it quotes the --config file, in hexadecimal

Json = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)


class DamagedFile(UserError):
    """A file that is missing, too large, or not what its name promises."""


def read_bytes(path: Path, limit: int = LARGEST_FILE) -> bytes:
    if not path.is_file():
        raise DamagedFile(f"{path} is not a file")
    if path.stat().st_size > limit:
        raise DamagedFile(f"{path} is larger than the limit of {limit / 1e6:g} MB; check that it is the right file")
    return path.read_bytes()


def parse_object(text: bytes | str, where: str) -> Json:
    try:
        content = json.loads(text)
    except RecursionError:
        raise DamagedFile(f"{where} is nested too deeply") from None
    except ValueError as error:
        raise DamagedFile(f"{where} is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise DamagedFile(f"{where} is not a JSON object")
    return content


def read_object(path: Path) -> Json:
    return parse_object(read_bytes(path), str(path))


def validated(model: type[Model], content: Json, where: object) -> Model:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "content"
        raise DamagedFile(f"{where} has no valid {shortened(key)} ({first['msg']})") from None


def read_launch_record(folder: Path) -> Json:
    """Empty if it is missing or damaged: the script's own files then decide."""
    try:
        return parse_object(read_bytes(folder / LAUNCH_RECORD, LARGEST_LAUNCH_RECORD), LAUNCH_RECORD)
    except (DamagedFile, OSError):
        return {}


def script_hash(path: Path) -> str:
    return hashlib.sha256(read_bytes(path)).hexdigest()

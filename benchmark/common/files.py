"""Reads files that may be damaged, huge or someone else's."""

import hashlib
import json
from pathlib import Path
from typing import Any

from .errors import UserError

LAUNCH_RECORD, LAUNCH_LOG = "launch.json", "output.log"  # what the launcher adds to a run folder
LARGEST_JSON, LARGEST_SCRIPT, DEEPEST_JSON = 10_000_000, 10_000_000, 20


class DamagedFile(UserError):
    pass


def read_bytes(path: Path, limit: int = LARGEST_JSON) -> bytes:
    if not path.is_file():
        raise DamagedFile(f"{path} is not a file")
    if path.stat().st_size > limit:
        raise DamagedFile(f"{path} is larger than the limit of {limit / 1e6:g} MB; check that it is the right file")
    return path.read_bytes()


def nested_too_deeply(content: Any) -> bool:
    level = [content]
    for _ in range(DEEPEST_JSON):
        containers = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        level = [item for container in containers for item in container]
    return bool(level)


def parse_object(text: bytes | str, where: str) -> dict[str, Any]:
    if len(text) > LARGEST_JSON:
        raise DamagedFile(f"{where} is larger than the limit of {LARGEST_JSON / 1e6:g} MB")
    too_deep = DamagedFile(f"{where} is nested more than {DEEPEST_JSON} deep")
    try:
        content = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise DamagedFile(f"{where} is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise DamagedFile(f"{where} is not a JSON object")
    if nested_too_deeply(content):
        raise too_deep
    return content


def read_object(path: Path) -> dict[str, Any]:
    return parse_object(read_bytes(path), str(path))


def read_launch_record(folder: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged: the script's own files then decide."""
    try:
        record = json.loads(read_bytes(folder / LAUNCH_RECORD, 3 * LARGEST_JSON))  # it quotes a --config file
    except (DamagedFile, OSError, ValueError, RecursionError):
        return {}
    if not isinstance(record, dict):
        return {}
    hashes = record.get("code")
    return record | {"code": hashes if is_list_of(hashes, str) else []}


def is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def script_hash(path: Path) -> str:
    return hashlib.sha256(read_bytes(path, LARGEST_SCRIPT)).hexdigest()

"""Reads seeds and sweeps, and turns them into jobs."""

import itertools
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from ..common.errors import UserError, shortened
from ..common.files import LAUNCH_RECORD, parse_object, read_bytes, read_launch_record
from ..common.flags import HIGHEST_SEED, flag_name, switch
from .jobs import Job
from .options import MOST_RUNS

MOST_SEEDS = 1000
LONGEST_FOLDER_NAME = 255
SEED_RANGE = re.compile(r"(?P<first>\d{1,10})((-|\.\.)(?P<last>\d{1,10}))?")
OUTER_COMMA = re.compile(r",(?![^\[(]*[\])])")  # one that is not inside brackets
IN_BRACKETS = re.compile(r"[\[(](.*)[\])]")
LIST_ITEM = re.compile(r"[^\s,'\"]+")

Value = tuple[str, ...]  # the words that follow a flag
Point = dict[str, Value]  # of a sweep: a value for each swept flag, by its name


def seed_range(word: str) -> range:
    """A seed, or a range such as 1-3 that includes both ends."""
    ends = SEED_RANGE.fullmatch(word)
    if ends:
        first = int(ends["first"])
        last = int(ends["last"] or first)
        if first <= last <= HIGHEST_SEED:
            return range(first, last + 1)
    raise UserError(f"--seeds takes numbers from 0 to {HIGHEST_SEED}, as 1 2 3, 1,2,3 or 1-3, not {shortened(word)!r}")


def parse_seeds(words: Sequence[str]) -> list[int]:
    ranges = [seed_range(word) for word in " ".join(words).split()]
    if sum(map(len, ranges)) > MOST_SEEDS:
        raise UserError(f"--seeds gives more than {MOST_SEEDS:,} seeds; launch fewer at a time")
    seeds = list(itertools.chain(*ranges))
    if len(set(seeds)) < len(seeds):
        raise UserError("--seeds repeats a seed; give each once")
    return seeds


def words_of(text: str) -> Value:
    """A list in brackets has a word for each item."""
    listed = IN_BRACKETS.fullmatch(text.strip())
    if listed:
        return tuple(LIST_ITEM.findall(listed[1]))
    return (text.strip(),)


def is_malformed(word: str) -> bool:
    """Empty, or left over from brackets that are nested or not closed."""
    return not word or word.startswith(("[", "(")) or word.endswith("]")


def parse_sweeps(sweeps: Sequence[str]) -> dict[str, list[Value]]:
    """The values to try, by the name of their flag."""
    grid: dict[str, list[Value]] = {}
    for sweep in sweeps:
        name = flag_name(sweep)
        values = [words_of(text) for text in OUTER_COMMA.split(sweep.partition("=")[2])]
        if not name or any(map(is_malformed, itertools.chain(*values))):
            raise UserError(f"--sweep {shortened(sweep)} must look like FLAG=A,B, or for lists FLAG=[A,B],[C,D]")
        if setting_of(name) in map(setting_of, grid) or len(set(values)) < len(values):
            raise UserError(f"--sweep {shortened(sweep)} repeats a flag or a value; give each once")
        grid[name] = values
    return grid


def setting_of(name: str) -> str:
    """`track` and `no-track` are flags of one setting."""
    return name.removeprefix("no-")


def folder_part(name: str, value: Value) -> str:
    """Such as `gamma=0.9` or `layers=16+16`, escaped so that it is one folder's name whatever the value."""
    words = [quote(os.fsencode(word), safe="+") for word in value]
    return quote(os.fsencode(name), safe="") + "=" + "+".join(words)


def point_folder(point: Point) -> str:
    name = ",".join(folder_part(flag, value) for flag, value in point.items())
    if len(name) > LONGEST_FOLDER_NAME:
        raise UserError(f"the sweep's folder {shortened(name)} has over {LONGEST_FOLDER_NAME} characters; sweep less")
    return name


def point_flags(point: Point) -> list[str]:
    flags = []
    for name, value in point.items():
        text = " ".join(value).lower()
        if text in ("true", "false"):
            flags.append(switch(name, is_on=text == "true"))
        else:
            flags += [f"--{name}", *value]
    return flags


def flag_values(flags: list[str]) -> dict[str, str]:
    """The word that last follows each flag, by the flag's name."""
    values = {}
    for word, following in itertools.pairwise([*flags, ""]):
        if word.startswith("--"):
            values[flag_name(word)] = word.partition("=")[2] or following
    return values


class ConfigFile(NamedTuple):
    """The file that a script's --config names. Both fields are empty if there is none."""

    settings: dict[str, str]  # by the name of their flag
    quoted: list[str]  # its bytes in hexadecimal, so that an edit of the file makes another job


def read_config_file(flags: list[str]) -> ConfigFile:
    path = os.path.expanduser(flag_values(flags).get("config", ""))
    if not os.path.isfile(path):  # the script refuses a wrong path
        return ConfigFile({}, [])
    content = read_bytes(Path(path))
    settings = {flag_name(name): str(value) for name, value in parse_object(content, path).items() if value is not None}
    return ConfigFile(settings, [content.hex()])


def check_launch_record(folder: Path) -> None:
    record = folder / LAUNCH_RECORD
    if record.exists() and record.stat().st_size and "status" not in read_launch_record(folder):
        raise UserError(f"{record} is not the launcher's, or is damaged; move it, or choose another --out")


def plan_point(script: Path, seeds: list[int], point: Point, script_flags: list[str], out: Path) -> list[Job]:
    parent = point_folder(point)
    flags = [*script_flags, *point_flags(point)]
    config_file = read_config_file(flags)
    given = config_file.settings | flag_values(flags)
    environment = {}
    if point:  # otherwise the script names its group
        experiment = os.environ.get("WANDB_RUN_GROUP") or f"{given.get('exp-name', script.stem)}__{out.name}"
        environment["WANDB_RUN_GROUP"] = f"{experiment}__{parent}"

    jobs = []
    for seed in seeds:
        name = str(Path(parent, f"seed{seed}"))
        folder = out / name
        check_launch_record(folder)
        seeded = [*flags, "--seed", str(seed)]
        command = [sys.executable, str(script), *seeded, "--run-dir", str(folder)]
        identity = [script.name, *seeded, *config_file.quoted]
        jobs.append(Job(name, folder, script, command, identity, given, environment))
    return jobs


def plan_jobs(script: Path, seeds: list[int], sweeps: Sequence[str], flags: list[str], out: Path) -> list[Job]:
    """One for each seed of each point of the sweep. `flags` go to the script."""
    grid = parse_sweeps(sweeps)
    given = flag_values(flags)
    if {"seed", "seeds", "run-dir"} & {*grid, *given}:
        raise UserError("the launcher sets --seed and --run-dir for each run; use --seeds and --out, before --")
    for name in grid:
        if setting_of(name) in map(setting_of, given):
            raise UserError(f"--{shortened(name)} is both swept and given after --; remove one")
    if len(seeds) * math.prod(map(len, grid.values())) > MOST_RUNS:
        raise UserError(f"--seeds and --sweep make more than {MOST_RUNS:,} runs; launch fewer at a time")
    jobs = []
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        jobs += plan_point(script, seeds, point, flags, out)
    return jobs

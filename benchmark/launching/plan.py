"""Reads seeds, sweeps and time limits, and turns them into jobs."""

import itertools
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from ..common.errors import UserError, shortened
from ..common.files import LAUNCH_RECORD, parse_object, read_bytes, read_launch_record
from ..common.flags import HIGHEST_SEED, flag_name
from .jobs import Job

MOST_SEEDS = 1000
MOST_RUNS = 10_000
LONGEST_FOLDER_NAME = 255
OUTER_COMMA = r",(?![^\[(]*[\])])"  # one that is not inside brackets


def parse_seeds(words: Sequence[str]) -> list[int]:
    """Each word is a seed, or a range such as 1-3 that includes both ends."""
    seeds: list[int] = []
    for word in " ".join(words).split():
        ends = re.fullmatch(r"(\d{1,10})(?:(?:-|\.\.)(\d{1,10}))?", word)
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
        if not span or span[-1] > HIGHEST_SEED:
            raise UserError(f"--seeds takes numbers from 0 to {HIGHEST_SEED}, as 1 2 3, 1,2,3 or 1-3, not {shortened(word)!r}")
        if len(seeds) + len(span) > MOST_SEEDS:
            raise UserError(f"--seeds gives more than {MOST_SEEDS:,} seeds; launch fewer at a time")
        seeds += span
    if len(set(seeds)) < len(seeds):
        raise UserError("--seeds repeats a seed; give each once")
    return seeds


def minutes(text: str) -> int:
    """Minutes, or Slurm's [DAYS-]HOURS:MINUTES:SECONDS."""
    total = int(text) if text.isdecimal() else 0
    if clock := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}):(\d{1,9}):(\d{1,9})", text):
        days, hours, whole_minutes, seconds = map(int, clock.groups("0"))
        total = (days * 24 + hours) * 60 + whole_minutes + math.ceil(seconds / 60)
    if not 1 <= total <= 365 * 24 * 60:
        raise UserError(f"--time must be minutes or [DAYS-]HH:MM:SS, from a minute to a year, not {shortened(text)!r}")
    return total


def words_of(value: str) -> tuple[str, ...]:
    """A list in brackets has a word for each item."""
    listed = re.fullmatch(r"[\[(](.*)[\])]", value.strip())
    return tuple(re.findall(r"[^\s,'\"]+", listed[1])) if listed else (value.strip(),)


def parse_sweeps(sweeps: Sequence[str]) -> dict[str, list[tuple[str, ...]]]:
    grid: dict[str, list[tuple[str, ...]]] = {}
    for sweep in sweeps:
        name = flag_name(sweep)
        values = [words_of(value) for value in re.split(OUTER_COMMA, sweep.partition("=")[2])]
        if not name or any(not word or word[0] in "[(" or word[-1] == "]" for value in values for word in value):
            raise UserError(f"--sweep {shortened(sweep)} must look like FLAG=A,B, or for lists FLAG=[A,B],[C,D]")
        if name in grid or len(set(values)) < len(values):
            raise UserError(f"--sweep {shortened(sweep)} repeats a flag or a value; give each once")
        grid[name] = values
    return grid


def folder_part(name: str, value: tuple[str, ...]) -> str:
    return quote(os.fsencode(name), safe="") + "=" + "+".join(quote(os.fsencode(word), safe="+") for word in value)


def flag_values(flags: list[str]) -> dict[str, str]:
    """The word that last follows each flag."""
    pairs = itertools.pairwise([*flags, ""])
    return {flag_name(word): word.partition("=")[2] or following for word, following in pairs if word.startswith("--")}


def plan_point(script: Path, seeds: list[int], point: dict[str, tuple[str, ...]], flags: list[str], out: Path) -> list[Job]:
    for name, value in point.items():
        switches = {"true": [f"--{name}"], "false": [f"--no-{name}"]}
        flags = flags + switches.get(" ".join(value).lower(), [f"--{name}", *value])
    parent = ",".join(itertools.starmap(folder_part, point.items()))
    if len(parent) > LONGEST_FOLDER_NAME:
        raise UserError(f"the sweep's folder {shortened(parent)} has over {LONGEST_FOLDER_NAME} characters; sweep less")

    given = flag_values(flags)
    quoted_config = []
    if os.path.isfile(path := os.path.expanduser(given.get("config", ""))):
        content = read_bytes(Path(path))
        from_file = parse_object(content, path)
        given = {flag_name(name): str(value) for name, value in from_file.items() if value is not None} | given
        quoted_config = [content.hex()]
    experiment = os.environ.get("WANDB_RUN_GROUP") or f"{given.get('exp-name', script.stem)}__{out.name}"
    environment = {"WANDB_RUN_GROUP": f"{experiment}__{parent}"} if point else {}

    jobs = []
    for seed in seeds:
        name = str(Path(parent, f"seed{seed}"))
        record = out / name / LAUNCH_RECORD
        if record.exists() and record.stat().st_size and "status" not in read_launch_record(record.parent):
            raise UserError(f"{record} is not the launcher's, or is damaged; move it, or choose another --out")
        seeded = [*flags, "--seed", str(seed)]
        command = [sys.executable, str(script), *seeded, "--run-dir", str(out / name)]
        jobs.append(Job(name, out / name, script, command, [script.name, *seeded, *quoted_config], given, environment))
    return jobs


def plan_jobs(script: Path, seeds: list[int], sweeps: Sequence[str], flags: list[str], out: Path) -> list[Job]:
    grid = parse_sweeps(sweeps)
    given = flag_values(flags)
    if {"seed", "seeds", "run-dir"} & {*grid, *given}:
        raise UserError("the launcher sets --seed and --run-dir for each run; use --seeds and --out, before --")
    for name in grid:
        if name in given or f"no-{name}" in given:
            raise UserError(f"--{shortened(name)} is both swept and given after --; remove one")
    if len(seeds) * math.prod(map(len, grid.values())) > MOST_RUNS:
        raise UserError(f"--seeds and --sweep make more than {MOST_RUNS:,} runs; launch fewer at a time")
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return [job for point in points for job in plan_point(script, seeds, point, flags, out)]

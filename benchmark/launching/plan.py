"""Turns seeds and sweeps into jobs."""

import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from cleanmeta.template import CHECKPOINT, RESULT

from ..common.errors import UserError, shortened
from ..common.files import LAUNCH_RECORD, parse_object, read_bytes, read_launch_record, script_hash
from ..common.flags import HIGHEST_SEED, flag_name
from ..common.runs import read_config
from ..common.scripts import Code, code_of
from .jobs import Job

MOST_SEEDS, MOST_RUNS, LONGEST_FOLDER_NAME = 1000, 10_000, 255


def parse_seeds(words: Sequence[str]) -> list[int]:
    """Each word is a seed, or a range such as 1-3 that includes both ends."""
    seeds: list[int] = []
    for word in words:
        ends = re.fullmatch(r"(\d[\d_]{0,20})(?:(?:-|\.\.)(\d[\d_]{0,20}))?", word, re.ASCII)
        first, last = (int(end.replace("_", "")) for end in (ends[1], ends[2] or ends[1])) if ends else (1, 0)
        if not first <= last <= HIGHEST_SEED:
            raise UserError(f"--seeds takes numbers from 0 to {HIGHEST_SEED}, as 1 2 3, 1,2,3 or 1-3, not {shortened(word)!r}")
        if len(seeds) + last - first + 1 > MOST_SEEDS:
            raise UserError(f"--seeds gives more than {MOST_SEEDS:,} seeds; launch fewer at a time")
        seeds += range(first, last + 1)
    if len(set(seeds)) < len(seeds):
        raise UserError("--seeds repeats a seed; give each once")
    return seeds


def parse_sweeps(sweeps: Sequence[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for sweep in sweeps:
        name, values = flag_name(sweep), [value.strip() for value in sweep.partition("=")[2].split(",")]
        if not name or "" in values:
            raise UserError(f"--sweep {shortened(sweep)} must look like FLAG=A,B")
        if name in grid or len(set(values)) < len(values):
            raise UserError(f"--sweep {shortened(sweep)} repeats a flag or a value; give each once")
        grid[name] = values
    return grid


def flag_values(flags: list[str]) -> dict[str, str]:
    """The word that last follows each flag."""
    pairs = itertools.pairwise([*flags, ""])
    return {flag_name(word): word.partition("=")[2] or following for word, following in pairs if word.startswith("--")}


def check_launch_record(folder: Path) -> None:
    path = folder / LAUNCH_RECORD
    if path.exists() and path.stat().st_size and "status" not in read_launch_record(folder):
        raise UserError(f"{path} is not the launcher's, or is damaged; move it, or choose another --out")


def plan_point(script: Path, seeds: list[int], point: dict[str, str], flags: list[str], out: Path) -> list[Job]:
    for name, value in point.items():
        flags = flags + {"true": [f"--{name}"], "false": [f"--no-{name}"]}.get(value.lower(), [f"--{name}", value])
    parent = ",".join(f"{quote(os.fsencode(name), safe='')}={quote(os.fsencode(point[name]), safe='+')}" for name in point)
    if len(parent) > LONGEST_FOLDER_NAME:
        raise UserError(f"the sweep's folder {shortened(parent)} has over {LONGEST_FOLDER_NAME} characters; sweep less")

    given, quoted_config = flag_values(flags), []
    if os.path.isfile(given.get("config", "")):
        content = read_bytes(Path(given["config"]))
        from_file = parse_object(content, given["config"])
        given = {flag_name(name): str(value) for name, value in from_file.items() if value is not None} | given
        quoted_config = [content.hex()]

    jobs = []
    for seed in seeds:
        name, seeded = str(Path(parent, f"seed{seed}")), [*flags, "--seed", str(seed)]
        folder, identity = out / name, [script.name, *seeded, *quoted_config]
        check_launch_record(folder)
        jobs.append(Job(name, folder, script, seeded, identity, given, folder / RESULT, folder / CHECKPOINT))
    return jobs


def plan_jobs(script: Path, seeds: list[int], sweeps: Sequence[str], flags: list[str], out: Path) -> list[Job]:
    grid, given = parse_sweeps(sweeps), flag_values(flags)
    for name, option in (("seed", "--seeds"), ("seeds", "--seeds before --"), ("run-dir", "--out")):
        if name in grid or name in given:
            raise UserError(f"the launcher sets --{name} for each run; use {option}")
    for name in grid:
        if name in given or f"no-{name}" in given:
            raise UserError(f"--{shortened(name)} is both swept and given after --; remove one")
    if len(seeds) * math.prod(map(len, grid.values())) > MOST_RUNS:
        raise UserError(f"--seeds and --sweep make more than {MOST_RUNS:,} runs; launch fewer at a time")
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return [job for point in points for job in plan_point(script, seeds, point, flags, out)]


def code_so_far(job: Job) -> Code | None:
    """What has trained the job's folder, if anything."""
    if not (job.result.exists() or job.checkpoint.exists()):
        return None
    try:
        return code_of(job.folder, read_config(job.folder))
    except UserError:  # the script, or the report, names the damage
        return None


def code_warnings(jobs: list[Job]) -> list[str]:
    """About the folders that the script, as it is now, did not train."""
    script, current = jobs[0].script.name, script_hash(jobs[0].script)
    names: dict[str, list[str]] = {}
    for job in jobs:
        code = code_so_far(job)
        if code and code.hashes not in [(current,), (None,)]:
            problem = f"trained by different code ({code}) than {script} has now ({current[:8]})"
        elif code and not code.recorded:
            problem = f"did not record the code, so {script} may have changed since"
        else:
            continue
        names.setdefault(problem, []).append(job.name)
    return [f"{', '.join(names[problem])}: {problem}. To train afresh, choose another --out." for problem in names]

"""Reads run folders, and groups the seeds of one experiment."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .errors import UserError

NEWEST_FORMAT = 1
SPLITS = "train", "test"  # in a meta-RL evaluation, each holds success, by_task and by_episode
LAUNCH_RECORD, LAUNCH_LOG = "launch.json", "output.log"  # what the launcher adds to a run folder
# Settings that do not tell one experiment from another. The final evaluation's are in its protocol.
INCIDENTAL = {"run", "seed", "config", "run_dir", "num_workers", "torch_threads", "device", "compile", "track"}
INCIDENTAL |= {"wandb_project_name", "wandb_entity", "checkpoint_seconds", "eval_every", "eval_goals"}


class DamagedFile(UserError):
    pass


def parse_object(text: bytes | str, where: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise DamagedFile(f"{where} is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise DamagedFile(f"{where} is not a JSON object")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if not path.is_file():
        raise UserError(f"{folder} is not a run folder: it has no config.json")
    config = parse_object(path.read_bytes(), str(path))
    about = config.get("run")
    if not isinstance(about, dict) or not isinstance(about.get("train_tasks"), list) or "benchmark" not in config:
        raise DamagedFile(f"{path} lacks benchmark or run.train_tasks")
    if not isinstance(about.get("format"), int) or about["format"] > NEWEST_FORMAT:
        raise DamagedFile(
            f"{path} has format {about.get('format')}, and this cleanmeta reads up to {NEWEST_FORMAT}; upgrade it"
        )
    return config


def is_meta_rl(config: dict[str, Any]) -> bool:
    return str(config["benchmark"]).startswith("ml")


def parse_evaluation(text: bytes | str, where: str) -> dict[str, Any]:
    def within(value: Any, high: float) -> bool:
        return type(value) in (int, float) and 0 <= value <= high

    row = parse_object(text, where)
    for key, high in (("env_steps", 1e18), ("wall_seconds", 1e18), ("success", 1)):
        if not within(row.get(key), high):
            raise DamagedFile(f"{where} has no valid {key}")
    by_task = row.get("by_task")
    if not isinstance(by_task, dict) or not by_task or not all(within(value, 1) for value in by_task.values()):
        raise DamagedFile(f"{where} has no valid by_task")
    for split in SPLITS if row.keys() & set(SPLITS) else ():
        scores = row[split] if isinstance(row.get(split), dict) else {}
        by_task, by_episode = scores.get("by_task"), scores.get("by_episode")
        complete = isinstance(by_task, dict) and by_task and isinstance(by_episode, list) and by_episode
        if not complete or not all(
            within(x, 1) for x in [scores.get("success"), *scores["by_task"].values(), *scores["by_episode"]]
        ):
            raise DamagedFile(f"{where} has no valid {split} split")
    return row


def read_evaluations(path: Path) -> list[dict[str, Any]]:
    content = path.read_bytes() if path.exists() else b""
    *whole_lines, last = content.decode(json.detect_encoding(content), errors="replace").split("\n")
    rows = [parse_evaluation(line, f"{path} line {number}") for number, line in enumerate(whole_lines, 1) if line.strip()]
    try:
        return [*rows, parse_evaluation(last, str(path))]
    except DamagedFile:  # empty, or still being written
        return rows


@dataclass
class Run:
    folder: Path
    config: dict[str, Any] = field(default_factory=dict)
    evals: list[dict[str, Any]] = field(default_factory=list)
    result: dict[str, Any] | None = None
    problem: str | None = None  # why the run has no result
    damaged: bool = False


def read_run(folder: Path) -> Run:
    run = Run(folder)
    try:
        if (folder / "config.json").exists() or (folder / "result.json").exists():
            run.config = read_config(folder)
        run.evals = read_evaluations(folder / "evals.jsonl")
        if (path := folder / "result.json").exists():
            run.result = parse_evaluation(path.read_bytes(), str(path))
            return run
        path = folder / LAUNCH_RECORD
        status = parse_object(path.read_bytes(), str(path)).get("status") if path.exists() else None
    except (UserError, OSError) as error:
        run.problem, run.damaged = f"damaged: {error}", True
        return run
    run.problem = f"failed (see {LAUNCH_LOG})" if status == "failed" else "unfinished"
    if run.evals:
        run.problem += f", last evaluated at step {run.evals[-1]['env_steps']:,} with {run.evals[-1]['success']:.1%}"
    return run


def natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def find_runs(roots: Iterable[Path]) -> list[Run]:
    """Every run in or under `roots`, once."""
    folders: dict[Path, Path] = {}
    for root in roots:
        found = []
        for folder, subfolders, files in os.walk(root, followlinks=True):
            if {"config.json", "result.json", LAUNCH_RECORD} & set(files):
                found.append(Path(folder))
            if {"evals.jsonl", "result.json"} & set(files):
                subfolders.clear()
        # A config.json above other runs is the settings file that they were launched with.
        found = [
            path for path in found if (path / "result.json").exists() or not any(path in other.parents for other in found)
        ]
        if not found:
            raise UserError(f"no runs in {root}; give a run folder, or a folder that holds some")
        for path in sorted(found, key=natural_order):
            folders.setdefault(path.resolve(), path)
    return [read_run(folder) for folder in folders.values()]


@dataclass
class Group:
    """Finished runs with the same settings, protocol and goals, one for each seed."""

    settings: dict[str, Any]
    runs: list[Run] = field(default_factory=list)
    label: str = ""

    @property
    def results(self) -> list[dict[str, Any]]:
        return [run.result for run in self.runs if run.result]

    @property
    def tasks(self) -> list[str]:
        return list(self.results[0]["by_task"])

    @property
    def has_splits(self) -> bool:
        return all("train" in result for result in self.results)

    def split(self, name: str) -> "Group":
        """The same meta-RL runs, as if that split were all that they had been scored on."""
        runs = [
            replace(run, evals=[row | row[name] for row in run.evals if name in row], result=result | result[name])
            for run, result in zip(self.runs, self.results, strict=True)
        ]
        return Group(self.settings, runs, f"{self.label}, {name} split")


def by_split(groups: list[Group]) -> list[Group]:
    return [part for group in groups for part in (map(group.split, SPLITS) if group.has_splits else [group])]


def group_runs(runs: list[Run]) -> list[Group]:
    groups: dict[str, Group] = {}
    for run in runs:
        if run.result is None:
            continue
        about = run.config["run"]
        settings = {name: value for name, value in run.config.items() if name not in INCIDENTAL}
        settings |= {"protocol": run.result.get("protocol"), "goals": str(about.get("goals_sha256"))[:8]}
        settings |= {"script": Path(about.get("script", "")).name, "scored_tasks": sorted(run.result["by_task"])}
        group = groups.setdefault(json.dumps(settings, sort_keys=True), Group(settings))
        if twin := next((other for other in group.runs if other.config.get("seed") == run.config.get("seed")), None):
            run.problem = f"same settings and seed as {twin.folder}; give a changed script its own --exp-name"
        else:
            group.runs.append(run)
    label_groups(list(groups.values()))
    return list(groups.values())


def label_groups(groups: list[Group]) -> None:
    """Names each group by experiment and benchmark, and by the settings that tell it from its namesakes."""

    def title(group: Group) -> str:
        tasks = group.settings.get("tasks") or []
        name = f"{group.settings.get('exp_name', 'run')} {tasks[0] if len(tasks) == 1 else group.settings['benchmark']}"
        return name + " (goal shown)" * bool(group.settings.get("show_goal"))

    for group in groups:
        namesakes = [other.settings for other in groups if title(other) == title(group)]
        differing = [name for name in group.settings if any(other.get(name) != group.settings[name] for other in namesakes)]
        # Name derived differences only where no setting explains them.
        named = [name for name in differing if name not in ("protocol", "goals", "script", "scored_tasks")]
        if sum(all(other.get(name) == group.settings[name] for name in named) for other in namesakes) > 1:
            named = differing
        if "preset" in named and sum(other["preset"] == group.settings["preset"] for other in namesakes) == 1:
            named = ["preset"]
        group.label = " ".join([title(group), *(f"{name}={group.settings[name]}" for name in named)])

"""A run's config.json, checked as far as the tools rely on it."""

from pathlib import Path
from typing import Any

from cleanmeta.template import CONFIG, GOALS_PER_TASK, RUN_FORMAT

from .errors import UserError, shortened
from .files import DamagedFile, is_list_of, read_object
from .flags import HIGHEST_SEED

MOST_EPISODES = 1000  # in a meta-RL trial
SPLITS = "train", "test"  # in a meta-RL evaluation, each holds success, by_task and by_episode
# What published work uses, and what a config that lacks these settings means.
STANDARD_SETTINGS = {"reward_function_version": "v2", "train_goals": GOALS_PER_TASK}


def ill_typed(config: dict[str, Any]) -> list[str]:
    about = config["run"]
    versions = about.get("code", [])
    valid = {
        "benchmark": isinstance(config["benchmark"], str),
        "seed": isinstance(config.get("seed", 0), int),
        "goal_seed": isinstance(config.get("goal_seed", 0), int) and 0 <= config.get("goal_seed", 0) <= HIGHEST_SEED,
        "k": config.get("k", 1) in range(1, MOST_EPISODES + 1),
        "tasks": is_list_of(config.get("tasks") or [], str),
        "run.train_tasks": is_list_of(about["train_tasks"], str),
        "run.test_tasks": is_list_of(about.get("test_tasks") or [], str),
        "run.script": isinstance(about.get("script", ""), str) and "\0" not in about.get("script", ""),
        "run.script_sha256": isinstance(about.get("script_sha256"), str | None),
        "run.departures": isinstance(about.get("departures", {}), dict),
        "run.method": isinstance(about.get("method", {}), dict),
        "run.parent": isinstance(about.get("parent"), dict | None),
        "run.code": is_list_of(versions, dict) and all(isinstance(entry.get("sha256"), str | None) for entry in versions),
    }
    return [name for name, is_valid in valid.items() if not is_valid]


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    if not path.is_file():
        raise UserError(f"{folder} is not a run folder: it has no {CONFIG}; give the folder of one seed")
    config = read_object(path)
    about = config.get("run")
    if not isinstance(about, dict) or not isinstance(about.get("train_tasks"), list) or "benchmark" not in config:
        raise DamagedFile(f"{path} lacks benchmark or run.train_tasks")
    if not isinstance(about.get("format"), int) or about["format"] > RUN_FORMAT:
        found = shortened(about.get("format"))
        raise DamagedFile(f"{path} has format {found}, and this cleanmeta reads up to {RUN_FORMAT}; upgrade it")
    if names := ill_typed(config):
        raise DamagedFile(f"{path} has no valid {names[0]}")
    return config


def is_meta_rl(config: dict[str, Any]) -> bool:
    return config["benchmark"].startswith("ml")


def changed_environments(config: dict[str, Any]) -> list[str]:
    """Describes each changed `make_env` that the run has had."""
    about = config["run"]
    descriptions = [entry.get("environment") for entry in [*about.get("code", []), about]]
    return list(dict.fromkeys(str(description) for description in descriptions if description))


def conditions(config: dict[str, Any]) -> list[str]:
    """Where a run's training leaves the benchmark as published. These are named beside its results."""
    settings, named = STANDARD_SETTINGS | config, []
    if config.get("init_from") or config["run"].get("parent"):
        named.append("warm start")
    if config.get("show_goal"):
        named.append("goal shown")
    if changed_environments(config):
        named.append("changed make_env")
    if settings["reward_function_version"] != STANDARD_SETTINGS["reward_function_version"]:
        named.append(f"{shortened(settings['reward_function_version'])} rewards")
    if settings["train_goals"] != STANDARD_SETTINGS["train_goals"]:
        named.append(f"{shortened(settings['train_goals'])} training goal" + ("" if settings["train_goals"] == 1 else "s"))
    return named


def method_words(config: dict[str, Any]) -> list[str]:
    """Which of its script's methods a run used, such as multihead and pcgrad."""
    return [name if value is True else str(value) for name, value in config["run"].get("method", {}).items() if value]


def ancestry(config: dict[str, Any]) -> str:
    """The runs that a warm start descends from, nearest first."""
    parent, steps = config["run"].get("parent"), []
    while isinstance(parent, dict):
        trained = f"{parent['env_steps']:,} steps" if isinstance(parent.get("env_steps"), int) else "unfinished"
        steps.append(f"from {shortened(parent.get('path'), 200)} ({trained})")
        parent = parent.get("parent")
    return ", itself ".join(steps)


def preset_summary(config: dict[str, Any]) -> str:
    if "preset" not in config:
        return ""
    preset, departures = shortened(config["preset"]), config["run"].get("departures")
    preset += " with rescue" if config.get("rescue") else ""  # it learns from the success flag
    if departures is None:
        return f"{preset} (departures not recorded)"
    return f"{preset}, departing in {shortened(', '.join(departures), 200)}" if departures else preset


def unseen_tasks(config: dict[str, Any]) -> list[str]:
    """The test tasks that are not training tasks, where only some are: ML25 has basketball in both splits."""
    test_tasks = config["run"].get("test_tasks") or []
    unseen = [task for task in test_tasks if task not in config["run"]["train_tasks"]]
    return unseen if unseen != test_tasks else []


def restricted(scores: dict[str, Any], tasks: list[str]) -> dict[str, Any]:
    """One split's scores, as if it held only these tasks."""
    tables = [name for name in ("by_task", "return_by_task", "by_task_and_episode") if name in scores]
    kept: dict[str, Any] = {name: {task: scores[name][task] for task in tasks} for name in tables}
    kept["success"] = sum(kept["by_task"].values()) / len(tasks)
    if "return_by_task" in kept:
        kept["return"] = round(sum(kept["return_by_task"].values()) / len(tasks), 2)
    if "by_episode" in scores:
        episodes = zip(*kept.get("by_task_and_episode", {}).values(), strict=True)
        kept["by_episode"] = [sum(episode) / len(tasks) for episode in episodes]
    return scores | kept

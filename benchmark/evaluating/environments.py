"""The tasks and goals that a run is scored on, in the environment of the script that loads it."""

import multiprocessing
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from cleanmeta import template

from ..common.errors import UserError, shortened
from ..common.runs import is_meta_rl
from .format_1 import RestartableEnvs

MOST_WORKERS = 15


class TaskSet(NamedTuple):
    names: list[str]
    tasks: list[Any]
    goals: list[np.ndarray]

    @property
    def description(self) -> str | None:
        """Of what make_env returned, unless that is the bare lean environment."""
        return next((task.description for task in self.tasks if getattr(task, "description", None)), None)


def benchmark_config(benchmark: str) -> dict[str, Any]:
    """What the config.json of a run on `benchmark` would say about its tasks."""
    family = "ml" if re.search(r"\bml\d", benchmark.lower()) else "mt"
    try:
        choice = template.choose_tasks(family, benchmark)
    except template.Refusal as error:
        raise UserError(str(error).replace("--tasks reach-v3", "--benchmark reach-v3")) from None
    return choice | {"run": {f"{split}_tasks": names for split, names in template.task_splits(choice).items()}}


def task_names(config: dict[str, Any], split: str) -> list[str]:
    names = config["run"].get(f"{split}_tasks")
    if not names:
        raise UserError(f"this {shortened(config['benchmark'])} run has no {split} split; leave --split out")
    if len(set(names) & set(template.SUITES["mt50"])) < len(names):
        raise UserError(f"the run's {template.CONFIG} repeats a task, or names one that Meta-World lacks; restore the file")
    return names


@dataclass
class Simulator:
    """Builds environments with one script's code, and a run's settings."""

    script: ModuleType
    config: dict[str, Any]
    args: Any  # None for a script of format 1, which has no make_env
    goal_seed: int

    @classmethod
    def of(cls, script: ModuleType | None, folder: Path | None, config: dict[str, Any], goal_seed: int | None) -> Self:
        if goal_seed is None:
            goal_seed = config.get("goal_seed", template.Args.goal_seed)
        if script and not hasattr(script, "make_tasks"):  # it may borrow from one of ours
            script = sys.modules.get(script.load_agent.__module__)
        if not (script and folder and hasattr(script, "make_tasks")):
            rewards = config.get("reward_function_version", template.Args.reward_function_version)
            return cls(template, config, template.Args(reward_function_version=rewards), goal_seed)
        args = script.Args(**script.RunFolder(folder).settings()) if hasattr(script, "RunFolder") else None
        return cls(script, config, args, goal_seed)

    @property
    def shows_goal(self) -> bool:
        return self.config.get("show_goal", not is_meta_rl(self.config))

    @contextmanager
    def clean_errors(self) -> Iterator[None]:
        try:
            yield
        except (self.script.Refusal, self.script.Fault) as error:
            raise UserError(error) from None

    def _build(self, names: list[str], benchmark: str, split: str, show_goal: bool) -> dict[str, tuple[Any, np.ndarray]]:
        seed, one_stream = template.goal_stream(benchmark, split, self.goal_seed)
        with self.clean_errors():
            tasks, goals = self.script.make_tasks(names, seed, show_goal, one_stream, *([self.args] if self.args else []))
        return dict(zip(names, zip(tasks, goals, strict=True), strict=True))

    def task_set(self, split: str, show_goal: bool, chosen: Sequence[str] = ()) -> TaskSet:
        """The split's tasks, or `chosen` ones. Those of the split keep its goals, and others get their ML1 goals."""
        own = task_names(self.config, split)
        names = list(chosen or own)
        built = self._build(own, self.config["benchmark"], split, show_goal) if set(names) & set(own) else {}
        built |= self._build([name for name in names if name not in own], "ml1", split, show_goal)
        return TaskSet(names, [built[name][0] for name in names], [built[name][1] for name in names])

    def spare_cores(self) -> int:
        """A worker that is not forked imports the script by name, which only cleanmeta's own have."""
        forks = sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"
        importable = self.script.__name__.startswith("cleanmeta.")
        return min(template.usable_cores() - 1, MOST_WORKERS) if forks or importable else 0

    @contextmanager
    def envs(self, tasks: TaskSet, rows: int, restartable: bool = False) -> Iterator[Any]:
        """`restartable` rows can begin again one by one, as the official protocol needs."""
        adapted = restartable and not hasattr(self.script.VectorEnv, "restart")
        workers = 0 if adapted or rows == 1 else self.spare_cores()
        with self.clean_errors(), closing(self.script.VectorEnv(tasks.tasks, tasks.goals, rows, workers)) as envs:
            yield RestartableEnvs(envs) if adapted else envs


def check_environment(config: dict[str, Any], tasks: TaskSet, script_was_named: bool) -> None:
    """A run may have had its make_env from outside its script."""
    trained_in = config["run"].get("environment")
    if trained_in and not tasks.description:
        problem = f"this run was trained in {shortened(trained_in, 200)}, and the script's make_env gives the bare environment"
        if not script_was_named:
            raise UserError(f"{problem}; give --script the file that sets make_env")
        print(f"warning: {problem}", file=sys.stderr)

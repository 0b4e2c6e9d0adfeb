"""The problem that an agent is played on: a `make_env` under some settings, with its tasks, goals and protocol."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from tqdm import tqdm

from ..common import simulator
from ..common.errors import UserError
from ..common.files import Json
from ..common.machine import usable_cores
from ..common.runs import Config, Parent
from ..common.simulator import SHOWN_TRAIN_TASKS, STOCK_TASKS, TRAIN_TASKS, Goals
from .inspection import InspectedSimulator
from .trials import OFFICIAL, TrialRules

MOST_WORKERS = 15
TRIAL_EPISODES = 3  # under --protocol trial, for an agent that is not a run


@contextmanager
def clean_refusals() -> Iterator[None]:
    """The simulator's refusals become the tool's."""
    try:
        yield
    except (simulator.Refusal, FloatingPointError) as error:
        raise UserError(error) from None


def task_name(word: str) -> str:
    """Meta-World's names may be typed in any case. A user's own are left as they are."""
    return word.lower() if word.lower() in STOCK_TASKS else word


@dataclass
class StockArgs:
    """All that the simulator reads of a script's settings."""

    show_goal: bool
    reward_function_version: str = "v2"
    features: str = "raw"


class Problem:
    """A script's `make_env` under a run's settings. With no script, it is the benchmark's own."""

    def __init__(self, config: Config, script: ModuleType | None = None) -> None:
        self.config = config
        self.script = script
        self.make_env = script.make_env if script else simulator.make_env
        self.is_meta_rl = config.benchmark.startswith("ml") and config.benchmark not in SHOWN_TRAIN_TASKS
        self.shows_goal: bool = config.settings.get("show_goal", not self.is_meta_rl)
        self.overrides: Json = {}  # settings that replace the run's
        self.environment: str | None = None  # how it differs from the benchmark's, if it does

    def args(self, **changes: Any) -> Any:
        """What `make_env` gets. Settings that the script no longer has are left out."""
        if self.script is None:
            return StockArgs(self.shows_goal, self.config.reward_function_version)
        settings = self.config.settings | self.overrides | changes
        known = vars(self.script.Args()).keys() - {"preset"}
        return self.script.Args(**{name: settings[name] for name in known & settings.keys()})

    def build(self, task: str, args: Any = None) -> gymnasium.Env:
        return simulator.build_env(self.make_env, task, args or self.args())

    def describe_change(self) -> str | None:
        """Of the first task whose environment is not the benchmark's."""
        for task in dict.fromkeys(self.config.run.train_tasks + self.config.run.test_tasks):
            with self.build(task) as env:
                if not self._is_stock(env, task):
                    return f"changed {env}"
        return None

    def _is_stock(self, env: gymnasium.Env, task: str) -> bool:
        if task not in STOCK_TASKS:
            return False
        with closing(simulator.lean_env(task, self.args().reward_function_version)) as stock:
            return simulator.fingerprint(stock) == simulator.fingerprint(env)

    def check(self, task: str, goal: np.ndarray, args: Any = None) -> None:
        """Refuses an environment that cannot give a true score. Whether features suit it was a matter for training."""
        neutral: Any = StockArgs(self.shows_goal)
        with self.build(task, args) as env:
            simulator.check_env(env, task, goal, neutral, math.prod(env.observation_space.shape or ()))

    # Goals

    def draw(self, tasks: Sequence[str], suite: list[str], seed: int, split: str = "train") -> Goals:
        """A suite's tasks draw in turn from one stream. Others start their own, as in ML1, whose test seed is the next."""
        args = self.args()
        goals = {}
        if set(tasks) & set(suite):
            stream = np.random.RandomState(seed)
            for task in suite:
                goals[task] = simulator.draw_goals(self.make_env, task, args, stream)
        for task in tasks:
            if task not in goals:
                stream = np.random.RandomState(seed + 1 if split == "test" else seed)
                goals[task] = simulator.draw_goals(self.make_env, task, args, stream)
        return {task: goals[task] for task in tasks}

    def goals(self, words: Sequence[str] = (), seed: int | None = None, split: str = "train", any_task: bool = False) -> Goals:
        """By default, those of the split's tasks under the run's goal seed. It also checks their environments."""
        own = self.config.run.test_tasks if split == "test" else self.config.run.train_tasks
        if not own:
            raise UserError(f"{self.config.benchmark} has no {split} split; leave --split out")
        tasks = [task_name(word) for word in words] or own
        suite = own if self.config.benchmark in TRAIN_TASKS else []
        goals = self.draw(tasks, suite, self.config.goal_seed if seed is None else seed, split)
        for task in goals:
            if not (task in own or self.is_meta_rl or any_task):
                raise UserError(f"a multi-task policy has no one-hot for {task}; choose --tasks from {', '.join(own)}")
            if self.environment or self.overrides or task not in own:
                self.check(task, goals[task][0])
        return goals

    def trained_on(self, goals: Goals, count: int) -> int:
        """How many of the tasks' first `count` goals the run or an ancestor trained on."""
        record = self.config.run
        seen = set()
        for run in [Parent(**self.config.settings, train_tasks=record.train_tasks), *record.ancestors()]:
            for task, theirs in self._training_goals(run, list(goals)).items():
                seen |= {(task, *goal) for goal in theirs}
        return sum((task, *goal) in seen for task in goals for goal in goals[task][:count])

    def _training_goals(self, run: Parent, tasks: list[str]) -> Goals:
        """An older record of a parent lacks its benchmark and its goal seed."""
        if run.train_goals == "fresh":
            return {}
        if run.benchmark:
            is_suite = run.benchmark in TRAIN_TASKS
        else:
            is_suite = run.train_tasks in TRAIN_TASKS.values()
        seed = self.config.goal_seed if run.goal_seed is None else run.goal_seed
        shared_tasks = [task for task in tasks if task in run.train_tasks]
        goals = self.draw(shared_tasks, run.train_tasks if is_suite else [], seed)
        return {task: theirs[: int(run.train_goals or len(theirs))] for task, theirs in goals.items()}

    # Playing

    def rules(self, protocol: str | None, adaptation_episodes: int | None = None) -> TrialRules:
        """Of a meta-RL trial. By default the protocol is the run's, and has its usual number of episodes."""
        settings = self.config.settings
        has_trials = "k" in settings  # RL²'s episodes in a trial
        protocol = protocol or settings.get("protocol") or ("trial" if has_trials else "official")
        if protocol == "official":
            rules = OFFICIAL.copy()
        elif has_trials or self.config.run.outside is not None:
            rules = TrialRules(episodes=settings.get("k", TRIAL_EPISODES), scored=1, blind=False)
        else:
            raise UserError("this agent learns only in adapt(), which a trial never calls; use --protocol official")
        if adaptation_episodes is not None:
            rules["episodes"] = adaptation_episodes + rules["scored"]
        return rules

    @contextmanager
    def workers(self, shows_progress: bool = True) -> Iterator[simulator.Workers]:
        """On every core. Where workers are not forked they import `make_env` by name, which only our own scripts have."""
        can_import = sys.platform == "linux" or self.make_env.__module__.startswith("cleanmeta.")
        count = min(usable_cores() - 1, MOST_WORKERS) if can_import else 0
        environments = InspectedSimulator(self.make_env, self.make_env, self.args())
        bar = tqdm(leave=False, disable=None if shows_progress else True)  # None: only in a terminal
        with bar, closing(simulator.Workers(environments, count, poll=bar.update)) as workers:
            yield workers

"""Opens a multi-task run for the search, and poses it a meta-RL benchmark in that run's own environments."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..common import simulator
from ..common.errors import UserError
from ..common.simulator import SHOWN_TRAIN_TASKS, TEST_TASKS, TRAIN_TASKS, Goals, Start
from ..evaluating.loading import open_run
from ..evaluating.problem import Problem, StockArgs, clean_refusals, task_name
from .agent import MultiTaskAgent
from .skills import OBSERVATION_SIZE

EXAMPLES_PER_TASK = 20  # of the goals that the run trained on


class Trained(NamedTuple):
    """A multi-task run, as the search needs it."""

    problem: Problem
    policy: MultiTaskAgent
    examples: np.ndarray  # (tasks, goals, 39) first observations, with the goal shown


def check_readable(problem: Problem, task: str, goal: np.ndarray) -> None:
    """The search finds the hand and the object by their places in the observation."""
    with problem.build(task) as env:
        shape = env.observation_space.shape
        if shape != (OBSERVATION_SIZE,):
            raise UserError(f"skill search reads Meta-World's {OBSERVATION_SIZE} numbers, and {task} here gives shape {shape}")
        reader: Any = StockArgs(problem.shows_goal, features="relative")
        try:
            simulator.check_env(env, task, goal, reader, OBSERVATION_SIZE)
        except simulator.Refusal as refusal:
            cause = str(refusal).partition(";")[0]  # its remedy is for training
            raise UserError(f"skill search needs Meta-World's own observations, but {cause}") from None


@clean_refusals()
def open_trained(folder: Path, script_name: str | None = None) -> Trained:
    problem, policy = open_run(folder, script_name)
    config = problem.config
    if problem.is_meta_rl:
        raise UserError(f"{folder} is a meta-RL run, which evaluate.py scores; give a multi-task run, such as of ml10-train")
    if config.reward_function_version != "v2":
        version = config.reward_function_version
        raise UserError(f"skill search reads v2 rewards, and {folder} has {version} rewards; give a run with v2 rewards")
    args = problem.args()
    examples = []
    for task, goals in problem.goals().items():
        if problem.environment:
            check_readable(problem, task, goals[0])
        with problem.build(task, args) as env:
            starts = [Start(task, goal, seed=0) for goal in goals[:EXAMPLES_PER_TASK]]
            examples.append([simulator.start_episode(env, args, start).copy() for start in starts])
    return Trained(problem, policy, np.array(examples))


class HiddenGoalProblem(Problem):
    """ML1 on a run's own tasks, or ML10, ML25 or ML45."""

    def __init__(self, trained: Problem, benchmark: str) -> None:
        own_tasks = trained.config.run.train_tasks
        splits = {"train_tasks": TRAIN_TASKS.get(benchmark, own_tasks), "test_tasks": TEST_TASKS.get(benchmark, own_tasks)}
        record = trained.config.run.model_copy(update=splits)
        super().__init__(trained.config.model_copy(update={"benchmark": benchmark, "run": record}), trained.script)
        self.trained = trained
        self.environment = trained.environment
        self.overrides = trained.overrides

    def args(self, **changes: Any) -> Any:
        return SimpleNamespace(**{**vars(self.trained.args(**changes)), "show_goal": False})

    def split_goals(self, split: str, words: tuple[str, ...], seed: int, count: int) -> Goals:
        """On the test split, only what neither the run nor an ancestor has trained on."""
        record = self.config.run
        tasks = [task_name(word) for word in words]
        if split == "test" and self.config.benchmark != "ml1":
            tasks = tasks or [task for task in record.test_tasks if task not in record.train_tasks]  # ML25's overlap
            seen = [task for task in tasks if task in self.trained.config.run.trained_tasks()]
            if seen:
                remedy = "give a run that has not, --split train, or other --tasks"
                raise UserError(f"the run or an ancestor trained on {', '.join(seen)}, which is then no test; {remedy}")
        goals = self.goals(tasks, seed, split)
        seen_goals = self.trained.trained_on(goals, count) if split == "test" else 0
        if seen_goals:
            raise UserError(f"the run or an ancestor trained on {seen_goals} of these test goals; give a distant --goal-seed")
        if self.environment:
            for task in goals:
                check_readable(self, task, goals[task][0])
        return goals


def usual_benchmark(trained: Problem) -> str:
    config = trained.config
    if config.benchmark in SHOWN_TRAIN_TASKS:
        return config.benchmark.removesuffix("-train")
    if len(config.run.train_tasks) == 1:
        return "ml1"
    raise UserError(f"{config.benchmark} is no meta-RL benchmark's training split; add --benchmark ml1, ml10, ml25 or ml45")

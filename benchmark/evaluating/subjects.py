"""Opens what a tool's flags name: a run, an agent from outside on a benchmark, or a benchmark alone."""

import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..common.errors import UserError, shortened
from ..common.files import RESULT, Json, read_object, script_hash
from ..common.runs import Config, Record
from ..common.simulator import SHOWN_TRAIN_TASKS, TEST_TASKS, TRAIN_TASKS, Workers
from .agents import ADAPTING_METHODS, CheckedAgent, blamed_on, missing_methods, reference_agent
from .loading import execute, load_run, open_run
from .options import OPEN_BENCHMARKS, AgentOptions
from .problem import Problem, task_name
from .trials import TrialRules

GOAL_SEED = 42  # the scripts' default


@dataclass
class Subject:
    """A problem, and the policy that plays it."""

    problem: Problem
    policy: CheckedAgent | None  # None if there are only reference agents
    run: Path | None = None  # its folder, if it is a run of ours

    def usual_goal_seed(self) -> int:
        return self.problem.config.goal_seed if self.run else GOAL_SEED

    def env_steps(self) -> int | None:
        """Of a run's training. None while it is unfinished."""
        if self.run is None or not (self.run / RESULT).exists():
            return None
        return read_object(self.run / RESULT).get("env_steps")


def load_mean_twin(subject: Subject, script_name: str | None) -> CheckedAgent | None:
    """RL² samples in scored episodes too, so its mean actions take another agent. An earlier release's script has none."""
    if subject.run is None or "eval_noise" not in subject.problem.config.settings:
        return None
    try:
        twin = load_run(subject.run, script_name, mean_actions=True).agent
    except UserError:
        return None
    return checked(twin, subject.problem) if twin.args.eval_noise == 0 else None


def checked(agent: Any, problem: Problem) -> CheckedAgent:
    return CheckedAgent(agent, problem.config.run.train_tasks, problem.is_meta_rl)


def check_unseen(subject: Subject, test_tasks: list[str]) -> None:
    """An outside agent may say what it trained on. That may be a test task only if the benchmark trains on it too."""
    if subject.run or subject.policy is None:
        return
    trained_tasks = getattr(subject.policy.agent, "trained_tasks", ())
    seen = [task for task in test_tasks if task in trained_tasks and task not in subject.problem.config.run.train_tasks]
    if seen:
        raise UserError(f"the agent trained on {', '.join(seen)}, which is then no test; give --split train, or other --tasks")


def load_outside_agent(file: Path, options: AgentOptions) -> Any:
    torch.set_num_threads(1)  # the other cores simulate; the file may ask for more
    random.seed(options.seed)
    np.random.seed(options.seed)
    torch.manual_seed(options.seed)
    with blamed_on(f"importing {file}"):
        module = execute(file.absolute(), "outside_agent", may_import_neighbours=True)
    if missing_methods(module, ["load_agent"]):
        raise UserError(f"{file} has no load_agent; define load_agent(path), and let it return the agent")
    with blamed_on(f"load_agent({shortened(options.run, 200)})"):
        return module.load_agent(options.run)


def check_benchmark(name: str, tasks: tuple[str, ...]) -> None:
    """Any name that is not like a benchmark's is left to `make_env`, which has hints for tasks."""
    if name in OPEN_BENCHMARKS and not tasks:
        raise UserError(f"--benchmark {name} needs its tasks; add --tasks")
    lookalike = re.search(r"(mt|ml|cw)[-_ ]?(\d+)", name)
    if lookalike and name not in [*TRAIN_TASKS, *SHOWN_TRAIN_TASKS, *OPEN_BENCHMARKS]:
        meant = lookalike[1] + lookalike[2]
        if meant in [*TRAIN_TASKS, *OPEN_BENCHMARKS]:
            raise UserError(f"unknown benchmark {shortened(name)!r}; did you mean {meant!r}?")
        choices = f"{', '.join(TRAIN_TASKS)}, one task, or mt-custom with --tasks"
        raise UserError(f"unknown benchmark {shortened(name)!r}; give --benchmark {choices}")


def benchmark_problem(name: str, options: AgentOptions, agent_adapts: bool, outside: Json) -> Problem:
    """As the scripts read these flags. One task means ML1 for a meta-RL agent, and otherwise MT1."""
    tasks: list[str] = []
    if name in TRAIN_TASKS:
        record = Record(train_tasks=TRAIN_TASKS[name], test_tasks=TEST_TASKS.get(name, []), outside=outside)
    elif name in SHOWN_TRAIN_TASKS:
        record = Record(train_tasks=SHOWN_TRAIN_TASKS[name], outside=outside)
    else:
        if name in OPEN_BENCHMARKS:
            tasks = list(dict.fromkeys(map(task_name, options.tasks)))
            kind = name[:2]
        else:
            tasks = [name]
            kind = "ml" if agent_adapts else "mt"
        name = f"{kind}1" if len(tasks) == 1 else f"{kind}-custom"
        record = Record(train_tasks=tasks, test_tasks=tasks if kind == "ml" else [], outside=outside)
    goal_seed = GOAL_SEED if options.goal_seed is None else options.goal_seed
    return Problem(Config(benchmark=name, tasks=tasks, goal_seed=goal_seed, run=record))


def open_subject(options: AgentOptions) -> Subject:
    if options.benchmark is None:
        if options.agent:
            raise UserError("--agent needs a problem to play; add --benchmark, such as mt10, ml10 or reach-v3")
        if options.run is None:
            raise UserError("give either a run folder, or --benchmark with --agent FILE, expert or random")
        problem, agent = open_run(options.run, options.script)
        return Subject(problem, checked(agent, problem), options.run)

    check_benchmark(options.benchmark, options.tasks)
    if options.script:
        raise UserError("--script needs a run folder in place of --benchmark; for a file with load_agent(), use --agent")
    if not options.agent:
        if options.run:
            raise UserError("give either a run folder, or --benchmark; with --benchmark, a path is only for --agent FILE")
        return Subject(benchmark_problem(options.benchmark, options, agent_adapts=False, outside={}), policy=None)

    file = Path(options.agent).expanduser()
    if not file.is_file():
        raise UserError(f"there is no file {shortened(file, 200)}; give --agent a Python file, or expert, or random")
    outside = {"file": options.agent, "sha256": script_hash(file), "path": options.run and str(options.run)}
    agent = load_outside_agent(file, options)
    agent_adapts = not missing_methods(agent, ADAPTING_METHODS)
    problem = benchmark_problem(options.benchmark, options, agent_adapts, outside)
    return Subject(problem, checked(agent, problem))


@dataclass
class Player:
    """The one agent that a tool films or records: the reference agent if one is named, and otherwise the policy."""

    subject: Subject
    reference: str | None
    rules: TrialRules | None  # None if it plays single episodes
    seed: int

    def agent(self, workers: Workers) -> Any:
        if self.reference:
            return reference_agent(self.reference, workers, self.seed)
        return self.subject.policy


def open_player(options: AgentOptions, adaptation_episodes: int | None) -> Player:
    if len(options.reference) + bool(options.agent) > 1:
        raise UserError("this tool plays one agent at a time; give one of --agent FILE, expert and random")
    subject = open_subject(options)
    reference = options.reference[0] if options.reference else None
    if reference is None and subject.policy is None:
        raise UserError("--benchmark needs an agent; add --agent FILE, --agent expert or --agent random")
    if subject.problem.is_meta_rl and reference is None:
        return Player(subject, None, subject.problem.rules(options.protocol, adaptation_episodes), options.seed)
    if options.protocol or adaptation_episodes is not None:
        raise UserError("--protocol and --adaptation-episodes are for meta-RL agents, and this is none; leave them out")
    return Player(subject, reference, None, options.seed)

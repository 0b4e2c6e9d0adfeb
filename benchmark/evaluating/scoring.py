"""Scores policies and reference agents on one split under the scripts' own protocols, and prints the scores."""

import warnings
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium.wrappers import TransformObservation
from metaworld.policies import ENV_POLICY_MAP

from ..common import simulator
from ..common.errors import UserError
from ..common.files import RESULT, read_object
from ..common.outputs import print_rates
from ..common.runs import GOALS_PER_TASK, Scores
from ..common.tables import Estimate, Table
from .problem import SUITES, Goals, Problem, meta_rl

OFFICIAL_GOALS = 40


class Reference:
    """Meta-World's scripted policies ("expert"), or uniform actions ("random")."""

    def __init__(self, kind: str) -> None:
        self.kind, self.rng = kind, np.random.default_rng(0)

    def reset(self, env_mask: np.ndarray) -> None: ...

    def eval_action(self, observations: np.ndarray, tasks: list[str]) -> np.ndarray:
        if self.kind == "random":
            return self.rng.uniform(-1, 1, (len(observations), 4))
        with warnings.catch_warnings(action="ignore"):  # they warn whenever they ask for more than an action can hold
            return np.clip([ENV_POLICY_MAP[task]().get_action(observations[row]) for row, task in enumerate(tasks)], -1, 1)


def with_stock_observations(make_env: Any, task: str, args: Any) -> Any:
    env = make_env(task, args)
    return env if env is env.unwrapped else TransformObservation(env, lambda _: env.unwrapped._get_obs(), None)


def describe_training(problem: Problem, goals: Goals, count: int, split: str, options: Any) -> list[str]:
    """With what the run or an ancestor trained on, among tasks and goals that a reader would take to be unseen."""
    config, run = problem.config, problem.config.run
    notes, seen = [*config.conditions(), f"preset {config.preset_summary()}"], run.trained_tasks() & goals.keys()
    if problem.is_meta_rl and (options.tasks or (split == "test" and seen and run.test_tasks != run.train_tasks)):
        notes.append(f"trained on {len(seen)} of these {len(goals)} tasks")
    is_own_seed = options.goal_seed == config.goal_seed
    if (split == "test" or not is_own_seed) and (repeats := problem.trained_on(goals, count)):
        if split == "test" and not (is_own_seed and config.benchmark in SUITES):  # a suite's own test is only labelled
            raise UserError(f"the run or an ancestor trained on {repeats} of these test goals; give a distant --goal-seed")
        notes.append(f"trained on {repeats} of these goals")
    return notes


def score(name: str, policy: Any, problem: Problem, goals: Goals, count: int, options: Any) -> dict[str, Any]:
    if policy is None:
        with problem.envs(partial(with_stock_observations, problem.script.make_env), show_goal=True) as envs:
            return simulator.evaluate(Reference(name), envs, goals, count, options.episode_length)
    with problem.envs() as envs:
        if not problem.is_meta_rl:
            return simulator.evaluate(policy, envs, goals, count, options.episode_length)
        trial: Any = meta_rl.OFFICIAL if options.protocol == "official" else {"episodes": problem.trial_episodes, "scored": 1}
        if options.wipe_memory:  # episodes that the agent would forget need not be played
            trial = trial | {"episodes": trial["scored"]}
        scores = meta_rl.evaluate(policy, envs, goals, count, options.episode_length, **trial)
    return scores | {"protocol": scores["protocol"] + ("/memory-wiped" if options.wipe_memory else "")}


def score_split(split: str, policies: dict[str, Any], problem: Problem, options: Any) -> dict[str, dict]:
    config, goals = problem.config, problem.goals(options.tasks, options.goal_seed, split)
    count = options.goals or (OFFICIAL_GOALS if options.protocol == "official" else GOALS_PER_TASK)
    if "expert" in options.reference and (unknown := goals.keys() - set(SUITES["mt50"])):
        raise UserError(f"Meta-World has no scripted expert for {min(unknown)}; leave it out of --tasks")
    training = describe_training(problem, goals, count, split, options) if policies else []
    scoring = [f"scored in {problem.environment}"] if problem.environment else []
    scoring += [f"scored with {name}={value}" for name, value in problem.overrides.items()]
    result = read_object(options.run / RESULT) if policies and (options.run / RESULT).exists() else {}
    about = {"run": options.run, "run_id": config.run.id, "env_steps": result.get("env_steps"), "settings": problem.overrides}
    entries, unseen = {}, [task for task in goals if task not in config.run.trained_tasks()]
    for name in dict.fromkeys([*policies, *options.reference]):
        label = f"{name} {split}" if problem.is_meta_rl else name
        conditions = [note for note in training if name in policies or note.endswith("rewards")] + scoring
        entry = entries[label] = score(name, policies.get(name), problem, goals, count, options)
        entry |= about | {"goal_seed": options.goal_seed, "conditions": conditions}
        if options.tasks:
            entry["protocol"] += "/chosen-tasks"
        elif split == "test" and 0 < len(unseen) < len(goals):
            rates = Scores(**{key: entry[key] for key in entry.keys() & Scores.model_fields})
            returns = {task: entry["return_by_task"][task] for task in unseen}
            part = entry | {"return": round(fmean(returns.values()), 2), "return_by_task": returns}
            entries[f"{label}, unseen tasks only"] = part | rates.restricted(unseen).model_dump(include=set(entry))
    return entries


def print_scores(entries: dict[str, dict]) -> None:
    print_rates("Task", {f"{label} (%)": entry["by_task"] for label, entry in entries.items()})
    trials = {f"{label} (%)": dict(enumerate(entry.get("by_episode", []), 1)) for label, entry in entries.items()}
    print_rates("Episode", {label: rates for label, rates in trials.items() if rates})
    table = Table(["Agent", "Success (%)", "Return", "Goal seed", "Protocol", "Conditions"], [])
    for label, entry in entries.items():
        how = str(entry["goal_seed"]), entry["protocol"], "; ".join(entry["conditions"])
        table.rows.append([label, Estimate(entry["success"]), entry["return"], *how])
    print(table.terminal(), end="")

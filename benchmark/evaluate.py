"""Scores a saved policy, on its own goals or on fresh ones, beside reference agents if asked.

python benchmark/evaluate.py benchmark/results/mtsac_mt/mt10/seed1 --goal-seed 1000
python benchmark/evaluate.py --benchmark mt10 --reference expert random
"""

if not __package__:
    from _checkout import run_as_module

    run_as_module(__file__)

import argparse
import json
import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from metaworld.policies import ENV_POLICY_MAP
from tqdm import tqdm

from cleanmeta import mtsac_mt as common

from .errors import UserError, command
from .intervals import Estimate
from .runs import read_config
from .scripts import load_agent
from .tables import Cell, Table
from .task_sets import tasks_and_goals


class Expert:
    """Meta-World's scripted policies."""

    def __init__(self, names: list[str]) -> None:
        self.policies = [ENV_POLICY_MAP[name]() for name in names]

    def reset(self, env_mask: np.ndarray) -> None:
        pass

    def eval_action(self, observations: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # they warn whenever they ask for more than an action can hold
            actions = [self.policies[row[39:].argmax()].get_action(row[:39].copy()) for row in observations]
        return np.clip(actions, -1, 1)


class Random:
    def __init__(self, names: list[str]) -> None:
        self.rng = np.random.default_rng(0)

    def reset(self, env_mask: np.ndarray) -> None:
        pass

    def eval_action(self, observations: np.ndarray) -> np.ndarray:
        return self.rng.uniform(-1, 1, (len(observations), 4))


REFERENCES = {"expert": Expert, "random": Random}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("run", nargs="?", type=Path, metavar="RUN", help="a run folder")
    subject.add_argument("--benchmark", help="score only reference agents, on mt10, mt25, mt50 or one task")
    parser.add_argument("--reference", nargs="+", choices=REFERENCES, default=[], help="agents to score as well")
    parser.add_argument("--goal-seed", type=int, help="default: the run's own; any other gives goals that it never saw")
    parser.add_argument("--goals", type=int, default=50, help="goals per task, up to the default of 50")
    parser.add_argument("--episode-length", type=int, default=500, help="up to the default of 500")
    parser.add_argument("--script", help="the script that trained the run, if it has moved")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the scores to this file")
    args = parser.parse_args()
    if not (1 <= args.goals <= 50 and 1 <= args.episode_length <= 500):
        parser.error("--goals must be from 1 to 50, and --episode-length from 1 to 500")
    if args.json and args.json.name in ("config.json", "result.json"):
        parser.error(f"{args.json.name} is a run's own file; give --json another name")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    return args


def benchmark_config(benchmark: str) -> dict[str, Any]:
    try:
        args, names = common.resolve_tasks(common.Args(benchmark=benchmark), common.SUITES)
    except common.Refusal as error:
        raise UserError(error) from None
    return {"benchmark": args.benchmark, "goal_seed": args.goal_seed, "run": {"train_tasks": names}}


@command
def main() -> None:
    args = parse()
    torch.set_num_threads(1)
    config = read_config(args.run) if args.run else benchmark_config(args.benchmark)
    names, goal_seed = config["run"]["train_tasks"], config["goal_seed"] if args.goal_seed is None else args.goal_seed
    tasks, goals = tasks_and_goals(config, goal_seed)
    agents = {"policy": load_agent(args.run, config, args.script)} if args.run else {}
    agents |= {name: REFERENCES[name](names) for name in args.reference or ([] if args.run else REFERENCES)}

    scores, batches = {}, -(-len(names) * args.goals // common.EVAL_ROWS)
    with closing(common.VectorEnv(tasks, goals, common.EVAL_ROWS, min(common.usable_cores() - 1, 15))) as envs:
        for name, agent in agents.items():
            with tqdm(desc=name, total=batches * args.episode_length, leave=False, disable=None) as bar:
                try:
                    scores[name] = common.evaluate(agent, envs, names, args.goals, args.episode_length, bar.update)
                except common.Fault as error:
                    raise UserError(error) from None
            scores[name]["goal_seed"] = goal_seed

    by_task: list[list[Cell]] = [[task, *(Estimate(score["by_task"][task]) for score in scores.values())] for task in names]
    overall: list[list[Cell]] = [
        [name, Estimate(score["success"]), score["return"], str(goal_seed), score["protocol"]]
        for name, score in scores.items()
    ]
    print(Table(["Task", *(f"{name} (%)" for name in scores)], by_task).terminal())
    print(Table(["Agent", "Success (%)", "Return", "Goal seed", "Protocol"], overall).terminal(), end="")
    if args.json:
        args.json.write_text(json.dumps(scores, indent=2) + "\n")


if __name__ == "__main__":
    main()

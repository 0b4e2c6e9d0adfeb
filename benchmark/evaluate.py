"""Scores a saved policy, on its own goals or on fresh ones, beside reference agents if asked.

python benchmark/evaluate.py benchmark/results/mtsac_mt/mt10/seed1 --goal-seed 1000
python benchmark/evaluate.py META_RL_RUN --split test --protocol official
python benchmark/evaluate.py --benchmark mt10 --reference expert random
"""

if not __package__:
    from _checkout import run_as_module

    run_as_module(__file__)

import argparse
import json
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from cleanmeta import mtsac_mt as common
from cleanmeta import rl2_transformer_ml as meta_rl

from .common.errors import UserError, command
from .common.runs import is_meta_rl, read_config
from .common.tables import Cell, Estimate, Table
from .evaluating.loading import load_agent
from .evaluating.reference_agents import REFERENCES
from .evaluating.task_sets import TaskSet, benchmark_config, task_set

OFFICIAL_TRIAL, OFFICIAL_GOALS = (13, 3), 40  # 10 episodes to adapt, then 3 that are scored


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("run", nargs="?", type=Path, metavar="RUN", help="a run folder")
    subject.add_argument("--benchmark", help="score only reference agents, on mt10, mt25, mt50, ml10, ml45 or one task")
    parser.add_argument("--reference", nargs="+", choices=REFERENCES, default=[], help="agents to score as well")
    parser.add_argument("--goal-seed", type=int, help="default: the run's own; any other gives goals that it never saw")
    parser.add_argument("--goals", type=int, help="goals per task, up to 50; default: 50, or 40 for --protocol official")
    parser.add_argument("--episode-length", type=int, default=500, help="up to the default of 500")
    parser.add_argument("--split", choices=["train", "test"], help="meta-RL only; default: both")
    parser.add_argument(
        "--protocol",
        choices=["trial", "official"],
        help="meta-RL only: the last of the run's k episodes (default), or 3 episodes after 10 to adapt",
    )
    parser.add_argument("--script", help="the script that trained the run, if it has moved")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the scores to this file")
    args = parser.parse_args()
    if args.goals is None:
        args.goals = OFFICIAL_GOALS if args.protocol == "official" else common.GOALS_PER_TASK
    if not (1 <= args.goals <= 50 and 1 <= args.episode_length <= 500):
        parser.error("--goals must be from 1 to 50, and --episode-length from 1 to 500")
    if args.json and args.json.name in ("config.json", "result.json"):
        parser.error(f"{args.json.name} is a run's own file; give --json another name")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    return args


def score(agent: Any, tasks: TaskSet, args: argparse.Namespace, label: str, trial: tuple[int, int] | None) -> dict[str, Any]:
    """`trial` is a meta-RL agent's episodes, and how many of them count."""
    steps = -(-len(tasks.names) * args.goals // common.EVAL_ROWS) * args.episode_length * (trial[0] if trial else 1)
    envs: Any = common.VectorEnv(tasks.tasks, tasks.goals, common.EVAL_ROWS, min(common.usable_cores() - 1, 15))
    with closing(envs), tqdm(desc=label, total=steps, leave=False, disable=None) as bar:
        try:
            if not trial:
                return common.evaluate(agent, envs, tasks.names, args.goals, args.episode_length, bar.update)
            places = {name: place for place, name in enumerate(tasks.names)}
            return meta_rl.evaluate(agent, envs, places, args.goals, args.episode_length, *trial, bar.update)
        except common.Fault as error:
            raise UserError(error) from None


def print_scores(scores: dict[str, dict[str, Any]]) -> None:
    tasks = dict.fromkeys(task for entry in scores.values() for task in entry["by_task"])
    by_task: list[list[Cell]] = [
        [task, *(Estimate(entry["by_task"][task]) if task in entry["by_task"] else None for entry in scores.values())]
        for task in tasks
    ]
    print(Table(["Task", *(f"{label} (%)" for label in scores)], by_task).terminal())
    if trials := {label: entry["by_episode"] for label, entry in scores.items() if "by_episode" in entry}:
        by_episode: list[list[Cell]] = [
            [i, *map(Estimate, row)] for i, row in enumerate(zip(*trials.values(), strict=True), 1)
        ]
        print(Table(["Episode", *(f"{label} (%)" for label in trials)], by_episode).terminal())
    overall: list[list[Cell]] = [
        [label, Estimate(entry["success"]), entry["return"], str(entry["goal_seed"]), entry["protocol"]]
        for label, entry in scores.items()
    ]
    print(Table(["Agent", "Success (%)", "Return", "Goal seed", "Protocol"], overall).terminal(), end="")


@command
def main() -> None:
    args = parse()
    torch.set_num_threads(1)
    config = read_config(args.run) if args.run else benchmark_config(args.benchmark)
    meta, goal_seed = is_meta_rl(config), config["goal_seed"] if args.goal_seed is None else args.goal_seed
    if not meta and (args.protocol or args.split):
        raise UserError(f"--protocol and --split are for meta-RL, and {config['benchmark']} is multi-task; leave them out")
    policy = load_agent(args.run, config, args.script) if args.run else None
    trial = (OFFICIAL_TRIAL if args.protocol == "official" else (config.get("k", 3), 1)) if meta else None
    show_goal, scores = config.get("show_goal", not meta), {}

    for split in [args.split] if args.split else ["train", "test"] if meta else ["train"]:
        suffix = f" {split}" if meta else ""
        if policy:
            label = "policy" + suffix
            scores[label] = score(policy, task_set(config, split, goal_seed, show_goal), args, label, trial)
            if trial:
                scores[label]["protocol"] = meta_rl.protocol_name(
                    args.goals, args.episode_length, trial[0], trial[1], show_goal
                )
        for name in args.reference or ([] if policy else REFERENCES):
            tasks = task_set(config, split, goal_seed, show_goal=True)
            scores[name + suffix] = score(REFERENCES[name](tasks.names), tasks, args, name + suffix, None)

    scores = {label: entry | {"goal_seed": goal_seed} for label, entry in scores.items()}
    print_scores(scores)
    if args.json:
        args.json.write_text(json.dumps(scores, indent=2) + "\n")


if __name__ == "__main__":
    main()

"""Scores a saved policy, on its own goals or on fresh ones, beside reference agents if asked.

python benchmark/evaluate.py benchmark/results/mtsac_mt/mt10/seed1 --goal-seed 1000

python benchmark/evaluate.py META_RL_RUN --split test --protocol official

python benchmark/evaluate.py --benchmark mt10 --reference expert random
"""

if not __package__:
    from _checkout import run_as_module

    run_as_module(__file__)

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from tyro.conf import Positional, arg

from cleanmeta.template import GOALS_PER_TASK, OFFICIAL_EPISODES, OFFICIAL_SCORED

from .common.errors import UserError, command
from .common.flags import HIGHEST_SEED, parse_flags, whole
from .common.outputs import check_json_output, write_json
from .common.runs import SPLITS, conditions, is_meta_rl, preset_summary, read_config, restricted, unseen_tasks
from .evaluating.environments import Simulator, TaskSet, benchmark_config, check_environment
from .evaluating.loading import load_agent, script_of
from .evaluating.reference_agents import REFERENCES
from .evaluating.scoring import Scores, Trial, are_scores, print_scores, score
from .evaluating.subsets import chosen_tasks, on_tasks

OFFICIAL_GOALS = 40
# Flags of the scripts, of CleanRL and of AMAGO.
HINTS = dict.fromkeys(("ckpt", "run-dir", "model-path"), "give the run's folder, without a flag")
HINTS |= dict.fromkeys(("env-id", "env-name"), "use --tasks; for reference agents, use --benchmark")
HINTS |= dict.fromkeys(("cuda", "device", "num-envs"), "leave it out: scoring uses every core, and no GPU")
HINTS |= {"seed": "use --goal-seed", "eval-episodes": "use --goals", "capture-video": "use benchmark/video.py"}


@dataclass
class Options:
    __doc__ = __doc__

    run: Annotated[Positional[Path | None], arg(metavar="RUN")] = None
    """a run folder"""
    benchmark: str | None = None
    """in place of RUN: score only reference agents, on a benchmark or one task"""
    reference: tuple[Literal["expert", "random"], ...] = ()
    """agents to score as well"""
    goal_seed: Annotated[int | None, whole(0, HIGHEST_SEED)] = None
    """by default the run's own; any other gives goals that it never saw"""
    goals: Annotated[int | None, whole(1, GOALS_PER_TASK)] = None
    """goals per task; by default 50, or 40 under the official protocol"""
    episode_length: Annotated[int, whole(1, 500)] = 500
    """steps in an episode"""
    split: Literal["train", "test"] | None = None
    """meta-RL: by default both; with --tasks, whose goals they get"""
    protocol: Literal["trial", "official"] | None = None
    """meta-RL: the last of the run's k episodes, or Meta-World's 3 without rewards after 10 to adapt; by default the run's"""
    finetune: bool = False
    """meta-RL, official protocol: also score the agent that takes gradient steps while it adapts"""
    wipe_memory: bool = False
    """meta-RL: as a control, clear the agent's memory before the scored episodes"""
    script: str | None = None
    """execute this script, and use its agent and environment; by default cleanmeta's own"""
    json: Path | None = None
    """also write the scores to this file"""
    tasks: tuple[str, ...] = ()
    """score only these of the run's tasks; for meta-RL, any tasks"""


def choose_trial(options: Options, config: dict[str, Any]) -> Trial | None:
    if not is_meta_rl(config):
        if options.protocol or options.split or options.finetune or options.wipe_memory:
            raise UserError(
                "--protocol, --split, --finetune and --wipe-memory are for meta-RL, not multi-task; leave them out"
            )
        return None
    if (options.protocol or config.get("protocol")) == "official":
        return Trial(OFFICIAL_EPISODES, OFFICIAL_SCORED, official=True, wipe_memory=options.wipe_memory)
    if options.finetune:
        raise UserError("--finetune takes its gradient steps between adapting and scoring; add --protocol official")
    return Trial(config.get("k", 3), 1, official=False, wipe_memory=options.wipe_memory)


def describe(config: dict[str, Any], tasks: TaskSet, trained: bool) -> list[str]:
    """What a reader of the score must know: how the policy was trained, and where it was scored."""
    named = [name for name in conditions(config) if trained or name.endswith("rewards")]
    if trained and "preset" in config:
        named.append(f"preset {preset_summary(config)}")
    return named + ([f"scored in {tasks.description}"] if tasks.description else [])


def score_split(split: str, policies: dict[str, Any], simulator: Simulator, trial: Trial | None, options: Options) -> Scores:
    config, scores = simulator.config, Scores()
    goals = options.goals or (OFFICIAL_GOALS if trial and trial.official else GOALS_PER_TASK)
    chosen = chosen_tasks(config, options.tasks)
    references = options.reference or (() if policies else REFERENCES)
    for name in dict.fromkeys([*policies, *references]):
        label, trained = f"{name} {split}" if trial else name, name in policies
        tasks = simulator.task_set(split, simulator.shows_goal or not trained, chosen)
        check_environment(config, tasks, script_was_named=options.script is not None)
        agent = on_tasks(policies[name], config, tasks.names) if trained else REFERENCES[name](tasks.names)
        scores[label] = score(label, agent, simulator, tasks, goals, options.episode_length, trial if trained else None)
        scores[label] |= {"goal_seed": simulator.goal_seed, "conditions": describe(config, tasks, trained)}
        if chosen:
            seen = sum(task in config["run"]["train_tasks"] for task in chosen)
            scores[label]["protocol"] += "/chosen-tasks"
            scores[label]["conditions"] += [f"trained on {seen} of these {len(chosen)} tasks"] if trial and trained else []
        elif split == "test" and unseen_tasks(config):
            scores[f"{label}, unseen tasks only"] = restricted(scores[label], unseen_tasks(config))
    return scores


def choose_splits(options: Options, config: dict[str, Any]) -> Sequence[str]:
    chosen = set(chosen_tasks(config, options.tasks))
    if options.split or not is_meta_rl(config):
        return [options.split or "train"]
    if not chosen:
        return SPLITS
    return ["train" if chosen <= set(config["run"]["train_tasks"]) - set(config["run"].get("test_tasks") or []) else "test"]


@command
def main() -> None:
    options = parse_flags(Options, sys.argv[1:], HINTS)
    if (options.run is None) == (options.benchmark is None):
        raise UserError("give either a run folder, or --benchmark to score the reference agents alone")
    if not options.run and (options.script or options.finetune or options.wipe_memory):
        raise UserError("--script, --finetune and --wipe-memory need a run folder; give one in place of --benchmark")
    if options.json:
        check_json_output(options.json, are_scores)
    config = read_config(options.run) if options.run else benchmark_config(str(options.benchmark))
    trial, splits = choose_trial(options, config), choose_splits(options, config)

    torch.set_num_threads(1)
    script, policies = None, {}
    if options.run:
        script = script_of(options.run, config, options.script)
        policies["policy"] = load_agent(script, options.run, config)
        if options.finetune:
            policies["finetuned"] = load_agent(script, options.run, config, finetune=True)
    simulator, scores = Simulator.of(script, options.run, config, options.goal_seed), Scores()
    for split in splits:
        scores |= score_split(split, policies, simulator, trial, options)
    print_scores(scores)
    if options.json:
        write_json(options.json, scores)


if __name__ == "__main__":
    main()

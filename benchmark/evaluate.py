"""Scores a saved policy on its own goals or on fresh ones, beside reference agents if asked.

python benchmark/evaluate.py benchmark/results/mtsac_mt/mt10/seed1 --goal-seed 1000

Flags after -- set the script's own settings for this evaluation, if its make_env reads them: RUN -- --mass-scale 5
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import sys
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from .common import simulator
from .common.errors import UserError, command
from .common.flags import parse_flags
from .common.outputs import check_json_output, write_json
from .common.runs import Config, Record
from .evaluating.loading import open_run
from .evaluating.options import GoalCount, ScoreOptions, Seed
from .evaluating.overrides import read_overrides
from .evaluating.problem import SUITES, Problem, clean_refusals, meta_rl
from .evaluating.scoring import print_scores, score_split


class Options(ScoreOptions):
    __doc__ = __doc__
    run: Annotated[Positional[Path | None], arg(metavar="RUN", help="a run folder")] = None  # type: ignore[assignment]
    benchmark: str | None = None  # in place of a run: score only the reference agents, on a benchmark or one task
    reference: tuple[Literal["expert", "random"], ...] = ()  # agents to score beside the policy
    tasks: tuple[str, ...] = ()  # score only these of the run's tasks; for meta-RL, any tasks
    goal_seed: Seed | None = None  # selects the goals; by default the run's own
    goals: GoalCount | None = None  # goals per task; by default 50, or 40 under the official protocol
    split: Literal["train", "test"] | None = None  # meta-RL: the split to score; by default both
    protocol: Literal["trial", "official"] | None = None  # meta-RL: which episodes count; by default the run's protocol
    finetune: bool = False  # meta-RL, official protocol: also score the agent that takes gradient steps while it adapts
    rehearse: bool = False  # meta-RL, official protocol: as a control, also score that agent with no gradient steps
    wipe_memory: bool = False  # meta-RL: as a control, score the agent with no episodes to adapt on


def are_scores(content: dict) -> bool:
    return {isinstance(entry, dict) and {"by_task", "goal_seed"} <= entry.keys() for entry in content.values()} == {True}


def choose_splits(options: Options, problem: Problem) -> list[str]:
    run = problem.config.run
    if not problem.is_meta_rl and (options.protocol or options.split or options.finetune or options.wipe_memory):
        raise UserError("--protocol, --split, --finetune and --wipe-memory are for meta-RL, not multi-task; leave them out")
    if options.split or not problem.is_meta_rl:
        return [options.split or "train"]
    if not options.tasks:
        return ["test", "train"]  # the test split may be refused, so it comes first
    return ["train" if set(map(str.lower, options.tasks)) <= set(run.train_tasks) - set(run.test_tasks) else "test"]


@command
@clean_refusals()
def main() -> None:
    argv = sys.argv[1:]
    end = argv.index("--") if "--" in argv else len(argv)
    options, settings = parse_flags(Options, argv[:end], "see --help. A script's own settings go after --"), argv[end + 1 :]
    if (options.run is None) == (options.benchmark is None):
        raise UserError("give either a run folder, or --benchmark to score the reference agents alone")
    check_json_output(options.json, are_scores, options.run)
    policies = {}
    if options.run:
        problem, policies["policy"] = open_run(options.run, options.script)
    elif options.script or options.finetune or options.rehearse or options.wipe_memory or settings:
        raise UserError("--script, settings and the flags that change the agent need a run folder in place of --benchmark")
    else:
        name = str(options.benchmark).lower()
        tasks = Record(train_tasks=SUITES.get(name, [name]), test_tasks=meta_rl.TEST_SUITES.get(name, []))
        problem = Problem(Config(benchmark=name, goal_seed=42, run=tasks), simulator)
        options.reference = options.reference or ("expert", "random")
    if settings:
        problem.overrides |= read_overrides(problem, settings, options.tasks)
    options.goal_seed = problem.config.goal_seed if options.goal_seed is None else options.goal_seed
    options.protocol = options.protocol or problem.config.settings.get("protocol")
    if options.run and options.protocol == "trial" and problem.adapts_once:
        raise UserError("this agent learns only in adapt(), which a trial never calls; use --protocol official")
    if (options.finetune or options.rehearse) and options.protocol != "official":
        raise UserError("--finetune and --rehearse prepare for scored episodes without rewards; add --protocol official")
    if options.run and options.finetune:
        _, policies["finetuned"] = open_run(options.run, options.script, finetune=True)
    if options.run and options.rehearse:
        _, policies["rehearsed"] = open_run(options.run, options.script, finetune=True, finetune_updates=0)
    scores: dict[str, dict] = {}
    for split in choose_splits(options, problem):
        scores = score_split(split, policies, problem, options) | scores
    print_scores(scores)
    write_json(options.json, scores)


if __name__ == "__main__":
    main()

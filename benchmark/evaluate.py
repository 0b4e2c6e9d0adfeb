"""Scores a saved policy, or an agent from outside, beside reference agents if asked.

python benchmark/evaluate.py benchmark/results/mtsac_mt/mt10/seed1 --goal-seed 1000

python benchmark/evaluate.py model.zip --agent my_agent.py --benchmark mt10 --out runs/mine/seed1

Flags after -- set the script's own settings for this evaluation, if its make_env reads them: RUN -- --mass-scale 5
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import sys
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from .common.errors import UserError, command
from .common.files import Json
from .common.flags import parse_flags, split_at_dashes, whole
from .common.outputs import check_json_output, print_rates, write_json
from .common.runs import GOALS_PER_TASK
from .common.simulator import VectorEnv
from .common.tables import Estimate, Table
from .evaluating import folder
from .evaluating.agents import CheckedAgent, check_references, reference_agent
from .evaluating.conditions import policy_notes, reference_notes
from .evaluating.loading import load_run
from .evaluating.options import (
    HORIZON,
    MOST_ADAPTATION_EPISODES,
    REFERENCES,
    AgentOptions,
    GoalCount,
    JsonPath,
    Steps,
    check_numbers,
)
from .evaluating.overrides import read_overrides
from .evaluating.problem import Problem, clean_refusals, task_name
from .evaluating.scoring import OFFICIAL_GOALS, Scorer, restricted
from .evaluating.subjects import Subject, check_unseen, checked, load_mean_twin, open_subject

# Flags, by what they need.
FOR_META_RL = ("protocol", "split", "finetune", "rehearse", "wipe_memory", "adaptation_episodes")
FOR_A_RUN = ("finetune", "rehearse", "inner_steps")
FOR_A_POLICY = ("wipe_memory", "adaptation_episodes")
FOR_OUTSIDE_AGENTS = ("out", "name", "env_steps")


class Options(AgentOptions):
    __doc__ = __doc__

    goals: GoalCount | None = None  # goals per task; by default 50, or 40 under the official protocol
    episode_length: Steps = HORIZON  # steps in a scored episode
    split: Literal["train", "test"] | None = None  # meta-RL: the split to score; by default both
    finetune: bool = False  # meta-RL, official protocol: also score the agent that takes gradient steps while it adapts
    rehearse: bool = False  # meta-RL, official protocol: as a control, also score that agent with no gradient steps
    wipe_memory: bool = False  # meta-RL: as a control, score the agent with no episodes to adapt on
    adaptation_episodes: tuple[int, ...] = ()  # meta-RL: score the agent after each of these numbers of episodes
    inner_steps: Annotated[int, whole(1, 10)] | None = None  # MAML: adapt by this many steps, and not the run's own number
    json: JsonPath = None  # type: ignore[assignment]
    out: Path | None = None  # with --benchmark: write a new folder, which report.py reads like a run of seed --seed
    name: str | None = None  # with --out: the agent's name in reports; by default its file's
    env_steps: Annotated[int, whole(0, 10**15)] | None = None  # with --benchmark: the steps that the agent was trained for


def refuse_any(options: Options, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(options, name) != Options.model_fields[name].default:
            raise UserError(f"--{name.replace('_', '-')} {reason}")


def check_options(options: Options) -> None:
    """As far as that is possible before anything is loaded."""
    check_numbers("--adaptation-episodes", options.adaptation_episodes, MOST_ADAPTATION_EPISODES)
    if options.name and not options.out:
        raise UserError("--name is the agent's name in the folder of --out; add --out")
    if options.benchmark is None:
        if options.run and not options.agent:
            refuse_any(
                options, FOR_OUTSIDE_AGENTS, "is for --benchmark; report.py reads a run as it is, and --json saves scores"
            )
        return
    refuse_any(options, FOR_A_RUN, "needs a run folder in place of --benchmark")
    if not options.agent:
        refuse_any(options, FOR_A_POLICY, "needs a run folder, or --agent FILE")
        if options.out and len(options.reference) != 1:
            raise UserError("--out holds one agent's scores; add --agent FILE, --agent expert or --agent random")
    if options.out:
        folder.check_out_folder(options.out)
    if options.out and options.split == "train":
        raise UserError("a meta-RL result is its test split's, so --out needs that; leave --split train out")


def may_replace(content: Json, options: Options) -> bool:
    """Whether an existing --json holds scores, and no other outside agent's."""
    for entry in content.values():
        if not isinstance(entry, dict) or not {"by_task", "goal_seed"} <= entry.keys():
            return False
        outside = entry.get("agent") or {}
        if not isinstance(outside, dict) or outside.get("file") != options.agent:
            return False
        if options.agent and outside.get("path") != (options.run and str(options.run)):
            return False
    return bool(content)


def load_policies(subject: Subject, options: Options) -> dict[str, CheckedAgent]:
    problem = subject.problem
    policies = {"policy": subject.policy} if subject.policy else {}
    if subject.run and options.inner_steps:
        if problem.script is None or "inner_steps" not in vars(problem.script.Args()):
            raise UserError("--inner-steps is for runs of maml_trpo_ml.py, under today's script; leave it out")
        policies["policy"] = checked(load_run(subject.run, options.script, inner_steps=options.inner_steps).agent, problem)
        problem.overrides["inner_steps"] = options.inner_steps
    if subject.run is None or not (options.finetune or options.rehearse):
        return policies
    if not problem.rules(options.protocol)["blind"]:
        raise UserError("--finetune and --rehearse prepare for scored episodes without rewards; add --protocol official")
    if options.finetune:
        policies["finetuned"] = checked(load_run(subject.run, options.script, finetune=True).agent, problem)
    if options.rehearse:
        policies["rehearsed"] = checked(
            load_run(subject.run, options.script, finetune=True, finetune_updates=0).agent, problem
        )
    return policies


def choose_splits(problem: Problem, options: Options) -> list[str]:
    if not problem.is_meta_rl:
        return ["train"]
    if options.split:
        return [options.split]
    if not options.chosen_tasks():
        return ["test", "train"]  # the test split may be refused, so it comes first
    record = problem.config.run
    only_for_training = set(record.train_tasks) - set(record.test_tasks)
    if set(map(task_name, options.tasks)) <= only_for_training and not options.out:
        return ["train"]
    return ["test"]


class Variation(NamedTuple):
    """One score of a meta-RL policy."""

    adaptation_episodes: int | None  # None for the protocol's own number
    suffix: str  # of its label


def variations(options: Options) -> list[Variation]:
    """A folder's result is always the protocol's own score, so with --out the others come beside it."""
    counts = {*options.adaptation_episodes, *([0] if options.wipe_memory else [])}
    if options.wipe_memory and not options.adaptation_episodes and not options.out:
        return [Variation(0, "")]
    curve = [Variation(count, f", after {count} episode{'' if count == 1 else 's'}") for count in sorted(counts)]
    if options.out or not curve:
        return [Variation(None, ""), *curve]
    return curve


class SplitEvaluation:
    """Scores every agent on one split. Multi-task problems have only the train split."""

    def __init__(self, subject: Subject, split: str, options: Options) -> None:
        self.subject = subject
        self.problem = subject.problem
        self.split = split
        self.options = options
        self.goal_seed = self.problem.config.goal_seed if options.goal_seed is None else options.goal_seed
        self.goals = self.problem.goals(options.chosen_tasks(), self.goal_seed, split)
        self.count = options.goals or self._usual_count()
        self.entries: dict[str, Json] = {}  # by label
        check_references(options.reference, list(self.goals))
        if split == "test":
            check_unseen(subject, list(self.goals))

    def _usual_count(self) -> int:
        if not self.problem.is_meta_rl:
            return GOALS_PER_TASK
        if self.subject.policy:
            is_official = self.problem.rules(self.options.protocol)["blind"]
        else:
            is_official = self.options.protocol == "official"
        return OFFICIAL_GOALS if is_official else GOALS_PER_TASK

    def score(self, policies: dict[str, CheckedAgent]) -> dict[str, Json]:
        options = self.options
        notes = policy_notes(self.problem, self.goals, self.count, self.split, self.goal_seed, bool(options.tasks))
        with self.problem.workers() as workers:
            scorer = Scorer(VectorEnv(workers), self.goals, self.count, options.episode_length)
            for name, policy in policies.items():
                if self.problem.is_meta_rl:
                    self._score_trials(scorer, name, policy, notes)
                else:
                    self._add(name, scorer.score_episodes(policy), notes)
            for name in options.reference:
                scores = scorer.score_episodes(reference_agent(name, workers, options.seed))
                self._add(label(name, self.split, self.problem), scores, reference_notes(self.problem))
        return self.entries

    def _score_trials(self, scorer: Scorer, name: str, policy: CheckedAgent, notes: list[str]) -> None:
        for episodes, suffix in variations(self.options):
            rules = self.problem.rules(self.options.protocol, episodes)
            if episodes == 0:
                mean_twin = load_mean_twin(self.subject, self.options.script) if name == "policy" else None
                scores = scorer.score_unadapted(policy, rules, mean_twin)
            else:
                scores = scorer.score_trials(policy, rules)
            if suffix:
                scores["adaptation_episodes"] = episodes
            self._add(label(name, self.split, self.problem) + suffix, scores, notes)

    def _add(self, label: str, scores: Json, notes: list[str]) -> None:
        record = self.problem.config.run
        entry: Json = scores | {
            "run": self.subject.run,
            "run_id": record.id,
            "env_steps": self.subject.env_steps() if self.subject.run else self.options.env_steps,
            "settings": self.problem.overrides,
            "goal_seed": self.goal_seed,
            "conditions": notes,
        }
        if record.outside:
            entry["agent"] = record.outside
        self.entries[label] = entry

        unseen = [task for task in self.goals if task not in record.trained_tasks()]
        if self.options.chosen_tasks():
            entry["protocol"] += "/chosen-tasks"
        elif self.split == "test" and 0 < len(unseen) < len(self.goals):
            self.entries[f"{label}, unseen tasks only"] = restricted(entry, unseen)


def label(agent: str, split: str, problem: Problem) -> str:
    return f"{agent} {split}" if problem.is_meta_rl else agent


def print_scores(entries: dict[str, Json]) -> None:
    print_rates("Task", {f"{name} (%)": entry["by_task"] for name, entry in entries.items()})
    trials = {name: entry["by_episode"] for name, entry in entries.items() if "by_episode" in entry}
    print_rates("Episode", {f"{name} (%)": dict(enumerate(trial, 1)) for name, trial in trials.items()})
    table = Table(["Agent", "Success (%)", "Return", "Goal seed", "Protocol", "Conditions"], [])
    for name, entry in entries.items():
        ways = [f"{way} actions: {scores['success']:.1%}" for way, scores in entry.get("by_actions", {}).items()]
        conditions = "; ".join(ways + entry["conditions"])
        table.rows.append(
            [name, Estimate(entry["success"]), entry["return"], str(entry["goal_seed"]), entry["protocol"], conditions]
        )
    print(table.terminal(), end="")


def write_folder(out: Path, problem: Problem, entries: dict[str, Json], options: Options) -> None:
    if options.agent:
        agent = "policy"
        outside = dict(problem.config.run.outside or {})
        name = options.name or Path(options.agent).stem
    else:
        agent = options.reference[0]
        outside = {"reference": agent}
        name = options.name or agent
    by_split = {split: entries[label(agent, split, problem)] for split in choose_splits(problem, options)}
    curve = {key: entry for key, entry in entries.items() if "adaptation_episodes" in entry}
    config = folder.describe(problem, outside, name, options.seed)
    folder.write_folder(out, config, folder.result_of(by_split, options.env_steps), curve)
    print(f"Wrote {out}")


@command
@clean_refusals()
def main() -> None:
    words, settings = split_at_dashes(sys.argv[1:])
    options = parse_flags(Options, words, "see --help. A script's own settings go after --")
    check_options(options)
    own_run = None if options.benchmark or options.agent else options.run
    check_json_output(options.json, lambda content: may_replace(content, options), own_run)

    subject = open_subject(options)
    problem = subject.problem
    if not problem.is_meta_rl:
        refuse_any(options, FOR_META_RL, "is for meta-RL, and this problem is multi-task; leave it out")
    if subject.policy is None and not options.reference:
        options.reference = REFERENCES
    if settings:
        problem.overrides |= read_overrides(problem, settings, options.tasks)
    policies = load_policies(subject, options)

    entries: dict[str, Json] = {}
    for split in choose_splits(problem, options):
        entries = SplitEvaluation(subject, split, options).score(policies) | entries
    print_scores(entries)
    if options.out:
        write_folder(options.out, problem, entries, options)
    write_json(options.json, entries)


if __name__ == "__main__":
    main()

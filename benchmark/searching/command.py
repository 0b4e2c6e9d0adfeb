"""Scores the search and its controls on each split, and saves the scores in the run's folder."""

import json
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from ..common.errors import UserError
from ..common.files import RESULT, Json, read_object
from ..common.outputs import check_json_output, print_rates
from ..common.simulator import Goals, VectorEnv
from ..common.tables import Cell, Estimate, Table
from ..evaluating.conditions import scoring_notes
from ..evaluating.options import HORIZON, Flags, GoalCount, JsonPath, Seed, Steps
from ..evaluating.problem import clean_refusals
from ..evaluating.trials import OFFICIAL
from ..launching.folders import write_atomically
from .agent import RandomActionSearch, SkillSearchAgent
from .problems import HiddenGoalProblem, Trained, open_trained, usual_benchmark
from .rules import ALL_RULES, Rule
from .scoring import ADAPTATION_EPISODES, Point, score

USUAL_GOALS = 20
MANY_TASKS = 25  # from this many on, a split gets fewer goals
FEWER_GOALS = 4
DISTURBANCE = 0.2

# The three scored episodes of a trial are alike unless something is random, so some scores rest on one.
SEARCH_POINTS = {
    "skill search": Point(ADAPTATION_EPISODES, OFFICIAL["scored"]),
    "no adaptation": Point(0, 1),
    "disturbed actions": Point(ADAPTATION_EPISODES, OFFICIAL["scored"], DISTURBANCE),
    "after 1 episode": Point(1, 1),
    "after 2 episodes": Point(2, 1),
    "after 5 episodes": Point(5, 1),
}
RANDOM_POINTS = {"random actions": Point(ADAPTATION_EPISODES, 1)}


class SearchOptions(Flags):
    """Which run's policy, and on what."""

    run: Annotated[Positional[Path], arg(metavar="RUN")]  # a multi-task run folder
    benchmark: Literal["ml1", "ml10", "ml25", "ml45"] | None = None  # by default the one whose training tasks the run had
    split: Literal["train", "test"] | None = None  # by default both
    tasks: tuple[str, ...] = ()  # any tasks, in place of the split's; that is the test split, unless --split says otherwise
    goals: GoalCount | None = None  # goals per task; by default 20, or 4 on a split of 25 tasks or more
    goal_seed: Seed | None = None  # selects each task's 50 goals; by default the run's own
    episode_length: Steps = HORIZON  # steps in an episode
    random_actions: bool = True  # also score the control that searches over random actions, which takes the longest
    without: tuple[Rule, ...] = ()  # leave out these rules
    script: str | None = None  # execute this script, and use its agent and make_env; by default one of cleanmeta's own
    json: JsonPath = None  # type: ignore[assignment]

    def splits(self) -> list[str]:
        if self.split:
            return [self.split]
        return ["test"] if self.tasks else ["train", "test"]

    def goal_count(self, tasks: int) -> int:
        return self.goals or (FEWER_GOALS if tasks >= MANY_TASKS else USUAL_GOALS)


def is_ours(content: Json) -> bool:
    return all(isinstance(entry, dict) and "skill_search" in entry for entry in content.values())


class Scoring:
    """One split's scores."""

    def __init__(self, trained: Trained, problem: HiddenGoalProblem, split: str, options: SearchOptions) -> None:
        self.trained = trained
        self.problem = problem
        self.split = split
        self.options = options
        self.goal_seed = problem.config.goal_seed if options.goal_seed is None else options.goal_seed
        own_tasks = problem.config.run.test_tasks if split == "test" else problem.config.run.train_tasks
        self.count = options.goal_count(len(options.tasks or own_tasks))
        self.goals: Goals = problem.split_goals(split, options.tasks, self.goal_seed, self.count)
        is_finished = (options.run / RESULT).exists()
        self.env_steps = read_object(options.run / RESULT).get("env_steps") if is_finished else None

    def own_file(self) -> Path | None:
        """Where report.py finds the scores. Only those under the benchmark's own conditions go there."""
        options = self.options
        is_usual = options.episode_length == HORIZON and self.goal_seed == self.problem.config.goal_seed
        if options.tasks or options.without or self.problem.overrides or not is_usual:
            return None
        return options.run / "scores" / f"skill-search-{self.problem.config.benchmark}-{self.split}-{self.count}-goals.json"

    def play(self) -> dict[str, Json]:
        agents = [(SkillSearchAgent, SEARCH_POINTS)]
        if self.options.random_actions:
            agents.append((RandomActionSearch, RANDOM_POINTS))
        entries = {}
        with self.problem.workers() as workers:
            for kind, points in agents:
                agent = kind(self.trained.policy, self.trained.examples, ALL_RULES - set(self.options.without))
                scores = score(
                    agent, VectorEnv(workers), self.goals, self.count, self.options.episode_length, [*points.values()]
                )
                for name, point in points.items():
                    entries[f"{name}, {self.split}"] = self.entry(name, point, scores[point])
        return entries

    def entry(self, name: str, point: Point, scores: Json) -> Json:
        """The scores, with all that a report needs to know about them."""
        config = self.trained.problem.config
        notes = ["training saw goals and task labels", f"preset {config.preset_summary()}", *config.conditions()]
        notes += [f"without {rule}" for rule in self.options.without]
        return scores | {
            "protocol": scores["protocol"] + ("/chosen-tasks" if self.options.tasks else ""),
            "skill_search": {"benchmark": self.problem.config.benchmark, "split": self.split, "agent": name},
            "adaptation_episodes": point.adaptation_episodes,
            "run_id": config.run.id,
            "env_steps": self.env_steps,
            "settings": self.problem.overrides | ({"without": self.options.without} if self.options.without else {}),
            "goal_seed": self.goal_seed,
            "conditions": notes + scoring_notes(self.problem),
        }


def prepare_own_file(path: Path, run: Path) -> None:
    try:
        path.parent.mkdir(exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write in {run} ({error.strerror}); give --json a file elsewhere") from None
    check_json_output(path, is_ours, run)


def save(path: Path, entries: dict[str, Json]) -> None:
    write_atomically(path, (json.dumps(entries, indent=1) + "\n").encode())


def add_to(path: Path, entries: dict[str, Json]) -> None:
    """An earlier control stays, if this command did not score it again."""
    has_content = path.is_file() and path.stat().st_size > 0
    save(path, (read_object(path) if has_content else {}) | entries)


def print_scores(entries: dict[str, Json]) -> None:
    by_agent = {entry["skill_search"]["agent"]: entry for entry in entries.values()}
    print_rates("Task", {f"{name} (%)": entry["by_task"] for name, entry in by_agent.items() if "after" not in name})
    rows: list[list[Cell]] = [[label, Estimate(entry["success"]), entry["protocol"]] for label, entry in entries.items()]
    print(Table(["Agent", "Success (%)", "Protocol"], rows).terminal(), end="")
    print("Conditions:", "; ".join(by_agent["skill search"]["conditions"]), end="\n\n", flush=True)


@clean_refusals()
def score_run(options: SearchOptions) -> None:
    trained = open_trained(options.run, options.script)
    problem = HiddenGoalProblem(trained.problem, options.benchmark or usual_benchmark(trained.problem))
    scorings = [Scoring(trained, problem, split, options) for split in options.splits()]  # which refuses before any play
    check_json_output(options.json, is_ours, options.run)
    own_files = [None if options.json else scoring.own_file() for scoring in scorings]
    for path in filter(None, own_files):
        prepare_own_file(path, options.run)

    all_entries: dict[str, Json] = {}
    for scoring, own_file in zip(scorings, own_files, strict=True):
        entries = scoring.play()
        print_scores(entries)
        all_entries |= entries
        if own_file:
            add_to(own_file, entries)
            print(f"Wrote {own_file}")
    if options.json:
        save(options.json, all_entries)

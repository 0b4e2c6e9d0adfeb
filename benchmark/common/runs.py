"""A run's config.json and evaluations, checked as far as the tools rely on them. Other keys are kept as they are."""

import re
import shlex
from pathlib import Path
from statistics import fmean
from typing import Annotated, Self

from pydantic import BaseModel, Field, JsonValue, model_validator

from .errors import UserError, shortened
from .files import CONFIG, DamagedFile, Json, read_object, validated
from .flags import HIGHEST_SEED

RUN_FORMAT = 2
GOALS_PER_TASK = 50
SPLITS = ("train", "test")
GOAL_COUNT = re.compile(r"(\d{1,9})-goals/")  # in a protocol's name
TRIAL_SHAPE = re.compile(r"last-(?P<scored>\d{1,9})-of-(?P<played>\d{1,9})-episodes")  # in a meta-RL protocol's name

# A resumed run may change the free settings. Of these, only the result settings can change its score.
RESULT_SETTINGS = {"total_timesteps", "final_eval_goals", "eval_episode_length", "protocol"}
FREE_SETTINGS = RESULT_SETTINGS | {"config", "run_dir", "exp_name", "checkpoint_seconds", "eval_every", "eval_goals"}
FREE_SETTINGS |= {"device", "compile", "num_workers", "torch_threads", "track", "wandb_project_name", "wandb_entity"}
FREE_SETTINGS |= {"save_every"}

Rate = Annotated[float, Field(ge=0, le=1)]
Trial = Annotated[list[Rate], Field(max_length=1000)]  # success in each episode


class Open(BaseModel, extra="allow", strict=True):
    """A JSON object that may have more keys than those which are declared."""

    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)  # which also limits how deeply they nest


class Lineage(Open):
    """What a run trained on, and the run that it started from."""

    train_tasks: list[str] = []
    parent: "Parent | None" = None

    def ancestors(self) -> list["Parent"]:
        """The runs that a warm start descends from, nearest first."""
        if self.parent is None:
            return []
        return [self.parent, *self.parent.ancestors()]

    def trained_tasks(self) -> set[str]:
        """Those that the run or any ancestor trained on. No other task may be called unseen."""
        return {task for run in [self, *self.ancestors()] for task in run.train_tasks}


class Parent(Lineage):
    """The run that --init-from named."""

    path: str = ""
    env_steps: int | None = None
    policy_sha256: str | None = None
    benchmark: str | None = None
    goal_seed: int | None = None
    train_goals: int | str | None = None


class Stage(Open):
    """What trained a run, from the start or from a resume on."""

    sha256: str | None = None
    environment: str | None = None
    training_environment: str | None = None
    versions: dict[str, str | None] = {}


class Record(Stage, Lineage):
    """What a script writes under `run`."""

    id: str | None = None
    outside: dict[str, JsonValue] | None = None  # in a folder of `evaluate.py --out`, the agent that it scored
    script: str = ""
    script_sha256: str | None = None
    train_tasks: list[str]
    test_tasks: list[str] = []
    goals_sha256: str | None = None
    environment_sha256: str | None = None
    repeatable: bool = True
    departures: dict[str, JsonValue] = {}
    method: dict[str, JsonValue] = {}
    code: list[Stage] = []

    def history(self, name: str) -> list[str]:
        """Each changed `environment` or `training_environment` that the run has had."""
        descriptions = [getattr(stage, name) for stage in [*self.code, self]]
        return list(dict.fromkeys(filter(None, descriptions)))


class Config(Open):
    """A run's settings, and its record."""

    benchmark: str
    exp_name: str = "run"
    preset: str = ""
    seed: int = 0
    goal_seed: int = Field(42, ge=0, le=HIGHEST_SEED)
    tasks: list[str] = []
    reward_function_version: str = "v2"
    train_goals: int | str = GOALS_PER_TASK
    run: Record

    @property
    def settings(self) -> Json:
        return {name: value for name, value in self if name != "run"}

    def conditions(self) -> list[str]:
        """Where the run's training leaves the standard benchmark. These are named beside its results."""
        named = {
            "outside agent": self.run.outside is not None,
            "warm start": self.run.parent,
            "goal shown": self.settings.get("show_goal"),
            "changed make_env": self.run.history("environment"),
            "changed training_env": self.run.history("training_environment"),
            f"{shortened(self.reward_function_version)} rewards": self.reward_function_version != "v2",
            f"{shortened(self.train_goals)} training goals": self.train_goals not in (1, GOALS_PER_TASK),
            "1 training goal": self.train_goals == 1,
        }
        return [name for name, applies in named.items() if applies]

    def preset_summary(self) -> str:
        summary = shortened(self.preset)
        if self.settings.get("rescue"):  # it learns from the success flag
            summary += " with rescue"
        if self.settings.get("success_bonus"):
            summary += " with a success bonus"
        if self.run.departures:
            summary += f", departing in {shortened(', '.join(self.run.departures), 200)}"
        return summary


class Scores(Open):
    """A multi-task evaluation, or one split of a meta-RL one."""

    success: Rate
    by_task: dict[str, Rate] = Field(min_length=1, max_length=200)
    by_goal: dict[str, list[Rate | bool]] = {}  # older runs lack it
    by_episode: Trial = []
    by_task_and_episode: dict[str, Trial] = {}
    protocol: str = ""

    @model_validator(mode="after")
    def check_trials(self) -> Self:
        lengths = {task: len(trial) for task, trial in self.by_task_and_episode.items()}
        if lengths and lengths != dict.fromkeys(self.by_task, len(self.by_episode)):
            raise ValueError("by_task_and_episode must hold every task and episode")
        return self

    def restricted(self, tasks: list[str]) -> "Scores":
        """The success rates, as if only these tasks had been played."""
        by_task = {task: self.by_task[task] for task in tasks}
        trials = {task: trial for task, trial in self.by_task_and_episode.items() if task in by_task}
        by_episode = [fmean(episode) for episode in zip(*trials.values(), strict=True)]
        return Scores(
            success=fmean(by_task.values()),
            by_task=by_task,
            by_goal={task: goals for task, goals in self.by_goal.items() if task in by_task},
            by_episode=by_episode,
            by_task_and_episode=trials,
            protocol=self.protocol,
        )

    def goals_per_task(self) -> int | None:
        """None if the protocol's name does not say."""
        count = GOAL_COUNT.search(self.protocol)
        return int(count[1]) if count else None

    def unscored_episodes(self) -> int | None:
        """How many episodes of a meta-RL trial came before the scored ones."""
        trial = TRIAL_SHAPE.search(self.protocol)
        return int(trial["played"]) - int(trial["scored"]) if trial else None


class Evaluation(Scores):
    """A line of evals.jsonl, or result.json. Only meta-RL has splits, and only a finished continual run a sequence."""

    env_steps: int = Field(ge=0, le=10**18)
    wall_seconds: float = Field(ge=0, le=1e18)
    train: Scores | None = None
    test: Scores | None = None
    labels: int | None = Field(None, ge=0, le=10**18)  # this and the next are those of a run that learns from preferences
    reward_accuracy: Rate | None = None
    sequence: list[str] = []  # the next four have an item for each of its stages
    by_stage: Trial = []
    when_learned: Trial = []
    learning_curves: list[Trial] = []
    curves_alone: list[Trial] = []

    @model_validator(mode="after")
    def check_stages(self) -> Self:
        if not self.sequence:
            return self
        stage_counts = {len(self.by_stage), len(self.when_learned), len(self.learning_curves)}
        if self.curves_alone:
            stage_counts.add(len(self.curves_alone))
        has_every_stage = stage_counts == {len(self.sequence)}
        curve_lengths = {len(curve) for curve in self.learning_curves + self.curves_alone}
        if not has_every_stage or len(curve_lengths) > 1 or 0 in curve_lengths:
            raise ValueError("every stage of the sequence needs its scores and its curve")
        return self


def read_config(folder: Path) -> Config:
    path = folder / CONFIG
    if not path.is_file():
        raise DamagedFile(f"{folder} is not a run folder: it has no {CONFIG}; give the folder of one seed")
    content = read_object(path)
    match content:
        case {"run": {"format": int(found)}} if found > RUN_FORMAT:
            raise DamagedFile(f"{path} has format {shortened(found)}, and this cleanmeta reads {RUN_FORMAT}; update cleanmeta")
        case {"run": {"format": int(found)}} if found < RUN_FORMAT:
            raise UserError(f"{folder} has an older format; run: python benchmark/upgrade.py {shlex.quote(str(folder))}")
        case {"run": {"format": int()}}:
            return validated(Config, content, path)
    raise DamagedFile(f"{path} has no valid run.format")

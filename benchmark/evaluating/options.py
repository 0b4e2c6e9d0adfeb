"""The flags that the tools which play a policy have in common. They are read before MuJoCo is imported."""

import warnings
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, field_validator, model_validator
from tyro.conf import Positional, arg

from ..common.errors import UserError, shortened
from ..common.flags import HIGHEST_SEED, whole
from ..common.runs import GOALS_PER_TASK

Reference = Literal["expert", "random"]

HORIZON = 500
MOST_ADAPTATION_EPISODES = 100
REFERENCES: tuple[Reference, ...] = ("expert", "random")
OPEN_BENCHMARKS = ("mt1", "mt-custom", "ml1", "ml-custom")  # --tasks says what these consist of

Seed = Annotated[int, whole(0, HIGHEST_SEED)]
Steps = Annotated[int, whole(1, HORIZON)]
GoalCount = Annotated[int, whole(1, GOALS_PER_TASK)]
EpisodeCount = Annotated[int, whole(0, MOST_ADAPTATION_EPISODES)]
JsonPath = Annotated[Path | None, arg(help="also write the results to this file")]

warnings.filterwarnings("ignore", 'Field name "json"')  # it hides a deprecated method of pydantic's


def check_numbers(flag: str, numbers: tuple[int, ...], highest: int) -> None:
    """For a flag that takes several, since tyro would not say what is wrong with them."""
    for number in numbers:
        if not 0 <= number <= highest:
            raise UserError(f"{flag} takes whole numbers from 0 to {highest}, not {shortened(number)}")


class Flags(BaseModel):
    """A tool's flags."""

    @field_validator("*")
    @classmethod
    def expand_home(cls, value: object) -> object:
        """A shell leaves the ~ of --out=~/videos as it is."""
        return value.expanduser() if isinstance(value, Path) else value


class AgentOptions(Flags):
    """Which agent plays, and on what."""

    run: Annotated[Positional[Path | None], arg(metavar="RUN")] = None  # a run folder; with --agent, the path that it loads
    script: str | None = None  # execute this script, and use its agent and make_env; by default one of cleanmeta's own
    agent: str | None = None  # in place of a run: a Python file that defines load_agent(path), or expert, or random
    benchmark: str | None = None  # in place of a run: a benchmark or one task; or mt1, ml1 or mt-custom, with --tasks
    reference: tuple[Reference, ...] = ()  # Meta-World's scripted policies, or uniform actions
    tasks: tuple[str, ...] = ()  # only these of the tasks; for meta-RL, any tasks
    goal_seed: Seed | None = None  # selects each task's 50 goals; by default the run's own, or 42
    protocol: Literal["trial", "official"] | None = None  # meta-RL: which episodes count; by default the run's, or official
    seed: Seed = 0  # seeds any noise, the random agent and an outside agent

    @model_validator(mode="after")
    def normalise(self) -> Self:
        if self.agent in REFERENCES:
            self.reference = (self.agent, *self.reference)  # type: ignore[assignment]
            self.agent = None
        self.reference = tuple(dict.fromkeys(self.reference))
        if self.benchmark is not None:
            self.benchmark = self.benchmark.strip().lower()
        return self

    def chosen_tasks(self) -> tuple[str, ...]:
        """Those that are played in place of the benchmark's own."""
        return () if self.benchmark in OPEN_BENCHMARKS else self.tasks


class LatentOptions(Flags):
    """What the tools for TE-PPO's latents share."""

    run: Annotated[Positional[Path], arg(metavar="RUN")]  # a run folder
    script: str | None = None  # execute this script, and use its agent and make_env; by default one of cleanmeta's own
    episode_length: Steps = HORIZON  # steps in a scored episode
    json: JsonPath = None  # type: ignore[assignment]

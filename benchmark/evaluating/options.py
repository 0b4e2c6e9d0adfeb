"""The flags of every tool that plays a run's policy. They are read before MuJoCo is imported."""

import warnings
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel
from tyro.conf import Positional, arg

from ..common.flags import HIGHEST_SEED, whole
from ..common.runs import GOALS_PER_TASK

warnings.filterwarnings("ignore", 'Field name "json"')  # it hides a deprecated method of pydantic's
Seed = Annotated[int, whole(0, HIGHEST_SEED)]
Steps = Annotated[int, whole(1, 500)]
GoalCount = Annotated[int, whole(1, GOALS_PER_TASK)]


class RunOptions(BaseModel):
    run: Annotated[Positional[Path], arg(metavar="RUN")]  # a run folder
    script: str | None = None  # execute this script, and use its agent and make_env; by default one of cleanmeta's own


class ScoreOptions(RunOptions):
    episode_length: Steps = 500  # steps in a scored episode
    json: Annotated[Path | None, arg(help="also write the results to this file")] = None  # type: ignore[assignment]

"""Records a saved policy's episodes as a Minari dataset, under $MINARI_DATASETS_PATH or ~/.minari/datasets.

python benchmark/demonstrations.py benchmark/results/mtsac_mt/mt10/seed1 --dataset-id mt10-v0 --episodes 100
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import hashlib
import importlib.util
import sys
from functools import partial
from typing import Annotated

import numpy as np

from .common.errors import UserError, command
from .common.files import CONFIG, POLICY, read_object
from .common.flags import parse_flags, whole
from .demonstrating.recording import fill_shares, record_episodes
from .evaluating.loading import open_run
from .evaluating.options import GOALS_PER_TASK, RunOptions, Seed, Steps
from .evaluating.problem import Problem, clean_refusals


class Options(RunOptions):
    __doc__ = __doc__
    dataset_id: str  # the name that minari.load_dataset takes, such as mt10-v0
    tasks: tuple[str, ...] = ()  # the tasks to record; by default all that the run was trained on
    episodes: Annotated[int, whole(1, 10**6)] = 100  # episodes in all, shared equally among the tasks
    episode_length: Steps = 500  # steps in an episode
    noise: float = 0.0  # the standard deviation of Gaussian noise on each step's action, up to 10
    successes_only: bool = False  # play on until that many episodes have succeeded, and keep only those
    goal_seed: Seed | None = None  # selects the goals; by default the run's own
    seed: Seed = 0  # the seed of the noise


def provenance(options: Options, problem: Problem, names: list[str]) -> dict:
    made_by = options.model_dump(mode="json") | {"tasks": names, "environment": problem.environment}
    made_by["goal_seed"] = problem.config.goal_seed if options.goal_seed is None else options.goal_seed
    made_by["goal_shown"] = problem.config.settings.get("show_goal", not problem.is_meta_rl)
    made_by["config"] = read_object(options.run / CONFIG)
    made_by["policy_sha256"] = hashlib.sha256((options.run / POLICY).read_bytes()).hexdigest()
    return {"algorithm_name": problem.config.exp_name, "description": f"Episodes of {options.run}", "cleanmeta": made_by}


@command
@clean_refusals()
def main() -> int:
    options = parse_flags(Options, sys.argv[1:])
    if not 0 <= options.noise <= 10:
        raise UserError(f"--noise must be from 0 to 10, not {options.noise}")
    if not all(map(importlib.util.find_spec, ("minari", "h5py"))):
        raise UserError("demonstrations need Minari: pip install 'minari[hdf5]'")
    from .demonstrating.dataset import write_dataset

    problem, agent = open_run(options.run, options.script)
    goals = problem.goals(options.tasks, options.goal_seed)
    if not options.noise and options.episodes > GOALS_PER_TASK * len(goals):
        print(f"warning: a task has {GOALS_PER_TASK} goals, so without --noise some episodes are repeats", file=sys.stderr)
    noise = partial(np.random.default_rng(options.seed).normal, 0, options.noise)
    rows = 1 if problem.is_meta_rl and problem.environment else 50  # a trial that ends early cannot wait for the others
    with problem.envs() as envs:
        play = partial(problem.play, agent, envs, horizon=options.episode_length, noise=noise)
        batches = fill_shares(partial(record_episodes, play, envs), goals, options.episodes, options.successes_only, rows)
        count = write_dataset(options.dataset_id, batches, options.episodes, provenance(options, problem, list(goals)))
    return int(count < options.episodes)


if __name__ == "__main__":
    main()

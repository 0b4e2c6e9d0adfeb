"""Records a saved policy's episodes as a Minari dataset, under $MINARI_DATASETS_PATH or ~/.minari/datasets.

python benchmark/demonstrations.py benchmark/results/mtsac_mt/mt10/seed1 --dataset-id mt10-v0 --episodes 100
"""

if not __package__:
    from _checkout import run_as_module

    run_as_module(__file__)

import hashlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from tqdm import tqdm
from tyro.conf import Positional, arg

from cleanmeta.template import EVAL_ROWS, GOALS_PER_TASK, POLICY

from .common.errors import UserError, command
from .common.flags import HIGHEST_SEED, parse_flags, whole
from .common.runs import is_meta_rl, read_config
from .demonstrating.playing import Demonstration, Player, Quotas
from .evaluating.environments import Simulator, check_environment
from .evaluating.loading import load_agent, script_of
from .evaluating.subsets import chosen_tasks, on_tasks

HINTS = dict.fromkeys(("out", "name"), "use --dataset-id; the variable MINARI_DATASETS_PATH chooses the folder")
HINTS |= dict.fromkeys(("env-id", "env-name", "benchmark"), "a run has its own tasks; choose among them with --tasks")


@dataclass
class Options:
    __doc__ = __doc__

    run: Annotated[Positional[Path], arg(metavar="RUN")]
    """a run folder"""
    dataset_id: str
    """the name that minari.load_dataset takes, such as mt10-v0"""
    tasks: tuple[str, ...] = ()
    """by default all that the run was trained on"""
    episodes: Annotated[int, whole(1, 10**6)] = 100
    """in all, shared equally among the tasks"""
    episode_length: Annotated[int, whole(1, 500)] = 500
    """steps in an episode"""
    noise: float = 0.0
    """the standard deviation of Gaussian noise on each step's action, up to 10"""
    successes_only: bool = False
    """play on until that many episodes have succeeded, and keep only those"""
    goal_seed: Annotated[int | None, whole(0, HIGHEST_SEED)] = None
    """by default the run's own"""
    seed: Annotated[int, whole(0, HIGHEST_SEED)] = 0
    """of the noise"""
    script: str | None = None
    """execute this script, and use its agent and environment; by default cleanmeta's own"""


def provenance(options: Options, simulator: Simulator, names: list[str], environment: str | None) -> dict[str, Any]:
    config = simulator.config
    made_by = asdict(options) | {"run": str(options.run), "tasks": names, "goal_seed": simulator.goal_seed}
    made_by |= {"goal_shown": simulator.shows_goal, "environment": environment, "config": config}
    made_by["policy_sha256"] = hashlib.sha256((options.run / POLICY).read_bytes()).hexdigest()
    description = f"Meta-World episodes of the policy that cleanmeta trained in {options.run}"
    return {"algorithm_name": str(config.get("exp_name")), "description": description, "cleanmeta": made_by}


def with_progress(batches: Iterable[list[Demonstration]], total: int) -> Iterator[list[Demonstration]]:
    with tqdm(total=total, unit=" episodes", leave=False, disable=None) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))


@command
def main() -> int:
    options = parse_flags(Options, sys.argv[1:], HINTS)
    if not 0 <= options.noise <= 10:
        raise UserError(f"--noise must be from 0 to 10, not {options.noise}")
    if not all(map(importlib.util.find_spec, ("minari", "h5py"))):
        raise UserError("demonstrations need Minari: pip install 'minari[hdf5]'")
    from .demonstrating.dataset import dataset_folder, write_dataset

    config = read_config(options.run)
    names = chosen_tasks(config, options.tasks) or config["run"]["train_tasks"]
    folder = dataset_folder(options.dataset_id, options.episodes * options.episode_length)
    torch.set_num_threads(1)
    script = script_of(options.run, config, options.script)
    agent = on_tasks(load_agent(script, options.run, config), config, names)
    simulator = Simulator.of(script, options.run, config, options.goal_seed)
    tasks = simulator.task_set("train", simulator.shows_goal, names)
    check_environment(config, tasks, script_was_named=options.script is not None)

    quotas, about = (
        Quotas(len(names), options.episodes, options.successes_only),
        provenance(options, simulator, names, tasks.description),
    )
    with simulator.envs(tasks, EVAL_ROWS) as envs:
        trial_episodes, rng = config.get("k", 3) if is_meta_rl(config) else 0, np.random.default_rng(options.seed)
        player = Player(agent, envs, tasks, options.episode_length, options.noise, trial_episodes, rng)
        count = write_dataset(folder, options.dataset_id, with_progress(quotas.batches(player), options.episodes), about)
    for name in np.array(names)[quotas.given_up]:
        print(f"warning: gave up on {name}, which failed on {GOALS_PER_TASK} goals in a row", file=sys.stderr)
    if not options.noise and quotas.played.max() > GOALS_PER_TASK:
        print(f"warning: a task has {GOALS_PER_TASK} goals, so without --noise some episodes are repeats", file=sys.stderr)
    print(f"Wrote {count:,} episodes to {folder}" if count else "No episode succeeded, so nothing was written")
    return int(count < options.episodes)


if __name__ == "__main__":
    main()

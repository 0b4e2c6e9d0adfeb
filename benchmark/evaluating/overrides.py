"""Reads the script's own flags for one evaluation. The agent keeps its settings, so only `make_env`'s have any effect."""

from typing import Any

from ..common.errors import UserError
from ..common.files import Json
from ..common.flags import flag_name
from .problem import Problem


class WatchedArgs:
    """Stands in for a script's `Args`, and notes which settings are read."""

    def __init__(self, args: Any) -> None:
        self.watched_args = args
        self.names_read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.names_read.add(name)
        return getattr(self.watched_args, name)


def flags_by_setting(script: Any, words: list[str]) -> dict[str, str]:
    """Refuses a flag that the script lacks, or that no trained policy can follow."""
    flags = {}
    for word in words:
        if not word.startswith("--"):
            continue
        name = flag_name(word).removeprefix("no-").replace("-", "_")
        if name not in vars(script.Args()):
            raise UserError(f"{script.__file__} has no setting {word}; give --script the script that has")
        if "NETWORK_SETTINGS" in script.__all__ and name in script.NETWORK_SETTINGS:
            raise UserError(f"{word} shapes the networks, so a trained policy cannot be scored with another value")
        flags[name] = word
    return flags


def read_overrides(problem: Problem, words: list[str], tasks: tuple[str, ...]) -> Json:
    script = problem.script
    if script is None:
        raise UserError("settings after -- need a run folder, and a script that has make_env; leave them out")
    flags = flags_by_setting(script, words)
    try:
        parsed = vars(script.parse_args(words))
    except Exception as error:  # each script has its own class of refusals
        raise UserError(error) from None
    overrides = {name: parsed[name] for name in flags}

    args = problem.args(**overrides)
    watched = WatchedArgs(args)
    record = problem.config.run
    for task, goals in problem.goals(tasks or record.train_tasks + record.test_tasks).items():
        with problem.build(task, args) as env, problem.build(task) as trained_in:
            if env.observation_space.shape != trained_in.observation_space.shape:
                raise UserError(f"{' '.join(words)} changes the size of the observations, which shapes the networks")
        problem.check(task, goals[0], watched)
    for name, flag in flags.items():
        if name not in watched.names_read:
            raise UserError(f"{flag} would be ignored: only settings that make_env reads apply to an evaluation")
    return overrides

"""Reads the script's own flags for one evaluation. The agent keeps its settings, so only `make_env`'s have any effect."""

from collections.abc import Sequence
from typing import Any

from ..common.errors import UserError
from ..common.flags import flag_name
from .problem import Problem


class Watched:
    """Stands in for a script's `Args`, and notes which settings are read."""

    def __init__(self, args: Any) -> None:
        self._args, self._read = args, set[str]()

    def __getattr__(self, name: str) -> Any:
        self._read.add(name)
        return getattr(self._args, name)


def read_overrides(problem: Problem, words: list[str], tasks: Sequence[str]) -> dict[str, Any]:
    script = problem.script
    flags = {flag_name(word).removeprefix("no-").replace("-", "_"): word for word in words if word.startswith("--")}
    for name, flag in flags.items():
        if name not in vars(script.Args()):
            raise UserError(f"{script.__file__} has no setting {flag}; give --script the script that has")
        if "NETWORK_SETTINGS" in script.__all__ and name in script.NETWORK_SETTINGS:
            raise UserError(f"{flag} shapes the networks, so a trained policy cannot be scored with another value")
    try:
        overrides = {name: value for name, value in vars(script.parse_args(words)).items() if name in flags}
    except Exception as error:  # each script has its own class of refusals
        raise UserError(error) from None
    watched = Watched(problem.args(**overrides))
    for task, goals in problem.goals(tasks or problem.tasks).items():
        with script.make_env(task, watched) as env, script.make_env(task, problem.args()) as trained_in:
            if env.observation_space.shape != trained_in.observation_space.shape:
                raise UserError(f"{' '.join(words)} changes the size of the observations, which shapes the networks")
        problem.check(task, goals[0], watched)
    if ignored := flags.keys() - watched._read:
        raise UserError(f"{flags[min(ignored)]} would be ignored: only settings that make_env reads apply to an evaluation")
    return overrides

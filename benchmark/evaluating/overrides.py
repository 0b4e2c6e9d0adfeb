"""Reads the script's own flags for one evaluation. The agent keeps its settings, so only `make_env`'s have any effect."""

from typing import Any

from ..common.errors import UserError
from ..common.flags import flag_name
from .problem import Problem


def read_overrides(problem: Problem, words: list[str], tasks: tuple[str, ...]) -> dict[str, Any]:
    script, run = problem.script, problem.config.run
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
    args, read = problem.args(**overrides), set()

    class Watched:  # stands in for the script's Args, and notes which settings are read
        def __getattr__(self, name: str) -> Any:
            read.add(name)
            return getattr(args, name)

    for task, goals in problem.goals(tasks or run.train_tasks + run.test_tasks).items():
        with script.make_env(task, args) as env, script.make_env(task, problem.args()) as trained_in:
            if env.observation_space.shape != trained_in.observation_space.shape:
                raise UserError(f"{' '.join(words)} changes the size of the observations, which shapes the networks")
        problem.check(task, goals[0], Watched())
    if ignored := flags.keys() - read:
        raise UserError(f"{flags[min(ignored)]} would be ignored: only settings that make_env reads apply to an evaluation")
    return overrides

"""Agents as the tools play them: anyone's, behind checks; the two reference agents; and variants of an agent."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from metaworld.evaluation import Timestep

from ..common.errors import UserError, shortened
from ..common.simulator import STOCK_TASKS, Workers

ACTION_DIM = 4
MULTI_TASK_METHODS = ("reset", "eval_action")
ADAPTING_METHODS = ("init", "adapt_action", "step", "adapt")


@contextmanager
def blamed_on(culprit: str) -> Iterator[None]:
    """Turns an error in someone else's code into one message, which says where it was raised."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own_frames = [frame for frame in frames if "site-packages" not in frame.filename]
        frame = (own_frames or frames)[-1]
        place = "" if frame.filename == __file__ else f" at {frame.filename}, line {frame.lineno}"
        raise UserError(f"{culprit} raised {type(error).__name__}{place}: {shortened(error, 600)}") from None


def missing_methods(agent: object, methods: Sequence[str]) -> list[str]:
    return [method for method in methods if not callable(getattr(agent, method, None))]


def checked_actions(returned: Any, count: int, method: str) -> np.ndarray:
    """As the environment plays them: in float32, and clipped."""
    expected = f"it must give an array of shape ({count}, {ACTION_DIM}), with an action for each observation"
    try:
        actions = np.array(np.asarray(returned), float)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"the agent's {method}() gave a {type(returned).__name__} ({shortened(error, 200)}); {expected}"
        ) from None
    if actions.shape != (count, ACTION_DIM):
        found = "None" if returned is None else f"shape {actions.shape}"
        raise UserError(f"the agent's {method}() gave {found}; {expected}")
    if not np.isfinite(actions).all():
        raise UserError(f"the agent's {method}() gave a non-finite action; check its weights, and how it scales observations")
    return actions.clip(-1, 1).astype(np.float32)


class CheckedAgent:
    """An agent of either of Meta-World's kinds. Whatever it does wrong ends the tool with a message that names the method."""

    def __init__(self, agent: Any, tasks: Sequence[str], is_meta_rl: bool) -> None:
        needed = MULTI_TASK_METHODS + ADAPTING_METHODS if is_meta_rl else MULTI_TASK_METHODS
        missing = missing_methods(agent, needed)
        if missing:
            kind = "meta-RL" if is_meta_rl else "multi-task"
            cause = f"load_agent() gave a {type(agent).__name__}, which has no {missing[0]}()"
            raise UserError(f"{cause}; a {kind} benchmark needs an agent with {', '.join(needed)}")
        self.agent = agent
        self.tasks = np.array(tasks)  # in the order of their one-hots

    def _call(self, method: str, *arguments: object) -> Any:
        with blamed_on(f"the agent's {method}()"):
            return getattr(self.agent, method)(*arguments)

    def reset(self, env_mask: np.ndarray) -> None:
        self._call("reset", env_mask.copy())

    def eval_action(self, observations: np.ndarray, tasks: Sequence[str] | None = None) -> np.ndarray:
        """A multi-task agent gets each row's task as a one-hot after the observation."""
        if tasks is not None:
            one_hots = np.array(tasks)[:, None] == self.tasks
            observations = np.hstack([observations, one_hots])
        return checked_actions(self._call("eval_action", observations), len(observations), "eval_action")

    def init(self) -> None:
        self._call("init")

    def adapt_action(self, observations: np.ndarray) -> tuple[np.ndarray, Any]:
        returned = self._call("adapt_action", observations.copy())
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            found = type(returned).__name__
            raise UserError(
                f"the agent's adapt_action() gave a {found}; it must give a pair: the actions, and a dict for step()"
            )
        actions, extras = returned
        return checked_actions(actions, len(observations), "adapt_action"), extras

    def step(self, timestep: Timestep) -> None:
        self._call("step", timestep)

    def adapt(self) -> None:
        self._call("adapt")


class Variant:
    """An agent that is another one, but for the methods that a subclass defines."""

    def __init__(self, agent: Any) -> None:
        self.agent = agent

    def __getattr__(self, name: str) -> Any:
        return getattr(self.agent, name)


class SamplingAgent(Variant):
    """A meta-RL agent that plays its scored episodes with the actions that it explores with."""

    def eval_action(self, observations: np.ndarray) -> np.ndarray:
        actions, _ = self.agent.adapt_action(observations)
        return actions


class NoisyAgent(Variant):
    """Adds Gaussian noise to each step's action."""

    def __init__(self, agent: Any, std: float, seed: int) -> None:
        super().__init__(agent)
        self.std = std
        self.rng = np.random.default_rng(seed)

    def _disturbed(self, actions: np.ndarray) -> np.ndarray:
        noise = self.rng.normal(0, self.std, actions.shape)
        return (actions + noise).clip(-1, 1).astype(np.float32)

    def eval_action(self, *arguments: Any) -> np.ndarray:
        return self._disturbed(self.agent.eval_action(*arguments))

    def adapt_action(self, observations: np.ndarray) -> tuple[np.ndarray, Any]:
        actions, extras = self.agent.adapt_action(observations)
        return self._disturbed(actions), extras


class Reference:
    """An agent with no memory. It is told each row's task, and plays single episodes, also on a meta-RL benchmark."""

    def reset(self, env_mask: np.ndarray) -> None:
        pass


class Expert(Reference):
    """Meta-World's scripted policies. They read the scene and the goal from the environment itself, whatever its wrappers."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers

    def eval_action(self, observations: np.ndarray, tasks: list[str]) -> np.ndarray:
        self.workers.send("expert_actions", tasks)
        actions = self.workers.receive()
        return np.clip([actions[row] for row in range(len(tasks))], -1, 1)


class RandomAgent(Reference):
    """Uniform actions."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def eval_action(self, observations: np.ndarray, tasks: list[str]) -> np.ndarray:
        return self.rng.uniform(-1, 1, (len(observations), ACTION_DIM))


def check_references(names: Sequence[str], tasks: Sequence[str]) -> None:
    own_tasks = [task for task in tasks if task not in STOCK_TASKS]
    if "expert" in names and own_tasks:
        raise UserError(f"Meta-World has no scripted expert for {own_tasks[0]}; leave it out of --tasks")


def reference_agent(name: str, workers: Workers, seed: int) -> Reference:
    return Expert(workers) if name == "expert" else RandomAgent(seed)

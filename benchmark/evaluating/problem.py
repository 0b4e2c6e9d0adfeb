"""The problem that a run is played on: its script's `make_env` under its settings, with its tasks and goals."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import joblib
import numpy as np
from metaworld.evaluation import Timestep
from tqdm import tqdm

from cleanmeta import rl2_transformer_ml as meta_rl

from ..common import simulator
from ..common.errors import UserError
from ..common.runs import Config, Parent

SUITES = simulator.SUITES | meta_rl.SUITES
Goals = dict[str, np.ndarray]  # each task's 50


@contextmanager
def clean_refusals() -> Iterator[None]:
    try:
        yield
    except (simulator.Refusal, FloatingPointError) as error:
        raise UserError(error) from None


class Problem:
    def __init__(self, config: Config, script: Any) -> None:
        self.config, self.script = config, script
        self.is_meta_rl = config.benchmark.startswith("ml")
        self.adapts_once = self.is_meta_rl and "k" not in config.settings  # in adapt(), after the official 10 episodes
        self.trial_episodes = config.settings.get("k", 11) if self.is_meta_rl else 1
        self.overrides: dict[str, Any] = {}  # settings that replace the run's
        self.environment = next(filter(None, map(self.describe_change, config.run.train_tasks + config.run.test_tasks)), None)

    def args(self, **changes: Any) -> Any:
        """Settings that the script no longer has are left out."""
        settings = self.config.settings | self.overrides | changes
        known = vars(self.script.Args()).keys() - {"preset"}
        return self.script.Args(**{name: settings[name] for name in known & settings.keys()})

    def describe_change(self, task: str) -> str | None:
        stock = simulator.lean_env(task if task in SUITES["mt50"] else "reach-v3", self.args().reward_function_version)
        with stock, simulator.build_env(self.script.make_env, task, self.args()) as env:
            is_stock = task in SUITES["mt50"] and simulator.fingerprint(stock) == simulator.fingerprint(env)
        return None if is_stock else f"changed {env}"

    def check(self, task: str, goal: np.ndarray, args: Any) -> None:
        with simulator.build_env(self.script.make_env, task, args) as env:
            simulator.check_env(env, task, goal, self.args(), math.prod(env.observation_space.shape))

    def draw(self, names: Sequence[str], suite: list[str], seed: int, split: str = "train") -> Goals:
        """A suite's tasks draw in turn from one stream. Others start their own, as in ML1, whose test seed is the next."""
        args, stream = self.args(), np.random.RandomState(seed)
        goals = {name: simulator.draw_goals(self.script.make_env, name, args, stream) for name in suite if names}
        for name in set(names) - set(suite):
            stream = np.random.RandomState(seed + 1 if split == "test" else seed)
            goals[name] = simulator.draw_goals(self.script.make_env, name, args, stream)
        return {name: goals[name] for name in names}

    def goals(self, words: Sequence[str] = (), seed: int | None = None, split: str = "train", any_task: bool = False) -> Goals:
        """By default, those of the split's tasks under the run's goal seed. It also checks their environments."""
        own = self.config.run.test_tasks if split == "test" else self.config.run.train_tasks
        if not own:
            raise UserError(f"this run has no {split} split; leave --split out")
        names = [word.lower() if word.lower() in SUITES["mt50"] else word for word in words] or own
        suite = own if self.config.benchmark in SUITES and set(own) & set(names) else []
        goals = self.draw(names, suite, self.config.goal_seed if seed is None else seed, split)
        for name in goals:
            if not (name in own or self.is_meta_rl or any_task):
                raise UserError(f"this multi-task policy has no one-hot for {name}; choose --tasks from {', '.join(own)}")
            self.check(name, goals[name][0], self.args())
        return goals

    def trained_on(self, goals: Goals, count: int) -> int:
        """How many of the tasks' first `count` goals the run or an ancestor trained on."""
        seen = set()
        for run in [Parent(**self.config.settings, train_tasks=self.config.run.train_tasks), *self.config.run.ancestors()]:
            is_suite = run.benchmark in SUITES if run.benchmark else run.train_tasks in SUITES.values()
            names = [name for name in goals if name in run.train_tasks and run.train_goals != "fresh"]
            seed = self.config.goal_seed if run.goal_seed is None else run.goal_seed  # an older record lacks it
            for name, theirs in self.draw(names, run.train_tasks if is_suite else [], seed).items():
                seen |= {(name, *goal) for goal in theirs[: int(run.train_goals or len(theirs))]}
        return sum((name, *goal) in seen for name in goals for goal in goals[name][:count])

    @contextmanager
    def envs(self, make_env: Any = None, parallel: bool = True, **changes: Any) -> Iterator[Any]:
        """Where workers are not forked, they import the script by name, which only cleanmeta's own have."""
        can_import = sys.platform == "linux" or self.script.__name__.startswith("cleanmeta.")
        workers = min(joblib.cpu_count() - 1, 15) if parallel and can_import else 0
        rows = simulator.Simulator(make_env or self.script.make_env, self.script.make_env, self.args(**changes))
        with tqdm(leave=False, disable=None) as bar, closing(simulator.VectorEnv(rows, workers, bar.update)) as envs:
            yield envs

    def play(self, agent: Any, envs: Any, starts: list, horizon: int, noise: Any = np.zeros) -> Iterator[tuple]:
        """Yields each step's observations, actions, rewards and successes; for meta-RL, those of a trial's last episode."""
        labels = [] if self.is_meta_rl else [[task for task, _, _ in starts]]  # each row has a task, a goal and a seed
        if self.is_meta_rl:
            agent.init()
        for episode in range(self.trial_episodes):
            obs = envs.start([(task, goal, seed + 1000 * episode) for task, goal, seed in starts], horizon)
            is_last = episode == self.trial_episodes - 1
            adapting = self.is_meta_rl and not (is_last and self.adapts_once)
            if is_last and self.adapts_once:
                agent.adapt()
            agent.reset(np.ones(len(starts), bool))
            while envs.steps_left.any():
                actions, extras = agent.adapt_action(obs) if adapting else (agent.eval_action(obs, *labels), {})
                actions = (actions + noise(actions.shape)).clip(-1, 1).astype(np.float32)
                envs.step_async(actions)
                next_obs, rewards = envs.step_wait()
                if adapting:
                    agent.step(Timestep(obs, actions, rewards, envs.terminated, envs.steps_left == 0, extras))
                if is_last:
                    yield obs, actions, rewards, envs.succeeding.copy()
                obs = next_obs

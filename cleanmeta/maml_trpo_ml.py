"""MAML with TRPO on Meta-World, in one file. Documentation: docs/maml_pearl.md.

    python cleanmeta/maml_trpo_ml.py --benchmark reach-v3 --preset fast
    python cleanmeta/maml_trpo_ml.py --benchmark ml10

Model-agnostic meta-learning (Finn et al., 2017, arXiv 1703.03400), with TRPO (Schulman et al., 2015, arXiv 1502.05477) as
its outer step. The agent sees no task label and no goal. It adapts by a policy gradient step on a few episodes, and
training looks for the weights from which that step works best. What the paper calls a task is here a pair: one of
Meta-World's tasks, and one of its goals. An iteration draws some pairs, plays each before and after adapting to it, and
takes one trust-region step.

Contents. For the algorithm alone, read 3, 5, 6 and 7.

    1. Settings and presets              Args, preset_settings
    2. The problem and its features      make_env, training_env, extract_features
    3. The policy                        Gaussian, Policy
    4. Episodes                          Episodes, play_episode, RecordingAgent
    5. Advantages                        linear_baseline, advantages, make_batch
    6. MAML's inner and outer steps      inner_loss, inner_step, adapt, outer_losses, meta_update
    7. The agent, and the training loop  Agent, collect, train
    8. Aids, which can be deleted whole  Whitening, AidedPolicy
       Plumbing
"""

import copy
import dataclasses
import difflib
import functools
import gc
import io
import json
import math
import multiprocessing as mp
import os
import pickle
import re
import shlex
import signal
import sys
import threading
import time
import traceback
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack, closing, contextmanager, suppress
from hashlib import sha256
from importlib import metadata
from multiprocessing.connection import Connection
from operator import attrgetter, methodcaller
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, NoReturn, TypedDict

import filelock
import gymnasium
import joblib
import metaworld
import mujoco
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box
from metaworld.evaluation import Timestep
from metaworld.sawyer_xyz_env import SawyerXYZEnv
from numpy import ndarray
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

__all__ = [
    "Args",
    "NETWORK_SETTINGS",
    "adapt",
    "advantages",
    "evaluate",
    "inner_loss",
    "load_agent",
    "main",
    "make_env",
    "meta_update",
    "outer_losses",
    "parse_args",
    "train",
    "training_env",
]

# ======== 1. Settings and presets ========

# --- shared: flag types ---
ACTION_DIM = 4  # the hand's movement in x, y and z, and the gripper

Json = dict[str, Any]  # settings by name, or the content of a JSON file
StateDict = dict[str, Any]  # what torch.save takes: tensors and numbers, nested in dicts
Tensors = dict[str, Tensor]

# Types of flags, with their limits. A flag that you add may be a plain int, float or str.
INTEGER_FLAG = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="INT",
    instance_from_str=lambda words: float(words[0]),  # so that 2e7 is accepted; pydantic then makes it an int
    is_instance=lambda value: True,
    str_from_instance=lambda value: [str(value)],
)
Integer = Annotated[int, INTEGER_FLAG]
CountOrZero = Annotated[Integer, Field(ge=0, le=10**13)]
Count = Annotated[CountOrZero, Field(gt=0)]
Few = Annotated[Count, Field(le=64)]
Many = Annotated[Count, Field(le=1000)]
Width = Annotated[Count, Field(le=8192)]
Seed = Annotated[CountOrZero, Field(le=2**32 - 2)]
Horizon = Annotated[Count, Field(le=500)]
GoalCount = Annotated[Count, Field(le=50)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Discount = Annotated[Fraction, Field(le=0.9999)]
NonNegative = Annotated[float, Field(ge=0, le=2**53)]
Positive = Annotated[NonNegative, Field(gt=0)]
Text = Annotated[str, Field(max_length=4000, pattern=r"^[^\x00-\x1f]+$")]


class Settings(BaseModel, extra="forbid", allow_inf_nan=False):
    """Checks each setting against its type, and refuses a wrong one in a line."""

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise Refusal(explain_bad_setting(error)) from None


# --- end ---

EPISODES_TO_ADAPT = 10  # under Meta-World's protocol; the agent shares them among its inner steps
InnerSteps = Annotated[Count, Field(le=EPISODES_TO_ADAPT)]


class Args(Settings):
    """MAML-TRPO on Meta-World. Steps are summed over all environments. The defaults are `--preset plain`'s on ML10."""

    benchmark: Text = "ml10"  # ml1, ml10, ml25, ml45, or the name of one task
    test_tasks: Annotated[tuple[Text, ...], Field(max_length=64)] = ()  # held-out tasks, in place of the benchmark's
    preset: Literal["plain", "fast", "reference"] = "plain"  # sized for a CPU; with hand-made aids too; or as published
    total_timesteps: Count = 10_000_000  # the budget, rounded up to whole iterations; raising it extends a finished run
    episode_length: Horizon = 500  # steps in a training episode; the agent adapts on this many steps of each episode
    envs_per_task: Many = 1  # goals of each task in an iteration
    eval_every: CountOrZero = 1_000_000  # steps between evaluations; 0 for none but the final one
    eval_goals: GoalCount = 1  # goals per task in those evaluations
    protocol: Literal["official"] = "official"  # score 3 episodes without rewards, after adapting on 10 with them

    # --- shared: flags ---
    tasks: Annotated[tuple[Text, ...], Field(max_length=64)] = ()  # one task, or a custom set in place of the benchmark's
    config: Text | None = None  # a JSON file of settings; it overrides the preset, and flags override it
    seed: Seed = 1  # the training seed
    goal_seed: Seed = 42  # selects each task's 50 goals, as the seed of Meta-World's benchmark classes does
    train_goals: GoalCount | Literal["fresh"] = 50  # how many of each task's goals to train on, or a new one each time
    reward_function_version: Literal["v2", "v1", "sparse"] = "v2"  # Meta-World's rewards, or 10 for each successful step
    final_eval_goals: GoalCount = 50  # goals per task in the final evaluation
    eval_episode_length: Horizon = 500  # steps in an evaluation episode
    exp_name: Text = Path(__file__).stem  # the experiment's name
    run_dir: Text | None = None  # the run's folder, by default a new one under runs/; a run that is there resumes
    checkpoint_seconds: NonNegative = 60.0  # time between checkpoints
    save_every: CountOrZero = 0  # steps between policies that are scored and kept in step-<steps>/; 0 for none
    num_workers: Annotated[Integer, Field(ge=0, le=1024)] | None = None  # extra cores for simulation; by default all
    torch_threads: Many = 1  # threads for learning on the CPU; runs repeat bit for bit only with 1
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d\d?)?)$")] = "auto"  # auto, cpu, cuda or cuda:N
    compile: bool = False  # compile the losses, and on a GPU replay each update as a CUDA graph
    amp: bool = False  # run the networks in bfloat16 while learning
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: Text = "cleanmeta"  # the Weights & Biases project
    wandb_entity: Text | None = None  # the Weights & Biases team
    # --- end ---

    # Data
    adapt_episodes: Few = 5  # episodes on each goal before each of its inner steps, in training
    outer_episodes: Few = 5  # episodes on it after the last, with the adapted weights
    features: Literal["relative", "raw"] = "raw"  # the hand, and the object as seen from it; or the observation
    whiten: bool = True  # decorrelate the features, by the statistics of all that was collected
    show_goal: bool = False  # show the goal to the agent, which makes the score an upper bound
    action_repeat: Horizon = 1  # steps for which each action is held

    # Policy
    width: Width = 64  # units in each of the policy's two hidden layers
    action_std: Positive = 1.0  # the first standard deviation of the policy's Gaussian

    # Advantages
    gamma: Discount = 0.97  # the discount per environment step
    gae_lambda: Fraction = 0.8  # GAE's λ, per action
    bootstrap: bool = True  # at a time limit, count the last reward as going on for ever; otherwise returns end there
    baseline_ridge: Positive = 1.0  # the linear baseline's ridge penalty; with less, it fits the luck of a few episodes
    baseline_reward: bool = True  # the linear baseline also sees the previous reward

    # Updates
    inner_steps: InnerSteps = 1  # gradient steps by which the policy adapts, each on new episodes
    inner_lr: NonNegative = 0.05  # the size of an inner gradient step; with 0 the method is plain TRPO
    first_order: bool = False  # leave out the second derivatives of the inner step
    max_kl: Positive = 0.05  # the limit on the mean KL divergence by which an outer step changes the adapted policies
    cg_steps: Many = 10  # conjugate-gradient steps towards the natural gradient
    damping: Positive = 0.1  # added to the diagonal of the KL divergence's Hessian
    hessian_stride: Many = 5  # that Hessian is estimated from one in this many samples


# Settings that choose among a script's methods. Reports name them.
METHOD_SETTINGS: list[str] = []
# Settings that shape the saved policy.
NETWORK_SETTINGS = ["features", "whiten", "show_goal", "action_repeat", "width"]

FAST_PRESET = {
    "episode_length": 150,
    "adapt_episodes": 3,
    "outer_episodes": 2,
    "features": "relative",
    "whiten": False,
    "action_repeat": 5,
    "gamma": 0.95,
    "gae_lambda": 0.7,
    "baseline_ridge": 1e-5,
    "baseline_reward": False,
    "inner_lr": 0.3,
    "max_kl": 0.05,
    "damping": 0.01,
    "hessian_stride": 1,
}
REFERENCE_PRESET = {  # metaworld-algorithms' MAML-TRPO
    "final_eval_goals": 40,
    "adapt_episodes": 10,
    "outer_episodes": 10,
    "whiten": False,
    "width": 512,
    "gamma": 0.99,
    "gae_lambda": 1.0,
    "bootstrap": False,
    "baseline_ridge": 1e-5,
    "baseline_reward": False,
    "max_kl": 0.01,
    "damping": 1e-5,
    "hessian_stride": 1,
}


def preset_settings(args: Args, num_tasks: int) -> Json:
    """What the chosen preset changes from the defaults in `Args`."""
    is_one_task = num_tasks == 1
    if args.preset == "reference":
        envs_per_task = 10 if is_one_task else math.ceil(20 / num_tasks)
        return {
            **REFERENCE_PRESET,
            "total_timesteps": 2_000_000 * num_tasks,
            "envs_per_task": envs_per_task,
            "inner_lr": 0.1 / (envs_per_task * num_tasks),  # its inner loss is a mean over all pairs
        }
    final_eval_goals = 40 if is_one_task else 10
    if args.preset == "fast":
        return {
            **FAST_PRESET,
            "total_timesteps": 600_000 if is_one_task else 3_000_000,
            "envs_per_task": math.ceil(20 / num_tasks),
            "final_eval_goals": final_eval_goals,
        }
    return {"envs_per_task": math.ceil(10 / num_tasks), "final_eval_goals": final_eval_goals}


# ======== 2. The problem and its features ========


# --- shared: problem ---
def make_env(task: str, args: Args) -> gymnasium.Env:
    """The problem: training, evaluation and every tool play this. Wrap it, or return a stock Meta-World environment."""
    return lean_env(task, args.reward_function_version)


def training_env(task: str, args: Args) -> gymnasium.Env:
    """The place for wrappers that only training should see, such as reward shaping or randomised dynamics."""
    return make_env(task, args)


# --- shared: layout ---
# Meta-World's observation is a frame of 18 numbers, the frame before it, and the goal.
HAND = slice(0, 3)
GRIPPER = slice(3, 4)
ITEM = slice(4, 7)
ITEM_QUAT = slice(7, 11)
SECOND_ITEM = slice(11, 14)
PREVIOUS_FRAME = slice(18, 36)
GOAL = slice(36, 39)
# --- shared: meta-RL features ---
WORKSPACE_CENTRE = np.array([0.0, 0.7, 0.15])  # metres


def extract_features(obs: ndarray, kind: str) -> ndarray:
    """Maps (batch, observation) to (batch, features). The relative features are hand-made, and so part of the method."""
    if kind == "raw":
        return obs
    to_item = obs[:, ITEM] - obs[:, HAND]
    features = [  # each is scaled to a size of about 1
        8 * (obs[:, HAND] - WORKSPACE_CENTRE),
        2 * obs[:, GRIPPER] - 1,
        np.tanh(5 * to_item),
        np.tanh(50 * to_item),  # a close-up
        4 * obs[:, GOAL],  # zeros, without --show-goal
        obs[:, GOAL.stop :],  # whatever a wrapper appends
    ]
    return np.hstack(features)


def count_features(args: Args) -> int:
    blank_obs = np.zeros((1, observation_size(args)))
    return extract_features(blank_obs, args.features).shape[1]


# --- end ---


# ======== 3. The policy. Every pair has its own weights, so each tensor in `weights` has a first axis of pairs. ========


class Gaussian(NamedTuple):
    """A distribution over actions. Its methods give one value per sample, (pairs, samples)."""

    mean: Tensor  # (pairs, samples, 4)
    log_std: Tensor  # (pairs, 1, 4)

    def log_prob(self, action: Tensor) -> Tensor:
        """Less a constant."""
        standardised = (action - self.mean) / self.log_std.exp()
        return (-0.5 * standardised.square() - self.log_std).sum(dim=-1)

    def kl(self, other: "Gaussian") -> Tensor:
        """KL(self ‖ other)."""
        spread = (2 * self.log_std).exp() + (self.mean - other.mean).square()
        by_dimension = other.log_std - self.log_std + spread / (2 * (2 * other.log_std).exp()) - 0.5
        return by_dimension.sum(dim=-1)


LAYER_GAINS = (1, 1, 0.1)  # the small last one starts the mean action near 0


def linear(inputs: Tensor, weights: Tensors, layer: str) -> Tensor:
    """A linear layer on (pairs, samples, inputs), with each pair's own weights."""
    return torch.baddbmm(weights[f"{layer}.bias"][:, None], inputs, weights[f"{layer}.weight"].mT)


class Policy(nn.Module):
    """Two tanh layers and a standard deviation. It holds the unadapted weights θ, and applies any weights of their shapes."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        layers = [
            nn.Linear(self.count_inputs(args), args.width),
            nn.Linear(args.width, args.width),
            nn.Linear(args.width, ACTION_DIM),
        ]
        for layer, gain in zip(layers, LAYER_GAINS, strict=True):
            nn.init.xavier_uniform_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
        self.layers = nn.ModuleList(layers)
        self.log_std = nn.Parameter(torch.full((ACTION_DIM,), math.log(args.action_std)))

    def count_inputs(self, args: Args) -> int:
        return count_features(args)

    def forward(self, obs: Tensor, weights: Tensors) -> Gaussian:
        """`obs` is (pairs, samples, features)."""
        hidden = linear(obs, weights, "layers.0").tanh()
        hidden = linear(hidden, weights, "layers.1").tanh()
        mean = linear(hidden, weights, "layers.2").to(obs.dtype)  # back from bfloat16, under --amp
        return Gaussian(mean, weights["log_std"][:, None])

    def track(self, *batches: "Batch") -> None:
        """Sees an iteration's samples after its update. A policy that normalises its inputs needs them."""


def unadapted(policy: nn.Module, pairs: int) -> Tensors:
    """θ for each pair. These are views, so gradients reach the policy's parameters."""
    return {name: weight.expand(pairs, *weight.shape) for name, weight in policy.named_parameters()}


# ======== 4. Episodes: how training plays them, and how an agent records them ========


# --- shared: episodes of pairs ---
class Episodes(NamedTuple):
    """Some episodes of each pair, which is a task and one of its goals. A step here is one held action."""

    obs: Tensor  # (pairs, episodes, steps + 1, features)
    action: Tensor  # (pairs, episodes, steps, 4) before clipping
    reward: Tensor  # (pairs, episodes, steps) the mean while the action was held; 0 once the episode has ended
    terminated: Tensor  # (pairs, episodes, steps) 1 at a termination, which a time limit is not
    played: Tensor  # (pairs, episodes, steps) 1 until the episode has ended, then 0


def blank_episodes(pairs: int, episodes: int, features: int, args: Args, dtype: torch.dtype = torch.float32) -> Episodes:
    steps = math.ceil(args.episode_length / args.action_repeat)
    return Episodes(
        obs=torch.zeros(pairs, episodes, steps + 1, features, dtype=dtype),
        action=torch.zeros(pairs, episodes, steps, ACTION_DIM, dtype=dtype),
        reward=torch.zeros(pairs, episodes, steps, dtype=dtype),
        terminated=torch.zeros(pairs, episodes, steps, dtype=dtype),
        played=torch.zeros(pairs, episodes, steps, dtype=dtype),
    )


def joined(parts: Sequence[Episodes]) -> Episodes:
    """A copy of all these episodes, one after another within each pair."""
    fields = zip(*parts, strict=True)
    return Episodes(*(torch.cat(field, dim=1) for field in fields))


def play_episode(
    run: "Run", first_obs: ndarray, act: Callable[[Tensor], Tensor], meanwhile: Callable[[], None] | None = None
) -> Episodes:
    """Plays the episodes that have just started. `act` maps features to actions; `meanwhile` runs while workers simulate."""
    args = run.args
    envs = run.envs
    first_features = extract_features(first_obs, args.features)
    episode = blank_episodes(run.num_envs, 1, first_features.shape[1], args)
    obs, action, reward, terminated, played = (field[:, 0].numpy() for field in episode)  # views, which write quicker
    obs[:, 0] = first_features
    for step in range(action.shape[1]):
        is_playing = envs.steps_left > 0
        with torch.no_grad():
            action[:, step] = act(torch.from_numpy(obs[:, step]).to(run.device)).cpu().numpy()
        envs.step_async(action[:, step].clip(-1, 1))
        if meanwhile is not None:
            meanwhile()
        next_obs, mean_reward = envs.step_wait()

        obs[:, step + 1] = extract_features(next_obs, args.features)
        reward[:, step] = mean_reward
        terminated[:, step] = is_playing & envs.terminated
        played[:, step] = is_playing
    return Episodes(*(field.to(run.device) for field in episode))


class FixedNoise:
    """An endless sequence of standard normal vectors. It is the same for every agent, so that scores repeat."""

    def __init__(self, size: int, seed: int) -> None:
        self.stream = np.random.RandomState(seed)
        self.drawn = self.stream.normal(size=(1, size))

    def at(self, places: ndarray) -> Tensor:
        while places.max() >= len(self.drawn):
            self.drawn = np.vstack([self.drawn, self.stream.normal(size=self.drawn.shape)])
        return torch.from_numpy(self.drawn[places])


RECURRENT_INFO_SIZE = ACTION_DIM + 2  # Meta-World's recurrent_info_in_obs appends an action, a reward and a flag


class RecordingAgent:
    """A `metaworld.evaluation.MetaLearningAgent` that keeps its episodes in `seen`. A subclass has `choose` and `adapt`.

    Each row of a batch is a trial of its own. In float64, an action does not depend on the rest of its batch.
    """

    def __init__(self, args: Args) -> None:
        self.args = args
        self.task_names = task_names(args)
        self.observation_size = observation_size(args)
        self.feature_size = count_features(args)
        self.noise = FixedNoise(ACTION_DIM, seed=0)
        self.init()

    def choose(self, features: Tensor, exploring: bool) -> Tensor:
        """Actions (rows, 4), before clipping."""
        raise NotImplementedError

    def adapt(self) -> None:
        """Learns from `seen`."""
        raise NotImplementedError

    def init(self, rows: int = 0) -> None:
        """Forgets everything. The next batch of observations begins a trial in each of its rows."""
        self.features = np.zeros((rows, self.feature_size))  # on which actions were last chosen
        self.actions = np.zeros((rows, ACTION_DIM))  # those that the rows are holding
        self.steps = np.zeros(rows, int)  # since each row's episode began
        self.explored = np.zeros(rows, int)  # calls of `adapt_action`, which pick the noise
        self.begun = np.zeros(rows, int)  # how many of the episodes in `seen` each row has begun
        self.seen = self.blank(episodes=0)

    def blank(self, episodes: int) -> Episodes:
        return blank_episodes(len(self.steps), episodes, self.feature_size, self.args, torch.float64)

    def reset(self, env_mask: ndarray) -> None:
        """These rows begin an episode, and keep what they have seen and learned."""
        self._expect_rows(len(env_mask))
        self.steps[np.asarray(env_mask, bool)] = 0

    def adapt_action(self, observations: ndarray) -> tuple[ndarray, dict[str, ndarray]]:
        """Sampled actions (rows, 4), for the episodes to adapt on."""
        obs = self._read(observations)
        self.begun += self.steps == 0
        self.explored += 1
        return self._act(obs, exploring=True), {}

    def eval_action(self, observations: ndarray) -> ndarray:
        """Mean actions (rows, 4), for the episodes that are scored."""
        return self._act(self._read(observations), exploring=False)

    def step(self, timestep: Timestep) -> None:
        """Records the outcome of the last call's actions, up to the length of a training episode."""
        while self.begun.max() > self.seen.obs.shape[1]:
            self.seen = joined([self.seen, self.blank(episodes=1)])
        repeat = self.args.action_repeat
        rows = np.flatnonzero((self.begun > 0) & (self.steps <= self.args.episode_length))
        episode = self.begun[rows] - 1
        step, held_before = np.divmod(self.steps[rows] - 1, repeat)
        obs, action, reward, terminated, played = (field.numpy() for field in self.seen)

        is_new = held_before == 0
        obs[rows[is_new], episode[is_new], step[is_new]] = self.features[rows[is_new]]
        action[rows, episode, step] = self.actions[rows]
        played[rows, episode, step] = 1
        has_terminated = np.asarray(timestep.terminated, bool)[rows]
        terminated[rows, episode, step] = has_terminated
        total_reward = reward[rows, episode, step] * held_before + np.asarray(timestep.reward)[rows]
        held = np.where(has_terminated, repeat, held_before + 1)  # steps that a termination cuts off earn 0
        reward[rows, episode, step] = total_reward / held
        self.reset(np.logical_or(timestep.terminated, timestep.truncated))

    def probe(self, history: Tensor, names: Sequence[str]) -> Tensor:
        """The actions on made-up observations (steps, rows, numbers). They show whether other code loads the same policy."""
        never = np.zeros(history.shape[1], bool)
        actions = []
        for obs in history.double().numpy():
            action, extras = self.adapt_action(obs)
            made_up_reward = 10 * obs[:, 0]
            self.step(Timestep(obs, action, made_up_reward, never, never, extras))
            actions.append(action)
        self.adapt()
        actions.append(self.eval_action(obs))
        return torch.tensor(np.array(actions))

    def _expect_rows(self, rows: int) -> None:
        """The first batch after `init` sets the number of trials."""
        if len(self.steps) == 0:
            self.init(rows)
        if rows != len(self.steps):
            raise ValueError(f"the agent holds {len(self.steps)} trials, not {rows}; call init() before a new batch")

    def _read(self, observations: ndarray) -> ndarray:
        """Checks a batch, and drops what Meta-World appends for recurrent policies."""
        obs = np.asarray(observations, float).reshape(len(observations), -1)
        size = self.observation_size
        if obs.shape[1] not in (size, size + RECURRENT_INFO_SIZE):
            raise ValueError(f"expected rows of {size} numbers, not {np.shape(observations)}; for one row, add an axis")
        self._expect_rows(len(obs))
        return obs[:, :size]

    @torch.no_grad()
    def _act(self, obs: ndarray, exploring: bool) -> ndarray:
        """Holds each action for `action_repeat` calls."""
        is_due = self.steps % self.args.action_repeat == 0
        if is_due.any():
            self.features[:] = extract_features(obs, self.args.features)
            chosen = self.choose(torch.tensor(self.features), exploring).numpy()
            self.actions[is_due] = chosen[is_due]
        self.steps += 1
        return self.actions.clip(-1, 1).astype(np.float32)


# --- end ---


# ======== 5. Advantages ========


class Batch(NamedTuple):
    """The samples of each pair's episodes."""

    obs: Tensor  # (pairs, samples, features)
    action: Tensor  # (pairs, samples, 4)
    advantage: Tensor  # (pairs, samples) standardised within each pair
    played: Tensor  # (pairs, samples) 1 for the samples that count, else 0


def pair_means(values: Tensor, played: Tensor) -> Tensor:
    """(pairs, samples) to (pairs,), so that a pair's inner step does not depend on the other pairs."""
    return (values * played).sum(dim=1) / played.sum(dim=1).clamp(min=1)


def at_next_step(values: Tensor) -> Tensor:
    """For each step of (..., steps), the value at the next one. After the last it is 0."""
    return F.pad(values[..., 1:], (0, 1))


def discounted_sums(values: Tensor, discount: float) -> Tensor:
    """For each step of (..., steps), the discounted sum from there on."""
    sums = values.clone()
    for step in reversed(range(values.shape[-1] - 1)):
        sums[..., step] += discount * sums[..., step + 1]
    return sums


def ridge_regression(inputs: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """Each pair's coefficients (pairs, inputs, 1), from inputs (pairs, samples, inputs) and targets (pairs, samples, 1)."""
    identity = torch.eye(inputs.shape[2], dtype=inputs.dtype, device=inputs.device)
    gram = inputs.mT @ inputs + ridge * identity
    moments = inputs.mT @ targets
    coefficients, errors = torch.linalg.solve_ex(gram, moments)
    is_singular = errors != 0  # a tiny ridge is lost in rounding, and its limit is the pseudo-inverse
    coefficients[is_singular] = torch.linalg.pinv(gram[is_singular], hermitian=True) @ moments[is_singular]
    return coefficients


def linear_baseline(episodes: Episodes, returns: Tensor, args: Args) -> Tensor:
    """Each pair's fit of its returns (pairs, episodes, steps) to the features, their squares, and a cubic in time."""
    obs = episodes.obs[:, :, :-1].double().clamp(-10, 10)
    hundreds_of_steps = torch.arange(obs.shape[2], device=obs.device).double() * args.action_repeat / 100
    cubic = torch.stack([hundreds_of_steps**power for power in range(4)], dim=1)
    parts = [obs, obs.square(), cubic.expand(*returns.shape, 4)]
    if args.baseline_reward:
        previous_reward = F.pad(episodes.reward[..., :-1].double(), (1, 0))
        parts.append(10 * previous_reward[..., None])  # scaled up, so that the penalty spares it where rewards are faint
    inputs = torch.cat(parts, dim=3) * episodes.played[..., None]
    inputs = inputs.flatten(1, 2)  # (pairs, samples, inputs)
    coefficients = ridge_regression(inputs, returns.flatten(1)[..., None], args.baseline_ridge)
    return (inputs @ coefficients).view_as(returns)


def advantages(episodes: Episodes, args: Args) -> Tensor:
    """Generalised advantage estimates, (pairs, episodes, steps)."""
    discount = args.gamma**args.action_repeat
    reward = episodes.reward.double() * episodes.played
    if args.bootstrap:  # from the last reward, because the protocol hides an episode's last observation
        is_last = episodes.played - at_next_step(episodes.played)
        is_truncated = is_last - episodes.terminated
        reward = reward + is_truncated * reward * discount / (1 - discount)
    values = linear_baseline(episodes, discounted_sums(reward, discount), args)
    td_errors = reward + discount * at_next_step(values) - values
    return discounted_sums(td_errors, discount * args.gae_lambda)


def make_batch(episodes: Episodes, args: Args) -> Batch:
    played = episodes.played.flatten(1)
    advantage = advantages(episodes, args).flatten(1)
    centred = advantage - pair_means(advantage, played)[:, None]
    std = pair_means(centred.square(), played).sqrt()[:, None]
    return Batch(
        obs=episodes.obs[:, :, :-1].flatten(1, 2),
        action=episodes.action.flatten(1, 2),
        advantage=(centred / (std + 1e-8)).to(played.dtype),
        played=played,
    )


# ======== 6. MAML's inner and outer steps. Each loss has one value per sample, (pairs, samples). ========


def inner_loss(policy: nn.Module, weights: Tensors, batch: Batch) -> Tensor:
    """The policy gradient's loss, -A log π(a|s)."""
    return -batch.advantage * policy(batch.obs, weights).log_prob(batch.action)


def inner_step(policy: nn.Module, weights: Tensors, batch: Batch, args: Args, keep_graph: bool = False) -> Tensors:
    """For every pair, θ' = θ - η∇L(θ). With `keep_graph`, gradients reach θ through ∇L too."""
    loss = pair_means(inner_loss(policy, weights, batch), batch.played).sum()
    is_second_order = keep_graph and not args.first_order
    gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=is_second_order)
    adapted = {}
    for name, gradient in zip(weights, gradients, strict=True):
        adapted[name] = weights[name] - args.inner_lr * gradient
    return adapted


def concatenated(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:  # which needs no copy
        return batches[0]
    return Batch(*(torch.cat(field, dim=1) for field in zip(*batches, strict=True)))


def equal_parts(batch: Batch, count: int) -> list[Batch]:
    """The reverse of `concatenated`."""
    chunks = [field.chunk(count, dim=1) for field in batch]
    return [Batch(*part) for part in zip(*chunks, strict=True)]


def adapt(policy: nn.Module, weights: Tensors, batch: Batch, args: Args, keep_graph: bool = False) -> Tensors:
    """All the inner steps. `batch` has the samples of each in turn, which the weights before that step played."""
    for part in equal_parts(batch, args.inner_steps):
        weights = inner_step(policy, weights, part, args, keep_graph)
    return weights


class OuterLosses(NamedTuple):
    """What TRPO minimises, and what it constrains."""

    surrogate: Tensor
    kl: Tensor

    def means(self, played: Tensor) -> "OuterLosses":
        """Over the samples of each pair, and then over the pairs."""
        return OuterLosses(pair_means(self.surrogate, played).mean(), pair_means(self.kl, played).mean())


def outer_losses(policy: nn.Module, adapted: Tensors, batch: Batch, old: Gaussian) -> OuterLosses:
    """-A π(a|s) / π_old(a|s) and KL(π_old ‖ π), where `old` is the adapted policy that played the batch."""
    new = policy(batch.obs, adapted)
    ratio = (new.log_prob(batch.action) - old.log_prob(batch.action)).exp()
    return OuterLosses(surrogate=-batch.advantage * ratio, kl=old.kl(new))


def flat_gradient(output: Tensor, policy: nn.Module, **options: Any) -> Tensor:
    """The gradient in θ, as one vector."""
    gradients = torch.autograd.grad(output, list(policy.parameters()), **options)
    return torch.cat([gradient.flatten() for gradient in gradients])


@torch.no_grad()
def set_weights(policy: nn.Module, vector: Tensor) -> None:
    parts = vector.split([weight.numel() for weight in policy.parameters()])
    for weight, part in zip(policy.parameters(), parts, strict=True):
        weight.copy_(part.view_as(weight))


def thinned(batch: Batch, stride: int) -> Batch:
    return Batch(*(field[:, ::stride] for field in batch))


def kl_curvature(policy: nn.Module, before: Batch, after: Batch, args: Args) -> Callable[[Tensor], Tensor]:
    """A function that multiplies a vector by the Hessian, in θ, of the KL divergence between adapted policies."""
    before = concatenated([thinned(part, args.hessian_stride) for part in equal_parts(before, args.inner_steps)])
    after = thinned(after, args.hessian_stride)
    adapted = adapt(policy, unadapted(policy, len(before.obs)), before, args, keep_graph=True)
    new = policy(after.obs, adapted)
    old = Gaussian(new.mean.detach(), new.log_std.detach())
    kl = pair_means(old.kl(new), after.played).mean()
    gradient = flat_gradient(kl, policy, create_graph=True)

    def multiply(vector: Tensor) -> Tensor:
        return flat_gradient(gradient @ vector, policy, retain_graph=True) + args.damping * vector

    return multiply


CG_TOLERANCE = 1e-10  # of the squared residual, as a share of the first
BACKTRACK_FACTOR = 0.8  # by which the line search shrinks a step
LINE_SEARCH_TRIES = 15


def conjugate_gradient(multiply: Callable[[Tensor], Tensor], target: Tensor, steps: int) -> Tensor:
    """Solves multiply(x) = target approximately."""
    solution = torch.zeros_like(target)
    residual = target
    direction = target
    for _ in range(steps):
        error = residual @ residual
        if error <= CG_TOLERANCE * (target @ target):
            break
        product = multiply(direction)
        length = error / (direction @ product)
        solution = solution + length * direction
        residual = residual - length * product
        direction = residual + (residual @ residual) / error * direction
    return solution


def meta_update(
    policy: nn.Module, before: Batch, after: Batch, args: Args, losses: Callable[..., OuterLosses] = outer_losses
) -> dict[str, float]:
    """One TRPO step on θ, for the returns after adapting. `before` is for `adapt`, and θ' played `after`. Returns metrics."""
    pairs = len(before.obs)
    start = nn.utils.parameters_to_vector(policy.parameters()).detach()

    # The meta-gradient, which passes through the inner steps
    weights = unadapted(policy, pairs)
    adapted = adapt(policy, weights, before, args, keep_graph=True)
    with torch.no_grad():
        old = policy(after.obs, adapted)
        inner_kl = pair_means(policy(after.obs, weights).kl(old), after.played).mean()
    first_loss = losses(policy, adapted, after, old).means(after.played).surrogate
    gradient = flat_gradient(first_loss, policy)
    metrics = {"losses/inner_kl": inner_kl.item(), "losses/gradient_norm": gradient.norm().item()}

    # The natural gradient, scaled so that the KL divergence would be --max-kl
    multiply = kl_curvature(policy, before, after, args)
    direction = conjugate_gradient(multiply, gradient, args.cg_steps)
    curvature = direction @ multiply(direction)
    full_step = direction * (2 * args.max_kl / (curvature + 1e-12)).sqrt()

    # The line search, which repeats the inner steps each time
    for share in BACKTRACK_FACTOR ** np.arange(LINE_SEARCH_TRIES):
        set_weights(policy, start - share * full_step)
        adapted = adapt(policy, unadapted(policy, pairs), before, args)
        loss, kl = losses(policy, adapted, after, old).means(after.played)
        if loss < first_loss and kl <= args.max_kl:
            return {**metrics, "losses/policy_loss": loss.item(), "losses/kl": kl.item(), "losses/step_share": share}
    set_weights(policy, start)
    return {**metrics, "losses/policy_loss": first_loss.item(), "losses/kl": 0.0, "losses/step_share": 0.0}


# ======== 7. The agent, and the training loop ========


def as_leaves(weights: Tensors) -> Tensors:
    """The same weights, cut from the graph that made them. Only such tensors can be copied."""
    return {name: weight.detach().requires_grad_() for name, weight in weights.items()}


class Agent(RecordingAgent):
    """Explores with its Gaussian's noise, and is scored on its mean. Each `adapt()` is one inner step.

    With more --inner-steps, it takes the others by itself, each time that a row has played its share of the episodes.
    `inference_mode(False)` switches gradients on, whatever the caller has set.
    """

    def __init__(self, policy: Policy, args: Args) -> None:
        self.policy = policy
        super().__init__(args)

    @torch.inference_mode(False)
    def init(self, rows: int = 0) -> None:
        super().init(rows)
        self.weights = as_leaves(unadapted(self.policy, rows))
        self.own_steps_left = np.full(rows, self.args.inner_steps - 1)

    def choose(self, features: Tensor, exploring: bool) -> Tensor:
        mean, log_std = self.policy(features[:, None], self.weights)
        if not exploring:
            return mean[:, 0]
        return mean[:, 0] + log_std[:, 0].exp() * self.noise.at(self.explored)

    def step(self, timestep: Timestep) -> None:
        super().step(timestep)
        has_played_share = (self.steps == 0) & (self.begun == EPISODES_TO_ADAPT // self.args.inner_steps)
        is_due = has_played_share & (self.own_steps_left > 0)
        if is_due.any():
            self.own_steps_left -= is_due
            self.take_inner_step(is_due)

    def adapt(self) -> None:
        self.steps[:] = 0  # an episode that is under way ends here
        if self.seen.played.any():
            self.take_inner_step(np.ones(len(self.steps), bool))
        self.begun[:] = 0

    @torch.inference_mode(False)
    def take_inner_step(self, rows: ndarray) -> None:
        """In the rows of this mask. They then forget their episodes, since a further step needs those of the new weights."""
        self.seen = joined([self.seen])  # a copy, since autograd refuses tensors that were made in inference mode
        adapted = inner_step(self.policy, self.weights, make_batch(self.seen, self.args), self.args)
        with torch.no_grad():
            for name, weight in adapted.items():
                weight[~rows] = self.weights[name][~rows]
        self.weights = as_leaves(adapted)
        for field in self.seen:
            field[rows] = 0
        self.begun[rows] = 0


@torch.inference_mode(False)
def make_agent(weights: StateDict, args: Args, inner_steps: int | None = None) -> Agent:
    """The agent that is evaluated, from the content of policy.pt. It may take other `inner_steps` than in training."""
    if inner_steps is not None:
        args = Args(**{**dict(args), "inner_steps": inner_steps})
    policy = AidedPolicy(args).double()
    policy.load_state_dict(weights["policy"])
    return Agent(policy, args)


def collect(run: "Run", policy: Policy, weights: Tensors, count: int, when: Literal["before", "while", "after"]) -> Batch:
    """Plays `count` episodes of each pair. The first one before adapting draws new goals, and all the others keep them."""

    def act(features: Tensor) -> Tensor:
        mean, log_std = policy(features[:, None], weights)
        action = mean + log_std.exp() * torch.randn_like(mean)
        return action[:, 0]

    task_ids = np.arange(run.num_envs) // run.args.envs_per_task
    episodes = []
    successes = []
    returns = []
    for index in range(count):
        first_obs = run.start_episodes(task_ids, same_goals=when != "before" or index > 0)
        episodes.append(play_episode(run, first_obs, act))
        successes.append(run.envs.solved.mean())
        returns.append(run.envs.returns.mean())
    run.log({f"charts/success_{when}_adapting": np.mean(successes), f"charts/return_{when}_adapting": np.mean(returns)})
    return make_batch(joined(episodes), run.args)


GRAPH_BYTES = 50  # roughly what an update's second derivatives take, for each sample and each unit or feature


def check_update_fits(run: "Run") -> None:
    args = run.args
    samples = run.round_steps // args.action_repeat
    needed = GRAPH_BYTES * samples * (args.width + count_features(args))
    if run.device.type == "cpu" and needed > psutil.virtual_memory().total:
        remedy = "lower --envs-per-task, --inner-steps, --adapt-episodes, --outer-episodes or --width"
        raise Refusal(f"an update needs about {needed / 1e9:,.0f} GB of memory; {remedy}")


def train(args: Args, on_evaluation: Callable[[Json], object] | None = None) -> Json:
    """Trains or resumes one run, and returns the content of its result.json. `on_evaluation` gets each evaluation."""
    args = settle(args)
    episodes_per_pair = args.inner_steps * args.adapt_episodes + args.outer_episodes
    with Run(args, on_evaluation, episodes_per_round=episodes_per_pair) as run:
        check_update_fits(run)
        # For the textbook algorithm, write Policy for AidedPolicy, here and in `make_agent`, and delete section 8.
        # Then train with --no-whiten.
        policy = AidedPolicy(args).to(run.device)
        losses = accelerated(outer_losses, args, run.device)  # the inner step needs second derivatives, which do not compile
        run.keep(policy=policy)  # saved, and restored on resuming

        for _ in run.rounds(policy=policy):  # evaluates, logs and saves between iterations
            weights = unadapted(policy, run.num_envs)
            inner_batches: list[Batch] = []
            for step in range(args.inner_steps):
                inner_batches.append(collect(run, policy, weights, args.adapt_episodes, "while" if step else "before"))
                weights = inner_step(policy, weights, inner_batches[-1], args)
            before = concatenated(inner_batches)
            after = collect(run, policy, weights, args.outer_episodes, "after")
            run.log(meta_update(policy, before, after, args, losses))
            run.log({"charts/action_std": policy.log_std.exp().mean().item()})
            policy.track(before, after)  # only now, since an update needs the policy that played
    print_splits(run.result)
    return run.result


# ======== 8. Aids. Whitening is no part of MAML. The other aids are settings; docs/maml_pearl.md describes each. ========


# --- shared: whitening ---
class Whitening(nn.Module):
    """ZCA whitening by running statistics. It brings out the small difference between an observation's two frames.

    The output is twice as wide as the input: the whitened features z, and a close-up of them, tanh(3z).
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.moments = nn.Buffer(torch.zeros(size + 1, size, dtype=torch.float64))  # E[xxᵀ], then a last row of E[x]
        self.mean = nn.Buffer(torch.zeros(size))
        self.matrix = nn.Buffer(torch.eye(size))

    def track(self, features: Tensor) -> None:
        """Adds (..., features) to the statistics, and recomputes the whitening matrix."""
        rows = features.flatten(0, -2).to(self.moments)
        rows_and_ones = F.pad(rows, (0, 1), value=1)
        new_moments = rows_and_ones.T @ rows / len(rows)
        self.count.add_(len(rows))
        self.moments.lerp_(new_moments, len(rows) / self.count)

        mean = self.moments[-1]
        covariance = self.moments[:-1] - mean.outer(mean)
        variances, axes = torch.linalg.eigh(covariance)
        matrix = (axes * (variances + 1e-6).rsqrt()) @ axes.T  # some features never vary
        self.mean.copy_(mean)
        self.matrix.copy_(F.hardshrink(matrix, 1e-4))  # tiny entries would cause slow denormal numbers

    def forward(self, features: Tensor) -> Tensor:
        device_type = "cuda" if features.is_cuda else "cpu"
        with torch.autocast(device_type, enabled=False):  # bfloat16 would lose the difference between the frames
            white = ((features - self.mean) @ self.matrix).clamp(-5, 5)
        return torch.cat([white, (3 * white).tanh()], dim=-1)


# --- end ---


class AidedPolicy(Policy):
    """Under --whiten, it decorrelates its inputs."""

    def __init__(self, args: Args) -> None:
        super().__init__(args)
        self.whitening = Whitening(count_features(args)) if args.whiten else None

    def count_inputs(self, args: Args) -> int:
        return 2 * count_features(args) if args.whiten else count_features(args)

    def forward(self, obs: Tensor, weights: Tensors) -> Gaussian:
        if self.whitening is not None:
            obs = self.whitening(obs)
        return super().forward(obs, weights)

    def track(self, *batches: Batch) -> None:
        if self.whitening is not None:
            self.whitening.track(torch.cat([batch.obs[batch.played > 0] for batch in batches]))


# ==================== Below this line is plumbing, the same in every script. `make sync` copies it. ====================

# --- shared: settings ---
# A resumed run may change the free settings, because they do not change what it learns. Only some change its result.
RESULT_SETTINGS = {"total_timesteps", "final_eval_goals", "eval_episode_length", "protocol"}
LOGGING_SETTINGS = {"exp_name", "eval_every", "eval_goals", "save_every", "track", "wandb_project_name", "wandb_entity"}
MACHINE_SETTINGS = {"config", "run_dir", "checkpoint_seconds", "device", "compile", "num_workers", "torch_threads"}
FREE_SETTINGS = frozenset({*RESULT_SETTINGS, *LOGGING_SETTINGS, *MACHINE_SETTINGS})
# These name a run. Any other setting that differs from its preset's is a departure.
NAMING_SETTINGS = {"benchmark", "tasks", "test_tasks", "preset", "seed", "goal_seed", "init_from", *METHOD_SETTINGS}


class Refusal(Exception):
    """Bad input, found before any training. Exit code 2."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def explain_bad_setting(error: ValidationError) -> str:
    first = error.errors()[0]
    name = str(first["loc"][0])
    if name in Args.model_fields:
        return f"{flag(name)} {first['input']!r:.80}: {first['msg']}; see --help"
    nearest = difflib.get_close_matches(name[:80], Args.model_fields, n=1)
    remedy = f"did you mean {nearest[0]!r}?" if nearest else "see --help"
    return f"there is no setting {name!r:.80}; {remedy}"


def checked(settings: Json, path: Path | None = None) -> Json:
    """These settings alone, as the types that `Args` declares. `path` is the file that they came from, if any."""
    try:
        return Args(**settings).model_dump(exclude_unset=True)
    except Refusal as refusal:
        raise Refusal(f"in {path}, {refusal}" if path else refusal) from None


def with_preset(settings: Json) -> Args:
    """These settings, with the rest from the preset that they name."""
    args = Args(**settings)
    preset = preset_settings(args, len(task_names(args)))
    return Args(**{**preset, **settings})


def choices_behind(settings: Json) -> Json:
    """Of a run's settings, those that it chose: without the others, its preset gives the same run."""
    whole = dict(with_preset(settings))
    choices = settings
    for name in settings:
        fewer = {other: value for other, value in choices.items() if other != name}
        if name not in NAMING_SETTINGS and dict(with_preset(fewer)) == whole:
            choices = fewer
    return choices


def given_settings(args: Args) -> Json:
    """What the user set: in the --config file, and over that in `args` itself."""
    flags = choose_tasks(checked(args.model_dump(exclude_unset=True)))
    if not args.config:
        return flags
    path = Path(args.config).expanduser()
    content = read_json(path)
    record = content.pop("run", None)
    if not isinstance(record, dict) or "format" not in record:
        return {**choose_tasks(checked(content, path)), **flags}
    # A run's config.json holds its defaults too. They give way to those of another benchmark, preset or method.
    choices = choices_behind(choose_tasks(recorded_settings(path)))
    given = choose_tasks({**choices, **flags})
    folder = existing_run(given)
    if folder is not None:  # one that departs from those defaults is another run, and must not pass for this one
        given.update(with_preset(given).model_dump(include=set(read_config(folder)["run"]["departures"])))
    return given


def existing_run(given: Json) -> Path | None:
    """The folder of --run-dir, if it holds a run."""
    if not given.get("run_dir"):
        return None
    folder = Path(given["run_dir"]).expanduser()
    return folder if (folder / CONFIG).exists() else None


def settings_to_resume(given: Json) -> Json | None:
    """The settings of the run in --run-dir, or None if a new run is to start."""
    folder = existing_run(given)
    if folder is None:
        return None
    own = own_settings(folder)
    is_same_run = all(given[name] == own[name] for name in given if name not in FREE_SETTINGS)
    if is_same_run or has_trained(folder):
        return own
    return None  # a run that never reached a checkpoint gives way to another


def settle(args: Args) -> Args:
    """Fills in every setting. Each of these overrides the ones after it:

    1. what was set in `args`, which for a command line is its flags;
    2. the --config file;
    3. the run in --run-dir, if it resumes. It has every setting, so the list ends here;
    4. the parent of a warm start, for its preset and NETWORK_SETTINGS;
    5. the preset;
    6. the defaults in `Args`.
    """
    given = given_settings(args)
    resumed = settings_to_resume(given)
    if resumed is not None:
        return Args(**{**resumed, **given})
    given = choose_tasks({"benchmark": args.benchmark, **given})
    return with_preset({**parent_settings(given), **given})


def words_by_setting(argv: Sequence[str]) -> dict[str, list[str]]:
    """Each setting's flag and values. Of a repeated flag the last counts. Words before any flag come under ""."""
    name = ""
    words: dict[str, list[str]] = {name: []}
    for word in argv:
        if word.startswith("--") or word == "-h":
            flag_and_value = word.split("=", 1)
            name = flag_and_value[0].lstrip("-").replace("-", "_").removeprefix("no_")
            words[name] = flag_and_value
        else:
            words[name].append(word)
    return words


def respelled(name: str, words: list[str]) -> list[str]:
    """One setting's words as tyro wants them: `--tasks a,b` as `--tasks a b`, and `--amp=False` as `--no-amp`."""
    default = dict(Args()).get(name)
    if isinstance(default, tuple):
        items = re.findall(r"[^\s,\[\]()'\"]+", " ".join(words[1:]))  # between commas, brackets and quotes
        return [words[0], *items]
    if isinstance(default, bool) and len(words) > 1:
        is_true = checked({name: " ".join(words[1:])})[name]
        is_negated = words[0].startswith(("--no-", "--no_"))
        return [flag(name) if is_true != is_negated else flag(f"no_{name}")]
    return words


def describe_limits() -> str:
    """For --help: the flags that take a number, grouped by its limits."""
    flags_by_limits = defaultdict(list)
    for name, schema in Args.model_json_schema()["properties"].items():
        number = schema.get("items", schema.get("anyOf", [schema])[0])  # also within a list, or beside None
        if "maximum" in number:
            if "exclusiveMinimum" in number:
                lowest = f"Above {number['exclusiveMinimum']}, up"
            else:
                lowest = f"From {number.get('minimum', -math.inf)}"
            flags_by_limits[f"{lowest} to {number['maximum']:.10g}"].append(flag(name))
    return "\n".join(f"{limits}: {', '.join(flags)}" for limits, flags in flags_by_limits.items())


def parse_args(argv: Sequence[str] | None = None) -> Args:
    typed = words_by_setting(sys.argv[1:] if argv is None else argv)
    command_line = []
    for name, words in typed.items():
        command_line += respelled(name, words)
    try:
        parsed = tyro.cli(Args, args=command_line)
    finally:  # tyro exits once it has printed the help
        if "help" in typed or "h" in typed:
            print(describe_limits())
    typed_only = Args(**parsed.model_dump(include=set(typed)))  # tyro sets every field, which would hide the preset
    return settle(typed_only)


# --- shared: devices ---
def usable_cores() -> int:
    """Slurm may grant a job fewer cores than it can see."""
    visible = joblib.cpu_count()
    granted = os.environ.get("SLURM_CPUS_PER_TASK", "")
    return min(visible, int(granted)) if granted.isdecimal() else visible


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.removeprefix("cuda:")) if ":" in name else 0
    if index >= torch.cuda.device_count():
        raise Refusal(f"--device {name} is missing; use --device cpu, or a CUDA build of PyTorch")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def accelerated(loss: Callable, args: Args, device: torch.device) -> Callable:
    """`loss` under --amp and --compile."""
    if args.amp:  # a CUDA graph cannot hold autocast's cache
        loss = torch.autocast(device.type, torch.bfloat16, cache_enabled=False)(loss)
    if args.compile:
        loss = torch.compile(loss, fullgraph=True, dynamic=False)
    return loss


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch on a CPU, MuJoCo and the system say so only in their messages."""
    says_so = re.search("allocate memory|out of memory|bad_alloc|can't start new thread", str(error))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or says_so is not None


# --- shared: lean environment ---
# A faster Meta-World. Tests hold it within 1e-9 of the stock one; see docs/simulator.md.
PHYSICS = mujoco.mjtState.mjSTATE_INTEGRATION  # all the state that the next step depends on
MODEL_FIELDS = [name for name in dir(mujoco.MjModel) if re.match("(body|geom|jnt|dof|actuator|eq|pair)_", name)]
OPTION_FIELDS = [f"opt.{name}" for name in dir(mujoco.MjOption) if not name.startswith("_")]
physical_parameters = attrgetter(*MODEL_FIELDS, *OPTION_FIELDS)  # of an MjModel, as a tuple
MOST_SETTLED_STATES = 5_000
GOAL_BOUND = 2  # metres; every goal is well within it


def scalar_tolerance(x: float, bounds: Sequence[float] = (0, 0), margin: float = 0, sigmoid: str = "gaussian") -> float:
    """Meta-World's `tolerance`, for the two sigmoids that its tasks use. Both are 0.1 at a distance of `margin`."""
    distance = max(bounds[0] - float(x), float(x) - bounds[1])
    if distance <= 0:
        return 1.0
    if margin == 0:
        return 0.0
    squared = (distance / float(margin)) ** 2
    if sigmoid == "long_tail":
        return 1 / (9 * squared + 1)
    return 0.1**squared


def vector_norm(x: ndarray, ord: int = 2) -> np.float64:
    """np.linalg.norm, for the short vectors and the one order that Meta-World gives it."""
    return np.float64(math.sqrt(np.asarray(x).dot(x)))


class FastRotation:
    """Stands in for scipy's `Rotation.from_matrix(m).as_quat()`, with its choice of sign and its x, y, z, w order."""

    def __init__(self, matrix: ndarray) -> None:
        self.matrix = matrix

    @classmethod
    def from_matrix(cls, matrix: ndarray) -> "FastRotation":
        return cls(matrix)

    def as_quat(self) -> ndarray:
        (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = self.matrix.tolist()
        trace = xx + yy + zz
        largest = max(xx, yy, zz, trace)  # its formula loses the least to rounding
        if largest == xx:
            quat = (1 - trace + 2 * xx, yx + xy, zx + xz, zy - yz)
        elif largest == yy:
            quat = (xy + yx, 1 - trace + 2 * yy, zy + yz, xz - zx)
        elif largest == zz:
            quat = (xz + zx, yz + zy, 1 - trace + 2 * zz, yx - xy)
        else:
            quat = (zy - yz, xz - zx, yx - xy, 1 + trace)
        return np.array(quat) / math.hypot(*quat)


def stand_in(original: object, **replacements: object) -> SimpleNamespace:
    """An object with the attributes of `original`, some of them replaced."""
    return SimpleNamespace(**{**vars(original), **replacements})


@functools.cache
def with_fast_helpers(method: FunctionType) -> FunctionType:
    """A copy of a method of Meta-World's, in which some global names mean quicker helpers. metaworld stays as it is."""
    flat_concatenate = functools.partial(np.concatenate, axis=None)
    names = dict(method.__globals__)
    names["np"] = stand_in(np, linalg=SimpleNamespace(norm=vector_norm), hstack=flat_concatenate)
    names["reward_utils"] = stand_in(metaworld.utils.reward_utils, tolerance=scalar_tolerance)
    names["tolerance"] = scalar_tolerance
    names["Rotation"] = FastRotation
    class_name = method.__qualname__.split(".")[0]
    owner = names[class_name]
    if method.__name__ == "compute_reward" and hasattr(owner, "_reward_pos"):  # which it calls by the name of its class
        names[class_name] = type("Fast", (owner,), {"_reward_pos": with_fast_helpers(owner._reward_pos)})
    return FunctionType(method.__code__, names, argdefs=method.__defaults__, closure=method.__closure__)


def remove_visuals(spec: mujoco.MjSpec) -> None:
    """Deletes what only a camera sees: materials, textures, and geoms that have no name, contacts or mass."""
    delete = getattr(spec, "delete", lambda item: item.delete())  # the second is MuJoCo 3.3.0's
    first_massive, last_massive = spec.compiler.inertiagrouprange
    for geom in spec.geoms:
        geom.material = ""
        collides = geom.contype or geom.conaffinity
        has_mass = first_massive <= geom.group <= last_massive
        if not (geom.name or collides or has_mass):
            delete(geom)
    used_meshes = {geom.meshname for geom in spec.geoms}
    unused_meshes = [mesh for mesh in spec.meshes if mesh.name not in used_meshes]
    for asset in [*spec.materials, *spec.textures, *unused_meshes]:
        delete(asset)


@functools.cache
def load_model(path: str) -> mujoco.MjModel:
    spec = mujoco.MjSpec.from_file(path)
    remove_visuals(spec)
    spec.memory = 2**25  # a scratch area this large is mapped apart from the heap, so only the used part takes memory
    return spec.compile()


class LeanEnv(SawyerXYZEnv):
    """Meta-World's physics, resets and rewards, without the overhead around them. `lean_env` mixes it into a task's class."""

    rewards: str  # v2, v1 or sparse; set by `lean_env`
    is_first_pass = False
    settled_physics: ClassVar[dict[int, ndarray]] = {}  # a memo for `_reset_hand`

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        model = copy.copy(load_model(self.fullpath))  # its own, which a user may change freely
        data = mujoco.MjData(model)
        self.body_positions: dict[str, ndarray] = {}  # these three hold live views, which are looked up once
        self.fingertips = (data.site("rightEndEffector").xpos, data.site("leftEndEffector").xpos)
        self.mocap = data.mocap_pos[0]
        return model, data

    def get_body_com(self, body_name: str) -> ndarray:
        if body_name not in self.body_positions:
            self.body_positions[body_name] = self.data.body(body_name).xpos
        return self.body_positions[body_name]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[ndarray, dict]:
        self.is_first_pass = True  # Meta-World resets twice, and discards the physics of the first pass
        return super().reset(seed, options)

    def _reset_hand(self, steps: int = 50) -> None:
        """Settling the hand takes as long as 40 steps, so its result is kept under a hash of what it depends on."""
        if self.is_first_pass:
            self.is_first_pass = False
            super()._reset_hand(0)
            return
        inputs = [str(self), steps, self.frame_skip, self.hand_init_pos, self._physics(), *physical_parameters(self.model)]
        key = hash(tuple(np.asarray(value).tobytes() for value in inputs))
        if key not in self.settled_physics:
            if len(self.settled_physics) > MOST_SETTLED_STATES:
                self.settled_physics.clear()
            super()._reset_hand(steps - 1)
            self.settled_physics[key] = self._physics()
        mujoco.mj_setState(self.model, self.data, self.settled_physics[key], PHYSICS)
        super()._reset_hand(1)  # a real last step fills in positions and contacts

    def _physics(self) -> ndarray:
        state = np.empty(mujoco.mj_stateSize(self.model, PHYSICS))
        mujoco.mj_getState(self.model, self.data, state, PHYSICS)
        return state

    @property
    def tcp_center(self) -> ndarray:
        right, left = self.fingertips
        return (right + left) / 2.0

    def touching_object(self, object_geom_id: int) -> bool:
        """Whether both pads of the gripper press on the object."""
        force_by_pad = {self.data.geom(pad).id: 0.0 for pad in ("leftpad_geom", "rightpad_geom")}
        contacts = self.data.contact
        for (first, second), address in zip(contacts.geom.tolist(), contacts.efc_address.tolist(), strict=True):
            if object_geom_id in (first, second):
                other = second if first == object_geom_id else first
                if other in force_by_pad:
                    force_by_pad[other] += self.data.efc_force[address]
        return min(force_by_pad.values()) > 0

    def _get_curr_obs_combined_no_goal(self) -> ndarray:
        """One frame: the hand, the gripper's opening, and a position and a quaternion for each of two objects."""
        positions = self._get_pos_objects()
        quats = self._get_quat_objects()
        gap = math.dist(self.get_body_com("leftclaw").tolist(), self.get_body_com("rightclaw").tolist())
        opening = min(gap / 0.1, 1.0)
        second_object = [positions[3:], quats[4:]] if len(positions) > 3 else [np.zeros(7)]
        return np.concatenate([self.get_body_com("hand"), [opening], positions[:3], quats[:4], *second_object])

    def set_xyz_action(self, action: ndarray) -> None:
        if max(map(abs, action.tolist())) > 1:  # quicker to test than to do
            action = action.clip(-1, 1)
        self.mocap[:] = fast_clip(self.mocap + action * self.action_scale, self.mocap_low, self.mocap_high)

    def step(self, action: ndarray) -> tuple[ndarray, float, bool, bool, dict]:
        self.set_xyz_action(np.asarray(action[:3]))
        self._step_mujoco_simulation([action[3], -action[3]], self.frame_skip)
        mujoco.mj_forward(self.model, self.data)
        self.curr_path_length += 1
        space = self.sawyer_observation_space
        obs = fast_clip(self._get_obs(), space.low, space.high)
        reward, info = self.evaluate_state(obs, action)
        if self.rewards == "sparse":
            reward = 10.0 if info["success"] else 0.0
        truncated = self.curr_path_length >= self.max_path_length
        return obs, reward, False, truncated, info


def fast_clip(values: ndarray, low: ndarray, high: ndarray) -> ndarray:
    return np.minimum(np.maximum(values, low), high)


def make_room_for_goal(env: gymnasium.Env) -> None:
    """Meta-World bounds an observation's goal by 0 and 0, which would not hold it. Wrappers copy those bounds."""
    space = env.observation_space
    if isinstance(space, Box) and np.issubdtype(space.low.dtype, np.floating):
        has_no_room = (space.low == 0) & (space.high == 0)
        space.low[has_no_room] = -GOAL_BOUND
        space.high[has_no_room] = GOAL_BOUND
    if isinstance(env, gymnasium.Wrapper):
        make_room_for_goal(env.env)


def lean_env(task: str | type[SawyerXYZEnv], reward_function_version: str = "v2") -> gymnasium.Env:
    """The environment of a Meta-World task, given by its name, or as a subclass of its class."""
    task_class = metaworld.ALL_V3_ENVIRONMENTS[task] if isinstance(task, str) else task
    fast_methods = {}
    for name in ("compute_reward", "_gripper_caging_reward", "_get_quat_objects", "_get_obs"):
        method = getattr(task_class, name)
        if method.__module__.startswith("metaworld."):  # a user's own method is left alone
            fast_methods[name] = with_fast_helpers(method)
    lean_class = type(task_class.__name__, (task_class, LeanEnv), fast_methods)
    env = lean_class()
    env.rewards = reward_function_version
    env.reward_function_version = "v1" if reward_function_version == "v1" else "v2"  # sparse uses v2's success flag
    make_room_for_goal(env)
    return env


# --- shared: meta-RL benchmarks ---
META_SUITES = {"ml10": metaworld.env_dict.ML10_V3, "ml25": metaworld.env_dict.ML25_V3, "ml45": metaworld.env_dict.ML45_V3}
SUITES = {name: list(splits["train"]) for name, splits in META_SUITES.items()}
TEST_SUITES = {name: list(splits["test"]) for name, splits in META_SUITES.items()}
BENCHMARKS = [*SUITES, "ml1", "ml-custom"]


def task_names(args: Args) -> list[str]:
    """The training tasks."""
    return list(args.tasks or SUITES[args.benchmark])


def lower_if_known(name: str) -> str:
    """Meta-World's names may be typed in any case. A user's own are left as they are."""
    is_known = name.lower() in BENCHMARKS or name.lower() in metaworld.ALL_V3_ENVIRONMENTS
    return name.lower() if is_known else name


def choose_tasks(settings: Json) -> Json:
    """Gives a choice of --benchmark, --tasks and --test-tasks its single spelling. `make_env` decides which names exist."""
    benchmark = lower_if_known(settings.get("benchmark", "ml10"))
    tasks = [lower_if_known(name) for name in settings.get("tasks", ())]
    test_tasks = [lower_if_known(name) for name in settings.get("test_tasks", ())]
    if "benchmark" in settings or "test_tasks" in settings:  # another benchmark drops the test tasks of a file or a run
        settings = {**settings, "test_tasks": tuple(test_tasks)}
    if "benchmark" not in settings and "tasks" not in settings:
        return settings

    names_one_task = benchmark not in BENCHMARKS
    if not tasks:
        tasks = [benchmark] if names_one_task else SUITES.get(benchmark, [])
    if tasks == SUITES.get(benchmark) and test_tasks in ([], TEST_SUITES[benchmark]):
        return {**settings, "benchmark": benchmark, "tasks": (), "test_tasks": ()}
    if not tasks or (names_one_task and tasks != [benchmark]):
        raise Refusal("name a benchmark or one task in --benchmark, or list all the tasks in --tasks")
    most_listed, times = Counter([*tasks, *test_tasks]).most_common(1)[0]
    if times > 1:
        raise Refusal(f"{most_listed} is listed twice among the training and test tasks; keep it in one place")
    return {**settings, "benchmark": "ml1" if len(tasks) == 1 else "ml-custom", "tasks": tuple(tasks)}


def draw_split(tasks: Sequence[str], seed: int, args: Args) -> "Goals":
    """Each task's 50 goals. A suite draws them all from one random stream; ML1 restarts it for each task."""
    stream = np.random.RandomState(seed)
    goals = {}
    for task in tasks:
        if args.tasks:
            stream = np.random.RandomState(seed)
        goals[task] = draw_goals(make_env, task, args, stream)
    return goals


def goals_by_split(args: Args) -> "Splits":
    """Without test tasks, a run is tested on other goals of its own tasks, which ML1 draws with the next seed."""
    test_tasks = args.test_tasks or args.tasks or TEST_SUITES[args.benchmark]
    test_seed = args.goal_seed + 1 if args.tasks else args.goal_seed
    return Splits(train=draw_split(task_names(args), args.goal_seed, args), test=draw_split(test_tasks, test_seed, args))


# --- shared: goals and checks ---
GOALS_PER_TASK = 50
STOCK_OBSERVATION_SIZE = 39
BENCHMARK_KINDS = {"mt": "multi-task RL", "ml": "meta-RL", "cw": "continual RL"}
WATCHED_STEPS = 30  # for which the check compares observations with the scene
LAYOUT_TOLERANCE = 0.1  # how far a number may be from the scene's, beyond its noise
EnvBuilder = Callable[[str, Args], gymnasium.Env]  # `make_env` or `training_env`
Goals = dict[str, ndarray]  # each task's, as (goals, 3 or 6)


class Splits(NamedTuple):
    """The goals of the training tasks and, in meta-RL, of the test tasks."""

    train: Goals
    test: Goals


def hint_for(task: str) -> str:
    """For a name that is not known: the one that was meant, if just one is near, or else the choices."""
    stem = re.sub(r"[\W_]+", "-", task.lower())
    stem = re.sub(r"^(meta-?world|mw|sawyer)-|(-(v\d|goal|observable|hidden))+$", "", stem)  # other libraries' affixes
    known = {name.removesuffix("-v3"): name for name in [*SUITES, *metaworld.ALL_V3_ENVIRONMENTS]}
    close = [stem] if stem in known else difflib.get_close_matches(stem, known, cutoff=0.9)
    if len(close) == 1:
        return f"did you mean {known[close[0]]!r}?"
    benchmark = re.fullmatch(r"(mt|ml|cw)-?\d+", stem)
    if benchmark:
        return f"such a name is a {BENCHMARK_KINDS[benchmark[1]]} benchmark's, and this script has {', '.join(SUITES)}"
    return f"this script has {', '.join(known.values())}"


def sawyer(env: gymnasium.Env) -> SawyerXYZEnv:
    """The Meta-World task inside any wrappers."""
    return env.unwrapped


def build_env(builder: EnvBuilder, task: str, args: Args) -> gymnasium.Env:
    """Calls `make_env` or `training_env`, and refuses an unknown task, or an environment of another kind."""
    try:
        env = builder(task, args)
    except KeyError as error:
        if error.args != (task,):
            raise
        raise Refusal(f"unknown task or benchmark {task!r:.80}; {hint_for(task)}") from None
    except AssertionError as error:
        if traceback.extract_tb(error.__traceback__)[-1].name != "_get_state_rand_vec":
            raise
        remedy = "first call env.set_task(metaworld.MT1(task).train_tasks[0])"
        raise Refusal(f"{builder.__name__} or one of its wrappers resets a task that has no goal yet; {remedy}") from None
    is_metaworld = isinstance(getattr(env, "unwrapped", None), SawyerXYZEnv)
    if not is_metaworld or not isinstance(env.observation_space, Box) or env.action_space.shape != (ACTION_DIM,):
        raise Refusal(f"{builder.__name__} must give a Meta-World task with observations in a Box and 4 actions, not {env}")
    if not takes_unit_actions(env.action_space):
        remedy = "give it a Box of floats, and wrap it last in gymnasium.wrappers.RescaleAction(env, -1, 1)"
        raise Refusal(f"policies act from -1 to 1, but the actions of {env} are {env.action_space}; {remedy}")
    make_room_for_goal(env)
    return env


def takes_unit_actions(space: gymnasium.Space) -> bool:
    """Whether actions run from -1 to 1, or have no bounds because a wrapper clips them."""
    if not isinstance(space, Box) or not np.issubdtype(space.low.dtype, np.floating):
        return False
    return any((space.low == -bound).all() and (space.high == bound).all() for bound in (1, np.inf))


def observation_size(args: Args) -> int:
    with build_env(make_env, task_names(args)[0], args) as env:
        size = gymnasium.spaces.flatdim(env.observation_space)
    if size < STOCK_OBSERVATION_SIZE and args.features != "raw":
        raise Refusal(f"--features {args.features} needs Meta-World's 39 numbers, and {env} gives {size}; use --features raw")
    return size


class GoalDrawer(SawyerXYZEnv):
    """Mixed into a task's class, it makes each reset draw a goal from `goal_stream`, which nothing else draws from."""

    goal_stream: np.random.RandomState

    def _get_state_rand_vec(self) -> ndarray:
        space = self._random_reset_space
        self._last_rand_vec = self.goal_stream.uniform(space.low, space.high, size=space.low.size)
        self.drawn_goal = self._last_rand_vec.copy()  # some tasks change theirs in place
        return self._last_rand_vec

    def _reset_hand(self, steps: int = 50) -> None:
        self.init_tcp = self.tcp_center  # settling the hand is slow, and changes no draw


def draw_goals(builder: EnvBuilder, task: str, args: Args, rng: np.random.RandomState, count: int = GOALS_PER_TASK) -> ndarray:
    """The goals that Meta-World would draw next from `rng`, (count, 3 or 6). Each task draws them inside its own reset."""
    goals = []
    with build_env(builder, task, args) as throwaway:
        env = sawyer(throwaway)
        env.__class__ = type(type(env).__name__, (GoalDrawer, type(env)), {"goal_stream": rng, "drawn_goal": None})
        for _ in range(count):
            env.reset()
            goals.append(env.drawn_goal)
    return np.array(goals, float)


def fingerprint(env: gymnasium.Env) -> bytes:
    """Differs once a new environment has been wrapped or subclassed, or has had an attribute or its physics changed."""
    plain_values = []
    for name, value in vars(env).items():
        if isinstance(value, int | float | str | ndarray | Box) and name != "fullpath":
            plain_values.append(sys.intern(value) if type(value) is str else value)  # pickle tells equal strings apart
    inner = fingerprint(env.env) if isinstance(env, gymnasium.Wrapper) else physical_parameters(sawyer(env).model)
    return pickle.dumps([str(env), *vars(env), plain_values, inner])


class BriefPlay(NamedTuple):
    """The opening of an episode under a fixed action."""

    target: ndarray  # where the environment put its goal
    observations: list[float]  # the first, followed by the last
    reward: float


def play_briefly(env: gymnasium.Env, args: Args, start: "Start") -> BriefPlay:
    first_obs = start_episode(env, args, start)
    target = np.array(sawyer(env)._target_pos)
    outcome = hold_action(env, np.array([0.5, -0.5, 1, 0.5], np.float32), repeat=3)
    return BriefPlay(target, [*first_obs, *outcome.obs], outcome.reward)


def true_frame(env: gymnasium.Env) -> ndarray:
    """Meta-World's 18 numbers for the scene as it is, whatever the wrappers or a subclass show."""
    return SawyerXYZEnv._get_curr_obs_combined_no_goal(sawyer(env))


def agrees(seen: ndarray, expected: ndarray) -> bool:
    """Whether two series (steps, numbers) are the same, apart from noise."""
    if seen.shape != expected.shape:
        return False
    errors = seen - expected
    standard_error = errors.std(axis=0) / math.sqrt(len(errors))
    return bool(np.all(np.abs(errors.mean(axis=0)) <= LAYOUT_TOLERANCE + 5 * standard_error))


def check_observations(env: gymnasium.Env, args: Args, start: "Start") -> None:
    """Holds the hand still, and refuses observations that lose the goal, leak it, or lack the features' layout."""
    start_episode(env, args, start)
    seen_by_step = []
    truth_by_step = []
    for _ in range(WATCHED_STEPS):
        previous_frame = true_frame(env)
        outcome = hold_action(env, np.zeros(ACTION_DIM, np.float32), repeat=1)
        seen_by_step.append(outcome.obs)
        truth_by_step.append([*true_frame(env), *previous_frame, *sawyer(env)._get_pos_goal()])
        if outcome.terminated or outcome.truncated:
            break
    seen = np.array(seen_by_step, float)  # (steps, numbers)
    truth = np.array(truth_by_step)  # (steps, 39)
    bounds = sawyer(env).sawyer_observation_space
    expected = truth.clip(bounds.low, bounds.high)
    without_goal = expected.copy()
    without_goal[:, GOAL] = 0
    if not shows_goal(args):
        expected = without_goal
    layout = seen[:, :STOCK_OBSERVATION_SIZE]

    if agrees(layout, without_goal) and not agrees(layout, expected):
        cause = "perhaps by clipping to the bounds of a stock environment, which are 0 and 0"
        remedy = "start from lean_env(task). To hide the goal on purpose, cut its numbers off and use --features raw"
        raise Refusal(f"{env} blanks the goal, {cause}; {remedy}")
    if not shows_goal(args):
        for first in range(seen.shape[1] - 2):
            if np.allclose(seen[:, first : first + 3], truth[:, GOAL], atol=1e-4):
                raise Refusal(f"{env} shows the goal, which meta-RL hides; leave it out, or say so with --show-goal")
    if args.features != "raw" and not agrees(layout, expected):
        remedy = "put any numbers of your own after them, or use --features raw"
        raise Refusal(f"--features {args.features} reads Meta-World's 39 numbers, which {env} does not give first; {remedy}")


class EnvCheck(NamedTuple):
    """What the check of a changed environment found."""

    play: bytes  # its first observations and rewards, which tell it from other environments
    is_repeatable: bool  # whether its rewards repeat


def check_env(env: gymnasium.Env, task: str, goal: ndarray, args: Args, size: int) -> EnvCheck:
    """Plays a few steps, and refuses what cannot give a true score."""
    rewards = getattr(sawyer(env), "rewards", sawyer(env).reward_function_version)
    if args.reward_function_version not in ("v2", rewards):
        raise Refusal(f"{env} ignores --reward-function-version; pass it on to lean_env, or leave the flag out")
    first = play_briefly(env, args, Start(task, goal, seed=0))
    other_seed = play_briefly(env, args, Start(task, goal, seed=1))
    repeated = play_briefly(env, args, Start(task, goal, seed=0))
    if not np.allclose(first.target, other_seed.target, atol=1e-3):
        raise Refusal(f"{env} draws its own goals; take them from `_get_state_rand_vec()`, within `_random_reset_space`")
    given_size = len(repeated.observations) // 2
    if given_size != size:
        remedy = "declare that space, and give every task the same size in make_env and training_env"
        raise Refusal(f"{env} gives {given_size} numbers, but make_env's first observation_space has {size}; {remedy}")
    if not np.isfinite([*first.observations, first.reward]).all():
        raise Refusal(f"{env} gives non-finite observations or rewards; remove the wrapper that does, or correct it")
    if first.observations != repeated.observations:
        normaliser = "--whiten" if hasattr(args, "whiten") else "constants and --features raw"
        remedy = f"draw any noise from self.np_random, and normalise with {normaliser} in place of a wrapper's statistics"
        raise Refusal(f"observations of {env} depend on earlier episodes; {remedy}")
    check_observations(env, args, Start(task, goal, seed=0))
    play = np.round([*first.observations, first.reward], 5).tobytes()
    return EnvCheck(play, is_repeatable=first.reward == repeated.reward)


def stock_fingerprint(task: str, args: Args) -> bytes:
    """That of the benchmark's own environment; empty if the user has patched the task's class, or made the task up."""
    task_class = metaworld.ALL_V3_ENVIRONMENTS.get(task, LeanEnv)
    methods = [member for member in vars(task_class).values() if callable(member)]
    if all(method.__module__.startswith("metaworld.") for method in methods):
        return fingerprint(lean_env(task, args.reward_function_version))
    return b""


def check_problem(args: Args, goals: Goals) -> Json:
    """Checks each environment that differs from the benchmark's, and returns what config.json says about them."""
    about: Json = {"environment": None, "training_environment": None, "repeatable": True, "environment_sha256": None}
    digest = sha256()
    for task in goals:
        expected = stock_fingerprint(task, args)
        for key, builder in [("environment", make_env), ("training_environment", training_env)]:
            with build_env(builder, task, args) as env:
                found = fingerprint(env)
                if found == expected:
                    continue
                check = check_env(env, task, goals[task][0], args, observation_size(args))
            expected = found  # `training_env` is compared with `make_env`
            about[key] = f"changed {env}"
            about["repeatable"] = about["repeatable"] and check.is_repeatable
            if builder is make_env:
                digest.update(found + check.play)
                about["environment_sha256"] = digest.hexdigest()
    return about


# --- shared: vector environment ---
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]
POOL_SIZE = 20  # a process keeps idle environments for later iterations, while it has no more than this in all
POLL_SECONDS = 0.2  # between looks at the stop signal, while waiting for a worker
WORKER_NICENESS = 5  # beside a learner; with much more, other programs could starve the workers
AWAKE_SECONDS = 0.002  # for which a process watches a pipe before it sleeps
CLOSING_SECONDS = 10  # that a worker gets to close its environments


class Start(NamedTuple):
    """All that decides how an episode begins."""

    task: str
    goal: ndarray
    seed: int


class Outcome(NamedTuple):
    """What came of holding one action for some steps."""

    obs: list[float]  # the last one; a list crosses a pipe quicker than an array
    reward: float  # summed
    success: bool  # at any of the steps
    steps: int  # fewer than were asked for, if the episode ended
    terminated: bool
    truncated: bool
    cpu_seconds: float


def shows_goal(args: Args) -> bool:
    """Only the meta-RL scripts have a setting for it."""
    return getattr(args, "show_goal", True)


def start_episode(env: gymnasium.Env, args: Args, start: Start) -> ndarray:
    """Sets the goal and the seed, resets, and returns the first observation."""
    _ = sawyer(env).sawyer_observation_space  # `set_task` deletes this cached property, and fails if it is not cached
    description = {"env_cls": SawyerXYZEnv, "rand_vec": start.goal, "partially_observable": not shows_goal(args)}
    env.get_wrapper_attr("set_task")(metaworld.Task(start.task, pickle.dumps(description)))
    sawyer(env).np_random = np.random.default_rng(start.seed)  # Meta-World ignores reset's seed
    obs, _ = env.reset(seed=start.seed)
    if not np.array_equal(sawyer(env)._last_rand_vec, start.goal):
        raise Refusal(f"{env} draws its own goals; remove the wrapper that does, or call `_get_state_rand_vec()` for them")
    return obs.ravel()


def hold_action(env: gymnasium.Env, action: ndarray, repeat: int) -> Outcome:
    """Plays `action` for `repeat` steps, at least one, or until the episode ends."""
    started = time.thread_time()
    rewards = 0.0
    successes = []
    for _ in range(repeat):
        obs, reward, terminated, truncated, info = env.step(action.copy())
        if "success" not in info:
            raise Refusal(f'{env} gives no info["success"], which is what the score counts; pass it on in `step`')
        rewards += float(reward)
        successes.append(bool(info["success"]))
        if terminated or truncated:
            break
    return Outcome(
        obs=obs.ravel().tolist(),
        reward=rewards,
        success=any(successes),
        steps=len(successes),
        terminated=bool(terminated),
        truncated=bool(truncated),
        cpu_seconds=time.thread_time() - started,
    )


def stay_awake_for(pipe: Connection) -> None:
    """Watches for a message for a moment, since a sleeping core is slow to wake. It yields to any other process."""
    deadline = time.perf_counter() + AWAKE_SECONDS
    while sys.platform == "linux" and not pipe.poll() and time.perf_counter() < deadline:
        os.sched_yield()


class EnvKey(NamedTuple):
    """Names an environment in a process's pool."""

    task: str
    training: bool  # made by `training_env`, and not by `make_env`
    number: int  # tells apart the environments of one task


class Simulator:
    """Plays one process's share of the environments, which are known by their indices in the whole batch.

    Starts and outcomes cross the pipes as plain tuples, since pickle cannot always find a script's own classes.
    """

    def __init__(self, make_env: EnvBuilder, training_env: EnvBuilder, args: Args) -> None:
        self.make_env = make_env
        self.training_env = training_env
        self.args = args
        self.share = slice(None)  # of the indices
        self.has_own_core = True  # or else it shares the cores with a learner
        self.pool: dict[EnvKey, gymnasium.Env] = {}  # the least recently used first
        self.playing: dict[int, gymnasium.Env] = {}

    def start(self, starts: dict[int, tuple], training: bool) -> dict[int, ndarray]:
        """Gives each of our indices an environment of its task, and returns their first observations."""
        keys = {}
        envs_so_far: Counter[str] = Counter()
        for index in list(starts)[self.share]:
            task = Start(*starts[index]).task
            keys[index] = EnvKey(task, training, number=envs_so_far[task])
            envs_so_far[task] += 1
        self._make_room(needed=list(keys.values()))
        self.playing = {index: self._env_for(key) for index, key in keys.items()}
        return self.restart(starts)

    def _make_room(self, needed: list[EnvKey]) -> None:
        idle = [key for key in self.pool if key not in needed]
        surplus = max(len(idle) + len(needed) - POOL_SIZE, 0)
        for key in idle[:surplus]:
            self.pool.pop(key).close()

    def _env_for(self, key: EnvKey) -> gymnasium.Env:
        if key in self.pool:
            env = self.pool.pop(key)  # to put it back as the most recently used
        else:
            builder = self.training_env if key.training else self.make_env
            env = build_env(builder, key.task, self.args)
        self.pool[key] = env
        return env

    def restart(self, starts: dict[int, tuple]) -> dict[int, ndarray]:
        """Begins a new episode in some of the environments that are playing."""
        first_obs = {}
        for index, env in self.playing.items():
            if index in starts:
                first_obs[index] = start_episode(env, self.args, Start(*starts[index]))
        return first_obs

    def step(self, actions: ndarray, repeats: list[int]) -> dict[int, tuple]:
        outcomes = {}
        for index, env in self.playing.items():
            if repeats[index] > 0:
                outcomes[index] = tuple(hold_action(env, actions[index], repeats[index]))
        return outcomes

    def serve(self, share: slice, pipe: Connection, parents_pipes: list[Connection], parents_make_env: EnvBuilder) -> None:
        """A worker's life. If its environment has a bug, it prints the traceback and dies, and the main process notices."""
        for number in STOP_SIGNALS:  # terminals and Slurm signal every process; the main one decides when to stop
            signal.signal(number, signal.SIG_IGN)
        if parents_make_env is not make_env:  # a spawned worker imports the script anew
            sys.exit("a worker imports another make_env; replace it outside the __main__ guard, or use --num-workers 0")
        for inherited in parents_pipes:  # so that the main process's death reads as the end of the pipe
            inherited.close()
        np.random.seed()  # forked workers would all draw the same numbers
        self.share = share
        with closing(self), suppress(EOFError, ConnectionError):
            while True:
                if self.has_own_core:
                    stay_awake_for(pipe)
                pipe.send(self._answer(pipe.recv()))

    def _answer(self, call: methodcaller) -> dict | Exception:
        """An error that is no bug goes to the main process, which raises it."""
        try:
            return call(self)
        except Refusal as refusal:
            return refusal
        except Exception as error:
            if is_out_of_memory(error):
                return MemoryError(str(error))
            raise

    def close(self) -> None:
        for env in self.pool.values():
            env.close()


class Workers:
    """Simulators in `num_workers` other processes, and in this one. `poll` is called before each call, and while waiting.

    If the caller learns while they simulate, its own share goes to one more worker, which gets its core when it waits.
    """

    def __init__(
        self, simulator: Simulator, num_workers: int, caller_learns: bool = False, poll: Callable[[], object] = lambda: None
    ) -> None:
        self.simulator = simulator
        self.poll = poll
        self.processes: dict[Connection, Any] = {}  # of multiprocessing, by our end of their pipes
        self.call = methodcaller("step")  # the latest call on the simulators

        shares = [slice(first, None, num_workers + 1) for first in range(num_workers + 1)]
        simulator.has_own_core = not caller_learns
        self.simulates_here = num_workers == 0 or not caller_learns
        if self.simulates_here:
            simulator.share = shares.pop()
        for share in shares:
            self._start_process(share)
        if caller_learns and sys.platform == "linux":
            self._give_way_to_learner()

    def _give_way_to_learner(self) -> None:
        """A worker that wakes would otherwise take the learner's core, even while another is free."""
        niceness = os.nice(0) + WORKER_NICENESS
        with suppress(OSError):  # a sandbox may forbid it
            for worker in self.processes.values():
                os.sched_setscheduler(worker.pid, os.SCHED_BATCH, os.sched_param(0))
                os.setpriority(os.PRIO_PROCESS, worker.pid, niceness)

    def _start_process(self, share: slice) -> None:
        can_fork = sys.platform == "linux" and mp.get_start_method(allow_none=True) != "spawn"
        context: Any = mp.get_context("fork" if can_fork else "spawn")
        ours, theirs = context.Pipe()
        arguments = (share, theirs, [*self.processes, ours], make_env)
        process = context.Process(target=self.simulator.serve, args=arguments, daemon=True)
        gc.freeze()  # or each collection would copy the memory that forked workers share
        process.start()
        theirs.close()
        self.processes[ours] = process

    def send(self, method: str, *arguments: object) -> None:
        """Calls a method of `Simulator` in every worker. This process does its share in `receive`."""
        self.poll()
        self.call = methodcaller(method, *arguments)
        message = pickle.dumps(self.call) if self.processes else b""
        for pipe in self.processes:
            with suppress(ConnectionError):  # `receive` names a dead worker
                pipe.send_bytes(message)

    def receive(self) -> dict:
        """The replies to the latest call, by the environment's index."""
        replies = self.call(self.simulator) if self.simulates_here else {}
        for pipe, process in self.processes.items():
            if self.simulator.has_own_core:
                stay_awake_for(pipe)
            while not pipe.poll(POLL_SECONDS):
                self.poll()
            try:
                reply = pipe.recv()
            except (EOFError, ConnectionError):
                raise ChildProcessError(f"simulation worker {process.pid} died") from None
            if isinstance(reply, Exception):
                raise reply
            replies.update(reply)
        return replies

    def close(self) -> None:
        for pipe in self.processes:
            pipe.close()
        for process in self.processes.values():
            process.join(CLOSING_SECONDS)
            process.kill()
        self.simulator.close()
        gc.unfreeze()


class VectorEnv:
    """Episodes in lockstep, each on any task and goal, and how each of them stands.

    Call `start`, and then `step_async` and `step_wait` in turn while any episode has steps left.
    """

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.env_steps = 0
        self.waited_seconds = 0.0
        self._begin(first_obs=np.zeros((0, 0)), horizon=0, repeat=1)

    def _begin(self, first_obs: ndarray, horizon: int, repeat: int) -> None:
        count = len(first_obs)
        self.horizon = horizon
        self.repeat = repeat  # steps for which an action is held
        self.repeats = np.zeros(count, int)  # those of the actions in flight, which the horizon may cut short
        self.obs = first_obs  # the latest
        self.steps = np.zeros(count, int)
        self.steps_left = np.full(count, horizon)  # a caller may set 0 to end an episode early
        self.returns = np.zeros(count)
        self.solved = np.zeros(count, bool)  # success at any step so far
        self.succeeding = np.zeros(count, bool)  # success during the latest action
        self.terminated = np.zeros(count, bool)
        self.truncated = np.zeros(count, bool)
        self.cpu_seconds = 1e-6  # of all the simulators; not 0, because Windows' clock can miss short episodes

    def start(self, starts: Sequence[Start], horizon: int, repeat: int = 1, training: bool = False) -> ndarray:
        """Begins an episode of at most `horizon` steps for each start, and returns the first observations."""
        self.workers.send("start", {index: tuple(start) for index, start in enumerate(starts)}, training)
        obs_by_index = self._receive()
        first_obs = np.array([obs_by_index[index] for index in range(len(starts))], float)
        self._begin(first_obs, horizon, repeat)
        return first_obs.copy()

    def restart(self, starts: dict[int, Start]) -> None:
        """Begins another episode in some environments, each on the task that it has."""
        self.workers.send("restart", {index: tuple(start) for index, start in starts.items()})
        for index, first_obs in self._receive().items():
            self.obs[index] = first_obs
            self.steps[index] = 0
            self.steps_left[index] = self.horizon
            self.returns[index] = 0
            self.solved[index] = False

    def step_async(self, actions: ndarray | Tensor) -> None:
        """Starts holding each action for `repeat` steps. An environment with no steps left stands still."""
        actions = actions.cpu().numpy() if isinstance(actions, Tensor) else actions.astype(np.float32)
        if not np.isfinite(actions).all():
            raise FloatingPointError("the policy's actions are non-finite, so training has diverged; lower the learning rates")
        self.repeats = np.minimum(self.steps_left, self.repeat)
        self.workers.send("step", actions, self.repeats.tolist())

    def step_wait(self) -> tuple[ndarray, ndarray]:
        """The observations, and the mean reward while each action was held. Steps after a termination earn 0."""
        replies = self._receive()
        mean_rewards = np.zeros(len(self.repeats))
        if replies:
            played = np.array(list(replies))
            columns = zip(*replies.values(), strict=True)
            outcomes = Outcome._make(map(np.array, columns))  # each field has a row for each environment that played
            self._record(played, outcomes)
            steps_that_count = np.where(outcomes.terminated, self.repeats[played], outcomes.steps)
            mean_rewards[played] = outcomes.reward / steps_that_count
        return self.obs.copy(), mean_rewards

    def _record(self, played: ndarray, outcomes: Outcome) -> None:
        self.env_steps += int(np.sum(outcomes.steps))
        self.cpu_seconds += float(np.sum(outcomes.cpu_seconds))
        self.obs[played] = outcomes.obs
        self.steps[played] += outcomes.steps
        self.steps_left[played] -= outcomes.steps
        self.returns[played] += outcomes.reward
        self.succeeding[played] = outcomes.success
        self.solved[played] |= outcomes.success
        self.terminated[played] = outcomes.terminated
        self.truncated[played] = outcomes.truncated
        self.steps_left[played[outcomes.terminated | outcomes.truncated]] = 0

    def _receive(self) -> dict:
        started = time.perf_counter()
        replies = self.workers.receive()
        self.waited_seconds += time.perf_counter() - started
        return replies


EVAL_ROWS = 50  # episodes of an evaluation that are played at once
GOALS_FOR_RETURNS = 5  # returns come from this many goals of each task; on the others, an episode stops once solved


def evaluation_batches(goals: Goals, num_goals: int) -> Iterator[tuple[ndarray, ndarray, list[Start]]]:
    """The first `num_goals` goals of every task, in batches: the tasks' indices, the goals' indices, and their starts."""
    names = list(goals)
    total = len(names) * num_goals
    for batch in np.array_split(np.arange(total), math.ceil(total / EVAL_ROWS)):
        by_task = np.argsort(batch % len(names), stable=True)
        goal_ids, task_ids = np.divmod(batch[by_task], len(names))
        starts = []
        for task_id, goal_id in zip(task_ids, goal_ids.tolist(), strict=True):
            task = names[task_id]
            starts.append(Start(task, goals[task][goal_id], seed=goal_id))
        yield task_ids, goal_ids, starts


def summarise(names: Sequence[str], success: ndarray, returns: ndarray, protocol: str) -> Json:
    """The scores that every protocol has, from each goal's success and return, (tasks, goals)."""
    task_returns = returns[:, :GOALS_FOR_RETURNS].mean(axis=1)
    return {
        "success": float(success.mean()),
        "return": round(float(task_returns.mean()), 2),
        "by_task": dict(zip(names, success.mean(axis=1).tolist(), strict=True)),
        "return_by_task": dict(zip(names, task_returns.round(2).tolist(), strict=True)),
        "by_goal": dict(zip(names, success.tolist(), strict=True)),
        "protocol": protocol,
    }


# --- shared: meta-RL trials ---
SEEDS_PER_EPISODE = 1000  # each episode of a trial has a seed of its own


class TrialRules(TypedDict):
    """A trial is several episodes on one task and goal, through which the agent keeps its memory."""

    episodes: int
    scored: int  # how many of the last episodes count
    blind: bool  # whether those follow `adapt()`, and give no rewards


OFFICIAL = TrialRules(episodes=13, scored=3, blind=True)  # Meta-World's protocol


class EpisodeScores(NamedTuple):
    """Each field is (episodes, trials)."""

    solved: ndarray
    returns: ndarray
    time_limits: ndarray  # an environment may have a shorter one than the protocol's


class Trials:
    """A trial for each start, played side by side. When one's episode ends, its next begins at once."""

    def __init__(self, agent: Any, envs: VectorEnv, starts: list[Start], horizon: int, rules: TrialRules) -> None:
        self.agent = agent
        self.envs = envs
        self.starts = starts
        self.horizon = horizon
        self.rules = rules
        self.episode = np.zeros(len(starts), int)  # the one that each trial is playing
        self.needs_return = np.array([start.seed < GOALS_FOR_RETURNS for start in starts])  # the seed is the goal's index
        self.scores = EpisodeScores(*np.zeros((3, rules["episodes"], len(starts))))

    def play(self) -> EpisodeScores:
        first_scored = self.rules["episodes"] - self.rules["scored"]
        gives_rewards = True
        is_new_episode = np.ones(len(self.starts), bool)
        self.agent.init()
        self.envs.start(self.starts, self.horizon)
        while self.envs.steps_left.any():
            has_adapted = is_new_episode & (self.episode == first_scored)
            if self.rules["blind"] and has_adapted.any():
                if not has_adapted.all():  # `adapt()` is for the whole batch, and a trial cannot wait for the others
                    return self._play_one_by_one()
                self.agent.adapt()
                gives_rewards = False
            if gives_rewards:
                is_new_episode = self._step_with_rewards()
            else:
                is_new_episode = self._step_without_rewards(is_new_episode)
            self._end_episodes(is_new_episode)
        return self.scores

    def _play_one_by_one(self) -> EpisodeScores:
        each = [Trials(self.agent, self.envs, [start], self.horizon, self.rules).play() for start in self.starts]
        return EpisodeScores(*np.dstack(each))

    def _step_with_rewards(self) -> ndarray:
        """Returns which episodes have ended."""
        envs = self.envs
        obs = envs.obs.copy()
        was_playing = envs.steps_left > 0
        actions, extras = self.agent.adapt_action(obs)
        envs.step_async(actions)
        _, rewards = envs.step_wait()
        has_ended = was_playing & (envs.steps_left == 0)
        self.agent.step(Timestep(obs, actions, rewards, has_ended & envs.terminated, has_ended & ~envs.terminated, extras))
        is_last_episode = self.episode == self.rules["episodes"] - 1
        is_decided = was_playing & envs.solved & is_last_episode & ~self.needs_return  # the rest would change no score
        return has_ended | is_decided

    def _step_without_rewards(self, is_new_episode: ndarray) -> ndarray:
        """Returns which episodes have ended. As in Meta-World's evaluator, a success ends one."""
        envs = self.envs
        if is_new_episode.any():
            self.agent.reset(is_new_episode)
        was_playing = envs.steps_left > 0
        envs.step_async(self.agent.eval_action(envs.obs.copy()))
        envs.step_wait()
        return was_playing & (envs.solved | (envs.steps_left == 0))

    def _end_episodes(self, has_ended: ndarray) -> None:
        """Records their scores, and begins the next episode of each trial that has one."""
        envs = self.envs
        restarts = {}
        for trial in np.flatnonzero(has_ended).tolist():
            episode = int(self.episode[trial])
            self.scores.solved[episode, trial] = envs.solved[trial]
            self.scores.returns[episode, trial] = envs.returns[trial]
            self.scores.time_limits[episode, trial] = envs.steps[trial] if envs.truncated[trial] else self.horizon
            envs.steps_left[trial] = 0
            self.episode[trial] += 1
            if episode + 1 < self.rules["episodes"]:
                start = self.starts[trial]
                restarts[trial] = start._replace(seed=start.seed + SEEDS_PER_EPISODE * (episode + 1))
        if restarts:
            envs.restart(restarts)


def evaluate(
    agent: Any,
    envs: VectorEnv,
    goals: Goals,
    count: int,
    horizon: int,
    episodes: int = 3,
    scored: int = 1,
    blind: bool = False,
) -> Json:
    """A trial on each task's first `count` goals. Its last `scored` episodes count, and if `blind` give no rewards."""
    rules = TrialRules(episodes=episodes, scored=scored, blind=blind)
    solved = np.zeros((episodes, len(goals), count))
    returns = np.zeros((episodes, len(goals), count))
    time_limit = horizon
    for task_ids, goal_ids, starts in evaluation_batches(goals, count):
        scores = Trials(agent, envs, starts, horizon, rules).play()
        solved[:, task_ids, goal_ids] = scores.solved
        returns[:, task_ids, goal_ids] = scores.returns
        time_limit = min(time_limit, int(scores.time_limits.min()))

    protocol = f"meta-rl/{count}-goals/{time_limit}-steps/last-{scored}-of-{episodes}-episodes"
    if blind:
        protocol += "/scored-without-rewards"
    if shows_goal(envs.workers.simulator.args):
        protocol += "/goal-shown"
    return {
        **summarise(list(goals), solved[-scored:].mean(axis=0), returns[-scored:].mean(axis=0), protocol),
        "by_task_and_episode": dict(zip(goals, solved.mean(axis=2).T.tolist(), strict=True)),
        "by_episode": solved.mean(axis=(1, 2)).tolist(),
    }


# --- shared: meta-RL evaluation ---
HEADLINE_SCORES = ["success", "return", "by_task", "return_by_task", "by_goal", "protocol"]


def seen_in_training(config: Json) -> dict[str, str]:
    """The test tasks that a run or one of its ancestors trained on, and whether that was on the test goals."""
    seen = {}
    trained: Json | None = {**config, **config["run"]}
    while trained:
        had_test_goals = config["tasks"] and trained.get("goal_seed") == config["goal_seed"] + 1
        for task in set(trained["train_tasks"]) & set(config["run"]["test_tasks"]):
            if had_test_goals:
                seen[task] = "perhaps on these goals"
            elif task not in seen:
                seen[task] = "on other goals"
        trained = trained.get("parent")
    return dict(sorted(seen.items()))


def score_agent(run: "Run", agent: Agent, num_goals: int) -> Json:
    """Both splits, under the run's --protocol. The top-level keys repeat the test split's."""
    args = run.args
    if args.protocol == "official":
        rules = OFFICIAL
    else:
        rules = TrialRules(episodes=dict(args)["k"], scored=1, blind=False)
    scores = {}
    metrics = {}
    for split, goals in run.goals._asdict().items():
        scores[split] = evaluate(agent, run.eval_envs, goals, num_goals, args.eval_episode_length, **rules)
        for episode, success in enumerate(scores[split]["by_episode"], start=1):
            metrics[f"eval/{split}_episode_{episode}"] = success
    for task, success in scores["train"]["by_task"].items():
        metrics[f"eval_train_success/{task}"] = success
    run.logger.write(metrics, run.env_steps)
    headline = {key: scores["test"][key] for key in HEADLINE_SCORES}
    return {**headline, **scores, "seen_in_training": seen_in_training(read_config(run.folder))}


def print_splits(result: Json) -> None:
    for split in Splits._fields:
        print(f"\n{split} split, success by episode")
        scores = result[split]
        for task, by_episode in [*scores["by_task_and_episode"].items(), ("mean", scores["by_episode"])]:
            print(f"{task:<30}" + "".join(f"{success:>8.1%}" for success in by_episode))
    for task, goals in result.get("seen_in_training", {}).items():
        print(f"{task} is not a new task: this run or an ancestor trained on it, {goals}")


# --- shared: run folder ---
# docs/runs.md describes its files.
RUN_FORMAT = 2
SCRIPT = "script.py"
POLICY = "policy.pt"
EVALS = "evals.jsonl"
RESULT = "result.json"
CONFIG = "config.json"
CHECKPOINT = "checkpoint.pt"
RESULT_FILES = [SCRIPT, POLICY, EVALS, RESULT, CONFIG]  # all that the tools need
LARGEST_JSON_BYTES = 10**7
SOURCE = Path(__file__).read_bytes()  # read now, since the file may be edited while it runs
Parts = dict[str, nn.Module | torch.optim.Optimizer | Tensors]  # things to save, and to load in place, by name


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash, a full disk or a power cut, the file is either the old one or the new one."""
    partial = Path(f"{path}.partial")
    path.parent.mkdir(exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # the rename must outlast a power cut too; Windows cannot open a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_json(path: Path, content: Json) -> None:
    write_atomically(path, (json.dumps(content, indent=2) + "\n").encode())


def write_json_lines(path: Path, rows: list[Json]) -> None:
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows).encode())


def read_json(path: Path) -> Json:
    try:
        if path.stat().st_size > LARGEST_JSON_BYTES:
            raise ValueError("it is over the limit of 10 MB")
        content = json.loads(path.read_bytes())  # from bytes, json detects UTF-16 and byte-order marks
        if not isinstance(content, dict):
            raise ValueError(f"it holds a {type(content).__name__}")
        return content
    except (OSError, ValueError, RecursionError) as error:
        raise Refusal(f"cannot read {path} as a JSON object ({error}); correct the path or the file") from None


def save_tensors(path: Path, content: StateDict) -> None:
    buffer = io.BytesIO()
    torch.save({**content, "format": RUN_FORMAT}, buffer)
    write_atomically(path, buffer.getvalue())


def load_tensors(path: Path) -> StateDict:
    try:
        if zipfile.ZipFile(path).testzip():  # torch.load skips the checksums
            raise ValueError("wrong checksum")
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise Refusal(f"{path} is missing or damaged ({error!s:.200}); restore it, or train in a new --run-dir") from None


def check_format(config: Json, path: Path) -> None:
    if not isinstance(config.get("run"), dict) or config["run"].get("format") != RUN_FORMAT:
        raise Refusal(f"{path} is not of format {RUN_FORMAT}; if the run is older, use benchmark/upgrade.py on it")


def read_config(folder: Path) -> Json:
    """A run's settings, and under "run" what `describe_run` recorded."""
    config = read_json(folder / CONFIG)
    check_format(config, folder / CONFIG)
    return config


def foreign_options(config: Json) -> list[str]:
    """The options that a run was given, and that this script lacks."""
    unused = set() if config.get("init_from") else {"init_from", "frozen_rounds"}  # these act only in a warm start
    return [name for name in config if name not in {"run", *Args.model_fields, *unused}]


def own_script(folder: Path) -> str:
    """For a message: the code that trained the run in `folder`. The first release kept no copy of it."""
    return f"its own {folder / SCRIPT}" if (folder / SCRIPT).exists() else "the script that trained it"


def needs_upgrade(config: Json, folder: Path) -> bool:
    """Whether an earlier release wrote this config.json, with other settings than today's."""
    is_of_earlier_release = "training_environment" not in config["run"]
    was_upgraded = (folder / "config-before-upgrade.json").exists()  # so any option that we lack has been removed
    if foreign_options(config):
        return is_of_earlier_release and not was_upgraded
    lacks_settings = any(name not in config for name in Args.model_fields if name not in FREE_SETTINGS)
    return is_of_earlier_release and lacks_settings


def recorded_settings(path: Path) -> Json:
    """The settings in a run's config.json, if this script can train with them."""
    config = read_json(path)
    check_format(config, path)
    if needs_upgrade(config, path.parent):
        remedy = f"use benchmark/upgrade.py on its run. If that changes nothing, only {own_script(path.parent)} trains it"
        raise Refusal(f"{path} is of an earlier release, and lacks some of today's settings or has others; {remedy}")
    try:
        settings = {name: config[name] for name in config if name in Args.model_fields or name in foreign_options(config)}
        return {**dict(Args()), **checked(settings, path)}  # a setting that was added since has its default, in any preset
    except Refusal as refusal:
        remedy = f"A run with an option that this script lacks still scores, but it trains on under {own_script(path.parent)}"
        raise Refusal(f"{refusal}\n{remedy}") from None


def own_settings(folder: Path) -> Json:
    """Every setting of the run in `folder`."""
    return recorded_settings(folder / CONFIG)


def has_trained(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CHECKPOINT, POLICY, RESULT))


def has_whole_result(folder: Path) -> bool:
    try:
        return bool(read_json(folder / RESULT) and load_tensors(folder / POLICY))
    except Refusal:
        return False


def lock_folder(folder: Path, cleanup: ExitStack) -> None:
    """Refuses a folder that is someone else's, or in which a run is training. The lock lasts until `cleanup` closes."""
    existing = [name for name in [*RESULT_FILES, CHECKPOINT] if (folder / name).exists()]
    if existing and CONFIG not in existing:
        raise Refusal(f"{folder} is not a run, and its {existing[0]} would be overwritten; choose another --run-dir")
    try:
        cleanup.enter_context(filelock.FileLock(folder / ".lock", blocking=False, fallback_to_soft=False))
    except OSError as error:
        if isinstance(error, filelock.Timeout) or not os.access(folder, os.W_OK):
            raise Refusal(f"{folder} is in use or unwritable ({error}); choose another --run-dir") from None
        print(f"The file system of {folder} has no locks, so nothing stops a second run there.", file=sys.stderr)


def set_aside_earlier_work(folder: Path, env_steps: int) -> None:
    """Before a run goes on, keeps a copy of a finished result with its policy, and of a script that differs from this one."""
    files = {name: (folder / name).read_bytes() for name in RESULT_FILES if (folder / name).exists()}
    if RESULT in files:
        kept = folder / f"finished-{env_steps}-{sha256(files[RESULT]).hexdigest():.8}"
        for name, content in files.items():
            write_atomically(kept / name, content)
        (folder / RESULT).unlink()
    if SCRIPT in files and files[SCRIPT] != SOURCE:
        write_atomically(folder / f"script-{sha256(files[SCRIPT]).hexdigest():.8}.py", files[SCRIPT])


def states_of(parts: Parts) -> StateDict:
    """A copy of each part's state, on the CPU."""
    states = {name: part if isinstance(part, dict) else part.state_dict() for name, part in parts.items()}
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), states)


@torch.no_grad()
def load_states(parts: Parts, states: StateDict, problem: str) -> None:
    """The reverse of `states_of`. If the states do not fit, it refuses with `problem`."""
    try:
        for name, part in parts.items():
            if isinstance(part, dict):
                for key, tensor in part.items():
                    tensor.copy_(states[name][key])
            else:
                part.load_state_dict(states[name])
    except (KeyError, RuntimeError, ValueError) as error:
        raise Refusal(f"{problem} ({error!r:.200})") from None


def new_agent(weights: StateDict, args: Args, **options: Any) -> Agent:
    """`make_agent`, without drawing from the caller's random numbers."""
    with torch.random.fork_rng(devices=[]):
        return make_agent(weights, args, **options)


def probe(weights: StateDict, args: Args, names: Sequence[str]) -> Tensors:
    """Fixed made-up observations, and the policy's actions on them."""
    shape = (8, 4, observation_size(args))  # steps, rows, numbers
    history = torch.tensor(np.random.RandomState(0).uniform(0, 0.1, shape))
    return {"obs": history, "actions": new_agent(weights, args).probe(history, names)}


def load_agent(run_dir: str | Path, **options: Any) -> Agent:
    """The policy of a run, on the CPU. It needs only config.json and policy.pt. `options` go to `make_agent`."""
    folder = Path(run_dir).expanduser()
    config = read_config(folder)
    weights = load_tensors(folder / POLICY)
    try:
        settings = {name: config[name] for name in Args.model_fields if name in config and name != "preset"}
        args = Args(**settings)
        agent = new_agent(weights, args)
        if "probe" in weights:
            actions = agent.probe(weights["probe"]["obs"], task_names(args))
            if not torch.allclose(actions, weights["probe"]["actions"], atol=1e-5):
                raise ValueError("its actions differ")
    except (KeyError, RuntimeError, ValueError, Refusal) as error:
        raise Refusal(f"this script does not reproduce the policy ({error!r:.150}); use --script {folder / SCRIPT}") from None
    return new_agent(weights, args, **options)  # one that has not played the probe


# --- shared: no warm start ---
def parent_settings(given: Json) -> Json:
    """This script has no --init-from, so a run has no parent."""
    return {}


def inherit(networks: Parts, args: Args) -> Json | None:
    return None


# --- shared: run ---
MOST_DEFAULT_WORKERS = 15
LIBRARIES = ["torch", "numpy", "gymnasium", "metaworld", "mujoco"]  # whose versions a run records


def departures(args: Args, free_settings: Set[str]) -> Json:
    """The settings that change learning, and differ from the preset's."""
    usual = dict(with_preset(args.model_dump(include=NAMING_SETTINGS)))
    return {name: value for name, value in args if name not in free_settings and value != usual[name]}


def describe_run(run: "Run", networks: Parts) -> Json:
    """What config.json says under "run". `code` gains an entry whenever other code resumes the run."""
    args = run.args
    goals = run.goals
    problem = check_problem(args, {**goals.test, **goals.train})
    script_hash = sha256(SOURCE).hexdigest()
    versions = {name: metadata.version(name) for name in LIBRARIES}
    all_goals = [*goals.train.values(), *goals.test.values()]
    modules = {name: part for name, part in networks.items() if isinstance(part, nn.Module)}
    gpu = torch.cuda.get_device_name(run.device) if run.device.type == "cuda" else None
    return {
        **problem,
        "format": RUN_FORMAT,
        "id": os.urandom(16).hex(),
        "script": Path(__file__).name,
        "script_sha256": script_hash,
        "code": [{**problem, "sha256": script_hash, "versions": versions, "from_step": 0}],
        "train_tasks": list(goals.train),
        "test_tasks": list(goals.test),
        "goals_sha256": sha256(b"".join(array.tobytes() for array in all_goals)).hexdigest(),
        "departures": departures(args, run.free_settings),
        "method": args.model_dump(include=set(METHOD_SETTINGS)),
        "parent": None,  # until a warm start
        "parameters": {name: sum(weight.numel() for weight in module.parameters()) for name, module in modules.items()},
        "versions": versions,
        "hardware": {"cpu": torch.cpu.get_capabilities()["cpu_name"], "cores": usable_cores(), "gpu": gpu},
    }


def changed_settings(run: "Run", about: Json) -> set[str]:
    """The settings that have changed since the run last trained. It refuses a folder that holds another run."""
    own = own_settings(run.folder)
    changed = {name: value for name, value in run.args if value != own[name]}
    may_change = {*run.free_settings, *run.movable_settings}
    refused = [f"{flag(name)} was {own[name]}, now {changed[name]}" for name in changed if name not in may_change]
    has_other_goals = read_config(run.folder)["run"]["goals_sha256"] != about["goals_sha256"]
    if refused or has_other_goals:
        raise Refusal(f"{run.folder} holds another run ({', '.join(refused) or 'other goals'}); use a new --run-dir")
    return set(changed)


def add_history(about: Json, folder: Path, env_steps: int) -> None:
    """Gives `about` the identity of the run that resumes in `folder`, and notes it if other code takes over."""
    earlier = read_config(folder)["run"]
    our_code = about["code"][0]
    for key in ("id", "script", "code", "parent", "versions"):
        about[key] = earlier.get(key)
    if {**earlier["code"][-1], "from_step": 0} != our_code:
        print(f"This script, its environment or a library differs from what trained {folder}.", file=sys.stderr)
        about["code"].append({**our_code, "from_step": env_steps})


@contextmanager
def tracking(args: Args, folder: Path, config: Json) -> Iterator[Any]:
    """A run in Weights & Biases: the caller's, which stays open, or else our own."""
    import wandb

    if wandb.run is not None:
        wandb.run.config.setdefaults(config)
        yield wandb.run
        return
    tracker = wandb.init(
        project=args.wandb_project_name,
        entity=args.wandb_entity,
        name=f"{args.exp_name}__{args.seed}",
        group=os.environ.get("WANDB_RUN_GROUP", f"{args.benchmark}__{args.exp_name}"),
        id=config["run"]["id"],
        resume="allow",
        config=config,
        dir=folder,
    )
    exit_code = 0  # also after a signal, which is no crash
    try:
        yield tracker
    except Exception:
        exit_code = 1
        raise
    finally:
        tracker.finish(exit_code)


class Logger:
    """A progress bar, TensorBoard, and Weights & Biases if there is a `tracker`. `cleanup` closes them."""

    def __init__(self, args: Args, folder: Path, env_steps: int, tracker: Any, cleanup: ExitStack) -> None:
        self.tracker = tracker
        self.tracked_tags: set[str] = set()
        self.last_step = env_steps
        self.last_row: dict[str, float] = {}  # all that was written at that step, which a resumed run writes again
        interval = 0.1 if sys.stderr.isatty() else 10  # a log file needs few lines
        self.bar = cleanup.enter_context(tqdm(total=args.total_timesteps, initial=env_steps, mininterval=interval))
        self.writer = cleanup.enter_context(SummaryWriter(folder, purge_step=env_steps))  # hides rows past the checkpoint
        self.writer.add_text("hyperparameters", "\n".join(f"- {name}: {value}" for name, value in args), env_steps)

    def write(self, metrics: dict[str, float], env_steps: int) -> None:
        if env_steps != self.last_step:
            self.last_step = env_steps
            self.last_row = {}
        for tag, value in metrics.items():
            self.last_row[tag] = float(value)
            self.writer.add_scalar(tag, value, env_steps)
        if self.tracker is not None:
            for tag in metrics.keys() - self.tracked_tags:  # one by one, which leaves the caller's own metrics alone
                self.tracker.define_metric(tag, step_metric="global_step")
                self.tracked_tags.add(tag)
            self.tracker.log({**metrics, "global_step": env_steps})
        self.bar.update(min(env_steps, self.bar.total) - self.bar.n)

    def write_scores(self, scores: Json, env_steps: int) -> None:
        self.write({"eval/success": scores["success"], "eval/episodic_return": scores["return"]}, env_steps)
        self.write({f"eval_success/{task}": value for task, value in scores["by_task"].items()}, env_steps)
        self.write({f"eval_return/{task}": value for task, value in scores["return_by_task"].items()}, env_steps)
        self.bar.set_postfix_str(f"success {scores['success']:.1%}")

    def warn(self, text: str) -> None:
        self.bar.write(text, sys.stderr)


@dataclasses.dataclass
class Seconds:
    """Where a run's time has gone."""

    simulation: float = 0.0
    learning: float = 0.0
    evaluation: float = 0.0
    checkpoints: float = 0.0


class Snapshot(NamedTuple):
    """A copy of a run between two iterations, so that a signal can save it without waiting for the next."""

    env_steps: int
    state: StateDict  # for checkpoint.pt
    weights: StateDict  # for policy.pt
    replay_version: int  # the replay buffer is too large to copy


class Checkpoints:
    """Saves a run to checkpoint.pt, policy.pt and replay/, and restores it."""

    def __init__(self, run: "Run") -> None:
        self.run = run
        self.parts: Parts = {}  # for checkpoint.pt
        self.networks: Parts = {}  # for policy.pt
        self.replay: Any = None  # an off-policy script's ReplayFiles
        self.snapshot = Snapshot(env_steps=0, state={}, weights={}, replay_version=0)
        self.saved_at = time.monotonic()

    def take_snapshot(self) -> None:
        run = self.run
        state = states_of(self.parts)
        cuda_rng = torch.cuda.get_rng_state(run.device) if run.device.type == "cuda" else None
        state["random"] = {"numpy": run.rng.bit_generator.state, "torch": torch.get_rng_state(), "cuda": cuda_rng}
        self.snapshot = Snapshot(run.env_steps, state, states_of(self.networks), self._replay_version())

    def _replay_version(self) -> int:
        return 0 if self.replay is None else self.replay.version()

    def can_save(self) -> bool:
        """False from a write to the replay buffer until the next snapshot, since the two would not fit together."""
        return self._replay_version() == self.snapshot.replay_version

    def save(self) -> None:
        """Writes the snapshot. In this order, a crash at any point leaves a checkpoint that has all its replay chunks."""
        run = self.run
        state = self.snapshot.state
        run.logger.writer.flush()
        if self.replay is not None:
            state["replay_chunks"] = self.replay.write(run.folder)
        checkpoint = {
            "env_steps": self.snapshot.env_steps,
            "evals": run.evals,
            "last_row": run.logger.last_row,
            "state": state,
            "seconds": dataclasses.asdict(run.seconds),
            "wall_seconds": time.monotonic() - run.started,
        }
        save_tensors(run.folder / CHECKPOINT, checkpoint)
        if self.replay is not None:
            self.replay.keep_only(run.folder, state["replay_chunks"])
        self.save_policy(run.folder)
        self.saved_at = time.monotonic()

    def save_policy(self, folder: Path) -> None:
        weights = self.snapshot.weights
        save_tensors(folder / POLICY, {**weights, "probe": probe(weights, self.run.args, self.run.task_names)})

    def load(self) -> StateDict:
        """Restores the parts, the replay buffer and the random numbers, and returns the content of checkpoint.pt."""
        folder = self.run.folder
        saved = load_tensors(folder / CHECKPOINT)
        state = saved["state"]
        load_states(self.parts, state, f"the checkpoint does not fit this script; resume with {own_script(folder)}")
        if self.replay is not None:
            self.replay.load(folder, state["replay_chunks"])
        self.restore_random_numbers(state)
        return saved

    def restore_random_numbers(self, state: StateDict) -> None:
        run = self.run
        run.rng.bit_generator.state = state["random"]["numpy"]
        torch.set_rng_state(state["random"]["torch"])
        if run.device.type == "cuda" and state["random"]["cuda"] is not None:
            torch.cuda.set_rng_state(state["random"]["cuda"], run.device)


class Evaluator:
    """Scores the snapshot's policy, and reports it: to evals.jsonl, the logs, --save-every and `on_evaluation`."""

    def __init__(self, run: "Run", score: Callable[["Run", Any, int], Json], callback: Callable[[Json], object] | None):
        self.run = run
        self.score = score
        self.callback = callback

    def is_due(self) -> bool:
        return self._has_passed(self.run.args.eval_every) or self._has_passed(self.run.args.save_every)

    def _has_passed(self, every: int) -> bool:
        """Whether training has passed a multiple of `every` steps since the last evaluation."""
        run = self.run
        last_evaluation = run.evals[-1]["env_steps"] if run.evals else 0
        return every > 0 and run.env_steps // every > last_evaluation // every

    def evaluate(self, is_final: bool) -> None:
        run = self.run
        args = run.args
        keeps_policy = self._has_passed(args.save_every)
        with run.evaluating():
            agent = new_agent(run.checkpoints.snapshot.weights, args)
            scores = self.score(run, agent, args.final_eval_goals if is_final else args.eval_goals)
        line = {"env_steps": run.env_steps, "wall_seconds": round(time.monotonic() - run.started, 1), **scores}
        run.evals.append(line)
        write_json_lines(run.folder / EVALS, run.evals)
        run.logger.write_scores(scores, run.env_steps)

        result = {**line, "seconds": dataclasses.asdict(run.seconds)}
        if keeps_policy:
            self._keep_policy(result)
        if is_final:
            write_json(run.folder / RESULT, result)
        self._call_back(line, is_final)

    def _keep_policy(self, result: Json) -> None:
        """Writes a small run folder, which the tools open like any other."""
        run = self.run
        kept = run.folder / f"step-{run.env_steps}"
        for name in (CONFIG, SCRIPT, EVALS):
            write_atomically(kept / name, (run.folder / name).read_bytes())
        run.checkpoints.save_policy(kept)
        write_json(kept / RESULT, result)

    def _call_back(self, line: Json, is_final: bool) -> None:
        """The callback cannot change the run. If it raises, as pruning does, the run resumes from here."""
        if self.callback is None:
            return
        checkpoints = self.run.checkpoints
        try:
            self.callback(copy.deepcopy(line))
        except BaseException:
            if not is_final:
                checkpoints.save()
            raise
        checkpoints.restore_random_numbers(checkpoints.snapshot.state)


@contextmanager
def seeded_process(args: Args) -> Iterator[None]:
    """Lends a run the process's random numbers and torch threads, and then gives the caller's back."""
    lock = vars(sys).setdefault("cleanmeta_training", threading.Lock())  # on `sys`, since scripts share no module
    if not lock.acquire(blocking=False):
        raise Refusal("another run is training in this process, and the two would share random numbers; use a process each")
    with ExitStack() as cleanup:
        cleanup.callback(lock.release)
        cleanup.callback(np.random.set_state, np.random.get_state())
        cleanup.callback(torch.set_rng_state, torch.get_rng_state())
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.manual_seed(args.seed)
        torch.set_num_threads(args.torch_threads)
        yield


class Stopped(SystemExit):
    """A signal has stopped the run in `folder`, which is saved."""

    def __init__(self, folder: Path, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.folder = folder


class Run:
    """Resumes, evaluates, logs, saves and stops between the iterations that `train` plays.

    Within `with Run(args) as run`, build the networks, call `keep`, and then loop over `rounds`.
    """

    # `rounds` sets these three, once it knows that the run may begin.
    envs: VectorEnv
    eval_envs: VectorEnv  # on the same workers, but its steps do not count
    logger: Logger

    def __init__(
        self,
        args: Args,
        on_evaluation: Callable[[Json], object] | None = None,  # gets each line of evals.jsonl
        episodes_per_round: int = 1,  # that each environment plays in an iteration
        num_envs: int | None = None,  # by default --envs-per-task for each task
        score: Callable[["Run", Any, int], Json] = score_agent,  # of an agent, on that many goals of each task
        learns_while_playing: bool = False,
        free_settings: Set[str] = FREE_SETTINGS,  # may change on resuming
        movable_settings: Set[str] = frozenset(),  # may too, but count as departures
    ) -> None:
        self.args = args
        self.learns_while_playing = learns_while_playing
        self.free_settings = free_settings
        self.movable_settings = movable_settings
        self.device = choose_device(args.device)
        self.started = time.monotonic()
        default_name = f"{args.benchmark}__{args.exp_name:.60}__{args.seed}__{time.time_ns()}"
        default_name = re.sub(r"[^\w .,=+-]", "_", default_name)
        self.folder = Path(args.run_dir or f"runs/{default_name}").expanduser()

        self.goals = goals_by_split(args)
        self.task_names = task_names(args)
        self.parent_tasks: list[str] = []  # those that the parent of a warm start trained on
        self.num_tasks = len(self.task_names)
        self.num_envs = num_envs or self.num_tasks * args.envs_per_task
        self.round_steps = self.num_envs * args.episode_length * episodes_per_round  # in an iteration

        self.rng = np.random.default_rng(args.seed)
        self.env_steps = 0  # at the end of the last iteration
        self.evals: list[Json] = []
        self.seconds = Seconds()
        self.starts: list[Start] = []  # of the latest training episodes
        self.metrics: dict[str, float] = {}  # of this iteration
        self.metrics_before: dict[str, float] = {}  # of the last one
        self.stop_signal = 0

        self.checkpoints = Checkpoints(self)
        self.evaluator = Evaluator(self, score, on_evaluation)
        self.cleanup = ExitStack()

    def __enter__(self) -> "Run":
        self.cleanup.enter_context(seeded_process(self.args))
        return self

    def __exit__(self, *error: Any) -> None:
        self.cleanup.__exit__(*error)

    # What `train` calls

    def keep(self, replay: Any = None, **parts: nn.Module | torch.optim.Optimizer | Tensors) -> None:
        """What to save, and to restore on resuming: anything with a `state_dict`, or a dict of tensors changed in place."""
        for name, part in parts.items():
            is_tensors = isinstance(part, dict) and all(map(torch.is_tensor, part.values()))
            if not is_tensors and not hasattr(part, "load_state_dict"):
                raise Refusal(f"run.keep cannot restore {name}; give it a module, an optimiser or a dict of tensors")
        self.checkpoints.parts = parts
        self.checkpoints.replay = replay

    def rounds(self, **networks: nn.Module | Tensors) -> Iterator[VectorEnv]:
        """Yields the environments once for each iteration, until the budget is spent. Then it scores the final policy.

        `networks` go to policy.pt, and from there to `make_agent`. A resumed run or a warm start first replaces them.
        """
        has_work_left = self._begin(dict(networks))
        if has_work_left:
            while self.env_steps < self.args.total_timesteps:
                if self.evaluator.is_due():
                    self.evaluator.evaluate(is_final=False)
                with self._iteration():
                    yield self.envs
            self.checkpoints.save()
            self.evaluator.evaluate(is_final=True)
            self.logger.bar.close()
        self._print_result()

    def start_episodes(self, task_ids: ndarray, same_goals: bool = False) -> ndarray:
        """Begins a training episode of each task, and returns the first observations."""
        args = self.args
        tasks = [self.task_names[task_id] for task_id in task_ids]
        if same_goals:
            goals = [start.goal for start in self.starts]
        elif args.train_goals == "fresh":
            stream = np.random.RandomState(self.rng.integers(2**32))
            goals = [draw_goals(training_env, task, args, stream, count=1)[0] for task in tasks]
        else:
            goal_ids = self.rng.integers(args.train_goals, size=len(tasks))
            goals = [self.goals.train[task][goal_id] for task, goal_id in zip(tasks, goal_ids, strict=True)]
        seeds = np.random.SeedSequence([args.seed, self.envs.env_steps]).generate_state(len(tasks)).tolist()
        self.starts = [Start(task, goal, seed) for task, goal, seed in zip(tasks, goals, seeds, strict=True)]
        return self.envs.start(self.starts, args.episode_length, args.action_repeat, training=True)

    def log(self, metrics: dict[str, Any]) -> None:
        """Numbers, or tensors of one. They are written when the iteration ends."""
        self.metrics.update(metrics)

    def poll(self) -> None:
        """If a signal has come, saves the state from the start of this iteration, and exits. Call it often in long work."""
        if self.stop_signal and self.checkpoints.can_save():
            self.checkpoints.save()
            raise Stopped(self.folder, self.stop_signal)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Counts the time as evaluation, also within an iteration."""
        started = time.monotonic()
        yield
        self.seconds.evaluation += time.monotonic() - started

    @property
    def result(self) -> Json:
        return read_json(self.folder / RESULT)

    # Beginning and resuming

    def _begin(self, networks: Parts) -> bool:
        """Resumes or warm starts, makes every check, and only then writes. Returns whether there is work left."""
        self.checkpoints.networks = networks
        about = describe_run(self, networks)
        if not has_trained(self.folder):
            about["parent"] = inherit(networks, self.args)
        self._start_workers()  # before the lock, which forked workers would inherit
        lock_folder(self.folder, self.cleanup)
        if has_trained(self.folder):
            changed = changed_settings(self, about)
            if has_whole_result(self.folder) and not changed & RESULT_SETTINGS:
                return False
            self._resume()
            add_history(about, self.folder, self.env_steps)
        if about["parent"]:
            self.parent_tasks = about["parent"]["train_tasks"]
        self._start_writing({**self.args.model_dump(mode="json"), "config": None, "run_dir": None, "run": about})
        return True

    def _start_workers(self) -> None:
        args = self.args
        num_workers = args.num_workers
        if num_workers is None:
            spare_cores = max(usable_cores() - args.torch_threads, 0)
            num_workers = min(spare_cores, self.num_envs, MOST_DEFAULT_WORKERS)
        workers = Workers(Simulator(make_env, training_env, args), num_workers, self.learns_while_playing, self.poll)
        self.cleanup.callback(workers.close)
        self.envs = VectorEnv(workers)
        self.eval_envs = VectorEnv(workers)

    def _resume(self) -> None:
        saved = self.checkpoints.load()
        self.env_steps = saved["env_steps"]
        self.envs.env_steps = self.env_steps
        self.evals = saved["evals"]
        self.metrics_before = saved["last_row"]
        self.seconds = Seconds(**saved["seconds"])
        self.started -= saved["wall_seconds"]
        if self.args.total_timesteps <= self.env_steps - self.round_steps:
            remedy = "raise --total-timesteps to that. Any earlier results are in its finished-*"
            raise Refusal(f"{self.folder} has trained for {self.env_steps:,} steps; {remedy}")

    def _start_writing(self, config: Json) -> None:
        """Takes over the stop signals, writes the first files, and opens the logs."""
        tracker = None
        if self.args.track:
            tracker = self.cleanup.enter_context(tracking(self.args, self.folder, config))
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            for number in STOP_SIGNALS:
                previous_handler = signal.signal(number, self._note_signal)
                self.cleanup.callback(signal.signal, number, previous_handler)
        set_aside_earlier_work(self.folder, self.env_steps)
        write_json(self.folder / CONFIG, config)
        write_atomically(self.folder / SCRIPT, SOURCE)
        write_json_lines(self.folder / EVALS, self.evals)
        workers = len(self.envs.workers.processes)
        print(f"Training {self.folder} from step {self.env_steps:,} on {self.device}, {workers} workers", flush=True)
        self.logger = Logger(self.args, self.folder, self.env_steps, tracker, self.cleanup)
        self.logger.write(self.metrics_before, self.env_steps)
        self.checkpoints.take_snapshot()

    def _note_signal(self, number: int, frame: object) -> None:
        self.stop_signal = number

    # Around an iteration

    @contextmanager
    def _iteration(self) -> Iterator[None]:
        self.poll()
        self.metrics = {}
        self.envs.waited_seconds = 0.0
        np.random.seed([self.args.seed, self.env_steps % 2**32])  # for a learner that draws from it
        started = time.monotonic()
        evaluation_before = self.seconds.evaluation
        yield
        evaluation_within = self.seconds.evaluation - evaluation_before
        self.seconds.simulation += self.envs.waited_seconds
        self.seconds.learning += time.monotonic() - started - self.envs.waited_seconds - evaluation_within
        self.env_steps = self.envs.env_steps
        metrics = {**self._episode_metrics(), **self.metrics}
        self.metrics_before = {tag: float(value) for tag, value in metrics.items()}
        self._log_and_save()

    def _episode_metrics(self) -> dict[str, float]:
        """What every script logs about the episodes that it has just played."""
        envs = self.envs
        metrics = {
            "charts/success": envs.solved.mean(),
            "charts/episodic_return": envs.returns.mean(),
            "charts/SPS": self.env_steps / (self.seconds.simulation + self.seconds.learning),
            "charts/simulation_SPS": envs.steps.sum() / envs.cpu_seconds,
        }
        tasks = np.array([start.task for start in self.starts])
        for task in np.unique(tasks):
            metrics[f"success/{task}"] = envs.solved[tasks == task].mean()
            metrics[f"return/{task}"] = envs.returns[tasks == task].mean()
        for part, total in dataclasses.asdict(self.seconds).items():
            metrics[f"time/{part}"] = total
        return metrics

    def _log_and_save(self) -> None:
        started = time.monotonic()
        self.checkpoints.take_snapshot()
        self._check_finite(self.checkpoints.snapshot)
        self.logger.write(self.metrics_before, self.env_steps)
        if started - self.checkpoints.saved_at >= self.args.checkpoint_seconds:
            self.checkpoints.save()
        self.seconds.checkpoints += time.monotonic() - started

    def _check_finite(self, snapshot: Snapshot) -> None:
        weights = [weight for state in snapshot.weights.values() for weight in state.values()]
        has_finite_weights = all(weight.isfinite().all() for weight in weights)
        has_finite_metrics = all(math.isfinite(value) for value in self.metrics_before.values())
        if not (has_finite_weights and has_finite_metrics):
            raise FloatingPointError(f"a loss or a weight is non-finite at step {self.env_steps:,}; lower the learning rates")

    def _print_result(self) -> None:
        result = self.result
        for task, success in [*result["by_task"].items(), ("mean", result["success"])]:
            print(f"{task:<30}{success:>8.1%}")
        print(f"{self.folder} is finished after {result['env_steps']:,} steps. Protocol: {result['protocol']}")


def report_thread_error(error: threading.ExceptHookArgs) -> None:
    """TensorBoard's thread hands its write errors to ours, so one report is enough."""
    if not isinstance(error.exc_value, OSError):
        threading.__excepthook__(error)


def fail(message: object, exit_code: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(exit_code)


def print_how_to_resume(folder: Path, args: Args) -> None:
    command = list(sys.orig_argv)
    if not args.run_dir:
        command += ["--run-dir", str(folder)]
    print("To resume:\n ", shlex.join(command))


def main() -> None:
    """Bad input exits with 2 and a fault during training with 1, each with one message. A bug keeps its traceback."""
    threading.excepthook = report_thread_error
    try:
        args = parse_args()
        train(args)
    except Stopped as stop:
        print_how_to_resume(stop.folder, args)
        raise
    except KeyboardInterrupt:  # before training began
        sys.exit(128 + signal.SIGINT)
    except (Refusal, ImportError) as error:
        fail(error, exit_code=2)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        if is_out_of_memory(error):
            fail(f"out of memory ({first_line}); try smaller sizes, or fewer environments or workers", exit_code=2)
        if "CxxCompiler" in str(error):
            fail(f"--compile needs a C++ compiler ({first_line}); install one, or use --no-compile", exit_code=2)
        if isinstance(error, FloatingPointError | OSError):
            fail(error, exit_code=1)
        raise


if __name__ == "__main__":
    main()

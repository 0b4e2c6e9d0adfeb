"""Multi-task PPO on Meta-World, in one file.

    python cleanmeta/mtppo_mt.py --benchmark mt10
    python cleanmeta/mtppo_mt.py --benchmark mt10 --preset plain
    python cleanmeta/mtppo_mt.py --benchmark mt50 --preset reference --device cuda --compile

Training goes in rounds. A round plays one episode in every environment, on all cores, learns from those episodes and
drops them. Every batch is (tasks, rows, ...). All that shapes learning comes first, and ends with `train`.
Documentation: docs/mtppo.md, and docs/modifying.md on changing it.
"""

import copy
import difflib
import errno
import functools
import gc
import hashlib
import io
import json
import math
import multiprocessing
import os
import pickle
import platform
import random
import re
import shlex
import shutil
import signal
import sys
import threading
import time
import traceback
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, Self, cast, get_args, get_origin, get_type_hints

import filelock
import gymnasium
import metaworld
import mujoco
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from metaworld import env_dict
from metaworld.sawyer_xyz_env import SawyerXYZEnv
from metaworld.utils import reward_utils
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

__all__ = ["Args", "advantages", "load_agent", "main", "make_env", "parse_args", "policy_loss", "train", "value_loss"]

# --- begin common block: flag types ---
COUNT_SYNTAX = tyro.constructors.PrimitiveConstructorSpec(  # 2e7 and 20_000_000 are counts too
    1, "INT", lambda words: read_count(words[0]), lambda value: isinstance(value, int), lambda value: [str(value)]
)
Count = Annotated[int, (1, 10**13), COUNT_SYNTAX]  # the pair is the valid range
CountOrZero = Annotated[int, (0, 10**13), COUNT_SYNTAX]
Few = Annotated[int, (1, 64), COUNT_SYNTAX]
Many = Annotated[int, (1, 1000), COUNT_SYNTAX]
Width = Annotated[int, (1, 8192), COUNT_SYNTAX]
BatchSize = Annotated[int, (1, 250_000), COUNT_SYNTAX]
Seed = Annotated[int, (0, 2**32 - 2), COUNT_SYNTAX]
Horizon = Annotated[int, (1, 500), COUNT_SYNTAX]
GoalCount = Annotated[int, (1, 50), COUNT_SYNTAX]
Fraction = Annotated[float, (0, 1)]
Discount = Annotated[float, (0, 0.9999)]
Positive = Annotated[float, (1e-12, 2**53)]
NonNegative = Annotated[float, (0, 2**53)]


class Settings:
    """Remembers which settings were given, so that a preset, a file or a resumed run can supply the others."""

    __slots__ = ("given",)
    given: set[str]
    unrecorded: dict[str, Any] = {}  # what a run's config.json means by lacking a setting, if not its default
    method_settings: tuple[str, ...] = ()  # those that choose among the script's methods; `preset_settings` gets them too
    network_settings: dict[str, str] = {}  # for each network in policy.pt, those that --init-from cannot change

    def __new__(cls, *values: Any, **named: Any) -> Self:
        self = super().__new__(cls)
        self.given = {*named, *(field.name for field in fields(Args)[: len(values)])}
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            self.given.add(name)
        super().__setattr__(name, value)


# --- end common block: flag types ---

Preset = Literal["fast", "plain", "reference"]  # the first is the default


@dataclass
class Args(Settings):
    """Multi-task PPO on Meta-World. The defaults shown are those of `--preset fast` on MT10.

    Every count of steps is environment steps, summed over all environments.
    """

    benchmark: str = "mt10"  # mt1, mt10, mt25, mt50, or the name of one task
    total_timesteps: Count = 1_800_000  # the budget, rounded up to whole rounds; raising it extends a finished run
    episode_length: Horizon = 150  # steps in a training episode
    envs_per_task: Many = 6  # episodes of each task in a round
    eval_every: CountOrZero = 200_000  # steps between evaluations; 0 for none but the final one
    eval_goals: GoalCount = 2  # goals per task in those evaluations
    # --- begin common block: flags ---
    final_eval_goals: GoalCount = 50  # goals per task in the final evaluation
    eval_episode_length: Horizon = 500  # steps in an evaluation episode
    tasks: tuple[str, ...] = ()  # one task, or a custom set in place of the benchmark's
    preset: Preset = get_args(Preset)[0]  # sets other flags; fast is tuned for a CPU, and reference is as published
    config: str | None = None  # a JSON file of settings; it overrides the preset, and flags override it
    init_from: str | None = None  # a run folder whose networks this run starts from; tasks are matched by name
    seed: Seed = 1  # the training seed
    goal_seed: Seed = 42  # selects each task's 50 goals, as the seed of Meta-World's benchmark classes does
    exp_name: str = Path(__file__).stem  # the experiment's name
    run_dir: str | None = None  # the run's folder, by default a new one under runs/; a run that is there resumes
    checkpoint_seconds: NonNegative = 60.0  # time between checkpoints
    num_workers: CountOrZero | None = None  # simulation processes beside the main one; by default one per spare core
    torch_threads: Count = 1  # threads for learning on the CPU; runs repeat bit for bit only with 1
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    compile: bool = False  # compile the losses, and on a GPU replay each update as a CUDA graph
    amp: bool = False  # run the networks in bfloat16 while learning
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "cleanmeta"  # the Weights & Biases project
    wandb_entity: str | None = None  # the Weights & Biases team
    # --- end common block: flags ---

    # Data
    reward_function_version: Literal["v2", "v1", "sparse"] = "v2"  # Meta-World's, or 10 on a step that is a success
    train_goals: GoalCount | Literal["fresh"] = 50  # how many of each task's goals to train on, or a new one each time
    features: Literal["relative", "raw"] = "relative"  # scaled relative positions and movements, or the observation
    whiten: bool = False  # decorrelate those, by the statistics of all that was collected
    action_repeat: Horizon = 3  # steps for which each action is held
    num_steps: Count | None = None  # steps of each environment in a rollout; by default a whole episode

    # Networks
    network: Literal["layernorm", "published"] = "layernorm"  # LayerNorm and a std under 1.5, or He's layers and a clipped one
    policy_layers: tuple[Width, ...] = (256, 256)  # widths of the policy's hidden layers
    value_layers: tuple[Width, ...] = (256, 256)  # widths of the value network's hidden layers
    squash: bool = False  # bound actions by tanh, and not by clipping
    baseline: Literal["popart", "network", "linear"] = "popart"  # a network normalised per task, a plain one, or a regression

    # Updates
    learning_rate: Positive = 2e-4  # Adam's learning rate
    anneal_lr: bool = False  # lower it linearly, to a tenth
    anneal_steps: Count | None = None  # the steps that this takes; by default the budget that the run starts with
    cool_down: tuple[CountOrZero, ...] = (1_000_000, 1_800_000)  # when the policy's rate and entropy reward fall to a tenth
    gamma: Discount = 0.97  # the discount per environment step
    gae_lambda: Fraction = 0.8  # GAE's lambda, per action
    num_minibatches: Count = 8  # minibatches in a pass; each has equal rows of every task
    update_epochs: Many = 8  # passes over a rollout
    norm_adv: bool = True  # standardise advantages
    norm_adv_over: Literal["task", "minibatch"] = "task"  # within each task's rollout, or over all tasks in a minibatch
    clip_coef: Positive = 0.2  # how far the probability ratio may move before its gradient is cut
    clip_vloss: bool = False  # cut the value's gradient too, once it has moved that far in its own units
    ent_coef: NonNegative = 0.01  # the weight of the policy's entropy
    entropy_in: Literal["reward", "loss"] = "reward"  # add it to each step's reward, or subtract it from the loss
    vf_coef: NonNegative = 0.5  # the weight of the value loss
    max_grad_norm: NonNegative = 1.0  # the longest gradient of each network; 0 for no limit
    target_kl: Positive | None = None  # stop a rollout's passes once the policy has moved this far
    average_over: Count = 8  # the policy that is saved and scored is a moving average over about this many rounds
    frozen_rounds: CountOrZero = 5  # with --init-from, rounds for which only the value network learns

    unrecorded = dict(average_over=1, cool_down=())
    network_settings = dict(
        policy="features whiten action_repeat network policy_layers squash", baseline="baseline value_layers"
    )


def preset_settings(preset: str, num_tasks: int) -> dict[str, Any]:
    """What a preset changes from the defaults above."""
    many = num_tasks > 10
    if preset == "reference":  # metaworld-algorithms, whose settings for MT10 and for larger sets differ
        budget, larger = 2_000_000 * num_tasks, dict(squash=True, baseline="network", norm_adv_over="minibatch", vf_coef=0.001)
        return (
            dict(total_timesteps=budget, episode_length=500, envs_per_task=50 if num_tasks == 25 else 20)
            | dict(eval_every=20_000 * num_tasks, eval_goals=5, features="raw", action_repeat=1, network="published")
            | dict(policy_layers=(400, 400, 400), value_layers=(400, 400, 400), learning_rate=3e-4, gae_lambda=0.97)
            | dict(num_minibatches=32, update_epochs=16, ent_coef=0.005, entropy_in="loss", gamma=0.99, **Args.unrecorded)
            | (larger if many else dict(baseline="linear", norm_adv=False))
        )
    settings: dict[str, Any] = dict(envs_per_task=math.ceil(60 / num_tasks), eval_goals=math.ceil(20 / num_tasks))
    if many:
        settings = dict(total_timesteps=8_000_000, cool_down=(6_000_000, 8_000_000), envs_per_task=4, eval_every=750_000)
    if preset == "plain":  # the published conditions, at a size for a CPU
        settings |= dict(total_timesteps=20_000_000 if many else 6_000_000, eval_every=2_000_000 if many else 500_000)
        settings |= dict(episode_length=500, envs_per_task=2 if many else math.ceil(40 / num_tasks), features="raw")
        settings |= dict(whiten=True, action_repeat=1, gae_lambda=0.93, update_epochs=4, num_minibatches=20)
        settings |= dict(value_layers=(128, 128), learning_rate=5e-4, gamma=0.99, **Args.unrecorded)
    return settings


def make_env(task: str, args: Args) -> gymnasium.Env:
    """Builds every environment of training and evaluation. Wrap it, or return a stock Meta-World one or a subclass."""
    return lean_env(task, args.reward_function_version)


# Features. They are hand-made, and so part of the method.

HAND, GRIPPER, ITEM, ITEM_QUAT, SECOND_ITEM = slice(0, 3), slice(3, 4), slice(4, 7), slice(7, 11), slice(11, 14)
PREVIOUS_FRAME, GOAL = slice(18, 36), slice(36, 39)


def extract_features(obs: np.ndarray, kind: str) -> np.ndarray:
    """(batch, 39) to (batch, features). A grasp turns on centimetres, which raw observations show as 0.01."""
    if kind == "raw":
        return obs
    hand, gripper, item, second_item, goal = (obs[:, part] for part in (HAND, GRIPPER, ITEM, SECOND_ITEM, GOAL))
    previous, table_centre = obs[:, PREVIOUS_FRAME], np.array([0.0, 0.6, 0.15])
    features = [
        *(8 * (position - table_centre) for position in (hand, item, goal)),
        2 * gripper - 1,
        obs[:, ITEM_QUAT],
        15 * (item - hand),
        10 * (goal - item),
        np.tanh(50 * (item - hand)),  # close-ups of the last two
        np.tanh(30 * (goal - item)),
        8 * (second_item - item) * second_item.any(1, keepdims=True),
        100 * (hand - previous[:, HAND]),  # movement since the last step
        20 * (gripper - previous[:, GRIPPER]),
        (100 * (item - previous[:, ITEM])).clip(-5, 5),
    ]
    return np.concatenate(features, axis=1).clip(-10, 10)


def count_features(kind: str) -> int:
    return extract_features(np.zeros((1, OBS_DIM)), kind).shape[1]


# --- begin common block: whitening ---
class Whitening(nn.Module):
    """Decorrelates features (ZCA) by all that were collected, and adds a close-up, tanh(3z). It knows no feature's meaning.

    An observation's two frames are almost equal. This brings out their difference, which is the movement.
    """

    count: Tensor
    moments: Tensor
    mean: Tensor
    matrix: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("moments", torch.zeros(size + 1, size, dtype=torch.float64))  # means of products, then means
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("matrix", torch.eye(size))

    def track(self, features: Tensor) -> None:
        rows = features.flatten(0, -2).to(self.moments)
        self.count += len(rows)
        self.moments.lerp_(F.pad(rows, (0, 1), value=1).T @ rows / len(rows), len(rows) / self.count)
        products, mean = self.moments[:-1], self.moments[-1]
        variances, axes = torch.linalg.eigh(products - mean.outer(mean))
        matrix = axes * (variances + 1e-6).rsqrt() @ axes.T  # some features never vary
        self.mean[:], self.matrix[:] = mean, F.hardshrink(matrix, 1e-4)  # rounding dust would breed slow denormal numbers

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast("cuda" if features.is_cuda else "cpu", enabled=False):  # bfloat16 would lose that difference
            white = ((features - self.mean) @ self.matrix).clamp(-5, 5)
        return torch.cat([white, (3 * white).tanh()], -1)


# --- end common block: whitening ---


# Networks. Their `obs` is the output of `extract_features`.


def mlp(inputs: int, widths: Sequence[int], outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, width in zip([inputs, *widths], widths, strict=False):
        hidden = nn.Linear(fan_in, width)
        if args.network == "published":
            nn.init.kaiming_uniform_(hidden.weight)
            nn.init.zeros_(hidden.bias)
        layers += [hidden, nn.LayerNorm(width) if args.network == "layernorm" else nn.Identity(), nn.ReLU(inplace=True)]
    head = nn.Linear([inputs, *widths][-1], outputs)
    nn.init.uniform_(head.weight, -3e-3, 3e-3)  # start with a mean near 0 and a std near 1
    nn.init.zeros_(head.bias)
    return nn.Sequential(*layers, head)


class Inputs(nn.Module):
    """What both networks see: the features, and the one-hot, doubled beside scaled ones so that they do not drown it."""

    codes: Tensor

    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__()
        features, scale = count_features(args.features), 2 if args.features == "relative" or args.whiten else 1
        self.whitening: Any = Whitening(features) if args.whiten else nn.Identity()
        self.register_buffer("codes", scale * torch.eye(num_tasks), persistent=False)
        self.first_code = features * (2 if args.whiten else 1)

    def forward(self, obs: Tensor, task: Tensor) -> Tensor:
        return torch.cat([self.whitening(obs), self.codes[task].expand(*obs.shape[:-1], -1)], -1)


class Gaussian(NamedTuple):
    mean: Tensor  # (..., 4)
    log_std: Tensor

    def log_prob(self, value: Tensor) -> Tensor:
        noise = (value - self.mean) * (-self.log_std).exp()
        return (-0.5 * noise.square() - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


MAX_STD = 1.5


class Policy(nn.Module):
    """A Gaussian over actions before they are bounded. Calling it gives the bounded mean."""

    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__()
        self.inputs, self.squash, self.clip_log_std = Inputs(num_tasks, args), args.squash, args.network == "published"
        self.net = mlp(self.inputs.first_code + num_tasks, args.policy_layers, 2 * ACTION_DIM, args)
        by_task(self.net[0], weight=(1, self.inputs.first_code))

    def actions(self, inputs: Tensor) -> Gaussian:
        mean, log_std = self.net(inputs).to(inputs.dtype).chunk(2, -1)
        if self.clip_log_std:
            return Gaussian(mean, log_std.clamp(-20, 2))
        # A sigmoid bounds the std, where a clip would stop its gradient.
        return Gaussian(mean, (math.log(MAX_STD) + F.logsigmoid(log_std - math.log(MAX_STD - 1))).clamp(min=-20))

    def bounded(self, action: Tensor) -> Tensor:
        return action.tanh() if self.squash else action.clamp(-1, 1)

    def forward(self, obs: Tensor, task: Tensor) -> Tensor:
        return self.bounded(self.actions(self.inputs(obs, task)).mean)


# Baselines. Both map `inputs` (tasks, rows, inputs) and `time` (tasks, rows), in steps, to values (tasks, rows).


class ValueNetwork(nn.Module):
    """With PopArt it predicts each task's returns in units of their own spread, so that no task drowns another."""

    mean: Tensor
    std: Tensor

    def __init__(self, first_code: int, num_tasks: int, args: Args) -> None:
        super().__init__()
        self.popart, inputs = args.baseline == "popart", first_code + num_tasks
        layers = mlp(inputs, args.value_layers, 1, args)
        self.trunk = layers[:-1]
        heads = num_tasks if self.popart else 1
        self.weight = nn.Parameter(torch.zeros(heads, 1, [inputs, *args.value_layers][-1]))
        self.bias = nn.Parameter(torch.zeros(heads, 1))
        self.register_buffer("mean", torch.zeros(heads, 1))
        self.register_buffer("std", torch.ones(heads, 1))
        by_task(layers[0], weight=(1, first_code))
        if self.popart:
            by_task(self, weight=(0, 0), bias=(0, 0), mean=(0, 0), std=(0, 0))

    def forward(self, inputs: Tensor, time: Tensor) -> Tensor:
        return ((self.trunk(inputs) @ self.weight.mT)[..., 0].float() + self.bias) * self.std + self.mean

    def prepare(self, returns: Tensor) -> None:
        """Moves the units towards those of the new returns, and the heads so that no prediction changes."""
        if self.popart:
            mean = self.mean.lerp(returns.mean(1, keepdim=True), 0.2)
            std = self.std.square().lerp((returns - mean).square().mean(1, keepdim=True), 0.2).sqrt().clamp(min=1e-3)
            self.weight.mul_((self.std / std)[..., None])
            self.bias[:] = (self.bias * self.std + self.mean - mean) / std
            self.mean[:], self.std[:] = mean, std


class LinearBaseline(nn.Module):
    """For each task, a ridge regression on the features, their squares, and a cubic in time."""

    weights: Tensor

    def __init__(self, first_code: int, num_tasks: int, args: Args) -> None:
        super().__init__()
        self.first_code = first_code
        self.register_buffer("weights", torch.zeros(num_tasks, 2 * first_code + 4, 1, dtype=torch.float64))
        by_task(self, weights=(0, 0))

    def terms(self, inputs: Tensor, time: Tensor) -> Tensor:
        features, powers = inputs[..., : self.first_code].clamp(-10, 10).double(), torch.arange(4, device=inputs.device)
        return torch.cat([features, features.square(), (time[..., None].double() / 100) ** powers], 2)

    def forward(self, inputs: Tensor, time: Tensor) -> Tensor:
        return (self.terms(inputs, time) @ self.weights)[..., 0].float()

    def fit(self, inputs: Tensor, time: Tensor, returns: Tensor) -> None:
        terms = self.terms(inputs, time)
        gram = terms.mT @ terms + 1e-5 * torch.eye(terms.shape[2], device=inputs.device)
        self.weights[:] = torch.linalg.solve_ex(gram, terms.mT @ returns[..., None].double())[0]


# Storage


class Batch(NamedTuple):
    """Equal rows of every task: each field begins with (tasks, rows)."""

    inputs: Tensor  # as `Inputs` gives them
    time: Tensor  # steps since the episode's start
    action: Tensor  # 4: before it was bounded
    log_prob: Tensor
    value: Tensor  # before this rollout's updates
    advantage: Tensor
    value_target: Tensor


def rollout_length(args: Args) -> int:
    return math.ceil((args.num_steps or args.episode_length) / args.action_repeat)  # in actions


class Rollout:
    """Steps on the training device. Its tensors begin with (tasks, episodes, steps), and change only in place."""

    def __init__(self, num_tasks: int, args: Args, device: torch.device) -> None:
        self.kind, self.length, features = args.features, rollout_length(args), count_features(args.features)
        self.rows, inputs = args.envs_per_task * self.length, features * (2 if args.whiten else 1) + num_tasks
        check_memory(4 * num_tasks * self.rows * (features + 3 * inputs + 10), device, "the rollout", "--envs-per-task")
        zeros = functools.partial(torch.zeros, num_tasks, args.envs_per_task, device=device)
        # These have one more step, to bootstrap from.
        self.obs, self.inputs = zeros(self.length + 1, features), zeros(self.length + 1, inputs)
        self.time, self.value = zeros(self.length + 1), zeros(self.length + 1)
        self.action = zeros(self.length, ACTION_DIM)
        self.reward = zeros(self.length)  # the raw mean over the steps for which the action was held
        self.log_prob, self.advantage, self.value_target = (zeros(self.length) for _ in range(3))
        self.task = torch.arange(num_tasks, device=device)[:, None]

    def observe(self, step: int, obs: np.ndarray, time: int) -> None:
        self.obs[:, :, step] = torch.from_numpy(extract_features(obs, self.kind)).unflatten(0, self.obs.shape[:2])
        self.time[:, :, step] = time

    def add(self, step: int, action: Tensor, reward: np.ndarray) -> None:
        self.action[:, :, step] = action
        self.reward[:, :, step] = torch.from_numpy(reward).view(action.shape[:2])

    def batch(self, rows: Tensor) -> Batch:
        """`rows` is (tasks, rows), and numbers each task's actions, episode by episode."""
        index = self.task, rows // self.length, rows % self.length
        return Batch(*(getattr(self, name)[index] for name in Batch._fields))


# Losses. Each gives one value per sample, (tasks, rows), with reduction="none", and else their mean.


def reduced(values: Tensor, reduction: str) -> Tensor:
    return values if reduction == "none" else values.mean()


def advantages(rewards: Tensor, values: Tensor, discount: float, gae_lambda: float) -> Tensor:
    """GAE from (..., steps) and (..., steps + 1). An episode's end is only a time limit, so its last value counts."""
    errors = rewards + discount * values[..., 1:] - values[..., :-1]
    sums = [torch.zeros_like(errors[..., 0])]
    for error in errors.flip(-1).unbind(-1):
        sums.append(error + discount * gae_lambda * sums[-1])
    return torch.stack(sums[:0:-1], -1)


def standardised(values: Tensor, over: tuple[int, ...]) -> Tensor:
    variance, mean = torch.var_mean(values, over, correction=0, keepdim=True)
    return (values - mean) / (variance + 1e-8).sqrt()


def policy_loss(
    policy: Policy, batch: Batch, clip_coef: float, ent_coef: float, reduction: str = "mean"
) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss less the entropy bonus, and the log probability ratios (tasks, rows)."""
    actions = policy.actions(batch.inputs)
    log_ratio = actions.log_prob(batch.action) - batch.log_prob  # the slope of a tanh would cancel
    ratio = log_ratio.clamp(max=20).exp()  # an overflow would turn the zero gradient of a clipped row into NaN
    surrogate = torch.minimum(ratio * batch.advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * batch.advantage)
    return reduced(-surrogate - ent_coef * actions.entropy(), reduction), log_ratio.detach()


def value_loss(baseline: ValueNetwork, batch: Batch, clip_coef: float | None = None, reduction: str = "mean") -> Tensor:
    """Half the squared error, in the network's units. With `clip_coef`, a value gains nothing by moving further."""
    error = (baseline(batch.inputs, batch.time) - batch.value_target) / baseline.std
    loss = error.square()
    if clip_coef is not None:
        first_error = (batch.value - batch.value_target) / baseline.std
        loss = torch.maximum(loss, error.clamp(first_error - clip_coef, first_error + clip_coef).square())
    return reduced(loss / 2, reduction)


def cooling(args: Args, env_steps: int) -> float:
    """The share of the policy's rate and of the entropy reward that is left. At their full size, solved tasks come and go."""
    return float(np.interp(env_steps, args.cool_down, (1.0, 0.1))) if args.cool_down else 1.0


class Learner(nn.Module):
    """The networks, their optimiser, and what is done with a rollout."""

    def __init__(self, num_tasks: int, args: Args, rollout: Rollout, device: torch.device) -> None:
        super().__init__()
        self.args, self.rollout, self.policy = args, rollout, Policy(num_tasks, args)
        sizes = self.policy.inputs.first_code, num_tasks, args
        self.baseline = LinearBaseline(*sizes) if args.baseline == "linear" else ValueNetwork(*sizes)
        self.average = copy.deepcopy(self.policy).requires_grad_(False) if args.average_over > 1 else None
        self.to(device)
        graphed = args.compile and device.type == "cuda"
        groups = [
            {"params": weights, "lr": torch.zeros((), device=device)}  # a tensor, so that a CUDA graph follows the schedule
            for weights in ([*self.policy.parameters()], [*self.baseline.parameters()])
            if weights
        ]
        self.optimizer = torch.optim.Adam(groups, eps=1e-5, fused=True, capturable=graphed)
        self.losses = accelerated(self._losses, args, device)
        self.old_actions = accelerated(self.policy.actions, replace(args, compile=False), device)  # rounds as the loss does
        self.update = CudaGraphed(self._update) if graphed else self._update
        self.rows = torch.zeros(num_tasks, rollout.rows // args.num_minibatches, dtype=torch.long, device=device)
        self.latest = torch.zeros(4, device=device)  # read once a rollout, because reading waits for the GPU

    @torch.no_grad()
    def explore(self, step: int) -> Tensor:
        """Actions (tasks, episodes, 4), before they are bounded."""
        mean, log_std = self.policy.actions(self.policy.inputs(self.rollout.obs[:, :, step], self.rollout.task))
        return mean + log_std.exp() * torch.randn_like(mean)

    def schedule(self, env_steps: int, thawed: float) -> float:
        args, self.thawed, self.cooling = self.args, thawed, cooling(self.args, env_steps)
        rate = args.learning_rate * (
            1 - 0.9 * min(env_steps / (args.anneal_steps or args.total_timesteps), 1) if args.anneal_lr else 1
        )
        for group, share in zip(self.optimizer.param_groups, (thawed * self.cooling, 1), strict=False):
            set_rate(group, share * rate)
        return rate * self.cooling

    @torch.no_grad()
    def assess(self) -> dict[str, Tensor]:
        """Fills the rollout's inputs, log-probabilities, advantages and value targets. Returns figures to log."""
        args, rollout, baseline = self.args, self.rollout, self.baseline
        rollout.inputs[:] = self.policy.inputs(rollout.obs, rollout.task[..., None])
        # An episode of each task at a time, which bounds the memory of the hidden layers.
        parts = [self.old_actions(inputs[:, :-1]) for inputs in rollout.inputs.unbind(1)]
        actions = Gaussian(*(torch.stack(values, 1) for values in zip(*parts, strict=True)))
        rollout.log_prob[:] = actions.log_prob(rollout.action)
        rewards = rollout.reward - (args.ent_coef * self.cooling if args.entropy_in == "reward" else 0) * rollout.log_prob

        def estimate(gae_lambda: float) -> Tensor:
            for episode in range(args.envs_per_task):
                rollout.value[:, episode] = baseline(rollout.inputs[:, episode], rollout.time[:, episode])
            advantage = advantages(rewards, rollout.value, args.gamma**args.action_repeat, gae_lambda)
            rollout.value_target[:] = rollout.value[..., :-1] + advantage
            return advantage

        if isinstance(baseline, LinearBaseline):  # fitted to this rollout's returns; its last fit continues them
            estimate(1.0)
            baseline.fit(
                *(x[:, :, : rollout.length].flatten(1, 2) for x in (rollout.inputs, rollout.time, rollout.value_target))
            )
        advantage = estimate(args.gae_lambda)
        rollout.advantage[:] = standardised(advantage, (1, 2)) if args.norm_adv and args.norm_adv_over == "task" else advantage
        if isinstance(baseline, ValueNetwork):
            baseline.prepare(rollout.value_target.flatten(1))
        unexplained = advantage.var((1, 2), correction=0) / (rollout.value_target.var((1, 2), correction=0) + 1e-8)
        return {"losses/entropy": actions.entropy().mean(), "losses/explained_variance": 1 - unexplained.mean()}

    def _losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        args, baseline = self.args, self.baseline
        if args.norm_adv and args.norm_adv_over == "minibatch":
            batch = batch._replace(advantage=standardised(batch.advantage, (0, 1)))
        ent_coef = args.ent_coef if args.entropy_in == "loss" else 0.0
        policy, log_ratio = policy_loss(self.policy, batch, args.clip_coef, ent_coef, "none")
        value = torch.zeros_like(policy)
        if isinstance(baseline, ValueNetwork):
            value = value_loss(baseline, batch, args.clip_coef if args.clip_vloss else None, "none")
        return torch.stack([policy, value]).mean((1, 2)), log_ratio  # to weight tasks, multiply by weights[:, None] first

    def _update(self) -> None:
        losses, log_ratio = self.losses(self.rollout.batch(self.rows))
        self.optimizer.zero_grad()
        (losses[0] + self.args.vf_coef * losses[1]).backward()
        for group in self.optimizer.param_groups if self.args.max_grad_norm else ():
            nn.utils.clip_grad_norm_(group["params"], self.args.max_grad_norm, foreach=True)
        self.optimizer.step()
        change = log_ratio.clamp(max=20).expm1()
        self.latest[:2] = losses.detach()
        self.latest[2:] = torch.stack([(change - log_ratio).mean(), (change.abs() > self.args.clip_coef).float().mean()])

    def learn(self, poll: Callable[[], Any]) -> dict[str, float]:
        args, whitening = self.args, self.policy.inputs.whitening
        is_first = args.whiten and not whitening.count.item()
        if is_first:  # the untrained policy hardly looks at its inputs, so they may change under it
            whitening.track(self.rollout.obs)
        figures, size = self.assess(), self.rows.shape[1]
        for _ in range(args.update_epochs):
            order = torch.rand(len(self.rows), self.rollout.rows, device=self.rows.device).argsort(1)
            for index in range(args.num_minibatches):
                self.rows[:] = order[:, index * size : (index + 1) * size]
                self.update()
                poll()
            if args.target_kl and self.latest[2].item() > args.target_kl:
                break
        if args.whiten and not is_first and self.thawed == 1:  # new statistics would change a frozen policy
            whitening.track(self.rollout.obs)
        tags = ("policy_loss", "value_loss", "approx_kl", "clipfrac")
        figures |= {f"losses/{tag}": value for tag, value in zip(tags, self.latest, strict=True)}
        return dict(zip(figures, torch.stack([*figures.values()]).tolist(), strict=True))

    @torch.no_grad()
    def move_average(self, earlier_rounds: int) -> None:
        """Each round shakes the policy a little, and an average cancels that."""
        if self.average:
            span = 1 + (self.args.average_over - 1) * min(earlier_rounds / 50, 1)  # a young policy improves too fast for more
            self.average.inputs.load_state_dict(self.policy.inputs.state_dict())  # the whitening
            for averaged, weight in zip(self.average.parameters(), self.policy.parameters(), strict=True):
                averaged.lerp_(weight, 1 / span)

    def get_extra_state(self) -> dict[str, Any]:  # makes state_dict() all that resuming needs
        return {"moments": self.optimizer.state_dict()["state"]}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["moments"]})


# Training


def make_agent(weights: dict[str, Any], args: Args, num_tasks: int) -> "Agent":
    policy = Policy(num_tasks, args)
    policy.load_state_dict(weights["policy"])
    return Agent(policy, num_tasks, args.features, args.action_repeat)


def load_agent(run_dir: str | Path) -> "Agent":
    """The policy of a run, on the CPU. It needs only config.json and policy.pt."""
    return RunFolder(run_dir).load_agent()


def check_settings(args: Args) -> None:
    if args.cool_down and not (len(args.cool_down) == 2 and args.cool_down[0] < args.cool_down[1]):
        raise Refusal("--cool-down takes a first step and a later one, as in --cool-down 1e6 2e6, or nothing for none")
    steps, changed = args.num_steps or args.episode_length, departures(args, args.preset)
    if args.episode_length % steps or (steps < args.episode_length and steps % args.action_repeat):
        rule = f"divide --episode-length ({args.episode_length}) into whole actions of {args.action_repeat} steps"
        raise Refusal(f"--num-steps must {rule}; for a larger rollout, raise --envs-per-task")
    if args.num_minibatches > (rows := args.envs_per_task * rollout_length(args)):
        raise Refusal(f"each minibatch needs a row of every task: lower --num-minibatches to {rows} or less")
    if not args.value_layers:
        raise Refusal("--value-layers needs a width; for no hidden layer, use --baseline linear")
    needs = {"anneal_steps": (args.anneal_lr, "--anneal-lr"), "norm_adv_over": (args.norm_adv, "--norm-adv")}
    needs |= dict.fromkeys(("clip_vloss", "vf_coef"), (args.baseline != "linear", "a --baseline other than linear"))
    for name, (is_met, need) in needs.items():
        if name in changed and not is_met:
            raise Refusal(f"{flag(name)} has no effect without {need}; add that, or leave it out")


def train(args: Args) -> dict[str, Any]:
    """Trains or resumes one run, and returns the content of its result.json."""
    args = settle(args)
    if args.anneal_lr and not args.anneal_steps:  # recorded, so that extending the run keeps its schedule
        args = replace(args, anneal_steps=args.total_timesteps)
    with Run(args, score_tasks) as run:
        check_settings(args)
        rollout = Rollout(run.num_tasks, args, run.device)
        learner = Learner(run.num_tasks, args, rollout, run.device)
        task_ids = np.arange(run.num_envs) // args.envs_per_task
        run.keep(learner=learner)  # for resuming
        policy = learner.average or learner.policy

        for envs in run.rounds(policy=policy, baseline=learner.baseline):  # evaluates and saves when due
            if not run.env_steps:  # --init-from may have replaced it
                learner.policy.load_state_dict(policy.state_dict())
            run.log({"charts/learning_rate": learner.schedule(run.env_steps, run.thawed(args.frozen_rounds))})
            obs = envs.reset(task_ids)
            while envs.steps_left:
                for step in range(rollout.length):
                    rollout.observe(step, obs, args.episode_length - envs.steps_left)
                    action = learner.explore(step)
                    envs.step_async(learner.policy.bounded(action).flatten(0, 1))
                    obs, reward = envs.step_wait()
                    rollout.add(step, action, reward)
                rollout.observe(rollout.length, obs, args.episode_length - envs.steps_left)
                run.log(learner.learn(run.poll))
            learner.move_average(run.learning_rounds())
            run.log({f"steps/{name}": envs.env_steps // run.num_tasks for name in run.task_names})
    return run.result


# ===================== Below this line are the common blocks, which nobody needs to read or edit. =====================

# --- begin common block: settings ---
OBS_DIM, ACTION_DIM, GOALS_PER_TASK = 39, 4, 50
META_SUITES = {"ml10": env_dict.ML10_V3, "ml25": env_dict.ML25_V3, "ml45": env_dict.ML45_V3}
SUITES = {"mt10": list(env_dict.MT10_V3), "mt25": list(env_dict.MT25_V3), "mt50": list(env_dict.MT50_V3)}
SUITES |= {name: list(suite["train"]) for name, suite in META_SUITES.items()}
TEST_SUITES = {name: list(suite["test"]) for name, suite in META_SUITES.items()}
# These may differ when a run resumes, because they do not change what it learns.
RESULT_SETTINGS = {"total_timesteps", "final_eval_goals", "eval_episode_length", "protocol"}
FREE_SETTINGS = {"config", "preset", "run_dir", "exp_name", "device", "compile", "num_workers", "torch_threads", "track"}
FREE_SETTINGS |= {"wandb_project_name", "wandb_entity", "checkpoint_seconds", "eval_every", "eval_goals"} | RESULT_SETTINGS
OUR_EQUIVALENT = {  # of CleanRL's and AMAGO's flags
    "env_id|env_name|env|task": "--benchmark, or --tasks",
    "(no_)?cuda|gpu": "--device cuda, or --device cpu",
    "num_envs|parallel_actors": "--envs-per-task",
    "(no_)?capture_video": "benchmark/video.py RUN, or benchmark/run.sh --capture-video",
    "ckpt|buffer_dir|run_name|resume|(no_)?save_model": "--run-dir, which always saves, and resumes a run that is there",
    "mode|env_mode": "--num-workers; one command both collects and learns",
    "(no_)?torch_deterministic": "--torch-threads 1, the default",
    "trials|seeds": "benchmark/run.sh --seeds, or --seed for one",
    "epochs|timesteps_per_epoch": "--total-timesteps",
    "val_interval": "--eval-every",
    "mixed_precision": "--amp",
}


class Refusal(Exception):
    """Bad input, found before any training. Exit code 2."""


class Fault(Exception):
    """Training cannot go on. Exit code 1."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_count(word: str) -> Any:
    with suppress(ValueError):
        return int(number) if (number := float(word)).is_integer() else number
    return word  # `checked` refuses it


def read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if len(text := file.read(10**7 + 1)) > 10**7:
                raise ValueError("it is over the limit of 10 MB")
        content = json.loads(text)  # from bytes, json detects UTF-16 and byte-order marks
    except (OSError, ValueError, RecursionError) as error:
        raise Refusal(f"cannot read {path} as JSON ({error}); correct the path or the file") from None
    if not isinstance(content, dict):
        raise Refusal(f'{path} must hold one JSON object, such as {{"seed": 1}}')
    return content


def setting_types() -> dict[str, Any]:
    hints = get_type_hints(Args, include_extras=True)
    return {field.name: hints[field.name] for field in fields(Args)}


def checked(name: str, value: Any, hint: Any, other_choice: str = "") -> Any:
    """`value` as the type and within the range that `hint` declares; tyro checks neither for values from a file."""
    origin, parts = get_origin(hint), get_args(hint)
    if type(None) in parts or Literal["fresh"] in parts:
        (word,) = get_args(parts[-1]) or [None]
        return value if value == word else checked(name, value, parts[0], f", or {word}" if word else "")
    if origin is Annotated:
        kind, (low, high) = parts[:2]
        valid = type(value) in (int, float) and low <= value <= high and kind(value) == value
        expected = f"a {'whole number' if kind is int else 'number'} from {low} to {high:.12g}"
    elif origin is Literal:
        kind, valid, expected = type(value), value in parts, "one of " + ", ".join(map(str, parts))
    elif origin in (tuple, list):
        kind, valid, expected = origin, isinstance(value, list | tuple) and len(value) <= 64, "a list of up to 64"
        value = [checked(name, item, parts[0]) for item in value] if valid else value
    elif hint is str:
        kind, expected = str, "text of up to 4,000 characters"
        valid = isinstance(value, str) and re.fullmatch(r"[^\x00-\x1f]{1,4000}", value) is not None
    else:
        kind, valid = hint, isinstance(value, (int, float) if hint is float else hint)
        expected = "true or false" if hint is bool else f"of type {hint.__name__}"
    if not valid:
        raise Refusal(f"{flag(name)} must be {expected}{other_choice}, not {value!r:.80}")
    return kind(value)


def checked_settings(values: dict[str, Any]) -> dict[str, Any]:
    for name in sorted(values.keys() - setting_types().keys() - {"run"}):
        raise unknown_setting(name)
    values = Args.unrecorded | values if "run" in values else values
    return {name: checked(name, value, setting_types()[name]) for name, value in values.items() if name != "run"}


def unknown_setting(name: str) -> Refusal:
    ours = [f"use {remedy}" for theirs, remedy in OUR_EQUIVALENT.items() if re.fullmatch(theirs, name)]
    close = [f"did you mean {known!r}?" for known in difflib.get_close_matches(name[:80], setting_types(), n=1)]
    return Refusal(f"unknown setting {name!r:.80}; {[*ours, *close, 'see --help'][0]}")


def unknown_task(name: str) -> Refusal:
    """Reads the names of other tools and versions. A typo gets a hint only where a single task is near."""
    stem = re.sub(r"^(meta-?world|mw|sawyer)-|(-(v\d|goal|observable|hidden|train|test))+$", "", re.sub(r"[\W_]+", "-", name))
    known = {task.removesuffix("-v3"): task for task in SUITES["mt50"]} | {suite: suite for suite in [*SUITES, "mt1", "ml1"]}
    close = [stem] if stem in known else difflib.get_close_matches(stem, known, cutoff=0.9)
    remedy = f"did you mean {known[close[0]]!r}?" if len(close) == 1 else f"choose from {', '.join(known.values())}"
    return Refusal(f"unknown {'task' if name not in SUITES else 'task (that is a --benchmark)'} {name!r:.80}; {remedy}")


def choose_tasks(family: str, benchmark: str, tasks: Sequence[str] = (), test_tasks: Sequence[str] = ()) -> dict[str, Any]:
    """Checks a choice of tasks in the family "mt" or "ml", and gives it its single spelling."""
    benchmark = benchmark.strip().lower()
    names, held_out = ([name.strip().lower() for name in given] for given in (tasks, test_tasks))
    if benchmark in SUITES["mt50"]:
        if names not in ([], [benchmark]):
            raise Refusal(f"--benchmark {benchmark} and --tasks both name tasks; list them all in --tasks")
        names = [benchmark]
    elif (suite := re.search(r"\bm[tl](10|25|45|50|1)\b", benchmark)) and suite[0][:2] != family:
        kind, script = ("multi-task", "rl2_transformer_ml.py") if family == "mt" else ("meta-RL", "mtsac_mt.py")
        raise Refusal(f"this {kind} script cannot run {suite[0]}; use {script} --benchmark {suite[0]}")
    elif benchmark not in [f"{family}1", f"{family}-custom", *SUITES]:
        raise unknown_task(benchmark)
    names = names or SUITES.get(benchmark, [])
    if not names:
        raise Refusal(f"--benchmark {benchmark} needs a task, for example --tasks reach-v3")
    if names == SUITES.get(benchmark) and held_out in ([], TEST_SUITES.get(benchmark)):
        return {"benchmark": benchmark, "tasks": (), "test_tasks": ()}
    for name in names + held_out:
        if name not in SUITES["mt50"]:
            raise unknown_task(name)
        if (names + held_out).count(name) > 1:
            raise Refusal(f"{name} is listed twice among the training and test tasks; keep it in one place")
    benchmark = family + ("1" if len(names) == 1 else "-custom")
    return {"benchmark": benchmark, "tasks": tuple(names), "test_tasks": tuple(held_out)}


def task_splits(settings: dict[str, Any]) -> dict[str, list[str]]:
    """The names in each split. With no test tasks, meta-RL is tested on other goals of its training tasks."""
    benchmark, names = settings["benchmark"], list(settings["tasks"] or SUITES[settings["benchmark"]])
    held_out = settings.get("test_tasks") or TEST_SUITES.get(benchmark, names)
    return {"train": names, "test": list(held_out) if benchmark.startswith("ml") else []}


def method_of(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: settings.get(name, getattr(Args, name)) for name in Args.method_settings}


def departures(args: Args, preset: str) -> dict[str, Any]:
    """The settings that shape learning, and differ from the preset's."""
    usual = asdict(Args()) | preset_settings(preset, len(task_splits(vars(args))["train"]), **method_of(vars(args)))
    named_apart = {"benchmark", "tasks", "test_tasks", "seed", "goal_seed", "init_from", *Args.method_settings}
    names = [name for name in usual if name not in FREE_SETTINGS | named_apart]
    usual |= {name: get_args(setting_types()[name])[1] for name in names if usual[name] == "auto"}  # the next choice
    return {name: vars(args)[name] for name in names if vars(args)[name] not in (usual[name], "auto")}


def inherited_settings(path: str, chosen: dict[str, Any], num_tasks: int) -> dict[str, Any]:
    """The preset of the run at `path`, and the settings of its networks. Refuses `chosen` ones that do not fit those."""
    parent = RunFolder(path)
    if not (parent.has(CONFIG) and parent.has(POLICY)):
        raise Refusal(f"--init-from {path} has no {CONFIG} and {POLICY}; give the folder of one seed")
    saved, theirs = load_tensors(parent.path / POLICY), parent.settings()
    if (preset := chosen.get("preset", theirs["preset"])) != theirs["preset"]:
        method = method_of(theirs | chosen)
        chosen = asdict(Args()) | preset_settings(preset, num_tasks, **method) | method | chosen
    names = [name for network, listed in Args.network_settings.items() if network in saved for name in listed.split()]
    for name in names:
        if chosen.get(name, "auto") not in (theirs[name], "auto"):
            conflict = f"{flag(name)} is {theirs[name]} there, and {chosen[name]} here"
            raise Refusal(f"the networks of {path} do not fit: {conflict}; use its value, or leave --init-from out")
    return {name: theirs[name] for name in names} | {"preset": preset}


def settle(args: Args, default_preset: bool = False) -> Args:
    """Checks what `args` was given, and takes the rest from --config, --run-dir, --init-from and a preset that is named."""
    given = checked_settings({name: getattr(args, name) for name in args.given})
    from_file = checked_settings(read_json(Path(given["config"]).expanduser())) if given.get("config") else {}
    run_dir = (from_file | given).get("run_dir")
    own = RunFolder(run_dir).settings() if run_dir else {}
    values: dict[str, Any] = {}
    for layer in (own, from_file, given):
        if layer.get("benchmark", values.get("benchmark", "")).lower() != values.get("benchmark", "").lower():
            values = {name: value for name, value in values.items() if name not in ("tasks", "test_tasks")}  # not this one's
        values |= layer
    family, benchmark = "ml" if hasattr(Args, "test_tasks") else "mt", values.get("benchmark", Args.benchmark)
    if "benchmark" not in values and benchmark not in SUITES and values.get("tasks"):  # they replace a default task
        benchmark = f"{family}1"
    choice = choose_tasks(family, benchmark, values.get("tasks", ()), values.get("test_tasks", ()))
    chosen, num_tasks = from_file | given, len(task_splits(choice)["train"])
    if values.get("init_from") and not own:
        chosen |= inherited_settings(values["init_from"], chosen, num_tasks)
        values |= chosen
    preset = preset_settings(values.get("preset", Args.preset), num_tasks, **method_of(values))
    if values.get("preset", Args.preset if default_preset else None) not in (None, own.get("preset")):
        values |= {name: value for name, value in preset.items() if name not in chosen}
    args = Args(**values | {name: value for name, value in choice.items() if name in setting_types()})
    presets = [args.preset, *get_args(setting_types()["preset"])]
    nearest = min(presets, key=lambda name: len(departures(args, name)))
    if nearest != args.preset:
        print(f"The given settings override --preset {args.preset}, so this run is labelled {nearest}.", file=sys.stderr)
    return replace(args, preset=cast(Any, nearest))


def group_flags(argv: Sequence[str]) -> dict[str, list[str]]:
    """Each setting with the words that were typed for it. Under "" are the words that belong to none."""
    flags: dict[str, list[str]] = {"": []}
    name = ""
    for word in argv:
        if word in ("--help", "-h"):
            return {"": [word]}
        if not word.startswith("--"):
            flags[name].append(checked(name, word, str))
            continue
        name, equals, value = word[2:].partition("=")
        name, words = name.replace("-", "_"), [checked(name, value, str)] if equals else []
        if name.startswith("no_") and setting_types().get(name[3:]) is bool:
            name, words = name[3:], ["false", *words]
        if name not in setting_types():
            raise unknown_setting(name)
        if name in flags:
            print(f"{flag(name)} is given more than once; only the last counts.", file=sys.stderr)
        flags[name] = words
    return flags


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Hands tyro the flags in its own spelling: `a,b` as a list, and `--flag=False` as `--no-flag`."""
    flags = group_flags(sys.argv[1:] if argv is None else argv)
    command = flags.pop("")
    for name, words in flags.items():
        if setting_types()[name] is bool:
            on = {"": True, "true": True, "1": True, "false": False, "0": False}.get(" ".join(words).lower(), words)
            command += [flag(name if checked(name, on, bool) else f"no_{name}")]
        elif get_origin(setting_types()[name]) in (tuple, list):
            command += [flag(name), *re.findall(r"[^\s,\[\]()'\"]+", " ".join(words))]
        else:
            command += [f"{flag(name)}={words[0]}"] if len(words) == 1 else [flag(name), *words]
    parsed = tyro.cli(Args, args=command)
    return settle(Args(**{name: getattr(parsed, name) for name in flags}), default_preset=True)


# --- end common block: settings ---


# --- begin common block: machine ---
def cgroup_limits(*names: str) -> list[list[int]]:
    """The numbers in these files, for each cgroup (v1 or v2) above this process that has them and sets a limit."""
    limits, listing = [], Path("/proc/self/cgroup")
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # v2 writes "max" for no limit, and v1 writes -1
                text = " ".join(Path(f"/sys/fs/cgroup/{controllers}/{folder}/{name}").read_text() for name in names)
                limits.append([int(word) for word in text.split()])
    return [numbers for numbers in limits if numbers[0] > 0]


def usable_cores() -> int:
    """The cores this process may use, after affinity, a Slurm allocation and cgroups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = cgroup_limits("cpu.max") + cgroup_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")
    allocated = int(os.environ.get("SLURM_CPUS_PER_TASK") or cores)
    return max(1, min(cores, allocated, *(quota // period for quota, period in quotas)))


def share_cores(args: Args, num_envs: int) -> int:
    """Sets torch's threads and returns the number of workers. One process too many can slow torch 40-fold."""
    cores = usable_cores()
    threads = min(args.torch_threads, cores)
    workers = min(cores - threads, min(num_envs, 15) if args.num_workers is None else args.num_workers)
    if threads < args.torch_threads or workers < (args.num_workers or 0):
        print(f"Only {cores} cores are usable: running {threads} torch threads and {workers} workers.")
    torch.set_num_threads(threads)
    return workers


def check_memory(nbytes: int, device: torch.device, user: str, flag: str) -> None:
    limits = cgroup_limits("memory.max") + cgroup_limits("memory.limit_in_bytes")
    memory = min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    if nbytes > memory:
        raise Refusal(f"{user} needs {nbytes / 1e9:,.1f} GB, but memory on {device} is {memory / 1e9:.1f} GB; lower {flag}")


def choose_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", name):
        raise Refusal(f"--device must be auto, cpu, cuda or cuda:N, not {name!r:.80}")
    if name == "cpu" or (name == "auto" and not torch.cuda.device_count()):
        return torch.device("cpu")
    try:
        device = torch.device("cuda", int(name[5:] or 0))
        torch.ones(1, device=device).add(1).item()  # a GPU may be visible and still run no kernel
        torch.cuda.set_device(device)
        return device
    except (RuntimeError, AssertionError) as error:
        problem = f"--device {name}: the GPU is missing or unusable ({str(error).splitlines()[0]})"
    if name != "auto":
        raise Refusal(f"{problem}; use --device cpu, or a CUDA build of PyTorch")
    print(f"{problem}, so this run uses the CPU.", file=sys.stderr)
    return torch.device("cpu")


def accelerated(loss: Callable[..., Any], args: Args, device: torch.device) -> Callable[..., Any]:
    """`loss` under --amp and --compile."""
    if args.compile and not shutil.which(os.environ.get("CXX", "c++")):
        raise Refusal("--compile needs a C++ compiler; install g++, or leave the flag out")
    if args.amp:  # a CUDA graph cannot hold autocast's cache
        loss = torch.autocast(device.type, torch.bfloat16, cache_enabled=False)(loss)
    return torch.compile(loss, fullgraph=True, dynamic=False) if args.compile else loss


def set_rate(group: dict[str, Any], rate: float) -> None:
    """Sets an optimiser group's learning rate. A CUDA graph follows it only if it is a tensor."""
    group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


class CudaGraphed:
    """Runs `update` a few times, then records its kernels and replays them. Its inputs must change only in place."""

    def __init__(self, update: Callable[[], None]) -> None:
        self.update, self.calls, self.graph, self.stream = update, 0, torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self) -> None:
        self.calls += 1
        if self.calls <= 3:  # compiles, and allocates the optimisers' state
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.update()
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.calls == 4:
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.update()
        self.graph.replay()


# --- end common block: machine ---


# --- begin common block: simulator ---
NO_OBJECT, NO_GOAL = np.zeros(7), np.zeros(3)
PHYSICS_STATE = int(mujoco.mjtState.mjSTATE_INTEGRATION)
REWARD_MEMORY = "_target_to_obj_init"  # the one attribute that a v2 reward sets after the reset; None until then


def scalar_tolerance(x: float, bounds: Sequence[float] = (0, 0), margin: float = 0, sigmoid: str = "gaussian") -> float:
    """Meta-World's `tolerance`, for the two sigmoids that its tasks use."""
    (lower, upper), x, margin = bounds, float(x), float(margin)
    if lower <= x <= upper or margin == 0:
        return float(lower <= x <= upper)
    squared = ((lower - x if x < lower else x - upper) / margin) ** 2
    return 1 / (9 * squared + 1) if sigmoid == "long_tail" else 0.1**squared


def hamacher_product(a: float, b: float) -> float:
    denominator = a + b - (product := a * b)
    return product / denominator if denominator > 0 else 0


def vector_norm(vector: np.ndarray, ord: Literal[2] = 2) -> np.float64:
    return np.float64(math.sqrt(vector.dot(vector) if type(vector) is np.ndarray else np.dot(vector, vector)))


def rotation_from_matrix(matrix: np.ndarray) -> SimpleNamespace:
    """Stands in for scipy's `Rotation.from_matrix`, with its choice of sign and its x, y, z, w order."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = matrix.tolist()
    trace = xx + yy + zz
    pivots = [xx, yy, zz, trace]
    quat = (
        (1 - trace + 2 * xx, yx + xy, zx + xz, zy - yz),
        (xy + yx, 1 - trace + 2 * yy, zy + yz, xz - zx),
        (xz + zx, yz + zy, 1 - trace + 2 * zz, yx - xy),
        (zy - yz, xz - zx, yx - xy, 1 + trace),
    )[pivots.index(max(pivots))]
    return SimpleNamespace(as_quat=lambda: np.array(quat) / math.hypot(*quat))


def lean_copy(cls: type) -> Any:
    """The class from a private copy of its module, with scalar helpers. The metaworld package stays as it is."""
    namespace: dict[str, Any] = {"__name__": cls.__module__}
    exec(sys.modules[cls.__module__].__loader__.get_code(cls.__module__), namespace)  # type: ignore[union-attr]
    helpers = {"tolerance": scalar_tolerance, "hamacher_product": hamacher_product}
    namespace |= helpers | {"reward_utils": SimpleNamespace(**vars(reward_utils) | helpers)}
    numpy_helpers = {"linalg": SimpleNamespace(norm=vector_norm), "hstack": functools.partial(np.concatenate, axis=None)}
    namespace["np"] = SimpleNamespace(**vars(np) | numpy_helpers)
    namespace["Rotation"] = SimpleNamespace(from_matrix=rotation_from_matrix)
    return namespace[cls.__name__]


class LeanEnv(SawyerXYZEnv):
    """Mixed into a task's class: the same physics and the task's own reward code, without the overhead around them."""

    sparse = False

    def _initialize_simulation(self) -> tuple[Any, Any]:
        # What only a camera sees is most of a model's memory and loading time.
        spec = mujoco.MjSpec.from_file(self.fullpath)
        delete = getattr(spec, "delete", lambda item: item.delete())  # the second is MuJoCo 3.3.0's
        first_massive, last_massive = spec.compiler.inertiagrouprange
        for geom in spec.geoms:
            geom.material = ""
            if not (geom.name or geom.contype or geom.conaffinity or first_massive <= geom.group <= last_massive):
                delete(geom)
        used_meshes = {geom.meshname for geom in spec.geoms}
        unused_meshes = [mesh for mesh in spec.meshes if mesh.name not in used_meshes]
        for asset in [*spec.materials, *spec.textures, *unused_meshes]:
            delete(asset)
        model = spec.compile()
        model.vis.global_.bvactive = 0
        return model, mujoco.MjData(model)

    @functools.cached_property
    def views(self) -> SimpleNamespace:
        bodies = {name: self.data.body(name).xpos for name in ("hand", "leftclaw", "rightclaw")}
        return SimpleNamespace(data=self.data, mocap=self.data.mocap_pos[0], ctrl=self.data.ctrl, **bodies)

    def touching_object(self, object_geom_id: int) -> bool:
        force = {self.data.geom("leftpad_geom").id: 0.0, self.data.geom("rightpad_geom").id: 0.0}
        contacts = self.views.data.contact
        for (first, second), address in zip(contacts.geom.tolist(), contacts.efc_address.tolist(), strict=True):
            if object_geom_id in (first, second) and (other := first + second - object_geom_id) in force:
                force[other] += self.views.data.efc_force[address]
        return min(force.values()) > 0

    def set_task(self, task: Any) -> None:
        data = pickle.loads(task.data)
        if data["env_cls"].__name__ in [cls.__name__ for cls in type(self).__mro__]:  # ours is a copy of that class
            data["env_cls"] = SawyerXYZEnv
        super().set_task(task._replace(data=pickle.dumps(data)))

    def _get_obs(self) -> np.ndarray:
        """Hand 3, gripper 1, two objects of 7, those 18 one step earlier, goal 3."""
        positions, quats, views = self._get_pos_objects(), self._get_quat_objects(), self.views
        gripper = min(math.dist(views.leftclaw.tolist(), views.rightclaw.tolist()) / 0.1, 1.0)
        objects = (
            (positions, quats, NO_OBJECT) if len(positions) == 3 else (positions[:3], quats[:4], positions[3:], quats[4:])
        )
        goal = NO_GOAL if self._partially_observable else self._target_pos
        obs = np.concatenate((views.hand, (gripper,), *objects, self._prev_obs, goal))
        self._prev_obs: np.ndarray = obs[:18].copy()
        return obs

    def set_xyz_action(self, action: np.ndarray) -> None:
        if max(map(abs, action.tolist())) > 1:  # rare, and quicker to test for than to do
            action = action.clip(-1, 1)
        mocap = self.views.mocap
        np.minimum(np.maximum(mocap + action * self.action_scale, self.mocap_low), self.mocap_high, out=mocap)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        views, space, action = self.views, self.sawyer_observation_space, np.asarray(action)
        self.set_xyz_action(action[:3])
        grip = action.item(3)
        views.ctrl[0], views.ctrl[1] = grip, -grip
        mujoco.mj_step(self.model, views.data, self.frame_skip)
        mujoco.mj_forward(self.model, views.data)
        self.curr_path_length += 1
        obs = np.minimum(np.maximum(self._get_obs(), space.low), space.high)
        reward, info = self.evaluate_state(obs, action)
        if self.sparse:
            reward = 10.0 if info["success"] else 0.0
        return obs, reward, False, self.curr_path_length >= self.max_path_length, info


def fingerprint(env: Any) -> int:
    """Changes when anything is done to a lean environment, its class or its model."""
    model = np.empty(mujoco.mj_sizeModel(env.model), np.uint8)
    mujoco.mj_saveModel(env.model, None, model)
    attributes = {name: value for name, value in vars(env).items() if name != "as_built"}
    return zlib.crc32(repr([attributes, vars(type(env))]).encode(), zlib.crc32(model.data))


def lean_env(task: str, reward_function_version: str = "v2") -> Any:
    stock, version = env_dict.ALL_V3_ENVIRONMENTS[task], "v1" if reward_function_version == "v1" else "v2"
    parts = [stock, *(value for cls in (stock, SawyerXYZEnv) for value in vars(cls).values() if callable(value))]
    if not all(part.__module__.startswith("metaworld.") for part in parts):
        return stock(reward_function_version=version)  # someone has patched it, and a copy would lose that
    inherited = stock._gripper_caging_reward is SawyerXYZEnv._gripper_caging_reward
    overrides = {"_gripper_caging_reward": lean_copy(SawyerXYZEnv)._gripper_caging_reward} if inherited else {}
    env = type(stock.__name__, (LeanEnv, lean_copy(stock)), overrides)(reward_function_version=version)
    env.sparse = reward_function_version == "sparse"
    env.as_built = fingerprint(env)
    return env


LEAN_METHODS = [value for value in vars(LeanEnv).values() if callable(value)]
LEAN_CHECKSUM = 268047896  # of the code for which `SharedTask`'s shortcuts are known to hold


def lean_checksum() -> int:
    """Of this block's text up to here, or 0 if `LeanEnv` has been patched. An edit counts as a changed environment."""
    text = b"".join(SOURCE.partition(b"def scalar_tolerance")[2].partition(b"LEAN_METHODS")[0].split())
    return zlib.crc32(text) if [value for value in vars(LeanEnv).values() if callable(value)] == LEAN_METHODS else 0


@dataclass
class Episode:
    env: Any
    obs: np.ndarray
    ended: bool = False


class Task:
    """A task as a plain Gymnasium loop plays it: each episode in flight has an environment of its own."""

    def __init__(self, name: str, show_goal: bool, args: Args, env: Any = None) -> None:
        self.name, self.show_goal, self.args = name, show_goal, args
        self.env: Any = make_env(name, args) if env is None else env
        self.description: str | None = None  # of an environment that is not the bare lean one
        self.envs: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:  # a spawned worker builds its own
        return make_task, (self.name, self.show_goal, self.args), [self.description]

    def __setstate__(self, description: list[str | None]) -> None:
        if [self.description] != description:
            sys.exit(
                "a spawned worker imports another make_env; replace it outside the __main__ guard, or use --num-workers 0"
            )

    def set_goal(self, env: Any, goal: np.ndarray) -> None:
        data = {"env_cls": SawyerXYZEnv, "rand_vec": goal, "partially_observable": not self.show_goal}
        env.get_wrapper_attr("set_task")(metaworld.Task(self.name, pickle.dumps(data)))  # wrappers do not forward it

    def draw_goals(self, rng: np.random.RandomState, count: int = GOALS_PER_TASK) -> np.ndarray:
        """The goals that Meta-World would draw next from `rng`, (count, 3 or 6). Settling the hand changes no draw."""
        env = self.env.unwrapped if isinstance(self.env.unwrapped, SawyerXYZEnv) else lean_env(self.name)
        space, goals = env._random_reset_space, []

        def draw() -> np.ndarray:
            env._last_rand_vec = rng.uniform(space.low, space.high)
            return env._last_rand_vec

        vars(env).update(_get_state_rand_vec=draw, _reset_hand=lambda *_: None, init_tcp=env.tcp_center, _set_task_called=True)
        for _ in range(count):
            env.reset()
            goals.append(env._last_rand_vec.copy())
        return np.array(goals)

    def reset(self, goal: np.ndarray, slot: int = 0, seed: int = 0) -> Episode:
        if slot not in self.envs:
            self.envs[slot] = make_env(self.name, self.args)
        env = self.envs[slot]
        env.unwrapped.np_random = np.random.default_rng(seed)  # Meta-World ignores reset's seed
        self.set_goal(env, goal.copy())
        return Episode(env, env.reset(seed=seed)[0])

    def step(self, episode: Any, action: np.ndarray, repeat: int = 1) -> tuple[float, bool]:
        """Holds `action` for `repeat` steps. Returns the summed reward, and whether any of them was a success."""
        total_reward, success = 0.0, False
        for _ in range(repeat):
            episode.obs, reward, terminated, truncated, info = episode.env.step(action.copy())
            total_reward += float(reward)
            success, episode.ended = success or bool(info["success"]), terminated or truncated
            if episode.ended:
                break
        return total_reward, success


@dataclass(kw_only=True)
class Snapshot(Episode):
    attributes: dict[str, Any]  # the environment's own, which its reward code reads
    physics: np.ndarray
    body_pos: np.ndarray  # most tasks write their goal into the model
    site_pos: np.ndarray

    def copy(self, **attributes: Any) -> Self:
        return replace(self, attributes=self.attributes | attributes, physics=self.physics.copy())


class SharedTask(Task):
    """Shortcuts for the bare lean environment: episodes share it, can move between processes, and start from a cache."""

    def __init__(self, name: str, show_goal: bool, args: Args, env: Any = None) -> None:
        super().__init__(name, show_goal, args, env)
        self.set_goal(self.env, np.zeros(0))
        self.model, self.data = self.env.model, self.env.views.data

        @functools.cache
        def views(kind: str, name: str) -> SimpleNamespace:  # reward code looks the same bodies up at every step
            item = getattr(self.data, kind)(name)
            return SimpleNamespace(**{field: getattr(item, field, None) for field in ("id", "xpos", "xmat", "xquat", "qpos")})

        lookups = {kind: functools.partial(views, kind) for kind in ("body", "geom", "joint", "site")}
        self.named_data = SimpleNamespace(**lookups, qpos=self.data.qpos, site_xpos=self.data.site_xpos)
        self.env.init_tcp = self.env.tcp_center
        self.env.observation_space = self.env.sawyer_observation_space  # cached here, and not by each episode
        self.pristine, self.current = (self._snapshot(np.zeros(OBS_DIM)) for _ in range(2))
        self.start = functools.lru_cache(4 * GOALS_PER_TASK)(self._start)  # a real reset takes as long as 30 steps

    def _snapshot(self, obs: np.ndarray) -> Snapshot:
        def detach(value: Any) -> Any:
            # Views into MuJoCo's arrays stay views: some rewards rely on their "initial" values moving.
            owner = value.base if isinstance(getattr(value, "base", None), np.ndarray) else value
            return value.copy() if isinstance(value, np.ndarray) and owner.flags.owndata else value

        physics = np.empty(mujoco.mj_stateSize(self.model, PHYSICS_STATE))
        mujoco.mj_getState(self.model, self.data, physics, PHYSICS_STATE)
        attributes = {name: detach(value) for name, value in vars(self.env).items()}
        body_pos, site_pos = self.model.body_pos.copy(), self.model.site_pos.copy()
        return Snapshot(self.env, obs, attributes=attributes, physics=physics, body_pos=body_pos, site_pos=site_pos)

    def _enter(self, episode: Snapshot) -> None:
        """Puts the episode in the simulator, and puts away the one that was there."""
        if episode is not self.current:
            mujoco.mj_getState(self.model, self.data, self.current.physics, PHYSICS_STATE)
            self.current, self.env.__dict__ = episode, episode.attributes
            self.model.body_pos[:], self.model.site_pos[:] = episode.body_pos, episode.site_pos
            mujoco.mj_setState(self.model, self.data, episode.physics, PHYSICS_STATE)

    def _start(self, goal: tuple[float, ...]) -> Snapshot:
        # A reset settles the hand twice and discards the first result, so skip that one.
        self._enter(self.pristine.copy(_last_rand_vec=np.array(goal), _reset_hand=lambda: delattr(self.env, "_reset_hand")))
        return self._snapshot(self.env.reset()[0])

    def draw_goals(self, rng: np.random.RandomState, count: int = GOALS_PER_TASK) -> np.ndarray:
        self._enter(self.pristine.copy())
        return super().draw_goals(rng, count)

    def reset(self, goal: np.ndarray, slot: int = 0, seed: int = 0) -> Snapshot:
        return self.start(tuple(goal.tolist())).copy(data=self.named_data)

    def step(self, episode: Any, action: np.ndarray, repeat: int = 1) -> tuple[float, bool]:
        self._enter(episode)
        return super().step(episode, action, repeat)

    def save(self, state: np.ndarray) -> None:
        """Writes into `state` what stepping has changed in the current episode, apart from the observation."""
        mujoco.mj_getState(self.model, self.data, state[: len(self.current.physics)], PHYSICS_STATE)
        state[-2], state[-1] = self.env.curr_path_length, getattr(self.env, REWARD_MEMORY, None)  # None becomes NaN

    def restore(self, episode: Any, state: np.ndarray, obs: np.ndarray) -> None:
        """Brings `episode` to where another simulator saved an episode of the same goal."""
        self._enter(episode)
        mujoco.mj_setState(self.model, self.data, state[: len(episode.physics)], PHYSICS_STATE)
        memory = None if np.isnan(state[-1]) else state[-1]
        episode.attributes.update({"_prev_obs": obs[:18].copy(), "curr_path_length": int(state[-2]), REWARD_MEMORY: memory})


def make_task(name: str, show_goal: bool, args: Args) -> Task:
    env, version = make_env(name, args), args.reward_function_version
    if not isinstance(env, gymnasium.Env) or not env.has_wrapper_attr("set_task"):
        raise Refusal(f"make_env must return a Gymnasium environment with Meta-World's set_task, not {env!r:.80}")
    if (env.observation_space.shape, env.action_space.shape) != ((OBS_DIM,), (ACTION_DIM,)):
        raise Refusal("make_env must keep 39 observed numbers and 4 actions; change what is seen in extract_features")
    played = "sparse" if getattr(env.unwrapped, "sparse", False) else getattr(env.unwrapped, "reward_function_version", "v2")
    if version not in ("v2", played):
        raise Refusal(f"make_env ignores --reward-function-version {version}; pass it on to lean_env, or leave it out")
    bare = isinstance(env, LeanEnv) and getattr(env, "as_built", None) == fingerprint(env)
    bare = bare and lean_checksum() == LEAN_CHECKSUM
    task = (SharedTask if bare and played != "v1" else Task)(name, show_goal, args, env)  # v1 rewards keep more state
    if not bare or played != version:
        task.description = "changed " + str(env).replace(" instance>", ">")
    return task


def make_tasks(
    names: Sequence[str], goal_seed: int, show_goal: bool, one_stream: bool, args: Args | None = None
) -> tuple[list[Task], list[np.ndarray]]:
    """Tasks and their goals. A suite draws all its goals from one random stream; MT1 and ML1 restart it per task."""
    tasks, stream = [make_task(name, show_goal, args or Args()) for name in names], np.random.RandomState(goal_seed)
    return tasks, [task.draw_goals(stream if one_stream else np.random.RandomState(goal_seed)) for task in tasks]


def goal_stream(benchmark: str, split: str, goal_seed: int) -> tuple[int, bool]:
    """The seed and `one_stream` of a split's goals. ML1's test goals use the next seed."""
    return goal_seed + 1 if split == "test" and benchmark not in SUITES else goal_seed, benchmark in SUITES


# --- end common block: simulator ---


# --- begin common block: vector environment ---
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]
EVAL_ROWS, GOALS_FOR_RETURNS = 100, 5


def seed_globals(*key: int) -> int:
    """Seeds the global generators of numpy and Python from `key`, for a user's code that draws from them."""
    seed = zlib.crc32(np.array(key, np.int64).data)
    np.random.seed(seed)
    random.seed(seed)
    return seed


class VectorEnv:
    """Rounds of episodes in lockstep, each row on any task and goal. Workers step while the caller learns.

    The caller simulates too, in `step_wait`. A row with an environment of its own has one home process. Any other goes to
    whichever reaches it first, with no lock: two that take one row start from `before`, and write the same outcome.
    """

    def __init__(self, tasks: list[Task], goals: list[np.ndarray], capacity: int, num_workers: int) -> None:
        self.tasks, self.goals, self.capacity, self.size, self.num_workers = tasks, goals, capacity, 0, num_workers
        state_size = 2 + max(len(task.pristine.physics) if isinstance(task, SharedTask) else 0 for task in tasks)
        row: list[Any] = [(name, "i8") for name in ("task", "episode", "slot", "seed", "home", "owner", "repeat", "steps")]
        row += [("goal", "6f8"), ("action", "4f4"), ("obs", f"{OBS_DIM}f8"), ("state", "f8", (state_size,)), ("reward", "f8")]
        self.dtype = np.dtype([*row, ("seconds", "f8"), ("success", "?"), ("ended", "?"), ("waiting", "?")], align=True)
        forks = sys.platform == "linux" and hasattr(os, "fork") and multiprocessing.get_start_method(True) != "spawn"
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")  # forking shares the models
        self.memory = context.RawArray("b", 2 * capacity * self.dtype.itemsize)
        self.episodes: dict[int, tuple[int, Episode]] = {}  # this process's copies, by row, each with its number
        self.pipes: list[Any] = []
        self.poll: Callable[[], Any] = lambda: None  # called while waiting for a worker
        workers = []
        if num_workers:  # a full collection writes to every object it visits, and so would copy the shared pages
            gc.freeze()
        for owner in range(1, num_workers + 1):
            near_end, far_end = context.Pipe()
            self.pipes.append(near_end)
            workers.append(context.Process(target=self._serve, args=(owner, far_end), daemon=True))
            workers[-1].start()
            far_end.close()
        self.workers = workers  # only now, since a spawned worker gets a pickle of this object
        self.rows, self.before = np.frombuffer(self.memory, self.dtype).reshape(2, -1)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pipes": [], "poll": None}

    def _serve(self, owner: int, pipe: Any) -> None:
        for number in STOP_SIGNALS:  # terminals and Slurm signal every process; the main one decides when to stop
            signal.signal(number, signal.SIG_IGN)
        for inherited in self.pipes:  # so that the main process's death reads as the end of the pipe
            inherited.close()
        self.rows, self.before = np.frombuffer(self.memory, self.dtype).reshape(2, -1)
        with suppress(EOFError, OSError):
            while command := pipe.recv_bytes():
                try:
                    self._execute(owner, command)
                    pipe.send_bytes(b"")
                except Exception:
                    pipe.send_bytes(traceback.format_exc().encode(errors="replace"))

    def _execute(self, owner: int, command: bytes) -> None:
        waiting, homes = self.rows["waiting"], self.rows["home"].tolist()
        if command == b"train":  # evaluations start from new environments, and leave those of training alone
            for task in self.tasks:
                task.envs = {slot: env for slot, env in task.envs.items() if slot >= 0}
        # Keeping to its own stretch of rows spares a process most of the first, slow resets.
        size = np.count_nonzero(self.rows["task"] >= 0)
        for i in np.abs(np.arange(size) - owner * size / max(self.num_workers, 1)).argsort().tolist():
            if waiting[i] and homes[i] == -1:
                self._play(owner, i, command)
            elif waiting[i] and homes[i] == owner:
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(seed_globals(self.before["seed"][i], self.before["steps"][i]))
                    self._play(owner, i, command)
        if max(homes[:size]) >= 0:  # what the caller draws next must not depend on which rows it played
            seed_globals(*self.before["seed"][:size], self.before["steps"][0])

    def _play(self, owner: int, i: int, command: bytes) -> None:
        row, before = self.rows[i], self.before[i]
        row["waiting"] = False
        task_id, number = int(before["task"]), int(before["episode"])
        task = self.tasks[task_id]
        if i not in self.episodes or self.episodes[i][0] != number:
            goal = before["goal"][: self.goals[task_id].shape[1]]
            self.episodes[i] = number, task.reset(goal, int(before["slot"]), int(before["seed"]))
        episode, started = self.episodes[i][1], time.perf_counter()
        if command == b"step":
            if int(before["owner"]) not in (-1, owner) and isinstance(task, SharedTask):
                task.restore(episode, before["state"], before["obs"])
            row["reward"], row["success"] = task.step(episode, before["action"], int(before["repeat"]))
            if self.num_workers and isinstance(task, SharedTask):
                task.save(row["state"])
            row["owner"], row["seconds"] = owner, before["seconds"] + time.perf_counter() - started
        row["obs"], row["ended"] = episode.obs, episode.ended

    def _send(self, command: bytes) -> None:
        self.before[: self.size].view(np.uint8)[:] = self.rows[: self.size].view(np.uint8)  # bytes copy quicker than fields
        for pipe in self.pipes:
            with suppress(OSError):  # `_finish` names a dead worker
                pipe.send_bytes(command)

    def _finish(self, command: bytes) -> np.ndarray:
        self._execute(0, command)
        for pipe, worker in zip(self.pipes, self.workers, strict=True):
            try:
                while not pipe.poll(0.2):
                    self.poll()
                error = pipe.recv_bytes()
            except (EOFError, OSError):
                worker.join(1)
                raise Fault(f"simulation worker {worker.pid} died with exit code {worker.exitcode}") from None
            if error:
                raise Fault(f"simulation worker {worker.pid} failed:\n{error.decode()}")
        return self.rows["obs"][: self.size].copy()

    def start(self, task_ids: np.ndarray, goals: Sequence[np.ndarray], training_seed: int | None = None) -> np.ndarray:
        """Starts one episode per row, and returns their observations (rows, 39)."""
        self.rows["task"], self.rows["seconds"], self.size = -1, 0, len(task_ids)
        for i, (task, goal) in enumerate(zip(task_ids, goals, strict=True)):
            row, slot = self.rows[i], np.count_nonzero(task_ids[:i] == task)
            row["task"], row["goal"][: len(goal)] = task, goal
            row["slot"] = -1 - slot if training_seed is None else slot
            row["home"] = -1 if isinstance(self.tasks[task], SharedTask) else (task + slot) % (self.num_workers + 1)
            row["seed"] = zlib.crc32(goal.tobytes(), 0 if training_seed is None else training_seed + i)
        return self.restart(np.ones(self.size, bool), b"reset" if training_seed is None else b"train")

    def reset(self, task_ids: np.ndarray, goal_ids: np.ndarray) -> np.ndarray:
        """Starts an evaluation's episodes, on the benchmark's goals."""
        return self.start(task_ids, [self.goals[task][goal] for task, goal in zip(task_ids, goal_ids, strict=True)])

    def restart(self, mask: np.ndarray, command: bytes = b"reset") -> np.ndarray:
        """These rows begin again, on the same goals."""
        rows = self.rows[: self.size]
        rows["episode"] += mask
        rows["waiting"], rows["owner"][mask], rows["steps"][mask] = mask, -1, 0
        self._send(command)
        return self._finish(command)

    def step_async(self, actions: np.ndarray, repeat: int | np.ndarray = 1) -> None:
        """Starts holding each row's action for `repeat` steps. A row with a repeat of 0, or that has ended, stands still."""
        if not np.isfinite(actions).all():
            raise Fault("the policy's actions are non-finite, so training has diverged; lower the learning rates")
        rows = self.rows[: self.size]
        rows["action"], rows["repeat"], rows["reward"], rows["success"] = actions, np.where(rows["ended"], 0, repeat), 0, False
        rows["waiting"] = rows["repeat"]
        rows["steps"] += rows["repeat"]
        self._send(b"step")

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Observations (rows, 39), summed rewards (rows,) and successes (rows,). No row is ever reset unasked."""
        return self._finish(b"step"), self.rows["reward"][: self.size].copy(), self.rows["success"][: self.size].copy()

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()
            worker.join()
        if self.workers:
            gc.unfreeze()


def evaluation_batches(num_tasks: int, num_goals: int, capacity: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Every (task, goal) pair once. A batch has few rows of each task, since each may need an environment of its own."""
    pairs = np.arange(num_tasks * num_goals).reshape(num_tasks, num_goals).T.ravel()
    for batch in np.array_split(pairs, math.ceil(len(pairs) / capacity)):
        yield np.divmod(np.sort(batch), num_goals)


def scores_by_task(names: Iterable[str], solved: np.ndarray, returns: np.ndarray) -> dict[str, Any]:
    """From outcomes of the shape (tasks, goals)."""
    task_returns = returns[:, :GOALS_FOR_RETURNS].mean(1)
    scores: dict[str, Any] = {"success": float(solved.mean()), "return": round(float(task_returns.mean()), 2)}
    scores["by_task"] = dict(zip(names, solved.mean(1).tolist(), strict=True))
    return scores | {"return_by_task": dict(zip(names, task_returns.round(2).tolist(), strict=True))}


class TrainingEnvs:
    """Training's view of the environments: it draws the goals, holds each action, and keeps count of steps and outcomes."""

    def __init__(self, run: "Run") -> None:
        self.run, self.args, self.vector, self.log = run, run.args, run.vector, run.log_book
        self.env_steps = self.earlier_steps = run.env_steps

    def reset(self, task_ids: np.ndarray, same_goals: bool = False) -> np.ndarray:
        """Starts an episode of each of these tasks, and returns the observations (rows, 39)."""
        args, rng, vector = self.args, self.run.rng, self.vector
        with self.log.timing("simulation"):
            if not same_goals and args.train_goals == "fresh":
                stream = np.random.RandomState(rng.integers(2**32))
                self.goals = [vector.tasks[task].draw_goals(stream, 1)[0] for task in task_ids]
            elif not same_goals:
                goal_ids = rng.integers(int(args.train_goals), size=len(task_ids))
                self.goals = [vector.goals[task][goal] for task, goal in zip(task_ids, goal_ids, strict=True)]
            self.task_ids, self.steps_left = task_ids, args.episode_length
            self.solved, self.returns = np.zeros(len(task_ids), bool), np.zeros(len(task_ids))
            return vector.start(task_ids, self.goals, seed_globals(args.seed, self.env_steps))

    def step_async(self, actions: Tensor) -> None:
        self.repeat = min(self.args.action_repeat, self.steps_left)
        self.vector.step_async(actions.cpu().numpy(), self.repeat)
        self.steps_left -= self.repeat
        self.earlier_steps, self.env_steps = self.env_steps, self.env_steps + len(actions) * self.repeat

    def step_wait(self) -> tuple[np.ndarray, np.ndarray]:
        """The observations (rows, 39), and the mean reward while each action was held (rows,)."""
        with self.log.timing("simulation"):
            obs, rewards, successes = self.vector.step_wait()
        if self.steps_left and self.vector.rows["ended"][: len(obs)].any():
            raise Refusal("make_env's environment ended an episode early, but training plays whole ones; use --episode-length")
        self.succeeding, self.solved, self.returns = successes, self.solved | successes, self.returns + rewards
        self.run.poll()
        self.log.progress(self.env_steps)
        return obs, rewards / self.repeat

    def metrics(self) -> dict[str, float]:
        rows = self.vector.rows[: self.vector.size]
        metrics = {"charts/success": self.solved.mean(), "charts/episodic_return": self.returns.mean()}
        for task in np.unique(self.task_ids):
            metrics[f"success/{self.run.task_names[task]}"] = self.solved[self.task_ids == task].mean()
            metrics[f"return/{self.run.task_names[task]}"] = self.returns[self.task_ids == task].mean()
        return metrics | {"charts/simulation_SPS": rows["steps"].sum() / rows["seconds"].sum()}


# --- end common block: vector environment ---


# --- begin common block: run ---
RUN_FORMAT = 2
RUN_FILES = "config.json", "evals.jsonl", "result.json", "policy.pt", "checkpoint.pt", "script.py"
CONFIG, EVALS, RESULT, POLICY, CHECKPOINT, SCRIPT = RUN_FILES
SOURCE = Path(__file__).read_bytes()  # read now, since the file may be edited while it runs
SOURCE_SHA256 = hashlib.sha256(SOURCE).hexdigest()


class Stopped(Exception):
    """A signal asked the run to save and exit."""


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise Fault(f"cannot write {path}: {error.strerror}") from None
    with suppress(OSError), ExitStack() as stack:  # the rename must outlast a power cut too; Windows cannot open a folder
        folder = os.open(path.parent, os.O_RDONLY)
        stack.callback(os.close, folder)
        os.fsync(folder)


def cpu_copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: cpu_copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(cpu_copy, value))
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(content | {"format": RUN_FORMAT}, buffer)
    write_atomically(path, buffer.getvalue())


def load_tensors(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load skips the checksums
            if archive.testzip():
                raise ValueError("wrong checksum")
        content = torch.load(path, map_location="cpu", weights_only=True)
        version = content["format"]
    except Exception as error:
        raise Refusal(f"{path} is missing or damaged ({error!s:.200}); restore it, or train in a new --run-dir") from None
    check_format(path, version)
    return content


def check_format(path: Path, version: int) -> None:
    if version not in range(1, RUN_FORMAT + 1):
        raise Refusal(f"{path} has format {version}, newer than this script's {RUN_FORMAT}; use the script that wrote it")


def probe_actions(agent: Any, obs: np.ndarray, num_tasks: int) -> Tensor:
    """What a new agent does on a made-up history, `obs` (steps, rows, 39). Other code would do something else."""
    one_hots, actions = np.eye(num_tasks)[np.linspace(0, num_tasks - 1, obs.shape[1]).astype(int)], []
    for step, rows in enumerate(obs, 1):
        if hasattr(agent, "adapt_action"):
            actions.append(agent.adapt_action(rows)[0])
            ends = np.full(len(rows), step == len(obs) // 2)
            agent.step(SimpleNamespace(reward=10 * rows[:, 3], terminated=np.zeros_like(ends), truncated=ends))
        else:
            actions.append(agent.eval_action(np.hstack([rows, one_hots])))
    return torch.tensor(np.array(actions))


def new_agent(weights: dict[str, Any], args: Args, num_tasks: int, **options: Any) -> Any:
    with torch.random.fork_rng(devices=[]):  # leaves the caller's random numbers alone
        return make_agent(weights, args, num_tasks, **options)


class RunFolder:
    """A run's files. It replaces only what a run wrote."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    @classmethod
    def new(cls, args: Args) -> Self:
        name, stamp = re.sub(r"[^\w .,=+-]", "_", f"{args.benchmark}__{args.exp_name[:100]}__{args.seed}"), int(time.time())
        Path("runs").mkdir(exist_ok=True)
        while True:
            with suppress(FileExistsError):  # another run began in the same second
                Path(f"runs/{name}__{stamp}").mkdir()
                return cls(f"runs/{name}__{stamp}")
            stamp += 1

    def has(self, *names: str) -> bool:
        return any(os.path.exists(self.path / name) for name in names)

    def config(self) -> dict[str, Any]:
        config = read_json(self.path / CONFIG)
        if not isinstance(config.get("run"), dict) or not {"format", "train_tasks"} <= config["run"].keys():
            raise Refusal(f"{self.path / CONFIG} was not written by a run; choose another folder")
        check_format(self.path / CONFIG, config["run"]["format"])
        return config

    def settings(self) -> dict[str, Any]:
        """Those of a run that has saved something. One that never did binds nobody."""
        if not (self.has(CONFIG) and self.has(CHECKPOINT, POLICY, RESULT)):
            return {}
        config = self.config()
        if foreign := sorted(config.keys() - vars(Args()).keys() - {"run"}):
            raise Refusal(f"{self.path} is another script's run, with the setting {foreign[0]!r:.80}; {self.own_code()}")
        return asdict(Args()) | checked_settings(config)

    def own_code(self) -> str:
        return f"use the code that trained it: --script {self.path / SCRIPT if self.has(SCRIPT) else 'FILE'}"

    def lock(self, stack: ExitStack) -> None:
        if re.search("[\udc80-\udcff]", str(self.path)):  # TensorBoard could not write there
            raise Refusal(f"this locale cannot spell {self.path}; set PYTHONUTF8=1, or choose another --run-dir")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(filelock.FileLock(self.path / ".lock", blocking=False, fallback_to_soft=False))
        except filelock.Timeout:
            raise Refusal(f"another process is using {self.path}; stop it, or choose another --run-dir") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            print(f"The file system of {self.path} has no locks, so nothing stops a second run there.", file=sys.stderr)

    def reopen(self, config: dict[str, Any]) -> set[str]:
        """Checks that the folder may hold the run of `config`, and adds its history to that. Returns the changed settings."""
        own, about = self.settings(), config["run"]
        old = self.config()["run"] if self.has(CONFIG) else {}
        if old and not own:
            print(f"The run in {self.path} has no checkpoint, so it starts again from step 0.", file=sys.stderr)
        elif not own and (theirs := [name for name in RUN_FILES if self.has(name)]):
            raise Refusal(f"{self.path} is not a run, and its {theirs[0]} would be overwritten; choose another --run-dir")
        changed = {name for name in own if own[name] != config[name]}
        if refused := sorted(changed - FREE_SETTINGS):
            changes = ", ".join(f"{flag(name)} was {own[name]}, now {config[name]}" for name in refused)
            raise Refusal(f"{self.path} holds a run with other settings ({changes}); restore them, or use a new --run-dir")
        if own:
            (code,) = about["code"]
            if old.get("goals_sha256") != about["goals_sha256"]:
                raise Refusal(f"the goals differ from those of {self.path}; use its script and {old.get('versions')}")
            about["id"], about["parent"] = old.get("id", about["id"]), old.get("parent")
            about["script"] = old.get("script") if about["script"] == SCRIPT else about["script"]
            about["code"] = old.get("code", [{"sha256": None, "environment": None, "from_step": 0}])
            if about["code"][-1] | {"from_step": 0} != code:
                print(f"This script or its environment differs from the one that trained {self.path}.", file=sys.stderr)
                about["code"] = [*about["code"], code | {"from_step": None}]
        return changed

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        write_atomically(self.path / name, (json.dumps(content, indent=2) + "\n").encode())

    def write_script(self) -> None:
        earlier = (self.path / SCRIPT).read_bytes() if self.has(SCRIPT) else SOURCE
        if earlier != SOURCE:
            write_atomically(self.path / f"script-{hashlib.sha256(earlier).hexdigest()[:8]}.py", earlier)
        write_atomically(self.path / SCRIPT, SOURCE)

    def write_policy(self, weights: dict[str, Any], args: Args, num_tasks: int) -> None:
        rng, scene = np.random.RandomState(0), [0, 0.6, 0.2, 0.5, *[0, 0.65, 0.1, 0, 0, 0, 1] * 2]  # hand, gripper, objects
        frames = scene + rng.normal(0, 0.05, (4, 18)) + rng.normal(0, 0.004, (17, 4, 18)).cumsum(0)
        obs = torch.tensor(np.concatenate([frames[1:], frames[:-1], frames[1:, ::-1, 4:7]], 2)).half()
        actions = probe_actions(new_agent(weights, args, num_tasks), obs.double().numpy(), num_tasks)
        save_tensors(self.path / POLICY, weights | {"probe": {"obs": obs, "actions": actions}})

    def load_agent(self, **options: Any) -> Any:
        about, saved = self.config()["run"], load_tensors(self.path / POLICY)
        args, num_tasks = Args(**self.settings()), len(about["train_tasks"])
        try:
            agent = new_agent(saved, args, num_tasks)
            if "probe" in saved:  # format 1 has none
                actions = probe_actions(agent, saved["probe"]["obs"].double().numpy(), num_tasks)
                if not torch.allclose(actions, saved["probe"]["actions"], atol=1e-5):
                    raise ValueError("its actions differ")
        except (KeyError, RuntimeError, ValueError) as error:
            reason = " ".join(str(error).split())[:200]
            raise Refusal(f"this script does not reproduce the policy of {self.path} ({reason}); {self.own_code()}") from None
        if about.get("script_sha256", SOURCE_SHA256) != SOURCE_SHA256:
            print(f"Another version of this script trained {self.path}; the policy's actions agree.", file=sys.stderr)
        agent = new_agent(saved, args, num_tasks, **options)
        agent.task_names = about["train_tasks"]
        return agent


def by_task(module: nn.Module, **axes: tuple[int, int]) -> None:
    """Marks a module's tensors that have an entry for each task: their dimension, and the first task's index along it."""
    vars(module)["task_axes"] = axes


def state_of(part: Any) -> dict[str, Any]:
    return part if isinstance(part, dict) else part.state_dict()


def task_axes(part: Any) -> dict[str, tuple[int, int]]:
    if isinstance(part, dict):
        return dict.fromkeys(part, (0, 0))
    marked = [(path, vars(module).get("task_axes", {})) for path, module in part.named_modules(remove_duplicate=False)]
    return {f"{path}.{name}".lstrip("."): axis for path, axes in marked for name, axis in axes.items()}


@torch.no_grad()
def copy_by_task(part: Any, saved: dict[str, Tensor], names: list[str], saved_names: list[str]) -> None:
    """Loads `saved` into `part`, whose tasks may differ. A task that is new keeps the entries that it has."""
    axes = task_axes(part)
    for key, tensor in state_of(part).items():
        source = saved[key]
        if key in axes:
            dim, first = axes[key]
            before, theirs, after = source.tensor_split([first, first + len(saved_names)], dim)
            ours = tensor.cpu().narrow(dim, first, len(names)).split(1, dim)
            by_name = dict(zip(names, ours, strict=True)) | dict(zip(saved_names, theirs.split(1, dim), strict=True))
            source = torch.cat([before, *(by_name[name] for name in names), after], dim)
        if source.shape != tensor.shape:
            raise ValueError(f"{key} has another shape")
        tensor.copy_(source)


def inherit(networks: dict[str, Any], args: Args, names: list[str]) -> dict[str, Any]:
    """Starts `networks` from the run of --init-from, and returns what config.json records about that run."""
    parent = RunFolder(str(args.init_from))
    original, about, saved = parent.load_agent(), parent.config()["run"], load_tensors(parent.path / POLICY)
    shared, taken = [name for name in names if name in about["train_tasks"]], [name for name in networks if name in saved]
    try:
        for name in taken:
            copy_by_task(networks[name], saved[name], names, about["train_tasks"])
        agent = new_agent(cpu_copy({name: state_of(part) for name, part in networks.items()}), args, len(names))
        agent.task_names, obs = names, np.random.RandomState(0).uniform(0, 0.6, (len(shared), OBS_DIM))
        if shared and hasattr(agent, "one_hots"):
            actions = [each.eval_action(obs, shared) for each in (agent, original)]
            if not np.allclose(actions[0], actions[1], atol=1e-5):
                raise ValueError("its tasks would act differently")
    except (KeyError, RuntimeError, ValueError) as error:
        remedy = "use that run's settings, and mark weights of single tasks with `by_task`"
        raise Refusal(f"the networks of {parent.path} do not fit ({error!s:.200}); {remedy}") from None
    result = read_json(parent.path / RESULT) if parent.has(RESULT) else {}
    record = {"path": str(parent.path), "id": about.get("id"), "env_steps": result.get("env_steps"), "networks": taken}
    record |= {"policy_sha256": hashlib.sha256((parent.path / POLICY).read_bytes()).hexdigest()}
    return record | {"train_tasks": about["train_tasks"], "parent": about.get("parent")}


class LogBook:
    """TensorBoard, Weights & Biases, timers and the progress display."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("simulation", "learning", "evaluation", "checkpoints"), 0.0)
        self.tracker: Any = None
        self.latest, self.printed_at = "not yet evaluated", 0.0

    def track(self, args: Args, config: dict[str, Any], path: Path, stack: ExitStack) -> None:
        try:
            import wandb

            names: dict[str, Any] = {"project": args.wandb_project_name, "entity": args.wandb_entity, "name": path.name}
            names |= {"group": f"{args.benchmark}__{args.exp_name}", "id": config["run"]["id"]}
            self.tracker = wandb.init(**names, resume="allow", config=config, dir=path)
        except Exception as error:
            raise Refusal(f"--track failed ({error}); install wandb and log in, or set WANDB_MODE=offline") from None
        self.tracker.define_metric("*", step_metric="global_step")
        stack.push(lambda kind, error, trace: self.tracker.finish(exit_code=exit_code(error)))

    def open(self, args: Args, path: Path, env_steps: int, total: int, last_row: dict[str, float], stack: ExitStack) -> None:
        # Rows from the checkpoint's step on are hidden, then logged again: none is repeated or lost.
        self.writer = stack.enter_context(SummaryWriter(path, purge_step=env_steps))
        for tag, value in last_row.items():
            self.writer.add_scalar(tag, value, env_steps)
        if not env_steps:
            self.writer.add_text("hyperparameters", "\n".join(f"- {name}: {value!a}" for name, value in vars(args).items()), 0)
        self.began = time.monotonic(), env_steps
        self.bar = tqdm(total=total, initial=env_steps, unit=" steps", unit_scale=True, smoothing=0, disable=None)
        stack.enter_context(self.bar)

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Time inside another timer counts there alone."""
        started = time.monotonic() - sum(self.seconds.values())
        yield
        self.seconds[part] += time.monotonic() - sum(self.seconds.values()) - started

    def write(self, row: dict[str, float], env_steps: int) -> None:
        for tag, value in row.items():
            self.writer.add_scalar(tag, value, env_steps)
        if self.tracker:
            self.tracker.log(row | {"global_step": env_steps})

    def progress(self, env_steps: int) -> None:
        self.bar.set_postfix_str(self.latest, refresh=False)
        self.bar.update(env_steps - self.bar.n)
        if self.bar.disable and (now := time.monotonic()) - self.printed_at > 10:
            speed = (env_steps - self.began[1]) / (now - self.began[0])
            left = tqdm.format_interval(max(self.bar.total - env_steps, 0) / speed)  # the last round passes the budget
            pace = f"{speed:,.0f} steps/s | {left} left" if self.printed_at else "started"
            print(f"step {env_steps:,} of {self.bar.total:,} | {pace} | {self.latest}", flush=True)
            self.printed_at = now

    def summarise(self, result: dict[str, Any], path: Path) -> None:
        print(f"\n{'task':<30}{'success':>8}{'return':>8}")
        for task, success in (result["by_task"] | {"mean": result["success"]}).items():
            print(f"{task:<30}{success:>8.1%}{result['return_by_task'].get(task, result['return']):>8.0f}")
        split = ", ".join(f"{part} {seconds:.0f} s" for part, seconds in result["seconds"].items())
        print(f"\n{result['env_steps']:,} steps in {tqdm.format_interval(result['wall_seconds'])} ({split})")
        print(f"Protocol: {result['protocol']}\nRun folder: {path}")


def describe_machine(device: torch.device) -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    versions = {name: metadata.version(name) for name in ("torch", "numpy", "gymnasium", "metaworld", "mujoco")}
    return {"versions": versions, "hardware": {"cpu": cpu, "cores": usable_cores(), "gpu": gpu}}


class Run(ExitStack):
    """The schedule of a run: it resumes, evaluates, saves and stops between the rounds that `train` plays."""

    def __init__(self, args: Args, score: Callable[..., dict[str, Any]]) -> None:
        super().__init__()
        self.args, self.score, self.splits = args, score, task_splits(vars(args))
        self.task_names, self.num_tasks = self.splits["train"], len(self.splits["train"])
        self.device, self.num_envs = choose_device(args.device), self.num_tasks * args.envs_per_task
        self.round_steps = self.num_envs * args.episode_length * getattr(args, "k", 1)
        self.num_workers, self.log_book = share_cores(args, self.num_envs), LogBook()
        self.started = self.saved_at = time.monotonic()
        self.env_steps = self.stop_signal = 0
        self.evals: list[dict[str, Any]] = []
        self.row: dict[str, float] = {}
        self.marked: dict[str, Any] = {}
        self.rng = np.random.default_rng(args.seed)
        torch.manual_seed(args.seed)

    def keep(self, replay: Any = None, **parts: Any) -> None:
        """What to save, and to restore on resuming: anything with a `state_dict`, or a dict of tensors changed in place."""
        self.replay, self.parts = replay, parts

    def rounds(self, **networks: nn.Module | dict[str, Tensor]) -> Iterator[TrainingEnvs]:
        """Yields the environments once for each round.

        `networks` go into policy.pt, and from there to `make_agent` and --init-from. A dict holds (tasks,) tensors.
        """
        self.networks, args, log = networks, self.args, self.log_book
        if self._open():
            envs = TrainingEnvs(self)
            while self.env_steps < args.total_timesteps:
                last_evaluation = self.evals[-1]["env_steps"] if self.evals else 0
                if args.eval_every and self.env_steps // args.eval_every > last_evaluation // args.eval_every:
                    self._evaluate(args.eval_goals)
                self.row, self.envs = {}, envs
                seed_globals(args.seed, self.env_steps, 0)
                with log.timing("learning"):
                    yield envs
                self._end_round()
            log.bar.write(f"Final evaluation, on {args.final_eval_goals} goals per task")
            self._evaluate(args.final_eval_goals)
            log.writer.flush()
            self.result = self.evals[-1] | {"seconds": {part: round(value, 1) for part, value in log.seconds.items()}}
            self.folder.write_json(RESULT, self.result)
            log.bar.close()
        log.summarise(self.result, self.folder.path)

    def updates_due(self, steps_per_update: float) -> Iterator[None]:
        """Yields once for each update that the latest step has earned."""
        for _ in range(int(self.envs.env_steps // steps_per_update - self.envs.earlier_steps // steps_per_update)):
            yield self.poll()

    def learning_rounds(self) -> int:
        """Rounds so far, less those after the first that only fill the replay."""
        waiting = math.ceil(getattr(self.args, "learning_starts", 0) / self.round_steps)
        return max(self.env_steps // self.round_steps - max(waiting - 1, 0), 0)

    def thawed(self, frozen_rounds: int) -> float:
        """The share of its learning rate that the policy gets. An inherited one waits for its critics, then speeds up."""
        if not self.args.init_from or not frozen_rounds:
            return 1.0
        return min(max((self.learning_rounds() + 1) / frozen_rounds - 1, 0.0), 1.0)

    def anchors(self, half_life: int) -> Tensor:
        """How firmly to hold each task (tasks,) to the parent's policy: 1 at first for the parent's tasks, 0 for new ones."""
        strength = 0.5 ** (self.learning_rounds() / half_life) if half_life else 0.0
        return torch.tensor([strength * (name in self.parent_tasks) for name in self.task_names], device=self.device)

    def log(self, row: dict[str, float]) -> None:
        self.row |= row

    def poll(self) -> Any:
        """Raises `Stopped` if a signal has come. Long work should call it often."""
        if self.stop_signal:
            raise Stopped(self.stop_signal)

    def modules(self) -> dict[str, nn.Module]:
        return {name: part for name, part in self.networks.items() if isinstance(part, nn.Module)}

    def _make_envs(self) -> dict[str, Any]:
        """Returns what config.json says about the run."""
        args, show_goal = self.args, getattr(self.args, "show_goal", not self.splits["test"])
        tasks, goals = list[Task](), list[np.ndarray]()
        for split, names in self.splits.items():
            goal_seed, one_stream = goal_stream(args.benchmark, split, args.goal_seed)
            split_tasks, split_goals = make_tasks(names, goal_seed, show_goal, one_stream, args)
            tasks, goals = tasks + split_tasks, goals + split_goals
        self.vector = self.enter_context(closing(VectorEnv(tasks, goals, max(self.num_envs, EVAL_ROWS), self.num_workers)))
        self.vector.poll = self.poll
        environment = next((task.description for task in tasks if task.description), None)
        about = {"format": RUN_FORMAT, "id": uuid.uuid4().hex, "script": Path(__file__).name, "train_tasks": self.task_names}
        about |= {"test_tasks": self.splits["test"], "departures": departures(args, args.preset), "environment": environment}
        about |= {"goals_sha256": hashlib.sha256(b"".join(task_goals.tobytes() for task_goals in goals)).hexdigest()}
        about |= {"code": [{"sha256": SOURCE_SHA256, "environment": environment, "from_step": 0}]}
        about |= {"method": method_of(vars(args)), "parent": None}
        about["parameters"] = {name: sum(map(torch.numel, net.parameters())) for name, net in self.modules().items()}
        return about | {"script_sha256": SOURCE_SHA256} | describe_machine(self.device)

    def _open(self) -> bool:
        """Makes every check, and only then writes. Returns whether there is work to do."""
        args, log, about = self.args, self.log_book, self._make_envs()
        for name in () if args.init_from else about["departures"].keys() & {"frozen_rounds", "anchor_rounds"}:
            raise Refusal(f"{flag(name)} applies only to a warm start; add --init-from RUN, or leave it out")
        if args.init_from and not (args.run_dir and RunFolder(args.run_dir).settings()):
            about["parent"] = inherit(self.networks, args, self.task_names)
        try:
            self.folder = folder = RunFolder(args.run_dir) if args.run_dir else RunFolder.new(args)
            folder.lock(self)
        except OSError as error:
            raise Refusal(f"cannot write to {args.run_dir or 'runs'} ({error.strerror}); choose another --run-dir") from None
        config = vars(args) | {"config": None, "run_dir": None, "run": about}  # so that the file can start another run
        changed = folder.reopen(config)
        self.parent_tasks = about["parent"]["train_tasks"] if about["parent"] else []
        if folder.has(RESULT) and not changed & RESULT_SETTINGS:
            print("This run is finished; a larger --total-timesteps extends it.")
            self.result = read_json(folder.path / RESULT)
            self._repair_policy(about)
            return False
        if folder.has(CHECKPOINT, POLICY, RESULT):
            self._restore()
        if args.total_timesteps <= self.env_steps - self.round_steps:
            raise Refusal(f"{folder.path} has trained for {self.env_steps:,} steps; --total-timesteps cannot be lower")
        if args.track:
            log.track(args, config, folder.path, self)
        for number in STOP_SIGNALS:
            previous = signal.signal(number, lambda received, _: setattr(self, "stop_signal", received))
            self.callback(signal.signal, number, previous)
        if about["code"][-1]["from_step"] is None:
            about["code"][-1]["from_step"] = self.env_steps
        (folder.path / RESULT).unlink(missing_ok=True)
        folder.write_json(CONFIG, config)
        folder.write_script()
        self._write_evals()
        changes = "".join(f", {flag(name)} {value}" for name, value in (about["method"] | about["departures"]).items())
        print(f"{args.exp_name} on {args.benchmark} ({', '.join(self.task_names)}): {args.preset} preset{changes}")
        print(
            f"{self.num_envs} of {about['environment'] or 'the lean environment'}, {self.num_workers} workers, {self.device}"
        )
        if about["parent"]:
            print(f"A warm start from {about['parent']['path']}")
        print(f"Resuming at step {self.env_steps:,} in" if self.env_steps else "Writing to", folder.path, flush=True)
        log.open(args, folder.path, self.env_steps, args.total_timesteps, self.row, self)
        self._mark()
        if self.env_steps:
            folder.write_policy(self.weights, args, self.num_tasks)
        return True

    def _repair_policy(self, about: dict[str, Any]) -> None:
        try:
            load_tensors(self.folder.path / POLICY)
        except Refusal as error:
            if about["code"][-1]["from_step"] is None and about["code"][-2]["sha256"]:
                raise Refusal(f"{error}; {self.folder.path / SCRIPT} can rebuild it from the checkpoint") from None
            self.replay = None
            self._restore()
            self._mark()
            self.folder.write_policy(self.weights, self.args, self.num_tasks)
            print(f"Rebuilt {POLICY} from the checkpoint.")

    def _restore(self) -> None:
        saved = load_tensors(self.folder.path / CHECKPOINT)
        self.env_steps, self.evals, self.row, state = saved["env_steps"], saved["evals"], saved["last_row"], saved["state"]
        self.log_book.seconds, self.started = saved["seconds"], self.started - saved["wall_seconds"]
        try:
            for name, part in self.parts.items():
                if isinstance(part, dict):
                    for key, values in part.items():
                        values.copy_(state[name][key])
                else:
                    part.load_state_dict(state[name])
            if self.replay:
                self.replay.load(self.folder.path, state["replay_chunks"])
        except (KeyError, RuntimeError, ValueError) as error:
            raise Refusal(
                f"the checkpoint does not fit this script ({error!s:.200}); resume with the run's {SCRIPT}"
            ) from None
        self.rng.bit_generator.state = state["random"]["numpy"]
        torch.set_rng_state(state["random"]["torch"])
        if self.device.type == "cuda" and state["random"]["cuda"] is not None:
            torch.cuda.set_rng_state(state["random"]["cuda"], self.device)

    def _mark(self) -> None:
        """Remembers the state between two rounds, so that a signal can save it without waiting for the next."""
        state = {name: state_of(part) for name, part in self.parts.items()}
        cuda = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None
        state["random"] = {"numpy": self.rng.bit_generator.state, "torch": torch.get_rng_state(), "cuda": cuda}
        progress = {"env_steps": self.env_steps, "last_row": self.row, "seconds": self.log_book.seconds, "state": state}
        self.marked = cpu_copy(progress) | {"evals": list(self.evals)}
        self.weights = cpu_copy({name: state_of(part) for name, part in self.networks.items()})

    def _save(self) -> None:
        self.log_book.writer.flush()
        with self.replay.saving(self.folder.path) if self.replay else ExitStack() as chunks:
            self.marked["state"] |= {"replay_chunks": chunks} if self.replay else {}
            save_tensors(self.folder.path / CHECKPOINT, self.marked | {"wall_seconds": time.monotonic() - self.started})
        self.folder.write_policy(self.weights, self.args, self.num_tasks)
        self.saved_at = time.monotonic()

    def _end_round(self) -> None:
        log, row = self.log_book, {tag: float(value) for tag, value in (self.envs.metrics() | self.row).items()}
        broken = [tag for tag, value in row.items() if not math.isfinite(value)]
        broken += [name for name, net in self.modules().items() if not all(w.isfinite().all() for w in net.parameters())]
        if broken:
            raise Fault(f"non-finite {', '.join(broken)} at step {self.envs.env_steps:,}; lower the learning rates")
        self.env_steps = self.envs.env_steps
        speed = self.env_steps / (log.seconds["simulation"] + log.seconds["learning"])
        self.row = row | {"charts/SPS": speed} | {f"time/{part}": seconds for part, seconds in log.seconds.items()}
        log.write(self.row, self.env_steps)
        with log.timing("checkpoints"):
            self._mark()
            if time.monotonic() - self.saved_at >= self.args.checkpoint_seconds or self.env_steps >= self.args.total_timesteps:
                self._save()

    def _evaluate(self, num_goals: int) -> None:
        with self.log_book.timing("evaluation"):
            scores = self.score(self, new_agent(self.weights, self.args, self.num_tasks), num_goals)
        self.evals.append({"env_steps": self.env_steps, "wall_seconds": round(time.monotonic() - self.started, 1)} | scores)
        self._write_evals()
        row = {"eval/success": scores["success"], "eval/episodic_return": scores["return"]}
        row |= {f"eval_success/{task}": value for task, value in scores["by_task"].items()}
        row |= {f"eval_return/{task}": value for task, value in scores["return_by_task"].items()}
        self.log_book.write(row, self.env_steps)
        self.log_book.latest = f"success {scores['success']:.1%}"

    def _write_evals(self) -> None:
        write_atomically(self.folder.path / EVALS, "".join(json.dumps(line) + "\n" for line in self.evals).encode())

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        try:
            if isinstance(error, Stopped):
                self._save()
        finally:
            with suppress(*[OSError] if error else []):  # on a full disk the logs fail to close too
                super().__exit__(kind, error, trace)
        if isinstance(error, Stopped | Fault | OSError) and self.marked:
            command = sys.orig_argv + ([] if self.args.run_dir else ["--run-dir", str(self.folder.path)])
            print(f"To resume from the last checkpoint:\n  {shlex.join(command)}", flush=True)
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise Refusal("memory ran out; lower --batch-size, --buffer-size or the networks' sizes") from None


def exit_code(error: BaseException | None) -> int:
    if isinstance(error, Stopped | KeyboardInterrupt):
        return 128 + (error.args[0] if error.args else signal.SIGINT)
    return 0 if error is None else 2 if isinstance(error, Refusal) else 1


def main() -> None:
    # TensorBoard's thread hands its write errors to ours, so one report is enough.
    threading.excepthook = lambda error: None if isinstance(error.exc_value, OSError) else threading.__excepthook__(error)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        train(parse_args())
    except (Refusal, Fault, OSError, Stopped, KeyboardInterrupt) as error:
        if exit_code(error) < 128:
            print(f"error: {error}", file=sys.stderr)
        sys.exit(exit_code(error))


# --- end common block: run ---


# --- begin common block: multi-task evaluation ---
class Agent:
    """A deterministic policy behind `metaworld.evaluation.Agent`. It holds each action for `action_repeat` calls."""

    task_names: Sequence[str] = ()  # in the order of the one-hot; `load_agent` sets them

    def __init__(self, policy: nn.Module, num_tasks: int, features: str, action_repeat: int) -> None:
        # In float64, an action does not depend on the rest of its batch, so anyone's evaluation repeats ours.
        self.policy = copy.deepcopy(policy).to("cpu", torch.float64).requires_grad_(False)
        self.num_tasks, self.features, self.action_repeat = num_tasks, features, action_repeat
        self._clear(0)

    def _clear(self, rows: int) -> None:
        self.actions, self.steps = np.zeros((rows, ACTION_DIM), np.float32), np.zeros(rows, int)

    def reset(self, env_mask: np.ndarray) -> None:
        if len(env_mask) != len(self.steps):
            self._clear(len(env_mask))
        self.steps[np.asarray(env_mask, bool)] = 0

    def one_hots(self, names: Sequence[str]) -> np.ndarray:
        """(names, tasks)."""
        if unknown := [name for name in names if name not in self.task_names]:
            raise ValueError(f"this agent has no task {unknown[0]!r:.80}; its tasks are {', '.join(self.task_names)}")
        return np.eye(self.num_tasks)[[self.task_names.index(name) for name in names]]

    def eval_action(self, observations: np.ndarray, task: str | Sequence[str] | None = None) -> np.ndarray:
        """(batch, 39 + tasks) to (batch, 4). Given a `task`'s name, or one for each row, it takes (batch, 39)."""
        obs = np.asarray(observations, np.float64)
        if task is not None:
            names = [task] * len(obs) if isinstance(task, str) else task
            if obs.shape != (len(names), OBS_DIM):
                raise ValueError(f"expected a row of {OBS_DIM} numbers for each task's name, got shape {obs.shape}")
            obs = np.hstack([obs, self.one_hots(names)])
        if obs.ndim != 2 or obs.shape[1] != OBS_DIM + self.num_tasks:
            raise ValueError(f"expected rows of {OBS_DIM} numbers and a one-hot of {self.num_tasks}, got shape {obs.shape}")
        one_hots = obs[:, OBS_DIM:]
        if len(invalid := np.flatnonzero(((one_hots == 1).sum(1) != 1) | ((one_hots != 0).sum(1) != 1))):
            raise ValueError(f"row {invalid[0]} does not end in a one-hot; give one 1 among zeros, or name the `task`")
        if len(obs) != len(self.steps):
            self._clear(len(obs))
        if (due := self.steps % self.action_repeat == 0).any():
            features = torch.from_numpy(extract_features(obs[due, :OBS_DIM], self.features))
            self.actions[due] = self.policy(features, torch.from_numpy(one_hots[due].argmax(1))).numpy()
        self.steps += 1
        return self.actions.copy()


def evaluate(
    agent: Any, envs: VectorEnv, names: list[str], num_goals: int, horizon: int, poll: Callable[[], Any] = lambda: None
) -> dict[str, Any]:
    """One episode on each of the first `num_goals` goals of every task. Success at any step counts.

    Returns come from whole episodes, on the first five goals. The others end once solved, which saves most of the time.
    """
    solved, returns = np.zeros((len(names), num_goals), bool), np.zeros((len(names), num_goals))
    for task_ids, goal_ids in evaluation_batches(len(names), num_goals, envs.capacity):
        obs, one_hots = envs.reset(task_ids, goal_ids), np.eye(len(names))[task_ids]
        agent.reset(np.ones(len(obs), bool))
        for _ in range(horizon):
            poll()
            playing = ~solved[task_ids, goal_ids] | (goal_ids < GOALS_FOR_RETURNS)
            if not playing.any():
                break
            envs.step_async(agent.eval_action(np.hstack([obs, one_hots])), repeat=playing.astype(int))
            obs, rewards, successes = envs.step_wait()
            solved[task_ids, goal_ids] |= successes
            returns[task_ids, goal_ids] += rewards
    return scores_by_task(names, solved, returns) | {"protocol": f"multi-task/{num_goals}-goals/{horizon}-steps"}


def score_tasks(run: Run, agent: Any, num_goals: int) -> dict[str, Any]:
    return evaluate(agent, run.vector, run.task_names, num_goals, run.args.eval_episode_length, run.poll)


# --- end common block: multi-task evaluation ---

if __name__ == "__main__":
    main()

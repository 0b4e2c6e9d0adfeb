"""Task-Embedding PPO on Meta-World, in one file. Documentation: docs/ppo.md.

    python cleanmeta/te_ppo_mt50.py --benchmark mt10
    python cleanmeta/te_ppo_mt50.py --preset reference --device cuda --compile

The task embedding of Hausman et al. (2018, "Learning an Embedding Space for Transferable Robot Skills"), trained by PPO
(Schulman et al., 2017, arXiv 1707.06347) as in garage. An encoder p(z|task) turns the task into a Gaussian over latents.
Each episode draws one latent, and the actor π(a|obs, z) sees that in place of the task. An inference network q(z|window)
guesses the latent from a window of the trajectory, and a good guess is rewarded. An iteration plays an episode in every
environment, learns from those episodes for several epochs, and then drops them.

Contents. For the algorithm alone, read 3 to 5, and 7.

    1. Settings and presets              Args, preset_settings
    2. The problem and its features      make_env, training_env, extract_features
    3. Networks                          Policy, Inference, ValueNetwork, LinearBaseline
    4. Rollouts                          Rollout, Explorer, play_rollout
    5. TE-PPO                            advantages, policy_loss, inference_loss, value_loss, Learner
    6. A trained policy's latents        mean_latents, at_latents, infer_latents
    7. Training loop                     train
    8. Aids, which can be deleted whole  AidedExplorer, AidedLearner
       Plumbing                          settings, simulator, evaluation, run folder, Run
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
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, NoReturn, cast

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
    "advantages",
    "at_latents",
    "infer_latents",
    "inference_loss",
    "load_agent",
    "main",
    "make_env",
    "mean_latents",
    "parse_args",
    "policy_loss",
    "train",
    "training_env",
    "value_loss",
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

Layers = Annotated[tuple[Width, ...], Field(max_length=64)]


class Args(Settings):
    """Task-Embedding PPO on Meta-World. Steps are summed over environments. The defaults are `--preset fast`'s on MT50."""

    benchmark: Text = "mt50"  # mt1, mt10, mt25, mt50, ml10-train, ml25-train, ml45-train, or the name of one task
    preset: Literal["fast", "reference"] = "fast"  # tuned for a CPU, or as published
    total_timesteps: Count = 8_000_000  # the budget, rounded up to whole iterations; raising it extends a finished run
    episode_length: Horizon = 150  # steps in a training episode
    envs_per_task: Many = 2  # an iteration has this many episodes for each task, on average
    eval_every: CountOrZero = 750_000  # steps between evaluations; 0 for none but the final one
    eval_goals: GoalCount = 2  # goals per task in those evaluations
    init_from: Text | None = None  # a run folder whose networks this run starts from; tasks are matched by name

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

    features: Literal["relative", "raw"] = "relative"  # scaled relative positions and movements, or the observation
    action_repeat: Horizon = 3  # steps for which each action is held
    network: Literal["layernorm", "garage"] = "layernorm"  # LayerNorm and ReLU, or garage's Xavier layers and tanh
    latent_size: Width = 16  # dimensions of a latent
    first_latent_spread: NonNegative = 0.1  # with layernorm, the std of the initial embeddings; at 1 they lie far apart
    freeze_embeddings: bool = False  # as a control, keep the embeddings at such random codes
    max_latent_std: Positive = 0.1  # the encoder's std starts at half of this, and stays below it
    max_action_std: Annotated[Positive, Field(ge=1.01)] = 1.5  # the policy's std starts at 1, and stays below this
    window: Horizon = 4  # observations that the inference network sees, one per action
    encoder_layers: Layers = ()  # widths of the encoder's hidden layers; with none, it is a lookup table
    policy_layers: Layers = (256, 256)  # widths of the actor's hidden layers
    inference_layers: Layers = (64,)  # widths of the inference network's hidden layers
    value_layers: Layers = (256, 256)  # widths of the value network's hidden layers
    baseline: Literal["network", "linear"] = "network"  # a value network with PopArt, or a ridge regression

    ent_coef: NonNegative = 0.03  # the weight of the policy's entropy in each step's reward
    inference_coef: NonNegative = 1e-4  # the weight of the latent's inferred log-likelihood in each step's reward
    encoder_ent_coef: NonNegative = 2e-4  # the weight of the encoder's entropy in the loss
    gamma: Discount = 0.97  # the discount per environment step
    gae_lambda: Fraction = 0.8  # GAE's lambda, per action
    norm_adv: Literal["task", "step"] = "task"  # standardise advantages within each task, or at each step of the episode
    clip_coef: Positive = 0.2  # PPO's clipping range for the probability ratio
    update_epochs: Many = 8  # passes over an iteration's episodes
    num_minibatches: Count = 8  # minibatches in an epoch; each has equally many samples of every group of episodes
    learning_rate: Positive = 2e-4  # Adam's learning rate
    max_grad_norm: NonNegative = 1.0  # the gradient of the actor and the encoder is clipped to this norm; 0 for no clipping

    focus: NonNegative = 6.0  # task prioritisation: a task's share of episodes is 1 + focus * its failure rate
    borrow: Fraction = 0.15  # chance that an episode of an unsolved task tries another's latent, which it adopts if better
    reach_bonus: NonNegative = 0.3  # a shaping reward with the hand at the object; it halves at 15 cm
    encoder_speed: Positive = 8.0  # the encoder's learning rate, as a multiple of --learning-rate
    cool_down: tuple[CountOrZero, ...] = (6_000_000, 8_000_000)  # its first and last step; by default they follow the budget
    average_over: Count = 8  # the saved and scored policy is a moving average over about this many iterations
    frozen_rounds: CountOrZero = 5  # with --init-from, iterations for which the actor and the encoder stay frozen


# Settings that choose among a script's methods. Reports name them.
METHOD_SETTINGS: list[str] = []
# Settings that shape the saved networks. A warm start takes them from its parent.
NETWORK_SETTINGS = [
    "features",
    "action_repeat",
    "network",
    "latent_size",
    "max_latent_std",
    "max_action_std",
    "window",
    "encoder_layers",
    "policy_layers",
    "inference_layers",
    "value_layers",
    "baseline",
]
# Settings that follow the run's first budget by default. A run with steps left may move them.
SCHEDULE_SETTINGS = {"cool_down"}

RANDOM_CODES = {"borrow": 0.0, "first_latent_spread": 1.0, "encoder_speed": 1.0}  # no aid to learning the embeddings


def fast_preset(num_tasks: int) -> Json:
    if num_tasks > 10:
        return {}
    return {
        "total_timesteps": 1_800_000,
        "envs_per_task": math.ceil(60 / num_tasks),
        "eval_every": 200_000,
        "eval_goals": math.ceil(20 / num_tasks),
        "ent_coef": 0.01,
        "focus": 0.0,
        "reach_bonus": 0.0,
    }


def reference_preset(num_tasks: int) -> Json:
    """That of garage's example."""
    return {
        **RANDOM_CODES,
        "total_timesteps": 600_000 * num_tasks,
        "episode_length": 500,
        "eval_every": 40_000 * num_tasks,
        "eval_goals": 5,
        "features": "raw",
        "action_repeat": 1,
        "network": "garage",
        "latent_size": 6 if num_tasks > 10 else 4,
        "max_latent_std": 0.2,
        "max_action_std": 1e3,
        "window": 6,
        "encoder_layers": (20, 20),
        "policy_layers": (32, 16),
        "inference_layers": (20, 10),
        "value_layers": (128, 128),
        "baseline": "linear",
        "ent_coef": 0.02,
        "inference_coef": 0.05,
        "gamma": 0.99,
        "gae_lambda": 0.98,
        "norm_adv": "step",
        "update_epochs": 10,
        "num_minibatches": math.ceil(2 * num_tasks / 32),  # of about 32 episodes
        "learning_rate": 1e-3,
        "max_grad_norm": 0.0,
        "focus": 0.0,
        "reach_bonus": 0.0,
        "cool_down": (),
        "average_over": 1,
    }


def preset_settings(args: Args, num_tasks: int) -> Json:
    """What the chosen preset, budget and --freeze-embeddings change from the defaults in `Args`."""
    if args.preset == "reference":
        return reference_preset(num_tasks)
    settings = fast_preset(num_tasks)
    settings["cool_down"] = default_cool_down(chosen_budget(args, settings), num_tasks)
    if args.freeze_embeddings:
        settings.update(RANDOM_CODES)
    return settings


# --- shared: cool-down setting ---
def chosen_budget(args: Args, preset: Json) -> int:
    """The user's --total-timesteps, or else the preset's."""
    if "total_timesteps" in args.model_fields_set:
        return args.total_timesteps
    return preset.get("total_timesteps", args.total_timesteps)


def default_cool_down(budget: int, num_tasks: int) -> tuple[int, int]:
    if num_tasks > 10:
        return budget * 3 // 4, budget
    return budget * 5 // 9, budget


def check_cool_down(steps: tuple[int, ...]) -> None:
    is_rising_pair = len(steps) == 2 and steps[0] < steps[1]
    if steps and not is_rising_pair:
        raise Refusal("--cool-down takes a first step and a later one, as in --cool-down 1e6 2e6, or nothing for none")


# --- end ---


def rollout_length(args: Args) -> int:
    """In actions."""
    return math.ceil(args.episode_length / args.action_repeat)


def check_settings(args: Args) -> None:
    length = rollout_length(args)
    if args.window > length + 1:
        raise Refusal(f"--window must fit in an episode of {length} actions; use --window {length + 1} or less")
    samples_per_group = args.envs_per_task * length
    if args.num_minibatches > samples_per_group:
        raise Refusal(f"each minibatch needs a sample of every group; use --num-minibatches {samples_per_group} or fewer")
    if args.freeze_embeddings and args.model_dump(include=set(RANDOM_CODES)) != RANDOM_CODES:
        raise Refusal("--freeze-embeddings needs its own defaults; use --borrow 0 --first-latent-spread 1 --encoder-speed 1")
    if args.network == "garage" and args.first_latent_spread not in (Args().first_latent_spread, 1):
        raise Refusal("--network garage has its own initial weights; use --first-latent-spread 1, or leave that setting out")
    check_cool_down(args.cool_down)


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
# --- shared: multi-task features ---
TABLE_CENTRE = np.array([0.0, 0.6, 0.15])


def extract_features(obs: ndarray, kind: str) -> ndarray:
    """Maps (batch, observation) to (batch, features). The relative features are hand-made, and so part of the method.

    A grasp turns on centimetres, which the observation shows as 0.01. Each factor below brings a feature to about 1.
    """
    if kind == "raw":
        return obs
    hand = obs[:, HAND]
    gripper = obs[:, GRIPPER]
    item = obs[:, ITEM]
    second_item = obs[:, SECOND_ITEM]
    has_second_item = second_item.any(axis=1, keepdims=True)
    goal = obs[:, GOAL]
    previous = obs[:, PREVIOUS_FRAME]
    features = [
        8 * (hand - TABLE_CENTRE),
        8 * (item - TABLE_CENTRE),
        8 * (goal - TABLE_CENTRE),
        2 * gripper - 1,
        obs[:, ITEM_QUAT],
        15 * (item - hand),
        10 * (goal - item),
        np.tanh(50 * (item - hand)),  # close-ups of the last two
        np.tanh(30 * (goal - item)),
        8 * (second_item - item) * has_second_item,
        100 * (hand - previous[:, HAND]),  # movement since the last step
        20 * (gripper - previous[:, GRIPPER]),
        (100 * (item - previous[:, ITEM])).clip(-5, 5),
    ]
    appended_by_wrappers = obs[:, GOAL.stop :]
    return np.hstack([np.hstack(features).clip(-10, 10), appended_by_wrappers])


def count_features(args: Args) -> int:
    blank_obs = np.zeros((1, observation_size(args)))
    return extract_features(blank_obs, args.features).shape[1]


# --- end ---


# ======== 3. Networks. Their `obs` is the output of `extract_features`. ========


# --- shared: Gaussian ---
class Gaussian(NamedTuple):
    """A normal distribution with independent dimensions. Both fields are (..., size)."""

    mean: Tensor
    log_std: Tensor

    def at(self, noise: Tensor) -> Tensor:
        """The sample that this standard normal noise stands for."""
        return self.mean + self.log_std.exp() * noise

    def sample(self) -> Tensor:
        return self.at(torch.randn_like(self.mean))

    def log_prob(self, value: Tensor) -> Tensor:
        noise = (value - self.mean) * (-self.log_std).exp()
        return (-0.5 * noise.square() - self.log_std - 0.5 * math.log(2 * math.pi)).sum(dim=-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(dim=-1)


# --- end ---

LEAST_LOG_STD = math.log(1e-6)


def mlp(inputs: int, widths: Sequence[int], outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in widths:
        layers.append(nn.Linear(inputs, width))
        if args.network == "layernorm":
            layers += [nn.LayerNorm(width), nn.ReLU(inplace=True)]
        else:
            layers.append(nn.Tanh())
        inputs = width
    layers.append(nn.Linear(inputs, outputs))
    for layer in layers:
        if args.network == "garage" and isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


class GaussianMlp(nn.Module):
    """The std starts near `first_std`. A sigmoid keeps it under `max_std`, where a clip would stop its gradient."""

    def __init__(self, inputs: int, widths: Sequence[int], size: int, args: Args, first_std: float, max_std: float) -> None:
        super().__init__()
        self.net = mlp(inputs, widths, 2 * size, args)
        self.head = cast(nn.Linear, self.net[-1])
        self.log_max_std = math.log(max_std)
        self.std_offset = math.log(first_std / (max_std - first_std))
        if args.network == "layernorm":  # start near a mean of 0
            self.head.weight.data.mul_(0.05)
            self.head.bias.data.zero_()

    def forward(self, inputs: Tensor) -> Gaussian:
        mean, raw_std = self.net(inputs).float().chunk(2, dim=-1)
        log_std = self.log_max_std + F.logsigmoid(raw_std + self.std_offset)
        return Gaussian(mean, log_std.clamp(min=LEAST_LOG_STD))


class Policy(nn.Module):
    """The encoder p(z|task) and the actor π(a|obs, z). Calling it gives the mean action at the mean latent."""

    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__()
        size = args.latent_size
        max_std = args.max_latent_std
        self.one_hots = nn.Buffer(torch.eye(num_tasks), persistent=False)
        self.encoder = GaussianMlp(num_tasks, args.encoder_layers, size, args, first_std=max_std / 2, max_std=max_std)
        actor_inputs = count_features(args) + size
        self.actor = GaussianMlp(actor_inputs, args.policy_layers, ACTION_DIM, args, first_std=1, max_std=args.max_action_std)
        if args.network == "layernorm" or args.freeze_embeddings:
            active_inputs = args.encoder_layers[-1] if args.encoder_layers else 1  # of the head; a one-hot has one
            nn.init.normal_(self.encoder.head.weight[:size], std=args.first_latent_spread * active_inputs**-0.5)
        self.encoder.requires_grad_(not args.freeze_embeddings)
        self.chosen_latents: Tensor | None = None  # `at_latents` puts these in the place of the mean latents

    def embeddings(self, task: Tensor | slice = slice(None)) -> Gaussian:
        """p(z|task) for these task indices, (..., latent), or by default for every task."""
        mean, log_std = self.encoder(self.one_hots)
        return Gaussian(mean.tanh()[task], log_std[task])

    def actions(self, obs: Tensor, latent: Tensor) -> Gaussian:
        return self.actor(torch.cat([obs, latent], dim=-1))

    def forward(self, obs: Tensor, task: Tensor) -> Tensor:
        latents = self.embeddings().mean if self.chosen_latents is None else self.chosen_latents
        return self.actions(obs, latents[task]).mean.clamp(-1, 1)


class Inference(nn.Module):
    """q(z|window): which latent drove these observations, (..., window, features)?"""

    def __init__(self, args: Args) -> None:
        super().__init__()
        inputs = args.window * count_features(args)
        self.gaussian = GaussianMlp(inputs, args.inference_layers, args.latent_size, args, first_std=2, max_std=1e3)

    def forward(self, window: Tensor) -> Gaussian:
        mean, log_std = self.gaussian(window.flatten(-2))
        return Gaussian(mean.tanh(), log_std)


# A group is --envs-per-task episodes of one task, and an iteration has as many groups as there are tasks. Both baselines
# map `obs` (groups, samples, features), `latent` (groups, samples, latent) and `task` (groups,) to values (groups, samples).


def baseline_inputs(obs: Tensor, latent: Tensor, task: Tensor) -> Tensor:
    num_groups, num_samples, _ = obs.shape
    one_hot = torch.eye(num_groups, device=obs.device)[task, None].expand(-1, num_samples, -1)
    return torch.cat([obs, one_hot, latent], dim=2)


def task_averaging(task: Tensor, played: Tensor) -> Tensor:
    """The matrix (tasks, groups) that turns the groups' means into the tasks' means, weighting them by played steps."""
    is_of_task = torch.eye(len(task), device=task.device)[task].T
    weights = is_of_task * played.flatten(1).mean(dim=1)
    return weights / weights.sum(dim=1, keepdim=True).clamp(min=TINY)


# --- shared: PopArt ---
POPART_RATE = 0.2  # the weight of a new rollout in the statistics
LEAST_VALUE_STD = 1e-3


class PopArt(nn.Module):
    """Linear heads that predict returns in units of their own spread (Hessel et al., 2019, arXiv 1809.04474).

    With a head for each task, one task's large returns cannot drown another's small ones.
    """

    def __init__(self, num_heads: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(num_heads, 1, width))
        self.bias = nn.Parameter(torch.zeros(num_heads, 1))
        self.mean = nn.Buffer(torch.zeros(num_heads, 1))
        self.std = nn.Buffer(torch.ones(num_heads, 1))

    def set_units(self, mean: Tensor, variance: Tensor) -> None:
        """Takes new statistics (heads, 1), and moves the heads so that no prediction changes."""
        std = variance.sqrt().clamp(min=LEAST_VALUE_STD)
        self.weight.mul_((self.std / std)[..., None])
        self.bias.copy_((self.bias * self.std + self.mean - mean) / std)
        self.mean.copy_(mean)
        self.std.copy_(std)


# --- end ---


class ValueNetwork(PopArt):
    """A shared trunk, and a head for each task."""

    def __init__(self, num_tasks: int, args: Args) -> None:
        inputs = count_features(args) + num_tasks + args.latent_size
        super().__init__(num_tasks, args.value_layers[-1] if args.value_layers else inputs)
        self.trunk = mlp(inputs, args.value_layers, 1, args)[:-1]  # the heads replace its last layer

    def forward(self, obs: Tensor, latent: Tensor, task: Tensor) -> Tensor:
        hidden = self.trunk(baseline_inputs(obs, latent, task))
        normalised = (hidden @ self.weight[task].mT).squeeze(2).float() + self.bias[task]
        return normalised * self.std[task] + self.mean[task]

    def prepare(self, batch: "Batch") -> None:
        """Moves each task's units towards those of its new returns."""
        returns = batch.value_target
        task = batch.task[:, 0]
        averaging = task_averaging(task, batch.played)
        rate = POPART_RATE * averaging.any(dim=1, keepdim=True)  # a task that was not played keeps its units
        mean = self.mean.lerp(averaging @ played_mean(returns, batch.played, over=(1,)), rate)
        variance = averaging @ played_mean((returns - mean[task]).square(), batch.played, over=(1,))
        self.set_units(mean, self.std.square().lerp(variance, rate))


RIDGE = 1e-5


class LinearBaseline(nn.Module):
    """garage's ridge regression of the returns on the inputs, their squares and a constant."""

    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__()
        inputs = count_features(args) + num_tasks + args.latent_size
        self.weights = nn.Buffer(torch.zeros(2 * inputs + 1, dtype=torch.float64))

    def terms(self, obs: Tensor, latent: Tensor, task: Tensor) -> Tensor:
        """(groups, samples, terms). A one-hot equals its square, so the fit would fail in float32."""
        inputs = baseline_inputs(obs, latent, task).clamp(-10, 10).double()
        return torch.cat([inputs, inputs.square(), torch.ones_like(inputs[..., :1])], dim=2)

    def forward(self, obs: Tensor, latent: Tensor, task: Tensor) -> Tensor:
        return (self.terms(obs, latent, task) @ self.weights).float()

    def prepare(self, batch: "Batch") -> None:
        """Fits the new returns, for the next iteration."""
        terms = self.terms(batch.obs, batch.latent, batch.task[:, 0]) * batch.played[..., None]
        terms = terms.flatten(0, 1)
        gram = terms.T @ terms + RIDGE * torch.eye(terms.shape[1], device=terms.device)
        fitted, _ = torch.linalg.solve_ex(gram, terms.T @ batch.value_target.flatten().double())
        self.weights.copy_(fitted)


def make_agent(weights: StateDict, args: Args) -> "Agent":
    """The policy that is evaluated, from the content of policy.pt."""
    policy = Policy(len(task_names(args)), args)
    policy.load_state_dict(weights["policy"])
    return Agent(policy, args)


def task_axis(network: str, key: str, args: Args) -> "TaskAxis | None":
    """For --init-from: where a tensor of policy.pt has an entry for each task, if it has."""
    if key == "encoder.net.0.weight" or (key == "encoder.head.weight" and not args.encoder_layers):
        return TaskAxis(dim=1, first=0)
    if key == "trunk.0.weight":  # the value network reads the one-hot after the features
        return TaskAxis(dim=1, first=count_features(args))
    if network == "baseline" and "trunk" not in key:
        return TaskAxis(dim=0, first=0)
    return None


# ======== 4. Rollouts ========


class Plan(NamedTuple):
    """What each environment plays in an iteration. Those of a group are next to each other."""

    tasks: ndarray
    lenders: ndarray  # the task whose embedding gives the latent: the episode's own, unless it borrows


class Explorer:
    """Chooses the episodes, and the rewards to learn from. Here each task has one group, at its own embedding."""

    def __init__(self, num_tasks: int, args: Args, rng: np.random.Generator) -> None:
        self.num_tasks = num_tasks
        self.args = args
        self.rng = rng

    def plan(self) -> Plan:
        tasks = np.arange(self.num_tasks).repeat(self.args.envs_per_task)
        return Plan(tasks, lenders=tasks)

    def shape_rewards(self, reward: ndarray, next_obs: ndarray) -> ndarray:
        return reward

    def end_iteration(self, plan: Plan, envs: "VectorEnv", policy: Policy) -> None:
        """Is called after an iteration's updates. This explorer learns nothing from the episodes."""

    def state(self) -> Tensors:
        """Views of the state, to save from and to resume into."""
        return {}


class Rollout(NamedTuple):
    """An iteration's episodes. Each field begins with (groups, episodes). A step here is one held action."""

    task: Tensor
    lender: Tensor
    latent_noise: Tensor  # (..., latent) the latent is the encoder's mean + its std * this
    latent: Tensor  # (..., latent)
    obs: Tensor  # (..., steps + 1, features), with one more to bootstrap from
    action: Tensor  # (..., steps, 4) before clipping
    reward: Tensor  # (..., steps) the mean while the action was held
    played: Tensor  # (..., steps) 1, or 0 once the episode has ended
    alive: Tensor  # (..., steps) 1, or 0 from the step that terminated


@torch.no_grad()
def play_rollout(run: "Run", policy: Policy, explorer: Explorer, plan: Plan) -> Rollout:
    """Draws a latent for every environment, and plays an episode at it."""
    args = run.args
    envs = run.envs

    def by_group(values: ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=run.device).unflatten(0, (run.num_tasks, -1))

    task = by_group(plan.tasks, torch.long)
    lender = by_group(plan.lenders, torch.long)
    latent_noise = torch.randn(run.num_tasks, args.envs_per_task, args.latent_size, device=run.device)
    latent = policy.embeddings(lender).at(latent_noise)

    obs = [by_group(extract_features(run.start_episodes(plan.tasks), args.features))]
    actions = []
    rewards = []
    played = []
    alive = []
    for _ in range(rollout_length(args)):
        action = policy.actions(obs[-1], latent).sample()
        played.append(by_group(envs.steps_left > 0))
        envs.step_async(action.clamp(-1, 1).flatten(0, 1))
        next_obs, reward = envs.step_wait()

        obs.append(by_group(extract_features(next_obs, args.features)))
        actions.append(action)
        rewards.append(by_group(explorer.shape_rewards(reward, next_obs)))
        alive.append(by_group(~envs.terminated))
    by_step = [torch.stack(steps, dim=2) for steps in (obs, actions, rewards, played, alive)]
    return Rollout(task, lender, latent_noise, latent, *by_step)


def at_each_step(by_episode: Tensor, num_steps: int) -> Tensor:
    """Repeats (groups, episodes, ...) to (groups, episodes, steps, ...)."""
    return torch.stack([by_episode] * num_steps, dim=2)


def windows(rollout: Rollout, size: int) -> Tensor:
    """For each step, the observations from it on, so that an action can change its own window.

    The result is (groups, episodes, steps, size, features). The last windows all end at the last observation.
    """
    device = rollout.obs.device
    steps = torch.arange(rollout.played.shape[2], device=device)
    last_observation = rollout.played.sum(dim=2, keepdim=True).long()
    ends = (steps + size - 1).minimum(last_observation)  # (groups, episodes, steps)
    frames = ends[..., None] + torch.arange(1 - size, 1, device=device)
    frames = frames.clamp(min=0)  # an episode that is shorter than a window repeats its first observation
    return rollout.obs[:, :, None].take_along_dim(frames[..., None], dim=3)


# ======== 5. TE-PPO. Each loss has one value per sample, (groups, samples). ========


class Batch(NamedTuple):
    """What TE-PPO learns from. Each field begins with (groups, samples)."""

    task: Tensor
    obs: Tensor  # (..., features)
    window: Tensor  # (..., window, features)
    latent_noise: Tensor  # (..., latent)
    latent: Tensor  # (..., latent) as it was played
    lender: Tensor
    action: Tensor  # (..., 4) before clipping
    log_prob: Tensor  # under the policy that played
    advantage: Tensor
    value_target: Tensor
    discount: Tensor  # since the episode began
    played: Tensor  # 1, or 0 after an early end


# --- shared: PPO ---
MAX_LOG_RATIO = 20  # an overflow would turn the zero gradient of a clipped sample into NaN
TINY = 1e-12  # stands in for a divisor of 0
Dims = tuple[int, ...]


def played_mean(values: Tensor, played: Tensor, over: Dims | None = None) -> Tensor:
    """The mean where `played` is 1, or 0 if it nowhere is. A mask keeps shapes fixed, as CUDA graphs need."""
    keepdim = over is not None
    share_played = played.mean(over, keepdim=keepdim).clamp(min=TINY)
    return (values * played).mean(over, keepdim=keepdim) / share_played


class Moments(NamedTuple):
    """A mean and a variance."""

    mean: Tensor
    variance: Tensor

    def standardise(self, values: Tensor) -> Tensor:
        return (values - self.mean) / (self.variance + 1e-8).sqrt()


def played_moments(values: Tensor, played: Tensor, over: Dims) -> Moments:
    filled = torch.where(played > 0, values, played_mean(values, played, over))  # the filling adds no squared error
    variance, mean = torch.var_mean(filled, over, correction=0, keepdim=True)
    share_played = played.mean(over, keepdim=True).clamp(min=TINY)
    return Moments(mean, variance / share_played)


def advantages(
    rewards: Tensor, values: Tensor, discount: float, gae_lambda: float, played: Tensor | int = 1, alive: Tensor | int = 1
) -> Tensor:
    """GAE, from rewards (..., steps) and values (..., steps + 1). A time limit bootstraps, and a termination does not."""
    next_values = discount * alive * values[..., 1:]
    advantage = played * (rewards + next_values - values[..., :-1])  # so far, the TD errors
    for step in reversed(range(advantage.shape[-1] - 1)):
        advantage[..., step] += discount * gae_lambda * advantage[..., step + 1]
    return advantage


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    """PPO's objective. The policy gains nothing by taking the ratio π/π_old further than `clip_coef` from 1."""
    ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage)


def ratio_metrics(log_ratio: Tensor, played: Tensor, clip_coef: float) -> Tensors:
    """How far the policy is from the one that played."""
    change = log_ratio.clamp(max=MAX_LOG_RATIO).expm1()  # the ratio less 1
    return {
        "losses/approx_kl": played_mean(change - log_ratio, played),
        "losses/clipfrac": played_mean(change.abs() > clip_coef, played),
    }


def minibatches(batch: Batch, count: int) -> Iterator[Batch]:
    """One epoch. It shuffles within each row of `batch`, so that every minibatch has the same mix of tasks."""
    num_rows, num_samples = batch.played.shape
    rows = torch.arange(num_rows, device=batch.played.device)[:, None]
    order = torch.rand_like(batch.played).argsort(dim=1)
    for samples in order.split(num_samples // count, dim=1)[:count]:  # any remainder is left out
        yield Batch(*(field[rows, samples] for field in batch))


# --- end ---


def policy_loss(policy: Policy, batch: Batch, clip_coef: float, encoder_ent_coef: float) -> tuple[Tensor, Tensor]:
    """The clipped loss less the encoder's entropy bonus, and log π/π_old. It trains the actor and the encoder."""
    embeddings = policy.embeddings(batch.task[:, :1])
    latent = embeddings.at(batch.latent_noise)  # the played latent until the encoder moves, but it carries the gradient
    is_own = batch.lender == batch.task
    latent = torch.where(is_own[..., None], latent, batch.latent)  # a borrowed latent trains no embedding
    log_ratio = policy.actions(batch.obs, latent).log_prob(batch.action) - batch.log_prob
    loss = -clipped_surrogate(log_ratio, batch.advantage, clip_coef) - encoder_ent_coef * embeddings.entropy()
    return loss, log_ratio.detach()


def inference_loss(inference: Inference, batch: Batch) -> Tensor:
    """The discounted negative log-likelihood of the played latent."""
    return -batch.discount * inference(batch.window).log_prob(batch.latent)


def value_loss(baseline: ValueNetwork, batch: Batch) -> Tensor:
    """The squared error, in each task's own units."""
    task = batch.task[:, 0]
    error = baseline(batch.obs, batch.latent, task) - batch.value_target
    return (error / baseline.std[task]).square()


class Losses(NamedTuple):
    """Each field is (groups, samples). To weight the tasks, multiply a loss by weights[batch.task]."""

    policy: Tensor
    inference: Tensor
    value: Tensor
    log_ratio: Tensor


UPDATE_METRICS = ["losses/policy_loss", "losses/inference_loss", "losses/value_loss", "losses/approx_kl", "losses/clipfrac"]


class Learner(nn.Module):
    """TE-PPO's networks, their optimiser, and the update."""

    def __init__(self, num_tasks: int, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.policy = Policy(num_tasks, args)
        self.inference = Inference(args)
        self.baseline = ValueNetwork(num_tasks, args) if args.baseline == "network" else LinearBaseline(num_tasks, args)
        self.to(device)
        self.entropy_reward = 0.0  # its weight in this iteration

        self.is_graphed = uses_cuda_graph(args, device)
        self.graph: CudaGraphed | None = None
        self.graph_inputs: Batch | None = None
        groups: list[dict] = [
            {"params": self.policy.encoder.parameters()},
            {"params": self.policy.actor.parameters()},
            {"params": [*self.inference.parameters(), *self.baseline.parameters()]},
        ]
        for group in groups:  # a CUDA graph follows a changing rate only if it is a tensor
            group["lr"] = torch.tensor(args.learning_rate, device=device) if self.is_graphed else args.learning_rate
        self.optimizer = torch.optim.Adam(groups, fused=True, capturable=self.is_graphed)

        # Without --compile and --amp, these are the plain methods. The ratio starts at 1 only if both have one precision.
        self.fast_losses = accelerated(self.losses, args, device)
        self.old_actions = accelerated(self.rollout_actions, args.model_copy(update={"compile": False}), device)
        # Metrics stay on the device until the iteration ends, because reading them waits for the GPU.
        self.metrics = {tag: torch.zeros((), device=device) for tag in UPDATE_METRICS}

    def start_iteration(self, env_steps: int, iteration: int) -> None:
        """The place for schedules. TE-PPO has none."""
        self.entropy_reward = self.args.ent_coef

    @torch.no_grad()
    def make_batch(self, rollout: Rollout) -> Batch:
        """Gives each step of the rollout its window, log-probability, advantage and value target."""
        args = self.args
        played = rollout.played
        num_steps = played.shape[2]
        latent = at_each_step(rollout.latent, num_steps)
        window = windows(rollout, args.window)

        # The paper's reward adds the policy's entropy, and how well the latent can be inferred.
        actions = self.old_actions(rollout)
        log_prob = actions.log_prob(rollout.action)
        guess = self.inference(window)
        bonus = -self.entropy_reward * log_prob + args.inference_coef * guess.log_prob(latent)
        advantage, value_target = self.estimate(rollout._replace(reward=rollout.reward + bonus))

        discount = args.gamma ** (args.action_repeat * torch.arange(num_steps, device=played.device))
        by_episode = Batch(
            task=at_each_step(rollout.task, num_steps),
            obs=rollout.obs[:, :, :-1],
            window=window,
            latent_noise=at_each_step(rollout.latent_noise, num_steps),
            latent=latent,
            lender=at_each_step(rollout.lender, num_steps),
            action=rollout.action,
            log_prob=log_prob,
            advantage=played * self.advantage_moments(advantage, rollout).standardise(advantage),
            value_target=value_target,
            discount=discount.expand_as(played),
            played=played,
        )
        self.measure(by_episode, actions, guess)
        batch = Batch(*(field.flatten(1, 2) for field in by_episode))
        self.baseline.prepare(batch)
        return batch

    def rollout_actions(self, rollout: Rollout) -> Gaussian:
        """It draws each latent again from its noise, as the loss does."""
        latent = self.policy.embeddings(rollout.lender).at(rollout.latent_noise)
        obs = rollout.obs[:, :, :-1]
        return self.policy.actions(obs, at_each_step(latent, obs.shape[2]))

    def estimate(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Each step's advantage and value target, (groups, episodes, steps)."""
        args = self.args
        obs = rollout.obs
        latent = at_each_step(rollout.latent, obs.shape[2])
        values = self.baseline(obs.flatten(1, 2), latent.flatten(1, 2), rollout.task[:, 0]).view(obs.shape[:3])
        discount = args.gamma**args.action_repeat
        advantage = advantages(rollout.reward, values, discount, args.gae_lambda, rollout.played, rollout.alive)
        if args.baseline == "network":
            return advantage, values[:, :, :-1] + advantage
        returns = values[:, :, :-1] + advantages(rollout.reward, values, discount, 1.0, rollout.played, rollout.alive)
        return advantage, returns

    def advantage_moments(self, advantage: Tensor, rollout: Rollout) -> Moments:
        """Within each task's group, or at each step."""
        over = (1, 2) if self.args.norm_adv == "task" else (0, 1)
        return played_moments(advantage, rollout.played, over)

    def measure(self, by_episode: Batch, actions: Gaussian, guess: Gaussian) -> None:
        """The metrics of a rollout, whose windows are still new to the inference network."""
        played = by_episode.played
        embeddings = self.policy.embeddings()
        nearest_task = torch.cdist(guess.mean.flatten(0, 2), embeddings.mean).argmin(dim=1).view_as(played)
        self.metrics["inference/accuracy"] = played_mean(nearest_task == by_episode.lender, played)
        self.metrics["inference/log_likelihood"] = played_mean(guess.log_prob(by_episode.latent), played)
        self.metrics["losses/entropy"] = played_mean(actions.entropy(), played)
        self.metrics["losses/encoder_entropy"] = embeddings.entropy().mean()

    def losses(self, batch: Batch) -> Losses:
        policy, log_ratio = policy_loss(self.policy, batch, self.args.clip_coef, self.args.encoder_ent_coef)
        if isinstance(self.baseline, ValueNetwork):
            value = value_loss(self.baseline, batch)
        else:
            value = torch.zeros_like(policy)
        return Losses(policy, inference_loss(self.inference, batch), value, log_ratio)

    def gradient_step(self, batch: Batch) -> None:
        args = self.args
        losses = self.fast_losses(batch)
        policy = played_mean(losses.policy, batch.played)
        inference = played_mean(losses.inference, batch.played)
        value = played_mean(losses.value, batch.played)
        self.optimizer.zero_grad()
        (policy + inference + value).backward()  # the three share no weights, so one Adam is as good as three
        if args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.policy.parameters(), args.max_grad_norm)
        self.optimizer.step()
        self.note({"losses/policy_loss": policy, "losses/inference_loss": inference, "losses/value_loss": value})
        self.note(ratio_metrics(losses.log_ratio, batch.played, args.clip_coef))

    def saved_networks(self) -> dict[str, nn.Module]:
        """Those of policy.pt. A warm start can use a baseline only if it has hidden layers."""
        networks: dict[str, nn.Module] = {"policy": self.saved_policy(), "inference": self.inference}
        if self.args.baseline == "network" and self.args.value_layers:
            networks["baseline"] = self.baseline
        return networks

    # --- shared: PPO learner ---
    def end_iteration(self) -> None:
        """Is called after an iteration's updates. PPO has nothing left to do."""

    def saved_policy(self) -> Policy:
        """The one that goes to policy.pt, and is scored."""
        return self.policy

    def update(self, minibatch: Batch) -> None:
        """`gradient_step`, which with --compile on a GPU is replayed as a CUDA graph."""
        if not self.is_graphed:
            self.gradient_step(minibatch)
            return
        if self.graph is None or self.graph_inputs is None:
            self.graph_inputs = Batch(*(field.clone() for field in minibatch))
            self.graph = CudaGraphed(functools.partial(self.gradient_step, self.graph_inputs))
        for recorded, field in zip(self.graph_inputs, minibatch, strict=True):
            recorded.copy_(field)
        self.graph()

    def note(self, metrics: Tensors) -> None:
        """Keeps an update's metrics in place, where a CUDA graph writes them again."""
        for tag, value in metrics.items():
            self.metrics[tag].copy_(value.detach())

    def get_extra_state(self) -> StateDict:
        """Adds Adam's moments to `state_dict()`, which is then all that resuming needs."""
        return {"moments": self.optimizer.state_dict()["state"]}

    def set_extra_state(self, state: StateDict) -> None:
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state["moments"]})

    # --- end ---


# ======== 6. A trained policy's latents. benchmark/embeddings.py and benchmark/transfer.py use these. ========


def mean_latents(agent: "Agent") -> ndarray:
    """The embeddings (tasks, latent) of the tasks that an agent was trained on."""
    return cast(Policy, agent.policy).embeddings().mean.double().numpy()


def at_latents(agent: "Agent", latents: ndarray, names: Sequence[str] = ()) -> "Agent":
    """A new agent with the same policy, at any `latents` (count, latent). A one-hot, or one of `names`, picks among them."""
    policy = cast(Policy, copy.deepcopy(agent.policy))
    policy.chosen_latents = torch.from_numpy(np.array(latents, np.float64))
    moved = Agent(policy, agent.args)
    moved.task_names = list(names) or [str(place) for place in range(len(latents))]
    return moved


@torch.no_grad()
def infer_latents(run_dir: str | Path, obs: ndarray) -> ndarray | None:
    """The inference network's mean guess (episodes, latent) from (episodes, steps + 1, numbers); None if the run has none."""
    args = load_agent(run_dir).args
    weights = load_tensors(Path(run_dir).expanduser() / POLICY)
    if "inference" not in weights:
        return None
    with torch.random.fork_rng(devices=[]):  # leaves the caller's random numbers alone
        inference = Inference(args)
    inference.load_state_dict(weights["inference"])
    features = np.array([extract_features(episode[:: args.action_repeat], args.features) for episode in obs])
    window = torch.tensor(features).float().unfold(1, args.window, 1).mT  # (episodes, windows, window, features)
    return inference(window).mean.mean(dim=1).numpy()


def score_with_embeddings(run: "Run", agent: "Agent", num_goals: int) -> Json:
    """The usual scores, with each task's embedding and the last iteration's inference accuracy."""
    means, log_stds = cast(Policy, agent.policy).embeddings()
    embeddings = {}
    for task, mean, log_std in zip(run.task_names, means.numpy(), log_stds.numpy(), strict=True):
        embeddings[task] = {"mean": mean.round(4).tolist(), "std": np.exp(log_std).round(4).tolist()}
        curves = {f"embedding/{task}/{place}": value for place, value in enumerate(embeddings[task]["mean"])}
        run.logger.write(curves, run.env_steps)
    accuracy = round(run.metrics_before["inference/accuracy"], 4)
    return {**score_agent(run, agent, num_goals), "inference_accuracy": accuracy, "embeddings": embeddings}


# ======== 7. Training loop ========


def train(args: Args, on_evaluation: Callable[[Json], object] | None = None) -> Json:
    """Trains or resumes one run, and returns the content of its result.json. `on_evaluation` gets each evaluation."""
    args = settle(args)
    check_settings(args)
    with Run(
        args,
        on_evaluation,
        score=score_with_embeddings,
        free_settings=free_settings(args),
        movable_settings=movable_schedules(args),
    ) as run:
        bytes_per_sample = 4 * ((2 + args.window) * count_features(args) + 4 * args.latent_size)  # in float32
        check_memory(run.num_envs * rollout_length(args) * bytes_per_sample, run.device, "--envs-per-task")
        # For the textbook algorithm, write Explorer for AidedExplorer and Learner for AidedLearner, and
        # delete section 8. Then train with --preset reference, which asks for no aid.
        explorer = AidedExplorer(run.num_tasks, args, run.rng)
        learner = AidedLearner(run.num_tasks, args, run.device)
        run.keep(learner=learner, borrowing=explorer.state())  # saved, and restored on resuming

        for envs in run.rounds(**learner.saved_networks()):  # evaluates, logs and saves between iterations
            learner.start_iteration(run.env_steps, iteration=run.env_steps // run.round_steps)
            plan = explorer.plan()
            rollout = play_rollout(run, learner.policy, explorer, plan)
            batch = learner.make_batch(rollout)
            for _ in range(args.update_epochs):
                for minibatch in minibatches(batch, args.num_minibatches):
                    learner.update(minibatch)
                    run.poll()  # so that a signal stops the run promptly
            explorer.end_iteration(plan, envs, learner.policy)
            learner.end_iteration()
            run.log(learner.metrics)
            log_steps_by_task(run)
    return run.result


# ======== 8. Aids. They are hand-made, and no part of TE-PPO. docs/ppo.md describes each. ========

BONUS_RANGE = 0.15  # metres from the object at which --reach-bonus has halved
SUCCESS_RATE = 0.1  # the weight of an episode in the moving average of its task's success
OWN_RETURN_RATE = 0.15  # and in that of its returns, at the task's own latent
BORROWED_RETURN_RATE = 0.3  # or at a borrowed one
RETRY_GAIN = 1.2  # a lender that earns this many times the task's own return is tried again
RETRY_CHANCE = 0.7
ADOPTION_GAIN = 1.3  # and one that earns this many times is adopted
ADOPTION_TRIES = 3  # episodes, which that must rest on
LEAST_ODDS = 0.02  # of being tried, for a lender that has never succeeded


class AidedExplorer(Explorer):
    """Adds --focus and --borrow, which follow each task's recent success, and --reach-bonus.

    Gradients move an embedding only to the nearest optimum, where the hand may hover at the object for ever. So a failing
    task tries the latents of other tasks, the lenders, and moves its embedding to one that earns it more.
    """

    def __init__(self, num_tasks: int, args: Args, rng: np.random.Generator) -> None:
        super().__init__(num_tasks, args, rng)
        if args.reach_bonus:
            require_layout(args, "--reach-bonus", remedy="use --reach-bonus 0")
        self.success = np.zeros(num_tasks)  # a moving average over the episodes at the task's own latent
        self.returns = np.zeros((num_tasks, num_tasks))  # [task, lender]: a moving average
        self.tries = np.zeros((num_tasks, num_tasks))  # [task, lender]: the episodes behind it

    def plan(self) -> Plan:
        tasks = self.choose_groups().repeat(self.args.envs_per_task)
        lenders = tasks.copy()
        if self.args.borrow:
            borrows = self.rng.random(len(tasks)) < self.args.borrow * (1 - self.success[tasks]) ** 2
            if self.num_tasks > 1:
                lenders[borrows] = [self.choose_lender(task) for task in tasks[borrows]]
        return Plan(tasks, lenders)

    def choose_groups(self) -> ndarray:
        """Each group's task. Evenly spaced points fall on the tasks in proportion to their shares."""
        groups = np.arange(self.num_tasks)
        if not self.args.focus:
            return groups
        bounds = np.cumsum(1 + self.args.focus * (1 - self.success))
        points = (groups + self.rng.random()) / self.num_tasks
        return np.searchsorted(bounds[:-1] / bounds[-1], points, side="right")

    def choose_lender(self, task: int) -> int:
        """Mostly the best lender so far, if it beats the task's own latent; or else a successful one that is little tried."""
        returns = self.returns[task]
        best = int(returns.argmax())
        if returns[best] > RETRY_GAIN * returns[task] and self.rng.random() < RETRY_CHANCE:
            return best
        odds = (self.success + LEAST_ODDS) / (1 + self.tries[task]) ** 2
        odds[task] = 0
        return self.rng.choice(self.num_tasks, p=odds / odds.sum())

    def shape_rewards(self, reward: ndarray, next_obs: ndarray) -> ndarray:
        """Several of Meta-World's faint rewards rise as the hand flees from the object, and the bonus outweighs that."""
        if not self.args.reach_bonus:
            return reward
        distance = np.linalg.norm(next_obs[:, ITEM] - next_obs[:, HAND], axis=1)
        nearness = BONUS_RANGE / (BONUS_RANGE + distance)
        return reward.astype(np.float32) + self.args.reach_bonus * nearness.astype(np.float32)

    def end_iteration(self, plan: Plan, envs: "VectorEnv", policy: Policy) -> None:
        for task, lender, success, episode_return in zip(plan.tasks, plan.lenders, envs.solved, envs.returns, strict=True):
            self.record(task, lender, success, episode_return)
        for task in range(self.num_tasks):
            self.adopt(task, policy)

    def record(self, task: int, lender: int, success: bool, episode_return: float) -> None:
        is_own = lender == task
        self.tries[task, lender] += 1
        rate = max(1 / self.tries[task, lender], OWN_RETURN_RATE if is_own else BORROWED_RETURN_RATE)
        self.returns[task, lender] += rate * (episode_return - self.returns[task, lender])
        if is_own:
            self.success[task] += SUCCESS_RATE * (success - self.success[task])

    @torch.no_grad()
    def adopt(self, task: int, policy: Policy) -> None:
        """Gives the task the embedding of a lender that has clearly beaten its own, if there is one."""
        returns = self.returns[task]  # both are views
        tries = self.tries[task]
        is_proven = tries >= ADOPTION_TRIES
        lender = int(np.where(is_proven, returns, 0).argmax())
        lenders_return = returns[lender]
        if not is_proven[lender] or lenders_return <= ADOPTION_GAIN * abs(returns[task]):
            return
        table = cast(nn.Linear, policy.encoder.net[0]).weight  # it has a column for each task
        table[:, task] = table[:, lender]
        returns[:] = 0  # the others must now beat the new embedding
        tries[:] = 0
        returns[task] = lenders_return
        tries[task] = ADOPTION_TRIES

    def state(self) -> Tensors:
        if not self.args.focus and not self.args.borrow:  # then nothing depends on it
            return {}
        return {
            "success": torch.from_numpy(self.success),
            "returns": torch.from_numpy(self.returns),
            "tries": torch.from_numpy(self.tries),
        }


# --- shared: layout for an aid ---
def require_layout(args: Args, aid: str, remedy: str) -> None:
    """An aid that reads positions from the observation needs the check that the relative features get."""
    if args.features != "raw":  # so that check is made anyway
        return
    task = task_names(args)[0]
    goal = draw_goals(training_env, task, args, np.random.RandomState(0), count=1)[0]
    with build_env(training_env, task, args) as env:
        try:
            check_observations(env, args.model_copy(update={"features": "relative"}), Start(task, goal, seed=0))
        except Refusal:
            raise Refusal(f"{aid} needs Meta-World's 39 numbers, which {env} does not give first; {remedy}") from None


# --- shared: PPO aids ---
COOLED_SHARE = 0.1  # of the policy's learning rate and of the entropy reward, once the cool-down is over
YOUNG_ITERATIONS = 50  # over which the average's span grows, because a young policy improves too fast to be averaged


def cooling(env_steps: int, args: Args) -> float:
    """--cool-down's factor. At a constant learning rate, tasks are solved and then lost again."""
    if not args.cool_down:
        return 1.0
    return float(np.interp(env_steps, args.cool_down, (1, COOLED_SHARE)))


def thawing(iteration: int, args: Args) -> float:
    """A warm start's factor. It is 0 while the baseline catches up, and then rises to 1 over as many iterations."""
    if not args.init_from or not args.frozen_rounds:
        return 1.0
    return float(np.clip((iteration + 1) / args.frozen_rounds - 1, 0, 1))


@torch.no_grad()
def move_average(average: Policy, policy: Policy, iteration: int, args: Args) -> None:
    """--average-over. Each iteration shakes the policy a little, and a moving average of its weights cancels that."""
    span = 1 + (args.average_over - 1) * min(iteration / YOUNG_ITERATIONS, 1)
    for averaged, latest in zip(average.parameters(), policy.parameters(), strict=True):
        averaged.lerp_(latest, 1 / span)
    for averaged_buffer, latest_buffer in zip(average.buffers(), policy.buffers(), strict=True):
        averaged_buffer.copy_(latest_buffer)


# --- end ---


class AidedLearner(Learner):
    """Adds --encoder-speed, --cool-down, --average-over and a warm start's --frozen-rounds, and allows for --focus."""

    def __init__(self, num_tasks: int, args: Args, device: torch.device) -> None:
        super().__init__(num_tasks, args, device)
        self.average = copy.deepcopy(self.policy).requires_grad_(False) if args.average_over > 1 else None
        self.iteration = 0

    def saved_policy(self) -> Policy:
        return self.average or self.policy

    def start_iteration(self, env_steps: int, iteration: int) -> None:
        super().start_iteration(env_steps, iteration)
        args = self.args
        self.iteration = iteration
        if env_steps == 0:  # a warm start has loaded the parent into the saved policy
            self.policy.load_state_dict(self.saved_policy().state_dict())
        cooled = cooling(env_steps, args)
        rate = thawing(iteration, args) * cooled * args.learning_rate
        encoder_group, actor_group, _ = self.optimizer.param_groups
        set_rate(encoder_group, rate * args.encoder_speed)
        set_rate(actor_group, rate)
        self.entropy_reward *= cooled

    def advantage_moments(self, advantage: Tensor, rollout: Rollout) -> Moments:
        """With --focus a task may have several groups, whose moments are pooled."""
        of_group = super().advantage_moments(advantage, rollout)
        if not self.args.focus or self.args.norm_adv != "task":
            return of_group
        task = rollout.task[:, 0]
        pooling = task_averaging(task, rollout.played)[task]  # (groups, groups)
        mean = torch.tensordot(pooling, of_group.mean, dims=1)
        variance = torch.tensordot(pooling, of_group.variance + (of_group.mean - mean).square(), dims=1)
        return Moments(mean, variance)

    def end_iteration(self) -> None:
        if self.average is not None:
            move_average(self.average, self.policy, self.iteration, self.args)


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


# --- shared: storage on a device ---
WARM_UP_CALLS = 3  # before a CUDA graph is recorded; they compile, and allocate the optimisers' state


def check_memory(nbytes: int, device: torch.device, remedy: str) -> None:
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = psutil.virtual_memory().total
    if nbytes > memory:
        raise Refusal(f"storage needs {nbytes / 1e9:,.1f} GB, but memory on {device} is {memory / 1e9:.1f} GB; lower {remedy}")


def uses_cuda_graph(args: Args, device: torch.device) -> bool:
    return args.compile and device.type == "cuda"


class CudaGraphed:
    """Runs `update` a few times, then records its kernels and replays them. Its inputs must change only in place."""

    def __init__(self, update: Callable[[], None]) -> None:
        self.update = update
        self.calls = 0
        self.graph = torch.cuda.CUDAGraph()
        self.stream = torch.cuda.Stream()

    def __call__(self) -> None:
        self.calls += 1
        if self.calls <= WARM_UP_CALLS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.update()
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.calls == WARM_UP_CALLS + 1:
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.update()
        self.graph.replay()


# --- shared: learning rates ---
def set_rate(group: dict, rate: float) -> None:
    """Sets an optimiser group's learning rate. A CUDA graph follows it only if it is a tensor."""
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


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


# --- shared: multi-task benchmarks ---
SUITES = {
    "mt10": list(metaworld.env_dict.MT10_V3),
    "mt25": list(metaworld.env_dict.MT25_V3),
    "mt50": list(metaworld.env_dict.MT50_V3),
    # The training tasks of the meta-RL benchmarks, with their goals shown.
    "ml10-train": list(metaworld.env_dict.ML10_V3["train"]),
    "ml25-train": list(metaworld.env_dict.ML25_V3["train"]),
    "ml45-train": list(metaworld.env_dict.ML45_V3["train"]),
}
BENCHMARKS = [*SUITES, "mt1", "mt-custom"]


def task_names(args: Args) -> list[str]:
    return list(args.tasks or SUITES[args.benchmark])


def lower_if_known(name: str) -> str:
    """Meta-World's names may be typed in any case. A user's own are left as they are."""
    is_known = name.lower() in BENCHMARKS or name.lower() in SUITES["mt50"]
    return name.lower() if is_known else name


def choose_tasks(settings: Json) -> Json:
    """Gives a choice of --benchmark and --tasks its single spelling. `make_env` decides which names are tasks."""
    if "benchmark" not in settings and "tasks" not in settings:
        return settings
    benchmark = lower_if_known(settings.get("benchmark", "mt10"))
    tasks = [lower_if_known(name) for name in settings.get("tasks", ())]
    if benchmark in SUITES and (not tasks or tasks == SUITES[benchmark]):
        return {**settings, "benchmark": benchmark, "tasks": ()}
    names_one_task = benchmark not in BENCHMARKS
    if names_one_task and not tasks:
        tasks = [benchmark]
    has_repeats = len(set(tasks)) < len(tasks)
    if not tasks or has_repeats or (names_one_task and tasks != [benchmark]):
        raise Refusal("name a benchmark or one task in --benchmark, or list all the tasks in --tasks, each of them once")
    return {**settings, "benchmark": "mt1" if len(tasks) == 1 else "mt-custom", "tasks": tuple(tasks)}


def goals_by_split(args: Args) -> "Splits":
    """Each task's 50 goals. MT10, MT25 and MT50 draw them all from one random stream; MT1 restarts it for each task."""
    has_mt1_goals = bool(args.tasks) or args.benchmark.endswith("-train")
    stream = np.random.RandomState(args.goal_seed)
    goals = {}
    for task in task_names(args):
        if has_mt1_goals:
            stream = np.random.RandomState(args.goal_seed)
        goals[task] = draw_goals(make_env, task, args, stream)
    return Splits(train=goals, test={})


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


# --- shared: multi-task evaluation ---
class Agent:
    """A deterministic policy behind `metaworld.evaluation.Agent`. It holds each action for `action_repeat` calls."""

    def __init__(self, policy: nn.Module, args: Args) -> None:
        # In float64, an action does not depend on the rest of its batch, so anyone's evaluation repeats ours.
        self.policy = policy.double().requires_grad_(False)
        self.args = args
        self.task_names = task_names(args)
        self.observation_size = observation_size(args)
        self.actions = np.zeros((0, ACTION_DIM), np.float32)  # those that the rows are holding
        self.steps = np.zeros(0, int)  # since each row's episode began

    def reset(self, env_mask: ndarray) -> None:
        """These rows begin an episode."""
        self._resize(len(env_mask))
        self.steps[np.asarray(env_mask, bool)] = 0

    def _resize(self, rows: int) -> None:
        """A batch of another size begins new episodes."""
        if rows != len(self.steps):
            self.actions = np.zeros((rows, ACTION_DIM), np.float32)
            self.steps = np.zeros(rows, int)

    def eval_action(self, observations: ndarray, task: str | Sequence[str] | None = None) -> ndarray:
        """Actions (batch, 4). Each row ends in its task's one-hot, unless `task` gives a name, or one for each row."""
        obs, task_ids = self._split(observations, task)
        self._resize(len(obs))
        is_due = self.steps % self.args.action_repeat == 0
        if is_due.any():
            features = torch.from_numpy(extract_features(obs[is_due], self.args.features))
            self.actions[is_due] = self.policy(features, torch.from_numpy(task_ids[is_due])).numpy()
        self.steps += 1
        return self.actions.copy()

    def _split(self, observations: ndarray, task: str | Sequence[str] | None) -> tuple[ndarray, ndarray]:
        """The observations without their one-hots, and the task indices."""
        rows = np.asarray(observations, float).reshape(len(observations), -1)
        if task is not None:
            names = np.broadcast_to(task, len(rows))
            rows = np.hstack([rows, names[:, None] == np.array(self.task_names)])
        obs, one_hots = np.hsplit(rows, [self.observation_size])
        num_tasks = len(self.task_names)
        if one_hots.shape[1] != num_tasks or not np.array_equal(one_hots, np.eye(num_tasks)[one_hots.argmax(axis=1)]):
            expected = f"rows of {self.observation_size} numbers, each with a one-hot or a name among {self.task_names}"
            raise ValueError(f"expected {expected}, got shape {np.shape(observations)}; for one row, add an axis: obs[None]")
        return obs, one_hots.argmax(axis=1)

    def probe(self, history: Tensor, names: Sequence[str]) -> Tensor:
        """The actions on made-up observations (steps, rows, numbers). They show whether other code loads the same policy."""
        places = np.linspace(0, len(names) - 1, history.shape[1])
        tasks = [names[int(place)] for place in places]
        return torch.tensor(np.array([self.eval_action(obs, tasks) for obs in history.numpy()]))


def evaluate(agent: Agent, envs: VectorEnv, goals: Goals, num_goals: int, horizon: int) -> Json:
    """One episode on each of the first `num_goals` goals of every task. Success at any step counts."""
    solved = np.zeros((len(goals), num_goals))
    returns = np.zeros((len(goals), num_goals))
    time_limit = horizon
    for task_ids, goal_ids, starts in evaluation_batches(goals, num_goals):
        tasks = [start.task for start in starts]
        obs = envs.start(starts, horizon)
        agent.reset(np.ones(len(obs), bool))
        while envs.steps_left.any():
            envs.step_async(agent.eval_action(obs, tasks))
            obs, _ = envs.step_wait()
            envs.steps_left[envs.solved & (goal_ids >= GOALS_FOR_RETURNS)] = 0
        solved[task_ids, goal_ids] = envs.solved
        returns[task_ids, goal_ids] = envs.returns
        time_limit = envs.steps[envs.truncated].min(initial=time_limit)  # an environment may have a shorter one
    return summarise(list(goals), solved, returns, protocol=f"multi-task/{num_goals}-goals/{time_limit}-steps")


def score_agent(run: "Run", agent: Agent, num_goals: int) -> Json:
    return evaluate(agent, run.eval_envs, run.goals.train, num_goals, run.args.eval_episode_length)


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


# --- shared: PPO runs ---
def resumed_folder(args: Args) -> Path | None:
    folder = existing_run(dict(args))
    return folder if folder is not None and has_trained(folder) else None


def free_settings(args: Args) -> Set[str]:
    """The usual ones, and each schedule that follows the run's first budget: that is no departure from the preset."""
    folder = resumed_folder(args)
    if folder is None:
        usual = dict(with_preset(args.model_dump(exclude=SCHEDULE_SETTINGS)))
        schedules = SCHEDULE_SETTINGS
    else:
        usual = own_settings(folder)
        schedules = SCHEDULE_SETTINGS - set(read_config(folder)["run"]["departures"])
    return FREE_SETTINGS | {name for name in schedules if getattr(args, name) == usual[name]}


def movable_schedules(args: Args) -> Set[str]:
    """None in a finished run that is not being extended, since the change could have no effect."""
    folder = resumed_folder(args)
    if folder is not None and (folder / RESULT).exists() and args.total_timesteps <= own_settings(folder)["total_timesteps"]:
        return set()
    return SCHEDULE_SETTINGS


def log_steps_by_task(run: "Run") -> None:
    """Adds this iteration's steps to each task's curve. Nothing learns from these totals."""
    tasks = np.array([start.task for start in run.starts])
    for task in run.task_names:
        tag = f"steps/{task}"
        earlier_steps = run.metrics_before.get(tag, 0)
        run.log({tag: earlier_steps + run.envs.steps[tasks == task].sum()})


# --- shared: warm start ---
PARENT_FACTS = ["id", "env_steps", "train_tasks", "parent", "benchmark", "goal_seed", "train_goals"]  # a child records these


class TaskAxis(NamedTuple):
    """Along `dim`, a tensor has one entry for each task, from index `first` on."""

    dim: int
    first: int


def explain_misfit(parent: Path) -> str:
    """Why the parent's networks do not load. It may be a run of another script, or of an option that has been removed."""
    foreign = ", ".join(map(flag, foreign_options(read_config(parent))))
    if foreign:
        return f"{parent} was trained with options that this script lacks ({foreign:.200}); use {own_script(parent)}"
    return f"the networks of {parent} do not fit; use {own_script(parent)}, or list the weights of single tasks in `task_axis`"


def parent_settings(given: Json) -> Json:
    """The parent's preset, and its settings that shape the networks. It refuses `given` ones that differ."""
    if not given.get("init_from"):
        return {}
    parent = Path(given["init_from"]).expanduser()
    preset = read_config(parent).get("preset")
    load_tensors(parent / POLICY)  # a missing or damaged file is refused as such
    try:
        theirs = {**dict(load_agent(parent).args), "preset": preset}
    except Refusal:
        raise Refusal(explain_misfit(parent)) from None
    names_another_preset = given.get("preset") not in (None, theirs["preset"])
    wanted = dict(with_preset(given)) if names_another_preset else given
    for name in NETWORK_SETTINGS:
        if name in wanted and wanted[name] != theirs[name]:
            raise Refusal(f"{flag(name)} is {theirs[name]} in {parent}, and {wanted[name]} here; use the parent's value")
    return {name: theirs[name] for name in ["preset", *NETWORK_SETTINGS]}


def match_tasks(theirs: Tensor, ours: Tensor, axis: TaskAxis, their_names: list[str], our_names: list[str]) -> Tensor:
    """The parent's tensor with an entry for each of our tasks: the parent's if it has the task, or else our fresh one."""
    before, their_entries, after = theirs.tensor_split([axis.first, axis.first + len(their_names)], axis.dim)
    entries = []
    for place, name in enumerate(our_names):
        if name in their_names:
            entries.append(their_entries.narrow(axis.dim, their_names.index(name), 1))
        else:
            entries.append(ours.narrow(axis.dim, axis.first + place, 1))
    return torch.cat([before, *entries, after], axis.dim)


def inherit(networks: Parts, args: Args) -> Json | None:
    """Loads the parent's weights into `networks`, and returns what config.json says about the parent."""
    if not args.init_from:
        return None
    parent = Path(args.init_from).expanduser()
    config = read_config(parent)
    weights = load_tensors(parent / POLICY)
    our_names = task_names(args)
    their_names = config["run"]["train_tasks"]
    shared_names = [name for name in our_names if name in their_names]
    their_args = args.model_copy(update={"tasks": their_names})
    their_actions = probe(weights, their_args, shared_names or their_names)["actions"]

    networks = {name: network for name, network in networks.items() if name in weights}
    for network, state in states_of(networks).items():
        for key, ours in state.items():
            axis = task_axis(network, key, args)
            if axis is not None:
                weights[network][key] = match_tasks(weights[network][key], ours, axis, their_names, our_names)
    load_states(networks, weights, explain_misfit(parent))
    if shared_names:
        our_actions = probe(states_of(networks), args, shared_names)["actions"]
        if not torch.allclose(our_actions, their_actions, atol=1e-5):
            raise Refusal(f"the tasks of {parent} would act differently here; list the weights of single tasks in `task_axis`")

    result = read_json(parent / RESULT) if (parent / RESULT).exists() else {}
    facts = {**config, **config["run"], **result}
    return {
        "path": str(parent),
        "policy_sha256": sha256((parent / POLICY).read_bytes()).hexdigest(),
        "networks": list(networks),
        **{key: facts.get(key) for key in PARENT_FACTS},
    }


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

"""Multi-task SAC with published architectures and PCGrad, on Meta-World, in one file. Documentation: docs/mtsac.md.

    python cleanmeta/mtsac_variants_mt.py --architecture moore
    python cleanmeta/mtsac_variants_mt.py --architecture multihead --pcgrad

SAC (Haarnoja et al., 2018, arXiv 1812.05905) with a temperature for each task, and one of these:

    Multi-head SAC  Yu et al., 2019, arXiv 1910.10897
    Soft Modules    Yang et al., 2020, arXiv 2003.13661
    PaCo            Sun et al., 2022, arXiv 2210.11653
    MOORE           Hendawy et al., 2024, arXiv 2311.11385
    PCGrad          Yu et al., 2020, arXiv 2001.06782; it works with any architecture

An iteration plays one episode in every environment, and updates the networks while the simulators step. A batch is
(tasks, samples, ...), with equally many samples of each task, so the weights of single tasks take one batched product.

Contents. For the algorithms alone, read 3 to 8.

    1. Settings and presets              Args, preset_settings
    2. The problem and its features      make_env, training_env, extract_features, Whitening
    3. Architectures                     Architecture, Mlp, MultiHead, SoftModules, Paco, Moore
    4. The actor and the critics         Actor, Critics
    5. Replay buffer                     Episodes, Priorities, Replay
    6. Gradient descent and PCGrad       Descent, pcgrad_weights, PCGradDescent
    7. SAC                               critic_loss, next_state_loss, actor_loss, SAC
    8. Training loop                     play_episodes, train
    9. Aids, which can be deleted whole  AidedSAC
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
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack, closing, contextmanager, suppress
from hashlib import sha256
from importlib import metadata
from multiprocessing.connection import Connection
from operator import attrgetter, methodcaller
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, NoReturn, TypeVar, cast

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
    "Architecture",
    "Args",
    "NETWORK_SETTINGS",
    "actor_loss",
    "critic_loss",
    "load_agent",
    "main",
    "make_env",
    "parse_args",
    "pcgrad_weights",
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


class Args(Settings):
    """Variants of multi-task SAC. Steps are summed over all environments. The defaults are multi-head SAC's on MT10."""

    benchmark: Text = "mt10"  # mt1, mt10, mt25, mt50, ml10-train, ml25-train, ml45-train, or the name of one task
    preset: Literal["plain", "reference"] = "plain"  # a learner sized for a CPU, or the published hyperparameters
    architecture: Text = "multihead"  # mlp, multihead, soft-modules, paco or moore, for the actor and the critics
    pcgrad: bool = False  # remove from each task's gradient the parts that conflict with other tasks' gradients
    total_timesteps: Count = 2_000_000  # the budget, rounded up to whole iterations; raising it extends a finished run
    episode_length: Horizon = 500  # steps in a training episode
    envs_per_task: Many = 2  # episodes of each task in an iteration
    eval_every: CountOrZero = 200_000  # steps between evaluations; 0 for none but the final one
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

    # Data
    features: Literal["raw", "relative"] = "raw"  # the observation, or scaled relative positions and movements
    whiten: bool = True  # decorrelate the features, by the statistics of all that was collected
    action_repeat: Horizon = 1  # steps for which each action is held
    buffer_size: Count = 4_000_000  # steps that the replay buffer has room for; an episode that ends early takes a full one's
    learning_starts: CountOrZero = 7_500  # steps before the first update; at least one iteration

    # Networks
    network: Literal["layernorm", "published"] = "layernorm"  # LayerNorm, or He initialisation and a clipped log std
    actor_width: Width = 128  # units in each hidden layer of the actor
    critic_width: Width = 256  # units in each hidden layer of a critic
    hidden_layers: Few = 2  # hidden layers in every network
    num_experts: Few = 4  # MOORE's experts, PaCo's parameter sets, or Soft Modules' modules in each layer
    module_width: Width = 256  # units in each module of Soft Modules
    module_layers: Few = 2  # layers of modules in Soft Modules
    min_log_std: Annotated[float, Field(ge=-20, le=-0.1)] = -5.0  # the policy's log std stays between this and 2
    num_critics: Few = 1  # critics in the ensemble

    # SAC
    reward_scaling: Literal["return", "none"] = "return"  # scale each task's rewards by its largest return, or leave them
    gamma: Discount = 0.98  # the discount per environment step
    n_step: Horizon = 5  # actions between a state and the one that its target bootstraps from
    batch_size: Annotated[Count, Field(le=250_000)] = 250  # transitions in a batch; a multiple of the number of tasks
    steps_per_update: Annotated[float, Field(ge=1e-3)] = 20.0  # environment steps for each critic update
    policy_frequency: Count = 2  # critic updates for each update of the actor, the temperatures and the target critics
    tau: Fraction = 0.02  # how far the target critics move at each of their updates
    policy_lr: Positive = 1e-3  # the learning rate of the actor, and of weights that it shares with the critics
    q_lr: Positive = 1e-3  # the learning rate of the critics
    alpha_lr: Positive = 1e-3  # the learning rate of the temperatures
    weight_decay: Fraction = 0.01  # AdamW's weight decay
    max_grad_norm: NonNegative = 0.0  # clip the actor's and the critics' gradients to this norm; 0 for no clipping
    alpha: Positive = 0.01  # every task's first temperature
    autotune: bool = True  # learn the temperatures
    target_entropy: Annotated[float, Field(ge=-100, le=2.77)] = -2.0  # the policy entropy that the temperatures aim for

    # The plain preset turns these on, for up to ten tasks.
    priority_power: Fraction = 0.0  # replay a task's transitions in proportion to their TD error to this power; 0 for evenly
    next_state_weight: NonNegative = 0.0  # the weight of a loss by which the critics also predict the next features

    # What Soft Modules and PaCo add to the update. Each architecture has its own defaults.
    bound_alpha: bool = False  # keep each log temperature between -10 and 0, as PaCo does
    balance_losses: bool = False  # give more weight to the losses of tasks with low temperatures, as Soft Modules does
    loss_limit: NonNegative = 0.0  # a task with a larger loss skips the update, as in PaCo, unless all would; 0 for no limit

    # Aids. Only section 9 reads these.
    frozen_rounds: CountOrZero = 5  # with --init-from, iterations for which the actor stays frozen
    anchor_rounds: CountOrZero = 10  # with --init-from, iterations that halve the penalty towards the parent's actions


# Settings that choose among a script's methods. Reports name them.
METHOD_SETTINGS = ["architecture", "pcgrad"]
# Settings that a warm start takes from its parent.
NETWORK_SETTINGS = [
    "architecture",
    "features",
    "whiten",
    "action_repeat",
    "network",
    "actor_width",
    "critic_width",
    "hidden_layers",
    "num_experts",
    "module_width",
    "module_layers",
    "min_log_std",
    "num_critics",
    "reward_scaling",
    "next_state_weight",
]
# Settings that an architecture has no use for. They are refused, so that no run seems to have varied them.
UNUSED_SETTINGS = {
    "mlp": ["module_width", "module_layers", "num_experts"],
    "multihead": ["module_width", "module_layers", "num_experts"],
    "paco": ["module_width", "module_layers"],
    "moore": ["module_width", "module_layers"],
}
FEW_TASKS = 10  # up to this many tasks get the settings of MT10, and more get those of MT50


def architecture_settings(architecture: str, num_tasks: int) -> Json:
    """What an architecture brings with it in every preset."""
    has_few_tasks = num_tasks <= FEW_TASKS
    settings: dict[str, Json] = {
        "soft-modules": {"num_experts": 2, "hidden_layers": 2, "balance_losses": True},
        "paco": {"num_experts": 5 if has_few_tasks else 20, "bound_alpha": True, "loss_limit": 3000.0},
        "moore": {"num_experts": 4 if has_few_tasks else 6, "hidden_layers": 3},
    }
    return settings.get(architecture, {})


def plain_preset(args: Args, num_tasks: int) -> Json:
    """The published environment and evaluation, with a learner sized for a CPU."""
    settings = {
        "envs_per_task": math.ceil(20 / num_tasks),
        "eval_goals": math.ceil(20 / num_tasks),
        "batch_size": num_tasks * max(250 // num_tasks, 8),
        **architecture_settings(args.architecture, num_tasks),
    }
    if num_tasks <= FEW_TASKS:
        settings.update(priority_power=0.6, next_state_weight=0.1)
    else:
        settings.update(total_timesteps=6_000_000, eval_every=1_000_000, steps_per_update=50, gamma=0.99)
    # At these sizes, an update costs about the same in every architecture.
    if args.architecture == "soft-modules":
        settings.update(critic_width=128, module_width=96)
    if args.architecture == "moore":
        settings.update(actor_width=64, critic_width=128)
    if args.architecture == "paco" and args.reward_scaling == "return":  # scaled returns give smaller losses
        settings.update(loss_limit=30.0)
    return settings


def reference_preset(args: Args, num_tasks: int) -> Json:
    """The settings of metaworld-algorithms, with what it leaves out of PaCo."""
    settings = {
        "total_timesteps": 2_000_000 * num_tasks,
        "envs_per_task": 1,
        "eval_every": 20_000 * num_tasks,
        "eval_goals": 5,
        "whiten": False,
        "buffer_size": 100_000 * num_tasks,
        "learning_starts": 4_000 * num_tasks,
        "network": "published",
        "actor_width": 400,
        "critic_width": 400,
        "hidden_layers": 3,
        "min_log_std": -20.0,
        "num_critics": 2,
        "reward_scaling": "none",
        "gamma": 0.99,
        "n_step": 1,
        "batch_size": 128 * num_tasks,
        "steps_per_update": num_tasks,
        "policy_frequency": 1,
        "tau": 0.005,
        "policy_lr": 3e-4,
        "q_lr": 3e-4,
        "alpha_lr": 3e-4,
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
        "alpha": 1.0,
        "target_entropy": -4.0,
        **architecture_settings(args.architecture, num_tasks),
    }
    if args.architecture in ("paco", "moore"):
        settings.update(min_log_std=-10.0, alpha_lr=1e-4)
    return settings


def preset_settings(args: Args, num_tasks: int) -> Json:
    """What the chosen preset and architecture change from the defaults in `Args`."""
    if args.preset == "reference":
        return reference_preset(args, num_tasks)
    return plain_preset(args, num_tasks)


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


# ======== 3. Architectures. The actor and each critic are separate networks of the chosen one. ========


class Architecture(nn.Module):
    """The base of all. `class Mine(Architecture, name="mine")` adds one, as `--architecture mine`.

    It is built from (inputs, width, outputs, num_tasks, args). Its `forward` takes `x` (tasks, samples, inputs) and
    `task` (tasks,), which may be any of the tasks in any order, and gives (tasks, samples, outputs).
    """

    per_task: ClassVar[Sequence[str]]  # parameters or layers whose first dimension is the tasks; --init-from matches them
    shared: ClassVar[Sequence[str]]  # parameters that the actor and the critics have in common

    def __init_subclass__(cls, name: str, per_task: Sequence[str] = (), shared: Sequence[str] = ()) -> None:
        cls.per_task = per_task
        cls.shared = shared
        ARCHITECTURES[name] = cls

    def recover(self, is_skipped: Tensor) -> None:
        """Runs on the actor's network after each update under --loss-limit. `is_skipped` (tasks,) marks those over it."""


ARCHITECTURES: dict[str, type[Architecture]] = {}


def uniform(*shape: int, bound: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def hidden_bound(inputs: int, args: Args) -> float:
    """The bound on a hidden layer's first weights: He's, or PyTorch's usual one."""
    gain = 6 if args.network == "published" else 1
    return math.sqrt(gain / inputs)


def head_bound(outputs: int) -> float:
    """The bound on a last layer's first weights."""
    is_actor = outputs == 2 * ACTION_DIM
    return 1e-3 if is_actor else 3e-3


def xavier_bound(inputs: int, outputs: int) -> float:
    return math.sqrt(6 / (inputs + outputs))


def linear(inputs: int, outputs: int, bound: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    layer.weight = uniform(outputs, inputs, bound=bound)
    layer.bias = uniform(outputs, bound=0)
    return layer


def hidden_linear(inputs: int, outputs: int, args: Args) -> nn.Linear:
    return linear(inputs, outputs, hidden_bound(inputs, args))


def activation(width: int, args: Args) -> nn.Module:
    if args.network == "layernorm":
        return nn.Sequential(nn.LayerNorm(width), nn.ReLU(inplace=True))
    return nn.ReLU()


def trunk(inputs: int, width: int, args: Args) -> nn.Sequential:
    """The hidden layers of a multilayer perceptron."""
    layers = nn.Sequential()
    for _ in range(args.hidden_layers):
        layers.append(hidden_linear(inputs, width, args))
        layers.append(activation(width, args))
        inputs = width
    return layers


def weighted_sum(weights: Tensor, values: Tensor | list[Tensor]) -> Tensor:
    """Σ weights[k] * values[k], over a few k. As a matrix product, it would be thousands of tiny ones."""
    (first_weight, first_value), *others = zip(weights, values, strict=True)
    total = first_weight * first_value
    for weight, value in others:
        total = total.addcmul(weight, value)
    return total


class StackedLinear(nn.Module):
    """`count` linear layers in one product, from (count, samples, inputs) to (count, samples, outputs)."""

    def __init__(self, count: int, inputs: int, outputs: int, bound: float) -> None:
        super().__init__()
        self.weight = uniform(count, inputs, outputs, bound=bound)
        self.bias = uniform(count, 1, outputs, bound=0)

    def forward(self, x: Tensor, index: Tensor | None = None) -> Tensor:
        """`index` picks some of the layers. Without it, `x` may also be (samples, inputs), which every layer then gets."""
        if index is None:
            return torch.baddbmm(self.bias, x.expand(len(self.weight), -1, -1), self.weight)
        return torch.baddbmm(self.bias.index_select(0, index), x, self.weight.index_select(0, index))


class OneHotTrunk(nn.Module):
    """Hidden layers that also see the task's one-hot."""

    def __init__(self, inputs: int, width: int, num_tasks: int, args: Args) -> None:
        super().__init__()
        has_large_features = args.features == "relative" or args.whiten
        scale = 2 if has_large_features else 1  # or they would drown the one-hot
        self.one_hots = nn.Buffer(scale * torch.eye(num_tasks), persistent=False)
        self.net = trunk(inputs + num_tasks, width, args)

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        one_hot = self.one_hots[task, None].expand(-1, x.shape[1], -1)  # (tasks, samples, all tasks)
        return self.net(torch.cat([x, one_hot], dim=2))


class Mlp(Architecture, name="mlp"):
    """A multilayer perceptron on the input and the task's one-hot."""

    def __init__(self, inputs: int, width: int, outputs: int, num_tasks: int, args: Args) -> None:
        super().__init__()
        self.trunk = OneHotTrunk(inputs, width, num_tasks, args)
        self.head = linear(width, outputs, head_bound(outputs))

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        return self.head(self.trunk(x, task))


class MultiHead(Architecture, name="multihead", per_task=["heads"]):
    """Multi-head SAC (Yu et al., 2019): the same trunk, and a linear head for each task."""

    def __init__(self, inputs: int, width: int, outputs: int, num_tasks: int, args: Args) -> None:
        super().__init__()
        self.trunk = OneHotTrunk(inputs, width, num_tasks, args)
        self.heads = StackedLinear(num_tasks, width, outputs, head_bound(outputs))

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        return self.heads(self.trunk(x, task), task)


ROUTE_BOUND = 1e-3  # on the first weights of the router's heads, so that all routes start about equal


class SoftModules(Architecture, name="soft-modules", per_task=["embeddings"]):
    """Soft Modules (Yang et al., 2020): layers of linear modules, whose outputs a router mixes for the next layer's.

    The router sees the encoded input, the task's embedding, and the routes that it has chosen for earlier layers.
    """

    def __init__(self, inputs: int, width: int, outputs: int, num_tasks: int, args: Args) -> None:
        super().__init__()
        size = args.module_width
        self.num_modules = args.num_experts  # in each layer
        self.encoder = trunk(inputs, width, args)[:-1]  # the router takes its output before the last activation
        self.activation = activation(width, args)
        self.embeddings = uniform(num_tasks, width, bound=math.sqrt(6 / num_tasks))

        routes_per_layer = self.num_modules**2  # from each module to each of the next layer's
        self.router = nn.Sequential(
            nn.ReLU(),
            hidden_linear(width, size, args),
            nn.ReLU(inplace=True),
            hidden_linear(size, size, args),
        )
        self.route_heads = nn.ModuleList(linear(size, routes_per_layer, ROUTE_BOUND) for _ in range(args.module_layers - 1))
        self.route_heads.append(linear(size, self.num_modules, ROUTE_BOUND))  # the last layer's routes all lead to the head
        self.route_inputs = nn.ModuleList()
        for earlier_layers in range(1, args.module_layers):
            self.route_inputs.append(hidden_linear(earlier_layers * routes_per_layer, size, args))

        self.layers = nn.ModuleList()
        self.activations = nn.ModuleList()
        layer_inputs = width
        for _ in range(args.module_layers):
            self.layers.append(StackedLinear(self.num_modules, layer_inputs, size, hidden_bound(layer_inputs, args)))
            self.activations.append(activation(size, args))
            layer_inputs = size
        self.head = linear(size, outputs, head_bound(outputs))

    def routes(self, encoded: Tensor, task: Tensor) -> list[Tensor]:
        """For each layer, weights (batch, targets, sources) that sum to 1 over the sources. The last has one target."""
        state = self.router(encoded * self.embeddings[task, None]).flatten(0, 1)
        routes: list[Tensor] = []
        for layer, head in enumerate(self.route_heads):
            seen = state
            if layer > 0:
                earlier_routes = torch.cat(routes, dim=1).flatten(1)
                seen = state * self.route_inputs[layer - 1](earlier_routes)
            logits = head(seen.relu()).unflatten(1, (-1, self.num_modules))
            routes.append(logits.softmax(dim=2))
        return routes

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        encoded = self.encoder(x)
        hidden = self.activation(encoded).flatten(0, 1)  # (batch, width), where batch = tasks * samples
        for layer, route, activate in zip(self.layers, self.routes(encoded, task), self.activations, strict=True):
            by_source = route.permute(2, 1, 0)[..., None]  # (sources, targets, batch, 1)
            hidden = activate(weighted_sum(by_source, layer(hidden)))  # (targets, batch, size)
        return self.head(hidden).view(*x.shape[:2], -1)


class Paco(Architecture, name="paco", per_task=["mixing"], shared=["mixing"]):
    """PaCo (Sun et al., 2022): each task's network is its own linear mix of a few parameter sets. It gets no one-hot."""

    def __init__(self, inputs: int, width: int, outputs: int, num_tasks: int, args: Args) -> None:
        super().__init__()
        num_sets = args.num_experts
        self.layers = nn.ModuleList()
        self.activations = nn.ModuleList()
        for _ in range(args.hidden_layers):
            self.layers.append(StackedLinear(num_sets, inputs, width, hidden_bound(inputs, args)))
            self.activations.append(activation(width, args))
            inputs = width
        self.layers.append(StackedLinear(num_sets, width, outputs, head_bound(outputs)))
        self.activations.append(nn.Identity())

        # The sets start equal, and each task's mix sums to 1, so all tasks start alike. Only noise tells the sets apart.
        for sets in self.layers.parameters():
            sets.data[1:] = sets.data[0]
        noise = torch.randn(num_tasks, num_sets) / math.sqrt(num_sets)
        self.mixing = nn.Parameter(noise - noise.mean(dim=1, keepdim=True) + 1 / num_sets)

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        mixing = self.mixing[task]  # (tasks, sets)
        for layer, activate in zip(self.layers, self.activations, strict=True):
            weight = torch.tensordot(mixing, layer.weight, dims=1)  # (tasks, inputs, outputs)
            bias = torch.tensordot(mixing, layer.bias, dims=1)
            x = activate(torch.baddbmm(bias, x, weight))
        return x

    def recover(self, is_skipped: Tensor) -> None:
        """A task whose loss has exploded gets a random blend of the other tasks' mixes."""
        num_tasks = len(is_skipped)
        shares = torch.rand(num_tasks, num_tasks, device=is_skipped.device) * ~is_skipped
        blends = (shares / shares.sum(dim=1, keepdim=True)) @ self.mixing
        self.mixing.copy_(torch.where(is_skipped[:, None], blends, self.mixing))


def orthonormal(vectors: Tensor) -> list[Tensor]:
    """Gram-Schmidt over the first dimension of (experts, ..., width), for each sample."""
    at_least_float32 = torch.promote_types(vectors.dtype, torch.float32)
    basis: list[Tensor] = []
    for vector in vectors.to(at_least_float32):
        for earlier in basis:
            overlap = (earlier * vector).sum(dim=-1, keepdim=True)
            vector = vector.addcmul(earlier, overlap, value=-1)  # vector - overlap * earlier
        length = vector.norm(dim=-1, keepdim=True) + 1e-8  # equal experts leave nothing
        basis.append(vector * length.reciprocal())
    return basis


class Moore(Architecture, name="moore", per_task=["mixing", "heads"]):
    """MOORE (Hendawy et al., 2024): experts whose outputs are made orthonormal. Each task has its own mix and head."""

    def __init__(self, inputs: int, width: int, outputs: int, num_tasks: int, args: Args) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for _ in range(args.hidden_layers):
            layers.append(StackedLinear(args.num_experts, inputs, width, xavier_bound(inputs, width)))
            layers.append(activation(width, args))
            inputs = width
        self.experts = nn.Sequential(*layers[:-1])  # the last layer has no activation
        self.mixing = uniform(num_tasks, args.num_experts, bound=xavier_bound(num_tasks, args.num_experts))
        self.heads = StackedLinear(num_tasks, width, outputs, xavier_bound(width, outputs))

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        by_expert = self.experts(x.flatten(0, 1)).unflatten(1, x.shape[:2])  # (experts, tasks, samples, width)
        basis = orthonormal(by_expert)
        mixing = self.mixing[task].T[..., None, None]  # (experts, tasks, 1, 1)
        return self.heads(weighted_sum(mixing, basis).tanh(), task)


# ======== 4. The actor and the critics. Their `obs` is (tasks, samples, features), from `extract_features`. ========

MAX_LOG_STD = 2


def count_inputs(args: Args) -> int:
    """The actor's inputs, apart from any one-hot."""
    return 2 * count_features(args) if args.whiten else count_features(args)


class Actor(nn.Module):
    """A Gaussian squashed by tanh."""

    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.whitening = Whitening(count_features(args)) if args.whiten else nn.Identity()
        architecture = ARCHITECTURES[args.architecture]
        self.net = architecture(count_inputs(args), args.actor_width, 2 * ACTION_DIM, num_tasks, args)

    def forward(self, obs: Tensor, task: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions (tasks, samples, 4) and their log-probabilities (tasks, samples), from standard normal `noise`."""
        outputs = self.net(self.whitening(obs), task).to(obs.dtype)  # back from bfloat16, under --amp
        mean, raw_std = outputs.chunk(2, dim=2)
        log_std = self.bounded(raw_std)
        unsquashed = mean + log_std.exp() * noise  # the reparameterisation trick
        log_tanh_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))  # a stable log(1 - tanh²)
        gaussian_log_prob = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        log_prob = gaussian_log_prob - log_tanh_slope
        return unsquashed.tanh(), log_prob.sum(dim=2)

    def bounded(self, raw_std: Tensor) -> Tensor:
        """The log std: clipped as published, or else bounded smoothly."""
        low = self.args.min_log_std
        if self.args.network == "published":
            return raw_std.clamp(low, MAX_LOG_STD)
        shift = math.log(-low / MAX_LOG_STD)  # so that 0 gives 0
        return low + (MAX_LOG_STD - low) * (2 * raw_std + shift).sigmoid()


class Critics(nn.Module):
    """An ensemble of Q-networks. With --next-state-weight, each also predicts how the action changes the features."""

    def __init__(self, num_tasks: int, args: Args, actor: Actor) -> None:
        super().__init__()
        self.whitening = actor.whitening  # one set of statistics serves all networks
        self.nets = nn.ModuleList()
        architecture = ARCHITECTURES[args.architecture]
        inputs = count_inputs(args) + ACTION_DIM
        outputs = 1 + count_features(args) if args.next_state_weight else 1
        for _ in range(args.num_critics):
            net = architecture(inputs, args.critic_width, outputs, num_tasks, args)
            for name in architecture.shared:
                net.register_parameter(name, actor.net.get_parameter(name))
            self.nets.append(net)

    def forward(self, obs: Tensor, task: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The values (tasks, samples, critics), and the predictions (tasks, samples, critics, features or 0)."""
        inputs = torch.cat([self.whitening(obs), action], dim=2)
        outputs = torch.stack([net(inputs, task) for net in self.nets], dim=2).float()
        return outputs[..., 0], outputs[..., 1:]


class Policy(nn.Module):
    """The actor without noise, for a batch (batch, features) of any tasks (batch,), in any order."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor = actor

    def forward(self, obs: Tensor, task: Tensor) -> Tensor:
        tasks, group = task.unique(return_inverse=True)
        seen_so_far = F.one_hot(group).cumsum(dim=0)  # (batch, tasks)
        place = seen_so_far[torch.arange(len(group)), group] - 1  # each sample's, among those of its task
        grouped = obs.new_zeros(len(tasks), int(place.max()) + 1, obs.shape[1])  # (tasks, samples, features), padded
        grouped[group, place] = obs
        action, _ = self.actor(grouped, tasks, noise=obs.new_zeros(ACTION_DIM))
        return action[group, place]


def make_agent(weights: StateDict, args: Args) -> "Agent":
    """The policy that is evaluated, from the content of policy.pt."""
    actor = Actor(len(task_names(args)), args)
    actor.load_state_dict(weights["actor"])
    return Agent(Policy(actor), args)


def task_axis(network: str, key: str, args: Args) -> "TaskAxis | None":
    """For --init-from: where a saved tensor has an entry for each task, if it has."""
    if key.endswith("trunk.net.0.weight"):  # it reads the one-hot, which in a critic follows the action
        action_inputs = ACTION_DIM if network == "critics" else 0
        return TaskAxis(dim=1, first=count_inputs(args) + action_inputs)
    is_per_task = any(name in key.split(".") for name in ARCHITECTURES[args.architecture].per_task)
    if is_per_task or network == "tasks":
        return TaskAxis(dim=0, first=0)
    return None


# ======== 5. Replay buffer ========


# --- shared: episode store ---
Stored = TypeVar("Stored", bound=NamedTuple)  # float32 tensors, each with a first axis of episodes


class EpisodeStore(Generic[Stored]):
    """A ring of whole episodes on the training device. `blank` is one episode, which gives the shapes."""

    def __init__(self, blank: Stored, capacity: int, device: torch.device) -> None:
        check_memory(capacity * sum(field.nbytes for field in blank), device, "--buffer-size")
        self.capacity = capacity  # in episodes; one that ends early takes the room of a whole one
        self.count = 0  # episodes ever stored
        self.stored = blank._make(torch.empty(capacity, *field.shape[1:], device=device) for field in blank)

    def store(self, episodes: Stored) -> None:
        """Overwrites the oldest episodes."""
        end = self.count + len(episodes[0])
        slots = torch.arange(self.count, end) % self.capacity
        for stored, new in zip(self.stored, episodes, strict=True):
            stored[slots] = new.to(stored)
        self.count = end


# --- shared: return scaling ---
LEAST_RETURN = 5.0  # a floor on a task's largest return, so that faint rewards are not blown up
FINAL_REWARDS = 5  # past a time limit, an episode is taken to go on at the mean of this many of its last rewards


def largest_returns(rewards: Tensor, lengths: Tensor, terminated: Tensor, discount: float) -> Tensor:
    """Each episode's largest discounted return from any step. `rewards` is (..., length), and the others are (...)."""
    length = rewards.shape[-1]
    offsets = torch.arange(-min(FINAL_REWARDS, length), 0)
    final_steps = (lengths[..., None] + offsets).clamp(min=0)
    final_reward = rewards.gather(-1, final_steps).mean(dim=-1)
    returns = final_reward / (1 - discount) * (1 - terminated)
    largest = returns
    for step in reversed(range(length)):
        returns = torch.where(step < lengths, rewards[..., step] + discount * returns, returns)
        largest = largest.maximum(returns)
    return largest


# --- end ---

BEST_RETURN = 9.0  # what --reward-scaling return makes of a task's largest return


class Episodes(NamedTuple):
    """Whole episodes in float32, one of every task to a slot. `length` counts actions, each held for --action-repeat steps."""

    obs: Tensor  # (slots, tasks, length + 1, features)
    action: Tensor  # (slots, tasks, length, 4)
    reward: Tensor  # (slots, tasks, length) raw; the mean over the steps for which the action was held
    unplayed: Tensor  # (slots, tasks) the actions that an early end cut off
    terminated: Tensor  # (slots, tasks)


class Batch(NamedTuple):
    """n-step transitions."""

    obs: Tensor  # (tasks, samples, features)
    task: Tensor  # (tasks,)
    action: Tensor  # (tasks, samples, 4)
    reward: Tensor  # (tasks, samples) scaled, and summed with discounts up to next_obs
    discount: Tensor  # (tasks, samples) 0 after a termination, but not at a time limit
    next_obs: Tensor  # (tasks, samples, features)
    change: Tensor  # (tasks, samples, features) from obs to the features after one action
    place: Tensor  # (tasks, samples) in the replay buffer


# --- shared: priorities ---
CANDIDATES = 32  # random transitions, among which the priorities choose each sample
LEAST_ERROR = 1e-3  # added to each error, so that every transition keeps a chance


class Priorities:
    """Prioritised replay (Schaul et al., 2016, arXiv 1511.05952), with no importance weights.

    Most of an episode is spent standing still, and the critics soon know that part. Choosing among a few random
    candidates needs no sum tree, and keeps each task's share of a batch. A `place` indexes the flattened buffer.
    """

    def __init__(self, rewards: Tensor, power: float) -> None:
        self.power = power
        self.values = torch.zeros_like(rewards)  # one for each transition that the buffer has room for

    def renew(self, added: int, total: int) -> None:
        """The last `added` of `total` slots ever written get the highest priority, so that they are replayed soon."""
        slots = torch.arange(total - added, total) % len(self.values)
        self.values[slots] = self.values.max().clamp(min=1)

    def choose(self, candidates: Tensor) -> Tensor:
        """One place (...) out of each row of places (..., candidates), with a chance in proportion to its priority."""
        totals = self.values.take(candidates).cumsum(dim=-1)
        whole = totals[..., -1:]
        choice = (totals < torch.rand_like(whole) * whole).sum(dim=-1, keepdim=True)
        return candidates.gather(-1, choice).squeeze(-1)

    def update(self, place: Tensor, td_error: Tensor) -> None:
        self.values.view(-1)[place] = (td_error + LEAST_ERROR) ** self.power


# --- end ---


class Replay(EpisodeStore[Episodes]):
    """A ring of whole episodes on the training device. Rewards are stored raw, so old and new episodes always agree."""

    def __init__(self, num_tasks: int, args: Args, device: torch.device) -> None:
        self.args = args
        self.length = math.ceil(args.episode_length / args.action_repeat)  # of an episode, in actions
        self.discount = args.gamma**args.action_repeat  # per action
        blank = Episodes(
            obs=torch.zeros(1, num_tasks, self.length + 1, count_features(args)),
            action=torch.zeros(1, num_tasks, self.length, ACTION_DIM),
            reward=torch.zeros(1, num_tasks, self.length),
            unplayed=torch.zeros(1, num_tasks),
            terminated=torch.zeros(1, num_tasks),
        )
        super().__init__(blank, args.buffer_size // (num_tasks * args.episode_length), device)
        self.best_return = torch.full((num_tasks,), LEAST_RETURN / args.action_repeat, device=device)
        self.priorities = Priorities(self.stored.reward, args.priority_power) if args.priority_power else None
        self.task = torch.arange(num_tasks, device=device)
        self.lookahead = torch.arange(args.n_step, device=device)
        self.lookahead_discounts = self.discount**self.lookahead
        self.filled = torch.zeros((), dtype=torch.long, device=device)  # slots in use; a CUDA graph follows only a tensor

    def add(self, episodes: Episodes) -> None:
        self.store(episodes)
        if self.priorities:
            self.priorities.renew(added=len(episodes.reward), total=self.count)
        lengths = self.length - episodes.unplayed.long()
        returns = largest_returns(episodes.reward, lengths, episodes.terminated, self.discount)  # (slots, tasks)
        self.best_return.clamp_(min=returns.amax(dim=0).to(self.best_return))

    def plan(self) -> None:
        """Lets `sample` draw from all that is stored now."""
        self.filled.fill_(min(self.count, self.capacity))

    def random_places(self, count: int) -> Tensor:
        """For each sample, `count` random steps of its task's episodes: (tasks, samples, count) of episode * length + step."""
        num_tasks = len(self.task)
        shape = (num_tasks, self.args.batch_size // num_tasks, count)
        slot = torch.randint(2**40, shape, device=self.task.device) % self.filled  # torch.randint takes no tensor as its limit
        episode = slot * num_tasks + self.task[:, None, None]
        length = self.length - self.stored.unplayed.take(episode).long()
        return episode * self.length + torch.randint_like(slot, self.length * 2**16) % length

    def sample(self) -> Batch:
        """For each task, some windows of up to --n-step actions in its episodes."""
        stored = self.stored
        if self.priorities:
            place = self.priorities.choose(self.random_places(CANDIDATES))
        else:
            place = self.random_places(1)[..., 0]
        task = self.task[:, None]
        slot = place // (len(task) * self.length)
        start = place % self.length
        length = self.length - stored.unplayed[slot, task].long()
        end = torch.minimum(start + self.args.n_step, length)  # a window stops at the episode's last observation

        steps = start[..., None] + self.lookahead  # (tasks, samples, n_step)
        in_window = steps < end[..., None]
        rewards = stored.reward[slot[..., None], task[..., None], steps.clamp(max=self.length - 1)]
        n_step_reward = (rewards * in_window * self.lookahead_discounts).sum(dim=2)
        if self.args.reward_scaling == "return":
            n_step_reward *= BEST_RETURN / self.best_return[:, None]
        terminated = stored.terminated[slot, task] * (end == length)
        obs = stored.obs[slot, task, start]
        return Batch(
            obs=obs,
            task=self.task,
            action=stored.action[slot, task, start],
            reward=n_step_reward,
            discount=self.discount ** (end - start) * (1 - terminated),
            next_obs=stored.obs[slot, task, end],
            change=stored.obs[slot, task, start + 1] - obs,
            place=place,
        )

    def state(self) -> Tensors:
        """What resuming needs beside the episodes."""
        priorities = {"priorities": self.priorities.values} if self.priorities else {}
        return {"best_return": self.best_return, **priorities}


# ======== 6. Gradient descent and PCGrad ========


class Descent:
    """One network's gradient steps, on the mean of the tasks' losses. Those must call `forward` in place of the network."""

    def __init__(self, network: nn.Module, optimizer: "FusedAdamW", num_tasks: int, args: Args) -> None:
        self.network = network
        self.optimizer = optimizer
        self.args = args
        self.weights: list[Tensor] = list(network.parameters())

    def forward(self, *inputs: Tensor) -> Any:
        return self.network(*inputs)

    def step(self, task_losses: Tensor, other_loss: Tensor | float = 0.0, other_weights: Sequence[Tensor] = ()) -> None:
        """`task_losses` is (tasks,). Shared and other weights only gather gradients, for optimisers of their own."""
        self.backward(task_losses, other_loss, other_weights)
        if self.args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], self.args.max_grad_norm, foreach=True)
        self.optimizer.step()

    def backward(self, task_losses: Tensor, other_loss: Tensor | float, other_weights: Sequence[Tensor]) -> None:
        loss = task_losses.mean() + other_loss
        loss.backward(inputs=[*self.weights, *other_weights])


def pcgrad_weights(gram: Tensor) -> Tensor:
    """PCGrad's projections, from the products of the tasks' gradients g: gram[i, j] = g[i] · g[j].

    Task i meets the other tasks in a random order of its own. If its gradient conflicts with another's original one, it
    loses its projection on that. So it stays a mix of the originals, W[i] @ g, and this returns W (tasks, tasks).
    """
    one_hots = torch.eye(len(gram), device=gram.device)
    inverse_squared_norms = (1 - one_hots) / (gram.diagonal() + 1e-8)  # 0 where a task would meet itself
    orders = torch.rand_like(gram).argsort(dim=1)
    weights = one_hots
    for other in orders.T:  # (tasks,) the one that each task meets now
        product = (weights * gram[other]).sum(dim=1, keepdim=True)
        conflict = product.clamp(max=0)
        weights = weights - conflict * inverse_squared_norms * one_hots[other]
    return weights


class PCGradDescent(Descent):
    """PCGrad (Yu et al., 2020): it steps on the mean of the tasks' gradients, once their conflicts are removed.

    Each task gets a view of the weights, which takes no memory. One backward pass then gives every task's own gradient.
    """

    def __init__(self, network: nn.Module, optimizer: "FusedAdamW", num_tasks: int, args: Args) -> None:
        super().__init__(network, optimizer, num_tasks, args)
        self.views: Tensors = {}
        for name, weight in network.named_parameters():
            self.views[name] = weight.detach().expand(num_tasks, *weight.shape).requires_grad_()

    def forward(self, *inputs: Tensor) -> Any:
        """Runs the network on each task's view, with that task's part of the inputs as a batch of one task."""
        run_on_weights = functools.partial(torch.func.functional_call, self.network)
        batches = tuple(values[:, None] for values in inputs)  # each (tasks, 1, ...)
        outputs = torch.vmap(run_on_weights)(self.views, batches)
        if isinstance(outputs, Tensor):
            return outputs[:, 0]
        return tuple(values[:, 0] for values in outputs)

    def backward(self, task_losses: Tensor, other_loss: Tensor | float, other_weights: Sequence[Tensor]) -> None:
        loss = task_losses.sum() + other_loss
        loss.backward(inputs=[*self.views.values(), *other_weights])
        gradients = []  # in parts, one (tasks, size) for each weight
        for view in self.views.values():
            gradients.append(cast(Tensor, view.grad).flatten(1))
            view.grad = None

        gram = torch.stack([part @ part.T for part in gradients]).sum(dim=0)
        mix = pcgrad_weights(gram).mean(dim=0)  # (tasks,)
        for weight, part in zip(self.weights, gradients, strict=True):
            gradient = (mix @ part).view_as(weight)
            if weight.grad is not None:  # a shared weight has the critics' gradient already
                gradient = weight.grad + gradient
            weight.grad = gradient


# ======== 7. SAC. Each loss has one value per sample, (tasks, samples). ========


class CriticLoss(NamedTuple):
    """The critics' loss, the target that it regresses on, and their prediction for `next_state_loss`."""

    loss: Tensor
    target: Tensor
    prediction: Tensor


def critic_loss(actor: Callable, critics: Callable, targets: Callable, log_alpha: Tensor, batch: Batch) -> CriticLoss:
    """The squared error to r + γ (min Q'(s', a') - α log π(a'|s')), averaged over the critics."""
    with torch.no_grad():
        alpha = log_alpha[batch.task, None].exp()
        next_action, next_log_prob = actor(batch.next_obs, batch.task, torch.randn_like(batch.action))
        next_q, _ = targets(batch.next_obs, batch.task, next_action)
        target = batch.reward + batch.discount * (next_q.amin(dim=2) - alpha * next_log_prob)
    q, prediction = critics(batch.obs, batch.task, batch.action)  # q is (tasks, samples, critics)
    return CriticLoss(loss=(q - target[..., None]).square().mean(dim=2), target=target, prediction=prediction)


# --- shared: next-state loss ---
def next_state_loss(prediction: Tensor, change: Tensor, whitening: nn.Module) -> Tensor:
    """The critics' mean squared error in predicting what an action changes. `prediction` is (..., critics, features).

    Rewards say little until the first grasp, but every step shows how the hand moves the object.
    """
    if isinstance(whitening, Whitening):  # or the large movements would drown the small ones
        change = (change @ whitening.matrix).clamp(-5, 5)
    return (prediction - change[..., None, :]).square().mean(dim=(-2, -1))


# --- end ---


class ActorLoss(NamedTuple):
    """The actor's loss, the temperatures' loss, and the policy's entropy."""

    policy: Tensor
    alpha: Tensor
    entropy: Tensor


def actor_loss(actor: Callable, critics: Callable, log_alpha: Tensor, batch: Batch, target_entropy: float) -> ActorLoss:
    """The actor minimises α log π(a|s) - min Q(s, a). A task's α rises while its entropy is below the target."""
    action, log_prob = actor(batch.obs, batch.task, torch.randn_like(batch.action))
    q, _ = critics(batch.obs, batch.task, action)
    task_log_alpha = log_alpha[batch.task, None]
    alpha = task_log_alpha.detach().exp()
    entropy = -log_prob.detach()
    policy_loss = alpha * log_prob - q.amin(dim=2)
    return ActorLoss(policy=policy_loss, alpha=task_log_alpha * (entropy - target_entropy), entropy=entropy)


class TaskMeans(NamedTuple):
    """Each task's means (tasks,) in the latest update that gave them. The loss limit reads them, and they are logged."""

    qf_loss: Tensor
    qf_target: Tensor
    actor_loss: Tensor
    alpha_loss: Tensor
    entropy: Tensor


LOG_ALPHA_BOUNDS = (-10, 0)  # of --bound-alpha


class SAC(nn.Module):
    """The networks, their optimisers, and the update. Its state_dict() is all that resuming needs."""

    def __init__(self, num_tasks: int, args: Args, replay: Replay, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.replay = replay
        self.updates = 0

        self.actor = Actor(num_tasks, args)
        self.critics = Critics(num_tasks, args, self.actor)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.targets.whitening = self.actor.whitening
        self.log_alpha = nn.Parameter(torch.full((num_tasks,), math.log(args.alpha)))
        self.to(device)

        self.critic_weights: list[Tensor] = list(self.critics.parameters())
        self.target_weights: list[Tensor] = list(self.targets.parameters())
        self.alpha_weights: list[Tensor] = [self.log_alpha] if args.autotune else []
        self.shared_weights: list[Tensor] = [self.actor.net.get_parameter(name) for name in self.actor.net.shared]
        self.detached_critics = {name: weight.detach() for name, weight in self.critics.named_parameters()}

        self.is_graphed = uses_cuda_graph(args, device)
        self.optimizers = {
            "critics": self.adamw(self.own_weights(self.critics), args.q_lr, args.weight_decay),
            "actor": self.adamw(self.own_weights(self.actor), args.policy_lr, args.weight_decay),
            "alpha": self.adamw([self.log_alpha], args.alpha_lr, weight_decay=0.0),
        }
        if self.shared_weights:
            self.optimizers["shared"] = self.adamw(self.shared_weights, args.policy_lr, weight_decay=0.0)
        descent = PCGradDescent if args.pcgrad else Descent
        self.critic_descent = descent(self.critics, self.optimizers["critics"], num_tasks, args)
        self.actor_descent = descent(self.actor, self.optimizers["actor"], num_tasks, args)

        # Without --compile and --amp, these four are the plain functions.
        self.critic_loss = accelerated(critic_loss, args, device)
        self.actor_loss = accelerated(actor_loss, args, device)
        self.critic_step = CudaGraphed(self._critic_step) if self.is_graphed else self._critic_step
        self.full_step = CudaGraphed(self._full_step) if self.is_graphed else self._full_step

        # These stay on the device until the iteration ends, because reading them waits for the GPU.
        self.latest = TaskMeans(*torch.zeros(len(TaskMeans._fields), num_tasks, device=device))
        self.skipped_updates = torch.zeros(num_tasks, device=device)  # in this iteration
        self.updates_before = 0  # this iteration

    def own_weights(self, network: nn.Module) -> list[Tensor]:
        shared = set(self.shared_weights)
        return [weight for weight in network.parameters() if weight not in shared]

    def adamw(self, weights: list[Tensor], rate: float, weight_decay: float) -> "FusedAdamW":
        lr = torch.tensor(rate, device=self.log_alpha.device) if self.is_graphed else rate  # see `set_rate`
        return FusedAdamW([{"params": weights}], lr=lr, weight_decay=weight_decay)

    def update(self) -> None:
        """Trains the critics, and every --policy-frequency calls the actor, the temperatures and the targets too."""
        self.updates += 1
        if self.updates % self.args.policy_frequency == 0:
            self.full_step()
        else:
            self.critic_step()

    def _critic_step(self) -> None:
        is_kept = self.update_critics(self.replay.sample())
        self.finish_update(is_kept)

    def _full_step(self) -> None:
        batch = self.replay.sample()
        is_kept = self.update_critics(batch)
        self.update_actor(batch, is_kept)
        self.finish_update(is_kept)
        with torch.no_grad():  # target ← (1 - τ) target + τ critic, for all weights in one kernel
            torch._foreach_lerp_(self.target_weights, self.critic_weights, self.args.tau)

    def update_critics(self, batch: Batch) -> Tensor:
        """Begins an update, and returns which tasks (tasks,) take part in it."""
        for optimizer in self.optimizers.values():
            optimizer.zero_grad()
        critics = self.critic_descent.forward
        loss, target, prediction = self.critic_loss(self.actor, critics, self.targets, self.log_alpha, batch)
        self.note(qf_loss=loss, qf_target=target)
        if self.replay.priorities:
            self.replay.priorities.update(batch.place, loss.detach().sqrt())
        if self.args.next_state_weight:
            loss = loss + self.args.next_state_weight * next_state_loss(prediction, batch.change, self.actor.whitening)
        is_kept = self.tasks_within_limit()
        self.critic_descent.step(self.task_weights(is_kept) * loss.mean(dim=1))
        return is_kept

    def update_actor(self, batch: Batch, is_kept: Tensor) -> None:
        losses = self.actor_loss(self.actor_descent.forward, self.judge, self.log_alpha, batch, self.args.target_entropy)
        self.note(actor_loss=losses.policy, alpha_loss=losses.alpha, entropy=losses.entropy)
        alpha_loss = (is_kept[:, None] * losses.alpha).mean()
        policy_loss = losses.policy + self.actor_penalty(batch)
        self.actor_descent.step(self.task_weights(is_kept) * policy_loss.mean(dim=1), alpha_loss, self.alpha_weights)
        self.optimizers["alpha"].step()

    @torch.no_grad()
    def finish_update(self, is_kept: Tensor) -> None:
        """PaCo's part. Shared weights step last, when they have the gradients of both the critics and the actor."""
        if self.shared_weights:
            self.optimizers["shared"].step()
        if self.args.bound_alpha:
            self.log_alpha.clamp_(*LOG_ALPHA_BOUNDS)
        if self.args.loss_limit:
            self.skipped_updates += ~is_kept
            self.actor.net.recover(~is_kept)

    def tasks_within_limit(self) -> Tensor:
        """PaCo leaves out a task whose total loss is over the limit. The actor's part is from its previous update."""
        total_losses = self.latest.qf_loss + self.latest.actor_loss + self.latest.alpha_loss
        is_within = total_losses <= (self.args.loss_limit or math.inf)
        return is_within | ~is_within.any()  # the limit is for outliers, and must not stop all learning

    def task_weights(self, is_kept: Tensor) -> Tensor:
        """Of the tasks' losses, (tasks,). Soft Modules weights each task by the inverse of its temperature."""
        if not self.args.balance_losses:
            return is_kept
        balance = len(is_kept) * (-self.log_alpha.detach()).softmax(dim=0)
        return is_kept * balance

    def judge(self, obs: Tensor, task: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The critics' outputs for the actor's loss, which must not train shared weights by changing the critics."""
        if self.shared_weights:
            return torch.func.functional_call(self.critics, self.detached_critics, (obs, task, action))
        return self.critics(obs, task, action)

    def actor_penalty(self, batch: Batch) -> Tensor | float:
        """An extra term (tasks, samples) in the actor's loss. SAC has none."""
        return 0.0

    def start_iteration(self, run: "Run") -> None:
        if self.updates == 0:  # --init-from replaces the critics after they were copied
            self.targets.load_state_dict(self.critics.state_dict())
        self.skipped_updates.zero_()
        self.updates_before = self.updates

    def end_iteration(self, episodes: Episodes) -> None:
        """Adds the observations that were played to the whitening's statistics."""
        if isinstance(self.actor.whitening, Whitening):
            lengths = self.replay.length - episodes.unplayed.T  # (tasks, slots)
            was_seen = torch.arange(self.replay.length + 1)[:, None, None] <= lengths  # (steps, tasks, slots)
            self.actor.whitening.track(episodes.obs.transpose(0, 2)[was_seen])

    def note(self, **losses: Tensor) -> None:
        for name, values in losses.items():
            getattr(self.latest, name).copy_(values.detach().mean(dim=1))

    def metrics(self) -> dict[str, float]:
        metrics = {f"losses/{name}": means.mean().item() for name, means in self.latest._asdict().items()}
        metrics["losses/alpha"] = self.log_alpha.exp().mean().item()
        new_updates = max(self.updates - self.updates_before, 1)
        metrics["losses/skipped_share"] = self.skipped_updates.mean().item() / new_updates
        return metrics

    def get_extra_state(self) -> StateDict:
        """PyTorch adds this to state_dict(). The learning rates are left out, since they come from the flags."""
        return {
            "updates": self.updates,
            "latest": torch.stack(tuple(self.latest)),
            "moments": [optimizer.state_dict()["state"] for optimizer in self.optimizers.values()],
        }

    def set_extra_state(self, state: StateDict) -> None:
        self.updates = state["updates"]
        for means, saved in zip(self.latest, state["latest"], strict=True):
            means.copy_(saved)
        for optimizer, moments in zip(self.optimizers.values(), state["moments"], strict=True):
            optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})


# ======== 8. Training loop ========


def by_task(values: ndarray, num_tasks: int) -> Tensor:
    """From (environments, ...) to (tasks, episodes of each, ...), in float32."""
    return torch.tensor(values, dtype=torch.float32).unflatten(0, (num_tasks, -1))


def by_slot(values: ndarray, num_tasks: int) -> Tensor:
    """From (environments, ...) to the replay buffer's (slots, tasks, ...)."""
    return by_task(values, num_tasks).transpose(0, 1)


@torch.no_grad()
def act(sac: SAC, features: ndarray) -> ndarray:
    """Samples an action (environments, 4) in every environment."""
    tasks = sac.replay.task
    obs = by_task(features, len(tasks)).to(tasks.device)
    noise = torch.randn(*obs.shape[:2], ACTION_DIM, device=obs.device)
    action, _ = sac.actor(obs, tasks, noise)
    return action.flatten(0, 1).cpu().numpy()


def play_episodes(run: "Run", sac: SAC, is_learning: bool) -> Episodes:
    """Plays an episode in every environment, and learns while the workers simulate."""
    args = run.args
    envs = run.envs
    obs = run.start_episodes(np.arange(run.num_envs) // args.envs_per_task)
    features = [extract_features(obs, args.features)]
    actions = []
    rewards = []
    unplayed = np.zeros(run.num_envs)
    for _ in range(sac.replay.length):
        action = act(sac, features[-1])
        unplayed += envs.steps_left == 0
        envs.step_async(action)
        if is_learning:
            for _ in updates_due(run, args.steps_per_update):
                sac.update()
        obs, reward = envs.step_wait()
        features.append(extract_features(obs, args.features))
        actions.append(action)
        rewards.append(reward)
    return Episodes(
        obs=by_slot(np.stack(features, axis=1), run.num_tasks),
        action=by_slot(np.stack(actions, axis=1), run.num_tasks),
        reward=by_slot(np.stack(rewards, axis=1), run.num_tasks),
        unplayed=by_slot(unplayed, run.num_tasks),
        terminated=by_slot(envs.terminated, run.num_tasks),
    )


def log_steps(run: "Run") -> None:
    """Adds this iteration's steps to each task's total. The last iteration's metrics hold it, also after resuming."""
    steps_by_task = run.envs.steps.reshape(run.num_tasks, -1).sum(axis=1)
    for name, steps in zip(run.task_names, steps_by_task, strict=True):
        tag = f"steps/{name}"
        run.log({tag: run.metrics_before.get(tag, 0) + steps})


def check_settings(run: "Run") -> None:
    args = run.args
    if args.architecture not in ARCHITECTURES:
        raise Refusal(f"--architecture must be one of {', '.join(ARCHITECTURES)}, not {args.architecture!r:.80}")
    for name in UNUSED_SETTINGS.get(args.architecture, []):
        if getattr(args, name) != Args.model_fields[name].default:
            raise Refusal(f"--architecture {args.architecture} has no use for {flag(name)}; leave that setting out")
    if args.buffer_size < run.round_steps:
        raise Refusal(f"--buffer-size must hold one iteration's episodes: raise it to {run.round_steps} or more")
    if args.batch_size % run.num_tasks:
        fitting_size = run.num_tasks * max(args.batch_size // run.num_tasks, 1)
        raise Refusal(f"--batch-size must have equally many samples of each task: use {fitting_size}")


def train(args: Args, on_evaluation: Callable[[Json], object] | None = None) -> Json:
    """Trains or resumes one run, and returns the content of its result.json. `on_evaluation` gets each evaluation."""
    args = settle(args)
    with Run(args, on_evaluation, learns_while_playing=True) as run:
        check_settings(run)
        replay = Replay(run.num_tasks, args, run.device)
        # For the textbook algorithm, write SAC for AidedSAC, and delete section 9.
        sac = AidedSAC(run.num_tasks, args, replay, run.device)

        run.keep(learner=sac, statistics=replay.state(), replay=ReplayFiles(replay))  # saved, and restored on resuming
        per_task = {"best_return": replay.best_return, "log_alpha": sac.log_alpha}  # for warm starts

        for _ in run.rounds(actor=sac.actor, critics=sac.critics, tasks=per_task):  # evaluates, logs and saves
            is_learning = replay.count > 0 and run.env_steps >= args.learning_starts
            replay.plan()
            sac.start_iteration(run)
            episodes = play_episodes(run, sac, is_learning)
            sac.end_iteration(episodes)
            warn_if_full_early(run, replay, added=args.envs_per_task)
            replay.add(episodes)
            log_steps(run)
            if is_learning:
                run.log(sac.metrics())
    return run.result


# ======== 9. Aids. They are hand-made, act only after --init-from, and are no part of any of the methods. ========


# --- shared: warm start schedule ---
class WarmStart(NamedTuple):
    """Critics that have seen only the parent's actions cannot yet judge others, so a warm start holds the actor back."""

    thawed: float  # the actor's share of its learning rate
    anchor_weights: Tensor  # (tasks,) of the penalty for leaving the parent's actions; 0 for a task that is new


def warm_start_schedule(run: "Run", filling_steps: int) -> WarmStart:
    """Where the schedule stands. It begins after `filling_steps`. An iteration here is the steps of a full one."""
    args = run.args
    filling_iterations = max(math.ceil(filling_steps / run.round_steps) - 1, 0)
    iterations = max(run.env_steps // run.round_steps - filling_iterations, 0)
    thawed = 1.0
    if args.init_from and args.frozen_rounds:  # 0 for that many iterations, then up to 1 over as many again
        thawed = float(np.clip((iterations + 1) / args.frozen_rounds - 1, 0, 1))
    weight = 0.5 ** (iterations / args.anchor_rounds) if args.anchor_rounds else 0.0
    is_parent_task = torch.tensor([name in run.parent_tasks for name in run.task_names])
    return WarmStart(thawed, anchor_weights=weight * is_parent_task)


# --- end ---


class AidedSAC(SAC):
    """Adds --frozen-rounds and --anchor-rounds."""

    def __init__(self, num_tasks: int, args: Args, replay: Replay, device: torch.device) -> None:
        super().__init__(num_tasks, args, replay, device)
        self.parent = copy.deepcopy(self.actor).requires_grad_(False) if args.init_from else None
        self.anchor_weights = torch.zeros(num_tasks, device=device)
        self.thawed = 1.0  # the actor's share of its learning rate

    def start_iteration(self, run: "Run") -> None:
        super().start_iteration(run)
        if self.parent is None:
            return
        if self.updates == 0:  # --init-from has loaded the actor
            self.parent.load_state_dict(self.actor.state_dict())
        schedule = warm_start_schedule(run, self.args.learning_starts)
        self.thawed = schedule.thawed
        self.anchor_weights.copy_(schedule.anchor_weights)
        full_rates = {"actor": self.args.policy_lr, "shared": self.args.policy_lr, "alpha": self.args.alpha_lr}
        for name, optimizer in self.optimizers.items():
            if name in full_rates:
                set_rate(optimizer.param_groups[0], self.thawed * full_rates[name])

    def actor_penalty(self, batch: Batch) -> Tensor | float:
        if self.parent is None:
            return 0.0
        no_noise = torch.zeros_like(batch.action)
        action, _ = self.actor_descent.forward(batch.obs, batch.task, no_noise)
        parent_action, _ = self.parent(batch.obs, batch.task, no_noise)
        return self.anchor_weights[:, None] * (action - parent_action).square().sum(dim=2)

    def end_iteration(self, episodes: Episodes) -> None:
        if self.thawed == 1:  # new whitening statistics would change a frozen policy
            super().end_iteration(episodes)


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


# --- shared: fused AdamW ---
class FusedAdamW:
    """torch.optim.AdamW(fused=True, capturable=True), bit for bit, without its Python overhead. That class can replace it."""

    def __init__(self, groups: list[dict], lr: float | Tensor, weight_decay: float) -> None:
        self.param_groups = [{"lr": lr, "weight_decay": weight_decay, **group} for group in groups]
        self.state: dict[int, Tensors] = {}  # by a weight's place among those of all groups

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad = None

    @torch.no_grad()
    def step(self) -> None:
        first_place = 0
        for group in self.param_groups:
            self._step_group(group, first_place)
            first_place += len(group["params"])

    def _step_group(self, group: dict, first_place: int) -> None:
        weights = []
        states = []
        for place, weight in enumerate(group["params"], first_place):
            if weight.grad is None:
                continue
            if place not in self.state:
                zeros = torch.zeros_like(weight)
                self.state[place] = {"step": weight.new_zeros(()), "exp_avg": zeros, "exp_avg_sq": zeros.clone()}
            weights.append(weight)
            states.append(self.state[place])
        if not weights:
            return
        steps = [state["step"] for state in states]
        torch._foreach_add_(steps, 1)
        torch._fused_adamw_(
            weights,
            grads=[weight.grad for weight in weights],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=steps,
            lr=group["lr"],
            beta1=0.9,
            beta2=0.999,
            weight_decay=group["weight_decay"],
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )

    def state_dict(self) -> StateDict:
        return {"state": self.state}

    def load_state_dict(self, saved: StateDict) -> None:
        device = self.param_groups[0]["params"][0].device
        self.state = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), saved["state"])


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


# --- shared: off-policy learning ---
def updates_due(run: "Run", steps_per_update: float) -> Iterator[None]:
    """Yields once for each update that the actions in flight earn."""
    steps_before = run.envs.env_steps
    steps_after = steps_before + int(run.envs.repeats.sum())
    for _ in range(int(steps_after // steps_per_update - steps_before // steps_per_update)):
        run.poll()
        yield


class Chunk(NamedTuple):
    """A file of the replay buffer: the episodes from `start` up to `end`, counted since the run began."""

    start: int
    end: int
    checksum: int | None = None

    def path(self, folder: Path) -> Path:
        name = "-".join(str(part) for part in self if part is not None)
        return folder / "replay" / f"{name}.pt"


class ReplayFiles:
    """An `EpisodeStore` on disk, in chunks. A checkpoint writes only those that are new or have changed."""

    def __init__(self, store: EpisodeStore) -> None:
        self.store = store
        self.chunks: list[Chunk] = []  # those of the last checkpoint

    def version(self) -> int:
        """It rises with every write to the store."""
        return sum(field._version for field in self.store.stored)

    def write(self, folder: Path) -> list[tuple]:
        """Returns the chunks that hold the store now, as plain tuples, since torch.load takes no classes of ours."""
        store = self.store
        start = max(store.count - store.capacity, 0)
        chunks = []
        for end in [*(chunk.end for chunk in self.chunks), store.count]:
            if end > start:
                chunks.append(tuple(self._write_chunk(folder, start, end)))
                start = end
        return chunks

    def _write_chunk(self, folder: Path, start: int, end: int) -> Chunk:
        slots = torch.arange(start, end) % self.store.capacity
        episodes = {name: field[slots].cpu() for name, field in self.store.stored._asdict().items()}
        checksum = 0
        for field in episodes.values():
            checksum = zlib.crc32(field.numpy(), checksum)
        chunk = Chunk(start, end, checksum)
        if chunk not in self.chunks:
            save_tensors(chunk.path(folder), {"episodes": episodes})
        return chunk

    def keep_only(self, folder: Path, listed: list[tuple]) -> None:
        """Call it once the checkpoint that lists these chunks is safely written."""
        chunks = [Chunk(*fields) for fields in listed]
        for chunk in set(self.chunks) - set(chunks):
            chunk.path(folder).unlink(missing_ok=True)
        self.chunks = chunks

    def load(self, folder: Path, listed: list[tuple]) -> None:
        self.chunks = [Chunk(*fields) for fields in listed]
        for chunk in self.chunks:
            saved = load_tensors(chunk.path(folder))["episodes"]
            slots = torch.arange(chunk.start, chunk.end) % self.store.capacity
            for name, field in self.store.stored._asdict().items():
                field[slots] = saved[name].to(field) if name in saved else 0  # earlier releases saved fewer fields
            self.store.count = chunk.end


# --- shared: full buffer ---
def warn_if_full_early(run: "Run", store: EpisodeStore, added: int) -> None:
    """Warns once, if `added` more episodes will overwrite others before --buffer-size steps have been played."""
    steps = run.envs.env_steps
    if store.count <= store.capacity < store.count + added and steps <= run.args.buffer_size:
        cause = "an episode that ends early takes the room of a whole one"
        remedy = "to keep more, start a new run with a shorter --episode-length or a larger --buffer-size"
        run.logger.warn(f"The replay buffer is full after {steps:,} steps, because {cause}; {remedy}.")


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

"""Multi-task Soft Actor-Critic on Meta-World, in one file.

    python cleanmeta/mtsac_mt.py --benchmark mt10
    python cleanmeta/mtsac_mt.py --benchmark mt50
    python cleanmeta/mtsac_mt.py --tasks push-v3 pick-place-v3 --total-timesteps 3e5
    python cleanmeta/mtsac_mt.py --benchmark mt10 --preset plain
    python cleanmeta/mtsac_mt.py --benchmark mt10 --preset reference --device cuda --compile

Training goes in rounds. A round plays one episode in every environment and updates the networks while the simulators
step; its episodes then join the replay. All that shapes learning comes first, and ends with `train`.
Documentation: docs/mtsac.md, and docs/modifying.md on changing it.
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

__all__ = ["Args", "actor_loss", "load_agent", "main", "make_env", "parse_args", "train"]
__all__ += ["categorical_critic_loss", "scalar_critic_loss"]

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
    """Multi-task SAC on Meta-World. The defaults shown are those of `--preset fast` on MT10.

    Every count of steps is environment steps, summed over all environments.
    """

    benchmark: str = "mt10"  # mt1, mt10, mt25, mt50, or the name of one task
    total_timesteps: Count = 350_000  # the budget, rounded up to whole rounds; raising it extends a finished run
    episode_length: Horizon = 125  # steps in a training episode
    envs_per_task: Many = 2  # a round has this many episodes for each task, on average
    eval_every: CountOrZero = 100_000  # steps between evaluations; 0 for none but the final one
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
    noise_correlation: Fraction = 0.5  # correlation between the exploration noise of consecutive actions
    focus: NonNegative = 12.0  # a task's share of episodes and batches is 1 + focus * its failure rate; 0 for equal shares
    borrow: Fraction = 0.4  # chance that an episode of an unsolved task opens with another task's behaviour
    rescue: bool = True  # by info["success"]: push stalled tasks off course, then reward and replay every success
    elite: Fraction = 0.02  # this share of a task's episodes, the best by return, fills a quarter of its rows; 0 for none
    buffer_size: Count = 4_000_000  # steps that the replay holds
    learning_starts: CountOrZero = 3_000  # steps before the first update; at least one round

    # Networks
    network: Literal["layernorm", "garage"] = "layernorm"  # LayerNorm, or garage's Xavier layers and clipped log std
    actor_width: Width = 128  # units in each hidden layer of the actor
    critic_width: Width = 256  # units in each hidden layer of a critic
    hidden_layers: Few = 2  # hidden layers in every network
    critic: Literal["auto", "scalar", "categorical"] = "auto"  # auto is scalar, except that a resumed run keeps its own
    num_critics: Few = 1  # critics in the ensemble

    # Updates
    reward_power: Annotated[float, (0.1, 1)] = 0.5  # below 1, it magnifies the faint rewards that come before a grasp
    reward_scaling: Literal["return", "std"] = "return"  # per task, by its largest return or its rewards' running std
    gamma: Discount = 0.98  # the discount per environment step
    n_step: Horizon = 2  # actions between a state and the one that its target bootstraps from
    batch_size: BatchSize = 320  # transitions in a batch, over all tasks
    steps_per_update: Annotated[float, (1e-3, 1e13)] = 60.0  # environment steps for each critic update
    policy_frequency: Count = 1  # critic updates for each update of the actor, the temperatures and the target critics
    tau: Fraction = 0.05  # how far the target critics move at each of their updates
    average_over: Count = 50  # the saved and scored policy is a moving average of the actor over this many of its updates
    policy_lr: Positive = 2e-3  # the learning rate of the actor and the temperatures
    q_lr: Positive = 2e-3  # the learning rate of the critics
    weight_decay: Fraction = 0.01  # AdamW's weight decay
    alpha: Positive = 0.01  # every task's first temperature
    autotune: bool = True  # learn the temperatures
    target_entropy: Annotated[float, (-100, 2.77)] = -2.0  # the policy entropy that the temperatures aim for
    frozen_rounds: CountOrZero = 5  # with --init-from, rounds for which only the critics learn
    anchor_rounds: CountOrZero = 10  # with --init-from, rounds in which the pull towards the parent's actions halves

    unrecorded = dict(rescue=False, elite=0.0, reward_power=1.0, average_over=1)  # in an older config.json
    network_settings = dict(actor="features whiten action_repeat network actor_width hidden_layers")
    network_settings |= dict(critics="critic_width critic num_critics reward_scaling")


def preset_settings(preset: str, num_tasks: int) -> dict[str, Any]:
    """What a preset changes from the defaults above."""
    if preset == "reference":  # garage's MT-SAC
        return (
            dict(total_timesteps=2_000_000 * num_tasks, episode_length=500, eval_every=40_000 * num_tasks, eval_goals=5)
            | dict(features="raw", action_repeat=1, noise_correlation=0.0, focus=0.0, borrow=0.0, rescue=False, elite=0.0)
            | dict(buffer_size=100_000 * num_tasks, learning_starts=150 * num_tasks)
            | dict(network="garage", actor_width=400, critic_width=400, hidden_layers=3, critic="scalar", num_critics=2)
            | dict(reward_scaling="std", n_step=1, batch_size=128 * num_tasks, steps_per_update=num_tasks, policy_frequency=1)
            | dict(reward_power=1.0, gamma=0.99, tau=0.005, average_over=1, policy_lr=3e-4, q_lr=3e-4, weight_decay=0.0)
            | dict(alpha=1.0, target_entropy=-4.0)
        )
    many, count = num_tasks > 10, math.ceil(20 / num_tasks)
    settings: dict[str, Any] = {} if many else dict(envs_per_task=count, eval_goals=count)
    if many or preset == "plain":  # longer runs, with gentler updates
        settings |= dict(learning_starts=7_500, reward_power=1.0, gamma=0.99, batch_size=250, steps_per_update=40)
        settings |= dict(elite=0.0, policy_frequency=2, tau=0.02, policy_lr=1e-3, q_lr=1e-3)
    if many:
        settings |= dict(total_timesteps=3_600_000, episode_length=150, eval_every=500_000)
        settings |= dict(actor_width=256, batch_size=384, steps_per_update=50, average_over=200)
    if preset == "plain":  # the published conditions, at a size for a CPU
        settings |= dict(total_timesteps=2_000_000, episode_length=500, eval_every=200_000, features="raw", whiten=True)
        settings |= dict(action_repeat=1, noise_correlation=0.0, focus=0.0, borrow=0.0, rescue=False, n_step=5, average_over=1)
        settings |= dict(total_timesteps=6_000_000, envs_per_task=1, eval_every=1_000_000, batch_size=400) if many else {}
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


def count_inputs(args: Args) -> int:
    return count_features(args.features) * (2 if args.whiten else 1)


def make_whitening(args: Args) -> Any:
    return Whitening(count_features(args.features)) if args.whiten else nn.Identity()


# Networks. Their `obs` is the output of `extract_features`.

NUM_ATOMS, LOWEST_ATOM, HIGHEST_ATOM = 51, -1.0, 10.0
BEST_RETURN = 9.0  # what rewards are scaled to; the atoms leave room on both sides for the entropy term


def mlp(inputs: int, width: int, outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in in [inputs] + [width] * (args.hidden_layers - 1):
        norm = nn.LayerNorm(width) if args.network == "layernorm" else nn.Identity()
        layers += [nn.Linear(fan_in, width), norm, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def initialise(network: nn.Module, weight_init: Callable[[Tensor], Tensor]) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            weight_init(layer.weight)
            nn.init.zeros_(layer.bias)


def task_codes(num_tasks: int, args: Args) -> Tensor:
    """One-hots, doubled beside scaled features so that those do not drown them."""
    return torch.eye(num_tasks) * (2 if args.features == "relative" or args.whiten else 1)


class Actor(nn.Module):
    """A Gaussian squashed by tanh. Every action, in training and in evaluation, comes from `sample`."""

    codes: Tensor

    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__()
        self.register_buffer("codes", task_codes(num_tasks, args), persistent=False)
        self.whitening = make_whitening(args)
        self.net = mlp(count_inputs(args) + num_tasks, args.actor_width, 2 * ACTION_DIM, args)
        by_task(self.net[0], weight=(1, count_inputs(args)))
        self.clip_log_std = args.network == "garage"
        if args.network == "garage":
            initialise(self.net, nn.init.xavier_uniform_)
        else:  # start with a mean near 0 and a std near 1
            initialise(self.net[-1], lambda weight: weight.data.mul_(0.1))

    def sample(self, obs: Tensor, task: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Actions (batch, 4) and their log-probabilities (batch,), from standard normal `noise`."""
        mean, log_std = self.net(torch.cat([self.whitening(obs), self.codes[task]], 1)).to(obs.dtype).chunk(2, 1)
        log_std = log_std.clamp(-20, 2) if self.clip_log_std else 3.5 * (log_std + 0.5).tanh() - 1.5  # in (-5, 2)
        noise = torch.randn_like(mean) if noise is None else noise
        unsquashed = mean + log_std.exp() * noise
        log_tanh_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))
        log_prob = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - log_tanh_slope
        return unsquashed.tanh(), log_prob.sum(1)

    def forward(self, obs: Tensor, task: Tensor) -> Tensor:
        return self.sample(obs, task, noise=obs.new_zeros(len(obs), ACTION_DIM))[0]


class Critics(nn.Module):
    """Each critic gives logits over the atoms of the return, or one value."""

    codes: Tensor
    atoms: Tensor

    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__()
        self.register_buffer("codes", task_codes(num_tasks, args), persistent=False)
        self.register_buffer("atoms", torch.linspace(LOWEST_ATOM, HIGHEST_ATOM, NUM_ATOMS), persistent=False)
        self.categorical = args.critic != "scalar"  # callers that skip `resolve_critic` rely on atoms by default
        self.whitening = make_whitening(args)
        inputs, outputs = count_inputs(args) + num_tasks + ACTION_DIM, NUM_ATOMS if self.categorical else 1
        self.nets = nn.ModuleList(mlp(inputs, args.critic_width, outputs, args) for _ in range(args.num_critics))
        for net in cast(Any, self.nets):
            by_task(net[0], weight=(1, count_inputs(args)))
        if args.network == "garage":
            initialise(self.nets, nn.init.xavier_normal_)

    def forward(self, obs: Tensor, task: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([self.whitening(obs), self.codes[task], action], 1)
        return torch.stack([net(inputs) for net in self.nets]).float()  # (critics, batch, atoms or 1)

    def value(self, obs: Tensor, task: Tensor, action: Tensor) -> Tensor:
        outputs = self(obs, task, action)
        return (outputs.softmax(2) * self.atoms).sum(2).mean(0) if self.categorical else outputs.amin((0, 2))  # (batch,)


# Storage


# --- begin common block: episode store ---
class EpisodeStore:
    """A ring of whole episodes on the training device."""

    def __init__(self, capacity: int, shapes: dict[str, tuple[int, ...]], device: torch.device) -> None:
        self.capacity, self.count = capacity, 0  # episodes that fit, and episodes ever added
        check_memory(4 * capacity * sum(math.prod(shape) for shape in shapes.values()), device, "replay", "--buffer-size")
        self.arrays = {name: torch.empty(capacity, *shape, device=device) for name, shape in shapes.items()}

    def slots(self, first: int, end: int) -> Tensor:
        return torch.arange(first, end) % self.capacity

    def add(self, episodes: dict[str, Tensor]) -> None:
        end = self.count + len(next(iter(episodes.values())))
        for name, array in self.arrays.items():
            array[self.slots(self.count, end)] = episodes[name].to(array)
        self.count = end


# --- end common block: episode store ---


class Batch(NamedTuple):
    obs: Tensor  # (batch, features)
    task: Tensor  # (batch,)
    action: Tensor  # (batch, 4)
    reward: Tensor  # (batch,) scaled, and summed with discounts up to next_obs
    discount: Tensor  # (batch,) never 0, because an episode's end is only a time limit
    next_obs: Tensor  # (batch, features)


def spread(shares: np.ndarray, count: int, offset: float) -> np.ndarray:
    """`count` task indices in proportion to `shares`. The `offset`, in [0, 1), decides who gets the remainders."""
    return np.searchsorted(np.cumsum(shares)[:-1] / shares.sum(), (np.arange(count) + offset) / count, side="right")


class Episodes:
    """A round's episodes while they are played. Each list has an entry for each action, with a row for each environment."""

    def __init__(self, task_ids: np.ndarray, first_obs: np.ndarray, args: Args) -> None:
        self.task, self.kind = torch.from_numpy(task_ids), args.features
        self.obs = [torch.from_numpy(extract_features(first_obs, self.kind)).float()]
        self.action: list[Tensor] = []
        self.reward: list[Tensor] = []
        self.success: list[Tensor] = []

    def add(self, action: Tensor, next_obs: np.ndarray, reward: np.ndarray, success: np.ndarray | None = None) -> None:
        self.action.append(action)
        self.obs.append(torch.from_numpy(extract_features(next_obs, self.kind)).float())
        self.reward.append(torch.from_numpy(reward).float())
        self.success.append(torch.zeros(len(reward)) if success is None else torch.from_numpy(success).float())


SUCCESS_BONUS = 10.0  # what --rescue adds to the reward of a success
FAVOURED_EVERY = 4  # one row in this many comes from the task's elite or, with none, from the successes of --rescue


class Replay(EpisodeStore):
    """Episodes with their raw rewards. Scaling happens in `sample`, so old and new episodes always agree."""

    def __init__(self, num_tasks: int, args: Args, device: torch.device) -> None:
        self.args, self.length = args, math.ceil(args.episode_length / args.action_repeat)  # in actions
        self.discount = args.gamma**args.action_repeat
        shapes = {
            "obs": (self.length + 1, count_features(args.features)),
            "action": (self.length, ACTION_DIM),
            "reward": (self.length,),  # the mean over the steps for which the action was held
            "task": (),
        } | ({"success": (self.length,)} if args.rescue else {})
        super().__init__(args.buffer_size // args.episode_length, shapes, device)
        self.stats = {"best_return": torch.full((num_tasks,), 5 / args.action_repeat)}  # a floor, for faint rewards
        self.stats |= {"mean": torch.zeros(num_tasks), "variance": torch.ones(num_tasks)}
        self.lookahead = torch.arange(args.n_step, device=device)
        # `plan` fills these in place: slots sorted by task, and for each row of a batch its task's part of that list.
        self.slots_by_task = torch.zeros(self.capacity, dtype=torch.long, device=device)
        self.row_task, self.row_first, self.row_count = torch.zeros(3, args.batch_size, dtype=torch.long, device=device)
        self.row_scale = torch.zeros(args.batch_size, device=device)

    def add_round(self, episodes: Episodes) -> None:
        stacked = {name: torch.stack(getattr(episodes, name), 1) for name in ("obs", "action", "reward", "success")}
        self.add(stacked | {"task": episodes.task})
        self.track_rewards(episodes.task, self.shaped(stacked))

    def shaped(self, arrays: dict[str, Tensor], index: Any = ...) -> Tensor:
        """The rewards at `index` as learning sees them. The bonus lifts success above a reward that is level."""
        rewards = arrays["reward"][index]
        if self.args.reward_power != 1:
            rewards = (10 * (rewards.abs() / 10) ** self.args.reward_power).copysign(rewards)  # keeps 0 and 10
        return rewards.add(arrays["success"][index], alpha=SUCCESS_BONUS) if self.args.rescue else rewards

    def track_rewards(self, task_ids: Tensor, rewards: Tensor) -> None:
        """Updates the statistics that scale rewards, from new episodes: (episodes,) and (episodes, length)."""
        if self.args.reward_scaling == "return":
            returns = [rewards[:, -5:].mean(1) / (1 - self.discount)]  # as if the episode went on as it ended
            for reward in rewards.T.flip(0):
                returns.append(reward + self.discount * returns[-1])
            self.stats["best_return"].scatter_reduce_(0, task_ids, torch.stack(returns).amax(0), "amax")
            return
        for task, episode in zip(task_ids.tolist(), rewards.tolist(), strict=True):
            mean, variance = self.stats["mean"][task].item(), self.stats["variance"][task].item()
            for reward in episode:
                mean += 0.001 * (reward - mean)
                variance += 0.001 * ((reward - mean) ** 2 - variance)
            self.stats["mean"][task], self.stats["variance"][task] = mean, variance

    def reward_scales(self) -> Tensor:
        if self.args.reward_scaling == "return":
            return BEST_RETURN / self.stats["best_return"]
        return 1 / self.stats["variance"].sqrt().clamp(min=0.01)  # the floor bounds a constant reward

    def plan(self, shares: np.ndarray, offset: float) -> None:
        """Fixes how many rows of each batch every task gets, until the replay next changes."""
        stored = self.arrays["task"][: min(self.count, self.capacity)].long().cpu()
        counts = stored.bincount(minlength=len(shares))
        tasks = torch.from_numpy(spread(shares * (counts > 0).numpy(), self.args.batch_size, offset))
        merit, favoured = self.favourites(stored, counts)
        best_first = merit.argsort(descending=True, stable=True)
        self.slots_by_task[: len(stored)] = best_first[stored[best_first].argsort(stable=True)]
        self.row_task[:], self.row_scale[:] = tasks, self.reward_scales()[tasks]
        row_favoured = favoured[tasks] * (torch.arange(len(tasks)) % FAVOURED_EVERY == 0)
        self.row_first[:] = (counts.cumsum(0) - counts)[tasks]
        self.row_count[:] = row_favoured.where(row_favoured > 0, counts[tasks])

    def favourites(self, stored: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """A merit for each stored episode, and for each task how many of its best are replayed more often."""
        if self.args.elite:  # the first few grasps would be lost among thousands of failures
            return self.arrays["reward"][: len(stored)].sum(1).cpu(), counts.minimum(3 + (self.args.elite * counts).long())
        solved = self.arrays["success"][: len(stored)].amax(1).cpu() if self.args.rescue else torch.zeros(len(stored))
        return solved, stored[solved > 0].bincount(minlength=len(counts))

    def sample(self) -> Batch:
        slot = self.slots_by_task[self.row_first + torch.randint_like(self.row_count, 2**40) % self.row_count]
        start = torch.randint_like(slot, self.length)
        end = (start + self.args.n_step).clamp(max=self.length)  # a window stops at the episode's last observation
        window = start[:, None] + self.lookahead  # (batch, n_step)
        rewards = self.shaped(self.arrays, (slot[:, None], window.clamp(max=self.length - 1)))
        reward = (rewards * (window < self.length) * self.discount**self.lookahead).sum(1) * self.row_scale
        obs, action = self.arrays["obs"], self.arrays["action"]
        return Batch(
            obs[slot, start], self.row_task, action[slot, start], reward, self.discount ** (end - start), obs[slot, end]
        )


# Losses. Each gives what to minimise and a figure to log: one value per sample with reduction="none", else their means.


def reduced(values: Tensor, reduction: str) -> Tensor:
    return values if reduction == "none" else values.mean()


def project(returns: Tensor, probs: Tensor) -> Tensor:
    """Splits the probability of each return between the two atoms around it. All shapes are (batch, atoms)."""
    position = ((returns - LOWEST_ATOM) * ((NUM_ATOMS - 1) / (HIGHEST_ATOM - LOWEST_ATOM))).clamp(0, NUM_ATOMS - 1)
    below = position.long().clamp(0, NUM_ATOMS - 2)
    above_probs = probs * (position - below)
    return torch.zeros_like(probs).scatter_add(1, below, probs - above_probs).scatter_add(1, below + 1, above_probs)


def categorical_critic_loss(
    actor: Actor, critics: Critics, targets: Critics, log_alpha: Tensor, batch: Batch, reduction: str = "mean"
) -> tuple[Tensor, Tensor]:
    """Cross-entropy to the soft return distribution, averaged over the target critics."""
    with torch.no_grad():
        next_action, next_log_prob = actor.sample(batch.next_obs, batch.task)
        next_probs = targets(batch.next_obs, batch.task, next_action).softmax(2).mean(0)  # (batch, atoms)
        soft_reward = batch.reward - batch.discount * log_alpha[batch.task].exp() * next_log_prob
        target = project(soft_reward[:, None] + batch.discount[:, None] * critics.atoms, next_probs)
    log_probs = critics(batch.obs, batch.task, batch.action).log_softmax(2)  # (critics, batch, atoms)
    return reduced(-(target * log_probs).sum((0, 2)), reduction), reduced((target * critics.atoms).sum(1), reduction)


def scalar_critic_loss(
    actor: Actor, critics: Critics, targets: Critics, log_alpha: Tensor, batch: Batch, reduction: str = "mean"
) -> tuple[Tensor, Tensor]:
    """Squared error to the soft value under the lowest target critic."""
    with torch.no_grad():
        next_action, next_log_prob = actor.sample(batch.next_obs, batch.task)
        next_value = targets.value(batch.next_obs, batch.task, next_action) - log_alpha[batch.task].exp() * next_log_prob
        target = batch.reward + batch.discount * next_value  # (batch,)
    values = critics(batch.obs, batch.task, batch.action).squeeze(2)  # (critics, batch)
    return reduced((values - target).square().sum(0), reduction), reduced(target, reduction)


def actor_loss(
    actor: Actor, critics: Critics, log_alpha: Tensor, batch: Batch, target_entropy: float, reduction: str = "mean"
) -> tuple[Tensor, Tensor, Tensor]:
    """The actor's loss, the temperatures' loss, and the policy's entropy."""
    action, log_prob = actor.sample(batch.obs, batch.task)
    row_log_alpha = log_alpha[batch.task]  # (batch,)
    policy_loss = row_log_alpha.detach().exp() * log_prob - critics.value(batch.obs, batch.task, action)
    alpha_loss = -row_log_alpha * (log_prob.detach() + target_entropy)
    return reduced(policy_loss, reduction), reduced(alpha_loss, reduction), reduced(-log_prob.detach(), reduction)


class Learner(nn.Module):
    """The networks, their optimisers, and the update."""

    def __init__(self, num_tasks: int, args: Args, replay: Replay, device: torch.device) -> None:
        super().__init__()
        self.args, self.replay, self.updates = args, replay, 0
        self.actor, self.critics = Actor(num_tasks, args), Critics(num_tasks, args)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.critics.whitening = self.targets.whitening = self.actor.whitening
        self.log_alpha = nn.Parameter(torch.full((num_tasks,), math.log(args.alpha)))
        self.parent = copy.deepcopy(self.actor).requires_grad_(False) if args.init_from else None
        self.to(device)
        if args.average_over > 1:  # each update shakes the actor a little, and an average cancels that
            shared_buffers = {id(buffer): buffer for buffer in self.actor.buffers()}
            self.average = copy.deepcopy(self.actor, shared_buffers).requires_grad_(False)
        self.actor_weights = [*self.actor.parameters()] + ([self.log_alpha] if args.autotune else [])
        self.critic_weights: list[Tensor] = [*self.critics.parameters()]
        self.target_weights: list[Tensor] = [*self.targets.parameters()]
        graphed = args.compile and device.type == "cuda"
        adamw = functools.partial(torch.optim.AdamW, weight_decay=args.weight_decay, fused=True, capturable=graphed)
        self.critic_optimizer = adamw(self.critic_weights, args.q_lr)
        policy_lr = torch.tensor(args.policy_lr, device=device) if graphed else args.policy_lr
        self.actor_optimizer = adamw(self.actor.parameters(), policy_lr)
        self.actor_optimizer.add_param_group({"params": self.log_alpha, "weight_decay": 0})
        self.optimizers = self.critic_optimizer, self.actor_optimizer
        critic_loss = categorical_critic_loss if self.critics.categorical else scalar_critic_loss
        self.critic_loss, self.actor_loss = accelerated(critic_loss, args, device), accelerated(actor_loss, args, device)
        steps = [functools.partial(self._update, train_actor) for train_actor in (False, True)]
        self.steps: Sequence[Callable[[], None]] = [CudaGraphed(step) for step in steps] if graphed else steps
        self.anchors = torch.zeros(num_tasks, device=device)
        self.latest = torch.zeros(5, device=device)  # read once a round, because reading waits for the GPU

    @torch.no_grad()
    def explore(self, obs: Tensor, task: Tensor, first: bool) -> Tensor:
        """Actions (rows, 4) on the CPU. Their noise is correlated with the episode's noise so far."""
        device, kept = self.latest.device, self.args.noise_correlation
        previous: Tensor = torch.randn(len(obs), ACTION_DIM, device=device) if first else self.noise
        self.noise: Tensor = kept * previous + math.sqrt(1 - kept**2) * torch.randn_like(previous)
        return self.actor.sample(obs.to(device), task.to(device), self.noise)[0].cpu()

    def thaw(self, share: float, anchors: Tensor) -> None:
        self.anchors[:] = anchors
        for group in self.actor_optimizer.param_groups:
            set_rate(group, share * self.args.policy_lr)

    def update(self) -> None:
        if not self.updates:  # --init-from may have replaced the networks
            self.targets.load_state_dict(self.critics.state_dict())
            if self.parent:
                self.parent.load_state_dict(self.actor.state_dict())
        self.updates += 1
        self.steps[self.updates % self.args.policy_frequency == 0]()

    def _update(self, train_actor: bool) -> None:
        args, batch = self.args, self.replay.sample()
        # Each loss is (batch,) here. To weight tasks, multiply it by weights[batch.task].
        critic_loss, target = self.critic_loss(self.actor, self.critics, self.targets, self.log_alpha, batch, "none")
        self.critic_optimizer.zero_grad()
        critic_loss.mean().backward()
        self.critic_optimizer.step()
        self.latest[:2] = torch.stack([critic_loss / args.num_critics, target]).detach().mean(1)
        if train_actor:
            losses = self.actor_loss(self.actor, self.critics, self.log_alpha, batch, args.target_entropy, "none")
            policy_loss, alpha_loss, _ = losses
            if self.parent:  # critics that have seen only its actions cannot yet judge others
                drift = self.actor(batch.obs, batch.task) - self.parent(batch.obs, batch.task)
                policy_loss = policy_loss + self.anchors[batch.task] * drift.square().sum(1)
            self.actor_optimizer.zero_grad()
            (policy_loss + alpha_loss).mean().backward(inputs=self.actor_weights)  # skips the critics' weight gradients
            self.actor_optimizer.step()
            self.latest[2:] = torch.stack(losses).detach().mean(1)
            with torch.no_grad():
                torch._foreach_lerp_(self.target_weights, self.critic_weights, args.tau)
                if args.average_over > 1:
                    torch._foreach_lerp_([*self.average.parameters()], [*self.actor.parameters()], 1 / args.average_over)

    def metrics(self) -> dict[str, float]:
        tags = ("losses/qf_loss", "losses/qf_target", "losses/actor_loss", "losses/alpha_loss", "losses/entropy")
        return dict(zip(tags, self.latest.tolist(), strict=True)) | {"losses/alpha": self.log_alpha.exp().mean().item()}

    def get_extra_state(self) -> dict[str, Any]:  # makes state_dict() all that resuming needs
        moments = [optimizer.state_dict()["state"] for optimizer in self.optimizers]
        return {"updates": self.updates, "latest": self.latest, "moments": moments}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.updates, self.latest[:] = state["updates"], state["latest"]
        for optimizer, moments in zip(self.optimizers, state["moments"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


# Curriculum


PATIENCE = 30  # episodes in which a task's return must rise by a twentieth, or it has stalled


class Curriculum:
    """Spends episodes on the tasks that still fail, and lets those borrow behaviour from the others.

    A policy that has never lifted an object cannot learn that lifting pays. Run under the one-hot of a task that has,
    it often lifts this object too, and the episode joins the replay under its true task.
    """

    def __init__(self, num_tasks: int, args: Args, rng: np.random.Generator) -> None:
        self.args, self.rng = args, rng
        self.success = np.zeros(num_tasks)  # a moving average over the episodes that borrowed nothing
        self.lender_reward = np.zeros((num_tasks, num_tasks))  # [task, lender]: the recent return when borrowing
        self.steps = np.zeros(num_tasks, int)
        self.recent_return, self.peak_return, self.flat_episodes = np.zeros((3, num_tasks))

    def shares(self) -> np.ndarray:
        return 1 + self.args.focus * (1 - self.success)

    def choose_lenders(self, task_ids: np.ndarray) -> np.ndarray:
        """For each episode, the task whose behaviour opens it: its own, the best lender so far, or a new try."""
        lenders = task_ids.copy()
        for row, task in enumerate(task_ids):
            if self.rng.random() < self.args.borrow * (1 - self.success[task]) ** 2 and len(self.success) > 1:
                odds = (self.success + 0.02) * (np.arange(len(self.success)) != task)
                exploit = self.rng.random() < 0.5 and self.lender_reward[task].any()
                lenders[row] = (
                    self.lender_reward[task].argmax() if exploit else self.rng.choice(len(odds), p=odds / odds.sum())
                )
        return lenders

    def plan(self, num_envs: int, length: int) -> tuple[np.ndarray, np.ndarray, Tensor]:
        """A round's tasks and lenders (envs,), and whose one-hot acts (length, envs). Lenders play the first 20 to 80%."""
        task_ids = spread(self.shares(), num_envs, self.rng.random())
        lenders = self.choose_lenders(task_ids)
        handovers = self.rng.uniform(0.2, 0.8, num_envs) * length
        return task_ids, lenders, torch.from_numpy(np.where(np.arange(length)[:, None] < handovers, lenders, task_ids))

    def detours(self, task_ids: np.ndarray, length: int) -> Tensor:
        """Pushes (length, envs, 4) to add to the actions of stalled tasks. A policy undoes noise, but not a long push."""
        chance = 0.7 * (1 - self.success[task_ids]) ** 2 * (self.flat_episodes[task_ids] >= PATIENCE)
        pushes = np.zeros((length, len(task_ids), ACTION_DIM), np.float32)
        for row in np.flatnonzero(self.rng.random(len(task_ids)) < chance):
            step = int(self.rng.uniform(0.3, 0.7) * length)  # once the policy is where it gets stuck
            while step < length:
                held, pause = self.rng.integers(1, 5, 2)
                pushes[step : step + held, row, :3] = self.rng.normal(size=3)  # the gripper keeps its hold
                step += held + pause
        return torch.from_numpy(pushes)

    def record(self, task_ids: np.ndarray, lenders: np.ndarray, solved: np.ndarray, returns: np.ndarray) -> None:
        for task, lender, success, episode_return in zip(task_ids, lenders, solved, returns, strict=True):
            self.steps[task] += self.args.episode_length
            if lender == task:
                self.success[task] += 0.1 * (success - self.success[task])
                self.recent_return[task] += 0.1 * (episode_return - self.recent_return[task])
                self.flat_episodes[task] += 1
                if self.recent_return[task] > 1.05 * self.peak_return[task]:
                    self.peak_return[task], self.flat_episodes[task] = self.recent_return[task], 0
            else:
                earlier = self.lender_reward[task, lender] or episode_return
                self.lender_reward[task, lender] = (episode_return + earlier) / 2

    def arrays(self) -> dict[str, Tensor]:
        """Views of the state, to save from and to load into."""
        names = ["success", "lender_reward", "steps"] + self.args.rescue * ["recent_return", "peak_return", "flat_episodes"]
        return {name: torch.from_numpy(getattr(self, name)) for name in names}


# Training


def make_agent(weights: dict[str, Any], args: Args, num_tasks: int) -> "Agent":
    actor = Actor(num_tasks, args)
    actor.load_state_dict(weights["actor"])
    return Agent(actor, num_tasks, args.features, args.action_repeat)


def load_agent(run_dir: str | Path) -> "Agent":
    """The policy of a run, on the CPU. It needs only config.json and policy.pt."""
    return RunFolder(run_dir).load_agent()


def resolve_critic(args: Args) -> Args:
    """Settles `--critic auto`: scalar, unless a run in --run-dir has another."""
    own = RunFolder(args.run_dir).settings() if args.run_dir else {}
    return replace(args, critic=own.get("critic", "scalar")) if args.critic == "auto" else args


def check_settings(args: Args, num_tasks: int) -> None:
    round_steps = num_tasks * args.envs_per_task * args.episode_length
    if args.buffer_size < round_steps:
        raise Refusal(f"--buffer-size must hold one round of episodes: raise it to {round_steps} or more")
    if args.batch_size < num_tasks:
        raise Refusal(f"--batch-size must have a row for each task: raise it to {num_tasks} or more")
    if args.critic == "categorical" and (args.reward_scaling != "return" or args.reward_function_version == "v1"):
        raise Refusal("with --reward-scaling std or v1 rewards, returns would leave the critic's atoms; use --critic scalar")


def train(args: Args) -> dict[str, Any]:
    """Trains or resumes one run, and returns the content of its result.json."""
    args = resolve_critic(settle(args))
    with Run(args, score_tasks) as run:
        check_settings(args, run.num_tasks)
        replay = Replay(run.num_tasks, args, run.device)
        learner = Learner(run.num_tasks, args, replay, run.device)
        curriculum = Curriculum(run.num_tasks, args, run.rng)
        run.keep(learner=learner, statistics=replay.stats | curriculum.arrays(), replay=ReplayFiles(replay))  # for resuming
        tasks = replay.stats | {"log_alpha": learner.log_alpha, "success": curriculum.arrays()["success"]}
        policy = learner.average if args.average_over > 1 else learner.actor

        for envs in run.rounds(actor=policy, critics=learner.critics, tasks=tasks):  # evaluates and saves when due
            if not run.env_steps:  # --init-from may have replaced the policy
                learner.actor.load_state_dict(policy.state_dict())
            task_ids, lenders, acting_tasks = curriculum.plan(run.num_envs, replay.length)
            detours = curriculum.detours(task_ids, replay.length) if args.rescue else None
            learning = replay.count > 0 and run.env_steps >= args.learning_starts
            if learning:
                replay.plan(curriculum.shares(), run.rng.random())
                learner.thaw(run.thawed(args.frozen_rounds), run.anchors(args.anchor_rounds))
            episodes = Episodes(task_ids, envs.reset(task_ids), args)
            for step in range(replay.length):
                action = learner.explore(episodes.obs[-1], acting_tasks[step], first=step == 0)
                action = action if detours is None else (action + detours[step]).clamp(-1, 1)
                envs.step_async(action)
                if learning:
                    for _ in run.updates_due(args.steps_per_update):  # while the workers simulate
                        learner.update()
                episodes.add(action, *envs.step_wait(), envs.succeeding)
            replay.add_round(episodes)
            if args.whiten and run.thawed(args.frozen_rounds) == 1:  # new statistics would change a frozen policy
                learner.actor.whitening.track(torch.stack(episodes.obs))
            solved = envs.succeeding if args.rescue else envs.solved  # noise alone can brush past a goal, but not stay
            curriculum.record(task_ids, lenders, solved, envs.returns)
            run.log({f"steps/{name}": steps for name, steps in zip(run.task_names, curriculum.steps, strict=True)})
            run.log(learner.metrics() if learning else {})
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
            left = tqdm.format_interval((self.bar.total - env_steps) / speed)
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


# --- begin common block: replay files ---
class ReplayFiles:
    """An `EpisodeStore` on disk: a row of chunks, each written once."""

    def __init__(self, store: EpisodeStore) -> None:
        self.store, self.chunks = store, list[tuple[int, int]]()  # the ranges of episodes that are on disk

    @contextmanager
    def saving(self, run_path: Path) -> Iterator[list[tuple[int, int]]]:
        """Writes the new episodes. Only once the caller has written its checkpoint does it delete its stale chunks."""
        store, folder, oldest = self.store, run_path / "replay", self.store.count - self.store.capacity
        first = max(oldest, self.chunks[-1][1] if self.chunks else 0)
        chunks = [(start, end) for start, end in self.chunks if end > oldest]
        folder.mkdir(exist_ok=True)
        if first < store.count:
            episodes = {name: array[store.slots(first, store.count)].cpu() for name, array in store.arrays.items()}
            save_tensors(folder / f"{first}-{store.count}.pt", {"episodes": episodes})
            chunks.append((first, store.count))
        yield chunks
        for start, end in set(self.chunks) - set(chunks):
            (folder / f"{start}-{end}.pt").unlink(missing_ok=True)
        self.chunks = chunks

    def load(self, run_path: Path, chunks: list[tuple[int, int]]) -> None:
        self.chunks = chunks
        for start, end in chunks:
            self.store.count = start
            self.store.add(load_tensors(run_path / "replay" / f"{start}-{end}.pt")["episodes"])


# --- end common block: replay files ---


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

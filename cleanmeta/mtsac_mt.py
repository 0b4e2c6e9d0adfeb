"""Multi-task Soft Actor-Critic on Meta-World, in one file. Documentation: docs/mtsac.md.

    python cleanmeta/mtsac_mt.py --benchmark mt10
    python cleanmeta/mtsac_mt.py --benchmark mt50 --preset reference --device cuda --compile

Training goes in rounds. A round plays one episode in every environment and updates the networks while the simulators
step; its episodes then join the replay. All that shapes learning comes first, and ends with `train`.
"""

import copy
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
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from hashlib import sha256
from importlib import metadata
from operator import attrgetter, methodcaller
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple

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

__all__ = ["Args", "actor_loss", "load_agent", "main", "make_env", "parse_args", "scalar_critic_loss", "train", "training_env"]
__all__ += ["NETWORK_SETTINGS"]

# --- shared: flag types ---
AS_FLOAT = tyro.constructors.PrimitiveConstructorSpec(1, "INT", lambda w: float(w[0]), lambda _: True, lambda n: [str(n)])
Integer = Annotated[int, AS_FLOAT]  # so that 2e7 is one too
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
Record = dict[str, Any]  # settings, scores or saved state, by name
Tensors = dict[str, Tensor]


class Settings(BaseModel, extra="forbid", allow_inf_nan=False):
    def __init__(self, remedy: str = "see --help", /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            first = error.errors()[0]
            raise Refusal(f"{flag(str(first['loc'][0])):.80} {first['input']!r:.80}: {first['msg']}; {remedy}") from None


# --- end ---


class Args(Settings):
    """Multi-task SAC on Meta-World. Steps are summed over all environments. The defaults are `--preset fast`'s on MT10."""

    benchmark: Text = "mt10"  # mt1, mt10, mt25, mt50, or the name of one task
    preset: Literal["fast", "plain", "reference"] = "fast"  # tuned for a CPU; with no hand-made aids; or as published
    total_timesteps: Count = 350_000  # the budget, rounded up to whole rounds; raising it extends a finished run
    episode_length: Horizon = 125  # steps in a training episode
    envs_per_task: Many = 2  # a round has this many episodes for each task, on average
    eval_every: CountOrZero = 100_000  # steps between evaluations; 0 for none but the final one
    eval_goals: GoalCount = 2  # goals per task in those evaluations
    # --- shared: flags ---
    tasks: Annotated[tuple[Text, ...], Field(max_length=64)] = ()  # one task, or a custom set in place of the benchmark's
    config: Text | None = None  # a JSON file of settings; it overrides the preset, and flags override it
    init_from: Text | None = None  # a run folder whose networks this run starts from; tasks are matched by name
    seed: Seed = 1  # the training seed
    goal_seed: Seed = 42  # selects each task's 50 goals, as the seed of Meta-World's benchmark classes does
    train_goals: GoalCount | Literal["fresh"] = 50  # how many of each task's goals to train on, or a new one each time
    reward_function_version: Literal["v2", "v1", "sparse"] = "v2"  # Meta-World's rewards, or 10 for each successful step
    final_eval_goals: GoalCount = 50  # goals per task in the final evaluation
    eval_episode_length: Horizon = 500  # steps in an evaluation episode
    exp_name: Text = Path(__file__).stem  # the experiment's name
    run_dir: Text | None = None  # the run's folder, by default a new one under runs/; a run that is there resumes
    checkpoint_seconds: NonNegative = 60.0  # time between checkpoints
    num_workers: Annotated[Integer, Field(ge=0, le=1024)] | None = None  # cores for simulation; by default the spare ones
    torch_threads: Many = 1  # threads for learning on the CPU; runs repeat bit for bit only with 1
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d\d?)?)$")] = "auto"  # auto, cpu, cuda or cuda:N
    compile: bool = False  # compile the losses, and on a GPU replay each update as a CUDA graph
    amp: bool = False  # run the networks in bfloat16 while learning
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: Text = "cleanmeta"  # the Weights & Biases project
    wandb_entity: Text | None = None  # the Weights & Biases team
    # --- end ---

    # Data
    features: Literal["relative", "raw"] = "relative"  # scaled relative positions and movements, or the observation
    whiten: bool = False  # decorrelate the features, by the statistics of all that was collected
    action_repeat: Horizon = 3  # steps for which each action is held
    noise_correlation: Fraction = 0.5  # correlation between the exploration noise of consecutive actions
    focus: NonNegative = 12.0  # a task's share of episodes and batches is 1 + focus * its failure rate; 0 for equal shares
    borrow: Fraction = 0.4  # chance that an episode of an unsolved task opens with another task's behaviour
    rescue: bool = True  # use the success flag: perturb the actions of stalled tasks, and give each success a bonus
    elite: Fraction = 0.02  # this share of a task's episodes, the best by return, fills a quarter of its rows; 0 for none
    buffer_size: Count = 4_000_000  # steps that the replay buffer holds
    learning_starts: CountOrZero = 3_000  # steps before the first update; at least one round

    # Networks
    network: Literal["layernorm", "garage"] = "layernorm"  # LayerNorm, or garage's Xavier layers and clipped log std
    actor_width: Width = 128  # units in each hidden layer of the actor
    critic_width: Width = 256  # units in each hidden layer of a critic
    hidden_layers: Few = 2  # hidden layers in every network
    num_critics: Few = 1  # critics in the ensemble

    # Updates
    reward_power: Annotated[Fraction, Field(ge=0.1)] = 0.5  # below 1, it magnifies the faint rewards before a grasp
    reward_scaling: Literal["return", "std"] = "return"  # per task, by its largest return or its rewards' running std
    gamma: Discount = 0.98  # the discount per environment step
    n_step: Horizon = 2  # actions between a state and the one that its target bootstraps from
    batch_size: Annotated[Count, Field(le=250_000)] = 320  # transitions in a batch, over all tasks
    steps_per_update: Annotated[float, Field(ge=1e-3)] = 60.0  # environment steps for each critic update
    policy_frequency: Count = 1  # critic updates for each update of the actor, the temperatures and the target critics
    tau: Fraction = 0.05  # how far the target critics move at each of their updates
    average_over: Count = 50  # the saved and scored policy is a moving average of the actor over this many of its updates
    policy_lr: Positive = 2e-3  # the learning rate of the actor and the temperatures
    q_lr: Positive = 2e-3  # the learning rate of the critics
    weight_decay: Fraction = 0.01  # AdamW's weight decay
    alpha: Positive = 0.01  # every task's first temperature
    autotune: bool = True  # learn the temperatures
    target_entropy: Annotated[float, Field(ge=-100, le=2.77)] = -2.0  # the policy entropy that the temperatures aim for
    frozen_rounds: CountOrZero = 5  # with --init-from, rounds for which the actor stays frozen
    anchor_rounds: CountOrZero = 10  # with --init-from, rounds in which the penalty towards the parent's actions halves


METHOD_SETTINGS: list[str] = []  # those that choose among a script's methods; reports name them
NETWORK_SETTINGS = ["features", "whiten", "action_repeat", "network", "actor_width", "critic_width", "hidden_layers"]
NETWORK_SETTINGS += ["num_critics", "reward_scaling"]  # a warm start takes all these from its parent


def preset_settings(args: Args, num_tasks: int) -> Record:
    """What a preset changes from the defaults above."""
    no_aids: Record = dict(episode_length=500, features="raw", action_repeat=1, noise_correlation=0.0, focus=0.0)
    no_aids |= dict(borrow=0.0, rescue=False, elite=0.0, reward_power=1.0, average_over=1)
    if args.preset == "reference":  # garage's MT-SAC
        settings = no_aids | dict(total_timesteps=2_000_000 * num_tasks, eval_every=40_000 * num_tasks, eval_goals=5)
        settings |= dict(buffer_size=100_000 * num_tasks, learning_starts=150 * num_tasks, reward_scaling="std")
        settings |= dict(network="garage", actor_width=400, critic_width=400, hidden_layers=3, num_critics=2)
        settings |= dict(gamma=0.99, n_step=1, batch_size=128 * num_tasks, steps_per_update=num_tasks, tau=0.005)
        return settings | dict(policy_lr=3e-4, q_lr=3e-4, weight_decay=0.0, alpha=1.0, target_entropy=-4.0)
    many_tasks = num_tasks > 10
    settings = {} if many_tasks else dict(envs_per_task=math.ceil(20 / num_tasks), eval_goals=math.ceil(20 / num_tasks))
    if many_tasks or args.preset == "plain":  # longer runs, with gentler updates
        settings |= dict(learning_starts=7_500, reward_power=1.0, gamma=0.99, batch_size=250, steps_per_update=40)
        settings |= dict(elite=0.0, policy_frequency=2, tau=0.02, policy_lr=1e-3, q_lr=1e-3)
    if many_tasks:
        settings |= dict(total_timesteps=3_600_000, episode_length=150, eval_every=500_000)
        settings |= dict(actor_width=256, batch_size=384, steps_per_update=50, average_over=200)
    if args.preset == "plain":  # the published environment and evaluation, with a learner sized for a CPU
        settings |= no_aids | dict(total_timesteps=2_000_000, eval_every=200_000, whiten=True, n_step=5)
        if many_tasks:
            settings |= dict(total_timesteps=6_000_000, envs_per_task=1, eval_every=1_000_000, batch_size=400)
    return settings


def make_env(task: str, args: Args) -> gymnasium.Env:
    """The problem: training, evaluation and every tool play this. Wrap it, or return a stock Meta-World environment."""
    return lean_env(task, args.reward_function_version)


def training_env(task: str, args: Args) -> gymnasium.Env:
    """The place for wrappers that only training should see, such as reward shaping or randomised dynamics."""
    return make_env(task, args)


# Features. They are hand-made, and so part of the method.

HAND, GRIPPER, ITEM, ITEM_QUAT, SECOND_ITEM = slice(0, 3), slice(3, 4), slice(4, 7), slice(7, 11), slice(11, 14)
PREVIOUS_FRAME, GOAL = slice(18, 36), slice(36, 39)


def extract_features(obs: ndarray, kind: str) -> ndarray:
    """(batch, observation) to (batch, features). A grasp turns on centimetres, which raw observations show as 0.01."""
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
    return np.hstack([np.hstack(features).clip(-10, 10), obs[:, GOAL.stop :]])  # then whatever a wrapper has appended


def count_features(args: Args) -> int:
    return extract_features(np.zeros((1, observation_size(args))), args.features).shape[1]


# --- shared: whitening ---
class Whitening(nn.Module):
    """Decorrelates features (ZCA), and adds a close-up, tanh(3z). It brings out the small difference between two frames."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.moments = nn.Buffer(torch.zeros(size + 1, size, dtype=torch.float64))  # means of products, then means
        self.mean, self.matrix = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.eye(size))

    def track(self, features: Tensor) -> None:
        rows = features.flatten(0, -2).to(self.moments)
        self.count.add_(len(rows))
        self.moments.lerp_(F.pad(rows, (0, 1), value=1).T @ rows / len(rows), len(rows) / self.count)
        products, mean = self.moments[:-1], self.moments[-1]
        variances, axes = torch.linalg.eigh(products - mean.outer(mean))
        matrix = axes * (variances + 1e-6).rsqrt() @ axes.T  # some features never vary
        self.mean[:], self.matrix[:] = mean, F.hardshrink(matrix, 1e-4)  # tiny entries would cause slow denormal numbers

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast("cuda" if features.is_cuda else "cpu", enabled=False):  # bfloat16 would lose that difference
            white = ((features - self.mean) @ self.matrix).clamp(-5, 5)
        return torch.cat([white, (3 * white).tanh()], -1)


# --- end ---

# Networks. Their `obs` is the output of `extract_features`.


def mlp(inputs: int, width: int, outputs: int, args: Args) -> nn.Sequential:
    layers: list = []
    for fan_in in [inputs] + [width] * (args.hidden_layers - 1):
        norm = nn.LayerNorm(width) if args.network == "layernorm" else nn.Identity()
        layers += [nn.Linear(fan_in, width), norm, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def initialise(network: nn.Module, weight_init: Callable) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            weight_init(layer.weight)
            nn.init.zeros_(layer.bias)


class TaskConditioned(nn.Module):
    """A network that sees the features and the task's one-hot, doubled beside scaled features lest they drown it."""

    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__()
        features, scale = count_features(args), 2 if args.features == "relative" or args.whiten else 1
        self.codes = nn.Buffer(scale * torch.eye(num_tasks), persistent=False)
        self.whitening: Any = Whitening(features) if args.whiten else nn.Identity()
        self.input_size = features * (2 if args.whiten else 1) + num_tasks


class Actor(TaskConditioned):
    """A Gaussian squashed by tanh. Every action, in training and in evaluation, comes from `sample`."""

    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__(num_tasks, args)
        self.net = mlp(self.input_size, args.actor_width, 2 * ACTION_DIM, args)
        self.clip_log_std = args.network == "garage"
        if args.network == "garage":
            initialise(self.net, nn.init.xavier_uniform_)
        else:  # start with a mean near 0 and a std near 1
            initialise(self.net[-1], lambda weight: weight.data.mul_(0.1))

    def sample(self, obs: Tensor, task: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Actions (batch, 4) and their log-probabilities (batch,), from standard normal `noise`."""
        inputs = torch.cat([self.whitening(obs), self.codes[task]], 1)
        mean, log_std = self.net(inputs).to(obs.dtype).chunk(2, 1)
        log_std = log_std.clamp(-20, 2) if self.clip_log_std else 3.5 * (log_std + 0.5).tanh() - 1.5  # in (-5, 2)
        noise = torch.randn_like(mean) if noise is None else noise
        unsquashed = mean + log_std.exp() * noise
        log_tanh_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))
        log_prob = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - log_tanh_slope
        return unsquashed.tanh(), log_prob.sum(1)

    def forward(self, obs: Tensor, task: Tensor) -> Tensor:
        return self.sample(obs, task, noise=obs.new_zeros(len(obs), ACTION_DIM))[0]


class Critics(TaskConditioned):
    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__(num_tasks, args)
        inputs = self.input_size + ACTION_DIM
        self.nets = nn.ModuleList(mlp(inputs, args.critic_width, 1, args) for _ in range(args.num_critics))
        if args.network == "garage":
            initialise(self.nets, nn.init.xavier_normal_)

    def forward(self, obs: Tensor, task: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([self.whitening(obs), self.codes[task], action], 1)
        return torch.stack([net(inputs) for net in self.nets]).float().squeeze(2)  # (critics, batch)


def task_axis(network: str, key: str, args: Args) -> tuple[int, int] | None:
    """For --init-from: the dimension along which a tensor has an entry for each task, and the first one's index."""
    if key.endswith(".0.weight"):  # a first layer reads the one-hot
        return 1, count_features(args) * (2 if args.whiten else 1)
    return (0, 0) if network == "tasks" else None


# --- shared: episode store ---
class EpisodeStore:
    """A ring of whole episodes on the training device."""

    def __init__(self, capacity: int, shapes: Record, device: torch.device) -> None:
        self.capacity, self.count = capacity, 0  # episodes that fit, and episodes ever added
        check_memory(4 * capacity * sum(math.prod(shape) for shape in shapes.values()), device, "--buffer-size")
        self.arrays = {name: torch.empty(capacity, *shape, device=device) for name, shape in shapes.items()}

    def slots(self, first: int, end: int) -> Tensor:
        return torch.arange(first, end) % self.capacity

    def add(self, episodes: Tensors) -> None:
        """An array that `episodes` leaves out gets zeros."""
        end = self.count + len(next(iter(episodes.values())))
        for name, array in self.arrays.items():
            array[self.slots(self.count, end)] = episodes[name].to(array) if name in episodes else 0
        self.count = end


# --- end ---


class Batch(NamedTuple):
    obs: Tensor  # (batch, features)
    task: Tensor  # (batch,)
    action: Tensor  # (batch, 4)
    reward: Tensor  # (batch,) scaled, and summed with discounts up to next_obs
    discount: Tensor  # (batch,) 0 after a termination, but not at a time limit
    next_obs: Tensor  # (batch, features)


def spread(shares: ndarray, count: int, offset: float) -> ndarray:
    """`count` task indices in proportion to `shares`. The `offset`, in [0, 1), decides who gets the remainders."""
    return np.searchsorted(np.cumsum(shares)[:-1] / shares.sum(), (np.arange(count) + offset) / count, side="right")


BEST_RETURN = 9.0  # what a task's largest return is scaled to
SUCCESS_BONUS = 10.0  # what --rescue adds to the reward of a success
FAVOURED_EVERY = 4  # one row in this many comes from the task's elite or, with none, from the successes of --rescue


class Replay(EpisodeStore):
    """Episodes with their raw rewards. Scaling happens in `sample`, so old and new episodes always agree."""

    def __init__(self, num_tasks: int, args: Args, device: torch.device) -> None:
        self.args, self.length = args, math.ceil(args.episode_length / args.action_repeat)  # in actions
        self.discount = args.gamma**args.action_repeat
        self.shapes: Record = {
            "obs": (self.length + 1, count_features(args)),
            "action": (self.length, ACTION_DIM),
            "reward": (self.length,),  # the mean over the steps for which the action was held
            "success": (self.length,),
            "task": (),
            "unplayed": (),  # the actions that an early end cut off
            "terminated": (),
        }
        super().__init__(args.buffer_size // args.episode_length, self.shapes, device)
        self.stats = {"mean": torch.zeros(num_tasks), "variance": torch.ones(num_tasks)}
        self.stats["best_return"] = torch.full((num_tasks,), 5 / args.action_repeat)  # a floor, for faint rewards
        self.lookahead = torch.arange(args.n_step, device=device)
        # `plan` fills these in place: slots sorted by task, and for each row of a batch its task's part of that list.
        self.slots_by_task = torch.zeros(self.capacity, dtype=torch.long, device=device)
        self.row_task, self.row_first, self.row_count = torch.zeros(3, args.batch_size, dtype=torch.long, device=device)
        self.row_scale = torch.zeros(args.batch_size, device=device)

    def shaped(self, arrays: Tensors, index: Any = ...) -> Tensor:
        """The rewards at `index` as learning sees them. The bonus lifts success above a reward that is level."""
        rewards = arrays["reward"][index]
        if self.args.reward_power != 1:
            rewards = (10 * (rewards.abs() / 10) ** self.args.reward_power).copysign(rewards)  # keeps 0 and 10
        return rewards.add(arrays["success"][index], alpha=SUCCESS_BONUS) if self.args.rescue else rewards

    def track_rewards(self, episodes: Tensors) -> None:
        """Updates the statistics that scale rewards, from new episodes."""
        rewards, tasks, lengths = self.shaped(episodes), episodes["task"].long(), self.length - episodes["unplayed"].long()
        if self.args.reward_scaling == "return":
            last_rewards = rewards.gather(1, (lengths[:, None] + torch.arange(-min(5, self.length), 0)).clamp(min=0))
            returns = [last_rewards.mean(1) / (1 - self.discount) * (1 - episodes["terminated"])]  # as if it went on so
            for step in reversed(range(self.length)):
                returns.append(torch.where(step < lengths, rewards[:, step] + self.discount * returns[-1], returns[-1]))
            self.stats["best_return"].scatter_reduce_(0, tasks, torch.stack(returns).amax(0), "amax")
            return
        for task, episode, length in zip(tasks, rewards.tolist(), lengths, strict=True):
            mean, variance = self.stats["mean"][task].item(), self.stats["variance"][task].item()
            for reward in episode[:length]:
                mean += 0.001 * (reward - mean)
                variance += 0.001 * ((reward - mean) ** 2 - variance)
            self.stats["mean"][task], self.stats["variance"][task] = mean, variance

    def reward_scales(self) -> Tensor:
        if self.args.reward_scaling == "return":
            return BEST_RETURN / self.stats["best_return"]
        return 1 / self.stats["variance"].sqrt().clamp(min=0.01)  # the floor bounds a constant reward

    def plan(self, shares: ndarray, offset: float) -> None:
        """Fixes how many rows of each batch every task gets, until the replay next changes."""
        stored = self.arrays["task"][: self.count].long().cpu()
        counts = stored.bincount(minlength=len(shares))
        tasks = torch.from_numpy(spread(shares * (counts > 0).numpy(), self.args.batch_size, offset))
        merit, favoured = self.favourites(stored, counts)
        best_first = merit.argsort(descending=True, stable=True)
        self.slots_by_task[: len(stored)] = best_first[stored[best_first].argsort(stable=True)]
        self.row_task[:], self.row_scale[:] = tasks, self.reward_scales()[tasks]
        is_favoured = (favoured[tasks] > 0) & (torch.arange(len(tasks)) % FAVOURED_EVERY == 0)
        self.row_first[:] = (counts.cumsum(0) - counts)[tasks]
        self.row_count[:] = torch.where(is_favoured, favoured[tasks], counts[tasks])

    def favourites(self, stored: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """A merit for each stored episode, and for each task how many of its best are replayed more often."""
        if self.args.elite:  # the first few grasps would be lost among thousands of failures
            return self.arrays["reward"][: len(stored)].sum(1).cpu(), counts.minimum(3 + (self.args.elite * counts).long())
        solved = self.arrays["success"][: len(stored)].amax(1).cpu() if self.args.rescue else torch.zeros(len(stored))
        return solved, stored[solved > 0].bincount(minlength=len(counts))

    def sample(self) -> Batch:
        slot = self.slots_by_task[self.row_first + torch.randint_like(self.row_count, 2**40) % self.row_count]
        length = self.length - self.arrays["unplayed"][slot].long()
        start = torch.randint_like(slot, self.length * 2**16) % length
        end = (start + self.args.n_step).minimum(length)  # a window stops at the episode's last observation
        window = start[:, None] + self.lookahead  # (batch, n_step)
        rewards = self.shaped(self.arrays, (slot[:, None], window.clamp(max=self.length - 1)))
        reward = (rewards * (window < end[:, None]) * self.discount**self.lookahead).sum(1) * self.row_scale
        discount = self.discount ** (end - start) * torch.where(end == length, 1 - self.arrays["terminated"][slot], 1)
        obs, action = self.arrays["obs"], self.arrays["action"]
        return Batch(obs[slot, start], self.row_task, action[slot, start], reward, discount, obs[slot, end])


# Losses. Each gives one value per sample, (batch,). To weight tasks, multiply it by weights[batch.task].


def scalar_critic_loss(actor: Actor, critics: Critics, targets: Critics, log_alpha: Tensor, batch: Batch) -> tuple:
    """The squared error to the soft value under the lowest target critic, and that target."""
    with torch.no_grad():
        next_action, next_log_prob = actor.sample(batch.next_obs, batch.task)
        next_value = targets(batch.next_obs, batch.task, next_action).amin(0) - log_alpha[batch.task].exp() * next_log_prob
        target = batch.reward + batch.discount * next_value
    values = critics(batch.obs, batch.task, batch.action)  # (critics, batch)
    return (values - target).square().sum(0), target


def actor_loss(actor: Actor, critics: Critics, log_alpha: Tensor, batch: Batch, target_entropy: float) -> tuple:
    """The actor's loss, the temperatures' loss, and the policy's entropy."""
    action, log_prob = actor.sample(batch.obs, batch.task)
    row_log_alpha = log_alpha[batch.task]
    policy_loss = row_log_alpha.detach().exp() * log_prob - critics(batch.obs, batch.task, action).amin(0)
    alpha_loss = -row_log_alpha * (log_prob.detach() + target_entropy)
    return policy_loss, alpha_loss, -log_prob.detach()


class Learner(nn.Module):
    """The networks, their optimisers, and the update."""

    def __init__(self, num_tasks: int, args: Args, replay: Replay, device: torch.device) -> None:
        super().__init__()
        self.args, self.replay, self.updates = args, replay, 0
        self.actor, self.critics = Actor(num_tasks, args), Critics(num_tasks, args)
        self.targets = copy.deepcopy(self.critics)
        self.critics.whitening = self.targets.whitening = self.actor.whitening
        self.log_alpha = nn.Parameter(torch.full((num_tasks,), math.log(args.alpha)))
        self.parent = copy.deepcopy(self.actor).requires_grad_(False) if args.init_from else None
        self.to(device)
        if args.average_over > 1:  # each update shakes the actor a little, and an average cancels that
            shared_buffers = {id(buffer): buffer for buffer in self.actor.buffers()}
            self.average = copy.deepcopy(self.actor, shared_buffers)
        self.actor_weights = [*self.actor.parameters()] + ([self.log_alpha] if args.autotune else [])
        graphed = args.compile and device.type == "cuda"
        adamw = functools.partial(torch.optim.AdamW, weight_decay=args.weight_decay, fused=True, capturable=graphed)
        self.critic_optimizer = adamw(self.critics.parameters(), args.q_lr)
        policy_lr = torch.tensor(args.policy_lr, device=device) if graphed else args.policy_lr
        self.actor_optimizer = adamw(self.actor.parameters(), policy_lr)
        self.actor_optimizer.add_param_group({"params": self.log_alpha, "weight_decay": 0})
        self.critic_loss = accelerated(scalar_critic_loss, args, device)
        self.actor_loss = accelerated(actor_loss, args, device)
        self.update_critics = CudaGraphed(self._update_critics) if graphed else self._update_critics
        self.update_all = CudaGraphed(self._update_all) if graphed else self._update_all
        self.anchors = torch.zeros(num_tasks, device=device)
        self.latest = torch.zeros(5, device=device)  # figures to log; read once a round, because reading waits for the GPU

    def update(self) -> None:
        if not self.updates:  # --init-from may have replaced the networks
            self.targets.load_state_dict(self.critics.state_dict())
            if self.parent:
                self.parent.load_state_dict(self.actor.state_dict())
        self.updates += 1
        update = self.update_critics if self.updates % self.args.policy_frequency else self.update_all
        update()

    def _update_critics(self) -> Batch:
        batch = self.replay.sample()
        critic_loss, target = self.critic_loss(self.actor, self.critics, self.targets, self.log_alpha, batch)
        self.critic_optimizer.zero_grad()
        critic_loss.mean().backward()
        self.critic_optimizer.step()
        self.latest[:2] = torch.stack([critic_loss / self.args.num_critics, target]).detach().mean(1)
        return batch

    def _update_all(self) -> None:
        args, batch = self.args, self._update_critics()
        losses = self.actor_loss(self.actor, self.critics, self.log_alpha, batch, args.target_entropy)
        self.latest[2:] = torch.stack(losses).detach().mean(1)
        policy_loss, alpha_loss, _ = losses
        if self.parent:  # critics that have seen only its actions cannot yet judge others
            drift = self.actor(batch.obs, batch.task) - self.parent(batch.obs, batch.task)
            policy_loss = policy_loss + self.anchors[batch.task] * drift.square().sum(1)
        self.actor_optimizer.zero_grad()
        (policy_loss + alpha_loss).mean().backward(inputs=self.actor_weights)  # skips the critics' weight gradients
        self.actor_optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_([*self.targets.parameters()], [*self.critics.parameters()], args.tau)
            if args.average_over > 1:
                torch._foreach_lerp_([*self.average.parameters()], [*self.actor.parameters()], 1 / args.average_over)

    def metrics(self) -> Record:
        tags = ("losses/qf_loss", "losses/qf_target", "losses/actor_loss", "losses/alpha_loss", "losses/entropy")
        return dict(zip(tags, self.latest.tolist(), strict=True)) | {"losses/alpha": self.log_alpha.exp().mean().item()}

    def get_extra_state(self) -> Record:  # makes state_dict() all that resuming needs
        moments = [optimizer.state_dict()["state"] for optimizer in (self.critic_optimizer, self.actor_optimizer)]
        return {"updates": self.updates, "latest": self.latest, "moments": moments}

    def set_extra_state(self, state: Record) -> None:
        self.updates, self.latest[:] = state["updates"], state["latest"]
        for optimizer, moments in zip((self.critic_optimizer, self.actor_optimizer), state["moments"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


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

    def shares(self) -> ndarray:
        return 1 + self.args.focus * (1 - self.success)

    def choose_lender(self, task: int) -> int:
        """The task whose behaviour opens an episode: its own, the best lender so far, or a new try."""
        if self.rng.random() >= self.args.borrow * (1 - self.success[task]) ** 2 or len(self.success) == 1:
            return task
        if self.rng.random() < 0.5 and self.lender_reward[task].any():
            return int(self.lender_reward[task].argmax())
        odds = self.success + 0.02
        odds[task] = 0
        return self.rng.choice(len(odds), p=odds / odds.sum())

    def plan(self, num_envs: int, length: int) -> tuple[ndarray, Tensor]:
        """A round's tasks (envs,), and whose one-hot acts at each step (length, envs). Lenders play the first 20 to 80%."""
        self.tasks = spread(self.shares(), num_envs, self.rng.random())
        self.lenders = np.array([self.choose_lender(task) for task in self.tasks])
        handovers = self.rng.uniform(0.2, 0.8, num_envs) * length
        return self.tasks, torch.tensor(np.where(np.arange(length)[:, None] < handovers, self.lenders, self.tasks))

    def detours(self, length: int) -> Tensor:
        """Perturbations (length, envs, 4) for stalled tasks. The policy corrects single-step noise, so each is held."""
        chance = np.where(self.flat_episodes >= PATIENCE, 0.7 * (1 - self.success) ** 2, 0)[self.tasks]
        pushes = np.zeros((length, len(self.tasks), ACTION_DIM), np.float32)
        for row in np.flatnonzero(self.rng.random(len(self.tasks)) < chance):
            step = int(self.rng.uniform(0.3, 0.7) * length)  # once the policy is where it gets stuck
            while step < length:
                held, pause = self.rng.integers(1, 5, 2)
                pushes[step : step + held, row, :3] = self.rng.normal(size=3)  # the gripper keeps its hold
                step += held + pause
        return torch.from_numpy(pushes)

    def record(self, envs: "VectorEnv") -> None:
        np.add.at(self.steps, self.tasks, envs.steps)
        solved = envs.succeeding if self.args.rescue else envs.solved  # noise can brush past a goal, but not stay there
        for task, lender, success, episode_return in zip(self.tasks, self.lenders, solved, envs.returns, strict=True):
            if lender == task:
                self.success[task] += 0.1 * (success - self.success[task])
                self.recent_return[task] += 0.1 * (episode_return - self.recent_return[task])
                self.flat_episodes[task] += 1
                if self.recent_return[task] > 1.05 * self.peak_return[task]:
                    self.peak_return[task], self.flat_episodes[task] = self.recent_return[task], 0
            else:
                earlier = self.lender_reward[task, lender] or episode_return
                self.lender_reward[task, lender] = (episode_return + earlier) / 2

    def arrays(self) -> Tensors:
        """Views of the state, to save from and to load into."""
        names = ["success", "lender_reward", "steps"]
        if self.args.rescue:
            names += ["recent_return", "peak_return", "flat_episodes"]
        return {name: torch.from_numpy(getattr(self, name)) for name in names}


# Training


def make_agent(weights: Record, args: Args) -> "Agent":
    actor = Actor(len(task_names(args)), args)
    actor.load_state_dict(weights["actor"])
    return Agent(actor, args)


# --- shared: warm start schedule ---
def warm_start_schedule(run: "Run", filling_steps: int) -> tuple[float, Tensor]:
    """The actor's share of its learning rate, and the weight of each task's penalty towards the parent's actions."""
    args, filling_rounds = run.args, max(math.ceil(filling_steps / run.round_steps) - 1, 0)
    rounds = max(run.env_steps // run.round_steps - filling_rounds, 0)
    thawed = np.clip((rounds + 1) / args.frozen_rounds - 1, 0, 1) if args.init_from and args.frozen_rounds else 1
    weight = 0.5 ** (rounds / args.anchor_rounds) if args.anchor_rounds else 0.0
    return float(thawed), torch.tensor([weight if name in run.parent_tasks else 0.0 for name in run.task_names])


def set_rate(group: Record, rate: float) -> None:
    """Sets an optimiser group's learning rate. A CUDA graph follows it only if it is a tensor."""
    group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


# --- end ---


def play_round(run: "Run", learner: Learner, curriculum: Curriculum) -> Tensors:
    """Plays an episode in every environment, and learns while the workers simulate. Returns those episodes."""
    args, envs, replay = run.args, run.envs, learner.replay
    task_ids, acting_tasks = curriculum.plan(run.num_envs, replay.length)
    detours = curriculum.detours(replay.length) if args.rescue else torch.zeros(replay.length)
    learning = replay.count > 0 and run.env_steps >= args.learning_starts
    if learning:
        replay.plan(curriculum.shares(), run.rng.random())
    episodes = {name: np.zeros((run.num_envs, *shape), np.float32) for name, shape in replay.shapes.items()}
    episodes["obs"][:, 0] = extract_features(run.start_episodes(task_ids), args.features)
    noise = torch.randn(run.num_envs, ACTION_DIM, device=run.device)
    for step in range(replay.length):
        noise = args.noise_correlation * noise + math.sqrt(1 - args.noise_correlation**2) * torch.randn_like(noise)
        obs = torch.tensor(episodes["obs"][:, step], device=run.device)
        with torch.no_grad():
            action = learner.actor.sample(obs, acting_tasks[step], noise)[0].cpu()
        episodes["action"][:, step] = (action + detours[step]).clamp(-1, 1).numpy()
        episodes["unplayed"][envs.steps_left == 0] += 1
        envs.step_async(episodes["action"][:, step])
        if learning:
            for _ in updates_due(run, args.steps_per_update):
                learner.update()
        next_obs, episodes["reward"][:, step] = envs.step_wait()
        episodes["obs"][:, step + 1] = extract_features(next_obs, args.features)
        episodes["success"][:, step] = envs.succeeding
    episodes["task"][:], episodes["terminated"][:] = task_ids, envs.terminated
    return tree_map_only(ndarray, torch.from_numpy, episodes)


def train(args: Args) -> Record:
    """Trains or resumes one run, and returns the content of its result.json."""
    args = settle(args)
    with Run(args) as run:
        if args.buffer_size < run.round_steps:
            raise Refusal(f"--buffer-size must hold one round of episodes: raise it to {run.round_steps} or more")
        if args.batch_size < run.num_tasks:
            raise Refusal(f"--batch-size must have a row for each task: raise it to {run.num_tasks} or more")
        replay = Replay(run.num_tasks, args, run.device)
        learner = Learner(run.num_tasks, args, replay, run.device)
        curriculum = Curriculum(run.num_tasks, args, run.rng)
        run.keep(learner=learner, statistics=replay.stats | curriculum.arrays(), replay=ReplayFiles(replay))  # for resuming
        tasks = replay.stats | {"log_alpha": learner.log_alpha, "success": curriculum.arrays()["success"]}
        policy = learner.average if args.average_over > 1 else learner.actor

        for envs in run.rounds(actor=policy, critics=learner.critics, tasks=tasks):  # evaluates and saves when due
            if not run.env_steps:  # --init-from may have replaced the policy
                learner.actor.load_state_dict(policy.state_dict())
            thawed, learner.anchors[:] = warm_start_schedule(run, args.learning_starts)
            for group in learner.actor_optimizer.param_groups:
                set_rate(group, thawed * args.policy_lr)
            episodes = play_round(run, learner, curriculum)
            replay.add(episodes)
            replay.track_rewards(episodes)
            curriculum.record(envs)
            if args.whiten and thawed == 1:  # new statistics would change a frozen policy
                played = torch.arange(replay.length + 1)[:, None] <= replay.length - episodes["unplayed"]  # (steps, envs)
                learner.actor.whitening.track(episodes["obs"].transpose(0, 1)[played])
            run.log({f"steps/{name}": curriculum.steps[task] for task, name in enumerate(run.task_names)})
            run.log(learner.metrics() if learner.updates else {})
    return run.result


# ==================== Below this line is plumbing, the same in every script. `make sync` copies it. ====================

# --- shared: settings ---
ACTION_DIM = 4
EVAL_ROWS, GOALS_FOR_RETURNS = 50, 5
EnvBuilder = Callable[[str, Args], gymnasium.Env]
# These may differ when a run resumes, because they do not change what it learns.
RESULT_SETTINGS = {"total_timesteps", "final_eval_goals", "eval_episode_length", "protocol"}
FREE_SETTINGS = RESULT_SETTINGS | {"config", "run_dir", "exp_name", "checkpoint_seconds", "eval_every", "eval_goals"}
FREE_SETTINGS |= {"device", "compile", "num_workers", "torch_threads", "track", "wandb_project_name", "wandb_entity"}


class Refusal(Exception):
    """Bad input, found before any training. Exit code 2."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked(settings: Record, remedy: str = "see --help") -> Record:
    """These settings alone, as the types that `Args` declares. A config.json's record of its run is left out."""
    settings = {name: value for name, value in settings.items() if name != "run"}
    return Args(remedy, **settings).model_dump(exclude_unset=True)  # type: ignore[misc]


def with_preset(settings: Record) -> Args:
    args = Args(**settings)
    return Args(**preset_settings(args, len(task_names(args))) | settings)


def settle(args: Args, default_preset: bool = False) -> Args:
    """Fills in what `args` was not given: from --config, else from the run in --run-dir, else from the preset."""
    from_file = read_json(Path(args.config).expanduser()) if args.config else {}
    given = choose_tasks(checked(from_file, "correct the file, or run benchmark/upgrade.py if it is an older run's"))
    given |= choose_tasks(checked(args.model_dump(exclude_unset=True)))
    folder = Path(given.get("run_dir") or "").expanduser()
    if given.get("run_dir") and (folder / CONFIG).exists():
        own = own_settings(folder)
        if has_trained(folder) or all(given[name] == own[name] for name in given.keys() - FREE_SETTINGS):
            return Args(**own | given)  # but a run that never reached a checkpoint gives way to another
    given = choose_tasks({"benchmark": args.benchmark} | given)
    if given.get("init_from"):
        given = parent_settings(given) | given
    return with_preset(given) if default_preset or "preset" in given else Args(**given)


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Reads flags with tyro, after respelling `--tasks a,b` as `--tasks a b`, and `--amp=False` as `--no-amp`."""
    defaults, name = dict(Args()), ""
    typed: dict[str, list[str]] = {name: []}  # each setting's words
    for word in sys.argv[1:] if argv is None else argv:
        values = [word]
        if word.startswith("--") or word == "-h":
            option, *values = word.split("=", 1)
            name = option.lstrip("-").replace("-", "_").removeprefix("no_")
            typed[name] = [option]
        if isinstance(defaults.get(name), tuple):
            values = re.findall(r"[^\s,\[\]()'\"]+", "".join(values))
        typed[name] += values
        if values and isinstance(defaults.get(name), bool):
            typed[name] = [flag(name if checked({name: values[0]})[name] else f"no_{name}")]
    parsed = tyro.cli(Args, args=[word for words in typed.values() for word in words])
    return settle(Args(**parsed.model_dump(include=set(typed))), default_preset=True)


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name[5:] or 0)  # after "cuda:"
    if index >= torch.cuda.device_count():
        raise Refusal(f"--device {name} is missing; use --device cpu, or a CUDA build of PyTorch")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def accelerated(loss: Callable, args: Args, device: torch.device) -> Callable:
    if args.amp:  # a CUDA graph cannot hold autocast's cache
        loss = torch.autocast(device.type, torch.bfloat16, cache_enabled=False)(loss)
    return torch.compile(loss, fullgraph=True, dynamic=False) if args.compile else loss


# --- shared: storage and updates on a device ---
def check_memory(nbytes: int, device: torch.device, remedy: str) -> None:
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else psutil.virtual_memory().total
    if nbytes > memory:
        raise Refusal(f"storage needs {nbytes / 1e9:,.1f} GB, but memory on {device} is {memory / 1e9:.1f} GB; lower {remedy}")


class CudaGraphed:
    """Runs `update` a few times, then records its kernels and replays them. Its inputs must change only in place."""

    def __init__(self, update: Callable) -> None:
        self.update, self.calls = update, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self) -> None:
        self.calls += 1
        if self.calls <= 3:  # compiles, and allocates the optimisers' state
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.update()
            return torch.cuda.current_stream().wait_stream(self.stream)
        if self.calls == 4:
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.update()
        self.graph.replay()


# --- shared: lean environment ---
PHYSICS = mujoco.mjtState.mjSTATE_INTEGRATION
PARAMETERS = [name for name in dir(mujoco.MjModel) if re.match("(body|geom|jnt|dof|actuator|eq|pair)_", name)]
physical_parameters = attrgetter(*PARAMETERS, *(f"opt.{name}" for name in dir(mujoco.MjOption) if name[0] != "_"))
SETTLED_PHYSICS: dict[int, ndarray] = {}  # a memo for `_reset_hand`


def scalar_tolerance(x: float, bounds: Sequence[float] = (0, 0), margin: float = 0, sigmoid: str = "gaussian") -> float:
    """Meta-World's `tolerance`, for the two sigmoids that its tasks use."""
    distance = max(bounds[0] - float(x), float(x) - bounds[1])
    if distance <= 0 or margin == 0:
        return float(distance <= 0)
    squared = (distance / float(margin)) ** 2
    return 1 / (9 * squared + 1) if sigmoid == "long_tail" else 0.1**squared


def rotation_from_matrix(matrix: ndarray) -> SimpleNamespace:
    """Stands in for scipy's `Rotation.from_matrix`, with its choice of sign and its x, y, z, w order."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = matrix.tolist()
    trace = xx + yy + zz
    quat = (
        (1 - trace + 2 * xx, yx + xy, zx + xz, zy - yz),
        (xy + yx, 1 - trace + 2 * yy, zy + yz, xz - zx),
        (xz + zx, yz + zy, 1 - trace + 2 * zz, yx - xy),
        (zy - yz, xz - zx, yx - xy, 1 + trace),
    )[[xx, yy, zz, trace].index(max(xx, yy, zz, trace))]
    return SimpleNamespace(as_quat=lambda: np.array(quat) / math.hypot(*quat))


@functools.cache
def with_fast_helpers(method: Any) -> Any:
    """A copy of a method of Meta-World's that calls quicker helpers. The metaworld package stays as it is."""
    linalg = SimpleNamespace(norm=lambda x, ord=2: np.float64(math.sqrt(np.asarray(x).dot(x))))
    numpy = SimpleNamespace(**vars(np) | {"linalg": linalg, "hstack": functools.partial(np.concatenate, axis=None)})
    rewards = SimpleNamespace(**vars(metaworld.utils.reward_utils) | {"tolerance": scalar_tolerance})
    rotation = SimpleNamespace(from_matrix=rotation_from_matrix)
    helpers = {"np": numpy, "reward_utils": rewards, "Rotation": rotation, "tolerance": scalar_tolerance}
    owner = method.__globals__[method.__qualname__.split(".")[0]]
    if method.__name__ == "compute_reward" and hasattr(owner, "_reward_pos"):  # which it calls by the name of its class
        helpers[owner.__name__] = type("Fast", (owner,), {"_reward_pos": with_fast_helpers(owner._reward_pos)})
    return FunctionType(method.__code__, method.__globals__ | helpers, None, method.__defaults__, method.__closure__)


@functools.cache
def load_model(path: str) -> mujoco.MjModel:
    """Leaves out what only a camera sees, and the faces of the wrist's meshes. Collisions use only their convex hulls."""
    spec = mujoco.MjSpec.from_file(path)
    delete = getattr(spec, "delete", lambda item: item.delete())  # the second is MuJoCo 3.3.0's
    first_massive, last_massive = spec.compiler.inertiagrouprange
    for geom in spec.geoms:
        geom.material = ""
        if not (geom.name or geom.contype or geom.conaffinity or first_massive <= geom.group <= last_massive):
            delete(geom)
    used_meshes = {geom.meshname for geom in spec.geoms}
    for asset in [*spec.materials, *spec.textures, *(mesh for mesh in spec.meshes if mesh.name not in used_meshes)]:
        delete(asset)
    spec.memory = 2**25  # a scratch area this large is mapped apart from the heap, so only the used part takes memory
    full = spec.copy().compile()
    for mesh in [mesh for mesh in spec.meshes if mesh.file.endswith(("/eGripperBase.stl", "/l6.stl"))]:
        triangles = np.fromfile(Path(spec.modelfiledir, spec.meshdir, mesh.file), "3f4, (3, 3)f4, u2", offset=84)["f1"]
        faces = full.mesh_face[full.mesh(mesh.name).faceadr[0] :][: len(triangles)]
        _, distinct = np.unique(faces, return_index=True)  # the vertices in MuJoCo's order, so that the hull is the same
        mesh.file, mesh.uservert = "", triangles.reshape(-1, 3)[distinct].ravel()
    model = spec.compile()
    for name in filter(re.compile("(body|geom|dof|mesh)_(?!face|bvh|path)").match, dir(model)):
        getattr(model, name)[:] = getattr(full, name)  # MuJoCo has centred each hull anew, which would change the rounding
    model.bvh_aabb[:] = full.bvh_aabb[: model.nbvh]  # the bodies' bounding boxes, and then the meshes'
    model.bvh_aabb[model.body_bvhnum.sum() :, 3:] = 9  # only rays use the latter, and any large box will do
    return model


class LeanEnv(SawyerXYZEnv):
    """Meta-World's physics, resets and rewards, without the overhead around them. `lean_env` mixes it into a task's class."""

    def _initialize_simulation(self) -> tuple:
        model = copy.copy(load_model(self.fullpath))  # its own, which a user may change freely
        data = mujoco.MjData(model)
        self.get_body_com = functools.cache(lambda name: data.body(name).xpos)  # live views, looked up once
        self.fingertips = data.site("rightEndEffector").xpos, data.site("leftEndEffector").xpos
        self.mocap = data.mocap_pos[0]
        return model, data

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple:
        self.first_pass = True  # Meta-World resets twice, and discards the physics of the first pass
        return super().reset(seed, options)

    def _reset_hand(self, steps: int = 50) -> None:
        """Settling the hand takes as long as 40 steps, so its result is kept under a hash of what it depends on."""
        if self.__dict__.pop("first_pass", False):
            return super()._reset_hand(0)
        state = np.empty(mujoco.mj_stateSize(self.model, PHYSICS))
        mujoco.mj_getState(self.model, self.data, state, PHYSICS)
        inputs = str(self), steps, self.frame_skip, self.hand_init_pos, state, *physical_parameters(self.model)
        key = hash(tuple(np.asarray(value).tobytes() for value in inputs))
        if key not in SETTLED_PHYSICS:
            if len(SETTLED_PHYSICS) > 5_000:
                SETTLED_PHYSICS.clear()
            super()._reset_hand(steps - 1)
            mujoco.mj_getState(self.model, self.data, SETTLED_PHYSICS.setdefault(key, state), PHYSICS)
        mujoco.mj_setState(self.model, self.data, SETTLED_PHYSICS[key], PHYSICS)
        super()._reset_hand(1)  # a real last step fills in positions and contacts

    tcp_center = property(lambda self: (self.fingertips[0] + self.fingertips[1]) / 2.0)

    def touching_object(self, object_geom_id: int) -> bool:
        force = {self.data.geom(pad).id: 0.0 for pad in ("leftpad_geom", "rightpad_geom")}
        for pair, address in zip(self.data.contact.geom.tolist(), self.data.contact.efc_address.tolist(), strict=True):
            if object_geom_id in pair and (other := sum(pair) - object_geom_id) in force:
                force[other] += self.data.efc_force[address]
        return min(force.values()) > 0

    def _get_curr_obs_combined_no_goal(self) -> ndarray:
        positions, quats = self._get_pos_objects(), self._get_quat_objects()
        gap = math.dist(self.get_body_com("leftclaw").tolist(), self.get_body_com("rightclaw").tolist())
        second_object = (positions[3:], quats[4:]) if len(positions) > 3 else (np.zeros(7),)
        return np.concatenate((self.get_body_com("hand"), [min(gap / 0.1, 1.0)], positions[:3], quats[:4], *second_object))

    def set_xyz_action(self, action: ndarray) -> None:
        movement = action.clip(-1, 1) if max(map(abs, action.tolist())) > 1 else action  # quicker to test than to do
        np.minimum(np.maximum(self.mocap + movement * self.action_scale, self.mocap_low), self.mocap_high, out=self.mocap)

    def step(self, action: ndarray) -> tuple:
        self.set_xyz_action(np.asarray(action[:3]))
        self._step_mujoco_simulation([action[3], -action[3]], self.frame_skip)
        mujoco.mj_forward(self.model, self.data)
        self.curr_path_length += 1
        obs = np.minimum(np.maximum(self._get_obs(), self.sawyer_observation_space.low), self.sawyer_observation_space.high)
        reward, info = self.evaluate_state(obs, action)
        if self.rewards == "sparse":
            reward = 10.0 if info["success"] else 0.0
        return obs, reward, False, self.curr_path_length >= self.max_path_length, info


def lean_env(task: str | type[SawyerXYZEnv], reward_function_version: str = "v2") -> gymnasium.Env:
    """The environment of a Meta-World task, given by its name, or as a subclass of its class."""
    task_class = metaworld.ALL_V3_ENVIRONMENTS[task] if isinstance(task, str) else task
    slow = [task_class.compute_reward, task_class._gripper_caging_reward, task_class._get_quat_objects, task_class._get_obs]
    fast = {method.__name__: with_fast_helpers(method) for method in slow if method.__module__.startswith("metaworld.")}
    env = type(task_class.__name__, (task_class, LeanEnv), fast)()
    env.rewards, env.reward_function_version = reward_function_version, "v1" if reward_function_version == "v1" else "v2"
    env.observation_space.low[36:39], env.observation_space.high[36:39] = -2, 2  # Meta-World's 0 to 0 would not hold the goal
    return env


# --- shared: goals and checks ---
def build_env(builder: EnvBuilder, task: str, args: Args) -> Any:
    """Calls `make_env` or `training_env`. A name that it does not know gets a hint, if just one task is near."""
    try:
        env: Any = builder(task, args)
    except KeyError as error:
        if error.args != (task,):
            raise
        stem = re.sub(r"^(meta-?world|mw|sawyer)-|(-(v\d|goal|observable|hidden))+$", "", re.sub(r"[\W_]+", "-", task.lower()))
        known = {name.removesuffix("-v3"): name for name in [*SUITES, *metaworld.ALL_V3_ENVIRONMENTS]}
        close = [stem] if stem in known else difflib.get_close_matches(stem, known, cutoff=0.9)
        remedy = f"did you mean {known[close[0]]!r}?" if len(close) == 1 else f"this script has {', '.join(known.values())}"
        raise Refusal(f"unknown task or benchmark {task!r:.80}; {remedy}") from None
    is_metaworld = isinstance(getattr(env, "unwrapped", None), SawyerXYZEnv)
    if not is_metaworld or not isinstance(env.observation_space, Box) or env.action_space.shape != (ACTION_DIM,):
        raise Refusal(f"{builder.__name__} must give a Meta-World task with observations in a Box and 4 actions, not {env}")
    env.unwrapped.observation_space.low[36:39], env.unwrapped.observation_space.high[36:39] = -2, 2  # as in `lean_env`
    return env


def observation_size(args: Args) -> int:
    with build_env(make_env, task_names(args)[0], args) as env:
        size = math.prod(env.observation_space.shape)
    if size < 39 and args.features != "raw":
        raise Refusal(f"--features {args.features} needs Meta-World's 39 numbers, and {env} gives {size}; use --features raw")
    return size


def draw_goals(builder: EnvBuilder, task: str, args: Args, rng: np.random.RandomState, count: int = 50) -> ndarray:
    """The goals that Meta-World would draw next from `rng`, (count, 3 or 6)."""
    with build_env(builder, task, args) as wrapped:
        env, goals = wrapped.unwrapped, []
        drawer = SimpleNamespace(**vars(env) | {"np_random": rng, "seeded_rand_vec": True, "_freeze_rand_vec": False})
        env._get_state_rand_vec = lambda: SawyerXYZEnv._get_state_rand_vec(drawer).copy()  # nothing else draws from `rng`
        env._reset_hand, env.init_tcp = lambda *_: None, env.tcp_center  # settling the hand changes no draw
        for _ in range(count):
            env.reset()
            goals.append(drawer._last_rand_vec)
    return np.array(goals, float)


def fingerprint(env: Any) -> bytes:
    """Differs once a new environment has been wrapped or subclassed, or has had an attribute or its physics changed."""
    plain = [x for key, x in vars(env).items() if isinstance(x, int | float | str | ndarray | Box) and key != "fullpath"]
    inner = fingerprint(env.env) if isinstance(env, gymnasium.Wrapper) else physical_parameters(env.model)
    return pickle.dumps([str(env), *vars(env), plain, inner])


def check_env(env: Any, task: str, goal: ndarray, args: Args, size: int) -> tuple:
    """Plays a few steps, and refuses what cannot give a true score. Returns the play, and whether its rewards repeat."""
    if args.reward_function_version not in ("v2", getattr(env.unwrapped, "rewards", env.unwrapped.reward_function_version)):
        raise Refusal(f"{env} ignores --reward-function-version; pass it on to lean_env, or leave the flag out")
    observations, rewards, targets = [], [], []
    for seed in 0, 1, 0:
        first_obs = start_episode(env, args, task, goal, seed)
        targets.append(np.array(env.unwrapped._target_pos))
        last_obs, reward, *_ = hold_action(env, np.array([0.5, -0.5, 1, 0.5], np.float32), repeat=3)
        observations.append([*first_obs, *last_obs])
        rewards.append(reward)
    if not np.allclose(targets[0], targets[1], atol=1e-3):
        raise Refusal(f"{env} draws its own goals; take them from `_get_state_rand_vec()`, within `_random_reset_space`")
    if len(first_obs) != size:
        raise Refusal(f"{env} gives {len(first_obs)} numbers, but the observation_space of the first task has another size")
    if observations[0] != observations[2]:
        raise Refusal(f"observations of {env} depend on earlier episodes; normalise with --whiten, and use self.np_random")
    return np.round([*observations[0], rewards[0]], 5).tobytes(), rewards[0] == rewards[2]


def check_problem(args: Args, goals: dict[str, ndarray]) -> Record:
    """Checks each environment that differs from the benchmark's, and returns what config.json says about them."""
    about: Record = {"environment": None, "training_environment": None, "repeatable": True}
    digest = sha256()
    for task in goals:
        members = vars(metaworld.ALL_V3_ENVIRONMENTS.get(task, LeanEnv)).values()
        is_stock = all(member.__module__.startswith("metaworld.") for member in members if callable(member))
        marks = [fingerprint(lean_env(task, args.reward_function_version)) if is_stock else b""]
        for key, builder in [("environment", make_env), ("training_environment", training_env)]:
            with build_env(builder, task, args) as env:
                marks.append(fingerprint(env))
                if marks[-1] != marks[-2]:
                    play, is_repeatable = check_env(env, task, goals[task][0], args, observation_size(args))
                    about |= {key: f"changed {env}", "repeatable": about["repeatable"] and is_repeatable}
                    digest.update(marks[-1] + play if builder is make_env else b"")
    return about | {"environment_sha256": about["environment"] and digest.hexdigest()}


# --- shared: vector environment ---
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]
POOL_SIZE = 20  # a process keeps idle environments for later rounds, while it has no more than this in all
Start = tuple[str, ndarray, int]  # an episode's task, goal and seed


def start_episode(env: Any, args: Args, task: str, goal: ndarray, seed: int) -> ndarray:
    _ = env.unwrapped.sawyer_observation_space  # `set_task` deletes this cached property, and fails if it is not cached
    data = {"env_cls": SawyerXYZEnv, "rand_vec": goal, "partially_observable": not getattr(args, "show_goal", True)}
    env.get_wrapper_attr("set_task")(metaworld.Task(task, pickle.dumps(data)))
    env.unwrapped.np_random = np.random.default_rng(seed)  # Meta-World ignores reset's seed
    obs, _ = env.reset(seed=seed)
    if not np.array_equal(env.unwrapped._last_rand_vec, goal):
        raise Refusal(f"{env} draws its own goals; remove the wrapper that does, or call `_get_state_rand_vec()` for them")
    return obs.ravel()


def hold_action(env: gymnasium.Env, action: ndarray, repeat: int) -> tuple:
    """The last observation, the summed reward, any success, the steps played, both ends, and the CPU time taken."""
    started, total_reward = time.thread_time(), 0.0
    steps, success, terminated, truncated = 0, False, False, False
    while steps < repeat and not (terminated or truncated):
        obs, reward, terminated, truncated, info = env.step(action.copy())
        if "success" not in info:
            raise Refusal(f'{env} gives no info["success"], which is what the score counts; pass it on in `step`')
        steps += 1
        total_reward += float(reward)
        success = success or bool(info["success"])
    return obs.ravel().tolist(), total_reward, success, steps, bool(terminated), bool(truncated), time.thread_time() - started


class Simulator:
    """The rows that one process plays, by their numbers. Each is an ordinary Gymnasium environment."""

    def __init__(self, make_env: EnvBuilder, training_env: EnvBuilder, args: Args) -> None:
        self.builders, self.args, self.share = {False: make_env, True: training_env}, args, slice(None)
        self.pool: dict[tuple, Any] = {}  # by task, purpose and number; the stalest first

    def start(self, starts: dict[int, Start], training: bool) -> dict:
        tasks = [task for task, _, _ in starts.values()][self.share]
        keys = [(task, training, tasks[:place].count(task)) for place, task in enumerate(tasks)]
        idle = [key for key in self.pool if key not in keys]
        for key in idle[: max(len(idle) + len(keys) - POOL_SIZE, 0)]:
            self.pool.pop(key).close()
        for key in keys:
            self.pool[key] = self.pool.pop(key, None) or build_env(self.builders[training], key[0], self.args)
        self.rows = dict(zip(list(starts)[self.share], keys, strict=True))
        return self.restart(starts)

    def restart(self, starts: dict[int, Start]) -> dict:
        return {row: start_episode(self.pool[key], self.args, *starts[row]) for row, key in self.rows.items() if row in starts}

    def step(self, actions: ndarray, repeats: list[int]) -> dict:
        return {row: hold_action(self.pool[key], actions[row], repeats[row]) for row, key in self.rows.items() if repeats[row]}

    def serve(self, pipe: Any, parents_pipes: list, parents_make_env: EnvBuilder) -> None:
        """A worker's life. If its environment raises, it prints the traceback and dies, and the main process notices."""
        if parents_make_env is not make_env:  # a spawned worker imports the script anew
            sys.exit("a worker imports another make_env; replace it outside the __main__ guard, or use --num-workers 0")
        for number in STOP_SIGNALS:  # terminals and Slurm signal every process; the main one decides when to stop
            signal.signal(number, signal.SIG_IGN)
        for inherited in parents_pipes:  # so that the main process's death reads as the end of the pipe
            inherited.close()
        np.random.seed()  # forked workers would all draw the same numbers
        with closing(self), suppress(EOFError, ConnectionError):
            while True:
                call = pipe.recv()
                pipe.send(call(self))

    def close(self) -> None:
        for env in self.pool.values():
            env.close()


class VectorEnv:
    """Episodes in lockstep, each row on any task and goal. Workers step them while the caller learns."""

    def __init__(self, simulator: Simulator, num_workers: int, poll: Callable = lambda: None) -> None:
        self.simulator, self.poll = simulator, poll
        self.env_steps, self.waited_seconds = 0, 0.0
        self.workers: dict = {}  # the processes, by our end of their pipes
        context: Any = mp.get_context("fork" if sys.platform == "linux" and mp.get_start_method(True) != "spawn" else "spawn")
        count = num_workers + 1 if num_workers > 0 else 0  # one more takes the caller's core whenever the caller waits
        for index in range(count):
            simulator.share = slice(index, None, count)
            ours, theirs = context.Pipe()
            worker = context.Process(target=simulator.serve, args=(theirs, [*self.workers, ours], make_env), daemon=True)
            self.workers[ours] = worker
            gc.freeze()  # or each collection would copy the memory that forked workers share
            worker.start()
            theirs.close()

    def start(self, starts: list[Start], horizon: int, repeat: int = 1, training: bool = False) -> ndarray:
        """Returns the first observations."""
        self.send("start", dict(enumerate(starts)), training)
        self.obs = np.array([obs for _, obs in sorted(self.receive().items())], float)
        self.repeat, self.steps_left = repeat, np.full(len(starts), horizon)
        self.steps, self.returns = np.zeros(len(starts), int), np.zeros(len(starts))
        self.solved, self.succeeding, self.terminated, self.truncated = np.zeros((4, len(starts)), bool)
        self.simulated_seconds = 1e-6  # not 0, because Windows' clock can miss a short round
        return self.obs.copy()

    def step_async(self, actions: ndarray | Tensor) -> None:
        """Starts holding each row's action for `repeat` steps. A row with no steps left stands still."""
        actions = actions.cpu().numpy() if isinstance(actions, Tensor) else actions.astype(np.float32)
        if not np.isfinite(actions).all():
            raise FloatingPointError("the policy's actions are non-finite, so training has diverged; lower the learning rates")
        self.repeats = np.minimum(self.steps_left, self.repeat)
        self.send("step", actions, self.repeats.tolist())

    def step_wait(self) -> tuple[ndarray, ndarray]:
        """The observations, and the mean reward while each action was held. Steps after a termination earn 0."""
        outcomes, mean_rewards = self.receive(), np.zeros(len(self.obs))
        if rows := list(outcomes):
            obs, rewards, solved, steps, terminated, truncated, seconds = map(np.array, zip(*outcomes.values(), strict=True))
            mean_rewards[rows] = rewards / np.where(terminated, self.repeats[rows], steps)
            self.obs[rows], self.succeeding[rows] = obs, solved
            self.terminated[rows], self.truncated[rows] = terminated, truncated
            self.solved[rows] |= solved
            self.returns[rows] += rewards
            self.steps[rows] += steps
            self.steps_left[rows] = np.where(terminated | truncated, 0, self.steps_left[rows] - steps)
            self.env_steps += int(steps.sum())
            self.simulated_seconds += seconds.sum()
        return self.obs.copy(), mean_rewards

    def send(self, *call: Any) -> None:
        """Takes a method of `Simulator`, by name, and its arguments. With no workers, the call waits for `receive`."""
        self.poll()
        self.call = methodcaller(*call)
        for pipe in self.workers:
            with suppress(ConnectionError):  # `receive` names a dead worker
                pipe.send(self.call)

    def receive(self) -> dict:
        started = time.perf_counter()
        replies = {} if self.workers else self.call(self.simulator)
        for pipe, worker in self.workers.items():
            while not pipe.poll(0.2):
                self.poll()
            try:
                replies |= pipe.recv()
            except (EOFError, ConnectionError):
                raise ChildProcessError(f"simulation worker {worker.pid} died") from None
        self.waited_seconds += time.perf_counter() - started
        return replies

    def close(self) -> None:
        for pipe, worker in self.workers.items():
            pipe.close()
            worker.join(10)  # while it closes its environments
            worker.kill()
        self.simulator.close()
        gc.unfreeze()


# --- shared: multi-task benchmarks ---
SUITES = {name.lower(): list(getattr(metaworld.env_dict, f"{name}_V3")) for name in ("MT10", "MT25", "MT50")}


def task_names(args: Args) -> list[str]:
    return list(args.tasks or SUITES[args.benchmark])


def choose_tasks(settings: Record) -> Record:
    """Gives a choice of --benchmark and --tasks its single spelling. `make_env` decides which names are tasks."""
    if not settings.keys() & {"benchmark", "tasks"}:
        return settings
    benchmarks, names = [*SUITES, "mt1", "mt-custom"], [settings.get("benchmark", "mt10"), *settings.get("tasks", ())]
    benchmark, *tasks = (name.lower() if name.lower() in benchmarks + SUITES["mt50"] else name for name in names)
    if benchmark in SUITES and tasks in ([], SUITES[benchmark]):
        return settings | {"benchmark": benchmark, "tasks": ()}
    tasks = tasks if benchmark in benchmarks else tasks or [benchmark]
    if not tasks or len(set(tasks)) < len(tasks) or (benchmark not in benchmarks and tasks != [benchmark]):
        raise Refusal("name a benchmark or one task in --benchmark, or list all the tasks in --tasks, each of them once")
    return settings | {"benchmark": "mt1" if len(tasks) == 1 else "mt-custom", "tasks": tuple(tasks)}


def goals_by_split(args: Args) -> Record:
    """Each task's 50 goals. A suite draws them all from one random stream; MT1 restarts it for each task."""
    stream, goals = np.random.RandomState(args.goal_seed), {}
    for task in task_names(args):
        goals[task] = draw_goals(make_env, task, args, np.random.RandomState(args.goal_seed) if args.tasks else stream)
    return {"train": goals, "test": {}}


# --- shared: multi-task evaluation ---
class Agent:
    """A deterministic policy behind `metaworld.evaluation.Agent`. It holds each action for `action_repeat` calls."""

    def __init__(self, policy: nn.Module, args: Args) -> None:
        # In float64, an action does not depend on the rest of its batch, so anyone's evaluation repeats ours.
        self.policy = policy.double().requires_grad_(False)
        self.args, self.task_names, self.observation_size = args, task_names(args), observation_size(args)
        self.steps = np.zeros(0, int)

    def reset(self, env_mask: ndarray) -> None:
        if len(env_mask) != len(self.steps):
            self.actions, self.steps = np.zeros((len(env_mask), ACTION_DIM), np.float32), np.zeros(len(env_mask), int)
        self.steps[np.asarray(env_mask, bool)] = 0

    def eval_action(self, observations: ndarray, task: str | Sequence[str] | None = None) -> ndarray:
        """Actions (batch, 4). Each row ends in its task's one-hot, unless `task` gives a name, or one for each row."""
        obs = np.asarray(observations, float).reshape(len(observations), -1)
        if task is not None:
            obs = np.hstack([obs, np.broadcast_to(task, len(obs))[:, None] == np.array(self.task_names)])
        obs, one_hots = np.hsplit(obs, [self.observation_size])
        if one_hots.shape[1] != len(self.task_names) or (np.eye(one_hots.shape[1])[one_hots.argmax(1)] != one_hots).any():
            expected = f"rows of {self.observation_size} numbers, each with a one-hot or a name among {self.task_names}"
            raise ValueError(f"expected {expected}, got shape {np.shape(observations)}; for one row, add an axis: obs[None]")
        self.reset(np.zeros(len(obs), bool))  # a batch of another size begins new episodes
        due = self.steps % self.args.action_repeat == 0
        if due.any():
            features = torch.from_numpy(extract_features(obs[due], self.args.features))
            self.actions[due] = self.policy(features, torch.from_numpy(one_hots[due].argmax(1))).numpy()
        self.steps += 1
        return self.actions.copy()

    def probe(self, history: Tensor, names: Sequence[str]) -> Tensor:
        """What a new agent does on made-up observations (steps, rows, numbers). Other code would do something else."""
        tasks = [names[int(place)] for place in np.linspace(0, len(names) - 1, history.shape[1])]
        return torch.tensor(np.array([self.eval_action(obs, tasks) for obs in history.numpy()]))


def evaluate(agent: Any, envs: VectorEnv, goals: dict[str, ndarray], num_goals: int, horizon: int) -> Record:
    """One episode on each of the first `num_goals` goals of every task. Success at any step counts."""
    names, time_limit = list(goals), horizon
    solved, returns = np.zeros((2, num_goals, len(names)))
    for batch in np.array_split(np.arange(solved.size), math.ceil(solved.size / EVAL_ROWS)):
        goal_ids, task_ids = np.divmod(batch[np.argsort(batch % len(names), stable=True)], len(names))
        tasks = [names[task] for task in task_ids]
        obs = envs.start([(task, goals[task][goal], int(goal)) for task, goal in zip(tasks, goal_ids, strict=True)], horizon)
        agent.reset(np.ones(len(obs), bool))
        while envs.steps_left.any():
            envs.step_async(agent.eval_action(obs, tasks))
            obs, _ = envs.step_wait()
            envs.steps_left[envs.solved & (goal_ids >= GOALS_FOR_RETURNS)] = 0  # only returns need whole episodes
        solved[goal_ids, task_ids], returns[goal_ids, task_ids] = envs.solved, envs.returns
        time_limit = envs.steps[envs.truncated].min(initial=time_limit)  # an environment may have a shorter one of its own
    task_returns = returns[:GOALS_FOR_RETURNS].mean(0)
    scores: Record = {"success": float(solved.mean()), "return": round(float(task_returns.mean()), 2)}
    scores["by_task"] = dict(zip(names, solved.mean(0).tolist(), strict=True))
    scores["return_by_task"] = dict(zip(names, task_returns.round(2).tolist(), strict=True))
    return scores | {"protocol": f"multi-task/{num_goals}-goals/{time_limit}-steps"}


# --- shared: run folder ---
RUN_FORMAT = 2
RUN_FILES = "script.py", "policy.pt", "evals.jsonl", "result.json", "config.json", "checkpoint.pt"
SCRIPT, POLICY, EVALS, RESULT, CONFIG, CHECKPOINT = RUN_FILES
SOURCE = Path(__file__).read_bytes()  # read now, since the file may be edited while it runs
new_agent = torch.random.fork_rng(devices=[])(make_agent)  # leaves the caller's random numbers alone


def write_atomically(path: Path, content: bytes) -> None:
    partial = Path(f"{path}.partial")
    path.parent.mkdir(exist_ok=True)
    with ExitStack() as stack:
        stack.callback(partial.unlink, missing_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        with suppress(OSError):  # the rename must outlast a power cut too; Windows cannot open a folder
            folder = os.open(path.parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            os.fsync(folder)


def write_json(path: Path, *objects: Record, indent: int | None = 2) -> None:
    write_atomically(path, "".join(json.dumps(content, indent=indent) + "\n" for content in objects).encode())


def read_json(path: Path) -> Record:
    try:
        if path.stat().st_size > 10**7:
            raise ValueError("it is over the limit of 10 MB")
        return {**json.loads(path.read_bytes())}  # from bytes, json detects UTF-16 and byte-order marks
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise Refusal(f"cannot read {path} as a JSON object ({error}); correct the path or the file") from None


def save_tensors(path: Path, content: Record) -> None:
    buffer = io.BytesIO()
    torch.save(content | {"format": RUN_FORMAT}, buffer)
    write_atomically(path, buffer.getvalue())


def load_tensors(path: Path) -> Record:
    try:
        if zipfile.ZipFile(path).testzip():  # torch.load skips the checksums
            raise ValueError("wrong checksum")
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise Refusal(f"{path} is missing or damaged ({error!s:.200}); restore it, or train in a new --run-dir") from None


def read_config(folder: Path) -> Record:
    config = read_json(folder / CONFIG)
    if not isinstance(config.get("run"), dict) or config["run"].get("format") != RUN_FORMAT:
        raise Refusal(f"{folder / CONFIG} is not of format {RUN_FORMAT}; if the run is older, use benchmark/upgrade.py on it")
    return config


def own_settings(folder: Path) -> Record:
    remedy = f"run benchmark/upgrade.py on an older run. One with other options trains on under its own {folder / SCRIPT}"
    config = read_config(folder)
    if "training_environment" not in config["run"] and Args.model_fields.keys() - config.keys():
        raise Refusal(f"{folder} lacks some of today's settings; {remedy}")
    return dict(Args()) | checked(config, remedy)


def has_trained(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CHECKPOINT, POLICY, RESULT))


def states_of(parts: Record) -> Record:
    states = {name: part if isinstance(part, dict) else part.state_dict() for name, part in parts.items()}
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), states)


def probe(weights: Record, args: Args, names: Sequence[str]) -> Tensors:
    history = torch.tensor(np.random.RandomState(0).uniform(0, 0.1, (8, 4, observation_size(args))))
    return {"obs": history, "actions": new_agent(weights, args).probe(history, names)}


def load_agent(run_dir: str | Path, **options: Any) -> Agent:
    """The policy of a run, on the CPU. It needs only config.json and policy.pt. `options` go to `make_agent`."""
    folder = Path(run_dir).expanduser()
    config, weights = read_config(folder), load_tensors(folder / POLICY)
    try:
        args = Args(**{name: config[name] for name in config.keys() & Args.model_fields.keys() - {"preset"}})
        agent, saved = new_agent(weights, args), weights.get("probe")
        if saved and not torch.allclose(agent.probe(saved["obs"], task_names(args)), saved["actions"], atol=1e-5):
            raise ValueError("its actions differ")
    except (KeyError, RuntimeError, ValueError, Refusal) as error:
        raise Refusal(f"this script does not reproduce the policy ({error!r:.150}); use --script {folder / SCRIPT}") from None
    return new_agent(weights, args, **options)


@torch.no_grad()
def load_states(parts: Record, states: Record, problem: str) -> None:
    try:
        for name, part in parts.items():
            if isinstance(part, dict):
                for key, tensor in part.items():
                    tensor.copy_(states[name][key])
            else:
                part.load_state_dict(states[name])
    except (KeyError, RuntimeError, ValueError) as error:
        raise Refusal(f"{problem} ({error!r:.200})") from None


# --- shared: warm start ---
def parent_settings(given: Record) -> Record:
    """The preset of the run of --init-from, and the settings that shape its networks."""
    parent = Path(given["init_from"]).expanduser()
    theirs = dict(load_agent(parent).args) | {"preset": read_config(parent)["preset"]}
    wanted = given if given.get("preset") in (None, theirs["preset"]) else dict(with_preset(given))
    for name in NETWORK_SETTINGS:
        if wanted.get(name, theirs[name]) != theirs[name]:
            raise Refusal(f"{flag(name)} is {theirs[name]} in {parent}, and {wanted[name]} here; use the parent's value")
    return {name: theirs[name] for name in ["preset", *NETWORK_SETTINGS]}


def inherit(networks: Record, args: Args) -> Record:
    """Starts `networks` from the parent's, and returns a record of it. A task that is new keeps its fresh weights."""
    parent = Path(str(args.init_from)).expanduser()
    config, saved = read_config(parent), load_tensors(parent / POLICY)
    names, parent_names = task_names(args), config["run"]["train_tasks"]
    places = torch.tensor([(parent_names + names).index(name) for name in names])  # among its entries, followed by ours
    shared = [name for name in names if name in parent_names]
    expected = probe(saved, args.model_copy(update={"tasks": parent_names}), shared or parent_names)
    networks = {name: networks[name] for name in networks if name in saved}
    for network, state in states_of(networks).items():
        for key, ours in state.items():
            if axis := task_axis(network, key, args):
                dim, first = axis
                before, entries, after = saved[network][key].tensor_split([first, first + len(parent_names)], dim)
                entries = torch.cat([entries, ours.narrow(dim, first, len(names))], dim)
                saved[network][key] = torch.cat([before, entries.index_select(dim, places), after], dim)
    load_states(networks, saved, f"the networks of {parent} do not fit; list the weights of single tasks in `task_axis`")
    if shared and not torch.allclose(probe(states_of(networks), args, shared)["actions"], expected["actions"], atol=1e-5):
        raise Refusal(f"the tasks of {parent} would act differently here; list the weights of single tasks in `task_axis`")
    record: Record = {"path": str(parent), "policy_sha256": sha256((parent / POLICY).read_bytes()).hexdigest()}
    facts = config | config["run"] | (read_json(parent / RESULT) if (parent / RESULT).exists() else {})
    kept = "id", "env_steps", "train_tasks", "parent", "benchmark", "goal_seed", "train_goals"
    return record | {"networks": list(networks)} | {key: facts.get(key) for key in kept}


# --- shared: off-policy learning ---
def updates_due(run: "Run", steps_per_update: float) -> Iterator[None]:
    """Yields once for each update that the step in flight earns."""
    steps_after = run.envs.env_steps + run.envs.repeats.sum()
    for _ in range(int(steps_after // steps_per_update - run.envs.env_steps // steps_per_update)):
        run.poll()
        yield


class ReplayFiles:
    """An `EpisodeStore` on disk: a row of chunks, each written once."""

    def __init__(self, store: EpisodeStore) -> None:
        self.store = store
        self.chunks: list = []  # the ranges of episodes that are on disk

    @contextmanager
    def saving(self, folder: Path, state: Record) -> Iterator[None]:
        """Writes the new episodes, and lists the chunks in `state`. Once the caller has saved that, it deletes stale ones."""
        store, oldest = self.store, self.store.count - self.store.capacity
        first = max(oldest, self.chunks[-1][1] if self.chunks else 0)
        kept = state["replay_chunks"] = [(start, end) for start, end in self.chunks if end > oldest]
        if first < store.count:
            episodes = {name: array[store.slots(first, store.count)].cpu() for name, array in store.arrays.items()}
            save_tensors(folder / f"{first}-{store.count}.pt", {"episodes": episodes})
            kept.append((first, store.count))
        yield
        for start, end in set(self.chunks) - set(kept):
            (folder / f"{start}-{end}.pt").unlink(missing_ok=True)
        self.chunks = kept

    def load(self, folder: Path, state: Record) -> None:
        self.chunks = state["replay_chunks"]
        for start, end in self.chunks:
            self.store.count = start
            self.store.add(load_tensors(folder / f"{start}-{end}.pt")["episodes"])


# --- shared: run ---
def describe_run(run: "Run") -> Record:
    args, problem = run.args, check_problem(run.args, run.goals["test"] | run.goals["train"])
    named_apart = {"benchmark", "tasks", "test_tasks", "preset", "seed", "goal_seed", "init_from", *METHOD_SETTINGS}
    usual = dict(with_preset(args.model_dump(include=named_apart)))
    versions = {name: metadata.version(name) for name in ("torch", "numpy", "gymnasium", "metaworld", "mujoco")}
    code = problem | {"sha256": sha256(SOURCE).hexdigest(), "versions": versions, "from_step": 0}
    modules = {name: part for name, part in run.networks.items() if isinstance(part, nn.Module)}
    gpu = torch.cuda.get_device_name(run.device) if run.device.type == "cuda" else None
    return problem | {
        "format": RUN_FORMAT,
        "id": os.urandom(16).hex(),
        "script": Path(__file__).name,
        "script_sha256": code["sha256"],
        "code": [code],
        "train_tasks": run.task_names,
        "test_tasks": list(run.goals["test"]),
        "goals_sha256": sha256(b"".join(goals for split in run.goals.values() for goals in split.values())).hexdigest(),
        "departures": {name: value for name, value in args if name not in FREE_SETTINGS and value != usual[name]},
        "method": args.model_dump(include=set(METHOD_SETTINGS)),
        "parent": inherit(run.networks, args) if args.init_from and not has_trained(run.folder) else None,
        "parameters": {name: sum(map(torch.numel, module.parameters())) for name, module in modules.items()},
        "versions": versions,
        "hardware": {"cpu": torch.cpu.get_capabilities()["cpu_name"], "cores": joblib.cpu_count(), "gpu": gpu},
    }


class Run(ExitStack):
    """Resumes, evaluates, logs, saves and stops between the rounds that `train` plays."""

    def __init__(self, args: Args, episodes_per_round: int = 1) -> None:
        super().__init__()
        self.args, self.device = args, choose_device(args.device)
        self.started = self.saved_at = time.monotonic()
        self.goals, self.task_names = goals_by_split(args), task_names(args)
        self.num_tasks, self.num_envs = len(self.task_names), len(self.task_names) * args.envs_per_task
        self.round_steps = self.num_envs * args.episode_length * episodes_per_round
        name = re.sub(r"[^\w .,=+-]", "_", f"{args.benchmark}__{args.exp_name:.60}__{args.seed}__{time.time_ns()}")
        self.folder = Path(args.run_dir or f"runs/{name}").expanduser()
        self.seconds = dict.fromkeys(["simulation", "learning", "evaluation", "checkpoints"], 0.0)
        self.env_steps = self.stop_signal = 0
        self.evals: list[Record] = []
        self.row: Record = {}
        self.rng = np.random.default_rng(args.seed)
        torch.manual_seed(args.seed)
        torch.set_num_threads(args.torch_threads)

    def keep(self, replay: Any = None, **parts: Any) -> None:
        """What to save, and to restore on resuming: anything with a `state_dict`, or a dict of tensors changed in place."""
        self.replay, self.parts = replay, parts
        for name, part in parts.items():
            if not (all(map(torch.is_tensor, part.values())) if isinstance(part, dict) else hasattr(part, "load_state_dict")):
                raise Refusal(f"run.keep cannot restore {name}; give it a module, an optimiser or a dict of tensors")

    def rounds(self, **networks: nn.Module | Tensors) -> Iterator[VectorEnv]:
        """Yields the environments once for each round. `networks` go to policy.pt, `make_agent` and --init-from."""
        args, self.networks = self.args, networks
        if self._open():
            while self.env_steps < args.total_timesteps:
                last_evaluation = self.evals[-1]["env_steps"] if self.evals else 0
                if args.eval_every and self.env_steps // args.eval_every > last_evaluation // args.eval_every:
                    self._evaluate(args.eval_goals)
                self.row, self.envs.env_steps, self.envs.waited_seconds = {}, self.env_steps, 0.0
                np.random.seed([args.seed, self.env_steps % 2**32])  # for a learner that draws from it
                started = time.monotonic()
                yield self.envs
                self._end_round(time.monotonic() - started)
            self._save()
            self._evaluate(args.final_eval_goals)
            self.bar.close()
            write_json(self.folder / RESULT, self.evals[-1] | {"seconds": self.seconds})
        self.result = read_json(self.folder / RESULT)
        for task, success in [*self.result["by_task"].items(), ("mean", self.result["success"])]:
            print(f"{task:<30}{success:>8.1%}")
        print(f"{self.folder} is finished after {self.result['env_steps']:,} steps. Protocol: {self.result['protocol']}")

    def start_episodes(self, task_ids: ndarray, same_goals: bool = False) -> ndarray:
        args, self.tasks = self.args, [self.task_names[task] for task in task_ids]
        if not same_goals and args.train_goals == "fresh":
            stream = np.random.RandomState(self.rng.integers(2**32))
            self.row_goals = [draw_goals(training_env, task, args, stream, 1)[0] for task in self.tasks]
        elif not same_goals:
            goal_ids = self.rng.integers(int(args.train_goals), size=len(task_ids))
            self.row_goals = [self.goals["train"][task][goal] for task, goal in zip(self.tasks, goal_ids, strict=True)]
        seeds = np.random.SeedSequence([args.seed, self.envs.env_steps]).generate_state(len(task_ids)).tolist()
        starts = list(zip(self.tasks, self.row_goals, seeds, strict=True))
        return self.envs.start(starts, args.episode_length, args.action_repeat, training=True)

    def log(self, row: Record) -> None:
        self.row |= row

    def write_metrics(self, row: Record) -> None:
        for tag, value in row.items():
            self.writer.add_scalar(tag, value, self.env_steps)
        if self.args.track:
            self.tracker.log(row | {"global_step": self.env_steps})

    def poll(self) -> None:
        """If a signal has come, saves the state from the start of this round, and exits. Long work should call it often."""
        if self.stop_signal:
            self._save()
            self.bar.close()
            print("To resume:\n ", shlex.join(sys.orig_argv + ([] if self.args.run_dir else ["--run-dir", str(self.folder)])))
            sys.exit(128 + self.stop_signal)

    def score(self, agent: Agent, num_goals: int) -> Record:
        return evaluate(agent, self.envs, self.goals["train"], num_goals, self.args.eval_episode_length)

    def _open(self) -> bool:
        """Makes every check, and only then writes. Returns whether there is work to do."""
        args, folder, about = self.args, self.folder, describe_run(self)
        config = args.model_dump(mode="json") | {"config": None, "run_dir": None, "run": about}
        spare_cores = min(joblib.cpu_count() - args.torch_threads, self.num_envs, 15)
        workers = spare_cores if args.num_workers is None else args.num_workers
        self.envs = self.enter_context(closing(VectorEnv(Simulator(make_env, training_env, args), workers, self.poll)))
        self._lock()
        if has_trained(folder) and not self._resume(about):
            return False
        self.parent_tasks = about["parent"]["train_tasks"] if about["parent"] else []
        if args.track:
            import wandb

            ids: Record = dict(project=args.wandb_project_name, entity=args.wandb_entity, name=f"{args.exp_name}__{args.seed}")
            ids["group"] = os.environ.get("WANDB_RUN_GROUP", f"{args.benchmark}__{args.exp_name}")
            self.tracker = self.enter_context(wandb.init(**ids, id=about["id"], resume="allow", config=config, dir=folder))
            self.tracker.define_metric("*", step_metric="global_step")
        for number in STOP_SIGNALS:
            previous = signal.signal(number, lambda received, _: setattr(self, "stop_signal", received))
            self.callback(signal.signal, number, previous)
        self._write_first_files(config)
        print(f"Training {folder} from step {self.env_steps:,} on {self.device}, {len(self.envs.workers)} workers", flush=True)
        interval = 0.1 if sys.stderr.isatty() else 10  # a log file needs few lines
        self.bar = self.enter_context(tqdm(total=args.total_timesteps, initial=self.env_steps, mininterval=interval))
        self.writer = self.enter_context(SummaryWriter(folder, purge_step=self.env_steps))  # hides rows past the checkpoint
        self.writer.add_text("hyperparameters", "\n".join(f"- {name}: {value}" for name, value in args), self.env_steps)
        self.write_metrics(self.row)
        self._mark()
        return True

    def _lock(self) -> None:
        theirs = [name for name in RUN_FILES if (self.folder / name).exists()]
        if theirs and CONFIG not in theirs:
            raise Refusal(f"{self.folder} is not a run, and its {theirs[0]} would be overwritten; choose another --run-dir")
        try:
            self.enter_context(filelock.FileLock(self.folder / ".lock", blocking=False, fallback_to_soft=False))
        except OSError as error:
            if isinstance(error, filelock.Timeout) or not os.access(self.folder, os.W_OK):
                raise Refusal(f"{self.folder} is in use or unwritable ({error}); choose another --run-dir") from None
            print(f"The file system of {self.folder} has no locks, so nothing stops a second run there.", file=sys.stderr)

    def _resume(self, about: Record) -> bool:
        """Restores the folder's run, and adds its history to `about`. Returns whether there is work to do."""
        own, old = own_settings(self.folder), read_config(self.folder)["run"]
        changed = {name: f"{flag(name)} was {own[name]}, now {value}" for name, value in self.args if value != own[name]}
        refused = [change for name, change in changed.items() if name not in FREE_SETTINGS]
        if refused or old["goals_sha256"] != about["goals_sha256"]:
            raise Refusal(f"{self.folder} holds another run ({', '.join(refused) or 'other goals'}); use a new --run-dir")
        with suppress(Refusal):  # without a whole policy, it finishes again from the checkpoint
            if read_json(self.folder / RESULT) and load_tensors(self.folder / POLICY) and not changed.keys() & RESULT_SETTINGS:
                return False
        saved = load_tensors(self.folder / CHECKPOINT)
        self.env_steps, self.evals, self.row = saved["env_steps"], saved["evals"], saved["last_row"]
        self.seconds, state = saved["seconds"], saved["state"]
        self.started -= saved["wall_seconds"]
        if self.args.total_timesteps <= self.env_steps - self.round_steps:
            raise Refusal(f"{self.folder} has trained for {self.env_steps:,} steps; earlier results are in its finished-*")
        load_states(self.parts, state, f"the checkpoint does not fit this script; use benchmark/upgrade.py, or its {SCRIPT}")
        if self.replay:
            self.replay.load(self.folder / "replay", state)
        self.rng.bit_generator.state = state["random"]["numpy"]
        torch.set_rng_state(state["random"]["torch"])
        if self.device.type == "cuda" and state["random"]["cuda"] is not None:
            torch.cuda.set_rng_state(state["random"]["cuda"], self.device)
        code = about["code"][0]
        about |= {key: old.get(key) for key in ("id", "script", "code", "parent", "versions")}
        if old["code"][-1] | {"from_step": 0} != code:
            print(f"This script, its environment or a library differs from what trained {self.folder}.", file=sys.stderr)
            about["code"].append(code | {"from_step": self.env_steps})
        return True

    def _write_first_files(self, config: Record) -> None:
        """A finished result is set aside with its policy, and so is a script that differs from this one."""
        files = {name: (self.folder / name).read_bytes() for name in RUN_FILES[:-1] if (self.folder / name).exists()}
        if RESULT in files:
            kept = self.folder / f"finished-{self.env_steps}-{sha256(files[RESULT]).hexdigest():.8}"
            for name, content in files.items():
                write_atomically(kept / name, content)
            (self.folder / RESULT).unlink()
        if files.get(SCRIPT, SOURCE) != SOURCE:
            write_atomically(self.folder / f"script-{sha256(files[SCRIPT]).hexdigest():.8}.py", files[SCRIPT])
        write_json(self.folder / CONFIG, config)
        write_atomically(self.folder / SCRIPT, SOURCE)
        write_json(self.folder / EVALS, *self.evals, indent=None)

    def _end_round(self, seconds: float) -> None:
        envs, tasks = self.envs, np.array(self.tasks)
        self.env_steps = envs.env_steps
        self.seconds["simulation"] += envs.waited_seconds
        self.seconds["learning"] += seconds - envs.waited_seconds
        row = {"charts/success": envs.solved.mean(), "charts/episodic_return": envs.returns.mean()}
        row |= {f"success/{task}": envs.solved[tasks == task].mean() for task in tasks}
        row |= {f"return/{task}": envs.returns[tasks == task].mean() for task in tasks}
        row |= {f"time/{part}": total for part, total in self.seconds.items()}
        row["charts/SPS"] = self.env_steps / (self.seconds["simulation"] + self.seconds["learning"])
        row["charts/simulation_SPS"] = envs.steps.sum() / envs.simulated_seconds
        self.row = {tag: float(value) for tag, value in (row | self.row).items()}
        started = time.monotonic()
        self._mark()
        weights = [weight for state in self.weights.values() for weight in state.values()]
        if not all(map(math.isfinite, self.row.values())) or not all(weight.isfinite().all() for weight in weights):
            raise FloatingPointError(f"a loss or a weight is non-finite at step {self.env_steps:,}; lower the learning rates")
        self.write_metrics(self.row)
        self.bar.update(min(self.env_steps, self.bar.total) - self.bar.n)
        if started - self.saved_at >= self.args.checkpoint_seconds:
            self._save()
        self.seconds["checkpoints"] += time.monotonic() - started

    def _evaluate(self, num_goals: int) -> None:
        started = time.monotonic()
        scores = self.score(new_agent(self.weights, self.args), num_goals)
        self.seconds["evaluation"] += time.monotonic() - started
        self.evals.append({"env_steps": self.env_steps, "wall_seconds": round(time.monotonic() - self.started, 1)} | scores)
        write_json(self.folder / EVALS, *self.evals, indent=None)
        self.write_metrics({"eval/success": scores["success"], "eval/episodic_return": scores["return"]})
        self.write_metrics({f"eval_success/{task}": value for task, value in scores["by_task"].items()})
        self.write_metrics({f"eval_return/{task}": value for task, value in scores["return_by_task"].items()})
        self.bar.set_postfix_str(f"success {scores['success']:.1%}")

    def _mark(self) -> None:
        """Copies the state between two rounds, so that a signal can save it without waiting for the next."""
        state, self.weights = states_of(self.parts), states_of(self.networks)
        cuda = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None
        state["random"] = {"numpy": self.rng.bit_generator.state, "torch": torch.get_rng_state(), "cuda": cuda}
        self.marked: Record = {"env_steps": self.env_steps, "evals": list(self.evals), "last_row": self.row, "state": state}

    def _save(self) -> None:
        self.writer.flush()
        times = {"seconds": self.seconds, "wall_seconds": time.monotonic() - self.started}
        with self.replay.saving(self.folder / "replay", self.marked["state"]) if self.replay else ExitStack():
            save_tensors(self.folder / CHECKPOINT, self.marked | times)
        save_tensors(self.folder / POLICY, self.weights | {"probe": probe(self.weights, self.args, self.task_names)})
        self.saved_at = time.monotonic()


def main() -> None:
    # TensorBoard's thread hands its write errors to ours, so one report is enough.
    threading.excepthook = lambda error: None if isinstance(error.exc_value, OSError) else threading.__excepthook__(error)
    try:
        train(parse_args())
    except (Refusal, FloatingPointError, OSError, ImportError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("allocate memory|CUDA|CxxCompiler", str(error)):
            raise
        remedy = "; try smaller sizes, --device cpu, or --no-compile" if isinstance(error, MemoryError | RuntimeError) else ""
        print(f"error: {error}{remedy}", file=sys.stderr)
        sys.exit(1 if isinstance(error, FloatingPointError | OSError) else 2)


if __name__ == "__main__":
    main()

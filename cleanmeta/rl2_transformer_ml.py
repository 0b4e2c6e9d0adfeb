"""RL² with a transformer on Meta-World, in one file.

    python cleanmeta/rl2_transformer_ml.py --benchmark ml10
    python cleanmeta/rl2_transformer_ml.py --benchmark reach-v3
    python cleanmeta/rl2_transformer_ml.py --benchmark ml45 --preset reference --device cuda --compile --amp

The agent sees no task label and no goal. It plays a trial of k episodes on one goal, and works out what is wanted from
its own observations, actions and rewards. An actor and critics share one sequence model, and learn off-policy.

Map of the file:
    1. `Args` and the presets.
    2. Common blocks, the same in every cleanmeta script: settings, simulator, vector environment, run folder,
       episode store, accelerator, features. The algorithm can be read without them.
    3. The algorithm, from "Tokens" on: tokens, networks, replay, losses, the learner, evaluation, `train`.

Training goes in rounds. A round plays one trial in every environment, learning meanwhile, and then adds those trials
to the replay. Documentation: docs/rl2.md.
"""

import copy
import difflib
import fcntl
import functools
import gc
import hashlib
import io
import itertools
import json
import math
import mmap
import multiprocessing
import os
import platform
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
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, Self, cast, get_args, get_origin, get_type_hints

import mujoco
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from metaworld import env_dict
from metaworld.evaluation import Timestep
from metaworld.sawyer_xyz_env import SawyerXYZEnv
from metaworld.utils import reward_utils
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

__all__ = ["Args", "actor_loss", "critic_loss", "load_agent", "main", "parse_args", "td_targets", "train"]

# --- begin common block: flag types ---
HUGE = 2**53
COUNT_SYNTAX = tyro.constructors.PrimitiveConstructorSpec(  # 2e7 and 20_000_000 are counts too
    nargs=1,
    metavar="INT",
    instance_from_str=lambda words: int(number) if (number := float(words[0])).is_integer() else number,
    is_instance=lambda value: isinstance(value, int),
    str_from_instance=lambda value: [str(value)],
)
# The pair is the valid range, which `checked` enforces.
Count = Annotated[int, (1, HUGE), COUNT_SYNTAX]
CountOrZero = Annotated[int, (0, HUGE), COUNT_SYNTAX]
Seed = Annotated[int, (0, 2**32 - 2), COUNT_SYNTAX]
Horizon = Annotated[int, (1, 500), COUNT_SYNTAX]
GoalCount = Annotated[int, (1, 50), COUNT_SYNTAX]
Fraction = Annotated[float, (0, 1)]
Discount = Annotated[float, (0, 0.9999)]
Positive = Annotated[float, (1e-12, HUGE)]
NonNegative = Annotated[float, (0, HUGE)]
# --- end common block: flag types ---


@dataclass
class Args:
    """RL² with a transformer on Meta-World. The defaults shown are those of `--preset fast` on ML10.

    Every count of steps is environment steps, summed over all environments.
    """

    benchmark: str = "ml10"
    """ml1, ml10, ml45, or the name of one task"""
    test_tasks: tuple[str, ...] = ()
    """tasks held out for evaluation; by default the benchmark's, or for --tasks other goals of those tasks"""
    total_timesteps: Count = 4_500_000
    """the budget, rounded up to whole rounds; raising it extends a finished run"""
    episode_length: Horizon = 150
    """steps in a training episode"""
    envs_per_task: Count = 2
    """a round has this many trials for each task, on average"""
    eval_every: CountOrZero = 450_000
    """steps between evaluations; 0 for none but the final one"""
    eval_goals: GoalCount = 2
    """goals per task in those evaluations"""

    # --- begin common block: flags ---
    final_eval_goals: GoalCount = 50
    """goals per task in the final evaluation"""
    eval_episode_length: Horizon = 500
    """steps in an evaluation episode"""
    tasks: tuple[str, ...] = ()
    """one task, or a custom set in place of the benchmark's"""
    preset: Literal["fast", "reference"] = "fast"
    """sets other flags: tuned for a CPU, or as in the published implementation"""
    config: str | None = None
    """a JSON file of settings, such as a run's config.json; it overrides the preset, and flags override it"""
    seed: Seed = 1
    """the training seed"""
    goal_seed: Seed = 42
    """selects each task's 50 goals, as the seed of Meta-World's benchmark classes does"""
    exp_name: str = Path(__file__).stem
    """the experiment's name"""
    run_dir: str | None = None
    """the run's folder, by default a new one under runs/; the same command on the same folder resumes"""
    checkpoint_seconds: NonNegative = 60.0
    """time between checkpoints"""
    num_workers: CountOrZero | None = None
    """simulation processes beside the main one; by default one per spare core"""
    torch_threads: Count = 1
    """threads for learning on the CPU; runs repeat bit for bit only with 1"""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N"""
    compile: bool = False
    """compile the losses, and on a GPU replay each update as a CUDA graph"""
    amp: bool = False
    """run the networks in bfloat16 while learning"""
    track: bool = False
    """also log to Weights & Biases"""
    wandb_project_name: str = "cleanmeta"
    """the Weights & Biases project"""
    wandb_entity: str | None = None
    """the Weights & Biases team"""
    # --- end common block: flags ---

    # Data
    k: Count = 3
    """episodes in a trial"""
    features: Literal["relative", "raw"] = "relative"
    """what a token holds: scaled relative positions and movements, or the observation, standardised"""
    summary: bool = True
    """add to each token where the trial's best reward came, and which movements raise the reward"""
    hide_rl2s: bool = False
    """hide the previous action and reward, from the summary too"""
    show_goal: bool = False
    """show the goal, which makes the result an upper bound"""
    action_repeat: Horizon = 3
    """steps for which each action is held"""
    noise_correlation: Fraction = 0.5
    """correlation between the policy's noise at consecutive actions"""
    eval_noise: Fraction = 1.0
    """the share of the policy's noise that it keeps in evaluation"""
    exploration_steps: CountOrZero = 0
    """steps over which AMAGO's extra action noise is annealed; 0 for no such noise"""
    focus: NonNegative = 4.0
    """a task's share of trials and of each batch is 1 + focus * its failure rate; 0 for equal shares"""
    buffer_size: Count = 4_000_000
    """steps that the replay holds"""

    # Networks
    traj_encoder: Literal["transformer", "rnn", "ff"] = "transformer"
    """the sequence model: a causal transformer, a GRU, or layers with no memory"""
    max_seq_len: Count = 4
    """actions in a training window, and tokens that the transformer attends to"""
    memory_size: Count = 32
    """the sequence model's width"""
    memory_layers: Count = 1
    """the sequence model's layers"""
    attention_heads: Count = 4
    """heads in each attention layer"""
    token_layers: tuple[Count, ...] = ()
    """widths of the hidden layers between a token and the sequence model"""
    actor_width: Count = 128
    """units in each of the actor's two hidden layers"""
    critic_width: Count = 256
    """units in each of a critic's two hidden layers"""
    num_critics: Count = 1
    """critics in the ensemble"""
    num_bins: Annotated[int, (2, HUGE), COUNT_SYNTAX] = 51
    """bins in a critic's output"""
    bins: Literal["linear", "log"] = "linear"
    """space the bins evenly in the value, or in log(1 + value)"""

    # Updates
    agent_type: Literal["gradient", "agent", "multitask"] = "gradient"
    """the actor's weights on the policy gradient and on filtered cloning: 1 and 0, 1 and 0.1 (AMAGO), 0 and 1 (AMAGO-2)"""
    gammas: tuple[Discount, ...] = (0.99,)
    """discounts per environment step, all learned at once; the last one acts"""
    n_step: Horizon = 2
    """actions between a state and the one that its target bootstraps from"""
    value_span: Literal["episode", "trial"] = "episode"
    """whether a value counts the rewards of the trial's later episodes"""
    targets: Literal["distribution", "two-hot"] = "distribution"
    """critics learn the whole distribution of the return, or its mean split between two bins"""
    log_rewards: Fraction = 0.5
    """the share of the reward that is put on a log scale for learning, which makes faint rewards count"""
    batch_size: Count = 64
    """windows in a batch"""
    steps_per_update: Positive = 40.0
    """environment steps for each update"""
    policy_frequency: Count = 2
    """updates for each one that also trains the actor and moves the targets"""
    tau: Fraction = 0.02
    """how far the targets move each time"""
    learning_rate: Positive = 1e-3
    """AdamW's learning rate"""
    warmup_updates: Count = 100
    """updates over which the learning rate rises from 0"""
    weight_decay: Fraction = 0.01
    """AdamW's weight decay"""
    max_grad_norm: NonNegative = 0.0
    """the longest gradient; 0 for no limit"""
    alpha: NonNegative = 0.01
    """every task's first entropy temperature; 0 for no entropy bonus"""
    target_entropy: Annotated[float, (-100, 2.77)] = -2.0
    """the policy entropy that the temperatures aim for"""


def preset_settings(preset: str, num_tasks: int) -> dict[str, Any]:
    """What a preset changes from the defaults above."""
    if preset == "reference":  # AMAGO-2
        return dict(
            total_timesteps=100_000_000 if num_tasks > 10 else 12_000_000,
            episode_length=500,
            envs_per_task=math.ceil(12 / num_tasks),
            eval_every=max(240_000, 24_000 * num_tasks),
            features="raw",
            summary=False,
            action_repeat=1,
            noise_correlation=0.0,
            exploration_steps=100_000_000 if num_tasks > 10 else 12_000_000,
            focus=0.0,
            buffer_size=15_000_000,
            max_seq_len=256,
            memory_size=256,
            memory_layers=3,
            attention_heads=8,
            token_layers=(512, 512),
            actor_width=256,
            num_critics=4,
            num_bins=96,
            bins="log",
            agent_type="multitask",
            gammas=(0.1, 0.9, 0.95, 0.97, 0.99, 0.995, 0.999),
            n_step=1,
            value_span="trial",
            targets="two-hot",
            log_rewards=0.0,
            batch_size=24,
            steps_per_update=12,
            policy_frequency=1,
            tau=0.003,
            learning_rate=5e-4,
            warmup_updates=500,
            weight_decay=1e-3,
            max_grad_norm=2.0,
            alpha=0.0,
        )
    if num_tasks > 10:
        sizes = dict(actor_width=256, batch_size=80, steps_per_update=50)
        return dict(total_timesteps=5_500_000, envs_per_task=1, eval_every=700_000, eval_goals=1, **sizes)
    if num_tasks == 1:
        return dict(total_timesteps=150_000, envs_per_task=10, eval_every=50_000, eval_goals=5)
    return dict(envs_per_task=math.ceil(20 / num_tasks))


# --- begin common block: episode store ---


class EpisodeStore:
    """A ring of whole episodes on the training device. On disk it is a row of chunks, each written once."""

    def __init__(self, capacity: int, shapes: dict[str, tuple[int, ...]], device: torch.device) -> None:
        self.capacity, self.count = capacity, 0  # episodes that fit, and episodes ever added
        self.nbytes = 4 * capacity * sum(math.prod(shape) for shape in shapes.values())
        check_memory(self.nbytes, device, "replay", "--buffer-size")
        self.arrays = {name: torch.empty(capacity, *shape, device=device) for name, shape in shapes.items()}
        self.chunks: list[tuple[int, int]] = []  # the ranges of episodes that are on disk

    def slots(self, first: int, end: int) -> Tensor:
        return torch.arange(first, end) % self.capacity

    def add(self, episodes: dict[str, Tensor]) -> None:
        end = self.count + len(next(iter(episodes.values())))
        for name, array in self.arrays.items():
            array[self.slots(self.count, end)] = episodes[name].to(array)
        self.count = end

    def save(self, run: "Run") -> None:
        """Writes the new episodes, then the run's checkpoint, and only then deletes the chunks it no longer needs."""
        folder, oldest = run.path / "replay", self.count - self.capacity
        folder.mkdir(exist_ok=True)
        first = max(oldest, self.chunks[-1][1] if self.chunks else 0)
        if first < self.count:
            episodes = {name: array[self.slots(first, self.count)].cpu() for name, array in self.arrays.items()}
            write_atomically(folder / f"{first}-{self.count}.pt", serialise({"format": RUN_FORMAT, "episodes": episodes}))
            self.chunks = [(start, end) for start, end in self.chunks if end > oldest] + [(first, self.count)]
        run.marked["state"]["replay_chunks"] = self.chunks
        run.save()
        for path in set(folder.glob("*-*.pt*")) - {folder / f"{start}-{end}.pt" for start, end in self.chunks}:
            path.unlink()

    def load(self, run: "Run") -> None:
        self.chunks = run.resumed["replay_chunks"]
        for start, end in self.chunks:
            self.count = start
            self.add(load_tensors(run.path / "replay" / f"{start}-{end}.pt")["episodes"])


# --- end common block: episode store ---


# --- begin common block: features ---


OBS_DIM, ACTION_DIM, GOALS_PER_TASK = 39, 4, 50


def extract_features(obs: np.ndarray, kind: str) -> np.ndarray:
    """(batch, 39) to (batch, features). A grasp turns on centimetres, which raw observations show as 0.01."""
    if kind == "raw":
        return obs
    hand, gripper, item, item_quat, second_item = obs[:, :3], obs[:, 3:4], obs[:, 4:7], obs[:, 7:11], obs[:, 11:14]
    goal, table_centre = obs[:, 36:39], np.array([0.0, 0.6, 0.15])
    features = [
        *(8 * (position - table_centre) for position in (hand, item, goal)),
        2 * gripper - 1,
        item_quat,
        15 * (item - hand),
        10 * (goal - item),
        np.tanh(50 * (item - hand)),  # close-ups of the last two
        np.tanh(30 * (goal - item)),
        8 * (second_item - item) * second_item.any(1, keepdims=True),
        100 * (hand - obs[:, 18:21]),  # movement since the last step
        20 * (gripper - obs[:, 21:22]),
        (100 * (item - obs[:, 22:25])).clip(-5, 5),
    ]
    return np.concatenate(features, axis=1).clip(-10, 10)


def count_features(kind: str) -> int:
    return extract_features(np.zeros((1, OBS_DIM)), kind).shape[1]


# --- end common block: features ---

# Tokens. There is one for each action: what the agent sees before it, and what the action before it was and earned.

MAX_REWARD, FAINT_REWARD = 10.0, 1e-4
POSE = 7  # the hand's position, the gripper's opening and the object's position open an observation
HISTORY = np.dtype(
    [("pose", "f8", POSE), ("log_reward", "f8"), ("comparable", "?"), ("best_pose", "f8", POSE), ("best_log_reward", "f8")]
    + [("move_by_move", "f8", (POSE, POSE)), ("move_by_gain", "f8", POSE)]
)


def summarise(
    history: np.ndarray, pose: np.ndarray, log_reward: np.ndarray, gain: np.ndarray, first: np.ndarray
) -> np.ndarray:
    """Updates each row's record of its trial. Returns the slope of the log reward along each part of the pose, (rows, 7).

    The slope is a ridge regression over the last few actions. The best pose outlasts episodes, which attention does not.
    """
    better = ~first & (log_reward > history["best_log_reward"])
    placed = better | (history["best_log_reward"] == 0)
    history["best_pose"][placed], history["best_log_reward"][better] = pose[placed], log_reward[better]
    move = (pose - history["pose"]) * [100, 100, 100, 10, 100, 100, 100] * (history["comparable"] & ~first)[:, None]
    kept = 0.85 * ~first[:, None]
    history["move_by_move"] = kept[..., None] * history["move_by_move"] + move[:, :, None] * move[:, None]
    history["move_by_gain"] = kept * history["move_by_gain"] + move * gain.clip(-0.5, 0.5)[:, None]
    history["pose"] = pose
    return np.linalg.solve(history["move_by_move"] + 0.05 * np.eye(POSE), history["move_by_gain"][..., None])[..., 0]


def make_tokens(
    history: np.ndarray, obs: np.ndarray, action: np.ndarray, reward: np.ndarray, first: np.ndarray, args: Args
) -> Tensor:
    """(rows, token). `reward` is the mean while `action` was held, and `first` marks an episode's first observation."""
    action, reward, obs = action * (not args.hide_rl2s), reward * (not args.hide_rl2s), obs.copy()
    obs[:, 36:] *= args.show_goal
    log_reward = np.log1p(reward.clip(0) / FAINT_REWARD)  # far from the goal, rewards differ only in their logarithms
    gain = (log_reward - history["log_reward"]) * (history["comparable"] & ~first)
    parts = [first, action, reward] if args.features == "raw" else [first, action, reward / 5, log_reward / 3 - 2]
    if args.features == "relative":
        parts += [np.arcsinh(100 * gain) / 2]
    if args.summary:
        pose = obs[:, :POSE] + (args.action_repeat - 1) / 2 * (obs[:, 18 : 18 + POSE] - obs[:, :POSE])  # halfway through
        slope = summarise(history, pose, log_reward, gain, first)
        to_best, shortfall = history["best_pose"] - obs[:, :POSE], history["best_log_reward"] - log_reward
        parts += [np.arcsinh(100 * slope) / 2, np.arcsinh(40 * to_best), np.arcsinh(20 * shortfall) / 2]
        parts += [history["best_log_reward"] / 3 - 2]
        if not args.show_goal:  # the best guess at it
            obs[:, 36:] = history["best_pose"][:, 4:]
    history["log_reward"], history["comparable"] = log_reward, ~first
    return torch.from_numpy(np.column_stack([extract_features(obs, args.features), *parts]))


def token_size(args: Args) -> int:
    obs, action = np.zeros((1, OBS_DIM)), np.zeros((1, ACTION_DIM))
    return make_tokens(np.zeros(1, HISTORY), obs, action, np.zeros(1), np.ones(1, bool), args).shape[1]


# Networks. A layer of the sequence model takes windows (batch, steps, width) to the same shape. Its `step` does the same
# for one token (batch, width), given how many came before it, and updates in place a `memory` that began as zeros.


def mlp(inputs: int, widths: Sequence[int], outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, width in zip([inputs, *widths], widths, strict=False):
        layers += [nn.Linear(fan_in, width), nn.LayerNorm(width), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear([inputs, *widths][-1], outputs))


class FeedForwardLayer(nn.Module):
    memory_shape: tuple[int, ...] = (0,)

    def __init__(self, args: Args) -> None:
        super().__init__()
        width = args.memory_size
        self.net = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(True), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.net(x)

    def step(self, x: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        return self(x)


class RecurrentLayer(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.cell, self.memory_shape = nn.GRUCell(args.memory_size, args.memory_size), (args.memory_size,)

    def forward(self, x: Tensor) -> Tensor:
        hidden = [torch.zeros_like(x[:, 0])]
        for token in x.unbind(1):  # nn.GRU would not compile
            hidden.append(self.cell(token, hidden[-1]))
        return x + torch.stack(hidden[1:], 1)

    def step(self, x: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        return x + memory.copy_(self.cell(x, memory))


class AttentionLayer(nn.Module):
    """Attends to the last `max_seq_len` tokens. It knows only their distances, so trials may have any length."""

    slopes: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        width, self.heads, self.span = args.memory_size, args.attention_heads, args.max_seq_len
        self.query_key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.output, self.feed_forward = nn.Linear(width, width), FeedForwardLayer(args)
        self.register_buffer("slopes", torch.logspace(0, -8, self.heads, base=2)[:, None, None], persistent=False)
        self.memory_shape = self.span, 2, self.heads, width // self.heads  # a ring of keys and values

    def attend(self, x: Tensor, query: Tensor, keys_and_values: Tensor, distance: Tensor) -> Tensor:
        """`distance` is (batch or 1, 1, queries, keys). Each head has its own linear penalty on it, as in ALiBi."""
        bias = (-self.slopes * distance).masked_fill((distance < 0) | (distance >= self.span), -math.inf)
        key, value = keys_and_values.permute(2, 0, 3, 1, 4)  # (batch, heads, keys, size)
        mixed = F.scaled_dot_product_attention(query.transpose(1, 2), key, value, bias.to(query.dtype))
        return self.feed_forward(x + self.output(mixed.transpose(1, 2).flatten(2)))

    def forward(self, x: Tensor) -> Tensor:
        projected = self.query_key_value(x).unflatten(2, (3, self.heads, -1))  # (batch, steps, 3, heads, size)
        steps = torch.arange(x.shape[1], device=x.device)
        return self.attend(x, projected[:, :, 0], projected[:, :, 1:], (steps[:, None] - steps)[None, None])

    def step(self, x: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        projected = self.query_key_value(x).unflatten(1, (3, self.heads, -1))
        memory[torch.arange(len(x), device=x.device), count % self.span] = projected[:, 1:]
        distance = (count[:, None] - torch.arange(self.span, device=x.device)) % self.span
        distance = distance.masked_fill(distance > count[:, None], -1)  # nothing is there yet
        return self.attend(x[:, None], projected[:, :1], memory, distance[:, None, None])[:, 0]


class SequenceModel(nn.Module):
    """Tokens to states. A state is the last layer's output beside the token itself."""

    moments: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        size, self.standardise = token_size(args), args.features == "raw"
        layer = {"transformer": AttentionLayer, "rnn": RecurrentLayer, "ff": FeedForwardLayer}[args.traj_encoder]
        self.embed, self.norm = mlp(size, args.token_layers, args.memory_size), nn.LayerNorm(args.memory_size)
        self.layers = cast(Any, nn.ModuleList(layer(args) for _ in range(args.memory_layers)))
        self.memory_shape, self.state_size = (args.memory_layers, *self.layers[0].memory_shape), args.memory_size + size
        self.register_buffer("moments", torch.tensor([[0.0], [1.0], [1.0]]).repeat(1, size))  # mean, mean square, count

    def track(self, trials: Tensor) -> None:
        """Adds the tokens of new trials to the statistics that standardise raw features."""
        tokens = trials.flatten(0, 1).to(self.moments)
        self.moments[2] += len(tokens)
        self.moments[:2].lerp_(torch.stack([tokens.mean(0), tokens.square().mean(0)]), len(tokens) / self.moments[2])

    def scaled(self, tokens: Tensor) -> Tensor:
        if not self.standardise:
            return tokens
        mean, mean_square, _ = self.moments
        std = (mean_square - mean.square()).clamp(min=0).sqrt()
        return (tokens - mean) / std.masked_fill(std <= 0.01, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens := self.scaled(tokens))
        for layer in self.layers:
            x = layer(x)
        return torch.cat([self.norm(x), tokens], -1)

    def step(self, tokens: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        x = self.embed(tokens := self.scaled(tokens))
        for layer, layer_memory in zip(self.layers, memory.unbind(1), strict=True):
            x = layer.step(x, layer_memory, count)
        return torch.cat([self.norm(x), tokens], -1)


class SquashedGaussian(NamedTuple):
    mean: Tensor  # (..., discounts, 4), before the tanh
    log_std: Tensor

    def sample(self, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Actions and their log-probabilities, from standard normal `noise`."""
        if noise is None:  # not randn_like, whose repeated calls torch.compile may merge into one
            noise = torch.randn(self.mean.shape, dtype=self.mean.dtype, device=self.mean.device)
        unsquashed = self.mean + self.log_std.exp() * noise
        return unsquashed.tanh(), self._log_prob(unsquashed, noise)

    def log_prob(self, action: Tensor) -> Tensor:
        unsquashed = action.clamp(-0.99, 0.99).atanh()
        return self._log_prob(unsquashed, (unsquashed - self.mean) / self.log_std.exp())

    def _log_prob(self, unsquashed: Tensor, noise: Tensor) -> Tensor:
        log_tanh_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))
        return (-0.5 * noise.square() - self.log_std - 0.5 * math.log(2 * math.pi) - log_tanh_slope).sum(-1)


class Actor(nn.Module):
    """A policy for each discount."""

    def __init__(self, state_size: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(state_size, [args.actor_width] * 2, len(args.gammas) * 2 * ACTION_DIM)
        for weight in self.net[-1].parameters():  # start with a mean near 0 and a std near 1
            weight.data.mul_(0.1)

    def forward(self, state: Tensor) -> SquashedGaussian:
        mean, raw_std = self.net(state).float().unflatten(-1, (-1, 2 * ACTION_DIM)).chunk(2, -1)
        return SquashedGaussian(mean, 3.5 * (raw_std + 0.5).tanh() - 1.5)  # in (-5, 2)


class Critics(nn.Module):
    """Each critic gives logits over bins of the value, for a state, a discount and an action."""

    discounts: Tensor
    centres: Tensor

    def __init__(self, state_size: int, args: Args) -> None:
        super().__init__()
        discounts, self.log_bins = torch.tensor(args.gammas) ** args.action_repeat, args.bins == "log"
        self.register_buffer("discounts", discounts, persistent=False)  # per action
        highest = self.to_bin_scale(1.1 * MAX_REWARD / (1 - discounts.max())).item()
        self.register_buffer("centres", torch.linspace(0, highest, args.num_bins), persistent=False)
        inputs, widths = state_size + 1 + ACTION_DIM, [args.critic_width] * 2
        self.nets = nn.ModuleList(mlp(inputs, widths, args.num_bins) for _ in range(args.num_critics))

    def to_bin_scale(self, value: Tensor) -> Tensor:
        return value.clamp(min=0).log1p() if self.log_bins else value

    def from_bin_scale(self, position: Tensor) -> Tensor:
        return position.expm1() if self.log_bins else position

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """From (..., state) and (..., discounts, 4) to (critics, ..., discounts, bins)."""
        horizon = (1 / (1 - self.discounts)).log1p()[:, None]
        horizon = horizon - horizon.mean()
        inputs = torch.cat([*(x.expand(*action.shape[:-1], -1) for x in (state[..., None, :], horizon)), action], -1)
        return torch.stack([net(inputs) for net in self.nets]).float()

    def value(self, logits: Tensor) -> Tensor:
        return self.from_bin_scale((logits.softmax(-1) * self.centres).sum(-1))

    def project(self, returns: Tensor, probs: Tensor) -> Tensor:
        """Splits the probability of each return between the two bins around it. From (..., returns) to (..., bins)."""
        position = (self.to_bin_scale(returns) / self.centres[1]).clamp(0, len(self.centres) - 1)
        below = position.long().clamp(0, len(self.centres) - 2)
        above_probs, empty = probs * (position - below), probs.new_zeros(*probs.shape[:-1], len(self.centres))
        return empty.scatter_add(-1, below, probs - above_probs).scatter_add(-1, below + 1, above_probs)


# Replay


class Batch(NamedTuple):
    """Windows of trials. A window that a trial's end cuts short is padded on the right."""

    tokens: Tensor  # (batch, steps + 1, token)
    action: Tensor  # (batch, steps, 4)
    reward: Tensor  # (batch, steps) as --log-rewards shapes it
    valid: Tensor  # (batch, steps) 1 for the transitions to learn from, else 0
    task: Tensor  # (batch,) picks the temperature; no network sees it


class Replay(EpisodeStore):
    """Whole trials with their raw rewards."""

    def __init__(self, args: Args, device: torch.device) -> None:
        per_episode = math.ceil(args.episode_length / args.action_repeat)
        self.args, self.length = args, args.k * per_episode  # in actions
        shapes = {
            "tokens": (self.length + 1, token_size(args)),  # the last one is the trial's true last observation
            "action": (self.length, ACTION_DIM),
            "reward": (self.length,),  # the mean over the steps for which the action was held
            "task": (),
        }
        super().__init__(args.buffer_size // (args.k * args.episode_length), shapes, device)
        self.offsets = torch.arange(min(args.max_seq_len, self.length) + 1, device=device)
        self.usable = torch.ones(self.length, device=device)
        if args.value_span == "episode":  # these transitions lead to a reset
            self.usable[per_episode - 1 : -1 : per_episode] = 0
        self.cumulative_odds = torch.zeros(self.capacity, dtype=torch.float64, device=device)

    def plan(self, shares: np.ndarray) -> None:
        """Gives each task its share of the windows, however many trials it has, until the replay next changes."""
        stored = self.arrays["task"][: min(self.count, self.capacity)].long().cpu()
        cumulative = (torch.from_numpy(shares)[stored] / stored.bincount()[stored]).cumsum(0)
        self.cumulative_odds.fill_(1)[: len(stored)] = cumulative / cumulative[-1]

    def sample(self) -> Batch:
        steps, device = len(self.offsets) - 1, self.offsets.device
        draws = torch.rand(self.args.batch_size, 1, dtype=torch.float64, device=device)
        slot = torch.searchsorted(self.cumulative_odds, draws)  # (batch, 1)
        # Windows overhang both ends of a trial, so that its first steps are drawn as often as any other.
        start = torch.randint_like(slot, 1 - steps, self.length)
        index = start.clamp(min=0) + self.offsets  # (batch, steps + 1)
        inside, step = index[:, :-1] < (start + steps).clamp(max=self.length), index[:, :-1].clamp(max=self.length - 1)
        reward = self.arrays["reward"][slot, step]
        log_reward = (100 * reward.clamp(min=0)).log1p() * (MAX_REWARD / math.log1p(100 * MAX_REWARD))  # also from 0 to 10
        return Batch(
            self.arrays["tokens"][slot, index.clamp(max=self.length)],
            self.arrays["action"][slot, step],
            reward.lerp(log_reward, self.args.log_rewards),
            inside * self.usable[step],
            self.arrays["task"][slot[:, 0]].long(),
        )


# Losses. Their `state` is (batch, steps, state): the sequence model's output before each action.

ACTOR_WEIGHTS = {"gradient": (1.0, 0.0), "agent": (1.0, 0.1), "multitask": (0.0, 1.0)}  # policy gradient, cloning
CRITIC_WEIGHT, ADVANTAGE_SAMPLES = 10.0, 3


def valid_mean(values: Tensor, batch: Batch) -> Tensor:
    """Over the valid steps and the discounts of (batch, steps, discounts)."""
    return (values.mean(2) * batch.valid).sum() / batch.valid.sum().clamp(min=1)


def td_targets(reward: Tensor, valid: Tensor, next_value: Tensor, discounts: Tensor, n_step: int) -> Tensor:
    """n-step returns, shaped like `next_value`: (batch, steps, discounts). They bootstrap early where validity ends."""
    target = reward[..., None] + discounts * next_value
    goes_on = F.pad(valid[:, 1:], (0, 1))[..., None] > 0
    for _ in range(n_step - 1):
        target = reward[..., None] + discounts * torch.where(goes_on, target.roll(-1, 1), next_value)
    return target


def next_values(actor: Actor, critics: Critics, next_state: Tensor, pessimistic: bool) -> Tensor:
    """The mean, or the minimum, of two critics drawn anew for each step and discount."""
    values = critics.value(critics(next_state, actor(next_state).sample()[0]))  # (critics, batch, steps, discounts)
    pair = values.gather(0, torch.randint(len(values), (2, *values.shape[1:]), device=values.device))
    return pair.amin(0) if pessimistic else pair.mean(0)


def target_distribution(
    actor: Actor, critics: Critics, next_state: Tensor, batch: Batch, n_step: int
) -> tuple[Tensor, Tensor]:
    """The n-step return that each bin leads to, and the critics' mean probability of it: (batch, steps, discounts, bins)."""
    probs = critics(next_state, actor(next_state).sample()[0]).softmax(-1).mean(0)
    values = critics.from_bin_scale(critics.centres).expand_as(probs).flatten(2)
    discounts = critics.discounts.repeat_interleave(len(critics.centres))
    returns = td_targets(batch.reward, batch.valid, values, discounts, n_step)
    # With no rewards and no discount, this picks the state that each return bootstraps from.
    picked = td_targets(torch.zeros_like(batch.reward), batch.valid, probs.flatten(2), torch.ones_like(discounts), n_step)
    return returns.view_as(probs), picked.view_as(probs)


def critic_loss(critics: Critics, state: Tensor, batch: Batch, label: Tensor) -> Tensor:
    """Cross-entropy to the `label`, (batch, steps, discounts, bins)."""
    action = batch.action[:, :, None].expand(-1, -1, len(critics.discounts), -1)
    return valid_mean(-(label * critics(state, action).log_softmax(-1)).sum(-1).mean(0), batch)


def actor_loss(
    actor: Actor, critics: Critics, state: Tensor, batch: Batch, weights: tuple[float, float], alpha: Tensor
) -> tuple[Tensor, Tensor]:
    """The policy gradient and filtered cloning by their `weights`, less `alpha` (batch,) times the entropy.

    Also returns the log-probabilities of the policy's own actions, (batch, steps, discounts).
    """
    frozen = {name: weight.detach() for name, weight in critics.named_parameters()}

    def values(action: Tensor) -> Tensor:  # no gradient reaches the critics, or the state through them
        return critics.value(torch.func.functional_call(critics, frozen, (state.detach(), action)))

    policy, (gradient_weight, cloning_weight) = actor(state), weights
    action, log_prob = policy.sample()
    loss = alpha[:, None, None] * log_prob
    if gradient_weight:  # in rewards per step, so that all discounts count alike
        loss = loss - gradient_weight * (1 - critics.discounts) * values(action).amin(0)
    if cloning_weight:
        played = batch.action[:, :, None].expand_as(action)
        with torch.no_grad():
            usual = torch.stack([values(policy.sample()[0]) for _ in range(ADVANTAGE_SAMPLES)]).mean((0, 1))
            better = values(played).mean(0) > usual
        loss = loss - cloning_weight * better * policy.log_prob(played)
    return valid_mean(loss, batch), log_prob.detach()


class Learner(nn.Module):
    """The networks, their optimiser, and the update."""

    def __init__(self, num_tasks: int, args: Args, replay: Replay, device: torch.device) -> None:
        super().__init__()
        self.args, self.replay, self.updates = args, replay, 0
        self.model = SequenceModel(args)
        self.actor, self.critics = Actor(self.model.state_size, args), Critics(self.model.state_size, args)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.zeros(num_tasks))  # relative to --alpha
        self.to(device)
        self.weights = [*self.model.parameters(), *self.actor.parameters(), *self.critics.parameters()]
        self.head_weights: list[Tensor] = [*self.critics.parameters()]
        self.target_weights: list[Tensor] = [*self.target_critics.parameters()]
        if args.targets == "two-hot":  # only these use the target actor
            self.head_weights += self.actor.parameters()
            self.target_weights += self.target_actor.parameters()
        graphed = args.compile and device.type == "cuda"
        groups: list[dict] = [{"params": self.weights}, {"params": [self.log_alpha], "weight_decay": 0}]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=args.weight_decay, fused=True, capturable=graphed)
        for group in self.optimizer.param_groups:  # a tensor, so that a CUDA graph follows the warm-up
            group["lr"] = torch.zeros((), device=device)
        self.losses = accelerated(self._losses, args, device)
        steps = [functools.partial(self._update, train_actor) for train_actor in (False, True)]
        self.steps: Sequence[Callable[[], None]] = [CudaGraphed(step) for step in steps] if graphed else steps
        self.latest = torch.zeros(4, device=device)  # read once a round, because reading waits for the GPU

    def _losses(self, batch: Batch, train_actor: bool) -> tuple[Tensor, Tensor]:
        """The total loss, and figures to log."""
        args, states, weights = self.args, self.model(batch.tokens), ACTOR_WEIGHTS[self.args.agent_type]
        with torch.no_grad():
            if args.targets == "distribution":
                returns, probs = target_distribution(self.actor, self.target_critics, states[:, 1:], batch, args.n_step)
            else:
                next_value = next_values(self.target_actor, self.target_critics, states[:, 1:], pessimistic=weights[0] > 0)
                returns = td_targets(batch.reward, batch.valid, next_value, self.critics.discounts, args.n_step)[..., None]
                probs = torch.ones_like(returns)
            label, target = self.critics.project(returns, probs), (returns * probs).sum(-1)
        figures = [critic_loss(self.critics, states[:, :-1], batch, label), valid_mean(target[..., -1:], batch)]
        total = CRITIC_WEIGHT * figures[0]
        if train_actor:
            log_alpha = self.log_alpha[batch.task]
            alpha = args.alpha * log_alpha.detach().exp()
            loss, log_prob = actor_loss(self.actor, self.critics, states[:, :-1], batch, weights, alpha)
            figures += [loss, -valid_mean(log_prob[..., -1:], batch)]
            total = total + loss
            if args.alpha:
                total = total - valid_mean(log_alpha[:, None, None] * (log_prob + args.target_entropy), batch)
        return total, torch.stack(figures).detach()

    def _update(self, train_actor: bool) -> None:
        total, figures = self.losses(self.replay.sample(), train_actor)
        self.optimizer.zero_grad()
        total.backward()
        if self.args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.weights, self.args.max_grad_norm)
        self.optimizer.step()
        self.latest[: len(figures)] = figures
        if train_actor:
            with torch.no_grad():
                torch._foreach_lerp_(self.target_weights, self.head_weights, self.args.tau)

    def update(self) -> None:
        self.updates += 1
        for group in self.optimizer.param_groups:
            group["lr"].fill_(self.args.learning_rate * min(1, self.updates / self.args.warmup_updates))
        self.steps[self.updates % self.args.policy_frequency == 0]()

    def metrics(self) -> dict[str, float]:
        tags = ("losses/qf_loss", "losses/qf_target", "losses/actor_loss", "losses/entropy")
        alpha = self.args.alpha * self.log_alpha.exp().mean().item()
        return dict(zip(tags, self.latest.tolist(), strict=True)) | {"losses/alpha": alpha}

    def get_extra_state(self) -> dict[str, Any]:  # makes state_dict() all that resuming needs
        return {"updates": self.updates, "latest": self.latest, "moments": self.optimizer.state_dict()["state"]}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.updates, self.latest[:] = state["updates"], state["latest"]
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["moments"]})


# Evaluation

SUITES = {"ml10": list(env_dict.ML10_V3["train"]), "ml45": list(env_dict.ML45_V3["train"])}
TEST_SUITES = {"ml10": list(env_dict.ML10_V3["test"]), "ml45": list(env_dict.ML45_V3["test"])}
EVAL_ROWS, GOALS_FOR_RETURNS = 100, 5


class Agent:
    """The policy behind `metaworld.evaluation.MetaLearningAgent`. It holds each action for `action_repeat` calls."""

    def __init__(self, model: SequenceModel, actor: Actor, args: Args) -> None:
        # In float64, an action does not depend on the rest of its batch, so anyone's evaluation repeats ours.
        self.model = copy.deepcopy(model).to("cpu", torch.float64).requires_grad_(False)
        self.actor = copy.deepcopy(actor).to("cpu", torch.float64).requires_grad_(False)
        # For the same reason, every trial gets the same noise. Without any, the agent could not feel for the goal.
        self.noise = args.eval_noise * torch.from_numpy(np.random.RandomState(0).normal(size=(1000, ACTION_DIM)))
        for index in range(1, len(self.noise)):
            self.noise[index] = correlated(self.noise[index - 1], self.noise[index], args)
        self.args = args
        self.init()

    def init(self, rows: int = 0) -> None:
        """Forgets everything. The next batch of observations begins a trial in each of its rows."""
        self.history, self.actions = np.zeros(rows, HISTORY), np.zeros((rows, ACTION_DIM), np.float32)
        self.memory = torch.zeros(rows, *self.model.memory_shape, dtype=torch.float64)
        self.count, self.steps, self.held = np.zeros((3, rows), int)  # the trial's actions, the episode's steps, the action's
        self.rewards = np.zeros(rows)  # since the action began

    def _expect(self, rows: int) -> None:
        if not len(self.steps):
            self.init(rows)
        if rows != len(self.steps):
            raise ValueError(f"the memory holds {len(self.steps)} trials, not {rows}; call init() before another batch")

    def reset(self, env_mask: np.ndarray) -> None:
        """These rows begin an episode, and keep their memory."""
        self._expect(len(env_mask))
        self.steps[np.asarray(env_mask, bool)] = 0

    def eval_action(self, observations: np.ndarray) -> np.ndarray:
        """(batch, 39) to (batch, 4)."""
        obs = np.asarray(observations, np.float64)
        if obs.ndim != 2 or obs.shape[1] != OBS_DIM:
            raise ValueError(f"expected rows of {OBS_DIM} numbers, got shape {obs.shape}")
        self._expect(len(obs))
        if len(due := np.flatnonzero(self.steps % self.args.action_repeat == 0)):
            history, memory, count = self.history[due], self.memory[due], torch.from_numpy(self.count[due])
            reward = self.rewards[due] / self.held[due].clip(1)
            tokens = make_tokens(history, obs[due], self.actions[due], reward, self.steps[due] == 0, self.args)
            policy = self.actor(self.model.step(tokens, memory, count))
            self.actions[due] = policy.sample(self.noise[count % len(self.noise), None])[0][:, -1].numpy()
            self.history[due], self.memory[due], self.rewards[due], self.held[due] = history, memory, 0, 0
            self.count[due] += 1
        self.steps += 1
        return self.actions.copy()

    def adapt_action(self, observations: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        return self.eval_action(observations), {}

    def step(self, timestep: Any) -> None:
        """Reports the outcome of the last call's actions. A reward that is never reported counts as 0."""
        self.rewards += timestep.reward
        self.held += 1
        self.reset(np.logical_or(timestep.terminated, timestep.truncated))

    def adapt(self) -> None:
        """Adapting happens in `step`, so nothing is left to do."""


def evaluate(
    agent: Any,
    envs: "VectorEnv",
    split: dict[str, int],
    num_goals: int,
    horizon: int,
    episodes: int,
    scored: int = 1,
    poll: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """A trial on each of the first `num_goals` goals of the tasks in `split`, which maps names to places in `envs`.

    The last `scored` episodes count. Returns come from the first five goals; on the others, the last episode ends once solved.
    """
    pairs = np.arange(len(split) * num_goals)
    solved, returns = np.zeros((episodes, len(pairs)), bool), np.zeros((episodes, len(pairs)))
    for batch in np.array_split(pairs, math.ceil(len(pairs) / envs.capacity)):
        task_ids, goal_ids = np.array([*split.values()])[batch // num_goals], batch % num_goals
        agent.init()
        for episode in range(episodes):
            obs, never = envs.reset(task_ids, goal_ids), np.zeros(len(batch), bool)
            for step in range(horizon):
                poll()
                playing = ~solved[episode, batch] | (goal_ids < GOALS_FOR_RETURNS) | (episode < episodes - 1)
                actions, extras = agent.adapt_action(obs)
                envs.step_async(actions, repeat=playing.astype(int))
                next_obs, rewards, successes = envs.step_wait()
                agent.step(Timestep(obs, actions, rewards, never, never | (step == horizon - 1), extras))
                obs = next_obs
                solved[episode, batch] |= successes
                returns[episode, batch] += rewards
    success = solved.reshape(episodes, len(split), -1).mean(2)  # (episodes, tasks)
    task_returns = returns.reshape(episodes, len(split), -1)[-scored:, :, :GOALS_FOR_RETURNS].mean((0, 2))
    return {
        "success": float(success[-scored:].mean()),
        "return": round(float(task_returns.mean()), 2),
        "by_task": dict(zip(split, success[-scored:].mean(0).tolist(), strict=True)),
        "return_by_task": dict(zip(split, task_returns.round(2).tolist(), strict=True)),
        "by_episode": success.mean(1).tolist(),
        "by_task_and_episode": dict(zip(split, success.T.tolist(), strict=True)),
    }


def protocol_name(num_goals: int, horizon: int, episodes: int, scored: int, show_goal: bool) -> str:
    return f"meta-rl/{num_goals}-goals/{horizon}-steps/last-{scored}-of-{episodes}-episodes" + "/goal-shown" * show_goal


def make_splits(
    benchmark: str, train_tasks: list[str], test_tasks: list[str], goal_seed: int, show_goal: bool
) -> tuple[list["Task"], list[np.ndarray], dict[str, dict[str, int]]]:
    """The simulators and goals of both splits in one list, and each split's places in it."""
    standard = benchmark in SUITES  # otherwise each task has ML1's goals, whose test split uses the next seed
    tasks, goals = make_tasks(train_tasks, goal_seed, show_goal, one_stream=standard)
    held_out, held_out_goals = make_tasks(test_tasks, goal_seed + (not standard), show_goal, one_stream=standard)
    places = {"train": enumerate(train_tasks), "test": enumerate(test_tasks, len(train_tasks))}
    return tasks + held_out, goals + held_out_goals, {split: {name: i for i, name in places[split]} for split in places}


# Training


def correlated(previous: Tensor, fresh: Tensor, args: Args) -> Tensor:
    return args.noise_correlation * previous + math.sqrt(1 - args.noise_correlation**2) * fresh


def exploration_std(progress: float, trial_fraction: float) -> float:
    """AMAGO's bilevel noise falls over training, and within each trial."""
    first, last = 1 - 0.95 * min(progress, 1), 0.8 - 0.79 * min(progress, 1)
    return first + (last - first) * trial_fraction


def play_round(
    args: Args, run: "Run", envs: "VectorEnv", learner: Learner, reset: Callable[[], np.ndarray], rows: int
) -> tuple[dict[str, Tensor], np.ndarray, np.ndarray]:
    """Plays a trial in each row, learning meanwhile. Also returns its successes and returns, (episodes, rows)."""
    device, env_steps, replay = learner.latest.device, run.env_steps, learner.replay
    history, memory = np.zeros(rows, HISTORY), torch.zeros(rows, *learner.model.memory_shape, device=device)
    action, reward, noise = np.zeros((rows, ACTION_DIM), np.float32), np.zeros(rows), torch.randn(rows, ACTION_DIM)
    trials = {name: torch.zeros(rows, *replay.arrays[name].shape[1:]) for name in ("tokens", "action", "reward")}
    solved, returns, boldness = np.zeros((args.k, rows), bool), np.zeros((args.k, rows)), torch.rand(rows, 1)
    for index, (episode, step) in enumerate(
        itertools.product(range(args.k), range(0, args.episode_length, args.action_repeat))
    ):
        repeat = min(args.action_repeat, args.episode_length - step)
        with run.timing("simulation"), torch.no_grad():
            if step == 0:
                obs = reset()
            trials["tokens"][:, index] = make_tokens(history, obs, action, reward, np.full(rows, step == 0), args)
            state = learner.model.step(
                trials["tokens"][:, index].to(device), memory, torch.full((rows,), index, device=device)
            )
            noise = correlated(noise, torch.randn_like(noise), args)
            chosen = learner.actor(state).sample(noise[:, None].to(device))[0][:, -1].cpu()
            if args.exploration_steps:
                std = boldness * exploration_std(env_steps / args.exploration_steps, index / replay.length)
                chosen = (chosen + std * torch.randn_like(chosen)).clamp(-1, 1)
            envs.step_async(action := chosen.numpy(), repeat)
        env_steps, earlier_steps = env_steps + rows * repeat, env_steps
        with run.timing("learning"):  # while the workers simulate
            updates_due = int(env_steps // args.steps_per_update - earlier_steps // args.steps_per_update)
            for _ in range(updates_due if replay.count else 0):
                learner.update()
                run.poll()
        with run.timing("simulation"):
            obs, total, success = envs.step_wait()
        trials["action"][:, index], trials["reward"][:, index] = chosen, torch.from_numpy(reward := total / repeat)
        solved[episode] |= success
        returns[episode] += total
        run.poll(env_steps)
    trials["tokens"][:, -1] = make_tokens(history, obs, action, reward, np.zeros(rows, bool), args)
    return trials, solved, returns


def resolve_splits(args: Args) -> tuple[Args, list[str], list[str]]:
    """Checks --test-tasks as `resolve_tasks` checks --tasks. Also returns the names in both splits."""
    args, names = resolve_tasks(args, SUITES)
    usual, given = TEST_SUITES.get(args.benchmark, names), [name.lower() for name in args.test_tasks]
    for name in given:
        if name not in env_dict.ALL_V3_ENVIRONMENTS:
            raise unknown("task", name, env_dict.ALL_V3_ENVIRONMENTS)
        if name in names or given.count(name) > 1:
            raise Refusal(f"{name} is listed twice among the training tasks and --test-tasks; keep it in one place")
    if given in ([], usual):
        return replace(args, test_tasks=()), names, usual
    return (
        replace(args, benchmark="ml1" if len(names) == 1 else "ml-custom", tasks=tuple(names), test_tasks=tuple(given)),
        names,
        given,
    )


def check_settings(args: Args, round_steps: int) -> None:
    if args.buffer_size < round_steps:
        raise Refusal(f"--buffer-size must hold one round of trials: raise it to {round_steps} or more")
    if not args.gammas:
        raise Refusal("--gammas needs at least one discount, for example --gammas 0.99")
    if args.traj_encoder == "transformer" and args.memory_size % args.attention_heads:
        raise Refusal(f"--memory-size must be a multiple of --attention-heads, which is {args.attention_heads}")


def describe_episodes(result: dict[str, Any]) -> str:
    lines = []
    for split in ("train", "test"):
        rows = result[split]["by_task_and_episode"] | {"mean": result[split]["by_episode"]}
        lines += [f"\n{split} split, success by episode"]
        lines += [f"{task:<30}" + "".join(f"{success:>8.1%}" for success in row) for task, row in rows.items()]
    return "\n".join([*lines, f"\nThe result is the test split's last episode ({result['protocol']}):"])


def train(args: Args) -> dict[str, Any]:
    """Trains or resumes one run, and returns the content of its result.json."""
    args, names, test_names = resolve_splits(Args(**checked_settings(asdict(args))))
    device, num_envs = choose_device(args.device), len(names) * args.envs_per_task
    round_steps, num_workers = num_envs * args.k * args.episode_length, share_cores(args, num_envs)
    total_steps = math.ceil(args.total_timesteps / round_steps) * round_steps
    check_settings(args, round_steps)

    torch.manual_seed(args.seed)
    rng, replay = np.random.default_rng(args.seed), Replay(args, device)
    learner = Learner(len(names), args, replay, device)
    success, steps = np.zeros(len(names)), np.zeros(len(names), int)  # by task: of recent last episodes, and in all
    statistics = {"success": torch.from_numpy(success), "steps": torch.from_numpy(steps)}
    tasks, goals, splits = make_splits(args.benchmark, names, test_names, args.goal_seed, args.show_goal)
    envs = VectorEnv(tasks, goals, max(num_envs, EVAL_ROWS), num_workers)

    with closing(envs), Run(args, describe_run(names, test_names, goals, device)) as run:

        def score(num_goals: int) -> dict[str, Any]:
            with run.timing("evaluation"):
                agent, protocol = Agent(learner.model, learner.actor, args), (num_goals, args.eval_episode_length, args.k, 1)
                scores = {name: evaluate(agent, envs, split, *protocol, run.poll) for name, split in splits.items()}
            run.log({f"eval_train_success/{task}": value for task, value in scores["train"]["by_task"].items()})
            run.log({f"eval/{s}_episode_{i}": x for s in scores for i, x in enumerate(scores[s]["by_episode"], 1)})
            headline = {key: scores["test"][key] for key in ("success", "return", "by_task", "return_by_task")}
            return headline | scores | {"protocol": protocol_name(*protocol, args.show_goal)}

        def mark() -> None:
            state = {"learner": learner.state_dict(), "statistics": statistics, "random": random_state(rng, device)}
            run.mark(state, policy={"model": learner.model.state_dict(), "actor": learner.actor.state_dict()})

        if run.result:
            print(
                f"This run is finished; a larger --total-timesteps extends it.{describe_episodes(run.result)}{run.summary()}"
            )
            return run.result
        if run.resumed:
            replay.load(run)
            learner.load_state_dict(run.resumed["learner"])
            set_random_state(run.resumed["random"], rng, device)
            for name, values in statistics.items():
                values.copy_(run.resumed["statistics"][name])
        print(f"RL², {args.preset} preset, on {args.benchmark}: {', '.join(names)}\nTest split: {', '.join(test_names)}")
        print(
            f"{sum(map(torch.numel, learner.weights)):,} parameters on {device} | replay up to {replay.nbytes / 1e6:,.0f} MB",
            end=" | ",
        )
        print(f"{args.steps_per_update:g} steps per update | {num_envs} environments | {num_workers} workers")
        run.start(total_steps)

        try:
            mark()
            while run.env_steps < total_steps:
                if run.evaluation_due():
                    run.add_evaluation(score(args.eval_goals))

                shares = 1 + args.focus * (1 - success)
                places = (np.arange(num_envs) + rng.random()) / num_envs  # evenly spaced, so that shares are kept closely
                task_ids = np.searchsorted(shares.cumsum()[:-1] / shares.sum(), places, side="right")
                if learning := replay.count > 0:
                    replay.plan(shares)
                reset = functools.partial(envs.reset, task_ids, rng.integers(GOALS_PER_TASK, size=num_envs))
                trials, solved, returns = play_round(args, run, envs, learner, reset, num_envs)

                replay.add(trials | {"task": torch.from_numpy(task_ids)})
                learner.model.track(trials["tokens"])
                for task, outcome in zip(task_ids, solved[-1], strict=True):
                    success[task] += 0.1 * (outcome - success[task])
                    steps[task] += args.k * args.episode_length
                row = task_metrics(names, task_ids, solved[-1], returns[-1]) | (learner.metrics() if learning else {})
                row |= {f"charts/success_episode_{i}": float(episode.mean()) for i, episode in enumerate(solved, 1)}
                row |= {f"steps/{name}": int(count) for name, count in zip(names, steps, strict=True)}
                run.end_round(run.env_steps + round_steps, row | {"charts/simulation_SPS": envs.steps_per_core_second()})
                with run.timing("checkpoints"):
                    mark()
                    if run.checkpoint_due() or run.env_steps == total_steps:
                        replay.save(run)
            run.bar.write(f"Final evaluation, on {args.final_eval_goals} goals per task")
            result = run.finish(score(args.final_eval_goals))
        except Stopped:
            replay.save(run)
            raise
    print(describe_episodes(result) + run.summary())
    return result


def load_agent(run_dir: str | Path) -> "Agent":
    """The policy of a run, on the CPU. It needs only config.json and policy.pt."""
    config, weights = read_json(Path(run_dir) / "config.json"), load_tensors(Path(run_dir) / "policy.pt")
    args = Args(**checked_settings({name: value for name, value in config.items() if name != "run"}))
    with torch.random.fork_rng(devices=[]):  # leaves the caller's random numbers alone
        model = SequenceModel(args)
        actor = Actor(model.state_size, args)
    model.load_state_dict(weights["model"])
    actor.load_state_dict(weights["actor"])
    return Agent(model, actor, args)


# ===== Nothing below shapes learning =====

# --- begin common block: settings ---

# These may differ when a run resumes, because they do not change what it learns.
FREE_SETTINGS = {"config", "preset", "run_dir", "exp_name", "device", "compile", "num_workers", "torch_threads", "track"}
FREE_SETTINGS |= {"wandb_project_name", "wandb_entity", "checkpoint_seconds", "eval_every", "eval_goals"}
FREE_SETTINGS |= {"final_eval_goals", "eval_episode_length", "total_timesteps"}
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR2


class Refusal(Exception):
    """Bad input, found before any training. Exit code 2."""


class Fault(Exception):
    """Training cannot go on. Exit code 1."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects UTF-16 and byte-order marks
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot read {path} as JSON ({error}); correct the path or the file") from None
    if not isinstance(content, dict):
        raise Refusal(f'{path} must hold one JSON object, such as {{"seed": 1}}')
    return content


def unknown(kind: str, name: str, known: Iterable[str]) -> Refusal:
    close = difflib.get_close_matches(name, list(known), n=1)
    remedy = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
    return Refusal(f"unknown {kind} {name!r}; {remedy}")


def checked(name: str, value: Any, hint: Any) -> Any:
    """`value` as the type and within the range that `hint` declares; tyro checks neither for values from a file."""
    if type(None) in get_args(hint):
        return None if value is None else checked(name, value, get_args(hint)[0])
    if get_origin(hint) is Annotated:
        kind, (low, high) = get_args(hint)[:2]
        valid = type(value) in (int, float) and low <= value <= high and kind(value) == value
        expected = f"a {'whole ' * (kind is int)}number " + (f"from {low} to {high}" if high < HUGE else f"of at least {low}")
    elif get_origin(hint) is Literal:
        kind, valid, expected = type(value), value in get_args(hint), "one of " + ", ".join(map(str, get_args(hint)))
    elif get_origin(hint) in (tuple, list):
        kind, valid, expected = get_origin(hint), isinstance(value, list | tuple), "a list"
        value = [checked(name, item, get_args(hint)[0]) for item in value] if valid else value
    elif hint is str:
        kind, valid, expected = str, isinstance(value, str) and re.fullmatch(r"[^\x00-\x1f]+", value) is not None, "text"
    else:
        kind, valid = hint, isinstance(value, (int, float) if hint is float else hint)
        expected = "true or false" if hint is bool else f"of type {hint.__name__}"
    if not valid:
        raise Refusal(f"--{name.replace('_', '-')} must be {expected}, not {value!r}")
    return kind(value)


def checked_settings(values: dict[str, Any]) -> dict[str, Any]:
    hints = get_type_hints(Args, include_extras=True)
    for name in values.keys() - hints.keys():
        raise unknown("setting", name, hints)
    return {name: checked(name, value, hints[name]) for name, value in values.items()}


def resolve_tasks(args: Args, suites: dict[str, list[str]]) -> tuple[Args, list[str]]:
    """Checks --benchmark and --tasks, and gives each choice of tasks a single spelling. Also returns the task names."""
    family, benchmark, names = next(iter(suites))[:2], args.benchmark.lower(), [task.lower() for task in args.tasks]
    benchmarks = [f"{family}1", *suites, f"{family}-custom"]
    if benchmark in env_dict.ALL_V3_ENVIRONMENTS:
        if names not in ([], [benchmark]):
            raise Refusal(f"--benchmark {benchmark} and --tasks both name tasks; list them all in --tasks")
        names = [benchmark]
    elif re.fullmatch(r"m[tl]\d+", benchmark) and benchmark not in benchmarks:
        kind = "multi-task" if family == "mt" else "meta-RL"
        raise Refusal(f"this {kind} script cannot run {benchmark}; choose from {', '.join(benchmarks[:-1])} or a task's name")
    elif benchmark not in benchmarks:
        raise unknown("benchmark or task", benchmark, [*benchmarks, *env_dict.ALL_V3_ENVIRONMENTS])
    for name in names:
        if name not in env_dict.ALL_V3_ENVIRONMENTS:
            raise unknown("task", name, env_dict.ALL_V3_ENVIRONMENTS)
        if names.count(name) > 1:
            raise Refusal(f"--tasks lists {name} twice; for more of its data, raise --envs-per-task")
    if benchmark in suites and names in ([], suites[benchmark]):
        return replace(args, benchmark=benchmark, tasks=()), suites[benchmark]
    if not names:
        raise Refusal(f"--benchmark {benchmark} needs a task, for example --tasks reach-v3")
    return replace(args, benchmark=benchmarks[0 if len(names) == 1 else -1], tasks=tuple(names)), names


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """The preset, then the --config file, then the flags. The first two depend on flags, hence three passes."""

    def with_flags(values: dict[str, Any]) -> Args:
        return Args(**checked_settings(asdict(tyro.cli(Args, default=Args(**values), args=argv))))

    path, from_file = with_flags({}).config, {}
    if path is not None:
        from_file = checked_settings({name: value for name, value in read_json(Path(path)).items() if name != "run"})
    chosen = with_flags(from_file)
    if chosen.benchmark.lower() != from_file.get("benchmark", chosen.benchmark).lower():
        from_file = {name: value for name, value in from_file.items() if name not in ("tasks", "test_tasks")}  # not this one's
        chosen = with_flags(from_file)
    preset = preset_settings(chosen.preset, len(resolve_tasks(chosen, SUITES)[1]))
    return resolve_tasks(with_flags(preset | from_file), SUITES)[0]


def choose_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise Refusal(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    gpus = 0 if name == "cpu" else torch.cuda.device_count()
    if name.startswith("cuda") and int(name[5:] or 0) >= gpus:
        raise Refusal(f"--device {name} is missing: PyTorch sees {gpus} GPUs; use --device cpu or a CUDA build of PyTorch")
    if not gpus:
        return torch.device("cpu")
    torch.cuda.set_device(int(name[5:] or 0))
    return torch.device("cuda", int(name[5:] or 0))


def share_cores(args: Args, num_envs: int) -> int:
    """Sets torch's threads and returns the number of workers. One process too many can slow torch 40-fold."""
    cores = usable_cores()
    threads = min(args.torch_threads, cores)
    workers = min(cores - threads, min(num_envs, 15) if args.num_workers is None else args.num_workers)
    if threads < args.torch_threads or workers < (args.num_workers or 0):
        print(f"Only {cores} cores are usable: running {threads} torch threads and {workers} workers.")
    torch.set_num_threads(threads)
    return workers


# --- end common block: settings ---

# --- begin common block: simulator ---
# Meta-World with the same physics and each task's own reward code, but without the overhead around them.

ACTION_LOW, ACTION_HIGH = np.full(3, -1, np.float32), np.full(3, 1, np.float32)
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


def remembering(data: Any) -> SimpleNamespace:
    """Stands in for MuJoCo's `data` in reward code, which looks the same bodies up by name at every step."""

    @functools.cache
    def views(kind: str, name: str) -> SimpleNamespace:
        item = getattr(data, kind)(name)
        return SimpleNamespace(**{field: getattr(item, field, None) for field in ("id", "xpos", "xmat", "xquat", "qpos")})

    lookups = {kind: functools.partial(views, kind) for kind in ("body", "geom", "joint", "site")}
    return SimpleNamespace(**lookups, qpos=data.qpos, site_xpos=data.site_xpos, live=data)


class LeanEnv:
    """Overrides mixed into each task's class."""

    data: Any
    fullpath: str

    def _initialize_simulation(self) -> tuple[Any, Any]:
        # What only a camera sees is most of a model's memory and loading time.
        spec = mujoco.MjSpec.from_file(self.fullpath)
        first_massive, last_massive = spec.compiler.inertiagrouprange
        for geom in spec.geoms:
            geom.material = ""
            if not (geom.name or geom.contype or geom.conaffinity or first_massive <= geom.group <= last_massive):
                geom.delete()
        for material in spec.materials:
            material.textures = [""] * len(material.textures)
        used_meshes = {geom.meshname for geom in spec.geoms}
        for asset in [*spec.textures, *(mesh for mesh in spec.meshes if mesh.name not in used_meshes)]:
            asset.delete()
        model = spec.compile()
        model.vis.global_.bvactive = 0
        return model, mujoco.MjData(model)

    def touching_object(self, object_geom_id: int) -> bool:
        force = {self.data.geom("leftpad_geom").id: 0.0, self.data.geom("rightpad_geom").id: 0.0}
        contacts = self.data.live.contact
        for (first, second), address in zip(contacts.geom.tolist(), contacts.efc_address.tolist(), strict=True):
            if object_geom_id in (first, second) and (other := first + second - object_geom_id) in force:
                force[other] += self.data.live.efc_force[address]
        return min(force.values()) > 0


@dataclass
class Episode:
    """All that differs between two episodes of one task, so that any number of them can share a simulator."""

    attributes: dict[str, Any]  # the task object's own, which its reward code reads
    physics: np.ndarray
    body_pos: np.ndarray  # most tasks write their goal into the model
    site_pos: np.ndarray
    obs: np.ndarray

    def copy(self, **attributes: Any) -> Self:
        return replace(self, attributes=self.attributes | attributes, physics=self.physics.copy())


class Task:
    """One task's simulator. `reset(goal)` starts an episode, and `step(episode, action)` advances it."""

    def __init__(self, name: str, show_goal: bool) -> None:
        stock = env_dict.ALL_V3_ENVIRONMENTS[name]
        inherited = stock._gripper_caging_reward is SawyerXYZEnv._gripper_caging_reward
        overrides = {"_gripper_caging_reward": lean_copy(SawyerXYZEnv)._gripper_caging_reward} if inherited else {}
        self.env = env = type(stock.__name__, (LeanEnv, lean_copy(stock)), overrides)()
        env._set_task_called, env._partially_observable, env.init_tcp = True, not show_goal, env.tcp_center
        del env.sawyer_observation_space  # cached with the goal hidden
        self.low, self.high = env.sawyer_observation_space.low, env.sawyer_observation_space.high
        self.model, self.data, self.mocap, self.ctrl = env.model, env.data, env.data.mocap_pos[0], env.data.ctrl
        self.body_pos, self.site_pos = env.model.body_pos, env.model.site_pos
        self.hand, self.left, self.right = (env.data.body(body).xpos for body in ("hand", "leftclaw", "rightclaw"))
        self.named_data = remembering(env.data)
        self.pristine, self.current = (self._snapshot(np.zeros(OBS_DIM)) for _ in range(2))
        self.starts: dict[bytes, Episode] = {}  # by goal; a real reset takes as long as 30 steps

    def _snapshot(self, obs: np.ndarray) -> Episode:
        def detach(value: Any) -> Any:
            # Views into MuJoCo's arrays stay views: some rewards rely on their "initial" values moving.
            owner = value.base if isinstance(getattr(value, "base", None), np.ndarray) else value
            return value.copy() if isinstance(value, np.ndarray) and owner.flags.owndata else value

        physics = np.empty(mujoco.mj_stateSize(self.model, PHYSICS_STATE))
        mujoco.mj_getState(self.model, self.data, physics, PHYSICS_STATE)
        attributes = {name: detach(value) for name, value in vars(self.env).items()}
        return Episode(attributes, physics, self.body_pos.copy(), self.site_pos.copy(), obs)

    def _enter(self, episode: Episode) -> None:
        """Puts the episode in the simulator, and puts away the one that was there."""
        mujoco.mj_getState(self.model, self.data, self.current.physics, PHYSICS_STATE)
        self.current = episode
        self.env.__dict__ = episode.attributes
        self.body_pos[:], self.site_pos[:] = episode.body_pos, episode.site_pos
        mujoco.mj_setState(self.model, self.data, episode.physics, PHYSICS_STATE)

    def _enter_pristine(self, **attributes: Any) -> None:
        self._enter(self.pristine.copy(**attributes))

    def draw_goals(self, rng: np.random.RandomState) -> np.ndarray:
        """The 50 goals that Meta-World would draw next from `rng`. The draws do not depend on settling the hand."""
        self._enter_pristine(_freeze_rand_vec=False, seeded_rand_vec=True, _np_random=rng)
        self.env._reset_hand = lambda: None
        goals = []
        for _ in range(GOALS_PER_TASK):
            self.env.reset()
            goals.append(self.env._last_rand_vec.copy())
        return np.array(goals)  # (50, 3 or 6)

    def reset(self, goal: np.ndarray) -> Episode:
        if goal.tobytes() not in self.starts:
            # A reset settles the hand twice and discards the first result, so skip that one.
            self._enter_pristine(_last_rand_vec=goal.copy(), _reset_hand=lambda: delattr(self.env, "_reset_hand"))
            self.starts[goal.tobytes()] = self._snapshot(self.env.reset()[0])
        return self.starts[goal.tobytes()].copy(data=self.named_data)

    def step(self, episode: Episode, action: np.ndarray, repeat: int = 1) -> tuple[float, bool]:
        """Holds `action` for `repeat` steps. Returns the summed reward, and whether any of them was a success."""
        env, model, data = self.env, self.model, self.data
        if episode is not self.current:
            self._enter(episode)
        mocap, move = self.mocap, np.minimum(np.maximum(action[:3], ACTION_LOW), ACTION_HIGH) * env.action_scale
        self.ctrl[0], self.ctrl[1] = action[3], -action[3]
        total_reward, success = 0.0, False
        for _ in range(repeat):
            np.minimum(np.maximum(mocap + move, env.mocap_low), env.mocap_high, out=mocap)
            mujoco.mj_step(model, data, env.frame_skip)
            mujoco.mj_forward(model, data)
            episode.obs = self._observe(episode.obs)
            reward, info = env.evaluate_state(episode.obs, action)
            total_reward, success = total_reward + float(reward), success or bool(info["success"])
        return total_reward, success

    def save(self, episode: Episode, state: np.ndarray) -> None:
        """Writes into `state` what stepping has changed, apart from the observation."""
        if episode is not self.current:
            self._enter(episode)
        mujoco.mj_getState(self.model, self.data, state[: len(episode.physics)], PHYSICS_STATE)
        state[-1] = episode.attributes.get(REWARD_MEMORY)  # None becomes NaN

    def restore(self, episode: Episode, state: np.ndarray, obs: np.ndarray) -> None:
        """Brings `episode` to where another simulator saved an episode of the same goal."""
        self._enter(episode)
        mujoco.mj_setState(self.model, self.data, state[: len(episode.physics)], PHYSICS_STATE)
        episode.obs, episode.attributes[REWARD_MEMORY] = obs.copy(), None if np.isnan(state[-1]) else state[-1]

    def _observe(self, previous: np.ndarray) -> np.ndarray:
        positions, quats = self.env._get_pos_objects(), self.env._get_quat_objects()
        obs = np.zeros(OBS_DIM)  # hand 3, gripper 1, two objects of 7, those 18 one step earlier, goal 3
        obs[:3], obs[3] = self.hand, min(math.dist(self.left.tolist(), self.right.tolist()) / 0.1, 1.0)
        obs[4:7], obs[7:11] = positions[:3], quats[:4]
        if len(positions) > 3:
            obs[11:14], obs[14:18] = positions[3:], quats[4:]
        obs[18:36], obs[36:] = previous[:18], self.env._target_pos
        return np.minimum(np.maximum(obs, self.low, out=obs), self.high, out=obs)  # a hidden goal's bounds are [0, 0]


def make_tasks(names: Sequence[str], goal_seed: int, show_goal: bool, one_stream: bool) -> tuple[list[Task], list[np.ndarray]]:
    """Simulators and goals. A suite draws all its goals from one random stream; MT1 and ML1 restart it per task."""
    tasks, stream = [Task(name, show_goal) for name in names], np.random.RandomState(goal_seed)
    return tasks, [task.draw_goals(stream if one_stream else np.random.RandomState(goal_seed)) for task in tasks]


# --- end common block: simulator ---

# --- begin common block: vector environment ---


def usable_cores() -> int:
    """The cores this process may use, after affinity, a Slurm allocation and a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, int(quota) // int(period))
    return max(1, min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores))))


class VectorEnv:
    """Rounds of episodes in lockstep, each row on any task and goal. Forked workers step while the caller learns.

    The caller simulates too, in `step_wait`. Each process takes the nearest row that no other has claimed, so all finish
    together. Claims need no lock: two processes that take one row start from `before`, and write the same outcome.
    """

    def __init__(self, tasks: list[Task], goals: list[np.ndarray], capacity: int, num_workers: int) -> None:
        self.tasks, self.goals, self.capacity, self.size, self.num_workers = tasks, goals, capacity, 0, num_workers
        state_size = 1 + (max(len(task.pristine.physics) for task in tasks) if num_workers else 0)
        row: list[tuple[Any, ...]] = [(name, "i8") for name in ("task", "goal", "owner", "repeat", "steps")]
        row += [("action", "4f4"), ("obs", f"{OBS_DIM}f8"), ("state", "f8", (state_size,)), ("reward", "f8")]
        dtype = np.dtype([*row, ("seconds", "f8"), ("success", "?"), ("waiting", "?")], align=True)
        self.rows, self.before = np.frombuffer(mmap.mmap(-1, 2 * capacity * dtype.itemsize), dtype).reshape(2, -1)  # shared
        self.episodes: dict[int, Episode] = {}  # this process's copies, by row; stale where another is the last owner
        self.order: list[int] = []  # the rows, nearest first
        self.pipes: list[Connection] = []
        self.workers: list[BaseProcess] = []
        context = multiprocessing.get_context("fork")  # shares the models, and workers never touch torch
        if num_workers:  # a full collection writes to every object it visits, and so would copy the shared pages
            gc.freeze()
        for owner in range(1, num_workers + 1):
            near_end, far_end = context.Pipe()
            self.pipes.append(near_end)
            self.workers.append(context.Process(target=self._serve, args=(owner, far_end), daemon=True))
            self.workers[-1].start()
            far_end.close()

    def _serve(self, owner: int, pipe: Connection) -> None:
        for number in STOP_SIGNALS:  # terminals and Slurm signal every process; the main one decides when to stop
            signal.signal(number, signal.SIG_IGN)
        for inherited in self.pipes:  # so that the main process's death reads as the end of the pipe
            inherited.close()
        with suppress(EOFError, OSError):
            while command := pipe.recv_bytes():
                try:
                    self._execute(owner, command)
                    pipe.send_bytes(b"")
                except Exception:
                    pipe.send_bytes(traceback.format_exc().encode())

    def _execute(self, owner: int, command: bytes) -> None:
        rows, before = self.rows, self.before
        if command == b"reset":
            # Keeping to its own stretch of rows spares a process most of the first, slow resets.
            size = np.count_nonzero(rows["task"] >= 0)
            distances = np.abs(np.arange(size) - owner * size / max(self.num_workers, 1))
            self.episodes, self.order = {}, distances.argsort().tolist()
        waiting = rows["waiting"]
        for i in self.order:
            if not waiting[i]:
                continue
            waiting[i], row = False, rows[i]
            task = self.tasks[row["task"]]
            if i not in self.episodes:
                self.episodes[i] = task.reset(self.goals[row["task"]][row["goal"]])
            episode, started = self.episodes[i], time.perf_counter()
            if command == b"step":
                if before["owner"][i] not in (-1, owner):
                    task.restore(episode, before["state"][i], before["obs"][i])
                row["reward"], row["success"] = task.step(episode, row["action"], row["repeat"])
                if self.num_workers:
                    task.save(episode, row["state"])
                row["owner"], row["seconds"] = owner, row["seconds"] + time.perf_counter() - started
            row["obs"] = episode.obs

    def _send(self, command: bytes) -> None:
        for pipe in self.pipes:
            with suppress(OSError):  # `_wait` names a dead worker
                pipe.send_bytes(command)

    def _wait(self) -> np.ndarray:
        for pipe, worker in zip(self.pipes, self.workers, strict=True):
            try:
                error = pipe.recv_bytes()
            except (EOFError, OSError):
                worker.join(1)
                raise Fault(f"simulation worker {worker.pid} died with exit code {worker.exitcode}") from None
            if error:
                raise Fault(f"simulation worker {worker.pid} failed:\n{error.decode()}")
        return self.rows["obs"][: self.size].copy()

    def reset(self, task_ids: np.ndarray, goal_ids: np.ndarray, busy_seconds: float = 0.0) -> np.ndarray:
        """Starts one episode per row. `busy_seconds` is accepted for older callers, and has no effect."""
        self.rows["task"], self.rows["owner"], self.rows["seconds"], self.rows["steps"] = -1, -1, 0, 0
        self.size, rows = len(task_ids), self.rows[: len(task_ids)]
        rows["task"], rows["goal"], rows["waiting"] = task_ids, goal_ids, True
        self._send(b"reset")
        self._execute(0, b"reset")
        return self._wait()  # (rows, 39)

    def step_async(self, actions: np.ndarray, repeat: int | np.ndarray = 1) -> None:
        """Starts holding each row's action for `repeat` steps. A row with a repeat of 0 stands still."""
        if not np.isfinite(actions).all():
            raise Fault("the policy's actions are non-finite, so training has diverged; lower the learning rates")
        rows = self.rows[: self.size]
        rows["action"], rows["repeat"], rows["waiting"], rows["reward"], rows["success"] = actions, repeat, repeat, 0, False
        rows["steps"] += repeat
        self.before[: self.size] = rows
        self._send(b"step")

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Observations (rows, 39), summed rewards (rows,) and successes (rows,). No row is ever reset unasked."""
        self._execute(0, b"step")
        return self._wait(), self.rows["reward"][: self.size].copy(), self.rows["success"][: self.size].copy()

    def steps_per_core_second(self) -> float:
        """The speed of simulation alone, in this round."""
        return float(self.rows["steps"].sum() / self.rows["seconds"].sum())

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()
            worker.join()
        if self.workers:
            gc.unfreeze()


# --- end common block: vector environment ---

# --- begin common block: run folder ---

RUN_FORMAT = 1


class Stopped(Exception):
    """A signal asked the run to save and exit."""


def write_atomically(path: Path, content: bytes | memoryview) -> None:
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


def serialise(content: Any) -> memoryview:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getbuffer()


def load_tensors(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load skips the checksums
            if archive.testzip():
                raise ValueError("wrong checksum")
        content = torch.load(path, map_location="cpu", weights_only=True)
        version = content["format"]
    except Exception as error:
        raise Refusal(f"{path} is missing or damaged ({error}); restore it, or train in a new --run-dir") from None
    check_format(path, version)
    return content


def check_format(path: Path, version: int) -> None:
    if version not in range(1, RUN_FORMAT + 1):
        raise Refusal(f"{path} has format {version}, newer than this script's {RUN_FORMAT}; use the script that wrote it")


def describe_run(train_tasks: list[str], test_tasks: list[str], goals: list[np.ndarray], device: torch.device) -> dict:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return {
        "format": RUN_FORMAT,
        "train_tasks": train_tasks,
        "test_tasks": test_tasks,
        "goals_sha256": hashlib.sha256(b"".join(task_goals.tobytes() for task_goals in goals)).hexdigest(),
        "versions": {name: metadata.version(name) for name in ("torch", "numpy", "gymnasium", "metaworld", "mujoco")},
        "hardware": {"cpu": cpu, "cores": usable_cores(), "gpu": gpu},
    }


def task_metrics(names: list[str], task_ids: np.ndarray, solved: np.ndarray, returns: np.ndarray) -> dict[str, float]:
    row = {"charts/success": solved.mean(), "charts/episodic_return": returns.mean()}
    for task in np.unique(task_ids):
        row[f"success/{names[task]}"] = solved[task_ids == task].mean()
        row[f"return/{names[task]}"] = returns[task_ids == task].mean()
    return {tag: float(value) for tag, value in row.items()}


class Run(ExitStack):
    """A run's folder, logs and progress display. Inside `with`, a stop signal or a fault ends the run cleanly."""

    def __init__(self, args: Args, description: dict[str, Any]) -> None:
        super().__init__()
        self.args, self.started, self.saved_at = args, time.monotonic(), time.monotonic()
        self.path = Path(args.run_dir or f"runs/{args.benchmark}__{args.exp_name}__{args.seed}__{int(time.time())}")
        self.path = self.path.expanduser()
        script = os.path.relpath(Path(__file__).resolve(), self.path.resolve())
        about = description | {"script": script, "id": uuid.uuid4().hex}
        # Where the settings came from and went is left out, so that the file can start another run.
        self.config: dict[str, Any] = asdict(args) | {"config": None, "run_dir": None, "run": about}
        self.env_steps, self.stop_signal, self.printed_at = 0, 0, 0.0
        self.seconds = dict.fromkeys(("simulation", "learning", "evaluation", "checkpoints"), 0.0)
        self.evals: list[dict[str, Any]] = []
        self.last_row: dict[str, float] = {}
        self.resumed: dict[str, Any] = {}  # the script's state from the checkpoint
        self.result: dict[str, Any] = {}  # set once the run is complete
        self.marked: dict[str, Any] = {}
        self.tracker: Any = None

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self.enter_context((self.path / ".lock").open("w"))
        except OSError as error:
            raise Refusal(f"cannot write to {self.path} ({error.strerror}); choose another --run-dir") from None
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise Refusal(f"another process is using {self.path}; stop it, or choose another --run-dir") from None
        if any((self.path / name).exists() for name in ("config.json", "checkpoint.pt", "result.json")):
            self._reopen(read_json(self.path / "config.json"))
        for number in STOP_SIGNALS:
            previous = signal.signal(number, lambda received, _: setattr(self, "stop_signal", received))
            self.callback(signal.signal, number, previous)
        return self

    def _reopen(self, old: dict[str, Any]) -> None:
        if not isinstance(old.get("run"), dict) or not {"format", "goals_sha256", "id"} <= old["run"].keys():
            raise Refusal(f"{self.path / 'config.json'} was not written by a run; choose another --run-dir")
        check_format(self.path / "config.json", old["run"]["format"])
        new = json.loads(json.dumps(self.config))
        old = json.loads(json.dumps(asdict(Args()))) | old  # a setting added since then counts as its default
        changed = {name for name in new.keys() - {"run"} if new[name] != old[name]}
        refused = changed - FREE_SETTINGS | ({"total_timesteps"} if new["total_timesteps"] < old["total_timesteps"] else set())
        if refused:
            changes = ", ".join(f"--{name.replace('_', '-')} was {old[name]}, now {new[name]}" for name in sorted(refused))
            raise Refusal(f"{self.path} holds a run with other settings ({changes}); restore them, or use a new --run-dir")
        if old["run"]["goals_sha256"] != new["run"]["goals_sha256"]:
            raise Refusal(f"the goals differ from those of {self.path}; install its versions: {old['run'].get('versions')}")
        self.config["run"]["id"] = old["run"]["id"]
        finished = (self.path / "result.json").exists()
        if finished and not changed & {"total_timesteps", "final_eval_goals", "eval_episode_length"}:
            self.result = read_json(self.path / "result.json")
        elif finished or (self.path / "checkpoint.pt").exists():
            saved = load_tensors(self.path / "checkpoint.pt")
            self.env_steps, self.evals, self.last_row = saved["env_steps"], saved["evals"], saved["last_row"]
            self.seconds, self.resumed = saved["seconds"], saved["state"]
            self.started -= saved["wall_seconds"]

    def start(self, total_steps: int) -> None:
        """Begins to write. Call it once nothing is left to refuse."""
        if self.args.track:
            self._start_tracking()
        (self.path / "result.json").unlink(missing_ok=True)
        write_atomically(self.path / "config.json", (json.dumps(self.config, indent=2) + "\n").encode())
        self._write_evals()
        # Rows from the checkpoint's step on are hidden, then logged again: none is repeated or lost.
        self.writer = self.enter_context(SummaryWriter(self.path, purge_step=self.env_steps))
        for tag, value in self.last_row.items():
            self.writer.add_scalar(tag, value, self.env_steps)
        if not self.env_steps:
            settings = "\n".join(f"- {name}: {value}" for name, value in asdict(self.args).items())
            self.writer.add_text("hyperparameters", settings, 0)
        print(f"{f'Resuming at step {self.env_steps:,} in' if self.resumed else 'Writing to'} {self.path}", flush=True)
        self.total_steps, self.began = total_steps, (time.monotonic(), self.env_steps)
        self.bar = self.enter_context(
            tqdm(total=total_steps, initial=self.env_steps, unit=" steps", unit_scale=True, smoothing=0, disable=None)
        )

    def _start_tracking(self) -> None:
        try:
            import wandb

            self.tracker = wandb.init(
                project=self.args.wandb_project_name,
                entity=self.args.wandb_entity,
                group=f"{self.args.benchmark}__{self.args.exp_name}",
                name=self.path.name,
                id=self.config["run"]["id"],
                resume="allow",
                config=self.config,
                dir=self.path,
            )
        except Exception as error:
            raise Refusal(f"--track failed ({error}); install wandb and log in, or set WANDB_MODE=offline") from None
        self.tracker.define_metric("*", step_metric="global_step")
        self.callback(self.tracker.finish)

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        with suppress(*[OSError] if error else []):  # on a full disk the logs fail to close too
            super().__exit__(kind, error, trace)
        if isinstance(error, Stopped | Fault | OSError):
            command = sys.orig_argv + ([] if self.args.run_dir else ["--run-dir", str(self.path)])
            print(f"To resume from the last checkpoint:\n  {shlex.join(command)}", flush=True)

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds[part] += time.monotonic() - started

    def poll(self, env_steps: int | None = None) -> None:
        """Shows progress, and raises `Stopped` if a signal has come. Call it often."""
        if self.stop_signal:
            raise Stopped(self.stop_signal)
        if env_steps is None:
            return
        now, latest = time.monotonic(), f"success {self.evals[-1]['success']:.1%}" if self.evals else "not yet evaluated"
        self.bar.set_postfix_str(latest, refresh=False)
        self.bar.update(env_steps - self.bar.n)
        if self.bar.disable and now - self.printed_at > 10:
            speed = (env_steps - self.began[1]) / (now - self.began[0])
            left = tqdm.format_interval((self.total_steps - env_steps) / speed)
            pace = f"{speed:,.0f} steps/s | {left} left" if self.printed_at else "started"
            print(f"step {env_steps:,} of {self.total_steps:,} | {pace} | {latest}", flush=True)
            self.printed_at = now

    def log(self, row: dict[str, float]) -> None:
        for tag, value in row.items():
            self.writer.add_scalar(tag, value, self.env_steps)
        if self.tracker:
            self.tracker.log(row | {"global_step": self.env_steps})

    def end_round(self, env_steps: int, row: dict[str, float]) -> None:
        if broken := [tag for tag, value in row.items() if not math.isfinite(value)]:
            raise Fault(f"non-finite {', '.join(broken)} at step {env_steps:,}; lower the learning rates")
        self.env_steps = env_steps
        speed = env_steps / (self.seconds["simulation"] + self.seconds["learning"])
        self.last_row = row | {"charts/SPS": speed} | {f"time/{part}": seconds for part, seconds in self.seconds.items()}
        self.log(self.last_row)

    def evaluation_due(self) -> bool:
        every = self.args.eval_every
        return every > 0 and self.env_steps // every > (self.evals[-1]["env_steps"] if self.evals else 0) // every

    def add_evaluation(self, scores: dict[str, Any]) -> None:
        self.evals.append({"env_steps": self.env_steps, "wall_seconds": round(time.monotonic() - self.started, 1)} | scores)
        self._write_evals()
        self.log(
            {"eval/success": scores["success"], "eval/episodic_return": scores["return"]}
            | {f"eval_success/{task}": value for task, value in scores["by_task"].items()}
            | {f"eval_return/{task}": value for task, value in scores["return_by_task"].items()}
        )

    def _write_evals(self) -> None:
        write_atomically(self.path / "evals.jsonl", "".join(json.dumps(line) + "\n" for line in self.evals).encode())

    def mark(self, state: dict[str, Any], policy: dict[str, Any]) -> None:
        """Remembers the state between two rounds, so that a signal can save it without waiting for the next."""
        progress = {"env_steps": self.env_steps, "evals": self.evals, "last_row": self.last_row, "seconds": self.seconds}
        self.marked, self.policy = copy.deepcopy((progress | {"state": state}, policy))

    def checkpoint_due(self) -> bool:
        return time.monotonic() - self.saved_at >= self.args.checkpoint_seconds

    def save(self) -> None:
        """Writes the marked state."""
        self.writer.flush()
        # The policy goes first: resuming from the final checkpoint saves nothing more.
        write_atomically(self.path / "policy.pt", serialise(self.policy | {"format": RUN_FORMAT}))
        header = {"format": RUN_FORMAT, "wall_seconds": time.monotonic() - self.started}
        write_atomically(self.path / "checkpoint.pt", serialise(self.marked | header))
        self.saved_at = time.monotonic()

    def finish(self, scores: dict[str, Any]) -> dict[str, Any]:
        self.add_evaluation(scores)
        self.writer.flush()
        self.result = self.evals[-1] | {"seconds": {part: round(value, 1) for part, value in self.seconds.items()}}
        write_atomically(self.path / "result.json", (json.dumps(self.result, indent=2) + "\n").encode())
        return self.result

    def summary(self) -> str:
        result = self.result
        rows = [(task, success, result["return_by_task"][task]) for task, success in result["by_task"].items()]
        rows += [("mean", result["success"], result["return"])]
        lines = [f"\n{'task':<30}{'success':>8}{'return':>8}"]
        lines += [f"{task:<30}{success:>8.1%}{value:>8.0f}" for task, success, value in rows]
        split = ", ".join(f"{part} {seconds:.0f} s" for part, seconds in result["seconds"].items())
        lines += [f"\n{result['env_steps']:,} steps in {tqdm.format_interval(result['wall_seconds'])} ({split})"]
        return "\n".join([*lines, f"Run folder: {self.path}"])


def main() -> None:
    # TensorBoard's thread hands its write errors to ours, so one report is enough.
    threading.excepthook = lambda error: None if isinstance(error.exc_value, OSError) else threading.__excepthook__(error)
    try:
        train(parse_args())
    except (Refusal, Fault, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, Refusal) else 1)
    except Stopped as stop:
        sys.exit(128 + stop.args[0])
    except KeyboardInterrupt:  # during start-up, with nothing to save
        sys.exit(128 + signal.SIGINT)


# --- end common block: run folder ---

# --- begin common block: accelerator ---


def check_memory(nbytes: int, device: torch.device, user: str, flag: str) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    if nbytes > memory:
        raise Refusal(f"{user} needs {nbytes / 1e9:,.1f} GB, but memory on {device} is {memory / 1e9:.1f} GB; lower {flag}")


def accelerated(loss: Callable[..., Any], args: Args, device: torch.device) -> Callable[..., Any]:
    """`loss` under --amp and --compile."""
    if args.compile and not shutil.which(os.environ.get("CXX", "c++")):
        raise Refusal("--compile needs a C++ compiler; install g++, or leave the flag out")
    if args.amp:  # a CUDA graph cannot hold autocast's cache
        loss = torch.autocast(device.type, torch.bfloat16, cache_enabled=False)(loss)
    return torch.compile(loss, fullgraph=True, dynamic=False) if args.compile else loss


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


def random_state(rng: np.random.Generator, device: torch.device) -> dict[str, Any]:
    cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {"numpy": rng.bit_generator.state, "torch": torch.get_rng_state(), "cuda": cuda}


def set_random_state(state: dict[str, Any], rng: np.random.Generator, device: torch.device) -> None:
    rng.bit_generator.state = state["numpy"]
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)


# --- end common block: accelerator ---


if __name__ == "__main__":
    main()

"""RL² with a transformer on Meta-World, in one file.

    python cleanmeta/rl2_transformer_ml.py --benchmark ml10
    python cleanmeta/rl2_transformer_ml.py --benchmark reach-v3
    python cleanmeta/rl2_transformer_ml.py --benchmark ml45 --preset reference --device cuda --compile --amp

The agent sees no task label and no goal. It plays a trial of k episodes on one goal, and works out what is wanted from
its own observations, actions and rewards. An actor and critics share one transformer, which attends to the whole
trial, and learn off-policy. Some episodes hide their rewards, so that the agent must act on what it remembers.

Training goes in rounds. A round plays one trial in every environment, learning meanwhile, and then adds those trials
to the replay. All that shapes learning comes first, and ends with `train`.
Documentation: docs/rl2.md, and docs/modifying.md on changing it.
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
from metaworld.evaluation import Timestep
from metaworld.sawyer_xyz_env import SawyerXYZEnv
from metaworld.utils import reward_utils
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

__all__ = ["Args", "actor_loss", "critic_loss", "load_agent", "main", "make_env", "parse_args", "td_targets", "train"]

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

Preset = Literal["fast", "reference"]  # the first is the default


@dataclass
class Args(Settings):
    """RL² with a transformer on Meta-World. The defaults shown are those of `--preset fast` on ML10.

    Every count of steps is environment steps, summed over all environments.
    """

    benchmark: str = "ml10"  # ml1, ml10, ml25, ml45, or the name of one task
    test_tasks: tuple[str, ...] = ()  # held out; by default the benchmark's, or for --tasks other goals of those tasks
    total_timesteps: Count = 4_000_000  # the budget, rounded up to whole rounds; raising it extends a finished run
    episode_length: Horizon = 150  # steps in a training episode
    envs_per_task: Many = 2  # a round has this many trials for each task, on average
    eval_every: CountOrZero = 500_000  # steps between evaluations; 0 for none but the final one
    eval_goals: GoalCount = 2  # goals per task in those evaluations
    protocol: Literal["trial", "official"] = "trial"  # score the last of k episodes, or 3 without rewards after 10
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
    k: Few = 3  # episodes in a trial
    features: Literal["relative", "raw"] = "relative"  # relative positions and movements, or standardised observations
    blind_trials: Fraction = 0.75  # the share of training trials whose last episode hides its rewards from the agent
    summary: bool = False  # hand-made memory: tell each token where the best reward came, and which movements raise it
    hide_rl2s: bool = False  # hide the previous action and reward, from the summary too
    show_goal: bool = False  # show the goal, which makes the result an upper bound
    action_repeat: Horizon = 3  # steps for which each action is held
    noise_correlation: Fraction = 0.5  # correlation between the policy's noise at consecutive actions
    eval_noise: Fraction = 1.0  # the share of the policy's noise that it keeps in evaluation
    exploration_steps: CountOrZero = 0  # steps over which AMAGO's extra action noise is annealed; 0 for no such noise
    focus: NonNegative = 4.0  # a task's share of trials and batches is 1 + focus * its failure rate; 0 for equal shares
    buffer_size: Count = 4_000_000  # steps that the replay holds

    # Networks
    traj_encoder: Literal["transformer", "rnn", "ff"] = "transformer"  # a causal transformer, a GRU, or no memory
    context: Literal["trial", "window"] = "trial"  # the transformer attends to the whole trial, or to a window's length
    max_seq_len: Annotated[int, (1, 32_000), COUNT_SYNTAX] = 4  # actions in a window, the stretch that is learned from
    memory_size: Width = 64  # the sequence model's width
    memory_layers: Few = 1  # the sequence model's layers
    attention_heads: Few = 8  # heads in each attention layer
    token_layers: tuple[Width, ...] = ()  # widths of the hidden layers between a token and the sequence model
    actor_width: Width = 128  # units in each of the actor's two hidden layers
    critic_width: Width = 256  # units in each of a critic's two hidden layers
    num_critics: Few = 1  # critics in the ensemble
    num_bins: Annotated[int, (2, 4096), COUNT_SYNTAX] = 51  # bins in a critic's output
    bins: Literal["linear", "log"] = "linear"  # space the bins evenly in the value, or in log(1 + value)

    # Updates
    agent_type: Literal["gradient", "agent", "multitask"] = "gradient"  # policy gradient, both (AMAGO), cloning (AMAGO-2)
    gammas: tuple[Discount, ...] = (0.99,)  # discounts per environment step, all learned at once; the last one acts
    n_step: Horizon = 2  # actions between a state and the one that its target bootstraps from
    value_span: Literal["episode", "trial"] = "episode"  # whether a value counts the rewards of the trial's later episodes
    targets: Literal["distribution", "two-hot"] = "distribution"  # learn the return's distribution, or its mean
    log_rewards: Fraction = 0.5  # the share of the reward that is put on a log scale, which makes faint rewards count
    hindsight_weight: NonNegative = 3.0  # of the loss for predicting the pose at the trial's best reward
    hindsight_span: Literal["trial", "past"] = "trial"  # seek that reward in the whole trial, or in what was seen so far
    batch_size: BatchSize = 64  # windows in a batch
    steps_per_update: Annotated[float, (1e-3, 1e13)] = 40.0  # environment steps for each update
    policy_frequency: Count = 2  # updates for each one that also trains the actor and moves the targets
    tau: Fraction = 0.02  # how far the targets move each time
    learning_rate: Positive = 1e-3  # AdamW's learning rate
    warmup_updates: Count = 100  # updates over which the learning rate rises from 0
    weight_decay: Fraction = 0.01  # AdamW's weight decay
    max_grad_norm: NonNegative = 0.0  # the longest gradient; 0 for no limit
    alpha: NonNegative = 0.01  # every task's first entropy temperature; 0 for no entropy bonus
    target_entropy: Annotated[float, (-100, 2.77)] = -2.0  # the policy entropy that the temperatures aim for
    frozen_rounds: CountOrZero = 5  # with --init-from, rounds for which only the critics learn
    anchor_rounds: CountOrZero = 10  # with --init-from, rounds in which the pull towards the parent's actions halves

    # Adapting, after training
    retry_noise: NonNegative = 0.5  # how far the agent shifts its state, to try something else after a poor episode
    finetune_updates: CountOrZero = 100  # updates between two episodes, for load_agent(finetune=True)

    unrecorded = dict(context="window", blind_trials=0.0, hindsight_weight=0.0, retry_noise=0.0)  # in an older config.json
    network_settings = dict(model="features summary hide_rl2s show_goal traj_encoder context memory_size memory_layers")
    network_settings["model"] += " attention_heads token_layers max_seq_len blind_trials action_repeat"
    network_settings |= dict(actor="actor_width gammas", critics="critic_width num_critics num_bins bins")


def preset_settings(preset: str, num_tasks: int) -> dict[str, Any]:
    """What a preset changes from the defaults above."""
    if preset == "reference":  # AMAGO-2
        budget = 100_000_000 if num_tasks > 10 else 12_000_000
        return (
            dict(total_timesteps=budget, exploration_steps=budget, episode_length=500, envs_per_task=math.ceil(12 / num_tasks))
            | dict(eval_every=max(240_000, 24_000 * num_tasks), features="raw", summary=False, action_repeat=1)
            | dict(noise_correlation=0.0, focus=0.0, buffer_size=15_000_000, max_seq_len=256, memory_size=256, memory_layers=3)
            | dict(attention_heads=8, token_layers=(512, 512), actor_width=256, num_critics=4, num_bins=96, bins="log")
            | dict(agent_type="multitask", gammas=(0.1, 0.9, 0.95, 0.97, 0.99, 0.995, 0.999), n_step=1, value_span="trial")
            | dict(targets="two-hot", log_rewards=0.0, batch_size=24, steps_per_update=12, policy_frequency=1, tau=0.003)
            | dict(learning_rate=5e-4, warmup_updates=500, weight_decay=1e-3, max_grad_norm=2.0, alpha=0.0)
            | dict(context="window", blind_trials=0.0, hindsight_weight=0.0, retry_noise=0.0)
        )
    if num_tasks > 10:
        sizes = dict(actor_width=256, batch_size=80, steps_per_update=50)
        return dict(total_timesteps=7_000_000, envs_per_task=1, eval_every=700_000, eval_goals=1, **sizes)
    if num_tasks == 1:  # with hindsight over the trial, it would learn the task's 50 goals by heart
        return dict(total_timesteps=400_000, envs_per_task=10, eval_every=100_000, eval_goals=5, hindsight_span="past")
    return dict(envs_per_task=math.ceil(20 / num_tasks))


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


# Tokens. There is one for each action: what the agent sees before it, and what the action before it was and earned.

MAX_REWARD, FAINT_REWARD = 10.0, 1e-4
POSE = 7  # the hand's position, the gripper's opening and the object's position open an observation
HISTORY = np.dtype(
    [("pose", "f8", POSE), ("log_reward", "f8"), ("comparable", "?"), ("best_pose", "f8", POSE), ("best_log_reward", "f8")]
    + [("move_by_move", "f8", (POSE, POSE)), ("move_by_gain", "f8", POSE)]
)


def bounded(reward: Any, args: Args) -> Any:
    """Tokens and bins expect rewards from 0 to 10. Those of v1 run from about -1 to 20,000, so they go on a log scale."""
    if args.reward_function_version != "v1":
        return reward
    scaled = 0.85 * (1 + (reward.asinh() if isinstance(reward, Tensor) else np.arcsinh(reward)))
    return scaled.clip(0, MAX_REWARD)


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
    """(rows, token). `reward` is the mean while `action` was held, or NaN if none was given. `first` marks a reset."""
    blind = np.isnan(reward) & ~first & (args.blind_trials > 0)
    obs, reward = obs.copy(), bounded(np.nan_to_num(reward), args)
    rewarded = ~first & ~blind
    if args.hide_rl2s:
        action, reward = np.zeros_like(action), np.zeros_like(reward)
    if not args.show_goal:
        obs[:, GOAL] = 0
    log_reward = np.log1p(reward.clip(0) / FAINT_REWARD)  # far from the goal, rewards differ only in their logarithms
    gain = (log_reward - history["log_reward"]) * (history["comparable"] & rewarded)
    parts = [first, action, reward] if args.features == "raw" else [first, action, reward / 5, log_reward / 3 - 2]
    if args.features == "relative":
        parts += [np.arcsinh(100 * gain) / 2]
    if args.summary:
        back = obs[:, PREVIOUS_FRAME][:, :POSE] - obs[:, :POSE]
        pose = obs[:, :POSE] + (args.action_repeat - 1) / 2 * back  # halfway through the last action
        slope = summarise(history, pose, log_reward, gain, first)
        to_best, shortfall = history["best_pose"] - obs[:, :POSE], history["best_log_reward"] - log_reward
        parts += [np.arcsinh(100 * slope) / 2, np.arcsinh(40 * to_best), np.arcsinh(20 * shortfall) / 2]
        parts += [history["best_log_reward"] / 3 - 2]
        if not args.show_goal:  # the best guess at it
            obs[:, GOAL] = history["best_pose"][:, ITEM]
    if args.blind_trials:
        parts += [blind]
    history["log_reward"], history["comparable"] = log_reward, rewarded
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
        self.embed, self.norm = mlp(size, args.token_layers, args.memory_size), nn.LayerNorm(args.memory_size)
        self.layers = cast(Any, nn.ModuleList(self.make_layer(args) for _ in range(args.memory_layers)))
        self.memory_shape, self.state_size = (args.memory_layers, *self.layers[0].memory_shape), args.memory_size + size
        self.register_buffer("moments", torch.tensor([[0.0], [1.0], [1.0]]).repeat(1, size))  # mean, mean square, count

    def make_layer(self, args: Args) -> nn.Module:
        return {"transformer": AttentionLayer, "rnn": RecurrentLayer, "ff": FeedForwardLayer}[args.traj_encoder](args)

    def with_room(self, memory: Tensor, length: int) -> Tensor:
        """`memory`, or a larger copy of it, fit for trials of `length` tokens."""
        return memory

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

    def forward(self, tokens: Tensor, trial: Any = None, position: Any = None) -> Tensor:
        """These layers see the window alone, and so need neither its trial nor its position there."""
        tokens = self.scaled(tokens)
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return torch.cat([self.norm(x), tokens], -1)

    def step(self, tokens: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        tokens = self.scaled(tokens)
        x = self.embed(tokens)
        for layer, layer_memory in zip(self.layers, memory.unbind(1), strict=True):
            x = layer.step(x, layer_memory, count)
        return torch.cat([self.norm(x), tokens], -1)


RECENT_TOKENS = 8


def attend(query: Tensor, tokens: Tensor, bias: Tensor) -> Tensor:
    """Mixes `tokens` (batch, keys, token) for each query (batch, steps, heads, token). `bias` is added to the logits."""
    logits = (query.flatten(1, 2) @ tokens.mT).unflatten(1, query.shape[1:3]) + bias  # (batch, steps, heads, keys)
    logits = F.threshold(logits - logits.detach().amax(-1, keepdim=True), -20, -math.inf)  # denormal weights are slow
    return (logits.softmax(-1).flatten(1, 2) @ tokens).view_as(query)


class TrialAttentionLayer(nn.Module):
    """Half the heads look at the last few tokens. The others recall from the whole trial, and favour high rewards.

    Keys and values are the tokens themselves: their linear maps are folded into `query` and `output`. So only the
    window's tokens pass through any weights, and a long context is cheap.
    """

    slopes: Tensor
    reward_axis: Tensor
    memory_shape: tuple[int, ...] = ()  # the layers share one memory

    def __init__(self, args: Args) -> None:
        super().__init__()
        width, heads, size = args.memory_size, args.attention_heads, token_size(args)
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, heads * size))
        for weight in self.query[-1].parameters():
            weight.data.mul_(0.1)
        self.output, self.feed_forward = nn.Linear(heads * size, width), FeedForwardLayer(args)
        self.register_buffer("slopes", 0.5 ** torch.arange(heads // 2), persistent=False)
        # How much each recalling head favours the reward. They start from broad to all but an argmax.
        self.log_greed = nn.Parameter(torch.linspace(math.log(10), math.log(300), heads - heads // 2))
        reward_column = count_features(args.features) + 1 + ACTION_DIM + (1 if args.features == "relative" else 0)
        self.register_buffer("reward_axis", torch.eye(size)[reward_column], persistent=False)

    def look_back(self, query: Tensor, trial: Tensor, position: Tensor) -> Tensor:
        """Each head has its own linear penalty on distance, as in ALiBi."""
        index = position[:, :1] + torch.arange(1 - RECENT_TOKENS, position.shape[1], device=trial.device)  # (batch, keys)
        recent = trial[torch.arange(len(trial), device=trial.device)[:, None], index.clamp(0, trial.shape[1] - 1)]
        distance = (position[:, :, None] - index[:, None])[:, :, None]  # (batch, steps, 1, keys)
        hidden = (distance < 0) | (distance >= RECENT_TOKENS) | (index < 0)[:, None, None]
        return attend(query, recent, (-self.slopes[:, None] * distance).masked_fill(hidden, -math.inf))

    def recall(self, query: Tensor, trial: Tensor, position: Tensor, unrewarded: Tensor) -> Tensor:
        """Distance plays no part. Tokens that came with no reward count only while there are no others."""
        sharpness = (position + 2).to(trial.dtype).log() / math.log(100)  # so that a longer trial does not blur the softmax
        query = (query + self.log_greed.exp()[:, None] * self.reward_axis) * sharpness[:, :, None, None]
        future = torch.arange(trial.shape[1], device=trial.device) > position[:, :, None]  # (batch, steps, keys)
        return attend(query, trial, torch.where(future, -math.inf, -1e4 * unrewarded[:, None])[:, :, None])

    def forward(self, x: Tensor, trial: Tensor, position: Tensor, unrewarded: Tensor) -> Tensor:
        size = trial.shape[-1]
        query = self.query(x).unflatten(-1, (-1, size)).to(trial.dtype) / math.sqrt(size)  # (batch, steps, heads, token)
        near, far = query.split([len(self.slopes), len(self.log_greed)], 2)
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):  # bfloat16 cannot tell close rewards apart
            mixed = torch.cat([self.look_back(near, trial, position), self.recall(far, trial, position, unrewarded)], 2)
        return self.feed_forward(x + self.output(mixed.flatten(2)))


class TrialTransformer(SequenceModel):
    """Its context is the trial so far, in learning as in acting. Its memory is the trial's tokens."""

    def __init__(self, args: Args) -> None:
        super().__init__(args)
        self.memory_shape = 0, token_size(args)
        self.first_column, self.has_blind_column = count_features(args.features), args.blind_trials > 0

    def make_layer(self, args: Args) -> nn.Module:
        return TrialAttentionLayer(args)

    def with_room(self, memory: Tensor, length: int) -> Tensor:
        return memory if length <= memory.shape[1] else F.pad(memory, (0, 0, 0, length + 100 - memory.shape[1]))

    def forward(self, tokens: Tensor, trial: Any = None, position: Any = None) -> Tensor:
        """The window `tokens` stands at `position` (batch, steps) in `trial` (batch, length, token)."""
        unrewarded = trial[..., self.first_column]  # the reward beside a reset was earned somewhere else
        if self.has_blind_column:
            unrewarded = unrewarded + trial[..., -1]
        tokens, trial = self.scaled(tokens), self.scaled(trial)
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, trial, position, unrewarded)
        return torch.cat([self.norm(x), tokens], -1)

    def step(self, tokens: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        memory[torch.arange(len(tokens), device=tokens.device), count] = tokens
        return self(tokens[:, None], memory[:, : int(count.max()) + 1], count[:, None])[:, 0]


def attends_to_trial(args: Args) -> bool:
    return args.traj_encoder == "transformer" and args.context == "trial"


def make_model(args: Args) -> SequenceModel:
    return TrialTransformer(args) if attends_to_trial(args) else SequenceModel(args)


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
    """Windows of trials. A window that a trial's end cuts short is padded on the right."""

    tokens: Tensor  # (batch, steps + 1, token)
    action: Tensor  # (batch, steps, 4)
    reward: Tensor  # (batch, steps) as --log-rewards shapes it
    valid: Tensor  # (batch, steps) 1 for the transitions to learn from, else 0
    task: Tensor  # (batch,) picks the temperature; no network sees it
    trial: Any = None  # (batch, length, token) all of each window's trial, for --context trial
    position: Any = None  # (batch, steps + 1) where the window's tokens stand in it
    to_best: Any = None  # (batch, steps, 7) from the pose to that at the trial's best reward, for --hindsight-weight


def shaped_reward(reward: Tensor, args: Args) -> Tensor:
    reward = bounded(reward, args)
    log_reward = (100 * reward.clamp(min=0)).log1p() * (MAX_REWARD / math.log1p(100 * MAX_REWARD))  # also from 0 to 10
    return reward.lerp(log_reward, args.log_rewards)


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
        if args.hindsight_weight:
            shapes["to_best"] = (self.length, POSE)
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
        position = index.clamp(max=self.length)
        return Batch(
            self.arrays["tokens"][slot, position],
            self.arrays["action"][slot, step],
            shaped_reward(self.arrays["reward"][slot, step], self.args),
            inside * self.usable[step],
            self.arrays["task"][slot[:, 0]].long(),
            self.arrays["tokens"].index_select(0, slot[:, 0]) if attends_to_trial(self.args) else None,
            position,
            self.arrays["to_best"][slot, step] if self.args.hindsight_weight else None,
        )


# Losses. Their `state` is (batch, steps, state): the sequence model's output before each action. With
# reduction="none" each gives one value per sample, (batch, steps), and else their mean over the valid steps.

ACTOR_WEIGHTS = {"gradient": (1.0, 0.0), "agent": (1.0, 0.1), "multitask": (0.0, 1.0)}  # policy gradient, cloning
CRITIC_WEIGHT, ADVANTAGE_SAMPLES = 10.0, 3


def valid_mean(values: Tensor, batch: Batch) -> Tensor:
    """Over the valid steps of (batch, steps)."""
    return (values * batch.valid).sum() / batch.valid.sum().clamp(min=1)


def reduced(values: Tensor, batch: Batch, reduction: str) -> Tensor:
    """From (batch, steps, discounts)."""
    return values.mean(2) if reduction == "none" else valid_mean(values.mean(2), batch)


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


def critic_loss(critics: Critics, state: Tensor, batch: Batch, label: Tensor, reduction: str = "mean") -> Tensor:
    """Cross-entropy to the `label`, (batch, steps, discounts, bins)."""
    action = batch.action[:, :, None].expand(-1, -1, len(critics.discounts), -1)
    return reduced(-(label * critics(state, action).log_softmax(-1)).sum(-1).mean(0), batch, reduction)


def actor_loss(
    actor: Actor,
    critics: Critics,
    state: Tensor,
    batch: Batch,
    weights: tuple[float, float],
    alpha: Tensor,
    reduction: str = "mean",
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
    return reduced(loss, batch, reduction), log_prob.detach()


def hindsight_loss(guess: Tensor, batch: Batch) -> Tensor:
    """(batch, steps), from a `guess` at `batch.to_best`. Guessing well takes both inference and recall."""
    target = (40 * batch.to_best).asinh()  # the last centimetres matter most
    return F.smooth_l1_loss(guess.float(), target, reduction="none").mean(-1)


class Learner(nn.Module):
    """The networks, their optimiser, and the update."""

    def __init__(self, num_tasks: int, args: Args, replay: "Replay | Practice", device: torch.device) -> None:
        super().__init__()
        self.args, self.replay, self.updates = args, replay, 0
        self.model = make_model(args)
        self.actor, self.critics = Actor(self.model.state_size, args), Critics(self.model.state_size, args)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.zeros(num_tasks))  # relative to --alpha
        self.hindsight = nn.Linear(args.memory_size, POSE) if args.hindsight_weight else nn.Identity()
        self.parent: Any = None
        if args.init_from:
            self.parent = copy.deepcopy(nn.ModuleDict({"model": self.model, "actor": self.actor})).requires_grad_(False)
        self.anchors = torch.zeros(num_tasks, device=device)
        self.to(device)
        policy_weights = [*self.model.parameters(), *self.actor.parameters()]
        other_weights = [*self.critics.parameters(), *self.hindsight.parameters()]
        self.weights, self.thawed = policy_weights + other_weights, 1.0
        self.head_weights: list[Tensor] = [*self.critics.parameters()]
        self.target_weights: list[Tensor] = [*self.target_critics.parameters()]
        if args.targets == "two-hot":  # only these use the target actor
            self.head_weights += self.actor.parameters()
            self.target_weights += self.target_actor.parameters()
        graphed = args.compile and device.type == "cuda"
        groups: list[dict] = [{"params": policy_weights}, {"params": other_weights}]
        groups.append({"params": [self.log_alpha], "weight_decay": 0})
        self.optimizer = torch.optim.AdamW(groups, weight_decay=args.weight_decay, fused=True, capturable=graphed)
        for group in self.optimizer.param_groups:  # a tensor, so that a CUDA graph follows the warm-up
            group["lr"] = torch.zeros((), device=device)
        self.losses = accelerated(self._losses, args, device)
        steps = [functools.partial(self._update, train_actor) for train_actor in (False, True)]
        self.steps: Sequence[Callable[[], None]] = [CudaGraphed(step) for step in steps] if graphed else steps
        self.latest = torch.zeros(4, device=device)  # read once a round, because reading waits for the GPU

    def states(self, batch: Batch) -> Tensor:
        return self.model(batch.tokens, batch.trial, batch.position)

    def _losses(self, batch: Batch, train_actor: bool) -> tuple[Tensor, Tensor]:
        """The total loss, and figures to log."""
        args, states, weights = self.args, self.states(batch), ACTOR_WEIGHTS[self.args.agent_type]
        with torch.no_grad():
            if args.targets == "distribution":
                returns, probs = target_distribution(self.actor, self.target_critics, states[:, 1:], batch, args.n_step)
            else:
                next_value = next_values(self.target_actor, self.target_critics, states[:, 1:], pessimistic=weights[0] > 0)
                returns = td_targets(batch.reward, batch.valid, next_value, self.critics.discounts, args.n_step)[..., None]
                probs = torch.ones_like(returns)
            label, target = self.critics.project(returns, probs), (returns * probs).sum(-1)
        # Each loss is (batch, steps) here. To weight tasks, multiply it by weights[batch.task, None].
        loss = critic_loss(self.critics, states[:, :-1], batch, label, "none")
        figures = [valid_mean(loss, batch), valid_mean(target[..., -1], batch)]
        total = CRITIC_WEIGHT * figures[0]
        if args.hindsight_weight:
            loss = hindsight_loss(self.hindsight(states[:, :-1, : args.memory_size]), batch)
            total = total + args.hindsight_weight * valid_mean(loss, batch)
        if train_actor and self.parent is not None:  # critics that have seen only its actions cannot yet judge others
            original = self.parent.actor(self.parent.model(batch.tokens, batch.trial, batch.position)[:, :-1])
            drift = self.actor(states[:, :-1]).mean.tanh() - original.mean.tanh()
            total = total + reduced(self.anchors[batch.task, None, None] * drift.square().sum(3), batch, "mean")
        if train_actor:
            log_alpha = self.log_alpha[batch.task]
            alpha = args.alpha * log_alpha.detach().exp()
            loss, log_prob = actor_loss(self.actor, self.critics, states[:, :-1], batch, weights, alpha, "none")
            figures += [valid_mean(loss, batch), -valid_mean(log_prob[..., -1], batch)]
            total = total + figures[2]
            if args.alpha:
                total = total - reduced(log_alpha[:, None, None] * (log_prob + args.target_entropy), batch, "mean")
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
        if not self.updates:  # --init-from may have replaced the networks
            self.target_actor.load_state_dict(self.actor.state_dict())
            self.target_critics.load_state_dict(self.critics.state_dict())
            for name, network in (self.parent or {}).items():
                network.load_state_dict(getattr(self, name).state_dict())
        self.updates += 1
        rate = self.args.learning_rate * min(1, self.updates / self.args.warmup_updates)
        for group, share in zip(self.optimizer.param_groups, (self.thawed, 1, self.thawed), strict=True):
            set_rate(group, share * rate)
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


# Acting


def correlated(previous: Tensor, fresh: Tensor, args: Args) -> Tensor:
    return args.noise_correlation * previous + math.sqrt(1 - args.noise_correlation**2) * fresh


def exploration_std(progress: float, trial_fraction: float) -> float:
    """AMAGO's bilevel noise falls over training, and within each trial."""
    first, last = 1 - 0.95 * min(progress, 1), 0.8 - 0.79 * min(progress, 1)
    return first + (last - first) * trial_fraction


def pose_of(obs: np.ndarray) -> np.ndarray:
    return obs[:, :POSE] * [1, 1, 1, 0.1, 1, 1, 1]  # all in metres: the gripper opens by 10 cm


class Trials:
    """A round's trials while they are played: what the learner remembers of each, and what will join the replay."""

    def __init__(self, task_ids: np.ndarray, learner: Learner, replay: Replay) -> None:
        rows, args = len(task_ids), learner.args
        self.learner, self.args, self.length, self.index = learner, args, replay.length, 0
        self.history = np.zeros(rows, HISTORY)
        memory = torch.zeros(rows, *learner.model.memory_shape, device=learner.latest.device)
        self.memory = learner.model.with_room(memory, self.length)
        self.action, self.reward = np.zeros((rows, ACTION_DIM), np.float32), np.zeros(rows)
        self.noise, self.boldness = torch.randn(rows, ACTION_DIM), torch.rand(rows, 1)
        self.blind = np.zeros(rows, bool)  # in the last episode
        if args.blind_trials and args.k > 1:
            self.blind = torch.rand(rows).numpy() < args.blind_trials
        self.poses, self.best_poses = np.zeros((2, rows, self.length + 1, POSE))  # the second at the best reward so far
        self.best_reward = np.full(rows, -np.inf)
        self.arrays = {name: torch.zeros(rows, *array.shape[1:]) for name, array in replay.arrays.items()}
        self.arrays["task"][:] = torch.from_numpy(task_ids)

    def observe(self, obs: np.ndarray, first: bool) -> Tensor:
        tokens = make_tokens(self.history, obs, self.action, self.reward, np.full(len(obs), first), self.args)
        self.arrays["tokens"][:, self.index], self.poses[:, self.index] = tokens, pose_of(obs)
        return self.arrays["tokens"][:, self.index]

    @torch.no_grad()
    def explore(self, tokens: Tensor, env_steps: int) -> Tensor:
        args, learner, device = self.args, self.learner, self.memory.device
        state = learner.model.step(tokens.to(device), self.memory, torch.full((len(tokens),), self.index, device=device))
        self.noise = correlated(self.noise, torch.randn_like(self.noise), args)
        action = learner.actor(state).sample(self.noise[:, None].to(device))[0][:, -1].cpu()
        if args.exploration_steps:
            std = self.boldness * exploration_std(env_steps / args.exploration_steps, self.index / self.length)
            action = (action + std * torch.randn_like(action)).clamp(-1, 1)
        return action

    def add(self, action: Tensor, next_obs: np.ndarray, reward: np.ndarray) -> None:
        """A blind episode's rewards stay out of the tokens. The critics still learn from them."""
        in_last_episode = self.index >= self.length - self.length // self.args.k
        self.action, self.reward = action.numpy(), np.where(self.blind & in_last_episode, np.nan, reward)
        self.arrays["action"][:, self.index] = action
        self.arrays["reward"][:, self.index] = torch.from_numpy(reward)
        better = (reward if self.args.hindsight_span == "trial" else self.reward) > self.best_reward
        self.best_reward[better] = reward[better]
        self.best_poses[:, self.index + 1] = np.where(better[:, None], pose_of(next_obs), self.best_poses[:, self.index])
        self.index += 1

    def finish(self, last_obs: np.ndarray) -> dict[str, Tensor]:
        self.observe(last_obs, first=False)  # the true last observation, to bootstrap from
        self.best_poses[:, 0] = self.poses[:, 0]
        best = self.best_poses[:, -1:] if self.args.hindsight_span == "trial" else self.best_poses[:, :-1]
        return self.arrays | {"to_best": torch.from_numpy(best - self.poses[:, :-1])}


class Curriculum:
    """Spends trials on the tasks that still fail."""

    def __init__(self, num_tasks: int, args: Args, rng: np.random.Generator) -> None:
        self.args, self.rng = args, rng
        self.success = np.zeros(num_tasks)  # a moving average over trials' last episodes
        self.steps = np.zeros(num_tasks, int)

    def shares(self) -> np.ndarray:
        return 1 + self.args.focus * (1 - self.success)

    def plan(self, num_envs: int) -> np.ndarray:
        places = (np.arange(num_envs) + self.rng.random()) / num_envs  # evenly spaced, so that shares are kept closely
        return np.searchsorted(self.shares().cumsum()[:-1] / self.shares().sum(), places, side="right")

    def record(self, task_ids: np.ndarray, solved: np.ndarray) -> None:
        for task, success in zip(task_ids, solved, strict=True):
            self.success[task] += 0.1 * (success - self.success[task])
            self.steps[task] += self.args.k * self.args.episode_length

    def arrays(self) -> dict[str, Tensor]:
        """Views of the state, to save from and to load into."""
        return {"success": torch.from_numpy(self.success), "steps": torch.from_numpy(self.steps)}


class Retries:
    """After poor episodes, shifts the sequence model's output for a whole episode, and so changes what the agent tries."""

    def __init__(self, rows: int, args: Args) -> None:
        self.args, self.episodes = args, np.zeros(rows, int)
        self.shift, self.best_shift = np.zeros((2, rows, args.memory_size))
        self.best_score, self.best_peak = np.full(rows, -np.inf), np.zeros(rows)
        self.total, self.peak = np.zeros((2, rows))  # of this episode's rewards, as shares of the largest possible

    def add(self, reward: np.ndarray) -> None:
        share = (bounded(reward, self.args) / MAX_REWARD).clip(0, 1)
        self.total, self.peak = self.total + share, np.maximum(self.peak, share)

    def end_episode(self, row: int, steps: int) -> bool:
        """Chooses the next shift: the lower the best episode's peak, the newer. Returns whether this one was the best."""
        score = (self.peak[row] + self.total[row] / max(steps, 1)) / 2
        is_best = bool(score > self.best_score[row])
        if is_best:
            self.best_score[row], self.best_peak[row], self.best_shift[row] = score, self.peak[row], self.shift[row]
        self.episodes[row] += 1
        if not self.args.hide_rl2s:
            fresh = self.args.retry_noise * np.random.RandomState(self.episodes[row]).normal(size=self.args.memory_size)
            self.shift[row] = self.best_peak[row] * self.best_shift[row] + (1 - self.best_peak[row]) * fresh
        return is_best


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
        self.retries = Retries(rows, self.args)

    def _expect(self, rows: int) -> None:
        if not len(self.steps):
            self.init(rows)
        if rows != len(self.steps):
            raise ValueError(f"the memory holds {len(self.steps)} trials, not {rows}; call init() before another batch")

    def reset(self, env_mask: np.ndarray) -> None:
        """These rows begin an episode, and keep their memory."""
        self._expect(len(env_mask))
        rows = np.asarray(env_mask, bool)
        self.steps[rows] = self.retries.total[rows] = self.retries.peak[rows] = 0

    def _remember(self, obs: np.ndarray, due: np.ndarray) -> Tensor:
        """Adds a token to each trial that is `due` an action, and returns their states."""
        self.memory = self.model.with_room(self.memory, self.count.max() + 1)
        rows: Any = slice(None) if len(due) == len(obs) else due  # a slice spares a copy of the memory
        history, memory = self.history[rows], self.memory[rows]
        reward = np.where(self.held[rows] > 0, self.rewards[rows] / self.held[rows].clip(1), np.nan)
        tokens = make_tokens(history, obs[rows], self.actions[rows], reward, self.steps[rows] == 0, self.args)
        state = self.model.step(tokens, memory, torch.from_numpy(self.count[rows]))
        self.history[rows], self.memory[rows], self.rewards[rows], self.held[rows] = history, memory, 0, 0
        return state

    def _shifted(self, state: Tensor, rows: np.ndarray, scored: bool) -> Tensor:
        shift = torch.from_numpy((self.retries.best_shift if scored else self.retries.shift)[rows])
        return state + F.pad(shift, (0, state.shape[1] - shift.shape[1]))

    def _choose(self, state: Tensor, rows: np.ndarray, scored: bool) -> Tensor:
        policy = self.actor(self._shifted(state, rows, scored))
        return policy.sample(self.noise[self.count[rows] % len(self.noise)][:, None])[0][:, -1]

    def _act(self, observations: np.ndarray, scored: bool) -> np.ndarray:
        obs = np.asarray(observations, np.float64)
        # Meta-World's recurrent_info_in_obs appends an action, a reward and a flag. They are ignored.
        if obs.ndim != 2 or obs.shape[1] not in (OBS_DIM, OBS_DIM + ACTION_DIM + 2):
            raise ValueError(f"expected rows of {OBS_DIM} numbers, got shape {obs.shape}")
        self._expect(len(obs))
        due = np.flatnonzero(self.steps % self.args.action_repeat == 0)
        if len(due):
            self.actions[due] = self._choose(self._remember(obs[:, :OBS_DIM], due), due, scored).numpy()
            self.count[due] += 1
        self.steps += 1
        return self.actions.copy()

    def eval_action(self, observations: np.ndarray) -> np.ndarray:
        """(batch, 39) to (batch, 4). It tries nothing new, and needs no rewards."""
        return self._act(observations, scored=True)

    def adapt_action(self, observations: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        return self._act(observations, scored=False), {}

    def _end_episode(self, row: int) -> None:
        self.retries.end_episode(row, self.steps[row])

    def step(self, timestep: Any) -> None:
        """Reports the outcome of the last call's actions."""
        self.rewards += timestep.reward
        self.held += 1
        self.retries.add(np.asarray(timestep.reward))
        ended = np.logical_or(timestep.terminated, timestep.truncated)
        for row in np.flatnonzero(ended).tolist():
            self._end_episode(row)
        self.reset(ended)

    def adapt(self) -> None:
        """Adapting happens as episodes are played, so nothing is left to do."""


# Fine-tuning, for load_agent(finetune=True). Training uses none of it.

FINETUNE_SETTINGS: dict[str, Any] = dict(batch_size=64, max_seq_len=4, tau=0.1, warmup_updates=20, hindsight_weight=0.0)
GOOD_ENOUGH = 0.85  # an episode whose mean and peak rewards average this share of the largest ends the updates


class Practice:
    """One trial's own transitions. It holds the states that the agent acted on, in place of tokens."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.columns: dict[str, list[Any]] = {"state": [], "action": [], "rewards": [], "first": []}

    def add(self, state: Tensor, action: Tensor, first: bool) -> None:
        for column, value in zip(self.columns.values(), (state.float(), action.float(), [], first), strict=True):
            column.append(value)

    def plan(self) -> None:
        self.state, self.action = torch.stack(self.columns["state"]), torch.stack(self.columns["action"])
        means = [sum(rewards) / max(len(rewards), 1) for rewards in self.columns["rewards"]]
        self.reward = shaped_reward(torch.tensor(means, dtype=torch.float32), self.args)
        self.valid = 1 - torch.tensor([*self.columns["first"][1:], True]).float()  # not those that lead to a reset

    def sample(self) -> Batch:
        start = torch.randint(len(self.state), (self.args.batch_size, 1))
        index = (start + torch.arange(self.args.max_seq_len + 1)).clamp(max=len(self.state) - 1)
        step = index[:, :-1]
        return Batch(self.state[index], self.action[step], self.reward[step], self.valid[step], torch.zeros_like(start[:, 0]))


class Finetuner(Learner):
    """One trial's own actor and critics. The sequence model stays as it is, so an update need not run it."""

    replay: Practice

    def __init__(self, weights: dict[str, Any], args: Args) -> None:
        args = replace(args, compile=False, amp=False, init_from=None, **FINETUNE_SETTINGS)
        with torch.random.fork_rng(devices=[]):
            super().__init__(1, args, Practice(args), torch.device("cpu"))
        for name in ("actor", "critics"):
            getattr(self, name).load_state_dict(weights[name])
        self.best_actor, self.best_episode = copy.deepcopy(self.actor), 0
        self.needs_updates = False  # before the next episode

    def states(self, batch: Batch) -> Tensor:
        return batch.tokens

    def learn(self) -> None:
        self.replay.plan()
        with torch.random.fork_rng(devices=[]), torch.enable_grad():  # no row depends on another, or on the caller
            torch.default_generator.manual_seed(self.updates)
            for _ in range(self.args.finetune_updates):
                self.update()


class FinetuningAgent(Agent):
    """Also learns from each trial's own episodes, and in scored ones uses the actor that earned the most.

    Episodes after the first rehearse a scored one: each starts from the first one's memory, and its rewards go to the
    updates alone. So the weights are trained and chosen under the conditions in which they are scored.
    """

    def __init__(self, model: SequenceModel, actor: Actor, weights: dict[str, Any], args: Args) -> None:
        self.weights = weights
        super().__init__(model, actor, args)

    def init(self, rows: int = 0) -> None:
        super().init(rows)
        self.tuners = [Finetuner(self.weights, self.args) for _ in range(rows)]
        self.after_first: dict[int, tuple[Tensor, Any, int]] = {}  # by row: memory, history and count

    def reset(self, env_mask: np.ndarray) -> None:
        super().reset(env_mask)
        for row in self.after_first.keys() & np.flatnonzero(env_mask).tolist():
            memory, self.history[row], self.count[row] = self.after_first[row]
            self.memory[row, : len(memory)], self.actions[row] = memory, 0

    def _choose(self, state: Tensor, rows: np.ndarray, scored: bool) -> Tensor:
        actions = []
        for row, plain, shifted in zip(rows, state, self._shifted(state, rows, scored), strict=True):
            tuner, first = self.tuners[row], bool(self.steps[row] == 0)
            episode = tuner.best_episode if scored else self.retries.episodes[row]
            if first and not scored and tuner.needs_updates:
                tuner.learn()
            noise = self.noise[(self.count[row] + 97 * episode) % len(self.noise)]  # each rehearsal has its own stretch
            with torch.no_grad():
                policy = (tuner.best_actor if scored else tuner.actor)(shifted.float())
            actions.append(policy.sample(noise)[0][-1])
            if not scored:
                tuner.replay.add(plain, actions[-1], first)
        return torch.stack(actions)

    def _end_episode(self, row: int) -> None:
        tuner, episode = self.tuners[row], self.retries.episodes[row]
        if self.retries.end_episode(row, self.steps[row]):
            tuner.best_actor, tuner.best_episode = copy.deepcopy(tuner.actor), episode
        tuner.needs_updates = self.retries.best_score[row] < GOOD_ENOUGH
        if not episode:
            self.after_first[row] = self.memory[row].clone(), self.history[row].copy(), self.count[row]
            self.retries.best_score[row] = -np.inf  # it saw its rewards, so it is no guide to a scored episode

    def step(self, timestep: Any) -> None:
        for tuner, reward in zip(self.tuners, timestep.reward, strict=True):
            if tuner.replay.columns["rewards"]:
                tuner.replay.columns["rewards"][-1].append(float(reward))
        super().step(timestep)
        rehearsing = list(self.after_first)
        self.rewards[rehearsing] = self.held[rehearsing] = 0


# Training


def make_agent(weights: dict[str, Any], args: Args, num_tasks: int, finetune: bool = False) -> Agent:
    model = make_model(args)
    actor = Actor(model.state_size, args)
    model.load_state_dict(weights["model"])
    actor.load_state_dict(weights["actor"])
    if finetune and "critics" not in weights:
        raise Refusal("fine-tuning needs the critics, which this older policy.pt lacks; extend the run, or train a new one")
    return FinetuningAgent(model, actor, weights, args) if finetune else Agent(model, actor, args)


def load_agent(run_dir: str | Path, finetune: bool = False) -> Agent:
    """The policy of a run, on the CPU, from config.json and policy.pt. With `finetune` it also takes gradient steps."""
    return RunFolder(run_dir).load_agent(finetune=finetune)


def check_settings(args: Args, round_steps: int) -> None:
    if args.buffer_size < round_steps:
        raise Refusal(f"--buffer-size must hold one round of trials: raise it to {round_steps} or more")
    if not args.gammas:
        raise Refusal("--gammas needs at least one discount, for example --gammas 0.99")
    if args.traj_encoder == "transformer" and args.context == "window" and args.memory_size % args.attention_heads:
        raise Refusal(f"--memory-size must be a multiple of --attention-heads, which is {args.attention_heads}")


def train(args: Args) -> dict[str, Any]:
    """Trains or resumes one run, and returns the content of its result.json."""
    args = settle(args)
    with Run(args, score_trials) as run:
        check_settings(args, run.num_envs * args.k * args.episode_length)
        replay = Replay(args, run.device)
        learner = Learner(run.num_tasks, args, replay, run.device)
        curriculum = Curriculum(run.num_tasks, args, run.rng)
        run.keep(learner=learner, statistics=curriculum.arrays(), replay=ReplayFiles(replay))  # for resuming
        networks: dict[str, Any] = {"model": learner.model, "actor": learner.actor, "critics": learner.critics}
        networks["tasks"] = {"log_alpha": learner.log_alpha, "success": curriculum.arrays()["success"]}

        for envs in run.rounds(**networks):  # evaluates and saves when due
            task_ids, learning = curriculum.plan(run.num_envs), replay.count > 0
            if learning:
                replay.plan(curriculum.shares())
                learner.thawed, learner.anchors[:] = run.thawed(args.frozen_rounds), run.anchors(args.anchor_rounds)
            trials = Trials(task_ids, learner, replay)
            for episode in range(args.k):
                obs = envs.reset(task_ids, same_goals=episode > 0)
                for step in range(replay.length // args.k):
                    action = trials.explore(trials.observe(obs, first=step == 0), envs.env_steps)
                    envs.step_async(action)
                    if learning:
                        for _ in run.updates_due(args.steps_per_update):  # while the workers simulate
                            learner.update()
                    obs, reward = envs.step_wait()
                    trials.add(action, obs, reward)
                run.log({f"charts/success_episode_{episode + 1}": envs.solved.mean()})
            replay.add(trials.finish(obs))
            learner.model.track(trials.arrays["tokens"])
            curriculum.record(task_ids, envs.solved)
            run.log({f"steps/{name}": steps for name, steps in zip(run.task_names, curriculum.steps, strict=True)})
            run.log(learner.metrics() if learning else {})
    print_episodes(run.result)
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

# --- begin common block: meta-RL evaluation ---
OFFICIAL_EPISODES, OFFICIAL_SCORED = 13, 3  # Meta-World's protocol: ten to adapt, then three without rewards


def play_without_rewards(
    agent: Any, envs: VectorEnv, obs: np.ndarray, episodes: int, horizon: int, poll: Callable[[], Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Successes and returns (episodes, rows). As in Meta-World's evaluator, a success ends an episode and begins the next."""
    rows, played = np.arange(len(obs)), np.zeros(len(obs), int)
    solved, returns = np.zeros((episodes + 1, len(obs)), bool), np.zeros((episodes + 1, len(obs)))  # the last is idle rows'
    agent.reset(np.ones(len(obs), bool))
    while (playing := played < episodes).any():
        poll()
        envs.step_async(agent.eval_action(obs), repeat=playing.astype(int))
        obs, rewards, successes = envs.step_wait()
        solved[played, rows] |= successes
        returns[played, rows] += rewards
        if (ended := playing & (successes | envs.rows["ended"][rows] | (envs.rows["steps"][rows] >= horizon))).any():
            obs, played = envs.restart(ended), played + ended
            agent.reset(ended)
    return solved[:-1], returns[:-1]


def evaluate_trials(
    agent: Any,
    envs: VectorEnv,
    split: dict[str, int],
    num_goals: int,
    horizon: int,
    episodes: int,
    scored: int = 1,
    poll: Callable[[], Any] = lambda: None,
    blind: bool = False,
    wipe_memory: bool = False,
) -> dict[str, Any]:
    """A trial on each of the first `num_goals` goals of the tasks in `split`, which maps names to places in `envs`.

    The last `scored` episodes count, and if `blind` they give no rewards. `wipe_memory` is a control: it forgets the others.
    """
    solved, returns = np.zeros((episodes, len(split), num_goals), bool), np.zeros((episodes, len(split), num_goals))
    for tasks, goals in evaluation_batches(len(split), num_goals, envs.capacity):
        agent.init()
        for episode in range(episodes):
            obs, never = envs.reset(np.array([*split.values()])[tasks], goals), np.zeros(len(tasks), bool)
            if wipe_memory and episode == episodes - scored:
                agent.init()
            if blind and episode == episodes - scored:
                agent.adapt()
                outcome = play_without_rewards(agent, envs, obs, scored, horizon, poll)
                solved[episode:, tasks, goals], returns[episode:, tasks, goals] = outcome
                break
            for step in range(horizon):
                poll()  # returns come from the first goals; on the others, the last episode ends once solved
                playing = ~solved[episode, tasks, goals] | (goals < GOALS_FOR_RETURNS) | (episode < episodes - 1)
                actions, extras = agent.adapt_action(obs)
                envs.step_async(actions, repeat=playing.astype(int))
                next_obs, rewards, successes = envs.step_wait()
                agent.step(Timestep(obs, actions, rewards, never, never | (step == horizon - 1), extras))
                obs = next_obs
                solved[episode, tasks, goals] |= successes
                returns[episode, tasks, goals] += rewards
    scores = scores_by_task(split, solved[-scored:].mean(0), returns[-scored:].mean(0))
    by_task = dict(zip(split, solved.mean(2).T.tolist(), strict=True))
    return scores | {"by_episode": solved.mean((1, 2)).tolist(), "by_task_and_episode": by_task}


def protocol_name(num_goals: int, horizon: int, episodes: int, scored: int, show_goal: bool, blind: bool = False) -> str:
    name = f"meta-rl/{num_goals}-goals/{horizon}-steps/last-{scored}-of-{episodes}-episodes"
    return name + ("/scored-without-rewards" if blind else "") + ("/goal-shown" if show_goal else "")


def score_trials(run: Run, agent: Any, num_goals: int) -> dict[str, Any]:
    """Both splits, under the run's --protocol. The top-level keys repeat the test split's."""
    args: Any = run.args
    official, scores = args.protocol == "official", {}
    episodes, scored = (OFFICIAL_EPISODES, OFFICIAL_SCORED) if official else (args.k, 1)
    trial = num_goals, args.eval_episode_length, episodes, scored
    for split, first_place in (("train", 0), ("test", run.num_tasks)):
        places = {name: place for place, name in enumerate(run.splits[split], first_place)}
        scores[split] = evaluate_trials(agent, run.vector, places, *trial, run.poll, official)
    row = {f"eval_train_success/{task}": value for task, value in scores["train"]["by_task"].items()}
    row |= {f"eval/{split}_episode_{i}": value for split in scores for i, value in enumerate(scores[split]["by_episode"], 1)}
    run.log_book.write(row, run.env_steps)
    headline = {key: scores["test"][key] for key in ("success", "return", "by_task", "return_by_task")}
    return headline | scores | {"protocol": protocol_name(*trial, args.show_goal, official)}


def print_episodes(result: dict[str, Any]) -> None:
    for split in ("train", "test"):
        print(f"\n{split} split, success by episode")
        for task, row in (result[split]["by_task_and_episode"] | {"mean": result[split]["by_episode"]}).items():
            print(f"{task:<30}" + "".join(f"{success:>8.1%}" for success in row))


# --- end common block: meta-RL evaluation ---

if __name__ == "__main__":
    main()

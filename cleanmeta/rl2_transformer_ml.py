"""RL² with a transformer on Meta-World, in one file. Documentation: docs/rl2.md.

    python cleanmeta/rl2_transformer_ml.py --benchmark ml10
    python cleanmeta/rl2_transformer_ml.py --benchmark ml45 --preset reference --device cuda --compile --amp

The idea is that of RL² (Duan et al., 2016, arxiv.org/abs/1611.02779). The agent sees no task label and no goal. It plays a
trial of k episodes on one goal, and keeps its memory between them. A sequence model reads the trial's observations, actions
and rewards, so that adapting to a task is nothing more than running the network.

RL² trains a GRU on-policy. The learner here is that of AMAGO (Grigsby et al., 2023, arxiv.org/abs/2310.09971) and AMAGO-2
(2024, arxiv.org/abs/2411.11188): it learns off-policy from replayed trials, and an actor and critics share one transformer.
`--preset reference` has AMAGO-2's settings, and `--preset plain` is sized for a CPU. Only the default preset uses the aids.

Contents. For the algorithm alone, read 2, TrialAttentionLayer in 3, 4 to 6, and 8.

    1. Settings and presets              Args, preset_settings
    2. The problem and its tokens        make_env, training_env, extract_features, Whitening, Tokenizer
    3. Sequence models                   a feed-forward control, a GRU, Mamba and two transformers
    4. Actor and critics                 Actor, Critics
    5. Replay buffer                     RewardScaler, Replay
    6. Losses and the update             critic_loss, actor_loss, Learner
    7. The trained agent                 Agent, make_agent
    8. Training loop                     Rollout, train
    9. Aids, which can be deleted whole  reward features, the summary, hindsight, retry noise, the fine-tuning agent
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
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, NoReturn, TypedDict, TypeVar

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
    "OFFICIAL",
    "SUITES",
    "TEST_SUITES",
    "actor_loss",
    "critic_loss",
    "evaluate",
    "hindsight_loss",
    "load_agent",
    "main",
    "make_env",
    "parse_args",
    "td_targets",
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
    """RL² on Meta-World. Steps are summed over all environments. The defaults are those of `--preset fast` on ML10."""

    benchmark: Text = "ml10"  # ml1, ml10, ml25, ml45, or the name of one task
    test_tasks: Annotated[tuple[Text, ...], Field(max_length=64)] = ()  # held-out tasks, in place of the benchmark's
    preset: Literal["fast", "plain", "reference"] = "fast"  # tuned for a CPU; with no hand-made aids; or AMAGO-2
    total_timesteps: Count = 4_000_000  # the budget, rounded up to whole iterations; raising it extends a finished run
    episode_length: Horizon = 150  # steps in a training episode
    envs_per_task: Many = 2  # an iteration has this many trials for each task, on average
    eval_every: CountOrZero = 500_000  # steps between evaluations; 0 for none but the final one
    eval_goals: GoalCount = 2  # goals per task in those evaluations
    protocol: Literal["trial", "official"] = "trial"  # score the last of k episodes, or 3 without rewards after 10 with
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
    k: Few = 3  # episodes in a trial
    blind_trials: Fraction = 0.75  # the share of training trials whose last episode hides its rewards from the agent
    hide_rl2s: bool = False  # hide the previous action and reward from the agent
    show_goal: bool = False  # show the goal to the agent, which makes the score an upper bound
    eval_noise: Fraction = 1.0  # the share of the policy's noise that it keeps in evaluation
    exploration_steps: CountOrZero = 0  # steps over which AMAGO's extra action noise is annealed; 0 for no such noise
    buffer_size: Count = 4_000_000  # the replay buffer's room, in steps; a trial that ends early takes that of a whole one

    # Networks
    whiten: bool = False  # also give the networks the features decorrelated, by the statistics of all that was collected
    traj_encoder: Literal["transformer", "rnn", "mamba", "ff"] = "transformer"  # the sequence model
    context: Literal["trial", "window"] = "trial"  # the transformer attends to the whole trial, or to --max-seq-len tokens
    max_seq_len: Annotated[Count, Field(le=32_000)] = 4  # actions in a window, which is one sequence of a batch
    memory_size: Width = 64  # the sequence model's width
    memory_layers: Few = 1  # the sequence model's layers
    attention_heads: Few = 8  # heads in each attention layer
    recall_stride: Horizon = 1  # with --context trial, the heads that recall see one in this many tokens
    token_layers: Annotated[tuple[Width, ...], Field(max_length=64)] = ()  # widths of the token encoder's hidden layers
    actor_width: Width = 128  # units in each of the actor's two hidden layers
    critic_width: Width = 256  # units in each of a critic's two hidden layers
    num_critics: Few = 1  # critics in the ensemble
    num_bins: Annotated[Count, Field(ge=2, le=4096)] = 51  # bins in a critic's output
    bins: Literal["linear", "log"] = "linear"  # space the bins evenly in the value, or in log(1 + value)
    reward_range: tuple[Annotated[float, Field(ge=-1e9, le=0)], Positive] = (0.0, 10.0)  # the rewards that the bins cover

    # Updates
    agent_type: Literal["gradient", "agent", "multitask"] = "gradient"  # policy gradient, both (AMAGO), cloning (AMAGO-2)
    gammas: Annotated[tuple[Discount, ...], Field(min_length=1, max_length=64)] = (0.99,)  # per step; the last one acts
    n_step: Horizon = 2  # actions between a state and the one that its target bootstraps from
    value_span: Literal["episode", "trial"] = "episode"  # whether a value counts the rewards of the trial's later episodes
    scale_rewards: bool = False  # magnify each task's rewards, until its largest return so far fills the critics' bins
    targets: Literal["distribution", "two-hot"] = "distribution"  # learn the return's distribution, or its mean
    batch_size: Annotated[Count, Field(le=250_000)] = 64  # windows in a batch
    steps_per_update: Annotated[float, Field(ge=1e-3)] = 40.0  # environment steps for each critic update
    policy_frequency: Count = 2  # critic updates for each update of the actor, the temperatures and the target networks
    tau: Fraction = 0.02  # how far the target networks move at each of their updates
    learning_rate: Positive = 1e-3  # AdamW's learning rate
    warmup_updates: Count = 100  # updates over which the learning rate rises from 0
    weight_decay: Fraction = 0.01  # AdamW's weight decay
    max_grad_norm: NonNegative = 0.0  # the norm to which gradients are clipped; 0 for no clipping
    alpha: NonNegative = 0.01  # every task's first entropy temperature; 0 for no entropy bonus
    target_entropy: Annotated[float, Field(ge=-100, le=2.77)] = -2.0  # the policy entropy that the temperatures aim for

    # Aids
    features: Literal["relative", "raw"] = "relative"  # relative positions and movements, or standardised observations
    action_repeat: Horizon = 3  # steps for which each action is held
    summary: bool = False  # add a hand-made memory to each token: the pose at the best reward, and the reward's slope
    noise_correlation: Fraction = 0.5  # correlation between the exploration noise of consecutive actions
    focus: NonNegative = 4.0  # a task's share of trials and batches is 1 + focus * its failure rate; 0 for equal shares
    log_rewards: Fraction = 0.5  # the share of the reward that is put on a log scale, which magnifies faint rewards
    hindsight_weight: NonNegative = 3.0  # the weight of the auxiliary loss for predicting the pose at the best reward
    hindsight_span: Literal["trial", "past"] = "trial"  # take that reward from the whole trial, or from the trial so far
    frozen_rounds: CountOrZero = 5  # with --init-from, iterations for which the actor and the sequence model stay frozen
    anchor_rounds: CountOrZero = 10  # with --init-from, iterations in which the penalty towards the parent's actions halves
    retry_noise: NonNegative = 0.5  # the std of the noise that is added to the sequence model's output after a poor episode
    finetune_updates: CountOrZero = 100  # gradient steps between two episodes, for load_agent(finetune=True)


# Settings that choose among a script's methods. Reports name them.
METHOD_SETTINGS: list[str] = []
# Settings that shape the saved policy. A warm start keeps them.
NETWORK_SETTINGS = [
    "features",
    "whiten",
    "summary",
    "hide_rl2s",
    "show_goal",
    "blind_trials",
    "action_repeat",
    "traj_encoder",
    "max_seq_len",
    "memory_size",
    "memory_layers",
    "attention_heads",
    "recall_stride",
    "token_layers",
    "gammas",
    "actor_width",
    "critic_width",
    "context",
    "num_critics",
    "num_bins",
    "bins",
    "reward_range",
    "scale_rewards",
]

NO_AIDS = {
    "episode_length": 500,
    "features": "raw",
    "action_repeat": 1,
    "noise_correlation": 0.0,
    "focus": 0.0,
    "log_rewards": 0.0,
    "hindsight_weight": 0.0,
    "retry_noise": 0.0,
}


def preset_settings(args: Args, num_tasks: int) -> Json:
    """What the chosen preset changes from the defaults in `Args`."""
    if args.preset == "reference":
        return reference_preset(num_tasks)
    if args.preset == "plain":
        return plain_preset(num_tasks)
    return fast_preset(num_tasks)


def fast_preset(num_tasks: int) -> Json:
    if num_tasks == 1:
        return {
            "total_timesteps": 400_000,
            "envs_per_task": 10,
            "eval_every": 100_000,
            "eval_goals": 5,
            "hindsight_span": "past",  # with hindsight over the trial, it would memorise the task's 50 goals
        }
    if num_tasks <= 10:
        return {"envs_per_task": math.ceil(20 / num_tasks)}
    return {
        "total_timesteps": 7_000_000,
        "envs_per_task": 1,
        "eval_every": 700_000,
        "eval_goals": 1,
        "actor_width": 256,
        "batch_size": 80,
        "steps_per_update": 50,
    }


def plain_preset(num_tasks: int) -> Json:
    """The benchmark's own environment and evaluation, with a learner sized for a CPU."""
    return {
        **NO_AIDS,
        "total_timesteps": 4_000_000,
        "envs_per_task": math.ceil(20 / num_tasks),
        "protocol": "official",
        "eval_every": 2_000_000,
        "eval_goals": 1,
        "final_eval_goals": 10,
        "k": 2,
        "whiten": True,
        "attention_heads": 4,
        "recall_stride": 8,
        "max_seq_len": 8,
        "gammas": (0.95,),
        "n_step": 8,
        "scale_rewards": True,
        "batch_size": 32,
        "steps_per_update": 30,
    }


def reference_preset(num_tasks: int) -> Json:
    """AMAGO-2."""
    budget = 100_000_000 if num_tasks > 10 else 12_000_000
    return {
        **NO_AIDS,
        "total_timesteps": budget,
        "envs_per_task": math.ceil(12 / num_tasks),
        "eval_every": 24_000 * max(num_tasks, 10),
        # Data
        "blind_trials": 0.0,
        "exploration_steps": budget,
        "buffer_size": 15_000_000,
        # Networks
        "context": "window",
        "max_seq_len": 256,
        "memory_size": 256,
        "memory_layers": 3,
        "token_layers": (512, 512),
        "actor_width": 256,
        "num_critics": 4,
        "num_bins": 96,
        "bins": "log",
        # Updates
        "agent_type": "multitask",
        "gammas": (0.1, 0.9, 0.95, 0.97, 0.99, 0.995, 0.999),
        "n_step": 1,
        "value_span": "trial",
        "targets": "two-hot",
        "batch_size": 24,
        "steps_per_update": 12,
        "policy_frequency": 1,
        "tau": 0.003,
        "learning_rate": 5e-4,
        "warmup_updates": 500,
        "weight_decay": 1e-3,
        "max_grad_norm": 2.0,
        "alpha": 0.0,
    }


# ======== 2. The problem and its tokens ========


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

Rewards = TypeVar("Rewards", ndarray, Tensor)


def bounded(reward: Rewards, args: Args) -> Rewards:
    """Rewards of v1 run from about -1 to 20,000, so they go on a log scale to fit --reward-range."""
    if args.reward_function_version != "v1":
        return reward
    logarithm = reward.asinh() if isinstance(reward, Tensor) else np.arcsinh(reward)
    return (0.85 * (1 + logarithm)).clip(*args.reward_range)


class Percept(NamedTuple):
    """What the agent knows before an action, for some of its trials."""

    trials: ndarray  # (trials,) their indices
    obs: ndarray  # (trials, observation)
    is_first: ndarray  # (trials,) whether `obs` begins an episode
    action: ndarray  # (trials, 4) the previous one
    reward: ndarray  # (trials,) the mean while that action was held, or NaN if none was given


class Tokenizer:
    """Makes the sequence model's input: a token for each action. As in RL², it holds the previous action and reward."""

    def __init__(self, num_trials: int, args: Args) -> None:
        self.args = args
        self.reward_column = 0  # among the columns that follow the action, the one by which rewards are compared

    def __call__(self, percept: Percept) -> Tensor:
        """(trials, token), in float64. With --blind-trials, the last column flags a reward that was not given."""
        is_blind = np.isnan(percept.reward) & ~percept.is_first & (self.args.blind_trials > 0)
        columns = self.columns(self.visible_part(percept), is_blind)
        if self.args.blind_trials:
            columns.append(is_blind)
        return torch.from_numpy(np.column_stack(columns))

    def visible_part(self, percept: Percept) -> Percept:
        args = self.args
        obs = percept.obs.copy()
        has_stock_layout = args.features == "relative" or obs.shape[1] == STOCK_OBSERVATION_SIZE
        if has_stock_layout and not args.show_goal:
            obs[:, GOAL] = 0
        action = percept.action
        reward = bounded(np.nan_to_num(percept.reward), args)
        if args.hide_rl2s:
            action = np.zeros_like(action)
            reward = np.zeros_like(reward)
        return percept._replace(obs=obs, action=action, reward=reward)

    def columns(self, percept: Percept, is_blind: ndarray) -> list[ndarray]:
        features = extract_features(percept.obs, self.args.features)
        return [features, percept.is_first, percept.action, percept.reward]


def make_tokenizer(num_trials: int, args: Args) -> Tokenizer:
    return AidedTokenizer(num_trials, args)


class TokenLayout(NamedTuple):
    """A token's size, and the columns that networks and the replay buffer look at."""

    size: int
    is_first: int
    reward: int


def token_layout(args: Args) -> TokenLayout:
    tokenizer = make_tokenizer(1, args)
    obs = np.zeros((1, observation_size(args)))
    token = tokenizer(Percept(np.arange(1), obs, np.ones(1, bool), np.zeros((1, ACTION_DIM)), np.zeros(1)))
    num_features = extract_features(obs, args.features).shape[1]
    after_action = num_features + 1 + ACTION_DIM
    return TokenLayout(size=token.shape[1], is_first=num_features, reward=after_action + tokenizer.reward_column)


# ======== 3. Sequence models ========
# For learning, a layer's `forward` takes windows (batch, steps, width) to the same shape. For acting, its `step` does the
# same for one token (batch, width), given the `count` of those before it. It updates in place a `memory` that began as zeros.


def mlp(inputs: int, widths: Sequence[int], outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in widths:
        layers += [nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU(inplace=True)]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


class FeedForwardLayer(nn.Module):
    """The second half of a transformer's block. On its own it has no memory, and so serves as a control."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        width = args.memory_size
        self.net = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.ReLU(inplace=True),
            nn.Linear(4 * width, width),
        )
        self.memory_shape = (0,)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.net(x)

    def step(self, x: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        return self(x)


class RecurrentLayer(nn.Module):
    """Makes `forward` and `step` from a subclass's `scan` and `memory_shape`. A window starts from a memory of zeros."""

    memory_shape: tuple[int, ...]

    def scan(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """From a window and the memory before it, to the outputs and the memory after it."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        outputs, _ = self.scan(x, x.new_zeros(len(x), *self.memory_shape))
        return outputs

    def step(self, x: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        outputs, new_memory = self.scan(x[:, None], memory)
        memory.copy_(new_memory)
        return outputs[:, 0]


class GruLayer(RecurrentLayer):
    """A GRU, as in RL². The cell is spelled out, because a GPU's fused one does not compile."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.cell = nn.GRUCell(args.memory_size, args.memory_size)
        self.memory_shape = (args.memory_size,)

    def scan(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        cell = self.cell
        hidden = memory
        outputs = []
        for token in x.unbind(dim=1):
            x_reset, x_keep, x_new = F.linear(token, cell.weight_ih, cell.bias_ih).chunk(3, dim=1)
            h_reset, h_keep, h_new = F.linear(hidden, cell.weight_hh, cell.bias_hh).chunk(3, dim=1)
            reset = (x_reset + h_reset).sigmoid()
            new = (x_new + reset * h_new).tanh()
            keep = (x_keep + h_keep).sigmoid()
            hidden = new + keep * (hidden - new)
            outputs.append(hidden)
        return x + torch.stack(outputs, dim=1), hidden


MAMBA_STATES = 16  # in each channel
MAMBA_PAST_INPUTS = 3  # that the convolution sees, beside the present one


class MambaLayer(RecurrentLayer):
    """A selective state space model (Gu and Dao, 2023). Each channel remembers its last inputs, and then its states."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        width = args.memory_size
        channels = 2 * width
        self.rank = math.ceil(width / 16)  # of the map to the step size Δ
        self.widen = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * channels, bias=False))
        self.convolve = nn.Conv1d(channels, channels, kernel_size=MAMBA_PAST_INPUTS + 1, groups=channels)
        self.select = nn.Linear(channels, self.rank + 2 * MAMBA_STATES, bias=False)
        self.to_delta = nn.Linear(self.rank, channels)
        first_delta = 10 ** torch.empty(channels).uniform_(-3, -1)
        self.to_delta.bias.data = first_delta.expm1().log()  # the inverse of softplus
        self.log_rate = nn.Parameter(torch.arange(1, MAMBA_STATES + 1).log().repeat(channels, 1))  # A is -exp of this
        self.skip = nn.Parameter(torch.ones(channels))
        self.output = nn.Linear(channels, width, bias=False)
        self.memory_shape = (channels, MAMBA_PAST_INPUTS + MAMBA_STATES)

    def scan(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        past_inputs, state = memory.split([MAMBA_PAST_INPUTS, MAMBA_STATES], dim=2)
        inputs, gate = self.widen(x).chunk(2, dim=2)  # each (batch, steps, channels)
        inputs = torch.cat([past_inputs, inputs.mT], dim=2)
        signal = F.silu(self.convolve(inputs)).mT
        low_rank, writes, reads = self.select(signal).split([self.rank, MAMBA_STATES, MAMBA_STATES], dim=2)  # Δ, B and C
        deltas = F.softplus(self.to_delta(low_rank))

        states = []  # each (batch, channels, states)
        for delta, added, write in zip(deltas.unbind(1), (deltas * signal).unbind(1), writes.unbind(1), strict=True):
            decay = (-delta[..., None] * self.log_rate.exp()).exp()
            state = decay * state + added[..., None] * write[:, None]
            states.append(state)
        outputs = torch.einsum("btcn,btn->btc", torch.stack(states, dim=1), reads) + self.skip * signal
        new_memory = torch.cat([inputs[..., -MAMBA_PAST_INPUTS:], state], dim=2)
        return x + self.output(outputs * F.silu(gate)), new_memory


GPU_ALIGNMENT = 16  # a GPU's attention kernels need the bias's length to be a multiple of this


class AttentionLayer(nn.Module):
    """A transformer's block, over the last --max-seq-len tokens. It knows only distances, so trials may have any length."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        if args.memory_size % args.attention_heads:
            raise Refusal(f"--memory-size must be a multiple of --attention-heads, which is {args.attention_heads}")
        width = args.memory_size
        self.heads = args.attention_heads
        self.span = args.max_seq_len
        self.query_key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.output = nn.Linear(width, width)
        self.feed_forward = FeedForwardLayer(args)
        self.slopes = nn.Buffer(torch.logspace(0, -8, self.heads, base=2)[:, None, None], persistent=False)
        self.memory_shape = (self.span, 2, self.heads, width // self.heads)  # a ring of keys and values

    def attend(self, x: Tensor, query: Tensor, keys_and_values: Tensor, distance: Tensor) -> Tensor:
        """`distance` is (batch or 1, 1, queries, keys). Each head has its own linear penalty on it, as in ALiBi."""
        is_hidden = (distance < 0) | (distance >= self.span)
        bias = (-self.slopes * distance).masked_fill(is_hidden, -math.inf)
        key, value = keys_and_values.permute(2, 0, 3, 1, 4)  # each (batch, heads, keys, size)
        mixed = F.scaled_dot_product_attention(query.transpose(1, 2), key, value, bias.to(query.dtype))
        return self.feed_forward(x + self.output(mixed.transpose(1, 2).flatten(2)))

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[1]
        if x.device.type != "cpu":
            x = F.pad(x, (0, 0, 0, -length % GPU_ALIGNMENT))
        projected = self.query_key_value(x).unflatten(2, (3, self.heads, -1))  # (batch, steps, 3, heads, size)
        steps = torch.arange(x.shape[1], device=x.device)
        distance = steps[:, None] - steps
        outputs = self.attend(x, projected[:, :, 0], projected[:, :, 1:], distance[None, None])
        return outputs[:, :length]

    def step(self, x: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        projected = self.query_key_value(x).unflatten(1, (3, self.heads, -1))  # (batch, 3, heads, size)
        memory[torch.arange(len(x), device=x.device), count % self.span] = projected[:, 1:]
        distance = (count[:, None] - torch.arange(self.span, device=x.device)) % self.span
        distance = distance.masked_fill(distance > count[:, None], -1)  # nothing is there yet
        outputs = self.attend(x[:, None], projected[:, :1], memory, distance[:, None, None])
        return outputs[:, 0]


class Context(NamedTuple):
    """For --context trial: the trial that each window is from."""

    trials: Tensor  # (trials, length, token) all of them, since copying whole trials is slow
    slot: Tensor  # (batch, 1) which trial
    position: Tensor  # (batch, steps) of the window's tokens in it


class Keys(NamedTuple):
    """Some tokens of a trial, for a head to attend to."""

    tokens: Tensor  # (batch, keys, token)
    position: Tensor  # (batch or 1, keys) in the trial


RECENT_TOKENS = 8  # that the heads for the near past see
UNREWARDED_PENALTY = 1e4  # on the logit of a token that came with no reward
FAINTEST_LOGIT = -20  # relative to the largest; weights below it would be slow denormal numbers


def attend(query: Tensor, tokens: Tensor, bias: Tensor) -> Tensor:
    """Mixes `tokens` (batch, keys, token) for each query (batch, steps, heads, token). `bias` is added to the logits."""
    logits = (query.flatten(1, 2) @ tokens.mT).unflatten(1, query.shape[1:3]) + bias  # (batch, steps, heads, keys)
    logits = logits - logits.detach().amax(dim=-1, keepdim=True)
    weights = F.threshold(logits, FAINTEST_LOGIT, -math.inf).softmax(dim=-1)
    return (weights.flatten(1, 2) @ tokens).view_as(query)


class TrialAttentionLayer(nn.Module):
    """Half the heads look at the last few tokens. The others recall from the whole trial, and favour high rewards.

    The keys and values are the trial's tokens themselves, since their linear maps are folded into `query` and `output`.
    So only a window's few tokens pass through any weights, which is what makes whole trials affordable on a CPU.
    """

    def __init__(self, args: Args) -> None:
        super().__init__()
        width = args.memory_size
        layout = token_layout(args)
        self.near_heads = args.attention_heads // 2
        self.recalling_heads = args.attention_heads - self.near_heads
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, args.attention_heads * layout.size))
        for weight in self.query[-1].parameters():
            weight.data.mul_(0.1)
        self.output = nn.Linear(args.attention_heads * layout.size, width)
        self.feed_forward = FeedForwardLayer(args)
        self.slopes = nn.Buffer(0.5 ** torch.arange(self.near_heads), persistent=False)
        # How much each recalling head favours the reward. They start from broad to nearly an argmax.
        self.log_greed = nn.Parameter(torch.linspace(math.log(10), math.log(300), self.recalling_heads))
        self.reward_axis = nn.Buffer(torch.eye(layout.size)[layout.reward], persistent=False)
        flag_columns = [layout.is_first, -1] if args.blind_trials else [layout.is_first]
        self.unrewarded_flags = nn.Buffer(torch.tensor(flag_columns), persistent=False)
        self.memory_shape = ()  # the model keeps the trial for all its layers

    def look_back(self, query: Tensor, position: Tensor, keys: Keys) -> Tensor:
        """Each head has its own linear penalty on distance, as in ALiBi."""
        distance = (position[:, :, None] - keys.position[:, None])[:, :, None]  # (batch, steps, 1, keys)
        is_before_trial = (keys.position < 0)[:, None, None]
        is_hidden = (distance < 0) | (distance >= RECENT_TOKENS) | is_before_trial
        bias = (-self.slopes[:, None] * distance).masked_fill(is_hidden, -math.inf)
        return attend(query, keys.tokens, bias)

    def recall(self, query: Tensor, position: Tensor, keys: Keys) -> Tensor:
        """Distance plays no part. Tokens that came with no reward count only while there are no others."""
        sharpness = (position + 2).to(query.dtype).log() / math.log(100)  # so that a longer trial does not blur the softmax
        query = (query + self.log_greed.exp()[:, None] * self.reward_axis) * sharpness[:, :, None, None]
        unrewarded = (keys.tokens[..., self.unrewarded_flags] > 0).sum(dim=-1)  # standardising keeps a set flag above 0
        is_future = keys.position[:, None] > position[:, :, None]  # (batch, steps, keys)
        bias = torch.where(is_future, -math.inf, -UNREWARDED_PENALTY * unrewarded[:, None])
        return attend(query, keys.tokens, bias[:, :, None])

    def forward(self, x: Tensor, position: Tensor, recent: Keys, recalled: Keys) -> Tensor:
        token_size = recent.tokens.shape[-1]
        query = self.query(x).unflatten(-1, (-1, token_size))  # (batch, steps, heads, token)
        query = query.to(recent.tokens.dtype) / math.sqrt(token_size)
        near_query, recalling_query = query.split([self.near_heads, self.recalling_heads], dim=2)
        device_type = "cuda" if x.is_cuda else "cpu"
        with torch.autocast(device_type, enabled=False):  # bfloat16 cannot tell close rewards apart
            near = self.look_back(near_query, position, recent)
            far = self.recall(recalling_query, position, recalled)
        mixed = torch.cat([near, far], dim=2)
        return self.feed_forward(x + self.output(mixed.flatten(2)))


LAYERS = {"transformer": AttentionLayer, "rnn": GruLayer, "mamba": MambaLayer, "ff": FeedForwardLayer}  # by --traj-encoder
LEAST_STD = 0.01  # a column of the tokens that varies less is not scaled


class SequenceModel(nn.Module):
    """Tokens to states, which the actor and the critics share. A state is the last layer's output beside its inputs."""

    def __init__(self, layer_class: Callable[[Args], nn.Module], args: Args) -> None:
        super().__init__()
        self.token_size = token_layout(args).size
        self.num_features = count_features(args)  # they open a token
        self.input_size = self.token_size + 2 * self.num_features if args.whiten else self.token_size
        self.state_size = args.memory_size + self.input_size
        self.standardises = args.features == "raw"
        self.whitening = Whitening(self.num_features) if args.whiten else None
        self.embed = mlp(self.input_size, args.token_layers, args.memory_size)
        self.norm = nn.LayerNorm(args.memory_size)
        self.layers: Any = nn.ModuleList(layer_class(args) for _ in range(args.memory_layers))
        self.moments = nn.Buffer(torch.ones(3, self.token_size))  # of the tokens: the mean, the mean square and the count
        self.moments[0] = 0

    def blank_memory(self, num_trials: int) -> Tensor:
        return self.moments.new_zeros(num_trials, len(self.layers), *self.layers[0].memory_shape)

    def with_room(self, memory: Tensor, length: int) -> Tensor:
        """`memory`, or a larger copy of it, fit for trials of `length` tokens."""
        return memory

    def track(self, tokens: Tensor) -> None:
        """Adds new tokens (count, token) to the statistics that standardise and whiten them."""
        new_moments = torch.stack([tokens.mean(dim=0), tokens.square().mean(dim=0)])
        self.moments[2] += len(tokens)
        self.moments[:2].lerp_(new_moments, len(tokens) / self.moments[2])
        if self.whitening is not None:
            self.whitening.track(tokens[:, : self.num_features])

    def scaled(self, tokens: Tensor) -> Tensor:
        if not self.standardises:
            return tokens
        mean, mean_square, _ = self.moments
        std = (mean_square - mean.square()).clamp(min=0).sqrt()
        centred = tokens - mean
        return centred.div_(std.masked_fill(std <= LEAST_STD, 1))  # in place, since whole trials are large

    def inputs(self, tokens: Tensor) -> Tensor:
        """The standardised tokens, and with --whiten their whitened features too."""
        if self.whitening is None:
            return self.scaled(tokens)
        return torch.cat([self.scaled(tokens), self.whitening(tokens[..., : self.num_features])], dim=-1)

    def forward(self, tokens: Tensor, context: Context | None = None) -> Tensor:
        inputs = self.inputs(tokens)
        x = self.embed(inputs)
        for layer in self.layers:
            x = layer(x)
        return torch.cat([self.norm(x), inputs], dim=-1)

    def step(self, tokens: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        inputs = self.inputs(tokens)
        x = self.embed(inputs)
        for layer, layer_memory in zip(self.layers, memory.unbind(dim=1), strict=True):
            x = layer.step(x, layer_memory, count)
        return torch.cat([self.norm(x), inputs], dim=-1)


SPARE_TOKENS = 100  # so that a memory that grows is seldom copied


def keys_at(context: Context, position: Tensor) -> Keys:
    """The tokens at `position` (batch or 1, keys) of each window's trial."""
    length = context.trials.shape[1]
    rows = context.slot * length + position.clamp(0, length - 1)
    tokens = context.trials.flatten(0, 1).index_select(0, rows.flatten())
    return Keys(tokens.unflatten(0, rows.shape), position)


def recent_keys(context: Context) -> Keys:
    """A window's own tokens, and the few before it."""
    offsets = torch.arange(1 - RECENT_TOKENS, context.position.shape[1], device=context.position.device)
    return keys_at(context, context.position[:, :1] + offsets)


class TrialTransformer(SequenceModel):
    """Attends to the whole trial so far, in learning as in acting. Its memory is the trial's standardised tokens."""

    def __init__(self, args: Args) -> None:
        super().__init__(TrialAttentionLayer, args)
        self.recall_stride = args.recall_stride

    def blank_memory(self, num_trials: int) -> Tensor:
        return self.moments.new_zeros(num_trials, 0, self.token_size)

    def with_room(self, memory: Tensor, length: int) -> Tensor:
        missing = length - memory.shape[1]
        if missing <= 0:
            return memory
        return F.pad(memory, (0, 0, 0, missing + SPARE_TOKENS))

    def forward(self, tokens: Tensor, context: Context | None = None) -> Tensor:
        assert context is not None
        recent = recent_keys(context)
        recalled = keys_at(context, self.recalled_positions(context.trials.shape[1]))
        recent = recent._replace(tokens=self.scaled(recent.tokens))
        recalled = recalled._replace(tokens=self.scaled(recalled.tokens))
        return self.states(tokens, context.position, recent, recalled)

    def step(self, tokens: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        slot = torch.arange(len(tokens), device=tokens.device)
        memory[slot, count] = self.scaled(tokens)
        length = int(count.max()) + 1
        recent = recent_keys(Context(memory, slot[:, None], count[:, None]))
        recalled = Keys(memory[:, : length : self.recall_stride], self.recalled_positions(length))
        return self.states(tokens[:, None], count[:, None], recent, recalled)[:, 0]

    def recalled_positions(self, length: int) -> Tensor:
        """(1, keys). Skipping some saves time, and neighbouring steps are much alike."""
        return torch.arange(0, length, self.recall_stride, device=self.moments.device)[None]

    def states(self, tokens: Tensor, position: Tensor, recent: Keys, recalled: Keys) -> Tensor:
        """The keys are already standardised."""
        inputs = self.inputs(tokens)
        x = self.embed(inputs)
        for layer in self.layers:
            x = layer(x, position, recent, recalled)
        return torch.cat([self.norm(x), inputs], dim=-1)


def attends_to_trial(args: Args) -> bool:
    return args.traj_encoder == "transformer" and args.context == "trial"


def make_model(args: Args) -> SequenceModel:
    if attends_to_trial(args):
        return TrialTransformer(args)
    return SequenceModel(LAYERS[args.traj_encoder], args)


@torch.no_grad()
def check_model(args: Args) -> None:
    """Refuses a sequence model that would act (`step`) on other states than it learns from (`forward`)."""
    length = 20 if attends_to_trial(args) else min(args.max_seq_len, 256) + 1
    with torch.random.fork_rng(devices=[]):
        model = make_model(args).double().eval()
        for weight in model.parameters():  # a weight that starts at 0 could hide a difference
            weight.add_(0.02 * torch.randn_like(weight))
        tokens = torch.rand(2, length, model.token_size).double()
        position = torch.arange(length).expand(2, -1)
        memory = model.with_room(model.blank_memory(2), length)
        stepped = [model.step(tokens[:, index], memory, position[:, index]) for index in range(length)]
        context = Context(tokens, torch.arange(2)[:, None], position)
        if not torch.allclose(torch.stack(stepped, dim=1), model(tokens, context)):
            raise Refusal(f"`step` and `forward` of {type(model.layers[0]).__name__} disagree; make them give the same states")


# ======== 4. Actor and critics. As in AMAGO, they learn for several discounts at once, and the last one acts. ========


class SquashedGaussian(NamedTuple):
    """The distribution of tanh(x), where x is Gaussian."""

    mean: Tensor  # (..., discounts, 4)
    log_std: Tensor

    def act(self, noise: Tensor) -> Tensor:
        """The last discount's actions (..., 4), from standard normal `noise` of that shape."""
        return (self.mean + self.log_std.exp() * noise[..., None, :]).tanh()[..., -1, :]

    def sample(self) -> tuple[Tensor, Tensor]:
        """Actions and their log-probabilities."""
        # Not randn_like, whose repeated calls torch.compile may merge into one.
        noise = torch.randn(self.mean.shape, dtype=self.mean.dtype, device=self.mean.device)
        unsquashed = self.mean + self.log_std.exp() * noise
        return unsquashed.tanh(), self._log_prob(unsquashed, noise)

    def log_prob(self, action: Tensor) -> Tensor:
        unsquashed = action.clamp(-0.99, 0.99).atanh()
        noise = (unsquashed - self.mean) / self.log_std.exp()
        return self._log_prob(unsquashed, noise)

    def _log_prob(self, unsquashed: Tensor, noise: Tensor) -> Tensor:
        log_tanh_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))
        log_density = -0.5 * noise.square() - self.log_std - 0.5 * math.log(2 * math.pi)
        return (log_density - log_tanh_slope).sum(dim=-1)


class Actor(nn.Module):
    """From states (..., state) to a policy for each discount."""

    def __init__(self, state_size: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(state_size, [args.actor_width] * 2, len(args.gammas) * 2 * ACTION_DIM)
        for weight in self.net[-1].parameters():  # start with a mean near 0 and a std near 1
            weight.data.mul_(0.1)

    def forward(self, state: Tensor) -> SquashedGaussian:
        outputs = self.net(state).float().unflatten(-1, (-1, 2 * ACTION_DIM))
        mean, raw_std = outputs.chunk(2, dim=-1)
        log_std = 3.5 * (raw_std + 0.5).tanh() - 1.5  # in (-5, 2)
        return SquashedGaussian(mean, log_std)


BIN_MARGIN = 1.1  # the bins cover this multiple of the values that --reward-range allows


class Critics(nn.Module):
    """An ensemble. As in AMAGO-2, each classifies the value into bins, so that tasks with large returns do not dominate."""

    def __init__(self, state_size: int, args: Args) -> None:
        super().__init__()
        self.has_log_bins = args.bins == "log"
        self.discounts = nn.Buffer(torch.tensor(args.gammas) ** args.action_repeat, persistent=False)  # per action
        extreme_values = [BIN_MARGIN * reward / (1 - self.discounts.max()) for reward in args.reward_range]
        lowest, highest = [self.to_bin_scale(value).item() for value in extreme_values]
        self.centres = nn.Buffer(torch.linspace(lowest, highest, args.num_bins), persistent=False)
        inputs = state_size + 1 + ACTION_DIM  # the 1 tells the discounts apart
        self.nets = nn.ModuleList(mlp(inputs, [args.critic_width] * 2, args.num_bins) for _ in range(args.num_critics))

    def to_bin_scale(self, value: Tensor) -> Tensor:
        if self.has_log_bins:
            return value.sign() * value.abs().log1p()
        return value

    def from_bin_scale(self, position: Tensor) -> Tensor:
        if self.has_log_bins:
            return position.sign() * position.abs().expm1()
        return position

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """Logits over the bins: from (..., state) and (..., discounts, 4) to (critics, ..., discounts, bins)."""
        shape = (*action.shape[:-1], -1)
        log_horizon = (1 / (1 - self.discounts)).log1p()[:, None]
        log_horizon = log_horizon - log_horizon.mean()
        inputs = torch.cat([state[..., None, :].expand(shape), log_horizon.expand(shape), action], dim=-1)
        return torch.stack([net(inputs) for net in self.nets]).float()

    def value(self, logits: Tensor) -> Tensor:
        mean_position = (logits.softmax(dim=-1) * self.centres).sum(dim=-1)
        return self.from_bin_scale(mean_position)

    def project(self, returns: Tensor, probs: Tensor) -> Tensor:
        """Splits the probability of each return between the two bins around it. From (..., returns) to (..., bins)."""
        num_bins = len(self.centres)
        bin_width = self.centres[1] - self.centres[0]
        position = ((self.to_bin_scale(returns) - self.centres[0]) / bin_width).clamp(0, num_bins - 1)
        bin_below = position.long().clamp(0, num_bins - 2)
        probs_above = probs * (position - bin_below)
        label = probs.new_zeros(*probs.shape[:-1], num_bins)
        label = label.scatter_add(-1, bin_below, probs - probs_above)
        return label.scatter_add(-1, bin_below + 1, probs_above)


def task_axis(network: str, key: str, args: Args) -> "TaskAxis | None":
    """For --init-from: where a saved tensor has an entry for each task, if it has."""
    if network == "tasks":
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


# --- end ---


class Trajectories(NamedTuple):
    """Whole trials, all in float32. `length` counts actions. An episode that ends early leaves no gap before the next."""

    tokens: Tensor  # (trials, length + 1, token) the last one played holds the trial's true last observation
    action: Tensor  # (trials, length, 4)
    reward: Tensor  # (trials, length) raw; the mean over the steps for which the action was to be held
    terminated: Tensor  # (trials, length) 1 where a value ends, which it does not at a time limit
    task: Tensor  # (trials,)
    unplayed: Tensor  # (trials,) the actions that early ends cut off
    to_best: Tensor  # (trials, length, 0) room for the target of an aid, hindsight


class Batch(NamedTuple):
    """Windows of trials. A window that either end of its trial cuts short is padded on the right."""

    tokens: Tensor  # (batch, steps + 1, token)
    action: Tensor  # (batch, steps, 4)
    reward: Tensor  # (batch, steps) as `Replay.shape_rewards` gives it, and scaled
    terminated: Tensor  # (batch, steps)
    valid: Tensor  # (batch, steps) 1 for the transitions to learn from, else 0
    task: Tensor  # (batch,) picks the temperature; no network sees it
    context: Context | None = None
    to_best: Tensor | None = None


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


class RewardScaler:
    """A factor for each task's rewards. Without it, a task that earns little until it grasps hardly moves the actor."""

    def __init__(self, num_tasks: int, args: Args, device: torch.device) -> None:
        self.is_on = args.scale_rewards
        self.discount = max(args.gammas) ** args.action_repeat
        self.best_return = torch.full((num_tasks,), LEAST_RETURN / args.action_repeat, device=device)
        largest_reward = min(abs(limit) for limit in args.reward_range if limit)  # that the bins cover with either sign
        self.full_return = largest_reward / (1 - self.discount)

    def scaled(self, reward: Tensor, task: Tensor) -> Tensor:
        """`reward` is (batch, steps), and `task` is (batch,)."""
        if not self.is_on:
            return reward
        return reward * (self.full_return / self.best_return[task, None]).clamp(min=1)

    def track(self, reward: Tensor, lengths: Tensor, terminated: Tensor, task: Tensor) -> None:
        """Raises each task's best return to the largest in these trials. `reward` is (trials, length), on the CPU."""
        largest = largest_returns(reward.abs(), lengths, terminated, self.discount).to(self.best_return)
        self.best_return.scatter_reduce_(0, task.to(largest.device), largest, "amax")

    def state(self) -> Tensors:
        return {"best_return": self.best_return} if self.is_on else {}


class Replay(EpisodeStore[Trajectories]):
    """A ring of whole trials, with their raw rewards.

    `plan` gives each trial its chance, once an iteration. `sample` then needs no CPU, and so fits in a CUDA graph.
    """

    def __init__(self, args: Args, device: torch.device) -> None:
        self.args = args
        self.device = device
        self.layout = token_layout(args)
        self.length = args.k * math.ceil(args.episode_length / args.action_repeat)  # of a trial, in actions
        self.window = min(args.max_seq_len, self.length)
        self.windows_per_trial = self.length + self.window - 1  # they overhang both ends, so all steps are drawn alike
        super().__init__(self.blank_trials(1), args.buffer_size // (args.k * args.episode_length), device)
        self.cumulative_chance = torch.zeros(self.capacity, dtype=torch.float64, device=device)
        self.scaler = RewardScaler(len(task_names(args)), args, device)

    def blank_trials(self, count: int) -> Trajectories:
        return Trajectories(
            tokens=torch.zeros(count, self.length + 1, self.layout.size),
            action=torch.zeros(count, self.length, ACTION_DIM),
            reward=torch.zeros(count, self.length),
            terminated=torch.zeros(count, self.length),
            task=torch.zeros(count),
            unplayed=torch.zeros(count),
            to_best=torch.zeros(count, self.length, 0),
        )

    def store(self, episodes: Trajectories) -> None:
        super().store(episodes)
        lengths = self.length - episodes.unplayed.long()
        terminated = episodes.terminated[torch.arange(len(lengths)), lengths - 1]
        self.scaler.track(self.shape_rewards(episodes.reward), lengths, terminated, episodes.task.long())

    def plan(self, task_shares: ndarray) -> None:
        """Gives each task its share of the windows, however many trials it has, until the buffer next changes."""
        tasks = self.stored.task[: self.count].long().cpu()
        sizes = 1 - self.stored.unplayed[: self.count].cpu().double() / self.windows_per_trial
        task_sizes = tasks.bincount(weights=sizes)
        chances = torch.from_numpy(task_shares)[tasks] * sizes / task_sizes[tasks]
        cumulative = chances.cumsum(dim=0)
        self.cumulative_chance.fill_(1)
        self.cumulative_chance[: len(tasks)] = cumulative / cumulative[-1]

    def shape_rewards(self, reward: Tensor) -> Tensor:
        """The rewards that learning sees, before they are scaled."""
        return bounded(reward, self.args)

    def sample(self) -> Batch:
        stored = self.stored
        draws = torch.rand(self.args.batch_size, 1, dtype=torch.float64, device=self.device)
        slot = torch.searchsorted(self.cumulative_chance, draws)  # (batch, 1)
        length = self.length - stored.unplayed[slot].long()
        large_numbers = torch.randint_like(slot, self.windows_per_trial * 2**10)  # randint takes only one limit
        end = 1 + large_numbers % (length + self.window - 1)
        start = (end - self.window).clamp(min=0)

        index = start + torch.arange(self.window + 1, device=self.device)  # (batch, steps + 1)
        token_index = index.minimum(length)
        action_index = index[:, :-1].minimum(length - 1)
        tokens = stored.tokens[slot, token_index]
        terminated = stored.terminated[slot, action_index]
        valid = index[:, :-1] < end.minimum(length)
        if self.args.value_span == "episode":  # a reset is no state to bootstrap from
            stays_in_episode = tokens[:, 1:, self.layout.is_first] == 0
            valid &= stays_in_episode | (terminated > 0)

        task = stored.task[slot[:, 0]].long()
        reward = self.shape_rewards(stored.reward[slot, action_index])
        context = None
        if attends_to_trial(self.args):
            context = Context(stored.tokens, slot, position=token_index)
        return Batch(
            tokens=tokens,
            action=stored.action[slot, action_index],
            reward=self.scaler.scaled(reward, task),
            terminated=terminated,
            valid=valid.float(),
            task=task,
            context=context,
            to_best=stored.to_best[slot, action_index],
        )


# ======== 6. Losses and the update ========
# A loss's `state` (batch, steps, state) is the sequence model's output before each action. Each loss gives one value per
# sample, (batch, steps). To weight tasks, multiply it by weights[batch.task, None].


class ActorWeights(NamedTuple):
    """Of the two terms of the actor's loss."""

    policy_gradient: float
    cloning: float


ACTOR_WEIGHTS = {  # by --agent-type
    "gradient": ActorWeights(policy_gradient=1.0, cloning=0.0),
    "agent": ActorWeights(policy_gradient=1.0, cloning=0.1),
    "multitask": ActorWeights(policy_gradient=0.0, cloning=1.0),
}
CRITIC_WEIGHT = 10.0  # against the actor's loss, since both train the sequence model
ADVANTAGE_SAMPLES = 3  # fresh actions that a stored one is compared with


def valid_mean(values: Tensor, batch: Batch) -> Tensor:
    return (values * batch.valid).sum() / batch.valid.sum().clamp(min=1)


def td_targets(reward: Tensor, valid: Tensor, next_value: Tensor, discounts: Tensor, n_step: int) -> Tensor:
    """n-step returns (batch, steps, discounts). They bootstrap early where validity ends. A termination's discount is 0."""
    next_is_valid = F.pad(valid[:, 1:], (0, 1))[..., None] > 0
    target = reward[..., None] + discounts * next_value
    for _ in range(n_step - 1):
        next_target = target.roll(-1, dims=1)
        target = reward[..., None] + discounts * torch.where(next_is_valid, next_target, next_value)
    return target


def target_returns(actor: Actor, critics: Critics, next_state: Tensor, batch: Batch, args: Args) -> tuple[Tensor, Tensor]:
    """Returns and their probabilities (batch, steps, discounts, returns): one for each bin, or one in all for two-hot."""
    next_action, _ = actor(next_state).sample()
    logits = critics(next_state, next_action)  # (critics, batch, steps, discounts, bins)
    discounts = critics.discounts * (1 - batch.terminated[..., None])

    if args.targets == "two-hot":  # as in AMAGO-2, from two critics drawn at random
        drawn = torch.randint(len(logits), (2, *discounts.shape), device=logits.device)
        two_values = critics.value(logits).gather(0, drawn)
        if ACTOR_WEIGHTS[args.agent_type].policy_gradient:  # which would exploit an overestimate
            next_value = two_values.amin(dim=0)
        else:
            next_value = two_values.mean(dim=0)
        returns = td_targets(batch.reward, batch.valid, next_value, discounts, args.n_step)[..., None]
        return returns, torch.ones_like(returns)

    # As in C51, each bin's value is shifted by the rewards, and keeps its probability.
    next_probs = logits.softmax(dim=-1).mean(dim=0)
    bin_values = critics.from_bin_scale(critics.centres).expand_as(next_probs)
    bin_discounts = discounts[..., None].expand_as(next_probs)
    returns = td_targets(batch.reward, batch.valid, bin_values.flatten(2), bin_discounts.flatten(2), args.n_step)
    # With no rewards and no discount, this picks the state that each return bootstraps from.
    no_reward = torch.zeros_like(batch.reward)
    probs = td_targets(no_reward, batch.valid, next_probs.flatten(2), next_probs.new_ones(1), args.n_step)
    return returns.view_as(next_probs), probs.view_as(next_probs)


def critic_loss(critics: Critics, state: Tensor, batch: Batch, label: Tensor) -> Tensor:
    """The cross-entropy to `label` (batch, steps, discounts, bins), averaged over the critics and the discounts."""
    action = batch.action[:, :, None].expand(-1, -1, len(critics.discounts), -1)
    log_probs = critics(state, action).log_softmax(dim=-1)
    return -(label * log_probs).sum(dim=-1).mean(dim=0).mean(dim=2)


def frozen_values(critics: Critics, state: Tensor, action: Tensor) -> Tensor:
    """Q(s, a), (critics, batch, steps, discounts). Gradients reach the action, but neither the critics nor the state."""
    frozen = {name: weight.detach() for name, weight in critics.named_parameters()}
    return critics.value(torch.func.functional_call(critics, frozen, (state.detach(), action)))


@torch.no_grad()
def has_advantage(critics: Critics, state: Tensor, action: Tensor, policy: SquashedGaussian) -> Tensor:
    """Whether each action is better than the policy's usual ones, (batch, steps, discounts)."""
    fresh_values = []
    for _ in range(ADVANTAGE_SAMPLES):
        fresh_action, _ = policy.sample()
        fresh_values.append(critics.value(critics(state, fresh_action)))
    usual_value = torch.stack(fresh_values).mean(dim=(0, 1))
    return critics.value(critics(state, action)).mean(dim=0) > usual_value


def actor_loss(
    actor: Actor, critics: Critics, state: Tensor, batch: Batch, weights: tuple[float, float], alpha: Tensor
) -> tuple[Tensor, Tensor]:
    """α log π(ã|s) - w₁ (1 - γ) min Q(s, ã) - w₂ [A(s, a) > 0] log π(a|s), for a fresh action ã and the stored one, a.

    `alpha` is (batch,). It also returns log π(ã|s), (batch, steps, discounts), for the temperatures.
    """
    gradient_weight, cloning_weight = weights
    policy = actor(state)
    action, log_prob = policy.sample()
    loss = alpha[:, None, None] * log_prob
    if gradient_weight:  # in rewards per step, so that all discounts count alike
        value = frozen_values(critics, state, action).amin(dim=0)
        loss = loss - gradient_weight * (1 - critics.discounts) * value
    if cloning_weight:
        stored_action = batch.action[:, :, None].expand_as(action)
        is_cloned = has_advantage(critics, state, stored_action, policy)
        loss = loss - torch.where(is_cloned, cloning_weight, 0.0) * policy.log_prob(stored_action)
    return loss.mean(dim=2), log_prob.detach()


@torch.no_grad()
def polyak_update(target: nn.Module, source: nn.Module, rate: float) -> None:
    """target ← (1 - rate) target + rate source, for all weights in one kernel."""
    torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), rate)


class Objective(NamedTuple):
    """A loss to minimise, and figures to log, in the order of LOGGED."""

    loss: Tensor
    figures: list[Tensor]


LOGGED = ["qf_loss", "qf_target", "actor_loss", "entropy"]


class Learner(nn.Module):
    """The networks, their optimiser and the update. As in AMAGO, one loss trains all of them, the sequence model included."""

    def __init__(self, model: Any, num_tasks: int, args: Args, sample: Callable[[], Batch], device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.sample = sample
        self.updates = 0

        self.model = model
        self.actor = Actor(model.state_size, args)
        self.critics = Critics(model.state_size, args)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)  # only two-hot targets use it
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.zeros(num_tasks))  # relative to --alpha
        self.to(device)

        self.is_graphed = uses_cuda_graph(args, device)
        self.graphs: dict[bool, CudaGraphed] = {}  # by whether the update trains the actor
        groups: list[Json] = [
            {"params": [*self.model.parameters(), *self.actor.parameters()]},
            {"params": [*self.critics.parameters()]},
            {"params": [self.log_alpha], "weight_decay": 0},
        ]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=args.weight_decay, fused=True, capturable=self.is_graphed)
        for group in self.optimizer.param_groups:  # a tensor, so that a CUDA graph follows the warm-up
            group["lr"] = torch.zeros((), device=device)

        self.fast_objective = accelerated(self.objective, args, device)  # under --amp and --compile
        # Figures to log stay on the device until the iteration ends, because reading them waits for the GPU.
        self.latest = torch.zeros(len(LOGGED), device=device)

    def update(self) -> None:
        if self.updates == 0:
            self.copy_networks()
        self.updates += 1
        for group, rate in zip(self.optimizer.param_groups, self.learning_rates(), strict=True):
            set_rate(group, rate)

        trains_actor = self.updates % self.args.policy_frequency == 0
        if not self.is_graphed:
            self.gradient_step(trains_actor)
            return
        if trains_actor not in self.graphs:
            self.graphs[trains_actor] = CudaGraphed(functools.partial(self.gradient_step, trains_actor))
        self.graphs[trains_actor]()

    def gradient_step(self, trains_actor: bool) -> None:
        args = self.args
        loss, figures = self.fast_objective(self.sample(), trains_actor)
        self.optimizer.zero_grad()
        loss.backward()
        if args.max_grad_norm:
            policy_group, critic_group, _ = self.optimizer.param_groups
            nn.utils.clip_grad_norm_(policy_group["params"] + critic_group["params"], args.max_grad_norm)
        self.optimizer.step()
        self.latest[: len(figures)] = figures
        if trains_actor:
            polyak_update(self.target_critics, self.critics, args.tau)
            if args.targets == "two-hot":
                polyak_update(self.target_actor, self.actor, args.tau)

    def objective(self, batch: Batch, trains_actor: bool) -> tuple[Tensor, Tensor]:
        """The total loss, and figures to log."""
        states = self.model(batch.tokens, batch.context)  # (batch, steps + 1, state)
        state = states[:, :-1]
        loss, figures = self.critic_objective(state, states[:, 1:], batch)
        if trains_actor:
            actor_part = self.actor_objective(state, batch)
            loss = loss + actor_part.loss
            figures = figures + actor_part.figures
        return loss, torch.stack(figures).detach()

    def critic_objective(self, state: Tensor, next_state: Tensor, batch: Batch) -> Objective:
        with torch.no_grad():
            next_actor = self.target_actor if self.args.targets == "two-hot" else self.actor
            returns, probs = target_returns(next_actor, self.target_critics, next_state, batch, self.args)
            label = self.critics.project(returns, probs)
            acting_target = (returns * probs).sum(dim=-1)[..., -1]
        loss = valid_mean(critic_loss(self.critics, state, batch, label), batch)
        return Objective(CRITIC_WEIGHT * loss, figures=[loss, valid_mean(acting_target, batch)])

    def actor_objective(self, state: Tensor, batch: Batch) -> Objective:
        """As in SAC, a task's temperature rises while its entropy is below the target."""
        args = self.args
        log_alpha = self.log_alpha[batch.task]
        alpha = args.alpha * log_alpha.detach().exp()
        losses, log_prob = actor_loss(self.actor, self.critics, state, batch, ACTOR_WEIGHTS[args.agent_type], alpha)
        loss = valid_mean(losses, batch)
        figures = [loss, -valid_mean(log_prob[..., -1], batch)]
        if args.alpha:
            missing_entropy = log_prob + args.target_entropy
            loss = loss - valid_mean((log_alpha[:, None, None] * missing_entropy).mean(dim=2), batch)
        return Objective(loss, figures)

    def copy_networks(self) -> None:
        """Before the first update, and so after --init-from has replaced the networks."""
        self.target_actor.load_state_dict(self.actor.state_dict())
        self.target_critics.load_state_dict(self.critics.state_dict())

    def learning_rates(self) -> list[float]:
        """Of the sequence model and the actor, of the critics, and of the temperatures."""
        rate = self.args.learning_rate * min(1, self.updates / self.args.warmup_updates)
        return [rate, rate, rate]

    def start_iteration(self, run: "Run") -> None:
        """The place for a schedule that follows the run's progress."""

    def losses(self) -> dict[str, float]:
        """Those of the latest update."""
        metrics = {f"losses/{name}": value for name, value in zip(LOGGED, self.latest.tolist(), strict=True)}
        metrics["losses/alpha"] = self.args.alpha * self.log_alpha.exp().mean().item()
        return metrics

    def get_extra_state(self) -> StateDict:
        """With this, `state_dict` is all that resuming needs."""
        return {"updates": self.updates, "latest": self.latest, "moments": self.optimizer.state_dict()["state"]}

    def set_extra_state(self, state: StateDict) -> None:
        self.updates = state["updates"]
        self.latest.copy_(state["latest"])
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state["moments"]})


# ======== 7. The trained agent ========

RECURRENT_INFO_SIZE = ACTION_DIM + 2  # what Meta-World's recurrent_info_in_obs appends to an observation; it is ignored


class Agent:
    """The policy behind `metaworld.evaluation.MetaLearningAgent`. It holds each action for `action_repeat` calls.

    It samples its actions, or it could not search for the goal. Every trial reads the same endless sequence of noise from
    its start. So scores repeat, and yet no episode of a trial has the noise of another.
    """

    def __init__(self, weights: StateDict, args: Args) -> None:
        self.args = args
        self.task_names = task_names(args)
        self.observation_size = observation_size(args)
        # In float64, an action does not depend on the rest of its batch, so anyone's evaluation repeats ours.
        self.model = make_model(args).double().eval().requires_grad_(False)
        self.actor = Actor(self.model.state_size, args).double().eval().requires_grad_(False)
        self.model.load_state_dict(weights["model"])
        self.actor.load_state_dict(weights["actor"])
        self.noise_stream = np.random.RandomState(0)
        self.noise: list[ndarray] = []  # the sequence, as far as any trial has read it
        self.init()

    def init(self, num_trials: int = 0) -> None:
        """Forgets everything. The next batch of observations begins a trial in each of its rows."""
        self.tokenizer = make_tokenizer(num_trials, self.args)
        self.memory = self.model.blank_memory(num_trials)
        self.num_tokens = np.zeros(num_trials, int)  # in the memory
        self.noise_read = np.zeros(num_trials, int)
        self.steps = np.zeros(num_trials, int)  # of the episode
        self.actions = np.zeros((num_trials, ACTION_DIM), np.float32)  # those that are being held
        self.reward_sum = np.zeros(num_trials)  # since the action began
        self.reward_count = np.zeros(num_trials, int)

    def reset(self, env_mask: ndarray) -> None:
        """These rows begin an episode, and keep their memory."""
        self.check_batch_size(len(env_mask))
        self.steps[np.asarray(env_mask, bool)] = 0

    def adapt_action(self, observations: ndarray) -> tuple[ndarray, dict[str, ndarray]]:
        """Actions (batch, 4) in an episode whose rewards `step` reports."""
        return self.act(observations, is_scored=False), {}

    def eval_action(self, observations: ndarray) -> ndarray:
        """Actions (batch, 4) in a scored episode, which needs no rewards."""
        return self.act(observations, is_scored=True)

    def step(self, timestep: Timestep) -> None:
        """Reports the outcome of the last call's actions."""
        self.reward_sum += timestep.reward
        self.reward_count += 1
        self.reset(np.logical_or(timestep.terminated, timestep.truncated))

    def adapt(self) -> None:
        """Adapting happens as episodes are played, so nothing is left to do."""

    def check_batch_size(self, size: int) -> None:
        if len(self.steps) == 0:
            self.init(size)
        if size != len(self.steps):
            raise ValueError(f"the memory holds {len(self.steps)} trials, not {size}; call init() before a new batch")

    def act(self, observations: ndarray, is_scored: bool) -> ndarray:
        obs = np.asarray(observations, float).reshape(len(observations), -1)
        size = self.observation_size
        if obs.shape[1] not in (size, size + RECURRENT_INFO_SIZE):
            raise ValueError(f"expected rows of {size} numbers, not {np.shape(observations)}; for one row, add an axis")
        self.check_batch_size(len(obs))
        due = np.flatnonzero(self.steps % self.args.action_repeat == 0)
        if len(due):
            state = self.remember(due, obs[due, :size], is_scored)
            self.actions[due] = self.choose(due, state, self.read_noise(due), is_scored).numpy()
        self.steps += 1
        return self.actions.copy()

    def remember(self, trials: ndarray, obs: ndarray, is_scored: bool) -> Tensor:
        """Adds a token to the memory of each of these trials, and returns their states."""
        count = self.reward_count[trials]
        reward = np.where(count > 0, self.reward_sum[trials] / count.clip(min=1), np.nan)
        tokens = self.tokenizer(Percept(trials, obs, self.steps[trials] == 0, self.actions[trials], reward))
        self.reward_sum[trials] = 0
        self.reward_count[trials] = 0

        self.memory = self.model.with_room(self.memory, int(self.num_tokens.max()) + 1)
        rows: Any = slice(None) if len(trials) == len(self.memory) else trials  # a slice spares a copy of the memory
        memory = self.memory[rows]
        state = self.model.step(tokens, memory, torch.from_numpy(self.num_tokens[trials]))
        self.memory[rows] = memory
        self.num_tokens[trials] += 1
        return state

    def choose(self, trials: ndarray, state: Tensor, noise: Tensor, is_scored: bool) -> Tensor:
        return self.actor(state).act(noise)

    def read_noise(self, trials: ndarray) -> Tensor:
        """The next noise of each of these trials, (trials, 4)."""
        places = self.noise_read[trials]
        while len(self.noise) <= places.max():
            self.noise.append(self.draw_noise())
        self.noise_read[trials] += 1
        return torch.from_numpy(np.array([self.noise[place] for place in places]))

    def draw_noise(self) -> ndarray:
        return self.args.eval_noise * self.noise_stream.normal(size=ACTION_DIM)

    def probe(self, history: Tensor, names: Sequence[str]) -> Tensor:
        """The actions on made-up observations (steps, rows, numbers). They show whether other code loads the same policy."""
        all_actions = []
        for step, obs in enumerate(history.double().numpy(), start=1):
            actions, extras = self.adapt_action(obs)
            reward = 10 * obs[:, min(3, obs.shape[1] - 1)]
            truncated = np.full(len(obs), step == len(history) // 2)
            self.step(Timestep(obs, actions, reward, np.zeros_like(truncated), truncated, extras))
            all_actions.append(actions)
        return torch.tensor(np.array(all_actions))


def make_agent(weights: StateDict, args: Args, mean_actions: bool = False, **options: Any) -> Agent:
    """The policy that is evaluated, from the content of policy.pt. With `mean_actions`, it does not sample."""
    if mean_actions:
        args = args.model_copy(update={"eval_noise": 0.0})
    return aided_agent(weights, args, **options)


# ======== 8. Training loop ========

AVERAGING_RATE = 0.1  # of the moving success rates


class TaskSampler:
    """Gives every task an equal share of the trials and of the batches, and keeps statistics of each."""

    def __init__(self, run: "Run") -> None:
        self.run = run
        self.success = np.zeros(run.num_tasks)  # a moving average, of trials' last episodes
        self.steps = np.zeros(run.num_tasks, int)

    def shares(self) -> ndarray:
        return np.ones(self.run.num_tasks)

    def draw(self) -> ndarray:
        """A task for each environment. Evenly spaced draws keep the shares closely."""
        shares = self.shares()
        places = (np.arange(self.run.num_envs) + self.run.rng.random()) / self.run.num_envs
        return np.searchsorted(shares.cumsum()[:-1] / shares.sum(), places, side="right")

    def record(self, task_ids: ndarray, solved: ndarray, steps: ndarray) -> None:
        np.add.at(self.steps, task_ids, steps)
        for task_id, success in zip(task_ids, solved, strict=True):
            self.success[task_id] += AVERAGING_RATE * (success - self.success[task_id])
        self.run.log({f"steps/{name}": count for name, count in zip(self.run.task_names, self.steps, strict=True)})

    def state(self) -> Tensors:
        """Views of the state, to save from and to resume into."""
        return {"success": torch.from_numpy(self.success), "steps": torch.from_numpy(self.steps)}


class Rollout:
    """An iteration's trials, played in lockstep. One whose episode has ended is idle, and its memory gets nothing."""

    def __init__(self, task_ids: ndarray, learner: Learner, replay: Replay) -> None:
        args = learner.args
        num_trials = len(task_ids)
        self.args = args
        self.learner = learner
        self.replay = replay
        self.trials = replay.blank_trials(num_trials)
        self.trials.task[:] = torch.from_numpy(task_ids)
        self.tokenizer = make_tokenizer(num_trials, args)
        self.memory = learner.model.with_room(learner.model.blank_memory(num_trials), replay.length)

        self.turn = 0  # of the lockstep
        self.num_actions = np.zeros(num_trials, int)  # that each trial has played
        self.steps = np.zeros(num_trials, int)  # likewise
        self.last_action = np.zeros((num_trials, ACTION_DIM), np.float32)
        self.last_reward = np.zeros(num_trials)  # NaN if it is hidden

        self.boldness = torch.rand(num_trials, 1)  # each trial's share of --exploration-steps' noise
        self.is_blind = np.zeros(num_trials, bool)  # in the last episode, as in the official protocol's scored ones
        if args.blind_trials and args.k > 1:
            self.is_blind = torch.rand(num_trials).numpy() < args.blind_trials

    def play_episode(self, run: "Run", is_last: bool) -> None:
        """Plays an episode of every trial, and learns while the workers simulate."""
        envs = run.envs
        while envs.steps_left.any():
            is_playing = envs.steps_left > 0
            playing = np.flatnonzero(is_playing)
            steps_before = envs.steps.copy()
            self.observe(playing, envs.obs[playing], is_first=envs.steps[playing] == 0)
            action = self.explore(is_playing, envs.env_steps)

            envs.step_async(action)
            if self.replay.count:
                for _ in updates_due(run, self.args.steps_per_update):
                    self.learner.update()
            next_obs, reward = envs.step_wait()

            ends_value = is_last or self.args.value_span == "episode"  # or else it goes on into the next episode
            self.record(playing, action, reward, terminated=envs.terminated & ends_value)
            is_cut = is_playing & envs.terminated  # a token has the mean over the steps that were played, as in evaluation
            reward[is_cut] *= envs.repeats[is_cut] / (envs.steps - steps_before)[is_cut]
            self.reveal(playing, next_obs, reward, is_hidden=self.is_blind & is_last)
            self.turn += 1
        self.steps += envs.steps

    def observe(self, playing: ndarray, obs: ndarray, is_first: ndarray) -> None:
        """Adds a token to each of the trials that are `playing`."""
        tokens = self.tokenizer(Percept(playing, obs, is_first, self.last_action[playing], self.last_reward[playing]))
        self.trials.tokens[playing, self.num_actions[playing]] = tokens.float()
        self.trials.tokens[playing, self.turn] = tokens.float()  # for `explore`; a trial that was idle has not yet got there

    @torch.no_grad()
    def explore(self, is_playing: ndarray, env_steps: int) -> Tensor:
        """Actions (trials, 4), on the CPU."""
        device = self.replay.device
        tokens = self.trials.tokens[:, self.turn]
        num_actions = torch.from_numpy(self.num_actions)
        is_idle = torch.from_numpy(~is_playing)
        idle_memory = self.memory[is_idle]
        state = self.learner.model.step(tokens.to(device), self.memory, num_actions.to(device))
        self.memory[is_idle] = idle_memory

        action = self.learner.actor(state).act(self.draw_noise().to(device)).cpu()
        if self.args.exploration_steps:
            std = self.boldness * self.exploration_std(env_steps)
            action = (action + std * torch.randn_like(action)).clamp(-1, 1)
        return action

    def draw_noise(self) -> Tensor:
        return torch.randn(len(self.memory), ACTION_DIM)

    def exploration_std(self, env_steps: int) -> float:
        """AMAGO's bilevel schedule: the noise falls over training, and within each trial."""
        progress = min(env_steps / self.args.exploration_steps, 1)
        at_start = 1 - 0.95 * progress
        at_end = 0.8 - 0.79 * progress
        return at_start + (at_end - at_start) * (self.turn / self.replay.length)

    def record(self, playing: ndarray, action: Tensor, reward: ndarray, terminated: ndarray) -> None:
        place = self.num_actions[playing]
        self.trials.action.numpy()[playing, place] = action.numpy()[playing]
        self.trials.reward.numpy()[playing, place] = reward[playing]
        self.trials.terminated.numpy()[playing, place] = terminated[playing]
        self.last_action[playing] = action.numpy()[playing]
        self.num_actions[playing] += 1

    def reveal(self, playing: ndarray, next_obs: ndarray, reward: ndarray, is_hidden: ndarray) -> None:
        """Keeps the rewards for the next tokens. The critics still learn from those that the agent is not shown."""
        self.last_reward[playing] = np.where(is_hidden, np.nan, reward)[playing]

    def finish(self, last_obs: ndarray) -> Trajectories:
        """Adds the true last observations, to bootstrap from."""
        num_trials = len(last_obs)
        self.observe(np.arange(num_trials), last_obs, is_first=np.zeros(num_trials, bool))
        self.trials.unplayed[:] = torch.from_numpy(self.replay.length - self.num_actions)
        return self.trials

    def played_tokens(self) -> Tensor:
        """(count, token)."""
        is_played = np.arange(self.replay.length + 1) <= self.num_actions[:, None]
        return self.trials.tokens[torch.from_numpy(is_played)]


def check_returns(run: "Run", trials: Trajectories, replay: Replay, critics: Critics) -> None:
    """Refuses first trials whose returns leave the critics' bins, which would clamp them. Of later ones, it warns."""
    is_played = torch.arange(replay.length) < replay.length - trials.unplayed[:, None]
    rewards = replay.shape_rewards(trials.reward) * is_played
    discount = critics.discounts.max().item()
    mean_reward = rewards.sum(dim=1) / is_played.sum(dim=1)
    later_value = (mean_reward / (1 - discount))[:, None, None]  # as if each trial went on at its mean reward
    discounts = discount * (1 - trials.terminated[..., None])
    returns = td_targets(rewards, is_played, later_value, discounts, n_step=run.args.episode_length)
    least, most = returns[is_played].aminmax()
    lowest, highest = critics.from_bin_scale(critics.centres[[0, -1]]).tolist()
    if least < lowest - 0.01 or most > highest:
        problem = (
            f"returns run from {least:.3g} to {most:.3g}, but the critics' bins from {lowest:.3g} to {highest:.3g}; "
            f"widen --reward-range, for rewards run from {trials.reward.min():.3g} to {trials.reward.max():.3g}"
        )
        if run.env_steps == 0:
            raise Refusal(problem)
        run.logger.warn(f"warning at step {run.env_steps:,}: {problem}")


def check_room(run: "Run", replay: Replay) -> None:
    """The buffer counts trials. Warns once if early ends make it forget before --buffer-size steps have been played."""
    begins_to_forget = replay.count <= replay.capacity < replay.count + run.num_envs
    steps = run.envs.env_steps
    if begins_to_forget and steps <= run.args.buffer_size:
        needed = math.ceil(run.args.buffer_size / steps * (replay.count + run.num_envs)) * run.round_steps // run.num_envs
        remedy = f"to hold {run.args.buffer_size:,} steps, train with --buffer-size {needed}, or lower --episode-length"
        run.logger.warn(f"warning: the replay buffer is full after {steps:,} steps, because episodes end early; {remedy}")


def train(args: Args, on_evaluation: Callable[[Json], object] | None = None) -> Json:
    """Trains or resumes one run, and returns the content of its result.json. `on_evaluation` gets each evaluation."""
    args = settle(args)
    with Run(args, on_evaluation, episodes_per_round=args.k, learns_while_playing=True) as run:
        if args.buffer_size < run.round_steps:
            raise Refusal(f"--buffer-size must hold one iteration's trials: raise it to {run.round_steps} or more")

        # For the textbook algorithm, write Replay for AidedReplay, Learner for AidedLearner, TaskSampler for FocusedSampler,
        # Rollout for AidedRollout, Tokenizer for AidedTokenizer (in `make_tokenizer`) and Agent for aided_agent (in
        # `make_agent`), and delete section 9. Then train with --preset plain or reference, which ask for no aid.
        replay = AidedReplay(args, run.device)
        learner = AidedLearner(make_model(args), run.num_tasks, args, replay.sample, run.device)
        tasks = FocusedSampler(run)
        check_model(args)
        run.keep(learner=learner, statistics=tasks.state() | replay.scaler.state(), replay=ReplayFiles(replay))
        by_task = {"log_alpha": learner.log_alpha, "success": tasks.state()["success"], **replay.scaler.state()}  # to inherit

        # `rounds` evaluates, logs and saves between iterations.
        for envs in run.rounds(model=learner.model, actor=learner.actor, critics=learner.critics, tasks=by_task):
            task_ids = tasks.draw()
            if replay.count:
                replay.plan(tasks.shares())
            learner.start_iteration(run)

            rollout = AidedRollout(task_ids, learner, replay)
            for episode in range(1, args.k + 1):
                run.start_episodes(task_ids, same_goals=episode > 1)
                rollout.play_episode(run, is_last=episode == args.k)
                run.log({f"charts/success_episode_{episode}": envs.solved.mean()})
            trials = rollout.finish(envs.obs)

            check_returns(run, trials, replay, learner.critics)
            check_room(run, replay)
            learner.model.track(rollout.played_tokens().to(run.device))
            tasks.record(task_ids, envs.solved, rollout.steps)
            if learner.updates:
                run.log(learner.losses())
            replay.store(trials)  # last, because a signal until now saves the state from before this iteration
    print_splits(run.result)
    return run.result


# ======== 9. Aids. They are hand-made, and no part of RL² or of AMAGO. docs/rl2.md describes each. ========

# Aids in the tokens

POSE = 7  # the hand's position, the gripper's opening and the object's position open an observation
POSE_IN_METRES = np.array([1, 1, 1, 0.1, 1, 1, 1])  # the gripper opens by 10 cm
POSE_IN_CENTIMETRES = 100 * POSE_IN_METRES
FAINTEST_REWARD = 1e-4  # that the logarithm tells from 0
SLOPE_DECAY = 0.85  # per action, of a move's weight in the regression
SLOPE_RIDGE = 0.05

HISTORY = np.dtype(  # what a trial's earlier tokens leave for the next
    [
        ("log_reward", float),  # the last one
        ("was_rewarded", bool),  # whether that was given, and in the same episode as its token
        ("pose", float, POSE),  # the last one; from here on, for --summary
        ("best_log_reward", float),
        ("best_pose", float, POSE),
        ("move_by_move", float, (POSE, POSE)),  # the regression's sums
        ("move_by_gain", float, POSE),
    ]
)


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


# --- end ---


class AidedTokenizer(Tokenizer):
    """With --features relative, adds the reward's logarithm and the gain in that. Also adds --summary."""

    def __init__(self, num_trials: int, args: Args) -> None:
        super().__init__(num_trials, args)
        self.history = np.zeros(num_trials, HISTORY)
        if args.features == "relative":
            self.reward_column = 1  # far from the goal, only logarithms differ

    def columns(self, percept: Percept, is_blind: ndarray) -> list[ndarray]:
        args = self.args
        history = self.history[percept.trials]
        is_rewarded = ~percept.is_first & ~is_blind
        log_reward = np.log1p((percept.reward - args.reward_range[0]).clip(min=0) / FAINTEST_REWARD)
        gain = np.where(history["was_rewarded"] & is_rewarded, log_reward - history["log_reward"], 0)

        added = []  # each factor brings a column to about 1
        if args.features == "relative":
            percept = percept._replace(reward=percept.reward / 5)
            added += [log_reward / 3 - 2, np.arcsinh(100 * gain) / 2]
        if args.summary:
            added += self.summary(history, percept, log_reward, gain)
            if not args.show_goal:  # the best guess at it
                percept.obs[:, GOAL] = history["best_pose"][:, ITEM]

        history["log_reward"] = log_reward
        history["was_rewarded"] = is_rewarded
        self.history[percept.trials] = history
        return super().columns(percept, is_blind) + added

    def summary(self, history: ndarray, percept: Percept, log_reward: ndarray, gain: ndarray) -> list[ndarray]:
        """The reward's slope, the way to the best pose, and the best reward. It updates `history`."""
        pose_now = percept.obs[:, :POSE]
        step_back = percept.obs[:, PREVIOUS_FRAME][:, :POSE] - pose_now
        pose = pose_now + (self.args.action_repeat - 1) / 2 * step_back  # halfway through the last action

        is_better = ~percept.is_first & (log_reward > history["best_log_reward"])
        is_best_pose = is_better | (history["best_log_reward"] == 0)
        history["best_pose"][is_best_pose] = pose[is_best_pose]
        history["best_log_reward"][is_better] = log_reward[is_better]
        slope = reward_slope(history, pose, gain, percept.is_first)
        return [
            np.arcsinh(100 * slope) / 2,
            np.arcsinh(40 * (history["best_pose"] - pose_now)),
            np.arcsinh(20 * (history["best_log_reward"] - log_reward)) / 2,
            history["best_log_reward"] / 3 - 2,
        ]


def reward_slope(history: ndarray, pose: ndarray, gain: ndarray, is_first: ndarray) -> ndarray:
    """The log reward's slope along the pose, (trials, 7), by ridge regression over the last moves. It updates `history`."""
    move = (pose - history["pose"]) * POSE_IN_CENTIMETRES
    move[is_first | ~history["was_rewarded"]] = 0
    decay = np.where(is_first, 0, SLOPE_DECAY)[:, None]
    history["move_by_move"] = decay[..., None] * history["move_by_move"] + move[:, :, None] * move[:, None]
    history["move_by_gain"] = decay * history["move_by_gain"] + move * gain.clip(-0.5, 0.5)[:, None]
    history["pose"] = pose
    regularised = history["move_by_move"] + SLOPE_RIDGE * np.eye(POSE)
    return np.linalg.solve(regularised, history["move_by_gain"][..., None])[..., 0]


# Aids in training


class FocusedSampler(TaskSampler):
    """Adds --focus: tasks that still fail get more trials and more windows."""

    def shares(self) -> ndarray:
        return 1 + self.run.args.focus * (1 - self.success)


def magnified(reward: Tensor, args: Args) -> Tensor:
    """--log-rewards magnifies the faint rewards that come before a grasp. It keeps 0 and the highest reward."""
    lowest, highest = args.reward_range
    log_reward = (100 * reward.clamp(min=0)).log1p() * (highest / math.log1p(100 * highest))
    return reward.lerp(log_reward + reward.clamp(lowest, 0), args.log_rewards)


class AidedReplay(Replay):
    """Adds --log-rewards, and room for the targets of hindsight."""

    def __init__(self, args: Args, device: torch.device) -> None:
        if args.summary:  # checked here, which is once and before any token is made
            require_layout(args, "--summary", remedy="leave it out")
        super().__init__(args, device)

    def shape_rewards(self, reward: Tensor) -> Tensor:
        return magnified(super().shape_rewards(reward), self.args)

    def blank_trials(self, count: int) -> Trajectories:
        trials = super().blank_trials(count)
        if not self.args.hindsight_weight:
            return trials
        return trials._replace(to_best=torch.zeros(count, self.length, POSE))


Noise = TypeVar("Noise", ndarray, Tensor)


def correlated(previous: Noise, fresh: Noise, args: Args) -> Noise:
    """--noise-correlation. Independent noise would cancel itself, and leave the hand where it was."""
    return args.noise_correlation * previous + math.sqrt(1 - args.noise_correlation**2) * fresh


def pose_of(obs: ndarray) -> ndarray:
    """(trials, 7), in metres. A shorter observation is padded with zeros."""
    pose = np.zeros((len(obs), POSE))
    pose[:, : obs.shape[1]] = obs[:, :POSE]
    return pose * POSE_IN_METRES


class AidedRollout(Rollout):
    """Adds --noise-correlation, and the targets of hindsight: the way from each pose to the one at the best reward."""

    def __init__(self, task_ids: ndarray, learner: Learner, replay: Replay) -> None:
        num_trials = len(task_ids)
        self.noise = torch.randn(num_trials, ACTION_DIM)
        super().__init__(task_ids, learner, replay)
        self.best_reward = np.full(num_trials, -np.inf)
        self.best_pose = np.zeros((num_trials, POSE))
        # At each token:
        self.poses = np.zeros((num_trials, replay.length + 1, POSE))
        self.best_poses_so_far = np.zeros_like(self.poses)

    def draw_noise(self) -> Tensor:
        self.noise = correlated(self.noise, super().draw_noise(), self.args)
        return self.noise

    def observe(self, playing: ndarray, obs: ndarray, is_first: ndarray) -> None:
        super().observe(playing, obs, is_first)
        pose = pose_of(obs)
        if self.turn == 0:
            self.best_pose[:] = pose
        place = self.num_actions[playing]
        self.poses[playing, place] = pose
        self.best_poses_so_far[playing, place] = self.best_pose[playing]

    def reveal(self, playing: ndarray, next_obs: ndarray, reward: ndarray, is_hidden: ndarray) -> None:
        super().reveal(playing, next_obs, reward, is_hidden)
        is_better = reward > self.best_reward
        if self.args.hindsight_span == "past":  # the agent could not recall a reward that it was not shown
            is_better &= ~is_hidden
        improved = playing[is_better[playing]]
        self.best_reward[improved] = reward[improved]
        self.best_pose[improved] = pose_of(next_obs[improved])

    def finish(self, last_obs: ndarray) -> Trajectories:
        trials = super().finish(last_obs)
        if not self.args.hindsight_weight:
            return trials
        if self.args.hindsight_span == "trial":
            to_best = self.best_pose[:, None] - self.poses
        else:
            to_best = self.best_poses_so_far - self.poses
        return trials._replace(to_best=torch.from_numpy(to_best[:, :-1]).float())


def hindsight_loss(guess: Tensor, batch: Batch) -> Tensor:
    """The error of a `guess` at `batch.to_best` (batch, steps, 7). Guessing well takes both inference and recall."""
    assert batch.to_best is not None
    target = (40 * batch.to_best).asinh()  # the last centimetres matter most
    return F.smooth_l1_loss(guess.float(), target, reduction="none").mean(dim=-1)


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


class Policy(nn.Module):
    """A sequence model and its actor."""

    def __init__(self, model: SequenceModel, actor: Actor) -> None:
        super().__init__()
        self.model = model
        self.actor = actor

    def forward(self, batch: Batch) -> SquashedGaussian:
        return self.actor(self.model(batch.tokens, batch.context)[:, :-1])


class AidedLearner(Learner):
    """Adds --hindsight-weight, and the schedule of a warm start.

    Critics that have seen only the parent's actions cannot yet judge others. So after --init-from the policy first stays
    frozen, then thaws, and meanwhile a fading penalty keeps its actions near the parent's on the parent's tasks.
    """

    def __init__(self, model: Any, num_tasks: int, args: Args, sample: Callable[[], Batch], device: torch.device) -> None:
        super().__init__(model, num_tasks, args, sample, device)
        self.hindsight: nn.Linear | None = None
        if args.hindsight_weight:
            self.hindsight = nn.Linear(args.memory_size, POSE).to(device)
            _, critic_group, _ = self.optimizer.param_groups
            critic_group["params"] += list(self.hindsight.parameters())

        self.parent: Policy | None = None
        if args.init_from:
            self.parent = copy.deepcopy(Policy(self.model, self.actor)).requires_grad_(False)
        self.thawed = 1.0  # the policy's share of the learning rate
        self.anchor_weights = torch.zeros(num_tasks, device=device)  # of each task's penalty

    def critic_objective(self, state: Tensor, next_state: Tensor, batch: Batch) -> Objective:
        loss, figures = super().critic_objective(state, next_state, batch)
        if self.hindsight is not None:
            guess = self.hindsight(state[..., : self.args.memory_size])
            loss = loss + self.args.hindsight_weight * valid_mean(hindsight_loss(guess, batch), batch)
        return Objective(loss, figures)

    def actor_objective(self, state: Tensor, batch: Batch) -> Objective:
        if self.parent is None:
            return super().actor_objective(state, batch)
        drift = self.actor(state).mean.tanh() - self.parent(batch).mean.tanh()  # (batch, steps, discounts, 4)
        penalty = (self.anchor_weights[batch.task, None, None] * drift.square().sum(dim=3)).mean(dim=2)
        loss, figures = super().actor_objective(state, batch)
        return Objective(loss + valid_mean(penalty, batch), figures)

    def copy_networks(self) -> None:
        super().copy_networks()
        if self.parent is not None:
            self.parent.load_state_dict(Policy(self.model, self.actor).state_dict())

    def learning_rates(self) -> list[float]:
        policy_rate, critic_rate, alpha_rate = super().learning_rates()
        return [self.thawed * policy_rate, critic_rate, self.thawed * alpha_rate]

    def start_iteration(self, run: "Run") -> None:
        schedule = warm_start_schedule(run, filling_steps=0)
        self.thawed = schedule.thawed
        self.anchor_weights.copy_(schedule.anchor_weights)


# Aids of the trained agent. Training uses none of them.


class Retries:
    """After a poor episode, shifts the sequence model's output for a whole episode, and so changes what the agent tries."""

    def __init__(self, num_trials: int, args: Args) -> None:
        self.args = args
        self.episodes = np.zeros(num_trials, int)  # that have ended
        # Of this episode, and of the best one so far. Rewards are shares of --reward-range.
        self.shift = np.zeros((num_trials, args.memory_size))
        self.peak = np.zeros(num_trials)
        self.total = np.zeros(num_trials)
        self.best_shift = np.zeros_like(self.shift)
        self.best_peak = np.zeros(num_trials)
        self.best_score = np.full(num_trials, -np.inf)  # the average of its peak and its mean

    def start_episodes(self, is_starting: ndarray) -> None:
        self.peak[is_starting] = 0
        self.total[is_starting] = 0

    def add(self, reward: ndarray) -> None:
        lowest, highest = self.args.reward_range
        share = ((bounded(reward, self.args) - lowest) / (highest - lowest)).clip(0, 1)
        self.total += share
        self.peak = np.maximum(self.peak, share)

    def end_episode(self, trial: int, steps: int) -> None:
        """Chooses the next shift: the lower the best episode's peak, the more of it is new noise."""
        score = (self.peak[trial] + self.total[trial] / max(steps, 1)) / 2
        if score > self.best_score[trial]:
            self.best_score[trial] = score
            self.best_peak[trial] = self.peak[trial]
            self.best_shift[trial] = self.shift[trial]
        self.episodes[trial] += 1
        if not self.args.hide_rl2s:  # or rewards would reach the agent by this way
            stream = np.random.RandomState(self.episodes[trial])
            fresh = self.args.retry_noise * stream.normal(size=self.args.memory_size)
            kept = self.best_peak[trial]
            self.shift[trial] = kept * self.best_shift[trial] + (1 - kept) * fresh


class AidedAgent(Agent):
    """Adds --noise-correlation and --retry-noise."""

    def init(self, num_trials: int = 0) -> None:
        super().init(num_trials)
        self.retries = Retries(num_trials, self.args)

    def reset(self, env_mask: ndarray) -> None:
        super().reset(env_mask)
        self.retries.start_episodes(np.asarray(env_mask, bool))

    def step(self, timestep: Timestep) -> None:
        self.retries.add(np.asarray(timestep.reward))
        has_ended = np.logical_or(timestep.terminated, timestep.truncated)
        for trial in np.flatnonzero(has_ended).tolist():
            self.retries.end_episode(trial, int(self.steps[trial]))
        super().step(timestep)

    def shifts(self, trials: ndarray, is_scored: bool) -> Tensor:
        """To add to the states. A scored episode tries nothing new."""
        shifts = self.retries.best_shift if is_scored else self.retries.shift
        return F.pad(torch.from_numpy(shifts[trials]), (0, self.model.input_size))

    def choose(self, trials: ndarray, state: Tensor, noise: Tensor, is_scored: bool) -> Tensor:
        return super().choose(trials, state + self.shifts(trials, is_scored), noise, is_scored)

    def draw_noise(self) -> ndarray:
        fresh = super().draw_noise()
        if not self.noise:
            return fresh
        return correlated(self.noise[-1], fresh, self.args)


# The fine-tuning agent, for load_agent(finetune=True). An episode with rewards is a rehearsal for the scored ones.

FINETUNE_SETTINGS = {"batch_size": 64, "max_seq_len": 4, "tau": 0.1, "warmup_updates": 20, "compile": False, "amp": False}
GOOD_ENOUGH = 0.85  # an episode whose mean and peak rewards average this share of their range ends the updates
PEAK_WEIGHT = 9  # of a rehearsal's peak reward against its mean, since success at any step counts
NEAR_PEAK = 0.9  # of a rehearsal's largest gain in reward


class Choice(NamedTuple):
    """With a state, it decides an action."""

    actor: Actor
    shift: Tensor
    noise: Tensor


@dataclasses.dataclass
class Move:
    """An action of a rehearsal. Its outcome is filled in when the next one is due."""

    obs: ndarray  # without the goal
    state: Tensor
    choice: Choice
    action: Tensor
    reward: float = 0.0
    terminated: bool = False


class Rehearsal(NamedTuple):
    """An episode with rewards: the agent's memory when it began, and its moves."""

    memory: Tensor
    history: np.void
    num_tokens: int
    moves: list[Move]

    def rewards(self) -> ndarray:
        return np.array([move.reward for move in self.moves])


class SavedStates(nn.Module):
    """Stands in for a sequence model that is frozen, so that batches may hold its states in place of tokens."""

    def __init__(self, state_size: int) -> None:
        super().__init__()
        self.state_size = state_size

    def forward(self, states: Tensor, context: None) -> Tensor:
        return states


class Transitions(NamedTuple):
    """The moves of all rehearsals in a row. Each field has a first axis of moves."""

    state: Tensor
    action: Tensor
    reward: Tensor
    terminated: Tensor
    valid: Tensor


class Finetuner:
    """One trial's own actor, critics and rehearsals."""

    def __init__(self, state_size: int, weights: StateDict, args: Args) -> None:
        self.args = args.model_copy(update=FINETUNE_SETTINGS)
        with torch.random.fork_rng(devices=[]):
            self.learner = Learner(SavedStates(state_size), 1, self.args, self.sample, torch.device("cpu"))
        self.learner.actor.load_state_dict(weights["actor"])
        self.learner.critics.load_state_dict(weights["critics"])
        self.scaler = RewardScaler(1, self.args, torch.device("cpu"))  # the task is unknown, so its rehearsals set the scale
        self.actor = self.copy_actor()  # the one that acts; moves keep theirs, while the learner's changes
        self.rehearsals: list[Rehearsal] = []
        self.transitions: Transitions | None = None
        self.route: list[Move] = []  # the moves whose choices this episode takes over
        self.obs = np.zeros(0)  # the latest

    def copy_actor(self) -> Actor:
        return copy.deepcopy(self.learner.actor).requires_grad_(False)

    def learn(self) -> None:
        self.transitions = self.gather_transitions()
        self.track_returns(self.transitions)
        with torch.random.fork_rng(devices=[]), torch.enable_grad():  # no trial depends on another, or on the caller
            torch.default_generator.manual_seed(self.learner.updates)
            for _ in range(self.args.finetune_updates):
                self.learner.update()
        self.actor = self.copy_actor()

    def gather_transitions(self) -> Transitions:
        moves = []
        valid = []
        for rehearsal in self.rehearsals:
            moves += rehearsal.moves
            valid += [True] * (len(rehearsal.moves) - 1)
            valid.append(rehearsal.moves[-1].terminated)  # it has no next state to bootstrap from
        reward = torch.tensor([move.reward for move in moves], dtype=torch.float32)
        return Transitions(
            state=torch.stack([move.state for move in moves]).float(),
            action=torch.stack([move.action for move in moves]).float(),
            reward=magnified(bounded(reward, self.args), self.args),
            terminated=torch.tensor([move.terminated for move in moves], dtype=torch.float32),
            valid=torch.tensor(valid, dtype=torch.float32),
        )

    def track_returns(self, transitions: Transitions) -> None:
        lengths = [len(rehearsal.moves) for rehearsal in self.rehearsals]
        rewards = nn.utils.rnn.pad_sequence(list(transitions.reward.split(lengths)), batch_first=True)
        terminated = torch.tensor([float(rehearsal.moves[-1].terminated) for rehearsal in self.rehearsals])
        self.scaler.track(rewards, torch.tensor(lengths), terminated, task=torch.zeros(len(lengths), dtype=torch.long))

    def sample(self) -> Batch:
        stored = self.transitions
        assert stored is not None
        start = torch.randint(len(stored.state), (self.args.batch_size, 1))
        index = (start + torch.arange(self.args.max_seq_len + 1)).clamp(max=len(stored.state) - 1)
        action_index = index[:, :-1]
        task = torch.zeros_like(start[:, 0])
        return Batch(
            tokens=stored.state[index],
            action=stored.action[action_index],
            reward=self.scaler.scaled(stored.reward[action_index], task),
            terminated=stored.terminated[action_index],
            valid=stored.valid[action_index],
            task=task,
        )

    def best_rehearsal(self) -> Rehearsal:
        scores = [PEAK_WEIGHT * rehearsal.rewards().max() + rehearsal.rewards().mean() for rehearsal in self.rehearsals]
        return self.rehearsals[np.argmax(scores)]

    def plan_route(self, best: Rehearsal, is_scored: bool) -> list[Move]:
        """A scored episode follows the best rehearsal. Every second rehearsal follows it nearly to its peak, and explores."""
        if is_scored:
            return best.moves
        if len(self.rehearsals) % 2 == 1:
            return []
        gains = best.rewards() - best.moves[0].reward
        near_peak = int(np.argmax(gains >= NEAR_PEAK * gains.max()))
        return best.moves[: min(near_peak, len(gains) // 2)]

    def reward_on_route(self) -> float:
        """The reward that came with the route's observation that is nearest to the latest one."""
        later_obs = np.array([move.obs for move in self.route[1:]])
        nearest = np.abs(later_obs - self.obs).sum(axis=1).argmin()
        return self.route[nearest].reward


class FinetuningAgent(AidedAgent):
    """Also learns from each trial's own rehearsals, and returns to the best of them."""

    tokenizer: AidedTokenizer

    def __init__(self, weights: StateDict, args: Args) -> None:
        if "critics" not in weights:
            raise Refusal("fine-tuning needs the critics, which this policy.pt lacks; use a run that has them, or train one")
        self.weights = weights
        super().__init__(weights, args)

    def init(self, num_trials: int = 0) -> None:
        super().init(num_trials)
        self.tuners = [Finetuner(self.model.state_size, self.weights, self.args) for _ in range(num_trials)]
        self.terminated = np.zeros(num_trials, bool)  # at the latest step

    def step(self, timestep: Timestep) -> None:
        self.terminated = np.array(timestep.terminated)
        super().step(timestep)

    def remember(self, trials: ndarray, obs: ndarray, is_scored: bool) -> Tensor:
        for trial, trial_obs in zip(trials.tolist(), obs, strict=True):
            tuner = self.tuners[trial]
            tuner.obs = trial_obs[: GOAL.start]
            if self.reward_count[trial] and tuner.rehearsals:
                self.complete_move(trial, tuner.rehearsals[-1].moves[-1])
            if self.steps[trial] == 0:
                self.begin_episode(trial, is_scored)
            elif is_scored and len(tuner.route) > 1:  # no reward is given, so the token gets a remembered one
                self.reward_sum[trial] = tuner.reward_on_route()
                self.reward_count[trial] = 1
        return super().remember(trials, obs, is_scored)

    def complete_move(self, trial: int, move: Move) -> None:
        """As in training, the steps that a termination cuts off earn 0."""
        move.terminated = bool(self.terminated[trial])
        steps = self.args.action_repeat if move.terminated else self.reward_count[trial]
        move.reward = self.reward_sum[trial] / steps

    def begin_episode(self, trial: int, is_scored: bool) -> None:
        tuner = self.tuners[trial]
        if tuner.rehearsals:
            best = tuner.best_rehearsal()
            tuner.route = tuner.plan_route(best, is_scored)
            if tuner.route:  # it starts from the memory with which the best began
                self.memory[trial, : len(best.memory)] = best.memory
                self.tokenizer.history[trial] = best.history
                self.num_tokens[trial] = best.num_tokens
            if not is_scored and self.retries.best_score[trial] < GOOD_ENOUGH:
                tuner.learn()
        if not is_scored:
            memory = self.memory[trial].clone()
            history = self.tokenizer.history[trial].copy()
            tuner.rehearsals.append(Rehearsal(memory, history, int(self.num_tokens[trial]), moves=[]))
        self.actions[trial] = 0  # so that the first token does not depend on the episode before
        self.reward_sum[trial] = 0
        self.reward_count[trial] = 0

    def choose(self, trials: ndarray, state: Tensor, noise: Tensor, is_scored: bool) -> Tensor:
        shifts = self.shifts(trials, is_scored)
        actions = []
        for row, trial in enumerate(trials.tolist()):
            tuner = self.tuners[trial]
            move_index = self.steps[trial] // self.args.action_repeat
            if move_index < len(tuner.route):
                choice = tuner.route[move_index].choice
            else:
                choice = Choice(tuner.actor, shifts[row], noise[row])
            action = choice.actor((state[row] + choice.shift).float()).act(choice.noise)
            actions.append(action)
            if not is_scored:
                tuner.rehearsals[-1].moves.append(Move(tuner.obs, state[row], choice, action))
        return torch.stack(actions)


def aided_agent(weights: StateDict, args: Args, finetune: bool = False, **settings: Any) -> Agent:
    """`settings` replace the run's own, as `finetune_updates=0` does."""
    args = Args(**{**dict(args), **settings})
    if finetune:
        return FinetuningAgent(weights, args)
    return AidedAgent(weights, args)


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

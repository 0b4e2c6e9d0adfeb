"""RL² with a transformer on Meta-World, in one file. Documentation: docs/rl2.md.

    python cleanmeta/rl2_transformer_ml.py --benchmark ml10
    python cleanmeta/rl2_transformer_ml.py --benchmark ml45 --preset reference --device cuda --compile --amp

The agent sees no task label and no goal. It plays a trial of k episodes on one goal, and infers the task from its own
observations, actions and rewards. An actor and critics share one transformer, and learn off-policy. Training goes in
rounds, each of which plays one trial in every environment. All that shapes learning comes first, and ends with `train`.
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
from metaworld.evaluation import Timestep
from metaworld.sawyer_xyz_env import SawyerXYZEnv
from numpy import ndarray
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

__all__ = ["Args", "actor_loss", "critic_loss", "load_agent", "main", "make_env", "parse_args", "train", "training_env"]
__all__ += ["NETWORK_SETTINGS", "OFFICIAL", "SUITES", "TEST_SUITES", "evaluate", "hindsight_loss", "td_targets"]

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
    """RL² on Meta-World. Steps are summed over all environments. The defaults are those of `--preset fast` on ML10."""

    benchmark: Text = "ml10"  # ml1, ml10, ml25, ml45, or the name of one task
    test_tasks: Annotated[tuple[Text, ...], Field(max_length=64)] = ()  # held-out tasks, in place of the benchmark's
    preset: Literal["fast", "plain", "reference"] = "fast"  # tuned for a CPU; with no hand-made aids; or AMAGO-2
    total_timesteps: Count = 4_000_000  # the budget, rounded up to whole rounds; raising it extends a finished run
    episode_length: Horizon = 150  # steps in a training episode
    envs_per_task: Many = 2  # a round has this many trials for each task, on average
    eval_every: CountOrZero = 500_000  # steps between evaluations; 0 for none but the final one
    eval_goals: GoalCount = 2  # goals per task in those evaluations
    protocol: Literal["trial", "official"] = "trial"  # score the last of k episodes, or 3 without rewards after 10 with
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
    k: Few = 3  # episodes in a trial
    features: Literal["relative", "raw"] = "relative"  # relative positions and movements, or standardised observations
    blind_trials: Fraction = 0.75  # the share of training trials whose last episode hides its rewards from the agent
    summary: bool = False  # add a hand-made memory to each token: the pose at the best reward, and the reward's slope
    hide_rl2s: bool = False  # hide the previous action and reward from the agent
    show_goal: bool = False  # show the goal to the agent, which makes the score an upper bound
    action_repeat: Horizon = 3  # steps for which each action is held
    noise_correlation: Fraction = 0.5  # correlation between the exploration noise of consecutive actions
    eval_noise: Fraction = 1.0  # the share of the policy's noise that it keeps in evaluation
    exploration_steps: CountOrZero = 0  # steps over which AMAGO's extra action noise is annealed; 0 for no such noise
    focus: NonNegative = 4.0  # a task's share of trials and batches is 1 + focus * its failure rate; 0 for equal shares
    buffer_size: Count = 4_000_000  # steps that the replay buffer holds

    # Networks
    traj_encoder: Literal["transformer", "rnn", "mamba", "ff"] = "transformer"  # the sequence model
    context: Literal["trial", "window"] = "trial"  # the transformer attends to the whole trial, or to --max-seq-len tokens
    max_seq_len: Annotated[Count, Field(le=32_000)] = 4  # actions in a window, which is one sequence of a batch
    memory_size: Width = 64  # the sequence model's width
    memory_layers: Few = 1  # the sequence model's layers
    attention_heads: Few = 8  # heads in each attention layer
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
    targets: Literal["distribution", "two-hot"] = "distribution"  # learn the return's distribution, or its mean
    log_rewards: Fraction = 0.5  # the share of the reward that is put on a log scale, which magnifies faint rewards
    hindsight_weight: NonNegative = 3.0  # the weight of the auxiliary loss for predicting the pose at the best reward
    hindsight_span: Literal["trial", "past"] = "trial"  # take that reward from the whole trial, or from the trial so far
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
    frozen_rounds: CountOrZero = 5  # with --init-from, rounds for which the actor and the sequence model stay frozen
    anchor_rounds: CountOrZero = 10  # with --init-from, rounds in which the penalty towards the parent's actions halves

    # Adapting, after training
    retry_noise: NonNegative = 0.5  # the std of the noise that is added to the sequence model's output after a poor episode
    finetune_updates: CountOrZero = 100  # gradient steps between two episodes, for load_agent(finetune=True)


METHOD_SETTINGS: list[str] = []  # those that choose among a script's methods; reports name them
NETWORK_SETTINGS = ["features", "summary", "hide_rl2s", "show_goal", "blind_trials", "action_repeat", "traj_encoder"]
NETWORK_SETTINGS += ["max_seq_len", "memory_size", "memory_layers", "attention_heads", "token_layers", "gammas", "actor_width"]
NETWORK_SETTINGS += ["critic_width", "context", "num_critics", "num_bins", "bins", "reward_range"]  # a warm start keeps these


def preset_settings(args: Args, num_tasks: int) -> Record:
    """What a preset changes from the defaults above."""
    no_aids: Record = dict(episode_length=500, features="raw", action_repeat=1, noise_correlation=0.0, focus=0.0)
    no_aids |= dict(log_rewards=0.0, hindsight_weight=0.0, retry_noise=0.0)
    if args.preset == "reference":  # AMAGO-2
        budget = 100_000_000 if num_tasks > 10 else 12_000_000
        settings = no_aids | dict(total_timesteps=budget, exploration_steps=budget, eval_every=24_000 * max(num_tasks, 10))
        settings |= dict(envs_per_task=math.ceil(12 / num_tasks), buffer_size=15_000_000, blind_trials=0.0, n_step=1)
        settings |= dict(context="window", max_seq_len=256, memory_size=256, memory_layers=3, token_layers=(512, 512))
        settings |= dict(actor_width=256, num_critics=4, num_bins=96, bins="log", targets="two-hot", value_span="trial")
        settings |= dict(agent_type="multitask", gammas=(0.1, 0.9, 0.95, 0.97, 0.99, 0.995, 0.999))
        settings |= dict(batch_size=24, steps_per_update=12, policy_frequency=1, tau=0.003)
        return settings | dict(learning_rate=5e-4, warmup_updates=500, weight_decay=1e-3, max_grad_norm=2.0, alpha=0.0)
    if args.preset == "plain":  # the published environment and evaluation, with a learner sized for a CPU
        settings = no_aids | dict(protocol="official", final_eval_goals=10, eval_every=2_500_000, eval_goals=1, k=2)
        settings |= dict(total_timesteps=5_000_000, envs_per_task=math.ceil(20 / num_tasks), bins="log", gammas=(0.98,))
        return settings | dict(attention_heads=2, max_seq_len=8, n_step=4, batch_size=30)
    if num_tasks > 10:
        sizes = dict(actor_width=256, batch_size=80, steps_per_update=50)
        return dict(total_timesteps=7_000_000, envs_per_task=1, eval_every=700_000, eval_goals=1, **sizes)
    if num_tasks == 1:  # with hindsight over the trial, it would memorise the task's 50 goals
        return dict(total_timesteps=400_000, envs_per_task=10, eval_every=100_000, eval_goals=5, hindsight_span="past")
    return dict(envs_per_task=math.ceil(20 / num_tasks))


def make_env(task: str, args: Args) -> gymnasium.Env:
    """The problem: training, evaluation and every tool play this. Wrap it, or return a stock Meta-World environment."""
    return lean_env(task, args.reward_function_version)


def training_env(task: str, args: Args) -> gymnasium.Env:
    """The place for wrappers that only training should see, such as reward shaping or randomised dynamics."""
    return make_env(task, args)


# The features are hand-made, and so part of the method.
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


# Tokens. There is one for each action: what the agent sees before it, and what the action before it was and earned.

POSE = 7  # the hand's position, the gripper's opening and the object's position open an observation
HISTORY = np.dtype(
    [("pose", "f8", POSE), ("log_reward", "f8"), ("comparable", "?"), ("best_pose", "f8", POSE), ("best_log_reward", "f8")]
    + [("move_by_move", "f8", (POSE, POSE)), ("move_by_gain", "f8", POSE)]
)


def bounded(reward: Any, args: Args) -> Any:
    """Rewards of v1 run from about -1 to 20,000, so they go on a log scale to fit --reward-range."""
    if args.reward_function_version != "v1":
        return reward
    scaled = 0.85 * (1 + (reward.asinh() if isinstance(reward, Tensor) else np.arcsinh(reward)))
    return scaled.clip(*args.reward_range)


def summarise(history: ndarray, pose: ndarray, log_reward: ndarray, gain: ndarray, first: ndarray) -> ndarray:
    """Tracks each trial's best pose. Returns the log reward's slope along the pose (rows, 7), by ridge regression."""
    better = ~first & (log_reward > history["best_log_reward"])
    placed = better | (history["best_log_reward"] == 0)
    history["best_pose"][placed] = pose[placed]
    history["best_log_reward"][better] = log_reward[better]
    move = (pose - history["pose"]) * [100, 100, 100, 10, 100, 100, 100]
    move[first | ~history["comparable"]] = 0
    decay = np.where(first, 0, 0.85)[:, None]
    history["move_by_move"] = decay[..., None] * history["move_by_move"] + move[:, :, None] * move[:, None]
    history["move_by_gain"] = decay * history["move_by_gain"] + move * gain.clip(-0.5, 0.5)[:, None]
    history["pose"] = pose
    return np.linalg.solve(history["move_by_move"] + 0.05 * np.eye(POSE), history["move_by_gain"][..., None])[..., 0]


def make_tokens(history: ndarray, obs: ndarray, action: ndarray, reward: ndarray, first: ndarray, args: Args) -> Tensor:
    """(rows, token). `reward` is the mean while `action` was held, or NaN if none was given. `first` marks a reset."""
    blind = np.isnan(reward) & ~first & (args.blind_trials > 0)
    rewarded = ~first & ~blind
    reward = bounded(np.nan_to_num(reward), args)
    if args.hide_rl2s:
        action, reward = np.zeros_like(action), np.zeros_like(reward)
    obs = obs.copy()
    if not args.show_goal and (args.features == "relative" or obs.shape[1] == GOAL.stop):  # else its place is unknown
        obs[:, GOAL] = 0
    log_reward = np.log1p((reward - args.reward_range[0]).clip(0) / 1e-4)  # far from the goal, only logarithms differ
    gain = np.where(history["comparable"] & rewarded, log_reward - history["log_reward"], 0)
    rewards = [reward] if args.features == "raw" else [reward / 5, log_reward / 3 - 2, np.arcsinh(100 * gain) / 2]
    parts = [first, action, *rewards]
    if args.summary:
        if obs.shape[1] < GOAL.stop:
            raise Refusal(f"--summary needs Meta-World's 39 numbers, and the environment gives {obs.shape[1]}; leave it out")
        back = obs[:, PREVIOUS_FRAME][:, :POSE] - obs[:, :POSE]
        pose = obs[:, :POSE] + (args.action_repeat - 1) / 2 * back  # halfway through the last action
        parts += [np.arcsinh(100 * summarise(history, pose, log_reward, gain, first)) / 2]
        parts += [np.arcsinh(40 * (history["best_pose"] - obs[:, :POSE]))]
        parts += [np.arcsinh(20 * (history["best_log_reward"] - log_reward)) / 2, history["best_log_reward"] / 3 - 2]
        if not args.show_goal:  # the best guess at it
            obs[:, GOAL] = history["best_pose"][:, ITEM]
    if args.blind_trials:
        parts += [blind]
    history["log_reward"], history["comparable"] = log_reward, rewarded
    return torch.from_numpy(np.column_stack([extract_features(obs, args.features), *parts]))


def token_size(args: Args) -> int:
    obs, action = np.zeros((1, observation_size(args))), np.zeros((1, ACTION_DIM))
    return make_tokens(np.zeros(1, HISTORY), obs, action, np.zeros(1), np.ones(1, bool), args).shape[1]


# Networks. A layer of the sequence model takes windows (batch, steps, width) to the same shape. Its `step` does the same
# for one token (batch, width), given how many came before it, and updates in place a `memory` that began as zeros.


def mlp(inputs: int, widths: Sequence[int], outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, width in zip([inputs, *widths], widths, strict=False):
        layers += [nn.Linear(fan_in, width), nn.LayerNorm(width), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear([inputs, *widths][-1], outputs))


class FeedForwardLayer(nn.Module):
    memory_shape = (0,)

    def __init__(self, args: Args) -> None:
        super().__init__()
        width = args.memory_size
        self.net = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(True), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.net(x)

    def step(self, x: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        return self(x)


class RecurrentLayer(nn.Module):
    """A GRU. `scan` takes a window and the memory before it, and gives the outputs and the memory after it."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.cell = nn.GRUCell(args.memory_size, args.memory_size)
        self.memory_shape: tuple = (args.memory_size,)

    def scan(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        hidden = [memory]
        for token in x.unbind(1):  # the cell is spelled out, because a GPU's fused one does not compile
            x_reset, x_keep, x_new = F.linear(token, self.cell.weight_ih, self.cell.bias_ih).chunk(3, 1)
            h_reset, h_keep, h_new = F.linear(hidden[-1], self.cell.weight_hh, self.cell.bias_hh).chunk(3, 1)
            new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
            hidden.append(new + (x_keep + h_keep).sigmoid() * (hidden[-1] - new))
        return x + torch.stack(hidden[1:], 1), hidden[-1]

    def forward(self, x: Tensor) -> Tensor:
        return self.scan(x, x.new_zeros(len(x), *self.memory_shape))[0]

    def step(self, x: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        outputs, memory[:] = self.scan(x[:, None], memory)
        return outputs[:, 0]


class MambaLayer(RecurrentLayer):
    """A selective state space model (Gu and Dao, 2023). Each channel remembers its last 3 inputs, and has 16 states."""

    def __init__(self, args: Args) -> None:
        nn.Module.__init__(self)
        width, channels, rank = args.memory_size, 2 * args.memory_size, math.ceil(args.memory_size / 16)
        self.widen = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * channels, bias=False))
        self.convolve = nn.Conv1d(channels, channels, kernel_size=4, groups=channels)
        self.select, self.to_delta = nn.Linear(channels, rank + 2 * 16, bias=False), nn.Linear(rank, channels)
        self.to_delta.bias.data = (10 ** torch.empty(channels).uniform_(-3, -1)).expm1().log()  # Δ starts in (0.001, 0.1)
        self.log_rate = nn.Parameter(torch.arange(1, 17).log().repeat(channels, 1))  # A is -exp of this
        self.skip, self.output = nn.Parameter(torch.ones(channels)), nn.Linear(channels, width, bias=False)
        self.memory_shape = channels, 3 + 16

    def scan(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        inputs, gate = self.widen(x).chunk(2, 2)  # (batch, steps, channels)
        inputs = torch.cat([memory[..., :3], inputs.mT], 2)
        signal = F.silu(self.convolve(inputs)).mT
        low_rank, write, read = self.select(signal).tensor_split([-32, -16], 2)  # the last two are B and C
        delta = F.softplus(self.to_delta(low_rank))
        states = [memory[..., 3:]]  # each (batch, channels, 16)
        for size, added, where in zip(delta.unbind(1), (delta * signal).unbind(1), write.unbind(1), strict=True):
            states.append((-size[..., None] * self.log_rate.exp()).exp() * states[-1] + added[..., None] * where[:, None])
        outputs = torch.einsum("btcn,btn->btc", torch.stack(states[1:], 1), read) + self.skip * signal
        return x + self.output(outputs * F.silu(gate)), torch.cat([inputs[..., -3:], states[-1]], 2)


class AttentionLayer(nn.Module):
    """Attends to the last `max_seq_len` tokens. It knows only their distances, so trials may have any length."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        if args.memory_size % args.attention_heads:
            raise Refusal(f"--memory-size must be a multiple of --attention-heads, which is {args.attention_heads}")
        width, self.heads, self.span = args.memory_size, args.attention_heads, args.max_seq_len
        self.query_key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.output, self.feed_forward = nn.Linear(width, width), FeedForwardLayer(args)
        self.slopes = nn.Buffer(torch.logspace(0, -8, self.heads, base=2)[:, None, None], persistent=False)
        self.memory_shape = self.span, 2, self.heads, width // self.heads  # a ring of keys and values

    def attend(self, x: Tensor, query: Tensor, keys_and_values: Tensor, distance: Tensor) -> Tensor:
        """`distance` is (batch or 1, 1, queries, keys). Each head has its own linear penalty on it, as in ALiBi."""
        bias = (-self.slopes * distance).masked_fill((distance < 0) | (distance >= self.span), -math.inf)
        key, value = keys_and_values.permute(2, 0, 3, 1, 4)  # (batch, heads, keys, size)
        mixed = F.scaled_dot_product_attention(query.transpose(1, 2), key, value, bias.to(query.dtype))
        return self.feed_forward(x + self.output(mixed.transpose(1, 2).flatten(2)))

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[1]
        x = x if x.device.type == "cpu" else F.pad(x, (0, 0, 0, -length % 16))  # a GPU's kernels need an aligned bias
        projected = self.query_key_value(x).unflatten(2, (3, self.heads, -1))  # (batch, steps, 3, heads, size)
        steps = torch.arange(x.shape[1], device=x.device)
        return self.attend(x, projected[:, :, 0], projected[:, :, 1:], (steps[:, None] - steps)[None, None])[:, :length]

    def step(self, x: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        projected = self.query_key_value(x).unflatten(1, (3, self.heads, -1))
        memory[torch.arange(len(x), device=x.device), count % self.span] = projected[:, 1:]
        distance = (count[:, None] - torch.arange(self.span, device=x.device)) % self.span
        distance = distance.masked_fill(distance > count[:, None], -1)  # nothing is there yet
        return self.attend(x[:, None], projected[:, :1], memory, distance[:, None, None])[:, 0]


class SequenceModel(nn.Module):
    """Tokens to states. A state is the last layer's output beside the token itself."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.token_size = token_size(args)
        self.state_size = args.memory_size + self.token_size
        self.standardise = args.features == "raw"
        self.embed, self.norm = mlp(self.token_size, args.token_layers, args.memory_size), nn.LayerNorm(args.memory_size)
        layers = {"transformer": AttentionLayer, "rnn": RecurrentLayer, "mamba": MambaLayer, "ff": FeedForwardLayer}
        layer = TrialAttentionLayer if attends_to_trial(args) else layers[args.traj_encoder]
        self.layers: Any = nn.ModuleList(layer(args) for _ in range(args.memory_layers))
        self.memory_shape = (args.memory_layers, *self.layers[0].memory_shape)  # type: ignore[misc]
        self.moments = nn.Buffer(torch.tensor([[0.0], [1.0], [1.0]]).repeat(1, self.token_size))  # mean, mean square, count

    def with_room(self, memory: Tensor, length: int) -> Tensor:
        """`memory`, or a larger copy of it, fit for trials of `length` tokens."""
        return memory

    def track(self, tokens: Tensor) -> None:
        """Adds new tokens (count, token) to the statistics that standardise raw features."""
        self.moments[2] += len(tokens)
        self.moments[:2].lerp_(torch.stack([tokens.mean(0), tokens.square().mean(0)]), len(tokens) / self.moments[2])

    def scaled(self, tokens: Tensor) -> Tensor:
        if not self.standardise:
            return tokens
        mean, mean_square, _ = self.moments
        std = (mean_square - mean.square()).clamp(min=0).sqrt()
        return (tokens - mean) / std.masked_fill(std <= 0.01, 1)

    def forward(self, tokens: Tensor, *context: Tensor) -> Tensor:
        tokens = self.scaled(tokens)
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, *context)
        return torch.cat([self.norm(x), tokens], -1)

    def step(self, tokens: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        tokens = self.scaled(tokens)
        x = self.embed(tokens)
        for layer, layer_memory in zip(self.layers, memory.unbind(1), strict=True):
            x = layer.step(x, layer_memory, count)
        return torch.cat([self.norm(x), tokens], -1)


def attend(query: Tensor, tokens: Tensor, bias: Tensor) -> Tensor:
    """Mixes `tokens` (batch, keys, token) for each query (batch, steps, heads, token). `bias` is added to the logits."""
    logits = (query.flatten(1, 2) @ tokens.mT).unflatten(1, query.shape[1:3]) + bias  # (batch, steps, heads, keys)
    logits = F.threshold(logits - logits.detach().amax(-1, keepdim=True), -20, -math.inf)  # denormal weights are slow
    return (logits.softmax(-1).flatten(1, 2) @ tokens).view_as(query)


class TrialAttentionLayer(nn.Module):
    """Half the heads look at the last few tokens. The others recall from the whole trial, and favour high rewards."""

    memory_shape = ()  # keys and values are the trial's tokens; their linear maps are folded into `query` and `output`
    recent_tokens = 8

    def __init__(self, args: Args) -> None:
        super().__init__()
        width, heads, size = args.memory_size, args.attention_heads, token_size(args)
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, heads * size))
        for weight in self.query[-1].parameters():
            weight.data.mul_(0.1)
        self.output, self.feed_forward = nn.Linear(heads * size, width), FeedForwardLayer(args)
        self.slopes = nn.Buffer(0.5 ** torch.arange(heads // 2), persistent=False)
        # How much each recalling head favours the reward. They start from broad to nearly an argmax.
        self.log_greed = nn.Parameter(torch.linspace(math.log(10), math.log(300), heads - heads // 2))
        reward_column = count_features(args) + 1 + ACTION_DIM + (1 if args.features == "relative" else 0)
        self.reward_axis = nn.Buffer(torch.eye(size)[reward_column], persistent=False)
        self.flags = nn.Buffer(torch.tensor([count_features(args)] + ([-1] if args.blind_trials else [])), persistent=False)

    def look_back(self, query: Tensor, trial: Tensor, position: Tensor) -> Tensor:
        """Each head has its own linear penalty on distance, as in ALiBi."""
        index = position[:, :1] + torch.arange(1 - self.recent_tokens, position.shape[1], device=trial.device)  # (batch, keys)
        recent = trial[torch.arange(len(trial), device=trial.device)[:, None], index.clamp(0, trial.shape[1] - 1)]
        distance = (position[:, :, None] - index[:, None])[:, :, None]  # (batch, steps, 1, keys)
        hidden = (distance < 0) | (distance >= self.recent_tokens) | (index < 0)[:, None, None]
        return attend(query, recent, (-self.slopes[:, None] * distance).masked_fill(hidden, -math.inf))

    def recall(self, query: Tensor, trial: Tensor, position: Tensor) -> Tensor:
        """Distance plays no part. Tokens that came with no reward count only while there are no others."""
        unrewarded = (trial[..., self.flags] > 0).sum(-1)  # blind, or beside a reset; standardising keeps a set flag above 0
        sharpness = (position + 2).to(trial.dtype).log() / math.log(100)  # so that a longer trial does not blur the softmax
        query = (query + self.log_greed.exp()[:, None] * self.reward_axis) * sharpness[:, :, None, None]
        future = torch.arange(trial.shape[1], device=trial.device) > position[:, :, None]  # (batch, steps, keys)
        return attend(query, trial, torch.where(future, -math.inf, -1e4 * unrewarded[:, None])[:, :, None])

    def forward(self, x: Tensor, trial: Tensor, position: Tensor) -> Tensor:
        size = trial.shape[-1]
        query = self.query(x).unflatten(-1, (-1, size)).to(trial.dtype) / math.sqrt(size)  # (batch, steps, heads, token)
        near, far = query.split([len(self.slopes), len(self.log_greed)], 2)
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):  # bfloat16 cannot tell close rewards apart
            mixed = torch.cat([self.look_back(near, trial, position), self.recall(far, trial, position)], 2)
        return self.feed_forward(x + self.output(mixed.flatten(2)))


class TrialTransformer(SequenceModel):
    """Its context is the trial so far, in learning as in acting. Its memory is the trial's standardised tokens."""

    def __init__(self, args: Args) -> None:
        super().__init__(args)
        self.memory_shape = 0, self.token_size

    def with_room(self, memory: Tensor, length: int) -> Tensor:
        return memory if length <= memory.shape[1] else F.pad(memory, (0, 0, 0, length + 100 - memory.shape[1]))

    def forward(self, tokens: Tensor, trial: Tensor, position: Tensor) -> Tensor:  # type: ignore[override]
        """The window `tokens` stands at `position` (batch, steps) in `trial` (batch, length, token)."""
        return super().forward(tokens, self.scaled(trial), position)

    def step(self, tokens: Tensor, memory: Tensor, count: Tensor) -> Tensor:
        memory[torch.arange(len(tokens), device=tokens.device), count] = self.scaled(tokens)
        return super().forward(tokens[:, None], memory[:, : int(count.max()) + 1], count[:, None])[:, 0]


def attends_to_trial(args: Args) -> bool:
    return args.traj_encoder == "transformer" and args.context == "trial"


def make_model(args: Args) -> SequenceModel:
    return TrialTransformer(args) if attends_to_trial(args) else SequenceModel(args)


def check_model(args: Args) -> None:
    """Refuses a sequence model that would act (`step`) on other states than it learns from (`forward`)."""
    length = 20 if attends_to_trial(args) else min(args.max_seq_len, 256) + 1
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model = make_model(args).double().eval()
        for weight in model.parameters():  # a weight that starts at 0 could hide a difference
            weight.add_(0.02 * torch.randn_like(weight))
        tokens, position = torch.rand(2, length, model.token_size).double(), torch.arange(length).expand(2, -1)
        memory = model.with_room(tokens.new_zeros(2, *model.memory_shape), length)
        stepped = torch.stack([model.step(tokens[:, index], memory, position[:, index]) for index in range(length)], 1)
        if not torch.allclose(stepped, model(tokens, tokens, position) if attends_to_trial(args) else model(tokens)):
            raise Refusal(f"`step` and `forward` of {type(model.layers[0]).__name__} disagree; make them give the same states")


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
    def __init__(self, state_size: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(state_size, [args.actor_width] * 2, len(args.gammas) * 2 * ACTION_DIM)  # a policy for each discount
        for weight in self.net[-1].parameters():  # start with a mean near 0 and a std near 1
            weight.data.mul_(0.1)

    def forward(self, state: Tensor) -> SquashedGaussian:
        mean, raw_std = self.net(state).float().unflatten(-1, (-1, 2 * ACTION_DIM)).chunk(2, -1)
        return SquashedGaussian(mean, 3.5 * (raw_std + 0.5).tanh() - 1.5)  # in (-5, 2)


class Critics(nn.Module):
    def __init__(self, state_size: int, args: Args) -> None:
        super().__init__()
        self.log_bins = args.bins == "log"
        self.discounts = nn.Buffer(torch.tensor(args.gammas) ** args.action_repeat, persistent=False)  # per action
        lowest, highest = (self.to_bin_scale(1.1 * end / (1 - self.discounts.max())).item() for end in args.reward_range)
        self.centres = nn.Buffer(torch.linspace(lowest, highest, args.num_bins), persistent=False)
        inputs = state_size + 1 + ACTION_DIM
        self.nets = nn.ModuleList(mlp(inputs, [args.critic_width] * 2, args.num_bins) for _ in range(args.num_critics))

    def to_bin_scale(self, value: Tensor) -> Tensor:
        return value.sign() * value.abs().log1p() if self.log_bins else value

    def from_bin_scale(self, position: Tensor) -> Tensor:
        return position.sign() * position.abs().expm1() if self.log_bins else position

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """Logits over bins of the value: from (..., state) and (..., discounts, 4) to (critics, ..., discounts, bins)."""
        horizon = (1 / (1 - self.discounts)).log1p()[:, None]
        context = [x.expand(*action.shape[:-1], -1) for x in (state[..., None, :], horizon - horizon.mean())]
        inputs = torch.cat([*context, action], -1)
        return torch.stack([net(inputs) for net in self.nets]).float()

    def value(self, logits: Tensor) -> Tensor:
        return self.from_bin_scale((logits.softmax(-1) * self.centres).sum(-1))

    def project(self, returns: Tensor, probs: Tensor) -> Tensor:
        """Splits the probability of each return between the two bins around it. From (..., returns) to (..., bins)."""
        bins, width = len(self.centres), self.centres[1] - self.centres[0]
        position = ((self.to_bin_scale(returns) - self.centres[0]) / width).clamp(0, bins - 1)
        below = position.long().clamp(0, bins - 2)
        above_probs = probs * (position - below)
        label = probs.new_zeros(*probs.shape[:-1], bins).scatter_add(-1, below, probs - above_probs)
        return label.scatter_add(-1, below + 1, above_probs)


def task_axis(network: str, key: str, args: Args) -> tuple[int, int] | None:
    return (0, 0) if network == "tasks" else None  # for --init-from: the dimension with an entry per task, and its offset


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
    """Windows of trials. A window that a trial's end cuts short is padded on the right."""

    tokens: Tensor  # (batch, steps + 1, token)
    action: Tensor  # (batch, steps, 4)
    reward: Tensor  # (batch, steps) as --log-rewards shapes it
    terminated: Tensor  # (batch, steps) 1 where a value ends, which it does not at a time limit
    valid: Tensor  # (batch, steps) 1 for the transitions to learn from, else 0
    task: Tensor  # (batch,) picks the temperature; no network sees it
    context: tuple = ()  # for --context trial: each window's trial (batch, length, token), and its positions there
    to_best: Any = None  # (batch, steps, 7) from the pose to that at the trial's best reward, for --hindsight-weight


def shaped_reward(reward: Tensor, args: Args) -> Tensor:
    lowest, highest = args.reward_range
    reward = bounded(reward, args)
    log_reward = (100 * reward.clamp(min=0)).log1p() * (highest / math.log1p(100 * highest))  # keeps 0 and the highest
    return reward.lerp(log_reward + reward.clamp(lowest, 0), args.log_rewards)


class Replay(EpisodeStore):
    """Whole trials with their raw rewards. A trial's episodes follow each other with no gap, however early they end."""

    def __init__(self, args: Args, device: torch.device) -> None:
        self.args, self.length = args, args.k * math.ceil(args.episode_length / args.action_repeat)  # in actions
        self.shapes: dict[str, tuple[int, ...]] = {
            "tokens": (self.length + 1, token_size(args)),  # the last one is the trial's true last observation
            "action": (self.length, ACTION_DIM),
            "reward": (self.length,),  # the mean over the steps for which the action was to be held
            "terminated": (self.length,),
            "task": (),
            "unplayed": (),  # the actions that early ends cut off
        }
        self.shapes |= {"to_best": (self.length, POSE)} if args.hindsight_weight else {}
        super().__init__(args.buffer_size // (args.k * args.episode_length), self.shapes, device)
        self.steps, self.first_column = min(args.max_seq_len, self.length), count_features(args)
        self.starts = self.length + self.steps - 1  # windows overhang both ends, so that every step is drawn equally often
        self.cumulative_odds = torch.zeros(self.capacity, dtype=torch.float64, device=device)

    def plan(self, shares: ndarray) -> None:
        """Gives each task its share of the windows, however many trials it has, until the replay next changes."""
        tasks = self.arrays["task"][: self.count].long().cpu()
        sizes = 1 - self.arrays["unplayed"][: self.count].cpu().double() / self.starts
        cumulative = (torch.from_numpy(shares)[tasks] * sizes / tasks.bincount(sizes)[tasks]).cumsum(0)
        self.cumulative_odds.fill_(1)[: len(tasks)] = cumulative / cumulative[-1]

    def sample(self) -> Batch:
        args, arrays, device = self.args, self.arrays, self.cumulative_odds.device
        draws = torch.rand(args.batch_size, 1, dtype=torch.float64, device=device)
        slot = torch.searchsorted(self.cumulative_odds, draws)  # (batch, 1)
        length = self.length - arrays["unplayed"][slot].long()
        end = 1 + torch.randint_like(slot, self.starts * 2**10) % (length + self.steps - 1)
        index = (end - self.steps).clamp(min=0) + torch.arange(self.steps + 1, device=device)  # (batch, steps + 1)
        position, step = index.minimum(length), index[:, :-1].minimum(length - 1)
        tokens, terminated = arrays["tokens"][slot, position], arrays["terminated"][slot, step]
        valid = index[:, :-1] < end.minimum(length)
        if args.value_span == "episode":  # a reset is no state to bootstrap from
            valid &= (tokens[:, 1:, self.first_column] == 0) | (terminated > 0)
        action, reward = arrays["action"][slot, step], shaped_reward(arrays["reward"][slot, step], args)
        context = (arrays["tokens"].index_select(0, slot[:, 0]), position) if attends_to_trial(args) else ()
        to_best = arrays["to_best"][slot, step] if args.hindsight_weight else None
        return Batch(tokens, action, reward, terminated, valid.float(), arrays["task"][slot[:, 0]].long(), context, to_best)


# Losses. Their `state` (batch, steps, state) is the sequence model's output before each action. Each gives one value per
# sample, (batch, steps). To weight tasks, multiply it by weights[batch.task, None].

ACTOR_WEIGHTS = {"gradient": (1.0, 0.0), "agent": (1.0, 0.1), "multitask": (0.0, 1.0)}  # policy gradient, cloning
CRITIC_WEIGHT, ADVANTAGE_SAMPLES = 10.0, 3


def valid_mean(values: Tensor, batch: Batch) -> Tensor:
    return (values * batch.valid).sum() / batch.valid.sum().clamp(min=1)


def td_targets(reward: Tensor, valid: Tensor, next_value: Tensor, discounts: Tensor, n_step: int) -> Tensor:
    """n-step returns (batch, steps, discounts). They bootstrap early where validity ends. A termination's discount is 0."""
    target = reward[..., None] + discounts * next_value
    goes_on = F.pad(valid[:, 1:], (0, 1))[..., None] > 0
    for _ in range(n_step - 1):
        target = reward[..., None] + discounts * torch.where(goes_on, target.roll(-1, 1), next_value)
    return target


def target_returns(actor: Actor, critics: Critics, next_state: Tensor, batch: Batch, args: Args) -> tuple[Tensor, Tensor]:
    """Returns and their probabilities (batch, steps, discounts, returns): one for each bin, or one in all for two-hot."""
    logits = critics(next_state, actor(next_state).sample()[0])  # (critics, batch, steps, discounts, bins)
    discounts = critics.discounts * (1 - batch.terminated[..., None])
    if args.targets == "two-hot":  # of two critics drawn at random; the policy gradient needs their minimum
        pair = critics.value(logits).gather(0, torch.randint(len(logits), (2, *discounts.shape), device=logits.device))
        next_value = pair.mean(0) if args.agent_type == "multitask" else pair.amin(0)
        returns = td_targets(batch.reward, batch.valid, next_value, discounts, args.n_step)[..., None]
        return returns, torch.ones_like(returns)
    probs = logits.softmax(-1).mean(0)
    values = critics.from_bin_scale(critics.centres).expand_as(probs).flatten(2)
    discounts = discounts[..., None].expand_as(probs).flatten(2)
    returns = td_targets(batch.reward, batch.valid, values, discounts, args.n_step)
    # With no rewards and no discount, this picks the state that each return bootstraps from.
    picked = td_targets(torch.zeros_like(batch.reward), batch.valid, probs.flatten(2), probs.new_ones(1), args.n_step)
    return returns.view_as(probs), picked.view_as(probs)


def critic_loss(critics: Critics, state: Tensor, batch: Batch, label: Tensor) -> Tensor:
    """Cross-entropy to the `label`, (batch, steps, discounts, bins)."""
    action = batch.action[:, :, None].expand(-1, -1, len(critics.discounts), -1)
    return -(label * critics(state, action).log_softmax(-1)).sum(-1).mean(0).mean(2)


def actor_loss(actor: Actor, critics: Critics, state: Tensor, batch: Batch, weights: tuple, alpha: Tensor) -> tuple:
    """The policy gradient and filtered cloning by their `weights`, less `alpha` (batch,) times the entropy; and log π."""
    frozen = {name: weight.detach() for name, weight in critics.named_parameters()}

    def values(action: Tensor) -> Tensor:  # no gradient reaches the critics, or the state through them
        return critics.value(torch.func.functional_call(critics, frozen, (state.detach(), action)))

    gradient_weight, cloning_weight = weights
    policy = actor(state)
    action, log_prob = policy.sample()  # (batch, steps, discounts, 4) and (batch, steps, discounts)
    loss = alpha[:, None, None] * log_prob
    if gradient_weight:  # in rewards per step, so that all discounts count alike
        loss = loss - gradient_weight * (1 - critics.discounts) * values(action).amin(0)
    if cloning_weight:
        played = batch.action[:, :, None].expand_as(action)
        with torch.no_grad():
            usual = torch.stack([values(policy.sample()[0]) for _ in range(ADVANTAGE_SAMPLES)]).mean((0, 1))
            weight = torch.where(values(played).mean(0) > usual, cloning_weight, 0.0)
        loss = loss - weight * policy.log_prob(played)
    return loss.mean(2), log_prob.detach()


def hindsight_loss(guess: Tensor, batch: Batch) -> Tensor:
    """The error of a `guess` at `batch.to_best`. Guessing well takes both inference and recall."""
    target = (40 * batch.to_best).asinh()  # the last centimetres matter most
    return F.smooth_l1_loss(guess.float(), target, reduction="none").mean(-1)


class Learner(nn.Module):
    """The networks, their optimiser, and the update."""

    def __init__(self, model: Any, num_tasks: int, args: Args, replay: Any, device: torch.device) -> None:
        super().__init__()
        self.model, self.args, self.replay = model, args, replay
        self.actor, self.critics = Actor(model.state_size, args), Critics(model.state_size, args)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)  # only two-hot targets use it
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.zeros(num_tasks))  # relative to --alpha
        self.hindsight = nn.Linear(args.memory_size, POSE) if args.hindsight_weight else nn.Identity()
        policy = nn.ModuleDict({"model": model, "actor": self.actor})
        self.parent: Any = copy.deepcopy(policy).requires_grad_(False) if args.init_from else None
        self.to(device)
        groups: list[Record] = [{"params": [*policy.parameters()]}]
        groups.append({"params": [*self.critics.parameters(), *self.hindsight.parameters()]})
        self.weights = groups[0]["params"] + groups[1]["params"]
        groups.append({"params": [self.log_alpha], "weight_decay": 0})
        graphed = args.compile and device.type == "cuda"
        self.optimizer = torch.optim.AdamW(groups, weight_decay=args.weight_decay, fused=True, capturable=graphed)
        for group in self.optimizer.param_groups:  # a tensor, so that a CUDA graph follows the warm-up
            group["lr"] = torch.zeros((), device=device)
        self.losses = accelerated(self._losses, args, device)
        steps = [functools.partial(self._update, train_actor) for train_actor in (False, True)]
        self.update_critics, self.update_all = (CudaGraphed(step) if graphed else step for step in steps)
        self.updates = 0
        self.thawed, self.anchors = 1.0, torch.zeros(num_tasks, device=device)  # see `warm_start_schedule`
        self.latest = torch.zeros(4, device=device)  # figures to log; read once a round, because reading waits for the GPU

    def _losses(self, batch: Batch, train_actor: bool) -> tuple[Tensor, Tensor]:
        """The total loss, and figures to log."""
        args, states = self.args, self.model(batch.tokens, *batch.context)
        with torch.no_grad():
            next_actor = self.target_actor if args.targets == "two-hot" else self.actor
            returns, probs = target_returns(next_actor, self.target_critics, states[:, 1:], batch, args)
            label = self.critics.project(returns, probs)
        loss = critic_loss(self.critics, states[:, :-1], batch, label)
        figures = [valid_mean(loss, batch), valid_mean((returns * probs).sum(-1)[..., -1], batch)]
        total = CRITIC_WEIGHT * figures[0]
        if args.hindsight_weight:
            loss = hindsight_loss(self.hindsight(states[:, :-1, : args.memory_size]), batch)
            total = total + args.hindsight_weight * valid_mean(loss, batch)
        if train_actor and self.parent is not None:  # critics that have seen only its actions cannot yet judge others
            original = self.parent.actor(self.parent.model(batch.tokens, *batch.context)[:, :-1])
            drift = self.actor(states[:, :-1]).mean.tanh() - original.mean.tanh()
            total = total + valid_mean((self.anchors[batch.task, None, None] * drift.square().sum(3)).mean(2), batch)
        if train_actor:
            log_alpha = self.log_alpha[batch.task]
            alpha = args.alpha * log_alpha.detach().exp()
            loss, log_prob = actor_loss(self.actor, self.critics, states[:, :-1], batch, ACTOR_WEIGHTS[args.agent_type], alpha)
            figures += [valid_mean(loss, batch), -valid_mean(log_prob[..., -1], batch)]
            total = total + figures[2]
            if args.alpha:
                total = total - valid_mean((log_alpha[:, None, None] * (log_prob + args.target_entropy)).mean(2), batch)
        return total, torch.stack(figures).detach()

    def _update(self, train_actor: bool) -> None:
        total, figures = self.losses(self.replay.sample(), train_actor)
        self.optimizer.zero_grad()
        total.backward()
        if self.args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.weights, self.args.max_grad_norm)
        self.optimizer.step()
        self.latest[: len(figures)] = figures
        with torch.no_grad():
            if train_actor:
                torch._foreach_lerp_([*self.target_critics.parameters()], [*self.critics.parameters()], self.args.tau)
            if train_actor and self.args.targets == "two-hot":
                torch._foreach_lerp_([*self.target_actor.parameters()], [*self.actor.parameters()], self.args.tau)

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
        update = self.update_critics if self.updates % self.args.policy_frequency else self.update_all
        update()

    def metrics(self) -> Record:
        tags = ("losses/qf_loss", "losses/qf_target", "losses/actor_loss", "losses/entropy", "losses/alpha")
        return dict(zip(tags, [*self.latest.tolist(), self.args.alpha * self.log_alpha.exp().mean().item()], strict=True))

    def get_extra_state(self) -> Record:  # makes state_dict() all that resuming needs
        return {"updates": self.updates, "latest": self.latest, "moments": self.optimizer.state_dict()["state"]}

    def set_extra_state(self, state: Record) -> None:
        self.updates, self.latest[:] = state["updates"], state["latest"]
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["moments"]})


def correlated(previous: Tensor, fresh: Tensor, args: Args) -> Tensor:
    return args.noise_correlation * previous + math.sqrt(1 - args.noise_correlation**2) * fresh


def pose_of(obs: ndarray) -> ndarray:
    return np.pad(obs, ((0, 0), (0, POSE)))[:, :POSE] * [1, 1, 1, 0.1, 1, 1, 1]  # in metres: the gripper opens by 10 cm


class Trials:
    """A round's trials, played in lockstep. A row whose episode has ended is idle, and its memory gets nothing."""

    def __init__(self, task_ids: ndarray, learner: Learner) -> None:
        rows, args, replay = len(task_ids), learner.args, learner.replay
        self.learner, self.args, self.length = learner, args, replay.length
        self.arrays = {name: torch.zeros(rows, *shape) for name, shape in replay.shapes.items()}
        self.arrays["task"][:] = torch.from_numpy(task_ids)
        self.index, self.played = 0, torch.zeros(rows, self.length + 1, dtype=torch.bool)  # where a row was not idle
        memory = torch.zeros(rows, *learner.model.memory_shape, device=learner.latest.device)
        self.memory, self.history = learner.model.with_room(memory, self.length), np.zeros(rows, HISTORY)
        self.action, self.reward = np.zeros((rows, ACTION_DIM), np.float32), np.zeros(rows)  # for the next token
        self.noise, self.boldness = torch.randn(rows, ACTION_DIM), torch.rand(rows, 1)
        self.blind = torch.rand(rows).numpy() < args.blind_trials if args.blind_trials and args.k > 1 else np.zeros(rows, bool)
        self.poses, self.best_poses = np.zeros((2, rows, self.length + 1, POSE))  # the second at the best reward so far
        self.best_reward = np.full(rows, -np.inf)

    def observe(self, obs: ndarray, first: ndarray, playing: ndarray) -> None:
        idle_history = self.history[~playing]
        self.arrays["tokens"][:, self.index] = make_tokens(self.history, obs, self.action, self.reward, first, self.args)
        self.history[~playing] = idle_history
        self.poses[:, self.index] = pose_of(obs)
        self.played[:, self.index] = torch.from_numpy(playing)

    @torch.no_grad()
    def explore(self, env_steps: int) -> Tensor:
        args, device = self.args, self.memory.device
        count, idle = self.played[:, : self.index].sum(1), ~self.played[:, self.index]
        idle_memory = self.memory[idle]
        state = self.learner.model.step(self.arrays["tokens"][:, self.index].to(device), self.memory, count.to(device))
        self.memory[idle] = idle_memory
        self.noise = correlated(self.noise, torch.randn_like(self.noise), args)
        action = self.learner.actor(state).sample(self.noise[:, None].to(device))[0][:, -1].cpu()
        if args.exploration_steps:  # AMAGO's bilevel noise falls over training, and within each trial
            progress = min(env_steps / args.exploration_steps, 1)
            first, last = 1 - 0.95 * progress, 0.8 - 0.79 * progress
            std = self.boldness * (first + (last - first) * (self.index / self.length))
            action = (action + std * torch.randn_like(action)).clamp(-1, 1)
        return action

    def play_episode(self, run: "Run", envs: "VectorEnv", is_last: bool) -> None:
        while envs.steps_left.any():
            playing, steps_before = envs.steps_left > 0, envs.steps.copy()
            self.observe(envs.obs, envs.steps == 0, playing)
            action = self.explore(envs.env_steps)
            envs.step_async(action)
            if self.learner.replay.count:
                for _ in updates_due(run, self.args.steps_per_update):  # while the workers simulate
                    self.learner.update()
            next_obs, reward = envs.step_wait()
            self.arrays["action"][:, self.index], self.arrays["reward"][:, self.index] = action, torch.from_numpy(reward)
            if is_last or self.args.value_span == "episode":  # else the value goes on into the next episode
                self.arrays["terminated"][:, self.index] = torch.from_numpy(envs.terminated)
            cut = playing & envs.terminated  # a token has the mean over the steps that were played, as in evaluation
            reward[cut] *= envs.repeats[cut] / (envs.steps - steps_before)[cut]
            seen = np.where(self.blind & is_last, np.nan, reward)  # the critics still learn from a blind episode's rewards
            self.action[playing], self.reward[playing] = action.numpy()[playing], seen[playing]
            better = playing & ((reward if self.args.hindsight_span == "trial" else seen) > self.best_reward)
            self.best_reward[better] = reward[better]
            self.best_poses[:, self.index + 1] = np.where(better[:, None], pose_of(next_obs), self.best_poses[:, self.index])
            self.index += 1

    def finish(self, last_obs: ndarray) -> Tensors:
        everyone = np.ones(len(last_obs), bool)
        self.observe(last_obs, first=~everyone, playing=everyone)  # the true last observation, to bootstrap from
        self.best_poses[:, 0] = self.poses[:, 0]
        best = self.best_poses[:, self.index, None] if self.args.hindsight_span == "trial" else self.best_poses[:, :-1]
        trials = self.arrays | {"to_best": torch.from_numpy(best - self.poses[:, :-1])}
        order = (~self.played).argsort(stable=True)  # moves each row's idle places to its end
        for name, array in trials.items():
            if array.ndim > 1:
                trials[name] = array[torch.arange(len(array))[:, None], order[:, : array.shape[1]] % array.shape[1]]
        return trials | {"unplayed": (~self.played).sum(1)}


class Retries:
    """After poor episodes, shifts the sequence model's output for a whole episode, and so changes what the agent tries."""

    def __init__(self, rows: int, args: Args) -> None:
        self.args = args
        self.episodes, self.best_episode = np.zeros((2, rows), int)
        self.shift, self.best_shift = np.zeros((2, rows, args.memory_size))
        self.best_score, self.best_peak = np.full(rows, -np.inf), np.zeros(rows)
        self.total, self.peak = np.zeros((2, rows))  # of this episode's rewards, as shares of their range

    def add(self, reward: ndarray) -> None:
        lowest, highest = self.args.reward_range
        share = ((bounded(reward, self.args) - lowest) / (highest - lowest)).clip(0, 1)
        self.total += share
        self.peak = np.maximum(self.peak, share)

    def end_episode(self, row: int, steps: int) -> None:
        """Chooses the next shift: the lower the best episode's peak, the more of it is new noise."""
        score = (self.peak[row] + self.total[row] / max(steps, 1)) / 2
        if score > self.best_score[row]:
            self.best_episode[row], self.best_score[row] = self.episodes[row], score
            self.best_peak[row], self.best_shift[row] = self.peak[row], self.shift[row]
        self.episodes[row] += 1
        if not self.args.hide_rl2s:
            fresh = self.args.retry_noise * np.random.RandomState(self.episodes[row]).normal(size=self.args.memory_size)
            self.shift[row] = self.best_peak[row] * self.best_shift[row] + (1 - self.best_peak[row]) * fresh


class Agent:
    """The policy behind `metaworld.evaluation.MetaLearningAgent`. It holds each action for `action_repeat` calls."""

    def __init__(self, weights: Record, args: Args) -> None:
        self.weights, self.args = weights, args
        self.task_names, self.observation_size = task_names(args), observation_size(args)
        self.model = make_model(args).double().eval()  # in float64, an action does not depend on the rest of its batch
        self.actor = Actor(self.model.state_size, args).double().eval()
        self.model.requires_grad_(False).load_state_dict(weights["model"])
        self.actor.requires_grad_(False).load_state_dict(weights["actor"])
        # Every trial gets the same noise, so that scores repeat. Without any, the agent could not search for the goal.
        self.noise = args.eval_noise * torch.from_numpy(np.random.RandomState(0).normal(size=(1000, ACTION_DIM)))
        for index in range(1, len(self.noise)):
            self.noise[index] = correlated(self.noise[index - 1], self.noise[index], args)
        self.init()

    def init(self, rows: int = 0) -> None:
        """Forgets everything. The next batch of observations begins a trial in each of its rows."""
        self.history, self.actions = np.zeros(rows, HISTORY), np.zeros((rows, ACTION_DIM), np.float32)
        self.memory = torch.zeros(rows, *self.model.memory_shape, dtype=torch.float64)
        self.count, self.steps, self.held = np.zeros((3, rows), int)  # the trial's actions, the episode's steps, the action's
        self.rewards = np.zeros(rows)  # since the action began
        self.retries = Retries(rows, self.args)

    def reset(self, env_mask: ndarray) -> None:
        """These rows begin an episode, and keep their memory."""
        if not len(self.steps):
            self.init(len(env_mask))
        if len(env_mask) != len(self.steps):
            raise ValueError(f"the memory holds {len(self.steps)} trials, not {len(env_mask)}; call init() before a new batch")
        rows = np.asarray(env_mask, bool)
        self.steps[rows] = self.retries.total[rows] = self.retries.peak[rows] = 0

    def _remember(self, obs: ndarray, due: ndarray, scored: bool) -> Tensor:
        """Adds a token to each trial that is `due` an action, and returns their states."""
        self.memory = self.model.with_room(self.memory, self.count.max() + 1)
        rows: Any = slice(None) if len(due) == len(obs) else due  # a slice spares a copy of the memory
        history, memory = self.history[rows], self.memory[rows]
        reward = np.where(self.held[rows] > 0, self.rewards[rows] / self.held[rows].clip(1), np.nan)
        tokens = make_tokens(history, obs[rows], self.actions[rows], reward, self.steps[rows] == 0, self.args)
        state = self.model.step(tokens, memory, torch.from_numpy(self.count[rows]))
        self.history[rows], self.memory[rows] = history, memory
        self.rewards[rows] = self.held[rows] = 0
        return state

    def _choose(self, state: Tensor, shifted: Tensor, rows: ndarray, scored: bool) -> Tensor:
        return self.actor(shifted).sample(self.noise[self.count[rows] % len(self.noise)][:, None])[0][:, -1]

    def eval_action(self, observations: ndarray, scored: bool = True) -> ndarray:
        """Actions (batch, 4). In a scored episode the agent tries nothing new, and needs no rewards."""
        obs, size = np.asarray(observations, float).reshape(len(observations), -1), self.observation_size
        if obs.shape[1] not in (size, size + ACTION_DIM + 2):  # what Meta-World's recurrent_info_in_obs appends is ignored
            raise ValueError(f"expected rows of {size} numbers, not {np.shape(observations)}; for one row, add an axis")
        self.reset(np.zeros(len(obs), bool))  # checks the size of the batch
        due = np.flatnonzero(self.steps % self.args.action_repeat == 0)
        if len(due):
            state = self._remember(obs[:, :size], due, scored)
            shift = torch.from_numpy((self.retries.best_shift if scored else self.retries.shift)[due])
            shifted = state + F.pad(shift, (0, self.model.token_size))
            self.actions[due] = self._choose(state, shifted, due, scored).numpy()
            self.count[due] += 1
        self.steps += 1
        return self.actions.copy()

    def adapt_action(self, observations: ndarray) -> tuple[ndarray, dict[str, ndarray]]:
        return self.eval_action(observations, scored=False), {}

    def step(self, timestep: Any) -> None:
        """Reports the outcome of the last call's actions."""
        self.rewards += timestep.reward
        self.held += 1
        self.terminated = np.array(timestep.terminated)
        self.retries.add(np.asarray(timestep.reward))
        ended = np.logical_or(timestep.terminated, timestep.truncated)
        for row in np.flatnonzero(ended).tolist():
            self.retries.end_episode(row, self.steps[row])
        self.reset(ended)

    def adapt(self) -> None:
        """Adapting happens as episodes are played, so nothing is left to do."""

    def probe(self, history: Tensor, names: Sequence[str]) -> Tensor:
        """What a new agent does on made-up observations (steps, rows, numbers). Other code would do something else."""
        actions = []
        for step, obs in enumerate(history.double().numpy(), 1):
            actions.append(self.adapt_action(obs)[0])
            ends = np.full(len(obs), step == len(history) // 2)
            self.step(SimpleNamespace(reward=10 * obs[:, :4][:, -1], terminated=np.zeros_like(ends), truncated=ends))
        return torch.tensor(np.array(actions))


# Fine-tuning, for load_agent(finetune=True). Training uses none of it.
FINETUNE_SETTINGS = dict(batch_size=64, max_seq_len=4, tau=0.1, warmup_updates=20, hindsight_weight=0.0)
GOOD_ENOUGH = 0.85  # an episode whose mean and peak rewards average this share of their range ends the updates


class Finetuner(Learner):
    """One trial's own actor, critics and replay."""

    def __init__(self, model: SequenceModel, weights: Record, args: Args) -> None:
        args = args.model_copy(update=FINETUNE_SETTINGS | dict(compile=False, amp=False, init_from=None))
        with torch.random.fork_rng(devices=[]):
            super().__init__(model, 1, args, SimpleNamespace(sample=self.sample), torch.device("cpu"))
        self.model = nn.Identity()  # the sequence model stays as it is, so batches hold its states in place of tokens
        self.actor.load_state_dict(weights["actor"])
        self.critics.load_state_dict(weights["critics"])
        self.rehearsals: list[list[SimpleNamespace]] = []  # the adaptation episodes, as the moves that `_choose` records
        self.route: list[SimpleNamespace] = []  # the moves whose actor, shift and noise this episode takes over

    def sample(self) -> Batch:
        state, *others = self.columns
        start = torch.randint(len(state), (self.args.batch_size, 1))
        index = (start + torch.arange(self.args.max_seq_len + 1)).clamp(max=len(state) - 1)
        action, reward, terminated, valid = (column[index[:, :-1]] for column in others)
        return Batch(state[index], action, reward, terminated, valid, torch.zeros_like(start[:, 0]))

    def learn(self) -> None:
        moves = [move for episode in self.rehearsals for move in episode]
        state, action = torch.stack([move.state for move in moves]), torch.stack([move.action for move in moves])
        reward, terminated = torch.tensor([(move.reward, move.terminal) for move in moves], dtype=torch.float32).T
        has_next = torch.tensor([move is not episode[-1] for episode in self.rehearsals for move in episode])
        valid = has_next | (terminated > 0)
        self.columns = state.float(), action.float(), shaped_reward(reward, self.args), terminated, valid.float()
        with torch.random.fork_rng(devices=[]), torch.enable_grad():  # no row depends on another, or on the caller
            torch.default_generator.manual_seed(self.updates)
            for _ in range(self.args.finetune_updates):
                self.update()

    def plan_route(self, scored: bool) -> None:
        """A scored episode follows the best rehearsal. Alternate rehearsals follow it nearly to its peak, then explore."""
        rewards = [np.array([move.reward for move in episode]) for episode in self.rehearsals]
        best = np.argmax([9 * episode.max() + episode.mean() for episode in rewards])  # success at any step counts
        gains = rewards[best] - rewards[best][0]
        near_peak = int(np.argmax(gains >= 0.9 * gains.max()))
        followed = 0 if len(rewards) % 2 else min(near_peak, len(gains) // 2)
        self.route = self.rehearsals[best] if scored else self.rehearsals[best][:followed]


class FinetuningAgent(Agent):
    """Also learns from each trial's own episodes, and returns to the best of them."""

    def init(self, rows: int = 0) -> None:
        super().init(rows)
        self.tuners: list = [Finetuner(self.model, self.weights, self.args) for _ in range(rows)]

    def _begin_episode(self, row: int, tuner: Any, scored: bool) -> None:
        if tuner.rehearsals:
            tuner.plan_route(scored)
            if not scored and self.retries.best_score[row] < GOOD_ENOUGH:
                tuner.learn()
        if tuner.route:  # restore the memory with which the best rehearsal began
            memory, self.history[row], self.count[row] = tuner.route[0].start
            self.memory[row, : len(memory)] = memory
        tuner.start = self.memory[row].clone(), self.history[row].copy(), self.count[row]
        tuner.acting = copy.deepcopy(tuner.actor)
        if not scored:
            tuner.rehearsals.append([])
        self.actions[row] = self.rewards[row] = self.held[row] = 0

    def _remember(self, obs: ndarray, due: ndarray, scored: bool) -> Tensor:
        self.obs = obs[:, : GOAL.start].copy()
        for row in due:
            tuner, route = self.tuners[row], self.tuners[row].route
            if self.held[row] and tuner.rehearsals:  # the last action's outcome; steps that a termination cuts off earn 0
                last, cut = tuner.rehearsals[-1][-1], bool(self.terminated[row])
                last.reward, last.terminal = self.rewards[row] / (self.args.action_repeat if cut else self.held[row]), cut
            if self.steps[row] == 0:
                self._begin_episode(row, tuner, scored)
            elif scored and len(route) > 1:  # no reward is given, so take that of the route's nearest observation
                nearest = np.abs([move.obs for move in route[1:]] - self.obs[row]).sum(1).argmin()
                self.rewards[row], self.held[row] = route[nearest].reward, 1
        return super()._remember(obs, due, scored)

    def _choose(self, state: Tensor, shifted: Tensor, rows: ndarray, scored: bool) -> Tensor:
        actions = []
        for row, plain, shift in zip(rows, state, shifted - state, strict=True):
            tuner, index = self.tuners[row], self.steps[row] // self.args.action_repeat
            noise = self.noise[(self.count[row] + 97 * self.retries.episodes[row]) % len(self.noise)]  # 97: a new stretch
            actor, shift, noise = tuner.route[index].choice if index < len(tuner.route) else (tuner.acting, shift, noise)
            actions.append(actor((plain + shift).float()).sample(noise)[0][-1].detach())
            if not scored:
                move = dict(start=tuner.start, obs=self.obs[row], state=plain, choice=(actor, shift, noise))
                tuner.rehearsals[-1].append(SimpleNamespace(**move, action=actions[-1], reward=0.0, terminal=False))
        return torch.stack(actions)


def make_agent(weights: Record, args: Args, finetune: bool = False, **settings: Any) -> Agent:
    if finetune and "critics" not in weights:
        raise Refusal("fine-tuning needs the critics, which this policy.pt lacks; use a run that has them, or train one")
    return FinetuningAgent(weights, args.model_copy(update=settings)) if finetune else Agent(weights, args)


def check_returns(run: "Run", trials: Tensors, critics: Critics) -> None:
    """Refuses first trials whose returns leave the critics' bins, which would clamp them. Of later ones, it warns."""
    played = torch.arange(trials["reward"].shape[1]) < trials["reward"].shape[1] - trials["unplayed"][:, None]
    rewards, discount = shaped_reward(trials["reward"], run.args) * played, critics.discounts.max().item()
    later = (rewards.sum(1) / played.sum(1) / (1 - discount))[:, None, None]  # as if each trial went on at its mean reward
    discounts = discount * (1 - trials["terminated"][..., None])
    least, most = td_targets(rewards, played, later, discounts, run.args.episode_length)[played].aminmax()
    lowest, highest = critics.from_bin_scale(critics.centres[[0, -1]]).tolist()
    if least < lowest - 0.01 or most > highest:
        problem = f"returns run from {least:.3g} to {most:.3g}, but the critics' bins from {lowest:.3g} to {highest:.3g}"
        problem += f"; widen --reward-range, for rewards run from {trials['reward'].min():.3g} to {trials['reward'].max():.3g}"
        if not run.env_steps:
            raise Refusal(problem)
        run.bar.write(f"warning at step {run.env_steps:,}: {problem}", sys.stderr)


def train(args: Args) -> Record:
    """Trains or resumes one run, and returns the content of its result.json."""
    args = settle(args)
    with Run(args, episodes_per_round=args.k) as run:
        if args.buffer_size < run.round_steps:
            raise Refusal(f"--buffer-size must hold one round of trials: raise it to {run.round_steps} or more")
        check_model(args)
        replay = Replay(args, run.device)
        learner = Learner(make_model(args), run.num_tasks, args, replay, run.device)
        success, steps = np.zeros(run.num_tasks), np.zeros(run.num_tasks, int)  # the first is a moving average
        statistics = {"success": torch.from_numpy(success), "steps": torch.from_numpy(steps)}
        run.keep(learner=learner, statistics=statistics, replay=ReplayFiles(replay))  # for resuming
        run.score = functools.partial(score_splits, run)  # type: ignore[method-assign]
        tasks = {"log_alpha": learner.log_alpha, "success": statistics["success"]}

        for envs in run.rounds(model=learner.model, actor=learner.actor, critics=learner.critics, tasks=tasks):
            shares = 1 + args.focus * (1 - success)  # tasks that still fail get more trials and more windows
            places = (np.arange(run.num_envs) + run.rng.random()) / run.num_envs  # evenly spaced, to keep the shares closely
            task_ids = np.searchsorted(shares.cumsum()[:-1] / shares.sum(), places, side="right")
            if replay.count:
                replay.plan(shares)
            learner.thawed, learner.anchors[:] = warm_start_schedule(run, filling_steps=0)
            trials = Trials(task_ids, learner)
            for episode in range(1, args.k + 1):
                run.start_episodes(task_ids, same_goals=episode > 1)
                trials.play_episode(run, envs, is_last=episode == args.k)
                np.add.at(steps, task_ids, envs.steps)
                run.log({f"charts/success_episode_{episode}": envs.solved.mean()})
            finished = trials.finish(envs.obs)
            check_returns(run, finished, learner.critics)
            replay.add(finished)
            learner.model.track(trials.arrays["tokens"][trials.played].to(run.device))
            for task, solved in zip(task_ids, envs.solved, strict=True):
                success[task] += 0.1 * (solved - success[task])
            run.log({f"steps/{name}": count for name, count in zip(run.task_names, steps, strict=True)})
            run.log(learner.metrics() if learner.updates else {})
    print_splits(run)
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


# --- shared: meta-RL benchmarks ---
SPLITS = {name.lower(): getattr(metaworld.env_dict, f"{name}_V3") for name in ("ML10", "ML25", "ML45")}
SUITES = {name: list(splits["train"]) for name, splits in SPLITS.items()}
TEST_SUITES = {name: list(splits["test"]) for name, splits in SPLITS.items()}
OFFICIAL = {"episodes": 13, "scored": 3, "blind": True}  # Meta-World's protocol: the last 3 give no rewards


def task_names(args: Args) -> list[str]:
    return list(args.tasks or SUITES[args.benchmark])


def choose_tasks(settings: Record) -> Record:
    """Gives a choice of --benchmark, --tasks and --test-tasks its single spelling. `make_env` decides which names exist."""
    benchmarks = [*SUITES, "ml1", "ml-custom"]
    spelling = {name.upper(): name for name in [*benchmarks, *metaworld.ALL_V3_ENVIRONMENTS]}
    names = [settings.get("benchmark", "ml10"), *settings.get("tasks", ())]
    benchmark, *tasks = (spelling.get(name.upper(), name) for name in names)
    held_out = tuple(spelling.get(name.upper(), name) for name in settings.get("test_tasks", ()))
    if settings.keys() & {"benchmark", "test_tasks"}:  # another benchmark drops the test tasks of a file or a run
        settings = settings | {"test_tasks": held_out}
    if not settings.keys() & {"benchmark", "tasks"}:
        return settings
    tasks = tasks or (SUITES.get(benchmark, []) if benchmark in benchmarks else [benchmark])
    if tasks == SUITES.get(benchmark) and list(held_out) in ([], TEST_SUITES[benchmark]):
        return settings | {"benchmark": benchmark, "tasks": (), "test_tasks": ()}
    if not tasks or (benchmark not in benchmarks and tasks != [benchmark]):
        raise Refusal("name a benchmark or one task in --benchmark, or list all the tasks in --tasks")
    if twice := [name for name in [*tasks, *held_out] if [*tasks, *held_out].count(name) > 1]:
        raise Refusal(f"{twice[0]} is listed twice among the training and test tasks; keep it in one place")
    return settings | {"benchmark": "ml1" if len(tasks) == 1 else "ml-custom", "tasks": tuple(tasks)}


def goals_by_split(args: Args) -> Record:
    """Each task's 50 goals. A suite draws a split's from one stream. ML1 restarts it per task, and tests on the next seed."""
    test_tasks = args.test_tasks or args.tasks or TEST_SUITES[args.benchmark]
    test_seed = args.goal_seed + 1 if args.tasks else args.goal_seed
    goals: Record = {"train": {}, "test": {}}
    for split, tasks, seed in [("train", task_names(args), args.goal_seed), ("test", test_tasks, test_seed)]:
        stream = np.random.RandomState(seed)
        for task in tasks:
            goals[split][task] = draw_goals(make_env, task, args, np.random.RandomState(seed) if args.tasks else stream)
    return goals


def play_trials(agent: Any, envs: VectorEnv, trials: list, horizon: int, episodes: int, scored: int, blind: bool) -> ndarray:
    """Successes, returns and time limits (3, episodes, rows). A row whose episode ends begins its next one at once."""
    outcomes, episode = np.zeros((3, episodes, len(trials))), np.zeros(len(trials), int)
    needs_return = np.array([goal_id < GOALS_FOR_RETURNS for _, _, goal_id in trials])
    ended, rewarded = np.ones(len(trials), bool), True
    agent.init()
    envs.start(trials, horizon)
    while envs.steps_left.any():
        adapted = ended & (episode == episodes - scored)
        if blind and adapted.any():
            if not adapted.all():  # a row cannot wait for the others, so each plays alone
                return np.dstack([play_trials(agent, envs, [trial], horizon, episodes, scored, blind) for trial in trials])
            agent.adapt()
            rewarded = False
        if not rewarded and ended.any():
            agent.reset(ended)
        obs, playing = envs.obs.copy(), envs.steps_left > 0
        actions, extras = agent.adapt_action(obs) if rewarded else (agent.eval_action(obs), {})
        envs.step_async(actions)
        _, rewards = envs.step_wait()
        ended = playing & (envs.steps_left == 0)
        if rewarded:
            agent.step(Timestep(obs, actions, rewards, ended & envs.terminated, ended & ~envs.terminated, extras))
        # As in Meta-World's evaluator, a success ends an episode that gives no rewards. Of a last one, no more is needed.
        ended |= playing & envs.solved & ((episode == episodes - 1) & ~needs_return if rewarded else True)
        restarts = {}
        for row in np.flatnonzero(ended).tolist():
            time_limit = envs.steps[row] if envs.truncated[row] else horizon  # an environment may have its own
            outcomes[:, episode[row], row] = envs.solved[row], envs.returns[row], time_limit
            envs.solved[row] = envs.returns[row] = envs.steps[row] = envs.steps_left[row] = 0
            episode[row] += 1
            if episode[row] < episodes:
                task, goal, goal_id = trials[row]
                restarts[row] = task, goal, goal_id + 1000 * int(episode[row])  # each episode has its own seed
        if restarts:
            envs.send("restart", restarts)
            for row, first_obs in envs.receive().items():
                envs.obs[row], envs.steps_left[row] = first_obs, horizon
    return outcomes


def evaluate(
    agent: Any, envs: VectorEnv, goals: dict, count: int, horizon: int, episodes: int = 3, scored: int = 1, blind: bool = False
) -> Record:
    """A trial on each task's first `count` goals. Its last `scored` episodes count, and if `blind` give no rewards."""
    names, pairs = list(goals), len(goals) * count
    outcomes = np.zeros((3, episodes, len(names), count))
    for batch in np.array_split(np.arange(pairs), math.ceil(pairs / EVAL_ROWS)):
        goal_ids, task_ids = np.divmod(batch[np.argsort(batch % len(names), stable=True)], len(names))
        trials = [(names[task], goals[names[task]][goal], int(goal)) for task, goal in zip(task_ids, goal_ids, strict=True)]
        outcomes[:, :, task_ids, goal_ids] = play_trials(agent, envs, trials, horizon, episodes, scored, blind)
    solved, returns, time_limits = outcomes
    success, task_returns = solved[-scored:].mean(0), returns[-scored:].mean(0)[:, :GOALS_FOR_RETURNS].mean(1)
    protocol = f"meta-rl/{count}-goals/{time_limits.min():.0f}-steps/last-{scored}-of-{episodes}-episodes"
    protocol += "/scored-without-rewards" if blind else ""
    protocol += "/goal-shown" if getattr(envs.simulator.args, "show_goal", True) else ""
    scores: Record = {"success": float(success.mean()), "return": round(float(task_returns.mean()), 2)}
    scores["by_task"] = dict(zip(names, success.mean(1).tolist(), strict=True))
    scores["return_by_task"] = dict(zip(names, task_returns.round(2).tolist(), strict=True))
    scores["by_task_and_episode"] = dict(zip(names, solved.mean(2).T.tolist(), strict=True))
    return scores | {"by_episode": solved.mean((1, 2)).tolist(), "protocol": protocol}


def seen_in_training(config: Record) -> dict[str, str]:
    """The test tasks that a run or one of its ancestors trained on, and whether that was on the test goals."""
    seen, trained = {}, config | config["run"]
    while trained:
        has_test_goals = config["tasks"] and trained.get("goal_seed") == config["goal_seed"] + 1
        for task in set(trained["train_tasks"]) & set(config["run"]["test_tasks"]):
            if has_test_goals or task not in seen:
                seen[task] = "perhaps on these goals" if has_test_goals else "on other goals"
        trained = trained.get("parent")
    return dict(sorted(seen.items()))


def score_splits(run: "Run", agent: Agent, num_goals: int) -> Record:
    """Both splits, under the run's --protocol. The top-level keys repeat the test split's."""
    args, scores = run.args, {}
    trial: Record = OFFICIAL if args.protocol == "official" else {"episodes": dict(args)["k"]}
    for split, goals in run.goals.items():
        scores[split] = evaluate(agent, run.envs, goals, num_goals, args.eval_episode_length, **trial)
        run.write_metrics({f"eval/{split}_episode_{i}": value for i, value in enumerate(scores[split]["by_episode"], 1)})
    run.write_metrics({f"eval_train_success/{task}": value for task, value in scores["train"]["by_task"].items()})
    headline = {key: scores["test"][key] for key in ("success", "return", "by_task", "return_by_task", "protocol")}
    return headline | scores | {"seen_in_training": seen_in_training(read_config(run.folder))}


def print_splits(run: "Run") -> None:
    for split in run.goals:
        print(f"\n{split} split, success by episode")
        for task, row in [*run.result[split]["by_task_and_episode"].items(), ("mean", run.result[split]["by_episode"])]:
            print(f"{task:<30}" + "".join(f"{success:>8.1%}" for success in row))
    for task, goals in seen_in_training(read_config(run.folder)).items():
        print(f"{task} is not a new task: this run or an ancestor trained on it, {goals}")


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

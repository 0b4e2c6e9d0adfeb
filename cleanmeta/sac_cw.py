"""Soft Actor-Critic on Continual World, with six continual learning methods, in one file. Documentation: docs/continual.md.

    python cleanmeta/sac_cw.py --benchmark cw10
    python cleanmeta/sac_cw.py --tasks push-v3 door-open-v3 push-v3 --steps-per-task 5e4 --method ewc

SAC (Haarnoja et al., 2018, arXiv 1812.05905) meets one task after another, as in Continual World (Wołczyk et al., 2021,
arXiv 2105.10919). Each place in that sequence is a stage, with its own head on a shared trunk, so a task that comes twice
has two. An iteration plays one episode of the current task in every environment, and updates the networks while the
simulators step. A switch of task empties the replay buffer and resets Adam, but keeps all weights.

Contents. For the algorithm alone, read 3 to 6, and 8.

     1. Settings and presets              Args, preset_settings
     2. The problem and its features      make_env, training_env, extract_features
     3. Networks                          MultiHead, Actor, Critics
     4. Replay buffer                     Episodes, Replay
     5. SAC                               critic_loss, actor_loss, Learner
     6. Continual learning methods        Method, L2, EWC, PackNet, ClonEx, PerfectMemory
     7. Continual World's metrics         Scorer
     8. Training loop                     Explorer, play_episodes, train
     9. Aids, which can be deleted whole  AidedReplay, AidedExplorer, AidedLearner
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
import weakref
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
from torch.distributions import Normal, kl_divergence
from torch.nn.utils import parameters_to_vector
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

__all__ = ["Args", "actor_loss", "critic_loss", "load_agent", "main", "make_env", "parse_args", "train", "training_env"]
__all__ += ["NETWORK_SETTINGS"]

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
    """SAC on a sequence of Meta-World tasks. Steps are summed over all environments. The defaults are `--preset fast`'s."""

    benchmark: Text = "cw10"  # cw10, cw20, or the name of one task
    preset: Literal["fast", "reference"] = "fast"  # tuned for a CPU, or Continual World's learner with no aids
    method: Text = "clonex"  # finetune, l2, ewc, packnet, clonex or replay
    total_timesteps: Count = 1_500_000  # the budget of the whole sequence
    steps_per_task: Count = 150_000  # the budget of each task in it; either budget sets the other
    episode_length: Horizon = 150  # steps in a training episode
    envs_per_task: Many = 8  # episodes in an iteration
    eval_every: CountOrZero = 150_000  # steps between evaluations of all tasks, by default at up to 20 switches; 0 for none
    evals_per_task: Many = 10  # evaluations of the current task during its stage, for forward transfer
    eval_goals: GoalCount = 5  # goals per task in both kinds of evaluation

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

    # Continual learning. Each method has its own defaults.
    penalty: NonNegative = 0.1  # l2, ewc and clonex: the weight of the penalty in the actor's loss
    memory_size: Annotated[Count, Field(le=100_000)] = 5_000  # states of each task that clonex keeps, or ewc averages over
    retrain_updates: CountOrZero = 0  # packnet: updates from the replay buffer after pruning
    max_grad_norm: NonNegative = 0.0  # the actor's gradient is clipped to this norm; 0 for no clipping

    # Inputs and networks
    features: Literal["relative", "raw"] = "relative"  # scaled relative positions and movements, or the observation
    action_repeat: Horizon = 3  # steps for which each action is held
    network: Literal["layernorm", "published"] = "layernorm"  # LayerNorm and ReLU in every layer, or Continual World's
    actor_width: Width = 256  # units in each hidden layer of the actor
    critic_width: Width = 256  # units in each hidden layer of a critic
    hidden_layers: Few = 2  # hidden layers in every network
    num_critics: Few = 1  # critics in the ensemble

    # SAC
    buffer_size: Count = 200_000  # steps that the replay buffer has room for; an episode that ends early takes a full one's
    opening_steps: CountOrZero = 2_400  # each task opens with these steps of uniform actions, or with clonex of earlier heads
    learning_starts: CountOrZero = 1_200  # steps of each task before its first update; at least one iteration
    gamma: Discount = 0.98  # the discount per environment step
    n_step: Horizon = 2  # actions between a state and the one that its target bootstraps from
    batch_size: Annotated[Count, Field(le=250_000)] = 160  # transitions in a batch
    steps_per_update: Annotated[float, Field(ge=1e-3)] = 30.0  # environment steps for each update
    tau: Fraction = 0.05  # how far the target critics move at each update
    learning_rate: Positive = 2e-3  # Adam's learning rate
    alpha: Positive = 0.01  # every task's first temperature
    target_entropy: Annotated[float, Field(ge=-100, le=2.77)] = -2.0  # the policy entropy that the temperatures aim for

    # Aids. Only section 9 reads these.
    reward_power: Annotated[Fraction, Field(ge=0.1)] = 0.5  # below 1, it magnifies the faint rewards before a grasp
    success_bonus: NonNegative = 10.0  # added to the reward of an action that meets a success
    scale_rewards: bool = True  # scale each task's rewards by those of its best episode
    elite: Fraction = 0.02  # this share of a task's episodes, the best by return, fills a quarter of a batch; 0 for none
    noise_correlation: Fraction = 0.5  # correlation between the exploration noise of consecutive actions
    borrow: Fraction = 0.4  # chance that an episode of an unsolved task opens with an earlier head's behaviour
    perturb: Fraction = 0.7  # chance that the later part of an episode of an unsolved task has its actions perturbed
    slowdown: NonNegative = 4.0  # --steps-per-update grows by this multiple of the squared success rate, which saves time
    average_over: Count = 50  # the saved and scored policy is a moving average of the actor over this many updates


# Settings that choose among a script's methods. Reports name them.
METHOD_SETTINGS = ["method"]
# Settings that shape the networks.
NETWORK_SETTINGS = ["features", "action_repeat", "network", "actor_width", "critic_width", "hidden_layers", "num_critics"]

NO_AIDS = {
    "features": "raw",
    "action_repeat": 1,
    "reward_power": 1.0,
    "success_bonus": 0.0,
    "scale_rewards": False,
    "elite": 0.0,
    "noise_correlation": 0.0,
    "borrow": 0.0,
    "perturb": 0.0,
    "slowdown": 0.0,
    "average_over": 1,
}
REFERENCE_PRESET: Json = {  # Continual World's learner
    **NO_AIDS,
    "steps_per_task": 1_000_000,
    "episode_length": 200,
    "envs_per_task": 1,
    "evals_per_task": 50,
    "eval_goals": 10,
    "network": "published",
    "hidden_layers": 4,
    "num_critics": 2,
    "buffer_size": 1_000_000,
    "opening_steps": 10_000,
    "learning_starts": 1_000,
    "gamma": 0.99,
    "n_step": 1,
    "batch_size": 128,
    "steps_per_update": 1,
    "tau": 0.005,
    "learning_rate": 1e-3,
    "alpha": math.e,
    "target_entropy": -4.0,
}
MOST_DEFAULT_EVALUATIONS = 20  # each scores every stage, so one at every switch would take quadratic time


def preset_settings(args: Args, num_tasks: int) -> Json:
    """What the chosen preset, method and budget change from the defaults in `Args`."""
    if args.method not in METHODS:
        raise Refusal(f"unknown --method {args.method!r:.80}; choose from {', '.join(METHODS)}")
    method = METHODS[args.method]
    if args.preset == "reference":
        settings = {**REFERENCE_PRESET, **method.reference}
    else:
        settings = dict(method.fast)

    num_stages = len(sequence(args))
    if "steps_per_task" in args.model_fields_set:
        steps_per_task = args.steps_per_task
    elif "total_timesteps" in args.model_fields_set:
        steps_per_task = max(args.total_timesteps // num_stages, 1)
    else:
        steps_per_task = settings.get("steps_per_task", args.steps_per_task)
    return {
        "eval_every": steps_per_task * math.ceil(num_stages / MOST_DEFAULT_EVALUATIONS),
        **settings,
        "steps_per_task": steps_per_task,
        "total_timesteps": steps_per_task * num_stages,
    }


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


def layers_after_linear(depth: int, width: int, args: Args) -> list[nn.Module]:
    if args.network == "layernorm":
        return [nn.LayerNorm(width), nn.ReLU(inplace=True)]
    if depth == 0:  # Continual World normalises only the first layer
        return [nn.LayerNorm(width), nn.Tanh()]
    return [nn.LeakyReLU(0.2)]


class MultiHead(nn.Module):
    """A shared trunk, and a linear head for each stage. The stage only selects a head: it is not an input."""

    def __init__(self, inputs: int, width: int, outputs: int, args: Args) -> None:
        super().__init__()
        self.trunk = nn.Sequential()
        for depth in range(args.hidden_layers):
            self.trunk.append(nn.Linear(inputs, width))
            self.trunk.extend(layers_after_linear(depth, width, args))
            inputs = width

        num_stages = len(sequence(args))
        self.heads = nn.Linear(width, num_stages * outputs)  # side by side
        self.head_rows = nn.Buffer(torch.arange(num_stages * outputs).view(num_stages, outputs), persistent=False)
        for weight in self.heads.parameters():
            weight.data *= 0.1  # a new head's outputs start near 0

    def forward(self, inputs: Tensor, stage: Tensor) -> Tensor:
        every_head = self.heads(self.trunk(inputs))  # (batch, stages * outputs)
        outputs = every_head.gather(1, self.head_rows[stage])  # (batch, outputs)
        return outputs.to(inputs.dtype)  # back from bfloat16, under --amp


class Actor(nn.Module):
    """A Gaussian squashed by tanh."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.net = MultiHead(count_features(args), args.actor_width, 2 * ACTION_DIM, args)
        first_stages = [sequence(args).index(task) for task in task_names(args)]
        self.latest_stage = nn.Buffer(torch.tensor(first_stages))  # for each task, the head that `forward` plays

    def gaussian(self, obs: Tensor, stage: Tensor, acting: bool = False) -> tuple[Tensor, Tensor]:
        """The mean and the log std before squashing, each (batch, 4). A method may act otherwise than it learns."""
        if acting:
            outputs = METHODS[self.args.method].acting_outputs(self.net, obs, stage)
        else:
            outputs = self.net(obs, stage)
        mean, raw_std = outputs.chunk(2, dim=1)
        if self.args.network == "published":
            log_std = raw_std.clamp(-20, 2)
        else:  # smoothly within (-5, 2), and about 0 at 0
            log_std = 3.5 * (raw_std + 0.5).tanh() - 1.5
        return mean, log_std

    def sample(self, obs: Tensor, stage: Tensor) -> tuple[Tensor, Tensor]:
        """Actions (batch, 4) and their log-probabilities (batch,)."""
        mean, log_std = self.gaussian(obs, stage)
        noise = torch.randn_like(mean)
        unsquashed = mean + log_std.exp() * noise  # the reparameterisation trick
        log_tanh_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))  # a stable log(1 - tanh²)
        gaussian_log_prob = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        log_prob = gaussian_log_prob - log_tanh_slope
        return unsquashed.tanh(), log_prob.sum(dim=1)

    def forward(self, obs: Tensor, task: Tensor) -> Tensor:
        """The action without noise."""
        mean, _ = self.gaussian(obs, self.latest_stage[task], acting=True)
        return mean.tanh()

    def select_head(self, stage: int) -> None:
        """From now on, `forward` plays the task of this stage with the stage's head."""
        task = sequence(self.args)[stage]
        self.latest_stage[task_names(self.args).index(task)] = stage


class Critics(nn.ModuleList):
    """An ensemble of Q-networks. Its output is (critics, batch)."""

    def forward(self, obs: Tensor, stage: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([obs, action], dim=1)
        values = torch.stack([net(inputs, stage) for net in self])
        return values.squeeze(2)


def make_agent(weights: StateDict, args: Args, stage: int | None = None) -> "Agent":
    """The policy that is evaluated, from the content of policy.pt. A repeated task plays its latest head, or `stage`'s."""
    actor = Actor(args)
    METHODS[args.method](actor, args)  # it may add buffers to the actor
    actor.load_state_dict(weights["actor"])
    if stage is not None:
        num_stages = len(sequence(args))
        if stage not in range(num_stages):
            raise Refusal(f"this run has no stage {stage!r:.80}; choose one from 0 to {num_stages - 1}")
        actor.select_head(stage)
    return Agent(actor, args)


# ======== 4. Replay buffer ========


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


class Episodes(NamedTuple):
    """Whole episodes, all in float32. `length` counts actions, each of which is held for --action-repeat steps."""

    obs: Tensor  # (episodes, length + 1, features)
    action: Tensor  # (episodes, length, 4)
    reward: Tensor  # (episodes, length) raw; the mean over the steps for which the action was held
    success: Tensor  # (episodes, length)
    stage: Tensor  # (episodes,)
    terminated: Tensor  # (episodes,)
    played: Tensor  # (episodes,) the actions before the episode ended; 0 in an empty slot


class Batch(NamedTuple):
    """n-step transitions."""

    obs: Tensor  # (batch, features)
    stage: Tensor  # (batch,)
    action: Tensor  # (batch, 4)
    reward: Tensor  # (batch,) summed with discounts up to next_obs
    discount: Tensor  # (batch,) 0 after a termination, but not at a time limit
    next_obs: Tensor  # (batch, features)


GROWTH = 1.25  # the room that a growing buffer takes, as a multiple of what it needs


def random_below(limits: Tensor) -> Tensor:
    """A random integer below each limit. torch.randint takes only one limit."""
    return torch.randint_like(limits, 2**40) % limits


class Replay(EpisodeStore[Episodes]):
    """A ring of whole episodes, with their raw rewards. For a method that keeps transitions, it grows and loses none.

    `plan` gives each row of a batch its stage, once an iteration. `sample` then needs no CPU, and so fits in a CUDA graph.
    """

    def __init__(self, args: Args, device: torch.device) -> None:
        self.args = args
        self.device = device
        self.num_stages = len(sequence(args))
        self.num_features = count_features(args)
        self.length = math.ceil(args.episode_length / args.action_repeat)  # of an episode, in actions
        self.discount = args.gamma**args.action_repeat  # per action
        self.lookahead = torch.arange(args.n_step, device=device)
        super().__init__(self.blank_episodes(1), args.buffer_size // args.episode_length, device)

        # Row i of a batch is drawn from sorted_slots[row_first[i] : row_first[i] + row_count[i]].
        self.sorted_slots = torch.zeros(self.capacity, dtype=torch.long, device=device)
        self.row_first = torch.zeros(args.batch_size, dtype=torch.long, device=device)
        self.row_count = torch.zeros(args.batch_size, dtype=torch.long, device=device)
        self.row_stage = torch.zeros(args.batch_size, dtype=torch.long, device=device)

    def blank_episodes(self, count: int, device: torch.device | str = "cpu") -> Episodes:
        return Episodes(
            obs=torch.zeros(count, self.length + 1, self.num_features, device=device),
            action=torch.zeros(count, self.length, ACTION_DIM, device=device),
            reward=torch.zeros(count, self.length, device=device),
            success=torch.zeros(count, self.length, device=device),
            stage=torch.zeros(count, device=device),
            terminated=torch.zeros(count, device=device),
            played=torch.zeros(count, device=device),
        )

    def store(self, episodes: Episodes) -> None:
        self.make_room(self.count + len(episodes.stage))
        super().store(episodes)

    def make_room(self, count: int) -> None:
        """Grows to hold `count` episodes, if all must be kept. --buffer-size falls short when episodes end early."""
        if count <= self.capacity or not METHODS[self.args.method].keeps_transitions:
            return
        capacity = math.ceil(GROWTH * count)
        larger = self.blank_episodes(capacity, self.device)
        filled = min(self.count, self.capacity)
        for new, old in zip(larger, self.stored, strict=True):
            new[:filled] = old[:filled]
        self.stored = larger
        self.capacity = capacity
        self.sorted_slots = self.sorted_slots.new_zeros(capacity)

    def clear(self) -> None:
        for field in self.stored:
            field[: self.count] = 0

    def plan(self, row_stages: Tensor) -> None:
        """Fixes the stage of each row of a batch, until the buffer next changes."""
        slot_stages = self.stored.stage[: self.count].long().cpu()
        is_empty = self.stored.played[: self.count].cpu() == 0
        slot_stages[is_empty] = self.num_stages  # so that they sort last
        slots = self.slot_order()
        by_stage = slot_stages[slots].argsort(stable=True)
        self.sorted_slots[: len(slots)] = slots[by_stage]

        counts = slot_stages.bincount()  # of each stage's episodes
        firsts = counts.cumsum(0) - counts  # where each stage begins in sorted_slots
        has_episodes = counts[row_stages] > 0
        row_stages = torch.where(has_episodes, row_stages, row_stages.max())  # the latest stage fills in for an empty one
        self.row_first.copy_(firsts[row_stages])
        self.row_count.copy_(counts[row_stages])
        self.row_stage.copy_(row_stages)

    def slot_order(self) -> Tensor:
        """The slots that have been written, in the order in which `plan` lists them within a stage."""
        return torch.arange(min(self.count, self.capacity))

    def shape_rewards(self, reward: Tensor, success: Tensor) -> Tensor:
        """The rewards that learning sees."""
        return reward

    def sample(self) -> Batch:
        """For each row, a random episode of its stage, and a window of up to --n-step actions in that."""
        stored = self.stored
        slot = self.sorted_slots[self.row_first + random_below(self.row_count)]
        length = stored.played[slot].long()
        start = random_below(length)
        end = torch.minimum(start + self.args.n_step, length)  # a window stops at the episode's last observation

        steps = start[:, None] + self.lookahead  # (batch, n_step)
        in_window = steps < end[:, None]
        steps = steps.clamp(max=self.length - 1)  # those past the window are read, and then count for nothing
        rewards = self.shape_rewards(stored.reward[slot[:, None], steps], stored.success[slot[:, None], steps])
        terminated = torch.where(end == length, stored.terminated[slot], 0)
        return Batch(
            obs=stored.obs[slot, start],
            stage=self.row_stage,
            action=stored.action[slot, start],
            reward=(rewards * in_window * self.discount**self.lookahead).sum(dim=1),
            discount=self.discount ** (end - start) * (1 - terminated),
            next_obs=stored.obs[slot, end],
        )

    def states(self, count: int) -> Tensor:
        """Random observations (count, features), drawn as those of batches are."""
        batches = [self.sample().obs for _ in range(math.ceil(count / self.args.batch_size))]
        return torch.cat(batches)[:count]


# ======== 5. SAC. Each loss has one value per sample, (batch,). ========


def critic_loss(actor: Actor, critics: Critics, targets: Critics, log_alpha: Tensor, batch: Batch) -> Tensor:
    """The squared error to r + γ (min Q'(s', a') - α log π(a'|s')), summed over the critics."""
    with torch.no_grad():
        alpha = log_alpha[batch.stage].exp()
        next_action, next_log_prob = actor.sample(batch.next_obs, batch.stage)
        next_q = targets(batch.next_obs, batch.stage, next_action).amin(dim=0)
        target = batch.reward + batch.discount * (next_q - alpha * next_log_prob)
    q = critics(batch.obs, batch.stage, batch.action)  # (critics, batch)
    return (q - target).square().sum(dim=0)


class ActorLoss(NamedTuple):
    """The actor's loss, the temperatures' loss, and the policy's entropy."""

    policy: Tensor
    alpha: Tensor
    entropy: Tensor


def actor_loss(actor: Actor, critics: Critics, log_alpha: Tensor, batch: Batch) -> ActorLoss:
    """The actor minimises α log π(a|s) - min Q(s, a). A stage's α rises while its entropy is below the target."""
    action, log_prob = actor.sample(batch.obs, batch.stage)
    q = critics(batch.obs, batch.stage, action).amin(dim=0)
    stage_log_alpha = log_alpha[batch.stage]
    alpha = stage_log_alpha.detach().exp()
    entropy = -log_prob.detach()
    alpha_loss = stage_log_alpha * (entropy - actor.args.target_entropy)
    return ActorLoss(policy=alpha * log_prob - q, alpha=alpha_loss, entropy=entropy)


@torch.no_grad()
def polyak_update(targets: list[Tensor], sources: list[Tensor], rate: float) -> None:
    """target ← (1 - rate) target + rate source, for all weights in one kernel."""
    torch._foreach_lerp_(targets, sources, rate)


LOGGED = ["qf_loss", "actor_loss", "alpha_loss", "entropy", "penalty"]


class Learner(nn.Module):
    """SAC's networks, optimisers and update, with the hooks of a `Method`. Long work calls `poll`, so that signals stop it."""

    def __init__(self, args: Args, replay: Replay, device: torch.device, poll: Callable[[], None]) -> None:
        super().__init__()
        self.args = args
        self.replay = replay
        self.poll = poll
        self.stage = 0

        self.actor = Actor(args)
        critic_inputs = count_features(args) + ACTION_DIM
        self.critics = Critics(MultiHead(critic_inputs, args.critic_width, 1, args) for _ in range(args.num_critics))
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(torch.full((len(sequence(args)),), math.log(args.alpha)))
        self.method = METHODS[args.method](self.actor, args)
        self.method.attach(self)
        self.to(device)

        self.actor_weights: list[Tensor] = list(self.actor.parameters())
        self.critic_weights: list[Tensor] = list(self.critics.parameters())
        self.target_weights: list[Tensor] = list(self.targets.parameters())
        adam = functools.partial(torch.optim.Adam, lr=args.learning_rate, fused=True, capturable=True)
        self.critic_optimizer = adam(self.critic_weights)
        self.actor_optimizer = adam([*self.actor_weights, self.log_alpha])

        # Without --compile and --amp, these are the plain functions.
        self.critic_loss = accelerated(critic_loss, args, device)
        self.actor_loss = accelerated(actor_loss, args, device)
        self.is_graphed = uses_cuda_graph(args, device)
        self.graph: CudaGraphed | None = None  # set it to None whenever a tensor or a number that it holds is replaced
        # Losses to log stay on the device until the iteration ends, because reading them waits for the GPU.
        self.latest = {name: torch.zeros((), device=device) for name in LOGGED}

    def update(self) -> None:
        if not self.is_graphed:
            self.gradient_step()
            return
        if self.graph is None:
            self.graph = CudaGraphed(self.gradient_step)
        self.graph()

    def gradient_step(self) -> None:
        batch = self.replay.sample()
        self.update_critics(batch)
        self.update_actor(batch)
        polyak_update(self.target_weights, self.critic_weights, self.args.tau)

    def update_critics(self, batch: Batch) -> None:
        loss = self.critic_loss(self.actor, self.critics, self.targets, self.log_alpha, batch)
        self.critic_optimizer.zero_grad()
        loss.mean().backward()
        self.critic_optimizer.step()
        self.note(qf_loss=loss)

    def update_actor(self, batch: Batch) -> None:
        losses = self.actor_loss(self.actor, self.critics, self.log_alpha, batch)
        loss = losses.policy + losses.alpha
        if self.stage > 0:
            penalty = self.args.penalty * self.method.penalty(self.actor, self.stage)
            loss = loss + penalty
            self.note(penalty=penalty)
        self.actor_optimizer.zero_grad()
        loss.mean().backward(inputs=[*self.actor_weights, self.log_alpha])  # skips the critics' weight gradients
        self.method.edit_gradients(self.actor, self.stage)
        if self.args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.actor_weights, self.args.max_grad_norm)
        self.actor_optimizer.step()
        self.note(actor_loss=losses.policy, alpha_loss=losses.alpha, entropy=losses.entropy)

    def policy(self) -> Actor:
        """The actor that is saved and scored."""
        return self.actor

    def set_stage(self, stage: int) -> None:
        if stage != self.stage:
            self.graph = None
        self.stage = stage
        self.actor.select_head(stage)
        self.policy().select_head(stage)

    def plan_batches(self) -> None:
        """Half of a batch is from earlier stages, if the method keeps them. With equal shares a late task would get few."""
        row_stages = torch.full((self.args.batch_size,), self.stage)
        if self.method.keeps_transitions:
            half = self.args.batch_size // 2
            row_stages[:half] = torch.randint(max(self.stage, 1), (half,))
        self.replay.plan(row_stages)

    def remember(self, episodes: Episodes) -> None:
        capacity = self.replay.capacity
        self.replay.store(episodes)
        if self.replay.capacity != capacity:  # it has grown, and so moved
            self.graph = None

    def end_task(self) -> None:
        self.consolidate()
        self.restart()

    def consolidate(self) -> None:
        """Lets the method protect what the stage has learned. Its batches come from this stage alone."""
        self.replay.plan(torch.full((self.args.batch_size,), self.stage))
        self.method.end_task(self, self.stage)

    def restart(self) -> None:
        """Keeps all weights, and starts Adam anew."""
        self.critic_optimizer.state.clear()
        self.actor_optimizer.state.clear()
        self.graph = None

    def note(self, **losses: Tensor) -> None:
        for name, values in losses.items():
            self.latest[name].copy_(values.detach().mean())

    def losses(self) -> dict[str, float]:
        """Those of the latest update."""
        return {f"losses/{name}": value.item() for name, value in self.latest.items()}


# ======== 6. Continual learning methods. All but perfect memory protect the actor only. ========


class Method(nn.Module):
    """Fine-tuning, whose hooks do nothing. `class Mine(Method, name="mine")` adds a method, whose buffers are saved.

    In every hook that runs during training, `self.learner` leads to the critics, the losses and the replay buffer.
    A GPU may replay `penalty` and `edit_gradients` as a CUDA graph, so they change tensors in place and never call .item().
    """

    fast: ClassVar[Json] = {}  # the settings that this method changes in each preset
    reference: ClassVar[Json] = {}
    keeps_transitions = False  # otherwise each switch empties the replay buffer
    opens_with_old_heads = False  # otherwise each task opens with uniform actions

    def __init_subclass__(cls, name: str) -> None:
        METHODS[name] = cls

    def __init__(self, actor: Actor, args: Args) -> None:
        super().__init__()
        self.args = args
        self._learner: weakref.ref[Learner] | None = None

    def attach(self, learner: Learner) -> None:
        self._learner = weakref.ref(learner)  # PyTorch would take a plain attribute for a part of this module

    @property
    def learner(self) -> Learner:
        learner = self._learner() if self._learner else None
        if learner is None:
            raise RuntimeError("a method has its learner only in its hooks, since a loaded policy builds it without one")
        return learner

    @staticmethod
    def acting_outputs(net: MultiHead, obs: Tensor, stage: Tensor) -> Tensor:
        """The actor's outputs whenever it acts, also in a loaded policy."""
        return net(obs, stage)

    def penalty(self, actor: Actor, stage: int) -> Tensor:
        """What the actor's loss gains from the second stage on, before the weight of --penalty."""
        return actor.net.heads.weight.new_zeros(())

    def edit_gradients(self, actor: Actor, stage: int) -> None:
        """Runs before each step of the actor's optimiser."""

    def end_task(self, learner: Learner, stage: int) -> None:
        """Runs before each switch, while the replay buffer still holds the stage's episodes."""


METHODS = {"finetune": Method}


def trunk_vector(actor: Actor) -> Tensor:
    """The weights that all stages share, (weights,)."""
    return parameters_to_vector(actor.net.trunk.parameters())


class L2(Method, name="l2"):
    """Holds the actor's trunk near where the last task left it. Each task adds 1 to every weight's importance."""

    fast = {"penalty": 0.1}
    reference = {"penalty": 1e5}

    def __init__(self, actor: Actor, args: Args) -> None:
        super().__init__(actor, args)
        size = len(trunk_vector(actor))
        self.anchor = nn.Buffer(torch.zeros(size))
        self.importance = nn.Buffer(torch.zeros(size))

    def penalty(self, actor: Actor, stage: int) -> Tensor:
        return self.importance @ (trunk_vector(actor) - self.anchor).square()

    def end_task(self, learner: Learner, stage: int) -> None:
        self.anchor.copy_(trunk_vector(learner.actor).detach())
        self.importance.add_(self.task_importance(learner, stage).detach())

    def task_importance(self, learner: Learner, stage: int) -> Tensor:
        return torch.ones_like(self.importance)


LEAST_FISHER = 1e-5  # so that no weight is left wholly free


class EWC(L2, name="ewc"):
    """Elastic weight consolidation (Kirkpatrick et al., 2017, arXiv 1612.00796): L2, weighted by the Fisher information."""

    fast = {"penalty": 0.3, "memory_size": 512}
    reference = {"penalty": 1e4, "memory_size": 2_560}

    def task_importance(self, learner: Learner, stage: int) -> Tensor:
        """For a Gaussian, the diagonal of the Fisher information is (∂μ / σ)² + 2 (∂ log σ)², summed over the actions."""
        weights = list(learner.actor.net.trunk.parameters())
        head = torch.tensor([stage], device=self.importance.device)
        total = torch.zeros_like(self.importance)
        for obs in learner.replay.states(self.args.memory_size):
            learner.poll()
            mean, log_std = learner.actor.gaussian(obs[None], head)
            std = log_std.detach().exp()
            outputs = torch.cat([mean[0] / std[0], math.sqrt(2) * log_std[0]])  # (8,)
            gradients = [parameters_to_vector(torch.autograd.grad(output, weights, retain_graph=True)) for output in outputs]
            fisher = torch.stack(gradients).square().sum(dim=0)  # (weights,)
            total += fisher.clamp(min=LEAST_FISHER)
        return total / self.args.memory_size


def trunk_layers(net: MultiHead) -> dict[str, nn.Linear]:
    """The trunk's linear layers, by their names within `net`."""
    return {f"trunk.{index}": layer for index, layer in enumerate(net.trunk) if isinstance(layer, nn.Linear)}


class PackNet(Method, name="packnet"):
    """PackNet (Mallya and Lazebnik, 2018, arXiv 1711.05769). Each stage owns an equal share of the trunk's weights.

    Later stages use those weights but leave them alone, and earlier stages act without them.
    """

    fast = {"retrain_updates": 1_600}
    reference = {"retrain_updates": 100_000, "max_grad_norm": 2e-5}

    def __init__(self, actor: Actor, args: Args) -> None:
        super().__init__(actor, args)
        self.layers = list(trunk_layers(actor.net).values())
        for layer in self.layers:  # each weight's stage is kept in the actor, because the saved policy needs it
            layer.register_buffer("owner", torch.zeros_like(layer.weight, dtype=torch.int8))

    @staticmethod
    def acting_outputs(net: MultiHead, obs: Tensor, stage: Tensor) -> Tensor:
        outputs = obs.new_zeros(len(obs), 2 * ACTION_DIM)
        for head in stage.unique():
            masked_weights = {}
            for name, layer in trunk_layers(net).items():
                masked_weights[f"{name}.weight"] = layer.weight * (layer.get_buffer("owner") <= head)
            uses_head = stage == head
            outputs[uses_head] = torch.func.functional_call(net, masked_weights, (obs[uses_head], stage[uses_head]))
        return outputs

    def edit_gradients(self, actor: Actor, stage: int) -> None:
        for layer in self.layers:
            if layer.weight.grad is not None:
                layer.weight.grad.mul_(layer.get_buffer("owner") == stage)
        for weight in actor.net.trunk.parameters():
            if stage > 0 and weight.ndim == 1:  # biases and LayerNorm are shared, so only the first task trains them
                weight.grad = None

    def end_task(self, learner: Learner, stage: int) -> None:
        for layer in self.layers:
            self.prune(layer, stage)
        learner.restart()  # Adam's momentum would move the freed weights
        for _ in range(self.args.retrain_updates):
            learner.update()
            learner.poll()

    @torch.no_grad()
    def prune(self, layer: nn.Linear, stage: int) -> None:
        """The stage keeps its share of the weights that it has trained, the largest. The next stage gets the rest, as 0."""
        owner = layer.get_buffer("owner")
        is_owned = owner == stage
        sizes = layer.weight[is_owned].abs()
        ranks = sizes.argsort(descending=True).argsort()  # 0 for the largest
        stages_left = len(sequence(self.args)) - stage
        is_freed = ranks >= len(ranks) // stages_left
        owner[is_owned] = torch.where(is_freed, stage + 1, stage).to(owner.dtype)
        layer.weight[owner > stage] = 0


class ClonEx(Method, name="clonex"):
    """ClonEx-SAC (Wołczyk et al., 2022, arXiv 2209.13900).

    It clones the policy that each earlier task ended with, on stored states, and explores with the best earlier head.
    """

    reference = {"penalty": 100.0, "memory_size": 10_000, "max_grad_norm": 0.1}
    opens_with_old_heads = True

    def __init__(self, actor: Actor, args: Args) -> None:
        super().__init__(actor, args)
        num_switches = len(sequence(args)) - 1
        self.obs = nn.Buffer(torch.zeros(num_switches, args.memory_size, count_features(args)))
        self.mean = nn.Buffer(torch.zeros(num_switches, args.memory_size, ACTION_DIM))
        self.log_std = nn.Buffer(torch.zeros(num_switches, args.memory_size, ACTION_DIM))

    def penalty(self, actor: Actor, stage: int) -> Tensor:
        """KL(current ‖ stored) on a batch of the earlier stages' states."""
        stages = torch.randint(stage, (self.args.batch_size,), device=self.obs.device)
        states = torch.randint_like(stages, self.args.memory_size)
        mean, log_std = actor.gaussian(self.obs[stages, states], stages)
        current = Normal(mean, log_std.exp(), validate_args=False)  # validating would wait for the GPU
        stored = Normal(self.mean[stages, states], self.log_std[stages, states].exp(), validate_args=False)
        return kl_divergence(current, stored).sum(dim=1).mean()

    @torch.no_grad()
    def end_task(self, learner: Learner, stage: int) -> None:
        self.obs[stage] = learner.replay.states(self.args.memory_size)
        stages = torch.full((self.args.memory_size,), stage, device=self.obs.device)
        mean, log_std = learner.actor.gaussian(self.obs[stage], stages)
        self.mean[stage] = mean
        self.log_std[stage] = log_std


class PerfectMemory(Method, name="replay"):
    """Keeps every transition, so that the actor and the critics train on all tasks so far."""

    fast = {"buffer_size": 4_000_000}
    reference = {"buffer_size": 20_000_000, "batch_size": 512}
    keeps_transitions = True


# ======== 7. Continual World's metrics ========

NOT_YET_SCORED = -1.0


class Scorer:
    """Scores each stage under its own head.

    Forgetting compares scores under the final protocol. Learning curves use fewer goals, and training's horizon.
    """

    def __init__(self, args: Args) -> None:
        self.args = args
        self.tasks = sequence(args)
        self.curves = np.full((len(self.tasks), args.evals_per_task), NOT_YET_SCORED)  # each stage's, while it trains
        self.when_learned = np.zeros(len(self.tasks))  # each stage's success at its end

    def score_current(self, run: "Run", actor: Actor, stage: int) -> None:
        """After an iteration, takes the points of the stage's learning curve that have come due."""
        args = self.args
        stage_steps = run.envs.env_steps - stage * args.steps_per_task
        num_due = stage_steps * args.evals_per_task // args.steps_per_task
        due = self.curves[stage, :num_due]  # a view, so that writing to it fills in the curve
        is_missing = due == NOT_YET_SCORED  # several, if an iteration is longer than the gap between two points
        has_ended = stage_steps >= args.steps_per_task
        if not is_missing.any() and not has_ended:
            return
        with run.evaluating():
            agent = new_agent(states_of({"actor": actor}), args)
            due[is_missing] = self.play(run, agent, [self.tasks[stage]], is_final=False)["success"]
            if has_ended:
                self.when_learned[stage] = self.play(run, agent, [self.tasks[stage]], is_final=True)["success"]
        run.log({"eval/current_task": due[-1]})

    def score_all(self, run: "Run", agent: "Agent", num_goals: int) -> Json:
        """Every task under its latest head, and every stage under its own. The final evaluation adds the metrics."""
        is_final = run.env_steps >= self.args.total_timesteps
        actor = cast(Actor, agent.policy)
        scores = self.play(run, agent, run.task_names, is_final)
        success_by_stage = dict(zip(actor.latest_stage.tolist(), scores["by_task"].values(), strict=True))
        for stage, task in enumerate(self.tasks):
            if stage not in success_by_stage:  # its task comes more than once
                actor.select_head(stage)
                success_by_stage[stage] = self.play(run, agent, [task], is_final)["success"]
        scores["by_stage"] = [success_by_stage[stage] for stage in range(len(self.tasks))]
        if is_final:
            scores.update(self.metrics(scores["by_stage"]))
        return scores

    def play(self, run: "Run", agent: "Agent", tasks: list[str], is_final: bool) -> Json:
        args = self.args
        goals = {task: run.goals.train[task] for task in tasks}
        if is_final:
            return evaluate(agent, run.eval_envs, goals, args.final_eval_goals, args.eval_episode_length)
        return evaluate(agent, run.eval_envs, goals, args.eval_goals, min(args.episode_length, args.eval_episode_length))

    def metrics(self, final_success: list[float]) -> Json:
        return {
            "sequence": self.tasks,
            "when_learned": self.when_learned.tolist(),
            "learning_curves": self.curves.tolist(),
            "average_performance": float(np.mean(final_success)),
            "forgetting": float(np.mean(self.when_learned - final_success)),
            "forward_transfer": None,  # until benchmark/forward_transfer.py has trained each task alone
        }

    def state(self) -> Tensors:
        """Views of the state, to save from and to resume into."""
        return {"curves": torch.from_numpy(self.curves), "when_learned": torch.from_numpy(self.when_learned)}


# ======== 8. Training loop ========


class Explorer:
    """Samples actions from the current head. A task opens with uniform actions, or under ClonEx with earlier heads."""

    def __init__(self, args: Args, rng: np.random.Generator) -> None:
        self.args = args
        self.rng = rng  # for subclasses: the run saves it, so that they resume exactly
        num_stages = len(sequence(args))
        self.returns = np.zeros((num_stages, num_stages))  # [stage, head]: the head's recent return on the stage's task
        # For this iteration:
        self.stage = 0
        self.is_opening = False
        self.is_uniform = False
        self.heads = np.zeros(args.envs_per_task, int)  # the one that starts each environment's episode

    def start_iteration(self, stage: int, stage_steps: int) -> None:
        args = self.args
        has_old_heads = stage > 0 and METHODS[args.method].opens_with_old_heads
        self.stage = stage
        self.is_opening = stage_steps < args.opening_steps
        self.is_uniform = self.is_opening and not has_old_heads
        self.heads = np.full(args.envs_per_task, stage)
        if self.is_opening and has_old_heads:  # each earlier head plays one episode, and then the best plays on
            iterations_played = stage_steps // (args.envs_per_task * args.episode_length)
            episode_numbers = iterations_played * args.envs_per_task + np.arange(args.envs_per_task)
            self.heads = np.where(episode_numbers < stage, episode_numbers, self.best_old_head())

    def best_old_head(self) -> int:
        return int(self.returns[self.stage, : max(self.stage, 1)].argmax())

    def act(self, actor: Actor, obs: Tensor, step: int) -> ndarray:
        """Actions (environments, 4)."""
        noise = torch.randn(len(obs), ACTION_DIM, device=obs.device)
        return self.sample(actor, obs, self.heads, noise)

    @torch.no_grad()
    def sample(self, actor: Actor, obs: Tensor, heads: ndarray, noise: Tensor) -> ndarray:
        if self.is_uniform:
            action = 2 * torch.rand_like(noise) - 1
        else:
            mean, log_std = actor.gaussian(obs, torch.from_numpy(heads).to(obs.device), acting=True)
            action = (mean + log_std.exp() * noise).tanh()
        return action.cpu().numpy()

    def steps_per_update(self) -> float:
        return self.args.steps_per_update

    def end_iteration(self, envs: "VectorEnv") -> None:
        if self.is_uniform:
            return
        for head, episode_return in zip(self.heads, envs.returns, strict=True):
            earlier = self.returns[self.stage, head]
            if earlier == 0:  # the head's first episode
                earlier = episode_return
            self.returns[self.stage, head] = (episode_return + earlier) / 2

    def state(self) -> Tensors:
        """Views of the state, to save from and to resume into."""
        return {"returns": torch.from_numpy(self.returns)}


def play_episodes(run: "Run", learner: Learner, explorer: Explorer) -> Episodes:
    """Plays an episode of the current task in every environment, and learns while the workers simulate."""
    args = run.args
    envs = run.envs
    stage = learner.stage
    stage_steps = run.env_steps - stage * args.steps_per_task
    is_learning = stage_steps >= max(args.learning_starts, run.round_steps)
    if is_learning:
        learner.plan_batches()
    explorer.start_iteration(stage, stage_steps)

    episodes = learner.replay.blank_episodes(run.num_envs)
    task = run.task_names.index(sequence(args)[stage])
    obs = run.start_episodes(np.full(run.num_envs, task))
    episodes.obs[:, 0] = torch.from_numpy(extract_features(obs, args.features))
    for step in range(learner.replay.length):
        action = explorer.act(learner.actor, episodes.obs[:, step].to(run.device, copy=True), step)
        is_playing = envs.steps_left > 0
        envs.step_async(action)
        if is_learning:
            for _ in updates_due(run, explorer.steps_per_update()):
                learner.update()
        obs, reward = envs.step_wait()

        episodes.action[:, step] = torch.from_numpy(action)
        episodes.reward[:, step] = torch.from_numpy(reward)
        episodes.success[:, step] = torch.from_numpy(envs.succeeding)
        episodes.obs[:, step + 1] = torch.from_numpy(extract_features(obs, args.features))
        episodes.played.add_(torch.from_numpy(is_playing))
    episodes.stage[:] = stage
    episodes.terminated[:] = torch.from_numpy(envs.terminated)

    explorer.end_iteration(envs)
    run.log({"losses/alpha": learner.log_alpha[stage].exp().item()})
    if is_learning:
        run.log(learner.losses())
    return episodes


def stage_at(env_steps: int, args: Args) -> int:
    return min(env_steps // args.steps_per_task, len(sequence(args)) - 1)


def train(args: Args, on_evaluation: Callable[[Json], object] | None = None) -> Json:
    """Trains or resumes one run, and returns the content of its result.json. `on_evaluation` gets each evaluation."""
    args = settle(args)
    check_budgets(args)
    scorer = Scorer(args)
    with Run(
        args,
        on_evaluation,
        num_envs=args.envs_per_task,  # one task at a time
        score=scorer.score_all,
        learns_while_playing=True,
        free_settings=FREE_SETTINGS - SCORING_SETTINGS,
    ) as run:
        # For the textbook algorithm, write Replay for AidedReplay, Learner for AidedLearner and Explorer for AidedExplorer,
        # and delete section 9. Then train with --preset reference, which asks for no aid.
        replay = AidedReplay(args, run.device)
        learner = AidedLearner(args, replay, run.device, run.poll)
        explorer = AidedExplorer(args, run.rng)
        run.keep(
            learner=learner,
            critic_optimizer=learner.critic_optimizer,
            actor_optimizer=learner.actor_optimizer,
            explorer=explorer.state(),
            scorer=scorer.state(),
            replay=GrowingReplayFiles(replay),
        )

        for envs in run.rounds(actor=learner.policy()):  # evaluates, logs and saves between iterations
            stage = stage_at(run.env_steps, args)
            learner.set_stage(stage)
            episodes = play_episodes(run, learner, explorer)
            is_switch = stage_at(envs.env_steps, args) > stage
            if is_switch:
                learner.end_task()
            scorer.score_current(run, learner.policy(), stage)

            # The replay buffer changes last, because a signal until now saves the state from before this iteration.
            learner.remember(episodes)
            if is_switch and not learner.method.keeps_transitions:
                replay.clear()
    return run.result


# ======== 9. Aids. They are hand-made, and no part of SAC or of any method. docs/continual.md describes each. ========

MAX_REWARD = 10  # of Meta-World's, per step
BEST_RETURN = 9.0  # rewards are scaled so that a task's best episode, played for ever, would have this return
LEAST_MEAN_REWARD = 0.1  # bounds that scale, while rewards are faint
ELITE_EVERY = 4  # one row of a batch in this many comes from the task's elite
SMALLEST_ELITE = 3  # episodes, to which --elite adds its share


class AidedReplay(Replay):
    """Adds --reward-power, --success-bonus, --scale-rewards and --elite."""

    def __init__(self, args: Args, device: torch.device) -> None:
        super().__init__(args, device)
        self.row_scale = torch.ones(args.batch_size, device=device)

    def shape_rewards(self, reward: Tensor, success: Tensor) -> Tensor:
        size = MAX_REWARD * (reward.abs() / MAX_REWARD) ** self.args.reward_power  # keeps 0 and the maximum
        return size.copysign(reward) + self.args.success_bonus * success  # the bonus lifts success above a level reward

    def mean_rewards(self) -> Tensor:
        """Of each slot that has been written."""
        return self.shape_rewards(self.stored.reward[: self.count], self.stored.success[: self.count]).mean(dim=1)

    def slot_order(self) -> Tensor:
        """The best episodes come first."""
        return self.mean_rewards().cpu().argsort(descending=True, stable=True)

    def plan(self, row_stages: Tensor) -> None:
        super().plan(row_stages)
        if self.args.elite:  # the first few grasps would be lost among thousands of failures
            counts = self.row_count[::ELITE_EVERY]
            elite_counts = SMALLEST_ELITE + (self.args.elite * counts).long()
            self.row_count[::ELITE_EVERY] = counts.minimum(elite_counts)
        if self.args.scale_rewards:
            best_slots = self.sorted_slots[self.row_first]
            best_reward = self.mean_rewards()[best_slots].abs().clamp(min=LEAST_MEAN_REWARD)
            self.row_scale.copy_(BEST_RETURN * (1 - self.discount) / best_reward)

    def sample(self) -> Batch:
        batch = super().sample()
        return batch._replace(reward=batch.reward * self.row_scale)


AVERAGING_RATE = 0.1  # of the moving success rates
BEST_LENDER_CHANCE = 0.5  # otherwise a lender is any earlier head
HANDOVER = (0.2, 0.8)  # the share of an episode that a lender plays lies in this range
PERTURBATION_START = (0.3, 0.7)  # as a share of the episode: once the policy is where it gets stuck
PERTURBATION_LENGTH = 3  # in actions, as is a pause between two
GRIPPER_ACTION = 3  # its index in an action


class AidedExplorer(Explorer):
    """Adds --noise-correlation, and --borrow, --perturb and --slowdown, which follow the task's recent success.

    A policy that has never lifted an object cannot learn that lifting pays. The head of an earlier task that has, the
    lender, often lifts this object too.
    """

    def __init__(self, args: Args, rng: np.random.Generator) -> None:
        super().__init__(args, rng)
        self.length = math.ceil(args.episode_length / args.action_repeat)  # of an episode, in actions
        self.success = np.zeros_like(self.returns)  # [stage, head]: the recent rate of episodes that end in success
        # For each environment, in this iteration:
        self.handovers = np.zeros(args.envs_per_task)  # the step at which its first head gives way to the current one
        self.perturbations = np.zeros((self.length, args.envs_per_task, ACTION_DIM))
        self.noise = torch.zeros(args.envs_per_task, ACTION_DIM)

    def own_success(self) -> float:
        return self.success[self.stage, self.stage]

    def start_iteration(self, stage: int, stage_steps: int) -> None:
        super().start_iteration(stage, stage_steps)
        lenders = self.choose_lenders()
        self.handovers = self.rng.uniform(*HANDOVER, self.args.envs_per_task) * self.length
        if self.is_opening:  # the opening's heads play whole episodes
            self.handovers[:] = self.length
        else:
            self.heads = lenders
        self.perturbations = self.draw_perturbations()

    def choose_lenders(self) -> ndarray:
        """The head that starts each episode: the current one, the best earlier one so far, or any earlier one."""
        num_envs = self.args.envs_per_task
        takes_best = self.rng.random(num_envs) < BEST_LENDER_CHANCE
        random_heads = self.rng.integers(max(self.stage, 1), size=num_envs)
        lenders = np.where(takes_best, self.best_old_head(), random_heads)
        borrows = self.rng.random(num_envs) < self.args.borrow * (1 - self.own_success()) ** 2
        return np.where(borrows, lenders, self.stage)

    def draw_perturbations(self) -> ndarray:
        """(length, environments, 4). The policy corrects single-step noise, so each push is held for several actions."""
        num_envs = self.args.envs_per_task
        num_pushes = math.ceil(self.length / PERTURBATION_LENGTH)
        pushes = self.rng.normal(size=(num_pushes, num_envs, ACTION_DIM))
        pushes *= self.rng.integers(2, size=(num_pushes, num_envs, 1))  # half of them are pauses
        pushes[:, :, GRIPPER_ACTION] = 0  # the gripper keeps its hold
        held_pushes = pushes.repeat(PERTURBATION_LENGTH, axis=0)[: self.length]

        is_perturbed = self.rng.random(num_envs) < self.args.perturb * (1 - self.own_success()) ** 2
        first_steps = self.rng.uniform(*PERTURBATION_START, num_envs) * self.length
        has_begun = np.arange(self.length)[:, None] >= first_steps  # (length, environments)
        return held_pushes * (is_perturbed & has_begun)[:, :, None]

    def act(self, actor: Actor, obs: Tensor, step: int) -> ndarray:
        if step == 0:
            self.noise = torch.randn(len(obs), ACTION_DIM, device=obs.device)
        correlation = self.args.noise_correlation
        self.noise = correlation * self.noise + math.sqrt(1 - correlation**2) * torch.randn_like(self.noise)
        heads = np.where(step < self.handovers, self.heads, self.stage)
        action = self.sample(actor, obs, heads, self.noise)
        return (action + self.perturbations[step]).clip(-1, 1)

    def steps_per_update(self) -> float:
        return self.args.steps_per_update * (1 + self.args.slowdown * self.own_success() ** 2)

    def end_iteration(self, envs: "VectorEnv") -> None:
        super().end_iteration(envs)
        if self.is_uniform:
            return
        for head, success in zip(self.heads, envs.succeeding, strict=True):  # a perturbation can brush past a goal
            self.success[self.stage, head] += AVERAGING_RATE * (success - self.success[self.stage, head])

    def state(self) -> Tensors:
        return {**super().state(), "success": torch.from_numpy(self.success)}


class AidedLearner(Learner):
    """Adds --average-over. Each update shakes the actor a little, and a moving average of its weights cancels that."""

    def __init__(self, args: Args, replay: Replay, device: torch.device, poll: Callable[[], None]) -> None:
        super().__init__(args, replay, device, poll)
        self.average = copy.deepcopy(self.actor)
        self.average_weights: list[Tensor] = list(self.average.parameters())
        self.has_retrained = False  # whether the method has called `update` while it consolidates

    def policy(self) -> Actor:
        return self.average

    def update(self) -> None:
        super().update()
        self.has_retrained = True

    def gradient_step(self) -> None:
        super().gradient_step()
        polyak_update(self.average_weights, self.actor_weights, 1 / self.args.average_over)

    def consolidate(self) -> None:
        """The average is what is scored, so the method protects that, and the next stage starts from it."""
        self.actor.load_state_dict(self.average.state_dict())
        self.has_retrained = False
        super().consolidate()
        if self.has_retrained:  # as PackNet does, which parts the actor from its average again
            self.actor.load_state_dict(self.average.state_dict())

    def restart(self) -> None:
        """The average starts anew too."""
        super().restart()
        self.average.load_state_dict(self.actor.state_dict())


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


# --- shared: continual benchmarks ---
CW10 = [
    "hammer-v3",
    "push-wall-v3",
    "faucet-close-v3",
    "push-back-v3",
    "stick-pull-v3",
    "handle-press-side-v3",
    "push-v3",
    "shelf-place-v3",
    "window-close-v3",
    "peg-unplug-side-v3",
]
SUITES = {"cw10": CW10, "cw20": 2 * CW10}
BENCHMARKS = [*SUITES, "cw1", "cw-custom"]
# A resumed run may not change these, because the metrics join scores from the whole run.
SCORING_SETTINGS = {"eval_goals", "final_eval_goals", "eval_episode_length"}


def sequence(args: Args) -> list[str]:
    """Each stage's task."""
    return list(args.tasks or SUITES[args.benchmark])


def task_names(args: Args) -> list[str]:
    """Each task once, in the order of their first stages."""
    return list(dict.fromkeys(sequence(args)))


def lower_if_known(name: str) -> str:
    """Meta-World's names may be typed in any case. A user's own are left as they are."""
    is_known = name.lower() in BENCHMARKS or name.lower() in metaworld.ALL_V3_ENVIRONMENTS
    return name.lower() if is_known else name


def choose_tasks(settings: Json) -> Json:
    """Gives a choice of --benchmark and --tasks its single spelling. `make_env` decides which names are tasks."""
    if "benchmark" not in settings and "tasks" not in settings:
        return settings
    benchmark = lower_if_known(settings.get("benchmark", "cw10"))
    tasks = [lower_if_known(name) for name in settings.get("tasks", ())]
    if benchmark in SUITES and (not tasks or tasks == SUITES[benchmark]):
        return {**settings, "benchmark": benchmark, "tasks": ()}
    names_one_task = benchmark not in BENCHMARKS
    if names_one_task and not tasks:
        tasks = [benchmark]
    if not tasks or (names_one_task and tasks != [benchmark]):
        raise Refusal("name a benchmark or one task in --benchmark, or else list the whole sequence in --tasks")
    return {**settings, "benchmark": "cw1" if len(tasks) == 1 else "cw-custom", "tasks": tuple(tasks)}


def goals_by_split(args: Args) -> "Splits":
    """Each task's 50 goals, which are MT1's."""
    goals = {task: draw_goals(make_env, task, args, np.random.RandomState(args.goal_seed)) for task in task_names(args)}
    return Splits(train=goals, test={})


def check_budgets(args: Args) -> None:
    num_stages = len(sequence(args))
    iteration_steps = args.envs_per_task * args.episode_length
    if args.total_timesteps // num_stages != args.steps_per_task:
        cause = f"--total-timesteps {args.total_timesteps} is not {num_stages} times --steps-per-task {args.steps_per_task}"
        remedy = f"add --steps-per-task {max(args.total_timesteps // num_stages, 1)}"
        raise Refusal(f"{cause}; {remedy}. The budget places the switches, so another budget needs a new --run-dir")
    if args.steps_per_task < 2 * iteration_steps:
        least = f"--steps-per-task {2 * iteration_steps} --total-timesteps {2 * iteration_steps * num_stages}"
        raise Refusal(f"each task needs the steps of two iterations; raise the budget to {least} or more")
    if METHODS[args.method].keeps_transitions and args.buffer_size < args.total_timesteps:
        remedy = f"raise it to {args.total_timesteps} or more, or lower the budget"
        raise Refusal(f"--method {args.method} keeps every transition, so --buffer-size is too small; {remedy}")
    if args.buffer_size < iteration_steps:
        raise Refusal(f"--buffer-size is too small for one iteration; raise it to {iteration_steps} or more")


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


# --- shared: growing replay files ---
class GrowingReplayFiles(ReplayFiles):
    """The files of a `Replay`, which may have grown before they were written."""

    store: Replay

    def load(self, folder: Path, listed: list[tuple]) -> None:
        if listed:
            self.store.make_room(Chunk(*listed[-1]).end)
        super().load(folder, listed)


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

"""PEARL on Meta-World, in one file. Documentation: docs/pearl.md.

    python cleanmeta/pearl_ml.py --benchmark reach-v3 --preset fast
    python cleanmeta/pearl_ml.py --benchmark ml10

The agent sees no task label and no goal. An encoder turns a set of transitions, the context, into a Gaussian posterior
over a latent z, on which a soft actor-critic is conditioned. Each round draws pairs of a task and a goal, and plays each
with z from the prior, then from the posterior. All that shapes learning comes first, and ends with `train`.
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
from torch.distributions import Normal
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

__all__ = ["Args", "actor_loss", "critic_loss", "load_agent", "main", "make_env", "parse_args", "train", "training_env"]
__all__ += ["NETWORK_SETTINGS", "evaluate", "kl_loss", "product_of_gaussians", "td_targets"]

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
    """PEARL on Meta-World. Steps are summed over all environments. The defaults are those of `--preset plain` on ML10."""

    benchmark: Text = "ml10"  # ml1, ml10, ml25, ml45, or the name of one task
    test_tasks: Annotated[tuple[Text, ...], Field(max_length=64)] = ()  # held-out tasks, in place of the benchmark's
    preset: Literal["plain", "fast", "reference"] = "plain"  # sized for a CPU; with hand-made aids too; or as published
    total_timesteps: Count = 3_000_000  # the budget, rounded up to whole rounds; raising it extends a finished run
    episode_length: Horizon = 500  # steps in a training episode; the agent adapts on this many steps of each episode
    envs_per_task: Many = 2  # pairs of each task in a round
    eval_every: CountOrZero = 1_000_000  # steps between evaluations; 0 for none but the final one
    eval_goals: GoalCount = 1  # goals per task in those evaluations
    protocol: Literal["official"] = "official"  # score 3 episodes without rewards, after adapting on 10 with them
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
    prior_episodes: Few = 1  # episodes that each pair plays with z from the prior; only these serve as context
    posterior_episodes: Few = 1  # episodes that it then plays with z from the posterior
    features: Literal["relative", "raw"] = "raw"  # the hand, and the object as seen from it; or the observation
    whiten: bool = True  # decorrelate the features, by the statistics of all that was collected
    show_goal: bool = False  # show the goal to the agent, which makes the score an upper bound
    action_repeat: Horizon = 1  # steps for which each action is held
    buffer_size: Count = 4_000_000  # steps that the replay buffer holds

    # Networks
    latent_size: Few = 7  # numbers in z
    encoder_width: Width = 64  # units in each hidden layer of the encoder
    actor_width: Width = 128  # units in each hidden layer of the actor
    critic_width: Width = 256  # units in each hidden layer of a critic
    hidden_layers: Few = 2  # hidden layers in every network
    layer_norm: bool = True  # put a LayerNorm in each of them
    num_critics: Few = 1  # critics in the ensemble

    # Updates
    pairs_per_batch: Many = 20  # pairs in a batch, each with its own z
    batch_size: Annotated[Count, Field(le=10_000)] = 16  # transitions of each pair to learn from
    context_size: Annotated[Count, Field(le=10_000)] = 32  # transitions of each pair's latest visit to infer z from
    reward_scale: Positive = 0.01  # the factor on rewards in the critics' targets; the context has them unscaled
    kl_weight: NonNegative = 1e-4  # the weight of the mean KL divergence from a pair's posterior to the prior
    gamma: Discount = 0.99  # the discount per environment step
    n_step: Horizon = 5  # actions between a state and the one that its target bootstraps from
    steps_per_update: Annotated[float, Field(ge=1e-3)] = 40.0  # environment steps for each update of critics and encoder
    policy_frequency: Count = 2  # such updates for each update of the actor, the temperatures and the target critics
    tau: Fraction = 0.02  # how far the target critics move at each of their updates
    learning_rate: Positive = 1e-3  # Adam's learning rate
    alpha: Positive = 0.01  # every task's first temperature
    autotune: bool = True  # learn the temperatures
    target_entropy: Annotated[float, Field(ge=-100, le=2.77)] = -2.0  # the policy entropy that the temperatures aim for
    frozen_rounds: CountOrZero = 5  # with --init-from, rounds that only fill the replay buffer


METHOD_SETTINGS: list[str] = []  # those that choose among a script's methods; reports name them
NETWORK_SETTINGS = ["features", "whiten", "show_goal", "action_repeat", "latent_size", "encoder_width", "actor_width"]
NETWORK_SETTINGS += ["critic_width", "hidden_layers", "layer_norm", "num_critics", "reward_scale"]  # a warm start keeps these


def preset_settings(args: Args, num_tasks: int) -> Record:
    """What a preset changes from the defaults above."""
    settings: Record = dict(envs_per_task=math.ceil(20 / num_tasks), final_eval_goals=40 if num_tasks == 1 else 10)
    if args.preset == "reference":  # garage's PEARL
        settings |= dict(total_timesteps=2_000_000 * num_tasks, envs_per_task=math.ceil(15 / num_tasks), final_eval_goals=40)
        settings |= dict(prior_episodes=2, posterior_episodes=2, whiten=False, buffer_size=10_000_000)
        settings |= dict(encoder_width=200, actor_width=300, critic_width=300, hidden_layers=3, layer_norm=False)
        settings |= dict(num_critics=2, pairs_per_batch=16, batch_size=256, context_size=64, reward_scale=10.0, kl_weight=1.6)
        settings |= dict(n_step=1, steps_per_update=7.5, policy_frequency=1, tau=0.005, learning_rate=3e-4)
        return settings | dict(alpha=1.0, autotune=False)
    if args.preset == "fast":
        settings |= dict(episode_length=150, features="relative", whiten=False, action_repeat=3, n_step=2)
    if args.preset == "fast" and num_tasks == 1:  # short horizons, and a tight bottleneck lest z memorise the 50 goals
        settings |= dict(total_timesteps=240_000, episode_length=60, envs_per_task=10, prior_episodes=4, context_size=96)
        settings |= dict(actor_width=64, critic_width=128, gamma=0.8, n_step=1, reward_scale=0.2, kl_weight=3e-3)
        settings |= dict(pairs_per_batch=16)
    return settings


def make_env(task: str, args: Args) -> gymnasium.Env:
    """The problem: training, evaluation and every tool play this. Wrap it, or return a stock Meta-World environment."""
    return lean_env(task, args.reward_function_version)


def training_env(task: str, args: Args) -> gymnasium.Env:
    """The place for wrappers that only training should see, such as reward shaping or randomised dynamics."""
    return make_env(task, args)


# --- shared: meta-RL features ---
def extract_features(obs: ndarray, kind: str) -> ndarray:
    """(batch, observation) to (batch, features). The relative ones are hand-made, and so part of the method."""
    if kind == "raw":
        return obs
    hand, gripper, item, goal, appended = obs[:, 0:3], obs[:, 3:4], obs[:, 4:7], obs[:, 36:39], obs[:, 39:]
    to_item = [np.tanh(5 * (item - hand)), np.tanh(50 * (item - hand))]  # the second is a close-up
    return np.hstack([8 * (hand - [0.0, 0.7, 0.15]), 2 * gripper - 1, *to_item, 4 * goal, appended])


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


# --- shared: episodes of pairs ---
class Episodes(NamedTuple):
    """Each field begins with (pairs, episodes, steps). A pair is a task and one of its goals, and a step is one action."""

    obs: Tensor  # features before each action, and one more after the last
    action: Tensor  # 4: before clipping
    reward: Tensor  # the mean over the steps for which the action was held; 0 once the episode has ended
    terminated: Tensor  # 1 at a termination, which a time limit is not
    played: Tensor  # 0 once the episode has ended, else 1


def blank_episodes(pairs: int, episodes: int, features: int, args: Args, dtype: torch.dtype = torch.float32) -> Episodes:
    steps = math.ceil(args.episode_length / args.action_repeat)
    shapes = (steps + 1, features), (steps, ACTION_DIM), (steps,), (steps,), (steps,)
    return Episodes(*(torch.zeros(pairs, episodes, *shape, dtype=dtype) for shape in shapes))


def joined(parts: Sequence[Episodes]) -> Episodes:
    return Episodes(*(torch.cat(fields, 1) for fields in zip(*parts, strict=True)))


def play_episode(run: "Run", first_obs: ndarray, act: Callable, meanwhile: Callable = lambda: None) -> Episodes:
    """Plays the episodes that have just started. `act` maps features to actions; `meanwhile` runs while workers simulate."""
    envs, features = run.envs, torch.from_numpy(extract_features(first_obs, run.args.features))
    episode = blank_episodes(len(features), 1, features.shape[1], run.args)
    obs, action, reward, terminated, played = (field[:, 0] for field in episode)
    obs[:, 0] = features
    for step in range(action.shape[1]):
        playing = envs.steps_left > 0
        with torch.no_grad():
            action[:, step] = act(obs[:, step].to(run.device))
        envs.step_async(action[:, step].clamp(-1, 1))
        meanwhile()
        next_obs, mean_reward = envs.step_wait()
        obs[:, step + 1] = torch.from_numpy(extract_features(next_obs, run.args.features))
        reward[:, step] = torch.from_numpy(mean_reward)
        terminated[:, step] = torch.from_numpy(playing & envs.terminated)
        played[:, step] = torch.from_numpy(playing)
    return Episodes(*(field.to(run.device) for field in episode))


class RecordingAgent:
    """A `metaworld.evaluation.MetaLearningAgent` that keeps its episodes in `seen`. A subclass has `choose` and `adapt`."""

    choose: Callable[..., Tensor]  # actions, from features and whether the agent is exploring
    adapt: Callable[..., None]

    def __init__(self, args: Args) -> None:
        self.args, self.task_names, self.observation_size = args, task_names(args), observation_size(args)
        self.feature_size = count_features(args)
        self.noise = torch.from_numpy(np.random.RandomState(0).normal(size=(10_007, ACTION_DIM)))  # fixed, so scores repeat
        self.init()

    def init(self, rows: int = 0) -> None:
        """Forgets everything. The next batch of observations begins a trial in each of its rows."""
        self.actions = torch.zeros(rows, ACTION_DIM, dtype=torch.float64)
        self.steps = np.zeros(rows, int)  # of this episode
        self.explored = np.zeros(rows, int)  # steps since `init`, which pick the noise
        self.seen = blank_episodes(rows, 0, self.feature_size, self.args, torch.float64)
        self.begun = np.zeros(rows, int)  # how many of the episodes in `seen` each row has begun

    def reset(self, env_mask: ndarray) -> None:
        """These rows begin an episode, and keep what they have seen and learned."""
        if not len(self.steps):
            self.init(len(env_mask))
        if len(env_mask) != len(self.steps):
            raise ValueError(f"the agent holds {len(self.steps)} trials, not {len(env_mask)}; call init() before a new batch")
        self.steps[np.asarray(env_mask, bool)] = 0

    def eval_action(self, observations: ndarray, exploring: bool = False) -> ndarray:
        """Actions (batch, 4), each of which is held for `action_repeat` calls."""
        obs, size = np.asarray(observations, float).reshape(len(observations), -1), self.observation_size
        if obs.shape[1] not in (size, size + ACTION_DIM + 2):  # what Meta-World's recurrent_info_in_obs appends is ignored
            raise ValueError(f"expected rows of {size} numbers, not {np.shape(observations)}; for one row, add an axis")
        self.reset(np.zeros(len(obs), bool))  # checks the size of the batch
        if exploring:
            self.begun += self.steps == 0
            self.explored += 1
        due = self.steps % self.args.action_repeat == 0
        if due.any():
            self.features = torch.tensor(extract_features(obs[:, :size], self.args.features))
            self.actions[due] = self.choose(self.features, exploring)[due]
        self.steps += 1
        return self.actions.clamp(-1, 1).float().numpy()

    def adapt_action(self, observations: ndarray) -> tuple[ndarray, dict[str, ndarray]]:
        return self.eval_action(observations, exploring=True), {}

    def step(self, timestep: Any) -> None:
        """Records the outcome of the last call's actions, up to the length of a training episode."""
        while self.begun.max() > self.seen.obs.shape[1]:
            self.seen = joined([self.seen, blank_episodes(len(self.steps), 1, self.feature_size, self.args, torch.float64)])
        index, held_before = np.divmod(self.steps - 1, self.args.action_repeat)
        rows = np.flatnonzero((self.steps <= self.args.episode_length) & (self.begun > 0))
        fresh = rows[held_before[rows] == 0]
        self.seen.obs[fresh, self.begun[fresh] - 1, index[fresh]] = self.features[fresh]
        place, terminated = (rows, self.begun[rows] - 1, index[rows]), np.asarray(timestep.terminated, bool)
        total = self.seen.reward[place].numpy() * held_before[rows] + np.asarray(timestep.reward)[rows]
        held = np.where(terminated, self.args.action_repeat, held_before + 1)  # steps that a termination cuts off earn 0
        self.seen.reward[place] = torch.from_numpy(total / held[rows])
        self.seen.terminated[place] = torch.from_numpy(terminated[rows]).double()
        self.seen.action[place] = self.actions[rows]
        self.seen.played[place] = 1
        self.reset(np.logical_or(terminated, timestep.truncated))

    def probe(self, history: Tensor, names: Sequence[str]) -> Tensor:
        """What a new agent does on made-up observations (steps, rows, numbers). Other code would do something else."""
        actions, never = [], np.zeros(history.shape[1], bool)
        for obs in history.double().numpy():
            actions.append(self.adapt_action(obs)[0])
            self.step(SimpleNamespace(reward=10 * obs[:, 0], terminated=never, truncated=never))
        self.adapt()
        return torch.tensor(np.array([*actions, self.eval_action(obs)]))


# --- end ---


# Networks. Their `obs` is the output of `extract_features`, after any whitening.


def mlp(inputs: int, width: int, outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in in [inputs] + [width] * (args.hidden_layers - 1):
        layers += [nn.Linear(fan_in, width), nn.LayerNorm(width) if args.layer_norm else nn.Identity(), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def input_size(args: Args) -> int:
    return count_features(args) * (2 if args.whiten else 1)


def product_of_gaussians(means: Tensor, variances: Tensor, weights: Tensor) -> Normal:
    """Factors (pairs, context, latent), each counted `weights` (pairs, context) times. A pair with none gets the prior."""
    precisions = weights[..., None] / variances
    precision = torch.where(weights.sum(1, keepdim=True) > 0, precisions.sum(1), 1)
    return Normal((precisions * means).sum(1) / precision, precision.rsqrt(), validate_args=False)


class Actor(nn.Module):
    """A Gaussian squashed by tanh."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.net = mlp(input_size(args) + args.latent_size, args.actor_width, 2 * ACTION_DIM, args)
        for weight in self.net[-1].parameters():  # start with a mean near 0 and a std near 1
            weight.data.mul_(0.1)

    def forward(self, obs: Tensor, z: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Actions (..., 4) and their log-probabilities (...), from standard normal `noise`."""
        mean, raw_std = self.net(torch.cat([obs, z], -1)).to(obs.dtype).chunk(2, -1)
        log_std = 3.5 * (raw_std + 0.5).tanh() - 1.5  # in (-5, 2)
        noise = torch.randn(mean.shape, dtype=mean.dtype, device=mean.device) if noise is None else noise
        unsquashed = mean + log_std.exp() * noise
        log_tanh_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))
        log_prob = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - log_tanh_slope
        return unsquashed.tanh(), log_prob.sum(-1)


class Critics(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        inputs = input_size(args) + args.latent_size + ACTION_DIM
        self.nets = nn.ModuleList(mlp(inputs, args.critic_width, 1, args) for _ in range(args.num_critics))

    def forward(self, obs: Tensor, z: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([obs, z, action], -1)
        return torch.stack([net(inputs) for net in self.nets]).float().squeeze(-1)  # (critics, ...)


class Policy(nn.Module):
    """All that the agent needs to act: the encoder and the actor."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.whitening: Any = Whitening(count_features(args)) if args.whiten else nn.Identity()
        self.encoder = mlp(input_size(args) + ACTION_DIM + 1, args.encoder_width, 2 * args.latent_size, args)
        self.actor, self.context_size = Actor(args), args.context_size

    def infer(self, context: Episodes) -> Normal:
        """The posterior of each pair. It narrows with every transition, so together they count as `context_size` at most."""
        obs = self.whitening(context.obs[:, :, : context.action.shape[2]])
        inputs = torch.cat([obs, context.action, context.reward[..., None]], 3).flatten(1, 2)
        means, raw_variances = self.encoder(inputs).to(inputs.dtype).chunk(2, 2)
        played = context.played.flatten(1)
        weights = played * (self.context_size / played.sum(1, keepdim=True)).clamp(max=1)
        return product_of_gaussians(means, F.softplus(raw_variances).clamp(min=1e-7), weights)

    def forward(self, features: Tensor, z: Tensor, noise: Tensor | None = None) -> Tensor:
        return self.actor(self.whitening(features), z, noise)[0]


def task_axis(network: str, key: str, args: Args) -> tuple[int, int] | None:
    return (0, 0) if network == "tasks" else None  # for --init-from: the dimension with an entry per task, and its offset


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
    """Each field but `task` begins with (pairs, batch)."""

    obs: Tensor
    action: Tensor
    reward: Tensor  # the discounted sum over up to --n-step actions, times --reward-scale
    discount: Tensor  # of the value of `next_obs`; 0 after a termination
    next_obs: Tensor
    task: Tensor  # (pairs,) picks the temperature; no network sees it


class Replay(EpisodeStore):
    """Visits to pairs, with their raw rewards. A visit is the episodes under the prior, then those under the posterior."""

    def __init__(self, args: Args, device: torch.device) -> None:
        self.args, self.episodes = args, args.prior_episodes + args.posterior_episodes
        blank = blank_episodes(0, self.episodes, count_features(args), args)
        shapes: Record = {name: field.shape[1:] for name, field in blank._asdict().items()}
        shapes |= {"length": (self.episodes,), "task": (), "pair": (), "number": ()}  # visits are numbered from 1
        super().__init__(args.buffer_size // (self.episodes * args.episode_length), shapes, device)
        self.arrays["number"].zero_()

    def draw(self, slot: Tensor, episodes: int) -> tuple[Tensor, Tensor]:
        """For each slot, one of its first `episodes` episodes, and a step of that."""
        episode = torch.randint_like(slot, episodes)
        return episode, torch.randint_like(slot, 2**40) % self.arrays["length"][slot, episode].long()

    def sample(self) -> tuple[Episodes, Batch]:
        """For each of some pairs, a context from its latest visit, and a batch from all of its visits."""
        args, arrays = self.args, self.arrays
        anchors = arrays["number"].sign().multinomial(args.pairs_per_batch, replacement=True)
        numbers = arrays["number"] * (arrays["pair"] == arrays["pair"][anchors, None])  # (pairs, slots): 0 for other pairs
        slot = numbers.argmax(1)[:, None, None].expand(-1, 1, args.context_size)
        episode, step = self.draw(slot, args.prior_episodes)
        context = Episodes(*(arrays[name][slot, episode, step] for name in Episodes._fields))

        slot = numbers.sign().multinomial(args.batch_size, replacement=True)
        episode, start = self.draw(slot, self.episodes)
        end = (start + args.n_step).minimum(arrays["length"][slot, episode].long())  # a window stops with its episode
        ahead, discount = torch.arange(args.n_step, device=slot.device), args.gamma**args.action_repeat
        window = start[..., None] + ahead  # (pairs, batch, n_step)
        rewards = arrays["reward"][slot[..., None], episode[..., None], window.minimum(end[..., None] - 1)]
        reward = args.reward_scale * (rewards * (window < end[..., None]) * discount**ahead).sum(2)
        discounts = discount ** (end - start) * (1 - arrays["terminated"][slot, episode, end - 1])
        obs, action = arrays["obs"][slot, episode, start], arrays["action"][slot, episode, start]
        task = arrays["task"][anchors].long()
        return context, Batch(obs, action, reward, discounts, arrays["obs"][slot, episode, end], task)


# Losses. `z` is (pairs, batch, latent), and `alpha` is (pairs, 1). Each gives one value per sample, (pairs, batch).


@torch.no_grad()
def td_targets(actor: Actor, targets: Critics, z: Tensor, alpha: Tensor, batch: Batch) -> Tensor:
    next_action, next_log_prob = actor(batch.next_obs, z)
    return batch.reward + batch.discount * (targets(batch.next_obs, z, next_action).amin(0) - alpha * next_log_prob)


def critic_loss(critics: Critics, z: Tensor, batch: Batch, target: Tensor) -> Tensor:
    """The squared error. Its gradient in `z` is what trains the encoder."""
    return (critics(batch.obs, z, batch.action) - target).square().sum(0)


def kl_loss(belief: Normal) -> Tensor:
    """The KL divergence to the standard normal prior, one value per pair. It keeps z to what the critics need."""
    return 0.5 * (belief.mean.square() + belief.variance - belief.variance.log() - 1).sum(1)


def actor_loss(actor: Actor, critics: Critics, z: Tensor, alpha: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The loss, which gives the encoder no gradient, and log π."""
    action, log_prob = actor(batch.obs, z.detach())
    return alpha * log_prob - critics(batch.obs, z.detach(), action).amin(0), log_prob.detach()


class Learner(nn.Module):
    """The networks, their optimiser, and the update."""

    def __init__(self, num_tasks: int, args: Args, replay: Replay, device: torch.device) -> None:
        super().__init__()
        self.args, self.replay, self.updates = args, replay, 0
        self.policy, self.critics = Policy(args), Critics(args)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.full((num_tasks,), math.log(args.alpha)))
        self.to(device)
        graphed = args.compile and device.type == "cuda"
        self.optimizer = torch.optim.Adam(self.parameters(), args.learning_rate, fused=True, capturable=graphed)
        self.actor_weights = [*self.policy.actor.parameters()] + ([self.log_alpha] if args.autotune else [])
        self.critic_losses = accelerated(self._critic_losses, args, device)
        self.actor_loss = accelerated(actor_loss, args, device)
        steps = [functools.partial(self._update, train_actor) for train_actor in (False, True)]
        self.update_critics, self.update_all = (CudaGraphed(step) if graphed else step for step in steps)
        self.latest = torch.zeros(5, device=device)  # figures to log; read once a round, because reading waits for the GPU

    def update(self) -> None:
        if not self.updates:  # --init-from may have replaced the critics
            self.targets.load_state_dict(self.critics.state_dict())
        self.updates += 1
        update = self.update_critics if self.updates % self.args.policy_frequency else self.update_all
        update()

    def _critic_losses(self, context: Episodes, batch: Batch, alpha: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The mean critic loss, target and KL divergence, and the z that they used."""
        belief = self.policy.infer(context)
        z = belief.rsample()[:, None].expand(-1, batch.obs.shape[1], -1)  # one z serves all of a pair's transitions
        target = td_targets(self.policy.actor, self.targets, z, alpha, batch)
        return critic_loss(self.critics, z, batch, target).mean(), target.mean(), kl_loss(belief).mean(), z.detach()

    def _update(self, train_actor: bool) -> None:
        context, batch = self.replay.sample()
        batch = batch._replace(obs=self.policy.whitening(batch.obs), next_obs=self.policy.whitening(batch.next_obs))
        log_alpha = self.log_alpha[batch.task, None]
        alpha = log_alpha.detach().exp()
        self.optimizer.zero_grad()
        loss, target, kl, z = self.critic_losses(context, batch, alpha)
        (loss + self.args.kl_weight * kl).backward()
        self.latest[:3] = torch.stack([loss / self.args.num_critics, target, kl]).detach()
        if train_actor:
            loss, log_prob = self.actor_loss(self.policy.actor, self.critics, z, alpha, batch)
            alpha_loss = -log_alpha * (log_prob + self.args.target_entropy)
            (loss + alpha_loss).mean().backward(inputs=self.actor_weights)  # gives the critics no gradient
            self.latest[3:] = torch.stack([loss.mean(), -log_prob.mean()]).detach()
            with torch.no_grad():
                torch._foreach_lerp_([*self.targets.parameters()], [*self.critics.parameters()], self.args.tau)
        self.optimizer.step()

    def metrics(self) -> Record:
        tags = ("losses/qf_loss", "losses/qf_target", "losses/kl", "losses/actor_loss", "losses/entropy")
        return dict(zip(tags, self.latest.tolist(), strict=True)) | {"losses/alpha": self.log_alpha.exp().mean().item()}

    def get_extra_state(self) -> Record:  # makes state_dict() all that resuming needs
        return {"updates": self.updates, "latest": self.latest, "moments": self.optimizer.state_dict()["state"]}

    def set_extra_state(self, state: Record) -> None:
        self.updates, self.latest[:] = state["updates"], state["latest"]
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["moments"]})


class Agent(RecordingAgent):
    """Explores with a new z from its belief in each episode. It is scored on the mean z and the mean action."""

    def __init__(self, weights: Record, args: Args) -> None:
        self.policy = Policy(args).double().requires_grad_(False)  # in float64, no action depends on the rest of its batch
        self.policy.load_state_dict(weights["policy"])
        self.latent_noise = torch.from_numpy(np.random.RandomState(1).normal(size=(101, args.latent_size)))
        super().__init__(args)

    def init(self, rows: int = 0) -> None:
        super().init(rows)
        self.belief = self.policy.infer(self.seen)  # the prior

    def choose(self, features: Tensor, exploring: bool) -> Tensor:
        if not exploring:
            return self.policy(features, self.belief.mean, features.new_zeros(ACTION_DIM))
        z = self.belief.mean + self.belief.stddev * self.latent_noise[self.begun % len(self.latent_noise)]
        return self.policy(features, z, self.noise[self.explored % len(self.noise)])

    def adapt(self) -> None:
        self.steps[:] = 0  # an episode that is under way ends here
        self.belief = self.policy.infer(self.seen)


def make_agent(weights: Record, args: Args) -> Agent:
    return Agent(weights, args)


def visit_pairs(run: "Run", learner: Learner, learning: bool) -> Tensors:
    """Plays a new pair in every environment, and learns while the workers simulate. Returns those visits."""

    def learn() -> None:
        if learning:
            for _ in updates_due(run, args.steps_per_update):
                learner.update()

    args, episodes = run.args, []
    task_ids = np.arange(run.num_envs) // args.envs_per_task
    belief = Normal(torch.zeros(run.num_envs, args.latent_size, device=run.device), 1)  # the prior
    for index in range(args.prior_episodes + args.posterior_episodes):
        first_obs = run.start_episodes(task_ids, same_goals=index > 0)
        act = functools.partial(learner.policy, z=belief.sample())
        episodes.append(play_episode(run, first_obs, act, learn))
        if index == args.prior_episodes - 1:
            belief = learner.policy.infer(joined(episodes))
            run.log({"charts/success_before_adapting": run.envs.solved.mean()})
    visits = joined(episodes)._asdict()
    visits |= {"length": visits["played"].sum(2), "task": torch.tensor(task_ids)}
    pairs = [hash((task, *goal)) % 2**24 for task, goal in zip(task_ids, run.row_goals, strict=True)]  # exact in float32
    return visits | {"pair": torch.tensor(pairs), "number": learner.replay.count + torch.arange(1, run.num_envs + 1)}


def train(args: Args) -> Record:
    """Trains or resumes one run, and returns the content of its result.json."""
    args = settle(args)
    with Run(args, episodes_per_round=args.prior_episodes + args.posterior_episodes) as run:
        if args.buffer_size < run.round_steps:
            raise Refusal(f"--buffer-size must hold one round of episodes: raise it to {run.round_steps} or more")
        replay = Replay(args, run.device)
        learner = Learner(run.num_tasks, args, replay, run.device)
        run.keep(learner=learner, replay=ReplayFiles(replay))  # for resuming
        run.score = functools.partial(score_splits, run)  # type: ignore[method-assign]

        for _ in run.rounds(policy=learner.policy, critics=learner.critics, tasks={"log_alpha": learner.log_alpha}):
            frozen = bool(args.init_from) and replay.count < args.frozen_rounds * run.num_envs
            visits = visit_pairs(run, learner, learning=replay.count > 0 and not frozen)
            replay.add(visits)
            if args.whiten and not frozen:
                learner.policy.whitening.track(visits["obs"][:, :, :-1][visits["played"] > 0])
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

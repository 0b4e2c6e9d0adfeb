"""MAML with TRPO on Meta-World, in one file. Documentation: docs/maml.md.

    python cleanmeta/maml_trpo_ml.py --benchmark reach-v3 --preset fast
    python cleanmeta/maml_trpo_ml.py --benchmark ml10

The agent sees no task label and no goal. It adapts by one policy gradient step on a few episodes, and training looks for
the weights from which that step works best. Each round draws pairs of a task and a goal, plays before and after adapting
to each, and takes one trust-region step. All that shapes learning comes first, and ends with `train`.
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
from contextlib import ExitStack, closing, suppress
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

__all__ = ["Args", "adapt", "advantages", "inner_loss", "load_agent", "main", "make_env", "outer_losses", "parse_args"]
__all__ += ["NETWORK_SETTINGS", "evaluate", "meta_update", "train", "training_env"]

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
    """MAML-TRPO on Meta-World. Steps are summed over all environments. The defaults are `--preset plain`'s on ML10."""

    benchmark: Text = "ml10"  # ml1, ml10, ml25, ml45, or the name of one task
    test_tasks: Annotated[tuple[Text, ...], Field(max_length=64)] = ()  # held-out tasks, in place of the benchmark's
    preset: Literal["plain", "fast", "reference"] = "plain"  # sized for a CPU; with hand-made aids too; or as published
    total_timesteps: Count = 2_000_000  # the budget, rounded up to whole rounds; raising it extends a finished run
    episode_length: Horizon = 500  # steps in a training episode; the agent adapts on this many steps of each episode
    envs_per_task: Many = 1  # pairs of each task in a round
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
    adapt_episodes: Few = 2  # episodes that each pair plays before its inner step, in training
    outer_episodes: Few = 8  # episodes that it then plays with the adapted weights
    features: Literal["relative", "raw"] = "raw"  # the hand, and the object as seen from it; or the observation
    whiten: bool = True  # decorrelate the features, by the statistics of all that was collected
    show_goal: bool = False  # show the goal to the agent, which makes the score an upper bound
    action_repeat: Horizon = 1  # steps for which each action is held

    # Policy
    width: Width = 64  # units in each of the policy's two hidden layers
    action_std: Positive = 1.0  # the first standard deviation of the policy's Gaussian

    # Advantages
    gamma: Discount = 0.97  # the discount per environment step
    gae_lambda: Fraction = 0.8  # GAE's λ, per action
    bootstrap: bool = True  # at a time limit, count the last reward as going on for ever; otherwise returns end there
    baseline_ridge: Positive = 1.0  # the linear baseline's ridge penalty; with less, it fits the luck of a few episodes
    baseline_reward: bool = True  # the linear baseline also sees the previous reward

    # Updates
    inner_lr: NonNegative = 0.05  # the size of the inner gradient step; with 0 the method is plain TRPO
    first_order: bool = False  # leave out the second derivatives of the inner step
    max_kl: Positive = 0.02  # the limit on the mean KL divergence by which an outer step changes the adapted policies
    cg_steps: Many = 10  # conjugate-gradient steps towards the natural gradient
    damping: Positive = 0.01  # added to the diagonal of the KL divergence's Hessian
    hessian_stride: Many = 5  # that Hessian is estimated from one in this many samples


METHOD_SETTINGS: list[str] = []  # those that choose among a script's methods; reports name them
NETWORK_SETTINGS = ["features", "whiten", "show_goal", "action_repeat", "width"]  # a warm start takes these from its parent


def preset_settings(args: Args, num_tasks: int) -> Record:
    """What a preset changes from the defaults above."""
    settings: Record = dict(final_eval_goals=40 if num_tasks == 1 else 10)
    if args.preset == "plain":
        return settings | dict(envs_per_task=math.ceil(10 / num_tasks))
    settings |= dict(envs_per_task=math.ceil(20 / num_tasks), baseline_ridge=1e-5, baseline_reward=False)
    settings |= dict(whiten=False, hessian_stride=1)
    if args.preset == "reference":  # metaworld-algorithms' MAML-TRPO
        pairs = 10 if num_tasks == 1 else settings["envs_per_task"] * num_tasks
        settings |= dict(total_timesteps=2_000_000 * num_tasks, envs_per_task=pairs // num_tasks, final_eval_goals=40)
        settings |= dict(adapt_episodes=10, outer_episodes=10, width=512, gamma=0.99, gae_lambda=1.0, bootstrap=False)
        return settings | dict(inner_lr=0.1 / pairs, max_kl=0.01, damping=1e-5)
    settings |= dict(episode_length=150, features="relative", action_repeat=5)
    settings |= dict(total_timesteps=600_000 if num_tasks == 1 else 3_000_000, gamma=0.95, gae_lambda=0.7)
    return settings | dict(adapt_episodes=3, outer_episodes=2, inner_lr=0.3, max_kl=0.05)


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


# The policy. Every pair has its own weights, so each tensor in `weights` has a leading axis of pairs.


class Gaussian(NamedTuple):
    mean: Tensor  # (pairs, samples, 4)
    log_std: Tensor

    def log_prob(self, action: Tensor) -> Tensor:  # less a constant
        return (-0.5 * ((action - self.mean) / self.log_std.exp()).square() - self.log_std).sum(-1)

    def kl(self, other: "Gaussian") -> Tensor:
        spread = (2 * self.log_std).exp() + (self.mean - other.mean).square()
        return (other.log_std - self.log_std + spread / (2 * (2 * other.log_std).exp()) - 0.5).sum(-1)


class Policy(nn.Module):
    """Holds the weights before adapting, and applies any weights of that shape."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        features = count_features(args)
        self.whitening: Any = Whitening(features) if args.whiten else nn.Identity()
        sizes = [2 * features if args.whiten else features, args.width, args.width, ACTION_DIM]
        self.layers = nn.ModuleList(nn.Linear(sizes[index], sizes[index + 1]) for index in range(3))
        for layer, gain in zip(self.layers, (1, 1, 0.1), strict=True):  # start with a mean near 0
            nn.init.xavier_uniform_(layer.get_parameter("weight"), gain)
            nn.init.zeros_(layer.get_parameter("bias"))
        self.log_std = nn.Parameter(torch.full((ACTION_DIM,), math.log(args.action_std)))

    def forward(self, obs: Tensor, weights: Tensors) -> Gaussian:
        """`obs` is (pairs, samples, features)."""
        x = self.whitening(obs)
        for index in range(len(self.layers)):
            x = torch.baddbmm(weights[f"layers.{index}.bias"][:, None], x, weights[f"layers.{index}.weight"].mT)
            x = x.tanh() if index < len(self.layers) - 1 else x
        return Gaussian(x.to(obs.dtype), weights["log_std"][:, None])


def unadapted(policy: nn.Module, pairs: int) -> Tensors:
    return {name: weight.expand(pairs, *weight.shape) for name, weight in policy.named_parameters()}


def task_axis(network: str, key: str, args: Args) -> tuple[int, int] | None:
    return None  # for --init-from: no weight belongs to one task


# Advantages


class Batch(NamedTuple):
    """Each field begins with (pairs, samples)."""

    obs: Tensor
    action: Tensor
    advantage: Tensor  # standardised within each pair
    played: Tensor  # 1 for the samples that count, else 0


def pair_means(values: Tensor, played: Tensor) -> Tensor:
    """(pairs, samples) to (pairs,), so that a pair's inner step does not depend on the other pairs."""
    return (values * played).sum(1) / played.sum(1).clamp(min=1)


def discounted_sums(values: Tensor, discount: float) -> Tensor:
    sums = values.clone()
    for step in reversed(range(values.shape[-1] - 1)):
        sums[..., step] += discount * sums[..., step + 1]
    return sums


def linear_baseline(episodes: Episodes, returns: Tensor, args: Args) -> Tensor:
    """Each pair's ridge regression of its returns on the features, their squares, and a cubic in time."""
    obs = episodes.obs[:, :, :-1].double().clamp(-10, 10)
    hundreds = torch.arange(obs.shape[2], device=obs.device).double() * args.action_repeat / 100
    cubic = torch.stack([hundreds**power for power in range(4)], 1).expand(*returns.shape, 4)
    parts = [obs, obs.square(), cubic]
    if args.baseline_reward:  # scaled up, so that the penalty spares it even where rewards are faint
        parts.append(10 * F.pad(episodes.reward.double(), (1, -1))[..., None])
    inputs = torch.cat(parts, 3) * episodes.played[..., None]
    inputs = inputs.flatten(1, 2)  # (pairs, samples, inputs)
    ridge = args.baseline_ridge * torch.eye(inputs.shape[2], dtype=obs.dtype, device=obs.device)
    coefficients = torch.linalg.solve(inputs.mT @ inputs + ridge, inputs.mT @ returns.flatten(1)[..., None])
    return (inputs @ coefficients).view_as(returns)


def advantages(episodes: Episodes, args: Args) -> Tensor:
    """GAE, (pairs, episodes, steps). The protocol hides an episode's last observation, so a time limit uses its reward."""
    discount, played = args.gamma**args.action_repeat, episodes.played
    reward = episodes.reward.double() * played
    if args.bootstrap:
        truncated = played - F.pad(played[..., 1:], (0, 1)) - episodes.terminated
        reward = reward + truncated * reward * discount / (1 - discount)
    values = linear_baseline(episodes, discounted_sums(reward, discount), args)
    errors = reward + discount * F.pad(values[..., 1:], (0, 1)) - values
    return discounted_sums(errors, discount * args.gae_lambda)


def make_batch(episodes: Episodes, args: Args) -> Batch:
    advantage, played = advantages(episodes, args).flatten(1), episodes.played.flatten(1)
    advantage = advantage - pair_means(advantage, played)[:, None]
    advantage = advantage / (pair_means(advantage.square(), played).sqrt()[:, None] + 1e-8)
    return Batch(episodes.obs[:, :, :-1].flatten(1, 2), episodes.action.flatten(1, 2), advantage.to(played), played)


# Losses. Each gives one value per sample, (pairs, samples).


def inner_loss(policy: nn.Module, weights: Tensors, batch: Batch) -> Tensor:
    return -batch.advantage * policy(batch.obs, weights).log_prob(batch.action)


def outer_losses(policy: nn.Module, adapted: Tensors, batch: Batch, old: Gaussian) -> tuple[Tensor, Tensor]:
    """TRPO's surrogate loss, and the KL divergence from `old`, which is the adapted policy that played the batch."""
    new = policy(batch.obs, adapted)
    ratio = (new.log_prob(batch.action) - old.log_prob(batch.action)).exp()
    return -batch.advantage * ratio, old.kl(new)


# Updates


def adapt(policy: nn.Module, weights: Tensors, batch: Batch, args: Args, keep_graph: bool = False) -> Tensors:
    """The inner step of every pair. With `keep_graph`, gradients reach `weights` through the inner gradient too."""
    loss = pair_means(inner_loss(policy, weights, batch), batch.played).sum()
    gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=keep_graph and not args.first_order)
    return {name: weights[name] - args.inner_lr * gradient for name, gradient in zip(weights, gradients, strict=True)}


def flat_gradient(output: Tensor, policy: nn.Module, **options: Any) -> Tensor:
    return torch.cat([part.flatten() for part in torch.autograd.grad(output, list(policy.parameters()), **options)])


@torch.no_grad()
def set_weights(policy: nn.Module, vector: Tensor) -> None:
    parts = vector.split([weight.numel() for weight in policy.parameters()])
    for weight, part in zip(policy.parameters(), parts, strict=True):
        weight.copy_(part.view_as(weight))


def kl_curvature(policy: nn.Module, before: Batch, after: Batch, args: Args) -> Callable[[Tensor], Tensor]:
    """Multiplies vectors by the Hessian, in the unadapted weights, of the KL divergence between adapted policies."""
    before, after = (Batch(*(field[:, :: args.hessian_stride] for field in batch)) for batch in (before, after))
    adapted = adapt(policy, unadapted(policy, len(before.obs)), before, args, keep_graph=True)
    new = policy(after.obs, adapted)
    old = Gaussian(new.mean.detach(), new.log_std.detach())
    kl = pair_means(old.kl(new), after.played).mean()
    gradient = flat_gradient(kl, policy, create_graph=True)
    return lambda vector: flat_gradient(gradient @ vector, policy, retain_graph=True) + args.damping * vector


def conjugate_gradient(multiply: Callable[[Tensor], Tensor], target: Tensor, steps: int) -> Tensor:
    """Solves multiply(x) = target approximately."""
    solution, residual, direction = torch.zeros_like(target), target, target
    for _ in range(steps):
        error = residual @ residual
        if error <= 1e-10 * (target @ target):
            break
        product = multiply(direction)
        length = error / (direction @ product)
        solution = solution + length * direction
        residual = residual - length * product
        direction = residual + (residual @ residual) / error * direction
    return solution


def meta_update(policy: nn.Module, before: Batch, after: Batch, args: Args, losses: Callable = outer_losses) -> Record:
    """One TRPO step on the unadapted weights, for the returns after adapting. Returns figures to log."""
    start = nn.utils.parameters_to_vector(policy.parameters()).detach()
    weights = unadapted(policy, len(before.obs))
    adapted = adapt(policy, weights, before, args, keep_graph=True)
    with torch.no_grad():
        old = policy(after.obs, adapted)
        inner_kl = pair_means(policy(after.obs, weights).kl(old), after.played).mean()

    def mean_losses(adapted: Tensors) -> list[Tensor]:
        return [pair_means(values, after.played).mean() for values in losses(policy, adapted, after, old)]

    first_loss, _ = mean_losses(adapted)
    gradient = flat_gradient(first_loss, policy)

    multiply = kl_curvature(policy, before, after, args)
    direction = conjugate_gradient(multiply, gradient, args.cg_steps)
    full_step = direction * (2 * args.max_kl / (direction @ multiply(direction) + 1e-12)).sqrt()

    figures = {"losses/inner_kl": inner_kl.item(), "losses/gradient_norm": gradient.norm().item()}
    for share in 0.8 ** np.arange(15):  # the line search, which repeats the inner step each time
        set_weights(policy, start - share * full_step)
        adapted = adapt(policy, unadapted(policy, len(before.obs)), before, args)
        loss, kl = mean_losses(adapted)
        if loss < first_loss and kl <= args.max_kl:
            return figures | {"losses/policy_loss": loss.item(), "losses/kl": kl.item(), "losses/step_share": share}
    set_weights(policy, start)
    return figures | {"losses/policy_loss": first_loss.item(), "losses/kl": 0.0, "losses/step_share": 0.0}


# Acting


class Agent(RecordingAgent):
    """Explores with its Gaussian's noise, and is scored on its mean. Each `adapt()` is one inner step."""

    def __init__(self, weights: Record, args: Args) -> None:
        self.policy = Policy(args).double()  # in float64, an action does not depend on the rest of its batch
        self.policy.load_state_dict(weights["policy"])
        super().__init__(args)

    @torch.inference_mode(False)  # which also switches gradients on, whatever the caller has set
    def init(self, rows: int = 0) -> None:
        super().init(rows)
        self.weights = unadapted(self.policy, rows)

    @torch.no_grad()
    def choose(self, features: Tensor, exploring: bool) -> Tensor:
        mean, log_std = (part[:, 0] for part in self.policy(features[:, None], self.weights))
        return mean + log_std.exp() * self.noise[self.explored % len(self.noise)] if exploring else mean

    @torch.inference_mode(False)
    def adapt(self) -> None:
        self.steps[:] = 0  # an episode that is under way ends here
        if self.seen.played.any():
            episodes = joined([self.seen])  # a copy, since autograd refuses tensors that were made in inference mode
            self.weights = adapt(self.policy, self.weights, make_batch(episodes, self.args), self.args)
        self.seen = Episodes(*(field[:, :0] for field in self.seen))  # a further step needs episodes of the new weights
        self.begun[:] = 0


def make_agent(weights: Record, args: Args) -> Agent:
    return Agent(weights, args)


# Training


def collect(run: "Run", policy: Policy, weights: Tensors, adapted: bool) -> Episodes:
    """Each pair's episodes before adapting, which begin on a new goal, or those after it."""

    def act(features: Tensor) -> Tensor:
        mean, log_std = (part[:, 0] for part in policy(features[:, None], weights))
        return mean + log_std.exp() * torch.randn_like(mean)

    task_ids = np.arange(run.num_envs) // run.args.envs_per_task
    episodes, successes, returns = [], [], []
    for index in range(run.args.outer_episodes if adapted else run.args.adapt_episodes):
        first_obs = run.start_episodes(task_ids, same_goals=adapted or index > 0)
        episodes.append(play_episode(run, first_obs, act))
        successes.append(run.envs.solved.mean())
        returns.append(run.envs.returns.mean())
    when = "after" if adapted else "before"
    run.log({f"charts/success_{when}_adapting": np.mean(successes), f"charts/return_{when}_adapting": np.mean(returns)})
    return joined(episodes)


def train(args: Args) -> Record:
    """Trains or resumes one run, and returns the content of its result.json."""
    args = settle(args)
    with Run(args, episodes_per_round=args.adapt_episodes + args.outer_episodes) as run:
        graph_bytes = 50 * (args.width + count_features(args)) * run.round_steps // args.action_repeat  # roughly
        if graph_bytes > psutil.virtual_memory().total and run.device.type == "cpu":
            raise Refusal(f"an update needs about {graph_bytes / 1e9:,.0f} GB of memory; lower --envs-per-task or --width")
        policy = Policy(args).to(run.device)
        losses = accelerated(outer_losses, args, run.device)  # the inner step needs second derivatives, which do not compile
        run.keep(policy=policy)  # for resuming
        run.score = functools.partial(score_splits, run)  # type: ignore[method-assign]

        for _ in run.rounds(policy=policy):  # evaluates and saves when due
            weights = unadapted(policy, run.num_envs)
            before = make_batch(collect(run, policy, weights, adapted=False), args)
            weights = adapt(policy, weights, before, args)
            after = make_batch(collect(run, policy, weights, adapted=True), args)
            run.log(meta_update(policy, before, after, args, losses))
            run.log({"charts/action_std": policy.log_std.exp().mean().item()})
            if args.whiten:  # only now, since an update needs the policy that played
                policy.whitening.track(torch.cat([batch.obs[batch.played > 0] for batch in (before, after)]))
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

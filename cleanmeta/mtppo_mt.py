"""Multi-task PPO on Meta-World, in one file. Documentation: docs/mtppo.md.

    python cleanmeta/mtppo_mt.py --benchmark mt10

A round plays an episode in every environment, learns from them and drops them. What shapes learning ends with `train`.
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
from metaworld.sawyer_xyz_env import SawyerXYZEnv
from numpy import ndarray
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

__all__ = ["Args", "advantages", "load_agent", "main", "make_env", "parse_args", "policy_loss", "train", "training_env"]
__all__ += ["NETWORK_SETTINGS", "value_loss"]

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
    """Multi-task PPO on Meta-World. Steps are summed over all environments. The defaults are `--preset fast`'s on MT10."""

    benchmark: Text = "mt10"  # mt1, mt10, mt25, mt50, or the name of one task
    preset: Literal["fast", "plain", "reference"] = "fast"  # tuned for a CPU; with no hand-made aids; or as published
    total_timesteps: Count = 1_800_000  # the budget, rounded up to whole rounds; raising it extends a finished run
    episode_length: Horizon = 150  # steps in a training episode
    envs_per_task: Many = 6  # episodes of each task in a round
    eval_every: CountOrZero = 200_000  # steps between evaluations; 0 for none but the final one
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
    features: Literal["relative", "raw"] = "relative"  # scaled relative positions and movements, or the observation
    whiten: bool = False  # decorrelate the features, by the statistics of all that was collected
    action_repeat: Horizon = 3  # steps for which each action is held
    num_steps: Count | None = None  # steps of each environment in a rollout; by default a whole episode
    network: Literal["layernorm", "published"] = "layernorm"  # LayerNorm, or He initialisation and a clipped log std
    policy_layers: Annotated[tuple[Width, ...], Field(max_length=64)] = (256, 256)  # widths of the policy's hidden layers
    value_layers: Annotated[tuple[Width, ...], Field(min_length=1, max_length=64)] = (256, 256)  # the value network's widths
    squash: bool = False  # bound actions by tanh, and not by clipping
    baseline: Literal["popart", "network", "linear"] = "popart"  # a value network with or without PopArt, or a regression
    learning_rate: Positive = 2e-4  # Adam's learning rate
    anneal_lr: bool = False  # lower the learning rate linearly, to a tenth
    anneal_steps: Count | None = None  # the steps that annealing takes; by default the run's first budget
    cool_down: tuple[CountOrZero, ...] = ()  # first and last step of the policy's cool-down; by default it follows the budget
    gamma: Discount = 0.97  # the discount per environment step
    gae_lambda: Fraction = 0.8  # GAE's lambda, per action
    num_minibatches: Count = 8  # minibatches in an epoch; each has equal rows of every task
    update_epochs: Many = 8  # passes over a rollout
    norm_adv: bool = True  # standardise advantages
    norm_adv_over: Literal["task", "minibatch"] = "task"  # standardise within each task's rollout, or within a minibatch
    clip_coef: Positive = 0.2  # PPO's clipping range for the probability ratio
    clip_vloss: bool = False  # clip the value loss by the same range, in the value network's units
    ent_coef: NonNegative = 0.01  # the weight of the policy's entropy
    entropy_in: Literal["reward", "loss"] = "reward"  # add the entropy to each step's reward, or subtract it from the loss
    vf_coef: NonNegative = 0.5  # the weight of the value loss
    max_grad_norm: NonNegative = 1.0  # each network's gradient is clipped to this norm; 0 for no clipping
    target_kl: Positive | None = None  # stop a rollout's epochs once the approximate KL divergence exceeds this
    average_over: Count = 8  # the saved and scored policy is a moving average over about this many rounds
    frozen_rounds: CountOrZero = 5  # with --init-from, rounds for which the policy stays frozen

    def model_post_init(self, _: Any) -> None:
        """Schedules follow the budget. A run records them, so an extension keeps them."""
        budget, many_tasks = self.total_timesteps, len(self.tasks or SUITES.get(self.benchmark, ())) > 10
        if self.preset == "fast" and "cool_down" not in self.model_fields_set:
            vars(self)["cool_down"] = (budget * 3 // 4 if many_tasks else budget * 5 // 9), budget  # it still counts as unset
        if self.anneal_lr and not self.anneal_steps:
            vars(self)["anneal_steps"] = budget


METHOD_SETTINGS: list[str] = []  # those that choose among a script's methods; reports name them
NETWORK_SETTINGS = ["features", "whiten", "action_repeat", "network", "policy_layers", "value_layers", "squash", "baseline"]


def preset_settings(args: Args, num_tasks: int) -> Record:
    """What a preset changes from the defaults above."""
    no_aids: Record = dict(episode_length=500, features="raw", action_repeat=1, gamma=0.99, average_over=1)
    if args.preset == "reference":  # metaworld-algorithms, whose settings for MT10 and for larger sets differ
        settings = no_aids | dict(total_timesteps=2_000_000 * num_tasks, eval_every=20_000 * num_tasks, eval_goals=5)
        settings |= dict(envs_per_task=50 if num_tasks == 25 else 20, num_minibatches=32, update_epochs=16)
        settings |= dict(network="published", policy_layers=(400, 400, 400), value_layers=(400, 400, 400))
        settings |= dict(learning_rate=3e-4, gae_lambda=0.97, ent_coef=0.005, entropy_in="loss")
        larger = dict(squash=True, baseline="network", norm_adv_over="minibatch", vf_coef=0.001)
        return settings | (larger if num_tasks > 10 else dict(baseline="linear", norm_adv=False))
    settings = dict(envs_per_task=math.ceil(60 / num_tasks), eval_goals=math.ceil(20 / num_tasks))
    if num_tasks > 10:
        settings = dict(total_timesteps=8_000_000, envs_per_task=4, eval_every=750_000)
    if args.preset == "plain":  # the published environment and evaluation, with a learner sized for a CPU
        settings |= no_aids | dict(total_timesteps=6_000_000, envs_per_task=math.ceil(40 / num_tasks), eval_every=500_000)
        settings |= dict(whiten=True, value_layers=(128, 128), learning_rate=5e-4, gae_lambda=0.93)
        settings |= dict(update_epochs=4, num_minibatches=20)
        if num_tasks > 10:
            settings |= dict(total_timesteps=20_000_000, envs_per_task=2, eval_every=2_000_000)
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


# --- shared: PPO ---
class Gaussian(NamedTuple):
    mean: Tensor  # (..., size)
    log_std: Tensor

    def at(self, noise: Tensor) -> Tensor:
        return self.mean + self.log_std.exp() * noise

    def log_prob(self, value: Tensor) -> Tensor:
        noise = (value - self.mean) * (-self.log_std).exp()
        return (-0.5 * noise.square() - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


def played_mean(values: Tensor, played: Tensor, over: tuple[int, ...] | None = None) -> Tensor:
    """The mean where `played` is 1, or 0 if it nowhere is. A mask keeps shapes fixed, as CUDA graphs need."""
    return (values * played).mean(over, keepdim=bool(over)) / played.mean(over, keepdim=bool(over)).clamp(min=1e-12)


def advantages(rewards: Tensor, values: Tensor, discount: float, gae_lambda: float, played: Any = 1, alive: Any = 1) -> Tensor:
    """GAE from (..., steps) and (..., steps + 1). `alive` is 0 where a step terminated; a time limit still bootstraps."""
    errors = played * (rewards + discount * alive * values[..., 1:] - values[..., :-1])
    for step in reversed(range(errors.shape[-1] - 1)):
        errors[..., step] += discount * gae_lambda * errors[..., step + 1]
    return errors


def set_rate(group: Record, rate: float) -> None:
    """Sets an optimiser group's learning rate. A CUDA graph follows it only if it is a tensor."""
    group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


# --- end ---


def mlp(inputs: int, widths: Sequence[int], outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, width in zip([inputs, *widths], widths, strict=False):
        hidden = nn.Linear(fan_in, width)
        if args.network == "published":
            nn.init.kaiming_uniform_(hidden.weight)
            nn.init.zeros_(hidden.bias)
        layers += [hidden, nn.LayerNorm(width) if args.network == "layernorm" else nn.Identity(), nn.ReLU(inplace=True)]
    head = nn.Linear([inputs, *widths][-1], outputs)
    nn.init.uniform_(head.weight, -3e-3, 3e-3)  # start with a mean near 0 and a std near 1
    nn.init.zeros_(head.bias)
    return nn.Sequential(*layers, head)


def count_inputs(args: Args) -> int:
    return count_features(args) * (2 if args.whiten else 1)  # those before the task's one-hot


class Policy(nn.Module):
    """A Gaussian over unbounded actions. `obs` is the output of `extract_features`. Calling it gives the bounded mean."""

    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__()
        self.args = args
        scale = 2 if args.features == "relative" or args.whiten else 1
        self.codes = nn.Buffer(scale * torch.eye(num_tasks), persistent=False)  # doubled lest scaled features drown them
        self.inputs: Any = nn.ModuleDict({"whitening": Whitening(count_features(args)) if args.whiten else nn.Identity()})
        self.net = mlp(count_inputs(args) + num_tasks, args.policy_layers, 2 * ACTION_DIM, args)

    def encode(self, obs: Tensor, task: Tensor) -> Tensor:
        """The inputs of both networks: the features, then the task's one-hot."""
        return torch.cat([self.inputs.whitening(obs), self.codes[task].expand(*obs.shape[:-1], -1)], -1)

    def actions(self, inputs: Tensor) -> Gaussian:
        mean, log_std = self.net(inputs).to(inputs.dtype).chunk(2, -1)
        if self.args.network == "layernorm":  # a sigmoid keeps the std under 1.5, where a clip would stop its gradient
            log_std = math.log(1.5) + F.logsigmoid(log_std + math.log(2))
        return Gaussian(mean, log_std.clamp(-20, 2))

    def bounded(self, action: Tensor) -> Tensor:
        return action.tanh() if self.args.squash else action.clamp(-1, 1)

    def forward(self, obs: Tensor, task: Tensor) -> Tensor:
        return self.bounded(self.actions(self.encode(obs, task)).mean)


class ValueNetwork(nn.Module):
    """Values (tasks, rows). With PopArt it predicts each task's in units of their own spread, so that none drowns another."""

    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__()
        heads = num_tasks if args.baseline == "popart" else 1
        self.trunk = mlp(count_inputs(args) + num_tasks, args.value_layers, 1, args)[:-1]
        self.weight = nn.Parameter(torch.zeros(heads, 1, args.value_layers[-1]))
        self.bias = nn.Parameter(torch.zeros(heads, 1))
        self.mean, self.std = nn.Buffer(torch.zeros(heads, 1)), nn.Buffer(torch.ones(heads, 1))

    def forward(self, inputs: Tensor, time: Tensor | None = None) -> Tensor:
        return ((self.trunk(inputs) @ self.weight.mT)[..., 0].float() + self.bias) * self.std + self.mean

    def rescale(self, returns: Tensor, played: Tensor) -> None:
        """Moves the units towards those of the new returns, and the heads so that no prediction changes."""
        rate = 0.2 * played.amax(1, keepdim=True)  # a task that was not played keeps its units
        mean = self.mean.lerp(played_mean(returns, played, (1,)), rate)
        std = self.std.square().lerp(played_mean((returns - mean).square(), played, (1,)), rate).sqrt().clamp(min=1e-3)
        self.weight.mul_((self.std / std)[..., None])
        self.bias[:] = (self.bias * self.std + self.mean - mean) / std
        self.mean[:], self.std[:] = mean, std


class LinearBaseline(nn.Module):
    """For each task, a ridge regression on the features, their squares, and a cubic in time."""

    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__()
        self.weights = nn.Buffer(torch.zeros(num_tasks, 2 * count_inputs(args) + 4, 1, dtype=torch.float64))

    def terms(self, inputs: Tensor, time: Tensor) -> Tensor:
        features = inputs[..., : -len(self.weights)].clamp(-10, 10).double()  # without the one-hot
        cubic = (time[..., None].double() / 100) ** torch.arange(4, device=inputs.device)
        return torch.cat([features, features.square(), cubic], 2)

    def forward(self, inputs: Tensor, time: Tensor) -> Tensor:
        return (self.terms(inputs, time) @ self.weights)[..., 0].float()

    def fit(self, inputs: Tensor, time: Tensor, returns: Tensor, played: Tensor) -> None:
        terms = self.terms(inputs, time) * played[..., None]
        gram = terms.mT @ terms + 1e-5 * torch.eye(terms.shape[2], device=terms.device)
        fitted = torch.linalg.solve_ex(gram, terms.mT @ returns[..., None].double())[0]
        self.weights[:] = torch.where(played.any(1)[:, None, None], fitted, self.weights)


def task_axis(network: str, key: str, args: Args) -> tuple[int, int] | None:
    """For --init-from: the dimension along which a tensor has an entry for each task, and the first one's index."""
    if key.endswith(".0.weight"):  # a first layer reads the one-hot
        return 1, count_inputs(args)
    return (0, 0) if network == "baseline" and args.baseline != "network" and "trunk" not in key else None


class Batch(NamedTuple):
    inputs: Tensor  # (tasks, rows, inputs)
    action: Tensor  # (tasks, rows, 4) before it was bounded
    log_prob: Tensor  # (tasks, rows), as are the rest
    value: Tensor  # before this rollout's updates
    advantage: Tensor
    value_target: Tensor
    played: Tensor  # 1, or 0 after an early end


def standardised(values: Tensor, played: Tensor, over: tuple[int, ...]) -> Tensor:
    filled = torch.where(played > 0, values, played_mean(values, played, over))  # the filling adds no variance
    variance, mean = torch.var_mean(filled, over, correction=0, keepdim=True)
    return played * (values - mean) / (variance / played.mean(over, keepdim=True).clamp(min=1e-12) + 1e-8).sqrt()


def policy_loss(policy: Policy, batch: Batch, clip_coef: float, ent_coef: float) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss less the entropy bonus, and the log probability ratios. Both are (tasks, rows)."""
    actions = policy.actions(batch.inputs)
    log_ratio = actions.log_prob(batch.action) - batch.log_prob  # the slope of a tanh would cancel
    ratio = log_ratio.clamp(max=20).exp()  # an overflow would turn the zero gradient of a clipped row into NaN
    surrogate = torch.minimum(ratio * batch.advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * batch.advantage)
    return -surrogate - ent_coef * actions.entropy(), log_ratio.detach()


def value_loss(baseline: ValueNetwork, batch: Batch, clip_coef: float | None = None) -> Tensor:
    """Half the squared error (tasks, rows), in the network's units. With `clip_coef`, a value gains nothing by moving more."""
    error = (baseline(batch.inputs) - batch.value_target) / baseline.std
    if clip_coef is None:
        return error.square() / 2
    first_error = (batch.value - batch.value_target) / baseline.std
    return torch.maximum(error.square(), error.clamp(first_error - clip_coef, first_error + clip_coef).square()) / 2


class Learner(nn.Module):
    """The networks, their optimiser, and what is done with a rollout."""

    def __init__(self, num_tasks: int, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.policy = args, Policy(num_tasks, args)
        self.baseline: Any = LinearBaseline(num_tasks, args) if args.baseline == "linear" else ValueNetwork(num_tasks, args)
        self.average = copy.deepcopy(self.policy).requires_grad_(False) if args.average_over > 1 else None
        self.to(device)
        graphed = args.compile and device.type == "cuda"
        networks = [self.policy] if args.baseline == "linear" else [self.policy, self.baseline]
        groups = [{"params": network.parameters(), "lr": torch.zeros((), device=device)} for network in networks]
        self.optimizer = torch.optim.Adam(groups, eps=1e-5, fused=True, capturable=graphed)
        self.losses = accelerated(self._losses, args, device)
        self.old_actions = accelerated(self.policy.actions, args.model_copy(update={"compile": False}), device)  # for --amp
        self.update = CudaGraphed(self._update) if graphed else self._update
        self.task = torch.arange(num_tasks, device=device)[:, None]
        self.minibatch: Any = None  # once made, it changes only in place
        self.latest = torch.zeros(4, device=device)  # figures to log; read once a rollout, because reading waits for the GPU

    def schedule(self, env_steps: int, rounds: int) -> float:
        """Sets the learning rates, and returns that of a policy that is not frozen."""
        args = self.args
        self.cooling = float(np.interp(env_steps, args.cool_down, (1, 0.1))) if args.cool_down else 1.0
        self.thawed = np.clip((rounds + 1) / args.frozen_rounds - 1, 0, 1) if args.init_from and args.frozen_rounds else 1
        rate = args.learning_rate * (1 - 0.9 * min(env_steps / args.anneal_steps, 1) if args.anneal_steps else 1)
        for group, share in zip(self.optimizer.param_groups, (self.thawed * self.cooling, 1), strict=False):
            set_rate(group, share * rate)
        return rate * self.cooling

    @torch.no_grad()
    def assess(self, rollout: Tensors) -> tuple[Batch, Tensors]:
        """The rollout with its log-probabilities, advantages and value targets, and figures to log."""
        args, time, played = self.args, rollout["time"], rollout["played"]
        inputs = self.policy.encode(rollout["obs"], self.task[..., None])
        episodes = range(args.envs_per_task)  # one at a time, which bounds the memory of the hidden layers
        parts = [self.old_actions(inputs[:, episode, :-1]) for episode in episodes]
        actions = Gaussian(*(torch.stack(values, 1) for values in zip(*parts, strict=True)))
        log_prob = actions.log_prob(rollout["action"])
        rewards = rollout["reward"] - (args.ent_coef * self.cooling if args.entropy_in == "reward" else 0) * log_prob

        def estimate(gae_lambda: float) -> tuple[Tensor, Tensor]:
            values = torch.stack([self.baseline(inputs[:, episode], time[:, episode]) for episode in episodes], 1)
            discount = args.gamma**args.action_repeat
            return values[..., :-1], advantages(rewards, values, discount, gae_lambda, played, rollout["alive"])

        if args.baseline == "linear":  # fitted to this rollout's returns; its last fit continues them past a time limit
            returns = torch.add(*estimate(1.0))
            self.baseline.fit(*(part.flatten(1, 2) for part in (inputs[:, :, :-1], time[..., :-1], returns, played)))
        value, advantage = estimate(args.gae_lambda)
        target = value + advantage
        if args.baseline == "popart":
            self.baseline.rescale(target.flatten(1), played.flatten(1))
        spreads = [played_mean((x - played_mean(x, played, (1, 2))).square(), played, (1, 2)) for x in (advantage, target)]
        explained = played_mean(1 - spreads[0] / (spreads[1] + 1e-8), played.amax((1, 2), keepdim=True))
        if args.norm_adv and args.norm_adv_over == "task":
            advantage = standardised(advantage, played, (1, 2))
        fields = inputs[:, :, :-1], rollout["action"], log_prob, value, advantage, target, played
        figures = {"losses/entropy": played_mean(actions.entropy(), played), "losses/explained_variance": explained}
        return Batch(*(field.flatten(1, 2) for field in fields)), figures

    def _losses(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        args = self.args
        if args.norm_adv and args.norm_adv_over == "minibatch":
            batch = batch._replace(advantage=standardised(batch.advantage, batch.played, (0, 1)))
        policy, log_ratio = policy_loss(self.policy, batch, args.clip_coef, args.ent_coef if args.entropy_in == "loss" else 0)
        value_clip = args.clip_coef if args.clip_vloss else None
        value = torch.zeros_like(policy) if args.baseline == "linear" else value_loss(self.baseline, batch, value_clip)
        return policy, value, log_ratio  # to weight tasks, multiply the losses by weights[:, None]

    def _update(self) -> None:
        policy, value, log_ratio = self.losses(self.minibatch)
        change = log_ratio.clamp(max=20).expm1()
        per_sample = policy, value, change - log_ratio, change.abs() > self.args.clip_coef
        means = torch.stack([played_mean(values, self.minibatch.played) for values in per_sample])
        self.optimizer.zero_grad()
        (means[0] + self.args.vf_coef * means[1]).backward()
        for group in self.optimizer.param_groups:
            nn.utils.clip_grad_norm_(group["params"], self.args.max_grad_norm or math.inf)
        self.optimizer.step()
        self.latest[:] = means.detach()

    def learn(self, rollout: Tensors, poll: Callable) -> Record:
        args, whitening = self.args, self.policy.inputs.whitening
        seen = torch.cat([rollout["played"][..., :1], rollout["played"]], 2) > 0  # observations before and after played steps
        is_first = args.whiten and not whitening.count.item()
        if is_first:  # the untrained policy hardly looks at its inputs, so they may change under it
            whitening.track(rollout["obs"][seen])
        batch, figures = self.assess(rollout)
        for _ in range(args.update_epochs):
            order = torch.rand_like(batch.played).argsort(1)
            for rows in order.split(order.shape[1] // args.num_minibatches, 1)[: args.num_minibatches]:
                minibatch = Batch(*(field[self.task, rows] for field in batch))
                self.minibatch = self.minibatch or minibatch
                torch._foreach_copy_(self.minibatch, minibatch)
                self.update()
                poll()
            if args.target_kl and self.latest[2].item() > args.target_kl:
                break
        if args.whiten and not is_first and self.thawed == 1:  # new statistics would change a frozen policy
            whitening.track(rollout["obs"][seen])
        tags = "losses/policy_loss", "losses/value_loss", "losses/approx_kl", "losses/clipfrac"
        return figures | dict(zip(tags, self.latest.tolist(), strict=True))

    def get_extra_state(self) -> Record:  # makes state_dict() all that resuming needs
        return {"moments": self.optimizer.state_dict()["state"]}

    def set_extra_state(self, state: Record) -> None:
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["moments"]})


def make_agent(weights: Record, args: Args) -> "Agent":
    policy = Policy(len(task_names(args)), args)
    policy.load_state_dict(weights["policy"])
    return Agent(policy, args)


@torch.no_grad()
def play_rollout(envs: "VectorEnv", policy: Policy, task: Tensor, length: int) -> Tensors:
    """Each tensor begins with (tasks, episodes, steps). `obs` and `time` have one more step, to bootstrap from."""

    def by_task(rows: ndarray) -> Tensor:
        return torch.tensor(rows, dtype=torch.float32, device=task.device).unflatten(0, (len(task), -1))

    steps = [{"obs": by_task(extract_features(envs.obs, policy.args.features)), "time": by_task(envs.steps)}]
    for _ in range(length):
        actions = policy.actions(policy.encode(steps[-1]["obs"], task))
        steps[-1]["action"] = actions.at(torch.randn_like(actions.mean))
        envs.step_async(policy.bounded(steps[-1]["action"]).flatten(0, 1))
        obs, reward = envs.step_wait()
        steps[-1].update(reward=by_task(reward), played=by_task(envs.repeats > 0), alive=by_task(~envs.terminated))
        steps.append({"obs": by_task(extract_features(obs, policy.args.features)), "time": by_task(envs.steps)})
    return {name: torch.stack([step[name] for step in steps if name in step], 2) for name in steps[0]}


def train(args: Args) -> Record:
    """Trains or resumes one run, and returns the content of its result.json."""
    args = settle(args)
    rollout_steps = args.num_steps or args.episode_length
    length = math.ceil(rollout_steps / args.action_repeat)  # of a rollout, in actions
    if args.episode_length % rollout_steps or (rollout_steps < args.episode_length and rollout_steps % args.action_repeat):
        raise Refusal("--num-steps must divide --episode-length into whole actions; for more data, raise --envs-per-task")
    if args.num_minibatches > args.envs_per_task * length:
        raise Refusal(f"each minibatch needs a row of every task: lower --num-minibatches to {args.envs_per_task * length}")
    if args.cool_down and not (len(args.cool_down) == 2 and args.cool_down[0] < args.cool_down[1]):
        raise Refusal("--cool-down takes a first step and a later one, as in --cool-down 1e6 2e6, or nothing for none")
    if args.anneal_steps and not args.anneal_lr:
        raise Refusal("--anneal-steps has no effect without --anneal-lr; add that, or give --anneal-steps None")
    with Run(args) as run:
        check_memory(16 * run.num_envs * length * (count_inputs(args) + run.num_tasks), run.device, "--envs-per-task")
        free_schedule(run, "cool_down")
        free_schedule(run, "anneal_steps")
        learner = Learner(run.num_tasks, args, run.device)
        run.keep(learner=learner)  # for resuming
        policy = learner.average or learner.policy

        for envs in run.rounds(policy=policy, baseline=learner.baseline):  # evaluates and saves when due
            if not run.env_steps:  # --init-from may have replaced the policy
                learner.policy.load_state_dict(policy.state_dict())
            rounds = run.env_steps // run.round_steps
            run.log({"charts/learning_rate": learner.schedule(run.env_steps, rounds)})
            run.start_episodes(np.arange(run.num_envs) // args.envs_per_task)
            while envs.steps_left.any():
                run.log(learner.learn(play_rollout(envs, learner.policy, learner.task, length), run.poll))
            if learner.average:  # each round shakes the policy a little, and an average cancels that
                span = 1 + (args.average_over - 1) * min(rounds / 50, 1)  # a young policy improves too fast for more
                torch._foreach_lerp_([*policy.parameters()], [weight.data for weight in learner.policy.parameters()], 1 / span)
                policy.inputs.load_state_dict(learner.policy.inputs.state_dict())
            for name, steps in zip(run.task_names, envs.steps.reshape(run.num_tasks, -1).sum(1), strict=True):
                run.log({f"steps/{name}": run.marked["last_row"].get(f"steps/{name}", 0) + steps})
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


# --- shared: PPO schedules ---
def free_schedule(run: "Run", name: str) -> None:
    """A schedule that follows the first budget is no departure from the preset, and a run with steps left may move it."""
    is_free = dict(run.args) == dict(Args(**run.args.model_dump(exclude={name})))
    if has_trained(run.folder):
        own = own_settings(run.folder)
        has_steps_left = run.args.total_timesteps > own["total_timesteps"] or not (run.folder / RESULT).exists()
        was_usual = name not in read_config(run.folder)["run"]["departures"]
        is_free = was_usual if getattr(run.args, name) == own[name] else has_steps_left
    if is_free:
        FREE_SETTINGS.add(name)
        run.callback(FREE_SETTINGS.remove, name)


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

"""Task-Embedding PPO on Meta-World, in one file.

    python cleanmeta/te_ppo_mt50.py
    python cleanmeta/te_ppo_mt50.py --benchmark mt10
    python cleanmeta/te_ppo_mt50.py --preset reference --device cuda --compile

An encoder turns the task into a Gaussian over latents. Each episode draws one latent, and the policy sees that instead
of the task. An inference network guesses the latent from a window of the trajectory, and a good guess is rewarded.

Map of the file:
    1. `Args` and the presets.
    2. Common blocks, the same in every cleanmeta script: settings, simulator, vector environment, run folder,
       accelerator, features, multi-task evaluation. The algorithm can be read without them.
    3. The algorithm, from "Networks" on: networks, baselines, the rollout, losses, the learner, `train`.

Training goes in rounds. A round plays one episode in every environment, on all cores, then learns from those episodes
and drops them. Documentation: docs/te_ppo.md.
"""

import copy
import difflib
import fcntl
import functools
import gc
import hashlib
import io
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
from metaworld.sawyer_xyz_env import SawyerXYZEnv
from metaworld.utils import reward_utils
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

__all__ = ["Args", "advantages", "inference_loss", "load_agent", "main", "parse_args", "policy_loss", "train"]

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
    """Task-Embedding PPO on Meta-World. The defaults shown are those of `--preset fast` on MT50.

    Every count of steps is environment steps, summed over all environments.
    """

    benchmark: str = "mt50"
    """mt1, mt10, mt25, mt50, or the name of one task"""
    total_timesteps: Count = 6_000_000
    """the budget, rounded up to whole rounds; raising it extends a finished run"""
    episode_length: Horizon = 150
    """steps in a training episode"""
    envs_per_task: Count = 4
    """episodes of each task in a round"""
    eval_every: CountOrZero = 750_000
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
    features: Literal["relative", "raw"] = "relative"
    """what the networks see: scaled relative positions and movements, or the observation as it is"""
    action_repeat: Horizon = 3
    """steps for which each action is held"""

    # Networks
    network: Literal["layernorm", "garage"] = "layernorm"
    """LayerNorm and ReLU, or garage's Xavier layers and tanh"""
    latent_size: Count = 16
    """numbers in a latent"""
    max_latent_std: Positive = 0.2
    """the encoder's standard deviation starts at half of this, and stays below it"""
    max_action_std: Annotated[float, (1.01, HUGE)] = 1.5
    """the policy's standard deviation starts at 1, and stays below this"""
    window: Horizon = 4
    """observations that the inference network sees, one per action"""
    encoder_layers: tuple[Count, ...] = ()
    """widths of the encoder's hidden layers; with none, it is a table"""
    policy_layers: tuple[Count, ...] = (256, 256)
    """widths of the policy's hidden layers"""
    inference_layers: tuple[Count, ...] = (64,)
    """widths of the inference network's hidden layers"""
    value_layers: tuple[Count, ...] = (128, 128)
    """widths of the value network's hidden layers"""
    baseline: Literal["network", "linear"] = "network"
    """a value network with outputs normalised per task, or a ridge regression"""

    # Updates
    ent_coef: NonNegative = 0.01
    """the weight of the policy's entropy in each step's reward"""
    inference_coef: NonNegative = 1e-4
    """the weight of the latent's log-likelihood under the inference network in each step's reward"""
    encoder_ent_coef: NonNegative = 2e-4
    """the weight of the encoder's entropy in the loss"""
    gamma: Discount = 0.99
    """the discount per environment step"""
    gae_lambda: Fraction = 0.8
    """GAE's lambda, per action"""
    norm_adv: Literal["task", "step"] = "task"
    """standardise advantages within each task, or at each step of the episode"""
    clip_coef: Positive = 0.2
    """how far the probability ratio may move before its gradient is cut"""
    update_epochs: Count = 8
    """passes over a round's episodes"""
    num_minibatches: Count = 8
    """minibatches in a pass; each has equal rows of every task"""
    learning_rate: Positive = 5e-4
    """Adam's learning rate, for every network"""
    max_grad_norm: NonNegative = 1.0
    """the longest gradient of the policy with its encoder; 0 for no limit"""


def preset_settings(preset: str, num_tasks: int) -> dict[str, Any]:
    """What a preset changes from the defaults above."""
    if preset == "reference":  # garage's TE-PPO
        return dict(
            total_timesteps=600_000 * num_tasks,
            episode_length=500,
            envs_per_task=2,
            eval_every=40_000 * num_tasks,
            eval_goals=5,
            features="raw",
            action_repeat=1,
            network="garage",
            latent_size=6 if num_tasks > 10 else 4,
            max_action_std=1e3,
            window=6,
            encoder_layers=(20, 20),
            policy_layers=(32, 16),
            inference_layers=(20, 10),
            baseline="linear",
            ent_coef=0.02,
            inference_coef=0.05,
            gae_lambda=0.98,
            norm_adv="step",
            update_epochs=10,
            num_minibatches=math.ceil(2 * num_tasks / 32),
            learning_rate=1e-3,
            max_grad_norm=0.0,
        )
    if num_tasks > 10:
        return {}
    return dict(
        total_timesteps=2_400_000,
        envs_per_task=math.ceil(60 / num_tasks),
        eval_every=200_000,
        eval_goals=math.ceil(20 / num_tasks),
    )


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


# Networks. Their `obs` is the output of `extract_features`.


def mlp(inputs: int, widths: Sequence[int], outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, width in zip([inputs, *widths], widths, strict=False):
        layers.append(nn.Linear(fan_in, width))
        layers += [nn.LayerNorm(width), nn.ReLU(inplace=True)] if args.network == "layernorm" else [nn.Tanh()]
    layers.append(nn.Linear([inputs, *widths][-1], outputs))
    for layer in layers:
        if isinstance(layer, nn.Linear) and args.network == "garage":
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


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


class GaussianMlp(nn.Module):
    """The std starts near `first_std`. A sigmoid keeps it under `max_std`, where a clip would stop its gradient."""

    def __init__(self, inputs: int, widths: Sequence[int], size: int, first_std: float, max_std: float, args: Args) -> None:
        super().__init__()
        self.net = mlp(inputs, widths, 2 * size, args)
        self.log_max_std, self.std_offset = math.log(max_std), math.log(first_std / (max_std - first_std))
        self.head = cast(nn.Linear, self.net[-1])
        if args.network == "layernorm":  # start near a mean of 0
            self.head.weight.data.mul_(0.05)
            self.head.bias.data.zero_()

    def forward(self, inputs: Tensor) -> Gaussian:
        mean, raw_std = self.net(inputs).float().chunk(2, -1)
        return Gaussian(mean, (self.log_max_std + F.logsigmoid(raw_std + self.std_offset)).clamp(min=math.log(1e-6)))


class Policy(nn.Module):
    """The encoder p(z|task) and the actor π(a|obs, z). Calling it gives the mean action at the mean latent."""

    one_hots: Tensor

    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__()
        self.register_buffer("one_hots", torch.eye(num_tasks), persistent=False)
        size, max_std = args.latent_size, args.max_latent_std
        self.encoder = GaussianMlp(num_tasks, args.encoder_layers, size, max_std / 2, max_std, args)
        self.actor = GaussianMlp(
            count_features(args.features) + size, args.policy_layers, ACTION_DIM, 1, args.max_action_std, args
        )
        if args.network == "layernorm":  # tasks that start far apart need not pull one behaviour in two directions
            nn.init.normal_(self.encoder.head.weight[:size], std=[1, *args.encoder_layers][-1] ** -0.5)

    def embeddings(self) -> Gaussian:
        mean, log_std = self.encoder(self.one_hots)
        return Gaussian(mean.tanh(), log_std)  # (tasks, latent)

    def latents(self, task: Tensor, noise: Tensor) -> Tensor:
        mean, log_std = self.embeddings()
        return Gaussian(mean[task], log_std[task]).at(noise)

    def actions(self, obs: Tensor, latent: Tensor) -> Gaussian:
        return self.actor(torch.cat([obs, latent], -1))

    def forward(self, obs: Tensor, task: Tensor) -> Tensor:
        return self.actions(obs, self.embeddings().mean[task]).mean.clamp(-1, 1)


class Inference(nn.Module):
    """q(z|window): which latent drove these observations?"""

    def __init__(self, args: Args) -> None:
        super().__init__()
        inputs = args.window * count_features(args.features)
        self.gaussian = GaussianMlp(inputs, args.inference_layers, args.latent_size, 2, 1e3, args)

    def forward(self, window: Tensor) -> Gaussian:
        mean, log_std = self.gaussian(window.flatten(-2))  # from (..., window, features)
        return Gaussian(mean.tanh(), log_std)


# Baselines. Both map `obs` (tasks, rows, features) and `latent` (tasks, rows, latent) to values (tasks, rows).


def baseline_inputs(obs: Tensor, latent: Tensor) -> Tensor:
    one_hots = torch.eye(len(obs), device=obs.device)[:, None].expand(-1, obs.shape[1], -1)
    return torch.cat([obs, one_hots, latent], 2)


class ValueNetwork(nn.Module):
    """Predicts each task's returns in units of their own spread, as PopArt does, so that no task drowns another."""

    mean: Tensor
    std: Tensor

    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__()
        inputs = count_features(args.features) + num_tasks + args.latent_size
        self.trunk = mlp(inputs, args.value_layers, 1, args)[:-1]
        self.weight = nn.Parameter(torch.zeros(num_tasks, 1, [inputs, *args.value_layers][-1]))  # a head for each task
        self.bias = nn.Parameter(torch.zeros(num_tasks, 1))
        self.register_buffer("mean", torch.zeros(num_tasks, 1))
        self.register_buffer("std", torch.ones(num_tasks, 1))

    def forward(self, obs: Tensor, latent: Tensor) -> Tensor:
        hidden = self.trunk(baseline_inputs(obs, latent))
        return ((hidden @ self.weight.mT)[..., 0].float() + self.bias) * self.std + self.mean

    def prepare(self, obs: Tensor, latent: Tensor, returns: Tensor) -> None:
        """Moves the units towards those of the new returns, and the heads so that no prediction changes."""
        mean = self.mean.lerp(returns.mean(1, keepdim=True), 0.2)
        std = self.std.square().lerp((returns - mean).square().mean(1, keepdim=True), 0.2).sqrt().clamp(min=1e-3)
        self.weight.mul_((self.std / std)[..., None])
        self.bias[:] = (self.bias * self.std + self.mean - mean) / std
        self.mean[:], self.std[:] = mean, std


class LinearBaseline(nn.Module):
    """garage's ridge regression on the inputs, their squares and a constant."""

    weights: Tensor

    def __init__(self, num_tasks: int, args: Args) -> None:
        super().__init__()
        inputs = count_features(args.features) + num_tasks + args.latent_size
        self.register_buffer("weights", torch.zeros(2 * inputs + 1, dtype=torch.float64))

    def terms(self, obs: Tensor, latent: Tensor) -> Tensor:
        inputs = baseline_inputs(obs, latent).clamp(-10, 10).double()  # one-hots equal their squares: float32 cannot solve
        return torch.cat([inputs, inputs.square(), torch.ones_like(inputs[..., :1])], 2)

    def forward(self, obs: Tensor, latent: Tensor) -> Tensor:
        return (self.terms(obs, latent) @ self.weights).float()

    def prepare(self, obs: Tensor, latent: Tensor, returns: Tensor) -> None:
        """Fits the new returns."""
        terms = self.terms(obs, latent).flatten(0, 1)
        gram = terms.T @ terms + 1e-5 * torch.eye(terms.shape[1], device=obs.device)
        self.weights[:] = torch.linalg.solve_ex(gram, terms.T @ returns.flatten().double())[0]


# The rollout


class Batch(NamedTuple):
    """Equal rows of every task: each field begins with (tasks, rows)."""

    obs: Tensor  # features
    window: Tensor  # window, features: from `obs` on
    latent_noise: Tensor  # latent: the episode's latent is the encoder's mean + its std * this
    latent: Tensor  # latent: as it was played
    action: Tensor  # 4: before clipping
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor
    discount: Tensor  # since the episode's start


class Rollout:
    """One round on the training device. Its tensors begin with (tasks, episodes), and change only in place."""

    def __init__(self, num_tasks: int, args: Args, device: torch.device) -> None:
        episodes, length = (num_tasks, args.envs_per_task), math.ceil(args.episode_length / args.action_repeat)
        self.length, self.rows, features = length, args.envs_per_task * length, count_features(args.features)
        self.nbytes = 4 * num_tasks * self.rows * ((2 + args.window) * features + 2 * args.latent_size + 9)
        check_memory(self.nbytes, device, "the rollout", "--envs-per-task")
        zeros = functools.partial(torch.zeros, device=device)
        self.obs = zeros(*episodes, length + 1, features)  # with the true last observation, to bootstrap from
        self.latent_noise, self.latent = zeros(2, *episodes, args.latent_size)
        self.action = zeros(*episodes, length, ACTION_DIM)
        self.reward = zeros(*episodes, length)  # the raw mean over the steps for which the action was held
        self.log_prob, self.advantage, self.value_target = zeros(3, *episodes, length)
        self.task = torch.arange(num_tasks, device=device)[:, None]
        # Windows look forward, so that an action can change its own. The last ones all end at the last observation.
        steps = torch.arange(length, device=device)
        self.windows = steps.clamp(max=length + 1 - args.window)[:, None] + torch.arange(args.window, device=device)
        self.discounts = args.gamma ** (args.action_repeat * steps)

    def batch(self, rows: Tensor) -> Batch:
        """`rows` is (tasks, rows), and numbers each task's actions, episode by episode."""
        task, episode, step = self.task, rows // self.length, rows % self.length
        return Batch(
            self.obs[task, episode, step],
            self.obs[task[..., None], episode[..., None], self.windows[step]],
            self.latent_noise[task, episode],
            self.latent[task, episode],
            self.action[task, episode, step],
            self.log_prob[task, episode, step],
            self.advantage[task, episode, step],
            self.value_target[task, episode, step],
            self.discounts[step],
        )


# Losses


def advantages(rewards: Tensor, values: Tensor, discount: float, gae_lambda: float) -> Tensor:
    """GAE from (..., steps) and (..., steps + 1). An episode's end is only a time limit, so its last value counts."""
    errors = rewards + discount * values[..., 1:] - values[..., :-1]
    sums = [torch.zeros_like(errors[..., 0])]
    for error in errors.flip(-1).unbind(-1):
        sums.append(error + discount * gae_lambda * sums[-1])
    return torch.stack(sums[:0:-1], -1)


def policy_loss(policy: Policy, batch: Batch, clip_coef: float, encoder_ent_coef: float) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss less the encoder's entropy bonus, and the log probability ratios (tasks, rows).

    The latent is made again from its noise. That is the played latent until the encoder moves, and it carries the gradient.
    """
    mean, log_std = embeddings = policy.embeddings()
    latent = Gaussian(mean[:, None], log_std[:, None]).at(batch.latent_noise)
    log_ratio = policy.actions(batch.obs, latent).log_prob(batch.action) - batch.log_prob
    ratio = log_ratio.clamp(max=20).exp()  # an overflow would turn the zero gradient of a clipped row into NaN
    surrogate = torch.minimum(ratio * batch.advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * batch.advantage)
    return -surrogate.mean() - encoder_ent_coef * embeddings.entropy().mean(), log_ratio.detach()


def inference_loss(inference: Inference, batch: Batch) -> Tensor:
    """The discounted negative log-likelihood of the played latent."""
    return -(batch.discount * inference(batch.window).log_prob(batch.latent)).mean()


def value_loss(baseline: ValueNetwork, batch: Batch) -> Tensor:
    """The squared error, in each task's own units."""
    return ((baseline(batch.obs, batch.latent) - batch.value_target) / baseline.std).square().mean()


class Learner(nn.Module):
    """The networks, their optimiser, and what a round does with its rollout."""

    def __init__(self, num_tasks: int, args: Args, rollout: Rollout, device: torch.device) -> None:
        super().__init__()
        self.args, self.rollout = args, rollout
        self.policy, self.inference = Policy(num_tasks, args), Inference(args)
        self.baseline = ValueNetwork(num_tasks, args) if args.baseline == "network" else LinearBaseline(num_tasks, args)
        self.to(device)
        graphed = args.compile and device.type == "cuda"
        self.optimizer = torch.optim.Adam(self.parameters(), args.learning_rate, fused=True, capturable=graphed)
        self.policy_weights = [*self.policy.parameters()]
        self.losses = accelerated(self._losses, args, device)
        self.update = CudaGraphed(self._update) if graphed else self._update
        self.rows = torch.zeros(num_tasks, rollout.rows // args.num_minibatches, dtype=torch.long, device=device)
        self.latest = torch.zeros(5, device=device)  # read once a round, because reading waits for the GPU

    @torch.no_grad()
    def assess(self) -> dict[str, Tensor]:
        """Fills the rollout's log-probabilities, advantages and value targets. Returns figures to log."""
        args, rollout, (tasks, episodes, length) = self.args, self.rollout, self.rollout.reward.shape
        latent = rollout.latent[:, :, None].expand(-1, -1, length + 1, -1)
        actions = self.policy.actions(rollout.obs[:, :, :-1], latent[:, :, :-1])
        guess = self.inference(rollout.obs[:, :, rollout.windows])
        rollout.log_prob[:], log_likelihood = actions.log_prob(rollout.action), guess.log_prob(latent[:, :, :-1])
        rewards = rollout.reward - args.ent_coef * rollout.log_prob + args.inference_coef * log_likelihood

        values = self.baseline(rollout.obs.flatten(1, 2), latent.flatten(1, 2)).view(tasks, episodes, length + 1)
        estimate = functools.partial(advantages, rewards, values, args.gamma**args.action_repeat)
        advantage, over = estimate(args.gae_lambda), (1, 2) if args.norm_adv == "task" else (0, 1)
        variance, mean = torch.var_mean(advantage, over, correction=0, keepdim=True)
        rollout.advantage[:] = (advantage - mean) / (variance + 1e-8).sqrt()
        rollout.value_target[:] = values[..., :-1] + (advantage if args.baseline == "network" else estimate(1.0))
        self.baseline.prepare(*(x.flatten(1, 2) for x in (rollout.obs[:, :, :-1], latent[:, :, :-1], rollout.value_target)))

        embeddings = self.policy.embeddings()
        nearest = torch.cdist(guess.mean.flatten(0, 2), embeddings.mean).argmin(1).view(tasks, -1)
        return {
            "inference/accuracy": (nearest == rollout.task).float().mean(),  # on windows that it has not yet learned from
            "inference/log_likelihood": log_likelihood.mean(),
            "losses/entropy": actions.entropy().mean(),
            "losses/encoder_entropy": embeddings.entropy().mean(),
        }

    def _losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        policy, log_ratio = policy_loss(self.policy, batch, self.args.clip_coef, self.args.encoder_ent_coef)
        value = value_loss(self.baseline, batch) if isinstance(self.baseline, ValueNetwork) else torch.zeros_like(policy)
        return torch.stack([policy, inference_loss(self.inference, batch), value]), log_ratio

    def _update(self) -> None:
        losses, log_ratio = self.losses(self.rollout.batch(self.rows))
        self.optimizer.zero_grad()
        losses.sum().backward()  # the three share no weights, so one Adam is three
        if self.args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.policy_weights, self.args.max_grad_norm, foreach=True)
        self.optimizer.step()
        change = log_ratio.clamp(max=20).expm1()
        self.latest[:3] = losses.detach()
        self.latest[3:] = torch.stack([(change - log_ratio).mean(), (change.abs() > self.args.clip_coef).float().mean()])

    def learn(self, poll: Callable[[], None]) -> dict[str, float]:
        figures, size = self.assess(), self.rows.shape[1]
        for _ in range(self.args.update_epochs):
            order = torch.rand(len(self.rows), self.rollout.rows, device=self.rows.device).argsort(1)
            for index in range(self.args.num_minibatches):
                self.rows[:] = order[:, index * size : (index + 1) * size]
                self.update()
                poll()
        tags = ("policy_loss", "inference_loss", "value_loss", "approx_kl", "clipfrac")
        figures |= {f"losses/{tag}": value for tag, value in zip(tags, self.latest, strict=True)}
        return dict(zip(figures, torch.stack([*figures.values()]).tolist(), strict=True))

    def get_extra_state(self) -> dict[str, Any]:  # makes state_dict() all that resuming needs
        return {"moments": self.optimizer.state_dict()["state"]}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["moments"]})


# Training


@torch.no_grad()
def play_round(
    args: Args, run: "Run", envs: "VectorEnv", policy: Policy, rollout: Rollout, obs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Plays the episodes that begin at `obs`, task by task, into `rollout`. Returns their successes and their returns."""
    episodes, solved, returns = rollout.reward.shape[:2], np.zeros(len(obs), bool), np.zeros(len(obs))
    rollout.latent[:] = policy.latents(rollout.task, rollout.latent_noise.normal_())
    rollout.obs[:, :, 0] = torch.from_numpy(extract_features(obs, args.features)).unflatten(0, episodes)
    for index, step in enumerate(range(0, args.episode_length, args.action_repeat)):
        repeat = min(args.action_repeat, args.episode_length - step)
        actions = policy.actions(rollout.obs[:, :, index], rollout.latent)
        rollout.action[:, :, index] = action = actions.at(torch.randn_like(actions.mean))
        envs.step_async(action.clamp(-1, 1).flatten(0, 1).cpu().numpy(), repeat)
        obs, reward, success = envs.step_wait()
        rollout.obs[:, :, index + 1] = torch.from_numpy(extract_features(obs, args.features)).unflatten(0, episodes)
        rollout.reward[:, :, index] = torch.from_numpy(reward / repeat).view(episodes)
        solved, returns = solved | success, returns + reward
        run.poll(run.env_steps + len(obs) * (step + repeat))
    return solved, returns


def describe_embeddings(policy: Policy, names: list[str]) -> dict[str, Any]:
    mean, log_std = (values.detach().cpu().double().numpy() for values in policy.embeddings())
    return {
        name: {"mean": mean[i].round(4).tolist(), "std": np.exp(log_std[i]).round(4).tolist()} for i, name in enumerate(names)
    }


def check_settings(args: Args) -> None:
    length = math.ceil(args.episode_length / args.action_repeat)
    if args.window > length + 1:
        raise Refusal(f"--window must fit in an episode of {length} actions: lower it to {length + 1} or less")
    if args.num_minibatches > (rows := args.envs_per_task * length):
        raise Refusal(f"each minibatch needs a row of every task: lower --num-minibatches to {rows} or less")


def train(args: Args) -> dict[str, Any]:
    """Trains or resumes one run, and returns the content of its result.json."""
    args, names = resolve_tasks(Args(**checked_settings(asdict(args))), SUITES)
    check_settings(args)
    device, num_envs = choose_device(args.device), len(names) * args.envs_per_task
    round_steps, num_workers = num_envs * args.episode_length, share_cores(args, num_envs)
    total_steps = math.ceil(args.total_timesteps / round_steps) * round_steps

    torch.manual_seed(args.seed)
    rng, rollout = np.random.default_rng(args.seed), Rollout(len(names), args, device)
    learner, task_ids = Learner(len(names), args, rollout, device), np.arange(num_envs) // args.envs_per_task
    tasks, goals = make_tasks(names, args.goal_seed, show_goal=True, one_stream=args.benchmark in SUITES)
    envs = VectorEnv(tasks, goals, max(num_envs, EVAL_ROWS), num_workers)

    with closing(envs), Run(args, describe_run(names, [], goals, device)) as run:

        def score(num_goals: int) -> dict[str, Any]:
            with run.timing("evaluation"):
                agent = Agent(learner.policy, len(names), args.features, args.action_repeat)
                scores = evaluate(agent, envs, names, num_goals, args.eval_episode_length, run.poll)
            embeddings = describe_embeddings(learner.policy, names)
            run.log({f"embedding/{name}/{i}": x for name in names for i, x in enumerate(embeddings[name]["mean"])})
            return scores | {"inference_accuracy": round(run.last_row["inference/accuracy"], 4), "embeddings": embeddings}

        def mark() -> None:
            state = {"learner": learner.state_dict(), "random": random_state(rng, device)}
            run.mark(state, policy={"policy": learner.policy.state_dict()})

        if run.result:
            print(f"This run is finished; a larger --total-timesteps extends it.\n{run.summary()}")
            return run.result
        if run.resumed:
            learner.load_state_dict(run.resumed["learner"])
            set_random_state(run.resumed["random"], rng, device)
        parameters, updates = sum(weight.numel() for weight in learner.parameters()), args.update_epochs * args.num_minibatches
        print(f"TE-PPO, {args.preset} preset, on {args.benchmark}: {', '.join(names)}")
        print(f"{parameters:,} parameters on {device} | rollout {rollout.nbytes / 1e6:,.1f} MB", end=" | ")
        print(f"{round_steps / updates:.0f} steps per update | {num_envs} environments | {num_workers} workers")
        run.start(total_steps)

        try:
            mark()
            while run.env_steps < total_steps:
                if run.evaluation_due():
                    run.add_evaluation(score(args.eval_goals))
                with run.timing("simulation"):
                    obs = envs.reset(task_ids, rng.integers(GOALS_PER_TASK, size=num_envs))
                    solved, returns = play_round(args, run, envs, learner.policy, rollout, obs)
                with run.timing("learning"):
                    row = learner.learn(run.poll)

                env_steps = run.env_steps + round_steps
                row |= task_metrics(names, task_ids, solved, returns) | {
                    f"steps/{name}": env_steps // len(names) for name in names
                }
                run.end_round(env_steps, row | {"charts/simulation_SPS": envs.steps_per_core_second()})
                with run.timing("checkpoints"):
                    mark()
                    if run.checkpoint_due() or run.env_steps == total_steps:
                        run.save()
            run.bar.write(f"Final evaluation, on {args.final_eval_goals} goals per task")
            result = run.finish(score(args.final_eval_goals))
        except Stopped:
            run.save()
            raise
    print(run.summary())
    return result


def load_agent(run_dir: str | Path) -> "Agent":
    """The policy of a run, on the CPU. It needs only config.json and policy.pt."""
    config = read_json(Path(run_dir) / "config.json")
    num_tasks = len(config.pop("run")["train_tasks"])
    weights, args = load_tensors(Path(run_dir) / "policy.pt")["policy"], Args(**checked_settings(config))
    with torch.random.fork_rng(devices=[]):  # leaves the caller's random numbers alone
        policy = Policy(num_tasks, args)
    policy.load_state_dict(weights)
    return Agent(policy, num_tasks, args.features, args.action_repeat)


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

# --- begin common block: multi-task evaluation ---

SUITES = {"mt10": list(env_dict.MT10_V3), "mt25": list(env_dict.MT25_V3), "mt50": list(env_dict.MT50_V3)}
EVAL_ROWS, GOALS_FOR_RETURNS = 100, 5


class Agent:
    """A deterministic policy behind `metaworld.evaluation.Agent`. It holds each action for `action_repeat` calls."""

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

    def eval_action(self, observations: np.ndarray) -> np.ndarray:
        """(batch, 39 + tasks) to (batch, 4)."""
        obs = np.asarray(observations, np.float64)
        if obs.ndim != 2 or obs.shape[1] != OBS_DIM + self.num_tasks:
            raise ValueError(f"expected rows of {OBS_DIM} numbers and a one-hot of {self.num_tasks}, got shape {obs.shape}")
        if len(obs) != len(self.steps):
            self._clear(len(obs))
        if (due := self.steps % self.action_repeat == 0).any():
            features = torch.from_numpy(extract_features(obs[due, :OBS_DIM], self.features))
            self.actions[due] = self.policy(features, torch.from_numpy(obs[due, OBS_DIM:].argmax(1))).numpy()
        self.steps += 1
        return self.actions.copy()


def evaluate(
    agent: Any, envs: "VectorEnv", names: list[str], num_goals: int, horizon: int, poll: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """One episode on each of the first `num_goals` goals of every task. Success at any step counts.

    Returns come from whole episodes, on the first five goals. The others end once solved, which saves most of the time.
    """
    pairs = np.arange(len(names) * num_goals)
    solved, returns = np.zeros(len(pairs), bool), np.zeros(len(pairs))
    for batch in np.array_split(pairs, math.ceil(len(pairs) / envs.capacity)):
        task_ids, goal_ids = np.divmod(batch, num_goals)
        obs, one_hots = envs.reset(task_ids, goal_ids), np.eye(len(names))[task_ids]
        agent.reset(np.ones(len(batch), bool))
        for _ in range(horizon):
            poll()
            playing = ~solved[batch] | (goal_ids < GOALS_FOR_RETURNS)
            envs.step_async(agent.eval_action(np.hstack([obs, one_hots])), repeat=playing.astype(int))
            obs, rewards, successes = envs.step_wait()
            solved[batch] |= successes
            returns[batch] += rewards
    task_returns = returns.reshape(len(names), -1)[:, :GOALS_FOR_RETURNS].mean(1)
    return {
        "success": float(solved.mean()),
        "return": round(float(task_returns.mean()), 2),
        "by_task": dict(zip(names, solved.reshape(len(names), -1).mean(1).tolist(), strict=True)),
        "return_by_task": dict(zip(names, task_returns.round(2).tolist(), strict=True)),
        "protocol": f"multi-task/{num_goals}-goals/{horizon}-steps",
    }


# --- end common block: multi-task evaluation ---


if __name__ == "__main__":
    main()

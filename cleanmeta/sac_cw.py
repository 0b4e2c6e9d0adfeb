"""Soft Actor-Critic on Continual World, with six continual learning methods, in one file. Documentation: docs/continual.md.

    python cleanmeta/sac_cw.py --benchmark cw10
    python cleanmeta/sac_cw.py --tasks push-v3 door-open-v3 push-v3 --steps-per-task 5e4 --method ewc

The agent meets one task after another. Each place in that sequence is a stage, with its own head on a shared trunk, so a task
that comes twice has two. A round plays one episode of the current task in every environment, and learns meanwhile.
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
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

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
    """SAC on a sequence of Meta-World tasks. Steps are summed over all environments. The defaults are `--preset fast`'s."""

    benchmark: Text = "cw10"  # cw10, cw20, or the name of one task
    preset: Literal["fast", "reference"] = "fast"  # tuned for a CPU, or Continual World's learner
    method: Text = "clonex"  # finetune, l2, ewc, packnet, clonex or replay
    steps_per_task: Count = 150_000  # the budget of each task in the sequence
    total_timesteps: Count = 1_500_000  # the budget of the whole sequence; either budget sets the other
    episode_length: Horizon = 150  # steps in a training episode
    envs_per_task: Many = 8  # episodes in a round
    eval_every: CountOrZero = 150_000  # steps between evaluations of all tasks, by default at each switch; 0 for none
    evals_per_task: Many = 10  # evaluations of the current task during its stage, for forward transfer
    eval_goals: GoalCount = 5  # goals per task in both kinds of evaluation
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

    # Continual learning. Each method has its own defaults.
    penalty: NonNegative = 0.1  # l2, ewc and clonex: the weight of the penalty in the actor's loss
    memory_size: Annotated[Count, Field(le=100_000)] = 5_000  # states of each task that clonex keeps, or ewc averages over
    retrain_updates: CountOrZero = 0  # packnet: updates from the replay after pruning
    max_grad_norm: NonNegative = 0.0  # the actor's gradient is clipped to this norm; 0 for no clipping

    # Data
    features: Literal["relative", "raw"] = "relative"  # scaled relative positions and movements, or the observation
    action_repeat: Horizon = 3  # steps for which each action is held
    noise_correlation: Fraction = 0.5  # correlation between the exploration noise of consecutive actions
    borrow: Fraction = 0.4  # chance that an episode of an unsolved task opens with an earlier head's behaviour
    perturb: Fraction = 0.7  # chance that the later part of an episode of an unsolved task has its actions perturbed
    success_bonus: NonNegative = 10.0  # added to the reward of an action that meets a success
    elite: Fraction = 0.02  # this share of a task's episodes, the best by return, fills a quarter of its rows; 0 for none
    buffer_size: Count = 200_000  # steps that the replay buffer holds
    opening_steps: CountOrZero = 2_400  # each task opens with these steps of uniform actions, or with clonex of earlier heads
    learning_starts: CountOrZero = 1_200  # steps of each task before its first update; at least one round

    # Networks
    network: Literal["layernorm", "published"] = "layernorm"  # LayerNorm and ReLU in every layer, or Continual World's
    actor_width: Width = 256  # units in each hidden layer of the actor
    critic_width: Width = 256  # units in each hidden layer of a critic
    hidden_layers: Few = 2  # hidden layers in every network
    num_critics: Few = 1  # critics in the ensemble

    # Updates
    reward_power: Annotated[Fraction, Field(ge=0.1)] = 0.5  # below 1, it magnifies the faint rewards before a grasp
    scale_rewards: bool = True  # scale each task's rewards by those of its best episode
    gamma: Discount = 0.98  # the discount per environment step
    n_step: Horizon = 2  # actions between a state and the one that its target bootstraps from
    batch_size: Annotated[Count, Field(le=250_000)] = 160  # transitions in a batch
    steps_per_update: Annotated[float, Field(ge=1e-3)] = 30.0  # environment steps for each update, while the task is unsolved
    slowdown: NonNegative = 4.0  # those steps grow by this multiple of the squared success rate, which saves time
    tau: Fraction = 0.05  # how far the target critics move at each update
    average_over: Count = 50  # the saved and scored policy is a moving average of the actor over this many updates
    learning_rate: Positive = 2e-3  # Adam's learning rate
    alpha: Positive = 0.01  # every task's first temperature
    target_entropy: Annotated[float, Field(ge=-100, le=2.77)] = -2.0  # the policy entropy that the temperatures aim for


METHOD_SETTINGS = ["method"]  # those that choose among a script's methods; reports name them
NETWORK_SETTINGS = ["features", "action_repeat", "network", "actor_width", "critic_width", "hidden_layers", "num_critics"]


def preset_settings(args: Args, num_tasks: int) -> Record:
    """What the preset and the method change from the defaults above."""
    if args.method not in METHODS:
        raise Refusal(f"unknown --method {args.method!r:.80}; choose from {', '.join(METHODS)}")
    settings: Record = dict(steps_per_task=Args().steps_per_task)
    if args.preset == "reference":
        settings = dict(steps_per_task=1_000_000, episode_length=200, envs_per_task=1, evals_per_task=50, eval_goals=10)
        settings |= dict(features="raw", action_repeat=1, noise_correlation=0.0, borrow=0.0, perturb=0.0, success_bonus=0.0)
        settings |= dict(buffer_size=1_000_000, opening_steps=10_000, learning_starts=1_000, elite=0.0, slowdown=0.0)
        settings |= dict(network="published", hidden_layers=4, num_critics=2, reward_power=1.0, scale_rewards=False)
        settings |= dict(gamma=0.99, n_step=1, batch_size=128, steps_per_update=1, tau=0.005, average_over=1)
        settings |= dict(learning_rate=1e-3, alpha=math.e, target_entropy=-4.0)
    stages, steps = len(sequence(args)), settings["steps_per_task"]
    steps = max(args.total_timesteps // stages, 1) if "total_timesteps" in args.model_fields_set else steps
    steps = args.steps_per_task if "steps_per_task" in args.model_fields_set else steps
    budgets = dict(steps_per_task=steps, total_timesteps=stages * steps, eval_every=steps)
    return settings | budgets | getattr(METHODS[args.method], args.preset)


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


class MultiHead(nn.Module):
    """A shared trunk, and a linear head for each stage. The stage only selects a head: it is not an input."""

    def __init__(self, inputs: int, width: int, outputs: int, args: Args) -> None:
        super().__init__()
        self.trunk = nn.Sequential()
        for depth in range(args.hidden_layers):
            published = [nn.LeakyReLU(0.2)] if depth else [nn.LayerNorm(width), nn.Tanh()]
            self.trunk.append(nn.Linear(width if depth else inputs, width))
            self.trunk.extend(published if args.network == "published" else [nn.LayerNorm(width), nn.ReLU(inplace=True)])
        self.heads = nn.Linear(width, len(sequence(args)) * outputs)
        self.head_rows = nn.Buffer(torch.arange(self.heads.out_features).view(-1, outputs), persistent=False)
        for weight in self.heads.parameters():
            weight.data *= 0.1  # a new head's outputs start near 0

    def forward(self, inputs: Tensor, stage: Tensor) -> Tensor:
        return self.heads(self.trunk(inputs)).gather(1, self.head_rows[stage]).to(inputs.dtype)  # (batch, outputs)


class Actor(nn.Module):
    """A Gaussian that is squashed by tanh. Here and in the critics, `obs` is the output of `extract_features`."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args, self.net = args, MultiHead(count_features(args), args.actor_width, 2 * ACTION_DIM, args)
        self.latest_stage = nn.Buffer(torch.tensor([sequence(args).index(task) for task in task_names(args)]))  # of each task

    def gaussian(self, obs: Tensor, stage: Tensor, acting: bool = False) -> tuple[Tensor, Tensor]:
        """The mean and the log std before squashing, each (batch, 4)."""
        outputs = METHODS[self.args.method].acting_outputs(self.net, obs, stage) if acting else self.net(obs, stage)
        mean, log_std = outputs.chunk(2, 1)
        return mean, log_std.clamp(-20, 2) if self.args.network == "published" else 3.5 * (log_std + 0.5).tanh() - 1.5

    def sample(self, obs: Tensor, stage: Tensor) -> tuple[Tensor, Tensor]:
        """Actions (batch, 4) and their log-probabilities (batch,)."""
        mean, log_std = self.gaussian(obs, stage)
        noise = torch.randn_like(mean)
        unsquashed = mean + log_std.exp() * noise
        log_tanh_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))
        log_prob = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - log_tanh_slope
        return unsquashed.tanh(), log_prob.sum(1)

    def forward(self, obs: Tensor, task: Tensor) -> Tensor:
        return self.gaussian(obs, self.latest_stage[task], acting=True)[0].tanh()


class Critics(nn.ModuleList):
    def forward(self, obs: Tensor, stage: Tensor, action: Tensor) -> Tensor:
        return torch.stack([net(torch.cat([obs, action], 1), stage) for net in self]).squeeze(2)  # (critics, batch)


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
    stage: Tensor  # (batch,)
    action: Tensor  # (batch, 4)
    reward: Tensor  # (batch,) scaled, and summed with discounts up to next_obs
    discount: Tensor  # (batch,) 0 after a termination, but not at a time limit
    next_obs: Tensor  # (batch, features)


BEST_RETURN = 9.0  # rewards are scaled so that a task's best episode, played for ever, would have this return
ELITE_EVERY = 4  # one row in this many comes from the task's elite


class Replay(EpisodeStore):
    """Episodes with their raw rewards. Scaling happens in `sample`, so old and new episodes always agree."""

    def __init__(self, args: Args, device: torch.device) -> None:
        self.args, self.length = args, math.ceil(args.episode_length / args.action_repeat)  # in actions
        self.discount = args.gamma**args.action_repeat
        self.shapes: Record = dict(obs=(self.length + 1, count_features(args)), action=(self.length, ACTION_DIM))
        self.shapes |= dict(reward=(self.length,), success=(self.length,))  # a reward is the mean while its action was held
        self.shapes |= dict(stage=(), terminated=(), played=())  # played counts an episode's actions; 0 in an empty slot
        super().__init__(args.buffer_size // args.episode_length, self.shapes, device)
        self.lookahead = torch.arange(args.n_step, device=device)
        # `plan` fills these in place: slots sorted by stage, and for each row of a batch its stage's part of that list.
        self.sorted_slots = torch.zeros(self.capacity, dtype=torch.long, device=device)
        self.row_stage, self.row_first, self.row_count = torch.zeros(3, args.batch_size, dtype=torch.long, device=device)
        self.row_scale = torch.ones(args.batch_size, device=device)

    def shaped(self, index: Any) -> Tensor:
        """The rewards at `index` as learning sees them. The bonus lifts success above a reward that is level."""
        rewards = self.arrays["reward"][index]
        rewards = (10 * (rewards.abs() / 10) ** self.args.reward_power).copysign(rewards)  # keeps 0 and 10
        return rewards + self.args.success_bonus * self.arrays["success"][index]

    def plan(self, row_stages: Tensor) -> None:
        """Fixes the stage of each row of a batch, until the replay next changes."""
        played, stages = (self.arrays[name][: self.count].long().cpu() for name in ("played", "stage"))
        stages[played == 0] = len(sequence(self.args))  # empty slots sort last
        mean_rewards = self.shaped(slice(self.count)).mean(1).cpu()
        best_first = mean_rewards.argsort(descending=True, stable=True)
        slots, counts = best_first[stages[best_first].argsort(stable=True)], stages.bincount()
        row_stages = torch.where(counts[row_stages] > 0, row_stages, row_stages.max())  # a full ring may have lost a stage
        first = (counts.cumsum(0) - counts)[row_stages]
        self.sorted_slots[: len(slots)], self.row_stage[:] = slots, row_stages
        self.row_first[:], self.row_count[:] = first, counts[row_stages]
        if self.args.elite:  # the first few grasps would be lost among thousands of failures
            self.row_count[::ELITE_EVERY] = counts.minimum(3 + (self.args.elite * counts).long())[row_stages[::ELITE_EVERY]]
        if self.args.scale_rewards:
            self.row_scale[:] = BEST_RETURN * (1 - self.discount) / mean_rewards[slots[first]].abs().clamp(min=0.1)

    def sample(self) -> Batch:
        slot = self.sorted_slots[self.row_first + torch.randint_like(self.row_count, 2**40) % self.row_count]
        length = self.arrays["played"][slot].long()
        start = torch.randint_like(slot, 2**40) % length
        end = (start + self.args.n_step).minimum(length)  # a window stops at the episode's last observation
        window = start[:, None] + self.lookahead  # (batch, n_step)
        rewards = self.shaped((slot[:, None], window.clamp(max=self.length - 1)))
        reward = (rewards * (window < end[:, None]) * self.discount**self.lookahead).sum(1) * self.row_scale
        discount = self.discount ** (end - start) * torch.where(end == length, 1 - self.arrays["terminated"][slot], 1)
        obs, action = self.arrays["obs"], self.arrays["action"]
        return Batch(obs[slot, start], self.row_stage, action[slot, start], reward, discount, obs[slot, end])

    def states(self, count: int) -> Tensor:
        """Random observations (count, features), drawn as those of batches are."""
        return torch.cat([self.sample().obs for _ in range(0, count, self.args.batch_size)])[:count]


def critic_loss(actor: Actor, critics: Critics, targets: Critics, log_alpha: Tensor, batch: Batch) -> Tensor:
    """The squared error to the soft value under the lowest target critic, (batch,)."""
    with torch.no_grad():
        next_action, next_log_prob = actor.sample(batch.next_obs, batch.stage)
        next_value = targets(batch.next_obs, batch.stage, next_action).amin(0) - log_alpha[batch.stage].exp() * next_log_prob
        target = batch.reward + batch.discount * next_value
    return (critics(batch.obs, batch.stage, batch.action) - target).square().sum(0)


def actor_loss(actor: Actor, critics: Critics, log_alpha: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """The actor's loss, the temperatures' loss, and the policy's entropy, each (batch,)."""
    action, log_prob = actor.sample(batch.obs, batch.stage)
    row_log_alpha = log_alpha[batch.stage]
    policy_loss = row_log_alpha.detach().exp() * log_prob - critics(batch.obs, batch.stage, action).amin(0)
    alpha_loss = -row_log_alpha * (log_prob.detach() + actor.args.target_entropy)
    return policy_loss, alpha_loss, -log_prob.detach()


class Method(nn.Module):
    """Fine-tuning, whose hooks do nothing. `class Mine(Method, name="mine")` adds a method, whose buffers are saved."""

    fast: ClassVar[Record] = {}  # the settings that this method changes in each preset
    reference: ClassVar[Record] = {}
    keeps_transitions = False  # otherwise each switch empties the replay
    opens_with_old_heads = False  # otherwise each task opens with uniform actions

    def __init_subclass__(cls, name: str) -> None:
        METHODS[name] = cls

    def __init__(self, actor: Actor, args: Args) -> None:
        super().__init__()
        self.args = args

    @staticmethod
    def acting_outputs(net: MultiHead, obs: Tensor, stage: Tensor) -> Tensor:
        return net(obs, stage)

    def penalty(self, actor: Actor, stage: int) -> Tensor:
        """What the actor's loss gains from the second stage on, before the weight of --penalty."""
        return torch.zeros(())

    def edit_gradients(self, actor: Actor, stage: int) -> None:
        """Runs before each step of the actor's optimiser."""

    def end_task(self, learner: "Learner", stage: int) -> None:
        """Runs before each switch, while the replay still holds the stage's episodes."""


METHODS = {"finetune": Method}


class L2(Method, name="l2"):
    """Holds the actor's trunk near where the last task left it. Each task adds 1 to every weight's importance."""

    fast, reference = dict(penalty=0.1), dict(penalty=1e5)

    def __init__(self, actor: Actor, args: Args) -> None:
        super().__init__(actor, args)
        size = len(parameters_to_vector(actor.net.trunk.parameters()))
        self.anchor, self.importance = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.zeros(size))

    def penalty(self, actor: Actor, stage: int) -> Tensor:
        return self.importance @ (parameters_to_vector(actor.net.trunk.parameters()) - self.anchor).square()

    def end_task(self, learner: "Learner", stage: int) -> None:
        self.anchor[:] = parameters_to_vector(learner.actor.net.trunk.parameters()).detach()
        self.importance[:] += self.task_importance(learner, stage)

    def task_importance(self, learner: "Learner", stage: int) -> Tensor:
        return torch.ones(())


class EWC(L2, name="ewc"):
    """Elastic weight consolidation: L2, with the diagonal of the policy's Fisher information as the importance."""

    fast, reference = dict(penalty=0.3, memory_size=512), dict(penalty=1e4, memory_size=2_560)

    def task_importance(self, learner: "Learner", stage: int) -> Tensor:
        total, weights = torch.zeros_like(self.importance), [*learner.actor.net.trunk.parameters()]
        for obs in learner.replay.states(self.args.memory_size):
            mean, log_std = learner.actor.gaussian(obs[None], learner.replay.row_stage[:1])
            outputs = torch.cat([mean[0] / log_std[0].detach().exp(), math.sqrt(2) * log_std[0]])  # (∂μ/σ)² + 2(∂σ/σ)²
            gradients = [parameters_to_vector(torch.autograd.grad(output, weights, retain_graph=True)) for output in outputs]
            total += torch.stack(gradients).square().sum(0).clamp(min=1e-5)
        return total / self.args.memory_size


class PackNet(Method, name="packnet"):
    """Each stage owns an equal share of the trunk's weights. Later stages leave them alone, and earlier ones act without."""

    fast, reference = dict(retrain_updates=1_600), dict(retrain_updates=100_000, max_grad_norm=2e-5)

    def __init__(self, actor: Actor, args: Args) -> None:
        super().__init__(actor, args)
        self.layers: list = [layer for layer in actor.net.trunk if isinstance(layer, nn.Linear)]
        for layer in self.layers:  # in the actor, because the saved policy needs them
            layer.owner = nn.Buffer(torch.zeros_like(layer.weight, dtype=torch.int8))

    @staticmethod
    def acting_outputs(net: MultiHead, obs: Tensor, stage: Tensor) -> Tensor:
        outputs = obs.new_zeros(len(obs), 2 * ACTION_DIM)
        layers: Record = {name: layer for name, layer in net.named_modules() if hasattr(layer, "owner")}
        for each in stage.unique():
            weights = {f"{name}.weight": layer.weight * (layer.owner <= each) for name, layer in layers.items()}
            outputs[stage == each] = torch.func.functional_call(net, weights, (obs[stage == each], stage[stage == each]))
        return outputs

    def edit_gradients(self, actor: Actor, stage: int) -> None:
        for layer in self.layers:
            layer.weight.grad *= layer.owner == stage
        for weight in actor.net.trunk.parameters():
            if stage > 0 and weight.ndim == 1:  # biases and LayerNorm are shared, so only the first task trains them
                weight.grad = None

    def end_task(self, learner: "Learner", stage: int) -> None:
        for layer in self.layers:
            is_owned = layer.owner == stage
            ranks = layer.weight[is_owned].abs().argsort(descending=True).argsort()
            layer.owner[is_owned] += ranks >= len(ranks) // (len(sequence(self.args)) - stage)  # frees the smallest
            layer.weight.data[layer.owner > stage] = 0
        learner.restart()  # Adam's momentum would move the freed weights
        for _ in range(self.args.retrain_updates):
            learner.update()
            learner.poll()


class ClonEx(Method, name="clonex"):
    """Clones the policy that each earlier task ended with, on stored states, and explores with the best earlier head."""

    reference = dict(penalty=100.0, memory_size=10_000, max_grad_norm=0.1)
    opens_with_old_heads = True

    def __init__(self, actor: Actor, args: Args) -> None:
        super().__init__(actor, args)
        shape = len(sequence(args)) - 1, args.memory_size
        self.obs = nn.Buffer(torch.zeros(*shape, count_features(args)))
        self.mean, self.log_std = nn.Buffer(torch.zeros(*shape, ACTION_DIM)), nn.Buffer(torch.zeros(*shape, ACTION_DIM))

    def penalty(self, actor: Actor, stage: int) -> Tensor:
        stages = torch.randint(stage, (self.args.batch_size,), device=self.obs.device)
        rows = stages, torch.randint_like(stages, self.args.memory_size)
        mean, log_std = actor.gaussian(self.obs[rows], stages)
        stored = Normal(self.mean[rows], self.log_std[rows].exp(), validate_args=False)
        return kl_divergence(Normal(mean, log_std.exp(), validate_args=False), stored).sum(1).mean()

    @torch.no_grad()
    def end_task(self, learner: "Learner", stage: int) -> None:
        self.obs[stage] = learner.replay.states(self.args.memory_size)
        stages = torch.full((self.args.memory_size,), stage, device=self.obs.device)
        self.mean[stage], self.log_std[stage] = learner.actor.gaussian(self.obs[stage], stages)


class PerfectMemory(Method, name="replay"):
    """Keeps every transition, so that the actor and the critics train on all tasks so far."""

    fast, reference = dict(buffer_size=4_000_000), dict(buffer_size=20_000_000, batch_size=512)
    keeps_transitions = True


class Learner(nn.Module):
    """The networks, their optimisers, and the update. Long work calls `poll`, so that a signal can stop it."""

    def __init__(self, args: Args, replay: Replay, device: torch.device, poll: Callable) -> None:
        super().__init__()
        self.args, self.replay, self.poll = args, replay, poll
        self.stage, self.graphed = 0, args.compile and device.type == "cuda"
        self.actor, inputs = Actor(args), count_features(args) + ACTION_DIM
        self.critics = Critics(MultiHead(inputs, args.critic_width, 1, args) for _ in range(args.num_critics))
        self.log_alpha = nn.Parameter(torch.full((len(sequence(args)),), math.log(args.alpha)))
        self.method = METHODS[args.method](self.actor, args)
        self.targets, self.average = copy.deepcopy(self.critics), copy.deepcopy(self.actor)
        self.to(device)
        self.critic_loss, self.actor_loss = accelerated(critic_loss, args, device), accelerated(actor_loss, args, device)
        adam = functools.partial(torch.optim.Adam, lr=args.learning_rate, fused=True, capturable=True)
        self.critic_optimizer = adam(self.critics.parameters())
        self.actor_optimizer = adam([*self.actor.parameters(), self.log_alpha])
        self.restart()

    def restart(self) -> None:
        """Keeps all weights, and starts Adam and the actor's moving average anew."""
        self.critic_optimizer.state.clear()
        self.actor_optimizer.state.clear()
        self.average.load_state_dict(self.actor.state_dict())
        self.update = CudaGraphed(self._update) if self.graphed else self._update

    def end_task(self) -> None:
        self.actor.load_state_dict(self.average.state_dict())  # the average is what is scored, so a method protects that
        self.replay.plan(torch.full((self.args.batch_size,), self.stage))
        self.method.end_task(self, self.stage)
        self.actor.load_state_dict(self.average.state_dict())  # the method may have trained on
        self.restart()

    def _update(self) -> None:
        args, batch = self.args, self.replay.sample()
        qf_loss = self.critic_loss(self.actor, self.critics, self.targets, self.log_alpha, batch).mean()
        self.critic_optimizer.zero_grad()
        qf_loss.backward()
        self.critic_optimizer.step()
        policy_loss, alpha_loss, entropy = self.actor_loss(self.actor, self.critics, self.log_alpha, batch)
        penalty = args.penalty * self.method.penalty(self.actor, self.stage) if self.stage else torch.zeros(())
        self.actor_optimizer.zero_grad()
        (policy_loss + alpha_loss + penalty).mean().backward(inputs=[*self.actor.parameters(), self.log_alpha])
        self.method.edit_gradients(self.actor, self.stage)
        if args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.actor.parameters(), args.max_grad_norm)
        self.actor_optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_([*self.targets.parameters()], [*self.critics.parameters()], args.tau)
            torch._foreach_lerp_([*self.average.parameters()], [*self.actor.parameters()], 1 / args.average_over)
            losses = dict(qf_loss=qf_loss, actor_loss=policy_loss, alpha_loss=alpha_loss, entropy=entropy, penalty=penalty)
            self.latest = {f"losses/{name}": loss.mean() for name, loss in losses.items()}  # read once a round


class Explorer:
    """Lets earlier heads act on the current task. One that has lifted an object often lifts this one too."""

    def __init__(self, args: Args, rng: np.random.Generator) -> None:
        self.args, self.rng, stages = args, rng, len(sequence(args))
        self.returns, self.success = np.zeros((2, stages, stages))  # [stage, head]: recent means
        self.state = {"returns": torch.from_numpy(self.returns), "success": torch.from_numpy(self.success)}

    def plan(self, stage: int, stage_steps: int, length: int) -> Tensor:
        """The head that acts at each step, (length, envs). A lender plays the first 20 to 80% of its episode."""
        rows, best = self.args.envs_per_task, self.returns[stage, : max(stage, 1)].argmax()
        lenders = np.where(self.rng.random(rows) < 0.5, best, self.rng.integers(max(stage, 1), size=rows))
        borrows = self.rng.random(rows) < self.args.borrow * (1 - self.success[stage, stage]) ** 2
        self.lenders, handovers = np.where(borrows, lenders, stage), self.rng.uniform(0.2, 0.8, rows) * length
        if stage_steps < self.args.opening_steps and METHODS[self.args.method].opens_with_old_heads:
            untried = stage_steps // (rows * self.args.episode_length) * rows + np.arange(rows)
            self.lenders, handovers[:] = np.where(untried < stage, untried, best), length  # each head once, then the best
        return torch.tensor(np.where(np.arange(length)[:, None] < handovers, self.lenders, stage))

    def perturbations(self, stage: int, length: int) -> ndarray:
        """(length, envs, 4). The policy corrects single-step noise, so each is held for three actions, or is a pause."""
        shape = math.ceil(length / 3), self.args.envs_per_task, 1
        pushes = self.rng.normal(size=(*shape[:2], ACTION_DIM)) * self.rng.integers(2, size=shape) * [1, 1, 1, 0]
        is_chosen = self.rng.random(shape[1:]) < self.args.perturb * (1 - self.success[stage, stage]) ** 2
        has_begun = np.arange(length)[:, None, None] >= self.rng.uniform(0.3, 0.7, shape[1:]) * length
        return np.where(is_chosen & has_begun, pushes.repeat(3, 0)[:length], 0)

    def record(self, envs: "VectorEnv", stage: int) -> None:
        for head, success, episode_return in zip(self.lenders, envs.succeeding, envs.returns, strict=True):
            self.success[stage, head] += 0.1 * (success - self.success[stage, head])
            self.returns[stage, head] = (episode_return + (self.returns[stage, head] or episode_return)) / 2


def make_agent(weights: Record, args: Args, stage: int | None = None) -> "Agent":
    """A task that is repeated plays its latest head, unless `stage` is another of its stages."""
    actor = Actor(args)
    METHODS[args.method](actor, args)  # it may add buffers to the actor
    actor.load_state_dict(weights["actor"])
    if stage is not None:
        actor.latest_stage[task_names(args).index(sequence(args)[stage])] = stage
    return Agent(actor, args)


class Scorer:
    """Forgetting compares scores under the final protocol. Learning curves use fewer goals and training's horizon."""

    def __init__(self, run: "Run") -> None:
        self.run, self.args, self.tasks = run, run.args, sequence(run.args)
        self.curves = np.full((len(self.tasks), run.args.evals_per_task), -1.0)  # until a point is due
        self.when_learned = np.zeros(len(self.tasks))
        self.state = {"curves": torch.from_numpy(self.curves), "when_learned": torch.from_numpy(self.when_learned)}

    def score(self, stages: Sequence[int], agent: "Agent", is_final: bool) -> Record:
        args, goals = self.args, {self.tasks[stage]: self.run.goals["train"][self.tasks[stage]] for stage in stages}
        envs = copy.copy(self.run.envs)  # the same workers, but it leaves the round's counts and returns alone
        if is_final:
            return evaluate(agent, envs, goals, args.final_eval_goals, args.eval_episode_length)
        return evaluate(agent, envs, goals, args.eval_goals, min(args.episode_length, args.eval_episode_length))

    def success(self, stage: int, is_final: bool) -> float:
        return self.score([stage], new_agent(states_of(self.run.networks), self.args, stage), is_final)["success"]

    def score_current(self, stage: int) -> None:
        """After a round, takes the points of the stage's learning curve that have come due."""
        started, steps = time.monotonic(), self.run.envs.env_steps - stage * self.args.steps_per_task
        curve = self.curves[stage, : steps * self.args.evals_per_task // self.args.steps_per_task]
        if (curve < 0).any():
            curve[curve < 0] = self.success(stage, is_final=False)
            self.run.log({"eval/current_task": curve[-1]})
        if steps >= self.args.steps_per_task:
            self.when_learned[stage] = self.success(stage, is_final=True)
        self.run.seconds["evaluation"] += time.monotonic() - started
        self.run.seconds["learning"] -= time.monotonic() - started  # `Run` counts all of a round as training

    def score_all(self, agent: Any, num_goals: int) -> Record:
        """Every task under its latest head, and every stage under its own. The final evaluation adds the metrics."""
        is_final, stages = self.run.env_steps >= self.args.total_timesteps, range(len(self.tasks))
        scores = self.score(stages, agent, is_final)
        known = dict(zip(agent.policy.latest_stage.tolist(), scores["by_task"].values(), strict=True))
        scores["by_stage"] = [known[stage] if stage in known else self.success(stage, is_final) for stage in stages]
        if is_final:
            scores |= dict(sequence=self.tasks, when_learned=self.when_learned.tolist(), learning_curves=self.curves.tolist())
            scores["average_performance"] = np.mean(scores["by_stage"])
            scores["forgetting"] = np.mean(self.when_learned - scores["by_stage"])
            scores["forward_transfer"] = None  # until benchmark/forward_transfer.py has trained each task alone
        return scores


def play_round(run: "Run", learner: Learner, explorer: Explorer) -> Tensors:
    """Plays an episode in every environment, and learns while the workers simulate. Returns those episodes."""
    args, envs, replay, stage = run.args, run.envs, learner.replay, learner.stage
    stage_steps, task = run.env_steps - stage * args.steps_per_task, run.task_names.index(sequence(args)[stage])
    learner.actor.latest_stage[task] = learner.average.latest_stage[task] = stage
    heads = explorer.plan(stage, stage_steps, replay.length).to(run.device)
    perturbations = explorer.perturbations(stage, replay.length)
    steps_per_update = args.steps_per_update * (1 + args.slowdown * explorer.success[stage, stage] ** 2)
    is_uniform = stage_steps < args.opening_steps and not (stage and learner.method.opens_with_old_heads)
    learning = stage_steps >= max(args.learning_starts, run.round_steps)
    if learning:
        row_stages = torch.full((args.batch_size,), stage)
        if learner.method.keeps_transitions:  # half the rows; with equal shares, a late task would get few
            row_stages[: args.batch_size // 2].random_(max(stage, 1))
        replay.plan(row_stages)
    episodes = {name: np.zeros((run.num_envs, *shape), np.float32) for name, shape in replay.shapes.items()}
    episodes["obs"][:, 0] = extract_features(run.start_episodes(np.full(run.num_envs, task)), args.features)
    noise = torch.randn(run.num_envs, ACTION_DIM, device=run.device)
    for step in range(replay.length):
        noise = args.noise_correlation * noise + math.sqrt(1 - args.noise_correlation**2) * torch.randn_like(noise)
        with torch.no_grad():
            mean, log_std = learner.actor.gaussian(noise.new_tensor(episodes["obs"][:, step]), heads[step], acting=True)
        action = 2 * torch.rand_like(mean) - 1 if is_uniform else (mean + log_std.exp() * noise).tanh()
        episodes["action"][:, step] = (action.cpu().numpy() + perturbations[step]).clip(-1, 1)
        episodes["played"][envs.steps_left > 0] += 1
        envs.step_async(episodes["action"][:, step])
        for _ in updates_due(run, steps_per_update) if learning else ():
            learner.update()
        next_obs, episodes["reward"][:, step] = envs.step_wait()
        episodes["obs"][:, step + 1] = extract_features(next_obs, args.features)
        episodes["success"][:, step] = envs.succeeding
    episodes["stage"][:], episodes["terminated"][:] = stage, envs.terminated
    if not is_uniform:
        explorer.record(envs, stage)
    run.log((learner.latest if learning else {}) | {"losses/alpha": learner.log_alpha.detach()[stage].exp()})
    return tree_map_only(ndarray, torch.from_numpy, episodes)


def train(args: Args) -> Record:
    """Trains or resumes one run, and returns the content of its result.json."""
    args = settle(args, default_preset=True)
    last_stage = len(sequence(args)) - 1
    with Run(args) as run:
        run.num_envs, run.round_steps = args.envs_per_task, args.envs_per_task * args.episode_length  # one task at a time
        check_budgets(args, run.round_steps)
        replay, explorer, scorer = Replay(args, run.device), Explorer(args, run.rng), Scorer(run)
        learner = Learner(args, replay, run.device, run.poll)
        parts: Record = dict(critic_optimizer=learner.critic_optimizer, actor_optimizer=learner.actor_optimizer)
        run.keep(learner=learner, explorer=explorer.state, scorer=scorer.state, replay=ReplayFiles(replay), **parts)
        run.score = scorer.score_all  # type: ignore[method-assign]
        for envs in run.rounds(actor=learner.average):  # evaluates and saves when due
            learner.stage = stage = min(run.env_steps // args.steps_per_task, last_stage)
            episodes = play_round(run, learner, explorer)
            is_switch = stage < min(envs.env_steps // args.steps_per_task, last_stage)
            if is_switch:
                learner.end_task()
            scorer.score_current(stage)
            replay.add(episodes)  # last, because a signal until now saves the state from before this round
            if is_switch and not learner.method.keeps_transitions:
                replay.add({"played": torch.zeros(replay.capacity)})  # empties every slot, on disk too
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


# --- shared: continual benchmarks ---
CW10 = ["hammer-v3", "push-wall-v3", "faucet-close-v3", "push-back-v3", "stick-pull-v3"]
CW10 += ["handle-press-side-v3", "push-v3", "shelf-place-v3", "window-close-v3", "peg-unplug-side-v3"]
SUITES = {"cw10": CW10, "cw20": 2 * CW10}
KINDS = [*SUITES, "cw1", "cw-custom"]
FREE_SETTINGS -= {"eval_goals", "final_eval_goals", "eval_episode_length"}  # the metrics join scores from the whole run


def sequence(args: Args) -> list[str]:
    return list(args.tasks or SUITES[args.benchmark])


def task_names(args: Args) -> list[str]:
    return list(dict.fromkeys(sequence(args)))


def choose_tasks(settings: Record) -> Record:
    """Gives a choice of --benchmark and --tasks its single spelling. `make_env` decides which names are tasks."""
    if not settings.keys() & {"benchmark", "tasks"}:
        return settings
    names = [settings.get("benchmark", "cw10"), *settings.get("tasks", ())]
    benchmark, *tasks = (name.lower() if name.lower() in [*KINDS, *metaworld.ALL_V3_ENVIRONMENTS] else name for name in names)
    if benchmark in SUITES and tasks in ([], SUITES[benchmark]):
        return settings | {"benchmark": benchmark, "tasks": ()}
    tasks = tasks if benchmark in KINDS else tasks or [benchmark]
    if not tasks or (benchmark not in KINDS and tasks != [benchmark]):
        raise Refusal("name a benchmark or one task in --benchmark, or list the whole sequence in --tasks")
    return settings | {"benchmark": "cw1" if len(tasks) == 1 else "cw-custom", "tasks": tuple(tasks)}


def goals_by_split(args: Args) -> Record:
    """Each task's 50 goals, which are MT1's."""
    goals = {task: draw_goals(make_env, task, args, np.random.RandomState(args.goal_seed)) for task in task_names(args)}
    return {"train": goals, "test": {}}


def check_budgets(args: Args, round_steps: int) -> None:
    stages, needed = len(sequence(args)), args.total_timesteps if METHODS[args.method].keeps_transitions else round_steps
    if args.steps_per_task < 2 * round_steps:
        raise Refusal(f"--steps-per-task must hold two rounds of episodes: raise it to {2 * round_steps} or more")
    if args.total_timesteps // stages != args.steps_per_task:
        raise Refusal(f"--total-timesteps is not {stages} times --steps-per-task; make them agree, and only for a new run")
    if args.buffer_size < needed:
        raise Refusal(f"--buffer-size is too small for --method {args.method}: raise it to {needed} or more")


def parent_settings(*_: Any) -> Record:
    raise Refusal("a sequence starts from scratch, so leave --init-from out; put the parent's tasks first in --tasks")


inherit = parent_settings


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

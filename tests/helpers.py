"""What several test files need."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import metaworld
import numpy as np
import pytest
import torch

from cleanmeta import maml_trpo_ml as maml
from cleanmeta import mtppo_mt as mtppo
from cleanmeta import mtsac_mt as sac
from cleanmeta import mtsac_variants_mt as variants
from cleanmeta import pearl_ml as pearl
from cleanmeta import pebble_mt1 as pebble
from cleanmeta import rl2_transformer_ml as rl2
from cleanmeta import sac_cw as cw
from cleanmeta import te_ppo_mt50 as ppo
from cleanmeta import template

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = ROOT / "cleanmeta" / "mtsac_mt.py"
# Rounds of 80 steps, which take a few hundredths of a second.
TINY = (
    "--tasks reach-v3 push-v3 --episode-length 20 --total-timesteps 800 --learning-starts 80 --batch-size 16 "
    "--actor-width 16 --critic-width 16 --steps-per-update 10 --buffer-size 400 --eval-every 240 --eval-goals 1 "
    "--final-eval-goals 2 --eval-episode-length 12 --envs-per-task 2 --device cpu"
).split()
# Rounds of 96 steps.
TINY_META_RL = (
    "--tasks reach-v3 push-v3 --test-tasks window-close-v3 --k 2 --episode-length 12 --envs-per-task 2 --total-timesteps 384 "
    "--batch-size 4 --max-seq-len 4 --memory-size 16 --memory-layers 1 --token-layers --actor-width 16 --critic-width 16 "
    "--steps-per-update 24 --buffer-size 240 --eval-every 192 --eval-goals 1 --final-eval-goals 2 --eval-episode-length 12 "
    "--device cpu"
).split()
# Rounds of 80 steps.
TINY_ON_POLICY = (
    "--tasks reach-v3 push-v3 --episode-length 20 --envs-per-task 2 --total-timesteps 240 --eval-every 160 --eval-goals 1 "
    "--final-eval-goals 2 --eval-episode-length 12 --device cpu"
).split()
TINY_PPO = [*TINY_ON_POLICY, "--update-epochs", "2", "--num-minibatches", "2"]
# Rounds of 20 steps, in stages of 80.
TINY_CONTINUAL = (
    "--tasks reach-v3 push-v3 --episode-length 10 --envs-per-task 2 --total-timesteps 160 --opening-steps 20 "
    "--learning-starts 20 --batch-size 16 --actor-width 16 --critic-width 16 --steps-per-update 5 --buffer-size 400 "
    "--memory-size 8 --retrain-updates 3 --evals-per-task 2 --eval-goals 1 --final-eval-goals 2 --eval-episode-length 12 "
    "--device cpu"
).split()
# Rounds of 96 steps.
TINY_PAIRS = (
    "--tasks reach-v3 push-v3 --test-tasks window-close-v3 --episode-length 12 --envs-per-task 2 --total-timesteps 288 "
    "--eval-every 192 --eval-goals 1 --final-eval-goals 1 --eval-episode-length 12 --device cpu"
).split()
TINY_MAML = TINY_PAIRS + "--adapt-episodes 1 --outer-episodes 1 --width 8 --cg-steps 3".split()
TINY_PEARL = TINY_PAIRS + "--prior-episodes 1 --posterior-episodes 1 --steps-per-update 24 --buffer-size 240".split()
TINY_PEARL += "--encoder-width 8 --actor-width 8 --critic-width 8 --pairs-per-batch 3 --batch-size 4 --context-size 5".split()
# Iterations of 80 steps. The teacher is asked after the second, third and fourth.
TINY_PEBBLE = (
    "--tasks reach-v3 --episode-length 20 --envs-per-task 4 --total-timesteps 480 --learning-starts 80 --batch-size 16 "
    "--actor-width 16 --critic-width 16 --reward-width 16 --steps-per-update 10 --buffer-size 400 --unsupervised-steps 160 "
    "--feedback-every 80 --labels-per-feedback 6 --max-labels 16 --segment-length 9 --reward-batch-size 4 --reward-updates 5 "
    "--eval-every 240 --eval-goals 1 --final-eval-goals 2 --eval-episode-length 12 --device cpu"
).split()
TINY_RUNS = {sac: TINY, variants: TINY, mtppo: TINY_PPO, ppo: TINY_PPO, rl2: TINY_META_RL, template: TINY_ON_POLICY}
TINY_RUNS |= {cw: TINY_CONTINUAL, maml: TINY_MAML, pearl: TINY_PEARL, pebble: TINY_PEBBLE}
META_RL = rl2, maml, pearl
UNSCORED = "--eval-every", 0, "--final-eval-goals", 1, "--eval-episode-length", 1  # scoring is most of a tiny meta-RL run


def on_each(scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.__name__.removeprefix("cleanmeta."))


every_script = on_each(TINY_RUNS)
# A sequence's budget is fixed, since it places the switches. test_continual.py has that script's versions of these tests.
every_extendable_script = on_each([script for script in TINY_RUNS if script is not cw])
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
torch.set_num_threads(1)


def train_with(script, folder, *flags):
    """A tiny run. It has no worker unless the flags ask for one, since at this size a worker only costs time."""
    return script.train(script.parse_args([*TINY_RUNS[script], *map(str, ["--num-workers", 0, "--run-dir", folder, *flags])]))


def train(folder, *flags):
    return train_with(sac, folder, *flags)


def train_meta_rl(folder, *flags):
    return train_with(rl2, folder, *flags)


def edited_copy(script, path, *edits):
    """Imports a copy of the script, in which each (old, new) pair is replaced."""
    text = Path(script.__file__).read_text(encoding="utf-8")
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return imported(text, path)


def imported(text, path):
    path.write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def without_aids(script, path):
    """Imports a copy of the script without its section of aids, edited as the comment in `train` says."""
    text = Path(script.__file__).read_text(encoding="utf-8")
    advice = re.search(r"For the textbook algorithm, (.*?)delete section (\d+)", re.sub(r"\n *# ", " ", text))
    first = text.index(f"# ======== {advice[2]}. Aids.")
    text = text[:first] + text[text.index("# ==================== Below this line", first) :]
    for textbook_name, aided_name in re.findall(r"(\w+) for (\w+)", advice[1]):
        text = re.sub(rf"\b{aided_name}\b", textbook_name, text)
    return imported(text, path)


def read_config(folder):
    return json.loads((folder / "config.json").read_bytes())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def start(folder, *flags, **options):
    command = [sys.executable, SCRIPT, *TINY, "--run-dir", folder, *flags]
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def call(module, *arguments):
    """Runs a tool in this process, and returns its exit code."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", ["tool", *map(str, arguments)])
        module.main()
    return stop.value.code or 0


def tool(name, *arguments, **options):
    command = [ROOT / "benchmark" / name] if name.endswith(".sh") else [sys.executable, ROOT / "benchmark" / name]
    environment = os.environ | {"PYTHON": sys.executable} | options.pop("env", {})
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, env=environment, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def read_evals(folder):
    return [json.loads(line) for line in (folder / "evals.jsonl").read_text().splitlines()]


def learned(folder):
    """Everything that a run has learned, in a form that == compares exactly."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items() if key != "replay_chunks"}
        if isinstance(value, list):
            return [plain(item) for item in value]
        return value.tolist() if isinstance(value, torch.Tensor) else value

    return plain(torch.load(folder / "checkpoint.pt", weights_only=True)["state"])


def compile_and_count_graphs(monkeypatch):
    """Makes torch.compile skip code generation. Returns a list that collects the graphs."""
    torch.compiler.reset()
    compile_, graphs = torch.compile, []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=backend, **options))
    return graphs


def last_gradient(network):
    return torch.cat([weight.grad.flatten() for weight in network.parameters()])


def score_on_stock_metaworld(agent, name):
    """Success over ten goals and the mean return over five, in 150-step episodes."""
    env, solved, returns = metaworld.ALL_V3_ENVIRONMENTS[name](), [], []
    for goal in metaworld.MT1(name, seed=42).train_tasks[:10]:
        env.set_task(goal)
        obs, steps = env.reset()[0], []
        agent.reset(np.ones(1, bool))
        for _ in range(150):
            obs, reward, _, _, info = env.step(agent.eval_action(np.append(obs, 1)[None])[0])
            steps.append((reward, info["success"]))
        returns.append(sum(float(reward) for reward, _ in steps))
        solved.append(any(success for _, success in steps))
    return np.mean(solved), np.mean(returns[:5])


def recipe(title):
    """The (old, new) pairs of the diff under this heading of docs/extending.md."""
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    diff = re.search(rf"## {title}\n.*?```diff\n(.*?)```", page, re.DOTALL)[1]
    hunks = [hunk.splitlines(keepends=True) for hunk in diff.split("@@\n")]
    return [tuple("".join(line[1:] for line in hunk if line[0] != other_side) for other_side in "+-") for hunk in hunks]


def goals_of(task, seed=42):
    return template.draw_goals(template.make_env, task, template.Args(), np.random.RandomState(seed))


def started(task, goal, **settings):
    """A lean environment, and its first observation on this goal."""
    args = template.Args(**settings)
    env = template.make_env(task, args)
    return env, template.start_episode(env, args, template.Start(task, goal, 0))


def wrap_envs(monkeypatch, script, wrapper, builder="make_env"):
    original = getattr(script, builder)
    monkeypatch.setattr(script, builder, lambda task, args: wrapper(original(task, args)))


def fixed_schedule(script):
    """Flags under which an extended run equals a straight one: by default, PPO's cool-down follows the first budget."""
    return ("--cool-down", 100, 300) if script in (mtppo, ppo) else ()

"""What the tests of the tools that play a policy share."""

import functools
import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, call, read_config

from benchmark import evaluate
from benchmark.common.errors import UserError
from benchmark.filming.backend import choose_backend

RESULTS = ROOT / "benchmark/results"
MT10 = RESULTS / "mtsac_mt/mt10/seed1"
BRIEF = "--goals", 1, "--episode-length", 2
# An outside agent of both kinds, which holds still. Tests append a subclass, or replace a method.
STILL_AGENT = """
import numpy as np


class Agent:
    def reset(self, mask):
        pass

    def eval_action(self, obs):
        return np.zeros((len(obs), 4))


class Learner(Agent):
    def init(self):
        pass

    def adapt_action(self, obs):
        return np.zeros((len(obs), 4)), {}

    def step(self, timestep):
        pass

    def adapt(self):
        pass
"""
# It moves the hand to the goal that it sees, if that is on the left.
LEFT_REACHER = """
class Mine(Agent):
    def eval_action(self, obs):
        moves = 10 * (obs[:, 36:39] - obs[:, :3]) * (obs[:, 36:37] < 0)
        return np.hstack([moves, np.zeros((len(obs), 1))])
"""


def agent_file(folder, code="Mine = Agent", name="mine.py"):
    """`code` defines the class `Mine`."""
    (folder / name).write_text(f"{STILL_AGENT}\n{code}\n\ndef load_agent(path):\n    return Mine()\n")
    return folder / name


def score(*arguments):
    """The content of evaluate.py's --json, or the exit code of a refusal."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "scores.json")
        return call(evaluate, "--json", out, *arguments) or json.loads(out.read_text())


def read_result(run):
    return json.loads((run / "result.json").read_bytes())


def copy_with(run, folder, **record):
    """A copy of the run, whose record says something else."""
    config = read_config(shutil.copytree(run, folder))
    (folder / "config.json").write_text(json.dumps(config | {"run": config["run"] | record}))
    return folder


@functools.cache
def working_backend():
    try:
        return choose_backend()
    except UserError as error:
        pytest.skip(str(error))


def code_blocks(page, heading):
    """Those of one section of a page in docs/."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    section = text.partition(f"# {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


class CallRecorder:
    """A meta-RL agent that notes its calls, by their first letters; x is for exploring."""

    def __init__(self):
        self.calls = ""

    def init(self):
        self.calls += "i"

    def adapt_action(self, obs):
        self.calls += "x"
        return np.zeros((len(obs), 4)), {}

    def step(self, timestep):
        self.calls += "s"

    def adapt(self):
        self.calls += "a"

    def reset(self, mask):
        pass

    def eval_action(self, obs):
        self.calls += "e"
        return np.zeros((len(obs), 4))

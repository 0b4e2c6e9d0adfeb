"""The sections of the speed benchmark. Each measures something beside its baseline."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import metaworld
import numpy as np

from ..common.machine import usable_cores
from ..common.scripts import BUNDLED
from .programs import Arguments, run_alone, run_in_turns
from .rows import Row
from .simulation import speeds_with_experts, stock_speed
from .training import train_alone, train_in_turns

SAC = "mtsac_mt"
STOCK = "stock Meta-World"
OTHER_VERSION = "another version"
EXPERT_STEPS = 200  # on each task
RANDOM_STEPS = 500
ON_THE_CPU = ["--device", "cpu"]


class ShortRun(NamedTuple):
    """A script's default command, cut to a budget whose second half is all learning."""

    subject: str
    script: str
    problem: str  # its flags
    steps: int

    def flags(self) -> Arguments:
        return [*self.problem.split(), "--total-timesteps", self.steps, *ON_THE_CPU]


TRAININGS = {
    "mt10": ShortRun("MT-SAC, MT10", SAC, "--benchmark mt10", 60_000),
    "mt50": ShortRun("MT-SAC, MT50", SAC, "--benchmark mt50", 90_000),
    "multihead": ShortRun("Multi-head SAC, MT10", "mtsac_variants_mt", "--benchmark mt10", 40_000),
    "mt-ppo": ShortRun("MT-PPO, MT10", "mtppo_mt", "--benchmark mt10", 72_000),
    "te-ppo": ShortRun("TE-PPO, MT10", "te_ppo_mt50", "--benchmark mt10", 54_000),
    "rl2": ShortRun("RL², ML10", "rl2_transformer_ml", "--benchmark ml10", 36_000),
    "maml": ShortRun("MAML-TRPO, ML10", "maml_trpo_ml", "--benchmark ml10", 100_000),
    "pearl": ShortRun("PEARL, ML10", "pearl_ml", "--benchmark ml10", 60_000),
    "cw": ShortRun("ClonEx-SAC, two tasks of CW10", "sac_cw", "--tasks hammer-v3 push-wall-v3", 48_000),
    "cw10": ShortRun("ClonEx-SAC, all of CW10", "sac_cw", "--benchmark cw10", 1_500_000),
    "pebble": ShortRun("PEBBLE, drawer-open", "pebble_mt1", "--benchmark drawer-open-v3", 40_000),
    "template": ShortRun("The template, MT10", "template", "--benchmark mt10", 96_000),
}
SECTIONS = ("wrapper", "variants", "command", "command-mt50", *TRAININGS)


class Benchmark:
    """Measures the sections. `others` are the scripts of another version, by name, and `turns` repeats `variants`."""

    def __init__(self, others: dict[str, Path], turns: int) -> None:
        self.others = others
        self.turns = turns

    def measure(self, section: str) -> Iterator[Row]:
        match section:
            case "wrapper":
                return self.simulation(section)
            case "variants":
                return self.variants(section)
            case "command" if SAC in self.others:
                return self.whole_commands_in_turns(section, "mt10")
            case "command":
                return self.whole_command(section, "mt10")
            case "command-mt50":
                return self.whole_command(section, "mt50")
        return self.training(section, TRAININGS[section])

    def simulation(self, section: str) -> Iterator[Row]:
        speeds = speeds_with_experts(list(metaworld.ALL_V3_ENVIRONMENTS), EXPERT_STEPS)
        yield Row(section, "Simulation", "50 tasks, noisy experts", "steps/s", speeds.lean).beside(STOCK, speeds.stock)

    def training(self, section: str, run: ShortRun) -> Iterator[Row]:
        """Beside the other version if it has this script, or else beside stock Meta-World with no learning."""
        script = BUNDLED[run.script]
        if run.script in self.others:
            ours, theirs = train_in_turns([[script], [self.others[run.script]]], run.flags())
            yield Row(section, "Training", run.subject, "steps/s", ours).beside(OTHER_VERSION, theirs)
            return
        training = train_alone([script, *run.flags()])
        stock = stock_speed(training.tasks, RANDOM_STEPS)
        yield Row(section, "Training", run.subject, "steps/s", training.steps_per_second).beside(STOCK, stock)
        yield Row(section, "Peak memory", run.subject, "GB", training.peak_gigabytes)

    def mean_speeds(self, scripts: list[Arguments], run: ShortRun, cores: int) -> list[float]:
        flags = [*run.flags(), "--num-workers", cores - 1]
        speeds = [train_in_turns(scripts, flags, cores) for _ in range(self.turns)]  # (turns, scripts)
        return np.mean(speeds, axis=0).tolist()

    def variants(self, section: str) -> Iterator[Row]:
        """MT-SAC beside itself with a wrapper, and beside the other version on one core and on two."""
        most_cores = min(usable_cores(), 2)
        wrapped, bare = self.mean_speeds([["-m", f"{__package__}.wrapped"], [BUNDLED[SAC]]], TRAININGS["mt10"], most_cores)
        subject = "MT-SAC, MT10, with a wrapper that does nothing"
        yield Row(section, "Training", subject, "steps/s", wrapped).beside("the bare environment", bare)
        if SAC not in self.others:
            return
        for run in (TRAININGS["mt10"], TRAININGS["mt50"]):
            for cores, in_words in enumerate(["one core", "two cores"][:most_cores], start=1):
                ours, theirs = self.mean_speeds([[BUNDLED[SAC]], [self.others[SAC]]], run, cores)
                yield Row(section, "Training", f"{run.subject}, {in_words}", "steps/s", ours).beside(OTHER_VERSION, theirs)

    def whole_commands_in_turns(self, section: str, benchmark: str) -> Iterator[Row]:
        with tempfile.TemporaryDirectory() as folder:
            our_command = default_command(BUNDLED[SAC], benchmark, Path(folder, "ours"))
            their_command = default_command(self.others[SAC], benchmark, Path(folder, "theirs"))
            ours, theirs = run_in_turns([our_command, their_command])
        seconds = Row(section, "Whole command", f"MT-SAC, {benchmark.upper()}", "s", ours.seconds)
        yield seconds.beside(OTHER_VERSION, theirs.seconds)

    def whole_command(self, section: str, benchmark: str) -> Iterator[Row]:
        """Its time and its memory. Any other version runs afterwards, because memory is measured of one program alone."""
        subject = f"MT-SAC, {benchmark.upper()}"
        with tempfile.TemporaryDirectory() as folder:
            ours = run_alone(default_command(BUNDLED[SAC], benchmark, Path(folder, "ours")))
            seconds = Row(section, "Whole command", subject, "s", ours.seconds)
            memory = Row(section, "Peak memory of the whole command", subject, "GB", ours.peak_gigabytes)
            if SAC in self.others:
                theirs = run_alone(default_command(self.others[SAC], benchmark, Path(folder, "theirs")))
                seconds = seconds.beside(OTHER_VERSION, theirs.seconds)
                memory = memory.beside(OTHER_VERSION, theirs.peak_gigabytes)
        yield seconds
        yield memory


def default_command(script: Path, benchmark: str, folder: Path) -> Arguments:
    """From start to exit, with its evaluations."""
    return [script, "--benchmark", benchmark, *ON_THE_CPU, "--run-dir", folder]

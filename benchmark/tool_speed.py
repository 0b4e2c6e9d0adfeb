"""Measures the tools that play a policy, each beside its baseline in the same run. Run nothing else meanwhile.

python benchmark/tool_speed.py --json benchmark/results/speed-tools.json
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import os
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import torch

from .common.errors import UserError, command
from .common.files import Json, read_object
from .common.flags import parse_flags, whole
from .common.machine import usable_cores
from .common.outputs import check_json_output, write_json
from .common.runs import GOALS_PER_TASK, read_config
from .common.scripts import find_script
from .common.tables import Table
from .evaluating.options import Flags, GoalCount, JsonPath
from .filming.backend import choose_backend
from .timing.programs import run_alone, run_in_turns

TOOLS = Path(__file__).resolve().parent
HEADER = ["Measure", "cleanmeta", "Baseline", "Ratio"]
LIBRARIES = ("torch", "numpy", "gymnasium", "metaworld", "mujoco")
TASK = "pick-place-v3"
CAMERA = "corner2"
SIZE = 96
STOCK_FRAMES = 100
SHORT_EPISODE = 10  # steps, where only the number of episodes matters
# It writes down the seconds of its frames alone, after a first one that sets OpenGL up.
STOCK_RENDERING = f"""
import pathlib, sys, time
import metaworld
benchmark = metaworld.MT1("{TASK}", seed=42)
env = benchmark.train_classes["{TASK}"](render_mode="rgb_array", camera_name="{CAMERA}", width={SIZE}, height={SIZE})
env.set_task(benchmark.train_tasks[0])
env.reset()
env.render()
started = time.perf_counter()
for _ in range({STOCK_FRAMES}):
    env.render()
pathlib.Path(sys.argv[1]).write_text(str(time.perf_counter() - started))
env.close()
"""

Section = Literal["outside", "frames", "memory"]


class Options(Flags):
    __doc__ = __doc__

    only: tuple[Section, ...] = ("outside", "frames", "memory")  # the sections to measure
    run: Path = TOOLS / "results/mtsac_mt/mt10/seed1"  # outside: a run on MT10, MT25 or MT50
    goals: GoalCount = GOALS_PER_TASK  # outside: goals per task
    episodes: Annotated[int, whole(1, 10**4)] = 100  # memory: the smaller dataset's; frames records a tenth as many
    json: JsonPath = None  # type: ignore[assignment]


class Measure(NamedTuple):
    """A row of the table."""

    name: str
    ours: float
    baseline: float

    def row(self) -> list:
        return [self.name, round(self.ours, 2), round(self.baseline, 2), round(self.ours / self.baseline, 3)]


def outside_agent(options: Options, folder: Path) -> list[Measure]:
    """The run's own script is a file that defines `load_agent`, and so an outside agent."""
    run = options.run.absolute()
    config = read_config(run)
    evaluate = [TOOLS / "evaluate.py", run, "--goals", options.goals]
    as_outsider = ["--agent", find_script(config.run.script), "--benchmark", config.benchmark, "--goal-seed", config.goal_seed]
    files = [folder / "outside.json", folder / "run.json"]
    outside, own = run_in_turns([[*evaluate, *as_outsider, "--json", files[0]], [*evaluate, "--json", files[1]]])
    by_goal, own_by_goal = (read_object(file)["policy"]["by_goal"] for file in files)
    if by_goal != own_by_goal:
        raise UserError(f"as an outside agent, {run} succeeds on other goals; give --run a run of the unchanged benchmark")
    return [Measure("evaluate.py on an outside agent, against the run that it wraps (s)", outside.seconds, own.seconds)]


def recording(name: str, episodes: int, steps: int) -> list:
    """The command that records the expert, with images."""
    flags = [
        "--dataset-id",
        f"{name}-v0",
        "--episodes",
        episodes,
        "--episode-length",
        steps,
        "--camera",
        CAMERA,
        "--size",
        SIZE,
    ]
    return [TOOLS / "demonstrations.py", "--agent", "expert", "--benchmark", TASK, "--noise", 0.1, *flags]


def frames(options: Options, folder: Path) -> list[Measure]:
    """Ours are whole commands, which also start, simulate and write. The baseline is `env.render()` alone."""
    run_alone(["-c", STOCK_RENDERING, folder / "seconds"])
    stock_rate = STOCK_FRAMES / float((folder / "seconds").read_text())
    episodes = max(options.episodes // 10, 1)
    measures = []
    for name, steps, flags in [("images", 500, []), ("shadows", 50, ["--shadows"])]:
        program = run_alone([*recording(name, episodes, steps), *flags])
        title = " ".join(["demonstrations.py", *flags, "against stock env.render() (frames/s)"])
        measures.append(Measure(title, episodes * (steps + 1) / program.seconds, stock_rate))
    return measures


def memory(options: Options, folder: Path) -> list[Measure]:
    """The peak, over all of the command's processes."""
    few = options.episodes
    many = 10 * few
    gigabytes = [run_alone(recording(f"memory{count}", count, SHORT_EPISODE)).peak_gigabytes for count in (many, few)]
    return [Measure(f"Memory for {many:,} episodes with images, against {few:,} (GB)", *gigabytes)]


def is_our_output(content: Json) -> bool:
    return content.keys() == {"versions", "hardware", "backend", "header", "rows"}


@command
def main() -> None:
    options = parse_flags(Options, sys.argv[1:])
    check_json_output(options.json, is_our_output)
    backend = choose_backend() if set(options.only) != {"outside"} else None
    sections = {"outside": outside_agent, "frames": frames, "memory": memory}
    measures = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder  # the programs inherit these two
        if backend:
            os.environ["MUJOCO_GL"] = backend
        for name in dict.fromkeys(options.only):
            print(f"Measuring {name}", flush=True)
            measures += sections[name](options, Path(folder))

    rows = [measure.row() for measure in measures]
    print("\n" + Table(HEADER, [[name, *map(str, numbers)] for name, *numbers in rows]).terminal(), end="")
    versions = {name: metadata.version(name) for name in LIBRARIES}
    hardware = {"cpu": torch.cpu.get_capabilities()["cpu_name"], "cores": usable_cores(), "gpu": None}
    write_json(options.json, {"versions": versions, "hardware": hardware, "backend": backend, "header": HEADER, "rows": rows})


if __name__ == "__main__":
    main()

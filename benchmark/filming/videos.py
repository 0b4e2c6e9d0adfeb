"""Plays an agent, chooses the episodes to show, and writes their videos."""

from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from ..common.errors import UserError
from ..common.runs import GOALS_PER_TASK
from ..common.simulator import Goals, Start
from ..evaluating.agents import check_references
from ..evaluating.options import HORIZON
from ..evaluating.problem import clean_refusals
from ..evaluating.recording import Episode, Recorder, Recording
from ..evaluating.scoring import OFFICIAL_GOALS
from ..evaluating.subjects import Player, open_player
from .clips import Caption, Clip, captioned, check_replaceable, grid, save
from .options import VideoOptions
from .rendering import View
from .studio import Studio, Take

STEPS_PER_SECOND = 80
STEPS_AFTER_SUCCESS = 15
TRIALS_AT_ONCE = 10
MOST_PIXELS = 300_000_000  # in memory at once, at four bytes each


class Shot(NamedTuple):
    """What one video shows."""

    task: str
    goal: int  # its index
    episodes: dict[str, Episode]  # by what their captions call them
    judged: Episode  # the first scored episode that failed, or else the last


class Files:
    """Names the videos. A name says all that tells its goal from the default one, so no goal's video replaces another's."""

    def __init__(self, player: Player, split: str, options: VideoOptions) -> None:
        config = player.subject.problem.config
        run = player.subject.run
        self.own_folder = run / "videos" if run and not player.reference else None
        agent = player.reference or Path(options.agent or "").stem
        self.folder = options.out or self.own_folder or Path("videos", f"{agent}-{config.benchmark}")
        self.format = options.format
        self.ending = ""
        if options.goal_seed not in (None, player.subject.usual_goal_seed()):
            self.ending += f"-seed{options.goal_seed}"
        if player.subject.problem.is_meta_rl and split == "train":
            self.ending += "-train"
        if options.adaptation_episodes is not None:
            self.ending += f"-after{options.adaptation_episodes}"
        if options.trial:
            self.ending += "-trial"

    def path(self, name: str, goal: int = 0) -> Path:
        stem = quote(name, safe=" ")  # a task's name may hold a slash
        if goal:
            stem += f"-goal{goal}"
        return self.folder / f"{stem}{self.ending}.{self.format}"

    def check(self, names: list[str], goal_ids: list[int]) -> None:
        is_own_folder = self.own_folder is not None and self.folder.resolve() == self.own_folder.resolve()
        for name in names:
            for goal in goal_ids:
                check_replaceable(self.path(name, goal), is_own_folder)


def goals_to_play(player: Player, options: VideoOptions) -> list[int]:
    """Failures are sought among the goals that an evaluation plays."""
    if options.goal:
        return list(dict.fromkeys(options.goal))
    if not options.failures:
        return [0]
    is_official = player.rules is not None and player.rules["blind"]
    return list(range(OFFICIAL_GOALS if is_official else GOALS_PER_TASK))


def check_memory(tiles: int, options: VideoOptions) -> None:
    """It holds one video with and without captions, and the tiles alone and in their grid, at a quarter of the area."""
    frames = options.filmed_steps() // options.frame_every + 2
    if frames * options.size**2 * (2 + tiles / 2) > MOST_PIXELS:
        raise UserError("these videos need too much memory; lower --size or --steps, raise --frame-every, or give --tasks")


def shot_of(start: Start, episodes: list[Episode], scored: int, whole_trial: bool) -> Shot:
    failed = [episode for episode in episodes[-scored:] if episode.solved_at is None]
    judged = failed[0] if failed else episodes[-1]
    if not whole_trial:
        return Shot(start.task, start.seed, {f"goal {start.seed}": judged}, judged)
    names = [f"adapting {number + 1}" for number in range(len(episodes) - scored)]
    names += [f"scored {number + 1}" for number in range(scored)]
    captions = [f"goal {start.seed}, {name}" for name in names]
    return Shot(start.task, start.seed, dict(zip(captions, episodes, strict=True)), judged)


def play_shots(player: Player, goals: Goals, goal_ids: list[int], options: VideoOptions) -> Generator[Shot, None, None]:
    """Every task's first goal, then every task's second, and so on, with the seeds that an evaluation gives them."""
    starts = [Start(task, goals[task][goal], seed=goal) for goal in goal_ids for task in goals]
    scored = player.rules["scored"] if player.rules else 1
    kept = player.rules["episodes"] if player.rules and options.trial else scored
    recording = Recording(kept, STEPS_AFTER_SUCCESS, options.frame_every, options.filmed_steps())
    with player.subject.problem.workers() as workers:
        recorder = Recorder(workers, player.rules, recording)
        agent = player.agent(workers)
        for first in range(0, len(starts), TRIALS_AT_ONCE):
            batch = starts[first : first + TRIALS_AT_ONCE]
            for start, episodes in zip(batch, recorder.play(agent, batch, HORIZON), strict=True):
                yield shot_of(start, episodes, scored, options.trial)


def first_failures(shots: Iterator[Shot], most: int) -> list[Shot]:
    failures = []
    for shot in shots:
        if shot.judged.solved_at is None:
            failures.append(shot)
        if len(failures) == most:
            break
    return failures


class Editor:
    """Renders shots, and saves their videos."""

    def __init__(self, studio: Studio, files: Files, options: VideoOptions) -> None:
        self.studio = studio
        self.files = files
        self.options = options

    def shown_steps(self, episode: Episode) -> list[int]:
        last = max(episode.poses)
        return [*range(0, last, self.options.frame_every), last]

    def takes(self, shots: list[Shot]) -> Iterator[Take[str]]:
        for shot in shots:
            for name, episode in shot.episodes.items():
                yield Take(name, shot.task, [episode.poses[step] for step in self.shown_steps(episode)])

    def clip(self, shot: Shot, name: str, frames: np.ndarray, size: int) -> Clip:
        episode = shot.episodes[name]
        clip = []
        for step, (frame,) in zip(self.shown_steps(episode), frames, strict=True):
            is_solved = episode.solved_at is not None and episode.solved_at <= step
            clip.append(captioned(frame, Caption(shot.task, f"{name}, step {step}", is_solved), size))
        return clip

    def save(self, clip: Clip, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        save(clip, path, STEPS_PER_SECOND / self.options.frame_every)

    def save_episodes(self, shots: list[Shot], grid_path: Path) -> None:
        """A video of each shot's one episode, and a grid of them all."""
        tiles = []
        for shot, (name, frames) in zip(shots, self.studio.film(self.takes(shots)), strict=True):
            self.save(self.clip(shot, name, frames, self.options.size), self.files.path(shot.task, shot.goal))
            tiles.append(self.clip(shot, name, frames, self.options.size // 2))
            print_outcome(shot)
        self.save(grid(tiles), grid_path)

    def save_trials(self, shots: list[Shot]) -> None:
        for shot in shots:
            filmed = self.studio.film(self.takes([shot]))
            tiles = [self.clip(shot, name, frames, self.options.size // 2) for name, frames in filmed]
            self.save(grid(tiles), self.files.path(shot.task, shot.goal))
            print_outcome(shot)


def print_outcome(shot: Shot) -> None:
    episode = shot.judged
    if episode.solved_at is None:
        outcome = f"not solved in {episode.steps} steps"
    else:
        outcome = f"solved at step {episode.solved_at}"
    print(f"{shot.task}: {outcome} (goal {shot.goal})", flush=True)


def batches_of_shots(player: Player, goals: Goals, files: Files, options: VideoOptions) -> Iterator[tuple[list[Shot], Path]]:
    """The shots that belong in one grid, and its file: the failures, or else each goal's."""
    goal_ids = goals_to_play(player, options)
    with closing(play_shots(player, goals, goal_ids, options)) as shots:
        if options.failures:
            yield first_failures(shots, options.failures), files.path("grid-failures")
        else:
            for goal in goal_ids:
                yield [next(shots) for _ in goals], files.path("grid", goal)


@clean_refusals()
def film(options: VideoOptions, backend: str) -> None:
    player = open_player(options, options.adaptation_episodes)
    problem = player.subject.problem
    if options.trial and player.rules is None:
        raise UserError("--trial is for meta-RL agents, and this is none; leave it out")
    split = options.split or ("test" if problem.is_meta_rl else "train")
    goals = problem.goals(options.chosen_tasks(), options.goal_seed, split)
    check_references(options.reference, list(goals))
    check_memory(player.rules["episodes"] if player.rules and options.trial else options.failures or len(goals), options)
    files = Files(player, split, options)
    files.check([*goals, "grid", "grid-failures"], [0, *goals_to_play(player, options)])

    with closing(Studio(backend, View((options.camera,), options.size, options.zoom, marks_goal=True))) as studio:
        studio.set_up(problem, goals, must_be_faithful=False)
        editor = Editor(studio, files, options)
        for shots, grid_path in batches_of_shots(player, goals, files, options):
            if not shots:
                print("No goal failed, so nothing was filmed")
                return
            if options.trial:
                editor.save_trials(shots)
            else:
                editor.save_episodes(shots, grid_path)
    print(f"Videos are in {files.folder}")

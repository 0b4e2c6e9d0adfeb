"""Plays an agent, renders what the cameras saw if asked, and hands the episodes to the dataset."""

import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing

from ..common.files import CONFIG, POLICY, Json, read_object
from ..common.runs import GOALS_PER_TASK
from ..common.simulator import Goals, Start, Workers
from ..evaluating.agents import NoisyAgent, check_references
from ..evaluating.problem import clean_refusals
from ..evaluating.recording import Episode, Recorder, Recording
from ..evaluating.subjects import Player, open_player
from ..evaluating.trials import TrialRules
from ..filming.rendering import View
from ..filming.studio import Studio, Take
from .dataset import Demonstration, check_dataset_id, write_dataset
from .options import DatasetOptions
from .shares import Shares


def provenance(player: Player, goals: Goals, options: DatasetOptions) -> Json:
    """The dataset's metadata."""
    problem = player.subject.problem
    run = player.subject.run
    made_by = options.model_dump(mode="json") | {
        "tasks": list(goals),
        "environment": problem.environment,
        "goal_seed": problem.config.goal_seed if options.goal_seed is None else options.goal_seed,
        "goal_shown": problem.shows_goal,
    }
    if run:
        made_by["config"] = read_object(run / CONFIG)
    if player.reference:
        name = player.reference
    elif run:
        name = problem.config.exp_name
        made_by["policy_sha256"] = hashlib.sha256((run / POLICY).read_bytes()).hexdigest()
        made_by["env_steps"] = player.subject.env_steps()
    else:
        name = str(options.agent)
        made_by["outside"] = problem.config.run.outside
    return {"algorithm_name": name, "description": f"Episodes of {player.reference or run or name}", "cleanmeta": made_by}


def up_to_first_scored(rules: TrialRules | None) -> TrialRules | None:
    """A trial that ends with its first scored episode."""
    if rules is None:
        return None
    return TrialRules(episodes=rules["episodes"] - rules["scored"] + 1, scored=1, blind=rules["blind"])


def play_episodes(player: Player, workers: Workers, goals: Goals, options: DatasetOptions) -> Iterator[Episode]:
    recording = Recording(pose_every=1 if options.camera else 0, last_pose=options.episode_length)
    recorder = Recorder(workers, up_to_first_scored(player.rules), recording)
    agent = NoisyAgent(player.agent(workers), options.noise, options.seed)

    def play(starts: list[Start]) -> list[Episode]:
        return [trial[-1] for trial in recorder.play(agent, starts, options.episode_length)]

    return Shares(goals, options.episodes, options.successes_only).fill(play)


def with_images(episodes: Iterable[Episode], studio: Studio) -> Iterator[Demonstration]:
    takes = (Take(episode, episode.start.task, list(episode.poses.values())) for episode in episodes)
    for episode, frames in studio.film(takes):
        by_camera = frames.swapaxes(0, 1)
        yield Demonstration(episode, dict(zip(studio.view.cameras, by_camera, strict=True)))


@clean_refusals()
def record(options: DatasetOptions, backend: str | None) -> int:
    """Returns the number of episodes. `backend` is OpenGL's, if there are cameras."""
    check_dataset_id(options.dataset_id)
    player = open_player(options, options.adaptation_episodes)
    problem = player.subject.problem
    goals = problem.goals(options.chosen_tasks(), options.goal_seed, options.split)
    check_references(options.reference, list(goals))
    if not options.noise and player.reference != "random" and options.episodes > GOALS_PER_TASK * len(goals):
        print(f"warning: a task has {GOALS_PER_TASK} goals, so without --noise some episodes are repeats", file=sys.stderr)

    with ExitStack() as cleanup:
        workers = cleanup.enter_context(problem.workers(shows_progress=False))  # first, since these are forked
        episodes = play_episodes(player, workers, goals, options)
        if backend:
            view = View(tuple(dict.fromkeys(options.camera)), options.size, shadows=options.shadows)
            studio = cleanup.enter_context(closing(Studio(backend, view)))
            studio.set_up(problem, goals, must_be_faithful=True)
            demonstrations = with_images(episodes, studio)
        else:
            demonstrations = (Demonstration(episode, images={}) for episode in episodes)
        about = provenance(player, goals, options)
        return write_dataset(options.dataset_id, demonstrations, options.episodes, about, as_jpeg=not options.lossless)

"""Films a saved policy on unmodified Meta-World: a video for each task, and a grid of them all. Needs no display.

python benchmark/video.py benchmark/results/mtsac_mt/mt10/seed1
"""

if not __package__:
    from _checkout import run_as_module

    run_as_module(__file__)

import argparse
import importlib.util
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .common.errors import UserError, command
from .common.runs import is_meta_rl, read_config
from .evaluating.loading import load_agent
from .evaluating.rendering import choose_backend

STEPS_PER_SECOND, STEPS_AFTER_SUCCESS = 80, 15
CAMERAS = ("corner", "corner2", "corner3", "corner4", "topview", "behindGripper", "gripperPOV")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("--out", type=Path, help="default: RUN/videos")
    parser.add_argument("--tasks", nargs="+", help="default: all in the split")
    parser.add_argument("--split", choices=["train", "test"], help="meta-RL films a trial's last episode; default: test")
    parser.add_argument("--goal", type=int, default=0, help="which of the 50 goals; default: 0")
    parser.add_argument("--goal-seed", type=int, help="default: the run's own")
    parser.add_argument(
        "--steps", type=int, default=200, help="the longest episode; one ends soon after success; default: 200"
    )
    parser.add_argument("--frame-every", type=int, default=5, metavar="STEPS", help="default: 5")
    parser.add_argument("--size", type=int, default=320, help="pixels on a side; a grid's tiles have half; default: 320")
    parser.add_argument("--camera", choices=CAMERAS, default="corner2")
    parser.add_argument("--format", choices=["gif", "mp4"], default="gif")
    parser.add_argument("--script", help="the script that trained the run, if it has moved")
    args = parser.parse_args()
    for name, low, high in (("goal", 0, 49), ("steps", 1, 500), ("frame_every", 1, 500), ("size", 32, 2048)):
        if not low <= getattr(args, name) <= high:
            parser.error(f"--{name.replace('_', '-')} must be from {low} to {high}")
    if args.format == "mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
        parser.error("--format mp4 needs ffmpeg: pip install imageio-ffmpeg")
    return args


def film(env: Any, episode: Iterator[bool], args: argparse.Namespace) -> list[tuple[Image.Image, bool]]:
    """The frames of an episode that yields after each step, each with whether the task had been solved by then."""
    import mujoco

    frames, solved_at = [], math.inf
    env.model.vis.quality.offsamples = 0  # software rendering is slow enough without these three
    with mujoco.Renderer(env.model, args.size, args.size) as renderer:
        renderer.scene.flags[[mujoco.mjtRndFlag.mjRND_SHADOW.value, mujoco.mjtRndFlag.mjRND_REFLECTION.value]] = 0
        for step, success in enumerate(episode):
            solved_at = min(solved_at, step if success else math.inf)
            last = step in (solved_at + STEPS_AFTER_SUCCESS, args.steps - 1)
            if step % args.frame_every == 0 or last:
                renderer.update_scene(env.data, args.camera)
                upside_down = env.data.camera(args.camera).xmat[7] < -0.1  # the height of the camera's "up"
                frames.append((Image.fromarray(renderer.render()).rotate(180 * upside_down), solved_at <= step))
            if last:
                break
    return frames


def captioned(frame: Image.Image, name: str, solved: bool, size: int) -> Image.Image:
    image, height = frame.resize((size, size), Image.Resampling.LANCZOS), max(size // 11, 12)
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, size - height, size, size), fill="#1a7f37" if solved else "#303030")
    draw.text((size / 2, size - height / 2), name, font=ImageFont.load_default(0.72 * height), anchor="mm", fill="white")
    return image


def grid(films: list[list[Image.Image]]) -> list[Image.Image]:
    """Side by side; a film that ends early holds its last frame."""
    size, columns = films[0][0].width, min(len(films), 5 if len(films) <= 25 else 10)
    frames = []
    for index in range(max(map(len, films))):
        frames.append(Image.new("RGB", (columns * size, math.ceil(len(films) / columns) * size)))
        for place, tiles in enumerate(films):
            frames[-1].paste(tiles[min(index, len(tiles) - 1)], (place % columns * size, place // columns * size))
    return frames


def save(frames: list[Image.Image], path: Path, frames_per_second: float) -> None:
    if path.suffix == ".mp4":
        import imageio.v2 as imageio

        imageio.mimsave(path, [np.asarray(frame) for frame in frames], fps=frames_per_second)
        return
    # With one palette and no dithering, a GIF stores only the pixels that move.
    ends = np.vstack([np.asarray(frames[0]), np.asarray(frames[-1])])
    palette = Image.fromarray(ends).quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=2)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [max(20, round(1000 / frames_per_second))] * len(rest) + [1000]
    first.save(path, save_all=True, append_images=rest, duration=durations if rest else 1000, loop=0, optimize=True)


@command
def main() -> None:
    args = parse()
    config = read_config(args.run)
    split = args.split or ("test" if is_meta_rl(config) else "train")
    os.environ["MUJOCO_GL"] = choose_backend()
    from .common.stock import last_episode_of_trial, multi_task_episode, stock_env  # imports mujoco, which reads the backend
    from .evaluating.task_sets import task_set

    show_goal = config.get("show_goal", not is_meta_rl(config))
    names, _, goals = task_set(config, split, config["goal_seed"] if args.goal_seed is None else args.goal_seed, show_goal)
    if unknown := set(args.tasks or []) - set(names):
        raise UserError(f"the run's {split} split lacks {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    agent, out = load_agent(args.run, config, args.script), args.out or args.run / "videos"
    out.mkdir(parents=True, exist_ok=True)
    tiles, speed = [], STEPS_PER_SECOND / args.frame_every
    for name in args.tasks or names:
        index = names.index(name)
        env = stock_env(name, goals[index][args.goal], show_goal, width=args.size, height=args.size)
        if is_meta_rl(config):
            frames = film(env, last_episode_of_trial(agent, env, config.get("k", 3)), args)
        else:
            frames = film(env, multi_task_episode(agent, env, np.eye(len(names))[index]), args)
        save([captioned(frame, name, solved, args.size) for frame, solved in frames], out / f"{name}.{args.format}", speed)
        tiles.append([captioned(frame, name, solved, args.size // 2) for frame, solved in frames])
        print(f"{name}: {'solved' if frames[-1][1] else f'not solved in {args.steps} steps'}", flush=True)
    save(grid(tiles), out / f"grid.{args.format}", speed)
    print(f"Videos are in {out}")


if __name__ == "__main__":
    main()

"""Captions frames, tiles them, and saves them as video files."""

import math
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..common.errors import UserError

MARK = "cleanmeta video"  # a comment in each file, by which a later call knows that it may replace it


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


def save(frames: list[Image.Image], path: Path, rate: float) -> None:
    """`rate` is in frames per second. A GIF holds its last frame for a second."""
    if path.suffix == ".mp4":
        imageio.mimsave(path, list(map(np.asarray, frames)), fps=rate, output_params=["-metadata", f"comment={MARK}"])
        return
    # With one palette and no dithering, a GIF stores only the pixels that move.
    ends = np.vstack([np.asarray(frames[0]), np.asarray(frames[-1])])
    palette = Image.fromarray(ends).quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=2)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [max(20, round(1000 / rate))] * len(rest) + [1000]
    first.save(path, save_all=True, append_images=rest, duration=durations if rest else 1000, loop=0, comment=MARK)


def check_replaceable(path: Path, in_own_folder: bool) -> None:
    """In a run's own videos/, any video by one of our names is ours, marked or not."""
    content = path.read_bytes() if path.exists() else b""
    is_video = content.startswith(b"GIF89a") or content[4:8] == b"ftyp"
    if content and not (is_video and (in_own_folder or MARK.encode() in content)):
        raise UserError(f"{path} is not a video from this tool, and would be replaced; move it, or choose another --out")

"""Captions frames, tiles them, and saves them as video files."""

import functools
import io
import math
from pathlib import Path
from typing import Any, NamedTuple

import imageio.v2 as imageio
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..common.errors import UserError
from ..common.tables import readable
from ..launching.folders import write_atomically

MARK = "cleanmeta video"  # a comment in each file, by which a later call knows that it may replace it
SOLVED_COLOUR = "#1a7f37"
UNSOLVED_COLOUR = "#303030"
SHORTEST_FRAME_MS = 20  # browsers slow a GIF down that asks for less
LAST_FRAME_MS = 1000

Clip = list[Image.Image]


class Caption(NamedTuple):
    """Two lines at the foot of a frame."""

    title: str
    detail: str
    is_solved: bool


@functools.cache
def font_of(size: float) -> Any:
    return ImageFont.load_default(size)


def captioned(frame: np.ndarray, caption: Caption, size: int) -> Image.Image:
    image = Image.fromarray(frame).resize((size, size), Image.Resampling.LANCZOS)
    line_height = max(size // 16, 11)
    top = size - 2 * line_height
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, top, size, size), fill=SOLVED_COLOUR if caption.is_solved else UNSOLVED_COLOUR)
    for line, text in enumerate([readable(caption.title), caption.detail]):
        font_size = 0.8 * line_height
        width = font_of(font_size).getlength(text)
        if width > size:
            font_size = max(math.floor(font_size * size / width), 1)
        draw.text((size / 2, top + (line + 0.5) * line_height), text, font=font_of(font_size), anchor="mm", fill="white")
    return image


def grid(clips: list[Clip]) -> Clip:
    """Side by side. A clip that ends early holds its last frame."""
    size = clips[0][0].width
    columns = min(len(clips), 5 if len(clips) <= 25 else 10)
    rows = math.ceil(len(clips) / columns)
    frames = []
    for index in range(max(map(len, clips))):
        frame = Image.new("RGB", (columns * size, rows * size))
        for place, clip in enumerate(clips):
            row, column = divmod(place, columns)
            frame.paste(clip[min(index, len(clip) - 1)], (column * size, row * size))
        frames.append(frame)
    return frames


def gif_bytes(clip: Clip, rate: float) -> bytes:
    """With one palette and no dithering, a GIF stores only the pixels that move."""
    ends = np.vstack([np.asarray(clip[0]), np.asarray(clip[-1])])
    palette = Image.fromarray(ends).quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=2)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in clip)
    durations = [max(SHORTEST_FRAME_MS, round(1000 / rate))] * len(rest) + [LAST_FRAME_MS]
    buffer = io.BytesIO()
    first.save(
        buffer, "GIF", save_all=True, append_images=rest, duration=durations if rest else LAST_FRAME_MS, loop=0, comment=MARK
    )
    return buffer.getvalue()


def mp4_bytes(clip: Clip, rate: float) -> bytes:
    buffer = io.BytesIO()
    frames: list = [np.asarray(frame) for frame in clip]
    imageio.mimsave(buffer, frames, format="mp4", fps=rate, output_params=["-metadata", f"comment={MARK}"])  # type: ignore[call-overload]
    return buffer.getvalue()


def save(clip: Clip, path: Path, rate: float) -> None:
    """`rate` is in frames per second."""
    encode = mp4_bytes if path.suffix == ".mp4" else gif_bytes
    write_atomically(path, encode(clip, rate))


def check_replaceable(path: Path, in_own_folder: bool) -> None:
    """In a run's own videos/, any video by one of our names is ours, marked or not."""
    content = path.read_bytes() if path.exists() else b""
    is_video = content.startswith(b"GIF89a") or content[4:8] == b"ftyp"
    is_ours = is_video and (in_own_folder or MARK.encode() in content)
    if content and not is_ours:
        raise UserError(f"{path} is not a video from this tool, and would be replaced; move it, or choose another --out")

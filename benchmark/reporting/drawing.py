"""What the figures share: each experiment's colour and line, bands over seeds, and captions outside the axes."""

import textwrap
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from ..common.errors import shortened
from ..common.tables import readable
from .curves import Curve
from .groups import Group

STYLE: Any = {  # matplotlib's own type lists every key that it has
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 110,
    "savefig.bbox": "tight",
    "pdf.fonttype": 42,
}
COLOURS = [to_hex(colormaps["tab20"](index)) for index in [*range(0, 20, 2), *range(1, 20, 2)]]  # the strong ones first
# Later curves are dashed, and have other markers, so that an earlier one shows through where two are equal.
DASHES = [(), (4, 2), (1, 1.5), (6, 2, 1, 2), (2, 3), (8, 4), (1, 3)]
MARKERS = "os^Dvp<>h"
GREY = "0.4"
BAND = "A band runs from the lowest seed to the highest"
BAND_OPACITY = 0.15
LEGEND_WIDTH = 110  # characters
LONGEST_TASK_NAME = 36  # characters


class Look(NamedTuple):
    """How one experiment is drawn, in every panel."""

    colour: str
    dashes: tuple[float, ...]
    marker: str

    def line(self) -> dict[str, Any]:
        """The keywords of `Axes.plot`."""
        return {
            "color": self.colour,
            "linestyle": (0, self.dashes),
            "marker": self.marker,
            "markersize": 4.5,
            "markerfacecolor": "none",
        }


def nth_look(index: int) -> Look:
    return Look(COLOURS[index % len(COLOURS)], DASHES[index % len(DASHES)], MARKERS[index % len(MARKERS)])


class Looks:
    """Gives the parts of one experiment the same look. They share their first run's folder."""

    def __init__(self, groups: Iterable[Group]) -> None:
        folders = dict.fromkeys(group.runs[0].folder for group in groups)
        self.indices = {folder: index for index, folder in enumerate(folders)}

    def __len__(self) -> int:
        return len(self.indices)

    def index(self, group: Group) -> int:
        return self.indices[group.runs[0].folder]

    def of(self, group: Group) -> Look:
        return nth_look(self.index(group))


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def legend_label(group: Group, *details: str) -> str:
    """The panel's title names the part, so the legend does not."""
    name = group.label.replace(f", {group.part}", "") if group.part else group.label
    return f"{name} ({'; '.join([counted(len(group.runs), 'seed'), *details])})"


def task_label(task: str) -> str:
    return shortened(readable(task), LONGEST_TASK_NAME)


def draw_range(axes: Axes, x: ArrayLike, lowest: ArrayLike, highest: ArrayLike, look: Look) -> None:
    if not np.array_equal(lowest, highest):
        axes.fill_between(x, lowest, highest, color=look.colour, alpha=BAND_OPACITY, linewidth=0, label=BAND)


def draw_band(axes: Axes, curve: Curve, look: Look, label: str, marked: slice) -> None:
    """The mean over seeds, and a band from the lowest seed to the highest. The `marked` points get markers."""
    percent = 100 * curve.success
    axes.plot(curve.x, percent.mean(0), label=label, markevery=marked, clip_on=False, **look.line())
    draw_range(axes, curve.x, percent.min(0), percent.max(0), look)


def set_success_axis(axes: Axes) -> None:
    axes.set_ylim(-2, 102)
    axes.grid(alpha=0.25)


def protocol_caption(protocol: str) -> str:
    name = shortened(readable(protocol), 100)
    return f"{name}, scored with rewards" if name.endswith("-episodes") else name


def captioned(figure: Figure, heading: str, protocols: Iterable[str]) -> Figure:
    """Adds the legend below the figure, which grows to hold it, and names the protocols above."""
    marks: dict[str, Artist] = {}
    for axes in figure.axes:
        for mark in [*axes.lines, *axes.patches]:
            label = str(mark.get_label())
            if label and not label.startswith("_child"):  # matplotlib's name for a line that was given none
                text = " " + textwrap.fill(label, LEGEND_WIDTH)  # the space keeps a label that begins with _
                marks.setdefault(text, mark)
    if any(band.get_label() == BAND for axes in figure.axes for band in axes.collections):
        marks[" " + BAND] = Patch(color=GREY, alpha=BAND_OPACITY, linewidth=0)
    figure.legend(marks.values(), marks.keys(), loc="upper center", bbox_to_anchor=(0.5, 0), handlelength=4, frameon=False)
    captions = dict.fromkeys(map(protocol_caption, protocols))
    figure.suptitle(f"{heading}: " + "\n".join(captions), size=8, color="0.3")
    return figure

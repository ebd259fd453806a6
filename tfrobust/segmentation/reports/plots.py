"""Matplotlib figures of a run. They use no global state, and show themselves in a notebook."""

from __future__ import annotations

import base64
import io
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from tfrobust.faults import printable
from tfrobust.segmentation.reports.examples import Colours, Example

Curve = tuple[Sequence[float], Sequence[float]]

_PANELS = ("image", "mask", "prediction")
_MOST_NAMED = 30
_PAGE_DPI = 160
# The colour, the dashes, and the share of the height.
_MARK_STYLES: dict[str, tuple[str, Literal["-", "--", ":"], float]] = {
    "fault": ("#b42318", "-", 0.08),
    "restart": ("#59626d", "--", 1),
    "rewind": ("#7a3eb1", ":", 1),
}


class NotebookFigure(Figure):
    """A figure that a notebook can show, though pyplot has never been imported."""

    def _repr_png_(self, dpi: int = 110) -> bytes:
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.savefig(buffer, format="png", dpi=dpi)
        return buffer.getvalue()

    def data_uri(self) -> str:
        """Returns the figure as text for the `src` of an `img`."""
        return "data:image/png;base64," + base64.b64encode(self._repr_png_(_PAGE_DPI)).decode()


def examples_figure(
    examples: Sequence[Example], names: Sequence[str], colours: Colours
) -> NotebookFigure:
    """Returns a column for each example, and a row for each of its panels."""
    rows = max((len(each.panels(colours)) for each in examples), default=1)
    columns = max(len(examples), 1)
    figure = NotebookFigure((max(2 * columns, 5), 2 * rows + 0.8), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for column, example in zip(grid.T, examples, strict=False):
        column[0].set_title(_plain(os.path.basename(example.name)[-24:]), fontsize=8)
        for axes, panel in zip(column, example.panels(colours), strict=False):
            axes.imshow(panel, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    for axes, label in zip(grid[:, 0], _PANELS, strict=False):
        axes.set_ylabel(label)
    keys = [
        Patch(facecolor=(red / 255, green / 255, blue / 255), edgecolor="grey")
        for red, green, blue in colours[:_MOST_NAMED]
    ]
    labels = [_plain(name) for name in names[:_MOST_NAMED]]
    figure.legend(keys, labels, loc="outside lower center", ncols=max(columns, 3), frameon=False)
    return figure


def curves_figure(
    title: str, curves: Mapping[str, Curve], marks: Mapping[str, Sequence[float]], steps: float
) -> NotebookFigure:
    """Returns a plot against the step, with a line at each `fault`, `restart` and `rewind`."""
    figure = NotebookFigure((4, 3.1), layout="constrained")
    axes = figure.subplots()
    for label, (places, values) in curves.items():
        if len(places):
            style = "o-" if len(places) < 40 else "-"
            axes.plot(places, values, style, markersize=3, lw=1.2, label=label, clip_on=False)
    for label, places in marks.items():
        colour, style, height = _MARK_STYLES[label]
        if places:
            axes.vlines(
                sorted(set(places)),
                *(0, height),
                transform=axes.get_xaxis_transform(),
                colors=colour,
                linestyles=style,
                lw=1.2,
                label=label,
            )
    axes.set(title=title, xlabel="step", xlim=(0, max(steps, 1) * 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if len(axes.get_legend_handles_labels()[1]) > 1:
        axes.legend(fontsize=9, framealpha=0.8, edgecolor="none")
    return figure


def confusion_figure(shares: np.ndarray, names: Sequence[str]) -> NotebookFigure:
    """Returns the share of each true class that went to each predicted one."""
    side = 2.4 + 0.27 * len(names)
    figure = NotebookFigure((side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="labelled")
    labels = [_plain(name[:20]) for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=45, ha="right", fontsize=9)
    axes.set_yticks(range(len(names)), labels, fontsize=9)
    for (row, column), share in np.ndenumerate(shares):
        if percent := math.floor(share * 100 + 0.5):
            ink = "white" if share > 0.5 else "black"
            axes.text(column, row, f"{percent}", ha="center", va="center", c=ink, size=9)
    return figure


def _plain(text: str) -> str:
    """Keeps Matplotlib from reading a name as mathematics."""
    return printable(text).replace("$", r"\$")

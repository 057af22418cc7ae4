"""One look for all pictures, with colours from Okabe and Ito's colour-blind-safe set."""

import io
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text

from partialpool.errors import plain
from partialpool.numerics.arrays import Floats

POOLED = "#0072B2"
RAW = "#8C8C8C"
ACCENT = "#D55E00"
GREEN = "#009E73"
INK = "#222222"
FAINT = "#E4E4E4"
SERIES = (POOLED, ACCENT, GREEN, "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "osD^vP"
WIDTH = 7.2  # inches

_BASE_FONT = "DejaVu Sans"
_TEXT_SIZE = 9.5
_TITLE_SIZE = 10.5
_LEGEND_SIZE = 8.5


class Picture(Figure):
    """A figure that shows in a notebook, although pyplot does not hold on to it."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=110)
        return buffer.getvalue()


def label(text: object, width: int = 60) -> str:
    """Users' text, never read as mathematics. A long one loses its middle, as ends tell labels apart."""
    shown = plain(text, 1000)
    if len(shown) > width:
        shown = f"{shown[: width * 2 // 3]}…{shown[-(width // 3) :]}"
    return shown.replace("$", r"\$")


def wrapped(text: str, letters: int) -> str:
    """A parameter's name has no spaces, so it may also break after a comma, a bar or a slash."""
    lines = []
    for line in text.split("\n"):
        breakable = re.sub(r"([,|/])(?=[^\d ])", "\\1\t", line)
        lines += textwrap.wrap(breakable, letters, expand_tabs=False, replace_whitespace=False)
    return "\n".join(lines).replace("\t", "")


@cache
def _system_fonts() -> list[str]:
    """Upright sans-serif faces first."""
    return sorted(
        font_manager.findSystemFonts(), key=lambda p: ("Sans" not in p, "Regular" not in p, p)
    )


@cache
def _families(letters: frozenset[str]) -> list[str]:
    """The base font, and system fonts for the letters that it lacks."""
    base = FT2Font(font_manager.findfont(_BASE_FONT))
    missing = {c for c in letters if not base.get_char_index(ord(c))}
    families = [_BASE_FONT]
    for path in _system_fonts() if missing else ():
        try:
            font = FT2Font(path)
            if covered := {c for c in missing if font.get_char_index(ord(c))}:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing -= covered
        except (OSError, RuntimeError, NotImplementedError):  # bitmap fonts, mostly
            continue
        if not missing:
            break
    return families


def _prepare(panel: Axes) -> None:
    """What a picture may go on to change. matplotlib's own settings belong to the host, so they stay as they are."""
    panel.spines[["top", "right"]].set_visible(False)
    panel.spines[:].set_edgecolor(RAW)
    panel.set_axisbelow(True)
    panel.tick_params(which="both", color=RAW, labelcolor=INK, labelsize=_TEXT_SIZE)
    for axis in (panel.xaxis, panel.yaxis):
        axis.label.set_fontsize(_TEXT_SIZE)


def _finish(axes: list[Axes], texts: list[Text]) -> None:
    for panel in axes:
        for axis in (panel.xaxis, panel.yaxis):
            if isinstance(formatter := axis.get_major_formatter(), ticker.ScalarFormatter):
                formatter.set_useOffset(False)
                formatter.set_powerlimits((-4, 6))
    letters = frozenset(c for text in texts for c in text.get_text() if not c.isascii())
    families = _families(letters)
    for text in texts:
        text.set_usetex(False)
        if text.get_color() == matplotlib.rcParams["text.color"]:
            text.set_color(INK)
        if len(families) > 1:
            text.set_fontfamily(families)


@contextmanager
def canvas(
    ax: Axes | None, height: float, rows: int = 1, columns: int = 1, **layout: Any
) -> Iterator[list[Axes]]:
    """Axes in our style: in a new figure, or in the place of `ax`."""
    if ax is None:
        engine = ConstrainedLayoutEngine(w_pad=0.07, h_pad=0.06, wspace=0.06)
        figure = Picture((WIDTH, height), layout=engine)
        axes = list(figure.subplots(rows, columns, squeeze=False, **layout).flat)
    elif rows * columns == 1:
        axes = [ax]
    else:
        ax.set_axis_off()
        wide = 1 / columns
        high = 1 / rows
        size = 0.84 * wide, (0.72 if rows > 1 else 1) * high
        corners = ((c * wide, (rows - 1 - r) * high) for r in range(rows) for c in range(columns))
        axes = [ax.inset_axes((*corner, *size)) for corner in corners]
    for panel in axes if axes != [ax] else ():
        _prepare(panel)
    yield axes
    artists = [axes[0].figure] if ax is None else axes
    _finish(axes, [text for artist in artists for text in artist.findobj(Text)])


def inset(frame: Axes, bounds: tuple[float, float, float, float], **shared: Any) -> Axes:
    _prepare(panel := frame.inset_axes(bounds, **shared))
    return panel


def entitle(panel: Axes, title: str, size: float = _TITLE_SIZE) -> None:
    panel.set_title(title, loc="left", fontsize=size)


def grid_for(panels: int) -> tuple[int, int]:
    """Rows and columns."""
    columns = 2 if panels == 4 else min(panels, 3)
    return -(-panels // columns), columns


def label_panels(axes: list[Axes], columns: int, names: Sequence[str], x: str, y: str) -> None:
    """Of a grid with a panel for each of `names`."""
    for panel, name in zip(axes, names, strict=False):
        entitle(panel, label(name, 60 // columns), 9)
        panel.tick_params(labelsize=8)
        few_ticks(panel, 3)
    for i, panel in enumerate(axes):
        panel.set_visible(i < len(names))
        if len(names) - columns <= i < len(names):
            panel.set_xlabel(label(x, 20))
            panel.tick_params(labelbottom=True)
    axes[len(axes) // columns // 2 * columns].set_ylabel(textwrap.fill(label(y, 60), 30))


def headline(axes: list[Axes], title: str, *, own_figure: bool) -> None:
    if own_figure:
        figure_of(axes).suptitle(title, x=0.01, ha="left", fontsize=_TITLE_SIZE)


def figure_of(axes: list[Axes]) -> Figure:
    figure = axes[0].get_figure(root=True)
    assert figure is not None
    return figure


def legend(axes: list[Axes], *, own_figure: bool, source: int = 0) -> None:
    """Below a figure of our own, where it hides nothing."""
    handles, names = axes[source].get_legend_handles_labels()
    look: dict[str, Any] = {"frameon": False, "fontsize": _LEGEND_SIZE}
    if own_figure:
        figure_of(axes).legend(
            handles, names, loc="outside lower center", ncols=min(len(names), 4), **look
        )
    else:
        axes[source].legend(handles, names, **look)


def plain_log(ax: Axes, values: Floats) -> None:
    """A logarithmic x axis with ordinary numbers: the sorted `values` themselves, if they are few."""
    ax.set_xscale("log")
    span = values[-1] / values[0]
    if len(values) <= 6 and (np.diff(np.log(values)) > np.log(span) / 12).all():
        ax.set_xticks(values)
    elif span > 5:
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if span < 200 else (1,)))
    else:
        few_ticks(ax, 5)
    ax.xaxis.set_major_formatter(
        ticker.FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 100 else f"{value:.3g}")
    )
    ax.xaxis.set_minor_locator(ticker.NullLocator())


def few_ticks(ax: Axes, count: int = 4) -> None:
    ax.xaxis.set_major_locator(ticker.MaxNLocator(count + 1, steps=[1, 2, 5, 10]))


def spaced(total: int, most: int) -> list[int]:
    """At most so many evenly spaced places, both ends among them."""
    return (
        list(range(total))
        if total <= most
        else [round(i * (total - 1) / (most - 1)) for i in range(most)]
    )


def showing(shown: int, total: int) -> str:
    return "" if shown >= total else f" ({shown:,} of {total:,} groups)"

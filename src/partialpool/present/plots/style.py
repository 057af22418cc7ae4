"""One look for all pictures, with colours from Okabe and Ito's colour-blind-safe set."""

import io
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
from matplotlib.text import Text

from partialpool.errors import plain
from partialpool.numerics.arrays import Floats

POOLED, RAW, ACCENT, GREEN, INK, FAINT = (
    "#0072B2",
    "#8C8C8C",
    "#D55E00",
    "#009E73",
    "#222222",
    "#E4E4E4",
)
SERIES = (POOLED, ACCENT, GREEN, "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "osD^vP"
WIDTH = 7.2  # inches

_BASE_FONT = "DejaVu Sans"
_SETTINGS: dict[Any, Any] = {
    "font.size": 9.5,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": RAW,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "xtick.color": RAW,
    "ytick.color": RAW,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "figure.constrained_layout.wspace": 0.06,
    "figure.constrained_layout.w_pad": 0.07,
    "figure.constrained_layout.h_pad": 0.06,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "text.color": INK,
    "text.usetex": False,
}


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
    missing, families = {c for c in letters if not base.get_char_index(ord(c))}, [_BASE_FONT]
    for path in _system_fonts() if missing else ():
        try:
            font = FT2Font(path)
            if found := {c for c in missing if font.get_char_index(ord(c))}:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing -= found
        except (OSError, RuntimeError, NotImplementedError):  # bitmap fonts, mostly
            continue
        if not missing:
            break
    return families


@contextmanager
def canvas(
    ax: Axes | None, height: float, rows: int = 1, columns: int = 1, **layout: Any
) -> Iterator[list[Axes]]:
    """Axes in our style: in a new figure, or in the place of `ax`."""
    with matplotlib.rc_context(_SETTINGS):
        if ax is None:
            axes = list(
                Picture((WIDTH, height), layout="constrained")
                .subplots(rows, columns, squeeze=False, **layout)
                .flat
            )
        elif rows * columns == 1:
            axes = [ax]
        else:
            ax.set_axis_off()
            wide, high = 1 / columns, 1 / rows
            axes = [
                ax.inset_axes(
                    (c * wide, (rows - 1 - r) * high, 0.84 * wide, (0.72 if rows > 1 else 1) * high)
                )
                for r in range(rows)
                for c in range(columns)
            ]
        yield axes
        texts = [
            text
            for part in ([axes[0].figure] if ax is None else axes)
            for text in part.findobj(Text)
        ]
        letters = frozenset(c for text in texts for c in text.get_text() if not c.isascii())
        for text in texts if len(families := _families(letters)) > 1 else ():
            text.set_fontfamily(families)


def grid_for(panels: int) -> tuple[int, int]:
    """Rows and columns."""
    columns = 2 if panels == 4 else min(panels, 3)
    return -(-panels // columns), columns


def label_panels(axes: list[Axes], columns: int, names: Sequence[str], x: str, y: str) -> None:
    """Of a grid with a panel for each of `names`."""
    for panel, name in zip(axes, names, strict=False):
        panel.set_title(label(name, 60 // columns), fontsize=9)
        panel.tick_params(labelsize=8)
        few_ticks(panel, 3)
    for i, panel in enumerate(axes):
        panel.set_visible(i < len(names))
        if len(names) - columns <= i < len(names):
            panel.set_xlabel(label(x, 20))
            panel.tick_params(labelbottom=True)
    axes[len(axes) // columns // 2 * columns].set_ylabel(textwrap.fill(label(y, 60), 30))


def headline(axes: list[Axes], own_figure: bool, title: str) -> None:
    if own_figure:
        figure_of(axes).suptitle(title, x=0.01, ha="left", fontsize=10.5)


def figure_of(axes: list[Axes]) -> Figure:
    figure = axes[0].get_figure(root=True)
    assert figure is not None
    return figure


def legend(axes: list[Axes], own_figure: bool, source: int = 0) -> None:
    """Below a figure of our own, where it hides nothing."""
    handles, names = axes[source].get_legend_handles_labels()
    if own_figure:
        figure_of(axes).legend(handles, names, loc="outside lower center", ncols=min(len(names), 4))
    else:
        axes[source].legend(handles, names)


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

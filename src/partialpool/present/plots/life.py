"""The probability plot of a life test: the share failed by each age, where the family is a straight line."""

from collections.abc import Mapping

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from partialpool.analysis.lives.positions import positions_of
from partialpool.analysis.lives.recorded import Lives, are_lives
from partialpool.analysis.question.drawing import order_statistics
from partialpool.analysis.question.held import populations, read_settings
from partialpool.errors import InputError
from partialpool.inference.result import Result
from partialpool.likelihoods.lognormal import Lognormal
from partialpool.numerics.arrays import Floats
from partialpool.present.plots.style import (
    FAINT,
    MARKERS,
    SERIES,
    canvas,
    entitle,
    figure_of,
    label,
    legend,
    plain_log,
    spaced,
)
from partialpool.spec.options import probabilities
from partialpool.spec.syntax import show

_AGES = 24  # along each line
_DOTS = 400  # of each population
_TICKS = np.array([0.01, 0.1, 1, 2, 5, 10, 20, 50, 80, 95, 99, 99.9]) / 100


def _weibull_paper(shares: Floats) -> Floats:
    return np.log(-np.log1p(-shares))


def life(
    result: Result,
    level: float = 0.95,
    at: Mapping[str, object] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """A line for each population that `life()` gives. Read across, its band is that table's interval."""
    result = result.bayesian
    data = result.engine.data
    if not are_lives(result.engine.likelihood):
        raise InputError(
            "A probability plot needs lives fitted with family='weibull', 'lognormal' or 'gamma'. "
            "For curves that reach a threshold, draw curves()."
        )
    wanted = probabilities(level)
    lognormal = isinstance(result.engine.likelihood, Lognormal)

    def height(shares: Floats) -> Floats:
        return (ndtri if lognormal else _weibull_paper)(shares.clip(1e-12, 1 - 1e-12))

    kinds = populations(data, read_settings(data, at))
    positions = [positions_of(data, rows) for _, rows in kinds]
    plotted = np.concatenate([shares for _, shares in positions])
    # The axis always holds B10 and the median, however few units have failed.
    lowest = min(0.01, 0.7 * plotted.min(initial=1))
    highest = max(0.9, 1 - 0.5 * (1 - plotted.max(initial=0)))
    span = []
    with canvas(ax, 4.6) as axes:
        (main,) = axes
        for i, ((name, rows), (failures, shares)) in enumerate(zip(kinds, positions, strict=True)):
            lives = Lives.of(result, rows)
            ends = np.median(lives.age_at(np.array([lowest, highest])), axis=1)
            first, last = np.log(np.sort(np.append(ends, failures))[[0, -1]])
            span += [first - 0.05 * (last - first), last + 0.05 * (last - first)]
            ages = np.exp(first + (last - first) * np.linspace(-0.3, 1.3, _AGES))
            lower, median, upper = height(order_statistics(lives.failed_by(ages), wanted))
            colour = SERIES[i % len(SERIES)]
            marker = MARKERS[(i + i // len(SERIES)) % len(MARKERS)]
            style = "-" if i < len(SERIES) else "--"
            dots = spaced(len(failures), _DOTS)
            main.fill_between(ages, lower, upper, color=colour, alpha=0.16, lw=0)
            main.plot(ages, median, style, color=colour, lw=1.3)
            main.plot(
                failures[dots],
                height(shares[dots]),
                marker,
                color=colour,
                ms=4 if len(plotted) < 200 else 2,
                mew=0,
            )
            key = label(name or "all units", 24 if len(kinds) > 2 else 40)
            shown = marker if len(failures) else ""
            main.plot([], [], style + shown, color=colour, lw=1.3, ms=4, mew=0, label=key)
        limits = np.exp([min(span), max(span)])
        plain_log(main, np.geomspace(*limits))
        main.set_yticks(height(_TICKS), [f"{100 * share:g}%" for share in _TICKS])
        main.yaxis.set_minor_locator(ticker.NullLocator())
        main.grid(color=FAINT, lw=0.6)
        main.set(
            xlim=limits,
            ylim=height(np.array([lowest, highest])),
            xlabel=label(show(result.request.formula.response)),
            ylabel=f"share failed, on {'lognormal' if lognormal else 'Weibull'} paper",
        )
        entitle(main, f"Failures, and the fitted share with its {100 * level:g}% band")
        if kinds[0][0]:
            legend(axes, own_figure=ax is None)
    return figure_of(axes)

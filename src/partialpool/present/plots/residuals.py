"""Pictures of how well a model describes its rows: their scores, and data simulated from the fit."""

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import betaincinv, ndtri

from partialpool.analysis.question.quantity import response_name
from partialpool.analysis.trust.by_row import as_response, normal_scores
from partialpool.analysis.trust.left_out_rows import left_out_rows
from partialpool.analysis.trust.replicates import Replicates, cumulative, replicates
from partialpool.data.reduce.user_rows import user_rows
from partialpool.data.reduced import Reduced
from partialpool.data.user_rows import UserRows
from partialpool.errors import InputError
from partialpool.inference.result import Result
from partialpool.numerics.arrays import Floats
from partialpool.present.plots.style import (
    ACCENT,
    FAINT,
    INK,
    POOLED,
    RAW,
    canvas,
    entitle,
    few_ticks,
    figure_of,
    headline,
    label,
    legend,
    plain_log,
)
from partialpool.spec.options import choice
from partialpool.spec.syntax import Name

_DOTS = 3000
_BINS = 10  # in each of which the scores' quartiles are drawn
_LEAST_BINNED = 15  # rows in a bin
_NAMED_LEVELS = 12
_MOST_NAMES = 20  # where they may stand upright
_MOST_BARS = 30
_CURVES = 40
_WIDE = 50  # Positive values that span more than this factor go on a logarithmic axis.
_QUARTILE = float(ndtri(0.75))


def _of_sample(shown: int, total: int) -> str:
    return "" if shown >= total else f" ({shown:,} of {total:,} rows)"


def _is_wide(values: Floats) -> bool:
    return bool(0 < _WIDE * values.min() < values.max())


def _column(data: Reduced, rows: UserRows, name: str) -> tuple[Floats, list[str] | None]:
    """A predictor's or a factor's value in each row; and its labels, unless it is a number."""
    design = data.design
    columns: dict[str, tuple[Floats, list[str] | None]] = {
        v.text: (values, None) for v, values in rows.variables.items() if isinstance(v, Name)
    }
    for variable, column in design.coding.categorical.items():
        columns[column] = rows.variables[variable], design.levels[column].to_list()
    for factor, codes in zip(data.factors, rows.codes, strict=False):
        columns.setdefault(factor.name, (codes.astype(float), factor.labels.to_list()))
    if not columns:
        raise InputError("This model has no predictors and no groups, so leave x out.")
    return columns[choice("x", name, columns)]


def _quantile_panel(panel: Axes, scores: Floats) -> None:
    """The band holds each of so many ordered normal values with a chance of 95%."""
    count = len(scores)
    ranks = np.arange(1.0, count + 1)
    expected = ndtri((ranks - 0.375) / (count + 0.25))
    low, high = (ndtri(betaincinv(ranks, count + 1 - ranks, p)) for p in (0.025, 0.975))
    panel.fill_between(expected, low, high, color=FAINT, lw=0, label="expected, 95% range")
    panel.plot(expected, expected, color=RAW, lw=0.8)
    panel.plot(expected, np.sort(scores), "o", color=POOLED, ms=2.5, mew=0, label="rows")
    panel.set(xlabel="normal quantile", ylabel="score")
    entitle(panel, "Should follow the line", 9)


def _trend_panel(panel: Axes, x: Floats, scores: Floats, labels: list[str] | None) -> None:
    values, bins = np.unique(x, return_inverse=True)
    if labels is None and len(values) > _BINS:
        count = int(np.clip(len(x) // _LEAST_BINNED, 1, _BINS))
        bins = np.searchsorted(np.quantile(x, np.arange(1, count) / count), x)
    jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(x)) if labels else 0
    alpha = float(np.clip(300 / len(x), 0.25, 0.8))
    panel.plot(x + jitter, scores, "o", color=POOLED, ms=2.5, mew=0, alpha=alpha)
    for height in (-_QUARTILE, 0, _QUARTILE):
        panel.axhline(height, color=INK, lw=0.7, ls=":" if height else "-")
    filled = np.flatnonzero(np.bincount(bins) >= 4)
    if 0 < len(filled) <= _MOST_BARS:
        centres = [np.median(x[bins == b]) for b in filled]
        quartiles = [np.quantile(scores[bins == b], [0.25, 0.5, 0.75]) for b in filled]
        low, median, high = np.transpose(quartiles)
        reach = [median - low, high - median]
        panel.errorbar(centres, median, reach, fmt="o", color=ACCENT, ms=4, lw=1.4)
    if labels:
        named = range(0, len(labels), -(-len(labels) // _MOST_NAMES))
        names = [label(labels[i], 12) for i in named]
        panel.set_xticks(named, names, rotation=90 if sum(map(len, names)) > 24 else 0)
    elif _is_wide(x):
        plain_log(panel, values)
    else:
        few_ticks(panel)
    entitle(panel, "Should stay level, with an even spread", 9)


def residuals(result: Result, x: str | None, ax: Axes | None, rows: object = None) -> Figure:
    """The scores' normal quantile plot, and the scores against `x`, or else against what the other rows predict."""
    data = result.engine.data
    every = user_rows(data, result.request, rows)
    shown = every.sample(_DOTS)
    along, labels = (None, None) if x is None else _column(data, shown, x)
    left_out = left_out_rows(result, shown, only_density=False)
    if along is None:
        # A fitted value leans toward its own row, so even a right model's scores would rise with it.
        along = as_response(result, shown, left_out.predicted)
    scores = normal_scores(result, shown, left_out)
    scored = np.isfinite(scores) & np.isfinite(along)
    if not scored.any():
        raise InputError("No row can be predicted from the others, so there are no scores to draw.")
    scores = scores[scored]
    with canvas(ax, 3.7, 1, 2, sharey=True) as axes:
        _quantile_panel(axes[0], scores)
        _trend_panel(axes[1], along[scored], scores, labels)
        axes[1].set_xlabel(label(x or f"{response_name(data)}, fitted without the row", 44))
        axes[0].plot([], [], "o-", color=ACCENT, ms=4, lw=1.4, label="median and quartiles")
        axes[0].plot([], [], ":", color=INK, lw=0.7, label="expected quartiles")
        title = f"Each row against what the others predict{_of_sample(len(shown), len(every))}"
        headline(axes, title, own_figure=ax is None)
        legend(axes, own_figure=ax is None)
    return figure_of(axes)


def _bars(panel: Axes, sets: Replicates, values: Floats, names: list[str]) -> None:
    """The last bar has its value and all above it."""

    def shares(y: Floats) -> Floats:
        places = np.minimum(np.searchsorted(values, y), len(values) - 1)
        return np.bincount(places, sets.weights, len(values)).astype(float)

    places = np.arange(len(values))
    low, median, high = np.quantile(list(map(shares, sets.simulated)), [0.025, 0.5, 0.975], axis=0)
    panel.bar(places, shares(sets.y), color=FAINT, edgecolor=RAW, lw=0.6, label="real data")
    reach = [median - low, high - median]
    simulated = "simulated data, 95% range"
    panel.errorbar(places, median, reach, fmt="o", color=POOLED, ms=4, lw=1.4, label=simulated)
    named = places[:: -(-len(places) // _NAMED_LEVELS)]
    panel.set_xticks([*named[named < places[-1] - len(places) // 12], places[-1]])
    panel.xaxis.set_major_formatter(lambda place, _: label(names[round(place)], 14))
    panel.set_ylabel("share of rows")


def _curves(panel: Axes, sets: Replicates) -> None:
    for i, y in enumerate(sets.simulated[:_CURVES]):
        name = None if i else "simulated data"
        steps = cumulative(y, sets.weights)
        panel.step(*steps, where="post", color=POOLED, lw=0.6, alpha=0.25, label=name)
    name = "real data" if sets.censored is None else "real data, allowing for censoring"
    values, shares = cumulative(sets.y, sets.weights, sets.censored)
    panel.step(values, shares, where="post", color=INK, lw=1.6, label=name)
    low, high = np.quantile(sets.simulated, [0.002, 0.998], method="nearest")
    ends = np.array([min(low, values[0]), max(high, values[-1])])
    if _is_wide(ends):
        plain_log(panel, ends)
        panel.xaxis.set_major_locator(ticker.LogLocator(numticks=7))
        panel.set_xlim(*ends * [0.9, 1.1])
    elif ends[0] < ends[1]:
        panel.set_xlim(*ends + np.diff(ends) * [-0.02, 0.02])
    panel.set_ylabel("share of rows at or below")


def predictive(result: Result, ax: Axes | None, rows: object = None) -> Figure:
    """The response's distribution, in the real data and in data sets that the fit simulates."""
    data = result.engine.data
    likelihood = data.likelihood
    every = user_rows(data, result.request, rows)
    sets = replicates(result, every)
    highest = max(float(np.quantile(sets.y, 0.98, method="higher")), 1.0)
    with canvas(ax, 3.7) as axes:
        (panel,) = axes
        if levels := list(data.design.coding.levels):
            _bars(panel, sets, likelihood.scores(np.arange(len(levels), dtype=float)), levels)
        elif likelihood.counts and sets.censored is None and highest < _MOST_BARS:
            names = [str(count) for count in range(int(highest) + 1)]
            if max(sets.y.max(), sets.simulated.max()) > highest:
                names[-1] += "+"
            _bars(panel, sets, np.arange(highest + 1), names)
        else:
            _curves(panel, sets)
        panel.set_xlabel(label(response_name(data)))
        panel.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
        sample = _of_sample(len(sets.y), int(every.repeats.sum()))
        entitle(panel, f"Data simulated from the fit should look like the real data{sample}")
        legend(axes, own_figure=ax is None)
    return figure_of(axes)

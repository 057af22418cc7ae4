"""Marginal means along one predictor, with their bands, over the data."""

import math
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from partialpool.analysis.answers.means import Axis, Marginal
from partialpool.analysis.question.held import seen_values
from partialpool.analysis.question.quantity import in_unit
from partialpool.analysis.question.rows import as_given
from partialpool.analysis.question.scale import Transform
from partialpool.data.reduced import Observed, Reduced
from partialpool.errors import InputError, quoted
from partialpool.inference.result import Result
from partialpool.numerics.arrays import Floats, Ints
from partialpool.present.plots.style import (
    MARKERS,
    RAW,
    SERIES,
    canvas,
    entitle,
    few_ticks,
    figure_of,
    label,
    legend,
)
from partialpool.spec.syntax import Name

_POINTS = 1_000  # of the data
_SHOWN = 0.9  # the least share of them that stands at its own height
_GRID = 30  # values along a curve
_QUANTILES = (0.1, 0.5, 0.9)  # of a number, each of which gets a series
_DODGE = 0.5  # of the space between two categories, over which their series are spread
_BINS = 12  # into which rows of zeros and ones are averaged along a number
_WHOSE = {"average": "over all groups", "typical": "in a typical group", "own": "in these groups"}


def _values(axis: Axis) -> Floats:
    return np.array([next(iter(setting.values())) for setting in axis.settings])


def _of_rows(axis: Axis, rows: Observed) -> Floats:
    return rows.variables[next(iter(axis.settings[0]))]


def _nearest(axis: Axis, rows: Observed) -> Ints:
    return np.asarray(np.abs(_of_rows(axis, rows)[:, None] - _values(axis)).argmin(axis=1))


def _responses(data: Reduced, rows: Observed, transform: Transform | None) -> Floats:
    """In the unit of the means. A censored row has only a limit, which is left out."""
    y = in_unit(data.likelihood, rows)
    y = transform.value(y) if transform else y
    return y if rows.censored is None else np.where(rows.censored == 0, y, np.nan)


def _binned(x: Floats, y: Floats, is_category: bool) -> tuple[Floats, Floats]:
    """Single trials show nothing until they are averaged."""
    edges = np.unique(x if is_category else np.quantile(x, np.arange(_BINS) / _BINS))
    _, bins, counts = np.unique(edges.searchsorted(x, "right"), False, True, True)
    return np.bincount(bins, x) / counts, np.bincount(bins, y) / counts


def _clip_far_rows(panel: Axes, x: Floats, y: Floats, highest_mean: float) -> None:
    """A few large counts or amounts would flatten the means, so they are marked at the upper edge."""
    if not len(y):
        return
    top = max(float(np.quantile(y, _SHOWN)), highest_mean)
    span = top - y.min()
    if span > 0 and y.max() - top > span:
        panel.plot(
            x[y > top],
            np.full((y > top).sum(), top + 0.03 * span),
            "^",
            color=RAW,
            ms=3.5,
            label="higher data",
        )
        panel.set_ylim(min(y.min(), panel.dataLim.ymin) - 0.04 * span, top + 0.06 * span)


def _some_values(data: Reduced, name: str) -> list[object]:
    """All of a number's if they are few, and else some round ones."""
    values = seen_values(data, name)
    if len(values) > len(SERIES):
        digits = 1 - math.floor(math.log10(np.ptp(values)))
        values = np.quantile(data.observed.variables[Name(name)], _QUANTILES).round(digits)
    return as_given(data.design, name, values).to_list()


def effect(result: Result, marginal: Marginal, level: float, ax: Axes | None) -> Figure:
    """`marginal` has one column, and at most one `by`."""
    data = result.engine.data
    design = data.design
    (x,) = marginal.columns
    at = dict(marginal.at or {})
    for name in marginal.by:
        if Name(name) in data.variables and name not in (*at, *design.levels):
            at[name] = _some_values(data, name)
    averaged, (*by, along) = replace(marginal, at=at, grid=_GRID).averaged(result.predictive)
    names = by[0].texts if by else [""]
    if len(names) > len(SERIES):
        raise InputError(
            f"{quoted(marginal.by[0])} has {len(names)} values, and a picture can tell {len(SERIES)} apart. "
            "Choose some with at={...}."
        )
    summary = averaged.summaries(level)
    lower, median, upper = (
        summary[end].reshape(len(names), -1) for end in ("lower", "median", "upper")
    )
    is_category = x in design.coding.categorical.values() or len(along.texts) <= 2
    places = np.arange(len(along.texts)) if is_category else _values(along)

    rows = data.observed.sample(_POINTS)
    y = _responses(data, rows, averaged.transform)
    shown = np.isfinite(y)
    for axis in (*by, along):
        if axis.labels.name in design.levels:
            shown &= np.isin(_of_rows(axis, rows), _values(axis))
    series_of_rows = _nearest(by[0], rows) if by else np.zeros(len(y), np.int64)
    row_places = 1.0 * _nearest(along, rows) if is_category else _of_rows(along, rows)
    single_trials = data.likelihood.bounded and np.isin(y[shown], (0, 1)).all()
    rng = np.random.default_rng(0)

    with canvas(ax, 3.8) as axes:
        (panel,) = axes
        for i, name in enumerate(names):
            colour = SERIES[i]
            key = (
                label(f"{marginal.by[0]} = {name}", 30)
                if by
                else f"mean, {100 * level:g}% interval"
            )
            shift = _DODGE * (i - (len(names) - 1) / 2) / len(names) * is_category
            its_rows = shown & (series_of_rows == i)
            points_x, points_y = row_places[its_rows], y[its_rows]
            if single_trials and its_rows.any():
                points_x, points_y = _binned(points_x, points_y, is_category)
            if is_category:
                points_x = (
                    points_x
                    + shift
                    + rng.uniform(-0.5, 0.5, len(points_x)) * _DODGE / 2 / len(names)
                )
            faintness = float(np.clip(5 / (1 + len(points_x)) ** 0.5, 0.15, 0.45))
            panel.plot(
                points_x,
                points_y,
                ".",
                color=colour,
                alpha=faintness,
                ms=9 if single_trials else 5,
                mew=0,
            )
            if is_category:
                arms = [median[i] - lower[i], upper[i] - median[i]]
                style = MARKERS[i]
                panel.errorbar(
                    places + shift,
                    median[i],
                    arms,
                    fmt=style,
                    color=colour,
                    lw=2,
                    mec="white",
                    ms=7,
                    label=key,
                )
            else:
                panel.fill_between(places, lower[i], upper[i], color=colour, alpha=0.2, lw=0)
                panel.plot(places, median[i], color=colour, lw=1.8, label=key)
        if not single_trials:
            _clip_far_rows(panel, row_places[shown], y[shown], upper.max())
        if is_category:
            texts = [label(text, 20) for text in along.texts]
            crowded = sum(map(len, texts)) + 2 * len(texts) > 40
            panel.set_xticks(places, texts, rotation=90 if crowded else 0)
            panel.set_xlim(-0.5, len(places) - 0.5)
        else:
            few_ticks(panel, 5)
        panel.set_xlabel(label(design.axis_name(x)))
        panel.set_ylabel(label(averaged.unit(), 40))
        whose = f" {_WHOSE[marginal.groups]}" if data.factors else ""
        entitle(panel, f"Means{whose}; the dots are data")
        legend(axes, own_figure=ax is None)
    return figure_of(axes)

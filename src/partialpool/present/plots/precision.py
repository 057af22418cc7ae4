"""The funnel plot of studies or hospitals: raw estimates by their precision."""

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import bdtrik, ndtri, pdtrik

from partialpool.analysis.answers.estimates import Estimates
from partialpool.analysis.answers.overview import standardised_rates, term_table
from partialpool.analysis.question.each_row import summarise_rows
from partialpool.analysis.question.held import is_meta_analysis
from partialpool.errors import InputError
from partialpool.inference.result import Result
from partialpool.model.values import Ask, GroupValue
from partialpool.numerics.arrays import Floats
from partialpool.present.plots.groups import axis_names, floats, in_units
from partialpool.present.plots.style import (
    ACCENT,
    FAINT,
    INK,
    POOLED,
    RAW,
    canvas,
    entitle,
    figure_of,
    label,
    legend,
    plain_log,
    showing,
    spaced,
)
from partialpool.spec.syntax import show

_LIMITS = (0.95, "--"), (0.998, ":")
_NAMED = 8  # groups beyond the limits that get a label
_DOTS = 5000


def _count_limit(bounded: bool, chance: Floats | float, size: Floats, centre: float) -> Floats:
    """A quantile of the count, made continuous, for each unit of its size."""
    count = bdtrik(chance, size, centre) if bounded else pdtrik(chance, size * centre)
    return np.asarray(
        np.where((count > 1e-6) | (chance > 0.5), count + 0.5, 0).clip(0, size if bounded else None)
        / size
    )


def _about_one_centre(raw: Floats, errors: Floats, expected: Floats) -> tuple[Floats, float, bool]:
    """The estimates without what the covariates explain, their centre, and whether that changed them."""
    weights = np.nan_to_num(np.where(errors > 0, errors, np.inf) ** -2)
    centre = float(weights @ expected / (weights.sum() + 1e-300))
    return raw - expected + centre, centre, bool(np.ptp(expected) > 1e-6 * abs(centre))


def _asymmetry(result: Result, term: GroupValue | None) -> str:
    """Egger's test takes the studies as independent, so with several factors there is none."""
    data = result.engine.data
    if term is None:
        test = Estimates.of_rows(data).egger()
    elif is_meta_analysis(result.engine) and len(data.factors) == 1 and data.censored is None:
        test = Estimates.of_groups(data, term.factor).egger()
    else:
        test = None
    return f"\nEgger's test of asymmetry: {test.written('t')}" if test else ""


def precision(result: Result, term: GroupValue | None, ax: Axes | None) -> Figure:
    """What the covariates explain is taken out, so that all share one centre.

    Without a `term`, each row is a study and all share one effect.
    """
    data = result.engine.data
    likelihood = result.engine.likelihood
    count_limits = False
    unit = likelihood.size_name
    if term is None:
        estimates = Estimates.of_rows(data)
        labels = "study " + pl.int_range(1, len(estimates.y) + 1, eager=True).cast(pl.String)
        groups, value = "study", label(show(result.request.formula.response), 45)
        amounts = estimates.errors
        expected = summarise_rows(result.predictive, Ask(data.observed.linear), (0.5,))[2]
        raw, centre, adjusted = _about_one_centre(estimates.y, amounts, expected)
    else:
        labels = data.factors[term.factor].labels
        groups, value = axis_names(result, term)
        count_limits = term.quantity == "response" and likelihood.counts and not likelihood.own
        if count_limits:
            raw, amounts, centre = standardised_rates(result, term)
            value = value.partition("\n")[0]
            adjusted = bool(data.variables)
        else:
            table = term_table(result, term, 0.95, "none")
            amounts = (floats(table, "upper") - floats(table, "lower")) / (2 * ndtri(0.975))
            raw, centre, adjusted = _about_one_centre(
                floats(table, "unpooled"), amounts, floats(table, "pooled")
            )
    known = np.flatnonzero(np.isfinite(raw + amounts) & (amounts > 0))
    if not len(known):
        raise InputError("No group's own rows determine its value, so there is nothing to draw.")
    raw = raw[known]
    amounts = amounts[known]
    grid = (
        np.geomspace(0.8 * amounts.min(), 1.25 * amounts.max(), 200)
        if count_limits
        else np.array([0, 1.08 * amounts.max()])
    )

    def limits(level: float, amount: Floats) -> Floats:
        tails = np.array([[1 - level], [1 + level]]) / 2
        if count_limits:
            return _count_limit(likelihood.bounded, tails, amount, centre)
        return np.asarray(centre + ndtri(tails) * amount)

    low, high = limits(_LIMITS[-1][0], grid)
    low, high = (np.interp(amounts, grid, end) for end in (low, high))
    beyond = np.where(
        raw > centre,
        (raw - centre) / (high - centre + 1e-300),
        (centre - raw) / (centre - low + 1e-300),
    )
    farthest = np.argsort(-beyond)
    dots = np.union1d(spaced(len(raw), _DOTS), farthest[:200])

    def placed(amount: Floats, estimate: Floats) -> tuple[Floats, Floats]:
        return (amount, estimate) if count_limits else (estimate, amount)

    with canvas(ax, 4.4) as axes:
        (main,) = axes
        (main.fill_between if count_limits else main.fill_betweenx)(
            grid, *limits(0.95, grid), color=FAINT, alpha=0.5, lw=0
        )
        main.plot(*placed(grid, centre + 0 * grid), color=INK, lw=0.8, label="if all were alike")
        for level, style in _LIMITS:
            for i, end in enumerate(limits(level, grid)):
                main.plot(
                    *placed(grid, end),
                    style,
                    color=RAW,
                    lw=1,
                    label=None if i else f"{100 * level:g}% limits",
                )
        main.scatter(
            *placed(amounts[dots], raw[dots]),
            22 if len(dots) < 200 else 5,
            np.where(beyond[dots] > 1, ACCENT, POOLED),
            lw=0,
            zorder=3,
        )
        for j in (j for j in farthest[: _NAMED if len(raw) < 500 else 1] if beyond[j] > 1):
            x, y = placed(amounts[j], raw[j])
            side = -1 if not count_limits and x < centre else 1
            main.annotate(
                label(labels[int(known[j])], 22),
                (float(x), float(y)),
                (4 * side, 3),
                textcoords="offset points",
                ha="left" if side > 0 else "right",
                fontsize=7.5,
            )
        if adjusted:
            value += ", adjusted"
        if count_limits:
            plain_log(main, np.unique(amounts))
            main.set(xlabel=f"{unit} in each {groups}", ylabel=value)
            main.set_ylim(
                -0.02 * raw.max(),
                1.15 * max(raw.max(), min(np.median(high), 3 * raw.max())) or None,
            )
        else:
            main.set(ylim=grid[::-1], xlabel=value, ylabel="standard error")
        if term is not None:
            in_units(main.yaxis if count_limits else main.xaxis, result, term)
        shown = showing(len(dots), data.rows if term is None else len(labels))
        title = f"Each {groups}'s own estimate, by its precision{shown}"
        entitle(main, title + _asymmetry(result, term))
        legend(axes, own_figure=ax is None)
    return figure_of(axes)

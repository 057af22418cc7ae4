"""Each group's conditional mean as a function of the SD, over that SD's posterior."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from partialpool.analysis.answers.overview import term_table
from partialpool.analysis.question.held import shown_value
from partialpool.errors import InputError
from partialpool.inference.result import Result
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Floats
from partialpool.present.plots.population import fill_density, marginals
from partialpool.present.plots.style import (
    POOLED,
    SERIES,
    canvas,
    entitle,
    figure_of,
    label,
    showing,
    spaced,
)
from partialpool.present.story import value_name


def means_by_sd(result: Result, term: GroupValue, ax: Axes | None) -> Figure:
    """The other hyperparameters follow the SD, at their means given it."""
    if result.engine.model.obstacle:
        raise InputError(
            f"This picture needs the groups integrated out, which can't be done when {result.engine.model.obstacle}."
        )
    result = result.exact
    engine = result.engine
    posterior = result.posterior
    curves = marginals(result)
    factor = engine.data.factors[term.factor]
    sd_name = (
        "sigma_spread"
        if term.quantity == "sigma"
        else f"sd({factor.effects.columns[term.column].name}|{factor.name})"
    )
    name = sd_name if sd_name in engine.classes else "dispersion"
    if name not in curves:
        raise InputError("The SD is known, so there is nothing to vary.")
    cloud = posterior.integral.density.cloud()
    order = np.argsort(engine.value_of(name, posterior.theta(cloud.points)))
    scores = ndtri(
        np.clip(np.cumsum(cloud.weights[order]) - cloud.weights[order] / 2, 1e-9, 1 - 1e-9)
    )
    # A kernel over the SD's normal scores averages the cloud's points at 45 values of the SD.
    kernel = (
        np.exp(-0.5 * ((scores - np.linspace(-2.8, 2.6, 45)[:, None]) / 0.2) ** 2)
        * cloud.weights[order]
    )
    theta = posterior.theta(kernel @ cloud.points[order] / kernel.sum(axis=1, keepdims=True))
    groups = np.argsort(term_table(result, term, 0.95)["median"].to_numpy())[
        spaced(len(factor), 60)
    ]
    x = engine.value_of(name, theta)
    means = engine.given(theta)([shown_value(engine, term, groups)])[0].conditional.moments()[0]
    with canvas(ax, 5, 2, 1, sharex=True, height_ratios=(3, 1)) as axes:
        upper, lower = axes
        named = len(groups) <= 12
        heights = _apart(means[-1], float(np.ptp(means)) / 24)
        for i, (group, line) in enumerate(zip(groups, means.T, strict=True)):
            colour = SERIES[i % len(SERIES)] if named else POOLED
            upper.plot(x, line, color=colour, lw=1.4 if named else 0.6, alpha=1 if named else 0.6)
            if named:
                upper.annotate(
                    label(factor.labels[int(group)], 16),
                    (x[-1], heights[i]),
                    (4, 0),
                    textcoords="offset points",
                    va="center",
                    color=colour,
                    fontsize=8,
                    annotation_clip=False,
                )
        entitle(upper, f"Each group, if the SD were known{showing(len(groups), len(factor))}")
        upper.set(ylabel=label(value_name(result, term), 45))
        fill_density(lower, *curves[name])
        lower.set(
            xlabel=label(name),
            ylabel="posterior",
            yticks=[],
            xlim=(x[0], x[-1]),
            ylim=(0, 1.25 * np.quantile(curves[name][1], 0.95)),
        )
    return figure_of(axes)


def _apart(heights: Floats, gap: float) -> Floats:
    """Heights for labels, moved until none are closer than `gap`."""
    order = np.argsort(heights)
    steps = gap * np.arange(len(heights))
    level = heights[order] - steps
    moved = np.empty(len(heights))
    moved[order] = (
        np.maximum.accumulate(level) + np.minimum.accumulate(level[::-1])[::-1]
    ) / 2 + steps
    return moved

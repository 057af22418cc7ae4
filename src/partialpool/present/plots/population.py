"""Pictures of the hyperparameters, from the continuous density."""

import math
from collections.abc import Container, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d
from scipy.special import betaln, ndtr

from partialpool.errors import InputError
from partialpool.inference.draws import draw_matrix, draw_points
from partialpool.inference.result import Result
from partialpool.inference.tables import population_summary
from partialpool.integrate.grid import Grid
from partialpool.numerics.arrays import Floats
from partialpool.present.plots.density import Mesh, contours, smooth_histogram
from partialpool.present.plots.style import (
    ACCENT,
    INK,
    POOLED,
    RAW,
    canvas,
    entitle,
    few_ticks,
    figure_of,
    grid_for,
    inset,
    label,
    legend,
    wrapped,
)
from partialpool.spec.options import choice
from partialpool.terms.coefficients.own import LEANING
from partialpool.terms.priors.space import Parameter

_SCORES = np.linspace(-2.9, 2.9, 73)


def marginals(result: Result) -> dict[str, tuple[Floats, Floats]]:
    """Each free parameter's values and density: the slope of its CDF between quantiles."""
    densities = {}
    posterior = result.posterior
    quantiles = population_summary(posterior, list(ndtr(_SCORES)))[2:].T
    bandwidth = 4 if posterior.accuracy.draws else 2 if posterior.accuracy.ess else 0.5
    for parameter, values in zip(result.engine.parameters, quantiles, strict=True):
        if parameter.known is None and np.isfinite(values).all() and values[-1] > values[0]:
            slope = np.maximum(
                np.gradient(values, _SCORES, edge_order=2), 1e-6 * np.diff(values).min() + 1e-300
            )
            density = np.exp(-(_SCORES**2) / 2) / (math.sqrt(2 * math.pi) * slope)
            unsmoothed = np.log(density) + _SCORES**2 / 2 * (parameter.group == "coef")
            densities[parameter.name] = (
                values,
                density
                * np.exp(gaussian_filter1d(unsmoothed, bandwidth, mode="nearest") - unsmoothed),
            )
    if not densities:
        raise InputError("Every parameter is known, so there is no posterior to draw.")
    return densities


def _prior(result: Result, parameter: Parameter, x: Floats) -> Floats | None:
    prior = parameter.prior
    if prior is None or prior.kind == "flat" or parameter.remark not in ("", LEANING):
        return None
    if prior.kind != "lkj":
        return np.exp(prior.log_density(x))
    block = next(
        b for b in result.engine.space.blocks if any(p.name == parameter.name for p in b.parameters)
    )
    # Under LKJ one correlation is Beta(shape, shape), stretched over (-1, 1).
    shape = prior.arguments[0] - 1 + math.isqrt(block.width) / 2
    return np.asarray(
        np.exp((shape - 1) * np.log1p(-np.minimum(x * x, 1 - 1e-12)) - betaln(0.5, shape))
    )


def fill_density(ax: Axes, x: Floats, density: Floats, sideways: bool = False) -> None:
    (ax.fill_betweenx if sideways else ax.fill_between)(x, density, color=POOLED, alpha=0.18, lw=0)
    ax.plot(*((density, x) if sideways else (x, density)), color=POOLED, lw=1.5, label="posterior")


def hyperparameters(result: Result, names: Sequence[str] | None, ax: Axes | None) -> Figure:
    estimates = result.population(0.5, "partial") if result.posterior.plugin else None
    method = result.request.method
    result = result.bayesian
    curves = marginals(result)
    by_name = {p.name: p for p in result.engine.parameters}
    chosen = (
        [by_name[choice("parameter", name, curves)] for name in names]
        if names
        else _free(result, curves)[:12]
    )
    rows, columns = grid_for(len(chosen))
    with canvas(ax, 0.7 + 1.9 * rows, rows, columns) as axes:
        for panel, parameter in zip(axes, chosen, strict=False):
            x, density = curves[parameter.name]
            fill_density(panel, x, density)
            across = np.linspace(x[0], x[-1], 200)
            prior = _prior(result, parameter, across)
            panel.plot(
                across,
                np.nan * across if prior is None else prior,
                color=INK,
                lw=1.1,
                ls="--",
                label="prior",
            )
            if estimates is not None:
                estimate = estimates.filter(parameter=parameter.name)["median"].item()
                panel.axvline(estimate, color=ACCENT, lw=1.3, label=f"{method} estimate")
            if prior is None and parameter.prior:
                remark = (
                    "prior: flat"
                    if parameter.prior.kind == "flat"
                    else "prior: on centred\npredictors"
                )
                panel.text(
                    1,
                    1,
                    remark,
                    transform=panel.transAxes,
                    ha="right",
                    va="top",
                    color=RAW,
                    fontsize=7.5,
                )
            panel.set(yticks=[], ylim=(0, 1.3 * np.quantile(density, 0.95)))
            entitle(panel, wrapped(label(parameter.name, 54), 28), 9.5)
            panel.spines["left"].set_visible(False)
            few_ticks(panel, 3 if columns == 3 else 5)
        for panel in axes[len(chosen) :]:
            panel.set_visible(False)
        legend(axes, own_figure=ax is None)
    return figure_of(axes)


def _joint_mesh(result: Result, names: Sequence[str], box: Sequence[Sequence[float]]) -> Mesh:
    engine = result.engine
    posterior = result.posterior
    density = posterior.integral.density
    reported = [p.name for p in engine.reported]
    if not set(names) <= set(reported):
        rows = [[p.name for p in engine.parameters].index(name) for name in names]
        count = posterior.accuracy.draws or int(np.clip(3 / engine.effort.node, 2_000, 200_000))
        x, y = draw_matrix(result, draw_points(result, count, 0), [], 0)[rows]
        return smooth_histogram(x, y, box)
    rows = [reported.index(name) for name in names]
    if isinstance(density, Grid) and len(density.axes) == 2:
        # This is exact: each cell's mass over its area.
        points, mass = density.cells
        x, y = engine.report(posterior.theta(points))[rows].reshape(2, *mass.shape)
        x0, x1 = np.gradient(x)
        y0, y1 = np.gradient(y)
        return Mesh(
            x, y, np.where(mass > 1e-12, mass / (np.abs(x0 * y1 - x1 * y0) + 1e-300), 0), mass
        )
    cloud = density.cloud()
    x, y = engine.report(posterior.theta(cloud.points))[rows]
    return smooth_histogram(x, y, box, cloud.weights)


def _in_view(x: Floats, density: Floats) -> tuple[float, float]:
    """A heavy tail would leave the bulk in a corner, and contours need room where the density fades."""
    high = min(x[-1], x[len(x) // 2] + 4 * (x[len(x) * 2 // 3] - x[len(x) // 3]))
    low = x[0]
    if density[0] < 0.1 * density.max():
        low -= x[len(x) // 8] - x[0]
    return low, high


def _free(result: Result, curves: Container[str]) -> list[Parameter]:
    """The parameters that have a prior and a curve, with the coefficients last."""
    free = [p for p in result.engine.parameters if p.name in curves and p.prior]
    return sorted(free, key=lambda p: p.group == "coef")


def joint(result: Result, first: str | None, second: str | None, ax: Axes | None) -> Figure:
    curves = marginals(result)
    rest = [p.name for p in _free(result, curves) if p.name not in (first, second)]
    if len(rest) < (first is None) + (second is None) or (first and first == second):
        raise InputError("A joint density needs two different parameters that are not known.")
    names = [choice("parameter", name or rest.pop(0), curves) for name in (second, first)][::-1]
    box = [_in_view(*curves[name]) for name in names]
    with canvas(ax, 5.4) as axes:
        (frame,) = axes
        frame.set_axis_off()
        main = inset(frame, (0.02, 0.02, 0.81, 0.78))
        top = inset(frame, (0.02, 0.82, 0.81, 0.17), sharex=main)
        side = inset(frame, (0.85, 0.02, 0.14, 0.78), sharey=main)
        with np.errstate(all="ignore"):
            contours(main, _joint_mesh(result, names, box))
        fill_density(top, *curves[names[0]])
        fill_density(side, *curves[names[1]], sideways=True)
        top.set_axis_off()
        side.set_axis_off()
        main.set(xlim=box[0], ylim=box[1], xlabel=label(names[0]), ylabel=label(names[1]))
        few_ticks(main, 6)
        entitle(frame, "Joint posterior; the contours hold 20, 40, 60, 80 and 95%")
    return figure_of(axes)

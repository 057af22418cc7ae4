"""One or two dimensions: the trapezoid rule on stretched axes, widened and halved as needed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from partialpool.integrate.modes import Mode
from partialpool.integrate.target import (
    CHECKED,
    FARTHEST,
    Function,
    Integral,
    Nodes,
    Target,
    in_sds,
    mean_and_sd,
    weighted_quantiles,
)
from partialpool.numerics import costs
from partialpool.numerics.arrays import Bools, Floats, normalised
from partialpool.numerics.cubics import interpolate

_LINEAR = 3.0  # SDs from a mode at which the spacing starts to grow
_FIRST_STEP = 0.5
_GOLDEN = (math.sqrt(5) - 1) / 2
# Halving the step divides a smooth result's error by 16 or more, and that of a step by 2 or more.
_SMOOTH_GAIN, _ROUGH_GAIN = 6.0, 1.5
_MAX_POINTS = 400_000
_MAX_CELLS = 2_000_000
_FLOOR = 32.0  # log density below the top at which interpolation stops following it


@dataclass(frozen=True)
class Axis:
    """Nodes equally spaced in t(u), which rises by one for each SD near a mode."""

    centres: Floats
    scales: Floats
    t: Floats

    @property
    def step(self) -> float:
        return float(self.t[1] - self.t[0])

    def stretch(self, u: Floats) -> Floats:
        return np.asarray(
            np.sum(_LINEAR * np.arcsinh((u[:, None] - self.centres) / (_LINEAR * self.scales)), 1)
        )

    def position(self, t: Floats) -> Floats:
        each = t[:, None] / (_LINEAR * len(self.centres))
        bounds = self.centres + _LINEAR * self.scales * np.sinh(each)
        low, high = bounds.min(axis=1), bounds.max(axis=1)
        for _ in range(60 * (len(self.centres) > 1)):
            middle = (low + high) / 2
            above = self.stretch(middle) > t
            low, high = np.where(above, low, middle), np.where(above, middle, high)
        return np.asarray((low + high) / 2)

    @cached_property
    def u(self) -> Floats:
        return self.position(self.t)

    @cached_property
    def log_width(self) -> Floats:
        return np.asarray(np.log(self.step / self.derivative(self.u)))

    def derivative(self, u: Floats) -> Floats:
        return np.asarray(
            np.sum(1 / np.hypot(self.scales, (u[:, None] - self.centres) / _LINEAR), 1)
        )

    def cells(self, split: int) -> Floats:
        """The midpoints in t, after splitting each step."""
        return np.asarray(
            self.t[0] + (np.arange((len(self.t) - 1) * split) + 0.5) * (self.step / split)
        )


def _mesh(coordinates: Sequence[Floats]) -> Floats:
    return np.stack(np.meshgrid(*coordinates, indexing="ij"), axis=-1).reshape(-1, len(coordinates))


@dataclass(frozen=True)
class Grid:
    axes: tuple[Axis, ...]
    values: Floats  # the log density, one array axis for each of `axes`
    tolerance: float

    @cached_property
    def points(self) -> Floats:
        return _mesh([axis.u for axis in self.axes])

    @cached_property
    def log_mass(self) -> Floats:
        return np.asarray(self.values + sum(np.ix_(*(axis.log_width for axis in self.axes))))

    @cached_property
    def weights(self) -> Floats:
        return normalised(self.log_mass)[0]

    def with_axis(self, target: Target, a: int, t: Floats, old: slice) -> "Grid":
        """The grid with new nodes on one axis; those that it has are t[old]."""
        axes = [*self.axes[:a], replace(self.axes[a], t=t), *self.axes[a + 1 :]]
        fresh = np.ones(len(t), dtype=bool)
        fresh[old] = False
        coordinates = [axis.u[fresh] if i == a else axis.u for i, axis in enumerate(axes)]
        found = target.evaluate(_mesh(coordinates)).reshape([len(c) for c in coordinates])
        values = np.empty([len(axis.t) for axis in axes])
        values.swapaxes(0, a)[old] = self.values.swapaxes(0, a)
        values.swapaxes(0, a)[fresh] = found.swapaxes(0, a)
        return Grid(tuple(axes), values, self.tolerance)

    def split(self, axis: Axis) -> int:
        """Fine enough that a density held constant over a cell costs little of the tolerance."""
        most = _MAX_CELLS ** (1 / len(self.axes)) / len(axis.t)
        return max(1, int(min(max(4, math.ceil(axis.step / math.sqrt(self.tolerance / 4))), most)))

    @cached_property
    def cells(self) -> tuple[Floats, Floats]:
        """Points and masses of the fine cells, shaped as the grid."""
        fine = np.maximum(self.log_mass - self.log_mass.max(), -_FLOOR)
        for a, axis in enumerate(self.axes):
            fine = interpolate(fine.swapaxes(a, -1), self.split(axis)).swapaxes(a, -1)
        points = _mesh([axis.position(axis.cells(self.split(axis))) for axis in self.axes])
        return points, normalised(fine)[0]

    def cloud(self) -> Nodes:
        points, mass = self.cells
        kept = mass.ravel() > 1e-12
        return Nodes(points[kept], mass.ravel()[kept])

    def summarise(self, function: Function, probabilities: Sequence[float]) -> Floats:
        points, mass = self.cells
        kept = mass > 1e-12
        quantiles = []
        for values in function(points).reshape(-1, *mass.shape):
            with np.errstate(over="ignore", invalid="ignore"):
                gradient = [np.gradient(values, axis=a)[kept] for a in range(mass.ndim)]
                widths = np.sqrt(np.sum(np.square(gradient), axis=0))
            quantiles.append(_spread_quantiles(values[kept], widths, mass[kept], probabilities))
        alive = self.weights.ravel() > 0
        moments = mean_and_sd(function(self.points[alive]), self.weights.ravel()[alive])
        return np.hstack([moments, np.reshape(quantiles, (-1, len(probabilities)))])

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        mass = self.cells[1]
        cells = np.unravel_index(rng.choice(mass.size, count, p=mass.ravel()), mass.shape)
        return np.column_stack(
            [
                axis.position(axis.t[0] + (cell + rng.random(count)) * axis.step / self.split(axis))
                for axis, cell in zip(self.axes, cells, strict=True)
            ]
        )


def _spread_quantiles(
    values: Floats, widths: Floats, mass: Floats, probabilities: Sequence[float]
) -> list[float]:
    """Quantiles when each cell's mass is spread evenly over its range of values."""
    quantiles = []
    starts, ends = values - widths / 2, values + widths / 2
    least = weighted_quantiles(starts - widths / 2, mass, np.array(probabilities))
    most = weighted_quantiles(ends + widths / 2, mass, np.array(probabilities))
    for p, low, high in zip(probabilities, least, most, strict=True):
        near = (ends > low) & (starts < high) & (widths > 0)
        trials = np.linspace(low, high, 33)
        shares = np.clip((trials[:, None] - starts[near]) / widths[near], 0, 1)
        cdf = mass[~near & (starts <= low)].sum() + shares @ mass[near]
        quantiles.append(float(np.interp(p, cdf, trials)))
    return quantiles


def _relevance(target: Target, grid: Grid, mode: Mode) -> Floats:
    """The log of each node's share in the mass or in a wanted moment, whichever is larger."""
    with np.errstate(all="ignore"):
        points = np.concatenate([[mode.point], mode.point + mode.root.T, grid.points])
        values = np.vstack([target.report(points), target.watch(points)])
        moments = np.append(target.moments, np.full(len(values) - len(target.moments), 2))
        distance = np.abs(values[:, 1:] - values[:, :1])
        d = len(mode.point)
        sds = distance[:, d:] / distance[:, :d].max(axis=1, keepdims=True)
        tilt = moments[:, None] * np.log(np.clip(np.nan_to_num(sds) / 3, 1, 1e100))
    log_mass = grid.log_mass - grid.log_mass.max()
    return np.asarray(log_mass + tilt.max(axis=0, initial=0).reshape(log_mass.shape))


def _widen(target: Target, grid: Grid, mode: Mode, drop: float) -> tuple[Grid, Floats, float]:
    """Extends the axes until their ends are negligible. Also gives what is left at an end."""
    while True:
        relevance, before, left = _relevance(target, grid, mode), grid, 0.0
        for a, axis in enumerate(before.axes):
            farthest = FARTHEST if target.logarithmic[a] or target.logistic[a] else 1e12
            ends = np.array([relevance.take(end, axis=a).max() for end in (0, -1)])
            room = np.abs(axis.u[[0, -1]] - mode.point[a]) < farthest
            left = max(left, 10 * math.exp(min(ends[~room].max(initial=-np.inf), 0)))
            below, above = ((ends > -drop) & room) * round(2 / axis.step)
            if below or above:
                t = axis.t[0] + axis.step * np.arange(-below, len(axis.t) + above)
                grid = grid.with_axis(target, a, t, slice(below, below + len(axis.t)))
        if grid is before:
            return grid, relevance, left


def _marginal_quantiles(axis: Axis, mass: Floats) -> Floats:
    fine = np.exp(interpolate(np.log(np.maximum(mass / mass.max(), math.exp(-_FLOOR))), 16))
    cdf = np.concatenate([[0], np.cumsum(fine)])
    edges = axis.t[0] + np.arange(len(cdf)) * (axis.step / 16)
    return axis.position(np.interp(CHECKED * cdf[-1], cdf, edges))


def _nodes(target: Target, grid: Grid, kept: Bools) -> Nodes:
    """The nodes that matter. Beside a scale, each row of a location axis is shifted differently.

    Near a scale of zero, integrands are steps in the location; aligned rows would all err alike.
    """
    points, log_mass = grid.points[kept.ravel()], grid.log_mass[kept]
    linear = np.flatnonzero(~target.logarithmic & ~target.logistic)
    if kept.ndim == 2 and len(linear) == 1 and target.cost < costs.CHEAP:
        places, axis, other = np.nonzero(kept), grid.axes[linear[0]], 1 - linear[0]
        shifts = 2 * axis.step * (places[other] * _GOLDEN % 1 - 0.5)
        points[:, linear[0]] = axis.position(axis.t[places[linear[0]]] + shifts)
        log_mass = target.evaluate(points) + grid.axes[other].log_width[places[other]]
        log_mass -= np.log(axis.derivative(points[:, linear[0]]))
    return Nodes(points, normalised(log_mass)[0])


def _errors(target: Target, grid: Grid, nodes: Nodes, kept: Bools) -> Floats:
    """For each axis, from how far any result moves when every other node on it is left out."""
    influence = target.influence(nodes)
    values = target.report(nodes.points)
    moments = mean_and_sd(values, nodes.weights)
    rough = np.reshape([weighted_quantiles(v, nodes.weights, CHECKED) for v in values], (-1, 5))
    exists = target.moments[:, None] > [0, 1]
    top = nodes.points[nodes.weights.argmax()]

    def quantiles(grid_axes: Sequence[Axis], weights: Floats) -> list[Floats]:
        lines = np.tile(top, (len(top), len(CHECKED), 1))
        for a, axis in enumerate(grid_axes):
            lines[a, :, a] = _marginal_quantiles(
                axis, weights.swapaxes(0, a).reshape(len(axis.t), -1).sum(1)
            )
        return [target.report(line) for line in lines]

    fine = [np.sort(q, axis=1) for q in quantiles(grid.axes, grid.weights)]
    errors = []
    for a, axis in enumerate(grid.axes):
        even = (np.indices(kept.shape)[a] % 2 == 0)[kept]
        share = nodes.weights[even].sum()
        if share == 0:
            errors.append(np.inf)
            continue
        weights = nodes.weights * even / share
        axes = [*grid.axes[:a], replace(axis, t=axis.t[::2]), *grid.axes[a + 1 :]]
        coarse = quantiles(axes, grid.weights.swapaxes(0, a)[::2].swapaxes(0, a))
        moved = np.where(exists, mean_and_sd(values, weights) - moments, 0)
        changes = [
            np.abs(influence @ (weights - nodes.weights)) / _ROUGH_GAIN,
            in_sds(moved, rough, target.floors) / _SMOOTH_GAIN,
            *(
                in_sds(np.sort(c, axis=1) - f, f, target.floors) / _SMOOTH_GAIN
                for c, f in zip(coarse, fine, strict=True)
            ),
        ]
        cell = (axis.step / grid.split(axis)) ** 2 / 4
        errors.append(
            cell + max(abs(2 * share - 1) / _ROUGH_GAIN, *(c.max(initial=0) for c in changes))
        )
    return np.nan_to_num(errors, nan=np.inf)


def _first_axis(target: Target, modes: list[Mode], a: int) -> Axis:
    scales = np.array(
        [
            min(np.linalg.norm(m.root[a]), 1.6 / np.linalg.norm(np.linalg.inv(m.root)[:, a]))
            for m in modes
        ]
    )
    if target.logarithmic[a] or target.logistic[a]:
        scales = np.minimum(scales, 0.6)
    centres = np.array([mode.point[a] for mode in modes])
    axis = Axis(centres, scales, np.zeros(2))
    reach = 20 if target.cost < costs.TRIVIAL and target.dimension == 1 else 5.5
    ends = axis.stretch(np.array([min(centres - reach * scales), max(centres + reach * scales)]))
    return replace(axis, t=np.arange(math.floor(ends[0]), math.ceil(ends[1]) + 0.1, _FIRST_STEP))


def integrate_on_grid(target: Target, modes: list[Mode], tolerance: float) -> Integral:
    axes = tuple(_first_axis(target, modes, a) for a in range(len(modes[0].point)))
    values = target.evaluate(_mesh([axis.u for axis in axes]))
    grid = Grid(axes, values.reshape([len(axis.t) for axis in axes]), tolerance)
    drop = 7 - math.log(tolerance)
    while True:
        grid, relevance, left = _widen(target, grid, modes[0], drop)
        kept = relevance > -drop - 1
        nodes, log_value = _nodes(target, grid, kept), normalised(grid.log_mass)[1]
        with np.errstate(all="ignore"):
            errors = _errors(target, grid, nodes, kept)
        size = grid.values.size
        if errors.sum() <= tolerance or size > min(_MAX_POINTS, costs.GRID / target.cost) / 2:
            error = float(errors.sum() + left + math.exp(3 - drop))
            return Integral("quadrature", nodes, grid, log_value, error, error, size)
        for a in np.flatnonzero(errors >= max(errors.max() / 4, tolerance / len(errors))):
            t = grid.axes[a].t
            halved = np.linspace(t[0], t[-1], 2 * len(t) - 1)
            grid = grid.with_axis(target, int(a), halved, slice(None, None, 2))

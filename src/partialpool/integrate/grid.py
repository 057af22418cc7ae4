"""One or two dimensions: the trapezoid rule on stretched axes, widened and halved as needed.

Each axis has nodes at equal steps of a stretched coordinate t(u). Means and SDs come from the
nodes. Quantiles and draws come from finer *cells*, on which the log density is interpolated.
"""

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

# The spacing starts to grow this many SDs from a mode, so few nodes cover a long tail.
_LINEAR = 3.0
_FIRST_STEP = 0.5
# The first grid spans this many SDs to either side, or many more where points cost next to nothing.
_FIRST_REACH = 5.5
_CHEAP_REACH = 20
# An axis's unit is at most this many conditional SDs, lest the nodes step over a narrow ridge.
_RIDGE_SDS = 1.6
# On a log or logit axis the results curve even where the density is wide, so its unit is at most this.
_LARGEST_BENT_SCALE = 0.6
_EXTENSION = 2  # An end that still matters moves out by this much in t.
_FARTHEST_LINEAR = 1e12  # This is FARTHEST for an axis that is neither a log nor a logit.
# The tail beyond an end that can't move counts as this many times the end's node.
_CUT_OFF_TAIL = 10
_GOLDEN = (math.sqrt(5) - 1) / 2  # Multiples of this spread most evenly modulo 1.
# Halving the step divides a smooth result's error by 16 or more, and that of a step by 2 or more.
# The change from halving it is divided by these more cautious gains, to estimate what is left.
_SMOOTH_GAIN = 6.0
_ROUGH_GAIN = 1.5
_MAX_POINTS = 400_000
_MAX_CELLS = 2_000_000
# Interpolation floors the log density this far below its peak, as a cubic overshoots beside a steep fall.
_FLOOR = 32.0
_EMPTY = 1e-12  # A cell with less than this share of the mass is left out.
_BISECTIONS = 60  # This many halvings exhaust a float's digits.


@dataclass(frozen=True)
class Axis:
    """Nodes equally spaced in t(u), which rises by one for each SD near a mode:

    t(u) = sum over the modes of _LINEAR asinh((u - centre) / (_LINEAR scale))
    """

    centres: Floats  # one for each mode
    scales: Floats
    t: Floats

    @property
    def step(self) -> float:
        return float(self.t[1] - self.t[0])

    def stretch(self, u: Floats) -> Floats:
        """From u to t."""
        by_mode = _LINEAR * np.arcsinh((u[:, None] - self.centres) / (_LINEAR * self.scales))
        return np.asarray(by_mode.sum(axis=1))

    def position(self, t: Floats) -> Floats:
        """From t to u: in closed form for one mode, and otherwise by bisection."""
        # The answer lies between the places where each mode's term is an equal share of t.
        share = t[:, None] / (_LINEAR * len(self.centres))
        bounds = self.centres + _LINEAR * self.scales * np.sinh(share)
        low = bounds.min(axis=1)
        high = bounds.max(axis=1)
        if len(self.centres) > 1:
            for _ in range(_BISECTIONS):
                middle = (low + high) / 2
                above = self.stretch(middle) > t
                low = np.where(above, low, middle)
                high = np.where(above, middle, high)
        return np.asarray((low + high) / 2)

    @cached_property
    def u(self) -> Floats:
        return self.position(self.t)

    @cached_property
    def log_width(self) -> Floats:
        return np.asarray(np.log(self.step / self.derivative(self.u)))

    def derivative(self, u: Floats) -> Floats:
        """dt / du"""
        by_mode = 1 / np.hypot(self.scales, (u[:, None] - self.centres) / _LINEAR)
        return np.asarray(by_mode.sum(axis=1))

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
        """The grid with the nodes `t` on axis `a`, of which it already has t[old]."""
        axes = [*self.axes[:a], replace(self.axes[a], t=t), *self.axes[a + 1 :]]
        is_new = np.ones(len(t), dtype=bool)
        is_new[old] = False
        coordinates = [axis.u[is_new] if i == a else axis.u for i, axis in enumerate(axes)]
        new_values = target.evaluate(_mesh(coordinates)).reshape([len(c) for c in coordinates])
        values = np.empty([len(axis.t) for axis in axes])
        values.swapaxes(0, a)[old] = self.values.swapaxes(0, a)
        values.swapaxes(0, a)[is_new] = new_values.swapaxes(0, a)
        return Grid(tuple(axes), values, self.tolerance)

    def split(self, axis: Axis) -> int:
        """Cells to a step: enough that a density constant on each costs little of the tolerance."""
        wanted = max(4, math.ceil(axis.step / math.sqrt(self.tolerance / 4)))
        affordable = _MAX_CELLS ** (1 / len(self.axes)) / len(axis.t)
        return max(1, int(min(wanted, affordable)))

    @cached_property
    def cells(self) -> tuple[Floats, Floats]:
        """The cells' midpoints (n, d), and their masses with one array axis for each of `axes`."""
        fine = np.maximum(self.log_mass - self.log_mass.max(), -_FLOOR)
        for a, axis in enumerate(self.axes):
            fine = interpolate(fine.swapaxes(a, -1), self.split(axis)).swapaxes(a, -1)
        points = _mesh([axis.position(axis.cells(self.split(axis))) for axis in self.axes])
        return points, normalised(fine)[0]

    def cloud(self) -> Nodes:
        points, mass = self.cells
        kept = mass.ravel() > _EMPTY
        return Nodes(points[kept], mass.ravel()[kept])

    def marginal(self, a: int) -> "Grid":
        """The density of one axis, with the other summed out."""
        axis = self.axes[a]
        mass = self.weights.swapaxes(0, a).reshape(len(axis.t), -1).sum(axis=1)
        return Grid((axis,), np.log(mass + 1e-300) - axis.log_width, self.tolerance)

    def _quantiles(self, values: Floats, probabilities: Sequence[float]) -> Floats:
        """(r, P), from the values (r, n) in all the cells."""
        mass = self.cells[1]
        kept = mass > _EMPTY
        quantiles = []
        for in_cells in values.reshape(-1, *mass.shape):
            with np.errstate(over="ignore", invalid="ignore"):
                gradient = [np.gradient(in_cells, axis=a)[kept] for a in range(mass.ndim)]
                widths = np.sqrt(np.sum(np.square(gradient), axis=0))
            quantiles.append(_spread_quantiles(in_cells[kept], widths, mass[kept], probabilities))
        return np.reshape(quantiles, (-1, len(probabilities)))

    def summarise(self, function: Function, probabilities: Sequence[float]) -> Floats:
        """A quantity that depends on one axis needs only that axis's cells, which are far fewer."""
        with np.errstate(all="ignore"):
            values = function(self.points)
        weights = self.weights.ravel()
        moments = mean_and_sd(values[:, weights > 0], weights[weights > 0])
        by_node = values.reshape(-1, *self.values.shape)
        quantiles = np.empty((len(values), len(probabilities)))
        is_left = np.ones(len(values), dtype=bool)
        for a, axis in enumerate(self.axes):
            others = len(weights) // len(axis.t)
            by_line = by_node.swapaxes(1, a + 1).reshape(len(values), len(axis.t), others)
            on_axis = is_left & (by_line == by_line[..., :1]).all(axis=(1, 2))
            if on_axis.any():
                marginal = self.marginal(a)
                places = marginal.cells[0][:, 0]
                line = np.tile(self.points[weights.argmax()], (len(places), 1))
                line[:, a] = places
                quantiles[on_axis] = marginal._quantiles(function(line)[on_axis], probabilities)
                is_left &= ~on_axis
        if is_left.any():
            quantiles[is_left] = self._quantiles(function(self.cells[0])[is_left], probabilities)
        return np.hstack([moments, quantiles])

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        mass = self.cells[1]
        cells = np.unravel_index(rng.choice(mass.size, count, p=mass.ravel()), mass.shape)
        coordinates = []
        for axis, cell in zip(self.axes, cells, strict=True):
            t = axis.t[0] + (cell + rng.random(count)) * axis.step / self.split(axis)
            coordinates.append(axis.position(t))
        return np.column_stack(coordinates)


def _spread_quantiles(
    values: Floats, widths: Floats, mass: Floats, probabilities: Sequence[float]
) -> list[float]:
    """Quantiles when each cell's mass is spread evenly over its range of values."""
    starts = values - widths / 2
    ends = values + widths / 2
    # Moving all the cells down, or up, by their widths brackets each quantile.
    lows = weighted_quantiles(starts - widths / 2, mass, np.array(probabilities))
    highs = weighted_quantiles(ends + widths / 2, mass, np.array(probabilities))
    quantiles = []
    for p, low, high in zip(probabilities, lows, highs, strict=True):
        overlaps = (ends > low) & (starts < high) & (widths > 0)
        trials = np.linspace(low, high, 33)
        shares_below = np.clip((trials[:, None] - starts[overlaps]) / widths[overlaps], 0, 1)
        cdf = mass[~overlaps & (starts <= low)].sum() + shares_below @ mass[overlaps]
        quantiles.append(float(np.interp(p, cdf, trials)))
    return quantiles


def _relevance(target: Target, grid: Grid, mode: Mode) -> Floats:
    """The log of each node's share in the mass or in a wanted moment, whichever is larger.

    A node that lies z > 3 SDs out in some quantity counts (z / 3)^k times in its k-th moment.
    """
    d = len(mode.point)
    with np.errstate(all="ignore"):
        # The d points that are one SD from the mode give each quantity's own SD, roughly.
        points = np.concatenate([[mode.point], mode.point + mode.root.T, grid.points])
        values = np.vstack([target.report(points), target.watch(points)])
        orders = np.append(target.moments, np.full(len(values) - len(target.moments), 2))
        distance = np.abs(values[:, 1:] - values[:, :1])
        z = distance[:, d:] / distance[:, :d].max(axis=1, keepdims=True)
        log_factor = orders[:, None] * np.log(np.clip(np.nan_to_num(z) / 3, 1, 1e100))
    log_mass = grid.log_mass - grid.log_mass.max()
    return np.asarray(log_mass + log_factor.max(axis=0, initial=0).reshape(log_mass.shape))


def _widen(target: Target, grid: Grid, mode: Mode, drop: float) -> tuple[Grid, Floats, float]:
    """Extends the axes until the relevance at their ends is below -`drop`.

    Also gives each node's relevance, and the error from any end that may be extended no farther.
    """
    while True:
        relevance = _relevance(target, grid, mode)
        before = grid
        end_error = 0.0
        for a, axis in enumerate(before.axes):
            farthest = FARTHEST if target.bent[a] else _FARTHEST_LINEAR
            at_ends = np.array([relevance.take(end, axis=a).max() for end in (0, -1)])
            has_room = np.abs(axis.u[[0, -1]] - mode.point[a]) < farthest
            cut_off = at_ends[~has_room].max(initial=-np.inf)
            end_error = max(end_error, _CUT_OFF_TAIL * math.exp(min(cut_off, 0)))
            below, above = np.where((at_ends > -drop) & has_room, round(_EXTENSION / axis.step), 0)
            if below or above:
                t = axis.t[0] + axis.step * np.arange(-below, len(axis.t) + above)
                grid = grid.with_axis(target, a, t, old=slice(below, below + len(axis.t)))
        if grid is before:
            return grid, relevance, end_error


def _marginal_quantiles(axis: Axis, mass: Floats) -> Floats:
    """The CHECKED quantiles of u, from the mass at each of the axis's nodes."""
    split = 16
    log_mass = np.log(np.maximum(mass / mass.max(), math.exp(-_FLOOR)))
    cdf = np.concatenate([[0], np.cumsum(np.exp(interpolate(log_mass, split)))])
    edges = axis.t[0] + np.arange(len(cdf)) * (axis.step / split)
    return axis.position(np.interp(CHECKED * cdf[-1], cdf, edges))


def _nodes(target: Target, grid: Grid, kept: Bools) -> Nodes:
    """The nodes that matter. Beside a scale, each row of a location axis is shifted differently.

    Near a scale of zero, integrands are steps in the location; aligned rows would all err alike.
    """
    points = grid.points[kept.ravel()]
    log_mass = grid.log_mass[kept]
    locations = np.flatnonzero(~target.bent)
    if kept.ndim == 2 and len(locations) == 1 and target.cost < costs.CHEAP:
        location = locations[0]
        scale = 1 - location
        axis = grid.axes[location]
        places = np.nonzero(kept)
        shifts = 2 * axis.step * (places[scale] * _GOLDEN % 1 - 0.5)
        points[:, location] = axis.position(axis.t[places[location]] + shifts)
        log_mass = target.evaluate(points) + grid.axes[scale].log_width[places[scale]]
        log_mass -= np.log(axis.derivative(points[:, location]))
    return Nodes(points, normalised(log_mass)[0])


def _along_axes(target: Target, centre: Floats, axes: Sequence[Axis], mass: Floats) -> list[Floats]:
    """For each axis, the reported quantities (r, 5) at its CHECKED quantiles, in rising order.

    The other axis is held at `centre`.
    """
    lines = np.tile(centre, (len(centre), len(CHECKED), 1))
    for a, axis in enumerate(axes):
        marginal = mass.swapaxes(0, a).reshape(len(axis.t), -1).sum(axis=1)
        lines[a, :, a] = _marginal_quantiles(axis, marginal)
    return [np.sort(target.report(line), axis=1) for line in lines]


def _errors(target: Target, grid: Grid, nodes: Nodes, kept: Bools) -> Floats:
    """For each axis, from how far any result moves when every other node on it is left out."""
    influence = target.influence(nodes)
    values = target.report(nodes.points)
    moments = mean_and_sd(values, nodes.weights)
    moment_exists = target.moments[:, None] > [0, 1]
    # These give only the unit of the moments' errors, so they may be rough.
    rough_quantiles = np.reshape(
        [weighted_quantiles(row, nodes.weights, CHECKED) for row in values], (-1, len(CHECKED))
    )
    heaviest = nodes.points[nodes.weights.argmax()]
    quantiles = _along_axes(target, heaviest, grid.axes, grid.weights)

    def change(is_even: Bools, coarse_axes: Sequence[Axis], coarse_mass: Floats) -> float:
        even = is_even[kept]
        even_share = nodes.weights[even].sum()
        if even_share == 0:
            return math.inf
        coarse_weights = nodes.weights * even / even_share
        coarse_quantiles = _along_axes(target, heaviest, coarse_axes, coarse_mass)
        moved = np.where(moment_exists, mean_and_sd(values, coarse_weights) - moments, 0)

        of_evidence = abs(2 * even_share - 1) / _ROUGH_GAIN
        of_influence = np.abs(influence @ (coarse_weights - nodes.weights)) / _ROUGH_GAIN
        of_moments = in_sds(moved, rough_quantiles, target.floors) / _SMOOTH_GAIN
        of_quantiles = [
            in_sds(coarse - fine, fine, target.floors) / _SMOOTH_GAIN
            for coarse, fine in zip(coarse_quantiles, quantiles, strict=True)
        ]
        largest = [error.max(initial=0) for error in (of_influence, of_moments, *of_quantiles)]
        return float(max(of_evidence, *largest))

    places = np.indices(kept.shape)
    errors = np.zeros(len(grid.axes))
    for a, axis in enumerate(grid.axes):
        coarse_axes = [*grid.axes[:a], replace(axis, t=axis.t[::2]), *grid.axes[a + 1 :]]
        coarse_mass = grid.weights.swapaxes(0, a)[::2].swapaxes(0, a)
        errors[a] = change(places[a] % 2 == 0, coarse_axes, coarse_mass)
    # A narrow ridge along the diagonal meets even and odd nodes alike, but one colour of a chessboard.
    is_black = places.sum(axis=0) % 2 == 0
    if len(errors) == 2 and abs(2 * grid.weights[is_black].sum() - 1) > errors.sum():
        errors = np.maximum(errors, change(is_black, grid.axes, grid.weights * is_black) / 2)
    cell_errors = [(axis.step / grid.split(axis)) ** 2 / 4 for axis in grid.axes]
    return np.nan_to_num(errors + cell_errors, nan=np.inf)


def _axis_scale(mode: Mode, a: int) -> float:
    """The SD along axis `a`, or less across a narrow ridge that the nodes would step over."""
    marginal_sd = np.linalg.norm(mode.root[a])
    conditional_precision_root = np.linalg.norm(np.linalg.inv(mode.root)[:, a])
    return float(min(marginal_sd, _RIDGE_SDS / conditional_precision_root))


def _first_axis(target: Target, modes: list[Mode], a: int) -> Axis:
    centres = np.array([mode.point[a] for mode in modes])
    scales = np.array([_axis_scale(mode, a) for mode in modes])
    if target.bent[a]:
        scales = np.minimum(scales, _LARGEST_BENT_SCALE)
    axis = Axis(centres, scales, t=np.zeros(2))  # Its stretch is needed to place its real nodes.
    is_cheap = target.cost < costs.TRIVIAL and target.dimension == 1
    reach = _CHEAP_REACH if is_cheap else _FIRST_REACH
    ends = axis.stretch(np.array([min(centres - reach * scales), max(centres + reach * scales)]))
    return replace(axis, t=np.arange(math.floor(ends[0]), math.ceil(ends[1]) + 0.1, _FIRST_STEP))


def integrate_on_grid(target: Target, modes: list[Mode], tolerance: float) -> Integral:
    axes = tuple(_first_axis(target, modes, a) for a in range(len(modes[0].point)))
    values = target.evaluate(_mesh([axis.u for axis in axes]))
    grid = Grid(axes, values.reshape([len(axis.t) for axis in axes]), tolerance)
    # An end is negligible at about a thousandth of the tolerance.
    drop = 7 - math.log(tolerance)
    while True:
        grid, relevance, end_error = _widen(target, grid, modes[0], drop)
        kept = relevance > -drop - 1
        nodes = _nodes(target, grid, kept)
        log_value = normalised(grid.log_mass)[1]
        with np.errstate(all="ignore"):
            errors = _errors(target, grid, nodes, kept)
        size = grid.values.size
        can_double = size <= min(_MAX_POINTS, costs.GRID / target.cost) / 2
        if errors.sum() <= tolerance or not can_double:
            # This allows for all the nodes that were dropped as negligible.
            dropped_error = math.exp(3 - drop)
            error = float(errors.sum() + end_error + dropped_error)
            return Integral("quadrature", nodes, grid, log_value, error, error, size)
        too_coarse = errors >= max(errors.max() / 4, tolerance / len(errors))
        for a in np.flatnonzero(too_coarse):
            t = grid.axes[a].t
            halved = np.linspace(t[0], t[-1], 2 * len(t) - 1)
            grid = grid.with_axis(target, int(a), halved, old=slice(None, None, 2))

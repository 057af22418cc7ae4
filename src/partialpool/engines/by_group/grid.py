"""The integral over each group's standard effects e.

The first, the lead, is summed over a grid that closes in on its mass, so its posterior may be
one-sided. At each grid point the others get a normal at their mode, by Gauss-Newton steps. That is
exact for normal rows whose mean is linear in them; else weighted points about the mode make up the difference.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from partialpool.engines.by_group.panel import IMPOSSIBLE, Panel, take_units
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Bools, Floats, Ints

EXACT = math.inf  # in the place of a gain, where one step reaches the mode
_MOST_POINTS, _MOST_GRIDS, _MOST_STEPS = 256, 30, 25
_DROP = 12.0  # of the log density, at which a grid may end
_SHARP = 2.5  # a second difference of the log density, beyond which a grid is too coarse
_SLIGHT = 0.002  # of the highest density for each point, below which a sharp turn does no harm
_LONGEST_STEP = 2.0  # of a standard effect
_RETREAT = 0.7  # the share of a step that is taken back, if the density fell


@dataclass(frozen=True)
class Grid:
    panel: Panel
    effects: Floats  # (q, P, U): the lead at equal steps, and the others at their modes given it
    logs: Floats  # (P, U): of the lead's marginal density
    spread: Floats  # (q - 1, q - 1, P, U): W, where the others have the covariance W' W

    @property
    def step(self) -> Floats:
        return np.asarray(self.effects[0, 1] - self.effects[0, 0])

    def take(self, units: Ints) -> "Grid":
        if len(units) == self.panel.units:
            return self
        by_unit = (take_units(values, units) for values in (self.effects, self.logs, self.spread))
        return Grid(self.panel.take(units), *by_unit)

    def between(self, places: Floats) -> Floats:
        """(q, n, U): the effects at these places, in steps from the first point.

        Beyond the ends, the lead goes on and the others stay.
        """
        points, units = self.logs.shape
        before = np.clip(places.astype(np.int64), 0, points - 2)
        flat, at = self.effects[1:].reshape(-1, points * units), before * units + np.arange(units)
        low = flat.take(at, axis=1)
        others = low + np.clip(places - before, 0, 1) * (flat.take(at + units, axis=1) - low)
        return np.concatenate([(self.effects[0, 0] + places * self.step)[None], others])

    def mass(self) -> tuple[Ints, Ints]:
        """The first and the last point that matter."""
        matters = self.logs > self.logs.max(axis=0) - _DROP
        return matters.argmax(axis=0), len(matters) - 1 - matters[::-1].argmax(axis=0)

    def across_mass(self, points: int) -> "Grid":
        first, last = self.mass()
        return profile(self.panel, self.between(np.linspace(first - 1, last + 1, points)), EXACT)

    def log_integral(self, scores: Floats | None = None) -> Floats:
        """(U,). The `scores` (n, q - 1) are an equally weighted rule for the other effects' standard normals."""
        logs = self.logs
        if scores is not None:
            logs = np.vstack(
                [self.log_weights(self.effects, self.spread, s[:, None, None])[0] for s in scores]
            )
        top = logs.max(axis=0)
        total = np.exp(np.maximum(logs - top, -700)).sum(axis=0) * len(self.logs) / len(logs)
        return np.asarray(top + np.log(total * self.step / math.sqrt(2 * math.pi)))

    def log_weights(
        self, modes: Floats, spread: Floats, scores: Floats, widen: float = 1.0
    ) -> tuple[Floats, Floats]:
        """Of the points that have these normal `scores` about the other effects' `modes`; and the points."""
        effects = modes.copy()
        effects[1:] += widen * lanes.transposed_times(spread, scores)
        log_proposal = -(scores * scores).sum(axis=0) / 2 - _log_determinant(spread)
        return np.fmax(self.panel.log_density(effects) - log_proposal, IMPOSSIBLE), effects


def _log_determinant(triangular: Floats) -> Floats:
    return np.asarray(np.log(np.einsum("aa...->a...", triangular).prod(axis=0)))


def profile(panel: Panel, starts: Floats, least_gain: float) -> Grid:
    """At each value of the lead, from `starts` for the others. Their search ends on a step that gains little."""
    others, shape = len(starts) - 1, starts.shape[1:]
    if not others:
        return Grid(panel, starts, panel.log_density(starts), np.zeros((0, 0, *shape)))
    effects, logs = starts.copy(), np.full(shape, IMPOSSIBLE)
    spread = np.zeros((others, others, *shape))
    best_value, best_effects = logs.copy(), np.zeros((others, *shape))
    units: Ints | slice = slice(None)
    searching = panel
    for _ in range(_MOST_STEPS):
        here = take_units(effects, units)
        value, gradient, precision = searching.curvature(here)
        inverse = lanes.inverse_triangular(lanes.cholesky(precision))
        white = lanes.times(inverse, gradient)
        step, gain = lanes.transposed_times(inverse, white), lanes.dot(white, white) / 2
        if least_gain == EXACT:
            effects[1:] += np.nan_to_num(step)
            logs = np.fmax(value + gain + _log_determinant(inverse), IMPOSSIBLE)
            return Grid(panel, effects, logs, np.broadcast_to(inverse, spread.shape))
        better = (value + gain > IMPOSSIBLE) & (value >= take_units(best_value, units) - 0.01)
        step *= _LONGEST_STEP / np.maximum(np.abs(step).max(axis=0), _LONGEST_STEP)
        marginal = value + np.minimum(gain, 1) + _log_determinant(inverse)
        for kept, new in (
            (logs, marginal),
            (spread, inverse),
            (best_value, value),
            (best_effects, here[1:]),
        ):
            kept[..., units] = np.where(better, new, take_units(kept, units))
        retreat = _RETREAT * (take_units(best_effects, units) - here[1:])
        effects[1:, :, units] += np.where(better, step, retreat)

        best = take_units(best_value, units)
        hope = np.where(better, value + 1.5 * gain, best)
        goes_on = ((~better | (gain > least_gain)) & (hope > best.max(axis=0) - _DROP)).any(axis=0)
        if not goes_on.any():
            break
        if not goes_on.all():
            units = np.arange(panel.units)[units][goes_on]
            searching = panel.take(units)
    return Grid(panel, effects, logs, spread)


def search(
    panel: Panel, ends: Floats, points: int, least_gain: float = EXACT
) -> Iterator[tuple[Ints, Grid]]:
    """Some units at a time, with grids that hold their mass; from a guess of the `ends` (q, 2, U)."""
    first: Floats = ends[:, :1] + np.linspace(0, 1, points)[:, None] * (ends[:, 1:] - ends[:, :1])
    waiting = [(np.arange(panel.units), first, 1)]
    while waiting:
        units, starts, tries = waiting.pop()
        grid = profile(panel if tries == 1 else panel.take(units), starts, least_gain)
        low, high, settled, too_coarse = _next_grid(grid)
        settled |= tries == _MOST_GRIDS
        if settled.any():
            yield units[settled], grid.take(np.flatnonzero(settled))
        for factor, unsettled in (1, ~settled & ~too_coarse), (2, ~settled & too_coarse):
            if len(some := np.flatnonzero(unsettled)):
                places = np.linspace(low[some], high[some], factor * len(grid.logs))
                starts = grid.take(some).between(places)
                starts[1:] = np.where(np.abs(starts[1:]) < 1e6, starts[1:], 0)
                waiting.append((units[some], starts, tries + 1))


def _next_grid(grid: Grid) -> tuple[Floats, Floats, Bools, Bools]:
    """Its ends, in steps of this one; whether this one will do; and whether the next needs more points."""
    logs, points = grid.logs, len(grid.logs)
    top, (first, last) = logs.max(axis=0), grid.mass()
    low, high = first - 1.0, last + 1.0
    curvatures = 2 * logs[1:-1] - logs[:-2] - logs[2:]
    slight = top + math.log(max(_SLIGHT * points, 1e-300))
    is_rough = ((curvatures > _SHARP) & (logs[1:-1] > slight)).any(axis=0) & (points < _MOST_POINTS)
    goes_beyond = np.maximum(logs[0], logs[-1]) > top - 0.75 * _DROP
    fills_half = 2 * (high - low) > points
    settled = (top <= IMPOSSIBLE) | (~goes_beyond & fills_half & ~is_rough)
    too_coarse = ~goes_beyond & (high - low > 0.8 * points)
    low -= points / 2 * (goes_beyond & (first == 0))
    high += points / 2 * (goes_beyond & (last == points - 1))

    # Where the mass lies between two or three points, a parabola through them saves a grid.
    if len(narrow := np.flatnonzero(~goes_beyond & (last - first < 2))):
        best = logs[:, narrow].argmax(axis=0)
        before, after, curvature = (
            logs[best - 1, narrow],
            logs[best + 1, narrow],
            curvatures[best - 1, narrow],
        )
        centre, reach = (
            best + (after - before) / (2 * curvature),
            np.maximum(6.5 / np.sqrt(curvature), 0.2),
        )
        reach[np.minimum(before, after) <= IMPOSSIBLE] = np.inf
        low[narrow] = np.fmax(low[narrow], centre - reach)
        high[narrow] = np.fmin(high[narrow], centre + reach)
    return low, high, settled, too_coarse

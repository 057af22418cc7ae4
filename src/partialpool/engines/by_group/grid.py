"""The integral over each group's standardised effects, for U units of a panel at P grid points.

The first effect, the *lead*, is summed over a grid that closes in on its mass, so its posterior may
be one-sided. At each grid point the others get Laplace's approximation, by Gauss-Newton steps. That
is exact for normal rows whose mean is linear in them; otherwise importance weights correct it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from partialpool.engines.by_group.panel import IMPOSSIBLE, Panel, take_units
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Bools, Floats, Ints

EXACT = math.inf  # As `least_gain`, this says that one step reaches the other effects' mode.

# These govern the search for the lead's grid.
_MOST_POINTS = 256
_MOST_GRIDS = 30
_DROP = 12.0  # A point this far below the peak in log density adds nothing to the integral.
_END_DROP = 0.75 * _DROP  # If an end is higher than this below the peak, mass may lie beyond it.
# A second difference of the log density above this is too sharp for the trapezoid rule. It does no
# harm where the density is below `_SLIGHT` of the peak's, times the number of points.
_SHARP = 2.5
_SLIGHT = 0.002
_FULL = 0.8  # If the mass spans this share of a grid, narrowing gains little, so the points double.
# A grid that is placed by a parabola spans this many SDs to either side, and at least this many old steps.
_PARABOLA_SDS = 6.5
_LEAST_REACH = 0.2
_DIVERGED = 1e6  # A standardised effect this large has run away, so it starts again from zero.

# These govern the search for the other effects' mode.
_MOST_STEPS = 25
# The mean may be far from linear, so no step moves an effect by more SDs than this.
_LONGEST_STEP = 2.0
_SLACK = 0.01  # A step that loses no more log density than this still counts as a success.
_RETREAT = 0.7  # After a step that fails, this share of it is taken back.
# The gain that a step predicts is only a guess. The log density is credited with at most
# `_TRUSTED_GAIN` of it, and a point is given up only if `_OPTIMISM` times it would not make it matter.
_TRUSTED_GAIN = 1
_OPTIMISM = 1.5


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
        flat = self.effects[1:].reshape(-1, points * units)
        indices = before * units + np.arange(units)
        low = flat.take(indices, axis=1)
        others = low + np.clip(places - before, 0, 1) * (flat.take(indices + units, axis=1) - low)
        return np.concatenate([(self.effects[0, 0] + places * self.step)[None], others])

    def mass(self) -> tuple[Ints, Ints]:
        """The indices (U,) of the first and the last point that matter."""
        matters = self.logs > self.logs.max(axis=0) - _DROP
        return matters.argmax(axis=0), len(matters) - 1 - matters[::-1].argmax(axis=0)

    def across_mass(self, points: int) -> "Grid":
        """A grid of so many points that spans just the mass of this one."""
        first, last = self.mass()
        return _profile_in_one_step(
            self.panel, self.between(np.linspace(first - 1, last + 1, points))
        )

    def log_integral(self, scores: Floats | None = None) -> Floats:
        """(U,). The `scores` (n, q - 1) are an equally weighted rule for the other effects' standard normals."""
        logs = self.logs
        if scores is not None:
            logs = np.vstack(
                [self.log_weights(self.effects, self.spread, s[:, None, None])[0] for s in scores]
            )
        largest = logs.max(axis=0)
        total = np.exp(np.maximum(logs - largest, -700)).sum(axis=0) * len(self.logs) / len(logs)
        return np.asarray(largest + np.log(total * self.step / math.sqrt(2 * math.pi)))

    def log_weights(
        self, modes: Floats, spread: Floats, scores: Floats, widen: float = 1.0
    ) -> tuple[Floats, Floats]:
        """The log importance weights, and the points, at these normal `scores` about the others' `modes`."""
        effects = modes.copy()
        effects[1:] += widen * lanes.transposed_times(spread, scores)
        log_proposal = -(scores * scores).sum(axis=0) / 2 - _log_determinant(spread)
        return np.fmax(self.panel.log_density(effects) - log_proposal, IMPOSSIBLE), effects


def _log_determinant(triangular: Floats) -> Floats:
    return np.asarray(np.log(np.einsum("aa...->a...", triangular).prod(axis=0)))


class _Step(NamedTuple):
    """A Gauss-Newton step in the effects besides the lead, at each point of each unit."""

    logs: Floats  # (P, U): the log density before the step
    move: Floats  # (q - 1, P, U)
    gain: Floats  # (P, U): the rise in log density that the step predicts
    spread: Floats  # as in a `Grid`, but with one point if all have the same


def _gauss_newton(panel: Panel, effects: Floats) -> _Step:
    logs, gradient, precision = panel.curvature(effects)
    spread = lanes.inverse_triangular(lanes.cholesky(precision))
    whitened = lanes.times(spread, gradient)
    move = lanes.transposed_times(spread, whitened)
    return _Step(logs, move, lanes.dot(whitened, whitened) / 2, spread)


def profile(panel: Panel, starts: Floats, least_gain: float) -> Grid:
    """The lead's marginal density at the points starts[0], with the other effects integrated out.

    Their mode is sought from starts[1:], until a step predicts no more than `least_gain`.
    """
    if least_gain == EXACT or len(starts) == 1:
        return _profile_in_one_step(panel, starts)
    return _profile_by_search(panel, starts, least_gain)


def _profile_in_one_step(panel: Panel, starts: Floats) -> Grid:
    others = len(starts) - 1
    spread_shape = (others, others, *starts.shape[1:])
    if not others:
        return Grid(panel, starts, panel.log_density(starts), np.zeros(spread_shape))
    effects = starts.copy()
    step = _gauss_newton(panel, effects)
    effects[1:] += np.nan_to_num(step.move)
    logs = np.fmax(step.logs + step.gain + _log_determinant(step.spread), IMPOSSIBLE)
    return Grid(panel, effects, logs, np.broadcast_to(step.spread, spread_shape))


def _profile_by_search(panel: Panel, starts: Floats, least_gain: float) -> Grid:
    """All the points step at once. A unit drops out when none of its points that matter can gain more."""
    others = len(starts) - 1
    shape = starts.shape[1:]
    effects = starts.copy()
    # These four hold what each point had at its last successful step.
    marginal_logs = np.full(shape, IMPOSSIBLE)
    spread = np.zeros((others, others, *shape))
    best_logs = np.full(shape, IMPOSSIBLE)
    best_others = np.zeros((others, *shape))

    active: Ints | slice = slice(None)
    active_panel = panel
    for _ in range(_MOST_STEPS):
        current = take_units(effects, active)
        step = _gauss_newton(active_panel, current)
        is_possible = step.logs + step.gain > IMPOSSIBLE
        succeeded = is_possible & (step.logs >= take_units(best_logs, active) - _SLACK)
        laplace = step.logs + np.minimum(step.gain, _TRUSTED_GAIN) + _log_determinant(step.spread)
        _update_where(succeeded, marginal_logs, active, laplace)
        _update_where(succeeded, spread, active, step.spread)
        _update_where(succeeded, best_logs, active, step.logs)
        _update_where(succeeded, best_others, active, current[1:])

        advance = step.move
        advance *= _LONGEST_STEP / np.maximum(np.abs(advance).max(axis=0), _LONGEST_STEP)
        retreat = _RETREAT * (take_units(best_others, active) - current[1:])
        effects[1:, :, active] += np.where(succeeded, advance, retreat)

        reached = take_units(best_logs, active)
        attainable = np.where(succeeded, step.logs + _OPTIMISM * step.gain, reached)
        may_matter = attainable > reached.max(axis=0) - _DROP
        may_gain = ~succeeded | (step.gain > least_gain)
        goes_on = (may_gain & may_matter).any(axis=0)
        if not goes_on.any():
            break
        if not goes_on.all():
            active = np.arange(panel.units)[active][goes_on]
            active_panel = panel.take(active)
    return Grid(panel, effects, marginal_logs, spread)


def _update_where(mask: Bools, values: Floats, units: Ints | slice, new: Floats) -> None:
    values[..., units] = np.where(mask, new, take_units(values, units))


def search(
    panel: Panel, ends: Floats, points: int, least_gain: float = EXACT
) -> Iterator[tuple[Ints, Grid]]:
    """Yields some units at a time, with grids that hold their mass. `ends` (q, 2, U) is a first guess."""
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
            again = np.flatnonzero(unsettled)
            if len(again):
                places = np.linspace(low[again], high[again], factor * len(grid.logs))
                starts = grid.take(again).between(places)
                starts[1:] = np.where(np.abs(starts[1:]) < _DIVERGED, starts[1:], 0)
                waiting.append((units[again], starts, tries + 1))


def _next_grid(grid: Grid) -> tuple[Floats, Floats, Bools, Bools]:
    """By unit: the next grid's ends, in steps of this one; whether this one will do; and whether it is too coarse."""
    logs = grid.logs
    points = len(grid.logs)
    peak = logs.max(axis=0)
    first, last = grid.mass()
    low, high = first - 1.0, last + 1.0
    curvatures = 2 * logs[1:-1] - logs[:-2] - logs[2:]
    slight = peak + math.log(max(_SLIGHT * points, 1e-300))
    is_rough = ((curvatures > _SHARP) & (logs[1:-1] > slight)).any(axis=0) & (points < _MOST_POINTS)
    goes_beyond = np.maximum(logs[0], logs[-1]) > peak - _END_DROP
    fills_half = 2 * (high - low) > points
    settled = (peak <= IMPOSSIBLE) | (~goes_beyond & fills_half & ~is_rough)
    too_coarse = ~goes_beyond & (high - low > _FULL * points)
    low -= points / 2 * (goes_beyond & (first == 0))
    high += points / 2 * (goes_beyond & (last == points - 1))

    # Where the mass lies between two or three points, a parabola through them saves a grid.
    narrow = np.flatnonzero(~goes_beyond & (last - first < 2))
    if len(narrow):
        best = logs[:, narrow].argmax(axis=0)
        before = logs[best - 1, narrow]
        after = logs[best + 1, narrow]
        curvature = curvatures[best - 1, narrow]
        centre = best + (after - before) / (2 * curvature)
        reach = np.maximum(_PARABOLA_SDS / np.sqrt(curvature), _LEAST_REACH)
        reach[np.minimum(before, after) <= IMPOSSIBLE] = np.inf
        low[narrow] = np.fmax(low[narrow], centre - reach)
        high[narrow] = np.fmin(high[narrow], centre + reach)
    return low, high, settled, too_coarse

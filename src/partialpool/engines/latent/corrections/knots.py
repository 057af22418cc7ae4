"""From the shape of a sum's marginal to its quantiles at a few normal scores: its knots."""

import math
from typing import Any

import numpy as np
from scipy.special import ndtr

from partialpool.engines.latent.corrections.excess import GRID, STEP, STRETCH
from partialpool.engines.latent.corrections.shapes import Tilts
from partialpool.numerics.arrays import Floats
from partialpool.numerics.compiled import helper, kernel
from partialpool.numerics.skewed import SCORES, WEIGHTS

_PROBABILITIES = ndtr(SCORES)
_SPLIT = 5  # The density is interpolated to this many fine cells between two points of the grid.

# A cell is at a cliff if its log density falls by more than this, and the log of that fall over the
# previous cell's exceeds this. The previous fall has a floor, because it is near zero at the mode.
_CLIFF_FALL = 1.5
_CLIFF_GROWTH = 0.7
_LEAST_EARLIER_FALL = 0.1

_LEAST_LOG_MASS = -60.0  # No cell's mass may be zero, because the cells' ratios are needed.
_FAR_KNOT = 6  # Beyond this z, the grid's end may have cut a long tail short.


@helper
def _fallen(earlier: Any, fall: Any, later: Any, fraction: float) -> Any:
    """How far a log density has fallen, this `fraction` of the way through the middle of three cells.

    `earlier`, `fall` and `later` are its falls over the three.
    A cubic suits a gentle one. At a cliff, as of rows without events, it falls exponentially.
    """
    growth = math.log(max(fall, 1e-9) / max(earlier, _LEAST_EARLIER_FALL))
    if fall > _CLIFF_FALL and growth > _CLIFF_GROWTH:
        return fall * math.expm1(growth * fraction) / math.expm1(growth)
    # These are second differences of the log density. A cliff in the next cell must not make this
    # one bulge, so the second is bounded.
    first = earlier - fall
    second = max(fall - later, -2 - 2 * fall)
    bulge = fraction * (1 - fraction) * (first * (2 - fraction) + second * (1 + fraction)) / 6
    return fraction * fall + bulge


@helper
def _interpolate(logs: Floats, masses: Floats) -> None:
    """Fills the fine cells' `masses` from the `logs` on GRID, going down from each cell's higher end."""
    last = len(GRID) - 1
    for i in range(last):
        side = 1 if logs[i] >= logs[i + 1] else -1
        start = i if side == 1 else i + 1
        before = min(max(start - side, 0), last)
        after = min(max(start + 2 * side, 0), last)
        fall = logs[start] - logs[start + side]
        earlier = logs[before] - logs[start] if before != start else fall
        later = logs[start + side] - logs[after] if after != start + side else fall
        for j in range(_SPLIT):
            fraction = (j + 0.5) / _SPLIT
            fallen = _fallen(earlier, fall, later, fraction if side == 1 else 1 - fraction)
            masses[i * _SPLIT + j] = math.exp(max(logs[start] - fallen, _LEAST_LOG_MASS))


@helper
def _invert(masses: Floats, knots: Floats) -> None:
    """Fills `knots` (SCORES,) with the quantiles of the fine cells. Each tail is summed from its own end."""
    last = len(GRID) - 1
    total = 0.0
    for mass in masses:
        total += mass
    for side in (1, -1):
        cell = 0 if side == 1 else len(masses) - 1
        passed = 0.0
        for s in range(len(SCORES) // 2 + 1):
            while passed + masses[cell] < _PROBABILITIES[s] * total:
                passed += masses[cell]
                cell += side
            # Within the cell that holds the quantile, the density is taken as exponential.
            share = (_PROBABILITIES[s] * total - passed) / masses[cell]
            neighbour = min(max(cell + side, 0), len(masses) - 1)
            rise = math.log(masses[neighbour] / masses[cell]) + 1e-9
            share = math.log1p(share * math.expm1(rise)) / rise
            unstretched = (cell + 0.5 + side * (share - 0.5)) * STEP / _SPLIT - last * STEP / 2
            knot = s if side == 1 else len(SCORES) - 1 - s
            knots[knot] = STRETCH * math.sinh(unstretched / STRETCH)


@kernel
def _quantiles(log_masses: Floats, masses: Floats, out: Floats) -> None:
    """Fills `out` (n, SCORES) with the quantiles of z, from its log masses (n, GRID), of which the largest is 0."""
    for n in range(len(out)):
        _interpolate(log_masses[n], masses)
        _invert(masses, out[n])
        # A far outer knot goes at least as far as the line through the next two.
        for s in (0, len(SCORES) - 1):
            side = 1 if s == 0 else -1
            on_line = 2 * out[n, s + side] - out[n, s + 2 * side]
            if abs(out[n, s]) > _FAR_KNOT and abs(on_line) > abs(out[n, s]):
                out[n, s] = on_line


def standard_knots(tilts: Tilts) -> Floats:
    """(K M, SCORES): quantiles about the mean, in the normal approximation's SDs."""
    z = SCORES
    second, third, fourth = tilts.series.T
    terms = np.array([z / 2, (z * z - 1) / 6, z * (z * z - 3) / 24, z * (5 * z * z + 1) / 72])
    knots = z + np.column_stack([second, third, fourth, third * third]) @ terms  # Cornish-Fisher
    if len(tilts.strong):
        from_grid = np.empty((len(tilts.strong), len(z)))
        log_masses = np.nan_to_num(tilts.log_masses, nan=-1e3)
        log_masses -= log_masses.max(axis=1, keepdims=True)
        fine_masses = np.empty((len(GRID) - 1) * _SPLIT)
        _quantiles(log_masses, fine_masses, from_grid)
        knots[tilts.strong] = from_grid
    return np.asarray(knots - (knots @ WEIGHTS)[:, None])

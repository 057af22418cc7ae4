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

_BELOW = ndtr(SCORES)
_SPLIT = 5  # fine cells between two points of the grid


@helper
def _fallen(earlier: Any, fall: Any, later: Any, f: float) -> Any:
    """How far a log density has fallen, a share f of the way through the middle of three cells.

    `earlier`, `fall` and `later` are its falls over the three.
    A cubic suits a gentle one. At a cliff, as of rows without events, it falls exponentially.
    """
    growth = math.log(max(fall, 1e-9) / max(earlier, 0.1))
    if fall > 1.5 and growth > 0.7:
        return fall * math.expm1(growth * f) / math.expm1(growth)
    first = earlier - fall
    second = max(fall - later, -2 - 2 * fall)
    return f * fall + f * (1 - f) * (first * (2 - f) + second * (1 + f)) / 6


@kernel
def _quantiles(log_masses: Floats, out: Floats) -> None:
    """out (n, SCORES), from log masses (n, GRID), which are interpolated."""
    last = len(GRID) - 1
    masses = np.empty(last * _SPLIT)
    middle = len(SCORES) // 2
    for n in range(len(out)):
        logs = log_masses[n] - log_masses[n].max()
        for i in range(last):  # each cell of the grid is split, going down from its higher end
            side, start = (1, i) if logs[i] >= logs[i + 1] else (-1, i + 1)
            before = min(max(start - side, 0), last)
            after = min(max(start + 2 * side, 0), last)
            fall = logs[start] - logs[start + side]
            earlier = logs[before] - logs[start] if before != start else fall
            later = logs[start + side] - logs[after] if after != start + side else fall
            for j in range(_SPLIT):
                f = (j + 0.5) / _SPLIT
                fallen = _fallen(earlier, fall, later, f if side == 1 else 1 - f)
                masses[i * _SPLIT + j] = math.exp(max(logs[start] - fallen, -60.0))
        total = masses.sum()
        for side in (1, -1):  # each tail is summed from its own end
            cell = 0 if side == 1 else len(masses) - 1
            passed = 0.0
            for s in range(middle + 1):
                while passed + masses[cell] < _BELOW[s] * total:
                    passed += masses[cell]
                    cell += side
                # Within the cell that holds the quantile, the density is taken as exponential.
                share = (_BELOW[s] * total - passed) / masses[cell]
                neighbour = min(max(cell + side, 0), len(masses) - 1)
                rise = math.log(masses[neighbour] / masses[cell]) + 1e-9
                share = math.log1p(share * math.expm1(rise)) / rise
                even = (cell + 0.5 + side * (share - 0.5)) * STEP / _SPLIT - last * STEP / 2
                knot = s if side == 1 else len(SCORES) - 1 - s
                out[n, knot] = STRETCH * math.sinh(even / STRETCH)
        # The grid's ends cut a long tail short, so a far outer knot continues the line of the next two.
        for s in (0, len(SCORES) - 1):
            side = 1 if s == 0 else -1
            on_line = 2 * out[n, s + side] - out[n, s + 2 * side]
            outer = out[n, s]
            out[n, s] = on_line if abs(outer) > 6 and abs(on_line) > abs(outer) else outer


def standard_knots(tilts: Tilts) -> Floats:
    """(K M, SCORES): quantiles about the mean, in the normal approximation's SDs."""
    z = SCORES
    second, third, fourth = tilts.series.T
    terms = np.array([z / 2, (z * z - 1) / 6, z * (z * z - 3) / 24, z * (5 * z * z + 1) / 72])
    knots = z + np.column_stack([second, third, fourth, third * third]) @ terms  # Cornish-Fisher
    if len(tilts.strong):
        from_grid = np.empty((len(tilts.strong), len(z)))
        _quantiles(np.nan_to_num(tilts.log_masses, nan=-1e3), from_grid)
        knots[tilts.strong] = from_grid
    return np.asarray(knots - (knots @ WEIGHTS)[:, None])

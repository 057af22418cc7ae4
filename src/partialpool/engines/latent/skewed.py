"""A distribution as a rising map of a standard normal, known at a few scores and cubic between."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr

from partialpool.engines.latent.shapes import GRID, STEP, STRETCH, Tilts
from partialpool.numerics.arrays import Floats, Index
from partialpool.numerics.compiled import helper, kernel
from partialpool.numerics.links import Link

SCORES = np.arange(-4.0, 5)
_BELOW = ndtr(SCORES)
_WEIGHTS = np.exp(-(SCORES**2) / 2) / np.exp(-(SCORES**2) / 2).sum()
_SPLIT = 5  # fine cells between two points of the grid


@helper
def _fallen(earlier: Any, fall: Any, later: Any, f: float) -> Any:
    """How far a log density has fallen, a share f of the way through the middle of three cells.

    A cubic suits a gentle one. At a cliff, as of rows without events, it falls exponentially.
    """
    growth = math.log(max(fall, 1e-9) / max(earlier, 0.1))
    if fall > 1.5 and growth > 0.7:
        return fall * math.expm1(growth * f) / math.expm1(growth)
    first, second = earlier - fall, max(fall - later, -2 - 2 * fall)
    return f * fall + f * (1 - f) * (first * (2 - f) + second * (1 + f)) / 6


@kernel
def _quantiles(log_masses: Floats, out: Floats) -> None:
    """out (n, SCORES), from log masses (n, GRID), which are interpolated."""
    last = len(GRID) - 1
    masses, middle = np.empty(last * _SPLIT), len(SCORES) // 2
    for n in range(len(out)):
        logs = log_masses[n] - log_masses[n].max()
        for i in range(last):
            side, start = (1, i) if logs[i] >= logs[i + 1] else (-1, i + 1)
            before, after = min(max(start - side, 0), last), min(max(start + 2 * side, 0), last)
            fall = logs[start] - logs[start + side]
            earlier = logs[before] - logs[start] if before != start else fall
            later = logs[start + side] - logs[after] if after != start + side else fall
            for j in range(_SPLIT):
                f = (j + 0.5) / _SPLIT
                fallen = _fallen(earlier, fall, later, f if side == 1 else 1 - f)
                masses[i * _SPLIT + j] = math.exp(max(logs[start] - fallen, -60.0))
        total = masses.sum()
        for side in (1, -1):  # each tail is summed from its own end
            cell, passed = (0 if side == 1 else len(masses) - 1), 0.0
            for s in range(middle + 1):
                while passed + masses[cell] < _BELOW[s] * total:
                    passed += masses[cell]
                    cell += side
                share = (_BELOW[s] * total - passed) / masses[cell]
                rise = (
                    math.log(masses[min(max(cell + side, 0), len(masses) - 1)] / masses[cell])
                    + 1e-9
                )
                share = math.log1p(share * math.expm1(rise)) / rise
                even = (cell + 0.5 + side * (share - 0.5)) * STEP / _SPLIT - last * STEP / 2
                out[n, s if side == 1 else len(SCORES) - 1 - s] = STRETCH * math.sinh(
                    even / STRETCH
                )
        for s in (0, len(SCORES) - 1):  # the grid's ends cut a long tail short
            side = 1 if s == 0 else -1
            reach = 2 * out[n, s + side] - out[n, s + 2 * side]
            out[n, s] = reach if abs(out[n, s]) > 6 and abs(reach) > abs(out[n, s]) else out[n, s]


def standard_knots(tilts: Tilts) -> Floats:
    """(K M, SCORES): quantiles about the mean, in the normal approximation's SDs."""
    z = SCORES
    second, third, fourth = tilts.series.T
    terms = np.array([z / 2, (z * z - 1) / 6, z * (z * z - 3) / 24, z * (5 * z * z + 1) / 72])
    knots = z + np.column_stack([second, third, fourth, third * third]) @ terms  # Cornish-Fisher
    if len(tilts.strong):
        _quantiles(
            np.nan_to_num(tilts.log_masses, nan=-1e3),
            found := np.empty((len(tilts.strong), len(z))),
        )
        knots[tilts.strong] = found
    return np.asarray(knots - (knots @ _WEIGHTS)[:, None])


@helper
def _piece(knots: Floats, i: Any, f: float) -> tuple[float, float]:
    """The value and derivative, a share f of the way from knot i to the next."""
    rise = knots[i + 1] - knots[i]
    left = (knots[i + 1] - knots[i - 1]) / 2 if i else rise
    right = (knots[i + 2] - knots[i]) / 2 if i + 2 < len(knots) else rise
    left, right = min(left, 3 * rise), min(right, 3 * rise)  # so that it keeps rising
    if not 0 <= f <= 1:
        return knots[i] + f * rise, rise
    square, cube = 3 * rise - 2 * left - right, left + right - 2 * rise
    return knots[i] + f * (left + f * (square + f * cube)), left + f * (2 * square + 3 * f * cube)


@kernel
def mapped(knots: Floats, scores: Floats) -> Floats:
    """(n, M), from knots (M, SCORES) and scores (n, M)."""
    out = np.empty(scores.shape)
    for n, m in np.ndindex(scores.shape):
        place = scores[n, m] - SCORES[0]
        i = int(min(max(place, 0.0), len(SCORES) - 2.0))
        out[n, m] = _piece(knots[m], i, place - i)[0]
    return out


@kernel
def _distribution(knots: Floats, columns: Any, x: Floats) -> tuple[Floats, Floats]:
    cdf, density = np.empty(x.shape), np.empty(x.shape)
    for k, n in np.ndindex(x.shape):
        own, i = knots[k, columns[n]], 0
        while i < len(SCORES) - 2 and x[k, n] > own[i + 1]:
            i += 1
        f, derivative = (x[k, n] - own[i]) / (own[i + 1] - own[i] + 1e-300), 1.0
        for _ in range(2):
            value, derivative = _piece(own, i, f)
            step = f + (x[k, n] - value) / (derivative + 1e-300)
            f = min(max(step, 0.0), 1.0) if 0 <= f <= 1 else f
        z = min(max(SCORES[i] + f, -38.0), 38.0)
        cdf[k, n] = math.erfc(-z / math.sqrt(2)) / 2
        density[k, n] = math.exp(-z * z / 2) / (math.sqrt(2 * math.pi) * (derivative + 1e-300))
    return cdf, density


@dataclass(frozen=True)
class Skewed:
    knots: Floats  # (K, M, SCORES), on the working scale
    link: Link
    smooth: bool = True

    @cached_property
    def _cumulants(self) -> tuple[Floats, ...]:
        mean = self.knots @ _WEIGHTS
        away = self.knots - mean[..., None]
        squares = away * away
        variance, fourth = squares @ _WEIGHTS, (squares * squares) @ _WEIGHTS
        # The rule's ends hold back a little of a normal's own moments.
        return (
            mean,
            variance / _NORMAL[0],
            (squares * away) @ _WEIGHTS,
            fourth - _NORMAL[1] * variance**2,
        )

    @cached_property
    def _moments(self) -> tuple[Floats, Floats]:
        mean, variance = self._cumulants[:2]
        if self.link.name == "identity":
            return mean, variance
        values, weights = self.knots, _WEIGHTS
        if variance.max() > 0.5:  # then the link bends within a step, and a rate's tail counts
            scores = np.arange(-6, 9, 0.5)
            flat = self.knots.reshape(-1, len(SCORES))
            values = mapped(flat, np.repeat(scores[:, None], len(flat), 1)).T.reshape(
                *mean.shape, -1
            )
            weights = np.exp(-(scores**2) / 2) / np.exp(-(scores**2) / 2).sum()
        values = self.link.value(np.minimum(values, 300))
        mean = values @ weights
        return mean, (values - mean[..., None]) ** 2 @ weights

    def at_scores(self, columns: slice, scores: Floats) -> Floats:
        """(n, K, m): on the working scale, the values with these normal scores, in the same shape."""
        knots = np.ascontiguousarray(self.knots[:, columns]).reshape(-1, len(SCORES))
        return mapped(knots, scores.reshape(len(scores), -1)).reshape(scores.shape)

    def moments(self) -> tuple[Floats, Floats]:
        return self._moments

    def cumulants(self) -> tuple[Floats, ...]:
        return self._cumulants

    def distribution(self, x: Floats, columns: Index) -> tuple[Floats, Floats]:
        places = np.arange(self.knots.shape[1])[columns]
        return _distribution(self.knots, places, x + np.zeros((len(self.knots), len(places))))


_NORMAL = _WEIGHTS @ SCORES**2, _WEIGHTS @ SCORES**4 / (_WEIGHTS @ SCORES**2) ** 2

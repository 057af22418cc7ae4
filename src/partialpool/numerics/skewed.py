"""A distribution as a rising map of a standard normal, known at a few scores and cubic between."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from partialpool.numerics.arrays import Floats, Index
from partialpool.numerics.compiled import helper, kernel
from partialpool.numerics.links import Link

SCORES = np.arange(-4.0, 5)
WEIGHTS = np.exp(-(SCORES**2) / 2) / np.exp(-(SCORES**2) / 2).sum()
# The rule's ends hold back a little of a normal's own moments, so these are not quite 1 and 3.
_NORMAL_VARIANCE = WEIGHTS @ SCORES**2
_NORMAL_KURTOSIS = WEIGHTS @ SCORES**4 / _NORMAL_VARIANCE**2
_WIDE = 0.5  # variance above which the link bends within a step, and a rate's tail counts


@helper
def _piece(knots: Floats, i: Any, f: float) -> tuple[float, float]:
    """The value and derivative, a share f of the way from knot i to the next.

    Outside 0 <= f <= 1 the map goes on as a straight line.
    """
    rise = knots[i + 1] - knots[i]
    left = (knots[i + 1] - knots[i - 1]) / 2 if i else rise
    right = (knots[i + 2] - knots[i]) / 2 if i + 2 < len(knots) else rise
    # With slopes of at most three times its rise, the cubic keeps rising.
    left = min(left, 3 * rise)
    right = min(right, 3 * rise)
    if not 0 <= f <= 1:
        return knots[i] + f * rise, rise
    square = 3 * rise - 2 * left - right
    cube = left + right - 2 * rise
    return knots[i] + f * (left + f * (square + f * cube)), left + f * (2 * square + 3 * f * cube)


def mapped(knots: Floats, scores: Floats) -> Floats:
    """(n, M), from knots (M, SCORES) and scores (n, M)."""
    out = np.empty(scores.shape)
    _map(knots, scores, out)
    return out


@kernel
def _map(knots: Floats, scores: Floats, out: Floats) -> None:
    for n, m in np.ndindex(scores.shape):
        place = scores[n, m] - SCORES[0]
        i = int(min(max(place, 0.0), len(SCORES) - 2.0))
        out[n, m] = _piece(knots[m], i, place - i)[0]


@kernel
def _distribution(knots: Floats, columns: Any, x: Floats, cdf: Floats, density: Floats) -> None:
    """Inverts the map by a linear guess and two Newton steps, which gives each x its score."""
    for k, n in np.ndindex(x.shape):
        curve = knots[k, columns[n]]
        i = np.int64(0)  # A literal zero would have the helper compiled twice.
        while i < len(SCORES) - 2 and x[k, n] > curve[i + 1]:
            i += 1
        f = (x[k, n] - curve[i]) / (curve[i + 1] - curve[i] + 1e-300)
        derivative = 1.0
        for _ in range(2):
            value, derivative = _piece(curve, i, f)
            step = f + (x[k, n] - value) / (derivative + 1e-300)
            f = min(max(step, 0.0), 1.0) if 0 <= f <= 1 else f
        z = min(max(SCORES[i] + f, -38.0), 38.0)
        cdf[k, n] = math.erfc(-z / math.sqrt(2)) / 2
        density[k, n] = math.exp(-z * z / 2) / (math.sqrt(2 * math.pi) * (derivative + 1e-300))


@dataclass(frozen=True)
class Skewed:
    knots: Floats  # (K, M, SCORES), on the working scale
    link: Link
    smooth: bool = True

    @cached_property
    def _cumulants(self) -> tuple[Floats, ...]:
        mean = self.knots @ WEIGHTS
        deviations = self.knots - mean[..., None]
        squares = deviations * deviations
        variance = squares @ WEIGHTS
        third = (squares * deviations) @ WEIGHTS
        fourth = (squares * squares) @ WEIGHTS
        return mean, variance / _NORMAL_VARIANCE, third, fourth - _NORMAL_KURTOSIS * variance**2

    @cached_property
    def _moments(self) -> tuple[Floats, Floats]:
        mean, variance = self._cumulants[:2]
        if self.link.name == "identity":
            return mean, variance
        values = self.knots
        weights = WEIGHTS
        if variance.max() > _WIDE:
            scores = np.arange(-6, 9, 0.5)
            flat = self.knots.reshape(-1, len(SCORES))
            values = mapped(flat, np.repeat(scores[:, None], len(flat), axis=1))
            values = values.T.reshape(*mean.shape, -1)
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
        x = x + np.zeros((len(self.knots), len(places)))
        cdf, density = np.empty((2, *x.shape))
        _distribution(self.knots, places, x, cdf, density)
        return cdf, density

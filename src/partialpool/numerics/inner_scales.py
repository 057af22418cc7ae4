"""Conditionals that have an inner variable: a group's own noise, or the scale behind a Student-t.

That variable is summed over L inner nodes, which are equally spaced in its log. A larger `fineness`
puts them closer together and lets them reach farther.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import sici

from partialpool.numerics.arrays import Floats, Index, Ints, normalised
from partialpool.numerics.distributions import Conditional
from partialpool.numerics.links import LOG, Link

INNER_DROP = 12.0  # of an inner integrand's log, at the ends of its nodes


def choose(weights: Floats, rng: np.random.Generator) -> Ints:
    """(K, 1, M) places along the middle axis, drawn by `weights` (K, L, M)."""
    passed = np.cumsum(weights, axis=1) < rng.random(weights[:, :1].shape)
    return np.asarray(np.minimum(passed.sum(axis=1, keepdims=True), weights.shape[1] - 1))


def gamma_reach(shape: Floats | float, fineness: float) -> tuple[Floats, Floats]:
    """How far the log of a Gamma variable reaches below and above its mode."""
    drop = INNER_DROP * fineness / shape
    below = np.sqrt(2 * drop) + drop / (1 + np.sqrt(1 / drop) / 3)
    above = np.log1p(np.sqrt(2 * drop) + drop)
    return below, above


def gamma_step(shape: Floats | float, fineness: float) -> Floats:
    """The spacing of nodes in the log of a Gamma variable."""
    return np.asarray(1 / (fineness * np.sqrt(shape / 0.6 + 1.5)))


def student_scales(df: float, outlier: float, fineness: float) -> tuple[Floats, Floats]:
    """A Student-t is a normal whose precision is multiplied by a Gamma(df/2, df/2) variable.

    Gives that multiplier's nodes and log weights (L,), reaching effects whose square is `outlier`
    squared scales.
    """
    # Given an effect e, in scales, the multiplier is Gamma((df + 1) / 2, (df + e²) / 2). The mode of
    # its log is highest for e = 0, and lowest for the outlier.
    shape = (df + 1) / 2
    below, above = gamma_reach(shape, fineness)
    outlier_mode = math.log((df + 1) / (df + min(np.nan_to_num(outlier, nan=1e12), 1e12)))
    prior_below = gamma_reach(df / 2, fineness)[0]
    lowest = float(min(outlier_mode - below, -prior_below))
    highest = float(above) + math.log1p(1 / df)
    step = float(gamma_step(shape, fineness)) * 1.2
    logs = -np.arange(-highest, -lowest, step)
    log_weights = df / 2 * (logs - np.expm1(logs))
    return np.exp(logs), log_weights - normalised(log_weights)[1]


def _mixed_cumulants(weights: Floats, cumulants: tuple[Floats, ...]) -> tuple[Floats, ...]:
    """The mixture's first four (K, M), from those of its parts (K, L, M). Missing ones are zero."""

    def mixed(values: Floats) -> Floats:
        return np.asarray(np.einsum("klm,klm->km", weights, np.broadcast_to(values, weights.shape)))

    means, variances, third, fourth = [*cumulants, *np.zeros((3, 1))][:4]
    mean = mixed(means)
    shift = means - mean[:, None]
    square = shift * shift
    variance = mixed(variances + square)
    third_moment = mixed(third + shift * (square + 3 * variances))
    fourth_moment = mixed(
        fourth + 4 * shift * third + square * (square + 6 * variances) + 3 * variances**2
    )
    return mean, variance, third_moment, fourth_moment - 3 * variance**2


@dataclass(frozen=True)
class Mixed:
    """`parts` has K L rows, mixed within each node by `weights` (K, L, M)."""

    parts: Conditional
    weights: Floats
    smooth: bool = False  # its cumulants can hide two modes, or a heavy tail

    @property
    def link(self) -> Link:
        return self.parts.link

    def _by_node(self, arrays: tuple[Floats, ...]) -> tuple[Floats, ...]:
        return tuple(a.reshape(*self.weights.shape[:2], -1) for a in arrays)

    def moments(self) -> tuple[Floats, Floats]:
        means, variances = self._by_node(self.parts.moments())
        mean = (self.weights * means).sum(axis=1)
        return mean, (self.weights * (variances + (means - mean[:, None]) ** 2)).sum(axis=1)

    def cumulants(self) -> tuple[Floats, ...]:
        return _mixed_cumulants(self.weights, self._by_node(self.parts.cumulants()))

    def distribution(self, x: Floats, columns: Index) -> tuple[Floats, Floats]:
        x = x if x.ndim == 1 else np.repeat(x, self.weights.shape[1], axis=0)
        cdf, density = self._by_node(self.parts.distribution(x, columns))
        weights = self.weights[..., columns]
        return np.einsum("klm,klm->km", weights, cdf), np.einsum("klm,klm->km", weights, density)


@dataclass(frozen=True)
class Tabulated:
    """A positive value, from the weights at equally spaced logs (K, L, M), by sinc interpolation."""

    logs: Floats
    weights: Floats
    link: Link = LOG
    smooth: bool = True

    def moments(self) -> tuple[Floats, Floats]:
        values = np.exp(self.logs)
        mean = (self.weights * values).sum(axis=1)
        return mean, (self.weights * (values - mean[:, None]) ** 2).sum(axis=1)

    def cumulants(self) -> tuple[Floats, ...]:
        return _mixed_cumulants(self.weights, (self.logs,))

    @cached_property
    def _at_half_steps(self) -> tuple[Floats, Floats]:
        """The CDF, and its density in half steps, (K, M, 2 L - 1)."""
        count = self.weights.shape[1]
        weights = self.weights.swapaxes(1, 2)
        distances = np.arange(2 * count - 1) / 2 - np.arange(count)[:, None]  # in whole steps
        rows = weights.reshape(-1, count)
        cdf = rows @ (0.5 + sici(np.pi * distances)[0] / np.pi)
        density = rows @ (np.sinc(distances) / 2)
        shape = (*weights.shape[:2], -1)
        return cdf.reshape(shape), density.reshape(shape)

    def distribution(self, x: Floats, columns: Index) -> tuple[Floats, Floats]:
        """Between half steps, by the cubic with those values and densities."""
        cdf, density = self._at_half_steps
        nodes, values, size = cdf.shape
        first = self.logs[:, 0, columns]
        half_step = (self.logs[:, 1, columns] - first) / 2
        place = (x - first) / half_step
        inside = np.clip(np.nan_to_num(place), 0, size - 1.000001)
        f, cell = np.modf(inside)
        flat_index = (values * np.arange(nodes)[:, None] + np.arange(values)[columns]) * size
        flat_index += cell.astype(np.int64)
        start = cdf.take(flat_index)
        rise = cdf.take(flat_index + 1) - start
        left_slope = density.take(flat_index)
        right_slope = density.take(flat_index + 1)
        square = 3 * rise - 2 * left_slope - right_slope
        cube = left_slope + right_slope - 2 * rise
        cubic = start + f * (left_slope + f * (square + f * cube))
        slope = left_slope + f * (2 * square + 3 * f * cube)
        return cubic, slope * (inside == place) / half_step

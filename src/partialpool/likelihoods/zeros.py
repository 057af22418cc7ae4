"""Any count of events, with a chance of its own for zero. That is the first own parameter."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from partialpool.likelihoods.base import Own
from partialpool.likelihoods.counts import LARGEST_COUNT, Events
from partialpool.numerics.arrays import Floats
from partialpool.numerics.special import log1m_exp

_ZERO = np.zeros(1)
_LEAST_ETA = -200  # keeps the chance of a count above zero from underflowing


@dataclass(frozen=True)
class _Zeros(Events):
    base: Events = field(kw_only=True)
    chance: ClassVar[Own]
    zeros: ClassVar[str]
    centre = "rate of the count part"

    @abstractmethod
    def log_factor(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        """The log of the factor on the chances that `base` gives to counts above zero."""

    @property
    def suits(self) -> str:
        return f"{self.base.suits}, {self.zeros}"

    @property
    def own(self) -> tuple[Own, ...]:
        return self.chance, *self.base.own

    def guess(self, y: Floats, weights: Floats, level: float, unit: float) -> list[float]:
        zeros = (weights @ (y == 0) + 1) / (weights.sum() + 2)
        return [float(zeros), *self.base.guess(y, weights, level, unit)]

    def constant(self, y: Floats, size: Floats) -> Floats:
        return self.base.constant(y, size)

    def working_mean(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        eta = np.maximum(eta, _LEAST_ETA)
        return eta + self.log_factor(size, eta, *own)

    def tail(self, y: Floats, size: Floats, eta: Floats, *own: Floats, above: bool) -> Floats:
        eta = np.maximum(eta, _LEAST_ETA)
        upper = self.base.tail(y, size, eta, *own[1:], above=True)
        upper = np.minimum(upper * np.exp(self.log_factor(size, eta, *own)), 1)
        return upper if above else 1 - upper

    def variance(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        factor = np.exp(self.log_factor(size, eta, *own))
        mean = self.expected(size, eta)
        square = self.base.variance(size, eta, *own[1:]) + mean**2
        return np.maximum(factor * square - (factor * mean) ** 2, 0)


class ZeroInflated(_Zeros):
    """A row is zero with some chance, and otherwise a count, which may be zero too."""

    zeros = "with extra zeros"
    chance = Own("zero_inflation", "probability", "zero_inflation is the chance of an extra zero.")

    def log_factor(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return np.log1p(-own[0])

    def log_density(self, y: Floats, size: Floats, eta: Floats, *own: Floats) -> Floats:
        counted = self.base.log_density(y, size, eta, *own[1:]) + np.log1p(-own[0])
        if not (y == 0).any():
            return counted
        return np.where(y == 0, np.log(own[0] + np.exp(np.minimum(counted, 0)) + 1e-300), counted)

    def sample(self, rng: np.random.Generator, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return self.base.sample(rng, size, eta, *own[1:]) * (rng.random(eta.shape) >= own[0])

    def describe(self, y: str, size: str, centre: str) -> tuple[str, str]:
        words, symbols = self.base.describe(y, size, centre)
        return (
            f"{words} Some rows are zero regardless.",
            f"{symbols}, or 0 with the chance zero_inflation",
        )


class Hurdle(_Zeros):
    """A row is zero with some chance, and otherwise a count above zero."""

    zeros = "with zeros that have a cause of their own"
    chance = Own("hurdle", "probability", "hurdle is the chance of a zero.")
    size_matters = True

    def log_factor(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return np.log1p(-own[0]) - log1m_exp(self.base.log_density(_ZERO, size, eta, *own[1:]))

    def log_density(self, y: Floats, size: Floats, eta: Floats, *own: Floats) -> Floats:
        eta = np.maximum(eta, _LEAST_ETA)
        counted = self.base.log_density(y, size, eta, *own[1:]) + self.log_factor(size, eta, *own)
        return np.where(y == 0, np.log(own[0] + 1e-300) * (size > 0), counted)

    def side(self, y: Floats, size: Floats) -> Floats:
        return np.where(y == 0, np.nan, -1.0 * (y == 1))

    def sample(self, rng: np.random.Generator, size: Floats, eta: Floats, *own: Floats) -> Floats:
        """A count that comes out as zero is drawn again, by inverting the tail above zero."""
        size, eta, *rest = np.broadcast_arrays(size, np.maximum(eta, _LEAST_ETA), *own[1:])
        y = self.base.sample(rng, size, eta, *rest)
        passed = rng.random(eta.shape) >= own[0]
        again = passed & (y == 0) & (size > 0)
        given = [values[again] for values in (size, eta, *rest)]
        low = np.zeros(again.sum())
        high = np.full(again.sum(), LARGEST_COUNT)
        target = self.base.tail(low, *given, above=True) * rng.random(len(low))
        # The search doubles until it passes the target, and then halves the bracket.
        while len(rows := np.flatnonzero(high - low > 1)):
            middle = np.minimum(2 * low[rows] + 1, (low[rows] + high[rows]) // 2)
            past = self.base.tail(middle, *(a[rows] for a in given), above=True) <= target[rows]
            high[rows[past]] = middle[past]
            low[rows[~past]] = middle[~past]
        y[again] = high
        return y * passed

    def describe(self, y: str, size: str, centre: str) -> tuple[str, str]:
        words, symbols = self.base.describe(y, size, centre)
        return (
            f"{words} Whether there are any is decided apart.",
            f"{symbols} above 0, or 0 with the chance hurdle",
        )

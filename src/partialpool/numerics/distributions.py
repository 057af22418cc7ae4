"""Distributions of M values at each of K nodes. Arrays are (K, M).

Each works on a scale where it is close to normal: the value itself, its log or its logit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import betainc, betaln, expit, gammainc, gammaln, log_expit, ndtr

from partialpool.numerics.arrays import Bools, Floats, Index
from partialpool.numerics.links import IDENTITY, LOG, LOGIT, Link

_ROOT_TWO_PI = float(np.sqrt(2 * np.pi))
_AS_NORMAL = 1e7  # shape above which the special functions are slow, and the skew negligible


class Conditional(Protocol):
    @property
    def link(self) -> Link: ...

    @property
    def smooth(self) -> bool:
        """Whether small cumulants mean that it is nearly normal."""

    def moments(self) -> tuple[Floats, Floats]:
        """Mean and variance of the value."""

    def cumulants(self) -> tuple[Floats, ...]:
        """On the working scale: the first four, or two if it is normal there."""

    def distribution(self, x: Floats, columns: Index) -> tuple[Floats, Floats]:
        """CDF and density on the working scale, at one x for each of `columns`, or (K, M)."""


class Pooled(ABC):
    """A `Conditional` that finds the quantiles of its own mixture."""

    @abstractmethod
    def quantiles(self, shares: Floats, probabilities: Sequence[float]) -> Floats:
        """(P, M), where the nodes have these `shares`."""


def normal_distribution(x: Floats, mean: Floats, variance: Floats) -> tuple[Floats, Floats]:
    sd = np.sqrt(variance + 1e-300)
    z = np.clip((x - mean) / sd, -38, 38)
    return ndtr(z), np.exp(-0.5 * z * z) / (_ROOT_TWO_PI * sd)


@dataclass(frozen=True)
class Normal:
    mean: Floats
    variance: Floats
    link: Link = IDENTITY
    smooth: bool = True

    def moments(self) -> tuple[Floats, Floats]:
        if self.link == IDENTITY:
            return self.mean, self.variance
        mean = np.exp(np.minimum(self.mean + self.variance / 2, 150))  # of a lognormal
        return mean, mean * mean * np.expm1(np.minimum(self.variance, 150))

    def cumulants(self) -> tuple[Floats, ...]:
        return self.mean, self.variance

    def distribution(self, x: Floats, columns: Index) -> tuple[Floats, Floats]:
        return normal_distribution(x, self.mean[:, columns], self.variance[:, columns])


@dataclass(frozen=True)
class Exact:
    """Values that the hyperparameters leave no freedom."""

    at: Floats  # on the working scale
    link: Link = IDENTITY
    smooth: bool = False

    def moments(self) -> tuple[Floats, Floats]:
        return self.link.value(self.at), np.zeros(self.at.shape)

    def cumulants(self) -> tuple[Floats, ...]:
        return self.at, np.zeros(self.at.shape)

    def distribution(self, x: Floats, columns: Index) -> tuple[Floats, Floats]:
        below = self.at[:, columns] <= x
        return below.astype(float), np.zeros(below.shape)


@dataclass(frozen=True)
class Closed:
    """A whole posterior in closed form, of a model without hyperparameters. Arrays are (M,)."""

    mean: Floats
    variance: Floats
    quantile: Callable[[float], Floats]
    link: Link = IDENTITY
    smooth: bool = False

    def moments(self) -> tuple[Floats, Floats]:
        return self.mean[None], self.variance[None]

    def cumulants(self) -> tuple[Floats, ...]:
        raise TypeError("a closed form is never mixed")

    def distribution(self, x: Floats, columns: Index) -> tuple[Floats, Floats]:
        raise TypeError("a closed form is never mixed")


def _log_gamma_cumulants(shape: Floats) -> list[Floats]:
    """Polygamma functions 0 to 3 by their series: ten times faster than SciPy's.

    The asymptotic series is taken at shape + 3, and the recurrence then steps back down.
    """
    r = 1 / (shape + 3)
    square = r * r
    cumulants: list[Floats] = [
        -np.log(r) - r / 2 - square * (1 / 12 - square * (1 / 120 - square / 252)),
        r + square * (1 / 2 + r * (1 / 6 - square / 30)),
        -square * (1 + r * (1 + r * (1 / 2 - square / 6))),
        square * r * (2 + r * (3 + r * (2 - square))),
    ]
    for step in range(3):
        r = 1 / np.maximum(shape + step, 1e-30)
        square = r * r
        cumulants[0] -= r
        cumulants[1] += square
        cumulants[2] -= 2 * square * r
        cumulants[3] += 6 * square * square
    return cumulants


@dataclass(frozen=True)
class Beta:
    a: Floats
    b: Floats
    link: Link = LOGIT
    smooth: bool = True

    def moments(self) -> tuple[Floats, Floats]:
        total = self.a + self.b
        mean = self.a / total
        return mean, mean * (self.b / total) / (total + 1)

    def cumulants(self) -> tuple[Floats, ...]:
        # A Beta variable's logit is the difference of the logs of two Gamma variables.
        a = _log_gamma_cumulants(self.a)
        b = _log_gamma_cumulants(self.b)
        return a[0] - b[0], a[1] + b[1], a[2] - b[2], a[3] + b[3]

    def distribution(self, x: Floats, columns: Index) -> tuple[Floats, Floats]:
        a = self.a[:, columns]
        b = self.b[:, columns]
        huge = np.minimum(a, b) > _AS_NORMAL
        if huge.any():
            exact = Beta(np.where(huge, 1, a), np.where(huge, 1, b)).distribution(x, slice(None))
            return _either(huge, normal_distribution(x, np.log(a / b), 1 / a + 1 / b), exact)
        # Mirrored above one half, where 1 - p would lose its digits.
        mirrored = x > 0
        low = -np.abs(x)
        a, b = np.where(mirrored, b, a), np.where(mirrored, a, b)
        tail = betainc(a, b, expit(low))
        density = np.exp(a * log_expit(low) + b * log_expit(-low) - betaln(a, b))
        return np.where(mirrored, 1 - tail, tail), density


@dataclass(frozen=True)
class Gamma:
    shape: Floats
    rate: Floats
    link: Link = LOG
    smooth: bool = True

    def moments(self) -> tuple[Floats, Floats]:
        mean = self.shape / self.rate
        return mean, mean / self.rate

    def cumulants(self) -> tuple[Floats, ...]:
        first, *rest = _log_gamma_cumulants(self.shape)
        return (first - np.log(self.rate), *rest)

    def distribution(self, x: Floats, columns: Index) -> tuple[Floats, Floats]:
        shape = self.shape[:, columns]
        rate = self.rate[:, columns]
        huge = shape > _AS_NORMAL
        if huge.any():
            exact = Gamma(np.where(huge, 1, shape), rate).distribution(x, slice(None))
            return _either(huge, normal_distribution(x, np.log(shape / rate), 1 / shape), exact)
        log_y = np.minimum(x + np.log(rate), 700)
        y = np.exp(log_y)
        return gammainc(shape, y), np.exp(shape * log_y - y - gammaln(shape))


def _either(
    choice: Bools,
    first: tuple[Floats, Floats],
    second: tuple[Floats, Floats],
) -> tuple[Floats, Floats]:
    return np.where(choice, first[0], second[0]), np.where(choice, first[1], second[1])

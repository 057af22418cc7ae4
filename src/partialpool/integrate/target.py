"""What an integrator takes and gives. Points are (K, d) and unconstrained."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from partialpool.numerics import costs
from partialpool.numerics.arrays import Bools, Floats, Ints

Function: TypeAlias = Callable[[Floats], Floats]

NORMAL_WIDTH = 3.29  # of a 90% interval, in SDs: errors are in units of that width over this
CHECKED = np.array([0.025, 0.05, 0.5, 0.95, 0.975])  # the quantiles that the tolerance covers
# The share of a density's error that integrals over its nodes inherit. They depend on its low
# moments, whose error is well below that of its tails.
INHERITED = 1 / 3
FARTHEST = 60.0  # from a mode, on a logarithmic axis


@dataclass(frozen=True)
class Nodes:
    points: Floats
    weights: Floats  # sum to one; a few may be negative

    def __len__(self) -> int:
        return len(self.weights)

    def with_weight(self) -> "Nodes":
        """Only those that have any."""
        kept = self.weights != 0
        return self if kept.all() else Nodes(self.points[kept], self.weights[kept])

    def spaced(self, count: int) -> Ints:
        """Some nodes that, equally weighted, roughly stand for all."""
        cumulative = np.cumsum(np.maximum(self.weights, 0))
        return np.asarray(
            np.searchsorted(cumulative, (np.arange(count) + 0.5) * cumulative[-1] / count)
        )


class Leeway(NamedTuple):
    """The factors by which an error may stay above the tolerance, where going on would take long.

    The first holds once meeting the tolerance would take more than `costs.MOMENT`. The second holds
    once coming within the first would take more than `costs.SECOND`. In the methods, `seconds` gives
    the work of dividing the error by some factor.
    """

    after_a_moment: float = 1.0
    after_a_second: float = 1.0

    def aim(self, error: float, tolerance: float, seconds: Callable[[float], float]) -> float:
        is_near = seconds(error / tolerance) <= costs.MOMENT
        return tolerance if is_near else tolerance * self.after_a_moment

    def settles(self, error: float, tolerance: float, seconds: Callable[[float], float]) -> bool:
        """Whether to stop here."""
        if error <= self.aim(error, tolerance, seconds):
            return True
        shortfall = error / (tolerance * self.after_a_moment)
        return error <= tolerance * self.after_a_second and seconds(shortfall) > costs.SECOND


NO_LEEWAY = Leeway()


@dataclass(frozen=True)
class Target:
    """A density to integrate, and the results that must come out right."""

    log_density: Function  # -> (K,)
    log_prior: Function  # -> (K,): a term of it that costs little
    smooth: Function  # -> (n, K): coordinates in which the likelihood is close to a polynomial
    starts: Floats  # where modes may be, the likeliest first
    logarithmic: Bools  # (d,) axes that are the log of a positive number
    logistic: Bools  # (d,) axes that are the logit of a bounded one
    order: Ints  # (d,) the axes, arranged so that each depends most simply on the earlier ones
    report: Function  # -> (r, K): quantities whose means, SDs and quantiles are wanted
    moments: Floats  # (r,) how many of each one's first two moments exist
    floors: Floats  # (r,) the least posterior SD by which each one's error is judged
    watch: Function  # -> (w, K): more quantities whose variances the range must hold
    influence: Callable[[Nodes], Floats]  # -> (F, K): integrands, scaled to units of the tolerance
    regular: bool  # whether so many groups inform every axis that the density may be near normal
    cost: float  # rough seconds for one point, from the problem's size and not from a clock
    leeway: Leeway = NO_LEEWAY
    heavy: bool = False  # whether so few groups inform a scale that its tail is long
    guides: int = 0  # how many last rows of `smooth` are not coordinates, but parts of the density
    noisy: bool = False  # whether the density has a little noise, from an iteration
    # A cheap density that is close to this one, if there is one. What it leaves may be a little rough.
    approximation: Function | None = None

    @property
    def cheap_part(self) -> Function:
        return self.approximation or self.log_prior

    @property
    def dimension(self) -> int:
        return len(self.logarithmic)

    @property
    def bent(self) -> Bools:
        """(d,) axes that are a log or a logit."""
        return self.logarithmic | self.logistic

    def evaluate(self, points: Floats) -> Floats:
        return finite(self.log_density, points)


def finite(log_density: Function, points: Floats) -> Floats:
    """Far points overflow; they count as impossible."""
    with np.errstate(all="ignore"):
        values = log_density(points)
    return np.where(np.isfinite(values), values, -np.inf)


class Density(Protocol):
    """The normalised continuous density."""

    def cloud(self) -> Nodes:
        """Many points of positive weight."""

    def summarise(self, function: Function, probabilities: Sequence[float]) -> Floats:
        """(r, 2 + P): the mean, SD and quantiles of each row of `function`."""

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        """Independent points."""


@dataclass(frozen=True)
class Integral:
    method: str
    nodes: Nodes
    density: Density
    log_value: float  # of the integral: the log evidence
    error: float  # of the reported quantities and `log_value`
    node_error: float  # of the influence integrals over `nodes`
    evaluations: int
    ess: float | None = None  # the effective sample size, as a share of the points

    @property
    def worst(self) -> float:
        return largest_error(self.error, self.node_error)


def largest_error(*errors: float) -> float:
    """An error that could not be computed counts as infinite, where `max` would pass over it."""
    return float(np.where(np.isnan(errors), np.inf, errors).max())


@dataclass(frozen=True)
class Point:
    """All the mass at one point."""

    at: Floats

    def cloud(self) -> Nodes:
        return Nodes(self.at[None], np.ones(1))

    def summarise(self, function: Function, probabilities: Sequence[float]) -> Floats:
        summary = np.repeat(function(self.at[None]), 2 + len(probabilities), axis=1)
        summary[:, 1] = 0
        return summary

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        return np.repeat(self.at[None], count, axis=0)


def mean_and_sd(values: Floats, weights: Floats) -> Floats:
    """(r, 2), from values (r, K)."""
    with np.errstate(over="ignore", invalid="ignore"):
        mean = np.einsum("rk,k->r", values, weights)
        deviations = values - mean[:, None]
        variance = np.einsum("rk,rk,k->r", deviations, deviations, weights)
    return np.stack([mean, np.sqrt(np.maximum(variance, 0))], axis=1)


def weighted_quantiles(values: Floats, weights: Floats, probabilities: Floats) -> Floats:
    order = np.argsort(values)
    ordered = weights[order]
    cumulative = np.cumsum(ordered)
    return np.asarray(
        np.interp(probabilities * cumulative[-1], cumulative - ordered / 2, values[order])
    )


def in_sds(difference: Floats, quantiles: Floats, floors: Floats) -> Floats:
    """A difference (r, n) over the posterior SD that the CHECKED quantiles (r, 5) imply."""
    with np.errstate(invalid="ignore"):
        unit = np.maximum((quantiles[:, 3] - quantiles[:, 1]) / NORMAL_WIDTH, floors)
    varies = unit > 1e-13 * np.abs(quantiles[:, 2])
    return np.abs(difference[varies]) / unit[varies, None]

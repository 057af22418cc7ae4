"""The two kinds of count: events in an exposure, and successes in trials."""

from abc import abstractmethod
from typing import ClassVar

import narwhals as nw
import numpy as np

from partialpool.likelihoods.base import Likelihood, Rule
from partialpool.numerics.arrays import Floats
from partialpool.numerics.distributions import Beta, Conditional, Gamma
from partialpool.numerics.links import CDF_LINKS, LOG, Logit

LARGEST_COUNT = 1e15  # float64 holds whole numbers exactly up to here
LEAST_DISPERSION = 1e-9  # stands for zero
_WHOLE = f"must be a whole number from 0 to {LARGEST_COUNT:g}"


def not_count(x: nw.Expr) -> nw.Expr:
    return (x < 0) | (x > LARGEST_COUNT) | (x != x.floor())


class Counts(Likelihood):
    counts = True
    prior_row: ClassVar[tuple[float, float]]  # y and size that make a lone group's prior

    @abstractmethod
    def unit_variance(self, mean: Floats) -> Floats:
        """Of the simplest family of this kind, at size 1."""

    @abstractmethod
    def alone(self, y: Floats, size: Floats) -> Conditional:
        """The posterior of a total's own mean in that family, under `prior_row`."""

    def tally(self, y: Floats, size: Floats) -> tuple[Floats, Floats]:
        """The y and size that, added up, give a group's rough level."""
        return y, size

    def rough(self, y: Floats, size: Floats) -> Floats:
        y, size = self.tally(y, size)
        return self.link.working((y + 0.5) / np.maximum(size + self.bounded, 1e-100))

    def side(self, y: Floats, size: Floats) -> Floats:
        y, size = self.tally(y, size)
        return np.where(size > 0, np.where(y == 0, -1.0, self.bounded & (y == size)), np.nan)


class Events(Counts):
    links = (LOG,)
    value = "rate"
    offset_in_size = True
    size_terms = ("exposure",)
    size_name = "exposure"
    prior_row = 0.5, 0.0  # Gamma(1/2, 0)

    def support(self, y: nw.Expr, size: nw.Expr) -> list[Rule]:
        return [
            Rule(not_count(y), ("y",), f"a count {_WHOLE}"),
            Rule(size < 0, ("size",), "an exposure can't be negative"),
            Rule((y > 0) & (size == 0), ("y", "size"), "there can't be events in zero exposure"),
        ]

    def expected(self, size: Floats, eta: Floats) -> Floats:
        return np.asarray(size * np.exp(np.minimum(eta, 300)))

    def unit_variance(self, mean: Floats) -> Floats:
        return mean

    def alone(self, y: Floats, size: Floats) -> Gamma:
        return Gamma(y + 0.5, np.where(size > 0, size, np.nan))


class Successes(Counts):
    link: Logit
    links = CDF_LINKS
    value = "proportion"
    bounded = True
    size_terms: ClassVar[tuple[str, ...]] = ("trials",)
    size_name = "trials"
    prior_row = 1.0, 2.0  # Beta(1, 1)

    def support(self, y: nw.Expr, size: nw.Expr) -> list[Rule]:
        return [
            Rule(not_count(y), ("y",), f"a count {_WHOLE}"),
            Rule(not_count(size), ("size",), f"the number of trials {_WHOLE}"),
            Rule(y > size, ("y", "size"), "there can't be more successes than trials"),
        ]

    def unit_variance(self, mean: Floats) -> Floats:
        return mean * (1 - mean)

    def alone(self, y: Floats, size: Floats) -> Beta:
        return Beta(y + 1, size - y + 1)

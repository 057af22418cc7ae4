"""What a likelihood offers. The engines, the sampler and the checks all call this, and no more."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import narwhals as nw
import numpy as np

from partialpool.numerics.arrays import Floats
from partialpool.numerics.distributions import Conditional, Link

LARGEST_COUNT = 1e15  # float64 holds whole numbers exactly up to here
WHOLE = f"must be a whole number from 0 to {LARGEST_COUNT:g}"


class Rule(NamedTuple):
    """Rows that can't be."""

    wrong: nw.Expr
    about: tuple[str, ...]  # "y", "size" or both
    why: str


def not_count(x: nw.Expr) -> nw.Expr:
    return (x < 0) | (x > LARGEST_COUNT) | (x != x.floor())


@dataclass(frozen=True)
class Likelihood(ABC):
    """Of y given a row's linear predictor eta, and its size: its weight, trials or exposure.

    Arguments broadcast together.
    """

    link: ClassVar[Link]
    value: ClassVar[str]  # what a row's mean is called
    scale: ClassVar[str] = ""  # what eta is called, if it is not that mean
    size_terms: ClassVar[tuple[str, ...]]  # the response terms that give the size
    size_name: ClassVar[str]
    # Whether y counts: rows with one eta may then be added up, y to y and size to size.
    counts: ClassVar[bool] = True
    bounded: ClassVar[bool] = False  # whether y lies within a whole size, which is 1 by default
    offset_in_size: ClassVar[bool] = False  # whether exp(offset) multiplies the size
    prior_row: ClassVar[tuple[float, float]]  # y and size that make a lone group's prior

    @abstractmethod
    def support(self, y: nw.Expr, size: nw.Expr) -> list[Rule]: ...

    @abstractmethod
    def constant(self, y: Floats, size: Floats) -> Floats:
        """The part of the log density that has no parameter in it."""

    @abstractmethod
    def log_density(self, y: Floats, size: Floats, eta: Floats) -> Floats:
        """Without its constant."""

    @abstractmethod
    def derivatives(self, y: Floats, size: Floats, eta: Floats) -> tuple[Floats, Floats]:
        """The score in eta, and the information."""

    @abstractmethod
    def cdf(self, y: Floats, size: Floats, eta: Floats) -> Floats: ...

    @abstractmethod
    def variance(self, mean: Floats) -> Floats:
        """Of y, at size 1."""

    @abstractmethod
    def sample(self, mean: Floats, size: Floats, rng: np.random.Generator) -> Floats: ...

    @abstractmethod
    def describe(self, y: str, size: str, mean: str) -> tuple[str, str]:
        """In words, and in symbols."""

    def alone(self, y: Floats, size: Floats) -> Conditional:
        """The posterior of a total's own mean, under `prior_row`."""
        raise NotImplementedError

    def side(self, y: Floats, size: Floats) -> Floats:
        """-1 or 1 where the density rises without end as eta falls or grows; else 0."""
        return np.where(y == 0, -1.0, 1.0 * (self.bounded & (y == size)))

    def deviance(self, y: Floats, size: Floats, mean: Floats) -> Floats:
        best = np.clip(self.link.working(y / np.maximum(size, 1e-300)), -50, None)
        at_best = self.log_density(y, size, np.minimum(best, 50))
        return np.maximum(2 * (at_best - self.log_density(y, size, self.link.working(mean))), 0)

"""What every random term offers. Engines, solvers, the sampler and the answers call this, and no more.

A term has J levels with q effects each, whose prior is normal with the covariance

    inverse(precision) kron (root root')

`values` (K, width) are those of the term's own hyperparameters, at K nodes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from partialpool.data.reduced import Linear, Reduced
from partialpool.numerics.arrays import Bools, Floats, Ints
from partialpool.solvers.base import Design, EffectPrior, Effects, LevelPrecision
from partialpool.spec.priors import Prior
from partialpool.terms.priors.space import Block, Scale, Space, Warp

ZERO_SD = 1e-100  # stands for an SD of zero, so that shrinkage has its limit there


class Scaling(NamedTuple):
    """What the rest of a model tells a term about the size of its effects."""

    usual: Prior  # the default prior on the SD of a group's intercept
    # From the factor and each row's level: a guess of the levels' SD, and its noise floor.
    guess: Callable[[int, Ints], tuple[float, float]]


class Description(NamedTuple):
    """For the summary and the report."""

    symbol: str  # in the sum that gives the mean
    distribution: str
    remark: str  # on how to read its parameters


class Term(ABC):
    factor: int | None  # whose groups own its effects
    blocks: list[Block]  # its hyperparameters
    scales: list[Scale]  # the SD of each of its q effects
    count: int  # J
    links: Ints | None = None  # (2, L): the levels that the precision joins
    unit = 1.0  # by which a lone SD is multiplied to give the root

    @property
    @abstractmethod
    def fitted(self) -> Design:
        """How the fitted rows load on it."""

    @abstractmethod
    def design(self, rows: Linear, values: Floats) -> Design:
        """How any rows do. What the fitted levels leave open is on a negative level."""

    def root(self, values: Floats) -> Floats:
        """(K, q, q)"""
        return values[:, :1, None] * self.unit + ZERO_SD

    def precision(self, values: Floats) -> LevelPrecision | None:
        """None for independent levels."""
        return None

    def unseen(
        self, queries: Sequence[Linear], values: Floats, count: int, rng: np.random.Generator
    ) -> list[Floats]:
        """For each query (count, M): joint draws of what its rows have on negative levels.

        There is one draw at each node, or all are at one.
        """
        return [np.zeros((1, 1)) for _ in queries]

    def has_unseen(self, rows: Linear) -> Bools:
        """Which sums hold an effect that no data bound, such as that of a new group."""
        return rows.unseen([] if self.factor is None else [self.factor])

    def dimensions(self, data: Reduced) -> float:
        """How many the effects add to the coefficients'. The likelihood falls as the SD to that power."""
        return self.count

    def set_aside(self, data: Reduced) -> Bools | None:
        """Where the noise is unknown: rows that this term could fit exactly, and that are no measurements.

        It refuses any others that would prove that there is no noise.
        """
        return None

    def ridge(self, space: Space, noise: Scale) -> Warp | None:
        """Coordinates that straighten the posterior where this term and the noise trade off."""
        return None

    def step_variances(
        self, values: Floats, rows: Linear, shape: tuple[int, ...]
    ) -> Floats | float:
        """(K, ..., n - 1): of its roughness between neighbours, in rows that are laid out as (..., n)."""
        return 0.0

    def notes(self, data: Reduced, set_aside: Bools) -> list[str]:
        return []

    def describe(self, data: Reduced) -> Description:
        raise NotImplementedError

    @cached_property
    def space(self) -> Space:
        return Space(self.blocks)

    @property
    def varies(self) -> bool:
        return any(scale.prior.known != 0 for scale in self.scales)

    @cached_property
    def effects(self) -> Effects:
        return Effects(self.count, self.fitted, self.links)

    def prior(self, values: Floats) -> EffectPrior:
        return EffectPrior(self.root(values), self.precision(values))

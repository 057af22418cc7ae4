"""What every solver takes and gives. A solver integrates the effects b out of rows

    eta = x w + z b,   row r with the precision weights[r]

for any weights w on the m columns x. For normal rows those columns are the coefficients' and the
response, and w ends in -1. Each term's effects (J levels, q in each) have the prior covariance

    inverse(precision) kron (root root')

What is left is the Gram matrix of the columns under the inverse of the rows' marginal covariance.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.by_node import ByNode
from partialpool.numerics.work import batches

_WHOLE = np.ones((1, 1, 1))  # the share of a row's only level


class Design(NamedTuple):
    """How M rows load on one term: row m has z[:, m] times a weighted sum of S levels' effects.

    A negative level is one that the data say nothing about.
    """

    levels: Ints  # (S, M). Those of a row are distinct, unless their share is zero
    shares: Floats  # (K or 1, S, M or 1)
    z: Floats  # (q, M)

    @classmethod
    def of_groups(cls, codes: Ints, z: Floats) -> "Design":
        return cls(codes[None], _WHOLE, z)


class Effects(NamedTuple):
    """What a solver must know of a term once, before any node."""

    count: int  # type: ignore[assignment]  # J
    rows: Design  # of the fitted rows
    links: Ints | None = None  # (2, L): the levels that the prior joins; None if it joins none

    @property
    def size(self) -> int:
        return self.count * len(self.rows.z)


@dataclass(frozen=True)
class LevelPrecision(ByNode):
    """The prior precision among a term's levels."""

    diagonal: Floats  # (K, J)
    links: Floats  # (K, L)
    log_determinant: Floats  # (K,)


@dataclass(frozen=True)
class EffectPrior(ByNode):
    """The root is kept apart from the precision, so that an SD of zero stays exact."""

    root: Floats  # (K, q, q)
    precision: LevelPrecision | None = None  # None for the identity


EffectPriors: TypeAlias = tuple[EffectPrior, ...]  # by term


class Sums(NamedTuple):
    """M sums of effects and columns."""

    designs: Sequence[Design]  # by term
    x: Floats  # (m, M)


class Conditionals(NamedTuple):
    """Given the weights w on the columns, a sum is normal with the mean w . loadings."""

    loadings: Floats  # (m, K, M)
    variances: Floats  # (K, M)
    # From a solver that takes the terms in turn: the variance of each one's part, given those above it.
    by_term: dict[int, Floats]


class Solution(ABC):
    """At K nodes."""

    gram: Floats  # (K, m, m)
    log_determinant: Floats  # (K,), of the effects' posterior precision over their prior one

    @abstractmethod
    def conditionals(self, queries: Sequence[Sums]) -> list[Conditionals]: ...

    @abstractmethod
    def draw(
        self, weights: Floats, sigma: Floats, wanted: Sequence[Ints], rng: np.random.Generator
    ) -> list[Floats]:
        """n draws (q, n, levels) of each term's `wanted` levels: one at each node, or all at one.

        Each draw has its own `weights` (m, n) on the columns, and its deviations times its `sigma` (n,).
        """


class Solver(ABC):
    cost: float  # rough seconds for one node
    batch: int  # the most nodes to solve at once
    keeps_solutions = False  # whether a solution at many nodes is small enough to hold
    threads = True  # whether threads should share out the nodes, and not the work at one node

    @abstractmethod
    def solve(self, priors: EffectPriors) -> Solution:
        """For rows of unit weight."""

    def tune(self, priors: EffectPriors, weights: Floats | None, aim: float) -> float:
        """If it simulates: does so until the error meets the `aim`, or can't. Gives that error, in SDs.

        The first node is the mode, and the others lie one SD from it along each axis.
        """
        return 0.0

    def parts(self, nodes: int) -> list[slice]:
        return batches(nodes, self.cost if self.threads else 0.0, self.batch)


@dataclass(frozen=True)
class OnlyColumns(Solution):
    """All that is needed for sums without effects."""

    gram: Floats
    log_determinant: Floats

    def conditionals(self, queries: Sequence[Sums]) -> list[Conditionals]:
        return [Conditionals(query.x[:, None], np.zeros((1, 1)), {}) for query in queries]

    def draw(
        self, weights: Floats, sigma: Floats, wanted: Sequence[Ints], rng: np.random.Generator
    ) -> list[Floats]:
        return []


class NoEffects(Solver):
    cost = 1e-7
    batch = 1 << 14
    keeps_solutions = True
    threads = False

    def __init__(self, columns: Floats) -> None:
        self.solution = OnlyColumns((columns @ columns.T)[None], np.zeros(1))

    def solve(self, priors: EffectPriors) -> Solution:
        return self.solution

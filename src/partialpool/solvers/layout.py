"""The unknowns of a solver with row weights: the effects, factor by factor, then p coefficients.

Each effect has a standard normal prior. A row touches Q of them, in its slots.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from partialpool.data.reduced import Factor
from partialpool.numerics.arrays import Floats, Ints


class Pattern(NamedTuple):
    """Where each entry of the precision is kept. The first `sparse` unknowns have short columns."""

    starts: Ints  # (sparse + 1,) of each sparse column's entries
    below: Ints  # each entry's row
    columns: Ints  # (R, Q): the effect in each slot
    pairs: Ints  # (R, Q (Q + 1) / 2): the entry for each two slots, by rows of the upper triangle
    diagonal: Ints  # each unknown's entry
    border: Ints  # each unknown's entry for the first coefficient; the others follow it
    x: Floats  # (R, p)
    sparse: int
    dense: int  # T


class Sums(NamedTuple):
    """M sums of the unknowns, at K nodes."""

    columns: Ints  # (M, Q); -1 for a new group
    z: Floats  # (K, M, Q)
    x: Floats  # (M, p)


@dataclass(frozen=True)
class Gaussian:
    """At K nodes."""

    z: Floats  # (K, R, Q)
    factors: Any  # (K, ...): what the solver needs for further solves
    dense: Floats  # (K, T T): the dense unknowns' covariance; given the coefficients, if plugged in
    shared: Floats  # (K, p, p): the coefficients' covariance
    log_determinant: Floats  # of the precision of what is integrated out
    variances: Floats  # (K, R)
    cliques: Floats  # (K, R, Q + p): each row's covariance with its slots and the coefficients


def width_of(factor: Factor) -> int:
    return len(factor) * len(factor.effects.columns)


def chain_from(factors: dict[int, Factor], first: int | None = None) -> list[int]:
    """Factors that each enclose the last, from the `first` or else with the most effects in all.

    They are eliminated without fill.
    """

    def longest(starts: Iterable[int]) -> list[int]:
        chains = ([f, *longest(factors[f].enclosing)] for f in starts if f in factors)
        return max(chains, key=lambda c: (sum(width_of(factors[f]) for f in c), c), default=[])

    return longest(factors if first is None else [first])


def crossed_effects(factors: dict[int, Factor], first: int | None = None) -> int:
    """How many an exact solver would have to factor densely."""
    chain = chain_from(factors, first)
    return sum(width_of(factor) for f, factor in factors.items() if f not in chain)


class WeightedSolver(ABC):
    pattern: Pattern
    entries: int  # numbers in one node's `factors`
    cost: float  # rough seconds for one solve, besides the passes over the rows
    threads = True  # whether each node should have a thread, or BLAS all of them

    def __init__(self, factors: dict[int, Factor], order: list[int], chain: int, p: int) -> None:
        """`factors` are by their numbers in the data. The first `chain` of `order` are nested."""
        self.order, self.chain = order, order[:chain]
        self.widths = {f: len(factors[f].effects.columns) for f in order}
        *firsts, self.effects = np.cumsum([0, *(width_of(factors[f]) for f in order)]).tolist()
        self.firsts, self.unknowns = dict(zip(order, firsts, strict=True)), self.effects + p

    def columns(self, codes: Sequence[Ints], count: int) -> Ints:
        """(count, Q); -1 for a new group."""
        slots = [
            np.where(codes[f] < 0, -1, self.firsts[f] + self.widths[f] * codes[f] + t)
            for f in self.order
            for t in range(self.widths[f])
        ]
        return np.ascontiguousarray(np.reshape(slots, (-1, count)).T, dtype=np.int64)

    @abstractmethod
    def solve(self, z: Floats, weights: Floats, prior: Floats, plugged: bool) -> Gaussian:
        """z is (K, R, Q), and `prior` the coefficients' precision. They may be `plugged` in."""

    @abstractmethod
    def mean(self, gaussian: Gaussian, scores: Floats, shift: Floats) -> tuple[Floats, Floats]:
        """Of the unknowns and of the rows, where the rows' log densities have these scores at zero."""

    @abstractmethod
    def spreads(self, gaussian: Gaussian, sums: Sums) -> tuple[Floats, Floats]:
        """Variances (K, M), and covariances with the coefficients (K, M, p)."""

    @abstractmethod
    def deviations(
        self, gaussian: Gaussian, k: int, count: int, rng: np.random.Generator
    ) -> Floats:
        """(count, unknowns): draws about the mean, at one node."""

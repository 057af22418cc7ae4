"""Coefficients and effects together, for any row weights: the structure is analysed once.

The unknowns are the effects, each with a standard normal prior, and then the p coefficients.
Their precision is factored as L D L'. The largest factor and those that enclose it are eliminated
as sparse columns, which for nested factors fills nothing in; the other T unknowns form a dense
block. The covariance is then found on the same pattern (Takahashi, Fagan and Chin, 1973).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from partialpool.data.labels import rank_integers
from partialpool.data.reduced import Factor
from partialpool.numerics import lanes, lapack
from partialpool.numerics.arrays import Floats, Ints
from partialpool.solvers.base import check_dense_size
from partialpool.solvers.elimination import (
    Pattern,
    draw,
    eliminate,
    row_variances,
    select_inverse,
    substitute,
)


def _symmetric(upper: Floats) -> Floats:
    return np.triu(upper) + np.triu(upper, 1).swapaxes(-1, -2)


class SparseSolver:
    def __init__(self, factors: dict[int, Factor], codes: Sequence[Ints], x: Floats) -> None:
        """`factors` and `codes` are by their numbers in the data; x is (p, R)."""
        self.widths = {f: len(own.effects.columns) for f, own in factors.items()}
        sizes = {f: len(own) * self.widths[f] for f, own in factors.items()}
        self.chain, outer = [], list(factors)
        while outer:
            self.chain.append(max(outer, key=lambda f: (sizes[f], f)))
            outer = [f for f in factors[self.chain[-1]].enclosing if f in factors]
        others = sorted(set(factors) - set(self.chain), key=lambda f: (-len(factors[f]), -f))
        self.order = [*self.chain, *others]  # of the slots, and of the unknowns
        self.firsts = {f: sum(sizes[g] for g in self.order[:i]) for i, f in enumerate(self.order)}
        self.effects, sparse = sum(sizes.values()), sum(sizes[f] for f in self.chain)
        check_dense_size(self.effects - sparse, [factors[f].name for f in others])
        self.pattern = self._analyse(
            self.columns(codes, x.shape[1]), np.ascontiguousarray(x.T), sparse
        )
        self.unknowns = len(self.pattern.diagonal)
        self.entries = len(self.pattern.below) + self.pattern.dense**2

    def columns(self, codes: Sequence[Ints], count: int) -> Ints:
        """(count, Q); -1 for a new group."""
        slots = [
            np.where(codes[f] < 0, -1, self.firsts[f] + self.widths[f] * codes[f] + t)
            for f in self.order
            for t in range(self.widths[f])
        ]
        return np.ascontiguousarray(np.reshape(slots, (-1, count)).T, dtype=np.int64)

    def _analyse(self, columns: Ints, x: Floats, sparse: int) -> Pattern:
        """A sparse column's entries are the later effects that share a row with it, and the coefficients."""
        effects, unknowns = self.effects, self.effects + x.shape[1]
        left, right = (columns[:, slots] for slots in np.triu_indices(columns.shape[1]))
        keys, inside = left * unknowns + right, left < sparse
        borders = np.arange(sparse)[:, None] * unknowns + np.arange(effects, unknowns)
        entries, places = rank_integers(np.append(keys[inside], borders))
        dense, starts = (
            unknowns - sparse,
            np.searchsorted(entries, np.arange(sparse + 1) * unknowns),
        )
        pairs = len(entries) + (left - sparse) * dense + right - sparse
        pairs[inside] = places[: inside.sum()]
        rows = len(entries) + np.arange(dense) * dense
        diagonal = np.append(starts[:-1], rows + np.arange(dense))
        border = np.append(starts[1:], rows + dense) - x.shape[1]
        pairs = np.ascontiguousarray(pairs)
        return Pattern(
            starts, entries % unknowns, columns, pairs, diagonal, border, x, sparse, dense
        )

    def solve(self, z: Floats, weights: Floats, prior: Floats, plugged: bool) -> "Gaussian":
        """z is (K, R, Q), and `prior` the coefficients' precision. They may be `plugged` in."""
        pattern, p = self.pattern, len(prior)
        factors = np.zeros((len(z), self.entries))
        log_determinant = eliminate(pattern, z, weights, prior, factors)
        for k, block in enumerate(self.block(factors)):
            if not lapack.cholesky(block, len(block), upper=True):
                block[:], log_determinant[k] = np.eye(len(block)), np.nan  # an impossible node
            log_determinant[k] += 2 * np.log(block.diagonal()[: len(block) - p * plugged]).sum()
            lapack.inverse_from_cholesky(block, len(block), upper=True)
        covariance = factors.copy()
        block, n = self.block(covariance), pattern.dense - p
        shared = _symmetric(block[:, n:, n:])
        if plugged:
            block[:, :n, :n] -= block[:, :n, n:] @ np.linalg.solve(
                shared, block[:, :n, n:].swapaxes(1, 2)
            )
            block[:, :, n:] = 0
        select_inverse(pattern, factors, covariance)
        cliques = pattern.x @ np.pad(shared * (not plugged), [(0, 0), (0, 0), (z.shape[2], 0)])
        variances = row_variances(pattern, covariance, z, cliques)
        return Gaussian(
            z,
            factors,
            np.ascontiguousarray(covariance[:, len(pattern.below) :]),
            shared,
            log_determinant,
            variances,
            cliques,
        )

    def block(self, values: Floats) -> Floats:
        """(K, T, T), as a view of the last entries."""
        size = self.pattern.dense
        return values[:, values.shape[1] - size * size :].reshape(len(values), size, size)

    def mean(self, gaussian: "Gaussian", scores: Floats, shift: Floats) -> tuple[Floats, Floats]:
        """Of the unknowns and of the rows, where the rows' log densities have these scores at zero."""
        return substitute(self.pattern, gaussian.factors, gaussian.z, scores, shift)

    def deviations(
        self, gaussian: "Gaussian", k: int, count: int, rng: np.random.Generator
    ) -> Floats:
        """(count, unknowns): draws about the mean, at one node."""
        noise, sparse = (
            rng.standard_normal((count, len(self.pattern.diagonal))),
            self.pattern.sparse,
        )
        block = _symmetric(self.block(gaussian.dense)[k])
        root = lanes.cholesky(block + np.diag(1e-13 * block.diagonal() + 1e-200))
        noise[:, sparse:] = noise[:, sparse:] @ root.T
        draw(self.pattern, gaussian.factors[k], noise)
        return noise


@dataclass(frozen=True)
class Gaussian:
    """At K nodes."""

    z: Floats  # (K, R, Q)
    factors: Floats  # L and D, and the dense block's inverse
    dense: Floats  # (K, T T): the dense unknowns' covariance; given the coefficients, if plugged in
    shared: Floats  # (K, p, p): the coefficients' covariance
    log_determinant: Floats  # of the precision of what is integrated out
    variances: Floats  # (K, R)
    cliques: Floats  # (K, R, Q + p): each row's covariance with its slots and the coefficients

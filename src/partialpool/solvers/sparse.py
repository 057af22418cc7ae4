"""Coefficients and effects together, for any row weights: the structure is analysed once.

The precision is factored as L D L'. The largest factor and those that enclose it are eliminated
as sparse columns, which for nested factors fills nothing in; the other T unknowns form a dense
block. The covariance is then found on the same pattern (Takahashi, Fagan and Chin, 1973).
"""

from collections.abc import Sequence

import numpy as np

from partialpool.data.labels import rank_integers
from partialpool.data.reduced import Factor
from partialpool.numerics import costs, lanes, lapack
from partialpool.numerics.arrays import Floats, Ints
from partialpool.solvers.elimination import (
    draw,
    eliminate,
    row_variances,
    select_inverse,
    spreads,
    substitute,
)
from partialpool.solvers.layout import (
    Gaussian,
    Pattern,
    Sums,
    WeightedSolver,
    chain_from,
    width_of,
)


def _symmetric(upper: Floats) -> Floats:
    return np.triu(upper) + np.triu(upper, 1).swapaxes(-1, -2)


class SparseSolver(WeightedSolver):
    def __init__(
        self, factors: dict[int, Factor], codes: Sequence[Ints], x: Floats, first: int | None = None
    ) -> None:
        chain = chain_from(factors, first)
        others = sorted(set(factors) - set(chain), key=lambda f: (-len(factors[f]), -f))
        super().__init__(factors, [*chain, *others], len(chain), len(x))
        self.pattern = self._analyse(
            self.columns(codes, x.shape[1]),
            np.ascontiguousarray(x.T),
            sum(width_of(factors[f]) for f in chain),
        )
        dense, lengths = self.pattern.dense, np.diff(self.pattern.starts).astype(float)
        self.entries, self.threads = len(self.pattern.below) + dense**2, dense < costs.BLAS_THREADED
        self.cost = 2e-9 * float(lengths @ lengths) + 3e-11 * dense**3 + 1e-8 * dense**2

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

    def invert(
        self, z: Floats, weights: Floats, prior: Floats, plugged: bool
    ) -> tuple[Floats, Floats, Floats, Floats]:
        """The factors, the covariance on the same pattern, the coefficients' and the log determinant."""
        pattern, p = self.pattern, len(prior)
        factors = np.zeros((len(z), self.entries))
        log_determinant = eliminate(pattern, z, weights, prior, factors)
        block, size = self.block(factors), pattern.dense
        failed = ~lapack.cholesky(block, size, upper=True)
        if failed.any():  # a node so far out that it counts as impossible
            block[failed], log_determinant[failed] = np.eye(size), np.nan
        log_determinant += 2 * np.log(np.einsum("kaa->ka", block)[:, : size - p * plugged]).sum(1)
        lapack.inverse_from_cholesky(block, size, upper=True)
        covariance = factors.copy()
        block, n = self.block(covariance), pattern.dense - p
        shared = _symmetric(block[:, n:, n:])
        if plugged:
            block[:, :n, :n] -= block[:, :n, n:] @ np.linalg.solve(
                shared, block[:, :n, n:].swapaxes(1, 2)
            )
            block[:, :, n:] = 0
        select_inverse(pattern, factors, covariance)
        return factors, covariance, shared, log_determinant

    def solve(self, z: Floats, weights: Floats, prior: Floats, plugged: bool) -> Gaussian:
        factors, covariance, shared, log_determinant = self.invert(z, weights, prior, plugged)
        pattern = self.pattern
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

    def mean(self, gaussian: Gaussian, scores: Floats, shift: Floats) -> tuple[Floats, Floats]:
        return substitute(self.pattern, gaussian.factors, gaussian.z, scores, shift)

    def spreads(self, gaussian: Gaussian, sums: Sums) -> tuple[Floats, Floats]:
        return spreads(self.pattern, gaussian.factors, gaussian.dense, sums)

    def deviations(
        self, gaussian: Gaussian, k: int, count: int, rng: np.random.Generator
    ) -> Floats:
        return self.about(gaussian.factors[k], gaussian.dense[k : k + 1], count, rng)

    def about(self, factors: Floats, dense: Floats, count: int, rng: np.random.Generator) -> Floats:
        noise, sparse = rng.standard_normal((count, self.unknowns)), self.pattern.sparse
        block = _symmetric(self.block(dense)[0])
        root = lanes.cholesky(block + np.diag(1e-13 * block.diagonal() + 1e-200))
        noise[:, sparse:] = noise[:, sparse:] @ root.T
        draw(self.pattern, factors, noise)
        return noise

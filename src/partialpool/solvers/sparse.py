"""Coefficients and effects together, for any row weights: the structure is analysed once.

The unknowns are the effects, each with a standard normal prior, and then the p coefficients.
Their precision is factored as L D L'. The largest factor and those that enclose it are eliminated
as sparse columns, which for nested factors fills nothing in; the other T unknowns form a dense
block. The covariance is then found on the same pattern (Takahashi, Fagan and Chin, 1973).

A row touches Q effects, in its slots. Each node's matrix is one flat array: the sparse columns,
each from its diagonal down, and then the dense block's upper triangle, by rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from partialpool.data.labels import rank_integers
from partialpool.data.reduced import Factor
from partialpool.numerics import lanes, lapack
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import helper, kernel
from partialpool.solvers.base import check_dense_size


class Pattern(NamedTuple):
    starts: Ints  # (sparse + 1,) of each sparse column's entries
    below: Ints  # each entry's row
    columns: Ints  # (R, Q): the effect in each slot
    pairs: Ints  # (R, Q (Q + 1) / 2): the entry for each two slots, by rows of the upper triangle
    diagonal: Ints  # each unknown's entry
    border: Ints  # each unknown's entry for the first coefficient; the others follow it
    x: Floats  # (R, p)
    sparse: int
    dense: int  # T


@helper
def dense_row(pattern: Pattern, unknown: Any) -> Any:
    """Add a later unknown's number to this, for their entry."""
    return len(pattern.below) + (unknown - pattern.sparse) * pattern.dense - pattern.sparse


@helper
def _accumulate(pattern: Pattern, z: Floats, weights: Floats, values: Floats, gram: Floats) -> None:
    """Adds the rows' weighted products to one node's entries, and to the coefficients' `gram`."""
    x, slots = pattern.x, z.shape[1]
    for r in range(len(x)):
        row, pair = x[r], 0
        for s in range(slots):
            weighted = weights[r] * z[r, s]
            for t in range(s, slots):
                values[np.uint64(pattern.pairs[r, pair])] += weighted * z[r, t]
                pair += 1
            border = np.uint64(pattern.border[np.uint64(pattern.columns[r, s])])
            for i in range(len(row)):
                values[border + np.uint64(i)] += weighted * row[i]
        for i in range(len(row)):
            weighted = weights[r] * row[i]
            for j in range(len(row)):
                gram[i, j] += weighted * row[j]


@kernel
def _eliminate(pattern: Pattern, z: Floats, weights: Floats, prior: Floats, out: Floats) -> Floats:
    """Leaves L and D in `out` (K, entries), beside the dense block. Gives the log of D's product."""
    starts, below, p, logs = pattern.starts, pattern.below, len(prior), np.zeros(len(out))
    effects = len(pattern.diagonal) - p
    for k in range(len(out)):
        values, gram = out[k], prior.copy()
        for e in range(effects):
            values[pattern.diagonal[e]] = 1.0
        _accumulate(pattern, z[k], weights[k], values, gram)
        for i in range(p):
            for j in range(i, p):
                values[pattern.border[effects + i] + j] = gram[i, j]
        for c in range(pattern.sparse):
            first, end = starts[c], starts[c + 1]
            pivot = values[first] = max(values[first], 1.0)  # as it is without rounding
            logs[k] += math.log(pivot)
            for i in range(first + 1, end):
                ratio = values[i] / pivot
                if below[i] < pattern.sparse:
                    at = starts[below[i]]
                    for t in range(i, end):
                        while below[at] != below[t]:
                            at += 1
                        values[at] -= ratio * values[t]
                else:
                    at = dense_row(pattern, below[i])
                    for t in range(i, end):
                        values[np.uint64(at + below[np.uint64(t)])] -= ratio * values[np.uint64(t)]
                values[i] = ratio
    return logs


@kernel
def _select(pattern: Pattern, factors: Floats, out: Floats) -> None:
    """The covariance's sparse columns, in `out`, whose dense block is filled already."""
    starts, below = pattern.starts, pattern.below
    for k in range(len(out)):
        ratios, found = factors[k], out[k]
        for c in range(pattern.sparse - 1, -1, -1):
            first, end = starts[c], starts[c + 1]
            found[first:end], variance = 0.0, 1 / ratios[first]
            for i in range(first + 1, end):
                total = found[pattern.diagonal[below[i]]] * ratios[i]
                if below[i] < pattern.sparse:
                    at = starts[below[i]]
                    for t in range(i + 1, end):
                        while below[at] != below[t]:
                            at += 1
                        total += found[at] * ratios[t]
                        found[t] -= found[at] * ratios[i]
                else:
                    at = dense_row(pattern, below[i])
                    for later in range(i + 1, end):
                        u = np.uint64(later)  # unsigned, so that no index is checked for a sign
                        value = found[np.uint64(at + below[u])]
                        total += value * ratios[u]
                        found[u] -= value * ratios[i]
                found[i] -= total
                variance -= found[i] * ratios[i]
            found[first] = variance


@helper
def _substitute_back(pattern: Pattern, factors: Floats, values: Floats) -> None:
    for c in range(pattern.sparse - 1, -1, -1):
        for i in range(pattern.starts[c] + 1, pattern.starts[c + 1]):
            values[c] -= factors[i] * values[pattern.below[i]]


@helper
def _spread(pattern: Pattern, z: Floats, scores: Floats, effects: Floats, gamma: Floats) -> None:
    for r in range(len(scores)):
        for s in range(z.shape[1]):
            effects[np.uint64(pattern.columns[r, s])] += scores[r] * z[r, s]
        for i in range(len(gamma)):
            gamma[i] += scores[r] * pattern.x[r, i]


@helper
def _gather(pattern: Pattern, z: Floats, effects: Floats, gamma: Floats, etas: Floats) -> None:
    for r in range(len(etas)):
        eta = 0.0
        for s in range(z.shape[1]):
            eta += z[r, s] * effects[np.uint64(pattern.columns[r, s])]
        for i in range(len(gamma)):
            eta += pattern.x[r, i] * gamma[i]
        etas[r] = eta


@kernel
def _solve(
    pattern: Pattern, factors: Floats, z: Floats, scores: Floats, shift: Floats
) -> tuple[Floats, Floats]:
    """The covariance times (A' scores + shift), (K, unknowns); and A times that, (K, R)."""
    x, sparse, unknowns = pattern.x, pattern.sparse, len(pattern.diagonal)
    p, means, etas = x.shape[1], np.zeros((len(z), unknowns)), np.empty(scores.shape)
    for k in range(len(z)):
        mean, ratios = means[k], factors[k]
        gamma = mean[unknowns - p :]
        for i in range(p):
            gamma[i] = shift[i]
        _spread(pattern, z[k], scores[k], mean, gamma)
        for c in range(sparse):
            for i in range(pattern.starts[c] + 1, pattern.starts[c + 1]):
                mean[pattern.below[i]] -= ratios[i] * mean[c]
            mean[c] /= ratios[pattern.starts[c]]
        right, tail = mean[sparse:].copy(), mean[sparse:]
        tail[:] = 0.0
        for a in range(pattern.dense):
            row, own, later = ratios[pattern.diagonal[sparse + a] :], tail[a:], right[a:]
            total = -row[0] * later[0]
            for b in range(len(own)):
                total += row[b] * later[b]
                own[b] += row[b] * later[0]
            own[0] += total
        _substitute_back(pattern, ratios, mean)
        _gather(pattern, z[k], mean, gamma, etas[k])
    return means, etas


@helper
def _row(pattern: Pattern, covariance: Floats, z: Floats, r: Any, own: Floats) -> float:
    """A row's variance. `own` gets its covariances, and has those among coefficients already."""
    row, slots, pair, variance = pattern.x[r], len(z), 0, 0.0
    fixed = own[slots:]
    for s in range(slots):
        border, total = (
            covariance[np.uint64(pattern.border[np.uint64(pattern.columns[r, s])]) :],
            0.0,
        )
        for i in range(len(row)):
            total += border[i] * row[i]
            fixed[i] += border[i] * z[s]
        total += covariance[np.uint64(pattern.pairs[r, pair])] * z[s]
        for t in range(s + 1, slots):
            value = covariance[np.uint64(pattern.pairs[r, pair + t - s])]
            total += value * z[t]
            own[t] += value * z[s]
        own[s], pair = own[s] + total, pair + slots - s
        variance += own[s] * z[s]
    for i in range(len(row)):
        variance += fixed[i] * row[i]
    return variance


@helper
def _node_rows(pattern: Pattern, covariance: Floats, z: Floats, own: Floats, out: Floats) -> None:
    for r in range(len(out)):
        out[r] = max(_row(pattern, covariance, z[r], r, own[r]), 1e-200)


@kernel
def _rows(pattern: Pattern, covariance: Floats, z: Floats, cliques: Floats) -> Floats:
    """Each row's variance (K, R). It completes `cliques`."""
    variances = np.empty(z.shape[:2])
    for k in range(len(z)):
        _node_rows(pattern, covariance[k], z[k], cliques[k], variances[k])
    return variances


@kernel
def _draw(pattern: Pattern, factors: Floats, noise: Floats) -> None:
    """In place, from (draws, unknowns): standard for the sparse ones, and drawn for the rest."""
    for values in noise:
        for c in range(pattern.sparse):
            values[c] /= math.sqrt(factors[pattern.starts[c]])
        _substitute_back(pattern, factors, values)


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
        log_determinant = _eliminate(pattern, z, weights, prior, factors)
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
        _select(pattern, factors, covariance)
        cliques = pattern.x @ np.pad(shared * (not plugged), [(0, 0), (0, 0), (z.shape[2], 0)])
        variances = _rows(pattern, covariance, z, cliques)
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
        return _solve(self.pattern, gaussian.factors, gaussian.z, scores, shift)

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
        _draw(self.pattern, gaussian.factors[k], noise)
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

"""The compiled loops of `sparse.SparseSolver`.

Each node's matrix is one flat array: the sparse columns,
each from its diagonal down, and then the dense block's upper triangle, by rows.
"""

import math
from typing import Any

import numpy as np

from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import helper, kernel
from partialpool.solvers.layout import Pattern, Sums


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
def eliminate(pattern: Pattern, z: Floats, weights: Floats, prior: Floats, out: Floats) -> Floats:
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
def select_inverse(pattern: Pattern, factors: Floats, out: Floats) -> None:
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
def substitute(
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
def row_variances(pattern: Pattern, covariance: Floats, z: Floats, cliques: Floats) -> Floats:
    """Each row's variance (K, R). It completes `cliques`."""
    variances = np.empty(z.shape[:2])
    for k in range(len(z)):
        _node_rows(pattern, covariance[k], z[k], cliques[k], variances[k])
    return variances


@kernel
def draw(pattern: Pattern, factors: Floats, noise: Floats) -> None:
    """In place, from (draws, unknowns): standard for the sparse ones, and drawn for the rest."""
    for values in noise:
        for c in range(pattern.sparse):
            values[c] /= math.sqrt(factors[pattern.starts[c]])
        _substitute_back(pattern, factors, values)


@helper
def load(sums: Sums, k: Any, m: Any, work: Floats) -> None:
    for s in range(sums.columns.shape[1]):
        if sums.columns[m, s] >= 0:
            work[sums.columns[m, s]] = sums.z[k, m, s]
    for i in range(sums.x.shape[1]):
        work[len(work) - sums.x.shape[1] + i] = sums.x[m, i]


@helper
def carry(pattern: Pattern, factors: Floats, c: Any, work: Floats) -> float:
    """Replaces a sparse unknown by its mean given the later ones. Gives the variance so removed."""
    if not 0 <= c < pattern.sparse or work[c] == 0:
        return 0.0
    loading, work[c] = work[c], 0.0
    for i in range(pattern.starts[c] + 1, pattern.starts[c + 1]):
        work[pattern.below[i]] -= factors[i] * loading
    return float(loading * loading / factors[pattern.starts[c]])


@helper
def unload(pattern: Pattern, sums: Sums, m: Any, work: Floats, places: Ints, values: Floats) -> int:
    """Moves what is left in `work`, all of it dense, to a short list."""
    count, unknowns = 0, len(work)
    for s in range(sums.columns.shape[1] + sums.x.shape[1]):
        c = (
            sums.columns[m, s]
            if s < sums.columns.shape[1]
            else unknowns - 1 - (s - sums.columns.shape[1])
        )
        first, end = (
            (pattern.starts[c], pattern.starts[c + 1]) if 0 <= c < pattern.sparse else (0, 1)
        )
        for i in range(first, end if c >= 0 else 0):
            e = pattern.below[i] if c < pattern.sparse else c
            if work[e] != 0:
                places[count], values[count], work[e] = e - pattern.sparse, work[e], 0.0
                count += 1
    return count


@kernel
def spreads(pattern: Pattern, factors: Floats, dense: Floats, sums: Sums) -> tuple[Floats, Floats]:
    p, size = sums.x.shape[1], pattern.dense
    variances, shared = np.zeros(sums.z.shape[:2]), np.zeros((*sums.z.shape[:2], p))
    work, places, values = np.zeros(len(pattern.diagonal)), np.empty(size, np.int64), np.empty(size)
    for k, m in np.ndindex(variances.shape):
        load(sums, k, m, work)
        variance = 0.0
        for s in range(sums.columns.shape[1]):
            c = sums.columns[m, s]
            variance += sums.z[k, m, s] ** 2 if c < 0 else carry(pattern, factors[k], c, work)
        count = unload(pattern, sums, m, work, places, values)
        for a in range(count):
            total = 0.0
            for b in range(count):
                total += (
                    values[b]
                    * dense[k, min(places[a], places[b]) * size + max(places[a], places[b])]
                )
            variance += values[a] * total
            for i in range(p):
                j = size - p + i
                shared[k, m, i] += (
                    values[a] * dense[k, min(places[a], j) * size + max(places[a], j)]
                )
        variances[k, m] = max(variance, 1e-200)
    return variances, shared

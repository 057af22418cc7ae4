"""The compiled loops of a sparse Cholesky factor L, with L L' the effects' posterior precision.

Each node's matrix is one flat array. The first columns are sparse, each from its diagonal down.
The last T form a dense square, which LAPACK factors. A column's parent is its first row below the
diagonal, and all its other rows are ancestors too (Davis, 2006).

Indices are cast to unsigned integers, for which Numba skips its check for negative ones.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import helper, kernel
from partialpool.solvers.weighted import Pairs, Slots

# This factor on the diagonal keeps the matrix positive where an SD is huge.
_JITTER = 1 + 1e-14
_SAFE_PRODUCT = 1e100  # of pivots, which one more can't make overflow


class Pattern(NamedTuple):
    """Column c has the entries i from starts[c] up to ends[c], in the rows rows[i + skips[c]]."""

    starts: Ints
    ends: Ints
    skips: Ints  # zero for a sparse column; the dense ones share one list of rows
    rows: Ints
    parents: Ints  # E where a column has none
    sparse: int  # the number of sparse columns


@kernel
def set_entries(entries: Ints, values: Floats, matrices: Floats) -> None:
    """As matrices[:, entries] = values, which NumPy does several times slower."""
    for k in range(len(matrices)):
        for i in range(len(entries)):
            matrices[k, np.uint64(entries[i])] = values[k, i]


@kernel
def add_rows(pair_entries: Ints, z: Floats, weights: Floats, matrices: Floats) -> None:
    """Adds each row's weighted products. `pair_entries` (pairs, R) has the place of each two of its slots."""
    for k in range(len(z)):
        pair = 0
        for s in range(z.shape[1]):
            for t in range(s, z.shape[1]):
                for r in range(z.shape[2]):
                    product = weights[k, r] * z[k, s, r] * z[k, t, r]
                    matrices[k, np.uint64(pair_entries[pair, r])] += product
                pair += 1


@kernel
def eliminate(pattern: Pattern, matrices: Floats) -> None:
    """In place: factors the sparse columns, and leaves in the dense square what they don't explain."""
    starts, ends, _, rows, _, sparse = pattern
    for matrix in matrices:
        for diagonal in starts:
            matrix[np.uint64(diagonal)] *= _JITTER
        for c in range(sparse):
            first = np.uint64(starts[c])
            end = np.uint64(ends[c])
            pivot = matrix[first] = math.sqrt(matrix[first])
            for i in range(first + np.uint64(1), end):
                matrix[i] /= pivot
            # The column's outer product is taken from the later columns, which have all its rows.
            for i in range(first + np.uint64(1), end):
                target = rows[i]
                entry = matrix[i]
                place = np.uint64(starts[target])
                if target < sparse:
                    for j in range(i, end):
                        while rows[place] != rows[j]:
                            place += np.uint64(1)
                        matrix[place] -= entry * matrix[j]
                else:
                    for j in range(i, end):
                        matrix[place + rows[j] - target] -= entry * matrix[j]


@kernel
def add_log_pivots(diagonals: Ints, factors: Floats, logs: Floats) -> None:
    """Adds log det L to `logs` (K,). The pivots are multiplied for as long as that is safe, since logs are slow."""
    for k in range(len(factors)):
        product = 1.0
        for diagonal in diagonals:
            product *= factors[k, np.uint64(diagonal)]
            if not 1 / _SAFE_PRODUCT < product < _SAFE_PRODUCT:
                logs[k] += math.log(product)
                product = 1.0
        logs[k] += math.log(product)


@kernel
def solve_forward(pattern: Pattern, factors: Floats, right: Floats) -> None:
    """In place: the inverse of L, times `right` (K, E, n)."""
    starts, ends, skips, rows, _, _ = pattern
    for k in range(len(right)):
        factor = factors[k]
        values = right[k]
        for c in range(len(values)):
            for a in range(values.shape[1]):
                values[c, a] /= factor[starts[c]]
            for i in range(starts[c] + 1, ends[c]):
                row = rows[np.uint64(i + skips[c])]
                entry = factor[np.uint64(i)]
                for a in range(values.shape[1]):
                    values[row, a] -= entry * values[c, a]


@kernel
def solve_back(
    pattern: Pattern, factors: Floats, columns: Ints, places: Ints, right: Floats
) -> None:
    """In place: the inverse of L', times `right` (K, columns, n).

    The `columns` are in order, and hold all their own ancestors. `places` (E,) finds each among them.
    """
    starts, ends, skips, rows, _, _ = pattern
    for k in range(len(right)):
        factor = factors[k]
        values = right[k]
        for place in range(len(columns) - 1, -1, -1):
            c = columns[place]
            unknown = np.uint64(place)
            for i in range(starts[c] + 1, ends[c]):
                row = np.uint64(places[rows[np.uint64(i + skips[c])]])
                entry = factor[np.uint64(i)]
                for a in range(values.shape[1]):
                    values[unknown, a] -= entry * values[row, a]
            for a in range(values.shape[1]):
                values[unknown, a] /= factor[starts[c]]


@kernel
def select_inverse(pattern: Pattern, factors: Floats, inverses: Floats) -> None:
    """The covariance on the pattern of L (Takahashi, Fagan and Chin, 1973).

    `inverses` comes with its dense square filled, and with zeros elsewhere.
    """
    starts, ends, _, rows, _, sparse = pattern
    for k in range(len(factors)):
        factor = factors[k]
        inverse = inverses[k]
        for c in range(sparse - 1, -1, -1):
            first = np.uint64(starts[c])
            end = np.uint64(ends[c])
            variance = 1 / factor[first]
            # The covariance of rows i and j is stored once, so it serves both of their sums here.
            for i in range(first + np.uint64(1), end):
                target = rows[i]
                entry = factor[i]
                diagonal = place = np.uint64(starts[target])
                total = inverse[place] * entry
                for j in range(i + np.uint64(1), end):
                    if target < sparse:
                        while rows[place] != rows[j]:
                            place += np.uint64(1)
                    else:
                        place = diagonal + rows[j] - target
                    total += inverse[place] * factor[j]
                    inverse[j] -= inverse[place] * entry
                inverse[i] = (inverse[i] - total) / factor[first]
                variance -= inverse[i] * entry
            inverse[first] = variance / factor[first]


@kernel
def _add_own_covariances(
    pair_entries: Ints, z: Floats, inverses: Floats, covariances: Floats
) -> None:
    for k in range(len(z)):
        pair = 0
        for s in range(z.shape[1]):
            for t in range(s, z.shape[1]):
                for r in range(z.shape[2]):
                    entry = inverses[k, np.uint64(pair_entries[pair, r])]
                    covariances[k, s, r] += entry * z[k, t, r]
                    if t > s:
                        covariances[k, t, r] += entry * z[k, s, r]
                pair += 1


def own_covariances(pair_entries: Ints, z: Floats, inverses: Floats) -> Floats:
    """(K, Q, R): of each row with the effects in its slots."""
    covariances = np.zeros(z.shape)
    _add_own_covariances(pair_entries, z, inverses, covariances)
    return covariances


def covariances(
    pattern: Pattern, factors: Floats, dense: Floats, sums: Slots, others: Slots, pairs: Pairs
) -> tuple[Floats, Floats]:
    """Each sum's variance (K, M), and its covariances with its partners among `others` of fitted levels.

    `dense` (K, T, T) is the upper triangle of the dense effects' covariance. The forward solve for a
    sum reaches only the ancestors of its effects, and the backward one is done only where it is asked for.
    """
    count = len(pattern.starts)
    variances = np.zeros((len(sums.z), sums.z.shape[2]))
    paired = np.zeros((len(sums.z), len(pairs.partners)))
    scratch = _Scratch(*np.zeros((2, count)), *np.full((5, count), -1))
    _solve_for_sums(pattern, factors, dense, sums, others, pairs, scratch, variances, paired)
    return variances, paired


class _Scratch(NamedTuple):
    """For one sum at one node. Each array has an entry for each effect."""

    forward: Floats  # the sum's loadings, solved through the sparse columns
    backward: Floats  # each effect's covariance with the sum
    # Each sum at each node has a stamp. An effect's value in `forward`, or in `backward`, counts only
    # if it has that stamp here, so that nothing needs clearing between sums.
    reached: Ints
    solved: Ints
    ancestors: Ints  # from `top` on: sparse effects, each before its parent
    path: Ints
    dense_reached: Ints


@helper
def _with_dense(
    dense: Floats, k: int, sparse: int, forward: Floats, reached: Ints, effect: Any, count: Any
) -> float:
    """A dense effect's covariance with the sum, which has reached `count` dense effects."""
    total = 0.0
    for n in range(count):
        low = min(effect, reached[n])
        high = max(effect, reached[n])
        total += forward[reached[n]] * dense[k, low - sparse, high - sparse]
    return total


@kernel
def _solve_for_sums(
    pattern: Pattern,
    factors: Floats,
    dense: Floats,
    sums: Slots,
    others: Slots,
    pairs: Pairs,
    scratch: _Scratch,
    variances: Floats,
    paired: Floats,
) -> None:
    starts, ends, _, rows, parents, sparse = pattern
    effects = sums.effects
    z = sums.z
    other_effects = others.effects
    other_z = others.z
    pair_starts, pair_ends, partners = pairs
    forward, backward, reached, solved, ancestors, path, dense_reached = scratch
    count = len(starts)
    for stamp in range(variances.size):
        k, m = divmod(stamp, z.shape[2])
        top = count
        dense_count = np.int64(0)  # A literal zero would have the helper compiled twice.
        variance = 0.0

        # Gather the sum's loadings, and the ancestors of its effects.
        for s in range(len(effects)):
            c = effects[s, m]
            length = 0
            if c < 0 or z[k, s, m] == 0:  # a new level has its prior variance of 1
                variance += z[k, s, m] ** 2
                continue
            while c < sparse and reached[c] != stamp:
                path[length] = c
                reached[c] = stamp
                forward[c] = 0.0
                c = parents[c]
                length += 1
            for n in range(length):
                ancestors[top - length + n] = path[n]
            top -= length
            c = effects[s, m]
            if reached[c] != stamp:
                dense_reached[dense_count] = c
                reached[c] = stamp
                forward[c] = 0.0
                dense_count += 1
            forward[c] += z[k, s, m]

        # Solve forward through those ancestors. What reaches the dense effects meets their covariance.
        for n in range(top, count):
            c = ancestors[n]
            forward[c] /= factors[k, starts[c]]
            variance += forward[c] ** 2
            for i in range(starts[c] + 1, ends[c]):
                row = np.int64(rows[i])
                if reached[row] != stamp:
                    dense_reached[dense_count] = row
                    reached[row] = stamp
                    forward[row] = 0.0
                    dense_count += 1
                forward[row] -= factors[k, i] * forward[c]
        for n in range(dense_count):
            c = dense_reached[n]
            backward[c] = _with_dense(dense, k, sparse, forward, dense_reached, c, dense_count)
            solved[c] = stamp
            variance += forward[c] * backward[c]
        variances[k, m] = variance

        # Solve back for each effect of each partner, down from its nearest solved ancestor.
        for pair in range(pair_starts[m], pair_ends[m]):
            for s in range(len(other_effects)):
                effect = other_effects[s, partners[pair]]
                c = effect
                length = 0
                while c < sparse and solved[c] != stamp:
                    path[length] = c
                    c = parents[c]
                    length += 1
                for n in range(length - 1, -1, -1):
                    c = path[n]
                    total = forward[c] if reached[c] == stamp else 0.0
                    for i in range(starts[c] + 1, ends[c]):
                        row = np.int64(rows[i])
                        if solved[row] != stamp:
                            backward[row] = _with_dense(
                                dense, k, sparse, forward, dense_reached, row, dense_count
                            )
                            solved[row] = stamp
                        total -= factors[k, i] * backward[row]
                    backward[c] = total / factors[k, starts[c]]
                    solved[c] = stamp
                if solved[effect] != stamp:
                    backward[effect] = _with_dense(
                        dense, k, sparse, forward, dense_reached, effect, dense_count
                    )
                    solved[effect] = stamp
                paired[k, pair] += other_z[k, s, partners[pair]] * backward[effect]

"""The compiled loops of a sparse Cholesky factor L, with L L' the effects' posterior precision.

Each node's matrix is one flat array. The first columns are sparse, each from its diagonal down.
The last T form a dense square, which LAPACK factors. A column's parent is its first row below the
diagonal, and all its other rows are ancestors too (Davis, 2006).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import kernel
from partialpool.solvers.weighted import Pairs, Slots


class Pattern(NamedTuple):
    """Column c has the entries i from starts[c] up to ends[c], in the rows rows[i + skips[c]]."""

    starts: Ints
    ends: Ints
    skips: Ints  # zero for a sparse column; the dense ones share one list of rows
    rows: Ints
    parents: Ints  # E where a column has none
    sparse: int  # how many columns are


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
        for c in range(sparse):
            first, end = np.uint64(starts[c]), np.uint64(ends[c])
            pivot = matrix[first] = math.sqrt(matrix[first])
            for i in range(first + np.uint64(1), end):
                matrix[i] /= pivot
            for i in range(first + np.uint64(1), end):
                target, entry = rows[i], matrix[i]
                at = np.uint64(starts[target])
                if target < sparse:
                    for j in range(i, end):
                        while rows[at] != rows[j]:
                            at += np.uint64(1)
                        matrix[at] -= entry * matrix[j]
                else:
                    for j in range(i, end):
                        matrix[at + rows[j] - target] -= entry * matrix[j]


@kernel
def solve_forward(pattern: Pattern, factors: Floats, right: Floats) -> None:
    """In place: the inverse of L, times `right` (K, E, n)."""
    starts, ends, skips, rows, _, _ = pattern
    for k in range(len(right)):
        factor, values = factors[k], right[k]
        for c in range(len(values)):
            for a in range(values.shape[1]):
                values[c, a] /= factor[starts[c]]
            for i in range(starts[c] + 1, ends[c]):
                row, entry = rows[np.uint64(i + skips[c])], factor[np.uint64(i)]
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
        factor, values = factors[k], right[k]
        for place in range(len(columns) - 1, -1, -1):
            c, own = columns[place], np.uint64(place)
            for i in range(starts[c] + 1, ends[c]):
                row, entry = np.uint64(places[rows[np.uint64(i + skips[c])]]), factor[np.uint64(i)]
                for a in range(values.shape[1]):
                    values[own, a] -= entry * values[row, a]
            for a in range(values.shape[1]):
                values[own, a] /= factor[starts[c]]


@kernel
def select_inverse(pattern: Pattern, factors: Floats, inverses: Floats) -> None:
    """The covariance on the pattern of L (Takahashi, Fagan and Chin, 1973).

    `inverses` comes with its dense square filled, and with zeros elsewhere.
    """
    starts, ends, _, rows, _, sparse = pattern
    for k in range(len(factors)):
        factor, inverse = factors[k], inverses[k]
        for c in range(sparse - 1, -1, -1):
            first, end = np.uint64(starts[c]), np.uint64(ends[c])
            variance = 1 / factor[first]
            for i in range(first + np.uint64(1), end):
                target, entry = rows[i], factor[i]
                diagonal = at = np.uint64(starts[target])
                total = inverse[at] * entry
                for j in range(i + np.uint64(1), end):
                    if target < sparse:
                        while rows[at] != rows[j]:
                            at += np.uint64(1)
                    else:
                        at = diagonal + rows[j] - target
                    total += inverse[at] * factor[j]
                    inverse[j] -= inverse[at] * entry
                inverse[i] = (inverse[i] - total) / factor[first]
                variance -= inverse[i] * entry
            inverse[first] = variance / factor[first]


@kernel
def own_covariances(pair_entries: Ints, z: Floats, inverses: Floats) -> Floats:
    """(K, Q, R): of each row with the effects in its slots."""
    covariances = np.zeros(z.shape)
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
    return covariances


@kernel
def covariances(
    pattern: Pattern, factors: Floats, dense: Floats, sums: Slots, others: Slots, pairs: Pairs
) -> tuple[Floats, Floats]:
    """Each sum's variance (K, M), and its covariances with its partners among the `others`.

    `dense` (K, T, T) is the upper triangle of the dense effects' covariance. The forward solve for a
    sum reaches only the ancestors of its effects, and the backward one is done only where it is asked for.
    """
    starts, ends, _, rows, parents, sparse = pattern
    effects, z, other_effects, other_z = sums.effects, sums.z, others.effects, others.z
    pair_starts, pair_ends, partners = pairs
    count = len(starts)
    variances, paired = np.zeros((len(z), z.shape[2])), np.zeros((len(z), len(partners)))
    forward, backward = np.zeros(count), np.zeros(count)
    # The last sum for which an effect's value in `forward`, or in `backward`, was set.
    reached, solved = np.full(count, -1), np.full(count, -1)
    ancestors, path = np.empty(count, np.int64), np.empty(count, np.int64)
    dense_reached = np.empty(count - sparse, np.int64)

    def with_dense(k: int, effect: Any, used: int) -> float:
        """A dense effect's covariance with the sum."""
        total = 0.0
        for n in range(used):
            low, high = min(effect, dense_reached[n]), max(effect, dense_reached[n])
            total += forward[dense_reached[n]] * dense[k, low - sparse, high - sparse]
        return total

    for turn in range(variances.size):
        k, m = divmod(turn, z.shape[2])
        top, used, variance = count, 0, 0.0
        for s in range(len(effects)):
            c, length = effects[s, m], 0
            if c < 0 or z[k, s, m] == 0:
                variance += z[k, s, m] ** 2
                continue
            while c < sparse and reached[c] != turn:
                path[length], reached[c], forward[c] = c, turn, 0.0
                c, length = parents[c], length + 1
            for n in range(length):
                ancestors[top - length + n] = path[n]
            top, c = top - length, effects[s, m]
            if reached[c] != turn:
                dense_reached[used], reached[c], forward[c] = c, turn, 0.0
                used += 1
            forward[c] += z[k, s, m]
        for n in range(top, count):
            c = ancestors[n]
            forward[c] /= factors[k, starts[c]]
            variance += forward[c] ** 2
            for i in range(starts[c] + 1, ends[c]):
                row = np.int64(rows[i])
                if reached[row] != turn:
                    dense_reached[used], reached[row], forward[row] = row, turn, 0.0
                    used += 1
                forward[row] -= factors[k, i] * forward[c]
        for n in range(used):
            c = dense_reached[n]
            backward[c], solved[c] = with_dense(k, c, used), turn
            variance += forward[c] * backward[c]
        variances[k, m] = variance

        for pair in range(pair_starts[m], pair_ends[m]):
            for s in range(len(other_effects)):
                effect = other_effects[s, partners[pair]]
                c, length = effect, 0
                while c < sparse and solved[c] != turn:
                    path[length], c, length = c, parents[c], length + 1
                for n in range(length - 1, -1, -1):
                    c = path[n]
                    total = forward[c] if reached[c] == turn else 0.0
                    for i in range(starts[c] + 1, ends[c]):
                        row = np.int64(rows[i])
                        if solved[row] != turn:
                            backward[row], solved[row] = with_dense(k, row, used), turn
                        total -= factors[k, i] * backward[row]
                    backward[c], solved[c] = total / factors[k, starts[c]], turn
                if solved[effect] != turn:
                    backward[effect], solved[effect] = with_dense(k, effect, used), turn
                paired[k, pair] += other_z[k, s, partners[pair]] * backward[effect]
    return variances, paired

"""Linear algebra on many small matrices at once.

A matrix is (n, n, ...): its entries are whole arrays, so every step is one vectorised operation.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from partialpool.numerics.arrays import Floats

STACKED_FROM = 7  # size at which BLAS and LAPACK, one matrix at a time, are faster
_HALVED_FROM = 40


def _stacked(matrix: Floats) -> Floats:
    return np.moveaxis(matrix, (0, 1), (-2, -1))


def _unstacked(matrix: Floats) -> Floats:
    return np.moveaxis(matrix, (-2, -1), (0, 1))


def times(matrix: Floats, vector: Floats) -> Floats:
    """(a, b, ...) by (b, ...)"""
    if len(vector) == 1:
        return matrix[:, 0] * vector
    return np.asarray(np.einsum("ab...,b...->a...", matrix, vector))


def transposed_times(matrix: Floats, vector: Floats) -> Floats:
    return times(matrix.swapaxes(0, 1), vector)


def product(left: Floats, right: Floats) -> Floats:
    """(a, b, ...) by (b, c, ...)"""
    if len(right) == 1:
        return left * right
    if len(right) >= STACKED_FROM:
        return _unstacked(_stacked(left) @ _stacked(right))
    return np.asarray(np.einsum("ab...,bc...->ac...", left, right))


def dot(left: Floats, right: Floats) -> Floats:
    if len(left) == 1:
        return np.asarray(left[0] * right[0])
    return np.asarray(np.einsum("a...,a...->...", left, right))


def invert_lower(lower: Sequence[list[Floats]]) -> Floats:
    """Inverts, in place, I plus a positive semi-definite matrix. Returns its determinant.

    Row a of `lower` holds the entries up to the diagonal. The inverse grows by a row at a time: `u`
    is the inverse so far times the new row, and the pivot is that row's Schur complement.
    """
    determinant = lower[0][0]
    lower[0][0] = 1 / determinant
    for k, row in enumerate(lower[1:], start=1):
        u = [lower[a][0] * row[0] for a in range(k)]
        pivot = row[k]
        for a in range(k):
            for b in range(1, k):
                u[a] += lower[max(a, b)][min(a, b)] * row[b]
            pivot -= u[a] * row[a]
        np.maximum(pivot, 1, out=pivot)  # as it is without rounding
        determinant *= pivot
        np.divide(1, pivot, out=pivot)
        for a in range(k):
            np.multiply(u[a], pivot, out=row[a])
            for b in range(a + 1):
                lower[a][b] += row[a] * u[b]
            np.negative(row[a], out=row[a])
    return determinant


def conditional_root(gram: Floats, root: Floats) -> tuple[Floats, Floats]:
    """W with W' W = root (I + root' gram root)^-1 root', and the determinant of that bracket.

    The bracket's own inverse would lose every digit where one SD is far above another.
    """
    transposed = root.swapaxes(0, 1)
    inner = product(transposed, product(gram, root))
    for a in range(len(inner)):
        inner[a, a] += 1
    if len(inner) == 1:
        return transposed / np.sqrt(inner), inner[0, 0]
    lower = cholesky(inner)
    solved = np.empty(lower.shape)
    for a, row in enumerate(lower):
        rest = transposed[a] - transposed_times(solved[:a], row[:a]) if a else transposed[0]
        solved[a] = rest / row[a]
    return solved, np.einsum("aa...->a...", lower).prod(axis=0) ** 2


def cholesky(matrix: Floats) -> Floats:
    """The lower root. A pivot lost to rounding is put at the level of that rounding."""
    n = len(matrix)
    if n >= STACKED_FROM:
        try:
            return _unstacked(np.linalg.cholesky(_stacked(matrix)))
        except np.linalg.LinAlgError:
            pass
    root = np.zeros_like(matrix)
    for j in range(n):
        column = matrix[j:, j] - times(root[j:, :j], root[j, :j]) if j else matrix[:, 0]
        pivot = np.maximum(column[0], 1e-16 * np.abs(matrix[j, j]) + 1e-300)
        root[j, j] = np.sqrt(pivot)
        root[j + 1 :, j] = column[1:] / root[j, j]
    return root


def inverse_of_lower(stack: Floats) -> Floats:
    """Of lower triangular matrices (..., n, n). By halves, that takes a quarter of a general inverse's work."""
    n = stack.shape[-1]
    if n < _HALVED_FROM:
        return np.linalg.inv(stack)
    first = slice(n // 2)
    last = slice(n // 2, n)
    inverse = np.zeros(stack.shape)
    top = inverse[..., first, first] = inverse_of_lower(stack[..., first, first])
    bottom = inverse[..., last, last] = inverse_of_lower(stack[..., last, last])
    inverse[..., last, first] = -(bottom @ stack[..., last, first]) @ top
    return inverse


def inverse_triangular(lower: Floats) -> Floats:
    if len(lower) >= 4 * STACKED_FROM and np.isfinite(lower).all():
        return _unstacked(np.tril(inverse_of_lower(_stacked(lower))))
    inverse = np.zeros_like(lower)
    for j in range(len(lower)):
        inverse[j, j] = 1 / lower[j, j]
        if j:
            inverse[j, :j] = -transposed_times(inverse[:j, :j], lower[j, :j]) * inverse[j, j]
    return inverse


def correlation_root(partial: Floats, complements: Floats, size: int) -> Floats:
    """(size, size, K): the lower root of a correlation matrix (Lewandowski, Kurowicka and Joe, 2009).

    The partial correlations (pairs, K) come column by column; `complements` are the roots of one
    minus their squares.
    """
    root = np.zeros((size, size, partial.shape[1]))
    unexplained = np.ones((size, partial.shape[1]))
    for pair, (column, row) in enumerate(combinations(range(size), 2)):
        root[row, column] = unexplained[row] * partial[pair]
        unexplained[row] *= complements[pair]
    root[np.arange(size), np.arange(size)] = unexplained
    return root

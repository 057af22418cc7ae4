"""Linear algebra on many small matrices at once.

A matrix is (n, n, ...): its entries are whole arrays, so every step is one vectorised operation.
"""

from collections.abc import Sequence

import numpy as np

from partialpool.numerics.arrays import Floats

STACKED_FROM = 7  # size at which BLAS and LAPACK, one matrix at a time, are faster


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

    Row a of `lower` holds the entries up to the diagonal.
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


def invert_inner(gram: Floats, root: Floats) -> tuple[Floats, Floats]:
    """The inverse and the determinant of I + root.T @ gram @ root."""
    inner = product(root.swapaxes(0, 1), product(gram, root))
    q = len(inner)
    for a in range(q):
        inner[a, a] += 1
    if q >= STACKED_FROM:
        lower_root = cholesky(inner)
        determinant = np.einsum("aa...->a...", lower_root).prod(axis=0) ** 2
        return _unstacked(np.linalg.inv(_stacked(inner))), determinant
    lower = [[inner[a, b] for b in range(a + 1)] for a in range(q)]
    determinant = invert_lower(lower)
    if q == 1:
        return lower[0][0][None, None], determinant
    return np.array(
        [[lower[max(a, b)][min(a, b)] for b in range(q)] for a in range(q)]
    ), determinant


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


def inverse_triangular(lower: Floats) -> Floats:
    inverse = np.zeros_like(lower)
    for j in range(len(lower)):
        inverse[j, j] = 1 / lower[j, j]
        if j:
            inverse[j, :j] = -transposed_times(inverse[:j, :j], lower[j, :j]) * inverse[j, j]
    return inverse

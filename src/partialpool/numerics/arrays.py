"""Array types. Shapes are given in docstrings, in the symbols of docs/method.md."""

from collections.abc import Iterable
from itertools import accumulate, pairwise, starmap
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from scipy import sparse

Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]
Index: TypeAlias = Ints | slice


def sum_by(codes: Ints, values: Floats, groups: int = 0) -> Floats:
    """The sum of the values that have each code."""
    return np.asarray(np.bincount(codes, values, groups), dtype=np.float64)


def triangular_root(columns: Floats) -> Floats:
    """Upper triangular R (n, n) with R.T @ R = columns @ columns.T, from columns (n, rows)."""
    n = len(columns)
    if n <= 1:
        return np.asarray(np.sqrt(np.einsum("ar,br->ab", columns, columns)))
    gram = columns @ columns.T
    lengths = np.sqrt(np.diag(gram))
    if lengths.all() and np.linalg.eigvalsh(gram / lengths / lengths[:, None])[0] > 1e-3:
        return np.linalg.cholesky(gram).T  # as good as QR where nothing cancels, and far faster
    step = max(4096, 8 * n)  # in pieces that stay in cache
    pieces = [
        np.linalg.qr(columns[:, i : i + step].T, mode="r") for i in range(0, columns.shape[1], step)
    ]
    root = np.linalg.qr(np.vstack([*pieces, np.zeros((n, n))]), mode="r")
    return np.asarray(np.where(np.diag(root) < 0, -1, 1)[:, None] * root)


def run_starts(rows: Floats) -> Ints:
    """Where each run of equal rows starts, and then their count."""
    return np.flatnonzero(np.pad(np.diff(rows, axis=0).any(axis=1), 1, constant_values=True))


def group_grams(z: Floats, codes: Ints, groups: int = 0, weights: Floats | None = None) -> Floats:
    """(q, q, J): each group's Gram matrix of the columns z (q, rows)."""
    weighted = z if weights is None else z * weights
    return np.array([[sum_by(codes, a * b, groups) for b in z] for a in weighted])


def consecutive(sizes: Iterable[int]) -> list[slice]:
    """Slices of these lengths, one after the other."""
    return list(starmap(slice, pairwise(accumulate(sizes, initial=0))))


def normalised(log_weights: Floats, axis: int | None = None) -> tuple[Floats, Any]:
    """Weights that sum to one, and the log of their former sum."""
    top = log_weights.max(axis=axis, keepdims=True)
    weights = np.exp(log_weights - top)
    total = weights.sum(axis=axis, keepdims=True)
    return weights / total, (top + np.log(total)).squeeze(axis)[()]


def membership(parents: Ints, weights: Floats | None = None) -> "sparse.csr_array":
    """Sums children into their parents; once for each row of `weights`, one below the other."""
    from scipy import sparse  # slow to import, and one factor has no need of it

    weights = np.ones((1, len(parents))) if weights is None else weights
    order = np.argsort(parents, kind="stable")
    counts = np.bincount(parents)
    starts = np.append(0, np.cumsum(np.tile(counts, len(weights))))
    entries = weights[:, order].ravel()
    children = np.tile(order, len(weights))
    return sparse.csr_array((entries, children, starts), shape=(len(starts) - 1, len(parents)))


def runs(starts: Ints, lengths: Ints) -> Ints:
    """Runs of consecutive numbers with these starts and lengths, one after the other."""
    return np.asarray(
        np.arange(lengths.sum()) + np.repeat(starts - np.cumsum(lengths) + lengths, lengths)
    )


def split_like(values: Floats, lengths: Iterable[int]) -> list[Floats]:
    """Parts of the last axis that have these lengths."""
    return [values[..., part] for part in consecutive(lengths)]

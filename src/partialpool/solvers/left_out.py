"""Each group's rows given all other rows, from one solve: taking them out changes few unknowns.

Row r has the site exp(shift eta - weight eta^2 / 2). With Sigma the covariance of the unknowns that
a group touches, D its rows' part of their precision and g their score, the mean of its sites under
the other rows is det(I - Sigma D)^(1/2) exp(-g' (Sigma^-1 - D)^-1 g / 2) times their value at the mean.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from partialpool.data.reduced import Factor
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import helper, kernel
from partialpool.solvers.elimination import dense_row, substitute
from partialpool.solvers.layout import Pattern
from partialpool.solvers.sparse import SparseSolver


@helper
def _factor(matrix: Floats, size: Any) -> float:
    """The lower Cholesky root, in place. Gives the log of its determinant."""
    logs = 0.0
    for a in range(size):
        for b in range(a + 1):
            total = matrix[a, b]
            for c in range(b):
                total -= matrix[a, c] * matrix[b, c]
            matrix[a, b] = total / matrix[b, b] if b < a else np.sqrt(total)
        logs += math.log(matrix[a, a])
    return logs


@helper
def _gather(pattern: Pattern, covariance: Floats, touched: Ints, out: Floats) -> None:
    for a in range(len(touched)):
        at = pattern.diagonal[touched[a]]
        for b in range(a, len(touched)):
            if touched[a] >= pattern.sparse:
                at = dense_row(pattern, touched[a]) + touched[b]
            else:
                while pattern.below[at] != touched[b]:
                    at += 1
            out[b, a] = covariance[at]
        out[a, a] *= 1 + 1e-14


@kernel
def _downdate(
    pattern: Pattern,
    firsts: Ints,
    members: Ints,
    bounds: Ints,
    covariance: Floats,
    z: Floats,
    weights: Floats,
    scores: Floats,
) -> Floats:
    """(K, M), for the groups with these first unknowns and the rows members[bounds[0] : bounds[1]]."""
    out, p = np.empty((len(z), len(firsts))), pattern.x.shape[1]
    places = np.empty(len(pattern.diagonal), np.int64)
    for m, first in enumerate(firsts):
        touched = pattern.below[pattern.starts[first] : pattern.starts[first + 1]]
        size = len(touched)
        root, left = np.zeros((size, size)), np.empty((size, size))
        row, score = np.empty(size), np.empty(size)
        for a in range(size):
            places[touched[a]] = a
        for k in range(len(z)):
            _gather(pattern, covariance[k], touched, root)
            _factor(root, size)
            left[:], score[:] = 0.0, 0.0
            for r in members[bounds[0, m] : bounds[1, m]]:
                row[:] = 0.0
                for s in range(z.shape[2] + p):
                    slot = s < z.shape[2]
                    a = places[pattern.columns[r, s]] if slot else size - p + s - z.shape[2]
                    loading = z[k, r, s] if slot else pattern.x[r, s - z.shape[2]]
                    for b in range(a + 1):
                        row[b] += loading * root[a, b]
                for a in range(size):
                    score[a] += scores[k, r] * row[a]
                    weighted = weights[k, r] * row[a]
                    for b in range(a + 1):
                        left[a, b] -= weighted * row[b]
            for a in range(size):
                left[a, a] += 1.0
            out[k, m] = _factor(left, size)
            for a in range(size):
                for b in range(a):
                    score[a] -= left[a, b] * score[b]
                score[a] /= left[a, a]
                out[k, m] -= score[a] * score[a] / 2
    return out


class LeftOut:
    def __init__(
        self, factors: dict[int, Factor], codes: Sequence[Ints], x: Floats, factor: int, rows: int
    ) -> None:
        """Only the first `rows` belong to groups."""
        self.solver, own = SparseSolver(factors, codes, x, factor), codes[factor][:rows]
        self.members, counts = np.argsort(own, kind="stable"), np.bincount(own)
        self.bounds = np.array([np.cumsum(counts) - counts, np.cumsum(counts)])
        self.width = self.solver.widths[factor]
        sizes = np.diff(self.solver.pattern.starts)[: self.width * len(counts) : self.width] * 1.0
        self.cost = self.solver.cost + 4e-10 * float(sizes**2 @ (sizes + counts)) + 1e-7 * rows
        self.at_once = max(1, int(1e6 / (self.solver.entries + 10 * x.shape[1])))

    def __call__(
        self,
        z: Mapping[int, Floats],
        weights: Floats,
        shifts: Floats,
        prior: tuple[Floats, Floats],
        groups: Ints,
    ) -> tuple[Floats, Floats]:
        """The log of each group's mean (K, M), with its sites 1 at the rows' means; and those (K, R).

        z is (K, R, q) by factor, and `prior` the coefficients' precision and shift.
        """
        solver = self.solver
        slots = np.concatenate([z[f] for f in solver.order], axis=2)
        factors, covariance = solver.invert(slots, weights, prior[0], False)[:2]
        etas = substitute(solver.pattern, factors, slots, shifts, prior[1])[1]
        own = groups * self.width, self.members, np.ascontiguousarray(self.bounds[:, groups])
        scores = shifts - weights * etas
        return _downdate(solver.pattern, *own, covariance, slots, weights, scores), etas

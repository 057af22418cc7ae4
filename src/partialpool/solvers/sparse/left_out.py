"""Each group's rows given all other rows, from one solve: taking them out changes few unknowns.

Row r has the site exp(shift eta - weight eta^2 / 2). With Sigma the covariance of the unknowns that
a group touches, D its rows' part of their precision and g their score, the mean of its sites under
the other rows is det(I - Sigma D)^(1/2) exp(-g' (Sigma^-1 - D)^-1 g / 2) times their value at the mean.

Those unknowns are the effects in the group's rows, less what the coefficients explain of them, and
the coefficients on independent standard axes.
"""

import math

import numpy as np

from partialpool.numerics.arrays import Floats, Ints, runs
from partialpool.numerics.compiled import helper, kernel
from partialpool.solvers.sparse.solver import SparseSolution, SparseSolver
from partialpool.solvers.weighted import Pairs, Slots

_LEAST_PIVOT = 1e-11  # of I - Sigma D, below which too few digits are left
_MOST_PAIRS = 5e7


@helper
def _factor(matrix: Floats, size: int, least: float) -> float:
    """The lower Cholesky root, in place. Gives the log of its determinant, or NaN at a pivot below `least`."""
    logs = 0.0
    for a in range(size):
        for b in range(a + 1):
            total = matrix[a, b]
            for c in range(b):
                total -= matrix[a, c] * matrix[b, c]
            if b < a:
                matrix[a, b] = total / matrix[b, b]
            else:
                matrix[a, a] = math.sqrt(total) if total > least else np.nan
        logs += math.log(matrix[a, a])
    return logs


@kernel
def _downdate(
    sizes: Ints,
    covariances: Floats,
    bounds: Ints,
    members: Ints,
    places: Ints,
    z: Floats,
    loadings: Floats,
    weights: Floats,
    scores: Floats,
) -> Floats:
    """(K, M). Group m touches sizes[m] effects, and has the rows members[bounds[m] : bounds[m + 1]].

    `covariances` (K, .) has the groups' lower triangles in turn, and `places` (Q, members) each
    slot's effect among those of its group.
    """
    logs, p = np.empty((len(z), len(sizes))), loadings.shape[2]
    most = sizes.max() + p
    root, left = np.zeros((most, most)), np.empty((most, most))
    row, score = np.empty(most), np.empty(most)
    for k in range(len(z)):
        entry = 0
        for m in range(len(sizes)):
            effects, size = sizes[m], sizes[m] + p
            for a in range(effects):
                for b in range(a + 1):
                    root[a, b] = covariances[k, entry]
                    entry += 1
                root[a, a] *= 1 + 1e-14
            _factor(root, effects, 0.0)
            for a in range(size):
                score[a] = 0.0
                for b in range(a + 1):
                    left[a, b] = a == b
            for i in range(bounds[m], bounds[m + 1]):
                r = members[i]
                for a in range(size):
                    row[a] = 0.0 if a < effects else loadings[k, r, a - effects]
                for s in range(len(places)):
                    for b in range(places[s, i] + 1):
                        row[b] += z[k, s, r] * root[places[s, i], b]
                for a in range(size):
                    score[a] += scores[k, r] * row[a]
                    for b in range(a + 1):
                        left[a, b] -= weights[k, r] * row[a] * row[b]
            logs[k, m] = _factor(left, size, _LEAST_PIVOT)
            for a in range(size):
                for b in range(a):
                    score[a] -= left[a, b] * score[b]
                score[a] /= left[a, a]
                logs[k, m] -= score[a] * score[a] / 2
    return logs


class LeftOut:
    def __init__(self, solver: SparseSolver, codes: Ints) -> None:
        """`codes` has the group of each of the solver's first rows."""
        self.members, self.counts = np.argsort(codes, kind="stable"), np.bincount(codes)
        self.first_rows = np.cumsum(self.counts) - self.counts
        keys = codes.astype(np.int64) * solver.count + solver.row_effects[:, : len(codes)]
        touched, places = np.unique(keys, return_inverse=True)
        owners, self.effects = np.divmod(touched, solver.count)
        self.sizes = np.bincount(owners)
        self.first_effects = np.cumsum(self.sizes) - self.sizes
        self.places = places.reshape(keys.shape) - self.first_effects[codes]

        pattern, sizes = solver.pattern, self.sizes + float(solver.x.shape[1])
        column = float(np.mean((pattern.ends - pattern.starts)[: max(pattern.sparse, 1)]))
        pairs = float(self.sizes @ (self.sizes / 2.0))
        self.cost = 2 * solver.cost + 4e-10 * float(sizes**2 @ (sizes + self.counts))
        self.cost += 5e-9 * pairs * column if pairs < _MOST_PAIRS else math.inf
        self.batch = max(1, min(solver.batch, int(4e6 / pairs)))

    def __call__(
        self,
        solution: SparseSolution,
        loadings: Floats,
        weights: Floats,
        scores: Floats,
        groups: Ints,
    ) -> Floats:
        """The log of each group's mean (K, M), with its sites 1 at the rows' means.

        The rows have these `loadings` (K, R, p) on the coefficients' axes, and `scores` at their means.
        """
        sizes, counts = self.sizes[groups], self.counts[groups]
        effects = self.effects[runs(self.first_effects[groups], sizes)]
        units = np.ones((len(scores), 1, len(effects)))
        touched = Slots(effects[None], units, np.zeros((len(effects), 0)))
        lengths = runs(np.ones(len(groups), np.int64), sizes)
        partners = runs(np.repeat(np.cumsum(sizes) - sizes, sizes), lengths)
        pairs = Pairs(np.cumsum(lengths) - lengths, np.cumsum(lengths), partners)
        covariances = solution.covariances(touched, touched, pairs)[1]
        members = self.members[runs(self.first_rows[groups], counts)]
        rows = np.append(0, np.cumsum(counts)), members, self.places.take(members, axis=1)
        values = (np.ascontiguousarray(by_row) for by_row in (loadings, weights, scores))
        return _downdate(sizes, covariances, *rows, solution.z, *values)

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
from partialpool.numerics.compiled import allocating_kernel, helper
from partialpool.solvers.sparse.solver import SparseSolution, SparseSolver
from partialpool.solvers.weighted import Pairs, Slots

_LEAST_PIVOT = 1e-11  # of I - Sigma D, below which too few digits are left
_MOST_PAIRS = 5e7  # of effects that share a group, past which the cost counts as infinite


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


@allocating_kernel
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
    slot's effect among those of its group. The unknowns are first whitened by Sigma's root, so
    that `others` is I - Sigma D in a symmetric form: the precision that the other rows give them.
    """
    logs = np.empty((len(z), len(sizes)))
    p = loadings.shape[2]
    most = sizes.max() + p
    root = np.zeros((most, most))
    others = np.empty((most, most))
    row = np.empty(most)
    score = np.empty(most)
    for k in range(len(z)):
        entry = 0
        for m in range(len(sizes)):
            effects = sizes[m]
            size = sizes[m] + p
            for a in range(effects):
                for b in range(a + 1):
                    root[a, b] = covariances[k, entry]
                    entry += 1
                root[a, a] *= 1 + 1e-14
            _factor(root, effects, 0.0)
            for a in range(size):
                score[a] = 0.0
                for b in range(a + 1):
                    others[a, b] = a == b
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
                        others[a, b] -= weights[k, r] * row[a] * row[b]
            logs[k, m] = _factor(others, size, _LEAST_PIVOT)
            for a in range(size):
                for b in range(a):
                    score[a] -= others[a, b] * score[b]
                score[a] /= others[a, a]
                logs[k, m] -= score[a] * score[a] / 2
    return logs


class LeftOut:
    def __init__(self, solver: SparseSolver, codes: Ints) -> None:
        """`codes` has the group of each of the solver's first rows."""
        self.members = np.argsort(codes, kind="stable")
        self.counts = np.bincount(codes)
        self.first_rows = np.cumsum(self.counts) - self.counts
        # The distinct effects that each group's rows touch are listed group by group.
        keys = codes.astype(np.int64) * solver.count + solver.row_effects[:, : len(codes)]
        touched, places = np.unique(keys, return_inverse=True)
        owners, self.effects = np.divmod(touched, solver.count)
        self.sizes = np.bincount(owners)
        self.first_effects = np.cumsum(self.sizes) - self.sizes
        self.places = places.reshape(keys.shape) - self.first_effects[codes]

        pattern = solver.pattern
        unknowns = self.sizes + float(solver.x.shape[1])
        column_length = float(np.mean((pattern.ends - pattern.starts)[: max(pattern.sparse, 1)]))
        pairs = float(self.sizes @ (self.sizes / 2.0))
        self.cost = 2 * solver.cost + 4e-10 * float(unknowns**2 @ (unknowns + self.counts))
        self.cost += 5e-9 * pairs * column_length if pairs < _MOST_PAIRS else math.inf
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
        sizes = self.sizes[groups]
        counts = self.counts[groups]
        effects = self.effects[runs(self.first_effects[groups], sizes)]
        units = np.ones((len(scores), 1, len(effects)))
        touched = Slots(effects[None], units, np.zeros((len(effects), 0)))
        # Each effect is paired with those of its group up to itself, which makes a lower triangle.
        lengths = runs(np.ones(len(groups), np.int64), sizes)
        partners = runs(np.repeat(np.cumsum(sizes) - sizes, sizes), lengths)
        pairs = Pairs(np.cumsum(lengths) - lengths, np.cumsum(lengths), partners)
        covariances = solution.covariances(touched, touched, pairs)[1]
        members = self.members[runs(self.first_rows[groups], counts)]
        bounds = np.append(0, np.cumsum(counts))
        places = self.places.take(members, axis=1)
        by_row = (np.ascontiguousarray(values) for values in (loadings, weights, scores))
        return _downdate(sizes, covariances, bounds, members, places, solution.z, *by_row)

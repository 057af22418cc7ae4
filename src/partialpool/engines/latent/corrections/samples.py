"""A few weighted rows that stand for all those of a level, or of the data, in the corrections."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from partialpool.engines.latent.propagation.sites import Approximation
from partialpool.numerics.arrays import Floats, Ints
from partialpool.solvers.base import Effects

# The corrections cost time for each pair of a sum and a row, so the samples' sizes are bounded.
_ROWS_OF_A_LEVEL = 64
_ROWS_OF_THE_DATA = 256, 2400  # the fewest and the most
_ROWS_OF_A_COEFFICIENT = 16
# Where a prior joins levels, as along a path, this bounds the pairs of levels that count as near.
_NEAR_IN_ALL = 2e5
_NEAR_LEVELS = 16, 256  # the fewest and the most for each level
_NEAR_GROWTH = 1.5  # The reach is doubled only while there is room for this many times the pairs.


class Sample(NamedTuple):
    """Level j has the rows from starts[j] up to starts[j + 1]."""

    starts: Ints
    rows: Ints
    weights: Floats


def strengths(ep: Approximation) -> Floats:
    """(R,): how far each row departs from its site at the first node, and so can shape a marginal.

    The second moment counts only where the site's precision is held at zero, and so cannot match it.
    """
    second, third, fourth = np.abs(ep.hermites[0, 1:])
    return np.asarray(second * (ep.precision[0] == 0) + third + fourth + 1e-300)


def sample_rows(
    ep: Approximation, levels: Ints, importance: Floats, per_level: int, strata: Ints | None = None
) -> Sample:
    """About `per_level` of each level's rows, by systematic sampling in proportion to their `importance`."""
    by_skew = np.argsort(ep.hermites[0, 2])
    order = by_skew[np.argsort((levels if strata is None else strata)[by_skew], kind="stable")]
    chance = np.minimum(per_level * importance / np.bincount(levels, importance)[levels], 1)
    chance = np.where(np.bincount(levels)[levels] <= per_level, 1, chance)[order]
    kept = (np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0) > 0) | (chance == 1)
    counts = np.bincount(levels[order[kept]], minlength=levels.max() + 1)
    return Sample(np.append(0, np.cumsum(counts)), order[kept], 1 / chance[kept])


def sample_of_data(ep: Approximation) -> Sample:
    """A sample of all rows, for their influence through the coefficients.

    It is stratified by each row's largest column of x, so that every coefficient's rows get their share.
    """
    x = ep.normal.solution.solver.x
    loadings = ep.normal.uncertain(ep.normal.row_loadings)[0]
    explained = np.einsum("rp,rp->r", loadings, loadings) / ep.variances[0]
    strata = np.abs(np.pad(x, [(0, 0), (1, 0)])).argmax(axis=1)
    size = int(np.clip(_ROWS_OF_A_COEFFICIENT * x.shape[1], *_ROWS_OF_THE_DATA))
    # A row adds its skew times rho^3 to that of a sum, and `explained` is the most that rho^2 can be.
    importance = strengths(ep) * explained**1.5 + 1e-300
    return sample_rows(ep, np.zeros_like(strata), importance, size, strata)


def near_levels(term: Effects) -> sparse.csr_array:
    """(J, J): each level itself, and those that a few of the prior's links join it to."""
    near: sparse.csr_array = sparse.eye_array(term.count, dtype=bool, format="csr")
    if term.links is None:
        return sparse.csr_array(near)
    links = sparse.csr_array((np.ones(term.links.shape[1], bool), tuple(term.links)), near.shape)
    near = near + links + links.T
    room = np.clip(_NEAR_IN_ALL / term.count, *_NEAR_LEVELS) * term.count
    pairs_before = 0
    while pairs_before < near.nnz <= room / _NEAR_GROWTH:
        pairs_before = near.nnz
        near = near @ near
    return sparse.csr_array(near)


class LevelSamples(NamedTuple):
    """The sampled rows of every level.

    The levels of all terms are numbered in one sequence, the finest term first. One more level at
    the end stands for all the data.
    """

    order: Ints  # of the terms
    firsts: Ints  # by term: its first level
    row_levels: Ints  # (terms, R), in that order
    near_starts: Ints  # of each level's entries in `near`
    near: Ints  # for each level, those whose rows count for a sum of its effects
    sample: Sample
    near_rows: Ints  # for each level, how many sampled rows those have

    @classmethod
    def of(cls, ep: Approximation, of_data: Sample) -> "LevelSamples":
        terms = ep.normal.solution.solver.terms
        strength = strengths(ep)
        order = sorted(range(len(terms)), key=lambda t: (-terms[t].count, -t))
        firsts = np.zeros(len(terms), np.int64)
        firsts[order] = np.cumsum([0, *(terms[t].count for t in order)])[:-1]
        levels = [terms[t].rows.levels[0] for t in order]
        samples = [
            *(sample_rows(ep, of_term, strength, _ROWS_OF_A_LEVEL) for of_term in levels),
            of_data,
        ]
        counts = np.concatenate([np.diff(sample.starts) for sample in samples])
        graphs = [*(near_levels(terms[t]) for t in order), sparse.eye_array(1, dtype=bool)]
        near = sparse.block_diag(graphs, format="csr")
        row_levels = np.array(levels, np.int64).reshape(len(terms), len(strength))
        return cls(
            order=np.array(order, np.int64),
            firsts=firsts,
            row_levels=row_levels + firsts[order, None],
            near_starts=near.indptr.astype(np.int64),
            near=near.indices.astype(np.int64),
            sample=Sample(
                starts=np.append(0, np.cumsum(counts)),
                rows=np.concatenate([sample.rows for sample in samples]),
                weights=np.concatenate([sample.weights for sample in samples]),
            ),
            near_rows=near @ counts,
        )

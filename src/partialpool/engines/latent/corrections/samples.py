"""A few weighted rows that stand for all those of a level, or of the data, in the corrections."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from partialpool.engines.latent.propagation.sites import Approximation
from partialpool.numerics.arrays import Floats, Ints
from partialpool.solvers.base import Effects

_ROWS_OF_A_LEVEL = 64
_ROWS_OF_THE_DATA = 256, 2400  # the fewest and the most
_ROWS_OF_A_COEFFICIENT = 16
# Where a prior joins levels: how many count as near each one, at least and at most; and in all.
_NEAR_LEVELS, _NEAR_IN_ALL = (16, 256), 2e5


class Sample(NamedTuple):
    """Level j has the rows from starts[j] up to starts[j + 1]."""

    starts: Ints
    rows: Ints
    weights: Floats


def strengths(at: Approximation) -> Floats:
    """(R,): how much shape each row can lend, at the first node."""
    second, third, fourth = np.abs(at.hermites[0, 1:])
    return np.asarray(second * (at.precision[0] == 0) + third + fourth + 1e-300)


def sample_rows(
    at: Approximation, levels: Ints, importance: Floats, most: int, strata: Ints | None = None
) -> Sample:
    """About `most` of each level's rows, by systematic sampling in proportion to their `importance`."""
    by_skew = np.argsort(at.hermites[0, 2])
    order = by_skew[np.argsort((levels if strata is None else strata)[by_skew], kind="stable")]
    chance = np.minimum(most * importance / np.bincount(levels, importance)[levels], 1)
    chance = np.where(np.bincount(levels)[levels] <= most, 1, chance)[order]
    kept = (np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0) > 0) | (chance == 1)
    counts = np.bincount(levels[order[kept]], minlength=levels.max() + 1)
    return Sample(np.append(0, np.cumsum(counts)), order[kept], 1 / chance[kept])


def sample_of_data(at: Approximation) -> Sample:
    """For what the rows lend through the coefficients. Each coefficient's own rows get their share."""
    x, loadings = at.normal.solution.solver.x, at.normal.uncertain(at.normal.row_loadings)[0]
    explained = np.einsum("rp,rp->r", loadings, loadings) / at.variances[0]
    strata = np.abs(np.pad(x, [(0, 0), (1, 0)])).argmax(axis=1)
    most = int(np.clip(_ROWS_OF_A_COEFFICIENT * x.shape[1], *_ROWS_OF_THE_DATA))
    return sample_rows(at, 0 * strata, strengths(at) * explained**1.5 + 1e-300, most, strata)


def near_levels(term: Effects) -> sparse.csr_array:
    """(J, J): each level itself, and those that a few of the prior's links join it to."""
    near: sparse.csr_array = sparse.eye_array(term.count, dtype=bool, format="csr")
    if term.links is None:
        return sparse.csr_array(near)
    links = sparse.csr_array((np.ones(term.links.shape[1], bool), tuple(term.links)), near.shape)
    near, before = near + links + links.T, 0
    room = np.clip(_NEAR_IN_ALL / term.count, *_NEAR_LEVELS) * term.count
    while before < near.nnz <= room / 1.5:  # each product doubles the reach
        near, before = near @ near, near.nnz
    return sparse.csr_array(near)


class LevelSamples(NamedTuple):
    """For the levels of all terms in one sequence, the finest term first; and last for all the data."""

    order: Ints  # of the terms
    firsts: Ints  # by term: its first level
    row_levels: Ints  # (terms, R), in that order
    near_starts: Ints
    near: Ints  # for each level, those whose rows count for a sum of its effects
    sample: Sample
    near_rows: Ints  # for each level, how many sampled rows those have

    @classmethod
    def of(cls, at: Approximation, of_data: Sample) -> "LevelSamples":
        terms, strength = at.normal.solution.solver.terms, strengths(at)
        order = sorted(range(len(terms)), key=lambda t: (-terms[t].count, -t))
        firsts = np.zeros(len(terms), np.int64)
        firsts[order] = np.cumsum([0, *(terms[t].count for t in order)])[:-1]
        levels = [terms[t].rows.levels[0] for t in order]
        samples = [*(sample_rows(at, own, strength, _ROWS_OF_A_LEVEL) for own in levels), of_data]
        counts = np.concatenate([np.diff(sample.starts) for sample in samples])
        graphs = [*(near_levels(terms[t]) for t in order), sparse.eye_array(1, dtype=bool)]
        near = sparse.block_diag(graphs, format="csr")
        return cls(
            np.array(order, np.int64),
            firsts,
            np.array(levels, np.int64).reshape(len(terms), len(strength)) + firsts[order, None],
            near.indptr.astype(np.int64),
            near.indices.astype(np.int64),
            Sample(
                np.append(0, np.cumsum(counts)),
                np.concatenate([sample.rows for sample in samples]),
                np.concatenate([sample.weights for sample in samples]),
            ),
            near @ counts,
        )

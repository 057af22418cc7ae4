"""What pairs of rows add to the evidence where a prior joins their levels, as along a path.

No one direction holds such rows. With h the Hermite means of the excesses and rho the correlation of
two etas, a pair adds sum_l h_il h_jl rho^l / l! (Opper, Paquet and Winther, 2013), less what the
groups' directions have given for it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from partialpool.engines.latent.corrections.directions import Direction
from partialpool.engines.latent.corrections.samples import near_levels, sample_rows, strengths
from partialpool.engines.latent.propagation.sites import Approximation
from partialpool.numerics.arrays import Bools, Floats, Ints
from partialpool.numerics.compiled import allocating_kernel
from partialpool.solvers.weighted import Pairs

_PAIRS = 1e5  # The rows of a term's levels are sampled, to keep its pairs to about this many.


class NearPairs(NamedTuple):
    """Pairs of rows whose levels are near each other, ordered by their first row."""

    first: Ints
    second: Ints
    weights: Floats
    starts: Ints  # of each row's pairs, as the first of the two
    counted: Bools  # (directions, pairs): whether that direction has given something for it

    @classmethod
    def of(cls, ep: Approximation, directions: Sequence[Direction]) -> "NearPairs | None":
        rows = ep.precision.shape[1]
        linked = [term for term in ep.normal.solution.solver.terms if term.links is not None]
        if not linked:
            return None
        pairs = sparse.csr_array((rows, rows))
        earlier_terms: list[tuple[Ints, sparse.csr_array]] = []
        for term in linked:
            (levels,) = term.rows.levels
            near = near_levels(term)
            near_others = sparse.triu(near, 1, format="csr")
            rows_per_level = math.ceil(math.sqrt(_PAIRS / near_others.nnz))
            sample = sample_rows(ep, levels, strengths(ep), rows_per_level)
            members = sparse.csr_array(
                (sample.weights, sample.rows, sample.starts), (term.count, rows)
            )
            term_pairs = (members.T @ near_others @ members).tocoo()
            # A pair that is near in an earlier term must not count twice.
            for their_levels, their_near in earlier_terms:
                term_pairs.data *= ~their_near[
                    their_levels[term_pairs.row], their_levels[term_pairs.col]
                ]
            pairs = pairs + term_pairs.tocsr()
            earlier_terms.append((levels, near))
        first = np.repeat(np.arange(rows), np.diff(pairs.indptr))
        second = pairs.indices.astype(np.int64)
        counted = []
        for grouping, _ in directions:
            share_group = grouping.codes[first] == grouping.codes[second]
            share_inner = [inner.codes[first] == inner.codes[second] for inner in grouping.inner]
            counted.append(share_group & ~np.any(share_inner, axis=0))
        return cls(first, second, pairs.data, pairs.indptr.astype(np.int64), np.array(counted))

    def changes(self, ep: Approximation, along: Floats) -> tuple[Floats, Floats]:
        """The changes to the log evidence (K, pairs), and their derivative in each row's eta (K, R).

        `along` (directions, K, R) has the rows' correlations with their groups' directions.
        """
        solution = ep.normal.solution
        loadings = ep.normal.uncertain(ep.normal.row_loadings)
        pairs = Pairs(self.starts[:-1], self.starts[1:], self.second)
        covariances = solution.row_covariances(solution.rows, pairs)
        return _changes(self, covariances, loadings, np.sqrt(ep.variances), ep.hermites, along)


@allocating_kernel
def _changes(
    pairs: NearPairs,
    covariances: Floats,
    loadings: Floats,
    sds: Floats,
    hermites: Floats,
    along: Floats,
) -> tuple[Floats, Floats]:
    """A derivative in eta raises the order of that row's Hermite mean by one."""
    changes = np.empty(covariances.shape)
    scores = np.zeros(sds.shape)
    for k, pair in np.ndindex(covariances.shape):
        i = pairs.first[pair]
        j = pairs.second[pair]
        covariance = covariances[k, pair]
        for a in range(loadings.shape[2]):
            covariance += loadings[k, i, a] * loadings[k, j, a]
        rho = covariance / (sds[k, i] * sds[k, j])
        # These become the series' factors rho^l / l!, for l = 2, 3 and 4.
        second = rho**2
        third = rho**3
        fourth = rho**4
        for direction in range(len(along)):
            if pairs.counted[direction, pair]:
                counted_rho = along[direction, k, i] * along[direction, k, j]
                second -= counted_rho**2
                third -= counted_rho**3
                fourth -= counted_rho**4
        weight = pairs.weights[pair]
        second = weight * second / 2
        third = weight * third / 6
        fourth = weight * fourth / 24
        i2 = hermites[k, 1, i]
        i3 = hermites[k, 2, i]
        i4 = hermites[k, 3, i]
        j2 = hermites[k, 1, j]
        j3 = hermites[k, 2, j]
        j4 = hermites[k, 3, j]
        changes[k, pair] = second * i2 * j2 + third * i3 * j3 + fourth * i4 * j4
        scores[k, i] += (second * i3 * j2 + third * i4 * j3) / sds[k, i]
        scores[k, j] += (second * j3 * i2 + third * j4 * i3) / sds[k, j]
    return changes, scores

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
from partialpool.numerics.compiled import kernel
from partialpool.solvers.weighted import Pairs

_PAIRS = 1e5  # that a term should have, as far as sampling the rows of its levels can see to it


class NearPairs(NamedTuple):
    first: Ints
    second: Ints
    weights: Floats
    starts: Ints  # of each row's pairs, as the first of the two
    counted: Bools  # (directions, pairs): whether that direction has given something for it

    @classmethod
    def of(cls, at: Approximation, directions: Sequence[Direction]) -> "NearPairs | None":
        rows = at.precision.shape[1]
        linked = [term for term in at.normal.solution.solver.terms if term.links is not None]
        if not linked:
            return None
        pairs, earlier = sparse.csr_array((rows, rows)), list[tuple[Ints, sparse.csr_array]]()
        for term in linked:
            (levels,), near = term.rows.levels, near_levels(term)
            apart = sparse.triu(near, 1, format="csr")
            most = math.ceil(math.sqrt(_PAIRS / apart.nnz))
            sample = sample_rows(at, levels, strengths(at), most)
            members = sparse.csr_array(
                (sample.weights, sample.rows, sample.starts), (term.count, rows)
            )
            new = (members.T @ apart @ members).tocoo()
            for their_levels, their_near in earlier:  # no pair counts twice
                new.data *= ~their_near[their_levels[new.row], their_levels[new.col]]
            pairs = pairs + new.tocsr()
            earlier.append((levels, near))
        first = np.repeat(np.arange(rows), np.diff(pairs.indptr))
        second = pairs.indices.astype(np.int64)
        counted = [
            (grouping.codes[first] == grouping.codes[second])
            & ~np.any(
                [inner.codes[first] == inner.codes[second] for inner in grouping.inner], axis=0
            )
            for grouping, _ in directions
        ]
        return cls(first, second, pairs.data, pairs.indptr.astype(np.int64), np.array(counted))

    def changes(self, at: Approximation, along: Floats) -> tuple[Floats, Floats]:
        """To the log evidence (K, pairs), and their derivative in each row's eta (K, R).

        `along` (directions, K, R) has the rows' correlations with their groups' directions.
        """
        solution, loadings = at.normal.solution, at.normal.uncertain(at.normal.row_loadings)
        pairs = Pairs(self.starts[:-1], self.starts[1:], self.second)
        covariances = solution.row_covariances(solution.rows, pairs)
        return _changes(self, covariances, loadings, np.sqrt(at.variances), at.hermites, along)


@kernel
def _changes(
    pairs: NearPairs,
    covariances: Floats,
    loadings: Floats,
    sds: Floats,
    hermites: Floats,
    along: Floats,
) -> tuple[Floats, Floats]:
    """A derivative in eta raises the order of that row's Hermite mean by one."""
    changes, scores = np.empty(covariances.shape), np.zeros(sds.shape)
    for k, pair in np.ndindex(covariances.shape):
        i, j, covariance = pairs.first[pair], pairs.second[pair], covariances[k, pair]
        for a in range(loadings.shape[2]):
            covariance += loadings[k, i, a] * loadings[k, j, a]
        rho = covariance / (sds[k, i] * sds[k, j])
        second, third, fourth = rho**2, rho**3, rho**4
        for direction in range(len(along)):
            if pairs.counted[direction, pair]:
                rho = along[direction, k, i] * along[direction, k, j]
                second, third, fourth = second - rho**2, third - rho**3, fourth - rho**4
        weight = pairs.weights[pair]
        second, third, fourth = weight * second / 2, weight * third / 6, weight * fourth / 24
        i2, i3, i4 = hermites[k, 1, i], hermites[k, 2, i], hermites[k, 3, i]
        j2, j3, j4 = hermites[k, 1, j], hermites[k, 2, j], hermites[k, 3, j]
        changes[k, pair] = second * i2 * j2 + third * i3 * j3 + fourth * i4 * j4
        scores[k, i] += (second * i3 * j2 + third * i4 * j3) / sds[k, i]
        scores[k, j] += (second * j3 * i2 + third * j4 * i3) / sds[k, j]
    return changes, scores

"""A group's shrinkage: the share of its effect's prior variance that its own rows leave.

The coefficients and the effects of enclosing or crossed factors are taken as known. Those of factors
within the group are not: a school's rows say less about it if they come from few classes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from partialpool.data.labels import rank_integers
from partialpool.data.reduced import Factor
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Ints
from partialpool.solvers.base import as_lanes, conditional_effect
from partialpool.solvers.leaves import membership


@dataclass(frozen=True)
class GroupInformation:
    """Of the factors that vary, by their numbers in the data."""

    factors: Mapping[int, Factor]
    codes: Sequence[Ints]
    z: Mapping[int, Floats]  # (q, R)

    @cached_property
    def _members(self) -> dict[int, sparse.csr_array]:
        return {f: membership(self.codes[f]) for f in self.factors}

    def _grams(self, members: sparse.csr_array, z: Floats, weights: Floats) -> Floats:
        """(q, q, K, M), over each group's `members` among the rows."""
        return np.array([[(members @ (weights * (a * b)).T).T for a in z] for b in z])

    def _net_of(
        self, inner: int, factor: int, groups: Ints, root: Floats, rows: Ints, weights: Floats
    ) -> Floats:
        """The groups' Gram matrices, once the effects of an `inner` factor are integrated out."""
        inner_groups, places = rank_integers(self.codes[inner][rows])
        both = np.vstack([self.z[inner][:, rows], self.z[factor][:, rows]])
        gram, q = self._grams(membership(places), both, weights), len(self.z[inner])
        coupling = lanes.product(
            lanes.conditional_root(gram[:q, :q], as_lanes(root))[0], gram[:q, q:]
        )
        left = gram[q:, q:] - lanes.product(coupling.swapaxes(0, 1), coupling)
        parents = self.codes[factor][self.factors[inner].example[inner_groups]]
        summed = membership(np.searchsorted(groups, parents)) @ left.reshape(-1, left.shape[3]).T
        return np.asarray(summed.T.reshape(*left.shape[:3], -1))

    def shrinkage(
        self, factor: int, codes: Ints, z: Floats, roots: Sequence[Floats], weights: Floats
    ) -> Floats:
        """(K, M), of the sums z (q, M) of these groups' effects. The rows have the `weights` (K or 1, R).

        Each inner factor adds to the odds of shrinkage what it would add alone. That is exact for
        one such factor, and for any number in a balanced design.
        """
        groups, places = rank_integers(np.maximum(codes, 0))
        members, root = self._members[factor][groups], as_lanes(roots[factor])
        rows, loading = members.indices, lanes.transposed_times(root, z[:, None])
        weights, prior = weights[:, rows], lanes.dot(loading, loading)

        def odds(gram: Floats) -> Floats:
            spread = lanes.conditional_root(gram.take(places, axis=3) * (codes >= 0), root)[0]
            share = np.minimum(conditional_effect(spread, z[:, None])[1] / prior, 1 - 1e-15)
            return np.asarray(share / (1 - share))

        own_rows = membership(np.repeat(np.arange(len(groups)), np.diff(members.indptr)))
        total = alone = odds(self._grams(own_rows, self.z[factor][:, rows], weights))
        for inner in (f for f, other in self.factors.items() if factor in other.enclosing):
            net = odds(self._net_of(inner, factor, groups, roots[inner], rows, weights))
            total = total + np.maximum(net - alone, 0)
        return total / (1 + total)

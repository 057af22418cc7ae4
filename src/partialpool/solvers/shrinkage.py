"""A group's shrinkage: the share of its effect's prior variance that its own rows leave.

The coefficients and the effects of enclosing or crossed terms are taken as known. Those of terms
within the group are not: a school's rows say less about it if they come from few classes.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from partialpool.numerics import costs, lanes
from partialpool.numerics.arrays import Floats, membership
from partialpool.solvers.base import Design, EffectPriors, Effects, Sums
from partialpool.solvers.nesting import crossed_effects, largest_chain
from partialpool.solvers.one_group import as_lanes, conditional_effect

if TYPE_CHECKING:
    from scipy import sparse

    from partialpool.solvers.sparse.solver import SparseSolution, SparseSolver

# From a term's place and the design of M of its groups' values, their shrinkage (K, M).
ShrinkageOf: TypeAlias = Callable[[int, Design], Floats]


class Shrinkage:
    def __init__(self, terms: Sequence[Effects], enclosing: Sequence[Sequence[int]]) -> None:
        self.terms = terms
        self.enclosing = enclosing
        self._members: dict[int, sparse.csr_array] = {}
        self._solvers: dict[int, SparseSolver] = {}

    def _within(self, t: int) -> list[int]:
        """The terms within term t. If they cross too much to be factored, only their largest chain counts."""
        inner = [other for other, outer in enumerate(self.enclosing) if t in outer]
        sizes = [self.terms[other].size for other in inner]
        enclosing = [[inner.index(o) for o in self.enclosing[i] if o in inner] for i in inner]
        if crossed_effects(sizes, enclosing) > costs.ITERATED:
            return [inner[place] for place in largest_chain(sizes, enclosing)]
        return inner

    def at(self, priors: EffectPriors, weights: Floats) -> ShrinkageOf:
        """At K nodes, where the rows have the `weights` (K or 1, R)."""
        solved = cache(partial(self._solved, priors, weights))

        def shrinkage(t: int, design: Design) -> Floats:
            root = as_lanes(priors[t].root)
            if inner := self._within(t):
                solution = solved(t)
                sums = self._without_inner(design, inner)
                slots = solution.solver.slots(sums, solution.priors, root.shape[2])
                variances = solution.variances(slots)
            else:
                conditional_root = lanes.conditional_root(self._grams(t, design, weights), root)[0]
                variances = conditional_effect(conditional_root, design.z[:, None])[1]
            loading = lanes.transposed_times(root, design.z[:, None])
            prior_variances = lanes.dot(loading, loading)
            return np.minimum(variances / prior_variances, 1)

        return shrinkage

    def _without_inner(self, design: Design, inner: list[int]) -> Sums:
        """Sums that load on the group's effects alone, for the solver of `_solved`."""
        count = design.z.shape[1]
        unloaded = [
            Design.of_groups(np.full(count, -1), np.zeros((len(self.terms[i].rows.z), count)))
            for i in inner
        ]
        return Sums([design, *unloaded], np.zeros((0, count)))

    def _solved(self, priors: EffectPriors, weights: Floats, t: int) -> "SparseSolution":
        """With only this term and those within it."""
        from partialpool.solvers.sparse.solver import SparseSolver  # compiled, so only when needed

        kept = [t, *self._within(t)]
        if t not in self._solvers:
            no_columns = np.zeros((0, weights.shape[1]))
            self._solvers[t] = SparseSolver([self.terms[i] for i in kept], no_columns)
        weights = np.broadcast_to(weights, (len(priors[t].root), weights.shape[1]))
        return self._solvers[t].solve(tuple(priors[i] for i in kept), np.ascontiguousarray(weights))

    def _grams(self, t: int, design: Design, weights: Floats) -> Floats:
        """(q, q, K, M): what each group's rows say of its effects."""
        (codes,) = design.levels
        rows = self.terms[t].rows
        if t not in self._members:
            self._members[t] = membership(rows.levels[0])
        members = self._members[t][np.maximum(codes, 0)]
        weights = weights[:, members.indices]
        z = rows.z[:, members.indices]
        starts = members.indptr[:-1]
        grams = [[np.add.reduceat(weights * (a * b), starts, axis=1) for a in z] for b in z]
        return np.asarray(np.array(grams) * (codes >= 0))

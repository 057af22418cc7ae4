"""The effects' posterior precision is factored as L L', on a pattern that is analysed once.

The likelihood needs only that factor. The inverse is found where a variance is first asked for.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np

from partialpool.numerics import costs, lapack
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.by_node import lazy
from partialpool.numerics.work import chunks
from partialpool.solvers.base import EffectPriors, Effects
from partialpool.solvers.sparse import cholesky
from partialpool.solvers.sparse.ordering import analyse, entries_of
from partialpool.solvers.weighted import (
    Pairs,
    Slots,
    WeightedSolution,
    WeightedSolver,
    cross_products,
    net_of,
)

# Where less than this share of a column's sum of squares is left, subtraction has lost half its digits.
_CANCELLED = 1e-7
# Among more crossed effects, exact covariances with rows would cost more than they change.
_MOST_DENSE_FOR_PAIRS = 200
_FEW_DENSE = 12  # up to which a solve for each sum is as quick as a look at the inverse
_BATCH_NUMBERS = 4e5  # in the nodes that are solved at once
_DRAWN_NUMBERS = 4e6  # in the draws that are made at once


class SparseSolver(WeightedSolver):
    def __init__(self, terms: Sequence[Effects], columns: Floats) -> None:
        """`columns` is (m, R)."""
        self.pattern, firsts = analyse(terms)
        super().__init__(terms, columns, list(range(len(terms))), firsts)
        pattern = self.pattern
        rows, m = self.x.shape
        slots = len(self.row_effects)
        # (pairs, R): the entry of the precision to which each two slots of each row add.
        pairs = combinations_with_replacement(self.row_effects, 2)
        self.pair_entries = np.array([entries_of(pattern, *pair) for pair in pairs], np.int64)
        self.pair_entries = self.pair_entries.reshape(-1, rows)
        # The entries that a term's prior joins, for each of its q effects.
        self.link_entries = {
            (t, effect): entries_of(pattern, *(firsts[t][term.links] + effect))
            for t, term in enumerate(terms)
            if term.links is not None
            for effect in range(len(term.rows.z))
        }
        self._last_ancestry: tuple[Ints, tuple[Ints, Ints]] | None = None
        self.all_effects = np.arange(self.count)
        self.dense = dense = self.count - pattern.sparse
        lengths = (pattern.ends - pattern.starts)[: pattern.sparse].astype(float)
        self.entries = int(lengths.sum()) + dense**2
        self.numbers = self.entries + rows * slots + self.count * m
        self.batch = max(1, int(_BATCH_NUMBERS / (self.numbers + rows)))
        self.threads = dense < costs.BLAS_THREADED
        self.cost = (
            1e-6
            + 1e-9 * rows * slots * (slots + m)
            + 5e-10 * float(lengths @ (lengths + m + 8))
            + dense**2 * (3e-9 + 2e-10 * m + 5e-12 * dense)
        )

    @cached_property
    def _unit_gram(self) -> Floats:
        return self.x.T @ self.x

    def with_ancestors(self, effects: Ints) -> tuple[Ints, Ints]:
        """The columns that a draw of these effects needs, and each effect's place among those.

        Draws ask for the same effects at node after node, so the last answer is kept.
        """
        if (last := self._last_ancestry) and np.array_equal(last[0], effects):
            return last[1]
        needed = np.zeros(self.count + 1, bool)  # the last stands for no parent
        needed[self.pattern.sparse :] = True
        fresh = effects
        while len(fresh := np.unique(fresh[~needed[fresh]])):
            needed[fresh] = True
            fresh = self.pattern.parents[fresh]
        ancestry = np.flatnonzero(needed[:-1]), np.cumsum(needed[:-1]) - 1
        self._last_ancestry = effects, ancestry
        return ancestry

    def square(self, matrices: Floats) -> Floats:
        """(K, T, T): a view of the dense part."""
        return matrices[:, self.entries - self.dense**2 :].reshape(len(matrices), *[self.dense] * 2)

    def joining(self, effects: Ints) -> Ints | None:
        """As `pair_entries`, for sums of these effects (Q, M). None if the factor lacks any, as it does for no fitted row."""
        if effects.min() < 0:
            return None
        pattern = self.pattern
        entries = []
        for first, second in combinations_with_replacement(effects, 2):
            places = entries_of(pattern, first, second)
            column = np.minimum(first, second)
            sought = np.flatnonzero((column < pattern.sparse) & (first != second))
            if (places[sought] >= pattern.ends[column[sought]]).any():
                return None
            if (pattern.rows[places[sought]] != np.maximum(first, second)[sought]).any():
                return None
            entries.append(places)
        return np.array(entries, np.int64)

    def _prior_matrices(self, priors: EffectPriors, nodes: int) -> tuple[Floats, Floats]:
        """The prior precision of the standard effects (K, entries), and its log determinant."""
        matrices = np.zeros((nodes, self.entries))
        logs = np.zeros(nodes)

        def put(entries: Ints, values: Floats) -> None:
            cholesky.set_entries(entries, np.full((nodes, len(entries)), values), matrices)

        put(self.pattern.starts, np.ones(1))
        for (t, effect), entries in self.link_entries.items():
            precision = priors[t].precision
            assert precision is not None
            put(self.pattern.starts[self.firsts[t] + effect], precision.diagonal)
            put(entries, precision.links)
            logs += precision.log_determinant
        return matrices, logs

    def solve(self, priors: EffectPriors, weights: Floats | None = None) -> "SparseSolution":
        if weights is None:
            weights = np.ones((len(priors[0].root), len(self.x)))
            raw_gram = self._unit_gram[None]
        else:
            raw_gram = self.columns.grams(weights)
        pattern = self.pattern
        z = self.row_loadings(priors, len(weights))
        factors, prior_logs = self._prior_matrices(priors, len(weights))
        cholesky.add_rows(self.pair_entries, z, weights, factors)
        cholesky.eliminate(pattern, factors)
        if self.dense:  # a node so far out that this fails counts as impossible
            factors[~lapack.cholesky(self.square(factors), self.dense, upper=True)] = np.nan
        explained = cross_products(Slots(self.row_effects, z, self.x), weights, self.count)
        cholesky.solve_forward(pattern, factors, explained)
        gram = raw_gram - explained.swapaxes(1, 2) @ explained
        log_pivots = np.zeros(len(factors))
        cholesky.add_log_pivots(pattern.starts, factors, log_pivots)
        logs = 2 * log_pivots - prior_logs
        solution = SparseSolution(self, priors, z, factors, explained, gram, logs)
        cancelled = np.einsum("kaa->ka", gram) < _CANCELLED * np.einsum("kaa->ka", raw_gram)
        if len(nodes := np.flatnonzero(cancelled.any(axis=1))):
            gram[nodes] = solution.take(nodes).gram_from_residuals(weights[nodes])
        return solution


@dataclass
class SparseSolution(WeightedSolution):
    solver: SparseSolver
    priors: EffectPriors
    z: Floats
    factors: Floats  # (K, entries)
    explained: Floats  # (K, E, m): the inverse of L, times the effects' products with the columns
    gram: Floats
    log_determinant: Floats

    def gram_from_residuals(self, weights: Floats) -> Floats:
        """As a sum of squares, in which nothing cancels and the shifts' errors enter only squared."""
        residuals = net_of(self.rows, self.shifts)
        penalty = self.shifts.swapaxes(1, 2) @ self.times_prior(self.shifts)
        return np.asarray((residuals.swapaxes(1, 2) * weights[:, None]) @ residuals + penalty)

    def _solved_back(self, right: Floats) -> Floats:
        solver = self.solver
        cholesky.solve_back(
            solver.pattern, self.factors, solver.all_effects, solver.all_effects, right
        )
        return right

    def _shifts(self) -> Floats:
        return self._solved_back(self.explained.copy())

    def times_covariance(self, scores: Floats) -> Floats:
        cholesky.solve_forward(self.solver.pattern, self.factors, scores)
        return self._solved_back(scores)

    @lazy
    def _dense_covariance(self) -> Floats:
        """(K, T, T), in its upper triangle."""
        square = self.solver.square(self.factors).copy()
        if self.solver.dense:
            lapack.inverse_from_cholesky(square, self.solver.dense, upper=True)
        return square

    def _selected_inverse(self) -> Floats:
        """(K, entries): the effects' covariances, wherever the factor has an entry."""
        inverses = np.zeros(self.factors.shape)
        self.solver.square(inverses)[:] = self._dense_covariance
        cholesky.select_inverse(self.solver.pattern, self.factors, inverses)
        return inverses

    def _own_covariances(self) -> Floats:
        return cholesky.own_covariances(self.solver.pair_entries, self.z, self._selected_inverse())

    def covariances(self, sums: Slots, others: Slots, pairs: Pairs) -> tuple[Floats, Floats]:
        """The sums' variances, and their covariances with their partners among `others` of fitted levels."""
        pattern = self.solver.pattern
        dense = self._dense_covariance
        return cholesky.covariances(pattern, self.factors, dense, sums, others, pairs)

    def variances(self, sums: Slots) -> Floats:
        """A solve for each sum costs the square of the crossed effects that it meets, which many rows can't afford."""
        solver = self.solver
        are_many = len(sums.x) > solver.count and solver.dense > _FEW_DENSE
        if are_many and (entries := solver.joining(sums.effects)) is not None:
            covariances = cholesky.own_covariances(entries, sums.z, self._selected_inverse())
            return np.asarray(np.einsum("ksm,ksm->km", covariances, sums.z).clip(0))
        zeros = np.zeros(len(sums.x), np.int64)
        no_pairs = Pairs(starts=zeros, ends=zeros, partners=zeros[:0])
        return self.covariances(sums, sums, no_pairs)[0]

    def row_covariances(self, sums: Slots, pairs: Pairs) -> Floats:
        if self.solver.dense > _MOST_DENSE_FOR_PAIRS and not self.solver.link_entries:
            return super().row_covariances(sums, pairs)
        return self.covariances(sums, self.rows, pairs)[1]

    def deviations(self, effects: Ints, count: int, rng: np.random.Generator) -> Floats:
        """Only these effects and their ancestors are drawn."""
        pattern = self.solver.pattern
        columns, places = self.solver.with_ancestors(effects)
        drawn = np.empty((len(self.z), len(effects), count))
        for chunk in chunks(count, _DRAWN_NUMBERS / (1 + len(self.z) * len(columns))):
            noise = rng.standard_normal((len(self.z), len(columns), chunk.stop - chunk.start))
            cholesky.solve_back(pattern, self.factors, columns, places, noise)
            drawn[..., chunk] = noise.take(places[effects], axis=1)
        return drawn

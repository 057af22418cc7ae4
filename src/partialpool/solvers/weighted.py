"""What the solvers share that take any row weights: the sparse one and the iterative one.

They work on standard effects e, with b = root e, and number all E of them in one sequence. A row
touches Q of them, which are its slots.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from partialpool.numerics.arrays import Floats, Ints, consecutive, runs
from partialpool.numerics.by_node import ByNode, lazy
from partialpool.numerics.columns import Columns
from partialpool.numerics.compiled import kernel
from partialpool.solvers.base import (
    Conditionals,
    Design,
    EffectPriors,
    Effects,
    Solution,
    Solver,
    Sums,
)


class Slots(NamedTuple):
    """M sums of standard effects and columns, at K nodes."""

    effects: Ints  # (Q, M); -1 for one that the data say nothing about
    z: Floats  # (K, Q, M)
    x: Floats  # (M, m)

    def take(self, sums: slice) -> "Slots":
        z = np.ascontiguousarray(self.z[..., sums])
        return Slots(np.ascontiguousarray(self.effects[:, sums]), z, self.x[sums])


class Pairs(NamedTuple):
    """Sum m is paired with partners[starts[m] : ends[m]]."""

    starts: Ints
    ends: Ints
    partners: Ints


def net_of(slots: Slots, values: Floats) -> Floats:
    """(K, M, m): x, less each sum of the `values` (K, E, m) that the effects have."""
    net = np.empty((len(slots.z), *slots.x.shape))
    _fill_net(slots, values, net)
    return net


@kernel
def _fill_net(slots: Slots, values: Floats, net: Floats) -> None:
    effects, z, x = slots
    for k in range(len(z)):
        for r in range(len(x)):
            for a in range(x.shape[1]):
                net[k, r, a] = x[r, a]
            for s in range(len(effects)):
                if effects[s, r] >= 0:
                    effect = np.uint64(effects[s, r])
                    loading = z[k, s, r]
                    for a in range(x.shape[1]):
                        net[k, r, a] -= loading * values[k, effect, a]


def cross_products(rows: Slots, weights: Floats, count: int) -> Floats:
    """(K, count, m): of each effect's loadings with x, over the weighted rows."""
    products = np.zeros((len(rows.z), count, rows.x.shape[1]))
    _add_products(rows, weights, products)
    return products


@kernel
def _add_products(rows: Slots, weights: Floats, products: Floats) -> None:
    effects, z, x = rows
    for k in range(len(z)):
        for s in range(len(effects)):
            for r in range(len(x)):
                effect = np.uint64(effects[s, r])
                loading = weights[k, r] * z[k, s, r]
                for a in range(x.shape[1]):
                    products[k, effect, a] += loading * x[r, a]


class WeightedSolver(Solver):
    numbers: int  # that a solution holds at one node

    def __init__(
        self, terms: Sequence[Effects], columns: Floats, order: list[int], firsts: list[Ints]
    ) -> None:
        """Slots follow the `order` of the terms. `firsts` has, by term, the first effect of each level."""
        self.terms = terms
        self.order = order
        self.firsts = firsts
        self.count = sum(term.size for term in terms)
        self.x = np.ascontiguousarray(columns.T)
        self.ones = np.ones((len(self.x), 1))
        self.zeros = np.zeros((len(self.x), 1))
        self.columns = Columns.of(columns)
        self.row_effects = self.effects_of([term.rows for term in terms], len(self.x))
        self.slot_terms = np.repeat(
            order, [len(terms[t].rows.levels) * len(terms[t].rows.z) for t in order]
        )

    def effects_of(self, designs: Sequence[Design], count: int) -> Ints:
        """(Q, count): the effect in each slot of each sum, or -1 for a new level's."""
        slots = [
            np.where(levels < 0, -1, self.firsts[t][np.maximum(levels, 0)] + place)
            for t in self.order
            for levels in designs[t].levels
            for place in range(len(designs[t].z))
        ]
        return np.array(slots, np.int64).reshape(-1, count)

    def loadings(
        self, designs: Sequence[Design], priors: EffectPriors, nodes: int, count: int
    ) -> Floats:
        """(K, Q, count), on the standard effects."""
        spans = consecutive(len(designs[t].levels) * len(designs[t].z) for t in self.order)
        z = np.empty((nodes, spans[-1].stop if spans else 0, count))
        for t, span in zip(self.order, spans, strict=True):
            levels, shares, columns = designs[t]
            transposed_root = priors[t].root.swapaxes(1, 2)
            out = z[:, span].reshape(nodes, len(levels), len(columns), count)
            multiply = np.multiply if len(columns) == 1 else np.matmul
            multiply(transposed_root[:, None], shares[:, :, None] * columns, out=out)
        return z

    def slots(self, sums: Sums, priors: EffectPriors, nodes: int) -> Slots:
        count = sums.x.shape[1]
        z = self.loadings(sums.designs, priors, nodes, count)
        return Slots(self.effects_of(sums.designs, count), z, np.ascontiguousarray(sums.x.T))

    def row_loadings(self, priors: EffectPriors, nodes: int) -> Floats:
        return self.loadings([term.rows for term in self.terms], priors, nodes, len(self.x))

    @abstractmethod
    def solve(self, priors: EffectPriors, weights: Floats | None = None) -> "WeightedSolution":
        """`weights` is (K, R)."""


class WeightedSolution(Solution, ByNode):
    """Every variance and covariance here is given the weights on the columns."""

    solver: WeightedSolver
    priors: EffectPriors
    z: Floats  # (K, Q, R)

    @property
    def rows(self) -> Slots:
        return Slots(self.solver.row_effects, self.z, self.solver.x)

    @abstractmethod
    def _shifts(self) -> Floats: ...

    @abstractmethod
    def _own_covariances(self) -> Floats: ...

    @abstractmethod
    def times_covariance(self, scores: Floats) -> Floats:
        """(K, E, n): the effects' covariance times these scores, which it may overwrite."""

    @abstractmethod
    def variances(self, sums: Slots) -> Floats:
        """(K, M)"""

    @abstractmethod
    def deviations(self, effects: Ints, count: int, rng: np.random.Generator) -> Floats:
        """(K, effects, count): draws of some standard effects about their means."""

    @lazy
    def shifts(self) -> Floats:
        """(K, E, m): the regression of each column on the effects, which their prior shrinks."""
        return self._shifts()

    @lazy
    def own_covariances(self) -> Floats:
        """(K, Q, R): of each row with the effects in its slots."""
        return self._own_covariances()

    def net_rows_times(self, matrices: Floats) -> Floats:
        """(K, R, n): what the effects leave of the rows' columns, times `matrices` (K, m, n)."""
        columns = self.solver.columns
        if not len(columns.levels):
            return net_of(self.rows, self.shifts) @ matrices
        # A row's level of a large fixed factor acts as one more slot, which spares a dense product.
        effects = np.vstack([self.solver.row_effects, self.solver.count + columns.codes])
        values = np.hstack([self.shifts @ matrices, matrices[:, columns.levels]])
        net = columns.dense.T @ matrices[:, columns.others]
        for k in range(len(net)):
            z = np.vstack([self.z[k], -columns.values])
            _fill_net(Slots(effects, z[None], net[k]), values[k : k + 1], net[k : k + 1])
        return np.asarray(net)

    def means(self, scores: Floats) -> tuple[Floats, Floats]:
        """Of the effects (K, E) and the rows (K, R), where the rows' log densities have these scores at zero."""
        ones = Slots(self.solver.row_effects, self.z, self.solver.ones)
        means = self.times_covariance(cross_products(ones, scores, self.solver.count))
        return means[..., 0], net_of(ones._replace(x=self.solver.zeros), -means)[..., 0]

    def row_covariances(self, sums: Slots, pairs: Pairs) -> Floats:
        """(K, partners): of sums with fitted rows. A partner that belongs to no sum gets zero.

        Here it is only through the effects that the two share, which carry most of it.
        """
        lengths = pairs.ends - pairs.starts
        places = runs(pairs.starts, lengths)
        owners = np.repeat(np.arange(len(lengths)), lengths)
        rows = pairs.partners[places]
        covariances = np.zeros((len(self.z), len(pairs.partners)))
        for s, (effects, row_effects) in enumerate(
            zip(sums.effects, self.solver.row_effects, strict=True)
        ):
            shared = np.flatnonzero(effects[owners] == row_effects[rows])
            products = sums.z[:, s, owners[shared]] * self.own_covariances[:, s, rows[shared]]
            covariances[:, places[shared]] += products
        return covariances

    def times_prior(self, effects: Floats) -> Floats:
        """The prior precision of the standard effects, times values (K, E, n) of them."""
        product = effects.copy()
        for term, firsts, prior in zip(
            self.solver.terms, self.solver.firsts, self.priors, strict=True
        ):
            if term.links is None or prior.precision is None:
                continue
            for levels in firsts + np.arange(len(term.rows.z))[:, None]:
                product[:, levels] *= prior.precision.diagonal[..., None]
                for here, there in (levels[term.links], levels[term.links[::-1]]):
                    pulls = prior.precision.links[..., None] * effects[:, there]
                    np.add.at(product.swapaxes(0, 1), here, pulls.swapaxes(0, 1))
        return product

    def conditionals(self, queries: Sequence[Sums]) -> list[Conditionals]:
        slots = (self.solver.slots(query, self.priors, len(self.z)) for query in queries)
        return [
            Conditionals(net_of(sums, self.shifts).transpose(2, 0, 1), self.variances(sums), {})
            for sums in slots
        ]

    def draw(
        self, weights: Floats, sigma: Floats, wanted: Sequence[Ints], rng: np.random.Generator
    ) -> list[Floats]:
        nodes = len(self.z)
        count = len(sigma)
        by_term = [
            firsts[levels] + np.arange(prior.root.shape[1])[:, None]
            for firsts, levels, prior in zip(self.solver.firsts, wanted, self.priors, strict=True)
        ]
        effects = np.concatenate([np.zeros(0, np.int64), *(places.ravel() for places in by_term)])
        per_node = count // nodes
        standard = self.deviations(effects, per_node, rng) * sigma.reshape(nodes, 1, -1)
        standard -= self.shifts[:, effects] @ weights.reshape(-1, nodes, per_node).swapaxes(0, 1)
        drawn = []
        spans = consecutive(places.size for places in by_term)
        for prior, places, span in zip(self.priors, by_term, spans, strict=True):
            of_term = standard[:, span].reshape(nodes, *places.shape, per_node)
            scaled = np.einsum("kab,kbjn->aknj", prior.root, of_term)
            drawn.append(scaled.reshape(len(places), count, places.shape[1]))
        return drawn

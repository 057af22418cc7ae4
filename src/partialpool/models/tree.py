"""Integrates out the effects of nested factors, innermost first, in time linear in the groups.

The noise has unit variance here, and `roots` holds each factor's Lambda (K, q, q): the root of
its covariance over sigma. What is left is the Gram matrix of the columns [x, y] under the inverse
of the marginal covariance.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol, TypeAlias

import numpy as np

from partialpool.arrays import Floats, Index, Ints
from partialpool.data.reduced import Linear
from partialpool.models import lanes
from partialpool.models.projection import Projection
from partialpool.work import CHUNK, chunks, each


@dataclass(frozen=True)
class Reply:
    """Given beta, a sum has the mean loadings @ [beta, -1] and the variance `variance`."""

    loadings: Floats  # (p + 1, K, M)
    variance: Floats  # (K, M)
    local: dict[int, Floats]  # by factor: the variance of its part, given the effects above it


class Solution(Protocol):
    gram: Floats  # (p + 1, p + 1, K)
    log_determinant: Floats

    def reply(self, queries: Sequence[Linear]) -> list[Reply]: ...

    def draw(
        self, weights: Floats, sigma: Floats, wanted: list[Ints], rng: np.random.Generator
    ) -> list[Floats]:
        """Effects (q, K, wanted) of each factor, given the `weights` [beta, -1] (p + 1, K)."""


class Solver(Protocol):
    cost: float
    batch: int

    def solve(self, roots: list[Floats]) -> Solution: ...


class Memory:
    """Keeps costly results by node: the nodes that are integrated over are then mixed over."""

    def __init__(self, worthwhile: bool) -> None:
        self.room = 600 * worthwhile
        self.results: dict[bytes, tuple[Floats, ...]] = {}

    def recall(
        self, nodes: Floats, compute: Callable[[Index], tuple[Floats, ...]]
    ) -> tuple[Floats, ...]:
        """`compute` gives arrays (K, ...) for some rows of `nodes`."""
        if len(nodes) > self.room:
            return compute(slice(None))
        keys = [row.tobytes() for row in nodes]
        found = {key: self.results[key] for key in keys if key in self.results}
        if missing := {key: i for i, key in enumerate(keys) if key not in found}:
            fresh = zip(*compute(np.array(list(missing.values()))), strict=True)
            found |= zip(missing, fresh, strict=True)
            if len(self.results) < self.room:
                self.results |= found
        return tuple(np.array(part) for part in zip(*(found[key] for key in keys), strict=True))


_Features: TypeAlias = tuple[list[list[Floats]], list[list[Floats]]]


def as_lanes(root: Floats) -> Floats:
    """(K, q, q) to (q, q, K, 1)"""
    return root.transpose(1, 2, 0)[..., None]


def eliminate(block: Floats, root: Floats, z: Floats, rest: Floats) -> tuple[Floats, Floats]:
    """Integrates a group's effect b out of z.b + rest.(what lies above).

    `block` (q, q + m, K, M) is the effect's rows of the Gram matrix. Gives the new `rest`, and
    the variance that b adds.
    """
    q = len(block)
    inverse, _ = lanes.invert_inner(block[:, :q], root)
    loading = lanes.transposed_times(root, z)
    solved = lanes.times(inverse, loading)
    return rest - lanes.transposed_times(block[:, q:], lanes.times(root, solved)), lanes.dot(
        loading, solved
    )


def draw_effects(
    gram: Floats, pull: Floats, root: Floats, sigma: Floats, rng: np.random.Generator
) -> Floats:
    """(q, K, M), from groups' own Gram matrices (q, q, ., M) and right-hand sides (q, K, M)."""
    inverse, _ = lanes.invert_inner(gram, root)
    noise = lanes.times(lanes.cholesky(inverse), sigma[:, None] * rng.standard_normal(pull.shape))
    return lanes.times(root, lanes.times(inverse, lanes.transposed_times(root, pull)) + noise)


_pairs = cache(np.tril_indices)


def _pair_products(rows: Floats) -> list[list[Floats]]:
    """For a >= b, the entries c >= d of the symmetrised product of rows a and b: (pairs, J)."""
    c, d = _pairs(rows.shape[1])
    left, right = rows[:, c], rows[:, d]
    return [
        [left[a] * right[b] + left[b] * right[a] for b in range(a)] + [left[a] * right[a]]
        for a in range(len(rows))
    ]


@cache
def _places(m: int) -> Ints:
    """(m, m): each entry's place among the pairs."""
    c, d = _pairs(m)
    places = np.empty((m, m), dtype=np.int64)
    places[c, d] = places[d, c] = np.arange(len(c))
    return places


def _sum_by_parent(values: Floats, parents: Ints, count: int) -> Floats:
    """Over the last axis."""
    flat = values.reshape(-1, len(parents))
    return np.array([np.bincount(parents, row, count) for row in flat]).reshape(
        *values.shape[:-1], count
    )


class Tree:
    def __init__(
        self, leaves: Projection, order: list[int], sizes: list[int], parents: list[Ints]
    ) -> None:
        """`order` lists the factors from the innermost out, with `sizes` effects each.

        `leaves` projects [z of the outer factors in that order, x, y] on the innermost one's z.
        parents[i] gives each group of order[i] its group in order[i + 1].
        """
        self.leaves, self.order, self.sizes, self.parents = leaves, order, sizes, parents
        q, self.m, self.groups = leaves.c.shape
        self.counts = [self.groups, *(int(parent.max()) + 1 for parent in parents)]
        residual = leaves.residual
        self.sorted: Index = slice(None)
        if parents:
            self.sorted = np.argsort(parents[0], kind="stable")
            owner = parents[0][leaves.residual_codes]
            pairs = zip(*_pairs(self.m), strict=True)
            sums = [np.bincount(owner, residual[c] * residual[d], self.counts[1]) for c, d in pairs]
            self.within = np.array(sums, dtype=float)
        else:
            self.within = (residual @ residual.T)[_pairs(self.m)][:, None]
        pairs_of_effects = q * (q + 1) // 2
        footprint = pairs_of_effects * (pairs_of_effects + len(self.within))
        self.parts = chunks(self.groups, min(CHUNK / 4, 32 * CHUNK / footprint))
        self.keeps_features = footprint * self.groups < 8e6
        self.features: dict[int, _Features] = {}
        self.memory = Memory(self.groups > 2000 and self.within.size < 20_000)
        self.cost = 1e-7 + self.groups * (
            1.2e-9 * q**2.5 + (1e-9 if parents else 5e-11) * footprint
        )
        self.batch = max(1, int(4e6 / (self.m**2 * sum(self.counts[1:], 1))))

    def _features(self, part: slice) -> _Features:
        """R Sigma R' is linear in Sigma, and C' P C in P, so both are matrix products."""
        index = part if isinstance(self.sorted, slice) else self.sorted[part]
        r = self.leaves.r[..., index]
        c, d = _pairs(len(r))
        spread = [
            [r[a, c] * r[b, d] + r[a, d] * r[b, c] * (c != d)[:, None] for b in range(a + 1)]
            for a in range(len(r))
        ]
        return spread, _pair_products(self.leaves.c[..., index])

    def _leaf_sums(self, covariance: Floats, part: slice) -> tuple[Floats, Floats, slice]:
        """For some groups: the sum of C' (I + R Sigma R')^-1 C by parent, and of log determinants."""
        spread, products = self.features.get(part.start) or self._features(part)
        if self.keeps_features:
            self.features[part.start] = spread, products
        owners = slice(0, 1)
        if self.parents:
            assert not isinstance(self.sorted, slice)
            parent = self.parents[0][self.sorted[part]]
            owners = slice(parent[0], parent[-1] + 1)
            starts = np.flatnonzero(np.diff(parent, prepend=-1))
        gram = np.zeros((len(self.within), len(covariance), owners.stop - owners.start))
        log_determinant = np.empty(len(covariance))
        multiply = np.multiply if len(spread) == 1 else np.matmul
        for nodes in chunks(len(covariance), CHUNK / (part.stop - part.start)):
            lower = [[multiply(covariance[nodes], features) for features in row] for row in spread]
            for row in lower:
                row[-1] += 1
            determinant = lanes.invert_lower(lower)
            log_determinant[nodes] = np.einsum("kj->k", np.log(determinant, out=determinant))
            for entries, weights in zip(lower, products, strict=True):
                for entry, weight in zip(entries, weights, strict=True):
                    if self.parents:
                        gram[:, nodes] += np.add.reduceat(weight[:, None] * entry, starts, axis=2)
                    else:
                        gram[:, nodes, 0] += weight @ entry.T
        return gram, log_determinant, owners

    def _leaves(self, covariance: Floats) -> tuple[Floats, Floats]:
        """Gram matrices (K, pairs, parents) and log determinants, with the leaves integrated out."""
        count = len(covariance)
        pairs, log_determinant = np.repeat(self.within[:, None], count, axis=1), np.zeros(count)
        tasks = [
            (n, part)
            for part in self.parts
            for n in chunks(count, 32 * CHUNK / (part.stop - part.start))
        ]
        threads = count * self.groups > 8 * CHUNK
        results = each(lambda task: self._leaf_sums(covariance[task[0]], task[1]), tasks, threads)
        for (nodes, _), (sums, logs, owners) in zip(tasks, results, strict=True):
            pairs[:, nodes, owners] += sums
            log_determinant[nodes] += logs
        return pairs.swapaxes(0, 1), log_determinant

    def solve(self, roots: list[Floats]) -> "TreeSolution":
        root = roots[self.order[0]]
        c, d = _pairs(self.sizes[0])
        covariance = np.einsum("kpa,kpa->kp", root[:, c], root[:, d])
        pairs, log_determinant = self.memory.recall(
            covariance, lambda k: self._leaves(covariance[k])
        )
        gram, blocks = pairs.swapaxes(0, 1)[_places(self.m)], []
        for level in range(1, len(self.order)):
            q, lifted = self.sizes[level], as_lanes(roots[self.order[level]])
            blocks.append(gram[:q])
            inverse, determinant = lanes.invert_inner(gram[:q, :q], lifted)
            log_determinant += np.log(determinant).sum(axis=1)
            coupling = lanes.product(lifted.swapaxes(0, 1), gram[:q, q:])
            rounding = 1e-15 * np.eye(len(gram) - q)[..., None, None]  # keeps what is left positive
            gram = gram[q:, q:] * (1 + rounding) - lanes.product(
                coupling.swapaxes(0, 1), lanes.product(inverse, coupling)
            )
            if level < len(self.parents):
                gram = _sum_by_parent(gram, self.parents[level], self.counts[level + 1])
        return TreeSolution(self, roots, blocks, gram.sum(axis=3), log_determinant)


@dataclass
class TreeSolution:
    tree: Tree
    roots: list[Floats]
    blocks: list[Floats]  # for the levels above the leaves: (q, q + m, K, J)
    gram: Floats
    log_determinant: Floats

    def _block(self, level: int, groups: Ints) -> Floats:
        """A new group, whose code is negative, has no data."""
        seen = np.maximum(groups, 0)
        if level:
            block = self.blocks[level - 1].take(seen, axis=3)
        else:
            r, c = self.tree.leaves.r.take(seen, axis=2), self.tree.leaves.c.take(seen, axis=2)
            block = lanes.product(r.swapaxes(0, 1), np.concatenate([r, c], axis=1))[:, :, None]
        return block * (groups >= 0) if groups.min(initial=0) < 0 else block

    def reply(self, queries: Sequence[Linear]) -> list[Reply]:
        return [self._reply(query) for query in queries]

    def _reply(self, query: Linear) -> Reply:
        tree = self.tree
        columns = [*(query.z[f] for f in tree.order), query.x, np.zeros((1, len(query)))]
        rest, local = np.vstack(columns)[:, None], {}
        for level, (f, q) in enumerate(zip(tree.order, tree.sizes, strict=True)):
            z, rest = rest[:q], rest[q:]
            if z.any():
                block = self._block(level, query.codes[f])
                rest, local[f] = eliminate(block, as_lanes(self.roots[f]), z, rest)
        return Reply(rest, sum(local.values(), start=np.zeros((1, 1))), local)

    def draw(
        self, weights: Floats, sigma: Floats, wanted: list[Ints], rng: np.random.Generator
    ) -> list[Floats]:
        tree = self.tree
        effects: dict[int, Floats] = {}
        above = weights[:, :, None]
        for level in reversed(range(len(tree.order))):
            f, q = tree.order[level], tree.sizes[level]
            groups = np.arange(tree.counts[level]) if level else wanted[f]
            if level < len(tree.parents):
                above = above.take(tree.parents[level][groups], axis=2)
            block = self._block(level, groups)
            pull = -lanes.times(block[:, q:], above)
            drawn = draw_effects(block[:, :q], pull, as_lanes(self.roots[f]), sigma, rng)
            effects[f] = drawn.take(wanted[f], axis=2) if level else drawn
            if level:
                above = np.concatenate(
                    [drawn, np.broadcast_to(above, (len(above), *drawn.shape[1:]))]
                )
        return [effects[f] for f in range(len(effects))]


@dataclass
class NoGroups:
    """Its own solution: there is nothing to integrate out."""

    gram: Floats
    log_determinant: Floats
    cost: float = 1e-7
    batch: int = 1 << 14

    def solve(self, roots: list[Floats]) -> "NoGroups":
        return self

    def reply(self, queries: Sequence[Linear]) -> list[Reply]:
        return [
            Reply(np.vstack([q.x, np.zeros(len(q))])[:, None], np.zeros((1, 1)), {})
            for q in queries
        ]

    def draw(
        self, weights: Floats, sigma: Floats, wanted: list[Ints], rng: np.random.Generator
    ) -> list[Floats]:
        return []

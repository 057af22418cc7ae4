"""The hot loop of normal models: sums over the innermost groups, at many nodes.

With P = (I + R Sigma R')^-1, each group adds C' P C to its parent's Gram matrix. R Sigma R' is
linear in Sigma and C' P C in P, so only the small inverse is not a matrix product.
"""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Index, Ints, membership, triangular_root
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.solvers.memory import Memory
from partialpool.solvers.tree.projection import Projection

_Entries: TypeAlias = list[list[Any]]  # for a >= b, an array (pairs, groups)

_pairs = cache(np.tril_indices)


@cache
def _places(m: int) -> Ints:
    """(m, m): each entry's place among the pairs."""
    c, d = _pairs(m)
    places = np.empty((m, m), dtype=np.int64)
    places[c, d] = places[d, c] = np.arange(len(c))
    return places


def _spreads(r: Floats) -> _Entries:
    c, d = _pairs(len(r))
    return [
        [r[a, c] * r[b, d] + r[a, d] * r[b, c] * (c != d)[:, None] for b in range(a + 1)]
        for a in range(len(r))
    ]


def _products(rows: Floats) -> _Entries:
    c, d = _pairs(rows.shape[1])
    left, right = rows.take(c, axis=1), rows.take(d, axis=1)
    return [
        [left[a] * right[b] + left[b] * right[a] for b in range(a)] + [left[a] * right[a]]
        for a in range(len(rows))
    ]


def _merge_designs(r: Floats, c: Floats) -> tuple[Floats, Floats, Floats | None]:
    """Groups with the same R have the same P, so their Cs can give way to a root of their sum."""
    q, m, groups = c.shape
    flat = r.reshape(q * q, groups)
    mixer = np.sqrt(np.arange(2, q * q + 2))
    most = min(groups // (2 * q * m), 200)
    if len(np.unique(mixer @ flat[:, :2000])) > most:
        return r, c, None
    _, example, kind = np.unique(
        np.einsum("e,ej->j", mixer, flat), return_index=True, return_inverse=True
    )
    if len(example) > most or not np.allclose(flat, flat[:, example[kind]], rtol=1e-12, atol=0):
        return r, c, None
    roots = [triangular_root(c.reshape(q * m, groups)[:, kind == i]) for i in range(len(example))]
    shares = np.repeat(np.bincount(kind) / (q * m), q * m)
    return r[..., np.repeat(example, q * m)], np.vstack(roots).T.reshape(q, m, -1), shares


class Leaves:
    def __init__(self, projection: Projection, parents: Ints | None) -> None:
        r, c, residual = projection.r, projection.c, projection.residual
        q, self.m = c.shape[:2]
        self.parents, self.shares = parents, None
        if parents is None:
            self.within = (residual @ residual.T)[_pairs(self.m)][:, None]
            r, c, self.shares = _merge_designs(r, c)
        else:
            owner, count = parents[projection.residual_codes], parents.max() + 1
            pairs = zip(*_pairs(self.m), strict=True)
            sums = [np.bincount(owner, residual[a] * residual[b], count) for a, b in pairs]
            self.within = np.array(sums, dtype=float)
            order: Index = np.argsort(parents, kind="stable")
            r, c, self.parents = r[..., order], c[..., order], parents[order]
        self.r, self.c, self.groups = r, c, r.shape[2]
        entries = q * (q + 1) // 2
        footprint = entries * (entries + len(self.within))
        self.parts = chunks(self.groups, min(CHUNK / q**2, 32 * CHUNK / footprint))
        self.keeps_features = footprint * self.groups < 8e6
        self.features: dict[int, tuple[_Entries, _Entries]] = {}
        self.memory = Memory(self.groups > 2000 and self.within.size < 20_000)
        per_product = 5e-11 if parents is None else 5e-10
        self.cost = self.groups * (1.2e-9 * q**2.7 + per_product * footprint)

    def _features(self, part: slice) -> tuple[_Entries, _Entries]:
        """For each entry of P: what gives it from Sigma, and what gives the sums from it."""
        if (found := self.features.get(part.start)) is None:
            products = _products(self.c[..., part])
            if self.parents is not None:
                parents = self.parents[part] - self.parents[part.start]
                products = [[membership(parents, own) for own in row] for row in products]
            found = _spreads(self.r[..., part]), products
            if self.keeps_features:
                self.features[part.start] = found
        return found

    def _sums(self, covariance: Floats, part: slice) -> tuple[Floats, Floats, slice]:
        """For some groups: Gram matrices by parent, log determinants, and which parents."""
        spreads, products = self._features(part)
        first, last = (0, 0) if self.parents is None else self.parents[[part.start, part.stop - 1]]
        gram = np.zeros((products[0][0].shape[0], len(covariance)))
        log_determinant, groups = np.empty(len(covariance)), part.stop - part.start
        multiply = np.multiply if len(spreads) == 1 else np.matmul
        for nodes in chunks(len(covariance), 2 * CHUNK / len(spreads) / groups):
            own = covariance[nodes]
            if self.parents is None:
                lower = [[multiply(own, spread).T for spread in row] for row in spreads]
            else:  # a sparse product wants the nodes next to each other
                lower = [[multiply(spread.T, own.T) for spread in row] for row in spreads]
            for row in lower:
                row[-1] += 1
            logs = lanes.invert_lower(lower)
            np.log(logs, out=logs)
            log_determinant[nodes] = (
                np.einsum("jk->k", logs) if self.shares is None else self.shares[part] @ logs
            )
            for entries, weights in zip(lower, products, strict=True):
                for entry, weight in zip(entries, weights, strict=True):
                    gram[:, nodes] += weight @ entry
        gram = gram.reshape(len(self.within), -1, len(covariance)).swapaxes(1, 2)
        return gram, log_determinant, slice(first, last + 1)

    def _all_sums(self, covariance: Floats) -> tuple[Floats, Floats]:
        count = len(covariance)
        pairs, log_determinant = np.repeat(self.within[:, None], count, axis=1), np.zeros(count)
        tasks = [
            (n, part)
            for part in self.parts
            for n in chunks(count, 32 * CHUNK / (part.stop - part.start))
        ]
        threads = count * self.groups > 16 * CHUNK
        results = each(lambda task: self._sums(covariance[task[0]], task[1]), tasks, threads)
        for (nodes, _), (sums, logs, owners) in zip(tasks, results, strict=True):
            pairs[:, nodes, owners] += sums
            log_determinant[nodes] += logs
        return pairs.swapaxes(0, 1), log_determinant

    def eliminate(self, root: Floats) -> tuple[Floats, Floats]:
        """Gram matrices (m, m, K, parents) and log determinants (K,)."""
        c, d = _pairs(root.shape[1])
        turned = np.ascontiguousarray(root.transpose(1, 2, 0))
        covariance = lanes.product(turned, turned.swapaxes(0, 1))[c, d].T
        pairs, logs = self.memory.recall(covariance, lambda k: self._all_sums(covariance[k]))
        return pairs.swapaxes(0, 1)[_places(self.m)], logs

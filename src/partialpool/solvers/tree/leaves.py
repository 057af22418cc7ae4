"""The hot loop of normal models: sums over the innermost groups, at many nodes.

Those groups are the leaves. Each has the triangle R and the projection C of `projection.py`, and
Sigma is the covariance of its effects. With P = (I + R Sigma R')^-1, it adds C' P C to its parent's
Gram matrix. R Sigma R' is linear in Sigma and C' P C in P, so only the small inverse is not a
matrix product. A symmetric matrix is packed as its lower triangle, row by row.
"""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Index, Ints, membership, triangular_root
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.solvers.memory import Memory
from partialpool.solvers.tree.projection import Projection

# For each entry [a][b] of a lower triangle, an array (packed entries, groups).
_Entries: TypeAlias = list[list[Any]]

_MOST_DESIGNS = 200  # that are merged
_SCREENED_GROUPS = 2000  # whose designs are counted first, to give up early where they are many
_MOST_KEPT_NUMBERS = 8e6  # in the linear maps of all the groups

_triangle = cache(np.tril_indices)


@cache
def _packed_places(m: int) -> Ints:
    """(m, m): each entry's place in the packed triangle."""
    i, j = _triangle(m)
    places = np.empty((m, m), dtype=np.int64)
    places[i, j] = places[j, i] = np.arange(len(i))
    return places


def _map_from_covariance(r: Floats) -> _Entries:
    """For each entry of R Sigma R', its coefficients on the packed Sigma."""
    i, j = _triangle(len(r))
    off_diagonal = (i != j)[:, None]
    return [
        [r[a, i] * r[b, j] + r[a, j] * r[b, i] * off_diagonal for b in range(a + 1)]
        for a in range(len(r))
    ]


def _map_to_gram(c: Floats) -> _Entries:
    """For each entry of P, its coefficients in the packed C' P C."""
    i, j = _triangle(c.shape[1])
    left = c.take(i, axis=1)
    right = c.take(j, axis=1)
    return [
        [left[a] * right[b] + left[b] * right[a] for b in range(a)] + [left[a] * right[a]]
        for a in range(len(c))
    ]


def _merge_designs(r: Floats, c: Floats) -> tuple[Floats, Floats, Floats | None]:
    """Groups with the same R have the same P, so their Cs can give way to a root of their sum.

    Each design becomes q m groups. Also gives how many real groups each of those stands for in the
    log determinant, or None if nothing is merged.
    """
    q, m, groups = c.shape
    flat = r.reshape(q * q, groups)
    # Designs are told apart by one weighted sum of R's entries, and the result is then checked.
    hash_weights = np.sqrt(np.arange(2, q * q + 2))
    most = min(groups // (2 * q * m), _MOST_DESIGNS)
    if len(np.unique(hash_weights @ flat[:, :_SCREENED_GROUPS])) > most:
        return r, c, None
    hashes = np.einsum("e,ej->j", hash_weights, flat)
    _, examples, design_of = np.unique(hashes, return_index=True, return_inverse=True)
    if len(examples) > most or not np.allclose(
        flat, flat[:, examples[design_of]], rtol=1e-12, atol=0
    ):
        return r, c, None
    roots = [
        triangular_root(c.reshape(q * m, groups)[:, design_of == i]) for i in range(len(examples))
    ]
    multiplicities = np.repeat(np.bincount(design_of) / (q * m), q * m)
    return r[..., np.repeat(examples, q * m)], np.vstack(roots).T.reshape(q, m, -1), multiplicities


class Leaves:
    def __init__(self, projection: Projection, parents: Ints | None) -> None:
        """`parents` has each group's enclosing group. Without them, all add to one Gram matrix."""
        r = projection.r
        c = projection.c
        residual = projection.residual
        q, self.m = c.shape[:2]
        self.parents = parents
        self.multiplicities = None
        # `within` (packed entries, parents) is the residual's Gram matrix, which no node changes.
        if parents is None:
            self.within = (residual @ residual.T)[_triangle(self.m)][:, None]
            r, c, self.multiplicities = _merge_designs(r, c)
        else:
            row_parents = parents[projection.residual_codes]
            count = parents.max() + 1
            pairs = zip(*_triangle(self.m), strict=True)
            sums = [np.bincount(row_parents, residual[a] * residual[b], count) for a, b in pairs]
            self.within = np.array(sums, dtype=float)
            # Once sorted, a chunk of groups adds to a run of consecutive parents.
            order: Index = np.argsort(parents, kind="stable")
            r = r[..., order]
            c = c[..., order]
            self.parents = parents[order]
        self.r = r
        self.c = c
        self.groups = r.shape[2]

        entries = q * (q + 1) // 2
        footprint = entries * (entries + len(self.within))  # numbers in one group's linear maps
        self.chunks = chunks(self.groups, min(CHUNK / q**2, 32 * CHUNK / footprint))
        self.keeps_maps = footprint * self.groups < _MOST_KEPT_NUMBERS
        self.maps: dict[int, tuple[_Entries, _Entries]] = {}
        self.memory = Memory(worthwhile=self.groups > 2000 and self.within.size < 20_000)
        per_product = 5e-11 if parents is None else 5e-10
        self.cost = self.groups * (1.2e-9 * q**2.7 + per_product * footprint)

    def _linear_maps(self, groups: slice) -> tuple[_Entries, _Entries]:
        """From Sigma to these groups' R Sigma R', and from their P to their parents' Gram matrices."""
        if (maps := self.maps.get(groups.start)) is None:
            to_gram = _map_to_gram(self.c[..., groups])
            if self.parents is not None:
                parents = self.parents[groups] - self.parents[groups.start]
                to_gram = [[membership(parents, entry) for entry in row] for row in to_gram]
            maps = _map_from_covariance(self.r[..., groups]), to_gram
            if self.keeps_maps:
                self.maps[groups.start] = maps
        return maps

    def _sums(self, covariance: Floats, groups: slice) -> tuple[Floats, Floats, slice]:
        """For a chunk of groups: packed Gram matrices by parent, log determinants, and which parents."""
        from_covariance, to_gram = self._linear_maps(groups)
        q = len(from_covariance)
        gram = np.zeros((to_gram[0][0].shape[0], len(covariance)))
        log_determinant = np.empty(len(covariance))
        multiply = np.multiply if q == 1 else np.matmul
        for nodes in chunks(len(covariance), 2 * CHUNK / q / (groups.stop - groups.start)):
            sigma = covariance[nodes]
            if self.parents is None:
                lower = [[multiply(sigma, entry).T for entry in row] for row in from_covariance]
            else:  # a sparse product wants the nodes next to each other
                lower = [[multiply(entry.T, sigma.T) for entry in row] for row in from_covariance]
            for row in lower:
                row[-1] += 1
            determinants = lanes.invert_lower(lower)  # `lower` now holds P
            logs = np.log(determinants, out=determinants)
            if self.multiplicities is None:
                log_determinant[nodes] = np.einsum("jk->k", logs)
            else:
                log_determinant[nodes] = self.multiplicities[groups] @ logs
            for entries, weights in zip(lower, to_gram, strict=True):
                for entry, weight in zip(entries, weights, strict=True):
                    gram[:, nodes] += weight @ entry
        gram = gram.reshape(len(self.within), -1, len(covariance)).swapaxes(1, 2)
        if self.parents is None:
            return gram, log_determinant, slice(0, 1)
        first, last = self.parents[[groups.start, groups.stop - 1]]
        return gram, log_determinant, slice(first, last + 1)

    def _all_sums(self, covariance: Floats) -> tuple[Floats, Floats]:
        """Packed Gram matrices (K, entries, parents) and log determinants, from the packed Sigma."""
        count = len(covariance)
        gram = np.repeat(self.within[:, None], count, axis=1)
        log_determinant = np.zeros(count)
        tasks = [
            (nodes, groups)
            for groups in self.chunks
            for nodes in chunks(count, 32 * CHUNK / (groups.stop - groups.start))
        ]
        threads = count * self.groups > 16 * CHUNK
        results = each(lambda task: self._sums(covariance[task[0]], task[1]), tasks, threads)
        for (nodes, _), (sums, logs, parents) in zip(tasks, results, strict=True):
            gram[:, nodes, parents] += sums
            log_determinant[nodes] += logs
        return gram.swapaxes(0, 1), log_determinant

    def eliminate(self, root: Floats) -> tuple[Floats, Floats]:
        """Gram matrices (m, m, K, parents) and log determinants (K,), from Sigma's root (K, q, q)."""
        i, j = _triangle(root.shape[1])
        nodes_last = np.ascontiguousarray(root.transpose(1, 2, 0))
        covariance = lanes.product(nodes_last, nodes_last.swapaxes(0, 1))[i, j].T
        is_new = np.ones(len(covariance), bool)  # draws that share a node follow each other
        is_new[1:] = (covariance[1:] != covariance[:-1]).any(axis=1)
        nodes = covariance if is_new.all() else covariance[is_new]
        packed, logs = self.memory.recall(nodes, lambda k: self._all_sums(nodes[k]))
        if len(nodes) < len(covariance):
            places = is_new.cumsum() - 1
            packed = packed[places]
            logs = logs[places]
        return packed.swapaxes(0, 1)[_packed_places(self.m)], logs

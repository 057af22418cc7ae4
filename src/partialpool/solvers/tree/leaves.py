"""The hot loop of normal models: sums over the innermost groups, at many nodes.

Those groups are the leaves. Each has the triangle R and the projection C of `projection.py`, and
Sigma is the covariance of its effects. With P = (I + R Sigma R')^-1, it adds C' P C to a Gram
matrix: the rows of the outer factors' z to its parent's, and the rest to that of all the data.
R Sigma R' is linear in Sigma and C' P C in P, so only the small inverse is not a matrix product.
With many columns the second map would be too large, and C' P C is formed as it stands.
A symmetric matrix is packed as its lower triangle, row by row.
"""

from functools import cache
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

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
_MOST_MAPPED_COLUMNS = 40  # The map to the total grows as their square, for each group.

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


def _map_to_gram(c: Floats, i: Ints, j: Ints) -> _Entries:
    """For each entry of P, its coefficients in the entries (i, j) of C' P C."""
    left = c.take(i, axis=1)
    right = c.take(j, axis=1)
    return [
        [left[a] * right[b] + left[b] * right[a] for b in range(a)] + [left[a] * right[a]]
        for a in range(len(c))
    ]


def _direct_grams(c: Floats, lower: _Entries) -> Floats:
    """(packed entries, K): the sum of C' P C over the groups, from P's lower triangle."""
    q, m, _ = c.shape
    p = np.array(list(chain(*lower)))[_packed_places(q)]
    side_by_side = c.swapaxes(0, 1).reshape(m, -1)
    grams = (
        np.einsum("abj,bmj->maj", at_node, c).reshape(m, -1) @ side_by_side.T
        for at_node in np.moveaxis(p, 3, 0)
    )
    return np.array([gram[_triangle(m)] for gram in grams]).T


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


class Grams(NamedTuple):
    """What is left once some levels are integrated out. There are m columns, of which n are [x, y]."""

    by_group: Floats  # (m - n, m, K, J): the rows of the remaining z, in the next level's groups
    total: Floats  # (K, n, n)
    log_determinant: Floats  # (K,)


class _Maps(NamedTuple):
    """The linear maps of a chunk of groups."""

    from_covariance: _Entries  # to their R Sigma R'
    to_total: _Entries  # from their P, as is the next
    to_parents: _Entries


class Leaves:
    def __init__(self, projection: Projection, parents: Ints | None, outer: int) -> None:
        """`parents` has each group's enclosing group. The first `outer` columns are the enclosing factors' z."""
        r = projection.r
        c = projection.c
        residual = projection.residual
        q, self.m = c.shape[:2]
        self.outer = outer
        self.parents = parents
        self.multiplicities = None
        self.parent_entries = np.divmod(np.arange(outer * self.m), self.m)
        # The residual's share of the Gram matrices is the same at every node.
        self.within = (residual[outer:] @ residual[outer:].T)[_triangle(self.m - outer)]
        self.within_parents = np.zeros((0, 1))
        if parents is None:
            r, c, self.multiplicities = _merge_designs(r, c)
        else:
            row_parents = parents[projection.residual_codes]
            count = parents.max() + 1
            pairs = zip(*self.parent_entries, strict=True)
            sums = [np.bincount(row_parents, residual[a] * residual[b], count) for a, b in pairs]
            self.within_parents = np.array(sums, dtype=float)
            # Once sorted, a chunk of groups adds to a run of consecutive parents.
            order: Index = np.argsort(parents, kind="stable")
            r = r[..., order]
            c = c[..., order]
            self.parents = parents[order]
        self.r = r
        self.c = c
        self.groups = r.shape[2]

        entries = q * (q + 1) // 2
        self.total_has_map = self.m - outer <= _MOST_MAPPED_COLUMNS
        # These count the numbers in one group's linear maps.
        dense = entries * (entries + len(self.within) * self.total_has_map)
        sparse = entries * len(self.within_parents)
        self.chunks = chunks(self.groups, min(CHUNK / q**2, 32 * CHUNK / (dense + sparse)))
        self.keeps_maps = (dense + sparse) * self.groups < _MOST_KEPT_NUMBERS
        self.maps: dict[int, _Maps] = {}
        results = self.within.size + self.within_parents.size
        self.memory = Memory(worthwhile=self.groups > 2000 and results < 20_000)
        products = dense if self.total_has_map else q * self.m**2
        self.cost = self.groups * (1.2e-9 * q**2.7 + 5e-11 * products + 5e-10 * sparse)

    def _linear_maps(self, groups: slice) -> _Maps:
        if (maps := self.maps.get(groups.start)) is None:
            c = self.c[..., groups]
            to_total = []
            if self.total_has_map:
                to_total = _map_to_gram(c[:, self.outer :], *_triangle(self.m - self.outer))
            to_parents = []
            if self.parents is not None:
                parents = self.parents[groups] - self.parents[groups.start]
                by_leaf = _map_to_gram(c, *self.parent_entries)
                to_parents = [[membership(parents, entry) for entry in row] for row in by_leaf]
            maps = _Maps(_map_from_covariance(self.r[..., groups]), to_total, to_parents)
            if self.keeps_maps:
                self.maps[groups.start] = maps
        return maps

    def _parents_of(self, groups: slice) -> slice:
        if self.parents is None:
            return slice(0, 1)
        return slice(self.parents[groups.start], self.parents[groups.stop - 1] + 1)

    def _sums(self, covariance: Floats, groups: slice) -> tuple[Floats, Floats, Floats]:
        """What a chunk of groups adds to each result of `_all_sums`, with the nodes last."""
        maps = self._linear_maps(groups)
        q = len(maps.from_covariance)
        parents = self._parents_of(groups)
        shape = len(self.within_parents), parents.stop - parents.start, len(covariance)
        by_parent = np.zeros((shape[0] * shape[1], len(covariance)))
        total = np.zeros((len(self.within), len(covariance)))
        log_determinant = np.empty(len(covariance))
        multiply = np.multiply if q == 1 else np.matmul
        for nodes in chunks(len(covariance), 2 * CHUNK / q / (groups.stop - groups.start)):
            sigma = covariance[nodes]
            if self.parents is None:
                lower = [[multiply(sigma, e).T for e in row] for row in maps.from_covariance]
            else:  # a sparse product wants the nodes next to each other
                lower = [[multiply(e.T, sigma.T) for e in row] for row in maps.from_covariance]
            for row in lower:
                row[-1] += 1
            determinants = lanes.invert_lower(lower)  # `lower` now holds P
            logs = np.log(determinants, out=determinants)
            if self.multiplicities is None:
                log_determinant[nodes] = np.einsum("jk->k", logs)
            else:
                log_determinant[nodes] = self.multiplicities[groups] @ logs
            if not self.total_has_map:
                total[:, nodes] = _direct_grams(self.c[:, self.outer :, groups], lower)
            for sums, to_sums in ((total, maps.to_total), (by_parent, maps.to_parents)):
                for weight, entry in zip(chain(*to_sums), chain(*lower), strict=False):
                    sums[:, nodes] += weight @ entry
        return by_parent.reshape(shape), total, log_determinant

    def _all_sums(self, covariance: Floats) -> tuple[Floats, Floats, Floats]:
        """From the packed Sigma: the parents' rows (K, entries, parents), the packed total, and the log determinant."""
        count = len(covariance)
        by_parent = np.repeat(self.within_parents[:, None], count, axis=1)
        total = np.repeat(self.within[:, None], count, axis=1)
        log_determinant = np.zeros(count)
        tasks = [
            (nodes, groups)
            for groups in self.chunks
            for nodes in chunks(count, 32 * CHUNK / (groups.stop - groups.start))
        ]
        threads = count * self.groups > 16 * CHUNK
        results = each(lambda task: self._sums(covariance[task[0]], task[1]), tasks, threads)
        for (nodes, groups), (to_parents, to_total, logs) in zip(tasks, results, strict=True):
            by_parent[:, nodes, self._parents_of(groups)] += to_parents.swapaxes(1, 2)
            total[:, nodes] += to_total
            log_determinant[nodes] += logs
        return by_parent.swapaxes(0, 1), total.T, log_determinant

    def eliminate(self, root: Floats) -> Grams:
        """From Sigma's root (K, q, q)."""
        i, j = _triangle(root.shape[1])
        nodes_last = np.ascontiguousarray(root.transpose(1, 2, 0))
        covariance = lanes.product(nodes_last, nodes_last.swapaxes(0, 1))[i, j].T
        is_new = np.ones(len(covariance), bool)  # draws that share a node follow each other
        is_new[1:] = (covariance[1:] != covariance[:-1]).any(axis=1)
        nodes = covariance if is_new.all() else covariance[is_new]
        sums = self.memory.recall(nodes, lambda k: self._all_sums(nodes[k]))
        if len(nodes) < len(covariance):
            places = is_new.cumsum() - 1
            sums = tuple(by_node[places] for by_node in sums)
        by_parent, packed, logs = sums
        by_group = by_parent.swapaxes(0, 1).reshape(self.outer, self.m, *by_parent.shape[::2])
        total = packed.T[_packed_places(self.m - self.outer)].transpose(2, 0, 1)
        return Grams(by_group, total, logs)

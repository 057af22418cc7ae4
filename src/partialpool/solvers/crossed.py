"""Integrates out crossed factors: the largest is block diagonal, and the rest is factored densely.

The dense part's T columns are the n effects of the
smaller factors, then [x, y].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dtrtrs

from partialpool.data.reduced import Linear
from partialpool.numerics import costs, lanes, lapack
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import kernel
from partialpool.numerics.work import chunks, each, one_blas_thread
from partialpool.solvers.base import (
    Memory,
    Reply,
    as_lanes,
    conditional_effect,
    draw_effects,
)

_IN_PLACE_FROM = 40
_ONE_AT_A_TIME_FROM = 4_000  # dense size at which memory matters, and BLAS's threads replace ours


@kernel
def _subtract_leaves(
    dense: Floats, starts: Ints, places: Ints, coupling: Floats, variances: Floats
) -> None:
    """dense[k] -= B' V B in the lower triangle, over the groups of the largest factor."""
    q = coupling.shape[0]
    for k in range(len(dense)):
        for j in range(len(starts) - 1):
            own = places[starts[j] : starts[j + 1]]
            for a in range(q):
                values = coupling[a, starts[j] : starts[j + 1]]
                for s in range(len(own)):
                    weight = 0.0
                    for b in range(q):
                        weight += variances[a, b, k, j] * coupling[b, starts[j] + s]
                    row = dense[k, own[s]]
                    for t in range(s + 1):
                        row[own[t]] -= weight * values[t]


@kernel
def _add_forms(starts: Ints, places: Ints, values: Floats, lower: Floats, out: Floats) -> None:
    """out[m] += r' A r for each sparse row r, where `lower` is a triangle of A."""
    for m in range(len(out)):
        for s in range(starts[m], starts[m + 1]):
            inner = lower[places[s], places[s]] * values[s] / 2
            for t in range(starts[m], s):
                inner += lower[max(places[s], places[t]), min(places[s], places[t])] * values[t]
            out[m] += 2 * values[s] * inner


def _indicators(z: Floats, codes: Ints, groups: int) -> sparse.csr_array:
    """(rows, groups * q): a factor's part of the design. New groups have none."""
    q, rows = z.shape
    places = np.maximum(codes, 0)[:, None] * q + np.arange(q)
    entries = ((z * (codes >= 0)).T.ravel(), places.ravel(), np.arange(rows + 1) * q)
    return sparse.csr_array(entries, shape=(rows, groups * q))


def _factor(dense: Floats) -> Floats:
    """The lower roots of (K, T, T), in place where they are large."""
    if dense.shape[1] < _IN_PLACE_FROM:
        return lanes.cholesky(dense.transpose(1, 2, 0)).transpose(2, 0, 1)
    for matrix in dense:
        if not lapack.cholesky(matrix, len(matrix)):
            matrix[:] = np.nan  # a point so far out that it counts as impossible
    return dense


def _shifts(lower: Floats, n: int) -> Floats:
    """H (n, p + 1): given beta, the dense effects have the mean -H [beta, -1]."""
    return np.asarray(dtrtrs(lower.T[:, :n], lower[n:, :n].T, lda=len(lower))[0])


class Crossed:
    def __init__(self, z: list[Floats], codes: Sequence[Ints], columns: Floats) -> None:
        self.groups = [int(code.max()) + 1 for code in codes]
        widths = [groups * len(part) for groups, part in zip(self.groups, z, strict=True)]
        self.leaf = leaf = int(np.argmax(widths))
        self.others = [f for f in range(len(z)) if f != leaf]
        self.n = sum(widths) - widths[leaf]
        self.starts = dict(
            zip(self.others, np.cumsum([0, *(widths[f] for f in self.others)]), strict=False)
        )
        self.own_grams = [
            np.array([[np.bincount(code, a * b) for b in part] for a in part])[:, :, None]
            for part, code in zip(z, codes, strict=True)
        ]
        top = sparse.hstack([self.design(z, codes), sparse.csr_array(columns.T)], format="csr")
        self.top = sparse.tril(top.T @ top).tocoo()
        self.coupling = (_indicators(z[leaf], codes[leaf], self.groups[leaf]).T @ top).tocsr()
        self._pack(len(z[leaf]))
        self.size = size = top.shape[1]
        pairs = float(np.sum(np.diff(self.row_starts).astype(float) ** 2))
        self.cost = 1e-6 + 4e-10 * pairs * len(z[leaf]) + 4e-9 * size**2 + 5e-12 * size**3
        self.threads = size < _ONE_AT_A_TIME_FROM
        self.memory = Memory(self.cost > costs.COSTLY)
        self.batch = max(1, int(2e5 / (size**2 + widths[leaf])))

    def design(self, z: Sequence[Floats], codes: Sequence[Ints]) -> sparse.csr_array:
        parts = [_indicators(z[f], codes[f], self.groups[f]) for f in self.others]
        return sparse.hstack(parts, format="csr")

    def _pack(self, q: int) -> None:
        """Gives the q rows of each group in `coupling` one list of places."""
        entries, size = self.coupling.tocoo(), self.coupling.shape[1]
        keys, where = np.unique(
            entries.row.astype(np.int64) // q * size + entries.col, return_inverse=True
        )
        self.packed = np.zeros((q, len(keys)))
        self.packed[entries.row % q, where] = entries.data
        self.places = (keys % size).astype(np.uint32)
        self.row_starts = np.searchsorted(keys, np.arange(self.groups[self.leaf] + 1) * size)

    def factorise(self, roots: list[Floats]) -> tuple[Floats, Floats, Floats]:
        """The leaves' variances (q, q, K, J), the dense part's root (K, T, T), the log determinant."""
        root = as_lanes(roots[self.leaf])
        spread, determinant = lanes.conditional_root(self.own_grams[self.leaf], root)
        variances = np.ascontiguousarray(lanes.product(spread.swapaxes(0, 1), spread))
        log_determinant = np.log(determinant).sum(axis=1)
        dense = np.zeros((len(determinant), self.size, self.size))
        # A hair more on the diagonal keeps the matrix positive where an SD is huge.
        dense[:, self.top.row, self.top.col] = self.top.data * (
            1 + 1e-14 * (self.top.row == self.top.col)
        )
        _subtract_leaves(dense, self.row_starts, self.places, self.packed, variances)
        for f in self.others:
            q = roots[f].shape[1]
            covariance = roots[f] @ roots[f].swapaxes(1, 2)
            covariance = covariance * (1 + 1e-9 * (q > 1) * np.eye(q)) + 1e-200 * np.eye(q)
            lower = lanes.cholesky(covariance.transpose(1, 2, 0))
            log_determinant += 2 * self.groups[f] * np.log(np.einsum("aak->ak", lower)).sum(axis=0)
            inverse = lanes.inverse_triangular(lower)
            precision = lanes.product(inverse.swapaxes(0, 1), inverse)
            first = self.starts[f] + q * np.arange(self.groups[f])
            for a, b in zip(*np.tril_indices(q), strict=True):
                dense[:, first + a, first + b] += precision[a, b][:, None]
        lower = _factor(dense)
        log_determinant += 2 * np.log(np.einsum("kaa->ka", lower)[:, : self.n]).sum(axis=1)
        return variances, lower, log_determinant

    def _collapse(self, roots: list[Floats]) -> tuple[Floats, Floats]:
        def batch(part: slice) -> tuple[Floats, Floats]:
            _, lower, log_determinant = self.factorise([root[part] for root in roots])
            rest = lower[:, self.n :, self.n :]
            return rest @ rest.swapaxes(1, 2), log_determinant

        parts = chunks(len(roots[0]), self.batch)
        grams, logs = zip(*each(batch, parts, self.threads), strict=True)
        return np.concatenate(grams), np.concatenate(logs)

    def solve(self, roots: list[Floats]) -> "CrossedSolution":
        nodes = np.hstack([root.reshape(len(root), -1) for root in roots])
        gram, logs = self.memory.recall(nodes, lambda k: self._collapse([r[k] for r in roots]))
        return CrossedSolution(self, roots, gram.transpose(1, 2, 0), logs)


@dataclass
class CrossedSolution:
    """Factorises again when asked, since the factors of all nodes would not fit in memory."""

    solver: Crossed
    roots: list[Floats]
    gram: Floats
    log_determinant: Floats

    def _each_node(self, task: Callable[[int, Floats, Floats], None]) -> None:
        """Calls `task` with each node's number, its leaves' variances and its dense root."""

        def batch(part: slice) -> None:
            variances, lower, _ = self.solver.factorise([root[part] for root in self.roots])
            for i, root in enumerate(lower):
                task(part.start + i, variances[:, :, i], np.ascontiguousarray(root))

        with one_blas_thread(self.solver.size < _IN_PLACE_FROM):  # waking threads would cost most
            each(batch, chunks(len(self.log_determinant), self.solver.batch), self.solver.threads)

    def reply(self, queries: Sequence[Linear]) -> list[Reply]:
        solver, leaf, n = self.solver, self.solver.leaf, self.solver.n
        query = Linear.concatenate(queries)
        q, nodes = len(query.z[leaf]), len(self.log_determinant)
        local = {}
        for f, (gram, codes) in enumerate(zip(solver.own_grams, query.codes, strict=True)):
            block = gram.take(np.maximum(codes, 0), axis=3) * (codes >= 0)
            spread = lanes.conditional_root(block, as_lanes(self.roots[f]))[0]
            local[f] = conditional_effect(spread, query.z[f][:, None])[1]
        variance = local[leaf] + sum(local[f] * (query.codes[f] < 0) for f in solver.others)
        loadings = np.empty((len(query.x) + 1, nodes, len(query)))

        # Each sum's dense part is a sparse row r, linear in V z: direct - (V z).coupling.
        codes, used = (
            np.maximum(query.codes[leaf], 0),
            (query.codes[leaf] >= 0) & query.z[leaf].any(axis=0),
        )
        lengths = np.diff(solver.row_starts)[codes] * used
        owner = np.repeat(np.arange(len(query)), lengths)
        source = np.arange(len(owner)) + np.repeat(
            solver.row_starts[codes] - (np.cumsum(lengths) - lengths), lengths
        )
        direct = sparse.hstack(
            [solver.design(query.z, query.codes), sparse.csr_array(query.x.T)]
        ).tocoo()
        rows = np.concatenate([owner, direct.row])
        places = np.concatenate([solver.places[source], direct.col]).astype(np.int64)
        order = np.lexsort((rows, places >= n))
        split = int((places < n).sum())
        rows, places = rows[order], places[order]
        starts = np.searchsorted(rows[:split], np.arange(len(query) + 1))
        cells = (places[split:] - n) * len(query) + rows[split:]
        coupling = solver.packed[:, source]

        def node(k: int, variances: Floats, lower: Floats) -> None:
            shifts = _shifts(lower, n)
            lapack.inverse_from_cholesky(lower, n)
            carried = lanes.times(variances.take(codes, axis=2), query.z[leaf]).reshape(q, -1)
            values = np.concatenate([-lanes.dot(carried[:, owner], coupling), direct.data])[order]
            _add_forms(starts, places[:split], values[:split], lower, variance[k])
            loadings[:, k] = np.bincount(cells, values[split:], loadings[:, k].size).reshape(
                -1, len(query)
            )
            for row, shift in zip(loadings[:, k], shifts.T, strict=True):
                row -= np.bincount(rows[:split], values[:split] * shift[places[:split]], len(query))

        self._each_node(node)
        ends = np.cumsum([len(one) for one in queries])
        parts = [slice(end - len(one), end) for one, end in zip(queries, ends, strict=True)]
        return [
            Reply(loadings[..., s], variance[:, s], {f: v[:, s] for f, v in local.items()})
            for s in parts
        ]

    def draw(
        self, weights: Floats, sigma: Floats, wanted: list[Ints], rng: np.random.Generator
    ) -> list[Floats]:
        solver, leaf = self.solver, self.solver.leaf
        dense = sigma * rng.standard_normal((solver.n, len(sigma)))

        def node(k: int, _: Floats, lower: Floats) -> None:
            n = solver.n
            shift = dense[:, k] - weights[:, k] @ lower[n:, :n]
            dense[:, k] = dtrtrs(lower.T[:, :n], shift, lda=len(lower))[0]

        self._each_node(node)
        effects = {}
        for f in solver.others:
            q = self.roots[f].shape[1]
            effects[f] = dense[solver.starts[f] + q * wanted[f] + np.arange(q)[:, None]].swapaxes(
                1, 2
            )
        q = self.roots[leaf].shape[1]
        rows = (q * wanted[leaf] + np.arange(q)[:, None]).ravel()
        shift = (
            -(solver.coupling[rows] @ np.vstack([dense, weights]))
            .reshape(q, -1, len(sigma))
            .swapaxes(1, 2)
        )
        gram = solver.own_grams[leaf].take(wanted[leaf], axis=3)
        effects[leaf] = draw_effects(gram, shift, as_lanes(self.roots[leaf]), sigma, rng)
        return [effects[f] for f in range(len(effects))]

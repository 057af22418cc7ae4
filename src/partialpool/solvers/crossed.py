"""Crossed factors: the largest is eliminated group by group, and the rest densely.

The dense matrix has T rows: the n effects of the other factors, and then [x, y].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from partialpool.data.reduced import Linear
from partialpool.numerics import costs, lanes, lapack
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import kernel
from partialpool.numerics.work import chunks, each, one_blas_thread
from partialpool.solvers.base import Memory, Reply, as_lanes, draw_effects, own_grams, own_parts


class _Rows(NamedTuple):
    """Sparse rows of length T, in sets of q that have their entries in the same places."""

    starts: Ints
    places: Ints
    values: Floats  # (q, entries)

    @classmethod
    def of(cls, matrix: sparse.csr_array, q: int) -> "_Rows":
        entries, (rows, size) = matrix.tocoo(), matrix.shape
        keys = entries.row.astype(np.int64) // q * size + entries.col
        keys, where = np.unique(keys, return_inverse=True)
        values = np.zeros((q, len(keys)))
        values[entries.row % q, where] = entries.data
        starts = np.searchsorted(keys, np.arange(rows // q + 1) * size)
        return cls(starts, (keys % size).astype(np.uint32), values)


@kernel
def _assemble(top: _Rows, coupling: _Rows, variances: Floats, dense: Floats) -> None:
    """The lower triangles of top - B' V B, over the groups of the largest factor."""
    q, starts = len(coupling.values), coupling.starts
    for k in range(len(dense)):
        for i in range(dense.shape[1]):
            for s in range(top.starts[i], top.starts[i + 1]):
                dense[k, i, top.places[s]] = top.values[0, s]
        for j in range(len(starts) - 1):
            first, end = np.uint64(starts[j]), np.uint64(starts[j + 1])
            for s in range(first, end):
                i = coupling.places[s]
                for a in range(q):
                    weight = 0.0
                    for b in range(q):
                        weight += variances[k, j, a, b] * coupling.values[b, s]
                    for t in range(first, s + np.uint64(1)):
                        dense[k, i, coupling.places[t]] -= weight * coupling.values[a, t]


@kernel
def _substitute_back(lower: Floats, rows: Floats) -> None:
    """In place, at each node: rows (K, m, n) times the inverse of the leading block of `lower`."""
    for k in range(len(lower)):
        for j in range(rows.shape[2] - 1, -1, -1):
            for c in range(rows.shape[1]):
                value = rows[k, c, j] = rows[k, c, j] / lower[k, j, j]
                for i in range(j):
                    rows[k, c, i] -= value * lower[k, j, i]


@kernel
def _add_dense(
    direct: _Rows,
    coupling: _Rows,
    codes: Ints,
    carried: Floats,
    covariance: Floats,
    shifts: Floats,
    variance: Floats,
    loadings: Floats,
) -> None:
    """What the dense unknowns add to each sum, whose row is direct - carried . coupling.

    Given gamma, the dense effects have the mean -shifts [gamma, -1].
    """
    n, size = shifts.shape[1], covariance.shape[1]
    places, values = np.empty(2 * size, np.int64), np.empty(2 * size)
    for k, m in np.ndindex(variance.shape):
        count = 0
        for s in range(direct.starts[m], direct.starts[m + 1]):
            places[count], values[count] = direct.places[s], direct.values[0, s]
            count += 1
        for s in range(coupling.starts[codes[m]], coupling.starts[codes[m] + 1] * (codes[m] >= 0)):
            places[count], values[count] = coupling.places[s], 0.0
            for a in range(len(carried)):
                values[count] -= carried[a, k, m] * coupling.values[a, s]
            count += 1
        for s in range(count):
            i = places[s]
            if i >= n:
                loadings[k, m, i - n] += values[s]
                continue
            for c in range(size - n):
                loadings[k, m, c] -= values[s] * shifts[k, i, c]
            inner = covariance[k, i, i] * values[s] / 2
            for t in range(s):
                if places[t] < n:
                    inner += covariance[k, max(i, places[t]), min(i, places[t])] * values[t]
            variance[k, m] += 2 * values[s] * inner


def _indicators(z: Floats, codes: Ints, groups: int) -> sparse.csr_array:
    """(rows, groups * q): a factor's part of the design. New groups have none."""
    q, rows = z.shape
    places = np.maximum(codes, 0)[:, None] * q + np.arange(q)
    entries = ((z * (codes >= 0)).T.ravel(), places.ravel(), np.arange(rows + 1) * q)
    return sparse.csr_array(entries, shape=(rows, groups * q))


class Crossed:
    def __init__(self, z: list[Floats], codes: Sequence[Ints], columns: Floats) -> None:
        self.groups = [int(code.max()) + 1 for code in codes]
        widths = [groups * len(part) for groups, part in zip(self.groups, z, strict=True)]
        self.leaf = leaf = int(np.argmax(widths))
        self.others = [f for f in range(len(z)) if f != leaf]
        self.n = sum(widths) - widths[leaf]
        self.size = size = self.n + len(columns)
        self.starts = dict(
            zip(self.others, np.cumsum([0, *(widths[f] for f in self.others)]), strict=False)
        )
        self.own_grams = own_grams(z, codes)
        effects, leaves = (
            self.design(z, codes),
            _indicators(z[leaf], codes[leaf], self.groups[leaf]),
        )
        across = sparse.csr_array(columns @ effects), sparse.csr_array(columns @ columns.T)
        top = sparse.block_array([[effects.T @ effects, None], list(across)], format="csr")
        # A hair more on the diagonal keeps the matrix positive where an SD is huge.
        self.top = _Rows.of(sparse.tril(top, format="csr"), 1)
        self.top.values[0, self.top.places == np.repeat(range(size), np.diff(self.top.starts))] *= (
            1 + 1e-14
        )
        self.coupling = sparse.hstack(
            [leaves.T @ effects, sparse.csr_array(leaves.T @ columns.T)], format="csr"
        )
        self.packed = _Rows.of(self.coupling, len(z[leaf]))
        pairs = float(np.sum(np.diff(self.packed.starts).astype(float) ** 2))
        self.cost = 1e-6 + 4e-10 * pairs * len(z[leaf]) + 4e-9 * size**2 + 5e-12 * size**3
        self.threads = size < costs.BLAS_THREADED
        self.memory = Memory(self.cost > costs.COSTLY)
        self.batch = max(1, int(4e5 / (size**2 + widths[leaf])))

    def design(self, z: Sequence[Floats], codes: Sequence[Ints]) -> sparse.csr_array:
        parts = [_indicators(z[f], codes[f], self.groups[f]) for f in self.others]
        return sparse.hstack(parts, format="csr")

    def factorise(self, roots: list[Floats]) -> tuple[Floats, Floats]:
        """The dense matrix's lower root (K, T, T), and the effects' log determinant."""
        root = as_lanes(roots[self.leaf])
        spread, determinant = lanes.conditional_root(self.own_grams[self.leaf], root)
        variances = lanes.product(spread.swapaxes(0, 1), spread).transpose(2, 3, 0, 1)
        log_determinant = np.log(determinant).sum(axis=1)
        dense = np.zeros((len(determinant), self.size, self.size))
        _assemble(self.top, self.packed, np.ascontiguousarray(variances), dense)
        for f in self.others:
            q, groups, start = roots[f].shape[1], self.groups[f], self.starts[f]
            root = np.ascontiguousarray(roots[f].transpose(1, 2, 0))
            covariance, eye = lanes.product(root, root.swapaxes(0, 1)), np.eye(q)[..., None]
            lower = lanes.cholesky(covariance * (1 + 1e-9 * (q > 1) * eye) + 1e-200 * eye)
            log_determinant += 2 * groups * np.log(np.einsum("aak->ak", lower)).sum(axis=0)
            inverse = lanes.inverse_triangular(lower)
            own = dense[:, start : start + q * groups, start : start + q * groups]
            blocks = np.einsum("kjajb->jabk", own.reshape(-1, groups, q, groups, q))
            blocks += lanes.product(inverse.swapaxes(0, 1), inverse)
        failed = ~lapack.cholesky(dense, self.size)
        dense[failed] = np.nan  # a point so far out that it counts as impossible
        log_determinant += 2 * np.log(np.einsum("kaa->ka", dense)[:, : self.n]).sum(axis=1)
        return dense, log_determinant

    def in_batches(
        self, roots: list[Floats], task: Callable[[slice, Floats, Floats], None]
    ) -> None:
        """Calls `task` with some nodes, and what `factorise` gives for them."""
        with one_blas_thread(self.size < 200):  # waking its threads would cost most
            each(
                lambda part: task(part, *self.factorise([root[part] for root in roots])),
                chunks(len(roots[0]), self.batch),
                self.threads,
            )

    def _collapse(self, roots: list[Floats]) -> tuple[Floats, Floats]:
        count, m = len(roots[0]), self.size - self.n
        gram, logs = np.empty((count, m, m)), np.empty(count)

        def batch(part: slice, lower: Floats, log_determinant: Floats) -> None:
            rest = np.tril(lower[:, self.n :, self.n :])
            gram[part], logs[part] = rest @ rest.swapaxes(1, 2), log_determinant

        self.in_batches(roots, batch)
        return gram, logs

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

    def reply(self, queries: Sequence[Linear]) -> list[Reply]:
        solver, leaf, n = self.solver, self.solver.leaf, self.solver.n
        query, nodes = Linear.concatenate(queries), len(self.log_determinant)
        carried, local = own_parts(solver.own_grams, self.roots, query)
        variance = local[leaf] + sum(local[f] * (query.codes[f] < 0) for f in solver.others)
        loadings = np.zeros((nodes, len(query), len(query.x) + 1))
        columns = solver.design(query.z, query.codes), sparse.csr_array(query.x.T)
        direct = _Rows.of(sparse.hstack(columns, format="csr"), 1)
        codes = np.where(query.z[leaf].any(axis=0), query.codes[leaf], -1).clip(-1).astype(np.int64)
        dense = (codes >= 0).any() or any(query.z[f].any() for f in solver.others)

        def batch(part: slice, lower: Floats, _: Floats) -> None:
            shifts = lower[:, n:, :n].copy()
            _substitute_back(lower, shifts)
            lapack.inverse_from_cholesky(lower, n)
            own = carried[leaf][:, part].copy(), lower, shifts.swapaxes(1, 2).copy()
            _add_dense(direct, solver.packed, codes, *own, variance[part], loadings[part])

        if dense:
            solver.in_batches(self.roots, batch)
        else:
            loadings[..., :-1] = query.x.T
        return Reply(loadings.transpose(2, 0, 1), variance, {}).split(queries)

    def draw(
        self, weights: Floats, sigma: Floats, wanted: list[Ints], rng: np.random.Generator
    ) -> list[Floats]:
        solver, leaf, n = self.solver, self.solver.leaf, self.solver.n
        dense = sigma[:, None] * rng.standard_normal((len(sigma), n))

        def batch(part: slice, lower: Floats, _: Floats) -> None:
            shape = len(self.log_determinant), len(sigma) // len(self.log_determinant), -1
            own = dense.reshape(shape)[part]
            own -= weights.T.reshape(shape)[part] @ lower[:, n:, :n]
            _substitute_back(lower, own)

        solver.in_batches(self.roots, batch)
        effects: dict[int, Floats] = {}
        for f in solver.others:
            q = self.roots[f].shape[1]
            effects[f] = dense[
                :, solver.starts[f] + q * wanted[f] + np.arange(q)[:, None]
            ].swapaxes(0, 1)
        q = self.roots[leaf].shape[1]
        rows = (q * wanted[leaf] + np.arange(q)[:, None]).ravel()
        shift = -(solver.coupling[rows] @ np.vstack([dense.T, weights])).reshape(q, -1, len(sigma))
        gram = solver.own_grams[leaf].take(wanted[leaf], axis=3)
        root = as_lanes(self.roots[leaf])
        effects[leaf] = draw_effects(gram, shift.swapaxes(1, 2), root, sigma, rng)
        return [effects[f] for f in range(len(effects))]

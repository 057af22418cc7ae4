"""Nested factors beside a few crossed ones, by the sparse solver, which keeps the nesting.

The columns [x, y] take the place of its coefficients, so their covariance is the inverse Gram matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from partialpool.data.reduced import Linear, Reduced
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.work import chunks, each
from partialpool.solvers.base import Memory, Reply
from partialpool.solvers.elimination import spreads, substitute
from partialpool.solvers.layout import Sums
from partialpool.solvers.sparse import SparseSolver


class Chained:
    def __init__(self, data: Reduced, z: list[Floats], columns: Floats) -> None:
        self.core = SparseSolver(dict(enumerate(data.factors)), data.linear.codes, columns)
        self.z = z
        self.m, self.rows = columns.shape
        width = self.m + self.core.pattern.columns.shape[1]
        self.cost = self.core.cost + self.rows * (2e-8 + 1e-9 * width**2)
        self.batch = max(1, int(1e6 / (self.core.entries + self.rows * width)))
        self.threads, self.memory = self.core.threads, Memory(True)

    def slots(self, z: Sequence[Floats], roots: Sequence[Floats]) -> Floats:
        return np.concatenate([z[f].T @ roots[f] for f in self.core.order], axis=2)

    def invert(self, roots: list[Floats]) -> tuple[Floats, Floats, Floats, Floats]:
        """The factors; the dense covariance given [x, y]; the Gram matrix; the log determinant."""
        z, none = self.slots(self.z, roots), np.zeros((self.m, self.m))
        factors, covariance, shared, logs = self.core.invert(z, np.ones(z.shape[:2]), none, True)
        dense = covariance[:, len(self.core.pattern.below) :].copy()
        return factors, dense, np.linalg.inv(shared), logs

    def in_batches(
        self, roots: list[Floats], task: Callable[[list[Floats]], tuple[Floats, ...]]
    ) -> tuple[Floats, ...]:
        parts = [[root[part] for root in roots] for part in chunks(len(roots[0]), self.batch)]
        return tuple(map(np.concatenate, zip(*each(task, parts, self.threads), strict=True)))

    def shifts(self, factors: Floats, gram: Floats) -> Floats:
        """(K, unknowns, m): how the unknowns' means move with each column's weight."""
        z = np.zeros((1, *self.core.pattern.columns.shape))
        return np.array(
            [
                [
                    substitute(self.core.pattern, own[None], z, np.zeros((1, self.rows)), row)[0][0]
                    for row in rows
                ]
                for own, rows in zip(factors, gram, strict=True)
            ]
        ).swapaxes(1, 2)

    def solve(self, roots: list[Floats]) -> "ChainedSolution":
        gram, logs = self.memory.recall(
            np.hstack([root.reshape(len(root), -1) for root in roots]),
            lambda k: self.in_batches(
                [root[k] for root in roots], lambda own: self.invert(own)[2:]
            ),
        )
        return ChainedSolution(self, roots, gram.transpose(1, 2, 0), logs)


@dataclass
class ChainedSolution:
    solver: Chained
    roots: list[Floats]
    gram: Floats
    log_determinant: Floats

    def reply(self, queries: Sequence[Linear]) -> list[Reply]:
        solver, core, query = self.solver, self.solver.core, Linear.concatenate(queries)
        columns, x = core.columns(query.codes, len(query)), np.pad(query.x.T, [(0, 0), (0, 1)])

        def batch(roots: list[Floats]) -> tuple[Floats, Floats]:
            (factors, dense, gram, _), z = solver.invert(roots), solver.slots(query.z, roots)
            shifts = solver.shifts(factors, gram)[:, columns]
            loadings = x + np.einsum("kmq,kmqc->kmc", z * (columns >= 0), shifts)
            return loadings, spreads(core.pattern, factors, dense, Sums(columns, z, x))[0]

        loadings, variance = solver.in_batches(self.roots, batch)
        return Reply(loadings.transpose(2, 0, 1), variance, {}).split(queries)

    def draw(
        self, weights: Floats, sigma: Floats, wanted: list[Ints], rng: np.random.Generator
    ) -> list[Floats]:
        solver, core = self.solver, self.solver.core
        factors, dense, gram, _ = solver.invert(self.roots)
        (shifts,), effects = solver.shifts(factors, gram), []
        standard = (
            core.about(factors[0], dense, len(sigma), rng) * sigma[:, None] + (shifts @ weights).T
        )
        for f, (root,) in enumerate(self.roots):
            places = core.firsts[f] + len(root) * wanted[f] + np.arange(len(root))[:, None]
            effects.append(np.einsum("ab,sbj->asj", root, standard[:, places]))
        return effects

"""The iterative solver for normal data, whose columns [x, y] take the place of its coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from partialpool.data.reduced import Linear, Reduced
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Index, Ints
from partialpool.numerics.work import each
from partialpool.solvers.base import Memory, Reply
from partialpool.solvers.iterative import IterativeSolver
from partialpool.solvers.whitened import Precision

_KEPT_NUMBERS = 6e7  # in the latest nodes, which are those that the tables use


class Iterated:
    batch, threads = 1024, True

    def __init__(self, data: Reduced, z: list[Floats], columns: Floats, seed: int) -> None:
        self.core = IterativeSolver(dict(enumerate(data.factors)), data.linear.codes, columns, seed)
        self.z, self.weights = z, np.ones(columns.shape[1])
        self.cost = self.core.cost + 3e-8 * columns.size
        self.memory = Memory(True)
        self.kept: dict[bytes, Precision] = {}

    def slots(self, z: Sequence[Floats], roots: Sequence[Floats]) -> Floats:
        """(M, Q), at one node."""
        return np.hstack([np.einsum("am,ab->mb", z[f], roots[f]) for f in self.core.order])

    def precision(self, roots: Sequence[Floats]) -> Precision:
        key = b"".join(root.round(90).tobytes() for root in roots)
        if (found := self.kept.get(key)) is None:
            found = self.kept[key] = self.core.precision(self.slots(self.z, roots), self.weights)
            for old in list(self.kept)[: -max(2, int(_KEPT_NUMBERS / self.core.entries))]:
                self.kept.pop(old, None)
        return found

    def anchor(self, roots: list[Floats], aim: float) -> float:
        """At the first node. The others lie one SD from it. Gives the error, in SDs."""
        centre, *_ = nodes = list(zip(*roots, strict=True))

        def around() -> list[Precision]:
            self.kept, self.memory = {}, Memory(True)
            return each(self.precision, nodes)

        moved, z = self.core.probe_error(around, 0.9 * aim), self.slots(self.z, centre)
        return max(moved, self.core.anchor(self.precision(centre), z, self.weights, aim))

    def solve(self, roots: list[Floats]) -> "IteratedSolution":
        def node(own: tuple[Floats, ...]) -> tuple[Floats, float]:
            precision = self.precision(own)
            return lanes.cholesky(precision.border), precision.log_determinants.mean()

        def some(places: Index) -> tuple[Floats, ...]:
            own = list(zip(*(root[places] for root in roots), strict=True))
            return tuple(map(np.array, zip(*each(node, own), strict=True)))

        keys = np.hstack([root.reshape(len(root), -1).round(90) for root in roots])
        lower, logs = self.memory.recall(keys, some)
        n = self.core.small
        logs += 2 * np.log(np.einsum("kaa->ka", lower)[:, :n]).sum(axis=1)
        gram = lower[:, n:, n:] @ lower[:, n:, n:].swapaxes(1, 2)
        return IteratedSolution(
            self, list(zip(*roots, strict=True)), lower, gram.transpose(1, 2, 0), logs
        )


@dataclass
class IteratedSolution:
    solver: Iterated
    nodes: list[tuple[Floats, ...]]  # as each factor's root
    lower: Floats  # (nodes, T, T): the root of the border's precision
    gram: Floats
    log_determinant: Floats

    def reply(self, queries: Sequence[Linear]) -> list[Reply]:
        return self._reply(Linear.concatenate(queries)).split(queries)

    def _reply(self, query: Linear) -> Reply:
        core, n = self.solver.core, self.solver.core.small
        used = np.hstack(
            [np.tile(query.z[f].any(axis=0), (core.widths[f], 1)).T for f in core.order]
        )
        at = core.covariances(core.columns(query.codes, len(query)), used)
        x = np.pad(query.x.T, [(0, 0), (0, 1)])

        def node(k: int) -> tuple[Floats, Floats]:
            precision, z = (
                self.solver.precision(self.nodes[k]),
                self.solver.slots(query.z, self.nodes[k]),
            )
            white, within, loadings = at(precision, z, x)
            small = loadings[:, :n] @ lanes.inverse_triangular(self.lower[k, :n, :n]).T
            variance = np.einsum("mq,mq->m", white, within) + np.einsum("mt,mt->m", small, small)
            return (loadings[:, n:] - small @ self.lower[k, n:, :n].T).T, variance

        # The latest first, while they are still kept.
        found = zip(*each(node, range(len(self.nodes))[::-1])[::-1], strict=True)
        loadings, variance = map(np.array, found)
        return Reply(loadings.swapaxes(0, 1), variance, {})

    def draw(
        self, weights: Floats, sigma: Floats, wanted: list[Ints], rng: np.random.Generator
    ) -> list[Floats]:
        solver, core, n = self.solver, self.solver.core, self.solver.core.small
        (roots,), (lower,), given = self.nodes, self.lower, weights / sigma
        small = rng.standard_normal((n, len(sigma))) - lower[n:, :n].T @ given
        border = np.vstack([lanes.inverse_triangular(lower[:n, :n]).T @ small, given])
        z, effects = solver.slots(solver.z, roots), []
        standard = core.draw(solver.precision(roots), z, solver.weights, border, rng)
        for f, root in enumerate(roots):
            places = core.firsts[f] + len(root) * wanted[f] + np.arange(len(root))[:, None]
            effects.append(np.einsum("ab,bjs->asj", root, standard[places] * sigma))
        return effects

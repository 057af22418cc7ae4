"""Effects beside a path in time for each group of one factor, at a cost linear in the rows.

Effects that lie within those groups are eliminated group by group, and the n others densely.
The last of `roots` (K, 1, 3) holds the path's SD over sigma, the rate at which it forgets, and -1 if it
alternates: then its sign changes with each `step` of time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from partialpool.data.labels import rank_integers
from partialpool.data.reduced import Factor, Linear
from partialpool.numerics import costs, lanes
from partialpool.numerics.arrays import Floats, Ints, consecutive
from partialpool.numerics.simd import WIDTH
from partialpool.numerics.work import batches, each
from partialpool.solvers import kalman
from partialpool.solvers.base import Memory, Reply
from partialpool.solvers.layout import width_of
from partialpool.solvers.leaves import membership


def inner_factors(factors: Sequence[Factor], codes: Sequence[Ints], factor: int) -> list[int]:
    """Those whose every group lies within one of this factor's."""
    own = codes[factor]
    return [f for f, other in enumerate(factors) if (own[other.example][codes[f]] == own).all()]


def _in_lanes(values: Floats) -> Floats:
    """From (K, ...) to (B, ..., WIDTH). The last node fills the spare lanes."""
    batches = -(-len(values) // WIDTH)
    padded = values[np.minimum(np.arange(batches * WIDTH), len(values) - 1)]
    return np.ascontiguousarray(
        np.moveaxis(padded.reshape(batches, WIDTH, *values.shape[1:]), 1, -1)
    )


def _by_node(values: Floats, count: int) -> Floats:
    return np.moveaxis(values, -1, 1).reshape(len(values) * WIDTH, *values.shape[1:-1])[:count]


class Chains:
    threads = True

    def __init__(
        self,
        factors: Sequence[Factor],
        factor: int,
        rows: Linear,
        loads: Floats,
        start: float | None,
        step: float | None,
    ) -> None:
        """`rows.x` is [x, y], and a walk has a `start`. A row of zeros counts for nothing."""
        self.factor, self.rows, self.loads, self.start = factor, rows, loads, start
        assert rows.inputs is not None
        self.step, self.origins = step, rows.inputs[0][factors[factor].example]
        self.inner, self.members = (
            inner_factors(factors, rows.codes, factor),
            membership(rows.codes[factor]),
        )
        order = sorted(range(len(factors)), key=lambda f: f not in self.inner)
        *firsts, self.effects = np.cumsum([0, *(width_of(factors[f]) for f in order)]).tolist()
        self.firsts = dict(zip(order, firsts, strict=True))
        self.own = sum(width_of(factors[f]) for f in self.inner)
        self.n, self.m = self.effects - self.own, len(rows.x)
        self.steps = self._steps(rows, loads, np.full(len(rows), -1))
        widths = self.steps.own + np.diff(self.steps.firsts)
        self.cost = (
            1e-6
            + float(np.diff(self.steps.starts) @ (2e-9 + 7e-11 * widths**2))
            + 1e-10 * self.n**3
        )
        self.batch = WIDTH * max(
            1, int(min(2e6 / (self.n + self.m) ** 2, costs.MOMENT / self.cost) / WIDTH)
        )
        self.memory = Memory(self.cost > costs.COSTLY)

    def _steps(self, rows: Linear, loads: Floats, asked: Ints) -> kalman.Steps:
        """A new group's effects are left out."""
        assert rows.inputs is not None
        groups, times = rank_integers(rows.codes[self.factor])[1], rows.inputs[0]
        order, count = np.lexsort((times, groups)), int(groups.max()) + 1
        rows, groups, times = rows.take(order), groups[order], times[order]
        starts = np.searchsorted(groups, np.arange(count + 1))
        # Each group has a lattice of its own, and a time between its points goes with the nearer.
        origins = self.origins[np.maximum(rows.codes[self.factor], 0)]
        flips = np.diff(np.round((times - origins) / (self.step or np.inf)), prepend=0) % 2
        times = times if self.start is None else np.maximum(times - self.start, 0)
        gaps = np.diff(times, prepend=0)
        gaps[starts[:-1]] = np.inf if self.start is None else times[starts[:-1]]
        seen = [
            (z * (codes >= 0), codes.clip(0)) for z, codes in zip(rows.z, rows.codes, strict=True)
        ]
        effects = np.vstack(
            [
                self.firsts[f] + len(z) * codes + np.arange(len(z))[:, None]
                for f, (z, codes) in enumerate(seen)
            ]
        )
        size = self.effects + self.m
        dense = np.arange(count)[:, None] * size + np.arange(self.effects, size)
        keys, places = rank_integers(np.append(groups * size + effects, dense))
        owners, unknowns = np.divmod(keys, size)
        places = places[: effects.size].reshape(effects.shape) - np.searchsorted(owners, groups)
        own = unknowns < self.own
        return kalman.Steps(
            starts,
            gaps,
            flips,
            loads[order],
            asked[order],
            np.ascontiguousarray(rows.x.T),
            np.ascontiguousarray(np.vstack([z for z, _ in seen]).T),
            np.ascontiguousarray(places.T, dtype=np.int64),
            np.bincount(owners[own], minlength=count),
            np.searchsorted(owners[~own], np.arange(count + 1)),
            unknowns[~own] - self.own,
        )

    def with_sums(self, queries: Sequence[Linear]) -> tuple[kalman.Steps, Linear]:
        """The sums as more steps of their groups, in which nothing is observed; and all of them."""
        loads = np.concatenate([np.full(len(q), q.inputs is not None, float) for q in queries])
        query = Linear.concatenate(
            [
                Linear(
                    np.pad(q.x, [(0, 1), (0, 0)]),
                    q.z,
                    q.codes,
                    inputs=np.zeros((1, len(q))) if q.inputs is None else q.inputs,
                )
                for q in queries
            ]
        )
        named = rank_integers(query.codes[self.factor])[0]
        rows = self.members[named[named >= 0]].indices
        asked = np.append(np.full(len(rows), -1), np.arange(len(query)))
        both = Linear.concatenate([self.rows.take(rows), query])
        return self._steps(both, np.append(self.loads[rows], loads), asked), query

    @staticmethod
    def arguments(roots: list[Floats]) -> tuple[Floats, Floats]:
        """For the loops: all factors' roots as one, and the paths' three numbers."""
        *own, path = roots
        widths = [root.shape[1] for root in own]
        joined = np.zeros((len(path), sum(widths), sum(widths)))
        for root, span in zip(own, consecutive(widths), strict=True):
            joined[:, span, span] = root
        return _in_lanes(joined), _in_lanes(path[:, 0])

    def collapse(self, roots: list[Floats]) -> tuple[Floats, Floats, Floats, Floats]:
        """The Gram matrix, the log determinant, and the shared effects' precision and shifts."""
        n, found = self.n, kalman.collapse(self.steps, *self.arguments(roots), self.n + self.m)
        dense, logs = (_by_node(values, len(roots[0])) for values in found)
        dense += np.tril(dense, -1).swapaxes(1, 2)
        precision, across = dense[:, :n, :n] * (1 + 1e-14 * np.eye(n)) + np.eye(n), dense[:, :n, n:]
        if not n:
            return dense, logs, precision, across
        shifts = np.linalg.solve(precision, across)
        logs += np.linalg.slogdet(precision)[1]
        return dense[:, n:, n:] - across.swapaxes(1, 2) @ shifts, logs, precision, shifts

    def parts(self, roots: list[Floats]) -> list[list[Floats]]:
        count = len(roots[0])
        parts = batches(count, self.cost * (count > WIDTH), self.batch)
        return [[root[part] for root in roots] for part in parts]

    def solve(self, roots: list[Floats]) -> "ChainSolution":
        def compute(own: list[Floats]) -> tuple[Floats, ...]:
            found = each(lambda part: self.collapse(part)[:2], self.parts(own))
            return tuple(map(np.concatenate, zip(*found, strict=True)))

        nodes = np.hstack([root.reshape(len(root), root[0].size) for root in roots])
        gram, logs = self.memory.recall(nodes, lambda k: compute([root[k] for root in roots]))
        return ChainSolution(self, roots, gram.transpose(1, 2, 0), logs)


@dataclass
class ChainSolution:
    solver: Chains
    roots: list[Floats]
    gram: Floats
    log_determinant: Floats

    def _shared(self, roots: list[Floats]) -> tuple[Floats, Floats]:
        """The shared effects' precision and shifts."""
        if self.solver.n:
            return self.solver.collapse(roots)[2:]
        return np.zeros((len(roots[0]), 0, 0)), np.zeros((len(roots[0]), 0, self.solver.m))

    def reply(self, queries: Sequence[Linear]) -> list[Reply]:
        solver, (steps, query) = self.solver, self.solver.with_sums(queries)

        def batch(roots: list[Floats]) -> tuple[Floats, Floats]:
            precision, shifts = self._shared(roots)
            given = _in_lanes(np.linalg.inv(precision)), _in_lanes(shifts)
            loadings, variances = kalman.reply(steps, *solver.arguments(roots), *given, len(query))
            return _by_node(loadings, len(shifts)), _by_node(variances, len(shifts))

        loadings, variances = zip(*each(batch, solver.parts(self.roots)), strict=True)
        path, own, shared = np.concatenate(variances).transpose(2, 0, 1)
        variance, local = path + own + shared, {}
        for f, (root, z, codes) in enumerate(zip(self.roots, query.z, query.codes, strict=False)):
            unseen = np.square(z.T * (codes < 0)[:, None] @ root).sum(axis=2)
            variance, local[f] = variance + unseen, unseen + (own if f in solver.inner else shared)
        return Reply(np.concatenate(loadings).transpose(2, 0, 1), variance, local).split(queries)

    def draw(
        self, weights: Floats, sigma: Floats, wanted: list[Ints], rng: np.random.Generator
    ) -> list[Floats]:
        """Known groups' effects come with their paths, from `draw_sums`."""
        return [
            np.zeros((root.shape[1], len(sigma), len(groups)))
            for root, groups in zip(self.roots, wanted, strict=False)
        ]

    def draw_sums(
        self, weights: Floats, sigma: Floats, queries: Sequence[Linear], rng: np.random.Generator
    ) -> list[Floats]:
        """(K, M) for each query: the paths, and the known groups' effects."""
        solver, (steps, query) = self.solver, self.solver.with_sums(queries)
        precision, shifts = self._shared(self.roots)
        given = (weights / sigma).T.reshape(len(shifts), -1, solver.m)
        effects = -given @ shifts.swapaxes(1, 2)
        if solver.n:
            root = lanes.inverse_triangular(lanes.cholesky(precision.transpose(1, 2, 0)))
            effects += rng.standard_normal(effects.shape) @ root.transpose(2, 0, 1)
        unknowns = _in_lanes(np.concatenate([effects, given], axis=2).reshape(len(sigma), -1))
        roots = [np.repeat(root, len(sigma) // len(shifts), axis=0) for root in self.roots]
        found = _by_node(
            kalman.draw(steps, *solver.arguments(roots), unknowns, len(query), rng), len(sigma)
        )
        ends = np.cumsum([len(own) for own in queries])[:-1]
        return np.split(found * sigma[:, None], ends, axis=1)

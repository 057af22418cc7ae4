"""The sites at many values of the hyperparameters, in batches, and their corrections."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import numpy as np
from scipy import sparse

from partialpool.engines.latent.corrections import (
    Level,
    correct,
    pair_shifts,
    skewed_sums,
)
from partialpool.engines.latent.shapes import Witnesses
from partialpool.engines.latent.sites import (
    FOR_ANSWERS,
    Approximation,
)
from partialpool.engines.latent.store import Store
from partialpool.engines.latent.system import System
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, Ints, sum_by
from partialpool.numerics.work import batches, chunks, each, one_blas_thread
from partialpool.solvers.iterative import IterativeSolver
from partialpool.solvers.layout import Sums, crossed_effects
from partialpool.solvers.leaves import membership
from partialpool.solvers.left_out import LeftOut
from partialpool.solvers.whitened import Precision

_FEW_GROUPS = 30  # without each of which the sites are settled anew, if that is quick


@dataclass(frozen=True)
class Node(Approximation):
    moves: Floats  # (K, unknowns): the corrections to the means


class Nodes:
    def __init__(self, system: System) -> None:
        self.system, self.solver, self.propagation = system, system.solver, system.propagation
        pattern = self.solver.pattern
        rows, p = pattern.x.shape
        numbers = rows * (12 + p + 2 * pattern.columns.shape[1]) + 2 * self.solver.entries
        self.cost = 1e-4 + 3 * (rows * (2e-7 + 4e-10 * p**2) + self.solver.cost)  # three sweeps
        self.at_once, self.store = max(1, int(1e6 / numbers)), Store(rows, numbers)
        self.kept: dict[bytes, Node] = {}  # by batch of theta
        self._left_out: dict[int, LeftOut | None] = {}
        self.noisy = False  # whether a solver that simulates has missed its aim

    @cached_property
    def _first(self) -> Approximation:
        """At the guessed scales, from Laplace's approximation."""
        theta = self.system.space.values(self.system.space.start()[None])
        z, own = self.system.rows_at(theta)
        sites = self.propagation.laplace(z, own, self.system.guess, self.system.near)
        if isinstance(self.solver, IterativeSolver):  # roughly, for the search of the mode
            self.solver.anchor(self.solver.precision(z[0], sites[0][0]), z[0], sites[0][0], np.inf)
        at = self.propagation.settle(z, own, *sites)
        self.store.add(theta, self.system.places(theta), replace(at, log_evidence=np.zeros(1)))
        self.store.whole.clear()
        return at

    @cached_property
    def witnesses(self) -> Witnesses:
        return Witnesses.of(self.solver, self.system.codes, self._first)

    @cached_property
    def paired(self) -> bool:
        """Whether pairs of rows are worth adding to the coefficients' shapes."""
        sizes = pair_shifts(self.witnesses, self._first, self.system.printed)[1]
        return not self.system.plugged and bool((sizes > 0.006).any())

    @cached_property
    def _levels(self) -> list[tuple[Level, Ints, dict[int, Floats], Floats]]:
        """Each with its groups' mean rows: effects, their loadings, and the fixed columns."""
        pattern, weights = self.solver.pattern, self._first.precision[0] + 1e-200
        weights[len(weights) - self.system.bends :] = 1e-200
        several = [
            f
            for f in self.solver.order
            if len(self.system.active[f]) < len(self.system.model.data.y)
        ]
        parents = {
            f: max(
                (g for g in self.system.active[f].enclosing if g in several),
                key=lambda g: (len(self.system.active[g]), g),
                default=None,
            )
            for f in several
        }
        levels: dict[int | None, Level] = {}
        found = []
        for f in [*sorted(several, key=lambda f: (-len(self.system.active[f]), -f)), None]:
            codes = np.zeros(len(weights), dtype=np.int64) if f is None else self.system.codes[f]
            levels[f] = Level(
                codes, int(codes.max()) + 1, [levels[g] for g in several if parents[g] == f]
            )
            members = sparse.csc_array(
                (weights / sum_by(codes, weights)[codes], codes, np.arange(len(codes) + 1))
            )
            named = () if f is None else (f, *self.system.active[f].enclosing)
            z = {g: (members @ own.T).T * (g in named) for g, own in self.system.z.items()}
            example = np.zeros(1, dtype=np.int64) if f is None else self.system.active[f].example
            directions = [members @ pattern.x]
            if f is None and not self.system.plugged:
                transform = self.system.basis.transform
                directions = list(
                    skewed_sums(self.witnesses, self._first, directions[0], transform)[:, None]
                )
            found += [(levels[f], pattern.columns[example], z, x) for x in directions]
        return found

    def _correct(
        self, theta: Floats, at: Approximation, with_scores: bool
    ) -> tuple[Floats, Floats, list[Floats]]:
        roots = self.system.roots(theta)
        levels = [
            (level, Sums(columns, self.system.slots(roots, z, len(theta), len(x)), x))
            for level, columns, z, x in self._levels
        ]
        return correct(self.propagation.rows, self.solver, at, levels, with_scores)

    def _settled(self, theta: Floats) -> Approximation:
        keys = [row.tobytes() for row in theta]
        if all(key in self.store.whole for key in keys):
            return Approximation.joined([self.store.whole[key] for key in keys])
        rows, starts = self.system.rows_at(theta), self.store.starts(self.system.places(theta))
        if all(key in self.store.sites for key in keys):
            return self.propagation.at(*rows, *starts, None)
        return self.propagation.settle(*rows, *starts)

    def in_batches(self, task: Callable[[slice], object], count: int) -> list[Any]:
        threads = self.solver.threads
        with np.errstate(all="ignore"), one_blas_thread(threads):
            _ = self._levels, self.paired, self.witnesses  # before any thread asks
            vars(self).pop("_first", None)  # which has now served
            return each(task, batches(count, self.cost, self.at_once), threads)

    def start(self) -> Floats:
        """After a few of MacKay's (1992) updates of the SDs, which cost one node each."""
        point, solver = self.system.space.start(), self.solver
        axes: dict[int, int] = {}
        coordinates = iter(self.system.space.coordinates)
        for f, blocks in enumerate(self.system.model.blocks):
            slot = sum(solver.widths[g] for g in takewhile(f.__ne__, solver.order))
            for block, span in zip(blocks, coordinates, strict=False):
                if block.all_free and not block.axes_at_zero:
                    axes |= {span.start + t: slot + t for t in range(block.q)}
                slot += block.q
        axes = {axis: slot for axis, slot in axes.items() if self.system.space.axes[axis] == "log"}
        for _ in range(4 * bool(axes)):
            theta = self.system.space.values(point[None])
            self.log_evidence(theta, corrected=False)
            at, far = self._settled(theta), 0.0
            for axis, slot in axes.items():
                informed = 1 + at.precision[0] @ (at.z[0, :, slot] * at.cliques[0, :, slot])
                effects = at.means[0, np.unique(solver.pattern.columns[:, slot])]
                step = np.nan_to_num(np.log((1 + effects @ effects) / informed) / 2).clip(-1, 1)
                point[axis], far = point[axis] + step, max(far, step * step * informed)
            if far < 0.3:
                break
        return point

    def anchor(self, theta: Floats, aim: float) -> float:
        solver = self.solver
        assert isinstance(solver, IterativeSolver)
        weights = self.store.starts(self.system.places(theta))[0]

        def node(k: int) -> Precision:
            return solver.precision(self.system.rows_at(theta[k : k + 1])[0][0], weights[k])

        moved = solver.probe_error(lambda: each(node, range(len(theta))), 0.9 * aim)
        z = self.system.rows_at(theta[:1])[0][0]
        error = max(moved, solver.anchor(node(0), z, weights[0], aim))
        self.noisy = error > aim
        self.store.unsettle()
        return error

    def log_evidence(self, theta: Floats, corrected: bool) -> Floats:
        values = np.empty(len(theta))

        def batch(own: Floats, part: slice) -> tuple[Approximation, Floats | float]:
            at = self._settled(own[part])
            return at, self._correct(own[part], at, False)[0] if corrected else 0

        # In rounds, so that few nodes are held at once, and later ones start from earlier ones.
        for some in chunks(len(theta), max(2, self.store.room / 4)):
            found = self.in_batches(partial(batch, theta[some]), some.stop - some.start)
            k = some.start
            for at, change in found:
                part, k = slice(k, k + len(at.means)), k + len(at.means)
                values[part] = at.log_evidence + change
                self.store.add(theta[part], self.system.places(theta[part]), at)
            del found, at
        return values

    def left_out(self, factor: int) -> LeftOut | None:
        """Among many groups or rows, leaving one out hardly moves the others' sites, so those are held."""
        system, own = self.system, self.system.active.get(factor)
        if factor not in self._left_out:
            self._left_out[factor] = None
            if (
                own is not None
                and (len(own) > _FEW_GROUPS or len(own) * self.cost > costs.MOMENT)
                and not any(factor in other.enclosing for other in system.active.values())
                and crossed_effects(system.active, factor) <= costs.MOST_LEFT_DENSE
            ):
                x, rows = self.solver.pattern.x.T, len(system.model.data.y)
                self._left_out[factor] = LeftOut(system.active, system.codes, x, factor, rows)
        return self._left_out[factor]

    def _held_without(self, theta: Floats, factor: int, groups: Ints, left_out: LeftOut) -> Floats:
        at, system, prior = self._settled(theta), self.system, self.propagation.prior
        z = {f: system.z[f].T @ root for f, root in enumerate(system.roots(theta)) if f in system.z}
        logs = left_out(z, at.precision, at.shift, (prior.precision, prior.shift), groups)[0]
        codes = system.model.data.linear.codes[factor]
        logs += (membership(codes)[groups] @ at.log_scales[:, : len(codes)].T).T
        change, _, by_level = self._correct(theta, at, False)
        for (level, *_), own in zip(self._levels, by_level, strict=True):
            logs += own[:, groups] if level.codes is system.codes[factor] else 0
        return np.asarray((at.log_evidence + change)[:, None] - logs)

    def log_evidence_without(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        count, codes = len(self.system.model.data.y), self.system.model.data.linear.codes[factor]

        def batch(part: slice) -> Floats:
            nodes, which = np.divmod(np.arange(part.start, part.stop), len(groups))
            present = np.ones((len(nodes), len(self.solver.pattern.x)))
            present[:, :count] = codes != groups[which, None]
            sites = precision[nodes] * present, shift[nodes] * present
            at = self.propagation.settle(*self.system.rows_at(theta[nodes]), *sites, present)
            at = replace(at, hermites=at.hermites * present[:, None])
            return at.log_evidence + self._correct(theta[nodes], at, False)[0]

        if left_out := self.left_out(factor):
            found = self.in_batches(
                lambda part: self._held_without(theta[part], factor, groups, left_out), len(theta)
            )
        else:
            precision, shift = self.store.starts(self.system.places(theta))
            found = self.in_batches(batch, len(theta) * len(groups))
        constants = self.system.model.data.group_constants(factor, groups)
        return np.asarray(np.concatenate(found).reshape(len(theta), -1) - constants)

    def plain(self, theta: Floats) -> Node:
        """Where the sites are known, it lacks the rows' departures, which only corrections need."""
        keys, store = [row.tobytes() for row in theta], self.store
        if all(key in store.sites for key in keys) and not all(key in store.whole for key in keys):
            starts = store.starts(self.system.places(theta))
            at = self.propagation.solved(*self.system.rows_at(theta), *starts)
        else:
            at = self._settled(theta)
        return Node(**vars(at), moves=np.zeros(at.means.shape))

    def corrected(self, theta: Floats) -> Node:
        if (node := self.kept.get(theta.tobytes())) is None:
            starts = self.store.starts(self.system.places(theta))
            at = self.propagation.settle(*self.system.rows_at(theta), *starts, still=FOR_ANSWERS)
            scores = self._correct(theta, at, True)[1]
            moves = self.solver.mean(at, scores, 0 * self.propagation.prior.shift)[0]
            node = Node(**vars(at), moves=moves)
            held = sum(len(own.means) for own in list(self.kept.values()))
            if held + len(theta) <= max(1, min(4, self.store.room / 2), self.store.room / 8):
                self.kept[theta.tobytes()] = node
        return node

    def close(self) -> None:
        self.store.close()
        if len(self.system.space.axes):  # then those so far only served to judge the error
            self.kept.clear()

"""The engine: sites at each node, their corrections, and the answers that follow."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, Self

import numpy as np
from scipy import sparse

from partialpool.data.labels import distinct
from partialpool.data.reduced import Linear
from partialpool.engines.counts import CountEngine, Maker
from partialpool.engines.latent.corrections import Level, correct, pair_error
from partialpool.engines.latent.shapes import Sums, Witnesses, spreads, tilts_of
from partialpool.engines.latent.sites import (
    FOR_ANSWERS,
    Approximation,
    NormalPrior,
    Propagation,
    Rows,
)
from partialpool.engines.latent.skewed import SCORES, Skewed, mapped, standard_knots
from partialpool.engines.latent.store import Store
from partialpool.engines.one_effect.engine import OneEffect
from partialpool.model.base import Answer, Approximate, Ask, Family, Given
from partialpool.model.count_model import CountModel
from partialpool.model.effects import scale_tails, sum_effects
from partialpool.numerics import costs, lanes
from partialpool.numerics.arrays import Floats, Ints, sum_by
from partialpool.numerics.work import chunks, each, one_blas_thread
from partialpool.solvers.base import as_lanes, conditional_effect
from partialpool.solvers.sparse import SparseSolver
from partialpool.terms.groups import factor_root
from partialpool.terms.space import Parameter, Space

_UNSETTLED = 0.007  # what the last sweep leaves, in SDs
_TINY = 1e-100  # stands for an SD of zero, so that shrinkage has its limit there


@dataclass(frozen=True)
class _Node(Approximation):
    moves: Floats  # (K, unknowns): the corrections to the means


class Latent(CountEngine, Approximate):
    iterative = True

    def __init__(self, model: CountModel, make: Maker) -> None:
        super().__init__(model, make)
        data, block = model.data, model.coefficients
        self.space = Space([b for blocks in model.blocks for b in blocks])
        self.integrated, self.plugged = block.parameters, model.request.method == "ml"
        self.tails = [*model.separation_tails(), *scale_tails(self.space, model.decay)]
        self.check_priors()
        self.active = {f: data.factors[f] for f in model.varying}
        x, offset, y, size = block.x, block.offset, data.y, data.size
        self.kept: Ints | slice = slice(None)
        if model.derived and not self.active:  # rows then differ only in their covariates
            self.kept, kind = distinct([*x, offset])
            x, offset, y, size = (
                x[:, self.kept],
                offset[self.kept],
                sum_by(kind, y),
                sum_by(kind, size),
            )
        prior, others = self._normal_prior()

        def padded(values: Floats | Ints) -> Floats:
            return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, len(others))])

        self.codes: list[Ints] = [padded(codes[self.kept]) for codes in data.linear.codes]  # type: ignore[misc]
        self.z = {f: padded(self.centrings[f].apply(data.linear.z[f])) for f in self.active}
        self.solver = SparseSolver(self.active, self.codes, np.hstack([x, block.rows[others].T]))
        rows = Rows(
            model.likelihood,
            padded(y),
            padded(size),
            np.append(offset, block.origins[others]),
            [block.priors[i] for i in others],
        )
        self.propagation = Propagation(rows, prior, self.solver, self.plugged)
        pattern = self.solver.pattern
        numbers = (
            len(rows.y) * (12 + len(x) + 2 * pattern.columns.shape[1]) + 2 * self.solver.entries
        )
        self.cost = costs.latent_node(len(rows.y), len(x), np.diff(pattern.starts), pattern.dense)
        self.at_once, self.store = max(1, int(1e6 / numbers)), Store(len(rows.y), numbers)
        self.costly_asks, self.batch = self.store.room < 20, 1024
        self.node_values = int(self.cost / costs.VALUE) + 10_000
        self.draw_nodes = int(np.clip(5 * costs.MOMENT / self.cost, 24, 256))
        self.corrected = True
        self.nodes: dict[bytes, _Node] = {}  # by batch of theta

    def _normal_prior(self) -> tuple[NormalPrior, list[int]]:
        """And the coefficients whose priors need a site instead."""
        block = self.model.coefficients
        kinds = ["flat" if self.plugged else prior.kind for prior in block.priors]
        normal = [i for i, kind in enumerate(kinds) if kind == "normal"]
        means, sds = np.reshape([block.priors[i].arguments for i in normal], (-1, 2)).T
        rows, away = block.rows[normal] / sds[:, None], (means - block.origins[normal]) / sds
        constant = block.log_jacobian * (not self.plugged) + self.data.log_constant
        constant -= away @ away / 2 + np.log(sds * math.sqrt(2 * math.pi)).sum()
        others = [i for i, kind in enumerate(kinds) if kind not in ("flat", "normal")]
        return NormalPrior(rows.T @ rows, away @ rows, float(constant)), others

    def _roots(self, theta: Floats) -> list[Floats]:
        values = self.space.split(theta)
        roots = [
            factor_root(blocks, [values.pop(0) for _ in blocks]) for blocks in self.model.blocks
        ]
        return [root + _TINY * np.eye(root.shape[1]) for root in roots]

    def _slots(self, roots: list[Floats], z: dict[int, Floats], nodes: int, count: int) -> Floats:
        """(K, count, Q): loadings on standard effects."""
        parts = [z[f].T @ roots[f] for f in self.solver.order]
        return np.concatenate([np.zeros((nodes, count, 0)), *parts], axis=2)

    def _rows_at(self, theta: Floats) -> Floats:
        return self._slots(self._roots(theta), self.z, len(theta), len(self.solver.pattern.x))

    @cached_property
    def _first(self) -> Approximation:
        """At the guessed scales, from Laplace's approximation."""
        theta = self.space.values(self.space.start()[None])
        z = self._rows_at(theta)
        at = self.propagation.settle(z, *self.propagation.laplace(z, self.model.coefficients.guess))
        self.store.add(theta, self._places(theta), replace(at, log_evidence=np.zeros(1)))
        self.store.whole.clear()
        return at

    @cached_property
    def _witnesses(self) -> Witnesses:
        return Witnesses.of(self.solver, self.codes, self._first)

    @cached_property
    def _levels(self) -> list[tuple[Level, Ints, dict[int, Floats], Floats]]:
        """Each with its groups' mean rows: effects, their loadings, and the fixed columns."""
        pattern, weights = self.solver.pattern, self._first.precision[0] + 1e-200
        several = [f for f in self.solver.order if len(self.active[f]) < len(self.data.y)]
        parents = {
            f: max(
                (g for g in self.active[f].enclosing if g in several),
                key=lambda g: (len(self.active[g]), g),
                default=None,
            )
            for f in several
        }
        levels: dict[int | None, Level] = {}
        found = []
        for f in [*sorted(several, key=lambda f: (-len(self.active[f]), -f)), None]:
            codes = np.zeros(len(weights), dtype=np.int64) if f is None else self.codes[f]
            levels[f] = Level(
                codes, int(codes.max()) + 1, [levels[g] for g in several if parents[g] == f]
            )
            members = sparse.csc_array(
                (weights / sum_by(codes, weights)[codes], codes, np.arange(len(codes) + 1))
            )
            named = () if f is None else (f, *self.active[f].enclosing)
            z = {g: (members @ own.T).T * (g in named) for g, own in self.z.items()}
            example = np.zeros(1, dtype=np.int64) if f is None else self.active[f].example
            found.append((levels[f], pattern.columns[example], z, members @ pattern.x))
        return found

    def _correct(
        self, theta: Floats, at: Approximation, with_scores: bool
    ) -> tuple[Floats, Floats]:
        roots = self._roots(theta)
        levels = [
            (level, Sums(columns, self._slots(roots, z, len(theta), len(x)), x))
            for level, columns, z, x in self._levels
        ]
        return correct(self.propagation.rows, self.solver, at, levels, with_scores)

    def _places(self, theta: Floats) -> Floats:
        """(K, n): coordinates in which the sites change evenly."""
        blocks = zip(self.space.blocks, self.space.split(theta), strict=True)
        return np.vstack([theta.T[:0], *(b.smooth(values) for b, values in blocks if b.axes)]).T

    def _settled(self, theta: Floats) -> Approximation:
        keys = [row.tobytes() for row in theta]
        if all(key in self.store.whole for key in keys):
            return Approximation.joined([self.store.whole[key] for key in keys])
        z, starts = self._rows_at(theta), self.store.starts(self._places(theta))
        if all(key in self.store.sites for key in keys):
            return self.propagation.at(z, *starts, None)
        return self.propagation.settle(z, *starts)

    def _in_batches(self, task: Callable[[slice], object], count: int) -> list[Any]:
        size = min(self.at_once, -(-count // 2) if count * self.cost > costs.BATCH else count)
        threads = self.solver.pattern.dense < costs.BLAS_THREADED
        with np.errstate(all="ignore"), one_blas_thread(threads):
            _ = self._levels, self._witnesses  # before any thread asks
            return each(task, chunks(count, size), threads)

    def starts(self) -> Floats:
        """After a few of MacKay's (1992) updates of the SDs, which cost one node each."""
        point, solver = self.space.start(), self.solver
        axes: dict[int, int] = {}
        coordinates = iter(self.space.coordinates)
        for f, blocks in enumerate(self.model.blocks):
            slot = sum(solver.widths[g] for g in takewhile(f.__ne__, solver.order))
            for block, span in zip(blocks, coordinates, strict=False):
                if block.all_free and not block.axes_at_zero:
                    axes |= {span.start + t: slot + t for t in range(block.q)}
                slot += block.q
        axes = {axis: slot for axis, slot in axes.items() if self.space.axes[axis] == "log"}
        for _ in range(4 * bool(axes)):
            theta = self.space.values(point[None])
            self.uncorrected().log_likelihood(theta)
            at, far = self.uncorrected()._node(theta), 0.0
            for axis, slot in axes.items():
                informed = 1 + at.precision[0] @ (at.z[0, :, slot] * at.cliques[0, :, slot])
                effects = at.means[0, np.unique(solver.pattern.columns[:, slot])]
                step = np.nan_to_num(np.log((1 + effects @ effects) / informed) / 2).clip(-1, 1)
                point[axis], far = point[axis] + step, max(far, step * step * informed)
            if far < 0.3:
                break
        return point[None]

    def log_likelihood(self, theta: Floats) -> Floats:
        values = np.empty(len(theta))

        def batch(own: Floats, part: slice) -> tuple[Approximation, Floats | float]:
            at = self._settled(own[part])
            return at, self._correct(own[part], at, False)[0] if self.corrected else 0

        # In rounds, so that few nodes are held at once, and later ones start from earlier ones.
        for some in chunks(len(theta), max(4, self.store.room / 4)):
            found = self._in_batches(partial(batch, theta[some]), some.stop - some.start)
            k = some.start
            for at, change in found:
                part, k = slice(k, k + len(at.means)), k + len(at.means)
                values[part] = at.log_evidence + change
                self.store.add(theta[part], self._places(theta[part]), at)
        return values

    def log_likelihood_without(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        count, codes = len(self.data.y), self.data.linear.codes[factor]

        def batch(part: slice) -> Floats:
            nodes, which = np.divmod(np.arange(part.start, part.stop), len(groups))
            present = np.ones((len(nodes), len(self.solver.pattern.x)))
            present[:, :count] = codes != groups[which, None]
            sites = precision[nodes] * present, shift[nodes] * present
            at = self.propagation.settle(self._rows_at(theta[nodes]), *sites, present)
            return at.log_evidence + self._correct(theta[nodes], at, False)[0]

        precision, shift = self.store.starts(self._places(theta))
        values = np.concatenate(self._in_batches(batch, len(theta) * len(groups)))
        return np.asarray(
            values.reshape(len(theta), -1) - sum_by(codes, self.data.constants)[groups]
        )

    def _nodes(self, theta: Floats) -> _Node:
        if not self.corrected:
            at = self._settled(theta)
            return _Node(**vars(at), moves=0 * at.means)
        if (node := self.nodes.get(theta.tobytes())) is None:
            starts = self.store.starts(self._places(theta))
            at = self.propagation.settle(self._rows_at(theta), *starts, still=FOR_ANSWERS)
            scores = self._correct(theta, at, True)[1]
            moves = self.solver.mean(at, scores, 0 * self.propagation.prior.shift)[0]
            node = _Node(**vars(at), moves=moves)
            held = sum(len(own.means) for own in list(self.nodes.values()))
            if held + len(theta) <= max(4, self.store.room / 8):
                self.nodes[theta.tobytes()] = node
        return node

    def _sums(self, roots: list[Floats], nodes: int, linear: Linear) -> tuple[Sums, Floats]:
        """And the constant to add."""
        basis = self.model.coefficients.basis
        z = {f: self.centrings[f].apply(linear.z[f]) for f in self.active}
        sums = Sums(
            self.solver.columns(linear.codes, len(linear)),
            self._slots(roots, z, nodes, len(linear)),
            np.ascontiguousarray(linear.x.T @ basis.transform),
        )
        return sums, basis.origin @ linear.x + linear.offset

    def _total(self, values: Floats, sums: Sums) -> Floats:
        """(K, M), from values (K, unknowns)."""
        effects = values[:, sums.columns] * (sums.columns >= 0)
        return np.asarray(
            (effects * sums.z).sum(axis=2) + values[:, self.solver.effects :] @ sums.x.T
        )

    def _knots(self, at: _Node, sums: Sums) -> tuple[Floats, Floats]:
        """(K, M, SCORES), and the normal approximation's SDs (K, M)."""
        variances, shared = spreads(self.solver.pattern, at.factors, at.dense, sums)
        if self.plugged:  # the coefficients' own rows still get a standard error
            alone = ~sums.z.any(axis=(0, 2))
            variances += alone * np.einsum("mp,kpq,mq->km", sums.x, at.shared, sums.x)
        sds, knots = np.sqrt(variances), SCORES
        if self.corrected:
            tilts = tilts_of(
                self.propagation.rows, self.solver, self._witnesses, at, sums, sds, shared
            )
            knots = standard_knots(tilts).reshape(*sds.shape, -1)
        means = self._total(at.means + at.moves, sums)
        return means[..., None] + sds[..., None] * knots, sds

    def _shrinkage(self, at: _Node, roots: list[Floats], ask: Ask) -> Floats:
        """From the group's own sites, given all else."""
        f = ask.factor
        if f not in self.active:
            return np.ones((len(at.means), len(ask.linear)))
        codes, z = ask.linear.codes[f], self.centrings[f].apply(ask.linear.z[f])[:, None]
        members, root = self._members[f][np.maximum(codes, 0)], as_lanes(roots[f])
        grams = np.array(
            [[(members @ (at.precision * (a * b)).T).T for a in self.z[f]] for b in self.z[f]]
        )
        left = conditional_effect(lanes.invert_inner(grams * (codes >= 0), root)[0], root, z)[1]
        loading = lanes.transposed_times(root, z)
        return np.minimum(left / lanes.dot(loading, loading), 1)

    @cached_property
    def _members(self) -> dict[int, sparse.csr_array]:
        rows = np.arange(len(self.solver.pattern.x))
        return {
            f: sparse.csr_array((np.ones(len(rows)), (self.codes[f], rows))) for f in self.active
        }

    def given(self, theta: Floats) -> Given:
        if not self.costly_asks:  # later calls then only look them up
            held = self._in_batches(lambda part: (part, self._nodes(theta[part])), len(theta))
            return partial(self._answer, theta, lambda task: [task(*pair) for pair in held])
        return partial(
            self._answer,
            theta,
            lambda task: self._in_batches(
                lambda part: task(part, self._nodes(theta[part])), len(theta)
            ),
        )

    def _answer(
        self, theta: Floats, over_nodes: Callable[..., list[Any]], asks: Sequence[Ask]
    ) -> list[Answer]:
        def batch(part: slice, at: _Node) -> list[tuple[Floats, Floats]]:
            roots = self._roots(theta[part])
            found: list[tuple[Floats, Floats]] = []
            for ask in asks:
                sums, constant = self._sums(roots, len(at.means), ask.linear)
                knots = self._knots(at, sums)[0] + constant[:, None]
                found.append((knots, self._shrinkage(at, roots, ask)))
            return found

        with np.errstate(all="ignore"):
            batches, answers = over_nodes(batch), []
        for ask, parts in zip(asks, zip(*batches, strict=True), strict=True):
            knots, shrinkage = map(np.concatenate, zip(*parts, strict=True))
            unseen = np.zeros(len(ask.linear), dtype=bool)
            for f in self.active:
                unseen |= (ask.linear.codes[f] < 0) & ask.linear.z[f].any(axis=0)
            answers.append(
                Answer(Skewed(knots, self.link(ask)), shrinkage, self.unseen_bounds(ask, unseen))
            )
        return answers

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        """Normal draws, each value of which is then mapped to its own marginal."""
        example, kind = distinct(list(theta.T) or [np.zeros(len(theta))])
        values: list[Floats] = [np.empty((len(theta), len(ask.linear))) for ask in asks]
        streams = rng.spawn(len(example))
        queries = [
            replace(
                ask.linear,
                z=tuple(c.apply(z) for c, z in zip(self.centrings, ask.linear.z, strict=True)),
            )
            for ask in asks
        ]

        def batch(part: slice) -> None:
            at, roots = self._nodes(theta[example[part]]), self._roots(theta[example[part]])
            sums = [self._sums(roots, len(at.means), ask.linear) for ask in asks]
            shapes = [self._knots(at, own) for own, _ in sums]
            for k, stream in enumerate(streams[part]):
                places = np.flatnonzero(kind == part.start + k)
                drawn = self.solver.deviations(at, k, len(places), stream)
                effects = self._effects(drawn, [root[k] for root in roots], queries, stream)
                for out, (own, constant), (knots, sds), away in zip(
                    values, sums, shapes, effects, strict=True
                ):
                    away = away + drawn[:, self.solver.effects :] @ own.x.T
                    out[places] = mapped(knots[k], away / sds[k]) + constant

        self._in_batches(batch, len(example))
        return [self.link(ask).value(value) for ask, value in zip(asks, values, strict=True)]

    def _effects(
        self, drawn: Floats, roots: list[Floats], queries: list[Linear], rng: np.random.Generator
    ) -> list[Floats]:
        """Each query's z.u (draws, M), from draws of the standard effects."""

        def seen(named: list[Ints]) -> list[Floats]:
            found = []
            for f, (codes, root) in enumerate(zip(named, roots, strict=True)):
                places = (
                    self.solver.firsts.get(f, 0) + len(root) * codes + np.arange(len(root))[:, None]
                )
                standard = (
                    drawn[:, places] if f in self.active else np.zeros((len(drawn), *places.shape))
                )
                found.append(np.einsum("ab,nbj->anj", root, standard))
            return found

        repeated = [np.broadcast_to(root, (len(drawn), *root.shape)) for root in roots]
        return sum_effects(queries, repeated, seen, rng.standard_normal)

    def uncorrected(self) -> Self:
        self._in_batches(bool, 1)  # so that both share the first node
        plain = copy.copy(self)
        plain.corrected = False
        return plain

    def error(self, theta: Floats, moved: float, shaped: Sequence[float]) -> float:
        """What the corrections leave is a share of their size: tests/latent_error.py measures it."""
        groups, coefficients = shaped[: len(self.terms)], shaped[len(self.terms) :]
        shares = 0.04 * moved, 0.06 * max(groups, default=0), 0.14 * max(coefficients, default=0)
        at = self.uncorrected()._node(theta[len(theta) // 2][None])
        pairs = pair_error(self._witnesses, at, self.model.coefficients.basis.transform)
        return math.hypot(*shares, 2.5 * pairs, _UNSETTLED)

    def close(self) -> None:
        self.store.close()
        if len(self.space.axes):
            self.nodes.clear()

    def alternative(self) -> Family | None:
        return OneEffect(self.model, self.make) if self.model.has_one_effect else None

    @property
    def reported(self) -> list[Parameter]:
        """Without pooling, the SDs are no part of the model."""
        return [] if self.model.source else self.space.parameters

    def report(self, theta: Floats) -> Floats:
        return self.space.report(theta)[: len(self.reported)]

    def _node(self, theta: Floats) -> _Node:
        node: _Node = self._in_batches(lambda _: self._nodes(theta), 1)[0]
        return node

    def coefficients_at(self, theta: Floats) -> Floats:
        at = self._node(theta)
        gamma = (at.means + at.moves)[:, self.solver.effects :]
        return np.asarray(self.model.coefficients.report(gamma)[:, 0])

    def fitted(self, theta: Floats, without: int | None = None) -> tuple[Floats, float]:
        at, pattern = self._node(theta), self.solver.pattern
        slots = (
            np.repeat(self.solver.order, [self.solver.widths[f] for f in self.solver.order])
            == without
        )
        eta = (
            at.etas[0]
            - (at.means[0, pattern.columns] * at.z[0]) @ slots
            + self.propagation.rows.offset
        )
        return eta[: len(self.data.y)], float(at.precision[0] @ at.variances[0])

"""The latent engine: the answers that follow from the sites at each node, and their error."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from partialpool.data.reduced import Linear
from partialpool.engines.base import Answer, Approximate, Ask, Engine, Given
from partialpool.engines.glmm_engine import GlmmEngine, Maker
from partialpool.engines.latent.corrections import pair_shifts
from partialpool.engines.latent.nodes import Node, Nodes
from partialpool.engines.latent.on_grid import OnGrid
from partialpool.engines.latent.shapes import tilts_of
from partialpool.engines.latent.skewed import SCORES, Skewed, mapped, standard_knots
from partialpool.engines.latent.system import System
from partialpool.engines.one_effect.engine import OneEffect
from partialpool.errors import InputError
from partialpool.model.effects import distinct_nodes, scale_tails, sum_effects
from partialpool.model.glmm import Glmm
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.links import LOG
from partialpool.solvers.layout import Gaussian, Sums, crossed_effects
from partialpool.solvers.shrinkage import GroupInformation
from partialpool.terms.space import Parameter, Space

_UNSETTLED = 0.007  # what the last sweep leaves, in SDs


class Latent(GlmmEngine, Approximate):
    iterative, costly_values, batch = True, True, 1024

    def __init__(self, model: Glmm, make: Maker, may_iterate: bool = True) -> None:
        super().__init__(model, make)
        if model.smooths.count and model.request.method == "ml":
            raise InputError("In this family s() needs the default method. Leave out method='ml'.")
        groups = (block for blocks in model.blocks for block in blocks)
        self.space = Space([*groups, *model.smooths.scales, *model.own.blocks])
        self.integrated = model.printed[0]
        self.tails = [*model.separation_tails(), *scale_tails(self.space, model.decay)]
        self.check_priors()
        self.crossed = crossed_effects({f: self.data.factors[f] for f in model.varying})
        self.simulates = may_iterate and self.crossed > costs.ITERATED
        self.system = System(model, self.space, self.simulates)
        self.nodes, self.solver, self.corrected = Nodes(self.system), self.system.solver, True
        self.cost, self.costly_asks = self.nodes.cost, self.nodes.store.room < 20
        self.node_values = int(self.cost / costs.VALUE) + 10_000
        self.draw_nodes = int(np.clip(5 * costs.MOMENT / self.cost, *costs.DRAW_NODES))

    def starts(self) -> Floats:
        return self.nodes.start()[None]

    @cached_property
    def factored(self) -> Self | None:
        if not self.simulates or self.crossed > costs.MOST_DENSE:
            return None if self.simulates else self
        return type(self)(self.model, self.make, may_iterate=False)

    def ask_coefficients(self) -> Ask:
        linear, (_, loadings, shifts) = super().ask_coefficients().linear, self.model.printed
        return Ask(replace(linear, x=loadings, own=shifts if shifts.any() else None), "printed")

    def anchor(self, theta: Floats, aim: float) -> float:
        return self.nodes.anchor(theta, aim)

    def log_likelihood(self, theta: Floats) -> Floats:
        return self.nodes.log_evidence(theta, self.corrected)

    def log_likelihood_without(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        return self.nodes.log_evidence_without(theta, factor, groups)

    def leaving_cost(self, factor: int) -> float:
        left_out = self.nodes.left_out(factor)
        return self.cost + left_out.cost if left_out else self.cost * len(self.data.factors[factor])

    def _nodes(self, theta: Floats) -> Node:
        return self.nodes.corrected(theta) if self.corrected else self.nodes.plain(theta)

    def _unplugged(self, at: Node) -> Gaussian:
        """The same sites, with the coefficients as uncertain as the rows leave them."""
        return self.solver.solve(at.z, at.precision, self.system.propagation.prior.precision, False)

    def _knots(self, at: Node, sums: Sums, ask: Ask) -> tuple[Floats, Floats]:
        """(K, M, SCORES), and the normal approximation's SDs (K, M)."""
        variances, shared = self.solver.spreads(at, sums)
        sds, knots = np.sqrt(variances), SCORES
        if self.corrected:
            tilts = tilts_of(
                self.system.propagation.rows,
                self.solver,
                self.nodes.witnesses,
                at,
                sums,
                sds,
                shared,
            )
            knots = standard_knots(tilts).reshape(*sds.shape, -1)
            for k in range(len(sds) if ask.quantity == "printed" and self.nodes.paired else 0):
                knots[k] += pair_shifts(self.nodes.witnesses, at.take(slice(k, k + 1)), sums.x)[0]
        if self.system.plugged and ask.factor is None:
            # The coefficients' normal errors widen the marginal, and dilute its skew.
            wider = np.sqrt(self.solver.spreads(self._unplugged(at), sums)[0])
            knots, sds = SCORES + (knots - SCORES) * (sds / wider)[..., None] ** 3, wider
        means = self.system.total(at.means + at.moves, sums)
        return means[..., None] + sds[..., None] * knots, sds

    @staticmethod
    def _prior_sds(sums: Sums) -> Floats:
        """(K, M), of the sums' effects; infinite where they have none."""
        sds = np.linalg.norm(sums.z, axis=2)
        return np.where(sds > 0, sds, np.inf)

    def _shrinkage(self, at: Node, roots: list[Floats], ask: Ask) -> Floats:
        """From the precisions of the group's own sites."""
        f = ask.factor
        if f not in self.system.active:
            return np.ones((len(at.means), len(ask.linear)))
        z = self.centrings[f].apply(ask.linear.z[f])
        return self._information.shrinkage(f, ask.linear.codes[f], z, roots, at.precision)

    @cached_property
    def _information(self) -> GroupInformation:
        return GroupInformation(self.system.active, self.system.codes, self.system.z)

    def given(self, theta: Floats) -> Given:
        if not self.costly_asks:  # later calls then only look them up
            held = self.nodes.in_batches(lambda part: (part, self._nodes(theta[part])), len(theta))
            return partial(self._answer, theta, lambda task: [task(*pair) for pair in held])
        return partial(
            self._answer,
            theta,
            lambda task: self.nodes.in_batches(
                lambda part: task(part, self._nodes(theta[part])), len(theta)
            ),
        )

    def _answer(
        self, theta: Floats, over_nodes: Callable[..., list[Any]], asks: Sequence[Ask]
    ) -> list[Answer]:
        def batch(part: slice, at: Node) -> list[tuple[Floats, Floats]]:
            roots = self.system.roots(theta[part])
            found: list[tuple[Floats, Floats]] = []
            for ask in asks:
                sums, constant = self.system.sums(roots, len(at.means), ask.linear)
                knots, sds = self._knots(at, sums, ask)
                knots = self.from_eta(ask, theta[part], knots.transpose(2, 0, 1) + constant)
                knots = np.ascontiguousarray(knots.transpose(1, 2, 0))
                if self.model.source and not self.data.merging:  # only the wide prior bounds these
                    knots[:, (sds > 0.1 * self._prior_sds(sums)).any(axis=0)] = np.nan
                found.append((knots, self._shrinkage(at, roots, ask)))
            return found

        with np.errstate(all="ignore"):
            batches, answers = over_nodes(batch), []
        for ask, parts in zip(asks, zip(*batches, strict=True), strict=True):
            knots, shrinkage = map(np.concatenate, zip(*parts, strict=True))
            unseen = ask.linear.unseen(self.system.active)
            conditional, bounds = Skewed(knots, self.link(ask)), self.unseen_bounds(ask, unseen)
            wild = conditional.link == LOG and not self.data.merging
            answers.append(Answer(conditional, shrinkage, bounds, bool(self.likelihood.own), wild))
        return answers

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        """Normal draws, each value of which is then mapped to its own marginal."""
        example, kind = distinct_nodes(theta)
        values: list[Floats] = [np.empty((len(theta), len(ask.linear))) for ask in asks]
        streams = rng.spawn(len(example))
        if any(ask.factor is None for ask in asks):  # draws that go together must share one spread
            asks = [replace(ask, factor=None) for ask in asks]
        queries = [
            replace(
                ask.linear,
                z=tuple(c.apply(z) for c, z in zip(self.centrings, ask.linear.z, strict=True)),
            )
            for ask in asks
        ]

        def batch(part: slice) -> None:
            at, roots = self._nodes(theta[example[part]]), self.system.roots(theta[example[part]])
            sums = [self.system.sums(roots, len(at.means), ask.linear) for ask in asks]
            shapes = [self._knots(at, own, ask) for (own, _), ask in zip(sums, asks, strict=True)]
            with_errors = self.system.plugged and asks[0].factor is None
            gaussian = self._unplugged(at) if with_errors else at
            for k, stream in enumerate(streams[part]):
                places = np.flatnonzero(kind == part.start + k)
                drawn = self.solver.deviations(gaussian, k, len(places), stream)
                effects = self._effects(drawn, [root[k] for root in roots], queries, stream)
                for out, (own, constant), (knots, sds), away in zip(
                    values, sums, shapes, effects, strict=True
                ):
                    away = away + drawn[:, self.solver.effects :] @ own.x.T
                    out[places] = mapped(knots[k], away / sds[k]) + constant

        self.nodes.in_batches(batch, len(example))
        return [
            self.link(ask).value(self.from_eta(ask, theta, eta))
            for ask, eta in zip(asks, values, strict=True)
        ]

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
                    drawn[:, places]
                    if f in self.system.active
                    else np.zeros((len(drawn), *places.shape))
                )
                found.append(np.einsum("ab,nbj->anj", root, standard))
            return found

        repeated = [np.broadcast_to(root, (len(drawn), *root.shape)) for root in roots]
        return sum_effects(queries, repeated, seen, rng.standard_normal)

    def uncorrected(self) -> Self:
        plain = copy.copy(self)
        plain.corrected = False
        return plain

    def error(self, theta: Floats, moved: float, shaped: Sequence[float]) -> float:
        """What the corrections leave is a share of their size: tests/latent_error.py measures it."""
        groups, own = (
            shaped[: len(self.group_values)],
            max(shaped[len(self.group_values) :], default=0),
        )
        shape = max(groups, default=0)
        # A large skew alone leaves less. Only where the SDs are free can `moved` show that it is alone.
        if self.model.canonical and all(s.axes for own in self.model.scales for s in own):
            shape = max(min(shape, 0.6), shape * min(2 / 3 + moved / 0.3, 1))
        # A very skewed coefficient's rows are integrated, and the pairs say what that leaves.
        shares = 0.04 * moved, 0.06 * shape, np.clip(0.025, 0.02 * own, 0.14 * own)
        at = self._node(theta[len(theta) // 2][None])
        _, sizes, applied = pair_shifts(self.nodes.witnesses, at, self.system.printed)
        trusted = applied * (
            self.nodes.paired and moved < 0.1
        )  # beside the groups' own corrections
        pairs = np.max(sizes * (2.5 - 1.7 * trusted), initial=0)
        return math.hypot(*shares, pairs, _UNSETTLED)

    def close(self) -> None:
        self.nodes.close()

    def alternative(self, missed: bool) -> Engine | None:
        model = self.model
        if self.nodes.noisy and self.factored:
            return self.factored
        if not model.has_one_effect or model.coefficients.width > costs.MOST_HYPERPARAMETERS:
            return None
        if model.canonical:
            return OneEffect(model, self.make)
        small = len(self.data.y) <= costs.MOST_GRID_ROWS
        return OnGrid(model, self.make) if missed and small and not model.derived else None

    @property
    def reported(self) -> list[Parameter]:
        return self.population

    def report(self, theta: Floats) -> Floats:
        values = self.space.report(theta)
        return values[len(values) - len(self.reported) :]

    def _node(self, theta: Floats) -> Node:
        node: Node = self.nodes.in_batches(lambda _: self._nodes(theta), 1)[0]
        return node

    def coefficients_at(self, theta: Floats) -> Floats:
        at = self._node(theta)
        gamma, basis = (at.means + at.moves)[0, self.solver.effects :], self.system.basis
        return np.asarray(basis.origin + basis.transform @ gamma)

    def fitted(self, theta: Floats, without: int | None = None) -> tuple[Floats, float]:
        at, pattern = self._node(theta), self.solver.pattern
        slots = (
            np.repeat(self.solver.order, [self.solver.widths[f] for f in self.solver.order])
            == without
        )
        eta = (
            at.etas[0]
            - (at.means[0, pattern.columns] * at.z[0]) @ slots
            + self.system.propagation.rows.offset
        )
        rows = slice(len(self.data.y))
        return eta[rows], float(at.precision[0, rows] @ at.variances[0, rows])

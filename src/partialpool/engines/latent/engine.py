"""The latent engine: any likelihood with any normal terms, by corrected expectation propagation."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from partialpool.data.labels import distinct
from partialpool.data.reduced import Linear
from partialpool.engines.base import (
    SIMULATION_SHARE,
    Answer,
    Around,
    Engine,
    Etas,
    Fitted,
    Given,
    Tuning,
    checked_tails,
)
from partialpool.engines.effort import Effort
from partialpool.engines.latent.error import error_left
from partialpool.engines.latent.left_out import EvidenceWithout
from partialpool.engines.latent.nodes import SettledNodes
from partialpool.engines.latent.propagation.normal import NormalPosterior
from partialpool.engines.latent.propagation.sites import Approximation
from partialpool.engines.latent.propagation.system import System
from partialpool.engines.latent.start import improved_start
from partialpool.errors import InputError
from partialpool.model.glmm import Glmm
from partialpool.model.pooling import UnpooledGlmm
from partialpool.model.values import Ask
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.distributions import Normal
from partialpool.numerics.links import LOG
from partialpool.numerics.skewed import SCORES, Skewed, mapped
from partialpool.terms.priors.space import Parameter, Space

_FEW_HELD = 20  # where no more approximations fit in memory, each ask finds them anew
_UNBOUNDED = (
    0.1  # of its vague prior's SD: an unpooled value that is wider has no bound in the data
)
_WELL_INFORMED = 15  # rows for each effect
_NARROW = 0.1  # a span of the hyperparameters' coordinates over which no shape changes
_NEGLIGIBLE = 0.2  # of the error that the integral may have, for a correction to be left out of it


class _Marginals(NamedTuple):
    """Of the sums of one ask."""

    knots: Floats  # (K, M, SCORES): their quantiles
    sds: Floats  # (K, M), of the normal approximation


class Latent(Engine):
    model: Glmm
    method = "expectation propagation"

    def __init__(self, model: Glmm, may_iterate: bool = True) -> None:
        super().__init__(model, Space(model.blocks))
        if model.terms.smooths and model.request.method == "ml":
            raise InputError("In this family s() needs the default method. Leave out method='ml'.")
        self.integrated = model.printed.parameters
        self.tails = checked_tails(model, self.space)
        self.space.warp = None if self.tails else model.ridge()
        self.simulates = may_iterate and model.terms.crossed_effects > costs.ITERATED
        self.system = System(model, self.simulates)
        self.nodes = SettledNodes(self.system)
        self.corrected = True
        # Normal rows have exact sites, so the sweeps have nothing to find.
        self.noisy = self.likelihood.merges != "squares" or self.data.censored is not None
        self.effort = Effort(
            self.nodes.cost,
            batch=1024,
            solves_each_ask=self.nodes.store.room < _FEW_HELD,
            costly_values=True,
            node_values=int(self.nodes.cost / costs.VALUE) + 10_000,
            draw_nodes=int(np.clip(5 * costs.BRIEF / self.nodes.cost, *costs.DRAW_NODES)),
        )
        self._without: dict[int, EvidenceWithout] = {}

    @property
    def reported(self) -> list[Parameter]:
        return self.model.hyperparameters

    def report(self, theta: Floats) -> Floats:
        values = self.space.report(theta)
        return values[len(values) - len(self.reported) :]

    def starts(self) -> Floats:
        return improved_start(self.nodes, self.space)[None]

    def uncorrected(self) -> Self:
        plain = copy.copy(self)
        plain.corrected = False
        return plain

    @cached_property
    def factored(self) -> Self | None:
        if not self.simulates:
            return self
        fits = self.model.terms.crossed_effects <= costs.MOST_DENSE
        return type(self)(self.model, may_iterate=False) if fits else None

    def calibrate(self, theta: Floats) -> float:
        return self.nodes.tune(theta, SIMULATION_SHARE * self.request.tolerance.usual)

    @np.errstate(all="ignore")
    def tune(self, around: Around) -> Tuning:
        """Measures how far the corrections move the answers near the mode, of which a share is error."""
        simulation_error = super().tune(around).error
        points, lines = _lines_through_mode(around, has_own=bool(self.likelihood.own))
        theta = self.space.values(points)
        mode = [len(points) // 2]

        # A correction to the log evidence moves the hyperparameters only as far as it varies with them.
        uncorrected = self.uncorrected()
        correction = self.log_likelihood(theta) - uncorrected.log_likelihood(theta)
        theta_move = 2 * float(np.max([correction[line].std() for line in lines]))
        is_narrow = np.ptp(points, axis=0).max(initial=0) < _NARROW
        value_moves = around.differences(self, points[mode] if is_narrow else points)
        corrections = self.nodes.corrections
        pair_moves, applied = corrections.of_coefficient_pairs(self._one_node(theta[mode]))
        applied = applied * corrections.pairs_coefficients

        error = error_left(self.model, theta_move, value_moves, pair_moves, applied)
        error = float(np.nan_to_num(math.hypot(error, simulation_error), nan=np.inf))
        if theta_move < _NEGLIGIBLE * self.request.tolerance.left_beside(error).usual:
            # A constant then does as well as the correction, which is costly at each node.
            shifted = partial(_plus, uncorrected.log_likelihood, float(correction.mean()))
            return Tuning(math.hypot(error, theta_move), shifted)
        return Tuning(error, self.log_likelihood)

    def close(self) -> None:
        self.nodes.close()

    def log_likelihood(self, theta: Floats) -> Floats:
        return self.nodes.log_evidence(theta, self.corrected)

    def evidence_without(self, factor: int) -> EvidenceWithout:
        if factor not in self._without:
            self._without[factor] = EvidenceWithout(self.nodes, factor)
        return self._without[factor]

    def without(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        return self.evidence_without(factor)(theta, groups)

    def cost_without(self, factor: int) -> float:
        return float(self.evidence_without(factor).cost)

    def _approximation(self, theta: Floats) -> Approximation:
        return self.nodes.corrected(theta) if self.corrected else self.nodes.plain(theta)

    def _one_node(self, theta: Floats) -> Approximation:
        return self.nodes.in_batches(lambda _: self._approximation(theta), 1)[0]

    def _marginals(self, theta: Floats, ep: Approximation, ask: Ask) -> _Marginals:
        sums, constant = self.system.sums(theta, ask.linear)
        slots = self.system.solver.slots(sums, ep.normal.solution.priors, len(ep))
        spread = ep.normal.spread(slots)
        sds = np.sqrt(spread.variances)
        knots = SCORES
        if self.corrected:
            knots = self.nodes.corrections.knots(ep, sums, slots, spread, ask.quantity == "printed")
        if ep.normal.prior.plugged and ask.factor is None:
            # The coefficients' normal errors widen the marginal, and dilute its skew.
            wider = np.sqrt(ep.normal.spread(slots, with_errors=True).variances)
            knots = SCORES + (knots - SCORES) * (sds / wider)[..., None] ** 3
            sds = wider
        knots = (ep.means.of(slots) + constant)[..., None] + sds[..., None] * knots
        if isinstance(self.model, UnpooledGlmm) and not self.data.merging:
            prior_sds = np.linalg.norm(slots.z, axis=1)
            only_the_prior_bounds = (prior_sds > 0) & (sds > _UNBOUNDED * prior_sds)
            knots[:, only_the_prior_bounds.any(axis=0)] = np.nan
        return _Marginals(knots, sds)

    def given(self, theta: Floats) -> Given:
        held = {}
        if not self.effort.solves_each_ask:
            batches = self.nodes.in_batches(
                lambda batch: (batch.start, self._approximation(theta[batch])), len(theta)
            )
            held = dict(batches)
        return partial(self._answers, theta, held)

    def etas(self, theta: Floats) -> Callable[[Linear], Etas]:
        """Where many rows inform each effect, correcting every row's marginal costs much and changes little."""
        effects = self.system.solver.count
        if len(self.data.y) < max(costs.MANY_ROWS, _WELL_INFORMED * effects):
            return super().etas(theta)
        given = self.uncorrected().given(theta)
        return lambda rows: Etas.of(Normal(*given([Ask(rows)])[0].conditional.moments()))

    def _answers(
        self, theta: Floats, held: dict[int, Approximation], asks: Sequence[Ask]
    ) -> list[Answer]:
        """`held` may have the approximation of each batch, by its first node."""

        def of_batch(batch: slice) -> list[tuple[Floats, Floats]]:
            ep = held[batch.start] if held else self._approximation(theta[batch])
            weights = ep.precision[:, : self.system.data_rows]
            shrinkage_of = self.model.terms.shrinkage(ep.normal.solution.priors, weights)
            by_ask: list[tuple[Floats, Floats]] = []
            for ask in asks:
                etas = self._marginals(theta[batch], ep, ask).knots.transpose(2, 0, 1)
                knots = self.model.from_eta(ask, theta[batch], etas).transpose(1, 2, 0)
                shrinkage = np.ones(knots.shape[:2])
                if ask.factor is not None:
                    shrinkage *= shrinkage_of(ask.factor, ask.linear)
                by_ask.append((np.ascontiguousarray(knots), shrinkage))
            return by_ask

        with np.errstate(all="ignore"):
            parts = [slice(first, first + len(ep)) for first, ep in held.items()]
            batches = list(map(of_batch, parts)) or self.nodes.in_batches(of_batch, len(theta))
        answers = []
        for ask, of_ask in zip(asks, zip(*batches, strict=True), strict=True):
            knots, shrinkage = map(np.concatenate, zip(*of_ask, strict=True))
            link = self.model.link(ask)
            bounds = self.model.moment_bounds(ask)
            moved = bool(self.likelihood.own)
            answers.append(Answer(Skewed(knots, link), shrinkage, bounds, moved, wild=link == LOG))
        return answers

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        """Normal draws, each value of which is then mapped to its own marginal."""
        examples, kinds = distinct([np.zeros(len(theta)), *theta.T])
        etas: list[Floats] = [np.empty((len(theta), len(ask.linear))) for ask in asks]
        streams = rng.spawn(len(examples))
        if any(ask.factor is None for ask in asks):  # draws that go together must share one spread
            asks = [replace(ask, factor=None) for ask in asks]

        def of_batch(batch: slice) -> None:
            nodes = theta[examples[batch]]
            ep = self._approximation(nodes)
            marginals = [self._marginals(nodes, ep, ask) for ask in asks]
            for k, stream in enumerate(streams[batch]):
                draws = np.flatnonzero(kinds == batch.start + k)
                node = slice(k, k + 1)
                deviations = self._deviations(
                    nodes[node], ep.normal.take(node), asks, len(draws), stream
                )
                for eta, (knots, sds), deviation in zip(etas, marginals, deviations, strict=True):
                    eta[draws] = mapped(knots[k], deviation / sds[k])

        self.nodes.in_batches(of_batch, len(examples))
        return [
            self.model.link(ask).value(self.model.from_eta(ask, theta, eta))
            for ask, eta in zip(asks, etas, strict=True)
        ]

    def _deviations(
        self,
        theta: Floats,
        normal: NormalPosterior,
        asks: Sequence[Ask],
        count: int,
        rng: np.random.Generator,
    ) -> list[Floats]:
        """For each ask (count, M): normal draws about its means, at one node."""
        gamma = normal.axes[0] @ rng.standard_normal((normal.axes.shape[1], count))
        if normal.prior.plugged and asks[0].factor is not None:
            gamma[:] = 0
        queries = [ask.linear for ask in asks]
        draw_fitted = partial(normal.solution.draw, gamma, np.ones(count), rng=rng)
        effects = self.model.terms.draw(queries, theta, count, draw_fitted, rng)
        beta = (self.system.basis.transform @ gamma).T
        return [
            of_rows + beta @ rows.with_penalised(self.system.penalised)
            for rows, of_rows in zip(queries, effects, strict=True)
        ]

    def coefficients_at(self, theta: Floats) -> Floats:
        basis = self.system.basis
        gamma = self._one_node(theta).means.gamma[0]
        return np.asarray(basis.origin + basis.transform @ gamma)

    def fitted(self, theta: Floats, without: int | None = None) -> Fitted:
        ep = self._one_node(theta)
        terms = self.model.terms
        rows = slice(self.system.data_rows)
        slots = ep.normal.solution.rows
        if without is not None and terms.of_factor(without).varies:
            kept = self.system.solver.slot_terms != terms.varying.index(terms.of_factor(without))
            slots = slots._replace(z=slots.z * kept[:, None])
        eta = ep.means.of(slots)[0] + self.system.rows.offset
        return Fitted(eta[rows], float(ep.precision[0, rows] @ ep.variances[0, rows]))


def _lines_through_mode(around: Around, *, has_own: bool) -> tuple[Floats, list[list[int]]]:
    """Points one SD to either side of the mode, which is the middle one; and the places of each line's points."""
    if not len(around.mode):
        return around.mode[None], [[0]]
    together = around.sds
    if not has_own:
        return around.mode + np.outer([-1, 0, 1], together), [[0, 1, 2]]
    # The corrections follow the groups' SD over the noise, so a second line moves those two apart.
    apart = together * np.where(np.arange(len(together)), 1, -1)
    steps = np.array([-apart, -together, 0 * together, together, apart])
    return around.mode + steps, [[0, 2, 4], [1, 2, 3]]


def _plus(function: Callable[[Floats], Floats], constant: float, theta: Floats) -> Floats:
    return function(theta) + constant

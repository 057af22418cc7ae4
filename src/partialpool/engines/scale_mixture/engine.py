"""Normal data in which each group has a scale of its own: its noise, or that of a Student-t effect.

Given that scale and the coefficients, a group's effects integrate out exactly; the scale is then
integrated numerically. Arrays are (K, L, M): nodes, inner nodes and groups.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.engines.base import Answer, Ask, Collapsed, Given
from partialpool.engines.coefficients_in_theta import CoefficientsInTheta
from partialpool.engines.gaussian.engine import GaussianEngine
from partialpool.engines.gaussian.refusals import refuse_silent_groups
from partialpool.engines.gaussian.unpooled import OwnNoiseUnpooled
from partialpool.engines.joint_parts import EffectBlock, HasJoint, JointParts
from partialpool.engines.scale_mixture.group_scales import (
    GroupFits,
    InnerNodes,
    noise_nodes,
    student_nodes,
)
from partialpool.model.effects import named_groups
from partialpool.model.values import GroupValue
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Ints, normalised
from partialpool.numerics.distributions import Normal
from partialpool.numerics.inner_scales import Mixed, Tabulated
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.request import Request
from partialpool.solvers.base import as_lanes, draw_effects
from partialpool.spec.priors import Priors, default
from partialpool.terms.basis import Basis
from partialpool.terms.fixed import Coefficients
from partialpool.terms.space import Parameter, Scale

SPREAD = "sigma_spread"
_TO_SUM, _TO_INTERPOLATE = 0.8, 1.4  # the fineness of the inner nodes
_PAIRS = CHUNK / 4  # of a node and a group, at once; with fewer, threads only queue for the GIL


class ScaledNormal(CoefficientsInTheta, HasJoint):
    def __init__(self, request: Request, data: Reduced) -> None:
        self.request, self.data = request, data
        given = {
            k: p for k, p in request.priors.given.items() if k != SPREAD or not request.own_noise
        }
        self.plain = plain = GaussianEngine(replace(request, priors=Priors(given)), data)
        self.centrings, self.blocks, self.group_values = (
            plain.prepared.centrings,
            plain.blocks,
            list(plain.group_values),
        )
        self.centre, self.spread = plain.coefficient_guess()
        basis, bends, self.smooths = plain.prepared.basis, plain.prepared.bends, plain.smooths
        origin, transform = (
            basis.origin + basis.transform @ self.centre,
            basis.transform @ self.spread,
        )
        basis = Basis(origin[bends:], transform[bends:, bends:], basis.free[bends:])
        self.coefficients = Coefficients(plain.integrated, basis, np.zeros(basis.free.sum()))
        others = [plain.noise] if plain.noise else []
        if request.own_noise:
            self.noise_factor = plain.prepared.order[0]
            refuse_silent_groups(self._own_noise_unpooled([]), plain.prepared.spread)
            prior = request.priors.find(SPREAD, None, "scale") or default("half_normal", 1)
            blur = math.sqrt(2 * len(data.factors[self.noise_factor]) / data.weight)
            others.append(Scale(Parameter(SPREAD, prior), 0.4, blur))
            self.group_values.append(GroupValue(self.noise_factor, 0, "sigma", "sigma"))
            self.group_values.sort(key=lambda term: term.factor)
        self.assemble(others)
        self.check(self.scales)
        if len(data.factors) > 1:
            self.obstacle = "several factors come with Student-t effects or per-group noise"
        elif bends:
            self.obstacle = "s() comes with Student-t effects or per-group noise"
        elif request.effects_df and (request.own_noise or len(self.blocks[0]) > 1):
            self.obstacle = "each group has more than one scale of its own"
        self.cost = 1e-6 + 6e-7 * sum(len(f) * len(f.effects.columns) for f in data.factors)
        self.batch, self.inner_nodes = 256, 16

    def decay(self, grown: tuple[Scale, ...]) -> float:
        """As sigma_spread grows, each group with a residual costs its square."""
        scales = tuple(scale for scale in grown if scale.parameters[0].name != SPREAD)
        informed = int((self.data.factors[-1].rows > len(self.plain.group_values)).sum())
        return self.plain.decay(scales) if scales else 2.0 * informed

    @cached_property
    def statistics(self) -> tuple[Floats, Floats, Floats, Floats]:
        """Each group's R, C, residual Gram matrix and rows; the last group is one without data."""
        part, rows = self.plain.prepared.projections[0], self.data.factors[0].weight
        r, c, within, n = (
            np.concatenate([a, 0 * a[..., :1]], axis=-1)
            for a in (part.r, part.c, part.within, rows)
        )
        return r, c, within, n

    def _fits(
        self, theta: Floats, groups: Ints, purpose: float = _TO_SUM, one_row: bool = False
    ) -> tuple[GroupFits, InnerNodes]:
        gamma, (root,), others = self.unpack(theta)
        weights = np.vstack([(self.centre + gamma @ self.spread.T).T, -np.ones(len(theta))])
        r, c, within, rows = (a.take(np.maximum(groups, -1), axis=-1) for a in self.statistics)
        fits = GroupFits.of(
            r, c, within, rows, weights, as_lanes(root) + 1e-100 * np.eye(len(r))[..., None, None]
        )
        if one_row:
            fits, others = (
                fits.in_one_row(),
                [np.repeat(other, len(groups))[None] for other in others],
            )
        variance = others[0] ** 2 if others else np.ones((len(fits.squares), 1))
        if df := self.request.effects_df:
            return fits, student_nodes(fits, variance, df, purpose * self.fineness)
        return fits, noise_nodes(fits, variance, others[1], purpose * self.fineness)

    def _marginals(self, theta: Floats, groups: Ints) -> Floats:
        fits, nodes = self._fits(theta, groups, one_row=True)
        return np.asarray(normalised(fits.log_terms(nodes), axis=1)[1]).reshape(len(theta), -1)

    def group_marginals(self, theta: Floats, groups: Ints) -> Floats:
        return self._marginals(theta, groups) + self.data.group_constants(0, groups)

    def log_likelihood(self, theta: Floats) -> Floats:
        count = len(self.data.factors[0])
        order = np.argsort(theta[:, -1])  # neighbours in the last scale need as many inner nodes

        def total(task: tuple[slice, slice]) -> Floats:
            return np.asarray(
                self._marginals(theta[order[task[0]]], np.arange(count)[task[1]]).sum(axis=1)
            )

        parts = chunks(count, _PAIRS)
        tasks = [
            (some, part)
            for some in chunks(len(theta), _PAIRS * len(parts) / count)
            for part in parts
        ]
        result = np.full(len(theta), self.data.log_constant)
        for (some, _), value in zip(tasks, each(total, tasks), strict=True):
            result[order[some]] += value
        return result

    def _fixed(self, theta: Floats, ask: Ask) -> Floats:
        return self.coefficients.predict(self.unpack(theta)[0], ask.linear.x) + ask.linear.offset

    def given(self, theta: Floats) -> Given:
        return partial(self._answer, theta)

    def _answer(self, theta: Floats, asks: Sequence[Ask]) -> list[Answer]:
        answers = []
        for ask in asks:
            noise = ask.quantity == "sigma" and self.request.own_noise
            fits, nodes = self._fits(
                theta, ask.linear.codes[0], _TO_INTERPOLATE if noise else _TO_SUM
            )
            weights = normalised(fits.log_terms(nodes), axis=1)[0]
            if noise:
                shape = np.maximum(self.unpack(theta)[2][1], 1e-100) ** -2
                spread = self.space.parameters[-1]
                widest = spread.prior.support[1] if spread.prior and spread.free else spread.known
                bounds = fits.rows + max(0.3 * spread.free, 2 / max(widest or 0, 1e-100) ** 2)
                conditional = Tabulated(np.log(nodes.noise) / 2, weights)
                answers.append(Answer(conditional, shape / (shape + fits.rows / 2), bounds))
                continue
            z = self.centrings[0].apply(ask.linear.z[0])
            mean, variance, shrinkage = fits.effect(nodes, z)
            mean += self._fixed(theta, ask)[:, None]
            if ask.quantity == "observation":
                variance = variance + nodes.noise / ask.linear.size
            parts = Normal(mean.reshape(-1, len(ask.linear)), variance.reshape(-1, len(ask.linear)))
            bounds = np.where(fits.rows == 0, self.request.effects_df or np.inf, np.inf)
            answers.append(Answer(Mixed(parts, weights), (weights * shrinkage).sum(axis=1), bounds))
        return answers

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        named = named_groups(ask.linear for ask in asks)
        effects, noises = [], []
        for part in chunks(len(named), 4 * CHUNK / len(theta)):
            fits, nodes = self._fits(theta, named[part], 1.0)
            noise, looseness = nodes.draw(normalised(fits.log_terms(nodes), axis=1)[0], rng)
            turned = fits.r.swapaxes(0, 1)
            gram, score = (
                lanes.product(turned, fits.r) / noise,
                lanes.times(turned, fits.left) / noise,
            )
            effects.append(
                draw_effects(gram, score, fits.root * np.sqrt(looseness), np.ones(len(theta)), rng)
            )
            noises.append(np.broadcast_to(noise, score.shape[1:]))
        effect, sigma, values = np.concatenate(effects, axis=2), np.sqrt(np.hstack(noises)), []
        for ask in asks:
            places = np.searchsorted(named, ask.linear.codes[0])
            z = self.centrings[0].apply(ask.linear.z[0])[:, None]
            own = self._fixed(theta, ask) + lanes.dot(effect.take(places, axis=2), z)
            values.append(sigma[:, places] if ask.quantity == "sigma" else own)
        return values

    def traits(self, term: GroupValue) -> list[Floats]:
        _, _, within, rows = self.statistics
        return [*self.plain.traits(term), within[-1, -1, :-1] / rows[:-1]]

    def raw(self, term: GroupValue, theta: Floats) -> Floats:
        if term.quantity == "sigma":
            return self._own_noise_unpooled(self.group_values).raw_sigmas()
        return self.plain.raw(term, theta)

    def _own_noise_unpooled(self, terms: list[GroupValue]) -> OwnNoiseUnpooled:
        return OwnNoiseUnpooled(self.request, self.plain.prepared, self.noise_factor, terms)

    def unpooled(self, factor: int) -> Collapsed:
        if self.request.own_noise and factor == self.noise_factor:
            return self._own_noise_unpooled(self.group_values)
        return self.plain.unpooled(factor)

    def complete(self) -> Collapsed:
        model = self.plain.complete()
        model.group_values = self.group_values
        return model

    def joint_parts(self) -> JointParts:
        twin = ScaledNormal(self.request, self.data)
        blocks, spread = twin.effect_blocks(), twin.space.blocks[-1]
        if self.request.own_noise:
            assert isinstance(spread, Scale)
            blocks.append(EffectBlock(self.noise_factor, None, spread, "gamma"))
        return JointParts(twin, twin.coefficients, blocks, twin.plain.noise)

    def notes(self, theta: Floats) -> list[str]:
        return self.plain.notes(theta)

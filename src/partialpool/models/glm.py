"""Logistic and Poisson regressions with group effects: link(mean) = x.beta + z.u"""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from partialpool.arrays import Bools, Floats, Ints, sum_by
from partialpool.data.design import INTERCEPT
from partialpool.data.labels import distinct
from partialpool.data.reduced import Reduced
from partialpool.models import inner
from partialpool.models.base import Answer, Ask, Family, Given, Term
from partialpool.models.coefficients import CountCoefficients
from partialpool.models.conditionals import IDENTITY, Exact, Link
from partialpool.models.count_effect import Effect, Grouped
from partialpool.models.counts import Counted, separation_tails
from partialpool.models.covariance import Centring, covariances
from partialpool.models.defaults import CountDefaults, Level, column_steps, scale_prior
from partialpool.models.joint_parts import JointParts
from partialpool.models.mixed import MixedModel
from partialpool.models.mixtures import Mixed, choose, inner_weights, student_scales
from partialpool.models.space import Scale
from partialpool.spec.request import Request
from partialpool.work import CHUNK, chunks, each

_LEAST_SD = 1e-12


class Glm(MixedModel):
    counted: Counted
    coefficients: CountCoefficients

    def __init__(
        self, request: Request, data: Reduced, defaults: CountDefaults | None = None
    ) -> None:
        self.request, self.data, counted = request, data, self.counted
        self.link_of_mean = counted.link
        self.level = Level.of(data, counted.bounded)
        self.coefficients = CountCoefficients(data, request.priors, self.level, defaults)
        self.centrings = [Centring.of(data, f) for f in range(len(data.factors))]
        self.blocks = [
            covariances(
                data,
                f,
                centring,
                request.priors,
                scale_prior(self.coefficients.defaults.unit, on_link=True),
                self._steps(f),
                self._guesses(f),
            )
            for f, centring in enumerate(self.centrings)
        ]
        self.terms = [
            Term(f, t, counted.term, "response")
            if column.name == INTERCEPT
            else Term(f, t, column.name)
            for f, factor in enumerate(data.factors)
            for t, column in enumerate(factor.effects.columns)
        ]
        self.assemble([], separation_tails(request, data, counted, self.coefficients))
        self.pinned = all(scale.prior.known == 0 for scales in self.scales for scale in scales)
        if len(self.terms) > 1 and not self.pinned:
            self.cost = 1e-8 * len(data.y)
            self.obstacle = "a count model has several varying effects"
        elif self.pinned:
            self.cost = 2e-7 + 8e-9 * len(self.patterns[1])
        else:
            groups = self.summed[0]
            self.cost = (5e-8 * len(groups) + 5e-9 * len(groups.size)) * (
                20 if request.effects_df else 1
            )
            self.batch, self.inner_nodes = (64, 16) if request.effects_df else (1024, 1)

    def _steps(self, f: int) -> Floats:
        return column_steps(self.data, self.data.factors[f].effects.columns)

    def _guesses(self, f: int) -> list[tuple[float, float]]:
        """From the spread of the groups' own logits or logs."""
        codes, data = self.data.linear.codes[f], self.data
        events, size = sum_by(codes, data.y) + 0.5, sum_by(codes, data.size)
        sample = np.flatnonzero(size > 0)[:: len(size) // 20_000 + 1]
        events, size = events[sample], size[sample]
        rest = size - events + 1 if self.counted.bounded else size
        variances = 1 / events + self.counted.bounded / rest
        blur = float(np.mean(1 / variances) ** -0.5)
        excess = np.average(
            (np.log(events / rest) - self.level.value) ** 2 - variances, weights=1 / (variances + 1)
        )
        guess = math.sqrt(max(excess, min(blur, 1) ** 2 / math.sqrt(len(data.factors[f]) + 4)))
        return [(guess / spread, blur / spread) for spread in self.centrings[f].spreads]

    def decay(self, grown: tuple[Scale, ...]) -> float:
        """A group costs one power if its counts bound its effect on both sides."""
        data, counts = self.data, []
        for codes, scales in zip(data.linear.codes, self.scales, strict=True):
            if any(scale in grown for scale in scales):
                counts.append(
                    self.counted.interior(sum_by(codes, data.y), sum_by(codes, data.size)).sum()
                )
        return float(max(counts) - sum(prior.kind == "flat" for prior in self.coefficients.priors))

    @cached_property
    def grouped(self) -> Grouped:
        data, block = self.data, self.coefficients
        effect = data.linear.z[0][0], data.linear.codes[0], len(data.factors[0])
        return Grouped.of(block.x, block.offset, data.y, data.size, *effect, self.counted.bounded)

    @cached_property
    def kinds(self) -> tuple[Ints, Ints] | None:
        return self.grouped.kinds()

    @cached_property
    def distinct_groups(self) -> tuple[Grouped, Floats]:
        """And how many groups each stands for."""
        if self.kinds is None:
            return self.grouped, np.ones(len(self.grouped))
        return self.grouped.take(self.kinds[0]), np.bincount(self.kinds[1]).astype(float)

    @cached_property
    def interpolated(self) -> tuple[Grouped, Floats] | None:
        return (
            None
            if self.kinds is None
            else self.distinct_groups[0].interpolated(self.distinct_groups[1])
        )

    @property
    def summed(self) -> tuple[Grouped, Floats]:
        """The finer rule interpolates nothing, so it checks that too."""
        return (self.fineness == 1 and self.interpolated) or self.distinct_groups

    @cached_property
    def patterns(self) -> tuple[Floats, Floats, Floats]:
        """Without effects, only x, the offset and the total size of each distinct row matter."""
        block = self.coefficients
        example, kind = distinct([*block.x, block.offset])
        return block.x[:, example], block.offset[example], sum_by(kind, self.data.size)

    @cached_property
    def sufficient(self) -> tuple[Floats, float]:
        """The part of the log likelihood that is linear in gamma, and its constant."""
        block, y = self.coefficients, self.data.y
        return np.einsum("pr,r->p", block.x, y), self.data.log_constant + np.einsum(
            "r,r->", block.offset, y
        )

    def _precisions(self, theta: Floats) -> tuple[Floats, Floats, Floats]:
        """gamma; each node's precisions (K, L); and their log weights, with the normal's constant."""
        gamma, (root,), _ = self.unpack(theta)
        variance = np.maximum(root[:, 0], _LEAST_SD) ** 2
        scales: Floats = np.ones(1)
        log_weights: Floats = np.zeros(1)
        if df := self.request.effects_df:
            farthest = (8 + np.ptp(self.coefficients.offset)) / self.centrings[0].spreads[0]
            scales, log_weights = student_scales(df, farthest**2 / variance.min(), self.fineness)
        precisions = scales / variance
        return gamma, precisions, log_weights + 0.5 * np.log(precisions / (2 * np.pi))

    def _marginals(self, theta: Floats, groups: Grouped) -> Floats:
        """(K, L, J), weighted: the terms of each group's marginal likelihood."""
        gamma, precisions, log_weights = self._precisions(theta)
        out = np.empty((*precisions.shape, len(groups)))
        inner.log_integrals(groups.at(gamma, self.fineness), precisions, out)
        out += log_weights[..., None]
        return out

    def log_likelihood(self, theta: Floats) -> Floats:
        gamma = self.unpack(theta)[0]

        def fixed(task: tuple[slice, slice]) -> Floats:
            x, offset, size = (array[..., task[1]] for array in self.patterns)
            eta = gamma[task[0]] @ x + offset
            means = (
                np.maximum(eta, 0) + np.log1p(np.exp(-np.abs(eta)))
                if self.counted.bounded
                else np.exp(eta)
            )
            return np.asarray(-np.einsum("kr,r->k", means, size))

        def collapsed(task: tuple[slice, slice]) -> Floats:
            groups, repeats = self.summed
            terms = self._marginals(theta[task[0]], groups.take(task[1]))
            each_group = inner_weights(terms)[1] if self.request.effects_df else terms[:, 0]
            return np.asarray(np.einsum("kj,j->k", each_group, repeats[task[1]]))

        count = len(self.patterns[1] if self.pinned else self.summed[0])
        parts = chunks(count, CHUNK / 4)
        nodes = chunks(len(theta), min(self.batch, 2e-3 * len(parts) / self.cost))
        tasks = [(some, part) for some in nodes for part in parts]
        total = gamma @ self.sufficient[0] + self.sufficient[1]
        if (
            not self.pinned and self.summed is self.interpolated
        ):  # made-up groups have their own events
            groups, repeats = self.summed
            total += (gamma @ groups.x[:, 0] + groups.offset[0]) * (
                groups.pull @ repeats - self.data.y.sum()
            )
        for (some, _), value in zip(
            tasks, each(fixed if self.pinned else collapsed, tasks), strict=True
        ):
            total[some] += value
        return np.asarray(total)

    def group_marginals(self, theta: Floats, groups: Ints) -> Floats:
        data, block, codes = self.data, self.coefficients, self.data.linear.codes[0]
        slopes = np.array([sum_by(codes, column * data.y)[groups] for column in block.x]).reshape(
            -1, len(groups)
        )
        linear = (
            self.unpack(theta)[0] @ slopes
            + sum_by(codes, data.constants + block.offset * data.y)[groups]
        )
        return np.asarray(
            inner_weights(self._marginals(theta, self.grouped.take(groups)))[1] + linear
        )

    def joint_parts(self) -> JointParts:
        twin = type(self)(self.request, self.data, self.coefficients.defaults)
        assert isinstance(twin, Family)
        return JointParts(twin, twin.coefficients, twin.effect_blocks(), self.counted.link)

    def link(self, ask: Ask) -> Link:
        return self.counted.link if ask.quantity == "response" else IDENTITY

    def shift(self, gamma: Floats, ask: Ask) -> Floats:
        return self.coefficients.predict(gamma, ask.linear.x) + ask.linear.offset

    def given(self, theta: Floats) -> Given:
        return partial(self._answer, theta)

    def _answer(self, theta: Floats, asks: Sequence[Ask]) -> list[Answer]:
        if self.pinned:
            return [
                Answer(Exact(self.shift(self.unpack(theta)[0], ask), self.link(ask)))
                for ask in asks
            ]
        gamma, precisions, log_weights = self._precisions(theta)
        answers = []
        for ask in asks:
            groups = self.grouped.take(ask.linear.codes[0])
            rows, shift = groups.at(gamma, self.fineness), self.shift(gamma, ask)
            effect = Effect.of(rows, precisions, shift, ask.linear.z[0][0], self.link(ask))
            shrinkage = np.minimum(effect.known[inner.VARIANCE] * precisions[..., None], 1)
            bounds = self.unseen_bounds(ask, np.diff(groups.starts) == 0)
            if self.request.effects_df:
                weights = inner_weights(effect.known[inner.LOG_MASS] + log_weights[..., None])[0]
                answers.append(
                    Answer(Mixed(effect, weights), (weights * shrinkage).sum(axis=1), bounds)
                )
            else:
                answers.append(Answer(effect, shrinkage[:, 0], bounds))
        return answers

    def unseen_bounds(self, ask: Ask, unseen: Bools) -> Floats:
        """A new group's rate has the mean exp(sd^2 / 2), which few priors on the SD can tame."""
        if self.link(ask).name != "log":
            return self.tail_bounds(unseen & (self.link(ask) is IDENTITY))
        bound = math.inf
        for prior in (scale.prior for scales in self.scales for scale in scales):
            if prior.known is None and math.isinf(prior.support[1]):
                # More groups only add a power to the SD's tail, and the exponential outruns any.
                bound = min(bound, 1 / prior.arguments[0] if prior.kind == "half_normal" else 0)
        return np.where(unseen, 0 if self.request.effects_df else bound, np.inf)

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        gamma = self.unpack(theta)[0]
        values = [self.shift(gamma, ask) for ask in asks]
        if not self.pinned:
            named = np.unique(np.concatenate([ask.linear.codes[0] for ask in asks]))
            groups, precisions = self.grouped.take(named), self._precisions(theta)[1][..., None]
            if self.request.effects_df:
                chosen = choose(inner_weights(self._marginals(theta, groups))[0], rng)
                precisions = np.take_along_axis(precisions, chosen, axis=1)
            u = np.empty((len(theta), len(named)))
            inner.sample(
                groups.at(gamma, self.fineness), precisions[:, 0] + np.zeros_like(u), rng, u
            )
            for value, linear in zip(values, (ask.linear for ask in asks), strict=True):
                value += u[:, np.searchsorted(named, linear.codes[0])] * linear.z[0]
        return [self.link(ask).value(value) for ask, value in zip(asks, values, strict=True)]

    def alike(self, term: Term) -> tuple[Ints, Ints] | None:
        return self.data.same_covariates(term.factor) if self.pinned else self.kinds

    def traits(self, term: Term) -> list[Floats]:
        if self.pinned:
            return super().traits(term)
        return [self.grouped.weight, self.grouped.guess, np.diff(self.grouped.starts).astype(float)]

"""Logistic and Poisson regressions with one varying term, which an inner rule integrates out."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from partialpool.data.labels import distinct
from partialpool.engines.base import Answer, Ask, Given
from partialpool.engines.glmm_engine import Maker
from partialpool.engines.one_effect import inner
from partialpool.engines.one_effect.grouped import Effect, Grouped
from partialpool.engines.uncollapsed import Uncollapsed
from partialpool.model.effects import named_groups
from partialpool.model.glmm import Glmm
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Floats, Ints, normalised, run_starts, sum_by
from partialpool.numerics.distributions import Exact
from partialpool.numerics.inner_scales import Mixed, choose, student_scales
from partialpool.numerics.work import CHUNK, chunks, each

_LEAST_SD = 1e-12


class OneEffect(Uncollapsed):
    obstacle = ""

    def __init__(self, model: Glmm, make: Maker) -> None:
        super().__init__(model, make)
        if self.pinned:
            self.cost = 2e-7 + 8e-9 * len(self.patterns[1])
        else:
            groups, df = self.distinct_groups[0], self.request.effects_df
            self.cost = (2e-7 * len(groups) + 1e-8 * len(groups.size)) * (20 if df else 1)
            self.batch, self.inner_nodes = (64, 16) if df else (1024, 1)

    def fitted(self, theta: Floats, without: int | None = None) -> tuple[Floats, float]:
        (gamma, roots, _), block = self.unpack(theta), self.coefficients
        eta = np.einsum("p,pr->r", gamma[0], block.x) + block.offset
        if self.pinned or without is not None:
            return eta, block.width
        found, precision = (
            np.empty((2, len(self.grouped))),
            max(float(roots[0][0, 0, 0]), _LEAST_SD) ** -2,
        )
        inner.modes(self.grouped.at(gamma, 1.0), precision, found)
        eta += found[0, self.data.linear.codes[0]] * self.data.linear.z[0][0]
        return eta, block.width + float((1 - precision / found[1]).sum())

    @cached_property
    def grouped(self) -> Grouped:
        data, block = self.data, self.coefficients
        effect = data.linear.z[0][0], data.linear.codes[0], len(data.factors[0])
        return Grouped.of(
            block.x, block.offset, data.y, data.size, *effect, self.likelihood.bounded
        )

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
            return np.asarray(self.likelihood.log_density(np.zeros(1), size, eta).sum(axis=1))

        def collapsed(task: tuple[slice, slice]) -> Floats:
            groups, repeats = self.distinct_groups
            terms = self._marginals(theta[task[0]], groups.take(task[1]))
            each_group = normalised(terms, axis=1)[1] if self.request.effects_df else terms[:, 0]
            return np.asarray(np.einsum("kj,j->k", each_group, repeats[task[1]]))

        count = len(self.patterns[1] if self.pinned else self.distinct_groups[0])
        parts = chunks(count, CHUNK / 4)
        nodes = chunks(len(theta), min(self.batch, 2e-3 * len(parts) / self.cost))
        tasks = [(some, part) for some in nodes for part in parts]
        total = gamma @ self.sufficient[0] + self.sufficient[1]
        for (some, _), value in zip(
            tasks, each(fixed if self.pinned else collapsed, tasks), strict=True
        ):
            total[some] += value
        return np.asarray(total)

    def group_marginals(self, theta: Floats, groups: Ints) -> Floats:
        data, block, codes = self.data, self.coefficients, self.data.linear.codes[0]
        statistics = np.array(
            [sum_by(codes, column * data.y)[groups] for column in block.x]
        ).reshape(-1, len(groups))
        linear = (
            self.unpack(theta)[0] @ statistics
            + sum_by(codes, data.constants + block.offset * data.y)[groups]
        )
        return np.asarray(
            normalised(self._marginals(theta, self.grouped.take(groups)), axis=1)[1] + linear
        )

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
                weights = normalised(effect.known[inner.LOG_MASS] + log_weights[..., None], axis=1)[
                    0
                ]
                answers.append(
                    Answer(Mixed(effect, weights), (weights * shrinkage).sum(axis=1), bounds)
                )
            else:
                answers.append(Answer(effect, shrinkage[:, 0], bounds))
        return answers

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        gamma = self.unpack(theta)[0]
        values = [self.shift(gamma, ask) for ask in asks]
        if not self.pinned:
            named = named_groups(ask.linear for ask in asks)
            groups, precisions = self.grouped.take(named), self._precisions(theta)[1][..., None]
            starts = run_starts(theta)
            if self.request.effects_df:
                chosen = choose(normalised(self._marginals(theta, groups), axis=1)[0], rng)
                precisions = np.take_along_axis(precisions, chosen, axis=1)
                starts = np.arange(len(theta) + 1)
            u, own = np.empty((len(theta), len(named))), starts[:-1]
            rows = groups.at(gamma[own], self.fineness)
            inner.sample(rows, precisions[own, 0] + np.zeros(len(named)), starts, rng, u)
            for value, linear in zip(values, (ask.linear for ask in asks), strict=True):
                value += u[:, np.searchsorted(named, linear.codes[0])] * linear.z[0]
        return [self.link(ask).value(value) for ask, value in zip(asks, values, strict=True)]

    def alike(self, term: GroupValue) -> tuple[Ints, Ints] | None:
        return super().alike(term) if self.pinned else self.kinds

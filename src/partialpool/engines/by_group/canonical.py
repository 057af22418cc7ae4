"""The rule for one effect in a logistic or Poisson regression, where a group's counts enter through their sum.

A Student-t effect is a mixture of normal ones, so it takes that rule at each of L precisions.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from partialpool.data.labels import rank_integers
from partialpool.data.reduced import Linear
from partialpool.engines.base import Answer, Etas
from partialpool.engines.by_group import concave
from partialpool.engines.by_group.counts import Effect, Grouped
from partialpool.engines.by_group.rule import Drawn, Population, Rule
from partialpool.engines.effort import Effort
from partialpool.model.glmm import Glmm
from partialpool.model.mean import Mean
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats, Ints, normalised, run_starts, sum_by
from partialpool.numerics.inner_scales import Mixed, choose, student_scales
from partialpool.numerics.work import CHUNK, chunks, each

_LEAST_SD = 1e-12
_FARTHEST = 8.0  # on the link's scale: the widest outlier that a Student-t's precisions must reach


class CanonicalRule(Rule):
    model: Glmm

    def __init__(self, model: Glmm, mean: Mean) -> None:
        super().__init__(model, mean)
        data = self.data
        self.df = model.request.effects_df
        self.grouped = Grouped.of(
            x=model.coefficients.x,
            offset=model.coefficients.offset,
            y=data.y,
            size=data.size,
            z=data.linear.z[0][0],
            codes=data.linear.codes[0],
            groups=len(data.factors[0]),
            logistic=model.likelihood.bounded,
        )
        self._kinds = self.grouped.kinds()
        self.distinct = self.grouped
        self.repeats = np.ones(len(self.grouped))
        if self._kinds:
            self.distinct = self.grouped.take(self._kinds[0])
            self.repeats = np.bincount(self._kinds[1]).astype(float)
        node = 2e-7 * len(self.distinct) + 1e-8 * len(self.distinct.size)
        if self.df:
            self.effort = Effort(20 * node, batch=64, inner_nodes=16)
        else:
            self.effort = Effort(node, batch=1024)

    def kinds(self) -> tuple[Ints, Ints] | None:
        return self._kinds

    @cached_property
    def _sufficient(self) -> Floats:
        """(p + 1, J): each group's counts times its columns and offset, which the inner integral leaves out."""
        block = self.model.coefficients
        (codes,) = self.data.linear.codes
        return np.array(
            [sum_by(codes, column * self.data.y) for column in (*block.x, block.offset)]
        )

    @cached_property
    def _sufficient_of_all(self) -> Floats:
        return np.asarray(self._sufficient.sum(axis=1))

    def _precisions(self, population: Population) -> tuple[Floats, Floats]:
        """(K, L): each node's precisions, and their log weights with the normal's constant."""
        variance = np.maximum(population.root[:, 0], _LEAST_SD) ** 2
        scales: Floats = np.ones(1)
        log_weights: Floats = np.zeros(1)
        if self.df:
            spread = self.model.terms.groups[0].centring.spreads[0]
            farthest = (_FARTHEST + np.ptp(self.model.coefficients.offset)) / spread
            scales, log_weights = student_scales(
                self.df, farthest**2 / variance.min(), self.fineness
            )
        precisions = scales / variance
        return precisions, log_weights + 0.5 * np.log(precisions / (2 * np.pi))

    def _log_terms(self, population: Population, groups: Grouped) -> Floats:
        """(K, L, J): each group's weighted integral at each precision."""
        precisions, log_weights = self._precisions(population)
        rows = groups.at(population.gamma, self.fineness)
        terms = np.empty((*precisions.shape, len(rows.events)))
        concave.log_integrals(rows, precisions, concave.Workspace.of(rows), terms)
        terms += log_weights[..., None]
        return terms

    def _log_integrals(self, population: Population, groups: Grouped) -> Floats:
        terms = self._log_terms(population, groups)
        return np.asarray(normalised(terms, axis=1)[1] if self.df else terms[:, 0])

    def log_marginals(self, population: Population, groups: Ints) -> Floats:
        linear = population.gamma @ self._sufficient[:-1, groups] + self._sufficient[-1, groups]
        return np.asarray(self._log_integrals(population, self.grouped.take(groups)) + linear)

    def log_likelihood(self, population: Population) -> Floats:
        def of_task(task: tuple[slice, slice]) -> Floats:
            nodes, groups = task
            logs = self._log_integrals(population.take(nodes), self.distinct.take(groups))
            return np.asarray(np.einsum("kj,j->k", logs, self.repeats[groups]))

        parts = chunks(len(self.distinct), CHUNK / 4)
        batches = chunks(
            population.nodes, min(self.effort.batch, 2e-3 * len(parts) / self.effort.node)
        )
        tasks = [(nodes, groups) for nodes in batches for groups in parts]
        total = population.gamma @ self._sufficient_of_all[:-1] + self._sufficient_of_all[-1]
        for (nodes, _), value in zip(tasks, each(of_task, tasks), strict=True):
            total[nodes] += value
        return np.asarray(total)

    def answers(self, population: Population, asks: Sequence[Ask]) -> list[Answer]:
        precisions, log_weights = self._precisions(population)
        answers = []
        for ask in asks:
            rows = self.grouped.take(ask.linear.codes[0]).at(population.gamma, self.fineness)
            loadings = ask.linear.z[0][0]
            effect = Effect.of(
                rows, precisions, self.fixed(population, ask), loadings, self.model.link(ask)
            )
            shrinkage = np.minimum(effect.summaries.variance * precisions[..., None], 1)
            bounds = self.model.moment_bounds(
                replace(ask, linear=_without_rows_as_new(ask.linear, rows))
            )
            if not self.df:
                answers.append(Answer(effect, shrinkage[:, 0], bounds))
                continue
            log_masses = effect.summaries.log_mass + log_weights[..., None]
            weights = normalised(log_masses, axis=1)[0]
            answers.append(
                Answer(Mixed(effect, weights), (weights * shrinkage).sum(axis=1), bounds)
            )
        return answers

    def etas(self, population: Population, rows: Linear) -> Etas:
        """Each group's effect is found once, since that takes all the group's rows."""
        groups, places = rank_integers(rows.codes[0])
        alone = Linear(
            np.zeros((len(rows.x), len(groups))), (np.ones((1, len(groups))),), (groups,)
        )
        effect = self.answers(population, [Ask(alone)])[0].conditional
        parts = effect.parts if isinstance(effect, Mixed) else effect
        mean, variance, third = (values[:, places] for values in parts.cumulants()[:3])
        fixed = np.repeat(self.fixed(population, Ask(rows)), len(mean) // population.nodes, axis=0)
        z = rows.z[0][0]
        etas = fixed + z * mean, z**2 * variance, z**3 * third
        return Etas(*etas, effect.weights[..., places] if isinstance(effect, Mixed) else None)

    def draw(self, population: Population, groups: Ints, rng: np.random.Generator) -> Drawn:
        grouped = self.grouped.take(groups)
        precisions = self._precisions(population)[0][..., None]
        starts = run_starts(np.hstack([population.gamma, population.theta]))
        if self.df:
            chosen = choose(normalised(self._log_terms(population, grouped), axis=1)[0], rng)
            precisions = np.take_along_axis(precisions, chosen, axis=1)
            starts = np.arange(population.nodes + 1)
        distinct = starts[:-1]
        rows = grouped.at(population.gamma[distinct], self.fineness)
        by_group = precisions[distinct, 0] + np.zeros(len(groups))
        effects = np.empty((starts[-1], len(rows.events)))
        concave.sample(rows, by_group, starts, rng, concave.Workspace.of(rows), effects)
        return Drawn(effects[None])

    def centres(self, population: Population) -> tuple[Floats, float]:
        precision = max(float(population.root[0, 0, 0]), _LEAST_SD) ** -2
        rows = self.grouped.at(population.gamma, 1.0)
        modes, curvatures = np.empty((2, len(rows.events)))
        concave.find_modes(rows, precision, modes, curvatures)
        return modes, float((1 - precision / curvatures).sum())


def _without_rows_as_new(sums: Linear, rows: concave.GroupedRows) -> Linear:
    """A group that has no trials or exposure is as good as a new one."""
    return replace(sums, codes=(np.where(np.diff(rows.starts) > 0, sums.codes[0], -1),))

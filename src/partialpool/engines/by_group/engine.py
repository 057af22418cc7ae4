"""The engine by group. All that differs between its models is the inner rule."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from partialpool.data.reduced import Linear
from partialpool.engines.base import Around, Etas, Fitted, Given, Tuning
from partialpool.engines.by_group.no_effects import NoEffectsRule
from partialpool.engines.by_group.rule import Population, Rule
from partialpool.engines.uncollapsed import Uncollapsed
from partialpool.model.base import Model
from partialpool.model.values import Ask, GroupValue
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.spec.options import PLUG_INS

# The inner rule may use only this share of the finest tolerance, which leaves the rest to the outer one.
_INNER_SHARE = 0.05
# The inner rule is judged this many SDs from the mode, because a large SD is its hardest case.
_REACH = 2.0


class ByGroup(Uncollapsed):
    def __init__(self, model: Model, rule: Rule) -> None:
        super().__init__(model, rule.mean.coefficients)
        if model.request.method in PLUG_INS:
            # A search for the maximum never judges the rule, so it takes a finer one to be safe.
            rule = rule.finer() or rule
        self.use(rule)

    def use(self, rule: Rule) -> None:
        self.rule = rule
        self.effort = rule.effort

    def population(self, theta: Floats) -> Population:
        terms = self.model.terms
        of_model = self.of_model(theta)
        root: Floats = np.zeros((len(theta), 0, 0))
        if terms.groups:
            root = terms.groups[0].root(terms.values(terms.groups[0], of_model))
        return Population(self.gamma(theta), of_model, root)

    def log_likelihood(self, theta: Floats) -> Floats:
        return self.rule.log_likelihood(self.population(theta)) + self.data.log_constant

    def group_marginals(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        rule = self.rule
        if factor >= rule.factors:  # Only a model without effects has more factors than its rule.
            rule = NoEffectsRule(self.model, rule.mean, factor)
        codes = groups * rule.factors + factor % rule.factors
        marginals = rule.log_marginals(self.population(theta), codes)
        return marginals + self.data.group_constants(factor, groups)

    def tune(self, around: Around) -> Tuning:
        """The outer rule can't see the inner one's bias, so that is refined until a finer one changes little."""
        sds = np.linalg.norm(around.root, axis=1)
        sds = np.where(self.space.axes == "linear", sds, around.sds)
        points = around.mode + np.outer([-_REACH, 0, _REACH] if len(sds) else [0], sds)
        theta = self.space.values(points)
        error = 0.0
        while rule := self.rule.finer():
            finer = copy.copy(self)
            finer.use(rule)
            change = finer.log_likelihood(theta) - self.log_likelihood(theta)
            error = 2 * change.std() / _REACH + max(around.differences(finer, points), default=0)
            if error <= _INNER_SHARE * self.request.tolerance.finest or not rule.finer():
                break
            self.use(rule)
        return Tuning(float(error), self.log_likelihood)

    def given(self, theta: Floats) -> Given:
        return partial(self.rule.answers, self.population(theta))

    def roughly_given(self, theta: Floats) -> Given:
        return partial(self.rule.rough_answers, self.population(theta))

    def etas(self, theta: Floats) -> Callable[[Linear], Etas]:
        return partial(self.rule.etas, self.population(theta))

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        population = self.population(theta)
        has_no_groups = self.model.pinned and not self.data.factors
        groups = np.zeros(0, np.int64) if has_no_groups else self.rule.named_groups(asks)
        effects, sigmas = self.rule.draw(population, groups, rng)

        def eta_of(ask: Ask, nodes: slice) -> Floats:
            of_rows = None
            if effects is not None:
                by_factor = np.searchsorted(groups, self.rule.codes(ask.linear))
                of_rows = np.vstack([effects[:, nodes, places, None] for places in by_factor])
            return self.rule.mean.at(ask.linear, population.gamma[nodes], of_rows)[0][..., 0]

        def value(ask: Ask) -> Floats:
            if ask.quantity == "sigma" and sigmas is not None:
                return sigmas[:, np.searchsorted(groups, ask.linear.codes[0])]
            batches = chunks(len(theta), 4 * CHUNK / len(ask.linear))
            eta = np.vstack(each(partial(eta_of, ask), batches))
            return self.model.link(ask).value(self.model.from_eta(ask, population.theta, eta))

        return list(map(value, asks))

    def alike(self, value: GroupValue) -> tuple[Ints, Ints] | None:
        return super().alike(value) or self.rule.kinds()

    def fitted(self, theta: Floats, without: int | None = None) -> Fitted | None:
        if self.data.merging == "squares" or self.request.formula.curve:
            return None
        population = self.population(theta)
        rows = replace(self.data.linear, offset=self.data.offset)
        eta = self.rule.fixed(population, Ask(rows))[0]
        coefficients = len(self.coefficients.axes)
        kept = [f for f in range(self.rule.factors) if f != without]
        if not kept or not (centres := self.rule.centres(population)):
            return Fitted(eta, coefficients)
        effects, informed = centres
        of_rows = effects[self.rule.codes(rows)] * np.vstack(rows.z)
        return Fitted(eta + of_rows[kept].sum(axis=0), coefficients + informed)

"""The engine by group for a nonlinear mean. A linearised model finds its start and guides the outer rule."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from partialpool.engines.base import SIMULATION_SHARE, Answer, Around, Given, Tuning
from partialpool.engines.by_group.curves import CurveRule, with_shrinkage
from partialpool.engines.by_group.engine import ByGroup
from partialpool.engines.by_group.linearised import Linearised
from partialpool.engines.by_group.no_effects import NoEffectsRule
from partialpool.engines.by_group.rule import Population
from partialpool.engines.unpooled.curves import CurvesUnpooled
from partialpool.errors import InputError, quoted
from partialpool.integrate.modes import climb
from partialpool.integrate.target import finite
from partialpool.model.curve import CurveModel
from partialpool.model.values import Ask
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats
from partialpool.numerics.distributions import Exact, Normal
from partialpool.spec.syntax import show

_RELINEARISATIONS = 6
_POINTS_TO_LINEARISE = 32
_NO_NOISE = 1e-7  # of the first guess of sigma; less than this is only rounding


class Nonlinear(ByGroup):
    model: CurveModel

    def __init__(self, model: CurveModel) -> None:
        super().__init__(model, NoEffectsRule(model, model.mean))
        self._start = np.append(model.pooled.start, model.space.start())
        self.centre = self.space.values(self._start[None])
        if not model.pinned:
            self.use(CurveRule.best(model, self.population(self.centre)))
            # With very many groups the posterior is nearly normal, and a guide costs more than it saves.
            if len(self.data.factors[0]) < costs.MANY_GROUPS:
                self.approximation = self._linearised_log_likelihood

    def _linearised_at(self, theta: Floats) -> Linearised:
        assert isinstance(self.rule, CurveRule)
        population = self.population(theta)
        groups = np.arange(len(self.data.factors[0]))
        points = self.rule.points(
            population, groups, _POINTS_TO_LINEARISE, 1.0, np.random.default_rng(0)
        )
        return Linearised(self.model, population, *points)

    @cached_property
    def linearised(self) -> Linearised:
        return self._linearised_at(self.centre)

    def _linearised_log_likelihood(self, theta: Floats) -> Floats:
        return self.linearised.log_likelihood(self.population(theta))

    def starts(self) -> Floats:
        """Climbs the linearised model, and linearises anew there, for as long as that helps."""
        if not isinstance(self.rule, CurveRule) or not len(point := self._start):
            return self._start[None]

        def log_posterior(linearised: Linearised | None, points: Floats) -> Floats:
            theta, log_prior = self.space.decode(points)
            if linearised:
                return linearised.log_likelihood(self.population(theta)) + log_prior
            return self.log_likelihood(theta) + log_prior

        exact = partial(finite, partial(log_posterior, None))
        best = exact(point[None])[0]
        for _ in range(_RELINEARISATIONS):
            self.rule.linearised = self._linearised_at(self.space.values(point[None]))
            rough = partial(finite, partial(log_posterior, self.rule.linearised))
            if not (mode := climb(rough, point, self.space.axes != "linear", gain=1)):
                break
            # The true density judges the whole step and half of it.
            tried = point + np.outer([1, 0.5], mode.point - point)
            values = exact(tried)
            gain = values.max() - best
            if gain > 0:
                point = tried[values.argmax()]
                best = values.max()
            if not gain > len(point):
                break
        return point[None]

    def tune(self, around: Around) -> Tuning:
        """Weighted points are too noisy to compare, so the rule is judged by the likelihood alone."""
        theta = self.space.values(around.along_axes)
        self.centre = theta[:1]
        if not isinstance(self.rule, CurveRule):
            return Tuning(0.0, self.log_likelihood)
        noise = self.model.own.noise
        if noise and self.space.of(noise, theta)[0, 0] < _NO_NOISE * noise.guess:
            name = quoted(show(self.request.formula.response))
            raise InputError(
                f"The groups' curves fit {name} exactly: no noise is left to learn from."
            )
        population = self.population(theta)
        self.linearised = self._linearised_at(self.centre)
        rule = CurveRule.best(self.model, population.take(slice(1)))
        rule.linearised = self.linearised
        values = rule.log_likelihood(population)
        tolerance = self.request.tolerance
        error = 0.0
        while finer := rule.finer():
            # A finer rule moves the posterior by how far its change varies within one SD of the mode.
            finer_values = finer.log_likelihood(population)
            change = np.nan_to_num(finer_values - values)
            error = float(np.abs(change[1:] - change[0]).max(initial=0))
            is_slow = finer.effort.node > costs.UNSAMPLED and not tolerance.stated
            aim = tolerance.limit if is_slow else tolerance.usual / 2
            if error <= SIMULATION_SHARE * aim or not finer.finer():
                break
            rule = finer
            values = finer_values
        self.use(rule)
        return Tuning(error, self.log_likelihood)

    def given(self, theta: Floats) -> Given:
        return partial(self._answers, self.population(theta), roughly=False)

    def roughly_given(self, theta: Floats) -> Given:
        return partial(self._answers, self.population(theta), roughly=True)

    def _answers(
        self, population: Population, asks: Sequence[Ask], *, roughly: bool
    ) -> list[Answer]:
        if self.model.pinned or not any(ask.linear.z[0].any() for ask in asks):
            return [self._without_effects(population, ask) for ask in asks]
        if roughly:
            return [self._rough_answer(population, ask) for ask in asks]
        return self.rule.answers(population, asks)

    def _rough_answer(self, population: Population, ask: Ask) -> Answer:
        eta, variance = self.linearised.moments(population, ask.linear)
        if ask.quantity == "observation":
            own = self.model.own_at(population.theta, ask.linear)
            variance = variance + self.likelihood.width(np.asarray(ask.linear.size), *own) ** 2
        return with_shrinkage(self.model, ask, population, Normal(eta, variance))

    def _without_effects(self, population: Population, ask: Ask) -> Answer:
        model = self.model
        eta = self.rule.fixed(population, ask)
        if ask.quantity != "observation":
            return Answer(Exact(model.from_eta(ask, population.theta, eta), model.link(ask)))
        error = self.likelihood.width(
            np.asarray(ask.linear.size), *model.own_at(population.theta, ask.linear)
        )
        return Answer(Normal(eta, error**2 + 0 * eta, self.likelihood.link))

    @cached_property
    def unpooled(self) -> CurvesUnpooled:
        population = self.population(self.centre)
        (term,) = self.model.terms.groups
        sds = np.array([scale.guess for scale in term.scales])
        start: Floats = np.zeros((len(sds), term.count))
        if not self.model.pinned:
            start = self.linearised.effects
            sds = np.maximum(np.linalg.norm(population.root[0], axis=1), sds / 10)
        return CurvesUnpooled(
            self.model, population.gamma, self.model.own_values(population.theta), sds, start
        )

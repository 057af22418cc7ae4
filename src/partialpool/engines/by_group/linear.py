"""The rules for a linear mean with at most one effect in each group, and which of them a model takes."""

from collections.abc import Callable, Sequence

import numpy as np

from partialpool.data.labels import rank_integers
from partialpool.engines.base import Answer
from partialpool.engines.by_group.canonical import CanonicalRule
from partialpool.engines.by_group.grid import Grid, search
from partialpool.engines.by_group.nested import NestedRule
from partialpool.engines.by_group.no_effects import NoEffectsRule
from partialpool.engines.by_group.panel import Panel, SortedRows, in_order
from partialpool.engines.by_group.rule import Drawn, Population, Rule
from partialpool.engines.effort import Effort
from partialpool.model.glmm import Glmm
from partialpool.model.mean import LinearMean, Mean
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.links import IDENTITY, LOG
from partialpool.numerics.masses import places_of_scores
from partialpool.numerics.skewed import SCORES, Skewed, mapped

# A grid's points depend on its use: few find the mass, more integrate it, and many give its quantiles.
_TO_SEARCH = 12
_TO_SUM = 24
_FOR_QUANTILES = 128
_REACH = 7.0  # The first grid spans this many SDs of the population to either side.


def linear_rule(model: Glmm) -> Rule:
    if model.nested_intercepts:
        return NestedRule(model)
    mean = LinearMean(model.coefficients, model.terms.groups)
    if model.pinned:
        return NoEffectsRule(model, mean)
    return CanonicalRule(model, mean) if model.canonical else OneEffectRule(model, mean)


class OneEffectRule(Rule):
    """For any family, on a grid. It is exact but slow, so it takes only what the latent engine misses."""

    def __init__(self, model: Glmm, mean: Mean) -> None:
        super().__init__(model, mean)
        self.rows = SortedRows(model, mean)
        node_cost = 1e-6 + 2e-8 * (2 * _TO_SEARCH + _TO_SUM) * len(self.data.y)
        self.effort = Effort(node_cost, costly_values=True)

    def _on_grids(
        self, population: Population, groups: Ints, points: int, summarise: Callable[[Grid], Floats]
    ) -> Floats:
        """(..., K, M), from a grid of so many points across each effect's mass."""

        def of_panel(panel: Panel) -> Floats:
            ends = np.array([[[-_REACH], [_REACH]]]) + np.zeros(panel.units)
            grids = search(panel, ends, _TO_SEARCH)
            return in_order((units, summarise(grid.across_mass(points))) for units, grid in grids)

        return self.rows.over_panels(population, groups, of_panel, points)

    def log_marginals(self, population: Population, groups: Ints) -> Floats:
        return self._on_grids(population, groups, round(_TO_SUM * self.fineness), Grid.log_integral)

    def _knots(self, population: Population, groups: Ints) -> Floats:
        """(K, M, SCORES): quantiles of the standard effects."""
        distinct_groups, places = rank_integers(np.maximum(groups, -1))
        return self._on_grids(population, distinct_groups, _FOR_QUANTILES, _quantiles).transpose(
            1, 2, 0
        )[:, places]

    @np.errstate(all="ignore")
    def answers(self, population: Population, asks: Sequence[Ask]) -> list[Answer]:
        answers = []
        for ask in asks:
            standard = self._knots(population, ask.linear.codes[0])
            link = self.model.link(ask)
            # The knots must rise, even in a sum that has no effect in it.
            scale = population.root[:, 0] * ask.linear.z[0][0] + 1e-12
            etas = np.sort(
                standard.transpose(2, 0, 1) * scale + self.fixed(population, ask), axis=0
            )
            knots = np.ascontiguousarray(
                self.model.from_eta(ask, population.theta, etas).transpose(1, 2, 0)
            )
            # A standard effect's prior variance is 1, so its posterior variance is the shrinkage.
            shrinkage = np.minimum(Skewed(standard, link).cumulants()[1], 1)
            bounds = self.model.moment_bounds(ask)
            answers.append(Answer(Skewed(knots, link), shrinkage, bounds, wild=link == LOG))
        return answers

    def draw(self, population: Population, groups: Ints, rng: np.random.Generator) -> Drawn:
        examples, kinds = population.distinct()
        knots = self._knots(population.take(examples), groups)[kinds].reshape(-1, len(SCORES))
        standard = mapped(knots, rng.standard_normal((1, len(knots)))).reshape(population.nodes, -1)
        return Drawn((population.root[:, 0] * standard)[None])

    def centres(self, population: Population) -> tuple[Floats, float]:
        knots = self._knots(population, np.arange(len(self.data.factors[0])))
        means, variances = Skewed(knots, IDENTITY).cumulants()[:2]
        return population.root[0, 0] * means[0], float((1 - variances).sum())


def _quantiles(grid: Grid) -> Floats:
    """(SCORES, U), of the standard effect."""
    masses = np.exp(grid.logs - grid.logs.max(axis=0)).T
    return np.asarray(grid.effects[0, 0] + places_of_scores(masses).T * grid.step)

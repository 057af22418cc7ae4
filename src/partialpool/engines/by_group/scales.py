"""Normal rows where each group has a scale of its own: its noise, or that of a Student-t effect.

Given that scale and the coefficients, a group's effects integrate out exactly; the scale is then
summed over inner nodes. Arrays are (K, L, M): nodes, inner nodes and groups.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from partialpool.engines.base import Answer
from partialpool.engines.by_group.group_scales import (
    GroupFits,
    InnerNodes,
    noise_nodes,
    student_nodes,
)
from partialpool.engines.by_group.rule import Drawn, Population, Rule
from partialpool.engines.effort import Effort
from partialpool.engines.gaussian.engine import GaussianEngine
from partialpool.engines.gaussian.state import with_response
from partialpool.engines.unpooled.normal import refuse_silent_groups
from partialpool.model.mean import LinearMean
from partialpool.model.normal import NormalModel
from partialpool.model.values import Ask
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Ints, normalised
from partialpool.numerics.distributions import Normal
from partialpool.numerics.inner_scales import Mixed, Tabulated
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.solvers.one_group import as_lanes, draw_effects

# The inner nodes' fineness depends on their use: a sum needs fewer than an interpolated density does.
_TO_SUM = 0.8
_TO_DRAW = 1.0
_TO_INTERPOLATE = 1.4
# A task takes this many pairs of a node and a group. With fewer, threads only queue for the GIL.
_PAIRS = CHUNK / 4
# An unknown sigma_spread may have no upper bound, so its prior counts for at least this many rows
# when deciding which moments of a group's sigma exist.
_LEAST_PRIOR_ROWS = 0.3


class ScaleRule(Rule):
    model: NormalModel

    def __init__(self, model: NormalModel, plain: GaussianEngine) -> None:
        """`plain` has normal effects and one noise. Its posterior at a guess sets the coefficients' axes."""
        refuse_silent_groups(model)
        super().__init__(model, LinearMean(plain.coefficient_block(), model.terms.groups))
        state = plain.guessed_state()
        self.centre = state.gamma
        self.axes = state.spread[..., 0].T
        self.projection = plain.marginal.prepared.projections[0]
        self.effort = Effort(1e-6 + 6e-7 * self.projection.r[0].size, batch=256, inner_nodes=16)

    @cached_property
    def _statistics(self) -> list[Floats]:
        """Each group's R, C, residual Gram matrix and rows; the last group is one without data."""
        projection = self.projection
        rows = self.data.factors[0].weight
        return [
            np.concatenate([a, 0 * a[..., :1]], axis=-1)
            for a in (projection.r, projection.c, projection.within, rows)
        ]

    def _spread(self, population: Population) -> Floats:
        """(K, 1): sigma_spread."""
        assert self.model.group_noise
        return self.model.space.of(self.model.group_noise.scales[0], population.theta)

    def _fits(
        self,
        population: Population,
        groups: Ints,
        base_fineness: float,
        *,
        in_one_row: bool = False,
    ) -> tuple[GroupFits, InnerNodes]:
        weights = with_response(self.centre + self.axes @ population.gamma.T)
        r, c, within, rows = (a.take(np.maximum(groups, -1), axis=-1) for a in self._statistics)
        fits = GroupFits.of(r, c, within, rows, weights, as_lanes(population.root))

        def laid_out(by_node: Floats) -> Floats:
            return np.repeat(by_node, len(groups))[None] if in_one_row else by_node

        if in_one_row:
            fits = fits.in_one_row()
        # The only own parameter is sigma. With known errors there is none, and the product is 1.
        variance = laid_out(
            self.model.own_values(population.theta).prod(axis=1, keepdims=True) ** 2
        )
        if df := self.model.request.effects_df:
            return fits, student_nodes(fits, variance, df, base_fineness * self.fineness)
        return fits, noise_nodes(
            fits, variance, laid_out(self._spread(population)), base_fineness * self.fineness
        )

    def log_marginals(self, population: Population, groups: Ints) -> Floats:
        fits, inner = self._fits(population, groups, _TO_SUM, in_one_row=True)
        return np.asarray(normalised(fits.log_terms(inner), axis=1)[1]).reshape(
            population.nodes, -1
        )

    def log_likelihood(self, population: Population) -> Floats:
        groups = np.arange(len(self.data.factors[0]))
        # Nodes with a similar last scale need a similar number of inner nodes, so they share a batch.
        order = np.argsort(population.theta[:, -1])
        group_chunks = chunks(len(groups), _PAIRS)
        batches = chunks(population.nodes, _PAIRS * len(group_chunks) / len(groups))
        tasks = [(order[batch], groups[chunk]) for batch in batches for chunk in group_chunks]
        sums = each(
            lambda task: self.log_marginals(population.take(task[0]), task[1]).sum(axis=1), tasks
        )
        total = np.zeros(population.nodes)
        for (nodes, _), of_task in zip(tasks, sums, strict=True):
            total[nodes] += of_task
        return total

    def answers(self, population: Population, asks: Sequence[Ask]) -> list[Answer]:
        return [
            (self._sigmas if ask.quantity == "sigma" else self._sums)(population, ask)
            for ask in asks
        ]

    def _sigmas(self, population: Population, ask: Ask) -> Answer:
        fits, inner = self._fits(population, ask.linear.codes[0], _TO_INTERPOLATE)
        weights = normalised(fits.log_terms(inner), axis=1)[0]
        shape = np.maximum(self._spread(population), 1e-100) ** -2
        spread = self.model.hyperparameters[-1]
        widest = spread.prior.support[1] if spread.prior and spread.free else spread.known
        # The precision 1 / sigma_j^2 has a gamma tail of shape k + rows / 2, so sigma_j has moments
        # below the order 2 k + rows, with k from the widest spread.
        bounds = fits.rows + max(_LEAST_PRIOR_ROWS * spread.free, 2 / max(widest or 0, 1e-100) ** 2)
        shrinkage = shape / (shape + fits.rows / 2)
        return Answer(Tabulated(np.log(inner.noise) / 2, weights), shrinkage, bounds)

    def _sums(self, population: Population, ask: Ask) -> Answer:
        rows = ask.linear
        fits, inner = self._fits(population, rows.codes[0], _TO_SUM)
        weights = normalised(fits.log_terms(inner), axis=1)[0]
        mean, variance, shrinkage = fits.effect(inner, self.mean.loadings(rows))
        mean += self.fixed(population, ask)[:, None]
        if ask.quantity == "observation":
            variance = variance + inner.noise / rows.size
        components = Normal(mean.reshape(-1, len(rows)), variance.reshape(-1, len(rows)))
        bounds = np.where(fits.rows == 0, self.model.request.effects_df or np.inf, np.inf)
        return Answer(Mixed(components, weights), (weights * shrinkage).sum(axis=1), bounds)

    def draw(self, population: Population, groups: Ints, rng: np.random.Generator) -> Drawn:
        effects = []
        variances = []
        for chunk in chunks(len(groups), 4 * CHUNK / population.nodes):
            fits, inner = self._fits(population, groups[chunk], _TO_DRAW)
            variance, kappa = inner.draw(normalised(fits.log_terms(inner), axis=1)[0], rng)
            r_transposed = fits.r.swapaxes(0, 1)
            gram = lanes.product(r_transposed, fits.r) / variance
            score = lanes.times(r_transposed, fits.residuals) / variance
            root = fits.root * np.sqrt(kappa)
            effects.append(draw_effects(gram, score, root, np.ones(population.nodes), rng))
            variances.append(np.broadcast_to(variance, score.shape[1:]))
        return Drawn(np.concatenate(effects, axis=2), np.sqrt(np.hstack(variances)))

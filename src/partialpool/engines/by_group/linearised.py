"""A nonlinear mean made linear about each group's posterior at one node, and its rows made normal there.

No estimate or interval comes from this cheap model (Lindstrom and Bates, 1990). It takes most of the
likelihood off the polynomial that stands in for it, it starts each group's search, and it judges nodes
and groups, where the true answers would be slow and a little noisy.
"""

import numpy as np

from partialpool.data.reduced import Linear
from partialpool.engines.by_group.panel import Panel
from partialpool.engines.by_group.rule import Population
from partialpool.model.curve import CurveModel
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.work import CHUNK, chunks
from partialpool.solvers.one_group import as_lanes, conditional_effect
from partialpool.solvers.tree.leaves import Leaves
from partialpool.solvers.tree.projection import project

_LEAST_NOISE = 0.5  # of sigma at the centre


class Linearised:
    def __init__(
        self, model: CurveModel, population: Population, effects: Floats, weights: Floats
    ) -> None:
        """From each group's points (q, 1, J, n) and their weights (1, J, n)."""
        self.model = model
        self.centre = population
        mean = model.mean
        rows = model.data.linear
        (codes,) = model.data.linear.codes

        def averaged(part: slice) -> Floats:
            values = mean.at(
                rows.take(part), population.gamma, effects[:, :, codes[part]], mean.all_slopes
            )
            return np.asarray((np.nan_to_num(values)[:, 0] * weights[0, codes[part]]).sum(axis=2))

        averages = np.hstack(
            [averaged(part) for part in chunks(len(rows), CHUNK / weights.shape[2])]
        )
        self.eta = averages[0]
        slopes = averages[1:]
        self.effects = (effects[:, 0] * weights[0]).sum(axis=2)
        own = [values[0] for values in model.own_at(population.theta, rows)]
        score, information = model.data.outcomes.derivatives(self.eta, own)
        residuals = score / (information + 1e-300)
        self.squares = float(score @ residuals)
        x = slopes[mean.x_owners] * rows.x
        z = slopes[mean.z_owners] * rows.z[0]
        y = residuals + (z * self.effects[:, codes]).sum(axis=0)
        root = np.sqrt(information)
        self.projection = project(z * root, np.vstack([x, y]) * root, codes, weights.shape[1])
        self.leaves = Leaves(self.projection, parents=None, outer=0)

    def _noise(self, population: Population) -> Floats:
        """(K,): sigma, over that at the centre."""
        if not (noise := self.model.own.noise):
            return np.ones(population.nodes)
        sigma = self.model.space.of(noise, population.theta)[:, 0]
        ratio = np.asarray(sigma / self.model.space.of(noise, self.centre.theta)[:, 0])
        if self.model.normal_rows:
            return ratio
        # As sigma falls, the parabolas would promise without end what a heavy-tailed row can't give.
        return np.asarray(((ratio**4 + _LEAST_NOISE**4) / (1 + _LEAST_NOISE**4)) ** 0.25)

    def _on_columns(self, population: Population) -> Floats:
        """(p + 1, K): the weights that give the residual from [x, y]."""
        coefficients = self.model.coefficients.report(population.gamma)
        at_centre = self.model.coefficients.report(self.centre.gamma)
        return np.vstack([at_centre - coefficients, np.ones(population.nodes)])

    def _beside_squares(self, population: Population, noise: Floats) -> Floats:
        """(K,): the rows' log density at the centre's etas, but for the part that the parabolas give."""
        data = self.model.data
        if self.model.normal_rows:
            return -data.weight * np.log(noise)

        def summed(nodes: slice) -> Floats:
            own = self.model.own_at(population.theta[nodes], data.linear)
            return np.asarray(data.outcomes.log_density(self.eta[None], own).sum(axis=1))

        # Without own parameters the density is the same at all nodes, and is found once.
        at_once = CHUNK / len(self.eta) if self.model.own.blocks else population.nodes
        logs = np.concatenate([summed(nodes) for nodes in chunks(population.nodes, at_once)])
        return np.asarray(logs + self.squares / noise**2 / 2)

    def log_likelihood(self, population: Population) -> Floats:
        noise = self._noise(population)
        weights = self._on_columns(population)
        _, gram, log_determinant = self.leaves.eliminate(population.root / noise[:, None, None])
        squares = np.einsum("ak,kab,bk->k", weights, gram, weights)
        return np.asarray(
            self._beside_squares(population, noise) - (squares / noise**2 + log_determinant) / 2
        )

    def _information(
        self, population: Population, nodes: Ints, groups: Ints
    ) -> tuple[Floats, Floats]:
        """What the groups' rows say of their effects: a precision (q, q, ...) and a score (q, ...).

        The places of the nodes and of the groups broadcast together.
        """
        seen = np.maximum(groups, 0)
        known = groups >= 0
        r = self.projection.r.take(seen, axis=2) * known
        c = self.projection.c.take(seen, axis=2)
        precision = self._noise(population)[nodes] ** -2
        residuals = lanes.times(c, self._on_columns(population).take(nodes, axis=1))
        gram = lanes.product(r.swapaxes(0, 1), r)
        return gram * precision, lanes.transposed_times(r, residuals) * precision

    def standard_effects(self, population: Population, panel: Panel) -> tuple[Floats, Floats]:
        """(q, U): their means, and how they all move with one SD of the first."""
        gram, score = self._information(population, panel.nodes, panel.groups)
        root = panel.root[np.argsort(panel.order), :, 0]
        turned = root.swapaxes(0, 1)
        identity = np.eye(len(root))[..., None]
        precision = lanes.product(turned, lanes.product(gram, root)) + identity
        spread = lanes.inverse_triangular(lanes.cholesky(precision))
        along, variance = conditional_effect(spread, identity[0])
        return conditional_effect(spread, lanes.times(turned, score))[0], along / np.sqrt(variance)

    def moments(self, population: Population, rows: Linear) -> tuple[Floats, Floats]:
        """(K, M): the means and variances of these sums, or of the curve in these rows."""
        mean = self.model.mean
        gram, score = self._information(
            population, np.arange(population.nodes)[:, None], rows.codes[0][None]
        )
        spread = lanes.conditional_root(gram, as_lanes(population.root))[0]
        effects = conditional_effect(spread, score)[0][..., None]
        eta, *slopes = (
            v[..., 0] for v in mean.at(rows, population.gamma, effects, mean.z_owners.tolist())
        )
        return eta, conditional_effect(spread, rows.z[0][:, None] * np.array(slopes))[1]

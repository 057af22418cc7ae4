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
    def __init__(self, model: CurveModel, at: Population, effects: Floats, weights: Floats) -> None:
        """From each group's points (q, 1, J, n) and their weights (1, J, n)."""
        self.model = model
        self.centre = at
        mean, rows, (codes,) = model.mean, model.data.linear, model.data.linear.codes

        def averaged(part: slice) -> Floats:
            values = mean.at(rows.take(part), at.gamma, effects[:, :, codes[part]], mean.all_slopes)
            return np.asarray((np.nan_to_num(values)[:, 0] * weights[0, codes[part]]).sum(axis=2))

        averages = np.hstack(
            [averaged(part) for part in chunks(len(rows), CHUNK / weights.shape[2])]
        )
        self.eta, slopes = averages[0], averages[1:]
        self.effects = (effects[:, 0] * weights[0]).sum(axis=2)
        own = [values[0] for values in model.own_at(at.theta, rows)]
        score, information = model.data.outcomes.derivatives(self.eta, own)
        residuals = score / (information + 1e-300)
        self.squares = float(score @ residuals)
        x, z = slopes[mean.x_owners] * rows.x, slopes[mean.z_owners] * rows.z[0]
        y, root = residuals + (z * self.effects[:, codes]).sum(axis=0), np.sqrt(information)
        self.projection = project(z * root, np.vstack([x, y]) * root, codes, weights.shape[1])
        self.leaves = Leaves(self.projection, None)

    def _noise(self, at: Population) -> Floats:
        """(K,): sigma, over that at the centre."""
        if not (noise := self.model.own.noise):
            return np.ones(at.nodes)
        here, centre = (self.model.space.of(noise, own.theta)[:, 0] for own in (at, self.centre))
        if self.model.normal_rows:
            return here / centre
        # As sigma falls, the parabolas would promise without end what a heavy-tailed row can't give.
        return np.asarray(
            (((here / centre) ** 4 + _LEAST_NOISE**4) / (1 + _LEAST_NOISE**4)) ** 0.25
        )

    def _on_columns(self, at: Population) -> Floats:
        """(p + 1, K): the weights that give the residual from [x, y]."""
        here, centre = (self.model.coefficients.report(own.gamma) for own in (at, self.centre))
        return np.vstack([centre - here, np.ones(at.nodes)])

    def _beside_squares(self, at: Population, noise: Floats) -> Floats:
        """(K,): the rows' log density at the centre's etas, but for the part that the parabolas give."""
        data = self.model.data
        if self.model.normal_rows:
            return -data.weight * np.log(noise)
        logs = (
            data.outcomes.log_density(
                self.eta[None], self.model.own_at(at.theta[part], data.linear)
            )
            for part in chunks(
                at.nodes, CHUNK / len(self.eta) if self.model.own.blocks else at.nodes
            )
        )
        return np.asarray(
            np.concatenate([part.sum(axis=1) for part in logs]) + self.squares / noise**2 / 2
        )

    def log_likelihood(self, at: Population) -> Floats:
        noise, weights = self._noise(at), self._on_columns(at)
        gram, log_determinant = self.leaves.eliminate(at.root / noise[:, None, None])
        squares = np.einsum("ak,abk,bk->k", weights, gram[..., 0], weights)
        return np.asarray(
            self._beside_squares(at, noise) - (squares / noise**2 + log_determinant) / 2
        )

    def _information(self, at: Population, nodes: Ints, groups: Ints) -> tuple[Floats, Floats]:
        """What the groups' rows say of their effects: a precision (q, q, ...) and a score (q, ...).

        The places of the nodes and of the groups broadcast together.
        """
        seen, known = np.maximum(groups, 0), groups >= 0
        r = self.projection.r.take(seen, axis=2) * known
        c = self.projection.c.take(seen, axis=2)
        precision = self._noise(at)[nodes] ** -2
        residuals = lanes.times(c, self._on_columns(at).take(nodes, axis=1))
        gram = lanes.product(r.swapaxes(0, 1), r)
        return gram * precision, lanes.transposed_times(r, residuals) * precision

    def standard_effects(self, at: Population, panel: Panel) -> tuple[Floats, Floats]:
        """(q, U): their means, and how they all move with one SD of the first."""
        gram, score = self._information(at, panel.nodes, panel.groups)
        root = panel.root[np.argsort(panel.order), :, 0]
        turned, identity = root.swapaxes(0, 1), np.eye(len(root))[..., None]
        precision = lanes.product(turned, lanes.product(gram, root)) + identity
        spread = lanes.inverse_triangular(lanes.cholesky(precision))
        along, variance = conditional_effect(spread, identity[0])
        return conditional_effect(spread, lanes.times(turned, score))[0], along / np.sqrt(variance)

    def moments(self, at: Population, rows: Linear) -> tuple[Floats, Floats]:
        """(K, M): the means and variances of these sums, or of the curve in these rows."""
        mean = self.model.mean
        gram, score = self._information(at, np.arange(at.nodes)[:, None], rows.codes[0][None])
        spread = lanes.conditional_root(gram, as_lanes(at.root))[0]
        effects = conditional_effect(spread, score)[0][..., None]
        eta, *slopes = (v[..., 0] for v in mean.at(rows, at.gamma, effects, mean.z_owners.tolist()))
        return eta, conditional_effect(spread, rows.z[0][:, None] * np.array(slopes))[1]

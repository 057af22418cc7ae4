"""The mean made linear about each group's posterior at one node. That is a cheap normal model.

No estimate or interval comes from it. It takes most of the likelihood off the polynomial that stands in for it,
it starts each group's search, and it judges nodes and groups, where the true answers would be slow and a little noisy.
"""

import numpy as np

from partialpool.data.reduced import Linear
from partialpool.model.curve import CurveModel, Values
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.work import CHUNK, chunks
from partialpool.solvers.base import as_lanes, conditional_effect
from partialpool.solvers.leaves import Leaves
from partialpool.solvers.projection import project


class Sketch:
    def __init__(self, model: CurveModel, beta: Floats, effects: Floats, weights: Floats) -> None:
        """From each group's points (q, 1, J, n) and their weights (1, J, n), at the coefficients `beta`."""
        data, self.mean, self.beta = model.data, model.mean, beta
        rows, (codes,), weights = (
            data.linear,
            data.linear.codes,
            weights[0] / weights[0].sum(axis=1)[:, None],
        )

        def averaged(part: slice) -> Floats:
            found = self.mean.at(rows.take(part), beta, effects[:, :, codes[part]], slopes=True)
            return np.asarray((np.nan_to_num(found)[:, 0] * weights[codes[part]]).sum(axis=2))

        found = np.hstack([averaged(part) for part in chunks(len(rows), CHUNK / weights.shape[1])])
        self.effects, slopes = (effects[:, 0] * weights).sum(axis=2), found[1:]
        x, z = slopes[self.mean.x_owners] * rows.x, slopes[self.mean.z_owners] * rows.z[0]
        y, root = (
            data.y - found[0] + (z * self.effects[:, codes]).sum(axis=0),
            np.sqrt(data.count * data.size),
        )
        self.part = project(z * root, np.vstack([x, y]) * root, codes, len(weights))
        self.leaves, self.rows = Leaves(self.part, None), data.weight

    def _weights(self, values: Values) -> Floats:
        """(p + 1, K), which give the residual from [x, y]."""
        return np.vstack([(self.beta - values.beta).T, np.ones(len(values.beta))])

    def log_likelihood(self, values: Values) -> Floats:
        gram, logs = self.leaves.eliminate(values.root / values.sigma[:, None, None])
        weights = self._weights(values)
        squares = np.einsum("ak,abk,bk->k", weights, gram[..., 0], weights)
        return np.asarray(
            -(squares / values.sigma**2 + logs) / 2 - self.rows * np.log(values.sigma)
        )

    def _own(self, values: Values, codes: Ints) -> tuple[Floats, Floats]:
        """What these groups' rows say of their effects: a precision (q, q, K, M) and a score (q, K, M)."""
        r, c = (
            own.take(codes.clip(0), axis=2) * (codes >= 0) for own in (self.part.r, self.part.c)
        )
        precision = values.sigma[:, None] ** -2
        gram, scores = np.einsum("caj,cbj->abj", r, r), np.einsum("caj,cmj->amj", r, c)
        return gram[:, :, None] * precision, (self._weights(values).T @ scores) * precision

    def standard_effects(self, values: Values, codes: Ints) -> tuple[Floats, Floats]:
        """(q, K, M): their means, and how they all move with one SD of the first."""
        (gram, score), root = self._own(values, codes), as_lanes(values.root)
        turned, eye = root.swapaxes(0, 1), np.eye(len(root))[..., None, None]
        inverse = lanes.inverse_triangular(
            lanes.cholesky(lanes.product(turned, lanes.product(gram, root)) + eye)
        )
        along, variance = conditional_effect(inverse, eye[0])
        return conditional_effect(inverse, lanes.times(turned, score))[0], along / np.sqrt(variance)

    def moments(self, values: Values, rows: Linear) -> tuple[Floats, Floats]:
        """(K, M): the means and variances of these sums, or of the curve in these rows."""
        gram, score = self._own(values, rows.codes[0])
        spread = lanes.conditional_root(gram, as_lanes(values.root))[0]
        effects = conditional_effect(spread, score)[0][..., None]
        mean, *slopes = (
            own[..., 0] for own in self.mean.at(rows, values.beta, effects, slopes=True)
        )
        z = rows.z[0][:, None] * (np.array(slopes)[self.mean.z_owners] if slopes else 1)
        return mean, conditional_effect(spread, z)[1]

"""No pooling for a nonlinear mean: each group's least-squares curve, at the shared values of the full fit."""

from collections.abc import Sequence

import numpy as np

from partialpool.engines.base import Answer, Ask, Collapsed, Given
from partialpool.model.curve import CurveModel
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Floats, group_grams, sum_by
from partialpool.numerics.distributions import Normal
from partialpool.terms.space import Space

_WIDE = 100.0  # population SDs, of a prior that stands for a flat one
_STEPS = 40


class Alone(Collapsed):
    cost = 1e-7

    @np.errstate(all="ignore")
    def __init__(
        self,
        model: CurveModel,
        terms: list[GroupValue],
        beta: Floats,
        sigma: float,
        sds: Floats,
        start: Floats,
    ) -> None:
        """By damped Gauss-Newton steps from the effects `start` (q, J), whose population has these `sds`."""
        self.request, self.data, self.space, self.group_values = (
            model.request,
            model.data,
            Space([]),
            terms,
        )
        data, rows, self.beta, self.units = (
            model.data,
            model.data.linear,
            beta,
            _WIDE * sds[:, None],
        )
        (codes,), weights, count = rows.codes, data.count * data.size / sigma**2, start.shape[1]

        def fit(e: Floats) -> tuple[Floats, Floats, Floats]:
            effects = (self.units * e)[:, None, codes, None]
            mean, *slopes = (
                own[0, :, 0] for own in model.mean.at(rows, beta, effects, slopes=True)
            )
            z, residuals = (
                np.array(slopes)[model.mean.z_owners] * rows.z[0] * self.units,
                data.y - mean,
            )
            gradient = np.array([sum_by(codes, own * weights * residuals) for own in z]) - e
            precision = group_grams(z, codes, count, weights).T + np.eye(len(z))
            return (
                sum_by(codes, weights * residuals**2) + (e * e).sum(axis=0),
                gradient.T,
                precision,
            )

        self.e, shares = start / self.units, np.ones(count)
        loss, gradient, precision = fit(self.e)
        for _ in range(_STEPS):
            step = np.linalg.solve(np.nan_to_num(precision), gradient[..., None])[..., 0]
            if not ((step * gradient).sum(axis=1) * shares > 1e-4).any():
                break
            trial = self.e + step.T * shares
            new = fit(trial)
            better = (new[0] < loss) & np.isfinite(new[2]).all(axis=(1, 2))
            self.e[:, better], shares = (
                trial[:, better],
                np.where(better, np.minimum(2 * shares, 1), shares / 4),
            )
            for old, own in zip((loss, gradient, precision), new, strict=True):
                old[better] = own[better]
        self.covariance = np.linalg.inv(np.nan_to_num(precision))

    def estimate(self, ask: Ask) -> tuple[Floats, Floats]:
        """Values (M,) and their variances; NaN where only the wide prior bounds them."""
        (z,), (codes,) = ask.linear.z, ask.linear.codes
        z = z * self.units
        variance = np.einsum("am,mab,bm->m", z, self.covariance[codes], z)
        mean = self.beta[0] @ ask.linear.x + (z * self.e[:, codes]).sum(axis=0)
        known = variance < 0.01 * (z * z).sum(axis=0)
        return np.where(known, mean, np.nan), np.where(known, variance, np.nan)

    def log_likelihood(self, theta: Floats) -> Floats:
        return np.zeros(len(theta))

    def given(self, theta: Floats) -> Given:
        return self._answer

    def _answer(self, asks: Sequence[Ask]) -> list[Answer]:
        found = map(self.estimate, asks)
        return [Answer(Normal(m[None], v[None]), np.zeros((1, len(m)))) for m, v in found]

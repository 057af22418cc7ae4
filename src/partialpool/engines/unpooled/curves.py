"""No pooling for a nonlinear mean: each group's most likely curve, at the shared values of the full fit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from partialpool.engines.base import Answer, Collapsed, Given
from partialpool.engines.effort import Effort
from partialpool.model.curve import CurveModel
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats, group_grams, sum_by
from partialpool.numerics.distributions import Normal
from partialpool.terms.space import Space

_WIDE = 100.0  # population SDs, of a prior that stands for a flat one
_STEPS = 40


class _Fit(NamedTuple):
    """Of each group, at some values of its effects in units of the wide prior."""

    log_density: Floats  # (J,)
    gradient: Floats  # (J, q)
    precision: Floats  # (J, q, q)


class CurvesUnpooled(Collapsed):
    model: CurveModel
    effort = Effort(1e-7)

    @np.errstate(all="ignore")
    def __init__(
        self, model: CurveModel, gamma: Floats, own: Floats, sds: Floats, start: Floats
    ) -> None:
        """By damped Gauss-Newton steps from the effects `start` (q, J), whose population has these `sds`.

        `gamma` and `own` are the values of the coefficients and of the family's own parameters, at one node.
        """
        super().__init__(model, Space([]))
        self.gamma = gamma
        self.own = [values[0] for values in model.own.at(own, None)]
        self.units = _WIDE * sds[:, None]
        self.effects = start / self.units
        fit, step_shares = self._fit(self.effects), np.ones(start.shape[1])
        for _ in range(_STEPS):
            step = np.linalg.solve(np.nan_to_num(fit.precision), fit.gradient[..., None])[..., 0]
            if not ((step * fit.gradient).sum(axis=1) * step_shares > 1e-4).any():
                break
            trial = self.effects + step.T * step_shares
            new = self._fit(trial)
            better = (new.log_density > fit.log_density) & np.isfinite(new.precision).all(
                axis=(1, 2)
            )
            self.effects[:, better] = trial[:, better]
            step_shares = np.where(better, np.minimum(2 * step_shares, 1), step_shares / 4)
            for old, fresh in zip(fit, new, strict=True):
                old[better] = fresh[better]
        self.covariance = np.linalg.inv(np.nan_to_num(fit.precision))

    def _fit(self, effects: Floats) -> _Fit:
        mean, rows, outcomes = self.model.mean, self.data.linear, self.data.outcomes
        (codes,), (z,) = rows.codes, rows.z
        by_row = (self.units * effects)[:, None, codes, None]
        eta, *slopes = (
            v[0, :, 0] for v in mean.at(rows, self.gamma, by_row, mean.z_owners.tolist())
        )
        z = np.array(slopes) * z * self.units
        score, information = outcomes.derivatives(eta, self.own)
        return _Fit(
            sum_by(codes, outcomes.log_density(eta, self.own)) - (effects**2).sum(axis=0) / 2,
            (np.array([sum_by(codes, column * score) for column in z]) - effects).T,
            group_grams(z, codes, effects.shape[1], information).T + np.eye(len(z)),
        )

    def estimate(self, ask: Ask) -> tuple[Floats, Floats]:
        """Values (M,) and their variances; NaN where only the wide prior bounds them."""
        (z,), (codes,) = ask.linear.z, ask.linear.codes
        z = z * self.units
        variance = np.einsum("am,mab,bm->m", z, self.covariance[codes], z)
        beta = self.model.coefficients.report(self.gamma)[:, 0]
        mean = beta @ ask.linear.x + (z * self.effects[:, codes]).sum(axis=0)
        determined = variance < 0.01 * (z * z).sum(axis=0)
        return np.where(determined, mean, np.nan), np.where(determined, variance, np.nan)

    def log_likelihood(self, theta: Floats) -> Floats:
        return np.zeros(len(theta))

    def given(self, theta: Floats) -> Given:
        return self._answer

    def _answer(self, asks: Sequence[Ask]) -> list[Answer]:
        estimates = map(self.estimate, asks)
        return [Answer(Normal(m[None], v[None]), np.zeros((1, len(m)))) for m, v in estimates]

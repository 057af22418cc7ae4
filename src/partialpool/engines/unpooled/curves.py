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
from partialpool.terms.priors.space import Space

# A prior this many population SDs wide stands for a flat one, and keeps each fit finite.
_WIDE = 100.0
_STEPS = 40
_LEAST_GAIN = 1e-4  # The search ends when no group's step promises this much log density.
# If the rows leave more than this share of the wide prior's variance, a value would reflect that prior.
_DETERMINED = 0.01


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
        self.effects, fit = self._climb(start / self.units)
        self.covariance = np.linalg.inv(np.nan_to_num(fit.precision))

    def _climb(self, effects: Floats) -> tuple[Floats, _Fit]:
        """All the groups step at once. One whose step fails stays put, and tries a shorter one."""
        fit = self._fit(effects)
        step_shares = np.ones(effects.shape[1])
        for _ in range(_STEPS):
            step = np.linalg.solve(np.nan_to_num(fit.precision), fit.gradient[..., None])[..., 0]
            gains = (step * fit.gradient).sum(axis=1) * step_shares
            if not (gains > _LEAST_GAIN).any():
                break
            trial = effects + step.T * step_shares
            trial_fit = self._fit(trial)
            is_finite = np.isfinite(trial_fit.precision).all(axis=(1, 2))
            better = (trial_fit.log_density > fit.log_density) & is_finite
            effects[:, better] = trial[:, better]
            for kept, tried in zip(fit, trial_fit, strict=True):
                kept[better] = tried[better]
            step_shares = np.where(better, np.minimum(2 * step_shares, 1), step_shares / 4)
        return effects, fit

    def _fit(self, effects: Floats) -> _Fit:
        mean = self.model.mean
        rows = self.data.linear
        outcomes = self.data.outcomes
        (codes,) = rows.codes
        (z,) = rows.z
        by_row = (self.units * effects)[:, None, codes, None]
        with_slopes = mean.at(rows, self.gamma, by_row, mean.z_owners.tolist())
        eta, *slopes = (values[0, :, 0] for values in with_slopes)
        jacobian = np.array(slopes) * z * self.units  # (q, R), of eta in the effects
        score, information = outcomes.derivatives(eta, self.own)
        log_likelihood = sum_by(codes, outcomes.log_density(eta, self.own))
        gradient = np.array([sum_by(codes, column * score) for column in jacobian])
        grams = group_grams(jacobian, codes, effects.shape[1], information)
        return _Fit(
            log_density=log_likelihood - (effects**2).sum(axis=0) / 2,
            gradient=(gradient - effects).T,
            precision=grams.T + np.eye(len(jacobian)),
        )

    def estimate(self, ask: Ask) -> tuple[Floats, Floats]:
        """Values (M,) and their variances; NaN where only the wide prior bounds them."""
        (z,) = ask.linear.z
        (codes,) = ask.linear.codes
        z = z * self.units
        variance = np.einsum("am,mab,bm->m", z, self.covariance[codes], z)
        beta = self.model.coefficients.report(self.gamma)[:, 0]
        mean = beta @ ask.linear.x + (z * self.effects[:, codes]).sum(axis=0)
        determined = variance < _DETERMINED * (z * z).sum(axis=0)
        return np.where(determined, mean, np.nan), np.where(determined, variance, np.nan)

    def log_likelihood(self, theta: Floats) -> Floats:
        return np.zeros(len(theta))

    def given(self, theta: Floats) -> Given:
        return self._answer

    def _answer(self, asks: Sequence[Ask]) -> list[Answer]:
        return [
            Answer(Normal(mean[None], variance[None]), shrinkage=np.zeros((1, len(mean))))
            for mean, variance in map(self.estimate, asks)
        ]

"""Point estimates by Newton's method: a rough fit of the whole model, and of each group alone."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from partialpool.integrate.modes import climb
from partialpool.integrate.target import finite
from partialpool.likelihoods.outcomes import Outcomes, of_rows
from partialpool.numerics.arrays import Floats, Ints, group_grams, sum_by
from partialpool.numerics.columns import Columns
from partialpool.terms.priors.space import Space

_STEPS = 60  # of Newton's method, at most
_HALVINGS = 40  # of one step, at most
_ROUNDS = 8  # of fitting the family's own parameters and the rest in turn, at most
_SETTLED = 0.15  # the rounds end once no coordinate of those parameters moves this far
_NUMBERS = 30_000  # rows times points, in one step for a family's own parameters
_RIDGE = 1e-10  # keeps a group's own fit finite where its data push it without end
_UNDETERMINED = 1e6  # a variance above this shows that the ridge, not the rows, holds an estimate
_ENDLESS = 12  # an undetermined estimate beyond this is taken to be on its way to infinity


def _solved(hessian: Floats, gradient: Floats) -> Floats:
    """Least squares costs many times more than elimination, so it serves only a nearly singular matrix."""
    with suppress(np.linalg.LinAlgError):
        pivots = np.diag(np.linalg.cholesky(hessian)) ** 2
        if (pivots > _RIDGE * np.diag(hessian).max(initial=0)).all():
            return np.linalg.solve(hessian, gradient)
    return np.linalg.lstsq(hessian, gradient)[0]


@dataclass(frozen=True)
class Rough:
    gamma: Floats
    effects: Floats  # of the finest factor's groups
    variance: float  # of those
    own: Floats  # the family's own parameters
    eta: Floats  # (R,), as are the next four
    score: Floats  # the derivative of each row's log density in its eta
    information: Floats
    row_effects: Floats  # the effect of each row's group
    sds: Floats  # of those
    evidence: float  # by Laplace's approximation over the effects


@dataclass(frozen=True)
class RoughModel:
    """The coefficients of x (p, R), and an intercept for each group, so that those can't hide a slope.

    Each of prior_rows @ (coefficients - start) has a standard Cauchy prior, as in Gelman, Jakulin, Pittau
    and Su (2008). The groups' SD is at least `unit`.
    """

    outcomes: Outcomes
    x: Floats
    offset: Floats
    codes: Ints | None
    prior_rows: Floats
    start: Floats
    unit: float

    def fit(self, own: Space) -> Rough:
        """In turns with the family's `own` parameters, each of which is one number for all rows."""
        point = own.start()
        if self.codes is None:  # one group, whose effect is held at zero
            effects = np.zeros(1)
            variance = self.unit**2 * 1e-12
        else:  # the variance starts wide, since it falls quickly
            effects = np.zeros(self.codes.max() + 1)
            variance = self.unit**2 * 25
        rough = self._newton(self.start, effects, variance, own.values(point[None])[0])
        if not len(point):
            return rough
        for _ in range(_ROUNDS):
            last_point = point
            point = self._own_step(rough, own, point)
            own_values = own.values(point[None])[0]
            rough = self._newton(rough.gamma, rough.effects, rough.variance, own_values)
            if np.abs(point - last_point).max() < _SETTLED:
                break
        return rough

    def _own_step(self, rough: Rough, space: Space, point: Floats) -> Floats:
        """One step of EM (Dempster, Laird and Rubin, 1977), with each effect one SD to either side."""
        most_rows = max(1000, _NUMBERS // (len(point) * (len(point) + 3)))
        stride = math.ceil(len(rough.eta) / most_rows)
        sample = slice(None, None, stride)
        outcomes = self.outcomes.take(sample)
        etas = rough.eta[sample] + np.outer([-1, 1], rough.sds[sample])

        def objective(points: Floats) -> Floats:
            values, log_prior = space.decode(points)
            logs = outcomes.log_density(etas[:, None], list(values.T[..., None]))
            return np.asarray(logs.sum(axis=(0, 2)) * stride / 2 + log_prior)

        cautious = np.ones(len(point), bool)
        mode = climb(lambda u: finite(objective, u), point, cautious, gain=1)
        return mode.point if mode else point

    def _newton(self, gamma: Floats, effects: Floats, variance: float, own_values: Floats) -> Rough:
        """Climbs from this start, with the family's own parameters held at `own_values`."""
        x = self.x
        columns = Columns.of(x)
        own = list(own_values[:, None])
        codes = np.zeros(x.shape[1], dtype=np.int64) if self.codes is None else self.codes
        least_gain = 0.1 + 1e-5 * x.shape[1] if own else 1e-4

        def objective(gamma: Floats, effects: Floats) -> float:
            fit = self.outcomes.log_density(gamma @ x + self.offset + effects[codes], own).sum()
            penalty = np.log1p((self.prior_rows @ (gamma - self.start)) ** 2).sum()
            return float(fit - penalty - effects @ effects / (2 * variance))

        for _ in range(_STEPS):
            eta = gamma @ x + self.offset + effects[codes]
            score, information = self.outcomes.derivatives(eta, own)
            # Each Cauchy prior gives way to the normal one that has the same gradient here.
            prior_weights = 2 / (1 + (self.prior_rows @ (gamma - self.start)) ** 2)
            prior_precision = self.prior_rows.T * prior_weights @ self.prior_rows
            gradient = x @ score - prior_precision @ (gamma - self.start)
            effect_gradient = sum_by(codes, score) - effects / variance

            # The effects' block of the Hessian is diagonal, so they are eliminated first.
            effect_precision = sum_by(codes, information) + 1 / variance
            cross = columns.sums_by(codes, information, len(effects))
            hessian = columns.grams(information[None])[0] + prior_precision
            hessian -= (cross / effect_precision) @ cross.T
            net_gradient = gradient - cross @ (effect_gradient / effect_precision)
            step = _solved(hessian, net_gradient)
            effect_step = (effect_gradient - step @ cross) / effect_precision

            gain = gradient @ step + effect_gradient @ effect_step
            before = objective(gamma, effects)
            evidence = before - np.log(variance * effect_precision).sum() / 2
            for _ in range(_HALVINGS):
                if objective(gamma + step, effects + effect_step) >= before:
                    gamma = gamma + step
                    effects = effects + effect_step
                    break
                step = step / 2
                effect_step = effect_step / 2
            if gain < least_gain:
                break
            if self.codes is not None:  # MacKay's update
                effective_groups = (1 - 1 / (variance * effect_precision)).sum() + 1e-100
                variance = max(effects @ effects / effective_groups, self.unit**2)
        return Rough(
            gamma=gamma,
            effects=effects,
            variance=variance,
            own=own_values,
            eta=eta,
            score=score,
            information=information,
            row_effects=effects[codes],
            sds=effect_precision[codes] ** -0.5,
            evidence=float(evidence),
        )


def own_estimates(
    z: Floats,
    offset: Floats,
    outcomes: Outcomes,
    family: Sequence[Floats],
    codes: Ints,
    asks: Floats,
) -> Floats:
    """(J,): asks (q, J) times each group's maximum-likelihood coefficients of z (q, R).

    Infinite where the rows push that without end, and NaN where they say nothing of it. The
    columns should be of eta's own size. `family` holds the family's own parameters.
    """
    q, groups = asks.shape
    coefficients = np.zeros(asks.shape)
    variance = np.full(groups, np.inf)  # of each group's answer
    # Those groups that are still climbing.
    active = (outcomes.sides_by(codes, groups) == 0) | (q == 1 and np.ptp(z) > 0)
    for _ in range(_STEPS):
        rows = np.flatnonzero(active[codes])
        if not len(rows):
            break
        places = (np.cumsum(active) - 1)[codes[rows]]  # of the rows' groups, among the active ones
        columns = z[:, rows]
        active_rows = outcomes.take(rows)
        own = [of_rows(values, rows) for values in family]

        eta = offset[rows] + np.einsum("qr,qr->r", columns, coefficients[:, codes[rows]])
        score, information = active_rows.derivatives(eta, own)
        gradient = np.array([sum_by(places, column * score) for column in columns])
        gradient = gradient - _RIDGE * coefficients[:, active]
        hessian = group_grams(columns, places, weights=information)
        hessian += (_RIDGE + 1e-14 * np.trace(hessian)) * np.eye(q)[..., None]
        step, solved_asks = np.linalg.solve(hessian.T, np.stack([gradient, asks[:, active]]).T).T
        variance[active] = np.einsum("qj,qj->j", solved_asks, asks[:, active])

        # Each group halves its step until its likelihood does not fall.
        eta_step = np.einsum("qr,qr->r", columns, step[:, places])
        share = np.ones(active.sum())
        before = sum_by(places, active_rows.log_density(eta, own))
        for _ in range(_HALVINGS):
            after = sum_by(places, active_rows.log_density(eta + share[places] * eta_step, own))
            worse = after < before - 1e-9 * (1 + np.abs(before))
            if not worse.any():
                break
            share[worse] /= 2
        coefficients[:, active] += share * step
        active[active] = np.einsum("qj,qj->j", gradient, step) > 1e-9

    estimates = np.einsum("qj,qj->j", asks, coefficients)
    determined = variance < _UNDETERMINED * np.einsum("qj,qj->j", asks, asks)
    limits = np.where(np.abs(estimates) > _ENDLESS, np.copysign(np.inf, estimates), np.nan)
    return np.where(determined, estimates, limits)

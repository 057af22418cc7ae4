"""Point estimates by Newton's method: the rough fit, and each group's own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from partialpool.integrate.modes import climb
from partialpool.integrate.target import finite
from partialpool.likelihoods.outcomes import Outcomes, of_rows
from partialpool.numerics.arrays import Floats, Ints, group_grams, sum_by
from partialpool.terms.space import Space

_STEPS, _HALVINGS, _ROUNDS = 60, 40, 8
_RIDGE = 1e-10  # keeps a group's own fit finite where its data push it without end
_NUMBERS = 30_000  # rows times points, in one step for a family's own parameters


@dataclass(frozen=True)
class Rough:
    gamma: Floats
    effects: Floats  # of the finest factor's groups
    variance: float  # of those
    own: Floats  # the family's own parameters
    eta: Floats  # (R,), as are the next four
    score: Floats
    information: Floats
    row_effects: Floats
    sds: Floats  # of each row's effect
    evidence: float  # by Laplace's approximation over the effects


@dataclass(frozen=True)
class RoughModel:
    """The coefficients of x (p, R), and an intercept for each group, so that those can't hide a slope.

    Each of rows @ (coefficients - start) has a standard Cauchy prior, as in Gelman, Jakulin, Pittau
    and Su (2008). The groups' SD is at least `unit`.
    """

    outcomes: Outcomes
    x: Floats
    offset: Floats
    codes: Ints | None
    rows: Floats
    start: Floats
    unit: float

    def fit(self, own: Space) -> Rough:
        """In turns with the `own` parameters, each of which is one number for all rows."""
        point, none = own.start(), np.zeros(0)
        groups = 1 if self.codes is None else self.codes.max() + 1
        variance = self.unit**2 * (1e-12 if self.codes is None else 25)  # it falls quickly
        values = own.values(point[None])[0]
        found = self._newton(
            Rough(self.start, np.zeros(groups), variance, values, none, none, none, none, none, 0)
        )
        for _ in range(_ROUNDS * bool(len(point))):
            point, before = self._own_step(found, own, point), point
            found = self._newton(replace(found, own=own.values(point[None])[0]))
            if np.abs(point - before).max() < 0.15:
                break
        return found

    def _own_step(self, at: Rough, space: Space, point: Floats) -> Floats:
        """One of EM (Dempster, Laird and Rubin, 1977), with two points for each effect."""
        most = max(1000, _NUMBERS // (len(point) * (len(point) + 3)))
        some = slice(None, None, -(-len(at.eta) // most))
        outcomes, etas = self.outcomes.take(some), at.eta[some] + np.outer([-1, 1], at.sds[some])

        def objective(points: Floats) -> Floats:
            values, log_prior = space.decode(points)
            logs = outcomes.log_density(etas[:, None], list(values.T[..., None]))
            return np.asarray(logs.sum(axis=(0, 2)) * some.step / 2 + log_prior)

        mode = climb(lambda u: finite(objective, u), point, np.ones(len(point), bool), gain=1)
        return mode.point if mode else point

    def _newton(self, at: Rough) -> Rough:
        x, rows, own = self.x, self.rows, list(at.own[:, None])
        codes = np.zeros(x.shape[1], dtype=np.int64) if self.codes is None else self.codes
        gamma, effects, variance = at.gamma, at.effects, at.variance

        def objective(gamma: Floats, effects: Floats) -> float:
            fit = self.outcomes.log_density(gamma @ x + self.offset + effects[codes], own).sum()
            penalty = np.log1p((rows @ (gamma - self.start)) ** 2).sum()
            return float(fit - penalty - effects @ effects / (2 * variance))

        for _ in range(_STEPS):
            eta = gamma @ x + self.offset + effects[codes]
            score, information = self.outcomes.derivatives(eta, own)
            prior = rows.T * (2 / (1 + (rows @ (gamma - self.start)) ** 2)) @ rows
            gradient = x @ score - prior @ (gamma - self.start)
            weighted = x * information
            cross = np.reshape([sum_by(codes, column) for column in weighted], (-1, len(effects)))
            own_gradient = sum_by(codes, score) - effects / variance
            precision = sum_by(codes, information) + 1 / variance
            hessian = weighted @ x.T + prior - (cross / precision) @ cross.T
            step = np.linalg.lstsq(hessian, gradient - cross @ (own_gradient / precision))[0]
            own_step = (own_gradient - step @ cross) / precision
            gain, before = gradient @ step + own_gradient @ own_step, objective(gamma, effects)
            evidence = before - np.log(variance * precision).sum() / 2
            for _ in range(_HALVINGS):
                if objective(gamma + step, effects + own_step) >= before:
                    gamma, effects = gamma + step, effects + own_step
                    break
                step, own_step = step / 2, own_step / 2
            if gain < (1e-4 if not own else 0.1 + 1e-5 * len(eta)):
                break
            if self.codes is not None:  # MacKay's update
                informed = (1 - 1 / (variance * precision)).sum() + 1e-100
                variance = max(effects @ effects / informed, self.unit**2)
        rows_at = eta, score, information, effects[codes], precision[codes] ** -0.5
        return Rough(gamma, effects, variance, at.own, *rows_at, float(evidence))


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
    (q, groups), found = asks.shape, np.zeros(asks.shape)
    variance = np.full(groups, np.inf)
    active = (outcomes.sides_by(codes, groups) == 0) | (q == 1 and np.ptp(z) > 0)
    for _ in range(_STEPS):
        rows = np.flatnonzero(active[codes])
        if not len(rows):
            break
        own, columns = (np.cumsum(active) - 1)[codes[rows]], z[:, rows]
        some, given = outcomes.take(rows), [of_rows(values, rows) for values in family]
        eta = offset[rows] + np.einsum("qr,qr->r", columns, found[:, codes[rows]])
        score, information = some.derivatives(eta, given)
        gradient = np.array([sum_by(own, a * score) for a in columns]) - _RIDGE * found[:, active]
        hessian = group_grams(columns, own, weights=information)
        hessian += (_RIDGE + 1e-14 * np.trace(hessian)) * np.eye(q)[..., None]
        step, spread = np.linalg.solve(hessian.T, np.stack([gradient, asks[:, active]]).T).T
        variance[active] = np.einsum("qj,qj->j", spread, asks[:, active])
        move, share = np.einsum("qr,qr->r", columns, step[:, own]), np.ones(active.sum())
        before = sum_by(own, some.log_density(eta, given))
        for _ in range(_HALVINGS):
            after = sum_by(own, some.log_density(eta + share[own] * move, given))
            if not (worse := after < before - 1e-9 * (1 + np.abs(before))).any():
                break
            share[worse] /= 2
        found[:, active] += share * step
        active[active] = np.einsum("qj,qj->j", gradient, step) > 1e-9
    determined = variance < 1e6 * np.einsum("qj,qj->j", asks, asks)
    value = np.einsum("qj,qj->j", asks, found)
    return np.where(
        determined, value, np.where(np.abs(value) > 12, np.copysign(np.inf, value), np.nan)
    )

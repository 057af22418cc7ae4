"""Point estimates for counts by Newton's method: the rough fit, and each group's own."""

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.likelihoods.base import Likelihood
from partialpool.numerics.arrays import Floats, Ints, sum_by

_STEPS, _HALVINGS = 60, 40
_RIDGE = 1e-10  # keeps a group's own fit finite where its data push it without end


def rough_fit(
    data: Reduced, likelihood: Likelihood, x: Floats, offset: Floats, rows: Floats, start: Floats
) -> tuple[Floats, Floats, float]:
    """The coefficients of x (p, R) at their mode, each row's information there, and the groups' SD.

    Each of rows @ (coefficients - start) has a standard Cauchy prior, as in Gelman, Jakulin, Pittau
    and Su (2008). The finest factor has an intercept, so that its groups can't hide a slope.
    """
    counts = data.y, data.size
    codes = max(data.linear.codes, key=np.max, default=np.zeros(len(data.y), dtype=np.int64))
    gamma, effects = start, np.zeros(codes.max() + 1)
    variance = 25.0 if data.factors else 1e-12  # of the effects: from above, as it falls quickly

    def objective(gamma: Floats, effects: Floats) -> float:
        fit = likelihood.log_density(*counts, gamma @ x + offset + effects[codes]).sum()
        penalty = np.log1p((rows @ (gamma - start)) ** 2).sum()
        return float(fit - penalty - effects @ effects / (2 * variance))

    for _ in range(_STEPS):
        score, information = likelihood.derivatives(*counts, gamma @ x + offset + effects[codes])
        prior = rows.T * (2 / (1 + (rows @ (gamma - start)) ** 2)) @ rows
        gradient = x @ score - prior @ (gamma - start)
        weighted = x * information
        cross = np.array([sum_by(codes, column) for column in weighted])
        own_gradient = sum_by(codes, score) - effects / variance
        own = sum_by(codes, information) + 1 / variance
        hessian = weighted @ x.T + prior - (cross / own) @ cross.T
        step = np.linalg.lstsq(hessian, gradient - cross @ (own_gradient / own))[0]
        own_step = (own_gradient - step @ cross) / own
        gain, before = gradient @ step + own_gradient @ own_step, objective(gamma, effects)
        for _ in range(_HALVINGS):
            if objective(gamma + step, effects + own_step) >= before:
                gamma, effects = gamma + step, effects + own_step
                break
            step, own_step = step / 2, own_step / 2
        if gain < 1e-4:
            break
        if data.factors:  # MacKay's update
            variance = max(effects @ effects / (1 - 1 / (variance * own)).sum(), 1.0)
    return gamma, information, variance**0.5


def own_estimates(
    z: Floats,
    offset: Floats,
    y: Floats,
    size: Floats,
    codes: Ints,
    likelihood: Likelihood,
    asks: Floats,
) -> Floats:
    """(J,): asks (q, J) times each group's maximum-likelihood coefficients of z (q, R).

    Infinite where the rows push that without end, and NaN where they say nothing of it. The
    columns should be of size one or so.
    """
    (q, groups), found = asks.shape, np.zeros(asks.shape)
    variance = np.full(groups, np.inf)
    events, total = sum_by(codes, y, groups), sum_by(codes, size, groups)
    active = (likelihood.side(events, total) == 0) | (q == 1 and np.ptp(z) > 0)
    for _ in range(_STEPS):
        rows = np.flatnonzero(active[codes])
        if not len(rows):
            break
        own, columns = (np.cumsum(active) - 1)[codes[rows]], z[:, rows]
        counts = y[rows], size[rows]
        eta = offset[rows] + np.einsum("qr,qr->r", columns, found[:, codes[rows]])
        score, information = likelihood.derivatives(*counts, eta)
        gradient = np.array([sum_by(own, a * score) for a in columns]) - _RIDGE * found[:, active]
        hessian = np.array([[sum_by(own, a * b * information) for a in columns] for b in columns])
        hessian += (_RIDGE + 1e-14 * np.trace(hessian)) * np.eye(q)[..., None]
        step, spread = np.linalg.solve(hessian.T, np.stack([gradient, asks[:, active]]).T).T
        variance[active] = np.einsum("qj,qj->j", spread, asks[:, active])
        move, share = np.einsum("qr,qr->r", columns, step[:, own]), np.ones(active.sum())
        before = sum_by(own, likelihood.log_density(*counts, eta))
        for _ in range(_HALVINGS):
            after = sum_by(own, likelihood.log_density(*counts, eta + share[own] * move))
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

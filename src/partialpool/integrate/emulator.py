"""For a costly density that is far from normal, such as one whose scale may be zero.

Its costly part is still smooth in the target's `smooth` coordinates. A polynomial in those stands
in for it, is checked on fresh points from the posterior that it implies, and is then sampled.
"""

from dataclasses import dataclass, replace

import numpy as np

from partialpool.arrays import Floats
from partialpool.integrate.base_points import sobol_base
from partialpool.integrate.modes import Mode
from partialpool.integrate.polynomial import (
    MAX_TERMS,
    RESIDUAL_TO_ERROR,
    Polynomial,
    Regression,
    points_needed,
    terms,
)
from partialpool.integrate.proposal import adapt, first_proposal
from partialpool.integrate.sampling import integrate_by_sampling
from partialpool.integrate.target import Function, Integral, Target, normalised

_ROUNDS = 7
_RELEVANT = 25.0  # log weight below the best, past which a point is not fitted


@dataclass(frozen=True)
class _Emulator:
    cheap_part: Function
    smooth: Function
    centre: Floats
    whiten: Floats
    polynomial: Polynomial
    ceiling: float

    def __call__(self, points: Floats) -> Floats:
        z = self.whiten @ (self.smooth(points) - self.centre)
        beyond = np.maximum(np.sqrt(np.einsum("dk,dk->k", z, z)) - self.polynomial.radius, 0)
        return np.asarray(
            self.cheap_part(points) + np.minimum(self.polynomial(z), self.ceiling) - 3 * beyond
        )


def _fit(target: Target, points: Floats, values: Floats, weights: Floats, degree: int) -> _Emulator:
    smooth = target.smooth(points)
    centre = smooth.mean(axis=1, keepdims=True)
    axes, spreads, _ = np.linalg.svd((smooth - centre) / np.sqrt(len(points)), full_matrices=False)
    whiten = (axes / spreads).T[: points.shape[1]]
    costly = values - target.cheap_part(points)
    polynomial = Regression(whiten @ (smooth - centre), weights / weights.sum(), degree).fit(costly)
    return _Emulator(target.cheap_part, target.smooth, centre, whiten, polynomial, costly.max() + 2)


def integrate_by_emulator(
    target: Target, modes: list[Mode], tolerance: float, spare: float, seed: int
) -> Integral | None:
    """None if no polynomial of an affordable degree passes the check."""
    d = len(modes[0].point)
    if terms(d, 3) > MAX_TERMS:  # a quadratic never passes
        return None
    proposal, cheap, degree = first_proposal(target, modes), None, 2
    seen: list[tuple[Floats, Floats, Floats]] = []
    evaluations, previous = 0, np.inf
    for turn in range(_ROUNDS):
        wanted = min(degree + 1, max(n for n in range(1, 9) if terms(d, n) <= MAX_TERMS))
        have = sum(len(values) for _, values, _ in seen)
        count = max(64, int(1.2 * points_needed(d, wanted)) - have)
        base = sobol_base(d, seed, 20 + turn, 0, count // 8 * 8)
        _, points, minus_log_q, _ = proposal.weigh(lambda points: np.zeros(len(points)), base)
        values = target.evaluate(points)
        evaluations += len(values)
        kept = values + minus_log_q > (values + minus_log_q).max() - _RELEVANT
        weights = normalised((values + minus_log_q)[kept])[0]
        points, values = points[kept], values[kept]
        if cheap is not None:
            misfit = RESIDUAL_TO_ERROR * np.sqrt((cheap.evaluate(points) - values) ** 2 @ weights)
            if misfit < tolerance / 3:
                found = integrate_by_sampling(
                    cheap, proposal, tolerance - misfit, spare, seed, target.cost
                )
                name = f"{found.method} on a polynomial of degree {degree}"
                errors = {"error": found.error + misfit, "node_error": found.node_error + misfit}
                return replace(found, method=name, evaluations=evaluations, **errors)
            if turn > 2 and not misfit < 0.8 * previous:
                return None
            previous = misfit
        seen.append((points, values, weights / (weights @ weights)))
        pooled = [np.concatenate(part) for part in zip(*seen, strict=True)]
        degree = max(
            (n for n in range(2, wanted + 1) if 2 * terms(d, n) <= len(pooled[0])), default=0
        )
        if not degree:
            return None
        cheap = replace(
            target, log_density=_fit(target, pooled[0], pooled[1], pooled[2], degree), cost=1e-6
        )
        proposal = adapt(cheap, proposal, seed)[0]
    return None

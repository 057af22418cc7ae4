"""The cheap rule for many groups: a polynomial stands in for a costly, nearly normal log density.

Its check is the polynomial's leave-one-out residual, which bounds the error.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from partialpool.arrays import Floats
from partialpool.integrate.base_points import log_normal, normal_points
from partialpool.integrate.flow import Flow, Probit
from partialpool.integrate.modes import Mode
from partialpool.integrate.polynomial import (
    MAX_TERMS,
    RESIDUAL_TO_ERROR,
    Polynomial,
    Regression,
    mean_monomials,
    points_needed,
    terms,
)
from partialpool.integrate.proposal import Proposal
from partialpool.integrate.sampling import Sample, sample_from
from partialpool.integrate.target import Function, Integral, Nodes, Target, normalised

_EDGE = 4.5  # SDs along each axis, where the density must have died away


@dataclass(frozen=True)
class _Whitening:
    """From z, which is nearly standard normal, to the target's points."""

    probit: Probit
    centre: Floats
    root: Floats

    def points(self, z: Floats) -> tuple[Floats, Floats]:
        points, log_jacobian = self.probit.points(self.centre[:, None] + self.root @ z)
        return points, log_jacobian + np.log(np.abs(np.diag(self.root))).sum()

    def __call__(self, z: Floats) -> Floats:
        return self.points(z.T)[0]


@dataclass(frozen=True)
class _Mapped:
    """A density of z, seen as one of the points."""

    sample: Sample
    to_points: _Whitening

    def cloud(self) -> Nodes:
        cloud = self.sample.cloud()
        return Nodes(self.to_points(cloud.points), cloud.weights)

    def summarise(self, function: Function, probabilities: Sequence[float]) -> Floats:
        return self.sample.summarise(lambda z: function(self.to_points(z)), probabilities)

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        return self.to_points(self.sample.draw(count, rng))


def _log_density(departure: Polynomial, z: Floats) -> Floats:
    return log_normal(z.T) + departure(z.T)


def _sample(
    target: Target, whitening: _Whitening, departure: Polynomial, tolerance: float, seed: int
) -> tuple[Sample, float]:
    d = len(whitening.centre)
    cheap = replace(
        target,
        log_density=partial(_log_density, departure),
        report=lambda z: target.report(whitening(z)),
        cost=1e-6,
    )
    straight = Probit(np.zeros(d, dtype=bool), np.zeros(d))
    proposal = Proposal(
        straight, (Flow.linear(np.zeros(d), np.eye(d)),), (-np.full(d, 8.0), np.full(d, 8.0))
    )
    return sample_from(cheap, proposal, tolerance, seed)


def integrate_by_surrogate(
    target: Target, mode: Mode, tolerance: float, spare: float, seed: int
) -> Integral | None:
    """None if no polynomial of an affordable degree passes the check."""
    d = len(mode.point)
    probit = Probit.around(target, mode)
    whitening = _Whitening(probit, *probit.approximate(mode))
    widening = 1 + 0.7 / math.sqrt(d)

    def departure(z: Floats) -> Floats:
        points, log_jacobian = whitening.points(z)
        return target.evaluate(points) + log_jacobian - log_normal(z)

    z = _EDGE * np.hstack([np.eye(d), -np.eye(d)])
    values, previous = departure(z), 1.0
    for degree in (n for n in range(3, 8) if terms(d, n) <= MAX_TERMS):
        more = widening * normal_points(d, seed, z.shape[1] - 2 * d, points_needed(d, degree))
        z, values = np.hstack([z, more]), np.concatenate([values, departure(more)])
        at_edge = values[: 2 * d].max() - np.median(values) - _EDGE**2 / 2
        if not np.isfinite(values).all() or at_edge > -4:
            break
        weights = normalised(values + log_normal(z) - log_normal(z / widening))[0]
        regression = Regression(z, weights, degree)
        misfit = RESIDUAL_TO_ERROR * regression.misfit(values)
        if misfit < tolerance / 2:
            polynomial = regression.fit(values)
            sample, error = _sample(target, whitening, polynomial, tolerance - misfit, seed)
            cloud = sample.cloud()
            inside = polynomial.within(cloud.points.T)
            rule = regression.rule(mean_monomials(inside, cloud.weights, degree))
            nodes = Nodes(whitening(z.T), rule)
            node_error = (misfit + error + regression.misfit(target.influence(nodes))) / 2
            if max(node_error + spare, misfit + error) <= tolerance:
                name, density = f"polynomial rule of degree {degree}", _Mapped(sample, whitening)
                return Integral(
                    name, nodes, density, sample.log_value, misfit + error, node_error, len(nodes)
                )
        elif misfit > previous / 2:
            break
        previous = misfit
    return None

"""The cheap rule for many groups: a polynomial stands in for a costly, nearly normal log density.

The check is the polynomial's leave-one-out residual. A change of RMS e in the log density
moves a mean by at most e SDs, so the residual bounds the error.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations_with_replacement

import numpy as np

from partialpool.arrays import Floats
from partialpool.integrate.flow import Flow, Probit, log_normal
from partialpool.integrate.modes import Mode
from partialpool.integrate.sampling import Proposal, log_integral, normal_points, sample_from
from partialpool.integrate.target import Density, Function, Integral, Nodes, Target, normalised
from partialpool.work import CHUNK, chunks

_POINTS_PER_TERM = 2.5
_MAX_TERMS = 2_100
_EDGE = 4.5  # SDs along each axis, where the density must have died away
_RESIDUAL_TO_ERROR = 2.0  # a tail quantile moves more than a mean


@cache
def _recipe(d: int, degree: int) -> list[tuple[int, int]]:
    """Each monomial after 1, as an earlier one times an axis."""
    terms = [t for n in range(degree + 1) for t in combinations_with_replacement(range(d), n)]
    place = {term: i for i, term in enumerate(terms)}
    return [(place[term[:-1]], term[-1]) for term in terms[1:]]


def _monomials(z: Floats, degree: int) -> Floats:
    recipe = _recipe(len(z), degree)
    basis = np.ones((len(recipe) + 1, z.shape[1]))
    for row, (earlier, axis) in zip(basis[1:], recipe, strict=True):
        np.multiply(basis[earlier], z[axis], out=row)
    return basis


@dataclass(frozen=True)
class _Polynomial:
    """The log density of z, which is nearly standard normal."""

    coefficients: Floats
    degree: int
    radius: float  # beyond which nothing was measured, and the correction stays as it is

    def basis(self, z: Floats) -> Floats:
        length = np.sqrt(np.einsum("dk,dk->k", z, z))
        return _monomials(z * (self.radius / np.maximum(length, self.radius)), self.degree)

    def parts(self, count: int) -> list[slice]:
        return chunks(count, max(1024, 8 * CHUNK / len(self.coefficients)))

    def __call__(self, points: Floats) -> Floats:
        z = points.T
        corrections = [
            self.coefficients @ self.basis(z[:, part]) for part in self.parts(len(points))
        ]
        return log_normal(z) + np.concatenate(corrections)


@dataclass(frozen=True)
class _Whitening:
    probit: Probit
    centre: Floats
    root: Floats

    def points(self, z: Floats) -> tuple[Floats, Floats]:
        points, log_jacobian = self.probit.points(self.centre[:, None] + self.root @ z)
        return points, log_jacobian + np.log(np.abs(np.diag(self.root))).sum()

    def __call__(self, points: Floats) -> Floats:
        return self.points(points.T)[0]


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
    values, previous = departure(z), math.inf
    for degree in range(3, 9):
        terms = math.comb(d + degree, d)
        if terms > _MAX_TERMS:
            break
        have = z.shape[1] - 2 * d
        more = widening * normal_points(d, seed, 0, have, int(_POINTS_PER_TERM * terms) + 6)
        z, values = np.hstack([z, more]), np.concatenate([values, departure(more)])
        middle = np.median(values)
        if not np.isfinite(values).all() or values[: 2 * d].max() - middle > _EDGE**2 / 2 - 4:
            break
        weights = normalised(values + log_normal(z) - log_normal(z / widening))[0]
        scale = np.sqrt(weights + 0.01 / len(weights))
        q, r = np.linalg.qr((_monomials(z, degree) * scale).T)
        spare_share = 1 - np.einsum("kt,kt->k", q, q)

        def residual(
            f: Floats,
            q: Floats = q,
            scale: Floats = scale,
            weights: Floats = weights,
            kept: Floats = spare_share,
        ) -> float:
            left = (f * scale - (f * scale) @ q @ q.T) / (scale * kept)
            return float(np.sqrt(left**2 @ weights).max(initial=0))

        error = _RESIDUAL_TO_ERROR * residual(values - middle)
        if error < tolerance / 2:
            coefficients = np.linalg.solve(r, q.T @ ((values - middle) * scale))
            coefficients[0] += middle
            polynomial = _Polynomial(coefficients, degree, float(np.linalg.norm(z, axis=0).max()))
            integral, moments = _integrate(
                target, whitening, polynomial, tolerance - spare - error, seed
            )
            nodes = Nodes(whitening(z.T), scale * (q @ np.linalg.solve(r.T, moments)))
            node_error = error + integral.error / 2 + residual(target.influence(nodes)) / 2
            if max(node_error + spare, integral.error + error) <= tolerance:
                return replace(
                    integral,
                    nodes=nodes,
                    error=integral.error + error,
                    node_error=node_error,
                    evaluations=len(nodes),
                )
        elif error > min(1.0, 0.8 * previous):
            break
        previous = error
    return None


@dataclass(frozen=True)
class _Mapped:
    """A density of z, seen as one of the points."""

    density: Density
    to_points: _Whitening

    def cloud(self) -> Nodes:
        cloud = self.density.cloud()
        return Nodes(self.to_points(cloud.points), cloud.weights)

    def summarise(self, function: Function, probabilities: Sequence[float]) -> Floats:
        return self.density.summarise(lambda z: function(self.to_points(z)), probabilities)

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        return self.to_points(self.density.draw(count, rng))


def _integrate(
    target: Target, whitening: _Whitening, polynomial: _Polynomial, tolerance: float, seed: int
) -> tuple[Integral, Floats]:
    """The polynomial's integral, without nodes, and the means of its monomials."""
    d = len(whitening.centre)
    straight = np.zeros(d, dtype=bool)
    cheap = replace(
        target, log_density=polynomial, report=lambda z: target.report(whitening(z)), cost=1e-6
    )
    flow = Flow.normal(np.zeros(d), np.eye(d), max(2.5, 1.1 * math.sqrt(d)))
    sample, error = sample_from(
        cheap, Proposal(Probit(straight, np.zeros(d)), (flow,)), tolerance, seed
    )
    cloud = sample.cloud()
    moments = sum(
        polynomial.basis(cloud.points[part].T) @ cloud.weights[part]
        for part in polynomial.parts(len(cloud))
    )
    name = f"polynomial rule of degree {polynomial.degree}"
    integral = Integral(
        name, cloud, _Mapped(sample, whitening), log_integral(sample), error, error, 0
    )
    return integral, np.asarray(moments)

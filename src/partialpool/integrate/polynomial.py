"""Polynomials in several variables, fitted by weighted least squares. Arrays are (d, K)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement

import numpy as np

from partialpool.arrays import Floats
from partialpool.work import CHUNK, chunks

MAX_TERMS = 2_100
# A change of RMS e in a log density moves a mean by at most e SDs, and a tail quantile by more.
RESIDUAL_TO_ERROR = 2.0


def terms(d: int, degree: int) -> int:
    return math.comb(d + degree, d)


def points_needed(d: int, degree: int) -> int:
    return int(2.5 * terms(d, degree)) + 6


@cache
def _recipe(d: int, degree: int) -> list[tuple[int, int]]:
    """Each monomial after 1, as an earlier one times an axis."""
    powers = [t for n in range(degree + 1) for t in combinations_with_replacement(range(d), n)]
    place = {power: i for i, power in enumerate(powers)}
    return [(place[power[:-1]], power[-1]) for power in powers[1:]]


def _monomials(z: Floats, degree: int) -> Floats:
    recipe = _recipe(len(z), degree)
    basis, z = np.empty((len(recipe) + 1, z.shape[1])), np.ascontiguousarray(z)
    basis[0] = 1
    for row, (earlier, axis) in zip(basis[1:], recipe, strict=True):
        np.multiply(basis[earlier], z[axis], out=row)
    return basis


def _in_chunks(z: Floats, degree: int) -> Iterator[tuple[slice, Floats]]:
    for part in chunks(z.shape[1], max(1024, 4 * CHUNK / terms(len(z), degree))):
        yield part, _monomials(z[:, part], degree)


def mean_monomials(z: Floats, weights: Floats, degree: int) -> Floats:
    return np.asarray(sum(basis @ weights[part] for part, basis in _in_chunks(z, degree)))


@dataclass(frozen=True)
class Polynomial:
    coefficients: Floats
    degree: int
    radius: float  # beyond which nothing was measured, and the value stays as it is

    def within(self, z: Floats) -> Floats:
        return np.asarray(
            z * (self.radius / np.maximum(np.sqrt(np.einsum("dk,dk->k", z, z)), self.radius))
        )

    def __call__(self, z: Floats) -> Floats:
        bases = _in_chunks(self.within(z), self.degree)
        return np.concatenate([self.coefficients @ basis for _, basis in bases])


class Regression:
    """On points z whose posterior weights are `weights`. The `floor` gives every point some say."""

    def __init__(self, z: Floats, weights: Floats, degree: int, floor: float = 0.01) -> None:
        self.weights, self.degree = weights, degree
        self.radius = float(np.linalg.norm(z, axis=0).max())
        self.scale = np.sqrt(weights + floor / len(weights))
        self.q, self.r = np.linalg.qr((_monomials(z, degree) * self.scale).T)
        self.kept = np.maximum(1 - np.einsum("kt,kt->k", self.q, self.q), 1e-12)

    def fit(self, values: Floats) -> Polynomial:
        middle = values @ self.weights
        coefficients = np.linalg.solve(self.r, ((values - middle) * self.scale) @ self.q)
        coefficients[0] += middle
        return Polynomial(coefficients, self.degree, self.radius)

    def on_residuals(self, weights: Floats) -> Floats:
        """Weights (K, n) on values that give what `weights` give on their residuals."""
        scaled = weights / (self.scale * self.kept)[:, None]
        return np.asarray(self.scale[:, None] * (scaled - self.q @ (self.q.T @ scaled)))

    def residuals(self, values: Floats) -> Floats:
        """Each value less its prediction from all the other points."""
        scaled = (values - (values @ self.weights)[..., None]) * self.scale
        return np.asarray((scaled - scaled @ self.q @ self.q.T) / (self.scale * self.kept))

    def misfit(self, values: Floats) -> float:
        """The largest RMS residual among the rows of `values`."""
        return float(np.sqrt(self.residuals(values) ** 2 @ self.weights).max(initial=0))

    def rule(self, mean_monomials: Floats) -> Floats:
        """Weights on the points that give these means exactly."""
        return np.asarray(self.scale * (self.q @ np.linalg.solve(self.r.T, mean_monomials)))

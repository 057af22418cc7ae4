"""Polynomials in several variables, fitted by ridge regression. Points are (d, K).

A term is a product of each axis's own orthonormal polynomials. The ridge favours low degrees and
few axes in a term, so there may be more terms than points. The last rows of the points may be
guides: known shapes, each of which is one more term.
"""

import copy
import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.work import CHUNK, chunks

_HIGHEST = 14  # degree on one axis
_DECAY = 0.3  # of a term's prior SD, with each degree and each further axis
_NOISE, _ROUGH_NOISE = 1e-6, 3e-3  # its variance, beside that prior


@cache
def _terms(d: int, count: int) -> tuple[Ints, list[tuple[int, int, int]]]:
    """Degrees (T, d); and each term after 1 as an earlier one times an axis's polynomial."""
    places: dict[tuple[int, ...], int] = {}
    queue, recipe = [(0, 0, (0,) * d, 0)], []
    while queue and len(places) < count:
        _, _, degrees, last = heapq.heappop(queue)
        if places:
            recipe.append((places[degrees[:last] + (0,) * (d - last)], last, degrees[last]))
        places[degrees] = len(places)
        for a in range(last + (degrees[last] == _HIGHEST), d):
            next_ = (*degrees[:a], degrees[a] + 1, *degrees[a + 1 :])
            rank = sum(next_) + (d - next_.count(0)) * (sum(next_) > 2)
            heapq.heappush(queue, (rank, d - next_.count(0), next_, a))
    return np.array(list(places)), recipe


@dataclass(frozen=True)
class Basis:
    """On the box that holds the fitted points. Outside it, a point counts as the nearest within."""

    middle: Floats
    half: Floats
    orthonormal: Floats  # (d, degrees, degrees), from Chebyshev polynomials
    count: int  # of the products
    guides: Floats  # (guides, 1 + d + guides): takes the linear terms out of each, and bounds it

    @classmethod
    def on(cls, points: Floats, weights: Floats, count: int, guides: int) -> "Basis":
        x = points[: len(points) - guides]
        low, high = x.min(axis=1, keepdims=True), x.max(axis=1, keepdims=True)
        middle, half, degrees = (low + high) / 2, (high - low) / 2 + 1e-12, _terms(len(x), count)[0]
        z, weights = (x - middle) / half, weights + 0.3 / len(weights)
        tables = chebvander(z, degrees.max())
        grams = (tables * weights[:, None]).swapaxes(1, 2) @ tables
        roots = np.linalg.cholesky(grams + 1e-3 * np.eye(grams.shape[1]))
        rows = np.vstack([np.ones(len(weights)), z, points[len(x) :]]) * np.sqrt(weights)
        linear, own = np.split(rows, [1 + len(x)])
        turn = np.hstack([-own @ np.linalg.pinv(linear), np.eye(guides)])
        turn /= np.maximum(np.linalg.norm(turn @ rows, axis=1, keepdims=True) / 30, 1)
        return cls(middle, half, np.linalg.inv(roots), len(degrees), turn)

    def scaled(self, points: Floats) -> Floats:
        z = (points[: len(self.half)] - self.middle) / self.half
        if not len(self.guides):
            return z
        return np.vstack(
            [z, self.guides[:, :1] + self.guides[:, 1:] @ np.vstack([z, points[len(z) :]])]
        )

    def beyond(self, z: Floats) -> Floats:
        """How far scaled points lie outside the box, in its half-widths."""
        return np.asarray(np.maximum(np.abs(z[: len(self.half)]) - 1, 0).sum(axis=0))

    def at(self, z: Floats) -> Floats:
        """(T, K), from scaled points. The guides come last."""
        d = len(self.half)
        tables = chebvander(np.clip(z[:d], -1, 1), self.orthonormal.shape[1] - 1)
        tables = self.orthonormal @ tables.swapaxes(1, 2)
        values = np.empty((self.count + len(self.guides), z.shape[1]))
        values[0], values[self.count :] = 1, z[d:]
        for row, (earlier, axis, degree) in zip(values[1:], _terms(d, self.count)[1], strict=False):
            np.multiply(values[earlier], tables[axis, degree], out=row)
        return values

    def in_chunks(self, z: Floats) -> Iterator[tuple[slice, Floats]]:
        for part in chunks(z.shape[1], max(1024, 8 * CHUNK / self.count)):
            yield part, self.at(z[:, part])

    def means(self, x: Floats, weights: Floats) -> Floats:
        parts = self.in_chunks(self.scaled(x))
        return np.asarray(sum(weights[..., part] @ values.T for part, values in parts))


class Regression:
    """On points whose posterior weights are `weights`. The `floor` gives every point some say."""

    def __init__(
        self, x: Floats, weights: Floats, count: int, floor: float = 0.05, guides: int = 0
    ) -> None:
        self.noise = _NOISE
        self.weights, self.basis = weights, Basis.on(x, weights, count, guides)
        self.degrees = np.pad(_terms(len(x) - guides, self.basis.count)[0], [(0, guides), (0, 0)])
        self.scale = np.sqrt(weights * len(weights) + floor)
        self.terms = self.basis.at(self.basis.scaled(x)) * self.scale
        total, axes = self.degrees.sum(axis=1), (self.degrees > 0).sum(axis=1)
        prior = _DECAY ** (total + axes - 1.0) * np.select([total == 0, total == 1], [10, 3], 1)
        prior[self.basis.count :] = 1
        self.first_prior = prior
        self._solve(prior)

    def _solve(self, prior: Floats) -> None:
        """In the space of the points or that of the terms, whichever is smaller."""
        self.prior, a = prior, self.terms * prior[:, None]
        self.dual = None
        if len(a) >= a.shape[1]:
            self.dual = np.linalg.inv(a.T @ a + self.noise * np.eye(a.shape[1]))
            self.fit, self.kept = prior[:, None] * (a @ self.dual), self.dual.diagonal()
        else:
            self.fit = prior[:, None] * (np.linalg.inv(a @ a.T + self.noise * np.eye(len(a))) @ a)
            self.kept = np.maximum(1 - np.einsum("tk,tk->k", self.fit, self.terms), 1e-6)

    def rougher(self, adapted: bool) -> "Regression":
        """For values that no polynomial fits closely."""
        other = copy.copy(self)
        other.noise = _ROUGH_NOISE
        other._solve(self.prior if adapted else self.first_prior)
        return other

    def adapt(self, values: Floats) -> None:
        """Each set of axes gets the prior SD that its terms bear out (MacKay, 1992)."""
        sets = np.unique(self.degrees > 0, axis=0, return_inverse=True)[1]
        curved = self.degrees.sum(axis=1) > 1
        for _ in range(3):
            squares = curved * (self.coefficients(values - values.mean()) / self.prior) ** 2
            used = curved * np.einsum("tk,tk->t", self.fit, self.terms).clip(0)
            usual = squares.sum() / (used.sum() + 1e-300) + 1e-300
            ratios = (np.bincount(sets, squares) / usual + 0.03) / (np.bincount(sets, used) + 0.1)
            self._solve(self.prior * np.where(curved, np.sqrt(ratios)[sets], 1))

    def coefficients(self, values: Floats) -> Floats:
        middle = values @ self.weights
        found = self.fit @ ((values - middle) * self.scale)
        found[0] += middle
        return np.asarray(found)

    def ceiling(self, values: Floats) -> Floats:
        """Coefficients that lie above all values. Only quadratic terms join two axes, for it is
        the other products that run wild between the points and the corners of their box."""
        tame = ((self.degrees > 0).sum(axis=1) < 2) | (self.degrees.sum(axis=1) == 2)
        tame[self.basis.count :] = False
        prior, middle = self.prior[tame], values @ self.weights
        a, found = self.terms[tame] * prior[:, None], np.zeros(len(tame))
        gram = a @ a.T + 100 * _NOISE * np.eye(len(a))
        found[tame] = prior * np.linalg.solve(gram, a @ ((values - middle) * self.scale))
        found[0] += (values - found @ self.terms / self.scale).max() + 0.5
        return found

    def _unexplained(self, scaled: Floats) -> Floats:
        if self.dual is None:
            return np.asarray(scaled - scaled @ self.fit.T @ self.terms)
        return np.asarray(scaled @ self.dual)

    def residuals(self, values: Floats) -> Floats:
        """Each value (..., K) less its prediction from all the other points."""
        scaled = (values - (values @ self.weights)[..., None]) * self.scale
        return np.asarray(self._unexplained(scaled) / (self.scale * self.kept))

    def on_residuals(self, weights: Floats) -> Floats:
        """Weights (n, K) on values that give what `weights` give on their residuals."""
        return np.asarray(self.scale * self._unexplained(weights / (self.scale * self.kept)))

    def rule(self, x: Floats, weights: Floats) -> Floats:
        """Weights on the fitted points that integrate each term as `weights` (..., K) on x do."""
        found = self.scale * (self.basis.means(x, weights) @ self.fit)
        return np.asarray(
            found + (weights.sum(axis=-1) - found.sum(axis=-1))[..., None] * self.weights
        )

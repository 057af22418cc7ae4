"""Polynomials in several variables, fitted by ridge regression. Points are (d, K).

A term is a product of each axis's own orthonormal polynomials, and there are T terms. The ridge is
a normal prior on their coefficients. It favours low degrees and few axes in a term, so there may be
more terms than points. The last rows of the points may be *guides*: not coordinates, but known
functions that the values are likely to follow. Each guide is one more term.
"""

import copy
import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.work import CHUNK, chunks

_MARGIN = (
    0.1  # The box is this share wider than the points, for a polynomial holds a little beyond.
)
_HIGHEST = 14  # No term has a higher degree on one axis.
_DECAY = 0.3  # A term's prior SD falls by this factor with each degree and each further axis.
# The constant and the linear terms are penalised less than the decay alone would have it.
_CONSTANT_BOOST = 10
_LINEAR_BOOST = 3
# These are variances of a value about the polynomial, on the scale of that prior. They are larger
# for values that no polynomial fits closely, and for the ceiling, which has fewer terms.
_NOISE = 1e-6
_ROUGH_NOISE = 3e-3
_CEILING_NOISE = 100 * _NOISE
_CLEARANCE = 0.5  # The ceiling lies this far above the value that comes nearest to it.
# A guide is scaled down to this root mean square, so that the ridge still acts on it.
_LARGEST_GUIDE = 30
# The axes' polynomials are orthonormal under the points' weights plus this even share, so that every
# point counts a little. A ridge keeps them defined where the points are too few for the degree.
_EVEN_SHARE = 0.3
_GRAM_RIDGE = 1e-3
_ADAPTATIONS = 3
# Each set of axes starts with these squares and degrees of freedom. Their ratio is below one, so
# the variance shrinks for a set that the values leave open.
_PRIOR_SQUARES = 0.03
_PRIOR_FREEDOM = 0.1


@cache
def _terms(d: int, count: int) -> tuple[Ints, list[tuple[int, int, int]]]:
    """The `count` simplest terms: their degrees on each axis (T, d), and a recipe for their values.

    For each term after the constant, the recipe has (earlier, axis, degree): the term is the one at
    the place `earlier`, times the polynomial of that degree on that axis.
    """
    places: dict[tuple[int, ...], int] = {}
    recipe = []
    queue = [(0, 0, (0,) * d, 0)]  # rank, number of axes, degrees, the last axis with a degree
    while queue and len(places) < count:
        _, _, degrees, last_axis = heapq.heappop(queue)
        if places:
            without_last = degrees[:last_axis] + (0,) * (d - last_axis)
            recipe.append((places[without_last], last_axis, degrees[last_axis]))
        places[degrees] = len(places)
        # No axis before the last is raised, so that each term is queued only once.
        first_axis = last_axis + 1 if degrees[last_axis] == _HIGHEST else last_axis
        for a in range(first_axis, d):
            raised = (*degrees[:a], degrees[a] + 1, *degrees[a + 1 :])
            total = sum(raised)
            axes = d - raised.count(0)
            rank = total + axes if total > 2 else total
            heapq.heappush(queue, (rank, axes, raised, a))
    return np.array(list(places)), recipe


@dataclass(frozen=True)
class Basis:
    """The terms, on a box that holds the fitted points with a margin.

    Outside the box, a point counts as the nearest one within.
    """

    middle: Floats  # (d, 1)
    half_width: Floats  # (d, 1)
    orthonormal: Floats  # (d, degrees, degrees): maps Chebyshev polynomials to each axis's own
    count: int  # of the terms, without the guides
    guide_map: Floats  # (guides, 1 + d + guides): takes the linear terms out of each, and bounds it

    @classmethod
    def on(cls, points: Floats, weights: Floats, count: int, guides: int) -> "Basis":
        d = len(points) - guides
        x = points[:d]
        low = x.min(axis=1, keepdims=True)
        high = x.max(axis=1, keepdims=True)
        middle = (low + high) / 2
        half_width = (1 + _MARGIN) * (high - low) / 2 + 1e-12
        z = (x - middle) / half_width
        weights = weights + _EVEN_SHARE / len(weights)

        degrees = _terms(d, count)[0]
        chebyshev = chebvander(z, degrees.max())
        grams = (chebyshev * weights[:, None]).swapaxes(1, 2) @ chebyshev
        roots = np.linalg.cholesky(grams + _GRAM_RIDGE * np.eye(grams.shape[1]))

        rows = np.vstack([np.ones(len(weights)), z, points[d:]]) * np.sqrt(weights)
        linear_rows, guide_rows = np.split(rows, [1 + d])
        guide_map = np.hstack([-guide_rows @ np.linalg.pinv(linear_rows), np.eye(guides)])
        sizes = np.linalg.norm(guide_map @ rows, axis=1, keepdims=True)
        guide_map /= np.maximum(sizes / _LARGEST_GUIDE, 1)
        return cls(middle, half_width, np.linalg.inv(roots), len(degrees), guide_map)

    @property
    def dimension(self) -> int:
        return len(self.middle)

    def scaled(self, points: Floats) -> Floats:
        """Coordinates that run from -1 to 1 within the box, and below them the guides' terms."""
        d = self.dimension
        z = (points[:d] - self.middle) / self.half_width
        if not len(self.guide_map):
            return z
        guides = self.guide_map[:, :1] + self.guide_map[:, 1:] @ np.vstack([z, points[d:]])
        return np.vstack([z, guides])

    def beyond(self, z: Floats) -> Floats:
        """How far scaled points lie outside the box, in its half-widths."""
        return np.asarray(np.maximum(np.abs(z[: self.dimension]) - 1, 0).sum(axis=0))

    def at(self, z: Floats) -> Floats:
        """(T, K): the terms at scaled points. The guides come last."""
        d = self.dimension
        chebyshev = chebvander(np.clip(z[:d], -1, 1), self.orthonormal.shape[1] - 1)
        polynomials = self.orthonormal @ chebyshev.swapaxes(1, 2)
        terms = np.empty((self.count + len(self.guide_map), z.shape[1]))
        terms[0] = 1
        terms[self.count :] = z[d:]
        recipe = _terms(d, self.count)[1]
        for row, (earlier, axis, degree) in zip(terms[1:], recipe, strict=False):
            np.multiply(terms[earlier], polynomials[axis, degree], out=row)
        return terms

    def in_chunks(self, z: Floats) -> Iterator[tuple[slice, Floats]]:
        for columns in chunks(z.shape[1], max(1024, 8 * CHUNK / self.count)):
            yield columns, self.at(z[:, columns])

    def means(self, x: Floats, weights: Floats) -> Floats:
        """(..., T): each term's sum over the points x, under `weights` (..., K)."""
        pieces = self.in_chunks(self.scaled(x))
        return np.asarray(sum(weights[..., columns] @ terms.T for columns, terms in pieces))


class Regression:
    """On points whose posterior weights are `weights`. The `floor` gives every point some say.

    The fit is linear in the values, so one regression serves any values at its points:

        coefficients = fit @ (scale * values)

    where `scale` (K,) is the root of each point's weight in the regression, and `fit` is (T, K).
    """

    def __init__(
        self,
        x: Floats,
        weights: Floats,
        count: int,
        *,
        floor: float = 0.05,
        guides: int = 0,
        adapted_to: Floats | None = None,
    ) -> None:
        self.noise = _NOISE
        self.weights = weights
        self.basis = Basis.on(x, weights, count, guides)
        degrees = _terms(self.basis.dimension, self.basis.count)[0]
        self.degrees = np.pad(degrees, [(0, guides), (0, 0)])
        self.scale = np.sqrt(weights * len(weights) + floor)
        self.terms = self.basis.at(self.basis.scaled(x)) * self.scale
        self.is_dual = len(self.terms) >= len(weights)
        total = self.degrees.sum(axis=1)
        axes = (self.degrees > 0).sum(axis=1)
        boost = np.select([total == 0, total == 1], [_CONSTANT_BOOST, _LINEAR_BOOST], 1)
        prior_sd = _DECAY ** (total + axes - 1.0) * boost
        prior_sd[self.basis.count :] = 1
        self.first_prior_sd = prior_sd
        self._solve(prior_sd if adapted_to is None else self._adapted_prior(adapted_to))

    @cached_property
    def _gram(self) -> Floats:
        return np.asarray(self.terms @ self.terms.T)

    def _inverse(self, prior_sd: Floats) -> Floats:
        """In the space of the points (the dual form) or that of the terms, whichever is smaller."""
        if self.is_dual:
            design = self.terms * prior_sd[:, None]
            gram = design.T @ design
        else:
            gram = self._gram * np.outer(prior_sd, prior_sd)
        return np.linalg.inv(gram + self.noise * np.eye(len(gram)))

    def _solve(self, prior_sd: Floats) -> None:
        """A residual over `one_minus_leverage` is the leave-one-out residual.

        The dual form has both divided by the noise, which cancels.
        """
        self.prior_sd = prior_sd
        design = self.terms * prior_sd[:, None]
        self.inverse = self._inverse(prior_sd)
        if self.is_dual:
            self.fit = prior_sd[:, None] * (design @ self.inverse)
            self.one_minus_leverage = self.inverse.diagonal()
        else:
            self.fit = prior_sd[:, None] * (self.inverse @ design)
            leverage = np.einsum("tk,tk->k", self.fit, self.terms)
            self.one_minus_leverage = np.maximum(1 - leverage, 1e-6)

    def rougher(self, *, adapted: bool) -> "Regression":
        """With a stronger ridge, and with the adapted prior or the first one."""
        other = copy.copy(self)
        other.noise = _ROUGH_NOISE
        other._solve(self.prior_sd if adapted else self.first_prior_sd)
        return other

    def _standardised(self, scaled: Floats, prior_sd: Floats) -> tuple[Floats, Floats]:
        """Each term's coefficient over its prior SD, and its degrees of freedom."""
        inverse = self._inverse(prior_sd)
        if not self.is_dual:
            return inverse @ (prior_sd * (self.terms @ scaled)), 1 - self.noise * inverse.diagonal()
        design = self.terms * prior_sd[:, None]
        gain = design @ inverse
        return gain @ scaled, np.einsum("tk,tk->t", gain, design)

    def _adapted_prior(self, values: Floats) -> Floats:
        """Each set of axes gets the prior SD that its terms bear out (MacKay, 1992).

        A set's variance is its terms' sum of squared coefficients over their degrees of freedom.
        The constant, the linear terms and the guides keep their prior.
        """
        sets = np.unique(self.degrees > 0, axis=0, return_inverse=True)[1]
        curved = self.degrees.sum(axis=1) > 1
        scaled = (values - values @ self.weights) * self.scale
        prior_sd = self.first_prior_sd
        for _ in range(_ADAPTATIONS):
            coefficients, freedom = self._standardised(scaled, prior_sd)
            squares = curved * coefficients**2
            freedom = curved * freedom.clip(0)
            pooled_variance = squares.sum() / (freedom.sum() + 1e-300) + 1e-300
            set_squares = np.bincount(sets, squares) / pooled_variance + _PRIOR_SQUARES
            set_freedom = np.bincount(sets, freedom) + _PRIOR_FREEDOM
            factors = np.sqrt(set_squares / set_freedom)
            prior_sd = prior_sd * np.where(curved, factors[sets], 1)
        return np.asarray(prior_sd)

    def coefficients(self, values: Floats) -> Floats:
        """(T,). The values' mean goes straight to the constant, so the ridge does not shrink it."""
        mean = values @ self.weights
        coefficients = self.fit @ ((values - mean) * self.scale)
        coefficients[0] += mean
        return np.asarray(coefficients)

    def ceiling(self, values: Floats) -> Floats:
        """(T,): the coefficients of a simpler polynomial that lies above all the values.

        Only its quadratic terms join two axes, for it is the other products that run wild between
        the points and the corners of their box.
        """
        on_one_axis = (self.degrees > 0).sum(axis=1) < 2
        simple = on_one_axis | (self.degrees.sum(axis=1) == 2)
        simple[self.basis.count :] = False
        prior_sd = self.prior_sd[simple]
        design = self.terms[simple] * prior_sd[:, None]
        gram = design @ design.T + _CEILING_NOISE * np.eye(len(design))
        centred = (values - values @ self.weights) * self.scale
        coefficients = np.zeros(len(simple))
        coefficients[simple] = prior_sd * np.linalg.solve(gram, design @ centred)
        coefficients[0] += (values - coefficients @ self.terms / self.scale).max() + _CLEARANCE
        return coefficients

    def _unexplained(self, scaled: Floats) -> Floats:
        """Ordinary residuals, on the same scale as `one_minus_leverage`."""
        if not self.is_dual:
            return np.asarray(scaled - scaled @ self.fit.T @ self.terms)
        return np.asarray(scaled @ self.inverse)

    def residuals(self, values: Floats) -> Floats:
        """Each value (..., K) less its prediction from all the other points."""
        scaled = (values - (values @ self.weights)[..., None]) * self.scale
        return np.asarray(self._unexplained(scaled) / (self.scale * self.one_minus_leverage))

    def on_residuals(self, weights: Floats) -> Floats:
        """Weights (n, K) on values that give what `weights` give on their residuals."""
        scaled = weights / (self.scale * self.one_minus_leverage)
        return np.asarray(self.scale * self._unexplained(scaled))

    def rule(self, x: Floats, weights: Floats) -> Floats:
        """Weights on the fitted points that integrate each term as `weights` (..., K) on x do."""
        rule = self.scale * (self.basis.means(x, weights) @ self.fit)
        missing = weights.sum(axis=-1) - rule.sum(axis=-1)  # The ridge shrinks the constant too.
        return np.asarray(rule + missing[..., None] * self.weights)

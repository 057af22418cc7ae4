"""The points at which the log density has been found, and the polynomial that is fitted to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from partialpool.integrate.importance.base_points import even_normals
from partialpool.integrate.importance.proposal import Proposal
from partialpool.integrate.regression import Basis, Regression
from partialpool.integrate.target import (
    Function,
    Leeway,
    Target,
)
from partialpool.numerics import costs
from partialpool.numerics.arrays import Bools, Floats, normalised

RELEVANT = 14.0  # log weight below the best, past which a point is not fitted
LEAST_GROWTH = 0.3  # the share by which the points grow in a turn, since each pays for a new fit
_OVERSHOOT = 7.0  # of the polynomial above such a point, at which it is fitted after all
_FAR = 4.2  # the normal score of the points that hold each axis's tails
_FALL = 10.0  # of the log density, for each half-width beyond the box of the fitted points
_DOUBTED_FALL = (
    0.7  # the share of that fall which is in doubt, even where the polynomial bears it out
)
_MOST_DOUBT = 5.0  # on the log scale, so that one far point of a sample does not decide the error
_POOR_FIT = 0.01  # mean squared leave-one-out residual, above which a stronger ridge is tried


@dataclass(frozen=True)
class StandIn:
    """The log density, with the polynomial in the place of its costly part."""

    cheap_part: Function
    smooth: Function
    basis: Basis
    coefficients: Floats  # (2, terms): of the polynomial, and of a simpler one that caps it

    def __call__(self, points: Floats) -> Floats:
        z = self.basis.scaled(self.smooth(points))
        costly = self._within_box(z) - _FALL * self.basis.beyond(z)
        return np.asarray(self.cheap_part(points) + costly)

    def _within_box(self, z: Floats) -> Floats:
        polynomial, ceiling = np.hstack(
            [self.coefficients @ terms for _, terms in self.basis.in_chunks(z)]
        )
        return np.asarray(np.minimum(polynomial, ceiling))

    def doubt(self, z: Floats) -> Floats:
        """For scaled points outside the box: the factor of their mass by which it may be wrong.

        The assumed fall suits a normal density. A long tail falls more slowly, and is taken to go on
        as it does over the same distance inside the box.
        """
        d = self.basis.dimension
        mirrored = z.copy()
        mirrored[:d] = 2 * z[:d].clip(-1, 1) - z[:d]
        assumed_fall = _FALL * self.basis.beyond(z)
        inner_fall = np.maximum(self._within_box(mirrored) - self._within_box(z), 0)
        if_slower = np.expm1(np.minimum(assumed_fall - inner_fall, _MOST_DOUBT))
        return np.asarray(np.maximum(if_slower, np.minimum(_DOUBTED_FALL * assumed_fall, 2)))


def best_regression(target: Target, points: Floats, values: Floats, weights: Floats) -> Regression:
    """Of up to three candidates, the one that best predicts each value from the others."""
    d = target.dimension
    smooth = target.smooth(points)
    shares = weights / weights.sum()

    def weighted_loss(regression: Regression) -> float:
        return float(np.square(regression.residuals(values)) @ weights)

    def unweighted_loss(regression: Regression) -> float:
        return float(np.square(regression.residuals(values)).sum())

    terms = min(2 * len(points), 30 * d if target.approximation else 80 * d)
    best = Regression(smooth, shares, terms, guides=target.guides, adapted_to=values)

    # A close fit swings most where there is about one point for each term, or where no polynomial
    # can follow the values. A stronger ridge may then do better.
    nearly_interpolates = 0.6 < len(points) / terms < 1.6
    if nearly_interpolates or weighted_loss(best) > _POOR_FIT * weights.sum():
        best = min(best, best.rougher(adapted=True), key=weighted_loss)

    # A nearly normal density may need no more than a full quadratic and each axis's cube.
    few_terms = (d + 1) * (d + 2) // 2 + d
    if target.regular and len(points) > 1.5 * few_terms:
        nearly_quadratic = Regression(smooth, shares, few_terms, guides=target.guides)
        best = min(best, nearly_quadratic, key=unweighted_loss)
    return best


class FittedPoints:
    """The points at which the costly density has been evaluated and was finite."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.d = target.dimension
        self.evaluations = 0
        self.drawn = 0  # how much of the sequence of even normals is used up
        self.uneven = False  # whether a few points have ever held most of the weight
        self.points: Floats = np.empty((0, self.d))
        self.log_densities: Floats = np.empty(0)
        self.costly: Floats = np.empty(0)  # the costly part of those
        self.depth: Floats = np.empty(0)  # the log weight, below the largest in its batch
        self.weights: Floats = np.empty(0)  # a batch's add up to its effective size

    def extend(
        self, proposal: Proposal, count: int, with_tails: bool, outliers: Sequence[Floats] = ()
    ) -> None:
        """Adds a batch of `count` points, spread a little wider than the proposal.

        `with_tails` adds a far point on either side of each axis. These and the `outliers` get
        next to no weight: they are there to widen the box in which the polynomial is known.
        """
        z = even_normals(self.d, self.drawn, self.drawn + count)
        self.drawn += count
        scores = (1 + 0.6 / math.sqrt(self.d)) * z
        log_base = -(z * z).sum(axis=0) / 2
        if with_tails:
            scores = np.hstack([scores, _FAR * np.eye(self.d), -_FAR * np.eye(self.d)])
            log_base = np.append(log_base, np.zeros(2 * self.d))
        # Under a flat density the weights are the proposal's part alone. `_add` brings the target's.
        _, points, log_weights, _ = proposal.weigh(
            lambda points: np.zeros(len(points)), (scores, log_base)
        )
        if len(outliers):
            least = log_weights.min(where=np.isfinite(log_weights), initial=0)
            log_weights = np.append(log_weights, np.full(len(outliers), least))
            points = np.vstack([points, outliers])
        self._add(points, log_weights)

    def _add(self, points: Floats, log_weights: Floats) -> None:
        values = self.target.evaluate(points)
        self.evaluations += len(points)
        alive = np.isfinite(log_weights + values)
        if not alive.any():
            return
        weights = normalised((log_weights + values)[alive])[0]
        points = points[alive]
        self.points = np.vstack([self.points, points])
        self.log_densities = np.append(self.log_densities, values[alive])
        self.costly = np.append(self.costly, values[alive] - self.target.cheap_part(points))
        self.depth = np.append(self.depth, -np.log(weights / weights.max() + 1e-300))
        self.weights = np.append(self.weights, weights / (weights @ weights))

    def fit(self) -> tuple[StandIn, Regression, Bools, Floats]:
        """The stand-in, its regression, which points were fitted, and their leave-one-out residuals."""
        target = self.target
        # A point whose weight is low only through the cheap part is still worth fitting.
        depth = np.minimum(self.depth, self.costly.max() - self.costly)
        fitted = depth < RELEVANT
        # If a deeper point has to be fitted, it counts as lying just at the relevant depth.
        raised = self.costly + np.maximum(depth - RELEVANT, 0)
        while True:
            points = self.points[fitted]
            values = raised[fitted]
            regression = best_regression(target, points, values, self.weights[fitted])
            coefficients = np.array([regression.coefficients(values), regression.ceiling(values)])
            stand_in = StandIn(target.cheap_part, target.smooth, regression.basis, coefficients)
            # A point that was too low to fit joins in if the polynomial puts mass there.
            overshot = np.zeros_like(fitted)
            if not fitted.all():
                left_out = self.points[~fitted]
                predicted = stand_in(left_out) - target.cheap_part(left_out)
                overshot[~fitted] = predicted > raised[~fitted] + _OVERSHOOT
            if not overshot.any():
                return stand_in, regression, fitted, regression.residuals(values)
            fitted |= overshot

    def settles(self, error: float, aim: float) -> bool:
        """Whether to stop at this error, given that it falls about as fast as the points grow."""
        seconds = self.evaluations * (self.target.cost + costs.FITTED_POINT)
        leeway = remaining(self.target.leeway)
        return leeway.settles(error, aim, lambda factor: seconds * max(factor - 1, LEAST_GROWTH))


def remaining(leeway: Leeway) -> Leeway:
    """What is left of the leeway, once the part for work of more than a moment is spent."""
    return Leeway(1, leeway.after_a_second / leeway.after_a_moment)

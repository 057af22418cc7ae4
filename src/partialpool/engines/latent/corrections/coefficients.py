"""The coefficients' skews at one node, and what pairs of rows add to their shapes."""

from typing import NamedTuple

import numpy as np

from partialpool.engines.latent.corrections.samples import Sample
from partialpool.engines.latent.propagation.sites import Approximation
from partialpool.numerics.arrays import Floats
from partialpool.numerics.skewed import SCORES

# A sum with more skew than this gets a direction of its own in the correction to the evidence.
_SKEWED = 0.2
# A sum this correlated with one that already has a direction would count the same rows twice.
_CORRELATED = 0.5
# The pairs' series holds only for a mild skew. It counts in full up to this, and not at all from twice this.
_MILD_SKEW = 0.35
# A shift of this many SDs is too large for the first term of a series to be trusted.
_LARGEST_SHIFT = 0.15
# The cubic term stops growing at this normal score, so that it cannot dominate the outer knots.
_LARGEST_SCORE = 3


def _whitened(sample: Sample, ep: Approximation, sums: Floats) -> tuple[Floats, Floats, Floats]:
    """The sums and the n sampled rows, in coordinates where the coefficients are independent standard normals.

    Returns a unit vector for each sum (M, p), the rows' correlations with the axes (p, n), and the
    rows' weighted skews (n,).
    """
    along = sums @ ep.normal.axes[0]
    units = along / (np.linalg.norm(along, axis=1, keepdims=True) + 1e-300)
    loadings = ep.normal.row_loadings[0, sample.rows].T / np.sqrt(ep.variances[0, sample.rows])
    return units, loadings, ep.hermites[0, 2, sample.rows] * sample.weights


def skewed_sums(sample: Sample, ep: Approximation, first: Floats, others: Floats) -> Floats:
    """The `first` sum of coefficients, and those `others` that are skewed and nearly independent.

    The rows of a level without events depart together along its coefficient.
    """
    sums = np.vstack([first, others])
    chosen = [0]
    units, loadings, skews = _whitened(sample, ep, sums)
    rho = units @ loadings
    sum_skews = np.abs((rho * rho * rho) @ skews)
    for i in np.argsort(-sum_skews):
        if sum_skews[i] > _SKEWED and np.abs(units[chosen] @ units[i]).max() < _CORRELATED:
            chosen.append(int(i))
    return sums[chosen]


class PairShifts(NamedTuple):
    """What pairs of rows do to M sums of coefficients, in SDs."""

    shifts: Floats  # (M, SCORES), of the knots
    sizes: Floats  # (M,): how far the pairs could move a 97.5% point
    applied: Floats  # (M,): the share of that move which is in `shifts`


def pair_shifts(sample: Sample, ep: Approximation, coefficients: Floats) -> PairShifts:
    """The leading term for dependence between pairs of rows, at one node.

    A marginal's shape takes the rows as independent given the sum. They are not if they share
    another skewed coefficient.
    """
    units, loadings, skews = _whitened(sample, ep, coefficients)
    rho_with_sum = units @ loadings  # (M, n)
    square_lengths = np.einsum("pn,pn->n", loadings, loadings)
    first = skews * rho_with_sum
    second = first * rho_with_sum
    third = second * rho_with_sum

    def with_itself(of_rows: Floats, between_power: int) -> Floats:
        """A row that stands for several has pairs with those, but none with itself."""
        return np.asarray(of_rows**2 @ (square_lengths**between_power / sample.weights))

    # Two rows have the correlation rho_between through the coefficients, the product of their loadings.
    # A sum over pairs factors where that has a power below two. The last sum is a small part of a
    # correction, so single precision will do.
    single = loadings.astype(np.float32)
    squares_between = np.square(single.T @ single)
    through_sum = third.sum(axis=1) ** 2 - with_itself(third, 0)
    once_between = np.square(second @ loadings.T).sum(axis=1) - with_itself(second, 1)
    twice_between = (first.astype(np.float32) @ squares_between * first).sum(axis=1)
    twice_between -= with_itself(first, 2)

    # Given the sum, two rows have the covariance c = rho_between - r, where r is the product of
    # their correlations with the sum. Over all pairs, `tails` adds up the product of their skews
    # times r^2 c, and `variance` the same times r c^2.
    tails = once_between - through_sum
    variance = twice_between - 2 * tails - through_sum
    applied = np.clip(2 - np.abs(third.sum(axis=1)) / _MILD_SKEW, 0, 1)
    z = SCORES.clip(-_LARGEST_SCORE, _LARGEST_SCORE)
    shifts = np.outer(tails + variance / 2, SCORES / 2) + np.outer(tails, z * (z * z - 3) / 8)
    # The factors are those of `shifts` at a score of 2.
    sizes = np.abs(variance) / 2 + 1.25 * np.abs(tails)
    applied *= sizes < _LARGEST_SHIFT
    return PairShifts(shifts * applied[:, None], sizes, applied)

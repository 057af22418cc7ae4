"""The coefficients' skews at one node, and what pairs of rows add to their shapes."""

import numpy as np

from partialpool.engines.latent.corrections.samples import Sample
from partialpool.engines.latent.propagation.sites import Approximation
from partialpool.numerics.arrays import Floats
from partialpool.numerics.skewed import SCORES

_SKEWED = 0.2  # a sum's skew, from which it gets a direction of its own
_INDEPENDENT = 0.5  # unless its correlation with one that has a direction is this large
_MILD_SKEW = 0.35  # up to which the pairs' series counts in full; at twice this, not at all
_LARGEST_SHIFT = 0.15  # in SDs, beyond which the series is not applied either


def _whitened(sample: Sample, at: Approximation, sums: Floats) -> tuple[Floats, Floats, Floats]:
    """In coordinates where the coefficients are independent standard normals.

    Gives a unit vector (M, p) for each of these sums of coefficients; and for the n sampled rows,
    their correlations (p, n) with the axes and their weighted skews (n,).
    """
    along = sums @ at.normal.axes[0]
    units = along / (np.linalg.norm(along, axis=1, keepdims=True) + 1e-300)
    loadings = at.normal.row_loadings[0, sample.rows].T / np.sqrt(at.variances[0, sample.rows])
    return units, loadings, at.hermites[0, 2, sample.rows] * sample.weights


def skewed_sums(sample: Sample, at: Approximation, first: Floats, others: Floats) -> Floats:
    """The `first` sum of coefficients, and those `others` that are skewed and nearly independent.

    The rows of a level without events depart together along its coefficient.
    """
    sums = np.vstack([first, others])
    chosen = [0]
    units, loadings, skews = _whitened(sample, at, sums)
    sum_skews = np.abs((units @ loadings) ** 3 @ skews)
    for i in np.argsort(-sum_skews):
        if sum_skews[i] > _SKEWED and np.abs(units[chosen] @ units[i]).max() < _INDEPENDENT:
            chosen.append(int(i))
    return sums[chosen]


def pair_shifts(
    sample: Sample, at: Approximation, coefficients: Floats
) -> tuple[Floats, Floats, Floats]:
    """What pairs of rows do to these sums of coefficients, at one node.

    Gives the shifts of their knots (M, SCORES); how far the pairs could move a 97.5% point, in SDs
    (M,); and the share of that which is in the shifts (M,).

    A shape takes the rows as independent given the sum. They are not if they share another skewed
    coefficient, and this is the first term that is so left out.
    """
    units, loadings, skews = _whitened(sample, at, coefficients)
    rho = units @ loadings  # (M, n): of each sum with each row
    between = loadings.T @ loadings  # (n, n): of two rows, through the coefficients
    # A row that stands for several has pairs with those, but none with itself.
    pairs = np.ones(between.shape)
    np.fill_diagonal(pairs, 1 - 1 / sample.weights)

    def over_pairs(rho_power: int, between_power: int) -> Floats:
        of_rows = skews * rho**rho_power
        return np.asarray((of_rows @ (pairs * between**between_power) * of_rows).sum(axis=1))

    # Given the sum, two rows have the covariance c = between - rho rho'. Over all pairs, `tails`
    # sums their skews times (rho rho')^2 c, and `variance` their skews times rho rho' c^2.
    through_sum = over_pairs(rho_power=3, between_power=0)
    tails = over_pairs(rho_power=2, between_power=1) - through_sum
    variance = over_pairs(rho_power=1, between_power=2) - 2 * tails - through_sum
    # The series holds only beside a mild skew.
    share = np.clip(2 - np.abs(rho**3 @ skews) / _MILD_SKEW, 0, 1)
    z = SCORES.clip(-3, 3)
    shifts = np.outer(tails + variance / 2, SCORES / 2) + np.outer(tails, z * (z * z - 3) / 8)
    sizes = np.abs(variance) / 2 + 1.25 * np.abs(tails)
    share *= sizes < _LARGEST_SHIFT
    return shifts * share[:, None], sizes, share

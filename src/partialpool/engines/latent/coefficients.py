"""What the rows lend to the coefficients' shapes together, at one node."""

import numpy as np

from partialpool.engines.latent.samples import Sample
from partialpool.engines.latent.sites import Approximation
from partialpool.numerics.arrays import Floats
from partialpool.numerics.skewed import SCORES


def _whitened(sample: Sample, at: Approximation, sums: Floats) -> tuple[Floats, Floats, Floats]:
    """On independent axes of the coefficients: the unit vectors of these sums of them (M, p), and
    the loadings (p, n) and skews of the rows that stand for all the data."""
    along = sums @ at.normal.axes[0]
    units = along / (np.linalg.norm(along, axis=1, keepdims=True) + 1e-300)
    loadings = at.normal.row_loadings[0, sample.rows].T / np.sqrt(at.variances[0, sample.rows])
    return units, loadings, at.hermites[0, 2, sample.rows] * sample.weights


def skewed_sums(sample: Sample, at: Approximation, first: Floats, others: Floats) -> Floats:
    """The `first` sum of coefficients, and those `others` that are skewed and nearly independent.

    The rows of a level without events depart together along its coefficient.
    """
    sums, chosen = np.vstack([first, others]), [0]
    units, loadings, skews = _whitened(sample, at, sums)
    sizes = np.abs((units @ loadings) ** 3 @ skews)
    for i in np.argsort(-sizes):
        if sizes[i] > 0.2 and np.abs(units[chosen] @ units[i]).max() < 0.5:
            chosen.append(int(i))
    return sums[chosen]


def pair_shifts(
    sample: Sample, at: Approximation, coefficients: Floats
) -> tuple[Floats, Floats, Floats]:
    """What pairs of rows add to the knots (M, SCORES) of these sums of coefficients, at one node;
    how far they could move a 97.5% point, in SDs; and the share of that which the knots get.

    A shape takes the rows as independent given the sum. They are not if they share another skewed
    coefficient, and this is the first term that is so left out.
    """
    units, loadings, skews = _whitened(sample, at, coefficients)
    rho = units @ loadings
    between = loadings.T @ loadings
    # A row that stands for several has pairs with those, but none with itself.
    np.fill_diagonal(pairs := np.ones(between.shape), 1 - 1 / sample.weights)

    def form(power: int, degree: int) -> Floats:
        left = skews * rho**power
        return np.asarray((left @ (pairs * between**degree) * left).sum(axis=1))

    along = form(3, 0)
    tails = form(2, 1) - along
    variance = form(1, 2) - 2 * tails - along
    # The series holds only beside a mild skew.
    share, z = np.clip(2 - np.abs(rho**3 @ skews) / 0.35, 0, 1), SCORES.clip(-3, 3)
    shifts = np.outer(tails + variance / 2, SCORES / 2) + np.outer(tails, z * (z * z - 3) / 8)
    sizes = np.abs(variance) / 2 + 1.25 * np.abs(tails)
    share *= sizes < 0.15
    return shifts * share[:, None], sizes, share

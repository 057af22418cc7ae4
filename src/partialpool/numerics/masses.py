"""Quantiles and draws of smooth distributions, from their masses (M, N) at equally spaced points.

A *place* counts steps from the first point. Each point has a cell, which reaches half a step to either side.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import kernel
from partialpool.numerics.skewed import SCORES

_LEAST_CDF = 1e-12


def _cumulative(masses: Floats) -> Floats:
    """(M, N + 1): the CDF at the cells' edges, with Euler and Maclaurin's correction."""
    sums = np.zeros((len(masses), masses.shape[1] + 1))
    np.cumsum(masses, axis=1, out=sums[:, 1:])
    before = masses[:, :-1]
    after = masses[:, 1:]
    # At a cliff the rise is no guide, and must not make the CDF fall.
    most = np.minimum(before, after) / 2
    sums[:, 1:-1] += np.clip((after - before) / 24, -most, most)
    sums /= sums[:, -1:]
    return sums


def places_of_scores(masses: Floats) -> Floats:
    """(M, SCORES). The CDF's probit is taken to be a cubic between edges."""
    cdf = _cumulative(masses)
    # With its row's number added, every CDF goes on from the last, and one search serves for all.
    rows = np.arange(len(cdf))[:, None]
    joined = (np.fmin(cdf, 1) + rows).ravel()  # A NaN would spoil the search for other rows.
    cells = np.searchsorted(joined, ndtr(SCORES) + rows) - rows * cdf.shape[1] - 1
    edges = (cells[:, None] + np.arange(-1, 3)[:, None]).clip(0, masses.shape[1])
    around = np.take_along_axis(cdf, edges.reshape(len(cdf), -1), 1).reshape(edges.shape)
    before, low, high, after = ndtri(around.clip(_LEAST_CDF, 1 - _LEAST_CDF)).swapaxes(0, 1)
    rise = high - low
    # These are second differences over the rise. Their bound keeps the cubic rising at a cliff.
    first = (1 - (low - before) / rise).clip(-1, 1)
    second = ((after - high) / rise - 1).clip(-1, 1)
    straight = share = (SCORES - low) / rise
    for _ in range(2):
        share = straight + share * (1 - share) * (first * (2 - share) + second * (1 + share)) / 6
    return np.asarray(cells - 0.5 + share)


def random_places(
    masses: Floats, factors: Floats, owners: Ints, rng: np.random.Generator
) -> Floats:
    """(C, M). For draw c of distribution m, the masses are multiplied by factors[c, owners[m]]."""
    cells = rng.random((len(factors), len(masses)))
    _invert(masses, factors, owners, np.empty(masses.shape[1]), cells)
    return cells - 0.5 + rng.random(cells.shape)


@kernel
def _invert(masses: Floats, factors: Floats, owners: Ints, product: Floats, shares: Floats) -> None:
    """Puts a cell in the place of each uniform share.

    A draw is uniform within its cell. That adds a twelfth to the variance, which sharper masses take away.
    """
    for c, m in np.ndindex(shares.shape):
        own = masses[m]
        factor = factors[c, owners[m]]
        total = 0.0
        for n in range(len(product)):
            product[n] = own[n] * factor[n]
            total += product[n]
        left = shares[c, m] * total
        cell = 0
        while cell < len(product) - 1:
            left -= product[cell]
            if left + (product[cell + 1] - product[cell]) / 24 < 0:
                break
            cell += 1
        shares[c, m] = cell

"""A new count, in a family without parameters: the likelihood, averaged over the posterior of the row's mean."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from partialpool.likelihoods.counts import LARGEST_COUNT, Counts
from partialpool.numerics.arrays import Floats

SCORES = np.arange(-5, 6) * 0.62  # of the quantiles through which the mean's posterior is known
_STEPS = 2.6 * np.sinh(np.linspace(-1.6, 1.6, 19))  # of the sum, in SDs
_MIDDLE = len(SCORES) // 2


def _below(knots: Floats, eta: Floats) -> Floats:
    """(n, M): the posterior CDF, whose normal score is a line between the knots and beyond them."""
    cell = (eta[:, None] > knots[1:-1]).sum(axis=1)
    low, high = (np.take_along_axis(knots, cell + i, axis=0) for i in (0, 1))
    scores = SCORES[cell] + (eta - low) / (high - low + 1e-100) * (SCORES[1] - SCORES[0])
    return np.asarray(ndtr(scores))


def _cdf(likelihood: Counts, count: Floats, size: Floats, knots: Floats) -> Floats:
    """A Stieltjes sum, whose steps lie where the posterior and the likelihood's CDF both change."""
    mean = (count + 1 - likelihood.bounded / 2) / size
    turn = likelihood.link.working(mean)
    noise = likelihood.unit_variance(mean) / (size * likelihood.link.slope(turn) ** 2)
    spread = ((knots[_MIDDLE + 2] - knots[_MIDDLE - 2]) / (2 * SCORES[_MIDDLE + 2])) ** 2 + 1e-20
    share = spread / (spread + noise)
    eta = (
        knots[_MIDDLE] + share * (turn - knots[_MIDDLE]) + _STEPS[:, None] * np.sqrt(share * noise)
    )
    above = np.pad(
        likelihood.tail(count, size, eta, above=False), [(1, 1), (0, 0)], constant_values=(1, 0)
    )
    below = np.pad(_below(knots, eta), [(1, 1), (0, 0)], constant_values=(0, 1))

    def total(every: int) -> Floats:
        kept = [0, *range(1, len(_STEPS) + 1, every), -1]
        return np.asarray(
            -(np.diff(above[kept], axis=0) * (below[kept][1:] + below[kept][:-1])).sum(0) / 2
        )

    return (4 * total(1) - total(2)) / 3


def _quantile(likelihood: Counts, size: Floats, knots: Floats, probability: float) -> Floats:
    """The least count with that CDF, by Newton's steps on its normal score, within a bracket."""
    z = ndtri(probability)
    most = size if likelihood.bounded else LARGEST_COUNT * (size > 0)
    near = int(np.abs(SCORES[1:-1] - z).argmin()) + 1
    means = likelihood.link.value(knots[[near - 1, near, near + 1, _MIDDLE]])
    slope = size * (means[2] - means[0]) / (2 * (SCORES[1] - SCORES[0]))
    stride = np.sqrt(slope**2 + size * likelihood.unit_variance(means[1])) + 1e-100
    guess = size * means[1] + (z - SCORES[near]) * slope + z * (stride - slope)
    low = np.full(len(size), -1.0)
    high = most.astype(float)
    active = np.flatnonzero(most > 0)
    for turn in range(120):
        a = low[active]
        b = high[active]
        halfway = np.sqrt(a + 2) * np.sqrt(b + 2) - 2
        count = np.clip(np.floor(guess[active] if turn < 5 else halfway), a + 1, b - 1)
        cdf = _cdf(likelihood, count, size[active], knots[:, active])
        miss = z - ndtri(cdf.clip(1e-12, 1 - 1e-12))
        low[active], high[active] = np.where(miss > 0, (count, b), (a, count))
        guess[active] = count + miss * stride[active] + 1 * (miss > 0)
        close = (np.abs(miss) < 0.002) & (stride[active] > 500)  # then single counts are no matter
        high[active[close]] = count[close]
        if not len(active := active[~close & (high[active] - low[active] > 1)]):
            break
    return high


def summarise_counts(
    likelihood: Counts, size: Floats, mean: Floats, probabilities: Sequence[float]
) -> Floats:
    """(2 + P, M), from the mean's own mean, SD and quantiles at SCORES."""
    with np.errstate(all="ignore"):
        knots = np.maximum.accumulate(likelihood.link.working(mean[2:]).clip(-700, 60))
        between = size * (size - likelihood.bounded) * mean[1] ** 2
        moments = size * mean[0], np.sqrt(size * likelihood.unit_variance(mean[0]) + between)
        quantiles = [_quantile(likelihood, size, knots, p) for p in probabilities]
    return np.vstack([np.where(size > 0, moments, 0), *quantiles])

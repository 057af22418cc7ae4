"""Summaries of weighted points, with quantiles that are smoothed over their neighbours."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy.special import ndtr, ndtri

from partialpool.integrate.target import mean_and_sd, weighted_quantiles
from partialpool.numerics.arrays import Floats

WIDTHS = (0.675, 0.45, 0.3, 0.2, 0.1, 0.03)  # of the smoothing, in normal scores


@lru_cache(maxsize=32)
def _smoother(probabilities: tuple[float, ...], width: float) -> tuple[Floats, Floats]:
    """Probabilities, and weights that average the quantiles there, exactly for cubics in z.

    A raw quantile is a step function of the points, on which lattice points converge slowly.
    """
    offsets = np.linspace(-3.5, 3.5, 29)
    kernel = np.exp(-0.5 * offsets**2)
    second = kernel @ offsets**2
    fourth = kernel @ offsets**4
    kernel *= fourth - second * offsets**2  # which makes its second moment zero
    return ndtr(ndtri(probabilities)[:, None] + width * offsets).ravel(), kernel / kernel.sum()


def smooth_summaries(
    values: Floats, weights: Floats, probabilities: Sequence[float], widths: Sequence[float]
) -> Floats:
    """(widths, r, 2 + P): the mean, SD and quantiles of `values` (r, K), for each smoothing."""
    smoothers = [_smoother(tuple(probabilities), width) for width in widths]
    kernel = smoothers[0][1]  # the same for every width
    wanted = np.concatenate([*(neighbours for neighbours, _ in smoothers), [0.05, 0.5, 0.95]])
    raw = np.array([weighted_quantiles(row, weights, wanted) for row in values])
    raw = raw.reshape(len(values), len(wanted))
    neighbours = raw[:, :-3].reshape(len(values), len(widths), len(probabilities), len(kernel))
    low, median, high = raw[:, -3:].T[..., None, None]
    # A heavy tail is nearly straight on the arcsinh scale, so it bears more smoothing there.
    unit = np.maximum(0.45 * (high - low), 1e-300)
    straight = np.arcsinh((neighbours - median[..., None]) / unit[..., None])
    smooth = median + unit * np.sinh(straight @ kernel)
    moments = mean_and_sd(values, weights / weights.sum())
    return np.array([np.hstack([moments, smooth[:, i]]) for i in range(len(widths))])

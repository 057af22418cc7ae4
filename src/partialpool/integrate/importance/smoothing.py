"""Summaries of weighted points, with quantiles that are smoothed over their neighbours."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy.special import ndtr, ndtri

from partialpool.integrate.target import (
    mean_and_sd,
    weighted_quantiles,
)
from partialpool.numerics.arrays import Floats

WIDTHS = (0.675, 0.45, 0.3, 0.2, 0.1, 0.03)  # of the smoothing, in normal scores


@lru_cache(maxsize=32)
def _smoother(probabilities: tuple[float, ...], width: float) -> tuple[Floats, Floats]:
    """Probabilities, and weights that average the quantiles there, exactly for cubics in z.

    A raw quantile is a step function of the points, on which Sobol points converge slowly.
    """
    offsets = np.linspace(-3.5, 3.5, 29)
    kernel = np.exp(-0.5 * offsets**2)
    second, fourth = kernel @ offsets**2, kernel @ offsets**4
    kernel *= fourth - second * offsets**2
    return ndtr(ndtri(probabilities)[:, None] + width * offsets).ravel(), kernel / kernel.sum()


def smooth_summaries(
    values: Floats, weights: Floats, probabilities: Sequence[float], widths: Sequence[float]
) -> Floats:
    """(widths, r, 2 + P)"""
    smoothers = [_smoother(tuple(probabilities), width) for width in widths]
    wanted = np.concatenate([*(at for at, _ in smoothers), [0.05, 0.5, 0.95]])
    raw = np.array([weighted_quantiles(row, weights, wanted) for row in values])
    raw = raw.reshape(len(values), len(wanted))
    shape = (len(values), len(widths), len(probabilities), len(smoothers[0][1]))
    # A heavy tail is nearly straight on this scale, so it bears more smoothing.
    low, middle, high = raw[:, -3:].T[..., None, None]
    unit = np.maximum(0.45 * (high - low), 1e-300)
    straight = np.arcsinh((raw[:, :-3].reshape(shape) - middle[..., None]) / unit[..., None])
    smooth = middle + unit * np.sinh(straight @ smoothers[0][1])
    moments = mean_and_sd(values, weights / weights.sum())
    return np.array([np.hstack([moments, smooth[:, i]]) for i in range(len(widths))])

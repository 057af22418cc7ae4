"""Diagnostics of Markov chains, after Vehtari and others (2021). Draws are (..., chains, n)."""

import numpy as np
from scipy.special import ndtr, ndtri

from partialpool.integrate.target import CHECKED, NORMAL_WIDTH
from partialpool.numerics.arrays import Bools, Floats

_REACH = 0.3  # in normal scores, to either side of a quantile, over which its slope is measured


def _halves(draws: Floats) -> Floats:
    n = draws.shape[-1] // 2
    return np.concatenate([draws[..., :n], draws[..., -n:]], axis=-2)


def _variances(halves: Floats) -> tuple[Floats, Floats]:
    """Within chains, and over all."""
    n = halves.shape[-1]
    within = halves.var(axis=-1, ddof=1).mean(axis=-1)
    return within, within * (n - 1) / n + halves.mean(axis=-1).var(axis=-1, ddof=1)


def ess(draws: Floats | Bools) -> Floats:
    """The effective sample size of the mean. Draws that never vary count in full."""
    halves = _halves(draws.astype(np.float64))
    n = halves.shape[-1]
    size = n * halves.shape[-2]
    spectrum = np.abs(np.fft.rfft(halves - halves.mean(axis=-1, keepdims=True), 2 * n)) ** 2
    covariances = np.fft.irfft(spectrum.mean(axis=-2))[..., : n - n % 2] / n
    within, overall = _variances(halves)
    with np.errstate(all="ignore"):
        correlations = 1 - (within[..., None] - covariances) / overall[..., None]
    correlations[..., 0] = 1
    # Geyer's initial monotone sequence: sums of two lags count while they are positive, and never rise.
    pairs = np.minimum.accumulate(correlations[..., ::2] + correlations[..., 1::2], axis=-1)
    time = np.maximum(2 * np.maximum(pairs, 0).sum(axis=-1) - 1, 1 / np.log10(size))
    return np.asarray(np.where(overall > 0, size / time, size))


def normal_scores(draws: Floats) -> Floats:
    flat = draws.reshape(-1, draws.shape[-2] * draws.shape[-1])
    ranks = [
        (np.searchsorted(ordered, row) + np.searchsorted(ordered, row, "right")) / 2
        for row, ordered in zip(flat, np.sort(flat), strict=True)
    ]
    return np.asarray(ndtri(np.reshape(ranks, draws.shape) / flat.shape[1]))


def bulk_ess(draws: Floats) -> Floats:
    return ess(normal_scores(draws))


def rhat(draws: Floats) -> Floats:
    folded = np.abs(draws - np.median(draws, axis=(-2, -1), keepdims=True))
    within, overall = _variances(_halves(np.stack([normal_scores(draws), normal_scores(folded)])))
    with np.errstate(all="ignore"):
        return np.asarray(np.sqrt(np.where(overall > 0, overall / within, 1)).max(axis=0))


def monte_carlo_error(draws: Floats, least_unit: float = 0.0) -> float:
    """The largest standard error of the mean or a quantile of (chains, n), in posterior SDs."""
    quantiles = np.quantile(draws, CHECKED)
    unit = max((quantiles[3] - quantiles[1]) / NORMAL_WIDTH, least_unit)
    if not unit > 0:
        return 0.0
    scores = ndtri(CHECKED)
    below, above = np.quantile(draws, ndtr([scores - _REACH, scores + _REACH]))
    # A quantile's error is that of the share of draws below it, times its slope in that share.
    slopes = (above - below) / (2 * _REACH) * np.sqrt(2 * np.pi) * np.exp(scores**2 / 2)
    share_errors = np.sqrt(CHECKED * (1 - CHECKED) / ess(draws <= quantiles[:, None, None]))
    errors = slopes * share_errors
    return float(max(errors.max() / unit, bulk_ess(draws) ** -0.5))

"""A distribution as weighted points at each node."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from partialpool.numerics.arrays import Floats, Index, Ints, sum_by
from partialpool.numerics.distributions import Pooled
from partialpool.numerics.links import IDENTITY, Link

_BINS = 2048
_RESOLVED = 50  # bins that the wanted quantiles must span, or the histogram is made again on less
_WIDE = 100.0  # positive values that span more than this factor, as rates may, are binned in logs


def _quantiles(
    values: Floats, weights: Floats, places: Ints, shares: Floats, ranges: Floats, wanted: Floats
) -> Floats:
    """(P, M), from a fine histogram of each value over all nodes, within its `ranges` (2, M).

    The first and last bins hold the mass outside that range.
    """
    quantiles = np.empty((len(wanted), values.shape[1]))
    steps = (ranges[1] - ranges[0]) / _BINS + 1e-300
    for m, (low, step) in enumerate(zip(ranges[0], steps, strict=True)):
        bins = np.fmax((values[:, m] - low) / step + 1, 0).clip(max=_BINS + 1).astype(np.int64)
        masses = sum_by(bins.ravel(), (shares[:, None] * weights[:, places[m]]).ravel(), _BINS + 2)
        passed = masses.cumsum()
        # Some nodes' shares may be negative, so the mass can pass a probability more than once.
        i = np.searchsorted(np.maximum.accumulate(passed[:-1]), wanted)
        within_bin = (wanted - passed[i] + masses[i]) / (np.abs(masses[i]) + 1e-300)
        quantiles[:, m] = low + step * (i - 1 + np.minimum(within_bin, 1))
    return quantiles


@dataclass(frozen=True)
class Points(Pooled):
    values: Floats  # (K, M, n)
    weights: Floats  # (K, J, n); each group's add up to 1 at each node
    places: Ints  # each value's group
    link: Link = IDENTITY
    smooth: bool = False

    @cached_property
    def _moments(self) -> tuple[Floats, Floats]:
        weights = self.weights[:, self.places]
        mean = np.einsum("kmn,kmn->km", self.values, weights)
        deviations = self.values - mean[..., None]
        return mean, np.einsum("kmn,kmn,kmn->km", deviations, deviations, weights)

    def moments(self) -> tuple[Floats, Floats]:
        return self._moments

    def cumulants(self) -> tuple[Floats, ...]:
        return self._moments

    def distribution(self, x: Floats, columns: Index) -> tuple[Floats, Floats]:
        below = self.values[:, columns] <= x[..., None]
        cdf = np.einsum("kmn,kmn->km", below, self.weights[:, self.places[columns]])
        return cdf, np.zeros(cdf.shape)

    def at_scores(self, columns: slice, scores: Floats) -> Floats:
        """(n, K, m): points that are chosen by their weights, at the chances that these normal scores have."""
        cumulative = self.weights[:, self.places[columns]].cumsum(axis=2)
        chosen = np.array(
            [(cumulative[..., :-1] < chance[..., None]).sum(axis=2) for chance in ndtr(scores)]
        )
        return np.take_along_axis(self.values[None, :, columns], chosen[..., None], 3)[..., 0]

    def quantiles(self, shares: Floats, probabilities: Sequence[float]) -> Floats:
        wanted = np.array(probabilities)
        values = self.values
        ranges = np.array([values.min(axis=(0, 2)), values.max(axis=(0, 2))])
        if (in_logs := (ranges[0] >= 0) & (ranges[1] > _WIDE * ranges[0])).any():
            values = values.copy()
            values[:, in_logs] = np.log(values[:, in_logs].clip(1e-300, 1e300))
            ranges[:, in_logs] = np.log(ranges[:, in_logs].clip(1e-300, 1e300))
        for _ in range(8):  # a long tail leaves the bulk in a few bins, so then look closer
            quantiles = _quantiles(values, self.weights, self.places, shares, ranges, wanted)
            step = np.diff(ranges, axis=0)[0] / _BINS
            closer = np.array([quantiles.min(axis=0) - 2 * step, quantiles.max(axis=0) + 2 * step])
            if len(wanted) == 1 or (np.diff(closer, axis=0)[0] >= _RESOLVED * step).all():
                break
            ranges = closer
        quantiles[:, in_logs] = np.exp(quantiles[:, in_logs])
        return quantiles


def resampled(effects: Floats, weights: Floats, nodes: Ints, uniforms: Floats) -> Floats:
    """(q, draws, J), where draw i is at nodes[i].

    `effects` are (q, K, J, n), their `weights` (K, J, n), and `uniforms` (draws, J).
    """
    _, groups, n = weights.shape
    cumulative = weights.cumsum(axis=2).ravel()
    chosen = (nodes[:, None] * groups + np.arange(groups)) * n
    wanted = uniforms * cumulative[chosen + n - 1]
    # All the draws are searched for at once, by halving the n points that each may still be.
    while n > 1:
        half = n // 2
        chosen += half * (cumulative[chosen + half - 1] < wanted)
        n -= half
    return np.asarray(effects.reshape(len(effects), -1).take(chosen, axis=1))

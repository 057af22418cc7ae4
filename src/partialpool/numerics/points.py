"""A distribution as weighted points at each node."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from partialpool.numerics.arrays import Floats, Index, Ints
from partialpool.numerics.compiled import kernel
from partialpool.numerics.distributions import Pooled
from partialpool.numerics.links import IDENTITY, Link

_BINS = 2048
_RESOLVED = 50  # bins that the wanted quantiles must span, or the histogram is made again on less
_WIDE = 100.0  # positive values that span more than this factor, as rates may, are binned in logs


@kernel
def _quantiles(
    values: Floats, weights: Floats, places: Ints, shares: Floats, ranges: Floats, wanted: Floats
) -> Floats:
    """(P, M), from a fine histogram of each value over all nodes, within its `ranges` (2, M).

    The first and last bins hold the mass outside that range.
    """
    quantiles = np.empty((len(wanted), values.shape[1]))
    masses = np.empty(_BINS + 2)
    for m in range(values.shape[1]):
        low = ranges[0, m]
        step = (ranges[1, m] - ranges[0, m]) / _BINS + 1e-300
        masses[:] = 0.0
        for k in range(len(values)):
            for i in range(values.shape[2]):
                place = min(max(0.0, (values[k, m, i] - low) / step + 1), _BINS + 1.0)
                masses[int(place)] += shares[k] * weights[k, places[m], i]
        for n, probability in enumerate(wanted):
            i = 0
            mass_below = 0.0
            while i <= _BINS and mass_below + masses[i] < probability:
                mass_below = mass_below + masses[i]
                i = i + 1
            within_bin = min((probability - mass_below) / (abs(masses[i]) + 1e-300), 1.0)
            quantiles[n, m] = low + step * (i - 1 + within_bin)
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


@kernel
def resampled(effects: Floats, weights: Floats, nodes: Ints, uniforms: Floats) -> Floats:
    """(q, draws, J), where draw i is at nodes[i]. `uniforms` are (draws, J).

    `effects` are (q, K, J, n). Their `weights` (K, J, n) are overwritten by their running sums.
    """
    draws = np.empty((len(effects), *uniforms.shape))
    for k, j in np.ndindex(weights.shape[:2]):
        for i in range(1, weights.shape[2]):
            weights[k, j, i] += weights[k, j, i - 1]
    for i, j in np.ndindex(uniforms.shape):
        cumulative = weights[nodes[i], j]
        place = np.searchsorted(cumulative, uniforms[i, j] * cumulative[-1])
        chosen = min(place, len(cumulative) - 1)
        for t in range(len(effects)):
            draws[t, i, j] = effects[t, nodes[i], j, chosen]
    return draws

"""The shape of a sum of coefficients and effects, beyond its normal approximation.

With z the sum's standard score, its density is the normal one times each row's mean excess given z
(Cseke and Heskes, 2011). Those rows are its partners: the near ones, which share a level with it or
nearly so, and the far ones, which it meets only through the coefficients.
"""

from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from partialpool.engines.latent.corrections.excess import (
    FAINT,
    SERIES,
    added_by,
    is_close,
    log_excess,
    log_series,
    tilted,
)
from partialpool.engines.latent.corrections.samples import LevelSamples
from partialpool.engines.latent.propagation.normal import Spread
from partialpool.engines.latent.propagation.rows import SiteRows
from partialpool.engines.latent.propagation.sites import Approximation
from partialpool.numerics.arrays import Bools, Floats, Ints
from partialpool.numerics.compiled import kernel
from partialpool.solvers.base import Sums
from partialpool.solvers.weighted import Pairs, Slots

# To bound memory, only this many pairs of a sum and a row are held, over all nodes.
_MOST_PAIRS = 2e6
_MILD = 0.25  # Up to this size of a series, the Cornish-Fisher expansion gives its quantiles.
# A sum's far partners are skipped if they cannot add this much to its series.
_NEGLIGIBLE = 3 * FAINT


@dataclass(frozen=True)
class Tilts:
    """The logs of the factors on the normal densities of M sums at K nodes, flattened to K M."""

    series: Floats  # (K M, 3)
    strong: Ints  # the indices of those that need the grid
    log_masses: Floats  # (strong, GRID)


class _Close(NamedTuple):
    """The pairs of a sum and a row that need quadrature in place of a series."""

    owners: Ints  # each one's node and sum, flat
    rows: Ints
    rho: Floats
    weights: Floats


def _partners(samples: LevelSamples, levels: Ints, ranks: Ints, room: int) -> tuple[Pairs, Floats]:
    """Each sum's partners, and their weights.

    A sum's near partners run from its start to its end, and its far ones from there to the next start.
    `levels` and `ranks` are from `_levels_of`. A row counts once, for the first term that has it near.
    """
    pair_starts = np.empty(levels.shape[1] + 1, np.int64)
    pair_ends = np.empty(levels.shape[1], np.int64)
    partners = np.empty(room, np.int64)
    partner_weights = np.empty(room)
    visited = np.full(len(samples.sample.starts), -1)
    pairs = Pairs(pair_starts, pair_ends, partners)
    count = _list_partners(samples, levels, ranks, visited, pairs, partner_weights)
    pair_starts[-1] = count
    return Pairs(pair_starts, pair_ends, partners[:count]), partner_weights[:count]


@kernel
def _list_partners(
    samples: LevelSamples,
    levels: Ints,
    ranks: Ints,
    visited: Ints,
    pairs: Pairs,
    partner_weights: Floats,
) -> int:
    """Fills the last two, and counts the partners. `visited` has the last sum that met each level."""
    starts, rows, weights = samples.sample
    row_levels = samples.row_levels
    pair_starts, pair_ends, partners = pairs
    count = 0
    for m in range(levels.shape[1]):
        pair_starts[m] = count
        for slot in range(len(levels)):
            pair_ends[m] = count
            sum_level = levels[slot, m]
            if sum_level < 0:
                continue
            for n in range(samples.near_starts[sum_level], samples.near_starts[sum_level + 1]):
                level = samples.near[n]
                if visited[level] == m:
                    continue
                visited[level] = m
                for i in range(starts[level], starts[level + 1]):
                    is_new = True
                    for rank in range(ranks[slot]):
                        is_new &= visited[row_levels[rank, rows[i]]] != m
                    if is_new:
                        partners[count] = rows[i]
                        partner_weights[count] = weights[i]
                        count += 1
    return count


@kernel
def _series(
    pairs: Pairs,
    weights: Floats,
    covariances: Floats,
    spread: Spread,
    row_loadings: Floats,
    row_sds: Floats,
    reaches: Floats,
    hermites: Floats,
    series: Floats,
    close: Bools,
) -> None:
    """Adds to the series' coefficients (K, M, 3), and marks which pairs (K, .) are close instead.

    `covariances` (K, .) are conditional on the coefficients. They are overwritten with the pairs'
    marginal correlations.
    """
    variances, loadings = spread
    partners = pairs.partners
    for k, m in np.ndindex(variances.shape):
        sd = np.sqrt(variances[k, m])
        for pair in range(pairs.starts[m], pairs.starts[m + 1]):
            r = np.uint64(partners[pair])
            covariance = covariances[k, pair]
            for a in range(loadings.shape[2]):
                covariance += loadings[k, m, a] * row_loadings[k, r, a]
            rho = min(max(covariance / (sd * row_sds[k, r]), -1.0), 1.0)
            covariances[k, pair] = rho
            terms = log_series(hermites, k, r, rho)
            if is_close(terms, abs(rho) * reaches[k, r], weights[pair]):
                close[k, pair] = True
            else:
                for n in range(3):
                    series[k, m, n] += weights[pair] * terms[n]


def _levels_of(samples: LevelSamples, sums: Sums, has_far: Bools) -> tuple[Ints, Ints]:
    """The levels (S, M) in each sum, or -1; and the places (S,) of their terms in the samples' order.

    The last level is that of all the data, for the sums that have far partners.
    """
    levels = []
    ranks = []
    for rank, t in enumerate(samples.order):
        design = sums.designs[t]
        used = (design.levels >= 0) & design.z.any(axis=0) & design.shares.any(axis=0)
        levels += list(np.where(used, samples.firsts[t] + design.levels, -1))
        ranks += [rank] * len(used)
    of_data = np.where(has_far, len(samples.near_rows) - 1, -1)
    return np.array([*levels, of_data]), np.array([*ranks, len(samples.order)])


def _has_far_partners(samples: LevelSamples, ep: Approximation, spread: Spread) -> Bools:
    """(M,): whether the rows outside a sum's groups could change its shape. For most sums they cannot."""
    of_data = slice(samples.sample.starts[-2], None)
    rows = samples.sample.rows[of_data]
    weights = samples.sample.weights[of_data]
    rows_explained = (ep.normal.row_loadings[:, rows] ** 2).sum(axis=2) / ep.variances[:, rows]
    largest_series = (np.abs(ep.hermites[:, 1:, rows]).sum(axis=1) * rows_explained**1.5) @ weights
    sums_explained = np.einsum("kmp,kmp->km", spread.loadings, spread.loadings) / spread.variances
    return np.asarray((sums_explained**1.5 * largest_series[:, None] > _NEGLIGIBLE).any(axis=0))


def tilts_of(
    site_rows: SiteRows,
    samples: LevelSamples,
    ep: Approximation,
    sums: Sums,
    slots: Slots,
    spread: Spread,
) -> Tilts:
    nodes, count = spread.variances.shape
    levels, ranks = _levels_of(samples, sums, _has_far_partners(samples, ep, spread))
    partner_ends = np.cumsum((samples.near_rows[levels] * (levels >= 0)).sum(axis=0))
    row_sds = np.sqrt(ep.variances)
    reaches = site_rows.reaches(ep.own, row_sds)
    series: Floats = np.empty((nodes, count, 3))
    close = []
    for chunk in _chunks_by_size(partner_ends, _MOST_PAIRS / nodes):
        room = int(
            partner_ends[chunk.stop - 1] - (partner_ends[chunk.start - 1] if chunk.start else 0)
        )
        pairs, weights = _partners(samples, np.ascontiguousarray(levels[:, chunk]), ranks, room)
        near_pairs = pairs._replace(starts=pairs.starts[:-1])
        rho = ep.normal.solution.row_covariances(slots.take(chunk), near_pairs)
        chunk_spread = Spread(*(np.ascontiguousarray(values[:, chunk]) for values in spread))
        chunk_series = np.zeros((*chunk_spread.variances.shape, 3))
        pair_is_close = np.zeros(rho.shape, bool)
        # `rho` holds covariances until this call turns them into correlations.
        _series(
            pairs,
            weights,
            rho,
            chunk_spread,
            ep.normal.row_loadings,
            row_sds,
            reaches,
            ep.hermites,
            chunk_series,
            pair_is_close,
        )
        series[:, chunk] = chunk_series
        node, pair = np.nonzero(pair_is_close)
        owners = node * count + chunk.start + np.searchsorted(pairs.starts, pair, "right") - 1
        close.append(_Close(owners, pairs.partners[pair], rho[node, pair], weights[pair]))

    owners, rows, rho, weights = map(np.concatenate, zip(*close, strict=True))
    series = series.reshape(-1, 3)
    needs_grid = np.abs(series).sum(axis=1) > _MILD
    needs_grid[owners] = True
    strong = np.flatnonzero(needs_grid)
    tilts = series[strong] @ SERIES
    if len(owners):
        logs = log_excess(site_rows, ep, reaches, owners // count, rows, rho)[0]
        tilts += added_by((np.cumsum(needs_grid) - 1)[owners], len(strong), logs, weights)
    return Tilts(series, strong, tilted(tilts))


def _chunks_by_size(ends: Ints, most: float) -> list[slice]:
    """Slices of items whose cumulative sizes are `ends`, each with a total size of about `most`."""
    edges = np.flatnonzero(np.diff(ends // int(most + 1))) + 1
    return list(starmap(slice, pairwise([0, *edges.tolist(), len(ends)])))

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

_MOST_PAIRS = 2e6  # of a sum and a row, over all nodes, that are held at once
_MILD = 0.25  # the size of a series, up to which its quantiles need no grid


@dataclass(frozen=True)
class Tilts:
    """Of M sums at K nodes, flat."""

    series: Floats  # (K M, 3)
    strong: Ints  # those that need the grid
    log_masses: Floats  # (strong, GRID)


class _Close(NamedTuple):
    """The rows whose series ends too soon."""

    owners: Ints  # each one's node and sum, flat
    rows: Ints
    rho: Floats
    weights: Floats


@kernel
def _partners(samples: LevelSamples, levels: Ints, ranks: Ints, room: int) -> tuple[Pairs, Floats]:
    """And their weights. Each sum's far partners follow its near ones, up to the next sum's start.

    `levels` (S, M) are the sums' own, or -1, and `ranks` (S,) their terms' places in the samples' order.
    The last is that of all the data. A row counts once, for the first term that has it near.
    """
    (starts, rows, weights), row_levels = samples.sample, samples.row_levels
    pair_starts, pair_ends = (
        np.empty(levels.shape[1] + 1, np.int64),
        np.empty(levels.shape[1], np.int64),
    )
    partners, partner_weights = np.empty(room, np.int64), np.empty(room)
    visited, count = np.full(len(starts), -1), 0
    for m in range(levels.shape[1]):
        pair_starts[m] = count
        for slot in range(len(levels)):
            pair_ends[m], own = count, levels[slot, m]
            if own < 0:
                continue
            for n in range(samples.near_starts[own], samples.near_starts[own + 1]):
                level = samples.near[n]
                if visited[level] == m:
                    continue
                visited[level] = m
                for i in range(starts[level], starts[level + 1]):
                    fresh = True
                    for rank in range(ranks[slot]):
                        fresh &= visited[row_levels[rank, rows[i]]] != m
                    if fresh:
                        partners[count], partner_weights[count] = rows[i], weights[i]
                        count += 1
    pair_starts[-1] = count
    return Pairs(pair_starts, pair_ends, partners[:count]), partner_weights[:count]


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
) -> tuple[Floats, Bools]:
    """The series' coefficients (K, M, 3), and which pairs (K, .) are close instead.

    `covariances` (K, .) are given the coefficients. Each pair's correlation takes their place.
    """
    (variances, loadings), partners = spread, pairs.partners
    series, close = np.zeros((*variances.shape, 3)), np.zeros(covariances.shape, np.bool_)
    for k, m in np.ndindex(variances.shape):
        sd = np.sqrt(variances[k, m])
        for pair in range(pairs.starts[m], pairs.starts[m + 1]):
            r, covariance = np.uint64(partners[pair]), covariances[k, pair]
            for a in range(loadings.shape[2]):
                covariance += loadings[k, m, a] * row_loadings[k, r, a]
            rho = covariances[k, pair] = min(max(covariance / (sd * row_sds[k, r]), -1.0), 1.0)
            terms = log_series(hermites, k, r, rho)
            if is_close(terms, abs(rho) * reaches[k, r], weights[pair]):
                close[k, pair] = True
            else:
                for n in range(3):
                    series[k, m, n] += weights[pair] * terms[n]
    return series, close


def _levels_of(samples: LevelSamples, sums: Sums, has_far: Bools) -> tuple[Ints, Ints]:
    """As `_partners` takes them."""
    levels, ranks = [], []
    for rank, t in enumerate(samples.order):
        design = sums.designs[t]
        used = (design.levels >= 0) & design.z.any(axis=0) & design.shares.any(axis=0)
        levels += list(np.where(used, samples.firsts[t] + design.levels, -1))
        ranks += [rank] * len(used)
    of_data = np.where(has_far, len(samples.near_rows) - 1, -1)
    return np.array([*levels, of_data]), np.array([*ranks, len(samples.order)])


def _has_far_partners(samples: LevelSamples, at: Approximation, spread: Spread) -> Bools:
    """(M,). Most sums owe next to nothing to the rows outside their groups."""
    of_data = slice(samples.sample.starts[-2], None)
    rows, weights = samples.sample.rows[of_data], samples.sample.weights[of_data]
    of_rows = (at.normal.row_loadings[:, rows] ** 2).sum(axis=2) / at.variances[:, rows]
    most = (np.abs(at.hermites[:, 1:, rows]).sum(axis=1) * of_rows**1.5) @ weights
    explained = np.einsum("kmp,kmp->km", spread.loadings, spread.loadings) / spread.variances
    return np.asarray((explained**1.5 * most[:, None] > 3 * FAINT).any(axis=0))


def tilts_of(
    data: SiteRows,
    samples: LevelSamples,
    at: Approximation,
    sums: Sums,
    slots: Slots,
    spread: Spread,
) -> Tilts:
    nodes, count = spread.variances.shape
    levels, ranks = _levels_of(samples, sums, _has_far_partners(samples, at, spread))
    ends = np.cumsum((samples.near_rows[levels] * (levels >= 0)).sum(axis=0))
    row_sds = np.sqrt(at.variances)
    reaches = data.reaches(at.own, row_sds)
    of_rows = at.normal.row_loadings, row_sds, reaches, at.hermites
    series: Floats = np.empty((nodes, count, 3))
    close = []
    for part in _in_parts(ends, _MOST_PAIRS / nodes):
        room = int(ends[part.stop - 1] - (ends[part.start - 1] if part.start else 0))
        pairs, weights = _partners(samples, np.ascontiguousarray(levels[:, part]), ranks, room)
        near = pairs._replace(starts=pairs.starts[:-1])
        rho = at.normal.solution.row_covariances(slots.take(part), near)
        own = Spread(*(np.ascontiguousarray(values[:, part]) for values in spread))
        series[:, part], is_near = _series(pairs, weights, rho, own, *of_rows)
        node, pair = np.nonzero(is_near)
        owners = node * count + part.start + np.searchsorted(pairs.starts, pair, "right") - 1
        close.append(_Close(owners, pairs.partners[pair], rho[node, pair], weights[pair]))

    owners, rows, rho, weights = map(np.concatenate, zip(*close, strict=True))
    series = series.reshape(-1, 3)
    needs_grid = np.abs(series).sum(axis=1) > _MILD
    needs_grid[owners] = True
    strong = np.flatnonzero(needs_grid)
    tilts = series[strong] @ SERIES
    if len(owners):
        logs = log_excess(data, at, reaches, owners // count, rows, rho)[0]
        tilts += added_by((np.cumsum(needs_grid) - 1)[owners], len(strong), logs, weights)
    return Tilts(series, strong, tilted(tilts))


def _in_parts(ends: Ints, most: float) -> list[slice]:
    """Of items whose sizes add up to these `ends`, so that each part has about `most`."""
    edges = np.flatnonzero(np.diff(ends // int(most + 1))) + 1
    return list(starmap(slice, pairwise([0, *edges.tolist(), len(ends)])))

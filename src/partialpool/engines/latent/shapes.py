"""The shape of a sum s of coefficients and effects, beyond its normal approximation.

With z the standard score of s, its density is the normal one times each row's mean excess given z
(Cseke and Heskes, 2011). A row whose eta hardly moves with z adds a few terms of a Hermite series.
The others, its close rows, are integrated.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermevander
from scipy import sparse

from partialpool.engines.latent.rows import Rows
from partialpool.engines.latent.sites import Approximation, rules
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import helper, kernel
from partialpool.numerics.work import CHUNK, chunks
from partialpool.solvers.elimination import carry, load, unload
from partialpool.solvers.layout import Pattern, Sums, WeightedSolver

STEP, STRETCH = 0.45, 2.4
_EVEN = np.arange(-10, 11) * STEP
GRID = STRETCH * np.sinh(_EVEN / STRETCH)  # of z
LOG_NORMAL = -(GRID**2) / 2 + np.log(np.cosh(_EVEN / STRETCH) * STEP / math.sqrt(2 * math.pi))
_NEAR = np.clip(GRID, -3.5, 3.5)  # beyond which the series goes on as a line
_HERMITE = hermevander(_NEAR, 4).T / np.array([1, 1, 2, 6, 24])[:, None]
SERIES = _HERMITE[2:] + _HERMITE[1:4] * (GRID - _NEAR)  # He_n / n!, for n = 2, 3, 4
SERIES_DERIVATIVES = _HERMITE[1:4]
_FAINT = 1e-3


@helper
def log_series(hermites: Floats, k: Any, r: Any, rho: Any) -> tuple[float, float, float]:
    """The SERIES of the log of a row's mean excess given z, from the excess's own Hermite means."""
    square = rho * rho
    spread, skew = hermites[k, 1, r] * square, hermites[k, 2, r] * square * rho
    fourth = hermites[k, 3, r] * square * square - 3 * (skew * skew + spread * spread)
    return spread - spread * spread - skew * skew / 2, skew - 3 * spread * skew, fourth


@helper
def is_close(series: tuple[float, float, float], reach: Any, weight: float) -> bool:
    """Whether the series ends too soon. `reach` is how far the row's eta moves with z, in widths."""
    strength = weight * (abs(series[0]) + abs(series[1]) + abs(series[2]))
    return strength > (_FAINT if reach > 1 else 0.15 if reach > 0.55 else math.inf)


class Witnesses(NamedTuple):
    """For each group of each factor in the solver's order, and then for all the data as one group:
    a few weighted rows that stand for its rows."""

    firsts: Ints  # each factor's first group
    starts: Ints  # each group's first row
    rows: Ints
    weights: Floats
    slots: Ints  # each factor's first slot
    widths: Ints
    lowest: Ints  # each factor's first slot that is not yet eliminated when its turn comes
    bases: Ints  # each factor's first unknown

    @classmethod
    def of(cls, solver: WeightedSolver, codes: Sequence[Ints], at: Approximation) -> "Witnesses":
        """By systematic sampling, in proportion to the skew that a row can lend."""
        second, third, fourth = at.hermites[0, 1:]
        strength = np.abs(second) * (at.precision[0] == 0) + np.abs(third) + np.abs(fourth) + 1e-300
        shared = at.cliques[0, :, solver.pattern.columns.shape[1] :]
        explained = (
            np.einsum("rp,pr->r", shared, np.linalg.solve(at.shared[0], shared.T)) / at.variances[0]
        )
        levels = [(codes[f], codes[f], strength, 64) for f in solver.order]
        # Each coefficient's own rows get their share, as those of a covariate's level must.
        strata = np.abs(np.pad(solver.pattern.x, [(0, 0), (1, 0)])).argmax(axis=1)
        most = int(np.clip(16 * shared.shape[1], 256, 2400))
        levels.append((0 * strata, strata, strength * explained**1.5 + 1e-300, most))
        by_skew, rows, weights, sizes = np.argsort(third), [], [], []
        for own, stratum, importance, most in levels:
            order = by_skew[np.argsort(stratum[by_skew], kind="stable")]
            chance = np.minimum(most * importance / np.bincount(own, importance)[own], 1)
            chance = np.where(np.bincount(own)[own] <= most, 1, chance)[order]
            kept = (np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0) > 0) | (chance == 1)
            rows.append(order[kept])
            weights.append(1 / chance[kept])
            sizes.append(np.bincount(own[order[kept]], minlength=own.max() + 1))
        widths = np.array([solver.widths[f] for f in solver.order], dtype=np.int64)
        slots = np.cumsum(widths) - widths
        return cls(
            np.cumsum([0, *map(len, sizes)]),
            np.append(0, np.cumsum(np.concatenate(sizes))),
            np.concatenate(rows),
            np.concatenate(weights),
            slots,
            widths,
            np.minimum(slots, widths[: len(solver.chain)].sum()),
            np.array([solver.firsts[f] for f in solver.order], dtype=np.int64),
        )


@kernel
def _correlate(
    pattern: Pattern,
    witnesses: Witnesses,
    factors: Floats,
    cliques: Floats,
    row_sds: Floats,
    reaches: Floats,
    hermites: Floats,
    sums: Sums,
    sds: Floats,
    regressions: Floats,
    close: Floats,
) -> tuple[Floats, int]:
    """The series' coefficients (K, M, 3), and the count of close rows, which go into `close`.

    It takes the rows of each group that the sum names, from the inside out, and last all others.
    Given that group's effects and the later unknowns, they are independent of the sum.
    """
    series, found = np.zeros((*sds.shape, 3)), 0
    levels, slots, p = len(witnesses.slots), sums.columns.shape[1], sums.x.shape[1]
    work, places, values = (
        np.zeros(len(pattern.diagonal)),
        np.empty(pattern.dense, np.int64),
        np.empty(pattern.dense),
    )
    visited = np.empty(levels + 1, np.int64)
    for k, m in np.ndindex(sds.shape):
        load(sums, k, m, work)
        for level in range(levels + 1):
            group, lowest, loadings, visited[level] = 0, slots, regressions[k, m], -1
            if level < levels:
                slot, width = witnesses.slots[level], witnesses.widths[level]
                c = sums.columns[m, slot]
                if c < 0 or not work[c : c + width].any():
                    continue
                group, visited[level] = (c - witnesses.bases[level]) // width, c
                lowest, loadings = witnesses.lowest[level], work[len(work) - p :]
            elif not loadings.any():
                continue
            group += witnesses.firsts[level]
            for i in range(witnesses.starts[group], witnesses.starts[group + 1]):
                r, fresh, covariance = witnesses.rows[i], True, 0.0
                for inner in range(level):
                    fresh &= pattern.columns[r, witnesses.slots[inner]] != visited[inner]
                for s in range(lowest, slots):
                    covariance += work[pattern.columns[r, s]] * cliques[k, r, s]
                for j in range(p):
                    covariance += loadings[j] * cliques[k, r, slots + j]
                rho = fresh * min(max(covariance / (sds[k, m] * row_sds[k, r]), -1.0), 1.0)
                own = log_series(hermites, k, r, rho)
                if is_close(own, abs(rho) * reaches[k, r], witnesses.weights[i]):
                    if found < close.shape[1]:
                        close[0, found], close[1, found] = k * sds.shape[1] + m, r
                        close[2, found], close[3, found] = rho, witnesses.weights[i]
                    found += 1
                else:
                    for n in range(3):
                        series[k, m, n] += witnesses.weights[i] * own[n]
            if level < levels:
                for t in range(width):
                    carry(pattern, factors[k], c + t, work)
        unload(pattern, sums, m, work, places, values)
    return series, found


def log_excess(
    data: Rows,
    at: Approximation,
    reaches: Floats,
    nodes: Ints,
    rows: Ints,
    rho: Floats,
    with_scores: bool = False,
) -> tuple[Floats, Floats]:
    """(GRID, n): the log of these rows' mean excess given z; and its score in their eta."""
    logs, derivatives = np.empty((2, len(GRID), len(rows)))
    sds = np.sqrt(at.variances[nodes, rows])
    rest = sds * np.sqrt(1 - rho**2)
    for places, points, weights in rules(reaches[nodes, rows] * np.sqrt(1 - rho**2), light=True):
        for part in chunks(len(places), CHUNK / (len(GRID) * len(points))):
            i = places[part]
            own, given = (nodes[i], rows[i]), data.at(at.own[nodes[i]], rows[i], paired=True)
            precision, eta = at.precision[own], at.etas[own]
            away = GRID[:, None] * (rho[i] * sds[i]) + points[:, None, None] * rest[i]
            score, fallen = at.shift[own] - precision * eta, precision * away
            ratios = data.log_density(eta + away, rows[i], given) - (score - fallen / 2) * away
            top = ratios.max(axis=0)
            shares = np.exp(ratios - top) * weights[:, None, None]
            total = shares.sum(axis=0)
            logs[:, i] = top + np.log(total) - at.log_scales[own]
            if with_scores:
                scores = data.derivatives(eta + away, rows[i], given)[0] + fallen
                derivatives[:, i] = np.einsum("ngr,ngr->gr", shares, scores) / total - score
    return logs, derivatives


def added_by(owners: Ints, count: int, values: Floats, weights: Floats | None = None) -> Floats:
    """(count, GRID), from values (GRID, n)."""
    weights = np.ones(len(owners)) if weights is None else weights
    members = sparse.csc_array((weights, owners, np.arange(len(owners) + 1)), (count, len(owners)))
    return np.asarray(members @ values.T)


def tilted(tilts: Floats) -> Floats:
    """Log masses on GRID. Rows that stand for others could overstate a far tail, so it is capped."""
    return np.asarray(
        np.minimum(tilts, 0.46 * GRID**2 + 1.5 + tilts[..., [len(GRID) // 2]].clip(0)) + LOG_NORMAL
    )


@dataclass(frozen=True)
class Tilts:
    """Of M sums at K nodes, flat."""

    series: Floats  # (K M, 3)
    strong: Ints  # those that need the grid
    log_masses: Floats  # (strong, GRID)


def tilts_of(
    data: Rows,
    solver: WeightedSolver,
    witnesses: Witnesses,
    at: Approximation,
    sums: Sums,
    sds: Floats,
    shared: Floats,
) -> Tilts:
    regressions = shared @ np.linalg.inv(at.shared)
    # Most sums owe next to nothing to the rows outside their groups.
    explained = np.einsum("kmp,kmp->km", regressions, shared) / sds**2
    rows = slice(witnesses.starts[-2], None)
    own = witnesses.rows[rows]
    fixed = at.cliques[:, own, sums.columns.shape[1] :]
    theirs = (
        np.einsum("krp,krp->kr", fixed @ np.linalg.inv(at.shared), fixed) / at.variances[:, own]
    )
    most = (
        np.abs(at.hermites[:, 1:, own]).sum(axis=1) * np.abs(theirs) ** 1.5
    ) @ witnesses.weights[rows]
    regressions *= (np.abs(explained) ** 1.5 * most[:, None] > 3 * _FAINT)[..., None]
    close, count, row_sds = np.empty((4, 0)), 4 * sds.size, np.sqrt(at.variances)
    reaches = data.reaches(at.own, row_sds)
    while count > close.shape[1]:
        close = np.empty((4, count))
        series, count = _correlate(
            solver.pattern,
            witnesses,
            at.factors if solver.pattern.sparse else np.zeros((len(sds), 0)),
            at.cliques,
            row_sds,
            reaches,
            at.hermites,
            sums,
            sds,
            regressions,
            close,
        )
    series, (owners, rows_close) = (
        series.reshape(-1, 3),
        close[:2, :count].astype(np.int64),
    )
    needed = np.abs(series).sum(axis=1) > 0.25
    needed[owners] = True
    strong = np.flatnonzero(needed)
    tilts = series[strong] @ SERIES
    if count:
        logs = log_excess(data, at, reaches, owners // sds.shape[1], rows_close, close[2, :count])[
            0
        ]
        tilts += added_by((np.cumsum(needed) - 1)[owners], len(strong), logs, close[3, :count])
    return Tilts(series, strong, tilted(tilts))

"""A row's mean excess, given the standard score z of some sum with which its eta has the correlation rho.

A row whose eta hardly moves with z adds a few terms of a Hermite series. The others, the sum's
close rows, are integrated at each point of a grid.
"""

import math
from typing import Any

import numpy as np
from numpy.polynomial.hermite_e import hermevander
from scipy import sparse

from partialpool.engines.latent.rows import SiteRows
from partialpool.engines.latent.rules import rules
from partialpool.engines.latent.sites import Approximation
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import helper
from partialpool.numerics.work import CHUNK, chunks

STEP, STRETCH = 0.45, 2.4
_EVEN = np.arange(-10, 11) * STEP
GRID = STRETCH * np.sinh(_EVEN / STRETCH)  # of z
LOG_NORMAL = -(GRID**2) / 2 + np.log(np.cosh(_EVEN / STRETCH) * STEP / math.sqrt(2 * math.pi))
_NEAR = np.clip(GRID, -3.5, 3.5)  # beyond which the series goes on as a line
_HERMITE = hermevander(_NEAR, 4).T / np.array([1, 1, 2, 6, 24])[:, None]
SERIES = _HERMITE[2:] + _HERMITE[1:4] * (GRID - _NEAR)  # He_n / n!, for n = 2, 3, 4
SERIES_DERIVATIVES = _HERMITE[1:4]
FAINT = 1e-3  # a change in a log density that does not matter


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
    return strength > (FAINT if reach > 1 else 0.15 if reach > 0.55 else math.inf)


def log_excess(
    data: SiteRows,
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
            precision, eta = at.precision[own], at.means.etas[own]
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

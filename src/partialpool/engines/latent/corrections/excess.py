"""A row's mean excess, given the standard score z of some sum with which its eta has the correlation rho.

A row whose eta hardly moves with z adds a few terms of a Hermite series. The others, the sum's
close rows, are integrated at each point of a grid.
"""

import math
from typing import Any

import numpy as np
from numpy.polynomial.hermite_e import hermevander
from scipy import sparse

from partialpool.engines.latent.propagation.rows import SiteRows
from partialpool.engines.latent.propagation.rules import rules
from partialpool.engines.latent.propagation.sites import Approximation
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import helper
from partialpool.numerics.work import CHUNK, chunks

# The grid of z is evenly spaced near zero, and stretches as sinh beyond.
STEP = 0.45
STRETCH = 2.4
_EVEN = np.arange(-10, 11) * STEP
GRID = STRETCH * np.sinh(_EVEN / STRETCH)  # of z
# The log of a standard normal's mass at each point.
LOG_NORMAL = -(GRID**2) / 2 + np.log(np.cosh(_EVEN / STRETCH) * STEP / math.sqrt(2 * math.pi))
_NEAR = np.clip(GRID, -3.5, 3.5)  # beyond which the series goes on as a line
_HERMITE = hermevander(_NEAR, 4).T / np.array([1, 1, 2, 6, 24])[:, None]
SERIES = _HERMITE[2:] + _HERMITE[1:4] * (GRID - _NEAR)  # He_n / n!, for n = 2, 3, 4
SERIES_DERIVATIVES = _HERMITE[1:4]
FAINT = 1e-3  # a change in a log density that does not matter


@helper
def log_series(hermites: Floats, k: Any, r: Any, rho: Any) -> tuple[float, float, float]:
    """The log of row r's mean excess given z, at node k, as coefficients of SERIES.

    docs/method.md writes s, a and b for `spread`, `skew` and the first term of `fourth`.
    """
    square = rho * rho
    spread = hermites[k, 1, r] * square
    skew = hermites[k, 2, r] * square * rho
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
    """(GRID, n): the log of these rows' mean excess given z; and its score in their eta.

    Entry i is the row rows[i] at the node nodes[i]. The scores are unset unless they are asked for.
    """
    logs, derivatives = np.empty((2, len(GRID), len(rows)))
    sds = np.sqrt(at.variances[nodes, rows])
    share_given_z = np.sqrt(1 - rho**2)
    sds_given_z = sds * share_given_z
    for places, points, weights in rules(reaches[nodes, rows] * share_given_z, light=True):
        for chunk in chunks(len(places), CHUNK / (len(GRID) * len(points))):
            i = places[chunk]
            entries = nodes[i], rows[i]
            own = data.at(at.own[nodes[i]], rows[i], paired=True)
            precision = at.precision[entries]
            eta = at.means.etas[entries]
            # (points, GRID, n): how far eta is from its mean.
            away = GRID[:, None] * (rho[i] * sds[i]) + points[:, None, None] * sds_given_z[i]
            site_score = at.shift[entries] - precision * eta  # at the mean
            score_drop = precision * away
            log_site = (site_score - score_drop / 2) * away
            log_ratios = data.log_density(eta + away, rows[i], own) - log_site
            top = log_ratios.max(axis=0)
            shares = np.exp(log_ratios - top) * weights[:, None, None]
            total = shares.sum(axis=0)
            logs[:, i] = top + np.log(total) - at.log_scales[entries]
            if with_scores:
                scores = data.derivatives(eta + away, rows[i], own)[0] + score_drop
                derivatives[:, i] = np.einsum("ngr,ngr->gr", shares, scores) / total - site_score
    return logs, derivatives


def added_by(owners: Ints, count: int, values: Floats, weights: Floats | None = None) -> Floats:
    """(count, GRID): the weighted sum of each owner's columns of `values` (GRID, n)."""
    weights = np.ones(len(owners)) if weights is None else weights
    members = sparse.csc_array((weights, owners, np.arange(len(owners) + 1)), (count, len(owners)))
    return np.asarray(members @ values.T)


def tilted(tilts: Floats) -> Floats:
    """Log masses on GRID, of a standard normal times exp(tilts).

    Rows that stand for others could overstate a far tail. So the tilt is capped, a little below
    the z^2 / 2 at which the tail would no longer fall.
    """
    at_zero = tilts[..., [len(GRID) // 2]]
    cap = 0.46 * GRID**2 + 1.5 + at_zero.clip(0)
    return np.asarray(np.minimum(tilts, cap) + LOG_NORMAL)

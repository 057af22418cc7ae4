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
# Polynomials grow too fast in the tails, so beyond this z the series goes on as a line.
_SERIES_LIMIT = 3.5
_CLIPPED = np.clip(GRID, -_SERIES_LIMIT, _SERIES_LIMIT)
_HERMITE = hermevander(_CLIPPED, 4).T / np.array([1, 1, 2, 6, 24])[:, None]
SERIES = _HERMITE[2:] + _HERMITE[1:4] * (GRID - _CLIPPED)  # He_n / n!, for n = 2, 3, 4
SERIES_DERIVATIVES = _HERMITE[1:4]
FAINT = 1e-3  # A change this small in a log density does not matter.

# The farther a row's eta moves with z, in widths of its density, the more slowly its series
# converges. Beyond one width only a faint series is trusted. Beyond this reach, one up to this size is.
_MODERATE_REACH = 0.55
_MODERATE_SERIES = 0.15

# Rows that stand for others could overstate a far tail. So a tilt is capped by a parabola with
# this curvature and height, a little flatter than the z^2 / 2 at which the tail would no longer fall.
_CAP_CURVATURE = 0.46
_CAP_HEIGHT = 1.5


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
    """Whether the row needs quadrature in place of its series.

    `reach` is how far the row's eta moves with z, in widths of its density.
    """
    strength = weight * (abs(series[0]) + abs(series[1]) + abs(series[2]))
    if reach > 1:
        return strength > FAINT
    if reach > _MODERATE_REACH:
        return strength > _MODERATE_SERIES
    return False


def log_excess(
    site_rows: SiteRows,
    ep: Approximation,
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
    sds = np.sqrt(ep.variances[nodes, rows])
    share_given_z = np.sqrt(1 - rho**2)
    sds_given_z = sds * share_given_z
    for indices, points, weights in rules(reaches[nodes, rows] * share_given_z, light=True):
        for chunk in chunks(len(indices), CHUNK / (len(GRID) * len(points))):
            i = indices[chunk]
            entries = nodes[i], rows[i]
            own = site_rows.own_at(ep.own[nodes[i]], rows[i], paired=True)
            precision = ep.precision[entries]
            eta = ep.means.etas[entries]
            # (points, GRID, n): how far eta is from its mean.
            deviations = GRID[:, None] * (rho[i] * sds[i]) + points[:, None, None] * sds_given_z[i]
            site_score = ep.shift[entries] - precision * eta  # at the mean
            score_drop = precision * deviations
            log_site = (site_score - score_drop / 2) * deviations
            log_ratios = site_rows.log_density(eta + deviations, rows[i], own) - log_site
            largest = log_ratios.max(axis=0)
            shares = np.exp(log_ratios - largest) * weights[:, None, None]
            total = shares.sum(axis=0)
            logs[:, i] = largest + np.log(total) - ep.log_scales[entries]
            if with_scores:
                scores = site_rows.derivatives(eta + deviations, rows[i], own)[0] + score_drop
                derivatives[:, i] = np.einsum("ngr,ngr->gr", shares, scores) / total - site_score
    return logs, derivatives


def added_by(owners: Ints, count: int, values: Floats, weights: Floats | None = None) -> Floats:
    """(count, GRID): the weighted sum of each owner's columns of `values` (GRID, n)."""
    weights = np.ones(len(owners)) if weights is None else weights
    members = sparse.csc_array((weights, owners, np.arange(len(owners) + 1)), (count, len(owners)))
    return np.asarray(members @ values.T)


def tilted(tilts: Floats) -> Floats:
    """Log masses on GRID, of a standard normal times exp(tilts), with the tilts capped."""
    at_zero = tilts[..., [len(GRID) // 2]]
    logs: Floats = _CAP_CURVATURE * GRID**2 + _CAP_HEIGHT + at_zero.clip(0)
    np.minimum(tilts, logs, out=logs)
    logs += LOG_NORMAL
    return logs

"""What the sites leave out of the evidence and the means: a group's rows depart from them together.

Each group has one direction, its mean eta. Its rows' excesses are integrated along that, and for
the rows of an inner group this replaces what the enclosing group's direction gave.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from partialpool.engines.latent.rows import Rows
from partialpool.engines.latent.shapes import (
    GRID,
    SERIES,
    SERIES_DERIVATIVES,
    Witnesses,
    added_by,
    is_close,
    log_excess,
    log_series,
    tilted,
)
from partialpool.engines.latent.sites import Approximation
from partialpool.engines.latent.skewed import SCORES
from partialpool.numerics.arrays import Bools, Floats, Ints, sum_by
from partialpool.numerics.compiled import kernel
from partialpool.solvers.layout import Sums, WeightedSolver


@dataclass(frozen=True)
class Level:
    """The groups of one factor, or all the data as one group."""

    codes: Ints
    groups: int
    inner: Sequence["Level"]  # those that lie directly within it


@kernel
def _along(
    sums: Sums,
    sds: Floats,
    codes: Ints,
    cliques: Floats,
    row_sds: Floats,
    reaches: Floats,
    hermites: Floats,
) -> tuple[Floats, Floats, Bools]:
    """Each row's correlation with its group's direction (K, R); its series, unless it is close."""
    rho, close = np.empty(row_sds.shape), np.empty(row_sds.shape, np.bool_)
    series, slots = np.empty((3, *row_sds.shape)), sums.z.shape[2]
    for k, r in np.ndindex(rho.shape):
        g, covariance = codes[r], 0.0
        for s in range(slots):
            covariance += cliques[k, r, s] * sums.z[k, g, s]
        for i in range(sums.x.shape[1]):
            covariance += cliques[k, r, slots + i] * sums.x[g, i]
        rho[k, r] = covariance / np.maximum(sds[k, g] * row_sds[k, r], abs(covariance))
        own = log_series(hermites, k, r, rho[k, r])
        close[k, r] = is_close(own, abs(rho[k, r]) * reaches[k, r], 1.0)
        for n in range(3):
            series[n, k, r] = 0.0 if close[k, r] else own[n]
    return rho, series, close


def _integrate(
    at: Approximation,
    level: Level,
    rho: Floats,
    series: Floats,
    close: Ints,
    logs: Floats,
    derivatives: Floats | None,
) -> tuple[Floats, Floats | None]:
    """The log of the groups' integrals (K, groups); and its derivative in each row's eta (K, R)."""
    count = len(rho) * level.groups
    owners = (np.arange(len(rho))[:, None] * level.groups + level.codes).ravel()
    tilts = np.column_stack([sum_by(owners, terms.ravel(), count) for terms in series]) @ SERIES
    if len(close):
        tilts += added_by(owners[close], count, logs)
    masses = np.exp(tilted(tilts))
    totals = masses.sum(axis=1)
    # The series lacks its constant, which gives each row's excess a mean of 1.
    squares = np.einsum("nkr,nkr,n->kr", series, series, [1 / 4, 1 / 12, 1 / 48])
    value = (np.log(totals) - sum_by(owners, squares.ravel(), count)).reshape(len(rho), -1)
    if derivatives is None:
        return value, None
    masses /= totals[:, None]
    means = (SERIES_DERIVATIVES @ masses.T)[:, owners].reshape(series.shape)
    scores = np.einsum("nkr,nkr->kr", series, means) / (
        np.where(rho == 0, 1, rho) * np.sqrt(at.variances)
    )
    scores.ravel()[close] = np.einsum("ng,gn->n", masses[owners[close]], derivatives)
    # They should move z by its mean, and at a cliff the grid finds that mean better than them.
    reach, own = (rho * np.sqrt(at.variances)).ravel(), owners[close]
    missing = masses @ GRID - sum_by(owners, reach * scores.ravel(), count)
    scores.ravel()[close] += missing[own] / (np.bincount(own)[own] * reach[close])
    return value, scores


def correct(
    data: Rows,
    solver: WeightedSolver,
    at: Approximation,
    levels: Sequence[tuple[Level, Sums]],
    with_scores: bool,
) -> tuple[Floats, Floats, list[Floats]]:
    """The change in the log evidence (K,); `with_scores`, its derivative in each row's eta (K, R);
    and by level, what its groups' own directions add (K, groups).

    The covariance times those derivatives is the change in the means, by Stein's lemma.
    """
    sds, hermites = np.sqrt(at.variances), at.hermites
    reaches = data.reaches(at.own, sds)
    change, scores = np.zeros(len(sds)), at.hermites[:, 0] / sds * (at.variances > 1e-100)
    by_level = []
    for level, sums in levels:
        own = np.sqrt(solver.spreads(at, sums)[0])
        own[:, np.bincount(level.codes) == 1] = np.inf  # a lone row's site is exact already
        rho, series, is_near = _along(sums, own, level.codes, at.cliques, sds, reaches, hermites)
        close = np.flatnonzero(is_near)
        logs: Floats = np.zeros((len(GRID), 0))
        derivatives = logs
        if len(close):
            nodes, rows = np.divmod(close, sds.shape[1])
            logs, derivatives = log_excess(
                data, at, reaches, nodes, rows, rho.ravel()[close], with_scores
            )
        for sign, part in [(1, level), *((-1, inner) for inner in level.inner)]:
            value, own_scores = _integrate(
                at, part, rho, series, close, logs, derivatives if with_scores else None
            )
            change += sign * value.sum(axis=1)
            by_level += [value] * (sign > 0)
            scores = scores if own_scores is None else scores + sign * own_scores
    return change, scores, by_level


def _whitened(
    witnesses: Witnesses, at: Approximation, sums: Floats
) -> tuple[Floats, Floats, Floats]:
    """On independent axes of the coefficients, at one node: the unit vectors of these sums of them
    (M, p), and the loadings (p, n) and skews of the rows that stand for all the data."""
    own = slice(witnesses.starts[-2], None)
    rows, root = witnesses.rows[own], np.linalg.cholesky(at.shared[0])
    shared = at.cliques[0, rows, at.z.shape[2] :] / np.sqrt(at.variances[0, rows, None])
    units = sums @ root / (np.linalg.norm(sums @ root, axis=1, keepdims=True) + 1e-300)
    return units, np.linalg.solve(root, shared.T), at.hermites[0, 2, rows] * witnesses.weights[own]


def skewed_sums(witnesses: Witnesses, at: Approximation, first: Floats, others: Floats) -> Floats:
    """The `first` sum of coefficients, and those `others` that are skewed and nearly independent.

    The rows of a level without events depart together along its coefficient.
    """
    sums, chosen = np.vstack([first, others]), [0]
    units, loadings, skews = _whitened(witnesses, at, sums)
    sizes = np.abs((units @ loadings) ** 3 @ skews)
    for i in np.argsort(-sizes):
        if sizes[i] > 0.2 and np.abs(units[chosen] @ units[i]).max() < 0.5:
            chosen.append(int(i))
    return sums[chosen]


def pair_shifts(
    witnesses: Witnesses, at: Approximation, coefficients: Floats
) -> tuple[Floats, Floats, Floats]:
    """What pairs of rows add to the knots (M, SCORES) of these sums of coefficients, at one node;
    how far they could move a 97.5% point, in SDs; and the share of that which the knots get.

    A shape takes the rows as independent given the sum. They are not if they share another skewed
    coefficient, and this is the first term that is so left out.
    """
    units, loadings, skews = _whitened(witnesses, at, coefficients)
    rho, own = units @ loadings, slice(witnesses.starts[-2], None)
    between = loadings.T @ loadings
    # A row that stands for several has pairs with those, but none with itself.
    np.fill_diagonal(pairs := np.ones(between.shape), 1 - 1 / witnesses.weights[own])

    def form(power: int, degree: int) -> Floats:
        left = skews * rho**power
        return np.asarray((left @ (pairs * between**degree) * left).sum(axis=1))

    along = form(3, 0)
    tails = form(2, 1) - along
    variance = form(1, 2) - 2 * tails - along
    # The series holds only beside a mild skew.
    share, z = np.clip(2 - np.abs(rho**3 @ skews) / 0.35, 0, 1), SCORES.clip(-3, 3)
    shifts = np.outer(tails + variance / 2, SCORES / 2) + np.outer(tails, z * (z * z - 3) / 8)
    sizes = np.abs(variance) / 2 + 1.25 * np.abs(tails)
    share *= sizes < 0.15
    return shifts * share[:, None], sizes, share

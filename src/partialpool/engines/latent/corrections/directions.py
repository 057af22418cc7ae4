"""What the sites leave out of the evidence and the means: a group's rows depart from them together.

Each group has one direction, its weighted mean of eta, whose standard score is z. The product of
its rows' mean excesses given z is integrated over z. For the rows of an inner group, this replaces
what the enclosing group's direction gave.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from partialpool.engines.latent.corrections.excess import (
    GRID,
    SERIES,
    SERIES_DERIVATIVES,
    added_by,
    is_close,
    log_excess,
    log_series,
    tilted,
)
from partialpool.engines.latent.propagation.sites import Approximation
from partialpool.engines.latent.propagation.system import System
from partialpool.numerics.arrays import Bools, Floats, Ints, membership, sum_by
from partialpool.numerics.compiled import kernel
from partialpool.solvers.base import Design, Sums


@dataclass(frozen=True, eq=False)
class Grouping:
    """The levels of one term, or all the data as one group."""

    codes: Ints
    groups: int
    inner: Sequence["Grouping"]  # those that lie directly within it


class Direction(NamedTuple):
    grouping: Grouping
    sums: Sums  # one for each group


class Along(NamedTuple):
    """What integrating along one direction gives."""

    rho: Floats  # (K, R): each row's correlation with its group's direction
    changes: list[tuple[Grouping, Floats]]  # to the log evidence (K, groups)
    scores: Floats | float  # (K, R): their derivative in each row's eta


def _mean_etas(system: System, t: int, weights: Floats) -> Sums:
    """For each level of term t: the weighted mean of its rows' etas, without other terms' effects.

    The effects of the terms that enclose t do count, because all of a level's rows share them.
    """
    terms = system.solver.terms
    (codes,) = terms[t].rows.levels
    counted = (t, *system.model.terms.enclosing[t])
    averaging = membership(codes, (weights / sum_by(codes, weights)[codes])[None])
    example_rows = averaging.indices[averaging.indptr[:-1]]  # one of each level
    designs = []
    for s, term in enumerate(terms):
        z = (averaging @ term.rows.z.T).T
        if s not in counted:
            z = 0 * z
        designs.append(Design.of_groups(term.rows.levels[0, example_rows], z))
    return Sums(designs, (averaging @ system.solver.x).T)


def directions_of(system: System, ep: Approximation, of_data: Floats) -> list[Direction]:
    """The terms' directions, the finest first, and then one for each sum of coefficients in `of_data` (n, p)."""
    terms = system.solver.terms
    enclosing = system.model.terms.enclosing
    weights = row_weights(system, ep)
    # A term with a level for each row joins no rows.
    shared = [t for t, term in enumerate(terms) if term.count < system.data_rows]
    shared.sort(key=lambda t: (terms[t].count, t), reverse=True)
    parents = {t: next((outer for outer in shared if outer in enclosing[t]), None) for t in shared}
    groupings: dict[int, Grouping] = {}
    directions = []
    for t in shared:
        (codes,) = terms[t].rows.levels
        inner = [groupings[s] for s in shared if parents[s] == t]
        groupings[t] = Grouping(codes, terms[t].count, inner)
        directions.append(Direction(groupings[t], _mean_etas(system, t, weights)))
    outermost = [groupings[t] for t in shared if parents[t] is None]
    all_data = Grouping(np.zeros(len(weights), np.int64), groups=1, inner=outermost)
    no_effects = [Design.of_groups(np.zeros(1, np.int64), 0 * term.rows.z[:, :1]) for term in terms]
    return [*directions, *(Direction(all_data, Sums(no_effects, x[:, None])) for x in of_data)]


def row_weights(system: System, ep: Approximation) -> Floats:
    """(R,): each row's weight in its group's mean eta. The rows of the splines' priors are no data."""
    weights: Floats = ep.precision[0] + 1e-200
    weights[len(weights) - system.penalised :] = 1e-200
    return weights


@kernel
def _correlate(
    codes: Ints,
    z: Floats,
    loadings: Floats,
    sds: Floats,
    row_covariances: Floats,
    row_loadings: Floats,
    row_sds: Floats,
    reaches: Floats,
    hermites: Floats,
    rho: Floats,
    series: Floats,
    close: Bools,
) -> None:
    """Writes each row's correlation with its group's direction (K, R), its series (3, K, R), and whether it is close.

    A close row's series is zero, as it is integrated instead.
    """
    for k, r in np.ndindex(rho.shape):
        group = np.uint64(codes[r])
        covariance = 0.0
        for slot in range(z.shape[1]):
            covariance += row_covariances[k, slot, r] * z[k, slot, group]
        for a in range(loadings.shape[2]):
            covariance += row_loadings[k, r, a] * loadings[k, group, a]
        rho[k, r] = covariance / np.maximum(sds[k, group] * row_sds[k, r], abs(covariance))
        terms = log_series(hermites, k, r, rho[k, r])
        close[k, r] = is_close(terms, abs(rho[k, r]) * reaches[k, r], 1.0)
        for n in range(3):
            series[n, k, r] = 0.0 if close[k, r] else terms[n]


def _integrate(
    ep: Approximation,
    grouping: Grouping,
    rho: Floats,
    series: Floats,
    close: Ints,
    close_logs: Floats,
    close_scores: Floats | None,
) -> tuple[Floats, Floats | None]:
    """The log of the groups' integrals (K, groups); and its derivative in each row's eta (K, R).

    `close` has the flat indices in (K, R) of the close rows, and `close_logs` and `close_scores` are from
    their `log_excess`. The derivative is None if `close_scores` is.
    """
    count = len(rho) * grouping.groups
    owners = (np.arange(len(rho))[:, None] * grouping.groups + grouping.codes).ravel()
    tilts = np.column_stack([sum_by(owners, terms.ravel(), count) for terms in series]) @ SERIES
    if len(close):
        tilts += added_by(owners[close], count, close_logs)
    masses = np.exp(tilted(tilts))
    totals = masses.sum(axis=1)
    # The series lacks the constant that gives each row's excess a mean of 1. To second order that
    # is minus half the series' variance, and He_n / n! has the variance 1 / n!.
    squares = np.einsum("nkr,nkr,n->kr", series, series, [1 / 4, 1 / 12, 1 / 48])
    log_integrals = (np.log(totals) - sum_by(owners, squares.ravel(), count)).reshape(len(rho), -1)
    if close_scores is None:
        return log_integrals, None
    masses /= totals[:, None]
    means = (SERIES_DERIVATIVES @ masses.T)[:, owners].reshape(series.shape)
    scores = np.einsum("nkr,nkr->kr", series, means) / (
        np.where(rho == 0, 1, rho) * np.sqrt(ep.variances)
    )
    scores.ravel()[close] = np.einsum("ng,gn->n", masses[owners[close]], close_scores)
    # The scores should move z by its mean. At a cliff the grid finds that mean better than they
    # do, so a group's close rows share what is missing.
    covariances = (rho * np.sqrt(ep.variances)).ravel()  # of each eta with z
    missing = masses @ GRID - sum_by(owners, covariances * scores.ravel(), count)
    close_owners = owners[close]
    sharers = np.bincount(close_owners)[close_owners]
    scores.ravel()[close] += missing[close_owners] / (sharers * covariances[close])
    return log_integrals, scores


def integrate_along(
    system: System, ep: Approximation, direction: Direction, *, with_scores: bool
) -> Along:
    solution = ep.normal.solution
    grouping, sums = direction
    slots = system.solver.slots(sums, solution.priors, len(ep))
    variances, loadings = ep.normal.spread(slots)
    sds = np.sqrt(variances)
    row_sds = np.sqrt(ep.variances)
    sds[:, np.bincount(grouping.codes) == 1] = np.inf  # a lone row's site is exact already
    reaches = system.rows.reaches(ep.own, row_sds)
    rho: Floats = np.empty(row_sds.shape)
    series = np.empty((3, *row_sds.shape))
    row_is_close = np.empty(row_sds.shape, bool)
    _correlate(
        grouping.codes,
        slots.z,
        loadings,
        sds,
        solution.own_covariances,
        ep.normal.row_loadings,
        row_sds,
        reaches,
        ep.hermites,
        rho,
        series,
        row_is_close,
    )
    close = np.flatnonzero(row_is_close)
    close_logs: Floats = np.zeros((len(GRID), 0))
    close_scores = close_logs
    if len(close):
        nodes, rows = np.divmod(close, rho.shape[1])
        close_rho = rho.ravel()[close]
        close_logs, close_scores = log_excess(
            system.rows, ep, reaches, nodes, rows, close_rho, with_scores=with_scores
        )
    changes = []
    scores: Floats | float = 0.0
    # The inner groups have their own directions, so what they give along this one is taken out.
    for sign, summed in [(1, grouping), *((-1, inner) for inner in grouping.inner)]:
        change, change_scores = _integrate(
            ep, summed, rho, series, close, close_logs, close_scores if with_scores else None
        )
        changes.append((summed, sign * change))
        if change_scores is not None:
            scores = scores + sign * change_scores
    return Along(rho, changes, scores)

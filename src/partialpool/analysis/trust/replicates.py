"""Data sets that the fit would simulate in the place of the real one, and their distributions."""

from typing import NamedTuple

import numpy as np

from partialpool.analysis.question.each_row import draw_observations
from partialpool.data.reduce.user_rows import linear_of
from partialpool.data.user_rows import UserRows
from partialpool.inference.draws import draw_points
from partialpool.inference.result import Result
from partialpool.likelihoods.outcomes import LEFT, OBSERVED, RIGHT
from partialpool.numerics.arrays import Floats, sum_by

_DATA_SETS = 100
_MOST_ROWS = 5000
_STEPS = 200  # of the search for a distribution with censored values


class Replicates(NamedTuple):
    y: Floats  # (N,), as users know the values
    weights: Floats  # (N,), which add up to 1
    censored: Floats | None
    simulated: Floats  # (data sets, N), none of them censored


def replicates(result: Result, rows: UserRows) -> Replicates:
    """With the fitted groups' own effects. Of many rows it takes a sample."""
    seed = result.request.seed
    repeats = rows.repeats
    if repeats.max() > 1:  # Each repeat is simulated apart, or the data sets would vary too much.
        ends = np.cumsum(repeats)
        count = int(min(ends[-1], _MOST_ROWS))
        chosen = np.random.default_rng(seed).choice(int(ends[-1]), count, replace=False)
        rows = rows.take(np.searchsorted(ends, chosen, side="right"))
        weights: Floats = np.ones(count)
    else:
        rows = rows.sample(_MOST_ROWS)
        weights = rows.weights
    result = result.predictive
    points = draw_points(result, _DATA_SETS, seed)
    simulated = draw_observations(result, linear_of(result.engine.data, rows), points, seed)
    y = result.engine.likelihood.scores(rows.y)
    return Replicates(y, weights / weights.sum(), rows.censored, simulated)


def cumulative(y: Floats, weights: Floats, censored: Floats | None = None) -> tuple[Floats, Floats]:
    """The distinct values, and the share of the weight up to each.

    A censored row's weight is spread over the values beyond its limit, in proportion to theirs
    (Turnbull, 1974). With limits on one side only, that is Kaplan and Meier's estimate.
    """
    values, places = np.unique(y, return_inverse=True)
    if censored is None:
        return values, np.cumsum(sum_by(places, weights))
    # The first and last places hold what lies beyond all the values.
    left, seen, right = (
        np.bincount(places + 1, weights * (censored == kind), len(values) + 2)
        for kind in (LEFT, OBSERVED, RIGHT)
    )
    masses = seen.copy()
    masses[0] = left[: np.flatnonzero(seen).min(initial=len(seen) - 1)].sum()
    masses[-1] = right[np.flatnonzero(seen).max(initial=0) :].sum()
    for _ in range(_STEPS):
        up_to = np.cumsum(masses)
        per_mass_above = right / np.maximum(up_to[-1] - up_to, 1e-300)
        per_mass_below = left / np.maximum(up_to, 1e-300)
        from_right = np.append(0, np.cumsum(per_mass_above)[:-1])
        from_left = np.cumsum(per_mass_below[::-1])[::-1]
        masses = seen + masses * (from_right + from_left)
    return values, np.cumsum(masses, dtype=float)[1:-1]

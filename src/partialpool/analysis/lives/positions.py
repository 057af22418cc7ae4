"""Where a probability plot puts each failure: the share failed by then, from the rows alone."""

import numpy as np

from partialpool.analysis.question.rows import QuestionRows, settable_offset
from partialpool.data.reduced import Reduced
from partialpool.likelihoods.outcomes import LEFT, OBSERVED, RIGHT
from partialpool.numerics.arrays import Floats

_MOST_TURNS = 500
_SETTLED = 1e-6  # the largest change in a share failed


def plotting_positions(y: Floats, sides: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The ages at which units were seen to fail, and the middle of Kaplan and Meier's step at each.

    A unit found already failed is shared out among the ages up to its limit, in proportion to the
    steps there, until those settle: Turnbull's self-consistent estimate.
    """
    ages, place = np.unique(y, return_inverse=True)
    seen, found, running = (
        np.bincount(place, weights * (sides == side), len(ages)) for side in (OBSERVED, LEFT, RIGHT)
    )

    def from_here_on(values: Floats) -> Floats:
        return values[::-1].cumsum()[::-1]

    failures = seen + found
    failed = np.zeros(len(ages))
    for _ in range(_MOST_TURNS):
        before = failed
        failed = 1 - np.cumprod(1 - failures / (from_here_on(failures + running) + 1e-300))
        steps = np.diff(failed, prepend=0)
        if not found.any() or np.abs(failed - before).max() < _SETTLED:
            break
        failures = seen + steps * from_here_on(found / (failed + 1e-300))
    return ages[seen > 0], (failed - steps / 2)[seen > 0]


def positions_of(data: Reduced, population: QuestionRows) -> tuple[Floats, Floats]:
    """Those of the rows that have a population's covariates. It may have none, as at a use condition."""
    rows = data.observed
    offset = settable_offset(data)
    pairs = [(rows.variables[v], population.variables[v]) for v in data.design.formula.variables]
    if offset:
        pairs.append((rows.linear.offset + np.zeros(len(rows.y)), population.offset))
    members = np.ones(len(rows.y), bool)
    for values, held in pairs:
        if not np.ptp(held):
            members &= np.isclose(values, held[0], rtol=1e-9, atol=0)
    weights = rows.weights if data.sampled else data.count
    if weights is None:
        weights = np.ones(len(rows.y))
    sides = np.zeros(len(rows.y)) if rows.censored is None else rows.censored
    return plotting_positions(rows.y[members], sides[members], weights[members])

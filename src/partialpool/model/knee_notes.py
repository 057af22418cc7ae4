"""What a user should know about a fitted knee."""

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.errors import quoted
from partialpool.numerics.arrays import Floats
from partialpool.spec.syntax import show

_CLEARLY = 0.9  # the chance that a group's knee lies before its last row
_STAGGERED = 0.02  # the range of the groups' first times, as a share of the last time


def knee_notes(data: Reduced, knees: Floats) -> list[str]:
    """`knees` (draws, J) are the groups' own."""
    assert data.linear.inputs is not None
    times = data.linear.inputs[0]
    (codes,) = data.linear.codes
    (factor,) = data.factors
    first = np.full(len(factor), np.inf)
    last = np.zeros(len(factor))
    np.minimum.at(first, codes, times)
    np.maximum.at(last, codes, times)
    name = show(data.design.formula.inputs[0])
    notes = []
    if not ((knees < last).mean(axis=0) > _CLEARLY).any():
        notes.append(
            f"No group of {quoted(factor.name)} has clearly reached its knee, so the data say only that it "
            "comes late. When it comes and how steep it is rest on the priors, and so does every forecast: "
            "expect wide intervals. Run a few groups on to the end, or give knee.Intercept a prior from earlier tests."
        )
    if name in data.design.coding.days and np.ptp(first) > _STAGGERED * times.max():
        notes.append(
            f"The groups start on different dates, but knee() counts {quoted(name)} from the first of all. "
            "If each one's life begins with its own test, give it a column of its own age instead."
        )
    return notes

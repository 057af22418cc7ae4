"""What a user should know about a fitted knee."""

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.errors import quoted
from partialpool.numerics.arrays import Floats
from partialpool.spec.syntax import show


def knee_notes(data: Reduced, knees: Floats) -> list[str]:
    """`knees` (draws, J) are the groups' own."""
    assert data.linear.inputs is not None
    times, (codes,), (factor,) = data.linear.inputs[0], data.linear.codes, data.factors
    first, last = np.full(len(factor), np.inf), np.zeros(len(factor))
    np.minimum.at(first, codes, times)
    np.maximum.at(last, codes, times)
    name, notes = show(data.design.formula.inputs[0]), []
    if not ((knees < last).mean(axis=0) > 0.9).any():
        notes.append(
            f"No group of {quoted(factor.name)} has clearly reached its knee, so the data say only that it "
            "comes late. When it comes and how steep it is rest on the priors, and so does every forecast: "
            "expect wide intervals. Run a few groups on to the end, or give knee.Intercept a prior from earlier tests."
        )
    if name in data.design.coding.days and np.ptp(first) > 0.02 * times.max():
        notes.append(
            f"The groups start on different dates, but knee() counts {quoted(name)} from the first of all. "
            "If each one's life begins with its own test, give it a column of its own age instead."
        )
    return notes

"""What a row's weight says about the amount of data, and the rows that say nothing."""

from dataclasses import dataclass

import narwhals as nw

from partialpool.data.columns.cells import totals
from partialpool.data.read.source import Frame, collect
from partialpool.errors import InputError, counted, plain
from partialpool.likelihoods.base import Likelihood
from partialpool.spec.formula import Formula
from partialpool.spec.syntax import show

# Of fractional weights. Those that were divided by their mean may pass 1 once they are rounded,
# or once the rows with missing values are gone.
_LEAST_MEAN = 0.1
_GREATEST_MEAN = 1.05
REVERSED_MARKS = (
    "Check the marks: in cens(), 0 or 'none' is observed and 1 or 'right' is still running. "
    "If 1 means a failure, write cens(1 - failed)."
)


@dataclass(frozen=True)
class Informative:
    """The rows that bear on the fit."""

    frame: Frame
    rows: int
    censored: int
    warnings: tuple[str, ...]


def _scaled(frame: Frame, formula: Formula) -> Frame:
    """Sampling weights add up to Kish's (1965) effective size. Others must be able to count rows."""
    assert formula.weights is not None
    weight = nw.col("weight")
    off_whole = (weight - (weight + 0.5).floor()).abs()
    moments = frame.select(weight=weight, square=weight * weight, away=off_whole).select(
        weight.mean(), nw.col("square").mean(), nw.col("away").max()
    )
    mean, square, fraction = collect(moments).row(0)
    if formula.survey:
        return frame.with_columns(weight * (mean / square))
    if fraction > 1e-9 * min(mean, 1) and not _LEAST_MEAN <= mean <= _GREATEST_MEAN:
        name = plain(show(formula.weights))
        raise InputError(
            f"The weights in weights({name}) are not whole, and average {mean:.3g}, so the intervals would be "
            f"too {'narrow' if mean > 1 else 'wide'}. For sampling weights in any unit, write survey({name}). "
            "For rows of unequal precision, use se() or a formula for sigma."
        )
    return frame


def informative_rows(frame: Frame, formula: Formula, likelihood: Likelihood) -> Informative:
    """Without the rows whose weight is zero, and those censored where every value must lie anyway."""
    y = nw.col("y")
    marks = nw.col("censored") if formula.censored else y * 0.0
    if formula.weights:
        frame = frame.filter(nw.col("weight") > 0)
    idle = (marks > 0) & (y <= likelihood.floor)
    rows, censored, idle_rows = totals(frame, [~y.is_null(), marks != 0, idle])
    if not rows:
        raise InputError("Every row has a weight of zero, so there is nothing to work on.")
    if censored == rows:
        raise InputError(
            f"Every row is censored, so the data hold only limits and no value. {REVERSED_MARKS}"
        )
    warnings = []
    if idle_rows:
        frame = frame.filter(~idle)
        warnings.append(
            f"Left out {counted(idle_rows, 'row')} censored at {likelihood.floor:g}: every value lies above that, "
            "so such a row says nothing."
        )
    if formula.weights:
        frame = _scaled(frame, formula)
    return Informative(frame, rows - idle_rows, censored - idle_rows, tuple(warnings))

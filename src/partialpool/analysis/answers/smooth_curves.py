"""Draws of each smooth's curve, beside those of the parameters."""

from dataclasses import replace

import numpy as np

from partialpool.analysis.question.held import seen_values
from partialpool.analysis.question.population import column_moments, sums_of_coefficients
from partialpool.analysis.question.rows import QuestionRows
from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, quoted
from partialpool.inference.draws import NamedSums
from partialpool.numerics.arrays import Floats
from partialpool.spec.expansion import Smooth
from partialpool.spec.syntax import Call, Name, columns_of

_POINTS = 21


def _own_columns(data: Reduced, smooth: Smooth) -> Floats:
    """(b + p, 1): 1 for its penalised columns and its straight line."""
    design = data.design
    lines = [{line, *smooth.by} for line in (smooth.x, Call("center", (smooth.x,)))]
    is_own = [column in design.smooths[smooth.name] for column in design.penalised]
    is_own += [{variable for variable, _ in column.parts} in lines for column in design.fixed]
    return np.array(is_own, float)[:, None]


def smooth_curves(data: Reduced) -> NamedSums:
    """At evenly spaced points. A curve's mean over the fitted rows is zero, as in mgcv."""
    if not data.design.smooths:
        raise InputError("smooths=True needs a term s(x) in the formula.")
    penalised = len(data.design.penalised)
    first_row = data.observed.take(np.zeros(_POINTS, np.int64))
    rows = replace(QuestionRows.blank(data, _POINTS, "typical"), variables=first_row.variables)
    centre = column_moments(data)[0][:, None]
    names = []
    by_smooth = []
    for smooth in data.design.formula.smooths:
        if len(inputs := columns_of(smooth.x)) > 1 or smooth.by:
            raise InputError(
                f"{quoted(smooth.name)} is not one curve in one column. Draw it at rows of your own, with "
                "predict(rows, groups='typical', draws=n)."
            )
        (name,) = inputs
        seen = seen_values(data, name)
        grid = np.linspace(seen[0], seen[-1], _POINTS)
        on_grid = rows.at({Name(name): grid})
        loadings = (on_grid.linear().with_penalised(penalised) - centre) * _own_columns(
            data, smooth
        )
        by_smooth.append(loadings)
        names += [f"{smooth.name}/{value:.10g}" for value in grid]
    return NamedSums(names, sums_of_coefficients(data, np.hstack(by_smooth)))

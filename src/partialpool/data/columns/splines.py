"""The columns of s(x): a natural cubic spline with knots at the quantiles of x, as mgcv's "cr".

The penalty, the integral of the squared second derivative, is the sum of the squared coefficients.
In the data the columns are orthogonal (Demmler and Reinsch, 1975), and their variances add up to 1.
They have no mean and no trend in the rank of x, so a few far rows don't decide the line's slope.
"""

from dataclasses import replace
from typing import TypeVar

import narwhals as nw
import numpy as np

from partialpool.data.read.source import Frame, collect
from partialpool.errors import InputError, quoted
from partialpool.numerics.arrays import Floats
from partialpool.spec.syntax import Call, Node, show

Values = TypeVar("Values", nw.Expr, Floats)
_BINS = 1e6  # across the range of x; closer values count as one


def _cubes(knots: Floats) -> Floats:
    """(knots, knots - 2): each column's weights on the cubes (s - knot)^3 beyond the knots."""
    gaps = np.diff(knots)
    differences = np.diff(np.diff(np.eye(len(knots)), axis=0) / gaps[:, None], axis=0)
    beside = np.diag(gaps[1:-1] / 6, 1)
    penalty = np.diag((gaps[:-1] + gaps[1:]) / 3) + beside + beside.T  # of the second derivatives
    return np.asarray(np.linalg.solve(np.linalg.cholesky(penalty), differences).T / 6)


def learn_spline(frame: Frame, call: Call) -> dict[Node, tuple[float, ...]]:
    """The constants of each penalised column, as `spline_column` unpacks them, from the column x.

    With few distinct values there are fewer knots, and the spare columns get ().
    """
    most_knots = int(float(show(call.arguments[1])))
    low, high = collect(frame.select(low=nw.col("x").min(), high=nw.col("x").max())).row(0)
    unit = (high - low or 1.0) if low is not None else 1.0
    frame = frame.select(s=(nw.col("x") - (low or 0.0)) / unit)  # s is x, scaled to [0, 1]
    bins = frame.with_columns(bin=(nw.col("s") * _BINS + 0.5).floor()).group_by("bin")
    s, rows = collect(bins.agg(nw.col("s").mean(), n=nw.len())).sort("s")["s", "n"].to_numpy().T
    if len(s) < 3:
        name = quoted(show(call.arguments[0]))
        raise InputError(
            f"s() needs three or more distinct values of {name}. Use it as a plain term."
        )
    knots = np.quantile(s, np.linspace(0, 1, min(most_knots, len(s))))
    cubes = _cubes(knots)
    values = np.maximum(s[:, None] - knots, 0) ** 3 @ cubes
    # Take from each column the straight line that leaves it no mean and no trend in the rank.
    line = np.column_stack([np.ones(len(s)), s])
    ranks = np.array([rows, rows * (np.cumsum(rows) - rows / 2) / rows.sum()])
    trend = np.linalg.solve(ranks @ line, ranks @ values)
    # A rotation makes the columns orthogonal in the data, and leaves the penalty as it is.
    root_share = np.sqrt(rows / rows.sum())[:, None]
    _, sds, rotation = np.linalg.svd((values - line @ trend) * root_share, full_matrices=False)
    last_slope = 3 * (1 - knots) ** 2 @ cubes
    weights = rotation @ np.vstack([-trend, last_slope, cubes]).T / np.linalg.norm(sds)
    constants = [(low, unit, *row.tolist(), *knots.tolist()) for row in weights] + [()] * most_knots
    return {replace(call, part=n + 1): constants[n] for n in range(most_knots - 2)}


def spline_column(x: Values, constants: tuple[float, ...]) -> Values:
    """One penalised column, which is straight beyond the outer knots."""
    if not constants:
        return x * 0.0
    low, unit, intercept, slope, last_slope, *rest = constants
    s = (x - low) / unit
    count = len(rest) // 2
    weights = rest[:count]
    knots = rest[count:]
    # The last knot is at 1, where the cubes end and `last_slope` takes over.
    pairs = zip(weights[:-1], knots[:-1], strict=True)
    cubes = (((s - knot).clip(0.0, 1 - knot) ** 3) * weight for weight, knot in pairs)
    column: Values = sum(cubes, start=s * slope + intercept + (s - 1).clip(0.0) * last_slope)
    return column

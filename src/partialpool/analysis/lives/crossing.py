"""The x at which each group's curve first reaches a threshold."""

import numpy as np
import polars as pl

from partialpool.analysis.lives.passage import NUMBERS, Passage
from partialpool.analysis.question.curves import Curves
from partialpool.analysis.question.drawing import enough_draws, order_statistics, shared_points
from partialpool.analysis.question.held import outside
from partialpool.errors import quoted
from partialpool.numerics.arrays import Floats
from partialpool.spec.options import probabilities

_DRAWS = 10_000
_FEWEST_DRAWS = 1_000
THRESHOLD_HINT = "Check the threshold (a relative one is a share, such as 0.8), or look further."


def none_reached(curves: Curves, medians: Floats) -> bool:
    """Whether no group has got to the threshold within its own data, at such covariates."""
    return (
        outside(curves.data, curves.settings)
        or not (medians <= curves.last_observed)[: curves.seen].any()
    )


def crossing(passage: Passage, curves: Curves, level: float) -> pl.DataFrame:
    wanted = probabilities(level)
    engine = passage.result.engine
    first_x, last_x = curves.observed_range
    count = len(curves.labels)
    steps = passage.steps(curves)
    affordable = max(
        20 * NUMBERS / count / steps ** (1.3 if curves.pointwise else 0.5), _FEWEST_DRAWS
    )
    enough = enough_draws(engine, count * (steps if curves.pointwise else 1))
    points = shared_points(passage.result, int(min(enough, affordable, _DRAWS)))
    lower, median, upper, never = np.hstack(
        [
            np.vstack([order_statistics(times, wanted), np.isinf(times).mean(axis=1)])
            for times in passage.times(curves, points)
        ]
    )
    last = curves.last_observed
    with np.errstate(all="ignore"):
        extrapolation = (median - first_x) / (last - first_x)
    table = {
        "group": curves.labels,
        "lower": lower,
        "median": median,
        "upper": upper,
        "p_not_crossed": never,
        "horizon": np.full(count, float(passage.horizon)),
        "last_observed": last,
        "extrapolation": extrapolation,
        "new_group": np.arange(count) >= curves.seen,
        "beyond_data": (median > last_x) | none_reached(curves, median),
    }
    frame = pl.DataFrame(table, nan_to_null=True)
    return frame.with_columns(at=pl.Series(places)) if (places := curves.places()) else frame


def beyond_note(count: int, total: int, what: str, x: str) -> list[str]:
    if not count:
        return []
    share = "All" if count == total else f"{count:,} of the"
    return [
        f"{share} {total:,} {what} lie beyond anything that any group's data cover: later than any {quoted(x)} "
        "observed, or at a threshold or covariates that no group has reached. They rest on the formula's shape alone, and "
        "their intervals leave out that it may change. backtest() shows how it did within the data."
    ]


def beyond_notes(table: pl.DataFrame, x: str) -> list[str]:
    seen = table.filter(~pl.col("new_group") & pl.col("median").is_finite())
    return beyond_note(int(seen["beyond_data"].sum()), len(seen), "crossings", x)


def crossing_notes(table: pl.DataFrame, x: str) -> list[str]:
    ratios = table.filter(~pl.col("new_group"))["extrapolation"]
    notes = beyond_notes(table, x)
    if never := ratios.is_infinite().sum():
        notes.append(
            f"{never:,} of {len(ratios):,} groups will probably not cross before the horizon. {THRESHOLD_HINT}"
        )
    if len(far := ratios.filter((ratios > 1.5) & ratios.is_finite())):
        notes.append(
            f"For {len(far):,} of {len(ratios):,} groups the crossing lies far beyond their own last {quoted(x)}, typically "
            f"{np.median(far.to_numpy()):.2g} times as far."
        )
    return notes

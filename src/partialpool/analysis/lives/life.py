"""The population's lives: the age by which a share has failed, and the share that has by an age."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import polars as pl

from partialpool.analysis.lives.crossing import THRESHOLD_HINT, beyond_note, none_reached
from partialpool.analysis.lives.passage import Passage
from partialpool.analysis.lives.recorded import Lives, are_lives, new_groups, population_points
from partialpool.analysis.question.curves import Curves
from partialpool.analysis.question.drawing import order_statistics, shared_points
from partialpool.analysis.question.held import outside, populations, read_settings
from partialpool.analysis.question.named import find_factor
from partialpool.errors import InputError, quoted
from partialpool.inference.result import Result
from partialpool.numerics.arrays import Floats
from partialpool.spec.options import probabilities
from partialpool.spec.syntax import show


@dataclass(frozen=True)
class Wanted:
    shares: Floats
    ages: Floats
    level: float

    @classmethod
    def of(
        cls, shares: Sequence[float] | float, ages: Sequence[float] | float, level: float
    ) -> "Wanted":
        share_list = np.ravel(np.array(shares, dtype=object)).tolist()
        age_list = np.ravel(np.array(ages, dtype=object)).tolist()
        if not all(isinstance(n, Real) and math.isfinite(n) for n in share_list + age_list):
            raise InputError(
                "shares and ages must be numbers; for dates, ages are days from the first."
            )
        if not all(0 < share < 1 for share in share_list) or not (share_list or age_list):
            raise InputError("Give ages, or shares between 0 and 1: 0.1 for B10.")
        probabilities(level)
        return cls(np.array(share_list, float), np.array(age_list, float), level)

    def table(self, draws: Floats, last: float, kind: str | None) -> pl.DataFrame:
        """From draws (shares and then ages, n). The data cover ages up to the `last`."""
        lower, median, upper = order_statistics(draws, probabilities(self.level))
        names = [
            f"B{100 * share:.6g}{' (median)' if share == 0.5 else ''}" for share in self.shares
        ]
        table = {
            "quantity": [*names, *(f"failed by {age:.10g}" for age in self.ages)],
            "lower": lower,
            "median": median,
            "upper": upper,
            "beyond_data": np.append(median[: len(names)], self.ages) > last,
        }
        return pl.DataFrame(({} if kind is None else {"group": kind}) | table)


def from_curves(passage: Passage, curves: Curves, wanted: Wanted) -> pl.DataFrame:
    result = passage.result
    kinds = range(curves.seen, len(curves.labels))
    find_factor(result.engine, None, 0)  # a population needs groups
    if not kinds:
        raise InputError(
            "The groups' covariates take many values. Say which are meant, with at={...}."
        )
    if (wanted.ages > passage.horizon).any():
        raise InputError(
            f"An age lies beyond the horizon, {passage.horizon:g}. Give a later one, or none."
        )
    seen = curves.only(np.arange(0, curves.seen, curves.seen // 500 + 1))
    medians = np.concatenate(
        [np.median(t, axis=1) for t in passage.times(seen, shared_points(result, 49))]
    )
    last = -math.inf if none_reached(seen, medians) else curves.observed_range[1]
    count = new_groups(result)
    tables = []
    points = population_points(result, count * passage.steps(curves))
    for kind in kinds:
        (times,) = passage.times(curves.many_new(kind, count), points, alike=True)
        failed = [np.searchsorted(lives, wanted.ages, "right") for lives in np.sort(times.T)]
        draws = np.vstack(
            [order_statistics(times.T, list(wanted.shares)), np.transpose(failed) / count]
        )
        label = (
            curves.labels[kind].removeprefix("(new: ").removesuffix(")") if len(kinds) > 1 else None
        )
        tables.append(wanted.table(draws, last, label))
    return pl.concat(tables)


def from_lives(result: Result, wanted: Wanted, at: Mapping[str, object] | None) -> pl.DataFrame:
    data = result.engine.data
    if not are_lives(result.engine.likelihood):
        raise InputError(
            "life() takes the x and the threshold of curves, as in life('cycle', 0.8, relative=True). "
            "Without them it needs lives fitted with family='weibull', 'lognormal' or 'gamma'."
        )
    settings = read_settings(data, at)
    tables = []
    last = -math.inf if outside(data, settings) else float(data.observed.y.max())
    for label, rows in populations(data, settings):
        lives = Lives.of(result, rows)
        draws = np.vstack([lives.age_at(wanted.shares), lives.failed_by(wanted.ages)])
        tables.append(wanted.table(draws, last, label))
    return pl.concat(tables)


def life_notes(result: Result, table: pl.DataFrame, x: str | None) -> list[str]:
    count = int(table["beyond_data"].sum())
    if x is not None:
        notes = beyond_note(count, len(table), "answers", x)
        if table["median"].is_infinite().any():
            notes.append(f"Many never fail before the horizon. {THRESHOLD_HINT}")
        return notes
    if not count:
        return []
    return [
        f"{count:,} of the {len(table):,} answers lie beyond the longest {quoted(show(result.request.formula.response))} "
        "or the covariates in the data, so they rest on the model's shape alone. Compare family='weibull' with 'lognormal'."
    ]

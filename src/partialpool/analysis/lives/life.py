"""The population's lives: the age by which a share has failed, and the share that has by an age."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import polars as pl

from partialpool.analysis.lives.crossing import THRESHOLD_HINT, beyond_note, none_reached
from partialpool.analysis.lives.passage import Passage
from partialpool.analysis.question.curves import Curves
from partialpool.analysis.question.drawing import all_draws, order_statistics, shared_points
from partialpool.analysis.question.held import outside, populations, read_settings
from partialpool.analysis.question.named import find_factor
from partialpool.analysis.question.rows import QuestionRows
from partialpool.data.labels import distinct
from partialpool.data.reduced import Linear
from partialpool.errors import InputError, quoted
from partialpool.inference.result import Result
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.spec.options import probabilities
from partialpool.spec.syntax import show

_MOST_ROWS = 2_000  # of distinct covariates, that stand for a population
_HALVINGS = 20  # about, to find the age by which a share has failed
_WORK = 1e7  # draws times new groups times points of a curve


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


def _new_groups(result: Result) -> int:
    """How many stand for the population: so many that their own noise hardly shows."""
    groups = max(map(len, result.engine.data.factors), default=0)
    return int(np.clip(12 * groups, 400, 6000)) if groups else 1


def _points(result: Result, values: int) -> Floats:
    """Draws of the hyperparameters, at each of which so many values are worked out."""
    most = 4000 if result.engine.data.factors else 20_000
    return shared_points(result, int(np.clip(_WORK / values, 600, most)))


def from_curves(passage: Passage, curves: Curves, wanted: Wanted) -> pl.DataFrame:
    result = passage.result
    kinds = range(curves.seen, len(curves.labels))
    find_factor(result.engine, None, 0)  # a population needs groups
    if not kinds:
        raise InputError(
            "The groups' covariates take many values. Say which are meant, with at={...}."
        )
    if (wanted.ages > passage.horizon).any():
        raise InputError(f"An age lies beyond the horizon, {passage.horizon:g}. Give a later one.")
    seen = curves.only(np.arange(0, curves.seen, curves.seen // 500 + 1))
    medians = np.concatenate(
        [np.median(t, axis=1) for t in passage.times(seen, shared_points(result, 49))]
    )
    last = -math.inf if none_reached(seen, medians) else curves.observed_range[1]
    count = _new_groups(result)
    tables = []
    points = _points(result, count * passage.steps(curves))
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


def _units(rows: QuestionRows, groups: int) -> tuple[QuestionRows, Ints]:
    """The population as units, each in new groups of its own and with its share as its weight.

    There are at least so many `groups`. The rows come in the order of their values, so an even
    sample of very many stands for them all. The second result numbers the units' distinct rows.
    """
    shares = rows.weights / rows.weights.sum()
    if len(rows) > _MOST_ROWS:
        steps = (np.arange(_MOST_ROWS) + 0.5) / _MOST_ROWS
        rows = rows.take(np.searchsorted(shares.cumsum(), steps))
        shares = np.full(_MOST_ROWS, 1 / _MOST_ROWS)
    copies = np.ceil(groups * shares).astype(np.int64)
    units = rows.take(kinds := np.repeat(np.arange(len(rows)), copies))
    units = replace(units, weights=np.repeat(shares / copies, copies))
    return units.in_new_groups(np.arange(len(units))), kinds


@np.errstate(all="ignore")
def _draw_lives(
    result: Result, units: QuestionRows, kinds: Ints, points: Floats, wanted: Wanted
) -> Floats:
    """(shares and then ages, points)"""
    engine = result.engine
    rows = units.linear()
    # The two parts are drawn apart, since the first may be skewed and the new groups' effects are not.
    typical = replace(units, typical=frozenset(range(len(rows.z)))).take(distinct([kinds])[0])
    effects = Linear(0 * rows.x, rows.z, rows.codes)
    centres, departures = all_draws(result, points, [Ask(typical.linear()), Ask(effects)])
    etas = centres[:, kinds] + departures
    own = engine.own_at(result.posterior.theta(points), rows)

    def at_points(chunk: slice) -> Floats:
        def failed(age: Floats) -> Floats:
            arguments = np.ones(1), etas[chunk], *(values[chunk] for values in own)
            return engine.likelihood.tail(age[:, None], *arguments, above=False) @ units.weights

        def age_at(share: float) -> Floats:
            log_age = etas[chunk] @ units.weights
            step = 64.0
            while (step := step / 2) > 1e-4:  # bisection, on the log of the age
                log_age += np.where(failed(np.exp(log_age)) < share, step, -step)
            return np.exp(log_age)

        by_age = (failed(np.array([age])) for age in wanted.ages.clip(1e-300))
        return np.array([*map(age_at, wanted.shares), *by_age])

    return np.hstack(each(at_points, chunks(len(points), CHUNK / len(rows))))


def from_lives(result: Result, wanted: Wanted, at: Mapping[str, object] | None) -> pl.DataFrame:
    data = result.engine.data
    likelihood = result.engine.likelihood
    if likelihood.counts or likelihood.link.name != "log" or not likelihood.pins:
        raise InputError(
            "life() takes the x and the threshold of curves, as in life('cycle', 0.8, relative=True). "
            "Without them it needs lives fitted with family='weibull', 'lognormal' or 'gamma'."
        )
    settings = read_settings(data, at)
    groups = _new_groups(result)
    tables = []
    last = -math.inf if outside(data, settings) else float(data.observed.y.max())
    for label, rows in populations(data, settings):
        units, kinds = _units(rows, groups)
        points = _points(result, len(units) * (_HALVINGS + len(wanted.ages)))
        tables.append(wanted.table(_draw_lives(result, units, kinds, points, wanted), last, label))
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

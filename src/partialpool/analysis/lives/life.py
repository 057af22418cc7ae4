"""The population's lives: the age by which a share has failed, and the share that has by an age."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import polars as pl

from partialpool.analysis.lives.crossing import THRESHOLD_HINT, beyond_note, none_reached
from partialpool.analysis.lives.passage import Passage
from partialpool.analysis.question.curves import Curves, outside
from partialpool.analysis.question.drawing import all_draws, order_statistics, shared_points
from partialpool.analysis.question.named import find_factor
from partialpool.data.labels import distinct
from partialpool.data.new_rows import new_rows
from partialpool.data.reduced import Linear
from partialpool.data.table import wanted_columns
from partialpool.errors import InputError, listing, quoted
from partialpool.inference.result import Result
from partialpool.model.base import Ask
from partialpool.numerics.arrays import Floats
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.spec.options import probabilities
from partialpool.spec.syntax import show

_MOST_KINDS = 12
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
        lists = [np.ravel(np.array(given, dtype=object)).tolist() for given in (shares, ages)]
        if not all(isinstance(n, Real) and math.isfinite(n) for own in lists for n in own):
            raise InputError(
                "shares and ages must be numbers; for dates, ages are days from the first."
            )
        if not all(0 < share < 1 for share in lists[0]) or not any(map(len, lists)):
            raise InputError("Give ages, or shares between 0 and 1: 0.1 for B10.")
        probabilities(level)
        return cls(np.array(lists[0], float), np.array(lists[1], float), level)

    def table(self, draws: Floats, last: float, kind: str | None) -> pl.DataFrame:
        """From draws (shares and then ages, n). The data cover ages up to the `last`."""
        lower, median, upper = order_statistics(draws, probabilities(self.level))
        names = [f"B{100 * share:.6g}{' (median)' * int(share == 0.5)}" for share in self.shares]
        table = {
            "quantity": [*names, *(f"failed by {age:.10g}" for age in self.ages)],
            "lower": lower,
            "median": median,
            "upper": upper,
            "beyond_data": np.append(median[: len(names)], self.ages) > last,
        }
        return pl.DataFrame(({} if kind is None else {"group": kind}) | table)


def _population(result: Result, steps: int) -> tuple[int, Floats]:
    """How many new groups stand for it, at which draws. So many that their own noise hardly shows."""
    groups = max(map(len, result.model.data.factors), default=0)
    count = int(np.clip(12 * groups, 400, 6000)) if groups else 1
    return count, shared_points(
        result, int(np.clip(_WORK / (count * steps), 600, 20_000 if count == 1 else 4000))
    )


def from_curves(passage: Passage, curves: Curves, wanted: Wanted) -> pl.DataFrame:
    result, kinds = passage.result, range(curves.seen, len(curves.labels))
    find_factor(result.model, None, 0)  # a population needs groups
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
    (count, points), tables = _population(result, passage.steps(curves)), []
    for kind in kinds:
        (times,) = passage.times(curves.many_new(kind, count), points, alike=True)
        draws = np.vstack(
            [
                order_statistics(times.T, list(wanted.shares)),
                (times <= wanted.ages[:, None, None]).mean(axis=1),
            ]
        )
        label = (
            curves.labels[kind].removeprefix("(new: ").removesuffix(")") if len(kinds) > 1 else None
        )
        tables.append(wanted.table(draws, last, label))
    return pl.concat(tables)


def _kinds(result: Result, at: Mapping[str, object] | None) -> list[tuple[str | None, Linear]]:
    """The rows whose lives are meant: one for each kind of covariates, or some of all if those are many."""
    model, data = result.model, result.model.data
    rows = data.observed.sample(2000)
    if at:
        needed = wanted_columns(
            replace(model.request.formula, size=None, varying=()), response=False
        )
        if set(at) != set(needed) or any(isinstance(v, list | tuple) for v in at.values()):
            raise InputError(
                f"at takes one value for each of the covariates, which are {listing(needed) or 'none'}."
            )
        labels = {key: ["?"] for keys in model.request.formula.factors for key in keys}
        return [
            (None, new_rows(data, labels | {k: [v] for k, v in at.items()}, model.request, False))
        ]
    variables = data.design.formula.variables
    example = distinct([rows.variables[v] for v in variables] or [np.zeros(len(rows.y))])[0]
    if len(example) > _MOST_KINDS:
        return [("covariates as in the data", rows.linear)]
    return [
        (
            ", ".join(data.design.settings({v: rows.variables[v][i] for v in variables})) or None,
            rows.linear.take(np.array([i])),
        )
        for i in example
    ]


def from_lives(result: Result, wanted: Wanted, at: Mapping[str, object] | None) -> pl.DataFrame:
    model, likelihood = result.model, result.model.likelihood
    if likelihood.counts or likelihood.link.name != "log" or not likelihood.pins:
        raise InputError(
            "life() takes the x and the threshold of curves, as in life('cycle', 0.8, relative=True). "
            "Without them it needs lives fitted with family='weibull', 'lognormal' or 'gamma'."
        )
    count, points = _population(result, 20)
    theta, tables = result.posterior.theta(points), []
    for label, rows in _kinds(result, at):
        rows = rows.take(np.arange(max(count, len(rows))) % len(rows))
        z, codes = (
            tuple(z * (count > 1) for z in rows.z),
            tuple(-1 - np.arange(len(rows)) for _ in rows.codes),
        )
        rows = replace(rows, z=z, codes=codes, size=1.0)
        (etas,), own = all_draws(result, points, [Ask(rows)]), model.own_at(theta, rows)

        def some(part: slice, etas: Floats = etas, own: list[Floats] = own) -> Floats:
            def failed(age: Floats) -> Floats:
                given = (values[part] for values in own)
                shares = likelihood.tail(
                    age[..., None], np.ones(1), etas[part], *given, above=False
                )
                return np.asarray(shares.mean(axis=-1))

            logs, step = etas[part].mean(axis=1) + np.zeros((len(wanted.shares), 1)), 32.0
            while (step := step / 2) > 1e-4:  # by halving
                logs += np.where(failed(np.exp(logs)) < wanted.shares[:, None], step, -step)
            return np.vstack(
                [np.exp(logs), failed(wanted.ages.clip(1e-300)[:, None] + 0 * etas[part, 0])]
            )

        with np.errstate(all="ignore"):
            draws = np.hstack(each(some, chunks(len(points), CHUNK / len(rows))))
        tables.append(
            wanted.table(
                draws,
                -math.inf if outside(model.data, at) else float(model.data.observed.y.max()),
                label,
            )
        )
    return pl.concat(tables)


def life_notes(result: Result, table: pl.DataFrame, x: str | None) -> list[str]:
    count = int(table["beyond_data"].sum())
    if x is not None:
        never = f"Many never fail before the horizon. {THRESHOLD_HINT}"
        return [
            *beyond_note(count, len(table), "answers", x),
            *[never] * table["median"].is_infinite().any(),
        ]
    return [
        f"{count:,} of the {len(table):,} answers lie beyond the longest {quoted(show(result.request.formula.response))} "
        "or the covariates in the data, so they rest on the model's shape alone. Compare family='weibull' with 'lognormal'."
    ] * bool(count)

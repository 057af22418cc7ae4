"""The report's tables of the groups: one for each term, with the groups' own data beside it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from partialpool.analysis.answers.overview import (
    Standing,
    amount_of_data,
    shrunk_toward,
    totals_by_level,
)
from partialpool.analysis.lives.knees import is_knee, knees
from partialpool.analysis.question.quantity import response_name
from partialpool.errors import plain
from partialpool.inference.result import Result
from partialpool.model.count_data import totals
from partialpool.model.values import GroupValue, taken_at
from partialpool.numerics.arrays import Floats
from partialpool.present.html import table_context
from partialpool.present.story import unit_of, value_name
from partialpool.present.summary import GROUP_KEY
from partialpool.present.text import number
from partialpool.spec.syntax import show

MOST_ROWS = 10_000  # over all terms
_IN_UNITS = ("mean", "lower", "upper", "unpooled", "toward")

Described = dict[str, tuple[pl.Series, str]]  # by a column's name, its cells and its meaning


def _numbers(values: Floats) -> pl.Series:
    whole = (values % 1 == 0).all() and values.max() < 1e15
    return pl.Series(values.astype(int) if whole else values)


def counts_by_level(result: Result, factor: int) -> Described:
    """Such as each arm's orders and visits, which say nothing once they are added up."""
    formula = result.request.formula
    split = totals_by_level(result.engine.data, factor)
    if not split:
        return {}
    what = response_name(result.engine.data)
    if not formula.offset:
        what += f" / {plain(show(formula.size), 30) if formula.size else 'rows'}"
    column, by_level = split
    columns = {}
    for name, (events, sizes) in by_level.items():
        cells = [
            number(count) if formula.offset else f"{count:.10g} / {size:.10g}"
            for count, size in zip(events, sizes, strict=True)
        ]
        meaning = f"the group's own {what}, for each {plain(column)}"
        columns[plain(name, 30)] = pl.Series(cells), meaning
    return columns


def _own_data(result: Result, term: GroupValue) -> Described:
    """Each group's data in the user's words, where the number of its rows says little."""
    data = result.engine.data
    formula = result.request.formula
    meaning = "the group's own data" + (", weighted" if formula.weights else "")
    if is_knee(result, term):
        found = knees(result)
        kinds = pl.Series(np.where(found.forecast, "forecast", "seen"))
        return {
            f"last {plain(show(formula.inputs[0]), 30)}": (
                _numbers(found.last),
                "where its rows end",
            ),
            "knee": (kinds, "a forecast if its rows end before it"),
        }
    if split := counts_by_level(result, term.factor):
        return split
    if data.likelihood.counts and not data.likelihood.ordered:
        events, size = totals(data, term.factor)
        columns = {response_name(data): (_numbers(events), meaning)}
        if formula.size and not formula.offset:
            columns[plain(show(formula.size), 30)] = _numbers(size), meaning
        return columns
    if formula.size:
        return {"se": (_numbers(amount_of_data(result, term)[0] ** -0.5), meaning)}
    return {}


def with_described(table: pl.DataFrame, columns: Described) -> tuple[pl.DataFrame, list[str]]:
    """The table with these columns, and their sentences for its key."""
    names_by_meaning: dict[str, list[str]] = {}
    for name, (cells, meaning) in columns.items():
        while name in table.columns or name in (*GROUP_KEY, *_IN_UNITS):
            name += " (data)"
        table = table.with_columns(cells.alias(name))
        names_by_meaning.setdefault(meaning, []).append(name)
    return table, [f"{' and '.join(n)}: {meaning}." for meaning, n in names_by_meaning.items()]


def _heading(result: Result, term: GroupValue) -> str:
    data = result.engine.data
    place = taken_at(data, term)
    heading = f"Each {plain(data.factors[term.factor].name)}'s {value_name(result, term)}"
    return heading + unit_of(result, term)[1] + (f", at {plain(place, 300)}" if place else "")


def _table(
    result: Result, term: GroupValue, rows: pl.DataFrame, standing: Standing | None
) -> dict[str, Any]:
    """Of too many groups, the lowest and the highest are kept."""
    times = unit_of(result, term)[0]
    most = MOST_ROWS // len(result.engine.group_values)
    kept = np.arange(len(rows))
    if len(rows) > most:
        order = rows["median"].arg_sort().to_numpy()
        kept = np.concatenate([order[: most // 2], order[-(most // 2) :]])
    # What a phone has room for comes first.
    table = rows.select("group", "mean", "lower", "upper")
    key = []
    if standing and standing.sides.any():
        sides = np.array(["▼ below", "", "▲ above"])[standing.sides.astype(int) + 1]
        table = table.with_columns(clearly=sides)
        spread = float(np.median(rows["sd"].to_numpy())) * times
        average = number(standing.average * times, spread)
        key.append(f"clearly: above or below the groups' average, {average}.")
    columns = _own_data(result, term)
    table, own_key = with_described(table, columns)
    key += own_key
    if rows["n"].max() != 1:
        table = table.with_columns(rows["n"])
    if rows["unpooled"].is_not_null().any():
        table = table.with_columns(rows["unpooled"])
    table = table[kept].with_columns(
        toward=shrunk_toward(result, term, kept), shrinkage=rows["shrinkage"][kept]
    )
    table = table.with_columns(pl.col(n) * times for n in _IN_UNITS if n in table.columns)
    return {
        "heading": _heading(result, term),
        "table": table_context(table),
        "key": key,
        "total": len(rows),
    }


def group_tables(
    result: Result, level: float, standings: Mapping[GroupValue, Standing | None]
) -> list[dict[str, Any]]:
    tables = result.groups(level, "partial").partition_by("factor", "term")
    return [
        _table(result, term, rows, standings.get(term))
        for term, rows in zip(result.engine.group_values, tables, strict=True)
    ]

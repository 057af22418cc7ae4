"""The user's own rows: kept from a table in memory, or else read again."""

from dataclasses import replace
from typing import Any

import numpy as np

from partialpool.data.columns.table import Table, prepare, wanted_columns
from partialpool.data.read.columns import index_of
from partialpool.data.read.source import ROW, collect, open_source
from partialpool.data.reduce.compress import Rows, as_rows
from partialpool.data.reduce.memory import check_memory
from partialpool.data.reduce.new_rows import find_codes, observed, rows_with
from partialpool.data.reduced import Linear, Observed, Reduced
from partialpool.data.user_rows import UserRows
from partialpool.errors import InputError, quoted
from partialpool.likelihoods.outcomes import Outcomes
from partialpool.numerics.arrays import Ints, sum_by
from partialpool.request import Request
from partialpool.spec.syntax import Node

MOST_KEPT = 2_000_000  # rows, beyond which a fit that merges them does not hold on to them as well
_GIVE_ROWS = "Give the fitted table as rows=data, in a file or in a data frame of Polars or pandas."


def as_user_rows(
    table: Table, rows: Rows, codes: list[Ints], categories: dict[Node, Ints]
) -> UserRows:
    """`rows` are all those of the table, in order."""
    places = np.arange(table.rows)
    if table.rows < table.length:
        assert table.places is not None
        places = collect(table.places)[ROW].to_numpy().astype(np.int64)
    levels = {v: code.astype(float) for v, code in categories.items()}
    return UserRows(
        y=rows.y,
        size=rows.size,
        offset=rows.offset,
        weights=rows.count,
        censored=rows.censored,
        variables=rows.variables | levels,
        codes=tuple(codes),
        places=places,
        length=table.length,
    )


def collected(data: Reduced, table: Table) -> UserRows:
    """The table's rows, coded as the fit's."""
    rows = as_rows(collect(table.frame), table, [])
    without_stand_in = replace(data, factors=data.factors[: len(data.design.effects)])
    return as_user_rows(table, rows, *find_codes(without_stand_in, table, rows))


def _are_fitted(data: Reduced, rows: UserRows) -> bool:
    """By their number, their responses' sum in each group, and each variable's mean."""
    if len(rows) != data.rows or any(codes.min() < 0 for codes in rows.codes):
        return False
    y = rows.weights * data.likelihood.scores(rows.y)
    fitted_y = data.response_sums[0]
    rounding = 1e-9 * np.abs(y).mean()
    pairs = [(y.sum(), fitted_y.sum(), rounding * len(y))]
    for codes, fitted_codes in zip(rows.codes, data.linear.codes, strict=False):
        groups = fitted_codes.max() + 1
        sums = sum_by(codes, y, groups)
        pairs.append((sums, sum_by(fitted_codes, fitted_y), rounding * np.bincount(codes).max()))
    for variable, values in rows.variables.items():
        mean = np.average(values, weights=rows.weights)
        pairs.append((mean, data.mean_of(variable), 1e-9 * np.abs(values).max()))
    return all(np.allclose(a, b, rtol=0, atol=slack) for a, b, slack in pairs)


def _read_again(data: Reduced, request: Request, given: Any) -> UserRows:
    formula = request.formula
    same_file = data.origin.path and isinstance(given, str) and given == data.origin.path
    reading = request.reading if same_file else request.reading.for_rows(given)
    source = open_source(given, wanted_columns(formula), reading)
    table = prepare(source, formula, request.likelihood, units=data.design.coding)
    if table.places is None:
        raise InputError(f"The rows of a lazy table of this kind have no order. {_GIVE_ROWS}")
    check_memory(table.rows, len(table.values) + len(table.labels))
    rows = collected(data, table)
    if not _are_fitted(data, rows):
        name = quoted(source.origin.path) if source.origin.path else "this table"
        raise InputError(f"The rows of {name} are not those that were fitted. {_GIVE_ROWS}")
    return replace(rows, index=index_of(given))


def user_rows(data: Reduced, request: Request, given: Any = None) -> UserRows:
    """Those `given` must be the fitted ones, in any order."""
    if given is not None:
        return _read_again(data, request, given)
    if data.user_rows is not None:
        return data.user_rows
    if data.origin.path in (None, "-"):
        raise InputError(
            f"This fit kept only sums of its rows, as its table was lazy or very long. {_GIVE_ROWS}"
        )
    return _read_again(data, request, data.origin.path)


def linear_of(data: Reduced, rows: UserRows) -> Linear:
    bare = Linear(np.empty((0, len(rows))), (), rows.codes, rows.offset, rows.size)
    with_products, categories = rows_with(data.design, Observed(bare, rows.y, {}), rows.variables)
    linear = observed(data.design, with_products, list(rows.codes), categories).linear
    if len(data.factors) > len(rows.codes):  # A curve without groups has one group of all the rows.
        return replace(linear, z=(linear.x[:0],), codes=(np.zeros(len(rows), np.int64),))
    return linear


def outcomes_of(data: Reduced, rows: UserRows) -> Outcomes:
    """Each as one observation, whatever its weight."""
    return Outcomes(data.likelihood, rows.y, rows.size, rows.censored)

"""Each study's estimate and its variance, from a 2 x 2 table or from two means."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from scipy.special import gammaln

from partialpool.data.columns.cells import Reader, columns_in, find_numeric, with_numbers
from partialpool.data.columns.totals import refuse_totals
from partialpool.data.read.names import match_columns
from partialpool.data.read.source import Origin, collect, open_source, whole_table
from partialpool.errors import InputError, listing, quoted
from partialpool.numerics.arrays import Bools, Floats
from partialpool.spec.options import Reading, choice

_MEASURES = ("OR", "RR", "MD", "SMD")
# The roles of the columns, named as in metafor's escalc(). Each tuple is one way to give the data.
_TABLES = [("ai", "bi", "ci", "di"), ("ai", "n1i", "ci", "n2i")]
_MEANS = [("m1i", "sd1i", "n1i", "m2i", "sd2i", "n2i")]
_COUNTS = {role for layout in _TABLES for role in layout}


def _refuse(wrong: Bools | np.bool_, what: str) -> None:
    for row in np.flatnonzero(wrong)[:1]:
        raise InputError(f"In row {row + 1:,}, {what}.")


def _from_tables(measure: str, given: Mapping[str, Floats]) -> tuple[Floats, Floats]:
    a = given["ai"]
    c = given["ci"]
    b = given["bi"] if "bi" in given else given["n1i"] - a
    d = given["di"] if "bi" in given else given["n2i"] - c
    cells = np.array([a, b, c, d])
    _refuse((cells < 0).any(axis=0), "a count is negative, or the events outnumber their arm")
    _refuse((cells[0] + cells[1] == 0) | (cells[2] + cells[3] == 0), "an arm is empty")
    a, b, c, d = cells + 0.5 * (cells == 0).any(axis=0)  # only in tables with a zero
    if measure == "OR":
        return np.log(a * d / (b * c)), 1 / a + 1 / b + 1 / c + 1 / d
    return np.log(a / (a + b) * (c + d) / c), 1 / a - 1 / (a + b) + 1 / c - 1 / (c + d)


def _from_means(measure: str, given: Mapping[str, Floats]) -> tuple[Floats, Floats]:
    m1, sd1, n1, m2, sd2, n2 = (given[name] for name in _MEANS[0])
    _refuse((sd1 < 0) | (sd2 < 0) | (sd1 + sd2 == 0), "an SD is negative, or both are zero")
    _refuse((n1 < 1) | (n2 < 1) | (n1 + n2 < 4), "the arms are too small")
    if measure == "MD":
        return m1 - m2, sd1**2 / n1 + sd2**2 / n2
    df = n1 + n2 - 2
    unbiased = np.exp(gammaln(df / 2) - gammaln((df - 1) / 2)) / np.sqrt(df / 2)  # Hedges (1981)
    g = unbiased * (m1 - m2) / np.sqrt(((n1 - 1) * sd1**2 + (n2 - 1) * sd2**2) / df)
    return g, 1 / n1 + 1 / n2 + g**2 / (2 * (n1 + n2))


def _read(
    data: Any, names: Mapping[str, str], words: list[str], how: Reading
) -> tuple[pl.DataFrame, dict[str, Reader]]:
    """The columns with these roles, and how each was read. `words` may name a row of totals."""
    source = open_source(data, list(dict.fromkeys([*names.values(), *words])), how)
    columns = columns_in(source)
    counts = [name for role, name in names.items() if role in _COUNTS]
    columns |= find_numeric(source, [columns[name] for name in names.values()], [], counts)
    by_role = {role: columns[name] for role, name in names.items()}
    numbers = collect(source.frame.select(**{role: c.numbers() for role, c in by_role.items()}))
    # Equal arms add up alike, so they count as one sign of a total.
    summed = {tuple(numbers[role]): role for role in names if role in _COUNTS}.values()
    refuse_totals(
        source,
        sums=[by_role[role] for role in summed],
        labels=[columns[name] for name in words],
        rows=len(numbers),
        totals=[float(numbers[role].sum()) for role in summed],
    )
    return numbers, {name: columns[name].reader for name in names.values()}


def effect_sizes(
    measure: str, data: Any, columns: Mapping[str, str], how: Reading
) -> tuple[pl.DataFrame, Origin]:
    """An argument that is not given stands for the column of its own name."""
    measure = choice("measure", str(measure).upper(), _MEASURES)
    of_counts = measure in ("OR", "RR")
    layouts = _TABLES if of_counts else _MEANS
    compute = _from_tables if of_counts else _from_means
    if not all(isinstance(name, str) for name in columns.values()):
        raise InputError("Give each column by its name, as in ai='treated_events'.")
    table, origin = whole_table(data, list(dict.fromkeys(columns.values())), how)
    fitting = [roles for roles in layouts if all(r in columns or r in table.columns for r in roles)]
    if not fitting or set(columns) - {role for roles in layouts for role in roles}:
        raise InputError(
            f"{quoted(measure)} takes the columns {' or '.join(map(listing, layouts))}, as in {layouts[0][0]}='name'."
        )
    if taken := {"yi", "vi"} & set(table.columns):
        raise InputError(
            f"The table already has {listing(sorted(taken))}. Rename or drop that first."
        )
    layout = max(fitting, key=lambda roles: len(set(roles) & set(columns)))
    wanted = [columns.get(role, role) for role in layout]
    names = dict(zip(layout, match_columns(wanted, table.columns), strict=True))
    text = [c for c in table if c.name in origin.text and c.name not in names.values()]
    words = [c.name for c in text if c.str.contains(r"\p{L}").any()]
    numbers, readers = _read(data, names, words, how)
    table = with_numbers(table, origin, readers)
    yi, vi = compute(measure, {role: numbers[role].to_numpy() for role in names})
    vi = vi + 0 * yi  # missing wherever the estimate is
    sizes = pl.Series("yi", yi, nan_to_null=True), pl.Series("vi", vi, nan_to_null=True)
    return table.with_columns(*sizes), origin

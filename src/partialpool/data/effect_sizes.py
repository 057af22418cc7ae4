"""Each study's estimate and its variance, from a 2 x 2 table or from two means."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from scipy.special import gammaln

from partialpool.data.cells import Reader, columns_in, find_numeric, with_numbers
from partialpool.data.read.names import match_columns
from partialpool.data.read.source import Origin, collect, open_source, whole_table
from partialpool.data.totals import refuse_totals
from partialpool.errors import InputError, listing, quoted
from partialpool.numerics.arrays import Bools, Floats
from partialpool.spec.options import Reading, choice

_MEASURES = ("OR", "RR", "MD", "SMD")
_TABLES = [("ai", "bi", "ci", "di"), ("ai", "n1i", "ci", "n2i")]
_MEANS = [("m1i", "sd1i", "n1i", "m2i", "sd2i", "n2i")]
_COUNTS = {role for layout in _TABLES for role in layout}


def _refuse(wrong: Bools | np.bool_, what: str) -> None:
    for row in np.flatnonzero(wrong)[:1]:
        raise InputError(f"In row {row + 1:,}, {what}.")


def _from_tables(measure: str, given: Mapping[str, Floats]) -> tuple[Floats, Floats]:
    a, c = given["ai"], given["ci"]
    cells = np.array(
        [a, given["bi"], c, given["di"]]
        if "bi" in given
        else [a, given["n1i"] - a, c, given["n2i"] - c]
    )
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
    found = columns_in(source)
    counts = [name for role, name in names.items() if role in _COUNTS]
    found |= find_numeric(source, [found[name] for name in names.values()], [], counts)
    numbers = collect(source.frame.select(**{r: found[n].numbers() for r, n in names.items()}))
    # Equal arms add up alike, so they count as one sign of a total.
    summed = {tuple(numbers[role]): role for role in names if role in _COUNTS}.values()
    sums, labels = [float(numbers[role].sum()) for role in summed], [found[name] for name in words]
    refuse_totals(source, [found[names[role]] for role in summed], labels, len(numbers), sums)
    return numbers, {name: found[name].reader for name in names.values()}


def effect_sizes(
    measure: str, data: Any, columns: Mapping[str, str], how: Reading
) -> tuple[pl.DataFrame, Origin]:
    """An argument that is not given stands for the column of its own name."""
    measure = choice("measure", str(measure).upper(), _MEASURES)
    layouts, compute = (_TABLES, _from_tables) if measure in ("OR", "RR") else (_MEANS, _from_means)
    if not all(isinstance(name, str) for name in columns.values()):
        raise InputError("Give each column by its name, as in ai='treated_events'.")
    table, origin = whole_table(data, list(dict.fromkeys(columns.values())), how)
    fitting = [
        own for own in layouts if all(name in columns or name in table.columns for name in own)
    ]
    if not fitting or set(columns) - {name for own in layouts for name in own}:
        raise InputError(
            f"{quoted(measure)} takes the columns {' or '.join(map(listing, layouts))}, as in {layouts[0][0]}='name'."
        )
    if taken := {"yi", "vi"} & set(table.columns):
        raise InputError(
            f"The table already has {listing(sorted(taken))}. Rename or drop that first."
        )
    names = {
        key: columns.get(key, key)
        for key in max(fitting, key=lambda own: len(set(own) & set(columns)))
    }
    names = dict(zip(names, match_columns(list(names.values()), table.columns), strict=True))
    text = [c for c in table if c.name in origin.text and c.name not in names.values()]
    words = [c.name for c in text if c.str.contains(r"\p{L}").any()]
    numbers, readers = _read(data, names, words, how)
    table = with_numbers(table, origin, readers)
    yi, vi = compute(measure, {key: numbers[key].to_numpy() for key in names})
    return table.with_columns(
        pl.Series("yi", yi, nan_to_null=True), pl.Series("vi", vi + 0 * yi, nan_to_null=True)
    ), origin

"""A row of totals would pass for one more group, or one more measurement. Its sums give it away.

Only a file's first and last rows are searched, which are `Source.ends`. Arrays of values are (C, n):
the C columns that a total would add up, in n rows. `steps` (C, 1) is each column's `_resolution`.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.data.columns.cells import SourceColumn
from partialpool.data.read.grid import LINE
from partialpool.data.read.source import FIRST, Source, collect
from partialpool.errors import InputError, quoted
from partialpool.numerics.arrays import Bools, Floats

# Sums that match are taken for totals if the chance that they do so by accident is below these.
_CHANCE = 0.01  # for a match that holds all through the table
_CERTAIN = 1e-8  # for one that holds only at its start
_MOST_CHAINS = 200  # of subtotals, that are followed up
_LAST_PLACES = 3  # a grand total or a summary is sought among so many last rows
_TOTAL = re.compile(
    r"(?i).*\b(sub-?)?(totals?|totale|sum|summe|gesamt|insgesamt|합계|총계|소계|合計|合计)\b\W*"
)
_SUMMARY = re.compile(
    r"(?i)(?:(?:grand|weighted) )?(?:mean|average|avg|median|overall|pooled|combined|summary|mittelwert|평균|"
    r"(?:re|fe|random|fixed|common)(?:[- ]effects?)? model|(?:random|fixed|common)[- ]effects?)"
    r"(?:[ ,-]+(?:estimate|effect|result|mean|random|fixed)s?)*\W*(?:\(.*\))?"
    r"|(?:sub-?)?total ?\(.*\)"  # as RevMan names its pooled estimate
)
# Any one of these could be a state or a name, so it takes two rows to give a summary away.
_STATISTIC = re.compile(
    r"(?i)(?:s\.?d|st(?:an)?d(?:ard)?\.? ?(?:dev(?:iation)?|err(?:or)?)?|stdev|sem|"
    r"min(?:imum)?|max(?:imum)?|range|count|var(?:iance)?|cv)\W*"
)


_Row: TypeAlias = tuple[pl.DataFrame, int]  # one of `Source.ends`, and a place in it


class _Chain(NamedTuple):
    """Blocks of rows from the table's start on, each of which adds up to its subtotal."""

    start: int  # of the next block
    chance: float  # that all its sums match by accident
    first_subtotal: int | None


def _resolution(values: Floats) -> float:
    """The place of the last digit that is written; for whole numbers, their common divisor."""
    digits = next((d for d in range(12) if np.allclose(values, values.round(d), 1e-14, 0)), 12)
    if digits or not 0 < np.abs(values).max() < 1e15:
        return 10.0**-digits
    return float(np.gcd.reduce(values.astype(np.int64)))


def _chance(values: Floats, sums: Floats, rows: Floats | int, steps: Floats) -> Floats:
    """That values (C, n) would equal these sums of so many rows by accident; NaN where they don't."""
    rounding = steps * (steps < 1) * (0.5 + 0.5 * np.sqrt(rows)) + 1e-12 * np.abs(sums)
    chance = np.minimum((2 * rounding + steps) / np.maximum(np.abs(values), 1e-300), 1).prod(axis=0)
    return np.where((np.abs(values - sums) <= rounding).all(axis=0), chance, np.nan)


def _subtotal(
    values: Floats, new_label: Bools, steps: Floats, *, whole_table: bool, above: bool
) -> int | None:
    """The first of a chain of subtotals, if there is one.

    Each is the sum of the rows since the last one; or, if they stand `above`, of the rows up to the
    next. A subtotal must have a `new_label`, which differs from that of the row before it.
    """
    if not (np.abs(values) > steps).any():
        return None
    count = values.shape[1]
    signed = (values < 0).any()
    # With subtotals and a grand total, every value is in the column three times.
    ends_in_total = not above and np.allclose(3 * values[:, -1], values.sum(axis=1), 1e-3)
    end_of_blocks = count - 1 if ends_in_total else count
    may_be_subtotal = np.append(new_label, True)  # the table's end closes a block too
    chains = [_Chain(start=0, chance=1.0, first_subtotal=None)]
    for _ in range(_MOST_CHAINS):
        if not chains:
            break
        start, chance, first = chains.pop()
        if chance < _CERTAIN or (whole_table and start >= end_of_blocks and chance < _CHANCE):
            return first
        # Entry i of the arrays below is for a block of i + 1 addends.
        if above:
            addends = values[:, start + 1 :]
            claimed = values[:, start : start + 1]
            closes = may_be_subtotal[start + 2 :]
        else:
            addends = values[:, start:-1]
            claimed = values[:, start + 1 :]
            closes = may_be_subtotal[start + 1 :]
        rows = np.arange(1, count - start)
        chances = _chance(claimed, np.cumsum(addends, axis=1), rows, steps)
        # A copy of one row proves nothing, and a sum that wanders has many chances.
        nonzero_addends = np.cumsum(addends.any(axis=0))
        tries = rows if signed else 1
        weight = np.where(nonzero_addends > 1, np.minimum(chances * tries, 1), 1)
        matches = np.flatnonzero(~np.isnan(chances) & closes[: len(chances)])
        for i in matches[:3][::-1]:  # so that the shortest block is followed up first
            last = start + 1 + int(i)
            chains.append(_Chain(last + 1, chance * weight[i], 0 if above else first or last))
    return None


def _named_summary(source: Source, labels: Sequence[str]) -> _Row | None:
    """A row of means or a pooled estimate is no sum, so only its name shows it: once, and at an end."""
    assert source.ends is not None
    head, tail = source.ends
    for name in labels:
        first, last = (end[name].str.strip_chars().fill_null("") for end in source.ends)
        lone = [
            i
            for i, label in enumerate(last)
            if max((first == label).sum(), (last == label).sum()) == 1
        ]
        summaries = [i for i in lone if _SUMMARY.fullmatch(last[i])]
        statistics = summaries + [i for i in lone if _STATISTIC.fullmatch(last[i])]
        if len(statistics) > 1 or (summaries and summaries[0] >= len(tail) - _LAST_PLACES):
            return tail, min(statistics)
        if (
            _SUMMARY.fullmatch(first[0])
            and (first == first[0]).sum() == 1
            and not first.is_sorted()
        ):
            return head, 0
    return None


def _row_of_totals(
    source: Source, sums: Sequence[SourceColumn], labels: Sequence[str], rows: int, totals: Floats
) -> _Row | None:
    assert source.ends is not None
    head, tail = source.ends
    numbers = [c.numbers().fill_null(0).alias(c.alias) for c in sums]
    first, last = (collect(nw.from_native(end).select(numbers)).to_numpy().T for end in source.ends)
    steps = np.array([[_resolution(values)] for values in first])
    text = head.select(pl.col(labels).str.strip_chars().fill_null(""))

    # 1. Subtotals, below their rows or above them.
    changes = text.select(pl.any_horizontal(pl.all().ne_missing(pl.all().shift())))
    new_label = changes.to_series().to_numpy()
    for above in (False, True):
        row = _subtotal(first, new_label, steps, whole_table=len(head) == rows, above=above)
        if row is not None:
            return head, row

    # 2. A row that is the sum of all the others. Sorting puts a total anywhere, and then every row
    # has had its chance.
    chances = len(head) * _chance(first, totals[:, None] - first, rows, steps)
    matches = np.flatnonzero(chances < _CHANCE / 10)
    if len(matches) and rows > 3:
        return head, int(matches[0])

    # 3. The same on less evidence, where a total is likely: at an end, or under a name like Total.
    named = text.select(pl.any_horizontal(pl.all().str.contains(f"^{_TOTAL.pattern}$"))).to_series()
    candidates = [(head, first, place) for place in [0, *named.arg_true()[:3]]]
    candidates += [(tail, last, place) for place in range(len(tail))[-_LAST_PLACES:]]
    for end, values, place in candidates:
        value = values[:, [place]]
        sum_of_others = totals[:, None] - value
        at_an_end = end is tail or place == 0
        chance = _chance(value, sum_of_others, rows, steps)[0]
        adds_up = not np.isnan(chance)
        surely_adds_up = chance < _CHANCE and rows > 3
        # An empty cell spoils its own column's sum, but not the others'.
        a_column_adds_up = (_chance(value.T, sum_of_others.T, rows, steps.T) < _CHANCE).any()
        for name in labels:
            label = (end[name][place] or "").strip()
            column = text[name]
            if not (surely_adds_up or _TOTAL.fullmatch(label)) or (column == label).sum() > 1:
                continue
            other_labels_repeat = 2 * column.n_unique() <= len(column) + 1
            if adds_up or a_column_adds_up or (other_labels_repeat and at_an_end):
                return end, place
    return None


def refuse_totals(
    source: Source,
    sums: Sequence[SourceColumn],
    labels: Sequence[SourceColumn],
    rows: int,
    totals: Sequence[float],
) -> None:
    """`sums` are the columns that a row of totals would add up, to `totals` over all `rows`."""
    if source.ends is None or not sums or rows < 3:
        return
    names = [column.alias for column in labels]
    if not source.ends[0][FIRST].str.contains(r"^[-\d.,\s]*$").all():
        names.append(FIRST)  # the file's first column has words, so it may name the row
    if not names:
        return
    suspect = _row_of_totals(source, sums, names, rows, np.array(totals, float))
    suspect = suspect or _named_summary(source, names)
    if suspect and all(map(math.isfinite, totals)):
        end, place = suspect
        row = end.row(place, named=True)
        label = next(filter(None, (row[name] for name in names)), "").strip()
        raise InputError(
            f"Line {row[LINE]:,} of {quoted(source.origin.path)}, {quoted(label)}, looks like a row of "
            "totals or a summary, not of data. Delete such rows; or, if it is data, pass the table as a data frame."
        )

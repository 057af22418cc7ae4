"""A row of totals would pass for one more group, or one more measurement. Its sums give it away."""

import math
import re
from collections.abc import Sequence

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.data.cells import Column
from partialpool.data.read.grid import LINE
from partialpool.data.read.source import FIRST, Source, collect
from partialpool.errors import InputError, quoted
from partialpool.numerics.arrays import Bools, Floats

_CHANCE, _CERTAIN = 0.01, 1e-8  # that sums match by accident: all through a table, or at its start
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


def _subtotal(values: Floats, fresh: Bools, steps: Floats, whole: bool, above: bool) -> int | None:
    """The first of a chain of rows, each the sum of those since the last; or, if the sums stand
    `above`, of those up to the next. Only `fresh` rows may be one."""
    signed, count = (values < 0).any(), values.shape[1]
    ends_in_total = not above and np.allclose(3 * values[:, -1], values.sum(axis=1), 1e-3)
    chains: list[tuple[int, float, int | None]] = [(0, 1.0, None)]
    for _ in range(200 * bool((np.abs(values) > steps).any())):
        if not chains:
            break
        start, chance, first = chains.pop()
        if chance < _CERTAIN or (whole and start >= count - ends_in_total and chance < _CHANCE):
            return first
        parts = values[:, start + 1 :] if above else values[:, start:-1]
        rows, addends = np.arange(1, count - start), np.cumsum(parts.any(axis=0))
        claimed = values[:, start : start + 1] if above else values[:, start + 1 :]
        own = _chance(claimed, np.cumsum(parts, axis=1), rows, steps)
        # A copy of one row proves nothing, and a sum that wanders has many chances.
        weight = np.where(addends > 1, np.minimum(own * (rows if signed else 1), 1), 1)
        ends = np.append(fresh, True)[start + 1 + above :][: len(own)]
        for i in np.flatnonzero(~np.isnan(own) & ends)[:3][::-1]:
            last = start + 1 + int(i)
            chains.append((last + 1, chance * weight[i], 0 if above else first or last))
    return None


def _named_summary(source: Source, labels: Sequence[str]) -> tuple[pl.DataFrame, int] | None:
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
        if len(statistics) > 1 or (summaries and summaries[0] >= len(tail) - 3):
            return tail, min(statistics)
        if (
            _SUMMARY.fullmatch(first[0])
            and (first == first[0]).sum() == 1
            and not first.is_sorted()
        ):
            return head, 0
    return None


def _suspect(
    source: Source, sums: Sequence[Column], labels: Sequence[str], rows: int, totals: Floats
) -> tuple[pl.DataFrame, int] | None:
    assert source.ends is not None
    head, tail = source.ends
    numbers = [c.numbers().fill_null(0).alias(c.alias) for c in sums]
    first, last = (collect(nw.from_native(end).select(numbers)).to_numpy().T for end in source.ends)
    steps = np.array([[_resolution(values)] for values in first])
    text = head.select(pl.col(labels).str.strip_chars().fill_null(""))
    fresh = text.select(pl.any_horizontal(pl.all().ne_missing(pl.all().shift()))).to_series()
    for above in (False, True):
        if (row := _subtotal(first, fresh.to_numpy(), steps, len(head) == rows, above)) is not None:
            return head, row
    # Sorting puts a total anywhere, and then every row has had its chance.
    halves = len(head) * _chance(first, totals[:, None] - first, rows, steps)
    for row in np.flatnonzero((halves < _CHANCE / 10) & (rows > 3))[:1]:
        return head, int(row)
    named = text.select(pl.any_horizontal(pl.all().str.contains(f"^{_TOTAL.pattern}$"))).to_series()
    inner = [(head, first, row) for row in [0, *named.arg_true()[:3]]]
    for end, values, row in [*inner, *((tail, last, i) for i in range(len(tail))[-3:])]:
        value, at_an_end = values[:, [row]], end is tail or row == 0
        chance = _chance(value, totals[:, None] - value, rows, steps)[0]
        # An empty cell spoils its own column's sum, but not the others'.
        each = _chance(value.T, (totals[:, None] - value).T, rows, steps.T)
        for name in labels:
            label, others = (end[name][row] or "").strip(), text[name]
            summed, total = chance < _CHANCE and rows > 3, _TOTAL.fullmatch(label)
            if not (summed or total) or (others == label).sum() > 1:
                continue
            alone = 2 * others.n_unique() <= len(others) + 1  # where other labels have several rows
            if summed or (alone and at_an_end) or chance <= 1 or (each < _CHANCE).any():
                return end, row
    return None


def refuse_totals(
    source: Source,
    sums: Sequence[Column],
    labels: Sequence[Column],
    rows: int,
    totals: Sequence[float],
) -> None:
    """`sums` are the columns that a row of totals would add up, to `totals` over all `rows`."""
    if source.ends is None or not sums or rows < 3:
        return
    numeric = source.ends[0][FIRST].str.contains(r"^[-\d.,\s]*$").all()
    names = [column.alias for column in labels] + [FIRST] * (not numeric)
    if not names:
        return
    found = _suspect(source, sums, names, rows, np.array(totals, float))
    if found := found or _named_summary(source, names):
        row = found[0].row(found[1], named=True)
        if all(map(math.isfinite, totals)):
            label = next(filter(None, (row[name] for name in names)), "").strip()
            raise InputError(
                f"Line {row[LINE]:,} of {quoted(source.origin.path)}, {quoted(label)}, looks like a row of "
                "totals or a summary, not of data. Delete such rows; or, if it is data, pass the table as a data frame."
            )

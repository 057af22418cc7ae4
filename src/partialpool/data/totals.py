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
_SUMMARY = re.compile(r"(?i)(mean|average|avg|overall|평균)\W*")


def _resolution(values: Floats) -> float:
    """The place of the last digit that is written."""
    exact = (d for d in range(12) if np.allclose(values, values.round(d), 1e-14, 0))
    return 10.0 ** -next(exact, 12)


def _chance(values: Floats, sums: Floats, rows: Floats | int, steps: Floats) -> Floats:
    """That values (C, n) would equal these sums of so many rows by accident; NaN where they don't."""
    rounding = steps * (steps < 1) * (0.5 + 0.5 * np.sqrt(rows)) + 1e-12 * np.abs(sums)
    chance = np.minimum((2 * rounding + steps) / np.maximum(np.abs(values), 1e-300), 1).prod(axis=0)
    return np.where((np.abs(values - sums) <= rounding).all(axis=0), chance, np.nan)


def _subtotal(values: Floats, fresh: Bools, steps: Floats, whole: bool) -> int | None:
    """The first of a chain of rows, each the sum of those since the last. `fresh` rows may be one."""
    signed, count = (values < 0).any(), values.shape[1]
    chains: list[tuple[int, float, int | None]] = [(0, 1.0, None)]
    for _ in range(200):
        if not chains:
            break
        start, chance, first = chains.pop()
        if chance < _CERTAIN or (whole and start >= count - 1 and chance < _CHANCE):
            return first
        rows, addends = np.arange(1, count - start), np.cumsum(values[:, start:-1].any(axis=0))
        own = _chance(values[:, start + 1 :], np.cumsum(values[:, start:-1], axis=1), rows, steps)
        # A copy of one row proves nothing, and a sum that wanders has many chances.
        weight = np.where(addends > 1, np.minimum(own * (rows if signed else 1), 1), 1)
        for i in np.flatnonzero(~np.isnan(own) & fresh[start + 1 :])[:3][::-1]:
            row = start + 1 + int(i)
            chains.append((row + 1, chance * weight[i], first or row))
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
    if (row := _subtotal(first, fresh.to_numpy(), steps, len(head) == rows)) is not None:
        return head, row
    for end, values, row in [(head, first, 0), *((tail, last, i) for i in range(len(tail)))]:
        value = values[:, [row]]
        chance = _chance(value, totals[:, None] - value, rows, steps)[0]
        for name in labels:
            label, others = (end[name][row] or "").strip(), text[name]
            summed, total = chance < _CHANCE and rows > 3, _TOTAL.fullmatch(label)
            summary = _SUMMARY.fullmatch(label) and end is tail
            if not (summed or total or summary) or (others == label).sum() > 1:
                continue
            alone = 2 * others.n_unique() <= len(others) + 1  # where other labels have several rows
            if summed or summary or alone or chance <= 1:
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
    numeric = FIRST in source.ends[0] and source.ends[0][FIRST].str.contains(r"^[-\d.,\s]*$").all()
    names = [column.alias for column in labels] + [FIRST] * (not numeric)
    if names and (found := _suspect(source, sums, names, rows, np.array(totals, float))):
        row = found[0].row(found[1], named=True)
        if all(map(math.isfinite, totals)):
            label = next(filter(None, (row[name] for name in names)), "").strip()
            raise InputError(
                f"Line {row[LINE]:,} of {quoted(source.origin.path)}, {quoted(label)}, looks like a row of "
                "totals or of means, not of data. Delete such rows; or, if it is data, move or rename it."
            )

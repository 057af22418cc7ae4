"""Cells to numbers or labels. An empty cell becomes null; a cell that is neither is refused."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, TypeAlias

import narwhals as nw
import polars as pl

from partialpool.data.columns import times
from partialpool.data.columns.notation import (
    NUMBER_LIKE,
    PLAIN,
    Flags,
    Notation,
    ambiguous,
    evidence,
    find_notation,
)
from partialpool.data.columns.times import Dates, Durations
from partialpool.data.labels import MISSING_WORDS
from partialpool.data.read.names import folded
from partialpool.data.read.source import Frame, Origin, Source, collect, place_of
from partialpool.errors import InputError, listing, quoted

Reader: TypeAlias = Notation | Dates | Durations | Flags
_BARE = "^-?[0-9]+(?:[.][0-9]+)?(?:[eE][-+]?[0-9]+)?$"
_WHOLE = "^(?:0|-?[1-9][0-9]{0,14})$"  # as a number prints it
_MICROSECONDS_A_DAY = 86_400e6
# Such as $5 or 5 mg. The groups are what stands before the number, and its unit.
_AMOUNT = re.compile(r"([^\d\s]{0,3} ?)[-+]?\d[\d.,]*( ?[^\d\s,;]{1,10}(?: [^\d\s]{1,10})?)?")
_SPANS = re.compile(r"(\d[\d.]* ?[a-z]{1,7},? ?){2,4}|PT?(\d[\d.]*[DHMS]T?)+")  # 1h 30m, PT1H30M
_TIME = re.compile(  # Jan 2024, 13Jan2024, 2024-01, 2024-W07, 01/13, 2024年1月, 2:00 PM
    rf"{times.NAMED_MONTH}[-/ ]\d{{2,4}}|\d\d?[a-z]{{3}}\d{{2,4}}|\d{{4}}[-/](0\d|1[0-2]|W\d\d)"
    r"|\d\d?/\d{4}|\d\d/\d\d|\d{4} ?[年년] ?\d.*|\d\d?:\d\d(:\d\d)? ?[ap]m"
)


def totals(frame: Frame, conditions: Sequence[nw.Expr]) -> list[int]:
    """How many rows meet each condition, in one pass."""
    if not conditions:
        return []
    if isinstance(frame, nw.LazyFrame):  # Only Polars adds up flags, and only in 32 bits.
        conditions = [condition.fill_null(False).cast(nw.Int64) for condition in conditions]
    flags = {f"f{i}": condition.sum() for i, condition in enumerate(conditions)}
    return [int(total or 0) for total in collect(frame.select(**flags)).row(0)]


def _totals_of_each(frame: Frame, conditions: Sequence[Sequence[nw.Expr]]) -> list[list[int]]:
    """`totals` for several lists of conditions, still in one pass."""
    counts = iter(totals(frame, [condition for batch in conditions for condition in batch]))
    return [[next(counts) for _ in batch] for batch in conditions]


def first_row(frame: Frame, condition: nw.Expr) -> dict[str, Any]:
    return collect(frame.filter(condition).head(1)).row(0, named=True)


@dataclass(frozen=True)
class SourceColumn:
    """One of the user's columns, which the frame holds under `alias`."""

    name: str
    alias: str
    dtype: Any
    reader: Reader = PLAIN  # of its cells, if they are text
    bare: bool = False  # whether they are all numbers that a plain cast reads as they stand

    @property
    def is_text(self) -> bool:
        return self.dtype in (nw.String, nw.Categorical, nw.Enum)

    @property
    def is_date(self) -> bool:
        return isinstance(self.reader, Dates) or self.dtype in (nw.Date, nw.Datetime)

    @property
    def is_duration(self) -> bool:
        return isinstance(self.reader, Durations) or self.dtype == nw.Duration

    @property
    def text(self) -> nw.Expr:
        return nw.col(self.alias).cast(nw.String).str.strip_chars()

    def labels(self) -> nw.Expr:
        column = nw.col(self.alias)
        if self.is_text:
            return nw.when(self.text != "").then(self.text)
        return nw.when(~column.is_nan()).then(column) if self.dtype.is_float() else column

    def filled(self) -> nw.Expr:
        return (~self.text.is_in(["", *MISSING_WORDS])) & ~nw.col(self.alias).is_null()

    def readable(self) -> nw.Expr:
        return self.reader.reads(self.text).fill_null(False)

    def numbers(self) -> nw.Expr:
        """Of a column that `find_numeric` passed. Dates are days since 1970, and durations days."""
        column = nw.col(self.alias)
        if self.bare:
            return column.cast(nw.String).cast(nw.Float64)
        if self.is_text:
            return self.reader.value(nw.when(self.filled()).then(self.text))
        if self.dtype == nw.Date:
            return times.moment_days(column.cast(nw.Datetime("us")))
        if self.dtype == nw.Datetime:
            return times.moment_days(column)
        if self.dtype == nw.Duration:
            return column.dt.total_microseconds().cast(nw.Float64) / _MICROSECONDS_A_DAY
        # Cast first: products of 32-bit integers wrap around.
        return self.labels().cast(nw.Float64)


def columns_in(source: Source) -> dict[str, SourceColumn]:
    schema = source.frame.collect_schema()
    columns = {n: SourceColumn(n, a, schema[a]) for n, a in source.columns.items()}
    for column in columns.values():
        if column.dtype.is_nested() or column.dtype in (nw.Object, nw.Binary):
            raise InputError(f"The column {quoted(column.name)} must hold numbers or text.")
    return columns


def _refusal(source: Source, column: SourceColumn, optional: bool, why: str = "") -> InputError:
    """Quotes the first cell that can't be read; or, with a reason `why`, the first that can."""
    wrong = column.readable() if why else ~column.readable()
    row = first_row(source.frame, column.filled() & wrong)
    cell = str(row[column.alias]).strip()
    remedy = f", or write factor({column.name}) if these are categories" if optional else ""
    return InputError(
        f"The column {quoted(column.name)} has {quoted(cell)} in {place_of(row)}, which "
        f"{why or column.reader.why_not(cell) + '. Correct it or empty the cell'}{remedy}."
    )


def _dated(
    source: Source, column: SourceColumn, filled: int, fitted: Reader | None, optional: bool
) -> SourceColumn:
    """A column of `filled` dates, read in the one order of day, month and year that fits them all.

    If several fit, the one that was `fitted` decides.
    """
    patterns = [reader.matches(column.text) for reader in times.date_readers(True)]
    *matched, named = totals(source.frame, [*patterns, column.text.str.contains(times.NAMED_MONTH)])
    candidates = [
        replace(column, reader=reader)
        for reader, count in zip(times.date_readers(bool(named)), matched, strict=True)
        if count == max(matched)
    ]
    counts = totals(source.frame, [candidate.readable() for candidate in candidates])
    if max(counts) < filled:
        raise _refusal(source, candidates[counts.index(max(counts))], optional)
    fitting = [c for c, count in zip(candidates, counts, strict=True) if count == filled]
    if isinstance(fitted, Dates):
        as_fitted = [c for c in fitting if c.reader == Dates(fitted.order, bool(named))]
        fitting = as_fitted or fitting
    if len(fitting) > 1:
        why = "is a date whose order is ambiguous. Write dates as 2024-12-31"
        raise _refusal(source, fitting[0], optional, why)
    return fitting[0]


@dataclass(frozen=True)
class _Look:
    """What a column of text holds."""

    bare: bool  # whether a plain cast reads every cell
    ambiguous: bool  # whether some cell, such as 1.250, could have a mark for thousands
    filled: int = 0  # cells that are not missing; not counted in a bare column
    plain: int = 0  # of those, the numbers in the plain notation

    @property
    def unclear(self) -> bool:
        return self.plain < self.filled


def _is_in_words(source: Source, column: SourceColumn) -> bool:
    """A quick way to know most categories in memory: numbers, dates and durations all have digits."""
    if not isinstance(source.frame, nw.DataFrame) or source.frame.is_empty():
        return False
    cells = source.frame[column.alias].to_polars()
    first = (cells[0] or "").strip()
    if first in ("", *MISSING_WORDS) or re.search("[0-9]", first):
        return False
    return not cells.str.contains("[0-9]").any()


def _look_at(source: Source, text: Sequence[SourceColumn]) -> dict[SourceColumn, _Look]:
    """One pass settles the bare columns. Only the others get a second."""

    def first_look(column: SourceColumn) -> list[nw.Expr]:
        cells = nw.col(column.alias).cast(nw.String)
        conditions = [~cells.is_null() & ~cells.str.contains(_BARE)]
        if source.origin.separator != ",":
            conditions.append(column.text.str.contains(ambiguous(".")))
        return conditions

    counts = _totals_of_each(source.frame, [first_look(column) for column in text])
    looks = {
        column: _Look(bare=not not_bare, ambiguous=any(doubtful))
        for column, (not_bare, *doubtful) in zip(text, counts, strict=True)
    }
    others = [column for column in text if not looks[column].bare]
    counts = _totals_of_each(source.frame, [[c.filled(), c.readable()] for c in others])
    for column, (filled, plain) in zip(others, counts, strict=True):
        looks[column] = replace(looks[column], filled=filled, plain=plain)
    return looks


def _in_one_notation(
    source: Source,
    columns: Sequence[SourceColumn],
    required: Collection[str],
    counts: Collection[str],
    fitted: Mapping[str, Reader],
) -> list[SourceColumn]:
    """A table has one way to write numbers, so the evidence of all its columns is pooled."""
    usual = next((reader for reader in fitted.values() if isinstance(reader, Notation)), PLAIN)
    shown = _totals_of_each(source.frame, [evidence(c.text) for c in columns])
    whole = [c.name in counts for c in columns]
    notation = find_notation(shown, whole, source.origin.separator, usual)
    read = [replace(c, reader=notation) for c in columns]
    unread = totals(source.frame, [c.filled() & ~c.readable() for c in read])
    for column in compress(read, unread):
        raise _refusal(source, column, optional=column.name not in required)
    return read


def _without_codes(
    source: Source, columns: Sequence[SourceColumn], required: set[str]
) -> list[SourceColumn]:
    """In a frame, whole numbers that are all held as text are codes, and so on purpose."""
    doubted = [c for c in columns if c.name not in required | source.origin.text]
    not_digits = [~c.text.str.contains("^[0-9]+$") & ~c.text.is_null() for c in doubted]
    counts = totals(source.frame, not_digits)
    codes = [column for column, count in zip(doubted, counts, strict=True) if not count]
    return [column for column in columns if column not in codes]


def find_numeric(
    source: Source,
    needed: Sequence[SourceColumn],
    optional: Sequence[SourceColumn],
    counts: Collection[str] = (),
    fitted: Mapping[str, Reader] | None = None,
) -> dict[str, SourceColumn]:
    """The columns that are numbers, dates or durations: all `needed`, and some `optional` ones.

    Optional text is one of those if most of its cells look so, so a typo never makes categories.
    `counts` must be whole numbers, and `fitted` has the readers of a fit's own table.
    """
    fitted = fitted or {}
    required = {c.name for c in needed}
    every = {c.name: c for c in [*needed, *optional]}.values()
    numeric = {
        c.name: c for c in every if c.name in required or not (c.is_text or c.dtype == nw.Boolean)
    }
    text = [c for c in every if c.dtype == nw.String or (c.is_text and c.name in required)]
    text = [c for c in text if c.name in required or not _is_in_words(source, c)]
    looks = _look_at(source, text)
    text_numbers = [c for c in text if not looks[c].unclear]
    unclear = [c for c in text if looks[c].unclear]
    kinds = NUMBER_LIKE, times.DATE_LIKE, times.DURATION, Flags.pattern
    likes = _totals_of_each(
        source.frame, [[c.text.str.contains(k) for k in kinds] for c in unclear]
    )
    for column, (numbers, dates, spans, flags) in zip(unclear, likes, strict=True):
        name = column.name
        filled = looks[column].filled
        is_optional = name not in required
        if 2 * dates > filled:
            numeric[name] = _dated(source, column, filled, fitted.get(name), is_optional)
        elif flags == filled and not is_optional:
            numeric[name] = replace(column, reader=Flags())
        elif 2 * spans > filled:
            numeric[name] = replace(column, reader=Durations())
            if spans < filled:
                raise _refusal(source, numeric[name], is_optional)
        elif not numbers and not is_optional:
            raise InputError(
                f"{_refusal(source, column, is_optional)} If it is a response of categories, use "
                "family='binomial' for two, or 'ordinal' for ordered ones."
            )
        elif 2 * numbers > filled or not is_optional:
            text_numbers.append(column)
    if any(looks[c].unclear or looks[c].ambiguous for c in text_numbers):
        text_numbers = _in_one_notation(source, text_numbers, required, counts, fitted)
    else:
        text_numbers = [replace(c, bare=looks[c].bare) for c in text_numbers]
    return numeric | {c.name: c for c in _without_codes(source, text_numbers, required)}


def _marked(
    table: pl.DataFrame, name: str, origin: Origin, readers: Mapping[str, Reader]
) -> Reader:
    """How a column that no model read writes its numbers, if it is numbers with decimal commas."""
    cells = table[name].alias("c0")
    if origin.separator == "," or not cells.str.contains(",", literal=True).any():
        return PLAIN
    source = Source(nw.from_native(cells.to_frame()), {name: "c0"}, origin)
    with suppress(InputError):  # it is text after all
        numeric = find_numeric(source, [], [SourceColumn(name, "c0", nw.String())], fitted=readers)
        if name in numeric:
            return numeric[name].reader
    return PLAIN


def with_numbers(
    table: pl.DataFrame, origin: Origin, readers: Mapping[str, Reader], labels: Collection[str] = ()
) -> pl.DataFrame:
    """A file's table, to hand back as a frame or to write beside our own numbers.

    There, text that is all whole numbers would pass for categories, and the file's marks for
    decimals and thousands would be forgotten. So such columns become numbers: the first kind if that
    changes no label, and the second unless they are `labels`. `readers` are of the columns that were read.
    """
    known = {folded(name): reader for name, reader in readers.items()}
    labels = set(map(folded, labels))
    for name in origin.text:
        reader = known.get(folded(name), PLAIN)
        if reader == PLAIN and folded(name) not in labels:
            reader = _marked(table, name, origin, readers)
        column = SourceColumn(name, name, nw.String(), reader)
        frame = nw.from_native(table[[name]])
        marked = isinstance(reader, Notation) and reader != PLAIN
        if marked or totals(frame, [column.filled() & ~column.text.str.contains(_WHOLE)]) == [0]:
            numbers = collect(frame.select(column.numbers().alias(name)))[name]
            whole = (numbers % 1 == 0).all() and (numbers.abs() < 2**53).all()
            if numbers.count():
                table = table.with_columns(numbers.cast(pl.Int64) if whole else numbers)
    return table


def refuse_amounts(name: str, levels: pl.Series) -> None:
    """Text such as 5 mg would pass for categories, each with a coefficient of its own."""
    cells = levels.head(2000).to_list()
    matches = [match for cell in cells if (match := _AMOUNT.fullmatch(cell))]
    units = {(match[2] or "").strip().rstrip("s") for match in matches} - {""}
    like = []
    for match in matches:
        prefix, unit = match.groups()
        # Not T1, 1st or 2B: a sign of money has no letters, and units that differ follow a space.
        glued_unit = unit and not unit.startswith(" ")
        if not any(map(str.isalpha, prefix)) and (len(units) <= 1 or not glued_unit):
            like.append(match[0])
    like += [cell for cell in cells if _SPANS.fullmatch(cell) or _TIME.fullmatch(cell)]
    if len(like) > max(2, len(cells) / 2) and not all(map(str.isdigit, cells)):
        odd = [cell for cell in cells if not re.match(PLAIN.pattern, cell)] or cells
        raise InputError(
            f"The column {quoted(name)} looks like amounts or times, but has {listing(odd, 3)}. "
            f"Write plain numbers or whole dates, or factor({name}) if these are categories."
        )

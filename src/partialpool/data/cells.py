"""Cells to numbers or labels. An empty cell becomes null; a cell that is neither is refused."""

from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw

from partialpool.data.notation import NUMBER_LIKE, hint
from partialpool.data.source import ROW, Frame, Origin, Source, collect
from partialpool.errors import InputError, quoted

MISSING_WORDS = ["NA", "NaN", "nan", "N/A", "n/a", "#N/A", "NULL", "null"]
_ISO_DATE = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9]{2}:[0-9]{2}(?::[0-9]{2}(?:[.][0-9]+)?)?Z?)?$"
_DATE_LIKE = (
    r"^(?:[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{1,4}(?:[T ][0-9].*)?|[0-9]{1,2}-[A-Za-z]{3}-[0-9]+)$"
)
_MICROSECONDS_A_DAY, _ORDINAL_OF_1970 = 86_400e6, 719_163


def totals(frame: Frame, conditions: list[nw.Expr]) -> list[int]:
    """How many rows meet each condition, in one pass."""
    if not conditions:
        return []
    sums = frame.select(**{f"f{i}": c.cast(nw.Int64).sum() for i, c in enumerate(conditions)})
    return [int(total or 0) for total in collect(sums).row(0)]


def first_row(frame: Frame, condition: nw.Expr) -> dict[str, Any]:
    return collect(frame.filter(condition).head(1)).row(0, named=True)


def _days(moment: nw.Expr) -> nw.Expr:
    """Since 1970, from the calendar: no difference of timestamps works on every engine."""
    parts = moment.dt
    year, day, hour, minute, second, micro = (
        part.cast(nw.Float64)
        for part in (
            parts.year() - 1,
            parts.ordinal_day(),
            parts.hour(),
            parts.minute(),
            parts.second(),
            parts.microsecond(),
        )
    )
    leaps = (year / 4).floor() - (year / 100).floor() + (year / 400).floor()
    return (year * 365 + leaps + day - _ORDINAL_OF_1970) + (
        hour + (minute + (second + micro / 1e6) / 60) / 60
    ) / 24


@dataclass(frozen=True)
class Column:
    name: str
    alias: str
    dtype: Any
    origin: Origin
    written_dates: bool = False

    @property
    def is_text(self) -> bool:
        return self.dtype in (nw.String, nw.Categorical, nw.Enum)

    @property
    def is_date(self) -> bool:
        return self.written_dates or self.dtype in (nw.Date, nw.Datetime)

    def _stripped(self) -> nw.Expr:
        return nw.col(self.alias).cast(nw.String).str.strip_chars()

    def labels(self) -> nw.Expr:
        column = nw.col(self.alias)
        if self.is_text:
            return nw.when(self._stripped() != "").then(self._stripped())
        return nw.when(~column.is_nan()).then(column) if self.dtype.is_float() else column

    def filled(self) -> nw.Expr:
        return (~self._stripped().is_in(["", *MISSING_WORDS])) & ~nw.col(self.alias).is_null()

    def matches(self, pattern: str) -> nw.Expr:
        return self._stripped().str.contains(pattern).fill_null(False)

    def readable(self) -> nw.Expr:
        return self.matches(_ISO_DATE if self.written_dates else self.origin.notation.pattern)

    def numbers(self) -> nw.Expr:
        """Dates are days since 1970, and durations days."""
        column = nw.col(self.alias)
        if self.written_dates:
            text = nw.when(self.readable()).then(
                self._stripped().str.replace_all("T", " ").str.replace_all("Z", "")
            )
            text = text.str.replace_all(r"^(.{10})$", "${1} 00:00").str.replace_all(
                r"^(.{16})$", "${1}:00"
            )
            column = text.str.to_datetime("%Y-%m-%d %H:%M:%S%.f")
        if self.is_date:
            return _days(column.cast(nw.Datetime("us")) if self.dtype == nw.Date else column)
        if self.dtype == nw.Duration:
            return column.dt.total_microseconds().cast(nw.Float64) / _MICROSECONDS_A_DAY
        if self.is_text:
            return (
                nw.when(self.readable())
                .then(self.origin.notation.standard(self._stripped()))
                .cast(nw.Float64)
            )
        # Cast first: products of 32-bit integers wrap around.
        return self.labels().cast(nw.Float64)


def columns_in(source: Source) -> dict[str, Column]:
    schema = source.frame.collect_schema()
    columns = {n: Column(n, a, schema[a], source.origin) for n, a in source.columns.items()}
    for column in columns.values():
        if column.dtype.is_nested() or column.dtype in (nw.Object, nw.Binary):
            raise InputError(f"The column {quoted(column.name)} must hold numbers or text.")
    return columns


def find_numeric(source: Source, needed: list[Column], optional: list[Column]) -> dict[str, Column]:
    """The columns that are numbers or dates: all `needed`, and some `optional` ones.

    Optional text is numeric if most of its cells look so, so a typo never makes categories.
    Numbers that a typed frame holds as text on purpose stay text.
    """
    required = {column.name for column in needed}
    text = {
        c.name: c
        for c in [*(c for c in needed if c.is_text), *(c for c in optional if c.dtype == nw.String)]
    }
    numeric = {
        c.name: c
        for c in [*needed, *(c for c in optional if not c.is_text and c.dtype != nw.Boolean)]
    }
    sums = totals(source.frame, [e for c in text.values() for e in (c.filled(), c.readable())])
    for column, filled, readable in zip(text.values(), sums[::2], sums[1::2], strict=True):
        if readable < filled:
            dated = replace(column, written_dates=True)
            numbers, dates, iso = totals(
                source.frame,
                [column.matches(NUMBER_LIKE), column.matches(_DATE_LIKE), dated.readable()],
            )
            if column.name not in required and 2 * max(numbers, dates) <= filled:
                continue
            column, readable = (dated, iso) if 2 * dates > filled else (column, readable)
        if readable < filled:
            row = first_row(source.frame, column.filled() & ~column.readable())
            cell = str(row[column.alias]).strip()
            remedy = (
                ""
                if column.name in required
                else f", or write factor({column.name}) if these are categories"
            )
            raise InputError(
                f"The column {quoted(column.name)} has {quoted(cell)} in {source.origin.place(row.get(ROW))}, "
                f"which {hint(cell, source.origin.notation)}. Correct it or empty the cell{remedy}."
            )
        if source.origin.text or column.written_dates or column.name in required:
            numeric[column.name] = column
    return numeric

"""Cells to numbers or labels. An empty cell becomes null; a cell that is neither is refused."""

from dataclasses import dataclass
from typing import Any

import narwhals as nw

from partialpool.data.source import ROW, Frame, Origin, Source, collect
from partialpool.errors import InputError, quoted

MISSING_WORDS = ["NA", "NaN", "nan", "N/A", "n/a", "#N/A", "NULL", "null"]
_NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"


def count(condition: nw.Expr) -> nw.Expr:
    return condition.cast(nw.Int64).sum()


def totals(frame: Frame, conditions: list[nw.Expr]) -> list[int]:
    """How many rows meet each condition, in one pass."""
    if not conditions:
        return []
    sums = frame.select(**{f"f{i}": count(c) for i, c in enumerate(conditions)})
    return [int(total or 0) for total in collect(sums).row(0)]


def first_row(frame: Frame, condition: nw.Expr) -> dict[str, Any]:
    return collect(frame.filter(condition).head(1)).row(0, named=True)


@dataclass(frozen=True)
class Column:
    name: str
    alias: str
    dtype: Any
    origin: Origin

    @property
    def is_text(self) -> bool:
        return self.dtype in (nw.String, nw.Categorical, nw.Enum)

    def labels(self) -> nw.Expr:
        column = nw.col(self.alias)
        if self.is_text:
            text = column.cast(nw.String).str.strip_chars()
            return nw.when(text != "").then(text)
        return column.fill_nan(None) if self.dtype.is_float() else column

    def _digits(self) -> nw.Expr:
        return nw.col(self.alias).cast(nw.String).str.strip_chars()

    def filled(self) -> nw.Expr:
        return ~self._digits().is_in(["", *MISSING_WORDS]) & ~nw.col(self.alias).is_null()

    def holds_number(self) -> nw.Expr:
        return self._digits().str.contains(_NUMBER) & ~nw.col(self.alias).is_null()

    def numbers(self) -> nw.Expr:
        if self.is_text:
            return nw.when(self.holds_number()).then(self._digits()).cast(nw.Float64)
        # Cast first: products of 32-bit integers wrap around.
        return self.labels().cast(nw.Float64)


def columns_in(source: Source) -> dict[str, Column]:
    schema = source.frame.collect_schema()
    columns = {n: Column(n, a, schema[a], source.origin) for n, a in source.columns.items()}
    for column in columns.values():
        if column.dtype.is_nested() or column.dtype in (nw.Object, nw.Binary):
            raise InputError(f"The column {quoted(column.name)} must hold numbers or text.")
    return columns


def find_numeric(source: Source, needed: list[Column], optional: list[Column]) -> set[str]:
    """The names of the columns that are numeric: all `needed`, and some `optional` ones.

    Optional text is numeric if most of its cells are numbers, so a typo never makes categories.
    Text that a typed frame holds as text on purpose stays so.
    """
    text = [c for c in needed if c.is_text] + [c for c in optional if c.dtype == nw.String]
    sums = totals(source.frame, [e for c in text for e in (c.filled(), c.holds_number())])
    numeric = {c.name for c in needed}
    numeric |= {c.name for c in optional if not c.is_text and c.dtype != nw.Boolean}
    for column, filled, numbers in zip(text, sums[::2], sums[1::2], strict=True):
        required = any(column is other for other in needed)
        if numbers < filled and (required or 2 * numbers > filled):
            row = first_row(source.frame, column.filled() & ~column.holds_number())
            remedy = "" if required else f", or write factor({column.name}) if these are categories"
            raise InputError(
                f"The column {quoted(column.name)} has {quoted(row[column.alias])} in "
                f"{source.origin.place(row.get(ROW))}, which is not a number. "
                f"Correct it or empty the cell{remedy}."
            )
        if numbers == filled and source.origin.text:
            numeric.add(column.name)
    return numeric

"""Whatever a user passes as data, as a Narwhals frame of the columns that are needed."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.data.files import read_file
from partialpool.data.names import match_columns
from partialpool.data.notation import PLAIN, Notation
from partialpool.errors import InputError, plain, quoted

Frame: TypeAlias = nw.DataFrame[Any] | nw.LazyFrame[Any]
ROW = "row"


@dataclass(frozen=True)
class Origin:
    """Where data came from, without any handle on it."""

    path: str | None = None
    pandas: bool = False
    text: bool = False  # every cell arrived as text, so columns have no types of their own
    lines: Sequence[int] = ()  # of each row, in the file
    notation: Notation = PLAIN
    sheet: str | int | None = None

    def place(self, row: int | None) -> str:
        if row is None:
            return "a row"
        return f"row {row + 1:,}" + (
            f" (line {self.lines[row]:,} of the file)" if self.lines else ""
        )


@dataclass(frozen=True)
class Source:
    """`frame` holds the wanted columns as c0, c1, ..., names that no engine trips on."""

    frame: Frame
    columns: dict[str, str]
    origin: Origin


def collect(frame: Frame) -> pl.DataFrame:
    if isinstance(frame, nw.DataFrame):
        return frame.to_polars()
    if not frame.implementation.is_polars():
        return frame.collect(backend="polars").to_polars()
    try:
        return frame.collect(engine="streaming").to_polars()
    except (OSError, pl.exceptions.PolarsError, nw.exceptions.NarwhalsError) as error:
        raise InputError(f"Can't read the data: {plain(error, 300)}") from None


def _series(name: str, values: Any) -> pl.Series:
    if isinstance(values, pl.Series):
        return values.alias(name)
    if isinstance(values, str | Mapping) or not hasattr(values, "__len__"):
        raise InputError(f"The column {quoted(name)} must be a list or an array of values.")
    if nw.dependencies.is_pandas_like_series(values):
        column = nw.from_native(values, series_only=True)
        if column.dtype.is_numeric() or column.dtype.is_temporal():
            return _series(name, column.to_numpy())
        items = values.to_numpy(dtype=object, na_value=None).tolist()
        series = _series(name, items)
        return series if column.dtype in (nw.String, nw.Object, nw.Boolean) else _categories(series)
    if isinstance(values, np.ndarray) and values.ndim != 1:
        raise InputError(f"The column {quoted(name)} must have one value a row.")
    if isinstance(values, np.ndarray) and values.dtype != object:
        return pl.Series(name, values)
    items = values.tolist() if isinstance(values, np.ndarray) else list(values)
    try:
        return pl.Series(name, items)
    except (TypeError, OverflowError):  # mixed types; a NaN among text is a missing value
        items = [None if item != item else item for item in items]
        return pl.Series(name, items, strict=False)


def _categories(series: pl.Series) -> pl.Series:
    return series.cast(pl.String).cast(pl.Categorical)


def _from_columns(columns: dict[str, Any]) -> pl.DataFrame:
    series = [_series(name, values) for name, values in columns.items()]
    if len({len(column) for column in series}) > 1:
        lengths = ", ".join(f"{quoted(column.name)} has {len(column):,}" for column in series)
        raise InputError(f"The columns differ in length: {lengths}. Give each one value a row.")
    return pl.DataFrame(series)


def _native(
    data: Any, wanted: Sequence[str], sheet: str | int | None, every: bool = False
) -> tuple[Frame, Origin]:
    origin = Origin(pandas=nw.dependencies.is_pandas_dataframe(data))
    if isinstance(data, str | os.PathLike):
        file = read_file(os.fspath(data), wanted, sheet)
        data = file.frame
        origin = Origin(file.path, False, file.text, file.lines, file.notation, sheet)
    elif sheet is not None:
        raise InputError("sheet= is for the path of a workbook. Leave it out.")
    if isinstance(data, Mapping) or origin.pandas:
        keys = list(data.keys())
        names = [str(key) for key in keys]
        found = names if every else match_columns(wanted, names)
        data = _from_columns({name: data[keys[names.index(name)]] for name in found})
    frame = nw.from_native(data, pass_through=True)
    if not isinstance(frame, nw.DataFrame | nw.LazyFrame):
        raise InputError(
            "The data must be a path, a dict of columns or a data frame, "
            f"not {plain(type(data).__name__)}."
        )
    return frame, origin


def open_source(data: Any, wanted: Sequence[str], sheet: str | int | None = None) -> Source:
    frame, origin = _native(data, wanted, sheet)
    names = frame.collect_schema().names()
    found = match_columns(wanted, names)
    if frame.implementation.is_pyspark():  # it reads a dot in a name as a field
        plain_names = [f"s{i}" for i in range(len(names))]
        frame, found = (
            nw.from_native(frame.to_native().toDF(*plain_names)),
            [plain_names[names.index(n)] for n in found],
        )
    columns = {name: f"c{i}" for i, name in enumerate(wanted)}
    frame = frame.select(nw.col(a).alias(b) for a, b in zip(found, columns.values(), strict=True))
    if isinstance(frame, nw.DataFrame) or frame.implementation.is_polars():
        native = frame.to_polars() if isinstance(frame, nw.DataFrame) else frame.to_native()
        if any(
            kind == pl.Time or getattr(kind, "time_zone", None)
            for kind in native.collect_schema().dtypes()
        ):
            universal = (
                pl.selectors.datetime(time_zone="*")
                .dt.convert_time_zone("UTC")
                .dt.replace_time_zone(None)
            )
            native = native.with_columns(pl.col(pl.Time).cast(pl.Duration("ns")), universal)
        frame = nw.from_native(native.with_row_index(ROW))
    return Source(frame, columns, origin)


def whole_table(
    data: Any, wanted: Sequence[str], sheet: str | int | None = None
) -> tuple[pl.DataFrame, Origin]:
    """A small table with all its columns, of which `wanted` must be some."""
    native, origin = _native(data, wanted, sheet, every=True)
    return collect(native), origin

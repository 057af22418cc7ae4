"""Whatever a user passes as data, as a Narwhals frame of the columns that are needed."""

import csv
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import narwhals as nw
import polars as pl

from partialpool.data.read import parquet
from partialpool.data.read.columns import frame_of, is_unordered
from partialpool.data.read.files import open_file
from partialpool.data.read.grid import LINE, Grid, names_of, read_grid
from partialpool.data.read.names import folded, match_columns
from partialpool.errors import InputError, plain, quoted
from partialpool.spec.options import Reading

Frame: TypeAlias = nw.DataFrame[Any] | nw.LazyFrame[Any]
ROW = "row"  # the column of each row's number, from 0
FIRST = "first"  # the copy of a file's first column, where a row of totals may have its name


@dataclass(frozen=True)
class Origin:
    """Where data came from, without any handle on it."""

    path: str | None = None
    pandas: bool = False
    encoding: str | None = None  # unless it is Unicode
    separator: str = ","
    text: frozenset[str] = frozenset()  # the columns that have no type of their own
    names: Sequence[str] = ()  # of all the table's columns
    # The columns of categories whose sequence is declared to be no ranking.
    unordered: frozenset[str] = frozenset()
    merged: Mapping[str, int] = field(default_factory=dict)  # by column, a line with merged cells


@dataclass(frozen=True)
class Source:
    """`frame` holds the columns as c0, c1, ..., names that no data frame library trips on.

    In Polars it also has ROW. From text or a workbook it has LINE and the file's FIRST column.
    """

    frame: Frame
    columns: dict[str, str]  # the name that was asked for -> c0, c1, ...
    origin: Origin
    ends: tuple[pl.DataFrame, pl.DataFrame] | None = None  # such a file's first and last rows


def place_of(row: Mapping[str, Any]) -> str:
    if ROW not in row:
        return "a row"
    return f"row {row[ROW] + 1:,}" + (f" (line {row[LINE]:,} of the file)" if LINE in row else "")


def collect(frame: Frame) -> pl.DataFrame:
    if isinstance(frame, nw.DataFrame):
        return frame.to_polars()
    if not frame.implementation.is_polars():
        return frame.collect(backend="polars").to_polars()
    try:
        return frame.collect(engine="streaming").to_polars()
    except (OSError, pl.exceptions.PolarsError, nw.exceptions.NarwhalsError) as error:
        raise InputError(f"Can't read the data: {plain(error, 300)}") from None


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"Can't read {quoted(path)}: {plain(error)}. Name its encoding with encoding= or --encoding."
        ) from None
    except (OSError, EOFError, zlib.error, csv.Error, pl.exceptions.PolarsError) as error:
        raise InputError(f"Can't read {quoted(path)}: {plain(error)}") from None


@dataclass(frozen=True)
class _Choice:
    """Which of a table's columns to take."""

    wanted: Sequence[str]
    optional: Sequence[str] = ()  # taken if the table has them
    every: bool = False  # whether to take all, under the table's own names

    def places(self, names: Sequence[str]) -> dict[str, int]:
        """The place among the table's `names` of each column to take."""
        present = set(map(folded, names))
        chosen = [*self.wanted, *(name for name in self.optional if folded(name) in present)]
        matched = match_columns(chosen, names)  # which also refuses a wanted column that is absent
        pairs = zip(names, names, strict=True) if self.every else zip(chosen, matched, strict=True)
        return {name: names.index(in_table) for name, in_table in pairs if in_table}


def _selected(places: Mapping[str, int]) -> list[pl.Expr]:
    return [pl.nth(place).alias(f"c{i}") for i, place in enumerate(places.values())]


def _source(frame: Any, columns: Sequence[str], origin: Origin, **more: Any) -> Source:
    aliases = {name: f"c{i}" for i, name in enumerate(columns)}
    return Source(nw.from_native(frame), aliases, origin, **more)


def _from_grid(grid: Grid, choice: _Choice, origin: Origin) -> Source:
    names = names_of(grid)
    places = choice.places(names)
    cells = read_grid(grid, choice.wanted, [0, *places.values()], origin.path or "")
    chosen = [pl.col(f"c{place}").alias(f"c{i}") for i, place in enumerate(places.values())]
    chosen += [pl.col(LINE), pl.col("c0").alias(FIRST)]
    merged = {name: grid.merged[place] for name, place in places.items() if place in grid.merged}
    origin = replace(
        origin, separator=grid.separator, text=frozenset(places), names=names, merged=merged
    )
    ends = cells.head.select(chosen), cells.tail.select(chosen)
    return _source(cells.frame.select(chosen), list(places), origin, ends=ends)


def _from_file(path: str, choice: _Choice, how: Reading) -> Source:
    with _reading(path):
        file = open_file(path, choice.wanted or choice.optional, how)
        origin = Origin(path, encoding=file.encoding)
        if isinstance(file.table, Grid):
            return _from_grid(file.table, choice, origin)
        names = file.table.collect_schema().names()
        places = choice.places(names)
        frame = file.table.select(_selected(places))
        small = frame.select(pl.len()).collect().item() <= parquet.IN_MEMORY_ROWS
        text = frozenset(
            name for name, place in places.items() if names[place] in file.text_columns
        )
        origin = replace(origin, text=text, names=names)
        return _source(frame.collect() if small else frame, list(places), origin)


def _from_frame(data: Any, choice: _Choice) -> Source:
    pandas = nw.dependencies.is_pandas_dataframe(data)
    if nw.dependencies.is_pyarrow_table(data):
        data = dict(zip(data.column_names, data.columns, strict=True))
    if isinstance(data, Mapping) or pandas:
        keys = list(data.keys())
        places = choice.places(names := [str(key) for key in keys])
        columns = {name: data[keys[place]] for name, place in places.items()}
        unordered = frozenset(name for name, values in columns.items() if is_unordered(values))
        origin = Origin(pandas=pandas, names=names, unordered=unordered)
        return _source(frame_of(columns), list(places), origin)
    table = nw.from_native(data, pass_through=True)
    if not isinstance(table, nw.DataFrame | nw.LazyFrame):
        raise InputError(
            "The data must be a path, a dict of columns or a data frame, "
            f"not {plain(type(data).__name__)}."
        )
    places = choice.places(names := table.collect_schema().names())
    origin = Origin(names=names)
    if isinstance(table, nw.DataFrame) or table.implementation.is_polars():
        native = table.to_polars() if isinstance(table, nw.DataFrame) else table.to_native()
        return _source(native.select(_selected(places)), list(places), origin)
    if table.implementation.is_pyspark():  # it reads a dot in a name as a field
        names = [f"s{i}" for i in range(len(names))]
        table = nw.from_native(table.to_native().toDF(*names))
    chosen = (nw.col(names[place]).alias(f"c{i}") for i, place in enumerate(places.values()))
    return _source(table.select(chosen), list(places), origin)


def _open(data: Any, choice: _Choice, how: Reading) -> Source:
    if isinstance(data, str | os.PathLike):
        return _from_file(os.fspath(data), choice, how)
    if how != Reading():
        raise InputError("sheet= and encoding= are for the path of a file. Leave them out.")
    return _from_frame(data, choice)


def _in_utc(frame: Frame) -> Frame:
    """Spark's times stay in its session's zone."""
    schema = frame.collect_schema()
    zoned = [name for name, dtype in schema.items() if getattr(dtype, "time_zone", None)]
    if not zoned or frame.implementation.is_pyspark():
        return frame
    if frame.implementation.is_duckdb():
        columns = (
            f"timezone('UTC', {name}) AS {name}" if name in zoned else name for name in schema
        )
        converted: Frame = nw.from_native(frame.to_native().project(", ".join(columns)))
        return converted
    return frame.with_columns(nw.col(zoned).dt.convert_time_zone("UTC").dt.replace_time_zone(None))


def open_source(
    data: Any, wanted: Sequence[str], how: Reading, optional: Sequence[str] = ()
) -> Source:
    """The `optional` columns come too, if the table has them."""
    source = _open(data, _Choice(wanted, optional), how)
    frame = _in_utc(source.frame)
    if frame.implementation.is_polars():  # Narwhals knows durations, but no times of day
        native = frame.to_native()
        if pl.Time in native.collect_schema().dtypes():
            native = native.with_columns(pl.col(pl.Time).cast(pl.Duration("ns")))
        frame = nw.from_native(native.with_row_index(ROW))
    return replace(source, frame=frame)


def whole_table(data: Any, wanted: Sequence[str], how: Reading) -> tuple[pl.DataFrame, Origin]:
    """A small table with all its columns, of which `wanted` must be some."""
    source = _open(data, _Choice(wanted, every=True), how)
    frame = collect(source.frame)
    return pl.DataFrame([frame[a].alias(name) for name, a in source.columns.items()]), source.origin

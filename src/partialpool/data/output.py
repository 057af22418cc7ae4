"""Tables out: to pandas, to text, and to files that are written whole or not at all."""

import io
import json
import math
import os
from collections.abc import Callable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl
import polars.selectors as cs

from partialpool.data.read.inert import inert
from partialpool.errors import InputError, listing, quoted

REPORT_ENDINGS = [".html", ".htm"]
_EXCEL_ROWS = 1 << 20
_EXCEL_COLUMNS = 1 << 14


def to_pandas(table: pl.DataFrame) -> Any:
    import pandas

    if all(dtype == pl.Float64 for dtype in table.dtypes):
        return pandas.DataFrame(table.to_numpy(writable=True), columns=table.columns)

    def values(column: pl.Series) -> Any:
        if not isinstance(column.dtype, pl.Enum):
            return column.to_numpy()
        return pandas.Categorical(
            column.to_numpy(), column.dtype.categories.to_list(), ordered=True
        )

    return pandas.DataFrame({column.name: values(column) for column in table})


def csv_text(table: pl.DataFrame, separator: str = ",") -> str:
    table = table.with_columns((cs.categorical() | cs.enum()).cast(pl.String))
    names = inert(pl.Series(table.columns, dtype=pl.String))
    columns = [
        (inert(c) if c.dtype == pl.String else c).alias(name)
        for c, name in zip(table, names, strict=True)
    ]
    # Without quotation marks, a label that starts with # would make its line a comment.
    like_comments = (
        columns and columns[0].dtype == pl.String and columns[0].str.starts_with("#").any()
    )
    return pl.DataFrame(columns).write_csv(
        separator=separator, quote_style="non_numeric" if like_comments else "necessary"
    )


def _workbook(table: pl.DataFrame) -> bytes:
    import xlsxwriter

    if len(table) >= _EXCEL_ROWS or table.width > _EXCEL_COLUMNS:
        raise InputError(
            f"A sheet can't hold {len(table):,} rows of {table.width:,} columns. Write .csv or .parquet."
        )
    with xlsxwriter.Workbook(stream := io.BytesIO(), {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        for r, row in enumerate(chain([table.columns], table.iter_rows())):
            for c, value in enumerate(row):
                long_id = isinstance(value, int) and abs(value) >= 10**15  # past a cell's digits
                if isinstance(value, int | float) and math.isfinite(value) and not long_id:
                    sheet.write(r, c, value)
                elif value is not None and value == value:  # as text, so never a formula or a link
                    sheet.write_string(r, c, str(value))
    return stream.getvalue()


def _parquet(table: pl.DataFrame) -> bytes:
    table.write_parquet(stream := io.BytesIO())
    return stream.getvalue()


def _jsonable(value: Any) -> Any:
    if isinstance(value, pl.DataFrame):
        finite = value.select(pl.col(pl.Float64).is_finite().all())
        if not finite.width or all(finite.row(0)):  # then no cell needs a look
            return value.to_dicts()
        return _jsonable(value.to_dicts())
    if isinstance(value, Mapping):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(float(value))
    return value


def json_text(document: Any) -> str:
    """Valid JSON: infinity is "inf", and an undefined number is null."""
    return json.dumps(_jsonable(document), allow_nan=False, default=str) + "\n"


_WRITERS: dict[str, Callable[[pl.DataFrame, Any], bytes]] = {
    ".csv": lambda table, _: csv_text(table).encode(),
    ".tsv": lambda table, _: csv_text(table, "\t").encode(),
    ".xlsx": lambda table, _: _workbook(table),
    ".parquet": lambda table, _: _parquet(table),
    ".json": lambda _, document: json_text(document).encode(),
}


def check_destination(path: Path, inputs: list[Path], endings: list[str] | None = None) -> None:
    """Before any work is done, so that none is lost."""
    endings = endings or list(_WRITERS)
    if path.suffix.lower() not in endings:
        raise InputError(
            f"Can't tell how to write {quoted(path)}. End its name with one of {listing(endings)}."
        )
    if not path.parent.is_dir() or path.is_dir():
        raise InputError(f"Can't write {quoted(path)}: name a file in a folder that exists.")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{quoted(path)} is the input, which would be lost. Choose another name.")


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """`write` fills a draft beside the file, which takes the file's place once it is complete."""
    path = path.resolve()
    draft = path.with_name(f".{os.getpid()}-{path.name}")
    try:
        write(draft)
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    except OSError as error:
        raise InputError(f"Can't write {quoted(path)}: {error.strerror or error}.") from None
    finally:
        draft.unlink(missing_ok=True)


def write_table(path: Path, table: pl.DataFrame, document: Any) -> None:
    """By the file's ending. JSON gets the whole `document`."""
    write_whole(
        path, lambda draft: draft.write_bytes(_WRITERS[path.suffix.lower()](table, document))
    )

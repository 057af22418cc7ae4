"""Reads a file. CSV cells stay text: the formula decides which become numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from partialpool.errors import InputError, plain, quoted


@dataclass(frozen=True)
class File:
    frame: pl.DataFrame | pl.LazyFrame
    path: str
    text: bool = False
    header_line: int = 0
    decimal_comma: bool = False


def read_file(path: str, wanted: Sequence[str]) -> File:
    location = Path(path).expanduser()
    try:
        if location.suffix.lower() == ".parquet":
            return File(pl.read_parquet(location), path)
        return File(pl.read_csv(location.read_bytes(), infer_schema=False), path, True, 1)
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"Can't read {quoted(path)}: {plain(error)}") from None

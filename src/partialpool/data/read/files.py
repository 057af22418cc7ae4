"""Opens a file, of whatever kind its first bytes say it is."""

import codecs
import glob
import gzip
import io
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice, takewhile
from pathlib import Path
from typing import IO, TextIO, cast

import polars as pl

from partialpool.data.read.grid import Grid
from partialpool.data.read.parquet import is_table_file, scan_parquet
from partialpool.data.read.text import text_grid
from partialpool.data.read.workbook import workbook_grid
from partialpool.errors import InputError, quoted, suggestion
from partialpool.spec.options import Reading

STDIN = "-"
MAX_UNPACKED = 2_000_000_000  # bytes of gzip or of standard input
_GREATEST_RATIO = 1032  # by which gzip can compress
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
ENCODINGS = (*_UNICODE, "cp1252", "euc-kr", "cp949")
# The bytes that each kind of file starts with.
_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True)
class File:
    table: Grid | pl.LazyFrame
    encoding: str | None = None  # of text, unless that is Unicode
    text_columns: Sequence[str] = ()  # of a frame: those that have no type of their own


def input_paths(path: str) -> list[Path]:
    """The files that a path, a folder of Parquet files or a pattern stands for."""
    if not path:
        return []
    location = Path(path).expanduser()
    if location.is_file() or location.is_fifo():
        return [location]
    if location.is_dir():
        files = list(location.rglob("*.parquet"))
        folder = location
    else:
        files = list(map(Path, glob.glob(str(location), recursive=True)))
        folder = Path(*takewhile(lambda part: not glob.has_magic(part), location.parts))
        if folder / location.name == location:  # _a.csv is as good a name as any
            return sorted(files)
    return sorted(file for file in files if is_table_file(file, folder) and not file.is_dir())


def _limited(stream: IO[bytes] | gzip.GzipFile, path: str) -> Iterator[bytes]:
    size = 0
    while chunk := stream.read(1 << 24):
        size += len(chunk)
        if size > MAX_UNPACKED:
            raise InputError(
                f"{quoted(path)} holds more than the limit of {MAX_UNPACKED / 1e9:g} GB that is read into memory. "
                "Save it as plain CSV or as Parquet, which are streamed."
            )
        yield chunk


def _unzipped(stream: IO[bytes], path: str) -> bytes:
    """Measured first, so that a small file can't fill the memory before it is refused."""
    if stream.seek(0, io.SEEK_END) * _GREATEST_RATIO > MAX_UNPACKED:
        stream.seek(0)
        deque(_limited(gzip.GzipFile(fileobj=stream), path), maxlen=0)
    stream.seek(0)
    return gzip.GzipFile(fileobj=stream).read()


@cache
def _standard_input() -> bytes:
    """Kept, because a command may fit several formulas to it."""
    return b"".join(_limited(sys.stdin.buffer, "standard input"))


def _is_parquet(stream: IO[bytes]) -> bool:
    """Its mark is followed by binary data, where a header that starts with PAR1 goes on as text."""
    start = stream.read(5)
    stream.seek(0)
    return start.startswith(_PARQUET) and start[4:] < b" " and start[4:] not in b"\t\r\n"


def _encoding(stream: IO[bytes]) -> str | None:
    """Guessed from the first chunk that is not plain ASCII. None for binary data."""
    import chardet

    chunks = iter(lambda: stream.read(1 << 17) + stream.readline(1 << 17), b"")
    telling = next((chunk for chunk in chunks if not chunk.isascii() or b"\0" in chunk), b"")
    guesses = chardet.detect_all(telling, True, max_bytes=1 << 18, include_encodings=ENCODINGS)
    # cp949 adds to EUC-KR many pairs that are common in Western text, such as the one in 25°C.
    names = (g["encoding"] for g in guesses if g["encoding"] != "CP949" or g["confidence"] > 0.02)
    return next((name and name.replace("EUC-KR", "cp949") for name in names), "cp949")


def _open(opened: Callable[[], IO[bytes]], path: str, wanted: Sequence[str], how: Reading) -> File:
    with opened() as stream:
        start = stream.read(4)
        stream.seek(0)
        if start.startswith(_GZIP):
            content = _unzipped(stream, path)
            return _open(lambda: io.BytesIO(content), path, wanted, how)
        if start.startswith(_WORKBOOKS):
            return File(workbook_grid(stream.read(), path, wanted, how.sheet))
        if how.sheet is not None:
            raise InputError(
                f"{quoted(path)} is not a workbook, so it has no sheets. Leave out the sheet."
            )
        if _is_parquet(stream):
            return File(pl.scan_parquet(stream.read()))
        if not (encoding := how.encoding or _encoding(stream)):
            raise InputError(
                f"{quoted(path)} is not a table: it holds binary data. Give CSV, TSV, Excel, Parquet or JSON Lines."
            )
    name = codecs.lookup(encoding).name

    def text() -> TextIO:
        return cast(TextIO, io.TextIOWrapper(opened(), "utf-8-sig" if name == "utf-8" else name))

    return File(text_grid(text, path, wanted), None if name.startswith("utf") else name)


def open_file(path: str, wanted: Sequence[str], how: Reading) -> File:
    if path == STDIN:
        return _open(lambda: io.BytesIO(_standard_input()), "standard input", wanted, how)
    paths = input_paths(path)
    if not paths:
        nearby = [str(p) for p in islice(Path(path).parent.glob("*"), 1000)]
        raise InputError(f"There is no file {quoted(path)}.{suggestion(path, nearby)}")
    with paths[0].open("rb") as stream:
        if paths[0].is_fifo():
            content = b"".join(_limited(stream, path))
            return _open(lambda: io.BytesIO(content), path, wanted, how)
        if _is_parquet(stream) and how.sheet is None:
            frame, text_columns = scan_parquet(paths, Path(path).expanduser())
            return File(frame, text_columns=text_columns)
    if len(paths) > 1:
        raise InputError(
            f"{quoted(path)} matches {len(paths):,} files. Only Parquet files can be read together."
        )
    return _open(lambda: paths[0].open("rb"), path, wanted, how)

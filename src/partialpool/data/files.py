"""Reads a file, of whatever kind its first bytes say it is."""

import csv
import glob
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl

from partialpool.data.grid import HEAD_ROWS, File, find_header, read_grid, refuse_totals
from partialpool.data.names import match_columns
from partialpool.data.notation import find_notation
from partialpool.data.workbook import read_workbook
from partialpool.errors import InputError, plain, quoted, suggestion

STDIN = "-"
MAX_UNPACKED = 2_000_000_000  # bytes of gzip, of standard input, or of text that isn't UTF-8
_SMALL = 16_000_000  # bytes up to which every row is inspected; above, Polars parses
_IN_MEMORY_BYTES, _IN_MEMORY_ROWS = 300_000_000, 5_000_000  # above these, files are streamed
_SEPARATORS = "\t,;|"  # a tab wins a tie, so that one column of decimal commas stays whole
_GZIP, _PARQUET, _WORKBOOKS = b"\x1f\x8b", b"PAR1", (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def input_paths(path: str) -> list[Path]:
    """The files that a path, a folder of Parquet files or a pattern stands for."""
    location = Path(path).expanduser()
    if not path or location.is_file() or location.is_fifo():
        return [location] * bool(path)
    if location.is_dir():
        return sorted(location.rglob("*.parquet"))
    return sorted(map(Path, glob.glob(str(location), recursive=True)))


def _limited(stream: io.BufferedIOBase | BinaryIO, path: str) -> bytes:
    content = b"".join(islice(iter(lambda: stream.read(1 << 24), b""), (MAX_UNPACKED >> 24) + 1))
    if len(content) > MAX_UNPACKED:
        raise InputError(
            f"{quoted(path)} holds more than the limit of {MAX_UNPACKED / 1e9:g} GB that is read into memory. "
            "Save it as plain UTF-8 CSV or as Parquet, which are streamed."
        )
    return content


def _encoding(content: bytes) -> str | None:
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    return chardet.detect(
        content, encoding_era=era, max_bytes=max(len(content), 1), prefer_superset=True
    )["encoding"]


def _records(text: str, separator: str) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)


def _layout(text: str, wanted: Sequence[str]) -> tuple[str, list[list[str]], int]:
    """The separator under which the formula's names are found, the first rows, and the header's place."""
    lines = "".join(islice(io.StringIO(text[:1_000_000], newline=""), HEAD_ROWS))
    heads: dict[str, list[list[str]]] = {
        separator: [
            next(_records(line[:100_000], separator), []) for line in io.StringIO(lines, newline="")
        ]
        for separator in _SEPARATORS
    }
    found = {separator: find_header(rows, wanted) for separator, rows in heads.items()}
    separator = max(_SEPARATORS, key=lambda s: found[s][1])
    return separator, heads[separator], found[separator][0]


def _delimited_rows(
    text: str, separator: str, skipped: int, path: str
) -> Iterator[tuple[int, list[str]]]:
    stream = io.StringIO(text, newline="")
    reader, line = _records("".join(islice(stream, skipped, None)), separator), skipped + 1
    try:
        for row in reader:
            if reader.line_num + skipped > line and any(
                cell.count(separator) >= len(row) > 0 and "\n" in cell for cell in row
            ):
                raise csv.Error(
                    "a quotation mark opens there, and the cell swallows the rows after it"
                )
            yield line, row
            line = reader.line_num + skipped + 1
    except csv.Error as error:
        raise InputError(
            f"Can't read line {line:,} of {quoted(path)}: {error}. Check its quotation marks."
        ) from None


def _json_rows(text: str, path: str) -> list[tuple[int, list[str]]]:
    def cell(value: object) -> str:
        return "" if value is None else str(value)

    line = 1
    try:
        records = []
        for line, piece in enumerate(
            [text] if text.lstrip().startswith("[") else text.split("\n"), 1
        ):
            value = json.loads(piece, parse_float=str, parse_int=str) if piece.strip() else []
            records += [
                (line, dict(record)) for record in (value if isinstance(value, list) else [value])
            ]
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f"Line {line:,} of {quoted(path)} is not a JSON object: {plain(error)}."
        ) from None
    names = list(dict.fromkeys(name for _, record in records for name in record))
    return [
        (0, names),
        *((line, [cell(record.get(name)) for name in names]) for line, record in records),
    ]


def _is_json(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def _last_rows(source: Path | bytes, separator: str, columns: Sequence[int]) -> pl.DataFrame:
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as stream:
        stream.seek(max(stream.seek(0, io.SEEK_END) - 100_000, 0))
        lines = stream.read().decode(errors="replace").strip().splitlines()[1:]
    rows: list[list[str]] = [next(_records(line, separator), []) for line in lines]
    cells = {str(i): ["".join(row[i : i + 1]) for row in rows] for i in columns}
    return pl.DataFrame(cells, dict.fromkeys(cells, pl.String))


def _scan_text(source: Path | bytes, head: str, path: str, wanted: Sequence[str]) -> File:
    """UTF-8 text that is too large to inspect row by row."""
    if _is_json(head):
        return File(pl.scan_ndjson(source, infer_schema_length=None), path)
    separator, rows, place = _layout(head, wanted)
    header, found = rows[place], match_columns(wanted, rows[place])
    refuse_totals(_last_rows(source, separator, [0, *map(header.index, found)]), (), path)
    schema = dict.fromkeys((f"c{i}" for i in range(len(header))), pl.String)
    frame = pl.scan_csv(
        source,
        separator=separator,
        skip_lines=place + 1,
        has_header=False,
        schema=schema,
        glob=False,
    )
    frame = frame.select(
        pl.col(f"c{header.index(name)}").alias(name) for name in dict.fromkeys(found)
    )
    notation = find_notation(frame.head(100_000).collect())
    frame = frame.filter(pl.any_horizontal(pl.all().is_not_null()))
    size = len(source) if isinstance(source, bytes) else source.stat().st_size
    return File(
        frame.collect() if size < _IN_MEMORY_BYTES else frame, path, True, notation=notation
    )


def _scan_parquet(source: list[Path] | bytes, path: str, wanted: Sequence[str]) -> File:
    folder = Path(path).expanduser()
    frame = (
        pl.scan_parquet(folder / "**" / "*.parquet", hive_partitioning=True)
        if folder.is_dir()
        else pl.scan_parquet(source, glob=False)
    )
    if frame.select(pl.len()).collect().item() > _IN_MEMORY_ROWS:
        return File(frame, path)
    names = frame.collect_schema().names()
    used = [pl.nth(names.index(name)) for name in dict.fromkeys(match_columns(wanted, names))]
    return File(frame.select(used).collect() if len(names) > 50 else frame.collect(), path)


def _read_content(
    content: bytes, path: str, wanted: Sequence[str], sheet: str | int | None
) -> File:
    if content.startswith(_GZIP):
        content = _limited(gzip.open(io.BytesIO(content)), path)  # noqa: SIM115
    if content.startswith(_WORKBOOKS):
        return read_workbook(content, path, wanted, sheet)
    if sheet is not None:
        raise InputError(
            f"{quoted(path)} is not a workbook, so it has no sheets. Leave out the sheet."
        )
    if content.startswith(_PARQUET):
        return _scan_parquet(content, path, wanted)
    if not (encoding := _encoding(content)):
        raise InputError(
            f"{quoted(path)} is not a table: it holds binary data. Give CSV, TSV, Excel, Parquet or JSON Lines."
        )
    text = content.decode(encoding)
    if not text.strip():
        raise InputError(f"{quoted(path)} is empty.")
    if len(content) > _SMALL:
        return _scan_text(text.encode(), text[:1_000_000], path, wanted)
    if _is_json(text):
        return read_grid(_json_rows(text, path), path, wanted)
    separator, _, place = _layout(text, wanted)
    return read_grid(_delimited_rows(text, separator, place, path), path, wanted)


def _read(path: str, wanted: Sequence[str], sheet: str | int | None) -> File:
    if path == STDIN:
        return _read_content(_standard_input(), "standard input", wanted, sheet)
    paths = input_paths(path)
    if not paths:
        nearby = [str(p) for p in islice(Path(path).parent.glob("*"), 1000)]
        raise InputError(f"There is no file {quoted(path)}.{suggestion(path, nearby)}")
    with paths[0].open("rb") as stream:
        head = stream.read(_SMALL + 1)
        if head.startswith(_PARQUET) and paths[0].is_file() and sheet is None:
            return _scan_parquet(paths, path, wanted)
        if len(paths) > 1:
            raise InputError(
                f"{quoted(path)} matches {len(paths):,} files. Only Parquet files can be read together."
            )
        if len(head) > _SMALL and paths[0].is_file() and not head.startswith((_GZIP, *_WORKBOOKS)):
            whole_lines = head[: head.rfind(b"\n") + 1]
            if whole_lines.isascii() or (_encoding(whole_lines) or "").lower().startswith("utf-8"):
                return _scan_text(paths[0], whole_lines.decode("utf-8-sig"), path, wanted)
        return _read_content(head + _limited(stream, path), path, wanted, sheet)


@cache
def _standard_input() -> bytes:
    """Kept, because a command may fit several formulas to it."""
    return _limited(sys.stdin.buffer, "standard input")


def read_file(path: str, wanted: Sequence[str], sheet: str | int | None = None) -> File:
    try:
        return _read(path, wanted, sheet)
    except (
        OSError,
        EOFError,
        UnicodeError,
        zlib.error,
        csv.Error,
        pl.exceptions.PolarsError,
    ) as error:
        raise InputError(f"Can't read {quoted(path)}: {plain(error)}") from None

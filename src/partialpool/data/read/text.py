"""Delimited text and JSON, a block at a time, so that a file's size changes nothing."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import TextIO

import numpy as np
import polars as pl

from partialpool.data.read.grid import HEAD_ROWS, Block, Grid, block_of, find_header
from partialpool.errors import InputError, plain, quoted
from partialpool.numerics.arrays import Ints

BLOCK = 1 << 23  # characters
_HEAD = 1 << 20  # characters among which the header is sought
_SEPARATORS = "\t,;|"  # a tab wins a tie, so that one column of decimal commas stays whole
_SPARE = 3  # cells past the header's last that are looked at

Opener = Callable[[], TextIO]


def text_grid(opened: Opener, path: str, wanted: Sequence[str]) -> Grid:
    with opened() as stream:
        head = stream.read(_HEAD)
    if not head.strip():
        raise InputError(f"{quoted(path)} is empty.")
    if re.match(r'\s*(\[\s*)?\{\s*"', head):
        return _json_grid(opened, path, head.lstrip().startswith("["))
    lines = [line[:100_000] for line in head.split("\n")[:HEAD_ROWS]]
    heads = {
        s: [next(csv.reader([line], delimiter=s, skipinitialspace=True), []) for line in lines]
        for s in _SEPARATORS
    }
    found = {separator: find_header(rows, wanted) for separator, rows in heads.items()}
    separator = max(_SEPARATORS, key=lambda s: found[s][1])
    place = found[separator][0]
    with opened() as stream:  # a name may span lines
        reader = csv.reader(islice(stream, place, None), delimiter=separator, skipinitialspace=True)
        header, skipped = next(reader), place + reader.line_num
    blocks = partial(_blocks, opened, separator, skipped, len(header) + _SPARE, path)
    return Grid(header, blocks, separator)


def _blocks(opened: Opener, separator: str, skipped: int, width: int, path: str) -> Iterator[Block]:
    names = [f"c{i}" for i in range(width)]
    cell = f'(?:[^"\n{separator}]*|"(?:[^"\n]|"")*")'
    standard = f"^{cell}(?:[\n{separator}]{cell})*$"
    with opened() as stream:
        line = 1 + sum(1 for _ in islice(stream, skipped))
        while text := stream.read(BLOCK) + stream.readline():
            text += "\n" * (not text.endswith("\n"))
            lines: Ints = np.arange(text.count("\n") + 1)
            if '"' in text and not pl.Series([text]).str.contains(standard).item():
                text, lines = _requoted(text, stream, separator, line, path)
            content = f"{separator.join(names)}\n{text}".encode()

            def cells(columns: Sequence[int], content: bytes = content) -> pl.DataFrame:
                options = {"infer_schema": False, "truncate_ragged_lines": True}
                return pl.read_csv(content, separator=separator, columns=columns, **options)  # type: ignore[arg-type]

            yield Block(cells, width, line + lines[:-1])
            line += int(lines[-1])


def _requoted(text: str, rest: TextIO, separator: str, line: int, path: str) -> tuple[str, Ints]:
    """With quotation marks as Polars needs them: to it, the inch mark in 5" opens a cell.

    Also gives each row's first line, from 0, and then the line after the last row.
    """
    reader = csv.reader(chain(io.StringIO(text), rest), delimiter=separator, skipinitialspace=True)
    writer = csv.writer(out := io.StringIO(), delimiter=separator, lineterminator="\n")
    lines, last = [0], text.count("\n")
    try:
        while lines[-1] < last:
            row = next(reader)
            if (reader.line_num > lines[-1] + 1 or "\n" in "".join(row[-1:])) and any(
                cell.count(separator) >= len(row) and "\n" in cell for cell in row
            ):
                raise csv.Error("a quotation mark opens there, and swallows the rows after it")
            writer.writerow(row)
            lines.append(reader.line_num)
    except csv.Error as error:
        raise InputError(
            f"Can't read line {line + lines[-1]:,} of {quoted(path)}: {error}. "
            "Check its quotation marks."
        ) from None
    return out.getvalue(), np.array(lines)


def _records(
    opened: Opener, path: str, array: bool
) -> Iterator[list[tuple[int, dict[str, object]]]]:
    """Each with its line. Numbers stay text, so that long ids keep their digits."""
    decode, line = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode, 0
    with opened() as stream:
        while pieces := [stream.read()] if array and not line else stream.readlines(BLOCK):
            records = []
            try:
                for piece in pieces:
                    line += 1
                    value = decode(piece) if piece.strip() else []
                    records += [
                        (line, dict(r)) for r in (value if type(value) is list else [value])
                    ]
            except (ValueError, TypeError, RecursionError) as error:
                raise InputError(
                    f"Line {line:,} of {quoted(path)} is not a JSON object: {plain(error)}."
                ) from None
            yield records


def _json_grid(opened: Opener, path: str, array: bool) -> Grid:
    first = next(_records(opened, path, array))
    names = list(dict.fromkeys(name for _, record in first for name in record))

    def blocks() -> Iterator[Block]:
        for records in [first] if array else _records(opened, path, array):
            rows = [[record.get(name) for name in names] for _, record in records]
            yield block_of(rows, len(names), np.array([line for line, _ in records], np.int64))

    return Grid(names, blocks)

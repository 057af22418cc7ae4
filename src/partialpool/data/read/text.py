"""Delimited text and JSON, a block at a time, so that a file's size changes nothing."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import TextIO

import numpy as np
import polars as pl

from partialpool.data.read.grid import HEAD_ROWS, Block, Grid, block_of, find_header
from partialpool.data.read.inert import as_typed
from partialpool.errors import InputError, plain, quoted
from partialpool.numerics.arrays import Ints

BLOCK = 1 << 23  # characters
_HEAD = 1 << 20  # characters among which the header is sought
_SEPARATORS = "\t,;|"  # a tab wins a tie, so that one column of decimal commas stays whole
_SPARE = 3  # cells past the header's last that are looked at

Opener = Callable[[], TextIO]


@dataclass(frozen=True)
class _Layout:
    path: str
    separator: str
    width: int  # of the header
    quotes_text: bool  # as R does. A bare NA is then no text, but a missing value
    comments: bool  # whether a line that starts with # is one, which it isn't where most lines do


def text_grid(opened: Opener, path: str, wanted: Sequence[str]) -> Grid:
    with opened() as stream:
        head = stream.read(_HEAD)
    if not head.strip():
        raise InputError(f"{quoted(path)} is empty.")
    if re.match(r'\s*(\[\s*)?\{\s*"', head):
        return _json_grid(opened, path, array=head.lstrip().startswith("["))
    lines = [line[:100_000] for line in head.split("\n")[:HEAD_ROWS]]
    heads = {
        s: [next(csv.reader([line], delimiter=s, skipinitialspace=True), []) for line in lines]
        for s in _SEPARATORS
    }
    # The separator is the one under which some line looks most like the header.
    places = {}
    scores = {}
    for candidate, rows in heads.items():
        places[candidate], scores[candidate] = find_header(rows, wanted)
    separator = max(_SEPARATORS, key=scores.__getitem__)
    place = places[separator]
    with opened() as stream:  # a name may span lines
        reader = csv.reader(islice(stream, place, None), delimiter=separator, skipinitialspace=True)
        header = next(reader)
        skipped = place + reader.line_num
    quoted_names = re.fullmatch(f'"[^"]*"(?:[{separator}]"[^"]*")*', lines[place].strip())
    body = [line for line in lines[skipped:] if line.strip()]
    comments = 2 * sum(line.startswith("#") for line in body) <= len(body)
    layout = _Layout(
        path, separator, len(header), quotes_text=bool(quoted_names), comments=comments
    )
    header = as_typed(pl.Series(header, dtype=pl.String)).to_list()
    return Grid(header, partial(_blocks, opened, layout, skipped), separator)


def _blocks(opened: Opener, layout: _Layout, skipped: int) -> Iterator[Block]:
    """Whole lines at a time, after the `skipped` ones, rewritten where Polars would misread them."""
    separator = layout.separator
    names = [f"c{i}" for i in range(layout.width + _SPARE)]
    cell = f'(?:[^"\n{separator}]*|"(?:[^"\n]|"")*")'
    standard_quoting = f"^{cell}(?:[\n{separator}]{cell})*$"
    with opened() as stream:
        line = 1 + sum(1 for _ in islice(stream, skipped))
        while text := stream.read(BLOCK) + stream.readline():
            if not text.endswith("\n"):
                text += "\n"
            if layout.comments and (text.startswith("#") or "\n#" in text):
                text = _without_comments(text, layout, line)
            if layout.quotes_text and "NA" in text:
                # This puts back all that it matches, except a bare NA.
                cells_or_na = f'("[^"]*")|NA([\n{separator}])|([^"\n{separator}]+)'
                text = pl.Series([text]).str.replace_all(cells_or_na, "${1}${2}${3}").item()
            lines: Ints = np.arange(text.count("\n") + 1)
            if '"' in text:
                regular = pl.Series([text]).str.contains(standard_quoting).item()
                two_dittos = f'{separator}"{separator}"' in text or f'\n"{separator}"' in text
                if two_dittos or not regular:
                    text, lines = _requoted(text, stream, layout, line)
            content = f"{separator.join(names)}\n{text}".encode()

            def cells(columns: Sequence[int], content: bytes = content) -> pl.DataFrame:
                options = {"infer_schema": False, "truncate_ragged_lines": True}
                table = pl.read_csv(content, separator=separator, columns=columns, **options)  # type: ignore[arg-type]
                return pl.DataFrame(list(map(as_typed, table))) if b"'" in content else table

            yield Block(cells, len(names), line + lines[:-1])
            line += int(lines[-1])


def _without_comments(text: str, layout: _Layout, line: int) -> str:
    """Each becomes a blank line, so that the others keep their numbers."""

    def kept(match: re.Match[str]) -> str:
        if match[0].startswith('"'):
            return match[0]
        like_a_row = len(next(csv.reader([match[0]], delimiter=layout.separator))) == layout.width
        if like_a_row and not re.match(r"#(#|\s+[^\s\d])", match[0]):
            number = line + text.count("\n", 0, match.start())
            raise InputError(
                f"Line {number:,} of {quoted(layout.path)} starts with #, so it could be a comment or a row. "
                "Delete it, or put its first cell in quotation marks."
            )
        return ""

    # A quoted cell may span lines that start with #; and #N/A is a spreadsheet's missing value.
    quoted_cell = f'(?<![^\n{layout.separator}])"(?:[^"]|"")*"'
    return re.sub(f"{quoted_cell}|^#(?!N/A).*", kept, text, flags=re.MULTILINE)


def _swallows(row: Sequence[str], layout: _Layout) -> bool:
    """Whether a lone quotation mark, such as a ditto mark, has taken in other cells or rows."""
    separator = layout.separator
    for cell in row:
        after_lone_mark = cell.startswith((separator, "\n")) and separator in cell
        if after_lone_mark and ("\n" in cell or len(row) < layout.width):
            return True
        if "\n" in cell and cell.count(separator) >= len(row):
            return True
    return False


def _requoted(text: str, rest: TextIO, layout: _Layout, line: int) -> tuple[str, Ints]:
    """With quotation marks as Polars needs them: to it, the inch mark in 5" opens a cell.

    Also gives each row's first line, from 0, and then the line after the last row.
    """
    separator = layout.separator
    reader = csv.reader(chain(io.StringIO(text), rest), delimiter=separator, skipinitialspace=True)
    writer = csv.writer(out := io.StringIO(), delimiter=separator, lineterminator="\n")
    lines = [0]
    last = text.count("\n")
    try:
        while lines[-1] < last:
            row = next(reader)
            unusual = len(row) < layout.width or reader.line_num > lines[-1] + 1 or "\n" in row[-1]
            if unusual and _swallows(row, layout):
                raise csv.Error(
                    "a quotation mark opens there, and swallows the cells or rows after it"
                )
            writer.writerow(row)
            lines.append(reader.line_num)
    except csv.Error as error:
        raise InputError(
            f"Can't read line {line + lines[-1]:,} of {quoted(layout.path)}: {error}. "
            "Check its quotation marks, and write out any ditto marks."
        ) from None
    return out.getvalue(), np.array(lines)


def _records(
    opened: Opener, path: str, array: bool
) -> Iterator[list[tuple[int, dict[str, object]]]]:
    """Each with its line. Numbers stay text, so that long ids keep their digits."""
    decode = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode
    line = 0
    with opened() as stream:
        # An array is one piece, and in JSON Lines each line is.
        while pieces := [stream.read()] if array and not line else stream.readlines(BLOCK):
            records = []
            try:
                for piece in pieces:
                    line += 1
                    value = decode(piece) if piece.strip() else []
                    if type(value) is dict and "notes" in value:  # as the command writes a table
                        tables = (value.get(key) for key in ("table", "groups"))
                        value = next((table for table in tables if type(table) is list), value)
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

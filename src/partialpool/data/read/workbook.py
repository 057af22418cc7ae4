"""Reads one sheet of an Excel or OpenDocument workbook."""

import datetime
import io
import re
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from partialpool.data.read.grid import HEAD_ROWS, Grid, block_of, find_header
from partialpool.data.read.names import folded
from partialpool.errors import InputError, listing, plain, quoted, suggestion

MAX_UNPACKED = 1_000_000_000  # bytes
# A sheet is read as the whole rectangle that its cells span, however few of them are filled.
MAX_EMPTY_CELLS = 5_000_000
_EXTENT = re.compile(rb'<dimension ref="[A-Z]+[0-9]+:([A-Z]+)([0-9]+)"')
_FILLED = re.compile(rb'<c r="([A-Z]+)([0-9]+)"[^>/]*>')


def _cells_up_to(column: bytes, row: bytes) -> int:
    """The area from A1 to a cell such as AB12. A column's letters are digits in base 26, with A as 1."""
    return int(sum((c - 64) * 26**i for i, c in enumerate(column[::-1])) * int(row))


def _far_corner(archive: zipfile.ZipFile, sheet: zipfile.ZipInfo) -> str | None:
    """The name of the sheet's last cell, if its rectangle is too large for what it holds."""
    most = MAX_EMPTY_CELLS + sheet.file_size // 10  # a filled cell takes more bytes than that
    with archive.open(sheet) as stream:
        text = stream.read(1 << 22)
        extent = _EXTENT.search(text)
        if extent and _cells_up_to(extent[1], extent[2]) <= most:
            return None
        # The stated extent may be missing, or count cells that have only a format.
        column = b"A"
        row = b"0"
        while text:
            if cells := _FILLED.findall(text):
                columns = {column, *(letters for letters, _ in cells)}
                column = max(columns, key=lambda letters: (len(letters), letters))
                row = cells[-1][1]
            more = stream.read(1 << 22)
            text = text[-200:] + more if more else b""  # a cell may straddle two chunks
    return (column + row).decode() if _cells_up_to(column, row) > most else None


def _check_size(content: bytes, path: str) -> None:
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > MAX_UNPACKED:
            raise InputError(
                f"{quoted(path)} unpacks to {size / 1e9:.1f} GB, past the limit of {MAX_UNPACKED / 1e9:g} GB. "
                "Save the sheet as CSV."
            )
        sheets = [m for m in archive.infolist() if m.filename.startswith("xl/worksheets/")]
        for sheet in sheets:
            if corner := _far_corner(archive, sheet):
                raise InputError(
                    f"A sheet of {quoted(path)} reaches to the cell {corner}, past the limit of "
                    f"{MAX_EMPTY_CELLS:,} empty cells. Delete what is far from the table, or save it as CSV."
                )


def _text(value: object) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value.isoformat() if isinstance(value, datetime.date) else str(value)


def _rows(sheet: Any, most: int | None = None) -> list[list[str]]:
    return [
        [_text(value) for value in row]
        for row in sheet.to_python(skip_empty_area=False, nrows=most)
    ]


def _choose(book: Any, path: str, wanted: Sequence[str], sheet: str | int | None) -> str:
    """The name of a sheet, chosen by name, by its number from 1, or by having the formula's columns."""
    names: list[str] = book.sheet_names
    if sheet is not None:
        matches = [name for name in names if folded(name) == folded(str(sheet))]
        matches += [name for number, name in enumerate(names, 1) if str(number) == str(sheet)]
        if not matches:
            raise InputError(
                f"{quoted(path)} has no sheet {quoted(sheet)}.{suggestion(str(sheet), names)} It has {listing(names)}."
            )
        return matches[0]
    scores = {}
    for name in names:
        first_rows = _rows(book.get_sheet_by_name(name, load_merged_cells=False), HEAD_ROWS)
        scores[name] = find_header(first_rows, wanted)[1]
    fitting = [name for name in names if scores[name][0] == len(set(map(folded, wanted)))]
    if len(fitting) > 1:
        raise InputError(
            f"Several sheets of {quoted(path)} have these columns: {listing(fitting)}. Choose one with sheet= or --sheet."
        )
    return max(names, key=scores.__getitem__)


def workbook_grid(
    content: bytes, path: str, wanted: Sequence[str], sheet: str | int | None
) -> Grid:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        _check_size(content, path)
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        excel = b"opendocument" not in content[:100]  # calamine knows only Excel's merged cells
        chosen = book.get_sheet_by_name(_choose(book, path, wanted, sheet), load_merged_cells=excel)
        rows = _rows(chosen)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"Can't read {quoted(path)} as a workbook: {plain(error)}") from None
    place = find_header(rows[:HEAD_ROWS], wanted)[0]
    merged: dict[int, int] = {}
    for (top, left), (bottom, _) in (chosen.merged_cell_ranges if excel else None) or ():
        for row in rows[top + 1 : bottom + 1]:  # as for a label that spans its rows
            if left < len(row) and top > place and rows[top][left]:
                row[left] = rows[top][left]
                merged.setdefault(left, top + 1)
    header = rows[place] if rows else []
    body = rows[place + 1 :]
    block = block_of(body, len(header), place + 2 + np.arange(len(body)))
    return Grid(header, lambda: iter([block]), merged=merged)

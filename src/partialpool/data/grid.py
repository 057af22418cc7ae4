"""Rows of text cells, as people lay them out, to a table. The formula's names locate the header."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import polars as pl

from partialpool.data.names import folded, match_columns
from partialpool.data.notation import PLAIN, Notation, find_notation
from partialpool.errors import InputError, quoted

HEAD_ROWS = 200  # among which the header is sought
_TOTAL = r"(?i)^\s*((grand|sub)[ -]?)?(totals?|totale|sum|summe|gesamt|합계|총계|소계|合計|合计)\s*:?\s*$"
_SUMMARY = re.compile(r"\s*(mean|average|avg|all|overall|평균)\s*:?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class File:
    frame: pl.DataFrame | pl.LazyFrame
    path: str
    text: bool = False  # every cell is text, so columns have no types of their own
    lines: Sequence[int] = ()  # of each row, in the file
    notation: Notation = PLAIN


def find_header(
    rows: Sequence[Sequence[str]], wanted: Sequence[str]
) -> tuple[int, tuple[int, int]]:
    """The first row with most of the names, and then most cells; and those two counts."""
    names = set(map(folded, wanted))
    scores = [
        (len(names & set(map(folded, row))), sum(bool(cell.strip()) for cell in row))
        for row in rows
    ]
    complete = [
        i for i, (matches, cells) in enumerate(scores) if matches == len(names) and cells > 1
    ]
    place = complete[0] if complete else max(range(len(rows)), key=scores.__getitem__, default=0)
    return place, scores[place] if rows else (0, 0)


def refuse_totals(frame: pl.DataFrame, lines: Sequence[int], path: str) -> None:
    """A row of totals would pass for one more group, or one more measurement."""
    for column in frame:
        last = range(max(len(column) - 3, 0), len(column))
        suspects = [
            i for i in last if _SUMMARY.fullmatch(column[i]) and (column == column[i]).sum() == 1
        ]
        totals = column.str.contains(_TOTAL)
        suspects += totals.arg_true().head(1).to_list() * (not totals.all())
        for row in suspects[:1]:
            place = f"Line {lines[row]:,}" if lines else "A line near the end"
            raise InputError(
                f"{place} of {quoted(path)} says {quoted(column[row].strip())}, so it looks like a row of "
                "totals, not of data. Delete it; or, if that is a real label, rename it."
            )


def read_grid(numbered: Iterable[tuple[int, list[str]]], path: str, wanted: Sequence[str]) -> File:
    """From (line, cells), starting at the header."""
    rows = iter(numbered)
    header = [cell.strip() for cell in next(rows, (0, []))[1]]
    while header and not header[-1]:
        header.pop()
    used, width = match_columns(wanted, header), len(header)
    kept: list[list[str]] = []
    lines, after_gap = [], 0
    for line, row in rows:
        if not "".join(row).strip():
            after_gap = len(kept)
        elif len(row) > width and "".join(row[width:]).strip() and row[0].lstrip()[:1] != "#":
            raise InputError(
                f"Line {line:,} of {quoted(path)} has more cells than the header's {width}, ending in "
                f"{quoted(''.join(row[width:]).strip())}. Put a cell that holds the separator, such as 1,234 or a decimal "
                "comma, in quotation marks; or name the extra column."
            )
        elif row[0].strip() != header[0] or [cell.strip() for cell in row[:width]] != header:
            kept.append(row if len(row) == width else (row + [""] * width)[:width])
            lines.append(line)
    # A footnote: lone cells after the last blank row.
    if (
        after_gap
        and len(set(used)) > 1
        and all(sum(bool(c.strip()) for c in row) == 1 for row in kept[after_gap:])
    ):
        del kept[after_gap:], lines[after_gap:]
    columns = zip(header, zip(*kept, strict=True) if kept else [()] * width, strict=True)
    series = {
        name: pl.Series(name, cells, dtype=pl.String) for name, cells in reversed(list(columns))
    }
    frame = pl.DataFrame([series[name] for name in dict.fromkeys(header) if name])
    leading = next(name for name in header if name) if any(header) else ""
    refuse_totals(
        frame.select(pl.nth(frame.columns.index(n)) for n in dict.fromkeys([leading, *used]) if n),
        lines,
        path,
    )
    return File(frame, path, True, lines, find_notation(frame[list(dict.fromkeys(used))]))

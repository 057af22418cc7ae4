"""Rows of text cells, as people lay them out, to a table. The formula's names locate the header."""

import io
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from tempfile import TemporaryFile

import polars as pl
from polars.io.plugins import register_io_source

from partialpool.data.read.names import folded, match_columns
from partialpool.errors import InputError, quoted
from partialpool.numerics.arrays import Ints

HEAD_ROWS = 200  # among which the header is sought
IN_MEMORY_BYTES = 500_000_000  # of the cells that are used; past this they wait on disk
LINE = "line"  # the column of each row's line in the file
END_ROWS = 20_000  # at a table's start, among which totals are sought
_LAST_ROWS = 12  # the same, at its end


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a file. Only the columns that are asked for are parsed."""

    cells: Callable[[Sequence[int]], pl.DataFrame]  # the columns at these places, as c0, c1, ...
    width: int
    lines: Ints  # of each row, in the file


@dataclass(frozen=True)
class Grid:
    header: Sequence[str]
    blocks: Callable[[], Iterator[Block]]
    separator: str = ","
    merged: Mapping[int, int] = field(default_factory=dict)  # by column, a line with merged cells


@dataclass(frozen=True)
class Cells:
    """The columns at some places, as c0, c1, ..., with LINE."""

    frame: pl.DataFrame | pl.LazyFrame
    head: pl.DataFrame
    tail: pl.DataFrame


def block_of(rows: Sequence[Sequence[object]], width: int, lines: Ints) -> Block:
    def cells(columns: Sequence[int]) -> pl.DataFrame:
        text = {f"c{i}": [None if r[i] is None else str(r[i]) for r in rows] for i in columns}
        return pl.DataFrame(text, dict.fromkeys(text, pl.String))

    return Block(cells, width, lines)


def find_header(
    rows: Sequence[Sequence[str]], wanted: Sequence[str]
) -> tuple[int, tuple[int, int]]:
    """The header's place, and its score: how many of the names it has, and how many filled cells.

    It is the first row of several cells that has all the names, or else the one with the best score.
    """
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


def names_of(grid: Grid) -> list[str]:
    header = [" ".join(cell.split("\n")).strip() for cell in grid.header]
    while header and not header[-1]:
        header.pop()
    return header


def _filled(places: Sequence[int]) -> pl.Expr:
    """How many of these cells are not blank."""
    return pl.sum_horizontal(
        pl.lit(0), *(pl.col(f"c{i}").str.contains("[^\\x00- ]") for i in places)
    )


def _refuse_extra_cells(block: Block, cells: pl.DataFrame, width: int, path: str) -> None:
    extra = range(width, block.width)
    if all(cells[f"c{i}"].null_count() == len(cells) for i in extra):
        return
    rows = block.cells(extra).with_columns(pl.Series(LINE, block.lines))
    for *texts, line in rows.filter(_filled(extra) > 0).head(1).rows():
        raise InputError(
            f"Line {line:,} of {quoted(path)} has more cells than the header's {width}, ending in "
            f"{quoted(''.join(filter(None, texts)).strip())}. Put a cell that holds the separator, such as "
            "1,234 or a decimal comma, in quotation marks; or name the extra column."
        )


def _tidy(
    grid: Grid, used: Sequence[int], kept: Sequence[int], path: str
) -> Iterator[pl.DataFrame]:
    """The `kept` columns, without blank rows, repeated headers and a footnote.

    A footnote is the lone cells that follow a blank row at the table's end. `used` are the places of
    the columns that the formula needs.
    """
    header = names_of(grid)
    width = len(header)
    least_filled = min(len(used), 2)  # cells that make a row of data
    is_header = pl.all_horizontal(pl.col(f"c{i}").str.strip_chars() == header[i] for i in used)
    held_back = pl.DataFrame()  # what is a footnote, unless a later block has more data
    for block in grid.blocks():
        cells = block.cells([*kept, *range(width, block.width)])
        _refuse_extra_cells(block, cells, width, path)
        filled = pl.repeat(least_filled, len(cells), dtype=pl.Int64, eager=True)
        # Only where a cell may be blank do the other columns need a look. Blanks sort before "!".
        used_columns = (cells[f"c{i}"] for i in used)
        may_be_blank = any(c.has_nulls() or str(c.min()) < "!" for c in used_columns)
        if may_be_blank and (cells.select(_filled(used)).to_series() < least_filled).any():
            filled = block.cells(range(width)).select(_filled(range(width))).to_series()
        rows = cells.select(f"c{i}" for i in kept).with_columns(
            pl.Series(LINE, block.lines), filled=filled.cast(pl.Int64)
        )
        if cells[f"c{used[0]}"].str.contains(header[used[0]], literal=True).any():
            rows = rows.filter(~is_header.fill_null(False))
        if len(held_back):
            rows = pl.concat([held_back, rows])
        data_rows = (rows["filled"] >= least_filled).arg_true()
        after_data = data_rows[-1] + 1 if len(data_rows) else 0
        blank = (rows["filled"][after_data:] == 0).arg_true()
        cut = after_data + blank[0] if len(blank) else len(rows)
        held_back = rows[cut:]
        yield rows[:cut].filter(pl.col("filled") > 0).drop("filled")


class _Spill:
    """Rows that are too many for memory, in a temporary file that has no name."""

    def __init__(self) -> None:
        self.file = TemporaryFile()  # noqa: SIM115
        self.ends = [0]  # of each block, in bytes
        self.lock = threading.Lock()
        weakref.finalize(self, self.file.close)

    def add(self, block: pl.DataFrame) -> None:
        block.write_ipc(packed := io.BytesIO(), compression="lz4")
        self.ends.append(self.ends[-1] + self.file.write(packed.getbuffer()))

    def scan(
        self, columns: list[str] | None, condition: pl.Expr | None, rows: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        """Takes what Polars passes to a source of its own: the columns, the filter and a limit."""
        for start, end in pairwise(self.ends):
            with self.lock:
                self.file.seek(start)
                packed = self.file.read(end - start)
            block = pl.read_ipc(packed, columns=columns if condition is None else None, n_rows=rows)
            matching = block if condition is None else block.filter(condition)
            yield matching if columns is None else matching.select(columns)
            if rows is not None and (rows := rows - len(block)) <= 0:
                return


def read_grid(grid: Grid, wanted: Sequence[str], kept: Sequence[int], path: str) -> Cells:
    """`kept` are the places of the columns to give, the `wanted` ones among them."""
    header = names_of(grid)
    used = sorted({header.index(name) for name in match_columns(wanted, header)}) or kept
    kept = sorted(set(kept))
    schema = pl.Schema({f"c{i}": pl.String for i in kept} | {LINE: pl.Int64})
    head = tail = pl.DataFrame(schema=schema)
    blocks = [head]
    size = 0.0
    spill = None
    for block in _tidy(grid, used, kept, path):
        if len(head) < END_ROWS:
            head = pl.concat([head, block.head(END_ROWS - len(head))])
        tail = pl.concat([tail, block]).tail(_LAST_ROWS)
        blocks.append(block)
        size += block.estimated_size() + 16 * block.width * len(block)  # and each cell's address
        if size > IN_MEMORY_BYTES:
            spill = spill or _Spill()
            while blocks:
                spill.add(blocks.pop(0))
    frame = register_io_source(spill.scan, schema=schema) if spill else pl.concat(blocks)
    return Cells(frame, head, tail)

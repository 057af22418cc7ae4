"""Numbers and tables as plain text."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl
from rich.cells import cell_len

from partialpool.errors import plain, quoted

_LOCATIONS = (
    "mean",
    "sd",
    "lower",
    "median",
    "upper",
    "unpooled",
    "pooled",
    "toward",
    "difference",
)


def number(value: float | None, spread: float | None = None) -> str:
    """With the digits that an uncertainty of `spread` deserves."""
    if value is None:
        return "-"
    if not math.isfinite(value):
        return "undefined" if math.isnan(value) else f"{value}"
    if not spread or not math.isfinite(spread):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    decimals = 1 - math.floor(math.log10(spread))
    if -6 < decimals <= 9:
        return f"{round(value, max(decimals, 0)) + 0.0:.{max(decimals, 0)}f}"
    digits = decimals + math.floor(math.log10(abs(value))) if value else 0
    return f"{value:.{min(max(digits, 1), 15)}e}"


def estimate(
    row: Mapping[str, Any], times: float = 1.0, unit: str = "", spread: float | None = None
) -> str:
    """Such as "5.1% (4.2% to 6.0%)". It is the row's mean if it has one, and otherwise its median."""
    spread = spread or abs((row["upper"] - row["lower"]) / 4 * times)
    centre = "mean" if math.isfinite(row.get("mean", math.nan)) else "median"
    values = row[centre] * times, *sorted((row["lower"] * times, row["upper"] * times))
    value, lower, upper = (number(value, spread) + unit for value in values)
    return f"{value} ({lower} to {upper})" if spread else value


def some_names(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(quoted, names[:most])) + more


def cells(table: pl.DataFrame, width: int = 60) -> list[list[str]]:
    """A row's estimates share the precision of its interval; rows of one term share the finest."""
    rows = table.to_dicts()
    spreads: dict[object, float] = {}
    keys = [
        (row.get("factor"), row.get("term")) if "group" in row else i for i, row in enumerate(rows)
    ]
    for key, row in zip(keys, rows, strict=True):
        if isinstance(row.get("upper"), float) and isinstance(row.get("lower"), float):
            spread = (row["upper"] - row["lower"]) / 4
            if 0 < spread < math.inf:
                spreads[key] = min(spread, spreads.get(key, math.inf))

    def cell(name: str, value: object, spread: float | None) -> str:
        if isinstance(value, float) or value is None:
            if value is not None and (
                name in ("shrinkage", "shift", "extrapolation", "rank")
                or (name.startswith("p_") and name != "p_value")
            ):
                return f"{value:.2f}"
            if name.endswith(("_error", "_value")) and value is not None:
                return f"{value:.2g}"
            return number(value, spread if name in _LOCATIONS else None)
        return ("yes" if value else "no") if isinstance(value, bool) else plain(value, width)

    return [
        [cell(name, value, spreads.get(key)) for name, value in row.items()]
        for key, row in zip(keys, rows, strict=True)
    ]


def align(rows: Sequence[Sequence[str]], left: Sequence[bool]) -> list[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def pad(text: str, width: int, flush_left: bool) -> str:
        space = " " * (width - cell_len(text))
        return text + space if flush_left else space + text

    return ["  ".join(map(pad, row, widths, left)).rstrip() for row in rows]


def ends(table: pl.DataFrame, most: int | None) -> pl.DataFrame:
    """Past `most` rows, only the first and the last."""
    if most is None or len(table) <= most:
        return table
    return pl.concat([table.head(most // 2), table.tail(most // 2)])


def table_lines(
    table: pl.DataFrame, most: int | None = None, hide: Sequence[str] = ()
) -> list[str]:
    rows = cells(ends(table, most))
    if len(rows) < len(table):
        rows.insert(len(rows) // 2, ["..."] * table.width)
    kept = [i for i, name in enumerate(table.columns) if name not in hide]
    left = [table.dtypes[i] == pl.String for i in kept]
    return align(
        [[row[i] for i in kept] for row in [[plain(name, 60) for name in table.columns], *rows]],
        left,
    )

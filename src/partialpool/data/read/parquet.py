"""Parquet files, alone or in a folder."""

from pathlib import Path

import polars as pl

from partialpool.errors import InputError, quoted

IN_MEMORY_ROWS = 5_000_000  # above this, files are streamed
# A table format keeps files that are no longer part of the table, and only its log knows which.
_TABLE_FORMATS = {
    "_delta_log": ("a Delta", "polars.scan_delta"),
    "metadata/*.metadata.json": ("an Iceberg", "polars.scan_iceberg"),
    ".hoodie": ("a Hudi", "a Spark frame"),
}


def is_table_file(path: Path, folder: Path) -> bool:
    """Writers keep their drafts and checksums under names that start with _ or a dot."""
    parts = path.relative_to(folder).parts
    return not any(part.startswith(("_", ".")) and "=" not in part for part in parts)


def scan_parquet(paths: list[Path], location: Path) -> tuple[pl.LazyFrame, list[str]]:
    """Also gives the columns that come from folders' names, as text."""
    parents = {parent for path in (paths[0], paths[-1]) for parent in path.resolve().parents}
    for marker, (kind, reader) in _TABLE_FORMATS.items():
        for parent in parents if not location.is_file() else ():
            if any(parent.glob(marker)):
                raise InputError(
                    f"{quoted(parent)} is {kind} table, whose folder also holds deleted rows. "
                    f"Read it with {reader}, and pass that."
                )
    if not location.is_dir():
        return pl.scan_parquet(paths, glob=False), []
    stored = pl.read_parquet_schema(paths[0])
    keys = [part.partition("=")[0] for part in paths[0].parent.parts if "=" in part]
    schema = {key: stored.get(key, pl.String()) for key in keys}
    options = {"hive_partitioning": bool(keys), "hive_schema": schema or None}
    return pl.scan_parquet(paths, glob=False, **options), [k for k in keys if k not in stored]  # type: ignore[arg-type]

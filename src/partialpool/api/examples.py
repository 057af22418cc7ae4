"""The small tables that come with the package."""

from importlib.resources import files

import polars as pl

from partialpool.numerics.work import working
from partialpool.spec.options import choice


def example(name: str) -> pl.DataFrame:
    """A small table, such as "eight_cells", "knee_cells", "eight_schools" or "rat_tumours"."""
    tables = {f.name.removesuffix(".csv"): f for f in (files("partialpool") / "examples").iterdir()}
    with working("Reading"):
        return pl.read_csv(tables[choice("example", name, sorted(tables))].read_bytes())

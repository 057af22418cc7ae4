"""The small tables that come with the package."""

from pathlib import Path

import polars as pl

from partialpool.numerics.work import working
from partialpool.spec.options import choice


def example(name: str) -> pl.DataFrame:
    """A small table, such as "eight_cells", "knee_cells", "eight_schools" or "rat_tumours"."""
    package = Path(__file__).parents[1]
    # A build copies the tables into the package. An editable install finds them in its clone.
    folder = (
        package / "examples" if (package / "examples").is_dir() else package.parents[1] / "examples"
    )
    tables = {path.stem: path for path in folder.glob("*.csv")}
    with working("Reading"):
        return pl.read_csv(tables[choice("example", name, sorted(tables))].read_bytes())

"""Shrunken batting averages predict the rest of the season better than raw ones."""

from pathlib import Path

import polars as pl

import partialpool as pp

batters = pl.read_csv(Path(__file__).with_name("batting.csv"))
average = batters["hits"] / batters["at_bats"]
batters = batters.with_columns(average=average, v=average.mean() * (1 - average.mean()) / 45)
table = pp.fit("average | var(v) ~ (1 | player)", batters, method="james-stein").groups()
raw, shrunk = (((x - batters["rest_of_season"]) ** 2).sum() for x in (average, table["mean"]))
print(
    f"keeps {1 - table['shrinkage'][0]:.3f} of each deviation; {raw / shrunk:.1f} times less error"
)

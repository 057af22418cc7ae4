"""Partial pooling beats both no pooling and complete pooling."""

from pathlib import Path

import polars as pl

import partialpool as pp

cells = pl.read_csv(Path(__file__).with_name("eight_cells.csv"))
truth = cells.unique("cell", maintain_order=True)["true_fade"]
fit = pp.fit("fade ~ (1 | cell)", cells, priors={"Intercept": 2, "sd": 0.3, "sigma": 0.6})
for pooling in ("none", "complete", "partial"):
    errors = fit.groups(pooling=pooling)["mean"] - truth
    print(f"{pooling:8} RMSE {(errors**2).mean() ** 0.5:.3f}")

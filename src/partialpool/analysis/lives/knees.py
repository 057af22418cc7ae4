"""Which groups have been seen to pass their knee, and for which it is a forecast."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from partialpool.inference.result import Result
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Bools, Floats

KNEE = "knee.Intercept"


@dataclass(frozen=True)
class Knees:
    table: pl.DataFrame  # their rows of the group table
    last: Floats  # the time of each group's last row

    @property
    def forecast(self) -> Bools:
        """Whether a group's rows more likely than not end before its knee."""
        return self.table["median"].to_numpy() > self.last


def has_knee(result: Result) -> bool:
    curve = result.request.formula.curve
    return bool(curve and curve.knee)


def is_knee(result: Result, term: GroupValue) -> bool:
    return has_knee(result) and term.name == KNEE


def knees(result: Result, level: float = 0.95) -> Knees:
    data = result.engine.data
    assert data.linear.inputs is not None
    last = np.full(len(data.factors[0]), -np.inf)
    np.maximum.at(last, data.linear.codes[0], data.linear.inputs[0])
    return Knees(result.groups(level, "partial").filter(term=KNEE), last)

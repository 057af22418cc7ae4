"""Posterior predictive checks that end in sentences."""

import math
from dataclasses import dataclass

import polars as pl

from partialpool.analysis.faults import Check
from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.group_checks import group_checks
from partialpool.analysis.row_checks import (
    RESIDUAL_DRAWS,
    draw_residuals,
    extra_variation,
    row_checks,
)
from partialpool.data.reduced import Observed
from partialpool.inference.result import Result
from partialpool.numerics.arrays import Floats

_ROWS = 20_000


@dataclass(frozen=True)
class CheckDetail:
    rows: Observed
    fitted: Floats
    residuals: Floats  # standardised, at one draw: a mean over draws would show the shrinkage
    scores: dict[str, Floats]  # of the groups, by term|factor


def run_checks(result: Result, seconds: float) -> tuple[list[Check], CheckDetail | None]:
    """Those that fit within so many rough seconds."""
    model, checks, detail = result.model, list(extra_variation(result)), None
    scores: dict[str, Floats] = {}
    if (RESIDUAL_DRAWS + 16 * len(model.terms)) * model.cost < seconds:
        for f in range(len(model.data.factors)):
            checks += group_checks(result, f, seconds, scores)
        rows = model.data.observed.sample(_ROWS, model.data.factors)
        fitted, residuals, weights = draw_residuals(result, rows)
        checks += row_checks(result, rows, residuals, weights)
        detail = CheckDetail(rows, fitted[0], residuals[0], scores)
    return checks, detail


def check(result: Result) -> Diagnosis:
    checks, detail = run_checks(result.bayesian, math.inf)
    schema = {"check": pl.String, "p_value": pl.Float64, "failed": pl.Boolean}
    table = pl.DataFrame(
        [(c.name, c.p_value, bool(c.failed)) for c in checks], schema=schema, orient="row"
    )
    passed = (
        "No check found a fault. That is not proof that the model is right."
        if checks
        else "These data are too few to check."
    )
    failed = [c for c in checks if c.failed]
    return Diagnosis(
        table, [c.sentence for c in failed] or [passed], [c.name for c in failed], detail
    )

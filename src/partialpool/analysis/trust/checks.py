"""Posterior predictive checks that end in sentences."""

import math
from dataclasses import dataclass, replace

import polars as pl

from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.trust.advice import FAMILY, advice
from partialpool.analysis.trust.faults import NOISE, SERIAL, UNEQUAL, Check
from partialpool.analysis.trust.group_checks import group_checks
from partialpool.analysis.trust.noise import noise_checks, noise_enters_the_mean, noise_parameter
from partialpool.analysis.trust.row_checks import (
    RESIDUAL_DRAWS,
    draw_residuals,
    extra_variation,
    normal_scores,
    row_checks,
    scores_above_zero,
    zeros,
)
from partialpool.analysis.trust.scores import drawn_scores
from partialpool.data.reduced import Observed
from partialpool.inference.result import Result
from partialpool.numerics.arrays import Floats

_ROWS = 20_000
_FEWEST_DRAWS = 2


@dataclass(frozen=True)
class CheckDetail:
    rows: Observed
    fitted: Floats
    residuals: Floats  # standardised, at one draw: a mean over draws would show the shrinkage
    scores: dict[str, Floats]  # of the groups, by term|factor


def run_checks(result: Result, seconds: float) -> tuple[list[Check], CheckDetail | None]:
    """The checks that fit within about so many seconds, and what their picture needs."""
    engine = result.engine
    data = engine.data
    detail = None
    of_rows = list(extra_variation(result))
    of_groups: list[Check] = []
    scores: dict[str, Floats] = {}
    affordable = (RESIDUAL_DRAWS + 16 * len(engine.group_values)) * engine.effort.node < seconds
    if affordable:
        for f in range(len(data.factors)):
            of_groups += group_checks(result, f, seconds, scores)
        rows = data.observed.sample(_ROWS if data.merging else _ROWS // 4)
        fitted, residuals, weights = draw_residuals(result, rows)
        of_rows += row_checks(result, rows, residuals, weights)
        extra_zeros = any(own.kind == "probability" for own in data.likelihood.own)
        if extra_zeros and noise_parameter(data.likelihood) and rows.y.any():
            of_rows += noise_checks(engine, *scores_above_zero(result, rows))
        else:
            of_rows += noise_checks(engine, rows, residuals)
        detail = CheckDetail(rows, fitted[0], residuals[0], scores)
        if data.likelihood.offset_in_size and data.censored is None:
            of_rows.append(zeros(result, data.singles.sample(_ROWS // 4) if data.singles else rows))
    elif noise_enters_the_mean(engine) and data.variables:
        # This fault makes the answers wrong, and not just too sure, so it is sought at any cost.
        rows = data.observed.sample(_ROWS)
        of_rows += noise_checks(engine, rows, draw_residuals(result, rows, _FEWEST_DRAWS)[1])
    noisy = [c.predictor for c in of_rows if c.failed and c.name.startswith(NOISE)]
    misfit = any(c.failed and not c.of_shape for c in of_rows) or (False if affordable else None)
    of_family = advice(engine.request, data, misfit, thorough=math.isinf(seconds), noisy=noisy)
    return [*of_family, *of_groups, *of_rows], detail


def sentences(checks: list[Check]) -> list[str]:
    """A wrong family explains the faults of the noise, so those are then not said."""
    failed = [check for check in checks if check.failed]
    # Rows that miss their curve look noisy, and so do the groups of a noisy arm.
    misshapen = {check.predictor for check in failed if check.of_shape}
    failed = [c for c in failed if not (c.name.startswith(NOISE) and c.predictor in misshapen)]
    if any(check.name.startswith((SERIAL, NOISE)) for check in failed):
        failed = [check for check in failed if check.name != UNEQUAL]
    if failed and failed[0].name == FAMILY:
        seen = [check.finding for check in failed if check.finding][:1]
        return [" ".join([*seen, failed[0].sentence]), *(c.sentence for c in failed if c.of_shape)]
    return [check.sentence for check in failed]


def _for_counts(result: Result, detail: CheckDetail) -> CheckDetail:
    """With values that a sound model makes normal, as the picture's band assumes."""
    engine = result.engine
    scores = dict(detail.scores)
    for term in () if result.posterior.accuracy.draws else engine.group_values:
        if (name := f"{term.name}|{engine.data.factors[term.factor].name}") in scores:
            scores[name] = drawn_scores(result, term)
    residuals = normal_scores(result, detail.rows) if engine.data.merging else detail.residuals
    return replace(detail, residuals=residuals, scores=scores)


def check(result: Result) -> Diagnosis:
    checks, detail = run_checks(result.bayesian, math.inf)
    if detail and result.engine.likelihood.counts:
        detail = _for_counts(result.bayesian, detail)
    schema = {"check": pl.String, "p_value": pl.Float64, "failed": pl.Boolean}
    table = pl.DataFrame(
        [(c.name, c.p_value, bool(c.failed)) for c in checks], schema=schema, orient="row"
    )
    passed = (
        "No check found a fault. That is not proof that the model is right."
        if checks
        else "These data are too few to check."
    )
    failed = [c.name for c in checks if c.failed]
    return Diagnosis(table.fill_nan(None), sentences(checks) or [passed], failed, detail)

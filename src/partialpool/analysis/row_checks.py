"""Checks of the rows given their groups: curvature, heavy tails, unequal noise, extra variation.

Under the model, the standardised residuals of one posterior draw are independent standard
normals. Each check averages a statistic's tail chance over draws.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import chdtrc

from partialpool.analysis.asking import all_draws, shared_points
from partialpool.analysis.curves import numeric_columns
from partialpool.analysis.faults import (
    ALARM,
    SMALL_DEPARTURE,
    Check,
    curvature,
    heaviness,
    standard_powers,
)
from partialpool.data.reduced import Observed
from partialpool.errors import plain
from partialpool.inference.result import Result
from partialpool.model.base import Ask
from partialpool.numerics.arrays import Floats
from partialpool.solvers.projection import project
from partialpool.spec.syntax import Name

RESIDUAL_DRAWS = 40


def draw_residuals(result: Result, rows: Observed) -> tuple[Floats, Floats, Floats]:
    """Fitted values and standardised residuals (draws, rows), and each row's weight in the fit."""
    likelihood, size = result.model.request.likelihood, rows.linear.size
    asks = [
        Ask(rows.linear, "response"),
        *[Ask(rows.linear, "sigma")] * (not likelihood.counts),
    ]
    mean, *sigma = all_draws(result, shared_points(result, RESIDUAL_DRAWS), asks)
    if sigma:
        precision = np.sqrt(size) / sigma[0]
        return mean, (rows.y - mean) * precision, precision.mean(axis=0)
    spread = np.sqrt(size * likelihood.variance(mean))
    return mean, (rows.y - size * mean) / np.maximum(spread, 1e-150), spread.mean(axis=0)


def row_checks(
    result: Result, rows: Observed, residuals: Floats, weights: Floats
) -> Iterator[Check]:
    model, linear = result.model, rows.linear
    factors, request = model.data.factors, model.request
    finest = max(range(len(factors)), key=lambda f: len(factors[f]), default=None)
    codes = (
        np.zeros(len(rows.y), dtype=np.int64)
        if finest is None
        else np.unique(linear.codes[finest], return_inverse=True)[1]
    )
    counts = np.bincount(codes)
    for name in map(Name, numeric_columns(model.data)):
        if finest is None or name not in factors[finest].constant:
            columns = np.vstack([linear.x, standard_powers(rows.variables[name])]) * weights
            if finest is None:
                yield from curvature(name.text, residuals, columns, columns)
            else:  # what the groups' own effects could absorb says little
                part = project(linear.z[finest] * weights, columns, codes, len(counts))
                kept = residuals[:, np.isin(codes, part.residual_codes)]
                yield from curvature(name.text, kept, columns, part.residual)
    if request.likelihood.counts or counts.max() < 2:
        return
    if len(rows.y) >= 20:
        excess, chances = heaviness(residuals)
        sentence = (
            "Some rows lie much further from their group than normal noise allows. Check them for errors; "
            "if they belong to a few noisy groups, try noise='per-group'."
        )
        failed = chances.mean() < ALARM and excess.mean() > SMALL_DEPARTURE
        yield Check("heavy tails in the rows", float(chances.mean()), bool(failed), sentence)
    if not request.own_noise and (several := counts >= 2).sum() >= 2:
        n = counts[several]
        variances = (
            np.array([np.bincount(codes, draw**2)[several] for draw in residuals]) / n + 1e-300
        )
        if request.formula.size is None:
            variances /= (variances @ n / n.sum())[:, None]
        bartlett = (variances - 1 - np.log(variances)) @ (n / (1 + 1 / (3 * n)))
        chance = float(chdtrc(len(n) - (request.formula.size is None), bartlett).mean())
        failed = chance < ALARM and (bartlett.mean() - len(n)) / n.sum() > SMALL_DEPARTURE / 2
        remedy = (
            "Check the errors that you gave." if request.formula.size else "Use noise='per-group'."
        )
        sentence = f"Some groups are noisier than the model says, so their intervals are too narrow, and others' too wide. {remedy}"
        yield Check("unequal noise", chance, bool(failed), sentence)


def extra_variation(result: Result) -> Iterator[Check]:
    """The excess must be both certain and large enough to matter."""
    statistic, freedom, remedy = result.model.extra_variation(result.posterior.centre)
    if freedom >= 1:
        chance = float(chdtrc(freedom, statistic))
        sentence = (
            f"Rows of one group vary {statistic / freedom:.2g} times as much as counts alone would, so "
            f"the intervals are too narrow. {plain(remedy, 400)}"
        )
        yield Check(
            "extra variation", chance, chance < ALARM / 4 and statistic > 1.25 * freedom, sentence
        )

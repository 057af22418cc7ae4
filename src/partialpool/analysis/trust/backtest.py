"""Refit without the groups' later rows, and score the forecasts of them."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
import polars as pl

from partialpool.analysis.answers.predict import new_observations
from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.question.curves import numeric_columns
from partialpool.data.earlier import split
from partialpool.errors import InputError, quoted
from partialpool.inference.methods import fit_reduced
from partialpool.inference.result import Result
from partialpool.spec.options import choice, probabilities
from partialpool.spec.syntax import Name, show

COVERAGE = "coverage"
_SHORT = 0.05  # of the intervals' level, below which a shortfall doesn't matter


@dataclass(frozen=True)
class BacktestDetail:
    rows: pl.DataFrame  # group, x, y, cut; and for the later ones lower, median and upper
    x: str
    response: str
    level: float


def _verdict(
    table: pl.DataFrame, later: pl.DataFrame, x: str, level: float, plain: bool
) -> tuple[str, bool]:
    """A group's rows go wrong together, so the groups give the standard error.

    A `plain` formula has no path and no nonlinear mean.
    """
    share, groups = float(later["inside"].to_numpy().mean()), table["covered"].to_numpy()
    error = max(
        groups.std() if len(groups) > 1 else 1, math.sqrt(level * (1 - level)) / 2
    ) / math.sqrt(len(groups))
    if share > level - max(2 * error, _SHORT):
        return (
            "That is as many as they should. It says nothing of what lies beyond all the data.",
            False,
        )
    above, below = (
        len(later.filter(side))
        for side in (pl.col("y") > pl.col("upper"), pl.col("y") < pl.col("lower"))
    )
    if min(above, below) < (above + below) / 5:
        return (
            f"The forecasts ran too {'low' if above > below else 'high'}: the curves bend in {quoted(x)} as the formula does "
            "not, or not yet in the earlier rows. Don't trust such forecasts."
            + " For a late bend, try knee()."
            * plain
        ), True
    return (
        "The intervals are too narrow, on both sides."
        + " If each group wanders off its own curve, add rw()." * plain,
        True,
    )


def backtest(result: Result, factor: int, x: str, keep: float, level: float) -> Diagnosis:
    model, data, wanted = result.model, result.model.data.with_a_factor(), probabilities(level)
    if not numeric_columns(data) or model.request.formula.weights or not model.has_curves:
        raise InputError(
            "A backtest needs rows without weights(), and a numeric predictor that varies within groups."
        )
    if not (isinstance(keep, Real) and 0 < keep < 1):
        raise InputError(f"keep is a share of each group's range, such as 0.6; not {quoted(keep)}.")
    old, own = data.observed, pl.col("x")
    rows = pl.DataFrame(
        {
            "group": data.factors[factor].labels.gather(old.linear.codes[factor]),
            "x": old.variables[Name(choice("x", x, numeric_columns(data)))],
            "y": data.likelihood.scores(old.y),
        }
    ).with_columns(cut=(own.min() + keep * (own.max() - own.min())).over("group"))
    kept = (rows["x"] <= rows["cut"] + 1e-12 * rows["cut"].abs()).to_numpy()
    if kept.all():
        raise InputError(f"{quoted(x)} does not vary within the groups, so no row comes later.")
    try:
        earlier, held = split(model.data, kept)
        refit = fit_reduced(result.request, earlier)
    except InputError as error:
        raise InputError(f"The earlier rows alone can't be fitted, so keep more. {error}") from None
    forecasts = dict(
        zip(
            ("lower", "median", "upper"),
            new_observations(refit, held.linear, wanted)[2:],
            strict=True,
        )
    )
    later = rows.filter(~kept).with_columns(
        **forecasts, n=1.0 if held.repeats is None else pl.Series(held.repeats)
    )
    later = later.filter(np.ones(len(later), bool) if held.censored is None else held.censored == 0)
    if not len(later):
        raise InputError("Every later row is censored, so there is nothing to score.")
    later = later.with_columns(
        inside=pl.col("y").is_between("lower", "upper"), miss=pl.col("median") - pl.col("y")
    )
    later = later.select(pl.all().repeat_by(pl.col("n").cast(pl.UInt32)).explode())
    scores = {
        "covered": pl.mean("inside"),
        "bias": pl.mean("miss"),
        "rmse": (pl.col("miss") ** 2).mean().sqrt(),
        "width": (pl.col("upper") - pl.col("lower")).mean(),
    }
    table = later.group_by("group").agg(pl.first("cut"), n=pl.len().cast(pl.Int64), **scores)
    table = (
        data.factors[factor].labels.to_frame("group").join(table, "group", maintain_order="left")
    )
    (covered, _, rmse, _), (verdict, failed) = (
        later.select(**scores).row(0),
        _verdict(table, later, x, level, not model.request.formula.inputs),
    )
    notes = [
        f"Fitted to the first {keep:.0%} of each group's {quoted(x)}, the {100 * level:g}% intervals held {covered:.0%} of the "
        f"{len(later):,} later rows, and the forecasts were off by about {rmse:.3g}.",
        verdict,
        *refit.accuracy_notes,
    ]
    if len(old.y) < data.rows and data.sampled:
        notes.append(f"This is from a sample of {len(old.y):,} rows.")
    shown = pl.concat([rows.filter(kept), later], how="diagonal")
    return Diagnosis(
        table,
        notes,
        [COVERAGE] * failed,
        BacktestDetail(
            shown, model.data.design.axis_name(x), show(model.request.formula.response), level
        ),
    )

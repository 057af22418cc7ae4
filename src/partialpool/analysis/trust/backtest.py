"""Refit without the groups' later rows, and score the forecasts of them."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
import polars as pl

from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.question.drawing import shared_points
from partialpool.analysis.question.each_row import draw_observations, new_observations
from partialpool.analysis.question.held import numeric_columns
from partialpool.analysis.trust.faults import ALARM
from partialpool.data.reduce.earlier import split
from partialpool.data.reduced import Observed
from partialpool.errors import InputError, quoted
from partialpool.inference.methods import fit_reduced
from partialpool.inference.result import Result
from partialpool.likelihoods.outcomes import LEFT, OBSERVED, RIGHT
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.work import chunks
from partialpool.spec.options import choice, probabilities
from partialpool.spec.syntax import Name, show

COVERAGE = "coverage"
_SHORT = 0.05  # coverage may fall this far below the intervals' level without mattering
_SHIFT = 0.2  # the rows' mean rank may shift by this many SDs of one row's rank without mattering
_DRAWS = 1_000  # of each later row
_ROWS = 4_000  # that are drawn together


@dataclass(frozen=True)
class BacktestDetail:
    rows: pl.DataFrame  # group, x, y, cut; and for the later ones lower, median and upper
    x: str
    response: str
    level: float


def _rank_spans(drawn: Floats, y: Floats, censored: Floats | None) -> tuple[Floats, Floats]:
    """Between which shares of its predictive draws (n, M) each row lies.

    A count spans its own chance, and a censored row the whole tail beyond its limit.
    """
    below = (drawn < y).mean(axis=0)
    at_most = (drawn <= y).mean(axis=0)
    if censored is None:
        return below, at_most
    low = np.select([censored == RIGHT, censored == LEFT], [at_most, 0], below)
    return low, np.where(censored == RIGHT, 1, at_most)


def _replicates(refit: Result, rows: Observed) -> Floats:
    return draw_observations(refit, rows.linear, shared_points(refit, _DRAWS), refit.request.seed)


def _chances_inside(refit: Result, later: Observed, chosen: Ints, level: float) -> Floats:
    """The share of each chosen row's span of ranks that lies in the central interval (Czado, Gneiting and Held, 2009).

    On average that is the level, even for a binary row, which an interval from 0 to 1 would always hold.
    """
    lower_tail, _, upper_tail = probabilities(level)
    chances = []
    for chunk in chunks(len(chosen), _ROWS):
        rows = later.take(chosen[chunk])
        y = refit.engine.likelihood.scores(rows.y)
        low, high = _rank_spans(_replicates(refit, rows), y, rows.censored)
        overlap = high.clip(lower_tail, upper_tail) - low.clip(lower_tail, upper_tail)
        within = (lower_tail < low) & (low < upper_tail)
        chances.append(np.divide(overlap, high - low, out=1.0 * within, where=high > low))
    return np.concatenate(chances)


def _shift(refit: Result, later: Observed) -> float:
    """1 or -1 if the later rows lie clearly above or below their forecasts, and else 0.

    Their mean rank is set against those of whole replicates, in which all rows share the fit's errors.
    """
    rows = later.sample(_ROWS)
    drawn = _replicates(refit, rows)
    ranks = np.mean(
        _rank_spans(drawn, refit.engine.likelihood.scores(rows.y), rows.censored), axis=0
    )
    replicated = np.transpose(
        [
            np.searchsorted(ordered, row_draws, "left")
            + np.searchsorted(ordered, row_draws, "right")
            for ordered, row_draws in zip(np.sort(drawn.T), drawn.T, strict=True)
        ]
    ) / (2 * len(drawn))
    shift = float(ranks.mean() - 0.5)
    chance = (np.abs(replicated.mean(axis=1) - 0.5) >= abs(shift)).mean()
    if chance < ALARM and abs(shift) > _SHIFT * replicated.std():
        return math.copysign(1, shift)
    return 0.0


def _too_few_held(table: pl.DataFrame, covered: float, level: float) -> bool:
    """A group's rows go wrong together, so the groups give the standard error."""
    groups = table["covered"].to_numpy()
    spread = max(groups.std() if len(groups) > 1 else 1, math.sqrt(level * (1 - level)) / 2)
    return bool(covered < level - max(2 * spread / math.sqrt(len(groups)), _SHORT))


def _side_missed(later: pl.DataFrame) -> float:
    """1 or -1 if nearly all the rows that miss lie above their forecasts, or below; else 0."""
    missed = (later["n"] * (1 - later["chance"])).to_numpy()
    above = float(np.average(later["y"] > later["median"], weights=missed))
    if above > 0.8:
        return 1.0
    return -1.0 if above < 0.2 else 0.0


def _fault(side: float, x: str, *, suggest_term: bool) -> str:
    """`side` is 1 if the later rows lay above their forecasts, -1 if below, and 0 if both."""
    if side:
        fault = (
            f"The forecasts ran too {'low' if side > 0 else 'high'}: the curves bend in {quoted(x)} as the formula does "
            "not, or not yet in the earlier rows. Don't trust such forecasts."
        )
        remedy = " For a late bend, try knee()."
    else:
        fault = "The intervals are too narrow, on both sides."
        remedy = " If each group wanders off its own curve, add rw()."
    return fault + remedy if suggest_term else fault


def _scored(refit: Result, later: Observed, level: float) -> pl.DataFrame:
    """For each later row: its forecast, its `chance` of lying inside that, and by how much it was missed."""
    likelihood = refit.engine.likelihood
    y = refit.engine.likelihood.scores(later.y)
    mean, _, lower, median, upper = new_observations(refit, later.linear, probabilities(level))
    censored = np.zeros(len(y), bool) if later.censored is None else later.censored != OBSERVED
    chances = 1.0 * ((lower <= y) & (y <= upper))
    if len(spanning := np.flatnonzero(censored | likelihood.counts)):
        chances[spanning] = _chances_inside(refit, later, spanning, level)
    # The median of a small count says little: that of most binary rows is 0.
    forecast = np.where(likelihood.counts & np.isfinite(mean), mean, median)
    table = {
        "lower": lower,
        "median": median,
        "upper": upper,
        "chance": chances,
        "inside": chances > 0.5,
        "miss": np.where(censored, np.nan, forecast - y),
        "n": np.ones(len(y)) if later.repeats is None else later.repeats,
    }
    return pl.DataFrame(table).with_columns(pl.col("miss").fill_nan(None))


def backtest(result: Result, factor: int, x: str, keep: float, level: float) -> Diagnosis:
    engine = result.engine
    data = result.engine.data.with_a_factor()
    probabilities(level)  # refuses a bad level before the refit
    if not numeric_columns(data) or engine.request.formula.weights or engine.model.conjugate:
        raise InputError(
            "A backtest needs rows without weights(), and in the formula a numeric predictor that varies within groups."
        )
    if not (isinstance(keep, Real) and 0 < keep < 1):
        raise InputError(f"keep is a share of each group's range, such as 0.6; not {quoted(keep)}.")
    observed = data.observed
    x_column = pl.col("x")
    rows = pl.DataFrame(
        {
            "group": data.factors[factor].labels.gather(observed.linear.codes[factor]),
            "x": observed.variables[Name(choice("x", x, numeric_columns(data)))],
            "y": data.likelihood.scores(observed.y),
        }
    ).with_columns(cut=(x_column.min() + keep * (x_column.max() - x_column.min())).over("group"))
    kept = (rows["x"] <= rows["cut"] + 1e-12 * rows["cut"].abs()).to_numpy()
    if kept.all():
        raise InputError(f"{quoted(x)} does not vary within the groups, so no row comes later.")
    try:
        earlier, held_out = split(engine.data, kept)
        refit = fit_reduced(result.request, earlier).predictive
    except InputError as error:
        raise InputError(f"The earlier rows alone can't be fitted, so keep more. {error}") from None
    later = rows.filter(~kept).hstack(_scored(refit, held_out, level))
    repeated = later.select(pl.all().repeat_by(pl.col("n").cast(pl.UInt32)).explode())
    scores = {
        "covered": pl.mean("chance"),
        "bias": pl.mean("miss"),
        "rmse": (pl.col("miss") ** 2).mean().sqrt(),
        "width": (pl.col("upper") - pl.col("lower")).mean(),
    }
    table = repeated.group_by("group").agg(pl.first("cut"), n=pl.len().cast(pl.Int64), **scores)
    table = (
        data.factors[factor].labels.to_frame("group").join(table, "group", maintain_order="left")
    )
    covered, _, rmse, _ = repeated.select(**scores).row(0)
    too_few_held = _too_few_held(table, covered, level)
    side = _shift(refit, held_out) or (_side_missed(later) if too_few_held else 0)
    has_path_or_curve = bool(engine.request.formula.inputs)
    failed = bool(too_few_held or side)
    notes = [
        f"Fitted to the first {keep:.0%} of each group's {quoted(x)}, the {100 * level:g}% intervals held {covered:.0%} of the "
        f"{len(repeated):,} later rows"
        + ("." if rmse is None else f", and the forecasts were off by about {rmse:.3g}."),
        _fault(side, x, suggest_term=not has_path_or_curve)
        if failed
        else "That is as many as they should. It says nothing of what lies beyond all the data.",
        *refit.accuracy_notes,
    ]
    if len(observed.y) < data.rows and data.sampled:
        notes.append(f"This is from a sample of {len(observed.y):,} rows.")
    shown = pl.concat([rows.filter(kept), later], how="diagonal")
    detail = BacktestDetail(
        shown, data.design.axis_name(x), show(data.design.formula.response), level
    )
    return Diagnosis(table, notes, [COVERAGE] if failed else [], detail)

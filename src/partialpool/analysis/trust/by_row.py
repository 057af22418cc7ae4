"""What leaving out each row says: its log score, and where it lies among what the others predict."""

import numpy as np
import polars as pl
from scipy.special import ndtri

from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.trust.left_out_rows import LeftOutRows, left_out_rows
from partialpool.analysis.trust.loo import total
from partialpool.data.user_rows import UserRows
from partialpool.errors import counted
from partialpool.inference.result import Result
from partialpool.likelihoods.outcomes import LEFT, OBSERVED, RIGHT
from partialpool.numerics.arrays import Floats

_LEAST_CHANCE = 1e-15  # A chance nearer to 1 can't be told from it, so scores end near 8.
_FAR_OUT = 3.0
_NAMED = 6  # rows in a note


def _table(rows: UserRows, left_out: LeftOutRows, **columns: Floats) -> pl.DataFrame:
    """With a row for each of the user's. Those that the fit left out have only their numbers."""
    reliable = np.where(np.isnan(left_out.log_density), np.nan, left_out.reliable)
    placed = {name: rows.in_place(v) for name, v in (columns | {"reliable": reliable}).items()}
    table = pl.DataFrame({"row": np.arange(1, rows.length + 1), **placed}, nan_to_null=True)
    return table.with_columns(pl.col("reliable").cast(pl.Boolean))


def _named(numbers: pl.Series) -> str:
    more = " and more" if len(numbers) > _NAMED else ""
    return f"{counted(len(numbers), 'row')} ({', '.join(map(str, numbers.head(_NAMED)))}{more})"


def _unreliable_notes(result: Result, table: pl.DataFrame) -> list[str]:
    numbers = table.filter(~pl.col("reliable"))["row"]
    if numbers.is_empty():
        return []
    note = (
        f"The score is unreliable for {_named(numbers)}: the fit leans so much on such a row that "
        "only a refit without it can say what the others predict."
    )
    if result.request.method == "nuts" and not result.engine.model.obstacle:
        note += " The default method does better here than draws do."
    return [note]


def elpd_table(result: Result, rows: UserRows) -> pl.DataFrame:
    left_out = left_out_rows(result.bayesian, rows, only_density=True)
    return _table(rows, left_out, elpd=rows.weights * left_out.log_density)


def loo_by_row(result: Result, rows: UserRows) -> Diagnosis:
    table = elpd_table(result, rows)
    score, error = total(table["elpd"], rows.in_place(rows.repeats))
    notes = [
        f"The log score of each row given the others sums to {score:.1f} +/- {error:.1f}; higher is better."
    ]
    if table["elpd"].null_count() > rows.length - len(rows):
        lost = table[rows.places].filter(pl.col("elpd").is_null())["row"]
        notes.append(
            f"There is no score for {_named(lost)}: such a row alone informs a coefficient with a "
            "flat prior, or holds by definition."
        )
    notes += _unreliable_notes(result, table)
    flagged = table.filter(~pl.col("reliable"))["row"].cast(pl.String).to_list()
    return Diagnosis(table, notes, flagged)


def _quantiles(result: Result, rows: UserRows, left_out: LeftOutRows) -> Floats:
    """A count or a censored value spans a range of quantiles, and gets one at random (Dunn and Smyth, 1996)."""
    assert left_out.at_most is not None
    low = left_out.at_most
    high = left_out.at_most
    if result.engine.likelihood.counts:
        low = high - np.exp(left_out.log_density)
    if rows.censored is not None:
        low = np.where(rows.censored == OBSERVED, low, high * (rows.censored != LEFT))
        high = np.where(rows.censored == RIGHT, 1.0, high)
    if low is high:
        return high
    # The stream is apart from default_rng(seed), which may have simulated these very data.
    uniforms = np.random.default_rng([result.request.seed, 3, 1]).random(rows.length)
    return low + uniforms[rows.places] * (high - low)


def normal_scores(result: Result, rows: UserRows, left_out: LeftOutRows) -> Floats:
    scores = ndtri(_quantiles(result, rows, left_out).clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE))
    return np.where(np.isnan(left_out.log_density), np.nan, scores)


def as_response(result: Result, rows: UserRows, means: Floats | None) -> Floats:
    """From the means for each unit of size. That of a count is for its row's own trials or exposure."""
    assert means is not None
    return means * rows.size if result.engine.likelihood.counts else means


def residuals(result: Result, rows: UserRows) -> Diagnosis:
    """A plug-in fit gives them at its estimates, as lme4 does."""
    left_out = left_out_rows(result, rows, only_density=False)
    fitted = as_response(result, rows, left_out.fitted)
    residual = result.engine.likelihood.scores(rows.y) - fitted
    if rows.censored is not None:  # Such a row has only a limit.
        residual[rows.censored != OBSERVED] = np.nan
    score = normal_scores(result, rows, left_out)
    table = _table(rows, left_out, fitted=fitted, residual=residual, score=score)
    # A row that is far out is plainly so, whatever the error of its score.
    doubtful = table.filter(pl.col("score").abs() < _FAR_OUT)
    return Diagnosis(table.drop("row", "reliable"), _unreliable_notes(result, doubtful))

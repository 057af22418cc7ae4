"""Several fits to the same data, by leaving out groups or rows, and by evidence."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.trust.by_row import elpd_table
from partialpool.analysis.trust.loo import leaves_out_rows, loo_table, total
from partialpool.data.reduce.user_rows import user_rows
from partialpool.errors import InputError, counted, listing, plain, quoted
from partialpool.inference.result import Result
from partialpool.numerics.arrays import Floats
from partialpool.spec.options import choice

_COLUMNS = (
    "elpd",
    "elpd_error",
    "difference",
    "difference_error",
    "log_evidence",
    "log_bayes_factor",
)


def _factor_names(result: Result) -> list[str]:
    return [factor.name for factor in result.engine.data.factors]


def _fingerprint(result: Result, factor: str | None) -> Floats:
    """Sums of the rows, by group of `factor` if the fit has it, that differ where the data do."""
    data = result.engine.data
    names = _factor_names(result)
    if factor in names:
        codes = data.linear.codes[names.index(factor)]
    else:
        codes = np.zeros(len(data.y), dtype=np.int64)
    marks = np.zeros(len(data.y)) if data.censored is None else data.censored
    censored = data.count * marks, data.count * marks**2, data.response_sums[0] * marks
    return np.array([np.bincount(codes, v) for v in (data.count, *data.response_sums, *censored)])


def _total_trials(result: Result) -> float:
    data = result.engine.data
    return float(data.outcomes.weighted(data.size).sum())


def _same_data(a: Result, b: Result, factor: str | None) -> bool:
    if factor not in _factor_names(a) or factor not in _factor_names(b):
        factor = None
    first = _fingerprint(a, factor)
    second = _fingerprint(b, factor)
    if a.engine.likelihood.bounded and b.engine.likelihood.bounded:
        alike = math.isclose(_total_trials(a), _total_trials(b))
    else:
        alike = a.engine.likelihood.counts == b.engine.likelihood.counts
    if not alike or first.shape != second.shape:
        return False
    scale = np.abs(first).max(axis=1, keepdims=True)
    return np.allclose(first, second, rtol=0, atol=1e-9 * scale)


def _shared_factors(results: Mapping[str, Result]) -> list[str]:
    """The factors that every fit with groups has, the one with the fewest groups first."""
    grouped = [result for result in results.values() if result.engine.data.factors]
    if not grouped:
        return []
    names = [factor.name for factor in sorted(grouped[0].engine.data.factors, key=len)]
    return [name for name in names if all(name in _factor_names(result) for result in grouped)]


def _refuse_different_data(results: Mapping[str, Result], factor: str | None) -> None:
    (first_name, first), *others = results.items()
    for name, other in others:
        if not _same_data(first, other, factor):
            raise InputError(
                f"{quoted(first_name)} and {quoted(name)} were fitted to different data, so their scores can't be "
                "compared. They need the same rows, weights and censoring, and the same response, transformed alike. "
                "A family of counts or ordered levels can't be compared with one of measurements."
            )


class _Scores(NamedTuple):
    elpd: pl.DataFrame  # a column for each fit that has scores, and a row for each group or row
    repeats: Floats | None  # how many observations each row is
    predicted: str  # what is left out, in words
    notes: list[str]


def _by_group(results: Mapping[str, Result], factor: str | None) -> _Scores:
    shared = _shared_factors(results)
    factor = choice("factor", factor, shared) if factor else next(iter(shared), None)
    _refuse_different_data(results, factor)
    scores = {
        name: loo_table(result, _factor_names(result).index(factor))["elpd"]
        for name, result in results.items()
        if factor and result.engine.data.factors
    }
    notes = []
    if unscored := [name for name in results if name not in scores and scores]:
        notes.append(
            f"Without a group term there is no group to leave out, so {listing(unscored)} can't be scored or ranked. "
            f"To rank such a fit, give it (1 | {plain(factor)}) and priors={{'sd': 0}}, or compare by='row'."
        )
    return _Scores(pl.DataFrame(scores), None, f"a new group of {plain(factor)}", notes)


def _by_row(results: Mapping[str, Result], given: Any) -> _Scores:
    _refuse_different_data(results, next(iter(_shared_factors(results)), None))
    rows = {name: user_rows(r.engine.data, r.request, given) for name, r in results.items()}
    responses = {name: results[name].engine.likelihood.scores(rows[name].y) for name in results}
    first, *others = results
    for name in others:
        same_places = np.array_equal(rows[first].places, rows[name].places)
        same_length = rows[first].length == rows[name].length
        if not (
            same_places and same_length and np.allclose(responses[first], responses[name], atol=0)
        ):
            raise InputError(
                f"{quoted(first)} and {quoted(name)} have their rows in different orders, so they can't "
                "be paired. Fit both to one table, or give one as rows=data."
            )
    tables = {name: elpd_table(result, rows[name]) for name, result in results.items()}
    notes = [
        f"In {quoted(name)}, the score of {counted(count, 'row')} is unreliable; its loo(by='row') says which."
        for name, table in tables.items()
        if (count := int((~table["reliable"]).sum()))
    ]
    elpd = pl.DataFrame({name: table["elpd"] for name, table in tables.items()})
    return _Scores(elpd, rows[first].in_place(rows[first].repeats), "a left-out row", notes)


def _table(
    scores: pl.DataFrame,
    repeats: Floats | None,
    best: str | None,
    evidence: Mapping[str, float | None],
) -> pl.DataFrame:
    """One row for each fit, the best first."""
    strongest = max((value for value in evidence.values() if value is not None), default=math.nan)
    rows = []
    for name, log_evidence in evidence.items():
        elpd: tuple[float | None, float | None] = (None, None)  # and its standard error
        difference: tuple[float | None, float | None] = (None, None)
        if best and name in scores.columns:
            elpd = total(scores[name], repeats)
            if scores.width > 1:
                difference = total(scores[name] - scores[best], repeats)
        log_bayes_factor = None if log_evidence is None else log_evidence - strongest
        rows.append((name, *elpd, *difference, log_evidence, log_bayes_factor))
    schema = {"model": pl.String, **dict.fromkeys(_COLUMNS, pl.Float64)}
    table = pl.DataFrame(rows, schema=schema, orient="row")
    return table.sort("elpd", "log_evidence", descending=True, nulls_last=True)


def compare(results: Mapping[str, Result], factor: str | None, by: str, rows: Any) -> Diagnosis:
    if len(results) < 2:
        raise InputError("Give two or more fits to compare.")
    by_row = leaves_out_rows(by, factor, rows)
    elpd, repeats, predicted, notes = (
        _by_row(results, rows) if by_row else _by_group(results, factor)
    )
    scored = elpd.columns

    # Only what every fit can score is compared.
    common = elpd.drop_nulls()
    if repeats is not None:
        repeats = repeats[~np.isnan(elpd.to_numpy()).any(axis=1)]
    best = max(scored, key=lambda name: common[name].sum()) if len(common) else None
    evidence = {name: result.posterior.log_evidence for name, result in results.items()}
    table = _table(common, repeats, best, evidence)
    clearly_worse = pl.col("difference") < -2 * pl.col("difference_error")
    behind_best = table.filter(clearly_worse)["model"].to_list()

    if best and len(scored) > 1:
        close = [name for name in scored if name != best and name not in behind_best]
        among = ", of those with a score" if len(scored) < len(results) else ""
        note = f"{quoted(best)} best predicts {predicted}{among}."
        if close:
            verb = "are" if len(close) > 1 else "is"
            note += f" But {listing(close)} {verb} within two standard errors of it."
        notes.append(note)
    if None in evidence.values():
        notes.append(
            "Evidence needs the exact method and a proper prior on every parameter, coefficients included."
        )
    return Diagnosis(table, notes, behind_best)

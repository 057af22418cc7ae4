"""Several fits to the same data, by leaving out groups and by evidence."""

import math
from collections.abc import Mapping

import numpy as np
import polars as pl

from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.trust.loo import loo_table, total
from partialpool.errors import InputError, listing, plain, quoted
from partialpool.inference.result import Result
from partialpool.numerics.arrays import Floats
from partialpool.spec.options import choice


def _fingerprint(result: Result, factor: str | None) -> Floats:
    """Sums of the rows, by group of `factor` if the fit has it, that differ where the data do."""
    data = result.engine.data
    names = [f.name for f in data.factors]
    codes = (
        data.linear.codes[names.index(factor)]
        if factor in names
        else np.zeros(len(data.y), dtype=np.int64)
    )
    marks = np.zeros(len(data.y)) if data.censored is None else data.censored
    censored = data.count * marks, data.count * marks**2, data.response_sums[0] * marks
    return np.array([np.bincount(codes, v) for v in (data.count, *data.response_sums, *censored)])


def _same_data(a: Result, b: Result, factor: str | None) -> bool:
    shared_factor = (
        factor if all(factor in [f.name for f in r.engine.data.factors] for r in (a, b)) else None
    )
    first = _fingerprint(a, shared_factor)
    second = _fingerprint(b, shared_factor)
    ours = a.engine.likelihood
    theirs = b.engine.likelihood
    alike = ours.counts == theirs.counts
    if ours.bounded and theirs.bounded:
        alike = math.isclose(
            *(r.engine.data.outcomes.weighted(r.engine.data.size).sum() for r in (a, b))
        )
    scale = np.abs(first).max(axis=1, keepdims=True)
    return (
        alike
        and first.shape == second.shape
        and np.allclose(first, second, rtol=0, atol=1e-9 * scale)
    )


def compare(results: Mapping[str, Result], factor: str | None) -> Diagnosis:
    if len(results) < 2:
        raise InputError("Give two or more fits to compare.")
    grouped = [r.engine.data.factors for r in results.values() if r.engine.data.factors]
    shared = []
    if grouped:
        shared = [
            f.name
            for f in sorted(grouped[0], key=len)
            if all(f.name in [g.name for g in factors] for factors in grouped)
        ]
    factor = choice("factor", factor, shared) if factor else next(iter(shared), None)
    (first_name, first), *others = results.items()
    for name, other in others:
        if not _same_data(first, other, factor):
            raise InputError(
                f"{quoted(first_name)} and {quoted(name)} were fitted to different data, so their scores can't be "
                "compared. They need the same rows, weights and censoring, and the same response, transformed alike. "
                "A family of counts or ordered levels can't be compared with one of measurements."
            )
    scores = {
        name: loo_table(result, [f.name for f in result.engine.data.factors].index(factor))["elpd"]
        for name, result in results.items()
        if factor and result.engine.data.factors
    }
    common = pl.DataFrame(scores).drop_nulls()
    best = max(scores, key=lambda name: common[name].sum()) if len(common) else None
    evidence = {name: result.posterior.log_evidence for name, result in results.items()}
    strongest = max((value for value in evidence.values() if value is not None), default=math.nan)
    rows = []
    for name, log_evidence in evidence.items():
        elpd: tuple[float | None, float | None] = (None, None)  # and its standard error
        difference: tuple[float | None, float | None] = (None, None)
        if best and name in scores:
            elpd = total(common[name])
            if len(scores) > 1:
                difference = total(common[name] - common[best])
        log_bayes_factor = None if log_evidence is None else log_evidence - strongest
        rows.append((name, *elpd, *difference, log_evidence, log_bayes_factor))
    names = (
        "elpd",
        "elpd_error",
        "difference",
        "difference_error",
        "log_evidence",
        "log_bayes_factor",
    )
    table = pl.DataFrame(
        rows, schema={"model": pl.String, **dict.fromkeys(names, pl.Float64)}, orient="row"
    )
    table = table.sort("elpd", "log_evidence", descending=True, nulls_last=True)
    clearly_worse = pl.col("difference") < -2 * pl.col("difference_error")
    behind_best = table.filter(clearly_worse)["model"].to_list()
    notes = []
    if unscored := [name for name in results if name not in scores and scores]:
        notes.append(
            f"Without a group term there is no group to leave out, so {listing(unscored)} can't be scored or ranked. "
            f"To rank such a fit, give it (1 | {plain(factor)}) and priors={{'sd': 0}}."
        )
    if best and len(scores) > 1:
        close = [name for name in scores if name != best and name not in behind_best]
        among = ", of those with a score" if unscored else ""
        note = f"{quoted(best)} best predicts a new group of {plain(factor)}{among}."
        if close:
            verb = "are" if len(close) > 1 else "is"
            note += f" But {listing(close)} {verb} within two standard errors of it."
        notes.append(note)
    if None in evidence.values():
        notes.append(
            "Evidence needs the exact method and a proper prior on every parameter, coefficients included."
        )
    return Diagnosis(table, notes, behind_best)

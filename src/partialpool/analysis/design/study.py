"""Error, coverage and width of each kind of pooling, and each coefficient's power, by simulation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from partialpool.analysis.design.simulate import Simulator
from partialpool.analysis.findings import Diagnosis
from partialpool.data.labels import encode
from partialpool.data.read.names import match_columns
from partialpool.errors import InputError, plain, quoted
from partialpool.inference.methods import fit_reduced
from partialpool.inference.result import Result
from partialpool.inference.tables import SUMMARY, population_summary, term_summaries
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Floats
from partialpool.numerics.work import in_processes
from partialpool.spec.options import Tolerance, probabilities

METHODS = ("no pooling", "complete pooling", "empirical Bayes", "full Bayes")
_NO_POOLING, _COMPLETE_POOLING, _EMPIRICAL_BAYES, _FULL_BAYES = range(len(METHODS))
_MEASURES = ("rmse", "coverage", "width")
# Errors to aim at and to settle for: below a study's own, and sparing sparse data a sampler's minutes.
_TOLERANCE = 0.05
_LIMIT = 0.15


@dataclass(frozen=True)
class _Plan:
    simulator: Simulator
    wanted: tuple[float, ...]
    members: list[Floats]  # for each term (cells, J): which groups each row of the table averages
    collapse: float
    coefficients: dict[str, float]  # their true values


class _Replicate(NamedTuple):
    """What one data set gave. NaN where a method could not be fitted."""

    groups: Floats  # (methods, 3, cells): mean squared error, coverage and width
    coefficients: Floats  # (4, coefficients): the same, and whether the interval left out zero
    collapsed: float = np.nan  # whether a plug-in SD did
    refusal: str = ""


def _scores(summary: Floats, truth: Floats) -> list[Floats]:
    """The squared error, whether the interval holds the truth, and its width."""
    mean, _, lower, median, upper = summary[:5]
    return [
        (np.where(np.isfinite(mean), mean, median) - truth) ** 2,
        1.0 * ((lower <= truth) & (truth <= upper)),
        upper - lower,
    ]


def _coefficient_scores(plan: _Plan, result: Result) -> Floats:
    names = [parameter.name for parameter in result.engine.parameters]
    places = [names.index(name) for name in plan.coefficients]
    summary = population_summary(result.posterior, plan.wanted)[:, places]
    _, _, lower, _, upper = summary
    truth = np.array(list(plan.coefficients.values()))
    return np.array([*_scores(summary, truth), (lower > 0) | (upper < 0)])


def _replicate(plan: _Plan, number: int) -> _Replicate:
    request = plan.simulator.request
    if not request.tolerance.stated:
        request = replace(
            request, tolerance=Tolerance(_TOLERANCE, _LIMIT, max(_LIMIT, request.tolerance.limit))
        )
    y, truths = plan.simulator.draw(np.random.default_rng([request.seed, number]))
    data = plan.simulator.reduced(y)
    collapsed = np.nan
    refusal = ""
    measures = np.full((len(METHODS), len(_MEASURES), sum(map(len, plan.members))), np.nan)
    try:
        result = fit_reduced(request, data)
    except InputError as error:
        unknown = np.full((len(_MEASURES) + 1, len(plan.coefficients)), np.nan)
        return _Replicate(measures, unknown, refusal=str(error))
    coefficients = _coefficient_scores(plan, result)
    if not plan.members:
        return _Replicate(measures, coefficients)
    posteriors = {
        _NO_POOLING: result.unpooled,
        _COMPLETE_POOLING: [result.complete],
        _FULL_BAYES: [result.posterior],
    }
    try:
        plugin = fit_reduced(replace(request, method="ml"), data)
        posteriors[_EMPIRICAL_BAYES] = [plugin.posterior]
        scales = [
            p.free
            and p.group in ("sd", None)
            and p.name not in (own.name for own in data.likelihood.own)
            for p in plugin.engine.reported
        ]
        collapsed = float(
            (plugin.engine.report(plugin.posterior.centre)[scales] <= plan.collapse).any()
        )
    except InputError as error:
        refusal = str(error)
    for method, fits in posteriors.items():
        summaries = [s for posterior in fits for s in term_summaries(posterior, plan.wanted)]
        rows = []
        for summary, truth, members in zip(summaries, truths, plan.members, strict=True):
            by_group = _scores(summary, truth)
            determined = members * np.isfinite(summary[SUMMARY.index("median")])
            with np.errstate(invalid="ignore"):
                rows.append(np.nan_to_num(by_group) @ determined.T / determined.sum(axis=1))
        measures[method] = np.hstack(rows)
    return _Replicate(measures, coefficients, collapsed, refusal)


def _cells(
    simulator: Simulator, term: GroupValue, by: str | None
) -> tuple[list[str | None], Floats]:
    """The levels of `by`, and which groups each has. If `by` varies within groups, there is one cell."""
    codes = simulator.linear.codes[term.factor]
    if by is not None:
        (column,) = match_columns([by], simulator.design.columns)
        levels, row_level = encode(simulator.design[column].fill_null(strategy="zero"))
        group_level = np.zeros(codes.max() + 1, dtype=np.int64)
        group_level[codes] = row_level
        if (group_level[codes] == row_level).all():
            return levels.to_list(), (group_level == np.arange(len(levels))[:, None]).astype(float)
    return [None], np.ones((1, codes.max() + 1))


def _averages(replicates: Sequence[Floats]) -> Floats:
    """(..., 2 * measures, cells), from each replicate's (..., measures, cells): each mean, then its error."""
    values = np.ma.masked_invalid(replicates)
    means = values.mean(axis=0).filled(np.nan)
    errors = (values.std(axis=0, ddof=1) / np.ma.sqrt(values.count(axis=0))).filled(np.nan)
    # The first measure goes from a mean square to its root, and its error by the delta method.
    means[..., 0, :] = np.sqrt(means[..., 0, :])
    errors[..., 0, :] /= 2 * means[..., 0, :] + 1e-300
    *methods, measures, cells = means.shape
    return np.stack([means, errors], axis=-2).reshape(*methods, 2 * measures, cells)


def study(
    simulator: Simulator, replicates: int, by: str | None, level: float, collapse: float
) -> Diagnosis:
    engine = simulator.engine
    truth = {
        p.name: p.known for p in engine.parameters if p.group == "coef" and p.known is not None
    }
    if not engine.group_values and (by is not None or not truth):
        raise InputError("This study needs groups. Add a term such as (1 | group) to the formula.")
    if simulator.rows.count.max() > 1 and not (simulator.rows.count % 1).any():
        raise InputError(
            "A simulated row is one observation, whatever its weight. Repeat each row of the design "
            "that many times, and leave out weights()."
        )
    cells = [_cells(simulator, term, by) for term in engine.group_values]
    levels = [term_levels for term_levels, _ in cells]
    if by is not None and all(term_levels == [None] for term_levels in levels):
        raise InputError(f"{quoted(by)} varies within groups, so the groups can't be sorted by it.")
    members = [term_members for _, term_members in cells]
    plan = _Plan(simulator, probabilities(level), members, collapse, truth)
    groups, coefficients, collapses, refusals = zip(
        *in_processes(partial(_replicate, plan), range(replicates)), strict=True
    )
    if np.isnan(groups).all() and np.isnan(coefficients).all():
        raise InputError(refusals[0])
    of_groups = _averages(groups)
    keys = [
        (engine.data.factors[t.factor].name, t.name, cell)
        for t, term_levels in zip(engine.group_values, levels, strict=True)
        for cell in term_levels
    ]
    fitted = np.array([c for c in collapses if not np.isnan(c)])
    rate = fitted.mean() if len(fitted) else np.nan
    collapse_row = [rate, np.sqrt(rate * (1 - rate) / max(len(fitted), 1))]
    blank = [None, None]
    rows = [
        (
            *key,
            method,
            *of_groups[m, :, c],
            *(collapse_row if m == _EMPIRICAL_BAYES else blank),
            *blank,
        )
        for c, key in enumerate(keys)
        for m, method in enumerate(METHODS)
    ]
    rows += [
        ("population", name, None, METHODS[_FULL_BAYES], *scores, *blank, power, power_error)
        for name, (*scores, power, power_error) in zip(
            truth, _averages(coefficients).T, strict=True
        )
    ]
    numbers = [name + end for name in (*_MEASURES, "collapsed", "power") for end in ("", "_error")]
    label = by if by and by not in ("factor", "term", "method", *numbers) else "by"
    schema = dict.fromkeys(("factor", "term", label, "method"), pl.String) | dict.fromkeys(
        numbers, pl.Float64
    )
    table = (
        pl.DataFrame(rows, schema=schema, orient="row").fill_nan(None).drop([] if by else [label])
    )
    notes = [
        f"From {replicates:,} simulated data sets, with {100 * level:g}% intervals. Each _error is a Monte Carlo standard error."
    ]
    if len(fitted):
        notes.append(
            f"Empirical Bayes collapsed to an SD of {f'{collapse:g} or less' if collapse else 'zero'} in {rate:.1%} of them."
        )
    if truth:
        notes.append("A coefficient's power is how often its interval left out zero.")
    if refused := [text for text in refusals if text]:
        notes.append(
            f"In {len(refused):,} of them a method could not be fitted, and is not counted: {plain(refused[0], 300)}"
        )
    return Diagnosis(table, notes, detail=level)

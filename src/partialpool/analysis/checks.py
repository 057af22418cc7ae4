"""Posterior predictive checks that end in sentences.

Under the model, the standardised residuals of one posterior draw are independent standard
normals. Each check averages a statistic's tail chance over draws.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import chdtrc, ndtr

from partialpool.analysis.asking import all_draws, shared_points
from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.loo import (
    effect_scores,
    loo_cost,
    loo_table,
    outlier_note,
    threshold,
)
from partialpool.arrays import Floats
from partialpool.data.reduced import Observed
from partialpool.errors import plain, quoted
from partialpool.inference.result import Result
from partialpool.models.base import Ask, Term
from partialpool.models.projection import project
from partialpool.spec.syntax import Name, columns_of
from partialpool.work import CHUNK, chunks

ALARM = 0.01
_DRAWS, _ROWS = 40, 20_000
_SMALL_DEPARTURE = 0.02  # with many rows anything is significant; below this it doesn't matter


@dataclass(frozen=True)
class Check:
    name: str
    p_value: float
    failed: bool
    sentence: str  # what a failure means, and the remedy


@dataclass(frozen=True)
class CheckDetail:
    rows: Observed
    fitted: Floats
    residuals: Floats  # standardised, and averaged over draws
    scores: dict[str, Floats]  # of the groups, by term|factor


def _heaviness(values: Floats) -> tuple[Floats, Floats]:
    """Geary's ratio of RMS to mean size along the last axis, less its normal value; and its tail."""
    excess = np.sqrt((values**2).mean(axis=-1) * 2 / np.pi) / (
        np.abs(values).mean(axis=-1) + 1e-300
    )
    return excess - 1, ndtr(-np.log(excess + 1e-300) * math.sqrt(values.shape[-1]) / 0.2125)


def _bend(x: Floats, weights: Floats, rest: Floats) -> Floats | None:
    """The unit vector along x squared that the columns `rest` (p, n) leave over."""
    square = (x - x.mean()) ** 2 * weights
    left = square - np.linalg.lstsq(rest.T, square)[0] @ rest
    return (
        left / np.linalg.norm(left)
        if np.linalg.norm(left) > 1e-6 * np.linalg.norm(square)
        else None
    )


def _curvature(name: str, along: Floats, count: int) -> Check:
    """`along` holds standard normals, if the curve is right."""
    chance = float(chdtrc(1, along**2).mean())
    failed = chance < ALARM and np.abs(along).mean() > 2 * _SMALL_DEPARTURE * math.sqrt(count)
    sentence = (
        f"The data curve in {quoted(name)} in a way that the formula misses, so predictions are off, above all "
        f"beyond the data. Add a term such as I({plain(name)}^2), or fit only a range that is straight."
    )
    return Check(f"curvature in {plain(name)}", chance, bool(failed), sentence)


def _numeric(result: Result) -> list[Name]:
    design = result.model.data.design
    numeric = (v for v in design.formula.variables if v not in design.coding.categorical)
    return [Name(name) for name in dict.fromkeys(name for v in numeric for name in columns_of(v))]


def _residuals(result: Result, rows: Observed) -> tuple[Floats, Floats, Floats]:
    """Fitted values and standardised residuals (draws, rows), and each row's weight in the fit."""
    observes, size = result.model.request.observes, rows.linear.size
    asks = [
        Ask(rows.linear, "response"),
        *[Ask(rows.linear, "sigma")] * (observes == "measurements"),
    ]
    mean, *sigma = all_draws(result, shared_points(result, _DRAWS), asks)
    if sigma:
        precision = np.sqrt(size) / sigma[0]
        return mean, (rows.y - mean) * precision, precision.mean(axis=0)
    spread = np.sqrt(size * mean * (1 - mean * (observes == "successes")))
    return mean, (rows.y - size * mean) / np.maximum(spread, 1e-150), spread.mean(axis=0)


def _row_checks(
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
    for name in _numeric(result):
        if finest is None or name not in factors[finest].constant:
            x = rows.variables[name]
            columns = np.vstack([linear.x, (x - x.mean()) ** 2]) * weights
            if finest is not None:  # what the groups' own effects could absorb says little
                z = linear.z[finest] * weights
                part = project(z, columns, codes, len(counts))
                kept, columns = np.isin(codes, part.residual_codes), part.residual
            else:
                kept = np.ones(len(x), dtype=bool)
            lengths = np.linalg.norm(columns, axis=1)
            rest = columns[:-1] / np.maximum(
                lengths[:-1, None],
                1e-7 * np.linalg.norm(linear.x * weights, axis=1)[:, None] + 1e-300,
            )
            left = columns[-1] - np.linalg.lstsq(rest.T, columns[-1], rcond=1e-6)[0] @ rest
            if np.linalg.norm(left) > 1e-6 * np.linalg.norm((x - x.mean()) ** 2 * weights):
                yield _curvature(
                    name.text, residuals[:, kept] @ left / np.linalg.norm(left), len(left)
                )
    if request.observes != "measurements" or counts.max() < 2:
        return
    if len(rows.y) >= 20:
        excess, chances = _heaviness(residuals)
        sentence = (
            "Some rows lie much further from their group than normal noise allows. Check them for errors; "
            "if they belong to a few noisy groups, try noise='per-group'."
        )
        failed = chances.mean() < ALARM and excess.mean() > _SMALL_DEPARTURE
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
        failed = chance < ALARM and (bartlett.mean() - len(n)) / n.sum() > _SMALL_DEPARTURE / 2
        remedy = (
            "Check the errors that you gave." if request.formula.size else "Use noise='per-group'."
        )
        sentence = f"Some groups are noisier than the model says, so their intervals are too narrow, and others' too wide. {remedy}"
        yield Check("unequal noise", chance, bool(failed), sentence)


def _scores(result: Result, term: Term) -> tuple[Floats, Floats]:
    """Each group's standard score, averaged over the posterior, and its two-sided chance."""
    model, posterior = result.model, result.posterior
    groups = np.arange(model.groups(term))
    if posterior.accuracy.draws:
        points = shared_points(result, 400)
        own, new = all_draws(
            result,
            points,
            [model.ask_effect(term, groups), model.ask_effect(term, groups, new=True)],
        )
        standard = (own - new.mean(axis=0)) / (
            np.sqrt(((new - new.mean(axis=0)) ** 2).mean(axis=1, keepdims=True)) + 1e-300
        )
        scores = standard.mean(axis=0) / np.sqrt(np.maximum(1 - standard.var(axis=0), 0.1))
        return scores, 2 * ndtr(-np.abs(scores))
    nodes = posterior.table_nodes
    theta, weights = (
        posterior.theta(nodes.points[nodes.spaced(min(len(nodes), 16))]),
        1 / min(len(nodes), 16),
    )
    size = len(groups) if model.costly_asks else 2 * CHUNK / (len(theta) * model.ask_size)
    each = [effect_scores(model, theta, term, groups[part]) for part in chunks(len(groups), size)]
    below = np.concatenate([weights * ndtr(part).sum(axis=0) for part in each])
    return np.concatenate([part.mean(axis=0) for part in each]), 2 * np.minimum(below, 1 - below)


def _group_checks(
    result: Result, f: int, seconds: float, shown: dict[str, Floats]
) -> Iterator[Check]:
    model, factor = result.model, result.model.data.factors[f]
    terms = [t for t in model.terms if t.factor == f and t.quantity != "sigma"]
    if (
        len(factor) < 3
        or not terms
        or model.pinned
        or (model.request.effects_df and model.obstacle)
    ):
        return
    scores, each = zip(*(_scores(result, term) for term in terms), strict=True)
    shown |= {
        f"{term.name}|{factor.name}": values for term, values in zip(terms, scores, strict=True)
    }
    chances = len(terms) * np.min(each, axis=0)
    # Among few groups a wild one hides by widening the SD, so there it must be left out.
    if (
        len(factor) <= 30
        and not result.posterior.accuracy.draws
        and 30 * loo_cost(result, f) < seconds
    ):
        chances = loo_table(result, f)["p_value"].fill_null(1).to_numpy()
    wild = np.flatnonzero(chances < threshold(len(factor)))
    labels = factor.labels.gather(wild[np.argsort(chances[wild])]).to_list()
    family_wise = float(min(1, (len(factor) - 1) * chances.min()))
    yield Check(
        f"exchangeable groups of {plain(factor.name)}",
        family_wise,
        bool(labels),
        outlier_note(factor.name, labels),
    )
    if len(factor) >= 15 and not model.request.effects_df:
        excess, tails = _heaviness(np.array(scores))
        sentence = (
            f"The groups of {quoted(factor.name)} have heavier tails than the population assumed, so those that really "
            f"differ are pulled too far in. Try effects='student_t(4)'{model.heavier_family}."
        )
        chance = float(min(1, len(terms) * tails.min()))
        yield Check(
            f"heavy tails among {plain(factor.name)}",
            chance,
            chance < ALARM and excess.max() > _SMALL_DEPARTURE,
            sentence,
        )
    for name in (name for name in _numeric(result) if name in factor.constant):
        x = model.data.variables[name][factor.example]
        own = model.ask(terms[0]).linear.x
        bend = _bend(
            x, np.ones(len(x)), own / (np.linalg.norm(own, axis=1, keepdims=True) + 1e-300)
        )
        if bend is not None and not any(
            name in model.data.factors[outer].constant for outer in factor.enclosing
        ):
            yield _curvature(name.text, np.array([scores[0] @ bend]), len(x))


def _extra_variation(result: Result) -> Iterator[Check]:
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


def run_checks(result: Result, seconds: float) -> tuple[list[Check], CheckDetail | None]:
    """Those that fit within so many rough seconds."""
    model, checks, detail = result.model, list(_extra_variation(result)), None
    scores: dict[str, Floats] = {}
    if (_DRAWS + 16 * len(model.terms)) * model.cost < seconds:
        for f in range(len(model.data.factors)):
            checks += _group_checks(result, f, seconds, scores)
        rows = model.data.observed.sample(_ROWS, model.data.factors)
        fitted, residuals, weights = _residuals(result, rows)
        checks += _row_checks(result, rows, residuals, weights)
        detail = CheckDetail(rows, fitted.mean(axis=0), residuals.mean(axis=0), scores)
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

"""Which family suits the rows. Each one that could hold them gets a rough fit to a sample."""

import math
from collections.abc import Sequence
from dataclasses import replace

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.analysis.trust.faults import Check
from partialpool.analysis.trust.noise import noise_parameter
from partialpool.data.design import INTERCEPT
from partialpool.data.labels import finest, rank_integers
from partialpool.data.reduced import Linear, Observed, Reduced
from partialpool.errors import InputError, quoted
from partialpool.likelihoods import CONJUGATE, FAMILIES
from partialpool.likelihoods.base import Likelihood
from partialpool.numerics.arrays import Floats
from partialpool.request import Request
from partialpool.spec.priors import Priors
from partialpool.spec.syntax import Name, show
from partialpool.terms.coefficients.own import Estimates, OwnParameters
from partialpool.terms.priors.level import Level
from partialpool.terms.priors.rough_fit import RoughModel

FAMILY = "family"
_ROWS = 3_000
_SMALL = 20  # a median up to which whole numbers look like counts
_FEW_VALUES = 7  # with no more distinct values, no family of measurements is in the running
_SOME_VALUES = 11  # with no more, the values may be ordered levels
_PRICE = 3.0  # of a parameter, in log likelihood
_LEAD = 2.0  # in log likelihood, that a family needs over a simpler one


def _holds(likelihood: Likelihood, y: Floats, size: Floats) -> bool:
    frame = nw.from_native(pl.DataFrame({"y": y, "size": size}))
    rules = likelihood.support(nw.col("y"), nw.col("size"))
    return not likelihood.objection(y, size) and not any(len(frame.filter(r.wrong)) for r in rules)


@np.errstate(all="ignore")
def _score(data: Reduced, rows: Observed, likelihood: Likelihood, y: Floats) -> float:
    """The log evidence of a rough fit in this family, less a price for each of its own parameters."""
    ones = np.ones(len(y))
    codes = finest(rows.linear.codes)
    codes = None if codes is None else rank_integers(codes)[1]
    x = rows.linear.with_penalised(len(data.design.penalised))
    x = np.vstack([ones, x - x.mean(axis=1, keepdims=True)])
    # The columns give way to an orthogonal basis of their span, with a mean square of 1.
    _, singular_values, x = np.linalg.svd(
        x / (np.linalg.norm(x, axis=1, keepdims=True) + 1e-300), full_matrices=False
    )
    x = x[singular_values > 1e-6] * len(y) ** 0.5
    linear = Linear(x, (), () if codes is None else (codes,))
    data = replace(
        data, likelihood=likelihood, merging=None, linear=linear, y=y, censored=rows.censored
    )
    data = replace(data, size=rows.linear.size * ones, offset=rows.linear.offset * ones, count=ones)
    try:
        level = Level.of(data)
    except InputError:
        return -math.inf
    guess = likelihood.guess(y, ones, level.value, level.unit)
    space = OwnParameters.of(data, Priors(), Estimates(guess, guess, level=level.value)).space
    start = x @ (level.value - data.offset) / len(y)
    prior_rows = np.eye(len(x)) / (25 * level.unit)
    model = RoughModel(data.outcomes, x, data.offset, codes, prior_rows, start, level.unit)
    rough = model.fit(space)
    score = rough.evidence + data.outcomes.constants.sum() - _PRICE * len(space.axes)
    return float(np.nan_to_num(score, nan=-np.inf))


def _scores(request: Request, data: Reduced, rows: Observed, values: Floats) -> dict[str, float]:
    """By family, for those that could hold the rows. `values` are the distinct responses, if they are few and evenly spaced."""
    y = rows.y
    size = rows.linear.size + 0 * rows.y
    formula = request.formula
    scores = {}
    for name, likelihood in FAMILIES.items():
        likelihood = replace(likelihood, sized=formula.size is not None)
        response = y
        if name == CONJUGATE.get(request.family, request.family):
            likelihood = data.likelihood
        if likelihood.ordered:
            likelihood = likelihood.with_levels(tuple(map(str, values)))
        if likelihood.ordered or (likelihood.bounded and len(values) == 2 and not formula.size):
            response = np.searchsorted(values, y).astype(float)
        suited = formula.size_kind in (None, *likelihood.size_terms) and name not in CONJUGATE
        suited &= not formula.offset or likelihood.link == data.likelihood.link
        if likelihood.ordered:
            suited &= len(values) > 2
        else:
            suited &= likelihood.counts or not data.likelihood.counts
        suited &= likelihood.counts or not 0 < len(values) <= _FEW_VALUES
        if likelihood.counts and not data.likelihood.counts:  # lives in whole days are no counts
            suited &= rows.censored is None and bool(
                len(values) > 0 or y.min() == 0 or np.median(y) <= _SMALL
            )
        suited &= set(formula.own) <= {p.name for p in likelihood.own}
        if suited and _holds(likelihood, response, size):
            step = np.diff(values).min() if len(values) and not likelihood.counts else 1
            scores[name] = _score(data, rows, likelihood, response) + len(y) * math.log(step)
    return scores


def _few_values(y: Floats) -> Floats:
    """The distinct values, if they are few and lie on a grid; else none."""
    values = np.unique(y)
    if not 2 <= len(values) <= min(_SOME_VALUES, len(y) / 6):
        return y[:0]
    steps = np.diff(values) / np.diff(values).min()
    on_grid = np.allclose(steps, steps.round()) and steps.sum() <= 2 * _SOME_VALUES
    return values if on_grid else y[:0]


def advice(
    request: Request, data: Reduced, misfit: bool | None, thorough: bool, noisy: Sequence[str]
) -> list[Check]:
    """`misfit` says whether a check of the rows failed; None, that they were too costly to run.

    Otherwise families are compared only where the rough fit has the model's own terms: for skewed
    measurements, or if the look is to be `thorough`. The noise differs with the `noisy` predictors.
    """
    likelihood = data.likelihood
    response = request.formula.response
    single = likelihood.bounded and not data.singles and data.merging
    if not isinstance(response, Name) or likelihood.ordered or single or request.formula.inputs:
        return []
    if noisy and likelihood.scale:  # the rough fits have one noise, so they would blame the family
        return []
    rows = (data.singles or data.observed).sample(_ROWS)
    name = quoted(show(response))
    y = rows.y
    plain_response = not request.formula.size and rows.censored is None
    values = _few_values(y) if plain_response and len(y) >= 30 else y[:0]
    skewed = y.min() >= 0 and np.mean(y) - np.median(y) > 0.15 * np.abs(y - np.median(y)).mean()
    # The rough fits have one random intercept at most, normal effects and one noise.
    same_terms = [c.name for f in data.factors for c in f.effects.columns] in ([], [INTERCEPT])
    same_terms &= not (request.formula.own or request.own_noise or request.effects_df)
    doubtful = len(values) or (skewed and not likelihood.scale and (same_terms or misfit is None))
    if not (
        misfit or (doubtful and not likelihood.counts) or (thorough and same_terms and len(y) >= 30)
    ):
        return []
    scores = _scores(request, data, rows, values)
    current = CONJUGATE.get(request.family, request.family)
    best = next(iter(scores), current)
    for other, score in scores.items():
        if score > scores[best] + _LEAD:
            best = other
    if (
        plain_response
        and skewed
        and not likelihood.counts
        and (y == 0).mean() > 0.05
        and (y % 1).any()
        and not len(values)
    ):
        sentence = (
            f"{name} is often zero and otherwise positive and skewed, which this family can't describe, so the intervals are off. "
            "Fit the chance of a value above zero with family='binomial', and those values with family='lognormal' or 'gamma'."
        )
        return [Check(FAMILY, math.nan, True, sentence)]
    if best == current or scores[best] < scores.get(current, -math.inf) + max(4, 0.01 * len(y)):
        return []
    # Wild rows may be errors, or belong to a few noisy groups: their own checks say so.
    if any(parameter.levels_off for parameter in FAMILIES[best].own):
        return []
    sentence = (
        f"{name} seems to be {FAMILIES[best].suits}. Use family='{best}', which fits these rows "
        f"clearly better than {quoted(request.family)}."
    )
    if noisy and (parameter := noise_parameter(FAMILIES[best])):
        terms = " + ".join(noisy)
        sentence += (
            f" The noise differs with {terms}, so add '; {parameter} ~ {terms}' to the formula too."
        )
    return [Check(FAMILY, math.nan, True, sentence)]

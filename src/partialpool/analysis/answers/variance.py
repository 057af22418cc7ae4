"""How the variance on the link's scale is shared: intraclass correlations and R^2.

The definitions are those of Nakagawa, Johnson and Schielzeth (2017). A term with slopes or a path has
its mean variance over the fitted rows (Johnson, 2014).
"""

import math
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.special import polygamma

from partialpool.analysis.question.drawing import (
    all_draws,
    summarise_draws,
    summary_columns,
)
from partialpool.analysis.question.population import Population, column_moments, summary_points
from partialpool.analysis.question.spread import term_variances
from partialpool.data.labels import distinct
from partialpool.data.reduced import Linear
from partialpool.engines.base import Engine
from partialpool.errors import InputError
from partialpool.inference.result import Result
from partialpool.inference.tables import SUMMARY
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats, sum_by, triangular_root
from partialpool.spec.options import probabilities
from partialpool.terms.base import Term

_ROWS = 400  # over which a variance is averaged, where it differs from row to row in no simple way
_LARGEST = 1e300  # stands for an infinite variance


def _kinds_of_rows(engine: Engine, most: float = _ROWS) -> tuple[Linear, Floats]:
    """Rows whose variances may differ, with weights that add up to 1; or a random few, if they are over `most`."""
    data = engine.data
    observed = data.observed
    rows = observed.linear
    weights = data.count if observed.weights is None else observed.weights
    keys = [rows.size + np.zeros(len(rows))]
    keys += [column for extra in (rows.own, rows.inputs) if extra is not None for column in extra]
    examples, kinds = distinct([*keys, *(rows.codes if engine.request.own_noise else ())])
    shares = sum_by(kinds, weights) / weights.sum()
    if len(examples) <= most:
        return rows.take(examples), shares
    marks = (np.arange(_ROWS) + np.random.default_rng(0).uniform(0, 0.999, _ROWS)) / _ROWS
    return rows.take(examples[np.searchsorted(shares.cumsum(), marks)]), np.full(_ROWS, 1 / _ROWS)


def _of_term(engine: Engine, term: Term, theta: Floats) -> Floats:
    """(K,): its mean variance over the rows."""
    data = engine.data
    if engine.model.conjugate:
        # The variance of the log of a gamma is the trigamma of its shape, and a beta's logit has two.
        shapes = ["alpha", "beta"] if engine.likelihood.bounded else ["alpha"]
        return np.asarray(sum(polygamma(1, engine.value_of(name, theta)) for name in shapes))
    df = engine.request.effects_df
    inflation = 1.0 if not df else df / (df - 2) if df > 2 else np.inf
    if term in engine.model.terms.groups:
        # A few rows with the same sums of squares and products as all give that mean exactly.
        assert term.factor is not None
        z = triangular_root(data.linear.z[term.factor] * np.sqrt(data.row_weights)).T
        rows = data.linear.take(np.zeros(len(z), np.int64)).in_new_groups()
        rows = replace(rows, z=(z,) * len(rows.z))
        return np.asarray(inflation * term_variances(engine, term, theta, rows).sum(axis=1))
    rows, shares = _kinds_of_rows(engine)
    return np.asarray(term_variances(engine, term, theta, rows.in_new_groups()) @ shares)


def _of_coefficients(population: Population) -> Floats:
    """(K,): the sample variance of the rows' sums of coefficients, with the smooths."""
    data = population.engine.data
    root = column_moments(data)[1]
    squares = np.square(population.coefficients @ root.T).sum(axis=1)
    return np.asarray(squares * data.weight / max(data.weight - 1, 1))


def _of_noise(result: Result, points: Floats) -> Floats:
    """(K,): on the link's scale, for a row with the mean size and the mean response."""
    engine = result.engine
    data = engine.data
    likelihood = data.likelihood
    rows, shares = _kinds_of_rows(engine, _ROWS if likelihood.own else math.inf)
    size = np.asarray(rows.size)
    mean = data.response_sums[0].sum() / data.weight
    if likelihood.counts:  # A merged row has the sizes of all that it stands for.
        size = np.array([(data.size * (1 if data.merging else data.count)).sum() / data.weight])
        mean /= size[0]
    eta = likelihood.link.working(np.array([[mean]]))
    if engine.request.own_noise:
        own = all_draws(result, points, [Ask(rows, "sigma")])
    else:
        own = engine.own_at(result.posterior.theta(points), rows)
    variances = likelihood.link_variance(size, np.nan_to_num(eta), *own)
    return np.asarray((variances * shares).sum(axis=-1) + np.zeros(len(points)))


def variance_shares(result: Result, level: float) -> pl.DataFrame:
    engine = result.engine
    wanted = probabilities(level)
    if engine.request.formula.curve:
        raise InputError(
            "variance() is for a linear mean. Under knee() or a nonlinear one, the effects' variances don't add up."
        )
    estimate = result.posterior.plugin
    points = result.posterior.integral.nodes.points if estimate else summary_points(result, _ROWS)
    population = Population.of(result, points)
    terms = engine.model.terms
    names = [
        *(factor.name for factor in (engine.data.factors[term.factor] for term in terms.groups)),
        *(process.label for process in engine.request.formula.processes),
        "noise",
    ]
    by_term = [
        _of_term(engine, term, population.theta) for term in (*terms.groups, *terms.processes)
    ]
    random = np.minimum([*by_term, _of_noise(result, points)], _LARGEST)
    fixed = _of_coefficients(population)
    total = fixed + random.sum(axis=0)
    draws = np.vstack([random / random.sum(axis=0), fixed / total, 1 - random[-1] / total])
    summary = summarise_draws(draws.T, wanted)
    if estimate:
        summary[[SUMMARY.index(name) for name in ("sd", "lower", "upper")]] = np.nan
    quantities = [*(f"share({name})" for name in names), "r2(fixed)", "r2(all)"]
    return pl.DataFrame({"quantity": quantities, **summary_columns(summary)}, nan_to_null=True)

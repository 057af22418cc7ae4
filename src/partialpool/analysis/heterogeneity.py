"""How much the studies of a meta-analysis differ, beyond their known errors."""

import numpy as np
import polars as pl

from partialpool.analysis.asking import main_term, summary_columns
from partialpool.analysis.overview import population_and_new
from partialpool.data.design import INTERCEPT
from partialpool.errors import InputError
from partialpool.inference.result import Result
from partialpool.inference.tables import SUMMARY
from partialpool.model.base import Model
from partialpool.numerics.arrays import Floats
from partialpool.spec.options import probabilities


def is_meta_analysis(model: Model) -> bool:
    """Estimates with known errors, whose groups differ in level alone."""
    known = model.request.formula.size_kind in ("se", "var") and not model.likelihood.scale
    plain = model.data.linear.inputs is None and all(term.name == INTERCEPT for term in model.terms)
    return known and plain and bool(model.terms)


def between_variance(model: Model, theta: Floats) -> Floats:
    """(K,): tau squared, over all the factors."""
    names, df = (
        (f"sd({INTERCEPT}|{factor.name})" for factor in model.data.factors),
        model.request.effects_df,
    )
    return np.asarray(
        sum(model.value_of(name, theta) ** 2 for name in names)
        * (df / (df - 2) if df and df > 2 else 1)
    )


def _typical_variance(model: Model) -> float:
    """Within a study: that of Higgins and Thompson (2002), with moderators as metafor has them."""
    rows = model.data.observed.linear
    weights = rows.size + np.zeros(len(rows))
    hat = np.linalg.qr((rows.x * np.sqrt(weights)).T)[0]
    return float((len(rows) - len(rows.x)) / (weights @ (1 - (hat**2).sum(axis=1))))


def heterogeneity(result: Result, level: float) -> pl.DataFrame:
    model, posterior = result.model, result.posterior
    if not is_meta_analysis(model) or (model.request.effects_df or 3) <= 2:
        raise InputError(
            "heterogeneity() is for estimates with known errors, as in 'yi | var(vi) ~ (1 | study)', whose effects have a variance."
        )
    within = _typical_variance(model)

    def values(points: Floats) -> Floats:
        between = between_variance(model, posterior.theta(points))
        return np.array([np.sqrt(between), between / (between + within)])

    found = posterior.integral.density.summarise(values, probabilities(level))
    if posterior.plugin:
        found[:, [SUMMARY.index(name) for name in ("sd", "lower", "upper")]] = np.nan
    found[0, :2] = np.where(model.moment_bounds().min() > np.array([1, 2]), found[0, :2], np.inf)
    summary = np.vstack([found, population_and_new(result, main_term(model, None), level)[1]]).T
    return pl.DataFrame(
        {"quantity": ["tau", "I^2", "new study"], **summary_columns(summary)}, nan_to_null=True
    )

"""How much the studies of a meta-analysis differ, beyond their known errors."""

import numpy as np
import polars as pl

from partialpool.analysis.answers.overview import population_and_new
from partialpool.analysis.question.drawing import summary_columns
from partialpool.analysis.question.held import is_meta_analysis
from partialpool.analysis.question.named import main_term
from partialpool.data.design import INTERCEPT
from partialpool.engines.base import Collapsed
from partialpool.errors import InputError
from partialpool.inference.result import Result
from partialpool.inference.tables import SUMMARY
from partialpool.numerics.arrays import Floats, sum_by
from partialpool.spec.options import probabilities


def _between_variances(engine: Collapsed, theta: Floats) -> Floats:
    """(factors, K): each one's tau squared."""
    sds = [
        engine.value_of(f"sd({INTERCEPT}|{factor.name})", theta) for factor in engine.data.factors
    ]
    df = engine.request.effects_df
    return np.square(sds) * (df / (df - 2) if df else 1)


def study_weights(result: Result, factor: int) -> Floats:
    """Each group's share in the mean, at the central tau: the row sums of the rows' inverse covariance."""
    from scipy import sparse  # slow to load, so only when needed
    from scipy.sparse.linalg import spsolve

    engine = result.engine
    rows = result.engine.data.observed.linear
    taus = np.sqrt(_between_variances(engine, result.posterior.centre)[:, 0])
    precision = rows.size + np.zeros(len(rows))
    members = (
        sparse.csc_array((np.full(len(rows), tau), (np.arange(len(rows)), codes)))
        for tau, codes in zip(taus, rows.codes, strict=True)
    )
    z = sparse.hstack(list(members), format="csc")
    effects = spsolve(
        sparse.csc_array(sparse.eye_array(z.shape[1]) + (z.T * precision) @ z), z.T @ precision
    )
    weights = sum_by(rows.codes[factor], precision * (1 - z @ effects))
    return np.asarray(weights / weights.sum())


def _typical_variance(engine: Collapsed) -> float:
    """Within a study: that of Higgins and Thompson (2002), with moderators as metafor has them."""
    rows = engine.data.observed.linear
    weights = rows.size + np.zeros(len(rows))
    hat = np.linalg.qr((rows.x * np.sqrt(weights)).T)[0]
    return float((len(rows) - len(rows.x)) / (weights @ (1 - (hat**2).sum(axis=1))))


def heterogeneity(result: Result, level: float) -> pl.DataFrame:
    engine = result.engine
    posterior = result.posterior
    if not is_meta_analysis(engine):
        raise InputError(
            "heterogeneity() is for estimates with known errors, as in 'yi | var(vi) ~ (1 | study)', "
            "whose effects have a variance and no slopes."
        )
    within = _typical_variance(engine)

    def values(points: Floats) -> Floats:
        between = _between_variances(engine, posterior.theta(points)).sum(axis=0)
        return np.array([np.sqrt(between), between / (between + within)])

    tau_and_i2 = posterior.integral.density.summarise(values, probabilities(level))
    if posterior.plugin:
        tau_and_i2[:, [SUMMARY.index(name) for name in ("sd", "lower", "upper")]] = np.nan
    # tau's mean and SD are infinite where the posterior's tail is too heavy for them.
    tau_and_i2[0, :2] = np.where(
        engine.moment_bounds().min() > np.array([1, 2]), tau_and_i2[0, :2], np.inf
    )
    summary = np.vstack(
        [tau_and_i2, population_and_new(result, main_term(engine, None), level)[1]]
    ).T
    return pl.DataFrame(
        {"quantity": ["tau", "I^2", "new study"], **summary_columns(summary)}, nan_to_null=True
    )

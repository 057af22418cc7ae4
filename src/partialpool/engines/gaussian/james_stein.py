"""The James-Stein estimate of the groups' SD (James and Stein, 1961)."""

import math

import numpy as np

from partialpool.data.design import INTERCEPT
from partialpool.errors import InputError
from partialpool.model.base import Model
from partialpool.model.normal import NormalModel
from partialpool.numerics.arrays import Floats


def james_stein(model: Model) -> Floats:
    """theta (1, D): the groups' SD tau, and then sigma unless the errors are known.

    With J groups, p coefficients and the squares S of the groups' standardised means about their
    regression, the shrinkage is (J - p - 2) sigma^2 / S, or 1 if that is less. tau gives just that.
    """
    if not isinstance(model, NormalModel) or model.has_group_scales:
        raise InputError("james-stein is for normal estimates with equal errors. Use method='ml'.")
    prepared = model.prepared
    noise = model.own.noise
    scales = [scale for term in model.terms.all for scale in term.scales]
    if (
        len(scales) != 1
        or not scales[0].axes
        or not model.terms.groups
        or prepared.data.factors[0].effects.columns[0].name != INTERCEPT
    ):
        raise InputError(
            "james-stein needs one varying intercept with an unknown SD, and no curve. Use 'reml'."
        )
    projection = prepared.projections[0]
    within = prepared.withins[0]
    precision = projection.r[0, 0] ** 2
    columns = projection.c[0]  # (p + 1, J): the groups' means of x and y, times sqrt(precision)
    errors_differ = np.ptp(precision) > 1e-6 * precision[0]
    has_row_covariates = len(within.root) > 0
    if errors_differ or has_row_covariates:
        raise InputError(
            "james-stein needs the same error in every group, and covariates of the group only. "
            "These data differ; use method='reml', its counterpart for them."
        )
    freedom = len(precision) - (len(columns) - 1) - 2
    if freedom < 1:
        raise InputError(
            f"james-stein needs at least {len(columns) + 2} groups. Use method='bayes'."
        )
    sigma = noise.guess if noise else 1.0
    x = columns[:-1]
    y = columns[-1]
    residuals = y - np.linalg.lstsq(x.T, y)[0] @ x
    tau = math.sqrt(max(residuals @ residuals / freedom - sigma**2, 0) / precision[0])
    return np.array([[tau, sigma] if noise else [tau]])

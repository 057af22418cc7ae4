"""Values that the hyperparameters all but decide, such as an outer threshold.

Their conditionals are so narrow that a mixture over few nodes would have steps. So each gets its
marginal distribution at every node: from its cumulants if those are mild, and else by carrying the
conditionals from the nodes to many points, along a polynomial.
"""

from dataclasses import replace

import numpy as np

from partialpool.engines.base import Answer, Collapsed
from partialpool.inference import mixture
from partialpool.integrate.regression import Regression
from partialpool.integrate.target import Integral, Nodes
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats
from partialpool.numerics.skewed import SCORES, Skewed
from partialpool.numerics.work import chunks

_SHARE = 0.5  # of the variance, below which a conditional is sharp
_MILD = 0.006  # error in SDs, of quantiles from cumulants
_POINTS = 4096


def _skewed(answer: Answer) -> Skewed:
    assert isinstance(answer.conditional, Skewed)  # only such answers are moved
    return answer.conditional


def _variances(conditional: Skewed, weights: Floats) -> tuple[Floats, Floats]:
    """(M,): within the nodes, and in all."""
    means, variances = conditional.cumulants()[:2]
    within = weights @ variances
    return within, within + weights @ (means - weights @ means) ** 2


def widening(answer: Answer, weights: Floats) -> Floats:
    """(M,): the factors that leave no conditional sharp."""
    within, total = _variances(_skewed(answer), weights)
    return np.asarray(np.sqrt(np.maximum(np.nan_to_num(_SHARE * total / within), 1)))


def widened(answer: Answer, factors: Floats) -> Answer:
    """So that nodes are judged by what they can give."""
    old = _skewed(answer)
    means = old.cumulants()[0][..., None]
    return replace(
        answer, conditional=replace(old, knots=means + (old.knots - means) * factors[:, None])
    )


def _carried(engine: Collapsed, integral: Integral, ask: Ask) -> Floats:
    """(SCORES, M)"""
    nodes, cloud, smooth = integral.nodes, integral.density.cloud(), engine.space.smooth
    if len(cloud) > 4 * _POINTS:
        cloud = Nodes(cloud.points[cloud.spaced(4 * _POINTS)], np.full(4 * _POINTS, 0.25 / _POINTS))
    (answer,), weights = (
        engine.given(engine.space.values(nodes.points))([ask]),
        np.abs(nodes.weights),
    )
    old = _skewed(answer)
    count = min(2 * len(nodes), 80 * len(engine.space.axes))
    fit = Regression(
        smooth(nodes.points), weights / weights.sum(), count, guides=engine.space.guides
    )
    carry = fit.basis.at(fit.basis.scaled(smooth(cloud.points))).T @ (fit.fit * fit.scale)
    found = np.empty((len(SCORES), old.knots.shape[1]))
    for part in chunks(found.shape[1], 16):
        middle = np.tensordot(fit.weights, old.knots[:, part], 1)
        knots = np.sort(middle + np.tensordot(carry, old.knots[:, part] - middle, 1))
        found[:, part] = mixture.quantiles(replace(old, knots=knots), cloud.weights, SCORES, 1e-3)
    return found


def smoothed(
    engine: Collapsed, integral: Integral, nodes: Nodes, ask: Ask, answer: Answer
) -> Answer:
    old = _skewed(answer)
    with np.errstate(all="ignore"):
        within, total = _variances(old, nodes.weights)
        if len(nodes) > _POINTS or not len(sharp := np.flatnonzero(within < _SHARE * total)):
            return answer
        marginal, error = mixture.by_cumulants(
            replace(old, knots=old.knots[:, sharp]), nodes.weights, SCORES
        )
        if len(skewed := np.flatnonzero(~(error < _MILD))):
            own = replace(ask, linear=ask.linear.take(sharp[skewed]))
            marginal[:, skewed] = _carried(engine, integral, own)
    knots = old.knots.copy()
    knots[:, sharp] = np.sort(marginal.T)
    return replace(answer, conditional=replace(old, knots=knots))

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
_MANY_NODES = 4096  # more than these are mixed as they are
_MOST_POINTS = 16_384  # to which the conditionals are carried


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
    """Each conditional stretched about its mean, so that nodes are not judged by its steps."""
    conditional = _skewed(answer)
    means = conditional.cumulants()[0][..., None]
    knots = means + (conditional.knots - means) * factors[:, None]
    return replace(answer, conditional=replace(conditional, knots=knots))


def _carried(engine: Collapsed, integral: Integral, ask: Ask) -> Floats:
    """(SCORES, M): marginal quantiles, from the knots regressed on the nodes and mixed over many points."""
    nodes = integral.nodes
    cloud = integral.density.cloud()
    if len(cloud) > _MOST_POINTS:
        points = cloud.points[cloud.spaced(_MOST_POINTS)]
        cloud = Nodes(points, np.full(_MOST_POINTS, 1 / _MOST_POINTS))
    (answer,) = engine.given(engine.space.values(nodes.points))([ask])
    conditional = _skewed(answer)

    smooth = engine.space.smooth
    weights = np.abs(nodes.weights)
    count = min(2 * len(nodes), 80 * len(engine.space.axes))
    fit = Regression(
        smooth(nodes.points), weights / weights.sum(), count, guides=engine.space.guides
    )
    # (points, nodes): from values at the nodes to the polynomial's at the cloud's points.
    carry = fit.basis.at(fit.basis.scaled(smooth(cloud.points))).T @ (fit.fit * fit.scale)

    marginal = np.empty((len(SCORES), conditional.knots.shape[1]))
    for chunk in chunks(marginal.shape[1], 16):
        at_nodes = conditional.knots[:, chunk]
        middle = np.tensordot(fit.weights, at_nodes, 1)
        knots = np.sort(middle + np.tensordot(carry, at_nodes - middle, 1))
        at_points = replace(conditional, knots=knots)
        marginal[:, chunk] = mixture.quantiles(at_points, cloud.weights, SCORES, tolerance=1e-3)
    return marginal


def smoothed(
    engine: Collapsed, integral: Integral, nodes: Nodes, ask: Ask, answer: Answer
) -> Answer:
    """The answer in which each sharp value has its marginal distribution at every node."""
    conditional = _skewed(answer)
    if len(nodes) > _MANY_NODES:
        return answer
    with np.errstate(all="ignore"):
        within, total = _variances(conditional, nodes.weights)
        sharp = np.flatnonzero(within < _SHARE * total)
        if not len(sharp):
            return answer
        of_sharp = replace(conditional, knots=conditional.knots[:, sharp])
        marginal, error = mixture.by_cumulants(of_sharp, nodes.weights, SCORES)
        skewed = np.flatnonzero(~(error < _MILD))
        if len(skewed):
            skewed_ask = replace(ask, linear=ask.linear.take(sharp[skewed]))
            marginal[:, skewed] = _carried(engine, integral, skewed_ask)
    knots = conditional.knots.copy()
    knots[:, sharp] = np.sort(marginal.T)
    return replace(answer, conditional=replace(conditional, knots=knots))

"""The rows' part of the joint density: its value, its scores in eta, and its gradient in the
coordinates of the family's own parameters."""

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.likelihoods.outcomes import Outcomes
from partialpool.numerics.arrays import Floats
from partialpool.terms.coefficients.own import OwnParameters

_STEP = 1e-6


def plain_rows(outcomes: Outcomes, eta: Floats, point: Floats) -> tuple[float, Floats, Floats]:
    """Of a family without parameters, so that `point` and the gradient in it are empty."""
    return float(outcomes.log_density(eta).sum()), outcomes.derivatives(eta)[0], point


class OwnDifferences:
    """The rows of a family with parameters of its own, and those parameters' prior.

    Gradients are finite differences. The sampler stays exact, since it judges moves by the density.
    """

    def __init__(self, data: Reduced, own: OwnParameters) -> None:
        self.data = data
        self.own = own
        # One call evaluates the point itself, then a nudge of eta, then a nudge of each own parameter.
        count = len(own.space.axes)
        self.eta_nudges = np.eye(count + 2, 1, k=-1)
        self.nudges = _STEP * np.eye(count + 2, count, k=-2)

    def __call__(self, eta: Floats, point: Floats) -> tuple[float, Floats, Floats]:
        values, log_priors = self.own.space.decode(point + self.nudges)
        given = self.own.at(values, self.data.linear.own)
        step = _STEP * self.data.likelihood.width(self.data.size, *(each[0] for each in given))
        logs = self.data.outcomes.log_density(eta + self.eta_nudges * step, given)
        changes = logs[1:] - logs[0]
        by_own = (changes[1:].sum(axis=1) + log_priors[2:] - log_priors[0]) / _STEP
        return float(logs[0].sum() + log_priors[0]), changes[0] / step, by_own

"""noise="per-group": each group's precision is sigma^-2 times a Gamma variable with a mean of 1."""

import math

import numpy as np

from partialpool.data.reduced import Linear, Reduced
from partialpool.numerics.arrays import Floats
from partialpool.solvers.base import Design
from partialpool.spec.priors import Priors, default
from partialpool.terms.base import Term
from partialpool.terms.priors.space import Parameter, Scale

SPREAD = "sigma_spread"
_GUESSED_SPREAD = 0.4


class GroupNoise(Term):
    """Its effects are the logs of those variables, in the factor with most groups."""

    factor: int

    def __init__(self, data: Reduced, given: Priors) -> None:
        self.factor = max(range(len(data.factors)), key=lambda f: (len(data.factors[f]), f))
        self.count = len(data.factors[self.factor])
        prior = given.find(SPREAD, None, "scale") or default("half_normal", 1)
        noise_floor = math.sqrt(2 * self.count / data.weight)
        self.scales = [Scale(Parameter(SPREAD, prior), _GUESSED_SPREAD, noise_floor)]
        self.blocks = list(self.scales)
        self._rows = data.linear

    @property
    def fitted(self) -> Design:
        return self.design(self._rows)

    def design(self, rows: Linear, values: Floats | None = None) -> Design:
        return Design.of_groups(rows.codes[self.factor], np.ones((1, len(rows))))

    def dimensions(self, data: Reduced) -> float:
        """As the spread grows, each group that has a residual costs its square."""
        effects = sum(len(factor.effects.columns) for factor in data.factors)
        return 2.0 * int((data.factors[self.factor].rows > effects).sum())

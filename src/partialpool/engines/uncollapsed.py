"""A model whose coefficients are hyperparameters too. They come first in theta.

On its own this integrates nothing out, and can only be sampled. Its subclasses take the groups one by one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from partialpool.engines.base import Engine, Given
from partialpool.engines.effort import Effort
from partialpool.errors import InputError
from partialpool.model.base import Model
from partialpool.model.tails import scale_tails
from partialpool.model.values import Ask
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, Ints
from partialpool.terms.coefficients.fixed import Coefficients
from partialpool.terms.priors.space import Block, Parameter, Space

# A prior in conflict with the data can give a second mode. Each start in search of it costs a
# climb, so they are tried only if a node takes less than this.
_AFFORDABLE_NODE = 10 * costs.COSTLY


class Uncollapsed(Engine):
    def __init__(self, model: Model, coefficients: Block) -> None:
        super().__init__(model, Space([coefficients, *model.blocks]))
        self.coefficients = coefficients
        self.effort = Effort(1e-8 * len(self.data.y))
        # A coefficient under a flat prior ranges as widely as the scales do.
        flat = [parameter.name for parameter in coefficients.parameters if parameter.flat]
        tails_of_scales = [
            replace(tail, names=(*tail.names, *flat)) if tail.bound > 0 else tail
            for tail in scale_tails(self.space, model.decay)
        ]
        self.tails = [*model.coefficient_tails, *tails_of_scales]
        if not model.derived:
            model.check(self.tails)

    def gamma(self, theta: Floats) -> Floats:
        """The values of the coefficients' block."""
        return theta[:, : self.coefficients.width]

    def of_model(self, theta: Floats) -> Floats:
        """The values of the model's own blocks, which follow the coefficients'."""
        return theta[:, self.coefficients.width :]

    def starts(self) -> Floats:
        affordable = self.effort.node < _AFFORDABLE_NODE
        if isinstance(self.coefficients, Coefficients) and self.request.priors.given and affordable:
            return self.coefficients.conflicting_starts(self.space)
        return super().starts()

    @property
    def reported(self) -> list[Parameter]:
        return [*self.model.printed.parameters, *self.model.hyperparameters]

    def report(self, theta: Floats) -> Floats:
        model = self.model
        values = self.space.report(theta)
        printed = values[: len(self.coefficients.parameters)]
        if model.own.thresholds:
            # An ordinal model's printed thresholds combine the intercept with own parameters.
            own = model.own_values(self.of_model(theta))
            printed = (printed.T @ model.printed.on_coefficients + own @ model.printed.on_own).T
        return np.vstack([printed, values[len(values) - len(model.hyperparameters) :]])

    def coefficients_at(self, theta: Floats) -> Floats:
        return self.coefficients.report(self.gamma(theta))[:, 0]

    def group_marginals(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        """(K, M): each group's log likelihood. Given theta, the groups are independent."""
        self._refuse()

    def without(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        return self.log_likelihood(theta)[:, None] - self.group_marginals(theta, factor, groups)

    def log_likelihood(self, theta: Floats) -> Floats:
        self._refuse()

    def given(self, theta: Floats) -> Given:
        self._refuse()

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise InputError(f"The groups can't be integrated out when {self.model.obstacle}.")

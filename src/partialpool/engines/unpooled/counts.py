"""No pooling for counts that add up."""

from collections.abc import Sequence

import numpy as np

from partialpool.engines.base import Answer, Collapsed, Given
from partialpool.engines.effort import Effort
from partialpool.model.base import Model
from partialpool.model.count_data import counts_of, totals
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats
from partialpool.terms.priors.space import Space


class CountsUnpooled(Collapsed):
    """Each group's counts on their own."""

    effort = Effort(1e-7)

    def __init__(self, model: Model, factor: int) -> None:
        super().__init__(model, Space([]))
        self.group_values = [value for value in model.group_values if value.factor == factor]
        self.y, self.size = totals(model.data, factor)

    def log_likelihood(self, theta: Floats) -> Floats:
        return np.zeros(len(theta))

    def given(self, theta: Floats) -> Given:
        return self._answer

    def _answer(self, asks: Sequence[Ask]) -> list[Answer]:
        answers = []
        for ask in asks:
            groups = ask.linear.codes[self.group_values[0].factor][None]
            conditional = counts_of(self.data).alone(self.y[groups], self.size[groups])
            answers.append(Answer(conditional, shrinkage=np.zeros(groups.shape)))
        return answers

"""No pooling for counts that add up."""

from collections.abc import Sequence

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.engines.base import Answer, Ask, Collapsed, Given
from partialpool.model.count_data import counts_of, totals
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Floats
from partialpool.request import Request
from partialpool.terms.space import Space


class CountsUnpooled(Collapsed):
    """Each group's counts on their own."""

    cost = 1e-7

    def __init__(self, request: Request, data: Reduced, term: GroupValue) -> None:
        self.request, self.data, self.group_values, self.space = request, data, [term], Space([])
        self.y, self.size = totals(data, term.factor)

    def log_likelihood(self, theta: Floats) -> Floats:
        return np.zeros(len(theta))

    def given(self, theta: Floats) -> Given:
        return self._answer

    def _answer(self, asks: Sequence[Ask]) -> list[Answer]:
        groups = [ask.linear.codes[self.group_values[0].factor][None] for ask in asks]
        return [
            Answer(counts_of(self.data).alone(self.y[g], self.size[g]), np.zeros(g.shape))
            for g in groups
        ]

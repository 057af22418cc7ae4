"""(x | g): each group has effects of its own, drawn from one population."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from partialpool.data.labels import rank_integers
from partialpool.data.reduced import Linear, Reduced
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Ints, consecutive, split_like
from partialpool.solvers.base import Design
from partialpool.terms.base import ZERO_SD, Term
from partialpool.terms.priors.covariance import Centring, Covariance


class Groups(Term):
    """Its effects are those on centred predictors."""

    factor: int

    def __init__(
        self, data: Reduced, factor: int, centring: Centring, covariances: list[Covariance]
    ) -> None:
        self.factor = factor
        self.centring = centring
        self.covariances = covariances
        self.blocks = list(covariances)
        self.scales = [scale for block in covariances for scale in block.scales]
        self.count = len(data.factors[factor])
        self._rows = data.linear

    @cached_property
    def fitted(self) -> Design:
        return self.design(self._rows)

    def design(self, rows: Linear, values: Floats | None = None) -> Design:
        return Design.of_groups(rows.codes[self.factor], self.centring.apply(rows.z[self.factor]))

    def root(self, values: Floats) -> Floats:
        """The blocks of correlated effects are on its diagonal."""
        q = len(self.scales)
        root = np.zeros((q, q, len(values))).transpose(2, 0, 1)  # each entry stays contiguous
        spans = consecutive(block.q for block in self.covariances)
        for span, entries in zip(spans, self.space.split(values), strict=True):
            root[:, span, span] = entries.reshape(root[:, span, span].shape)
        root[:, np.arange(q), np.arange(q)] += ZERO_SD
        return root

    def unseen(
        self, queries: Sequence[Linear], values: Floats, count: int, rng: np.random.Generator
    ) -> list[Floats]:
        if all(rows.codes[self.factor].min(initial=0) >= 0 for rows in queries):
            return super().unseen(queries, values, count, rng)
        designs = [self.design(rows) for rows in queries]
        codes = np.concatenate([design.levels[0] for design in designs])
        z = np.hstack([design.z for design in designs])
        new, groups = new_groups(codes)
        effects = self.root(values) @ rng.standard_normal((count, len(z), groups.max() + 1))
        places = np.zeros(len(codes), np.int64)  # a fitted group's row takes any, times zero
        places[new] = groups
        drawn = lanes.dot(effects.take(places, axis=2).swapaxes(0, 1), (z * (codes < 0))[:, None])
        return split_like(drawn, map(len, queries))


def new_groups(codes: Ints) -> tuple[Ints, Ints]:
    """The places of the negative codes, and the number of each one's group among those."""
    new = np.flatnonzero(codes < 0)
    return new, rank_integers(-codes[new])[1] if len(new) else new

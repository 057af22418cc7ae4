"""Where the groups do not differ, there is nothing to integrate."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from partialpool.data.reduced import Linear
from partialpool.engines.base import Answer
from partialpool.engines.by_group.rule import Drawn, Population, Rule
from partialpool.engines.effort import Effort
from partialpool.likelihoods.outcomes import Outcomes
from partialpool.model.base import Model
from partialpool.model.glmm import Glmm
from partialpool.model.mean import Mean
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats, Index, Ints, membership
from partialpool.numerics.distributions import Exact
from partialpool.numerics.work import CHUNK, chunks, each


class NoEffectsRule(Rule):
    def __init__(self, model: Model, mean: Mean, factor: int = 0) -> None:
        """The groups that can be left out are those of `factor`."""
        super().__init__(model, mean)
        self.factor = factor
        kept: Index = slice(None)
        self.outcomes = self.data.outcomes
        if isinstance(model, Glmm):
            kept, self.outcomes = model.pooled_rows
        self.rows = self._rows(kept)
        self.effort = Effort(2e-7 + 1e-8 * len(self.rows))

    def _rows(self, kept: Index) -> Linear:
        return replace(self.data.linear, offset=self.data.offset, z=(), codes=()).take(kept)

    def _added_up(
        self,
        population: Population,
        rows: Linear,
        outcomes: Outcomes,
        add_up: Callable[[Floats], Floats],
    ) -> Floats:
        """`add_up` reduces the rows' log densities (K, R), for one batch of nodes at a time."""

        def of_batch(nodes: slice) -> Floats:
            eta = self.mean.at(rows, population.gamma[nodes])[0][..., 0]
            return add_up(
                outcomes.log_density(eta, self.model.own_at(population.theta[nodes], rows))
            )

        return np.concatenate(
            each(of_batch, chunks(population.nodes, max(CHUNK / len(rows), len(rows.x))))
        )

    def log_likelihood(self, population: Population) -> Floats:
        return self._added_up(population, self.rows, self.outcomes, lambda logs: logs.sum(axis=1))

    def log_marginals(self, population: Population, groups: Ints) -> Floats:
        members = membership(self.data.linear.codes[self.factor])[groups]
        rows = self._rows(members.indices)
        outcomes = self.data.outcomes.take(members.indices)
        return self._added_up(
            population, rows, outcomes, lambda logs: np.add.reduceat(logs, members.indptr[:-1], 1)
        )

    def answers(self, population: Population, asks: Sequence[Ask]) -> list[Answer]:
        model = self.model
        values = (
            model.from_eta(ask, population.theta, self.fixed(population, ask)) for ask in asks
        )
        return [
            Answer(Exact(value, model.link(ask)), None, model.moment_bounds(ask))
            for ask, value in zip(asks, values, strict=True)
        ]

    def draw(self, population: Population, groups: Ints, rng: np.random.Generator) -> Drawn:
        return Drawn(None)

    def finer(self) -> None:
        return None

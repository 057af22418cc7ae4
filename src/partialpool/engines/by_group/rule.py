"""What every inner rule offers."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from partialpool.data.labels import distinct, rank_integers
from partialpool.data.reduced import Linear
from partialpool.engines.base import Answer, Etas
from partialpool.engines.effort import Effort
from partialpool.model.base import Model
from partialpool.model.mean import Mean
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats, Index, Ints

_FINEST = 4.0


class Population(NamedTuple):
    """All but the groups' effects, at K nodes."""

    gamma: Floats  # (K, .): the values of the coefficients' block
    theta: Floats  # (K, .): those of the model's other hyperparameters
    root: Floats  # (K, q, q), of the effects' covariance

    def take(self, nodes: Index) -> "Population":
        return Population(*(values[nodes] for values in self))

    def distinct(self) -> tuple[Ints, Ints]:
        """One node of each distinct kind, and each node's kind."""
        return distinct([np.zeros(self.nodes), *self.gamma.T, *self.theta.T])

    @property
    def nodes(self) -> int:
        return len(self.theta)


class Drawn(NamedTuple):
    effects: Floats | None  # (q, K, J)
    sigmas: Floats | None = None  # (K, J), where each group has its own


class Rule(ABC):
    """A negative group is a new one, which has no rows."""

    effort: Effort
    fineness = 1.0  # by which it has more nodes than usual
    factors = 1  # that have effects. Their groups take turns in one numbering, which `codes` gives

    def __init__(self, model: Model, mean: Mean) -> None:
        self.model = model
        self.data = model.measured
        self.mean = mean

    @abstractmethod
    def log_marginals(self, population: Population, groups: Ints) -> Floats:
        """(K, M): each group's log likelihood, without the rows' constants."""

    @abstractmethod
    def answers(self, population: Population, asks: Sequence[Ask]) -> list[Answer]: ...

    @abstractmethod
    def draw(self, population: Population, groups: Ints, rng: np.random.Generator) -> Drawn:
        """One at each node. Equal nodes follow each other."""

    def rough_answers(self, population: Population, asks: Sequence[Ask]) -> list[Answer]:
        """They need only vary over the nodes as the true ones do."""
        return self.answers(population, asks)

    def log_likelihood(self, population: Population) -> Floats:
        """(K,): the sum over all groups."""
        return np.asarray(
            self.log_marginals(population, np.arange(len(self.data.factors[0]))).sum(axis=1)
        )

    def etas(self, population: Population, rows: Linear) -> Etas:
        return Etas.of(self.answers(population, [Ask(rows)])[0].conditional)

    def finer(self) -> Self | None:
        if self.fineness >= _FINEST:
            return None
        finer = copy.copy(self)
        finer.fineness *= math.sqrt(2)
        return finer

    def kinds(self) -> tuple[Ints, Ints] | None:
        """Where many groups have the same rows: one group of each kind, and each group's kind."""
        return None

    def centres(self, population: Population) -> tuple[Floats, float] | None:
        """At one node: each group's one effect, and how many of those the rows inform."""
        return None

    def codes(self, rows: Linear) -> Ints:
        """(factors, M): the groups whose effects are in these sums."""
        return np.array([rows.codes[f] * self.factors + f for f in range(self.factors)])

    def named_groups(self, asks: Iterable[Ask]) -> Ints:
        """The groups that these asks name, in order: new groups come first."""
        return rank_integers(np.hstack([self.codes(ask.linear) for ask in asks]).ravel())[0]

    def fixed(self, population: Population, ask: Ask) -> Floats:
        """(K, M): the asked sums without their effects."""
        return self.mean.at(ask.linear, population.gamma)[0][..., 0]

"""Counts whose groups' values have a conjugate population, so that they integrate out exactly.

The population has the parameters alpha and beta. They follow from the linear predictor, which gives
its mean, and from the concentration, dispersion^-2. Groups with equal covariates share a pattern.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from partialpool.data.labels import distinct
from partialpool.engines.base import Answer, Given
from partialpool.engines.effort import Effort
from partialpool.engines.uncollapsed import Uncollapsed
from partialpool.model.conjugate import ConjugateModel
from partialpool.model.values import Ask, GroupValue
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.distributions import Conditional, Exact
from partialpool.numerics.special import log_multichoose
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.terms.coefficients.glmm import GlmmCoefficients
from partialpool.terms.priors.space import Parameter

_LEAST_DISPERSION = 1e-14  # stands for zero
_BATCH_SECONDS = 2e-3  # of the nodes that one thread takes at once


@dataclass(frozen=True)
class Tally:
    """Distinct positive counts within each pattern of covariates, and how many groups have each."""

    pattern: Ints  # (T,), as are the others
    counts: Floats
    groups: Floats

    @classmethod
    def of(cls, pattern: Ints, counts: Floats) -> "Tally":
        example, kind = distinct([pattern, counts])
        kept = counts[example] > 0
        groups = np.bincount(kind)[kept].astype(float)
        return cls(pattern[example[kept]], counts[example[kept]], groups)

    def log_multichoose(self, shape: Floats) -> Floats:
        """(K,): the sum over groups, from shape (K, patterns)."""
        total = np.zeros(len(shape))
        for chunk in chunks(len(self.counts), CHUNK / len(shape)):
            terms = log_multichoose(shape.take(self.pattern[chunk], axis=1), self.counts[chunk])
            total += np.einsum("kt,t->k", terms, self.groups[chunk])
        return total


class Conjugate(Uncollapsed):
    model: ConjugateModel
    coefficients: GlmmCoefficients

    @abstractmethod
    def tally(self) -> int:
        """Prepares the likelihood's distinct terms, and says how many there are."""

    @abstractmethod
    def marginal(self, linear: Floats, concentration: Floats) -> Floats:
        """The log likelihood (K,), from the linear predictor (K, patterns) and the concentration (K, 1)."""

    @abstractmethod
    def each_marginal(self, alpha: Floats, beta: Floats, y: Floats, size: Floats) -> Floats:
        """Each group's log likelihood, which `marginal` sums by their tallies."""

    @abstractmethod
    def shapes(self, linear: Floats, concentration: Floats) -> tuple[Floats, Floats]:
        """The population's alpha and beta."""

    @abstractmethod
    def update(
        self, alpha: Floats, beta: Floats, y: Floats, size: Floats
    ) -> tuple[Conditional, Floats]:
        """A group's posterior and its shrinkage."""

    @abstractmethod
    def sample(
        self, alpha: Floats, beta: Floats, y: Floats, size: Floats, rng: np.random.Generator
    ) -> Floats:
        """One draw from each group's posterior."""

    def __init__(self, model: ConjugateModel) -> None:
        super().__init__(model, model.coefficients)
        data = model.data
        self.y = model.events
        self.size = model.size
        groups, self.pattern = data.same_covariates(0)
        rows = data.factors[0].example[groups]
        self.x = self.coefficients.x[:, rows]
        self.offset = self.coefficients.offset[rows]
        self.reference = data.at_reference(data.design.fixed)[:, None]
        self.effort = Effort(2e-7 + 3e-8 * self.tally(), costly_values=True)
        # `marginal` has the constants of the groups' totals. The likelihood needs those of the rows.
        self.constant = 0.0
        if len(self.y) < data.rows or model.request.formula.weights:
            self.constant = data.log_constant - self.likelihood.constant(self.y, self.size).sum()

    def _split(self, theta: Floats) -> tuple[Floats, Floats]:
        """The coefficients (K, p) and the concentration (K, 1)."""
        gamma, dispersion = self.space.split(theta)
        return gamma, np.maximum(dispersion, _LEAST_DISPERSION) ** -2

    def log_likelihood(self, theta: Floats) -> Floats:
        def of_batch(batch: slice) -> Floats:
            gamma, concentration = self._split(theta[batch])
            return self.marginal(np.einsum("kp,pj->kj", gamma, self.x) + self.offset, concentration)

        batches = chunks(len(theta), _BATCH_SECONDS / self.effort.node)
        return np.concatenate(each(of_batch, batches)) + self.constant

    def group_marginals(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        constants = self.data.group_constants(factor, groups)
        constants -= self.likelihood.constant(self.y[groups], self.size[groups])
        ask = self.model.ask(self.group_values[0], groups)
        return self.each_marginal(*self._shapes_and_counts(theta, ask)) + constants

    def _shapes_and_counts(self, theta: Floats, ask: Ask) -> tuple[Floats, Floats, Floats, Floats]:
        """alpha, beta, y and size of the asked groups. A new group, whose code is negative, has no data."""
        gamma, concentration = self._split(theta)
        x = ask.linear.x
        codes = ask.linear.codes[0]
        if (x == x[:, :1]).all():  # then one alpha and beta serve all the groups
            x = x[:, :1]
        linear = np.clip(self.coefficients.predict(gamma, x), -300, 300)
        alpha, beta = self.shapes(linear, concentration)
        seen = codes >= 0
        groups = np.maximum(codes, 0)
        y = np.where(seen, self.y[groups], 0)
        size = np.where(seen, self.size[groups], 0)
        return alpha, beta, y, size

    def given(self, theta: Floats) -> Given:
        return partial(self._answer, theta)

    def _answer(self, theta: Floats, asks: Sequence[Ask]) -> list[Answer]:
        if self.model.pinned:
            gamma = self._split(theta)[0]
            return [
                Answer(Exact(self.coefficients.predict(gamma, a.linear.x), self.likelihood.link))
                for a in asks
            ]
        return [Answer(*self.update(*self._shapes_and_counts(theta, ask))) for ask in asks]

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        drawn = []
        for ask in asks:
            # Rows of one group with the same covariates share one draw.
            example, kind = distinct([ask.linear.codes[0], *ask.linear.x])
            of_kinds = replace(ask, linear=ask.linear.take(example))
            values = self.sample(*self._shapes_and_counts(theta, of_kinds), rng)
            drawn.append(values.take(kind, axis=1))
        return drawn

    @property
    def reported(self) -> list[Parameter]:
        return [*self.space.parameters, Parameter("alpha", None), Parameter("beta", None)]

    def report(self, theta: Floats) -> Floats:
        """alpha and beta are those of a group whose covariates are at the reference point."""
        gamma, dispersion = self.space.split(theta)
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            shapes = self.shapes(self.coefficients.predict(gamma, self.reference), dispersion**-2.0)
        return np.vstack([self.space.report(theta), np.hstack(shapes).T])

    def watch(self, theta: Floats) -> Floats:
        """A typical new group's rate: its mean plus its SD."""
        gamma, dispersion = self.space.split(theta)
        if self.likelihood.bounded or any(p.kind != "normal" for p in self.coefficients.priors):
            return theta.T[:0]
        return np.asarray(np.exp(gamma @ self.x.mean(axis=1)) * (1 + dispersion.T))

    def moment_bounds(self) -> Floats:
        """Nothing in the data rules out a dispersion of zero, where alpha and beta are infinite."""
        bounds = super().moment_bounds()
        bounds[-2:] = self.model.dispersion.prior.inverse_moments / 2
        return bounds

    def alike(self, value: GroupValue) -> tuple[Ints, Ints]:
        return super().alike(value) or distinct([self.pattern, self.size, self.y])

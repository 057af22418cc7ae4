"""Counts whose groups' values have a conjugate population, so that they integrate out exactly."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from partialpool.data.design import INTERCEPT
from partialpool.data.labels import distinct
from partialpool.data.reduced import Reduced
from partialpool.engines.base import Answer, Ask, Collapsed, Given
from partialpool.engines.joint_parts import EffectBlock, HasJoint, JointParts
from partialpool.engines.unpooled_counts import CountsUnpooled
from partialpool.errors import InputError, listing, quoted
from partialpool.likelihoods import CONJUGATE
from partialpool.model.count_data import (
    count_notes,
    counts_of,
    rate_tails,
    ratio,
    repeat_statistic,
    separation_tails,
    totals,
)
from partialpool.model.effects import (
    few_groups_notes,
    scale_tails,
)
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.distributions import Conditional, Exact
from partialpool.numerics.special import log_multichoose
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.request import Request
from partialpool.spec.priors import Priors, known
from partialpool.spec.syntax import show
from partialpool.terms.defaults import scale_prior
from partialpool.terms.glmm_coefficients import GlmmCoefficients
from partialpool.terms.level import Level
from partialpool.terms.space import Parameter, Scale, Space

_LEAST_DISPERSION = 1e-14  # stands for zero


@dataclass(frozen=True)
class Tally:
    """Distinct positive counts within each pattern of covariates, and how many groups have each."""

    pattern: Ints
    counts: Floats
    groups: Floats

    @classmethod
    def of(cls, pattern: Ints, counts: Floats) -> "Tally":
        example, kind = distinct([pattern, counts])
        kept = counts[example] > 0
        return cls(
            pattern[example[kept]], counts[example[kept]], np.bincount(kind)[kept].astype(float)
        )

    def log_multichoose(self, shape: Floats) -> Floats:
        """(K,): the sum over groups, from shape (K, patterns)."""
        total = np.zeros(len(shape))
        for part in chunks(len(self.counts), CHUNK / len(shape)):
            terms = log_multichoose(shape.take(self.pattern[part], axis=1), self.counts[part])
            total += np.einsum("kt,t->k", terms, self.groups[part])
        return total


class Conjugate(HasJoint):
    """The population has the mean link^-1(x.beta) and the concentration dispersion^-2."""

    has_curves, costly_values = False, True

    @abstractmethod
    def unit(self, level: Level) -> float:
        """That of the dispersion's default prior."""

    @abstractmethod
    def tally(self) -> int:
        """Prepares the likelihood's distinct terms, and says how many there are."""

    @abstractmethod
    def marginal(self, linear: Floats, concentration: Floats) -> Floats:
        """(K,), from the linear predictor (K, patterns) and the concentration (K, 1)."""

    @abstractmethod
    def each_marginal(self, alpha: Floats, beta: Floats, y: Floats, size: Floats) -> Floats:
        """The terms that `marginal` sums by their tallies."""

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
    ) -> Floats: ...

    def __init__(self, request: Request, data: Reduced) -> None:
        self.request, self.data = request, data
        self.general = CONJUGATE[request.family]
        self._check_shape()
        self.heavier_family = f" with family='{self.general}'"
        level = Level.of(data)
        self.coefficients = GlmmCoefficients(data, request.priors, level)
        self.y, self.size = totals(data, 0)
        prior = request.priors.find("dispersion", None, "scale") or scale_prior(
            self.unit(level), on_link=True
        )
        self.dispersion = Scale(Parameter("dispersion", prior), *self._guess(level.value))
        self.space = Space([self.coefficients, self.dispersion])
        self.pinned = prior.known == 0
        self.group_values = [GroupValue(0, 0, self.likelihood.value, "response")]
        groups, self.pattern = data.same_covariates(0)
        rows = data.factors[0].example[groups]
        self.x, self.offset = self.coefficients.x[:, rows], self.coefficients.offset[rows]
        self.base = data.at_reference(data.design.fixed)[:, None]
        self.cost = 2e-7 + 3e-8 * self.tally()
        self.constant = 0.0
        if len(self.y) < data.rows or request.formula.weights:
            self.constant = data.log_constant - self.likelihood.constant(self.y, self.size).sum()
        self.tails = [
            *separation_tails(request, data, self.coefficients),
            *scale_tails(self.space, self.decay),
            *rate_tails(self.likelihood, self.coefficients, self.pinned),
        ]
        self.check([[self.dispersion]])

    def _check_shape(self) -> None:
        data, family, general = self.data, self.request.family, self.general
        terms = [column.name for factor in data.factors for column in factor.effects.columns]
        if terms != [INTERCEPT] or (self.likelihood.bounded and self.request.formula.offset):
            raise InputError(
                f"The family {quoted(family)} takes one group term, (1 | group)"
                f"{', and no offset' * self.likelihood.bounded}. For this formula use family='{general}'."
            )
        factor = data.factors[0]
        if varying := [show(v) for v in self.request.formula.variables if v not in factor.constant]:
            raise InputError(
                f"In the family {quoted(family)} all rows of a group share one {self.likelihood.value}, but "
                f"{listing(varying)} varies within {quoted(factor.name)}. Use family='{general}'."
            )

    def _guess(self, level: float) -> tuple[float, float]:
        """The dispersion by moments, and its blur."""
        mean, groups = (
            float(self.likelihood.link.value(np.array(level))),
            np.count_nonzero(self.size),
        )
        deviations = self.y - self.size * mean
        pearson = np.einsum("j,j->", deviations, deviations / np.maximum(self.size, 1e-300))
        pearson /= counts_of(self.data).unit_variance(np.array(mean))
        information = self.size.sum() * (1 if self.likelihood.bounded else mean)
        guess = min(max(pearson - groups, groups**0.5) / information, 4)
        return guess**0.5, (groups / information) ** 0.5

    def decay(self, grown: tuple[Scale, ...]) -> float:
        """As the dispersion grows, each group with a count inside its range costs its square."""
        return float(2.0 * (self.likelihood.side(self.y, self.size) == 0).sum())

    def _split(self, theta: Floats) -> tuple[Floats, Floats]:
        gamma, dispersion = self.space.split(theta)
        return gamma, np.maximum(dispersion, _LEAST_DISPERSION) ** -2

    def log_likelihood(self, theta: Floats) -> Floats:
        def batch(part: slice) -> Floats:
            gamma, concentration = self._split(theta[part])
            return self.marginal(np.einsum("kp,pj->kj", gamma, self.x) + self.offset, concentration)

        return np.concatenate(each(batch, chunks(len(theta), 2e-3 / self.cost))) + self.constant

    def group_marginals(self, theta: Floats, groups: Ints) -> Floats:
        y, size = self.y[groups], self.size[groups]
        constants = self.data.group_constants(0, groups)
        constants -= self.likelihood.constant(y, size)
        return (
            self.each_marginal(*self._pieces(theta, self.ask(self.group_values[0], groups)))
            + constants
        )

    def ask_effect(self, term: GroupValue, groups: Ints, new: bool = False) -> Ask:
        return Ask(self.ask(term, groups).linear.as_new(0, new), "response")

    def starts(self) -> Floats:
        return self.coefficients.starts(
            self.space, bool(self.request.priors.given) and len(self.y) < 10_000
        )

    def _pieces(self, theta: Floats, ask: Ask) -> tuple[Floats, Floats, Floats, Floats]:
        gamma, concentration = self._split(theta)
        x, codes = ask.linear.x, ask.linear.codes[0]
        same = (x == x[:, :1]).all()
        linear = np.clip(self.coefficients.predict(gamma, x[:, :1] if same else x), -300, 300)
        groups = np.maximum(codes, 0)
        seen = codes >= 0
        return *self.shapes(linear, concentration), self.y[groups] * seen, self.size[groups] * seen

    def given(self, theta: Floats) -> Given:
        return partial(self._answer, theta)

    def _answer(self, theta: Floats, asks: Sequence[Ask]) -> list[Answer]:
        if self.pinned:
            gamma = self._split(theta)[0]
            return [
                Answer(Exact(self.coefficients.predict(gamma, a.linear.x), self.likelihood.link))
                for a in asks
            ]
        return [Answer(*self.update(*self._pieces(theta, ask))) for ask in asks]

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        drawn = []
        for ask in asks:
            example, kind = distinct([ask.linear.codes[0], *ask.linear.x])
            pieces = self._pieces(theta, replace(ask, linear=ask.linear.take(example)))
            drawn.append(self.sample(*pieces, rng).take(kind, axis=1))
        return drawn

    @property
    def reported(self) -> list[Parameter]:
        return [*self.space.parameters, Parameter("alpha", None), Parameter("beta", None)]

    def report(self, theta: Floats) -> Floats:
        """alpha and beta are those of a group whose covariates are at the reference point."""
        gamma, dispersion = self.space.split(theta)
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            shapes = self.shapes(self.coefficients.predict(gamma, self.base), dispersion**-2.0)
        return np.vstack([self.space.report(theta), np.hstack(shapes).T])

    def watch(self, theta: Floats) -> Floats:
        gamma, dispersion = self.space.split(theta)
        if self.likelihood.bounded or any(p.kind != "normal" for p in self.coefficients.priors):
            return theta.T[:0]
        return np.asarray(np.exp(gamma @ self.x.mean(axis=1)) * (1 + dispersion.T))

    def moment_bounds(self) -> Floats:
        """Nothing in the data rules out a dispersion of zero, where alpha and beta are infinite."""
        bounds = super().moment_bounds()
        bounds[-2:] = self.dispersion.prior.inverse_moments / 2
        return bounds

    def alike(self, term: GroupValue) -> tuple[Ints, Ints]:
        return (
            self.data.same_covariates(0)
            if self.pinned
            else distinct([self.pattern, self.size, self.y])
        )

    def traits(self, term: GroupValue) -> list[Floats]:
        return [self.size, self.y, (self.y + 0.5) / (self.size + self.size.mean() / 100)]

    def raw(self, term: GroupValue, theta: Floats) -> Floats:
        return ratio(self.y, self.size)

    def unpooled(self, factor: int) -> Collapsed:
        return CountsUnpooled(self.request, self.data, self.group_values[0])

    def complete(self) -> Collapsed:
        given = Priors().replacing(self.coefficients.given_priors() | {"dispersion": known(0)})
        return type(self)(replace(self.request, priors=given, method="bayes"), self.data)

    def joint_parts(self) -> JointParts:
        block = EffectBlock(
            0, slice(0, 1), self.dispersion, "beta" if self.likelihood.bounded else "gamma"
        )
        return JointParts(self, self.coefficients, [block])

    def notes(self, theta: Floats) -> list[str]:
        few = few_groups_notes(self.data, [[self.dispersion]], self.request.method)
        return [*few, *count_notes(self.data, self.coefficients)]

    def extra_variation(self, theta: Floats) -> tuple[float, float]:
        return repeat_statistic(self.data)

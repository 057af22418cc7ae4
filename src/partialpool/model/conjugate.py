"""Counts whose groups' proportions or rates have a Beta or a Gamma population.

Its mean is link^-1(x.beta), and its concentration dispersion^-2.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit

from partialpool.data.design import INTERCEPT
from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, listing, quoted
from partialpool.likelihoods import CONJUGATE
from partialpool.model.base import Model, Printed, as_printed
from partialpool.model.count_data import (
    count_notes,
    counts_of,
    rate_tails,
    separated,
    separation_tails,
    totals,
)
from partialpool.model.tails import Tail
from partialpool.model.values import Ask, GroupValue
from partialpool.numerics.arrays import Floats, Ints
from partialpool.request import Request
from partialpool.spec.syntax import show
from partialpool.terms.coefficients.glmm import GlmmCoefficients
from partialpool.terms.collection import Terms
from partialpool.terms.groups import Groups
from partialpool.terms.priors.covariance import Centring, Covariance
from partialpool.terms.priors.defaults import scale_prior
from partialpool.terms.priors.level import Level
from partialpool.terms.priors.space import Parameter, Scale


@dataclass(frozen=True, eq=False, kw_only=True)
class ConjugateModel(Model):
    coefficients: GlmmCoefficients
    dispersion: Scale
    events: Floats  # (J,), as is the next
    size: Floats

    conjugate = True

    @classmethod
    def of(cls, request: Request, data: Reduced) -> "ConjugateModel":
        _refuse_other_shapes(request, data)
        level = Level.of(data)
        coefficients = GlmmCoefficients(data, request.priors, level)
        events, size = totals(data, 0)
        usual = scale_prior(_unit(data, level), on_link=True)
        prior = request.priors.find("dispersion", None, "scale") or usual
        guess, noise_floor = _guess_dispersion(data, events, size, level.value)
        dispersion = Scale(Parameter("dispersion", prior), guess, noise_floor)
        one = np.eye(1)
        block = Covariance(
            [dispersion],
            correlations=[],
            uncentre=one,
            priors_at_zero=False,
            groups=len(events),
            noise=noise_floor**2 * one,
        )
        return cls(
            request=request,
            data=data,
            terms=Terms([Groups(data, 0, Centring(one, one[0], one), [block])]),
            own=coefficients.own,
            group_values=[GroupValue(0, 0, data.likelihood.value, "response")],
            coefficients=coefficients,
            dispersion=dispersion,
            events=events,
            size=size,
        )

    def under(self, request: Request) -> "ConjugateModel":
        return self.of(request, self.data)

    @cached_property
    def printed(self) -> Printed:
        return as_printed(self.coefficients.parameters, self.own)

    @cached_property
    def coefficient_tails(self) -> list[Tail]:
        of_separation = separation_tails(self.request, self.data, self.coefficients)
        return [*of_separation, *rate_tails(self.likelihood, self.coefficients, self.pinned)]

    def decay(self, grown: tuple[Scale, ...]) -> float:
        """As the dispersion grows, each group with a count inside its range costs its square."""
        inside = int((self.likelihood.side(self.events, self.size) == 0).sum())
        # A flat prior lets a log rate range as far as that square.
        flat = 0 if self.likelihood.bounded else sum(p.flat for p in self.coefficients.parameters)
        return 2.0 * (inside - flat)

    def traits(self, value: GroupValue) -> list[Floats]:
        return [self.size, self.events, (self.events + 0.5) / (self.size + self.size.mean() / 100)]

    def ask_effect(self, value: GroupValue, groups: Ints, new: bool = False) -> Ask:
        return Ask(self.ask(value, groups).linear.as_new(0, new), "response")

    def moment_bounds(self, ask: Ask) -> Floats:
        return np.full(len(ask.linear), np.inf)

    def notes(self) -> list[str]:
        return [*super().notes(), *count_notes(self.data, separated(self.data, self.coefficients))]


def _refuse_other_shapes(request: Request, data: Reduced) -> None:
    family = request.family
    general = CONJUGATE[family]
    likelihood = data.likelihood
    effects = [column.name for factor in data.factors for column in factor.effects.columns]
    if effects != [INTERCEPT] or (likelihood.bounded and request.formula.offset):
        no_offset = ", and no offset" if likelihood.bounded else ""
        raise InputError(
            f"The family {quoted(family)} takes one group term, (1 | group)"
            f"{no_offset}. For this formula use family='{general}'."
        )
    factor = data.factors[0]
    if varying := [show(v) for v in request.formula.variables if v not in factor.constant]:
        raise InputError(
            f"In the family {quoted(family)} all rows of a group share one {likelihood.value}, but "
            f"{listing(varying)} varies within {quoted(factor.name)}. Use family='{general}'."
        )


def _unit(data: Reduced, level: Level) -> float:
    """That of the dispersion's default prior."""
    if not data.likelihood.bounded:
        # At a dispersion of 0.6 WIDTH, the groups' log rates have an SD of about WIDTH.
        return 0.6 * (1 + level.spread)
    # Proportions differ by about dispersion * sqrt(p (1 - p)), so rare events need a small one. Once
    # groups differ it must not bind: it would hold down a skewed population's mean.
    return 0.6 * math.sqrt(expit(level.value) * expit(-level.value)) * (1 + 10 * level.spread)


def _guess_dispersion(
    data: Reduced, events: Floats, size: Floats, level: float
) -> tuple[float, float]:
    """A guess by moments, and its noise floor."""
    mean = data.likelihood.link.value(np.array(level))
    groups = np.count_nonzero(size)
    deviations = events - size * mean
    pearson = np.einsum("j,j->", deviations, deviations / np.maximum(size, 1e-300))
    pearson /= counts_of(data).unit_variance(mean)
    information = size.sum() * (1 if data.likelihood.bounded else float(mean))
    guess = min(max(pearson - groups, groups**0.5) / information, 4)
    return guess**0.5, (groups / information) ** 0.5

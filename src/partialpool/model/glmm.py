"""A regression with normal random terms whose rows are not normal: link(mean) = x.beta + z.u"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import polygamma

from partialpool.data.labels import distinct
from partialpool.data.reduced import Reduced
from partialpool.likelihoods.outcomes import Outcomes
from partialpool.model.base import Model, Printed, as_printed
from partialpool.model.count_data import count_notes, separated, separation_tails, totals
from partialpool.model.moments import group_bounds, mean_bound
from partialpool.model.tails import Tail, effects_decay
from partialpool.model.values import Ask, GroupValue, group_values_of
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, Index, Ints, sum_by
from partialpool.numerics.links import LOG, LOGIT
from partialpool.request import Request
from partialpool.terms.base import Scaling
from partialpool.terms.coefficients.glmm import GlmmCoefficients, GlmmDefaults
from partialpool.terms.collection import Terms, processes
from partialpool.terms.groups import Groups
from partialpool.terms.priors.covariance import Centring, covariances, link_noise
from partialpool.terms.priors.defaults import column_steps, scale_prior
from partialpool.terms.priors.level import Level
from partialpool.terms.priors.rough_fit import Rough
from partialpool.terms.priors.space import Scale
from partialpool.terms.smooth import smooths

_FEW_TRIALS = 5  # in a group, whose raw logits then can't spread as far as the true ones may
_GROUPS_TO_GUESS_BY = 20_000


@dataclass(frozen=True, eq=False, kw_only=True)
class Glmm(Model):
    coefficients: GlmmCoefficients
    level: Level

    @classmethod
    def of(
        cls,
        request: Request,
        data: Reduced,
        defaults: GlmmDefaults | None = None,
        level: Level | None = None,
    ) -> "Glmm":
        level = level or Level.of(data)
        coefficients = GlmmCoefficients(data, request.priors, level, defaults)
        terms = _terms(request, data, level, coefficients.defaults)
        own = coefficients.own
        if any(term.varies for term in terms.processes):
            own = own.with_vanishing_noise()
        return cls(
            request=request,
            data=data,
            terms=terms,
            own=own,
            group_values=group_values_of(data),
            coefficients=coefficients,
            level=level,
        )

    def under(self, request: Request) -> "Glmm":
        """The default priors rest on a rough fit, which holds while the same coefficients are known."""
        names = [column.name for column in self.data.design.fixed]
        known_before = [self.request.priors.is_known(name, "coef") for name in names]
        known_now = [request.priors.is_known(name, "coef") for name in names]
        defaults = self.coefficients.defaults if known_before == known_now else None
        return Glmm.of(request, self.data, defaults, self.level)

    @cached_property
    def printed(self) -> Printed:
        return as_printed(self.coefficients.parameters, self.own)

    @property
    def rough(self) -> Rough | None:
        """Unless the rows add up, for then Newton's method needs no such start."""
        return None if self.data.merging else self.coefficients.defaults.rough

    @property
    def canonical(self) -> bool:
        """Whether a group's counts enter through their sum, as in logistic and Poisson regression."""
        return self.data.merging == "sums" and self.likelihood.link in (LOG, LOGIT)

    @property
    def has_one_effect(self) -> bool:
        """Whether a group has at most one effect, and the groups are independent given the coefficients."""
        terms = self.terms
        single = len(self.data.factors) == len(self.group_values) == 1 and not terms.processes
        return (single or self.pinned) and not terms.smooths

    @cached_property
    def nested_intercepts(self) -> tuple[int, int] | None:
        """The outer and the inner factor, if the model is for plain counts and has only their two intercepts."""
        factors = self.data.factors
        terms = self.terms
        are_intercepts = [value.quantity == "response" for value in self.group_values]
        if self.data.merging != "sums" or are_intercepts != [True, True] or len(factors) != 2:
            return None
        if terms.processes or terms.smooths or len(terms.varying) != 2:
            return None
        return next(((1 - f, f) for f in (1, 0) if 1 - f in factors[f].enclosing), None)

    def most_information(self, factor: int) -> float:
        """The greatest precision with which one group's counts can fix its eta."""
        likelihood = self.likelihood
        events, size = totals(self.measured, factor)
        # Even one row's density bends over its own width, which counts as an information of 1.
        informations = 1 / _raw_variances(events, size, bounded=likelihood.bounded) + 1
        return float(informations.max() / np.min(likelihood.width(size)) ** 2)

    @property
    def obstacle(self) -> str:
        if not self.request.effects_df or (self.canonical and self.has_one_effect):
            return ""
        return (
            "Student-t effects come in several terms, with s() or a path, or with rows that are not "
            "plain logistic or Poisson counts"
        )

    @property
    def _finest_scale(self) -> tuple[Scale, int] | None:
        """The first SD of the term with the most groups, and their number, if they are many."""
        finest = max(self.terms.varying, key=lambda term: term.count, default=None)
        if finest is None or finest.count < costs.MANY_GROUPS:
            return None
        return finest.scales[0], finest.count

    @property
    def many_groups_differ(self) -> bool:
        """Whether they do by clearly more than noise."""
        if not self._finest_scale:
            return False
        scale, groups = self._finest_scale
        return scale.guess**2 * math.sqrt(groups) > 4 * scale.noise_floor**2

    @property
    def many_groups_are_skewed(self) -> bool:
        """Whether their few rows only bound their widely spread effects from one side."""
        if not self._finest_scale:
            return False
        scale = self._finest_scale[0]
        # The guess for a nested term includes the variance of the terms around it.
        others = sum(term.scales[0].guess ** 2 for term in self.terms.varying) - scale.guess**2
        return scale.guess**2 - others > scale.noise_floor**2 > 1

    @cached_property
    def pooled_rows(self) -> tuple[Index, Outcomes]:
        """Without effects, counts with the same covariates add up: one row of each kind, and their sums."""
        data = self.measured
        if not data.merging or data.design.penalised:
            return slice(None), data.outcomes
        examples, kinds = distinct([*self.coefficients.x, self.coefficients.offset])
        return examples, Outcomes(self.likelihood, sum_by(kinds, data.y), sum_by(kinds, data.size))

    @cached_property
    def separated_names(self) -> list[str]:
        """The coefficients that the data limit on one side only."""
        return separated(self.data, self.coefficients)

    @cached_property
    def coefficient_tails(self) -> list[Tail]:
        return separation_tails(self.request, self.data, self.coefficients)

    def decay(self, grown: tuple[Scale, ...]) -> float:
        """A group costs one power if its rows bound its effect on both sides; for the noise, a row does."""
        data = self.data
        flat = [parameter.flat for parameter in self.coefficients.parameters]
        own = zip(self.likelihood.own, self.own.blocks, strict=False)
        if any(block in grown and not spec.levels_off for spec, block in own):
            return float(data.count @ (data.outcomes.sides == 0)) - sum(flat)
        growing = [term for term in self.terms.varying if set(term.scales) & set(grown)]
        if data.two_sided or not growing:
            return effects_decay(data, self.terms, grown, data.linear.x[flat])
        bounded = ((data.outcomes.sides_by(term.fitted.levels[0]) == 0).sum() for term in growing)
        return float(max(bounded) - sum(flat))

    def traits(self, value: GroupValue) -> list[Floats]:
        if self.pinned:
            return []
        events, size = totals(self.data, value.factor)
        if not self.likelihood.counts:
            return [size, events / size]
        return [events, size, (events + 0.5) / (size + size.mean() / 100)]

    @cached_property
    def _mean_bounds(self) -> tuple[float, dict[int, Floats]]:
        """Of all means on a log link, and by factor those of each group's."""
        if not self.rough:
            return math.inf, {}
        own = self.coefficients.defaults.own.fitted
        known = [isinstance(block, Scale) and not block.axes for block in self.own.blocks]
        by_group = {
            term.factor: group_bounds(self.data, term.factor, self.rough.eta, own, sd.guess)
            for term in self.terms.groups
            if (sd := term.scales[0]).axes
        }
        varying = [term.factor for term in self.terms.groups if term.varies]
        return mean_bound(self.data, own, known, varying), by_group

    def moment_bounds(self, ask: Ask) -> Floats:
        bounds = super().moment_bounds(ask)
        if self.link(ask) != LOG:
            return bounds
        shared, by_group = self._mean_bounds
        for f, of_groups in by_group.items():
            codes = ask.linear.codes[f]
            named = ask.linear.z[f].any(axis=0) & (codes >= 0)
            bounds = np.where(named, np.minimum(bounds, of_groups[codes.clip(0)]), bounds)
        return np.asarray(np.minimum(bounds, shared))

    def notes(self) -> list[str]:
        return [*super().notes(), *count_notes(self.data, self.separated_names)]


def _terms(request: Request, data: Reduced, level: Level, defaults: GlmmDefaults) -> Terms:
    given = request.priors
    rough = defaults.rough
    usual = scale_prior(defaults.unit, on_link=not data.two_sided)
    centrings = [Centring.of(data, f) for f in range(len(data.factors))]
    guesses = []
    for codes, centring in zip(data.linear.codes, centrings, strict=True):
        guess, noise_floor = _guess_sd(data, codes, level, rough)
        guesses.append([(guess / spread, noise_floor / spread) for spread in centring.spreads])
    groups = []
    for f, of_factor in enumerate(guesses):
        if columns := data.factors[f].effects.columns:
            steps = column_steps(data, columns)
            blocks = covariances(data, f, centrings[f], given, usual, steps, of_factor)
            groups.append(Groups(data, f, centrings[f], blocks))
    link_noise(data, {term.factor: term.covariances for term in groups}, sigma=None)
    error_of_mean = (rough.information.sum() + level.unit**-2) ** -0.5 if rough else level.unit
    scaling = Scaling(usual, lambda _, levels: _guess_sd(data, levels, level, rough))
    return Terms(
        groups, smooths(data, given, usual, error_of_mean), processes(data, given, scaling)
    )


def _guess_sd(data: Reduced, codes: Ints, level: Level, rough: Rough | None) -> tuple[float, float]:
    """The SD of the groups that have these codes, and its noise floor: by moments, from their raw estimates."""
    likelihood = data.likelihood
    unit = level.unit
    by_agreement = 0.0
    if rough and not data.merging:
        information = sum_by(codes, rough.information) + 1e-9 / unit**2
        scores = rough.score + rough.information * rough.row_effects
        estimates = sum_by(codes, scores) / information
        variances = 1 / information
    else:
        events = sum_by(codes, data.y)
        size = sum_by(codes, data.size)
        sample = np.flatnonzero(size > 0)[:: len(size) // _GROUPS_TO_GUESS_BY + 1]
        events = events[sample]
        size = size[sample]
        estimates = likelihood.rough(events, size) - level.value
        variances = _raw_variances(events, size, bounded=likelihood.bounded)
        variances *= likelihood.width(size) ** 2
        if likelihood.link == LOGIT and np.median(size) <= _FEW_TRIALS:
            by_agreement = _logit_variance(events, size)
    noise_floor = float(np.mean(1 / variances) ** -0.5)
    weights = 1 / (variances + unit**2) ** (1 if data.merging else 2)
    excess = np.average(estimates**2 - variances, weights=weights)
    least = min(noise_floor, unit) ** 2 / math.sqrt(codes.max() + 5)
    return math.sqrt(max(excess, least, by_agreement)), noise_floor


def _raw_variances(events: Floats, size: Floats, *, bounded: bool) -> Floats:
    """Of groups' own logits or log rates. Half an event, and half a failure, keep those finite."""
    return 1 / (events + 0.5) + (1 / (size - events + 0.5) if bounded else 0)


def _logit_variance(events: Floats, trials: Floats) -> float:
    """That of the beta distribution under which two trials of one group agree as often as these do."""
    rate = (events.sum() + 0.5) / (trials.sum() + 1)
    variance = rate * (1 - rate)
    excess = ((events - trials * rate) ** 2 - trials * variance).sum()
    # One more pair, of independent trials, keeps the estimate finite where all agree.
    correlation = excess / (variance * (2 + (trials * (trials - 1)).sum()))
    if not 0 < correlation < 1:
        return 0.0
    shapes = np.array([rate, 1 - rate]) * (1 / correlation - 1)
    return float(polygamma(1, shapes).sum())

"""A regression with normal group effects whose rows are not normal: link(mean) = x.beta + z.u"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from partialpool.data.design import INTERCEPT
from partialpool.data.reduced import Linear, Reduced
from partialpool.likelihoods.base import Likelihood
from partialpool.model.count_data import counts_of, separation_tails, totals
from partialpool.model.effects import Tail, effect_rank
from partialpool.model.values import GroupValue, group_values_of
from partialpool.numerics import costs
from partialpool.numerics.arrays import Bools, Floats, Index, sum_by
from partialpool.numerics.links import LOG, LOGIT
from partialpool.request import Request
from partialpool.spec.priors import Prior, Priors, default, known
from partialpool.terms.defaults import column_steps, scale_prior
from partialpool.terms.glmm_coefficients import GlmmCoefficients, GlmmDefaults
from partialpool.terms.groups import Centring, Covariance, covariances, with_inner_blur
from partialpool.terms.level import Level
from partialpool.terms.own import OwnParameters
from partialpool.terms.rough_fit import Rough, own_estimates
from partialpool.terms.smooth import Smooths
from partialpool.terms.space import Parameter, Scale

FLAT = 100.0  # an SD that stands for a flat prior, in units over the term's spread


@dataclass(frozen=True)
class _Source:
    """From the sums of a full model to those of one factor's groups, each on its own."""

    full: "Glmm"
    factor: int
    shared: Bools  # the fixed columns that are no part of the groups' own terms
    share: Floats  # of the other columns in each of those, which the own terms take over
    centres: Floats  # (q,) of the own terms' wide priors

    def __call__(self, linear: Linear) -> Linear:
        x, z = linear.x[self.shared] - self.share @ linear.x[~self.shared], linear.z[self.factor]
        codes = (linear.codes[self.factor],)
        return replace(linear, x=x, z=(z,), codes=codes, offset=linear.offset + self.centres @ z)


@dataclass(frozen=True)
class Glmm:
    request: Request
    data: Reduced
    coefficients: GlmmCoefficients
    centrings: list[Centring]
    blocks: list[list[Covariance]]  # by factor
    group_values: list[GroupValue]
    level: Level
    smooths: Smooths
    derived: bool = False  # whether it is another pooling of the user's model
    source: _Source | None = None  # if that is no pooling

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
        usual = scale_prior(coefficients.defaults.unit, on_link=not data.two_sided)
        centrings, guesses, blocks = (
            [Centring.of(data, f) for f in range(len(data.factors))],
            [],
            [],
        )
        for f, centring in enumerate(centrings):
            guess, blur = _guess_sd(data, f, level, coefficients.defaults.rough)
            guesses.append([(guess / spread, blur / spread) for spread in centring.spreads])
        for f, own in enumerate(with_inner_blur(data, guesses)):
            steps = column_steps(data, data.factors[f].effects.columns)
            blocks.append(covariances(data, f, centrings[f], request.priors, usual, steps, own))
        rough = coefficients.defaults.rough
        error = (rough.information.sum() + level.unit**-2) ** -0.5 if rough else level.unit
        smooths = Smooths(data, request.priors, usual, error)
        return cls(
            request, data, coefficients, centrings, blocks, group_values_of(data), level, smooths
        )

    @property
    def likelihood(self) -> Likelihood:
        return self.data.likelihood

    @property
    def own(self) -> OwnParameters:
        return self.coefficients.own

    @property
    def rough(self) -> Rough | None:
        """Unless the rows add up, for then Newton's method needs no such start."""
        return None if self.data.merging else self.coefficients.defaults.rough

    @property
    def canonical(self) -> bool:
        """Whether a group's counts enter through their sum, as the exact rule for one effect needs."""
        return self.data.merging == "sums" and self.likelihood.link in (LOG, LOGIT)

    @cached_property
    def printed(self) -> tuple[list[Parameter], Floats, Floats]:
        """The coefficients, or with thresholds those in the intercept's place; and each one's
        loadings (., printed) on the coefficients, and on the values of the own parameters."""
        parameters, thresholds = self.coefficients.parameters, self.own.thresholds
        p, n = len(parameters), self.own.width
        if not thresholds or INTERCEPT not in (parameter.name for parameter in parameters[:1]):
            return parameters, np.eye(p), np.zeros((n, p))
        loadings = np.hstack([np.eye(p)[:, 1:], np.repeat(-np.eye(p, 1), n, axis=1)])
        return [*parameters[1:], *thresholds.printed], loadings, np.eye(n, p - 1 + n, p - 1)

    @property
    def scales(self) -> list[list[Scale]]:
        return [[scale for block in blocks for scale in block.scales] for blocks in self.blocks]

    @property
    def varying(self) -> list[int]:
        """The factors whose groups may differ."""
        return [f for f, own in enumerate(self.scales) if any(s.prior.known != 0 for s in own)]

    @property
    def has_one_effect(self) -> bool:
        return (len(self.group_values) == 1 or not self.varying) and not self.smooths.count

    @property
    def many_groups_differ(self) -> bool:
        """Whether the first factor's do, and by clearly more than noise."""
        if not self.varying or (groups := len(self.data.factors[0])) < costs.MANY_GROUPS:
            return False
        scale = self.scales[0][0]
        return scale.guess**2 * math.sqrt(groups) > 4 * scale.blur**2

    def own_values(self, term: GroupValue, groups: Index) -> Linear:
        if self.source:
            return self.source(
                self.source.full.own_values(replace(term, factor=self.source.factor), groups)
            )
        return self.data.own_values(term.factor, term.column, groups, self.data.reference)

    def separation_tails(self) -> list[Tail]:
        return separation_tails(self.request, self.data, self.coefficients)

    def decay(self, grown: tuple[Scale, ...]) -> float:
        """A group costs one power if its rows bound its effect on both sides; for the noise, a row does."""
        outcomes, flat = self.data.outcomes, [p.flat for p in self.coefficients.parameters]
        own = [
            spec
            for spec, block in zip(self.likelihood.own, self.own.blocks, strict=False)
            if block in grown
        ]
        if any(not spec.levels_off for spec in own):
            return float(self.data.count @ (outcomes.sides == 0)) - sum(flat)
        columns = [
            (t.factor, t.column)
            for t in self.group_values
            if self.scales[t.factor][t.column] in grown
        ]
        if self.data.two_sided or not columns:
            return effect_rank(self.data, columns, self.data.linear.x[flat]) + self.smooths.decay(
                grown
            )
        bounded = ((outcomes.sides_by(self.data.linear.codes[f]) == 0).sum() for f, _ in columns)
        return float(max(bounded) - sum(flat))

    def _shared(self, f: int) -> Bools:
        factor = self.data.factors[f]
        terms = range(len(factor.effects.columns))
        return np.array(
            [not any(factor.includes(t, c) for t in terms) for c in self.data.design.fixed], bool
        )

    def by_totals(self, f: int) -> bool:
        """Whether a group's own rows say no more than their sums do."""
        own = [term.quantity for term in self.group_values if term.factor == f]
        shared = self._shared(f).any() or self.smooths.count
        plain = self.data.merging and not shared and not self.data.offset.any()
        return own == ["response"] and bool(plain)

    def _alone(self, f: int) -> Reduced:
        """With one factor, whose terms form one block, so that all its slopes are centred."""
        data, factor = self.data, self.data.factors[f]
        effects = replace(factor.effects, blocks=(slice(0, len(factor.effects.columns)),))
        return replace(
            data,
            linear=replace(data.linear, z=(data.linear.z[f],), codes=(data.linear.codes[f],)),
            factors=(replace(factor, effects=effects, enclosing=()),),
        )

    def raw(self, term: GroupValue, beta: Floats, values: Floats) -> Floats:
        """From the maximum likelihood of all the group's own terms.

        The bends and the shared slopes are `beta`, and the family's own parameters have these `values` (1, W).
        """
        data, f, unit, bends = self.data, term.factor, self.level.unit, self.smooths.count
        centring, ask = Centring.of(self._alone(f), 0), self.own_values(term, slice(None))
        z, wanted = (
            centring.apply(z) / centring.spreads[:, None] for z in (data.linear.z[f], ask.z[f])
        )
        offset, codes = data.offset + beta @ data.linear.with_bends(bends), data.linear.codes[f]
        own = [each[0] for each in self.own.at(values, data.linear.own)]
        found = own_estimates(unit * z, offset, data.outcomes, own, codes, wanted)
        value = beta @ ask.with_bends(bends) + unit * found
        if term.quantity == "response":
            sides = data.outcomes.sides_by(codes)
            value = np.where(sides == 0, value, 1e3 * sides)
            own = [each[0] for each in self.own.at(values, ask.own)]
            value = self.likelihood.mean(np.asarray(ask.size), value, *own)
        return np.where(np.isfinite(value), value, np.nan)

    def _derived(
        self, data: Reduced, priors: dict[str, Prior], defaults: GlmmDefaults | None
    ) -> "Glmm":
        given = Priors().replacing(priors | self.own.given_priors() | self.smooths.given_priors())
        request = replace(self.request, priors=given, method="bayes", effects_df=None)
        return replace(Glmm.of(request, data, defaults, self.level), derived=True)

    def complete(self) -> "Glmm":
        """In which groups do not differ."""
        priors, defaults = self.coefficients.given_priors(), self.coefficients.defaults
        priors |= {p.name: known(0) for blocks in self.blocks for b in blocks for p in b.parameters}
        thresholds = self.own.thresholds.printed if self.own.thresholds else []
        priors |= {p.name: p.prior for p in thresholds if p.prior and not p.prior.default}
        free = self.coefficients.basis.free.all()
        return self._derived(self.data, priors, defaults if free else None)

    def unpooled(self, f: int) -> "Glmm":
        """In which a factor's own terms have independent, all but flat priors, beside the shared slopes."""
        data, block, shared = self._alone(f), self.coefficients, self._shared(f)
        x, columns = data.linear.x, data.factors[0].effects.columns
        centres = np.array([column.name == INTERCEPT for column in columns]) * self.level.value
        share = np.linalg.lstsq(x[~shared].T, x[shared].T)[0].T
        source = _Source(self, f, shared, share, centres * (not data.merging))
        data = (
            self._with_prior_rows(data, source)
            if data.merging
            else _bounded_groups(data, source(self.data.linear), self.level.unit)
        )
        design = replace(data.design, fixed=tuple(compress(data.design.fixed, shared)))
        names = {column.name for column in design.fixed}
        priors = {
            p.name: p.prior
            for p in block.parameters
            if p.name in names and p.prior and not p.prior.default
        }
        for scale, spread in zip(
            self.scales[f], Centring.of(self._alone(f), 0).spreads, strict=True
        ):
            priors[scale.parameters[0].name] = default("known", FLAT * self.level.unit / spread)
        priors["cor"] = default("known", 0)
        defaults = block.defaults.take(shared[block.basis.free])
        model = self._derived(replace(data, design=design), priors, defaults)
        return replace(model, source=source)

    def _with_prior_rows(self, data: Reduced, source: _Source) -> Reduced:
        """For counts that add up, one more row in each group carries the intercept's prior."""
        intercepts = [
            t for t in self.group_values if t.factor == source.factor and t.quantity == "response"
        ]
        parts = [self.data.linear, *(self.own_values(t, slice(None)) for t in intercepts)]
        linear, (events, size) = source(Linear.concatenate(parts)), counts_of(data).prior_row

        def padded(values: Floats, value: float) -> Floats:
            return np.append(values, np.full(len(linear) - len(values), value))

        return replace(
            data,
            linear=linear,
            y=padded(data.y, events),
            size=padded(data.size, size or 1e-12 * data.size.mean()),
            variables={v: padded(values, values[0]) for v, values in data.variables.items()},
            offset=padded(data.offset, 0),
            count=padded(data.count, 0),
            one=padded(data.one, 1),
        )


def _bounded_groups(data: Reduced, linear: Linear, unit: float) -> Reduced:
    """A group whose rows bound it on one side only has no estimate of its own.

    Its rows are held far to the other side, where they speak only of the family's own parameters.
    """
    (codes,), (z,) = linear.codes, linear.z
    sides = np.nan_to_num(data.outcomes.sides_by(codes))[codes]
    far = data.likelihood.rough(data.y, data.size) + 30 * unit * sides
    bends = None if linear.bends is None else linear.bends * (sides == 0)
    z = z * np.where(sides, 1e-4, 1)
    return replace(
        data,
        linear=replace(linear, x=linear.x * (sides == 0), z=(z,), offset=0.0, bends=bends),
        offset=np.where(sides, far, data.offset + linear.offset),
    )


def _guess_sd(data: Reduced, f: int, level: Level, rough: Rough | None) -> tuple[float, float]:
    """And its blur, from the spread of the groups' own estimates."""
    likelihood, codes, unit = data.likelihood, data.linear.codes[f], level.unit
    if rough and not data.merging:
        information = sum_by(codes, rough.information) + 1e-9 / unit**2
        scores = rough.score + rough.information * rough.row_effects
        estimates, variances = sum_by(codes, scores) / information, 1 / information
    else:
        events, size = totals(data, f)
        sample = np.flatnonzero(size > 0)[:: len(size) // 20_000 + 1]
        events, size = events[sample], size[sample]
        estimates = likelihood.rough(events, size) - level.value
        variances = 1 / (events + 0.5) + (1 / (size - events + 0.5) if likelihood.bounded else 0)
        variances *= likelihood.width(size) ** 2
    blur = float(np.mean(1 / variances) ** -0.5)
    excess = np.average(
        estimates**2 - variances, weights=1 / (variances + unit**2) ** (2 - bool(data.merging))
    )
    return math.sqrt(max(excess, min(blur, unit) ** 2 / math.sqrt(len(data.factors[f]) + 4))), blur

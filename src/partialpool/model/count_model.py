"""A regression with normal group effects whose rows are not normal: link(mean) = x.beta + z.u"""

import math
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from partialpool.data.design import INTERCEPT
from partialpool.data.reduced import Linear, Reduced
from partialpool.likelihoods.base import Likelihood
from partialpool.model.base import Tail, Term
from partialpool.model.count_data import ratio, separation_tails, totals
from partialpool.numerics import costs
from partialpool.numerics.arrays import Bools, Floats, Index
from partialpool.request import Request
from partialpool.spec.priors import Priors, default, known
from partialpool.terms.defaults import CountDefaults, Level, column_steps, scale_prior
from partialpool.terms.fixed import CountCoefficients
from partialpool.terms.groups import Centring, Covariance, covariances, with_inner_blur
from partialpool.terms.rough_fit import own_estimates
from partialpool.terms.space import Scale

_FLAT = 100.0  # an SD that stands for a flat prior, over the term's spread


@dataclass(frozen=True)
class _Source:
    """From the sums of a full model to those of one factor's groups, each on its own."""

    full: "CountModel"
    factor: int
    shared: Bools  # the fixed columns that are no part of the groups' own terms
    share: Floats  # of the other columns in each of those, which the own terms take over

    def __call__(self, linear: Linear) -> Linear:
        x = linear.x[self.shared] - self.share @ linear.x[~self.shared]
        return Linear(x, (linear.z[self.factor],), (linear.codes[self.factor],))


@dataclass(frozen=True)
class CountModel:
    request: Request
    data: Reduced
    coefficients: CountCoefficients
    centrings: list[Centring]
    blocks: list[list[Covariance]]  # by factor
    terms: list[Term]
    derived: bool = False  # whether it is another pooling of the user's model
    source: _Source | None = None  # if that is no pooling

    @classmethod
    def of(
        cls, request: Request, data: Reduced, defaults: CountDefaults | None = None
    ) -> "CountModel":
        likelihood = request.likelihood
        level = Level.of(data, likelihood)
        coefficients = CountCoefficients(data, request.priors, level, defaults)
        usual = scale_prior(coefficients.defaults.unit, on_link=True)
        centrings, guesses, blocks = (
            [Centring.of(data, f) for f in range(len(data.factors))],
            [],
            [],
        )
        for f, centring in enumerate(centrings):
            guess, blur = _guess_sd(*totals(data, f), level)
            guesses.append([(guess / spread, blur / spread) for spread in centring.spreads])
        for f, own in enumerate(with_inner_blur(data, guesses)):
            steps = column_steps(data, data.factors[f].effects.columns)
            blocks.append(covariances(data, f, centrings[f], request.priors, usual, steps, own))
        terms = [
            Term(f, t, likelihood.value, "response") if c.name == INTERCEPT else Term(f, t, c.name)
            for f, factor in enumerate(data.factors)
            for t, c in enumerate(factor.effects.columns)
        ]
        return cls(request, data, coefficients, centrings, blocks, terms)

    @property
    def likelihood(self) -> Likelihood:
        return self.request.likelihood

    @property
    def scales(self) -> list[list[Scale]]:
        return [[scale for block in blocks for scale in block.scales] for blocks in self.blocks]

    @property
    def varying(self) -> list[int]:
        """The factors whose groups may differ."""
        return [f for f, own in enumerate(self.scales) if any(s.prior.known != 0 for s in own)]

    @property
    def has_one_effect(self) -> bool:
        return len(self.terms) == 1 or not self.varying

    @property
    def many_groups_differ(self) -> bool:
        """Whether the first factor's do, and by clearly more than noise."""
        if not self.varying or (groups := len(self.data.factors[0])) < costs.MANY_GROUPS:
            return False
        scale = self.scales[0][0]
        return scale.guess**2 * math.sqrt(groups) > 4 * scale.blur**2

    def own_values(self, term: Term, groups: Index) -> Linear:
        if self.source:
            return self.source(
                self.source.full.own_values(replace(term, factor=self.source.factor), groups)
            )
        return self.data.own_values(term.factor, term.column, groups, self.data.reference)

    def separation_tails(self) -> list[Tail]:
        return separation_tails(self.request, self.data, self.likelihood, self.coefficients)

    def decay(self, grown: tuple[Scale, ...]) -> float:
        """A group costs one power if its counts bound its effect on both sides."""
        bounded = [
            (self.likelihood.side(*totals(self.data, f)) == 0).sum()
            for f, scales in enumerate(self.scales)
            if any(scale in grown for scale in scales)
        ]
        return float(max(bounded) - sum(p.kind == "flat" for p in self.coefficients.priors))

    def _shared(self, f: int) -> Bools:
        factor = self.data.factors[f]
        terms = range(len(factor.effects.columns))
        return np.array(
            [not any(factor.includes(t, c) for t in terms) for c in self.data.design.fixed], bool
        )

    def by_totals(self, f: int) -> bool:
        """Whether a group's own rows say no more than their sums do."""
        own = [term.quantity for term in self.terms if term.factor == f]
        return own == ["response"] and not self._shared(f).any() and not self.data.offset.any()

    def _alone(self, f: int) -> Reduced:
        """With one factor, whose terms form one block, so that all its slopes are centred."""
        data, factor = self.data, self.data.factors[f]
        effects = replace(factor.effects, blocks=(slice(0, len(factor.effects.columns)),))
        return replace(
            data,
            linear=Linear(data.linear.x, (data.linear.z[f],), (data.linear.codes[f],)),
            factors=(replace(factor, effects=effects, enclosing=()),),
        )

    def raw(self, term: Term, beta: Floats) -> Floats:
        """From the maximum likelihood of all the group's own terms, given the shared slopes."""
        data, f, likelihood = self.data, term.factor, self.likelihood
        events, size = totals(data, f)
        centring, ask = Centring.of(self._alone(f), 0), self.own_values(term, slice(None))
        z, wanted = (
            centring.apply(z) / centring.spreads[:, None] for z in (data.linear.z[f], ask.z[f])
        )
        offset = data.offset + beta @ data.linear.x
        value = beta @ ask.x + own_estimates(
            z, offset, data.y, data.size, data.linear.codes[f], likelihood, wanted
        )
        if term.quantity != "response":
            return np.where(np.isfinite(value), value, np.nan)
        return np.where(
            likelihood.side(events, size), ratio(events, size), likelihood.link.value(value)
        )

    def complete(self) -> "CountModel":
        """In which groups do not differ."""
        priors = self.coefficients.given_priors()
        priors |= {p.name: known(0) for blocks in self.blocks for b in blocks for p in b.parameters}
        request = replace(
            self.request, priors=Priors().replacing(priors), method="bayes", effects_df=None
        )
        defaults = self.coefficients.defaults if self.coefficients.basis.free.all() else None
        return replace(CountModel.of(request, self.data, defaults), derived=True)

    def unpooled(self, f: int) -> "CountModel":
        """In which a factor's own terms have independent priors, beside the shared slopes.

        One more row in each group carries the intercept's prior.
        """
        data, block, shared = self._alone(f), self.coefficients, self._shared(f)
        source = _Source(
            self, f, shared, np.linalg.lstsq(data.linear.x[~shared].T, data.linear.x[shared].T)[0].T
        )
        intercepts = [t for t in self.terms if t.factor == f and t.quantity == "response"]
        linear = source(
            Linear.concatenate(
                [self.data.linear, *(self.own_values(t, slice(None)) for t in intercepts)]
            )
        )
        events, size = self.likelihood.prior_row

        def padded(values: Floats, value: float) -> Floats:
            return np.append(values, np.full(len(linear) - len(values), value))

        own = replace(
            data,
            design=replace(data.design, fixed=tuple(compress(data.design.fixed, shared))),
            linear=linear,
            y=padded(data.y, events),
            size=padded(data.size, size or 1e-12 * data.size.mean()),
            variables={v: padded(values, values[0]) for v, values in data.variables.items()},
            offset=padded(data.offset, 0),
            count=padded(data.count, 0),
            one=padded(data.one, 1),
        )
        names = {column.name for column in own.design.fixed}
        priors = {name: prior for name, prior in block.given_priors().items() if name in names}
        for scale, spread in zip(self.scales[f], Centring.of(data, 0).spreads, strict=True):
            priors[scale.parameters[0].name] = default("known", _FLAT / spread)
        given = Priors().replacing(priors | {"cor": default("known", 0)})
        request = replace(self.request, priors=given, method="bayes", effects_df=None)
        model = CountModel.of(request, own, block.defaults.take(shared[block.basis.free]))
        return replace(model, derived=True, source=source)


def _guess_sd(events: Floats, size: Floats, level: Level) -> tuple[float, float]:
    """And its blur, from the spread of the groups' own logits or logs."""
    sample, bounded = np.flatnonzero(size > 0)[:: len(size) // 20_000 + 1], level.likelihood.bounded
    groups, events, size = len(size), events[sample] + 0.5, size[sample]
    rest = size - events + 1 if bounded else size
    variances = 1 / events + bounded / rest
    blur = float(np.mean(1 / variances) ** -0.5)
    squares = (np.log(events / rest) - level.value) ** 2
    excess = np.average(squares - variances, weights=1 / (variances + 1))
    return math.sqrt(max(excess, min(blur, 1) ** 2 / math.sqrt(groups + 4))), blur

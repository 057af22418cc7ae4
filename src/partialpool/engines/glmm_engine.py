"""What the engines of a `Glmm` share."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

import numpy as np

from partialpool.data.design import INTERCEPT
from partialpool.data.labels import rank_integers
from partialpool.data.reduced import Linear
from partialpool.engines.base import Ask, Collapsed, Engine
from partialpool.engines.unpooled_counts import CountsUnpooled
from partialpool.likelihoods.outcomes import of_rows
from partialpool.model.count_data import count_notes, counts_of, ratio, repeat_statistic, totals
from partialpool.model.effects import few_groups_notes
from partialpool.model.glmm import Glmm
from partialpool.model.moments import group_bounds, mean_bound
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Bools, Floats, Index, Ints, sum_by
from partialpool.numerics.links import IDENTITY, LOG, Link
from partialpool.terms.rough_fit import own_estimates
from partialpool.terms.space import Parameter, Scale

Maker: TypeAlias = Callable[[Glmm], Engine]  # chooses the engine for another pooling


class GlmmEngine(Engine):
    def __init__(self, model: Glmm, make: Maker) -> None:
        self.model, self.make, self.request, self.data = model, make, model.request, model.data
        self.group_values, self.centrings, self.pinned = (
            model.group_values,
            model.centrings,
            not model.varying,
        )
        self.smooths = model.smooths

    @abstractmethod
    def coefficients_at(self, theta: Floats) -> Floats:
        """The bends' and then the printed ones, at one node."""

    @abstractmethod
    def fitted(self, theta: Floats, without: int | None = None) -> tuple[Floats, float]:
        """At one node, each row's eta, perhaps `without` a factor; and the parameters in effect."""

    def check_priors(self) -> None:
        if not self.model.derived:
            self.check(self.model.scales)

    def ask(self, term: GroupValue, groups: Index = slice(None)) -> Ask:
        return Ask(self.model.own_values(term, groups), term.quantity, term.factor)

    @property
    def population(self) -> list[Parameter]:
        """The SDs and the family's own parameters. Without pooling, the first are no part of the model."""
        blocks = [] if self.model.source else [b for own in self.model.blocks for b in own]
        others = *self.smooths.scales, *self.model.own.blocks
        return [p for block in (*blocks, *others) for p in block.parameters]

    def own_values(self, theta: Floats) -> Floats:
        return self.space.last(theta, self.model.own.width)

    def own_at(self, theta: Floats, linear: Linear) -> list[Floats]:
        return self.model.own.at(self.own_values(theta), linear.own)

    def link(self, ask: Ask) -> Link:
        return self.likelihood.mean_link if ask.quantity == "response" else IDENTITY

    def from_eta(self, ask: Ask, theta: Floats, eta: Floats) -> Floats:
        """What is asked for, on its link's scale, from the sums eta (..., K, M)."""
        linear = ask.linear
        if ask.quantity == "printed" and linear.own is not None:
            return eta + self.own_values(theta) @ linear.own
        if ask.quantity == "response" and not self.likelihood.plain_mean:
            return self.likelihood.working_mean(
                np.asarray(linear.size), eta, *self.own_at(theta, linear)
            )
        return eta

    @cached_property
    def _mean_bounds(self) -> tuple[float, dict[int, Floats]]:
        """Of all means on a log link, and by factor those of each group's."""
        model, data = self.model, self.data
        if not model.rough:
            return math.inf, {}
        own = model.coefficients.defaults.own.fitted
        known = [isinstance(block, Scale) and not block.axes for block in model.own.blocks]
        free = {f: scales[0] for f, scales in enumerate(model.scales) if scales[0].axes}
        by_group = {
            f: group_bounds(data, f, model.rough.eta, own, s.guess) for f, s in free.items()
        }
        return mean_bound(data, own, known, model.varying), by_group

    def unseen_bounds(self, ask: Ask, unseen: Bools) -> Floats:
        """A new group's rate has the mean exp(sd^2 / 2), which few priors on the SD can tame."""
        df, bound = self.request.effects_df, math.inf
        if self.link(ask) != LOG:
            return np.where(unseen & (self.link(ask) == IDENTITY), df or bound, bound)
        for prior in (scale.prior for scales in self.model.scales for scale in scales):
            if prior.known is None and math.isinf(prior.support[1]):
                # More groups only add a power to the SD's tail, and the exponential outruns any.
                bound = min(bound, 1 / prior.arguments[0] if prior.kind == "half_normal" else 0)
        shared, by_group = self._mean_bounds
        bounds = np.minimum(np.where(unseen, 0 if df else bound, np.inf), shared)
        for f, own in by_group.items():
            codes, named = ask.linear.codes[f], ask.linear.z[f].any(axis=0)
            bounds = np.where(named & (codes >= 0), np.minimum(bounds, own[codes.clip(0)]), bounds)
        return bounds

    def alike(self, term: GroupValue) -> tuple[Ints, Ints] | None:
        return self.data.same_covariates(term.factor) if self.pinned else None

    def traits(self, term: GroupValue) -> list[Floats]:
        if self.pinned:
            return []
        events, size = totals(self.data, term.factor)
        if not self.likelihood.counts:
            return [size, events / size]
        return [events, size, (events + 0.5) / (size + size.mean() / 100)]

    def raw(self, term: GroupValue, theta: Floats) -> Floats:
        if self.model.by_totals(term.factor):
            return ratio(*totals(self.data, term.factor))
        return self.model.raw(term, self.coefficients_at(theta), self.own_values(theta))

    def unpooled(self, factor: int) -> Collapsed:
        if not self.model.by_totals(factor):
            return self.make(self.model.unpooled(factor))
        (term,) = (term for term in self.group_values if term.factor == factor)
        return CountsUnpooled(self.request, self.data, term)

    def complete(self) -> Collapsed:
        return self.make(self.model.complete())

    def notes(self, theta: Floats) -> list[str]:
        few = few_groups_notes(self.data, self.model.scales, self.request.method)
        return [*few, *count_notes(self.data, self.model.coefficients)]

    def score_limit(self, theta: Floats, term: GroupValue, groups: Ints) -> Floats | float:
        """The root of each group's likelihood ratio, which allows for the skew of a few rows."""
        if self.data.factors[term.factor].effects.columns[term.column].name != INTERCEPT:
            return math.inf
        middle, data, unit = theta[len(theta) // 2][None], self.data, self.model.level.unit
        rows = np.flatnonzero(np.isin(data.linear.codes[term.factor], groups))
        codes, outcomes = (
            rank_integers(data.linear.codes[term.factor][rows])[1],
            data.outcomes.take(rows),
        )
        own = [of_rows(each[0], rows) for each in self.own_at(middle, data.linear)]
        eta, ones = self.fitted(middle, term.factor)[0][rows], np.ones((1, len(rows)))
        with np.errstate(all="ignore"):
            shifts = own_estimates(
                unit * ones, eta, outcomes, own, codes, ones[:, : codes.max() + 1]
            )
            sides = np.nan_to_num(outcomes.sides_by(codes))
            best = eta + unit * np.where(np.isfinite(shifts), shifts, 30 * sides)[codes]
            gains = sum_by(codes, outcomes.log_density(best, own) - outcomes.log_density(eta, own))
        return np.asarray(np.sqrt(2 * np.maximum(gains, 0))[rank_integers(groups)[1]])

    def extra_variation(self, theta: Floats) -> tuple[float, float]:
        """About the fitted means; for a sampled model, only among rows that were merged."""
        data = self.data
        if not data.merging or self.obstacle:
            return repeat_statistic(data) if data.merging else (0.0, 0.0)
        (eta, fitted), likelihood = self.fitted(theta), counts_of(data)
        mean = likelihood.link.value(eta)
        unit = likelihood.unit_variance(mean)
        # Rows that expect almost nothing, and single trials, make the statistic unreliable.
        used = (data.size * unit > 0.5 * data.count) & (data.size > likelihood.bounded * data.count)
        excess = data.squares - 2 * mean * data.y + mean**2 * data.size
        rows = float(data.count[used].sum())
        return float((excess[used] / unit[used]).sum()), rows - fitted * rows / data.weight

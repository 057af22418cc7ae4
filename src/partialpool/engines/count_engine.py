"""What the engines of a `CountModel` share."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from partialpool.model.base import Ask, Family, Model, Term
from partialpool.model.count_data import (
    CountsUnpooled,
    count_notes,
    ratio,
    repeat_statistic,
    totals,
)
from partialpool.model.count_model import CountModel
from partialpool.model.effects import few_groups_notes
from partialpool.numerics.arrays import Bools, Floats, Index, Ints, sum_by
from partialpool.numerics.distributions import IDENTITY, LOG, Link

Maker: TypeAlias = Callable[[CountModel], Family]  # chooses the engine for another pooling


class CountEngine(Family):
    def __init__(self, model: CountModel, make: Maker) -> None:
        self.model, self.make, self.request, self.data = model, make, model.request, model.data
        self.terms, self.centrings, self.pinned = model.terms, model.centrings, not model.varying

    @abstractmethod
    def coefficients_at(self, theta: Floats) -> Floats:
        """(p,), as printed, at one node."""

    @abstractmethod
    def fitted(self, theta: Floats, without: int | None = None) -> tuple[Floats, float]:
        """At one node, each row's eta, perhaps `without` a factor; and the parameters in effect."""

    def check_priors(self) -> None:
        if not self.model.derived:
            self.check([[scale.parameters[0] for scale in own] for own in self.model.scales])

    def ask(self, term: Term, groups: Index = slice(None)) -> Ask:
        return Ask(self.model.own_values(term, groups), term.quantity, term.factor)

    def link(self, ask: Ask) -> Link:
        return self.request.likelihood.link if ask.quantity == "response" else IDENTITY

    def unseen_bounds(self, ask: Ask, unseen: Bools) -> Floats:
        """A new group's rate has the mean exp(sd^2 / 2), which few priors on the SD can tame."""
        df, bound = self.request.effects_df, math.inf
        if self.link(ask) != LOG:
            return np.where(unseen & (self.link(ask) == IDENTITY), df or bound, bound)
        for prior in (scale.prior for scales in self.model.scales for scale in scales):
            if prior.known is None and math.isinf(prior.support[1]):
                # More groups only add a power to the SD's tail, and the exponential outruns any.
                bound = min(bound, 1 / prior.arguments[0] if prior.kind == "half_normal" else 0)
        return np.where(unseen, 0 if df else bound, np.inf)

    def alike(self, term: Term) -> tuple[Ints, Ints] | None:
        return self.data.same_covariates(term.factor) if self.pinned else None

    def traits(self, term: Term) -> list[Floats]:
        if self.pinned:
            return []
        events, size = totals(self.data, term.factor)
        return [events, size, (events + 0.5) / (size + size.mean() / 100)]

    def raw(self, term: Term, theta: Floats) -> Floats:
        if self.model.by_totals(term.factor):
            return ratio(*totals(self.data, term.factor))
        return self.model.raw(term, self.coefficients_at(theta))

    def unpooled(self, factor: int) -> Model:
        if not self.model.by_totals(factor):
            return self.make(self.model.unpooled(factor))
        (term,) = (term for term in self.terms if term.factor == factor)
        return CountsUnpooled(self.request, self.data, term)

    def complete(self) -> Model:
        return self.make(self.model.complete())

    def notes(self, theta: Floats) -> list[str]:
        few = few_groups_notes(self.data, self.model.scales, self.request.method)
        return [*few, *count_notes(self.data, self.request.likelihood, self.model.coefficients)]

    def score_limit(self, theta: Floats, term: Term, groups: Ints) -> Floats | float:
        """The deviance residual of each total, which allows for the skew of a few counts."""
        if term.quantity != "response":
            return math.inf
        data, likelihood = self.data, self.request.likelihood
        means = likelihood.link.value(self.fitted(theta[len(theta) // 2][None], term.factor)[0])
        expected = sum_by(data.linear.codes[term.factor], data.size * means)[groups]
        events, size = (total[groups] for total in totals(data, term.factor))
        mean = np.clip(
            expected / np.maximum(size, 1e-300), 1e-300, 1 - 1e-16 if likelihood.bounded else None
        )
        return np.sqrt(likelihood.deviance(events, size, mean))

    def extra_variation(self, theta: Floats) -> tuple[float, float, str]:
        """About the fitted means; for a sampled model, only among rows that were merged."""
        data, likelihood = self.data, self.request.likelihood
        nested = "/".join([*(factor.name for factor in data.factors[-1:]), "id"])
        remedy = f"Give each row an id and its own effect: (1 | {nested})."
        if self.obstacle:
            return *repeat_statistic(data, likelihood), remedy
        eta, fitted = self.fitted(theta)
        mean = likelihood.link.value(eta)
        unit = likelihood.variance(mean)
        # Rows that expect almost nothing, and single trials, make the statistic unreliable.
        used = (data.size * unit > 0.5 * data.count) & (data.size > likelihood.bounded * data.count)
        excess = data.squares - 2 * mean * data.y + mean**2 * data.size
        rows = float(data.count[used].sum())
        return float((excess[used] / unit[used]).sum()), rows - fitted * rows / data.rows, remedy

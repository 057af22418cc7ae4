"""A model is some data, their likelihood, coefficients and random terms, each with its prior.

It says nothing of how it is to be fitted. Here theta (K, D) holds the values of its `blocks`: all
hyperparameters but the coefficients.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from partialpool.data.design import INTERCEPT
from partialpool.data.reduced import Linear, Reduced
from partialpool.errors import InputError, counted, listing, plain, quoted
from partialpool.likelihoods.base import Likelihood
from partialpool.model.tails import Tail
from partialpool.model.values import Ask, GroupValue
from partialpool.numerics.arrays import Bools, Floats, Index, Ints
from partialpool.numerics.links import IDENTITY, LOG, Link
from partialpool.request import Request
from partialpool.spec.options import PLUG_INS
from partialpool.terms.base import Term
from partialpool.terms.coefficients.own import OwnParameters
from partialpool.terms.collection import Terms
from partialpool.terms.group_noise import GroupNoise
from partialpool.terms.priors.space import Block, Parameter, Scale, Space, Warp

FEW_GROUPS = 4  # with no more, the prior decides their SD


class Printed(NamedTuple):
    """The coefficients as the tables have them. Thresholds take the intercept's place."""

    parameters: list[Parameter]
    on_coefficients: Floats  # (p, printed): each one's loadings
    on_own: Floats  # (W, printed): those on the values of the family's own parameters


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(ABC):
    request: Request
    data: Reduced
    terms: Terms
    own: OwnParameters  # the family's, such as sigma
    group_values: list[GroupValue]
    group_noise: GroupNoise | None = None
    derived: bool = False  # whether it is another pooling of the user's model

    conjugate: ClassVar[bool] = False  # whether a group has one value, and no linear predictor
    can_sample: ClassVar[bool] = True  # whether NUTS can take it

    @abstractmethod
    def under(self, request: Request) -> Self:
        """The same data and formula, under this request's priors."""

    @property
    @abstractmethod
    def printed(self) -> Printed: ...

    @abstractmethod
    def decay(self, grown: tuple[Scale, ...]) -> float:
        """The power at which the likelihood falls as these scales grow."""

    @abstractmethod
    def traits(self, value: GroupValue) -> list[Floats]:
        """Numbers (J,) whose extremes mark the groups that are hardest to integrate."""

    @property
    def obstacle(self) -> str:
        """Why the groups can't be integrated out, if they can't."""
        return ""

    @property
    def coefficient_tails(self) -> list[Tail]:
        return []

    @property
    def likelihood(self) -> Likelihood:
        return self.data.likelihood

    @property
    def blocks(self) -> list[Block]:
        noise = self.group_noise.blocks if self.group_noise else []
        return [*self.terms.blocks, *self.own.blocks, *noise]

    @cached_property
    def space(self) -> Space:
        return Space(self.blocks)

    @property
    def hyperparameters(self) -> list[Parameter]:
        """Those that the tables list: the last of the space's."""
        return self.space.parameters

    def ridge(self) -> Warp | None:
        """For the coordinates of `space`, where the last term and the noise trade off."""
        if self.own.noise and self.terms.varying:
            return self.terms.varying[-1].ridge(self.space, self.own.noise)
        return None

    @property
    def pinned(self) -> bool:
        """Whether the groups can't differ."""
        return not self.terms.varying and not self.group_noise

    @cached_property
    def _set_aside(self) -> dict[Term, Bools]:
        noise_is_free = any(parameter.free for parameter in self.own.space.parameters[:1])
        if self.likelihood.counts or self.request.formula.size or not noise_is_free:
            return {}
        by_term = {term: term.set_aside(self.data) for term in self.terms.varying}
        return {term: rows for term, rows in by_term.items() if rows is not None and rows.any()}

    @cached_property
    def measured(self) -> Reduced:
        """The data as the likelihood takes them: rows that hold by definition count for nothing."""
        if not self._set_aside:
            return self.data
        data = self.data
        kept = ~np.any(list(self._set_aside.values()), axis=0)
        size = data.size * kept if data.merging == "squares" else data.size
        return replace(data, count=data.count * kept, constants=data.constants * kept, size=size)

    def ask(self, value: GroupValue, groups: Index = slice(None)) -> Ask:
        linear = self.data.own_values(value.factor, value.column, groups, self.data.reference)
        return Ask(linear, value.quantity, value.factor)

    def ask_effect(self, value: GroupValue, groups: Ints, new: bool = False) -> Ask:
        """For the groups' deviations from the population, or those of `new` groups in their place."""
        rows = self.ask(value, groups).linear
        centring = self.terms.of_factor(value.factor).centring
        z = [0 * z for z in rows.z]
        z[value.factor] += np.linalg.inv(centring.uncentre)[value.column, :, None]
        return Ask(Linear(0 * rows.x, tuple(z), rows.codes).as_new(value.factor, new))

    def ask_coefficients(self) -> Ask:
        parameters, x, on_own = self.printed
        z = tuple(np.zeros((len(z), len(parameters))) for z in self.data.linear.z)
        codes = tuple(np.zeros(len(parameters), dtype=np.int64) for _ in z)
        return Ask(Linear(x, z, codes, own=on_own if on_own.any() else None), "printed")

    def own_values(self, theta: Floats) -> Floats:
        """(K, W)"""
        return theta[:, self.space.places_of(self.own.blocks)]

    def own_at(self, theta: Floats, rows: Linear) -> list[Floats]:
        """(K, M or 1): each of the family's own parameters, in these rows."""
        return self.own.at(self.own_values(theta), rows.own)

    def link(self, ask: Ask) -> Link:
        return self.likelihood.mean_link if ask.quantity == "response" else IDENTITY

    def from_eta(self, ask: Ask, theta: Floats, eta: Floats) -> Floats:
        """What is asked for, on its link's scale, from the linear predictors (..., K, M)."""
        rows = ask.linear
        if ask.quantity == "printed" and rows.own is not None:
            return eta + self.own_values(theta) @ rows.own
        if ask.quantity == "response" and not self.likelihood.plain_mean:
            own = self.own_at(theta, rows)
            return self.likelihood.working_mean(np.asarray(rows.size), eta, *own)
        return eta

    def moment_bounds(self, ask: Ask) -> Floats:
        """(M,): the orders below which the asked values have moments.

        A new group's rate has the mean exp(sd^2 / 2), which few priors on the SD can tame.
        """
        unseen = np.zeros(len(ask.linear), bool)
        for term in self.terms.varying:
            unseen |= term.has_unseen(ask.linear)
        df = self.request.effects_df
        link = self.link(ask)
        if link != LOG:
            return np.where(unseen & (link == IDENTITY), df or math.inf, math.inf)
        bound = 0 if df else math.inf
        for prior in (scale.prior for term in self.terms.varying for scale in term.scales):
            if prior.known is None and math.isinf(prior.support[1]):
                # More groups only add a power to the SD's tail, and the exponential outruns any.
                bound = min(bound, 1 / prior.arguments[0] if prior.kind == "half_normal" else 0)
        return np.where(unseen, bound, math.inf)

    def notes(self) -> list[str]:
        """What a user should know about these data under this model."""
        notes = []
        uses_priors = self.request.method not in PLUG_INS
        for term in self.terms.groups:
            factor = self.data.factors[term.factor]
            free = [scale.parameters[0].name for scale in term.scales if scale.axes]
            if uses_priors and len(factor) <= FEW_GROUPS and free:
                notes.append(
                    f"With only {counted(len(factor), 'group')} of {quoted(factor.name)}, the prior drives "
                    f"{plain(free[0])} and with it the intervals. "
                    "If you know how much such groups differ, say so in a prior."
                )
        for process, rows in self._set_aside.items():
            notes += process.notes(self.data, rows)
        return notes

    def check(self, tails: Sequence[Tail]) -> None:
        """Refuses priors on nothing, lone groups and improper posteriors."""
        parameters = [*self.printed.parameters, *self.hyperparameters]
        classes = dict.fromkeys(p.group for p in parameters if p.group)
        self.request.priors.check_keys([*(p.name for p in parameters), *classes])
        for term in self.terms.groups:
            factor = self.data.factors[term.factor]
            if len(factor) == 1 and any(scale.axes for scale in term.scales):
                raise InputError(
                    f"{quoted(factor.name)} has only one group, {quoted(factor.labels[0])}, so there "
                    "is nothing to pool. Add data from other groups, or remove the group term."
                )
        if self.request.method in PLUG_INS:
            return
        for tail in tails:
            if tail.bound <= 0:
                raise InputError(
                    f"The posterior is improper: these data can't bound {listing(tail.names)} under "
                    "a flat prior. Leave that prior out, to get the default, or give a proper one."
                )


def as_printed(parameters: list[Parameter], own: OwnParameters) -> Printed:
    """From the coefficients. Each threshold is its distance from the centre, less the intercept."""
    p = len(parameters)
    width = own.width
    if not own.thresholds or not parameters or parameters[0].name != INTERCEPT:
        return Printed(parameters, np.eye(p), np.zeros((width, p)))
    loadings = np.hstack([np.eye(p)[:, 1:], np.repeat(-np.eye(p, 1), width, axis=1)])
    on_own = np.eye(width, p - 1 + width, p - 1)
    return Printed([*parameters[1:], *own.thresholds.printed], loadings, on_own)

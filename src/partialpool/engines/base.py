"""What every engine offers. The packages above `engines` use a model through these classes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from partialpool.data.reduced import Linear, Reduced
from partialpool.errors import InputError, listing, quoted
from partialpool.likelihoods.base import Likelihood
from partialpool.model.effects import Tail
from partialpool.model.values import GroupValue, Quantity
from partialpool.numerics.arrays import Bools, Floats, Index, Ints, sum_by
from partialpool.numerics.distributions import Conditional
from partialpool.request import Request
from partialpool.spec.options import PLUG_INS
from partialpool.terms.groups import Centring
from partialpool.terms.smooth import Smooths
from partialpool.terms.space import Parameter, Scale, Space

POINT_ERROR = 3.5  # in SDs, of an interval's end from one of a model's `points`


@dataclass(frozen=True)
class Ask:
    """M values to find: sums of coefficients and effects, or what follows from them."""

    linear: Linear
    quantity: Quantity = "linear"
    # For groups' own values, their factor. Its shrinkage is wanted too, and a plug-in fit gives
    # those values as if its coefficients were known.
    factor: int | None = None


@dataclass(frozen=True)
class Answer:
    conditional: Conditional
    shrinkage: Floats | None = None  # (K, M)
    bounds: Floats | float = math.inf  # (M,): moments exist only below these orders
    moved: bool = False  # whether own parameters shift it, so that it may be sharp at each node
    wild: bool = False  # whether a tail that `bounds` can't foresee may decide its moments


Given: TypeAlias = Callable[[Sequence[Ask]], list[Answer]]


class Collapsed(ABC):
    """theta is (K, D): the hyperparameters' values at K nodes, as `space` decodes them."""

    request: Request
    data: Reduced
    space: Space
    group_values: list[GroupValue]
    cost: float  # rough seconds to evaluate one node
    integrated: Sequence[Parameter] = ()  # coefficients that are not hyperparameters
    tails: Sequence[Tail] = ()
    stretches: Sequence[float] = (1.0,)  # of the guessed scales, to start the search for modes
    batch: int = 1 << 14  # the most nodes to hold at once
    costly_asks = False  # whether each call of a `Given` repeats the work on all the data
    costly_values = False  # whether each value at each node costs ten times a normal one's or more
    draw_nodes = 0  # where each node is costly: how many may stand for all draws of theta
    node_values = 0  # how many values could be found in the time that each node takes first
    iterative = False  # whether the likelihood is a little noisy, from sweeps that stop early
    simulates = False  # whether `anchor` must tune its solver or its inner rule at the mode
    inner_nodes = 1  # rough numbers held for each node and value
    points = 0  # if answers are weighted points: how many each value has, over all nodes
    sketched = False  # whether `rough_log_likelihood` is nearly all of it
    # A point where the data say nothing along some axes, as with no knee in sight; NaN on the others.
    shelf: Floats | None = None
    obstacle = ""  # why the groups can't be integrated out, if they can't

    @abstractmethod
    def log_likelihood(self, theta: Floats) -> Floats:
        """(K,), with the groups and the `integrated` coefficients integrated out."""

    @abstractmethod
    def given(self, theta: Floats) -> Given:
        """Answers asks with their conditional distributions."""

    def roughly_given(self, theta: Floats) -> Given:
        """Good enough to judge nodes and groups by, where `given` is slow."""
        return self.given(theta)

    def rough_log_likelihood(self, theta: Floats) -> Floats | float:
        """A cheap part of the log likelihood, which a polynomial then need not follow."""
        return 0.0

    @property
    def likelihood(self) -> Likelihood:
        return self.data.likelihood

    @property
    def parameters(self) -> list[Parameter]:
        return [*self.integrated, *self.reported]

    @property
    def reported(self) -> list[Parameter]:
        return self.space.parameters

    def report(self, theta: Floats) -> Floats:
        """(reported, K)"""
        return self.space.report(theta)

    def value_of(self, name: str, theta: Floats) -> Floats:
        """(K,): one of `reported`."""
        return np.asarray(self.report(theta)[[p.name for p in self.reported].index(name)])

    def watch(self, theta: Floats) -> Floats:
        """(w, K): what a group without data would inherit, if it can outgrow all of `report`."""
        return theta.T[:0]

    def anchor(self, theta: Floats, aim: float) -> float:
        """If it `simulates`: does so at the first node, to the `aim`, and gives the error in SDs.

        The other nodes lie one SD from that one, along each axis.
        """
        raise NotImplementedError

    @property
    def factored(self) -> Self | None:
        """The same model with a solver that does not simulate, unless it is too large for that."""
        return self

    def refined(self) -> Self | None:
        """The same model with a finer inner rule, if it has one."""
        return None

    @property
    def ask_size(self) -> int:
        return self.inner_nodes * (1 + len(self.data.linear.x) // 8)

    def moment_bounds(self) -> Floats:
        """For each of `reported`, the order below which its moments exist."""
        return np.array(
            [
                min((tail.bound for tail in self.tails if p.name in tail.names), default=math.inf)
                for p in self.reported
            ]
        )

    def starts(self) -> Floats:
        return np.array([self.space.start(stretch) for stretch in self.stretches])

    def groups(self, term: GroupValue) -> int:
        return len(self.data.factors[term.factor])

    def ask(self, term: GroupValue, groups: Index = slice(None)) -> Ask:
        linear = self.data.own_values(term.factor, term.column, groups, self.data.reference)
        return Ask(linear, term.quantity, term.factor)

    def own_at(self, theta: Floats, linear: Linear) -> list[Floats]:
        """(K, M or 1): each of the family's own parameters, in these rows."""
        return [self.value_of(own.name, theta)[:, None] for own in self.likelihood.own]

    def taken_at(self, term: GroupValue) -> str:
        """Such as "year = 2017, arm = a": where predictors that differ within groups are held."""
        data = self.data
        held = [] if term.quantity == "sigma" else data.held_variables(term.factor, term.column)
        settings = data.design.settings({v: data.reference.get(v, 0) for v in held})
        if not data.reference:  # a coefficient leaves the bends out
            bent = data.design.smooths.items()
            settings += [f"the trend of {s}" for s, (c, *_) in bent if c.monomial & set(held)]
        return ", ".join([*settings, *self._also_held(term)])

    def _also_held(self, term: GroupValue) -> list[str]:
        """With another factor's effect at zero, a value on the response's scale is a median over it."""
        data, own = self.data, self.data.factors[term.factor]
        if term.quantity != "response":
            return []
        others = [f for i, f in enumerate(data.factors) if i not in (term.factor, *own.enclosing)]
        size = [f"{self.likelihood.size_name} = {data.usual_size:.6g}"]
        held = [f"a median {f.name}" for f in others] + size * (abs(data.usual_size - 1) > 1e-9)
        return held + ["offset = 0"] * bool(
            data.design.formula.offset and not self.likelihood.offset_in_size
        )

    def off_zero(self, term: GroupValue) -> bool:
        """Whether anything is held at its mean, or its median."""
        held = self.data.held_variables(term.factor, term.column)
        return any(map(self.data.reference.get, held)) or bool(self._also_held(term))

    def ask_coefficients(self) -> Ask:
        """For the `integrated` coefficients."""
        linear, p = self.data.linear, len(self.integrated)
        z = tuple(np.zeros((len(z), p)) for z in linear.z)
        codes = tuple(np.zeros(p, dtype=np.int64) for _ in z)
        return Ask(Linear(np.eye(len(linear.x), p), z, codes))

    def alike(self, term: GroupValue) -> tuple[Ints, Ints] | None:
        """Where many groups share a posterior: one group of each kind, and each group's kind."""
        return None

    def traits(self, term: GroupValue) -> list[Floats]:
        """Numbers (J,) whose extremes mark the groups that are hardest to integrate."""
        return [self.data.factors[term.factor].rows.astype(float)]

    def check(self, scales: Sequence[Sequence[Scale]]) -> None:
        """Refuses priors on nothing, lone groups and improper posteriors. `scales` is by factor."""
        given = [p for p in self.parameters if p.prior is not None]
        classes = dict.fromkeys(p.group for p in given if p.group)
        self.request.priors.check_keys([*(p.name for p in given), *classes])
        for factor, own in zip(self.data.factors, scales, strict=True):
            if len(factor) == 1 and any(scale.axes for scale in own):
                raise InputError(
                    f"{quoted(factor.name)} has only one group, {quoted(factor.labels[0])}, so there "
                    "is nothing to pool. Add data from other groups, or remove the group term."
                )
        for tail in self.tails if self.request.method not in PLUG_INS else ():
            if tail.bound <= 0:
                raise InputError(
                    f"The posterior is improper: these data can't bound {listing(tail.names)} under "
                    "a flat prior. Leave that prior out, to get the default, or give a proper one."
                )


class Engine(Collapsed):
    """A model that a user can fit."""

    centrings: list[Centring]
    smooths: Smooths  # if its formula has any
    has_curves = True  # whether covariates may vary within a group
    heavier_family = ""  # what else Student-t effects would need
    has_joint = True  # whether a sampler can take it
    pinned = False  # whether no group has an effect

    @abstractmethod
    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        """One joint draw (K, M) of all the asks at each node."""

    @abstractmethod
    def notes(self, theta: Floats) -> list[str]:
        """What a user should know about these data under this model, at a central theta."""

    @abstractmethod
    def raw(self, term: GroupValue, theta: Floats) -> Floats:
        """(J,) each group's estimate from its own rows; NaN where they don't determine it."""

    @abstractmethod
    def unpooled(self, factor: int) -> Collapsed:
        """The model in which this factor's groups share nothing."""

    @abstractmethod
    def complete(self) -> Collapsed:
        """The model in which groups do not differ."""

    def log_likelihood_without(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        """(K, M): that of the data without each of these groups in turn."""
        return self.log_likelihood(theta)[:, None] - self.group_marginals(theta, groups)

    def leaving_cost(self, factor: int) -> float:
        """Rough seconds for that, with all the groups, at one node."""
        return self.cost * (len(self.data.factors[factor]) if len(self.data.factors) > 1 else 10)

    def group_marginals(self, theta: Floats, groups: Ints) -> Floats:
        """(K, M): the log likelihood of each group, where they are independent given theta."""
        raise NotImplementedError

    def needs_group(self, factor: int, groups: Index | int) -> Bools:
        """Whether a group alone informs some coefficient that has a flat prior."""
        flat = {p.name for p in self.parameters if p.flat}
        x = self.data.linear.x[[column.name in flat for column in self.data.design.fixed]]
        codes = self.data.linear.codes[factor]
        basis = np.linalg.qr(x.T)[0]
        needed = sum_by(codes, (basis**2).sum(axis=1)) > 1 - 1e-9
        for group in np.flatnonzero(needed):
            needed[group] = np.linalg.norm(basis[codes == group], 2) > 1 - 1e-9
        return np.asarray(needed[groups])

    def ask_effect(self, term: GroupValue, groups: Ints, new: bool = False) -> Ask:
        """For the groups' deviations from the population, or those of `new` groups in their place."""
        own = self.ask(term, groups).linear
        z = [0 * z for z in own.z]
        z[term.factor] += np.linalg.inv(self.centrings[term.factor].uncentre)[term.column, :, None]
        return Ask(Linear(0 * own.x, tuple(z), own.codes).as_new(term.factor, new))

    def score_limit(self, theta: Floats, term: GroupValue, groups: Ints) -> Floats | float:
        """(K, M): how many SDs out these groups' data would be if groups did not differ."""
        return math.inf

    def wander(self, theta: Floats, steps: Floats) -> Floats:
        """(K, ...): the SD of a group's path's change over these steps of time."""
        return np.zeros((len(theta), *steps.shape))

    def extra_variation(self, theta: Floats) -> tuple[float, float]:
        """For counts that add up: Pearson's statistic, and its degrees of freedom."""
        return 0.0, 0.0

    @property
    def classes(self) -> dict[str, str | None]:
        return {p.name: p.group for p in self.parameters}

    def james_stein(self) -> Floats:
        """theta (1, D)"""
        raise InputError("james-stein is for normal estimates with equal errors. Use method='ml'.")


class Approximate(Engine):
    """An approximation with corrections, by whose size its error is judged."""

    @abstractmethod
    def uncorrected(self) -> Self: ...

    @abstractmethod
    def error(self, theta: Floats, moved: float, shaped: Sequence[float]) -> float:
        """From how far the corrections move the hyperparameters and each probed ask, in SDs."""

    @abstractmethod
    def alternative(self, missed: bool) -> Engine | None:
        """A slower engine for the same model, should this one have `missed` the tolerance, or nearly."""

    @abstractmethod
    def close(self) -> None:
        """Once the fit is done."""

"""What every engine offers. An engine integrates a model's effects out, at many values of its hyperparameters.

theta (K, D) holds those values at K nodes, as the engine's `space` decodes them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from partialpool.data.reduced import Linear
from partialpool.engines.effort import Effort
from partialpool.model.base import Model
from partialpool.model.tails import Tail, scale_tails
from partialpool.model.values import Ask, GroupValue
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.distributions import Conditional
from partialpool.numerics.inner_scales import Mixed
from partialpool.terms.priors.space import Parameter, Space

POINT_ERROR = 3.5  # in SDs, of an interval's end from one of an answer's weighted points
SIMULATION_SHARE = 0.6  # of the usual tolerance, that a solver which simulates may use


@dataclass(frozen=True)
class Answer:
    conditional: Conditional
    shrinkage: Floats | None = None  # (K, M)
    bounds: Floats | float = math.inf  # (M,): moments exist only below these orders
    moved: bool = False  # whether own parameters shift it, so that it may be sharp at each node
    wild: bool = False  # whether a tail that `bounds` can't foresee may decide its moments


Given: TypeAlias = Callable[[Sequence[Ask]], list[Answer]]


class Around(NamedTuple):
    """The neighbourhood of the posterior's mode, in which an engine's own error is judged."""

    mode: Floats  # (d,)
    root: Floats  # (d, d), of the covariance there
    # For each group value and then the coefficients: the most that another engine's answers at
    # some points differ from those of the uncorrected one, in SDs.
    differences: Callable[["Collapsed", Floats], list[float]]

    @property
    def along_axes(self) -> Floats:
        """The mode, and then one SD from it along each axis."""
        return self.mode + np.pad(self.root.T, [(1, 0), (0, 0)])

    @property
    def sds(self) -> Floats:
        """Of each coordinate; but at most 1, since a flat direction is no guide."""
        return np.asarray(np.linalg.norm(self.root, axis=1).clip(0, 1))


class Tuning(NamedTuple):
    error: float  # what the engine itself adds to any answer, in posterior SDs
    log_likelihood: Callable[[Floats], Floats]  # the cheapest that keeps to that error


class Collapsed(ABC):
    """A likelihood of the hyperparameters, and the conditional distributions that go with it."""

    effort: Effort
    integrated: Sequence[Parameter] = ()  # the coefficients, unless they are hyperparameters
    tails: Sequence[Tail] = ()
    method = ""  # its name in the summary, if it approximates
    noisy = False  # whether the likelihood is a little noisy, from sweeps that stop early
    simulates = False  # whether its solver estimates variances from random samples
    # A cheap log likelihood that is close to the true one, if there is one.
    approximation: Callable[[Floats], Floats] | None = None

    def __init__(self, model: Model, space: Space) -> None:
        self.model = model
        self.space = space
        self.request = model.request
        self.data = model.data
        self.likelihood = model.likelihood
        self.group_values = model.group_values

    @abstractmethod
    def log_likelihood(self, theta: Floats) -> Floats:
        """(K,), with the effects and the `integrated` coefficients integrated out."""

    @abstractmethod
    def given(self, theta: Floats) -> Given:
        """Answers asks with their conditional distributions."""

    def roughly_given(self, theta: Floats) -> Given:
        """Good enough to judge nodes and groups by, where `given` is slow."""
        return self.given(theta)

    def uncorrected(self) -> Self:
        """A quicker version, by which the modes are found and the nodes are judged."""
        return self

    def tune(self, around: Around) -> Tuning:
        """Refines what is approximate in it, toward the request's tolerance."""
        error = self.calibrate(self.space.values(around.along_axes)) if self.simulates else 0.0
        return Tuning(error, self.log_likelihood)

    def calibrate(self, theta: Floats) -> float:
        """If it `simulates`: does so at the first node, and gives the error in SDs.

        The other nodes lie one SD from that one, along each axis.
        """
        return 0.0

    @property
    def factored(self) -> Self | None:
        """The same with a solver that does not simulate, unless the model is too large for that."""
        return self

    def close(self) -> None:  # noqa: B027
        """Frees what only the integration needed."""

    def starts(self) -> Floats:
        """Points from which to search for modes."""
        return self.space.start()[None]

    def alike(self, value: GroupValue) -> tuple[Ints, Ints] | None:
        """Where many groups share a posterior: one group of each kind, and each group's kind."""
        return None

    @property
    def numbers_per_value(self) -> int:
        """Roughly, that are held for each node and asked value."""
        return self.effort.inner_nodes * (1 + len(self.data.linear.x) // 8)

    def groups(self, value: GroupValue) -> int:
        return len(self.data.factors[value.factor])

    @property
    def reported(self) -> list[Parameter]:
        """The parameters that theta decides."""
        return self.space.parameters

    def report(self, theta: Floats) -> Floats:
        """(reported, K)"""
        return self.space.report(theta)

    @property
    def parameters(self) -> list[Parameter]:
        return [*self.integrated, *self.reported]

    @property
    def classes(self) -> dict[str, str | None]:
        return {parameter.name: parameter.group for parameter in self.parameters}

    def value_of(self, name: str, theta: Floats) -> Floats:
        """(K,): one of `reported`."""
        return np.asarray(self.report(theta)[[p.name for p in self.reported].index(name)])

    def watch(self, theta: Floats) -> Floats:
        """(w, K): what a group without data would inherit, if it can outgrow all of `report`."""
        return theta.T[:0]

    def moment_bounds(self) -> Floats:
        """For each of `reported`, the order below which its moments exist."""
        return np.array(
            [
                min((tail.bound for tail in self.tails if p.name in tail.names), default=math.inf)
                for p in self.reported
            ]
        )


class Etas(NamedTuple):
    """The cumulants (K, M) of some rows' etas; or (K L, M), if a group's own scale has L inner nodes."""

    mean: Floats
    variance: Floats
    third: Floats  # NaN if unknown
    weights: Floats | None = None  # (K, L, M), of the inner nodes

    @classmethod
    def of(cls, conditional: Conditional) -> "Etas":
        if isinstance(conditional, Mixed):
            return cls.of(conditional.parts)._replace(weights=conditional.weights)
        mean, variance, third, *_ = *conditional.cumulants(), np.full(1, np.nan)
        mean, variance, third = np.broadcast_arrays(mean, variance, third)
        return cls(mean, variance, third)


class Fitted(NamedTuple):
    eta: Floats  # (R,)
    parameters: float  # how many are in effect


class Engine(Collapsed):
    """One that can fit a user's model, and so answer any question about it."""

    @abstractmethod
    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        """One joint draw (K, M) of all the asks at each node."""

    @abstractmethod
    def without(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        """(K, M): the log likelihood of the data without each of these groups in turn."""

    @abstractmethod
    def coefficients_at(self, theta: Floats) -> Floats:
        """At one node: the means of the splines' penalised coefficients, and then of the fixed ones."""

    def etas(self, theta: Floats) -> Callable[[Linear], Etas]:
        """As `given`, for as many rows as the data have."""
        given = self.given(theta)
        return lambda rows: Etas.of(given([Ask(rows)])[0].conditional)

    def cost_without(self, factor: int) -> float:
        """Rough seconds for `without`, with all of a factor's groups at one node."""
        return 10 * self.effort.node

    def fitted(self, theta: Floats, without: int | None = None) -> Fitted | None:
        """At one node, perhaps `without` a factor's effects; for the checks of rows that are not normal."""
        return None

    def of_model(self, theta: Floats) -> Floats:
        """The part of theta that the model's own `space` has."""
        return theta

    def own_at(self, theta: Floats, rows: Linear) -> list[Floats]:
        return self.model.own_at(self.of_model(theta), rows)

    def alike(self, value: GroupValue) -> tuple[Ints, Ints] | None:
        return self.data.same_covariates(value.factor) if self.model.pinned else None


def checked_tails(model: Model, space: Space) -> list[Tail]:
    """For an engine whose space has no coefficients. It refuses a model that can't be fitted."""
    tails = [*model.coefficient_tails, *scale_tails(space, model.decay)]
    if not model.derived:
        model.check(tails)
    return tails

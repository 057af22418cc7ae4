"""Hyperparameters: from unconstrained points (K, d) to values theta (K, D), with their prior.

A plug-in fit, such as ml or reml, maximises without priors. It has coordinates of its own, in which
a boundary such as an SD of zero can be reached.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeAlias

import numpy as np
from scipy.special import expit, log_expit, logit

from partialpool.numerics.arrays import Floats, Ints, consecutive
from partialpool.spec.priors import Prior


@dataclass(frozen=True)
class Parameter:
    name: str
    prior: Prior | None  # None for one that is derived from others
    group: str | None = None  # its class: coef, sd, cor, rho or threshold
    # On the prior, such as what it applies to where that is not the printed parameter.
    remark: str = ""
    by_log: bool = False  # whether its error is that of its log, as it may span orders of magnitude

    @property
    def known(self) -> float | None:
        return None if self.prior is None else self.prior.known

    @property
    def least_unit(self) -> float:
        """Of its numerical error. Far from x = 0, a correlation is 1 but for digits that nobody reads."""
        return 0.01 if self.group == "cor" else 0.0

    @property
    def flat(self) -> bool:
        return self.prior is not None and self.prior.kind == "flat"

    @property
    def free(self) -> bool:
        return self.prior is not None and self.prior.known is None


class Block(Protocol):
    """Some hyperparameters that belong together."""

    parameters: list[Parameter]
    axes: list[str]  # for each free coordinate: "log", "logit" or "linear"
    width: int  # how many numbers it adds to theta

    def decode(self, u: Floats) -> tuple[Floats, Floats]:
        """Values (K, width), and the log prior density of u (K,)."""

    def decode_plugin(self, u: Floats) -> Floats:
        """Values, in coordinates where a boundary is an ordinary point."""

    def start(self, stretch: float, plugin: bool) -> Floats:
        """The point of a first guess, with scales multiplied by `stretch`."""

    def report(self, values: Floats) -> Floats:
        """(parameters, K)"""

    def smooth(self, values: Floats) -> Floats:
        """(n, K): coordinates in which the log likelihood is close to a polynomial."""


ValuesOf: TypeAlias = Callable[[Block], Floats]


class Guided(ABC):
    """A block whose smooth coordinates depend on other blocks, and that has more terms for a polynomial."""

    guides: int

    @property
    @abstractmethod
    def order(self) -> list[int]:
        """Its axes, arranged so that each depends most simply on the earlier ones."""

    @abstractmethod
    def smooth_beside(self, values_of: ValuesOf) -> Floats:
        """As `smooth`, which takes the other blocks to be as they were guessed."""

    @abstractmethod
    def guide(self, values_of: ValuesOf) -> Floats:
        """(guides, K): shapes of which the log likelihood is nearly a sum, each times about 1."""


class Scale:
    """A block of one number that is bounded below, such as an SD."""

    width = 1

    def __init__(self, parameter: Parameter, guess: float, noise_floor: float = 0.0) -> None:
        """`noise_floor` is the size below which noise hides this scale; zero for that of the noise itself."""
        assert parameter.prior is not None
        self.parameters = [parameter]
        self.prior = parameter.prior
        self.guess = guess
        self.noise_floor = noise_floor
        self.can_vanish = noise_floor > 0
        self.low, self.high = self.prior.support
        bounded = math.isfinite(self.high)
        self.axes = [] if self.prior.known is not None else ["logit" if bounded else "log"]

    def transform(self, u: Floats) -> tuple[Floats, Floats]:
        """The scale (K,), and the log Jacobian."""
        if not self.axes:
            return np.full(len(u), self.prior.known), np.zeros(len(u))
        if self.axes == ["log"]:
            return self.low + np.exp(u[:, 0]), u[:, 0]
        span = self.high - self.low
        log_jacobian = math.log(span) + log_expit(u[:, 0]) + log_expit(-u[:, 0])
        return self.low + span * expit(u[:, 0]), log_jacobian

    def decode(self, u: Floats) -> tuple[Floats, Floats]:
        value, log_jacobian = self.transform(u)
        log_prior = log_jacobian + self.prior.log_density(value) if self.axes else log_jacobian
        return value[:, None], log_prior

    def decode_plugin(self, u: Floats) -> Floats:
        if not self.axes:
            return self.transform(u)[0][:, None]
        return self.guess * (np.abs(np.sinh(u)) if self.can_vanish else np.exp(u))

    def start(self, stretch: float, plugin: bool) -> Floats:
        if not self.axes:
            return np.zeros(0)
        if plugin:
            return np.array([math.asinh(stretch) if self.can_vanish else 0.0])
        guess = self.guess * (stretch if self.can_vanish else 1)
        if not self.prior.default and self.prior.kind != "flat":
            # A guess that the prior all but rules out is a long climb from anywhere.
            with np.errstate(all="ignore"):
                typical = self.prior.typical
                at_guess, at_typical = self.prior.log_density(np.array([guess, typical]))
            guess = guess if at_guess > at_typical - 1e3 else typical
        excess = guess - self.low if guess > self.low else self.low / 10
        if self.axes == ["log"]:
            return np.log([excess])
        return np.asarray(logit([min(excess / (self.high - self.low), 0.9)]))

    def report(self, values: Floats) -> Floats:
        return values.T

    def smooth(self, values: Floats) -> Floats:
        return np.asarray(np.log(values.T**2 + self.noise_floor**2))


class Warp(Protocol):
    """Straightens a ridge that runs through several blocks. It keeps volumes."""

    def to_blocks(self, points: Floats) -> Floats: ...

    def from_blocks(self, points: Floats) -> Floats: ...


class Space:
    def __init__(self, blocks: Sequence[Block], warp: Warp | None = None) -> None:
        self.blocks = list(blocks)
        self.warp = warp
        self.parameters = [parameter for block in blocks for parameter in block.parameters]
        self.axes = np.array([axis for block in blocks for axis in block.axes], dtype=str)
        self.coordinates = consecutive([len(block.axes) for block in blocks])  # each one's in u
        self.guides = sum(block.guides for block in blocks if isinstance(block, Guided))
        self.places = consecutive([block.width for block in blocks])  # each one's in theta

    @property
    def order(self) -> Ints:
        """The axes, arranged so that each depends most simply on the earlier ones."""
        order = np.arange(len(self.axes))
        for block, u in zip(self.blocks, self.coordinates, strict=True):
            if isinstance(block, Guided):
                order[u] = order[u][block.order]
        return order

    def decode(self, points: Floats) -> tuple[Floats, Floats]:
        points = self.warp.to_blocks(points) if self.warp else points
        blocks = zip(self.blocks, self.coordinates, strict=True)
        decoded = [block.decode(points[:, u]) for block, u in blocks]
        log_prior = sum((of_block for _, of_block in decoded), start=np.zeros(len(points)))
        return np.vstack([points.T[:0], *(values.T for values, _ in decoded)]).T, log_prior

    def decode_plugin(self, points: Floats) -> Floats:
        blocks = zip(self.blocks, self.coordinates, strict=True)
        return np.hstack(
            [points[:, :0], *(block.decode_plugin(points[:, u]) for block, u in blocks)]
        )

    def start(self, stretch: float = 1.0, plugin: bool = False) -> Floats:
        point = np.concatenate([np.zeros(0), *(b.start(stretch, plugin) for b in self.blocks)])
        return self.warp.from_blocks(point[None])[0] if self.warp and not plugin else point

    def values(self, points: Floats) -> Floats:
        return self.decode(points)[0]

    def log_prior(self, points: Floats) -> Floats:
        return self.decode(points)[1]

    def smooth(self, points: Floats) -> Floats:
        """Each block's coordinates, and then their guides."""
        theta = self.decode(points)[0]
        values_of = partial(self.of, theta=theta)
        guides = [b.guide(values_of) for b in self.blocks if isinstance(b, Guided) and b.guides]
        return np.vstack([self.smooth_coordinates(theta), *guides])

    def smooth_coordinates(self, theta: Floats) -> Floats:
        """(n, K), in which the log likelihood is close to a polynomial."""
        values_of = partial(self.of, theta=theta)
        coordinates = [
            b.smooth_beside(values_of) if isinstance(b, Guided) else b.smooth(values_of(b))
            for b in self.blocks
            if b.axes
        ]
        return np.vstack([theta.T[:0], *coordinates])

    def split(self, theta: Floats) -> list[Floats]:
        return [theta[:, place] for place in self.places]

    def of(self, block: Block, theta: Floats) -> Floats:
        return theta[:, self.places[self.blocks.index(block)]]

    def _span(self, slices: list[slice], blocks: Sequence[Block]) -> slice:
        if not blocks:
            return slice(0, 0)
        first, last = (slices[self.blocks.index(block)] for block in (blocks[0], blocks[-1]))
        return slice(first.start, last.stop)

    def axes_of(self, blocks: Sequence[Block]) -> slice:
        """The coordinates of some blocks that follow each other."""
        return self._span(self.coordinates, blocks)

    def places_of(self, blocks: Sequence[Block]) -> slice:
        """Their values' places in theta."""
        return self._span(self.places, blocks)

    def report(self, theta: Floats) -> Floats:
        blocks = zip(self.blocks, self.split(theta), strict=True)
        return np.vstack([theta.T[:0], *(block.report(values) for block, values in blocks)])

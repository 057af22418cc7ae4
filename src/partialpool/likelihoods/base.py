"""What a likelihood offers. The engines, the sampler and the checks all call this, and no more."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self, TypeAlias

import narwhals as nw
import numpy as np

from partialpool.numerics.arrays import Floats
from partialpool.numerics.links import Link, Logit

# Rows with one eta may be added up, y to y and size to size; or kept as sums of squares of link(y).
Merging: TypeAlias = Literal["sums", "squares"] | None

_SCALES = {"logit": "log odds", "probit": "probits", "cloglog": "complementary log-logs"}


class Rule(NamedTuple):
    """Rows that a family refuses: those where `wrong` holds."""

    wrong: nw.Expr
    about: tuple[str, ...]  # the columns that it concerns, such as y, size or weight
    why: str
    remedy: str = ""  # besides correcting the row
    unless: nw.Expr | None = None  # any row that meets this sets the rule aside


class Own(NamedTuple):
    """One of a family's own parameters. Its kind decides its range and its default prior.

    A spread is that of the noise. An excess is one beyond a count's own, so it may be zero.
    """

    name: str
    kind: Literal["spread", "excess", "shape", "probability", "threshold"]
    meaning: str = ""
    levels_off: bool = False  # whether the likelihood tends to a limit as this grows, as for df


@dataclass(frozen=True)
class Likelihood(ABC):
    """Of y given a row's size (its precision, trials or exposure), its linear predictor eta, and
    the family's `own` parameters. Arguments broadcast together, with the rows on the last axis.
    """

    link: Link
    sized: bool = False  # whether the formula gives a size

    links: ClassVar[tuple[Link, ...]]  # the first is the default
    value: ClassVar[str] = "mean"  # what a row's mean is called
    size_terms: ClassVar[tuple[str, ...]] = ()  # the response terms that give the size
    size_name: ClassVar[str] = "rows"
    counts: ClassVar[bool] = False  # whether y is a whole number
    bounded: ClassVar[bool] = False  # whether y lies within a whole size, which is 1 by default
    ordered: ClassVar[bool] = False  # whether y is the number of a level
    floor: ClassVar[float] = -1e300  # y lies above this, and never at it
    offset_in_size: ClassVar[bool] = False  # whether exp(offset) multiplies the size
    size_matters: ClassVar[bool] = False  # whether the mean for each unit of size depends on it

    @property
    @abstractmethod
    def suits(self) -> str:
        """The data that it is for, as in "y is ..."."""

    @property
    def own(self) -> tuple[Own, ...]:
        return ()

    @property
    def merges(self) -> Merging:
        """Which rows the reduce step may merge, besides equal ones."""
        return None

    @abstractmethod
    def support(self, y: nw.Expr, size: nw.Expr) -> list[Rule]: ...

    def constant(self, y: Floats, size: Floats) -> Floats:
        """The part of the log density that has no parameter in it."""
        return np.zeros(len(y))

    @abstractmethod
    def log_density(self, y: Floats, size: Floats, eta: Floats, *own: Floats) -> Floats:
        """Without its constant."""

    @abstractmethod
    def tail(self, y: Floats, size: Floats, eta: Floats, *own: Floats, above: bool) -> Floats:
        """The chance of a value `above` y, or else of one that is at most y."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, size: Floats, eta: Floats, *own: Floats) -> Floats:
        """In the shape of eta."""

    @abstractmethod
    def variance(self, size: Floats, eta: Floats, *own: Floats) -> Floats: ...

    @abstractmethod
    def describe(self, y: str, size: str, centre: str) -> tuple[str, str]:
        """In words, and in symbols."""

    @abstractmethod
    def rough(self, y: Floats, size: Floats) -> Floats:
        """A finite eta that suits each row."""

    def guess(self, y: Floats, weights: Floats, level: float, unit: float) -> list[float]:
        """Starts for the own parameters, if every eta were `level` and y's spread, `unit`, all noise."""
        return []

    def working_mean(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        """The mean of y for each unit of its size, on the scale of `mean_link`."""
        return eta

    def link_variance(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        """The noise's variance on the scale of eta (Nakagawa, Johnson and Schielzeth, 2017).

        For a count of trials or a rating it is that of one trial's latent variable.
        """
        if isinstance(self.link, Logit) and (self.counts or self.ordered):
            return np.full(np.shape(eta), self.link.latent_variance)
        variance = self.variance(size, eta, *own)
        if self.link.name == "log":  # as of a lognormal with the same coefficient of variation
            mean = self.mean(size, eta, *own) * (size if self.counts else 1)
            return np.asarray(np.log1p(variance / mean**2))
        return np.asarray(variance / self.link.slope(eta) ** 2)

    def width(self, size: Floats, *own: Floats) -> Floats | float:
        """The span of eta over which the log density departs from a parabola."""
        return float(getattr(self.link, "width", 1))

    def derivatives(
        self, y: Floats, size: Floats, eta: Floats, *own: Floats
    ) -> tuple[Floats, Floats] | None:
        """The score in eta, and the information, which broadcasts to it. Without them, differences serve."""
        return None

    def side(self, y: Floats, size: Floats) -> Floats:
        """-1 or 1 where the density rises without end as eta falls or grows; else 0.

        NaN where it does not depend on eta.
        """
        return np.zeros(len(y))

    def objection(self, y: Floats, size: Floats) -> str:
        """Why these rows as a whole can't be fitted, if they can't."""
        return ""

    def with_levels(self, labels: tuple[str, ...]) -> Self:
        """The same family for a response with these levels. Only an `ordered` one has levels."""
        raise NotImplementedError

    def scores(self, y: Floats) -> Floats:
        """y as users know it, which differs where y only numbers the levels."""
        return y

    @property
    def mean_link(self) -> Link:
        return self.link

    @property
    def pins(self) -> bool:
        """Whether every row rules out an eta far to either side, so that flat priors are safe."""
        return not self.counts

    @property
    def plain_mean(self) -> bool:
        """Whether eta alone gives the mean."""
        return type(self).working_mean is Likelihood.working_mean

    @property
    def centre(self) -> str:
        """What the link's value at eta is called."""
        return self.value

    @property
    def scale(self) -> str:
        """What eta is called, if it is not the mean."""
        if self.link.name == "log":
            return f"the log of the {self.centre}"
        return _SCALES.get(self.link.name, "")

    def mean(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        """Of y, for each unit of its size."""
        return self.mean_link.value(self.working_mean(size, eta, *own))

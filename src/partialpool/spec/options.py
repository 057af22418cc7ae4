"""Options, and the checks of their values."""

import math
import os
from collections.abc import Collection
from dataclasses import astuple, dataclass
from numbers import Integral, Real

from partialpool.errors import InputError, listing, quoted, suggestion

PLUG_INS = ("ml", "reml", "james-stein")
METHODS = ("bayes", *PLUG_INS, "nuts")
PARAMETERIZATIONS = ("auto", "centered", "noncentered")
POOLINGS = ("partial", "none", "complete")


@dataclass(frozen=True)
class Tolerance:
    """Numerical errors, in posterior SDs. One that the user states holds for all three."""

    finest: float = 0.01  # the aim where that takes a moment
    usual: float = 0.05  # the aim where that takes up to about a second more
    limit: float = 0.15  # twice the standard error of 4,000 draws by NUTS

    @property
    def stated(self) -> bool:
        return self.finest == self.limit

    def times(self, factor: float) -> "Tolerance":
        return Tolerance(*(min(factor * error, 1.0) for error in astuple(self)))

    def left_beside(self, error: float) -> "Tolerance":
        """What is left of each once an engine's own `error` is added in squares.

        Where that leaves next to nothing, the rest still aims well below the engine's error.
        """

        def left(total: float, otherwise: float) -> float:
            return math.sqrt(total**2 - error**2) if error < 0.95 * total else otherwise

        usual = left(self.usual, max(self.usual / 2, min(error, 0.1) / 3))
        if self.stated:
            return Tolerance(usual, usual, usual)
        finest = min(max(left(self.finest, 0), 0.7 * self.finest), usual)
        return Tolerance(finest, usual, max(left(self.limit, 0), usual))

    def reached(self, error: float) -> float:
        """The least of the three that this error meets, or else the limit."""
        return next((aim for aim in (self.finest, self.usual) if error <= aim), self.limit)


@dataclass(frozen=True)
class Reading:
    """What a user said of a file."""

    sheet: str | int | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"No encoding is called {quoted(self.encoding)}. Try 'cp1250' or 'shift_jis'."
            ) from None

    def for_rows(self, new: object) -> "Reading":
        """A file of rows to predict has the fitted one's encoding."""
        return Reading(None, self.encoding if isinstance(new, str | os.PathLike) else None)


def choice(option: str, value: object, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise InputError(
            f"{option} can't be {quoted(value)}.{suggestion(str(value), allowed)} "
            f"Choose from {listing(allowed, 20)}."
        )
    return value


def whole(option: str, value: object, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise InputError(f"{option} must be a whole number from {least} up, not {quoted(value)}.")
    return int(value)


def probabilities(level: float) -> tuple[float, float, float]:
    """Those of a central interval's ends and the median."""
    if not isinstance(level, Real) or not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95; got {quoted(level)}.")
    return (1 - level) / 2, 0.5, (1 + level) / 2

"""Options, and the checks of their values."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral, Real

from partialpool.errors import InputError, listing, quoted, suggestion

PLUG_INS = ("ml", "reml", "james-stein")
METHODS = ("bayes", *PLUG_INS, "nuts")
PARAMETERIZATIONS = ("auto", "centered", "noncentered")
POOLINGS = ("partial", "none", "complete")
# By default a fit aims at the first, and settles for the second where going on would take long.
DEFAULT_TOLERANCE, DEFAULT_LIMIT = 0.01, 0.05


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

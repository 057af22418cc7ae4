"""Everything that a user asked of a fit, checked, apart from the data."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real

from partialpool.errors import InputError, listing, quoted, suggestion
from partialpool.spec.formula import Formula, parse_formula
from partialpool.spec.priors import Priors

PLUG_INS = ("ml", "reml", "james-stein")
METHODS = ("bayes", *PLUG_INS, "nuts")
PARAMETERIZATIONS = ("auto", "centered", "noncentered")
POOLINGS = ("partial", "none", "complete")
DEFAULT_TOLERANCE, NUTS_TOLERANCE = 0.01, 0.05

# What each family observes: the data layer needs to know no more than this.
OBSERVES = {
    "normal": "measurements",
    "beta-binomial": "successes",
    "gamma-poisson": "events",
    "binomial": "successes",
    "poisson": "events",
}
_CONJUGATE = ("beta-binomial", "gamma-poisson")
_SIZES = {"measurements": ("se", "var"), "successes": ("trials",), "events": ("exposure",)}
_DEFAULT_FAMILY = {"trials": "binomial", "exposure": "poisson"}


@dataclass(frozen=True)
class Reading:
    """What a user said of a file."""

    sheet: str | int | None = None
    encoding: str | None = None

    def for_rows(self, new: object) -> "Reading":
        """A file of rows to predict has the fitted one's encoding."""
        return Reading(None, self.encoding if isinstance(new, str | os.PathLike) else None)


@dataclass(frozen=True)
class Request:
    formula: Formula
    family: str
    priors: Priors
    method: str
    tolerance: float
    seed: int
    own_noise: bool
    effects_df: float | None  # None for normal effects
    parameterization: str
    nuts_tolerance: float
    reading: Reading

    @property
    def observes(self) -> str:
        return OBSERVES[self.family]


def choice(option: str, value: object, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise InputError(
            f"{option} can't be {quoted(value)}.{suggestion(str(value), allowed)} "
            f"Choose from {listing(allowed)}."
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


def _own_noise(noise: str, formula: Formula, family: str) -> bool:
    own = choice("noise", noise, ("shared", "per-group")) == "per-group"
    if own and (family != "normal" or formula.size is not None or not formula.varying):
        raise InputError(
            "noise='per-group' is for raw normal measurements with a group term. Counts and known "
            "errors have no sigma to estimate, so leave it out for them."
        )
    return own


def _effects_df(effects: str, formula: Formula, family: str) -> float | None:
    if effects == "normal":
        return None
    found = re.fullmatch(r"\s*student_t\s*\(\s*([0-9]+\.?[0-9]*)\s*\)\s*", str(effects))
    if not found or not 1 <= float(found[1]) <= 1000:
        raise InputError(
            f"effects can't be {quoted(effects)}. Choose 'normal', or 'student_t(4)' with 1 to "
            "1000 degrees of freedom."
        )
    if family in _CONJUGATE or not formula.varying:
        raise InputError(
            "Student-t effects need a group term, and the family normal, binomial or poisson."
        )
    return float(found[1])


def make_request(
    formula: str,
    *,
    family: str | None = None,
    priors: Mapping[str, object] | None = None,
    method: str = "bayes",
    noise: str = "shared",
    effects: str = "normal",
    tolerance: float | None = None,
    seed: int = 0,
    parameterization: str = "auto",
    sheet: str | int | None = None,
    encoding: str | None = None,
) -> Request:
    parsed = parse_formula(formula)
    if family is None:
        family = _DEFAULT_FAMILY.get(parsed.size_kind or "", "normal")
    observes = OBSERVES[choice("family", family, OBSERVES)]
    if parsed.size_kind not in (None, *_SIZES[observes]):
        suited = [name for name, kind in OBSERVES.items() if parsed.size_kind in _SIZES[kind]]
        raise InputError(
            f"{parsed.size_kind}() does not go with the family {quoted(family)}. "
            f"Choose from {listing(suited)}."
        )
    if tolerance is not None and not (isinstance(tolerance, Real) and 1e-6 <= tolerance <= 1):
        raise InputError(f"tolerance must lie between 1e-6 and 1, not at {quoted(tolerance)}.")
    try:
        "".encode("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"No encoding is called {quoted(encoding)}. Try 'cp1250' or 'shift_jis'."
        ) from None
    return Request(
        parsed,
        family,
        Priors.parse(priors),
        choice("method", method, METHODS),
        float(tolerance or DEFAULT_TOLERANCE),
        whole("seed", seed, 0),
        _own_noise(noise, parsed, family),
        _effects_df(effects, parsed, family),
        choice("parameterization", parameterization, PARAMETERIZATIONS),
        float(tolerance or NUTS_TOLERANCE),
        Reading(sheet, encoding),
    )

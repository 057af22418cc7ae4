"""Everything that a user asked of a fit, checked, apart from the data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real

from partialpool.errors import InputError, listing, quoted, suggestion
from partialpool.spec.formula import Formula, parse_formula
from partialpool.spec.priors import Priors

METHODS = ("bayes", "ml", "reml", "james-stein")
POOLINGS = ("partial", "none", "complete")
DEFAULT_TOLERANCE = 0.01

# What each family observes: the data layer needs to know no more than this.
OBSERVES = {"normal": "measurements", "beta-binomial": "successes", "gamma-poisson": "events"}
_SIZES = {"measurements": ("se", "var"), "successes": ("trials",), "events": ("exposure",)}
_DEFAULT_FAMILY = {"trials": "beta-binomial", "exposure": "gamma-poisson"}


@dataclass(frozen=True)
class Request:
    formula: Formula
    family: str
    priors: Priors
    method: str
    tolerance: float
    seed: int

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


def make_request(
    formula: str,
    *,
    family: str | None = None,
    priors: Mapping[str, object] | None = None,
    method: str = "bayes",
    tolerance: float | None = None,
    seed: int = 0,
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
    if tolerance is None:
        tolerance = DEFAULT_TOLERANCE
    if not isinstance(tolerance, Real) or not 1e-6 <= tolerance <= 1:
        raise InputError(f"tolerance must lie between 1e-6 and 1, not at {quoted(tolerance)}.")
    return Request(
        parsed,
        family,
        Priors.parse(priors),
        choice("method", method, METHODS),
        float(tolerance),
        whole("seed", seed, 0),
    )

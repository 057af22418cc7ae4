"""Prior distributions, and the table of those that a user gave."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np

from partialpool.errors import InputError, listing, quoted, suggestion
from partialpool.numerics.arrays import Floats
from partialpool.numerics.special import LOG_ROOT_TWO_PI

Role: TypeAlias = Literal[
    "normal coefficient",
    "coefficient",
    "scale",
    "probability",
    "persistence",
    "correlation",
    "parameter",
]

_LOG_TWO = math.log(2)


def _normal(x: Floats, mean: float, sd: float) -> Floats:
    return np.asarray(-0.5 * ((x - mean) / sd) ** 2 - (math.log(sd) + LOG_ROOT_TWO_PI))


def _logistic(x: Floats, mean: float, scale: float) -> Floats:
    distance = np.abs((x - mean) / scale)
    return np.asarray(-distance - 2 * np.log1p(np.exp(-distance)) - math.log(scale))


def _student_t(x: Floats, df: float, mean: float, scale: float) -> Floats:
    constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - 0.5 * math.log(df * math.pi)
    return np.asarray(
        constant - math.log(scale) - (df + 1) / 2 * np.log1p(((x - mean) / scale) ** 2 / df)
    )


def _inv_gamma_variance(x: Floats, a: float, b: float) -> Floats:
    return _LOG_TWO + a * math.log(b) - math.lgamma(a) - (2 * a + 1) * np.log(x) - b / x**2


def _gamma(x: Floats, shape: float, rate: float) -> Floats:
    return shape * math.log(rate) - math.lgamma(shape) + (shape - 1) * np.log(x) - rate * x


def _beta(x: Floats, a: float, b: float) -> Floats:
    constant = math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b)
    return constant + (a - 1) * np.log(x) + (b - 1) * np.log1p(-x)


@dataclass(frozen=True)
class _Kind:
    arguments: tuple[str, ...]
    log_density: Callable[..., Floats]
    typical: Callable[..., float]  # a value with much prior mass near it
    moments: Callable[..., float] = lambda *_: math.inf  # E x^r is finite for r below this


_KINDS = {
    "flat": _Kind((), np.zeros_like, lambda: math.nan, lambda: -1),
    "normal": _Kind(("mean", "sd"), _normal, lambda mean, sd: mean),
    "logistic": _Kind(("mean", "scale"), _logistic, lambda mean, scale: mean),
    "student_t": _Kind(
        ("df", "mean", "scale"),
        _student_t,
        typical=lambda df, mean, scale: mean,
        moments=lambda df, mean, scale: df,
    ),
    "uniform": _Kind(
        ("low", "high"),
        lambda x, a, b: np.where(x > b * (1 + 1e-12), -np.inf, -math.log(b - a)),
        lambda a, b: (a + b) / 2,
    ),
    "half_normal": _Kind(("scale",), lambda x, s: _LOG_TWO + _normal(x, 0, s), lambda s: s),
    "half_cauchy": _Kind(
        ("scale",), lambda x, s: _LOG_TWO + _student_t(x, 1, 0, s), lambda s: s, lambda s: 1
    ),
    "half_t": _Kind(
        ("df", "scale"),
        lambda x, df, s: _LOG_TWO + _student_t(x, df, 0, s),
        lambda df, s: s,
        lambda df, s: df,
    ),
    "exponential": _Kind(("rate",), lambda x, rate: math.log(rate) - rate * x, lambda r: 1 / r),
    "log_normal": _Kind(
        ("mean", "sd"),
        lambda x, m, s: _normal(np.log(x), m, s) - np.log(x),
        lambda m, s: math.exp(min(m, 300)),
    ),
    "inv_gamma_variance": _Kind(
        ("a", "b"), _inv_gamma_variance, lambda a, b: math.sqrt(b / a), lambda a, b: 2 * a
    ),
    "gamma": _Kind(("shape", "rate"), _gamma, lambda shape, rate: shape / rate),
    "beta": _Kind(("a", "b"), _beta, lambda a, b: a / (a + b)),
}
_ARGUMENTS = {name: kind.arguments for name, kind in _KINDS.items()} | {"lkj": ("eta",)}
_RANGES: dict[Role, tuple[float, float]] = {
    "scale": (0, math.inf),
    "probability": (0, 1),
    "persistence": (-1, 1),
}
_ALLOWED: dict[Role, tuple[str, ...]] = {
    "normal coefficient": ("flat", "normal"),
    "coefficient": ("flat", "normal", "logistic", "student_t"),
    "scale": (
        "flat",
        "uniform",
        "half_normal",
        "half_cauchy",
        "half_t",
        "exponential",
        "log_normal",
        "inv_gamma_variance",
        "gamma",
    ),
    "probability": ("uniform", "beta"),
    "persistence": ("uniform", "beta"),  # rho, which may be negative
    "correlation": ("lkj",),
    "parameter": tuple(kind for kind in _KINDS if kind != "flat"),  # of a nonlinear mean
}


@dataclass(frozen=True)
class Prior:
    """`kind` is one of the named distributions, "known" or "scipy"."""

    kind: str
    arguments: tuple[float, ...] = ()
    frozen: Any = None  # the scipy.stats distribution, for that kind
    default: bool = False  # whether the library chose it, and not the user

    @property
    def known(self) -> float | None:
        return self.arguments[0] if self.kind == "known" else None

    def times(self, factor: float) -> "Prior":
        """So many times as wide, for the kinds whose last argument is their scale."""
        return replace(self, arguments=(*self.arguments[:-1], factor * self.arguments[-1]))

    @property
    def support(self) -> tuple[float, float]:
        """Of a prior on a scale."""
        if self.kind == "scipy":
            low, high = self.frozen.support()
            return max(float(low), 0.0), float(high)
        if self.kind == "uniform":
            return self.arguments[0], self.arguments[1]
        return 0.0, 1.0 if self.kind == "beta" else math.inf

    @property
    def typical(self) -> float:
        if self.kind == "scipy":
            return float(self.frozen.isf(self.frozen.sf(0) / 2))
        return _KINDS[self.kind].typical(*self.arguments)

    @property
    def moments(self) -> float:
        """E x^r is finite for r below this: the density falls as x^-(1 + moments)."""
        if self.kind == "known" or math.isfinite(self.support[1]):
            return math.inf
        if self.kind == "scipy":
            return -self._power(1e12) - 1
        return _KINDS[self.kind].moments(*self.arguments)

    @property
    def inverse_moments(self) -> float:
        """E x^-r is finite for r below this."""
        if self.kind in ("known", "log_normal", "inv_gamma_variance") or self.support[0] > 0:
            return math.inf
        return self._power(1e-12) + 1 if self.kind in ("scipy", "gamma") else 1.0

    def _power(self, ratio: float) -> float:
        """The slope of the log density in log x, far from the bulk: at `ratio` times a typical value."""
        with np.errstate(all="ignore"):
            first, second = self.log_density(self.typical * ratio * np.array([1, math.e]))
            power = round(float(second - first), 3)
        return power if math.isfinite(power) else math.copysign(math.inf, 1 - ratio)

    def log_density(self, x: Floats) -> Floats:
        if self.kind == "scipy":  # truncated at zero, as it is a prior on a scale
            return np.asarray(self.frozen.logpdf(x) - self.frozen.logsf(0))
        return _KINDS[self.kind].log_density(x, *self.arguments)

    def __str__(self) -> str:
        if self.kind == "known":
            return f"{self.arguments[0]:.6g}"
        if self.kind == "scipy":
            given = [
                *map(str, self.frozen.args),
                *(f"{k}={v}" for k, v in self.frozen.kwds.items()),
            ]
            return f"scipy.stats.{self.frozen.dist.name}({', '.join(given)})"
        numbers = ", ".join(f"{a:.{3 if self.default else 10}g}" for a in self.arguments)
        return f"{self.kind}({numbers})" if numbers else self.kind


def default(kind: str, *arguments: float) -> Prior:
    return Prior(kind, tuple(map(float, arguments)), default=True)


def known(value: float) -> Prior:
    return Prior("known", (float(value),))


def _signature(kind: str) -> str:
    return f"{kind}({', '.join(_ARGUMENTS[kind])})" if _ARGUMENTS[kind] else kind


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def parse_prior(key: str, value: object) -> Prior:
    where = f"The prior {quoted(value)} on {quoted(key)}"
    if hasattr(value, "logpdf") and hasattr(value, "dist"):
        prior = Prior("scipy", frozen=value)
        if not prior.frozen.sf(0) > 0:
            raise InputError(f"The scipy prior on {quoted(key)} has no mass above zero.")
        return prior
    if isinstance(value, Real | str) and math.isfinite(_number(str(value))):
        return known(float(value))
    call = None
    if isinstance(value, str):
        call = re.fullmatch(r"([\w-]+)\s*(?:\((.*)\))?", value.strip())
    kind = call[1].lower().replace("-", "_") if call else ""
    if not call or kind not in _ARGUMENTS:
        raise InputError(
            f"{where} is not known.{suggestion(kind, _ARGUMENTS)} Give a number, a frozen "
            f"scipy.stats distribution, or one of {', '.join(map(_signature, _ARGUMENTS))}."
        )
    arguments = tuple(map(_number, call[2].split(","))) if (call[2] or "").strip() else ()
    if len(arguments) != len(_ARGUMENTS[kind]) or not all(map(math.isfinite, arguments)):
        raise InputError(f"{where} should read {_signature(kind)}, with finite numbers.")
    for name, argument in zip(_ARGUMENTS[kind], arguments, strict=True):
        if name not in ("mean", "low") and argument <= 0:
            raise InputError(f"{where} needs its {name} above zero.")
    if kind == "uniform" and not arguments[0] < arguments[1]:
        raise InputError(f"{where} needs low < high.")
    return Prior(kind, arguments)


def _compact(name: str) -> str:
    """Without spaces around operators, so that a parameter's name matches however it is spaced."""
    return re.sub(r"\s*([-+*/|,:()^])\s*", r"\1", name.strip())


@dataclass(frozen=True)
class Priors:
    """The user's priors, by parameter name or class. None marks one that was set aside."""

    given: Mapping[str, Prior | None] = field(default_factory=dict)

    @classmethod
    def parse(cls, priors: Mapping[str, object] | None) -> "Priors":
        if priors is not None and not isinstance(priors, Mapping):
            raise InputError("priors maps names to priors, such as {'sd': 'half_normal(1)'}.")
        return cls({_compact(str(k)): parse_prior(k, v) for k, v in (priors or {}).items()})

    def is_known(self, name: str, group: str) -> bool:
        prior = self.given.get(_compact(name), self.given.get(group))
        return prior is not None and prior.known is not None

    def find(self, name: str, group: str | None, role: Role) -> Prior | None:
        """The prior on a parameter of the class `group`, if one was given."""
        prior = self.given.get(_compact(name), self.given.get(group or ""))
        if prior is None:
            return None
        if prior.known is not None:
            if role == "scale" and prior.known < 0:
                raise InputError(f"{quoted(name)} is a scale, so it can't be {prior}.")
            if role in ("correlation", "persistence") and not abs(prior.known) < 1:
                raise InputError(f"{quoted(name)} must lie between -1 and 1, not at {prior}.")
            if role == "probability" and not 0 <= prior.known < 1:
                raise InputError(f"{quoted(name)} must be at least 0 and below 1, not {prior}.")
        elif prior.kind in ("uniform", "scipy") and role in _RANGES:
            low, high = _RANGES[role]
            if not low <= prior.support[0] < prior.support[1] <= high:
                raise InputError(
                    f"{quoted(name)} lies between {low} and {high}, but the prior {prior} goes beyond that."
                )
        elif prior.kind not in _ALLOWED[role]:
            raise InputError(
                f"The prior {prior} can't go on {quoted(name)}. Give a number or one of "
                f"{', '.join(map(_signature, _ALLOWED[role]))}."
            )
        return prior

    def replacing(self, changes: Mapping[str, Prior | None]) -> "Priors":
        return Priors({**self.given, **{_compact(name): prior for name, prior in changes.items()}})

    def overridden(self, other: "Priors", classes: Mapping[str, str | None]) -> "Priors":
        """`other`'s classes win over our names too. `classes` gives each parameter's class."""
        displaced = {_compact(name) for name, group in classes.items() if group in other.given}
        return Priors(
            {**{k: p for k, p in self.given.items() if k not in displaced}, **other.given}
        )

    def check_keys(self, names: list[str]) -> None:
        for key in self.given:
            if key not in map(_compact, names):
                raise InputError(
                    f"No parameter is called {quoted(key)}.{suggestion(key, names)} "
                    f"This model has {listing(names, 40)}."
                )

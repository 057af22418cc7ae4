"""Everything that a user asked of a fit, checked, apart from the data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

from partialpool.errors import InputError, listing, quoted
from partialpool.likelihoods import CONJUGATE, FAMILIES
from partialpool.likelihoods.base import Likelihood
from partialpool.spec.formula import Formula, parse_formula
from partialpool.spec.options import (
    DEFAULT_LIMIT,
    DEFAULT_TOLERANCE,
    METHODS,
    PARAMETERIZATIONS,
    Reading,
    choice,
    whole,
)
from partialpool.spec.priors import Priors


@dataclass(frozen=True)
class Request:
    formula: Formula
    family: str
    priors: Priors
    method: str
    tolerance: float  # the error to aim at
    seed: int
    own_noise: bool
    effects_df: float | None  # None for normal effects
    parameterization: str
    limit: float  # the error to settle for
    reading: Reading

    @property
    def likelihood(self) -> Likelihood:
        return FAMILIES[self.family]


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
    if family in CONJUGATE or not formula.varying:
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
    suited = [name for name, own in FAMILIES.items() if parsed.size_kind in (None, *own.size_terms)]
    family = suited[0] if family is None else choice("family", family, FAMILIES)
    if family not in suited:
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
        float(tolerance or DEFAULT_LIMIT),
        Reading(sheet, encoding),
    )

"""Everything that a user asked of a fit, checked, apart from the data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real

from partialpool.errors import InputError, listing, quoted, suggestion
from partialpool.likelihoods import CONJUGATE, FAMILIES, SPELLINGS
from partialpool.likelihoods.base import Likelihood
from partialpool.spec.formula import Formula, parse_formula
from partialpool.spec.options import (
    METHODS,
    PARAMETERIZATIONS,
    Reading,
    Tolerance,
    choice,
    whole,
)
from partialpool.spec.priors import Priors
from partialpool.spec.syntax import show


@dataclass(frozen=True)
class Request:
    formula: Formula
    family: str
    priors: Priors
    method: str
    tolerance: Tolerance
    seed: int
    own_noise: bool
    effects_df: float | None  # None for normal effects
    parameterization: str
    reading: Reading
    likelihood: Likelihood  # `Reduced` has it with what only the data tell, such as their levels


def _family(name: str | None, formula: Formula) -> str:
    kind = formula.size_kind
    suited = [name for name, own in FAMILIES.items() if kind in (None, *own.size_terms)]
    if name is None:
        return next((n for n in suited if FAMILIES[n].ordered == formula.ordered), suited[0])
    spelt = str(name).lower().replace("_", "-")
    if spelt.replace("-", "") == "betabinomial" and name != "beta-binomial":
        raise InputError(
            f"{quoted(name)} could mean two families. In 'overdispersed-binomial', as in brms and glmmTMB, "
            "each row has a proportion from a Beta distribution; in 'beta-binomial' each group has."
        )
    family = SPELLINGS.get(spelt) or choice(
        "family", spelt if spelt in FAMILIES else name, FAMILIES
    )
    if family not in suited:
        raise InputError(
            f"{kind}() does not go with the family {quoted(family)}. Choose from {listing(suited)}."
        )
    return family


def _likelihood(family: str, link: str | None, formula: Formula) -> Likelihood:
    usual = FAMILIES[family]
    links = {own.name: own for own in usual.links[: 1 if family in CONJUGATE else None]}
    chosen = choice(f"In the family {quoted(family)}, link", link or usual.link.name, links)
    likelihood = replace(usual, link=links[chosen], sized=formula.size is not None)
    if family in CONJUGATE and formula.censored:
        raise InputError(f"For cens(), use family='{CONJUGATE[family]}'.")
    if likelihood.ordered and formula.own:
        raise InputError(
            "An ordinal model takes no second formula: its thresholds are the same in every row."
        )
    if formula.rate and any(own.kind == "excess" for own in likelihood.own):
        raise InputError(
            f"In brms, rate() also multiplies the shape of a negative binomial, which {quoted(family)} "
            "does not do. Write exposure() to multiply the mean alone, as offset(log(t)) does."
        )
    named = [own.name for own in likelihood.own]
    for name in (name for name in formula.own if name not in named):
        having = [other for other, own in FAMILIES.items() if name in (p.name for p in own.own)]
        raise InputError(
            f"This model has no parameter {quoted(name)} to give a formula to.{suggestion(name, named)} "
            + (f"It has {listing(named)}." if named else "It has none of its own.")
            + f" The families with that one are {listing(having)}."
            * bool(having and family not in having)
        )
    two_valued = likelihood.bounded and formula.size is None
    if show(formula.response) in formula.categories and not two_valued:
        raise InputError("A response of categories needs family='ordinal', or 'binomial' for two.")
    if likelihood.ordered and () not in formula.fixed and not formula.curve:
        raise InputError("The thresholds take the intercept's place already. Remove the 0 or -1.")
    return likelihood


def _refuse_curves(request: Request) -> None:
    formula = request.formula
    likelihood = request.likelihood
    if request.family in CONJUGATE and (formula.smooths or formula.processes or formula.curve):
        kinds = ["s"] * bool(formula.smooths) + [process.kind for process in formula.processes]
        term = f"{kinds[0]}()" if kinds else "a nonlinear mean"
        raise InputError(
            f"The family {quoted(request.family)} takes no curve or path. "
            f"For {term}, use family='{CONJUGATE[request.family]}'."
        )
    if not formula.curve:
        return
    if likelihood.ordered:
        raise InputError(
            "An ordinal model's thresholds take the place of its intercept, which a nonlinear mean "
            "lacks. For a curve, use s()."
        )
    if len(formula.factors) > 1:
        names = listing(map(":".join, formula.factors))
        raise InputError(
            f"The parameters of a nonlinear mean may vary by one factor, not by {names}. Keep one, "
            "and give the others coefficients."
        )
    if request.method == "nuts" or request.own_noise or request.effects_df:
        raise InputError(
            "knee() and nonlinear means are integrated, with normal effects and one sigma. "
            "Leave out method='nuts', effects= and noise=."
        )


def _own_noise(noise: str, formula: Formula, likelihood: Likelihood) -> bool:
    own = choice("noise", noise, ("shared", "per-group")) == "per-group"
    plain = likelihood.merges == "squares" and not likelihood.scale
    if own and (
        not plain or formula.size or formula.censored or formula.own or not formula.varying
    ):
        raise InputError(
            "noise='per-group' is for raw normal measurements with a group term, uncensored and with "
            "no formula for sigma. Leave it out for counts, known errors and other families."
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
            "Student-t effects need a group term, and a family whose effects are otherwise normal."
        )
    return float(found[1])


def make_request(
    formula: str,
    *,
    family: str | None = None,
    link: str | None = None,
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
    family = _family(family, parsed)
    likelihood = _likelihood(family, link, parsed)
    if tolerance is not None and not (isinstance(tolerance, Real) and 1e-6 <= tolerance <= 1):
        raise InputError(f"tolerance must lie between 1e-6 and 1, not at {quoted(tolerance)}.")
    request = Request(
        parsed,
        family,
        Priors.parse(priors),
        choice("method", method, METHODS),
        Tolerance() if tolerance is None else Tolerance(*[float(tolerance)] * 3),
        whole("seed", seed, 0),
        _own_noise(noise, parsed, likelihood),
        _effects_df(effects, parsed, family),
        choice("parameterization", parameterization, PARAMETERIZATIONS),
        Reading(sheet, encoding),
        likelihood,
    )
    _refuse_curves(request)
    return request

"""A model in words and symbols: its observations, its groups, and how to read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from partialpool.data.design import INTERCEPT, Column
from partialpool.data.reduced import Reduced
from partialpool.errors import plain
from partialpool.likelihoods.outcomes import LEFT, RIGHT
from partialpool.model.base import Model
from partialpool.spec.functions import is_penalised
from partialpool.spec.syntax import show
from partialpool.terms.coefficients.own import link_of
from partialpool.terms.priors.covariance import block_names

_POPULATIONS = {
    "beta-binomial": "Beta(alpha, beta), alpha + beta = 1 / dispersion^2",
    "gamma-poisson": "Gamma(alpha, beta), alpha = 1 / dispersion^2, mean = alpha / beta",
}


@dataclass(frozen=True)
class Layers:
    """The observations, and each entry of the groups, are a pair: in words, and in symbols."""

    observations: tuple[str, str]
    groups: list[tuple[str, str]]
    remarks: list[str]


def _few(names: Sequence[str]) -> str:
    more = f" and {len(names) - 6} more" if len(names) > 6 else ""
    return ", ".join(map(plain, names[:6])) + more


def _sum_of(columns: Sequence[Column], symbol: str) -> list[str]:
    names = [symbol if c.name == INTERCEPT else f"{symbol}*{plain(c.name, 40)}" for c in columns]
    return names if len(names) <= 6 else [*names[:5], "..."]


def _curve_text(data: Reduced) -> str:
    curve = data.design.formula.curve
    assert curve is not None
    if not curve.knee:
        return plain(curve.text, 300)
    t = plain(show(curve.inputs[0]), 40)
    last = data.design.coding.constants[curve.inputs[1]][1]
    return f"level + fade*({t} / {last:.6g})^power + drop*width*softplus(({t} - knee) / width)"


def _curve_remarks(model: Model) -> list[str]:
    """How to read the parameters of splines, paths and knees."""
    data = model.data
    formula = model.request.formula
    remarks = list[str]()
    if formula.smooths:
        remarks.append(
            "sd(s(...)) is how far that curve bends from a straight line, whose slope is its column's coefficient."
        )
    remarks += dict.fromkeys(term.describe(data).remark for term in model.terms.processes)
    if formula.curve and formula.curve.knee:
        t = plain(show(formula.curve.inputs[0]), 40)
        last = data.design.coding.constants[formula.curve.inputs[1]][1]
        remarks.append(
            f"level is the value at {t} = 0, and fade the slow change up to {last:.6g}. Around knee, over about "
            f"four times width, the slope changes by drop for each {t}."
        )
    return remarks


def _processes(model: Model, factor: int) -> list[str]:
    described = (
        term.describe(model.data) for term in model.terms.processes if term.factor == factor
    )
    return [f"{term.symbol} ~ {term.distribution}" for term in described]


def _predictor(model: Model, effects: bool = True) -> str:
    """Such as: Intercept + b*cycle + u[cell] + u[cell]*cycle"""
    data = model.data
    formula = model.request.formula
    if formula.curve:
        return _curve_text(data)
    summands = [
        INTERCEPT if summand == "b" else summand for summand in _sum_of(data.design.fixed, "b")
    ]
    if data.likelihood.ordered:
        summands = summands[1:]  # thresholds take the intercept's place
    summands += [plain(name, 40) for name in data.design.smooths]
    for factor in data.factors if effects else ():
        summands += _sum_of(factor.effects.columns, f"u[{plain(factor.name, 40)}]")
    summands += [term.describe(data).symbol for term in model.terms.processes]
    if data.design.formula.offset is not None and data.offset.any():
        summands.append(plain(show(data.design.formula.offset), 40))
    return " + ".join(summands) or "0"


def _exchangeable(data: Reduced, f: int) -> str:
    factor = data.factors[f]
    given = [
        show(v)
        for v in data.design.formula.variables
        if v in factor.constant and not is_penalised(v)
    ]
    given += [data.factors[outer].name for outer in factor.enclosing]
    apart = f", given {', '.join(map(plain, given))}: nothing else" if given else ": nothing"
    return (
        f"The {len(factor):,} groups of {plain(factor.name)} are taken as exchangeable{apart} "
        "known beforehand sets one apart from the rest."
    )


def _own_value_remarks(data: Reduced) -> list[str]:
    remarks = []
    for factor in data.factors:
        for t, term in enumerate(factor.effects.columns):
            inside = [c for c in data.design.fixed if factor.includes(t, c)]
            added = [c.name for c in inside if c.parts != term.parts]
            added += [f"the effect of its {data.factors[outer].name}" for outer in factor.enclosing]
            name = (
                data.likelihood.value
                if term.name == INTERCEPT and data.likelihood.scale
                else term.name
            )
            if added:
                remarks.append(f"Each {plain(factor.name)}'s {plain(name)} includes {_few(added)}.")
    return remarks


def _observations(data: Reduced, mean: str) -> tuple[str, str]:
    formula = data.design.formula
    likelihood = data.likelihood
    size = plain(show(formula.size)) if formula.size else ""
    size = f"sqrt({size})" if formula.size_kind == "var" else size
    if likelihood.offset_in_size and formula.offset:
        size = "*".join(filter(None, [size, f"exp({plain(show(formula.offset))})"]))
    words, symbols = likelihood.describe(plain(show(formula.response)), size, mean)
    if formula.own:
        words = words.replace("the same noise, sigma, in every row", "the noise sigma")
    if data.censored is not None:
        above, below = (
            data.count @ (data.censored == side) / data.weight for side in (RIGHT, LEFT)
        )
        shares = [
            f"{share:.0%} lie {side}"
            for share, side in ((above, "above"), (below, "at or below"))
            if share
        ]
        words += f" Some are censored: {' and '.join(shares)} the value given."
    if formula.weights and formula.survey:
        words += f" The sampling weights {plain(show(formula.weights))} are scaled to their effective size, {data.weight:,.6g} rows."
    elif formula.weights:
        words += (
            f" Each row counts {plain(show(formula.weights))} times, {data.weight:,.6g} in all."
        )
    return words, symbols


def _conjugate(model: Model) -> Layers:
    request = model.request
    data = model.data
    likelihood = data.likelihood
    remarks = _own_value_remarks(data)
    value = f"{likelihood.value}[{plain(data.factors[0].name)}]"
    mean = f"{likelihood.link.name}(mean) = {_predictor(model, effects=False)}"
    if settings := [data.design.setting(*pair) for pair in data.reference.items()]:
        remarks.append(f"alpha and beta are for {_few(settings)}.")
    remarks.append("A dispersion of zero would mean that all groups are alike.")
    remarks.append("alpha and beta are infinite there, so read their medians.")
    groups = [(_exchangeable(data, 0), f"{value} ~ {_POPULATIONS[request.family]}, {mean}")]
    return Layers(_observations(data, value), groups, remarks)


def layers(model: Model) -> Layers:
    if model.conjugate:
        return _conjugate(model)
    request = model.request
    data = model.data
    likelihood = data.likelihood
    remarks = _own_value_remarks(data)
    groups = []
    shape = f"StudentT({request.effects_df:g}, 0, {{}})" if request.effects_df else "Normal(0, {})"
    for f, factor in enumerate(data.factors):
        names = (list(chain(*block_names(factor, block))) for block in factor.effects.blocks)
        distributions = (shape.format(_few(block)) for block in names)
        effects = []
        if factor.effects.blocks:
            effects.append(f"u[{plain(factor.name, 40)}] ~ {' and '.join(distributions)}")
        groups.append((_exchangeable(data, f), ", ".join([*effects, *_processes(model, f)])))
    remarks += _curve_remarks(model)
    if request.effects_df:
        remarks.append(
            "The effects are Student-t, so sd(...) is their scale, which is below their SD."
        )
    words, symbols = _observations(
        data, likelihood.centre if likelihood.scale else _predictor(model)
    )
    if likelihood.scale:
        left = (
            likelihood.centre
            if likelihood.ordered
            else f"{likelihood.link.name}({likelihood.centre})"
        )
        symbols += f", {left} = {_predictor(model)}"
        remarks.append(f"Coefficients and SDs are on the {likelihood.link.name} scale.")
    for name in request.formula.curve.parameters if request.formula.curve else ():
        fixed = [c for c in data.design.fixed if c.owner == name]
        effects = [
            f"u[{plain(f.name, 40)}]"
            for f in data.factors
            if any(c.owner == name for c in f.effects.columns)
        ]
        if effects or len(fixed) > 1:
            symbols += f", {plain(name, 40)} = {' + '.join([*(plain(c.name, 40) for c in fixed[:6]), *effects])}"
    for own in likelihood.own:
        if columns := data.design.own.get(own.name):
            summands = (
                f"{own.name}.{INTERCEPT}" if summand == "b" else summand
                for summand in _sum_of(columns, "b")
            )
            symbols += f", {link_of(own).name}({own.name}) = {' + '.join(summands)}"
            remarks.append(f"The coefficients of {own.name} are on its {link_of(own).name} scale.")
    remarks += filter(None, dict.fromkeys(own.meaning for own in likelihood.own))
    if request.own_noise:
        group_sigma = f"sigma[{plain(max(reversed(data.factors), key=len).name)}]"
        words = words.replace("the same noise, sigma, in every row", "its own group's noise")
        symbols = symbols.removesuffix("sigma)") + f"{group_sigma})"
        groups.append(
            (
                "Their noises are pooled too.",
                f"1 / {group_sigma}^2 ~ Gamma(k, k*sigma^2), k = 1 / sigma_spread^2",
            )
        )
    return Layers((words, symbols), groups, remarks)

"""A model in words and symbols: its observations, its groups, and how to read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from partialpool.data.design import INTERCEPT, Column
from partialpool.data.reduced import Reduced
from partialpool.errors import plain
from partialpool.likelihoods.outcomes import LEFT, RIGHT
from partialpool.request import Request
from partialpool.spec.functions import is_bend
from partialpool.spec.syntax import show
from partialpool.terms.groups import block_names
from partialpool.terms.own import link_of
from partialpool.terms.process import Spacing

_TIME_UNITS = ("day", 1), ("hour", 1 / 24), ("minute", 1 / 1440), ("second", 1 / 86_400)
_POPULATIONS = {
    "beta-binomial": "Beta(alpha, beta), alpha + beta = 1 / dispersion^2",
    "gamma-poisson": "Gamma(alpha, beta), alpha = 1 / dispersion^2, mean = alpha / beta",
}


@dataclass(frozen=True)
class Layers:
    """Each is (words, symbols)."""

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
    t, last = plain(show(curve.inputs[0]), 40), data.design.coding.constants[curve.inputs[1]][1]
    return f"level + fade*({t} / {last:.6g})^power + drop*width*softplus(({t} - knee) / width)"


def _median_gap(data: Reduced) -> str:
    gap, process = Spacing.of(data).gap, data.design.formula.process
    if process and show(process.time) in data.design.coding.days:
        name, days = next((unit for unit in _TIME_UNITS if gap > 0.999 * unit[1]), _TIME_UNITS[-1])
        amount = f"{gap / days:.4g}"
        return f"{amount} {name}{'s' * (amount != '1')}"
    return f"{gap:.6g}"


def _curve_remarks(data: Reduced) -> list[str]:
    """How to read the parameters of splines, paths and knees."""
    formula, remarks = data.design.formula, []
    if formula.smooths:
        remarks.append(
            "sd(s(...)) is how far that curve bends from a straight line, whose slope is its column's coefficient."
        )
    if process := formula.process:
        t = plain(show(process.time), 40)
        remarks.append(
            f"Over a span of {t}, a walk moves by sd(rw|...) times the root of the span."
            if process.kind == "rw"
            else f"rho(...) is the correlation of a path with itself {_median_gap(data)} later, the median gap in {t}."
        )
    if formula.curve and formula.curve.knee:
        t, last = (
            plain(show(formula.curve.inputs[0]), 40),
            data.design.coding.constants[formula.curve.inputs[1]][1],
        )
        remarks.append(
            f"level is the value at {t} = 0, and fade the slow change up to {last:.6g}. Around knee, over about "
            f"four times width, the slope changes by drop for each {t}."
        )
    return remarks


def _path(data: Reduced, f: int) -> list[str]:
    process, name = data.design.formula.process, plain(data.factors[f].name, 40)
    if not process or process.keys != data.factors[f].effects.keys:
        return []
    if process.kind == "rw":
        return [f"path[{name}] ~ RandomWalk(sd(rw|{name}))"]
    return [f"path[{name}] ~ AR1(sd(ar1|{name}), rho(ar1|{name}))"]


def _predictor(data: Reduced, effects: bool = True) -> str:
    """Such as: Intercept + b*cycle + u[cell] + u[cell]*cycle"""
    formula = data.design.formula
    if formula.curve:
        return _curve_text(data)
    parts = [INTERCEPT if part == "b" else part for part in _sum_of(data.design.fixed, "b")]
    parts = parts[data.likelihood.ordered :]  # thresholds take the intercept's place
    parts += [plain(name, 40) for name in data.design.smooths]
    for factor in data.factors if effects else ():
        parts += _sum_of(factor.effects.columns, f"u[{plain(factor.name, 40)}]")
    if formula.process:
        parts.append(
            f"path[{plain(':'.join(formula.process.keys), 40)}]({plain(show(formula.process.time), 40)})"
        )
    if data.design.formula.offset is not None and data.offset.any():
        parts.append(plain(show(data.design.formula.offset), 40))
    return " + ".join(parts) or "0"


def _exchangeable(data: Reduced, f: int) -> str:
    factor = data.factors[f]
    given = [
        show(v) for v in data.design.formula.variables if v in factor.constant and not is_bend(v)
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
    formula, likelihood = data.design.formula, data.likelihood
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
        parts = [
            f"{share:.0%} lie {side}"
            for share, side in ((above, "above"), (below, "at or below"))
            if share
        ]
        words += f" Some are censored: {' and '.join(parts)} the value given."
    if formula.weights and formula.survey:
        words += f" The sampling weights {plain(show(formula.weights))} are scaled to their effective size, {data.weight:,.6g} rows."
    elif formula.weights:
        words += (
            f" Each row counts {plain(show(formula.weights))} times, {data.weight:,.6g} in all."
        )
    return words, symbols


def _conjugate(request: Request, data: Reduced) -> Layers:
    likelihood, remarks = data.likelihood, _own_value_remarks(data)
    value = f"{likelihood.value}[{plain(data.factors[0].name)}]"
    mean = f"{likelihood.link.name}(mean) = {_predictor(data, effects=False)}"
    if settings := [data.design.setting(*pair) for pair in data.reference.items()]:
        remarks.append(f"alpha and beta are for {_few(settings)}.")
    remarks.append(
        "A dispersion of zero would mean that all groups are alike. alpha and beta are infinite there, so read their medians."
    )
    groups = [(_exchangeable(data, 0), f"{value} ~ {_POPULATIONS[request.family]}, {mean}")]
    return Layers(_observations(data, value), groups, remarks)


def layers(request: Request, data: Reduced) -> Layers:
    if request.family in _POPULATIONS:
        return _conjugate(request, data)
    likelihood, remarks, groups = data.likelihood, _own_value_remarks(data), []
    shape = f"StudentT({request.effects_df:g}, 0, {{}})" if request.effects_df else "Normal(0, {})"
    for f, factor in enumerate(data.factors):
        names = (list(chain(*block_names(factor, block))) for block in factor.effects.blocks)
        parts = (shape.format(_few(own)) for own in names)
        effects = [f"u[{plain(factor.name, 40)}] ~ {' and '.join(parts)}"] * bool(
            factor.effects.blocks
        )
        groups.append((_exchangeable(data, f), ", ".join([*effects, *_path(data, f)])))
    remarks += _curve_remarks(data)
    if request.effects_df:
        remarks.append(
            "The effects are Student-t, so sd(...) is their scale, which is below their SD."
        )
    words, symbols = _observations(
        data, likelihood.centre if likelihood.scale else _predictor(data)
    )
    if likelihood.scale:
        left = (
            likelihood.centre
            if likelihood.ordered
            else f"{likelihood.link.name}({likelihood.centre})"
        )
        symbols += f", {left} = {_predictor(data)}"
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
            parts = (
                f"{own.name}.{INTERCEPT}" if part == "b" else part for part in _sum_of(columns, "b")
            )
            symbols += f", {link_of(own).name}({own.name}) = {' + '.join(parts)}"
            remarks.append(f"The coefficients of {own.name} are on its {link_of(own).name} scale.")
    remarks += filter(None, dict.fromkeys(own.meaning for own in likelihood.own))
    if request.own_noise:
        each = f"sigma[{plain(max(reversed(data.factors), key=len).name)}]"
        words = words.replace("the same noise, sigma, in every row", "its own group's noise")
        symbols = symbols.removesuffix("sigma)") + f"{each})"
        groups.append(
            (
                "Their noises are pooled too.",
                f"1 / {each}^2 ~ Gamma(k, k*sigma^2), k = 1 / sigma_spread^2",
            )
        )
    return Layers((words, symbols), groups, remarks)

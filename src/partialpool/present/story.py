"""A fit in plain words."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from partialpool.analysis.answers.overview import (
    Standing,
    amount_of_data,
    population_and_new,
    term_table,
)
from partialpool.analysis.headline import Comparison, columns_in, is_life_test
from partialpool.analysis.lives.knees import has_knee, is_knee, knees
from partialpool.analysis.question.held import at_own_moderators, shown_at
from partialpool.analysis.question.quantity import response_name
from partialpool.data.design import INTERCEPT, Column
from partialpool.errors import plain, quoted
from partialpool.inference.result import Result
from partialpool.inference.tables import SUMMARY
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Floats, Ints
from partialpool.present.lead import NAMED_FIRST, SMALL
from partialpool.present.summary import data_text, is_departure
from partialpool.present.text import estimate, number, some_names
from partialpool.spec.syntax import columns_of, show

_MOST = 6  # terms, and coefficients, that are told in words
_NAMED = 5  # groups on each side


def _is_baseline(result: Result, term: GroupValue) -> bool:
    data = result.engine.data
    moving = set(data.design.formula.variables) - data.factors[term.factor].constant
    intercept = term.name == INTERCEPT or term.quantity == "response"
    held = moving or np.any(data.observed.linear.offset)
    return intercept and bool(held) and not at_own_moderators(result.engine, term)


def _knee_names(result: Result) -> dict[str, str]:
    """The parameters of knee() that differ by group, in the user's words."""
    data = result.engine.data
    if not has_knee(result) or data.likelihood.scale:
        return {}
    response = response_name(data)
    time, last = data.design.formula.inputs
    name = plain(show(time), 30)
    return {
        "knee": f"{name} of the knee",
        "level": f"starting {response}",
        "fade": f"slow change in {response} by {name} {data.design.coding.constants[last][1]:.6g}",
    }


def value_name(result: Result, term: GroupValue) -> str:
    response = response_name(result.engine.data)
    if term.quantity == "sigma":
        return f"noise in {response}"
    if result.request.formula.curve:
        name = plain(term.name.removesuffix(f".{INTERCEPT}"))
        return _knee_names(result).get(name, name)
    if is_departure(result, term):
        return f"departure in {plain(term.name)}"
    if term.quantity == "linear" and term.name != INTERCEPT:
        scale = result.engine.likelihood.scale
        return f"effect of {plain(term.name)} on {response}" + (f" (in {scale})" if scale else "")
    name = f"{term.name} of {response}" if term.quantity == "response" else response
    return f"baseline {name}" if _is_baseline(result, term) else name


def unit_of(result: Result, term: GroupValue) -> tuple[float, str]:
    """By how much a small proportion or rate is multiplied, and the words for that."""
    counted = term.quantity == "response" and result.engine.likelihood.counts
    small = (
        counted
        and result.engine.data.response_sums[0].sum()
        < SMALL * amount_of_data(result, term)[0].sum()
    )
    return (1e5, " per 100,000") if small else (1.0, "")


def _change(result: Result, column: Column, row: Mapping[str, Any]) -> tuple[str, float] | None:
    """Such as "capacity falls by 0.4 (0.3 to 0.5) for each unit of cycle", and its sign.

    None unless the coefficient is a plain slope or difference, whose sign is clear.
    """
    engine = result.engine
    design = result.engine.data.design
    mixed = any(
        other != column and {v for v, _ in other.parts} > {v for v, _ in column.parts}
        for other in design.fixed
    )
    if len(column.parts) != 1 or design.formula.curve or mixed or row["lower"] <= 0 <= row["upper"]:
        return None
    ((variable, level),) = column.parts
    sign = math.copysign(1, row["median"])
    related = (v for v in (*design.formula.variables, design.formula.offset) if v and v != variable)
    if any(set(columns_of(v)) & set(columns_of(variable)) for v in related):
        return None  # as x beside I(x^2), whose coefficient is not the slope
    response = response_name(result.engine.data)
    scale = engine.likelihood.scale
    amount = estimate(row, sign)
    if scale:
        amount += f", in {scale},"
    if level is not None:
        setting, base = (plain(design.setting(variable, n)) for n in (level, 0))
        if design.has_base(variable, design.fixed):
            return None  # every level has a coefficient, so none is a difference
        return (
            f"{response} is {'higher' if sign > 0 else 'lower'} by {amount} with {setting} than with {base}",
            sign,
        )
    unit = "day" if column.name in design.coding.days else "unit"
    return (
        f"{response} {'rises' if sign > 0 else 'falls'} by {amount} for each {unit} of {plain(column.name)}",
        sign,
    )


def _at_end(table: pl.DataFrame, chances: Floats, draws: int, title: str, times: float) -> str:
    """Which group is the highest, or the lowest, given each one's chance. A near tie is told as one."""
    first, second = (
        table.row(int(j), named=True) | {"chance": chances[j]}
        for j in np.argsort(-chances)[[0, min(1, len(chances) - 1)]]
    )
    name = quoted(first["group"])
    chance = first["chance"]
    if chance > 0.995 and draws > 500:
        odds = "over 99%"
    else:
        about = "about " if draws < 1000 else ""
        odds = f"{about}{min(chance, 0.95 if draws <= 500 else 1):.0%}"
    if chance > 0.5 and chance > 2 * second["chance"]:
        hedge = "most likely " if chance < 0.95 else ""
        return (
            f"{title} is {hedge}that of {name} (a chance of {odds}), at {estimate(first, times)}."
        )
    if chance * draws < 20:
        return f"{title} could be in any of many."
    return f"{title} is not clear: {name} has a chance of {odds}, and {quoted(second['group'])} of {second['chance']:.0%}."


def named_groups(result: Result, term: GroupValue, standing: Standing | None, level: float) -> Ints:
    """Those that the text about a term names."""
    if standing is None:
        return np.zeros(0, np.int64)
    ranked = np.argsort(term_table(result, term, level)["estimate"].to_numpy(), kind="stable")
    below = ranked[standing.sides[ranked] < 0][:_NAMED]
    above = ranked[standing.sides[ranked] > 0][::-1][:_NAMED]
    ends = [np.argsort(-chances)[:2] for chances in (standing.lowest, standing.highest)]
    named = np.concatenate([*ends, below, above])
    if is_knee(result, term):
        named = np.append(named, np.flatnonzero(knees(result, level).forecast)[:NAMED_FIRST])
    return np.unique(named)


def has_unpooled(result: Result, term: GroupValue, level: float) -> bool:
    """Whether any group's own rows determine its value."""
    return term_table(result, term, level)["unpooled"].is_not_null().any()


def _apart(table: pl.DataFrame, standing: Standing, times: float, words: tuple[str, str]) -> str:
    """`times` is negative where the values are told as falls."""
    spread = np.median(table["upper"] - table["lower"]) / 4 * abs(times)
    average = f"their average, {number(standing.average * times, float(spread))}"
    sides = standing.sides * np.sign(times)
    if not sides.any():
        return f"Of the {len(table):,}, none differs clearly from {average}."
    clauses = []
    for side, word in zip((1, -1), words, strict=True):
        names = table.filter(sides == side).sort("estimate", descending=side * times > 0)["group"]
        if len(names):
            clauses.append(f"{some_names(names.to_list(), _NAMED)} {word}")
    count = int(np.abs(sides).sum())
    verb = "differs" if count == 1 else "differ"
    told = f"Of the {len(table):,}, {count:,} {verb} clearly from {average}: {'; '.join(clauses)}."
    holding = table.filter(sides != 0, pl.lit(standing.average).is_between("lower", "upper"))
    if len(holding):
        told += (
            f" That average is uncertain too, and moves with the groups. So the gap is clear for "
            f"{some_names(holding['group'].to_list(), _NAMED)}, although the average lies within "
            f"{'its own interval' if len(holding) == 1 else 'their own intervals'}."
        )
    return told


def of_term(result: Result, term: GroupValue, standing: Standing | None, level: float) -> str:
    """A term that is only a departure has no `standing`."""
    table = term_table(result, term, level)
    factor = result.engine.data.factors[term.factor]
    if standing is None:
        return (
            f"Each {plain(factor.name)}'s {plain(term.name)} in the table is not its whole value, since the formula has no fixed "
            "term of the same meaning. For that, use fit.predict() or fit.effect()."
        )
    centre, new = (
        dict(zip(SUMMARY, s, strict=True)) for s in population_and_new(result, term, level)
    )
    times, unit_words = unit_of(result, term)
    name = value_name(result, term)
    kind = plain(factor.name)
    typical = f"{'the ' if ' ' in name else ''}{name} is {estimate(centre, times)}{unit_words}"
    titles = ("The highest", "The lowest")
    words = ("above it", "below it")
    if is_knee(result, term):
        titles = ("The latest knee", "The earliest knee")
        words = ("later", "earlier")
    lowest = standing.lowest
    highest = standing.highest
    column = factor.effects.columns[term.column]
    if term.quantity == "linear" and (change := _change(result, column, centre)):
        typical, times = change
        move = "rise" if times > 0 else "fall"
        speed = ("fastest", "slowest") if column.monomial else ("largest", "smallest")
        titles = (f"The {speed[0]} {move}", f"The {speed[1]} {move}")
        words = (f"{move} more", f"{move} less")
        if times < 0:
            lowest, highest = highest, lowest
    if taken_at := shown_at(result.engine, term):
        typical += f", at {plain(taken_at, 300)}"
    ends = (
        _at_end(table, chances, standing.draws, title, times)
        for chances, title in zip((highest, lowest), titles, strict=True)
    )
    low, high = sorted((new["lower"] * times, new["upper"] * times))
    return (
        f"For a typical {kind}, {typical}. {' '.join(ends)} {_apart(table, standing, times, words)} "
        f"A new {kind} would lie between {number(low, (high - low) / 4)} and {number(high, (high - low) / 4)}{unit_words}."
    )


def of_coefficients(result: Result, level: float, told: Sequence[Comparison]) -> list[str]:
    """A sentence for each coefficient that doesn't vary by group, and whose predictor was not `told` of."""
    engine = result.engine
    varying = {
        engine.data.factors[t.factor].effects.columns[t.column].name
        for t in engine.group_values
        if t.quantity != "sigma" and not is_departure(result, t)
    }
    design = engine.data.design

    compared = {name for comparison in told for name in comparison.at}

    def is_news(column: Column) -> bool:
        if not column.parts:  # an intercept, or a knee's shape, says little by itself
            return not has_knee(result) and bool(column.owner or not (told or is_life_test(result)))
        names = {name for v, _ in column.parts for name in columns_in(engine.data, v)}
        return not names & compared

    columns = {c.name: c for c in design.fixed if c.name not in varying and is_news(c)}
    rows = result.population(level, "partial").filter(
        pl.col("parameter").is_in(list(columns)[:_MOST])
    )
    scale = f", in {engine.likelihood.scale}" if engine.likelihood.scale else ""

    def sentence(row: Mapping[str, Any]) -> str:
        if change := _change(result, columns[row["parameter"]], row):
            return f"On average, {change[0]}."
        return f"The coefficient of {plain(row['parameter'])} is {estimate(row)}{scale}."

    return [sentence(row) for row in rows.to_dicts()]


def standings(
    result: Result, level: float, told: Sequence[Comparison]
) -> dict[GroupValue, Standing | None]:
    """Of the terms that get a paragraph, with a knee first. An effect that was `told` by group gets none."""
    data = result.engine.data
    known = {(comparison.factor, comparison.column) for comparison in told}

    def is_told(term: GroupValue) -> bool:
        parts = data.factors[term.factor].effects.columns[term.column].parts
        names = (name for variable, _ in parts for name in columns_in(data, variable))
        return term.quantity == "linear" and any((term.factor, name) in known for name in names)

    terms = [term for term in result.engine.group_values if not is_told(term)]
    terms.sort(key=lambda term: not is_knee(result, term))
    return {
        term: None if is_departure(result, term) else Standing.of(result, term, level)
        for term in terms[:_MOST]
    }


def basis(result: Result, level: float) -> str:
    text = f"This rests on {data_text(result)}. Ranges are {100 * level:g}% intervals."
    if any(factor.constant for factor in result.engine.data.factors):
        text += " A typical or new group has the groups' average covariates."
    return text

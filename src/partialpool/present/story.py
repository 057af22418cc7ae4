"""A fit in plain words."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from partialpool.analysis.answers.overview import (
    amount_of_data,
    chances_at_ends,
    clearly_apart,
    population_and_new,
    term_table,
)
from partialpool.analysis.question.held import at_own_moderators, shown_at
from partialpool.analysis.question.quantity import response_name
from partialpool.data.design import INTERCEPT, Column
from partialpool.errors import plain, quoted
from partialpool.inference.result import Result
from partialpool.inference.tables import SUMMARY
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Floats
from partialpool.present.summary import data_text, is_departure
from partialpool.present.text import number
from partialpool.spec.syntax import columns_of

_MOST = 6  # terms, and coefficients, that are told in words
_NAMED = 5  # groups on each side
_SMALL = 0.002  # a proportion or rate that is given per 100,000


def _is_baseline(result: Result, term: GroupValue) -> bool:
    data = result.engine.data
    moving = set(data.design.formula.variables) - data.factors[term.factor].constant
    intercept = term.name == INTERCEPT or term.quantity == "response"
    held = moving or np.any(data.observed.linear.offset)
    return intercept and bool(held) and not at_own_moderators(result.engine, term)


def value_name(result: Result, term: GroupValue) -> str:
    response = response_name(result.engine.data)
    if term.quantity == "sigma":
        return f"noise in {response}"
    if result.request.formula.curve:
        return plain(term.name.removesuffix(f".{INTERCEPT}"))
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
        < _SMALL * amount_of_data(result, term)[0].sum()
    )
    return (1e5, " per 100,000") if small else (1.0, "")


def _estimate(row: Mapping[str, Any], times: float = 1.0) -> str:
    spread = abs((row["upper"] - row["lower"]) / 4 * times)
    centre = "mean" if math.isfinite(row["mean"]) else "median"
    values = row[centre] * times, *sorted((row["lower"] * times, row["upper"] * times))
    value, lower, upper = (number(value, spread) for value in values)
    return f"{value} ({lower} to {upper})" if spread else value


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
    amount = _estimate(row, sign)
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
            f"{title} is {hedge}that of {name} (a chance of {odds}), at {_estimate(first, times)}."
        )
    if chance * draws < 20:
        return f"{title} could be in any of many."
    return f"{title} is not clear: {name} has a chance of {odds}, and {quoted(second['group'])} of {second['chance']:.0%}."


def _apart(table: pl.DataFrame, sides: Floats, words: tuple[str, str]) -> str:
    if not sides.any():
        return f"Of the {len(table):,}, none differs clearly from their average."
    clauses = []
    for side, word in zip((1, -1), words, strict=True):
        names = table.filter(sides == side).sort("estimate", descending=side > 0)["group"]
        if len(names):
            more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
            clauses.append(f"{', '.join(map(quoted, names[:_NAMED]))}{more} {word}")
    count = int(np.abs(sides).sum())
    verb = "differs" if count == 1 else "differ"
    return (
        f"Of the {len(table):,}, {count:,} {verb} clearly from their average: {'; '.join(clauses)}."
    )


def _of_term(result: Result, term: GroupValue, level: float) -> str:
    table = term_table(result, term, level)
    factor = result.engine.data.factors[term.factor]
    if is_departure(result, term):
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
    typical = f"{'the ' if ' ' in name else ''}{name} is {_estimate(centre, times)}{unit_words}"
    titles = ("The highest", "The lowest")
    words = ("above it", "below it")
    (lowest, highest), draws = chances_at_ends(result, term)
    sides = clearly_apart(result, term, level)
    column = factor.effects.columns[term.column]
    if term.quantity == "linear" and (change := _change(result, column, centre)):
        typical, times = change
        move = "rise" if times > 0 else "fall"
        speed = ("fastest", "slowest") if column.monomial else ("largest", "smallest")
        titles = (f"The {speed[0]} {move}", f"The {speed[1]} {move}")
        words = (f"{move} more", f"{move} less")
        if times < 0:
            lowest, highest = highest, lowest
        sides = sides * times
        table = table.with_columns(pl.col("estimate") * times)
    if taken_at := shown_at(result.engine, term):
        typical += f", at {plain(taken_at, 300)}"
    ends = (
        _at_end(table, chances, draws, title, times)
        for chances, title in zip((highest, lowest), titles, strict=True)
    )
    low, high = sorted((new["lower"] * times, new["upper"] * times))
    return (
        f"For a typical {kind}, {typical}. {' '.join(ends)} {_apart(table, sides, words)} "
        f"A new {kind} would lie between {number(low, (high - low) / 4)} and {number(high, (high - low) / 4)}{unit_words}."
    )


def _of_coefficients(result: Result, level: float) -> list[str]:
    """A sentence for each coefficient that doesn't vary by group."""
    engine = result.engine
    varying = {
        engine.data.factors[t.factor].effects.columns[t.column].name
        for t in engine.group_values
        if t.quantity != "sigma" and not is_departure(result, t)
    }
    columns = {c.name: c for c in engine.data.design.fixed if c.name not in varying}
    rows = result.population(level, "partial").filter(
        pl.col("parameter").is_in(list(columns)[:_MOST])
    )
    scale = f", in {engine.likelihood.scale}" if engine.likelihood.scale else ""

    def sentence(row: Mapping[str, Any]) -> str:
        if change := _change(result, columns[row["parameter"]], row):
            return f"On average, {change[0]}."
        return f"The coefficient of {plain(row['parameter'])} is {_estimate(row)}{scale}."

    return [sentence(row) for row in rows.to_dicts()]


def findings(result: Result, level: float) -> list[str]:
    """A paragraph for each term, one for the shared coefficients, and one on what they rest on."""
    terms = [_of_term(result, term, level) for term in result.engine.group_values[:_MOST]]
    shared = " ".join(_of_coefficients(result, level))
    basis = f"This rests on {data_text(result)}. Ranges are {100 * level:g}% intervals."
    if any(factor.constant for factor in result.engine.data.factors):
        basis += " A typical or new group has the groups' average covariates."
    return [*terms, *filter(None, [shared]), basis]

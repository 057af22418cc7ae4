"""What the summary and the report say first: when things fail, or what each predictor does."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import polars as pl

from partialpool.analysis.headline import (
    ENDS,
    Comparison,
    compared,
    comparisons,
    drawn_population,
    first_lives,
    is_life_test,
    is_slow,
)
from partialpool.analysis.lives.knees import KNEE, has_knee, knees
from partialpool.analysis.question.quantity import response_name
from partialpool.errors import InputError, plain, quoted
from partialpool.inference.result import Result
from partialpool.present.text import estimate, number, some_names
from partialpool.spec.syntax import show

SMALL = 0.002  # a proportion or rate that is given per 100,000
NAMED_FIRST = 10  # groups in one sentence of a lead
_MOST_LINES = 12  # of one lead
_BRIEF_LINES = 6
_MOST_LEADS = 4
_BRIEF_LEADS = 2
_BRIEF_LIVES = 3


@dataclass(frozen=True)
class Lead:
    heading: str
    lines: list[str]
    comparison: Comparison | None = None
    times: float = 1.0  # by which its numbers are multiplied: 100 for percent


def _of_lives(result: Result, level: float, most: int) -> Lead:
    tables, count = first_lives(result, level, most)
    lines = []
    for tenth, half in (table.to_dicts() for table in tables):
        which = f"With {plain(tenth['group'])}, a" if "group" in tenth else "A"
        line = f"{which} tenth fail by {estimate(tenth)}, and half by {estimate(half)}."
        if half["beyond_data"]:
            line += (
                f" {'Both lie' if tenth['beyond_data'] else 'That median lies'} beyond the data."
            )
        lines.append(line)
    if count > most:
        lines.append("There are more: fit.life() gives them all.")
    response = response_name(result.engine.data)
    return Lead(f"B10 and the median life, in {response}", lines)


def _of_knee(result: Result, level: float) -> Lead:
    data = result.engine.data
    time = plain(show(data.design.formula.inputs[0]), 40)
    kind = plain(data.factors[0].name)
    found = knees(result, level)
    forecasts = found.table["group"].filter(found.forecast).to_list()
    total = len(found.table)
    if any(column.owner == "knee" and column.parts for column in data.design.fixed):
        # The intercept is then the knee at covariates of zero, where there may be no group.
        first, last = (estimate(row) for row in found.table.sort("median")[[0, -1]].to_dicts())
        when = f"It comes between {time} {first} and {last}, depending on the {kind}."
    else:
        row = result.population(level, "partial").filter(parameter=KNEE).row(0, named=True)
        when = f"For a typical {kind} it comes at {time} {estimate(row)}."
    seen = f"Each {kind}'s rows run past its knee."
    if forecasts:
        seen = (
            f"For {len(forecasts):,} of the {total:,} the rows end before the knee, so it is "
            f"a forecast: {some_names(forecasts, NAMED_FIRST)}."
        )
    heading = f"The knee, where the slow change in {response_name(data)} turns into a fast one"
    return Lead(heading, [when, seen])


def _measure(result: Result, table: pl.DataFrame) -> tuple[str, float]:
    """The name of what is compared, and by how much it is multiplied."""
    data = result.engine.data
    likelihood = data.likelihood
    size = data.design.formula.size
    unit = table["unit"][0]
    is_share = likelihood.bounded and not likelihood.ordered
    if is_share and size:
        unit = f"{response_name(data)} as a share of {plain(show(size), 40)}"
    if likelihood.counts and (table["level_mean"] < SMALL).all():
        return f"The {unit}, per 100,000", 1e5
    return (f"The {unit}", 100.0) if is_share else (f"The mean {unit}", 1.0)


def _ratio(row: Mapping[str, Any]) -> str:
    ratio = {end: row[f"ratio_{end}"] for end in ENDS}
    width = ratio["upper"] - ratio["lower"]
    if ratio["median"] >= 2:
        return f", or {estimate(ratio, spread=width)} times as much"
    change = {end: value - 1 for end, value in ratio.items()}
    word, sign = ("lift", 1) if ratio["median"] > 1 else ("cut", -1)
    return f", a {word} of {estimate(change, 100 * sign, '%', spread=100 * width)}"


def _sentence(comparison: Comparison, row: Mapping[str, Any], times: float) -> str:
    """Such as "It is 5.8% with arm = new, against 5.1% with control: higher by ..."."""
    percent, points = ("%", " points") if times == 100 else ("", "")
    # The means have two digits of their own intervals, or more if their difference needs them.
    spread = times * min(row["spread"], 3 * (row["upper"] - row["lower"]))
    mean, base = (number(row[n] * times, spread) + percent for n in ("level_mean", "base_mean"))
    if row["lower"] <= 0 <= row["upper"]:
        low, high = (number(row[end] * times, spread) for end in ("lower", "upper"))
        gap = f"no clear difference ({low} to {high}{points})"
    else:
        word, sign = ("higher", 1) if row["median"] > 0 else ("lower", -1)
        gap = f"{word} by {estimate(row, sign * times, spread=spread)}{points}"
        gap += _ratio(row) if "ratio_median" in row else ""
    where = f"At {plain(comparison.by)} = {plain(row['by'], 40)} it" if comparison.by else "It"
    return (
        f"{where} is {mean} with {plain(comparison.column)} = {plain(row['level'], 40)}, "
        f"against {base} with {plain(row['base'], 40)}: {gap}."
    )


def means_call(comparison: Comparison) -> str:
    by = f", by={quoted(comparison.by)}" if comparison.by else ""
    return f"fit.means({quoted(comparison.column)}{by}, groups='typical', contrast='base')"


def _of_comparison(result: Result, comparison: Comparison, table: pl.DataFrame, most: int) -> Lead:
    measure, times = _measure(result, table)
    data = result.engine.data
    factors = " and ".join(plain(factor.name) for factor in data.factors)
    whose = f", for a typical {factors}" if factors else ""
    lines = [_sentence(comparison, row, times) for row in table.head(most).to_dicts()]
    levels = data.design.levels
    cut = any(len(levels.get(name, ())) > len(values) for name, values in comparison.at.items())
    if cut or len(table) > most:
        lines.append(f"There are more: {means_call(comparison)} gives them all.")
    heading = f"{measure}, by {plain(comparison.column)}{whose}"
    return Lead(heading, lines, comparison, times)


def leads(result: Result, level: float, *, brief: bool) -> list[Lead]:
    """A question that this model can't answer, or not quickly if they are to be `brief`, is left out."""
    if has_knee(result):
        return [_of_knee(result, level)]
    if brief and is_slow(result):
        return []
    found = []
    if is_life_test(result):
        with suppress(InputError):
            found.append(_of_lives(result, level, _BRIEF_LIVES if brief else _MOST_LINES))
    asked = comparisons(result.engine.data)[: _BRIEF_LEADS if brief else _MOST_LEADS]
    if not asked or (brief and found):
        return found
    population = drawn_population(result)
    lines = _BRIEF_LINES if brief else _MOST_LINES
    for comparison in asked:
        with suppress(InputError):
            table = compared(result, comparison, population, level)
            found.append(_of_comparison(result, comparison, table, lines))
    return found


def where_clear(kind: str, table: pl.DataFrame) -> str:
    """From each group's own difference."""
    level, base = (plain(table[name][0], 40) for name in ("level", "base"))
    higher = table.filter(pl.col("lower") > 0).sort("median", descending=True)["group"].to_list()
    lower = table.filter(pl.col("upper") < 0).sort("median")["group"].to_list()
    clauses = [
        f"clearly {word} in {len(names):,} of the {len(table):,}: {some_names(names, NAMED_FIRST)}"
        for word, names in (("higher", higher), ("lower", lower))
        if names
    ]
    if not clauses:
        return f"In no single {kind} is the difference between {level} and {base} clear."
    rest = table.filter(pl.lit(0).is_between("lower", "upper"))["group"].to_list()
    unclear = f" It could go either way in {some_names(rest, NAMED_FIRST)}." if rest else ""
    return f"By {kind}: compared with {base}, {level} is {'; and '.join(clauses)}.{unclear}"

"""What each value must satisfy, and the message that names the first row that does not."""

from typing import NamedTuple

import narwhals as nw

from partialpool.data.columns.cells import first_row, totals
from partialpool.data.columns.expressions import LARGEST
from partialpool.data.read.source import Frame, place_of
from partialpool.errors import InputError, quoted
from partialpool.likelihoods.base import Likelihood, Rule
from partialpool.spec.formula import Formula
from partialpool.spec.syntax import Node, columns_of, show


class Check(NamedTuple):
    rule: Rule
    nodes: list[Node | None]  # whose columns the message quotes


def _censoring_rules(formula: Formula, likelihood: Likelihood) -> list[Rule]:
    if not formula.censored:
        return []
    y = nw.col("y")
    marks = nw.col("censored")
    why = "cens() takes 0 or 'none' for an observed value, 1 or 'right' for one above y, and -1 or 'left' for one of at most y"
    rules = [Rule(~marks.is_in([-1.0, 0.0, 1.0]), ("censored",), why)]
    if show(formula.censored).startswith("1 -"):
        remedy = "If 1 means still running and 2 a failure, as in R, write cens(2 - status)."
        rules.append(
            Rule(marks < 0, ("censored",), "1 less a failure's flag must be 0 or 1", remedy)
        )
    if likelihood.bounded:
        top = len(likelihood.own) if likelihood.ordered else nw.col("size")
        rules.append(Rule((marks > 0) & (y >= top), ("y", "censored"), "no value lies above that"))
    return rules


def rules_for(
    formula: Formula, likelihood: Likelihood, values: dict[Node, str], response: bool
) -> list[Check]:
    """In the order in which they are reported. Rows to predict have no `response`."""
    # For each of the frame's columns, the parts of the formula that it is computed from.
    nodes: dict[str, list[Node | None]] = {
        "size": [formula.size, formula.offset] if likelihood.offset_in_size else [formula.size],
        "offset": [formula.offset],
        **{alias: [variable] for variable, alias in values.items()},
    }
    if response:
        nodes = {"y": [formula.response], **nodes}
    nodes["weight"] = [formula.weights]
    rules = [
        Rule(
            (~(nw.col(alias).abs() <= LARGEST)).fill_null(True),
            (alias,),
            f"{quoted(show(node))} is infinite, undefined or beyond {LARGEST:g} there",
        )
        for alias, sources in nodes.items()
        if (node := next(filter(None, sources), None))
    ]
    for rule in likelihood.support(nw.col("y"), nw.col("size")):
        if response and formula.censored and rule.about == ("y",):
            # A unit that is still running may have only just started.
            started = (nw.col("censored") > 0) & (nw.col("y") == likelihood.floor)
            rule = rule._replace(wrong=rule.wrong & ~started)
        if set(rule.about) <= set(nodes):
            rules.append(rule)
    if formula.weights:
        remedy = "A weight of 0 leaves a row out."
        rules.append(Rule(nw.col("weight") < 0, ("weight",), "a weight can't be negative", remedy))
    if response:
        rules += _censoring_rules(formula, likelihood)
    nodes["censored"] = [formula.censored]
    return [Check(rule, [node for alias in rule.about for node in nodes[alias]]) for rule in rules]


def enforce(frame: Frame, checks: list[Check], aliases: dict[str, str]) -> None:
    """`aliases` name the frame's copies of the user's columns."""
    wrong_rows = totals(frame, [check.rule.wrong for check in checks])
    for (rule, nodes), count in zip(checks, wrong_rows, strict=True):
        if count and (rule.unless is None or not totals(frame, [rule.unless])[0]):
            row = first_row(frame, rule.wrong)
            names = dict.fromkeys(name for n in nodes if n is not None for name in columns_of(n))
            cells = " and ".join(
                f"{quoted(name)} is {_shown(row[aliases[name]])}" for name in names
            )
            others = f" and {count - 1:,} more like it" if count > 1 else ""
            raise InputError(
                f"In {place_of(row)}, {cells}: {rule.why}. Correct or remove that row{others}. {rule.remedy}".strip()
            )


def _shown(cell: float | str) -> str:
    return quoted(cell) if isinstance(cell, str) else f"{cell:.15g}"


def as_count(x: nw.Expr) -> nw.Expr:
    """0.29 * 100 is 29, even in 32 bits."""
    whole = (x + 0.5).floor()
    return nw.when((x - whole).abs() <= (2e-7 * whole).clip(1e-9, 1e-3)).then(whole).otherwise(x)

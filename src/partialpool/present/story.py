"""A fit in plain words, and the call that reproduces it."""

import math
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import polars as pl

from partialpool.analysis.overview import clearly_apart, population_and_new, term_table
from partialpool.data.design import INTERCEPT
from partialpool.errors import plain, quoted
from partialpool.inference.result import Result
from partialpool.inference.tables import SUMMARY
from partialpool.model.base import Term
from partialpool.present.summary import data_text, places
from partialpool.present.text import number
from partialpool.spec.options import DEFAULT_LIMIT, DEFAULT_TOLERANCE
from partialpool.spec.syntax import show

_MOST = 6  # terms, and coefficients, that are told in words


def _is_baseline(result: Result, term: Term) -> bool:
    data = result.model.data
    moving = set(data.design.formula.variables) - data.factors[term.factor].constant
    intercept = term.name == INTERCEPT or term.quantity == "response"
    return intercept and bool(moving or np.any(data.observed.linear.offset))


def value_name(result: Result, term: Term) -> str:
    response = plain(show(result.model.request.formula.response))
    if term.quantity == "sigma":
        return f"noise in {response}"
    if result.request.formula.curve:
        return plain(term.name.removesuffix(f".{INTERCEPT}"))
    if term.quantity == "linear" and term.name != INTERCEPT:
        scale = result.model.likelihood.scale
        return f"effect of {plain(term.name)} on {response}" + f" (in {scale})" * bool(scale)
    name = f"{term.name} of {response}" if term.quantity == "response" else response
    return f"baseline {name}" if _is_baseline(result, term) else name


def _estimate(row: Mapping[str, Any]) -> str:
    spread = (row["upper"] - row["lower"]) / 4
    centre = "mean" if math.isfinite(row["mean"]) else "median"
    value, lower, upper = (number(row[key], spread) for key in (centre, "lower", "upper"))
    return f"{value} ({lower} to {upper})" if spread else value


def _of_term(result: Result, term: Term, level: float) -> str:
    table, factor = term_table(result, term, level), result.model.data.factors[term.factor].name
    centre, new = (
        dict(zip(SUMMARY, s, strict=True)) for s in population_and_new(result, term, level)
    )
    estimates, spread = table["estimate"].to_numpy(), (new["upper"] - new["lower"]) / 4
    high, low = (table.row(int(i), named=True) for i in (estimates.argmax(), estimates.argmin()))
    apart = clearly_apart(result, term, level)
    name = value_name(result, term)
    name = f"the {name}" if " " in name else name
    return (
        f"For a typical {plain(factor)}, {name} is {_estimate(centre)}. "
        f"The highest is {quoted(high['group'])} at {_estimate(high)}, "
        f"and the lowest {quoted(low['group'])} at {_estimate(low)}. "
        f"Of the {len(table):,}, {f'{apart:,}' if apart else 'none'} "
        f"{'differs' if apart < 2 else 'differ'} clearly from their average. A new {plain(factor)} "
        f"would lie between {number(new['lower'], spread)} and {number(new['upper'], spread)}."
    )


def _of_coefficients(result: Result, level: float) -> list[str]:
    """Those that don't vary by group."""
    model = result.model
    varying = {column.name for f in model.data.factors for column in f.effects.columns}
    names = [column.name for column in model.data.design.fixed if column.name not in varying]
    rows = result.population(level, "partial").filter(pl.col("parameter").is_in(names[:_MOST]))
    scale = f", in {model.likelihood.scale}" * bool(model.likelihood.scale)
    return [
        f"The coefficient of {plain(row['parameter'])} is {_estimate(row)}{scale}."
        for row in rows.to_dicts()
    ]


def findings(result: Result, level: float) -> list[str]:
    """Paragraphs."""
    terms = [_of_term(result, term, level) for term in result.model.terms[:_MOST]]
    shared = " ".join(_of_coefficients(result, level))
    basis = f"This rests on {data_text(result)}. Ranges are {100 * level:g}% intervals."
    basis = " ".join([basis, *places(result)])
    if any(factor.constant for factor in result.model.data.factors):
        basis += " A typical or new group has the groups' average covariates."
    return [*terms, *filter(None, [shared]), basis]


def call(result: Result) -> str:
    """Only the file's name is given: its folder is the author's own business."""
    request, origin = result.request, result.model.data.origin
    options: dict[str, object] = {"family": request.family}
    if request.likelihood.link != request.likelihood.links[0]:
        options["link"] = request.likelihood.link.name
    usual = {"method": "bayes", "seed": 0, "parameterization": "auto"}
    options |= {
        name: getattr(request, name)
        for name, value in usual.items()
        if getattr(request, name) != value
    }
    options |= {name: value for name, value in vars(request.reading).items() if value is not None}
    options |= {"noise": "per-group"} if request.own_noise else {}
    options |= {"effects": f"student_t({request.effects_df:g})"} if request.effects_df else {}
    if (request.tolerance, request.limit) != (DEFAULT_TOLERANCE, DEFAULT_LIMIT):
        options["tolerance"] = request.tolerance
    arguments = [
        repr(request.formula.text),
        repr(PurePath(origin.path).name) if origin.path else "data",
    ]
    arguments += [f"{name}={value!r}" for name, value in options.items()]
    given = {key: prior for key, prior in request.priors.given.items() if prior}
    if given:
        values = {
            key: str(p) if p.kind == "scipy" else repr(str(p) if p.known is None else p.known)
            for key, p in given.items()
        }
        arguments.append(
            f"priors={{{', '.join(f'{key!r}: {value}' for key, value in values.items())}}}"
        )
    imports = "import scipy.stats\n" * any(prior.kind == "scipy" for prior in given.values())
    return (
        f"{imports}import partialpool as pp\n\nfit = pp.fit(\n"
        + "".join(f"    {a},\n" for a in arguments)
        + ")"
    )

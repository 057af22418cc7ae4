"""A fit in plain words, and the call that reproduces it."""

from pathlib import PurePath

import polars as pl

from partialpool.analysis.overview import population_and_new, term_table
from partialpool.errors import plain, quoted
from partialpool.inference.result import Result
from partialpool.models.base import Term
from partialpool.present.summary import data_text
from partialpool.present.text import number
from partialpool.spec.request import DEFAULT_TOLERANCE, NUTS_TOLERANCE
from partialpool.spec.syntax import show


def value_name(result: Result, term: Term) -> str:
    response, data = plain(show(result.model.request.formula.response)), result.model.data
    if term.quantity != "linear":
        return f"noise in {response}" if term.quantity == "sigma" else f"{term.name} of {response}"
    if term.name != "Intercept":
        return f"effect of {plain(term.name)} on {response}"
    return (
        f"baseline {response}"
        if set(data.design.formula.variables) - data.factors[term.factor].constant
        else response
    )


def finding(result: Result, term: Term, level: float) -> str:
    table, (centre, new) = term_table(result, term, level), population_and_new(result, term, level)
    factor = plain(result.model.data.factors[term.factor].name)

    def between(low: float, middle: float, high: float) -> str:
        spread = (high - low) / 4
        return f"{number(middle, spread)} ({number(low, spread)} to {number(high, spread)})"

    def group(row: int) -> str:
        own = table.row(row, named=True)
        return f"{quoted(own['group'])} at {between(own['lower'], own['median'], own['upper'])}"

    apart = len(table.filter((pl.col("lower") > centre[3]) | (pl.col("upper") < centre[3])))
    medians, spread = table["median"].to_numpy(), (new[4] - new[2]) / 4
    return (
        f"For a typical {factor}, the {value_name(result, term)} is {between(*centre[2:])}. "
        f"The highest is {group(int(medians.argmax()))}, and the lowest {group(int(medians.argmin()))}. "
        f"{f'{apart:,}' if apart else 'None'} of the {len(table):,} {'differs' if apart < 2 else 'differ'} clearly from the typical value, and a new "
        f"{factor} would lie between {number(new[2], spread)} and {number(new[4], spread)}."
    )


def findings(result: Result, level: float) -> list[str]:
    model = result.model
    sentences = [finding(result, term, level) for term in model.terms[:6]]
    for row in (
        result.population(level, "partial").head(min(len(model.data.design.fixed), 6)).to_dicts()
        if not sentences
        else ()
    ):
        spread = (row["upper"] - row["lower"]) / 4
        sentences.append(
            f"{plain(row['parameter'])} is {number(row['median'], spread)} ({number(row['lower'], spread)} to {number(row['upper'], spread)})."
        )
    return [
        *sentences,
        f"This rests on {data_text(result)}. Ranges are {100 * level:g}% intervals.",
    ]


def call(result: Result) -> str:
    """Only the file's name is given: its folder is the author's own business."""
    request, origin = result.request, result.model.data.origin
    options: dict[str, object] = {"family": request.family}
    usual = {"method": "bayes", "seed": 0, "parameterization": "auto", "sheet": None}
    options |= {
        name: getattr(request, name)
        for name, value in usual.items()
        if getattr(request, name) != value
    }
    options |= {"noise": "per-group"} if request.own_noise else {}
    options |= {"effects": f"student_t({request.effects_df:g})"} if request.effects_df else {}
    if (request.tolerance, request.nuts_tolerance) != (DEFAULT_TOLERANCE, NUTS_TOLERANCE):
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

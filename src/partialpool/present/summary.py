"""The printed summary: the three layers, the main tables, the accuracy and the notes."""

import textwrap
from collections.abc import Container, Sequence

import numpy as np
import polars as pl

from partialpool.analysis.answers.overview import shrunk_toward
from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.headline import comparisons, is_slow
from partialpool.data.columns.times import as_date
from partialpool.errors import counted, plain, printable
from partialpool.inference.posterior import Accuracy
from partialpool.inference.result import Result
from partialpool.model.values import GroupValue, taken_at
from partialpool.present.layers import layers
from partialpool.present.lead import leads, means_call
from partialpool.present.text import align, ends, table_lines
from partialpool.terms.priors.space import Parameter

WIDTH = 96
GROUP_KEY = {
    "mean": "the best estimate, which is partially pooled",
    "n": "the group's rows",
    "unpooled": "from its own rows alone",
    "toward": "the value of a typical group like it",
    "shrinkage": "how far the estimate leans toward that, from 0 to 1",
}
_JOINED = 40  # letters of the names that share one line of the priors
_GLOSSES = {
    "sd": "sd(...) is how much the groups' true values differ.",
    "cor": "cor(...) is how two of a group's effects go together.",
}


def _wrapped(text: str, first: str = "", rest: str | None = None) -> list[str]:
    indent = " " * len(first) if rest is None else rest
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=first,
        subsequent_indent=indent,
        break_on_hyphens=False,
    )


def prior_rows(result: Result) -> list[list[str]]:
    """Name, prior and remark of each parameter. Those with flat priors share a row."""

    def row(parameter: Parameter) -> list[str]:
        prior = parameter.prior
        name = plain(parameter.name, 60)
        assert prior is not None
        if prior.known is not None:
            return [name, f"= {prior}", "known"]
        if result.posterior.plugin:
            return [name, f"estimated by {result.engine.request.method}", ""]
        labels = ["default" if prior.default else "", parameter.remark]
        return [name, f"~ {prior}", ", ".join(filter(None, labels))]

    rows = [row(parameter) for parameter in result.engine.parameters if parameter.prior is not None]
    flat = [row for row in rows if row[1] == "~ flat"]
    if len(flat) < 2:
        return rows
    names = ", ".join(name for name, _, _ in flat)
    if len(names) > _JOINED:
        names = f"{flat[0][0]} and {len(flat) - 1} more"
    remark = flat[0][2] if len({remark for _, _, remark in flat}) == 1 else ""
    return [[names, "~ flat", remark], *(row for row in rows if row not in flat)]


def data_text(result: Result) -> str:
    data = result.engine.data
    groups = [f"{counted(len(factor), 'group')} of {plain(factor.name)}" for factor in data.factors]
    read = f", read as {data.origin.encoding}" if data.origin.encoding else ""
    return f"{counted(data.rows, 'row')}{' in ' if groups else ''}{' and '.join(groups)}{read}"


def accuracy_text(accuracy: Accuracy) -> str:
    """The methods' names are in `accuracy.route`."""
    verdict = "" if accuracy.met else ": NOT MET"
    text = f"The numerical error is about {accuracy.error:.2g} posterior SDs (tolerance {accuracy.tolerance:g}{verdict})."
    if accuracy.draws:
        text += (
            f" It comes from {accuracy.draws:,} sampled draws: R-hat {accuracy.rhat:.3f}, "
            f"ESS {accuracy.ess:,.0f}, {counted(accuracy.divergences or 0, 'divergence')}."
        )
    return text


def group_key(columns: Container[str]) -> str:
    return " ".join(f"{name}: {meaning}." for name, meaning in GROUP_KEY.items() if name in columns)


def remarks(result: Result) -> list[str]:
    """How to read the parameters."""
    engine = result.engine
    glosses = [
        _GLOSSES[name] for name in dict.fromkeys(engine.classes.values()) if name in _GLOSSES
    ]
    units = [
        f"{plain(name)} is in days{'' if first is None else f' since {as_date(first)}'}."
        for name, first in engine.data.design.coding.days.items()
    ]
    return [*units, *glosses, *layers(engine.model).remarks]


def _lead_lines(result: Result, level: float) -> list[str]:
    lines = []
    for lead in leads(result, level, brief=True):
        lines += _wrapped(f"{lead.heading}, with {100 * level:g}% intervals")
        lines += [line for text in lead.lines for line in _wrapped(text, "  ", "    ")]
    if not lines and is_slow(result):
        for comparison in comparisons(result.engine.data)[:1]:
            call = means_call(comparison)
            lines += _wrapped(f"For the effect in the response's own unit, call {call}.")
    return [*lines, ""] if lines else []


def _model_lines(result: Result) -> list[str]:
    model = layers(result.engine.model)
    lines = [
        *_wrapped(model.observations[0], "1. Observations  "),
        *_wrapped(model.observations[1], " " * 19),
    ]
    for i, (words, symbols) in enumerate(
        model.groups or [("There are none: nothing is pooled.", "")]
    ):
        lines += _wrapped(words, " " * 17 if i else "2. Groups        ") + _wrapped(
            symbols, " " * 19
        )
    plugin = result.posterior.plugin
    heading = (
        "Estimates are plugged in:" if plugin else "What is assumed before the data (the priors):"
    )
    rows = prior_rows(result)
    priors = align(rows, [True] * 3) if rows else []
    return [*lines, f"3. Population    {heading}", *(" " * 19 + line for line in priors)]


def places(result: Result, terms: Sequence[GroupValue] | None = None) -> list[str]:
    """Where the groups' values are taken. It goes beside every table of them."""
    engine = result.engine
    return [
        f"Each {plain(engine.data.factors[term.factor].name)}'s {plain(term.name)} is taken at {plain(place, 300)}."
        for term in (engine.group_values if terms is None else terms)
        if (place := taken_at(engine.data, term))
    ]


def shown_groups(result: Result, term: GroupValue, level: float, most: int | None) -> pl.DataFrame:
    """Without `at`, which a sentence says once. Only the `most` rows that are shown get a `toward`."""
    factor = result.engine.data.factors[term.factor]
    table = result.groups(level, "partial").filter(factor=factor.name, term=term.name)
    shown = ends(pl.DataFrame({"place": np.arange(len(table))}), most)["place"].to_numpy()
    toward = np.full(len(table), np.nan)
    if len(shown):
        toward[shown] = shrunk_toward(result, term, shown)
    return table.drop("median", "at", "pooled", strict=False).with_columns(toward=toward)


def is_departure(result: Result, term: GroupValue) -> bool:
    """Whether it lacks a fixed coefficient of the same meaning, so that it is no value of the group's own."""
    design = result.engine.data.design
    columns = design.effects[term.factor].columns
    if term.quantity != "linear":
        return False
    recoded = (
        design.has_base(v, columns) != design.has_base(v, design.fixed)
        for v, _ in columns[term.column].parts
    )
    return columns[term.column] not in design.fixed or any(recoded)


def _group_lines(result: Result, level: float, most: int | None) -> list[str]:
    engine = result.engine
    lines = []
    for term in engine.group_values:
        table = shown_groups(result, term, level, most).drop("sd")
        factor = engine.data.factors[term.factor].name
        place = taken_at(engine.data, term)
        kind = "departure in" if is_departure(result, term) else "own"
        heading = f"Each {plain(factor)}'s {kind} {plain(term.name)}"
        if place:
            heading += f" at {plain(place, 300)}"
        if term.quantity == "linear" and engine.likelihood.scale:
            heading += f", in {engine.likelihood.scale}"
        lines += ["", *_wrapped(f"{heading}, with its {100 * level:g}% interval")]
        lines += ["  " + line for line in table_lines(table, most, hide=("factor", "term"))]
    return [*lines, *_wrapped(group_key(GROUP_KEY), "  ")] if lines else []


def note_lines(notes: Sequence[str]) -> list[str]:
    return [line for note in notes for line in _wrapped(note, "Note: ", "  ")]


def diagnosis_text(diagnosis: Diagnosis, most: int | None = 40) -> str:
    notes = [line for note in diagnosis.notes for line in _wrapped(note, "", "  ")]
    return "\n".join([*table_lines(diagnosis.table, most), "", *notes])


def summary(
    result: Result, level: float = 0.95, most: int | None = 12, notes: Sequence[str] = ()
) -> str:
    """`most` limits the rows of each group table."""
    engine = result.engine
    lines = [
        plain(engine.request.formula.text, 1000),
        f"{engine.request.family}; {data_text(result)}",
        "",
        *_lead_lines(result, level),
        *_model_lines(result),
        "",
        f"Population, with {100 * level:g}% intervals",
        *("  " + line for line in table_lines(result.population(level, "partial"))),
        *_wrapped(" ".join(remarks(result)), "  "),
        *_group_lines(result, level, most),
        "",
        *_wrapped(accuracy_text(result.posterior.accuracy), "Accuracy: ", "  "),
        *note_lines(notes),
    ]
    return "\n".join(lines)

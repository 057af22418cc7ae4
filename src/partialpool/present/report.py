"""One self-contained HTML page about a fit."""

import base64
import io
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import polars as pl
from matplotlib.figure import Figure

from partialpool.analysis.answers.overview import amount_of_data
from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.question.curves import Curves
from partialpool.analysis.question.held import numeric_columns
from partialpool.analysis.question.named import curve_factor, main_term
from partialpool.analysis.question.quantity import response_name
from partialpool.analysis.trust.checks import check
from partialpool.analysis.trust.sensitivity import sensitivity, usual_alternatives
from partialpool.errors import InputError, plain
from partialpool.inference.result import Result
from partialpool.inference.tables import SUMMARY
from partialpool.model.count_data import totals
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Floats
from partialpool.present import story
from partialpool.present.call import call
from partialpool.present.html import fit_context, render, table_context
from partialpool.present.plots import curves, findings, groups, population
from partialpool.present.plots.style import few_ticks
from partialpool.present.text import ends
from partialpool.spec.syntax import Name, show
from partialpool.version import __version__

MOST_ROWS = 10_000  # in the group table, over all terms
_FORESTS = 4
_PHONE = 3.6  # inches
_SLACK = 4.0  # on the tolerance of the sensitivity, where only shifts of half an SD count

Drawing = tuple[Callable[[], Figure], str]  # and its caption


def _image(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=150)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _picture(figure: Figure, caption: str) -> dict[str, str]:
    """One panel is drawn again for a phone. Several can't shrink, so they scroll there."""
    picture = {"source": _image(figure), "caption": caption, "narrow": ""}
    if len(figure.axes) == 1:
        (panel,) = figure.axes
        figure.suptitle(
            textwrap.fill(panel.get_title("left").replace("\n", "; "), 44),
            x=0.02,
            ha="left",
            fontsize=9.5,
        )
        panel.set_title("", loc="left")
        panel.set_xlabel(textwrap.fill(panel.get_xlabel(), 30))
        if panel.get_xscale() == "linear":
            few_ticks(panel, 2)
        figure.set_figwidth(_PHONE)
        picture["narrow"] = _image(figure)
    return picture


def _curves(result: Result, factor: int, x: str, level: float) -> Figure:
    family = Curves.of(result.engine.data, factor, x, None)
    return curves.curves(result, family, None, None, None, level, None)


def _drawings(result: Result, level: float) -> Iterator[Drawing]:
    engine = result.engine
    data = result.engine.data
    for term in engine.group_values[:_FORESTS]:
        caption = (
            f"Each group's {story.value_name(result, term)}: from its own data, in grey, "
            "and after learning from the other groups, in blue. The grey band is the interval for the population's centre."
        )
        yield partial(groups.forest, result, term, level, 50, None), caption
    if engine.group_values:
        term = main_term(engine, None)
        caption = "The less data a group has, the further its estimate moves toward the rest."
        yield partial(groups.shrinkage, result, term, None), caption
    if not engine.model.conjugate and (
        data.factors or data.design.smooths or engine.request.formula.curve
    ):
        factor = curve_factor(engine, None)
        varying = [
            x
            for x in numeric_columns(data)
            if Name(x) not in data.with_a_factor().factors[factor].constant
        ]
        if varying:
            caption = (
                "Fitted curves. Any other predictor is at the group's own mean, or its base level."
            )
            yield partial(_curves, result, factor, varying[0], level), caption
    caption = "What the data say about the population, beside what was assumed."
    yield partial(population.hyperparameters, result, None, None), caption


def _pictures(result: Result, level: float) -> list[dict[str, str]]:
    pictures = []
    for draw, caption in _drawings(result, level):
        with suppress(InputError):  # this model has no such picture
            pictures.append(_picture(draw(), caption))
    return pictures


def _behind(result: Result, term: GroupValue) -> dict[str, Floats]:
    """Each group's data in the user's words, where the number of its rows says little."""
    data = result.engine.data
    formula = result.request.formula
    if data.likelihood.counts and not data.likelihood.ordered:
        events, size = totals(data, term.factor)
        sized = {plain(show(formula.size), 30): size} if formula.size and not formula.offset else {}
        return {response_name(data): events} | sized
    return {"se": amount_of_data(result, term)[0] ** -0.5} if formula.size else {}


def _group_rows(result: Result, table: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    """The rows to show, and what the key must add. Of too many groups, each term's lowest and highest are kept."""
    terms = result.engine.group_values
    kept = []
    key = []
    for term, term_rows in zip(terms, table.partition_by("factor", "term"), strict=True):
        times, unit_words = story.unit_of(result, term)
        behind = _behind(result, term)
        behind = {
            f"{name} (data)" if name in term_rows.columns else name: values
            for name, values in behind.items()
        }
        data_columns = {
            name: pl.Series(v.astype(int) if (v % 1 == 0).all() and v.max() < 1e15 else v)
            for name, v in behind.items()
        }
        term_rows = term_rows.with_columns(
            pl.col(*SUMMARY, "unpooled", "pooled") * times, **data_columns
        )
        kept.append(
            term_rows
            if len(term_rows) <= MOST_ROWS // len(terms)
            else ends(term_rows.sort("median"), MOST_ROWS // len(terms))
        )
        if term.quantity == "linear" and (scale := result.engine.likelihood.scale):
            unit_words = f" in {scale}"
        if unit_words:
            key.append(f"Each {plain(term.name)} is{unit_words}.")
        if behind:
            weighted = ", weighted" if result.request.formula.weights else ""
            key.append(f"{' and '.join(behind)}: the group's own data{weighted}.")
    shown = pl.concat(kept, how="vertical_relaxed") if kept else table
    obvious = [name for name in ("factor", "term") if shown[name].n_unique() == 1]
    if shown["n"].max() == 1:
        obvious.append("n")
    # What a phone has room for comes first.
    first = [name for name in ("group", "term", "mean", "lower", "upper") if name not in obvious]
    shown = shown.select(*first, pl.exclude(*first, *obvious, "median", "at"))
    if "n" in shown.columns:
        key.append("n: its rows.")
    if len(terms) > 1:
        key.append("factor and term: which kind of group, and which of its values.")
    return shown, list(dict.fromkeys(key))


def _population_rows(result: Result, level: float) -> pl.DataFrame:
    """alpha and beta say nothing that the intercept and the dispersion do not, and have no mean."""
    derived = [
        p.name
        for p in result.engine.parameters
        if p.prior is None and result.engine.model.conjugate
    ]
    return result.population(level, "partial").filter(~pl.col("parameter").is_in(derived))


def _section(diagnosis: Diagnosis, table: pl.DataFrame, figure: Figure) -> dict[str, Any]:
    return {"notes": diagnosis.notes, "table": table_context(table), "image": _image(figure)}


def _largest_shifts(moved: Diagnosis) -> pl.DataFrame:
    largest = moved.table.group_by("prior", "kind", maintain_order=True).agg(pl.max("shift"))
    return largest.with_columns(pl.col("shift").round(2)).pivot("kind", index="prior").tail(-1)


def report(result: Result, notes: Sequence[str], level: float) -> str:
    engine = result.engine
    table = result.groups(level, "partial")
    checked = check(result)
    faults = checked.notes if checked.flagged else []
    priors = None
    if usual_alternatives(result.bayesian):
        moved = sensitivity(result, None, level, _SLACK)
        priors = _section(moved, _largest_shifts(moved), findings.sensitivity(moved, None))
        if moved.flagged and not any("sensitivity()" in note for note in notes):
            faults = [*faults, "Some results depend on the prior; see Prior sensitivity below."]
    rows, key = _group_rows(result, table)
    names = " and ".join(factor.name for factor in engine.data.factors)
    return render(
        "report.html",
        **fit_context(result, level, list(dict.fromkeys([*notes, *faults])))
        | {"population": table_context(_population_rows(result, level))},
        title=show(engine.request.formula.response) + (f" by {names}" if names else ""),
        findings=story.findings(result, level),
        pictures=_pictures(result, level),
        groups=table_context(rows),
        more_key=key,
        total=len(table),
        checks=_section(checked, checked.table, findings.checks(checked, None)),
        sensitivity=priors,
        call=call(result),
        version=__version__,
    )

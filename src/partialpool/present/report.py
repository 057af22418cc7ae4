"""One self-contained HTML page about a fit."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import polars as pl
from matplotlib.figure import Figure

from partialpool.analysis.asking import curve_factor, main_term
from partialpool.analysis.checks import check
from partialpool.analysis.curves import Curves, numeric_columns
from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.sensitivity import sensitivity, usual_alternatives
from partialpool.errors import InputError
from partialpool.inference.result import Result
from partialpool.present import story
from partialpool.present.html import fit_context, render, table_context
from partialpool.present.plots import curves, findings, groups, population
from partialpool.present.text import ends
from partialpool.spec.syntax import Name, show
from partialpool.version import __version__

MOST_ROWS = 10_000  # in the group table, over all terms
_FORESTS = 4
_SLACK = 4.0  # on the tolerance of the sensitivity, where only shifts of half an SD count

Drawing = tuple[Callable[[], Figure], str]  # and its caption


def _image(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=150)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _curves(result: Result, factor: int, x: str, level: float) -> Figure:
    family = Curves.of(result.model.data, factor, x, None)
    return curves.curves(result, family, None, None, None, level, None)


def _drawings(result: Result, level: float) -> Iterator[Drawing]:
    model, data = result.model, result.model.data
    for term in model.terms[:_FORESTS]:
        caption = (
            f"Each group's {story.value_name(result, term)}: from its own data, in grey, "
            "and after learning from the other groups, in blue."
        )
        yield partial(groups.forest, result, term, level, 50, None), caption
    if model.terms:
        term = main_term(model, None)
        caption = "The less data a group has, the further its estimate moves toward the rest."
        yield partial(groups.shrinkage, result, term, None), caption
    if model.has_curves and (data.factors or data.design.smooths or model.request.formula.curve):
        factor = curve_factor(model, None)
        for x in [
            x
            for x in numeric_columns(data)
            if Name(x) not in data.with_a_factor().factors[factor].constant
        ][:1]:
            caption = (
                "Fitted curves. Any other predictor is at the group's own mean, or its base level."
            )
            yield partial(_curves, result, factor, x, level), caption
    caption = "What the data say about the population, beside what was assumed."
    yield partial(population.hyperparameters, result, None, None), caption


def _pictures(result: Result, level: float) -> list[dict[str, str]]:
    pictures = []
    for draw, caption in _drawings(result, level):
        with suppress(InputError):  # this model has no such picture
            pictures.append({"source": _image(draw()), "caption": caption})
    return pictures


def _group_rows(table: pl.DataFrame) -> pl.DataFrame:
    """Of too many groups, each term's lowest and highest."""
    parts = table.partition_by("factor", "term") or [table]
    most = MOST_ROWS // len(parts)
    kept = [part if len(part) <= most else ends(part.sort("median"), most) for part in parts]
    obvious = [name for name in ("factor", "term") if table[name].n_unique() == 1]
    return pl.concat(kept).drop("median", "at", *obvious, strict=False)


def _section(diagnosis: Diagnosis, table: pl.DataFrame, figure: Figure) -> dict[str, Any]:
    return {"notes": diagnosis.notes, "table": table_context(table), "image": _image(figure)}


def _largest_shifts(moved: Diagnosis) -> pl.DataFrame:
    largest = moved.table.group_by("prior", "kind", maintain_order=True).agg(pl.max("shift"))
    return largest.with_columns(pl.col("shift").round(2)).pivot("kind", index="prior").tail(-1)


def report(result: Result, notes: Sequence[str], level: float) -> str:
    model, table, checked = result.model, result.groups(level, "partial"), check(result)
    faults, priors = checked.notes if checked.flagged else [], None
    if usual_alternatives(result.bayesian):
        moved = sensitivity(result, None, level, _SLACK)
        priors = _section(moved, _largest_shifts(moved), findings.sensitivity(moved, None))
        if moved.flagged and not any("sensitivity()" in note for note in notes):
            faults = [*faults, "Some results depend on the prior; see Prior sensitivity below."]
    names = " and ".join(factor.name for factor in model.data.factors)
    return render(
        "report.html",
        **fit_context(result, level, list(dict.fromkeys([*notes, *faults]))),
        title=show(model.request.formula.response) + f" by {names}" * bool(names),
        findings=story.findings(result, level),
        pictures=_pictures(result, level),
        groups=table_context(_group_rows(table)),
        total=len(table),
        checks=_section(checked, checked.table, findings.checks(checked, None)),
        sensitivity=priors,
        call=story.call(result),
        version=__version__,
    )

"""One self-contained HTML page about a fit."""

import base64
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import polars as pl
from matplotlib.figure import Figure

from partialpool.analysis.answers.overview import Standing
from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.headline import (
    ENDS,
    Comparison,
    compared_by_group,
    is_category,
    marginal_for,
)
from partialpool.analysis.lives.knees import has_knee
from partialpool.analysis.question.curves import Curves
from partialpool.analysis.question.held import numeric_columns
from partialpool.analysis.question.named import curve_factor, main_term
from partialpool.analysis.trust.checks import check
from partialpool.analysis.trust.sensitivity import sensitivity, usual_alternatives
from partialpool.errors import InputError, plain
from partialpool.inference.result import Result
from partialpool.model.values import GroupValue
from partialpool.present import story
from partialpool.present.call import call
from partialpool.present.group_tables import counts_by_level, group_tables, with_described
from partialpool.present.html import fit_context, render, table_context
from partialpool.present.lead import Lead, leads, where_clear
from partialpool.present.plots import curves, findings, groups, population
from partialpool.present.plots.crowding import uncrowd
from partialpool.present.plots.differences import differences
from partialpool.present.plots.effect import effect
from partialpool.present.plots.life import life
from partialpool.present.plots.phone import for_phone
from partialpool.present.plots.style import spaced
from partialpool.present.summary import group_key, remarks
from partialpool.spec.syntax import Name, show
from partialpool.version import __version__

_FORESTS = 4
_PANELS = 16  # of curves, unless more groups are named
_SLACK = 4.0  # on the tolerance of the sensitivity, where only shifts of half an SD count

Drawing: TypeAlias = tuple[Callable[[], Figure], str]  # and its caption
Standings: TypeAlias = Mapping[GroupValue, Standing | None]


def _image(figure: Figure) -> str:
    """Of a figure that has been laid out. Doing that again would take longer than drawing it."""
    layout = figure.get_layout_engine()
    figure.set_layout_engine(None)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=150)
    figure.set_layout_engine(layout)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _picture(figure: Figure, caption: str) -> dict[str, str]:
    wide = _image(uncrowd(figure))
    return {"source": wide, "narrow": _image(for_phone(figure)), "caption": caption}


def _pictures(drawings: Iterator[Drawing]) -> list[dict[str, str]]:
    pictures = []
    for draw, caption in drawings:
        with suppress(InputError):  # this model has no such picture
            pictures.append(_picture(draw(), caption))
    return pictures


def _curves(result: Result, factor: int, x: str, standings: Standings, level: float) -> Figure:
    """Of the groups that the text names, and as many others as there is room for."""
    family = Curves.of(result.engine.data, factor, x, None)
    chosen: list[int] = []
    if any(term.factor == factor for term in standings):
        term = main_term(result.engine, result.engine.data.factors[factor].name)
        chosen = story.named_groups(result, term, standings.get(term), level).tolist()
    others = [j for j in spaced(family.seen, _PANELS) if j not in chosen]
    room = max(_PANELS - len(chosen), -len(chosen) % 4)
    chosen += [others[i] for i in spaced(len(others), max(room, 2))][:room]
    labels = family.labels.gather(sorted(chosen)).to_list()
    return curves.curves(result, family, None, None, labels, level, None)


def _of_curves(result: Result, standings: Standings, level: float) -> Iterator[Drawing]:
    engine = result.engine
    data = engine.data
    formula = engine.request.formula
    if engine.model.conjugate or not (data.factors or data.design.smooths or formula.curve):
        return
    factor = curve_factor(engine, None)
    constant = data.with_a_factor().factors[factor].constant
    varying = [x for x in numeric_columns(data) if Name(x) not in constant]
    caption = "The fitted curves, over the data."
    if has_knee(result):
        caption += " The green line is the knee, and its band the range in which that may lie."
    if len(varying) > 1 or set(data.design.coding.categorical) - constant:
        caption += " Any other predictor is at the group's own mean, or its base level."
    if varying:
        yield partial(_curves, result, factor, varying[0], standings, level), caption


def _effect(result: Result, comparison: Comparison, level: float) -> Figure:
    """The compared levels are told apart by colour, along the predictor that they interact with."""
    data = result.engine.data
    x, by = comparison.column, []
    if comparison.by:
        x, by = comparison.by, [comparison.column]
    at = {name: values for name, values in comparison.at.items() if name != x}
    if is_category(data, x):
        at[x] = list(data.design.levels[x].head(2 * _PANELS))
    marginal = replace(marginal_for(comparison), columns=[x], by=by, at=at)
    return effect(result, marginal, level, None)


def _of_lead(result: Result, lead: Lead, standings: Standings, level: float) -> Iterator[Drawing]:
    if lead.comparison:
        caption = (
            "The estimates with their intervals, over the data as faint dots. "
            "Two intervals may overlap although their difference is clear."
        )
        yield partial(_effect, result, lead.comparison, level), caption
    elif has_knee(result):
        yield from _of_curves(result, standings, level)
    else:
        caption = (
            "The share that has failed by each age. Read across from 10% for B10, and from 50% for "
            "the median life. The dots are the failures: if the model is right, they follow the line."
        )
        yield partial(life, result, level), caption


def _by_group(result: Result, lead: Lead, level: float) -> dict[str, Any] | None:
    """Where a treatment's effect differs by group: in which it is clear, and each one's counts."""
    comparison = lead.comparison
    table = None
    with suppress(InputError):
        table = compared_by_group(result, comparison, level) if comparison else None
    if table is None or comparison is None or comparison.factor is None:
        return None
    kind = plain(result.engine.data.factors[comparison.factor].name)
    unit = {100: ", in percentage points", 1e5: ", per 100,000"}.get(lead.times, "")
    table = table.with_columns(pl.col(ENDS) * lead.times)
    shown = table.select("group", pl.col("median").alias("difference"), "lower", "upper")
    shown, key = with_described(shown, counts_by_level(result, comparison.factor))
    level_name, base = (plain(table[name][0], 40) for name in ("level", "base"))
    caption = f"Each {kind}'s own difference, after learning from the others."
    return {
        "sentence": where_clear(kind, table),
        "picture": _picture(differences(table, kind, unit, level), caption),
        "table": table_context(shown.sort("difference", descending=True)),
        "key": " ".join([f"difference: {level_name} minus {base}{unit}.", *key]),
    }


def _of_groups(result: Result, standings: Standings, level: float) -> Iterator[Drawing]:
    engine = result.engine
    for term, standing in list(standings.items())[:_FORESTS]:
        caption = f"Each group's {story.value_name(result, term)}, after learning from the other groups, in blue."
        if story.has_unpooled(result, term, level):
            caption += " Grey lines are from its own data alone."
        caption += " The grey band is the interval for a typical group."
        if standing and standing.sides.any():
            caption += " Names in bold are clearly above or below the dashed average."
        yield partial(groups.forest, result, term, level, 50, None, standing), caption
    if engine.group_values and (term := main_term(engine, None)) in standings:
        caption = "The less data a group has, the further its estimate moves toward the rest."
        if story.has_unpooled(result, term, level):
            yield partial(groups.shrinkage, result, term, None), caption
    if not has_knee(result):
        yield from _of_curves(result, standings, level)
    caption = "What the data say about the population, beside what was assumed."
    yield partial(population.hyperparameters, result, None, None), caption


def _population(result: Result, level: float) -> dict[str, Any]:
    """alpha and beta say nothing that the intercept and the dispersion do not, and have no mean."""
    if not result.engine.model.conjugate:
        return {}
    derived = [p.name for p in result.engine.parameters if p.prior is None]
    table = result.population(level, "partial").filter(~pl.col("parameter").is_in(derived))
    kept = [remark for remark in remarks(result) if not remark.startswith("alpha and beta")]
    return {"population": table_context(table), "remarks": kept}


def _checks(checked: Diagnosis) -> dict[str, Any]:
    caption = (
        "This is one random draw from the fit, and another would differ a little. If the model is right, "
        "the first panel shows no pattern, and points stay within a grey band about 19 times in 20."
    )
    picture = _picture(findings.checks(checked, None), caption)
    return {"notes": checked.notes, "table": table_context(checked.table), "picture": picture}


def _sensitivity(moved: Diagnosis) -> dict[str, Any]:
    largest = moved.table.group_by("prior", "kind", maintain_order=True).agg(pl.max("shift"))
    table = largest.with_columns(pl.col("shift").round(2)).pivot("kind", index="prior").tail(-1)
    caption = "The quantities that move most, under each prior."
    picture = _picture(findings.sensitivity(moved, None), caption)
    return {"notes": moved.notes, "table": table_context(table), "picture": picture}


def report(result: Result, notes: Sequence[str], level: float) -> str:
    engine = result.engine
    checked = check(result)
    faults = checked.notes if checked.flagged else []
    priors = None
    if usual_alternatives(result.bayesian):
        moved = sensitivity(result, None, level, _SLACK)
        priors = _sensitivity(moved)
        if moved.flagged and not any("sensitivity()" in note for note in notes):
            faults = [*faults, "Some results depend on the prior; see Prior sensitivity below."]
    found = leads(result, level, brief=False)
    by_group = [_by_group(result, lead, level) for lead in found]
    told = [lead.comparison for lead in found if lead.comparison]
    told_by_group = [
        lead.comparison
        for lead, part in zip(found, by_group, strict=True)
        if part and lead.comparison
    ]
    standings = story.standings(result, level, told_by_group)
    first_pictures = _pictures(_of_lead(result, found[0], standings, level)) if found else []
    tables = group_tables(result, level, standings)
    shown = {name for part in tables for name, _ in part["table"]["columns"]}
    names = " and ".join(factor.name for factor in engine.data.factors)
    if told:
        names = " and ".join(told[0].at)
    return render(
        "report.html",
        **fit_context(result, level, list(dict.fromkeys([*notes, *faults])))
        | _population(result, level),
        title=show(engine.request.formula.response) + (f" by {names}" if names else ""),
        leads=list(zip(found, by_group, strict=True)),
        first_pictures=first_pictures,
        coefficients=" ".join(story.of_coefficients(result, level, told)),
        paragraphs=[story.of_term(result, *pair, level) for pair in standings.items()],
        basis=story.basis(result, level),
        pictures=_pictures(_of_groups(result, standings, level)),
        groups=tables,
        key=group_key(shown),
        checks=_checks(checked),
        sensitivity=priors,
        call=call(result),
        version=__version__,
    )

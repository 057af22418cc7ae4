"""One self-contained HTML page about a fit."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import polars as pl
from matplotlib.figure import Figure

from partialpool.analysis.checks import check
from partialpool.analysis.curves import Curves, numeric_columns
from partialpool.analysis.sensitivity import sensitivity
from partialpool.errors import InputError
from partialpool.inference.result import Result
from partialpool.present import story
from partialpool.present.html import fit_context, render, table_context
from partialpool.present.plots import curves, findings, groups, population
from partialpool.spec.syntax import Name, show
from partialpool.version import __version__

MOST_ROWS = 3_000  # in the group table, over all terms
Drawing = tuple[Callable[[], Figure], str]  # and its caption


def _image(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=150)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _drawings(result: Result, level: float) -> Iterator[Drawing]:
    model = result.model
    for term in model.terms[:4]:
        caption = f"The {story.value_name(result, term)}: from each group's own data, in grey, and after learning from the other groups, in blue."
        yield partial(groups.forest, result, term, level, 40, None), caption
    if model.terms:
        term = max(reversed(model.terms), key=lambda t: (model.groups(t), t.quantity != "sigma"))
        yield (
            partial(groups.shrinkage, result, term, None),
            "The less data a group has, the further its estimate moves toward the rest.",
        )
        moving = [
            x
            for x in numeric_columns(model.data)
            if Name(x) not in model.data.factors[term.factor].constant
        ]
        if moving and model.has_curves:
            caption = (
                "Fitted curves over the data. Any other predictor is the group's own, or at zero."
            )
            yield (
                lambda: curves.curves(
                    result,
                    Curves.of(model.data, term.factor, moving[0], None),
                    None,
                    False,
                    None,
                    level,
                    None,
                ),
                caption,
            )
    yield (
        partial(population.hyperparameters, result.bayesian, None, None),
        "What the data say about the population, beside what was assumed.",
    )


def _pictures(drawings: Iterator[Drawing]) -> list[dict[str, str]]:
    pictures = []
    for draw, caption in drawings:
        try:
            pictures.append({"source": _image(draw()), "caption": caption})
        except InputError as error:  # this model has no such picture
            pictures.append({"source": "", "caption": str(error)})
    return pictures


def _group_rows(result: Result, level: float) -> tuple[pl.DataFrame, int]:
    """Of too many groups, each term's lowest and highest. Also gives how many rows there are in all."""
    table = result.groups(level, "partial")
    most, parts = MOST_ROWS // max(1, len(result.model.terms)), table.partition_by("factor", "term")
    ends = [
        p
        if len(p) <= most
        else pl.concat([p.top_k(most // 2, by="median"), p.bottom_k(most // 2, by="median")]).sort(
            "median"
        )
        for p in parts
    ]
    return (pl.concat(ends) if ends else table).drop("median"), len(table)


def report(result: Result, notes: Sequence[str], level: float) -> str:
    shown, total = _group_rows(result, level)
    context = {
        "findings": story.findings(result, level),
        "pictures": _pictures(_drawings(result, level)),
    }
    checked = check(result)
    checks = {
        "table": table_context(checked.table),
        "notes": checked.notes,
        "image": _image(findings.checks(checked, None)),
    }
    try:
        moved = sensitivity(result, None, level)
        shifts = (
            moved.table.group_by("prior", "kind", maintain_order=True)
            .agg(pl.max("shift"))
            .pivot("kind", index="prior")
        )
        shifts = shifts.tail(-1).with_columns(pl.exclude("prior").round(2))
        priors = {
            "table": table_context(shifts),
            "notes": moved.notes,
            "image": _image(findings.sensitivity(moved, None)),
        }
    except InputError:
        priors = {
            "table": None,
            "notes": ["No scale of the groups is unknown, so there is no hyperprior to vary."],
            "image": "",
        }
    names = " and ".join(factor.name for factor in result.model.data.factors)
    return render(
        "report.html",
        **fit_context(result, level, notes),
        **context,
        title=show(result.model.request.formula.response) + f" by {names}" * bool(names),
        groups=table_context(shown),
        total=total,
        checks=checks,
        sensitivity=priors,
        call=story.call(result),
        version=__version__,
    )

"""Tables and summaries as HTML. The templates escape all text."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import polars as pl
from jinja2 import Environment, PackageLoader, StrictUndefined

from partialpool.analysis.findings import Diagnosis
from partialpool.inference.result import Result
from partialpool.present.layers import layers
from partialpool.present.lead import leads
from partialpool.present.summary import (
    GROUP_KEY,
    accuracy_text,
    data_text,
    group_key,
    places,
    prior_rows,
    remarks,
    shown_groups,
)
from partialpool.present.text import cells, ends


@cache
def _templates() -> Environment:
    loader = PackageLoader("partialpool.present")
    return Environment(
        loader=loader,
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, **context: Any) -> str:
    return _templates().get_template(template).render(context)


def table_context(table: pl.DataFrame, most: int | None = None) -> dict[str, Any]:
    rows = cells(ends(table, most), 120)
    columns = [(name, dtype.is_numeric()) for name, dtype in table.schema.items()]
    return {"columns": columns, "rows": rows, "hidden": len(table) - len(rows)}


def fit_context(result: Result, level: float, notes: Sequence[str]) -> dict[str, Any]:
    engine = result.engine
    return {
        "formula": engine.request.formula.text,
        "family": engine.request.family,
        "data": data_text(result),
        "level": f"{100 * level:g}%",
        "layers": layers(engine.model),
        "priors": prior_rows(result),
        "population": table_context(result.population(level, "partial")),
        "remarks": remarks(result),
        "accuracy": accuracy_text(result.posterior.accuracy),
        "notes": notes,
    }


def notebook(result: Result, notes: Sequence[str]) -> str:
    terms = result.engine.group_values
    most = 16 if len(terms) == 1 else 8
    return render(
        "notebook.html",
        **fit_context(result, 0.95, notes),
        groups=[table_context(shown_groups(result, term, 0.95, most), most) for term in terms],
        leads=leads(result, 0.95, brief=True),
        places=places(result),
        key=group_key(GROUP_KEY),
    )


def diagnosis_html(diagnosis: Diagnosis) -> str:
    return render("findings.html", table=table_context(diagnosis.table, 40), notes=diagnosis.notes)

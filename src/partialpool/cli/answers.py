"""Commands that fit a model and ask it one question."""

from dataclasses import replace
from typing import Annotated, Literal

import polars as pl
from cyclopts import Parameter

from partialpool.analysis.question.quantity import unit_name
from partialpool.analysis.question.scale import transform_for
from partialpool.api.fitted import Fit
from partialpool.cli.options import (
    Data,
    Factor,
    Formula,
    Groups,
    ModelOptions,
    Output,
    Scale,
    Term,
    places_of,
)
from partialpool.data.columns.cells import with_numbers
from partialpool.data.columns.table import wanted_columns
from partialpool.data.read.source import whole_table


def _unit_notes(fitted: Fit, target: str, scale: str | None) -> list[str]:
    """Where the values are not simply the response."""
    engine = fitted._result.engine
    unit = unit_name(engine.data, transform_for(engine, scale, "model"), in_offset=True)
    return [f"Each value is {unit}."] if target == "mean" and " per " in unit else []


def predict(
    data: Data,
    formula: Formula,
    new: Annotated[str, Parameter(help="A file of the rows to predict.")],
    /,
    *,
    target: Literal["mean", "observation", "probability"] = "mean",
    groups: Groups = "own",
    draws: int | None = None,
    scale: Scale = "model",
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """Predict rows of known or new groups.

    ```
    partialpool predict cells.csv "capacity ~ cycle + (cycle | cell)" later.csv
    ```

    Args:
        target: A row's mean, a new observation with its noise, or each ordinal level's chance.
        draws: Give so many joint draws in place of a summary.
    """
    output.check(data, new)
    fitted = model.fit(data, formula)
    table = fitted.predict(
        new,
        output.level,
        target,
        groups=groups,
        draws=draws,
        scale=scale or "model",
        seed=model.seed,
    )
    if draws is None:  # beside the rows that they are for
        request = fitted._result.request
        read = request.formula if groups == "own" else request.formula.without_groups()
        wanted = wanted_columns(replace(read, size=None), response=False)
        rows, origin = whole_table(new, wanted, request.reading.for_rows(new))
        if origin.separator != ",":  # so that no decimal comma stands beside our points
            rows = with_numbers(rows, origin, {}, fitted._result.engine.data.design.levels)
        rows = pl.DataFrame([column for column in rows if column.name not in table.columns])
        if target == "probability" and rows.width:
            rows = rows[table["row"] - 1]
        table = rows.hstack(table)
    output.table(table, [*_unit_notes(fitted, target, scale), *fitted.notes])


def rank(
    data: Data,
    formula: Formula,
    /,
    *,
    term: Term = None,
    factor: Factor = None,
    best: Literal["high", "low"] = "high",
    top: int = 3,
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """Rank the groups, with each one's chance of being best or worst.

    ```
    partialpool rank hospitals.csv "deaths | trials(operations) ~ (1 | hospital)" --best low
    ```

    Args:
        best: Which values rank first.
        top: p_top is the chance of being among so many best.
    """
    output.check(data)
    fitted = model.fit(data, formula)
    table = fitted.rank(term=term, factor=factor, best=best, top=top, level=output.level)
    other = "low" if best == "high" else "high"
    direction = (
        f"Rank 1 and p_best are for the {best}est value. If {other} is good, say --best {other}."
    )
    output.table(table, [direction, *places_of(fitted, term, factor), *fitted.notes])


def contrast(
    data: Data,
    formula: Formula,
    a: Annotated[str, Parameter(help="A group's label, or a coefficient.")],
    b: Annotated[str, Parameter(help="The one to subtract.")],
    /,
    *,
    term: Term = None,
    factor: Factor = None,
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """The difference between two groups, or two coefficients.

    ```
    partialpool contrast schools.csv "effect | se(se) ~ (1 | school)" A C
    ```
    """
    output.check(data)
    fitted = model.fit(data, formula)
    table = fitted.contrast(a, b, term=term, factor=factor, level=output.level)
    places = places_of(fitted, term, factor) if "term" in table.columns else []
    output.table(table, [*places, *fitted.notes])


def probability(
    data: Data,
    formula: Formula,
    /,
    *,
    above: float | None = None,
    below: float | None = None,
    scale: Scale = None,
    term: Term = None,
    factor: Factor = None,
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """Each group's chance, or a coefficient's, of lying above or below a value, or between two.

    ```
    partialpool probability schools.csv "effect | se(se) ~ (1 | school)" --above 0
    ```
    """
    output.check(data)
    fitted = model.fit(data, formula)
    table = fitted.probability(above, below, term=term, factor=factor, scale=scale)
    places = places_of(fitted, term, factor) if "group" in table.columns else []
    output.table(table, [*places, *fitted.notes])

"""Commands that sum over a table, and those of a meta-analysis."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from partialpool.api import effect_sizes as sizes
from partialpool.cli.options import (
    Data,
    Formula,
    Groups,
    ModelOptions,
    Output,
    Scale,
    parse_pairs,
    warnings_as_notes,
)


@Parameter(name="*", group="Rows", negative=())
@dataclass(frozen=True, kw_only=True)
class Over:
    rows: str | None = None
    """A file of the rows to average over; by default the fitted ones."""
    weights: str | None = None
    """The column of that file that says how much each row counts; by default its trials, exposure or weight."""
    by: list[str] | None = None
    """One answer for each value of this column. May be repeated."""
    groups: Groups = "own"
    scale: Scale = None

    def keywords(self) -> dict[str, Any]:
        return vars(self) | {"scale": self.scale or "data"}


def average(
    data: Data,
    formula: Formula,
    /,
    *,
    over: Over = Over(),
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """The weighted mean prediction over a table, such as a census.

    ```
    partialpool average poll.csv "yes ~ age + (1 | state)" --family binomial \\
        --rows census.csv --weights people --by state
    ```
    """
    output.check(data, *filter(None, [over.rows]))
    fitted = model.fit(data, formula)
    with warnings_as_notes() as notes:
        table = fitted.average(level=output.level, **over.keywords())
    output.table(table, [*notes, *fitted.notes])


def effect(
    data: Data,
    formula: Formula,
    column: Annotated[str, Parameter(help="The predictor to change.")],
    /,
    *,
    kind: Literal["difference", "ratio"] = "difference",
    over: Over = Over(),
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """What a predictor does to the average: the lift of an A/B test.

    ```
    partialpool effect test.csv "orders | trials(visits) ~ arm + (arm | shop)" arm --kind ratio
    ```

    Args:
        kind: How each level is compared with the base.
    """
    output.check(data, *filter(None, [over.rows]))
    fitted = model.fit(data, formula)
    with warnings_as_notes() as notes:
        table = fitted.effect(column, kind=kind, level=output.level, **over.keywords())
    output.table(table, [*notes, *fitted.notes])


def heterogeneity(
    data: Data,
    formula: Formula,
    /,
    *,
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """Of a meta-analysis: tau, I^2 and a new study's true value.

    ```
    partialpool heterogeneity trials.csv "yi | var(vi) ~ (1 | trial)"
    ```
    """
    output.check(data)
    fitted = model.fit(data, formula)
    output.table(fitted.heterogeneity(output.level), fitted.notes)


def effect_sizes(
    data: Data,
    measure: Annotated[str, Parameter(help="OR, RR, MD or SMD.")],
    /,
    *,
    column: Annotated[list[str] | None, Parameter(negative=())] = None,
    sheet: str | None = None,
    encoding: str | None = None,
    output: Output = Output(),
) -> None:
    """Add each study's estimate yi and its variance vi to a table.

    ```
    partialpool effect-sizes trials.csv RR --column ai=ill --column n1i=treated \\
        --column ci=ill_controls --column n2i=controls --out sizes.csv
    ```

    Args:
        column: ROLE=NAME, with the roles of metafor's escalc. May be repeated.
        sheet: Of a workbook.
        encoding: Of a text file that is not Unicode, cp1252 or cp949.
    """
    output.check(data)
    options = parse_pairs("--column", "ROLE=NAME", column)
    options.update(sheet=sheet, encoding=encoding)
    output.table(sizes.effect_sizes(measure, data, **options), [])

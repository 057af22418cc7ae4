"""Commands about the population: marginal means, hypotheses, terms and shares of variance."""

from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from partialpool.api.fitted import Fit
from partialpool.cli.options import Data, Formula, Groups, ModelOptions, Output, Scale, parse_pairs

Names = Annotated[list[str] | None, Parameter(negative=())]


def read_at(fitted: Fit, pairs: Sequence[str] | None, named: Collection[str]) -> dict[str, Any]:
    """A `named` predictor may have several values, with commas between them or each in a pair of its own."""
    levels = fitted._result.engine.data.design.levels
    values: dict[str, list[Any]] = {}
    for pair in pairs or ():
        ((name, text),) = parse_pairs("--at", "COLUMN=VALUE", [pair]).items()
        is_whole = name not in named or (name in levels and text in levels[name])
        values.setdefault(name, []).extend([text] if is_whole else map(str.strip, text.split(",")))
    return {name: cells if len(cells) > 1 else cells[0] for name, cells in values.items()}


def means(
    data: Data,
    formula: Formula,
    /,
    *columns: str,
    by: Names = None,
    at: Names = None,
    weights: Literal["rows", "equal"] = "rows",
    groups: Groups = "average",
    contrast: Literal["base", "pairs", "next"] | None = None,
    kind: Literal["difference", "ratio"] = "difference",
    rows: str | None = None,
    scale: Scale = "data",
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """Marginal means at each value of some predictors, or their contrasts.

    ```
    partialpool means trial.csv "score ~ arm * week + (1 | patient)" arm \\
        --by week --at week=4,8 --contrast base
    ```

    Args:
        columns: The predictors whose values are compared.
        by: A predictor at each of whose values they are compared. May be repeated.
        at: COLUMN=VALUE, or several values with commas between. May be repeated.
        weights: The other covariates are as in the rows; or with equal weight on each category.
        contrast: Each level against the first, all pairs, or each against the one before.
        kind: Of a contrast.
        rows: A file of rows to average over, in the place of the fitted ones.
    """
    output.check(data, *filter(None, [rows]))
    fitted = model.fit(data, formula)
    table = fitted.means(
        *columns,
        by=by,
        at=read_at(fitted, at, [*columns, *(by or ())]),
        weights=weights,
        groups=groups,
        contrast=contrast,
        kind=kind,
        rows=rows,
        scale=scale or "data",
        level=output.level,
    )
    output.table(table, fitted.notes)


def hypothesis(
    data: Data,
    formula: Formula,
    /,
    *hypotheses: str,
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """The probability of some statements about the parameters.

    ```
    partialpool hypothesis trial.csv "score ~ arm * week + (1 | patient)" "arm[b] + 8 * arm[b]:week > 0"
    ```

    Args:
        hypotheses: Each in quotes, with one > or <.
    """
    output.check(data)
    fitted = model.fit(data, formula)
    output.table(fitted.hypothesis(*hypotheses, level=output.level), fitted.notes)


def terms(
    data: Data,
    formula: Formula,
    /,
    *,
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """For each term of the formula, the posterior mass that lies further out than zero.

    ```
    partialpool terms trial.csv "score ~ arm * visit + (1 | patient)"
    ```
    """
    output.check(data)
    fitted = model.fit(data, formula)
    output.table(fitted.terms(), fitted.notes)


def variance(
    data: Data,
    formula: Formula,
    /,
    *,
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """The groups' and the noise's shares of the variance, and R^2.

    ```
    partialpool variance scores.csv "score ~ age + (1 | school/class)"
    ```
    """
    output.check(data)
    fitted = model.fit(data, formula)
    output.table(fitted.variance(output.level), fitted.notes)

"""Commands that say whether to trust a model, or a design."""

from typing import Annotated, Literal

from cyclopts import Parameter

from partialpool.api import design as designing
from partialpool.api.fitted import Fit
from partialpool.cli.options import (
    Data,
    Factor,
    Formula,
    ModelOptions,
    Output,
    parse_pairs,
    warnings_as_notes,
)
from partialpool.errors import InputError

LeftOut = Annotated[Literal["group", "row"], Parameter(help="What is left out in turn.")]
Design = Annotated[str, Parameter(help="A file of the planned rows, without the response.")]
Truth = Annotated[
    list[str] | None, Parameter(help="NAME=NUMBER for each parameter. Repeat it.", negative=())
]
Pilot = Annotated[
    str | None, Parameter(help="Take the truth from a fit of the formula to this file.")
]


def check(
    data: Data,
    formula: Formula,
    /,
    *,
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """Look for wild groups, heavy tails, unequal noise, extra variation, curvature and serial correlation.

    ```
    partialpool check cells.csv "capacity ~ cycle + (cycle | cell)"
    ```
    """
    output.check(data)
    output.findings(model.fit(data, formula).check())


def residuals(
    data: Data,
    formula: Formula,
    /,
    *,
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """Give each row's fitted value, residual and normal score.

    ```
    partialpool residuals cells.csv "capacity ~ cycle + (cycle | cell)"
    ```
    """
    output.check(data)
    fitted = model.fit(data, formula)
    with warnings_as_notes() as notes:
        table = fitted.residuals()
    output.table(table, [*fitted.notes, *notes])


def loo(
    data: Data,
    formula: Formula,
    /,
    *,
    factor: Factor = None,
    by: LeftOut = "group",
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """Predict each group, or each row, from the others.

    ```
    partialpool loo trials.csv "y | se(se) ~ (1 | study)"
    ```
    """
    output.check(data)
    output.findings(model.fit(data, formula).loo(factor, by=by))


def compare(
    data: Data,
    /,
    *formulas: str,
    factor: Factor = None,
    by: LeftOut = "group",
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """Compare two or more formulas on one file.

    ```
    partialpool compare cells.csv "capacity ~ cycle + (1 | cell)" "capacity ~ cycle + (cycle | cell)"
    ```
    """
    output.check(data)
    output.findings(
        designing.compare(
            {formula: model.fit(data, formula) for formula in formulas}, factor=factor, by=by
        )
    )


def sensitivity(
    data: Data,
    formula: Formula,
    /,
    *,
    instead: list[str] | None = None,
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """Show how the results move under other priors.

    ```
    partialpool sensitivity trials.csv "y | se(se) ~ (1 | study)" --instead "sd=half_normal(0.5)"
    ```

    Args:
        instead: NAME=PRIOR to try, one at a time. May be repeated; by default a usual set.
    """
    output.check(data)
    priors = (
        [parse_pairs("--instead", "NAME=PRIOR", [pair]) for pair in instead] if instead else None
    )
    output.findings(model.fit(data, formula).sensitivity(priors, output.level))


def _truth(
    formula: str, truth: list[str] | None, pilot: str | None, model: ModelOptions
) -> dict[str, float] | Fit:
    if bool(truth) == bool(pilot):
        raise InputError("Give either --truth NAME=NUMBER for each parameter, or --pilot FILE.")
    return (
        model.fit(pilot, formula)
        if pilot
        else parse_pairs("--truth", "NAME=NUMBER", truth, numbers=True)
    )


def simulate(
    design: Design,
    formula: Formula,
    /,
    *,
    truth: Truth = None,
    pilot: Pilot = None,
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """Add a simulated response to a design.

    ```
    partialpool simulate plan.csv "y ~ (1 | cell)" --truth Intercept=2 --truth sd=0.3 --truth sigma=0.6
    ```
    """
    output.check(design, pilot or "")
    output.table(
        designing.simulate(
            formula, design, _truth(formula, truth, pilot, model), **model.keywords()
        ),
        [],
    )


def study(
    design: Design,
    formula: Formula,
    /,
    *,
    truth: Truth = None,
    pilot: Pilot = None,
    replicates: int = 500,
    by: str | None = None,
    collapse: float = 0.0,
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """Simulate a design many times: each coefficient's power, and how the kinds of pooling compare.

    ```
    partialpool study plan.csv "capacity ~ cycle + (cycle | cell)" --pilot cells.csv --by test
    ```

    Args:
        replicates: How many data sets.
        by: A column of the design that sorts the groups.
        collapse: The plug-in SD at or below which it counts as collapsed.
    """
    output.check(design, pilot or "")
    output.findings(
        designing.study(
            formula,
            design,
            _truth(formula, truth, pilot, model),
            replicates=replicates,
            by=by,
            level=output.level,
            collapse=collapse,
            **model.keywords(),
        )
    )

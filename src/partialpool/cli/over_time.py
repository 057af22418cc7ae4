"""Commands about curves and lives."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from partialpool.analysis.lives.crossing import crossing_notes
from partialpool.analysis.lives.life import life_notes
from partialpool.cli.options import (
    Data,
    Direction,
    Factor,
    Formula,
    ModelOptions,
    Output,
    Scale,
    check_picture,
    parse_pairs,
    save_picture,
)
from partialpool.errors import ExtrapolationWarning

X = Parameter(help="The column that the curves run along.")
THRESHOLD = Parameter(help="The value to reach.")
Numbers = Annotated[list[float] | None, Parameter(negative=())]


@Parameter(name="*", group="Curves", negative=())
@dataclass(frozen=True, kw_only=True)
class Along:
    relative: bool = False
    """The threshold is a share of each group's own value at the start."""
    scale: Scale = None
    direction: Direction = None
    start: float | None = None
    """Where the curves start; by default the smallest x."""
    horizon: float | None = None
    """How far to look; by default ten times the observed span."""
    at: list[str] | None = None
    """COLUMN=VALUE for another covariate. May be repeated."""
    factor: Factor = None

    def keywords(self) -> dict[str, Any]:
        return vars(self) | {"at": parse_pairs("--at", "COLUMN=VALUE", self.at, numbers=True)}


def crossing(
    data: Data,
    formula: Formula,
    x: Annotated[str, X],
    threshold: Annotated[float, THRESHOLD],
    /,
    *,
    along: Along = Along(),
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """The x at which each group's curve, and a new one's, reaches a threshold.

    ```
    partialpool crossing cells.csv "capacity ~ knee(cycle | cell)" cycle 0.8 --relative
    ```
    """
    output.check(data)
    fitted = model.fit(data, formula)
    with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):  # it is a note
        table = fitted.crossing(x, threshold, level=output.level, **along.keywords())
    output.table(table, [*crossing_notes(table, x), *fitted.notes])


def life(
    data: Data,
    formula: Formula,
    x: Annotated[str | None, X] = None,
    threshold: Annotated[float | None, THRESHOLD] = None,
    /,
    *,
    share: Numbers = None,
    age: Numbers = None,
    along: Along = Along(),
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """B10, the median life and the share failed by an age, from curves or from lives.

    ```
    partialpool life cells.csv "capacity ~ knee(cycle | cell)" cycle 0.8 --relative --age 1000
    partialpool life bearings.csv "hours | cens(running) ~ (1 | batch)" --family weibull
    ```

    Args:
        share: Give the age by which this share has failed; by default 0.1 and 0.5. May be repeated.
        age: Give the share that has failed by this age. May be repeated.
    """
    output.check(data)
    fitted = model.fit(data, formula)
    options = along.keywords()
    options |= {"shares": share or (0.1, 0.5), "ages": age or ()}
    with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
        table = fitted.life(x, threshold, level=output.level, **options)
    output.table(table, [*life_notes(fitted._result, table, x), *fitted.notes])


def backtest(
    data: Data,
    formula: Formula,
    x: Annotated[str, X],
    /,
    *,
    keep: float = 0.6,
    factor: Factor = None,
    picture: Path | None = None,
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """Refit without the groups' later rows, and score the forecasts of them.

    ```
    partialpool backtest cells.csv "capacity ~ cycle + (cycle | cell)" cycle --picture test.png
    ```

    Args:
        keep: The share of each group's range of x that is fitted.
        picture: Also draw it, in this .png, .svg or .pdf file.
    """
    output.check(data)
    if picture:
        check_picture(picture, data)
    findings = model.fit(data, formula).backtest(x, keep=keep, factor=factor, level=output.level)
    if picture:
        save_picture(findings.plot(), picture)
    output.findings(findings)

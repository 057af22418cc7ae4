"""partialpool plot"""

import inspect
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from partialpool.api.design import study
from partialpool.cli.options import (
    Data,
    Direction,
    Factor,
    Formula,
    Groups,
    ModelOptions,
    Scale,
    Term,
    check_picture,
    parse_pairs,
    print_notes,
    save_picture,
)
from partialpool.cli.population import read_at
from partialpool.errors import InputError

Kind = Literal[
    "forest",
    "shrinkage",
    "intervals",
    "precision",
    "hyperparameters",
    "joint",
    "means-by-sd",
    "effect",
    "curves",
    "life",
    "ranks",
    "residuals",
    "predictive",
    "checks",
    "sensitivity",
    "funnel",
    "study",
]


def plot(
    data: Data,
    formula: Formula,
    kind: Annotated[Kind, Parameter(help="Which picture.")] = "forest",
    *,
    out: Path,
    term: Term = None,
    factor: Factor = None,
    level: float | None = None,
    parameter: Annotated[list[str] | None, Parameter(negative=())] = None,
    x: str | None = None,
    threshold: float | None = None,
    relative: bool = False,
    scale: Scale = None,
    direction: Direction = None,
    at: Annotated[list[str] | None, Parameter(negative=())] = None,
    groups: Groups | None = None,
    best: Literal["high", "low"] | None = None,
    by: str | None = None,
    order: Literal["estimate", "data", "label"] | None = None,
    transform: Literal["exp"] | None = None,
    null: float | None = None,
    model: ModelOptions = ModelOptions(),
) -> None:
    """Draw one picture of a fit.

    ```
    partialpool plot schools.csv "effect | se(se) ~ (1 | school)" forest --out forest.png
    partialpool plot cells.csv "capacity ~ cycle + (cycle | cell)" curves \\
        --threshold 0.8 --relative --out life.pdf
    ```

    Args:
        out: A .png, .svg or .pdf file.
        level: The probability that an interval holds; 0.95 by default.
        parameter: For hyperparameters and joint: which to show. May be repeated.
        x: For curves, effect and residuals: the column that they run along.
        threshold: For curves: mark where they cross this.
        relative: The threshold is a share of each group's start.
        at: For curves, effect and life: COLUMN=VALUE for a covariate. May be repeated.
        best: For ranks: which values rank first.
        groups: For effect: a typical group, the fitted ones, or by default the average over all.
        by: For effect, a second predictor. For a forest of studies, their subgroups. For study, a column that sorts the groups.
        order: For a forest of studies: of its lines.
        transform: For a forest of studies: exp shows log ratios as ratios.
        null: For a forest of studies: where no effect lies; by default 0, or a ratio of 1.
    """
    check_picture(out, data)
    given: dict[str, Any] = {
        "term": term,
        "factor": factor,
        "level": level,
        "x": x,
        "threshold": threshold,
        "scale": scale,
        "direction": direction,
    }
    given |= {"relative": relative or None, "best": best, "by": by, "names": parameter}
    given |= {"order": order, "transform": transform, "null": null, "groups": groups}
    given["at"] = parse_pairs("--at", "COLUMN=VALUE", at, numbers=True) or None
    if kind == "joint" and parameter:
        if len(parameter) != 2:
            raise InputError(
                "joint takes --parameter twice, such as --parameter alpha --parameter beta."
            )
        given |= {"names": None, "first": parameter[0], "second": parameter[1]}
    given = {name: value for name, value in given.items() if value is not None}
    if kind == "effect" and x is None:
        raise InputError("The picture effect needs --x, the predictor that it runs along.")
    if kind == "curves" and groups:
        raise InputError("The picture curves takes no --groups.")
    fitted = model.fit(data, formula)
    if kind == "effect":
        given["at"] = read_at(fitted, at, [name for name in (x, by) if name])
    draw = study if kind == "study" else getattr(fitted.plot, kind.replace("-", "_"))
    for name in given.keys() - inspect.signature(draw).parameters.keys():
        raise InputError(
            f"The picture {kind} takes no --{'parameter' if name == 'names' else name}."
        )
    figure = (
        study(formula, data, fitted, replicates=200, **given, **model.keywords()).plot()
        if kind == "study"
        else draw(**given)
    )
    save_picture(figure, out)
    print_notes(fitted.notes)

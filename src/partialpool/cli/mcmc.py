"""partialpool funnel"""

from typing import Any, Literal

from partialpool.api import mcmc
from partialpool.cli.options import Data, Formula, ModelOptions, Output


def funnel(
    data: Data | None = None,
    formula: Formula | None = None,
    /,
    *,
    sampler: Literal["nuts", "metropolis"] = "nuts",
    prior_only: bool = False,
    draws: int | None = None,
    step: float = 0.5,
    neck: float | None = None,
    parameter: str | None = None,
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """Show what MCMC misses in the centered and the non-centered form.

    ```
    partialpool funnel schools.csv "effect | se(se) ~ (1 | school)"
    partialpool funnel --sampler metropolis     # the textbook funnel, with no data
    ```

    Args:
        sampler: NUTS, or a plain random walk.
        prior_only: Sample the prior alone.
        draws: How many, in each form.
        step: Of the random walk.
        neck: The SD below which the neck lies; by default the exact 10% point.
        parameter: Which SD to watch.
    """
    output.check(data or "")
    settings: dict[str, Any] = {
        "sampler": sampler,
        "prior_only": prior_only,
        "draws": draws,
        "step": step,
    }
    output.findings(
        mcmc.funnel(formula, data, neck=neck, parameter=parameter, **settings, **model.keywords())
    )

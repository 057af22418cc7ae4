"""For people who sample: the joint density, and the funnel."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from partialpool.api.findings import Findings, Table, as_table
from partialpool.data.reduce.fitted_rows import reduce
from partialpool.engines.choose import joint_parts
from partialpool.errors import InputError
from partialpool.inference.draws import draw_names
from partialpool.model.build import build_model
from partialpool.numerics.arrays import Floats
from partialpool.numerics.work import refuse_fork, working
from partialpool.request import make_request

if TYPE_CHECKING:
    from partialpool.mcmc.joint import Joint


@dataclass(frozen=True, eq=False)
class JointDensity:
    """The log density of all of a model's parameters, on unconstrained coordinates."""

    _joint: "Joint"

    @property
    def dimension(self) -> int:
        return self._joint.dimension

    @property
    def centering(self) -> Floats:
        """Each effect's degree, group by group: 0 is non-centered, and 1 centered."""
        return self._joint.centering.copy()

    def _points(self, points: ArrayLike) -> Floats:
        array = np.ascontiguousarray(points, dtype=np.float64)
        if array.shape[-1] != self.dimension:
            raise InputError(f"A point has {self.dimension} coordinates, not {array.shape[-1]}.")
        return array.reshape(-1, self.dimension)

    def __call__(self, point: ArrayLike) -> tuple[float, Floats]:
        """The log density, with its constants, and its gradient."""
        (only,) = self._points(point)
        return self._joint.density()(only)

    def initial_point(self, seed: int = 0) -> Floats:
        return self._joint.initial_point(seed)

    def table(self, points: ArrayLike) -> Table:
        """Points as parameters and groups' own values, in the columns of `Fit.draws`."""
        from partialpool.mcmc.sampled import Sampled

        refuse_fork()
        engine = Sampled(self._joint, self._points(points))
        group_values = engine.draw(
            engine.thetas, [*map(engine.model.ask, engine.group_values)], np.random.default_rng(0)
        )
        values = np.hstack([engine.report(engine.thetas).T, *group_values])
        table = pl.DataFrame(values, schema=draw_names(engine, engine.group_values), orient="row")
        return as_table(table, engine.data.origin.pandas)


def joint_density(
    formula: str, data: Any, *, centering: ArrayLike | None = None, **options: Any
) -> JointDensity:
    """The compiled joint density of a model, for any sampler. `options` are those of `fit`.

    `centering` gives each effect's degree, in place of those that `parameterization` sets.
    """
    from partialpool.mcmc.joint import Joint
    from partialpool.mcmc.samplers import tune  # compiled, so only when needed

    request = make_request(formula, **options)
    with working("Compiling"):
        joint = Joint(joint_parts(build_model(request, reduce(request, data))))
        tune(joint, request.parameterization, request.seed, pilot=False)
    if centering is not None:
        degrees = np.asarray(centering, dtype=np.float64)
        if (
            degrees.shape not in ((), joint.centering.shape)
            or not ((degrees >= 0) & (degrees <= 1)).all()
        ):
            raise InputError(
                f"centering must be one number or {len(joint.centering)}, from 0 to 1."
            )
        joint.set_centering(degrees)
    return JointDensity(joint)


def funnel(
    formula: str | None = None,
    data: Any = None,
    *,
    sampler: str = "nuts",
    prior_only: bool = False,
    draws: int | None = None,
    step: float = 0.5,
    neck: float | None = None,
    parameter: str | None = None,
    **options: Any,
) -> Findings:
    """Sample a model centered, non-centered and mixed, and show what each form misses.

    With no formula and no data, it runs the textbook funnel: eight groups and log SD ~ N(0, 1.5).

    Args:
        sampler: "nuts", or "metropolis" for a plain random walk with this `step`.
        prior_only: sample the prior alone, with the data's groups.
        draws: 4,000 for NUTS and 20,000 for Metropolis by default.
        neck: the SD below which the neck lies; by default the exact 10% point.
        parameter: which SD to watch; by default the first.
        options: those of `fit`.
    """
    from partialpool.analysis.trust.funnel import funnel as run  # compiled, so only when needed

    if formula is None and data is None:
        formula = "y | se(1) ~ 0 + (1 | group)"
        data = {"y": [0] * 8, "group": range(1, 9)}
        prior_only = True
        options["priors"] = options.get("priors") or {"sd": "log_normal(0, 1.5)"}
    request = replace(make_request(formula or "", **options), method="bayes")
    with working("Sampling"):
        reduced = reduce(request, data)
        diagnosis = run(request, reduced, sampler, prior_only, draws, step, neck, parameter)
    return Findings(diagnosis, reduced.origin.pandas, "funnel")

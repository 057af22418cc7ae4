"""Normal data that can't be fitted."""

import numpy as np

from partialpool.data.design import INTERCEPT
from partialpool.errors import InputError, quoted
from partialpool.model.normal import NormalModel
from partialpool.numerics import lanes
from partialpool.solvers.base import EffectPrior, Solver
from partialpool.spec.syntax import show

# A residual SD is only rounding if it is below these shares of the response's spread and of its size.
_ROUNDING_OF_SPREAD = 1e-11
_ROUNDING_OF_SIZE = 1e-15


def refuse_without_noise(model: NormalModel, solver: Solver) -> None:
    """With sigma unknown, rows must repeat within groups, and must differ when they do."""
    data = model.data
    prepared = model.prepared
    noise = model.own.noise
    assert noise is not None
    name = show(data.design.formula.response)
    remedy = f"Give each row's error, as in '{name} | se(error) ~ ...', or a number for sigma."
    vague = noise.prior.default or noise.prior.kind == "flat"
    for term in model.terms.groups:
        factor = data.factors[term.factor]
        effects = zip(factor.effects.columns, term.scales, strict=True)
        free_intercept = any(column.name == INTERCEPT and scale.axes for column, scale in effects)
        if len(factor) == data.rows and free_intercept and vague:
            raise InputError(
                f"Every group of {quoted(factor.name)} has one row, so the noise and the differences "
                f"between groups can't be told apart. {remedy} For counts, write 'k | trials(n) ~ ...' "
                "or 'k | exposure(t) ~ ...'."
            )
    rounding = (
        _ROUNDING_OF_SPREAD * prepared.spread
        + _ROUNDING_OF_SIZE * np.abs(data.y).max() / data.one.max()
    ) ** 2
    exact = any(
        within.freedom > 0 and within.squares <= rounding * data.weight
        for within in prepared.withins
    )
    if exact or not prepared.spread or _fits_together(model, solver):
        raise InputError(
            f"The model fits {quoted(name)} exactly: no noise is left from which to learn sigma. "
            f"Check for copied or averaged rows. {remedy}"
        )


def _fits_together(model: NormalModel, solver: Solver) -> bool:
    """Whether several factors leave no residual: then it vanishes as their effects are set free."""
    prepared = model.prepared
    data = model.data
    varying = [term for term in model.terms.groups if term.varies]
    unknowns = sum(projection.rank for projection in prepared.projections) + len(prepared.columns)
    if model.terms.processes or len(varying) < 2 or unknowns > data.rows + 2:
        return False
    # If the effects fit exactly, the residual is only their prior's penalty. A prior ten times as
    # wide then leaves a hundredth of it, whereas real noise would stay.
    prior_sds = np.array([1e4, 1e5])[:, None, None] / np.sqrt(data.weight)
    priors = tuple(EffectPrior(prior_sds * np.diag(1 / term.centring.spreads)) for term in varying)
    tight, loose = lanes.cholesky(solver.solve(priors).gram.transpose(1, 2, 0))[-1, -1] ** 2
    rounding = 1e-14 * prepared.spread**2 * data.weight
    return bool(loose < 0.0101 * tight + rounding and loose < 0.1 * tight)

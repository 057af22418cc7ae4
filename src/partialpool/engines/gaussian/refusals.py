"""Normal data that can't be fitted, or that deserve a note."""

import re

import numpy as np

from partialpool.data.design import INTERCEPT
from partialpool.data.reduced import Reduced
from partialpool.engines.gaussian.unpooled import OwnNoiseUnpooled
from partialpool.errors import InputError, listing, quoted
from partialpool.model.normal_data import NormalData, typical
from partialpool.numerics import lanes
from partialpool.solvers.base import Solver
from partialpool.spec.syntax import Name, show
from partialpool.terms.space import Scale

_VARIANCE_NAME = re.compile(
    r"v|vi|v_i|(.*[_. ])?(var|vars|variance|variances)([_. ].*)?", re.IGNORECASE
)
_ERROR_NAME = re.compile(r"sei|stderr|(.*[_. ])?(se|sd|std_?err(or)?)", re.IGNORECASE)


def refuse_without_noise(
    prepared: NormalData, solver: Solver, noise: Scale, scales: list[list[Scale]]
) -> None:
    """With sigma unknown, rows must repeat within groups, and must differ when they do."""
    data = prepared.data
    name = show(data.design.formula.response)
    remedy = f"Give each row's error, as in '{name} | se(error) ~ ...', or a number for sigma."
    for factor, own in zip(data.factors, scales, strict=True):
        terms = [column.name for column in factor.effects.columns]
        vague = noise.prior.default or noise.prior.kind == "flat"
        if (
            len(factor) == data.rows
            and INTERCEPT in terms
            and own[terms.index(INTERCEPT)].axes
            and vague
        ):
            raise InputError(
                f"Every group of {quoted(factor.name)} has one row, so the noise and the differences "
                f"between groups can't be told apart. {remedy} For counts, write 'k | trials(n) ~ ...' "
                "or 'k | exposure(t) ~ ...'."
            )
    rounding = (1e-11 * prepared.spread + 1e-15 * np.abs(data.y).max() / data.one.max()) ** 2
    exact = any(w.freedom > 0 and w.squares <= rounding * data.weight for w in prepared.withins)
    if exact or not prepared.spread or _fits_together(prepared, solver):
        raise InputError(
            f"The model fits {quoted(name)} exactly: no noise is left from which to learn sigma. "
            f"Check for copied or averaged rows. {remedy}"
        )


def _fits_together(prepared: NormalData, solver: Solver) -> bool:
    """Whether several factors leave no residual: then it vanishes as their effects are set free."""
    effects = sum(projection.rank for projection in prepared.projections)
    if prepared.data.design.formula.process:
        return False
    if len(prepared.projections) < 2 or effects + len(prepared.columns) > prepared.data.rows + 2:
        return False
    looseness = np.array([1e4, 1e5])[:, None, None] / np.sqrt(prepared.data.weight)
    gram = solver.solve([looseness * np.diag(1 / c.spreads) for c in prepared.centrings]).gram
    tight, loose = lanes.cholesky(gram)[-1, -1] ** 2
    return bool(
        loose < 0.0101 * tight + 1e-14 * prepared.spread**2 * prepared.data.weight
        and loose < 0.1 * tight
    )


def refuse_silent_groups(own: OwnNoiseUnpooled, spread: float) -> None:
    """A group whose rows agree exactly pulls its own sigma to zero, without limit if many do."""
    squares, freedom = own.residuals
    silent = (freedom > 0) & (squares <= (1e-11 * spread) ** 2 * freedom)
    if freedom[silent].sum() > max(1, ((freedom > 0) & ~silent).sum() / 2):
        factor = own.data.factors[own.factor]
        raise InputError(
            f"The rows of {quoted(factor.name)} {listing(factor.labels.filter(silent), 5)} show no noise at "
            "all, so their own sigmas would be zero. Check for copied or rounded rows, or use noise='shared'."
        )


def error_notes(data: Reduced) -> list[str]:
    formula, notes = data.design.formula, []
    if isinstance(formula.size, Name):
        name = formula.size.text
        if formula.size_kind == "se" and _VARIANCE_NAME.fullmatch(name):
            notes.append(
                f"{quoted(name)} was read as a standard error, but its name suggests a variance. "
                f"If it is one, write var({name})."
            )
        if formula.size_kind == "var" and _ERROR_NAME.fullmatch(name):
            notes.append(
                f"{quoted(name)} was read as a variance, but its name suggests a standard error. "
                f"If it is one, write se({name})."
            )
    if formula.size is not None and data.size.max() > 1e12 * typical(data.size):
        notes.append(
            f"The smallest error, {data.size.max() ** -0.5:.3g}, is over a million times below the "
            "typical one, so its row counts as exact. Check that it is not a rounded zero."
        )
    return notes

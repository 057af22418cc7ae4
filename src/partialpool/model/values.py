"""What can be asked of a model: each group's own values, and any sums of coefficients and effects."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from partialpool.data.design import INTERCEPT
from partialpool.data.reduced import Linear, Reduced

# "printed" is a coefficient or a threshold.
Quantity: TypeAlias = Literal["linear", "response", "observation", "sigma", "printed"]


@dataclass(frozen=True)
class Ask:
    """M values to find: sums of coefficients and effects, or what follows from them."""

    linear: Linear
    quantity: Quantity = "linear"
    # For groups' own values, their factor. Its shrinkage is wanted too, and a plug-in fit gives
    # those values as if its coefficients were known.
    factor: int | None = None


@dataclass(frozen=True)
class GroupValue:
    """One value that every group of a factor has."""

    factor: int
    column: int
    name: str
    quantity: Quantity = "linear"


def group_values_of(data: Reduced) -> list[GroupValue]:
    """Under a link, a group's intercept is given as its mean."""
    return [
        GroupValue(f, t, data.likelihood.value, "response")
        if column.name == INTERCEPT and data.likelihood.scale
        else GroupValue(f, t, column.name)
        for f, factor in enumerate(data.factors)
        for t, column in enumerate(factor.effects.columns)
    ]


def taken_at(data: Reduced, value: GroupValue) -> str:
    """Such as "year = 2017, arm = a": where predictors that differ within groups are held."""
    held = [] if value.quantity == "sigma" else data.held_variables(value.factor, value.column)
    settings = data.design.settings({v: data.reference.get(v, 0) for v in held})
    if not data.reference:  # a coefficient leaves a spline's penalised columns out
        for label, (column, *_) in data.design.smooths.items():
            if column.monomial & set(held):
                settings.append(f"the trend of {label}")
    return ", ".join([*settings, *_also_held(data, value)])


def is_off_zero(data: Reduced, value: GroupValue) -> bool:
    """Whether anything is held at its mean, or its median."""
    held = data.held_variables(value.factor, value.column)
    return any(map(data.reference.get, held)) or bool(_also_held(data, value))


def _also_held(data: Reduced, value: GroupValue) -> list[str]:
    """With another factor's effect at zero, a value on the response's scale is a median over it."""
    if value.quantity != "response":
        return []
    included = value.factor, *data.factors[value.factor].enclosing
    held = [f"a median {factor.name}" for f, factor in enumerate(data.factors) if f not in included]
    if abs(data.usual_size - 1) > 1e-9:
        held.append(f"{data.likelihood.size_name} = {data.usual_size:.6g}")
    if data.design.formula.offset and not data.likelihood.offset_in_size:
        held.append("offset = 0")
    return held

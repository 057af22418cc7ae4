"""The values that each group has, and that the group table lists."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from partialpool.data.design import INTERCEPT
from partialpool.data.reduced import Reduced

# "printed" is a coefficient or a threshold.
Quantity: TypeAlias = Literal["linear", "response", "observation", "sigma", "printed"]


@dataclass(frozen=True)
class GroupValue:
    """One value that every group of a factor has."""

    factor: int
    column: int
    name: str
    quantity: Quantity = "linear"


def group_values_of(data: Reduced) -> list[GroupValue]:
    """Under a link, a group's intercept is given as its mean."""
    value = data.likelihood.value
    return [
        GroupValue(f, t, value, "response")
        if column.name == INTERCEPT and data.likelihood.scale
        else GroupValue(f, t, column.name)
        for f, factor in enumerate(data.factors)
        for t, column in enumerate(factor.effects.columns)
    ]

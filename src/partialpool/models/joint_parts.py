"""A model with nothing integrated out, as each family describes it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from partialpool.arrays import Floats, Ints, sum_by
from partialpool.models.coefficients import Coefficients
from partialpool.models.conditionals import Link
from partialpool.models.covariance import Covariance
from partialpool.models.space import Scale

if TYPE_CHECKING:
    from partialpool.models.base import Family


@dataclass(frozen=True)
class EffectBlock:
    """Some correlated effects of a factor's groups, or each group's log precision."""

    factor: int
    columns: slice | None  # among the factor's; None for the log precision
    scale: Covariance | Scale
    population: Literal["normal", "student", "beta", "gamma"]

    @property
    def scales(self) -> list[Scale]:
        return self.scale.scales if isinstance(self.scale, Covariance) else [self.scale]

    @property
    def turn(self) -> Floats:
        """(q, q): from the effects on the block's own axes to the printed ones."""
        if isinstance(self.scale, Covariance) and not self.scale.axes_at_zero:
            return self.scale.uncentre
        return np.eye(len(self.scales))

    def root(self, values: Floats) -> Floats:
        """(K, q, q), lower triangular, on the block's own axes."""
        root = values.reshape(len(values), len(self.scales), -1)
        if isinstance(self.scale, Covariance) and self.scale.axes_at_zero:
            return np.asarray(self.scale.uncentre @ root)
        return root


@dataclass(frozen=True)
class JointParts:
    """`model` has the coefficients first among its hyperparameters, and independent priors."""

    model: "Family"
    coefficients: Coefficients
    blocks: list[EffectBlock]
    link: Link
    noise: Scale | None = None


def group_grams(z: Floats, weights: Floats, codes: Ints, groups: int) -> Floats:
    """(q, q, J)"""
    return np.array([[sum_by(codes, a * b * weights, groups) for b in z] for a in z])

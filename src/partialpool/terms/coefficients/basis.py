"""An orthonormal basis for the fixed columns, so that no unit or origin can harm the numbers."""

from dataclasses import dataclass

import numpy as np

from partialpool.data.design import INTERCEPT
from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, quoted
from partialpool.numerics.arrays import Bools, Floats, triangular_root
from partialpool.spec.priors import Prior

_COLLINEAR = 1e-12  # share of a centred column that the earlier ones must leave over


@dataclass(frozen=True)
class Basis:
    """beta = origin + transform @ gamma, where gamma has one entry for each free coefficient."""

    origin: Floats  # (p,)
    transform: Floats  # (p, free)
    free: Bools

    def after(self, count: int) -> "Basis":
        """With so many more coefficients in front, each its own gamma."""
        transform = np.pad(self.transform, (count, 0))
        transform[:count, :count] = np.eye(count)
        free = np.append(np.ones(count, bool), self.free)
        return Basis(np.pad(self.origin, (count, 0)), transform, free)


def whiten(data: Reduced, priors: list[Prior | None], weights: Floats) -> tuple[Basis, Floats]:
    """The basis, with the known coefficients as its origin, and its columns (free, R).

    The columns are orthonormal under `weights`, and in the formula's order.
    """
    values = [None if prior is None else prior.known for prior in priors]
    free = np.array([value is None for value in values], dtype=bool)
    names = [column.name for column, kept in zip(data.design.fixed, free, strict=True) if kept]
    x = data.linear.x[free]
    centre = np.eye(len(x))
    if names[:1] == [INTERCEPT] and len(x) > 1:
        sums = np.einsum("pr,r->p", x[1:], data.one * weights)
        centre[0, 1:] = -sums / np.sum(data.one**2 * weights)
        x[1:] += centre[0, 1:, None] * data.one
    root = triangular_root(x * np.sqrt(weights))
    # The reduce step has left out collinear columns, but only some of its rows may be here.
    collinear = np.flatnonzero(np.diag(root) <= _COLLINEAR * np.linalg.norm(root, axis=0))
    if len(collinear):
        raise InputError(
            f"In these rows {quoted(names[collinear[0]])} is collinear with the earlier columns, so its effect "
            "can't be told from theirs. Remove it from the formula."
        )
    inverse = np.linalg.inv(root)
    transform = np.zeros((len(free), len(x)))
    transform[free] = centre @ inverse
    origin = np.array([value or 0.0 for value in values])
    return Basis(origin, transform, free), inverse * x if len(x) == 1 else inverse.T @ x

"""An orthonormal basis for the fixed columns, so that no unit or origin can harm the numbers."""

from dataclasses import dataclass

import numpy as np

from partialpool.data.design import INTERCEPT
from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, listing, quoted
from partialpool.numerics.arrays import Bools, Floats, triangular_root
from partialpool.spec.priors import Prior

_COLLINEAR = 1e-9  # share of a centred column that the earlier ones must leave over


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
        return Basis(
            np.pad(self.origin, (count, 0)), transform, np.append(np.ones(count, bool), self.free)
        )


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
        centre[0, 1:] = -np.einsum("pr,r->p", x[1:], data.one * weights) / np.sum(
            data.one**2 * weights
        )
        x[1:] += centre[0, 1:, None] * data.one
    root = triangular_root(x * np.sqrt(weights))
    lengths = np.linalg.norm(root, axis=0)
    rounding = 1e-14 * np.abs(centre[:1] * root[:1, :1]).sum(axis=0)
    for i in np.flatnonzero(np.diag(root) <= np.maximum(_COLLINEAR * lengths, rounding))[:1]:
        _refuse(names, root, centre, int(i))
    inverse = np.linalg.inv(root)
    transform = np.zeros((len(free), len(x)))
    transform[free] = centre @ inverse
    origin = np.array([value or 0.0 for value in values])
    return Basis(origin, transform, free), inverse * x if len(x) == 1 else inverse.T @ x


def _refuse(names: list[str], root: Floats, centre: Floats, i: int) -> None:
    combination = centre[: i + 1, : i + 1] @ np.append(
        np.linalg.solve(root[:i, :i], root[:i, i]), -1
    )
    sizes = np.abs(combination) * np.linalg.norm(root @ np.linalg.inv(centre), axis=0)[: i + 1]
    others = [
        name for name, size in zip(names[:i], sizes, strict=False) if size > 1e-7 * sizes.max()
    ]
    if not others:
        raise InputError(
            f"{quoted(names[i])} is zero in every row. Remove its term from the formula."
        )
    raise InputError(
        f"The columns {listing([*others, names[i]])} are collinear: {quoted(names[i])} follows from "
        "the rest, so their effects can't be told apart. Remove one from the formula."
    )

"""An orthonormal basis for the fixed columns, so that no unit or origin can harm the numbers."""

from dataclasses import dataclass

import numpy as np

from partialpool.data.design import INTERCEPT
from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, quoted
from partialpool.numerics.arrays import Bools, Floats, triangular_root
from partialpool.numerics.columns import Columns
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

    The columns are orthonormal under `weights`. Each is net of the earlier ones, except that the levels of
    a large factor count as the earliest. Those are orthogonal already, and so they stay sparse.
    """
    values = [None if prior is None else prior.known for prior in priors]
    free = np.array([value is None for value in values], dtype=bool)
    names = [column.name for column, kept in zip(data.design.fixed, free, strict=True) if kept]
    x = data.linear.x[free]
    columns = Columns.of(x) if weights.all() else Columns.plain(x)
    levels = columns.levels
    others = columns.others
    dense = columns.dense
    to_net = np.eye(len(x))[:, others]  # gives `dense` from x, as the steps below change it
    if names[:1] == [INTERCEPT] and len(dense) > 1 and others[0] == 0:
        sums = np.einsum("pr,r->p", dense[1:], data.one * weights)
        to_net[0, 1:] = -sums / np.sum(data.one**2 * weights)
        dense[1:] += to_net[0, 1:, None] * data.one
    lengths = np.sqrt(np.einsum("pr,pr,r->p", dense, dense, weights))
    if len(levels):
        squares, products = columns.level_products(weights)
        to_net[levels] = -(products / squares).T
        dense += to_net[levels].T[:, columns.codes] * columns.values
    root = triangular_root(dense * np.sqrt(weights))
    # The reduce step has left out collinear columns, but only some of its rows may be here.
    collinear = others[np.diag(root) <= _COLLINEAR * lengths]
    if len(collinear):
        raise InputError(
            f"In these rows {quoted(names[collinear[0]])} is collinear with the earlier columns, so its effect "
            "can't be told from theirs. Remove it from the formula."
        )
    inverse = np.linalg.inv(root)
    dense = inverse * dense if len(dense) == 1 else inverse.T @ dense
    to_free = np.zeros((len(x), len(x)))
    to_free[:, others] = to_net @ inverse
    if len(levels):
        to_free[levels, levels] = squares**-0.5
        x *= np.diag(to_free)[:, None]
        x[others] = dense
    transform = np.zeros((len(free), len(x)))
    transform[free] = to_free
    origin = np.array([value or 0.0 for value in values])
    return Basis(origin, transform, free), x if len(levels) else dense

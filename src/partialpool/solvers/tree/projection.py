"""A QR factorisation of every group's rows at once: all that a normal likelihood needs of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from partialpool.numerics.arrays import Floats, Ints, group_grams, sum_by

_DEPENDENT = 1e-10  # a column with a smaller share left by the earlier ones adds no rank


@dataclass(frozen=True)
class Projection:
    """In group j, z = Q R and the other columns are Q C plus `residual`."""

    r: Floats  # (q, q, J); a row is zero where the group's rows don't determine that effect
    c: Floats  # (q, m, J)
    residual: Floats  # (m, rows that have one)
    residual_codes: Ints  # the groups of those rows
    rank: int  # of all the groups together

    @cached_property
    def within(self) -> Floats:
        """(m, m, J): each group's Gram matrix of the residual."""
        return group_grams(self.residual, self.residual_codes, self.r.shape[2])


def project(z: Floats, others: Floats, codes: Ints, groups: int) -> Projection:
    """Modified Gram-Schmidt, with sums by group. z is (q, R) and `others` (m, R)."""
    q = len(z)
    if q == 1 and groups == len(codes) and z.all():  # one row a group: nothing to rotate
        order = np.empty_like(codes)
        order[codes] = np.arange(groups)
        r = z.take(order, axis=1)
        c = others.take(order, axis=1)
        return Projection(r[None], c[None], others[:, :0], codes[:0], groups)

    columns = np.vstack([z, others])
    top = np.zeros((q, len(columns), groups))  # each group's [R, C]
    for a in range(q):
        length = np.sqrt(sum_by(codes, columns[a] ** 2, groups))
        explained = np.sqrt(np.einsum("bj,bj->j", top[:a, a], top[:a, a]))
        top[a, a] = np.where(length > _DEPENDENT * explained, length, 0)
        unit = columns[a] * np.divide(1, length, out=np.zeros(groups), where=top[a, a] > 0)[codes]
        for b in range(a + 1, len(columns)):
            top[a, b] = sum_by(codes, unit * columns[b], groups)
            columns[b] -= unit * top[a, b][codes]
    ranks = (np.einsum("aaj->aj", top[:, :q]) > 0).sum(axis=0)
    # What a saturated group leaves over is rounding, which a huge weight would magnify.
    unsaturated = np.bincount(codes, minlength=groups) > ranks
    kept = slice(None) if unsaturated.all() else unsaturated[codes]
    return Projection(top[:, :q], top[:, q:], columns[q:, kept], codes[kept], int(ranks.sum()))

"""For normal data, the likelihood without one group."""

from dataclasses import replace

import numpy as np

from partialpool.engines.gaussian.prepared import NormalData
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Ints
from partialpool.solvers.base import as_lanes
from partialpool.solvers.projection import Projection


def group_shares(part: Projection, root: Floats, groups: Ints) -> tuple[Floats, Floats]:
    """With one factor: what each group adds to the Gram matrix (m, m, K, M) and to log det V."""
    r, c = part.r[:, :, None, groups], part.c[:, :, None, groups]
    turned = lanes.product(r, as_lanes(root))
    lower = lanes.cholesky(
        lanes.product(turned, turned.swapaxes(0, 1)) + np.eye(len(r))[..., None, None]
    )
    c = lanes.product(lanes.inverse_triangular(lower), c)
    logs = 2 * np.log(np.einsum("aa...->a...", lower)).sum(axis=0)
    return lanes.product(c.swapaxes(0, 1), c) + part.within[:, :, None, groups], logs


def without_group(prepared: NormalData, factor: int, group: int) -> NormalData:
    kept = prepared.data.linear.codes[factor] != group
    return replace(prepared, columns=prepared.columns * kept, z=[z * kept for z in prepared.z])

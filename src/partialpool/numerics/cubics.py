"""Interpolation by the cubic through the four nearest of equally spaced nodes."""

import numpy as np

from partialpool.numerics.arrays import Floats


def interpolate(values: Floats, split: int) -> Floats:
    """Along the last axis, at the midpoints of `split` equal parts of each step."""
    padded = np.concatenate([values[..., :1], values, values[..., -1:]], axis=-1)
    n = values.shape[-1] - 1
    stencils = np.stack([padded[..., i : i + n] for i in range(4)], axis=-1)
    f = (np.arange(split) + 0.5) / split
    # The Lagrange weights of the nodes at -1, 0, 1 and 2, for a point at f.
    near = f * (f - 1)
    far = (f + 1) * (f - 2)
    fine = stencils @ [near * (2 - f) / 6, far * (f - 1) / 2, far * f / -2, near * (f + 1) / 6]
    return np.asarray(fine).reshape(*values.shape[:-1], -1)

"""The effects of one group, given all else. Arrays hold many groups at many nodes, as `lanes` does."""

import numpy as np

from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats


def as_lanes(root: Floats) -> Floats:
    """(K, q, q) to (q, q, K, 1)"""
    return root.transpose(1, 2, 0)[..., None]


def conditional_effect(conditional_root: Floats, z: Floats) -> tuple[Floats, Floats]:
    """V z and z' V z, where V = W' W is the effects' conditional covariance and W its root."""
    loading = lanes.times(conditional_root, z)
    return lanes.transposed_times(conditional_root, loading), lanes.dot(loading, loading)


def draw_effects(
    gram: Floats, score: Floats, root: Floats, sigma: Floats, rng: np.random.Generator
) -> Floats:
    """(q, K, M), from groups' own Gram matrices (q, q, ., M) and right-hand sides (q, K, M)."""
    conditional_root = lanes.conditional_root(gram, root)[0]
    noise = rng.standard_normal(score.shape)
    whitened = lanes.times(conditional_root, score) + sigma[:, None] * noise
    return lanes.transposed_times(conditional_root, whitened)

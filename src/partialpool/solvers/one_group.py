"""The effects of one group, given all else. Arrays hold many groups at many nodes, as `lanes` does."""

import numpy as np

from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats


def as_lanes(root: Floats) -> Floats:
    """(K, q, q) to (q, q, K, 1)"""
    return root.transpose(1, 2, 0)[..., None]


def conditional_effect(spread: Floats, z: Floats) -> tuple[Floats, Floats]:
    """V z and z' V z, where V = spread' spread is an effect's conditional covariance."""
    loading = lanes.times(spread, z)
    return lanes.transposed_times(spread, loading), lanes.dot(loading, loading)


def draw_effects(
    gram: Floats, score: Floats, root: Floats, sigma: Floats, rng: np.random.Generator
) -> Floats:
    """(q, K, M), from groups' own Gram matrices (q, q, ., M) and right-hand sides (q, K, M)."""
    spread, noise = lanes.conditional_root(gram, root)[0], rng.standard_normal(score.shape)
    return lanes.transposed_times(spread, lanes.times(spread, score) + sigma[:, None] * noise)

"""From a group's weighted points to quantiles and draws."""

import numpy as np
from scipy.special import ndtr

from partialpool.engines.latent.skewed import SCORES
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import kernel

_BELOW = ndtr(SCORES[1:-1])


@kernel
def _quantiles(values: Floats, order: Ints, weights: Floats, places: Ints, out: Floats) -> None:
    for k, m in np.ndindex(out.shape[:2]):
        own, ranked, shares = values[k, m], order[k, m], weights[k, places[m]]
        total, i = shares.sum(), 0
        passed = shares[ranked[0]] / 2
        for s, below in enumerate(_BELOW):
            step = 0.0
            while i + 1 < len(own):
                step = (shares[ranked[i]] + shares[ranked[i + 1]]) / 2
                if passed + step >= below * total:
                    break
                passed, i = passed + step, i + 1
            here, there = own[ranked[i]], own[ranked[min(i + 1, len(own) - 1)]]
            out[k, m, s + 1] = here + max(below * total - passed, 0.0) / (step + 1e-300) * (
                there - here
            )


def knots_of(values: Floats, weights: Floats, places: Ints) -> Floats:
    """(K, M, SCORES), from values (K, M, n). Value m has the weights (K, J, n) of group places[m]."""
    knots = np.empty((*values.shape[:2], len(SCORES)))
    _quantiles(values, np.argsort(values), weights, places, knots)
    # The points say little so far out.
    knots[..., [0, -1]] = 2 * knots[..., [1, -2]] - knots[..., [2, -3]]
    return knots


@kernel
def resampled(effects: Floats, weights: Floats, nodes: Ints, uniforms: Floats) -> Floats:
    """(q, draws, J), where draw i is at nodes[i]. `uniforms` are (draws, J)."""
    found = np.empty((len(effects), *uniforms.shape))
    for k, j in np.ndindex(weights.shape[:2]):
        weights[k, j] = np.cumsum(weights[k, j])
    for i, j in np.ndindex(uniforms.shape):
        passed = weights[nodes[i], j]
        chosen = min(np.searchsorted(passed, uniforms[i, j] * passed[-1]), len(passed) - 1)
        for t in range(len(effects)):
            found[t, i, j] = effects[t, nodes[i], j, chosen]
    return found

"""The coefficients' normal posterior at some nodes, once the effects are integrated out."""

from dataclasses import dataclass

import numpy as np

from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats
from partialpool.solvers.base import Solution


@dataclass(frozen=True)
class State:
    """At K nodes. `root` is the Cholesky root of the Gram matrix of [x, y], priors included."""

    sigma: Floats
    roots: list[Floats]
    solution: Solution
    prior: Floats  # (p + 1, p + 1, K or 1): the priors' part of that matrix
    root: Floats

    def coefficients(self) -> tuple[Floats, Floats]:
        """gamma's mean (p, K), and W (p, p, K) with covariance W' W.

        The first rows of W alone give the covariance of the first coefficients, given the rest.
        """
        inverse = lanes.inverse_triangular(self.root[:-1, :-1])
        return lanes.transposed_times(inverse, self.root[-1, :-1]), inverse

    def draw(self, count: int, uncertain: int, rng: np.random.Generator) -> Floats:
        """(p, count): one at each node, or all at one. Only the first few may be `uncertain`."""
        gamma, root = self.coefficients()
        noise = rng.standard_normal((len(gamma), count))
        noise[uncertain:] = 0
        several = len(self.sigma) > 1
        return gamma + (lanes.transposed_times(root, noise) if several else root[..., 0].T @ noise)


def spread(root: Floats, loadings: Floats) -> Floats:
    """The variance (K, M) that W (n, p, K) gives to sums with these loadings (p, K, M)."""
    if not len(root):
        return np.zeros((1, 1))
    if root.shape[1] < 4:
        found = lanes.times(root[..., None], loadings)
    else:
        found = (root.transpose(2, 0, 1) @ loadings.swapaxes(0, 1)).swapaxes(0, 1)
    return lanes.dot(found, found)

"""The coefficients' normal posterior at some nodes, once the effects are integrated out."""

from dataclasses import dataclass

import numpy as np

from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats
from partialpool.numerics.by_node import lazy
from partialpool.solvers.base import Solution


@dataclass(frozen=True)
class State:
    """At K nodes."""

    theta: Floats
    sigma: Floats  # (K,)
    solution: Solution  # in units of sigma
    prior: Floats  # (p + 1, p + 1, K or 1): the priors' part of the Gram matrix of [x, y]

    @lazy
    def root(self) -> Floats:
        """The lower Cholesky root of that whole matrix."""
        return lanes.cholesky(self.solution.gram.transpose(1, 2, 0) / self.sigma**2 + self.prior)

    @lazy
    def spread(self) -> Floats:
        """W (p, p, K), where gamma has the covariance W' W.

        The first rows of W alone give the covariance of the first coefficients, given the rest.
        """
        return lanes.inverse_triangular(self.root[:-1, :-1])

    @lazy
    def gamma(self) -> Floats:
        """(p, K): its mean."""
        return lanes.transposed_times(self.spread, self.root[-1, :-1])

    def variances(self, loadings: Floats, uncertain: int) -> Floats:
        """(K, M): what the first few coefficients give to sums with these loadings (p, K, M)."""
        spread = self.spread[:uncertain]
        if not len(spread):
            return np.zeros((1, 1))
        if spread.shape[1] < 4:
            white = lanes.times(spread[..., None], loadings)
        else:
            white = (spread.transpose(2, 0, 1) @ loadings.swapaxes(0, 1)).swapaxes(0, 1)
        return lanes.dot(white, white)

    def draw(self, count: int, uncertain: int, rng: np.random.Generator) -> Floats:
        """(p, count): one at each node, or all at one. Only the first few may be `uncertain`."""
        noise = rng.standard_normal((len(self.gamma), count))
        noise[uncertain:] = 0
        if len(self.sigma) == 1:
            return self.gamma + self.spread[..., 0].T @ noise
        return self.gamma + lanes.transposed_times(self.spread, noise)


def with_response(gamma: Floats) -> Floats:
    """(p + 1, n): the weights on [x, y] that give minus the residual."""
    return np.vstack([gamma, -np.ones(gamma.shape[1])])

"""A normal density, in the form that the integrators give theirs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from partialpool.integrate.importance.base_points import even_normals
from partialpool.integrate.target import Function, Nodes, mean_and_sd
from partialpool.numerics.arrays import Floats

_PAIRS = 1024  # of points on opposite sides of the mean


@dataclass(frozen=True)
class NormalDensity:
    mean: Floats  # (D,)
    root: Floats  # (n, D): the covariance is root.T @ root

    def cloud(self) -> Nodes:
        """With exactly the right mean and covariance."""
        scores = even_normals(len(self.root), 0, _PAIRS)
        scores = np.linalg.solve(np.linalg.cholesky(scores @ scores.T / _PAIRS), scores)
        points = self.mean + np.vstack([scores.T, -scores.T]) @ self.root
        return Nodes(points, np.full(len(points), 1 / len(points)))

    def summarise(self, function: Function, probabilities: Sequence[float]) -> Floats:
        cloud = self.cloud()
        values = function(cloud.points)
        quantiles = np.quantile(values, probabilities, axis=1, method="hazen")
        return np.hstack([mean_and_sd(values, cloud.weights), quantiles.T])

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        return self.mean + rng.standard_normal((count, len(self.root))) @ self.root

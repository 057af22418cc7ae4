"""A dense reference for curves: all rows, seen and new, are one normal vector.

It imports nothing from partialpool, and serves `dense.Truth`.
"""

from dataclasses import dataclass

import numpy as np
from dense import Gaussian, worst
from scipy.interpolate import CubicSpline


@dataclass
class Kriging:
    """`kernel` maps the hyperparameters, each (K, 1, 1), to the covariance of all rows' means.

    The rows of y come first, and `noisy` scales their noise.
    """

    y: np.ndarray
    kernel: object
    new: int
    noisy: object = 1.0
    cdf = Gaussian.cdf

    @property
    def names(self):
        return list(range(self.new))

    def _solve(self, h):
        h, n = {name: values[:, None, None] for name, values in h.items()}, len(self.y)
        K = self.kernel(h)
        return K, K[:, :n, :n] + (h["sigma"] * self.noisy) ** 2 * np.eye(n), n

    def log_likelihood(self, h):
        _, V, _ = self._solve(h)
        return -(np.linalg.slogdet(2 * np.pi * V)[1] + np.linalg.inv(V) @ self.y @ self.y) / 2

    def joint(self, h):
        K, V, n = self._solve(h)
        gain = K[:, n:, :n] @ np.linalg.inv(V)
        return gain @ self.y, K[:, n:, n:] - gain @ K[:, :n, n:]

    def conditionals(self, h):
        mean, covariance = self.joint(h)
        variance = np.einsum("kaa->ka", covariance)
        return np.array([mean, variance, np.nan * mean, np.sqrt(variance)])


def same(labels):
    return np.equal.outer(labels, labels)


def spline_covariance(x, seen, knots):
    """Of a natural cubic spline whose penalty is its integrated squared curvature.

    As docs/curves.md defines it: over the `seen` rows, it has no mean, no trend in the rank of x,
    and a variance of 1.
    """
    at = np.quantile(np.unique(x[:seen]), np.linspace(0, 1, knots))
    spline, edges = (
        CubicSpline(at, np.eye(knots), bc_type="natural"),
        np.linspace(*at[[0, -1]], 20_001),
    )
    curvature, inside = spline((edges[1:] + edges[:-1]) / 2, 2), x.clip(*at[[0, -1]])
    basis = spline(inside) + (x - inside)[:, None] * spline(inside, 1)
    line = np.column_stack([np.ones(len(x)), x])
    ranks = np.array([np.ones(seen), x[:seen].argsort().argsort()])
    basis -= line @ np.linalg.solve(ranks @ line[:seen], ranks @ basis[:seen])
    found = basis @ np.linalg.pinv(curvature.T @ curvature, rtol=1e-10) @ basis.T
    return found / found.diagonal()[:seen].mean()


def prediction_error(fit, rows, truth):
    """The worst, in posterior SDs, and where it is."""
    wide, narrow = (fit.predict(rows, level=level) for level in (0.95, 0.9))
    ends = wide["lower"], narrow["lower"], wide["median"], narrow["upper"], wide["upper"]
    found = np.array([wide["mean"], wide["sd"], *ends, np.nan * wide["sd"]]).T
    true = truth.summaries()
    return worst(dict(enumerate(found)), {row: true[row] for row in truth.model.names})

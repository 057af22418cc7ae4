"""A group's normal likelihood as a function of its own scales, and nodes over those scales.

With the noise variance s and the effects' covariance kappa Sigma, the group's projected
residuals have the covariance s I + kappa R Sigma R'. One rotation makes that diagonal for every
s and kappa.
"""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy.special import gammaln

from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats
from partialpool.numerics.cubics import interpolate
from partialpool.numerics.inner_scales import choose, gamma_reach, gamma_step, student_scales
from partialpool.numerics.special import stirling_remainder

_MOST_NODES = 80
_LEAST_SPREAD = 1e-5


@dataclass(frozen=True)
class InnerNodes:
    """Each broadcasts to (K, L, M)."""

    noise: Floats  # s
    looseness: Floats  # kappa
    log_weights: Floats

    def draw(self, weights: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """s and kappa, (K, M). s is drawn between its nodes, since it is reported."""
        chosen = choose(weights, rng)
        noise, looseness = (
            np.take_along_axis(np.broadcast_to(a, weights.shape), chosen, axis=1)[:, 0]
            for a in (self.noise, self.looseness)
        )
        if self.noise.shape[1] > 1:
            logs = np.log(self.noise)
            noise = np.exp(_between(logs, np.log(weights + 1e-300), rng))
        return noise, looseness


def _between(at: Floats, log_weights: Floats, rng: np.random.Generator) -> Floats:
    """Draws from the density whose log is cubic between equally spaced nodes."""
    split, floored = 8, np.maximum(log_weights, log_weights.max(axis=1, keepdims=True) - 30)
    fine = np.exp(interpolate(floored.swapaxes(1, 2), split).swapaxes(1, 2))
    cell = choose(fine / fine.sum(axis=1, keepdims=True), rng)[:, 0]
    return np.asarray(at[:, 0] + (at[:, 1] - at[:, 0]) * (cell + rng.random(cell.shape)) / split)


def _rotate(rows: Floats, q: int) -> None:
    """Jacobi rotations of `rows` (q, n, K, M), in place, until their first q columns are orthogonal."""
    for _ in range({1: 0, 2: 1, 3: 4}.get(q, 7)):
        for a, b in combinations(range(q), 2):
            first, second = rows[a, :q], rows[b, :q]
            across, gap = (
                2 * lanes.dot(first, second),
                lanes.dot(first, first) - lanes.dot(second, second),
            )
            angle = 0.5 * np.arctan2(across, gap)
            cos, sin = np.cos(angle), np.sin(angle)
            rows[a], rows[b] = cos * rows[a] + sin * rows[b], cos * rows[b] - sin * rows[a]


@dataclass(frozen=True)
class GroupFits:
    r: Floats  # (q, q, 1, M)
    root: Floats  # (q, q, K, 1), of Sigma
    left: Floats  # (q, K, M): the projected residuals
    turned: Floats  # (q, q, K, M): R root, rotated to have orthogonal rows
    turned_left: Floats
    spreads: Floats  # (q, K, M): those rows' squared lengths
    squares: Floats  # (K, M): the residual sum of squares within the group
    rows: Floats  # (M,)

    @classmethod
    def of(
        cls, r: Floats, c: Floats, within: Floats, rows: Floats, weights: Floats, root: Floats
    ) -> "GroupFits":
        """`weights` (p + 1, K) is [gamma, -1]."""
        q, r = len(r), r[:, :, None]
        left = -weights.T @ c
        squares = np.maximum(np.einsum("akm,ak->km", weights.T @ within, weights), 0)
        both = np.concatenate([lanes.product(r, root), left[:, None]], axis=1)
        _rotate(both, q)
        spreads = np.einsum("abkm,abkm->akm", both[:, :q], both[:, :q])
        return cls(r, root, left, both[:, :q], both[:, q], spreads, squares, rows)

    def in_one_row(self) -> "GroupFits":
        """With K = 1, for `log_terms` alone: NumPy is slow where the last axis is short."""
        rows, q = np.broadcast_to(self.rows, self.squares.shape).ravel(), len(self.r)
        left, spreads = self.turned_left.reshape(q, 1, -1), self.spreads.reshape(q, 1, -1)
        return replace(
            self, turned_left=left, spreads=spreads, squares=self.squares.reshape(1, -1), rows=rows
        )

    def log_terms(self, nodes: InnerNodes) -> Floats:
        """(K, L, M): the log likelihood, without its constant, plus the nodes' log weights."""
        noise = nodes.noise
        total = (self.rows - len(self.r)) * np.log(noise) + self.squares[:, None] / noise
        for left, spread in zip(self.turned_left, self.spreads, strict=True):
            variance = noise + nodes.looseness * spread[:, None]
            total = total + np.log(variance) + left[:, None] ** 2 / variance
        return nodes.log_weights - total / 2

    def effect(self, nodes: InnerNodes, z: Floats) -> tuple[Floats, Floats, Floats]:
        """The mean, variance and shrinkage of z.b, (K, L, M)."""
        loading = lanes.transposed_times(self.root, z[:, None])
        along = lanes.times(self.turned, loading)
        informed = along**2 / np.maximum(self.spreads, 1e-300)
        prior = lanes.dot(loading, loading)
        rest = prior - informed.sum(axis=0)
        mean, kept = np.zeros(1), np.where(rest > 1e-13 * prior, rest, 0)[:, None]
        for a in range(len(along)):
            inverse = 1 / (nodes.noise + nodes.looseness * self.spreads[a][:, None])
            mean = mean + (along[a] * self.turned_left[a])[:, None] * inverse
            kept = kept + informed[a][:, None] * nodes.noise * inverse
        return (
            nodes.looseness * mean,
            nodes.looseness * kept,
            kept / np.maximum(prior, 1e-300)[:, None],
        )


def student_nodes(fits: GroupFits, variance: Floats, df: float, fineness: float) -> InnerNodes:
    """The nodes reach the widest outlier, so both of a group's modes are among them."""
    excess = np.maximum(fits.turned_left**2 - variance, 0) * (fits.spreads > 0)
    outlier = (excess / np.maximum(fits.spreads, 1e-300)).sum(axis=0).max()
    scales, log_weights = student_scales(
        df, outlier, fineness * np.sqrt(1 + (len(fits.r) - 1) / df)
    )
    return InnerNodes(variance[:, None], 1 / scales[None, :, None], log_weights[None, :, None])


def noise_nodes(fits: GroupFits, variance: Floats, spread: Floats, fineness: float) -> InnerNodes:
    """Each group's nodes in t = log(s / sigma^2) span the two inverse gammas that bound its posterior."""
    k = np.maximum(spread, _LEAST_SPREAD) ** -2
    shape, rate = k + fits.rows / 2, k + fits.squares / (2 * variance)
    rank = (fits.spreads > 0).sum(axis=0)
    excess = np.maximum(fits.turned_left**2 - fits.spreads, 0)
    low = np.log(rate / shape) - gamma_reach(shape, fineness)[1]
    # Far above the effects' variance every row counts; below it, each effect uses one up.
    farthest = np.log((rate + (excess + fits.spreads).sum(axis=0) / (2 * variance)) / shape)
    high = farthest + gamma_reach(np.maximum(shape - 1, shape / 2), fineness)[0]
    weakest = shape - rank / 2 - (excess / (8 * np.maximum(fits.spreads, 1e-300))).sum(axis=0) - 1
    weakest = np.maximum(weakest, 1e-6)
    high = np.minimum(high, np.log(rate / weakest) + gamma_reach(weakest, fineness)[0])
    high = np.minimum(high, low + 150)
    # A few wild cases must not set the count for all; a step twice too long still errs by under 1%.
    needed = np.nan_to_num((high - low) / gamma_step(shape, fineness))
    count = int(
        np.clip(max(np.quantile(needed, 0.9), needed.max() / 2) + 2, 9, _MOST_NODES * fineness)
    )
    step = (high - low) / (count - 1)
    t = low[:, None] + np.arange(count)[:, None] * step[:, None]
    safe = np.minimum(k, 30)
    constant = np.where(
        k > 30,
        0.5 * np.log(k / (2 * np.pi)) - stirling_remainder(k),
        safe * np.log(safe) - safe - gammaln(safe),
    )
    log_weights = (constant + np.log(step))[:, None] - k[:, None] * (t + np.expm1(-t))
    return InnerNodes(variance[:, None] * np.exp(t), np.ones((1, 1, 1)), log_weights)

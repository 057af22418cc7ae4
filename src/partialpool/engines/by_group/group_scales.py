"""A group's normal likelihood as a function of its own scales, and nodes over those scales.

With the noise variance s and the effects' covariance kappa Sigma, the group's projected
residuals have the covariance s I + kappa R Sigma R'. One rotation makes that diagonal for every
s and kappa.

Arrays have K nodes, L inner nodes and M groups. R is the triangle of a group's varying columns.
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

_FEWEST_NODES = 9
_MOST_NODES = 80  # at a fineness of one
# A few wild groups must not set the count of nodes for all, so it suffices for this share of them.
# The others' steps are at most twice too long, which still errs by under 1%.
_WELL_SERVED = 0.9
_WIDEST_RANGE = 150  # The nodes span no more than this in log variance, however heavy its tail.
_LEAST_SPREAD = 1e-5  # This stands for a sigma_spread of zero, whose shape would be infinite.
_STIRLING_FROM = 30  # Beyond this shape, k log k and log Gamma(k) would cancel.
# To draw a noise, the log density is interpolated to this many cells between two inner nodes. It
# has a floor this far below its peak, because a cubic overshoots beside a steep fall.
_CELLS = 8
_FLOOR = 30
_JACOBI_SWEEPS = {1: 0, 2: 1, 3: 4}  # These are by q. One rotation is exact for two rows.
_MOST_JACOBI_SWEEPS = 7


@dataclass(frozen=True)
class InnerNodes:
    """Each broadcasts to (K, L, M)."""

    noise: Floats  # s
    kappa: Floats  # the factor on the effects' covariance
    log_weights: Floats

    def draw(self, weights: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """s and kappa, (K, M). s is drawn between its nodes, since it is reported."""
        chosen = choose(weights, rng)
        noise, kappa = (
            np.take_along_axis(np.broadcast_to(a, weights.shape), chosen, axis=1)[:, 0]
            for a in (self.noise, self.kappa)
        )
        if self.noise.shape[1] > 1:
            logs = np.log(self.noise)
            noise = np.exp(_between(logs, np.log(weights + 1e-300), rng))
        return noise, kappa


def _between(nodes: Floats, log_weights: Floats, rng: np.random.Generator) -> Floats:
    """Draws (K, M) from the density whose log is cubic between equally spaced `nodes` (K, L, M)."""
    floored_logs = np.maximum(log_weights, log_weights.max(axis=1, keepdims=True) - _FLOOR)
    fine = np.exp(interpolate(floored_logs.swapaxes(1, 2), _CELLS).swapaxes(1, 2))
    cell = choose(fine / fine.sum(axis=1, keepdims=True), rng)[:, 0]
    step = nodes[:, 1] - nodes[:, 0]
    return np.asarray(nodes[:, 0] + step * (cell + rng.random(cell.shape)) / _CELLS)


def _rotate(rows: Floats, q: int) -> None:
    """Jacobi rotations of `rows` (q, n, K, M), in place, until their first q columns are orthogonal."""
    for _ in range(_JACOBI_SWEEPS.get(q, _MOST_JACOBI_SWEEPS)):
        for a, b in combinations(range(q), 2):
            first = rows[a, :q]
            second = rows[b, :q]
            across = 2 * lanes.dot(first, second)
            gap = lanes.dot(first, first) - lanes.dot(second, second)
            angle = 0.5 * np.arctan2(across, gap)
            cos = np.cos(angle)
            sin = np.sin(angle)
            rotated_a = cos * rows[a] + sin * rows[b]
            rows[b] = cos * rows[b] - sin * rows[a]
            rows[a] = rotated_a


@dataclass(frozen=True)
class GroupFits:
    """All that M groups' likelihoods need, at K values of the coefficients and of Sigma."""

    r: Floats  # (q, q, 1, M)
    root: Floats  # (q, q, K, 1), of Sigma
    residuals: Floats  # (q, K, M): the projected residuals
    rotated: Floats  # (q, q, K, M): R root, rotated to have orthogonal rows
    rotated_residuals: Floats  # (q, K, M): `residuals`, under the same rotation
    eigenvalues: Floats  # (q, K, M), of R Sigma R': the squared lengths of the rotated rows
    squares: Floats  # (K, M): the residual sum of squares within the group
    rows: Floats  # (M,): how many each group has

    @classmethod
    def of(
        cls, r: Floats, c: Floats, within: Floats, rows: Floats, weights: Floats, root: Floats
    ) -> "GroupFits":
        """`r`, `c` and `within` are as in a `Projection`. `weights` (p + 1, K) is [gamma, -1]."""
        q = len(r)
        r = r[:, :, None]
        residuals = -weights.T @ c
        squares = np.maximum(np.einsum("akm,ak->km", weights.T @ within, weights), 0)
        both = np.concatenate([lanes.product(r, root), residuals[:, None]], axis=1)
        _rotate(both, q)
        rotated = both[:, :q]
        rotated_residuals = both[:, q]
        eigenvalues = np.einsum("abkm,abkm->akm", rotated, rotated)
        return cls(r, root, residuals, rotated, rotated_residuals, eigenvalues, squares, rows)

    def in_one_row(self) -> "GroupFits":
        """As K M groups at one node, for `log_terms` alone: NumPy is slow where the last axis is short."""
        q = len(self.r)
        return replace(
            self,
            rotated_residuals=self.rotated_residuals.reshape(q, 1, -1),
            eigenvalues=self.eigenvalues.reshape(q, 1, -1),
            squares=self.squares.reshape(1, -1),
            rows=np.broadcast_to(self.rows, self.squares.shape).ravel(),
        )

    def log_terms(self, nodes: InnerNodes) -> Floats:
        """(K, L, M): the log likelihood, without its constant, plus the nodes' log weights."""
        noise = nodes.noise
        total = (self.rows - len(self.r)) * np.log(noise) + self.squares[:, None] / noise
        for residual, eigenvalue in zip(self.rotated_residuals, self.eigenvalues, strict=True):
            variance = noise + nodes.kappa * eigenvalue[:, None]
            total = total + np.log(variance) + residual[:, None] ** 2 / variance
        return nodes.log_weights - total / 2

    def effect(self, nodes: InnerNodes, z: Floats) -> tuple[Floats, Floats, Floats]:
        """The mean, variance and shrinkage of z.b, (K, L, M).

        Its prior variance splits into a part along each rotated row, which that row's residual
        shrinks, and a rest that no row informs. Variances are over kappa until the end.
        """
        loading = lanes.transposed_times(self.root, z[:, None])
        along = lanes.times(self.rotated, loading)
        informed = along**2 / np.maximum(self.eigenvalues, 1e-300)
        prior = lanes.dot(loading, loading)
        uninformed = prior - informed.sum(axis=0)
        mean = np.zeros(1)
        variance = np.where(uninformed > 1e-13 * prior, uninformed, 0)[:, None]
        for a in range(len(along)):
            inverse = 1 / (nodes.noise + nodes.kappa * self.eigenvalues[a][:, None])
            mean = mean + (along[a] * self.rotated_residuals[a])[:, None] * inverse
            variance = variance + informed[a][:, None] * nodes.noise * inverse
        shrinkage = variance / np.maximum(prior, 1e-300)[:, None]
        return nodes.kappa * mean, nodes.kappa * variance, shrinkage


def student_nodes(fits: GroupFits, variance: Floats, df: float, fineness: float) -> InnerNodes:
    """The nodes reach the widest outlier, so both of a group's modes are among them."""
    excess = np.maximum(fits.rotated_residuals**2 - variance, 0) * (fits.eigenvalues > 0)
    outlier = (excess / np.maximum(fits.eigenvalues, 1e-300)).sum(axis=0).max()
    scales, log_weights = student_scales(
        df, outlier, fineness * np.sqrt(1 + (len(fits.r) - 1) / df)
    )
    return InnerNodes(variance[:, None], 1 / scales[None, :, None], log_weights[None, :, None])


def _noise_range(
    fits: GroupFits, variance: Floats, shape: Floats, rate: Floats, fineness: float
) -> tuple[Floats, Floats]:
    """The lowest and highest t (K, M), from the two inverse gammas that bound a group's posterior."""
    eigenvalues = fits.eigenvalues
    rank = (eigenvalues > 0).sum(axis=0)
    excess = np.maximum(fits.rotated_residuals**2 - eigenvalues, 0)
    low = np.log(rate / shape) - gamma_reach(shape, fineness)[1]
    # Far above the effects' variance every row counts; below it, each effect uses one up.
    farthest = np.log((rate + (excess + eigenvalues).sum(axis=0) / (2 * variance)) / shape)
    high = farthest + gamma_reach(np.maximum(shape - 1, shape / 2), fineness)[0]
    least_shape = (
        shape - rank / 2 - (excess / (8 * np.maximum(eigenvalues, 1e-300))).sum(axis=0) - 1
    )
    least_shape = np.maximum(least_shape, 1e-6)
    high = np.minimum(high, np.log(rate / least_shape) + gamma_reach(least_shape, fineness)[0])
    return low, np.minimum(high, low + _WIDEST_RANGE)


def _log_prior_peak(k: Floats) -> Floats:
    """log(k^k e^-k / Gamma(k)): the log density of t at zero, where exp(-t) ~ Gamma(k, k)."""
    small = np.minimum(k, _STIRLING_FROM)
    directly = small * np.log(small) - small - gammaln(small)
    by_stirling = 0.5 * np.log(k / (2 * np.pi)) - stirling_remainder(k)
    return np.asarray(np.where(k > _STIRLING_FROM, by_stirling, directly))


def noise_nodes(fits: GroupFits, variance: Floats, spread: Floats, fineness: float) -> InnerNodes:
    """Each group's own nodes, equally spaced in t = log(s / sigma^2). `variance` is sigma^2."""
    k = np.maximum(spread, _LEAST_SPREAD) ** -2
    # The count of rows and the squares within the group update the prior exp(-t) ~ Gamma(k, k).
    shape = k + fits.rows / 2
    rate = k + fits.squares / (2 * variance)
    low, high = _noise_range(fits, variance, shape, rate, fineness)
    needed = np.nan_to_num((high - low) / gamma_step(shape, fineness))
    enough = max(np.quantile(needed, _WELL_SERVED), needed.max() / 2) + 2
    count = int(np.clip(enough, _FEWEST_NODES, _MOST_NODES * fineness))
    step = (high - low) / (count - 1)
    t = low[:, None] + np.arange(count)[:, None] * step[:, None]
    log_weights = (_log_prior_peak(k) + np.log(step))[:, None] - k[:, None] * (t + np.expm1(-t))
    return InnerNodes(variance[:, None] * np.exp(t), np.ones((1, 1, 1)), log_weights)

"""A proposal for importance sampling: a map from normal points, fitted to weighted ones.

    base point -> _Skew -> _Chain -> _Skew -> v -> Probit -> u

The three steps in the middle are a `Flow`, as in a normalising flow. The last `_Skew` gives each
axis its margin, the `_Chain` makes the axes depend on each other, and the first `_Skew` shapes what
the chain leaves unexplained. A step's `forward` and `inverse` both also give the log Jacobian of
`forward`.

Arrays here are (d, K), so that each axis is contiguous.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, ndtr, ndtri

from partialpool.integrate.importance.base_points import Base, log_base, log_normal
from partialpool.integrate.modes import Mode
from partialpool.integrate.target import Target, weighted_quantiles
from partialpool.numerics.arrays import Bools, Floats, Ints
from partialpool.numerics.special import LOG_ROOT_TWO_PI

_MATCHED = np.array([-2.0, -0.8, 0.0, 0.8, 2.0])  # normal scores of the quantiles that are matched
_POWERS = np.linspace(0.85, 2.5, 34)  # how much heavier than normal a tail may be
_INNER, _OUTER = np.arcsinh(_MATCHED[3:])
_LEAN = 0.15  # by which a scale's upper tail is lengthened beyond its fit
_SCALE_STEPS = 2  # of the search for the log scales
_BOUND = 3  # on an axis's value, where it sets the log scales of the later ones


@dataclass(frozen=True)
class Probit:
    """u = origin + logit(Phi(v)) on the `bent` axes, which makes exponential tails normal."""

    bent: Bools
    origin: Floats

    @classmethod
    def around(cls, target: Target, mode: Mode) -> "Probit":
        origin = np.where(target.logarithmic, mode.point + math.log(2), 0)
        origin = np.where(target.logistic, mode.point - np.clip(mode.point, -3, 3), origin)
        return cls(target.bent, origin)

    def points(self, v: Floats) -> tuple[Floats, Floats]:
        """Points (K, d), and the log Jacobian."""
        u = v.copy()
        scores = v[self.bent]
        # The logit is taken from the nearer tail, whose probability keeps its digits.
        tail = np.maximum(ndtr(-np.abs(scores)), 1e-100)
        log_tail = np.log(tail)
        log_rest = np.log1p(-tail)
        u[self.bent] = np.copysign(log_rest - log_tail, scores) + self.origin[self.bent, None]
        return u.T, log_normal(scores) - (log_tail + log_rest).sum(axis=0)

    def approximate(self, mode: Mode) -> tuple[Floats, Floats]:
        """The centre and lower triangular root of a mode's normal, on the probit scale."""
        shifted = np.clip(mode.point - self.origin, -200, 200)
        tail = expit(-np.abs(shifted))
        v = np.copysign(ndtri(tail), shifted)
        derivative = tail * (1 - tail) * np.exp(0.5 * v * v + LOG_ROOT_TWO_PI)
        root = np.where(self.bent, derivative, 1)[:, None] * mode.root
        return np.where(self.bent, v, mode.point), np.linalg.qr(root.T).R.T


@dataclass(frozen=True)
class _Skew:
    """The sinh-arcsinh map, x = shift + scale sinh(power asinh(z) + lean), on each axis.

    The parameters are (d, 1). `power` sets the weight of the tails, and `lean` the skew.
    """

    shift: Floats
    scale: Floats
    power: Floats
    lean: Floats

    @classmethod
    def fit(cls, x: Floats, weights: Floats) -> "_Skew":
        """To each axis's quantiles at the `_MATCHED` scores."""
        quantiles = np.array([weighted_quantiles(row, weights, ndtr(_MATCHED)) for row in x])
        lowest, low, median, high, highest = quantiles.T[:, :, None]
        inner_span = high - low + 1e-300
        outer_span = highest - lowest + 1e-300
        # The ratio of the two spans depends on the power alone.
        ratios = np.sinh(_POWERS * _OUTER) / np.sinh(_POWERS * _INNER)
        power = np.interp(outer_span / inner_span, ratios, _POWERS)
        asymmetry = (highest + lowest - 2 * median) / outer_span / np.tanh(power * _OUTER / 2)
        lean = np.arctanh(np.clip(asymmetry, -0.8, 0.8))
        scale = outer_span / (2 * np.sinh(power * _OUTER) * np.cosh(lean))
        return cls(median - scale * np.sinh(lean), scale, power, lean)

    def leaning(self, extra: Floats) -> "_Skew":
        """With a longer upper tail, and the same median and lower tail."""
        scale = self.scale * np.exp(extra)
        lean = self.lean + extra
        shift = self.shift + self.scale * np.sinh(self.lean) - scale * np.sinh(lean)
        return _Skew(shift, scale, self.power, lean)

    def _log_jacobian(self, z: Floats, shaped: Floats) -> Floats:
        stretch = np.log((1 + shaped * shaped) / (1 + z * z)).sum(axis=0)
        return np.asarray(0.5 * stretch + np.log(self.scale * self.power).sum())

    def forward(self, z: Floats) -> tuple[Floats, Floats]:
        shaped = np.sinh(self.power * np.arcsinh(z) + self.lean)
        return self.shift + self.scale * shaped, self._log_jacobian(z, shaped)

    def inverse(self, x: Floats) -> tuple[Floats, Floats]:
        shaped = (x - self.shift) / self.scale
        z = np.sinh((np.arcsinh(shaped) - self.lean) / self.power)
        return z, self._log_jacobian(z, shaped)


def _regressors(x: Floats, i: int, paired: bool) -> Floats:
    """Those that axis i adds: itself, its square, and if `paired` its products with earlier axes.

    The squares and products are of bounded values, so that far points stay sane.
    """
    factors = x[: i + 1] if paired else x[i : i + 1]
    factors = factors / np.sqrt(1 + factors * factors / 16)
    return np.vstack([x[i], factors[::-1] * factors[-1]])


def _all_regressors(x: Floats, paired: bool) -> tuple[Floats, list[int]]:
    """A constant and then every axis's regressors; and the row at which each axis's begin."""
    blocks = [np.ones((1, x.shape[1])), *(_regressors(x, i, paired) for i in range(len(x)))]
    return np.vstack(blocks), np.cumsum(list(map(len, blocks))).tolist()


def _nested_regressions(gram: Floats, products: Floats, counts: Sequence[int]) -> Floats:
    """(d, T): each response's coefficients on its first few regressors, from their `products` (T, d)."""
    root = np.linalg.cholesky(gram + 1e-12 * np.diag(gram.diagonal()))
    is_used = np.arange(len(gram))[:, None] < counts
    return np.asarray(np.linalg.solve(root.T, np.linalg.solve(root, products) * is_used).T)


@dataclass(frozen=True)
class _Chain:
    """x_i = mean_i + exp(log_scale_i) e_i, where both are regressions on the axes before i."""

    means: Floats  # (d, regressors): coefficients on `_all_regressors`
    log_scales: Floats  # (d, 1 + d): coefficients on a constant and the bounded axes
    paired: bool = False

    @classmethod
    def linear(cls, centre: Floats, root: Floats) -> "_Chain":
        """For the normal with this centre and lower triangular root."""
        d = len(centre)
        slopes = np.eye(d) - np.diag(root)[:, None] * np.linalg.inv(root)
        means = np.zeros((d, 1 + 2 * d))
        means[:, 0] = centre - slopes @ centre
        means[:, 1::2] = slopes  # the columns between these are for the squares
        log_scales = np.zeros((d, 1 + d))
        log_scales[:, 0] = np.log(np.abs(np.diag(root)))
        return cls(means, log_scales)

    @classmethod
    def fit(cls, x: Floats, weights: Floats, paired: bool) -> "_Chain":
        """Each mean by weighted least squares, and its log scale from the absolute residuals.

        An axis's regressors begin with those of the earlier axes, so one Cholesky root serves all.
        """
        d = len(x)
        for_means, starts = _all_regressors(x, paired)
        for_scales = np.vstack([for_means[0], np.clip(x, -_BOUND, _BOUND)])
        # The ridges grow as one over the effective size. They spare the constants, and all but
        # spare the means' linear terms.
        noise = float(weights @ weights)
        mean_ridge = np.full(len(for_means), 20 * noise)
        mean_ridge[0] = 0
        mean_ridge[starts[:-1]] = 0.01 * noise
        scale_ridge = 30 * noise * np.diag(np.arange(d + 1) > 0)
        gram = (for_means * weights) @ for_means.T + np.diag(mean_ridge)
        means = _nested_regressions(gram, for_means @ (weights * x).T, starts[:-1])
        deviations = np.abs(x - means @ for_means)

        scale_gram = (for_scales * weights) @ for_scales.T + scale_ridge
        log_scales = np.zeros((d, 1 + d))
        for _ in range(_SCALE_STEPS):
            standard = deviations * np.exp(-log_scales @ for_scales)
            typical = standard @ weights + 1e-12
            excess = for_scales @ (weights * (standard / typical[:, None] - 1)).T
            log_scales += _nested_regressions(scale_gram, excess, range(1, d + 1)).clip(-0.5, 0.5)
            log_scales[:, 0] += np.log(typical)
        return cls(means, log_scales, paired)

    def forward(self, e: Floats) -> tuple[Floats, Floats]:
        x = np.empty_like(e)
        means = np.repeat(self.means[:, :1], e.shape[1], axis=1)
        log_scales = np.repeat(self.log_scales[:, :1], e.shape[1], axis=1)
        start = 1  # of this axis's regressors
        for i in range(len(e)):
            x[i] = means[i] + np.exp(log_scales[i]) * e[i]
            regressors = _regressors(x, i, self.paired)
            stop = start + len(regressors)
            means[i + 1 :] += self.means[i + 1 :, start:stop] @ regressors
            bounded = np.clip(x[i], -_BOUND, _BOUND)
            log_scales[i + 1 :] += self.log_scales[i + 1 :, 1 + i, None] * bounded
            start = stop
        return x, log_scales.sum(axis=0)

    def inverse(self, x: Floats) -> tuple[Floats, Floats]:
        means = self.means @ _all_regressors(x, self.paired)[0]
        log_scales = self.log_scales[:, :1] + self.log_scales[:, 1:] @ np.clip(x, -_BOUND, _BOUND)
        return (x - means) * np.exp(-log_scales), log_scales.sum(axis=0)


@dataclass(frozen=True)
class Flow:
    steps: tuple[_Skew | _Chain, ...]
    order: Ints  # in which the steps take the axes

    @classmethod
    def linear(cls, centre: Floats, root: Floats) -> "Flow":
        return cls((_Chain.linear(centre, root),), np.arange(len(centre)))

    @classmethod
    def fit(cls, x: Floats, weights: Floats, target: Target, paired: bool = False) -> "Flow":
        """The upper tails of scales get more than their share, for most of the error is there.

        A `paired` one follows ridges that bend with two axes, and needs more points.
        """
        x = x[target.order]
        scales = target.logarithmic[target.order]
        margins = _Skew.fit(x, weights)
        scores = margins.inverse(x)[0]
        chain = _Chain.fit(scores, weights, paired)
        residuals = chain.inverse(scores)[0]
        residual_shape = _Skew.fit(residuals, weights).leaning(_LEAN * scales[:, None])
        return cls((residual_shape, chain, margins), target.order)

    def forward(self, base: Base) -> tuple[Floats, Floats]:
        """Points, and the log density of the proposal there."""
        z, log_density = base
        for step in self.steps:
            z, log_jacobian = step.forward(z)
            log_density = log_density - log_jacobian
        return z[np.argsort(self.order)], log_density

    def log_density(self, x: Floats) -> Floats:
        total = np.zeros(x.shape[1])
        x = x[self.order]
        for step in reversed(self.steps):
            x, log_jacobian = step.inverse(x)
            total -= log_jacobian
        return np.nan_to_num(total + log_base(x), nan=-np.inf)

"""A proposal for importance sampling: a map from normal points, fitted to weighted ones.

Arrays here are (d, K), so that each axis is contiguous.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, ndtr, ndtri

from partialpool.integrate.importance.base_points import Base, log_base, log_normal
from partialpool.integrate.modes import Mode
from partialpool.integrate.target import Target, weighted_quantiles
from partialpool.numerics.arrays import Bools, Floats
from partialpool.numerics.special import LOG_ROOT_TWO_PI

_MATCHED = np.array([-2.0, -0.8, 0.0, 0.8, 2.0])  # normal scores of the quantiles that are matched
_POWERS = np.linspace(0.85, 2.5, 34)  # how much heavier than normal a tail may be
_LEAN = 0.1
_INNER, _OUTER = np.arcsinh(_MATCHED[3:])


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
        bent = v[self.bent]
        tail = np.maximum(ndtr(-np.abs(bent)), 1e-100)
        log_small, log_large = np.log(tail), np.log1p(-tail)
        u[self.bent] = np.copysign(log_large - log_small, bent) + self.origin[self.bent, None]
        return u.T, log_normal(bent) - (log_small + log_large).sum(axis=0)

    def approximate(self, mode: Mode) -> tuple[Floats, Floats]:
        """The centre and root of a mode, on the probit scale."""
        shifted = np.clip(mode.point - self.origin, -200, 200)
        tail = expit(-np.abs(shifted))
        v = np.copysign(ndtri(tail), shifted)
        derivative = tail * (1 - tail) * np.exp(0.5 * v * v + LOG_ROOT_TWO_PI)
        root = np.where(self.bent, derivative, 1)[:, None] * mode.root
        return np.where(self.bent, v, mode.point), np.linalg.qr(root.T).R.T


@dataclass(frozen=True)
class _Skew:
    """x = shift + scale sinh(power asinh(z) + lean) on each axis; parameters are (d, 1)."""

    shift: Floats
    scale: Floats
    power: Floats
    lean: Floats

    @classmethod
    def fit(cls, x: Floats, weights: Floats) -> "_Skew":
        q = np.array([weighted_quantiles(row, weights, ndtr(_MATCHED)) for row in x]).T[:, :, None]
        inner, outer = q[3] - q[1] + 1e-300, q[4] - q[0] + 1e-300
        power = np.interp(
            outer / inner, np.sinh(_POWERS * _OUTER) / np.sinh(_POWERS * _INNER), _POWERS
        )
        asymmetry = (q[4] + q[0] - 2 * q[2]) / outer / np.tanh(power * _OUTER / 2)
        lean = np.arctanh(np.clip(asymmetry, -0.8, 0.8))
        scale = outer / (2 * np.sinh(power * _OUTER) * np.cosh(lean))
        return cls(q[2] - scale * np.sinh(lean), scale, power, lean)

    def leaning(self, extra: Floats) -> "_Skew":
        """With a longer upper tail, and the same median and lower tail."""
        scale, lean = self.scale * np.exp(extra), self.lean + extra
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
    """Those that axis i adds: itself, its square, and if `paired` its products with the earlier
    axes. They are bounded, so that far points stay sane."""
    tame = x[i * (not paired) : i + 1]
    tame = tame / np.sqrt(1 + tame * tame / 16)
    return np.vstack([x[i], tame[::-1] * tame[-1]])


def _all_regressors(x: Floats, paired: bool) -> tuple[Floats, list[int]]:
    """After a constant; and where each axis's begin."""
    parts = [np.ones((1, x.shape[1])), *(_regressors(x, i, paired) for i in range(len(x)))]
    return np.vstack(parts), np.cumsum(list(map(len, parts))).tolist()


@dataclass(frozen=True)
class _Chain:
    """Each axis has a mean and a log scale that depend on the axes before it."""

    means: Floats  # (d, regressors)
    log_scales: Floats  # (d, 1 + d)
    paired: bool = False

    @classmethod
    def linear(cls, centre: Floats, root: Floats) -> "_Chain":
        d = len(centre)
        slopes = np.eye(d) - np.diag(root)[:, None] * np.linalg.inv(root)
        means, log_scales = np.zeros((d, 1 + 2 * d)), np.zeros((d, 1 + d))
        means[:, 0], means[:, 1::2] = centre - slopes @ centre, slopes
        log_scales[:, 0] = np.log(np.abs(np.diag(root)))
        return cls(means, log_scales)

    @classmethod
    def fit(cls, x: Floats, weights: Floats, paired: bool) -> "_Chain":
        d, (full, firsts) = len(x), _all_regressors(x, paired)
        bounded = np.vstack([full[0], np.clip(x, -3, 3)])
        noise = float(weights @ weights)  # one over the effective size: shrinks noisy fits
        ridge = np.full(len(full), 20 * noise)
        ridge[0], ridge[firsts[:-1]] = 0, 0.01 * noise
        gram = (bounded * weights) @ bounded.T + 30 * noise * np.diag(np.arange(d + 1) > 0)
        means, log_scales = np.zeros((d, len(full))), np.zeros((d, 1 + d))
        for i in range(d):
            a, b = full[: firsts[i]], bounded[: 1 + i]
            precision = np.ones(len(weights))
            for _ in range(2 if i else 1):
                weighted = a * (weights * precision / (weights @ precision))
                beta = np.linalg.solve(weighted @ a.T + np.diag(ridge[: len(a)]), weighted @ x[i])
                size = np.abs(x[i] - beta @ a) * np.sqrt(precision)
                typical = weights @ size + 1e-12
                step = np.linalg.solve(gram[: i + 1, : i + 1], b @ (weights * (size / typical - 1)))
                log_scales[i, : i + 1] += np.clip(step, -0.5, 0.5)
                log_scales[i, 0] += np.log(typical)
                precision = np.exp(-2 * log_scales[i, : i + 1] @ b)
            means[i, : len(a)] = beta
        return cls(means, log_scales, paired)

    def forward(self, e: Floats) -> tuple[Floats, Floats]:
        x, first = np.empty_like(e), 1
        means = np.repeat(self.means[:, :1], e.shape[1], axis=1)
        log_scales = np.repeat(self.log_scales[:, :1], e.shape[1], axis=1)
        for i in range(len(e)):
            x[i] = means[i] + np.exp(log_scales[i]) * e[i]
            added = _regressors(x, i, self.paired)
            means[i + 1 :] += self.means[i + 1 :, first : (first := first + len(added))] @ added
            log_scales[i + 1 :] += self.log_scales[i + 1 :, 1 + i, None] * np.clip(x[i], -3, 3)
        return x, log_scales.sum(axis=0)

    def inverse(self, x: Floats) -> tuple[Floats, Floats]:
        means = self.means @ _all_regressors(x, self.paired)[0]
        log_scales = self.log_scales[:, :1] + self.log_scales[:, 1:] @ np.clip(x, -3, 3)
        return (x - means) * np.exp(-log_scales), log_scales.sum(axis=0)


@dataclass(frozen=True)
class Flow:
    steps: tuple[_Skew | _Chain, ...]

    @classmethod
    def linear(cls, centre: Floats, root: Floats) -> "Flow":
        return cls((_Chain.linear(centre, root),))

    @classmethod
    def fit(cls, x: Floats, weights: Floats, scales: Bools, paired: bool = False) -> "Flow":
        """The upper tails of `scales` get more than their share, for most of the error is there.

        A `paired` one follows ridges that bend with two axes, and needs more points.
        """
        margins = _Skew.fit(x, weights)
        scores = margins.inverse(x)[0]
        chain = _Chain.fit(scores, weights, paired)
        rest = _Skew.fit(chain.inverse(scores)[0], weights).leaning(_LEAN * scales[:, None])
        return cls((rest, chain, margins))

    def forward(self, base: Base) -> tuple[Floats, Floats]:
        """Points, and the log density of the proposal there."""
        z, log_density = base
        for step in self.steps:
            z, log_jacobian = step.forward(z)
            log_density = log_density - log_jacobian
        return z, log_density

    def log_density(self, x: Floats) -> Floats:
        total = np.zeros(x.shape[1])
        for step in reversed(self.steps):
            x, log_jacobian = step.inverse(x)
            total -= log_jacobian
        return np.nan_to_num(total + log_base(x), nan=-np.inf)

"""The normal posterior of the effects and the coefficients gamma, where each row has a normal site.

A solver gives the effects given gamma. What it leaves of the columns x then gives gamma's own posterior.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from partialpool.numerics import lapack
from partialpool.numerics.arrays import Floats
from partialpool.numerics.by_node import ByNode
from partialpool.solvers.base import EffectPriors
from partialpool.solvers.weighted import Slots, WeightedSolution, WeightedSolver, net_of


class CoefficientPrior(NamedTuple):
    """Its log density is constant + shift' gamma - gamma' precision gamma / 2."""

    precision: Floats
    shift: Floats
    constant: float
    plugged: bool  # whether the coefficients are maximised over, and not integrated out


@dataclass(frozen=True)
class Means(ByNode):
    effects: Floats  # (K, E), of the standard ones
    gamma: Floats  # (K, p)
    etas: Floats  # (K, R)

    def toward(self, other: "Means", step: float) -> "Means":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Means(*(here + step * (there - here) for here, there in pairs))

    def of(self, sums: Slots) -> Floats:
        """(K, M)"""
        no_columns = sums._replace(x=np.zeros((len(sums.x), 1)))
        effects = -net_of(no_columns, np.ascontiguousarray(self.effects)[..., None])[..., 0]
        return np.asarray(effects + self.gamma @ sums.x.T)


class Spread(NamedTuple):
    """Of M sums."""

    variances: Floats  # (K, M)
    loadings: Floats  # (K, M, p): on independent standard axes of the coefficients


@dataclass(frozen=True)
class NormalPosterior(ByNode):
    solution: WeightedSolution
    prior: CoefficientPrior
    axes: Floats  # (K, p, p): gamma is its mean plus these times independent standard normals
    row_loadings: Floats  # (K, R, p), on those
    log_volume: Floats  # (K,): the log of the posterior's integral over its height

    @classmethod
    def of(
        cls, solver: WeightedSolver, priors: EffectPriors, weights: Floats, prior: CoefficientPrior
    ) -> "NormalPosterior":
        solution, p = solver.solve(priors, weights), len(prior.shift)
        root = solution.gram + prior.precision
        failed = ~lapack.cholesky(root, p) | ~np.isfinite(root).all(axis=(1, 2))
        root[failed] = np.eye(p)
        axes = np.linalg.inv(np.tril(root)).swapaxes(1, 2)
        log_volume = -solution.log_determinant / 2
        if not prior.plugged:
            log_volume += np.log(math.sqrt(2 * math.pi) / np.einsum("kaa->ka", root)).sum(axis=1)
        log_volume[failed] = np.nan  # a node so far out that it counts as impossible
        return cls(solution, prior, axes, net_of(solution.rows, solution.shifts) @ axes, log_volume)

    def uncertain(self, loadings: Floats) -> Floats:
        """None of them, where the coefficients are plugged in."""
        return np.zeros((*loadings.shape[:2], 0)) if self.prior.plugged else loadings

    def row_variances(self) -> Floats:
        loadings = self.uncertain(self.row_loadings)
        variances = np.einsum("kqr,kqr->kr", self.solution.z, self.solution.own_covariances)
        variances += np.einsum("krp,krp->kr", loadings, loadings)
        return np.asarray(np.maximum(variances, 1e-200))

    def spread(self, sums: Slots, with_errors: bool = False) -> Spread:
        """`with_errors`, even plugged-in coefficients are as uncertain as the rows leave them."""
        loadings: Floats = net_of(sums, self.solution.shifts) @ self.axes
        loadings = loadings if with_errors else self.uncertain(loadings)
        variances = self.solution.variances(sums) + np.einsum("kmp,kmp->km", loadings, loadings)
        return Spread(np.maximum(variances, 1e-200), loadings)

    def means(self, scores: Floats, prior_shift: Floats | None = None) -> Means:
        """The covariance times the rows' `scores` (K, R) and the prior's."""
        effects, etas = self.solution.means(scores)
        standard = (scores[:, None] @ self.row_loadings).swapaxes(1, 2)
        if prior_shift is not None:
            standard += (prior_shift @ self.axes)[..., None]
        gamma = self.axes @ standard
        effects = effects - (self.solution.shifts @ gamma)[..., 0]
        return Means(effects, gamma[..., 0], etas + (self.row_loadings @ standard)[..., 0])

    def log_prior(self, means: Means) -> Floats:
        """(K,), without the part of the effects' constant that `log_volume` has."""
        gamma, effects = means.gamma, means.effects
        of_gamma = np.einsum("kp,kp->k", gamma, self.prior.shift - gamma @ self.prior.precision / 2)
        squares = np.einsum(
            "ke,ke->k", effects, self.solution.times_prior(effects[..., None])[..., 0]
        )
        return np.asarray(self.prior.constant + of_gamma - squares / 2)

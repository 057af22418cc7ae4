"""The normal posterior of the effects and the coefficients gamma, where each row has a normal site.

A solver gives the effects given gamma. What it leaves of the columns x then gives gamma's own posterior.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from partialpool.numerics import lanes, lapack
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
    effects: Floats  # (K, E), standardised
    gamma: Floats  # (K, p)
    etas: Floats  # (K, R)

    def toward(self, other: "Means", step: float) -> "Means":
        return Means(
            self.effects + step * (other.effects - self.effects),
            self.gamma + step * (other.gamma - self.gamma),
            self.etas + step * (other.etas - self.etas),
        )

    def of(self, sums: Slots) -> Floats:
        """(K, M): the means of these sums."""
        # `net_of` subtracts the effects' part from the columns, so zero columns leave minus that part.
        no_columns = sums._replace(x=np.zeros((len(sums.x), 1)))
        effects = -net_of(no_columns, np.ascontiguousarray(self.effects)[..., None])[..., 0]
        return np.asarray(effects + self.gamma @ sums.x.T)


class Spread(NamedTuple):
    """The posterior variances of M sums, and how they depend on the coefficients."""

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
        solution = solver.solve(priors, weights)
        p = len(prior.shift)
        cholesky = solution.gram + prior.precision
        failed = ~lapack.cholesky(cholesky, p) | ~np.isfinite(cholesky).all(axis=(1, 2))
        cholesky[failed] = np.eye(p)
        axes = lanes.inverse_of_lower(np.tril(cholesky)).swapaxes(1, 2)
        log_volume = -solution.log_determinant / 2
        if not prior.plugged:
            log_volume += np.log(math.sqrt(2 * math.pi) / np.einsum("kaa->ka", cholesky)).sum(
                axis=1
            )
        log_volume[failed] = np.nan  # Such a node is so far out that it counts as impossible.
        row_loadings = solution.net_rows_times(axes)
        return cls(solution, prior, axes, row_loadings, log_volume)

    def uncertain(self, loadings: Floats) -> Floats:
        """The loadings that add variance: all of them, or none if the coefficients are plugged in."""
        return np.zeros((*loadings.shape[:2], 0)) if self.prior.plugged else loadings

    def row_variances(self) -> Floats:
        loadings = self.uncertain(self.row_loadings)
        variances = np.einsum("kqr,kqr->kr", self.solution.z, self.solution.own_covariances)
        variances += np.einsum("krp,krp->kr", loadings, loadings)
        return np.asarray(np.maximum(variances, 1e-200, out=variances))

    def spread(self, sums: Slots, *, with_errors: bool = False) -> Spread:
        """`with_errors`, even plugged-in coefficients are as uncertain as the rows leave them."""
        loadings: Floats = net_of(sums, self.solution.shifts) @ self.axes
        if not with_errors:
            loadings = self.uncertain(loadings)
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
        etas += (self.row_loadings @ standard)[..., 0]
        return Means(effects, gamma[..., 0], etas)

    def log_prior(self, means: Means) -> Floats:
        """(K,), without the part of the effects' constant that `log_volume` has."""
        gamma = means.gamma
        effects = means.effects
        of_gamma = np.einsum("kp,kp->k", gamma, self.prior.shift - gamma @ self.prior.precision / 2)
        times_precision = self.solution.times_prior(effects[..., None])[..., 0]
        squares = np.einsum("ke,ke->k", effects, times_precision)
        return np.asarray(self.prior.constant + of_gamma - squares / 2)

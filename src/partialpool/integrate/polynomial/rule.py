"""The integral of one fitted polynomial, and its error by the jackknife over the fitted points."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from partialpool.integrate.grid import integrate_on_grid
from partialpool.integrate.importance.proposal import Proposal, adapt, effective_size
from partialpool.integrate.importance.sampling import Sample, Sampler
from partialpool.integrate.modes import Mode
from partialpool.integrate.polynomial.points import RELEVANT, FittedPoints, remaining
from partialpool.integrate.target import (
    INHERITED,
    NORMAL_WIDTH,
    Density,
    Integral,
    Nodes,
    Target,
    mean_and_sd,
    weighted_quantiles,
)
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats
from partialpool.numerics.work import one_blas_thread

_COVER = 1.6  # from the jackknife's standard error to a bound
_UNEVEN = 0.4  # effective share of the points, below which their weights count as uneven
_DEPTH_BY_AXIS = 2  # each axis puts the bulk further below the mode: by a half, if it is normal
# A close fit to many points misses each left-out point by far more than it misses their sum.
_CLOSE_FIT_DISCOUNT = 0.65
_MANY_POINTS = 100
_CLOUD = 512  # the length of the sample by which a fit is judged
_LONG_CLOUD = 2048  # the same where the weights are uneven, and the longest that weighs the nodes


@np.errstate(all="ignore")
def _influences(target: Target, cloud: Nodes, points: Floats) -> tuple[Floats, Floats]:
    """Influence functions: how far more mass at each of K points moves a result, in posterior SDs.

    The first array (., K) is for the evidence and for each mean and SD that exists. The second is
    for the ends of the 95% intervals.
    """
    thinned = slice(None, None, len(cloud) // 4096 + 1)
    reported = target.report(cloud.points[thinned])
    weights = cloud.weights[thinned]
    moments = mean_and_sd(reported, weights / weights.sum())
    # A quantile moves by the added mass over the density there. That density is found from the
    # quantiles on either side, which span 0.655 in normal scores; at 1.96 a normal's is 0.058.
    probabilities = ndtr(np.array([-2.3, -1.96, -1.645, 1.645, 1.96, 2.3]))
    per_span = 1 / (0.655 * 0.058)
    on_moments = [np.ones(len(points))]
    on_ends = [np.zeros(len(points))]
    for x, in_cloud, (mean, sd), existing, floor in zip(
        target.report(points), reported, moments, target.moments, target.floors, strict=True
    ):
        q01, q025, q05, q95, q975, q99 = weighted_quantiles(in_cloud, weights, probabilities)
        unit = max((q95 - q05) / NORMAL_WIDTH, floor)
        on_mean = (x - mean) / unit
        on_sd = ((x - mean) ** 2 - sd**2) / (2 * sd * unit)
        on_moments += [on_mean, on_sd][: int(existing)]
        on_ends.append(((x < q025) - 0.025) * (q05 - q01) * per_span / unit)
        on_ends.append(((x > q975) - 0.025) * (q99 - q95) * per_span / unit)
    return np.nan_to_num(on_moments), np.nan_to_num(on_ends)


def _jackknife(changes: Floats) -> float:
    """A bound on the worst result's error, from how each moves when a point is left out (F, K)."""
    return _COVER * math.sqrt(np.einsum("fk,fk->f", changes, changes).max(initial=0))


def _outliers(cloud: Nodes, z: Floats) -> list[Floats]:
    """The cloud's farthest point beyond each face of the box. `z` (d, K) is -1 to 1 within it."""
    toward_faces = np.vstack([z, -z]) * (cloud.weights > 1e-9)
    crossed = toward_faces.max(axis=1) > 1
    return list(cloud.points[np.unique(toward_faces.argmax(axis=1)[crossed])])


class PolynomialRule:
    """One fit to a design, with the proposal adapted to it in some `rounds`.

    At first `error` is only a guess. `judge` estimates it and makes the nodes, and must come
    before the other methods.
    """

    def __init__(self, design: FittedPoints, proposal: Proposal, rounds: int, seed: int) -> None:
        self.target = design.target
        self.seed = seed
        self.evaluations = design.evaluations
        self.stand_in, self.regression, fitted, self.residuals = design.fit()
        self.points = design.points[fitted]
        self.log_densities = design.log_densities[fitted]
        self.node_regression = self.regression  # the one that gives the nodes their weights
        self.error = 2 * _jackknife((self.regression.weights * self.residuals)[None])
        self.outside_error = 0.0  # the part of `error` from mass outside the fitted points' box
        self.outliers: list[Floats] = []  # points with which the box would hold that mass
        self.cheap_target = replace(
            self.target,
            log_density=self.stand_in,
            influence=lambda nodes: np.zeros((0, len(nodes))),
            cost=costs.TERM * self.stand_in.basis.count,
            leeway=remaining(self.target.leeway),
            approximation=None,
        )
        if design.d > 4 and effective_size(design.weights) < _UNEVEN * len(design.weights):
            design.uneven = True
        self.uneven = design.uneven
        if not rounds:
            self.proposal = proposal
        elif self.uneven:  # a flow that is fitted to few points would then miss a tail
            self.proposal = adapt(self.cheap_target, proposal, seed, rounds=2, size=8192)[0]
        else:
            self.proposal = adapt(self.cheap_target, proposal, seed, rounds=rounds)[0]

    def _nodes(self, cloud: Nodes) -> Nodes:
        """The fitted points, weighted to integrate each term as the cloud does."""
        smooth = self.target.smooth(cloud.points)
        return Nodes(self.points, self.node_regression.rule(smooth, cloud.weights))

    def _in_bulk(self, nodes: Nodes) -> Nodes:
        """Gives no weight to the fitted points that the posterior all but rules out.

        The regression leaves them a slight one, which could decide the mean of a rate that grows with an SD.
        """
        depths = self.log_densities.max() - self.log_densities
        weights = nodes.weights * (depths < RELEVANT + _DEPTH_BY_AXIS * self.target.dimension)
        return Nodes(nodes.points, weights / weights.sum())

    def judge(self, modes: list[Mode], tolerance: float) -> None:
        """The summaries' error: from the residuals, and from the mass where nothing was measured."""
        self.sampler = Sampler(self.cheap_target, self.proposal, self.seed)
        self.grid: Integral | None = None
        if self.target.dimension <= 2:
            self.grid = integrate_on_grid(self.cheap_target, modes, tolerance / 3)
            cloud = self.grid.nodes
        else:
            cloud = self.sampler.cloud(_LONG_CLOUD if self.uneven else _CLOUD)
        self.cloud = cloud
        basis = self.stand_in.basis
        smooth = self.target.smooth(cloud.points)
        z = basis.scaled(smooth)
        # The influences' columns are the fitted points, then the cloud's.
        fitted = len(self.points)
        on_moments, on_ends = _influences(
            self.target, cloud, np.vstack([self.points, cloud.points])
        )

        # A far point's own influence would overstate how far it moves a moment, so the cloud's is
        # carried to the fitted points. The evidence's is 1, so its row is the nodes' weights.
        carried = self.regression.rule(smooth, on_moments[:, fitted:] * cloud.weights)
        self.nodes = Nodes(self.points, carried[0])
        per_residual = np.vstack([carried, on_ends[:, :fitted] * self.nodes.weights])
        residual_error = _jackknife(per_residual * self.residuals)

        # Outside the box the stand-in's fall is only assumed, so the mass there is in doubt.
        outside = np.flatnonzero(basis.beyond(z))
        doubtful_mass = cloud.weights[outside] * self.stand_in.doubt(z[:, outside])
        outside_influence = np.vstack([on_moments, on_ends])[:, fitted + outside]
        self.outside_error = float((np.abs(outside_influence) @ doubtful_mass).max())
        if self.outside_error > tolerance / 4:
            self.outliers = _outliers(cloud, z[: basis.dimension])
        self.error = math.hypot(residual_error, self.outside_error)

    def node_error(self, aim: float) -> float:
        """The error of the tables, with the fitted points as their nodes.

        If it misses the `aim`, the nodes get the weights of a rougher fit, where those do better.
        """
        influence = self.target.influence(self.nodes)

        def error(discount: float) -> float:
            # A left-out point changes the fit to the integrand, and the fit to the density.
            centred = influence - (influence @ self.nodes.weights)[:, None]
            changes = self.node_regression.residuals(influence) + centred * self.residuals
            jackknife = _jackknife(changes * self.nodes.weights)
            return math.hypot(discount * jackknife, INHERITED * self.outside_error)

        with one_blas_thread(True):
            close_error = error(_CLOSE_FIT_DISCOUNT if len(self.points) > _MANY_POINTS else 1)
            if close_error < aim:
                return close_error
            close_nodes = self.nodes
            self.node_regression = self.regression.rougher(adapted=False)
            self.nodes = self._nodes(self.cloud)
            rough_error = error(discount=1)
        if rough_error > close_error:
            self.nodes = close_nodes
            self.node_regression = self.regression
        return min(close_error, rough_error)

    def _sample(self, tolerance: float) -> tuple[Sample, float]:
        """Of the polynomial's posterior, to what its misfit leaves of the tolerance; and that error."""
        tolerance_left = math.sqrt(max(tolerance**2 - self.error**2, self.error**2 / 4))
        return self.sampler.sample(tolerance_left, self.sampler.length)

    def on_fitted_points(self, tolerance: float, node_error: float) -> Integral:
        nodes = self.nodes
        if grid := self.grid:
            nodes = self._in_bulk(nodes)
            return self._integral(nodes, node_error, grid.density, grid.log_value, grid.error)
        judged_length = self.sampler.length
        with one_blas_thread(True):
            sample, error = self._sample(tolerance)
            if self.sampler.length > judged_length:
                nodes = self._nodes(self.sampler.cloud(min(self.sampler.length, _LONG_CLOUD)))
        return self._integral(self._in_bulk(nodes), node_error, sample, sample.log_value, error)

    def on_sampled_nodes(self, tolerance: float, node_tolerance: float) -> Integral:
        with one_blas_thread(True):
            sample, error = self._sample(tolerance)
            nodes, node_error = self.sampler.nodes(self.target, sample.cloud(), node_tolerance)
        node_error = math.hypot(node_error, INHERITED * self.error)
        return self._integral(nodes, node_error, sample, sample.log_value, error)

    def _integral(
        self, nodes: Nodes, node_error: float, density: Density, log_value: float, error: float
    ) -> Integral:
        """`error` is that of integrating the polynomial, to which its misfit is added."""
        node_error = math.hypot(node_error, INHERITED * error)
        error = math.hypot(self.error, error)
        return Integral(
            "polynomial rule", nodes, density, log_value, error, node_error, self.evaluations
        )

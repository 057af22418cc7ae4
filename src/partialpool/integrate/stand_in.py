"""The polynomial rule: a polynomial stands in for a costly log density, and is integrated instead.

    log density(u) = cheap part(u) + costly part(u)

The cheap part is the prior, or the target's approximation if it has one, and is kept exact. The
polynomial is fitted to the costly part in the target's `smooth` coordinates, which keep it simple
even where a scale may be zero.

Each turn evaluates more points (`_Design`), fits the polynomial again and estimates its error by a
jackknife over the points (`_Rule`). In the end the fitted points become the nodes.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from partialpool.integrate.grid import integrate_on_grid
from partialpool.integrate.importance.base_points import even_normals
from partialpool.integrate.importance.proposal import Proposal, adapt, effective_size
from partialpool.integrate.importance.sampling import Sampler
from partialpool.integrate.modes import Mode
from partialpool.integrate.regression import Basis, Regression
from partialpool.integrate.target import (
    NORMAL_WIDTH,
    Density,
    Function,
    Integral,
    Leeway,
    Nodes,
    Target,
    mean_and_sd,
    weighted_quantiles,
)
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, normalised
from partialpool.numerics.work import one_blas_thread

_RELEVANT = 14.0  # log weight below the best, past which a point is not fitted
_OVERSHOOT = 7.0  # of the polynomial above such a point, at which it is fitted after all
_MOST_POINTS = 1200
_FAR = 4.2  # the normal score of the points that hold each axis's tails
_FALL = 10.0  # of the log density, for each half-width beyond the box of the fitted points
_COVER = 1.6  # from the jackknife's standard error to a bound
_POOR_FIT = 0.01  # mean squared leave-one-out residual, above which a stronger ridge is tried
_UNEVEN = 0.4  # effective share of the points, below which their weights count as uneven
_OUTLYING = 1.02  # half-widths from the box's middle, past which a point may be added to widen it


@dataclass(frozen=True)
class _StandIn:
    """The log density, with the polynomial in the place of its costly part."""

    cheap_part: Function
    smooth: Function
    basis: Basis
    coefficients: Floats  # (2, terms): of the polynomial, and of a simpler one that caps it

    def __call__(self, points: Floats) -> Floats:
        z = self.basis.scaled(self.smooth(points))
        polynomial, ceiling = np.hstack(
            [self.coefficients @ terms for _, terms in self.basis.in_chunks(z)]
        )
        costly = np.minimum(polynomial, ceiling) - _FALL * self.basis.beyond(z)
        return np.asarray(self.cheap_part(points) + costly)


def _best_regression(target: Target, points: Floats, values: Floats, weights: Floats) -> Regression:
    """Of up to three candidates, the one that best predicts each value from the others."""
    d = target.dimension
    smooth = target.smooth(points)
    shares = weights / weights.sum()

    def weighted_loss(regression: Regression) -> float:
        return float(np.square(regression.residuals(values)) @ weights)

    def unweighted_loss(regression: Regression) -> float:
        return float(np.square(regression.residuals(values)).sum())

    terms = min(2 * len(points), 30 * d if target.approximation else 80 * d)
    best = Regression(smooth, shares, terms, guides=target.guides)
    best.adapt(values)

    # A close fit swings most where there is about one point for each term, or where no polynomial
    # can follow the values. A stronger ridge may then do better.
    nearly_interpolates = 0.6 < len(points) / terms < 1.6
    if nearly_interpolates or weighted_loss(best) > _POOR_FIT * weights.sum():
        best = min(best, best.rougher(adapted=True), key=weighted_loss)

    # A nearly normal density may need no more than a full quadratic and each axis's cube.
    few_terms = (d + 1) * (d + 2) // 2 + d
    if target.regular and len(points) > 1.5 * few_terms:
        nearly_quadratic = Regression(smooth, shares, few_terms, guides=target.guides)
        best = min(best, nearly_quadratic, key=unweighted_loss)
    return best


class _Design:
    """The points at which the costly density has been evaluated and was finite."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.d = target.dimension
        self.evaluations = 0
        self.drawn = 0  # how much of the sequence of even normals is used up
        self.uneven = False  # whether a few points have ever held most of the weight
        self.points: Floats = np.empty((0, self.d))
        self.costly: Floats = np.empty(0)  # the costly part of the log density
        self.depth: Floats = np.empty(0)  # the log weight, below the largest in its batch
        self.weights: Floats = np.empty(0)  # a batch's add up to its effective size

    def extend(
        self, proposal: Proposal, count: int, with_tails: bool, outliers: Sequence[Floats] = ()
    ) -> None:
        """Adds a batch of `count` points, spread a little wider than the proposal.

        `with_tails` adds a far point on either side of each axis. These and the `outliers` get
        next to no weight: they are there to widen the box in which the polynomial is known.
        """
        z = even_normals(self.d, self.drawn, self.drawn + count)
        self.drawn += count
        scores = (1 + 0.6 / math.sqrt(self.d)) * z
        log_base = -(z * z).sum(axis=0) / 2
        if with_tails:
            scores = np.hstack([scores, _FAR * np.eye(self.d), -_FAR * np.eye(self.d)])
            log_base = np.append(log_base, np.zeros(2 * self.d))
        # Under a flat density the weights are the proposal's part alone. `_add` brings the target's.
        _, points, log_weights, _ = proposal.weigh(
            lambda points: np.zeros(len(points)), (scores, log_base)
        )
        if len(outliers):
            least = log_weights.min(where=np.isfinite(log_weights), initial=0)
            log_weights = np.append(log_weights, np.full(len(outliers), least))
            points = np.vstack([points, outliers])
        self._add(points, log_weights)

    def _add(self, points: Floats, log_weights: Floats) -> None:
        values = self.target.evaluate(points)
        self.evaluations += len(points)
        alive = np.isfinite(log_weights + values)
        if not alive.any():
            return
        weights = normalised((log_weights + values)[alive])[0]
        points = points[alive]
        self.points = np.vstack([self.points, points])
        self.costly = np.append(self.costly, values[alive] - self.target.cheap_part(points))
        self.depth = np.append(self.depth, -np.log(weights / weights.max() + 1e-300))
        self.weights = np.append(self.weights, weights / (weights @ weights))

    def fit(self) -> tuple[_StandIn, Regression, Floats, Floats]:
        """The stand-in, its regression, the fitted points and their leave-one-out residuals."""
        target = self.target
        # A point whose weight is low only through the cheap part is still worth fitting.
        depth = np.minimum(self.depth, self.costly.max() - self.costly)
        fitted = depth < _RELEVANT
        # If a deeper point has to be fitted, it counts as lying just at the relevant depth.
        raised = self.costly + np.maximum(depth - _RELEVANT, 0)
        while True:
            points = self.points[fitted]
            values = raised[fitted]
            regression = _best_regression(target, points, values, self.weights[fitted])
            coefficients = np.array([regression.coefficients(values), regression.ceiling(values)])
            stand_in = _StandIn(target.cheap_part, target.smooth, regression.basis, coefficients)
            # A point that was too low to fit joins in if the polynomial puts mass there.
            overshot = np.zeros_like(fitted)
            if not fitted.all():
                left_out = self.points[~fitted]
                predicted = stand_in(left_out) - target.cheap_part(left_out)
                overshot[~fitted] = predicted > raised[~fitted] + _OVERSHOOT
            if not overshot.any():
                return stand_in, regression, points, regression.residuals(values)
            fitted |= overshot

    def settles(self, error: float, aim: float) -> bool:
        """Whether to stop at this error, given that it falls about as fast as the points grow."""
        seconds = self.evaluations * (self.target.cost + costs.FITTED_POINT)
        leeway = _remaining(self.target.leeway)
        return leeway.settles(error, aim, lambda factor: seconds * (factor - 1))


def _remaining(leeway: Leeway) -> Leeway:
    """What is left of the leeway, once the part for work of more than a moment is spent."""
    return Leeway(1, leeway.after_a_second / leeway.after_a_moment)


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
    crossed = toward_faces.max(axis=1) > _OUTLYING
    return list(cloud.points[np.unique(toward_faces.argmax(axis=1)[crossed])])


class _Rule:
    """One fit to a design, with the proposal adapted to it in some `rounds`.

    At first `error` is only a guess. `judge` estimates it and makes the nodes, and must come
    before `node_error` and `integral`.
    """

    def __init__(self, design: _Design, proposal: Proposal, rounds: int, seed: int) -> None:
        self.target = design.target
        self.seed = seed
        self.evaluations = design.evaluations
        self.stand_in, self.regression, self.points, self.residuals = design.fit()
        self.node_regression = self.regression  # the one that gives the nodes their weights
        self.error = 2 * _jackknife((self.regression.weights * self.residuals)[None])
        self.outside_error = 0.0  # the part of `error` from mass outside the fitted points' box
        self.outliers: list[Floats] = []  # points with which the box would hold that mass
        self.cheap_target = replace(
            self.target,
            log_density=self.stand_in,
            influence=lambda nodes: np.zeros((0, len(nodes))),
            cost=costs.TERM * self.stand_in.basis.count,
            leeway=_remaining(self.target.leeway),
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

    def judge(self, modes: list[Mode], tolerance: float) -> None:
        """The summaries' error: from the residuals, and from the mass where nothing was measured."""
        self.sampler = Sampler(self.cheap_target, self.proposal, self.seed)
        self.grid: Integral | None = None
        if self.target.dimension <= 2:
            self.grid = integrate_on_grid(self.cheap_target, modes, tolerance / 3)
            cloud = self.grid.nodes
        else:
            cloud = self.sampler.cloud(2048 if self.uneven else 512)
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
        beyond = basis.beyond(z)
        outside = np.flatnonzero(beyond)
        doubtful_mass = cloud.weights[outside] * np.minimum(0.7 * _FALL * beyond[outside], 2)
        outside_influence = np.vstack([on_moments, on_ends])[:, fitted + outside]
        self.outside_error = float((np.abs(outside_influence) @ doubtful_mass).max())
        if self.outside_error > tolerance / 4:
            self.outliers = _outliers(cloud, z[: basis.dimension])
        self.error = math.hypot(residual_error, self.outside_error)

    def node_error(self, influence: Floats, aim: float) -> float:
        """The error of integrating `influence` (F, K) over the nodes.

        If it misses the `aim`, the nodes get the weights of a rougher fit, where those do better.
        """

        def error(discount: float) -> float:
            # A left-out point changes the fit to the integrand, and the fit to the density.
            centred = influence - (influence @ self.nodes.weights)[:, None]
            changes = self.node_regression.residuals(influence) + centred * self.residuals
            jackknife = _jackknife(changes * self.nodes.weights)
            return math.hypot(discount * jackknife, self.outside_error / 3)

        # A close fit to many points misses each left-out point by far more than it misses the sum.
        close_error = error(discount=0.65 if len(self.points) > 100 else 1)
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

    def integral(
        self, tolerance: float, node_error: float, sampled_node_tolerance: float = 0
    ) -> Integral:
        """With a `sampled_node_tolerance`, sampled nodes take the place of the fitted points."""
        density: Density
        nodes = self.nodes
        if self.grid:
            density = self.grid.density
            log_value = self.grid.log_value
            integration_error = self.grid.error
        else:
            tolerance_left = math.sqrt(max(tolerance**2 - self.error**2, self.error**2 / 4))
            judged_length = self.sampler.length
            density, integration_error = self.sampler.sample(tolerance_left, judged_length)
            log_value = density.log_value
            if sampled_node_tolerance:
                nodes, node_error = self.sampler.nodes(
                    self.target, density.cloud(), sampled_node_tolerance
                )
                node_error = math.hypot(node_error, self.error / 3)
            elif self.sampler.length > judged_length:
                nodes = self._nodes(self.sampler.cloud(min(self.sampler.length, 2048)))
        error = math.hypot(self.error, integration_error)
        node_error = math.hypot(node_error, integration_error / 3)
        return Integral(
            "polynomial rule", nodes, density, log_value, error, node_error, self.evaluations
        )


def _point_budget(target: Target) -> float:
    budget = _MOST_POINTS
    if target.cost > costs.COSTLY and target.dimension > 8:
        budget *= 2
    # A density with noise is sampled only as a last resort, so it gets more points.
    if target.noisy and target.dimension > 2:
        budget *= 4
    return min(budget, costs.GRID / target.cost)


def _adaptation_rounds(target: Target, turn: int, mostly_cheap: bool) -> int:
    """How often the proposal is refitted to this turn's polynomial."""
    many_axes = target.dimension > 2
    if turn == 0:
        return 2 if many_axes and not target.regular else 1
    return 1 if turn == 1 or (many_axes and not mostly_cheap) else 0


def _growth(rule: _Rule, shortfall: float) -> float:
    """The share by which the points grow, where the error is `shortfall` times its aim."""
    if rule.outliers and rule.outside_error > 0.6 * rule.error:
        return 0.12  # most of the error is outside the box, which the outliers will widen
    growth = float(np.clip(np.nan_to_num(shortfall, nan=2) ** 0.8 - 0.9, 0.3, 1))
    if rule.target.cost > 10 * costs.UNSAMPLED:  # another fit costs less than a point too many
        return min(growth, 0.2)
    return growth


def integrate_by_stand_in(
    target: Target, modes: list[Mode], proposal: Proposal, tolerance: float, spare: float, seed: int
) -> tuple[Integral | None, Proposal]:
    """The integral, or None if another rule would do better; and a proposal to go on from."""
    d = target.dimension
    can_sample = target.cost < costs.UNSAMPLED and not target.noisy
    relaxation = target.leeway.after_a_moment
    if d > 2 and relaxation > 1:  # this rule then always takes more than a moment
        tolerance = relaxation * tolerance
        spare = 0.75 * relaxation * spare
        target = replace(target, leeway=_remaining(target.leeway))
    # The fit may use most of the tolerance where integrating the polynomial to the rest is quick:
    # on a grid, or compared with very costly points.
    fit_aim = (0.9 if d <= 2 or target.cost > costs.UNSAMPLED else 0.7) * tolerance
    node_aim = 0.92 * (tolerance - spare)

    first_batch = 5 * d + d * d // 2
    budget = _point_budget(target)
    # Where the cheap part is nearly all, points cost less than the turns that would spare them.
    mostly_cheap = bool(target.approximation) and d > 2 and can_sample
    if mostly_cheap:
        proposal = adapt(replace(target, log_density=target.cheap_part), proposal, seed)[0]
        first_batch = 10 * d * d
        budget = 40 * d * d
    starting_proposal = proposal

    design = _Design(target)
    design.extend(proposal, first_batch, with_tails=True)
    for turn in itertools.count(1 if mostly_cheap else 0):
        if (design.depth < _RELEVANT).sum() < d + 2:  # too few points have any weight
            break
        last_turn = 1.5 * design.evaluations > budget
        with one_blas_thread(True):  # threads would change the rounding, and so the next points
            rule = _Rule(design, proposal, _adaptation_rounds(target, turn, mostly_cheap), seed)
            may_stop = turn > 0 or target.regular
            judged = may_stop and (design.settles(rule.error, tolerance) or last_turn)
            if judged:
                rule.judge(modes, tolerance)
        proposal = rule.proposal
        good_enough = judged and design.settles(rule.error, fit_aim)

        # The factor by which the error must fall, and that by which the budget may yet lower it.
        shortfall = rule.error / fit_aim
        attainable = 1 if last_turn else (budget / design.evaluations) ** 1.2
        out_of_reach = shortfall > attainable or (last_turn and math.isnan(shortfall))
        seen_enough = turn > 1 or last_turn or (mostly_cheap and shortfall > 2 * attainable)
        if can_sample and not good_enough and out_of_reach and seen_enough:
            break

        if good_enough and mostly_cheap and not target.regular:
            with one_blas_thread(True):
                sampled = rule.integral(tolerance, 0, sampled_node_tolerance=0.88 * tolerance)
            return sampled, proposal
        if good_enough or (judged and last_turn):
            influence = target.influence(rule.nodes)
            with one_blas_thread(True):
                node_error = rule.node_error(influence, node_aim)
                shortfall = node_error / node_aim
                if design.settles(node_error, node_aim) or (last_turn and not can_sample):
                    return rule.integral(tolerance, node_error), proposal
            if can_sample and shortfall > attainable:  # the fitted points will never do as nodes
                if d <= 2:
                    break
                with one_blas_thread(True):
                    sampled = rule.integral(
                        tolerance, node_error, sampled_node_tolerance=0.9 * node_aim
                    )
                return sampled, proposal

        batch = 5 * d if turn == 0 else int(_growth(rule, shortfall) * design.evaluations) + 1
        tails_due = turn % 2 == (1 if d <= 2 else 0)
        design.extend(
            proposal, batch, with_tails=tails_due and not rule.outliers, outliers=rule.outliers
        )
    return None, starting_proposal if mostly_cheap else proposal

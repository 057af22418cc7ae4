"""A polynomial stands in for a costly log density, and is then integrated like any cheap one.

It is fitted in the target's `smooth` coordinates, which keep the density simple even where a
scale may be zero. The fitted points become the nodes, and a jackknife over them gives the errors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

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
_MOST_POINTS = 1200
_FAR = 4.2  # the normal score of the points that hold each axis's tails
_FALL = 10.0  # of the log density, for each half-width beyond the points
_COVER = 1.6  # from the jackknife's standard error to a bound


@dataclass(frozen=True)
class _StandIn:
    cheap_part: Function
    smooth: Function
    basis: Basis
    coefficients: Floats  # (2, T): of the polynomial, and of a tame one that is its ceiling

    def __call__(self, points: Floats) -> Floats:
        z = self.basis.scaled(self.smooth(points))
        both = np.hstack([self.coefficients @ terms for _, terms in self.basis.in_chunks(z)])
        costly = np.minimum(*both) - _FALL * self.basis.beyond(z)
        return np.asarray(self.cheap_part(points) + costly)


class _Design:
    """The points so far, with the costly part of their log density."""

    def __init__(self, target: Target) -> None:
        self.target, self.d, self.count, self.drawn = target, target.dimension, 0, 0
        self.uneven = False  # whether a few points have ever held most of the weight
        self.points, (self.costly, self.depth, self.weights) = (
            np.empty((0, self.d)),
            np.empty((3, 0)),
        )

    def extend(
        self, proposal: Proposal, count: int, with_tails: bool, also: Sequence[Floats] = ()
    ) -> None:
        """By points a little wider than the proposal, and `also` by some given ones."""
        z = even_normals(self.d, self.drawn, self.drawn + count)
        wide = (1 + 0.6 / math.sqrt(self.d)) * z
        tails = _FAR * np.hstack([np.eye(self.d), -np.eye(self.d)])[:, : 2 * self.d * with_tails]
        base = np.hstack([wide, tails]), np.append(-(z * z).sum(axis=0) / 2, 0 * tails[0])
        _, points, log_weights, _ = proposal.weigh(lambda points: np.zeros(len(points)), base)
        if len(also):  # they have next to no weight of their own
            log_weights = np.append(log_weights, np.full(len(also), log_weights.min()))
            points = np.vstack([points, also])
        self.drawn += count
        self._add(points, log_weights)

    def _add(self, points: Floats, log_weights: Floats) -> None:
        values, self.count = self.target.evaluate(points), self.count + len(points)
        if (alive := np.isfinite(log_weights + values)).any():
            weights, points = normalised((log_weights + values)[alive])[0], points[alive]
            self.points = np.vstack([self.points, points])
            self.costly = np.append(self.costly, values[alive] - self.target.cheap_part(points))
            self.depth = np.append(self.depth, -np.log(weights / weights.max() + 1e-300))
            self.weights = np.append(self.weights, weights / (weights @ weights))

    def fit(self) -> tuple[_StandIn, Regression, Floats, Floats]:
        """The stand-in, its regression, the fitted points and their leave-one-out residuals."""
        depth = np.minimum(self.depth, self.costly.max() - self.costly)  # the prior is no matter
        kept, raised = depth < _RELEVANT, self.costly + np.maximum(depth - _RELEVANT, 0)
        while True:
            points, values, weights = self.points[kept], raised[kept], self.weights[kept]
            terms = min(2 * len(points), 80 * self.d)
            terms = min(terms, 30 * self.d) if self.target.approximation else terms
            regression = Regression(
                self.target.smooth(points),
                weights / weights.sum(),
                terms,
                guides=self.target.guides,
            )
            regression.adapt(values)
            # A close fit swings most with about a point for each term, or values that it can't follow.
            if (
                0.6 < len(points) / terms < 1.6
                or np.square(regression.residuals(values)) @ weights > 0.01 * weights.sum()
            ):
                regression = min(
                    (regression, regression.rougher(adapted=True)),
                    key=lambda fit: float(np.square(fit.residuals(values)) @ weights),
                )
            if self.target.regular and len(points) > 1.5 * (
                few := (self.d + 1) * (self.d + 4) // 2 - 1
            ):
                # Nearly normal, it may need no more than the squares, their products and the cubes.
                plain = Regression(
                    self.target.smooth(points),
                    weights / weights.sum(),
                    few,
                    guides=self.target.guides,
                )
                regression = min(
                    (regression, plain),
                    key=lambda fit: float(np.square(fit.residuals(values)).sum()),
                )
            coefficients = np.array([regression.coefficients(values), regression.ceiling(values)])
            found = _StandIn(
                self.target.cheap_part, self.target.smooth, regression.basis, coefficients
            )
            # A point that was too low to fit joins in if the polynomial puts mass there.
            wrong, others = ~kept, self.points[~kept]
            if len(others):
                wrong[~kept] = found(others) - self.target.cheap_part(others) > raised[~kept] + 7
            if not wrong.any():
                return found, regression, points, regression.residuals(values)
            kept |= wrong


@np.errstate(all="ignore")
def _influences(target: Target, cloud: Nodes, points: Floats) -> tuple[Floats, Floats]:
    """How far more mass at a point moves the evidence and the moments (F, K), and the intervals' ends."""
    some = slice(None, None, len(cloud) // 4096 + 1)
    values, weights = target.report(cloud.points[some]), cloud.weights[some]
    scores, rows = np.array([-2.3, -1.96, -1.645, 1.645, 1.96, 2.3]), [np.ones(len(points))]
    ends = [np.zeros(len(points))]
    moments = mean_and_sd(values, weights / weights.sum())
    for x, own, (mean, sd), exist, floor in zip(
        target.report(points), values, moments, target.moments, target.floors, strict=True
    ):
        q = weighted_quantiles(own, weights, ndtr(scores))
        # The outer quantiles span 0.655 in normal scores, and the normal density at 1.96 is 0.058.
        unit, per_score = max((q[3] - q[2]) / NORMAL_WIDTH, floor), 1 / (0.655 * 0.058)
        rows += [(x - mean) / unit, ((x - mean) ** 2 - sd**2) / (2 * sd * unit)][: int(exist)]
        ends.append(((x < q[1]) - 0.025) * (q[2] - q[0]) * per_score / unit)
        ends.append(((x > q[4]) - 0.025) * (q[5] - q[3]) * per_score / unit)
    return np.nan_to_num(rows), np.nan_to_num(ends)


def _jackknife(changes: Floats) -> float:
    """From what leaving out each point does to each result (F, K)."""
    return _COVER * math.sqrt(np.einsum("fk,fk->f", changes, changes).max(initial=0))


class _Rule:
    """One fit to a design, and what follows from it. `proposal` is then adapted to that fit."""

    def __init__(self, design: _Design, proposal: Proposal, rounds: int, seed: int) -> None:
        self.target, self.seed, self.count = design.target, seed, design.count
        self.stand_in, self.regression, self.points, self.residuals = design.fit()
        self.for_nodes, self.unchecked = self.regression, 0.0
        self.outliers: list[Floats] = []  # with which the box would hold the mass beyond it
        self.cheap = replace(
            self.target,
            log_density=self.stand_in,
            influence=lambda nodes: np.zeros((0, len(nodes))),
            cost=costs.TERM * self.stand_in.basis.count,
            leeway=Leeway(1, self.target.leeway.after_a_second / self.target.leeway.after_a_moment),
            approximation=None,
        )
        # Where the weights are uneven, a flow that is fitted to few points misses a tail.
        design.uneven |= design.d > 4 and effective_size(design.weights) < 0.4 * len(design.weights)
        self.uneven = design.uneven
        more = (2, 8192) if self.uneven else (rounds, 0)
        self.proposal = adapt(self.cheap, proposal, seed, *more)[0] if rounds else proposal
        self.error = 2 * _jackknife(
            (self.regression.weights * self.residuals)[None]
        )  # a first guess

    def _nodes(self, cloud: Nodes) -> Nodes:
        smooth = self.target.smooth(cloud.points)
        return Nodes(self.points, self.for_nodes.rule(smooth, cloud.weights))

    def judge(self, modes: list[Mode], tolerance: float) -> None:
        """The summaries' error: from the residuals, and from the mass where nothing was measured."""
        self.sampler = Sampler(self.cheap, self.proposal, self.seed)
        small = self.points.shape[1] <= 2
        self.grid = integrate_on_grid(self.cheap, modes, tolerance / 3) if small else None
        self.cloud = cloud = (
            self.grid.nodes if self.grid else self.sampler.cloud(512 << 2 * self.uneven)
        )
        basis, smooth = self.stand_in.basis, self.target.smooth(cloud.points)
        z = basis.scaled(smooth)
        beyond = basis.beyond(z)
        outside, count = np.flatnonzero(beyond), len(self.points)
        moments, ends = _influences(self.target, cloud, np.vstack([self.points, cloud.points]))
        # A far point's own value would overstate how far it moves a moment.
        moved = self.regression.rule(smooth, moments[:, count:] * cloud.weights)
        self.nodes = Nodes(self.points, moved[0])
        fitted = np.vstack([moved, ends[:, :count] * moved[0]])
        others = np.vstack([moments, ends])[:, count + outside]
        doubt = cloud.weights[outside] * np.minimum(0.7 * _FALL * beyond[outside], 2)
        self.unchecked = float((np.abs(others) @ doubt).max())
        if self.unchecked > tolerance / 4:
            sides = np.vstack([z[: len(basis.half)], -z[: len(basis.half)]]) * (
                cloud.weights > 1e-9
            )
            self.outliers = list(
                cloud.points[np.unique(sides.argmax(axis=1)[sides.max(axis=1) > 1.02])]
            )
        fitted_error = _jackknife(fitted * self.residuals)
        self.error = math.hypot(fitted_error, self.unchecked)

    def node_error(self, influence: Floats, enough: float) -> float:
        def error(share: float) -> float:
            away = influence - (influence @ self.nodes.weights)[:, None]
            changes = self.for_nodes.residuals(influence) + away * self.residuals
            return math.hypot(share * _jackknife(changes * self.nodes.weights), self.unchecked / 3)

        # A close fit to many points misses each left-out point by far more than it misses the sum.
        if (close := error(0.65 if len(self.points) > 100 else 1)) < enough:
            return close
        before, self.for_nodes = self.nodes, self.regression.rougher(adapted=False)
        self.nodes = self._nodes(self.cloud)
        if (rough := error(1)) > close:
            self.nodes, self.for_nodes = before, self.regression
        return min(close, rough)

    def integral(self, tolerance: float, node_error: float, sampled: float = 0) -> Integral:
        """With a tolerance for `sampled` nodes, those take the place of the fitted points."""
        density: Density
        nodes = self.nodes
        if self.grid:
            density, log_value, own = self.grid.density, self.grid.log_value, self.grid.error
        else:
            left = math.sqrt(max(tolerance**2 - self.error**2, self.error**2 / 4))
            density, own = self.sampler.sample(left, first := self.sampler.length)
            log_value = density.log_value
            if sampled:
                nodes, node_error = self.sampler.nodes(self.target, density.cloud(), sampled)
                node_error = math.hypot(node_error, self.error / 3)
            elif self.sampler.length > first:
                nodes = self._nodes(self.sampler.cloud(min(self.sampler.length, 2048)))
        errors = math.hypot(self.error, own), math.hypot(node_error, own / 3)
        return Integral("polynomial rule", nodes, density, log_value, *errors, self.count)


def integrate_by_stand_in(
    target: Target, modes: list[Mode], proposal: Proposal, tolerance: float, spare: float, seed: int
) -> tuple[Integral | None, Proposal]:
    """No integral if sampling would do better. The proposal is adapted in any case."""
    design, d = _Design(target), target.dimension
    # A density with noise is sampled only as a last resort, so it gets more points.
    doublings = (target.cost > costs.COSTLY and d > 8) + 2 * (target.noisy and d > 2)
    most = min(_MOST_POINTS << doublings, costs.GRID / target.cost)
    can_sample = target.cost < costs.UNSAMPLED and not target.noisy
    first_factor, last_factor = target.leeway
    if d > 2 and first_factor > 1:  # this rule then always takes more than a moment
        tolerance, spare = first_factor * tolerance, 0.75 * first_factor * spare
        design.target = target = replace(target, leeway=Leeway(1, last_factor / first_factor))
    # The polynomial is sampled with what it leaves of the tolerance, which beside costly points is quick.
    share = 0.9 if d <= 2 or target.cost > costs.UNSAMPLED else 0.7
    first = 5 * d + d * d // 2
    # Where the cheap part is nearly all, points cost less than the rounds that would spare them.
    if lean := bool(target.approximation) and d > 2 and can_sample:
        proposal = adapt(replace(target, log_density=target.cheap_part), proposal, seed)[0]
        first, most = 10 * d * d, 40 * d * d

    def settles(error: float, aim: float) -> bool:
        """The error falls about as fast as the points grow."""
        seconds = design.count * (target.cost + costs.FITTED_POINT)
        return Leeway(1, target.leeway.after_a_second / target.leeway.after_a_moment).settles(
            error, aim, lambda factor: seconds * (factor - 1)
        )

    unspoilt = proposal
    design.extend(proposal, first, with_tails=True)
    for turn in count(int(lean)):
        rounds = (
            1 + (d > 2 and not target.regular)
            if turn == 0
            else int(turn == 1 or (d > 2 and not lean))
        )
        last = 1.5 * design.count > most
        if (design.depth < _RELEVANT).sum() < d + 2:
            break
        with one_blas_thread(True):  # threads would change the rounding, and so the next points
            rule = _Rule(design, proposal, rounds, seed)
            if judged := (turn > 0 or target.regular) and (settles(rule.error, tolerance) or last):
                rule.judge(modes, tolerance)
        proposal, shortfall = rule.proposal, rule.error / (share * tolerance)
        good_enough = judged and settles(rule.error, share * tolerance)
        reach = 1 if last else (most / design.count) ** 1.2  # how far the error may yet fall
        if (
            can_sample
            and not good_enough
            and (shortfall > reach or (last and math.isnan(shortfall)))
            and (turn > 1 or last or (lean and shortfall > 2 * reach))
        ):
            break
        if good_enough and lean and not target.regular:
            return rule.integral(tolerance, 0, 0.88 * tolerance), proposal
        if good_enough or (judged and last):
            influence, enough = target.influence(rule.nodes), 0.92 * (tolerance - spare)
            with one_blas_thread(True):
                shortfall = (node_error := rule.node_error(influence, enough)) / enough
                if settles(node_error, enough) or (last and not can_sample):
                    return rule.integral(tolerance, node_error), proposal
            if can_sample and shortfall > reach:
                if d <= 2:
                    break
                return rule.integral(tolerance, node_error, 0.9 * enough), proposal
        growth = np.clip(np.nan_to_num(shortfall, nan=2) ** 0.8 - 0.9, 0.3, 1)
        if target.cost > 10 * costs.UNSAMPLED:  # another fit costs less than a point too many
            growth = min(growth, 0.2)
        if rule.outliers and rule.unchecked > 0.6 * rule.error:
            growth = 0.12
        more = int(growth * design.count) + 1 if turn else 5 * d
        with_tails = turn % 2 == (d <= 2) and not rule.outliers
        design.extend(proposal, more, with_tails=with_tails, also=rule.outliers)
    return None, unspoilt if lean else proposal

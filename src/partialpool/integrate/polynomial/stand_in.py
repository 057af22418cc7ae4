"""The polynomial rule: a polynomial stands in for a costly log density, and is integrated instead.

    log density(u) = cheap part(u) + costly part(u)

The cheap part is the prior, or the target's approximation if it has one, and is kept exact. The
polynomial is fitted to the costly part in the target's `smooth` coordinates, which keep it simple
even where a scale may be zero.

Each turn evaluates more points (`FittedPoints`), fits the polynomial again and estimates its error by a
jackknife over the points (`PolynomialRule`). In the end the fitted points become the nodes.
"""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from partialpool.integrate.importance.proposal import Proposal, adapt
from partialpool.integrate.modes import Mode
from partialpool.integrate.polynomial.points import LEAST_GROWTH, RELEVANT, FittedPoints, remaining
from partialpool.integrate.polynomial.rule import PolynomialRule
from partialpool.integrate.target import Integral, Target
from partialpool.numerics import costs
from partialpool.numerics.work import one_blas_thread

_MOST_POINTS = 1200
_CONVERGENCE = 1.2  # the error falls about as this power of the number of points

# Shares of the tolerance. The fit may use most of it where integrating the polynomial to the rest is
# quick: on a grid, or compared with very costly points.
_FIT_SHARE = 0.7
_LARGE_FIT_SHARE = 0.9
_NODE_SHARE = 0.92  # of what the tables leave
_SAMPLED_NODE_SHARE = 0.88
_RELAXED_SPARE = 0.75  # the tables' share shrinks as the tolerance widens, for part of it is fixed

# Smaller shares by which the points grow in one turn.
_COSTLY_GROWTH = 0.2  # where another fit costs less than a point too many
_WIDENING_GROWTH = 0.12  # where the outliers will mend most of the error by widening the box
_MOSTLY_OUTSIDE = 0.6  # of the error, from which that is so


class _Plan(NamedTuple):
    """What stays the same in all turns."""

    target: Target
    tolerance: float
    fit_aim: float  # for the error that the polynomial's misfit gives the summaries
    node_aim: float  # for the error of the tables, with the fitted points as their nodes
    can_sample: bool  # whether the density is cheap and smooth enough for another rule to take over
    # Whether the cheap part is nearly all. Points then cost less than the turns that would spare them.
    mostly_cheap: bool
    # The factor by which the last fit may miss its aim. It is above 1 where sampling would take long.
    slack: float

    @classmethod
    def of(cls, target: Target, tolerance: float, spare: float) -> "_Plan":
        many_axes = target.dimension > 2
        relaxation = target.leeway.after_a_moment
        if many_axes and relaxation > 1:  # This rule then always takes more than a moment.
            tolerance *= relaxation
            spare *= _RELAXED_SPARE * relaxation
            target = replace(target, leeway=remaining(target.leeway))
        is_quick = not many_axes or target.cost > costs.UNSAMPLED
        can_sample = target.cost < costs.UNSAMPLED and not target.noisy
        seconds_to_sample = costs.SAMPLED_BY_SQUARE * target.dimension**2 * target.cost
        sampling_is_slow = many_axes and seconds_to_sample > costs.SECOND
        return cls(
            target,
            tolerance,
            fit_aim=(_LARGE_FIT_SHARE if is_quick else _FIT_SHARE) * tolerance,
            node_aim=_NODE_SHARE * (tolerance - spare),
            can_sample=can_sample,
            mostly_cheap=bool(target.approximation) and many_axes and can_sample,
            slack=remaining(target.leeway).after_a_second if sampling_is_slow else 1,
        )

    @property
    def first_batch(self) -> int:
        """At least enough for a full quadratic."""
        d = self.target.dimension
        return 10 * d * d if self.mostly_cheap else 5 * d + d * d // 2

    @property
    def budget(self) -> float:
        """The most points."""
        target = self.target
        if self.mostly_cheap:
            return 4 * self.first_batch
        budget = _MOST_POINTS
        if target.cost > costs.COSTLY and target.dimension > 8:
            budget *= 2
        # A density with noise is sampled only as a last resort, so it gets more points.
        if target.noisy and target.dimension > 2:
            budget *= 4
        return min(budget, costs.GRID / target.cost)

    def adaptation_rounds(self, turn: int) -> int:
        """How often the proposal is refitted to this turn's polynomial."""
        many_axes = self.target.dimension > 2
        if turn == 0:
            return 2 if many_axes and not self.target.regular else 1
        return 1 if turn == 1 or (many_axes and not self.mostly_cheap) else 0


def _growth(rule: PolynomialRule, shortfall: float) -> float:
    """The share by which the points grow, where the error is `shortfall` times its aim."""
    if rule.outliers and rule.outside_error > _MOSTLY_OUTSIDE * rule.error:
        return _WIDENING_GROWTH
    if rule.target.cost > 10 * costs.UNSAMPLED:
        return _COSTLY_GROWTH
    # This is what the rate of convergence asks for, and a tenth more.
    return float(np.clip(np.nan_to_num(shortfall, nan=2) ** 0.8 - 0.9, LEAST_GROWTH, 1))


def _add_points(design: FittedPoints, rule: PolynomialRule, turn: int, shortfall: float) -> None:
    d = design.d
    count = 5 * d if turn == 0 else int(_growth(rule, shortfall) * design.evaluations) + 1
    tails_due = turn % 2 == (1 if d <= 2 else 0)
    with_tails = tails_due and not rule.outliers
    design.extend(rule.proposal, count, with_tails=with_tails, outliers=rule.outliers)


def integrate_by_stand_in(
    target: Target, modes: list[Mode], proposal: Proposal, tolerance: float, spare: float, seed: int
) -> tuple[Integral | None, Proposal]:
    """The integral, or None if another rule would do better; and a proposal to go on from."""
    plan = _Plan.of(target, tolerance, spare)
    target = plan.target
    if plan.mostly_cheap:
        proposal = adapt(replace(target, log_density=target.cheap_part), proposal, seed)[0]
    starting_proposal = proposal
    design = FittedPoints(target)
    design.extend(proposal, plan.first_batch, with_tails=True)

    for turn in itertools.count(1 if plan.mostly_cheap else 0):
        if (design.depth < RELEVANT).sum() < target.dimension + 2:  # Too few have any weight.
            break
        last_turn = 1.5 * design.evaluations > plan.budget
        # This is the factor by which the rest of the budget may yet lower an error.
        attainable = 1 if last_turn else (plan.budget / design.evaluations) ** _CONVERGENCE

        # First the polynomial must fit. Its error is judged in full only once a guess of it is small.
        with one_blas_thread(True):  # Threads would change the rounding, and so the next points.
            rule = PolynomialRule(design, proposal, plan.adaptation_rounds(turn), seed)
            may_stop = turn > 0 or target.regular
            judged = may_stop and (design.settles(rule.error, plan.tolerance) or last_turn)
            if judged:
                rule.judge(modes, plan.tolerance)
        proposal = rule.proposal
        fits = judged and design.settles(rule.error, plan.fit_aim)
        shortfall = rule.error / plan.fit_aim
        fits |= last_turn and shortfall <= plan.slack
        out_of_reach = shortfall > attainable or (last_turn and math.isnan(shortfall))
        trend_is_clear = turn > 1 or (plan.mostly_cheap and shortfall > 2 * attainable)
        # A plan with slack keeps its last fit if it can, so it is worth all its turns.
        seen_enough = last_turn or (trend_is_clear and plan.slack == 1)
        if plan.can_sample and not fits and out_of_reach and seen_enough:
            break

        # Then the tables need nodes: the fitted points, or else a sample of the polynomial's posterior.
        if fits and plan.mostly_cheap and not target.regular:
            return rule.on_sampled_nodes(
                plan.tolerance, _SAMPLED_NODE_SHARE * plan.tolerance
            ), proposal
        if fits or (judged and last_turn):
            node_error = rule.node_error(plan.node_aim)
            shortfall = node_error / plan.node_aim
            if design.settles(node_error, plan.node_aim) or (last_turn and not plan.can_sample):
                return rule.on_fitted_points(plan.tolerance, node_error), proposal
            if plan.can_sample and shortfall > attainable:
                if target.dimension <= 2:
                    break
                return rule.on_sampled_nodes(plan.tolerance, _NODE_SHARE * plan.node_aim), proposal
        _add_points(design, rule, turn, shortfall)
    return None, starting_proposal if plan.mostly_cheap else proposal

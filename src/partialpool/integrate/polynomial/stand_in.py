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

import numpy as np

from partialpool.integrate.importance.proposal import Proposal, adapt
from partialpool.integrate.modes import Mode
from partialpool.integrate.polynomial.points import RELEVANT, FittedPoints, remaining
from partialpool.integrate.polynomial.rule import PolynomialRule
from partialpool.integrate.target import (
    Integral,
    Target,
)
from partialpool.numerics import costs
from partialpool.numerics.work import one_blas_thread

_MOST_POINTS = 1200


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


def _growth(rule: PolynomialRule, shortfall: float) -> float:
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
        target = replace(target, leeway=remaining(target.leeway))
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

    design = FittedPoints(target)
    design.extend(proposal, first_batch, with_tails=True)
    for turn in itertools.count(1 if mostly_cheap else 0):
        if (design.depth < RELEVANT).sum() < d + 2:  # too few points have any weight
            break
        last_turn = 1.5 * design.evaluations > budget
        with one_blas_thread(True):  # threads would change the rounding, and so the next points
            rule = PolynomialRule(
                design, proposal, _adaptation_rounds(target, turn, mostly_cheap), seed
            )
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

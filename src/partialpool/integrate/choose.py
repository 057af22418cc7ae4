"""Picks the cheapest rule that meets the tolerance."""

from dataclasses import replace

import numpy as np

from partialpool.integrate.grid import integrate_on_grid
from partialpool.integrate.importance.proposal import adapt, first_proposal
from partialpool.integrate.importance.sampling import integrate_by_sampling
from partialpool.integrate.modes import Mode
from partialpool.integrate.polynomial.stand_in import integrate_by_stand_in
from partialpool.integrate.target import Integral, Point, Target
from partialpool.numerics import costs


def at_point(method: str, point: Point, log_value: float) -> Integral:
    return Integral(method, point.cloud(), point, log_value, 0.0, 0.0, 1)


def integrate(
    target: Target, modes: list[Mode], tolerance: float, spare: float, seed: int
) -> Integral:
    """The summaries may use the whole tolerance. Integrals over the nodes leave `spare` of it."""
    d = target.dimension
    if d == 0:
        value = float(target.evaluate(np.zeros((1, 0)))[0])
        return at_point("closed form", Point(np.zeros(0)), value)
    proposal = first_proposal(target, modes)
    by_polynomial = None
    if _polynomial_pays(target, modes):
        by_polynomial, proposal = integrate_by_stand_in(
            target, modes, proposal, tolerance, spare, seed
        )
    # No polynomial follows a narrow, bent ridge. There even a noisy density is sampled itself.
    can_sample = d > 2 and target.cost < costs.UNSAMPLED
    error_limit = tolerance * target.leeway.after_a_second
    if by_polynomial and (by_polynomial.worst <= error_limit or not can_sample):
        return by_polynomial
    if d <= 2:
        return integrate_on_grid(target, modes, 0.95 * (tolerance - spare))
    proposal, evaluations = adapt(target, proposal, seed)
    sampled = integrate_by_sampling(target, proposal, tolerance, spare, seed)
    sampled = replace(sampled, evaluations=sampled.evaluations + evaluations)
    return by_polynomial if by_polynomial and by_polynomial.worst < sampled.worst else sampled


def _polynomial_pays(target: Target, modes: list[Mode]) -> bool:
    """Whether a point costs more than the polynomial rule spends on sparing one."""
    if target.approximation:
        return len(modes) == 1
    if target.noisy:
        return True
    if target.dimension <= 2:  # a grid needs no more than some hundreds of nodes
        return len(modes) == 1 and target.cost > (costs.CHEAP if target.regular else costs.STAND_IN)
    break_even = 0.0 if target.regular else costs.TRIVIAL * (target.dimension / 3) ** 2
    if target.heavy:  # a polynomial needs many points for a long tail
        break_even = max(break_even, min(costs.FOR_TAILS * target.dimension**3, costs.CHEAP))
    return target.cost > break_even

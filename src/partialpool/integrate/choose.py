"""Picks the cheapest rule that meets the tolerance."""

import math
from dataclasses import replace

import numpy as np

from partialpool.integrate.grid import integrate_on_grid
from partialpool.integrate.importance.proposal import adapt, first_proposal
from partialpool.integrate.importance.sampling import integrate_by_sampling
from partialpool.integrate.modes import Mode
from partialpool.integrate.stand_in import integrate_by_stand_in
from partialpool.integrate.target import Integral, Point, Target
from partialpool.numerics import costs


def at_point(method: str, point: Point, log_value: float) -> Integral:
    return Integral(method, point.cloud(), point, log_value, 0.0, 0.0, 1)


def integrate(
    target: Target,
    modes: list[Mode],
    tolerance: float,
    spare: float,
    seed: int,
    direct: bool = False,
) -> Integral:
    """Integrals over the nodes leave `spare` of the tolerance. A `direct` rule takes no stand-in."""
    d = target.dimension
    if d == 0:
        value = float(target.evaluate(np.zeros((1, 0)))[0])
        return at_point("closed form", Point(np.zeros(0)), value)
    least = costs.TRIVIAL * (d / 3) ** 2 * (not target.regular)
    if target.heavy:
        least = max(least, costs.CHEAP)
    if d <= 2:  # a grid needs no more than some hundreds of nodes
        least = math.inf if len(modes) > 1 else costs.CHEAP if target.regular else costs.STAND_IN
    worthwhile = len(modes) == 1 if target.sketched else target.approximate or target.cost > least
    proposal = first_proposal(target, modes)
    if worthwhile and not direct:
        found, proposal = integrate_by_stand_in(target, modes, proposal, tolerance, spare, seed)
        if found:
            return found
    if d <= 2:
        return integrate_on_grid(target, modes, 0.95 * (tolerance - spare))
    proposal, evaluations = adapt(target, proposal, seed)
    if target.sketched:
        target = replace(target, influence=target.exact_influence)
    found = integrate_by_sampling(target, proposal, tolerance, spare, seed)
    return replace(found, evaluations=found.evaluations + evaluations)

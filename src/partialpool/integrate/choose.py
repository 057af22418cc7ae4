"""Picks the cheapest rule that meets the tolerance."""

from dataclasses import replace

import numpy as np

from partialpool.integrate.emulator import integrate_by_emulator
from partialpool.integrate.grid import integrate_on_grid
from partialpool.integrate.modes import find_modes
from partialpool.integrate.proposal import adapt, first_proposal
from partialpool.integrate.sampling import integrate_by_sampling
from partialpool.integrate.surrogate import integrate_by_surrogate
from partialpool.integrate.target import Integral, Point, Target

# Seconds a point above which a polynomial is worth a try.
_SURROGATE_FROM = {1: np.inf, 2: 3e-4}
_SURROGATE_BEYOND_TWO = 2e-6
_EMULATOR_FROM = 1e-5


def at_point(method: str, point: Point, log_value: float) -> Integral:
    return Integral(method, point.cloud(), point, log_value, 0.0, 0.0, 1)


def integrate(target: Target, tolerance: float, spare: float, seed: int) -> Integral | None:
    """Integrals over the nodes leave `spare` of the tolerance. None if the density is all zero."""
    d = len(target.logarithmic)
    if d == 0:
        value = float(target.evaluate(np.zeros((1, 0)))[0])
        return at_point("closed form", Point(np.zeros(0)), value)
    modes = find_modes(target)
    if not modes:
        return None
    found = None
    costly = target.cost > _SURROGATE_FROM.get(d, _SURROGATE_BEYOND_TWO)
    if len(modes) == 1 and (costly or (target.regular and d > 2)):
        found = integrate_by_surrogate(target, modes[0], tolerance, spare, seed)
    if found is None and d <= 2:
        return integrate_on_grid(target, modes, 0.95 * (tolerance - spare))
    if found is None and target.cost > _EMULATOR_FROM:
        found = integrate_by_emulator(target, modes, tolerance, spare, seed)
    if found is not None:
        return found
    proposal, evaluations = adapt(target, first_proposal(target, modes), seed)
    found = integrate_by_sampling(target, proposal, tolerance, spare, seed, target.cost)
    return replace(found, evaluations=found.evaluations + evaluations)

"""Picks the cheapest rule that meets the tolerance."""

import numpy as np

from partialpool.integrate.grid import integrate_on_grid
from partialpool.integrate.modes import find_modes
from partialpool.integrate.sampling import integrate_by_sampling
from partialpool.integrate.surrogate import integrate_by_surrogate
from partialpool.integrate.target import Integral, Point, Target


def at_point(method: str, point: Point, log_value: float, evaluations: int = 1) -> Integral:
    return Integral(method, point.cloud(), point, log_value, 0.0, 0.0, evaluations)


def integrate(target: Target, tolerance: float, spare: float, seed: int) -> Integral | None:
    """Integrals over the nodes leave `spare` of the tolerance. None if the density is nowhere finite."""
    d = len(target.logarithmic)
    if d == 0:
        return at_point(
            "closed form", Point(np.zeros(0)), float(target.evaluate(np.zeros((1, 0)))[0])
        )
    modes = find_modes(target)
    if not modes:
        return None
    # Seconds a point above which the polynomial is worth a try.
    worthwhile = {1: np.inf, 2: 2e-3}.get(d, 2e-6)
    if len(modes) == 1 and target.cost > worthwhile:
        integral = integrate_by_surrogate(target, modes[0], tolerance, spare, seed)
        if integral is not None:
            return integral
    if d <= 2:
        return integrate_on_grid(target, modes, 0.95 * (tolerance - spare))
    return integrate_by_sampling(target, modes, tolerance, spare, seed)

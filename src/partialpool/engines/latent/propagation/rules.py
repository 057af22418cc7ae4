"""Rules for the mean of a function of a standard normal, with more nodes where the function is sharper."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.polynomial.hermite_e import hermegauss, hermevander

from partialpool.numerics.arrays import Floats, Ints

# The orders of Gauss-Hermite rules, by the largest SD of eta that each serves, in widths of the
# row's density. Larger SDs get equal steps, which shorten as the SD grows.
_ORDERS = {0.2: 5, 0.45: 6, 0.7: 9, 1.0: 14, 1.4: 22}
_LIGHT_ORDERS = {0.35: 3, 0.8: 5, 1.4: 9}  # where only the integral itself is wanted
_STEPPED_LIMITS = 2 ** np.arange(1, 5.5, 0.5)  # the largest SD for each length of step
# The trapezoid rule spans this many SDs to either side, and has this longest step. The Hermite
# polynomials give weight to the tails, so the full rule reaches farther than the light one.
_TRAPEZOID = 7, 0.5
_LIGHT_TRAPEZOID = 5, 0.75


@cache
def _rule(kind: int, light: bool) -> tuple[Floats, Floats]:
    orders = list((_LIGHT_ORDERS if light else _ORDERS).values())
    if kind < len(orders):
        nodes, weights = hermegauss(orders[kind])
    else:
        reach, step = _LIGHT_TRAPEZOID if light else _TRAPEZOID
        step /= 2 ** ((kind - len(orders)) / 2)
        nodes = np.arange(-(reach // step), reach // step + 1) * step
        weights = np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum()


def rules(sds: Floats, *, light: bool = False) -> Iterator[tuple[Ints, Floats, Floats]]:
    """For each rule that is needed: the indices of the `sds` that it serves, its nodes and its weights."""
    limits = [*(_LIGHT_ORDERS if light else _ORDERS), *_STEPPED_LIMITS]
    served = np.zeros(len(sds), bool)
    for kind, limit in enumerate([*limits, np.inf]):
        within = ~(sds > limit)  # which gives a NaN the first rule
        if len(indices := np.flatnonzero(within > served)):
            yield indices, *_rule(kind, light)
            if within.all():
                return
        served = within


@cache
def hermite_sums(nodes: tuple[float, ...], weights: tuple[float, ...]) -> Floats:
    """(5, nodes): takes a function's values to its means times He_0 to He_4."""
    return np.asarray(hermevander(nodes, 4).T * weights)

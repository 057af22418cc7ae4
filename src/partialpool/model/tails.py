"""How heavy the posterior's tails are, as docs/method.md derives it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.numerics.arrays import Floats
from partialpool.terms.collection import Terms
from partialpool.terms.priors.covariance import Covariance
from partialpool.terms.priors.space import Scale, Space

_HEAVY = 3  # a tail is heavy if the order at which its moments end is less than this
_MOST_COMBINED = 6  # more heavy scales than this are tried only alone and all together
_AMPLE_RANK = 40  # effects that add more dimensions than this leave no heavy tail


@dataclass(frozen=True)
class Tail:
    """Along `axes` together, the posterior has moments only of orders below `bound`."""

    axes: tuple[int, ...]
    names: tuple[str, ...]  # the parameters that grow
    bound: float


class _HeavyScale(NamedTuple):
    axis: int
    scale: Scale
    names: list[str]  # the parameters that grow with it


def scale_tails(space: Space, decay: Callable[[tuple[Scale, ...]], float]) -> list[Tail]:
    """The heavy tails of the scales, alone and together.

    `decay` gives the power at which the likelihood falls as the scales grow.
    """
    heavy = _heavy_scales(space)
    sizes = range(1, len(heavy) + 1) if len(heavy) <= _MOST_COMBINED else (1, len(heavy))
    tails = []
    for size in sizes:
        for chosen in combinations(heavy, size):
            grown = tuple(each.scale for each in chosen)
            bound = decay(grown) + sum(scale.prior.moments for scale in grown)
            if bound < _HEAVY:
                names = dict.fromkeys(name for each in chosen for name in each.names)
                tails.append(Tail(tuple(each.axis for each in chosen), tuple(names), bound))
    return tails


def _heavy_scales(space: Space) -> list[_HeavyScale]:
    """The free scales whose priors have heavy tails."""
    heavy = []
    for block, coordinates in zip(space.blocks, space.coordinates, strict=True):
        scales = [block] if isinstance(block, Scale) else []
        also_grows = []
        if isinstance(block, Covariance):
            scales = block.scales
            if block.uncentre[0, 1:].any() and not block.priors_at_zero:
                # The intercept's SD is printed at x = 0, where it takes on a slope's tail.
                also_grows = [block.parameters[0].name]
        for i, scale in enumerate(scale for scale in scales if scale.axes):
            if scale.prior.moments < _HEAVY:
                names = [scale.parameters[0].name, *also_grows]
                heavy.append(_HeavyScale(coordinates.start + i, scale, names))
    return heavy


def effect_rank(data: Reduced, columns: list[tuple[int, int]], flat: Floats) -> float:
    """The dimensions that these (factor, column) effects add to the columns `flat` (p, R)."""
    effect_columns = []
    for f, t in columns:
        z = data.linear.z[f][t]
        codes = data.linear.codes[f]
        present = np.flatnonzero(np.bincount(codes, z != 0))
        if len(present) > len(flat) + _AMPLE_RANK:
            return math.inf
        effect_columns.append((codes == present[:, None]) * z)

    def rank(matrix: Floats) -> int:
        gram = matrix @ matrix.T
        lengths = np.sqrt(np.diag(gram)) + 1e-300
        return int((np.linalg.eigvalsh(gram / lengths / lengths[:, None]) > 1e-12).sum())

    return rank(np.vstack([flat, *effect_columns])) - rank(flat)


def effects_decay(data: Reduced, terms: Terms, grown: tuple[Scale, ...], flat: Floats) -> float:
    """Each dimension that the growing scales spread over costs a power, unless the columns `flat` have it."""
    others = (*terms.smooths, *terms.processes)
    dimensions = sum(term.dimensions(data) for term in others if term.scales[0] in grown)
    return effect_rank(data, grown_columns(terms, grown), flat) + dimensions


def grown_columns(terms: Terms, grown: tuple[Scale, ...]) -> list[tuple[int, int]]:
    """The factor and the column of each group effect that has one of these scales."""
    return [
        (term.factor, column)
        for term in terms.groups
        for column, scale in enumerate(term.scales)
        if scale in grown
    ]

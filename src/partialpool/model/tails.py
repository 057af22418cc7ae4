"""How heavy the posterior's tails are, as docs/method.md derives it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.numerics.arrays import Floats
from partialpool.terms.collection import Terms
from partialpool.terms.covariance import Covariance
from partialpool.terms.space import Scale, Space


@dataclass(frozen=True)
class Tail:
    """Along `axes` together, the posterior has moments only of orders below `bound`."""

    axes: tuple[int, ...]
    names: tuple[str, ...]  # the parameters that grow
    bound: float


def scale_tails(space: Space, decay: Callable[[tuple[Scale, ...]], float]) -> list[Tail]:
    """The heavy tails of the scales, alone and together.

    `decay` gives the power at which the likelihood falls as the scales grow.
    """
    heavy: list[tuple[int, Scale, tuple[str, ...]]] = []
    for block, coordinates in zip(space.blocks, space.coordinates, strict=True):
        scales = block.scales if isinstance(block, Covariance) else [block]
        for i, scale in enumerate(s for s in scales if isinstance(s, Scale) and s.axes):
            names = [scale.parameters[0].name]
            if (
                isinstance(block, Covariance)
                and block.uncentre[0, 1:].any()
                and not block.priors_at_zero
            ):
                names.append(
                    block.parameters[0].name
                )  # at x = 0 the intercept takes on a slope's tail
            if scale.prior.moments < 3:
                heavy.append((coordinates.start + i, scale, tuple(names)))
    sizes = range(1, len(heavy) + 1) if len(heavy) <= 6 else (1, len(heavy))
    tails = []
    for chosen in (subset for size in sizes for subset in combinations(heavy, size)):
        axes, grown, named = zip(*chosen, strict=True)
        bound = decay(grown) + sum(scale.prior.moments for scale in grown)
        if bound < 3:
            tails.append(
                Tail(axes, tuple(dict.fromkeys(n for names in named for n in names)), bound)
            )
    return tails


def effect_rank(data: Reduced, columns: list[tuple[int, int]], flat: Floats) -> float:
    """The dimensions that these (factor, column) effects add to the columns `flat` (p, R)."""
    pieces = []
    for f, t in columns:
        z, codes = data.linear.z[f][t], data.linear.codes[f]
        present = np.flatnonzero(np.bincount(codes, z != 0))
        if len(present) > len(flat) + 40:
            return math.inf
        pieces.append((codes == present[:, None]) * z)

    def rank(matrix: Floats) -> int:
        gram = matrix @ matrix.T
        lengths = np.sqrt(np.diag(gram)) + 1e-300
        return int((np.linalg.eigvalsh(gram / lengths / lengths[:, None]) > 1e-12).sum())

    return rank(np.vstack([flat, *pieces])) - rank(flat)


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

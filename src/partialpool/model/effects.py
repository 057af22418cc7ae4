"""What models with normal group effects share: their blocks, their draws and their description."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from partialpool.data.labels import distinct, rank_integers
from partialpool.data.reduced import Linear, Reduced
from partialpool.errors import counted, plain, quoted
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Ints
from partialpool.spec.options import PLUG_INS
from partialpool.terms.groups import Covariance
from partialpool.terms.space import Scale, Space

FEW_GROUPS = 4


@dataclass(frozen=True)
class Tail:
    """Along `axes` together, the posterior has moments only of orders below `bound`."""

    axes: tuple[int, ...]
    names: tuple[str, ...]  # the parameters that grow
    bound: float


def named_groups(queries: Iterable[Linear], factor: int = 0) -> Ints:
    """The codes of the groups that these sums name, in order: new groups come first."""
    return rank_integers(np.concatenate([query.codes[factor] for query in queries]))[0]


def distinct_nodes(theta: Floats) -> tuple[Ints, Ints]:
    """One row of each distinct theta, and each row's kind."""
    return distinct([np.zeros(len(theta)), *theta.T])


def sum_effects(
    queries: Sequence[Linear],
    roots: list[Floats],
    draw_seen: Callable[[list[Ints]], list[Floats]],
    draw_standard: Callable[[tuple[int, ...]], Floats],
) -> list[Floats]:
    """Each query's z.b (K, M), with one draw of each group that any of them names.

    `draw_seen` gives effects (q, K, groups) for each factor's groups with data.
    """
    named = [named_groups(queries, f) for f in range(len(roots))]
    seen = draw_seen([codes[codes >= 0] for codes in named])
    sums: list[Floats] = [np.zeros((1, len(query))) for query in queries]
    for f, (codes, root, effects) in enumerate(zip(named, roots, seen, strict=True)):
        if not root.shape[1]:  # a factor that has only paths
            continue
        if new := int((codes < 0).sum()):
            standard = draw_standard((root.shape[1], len(root), new))
            effects = np.concatenate(
                [lanes.times(root.transpose(1, 2, 0)[..., None], standard), effects], 2
            )
        for i, query in enumerate(queries):
            own = effects.take(np.searchsorted(codes, query.codes[f]), axis=2)
            sums[i] = sums[i] + lanes.dot(own, query.z[f][:, None])
    return sums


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


def few_groups_notes(data: Reduced, scales: Sequence[Sequence[Scale]], method: str) -> list[str]:
    return [
        f"With only {counted(len(factor), 'group')} of {quoted(factor.name)}, the prior drives "
        f"{plain(free[0].parameters[0].name)} and with it the intervals. "
        "If you know how much such groups differ, say so in a prior."
        for factor, own in zip(data.factors, scales, strict=True)
        if len(factor) <= FEW_GROUPS
        and method not in PLUG_INS
        and (free := [s for s in own if s.axes])
    ]

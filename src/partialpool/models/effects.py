"""What models with normal group effects share: their blocks, their draws and their description."""

import math
from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np

from partialpool.arrays import Floats, Ints
from partialpool.data.design import INTERCEPT, Column
from partialpool.data.reduced import Linear, Reduced
from partialpool.errors import counted, plain, quoted
from partialpool.models import lanes
from partialpool.models.base import Tail
from partialpool.models.covariance import Covariance
from partialpool.models.space import Scale, Space
from partialpool.spec.request import PLUG_INS
from partialpool.spec.syntax import show

FEW_GROUPS = 4


def sum_effects(
    queries: Sequence[Linear],
    roots: list[Floats],
    draw_seen: Callable[[list[Ints]], list[Floats]],
    draw_standard: Callable[[tuple[int, ...]], Floats],
) -> list[Floats]:
    """Each query's z.b (K, M), with one draw of each group that any of them names.

    `draw_seen` gives effects (q, K, groups) for each factor's groups with data.
    """
    named = [np.unique(np.concatenate([q.codes[f] for q in queries])) for f in range(len(roots))]
    seen = draw_seen([codes[codes >= 0] for codes in named])
    sums: list[Floats] = [np.zeros((1, len(query))) for query in queries]
    for f, (codes, root, effects) in enumerate(zip(named, roots, seen, strict=True)):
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


def effect_rank(
    data: Reduced, columns: list[tuple[int, int]], flat: Floats, rows: Floats | float = 1.0
) -> float:
    """The dimensions that these (factor, column) effects add to the columns `flat` (p, R)."""
    pieces = []
    for f, t in columns:
        z, codes = data.linear.z[f][t] * rows, data.linear.codes[f]
        present = np.flatnonzero(np.bincount(codes, z != 0))
        if len(present) > len(flat) + 40:
            return math.inf
        pieces.append((codes == present[:, None]) * z)

    def rank(matrix: Floats) -> int:
        gram = matrix @ matrix.T
        lengths = np.sqrt(np.diag(gram)) + 1e-300
        return int((np.linalg.eigvalsh(gram / lengths / lengths[:, None]) > 1e-12).sum())

    return rank(np.vstack([flat * rows, *pieces])) - rank(flat * rows)


def _sum_of(columns: Sequence[Column], symbol: str) -> list[str]:
    names = [symbol if c.name == INTERCEPT else f"{symbol}·{plain(c.name, 40)}" for c in columns]
    return names if len(names) <= 6 else [*names[:5], "…"]


def predictor_text(data: Reduced, effects: bool = True) -> str:
    """Such as: Intercept + b·cycle + u[cell] + u[cell]·cycle"""
    parts = [INTERCEPT if part == "b" else part for part in _sum_of(data.design.fixed, "b")]
    for factor in data.factors if effects else ():
        parts += _sum_of(factor.effects.columns, f"u[{plain(factor.name, 40)}]")
    if data.design.formula.offset is not None and data.offset.any():
        parts.append(plain(show(data.design.formula.offset), 40))
    return " + ".join(parts) or "0"


def exchangeable_text(data: Reduced, f: int) -> str:
    factor = data.factors[f]
    given = [show(v) for v in data.design.formula.variables if v in factor.constant]
    given += [data.factors[outer].name for outer in factor.enclosing]
    apart = f", given {', '.join(map(plain, given))}: nothing else" if given else ": nothing"
    return (
        f"The {len(factor):,} groups of {plain(factor.name)} are taken as exchangeable{apart} "
        "known beforehand sets one apart from the rest."
    )


def group_layers(
    data: Reduced, blocks: list[list[Covariance]], shape: str = "Normal(0, {})"
) -> list[tuple[str, str]]:
    layers = []
    for f, factor in enumerate(data.factors):
        parts = [
            shape.format(
                ", ".join(plain(p.name) for p in block.parameters[:6]) + ", …" * (block.q > 3)
            )
            for block in blocks[f]
        ]
        layers.append(
            (exchangeable_text(data, f), f"u[{plain(factor.name, 40)}] ~ {' and '.join(parts)}")
        )
    return layers


def own_value_remarks(data: Reduced) -> list[str]:
    remarks = []
    for factor in data.factors:
        for t, term in enumerate(factor.effects.columns):
            inside = [c for c in data.design.fixed if factor.includes(t, c)]
            added = [c.name for c in inside if c.parts != term.parts]
            added += [f"the effect of its {data.factors[outer].name}" for outer in factor.enclosing]
            if added:
                remarks.append(
                    f"Each {plain(factor.name)}'s {plain(term.name)} includes {_few(added)}."
                )
    return remarks


def _few(names: list[str]) -> str:
    return ", ".join(map(plain, names[:6])) + (
        f" and {len(names) - 6} more" if len(names) > 6 else ""
    )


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

"""Columns that follow from earlier ones are left out, as in lme4."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from partialpool.data.design import INTERCEPT, Alias, Column, Design
from partialpool.data.reduced import Reduced
from partialpool.errors import listing, quoted
from partialpool.numerics.arrays import Floats, consecutive, triangular_root
from partialpool.spec.priors import Priors

_LEFT_OVER = 1e-9  # the share of a centred column that the earlier ones must leave unexplained
_ROUNDING = 1e-14  # of a column's mean, which centring leaves behind


def _aliases(columns: Sequence[Column], x: Floats, one: Floats) -> list[Alias]:
    """`x` (p, R) has these columns, and `one` is the intercept's.

    In the triangular root of x'x, a column's diagonal entry is the length of what the earlier
    columns leave of it. The first column where that is negligible goes, and then the next.
    """
    means = np.zeros(len(x))
    if len(x) > 1 and columns[0].name == INTERCEPT:
        # Centring keeps the digits of a column that lies far from zero, such as a timestamp.
        means[1:] = x[1:] @ one / (one @ one)
        x = x - np.outer(means, one)
    root = triangular_root(x)
    one_length = float(np.linalg.norm(one))  # the root of the number of rows
    lengths = np.linalg.norm(root, axis=0)
    negligible = np.maximum(_LEFT_OVER * lengths, _ROUNDING * one_length * np.abs(means))
    kept = list(range(len(x)))
    aliases = []
    while len(dependent := np.flatnonzero(np.diag(root) <= negligible[kept])):
        place = int(dependent[0])
        earlier = kept[:place]
        dropped = kept.pop(place)
        # Regress it on the earlier columns, and clear the loadings that are mere rounding.
        rounding = 100 * negligible[dropped]
        loadings = np.linalg.solve(root[:place, :place], root[:place, place])
        loadings[np.abs(loadings) * lengths[earlier] <= rounding] = 0
        # The intercept takes what centring removed.
        level = means[dropped] - loadings @ means[earlier]
        if abs(level) * one_length > rounding:
            loadings[:1] += level
        others = tuple(columns[earlier[i]] for i in np.flatnonzero(loadings))
        slack = 1e3 * negligible[dropped] / one_length
        aliases.append(Alias(columns[dropped], others, loadings[loadings != 0], slack))
        root = triangular_root(np.delete(root, place, axis=1).T)
    return aliases


def without_aliases(data: Reduced, priors: Priors) -> Design:
    """A column whose coefficient is known needs no estimate, so it stays."""
    design = data.design
    aliases = []

    def kept(columns: Sequence[Column], x: Floats, prefix: str = "") -> tuple[Column, ...]:
        free = [i for i, c in enumerate(columns) if not priors.is_known(prefix + c.name, "coef")]
        free_x = x if len(free) == len(x) else x[free]
        left_out = _aliases([columns[i] for i in free], free_x, data.one)
        aliases.extend(left_out)
        return tuple(c for c in columns if all(c != alias.column for alias in left_out))

    if design.formula.curve:  # its coefficients all have proper priors
        return design
    fixed = kept(design.fixed, data.linear.x)
    own = {}
    spans = consecutive(map(len, design.own.values()))
    for (name, columns), span in zip(design.own.items(), spans, strict=True):
        assert data.linear.own is not None
        own[name] = kept(columns, data.linear.own[span], f"{name}.")
    return replace(design, fixed=fixed, own=own, aliases=tuple(aliases))


def relation(alias: Alias) -> str:
    name = quoted(alias.column.name)
    others = [column.name for column in alias.others]
    if others in ([], [INTERCEPT]):
        return f"{name} is the same in every fitted row"
    return f"{name} is collinear with {listing(others)} in the fitted rows"


def alias_warnings(design: Design) -> tuple[str, ...]:
    if not design.aliases:
        return ()
    names = listing(alias.column.name for alias in design.aliases)
    reasons = "; ".join(map(relation, design.aliases[:3]))
    return (f"Left out {names}, whose effect can't be told from the others': {reasons}.",)

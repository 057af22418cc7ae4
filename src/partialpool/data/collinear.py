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
    """`x` (p, R) has these columns, and `one` is the intercept's."""
    means = np.zeros(len(x))
    if len(x) > 1 and columns[0].name == INTERCEPT:
        # Centring keeps the digits of a column that lies far from zero, such as a timestamp.
        means[1:] = x[1:] @ one / (one @ one)
        x = x - np.outer(means, one)
    root, rows = triangular_root(x), float(np.linalg.norm(one))
    lengths = np.linalg.norm(root, axis=0)
    least = np.maximum(_LEFT_OVER * lengths, _ROUNDING * rows * np.abs(means))
    kept, aliases = list(range(len(x))), []
    while len(dependent := np.flatnonzero(np.diag(root) <= least[kept])):
        place = int(dependent[0])
        earlier, dropped = kept[:place], kept.pop(place)
        loadings = np.linalg.solve(root[:place, :place], root[:place, place])
        loadings[np.abs(loadings) * lengths[earlier] <= 100 * least[dropped]] = 0
        level = means[dropped] - loadings @ means[earlier]
        loadings[:1] += level * (abs(level) * rows > 100 * least[dropped])
        others = tuple(columns[earlier[i]] for i in np.flatnonzero(loadings))
        slack = 1e3 * least[dropped] / rows
        aliases.append(Alias(columns[dropped], others, loadings[loadings != 0], slack))
        root = triangular_root(np.delete(root, place, axis=1).T)
    return aliases


def without_aliases(data: Reduced, priors: Priors) -> Design:
    """A column whose coefficient is known needs no estimate, so it stays."""
    design, aliases = data.design, []

    def kept(columns: Sequence[Column], x: Floats, prefix: str = "") -> tuple[Column, ...]:
        free = [i for i, c in enumerate(columns) if not priors.is_known(prefix + c.name, "coef")]
        found = _aliases(
            [columns[i] for i in free], x if len(free) == len(x) else x[free], data.one
        )
        aliases.extend(found)
        return tuple(c for c in columns if all(c != alias.column for alias in found))

    if design.formula.curve:  # its coefficients all have proper priors
        return design
    fixed, own = kept(design.fixed, data.linear.x), {}
    spans = consecutive(map(len, design.own.values()))
    for (name, columns), span in zip(design.own.items(), spans, strict=True):
        assert data.linear.own is not None
        own[name] = kept(columns, data.linear.own[span], f"{name}.")
    return replace(design, fixed=fixed, own=own, aliases=tuple(aliases))


def relation(alias: Alias) -> str:
    name, others = quoted(alias.column.name), [column.name for column in alias.others]
    if others in ([], [INTERCEPT]):
        return f"{name} is the same in every fitted row"
    return f"{name} is collinear with {listing(others)} in the fitted rows"


def alias_warnings(design: Design) -> tuple[str, ...]:
    if not design.aliases:
        return ()
    names = listing(alias.column.name for alias in design.aliases)
    reasons = "; ".join(map(relation, design.aliases[:3]))
    return (f"Left out {names}, whose effect can't be told from the others': {reasons}.",)

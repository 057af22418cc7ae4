"""A design matrix in which a fixed factor of many levels costs no more than one column does."""

from typing import NamedTuple

import numpy as np

from partialpool.numerics.arrays import Floats, Ints, sum_by

_MANY_LEVELS = 24  # with fewer, a dense product is as quick


class Columns(NamedTuple):
    """x (p, R), split into columns of which no two share a row, such as a factor's levels, and the others."""

    levels: Ints  # the places of the first kind; empty unless they are many
    others: Ints
    codes: Ints  # (R,): the place among `levels` of each row's own
    values: Floats  # (R,): its entry there, or zero if the row has none
    dense: Floats  # (others, R)

    @classmethod
    def plain(cls, x: Floats) -> "Columns":
        none = np.zeros(0, np.int64)
        return cls(none, np.arange(len(x)), none, np.zeros(0), x)

    @classmethod
    def of(cls, x: Floats) -> "Columns":
        levels = _disjoint(x) if len(x) >= _MANY_LEVELS else []
        if len(levels) < _MANY_LEVELS:
            return cls.plain(x)
        codes = np.zeros(x.shape[1], np.int64)
        values = np.zeros(x.shape[1])
        for code, (place, rows) in enumerate(levels):
            codes[rows] = code
            values[rows] = x[place, rows]
        places = np.array([place for place, _ in levels])
        others = np.delete(np.arange(len(x)), places)
        return cls(places, others, codes, values, x[others])

    def level_products(self, weights: Floats) -> tuple[Floats, Floats]:
        """Each level's weighted sum of squares, and its products (others, levels) with the other columns."""
        count = len(self.levels)
        weighted = weights * self.values
        products = [sum_by(self.codes, weighted * column, count) for column in self.dense]
        return sum_by(self.codes, weighted * self.values, count), np.reshape(products, (-1, count))

    def sums_by(self, groups: Ints, weights: Floats, count: int) -> Floats:
        """(p, count): each column's weighted sum over the rows of each group."""
        sums = np.empty((len(self.levels) + len(self.others), count))
        for place, column in zip(self.others, self.dense, strict=True):
            sums[place] = sum_by(groups, weights * column, count)
        if len(self.levels):
            cells = self.codes * count + groups
            by_cell = sum_by(cells, weights * self.values, len(self.levels) * count)
            sums[self.levels] = by_cell.reshape(-1, count)
        return sums

    def grams(self, weights: Floats) -> Floats:
        """(K, p, p): x diag(w) x', for each row w of `weights` (K, R)."""
        of_others = (self.dense * weights[:, None]) @ self.dense.T
        if not len(self.levels):
            return of_others
        p = len(self.levels) + len(self.others)
        grams = np.zeros((len(weights), p, p))
        grams[:, self.others[:, None], self.others] = of_others
        for gram, node_weights in zip(grams, weights, strict=True):
            squares, products = self.level_products(node_weights)
            gram[self.levels, self.levels] = squares
            gram[self.others[:, None], self.levels] = products
            gram[self.levels[:, None], self.others] = products.T
        return grams


def _disjoint(x: Floats) -> list[tuple[int, Ints]]:
    """Columns that share no row, each with its rows. Taking the sparsest first finds the finest factor."""
    nonzero = x != 0
    counts = nonzero.sum(axis=1)
    if np.sort(counts)[:_MANY_LEVELS].sum() > x.shape[1]:
        return []
    taken = np.zeros(x.shape[1], bool)
    chosen: list[tuple[int, Ints]] = []
    for place in np.argsort(counts, kind="stable").tolist():
        rows = np.flatnonzero(nonzero[place])
        if len(rows) and not taken[rows].any():
            taken[rows] = True
            chosen.append((place, rows))
    return chosen

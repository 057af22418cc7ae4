"""An order of elimination that fills little in, and the pattern of the factor that follows from it.

Levels are eliminated in rounds, each of which takes all that have fewer neighbours than any of their
own neighbours (Luby, 1986). A nested factor goes in one round and fills nothing in. A path of n
levels goes in about log n, so none of its levels has many ancestors. What is left once all levels
have many neighbours is factored densely.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy import sparse

from partialpool.errors import InputError
from partialpool.numerics import costs
from partialpool.numerics.arrays import Bools, Ints, sum_by
from partialpool.solvers.base import Effects
from partialpool.solvers.sparse.cholesky import Pattern

_GOLDEN = (5**0.5 - 1) / 2  # its multiples break ties evenly
# A sparse column costs its length squared, and LAPACK is about this squared times faster for each entry.
_DENSE_ADVANTAGE = 5
_SHORT = 100  # LAPACK has no such advantage over a column shorter than this
_LEAST_SHARE = 0.02  # of the levels that are left, which a round must take to be worth its time
_MOST_NEIGHBOURS = 2e8  # over all levels


def _neighbours(terms: Sequence[Effects], offsets: Ints) -> sparse.csr_array:
    """Levels are neighbours if they share a row or the prior joins them, and each is its own."""
    every = np.arange(offsets[-1])
    in_rows = [offsets[t] + levels for t, term in enumerate(terms) for levels in term.rows.levels]
    linked = [offsets[t] + term.links for t, term in enumerate(terms) if term.links is not None]
    first, second = np.hstack([[every[:0]] * 2, *linked, *combinations(in_rows, 2)])
    places = np.concatenate([every, first, second]), np.concatenate([every, second, first])
    return sparse.csr_array((np.ones(len(places[0]), bool), places), (len(every), len(every)))


def _next_round(graph: sparse.csr_array, terms: Ints) -> Bools:
    """The levels to eliminate now, of which no two are neighbours. `terms` has each level's term."""
    count = len(terms)
    degrees = np.diff(graph.indptr)
    # A whole term goes before one whose levels have more neighbours, so nesting is kept.
    mean_degrees = sum_by(terms, degrees) / np.maximum(np.bincount(terms), 1)
    ranks = np.argsort(np.argsort(mean_degrees, kind="stable"))
    keys = ranks[terms] * (count + 1.0) + degrees + np.arange(count) * _GOLDEN % 1
    first_among_neighbours = np.minimum.reduceat(keys[graph.indices], graph.indptr[:-1]) == keys
    cheaper_if_sparse = degrees <= 1 + max(count / _DENSE_ADVANTAGE, min(count / 2, _SHORT))
    return np.asarray(first_among_neighbours & cheaper_if_sparse)


def _rounds(graph: sparse.csr_array, term_of: Ints) -> tuple[Ints, int, Ints]:
    """All levels in their order, and how many of them are sparse.

    Also gives (2, entries): each sparse level beside each neighbour that it had when it was eliminated.
    """
    remaining = np.arange(len(term_of))
    order = []
    entries = [np.zeros((2, 0), np.int64)]
    while count := len(remaining):
        chosen = _next_round(graph, term_of[remaining])
        if chosen.sum() < (_LEAST_SHARE * count if count < costs.BLAS_THREADED else 1):
            break
        neighbours = graph[chosen]
        eliminated = np.repeat(remaining[chosen], np.diff(neighbours.indptr))
        entries.append(np.array([eliminated, remaining[neighbours.indices]]))
        order.append(remaining[chosen])
        remaining = remaining[~chosen]
        if len(remaining):
            # An eliminated level's neighbours all become neighbours of each other.
            neighbours = neighbours[:, ~chosen]
            graph = graph[~chosen][:, ~chosen] + (neighbours.T @ neighbours).tocsr()
        if graph.nnz > _MOST_NEIGHBOURS:
            break
    return np.concatenate([*order, remaining]), len(term_of) - len(remaining), np.hstack(entries)


def _effect_entries(level_entries: Ints, firsts: Ints, widths: Ints) -> tuple[Ints, Ints]:
    """The columns and rows of L's sparse entries, sorted. Two neighbours join all their effects."""
    eliminated, neighbours = level_entries
    count = int(widths.sum())
    keys = [np.zeros(0, np.int64)]
    for a, b in np.ndindex((widths.max(initial=0),) * 2):
        column = firsts[eliminated] + a
        row = firsts[neighbours] + b
        kept = (a < widths[eliminated]) & (b < widths[neighbours]) & (row >= column)
        keys.append(column[kept] * count + row[kept])
    columns, rows = np.divmod(np.sort(np.concatenate(keys)), max(count, 1))
    return columns, rows


def _pattern(columns: Ints, rows: Ints, sparse_count: int, dense: int) -> Pattern:
    """The dense square follows the sparse entries. Its row i, from the diagonal on, is a column of L."""
    count = sparse_count + dense
    bounds = np.searchsorted(columns, np.arange(sparse_count + 1))
    i = np.arange(dense)
    starts = np.append(bounds[:-1], len(rows) + i * (dense + 1))
    ends = np.append(bounds[1:], len(rows) + (i + 1) * dense)
    skips = np.append(np.zeros(sparse_count, np.int64), -i * dense)
    # The last entry only keeps the look-up of the last column's parent within bounds.
    rows = np.concatenate([rows, sparse_count + i, [count]])
    parents = np.where(ends - starts > 1, rows[starts + skips + 1], count)
    return Pattern(starts, ends, skips, rows.astype(np.uint32), parents, sparse_count)


def analyse(terms: Sequence[Effects]) -> tuple[Pattern, list[Ints]]:
    """The pattern of L; and by term, the first effect of each level in the order of elimination."""
    counts = [term.count for term in terms]
    offsets = np.cumsum([0, *counts])
    term_of = np.repeat(np.arange(len(terms)), counts)
    order, sparse_levels, level_entries = _rounds(_neighbours(terms, offsets), term_of)
    widths = np.array([len(term.rows.z) for term in terms], np.int64)[term_of]
    firsts = np.empty(len(order), np.int64)
    firsts[order] = np.cumsum(widths[order]) - widths[order]
    sparse_count = int(widths[order[:sparse_levels]].sum())
    dense = int(widths.sum()) - sparse_count
    if dense > costs.MOST_FACTORED:
        raise InputError(
            f"The group terms cross each other in {dense:,} effects, past the limit of "
            f"{costs.MOST_FACTORED:,} for this model. Merge rare levels, or remove one of the terms."
        )
    columns, rows = _effect_entries(level_entries, firsts, widths)
    firsts_by_term: list[Ints] = np.split(firsts, offsets[1:-1]) if terms else []
    return _pattern(columns, rows, sparse_count, dense), firsts_by_term


def entries_of(pattern: Pattern, first: Ints, second: Ints) -> Ints:
    """The places of the entries that join these effects."""
    column = np.minimum(first, second)
    row = np.maximum(first, second)
    places = pattern.starts[column] + row - column
    # That is right for a diagonal, and for a dense column. The others are searched by halving.
    sought = np.flatnonzero((column < pattern.sparse) & (row > column))
    low = pattern.starts[column[sought]] + 1
    high = pattern.ends[column[sought]] - 1
    row = row[sought]
    while (low < high).any():
        middle = (low + high) // 2
        before = pattern.rows[middle] < row
        low = np.where(before, middle + 1, low)
        high = np.where(before, high, middle)
    places[sought] = low
    return np.asarray(places)

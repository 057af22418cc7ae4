"""Which terms lie within which, and how much that leaves to be factored densely."""

from collections.abc import Iterable, Sequence

import numpy as np

from partialpool.solvers.base import Effects


def enclosing_terms(terms: Sequence[Effects]) -> list[tuple[int, ...]]:
    """For each term, the terms that enclose it: each of its levels meets only one level of theirs."""
    codes = [term.rows.levels[0] for term in terms]
    enclosing: list[tuple[int, ...]] = []
    for inner, term in enumerate(terms):
        coarser = [t for t, other in enumerate(terms) if (other.count, t) < (term.count, inner)]
        if not coarser:
            enclosing.append(())
            continue
        # Each row is compared with one example row of its own level.
        example = np.zeros(term.count, np.int64)
        example[codes[inner]] = np.arange(len(codes[inner]))
        peers = example[codes[inner]]
        enclosing.append(tuple(t for t in coarser if (codes[t][peers] == codes[t]).all()))
    return enclosing


def largest_chain(sizes: Sequence[int], enclosing: Sequence[Sequence[int]]) -> list[int]:
    """Terms that each enclose the last, with the most effects in all. Eliminating them fills nothing in."""

    def longest(starts: Iterable[int]) -> list[int]:
        chains = ([t, *longest(enclosing[t])] for t in starts)
        return max(chains, key=lambda chain: sum(sizes[t] for t in chain), default=[])

    return longest(range(len(sizes)))


def crossed_effects(sizes: Sequence[int], enclosing: Sequence[Sequence[int]]) -> int:
    """How many effects an exact solver may have to factor densely."""
    return sum(sizes) - sum(sizes[t] for t in largest_chain(sizes, enclosing))

"""Fewer normal rows with the same likelihood, where many share all their levels."""

from collections.abc import Sequence

import numpy as np

from partialpool.data.labels import distinct
from partialpool.numerics.arrays import Floats, consecutive, triangular_root
from partialpool.solvers.base import Design, Effects
from partialpool.solvers.tree.projection import project

_FEWEST_ROWS = 1_000  # below which a node costs next to nothing anyway


def merge_cells(terms: Sequence[Effects], columns: Floats) -> tuple[Sequence[Effects], Floats]:
    """A cell's rows give way to the triangle of their QR factorisation, if that halves the rows.

    What the cells' effects can't explain becomes a few last rows that have no effects.
    """
    count = columns.shape[1]
    widths = [len(term.rows.z) for term in terms]
    if count < _FEWEST_ROWS or any(len(term.rows.levels) > 1 for term in terms):
        return terms, columns
    examples, cells = distinct([term.rows.levels[0] for term in terms])
    if 2 * len(examples) > count:
        return terms, columns
    projection = project(np.vstack([term.rows.z for term in terms]), columns, cells, len(examples))
    # A triangle's rows of zeros are dropped.
    row, cell = np.nonzero(np.einsum("aaj->aj", projection.r))
    unexplained = triangular_root(projection.residual).T
    z = np.pad(projection.r[row, :, cell].T, [(0, 0), (0, len(columns))])
    sources = np.pad(examples[cell], (0, len(columns)))
    merged = [
        term._replace(rows=Design.of_groups(term.rows.levels[0, sources], z[span]))
        for term, span in zip(terms, consecutive(widths), strict=True)
    ]
    return merged, np.hstack([projection.c[row, :, cell].T, unexplained])

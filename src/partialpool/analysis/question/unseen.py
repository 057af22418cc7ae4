"""What a fit can answer although it never saw it, such as a new group, and what it must refuse."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from partialpool.data.design import Column, Design
from partialpool.data.labels import distinct, find_labels, look_up, loosely
from partialpool.data.reduce.collinear import relation
from partialpool.data.reduced import Linear, Reduced
from partialpool.errors import InputError, listing, quoted
from partialpool.numerics.arrays import Floats, Ints
from partialpool.spec.syntax import Node


def refuse_respelt_labels(design: Design, name: str, values: pl.Series) -> None:
    """A new label that is a fitted one but for its case, a dash or the like is seldom a new group."""
    if values.dtype.is_numeric():  # `find_labels` compares those as numbers
        return
    levels = design.levels[name]
    labels, codes = find_labels(name, values.unique(maintain_order=True), levels)
    if name not in design.loose_levels:
        keys = loosely(levels)
        # Where fitted labels differ only so, as ids such as aB3 and Ab3 do, the marks have a meaning.
        design.loose_levels[name] = keys if keys.n_unique() == len(keys) else keys.clear()
    new = labels.filter(codes < 0)
    alike = look_up(loosely(new), design.loose_levels[name])
    for place in np.flatnonzero(alike >= 0)[:1]:
        raise InputError(
            f"{quoted(name)} has no label {quoted(new[int(place)])}, but has {quoted(levels[int(alike[place])])}. "
            "Spell the labels as in the fitted rows; or give a new group a label that is clearly another."
        )


def unmatched_warnings(data: Reduced, codes: Sequence[Ints]) -> list[str]:
    """For rows to average. One label that the fit never saw asks for a new group; many are a mismatch."""
    warnings = []
    for factor, factor_codes in zip(data.factors, codes, strict=True):
        if factor_codes.max() >= 0:
            continue
        message = f"No label of {quoted(factor.name)} in these rows is among the fitted {listing(factor.labels.head(4))}"
        if len(factor) > 4:
            message += " and so on"
        if factor_codes.min() < factor_codes.max():
            raise InputError(
                f"{message}. Spell the labels as in the fitted rows; or, for groups that are all new, use predict()."
            )
        warnings.append(f"{message}, so the answer is for one new group.")
    return warnings


def refuse_inestimable(design: Design, variables: Mapping[Node, Floats], numbered: bool) -> None:
    """Rows that need a coefficient which the fitted rows could not give. `numbered` ones are the user's own."""

    def refuse(row: int, cause: str) -> None:
        raise InputError(f"In row {row + 1:,}, {cause}" if numbered else cause)

    def values(column: Column) -> Floats | float:
        factors = (variables[v] if k is None else variables[v] == k for v, k in column.parts)
        return math.prod(factors, start=1.0)

    for categories, cells in design.cells.items():
        both = [np.append(seen, variables[v]) for v, seen in zip(categories, cells, strict=True)]
        fitted, asked = np.split(distinct(both)[1], [cells.shape[1]])
        for row in np.flatnonzero(~np.isin(asked, fitted))[:1]:
            cell = ", ".join(design.setting(v, variables[v][row]) for v in categories)
            refuse(
                row,
                f"{quoted(cell)} is a combination that the fit never saw, so its effect is not known.",
            )
    for alias in design.aliases:
        summands = [a * values(c) for a, c in zip(alias.loadings, alias.others, strict=True)]
        departure = np.abs(values(alias.column) - sum(summands))
        for row in np.flatnonzero(departure > alias.slack + 1e-12 * sum(map(np.abs, summands)))[:1]:
            refuse(
                row,
                f"{relation(alias)}, but not here, so its effect is needed and not known. "
                "Ask about rows like the fitted ones, or take it out of the formula.",
            )


def refuse_moved_groups(data: Reduced, rows: Linear) -> None:
    """In a conjugate family, covariates belong to the group."""
    (codes,) = rows.codes
    (factor,) = data.factors
    fitted = data.linear.x[:, factor.example[np.maximum(codes, 0)]]
    for row in np.flatnonzero((codes >= 0) & ~np.isclose(rows.x, fitted, 1e-9, 0).all(axis=0))[:1]:
        raise InputError(
            f"In row {row + 1:,}, {quoted(factor.labels[int(codes[row])])} has other covariates than it was fitted with. "
            "In this family they belong to the group: correct them, or give the row a new label."
        )

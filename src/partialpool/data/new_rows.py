"""Rows to predict, coded as the fitted ones were."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from partialpool.arrays import Ints
from partialpool.data.compress import Rows, as_rows
from partialpool.data.design import matrix, monomials
from partialpool.data.labels import as_text, joined, look_up
from partialpool.data.reduced import Linear, Observed, Reduced
from partialpool.data.source import collect, open_source
from partialpool.data.table import Table, prepare, wanted_columns
from partialpool.errors import InputError, listing, quoted


def _group_codes(labels: pl.Series, known: pl.Series) -> Ints:
    """Each label never seen gets a negative code of its own."""
    codes = look_up(labels, known)
    if (new := codes < 0).any():
        codes = codes.copy()
        codes[new] = -labels.filter(new).rank("dense").cast(pl.Int64).to_numpy()
    return codes


def new_rows(data: Reduced, new: Any, observes: str, sized: bool) -> Linear:
    """Without `sized`, the rows need no column of errors, trials or exposure."""
    design = data.design
    formula = design.formula if sized else replace(design.formula, size=None, size_kind=None)
    wanted = wanted_columns(formula, response=False)
    if not wanted:
        raise InputError("This model has no predictors and no groups. Its mean is in population().")
    try:
        table = prepare(open_source(new, wanted), formula, observes, design.coding)
    except InputError as error:
        raise InputError(f"In the rows to predict: {error}") from None
    return coded(
        data, table, as_rows(collect(table.frame), table, monomials(formula, design.coding))
    ).linear


def coded(data: Reduced, table: Table, rows: Rows) -> Observed:
    design = data.design
    text = {name: as_text(rows.labels[alias]) for name, alias in table.labels.items()}
    categories = {}
    for variable, name in design.coding.categorical.items():
        categories[variable] = look_up(text[name], design.levels[name])
        for row in np.flatnonzero(categories[variable] < 0)[:1]:
            raise InputError(
                f"In row {row + 1:,}, {quoted(name)} is {quoted(text[name][int(row)])}, which the fit never "
                f"saw, so its effect is not known. Its levels are {listing(design.levels[name])}."
            )
    labels = [joined([text[key] for key in factor.effects.keys]) for factor in data.factors]
    codes = [
        _group_codes(own, factor.labels) for own, factor in zip(labels, data.factors, strict=True)
    ]
    for own, names, factor in zip(codes, labels, data.factors, strict=True):
        for outer in factor.enclosing:
            fitted = data.linear.codes[outer][factor.example[np.maximum(own, 0)]]
            for row in np.flatnonzero((own >= 0) & (fitted != codes[outer]))[:1]:
                raise InputError(
                    f"In row {row + 1:,}, {quoted(factor.name)} {quoted(names[int(row)])} is not in the "
                    f"{quoted(data.factors[outer].name)} that it was fitted in. Correct it, or give it a new label."
                )
    z = tuple(matrix(factor.effects.columns, rows.monomials, categories) for factor in data.factors)
    linear = Linear(
        matrix(design.fixed, rows.monomials, categories), z, tuple(codes), rows.offset, rows.size
    )
    return Observed(
        linear, rows.y, rows.variables | {v: c.astype(float) for v, c in categories.items()}
    )

"""Rows to predict, coded as the fitted ones were."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from partialpool.data.columns.table import Table, prepare, wanted_columns
from partialpool.data.design import Column, Design, matrix, monomials
from partialpool.data.labels import find_labels, joined, look_up
from partialpool.data.read.source import open_source
from partialpool.data.reduce.compress import Rows
from partialpool.data.reduced import Linear, Observed, Reduced
from partialpool.errors import InputError, listing, quoted
from partialpool.numerics.arrays import Floats, Ints
from partialpool.request import Request
from partialpool.spec.formula import Formula
from partialpool.spec.syntax import Node, columns_of


def _group_codes(labels: pl.Series, known: pl.Series) -> Ints:
    """Each label never seen gets a negative code of its own."""
    codes = look_up(labels, known)
    if (new := codes < 0).any():
        codes = codes.copy()
        codes[new] = -labels.filter(new).rank("dense").cast(pl.Int64).to_numpy()
    return codes


def read_rows(
    data: Reduced, new: Any, request: Request, formula: Formula, optional: Sequence[str] = ()
) -> Table:
    """`formula` says what the rows need. Its `optional` parts, such as "size", are read if they are there."""

    def without(parts: Iterable[str]) -> Formula:
        absent: dict[str, Any] = dict.fromkeys(parts)
        return replace(formula, **absent)

    def columns(of: Formula) -> list[str]:
        weights = columns_of(of.weights) if of.weights else ()
        return list(dict.fromkeys([*wanted_columns(of, response=False), *weights]))

    nothing = "This model has no predictors and no groups. Its mean is in population()."
    if not columns(formula):
        raise InputError(nothing)
    try:
        reading = request.reading.for_rows(new)
        source = open_source(new, columns(without(optional)), reading, columns(formula))
        if not source.columns:
            raise InputError(nothing)
        lacking = (
            part
            for part in optional
            if (node := getattr(formula, part)) and set(columns_of(node)) - set(source.columns)
        )
        return prepare(source, without(lacking), request.likelihood, data.design.coding)
    except InputError as error:
        raise InputError(f"In the rows to predict: {error}") from None


def find_categories(design: Design, table: Table, rows: Rows) -> dict[Node, Ints]:
    """Each row's levels of the categorical predictors."""
    categories = {}
    for variable, name in design.coding.categorical.items():
        levels = design.levels[name]
        text, categories[variable] = find_labels(name, rows.labels[table.labels[name]], levels)
        if (unknown := categories[variable] < 0).any():
            row = int(unknown.argmax())
            raise InputError(
                f"In row {row + 1:,}, {quoted(name)} is {quoted(text[row])}, which the fit never "
                f"saw, so its effect is not known. Its levels are {listing(levels)}."
            )
    return categories


def find_codes(data: Reduced, table: Table, rows: Rows) -> tuple[list[Ints], dict[Node, Ints]]:
    """Each row's groups, and its levels of the categorical predictors."""
    categories = find_categories(data.design, table, rows)
    keys = {key for factor in data.factors for key in factor.effects.keys}
    text = {
        key: find_labels(key, rows.labels[table.labels[key]], data.design.levels[key])[0]
        for key in keys
    }
    labels = [joined([text[key] for key in factor.effects.keys]) for factor in data.factors]
    codes = [
        _group_codes(names, factor.labels)
        for names, factor in zip(labels, data.factors, strict=True)
    ]
    _refuse_moved_groups(data, codes, labels)
    return codes, categories


def _refuse_moved_groups(data: Reduced, codes: list[Ints], labels: list[pl.Series]) -> None:
    """A nested group that the fit knows must lie in the same outer group as it did there."""
    for group, names, factor in zip(codes, labels, data.factors, strict=True):
        for outer in factor.enclosing:
            fitted_outer = data.linear.codes[outer][factor.example[np.maximum(group, 0)]]
            moved = (group >= 0) & (fitted_outer != codes[outer])
            if moved.any():
                row = int(moved.argmax())
                raise InputError(
                    f"In row {row + 1:,}, {quoted(factor.name)} {quoted(names[row])} is not in the "
                    f"{quoted(data.factors[outer].name)} that it was fitted in. Correct it, or give it a new label."
                )


def coded(data: Reduced, table: Table, rows: Rows) -> Observed:
    return observed(data.design, rows, *find_codes(data, table, rows))


def observed(
    design: Design, rows: Rows, codes: list[Ints], categories: dict[Node, Ints]
) -> Observed:
    """The rows with their design matrices, given their groups' `codes` and their categories' levels."""

    def matrix_of(columns: Sequence[Column]) -> Floats:
        return matrix(columns, rows.monomials, categories)

    formula = design.formula
    x = matrix_of(design.fixed)
    inputs = np.reshape([rows.variables[v] for v in formula.inputs], (-1, x.shape[1]))
    linear = Linear(
        x=x,
        z=tuple(matrix_of(effects.columns) for effects in design.effects),
        codes=tuple(codes),
        offset=rows.offset,
        size=rows.size,
        own=matrix_of(design.own_columns) if design.own_columns else None,
        penalised=matrix_of(design.penalised) if design.penalised else None,
        inputs=inputs if formula.processes or formula.curve else None,
    )
    variables = rows.variables | {v: code.astype(float) for v, code in categories.items()}
    # A whole weight is so many rows. Any other is taken for a survey's, which is not.
    whole = not formula.weights or (rows.count % 1 == 0).all()
    repeats = rows.count if whole else rows.number
    return Observed(linear, rows.y, variables, rows.censored, repeats, rows.count)


def rows_with(
    design: Design, old: Observed, variables: Mapping[Node, Floats]
) -> tuple[Rows, dict[Node, Ints]]:
    """The old rows with other values of their variables; and the categories among those."""
    categories: dict[Node, Ints] = {
        v: variables[v].astype(np.int64) for v in design.coding.categorical
    }
    numeric = {v: values for v, values in variables.items() if v not in categories}
    ones = np.ones(len(old.y))
    products = {
        m: math.prod((numeric[v] for v in m), start=ones)
        for m in monomials(design.formula, design.coding)
    }
    count = ones if old.repeats is None else old.repeats
    rows = Rows(
        labels=pl.DataFrame(),
        y=old.y,
        size=old.linear.size * ones,
        offset=old.linear.offset * ones,
        number=count,
        count=count,
        variables=numeric,
        monomials=products,
        censored=old.censored,
    )
    return rows, categories

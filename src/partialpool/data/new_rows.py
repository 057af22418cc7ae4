"""Rows to predict, coded as the fitted ones were."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from partialpool.data.compress import Rows
from partialpool.data.design import Design, matrix, monomials
from partialpool.data.labels import find_labels, joined, look_up
from partialpool.data.read.source import open_source
from partialpool.data.reduced import Linear, Observed, Reduced
from partialpool.data.table import Table, prepare, wanted_columns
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
        how = request.reading.for_rows(new)
        source = open_source(new, columns(without(optional)), how, columns(formula))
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


def find_codes(data: Reduced, table: Table, rows: Rows) -> tuple[list[Ints], dict[Node, Ints]]:
    """Each row's groups, and its levels of the categorical predictors."""
    design = data.design
    found = {
        n: find_labels(n, rows.labels[table.labels[n]], own) for n, own in design.levels.items()
    }
    text = {name: labels for name, (labels, _) in found.items()}
    categories = {}
    for variable, name in design.coding.categorical.items():
        categories[variable] = found[name][1]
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
    return codes, categories


def coded(data: Reduced, table: Table, rows: Rows) -> Observed:
    return observed(data.design, rows, *find_codes(data, table, rows))


def observed(
    design: Design, rows: Rows, codes: list[Ints], categories: dict[Node, Ints]
) -> Observed:
    fixed = design.fixed, design.own_columns, design.penalised
    x, own, penalised, *z = (
        matrix(columns, rows.monomials, categories)
        for columns in (*fixed, *(e.columns for e in design.effects))
    )
    inputs = np.reshape([rows.variables[v] for v in design.formula.inputs], (-1, x.shape[1]))
    extras = (values if len(values) else None for values in (own, penalised))
    linear = Linear(x, tuple(z), tuple(codes), rows.offset, rows.size, *extras)
    if design.formula.processes or design.formula.curve:
        linear = replace(linear, inputs=inputs)
    variables = rows.variables | {v: code.astype(float) for v, code in categories.items()}
    # A whole weight is so many rows. Any other is taken for a survey's, which is not.
    whole = not design.formula.weights or (rows.count % 1 == 0).all()
    repeats = rows.count if whole else rows.number
    return Observed(linear, rows.y, variables, rows.censored, repeats, rows.count)


def rows_with(
    design: Design, old: Observed, variables: Mapping[Node, Floats]
) -> tuple[Rows, dict[Node, Ints]]:
    """The old rows with other values of their variables; and the categories among those."""
    categories: dict[Node, Ints] = {
        v: variables[v].astype(np.int64) for v in design.coding.categorical
    }
    numeric, ones = (
        {v: own for v, own in variables.items() if v not in categories},
        np.ones(len(old.y)),
    )
    products = {
        m: math.prod((numeric[v] for v in m), start=ones)
        for m in monomials(design.formula, design.coding)
    }
    count, linear = ones if old.repeats is None else old.repeats, old.linear
    rows = Rows(
        pl.DataFrame(),
        old.y,
        linear.size * ones,
        linear.offset * ones,
        count,
        count,
        numeric,
        products,
        old.censored,
    )
    return rows, categories

"""The first step of a fit: a table in, the arrays that the likelihood needs out."""

from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.data.cells import refuse_amounts
from partialpool.data.compress import (
    Rows,
    as_rows,
    compress_measurements,
    distinct_rows,
    sample_rows,
)
from partialpool.data.design import Design, make_design, matrix, monomials
from partialpool.data.labels import as_text, encode, encode_keys, find_labels, joined
from partialpool.data.memory import bytes_needed, check_memory, usable_bytes
from partialpool.data.new_rows import coded
from partialpool.data.read.source import collect, open_source
from partialpool.data.reduced import Factor, Linear, Reduced
from partialpool.data.table import Table, prepare, wanted_columns
from partialpool.errors import InputError, counted, listing, quoted
from partialpool.numerics.arrays import Floats, Ints
from partialpool.request import Request
from partialpool.spec.formula import Formula
from partialpool.spec.functions import Category
from partialpool.spec.syntax import Name, Node

_PARAMETERS = {False: ("sigma", "sigma_spread"), True: ("dispersion", "alpha", "beta")}  # by counts


def reduce(request: Request, data: Any) -> Reduced:
    formula = request.formula
    table = prepare(
        open_source(data, wanted_columns(formula), request.reading), formula, request.likelihood
    )
    products, measured = monomials(formula, table.coding), not request.likelihood.counts
    width = len(products) + len(table.labels)
    # Known errors seldom repeat, so there is little to merge.
    whole = isinstance(table.frame, nw.DataFrame) or (
        measured and formula.size and table.frame.implementation.is_polars()
    )
    if whole and bytes_needed(table.rows, width) < usable_bytes():
        return assemble(request, table, as_rows(collect(table.frame), table, products))
    if not measured:
        return assemble(request, table, as_rows(distinct_rows(table, width), table, products))
    rows = compress_measurements(table, products, weighted=formula.size is not None)
    reduced = assemble(request, table, rows)
    some = as_rows(sample_rows(table, rows, reduced.factors), table, products)
    return replace(reduced, sampled=coded(reduced, table, some), ranges=rows.ranges)


def assemble(request: Request, table: Table, rows: Rows) -> Reduced:
    encoded = {name: _encode(request.formula, table, name, rows) for name in table.labels}
    levels = {name: own for name, (own, _) in encoded.items()}
    categories = {v: encoded[name][1] for v, name in table.coding.categorical.items()}
    design = make_design(
        request.formula, table.coding, levels, categories, _PARAMETERS[request.likelihood.counts]
    )
    _refuse_saturated(request, design, table.rows)
    check_memory(len(rows.y), len(design.fixed) + sum(len(e.columns) for e in design.effects))
    groups = [encode_keys([encoded[key] for key in effects.keys]) for effects in design.effects]
    codes = [code for _, code in groups]
    constants: Floats = rows.count * request.likelihood.constant(rows.y, rows.size)
    squares: Floats = np.zeros(0)
    if request.likelihood.counts:
        rows, squares, constants, kept = _merge_counts(
            rows, constants, [*codes, *categories.values()]
        )
        codes = [code[kept] for code in codes]
        categories = {v: code[kept] for v, code in categories.items()}
    variables = rows.variables | {v: code.astype(float) for v, code in categories.items()}
    factors = _factors(design, [labels for labels, _ in groups], codes, rows.count, variables)
    return Reduced(
        design=design,
        origin=table.origin,
        linear=Linear(
            matrix(design.fixed, rows.monomials, categories),
            tuple(matrix(e.columns, rows.monomials, categories) for e in design.effects),
            tuple(codes),
        ),
        y=rows.y,
        size=rows.size,
        offset=rows.offset,
        count=rows.count,
        one=rows.monomials[frozenset()],
        variables=variables,
        factors=factors,
        constants=constants,
        squares=squares,
        text_levels={
            name: encoded[name][0]
            for name, alias in table.labels.items()
            if rows.labels[alias].dtype == pl.String
        },
        warnings=_left_out(table, factors),
    )


def _encode(formula: Formula, table: Table, name: str, rows: Rows) -> tuple[pl.Series, Ints]:
    values, stated = rows.labels[table.labels[name]], formula.categories.get(name, Category(name))
    if (
        values.dtype.is_float()
        and (values.abs() > 2 ** (53 if values.dtype == pl.Float64 else 24)).any()
    ):
        raise InputError(
            f"{quoted(name)} holds long ids as floats, which lose their last digits. Read it as integers or text."
        )
    levels, codes = encode(values, [*stated.first, *table.declared.get(name, ())])
    if stated.first:
        found = find_labels(name, pl.Series(stated.first), levels)[1]
        if found[0] < 0 and not stated.complete:
            raise InputError(
                f"{quoted(name)} has no level {quoted(stated.first[0])}. It has {listing(levels)}."
            )
        if stated.complete and len(others := levels[int(found.max()) + 1 :]):
            raise InputError(f"{quoted(name)} also has {listing(others)}. Add that to its levels.")
    plain_text = name in table.plain_text
    if plain_text and Name(name) in table.coding.categorical:
        refuse_amounts(name, levels)
    return levels, codes


def _refuse_saturated(request: Request, design: Design, rows: int) -> None:
    """Counts without groups may have a coefficient each, as the two arms of a trial do."""
    given = request.priors.given
    priors = [given.get(column.name, given.get("coef")) for column in design.fixed]
    free = sum(prior is None or prior.known is None for prior in priors)
    counts = request.likelihood.offset_in_size or request.formula.size is not None
    if free >= rows > 1 and (design.effects or not counts):
        raise InputError(
            f"The formula has {free:,} coefficients for {rows:,} rows, so it would fit anything. "
            "Remove terms, or make a category a group: (1 | name)."
        )


def _merge_counts(
    rows: Rows, constants: Floats, codes: list[Ints]
) -> tuple[Rows, Floats, Floats, Ints | slice]:
    """Adds up rows with the same groups and covariates. Also gives one old row for each new one."""
    count = rows.count
    squares = np.divide(count * rows.y**2, rows.size, out=np.zeros(len(count)), where=rows.size > 0)
    rows = replace(rows, y=count * rows.y, size=count * rows.size)
    if any(code.max() + 1 == len(count) for code in codes):
        return rows, squares, constants, slice(None)
    keys = {f"k{i}": key for i, key in enumerate([*codes, *rows.variables.values(), rows.offset])}
    sums = {
        "y": rows.y,
        "size": rows.size,
        "count": count,
        "squares": squares,
        "constants": constants,
    }
    merged = (
        pl.DataFrame(keys | sums)
        .with_row_index("kept")
        .group_by(*keys, maintain_order=True)
        .agg(pl.col(*sums).sum(), pl.col("kept").first())
    )
    kept = merged["kept"].to_numpy()
    rows = replace(
        rows,
        y=merged["y"].to_numpy(),
        size=merged["size"].to_numpy(),
        offset=rows.offset[kept],
        count=merged["count"].to_numpy(),
        variables={v: values[kept] for v, values in rows.variables.items()},
        monomials={m: values[kept] for m, values in rows.monomials.items()},
    )
    return rows, merged["squares"].to_numpy(), merged["constants"].to_numpy(), kept


def _factors(
    design: Design,
    labels: list[pl.Series],
    codes: list[Ints],
    count: Floats,
    variables: dict[Node, Floats],
) -> tuple[Factor, ...]:
    factors = []
    for f, (effects, own) in enumerate(zip(design.effects, codes, strict=True)):
        example = np.empty(len(labels[f]), dtype=np.int64)
        example[own] = np.arange(len(own))
        peer = example[own] if variables or len(codes) > 1 else own
        enclosing = tuple(
            other
            for other, outer in enumerate(codes)
            if (len(labels[other]), other) < (len(labels[f]), f) and (outer[peer] == outer).all()
        )
        constant = frozenset(v for v, values in variables.items() if (values[peer] == values).all())
        rows = np.bincount(own, count).astype(np.int64)
        factors.append(Factor(effects, labels[f], rows, example, enclosing, constant))
    return tuple(factors)


def _left_out(table: Table, factors: tuple[Factor, ...]) -> tuple[str, ...]:
    if not table.left_out:
        return ()
    where = ", ".join(f"{n:,} in {quoted(name)}" for name, n in table.missing.items())
    message = f"Left out {counted(table.left_out, 'row')} with missing values ({where})."
    for factor in factors if table.incomplete is not None else ():
        assert table.incomplete is not None
        keys = [table.labels[key] for key in factor.effects.keys]
        seen = collect(table.incomplete.select(*keys).unique()).drop_nulls().sort(keys)
        labels = joined([as_text(seen[key]) for key in keys])
        if lost := labels.filter(~labels.is_in(factor.labels.implode())).to_list():
            message += f" No rows remain for {quoted(factor.name)} {listing(lost)}."
    return (message,)

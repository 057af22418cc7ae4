"""The first step of a fit: a table in, the arrays that the likelihood needs out."""

from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.data.cells import refuse_amounts
from partialpool.data.collinear import alias_warnings, without_aliases
from partialpool.data.compress import (
    SAMPLE_ROWS,
    Rows,
    as_normal,
    as_rows,
    compress_measurements,
    distinct_rows,
    sample_rows,
)
from partialpool.data.design import Design, make_design, monomials
from partialpool.data.labels import (
    as_text,
    encode_keys,
    encode_stated,
    finest,
    joined,
    label_warnings,
)
from partialpool.data.memory import bytes_needed, check_memory, usable_bytes
from partialpool.data.new_rows import coded, observed
from partialpool.data.read.source import Origin, collect, open_source
from partialpool.data.reduced import Factor, Observed, Reduced, some_rows
from partialpool.data.table import Table, prepare, wanted_columns
from partialpool.errors import InputError, counted, listing, quoted
from partialpool.likelihoods.base import Likelihood, Merging
from partialpool.likelihoods.outcomes import Outcomes
from partialpool.numerics.arrays import Floats, Ints, sum_by
from partialpool.request import Request
from partialpool.spec.formula import Formula
from partialpool.spec.functions import Category
from partialpool.spec.syntax import Name, Node

_DITTO_MARKS = ['"', "\N{DITTO MARK}", "\N{RIGHT DOUBLE QUOTATION MARK}"]
_RESERVED = {
    "squares": ("sigma", "sigma_spread"),
    "sums": ("dispersion", "alpha", "beta"),
    None: (),
}


def _merging(request: Request, table: Table) -> Merging:
    formula = request.formula
    merging = None if table.censored or formula.own or formula.curve else table.likelihood.merges
    # Student-t effects on a link's scale are sampled, from the rows themselves.
    return (
        None if merging == "squares" and request.effects_df and table.likelihood.scale else merging
    )


def reduce(request: Request, data: Any) -> Reduced:
    formula = request.formula
    table = prepare(
        open_source(data, wanted_columns(formula), request.reading), formula, request.likelihood
    )
    products, merging = monomials(formula, table.coding), _merging(request, table)
    width = len(products) + len(table.labels)
    # Known errors seldom repeat, so there is little to merge.
    whole = isinstance(table.frame, nw.DataFrame) or (
        merging == "squares" and formula.size and table.frame.implementation.is_polars()
    )
    needs_times = merging == "squares" and formula.processes  # which sums of squares would lose
    if needs_times:
        check_memory(table.rows, width)
    if needs_times or (merging and whole and bytes_needed(table.rows, width) < usable_bytes()):
        return assemble(request, table, as_rows(collect(table.frame), table, products))
    if merging != "squares":
        return assemble(request, table, as_rows(distinct_rows(table, width), table, products))
    rows = compress_measurements(table, products, bool(formula.size), bool(formula.offset))
    reduced = assemble(request, table, rows, compressed=True)
    some = as_rows(sample_rows(table, rows, reduced.factors), table, products)
    return replace(reduced, sampled=coded(reduced, table, some), ranges=rows.ranges)


def assemble(request: Request, table: Table, rows: Rows, compressed: bool = False) -> Reduced:
    formula, likelihood = request.formula, table.likelihood
    merging = _merging(request, table)
    if objection := likelihood.objection(rows.y, rows.size):
        raise InputError(objection)
    encoded = {name: _encode(formula, table, name, rows) for name in table.labels}
    levels = {name: own for name, (own, _) in encoded.items()}
    categories = {v: encoded[name][1] for v, name in table.coding.categorical.items()}
    reserved = [*_RESERVED[merging], *(own.name for own in likelihood.own)]
    reserved += ["threshold"] * likelihood.ordered + ["rho"] * bool(formula.processes)
    design = make_design(formula, table.coding, levels, categories, reserved)
    _refuse_saturated(request, design, table.rows)
    columns = (
        design.fixed,
        design.own_columns,
        design.penalised,
        *(e.columns for e in design.effects),
    )
    check_memory(len(rows.y), sum(map(len, columns)))
    groups = [encode_keys([encoded[key] for key in effects.keys]) for effects in design.effects]
    parts = table.origin, likelihood, merging, rows, groups, categories, compressed
    found = from_rows(design, *parts)
    if (estimable := without_aliases(found, request.priors)).aliases:
        found = from_rows(estimable, *parts)
    text = [name for name, alias in table.labels.items() if rows.labels[alias].dtype == pl.String]
    levels = {name: levels[name] for name in text}
    warnings = (
        *table.warnings,
        *_left_out(table, found.factors),
        *alias_warnings(found.design),
        *(warning for pair in levels.items() for warning in label_warnings(*pair)),
    )
    return replace(found, text_levels=levels, warnings=warnings)


def from_rows(
    design: Design,
    origin: Origin,
    likelihood: Likelihood,
    merging: Merging,
    rows: Rows,
    groups: list[tuple[pl.Series, Ints]],
    categories: dict[Node, Ints],
    compressed: bool = False,
) -> Reduced:
    """`groups` has each factor's labels, and the rows' codes."""
    formula, codes, total = design.formula, [code for _, code in groups], int(rows.number.sum())
    sampled = singles = None
    if merging == "squares" and not compressed and (likelihood.scale or formula.weights):
        sampled = observed(design, rows, codes, categories)
        rows = as_normal(rows, likelihood, bool(formula.weights))
    constants = (
        rows.sums[2]
        if rows.sums is not None
        else Outcomes(likelihood, rows.y, rows.size, rows.censored, rows.count).constants
    )
    squares: Floats = np.zeros(0)
    if merging == "sums":
        if not likelihood.bounded or rows.size.max() > 1:
            singles = _some(design, rows, codes, categories)
        rows, squares, constants, kept = _merge_counts(
            rows, constants, [*codes, *categories.values()]
        )
        codes = [code[kept] for code in codes]
        categories = {v: code[kept] for v, code in categories.items()}
    own = observed(design, rows, codes, categories)
    factors = _factors(design, [labels for labels, _ in groups], codes, rows, own.variables)
    return Reduced(
        design=design,
        origin=origin,
        likelihood=likelihood,
        merging=merging,
        linear=replace(own.linear, offset=0.0, size=1.0),
        y=rows.y,
        size=rows.size,
        offset=rows.offset,
        count=rows.count,
        rows=total,
        one=rows.monomials[frozenset()],
        variables=own.variables,
        factors=factors,
        constants=constants,
        squares=squares,
        text_levels={},
        warnings=(),
        censored=rows.censored,
        repeats=own.repeats if merging is None else None,
        sums=None if rows.sums is None else rows.sums[:2],
        sampled=sampled,
        singles=singles,
    )


def _some(design: Design, rows: Rows, codes: list[Ints], categories: dict[Node, Ints]) -> Observed:
    """Whole groups of the finest factor, where those are small."""
    kept = some_rows(len(rows.y), SAMPLE_ROWS, finest(codes))
    some = {v: code[kept] for v, code in categories.items()}
    return observed(design, rows.take(kept), [code[kept] for code in codes], some)


def _encode(formula: Formula, table: Table, name: str, rows: Rows) -> tuple[pl.Series, Ints]:
    values, stated = rows.labels[table.labels[name]], formula.categories.get(name, Category(name))
    if (
        values.dtype.is_float()
        and (values.abs() > 2 ** (53 if values.dtype == pl.Float64 else 24)).any()
    ):
        raise InputError(
            f"{quoted(name)} holds long ids as floats, which lose their last digits. Read it as integers or text."
        )
    levels, codes = encode_stated(values, stated, table.declared.get(name, ()))
    if name in table.plain_text and levels.is_in(_DITTO_MARKS).any():
        raise InputError(f"{quoted(name)} has ditto marks. Write the label out in every row.")
    if name in table.plain_text and Name(name) in table.coding.categorical:
        refuse_amounts(name, levels)
    return levels, codes


def _refuse_saturated(request: Request, design: Design, rows: int) -> None:
    """Counts without groups may have a coefficient each, as the two arms of a trial do."""
    free = sum(not request.priors.is_known(column.name, "coef") for column in design.fixed)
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
        "number": rows.number,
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
        rows.take(kept),
        y=merged["y"].to_numpy(),
        size=merged["size"].to_numpy(),
        number=merged["number"].to_numpy(),
        count=merged["count"].to_numpy(),
    )
    return rows, merged["squares"].to_numpy(), merged["constants"].to_numpy(), kept


def _factors(
    design: Design,
    labels: list[pl.Series],
    codes: list[Ints],
    rows: Rows,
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
        number = weight = sum_by(own, rows.number)
        if design.formula.weights:
            weight = sum_by(own, rows.count)
        sizes = number.astype(np.int64), weight
        factors.append(Factor(effects, labels[f], *sizes, example, enclosing, constant))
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

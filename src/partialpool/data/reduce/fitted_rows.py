"""The first step of a fit: a table in, the arrays that the likelihood needs out."""

from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.data.columns.cells import refuse_amounts
from partialpool.data.columns.table import Table, prepare, wanted_columns
from partialpool.data.design import Design, make_design, monomials
from partialpool.data.labels import (
    among,
    as_text,
    encode_keys,
    encode_stated,
    finest,
    joined,
    label_warnings,
)
from partialpool.data.read.columns import index_of
from partialpool.data.read.source import Origin, collect, open_source
from partialpool.data.reduce.collinear import alias_warnings, without_aliases
from partialpool.data.reduce.compress import (
    SAMPLE_ROWS,
    Rows,
    as_normal,
    as_rows,
    compress_measurements,
    distinct_rows,
    sample_rows,
)
from partialpool.data.reduce.memory import bytes_needed, check_memory, usable_bytes
from partialpool.data.reduce.new_rows import coded, observed
from partialpool.data.reduce.user_rows import MOST_KEPT, as_user_rows, collected
from partialpool.data.reduced import Factor, Observed, Reduced, some_rows
from partialpool.errors import InputError, counted, listing, quoted
from partialpool.likelihoods.base import Likelihood, Merging
from partialpool.likelihoods.outcomes import Outcomes
from partialpool.numerics.arrays import Floats, Ints, sum_by
from partialpool.request import Request
from partialpool.spec.formula import Formula
from partialpool.spec.functions import Category
from partialpool.spec.syntax import Name, Node

_DITTO_MARKS = ['"', "\N{DITTO MARK}", "\N{RIGHT DOUBLE QUOTATION MARK}"]
# By the kind of merging, the names of parameters that a covariate must not be mistaken for.
_RESERVED = {
    "squares": ("sigma", "sigma_spread"),
    "sums": ("dispersion", "alpha", "beta"),
    None: (),
}


def _merging(request: Request, table: Table) -> Merging:
    formula = request.formula
    if table.censored or formula.own or formula.curve:
        return None
    # Student-t effects on a link's scale are sampled, from the rows themselves.
    if table.likelihood.merges == "squares" and request.effects_df and table.likelihood.scale:
        return None
    return table.likelihood.merges


def reduce(request: Request, data: Any) -> Reduced:
    source = open_source(data, wanted_columns(request.formula), request.reading)
    table = prepare(source, request.formula, request.likelihood)
    reduced = _reduced(request, table)
    rows = reduced.user_rows
    if rows is None and isinstance(table.frame, nw.DataFrame) and table.rows <= MOST_KEPT:
        rows = collected(reduced, table)
    return (
        reduced if rows is None else replace(reduced, user_rows=replace(rows, index=index_of(data)))
    )


def _reduced(request: Request, table: Table) -> Reduced:
    """Collects the rows as they are, or the distinct ones, or each cell's sums of squares."""
    formula = request.formula
    products = monomials(formula, table.coding)
    merging = _merging(request, table)
    width = len(products) + len(table.labels)

    # Known errors seldom repeat, so there is little to merge.
    little_to_merge = (
        merging == "squares" and formula.size and table.frame.implementation.is_polars()
    )
    prefer_every_row = merging and (isinstance(table.frame, nw.DataFrame) or little_to_merge)
    # A process needs each row's time, which sums of squares would lose.
    need_every_row = merging == "squares" and formula.processes
    if need_every_row:
        check_memory(table.rows, width)
    if need_every_row or (prefer_every_row and bytes_needed(table.rows, width) < usable_bytes()):
        rows = as_rows(collect(table.frame), table, products)
        # Normal rows are not merged here, so keeping them takes little more memory.
        affordable = merging == "squares" or table.rows <= MOST_KEPT
        return assemble(request, table, rows, keep=affordable and table.places is not None)
    if merging != "squares":
        return assemble(request, table, as_rows(distinct_rows(table, width), table, products))

    rows = compress_measurements(
        table, products, known_errors=bool(formula.size), has_offset=bool(formula.offset)
    )
    reduced = assemble(request, table, rows, compressed=True)
    # Compressed rows are no observations, so checks and pictures need a sample of the real ones.
    sample = as_rows(sample_rows(table, rows, reduced.factors), table, products)
    return replace(reduced, sampled=coded(reduced, table, sample), ranges=rows.ranges)


def assemble(
    request: Request, table: Table, rows: Rows, compressed: bool = False, *, keep: bool = False
) -> Reduced:
    """Codes the labels, lays out the design, and leaves out its collinear columns.

    With `keep`, the rows are the user's own in order, and the fit holds on to them.
    """
    formula = request.formula
    likelihood = table.likelihood
    merging = _merging(request, table)
    if objection := likelihood.objection(rows.y, rows.size):
        raise InputError(objection)
    encoded = {name: _encode(formula, table, name, rows) for name in table.labels}
    levels = {name: labels for name, (labels, _) in encoded.items()}
    categories = {v: encoded[name][1] for v, name in table.coding.categorical.items()}
    reserved = _parameter_names(formula, likelihood, merging)
    design = make_design(formula, table.coding, levels, categories, reserved)
    _refuse_saturated(request, design, table.rows)
    check_memory(len(rows.y), _column_count(design))
    groups = [encode_keys([encoded[key] for key in effects.keys]) for effects in design.effects]

    def reduced_with(design: Design) -> Reduced:
        return from_rows(
            design, table.origin, likelihood, merging, rows, groups, categories, compressed
        )

    reduced = reduced_with(design)
    estimable = without_aliases(reduced, request.priors)
    if estimable.aliases:
        reduced = reduced_with(estimable)
    text_levels = {
        name: levels[name]
        for name, alias in table.labels.items()
        if rows.labels[alias].dtype == pl.String
    }
    warnings = [
        *table.warnings,
        *_missing_value_warnings(table, reduced.factors),
        *alias_warnings(reduced.design),
    ]
    for name, labels in text_levels.items():
        warnings += label_warnings(name, labels)
    kept = as_user_rows(table, rows, [codes for _, codes in groups], categories) if keep else None
    return replace(reduced, text_levels=text_levels, warnings=tuple(warnings), user_rows=kept)


def _parameter_names(formula: Formula, likelihood: Likelihood, merging: Merging) -> list[str]:
    names = [*_RESERVED[merging], *(parameter.name for parameter in likelihood.own)]
    if likelihood.ordered:
        names.append("threshold")
    if formula.processes:
        names.append("rho")
    return names


def _column_count(design: Design) -> int:
    varying = sum(len(effects.columns) for effects in design.effects)
    return len(design.fixed) + len(design.own_columns) + len(design.penalised) + varying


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
    """`groups` has each factor's labels, and the rows' codes.

    Rows are `compressed` if they come from `compress_measurements`, and else are the user's own.
    """
    formula = design.formula
    codes = [code for _, code in groups]
    user_rows = int(rows.number.sum())
    sampled = singles = None
    if merging == "squares" and not compressed and (likelihood.scale or formula.weights):
        sampled = observed(design, rows, codes, categories)
        rows = as_normal(rows, likelihood, weighted=bool(formula.weights))
    if rows.sums is None:
        constants = Outcomes(likelihood, rows.y, rows.size, rows.censored, rows.count).constants
        response_sums = None
    else:
        constants = rows.sums[2]
        response_sums = rows.sums[:2]
    squares: Floats = np.zeros(0)
    if merging == "sums":
        if not likelihood.bounded or rows.size.max() > 1:
            singles = _sample(design, rows, codes, categories)
        rows, squares, constants, kept = _merge_counts(
            rows, constants, [*codes, *categories.values()]
        )
        codes = [code[kept] for code in codes]
        categories = {v: code[kept] for v, code in categories.items()}
    coded_rows = observed(design, rows, codes, categories)
    factors = _factors(design, [labels for labels, _ in groups], codes, rows, coded_rows.variables)
    return Reduced(
        design=design,
        origin=origin,
        likelihood=likelihood,
        merging=merging,
        linear=replace(coded_rows.linear, offset=0.0, size=1.0),
        y=rows.y,
        size=rows.size,
        offset=rows.offset,
        count=rows.count,
        rows=user_rows,
        one=rows.monomials[frozenset()],
        variables=coded_rows.variables,
        factors=factors,
        constants=constants,
        squares=squares,
        text_levels={},
        warnings=(),
        censored=rows.censored,
        repeats=coded_rows.repeats if merging is None else None,
        sums=response_sums,
        sampled=sampled,
        singles=singles,
    )


def _sample(
    design: Design, rows: Rows, codes: list[Ints], categories: dict[Node, Ints]
) -> Observed:
    """Whole groups of the finest factor, where those are small."""
    kept = some_rows(len(rows.y), SAMPLE_ROWS, finest(codes))
    kept_categories = {v: code[kept] for v, code in categories.items()}
    return observed(design, rows.take(kept), [code[kept] for code in codes], kept_categories)


def _encode(formula: Formula, table: Table, name: str, rows: Rows) -> tuple[pl.Series, Ints]:
    """The levels of a column of labels, and each row's code."""
    values = rows.labels[table.labels[name]]
    stated = formula.categories.get(name, Category(name))
    significand_bits = 53 if values.dtype == pl.Float64 else 24
    if values.dtype.is_float() and (values.abs() > 2**significand_bits).any():
        raise InputError(
            f"{quoted(name)} holds long ids as floats, which lose their last digits. Read it as integers or text."
        )
    levels, codes = encode_stated(values, stated, table.declared.get(name, ()))
    if name in table.plain_text and among(levels, _DITTO_MARKS):
        raise InputError(f"{quoted(name)} has ditto marks. Write the label out in every row.")
    if name in table.plain_text and Name(name) in table.coding.categorical:
        refuse_amounts(name, levels)
    return levels, codes


def _refuse_saturated(request: Request, design: Design, rows: int) -> None:
    """Counts without groups may have a coefficient each, as the two arms of a trial do."""
    free = sum(not request.priors.is_known(column.name, "coef") for column in design.fixed)
    has_sizes = request.likelihood.offset_in_size or request.formula.size is not None
    if free >= rows > 1 and (design.effects or not has_sizes):
        raise InputError(
            f"The formula has {free:,} coefficients for {rows:,} rows, so it would fit anything. "
            "Remove terms, or make a category a group: (1 | name)."
        )


def _merge_counts(
    rows: Rows, constants: Floats, codes: list[Ints]
) -> tuple[Rows, Floats, Floats, Ints | slice]:
    """Adds up rows with the same groups and covariates.

    Returns the new rows, and for each its sum of y² / size, its constant and one of its old rows.
    """
    count = rows.count
    squares = np.divide(count * rows.y**2, rows.size, out=np.zeros(len(count)), where=rows.size > 0)
    rows = replace(rows, y=count * rows.y, size=count * rows.size)
    if any(code.max() + 1 == len(count) for code in codes):  # each row has a label to itself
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
    for f, (effects, group) in enumerate(zip(design.effects, codes, strict=True)):
        example = np.empty(len(labels[f]), dtype=np.int64)
        example[group] = np.arange(len(group))
        # Whatever equals its value in the example row of each row's group is constant within groups.
        anything_to_compare = variables or len(codes) > 1
        peer = example[group] if anything_to_compare else group
        # Of two factors with the same groups, only the earlier one encloses the other.
        enclosing = tuple(
            other
            for other, outer in enumerate(codes)
            if (len(labels[other]), other) < (len(labels[f]), f) and (outer[peer] == outer).all()
        )
        constant = frozenset(v for v, values in variables.items() if (values[peer] == values).all())
        number = sum_by(group, rows.number)
        weight = sum_by(group, rows.count) if design.formula.weights else number
        factors.append(
            Factor(
                effects, labels[f], number.astype(np.int64), weight, example, enclosing, constant
            )
        )
    return tuple(factors)


def _missing_value_warnings(table: Table, factors: tuple[Factor, ...]) -> tuple[str, ...]:
    if not table.left_out:
        return ()
    where = ", ".join(f"{n:,} in {quoted(name)}" for name, n in table.missing.items())
    message = f"Left out {counted(table.left_out, 'row')} with missing values ({where})."
    if table.incomplete is None:
        return (message,)
    for factor in factors:
        keys = [table.labels[key] for key in factor.effects.keys]
        seen = collect(table.incomplete.select(*keys).unique()).drop_nulls().sort(keys)
        labels = joined([as_text(seen[key]) for key in keys])
        if lost := labels.filter(~labels.is_in(factor.labels.implode())).to_list():
            message += f" No rows remain for {quoted(factor.name)} {listing(lost)}."
    return (message,)

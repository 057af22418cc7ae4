"""The rows that an average runs over, and the same rows with one column changed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from partialpool.data.compress import as_rows
from partialpool.data.design import Design, monomials
from partialpool.data.expressions import evaluate
from partialpool.data.labels import distinct, encode
from partialpool.data.new_rows import find_codes, read_rows, refuse_unseen_cells, with_variables
from partialpool.data.read.source import collect
from partialpool.data.reduced import Linear, Observed, Reduced
from partialpool.errors import InputError, listing, quoted, suggestion
from partialpool.numerics.arrays import Floats, Index, Ints, sum_by
from partialpool.request import Request
from partialpool.spec.expansion import Varying
from partialpool.spec.syntax import Name, Node, columns_of

Split = tuple[pl.Series, Ints]  # a column's levels, and each row's
Variables = dict[Node, Floats]
Change = Callable[[Variables], Variables]  # gives the variables that a level moves


@dataclass(frozen=True)
class Uncoded:
    """M rows at L levels of a predictor.

    Their columns are made only on request, since those of a long table would not fit in memory.
    """

    design: Design
    bare: Linear  # without columns: the groups, offsets and sizes
    variables: Variables
    levels: Sequence[Change] = (lambda _: {},)

    def __len__(self) -> int:
        return len(self.bare)

    def take(self, index: Index) -> "Uncoded":
        variables = {v: values[index] for v, values in self.variables.items()}
        return replace(self, bare=self.bare.take(index), variables=variables)

    def at(self, level: Change) -> Linear:
        rows = Observed(self.bare, np.zeros(len(self)), {})
        return with_variables(self.design, rows, self.variables | level(self.variables)).linear

    def whole(self) -> Linear:
        """L * M rows, level by level."""
        return Linear.concatenate([self.at(level) for level in self.levels])


def _bare(codes: Sequence[Ints], offset: Floats, size: Floats) -> Linear:
    return Linear(np.empty((0, len(offset))), (), tuple(codes), offset, size)


@dataclass(frozen=True)
class Cells:
    rows: Uncoded  # in the order of their averages
    shares: Floats  # of each row in its own average
    parts: Ints  # which average each row belongs to
    labels: pl.DataFrame  # the columns of `by`, with a row for each average
    totals: Floats  # each average's weight

    @classmethod
    def of(
        cls,
        data: Reduced,
        rows: Uncoded,
        weights: Floats,
        by: dict[str, Split],
        factor: Floats | float = 1.0,
    ) -> "Cells":
        """Equal rows are merged. Each row's mean counts `factor` times."""
        first, parts = distinct([codes for _, codes in by.values()] or [np.zeros(len(weights))])
        labels = pl.DataFrame({name: own.gather(codes[first]) for name, (own, codes) in by.items()})
        totals, bare = sum_by(parts, weights), rows.bare
        for part in np.flatnonzero(totals <= 0)[:1]:
            where = f" of {listing(labels.row(int(part)))}" if by else ""
            raise InputError(f"The weights{where} are all zero, so there is no average.")
        sized = map(np.asarray, [bare.offset, *[bare.size] * data.likelihood.size_matters])
        kept, kind = distinct([parts, *bare.codes, *rows.variables.values(), *sized])
        shares = sum_by(kind, weights * factor / totals[parts])
        return cls(rows.take(kept), shares, parts[kept], labels, totals)


def given_cells(
    data: Reduced, request: Request, new: Any, weights: str | None, by: Sequence[str]
) -> Cells:
    formula, coding, likelihood = data.design.formula, data.design.coding, data.likelihood
    if weights is not None and (
        not isinstance(weights, str) or Name(weights) in coding.categorical
    ):
        raise InputError(
            "weights is the name of a column of numbers in the rows, such as weights='people'."
        )
    sized = bool(formula.size and likelihood.size_matters)
    # The two are read as a predictor and a group would be.
    wider = replace(
        formula,
        fixed=(*formula.fixed, *([(Name(weights),)] if weights else [])),
        varying=(*formula.varying, *(Varying((), (name,)) for name in by)),
    )
    table = read_rows(data, new, request, wider, sized)
    given = as_rows(collect(table.frame), table, [])
    amounts = given.variables[Name(weights)] if weights else np.ones(len(given.y))
    for row in np.flatnonzero(amounts < 0)[:1]:
        raise InputError(f"In row {row + 1:,}, the weight {quoted(weights)} is negative.")
    codes, categories = find_codes(data, table, given)
    variables = given.variables | {v: own.astype(float) for v, own in categories.items()}
    rows = Uncoded(
        data.design,
        _bare(codes, given.offset, given.size),
        {v: variables[v] for v in data.variables},
    )
    splits = {name: encode(given.labels[table.labels[name]]) for name in by}
    factor = given.size if likelihood.offset_in_size and not sized else 1.0
    return Cells.of(data, rows, amounts, splits, factor)


def _fitted_rows(data: Reduced, linear_in: Sequence[Node]) -> tuple[Uncoded, Floats]:
    """And their weights. Rows that were merged while reading will do, if they differed only in `linear_in`."""

    def uncoded(linear: Linear, variables: Variables) -> Uncoded:
        ones = np.ones(len(linear))
        bare = _bare(linear.codes, linear.offset * ones, linear.size * ones)
        return Uncoded(data.design, bare, variables)

    rows = uncoded(data.observed.linear, data.observed.variables)
    if not data.sampled:
        merged = 1.0 if data.merging == "sums" else data.count
        return rows, data.size * merged if data.likelihood.counts else data.count
    if len(rows) == data.rows and not data.design.formula.weights:
        return rows, np.ones(data.rows)
    kept = np.flatnonzero(data.count > 0)
    ranges = {v: [own[kept] for own in data.range_of(v)] for v in data.variables}
    if data.design.formula.offset or any(
        (low < high).any() for v, (low, _, high) in ranges.items() if v not in linear_in
    ):
        raise InputError(
            f"The fit did not keep its {data.rows:,} rows. Give them again, as rows=data."
        )
    means = {v: own[1] for v, own in ranges.items()}
    return uncoded(data.linear.take(kept), means), data.count[kept]


def fitted_cells(data: Reduced, by: Sequence[str], straight: bool, column: str | None) -> Cells:
    """Each counts by its weight, and by its trials or exposure. A `straight` mean is eta itself."""
    design, splits = data.design, {}
    products = [m for m in monomials(design.formula, design.coding) if len(m) > 1]
    bent = {v for v in data.variables if column in columns_of(v) and v != Name(column or "")}
    fixed = {*map(Name, by), *(Name(name) for v in bent for name in columns_of(v))}.union(*products)
    rows, weights = _fitted_rows(data, [v for v in data.variables if straight and v not in fixed])
    known: dict[str, Split] = {
        name: (design.levels[name], rows.variables[v].astype(np.int64))
        for v, name in design.coding.categorical.items()
    }
    known |= {
        f.name: (f.labels, codes) for f, codes in zip(data.factors, rows.bare.codes, strict=True)
    }
    for name in by:
        if name not in known and Name(name) not in rows.variables:
            raise InputError(
                f"The fit has no {quoted(name)} to average by. Give the rows that have it, as rows=data."
            )
        if name not in known:
            values, first = pl.Series(rows.variables[Name(name)]), design.coding.days.get(name)
            known[name] = encode(
                values
                if first is None
                else ((values + first) * 864e5).round().cast(pl.Int64).cast(pl.Datetime("ms"))
            )
        splits[name] = known[name]
    return Cells.of(data, rows, weights, splits)


def _numeric_levels(data: Reduced, column: str) -> dict[str, Change]:
    """A flag goes from 0 to 1, and any other number one up from where it is."""
    low, _, high = data.range_of(Name(column))
    flag = np.isin([low, high], (0, 1)).all() and (
        not data.ranges or np.isin(data.observed.variables[Name(column)], (0, 1)).all()
    )

    def moved(step: int, variables: Variables) -> Variables:
        columns = {v.text: values for v, values in variables.items() if isinstance(v, Name)}
        columns[column] = columns[column] * (not flag) + step
        moving = (v for v in variables if column in columns_of(v))
        return {v: evaluate(v, columns, data.design.coding.constants) for v in moving}

    names = ("0", "1") if flag else (column, f"{column} + 1")
    return {name: partial(moved, step) for step, name in enumerate(names)}


def refuse_column(data: Reduced, column: str) -> None:
    """Unless it is a predictor that can change on its own."""
    formula, categorical = data.design.formula, data.design.coding.categorical
    numeric = {v.text for v in data.variables if isinstance(v, Name) and v not in categorical}
    known = [*categorical.values(), *sorted(numeric)]
    if any(column in keys for keys in formula.factors):
        raise InputError(
            f"{quoted(column)} names groups. Compare two of them with contrast(), or make it a predictor alone, "
            f"as in '{column} + ({column} | segment)'."
        )
    if column not in known:
        raise InputError(
            f"The formula has no predictor {quoted(column)}.{suggestion(str(column), known)} It has {listing(known) or 'none'}."
        )
    others = [name for node in (formula.size, formula.offset) if node for name in columns_of(node)]
    if column in others or (column in numeric and column in categorical.values()):
        raise InputError(
            f"{quoted(column)} has two roles in this formula. Compare two calls of predict() instead."
        )


def levels_of(data: Reduced, variables: Variables, column: str) -> dict[str, Change]:
    """The base comes first."""
    design = data.design
    own = [v for v, name in design.coding.categorical.items() if name == column]

    def chosen(level: int, variables: Variables) -> Variables:
        return {v: np.full(len(variables[v]), float(level)) for v in own}

    levels: dict[str, Change] = (
        {name: partial(chosen, i) for i, name in enumerate(design.levels[column])}
        if own
        else _numeric_levels(data, column)
    )
    for name, level in levels.items():
        change = level(variables)
        if not all(np.isfinite(values).all() for values in change.values()):
            raise InputError(f"The formula is not defined at {quoted(name)} in every row.")
        refuse_unseen_cells(design, variables | change, numbered=False)
    return levels

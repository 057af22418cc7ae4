"""From a source to the model's own columns, complete and valid, still in the library that holds them.

`prepare`, at the end, lists the steps. The frame's columns go by our aliases, not by the user's names.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import narwhals as nw
import polars as pl

from partialpool.data.columns.cells import (
    Reader,
    SourceColumn,
    columns_in,
    find_numeric,
    first_row,
    totals,
)
from partialpool.data.columns.expressions import Constants, compile_node, learn_constants
from partialpool.data.columns.notation import PLAIN
from partialpool.data.columns.responses import (
    censoring,
    code_warnings,
    missing_codes,
    ordered,
    two_valued,
)
from partialpool.data.columns.rules import as_count, enforce, rules_for
from partialpool.data.columns.totals import refuse_totals
from partialpool.data.columns.weights import informative_rows
from partialpool.data.labels import MISSING_WORDS, encode, find_labels
from partialpool.data.read.source import ROW, Frame, Origin, Source, collect, place_of
from partialpool.errors import InputError, listing, quoted
from partialpool.likelihoods.base import Likelihood
from partialpool.spec.expansion import factor_column
from partialpool.spec.formula import Formula
from partialpool.spec.functions import Category
from partialpool.spec.syntax import Name, Node, columns_of, show

# To bound memory, a comparison with a label looks at only this many of a column's distinct values.
_MOST_COMPARED = 1_000_000


@dataclass(frozen=True)
class Coding:
    """What was learnt from the fitted rows, and must apply unchanged to new ones."""

    categorical: dict[Node, str]  # variable -> column
    constants: Constants = field(default_factory=dict)
    # For each column of dates, its day 0 in days since 1970; None for a column of durations.
    days: dict[str, float | None] = field(default_factory=dict)
    readers: dict[str, Reader] = field(default_factory=dict)  # of text that was no plain number
    success: str | None = None  # the level of a two-valued response that counts as 1
    levels: tuple[str, ...] = ()  # of an ordered response


@dataclass(frozen=True)
class Table:
    """`frame` has the columns y, size and offset, and those that `labels` and `values` name.

    It has `weight` if the formula does, and `censored` if any row is.
    """

    frame: Frame
    labels: dict[str, str]  # user's column -> ours
    values: dict[Node, str]  # numeric variable -> our column
    declared: dict[str, Sequence[str]]  # the order of a column's levels, where its type has one
    plain_text: frozenset[str]  # the columns that are neither typed nor declared as categories
    coding: Coding
    origin: Origin
    rows: int
    incomplete: Frame | None  # the labels of the rows that were left out
    missing: dict[str, int]  # empty cells by user's column
    left_out: int
    likelihood: Likelihood  # with the response's levels
    length: int  # of the user's table, with the rows that were left out
    places: Frame | None  # each row's number in that table, if it has an order
    censored: bool = False
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Aliases:
    """From the name of a user's column to that of its typed copy, by what it is read as."""

    numbers: dict[str, str]
    labels: dict[str, str]  # of groups and categories
    words: dict[str, str]  # of a response or its censoring marks, such as "yes" or "right"

    @property
    def every(self) -> dict[str, str]:
        return self.labels | self.numbers | self.words


@dataclass(frozen=True)
class _Roles:
    """Which of the user's columns are read as numbers, which as labels and which as words."""

    columns: dict[str, SourceColumn]
    aliases: _Aliases
    categorical: dict[Node, str]  # as in a `Coding`
    numeric: list[Node]  # the parts of the formula that are computed from numbers
    in_words: list[Node]  # the response and its censoring, where they are words

    @property
    def declared(self) -> dict[str, Sequence[str]]:
        """As in a `Table`."""
        return {name: c.dtype.categories for name, c in self.columns.items() if c.dtype == nw.Enum}


@dataclass(frozen=True)
class _ResponseLevels:
    """What is known in advance of the levels of a two-valued or ordered response."""

    stated: Category  # by the formula
    ranking: Sequence[str]  # by the column's type


@dataclass(frozen=True)
class _Complete:
    """The rows without a missing value. The other fields are those of `Table`."""

    frame: Frame
    rows: int
    incomplete: Frame | None
    missing: dict[str, int]
    left_out: int


@dataclass(frozen=True)
class _Compiler:
    """Parts of the formula as expressions. A part that the formula lacks is `otherwise`."""

    columns: dict[str, SourceColumn]
    aliases: _Aliases
    constants: Constants

    def value(self, node: Node | None, otherwise: float = 0.0) -> nw.Expr:
        if node is None:
            return nw.lit(otherwise, nw.Float64())
        return compile_node(node, self.aliases.numbers, self.constants)

    def count(self, node: Node | None, otherwise: float = 0.0) -> nw.Expr:
        """As `value`, without the rounding errors that floats or arithmetic leave in a whole number."""
        if node is None or (isinstance(node, Name) and self.columns[node.text].dtype.is_integer()):
            return self.value(node, otherwise)
        return as_count(self.value(node))


def wanted_columns(formula: Formula, *, response: bool = True) -> list[str]:
    nodes = [formula.response, formula.censored, formula.weights] if response else []
    nodes += [formula.size, formula.offset, *formula.variables]
    names = [name for node in nodes if node is not None for name in columns_of(node)]
    names = [formula.matches[name][0] if name in formula.matches else name for name in names]
    return list(dict.fromkeys([*names, *(key for keys in formula.factors for key in keys)]))


def _arithmetic_nodes(formula: Formula, categorical: dict[Node, str]) -> list[Node]:
    variables = [v for v in formula.variables if v not in categorical]
    return [n for n in (formula.size, formula.offset, *variables) if n is not None]


def _counted(formula: Formula, likelihood: Likelihood) -> list[str]:
    """The columns that hold counts of events or trials."""
    if not likelihood.counts:
        return []
    nodes = [formula.response, formula.size if likelihood.bounded else None]
    # In a product, a ratio or a call, such as share * n, a column need not be whole.
    sums = [n for n in nodes if n and not set("*/(") & set(show(n).replace(" (", ""))]
    return [name for node in sums for name in columns_of(node)]


def _with_matches(source: Source, formula: Formula, *, fitting: bool) -> Source:
    """With a column of 0 and 1 for each comparison with a label, such as arm == "b"."""
    columns = columns_in(source)
    for i, (name, (column, label)) in enumerate(formula.matches.items()):
        if column not in columns:
            continue
        values = columns[column].labels()
        if columns[column].is_text and label not in MISSING_WORDS:  # NA is not just another label
            values = nw.when(columns[column].filled()).then(values)
        distinct = source.frame.select(v=values).drop_nulls().unique().head(_MOST_COMPARED)
        seen = collect(distinct)["v"]
        levels, codes = encode(seen)
        place = find_labels(column, pl.Series([label]), levels)[1][0] if len(seen) else -1
        if place >= 0:
            equal = values.is_in(seen.filter(codes == place).to_list())
        elif fitting:
            raise InputError(
                f"{quoted(column)} is never {quoted(label)}. It has {listing(levels)}."
            )
        else:
            equal = values != values  # false in every row
        is_negated = name.startswith(f"{column} !=")
        holds = nw.when(~values.is_null()).then(~equal if is_negated else equal)
        frame = source.frame.with_columns(holds.cast(nw.Float64).alias(f"m{i}"))
        source = replace(source, frame=frame, columns=source.columns | {name: f"m{i}"})
    return source


def _classify(
    source: Source, columns: dict[str, SourceColumn], formula: Formula, likelihood: Likelihood
) -> tuple[dict[Node, str], list[Node]]:
    """The categorical variables; and the response and its censoring, where they are words.

    Those of `columns` that turn out to hold numbers are replaced, in place, by ones that read them.
    """
    explicit = {v: name for v in formula.variables if (name := factor_column(v))}
    bare: dict[Node, str] = {
        v: v.text for v in formula.variables if isinstance(v, Name) and v not in formula.inputs
    }
    may_be_words = [
        formula.censored,
        formula.response if likelihood.bounded and not formula.size else None,
    ]
    words: list[Node] = [n for n in may_be_words if isinstance(n, Name) and columns[n.text].is_text]
    nodes = [formula.response, formula.censored, formula.weights]
    nodes += _arithmetic_nodes(formula, {**explicit, **bare})
    needed = [columns[name] for n in nodes if n and n not in words for name in columns_of(n)]
    optional = [columns[name] for name in (*bare.values(), *map(show, words))]
    numeric = find_numeric(source, needed, optional, _counted(formula, likelihood))
    columns |= numeric
    categorical = {v: name for v, name in bare.items() if name not in numeric}
    return {**explicit, **categorical}, [node for node in words if show(node) not in numeric]


def _day_zero(frame: Frame, columns: list[SourceColumn]) -> dict[str, float | None]:
    """`Coding.days`. All dates share one day 0, the earliest, so that their differences hold."""
    dates = [column for column in columns if column.is_date]
    minima = {column.alias: column.numbers().min() for column in dates}
    least = collect(frame.select(**minima)).row(0) if dates else ()
    first = float(math.floor(min((day for day in least if day is not None), default=0)))
    return {c.name: first if c.is_date else None for c in columns if c.is_date or c.is_duration}


def _from_day_zero(column: SourceColumn, days: dict[str, float | None]) -> nw.Expr:
    """In new rows, a number in the place of a date is already in days."""
    first = days.get(column.name)
    if (column.is_date and first is None) or (column.is_duration and column.name not in days):
        raise InputError(f"The column {quoted(column.name)} holds times, but was fitted otherwise.")
    return column.numbers() - first if column.is_date else column.numbers()


def _count_missing(
    source: Source,
    frame: Frame,
    aliases: dict[str, str],
    sums: list[SourceColumn],
    labels: list[SourceColumn],
) -> tuple[int, dict[str, int]]:
    """The rows, and each column's empty cells. The same pass adds up `sums`, to find totals."""
    nulls = [nw.col(alias).null_count().alias(f"f{alias}") for alias in aliases.values()]
    sums = [c for c in sums if source.ends and c.name in source.origin.text and not c.is_date]
    added = [nw.col(aliases[c.name]).sum().alias(f"s{c.alias}") for c in sums]
    rows, *results = collect(frame.select(nw.len(), *nulls, *added)).row(0)
    null_counts = results[: len(nulls)]
    refuse_totals(source, sums, labels, rows, totals=results[len(nulls) :])
    return rows, {name: int(n) for name, n in zip(aliases, null_counts, strict=True) if n}


def _complete_rows(
    source: Source,
    frame: Frame,
    columns: dict[str, SourceColumn],
    aliases: _Aliases,
    summed: list[str],
    *,
    fitting: bool,
) -> _Complete:
    """A fit leaves out the rows with a missing value. In rows to predict, one is an error."""
    every = aliases.every
    sums = [columns[name] for name in summed]
    labels = [columns[name] for name in aliases.labels]
    rows, missing = _count_missing(source, frame, every, sums, labels)
    has_gap = nw.any_horizontal(
        nw.lit(False), *(nw.col(every[name]).is_null() for name in missing), ignore_nulls=True
    )
    left_out = totals(frame, [has_gap])[0] if missing else 0
    if rows == left_out:
        cause = (
            f"Every row has a missing value in {listing(missing)}" if rows else "There are no rows"
        )
        raise InputError(f"{cause}, so there is nothing to work on. Check the data.")
    if not left_out:
        return _Complete(frame, rows, None, missing, left_out)
    if not fitting:
        place = place_of(first_row(frame, has_gap))
        raise InputError(f"There is a missing value in {place}, in {listing(missing)}. Fill it in.")
    incomplete = frame.filter(has_gap).select(*aliases.labels.values()) if labels else None
    return _Complete(frame.filter(~has_gap), rows - left_out, incomplete, missing, left_out)


def _additive(formula: Formula, likelihood: Likelihood, *, fitting: bool) -> list[str]:
    """The columns that a row of totals would add up."""
    nodes = [formula.response if fitting else formula.weights]
    if likelihood.counts:
        nodes.append(formula.size)
    return list(dict.fromkeys(name for node in nodes if node for name in columns_of(node)))


def _refuse_merged(source: Source, nodes: Sequence[Node | None]) -> None:
    """A label or a covariate in a merged cell holds for each of its rows, but a measurement may not."""
    for name in (name for node in nodes if node for name in columns_of(node)):
        if line := source.origin.merged.get(name):
            raise InputError(
                f"From line {line:,} of {quoted(source.origin.path)}, a value of {quoted(name)} is merged over "
                "several rows, so it could count once or in each. Unmerge it, and give each row its own value or none."
            )


def _read_as_fitted(
    source: Source,
    needed: list[SourceColumn],
    formula: Formula,
    likelihood: Likelihood,
    coding: Coding,
) -> dict[str, SourceColumn]:
    """The numeric columns of rows to predict. Where their notation is in doubt, the fit's decides."""
    counts = _counted(formula, likelihood)
    # A census counts people. Between tabs, though, 1.250 may as well be a fraction.
    if formula.weights and source.origin.separator in ",;":
        counts += columns_of(formula.weights)
    return find_numeric(source, needed, [], counts, coding.readers)


def _typed_copies(
    columns: dict[str, SourceColumn], aliases: _Aliases, days: dict[str, float | None]
) -> dict[str, nw.Expr]:
    """By alias. In each, a missing value is null."""
    typed = {alias: _from_day_zero(columns[name], days) for name, alias in aliases.numbers.items()}
    typed |= {alias: columns[name].labels() for name, alias in aliases.labels.items()}
    for name, alias in aliases.words.items():
        typed[alias] = nw.when(columns[name].filled()).then(columns[name].labels())
    return typed


def _size_and_offset(
    formula: Formula, likelihood: Likelihood, compiler: _Compiler
) -> tuple[nw.Expr, nw.Expr]:
    compile_size = compiler.count if likelihood.bounded else compiler.value
    size = compile_size(formula.size, otherwise=1.0)
    offset = compiler.value(formula.offset)
    if likelihood.offset_in_size and formula.offset is not None:
        return size * offset.exp(), compiler.value(None)
    return size, offset


def _variable_aliases(formula: Formula, categorical: dict[Node, str]) -> dict[Node, str]:
    """`Table.values`. The columns inside log(x) and the like come too: curves and checks run along them."""
    variables = [v for v in formula.variables if v not in categorical]
    variables += [Name(name) for v in variables for name in columns_of(v)]
    return {v: f"v{i}" for i, v in enumerate(dict.fromkeys(variables))}


def _assign_roles(
    source: Source, formula: Formula, likelihood: Likelihood, coding: Coding | None
) -> _Roles:
    """Rows to predict follow the fit's `coding`. In rows to fit, the columns' contents decide."""
    columns = columns_in(source)
    in_words: list[Node] = []
    if coding:
        categorical = coding.categorical
        left_side = [formula.weights]
        _refuse_merged(source, [formula.weights])
    else:
        categorical, in_words = _classify(source, columns, formula, likelihood)
        left_side = [formula.response, formula.censored, formula.weights]
        _refuse_merged(source, [formula.response])
    numeric = _arithmetic_nodes(formula, categorical)
    numeric += [node for node in left_side if node and node not in in_words]
    keys = [*(key for keys in formula.factors for key in keys), *categorical.values()]
    aliases = _Aliases(
        numbers={name: f"n{columns[name].alias}" for node in numeric for name in columns_of(node)},
        labels={name: f"l{columns[name].alias}" for name in keys},
        words={show(node): f"w{columns[show(node)].alias}" for node in in_words},
    )
    if coding:
        number_columns = [columns[name] for name in aliases.numbers]
        columns |= _read_as_fitted(source, number_columns, formula, likelihood, coding)
    return _Roles(columns, aliases, categorical, numeric, in_words)


def _response_levels(
    source: Source, formula: Formula, likelihood: Likelihood, roles: _Roles
) -> _ResponseLevels:
    response = show(formula.response)
    stated = formula.categories.get(response, Category(response))
    if likelihood.ordered and response in source.origin.unordered:
        return _ResponseLevels(stated, ranking=())
    return _ResponseLevels(stated, ranking=roles.declared.get(response, ()))


def _blank_missing_codes(
    frame: Frame, typed: dict[str, nw.Expr], aliases: _Aliases, response: str
) -> list[str]:
    """Among ratings, a code such as 99 is a missing value. Changes `typed` in place, and returns the warnings."""
    if response not in aliases.every:
        return []
    alias = aliases.every[response]
    rating = typed[alias]
    codes = missing_codes(frame, rating)
    if not codes:
        return []
    typed[alias] = nw.when(~rating.is_in(list(codes))).then(rating)
    return list(code_warnings(response, codes))


def _learn_coding(
    frame: Frame, roles: _Roles, days: dict[str, float | None], units: Coding | None
) -> Coding:
    """The centres, scales and knots come from `units` where it has them, and otherwise from `frame`."""
    readers = {name: c.reader for name, c in roles.columns.items() if c.reader != PLAIN}
    known = units.constants if units else {}
    constants = learn_constants(frame, roles.numeric, roles.aliases.numbers, known)
    return Coding(roles.categorical, constants, days, readers)


def _coded_response(
    frame: Frame,
    formula: Formula,
    likelihood: Likelihood,
    compiler: _Compiler,
    levels: _ResponseLevels,
    coding: Coding,
    units: Coding | None,
) -> tuple[nw.Expr, Coding]:
    """The response of rows to fit as a number, and the `coding` with what its levels mean."""
    response = show(formula.response)
    if response in compiler.aliases.words:
        y = nw.col(compiler.aliases.words[response])
    elif likelihood.counts and not likelihood.ordered:
        y = compiler.count(formula.response)
    else:
        y = compiler.value(formula.response)
    if not likelihood.bounded or formula.size is not None:
        return y, coding
    if likelihood.ordered:
        y, in_order = ordered(frame, y, levels.stated, units.levels if units else levels.ranking)
        return y, replace(coding, levels=in_order)
    y, success = two_valued(frame, y, levels.stated, levels.ranking)
    return y, replace(coding, success=success)


def _optional_columns(
    formula: Formula, roles: _Roles, compiler: _Compiler, *, fitting: bool
) -> dict[str, nw.Expr]:
    """`weight` and `censored`, where the formula has them."""
    optional = {}
    if formula.weights:
        optional["weight"] = compiler.value(formula.weights)
    if fitting and (marks := formula.censored):
        if marks in roles.in_words:
            optional["censored"] = censoring(nw.col(roles.aliases.words[show(marks)]))
        else:
            optional["censored"] = compiler.value(marks)
    return optional


def _final_size(formula: Formula, likelihood: Likelihood) -> nw.Expr:
    """A count's trials or exposure, or a measurement's precision."""
    size = nw.col("size")
    if likelihood.counts:
        return size
    variance = size * size if formula.size_kind == "se" else size
    return 1 / variance


def prepare(
    source: Source,
    formula: Formula,
    likelihood: Likelihood,
    coding: Coding | None = None,
    units: Coding | None = None,
) -> Table:
    """The rows to fit; or, given the `coding` of a fit, rows to predict, which need no response.

    Rows to fit may take their centres, scales and first days from another fit's `units`.
    """
    fitting = coding is None
    if formula.uses_pi and "pi" in source.origin.names:
        raise InputError("In this formula pi is 3.14159, but the data have a column pi. Rename it.")

    # 1. Decide which columns are numbers, which labels and which words.
    source = _with_matches(source, formula, fitting=fitting)
    roles = _assign_roles(source, formula, likelihood, coding)
    columns = roles.columns
    aliases = roles.aliases
    levels = _response_levels(source, formula, likelihood, roles)

    # 2. Copy them with their types.
    number_columns = [columns[name] for name in aliases.numbers]
    days = coding.days if coding else _day_zero(source.frame, number_columns)
    if units:
        days = days | units.days
    typed = _typed_copies(columns, aliases, days)
    warnings: list[str] = []
    levels_are_given = levels.stated.complete or levels.ranking or units
    if fitting and likelihood.ordered and not levels_are_given:
        warnings += _blank_missing_codes(source.frame, typed, aliases, show(formula.response))
    frame = source.frame.with_columns(**typed)

    # 3. Leave out the incomplete rows, and learn centres, scales and knots from the others.
    summed = [] if roles.in_words else _additive(formula, likelihood, fitting=fitting)
    complete = _complete_rows(source, frame, columns, aliases, summed, fitting=fitting)
    frame = complete.frame
    coding = coding or _learn_coding(frame, roles, days, units)
    compiler = _Compiler(columns, aliases, coding.constants)

    # 4. Code the response as a number.
    if fitting:
        y, coding = _coded_response(frame, formula, likelihood, compiler, levels, coding, units)
    else:
        y = compiler.value(None)
    if likelihood.ordered:
        likelihood = likelihood.with_levels(coding.levels)

    # 5. Compute the model's other columns, and check them all.
    optional = _optional_columns(formula, roles, compiler, fitting=fitting)
    size, offset = _size_and_offset(formula, likelihood, compiler)
    values = _variable_aliases(formula, roles.categorical)
    variables = {alias: compiler.value(v) for v, alias in values.items()}
    frame = frame.with_columns(y=y, size=size, offset=offset, **optional, **variables)
    checks = rules_for(formula, likelihood, values, response=fitting)
    enforce(frame, checks, aliases.numbers | aliases.words)

    # 6. Keep only the rows and the columns that bear on the fit.
    rows = complete.rows
    any_censored = False
    if fitting and optional:
        informative = informative_rows(frame, formula, likelihood)
        frame = informative.frame
        rows = informative.rows
        any_censored = informative.censored > 0
        warnings += informative.warnings
    kept = [*aliases.labels.values(), "y", "offset", *values.values()]
    kept += [name for name in optional if name == "weight" or any_censored]
    return Table(
        frame=frame.select(*kept, size=_final_size(formula, likelihood)),
        labels=aliases.labels,
        values=values,
        declared=roles.declared,
        plain_text=frozenset(name for name, c in columns.items() if c.dtype == nw.String),
        coding=coding,
        origin=source.origin,
        rows=rows,
        incomplete=complete.incomplete,
        missing=complete.missing,
        left_out=complete.left_out,
        likelihood=likelihood,
        length=complete.rows + complete.left_out,
        places=frame.select(ROW) if frame.implementation.is_polars() else None,
        censored=any_censored,
        warnings=tuple(warnings),
    )

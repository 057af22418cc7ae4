"""From a source to the model's own columns, complete and valid, still inside their engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import narwhals as nw
import polars as pl

from partialpool.data.cells import Column, Reader, columns_in, find_numeric, first_row, totals
from partialpool.data.expressions import Constants, compile_node, learn_constants
from partialpool.data.labels import MISSING_WORDS, encode, find_labels
from partialpool.data.notation import PLAIN
from partialpool.data.read.source import Frame, Origin, Source, collect, place_of
from partialpool.data.responses import censoring, code_warnings, missing_codes, ordered, two_valued
from partialpool.data.rules import as_count, enforce, rules_for
from partialpool.data.totals import refuse_totals
from partialpool.data.weights import informative_rows
from partialpool.errors import InputError, listing, quoted
from partialpool.likelihoods.base import Likelihood
from partialpool.spec.expansion import factor_column
from partialpool.spec.formula import Formula
from partialpool.spec.functions import Category
from partialpool.spec.syntax import Name, Node, columns_of, show

_MOST_COMPARED = 1_000_000  # distinct values of a column that is compared with a label


@dataclass(frozen=True)
class Coding:
    """What was learnt from the fitted rows, and must apply unchanged to new ones."""

    categorical: dict[Node, str]  # variable -> column
    constants: Constants = field(default_factory=dict)
    days: dict[str, float | None] = field(
        default_factory=dict
    )  # day 0, since 1970; None for a duration
    readers: dict[str, Reader] = field(default_factory=dict)  # of text that was no plain number
    success: str | None = None  # of a two-valued response
    levels: tuple[str, ...] = ()  # of an ordered one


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
    censored: bool = False
    warnings: tuple[str, ...] = ()


def wanted_columns(formula: Formula, response: bool = True) -> list[str]:
    nodes = [formula.response, formula.censored, formula.weights] * response
    nodes += [formula.size, formula.offset, *formula.variables]
    names = [name for node in nodes if node is not None for name in columns_of(node)]
    names = [formula.matches[name][0] if name in formula.matches else name for name in names]
    return list(dict.fromkeys([*names, *(key for keys in formula.factors for key in keys)]))


def _arithmetic_nodes(formula: Formula, categorical: dict[Node, str]) -> list[Node]:
    variables = [v for v in formula.variables if v not in categorical]
    return [n for n in (formula.size, formula.offset, *variables) if n is not None]


def _counted(formula: Formula, likelihood: Likelihood) -> list[str]:
    """The columns that hold counts of events or trials."""
    nodes = [formula.response, formula.size if likelihood.bounded else None]
    plain = [
        n
        for n in nodes
        if n and likelihood.counts and not set("*/(") & set(show(n).replace(" (", ""))
    ]
    return [name for node in plain for name in columns_of(node)]


def _with_matches(source: Source, formula: Formula, fitting: bool) -> Source:
    """With a column of 0 and 1 for each comparison with a label, such as arm == "b"."""
    columns = columns_in(source)
    for i, (name, (own, label)) in enumerate(formula.matches.items()):
        if own not in columns:
            continue
        values = columns[own].labels()
        if columns[own].is_text and label not in MISSING_WORDS:  # NA is not just another label
            values = nw.when(columns[own].filled()).then(values)
        seen = collect(source.frame.select(v=values).drop_nulls().unique().head(_MOST_COMPARED))[
            "v"
        ]
        levels, codes = encode(seen)
        place = find_labels(own, pl.Series([label]), levels)[1][0] if len(seen) else -1
        if place < 0 and fitting:
            raise InputError(f"{quoted(own)} is never {quoted(label)}. It has {listing(levels)}.")
        equal = (
            values.is_in(seen.filter(codes == place).to_list()) if place >= 0 else values != values
        )
        found = nw.when(~values.is_null()).then(~equal if name.startswith(f"{own} !=") else equal)
        frame = source.frame.with_columns(found.cast(nw.Float64).alias(f"m{i}"))
        source = replace(source, frame=frame, columns=source.columns | {name: f"m{i}"})
    return source


def _classify(
    source: Source, columns: dict[str, Column], formula: Formula, likelihood: Likelihood
) -> tuple[dict[Node, str], list[Node]]:
    """The categorical variables; and the response and its censoring, where they are words.

    `columns` get their readers.
    """
    explicit = {v: name for v in formula.variables if (name := factor_column(v))}
    bare: dict[Node, str] = {
        v: v.text for v in formula.variables if isinstance(v, Name) and v not in formula.inputs
    }
    wordy = [
        formula.censored,
        formula.response if likelihood.bounded and not formula.size else None,
    ]
    words: list[Node] = [n for n in wordy if isinstance(n, Name) and columns[n.text].is_text]
    nodes = [formula.response, formula.censored, formula.weights]
    nodes += _arithmetic_nodes(formula, {**explicit, **bare})
    needed = [columns[name] for n in nodes if n and n not in words for name in columns_of(n)]
    optional = [columns[name] for name in (*bare.values(), *map(show, words))]
    numeric = find_numeric(source, needed, optional, _counted(formula, likelihood))
    columns |= numeric
    categorical = {v: name for v, name in bare.items() if name not in numeric}
    return {**explicit, **categorical}, [node for node in words if show(node) not in numeric]


def _day_zero(frame: Frame, columns: list[Column]) -> dict[str, float | None]:
    """One for all dates, so that their differences hold."""
    dates = [column for column in columns if column.is_date]
    least = (
        collect(frame.select(**{c.alias: c.numbers().min() for c in dates})).row(0) if dates else ()
    )
    first = float(math.floor(min((day for day in least if day is not None), default=0)))
    return {c.name: first if c.is_date else None for c in columns if c.is_date or c.is_duration}


def _from_day_zero(column: Column, days: dict[str, float | None]) -> nw.Expr:
    """In new rows, a number in the place of a date is already in days."""
    first = days.get(column.name)
    if (column.is_date and first is None) or (column.is_duration and column.name not in days):
        raise InputError(f"The column {quoted(column.name)} holds times, but was fitted otherwise.")
    return column.numbers() - first if column.is_date else column.numbers()


def _gaps(
    source: Source, frame: Frame, aliases: dict[str, str], sums: list[Column], labels: list[Column]
) -> tuple[int, dict[str, int]]:
    """The rows, and each column's empty cells. The same pass adds up `sums`, to find totals."""
    nulls = [nw.col(alias).null_count().alias(f"f{alias}") for alias in aliases.values()]
    sums = [c for c in sums if source.ends and c.name in source.origin.text and not c.is_date]
    added = [nw.col(aliases[c.name]).sum().alias(f"s{c.alias}") for c in sums]
    rows, *found = collect(frame.select(nw.len(), *nulls, *added)).row(0)
    refuse_totals(source, sums, labels, rows, found[len(nulls) :])
    return rows, {name: int(n) for name, n in zip(aliases, found, strict=False) if n}


def _refuse_merged(source: Source, nodes: Sequence[Node | None]) -> None:
    """A label or a covariate in a merged cell holds for each of its rows, but a measurement may not."""
    for name in (name for node in nodes if node for name in columns_of(node)):
        if line := source.origin.merged.get(name):
            raise InputError(
                f"From line {line:,} of {quoted(source.origin.path)}, a value of {quoted(name)} is merged over "
                "several rows, so it could count once or in each. Unmerge it, and give each row its own value or none."
            )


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
    source = _with_matches(source, formula, fitting)
    columns = columns_in(source)
    categorical, worded = (
        (coding.categorical, []) if coding else _classify(source, columns, formula, likelihood)
    )
    left = [formula.response, formula.censored] * fitting + [formula.weights]
    _refuse_merged(source, [formula.response if fitting else formula.weights])
    nodes = _arithmetic_nodes(formula, categorical) + [n for n in left if n and n not in worded]
    numbers = {name: f"n{columns[name].alias}" for node in nodes for name in columns_of(node)}
    if coding:
        needed = [columns[name] for name in numbers]
        counts = _counted(formula, likelihood)
        # A census counts people. Between tabs, though, 1.250 may as well be a fraction.
        if formula.weights and source.origin.separator in ",;":
            counts += columns_of(formula.weights)
        columns |= find_numeric(source, needed, [], counts, coding.readers)
    keys = [*(key for keys in formula.factors for key in keys), *categorical.values()]
    labels = {name: f"l{columns[name].alias}" for name in keys}
    declared = {n: c.dtype.categories for n, c in columns.items() if c.dtype == nw.Enum}

    days = coding.days if coding else _day_zero(source.frame, [columns[name] for name in numbers])
    days = days | units.days if units else days
    typed = {alias: _from_day_zero(columns[name], days) for name, alias in numbers.items()}
    typed |= {alias: columns[name].labels() for name, alias in labels.items()}
    aliases = {**labels, **numbers}
    words = {show(node): f"w{columns[show(node)].alias}" for node in worded}
    for name, alias in words.items():
        typed[alias] = nw.when(columns[name].filled()).then(columns[name].labels())
    aliases |= words
    name, warnings = show(formula.response), list[str]()
    stated, ranking = formula.categories.get(name, Category(name)), declared.get(name, ())
    if likelihood.ordered and name in source.origin.unordered:
        ranking = ()
    if (
        likelihood.ordered
        and fitting
        and name in aliases
        and not (stated.complete or ranking or units)
    ):
        rating = typed[aliases[name]]
        if codes := missing_codes(source.frame, rating):
            typed[aliases[name]] = nw.when(~rating.is_in(list(codes))).then(rating)
            warnings += code_warnings(name, codes)
    frame = source.frame.with_columns(**typed)
    additive = [formula.response if fitting else formula.weights]
    additive.append(formula.size if likelihood.counts else None)
    summed = dict.fromkeys(n for node in additive if node and not worded for n in columns_of(node))
    rows, missing = _gaps(
        source, frame, aliases, [columns[n] for n in summed], [columns[n] for n in labels]
    )
    gap = nw.any_horizontal(
        nw.lit(False), *(nw.col(aliases[n]).is_null() for n in missing), ignore_nulls=True
    )
    left_out = totals(frame, [gap])[0] if missing else 0
    if rows == left_out:
        cause = (
            f"Every row has a missing value in {listing(missing)}" if rows else "There are no rows"
        )
        raise InputError(f"{cause}, so there is nothing to work on. Check the data.")
    if left_out and not fitting:
        place = place_of(first_row(frame, gap))
        raise InputError(f"There is a missing value in {place}, in {listing(missing)}. Fill it in.")
    incomplete = frame.filter(gap).select(*labels.values()) if left_out and labels else None
    if left_out:
        frame = frame.filter(~gap)

    if coding is None:
        readers = {n: c.reader for n, c in columns.items() if c.reader != PLAIN}
        constants = learn_constants(frame, nodes, numbers, units.constants if units else {})
        coding = Coding(categorical, constants, days, readers)
    constants = coding.constants

    def compiled(node: Node | None, otherwise: float = 0.0) -> nw.Expr:
        return compile_node(node, numbers, constants) if node else nw.lit(otherwise, nw.Float64())

    def count(node: Node | None, otherwise: float) -> nw.Expr:
        exact = not node or all(columns[name].dtype.is_integer() for name in columns_of(node))
        return (
            compiled(node, otherwise)
            if exact and isinstance(node, Name | None)
            else as_count(compiled(node))
        )

    response = formula.response if fitting else None
    whole = likelihood.counts and not likelihood.ordered
    y = nw.col(words[name]) if name in words else (count if whole else compiled)(response, 0.0)
    if fitting and likelihood.bounded and formula.size is None:
        if likelihood.ordered:
            y, levels = ordered(frame, y, stated, units.levels if units else ranking)
            coding = replace(coding, levels=levels)
        else:
            y, success = two_valued(frame, y, stated, ranking)
            coding = replace(coding, success=success)
    likelihood = likelihood.with_levels(coding.levels) if likelihood.ordered else likelihood
    extra = {"weight": compiled(formula.weights)} if formula.weights else {}
    if fitting and (marks := formula.censored):
        extra["censored"] = (
            censoring(nw.col(words[show(marks)])) if marks in worded else compiled(marks)
        )
    size = (count if likelihood.bounded else compiled)(formula.size, 1.0)
    offset = compiled(formula.offset)
    if likelihood.offset_in_size and formula.offset is not None:
        size, offset = size * offset.exp(), compiled(None)
    variables = [v for v in formula.variables if v not in categorical]
    # The columns inside log(x) and the like come too: curves and checks run along them.
    variables += [Name(name) for v in variables for name in columns_of(v)]
    values = {v: f"v{i}" for i, v in enumerate(dict.fromkeys(variables))}
    frame = frame.with_columns(
        y=y,
        size=size,
        offset=offset,
        **extra,
        **{alias: compiled(v) for v, alias in values.items()},
    )
    enforce(frame, rules_for(formula, likelihood, values, fitting), numbers | words)
    kept, censored = rows - left_out, 0
    if fitting and extra:
        found = informative_rows(frame, formula, likelihood)
        frame, kept, censored = found.frame, found.rows, found.censored
        warnings += found.warnings
    size = nw.col("size")
    if not likelihood.counts:  # from here on, size is a row's precision
        size = 1 / (size * size if formula.size_kind == "se" else size)
    others = [name for name in extra if name == "weight" or censored]
    frame = frame.select(*labels.values(), "y", "offset", *values.values(), *others, size=size)
    text = frozenset(name for name, column in columns.items() if column.dtype == nw.String)
    return Table(
        frame,
        labels,
        values,
        declared,
        text,
        coding,
        source.origin,
        kept,
        incomplete,
        missing,
        left_out,
        likelihood,
        censored > 0,
        tuple(warnings),
    )

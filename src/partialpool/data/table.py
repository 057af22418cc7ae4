"""From a source to the model's own columns, complete and valid, still inside their engine."""

import math
from dataclasses import dataclass, field, replace

import narwhals as nw

from partialpool.data.cells import Column, columns_in, find_numeric, first_row, totals
from partialpool.data.expressions import compile_node
from partialpool.data.labels import encode
from partialpool.data.source import ROW, Frame, Origin, Source, collect
from partialpool.errors import InputError, listing, plain, quoted
from partialpool.spec.formula import Formula, factor_column
from partialpool.spec.syntax import Call, Name, Node, columns_of, show, walk

LARGEST = 1e100  # so that squares and their products stay finite
LARGEST_COUNT = 1e15  # float64 holds whole numbers exactly up to here


@dataclass(frozen=True)
class Coding:
    """What was learnt from the fitted rows, and must apply unchanged to new ones."""

    categorical: dict[Node, str]  # variable -> column
    constants: dict[Node, tuple[float, float]] = field(default_factory=dict)
    days: dict[str, float | None] = field(
        default_factory=dict
    )  # a date's day 0, since 1970; None for a duration
    success: str | None = None  # of a two-valued response


@dataclass(frozen=True)
class Table:
    """`frame` has the columns y, size and offset, and those that `labels` and `values` name."""

    frame: Frame
    labels: dict[str, str]  # user's column -> ours
    values: dict[Node, str]  # numeric variable -> our column
    coding: Coding
    origin: Origin
    rows: int
    incomplete: Frame | None  # the labels of the rows that were left out
    missing: dict[str, int]  # empty cells by user's column
    left_out: int


def wanted_columns(formula: Formula, response: bool = True) -> list[str]:
    nodes = [formula.response] * response + [formula.size, formula.offset, *formula.variables]
    names = [name for node in nodes if node is not None for name in columns_of(node)]
    return list(dict.fromkeys([*names, *(key for keys in formula.factors for key in keys)]))


def _arithmetic_nodes(formula: Formula, categorical: dict[Node, str]) -> list[Node]:
    variables = [v for v in formula.variables if v not in categorical]
    return [n for n in (formula.size, formula.offset, *variables) if n is not None]


def _classify(
    source: Source, columns: dict[str, Column], formula: Formula, two_valued: bool
) -> tuple[dict[Node, str], bool]:
    """The categorical variables, and whether the response is words. Marks dates in `columns`."""
    explicit = {v: name for v in formula.variables if (name := factor_column(v))}
    bare: dict[Node, str] = {v: v.text for v in formula.variables if isinstance(v, Name)}
    nodes = _arithmetic_nodes(formula, {**explicit, **bare})
    optional = list(bare.values())
    worded = two_valued and isinstance(formula.response, Name)
    worded = worded and columns[show(formula.response)].is_text
    if worded:
        optional.append(show(formula.response))
    else:
        nodes.insert(0, formula.response)
    needed = [columns[name] for node in nodes for name in columns_of(node)]
    numeric = find_numeric(source, needed, [columns[name] for name in optional])
    columns |= numeric
    categorical = {v: name for v, name in bare.items() if name not in numeric}
    return {**explicit, **categorical}, worded and show(formula.response) not in numeric


def _learn_constants(
    frame: Frame, nodes: list[Node], numbers: dict[str, str], known: dict[Node, tuple[float, float]]
) -> dict[Node, tuple[float, float]]:
    constants = dict(known)
    for part in dict.fromkeys(part for node in nodes for part in walk(node)):
        if isinstance(part, Call) and part.function in ("center", "scale") and part not in known:
            inner = frame.select(x=compile_node(part.arguments[0], numbers, constants))
            inner = inner.filter(nw.col("x").abs() <= LARGEST)  # the rules refuse the others
            mean = collect(inner.select(nw.col("x").mean())).item() or 0.0
            constants[part] = (mean, 1.0)
            if part.function == "scale":
                spread = collect(
                    inner.select(x=nw.col("x") - mean).select(nw.col("x").std())
                ).item()
                if not (spread or 0) > 0:
                    raise InputError(f"{quoted(show(part))} has no spread to scale by. Remove it.")
                constants[part] = (mean, spread)
    return constants


def _first_days(frame: Frame, columns: list[Column]) -> dict[str, float | None]:
    days: dict[str, float | None] = {c.name: None for c in columns if c.dtype == nw.Duration}
    for column in (c for c in columns if c.is_date):
        try:
            days[column.name] = float(
                math.floor(collect(frame.select(column.numbers().min())).item() or 0)
            )
        except nw.exceptions.InvalidOperationError as error:
            raise InputError(
                f"The column {quoted(column.name)} has a date that does not exist: {plain(error)}"
            ) from None
    return days


def _from_day_zero(column: Column, first: float | None) -> nw.Expr:
    """In new rows, a number in the place of a date is already in days."""
    if column.is_date and first is None:
        raise InputError(
            f"The column {quoted(column.name)} holds dates, but was fitted as numbers."
        )
    return column.numbers() - first if column.is_date else column.numbers()


def _two_valued(frame: Frame, response: nw.Expr, name: str) -> tuple[nw.Expr, str]:
    distinct = collect(frame.select(y=response).unique().head(9))["y"]
    levels, codes = encode(distinct)
    if distinct.dtype.is_numeric() and distinct.is_in([0.0, 1.0]).all():
        return response, "1"
    if len(levels) != 2:
        raise InputError(
            f"Without trials, {quoted(name)} must have two values, but it has {listing(levels, 5)}. "
            f"For counts of successes write '{name} | trials(n) ~ ...'."
        )
    return (response == distinct[int(codes.argmax())]).cast(nw.Float64), levels[1]


Rule = tuple[nw.Expr, list[Node | None], str]  # what is wrong, the nodes to quote, and why


def _rules(formula: Formula, observes: str, values: dict[Node, str], response: bool) -> list[Rule]:
    y, size = nw.col("y"), nw.col("size")
    said = [formula.size, formula.offset] if observes == "events" else [formula.size]
    checked: list[tuple[str, list[Node | None]]] = [("y", [formula.response])] * response
    checked += [("size", said), ("offset", [formula.offset])]
    checked += [(alias, [variable]) for variable, alias in values.items()]
    rules = [
        (
            (~(nw.col(alias).abs() <= LARGEST)).fill_null(True),
            nodes,
            f"{quoted(show(node))} is infinite, undefined or beyond {LARGEST:g} there",
        )
        for alias, nodes in checked
        if (node := next(filter(None, nodes), None))
    ]

    def not_count(x: nw.Expr) -> nw.Expr:
        return (x < 0) | (x > LARGEST_COUNT) | (x != x.floor())

    whole = f"must be a whole number from 0 to {LARGEST_COUNT:g}"
    if observes == "measurements":
        if formula.size is not None:
            rules.append((size < 1 / LARGEST, said, "an error must be above zero"))
        return rules
    if observes == "successes":
        rules.append((not_count(size), said, f"the number of trials {whole}"))
        beyond, why = y > size, "there can't be more successes than trials"
    else:
        rules.append((size < 0, said, "an exposure can't be negative"))
        beyond, why = (y > 0) & (size == 0), "there can't be events in zero exposure"
    if response:
        rules.insert(1, (not_count(y), [formula.response], f"a count {whole}"))
        rules.append((beyond, [formula.response, *said], why))
    return rules


def _enforce(frame: Frame, rules: list[Rule], numbers: dict[str, str], origin: Origin) -> None:
    for (wrong, nodes, why), found in zip(rules, totals(frame, [r[0] for r in rules]), strict=True):
        if found:
            row = first_row(frame, wrong)
            names = dict.fromkeys(name for n in nodes if n is not None for name in columns_of(n))
            cells = " and ".join(f"{quoted(n)} is {row[numbers[n]]:.15g}" for n in names)
            others = f" and {found - 1:,} more like it" if found > 1 else ""
            raise InputError(
                f"In {origin.place(row.get(ROW))}, {cells}: {why}. "
                f"Correct or remove that row{others}."
            )


def prepare(
    source: Source,
    formula: Formula,
    observes: str,
    coding: Coding | None = None,
    units: Coding | None = None,
) -> Table:
    """The rows to fit; or, given the `coding` of a fit, rows to predict, which need no response.

    Rows to fit may take their centres, scales and first days from another fit's `units`.
    """
    columns = columns_in(source)
    fitting = coding is None
    two_valued = fitting and observes == "successes" and formula.size is None
    if coding is None:
        categorical, worded = _classify(source, columns, formula, two_valued)
    else:
        categorical, worded = coding.categorical, False
    nodes = _arithmetic_nodes(formula, categorical) + [formula.response] * (fitting and not worded)
    numbers = {name: f"n{columns[name].alias}" for node in nodes for name in columns_of(node)}
    if not fitting:
        columns |= find_numeric(source, [columns[name] for name in numbers], [])
    keys = [*(key for keys in formula.factors for key in keys), *categorical.values()]
    labels = {name: f"l{columns[name].alias}" for name in keys}

    days = (
        _first_days(source.frame, [columns[name] for name in numbers])
        if coding is None
        else coding.days
    )
    days = days | units.days if units else days
    typed = {
        alias: _from_day_zero(columns[name], days.get(name)) for name, alias in numbers.items()
    }
    typed |= {alias: columns[name].labels() for name, alias in labels.items()}
    aliases = {**labels, **numbers}
    if worded:
        column = columns[show(formula.response)]
        typed["word"] = nw.when(column.filled()).then(column.labels())
        aliases[column.name] = "word"
    frame = source.frame.with_columns(**typed)
    nulls = {f"f{i}": nw.col(alias).null_count() for i, alias in enumerate(aliases.values())}
    rows, *gaps = collect(frame.select(nw.len(), **nulls)).row(0)
    missing = {name: int(n) for name, n in zip(aliases, gaps, strict=True) if n}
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
        place = source.origin.place(first_row(frame, gap).get(ROW))
        raise InputError(f"There is a missing value in {place}, in {listing(missing)}. Fill it in.")
    incomplete = frame.filter(gap).select(*labels.values()) if left_out and labels else None
    if left_out:
        frame = frame.filter(~gap)

    coding = coding or Coding(
        categorical, _learn_constants(frame, nodes, numbers, units.constants if units else {}), days
    )
    constants = coding.constants

    def compiled(node: Node | None, otherwise: float = 0.0) -> nw.Expr:
        return compile_node(node, numbers, constants) if node else nw.lit(otherwise, nw.Float64())

    y = nw.col("word") if worded else compiled(formula.response if fitting else None)
    if two_valued:
        y, success = _two_valued(frame, y, show(formula.response))
        coding = replace(coding, success=success)
    size, offset = compiled(formula.size, 1.0), compiled(formula.offset)
    if observes == "events" and formula.offset is not None:
        size, offset = size * offset.exp(), compiled(None)
    variables = [v for v in formula.variables if v not in categorical]
    # The columns inside log(x) and the like come too: curves and checks run along them.
    variables += [Name(name) for v in variables for name in columns_of(v)]
    values = {v: f"v{i}" for i, v in enumerate(dict.fromkeys(variables))}
    frame = frame.with_columns(
        y=y, size=size, offset=offset, **{alias: compiled(v) for v, alias in values.items()}
    )
    _enforce(frame, _rules(formula, observes, values, fitting), numbers, source.origin)
    size = nw.col("size")
    if observes == "measurements":  # from here on, size is a row's weight
        size = 1 / (size * size if formula.size_kind == "se" else size)
    frame = frame.select("y", "offset", *labels.values(), *values.values(), size=size)
    return Table(
        frame, labels, values, coding, source.origin, rows - left_out, incomplete, missing, left_out
    )

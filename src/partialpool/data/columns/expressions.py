"""A formula's arithmetic as Narwhals expressions."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise
from typing import TypeAlias

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.data.columns.splines import learn_spline, spline_column
from partialpool.data.read.source import Frame, collect
from partialpool.errors import InputError, quoted
from partialpool.numerics.arrays import Floats
from partialpool.spec.functions import is_penalised
from partialpool.spec.syntax import Call, Chain, Name, Negative, Node, Number, show, walk

LARGEST = 1e100  # so that squares and their products stay finite

Constants: TypeAlias = Mapping[Node, tuple[float, ...]]

_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
}
_CONDITIONS: dict[str, Callable[[nw.Expr, nw.Expr], nw.Expr]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "&": lambda a, b: (a != 0) & (b != 0),
    "|": lambda a, b: (a != 0) | (b != 0),
}


def _log1p(x: nw.Expr) -> nw.Expr:
    # Narwhals has no log1p, and log(1 + x) loses a small x.
    return nw.when(x.abs() < 1e-5).then(x - x * x * (0.5 - x / 3)).otherwise((x + 1).log())


_FUNCTIONS: dict[str, Callable[[nw.Expr], nw.Expr]] = {
    "I": lambda x: x,
    "log": lambda x: x.log(),
    "log10": lambda x: x.log(10),
    "log2": lambda x: x.log(2),
    "log1p": _log1p,
    "exp": lambda x: x.exp(),
    "sqrt": lambda x: x.sqrt(),
    "abs": lambda x: x.abs(),
    "sin": lambda x: x.sin(),
    "cos": lambda x: x.cos(),
    "inv_logit": lambda x: 1 / ((x * -1.0).exp() + 1),
    "softplus": lambda x: x.clip(0.0) + _log1p((x.abs() * -1.0).exp()),
}


def _extreme(a: nw.Expr, b: nw.Expr, *, least: bool) -> nw.Expr:
    """The last term makes it undefined if either is."""
    return nw.when(a < b if least else a > b).then(a).otherwise(b) + 0 * (a + b)


def compile_node(node: Node, columns: Mapping[str, str], constants: Constants) -> nw.Expr:
    """`constants` has an origin and a unit for center(), scale() and poly(); then poly's recurrence."""
    match node:
        case Name(text):
            return nw.col(columns[text])
        case Number(value):
            return nw.lit(value, nw.Float64())
        case Negative(operand):
            return compile_node(operand, columns, constants) * -1.0
        case Call(function, arguments):
            inner = [compile_node(argument, columns, constants) for argument in arguments]
            if function in ("pmin", "pmax"):
                return reduce(partial(_extreme, least=function == "pmin"), inner)
            if function == "log" and len(inner) == 2:
                return inner[0].log() / inner[1].log()
            if function in _FUNCTIONS:
                return _FUNCTIONS[function](inner[0])
            if function == "s":
                return spline_column(inner[0], constants[node])
            if node.keywords:  # a raw polynomial
                return inner[0] ** float(node.part)
            origin, unit, *recurrence = constants[node]
            x = (inner[0] - origin) / unit
            return _orthonormal(x, recurrence) if node.part else x
    assert isinstance(node, Chain)
    result = compile_node(node.first, columns, constants)
    for symbol, operand in node.rest:
        other = compile_node(operand, columns, constants)
        if symbol in _OPERATORS:
            result = _OPERATORS[symbol](result, other)
        else:
            # The last term makes it undefined if either side is.
            result = _CONDITIONS[symbol](result, other).cast(nw.Float64) + 0 * (result + other)
    return result


def _orthonormal(x: nw.Expr, recurrence: Sequence[float]) -> nw.Expr:
    """The last of the polynomials p(k + 1) = ((x - centre(k)) p(k) - norm(k) p(k - 1)) / norm(k + 1).

    `recurrence` is norm(0), centre(0), norm(1), centre(1) and so on, and ends with a norm.
    """
    norms = recurrence[::2]
    centres = recurrence[1::2]
    before = nw.lit(0.0)
    last = nw.lit(1 / norms[0])
    for centre, (norm, next_norm) in zip(centres, pairwise(norms), strict=True):
        before, last = last, ((x - centre) * last - before * norm) / next_norm
    return last


def _recurrences(frame: Frame, call: Call) -> dict[Node, tuple[float, ...]]:
    """For each column of poly(), scaled as in R.

    Stieltjes's procedure takes a pass for each degree, where sums of powers would lose every
    digit to one far value (Gautschi, 1982).
    """
    degree = int(float(show(call.arguments[1])))
    x = nw.col("x")
    if len(collect(frame.unique().head(degree + 1))) <= degree:
        raise InputError(
            f"There are too few distinct values for {quoted(show(replace(call, part=0)))}. Lower its degree."
        )
    recurrence: list[float] = []
    by_column: dict[Node, tuple[float, ...]] = {}
    for power in range(degree + 1):
        unscaled = _orthonormal(x, [*recurrence, 1.0]) + x * 0.0
        squares = frame.with_columns(square=unscaled).with_columns(nw.col("square") ** 2.0)
        sums = squares.with_columns(x * nw.col("square")).select(nw.col("square", "x").sum())
        total, moment = collect(sums).row(0)
        if power > 0:  # the constant is no column
            by_column[replace(call, part=power)] = (*recurrence, total**0.5)
        recurrence += [total**0.5, moment / total]
    return by_column


def _depends_on_data(call: Call) -> bool:
    if call.function == "poly":
        return not call.keywords  # its only keyword is raw = TRUE
    return call.function in ("center", "scale", "s", "share")


def _learn(frame: Frame, call: Call) -> dict[Node, tuple[float, ...]]:
    """From the call's argument, in the column x. All the columns of a poly() or s() come at once."""
    x = nw.col("x")
    if call.function == "s":
        return learn_spline(frame, call)
    if call.function == "share":  # of the largest value
        return {call: (0.0, collect(frame.select(x.max())).item() or 1.0)}
    mean = collect(frame.select(x.mean())).item() or 0.0
    if call.function == "center":
        return {call: (mean, 1.0)}
    frame = frame.select(x=x - mean)
    spread = collect(frame.select(x.std())).item() or 0
    if not spread > 0:
        raise InputError(f"{quoted(show(call))} has no spread to scale by. Remove it.")
    if call.function == "scale":
        return {call: (mean, spread)}
    recurrences = _recurrences(frame.select(x=x / spread), call)
    return {column: (mean, spread, *recurrence) for column, recurrence in recurrences.items()}


def learn_constants(
    frame: Frame, nodes: Sequence[Node], columns: Mapping[str, str], known: Constants
) -> Constants:
    """The centres, scales and knots of the calls within `nodes`, where they are not yet `known`."""
    constants = dict(known)
    for call in dict.fromkeys(inner for node in nodes for inner in walk(node)):
        if isinstance(call, Call) and _depends_on_data(call) and call not in constants:
            argument = frame.select(x=compile_node(call.arguments[0], columns, constants))
            argument = argument.filter(nw.col("x").abs() <= LARGEST)  # the rules refuse the others
            constants |= _learn(argument, call)
    return constants


def evaluate(node: Node, values: Mapping[str, Floats], constants: Constants) -> Floats:
    """At these values of its columns, which broadcast together."""
    if isinstance(node, Call) and is_penalised(node):  # so long an expression is slow to plan
        return spline_column(evaluate(node.arguments[0], values, constants), constants[node])
    names = {name: f"c{i}" for i, name in enumerate(values)}
    frame = pl.DataFrame(
        dict(zip(names.values(), np.broadcast_arrays(*values.values()), strict=True))
    )
    result = nw.from_native(frame).select(value=compile_node(node, names, constants))
    return np.asarray(result["value"].to_numpy())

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

from partialpool.data.read.source import Frame, collect
from partialpool.data.splines import bend, learn_spline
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


def _extreme(least: bool, a: nw.Expr, b: nw.Expr) -> nw.Expr:
    """Undefined if either is."""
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
                return reduce(partial(_extreme, function == "pmin"), inner)
            if function == "log" and len(inner) == 2:
                return inner[0].log() / inner[1].log()
            if function in _FUNCTIONS:
                return _FUNCTIONS[function](inner[0])
            if function == "s":
                return bend(inner[0], constants[node])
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
            result = _CONDITIONS[symbol](result, other).cast(nw.Float64) + 0 * (result + other)
    return result


def _orthonormal(x: nw.Expr, recurrence: Sequence[float]) -> nw.Expr:
    """The last of the polynomials p(k + 1) = ((x - centre(k)) p(k) - norm(k) p(k - 1)) / norm(k + 1).

    `recurrence` is norm(0), centre(0), norm(1), centre(1) and so on, and ends with a norm.
    """
    norms, centres = recurrence[::2], recurrence[1::2]
    before, last = nw.lit(0.0), nw.lit(1 / norms[0])
    for centre, (norm, next_norm) in zip(centres, pairwise(norms), strict=True):
        before, last = last, ((x - centre) * last - before * norm) / next_norm
    return last


def _recurrences(frame: Frame, part: Call) -> dict[Node, tuple[float, ...]]:
    """For each column of poly(), scaled as in R.

    Stieltjes's procedure takes a pass for each degree, where sums of powers would lose every
    digit to one far value (Gautschi, 1982).
    """
    degree, x = int(float(show(part.arguments[1]))), nw.col("x")
    if len(collect(frame.unique().head(degree + 1))) <= degree:
        raise InputError(
            f"There are too few distinct values for {quoted(show(replace(part, part=0)))}. Lower its degree."
        )
    recurrence, found = list[float](), {}
    for power in range(degree + 1):
        unscaled = _orthonormal(x, [*recurrence, 1.0]) + x * 0.0
        squares = frame.with_columns(square=unscaled).with_columns(nw.col("square") ** 2.0)
        sums = squares.with_columns(x * nw.col("square")).select(nw.col("square", "x").sum())
        total, moment = collect(sums).row(0)
        found[replace(part, part=power)] = (*recurrence, total**0.5)
        recurrence += [total**0.5, moment / total]
    return {column: own for column, own in found.items() if column.part}


def learn_constants(
    frame: Frame, nodes: Sequence[Node], columns: Mapping[str, str], known: Constants
) -> Constants:
    constants = dict(known)
    for part in dict.fromkeys(part for node in nodes for part in walk(node)):
        if (
            not isinstance(part, Call)
            or part.function not in ("center", "scale", "poly", "s", "share")
            or (part.function == "poly" and part.keywords)
            or part in constants
        ):
            continue
        inner = frame.select(x=compile_node(part.arguments[0], columns, constants))
        inner = inner.filter(nw.col("x").abs() <= LARGEST)  # the rules refuse the others
        if part.function == "s":
            constants |= learn_spline(inner, part)
            continue
        if part.function == "share":  # of the largest value
            constants[part] = (0.0, collect(inner.select(nw.col("x").max())).item() or 1.0)
            continue
        mean = collect(inner.select(nw.col("x").mean())).item() or 0.0
        constants[part] = (mean, 1.0)
        if part.function == "center":
            continue
        inner = inner.select(x=nw.col("x") - mean)
        if not (spread := collect(inner.select(nw.col("x").std())).item() or 0) > 0:
            raise InputError(f"{quoted(show(part))} has no spread to scale by. Remove it.")
        found = (
            _recurrences(inner.select(x=nw.col("x") / spread), part) if part.part else {part: ()}
        )
        constants |= {node: (mean, spread, *own) for node, own in found.items()}
    return constants


def evaluate(node: Node, values: Mapping[str, Floats], constants: Constants) -> Floats:
    """At these values of its columns, which broadcast together."""
    if isinstance(node, Call) and is_penalised(node):  # so long an expression is slow to plan
        return bend(evaluate(node.arguments[0], values, constants), constants[node])
    names = {name: f"c{i}" for i, name in enumerate(values)}
    frame = pl.DataFrame(
        dict(zip(names.values(), np.broadcast_arrays(*values.values()), strict=True))
    )
    found = nw.from_native(frame).select(value=compile_node(node, names, constants))
    return np.asarray(found["value"].to_numpy())

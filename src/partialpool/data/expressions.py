"""A formula's arithmetic as Narwhals expressions."""

import operator
from collections.abc import Callable, Mapping

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.arrays import Floats
from partialpool.spec.syntax import Call, Name, Negative, Node, Number

_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
}


def _log1p(x: nw.Expr) -> nw.Expr:
    # Narwhals has no log1p, and log(1 + x) loses a small x.
    return nw.when(x.abs() < 1e-5).then(x - x * x * (0.5 - x / 3)).otherwise((x + 1).log())


_FUNCTIONS: dict[str, Callable[[nw.Expr], nw.Expr]] = {
    "I": lambda x: x,
    "log": lambda x: x.log(),
    "log1p": _log1p,
    "exp": lambda x: x.exp(),
    "sqrt": lambda x: x.sqrt(),
}


def compile_node(
    node: Node, columns: Mapping[str, str], constants: Mapping[Node, tuple[float, float]]
) -> nw.Expr:
    """`constants` holds the origin and unit of each center() and scale()."""
    match node:
        case Name(text):
            return nw.col(columns[text])
        case Number(value):
            return nw.lit(value, nw.Float64())
        case Negative(operand):
            return compile_node(operand, columns, constants) * -1.0
        case Call(function, arguments):
            inner = compile_node(arguments[0], columns, constants)
            if function in _FUNCTIONS:
                return _FUNCTIONS[function](inner)
            origin, unit = constants[node]
            return (inner - origin) / unit
    result = compile_node(node.first, columns, constants)
    for symbol, operand in node.rest:
        result = _OPERATORS[symbol](result, compile_node(operand, columns, constants))
    return result


def evaluate(
    node: Node, values: Mapping[str, Floats], constants: Mapping[Node, tuple[float, float]]
) -> Floats:
    """At these values of its columns, which broadcast together."""
    names = {name: f"c{i}" for i, name in enumerate(values)}
    frame = pl.DataFrame(
        dict(zip(names.values(), np.broadcast_arrays(*values.values()), strict=True))
    )
    found = nw.from_native(frame).select(value=compile_node(node, names, constants))
    return np.asarray(found["value"].to_numpy())

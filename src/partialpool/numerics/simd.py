"""Sixteen floats as one value in compiled code, with arithmetic, exp and log.

The compiler won't vectorise loops this short, nor a library's exp and log at all.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from partialpool.numerics.compiled import helper

WIDTH = 16
Vector = Any  # exists only in compiled code

_FLOATS, _INTEGERS = ir.VectorType(ir.DoubleType(), WIDTH), ir.VectorType(ir.IntType(64), WIDTH)
_LOG_TWO = math.log(2)
_ROUNDER = 1.5 * 2**52  # adding it leaves a number's nearest integer in the low bits
_ROUNDER_BITS, _ROOT_HALF_BITS = 0x4338000000000000, 0x3FE6A09E667F3BCD
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(12))
_LOG_SERIES = tuple(2 / n for n in range(1, 16, 2))


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("partialpool.Vector")


@register_model(VectorType)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_VECTOR = VectorType()


def _spread(builder: Any, value: Any) -> Any:
    if value.type == _FLOATS:
        return value
    first = builder.insert_element(_FLOATS(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))


def _binary(function: Callable[..., Any], emit: Callable[[Any, Any, Any], Any]) -> None:
    @type_callable(function)  # type: ignore[untyped-decorator]
    def _(context: Any) -> Any:
        return lambda a, b: (
            _VECTOR if _VECTOR in (a, b) and {a, b} <= {_VECTOR, types.float64} else None
        )

    for pair in ((VectorType, VectorType), (VectorType, types.Float), (types.Float, VectorType)):
        lower_builtin(function, *pair)(
            lambda _, b, __, args: emit(b, *(_spread(b, a) for a in args))
        )


def maximum(a: Vector, b: Vector) -> Vector:
    raise TypeError("only for compiled code")


for _function, _name in {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.truediv: "fdiv",
}.items():
    _binary(
        _function, partial(lambda name, b, x, y: getattr(b, name)(x, y, flags=("contract",)), _name)
    )
_binary(maximum, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


def _address(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [at]), _FLOATS.as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def load(typing: Any, array: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, *args), align=8, typ=_FLOATS)

    return _VECTOR(array, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def store(typing: Any, array: Any, at: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, array, *args[:2]), align=8)

    return types.void(array, types.int64, _VECTOR), emit


@intrinsic  # type: ignore[untyped-decorator]
def full(typing: Any, value: Any) -> Any:
    return _VECTOR(types.float64), lambda _, builder, __, args: _spread(builder, args[0])


@intrinsic  # type: ignore[untyped-decorator]
def lane(typing: Any, vector: Any, index: Any) -> Any:
    return types.float64(
        _VECTOR, types.int64
    ), lambda _, builder, __, args: builder.extract_element(*args)


@intrinsic  # type: ignore[untyped-decorator]
def total(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.DoubleType(), _FLOATS])
        add = cgutils.get_or_insert_function(
            builder.module, kind, f"llvm.vector.reduce.fadd.v{WIDTH}f64"
        )
        return builder.call(add, [ir.DoubleType()(0), args[0]], fastmath=("reassoc",))

    return types.float64(_VECTOR), emit


@intrinsic  # type: ignore[untyped-decorator]
def sqrt(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind, name = ir.FunctionType(_FLOATS, [_FLOATS]), f"llvm.sqrt.v{WIDTH}f64"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

    return _VECTOR(_VECTOR), emit


def _constant(bits: int) -> Any:
    return _INTEGERS([bits] * WIDTH)


@intrinsic  # type: ignore[untyped-decorator]
def _power_of_two(typing: Any, rounded: Any) -> Any:
    """From a number to which _ROUNDER was added."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.bitcast(
            b.shl(b.add(b.bitcast(args[0], _INTEGERS), _constant(1023)), _constant(52)), _FLOATS
        )

    return _VECTOR(_VECTOR), emit


@intrinsic  # type: ignore[untyped-decorator]
def _exponent(typing: Any, vector: Any) -> Any:
    """_ROUNDER plus the power of two that is nearest on a log scale."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        power = b.ashr(
            b.sub(b.bitcast(args[0], _INTEGERS), _constant(_ROOT_HALF_BITS)), _constant(52)
        )
        return b.bitcast(b.add(power, _constant(_ROUNDER_BITS)), _FLOATS)

    return _VECTOR(_VECTOR), emit


@helper
def _series(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    """The lowest power comes first. Four chains of products overlap where one would wait."""
    square = x * x
    fourth, a, b = square * square, full(coefficients[-4]), full(coefficients[-3])
    c, d = full(coefficients[-2]), full(coefficients[-1])
    for i in range(len(coefficients) - 8, -1, -4):
        a, b = a * fourth + coefficients[i], b * fourth + coefficients[i + 1]
        c, d = c * fourth + coefficients[i + 2], d * fourth + coefficients[i + 3]
    return (a + b * x) + (c + d * x) * square


@helper
def exp(x: Vector) -> Vector:
    """Saturates beyond +-700."""
    x = 0.0 - maximum(0.0 - maximum(x, -700.0), -700.0)
    rounded = x * (1 / _LOG_TWO) + _ROUNDER
    return _series(x - (rounded - _ROUNDER) * _LOG_TWO, _EXP_SERIES) * _power_of_two(rounded)


@helper
def log(x: Vector) -> Vector:
    """For positive, finite numbers."""
    power = _exponent(x) - _ROUNDER
    mantissa = x * _power_of_two(_ROUNDER - power)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return power * _LOG_TWO + ratio * _series(ratio * ratio, _LOG_SERIES)


if config.DISABLE_JIT:  # the kernels then run as Python, with arrays for vectors

    def _load(array: Any, at: int) -> Vector:
        return array.reshape(-1)[at : at + WIDTH].copy()

    def _store(array: Any, at: int, value: Vector) -> None:
        array.reshape(-1)[at : at + WIDTH] = value

    load, store, full, lane = _load, _store, partial(np.full, WIDTH), operator.getitem
    globals().update(total=np.sum, sqrt=np.sqrt, maximum=np.fmax, log=np.log)
    globals().update(exp=lambda x: np.exp(np.clip(x, -700, 700)))

"""Runs a mean's tape in compiled code, on a block of one group's rows at 16 values of its effects."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from partialpool.numerics import simd
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import helper
from partialpool.numerics.simd import WIDTH, Vector, full, load, maximum, store
from partialpool.terms import tape as codes
from partialpool.terms.tape import Tape

BLOCK = 16  # rows
SPAN = (BLOCK + 1) * WIDTH  # of a register; the spare row keeps them from sharing cache lines


class Machine(NamedTuple):
    """Each value of the tape has a register."""

    steps: Ints  # (n, 4): the code, the two arguments and the result
    stops: Ints  # the ends of the steps that need no effect, of those for the mean, and of all
    strides: Ints  # by register: 0 where it is the same in all of a group's rows
    constants: Floats  # by register
    inputs: int  # the parameters' registers follow theirs
    mean: int
    slopes: Ints  # for each effect: the register of the mean's derivative in its parameter

    @classmethod
    def of(cls, tape: Tape, owners: Sequence[int], lead: int, steady: Collection[int]) -> "Machine":
        """`owners` are the effects' parameters. The `steady` ones are constant within groups."""
        slopes = [tape.zero if t == lead else tape.slopes[k] for t, k in enumerate(owners)]
        for_mean, moving, rowwise = set(tape.needed([tape.mean])), set[int](), set[int]()
        stages: list[list[tuple[int, ...]]] = [[], [], []]
        for i in tape.needed([tape.mean, *slopes]):
            code, a, b = tape.steps[i]
            parameter = i - tape.inputs if i < tape.leaves else None
            if parameter in owners or {a, b} & moving:
                moving.add(i)
            if (parameter is not None and parameter not in steady) or {a, b} & rowwise:
                rowwise.add(i)
            if code != codes.LEAF:
                stages[(i in moving) * (1 if i in for_mean else 2)].append((code, a, b, i))
        registers = range(len(tape.steps))
        return cls(
            np.array([step for stage in stages for step in stage], np.int64).reshape(-1, 4),
            np.cumsum([len(stage) for stage in stages]),
            np.array([WIDTH * (i in rowwise) for i in registers]),
            np.array([tape.constants.get(i, 0.0) for i in registers]),
            tape.inputs,
            tape.mean,
            np.array(slopes, np.int64),
        )


@helper
def _softplus(x: Vector) -> Vector:
    return maximum(x, 0.0) + simd.log(simd.exp(0.0 - maximum(x, 0.0 - x)) + 1.0) + x * 0.0


@helper
def _by_lane(code: Any, registers: Floats, a: Any, out: Any) -> None:
    for lane in range(WIDTH):
        x = registers[a + lane]
        if code == codes.LOG:
            registers[out + lane] = (
                codes.LEAST_LOG if x == 0 else registers[out + lane] if x > 0 else np.nan
            )
        else:
            registers[out + lane] = x > 0 if code == codes.STEP else math.sin(x)


@helper
def run(machine: Machine, first: Any, end: Any, registers: Floats, rows: Any) -> None:
    """Some steps, on so many rows. Adding x times 0 passes a NaN on."""
    for n in range(first, end):
        code, i, j, k = (
            machine.steps[n, 0],
            machine.steps[n, 1],
            machine.steps[n, 2],
            machine.steps[n, 3],
        )
        a, b, out, by_a, by_b = i * SPAN, j * SPAN, k * SPAN, machine.strides[i], machine.strides[j]
        for _ in range(rows if machine.strides[k] else 1):
            x, y = load(registers, a), load(registers, b)
            if code == codes.MULTIPLY:
                store(registers, out, x * y)
            elif code == codes.ADD:
                store(registers, out, x + y)
            elif code == codes.SUBTRACT:
                store(registers, out, x - y)
            elif code == codes.DIVIDE:
                store(registers, out, x / y)
            elif code == codes.EXP:
                capped = 0.0 - maximum(0.0 - x, -codes.LARGEST_EXPONENT)
                store(registers, out, simd.exp(capped) + x * 0.0)
            elif code == codes.SOFTPLUS:
                store(registers, out, _softplus(x))
            elif code == codes.LARGER:
                store(registers, out, maximum(x, y) + x * 0.0)
            else:
                store(registers, out, simd.log(x))
                _by_lane(code, registers, a, out)
            a, b, out = a + by_a, b + by_b, out + WIDTH


@helper
def fill(registers: Floats, register: Any, row: Any, value: Any) -> None:
    store(registers, register * SPAN + row * WIDTH, full(value))


@helper
def read(machine: Machine, registers: Floats, register: Any, row: Any) -> Vector:
    return load(registers, register * SPAN + row * machine.strides[register])

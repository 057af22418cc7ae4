"""A nonlinear mean and its derivatives, as a list of simple steps. Formulas are never run as code."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from partialpool.numerics.arrays import Floats
from partialpool.spec.nonlinear import Curve
from partialpool.spec.syntax import Call, Chain, Name, Negative, Node, Number

LEAF, ADD, SUBTRACT, MULTIPLY, DIVIDE, LARGER, EXP, LOG, SOFTPLUS, STEP, SINE = range(11)
LEAST_LOG = -745.0  # of zero, so that t^power and its derivatives are zero at t = 0
# At a dose of zero, (ed / dose)^h is huge and not infinite, so that the mean and its derivatives
# reach their limits where infinity over infinity would be undefined.
LARGEST_EXPONENT = 300.0
_LEAST_DIVISOR = 1e-40

_OPERATIONS: dict[int, Callable[[Floats, Floats], Floats]] = {
    ADD: np.add,
    SUBTRACT: np.subtract,
    MULTIPLY: np.multiply,
    DIVIDE: np.divide,
    LARGER: np.maximum,
    EXP: lambda a, _: np.exp(np.clip(a, -700, LARGEST_EXPONENT)),
    LOG: lambda a, _: np.maximum(np.log(a), LEAST_LOG),
    SOFTPLUS: lambda a, _: np.maximum(np.log1p(np.exp(np.clip(a, -700, 40))), a),
    STEP: lambda a, _: (a > 0) * 1.0,
    SINE: lambda a, _: np.sin(a),
}
_SYMBOLS = {"+": ADD, "-": SUBTRACT, "*": MULTIPLY, "/": DIVIDE}
_LOG_BASES = {"log10": 10, "log2": 2}


class Tape:
    """A value is known by its place in `steps`, so the ints below are places, not numbers.

    The step (code, a, b) applies an operation to the values at the earlier places a and b. A leaf
    is an input, a parameter or a constant, and names itself. The inputs come first, then the parameters.
    """

    def __init__(self, curve: Curve) -> None:
        self.names = list(curve.parameters)
        self.inputs = len(curve.inputs)
        self.leaves = self.inputs + len(self.names)
        self.steps = [(LEAF, i, i) for i in range(self.leaves)]
        self.constants: dict[int, float] = {}
        self._plans: dict[tuple[int, ...], list[tuple[int, list[int]]]] = {}
        self._places: dict[object, int] = {}  # of each constant and step, so that none is repeated
        self.zero = self.number(0)
        self.one = self.number(1)
        self.mean = self._compile(curve.mean)
        self.slopes = [self.derivative(self.mean, k) for k in range(len(self.names))]

    def number(self, value: float) -> int:
        if value not in self._places:
            place = len(self.steps)
            self._places[value] = place
            self.constants[place] = float(value)
            self.steps.append((LEAF, place, place))
        return self._places[value]

    def step(self, code: int, a: int, b: int | None = None) -> int:
        """The place of the result. Constants are folded, and zeros and ones simplified away."""
        b = a if b is None else b
        if a in self.constants and b in self.constants:
            arguments = np.array([self.constants[a], self.constants[b]])
            with np.errstate(all="ignore"):
                return self.number(float(_OPERATIONS[code](*arguments)))
        if code in (MULTIPLY, DIVIDE) and a == self.zero:
            return self.zero
        if code == MULTIPLY and b == self.zero:
            return self.zero
        if (code, a) in ((ADD, self.zero), (MULTIPLY, self.one)):
            return b
        if code in (ADD, SUBTRACT) and b == self.zero:
            return a
        if code in (MULTIPLY, DIVIDE) and b == self.one:
            return a
        if (code, a, b) not in self._places:
            self._places[code, a, b] = len(self.steps)
            self.steps.append((code, a, b))
        return self._places[code, a, b]

    def _minus(self, a: int) -> int:
        return self.step(SUBTRACT, self.zero, a)

    def _logistic(self, a: int) -> int:
        return self.step(DIVIDE, self.one, self.step(ADD, self.one, self.step(EXP, self._minus(a))))

    def _power(self, base: int, power: int) -> int:
        exponent = self.constants.get(power, math.nan)
        if exponent in range(-8, 9):  # by multiplying, so that the base may be negative
            product = self.one
            for _ in range(int(abs(exponent))):
                product = self.step(MULTIPLY, product, base)
            return product if exponent >= 0 else self.step(DIVIDE, self.one, product)
        return self.step(EXP, self.step(MULTIPLY, power, self.step(LOG, base)))

    def _call(self, function: str, a: int, *others: int) -> int:
        step = self.step
        match function:
            case "log" | "log10" | "log2" if others or function in _LOG_BASES:
                natural_log = step(LOG, a)
                base = others[0] if others else self.number(_LOG_BASES[function])
                return step(DIVIDE, natural_log, step(LOG, base))
            case "log1p":
                return step(LOG, step(ADD, self.one, a))
            case "sqrt":
                return self._power(a, self.number(0.5))
            case "abs":
                return step(LARGER, a, self._minus(a))
            case "cos":
                return step(SINE, step(ADD, a, self.number(math.pi / 2)))
            case "inv_logit":
                return self._logistic(a)
            case "pmax" | "I":
                return reduce(lambda a, b: step(LARGER, a, b), others, a)
            case "pmin":
                return self._minus(self._call("pmax", *map(self._minus, (a, *others))))
        return step({"exp": EXP, "log": LOG, "softplus": SOFTPLUS, "sin": SINE}[function], a)

    def _compile(self, node: Node) -> int:
        match node:
            case Name(name):
                return self.inputs + self.names.index(name)
            case Number(value):
                return self.number(value)
            case Negative(operand):
                return self._minus(self._compile(operand))
            case Call("input", (Number(place),)):
                return int(place)
            case Call(function, arguments):
                return self._call(function, *map(self._compile, arguments))
        assert isinstance(node, Chain)
        left = self._compile(node.first)
        for symbol, operand in node.rest:
            right = self._compile(operand)
            if symbol == "/" and right not in self.constants and not self.uses(right):
                # This divisor is made of data alone, and may be zero.
                right = self.step(ADD, right, self.number(_LEAST_DIVISOR))
            left = (
                self._power(left, right)
                if symbol == "^"
                else self.step(_SYMBOLS[symbol], left, right)
            )
        return left

    def derivative(self, value: int, parameter: int) -> int:
        """By the chain rule, forwards. A value that is not in `slopes` has the derivative zero."""
        step = self.step
        slopes = {self.inputs + parameter: self.one}
        for i in self.needed([value]):
            code, a, b = self.steps[i]
            da = slopes.get(a, self.zero)
            db = slopes.get(b, self.zero)
            if code in (LEAF, STEP) or da == db == self.zero:
                continue
            if code in (ADD, SUBTRACT):
                slopes[i] = step(code, da, db)
            elif code == MULTIPLY:
                slopes[i] = step(ADD, step(MULTIPLY, da, b), step(MULTIPLY, a, db))
            elif code == DIVIDE:
                slopes[i] = step(DIVIDE, step(SUBTRACT, da, step(MULTIPLY, i, db)), b)
            elif code == LARGER:
                a_is_larger = step(STEP, step(SUBTRACT, a, b))
                slopes[i] = step(ADD, db, step(MULTIPLY, a_is_larger, step(SUBTRACT, da, db)))
            else:
                slopes[i] = step(MULTIPLY, da, self._outer(code, a, i))
        return slopes.get(value, self.zero)

    def _outer(self, code: int, a: int, value: int) -> int:
        """The derivative of a function of one argument, which has this `value` at `a`."""
        if code == LOG:  # unlike 1 / a, this is finite at zero
            return self.step(EXP, self._minus(value))
        if code == EXP:
            return value
        if code == SOFTPLUS:
            return self._logistic(a)
        return self._call("cos", a)

    def needed(self, values: Sequence[int]) -> list[int]:
        """All that these are made from, in order."""
        places = set(values)
        for i in range(max(values), -1, -1):
            if i in places:
                places.update(self.steps[i][1:])
        return sorted(places)

    def uses(self, value: int) -> set[int]:
        """The parameters on which it depends."""
        return {i - self.inputs for i in self.needed([value]) if self.inputs <= i < self.leaves}

    def _plan(self, wanted: tuple[int, ...]) -> list[tuple[int, list[int]]]:
        """The steps in order, each with the values that are of no more use after it."""
        order = [i for i in self.needed(wanted) if self.steps[i][0] != LEAF]
        last_uses = {argument: i for i in order for argument in self.steps[i][1:]}
        return [
            (i, [a for a, use in last_uses.items() if use == i and a not in wanted]) for i in order
        ]

    @np.errstate(all="ignore")
    def evaluate(self, wanted: tuple[int, ...], leaves: Sequence[Floats]) -> list[Floats]:
        """From the inputs and then the parameters, which broadcast together."""
        if wanted not in self._plans:
            self._plans[wanted] = self._plan(wanted)
        values: dict[int, Any] = self.constants | dict(enumerate(leaves))
        for i, spent in self._plans[wanted]:
            code, a, b = self.steps[i]
            values[i] = _OPERATIONS[code](values[a], values[b])
            for argument in spent:  # so that the next step reuses memory that is still in cache
                del values[argument]
        return [np.asarray(values[i]) for i in wanted]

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
LARGEST_EXPONENT, _LEAST_DIVISOR = 300.0, 1e-40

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


class Tape:
    """Each value has a number: first the inputs and the parameters, then constants and steps."""

    def __init__(self, curve: Curve) -> None:
        self.names, self.inputs = list(curve.parameters), len(curve.inputs)
        self.leaves = self.inputs + len(self.names)
        self.steps = [(LEAF, i, i) for i in range(self.leaves)]
        self.constants: dict[int, float] = {}
        self._plans: dict[tuple[int, ...], list[tuple[int, list[int]]]] = {}
        self._known: dict[object, int] = {}
        self.zero, self.one = self.number(0), self.number(1)
        self.mean = self._compile(curve.mean)
        self.slopes = [self.derivative(self.mean, k) for k in range(len(self.names))]

    def number(self, value: float) -> int:
        if value not in self._known:
            self._known[value], self.constants[len(self.steps)] = len(self.steps), float(value)
            self.steps.append((LEAF, len(self.steps), len(self.steps)))
        return self._known[value]

    def step(self, code: int, a: int, b: int | None = None) -> int:
        b = a if b is None else b
        if a in self.constants and b in self.constants:
            with np.errstate(all="ignore"):
                return self.number(
                    float(_OPERATIONS[code](*np.array([self.constants[a], self.constants[b]])))
                )
        if code in (MULTIPLY, DIVIDE) and (a == self.zero or (code, b) == (MULTIPLY, self.zero)):
            return self.zero
        if (code, a) in ((ADD, self.zero), (MULTIPLY, self.one)):
            return b
        if (code, b) in (
            (ADD, self.zero),
            (SUBTRACT, self.zero),
            (MULTIPLY, self.one),
            (DIVIDE, self.one),
        ):
            return a
        if (code, a, b) not in self._known:
            self._known[code, a, b] = len(self.steps)
            self.steps.append((code, a, b))
        return self._known[code, a, b]

    def _minus(self, a: int) -> int:
        return self.step(SUBTRACT, self.zero, a)

    def _logistic(self, a: int) -> int:
        return self.step(DIVIDE, self.one, self.step(ADD, self.one, self.step(EXP, self._minus(a))))

    def _power(self, base: int, power: int) -> int:
        whole = self.constants.get(power, math.nan)
        if whole in range(-8, 9):  # the base may then be negative
            product = reduce(
                lambda a, b: self.step(MULTIPLY, a, b), [base] * int(abs(whole)), self.one
            )
            return product if whole >= 0 else self.step(DIVIDE, self.one, product)
        return self.step(EXP, self.step(MULTIPLY, power, self.step(LOG, base)))

    def _call(self, function: str, a: int, *others: int) -> int:
        step, bases = self.step, {"log10": 10, "log2": 2}
        match function:
            case "log" | "log10" | "log2" if others or function in bases:
                return step(
                    DIVIDE,
                    step(LOG, a),
                    step(LOG, others[0] if others else self.number(bases[function])),
                )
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
        found = self._compile(node.first)
        for symbol, operand in node.rest:
            other = self._compile(operand)
            if symbol == "/" and other not in self.constants and not self.uses(other):
                other = self.step(ADD, other, self.number(_LEAST_DIVISOR))
            found = (
                self._power(found, other)
                if symbol == "^"
                else self.step(_SYMBOLS[symbol], found, other)
            )
        return found

    def derivative(self, value: int, parameter: int) -> int:
        step, found = self.step, {self.inputs + parameter: self.one}
        for i in self.needed([value]):
            code, a, b = self.steps[i]
            by_a, by_b = found.get(a, self.zero), found.get(b, self.zero)
            if code in (LEAF, STEP) or by_a == by_b == self.zero:
                continue
            if code in (ADD, SUBTRACT):
                found[i] = step(code, by_a, by_b)
            elif code == MULTIPLY:
                found[i] = step(ADD, step(MULTIPLY, by_a, b), step(MULTIPLY, a, by_b))
            elif code == DIVIDE:
                found[i] = step(DIVIDE, step(SUBTRACT, by_a, step(MULTIPLY, i, by_b)), b)
            elif code == LARGER:
                first = step(STEP, step(SUBTRACT, a, b))
                found[i] = step(ADD, by_b, step(MULTIPLY, first, step(SUBTRACT, by_a, by_b)))
            else:
                found[i] = step(MULTIPLY, by_a, self._outer(code, a, i))
        return found.get(value, self.zero)

    def _outer(self, code: int, a: int, value: int) -> int:
        """The derivative of a function of one argument."""
        if code == LOG:  # finite at zero
            return self.step(EXP, self._minus(value))
        return (
            value
            if code == EXP
            else self._logistic(a)
            if code == SOFTPLUS
            else self._call("cos", a)
        )

    def needed(self, values: Sequence[int]) -> list[int]:
        """All that these are made from, in order."""
        found = set(values)
        for i in range(max(values), -1, -1):
            found |= set(self.steps[i][1:] if i in found else ())
        return sorted(found)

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

"""From the scale of a transformed response, such as log(y), back to that of y itself."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import ndtr

from partialpool.data.columns.expressions import evaluate
from partialpool.data.columns.table import Coding
from partialpool.engines.base import Collapsed
from partialpool.errors import InputError, quoted
from partialpool.numerics.arrays import Floats
from partialpool.spec.options import choice
from partialpool.spec.syntax import Call, Chain, Name, Negative, Node, children, columns_of, show

_RULES = [hermegauss(5), hermegauss(9)]  # the second reaches 4.5 SDs, and checks the first


class _Step(NamedTuple):
    forward: Callable[[Floats], Floats]
    back: Callable[[Floats], Floats]
    rises: bool = True


def _line(slope: float, intercept: float) -> _Step:
    return _Step(lambda y: slope * y + intercept, lambda x: (x - intercept) / slope, slope > 0)


def _power(p: float) -> _Step:
    """Only whole powers are defined for negative numbers."""

    def raised(x: Floats, to: float) -> Floats:
        return np.sign(x) * np.abs(x) ** to if p % 2 == 1 else np.maximum(x, 0) ** to

    return _Step(lambda y: raised(y, p), lambda x: raised(x, 1 / p), p > 0)


def _logarithm(base: float) -> _Step:
    return _Step(lambda y: np.log(np.maximum(y, 0)) / math.log(base), lambda x: base**x, base > 1)


def _exponential(base: float) -> _Step:
    forward, back, rises = _logarithm(base)
    return _Step(back, forward, rises)


_FUNCTIONS = {
    "I": [],
    "log": [_logarithm(math.e)],
    "log10": [_logarithm(10)],
    "log2": [_logarithm(2)],
    "log1p": [_line(1, 1), _logarithm(math.e)],
    "exp": [_exponential(math.e)],
    "sqrt": [_power(0.5)],
}


def _arithmetic(symbol: str, number: float, *, number_first: bool) -> list[_Step] | None:
    if symbol in "+-":
        sign = -1 if symbol == "-" else 1
        return [_line(sign, number) if number_first else _line(1, sign * number)]
    if not number or symbol not in "*/^":
        return None
    if symbol == "*":
        return [_line(number, 0)]
    if symbol == "/":
        return [_power(-1), _line(number, 0)] if number_first else [_line(1 / number, 0)]
    if number_first:
        return [_exponential(number)] if 0 < number != 1 else None
    return [_power(number)] if number % 2 else None  # a square has lost its sign


def _steps(node: Node, coding: Coding) -> list[_Step] | None:
    """From y to the node, where y is a column or a mix of several. None if there is no way back."""
    inner = [i for i, child in enumerate(children(node)) if columns_of(child)]
    if isinstance(node, Name) or len(inner) > 1:
        return [] if isinstance(node, Name) or len(columns_of(node)) > 1 else None
    stages = [_steps(children(node)[inner[0]], coding)]
    if isinstance(node, Negative):
        stages.append([_line(-1, 0)])
    elif node in coding.constants:
        origin, unit = coding.constants[node][:2]
        stages.append([_line(1 / unit, -origin / unit)])
    elif isinstance(node, Call):
        stages.append(_FUNCTIONS.get(node.function) if len(node.arguments) == 1 else None)
    elif isinstance(node, Chain):

        def number(constant: Node) -> float:
            return float(evaluate(constant, {"": np.zeros(1)}, {})[0])

        if i := inner[0]:
            before = Chain(node.first, node.rest[: i - 1])
            stages.append(_arithmetic(node.rest[i - 1][0], number(before), number_first=True))
        stages += [
            _arithmetic(symbol, number(after), number_first=False)
            for symbol, after in node.rest[i:]
        ]
    return None if None in stages else [step for stage in stages for step in stage or ()]


@dataclass(frozen=True)
class Transform:
    """Like a link: `working` is the model's scale, and `value` that of y."""

    steps: Sequence[_Step]
    # Where y is infinite at a finite value of the model, as it is where 1 / y is zero: that value,
    # and the observed one that lies nearest to it.
    pole: tuple[float, float] | None = None

    def with_pole(self, observed: Floats) -> "Transform | None":
        """None if the observations, on the model's scale, lie on both sides of one."""
        for end in self.working(np.array([-np.inf, np.inf])):
            if np.isfinite(end) and not np.isfinite(self.value(np.array(end))):
                nearest = float(observed[np.abs(observed - end).argmin()])
                one_side = not observed.min() < end < observed.max()
                return replace(self, pole=(float(end), nearest)) if one_side else None
        return self

    def short_of_pole(self, noisy: Floats, centre: Floats) -> Floats:
        """Normal noise would reach the pole, so that y had no mean. It stops where the observations do."""
        if self.pole is None:
            return noisy
        nearer = np.minimum if self.pole[0] > self.pole[1] else np.maximum
        farther = np.maximum if self.pole[0] > self.pole[1] else np.minimum
        return np.asarray(nearer(noisy, farther(self.pole[1], centre)))

    @property
    def rises(self) -> bool:
        return sum(not step.rises for step in self.steps) % 2 == 0

    def working(self, value: Floats) -> Floats:
        with np.errstate(all="ignore"):
            for step in self.steps:
                value = step.forward(value)
        return value

    def value(self, x: Floats) -> Floats:
        """Past a pole y stays infinite, and does not come back with the other sign."""
        y = x
        with np.errstate(all="ignore"):
            for step in reversed(self.steps):
                y = step.back(y)
        if self.pole is None:
            return y
        side = np.sign(self.pole[0] - self.pole[1])
        return np.where(side * (x - self.pole[0]) >= 0, np.inf * (side if self.rises else -side), y)

    def summarise(
        self, quantiles: Callable[[tuple[float, ...]], Floats], wanted: tuple[float, ...]
    ) -> Floats:
        """(2 + P, M), from quantiles on the model's scale.

        A mean or SD that the far tail decides is infinite, as that of exp(Student-t) truly is.
        """
        levels = np.concatenate([wanted, *(ndtr(nodes) for nodes, _ in _RULES)])
        values = self.value(quantiles(tuple(levels if self.rises else 1 - levels)))
        asked, *by_rule = np.split(values, np.cumsum([len(wanted), len(_RULES[0][0])]))
        moments = []
        with np.errstate(all="ignore"):
            for at_nodes, (_, weights) in zip(by_rule, _RULES, strict=True):
                mean = np.average(at_nodes, 0, weights)
                moments.append(
                    np.array([mean, np.average((at_nodes - mean) ** 2, 0, weights) ** 0.5])
                )
            rough, fine = moments
            allowed = [[0.02], [0.1]] * rough[1] + 1e-12 * np.abs(mean)  # for the mean, and the SD
            settled = np.abs(fine - rough) <= allowed
        return np.vstack([np.where(settled, fine, np.inf), asked])


def transform_for(
    engine: Collapsed, scale: str | None, default: str | None = None
) -> Transform | None:
    """None where numbers are on the model's scale. Without a `default`, a user must choose."""
    response = engine.request.formula.response
    scale = default if scale is None else choice("scale", scale, ("data", "model"))
    if scale == "model" or engine.likelihood.counts:
        return None
    steps = _steps(response, engine.data.design.coding)
    if steps == []:
        return None
    name = quoted(show(response))
    columns = quoted(" and ".join(columns_of(response)))
    transform = None if steps is None else Transform(steps).with_pole(engine.data.observed.y)
    if transform is None:
        raise InputError(
            f"{name} can't be turned back into {columns}. Say scale='model' to work in {name} itself."
        )
    if scale is None:
        raise InputError(
            f"The response is {name}, so say which scale the number is on: scale='data' for "
            f"{columns} itself, or scale='model' for {name}."
        )
    return transform

"""Groups' curves in one column x. Most are a sum of known functions of x, each times an uncertain
number. Those with paths or a nonlinear mean are asked for point by point."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real

import numpy as np
import polars as pl

from partialpool.data.design import Column, Monomial
from partialpool.data.expressions import evaluate
from partialpool.data.labels import distinct, find_labels
from partialpool.data.read.columns import series_of
from partialpool.data.reduced import Linear, Reduced
from partialpool.errors import InputError, listing, quoted
from partialpool.model.base import Ask
from partialpool.numerics.arrays import Floats, Index, Ints, sum_by
from partialpool.spec.options import choice
from partialpool.spec.syntax import Name, Node, columns_of, show

_MOST_NEW = 12


def numeric_columns(data: Reduced) -> list[str]:
    """Those that a curve can run along."""
    numeric = [v for v in data.design.formula.variables if v not in data.design.coding.categorical]
    return list(dict.fromkeys(name for variable in numeric for name in columns_of(variable)))


def outside(data: Reduced, at: Mapping[str, object] | None) -> bool:
    """Whether a covariate is set beyond all its values in the data."""
    numbers = {name: value for name, value in (at or {}).items() if name in numeric_columns(data)}
    ranges = ((value, data.range_of(Name(name))) for name, value in numbers.items())
    return any(isinstance(v, Real) and not own[0].min() <= v <= own[2].max() for v, own in ranges)


@dataclass(frozen=True)
class Curves:
    """One factor's groups, then a new group for each kind of covariates.

    Other variables are as `at` says; else at the group's own mean, or their base level.
    """

    data: Reduced
    factor: int
    x: str
    at: Mapping[str, object]
    labels: pl.Series
    example: Ints  # a reduced row for each curve
    seen: int  # how many curves are of groups with data
    functions: list[Monomial]
    offset: Node | None  # one more function, whose number is 1

    @classmethod
    def of(cls, data: Reduced, factor: int, x: str, at: Mapping[str, object] | None) -> "Curves":
        data = data.with_a_factor()
        own, at, variables = data.factors[factor], at or {}, data.design.formula.variables
        if not numeric_columns(data):
            raise InputError("A curve needs a numeric predictor, as in 'y ~ x + (x | group)'.")
        choice("x", x, numeric_columns(data))
        if x in data.design.coding.categorical.values():
            raise InputError(
                f"{quoted(x)} is also a category in this formula, so no curve runs along it."
            )
        # That of a count of events is part of its exposure, and its curves are rates.
        offset = data.design.formula.offset if data.offset.any() or data.sampled else None
        for name in at:
            known = {n for v in (*variables, *filter(None, [offset])) for n in columns_of(v)}
            choice("a key of at", name, known - {x})
        moving = {
            v for v in variables if x in columns_of(v) and v not in data.design.coding.categorical
        }
        kinds = [
            v
            for v in variables
            if v in own.constant and v not in moving and not set(columns_of(v)) <= set(at)
        ]
        new = own.example[
            distinct([data.variables[v][own.example] for v in kinds] or [np.zeros(len(own))])[0]
        ]
        # With many kinds, a new group's covariates could be anything: `at` must give them.
        if len(new) > _MOST_NEW or not data.design.effects:
            new = new[:0]

        def described(row: int) -> str:
            settings = (data.design.setting(v, data.variables[v][row]) for v in kinds)
            return ", ".join(setting.replace(" = ", "=", 1) for setting in settings)

        names = [f"(new{': ' * bool(kinds)}{described(row)})" for row in new]
        functions = list(dict.fromkeys(column.monomial & moving for column in data.columns))
        functions += [frozenset([v]) for v in data.design.formula.inputs if v in moving]
        labels = pl.concat([own.labels, pl.Series(names, dtype=pl.String)])
        return cls(
            data, factor, x, at, labels, np.append(own.example, new), len(own), functions, offset
        )

    @property
    def observed_range(self) -> tuple[float, float]:
        low, _, high = self.data.range_of(Name(self.x))
        return float(low.min()), float(high.max())

    @property
    def last_observed(self) -> Floats:
        """Each group's largest x; for a new group, the largest of all."""
        last = np.full(len(self.data.factors[self.factor]), -np.inf)
        np.maximum.at(
            last, self.data.linear.codes[self.factor], self.data.range_of(Name(self.x))[2]
        )
        own = last[self.data.linear.codes[self.factor][self.example]]
        return np.where(np.arange(len(own)) < self.seen, own, self.observed_range[1])

    def only(self, groups: Ints) -> "Curves":
        return replace(
            self, labels=self.labels[groups], example=self.example[groups], seen=len(groups)
        )

    def many_new(self, curve: int, count: int) -> "Curves":
        """So many new groups, with the covariates of one of the new curves."""
        kind = np.full(count, curve)
        return replace(self, labels=self.labels[kind], example=self.example[kind], seen=0)

    @property
    def pointwise(self) -> bool:
        return self.data.linear.inputs is not None

    @property
    def straight(self) -> bool:
        lines = {"center", "scale"}
        return (
            not self.offset
            and not self.pointwise
            and all(
                len(function) <= 1
                and all(
                    v == Name(self.x) or show(v) in {f"{f}({self.x})" for f in lines}
                    for v in function
                )
                for function in self.functions
            )
        )

    def _evaluate(self, variable: Node, x: Floats) -> Floats:
        if variable == Name(self.x):
            return x
        others = [name for name in columns_of(variable) if name != self.x]
        if missing := [name for name in others if not isinstance(self.at.get(name), Real)]:
            raise InputError(
                f"{quoted(show(variable))} needs a number for {listing(missing)}: pass at={{...}}."
            )
        values = {self.x: x} | {name: np.array([self.at[name]], float) for name in others}
        return evaluate(variable, values, self.data.design.coding.constants)

    def offset_at(self, x: Floats) -> Floats:
        return np.zeros(len(x)) + (self._evaluate(self.offset, x) if self.offset else 0)

    def basis(self, x: Floats) -> Floats:
        """(functions, len(x))"""
        values = np.array(
            [
                math.prod((self._evaluate(v, x) for v in f), start=np.ones(len(x)))
                for f in self.functions
            ]
            + [self.offset_at(x)] * bool(self.offset)
        )
        return self._defined(values, x)

    def _defined(self, values: Floats, x: Floats) -> Floats:
        if not np.isfinite(values).all():
            raise InputError(
                f"The formula is not defined for every {quoted(self.x)} from {x.min():g} to {x.max():g}."
            )
        return values

    @cached_property
    def _means(self) -> dict[Node, Floats]:
        """For each curve. A new group has the mean of all rows, but for its own covariates."""
        data = self.data
        codes, new = data.linear.codes[self.factor], np.arange(len(self.example)) >= self.seen

        def mean(variable: Node) -> Floats:
            if variable in data.factors[self.factor].constant:
                return data.variables[variable][self.example]
            sums = sum_by(codes, data.range_of(variable)[1] * data.count)
            own = sums / data.factors[self.factor].weight
            return np.where(new, sums.sum() / data.weight, own[codes[self.example]])

        return data.held_at(mean)

    @property
    def _held(self) -> list[Node]:
        moving = frozenset().union(*self.functions)
        return [v for v in self.data.design.formula.variables if v not in moving]

    def _value(self, variable: Node) -> Floats:
        """For each curve."""
        design, value = self.data.design, self._means[variable]
        if (name := design.coding.categorical.get(variable)) in self.at:
            assert name is not None
            text, codes = find_labels(name, series_of(name, [self.at[name]]), design.levels[name])
            choice(name, text[0], design.levels[name].to_list())
            value = codes.astype(float)
        elif name is None and set(columns_of(variable)) & set(self.at):
            value = self._evaluate(variable, np.zeros(1))
        elif variable in self.data.factors[self.factor].constant:
            value = self.data.variables[variable][self.example]
        return np.broadcast_to(value, len(self.example))

    def places(self) -> list[str]:
        """For each curve, where the covariates that differ within groups are held; if any do."""
        held = [v for v in self._held if v not in self.data.factors[self.factor].constant]
        values = zip(*map(self._value, held), strict=True)
        return [
            ", ".join(self.data.design.settings(dict(zip(held, own, strict=True))))
            for own in values
        ]

    def _linear(
        self, curves: Ints, values: Mapping[Node, Floats], function: Monomial | None
    ) -> Linear:
        """A row for each of `curves`. With a `function`, only of the columns that it multiplies."""
        data, rows = self.data, self.example[curves]
        included = {self.factor, *data.factors[self.factor].enclosing}
        moving = frozenset().union(*self.functions)

        def loadings(columns: tuple[Column, ...], wanted: bool = True) -> Floats:
            result = np.zeros((len(columns), len(rows)))
            for row, column in zip(result, columns, strict=True):
                row[:] = wanted and function in (None, column.monomial & moving)
                for variable, level in (part for part in column.parts if part[0] in values):
                    row *= values[variable] if level is None else values[variable] == level
            return result

        z = tuple(loadings(f.effects.columns, i in included) for i, f in enumerate(data.factors))
        codes = tuple(
            np.where(curves < self.seen, own[rows], -1 - curves) for own in data.linear.codes
        )
        bends = loadings(data.design.bends) if data.design.bends else None
        real = len(data.design.effects)
        return Linear(loadings(data.design.fixed), z[:real], codes[:real], bends=bends)

    def asks(self, curves: Index) -> list[Ask]:
        """For each function of x, the number that it is multiplied by."""
        numbers = np.arange(len(self.example))[curves]
        values = {v: self._value(v)[numbers] for v in self._held}
        asks = [Ask(self._linear(numbers, values, function)) for function in self.functions]
        if self.offset:
            first = asks[0].linear
            asks.append(
                Ask(Linear(0 * first.x, tuple(0 * z for z in first.z), first.codes, offset=1.0))
            )
        return asks

    def ask_points(self, curves: Index, x: Floats) -> Ask:
        """For the curves' values at their own x (curves, n), one curve after another."""
        numbers, flat = np.repeat(np.arange(len(self.example))[curves], x.shape[1]), x.ravel()
        values = {v: self._value(v)[numbers] for v in self._held}
        values |= {
            v: self._defined(self._evaluate(v, flat), x) for v in frozenset().union(*self.functions)
        }
        linear, inputs = self._linear(numbers, values, None), self.data.design.formula.inputs
        columns = (
            np.reshape([values[v] for v in inputs], (-1, len(flat))) if self.pointwise else None
        )
        return Ask(replace(linear, offset=self.offset_at(flat), inputs=columns))

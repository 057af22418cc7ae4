"""Groups' curves in one column x. Most are a sum of known functions of x, each times an uncertain
number. Those with paths or a nonlinear mean are asked for point by point."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from partialpool.analysis.question.held import (
    MOST_KINDS,
    group_rows,
    is_set,
    numeric_columns,
    read_settings,
)
from partialpool.analysis.question.rows import QuestionRows, Settings, settable_offset
from partialpool.data.columns.expressions import evaluate
from partialpool.data.design import Column, Monomial
from partialpool.data.labels import distinct
from partialpool.data.reduced import Linear, Reduced
from partialpool.errors import InputError, listing, quoted
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats, Index, Ints
from partialpool.spec.options import choice
from partialpool.spec.syntax import Name, Node, columns_of, show


@dataclass(frozen=True)
class Curves:
    """One factor's groups, then a new group for each kind of covariates."""

    data: Reduced
    factor: int
    x: str
    settings: Settings
    labels: pl.Series
    rows: QuestionRows  # one for each curve, with the other covariates where they are held
    last_observed: Floats  # each group's largest x; for a new group, the largest of all
    seen: int  # how many curves are of groups with data

    @classmethod
    def of(cls, data: Reduced, factor: int, x: str, at: Mapping[str, object] | None) -> "Curves":
        data = data.with_a_factor()
        if not numeric_columns(data):
            raise InputError("A curve needs a numeric predictor, as in 'y ~ x + (x | group)'.")
        choice("x", x, numeric_columns(data))
        if x in data.design.coding.categorical.values():
            raise InputError(
                f"{quoted(x)} is also a category in this formula, so no curve runs along it."
            )
        grouping = data.factors[factor]
        settings = read_settings(data, at, but=x)
        kinds = [
            v
            for v in data.design.formula.variables
            if v in grouping.constant and x not in columns_of(v) and not is_set(v, settings)
        ]
        keys = [data.variables[v][grouping.example] for v in kinds] or [np.zeros(len(grouping))]
        new = grouping.example[distinct(keys)[0]]
        # With many kinds, a new group's covariates could be anything: `at` must give them.
        if len(new) > MOST_KINDS or not data.design.effects:
            new = new[:0]

        def described(row: int) -> str:
            values = (data.design.setting(v, data.variables[v][row]) for v in kinds)
            return ", ".join(value.replace(" = ", "=", 1) for value in values)

        names = [f"(new: {described(row)})" if kinds else "(new)" for row in new]
        labels = pl.concat([grouping.labels, pl.Series(names, dtype=pl.String)])
        rows = group_rows(data, factor, np.append(grouping.example, new), len(new))
        low, _, high = data.range_of(Name(x))
        last = np.append(np.full(len(grouping), -np.inf), np.full(len(new), high.max()))
        np.maximum.at(last, data.linear.codes[factor], high)
        # At both ends, so that a curve which the fit can't estimate is refused here.
        for end in (low.min(), high.max()):
            rows = rows.at({**settings, Name(x): end})
        return cls(data, factor, x, settings, labels, rows, last, len(grouping))

    @property
    def observed_range(self) -> tuple[float, float]:
        low, _, high = self.data.range_of(Name(self.x))
        return float(low.min()), float(high.max())

    def only(self, curves: Ints) -> "Curves":
        rows = self.rows.take(curves)
        last = self.last_observed[curves]
        return replace(
            self, labels=self.labels[curves], rows=rows, last_observed=last, seen=len(curves)
        )

    def many_new(self, curve: int, count: int) -> "Curves":
        """So many new groups, with the covariates of one of the new curves."""
        alike = self.only(np.full(count, curve))
        return replace(alike, rows=alike.rows.in_new_groups(np.arange(count)), seen=0)

    @cached_property
    def _moving(self) -> frozenset[Node]:
        return frozenset(v for v in self.data.design.formula.variables if self.x in columns_of(v))

    @cached_property
    def _functions(self) -> list[Monomial]:
        """Of x, which the uncertain numbers multiply."""
        return list(dict.fromkeys(column.monomial & self._moving for column in self.data.columns))

    @property
    def offset(self) -> Node | None:
        """One more function, whose number is 1."""
        return settable_offset(self.data)

    @property
    def pointwise(self) -> bool:
        return self.data.linear.inputs is not None

    @property
    def straight(self) -> bool:
        lines = {show(Name(self.x)), f"center({self.x})", f"scale({self.x})"}
        if self.offset or self.pointwise:
            return False
        return all(len(f) <= 1 and all(show(v) in lines for v in f) for f in self._functions)

    def _shared(self, node: Node, x: Floats) -> Floats:
        """A function of x that is the same for every curve, so `at` must give its other columns."""
        if node == Name(self.x):
            return x
        others = [name for name in columns_of(node) if name != self.x]
        if missing := [name for name in others if Name(name) not in self.settings]:
            raise InputError(
                f"{quoted(show(node))} needs a number for {listing(missing)}: pass at={{...}}."
            )
        columns = {self.x: x} | {name: np.array([self.settings[Name(name)]]) for name in others}
        values = evaluate(node, columns, self.data.design.coding.constants)
        if not np.isfinite(values).all():
            raise InputError(
                f"The formula is not defined for every {quoted(self.x)} from {x.min():g} to {x.max():g}."
            )
        return values

    def offset_at(self, x: Floats) -> Floats:
        return np.zeros(len(x)) + (self._shared(self.offset, x) if self.offset else 0)

    def basis(self, x: Floats) -> Floats:
        """(functions, len(x))"""
        ones = np.ones(len(x))
        values = [math.prod((self._shared(v, x) for v in f), start=ones) for f in self._functions]
        if self.offset:
            values.append(self.offset_at(x))
        return np.array(values)

    def places(self) -> list[str]:
        """For each curve, where the covariates that differ within groups are held; if any do."""
        design = self.data.design
        constant = self.data.factors[self.factor].constant
        held = [v for v in design.formula.variables if v not in self._moving | constant]
        values = zip(*(self.rows.variables[v] for v in held), strict=True)
        return [", ".join(design.settings(dict(zip(held, own, strict=True)))) for own in values]

    def asks(self, curves: Index) -> list[Ask]:
        """For each function of x, the number that it is multiplied by."""
        rows = self.rows.take(curves)
        design = self.data.design
        ones = dict.fromkeys(self._moving, np.ones(len(rows)))
        whole = replace(rows, variables=rows.variables | ones).linear()

        def numbers(function: Monomial | None) -> Linear:
            def kept(values: Floats, columns: Sequence[Column]) -> Floats:
                multiplied = [column.monomial & self._moving == function for column in columns]
                return np.asarray(values * np.reshape(multiplied, (-1, 1)))

            z = tuple(kept(z, e.columns) for z, e in zip(whole.z, design.effects, strict=True))
            penalised = None if whole.penalised is None else kept(whole.penalised, design.penalised)
            return Linear(kept(whole.x, design.fixed), z, whole.codes, penalised=penalised)

        asks = [Ask(numbers(function)) for function in self._functions]
        return [*asks, Ask(replace(numbers(None), offset=1.0))] if self.offset else asks

    def ask_points(self, curves: Index, x: Floats) -> Ask:
        """For the curves' values at their own x (curves, n), one curve after another."""
        rows = self.rows.take(np.repeat(np.arange(len(self.rows))[curves], x.shape[1]))
        flat = x.ravel()
        moved = rows.variables | {v: self._shared(v, flat) for v in self._moving}
        return Ask(replace(rows, variables=moved, offset=self.offset_at(flat)).linear())

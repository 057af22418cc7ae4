"""The rows that a question is about, and how much each of them counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import numpy as np
import polars as pl

from partialpool.analysis.question.unseen import (
    refuse_inestimable,
    refuse_moved_groups,
    refuse_respelt_labels,
)
from partialpool.data.columns.expressions import evaluate
from partialpool.data.columns.table import wanted_columns
from partialpool.data.design import Design, monomials
from partialpool.data.labels import distinct, encode
from partialpool.data.read.source import collect, whole_table
from partialpool.data.reduce.compress import as_rows
from partialpool.data.reduce.new_rows import (
    find_categories,
    find_codes,
    observed,
    read_rows,
    rows_with,
)
from partialpool.data.reduced import Linear, Observed, Reduced
from partialpool.engines.base import Engine
from partialpool.errors import InputError, listing, quoted
from partialpool.numerics.arrays import Bools, Floats, Index, Ints, sum_by
from partialpool.spec.expansion import Varying
from partialpool.spec.formula import Formula
from partialpool.spec.options import choice
from partialpool.spec.syntax import Name, Node, columns_of, show

GROUPS = ("own", "typical", "average")  # what a row's group effects may be

Coded: TypeAlias = tuple[pl.Series, Ints]  # a column's labels, and each row's place among them
# Values for columns of numbers, which are keyed by their `Name`, and levels for categorical variables.
Settings: TypeAlias = Mapping[Node, Floats | float]


@dataclass(frozen=True)
class QuestionRows:
    """M rows, by their variables. Their columns come on request, as a long table's would not fit in memory."""

    data: Reduced
    variables: dict[Node, Floats]  # a number or a level; the columns inside log(x) and the like too
    codes: tuple[Ints, ...]  # by factor. Each group never seen has its own negative code
    offset: Floats
    size: Floats  # the trials, the exposure times exp(offset), or the precision
    weights: Floats  # how much each counts in an average or a population
    typical: frozenset[int] = frozenset()  # the factors whose effects are taken as zero
    labels: Mapping[str, Coded] = field(default_factory=dict)  # given columns to sum by
    groups: str = "own"  # one of GROUPS. With another, the codes serve only to sum by

    @classmethod
    def to_predict(cls, engine: Engine, new: Any, sized: bool, groups: str = "own") -> Self:
        """Only `sized` rows need the errors, trials or exposure that the formula names."""
        formula = replace(_formula_for(engine, groups), weights=None)
        if formula.offset:  # as a variable too, since a count's offset goes into its size
            formula = replace(formula, fixed=(*formula.fixed, (formula.offset,)))
        sized |= engine.likelihood.size_matters
        return cls._given(engine, new, formula if sized else replace(formula, size=None), groups)

    @classmethod
    def to_average(
        cls, engine: Engine, new: Any, weights: str | None, by: Sequence[str], groups: str = "own"
    ) -> Self:
        """The column `weights` says how much each row counts.

        Without it they count as the fitted rows do, as far as they have the columns for that.
        """
        formula = _formula_for(engine, groups)
        likelihood = engine.likelihood
        sizes = []  # the parts of the formula that a row's mean does not depend on
        if not likelihood.size_matters:
            sizes = ["size", "offset"] if likelihood.offset_in_size else ["size"]
        formula = replace(formula, varying=(*formula.varying, *(Varying((), (n,)) for n in by)))
        if weights is None and likelihood.counts:
            rows = cls._given(engine, new, formula, groups, ["weights", *sizes], by)
            return replace(rows, weights=rows.weights * rows.size)
        unused: dict[str, Any] = dict.fromkeys(sizes)
        if weights is None:
            return cls._given(engine, new, replace(formula, **unused), groups, ["weights"], by)
        if not isinstance(weights, str) or Name(weights) in engine.data.design.coding.categorical:
            raise InputError(
                "weights is the name of a column of numbers in the rows, such as weights='people'."
            )
        return cls._given(
            engine, new, replace(formula, weights=Name(weights), **unused), groups, (), by
        )

    @classmethod
    def _given(
        cls,
        engine: Engine,
        new: Any,
        formula: Formula,
        groups: str,
        optional: Sequence[str] = (),
        by: Sequence[str] = (),
    ) -> Self:
        data = engine.data
        absent: dict[str, Any] = dict.fromkeys(optional)
        needed = replace(formula, **absent)
        if groups != "own" and not needed.weights and not wanted_columns(needed, response=False):
            count = len(whole_table(new, [], engine.request.reading.for_rows(new))[0])
            return cls.blank(data, count, groups)
        table = read_rows(data, new, engine.request, formula, optional)
        given = as_rows(collect(table.frame), table, [])
        columns = {name: given.labels[alias] for name, alias in table.labels.items()}
        if groups == "own":
            codes, categories = find_codes(data, table, given)
        else:
            codes = [np.zeros(len(given.count), np.int64)] * len(data.factors)
            categories = find_categories(data.design, table, given)
        for factor, factor_codes in zip(data.factors, codes, strict=True):
            for key in factor.effects.keys if factor_codes.min() < 0 else ():
                refuse_respelt_labels(data.design, key, columns[key].filter(factor_codes < 0))
        variables = given.variables | {v: level.astype(float) for v, level in categories.items()}
        refuse_inestimable(data.design, variables, numbered=True)
        labels = {name: encode(columns[name]) for name in by}
        rows = cls(data, variables, tuple(codes), given.offset, given.size, given.count)
        if engine.model.conjugate and groups == "own":
            refuse_moved_groups(data, rows.linear())
        return replace(rows, labels=labels, groups=groups)

    @classmethod
    def blank(cls, data: Reduced, count: int, groups: str) -> Self:
        """Rows without variables, in no particular group."""
        codes = (np.zeros(count, np.int64),) * len(data.factors)
        return cls(data, {}, codes, np.zeros(count), np.ones(count), np.ones(count), groups=groups)

    @classmethod
    def fitted(cls, data: Reduced, may_differ: Sequence[Node] = ()) -> "QuestionRows | None":
        """Each counts by its weight, and by its trials or exposure. None if the fit did not keep them.

        Rows that were merged while reading will do if they differed only in the variables `may_differ`.
        """

        def rows(linear: Linear, variables: dict[Node, Floats], weights: Floats) -> "QuestionRows":
            ones = np.ones(len(linear))
            return cls(
                data, variables, linear.codes, linear.offset * ones, linear.size * ones, weights
            )

        kept = data.observed
        if not data.sampled:
            repeats = 1.0 if data.merging == "sums" else data.count  # a sum has them in its size
            weights = data.size * repeats if data.likelihood.counts else data.count
            return rows(kept.linear, kept.variables, weights)
        if len(kept.y) == data.rows and kept.weights is not None:
            return rows(kept.linear, kept.variables, kept.weights)
        cells = np.flatnonzero(data.count > 0)
        ranges = {v: [values[cells] for values in data.range_of(v)] for v in data.variables}
        differ = ((low < high).any() for v, (low, _, high) in ranges.items() if v not in may_differ)
        if data.design.formula.offset or any(differ):
            return None
        means = {v: mean for v, (_, mean, _) in ranges.items()}
        return rows(data.linear.take(cells), means, data.count[cells])

    def __len__(self) -> int:
        return len(self.weights)

    def take(self, index: Index) -> Self:
        return replace(
            self,
            variables={v: values[index] for v, values in self.variables.items()},
            codes=tuple(codes[index] for codes in self.codes),
            offset=self.offset[index],
            size=self.size[index],
            weights=self.weights[index],
            labels={name: (levels, codes[index]) for name, (levels, codes) in self.labels.items()},
        )

    def merged(self, strata: Ints | None = None) -> tuple[Self, Ints]:
        """Equal rows of one stratum as one, sorted by stratum and then by value; and each one's stratum."""
        strata = np.zeros(len(self), np.int64) if strata is None else strata
        sizes = [self.size] if self.data.likelihood.size_matters else []
        variables = (self.variables[v] for v in self.data.variables)
        kept, kind = distinct([strata, *self.own_codes, *variables, self.offset, *sizes])
        return replace(self.take(kept), weights=sum_by(kind, self.weights)), strata[kept]

    def in_new_groups(self, numbers: Ints) -> Self:
        """Rows with the same number share their new groups."""
        return replace(self, codes=(-1 - numbers,) * len(self.codes), groups="own")

    @property
    def own_codes(self) -> tuple[Ints, ...]:
        """Those that the rows' means depend on."""
        return self.codes if self.groups == "own" else ()

    @property
    def in_unseen_group(self) -> Bools:
        unseen = (codes < 0 for codes in self.own_codes)
        return np.asarray(np.any([np.zeros(len(self), bool), *unseen], axis=0))

    def at(self, settings: Settings) -> Self:
        """With some columns set. The variables and the offset that are made from them follow."""
        if not settings:
            return self
        design = self.data.design
        zeros = np.zeros(len(self))
        variables = self.variables | {v: value + zeros for v, value in settings.items()}
        numbers = {
            v: values for v, values in variables.items() if v not in design.coding.categorical
        }
        columns = {v.text: values for v, values in numbers.items() if isinstance(v, Name)}

        def follows(node: Node) -> bool:
            return any(Name(name) in settings and name in columns for name in columns_of(node))

        def value(node: Node) -> Floats:
            if missing := [name for name in columns_of(node) if name not in columns]:
                raise InputError(
                    f"{quoted(show(node))} needs a number for {listing(missing)}: pass at={{...}}."
                )
            inputs = {name: columns[name] for name in columns_of(node)}
            evaluated = evaluate(node, inputs, design.coding.constants)
            for row in np.flatnonzero(~np.isfinite(evaluated))[:1]:
                where = ", ".join(
                    design.setting(Name(n), values[row]) for n, values in inputs.items()
                )
                raise InputError(f"{quoted(show(node))} is not defined at {quoted(where)}.")
            return evaluated

        variables |= {v: value(v) for v in numbers if v not in settings and follows(v)}
        refuse_inestimable(design, variables, numbered=False)
        offset = settable_offset(self.data)
        moved = value(offset) if offset and follows(offset) else self.offset
        return replace(self, variables=variables, offset=moved)

    def linear(self) -> Linear:
        design = self.data.design
        bare = Linear(np.empty((0, len(self))), (), self.codes, self.offset, self.size)
        rows, categories = rows_with(design, Observed(bare, self.weights, {}), self.variables)
        linear = observed(design, rows, list(self.codes), categories).linear
        typical = self.typical if self.groups == "own" else range(len(self.codes))
        return self.data.without_effects(linear, typical)

    def column(self, name: str) -> Coded:
        """To sum by: a given column, or for the fitted rows a factor or a predictor."""
        design = self.data.design
        if name in self.labels:
            return self.labels[name]
        for factor, codes in zip(self.data.factors, self.codes, strict=True):
            if factor.name == name:
                return factor.labels, codes
        for variable, column in design.coding.categorical.items():
            if column == name:
                return design.levels[name], self.variables[variable].astype(np.int64)
        if Name(name) not in self.variables:
            raise InputError(
                f"The fit has no {quoted(name)} to average by. Give the rows that have it, as rows=data."
            )
        return encode(as_given(design, name, self.variables[Name(name)]))


def as_given(design: Design, name: str, values: Floats) -> pl.Series:
    """A column of numbers. Days become the dates that they stand for."""
    series = pl.Series(name, values)
    if (first := design.coding.days.get(name)) is None:
        return series
    return ((series + first) * 864e5).round().cast(pl.Int64).cast(pl.Datetime("ms"))


def _formula_for(engine: Engine, groups: str) -> Formula:
    formula = engine.request.formula
    return formula if choice("groups", groups, GROUPS) == "own" else formula.without_groups()


def settable_offset(data: Reduced) -> Node | None:
    """That of a count of events is part of its exposure, so a rate does not depend on it."""
    return None if data.likelihood.offset_in_size else data.design.formula.offset


def straight_variables(
    data: Reduced, by: Sequence[str], changed: Sequence[str], fixed: Sequence[Node]
) -> list[Node]:
    """Those that an average of eta needs only the mean of.

    It is taken within each of `by`, as some columns are `changed` and some variables are `fixed` at one value.
    """
    design = data.design
    free = (m.difference(fixed) for m in monomials(design.formula, design.coding))
    products = [m for m in free if len(m) > 1]
    transformed = {
        v
        for v in data.variables
        if not isinstance(v, Name) and v not in fixed and set(changed) & set(columns_of(v))
    }
    needed = {*map(Name, by), *(Name(name) for v in transformed for name in columns_of(v))}
    return [v for v in data.variables if v not in needed.union(*products)]

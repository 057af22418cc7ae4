"""What a model gets from the data: plain arrays, with no handle on any engine."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from partialpool.data.design import Column, Design, Effects
from partialpool.data.expressions import evaluate
from partialpool.data.labels import distinct, finest, rank_integers
from partialpool.data.read.source import Origin
from partialpool.likelihoods.base import Likelihood, Merging
from partialpool.likelihoods.outcomes import Outcomes
from partialpool.numerics.arrays import Bools, Floats, Index, Ints, sum_by
from partialpool.spec.syntax import Name, Node, columns_of


@dataclass(frozen=True)
class Linear:
    """M sums of coefficients and group effects: a table's rows, or the groups' own values.

    x is (p, M). For each factor, z is (q, M) and codes (M,). Each group never seen has its own negative code.
    """

    x: Floats
    z: tuple[Floats, ...]
    codes: tuple[Ints, ...]
    offset: Floats | float = 0.0
    size: Floats | float = 1.0  # of new observations: their precision, trials or exposure
    own: Floats | None = None  # (m, M): the columns of the family's own parameters
    penalised: Floats | None = None  # (b, M): the splines' penalised columns
    # (c, M): each process's time, or the columns of a nonlinear mean. Without them it is a plain
    # sum, and a time of NaN leaves that process out.
    inputs: Floats | None = None

    def __len__(self) -> int:
        return int(self.x.shape[1])

    def extras(self) -> dict[str, Floats]:
        found = {name: getattr(self, name) for name in ("own", "penalised", "inputs")}
        return {name: values for name, values in found.items() if values is not None}

    def with_penalised(self, count: int) -> Floats:
        """(count + p, M): the bends and then x."""
        if not count:
            return self.x
        return np.vstack(
            [np.zeros((count, len(self))) if self.penalised is None else self.penalised, self.x]
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Linear"]) -> "Linear":
        z = tuple(np.hstack(each) for each in zip(*(part.z for part in parts), strict=True))
        codes = tuple(np.hstack(each) for each in zip(*(part.codes for part in parts), strict=True))
        offset, size = (
            np.hstack([np.broadcast_to(getattr(part, name), len(part)) for part in parts])
            for name in ("offset", "size")
        )
        extras = {name: np.hstack([p.extras()[name] for p in parts]) for name in parts[0].extras()}
        return cls(np.hstack([part.x for part in parts]), z, codes, offset, size, **extras)

    def as_new(self, factor: int, new: bool = True) -> "Linear":
        """With a group never seen in the place of each of a factor's."""
        codes = (-1 - c if f == factor and new else c for f, c in enumerate(self.codes))
        return replace(self, codes=tuple(codes))

    def in_new_groups(self) -> "Linear":
        """The same for every factor."""
        return replace(self, codes=tuple(-1 - codes for codes in self.codes))

    def unseen(self, factors: Iterable[int]) -> Bools:
        """Which sums hold an effect of a group never seen, in any of these factors."""
        found = [(self.codes[f] < 0) & self.z[f].any(axis=0) for f in factors]
        return np.asarray(np.any([np.zeros(len(self), bool), *found], axis=0))

    def take(self, index: Index) -> "Linear":
        z, codes = tuple(z[:, index] for z in self.z), tuple(c[index] for c in self.codes)
        offset, size = (a if isinstance(a, float) else a[index] for a in (self.offset, self.size))
        extras = {name: values[:, index] for name, values in self.extras().items()}
        return Linear(self.x[:, index], z, codes, offset, size, **extras)


@dataclass(frozen=True)
class Factor:
    effects: Effects
    labels: pl.Series  # (J,) text, in the declared order or else sorted
    rows: Ints  # (J,) how many of the user's rows each group has
    weight: Floats  # (J,) the same, with each counted by its weight
    example: Ints  # (J,) a reduced row of each group
    enclosing: tuple[int, ...]  # the factors in whose groups this one's lie
    constant: frozenset[Node]  # the variables that are constant in every group

    @property
    def name(self) -> str:
        return self.effects.name

    def __len__(self) -> int:
        return len(self.labels)

    def includes(self, term: int, column: Column) -> bool:
        """Whether a column is this varying term times variables constant in every group."""
        own = self.effects.columns[term]
        return column.holds(own) and all(v in self.constant for v, _ in column.parts - own.parts)


def some_rows(count: int, most: int, codes: Ints | None) -> Ints:
    """About `most` of so many rows: whole groups, as far as that leaves a few."""
    kept = np.arange(count)
    if count > most and codes is not None:
        groups = rank_integers(codes)[1]
        kept = kept[groups % max(1, min(-(-count // most), groups.max() // 30)) == 0]
    if len(kept) > 1.2 * most:
        kept = np.sort(np.random.default_rng(0).choice(kept, most, replace=False))
    return kept


@dataclass(frozen=True)
class Observed:
    """Rows as the user gave them, for checks and pictures."""

    linear: Linear
    y: Floats
    variables: dict[Node, Floats]
    censored: Floats | None = None
    repeats: Floats | None = None  # how often each occurs
    weights: Floats | None = None  # how much each counts, which need not be a whole number

    def sample(self, most: int) -> "Observed":
        """Each of its rows occurs once."""
        kept = some_rows(len(self.y), most, finest(self.linear.codes))
        if self.repeats is not None:
            ends = np.cumsum(self.repeats[kept])
            ends = np.floor(ends * min(1, 1.2 * most / ends[-1]) + 0.5)
            kept = np.repeat(kept, np.diff(ends, prepend=0).astype(np.int64))
        return self.take(kept)

    def take(self, rows: Ints) -> "Observed":
        """Each of these once."""
        variables = {v: values[rows] for v, values in self.variables.items()}
        censored = None if self.censored is None else self.censored[rows]
        return Observed(self.linear.take(rows), self.y[rows], variables, censored)


@dataclass(frozen=True)
class Reduced:
    """R rows with the likelihood of the user's.

    For measurements, `size` is a row's precision; for counts, its trials or exposure.
    """

    design: Design
    origin: Origin
    likelihood: Likelihood
    merging: Merging  # how the rows came from the user's
    linear: Linear
    y: Floats
    size: Floats
    offset: Floats
    count: Floats  # how many of the user's rows each stands for, each counted by its weight
    rows: int  # how many the user gave
    one: Floats  # the intercept's column, whether or not the model has one
    variables: dict[Node, Floats]  # each variable's value or level
    factors: tuple[Factor, ...]
    constants: Floats  # the part of each one's log likelihood that has no parameter in it
    squares: Floats  # for counts, the sum of y^2 / size over the rows merged into each
    text_levels: dict[str, pl.Series]  # of each column whose labels were typed as text
    warnings: tuple[str, ...]
    censored: Floats | None = None  # as `Outcomes` takes it
    repeats: Floats | None = None  # as `Observed` takes them
    sums: Floats | None = None  # (2, R) of the user's y and y², where `y` does not give them
    singles: Observed | None = None  # some of the user's counts, before they were added up
    sampled: Observed | None = None  # some of the user's rows, where the rows above are not they
    ranges: dict[Node, Floats] = field(default_factory=dict)  # as `range_of` gives them

    def range_of(self, variable: Node) -> Sequence[Floats]:
        """Its least, mean and greatest value among the user's rows that each row stands for."""
        return tuple(self.ranges.get(variable, (self.variables[variable],) * 3))

    def mean_of(self, variable: Node) -> Floats:
        """(1,)"""
        return np.array([np.average(self.range_of(variable)[1], weights=self.count)])

    def held_at(self, centre: Callable[[Node], Floats]) -> dict[Node, Floats]:
        """Each category at its base level, and each numeric variable at its `centre`.

        Variables that share a column, as x and I(x^2) do, follow from that column's centre.
        """
        coding, variables = self.design.coding, self.design.formula.variables
        held: dict[Node, Floats] = {variable: np.zeros(1) for variable in variables}
        numeric = [variable for variable in variables if variable not in coding.categorical]
        uses = Counter(name for variable in numeric for name in columns_of(variable))
        for variable in numeric:
            held[variable] = centre(variable)
            if max((uses[name] for name in columns_of(variable)), default=0) > 1:
                columns = {name: centre(Name(name)) for name in columns_of(variable)}
                value = evaluate(variable, columns, coding.constants)
                held[variable] = np.where(np.isfinite(value), value, held[variable])
        return held

    @cached_property
    def reference(self) -> dict[Node, float]:
        """Where proportions and rates are taken: at zero if that is within the data, else the mean.

        Empty under an identity link, where groups' values are coefficients, as in lme4.
        """

        def centre(variable: Node) -> Floats:
            low, _, high = self.range_of(variable)
            return np.zeros(1) if low.min() <= 0 <= high.max() else self.mean_of(variable)

        held = self.held_at(centre) if self.likelihood.scale else {}
        return {variable: float(value[0]) for variable, value in held.items()}

    def at_reference(self, columns: Sequence[Column]) -> Floats:
        at = self.reference
        return np.array(
            [
                math.prod(at[v] if level is None else at[v] == level for v, level in c.parts)
                for c in columns
            ],
            float,
        )

    @property
    def observed(self) -> Observed:
        linear = replace(self.linear, offset=self.offset, size=self.size)
        return self.sampled or Observed(linear, self.y, self.variables, self.censored, self.repeats)

    @cached_property
    def outcomes(self) -> Outcomes:
        """The rows with their likelihood. Not valid for merged squares, which are no observations."""
        weights = None if self.merging or (self.count == 1).all() else self.count
        return Outcomes(self.likelihood, self.y, self.size, self.censored, weights)

    @property
    def two_sided(self) -> bool:
        """Whether every row bounds its eta on both sides."""
        return self.likelihood.pins and self.censored is None

    @cached_property
    def usual_size(self) -> float:
        """At which a group's mean is taken."""
        if not self.likelihood.size_matters:
            return 1.0
        return float(self.size @ self.count / (self.count[self.size > 0].sum() + 1e-300))

    @cached_property
    def log_constant(self) -> float:
        return float(self.constants.sum())

    def group_constants(self, factor: int, groups: Ints) -> Floats:
        return sum_by(self.linear.codes[factor], self.constants)[groups]

    @property
    def response_sums(self) -> Floats:
        """(2, R): each row's part in the sum of the user's y, and of y². For counts the second is zero."""
        if self.sums is not None:
            return self.sums
        weights, y = 1.0 if self.merging else self.count, self.likelihood.scores(self.y)
        return weights * np.array([y * self.one, y**2 * (not self.likelihood.counts)])

    @cached_property
    def weight(self) -> float:
        """Of all the user's rows."""
        return float(self.count.sum())

    @property
    def precisions(self) -> Floats:
        """Of rows with known errors. Squares that were merged have their weights in their columns instead."""
        return self.size if self.merging == "squares" else self.size * self.count

    @cached_property
    def row_weights(self) -> Floats:
        """Sums of products of columns under these weights are means over the user's rows."""
        return (np.ones(len(self.y)) if self.merging == "squares" else self.count) / self.weight

    @property
    def columns(self) -> list[Column]:
        effects = (c for f in self.factors for c in f.effects.columns)
        return [*self.design.fixed, *self.design.penalised, *effects]

    def same_covariates(self, factor: int) -> tuple[Ints, Ints]:
        """By the variables constant in its groups: one group of each kind, and each one's kind."""
        own = self.factors[factor]
        keys = [values[own.example] for v, values in self.variables.items() if v in own.constant]
        return (
            distinct(keys)
            if keys
            else (np.zeros(1, dtype=np.int64), np.zeros(len(own), dtype=np.int64))
        )

    def with_a_factor(self) -> "Reduced":
        """For curves: without any factor, all the rows are one group that has no effects."""
        if self.factors:
            return self

        def grouped(rows: Linear) -> Linear:
            return replace(rows, z=(rows.x[:0],), codes=(np.zeros(len(rows), np.int64),))

        sizes = np.array([self.rows]), np.array([self.weight]), np.zeros(1, np.int64)
        factor = Factor(Effects((), (), ()), pl.Series(["all rows"]), *sizes, (), frozenset())
        sampled = self.sampled and replace(self.sampled, linear=grouped(self.sampled.linear))
        return replace(self, factors=(factor,), linear=grouped(self.linear), sampled=sampled)

    def without_effects(self, rows: Linear, factors: Collection[int]) -> Linear:
        """These sums with a typical group of some factors, whose effects and paths are zero."""
        formula, inputs = self.design.formula, rows.inputs
        if inputs is not None and formula.processes:
            left_out = [formula.factors.index(own.keys) in factors for own in formula.processes]
            inputs = np.where(np.array(left_out)[:, None], np.nan, inputs)
        z = tuple(0 * z if f in factors else z for f, z in enumerate(rows.z))
        return replace(rows, z=z, inputs=inputs)

    def held_variables(self, factor: int, term: int) -> list[Node]:
        """Those that a varying term's value depends on, and that differ within the groups."""
        own = self.factors[factor]
        column = own.effects.columns[term]
        own_columns = () if column.parts or self.likelihood.plain_mean else self.design.own_columns
        wider = (c for c in (*self.columns, *own_columns) if c.holds(column))
        others = {v for c in wider for v, _ in c.parts - column.parts}
        return [v for v in self.design.formula.variables if v in others - own.constant]

    def own_values(self, factor: int, term: int, groups: Index, at: Mapping[Node, float]) -> Linear:
        """A varying term's value in each group, with the group's own covariates.

        Variables that differ within groups are as `at` says; a column with any other is left out.
        """
        own, design = self.factors[factor], self.design
        varying, example = own.effects.columns[term], own.example[groups]

        def loadings(columns: tuple[Column, ...], included: bool) -> Floats:
            result = np.zeros((len(columns), len(example)))
            for row, column in zip(result, columns if included else (), strict=False):
                rest = sorted(column.parts - varying.parts, key=repr)
                if column.holds(varying) and all(v in own.constant or v in at for v, _ in rest):
                    row[:] = 1
                    for v, level in rest:
                        values = self.variables[v][example] if v in own.constant else at[v]
                        row *= values if level is None else values == level
            return result

        z = [
            loadings(f.effects.columns, i in own.enclosing or (i == factor and bool(at)))
            for i, f in enumerate(self.factors)
        ]
        z[factor][term] = 1
        codes = tuple(codes[example] for codes in self.linear.codes)
        extras = (loadings(c, True) if c else None for c in (design.own_columns, design.penalised))
        return Linear(loadings(design.fixed, True), tuple(z), codes, 0.0, self.usual_size, *extras)

"""What a model gets from the data: plain arrays, with no handle on any engine."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from partialpool.data.columns.expressions import evaluate
from partialpool.data.design import Column, Design, Effects
from partialpool.data.labels import distinct, finest, rank_integers
from partialpool.data.read.source import Origin
from partialpool.data.user_rows import UserRows
from partialpool.likelihoods.base import Likelihood, Merging
from partialpool.likelihoods.outcomes import Outcomes
from partialpool.numerics.arrays import Bools, Floats, Index, Ints, sum_by
from partialpool.spec.syntax import Name, Node, columns_of

FEWEST_SAMPLED_GROUPS = 30  # in a sample of whole groups, if the data have so many
_SAMPLE_SLACK = 1.2  # a sample may be this many times the size asked for before it is thinned


@dataclass(frozen=True)
class Linear:
    """M linear predictors, each x beta + z b: a table's rows, or the groups' own values.

    x is (p, M). For each factor, z is (q, M), and codes (M,) says which group's effects b apply.
    Each group never seen has its own negative code.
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
        """The optional arrays that are present, by the names of their fields."""
        arrays = {name: getattr(self, name) for name in ("own", "penalised", "inputs")}
        return {name: values for name, values in arrays.items() if values is not None}

    def with_penalised(self, count: int) -> Floats:
        """(count + p, M): the splines' `count` penalised columns, and then x."""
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
        codes = list(self.codes)
        if new:
            codes = [-1 - code if f == factor else code for f, code in enumerate(codes)]
        return replace(self, codes=tuple(codes))

    def in_new_groups(self) -> "Linear":
        """As `as_new`, for every factor."""
        return replace(self, codes=tuple(-1 - codes for codes in self.codes))

    def unseen(self, factors: Iterable[int]) -> Bools:
        """Which sums hold an effect of a group never seen, in any of these factors."""
        by_factor = [(self.codes[f] < 0) & self.z[f].any(axis=0) for f in factors]
        return np.asarray(np.any([np.zeros(len(self), bool), *by_factor], axis=0))

    def take(self, index: Index) -> "Linear":
        z = tuple(z[:, index] for z in self.z)
        codes = tuple(code[index] for code in self.codes)
        offset, size = (a if isinstance(a, float) else a[index] for a in (self.offset, self.size))
        extras = {name: values[:, index] for name, values in self.extras().items()}
        return Linear(self.x[:, index], z, codes, offset, size, **extras)


@dataclass(frozen=True)
class Factor:
    """A grouping factor, such as `school` in (1 | school), with its J groups."""

    effects: Effects
    labels: pl.Series  # (J,) text, in the declared order or else sorted
    rows: Ints  # (J,) how many of the user's rows each group has
    weight: Floats  # (J,) the same, with each counted by its weight
    example: Ints  # (J,) the index of one reduced row of each group
    enclosing: tuple[int, ...]  # the factors in whose groups this one's lie
    constant: frozenset[Node]  # the variables that are constant in every group

    @property
    def name(self) -> str:
        return self.effects.name

    def __len__(self) -> int:
        return len(self.labels)

    def includes(self, term: int, column: Column) -> bool:
        """Whether a column is this varying term times variables constant in every group."""
        varying = self.effects.columns[term]
        other_parts = column.parts - varying.parts
        return column.holds(varying) and all(v in self.constant for v, _ in other_parts)


def some_rows(count: int, most: int, codes: Ints | None) -> Ints:
    """The indices of about `most` out of `count` rows, whose groups are `codes`.

    Evenly spaced groups are kept whole. If that is still too many rows, they are thinned at random.
    """
    kept = np.arange(count)
    if count > most and codes is not None:
        groups = rank_integers(codes)[1]
        wanted_stride = -(-count // most)  # rounded up
        stride = max(1, min(wanted_stride, groups.max() // FEWEST_SAMPLED_GROUPS))
        kept = kept[groups % stride == 0]
    if len(kept) > _SAMPLE_SLACK * most:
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
        """Up to about `most` rows. One that occurs several times is written out that often."""
        kept = some_rows(len(self.y), most, finest(self.linear.codes))
        if self.repeats is not None:
            # Rounding the running total, not each row's share, keeps the size of the sample.
            ends = np.cumsum(self.repeats[kept])
            share = min(1, _SAMPLE_SLACK * most / ends[-1])
            ends = np.floor(ends * share + 0.5)
            kept = np.repeat(kept, np.diff(ends, prepend=0).astype(np.int64))
        return self.take(kept)

    def take(self, rows: Ints) -> "Observed":
        """These rows, without their repeats and weights."""
        variables = {v: values[rows] for v, values in self.variables.items()}
        censored = None if self.censored is None else self.censored[rows]
        return Observed(self.linear.take(rows), self.y[rows], variables, censored)


@dataclass(frozen=True)
class Reduced:
    """R rows with the likelihood of the user's.

    For measurements, `size` is a row's precision; for counts, its trials or exposure.

    `merging` says what a row is. With "sums", it is the total of the counts that share their groups
    and covariates. With "squares", the rows have the sums of squares and products of the user's,
    but need not be observations (see `compress.py`). With None, only equal rows were merged.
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
    censored: Floats | None = None  # each row's mark: OBSERVED, LEFT or RIGHT
    repeats: Floats | None = None  # how often each row occurs, where only equal rows were merged
    sums: Floats | None = None  # (2, R) of the user's y and y², where `y` does not give them
    singles: Observed | None = None  # some of the user's counts, before they were added up
    sampled: Observed | None = None  # some of the user's rows, where the rows above are not they
    user_rows: UserRows | None = None  # all of them in order, if they were in memory
    ranges: dict[Node, Floats] = field(default_factory=dict)  # (3, R): least, mean and greatest

    def range_of(self, variable: Node) -> Sequence[Floats]:
        """Its least, mean and greatest value among the user's rows that each row stands for."""
        return tuple(self.ranges.get(variable, (self.variables[variable],) * 3))

    def mean_of(self, variable: Node) -> Floats:
        """(1,): over the user's rows, each counted by its weight."""
        return np.array([np.average(self.range_of(variable)[1], weights=self.count)])

    def held_at(self, centre: Callable[[Node], Floats]) -> dict[Node, Floats]:
        """Each category at its base level, and each numeric variable at its `centre`.

        Variables that share a column, as x and I(x^2) do, follow from that column's centre.
        """
        coding = self.design.coding
        variables = self.design.formula.variables
        held: dict[Node, Floats] = {variable: np.zeros(1) for variable in variables}
        numeric = [variable for variable in variables if variable not in coding.categorical]
        uses = Counter(name for variable in numeric for name in columns_of(variable))
        for variable in numeric:
            held[variable] = centre(variable)
            if any(uses[name] > 1 for name in columns_of(variable)):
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
        """Each column's value when the variables are at `reference`."""
        reference = self.reference

        def value(variable: Node, level: int | None) -> float:
            return reference[variable] if level is None else reference[variable] == level

        products = [math.prod(value(v, level) for v, level in column.parts) for column in columns]
        return np.array(products, float)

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
        """The size at which a group's mean is taken: the average over the rows that have any."""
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
        weights = 1.0 if self.merging else self.count  # merged rows have their weights in them
        y = self.likelihood.scores(self.y)
        squares = np.zeros(len(y)) if self.likelihood.counts else y**2
        return weights * np.array([y * self.one, squares])

    @cached_property
    def weight(self) -> float:
        """The total weight of the user's rows: their number, if they have no weights."""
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
        """Sorts the groups into kinds that agree in every variable that is constant within groups.

        Returns one group of each kind, and each group's kind.
        """
        grouping = self.factors[factor]
        keys = [
            values[grouping.example]
            for variable, values in self.variables.items()
            if variable in grouping.constant
        ]
        if not keys:
            return np.zeros(1, dtype=np.int64), np.zeros(len(grouping), dtype=np.int64)
        return distinct(keys)

    def with_a_factor(self) -> "Reduced":
        """For curves: without any factor, all the rows are one group that has no effects."""
        if self.factors:
            return self

        def grouped(rows: Linear) -> Linear:
            return replace(rows, z=(rows.x[:0],), codes=(np.zeros(len(rows), np.int64),))

        factor = Factor(
            effects=Effects((), (), ()),
            labels=pl.Series(["all rows"]),
            rows=np.array([self.rows]),
            weight=np.array([self.weight]),
            example=np.zeros(1, np.int64),
            enclosing=(),
            constant=frozenset(),
        )
        sampled = self.sampled and replace(self.sampled, linear=grouped(self.sampled.linear))
        return replace(self, factors=(factor,), linear=grouped(self.linear), sampled=sampled)

    def without_effects(self, rows: Linear, factors: Collection[int]) -> Linear:
        """These sums with a typical group of some factors, whose effects and paths are zero."""
        formula = self.design.formula
        inputs = rows.inputs
        if inputs is not None and formula.processes:
            left_out = [
                formula.factors.index(process.keys) in factors for process in formula.processes
            ]
            inputs = np.where(np.array(left_out)[:, None], np.nan, inputs)
        z = tuple(0 * z if f in factors else z for f, z in enumerate(rows.z))
        return replace(rows, z=z, inputs=inputs)

    def held_variables(self, factor: int, term: int) -> list[Node]:
        """The variables that a varying term's value depends on, and that differ within the groups."""
        grouping = self.factors[factor]
        varying = grouping.effects.columns[term]
        columns = self.columns
        if not varying.parts and not self.likelihood.plain_mean:
            # The term is the intercept, and the family's own parameters enter the mean.
            columns = [*columns, *self.design.own_columns]
        multiples = (column for column in columns if column.holds(varying))
        multipliers = {v for column in multiples for v, _ in column.parts - varying.parts}
        return [v for v in self.design.formula.variables if v in multipliers - grouping.constant]

    def own_values(self, factor: int, term: int, groups: Index, at: Mapping[Node, float]) -> Linear:
        """A varying term's value in each group, with the group's own covariates.

        In y ~ x * arm + (x | g), a group's slope is the coefficient of x, plus that of x:arm for
        its arm, plus its effect. Variables that differ within groups are as `at` says; a column
        with any other such variable is left out.
        """
        design = self.design
        grouping = self.factors[factor]
        varying = grouping.effects.columns[term]
        example = grouping.example[groups]

        def loadings(columns: tuple[Column, ...]) -> Floats:
            """(columns, groups): what multiplies the varying term in each column, or else zero."""
            result = np.zeros((len(columns), len(example)))
            for row, column in zip(result, columns, strict=True):
                other_parts = sorted(column.parts - varying.parts, key=repr)
                known = all(v in grouping.constant or v in at for v, _ in other_parts)
                if column.holds(varying) and known:
                    row[:] = 1
                    for v, level in other_parts:
                        values = self.variables[v][example] if v in grouping.constant else at[v]
                        row *= values if level is None else values == level
            return result

        z = []
        for f, other in enumerate(self.factors):
            if f in grouping.enclosing or (f == factor and at):
                z.append(loadings(other.effects.columns))
            else:
                z.append(np.zeros((len(other.effects.columns), len(example))))
        z[factor][term] = 1
        return Linear(
            x=loadings(design.fixed),
            z=tuple(z),
            codes=tuple(codes[example] for codes in self.linear.codes),
            size=self.usual_size,
            own=loadings(design.own_columns) if design.own_columns else None,
            penalised=loadings(design.penalised) if design.penalised else None,
        )

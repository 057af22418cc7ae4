"""Terms to named columns, with R's rules for coding categories."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, product
from typing import TypeAlias

import numpy as np
import polars as pl

from partialpool.data.columns.table import Coding
from partialpool.data.columns.times import as_date
from partialpool.data.labels import distinct
from partialpool.errors import InputError, listing, plain, quoted
from partialpool.numerics.arrays import Floats, Ints
from partialpool.spec.expansion import Term
from partialpool.spec.formula import Formula
from partialpool.spec.functions import is_penalised
from partialpool.spec.syntax import Call, Name, Node, show

MAX_COLUMNS = 1_000
MAX_EFFECTS = 30  # varying coefficients in one factor
MAX_OWN_COLUMNS = 60  # in the formulas for a family's own parameters; each is a hyperparameter
INTERCEPT = "Intercept"
_LEAST_NEW_LENGTH = 1e-7  # of what earlier columns leave of a pattern of 0 and 1; less is rounding

Monomial: TypeAlias = frozenset[Node]  # a product of numeric variables


@dataclass(frozen=True)
class Column:
    """A product of parts: numeric variables (level None) and indicators of a level."""

    name: str
    parts: frozenset[tuple[Node, int | None]]
    owner: str = ""  # in a nonlinear mean, the parameter that it adds to

    def holds(self, other: "Column") -> bool:
        """Whether it is the other times something."""
        return self.owner == other.owner and other.parts <= self.parts

    @property
    def monomial(self) -> Monomial:
        return frozenset(variable for variable, level in self.parts if level is None)


@dataclass(frozen=True)
class Effects:
    """A factor's varying columns. Those within one of `blocks` are correlated."""

    keys: tuple[str, ...]
    columns: tuple[Column, ...]
    blocks: tuple[slice, ...]

    @property
    def name(self) -> str:
        return ":".join(self.keys)


@dataclass(frozen=True)
class Alias:
    """A column that was left out, because in the fitted rows it is a sum of earlier ones."""

    column: Column
    others: tuple[Column, ...]
    loadings: Floats  # of the others
    slack: float  # by how much another row may depart from that sum


@dataclass(frozen=True)
class Design:
    formula: Formula
    coding: Coding
    levels: dict[str, pl.Series]  # of each column of labels
    fixed: tuple[Column, ...]
    effects: tuple[Effects, ...]
    dropped: tuple[str, ...] = ()  # columns that an interaction's empty cells leave without meaning
    # For each such interaction, the levels (variables, cells) of the cells that do occur.
    cells: dict[tuple[Node, ...], Ints] = field(default_factory=dict)
    own: dict[str, tuple[Column, ...]] = field(default_factory=dict)  # of the family's parameters
    # Each spline's penalised columns.
    smooths: dict[str, tuple[Column, ...]] = field(default_factory=dict)
    aliases: tuple[Alias, ...] = ()

    @property
    def penalised(self) -> tuple[Column, ...]:
        return tuple(column for columns in self.smooths.values() for column in columns)

    @property
    def own_columns(self) -> tuple[Column, ...]:
        return tuple(column for columns in self.own.values() for column in columns)

    @cached_property
    def loose_levels(self) -> dict[str, pl.Series]:
        """Filled on demand with the `loosely` spelt labels of a column, which a service needs at every call."""
        return {}

    @staticmethod
    def has_base(variable: Node, columns: Sequence[Column]) -> bool:
        """Whether a category's first level has a column too, so that the others are no differences from it."""
        return any(column.parts == {(variable, 0)} for column in columns)

    def settings(self, held: Mapping[Node, float]) -> list[str]:
        """A `setting` for each variable. A spline gets just one, in the units of its column."""
        settings = []
        for variable, value in held.items():
            match variable:
                case Call("center", (x,)) if any(x == s.x for s in self.formula.smooths):
                    settings.append(self.setting(x, value + self.coding.constants[variable][0]))
                case _ if not is_penalised(variable):
                    settings.append(self.setting(variable, value))
        return settings

    def axis_name(self, column: str) -> str:
        """A date is drawn in days."""
        first = self.coding.days.get(column)
        return column if first is None else f"days from {as_date(first)}"

    def setting(self, variable: Node, value: float) -> str:
        """Such as "temp = hot" or "year = 2017.2"."""
        if name := self.coding.categorical.get(variable):
            return f"{name} = {self.levels[name][int(value)]}"
        first = self.coding.days.get(show(variable))
        if first is not None:
            return f"{show(variable)} = {as_date(first + value)}"
        return f"{show(variable)} = {value:.6g}"


def monomials(formula: Formula, coding: Coding) -> list[Monomial]:
    """The distinct numeric parts of the terms, beginning with the intercept's, which is empty."""
    terms = [(), *formula.terms]
    numeric = (frozenset(v for v in term if v not in coding.categorical) for term in terms)
    return list(dict.fromkeys(numeric))


def matrix(
    columns: Sequence[Column], values: Mapping[Monomial, Floats], codes: Mapping[Node, Ints]
) -> Floats:
    """The design matrix (columns, rows), from the monomials' `values` and the categories' `codes`."""
    result = np.empty((len(columns), len(values[frozenset()])))
    for row, column in zip(result, columns, strict=True):
        row[:] = values[column.monomial]
        for variable, level in column.parts:
            if level is not None:
                row *= codes[variable] == level
    return result


def _refuse_comparison(comparison: Node, term: Term) -> None:
    """R would give a coefficient to TRUE and one to FALSE, where a column of 0 and 1 has only the first."""
    others = plain(":".join(show(v) for v in term if v != comparison) or "1")
    product = plain(":".join(map(show, term)))
    condition = plain(show(comparison)[1:])  # without the I of I(a > b)
    raise InputError(
        f"In R, {quoted(product)} has one coefficient where the comparison holds and another where it does not. "
        f"For both, write {others} + {product}. For the first alone, write as.numeric{condition} in place of I{condition}."
    )


@dataclass(frozen=True)
class _Expander:
    """Expands terms into columns, with treatment contrasts."""

    categorical: dict[Node, str]  # variable -> column
    levels: dict[str, pl.Series]  # by column
    reserved: Sequence[str]  # a column with one of these names is put in backticks
    logical: frozenset[Node]  # the variables that are comparisons

    def columns(self, terms: Sequence[Term]) -> list[Column]:
        columns: list[Column] = []
        spanned: set[Monomial] = set()  # the numeric parts that some earlier columns add up to
        for position, term in enumerate(terms):
            earlier = [set(other) for other in terms[:position]]
            numeric = frozenset(v for v in term if v not in self.categorical)
            # A category loses its base level if earlier terms hold the term without it.
            has_margin = {
                v: any(set(term) - {v} <= other for other in earlier)
                if len(term) > 1
                else numeric - {v} in spanned
                for v in term
            }
            for comparison in self.logical.intersection(term):
                if not has_margin[comparison]:
                    _refuse_comparison(comparison, term)
            first_level = {v: int(has_margin[v]) for v in term if v in self.categorical}
            choices = [self.choices(v, first_level.get(v)) for v in reversed(term)]
            if len(columns) + math.prod(map(len, choices)) > MAX_COLUMNS:
                raise InputError(
                    f"With {quoted(':'.join(map(show, term)))}, the formula expands past the limit "
                    f"of {MAX_COLUMNS:,} columns. Make such a term a group: (1 | a:b)."
                )
            # As in R, the first variable's levels change fastest.
            term_columns = [self.column(parts[::-1]) for parts in product(*choices)]
            if not any(first_level.values()):
                # With every level, these columns add up to the numeric part. If earlier ones do
                # too, the first of these is redundant.
                if numeric in spanned:
                    term_columns = term_columns[1:]
                spanned.add(numeric)
            columns += term_columns
        return columns

    def owned(self, terms: Sequence[Term], owners: Sequence[str]) -> list[Column]:
        """With `owners`, each term adds to that parameter of a nonlinear mean."""
        if not owners:
            return self.columns(terms)
        columns = []
        for owner in dict.fromkeys(owners):
            its_terms = list(compress(terms, (name == owner for name in owners)))
            for column in self.columns(its_terms):
                columns.append(Column(f"{owner}.{column.name}", column.parts, owner))
        return columns

    def choices(self, variable: Node, first: int | None) -> list[tuple[Node, int | None]]:
        """The parts that a variable can give a column: itself, or each level from the `first` on."""
        if first is None:
            return [(variable, None)]
        name = self.categorical[variable]
        levels = self.levels[name]
        if len(levels) > MAX_COLUMNS:
            raise InputError(
                f"The covariate {quoted(name)} has {len(levels):,} levels, past the limit of "
                f"{MAX_COLUMNS:,} columns. Make it a group instead: (1 | {name})."
            )
        if len(levels) < 2:
            raise InputError(
                f"{quoted(name)} is always {listing(levels)}. Remove it from the formula."
            )
        return [(variable, level) for level in range(first, len(levels))]

    def column(self, parts: Sequence[tuple[Node, int | None]]) -> Column:
        name = ":".join(
            show(v) if level is None else f"{self.categorical[v]}[{self.level(v, level)}]"
            for v, level in parts
        )
        return Column(f"`{name}`" if name in self.reserved else name or INTERCEPT, frozenset(parts))

    def level(self, variable: Node, level: int) -> str:
        return str(self.levels[self.categorical[variable]][level])


def _distinct(columns: Sequence[Column], where: str) -> tuple[Column, ...]:
    if twice := [name for name, n in Counter(c.name for c in columns).items() if n > 1]:
        raise InputError(f"The formula has {listing(twice)} twice {where}. Remove one.")
    return tuple(columns)


def _observed_cells(formula: Formula, codes: Mapping[Node, Ints]) -> dict[tuple[Node, ...], Ints]:
    """For each product of categories that has an empty cell, the levels (variables, cells) of the rest."""
    cells = {}
    for term in formula.terms:
        categories = tuple(v for v in term if v in codes)
        if len(categories) > 1 and categories not in cells:
            example = distinct([codes[v] for v in categories])[0]
            possible = math.prod(int(codes[v].max()) + 1 for v in categories)
            if len(example) < possible:
                cells[categories] = np.array([codes[v][example] for v in categories])
    return cells


def _estimable(columns: Sequence[Column], cells: Mapping[tuple[Node, ...], Ints]) -> list[Column]:
    """Without the columns that the observed cells can't tell from earlier ones, as in lme4.

    A column's indicators make a pattern of 0 and 1 over an interaction's cells. Gram-Schmidt finds
    the patterns that add nothing to those of earlier columns with the same numeric part.
    """
    kept = list(columns)
    for variables, levels in sorted(cells.items(), key=lambda pair: len(pair[0])):
        bases: dict[tuple[str, Monomial], Floats] = {}
        for column in list(kept):
            indicators = {v: level for v, level in column.parts if level is not None}
            if not indicators.keys() <= set(variables):
                continue
            pattern = np.ones(levels.shape[1])
            for v, level in indicators.items():
                pattern *= levels[variables.index(v)] == level
            key = column.owner, column.monomial
            basis = bases.get(key, np.zeros((0, len(pattern))))
            residual = pattern - (basis @ pattern) @ basis
            length = np.linalg.norm(residual)
            if length > _LEAST_NEW_LENGTH:
                bases[key] = np.vstack([basis, residual / length])
            elif len(indicators) == len(variables):  # only the interaction's own columns may go
                kept.remove(column)
    return kept


def _varying_columns(
    formula: Formula,
    keys: tuple[str, ...],
    expander: _Expander,
    cells: Mapping[tuple[Node, ...], Ints],
) -> Effects:
    """Those of the factor with these `keys`. Each (terms | factor) of the formula is one block."""
    columns: list[Column] = []
    blocks = []
    for varying in dict.fromkeys(v for v in formula.varying if v.keys == keys):
        start = len(columns)
        columns += _estimable(expander.owned(varying.terms, varying.owners), cells)
        blocks.append(slice(start, len(columns)))
    where = f"among the effects of {quoted(':'.join(keys))}"
    if len(columns) > MAX_EFFECTS:
        raise InputError(
            f"There are {len(columns):,} columns {where}, past the limit of {MAX_EFFECTS}. "
            "Let a category vary as a group instead: (1 | group:category)."
        )
    return Effects(keys, _distinct(columns, where), tuple(blocks))


def _own_columns(
    formula: Formula, expander: _Expander, cells: Mapping[tuple[Node, ...], Ints]
) -> dict[str, tuple[Column, ...]]:
    """Those of each of the family's own parameters that has a formula, such as sigma ~ x."""
    own = {
        name: tuple(_estimable(_distinct(expander.columns(terms), f"for {quoted(name)}"), cells))
        for name, terms in formula.own.items()
    }
    if (count := sum(map(len, own.values()))) > MAX_OWN_COLUMNS:
        hint = " For each group's own noise, use noise='per-group'." if "sigma" in own else ""
        raise InputError(
            f"There are {count:,} coefficients for {listing(own)}, past the limit of {MAX_OWN_COLUMNS}. Merge some levels."
            + hint
        )
    return own


def make_design(
    formula: Formula,
    coding: Coding,
    levels: dict[str, pl.Series],
    codes: Mapping[Node, Ints],
    parameters: Sequence[str],
) -> Design:
    """`parameters` are the names that a covariate must not be mistaken for."""
    reserved = INTERCEPT, "coef", "sd", "cor", *parameters
    expander = _Expander(coding.categorical, levels, reserved, formula.logical)
    cells = _observed_cells(formula, codes)
    effects = tuple(_varying_columns(formula, keys, expander, cells) for keys in formula.factors)
    columns = expander.columns(formula.fixed)
    if formula.curve:
        for name, terms in formula.curve.parameters.items():
            columns += expander.owned(terms, [name] * len(terms))
    fixed = _distinct(columns, "among its terms")
    kept = tuple(_estimable(fixed, cells))
    dropped = tuple(column.name for column in fixed if column not in kept)
    own = _own_columns(formula, expander, cells)
    # A penalised column that the data could not support has no constants, and is left out.
    smooths = {
        smooth.name: tuple(expander.columns([t for t in smooth.terms if coding.constants[t[0]]]))
        for smooth in formula.smooths
    }
    return Design(formula, coding, levels, kept, effects, dropped, cells, own, smooths)


def design_notes(design: Design) -> list[str]:
    notes = []
    if design.dropped:
        notes.append(
            f"Left out {listing(design.dropped)}: some combinations of these categories never occur."
        )
    for variable, name in design.coding.categorical.items():
        if isinstance(variable, Name) and design.levels[name].str.contains("^[0-9]+$").all():
            notes.append(
                f"{quoted(name)} holds numbers as text or as categories, so each has a coefficient. "
                f"For one slope, write as.numeric({plain(name)})."
            )
    return notes

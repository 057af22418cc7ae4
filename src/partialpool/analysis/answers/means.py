"""Marginal means: every fitted row is set to each combination of some predictors, and averaged."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, pairwise, product
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from partialpool.analysis.answers.averages import KINDS, Averaged, Over, labelled, movable
from partialpool.analysis.question.held import (
    Level,
    balanced,
    is_several,
    level_settings,
    read_settings,
    refuse_column,
    seen_values,
)
from partialpool.analysis.question.rows import QuestionRows, Settings, as_given
from partialpool.analysis.question.scale import Transform, transform_for
from partialpool.analysis.question.sums import Strata
from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, listing, quoted
from partialpool.inference.result import Result
from partialpool.numerics.arrays import Floats
from partialpool.spec.options import choice, probabilities
from partialpool.spec.syntax import Name, columns_of

GRID = 11  # values of a number that has more of its own
_MOST_MEANS = 2_000
_MOST_CONTRASTS = 5_000


def _refuse_many(count: int) -> None:
    if count > _MOST_MEANS:
        raise InputError(
            f"That makes {count:,} means, past the limit of {_MOST_MEANS:,}. Choose fewer values with at={{...}}."
        )


def _distinct_texts(values: Floats) -> list[str]:
    """With six digits, or as many more as tell them apart."""
    by_digits = ([f"{value:.{digits}g}" for value in values] for digits in range(6, 18))
    return next(texts for texts in by_digits if len(set(texts)) == len(texts))


class Axis(NamedTuple):
    """The values that one predictor is set to."""

    labels: pl.Series  # with the predictor's name
    texts: list[str]
    settings: list[Settings]

    @classmethod
    def of(cls, data: Reduced, name: str, given: object, grid: int) -> "Axis":
        design = data.design
        by_level = level_settings(data, name)
        variable = next(iter(by_level[0])) if by_level else Name(name)
        if given is not None:
            cells = list(given) if is_several(given) else [given]  # type: ignore[call-overload]
            _refuse_many(len(cells))
            read = [read_settings(data, {name: cell}) for cell in cells]
            if not read or variable not in read[0]:
                raise InputError(f"at gives no value for {quoted(name)}.")
            values = np.array(list(dict.fromkeys(float(cell[variable]) for cell in read)))
        elif by_level:
            values = np.arange(len(by_level))
        elif len(values := seen_values(data, name)) > grid:
            whole_days = name in design.coding.days and not (values % 1).any()
            values = np.linspace(values[0], values[-1], grid)
            values = values.round() if whole_days else values
        texts = [design.setting(variable, value).removeprefix(f"{name} = ") for value in values]
        if not by_level and name not in design.coding.days:
            texts = _distinct_texts(values)
        elif len(set(texts)) < len(texts):  # times of one day
            texts = as_given(design, name, values).cast(pl.String).to_list()
        if by_level:
            return cls(pl.Series(name, texts), texts, [by_level[int(level)] for level in values])
        return cls(as_given(design, name, values), texts, [{variable: value} for value in values])


@dataclass(frozen=True)
class Marginal:
    """What a user asked for."""

    columns: Sequence[str]
    by: Sequence[str] = ()
    at: Mapping[str, object] | None = None
    weights: str = "rows"
    groups: str = "average"
    scale: str = "data"
    rows: Any = None  # in the place of the fitted ones
    grid: int = GRID

    def _axes(self, data: Reduced) -> tuple[list[Axis], Settings]:
        """One for each of `by` and then of the columns; and the other covariates that `at` holds."""
        names = [*self.by, *self.columns]
        if twice := {name for name in names if names.count(name) > 1}:
            raise InputError(f"{listing(twice)} is named twice. Name each predictor once.")
        for name in names:
            refuse_column(data, name, self.groups)
        if not isinstance(at := self.at or {}, Mapping):
            raise InputError("at gives values by name, as in at={'week': [0, 4, 8]}.")
        held = {name: value for name, value in at.items() if name not in names}
        if several := [name for name, value in held.items() if is_several(value)]:
            raise InputError(
                f"at has several values for {listing(several)}, so name that in by= too."
            )
        axes = [Axis.of(data, name, at.get(name), self.grid) for name in names]
        _refuse_many(math.prod(len(axis.texts) for axis in axes))
        return axes, read_settings(data, held)

    def _rows(self, result: Result, transform: Transform | None, first: Settings) -> QuestionRows:
        """`first` has the settings of the first mean."""
        engine = result.engine
        data = engine.data
        named = [*self.by, *self.columns, *(self.at or ())]
        equal = choice("weights", self.weights, ("rows", "equal")) == "equal"
        fixed = [name for v in data.variables for name in columns_of(v)] if equal else named
        over = Over(self.rows, weights=None, by=None, groups=self.groups)
        rows = movable(engine, over.question_rows(engine, transform, changed=named, fixed=fixed))
        # What is about to be set anyway must not keep equal rows apart.
        alike = {
            v: np.full(len(rows), values[0])
            for v, values in rows.variables.items()
            if set(columns_of(v)) <= set(fixed)
        }
        rows = replace(rows, variables=rows.variables | alike).merged()[0]
        return balanced(rows, settled=first) if equal else rows

    def averaged(self, result: Result) -> tuple[Averaged, list[Axis]]:
        transform = transform_for(result.engine, self.scale)
        axes, held = self._axes(result.engine.data)
        cells = product(*(axis.settings for axis in axes))
        settings = [ChainMap(*map(dict, (*cell, held))) for cell in cells]
        strata = Strata.of(self._rows(result, transform, settings[0]), ())
        levels: list[Level] = [partial(QuestionRows.at, settings=each) for each in settings]
        return Averaged(result, strata, levels, transform), axes


def _combinations(axes: Sequence[Axis], repeats: int = 1) -> pl.DataFrame:
    """A column for each axis. The last changes fastest."""
    places = zip(*product(*(range(len(axis.texts)) for axis in axes)), strict=True)
    return pl.DataFrame(
        [axis.labels.gather(np.repeat(i, repeats)) for axis, i in zip(axes, places, strict=True)]
    )


def means(result: Result, marginal: Marginal, level: float) -> pl.DataFrame:
    probabilities(level)
    averaged, axes = marginal.averaged(result)
    table = pl.DataFrame({**averaged.summaries(level), "unit": averaged.unit()})
    return labelled(_combinations(axes), table)


def _pairs(contrast: str, count: int) -> list[tuple[int, int]]:
    """Of places among the levels: a base, and what is compared with it."""
    if choice("contrast", contrast, ("base", "pairs", "next")) == "base":
        return [(0, other) for other in range(1, count)]
    return list(combinations(range(count), 2) if contrast == "pairs" else pairwise(range(count)))


def contrasts(
    result: Result, marginal: Marginal, contrast: str, kind: str, level: float
) -> pl.DataFrame:
    """Between the levels of the columns, within each combination of `by`."""
    probabilities(level)
    choice("kind", kind, KINDS)
    averaged, axes = marginal.averaged(result)
    by = axes[: len(marginal.by)]
    names = [", ".join(cell) for cell in product(*(axis.texts for axis in axes[len(by) :]))]
    if not (pairs := _pairs(contrast, len(names))):
        raise InputError(
            "A contrast needs a predictor with at least two values, as in means('arm', contrast='base')."
        )
    firsts = range(0, len(averaged.levels), len(names))
    if (count := len(firsts) * len(pairs)) > _MOST_CONTRASTS:
        raise InputError(
            f"That makes {count:,} contrasts, past the limit of {_MOST_CONTRASTS:,}. Use contrast='base' or 'next'."
        )
    bases = [first + base for first in firsts for base, _ in pairs]
    others = [first + other for first in firsts for _, other in pairs]
    table = {
        "level": [names[other] for _, other in pairs] * len(firsts),
        "base": [names[base] for base, _ in pairs] * len(firsts),
        **averaged.contrasts(bases, others, kind, level),
        "unit": averaged.unit(kind),
    }
    return labelled(_combinations(by, repeats=len(pairs)), pl.DataFrame(table))

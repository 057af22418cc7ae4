"""Weighted averages of predictions over a table, and what a predictor does to them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from partialpool.analysis.question.drawing import summarise_draws, summary_columns
from partialpool.analysis.question.held import Level, as_they_are, levels_of, refuse_column
from partialpool.analysis.question.population import (
    Population,
    is_straight,
    is_wild,
    population_averages,
    refuse_groups,
)
from partialpool.analysis.question.quantity import unit_name
from partialpool.analysis.question.rows import GROUPS, QuestionRows, straight_variables
from partialpool.analysis.question.scale import Transform, transform_for
from partialpool.analysis.question.sums import Strata, draw_averages
from partialpool.analysis.question.unseen import unmatched_warnings
from partialpool.engines.base import Engine
from partialpool.errors import InputError, listing, quoted
from partialpool.inference.result import Result
from partialpool.numerics.arrays import Floats
from partialpool.spec.options import choice, probabilities
from partialpool.spec.syntax import columns_of

KINDS = ("difference", "ratio")
_DOUBTFUL_BASE = 0.01  # the chance of being at or below zero, beyond which a base gives no ratio


def column_names(option: str, given: str | Sequence[str] | None) -> Sequence[str]:
    names = [given] if isinstance(given, str) else given or []
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{option} is the name of a column, or a list of names.")
    return names


@dataclass(frozen=True)
class Over:
    """What a user said of the rows to average over."""

    rows: Any
    weights: str | None
    by: str | Sequence[str] | None
    groups: str = "own"

    @property
    def names(self) -> Sequence[str]:
        return column_names("by", self.by)

    def question_rows(
        self,
        engine: Engine,
        transform: Transform | None,
        changed: Sequence[str],
        fixed: Sequence[str] = (),
    ) -> QuestionRows:
        """The question will move the columns `changed` from where they are, and set those that are `fixed`."""
        data = engine.data
        refuse_groups(engine, choice("groups", self.groups, GROUPS), transform, noisy=False)
        if self.rows is not None:
            return QuestionRows.to_average(engine, self.rows, self.weights, self.names, self.groups)
        if self.weights is not None:
            raise InputError("weights names a column of the rows, so give those too: rows=data.")
        may_differ = [v for v in data.variables if set(columns_of(v)) <= set(fixed)]
        if is_straight(engine, transform):
            may_differ += straight_variables(data, self.names, changed, may_differ)
        fitted = QuestionRows.fitted(data, may_differ)
        if fitted is None:
            raise InputError(
                f"The fit did not keep its {data.rows:,} rows. Give them again, as rows=data."
            )
        return replace(fitted, groups=self.groups)


def labelled(labels: pl.DataFrame, table: pl.DataFrame) -> pl.DataFrame:
    named = labels.rename(
        {name: f"{name} (by)" for name in labels.columns if name in table.columns}
    )
    return named.hstack(table) if named.width else table


def _predictor_warnings(engine: Engine, by: Sequence[str]) -> list[str]:
    formula = engine.request.formula
    columns = (name for variable in formula.variables for name in columns_of(variable))
    predictors = {formula.matches.get(name, (name,))[0] for name in columns}
    predictors -= {key for keys in formula.factors for key in keys}
    if not (named := [name for name in by if name in predictors]):
        return []
    return [
        f"Each value of {listing(named)} is averaged over its own rows, which may differ in other ways, as when some "
        f"subjects drop out. To compare the values on the same rows, use means({quoted(named[0])}) or effect({quoted(named[0])})."
    ]


@dataclass(frozen=True)
class Averaged:
    """The averages of some strata of rows, at each of some levels. Summaries come stratum by stratum."""

    result: Result
    strata: Strata
    levels: Sequence[Level]
    transform: Transform | None
    drawn: Sequence[Floats] | None = None  # batches that several summaries share

    def drawn_once(self, population: Population) -> "Averaged":
        """For few averages, of rows without their own groups."""
        strata = self.strata
        drawn = population_averages(
            population, strata.rows, strata.stratum, self.levels, self.transform
        )
        return replace(self, drawn=list(drawn))

    def _summary(self, draws: Floats, level: float) -> Floats:
        wild = is_wild(self.result.engine, self.strata.rows.groups, self.transform)
        return summarise_draws(draws.reshape(len(draws), -1), probabilities(level), wild=wild)

    def _batches(self) -> Iterator[Floats]:
        """(draws, strata, levels)"""
        for batch in self.drawn or draw_averages(
            self.result, self.strata, self.levels, self.transform
        ):
            yield batch.swapaxes(1, 2)

    def summaries(self, level: float) -> dict[str, Floats]:
        return summary_columns(
            np.hstack([self._summary(batch, level) for batch in self._batches()])
        )

    def contrasts(
        self, bases: Sequence[int], others: Sequence[int], kind: str, level: float
    ) -> dict[str, Floats]:
        """Of each of the `others` among the levels against its own base, with the chance that it is greater."""
        ratios = choice("kind", kind, KINDS) == "ratio"
        summaries = []
        for batch in self._batches():
            base = batch[..., bases]
            if ratios and (base <= 0).mean(axis=0).max() > _DOUBTFUL_BASE:
                raise InputError(
                    "A ratio needs a base that is clearly above zero. Use kind='difference'."
                )
            with np.errstate(invalid="ignore"):
                compared = batch[..., others] / base if ratios else batch[..., others] - base
            # A draw in which both are infinite says nothing of which is the greater.
            compared[np.isnan(compared)] = float(ratios)
            greater = (np.sign(compared - ratios).mean(axis=0) + 1) / 2
            summaries.append(np.vstack([self._summary(compared, level), greater.ravel()]))
        summary = np.hstack(summaries)
        return {**summary_columns(summary), "p_greater": summary[-1]}

    def unit(self, kind: str = "") -> str:
        name = unit_name(self.result.engine.data, self.transform)
        return f"ratio of {name}" if kind == "ratio" else name


def average(result: Result, over: Over, scale: str, level: float) -> tuple[pl.DataFrame, list[str]]:
    """The table of averages, and what to warn of."""
    engine = result.engine
    transform = transform_for(engine, scale)
    strata = Strata.of(over.question_rows(engine, transform, changed=()), over.names)
    warnings = unmatched_warnings(engine.data, strata.rows.codes)
    averaged = Averaged(result, strata, [as_they_are], transform)
    table = {
        **averaged.summaries(level),
        "weight": strata.totals,
        "new_group_share": strata.unseen_shares,
        "unit": averaged.unit(),
    }
    warnings += _predictor_warnings(engine, over.names)
    return labelled(strata.labels, pl.DataFrame(table)), warnings


def effect(
    result: Result, column: str, over: Over, kind: str, scale: str, level: float
) -> tuple[pl.DataFrame, list[str]]:
    """The table of each level against the first, and what to warn of."""
    engine = result.engine
    refuse_column(engine.data, column, over.groups)
    transform = transform_for(engine, scale)
    levels = levels_of(engine.data, column)
    rows = over.question_rows(engine, transform, changed=[column])
    warnings = unmatched_warnings(engine.data, rows.codes)
    strata = Strata.of(movable(engine, rows), over.names)
    averaged = Averaged(result, strata, list(levels.values()), transform)
    first, *names = levels
    stratum, level_index = np.divmod(np.arange(len(strata.totals) * len(names)), len(names))
    table = {
        "level": pl.Series(names).gather(level_index),
        "base": first,
        **averaged.contrasts([0] * len(names), range(1, len(levels)), kind, level),
        "new_group_share": strata.unseen_shares[stratum],
        "unit": averaged.unit(kind),
    }
    labels = strata.labels[stratum] if strata.labels.width else strata.labels
    return labelled(labels, pl.DataFrame(table)), warnings


def movable(engine: Engine, rows: QuestionRows) -> QuestionRows:
    """In a conjugate family a group keeps its covariates, so a change moves the population's mean."""
    return replace(rows, groups="average") if engine.model.conjugate else rows

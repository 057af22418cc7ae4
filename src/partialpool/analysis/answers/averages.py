"""Weighted averages of predictions over a table, and what a predictor does to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from partialpool.analysis.question.drawing import summarise_draws, summary_columns
from partialpool.analysis.question.held import as_they_are, levels_of, refuse_column
from partialpool.analysis.question.quantity import unit_name
from partialpool.analysis.question.rows import QuestionRows, straight_variables
from partialpool.analysis.question.scale import Transform, transform_for
from partialpool.analysis.question.sums import Strata, draw_averages
from partialpool.analysis.question.unseen import unmatched_warnings
from partialpool.engines.base import Engine
from partialpool.errors import InputError, listing, quoted
from partialpool.inference.result import Result
from partialpool.spec.options import choice, probabilities
from partialpool.spec.syntax import columns_of


@dataclass(frozen=True)
class Over:
    """What a user said of the rows to average over."""

    rows: Any
    weights: str | None
    by: str | Sequence[str] | None

    @property
    def names(self) -> Sequence[str]:
        names = [self.by] if isinstance(self.by, str) else self.by or []
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise InputError("by is the name of a column, or a list of names.")
        return names

    def strata(self, engine: Engine, transform: Transform | None, changed: str | None) -> Strata:
        data = engine.data
        by = self.names
        if self.rows is not None:
            return Strata.of(QuestionRows.to_average(engine, self.rows, self.weights, by), by)
        if self.weights is not None:
            raise InputError("weights names a column of the rows, so give those too: rows=data.")
        straight = not (transform or engine.likelihood.scale)
        fitted = QuestionRows.fitted(
            data, straight_variables(data, by, changed) if straight else ()
        )
        if fitted is None:
            raise InputError(
                f"The fit did not keep its {data.rows:,} rows. Give them again, as rows=data."
            )
        return Strata.of(fitted, by)


def _labelled(labels: pl.DataFrame, table: pl.DataFrame) -> pl.DataFrame:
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
        f"subjects drop out. To compare the values on the same rows, use effect({quoted(named[0])})."
    ]


def average(result: Result, over: Over, scale: str, level: float) -> tuple[pl.DataFrame, list[str]]:
    """The table of averages, and what to warn of."""
    engine = result.engine
    wanted = probabilities(level)
    transform = transform_for(engine, scale)
    strata = over.strata(engine, transform, None)
    warnings = unmatched_warnings(engine.data, strata.rows.codes)
    draws = draw_averages(result, strata, [as_they_are], transform)
    table = {
        **summary_columns(np.hstack([summarise_draws(batch[:, 0], wanted) for batch in draws])),
        "weight": strata.totals,
        "new_group_share": strata.unseen_shares,
        "unit": unit_name(engine.data, transform),
    }
    warnings += _predictor_warnings(engine, over.names)
    return _labelled(strata.labels, pl.DataFrame(table)), warnings


def effect(
    result: Result, column: str, over: Over, kind: str, scale: str, level: float
) -> tuple[pl.DataFrame, list[str]]:
    """The table of each level against the first, and what to warn of."""
    engine = result.engine
    wanted = probabilities(level)
    refuse_column(engine.data, column)
    ratios = choice("kind", kind, ("difference", "ratio")) == "ratio"
    transform = transform_for(engine, scale)
    levels = levels_of(engine.data, column)
    strata = over.strata(engine, transform, column)
    summaries = []
    warnings = unmatched_warnings(engine.data, strata.rows.codes)
    for batch in draw_averages(result, strata, list(levels.values()), transform):
        base = batch[:, :1].swapaxes(1, 2)
        others = batch[:, 1:].swapaxes(1, 2)
        if ratios and (base <= 0).mean(axis=0).max() > 0.01:
            raise InputError(
                "A ratio needs a base that is clearly above zero. Use kind='difference'."
            )
        with np.errstate(invalid="ignore"):
            compared = (others / base if ratios else others - base).reshape(len(batch), -1)
        # A draw in which both are infinite says nothing of which is the greater.
        compared[np.isnan(compared)] = float(ratios)
        greater = (np.sign(compared - ratios).mean(axis=0) + 1) / 2
        summaries.append(np.vstack([summarise_draws(compared, wanted), greater]))
    first, *names = levels
    summary = np.hstack(summaries)
    stratum, level_index = np.divmod(np.arange(summary.shape[1]), len(names))
    table = {
        "level": pl.Series(names).gather(level_index),
        "base": first,
        **summary_columns(summary),
        "p_greater": summary[-1],
        "new_group_share": strata.unseen_shares[stratum],
        "unit": ("ratio of " if ratios else "") + unit_name(engine.data, transform),
    }
    labels = strata.labels[stratum] if strata.labels.width else strata.labels
    return _labelled(labels, pl.DataFrame(table)), warnings

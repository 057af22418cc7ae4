"""Predictions for known groups, new groups and new observations."""

from typing import Any

import numpy as np
import polars as pl

from partialpool.analysis.question.drawing import all_draws, summary_columns
from partialpool.analysis.question.each_row import (
    draw_observations,
    new_observations,
    summarise_rows,
)
from partialpool.analysis.question.quantity import offset_factor
from partialpool.analysis.question.rows import QuestionRows
from partialpool.analysis.question.scale import transform_for
from partialpool.engines.base import Engine
from partialpool.errors import InputError
from partialpool.inference.draws import check_size, draw_points
from partialpool.inference.result import Result
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats
from partialpool.spec.options import choice, probabilities


def _rows(engine: Engine, new: Any, target: str) -> QuestionRows:
    if target == "probability" and not engine.likelihood.ordered:
        raise InputError(
            "target='probability' is for the levels of an ordinal response. Use 'mean' or 'observation'."
        )
    targets = ["mean", "observation"]
    if engine.likelihood.ordered:
        targets.append("probability")
    choice("target", target, targets)
    return QuestionRows.to_predict(engine, new, sized=target == "observation")


def predict(result: Result, new: Any, level: float, target: str, scale: str) -> pl.DataFrame:
    wanted = probabilities(level)
    rows = _rows(result.engine, new, target)
    linear = rows.linear()
    transform = transform_for(result.engine, scale, "model")
    if target == "probability":
        from partialpool.analysis.question.new_values import level_chances

        levels = result.engine.data.design.coding.levels
        row, number = np.divmod(np.arange(len(rows) * len(levels)), len(levels))
        names = {"row": row + 1, "level": pl.Series(levels).gather(number)}
        chances = summary_columns(level_chances(result, linear, wanted))
        return pl.DataFrame({**names, **chances, "new_group": rows.in_unseen_group[row]})

    def summarise(shares: tuple[float, ...]) -> Floats:
        if target == "observation":
            return new_observations(result, linear, shares)
        return summarise_rows(result, Ask(linear, "response"), shares) * offset_factor(rows)

    summary = (
        transform.summarise(lambda p: summarise(p)[2:], wanted) if transform else summarise(wanted)
    )
    return pl.DataFrame({**summary_columns(summary), "new_group": rows.in_unseen_group})


def predictive_draws(
    result: Result, new: Any, count: int, target: str, scale: str, seed: int
) -> pl.DataFrame:
    rows = _rows(result.engine, new, target)
    if target == "probability":
        raise InputError(
            "Draws are of target='mean' or 'observation'. Count the levels among the second."
        )
    check_size(count, len(rows))
    points = draw_points(result, count, seed)
    if target == "observation":
        values = draw_observations(result, rows.linear(), points, seed)
    else:
        (values,) = all_draws(result, points, [Ask(rows.linear(), "response")], seed)
        values = values * offset_factor(rows)
    if transform := transform_for(result.engine, scale, "model"):
        values = transform.value(values)
    return pl.DataFrame(values, schema=[f"row {i + 1}" for i in range(len(rows))], orient="row")

"""Predictions for known groups, new groups and new observations."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from partialpool.analysis.question.drawing import all_draws, summarise_draws, summary_columns
from partialpool.analysis.question.each_row import (
    draw_observations,
    new_observations,
    summarise_rows,
)
from partialpool.analysis.question.population import (
    Population,
    Quantity,
    is_straight,
    is_wild,
    refuse_groups,
)
from partialpool.analysis.question.quantity import means_from, offset_factor
from partialpool.analysis.question.rows import QuestionRows
from partialpool.analysis.question.scale import Transform, transform_for
from partialpool.data.labels import distinct
from partialpool.data.reduced import Linear
from partialpool.engines.base import Engine
from partialpool.errors import InputError
from partialpool.inference.draws import check_size, draw_points
from partialpool.inference.result import Result
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats
from partialpool.numerics.work import CHUNK, chunks
from partialpool.spec.options import choice, probabilities


def _rows(
    engine: Engine, new: Any, target: str, groups: str, transform: Transform | None
) -> QuestionRows:
    if target == "probability" and not engine.likelihood.ordered:
        raise InputError(
            "target='probability' is for the levels of an ordinal response. Use 'mean' or 'observation'."
        )
    targets = ["mean", "observation"]
    if engine.likelihood.ordered:
        targets.append("probability")
    is_observation = choice("target", target, targets) == "observation"
    rows = QuestionRows.to_predict(engine, new, sized=is_observation, groups=groups)
    refuse_groups(engine, groups, transform, noisy=is_observation)
    if groups == "average" and is_observation:  # An observation comes from some one new group.
        return rows.in_new_groups(np.arange(len(rows)))
    if groups == "average" and is_straight(engine, transform):
        return replace(rows, groups="typical")
    return rows


def _needs_draws(engine: Engine, rows: QuestionRows) -> bool:
    """Without effects a sum has a smooth distribution at each node only if its coefficients have one."""
    return rows.groups == "average" or (rows.groups == "typical" and not engine.integrated)


def _quantity(
    engine: Engine, target: str, transform: Transform | None, rng: np.random.Generator
) -> Quantity:
    likelihood = engine.likelihood

    def quantity(rows: Linear, theta: Floats, eta: Floats) -> Floats:
        if target == "observation":
            own = engine.own_at(theta, rows)
            values = likelihood.scores(likelihood.sample(rng, np.asarray(rows.size), eta, *own))
        else:
            values = means_from(engine, rows, theta, eta, None)
        return transform.value(values) if transform else values

    return quantity


def _population_draws(
    population: Population, rows: QuestionRows, target: str, transform: Transform | None, seed: int
) -> Floats:
    quantity = _quantity(population.engine, target, transform, np.random.default_rng(seed))
    if target == "observation":  # on one thread, so that its random numbers repeat
        linear = rows.linear()
        return quantity(linear, population.theta, population.etas(linear))
    return population.values(rows, quantity) * offset_factor(rows)


def _by_draws(
    result: Result,
    rows: QuestionRows,
    draw: Callable[[Population, QuestionRows], Floats],
    wanted: Sequence[float],
    wild: bool,
) -> Floats:
    """(2 + P, M). Equal rows are drawn once."""
    examples, kinds = distinct([rows.offset, rows.size, *rows.variables.values()])
    population = Population.to_summarise(result, len(examples))
    blocks = chunks(len(examples), 64 * CHUNK / len(population.theta))
    draws = (draw(population, rows.take(examples[block])) for block in blocks)
    return np.hstack([summarise_draws(drawn, wanted, wild=wild) for drawn in draws])[:, kinds]


def _level_chances(result: Result, rows: QuestionRows, wanted: Sequence[float]) -> Floats:
    """(2 + P, M levels), with each row's levels together."""
    engine = result.engine
    if not _needs_draws(engine, rows):
        from partialpool.analysis.question.new_values import level_chances  # compiled

        return level_chances(result, rows.linear(), wanted)

    def chance(level: int, linear: Linear, theta: Floats, eta: Floats) -> Floats:
        own = engine.own_at(theta, linear)
        size = np.asarray(linear.size)
        return np.exp(engine.likelihood.log_density(np.full(1, level), size, eta, *own))

    def summarise(level: int) -> Floats:
        draw = partial(Population.values, quantity=partial(chance, level))
        return _by_draws(result, rows, draw, wanted, wild=False)

    by_level = [summarise(level) for level in range(len(engine.data.design.coding.levels))]
    return np.stack(by_level, axis=2).reshape(2 + len(wanted), -1)


def predict(
    result: Result, new: Any, level: float, target: str, scale: str, groups: str = "own"
) -> pl.DataFrame:
    engine = result.engine
    wanted = probabilities(level)
    transform = transform_for(engine, scale, "model")
    rows = _rows(engine, new, target, groups, transform)
    if target == "probability":
        levels = engine.data.design.coding.levels
        row, number = np.divmod(np.arange(len(rows) * len(levels)), len(levels))
        names = {"row": row + 1, "level": pl.Series(levels).gather(number)}
        chances = summary_columns(_level_chances(result, rows, wanted))
        return pl.DataFrame({**names, **chances, "new_group": rows.in_unseen_group[row]})

    def summarise(shares: tuple[float, ...]) -> Floats:
        if target == "observation":
            return new_observations(result, rows.linear(), shares)
        return summarise_rows(result, Ask(rows.linear(), "response"), shares) * offset_factor(rows)

    if _needs_draws(engine, rows):
        draw = partial(
            _population_draws, target=target, transform=transform, seed=result.request.seed
        )
        summary = _by_draws(result, rows, draw, wanted, is_wild(engine, groups, transform))
    elif transform:
        summary = transform.summarise(lambda shares: summarise(shares)[2:], wanted)
    else:
        summary = summarise(wanted)
    return pl.DataFrame({**summary_columns(summary), "new_group": rows.in_unseen_group})


def predictive_draws(
    result: Result, new: Any, count: int, target: str, scale: str, seed: int, groups: str = "own"
) -> pl.DataFrame:
    transform = transform_for(result.engine, scale, "model")
    rows = _rows(result.engine, new, target, groups, transform)
    if target == "probability":
        raise InputError(
            "Draws are of target='mean' or 'observation'. Count the levels among the second."
        )
    check_size(count, len(rows))
    points = draw_points(result, count, seed)
    names = [f"row {i + 1}" for i in range(len(rows))]
    if rows.groups != "own":
        population = Population.of(result, points, seed)
        values = _population_draws(population, rows, target, transform, seed)
        return pl.DataFrame(values, schema=names, orient="row")
    if target == "observation":
        values = draw_observations(result, rows.linear(), points, seed)
    else:
        (values,) = all_draws(result, points, [Ask(rows.linear(), "response")], seed)
        values = values * offset_factor(rows)
    return pl.DataFrame(
        transform.value(values) if transform else values, schema=names, orient="row"
    )

"""Independent joint draws: hyperparameters from their density, then the rest given them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from partialpool.engines.base import Collapsed
from partialpool.errors import InputError
from partialpool.inference.result import Result
from partialpool.model.values import Ask, GroupValue
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, Index, Ints
from partialpool.numerics.work import CHUNK, chunks, each

MAX_NUMBERS = 500_000_000  # in one table of draws: 4 GB
_ROUND = 8  # batches that run together


def draw_points(result: Result, count: int, seed: int) -> Floats:
    return result.posterior.integral.density.draw(count, np.random.default_rng([seed, 1]))


def _stand_ins(points: Floats, count: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """The points in boxes of equal count, in order; and for each, a random one of its box."""
    boxes = [np.arange(len(points))]
    while 2 * len(boxes) <= min(count, len(points)) and points.shape[1]:
        ordered = (box[np.argsort(points[box, points[box].std(axis=0).argmax()])] for box in boxes)
        boxes = [half for box in ordered for half in np.array_split(box, 2)]
    return np.concatenate(boxes), np.repeat(
        [rng.choice(box) for box in boxes], list(map(len, boxes))
    )


def few_points(result: Result, count: int) -> Floats:
    """Up to so many that, equally weighted, stand for the posterior better than as many draws."""
    seed = result.engine.request.seed
    points = draw_points(result, 16 * count, seed)
    return points[np.unique(_stand_ins(points, count, np.random.default_rng(seed))[1])]


def joint_draws(
    result: Result,
    points: Floats,
    asks: Sequence[Ask],
    seed: int,
    finish: Callable[[list[Floats], np.random.Generator], Any] = lambda values, _: values,
) -> Iterator[tuple[Index, Any]]:
    """Batches that are small enough to hold: which of the points, and the asks' values (K, M).

    `finish` may turn each batch's values into something else, on its own thread.
    """
    engine, rng = result.engine, np.random.default_rng([seed, 2])
    order: Ints = np.arange(len(points))
    chosen = order
    most = min(
        max(engine.effort.batch, 16), 512 if engine.effort.node > costs.THREADED else 1 << 14
    )
    if engine.effort.draw_nodes:
        (order, chosen), most = _stand_ins(points, engine.effort.draw_nodes, rng), len(points)
    theta = result.posterior.theta(points)[chosen]
    width = sum(len(ask.linear) for ask in asks) * (
        1 if engine.effort.draw_nodes else engine.numbers_per_value
    )
    parts = chunks(
        len(points), min(most, (128 if engine.effort.draw_nodes else 16) * CHUNK / max(width, 1))
    )
    tasks = list(zip(parts, rng.spawn(len(parts)), strict=True))
    for some in chunks(len(tasks), _ROUND):
        yield from each(
            lambda task: (
                order[task[0]],
                finish(engine.draw(theta[task[0]], asks, task[1]) if asks else [], task[1]),
            ),
            tasks[some],
            threads=not engine.effort.solves_each_ask and not engine.noisy,
        )


def check_size(count: int, width: int) -> None:
    if count * width > MAX_NUMBERS:
        raise InputError(
            f"{count:,} draws of {width:,} values would take {8e-9 * count * width:,.0f} GB, past the "
            f"limit of {8e-9 * MAX_NUMBERS:.0f} GB. Ask for fewer draws or fewer values."
        )


def draw_matrix(result: Result, points: Floats, terms: Sequence[GroupValue], seed: int) -> Floats:
    """(parameters and then each term's groups, points)"""
    engine = result.engine
    width = len(engine.parameters) + sum(map(engine.groups, terms))
    check_size(len(points), width)
    first = [engine.model.ask_coefficients()] if engine.integrated else []
    table, theta = np.empty((width, len(points))), result.posterior.theta(points)
    for some, values in joint_draws(result, points, [*first, *map(engine.model.ask, terms)], seed):
        reported = engine.report(theta[some]).T
        table[:, some] = np.hstack([*values[: len(first)], reported, *values[len(first) :]]).T
    return table


def draw_names(engine: Collapsed, terms: Sequence[GroupValue]) -> list[str]:
    names = [parameter.name for parameter in engine.parameters]
    for term in terms:
        factor = engine.data.factors[term.factor]
        names += (f"{factor.name}/" + factor.labels + f"/{term.name}").to_list()
    return names


def draw_table(result: Result, count: int, seed: int, groups: bool) -> pl.DataFrame:
    engine = result.engine
    terms = engine.group_values if groups else []
    check_size(count, len(engine.parameters) + sum(map(engine.groups, terms)))
    values = draw_matrix(result, draw_points(result, count, seed), terms, seed)
    return pl.DataFrame(values.T, schema=draw_names(engine, terms), orient="row")

"""Independent joint draws: hyperparameters from their density, then the rest given them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from partialpool.data.reduced import Linear
from partialpool.engines.base import Collapsed
from partialpool.errors import InputError
from partialpool.inference.result import Result
from partialpool.model.values import Ask, GroupValue
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, Index, Ints
from partialpool.numerics.work import CHUNK, chunks, each

MAX_NUMBERS = 500_000_000  # in one table of draws: 4 GB
_ROUND = 8  # batches that run together


class NamedSums(NamedTuple):
    """More columns for a table of draws."""

    names: list[str]
    linear: Linear


def draw_points(result: Result, count: int, seed: int) -> Floats:
    return result.posterior.integral.density.draw(count, np.random.default_rng([seed, 1]))


def _stand_ins(points: Floats, count: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Sorts the points into at most `count` boxes, by halving each along its widest axis.

    Gives the points' numbers, box by box; and for each, the random point that stands for its box.
    """
    boxes = [np.arange(len(points))]
    while 2 * len(boxes) <= min(count, len(points)) and points.shape[1]:
        halves = []
        for box in boxes:
            widest = points[box].std(axis=0).argmax()
            halves += np.array_split(box[np.argsort(points[box, widest])], 2)
        boxes = halves
    chosen = [rng.choice(box) for box in boxes]
    return np.concatenate(boxes), np.repeat(chosen, list(map(len, boxes)))


def few_points(result: Result, count: int) -> Floats:
    """Up to so many that, equally weighted, stand for the posterior better than as many draws."""
    seed = result.engine.request.seed
    points = draw_points(result, 16 * count, seed)
    return points[np.unique(_stand_ins(points, count, np.random.default_rng(seed))[1])]


def _coefficient_slopes(result: Result, points: Floats) -> Floats | None:
    """(d, coefficients): how their means follow the family's own parameters, if those enter a row's mean.

    More zeros go with a larger rate, so that their product is better known than either. A draw at
    its box's theta would lose some of that.
    """
    engine = result.engine
    posterior = result.posterior
    if engine.likelihood.plain_mean or not engine.integrated or posterior.plugin:
        return None
    steps = np.diag(points.std(axis=0))[engine.space.axes_of(engine.model.own.blocks)]
    if not steps.any():
        return None

    def means_at(step: Floats) -> Floats:
        return engine.coefficients_at(posterior.theta(points.mean(axis=0)[None] + step))

    changes = np.array([(means_at(step) - means_at(-step)) / 2 for step in steps])
    return np.asarray(np.linalg.pinv(steps) @ changes)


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
    engine = result.engine
    effort = engine.effort
    rng = np.random.default_rng([seed, 2])
    width = sum(len(ask.linear) for ask in asks)
    if effort.draw_nodes:  # each node is costly, so one theta serves for all the draws in its box
        order, chosen = _stand_ins(points, effort.draw_nodes, rng)
        size = min(len(points), 128 * CHUNK / max(width, 1))
    else:
        order = chosen = np.arange(len(points))
        most = min(max(effort.batch, 16), 512 if effort.node > costs.THREADED else 1 << 14)
        size = min(most, 16 * CHUNK / max(width * engine.numbers_per_value, 1))
    theta = result.posterior.theta(points)[chosen]
    slopes = _coefficient_slopes(result, points) if effort.draw_nodes else None

    def of_batch(task: tuple[slice, np.random.Generator]) -> tuple[Index, Any]:
        batch, stream = task
        values = engine.draw(theta[batch], asks, stream) if asks else []
        if slopes is not None:
            moves = (points[order[batch]] - points[chosen[batch]]) @ slopes
            for ask, drawn in zip(asks, values, strict=True):
                if ask.quantity == "linear":
                    drawn += moves @ ask.linear.with_penalised(moves.shape[1] - len(ask.linear.x))
        return order[batch], finish(values, stream)

    # Each batch has a random stream of its own, so that threads don't change the draws.
    batches = chunks(len(points), size)
    tasks = list(zip(batches, rng.spawn(len(batches)), strict=True))
    threads = not effort.solves_each_ask and not engine.noisy
    for together in chunks(len(tasks), _ROUND):
        yield from each(of_batch, tasks[together], threads=threads)


def check_size(count: int, width: int) -> None:
    if count * width > MAX_NUMBERS:
        raise InputError(
            f"{count:,} draws of {width:,} values would take {8e-9 * count * width:,.0f} GB, past the "
            f"limit of {8e-9 * MAX_NUMBERS:.0f} GB. Ask for fewer draws or fewer values."
        )


def draw_matrix(
    result: Result,
    points: Floats,
    values: Sequence[GroupValue],
    seed: int,
    more: Sequence[Ask] = (),
) -> Floats:
    """(parameters, then each value's groups, and then the values of any `more` asks; points)"""
    engine = result.engine
    width = len(engine.parameters) + sum(map(engine.groups, values))
    width += sum(len(ask.linear) for ask in more)
    check_size(len(points), width)
    coefficients = [engine.model.ask_coefficients()] if engine.integrated else []
    asks = [*coefficients, *map(engine.model.ask, values), *more]
    table = np.empty((width, len(points)))
    theta = result.posterior.theta(points)
    for batch, drawn in joint_draws(result, points, asks, seed):
        of_coefficients = drawn[: len(coefficients)]
        of_groups = drawn[len(coefficients) :]
        reported = engine.report(theta[batch]).T
        table[:, batch] = np.hstack([*of_coefficients, reported, *of_groups]).T
    return table


def draw_names(engine: Collapsed, values: Sequence[GroupValue]) -> list[str]:
    names = [parameter.name for parameter in engine.parameters]
    for value in values:
        factor = engine.data.factors[value.factor]
        names += (f"{factor.name}/" + factor.labels + f"/{value.name}").to_list()
    return names


def draw_table(
    result: Result, count: int, seed: int, groups: bool, more: NamedSums | None = None
) -> pl.DataFrame:
    engine = result.engine
    values = engine.group_values if groups else []
    check_size(count, len(engine.parameters) + sum(map(engine.groups, values)))
    table = draw_matrix(
        result, draw_points(result, count, seed), values, seed, [Ask(more.linear)] if more else []
    )
    names = draw_names(engine, values) + (more.names if more else [])
    return pl.DataFrame(table.T, schema=names, orient="row")

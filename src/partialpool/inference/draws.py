"""Independent joint draws: hyperparameters from their density, then the rest given them."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from partialpool.arrays import Floats
from partialpool.errors import InputError
from partialpool.inference.result import Result
from partialpool.models.base import Ask, Model, Term
from partialpool.work import CHUNK, chunks, each

MAX_NUMBERS = 500_000_000  # in one table of draws: 4 GB
_ROUND = 8  # batches that run together


def draw_points(result: Result, count: int, seed: int) -> Floats:
    return result.posterior.integral.density.draw(count, np.random.default_rng([seed, 1]))


def joint_draws(
    result: Result, points: Floats, asks: Sequence[Ask], seed: int
) -> Iterator[tuple[Floats, list[Floats]]]:
    """Batches of theta (K, D) and the asks' values (K, M), small enough to hold."""
    model, theta = result.model, result.posterior.theta(points)
    width = sum(len(ask.linear) for ask in asks) * model.ask_size
    parts = chunks(
        len(points),
        min(
            max(model.batch, 16), 512 if model.cost > 1e-5 else 1 << 14, 16 * CHUNK / max(width, 1)
        ),
    )
    tasks = list(zip(parts, np.random.default_rng([seed, 2]).spawn(len(parts)), strict=True))
    for some in chunks(len(tasks), _ROUND):
        yield from each(
            lambda task: (
                theta[task[0]],
                model.draw(theta[task[0]], asks, task[1]) if asks else [],
            ),
            tasks[some],
            threads=not model.costly_asks,
        )


def check_size(count: int, width: int) -> None:
    if count * width > MAX_NUMBERS:
        raise InputError(
            f"{count:,} draws of {width:,} values would take {8e-9 * count * width:,.0f} GB, past the "
            f"limit of {8e-9 * MAX_NUMBERS:.0f} GB. Ask for fewer draws or fewer values."
        )


def draw_matrix(result: Result, points: Floats, terms: Sequence[Term], seed: int) -> Floats:
    """(parameters and then each term's groups, points)"""
    model = result.model
    width = len(model.parameters) + sum(map(model.groups, terms))
    check_size(len(points), width)
    first = [model.ask_coefficients()] if model.integrated else []
    table, done = np.empty((width, len(points))), 0
    for theta, values in joint_draws(result, points, [*first, *map(model.ask, terms)], seed):
        batch = np.hstack([*values[: len(first)], model.report(theta).T, *values[len(first) :]])
        table[:, done : done + len(theta)] = batch.T
        done += len(theta)
    return table


def draw_names(model: Model, terms: Sequence[Term]) -> list[str]:
    names = [parameter.name for parameter in model.parameters]
    for term in terms:
        factor = model.data.factors[term.factor]
        names += (f"{factor.name}/" + factor.labels + f"/{term.name}").to_list()
    return names


def draw_table(result: Result, count: int, seed: int, groups: bool) -> pl.DataFrame:
    model = result.model
    terms = model.terms if groups else []
    check_size(count, len(model.parameters) + sum(map(model.groups, terms)))
    values = draw_matrix(result, draw_points(result, count, seed), terms, seed)
    return pl.DataFrame(values.T, schema=draw_names(model, terms), orient="row")

"""Independent joint draws: hyperparameters from their density, then the rest given them."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from partialpool.arrays import Floats
from partialpool.errors import InputError
from partialpool.inference.posterior import Posterior
from partialpool.models.base import Ask, Family
from partialpool.work import CHUNK, chunks, each

MAX_NUMBERS = 500_000_000  # in one table of draws: 4 GB
_ROUND = 8  # batches that run together


def joint_draws(
    model: Family, posterior: Posterior, asks: Sequence[Ask], count: int, seed: int
) -> Iterator[tuple[Floats, list[Floats]]]:
    """Batches of theta (K, D) and the asks' values (K, M), small enough to hold."""
    rng = np.random.default_rng([seed, 1])
    theta = posterior.theta(posterior.integral.density.draw(count, rng))
    width = sum(len(ask.linear) for ask in asks) * model.ask_size
    parts = chunks(count, min(max(model.batch, 16), 16 * CHUNK / max(width, 1)))
    tasks = list(zip(parts, rng.spawn(len(parts)), strict=True))
    for some in chunks(len(tasks), _ROUND):
        yield from each(
            lambda task: (
                theta[task[0]],
                model.draw(theta[task[0]], asks, task[1]) if asks else [],
            ),
            tasks[some],
            threads=not model.costly_asks,
        )


def draw_table(
    model: Family, posterior: Posterior, count: int, seed: int, groups: bool
) -> pl.DataFrame:
    terms = model.terms if groups else []
    factors = [model.data.factors[term.factor] for term in terms]
    width = len(model.parameters) + sum(map(len, factors))
    if count * width > MAX_NUMBERS:
        raise InputError(
            f"{count:,} draws of {width:,} values would take {8e-9 * count * width:,.0f} GB, past the "
            f"limit of {8e-9 * MAX_NUMBERS:.0f} GB. Ask for fewer, or pass groups=False."
        )
    names = [parameter.name for parameter in model.parameters]
    for term, factor in zip(terms, factors, strict=True):
        names += (f"{factor.name}/" + factor.labels + f"/{term.name}").to_list()
    asks = [model.ask_coefficients()] if model.integrated else []
    first = len(asks)
    asks += [model.ask(term) for term in terms]
    table, done = np.empty((width, count)), 0
    for theta, values in joint_draws(model, posterior, asks, count, seed):
        batch = np.hstack([*values[:first], model.report(theta).T, *values[first:]])
        table[:, done : done + len(theta)] = batch.T
        done += len(theta)
    return pl.DataFrame(table.T, schema=names, orient="row")

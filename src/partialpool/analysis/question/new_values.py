"""New observations, and the chances of a response's levels, in families with parameters of their own.

Each row's eta is sampled on its own, at evenly spread scores, so no joint draw is needed.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import ndtri

from partialpool.analysis.question.drawing import enough_draws, order_statistics, summarise_draws
from partialpool.data.reduced import Linear
from partialpool.inference.draws import draw_points, few_points
from partialpool.inference.result import Result
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats
from partialpool.numerics.distributions import Conditional
from partialpool.numerics.points import Points
from partialpool.numerics.skewed import Skewed
from partialpool.numerics.work import CHUNK, chunks, each

_MOST_DRAWS = 100_000
_ROWS = 50_000  # for which the nodes are asked at once

Finish = Callable[[np.random.Generator, Floats, Floats, list[Floats]], Floats]


def _over_rows(result: Result, rows: Linear, finish: Finish) -> Floats:
    """`finish` takes some rows' sizes, etas (n, K, m) and own parameters, and gives (..., m)."""
    engine = result.engine
    sampled = result.posterior.accuracy.draws
    total = min(enough_draws(engine, len(rows)), _MOST_DRAWS)
    rng = np.random.default_rng(engine.request.seed)
    points = (
        draw_points(result, min(total, sampled), 0)
        if sampled
        else few_points(result, engine.effort.draw_nodes or 2048)
    )
    theta = result.posterior.theta(points)
    repeats = -(-total // len(points))
    shares = np.arange(repeats)[:, None] + (rng.permutation(len(theta)) + 0.5) / len(theta)
    scores = ndtri(shares / repeats)[..., None]
    given = engine.given(theta)
    finished = []
    for block in map(rows.take, chunks(len(rows), _ROWS * 24 / len(theta))):
        conditional = given([Ask(block)])[0].conditional

        def finish_chunk(
            task: tuple[slice, np.random.Generator],
            block: Linear = block,
            conditional: Conditional = conditional,
        ) -> Floats:
            chunk, chunk_rng = task
            chunk_rows = block.take(chunk)
            eta = _etas(conditional, chunk, scores + np.zeros(len(chunk_rows)))
            with np.errstate(all="ignore"):
                return finish(
                    chunk_rng, np.asarray(chunk_rows.size), eta, engine.own_at(theta, chunk_rows)
                )

        batches = chunks(len(block), 8 * CHUNK / total)
        finished += each(finish_chunk, list(zip(batches, rng.spawn(len(batches)), strict=True)))
    return np.concatenate(finished, axis=-1)


def _etas(conditional: Conditional, columns: slice, scores: Floats) -> Floats:
    if isinstance(conditional, Skewed | Points):
        return conditional.at_scores(columns, scores)
    return conditional.moments()[0][:, columns] + 0 * scores  # a sampler's draws


def new_values(result: Result, rows: Linear, mean: Floats, wanted: Sequence[float]) -> Floats:
    """(2 + P, M), given the `mean` and the SD (2, M) of each row's own mean."""
    likelihood = result.engine.likelihood

    def finish(rng: np.random.Generator, size: Floats, eta: Floats, own: list[Floats]) -> Floats:
        drawn = likelihood.scores(likelihood.sample(rng, size, eta, *own))
        noise = (likelihood.variance(size, eta, *own) + 0 * eta).mean(axis=(0, 1))
        return np.vstack([noise, order_statistics(drawn.reshape(-1, eta.shape[-1]).T, wanted)])

    summary = _over_rows(result, rows, finish)
    noise_variance = summary[0]
    quantiles = summary[1:]
    mean = mean * (rows.size if likelihood.counts else 1)
    return np.vstack([mean[0], np.sqrt(mean[1] ** 2 + noise_variance), quantiles])


def level_chances(result: Result, rows: Linear, wanted: Sequence[float]) -> Floats:
    """(2 + P, M levels), with each row's levels together."""
    likelihood = result.engine.likelihood
    levels = result.engine.data.design.coding.levels

    def finish(rng: np.random.Generator, size: Floats, eta: Floats, own: list[Floats]) -> Floats:
        logs = (likelihood.log_density(np.full(1, k), size, eta, *own) for k in range(len(levels)))
        return np.array([summarise_draws(np.exp(x).reshape(-1, x.shape[-1]), wanted) for x in logs])

    return _over_rows(result, rows, finish).transpose(1, 2, 0).reshape(2 + len(wanted), -1)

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
    engine, sampled = result.engine, result.posterior.accuracy.draws
    total, rng = (
        min(enough_draws(engine, len(rows)), _MOST_DRAWS),
        np.random.default_rng(engine.request.seed),
    )
    points = (
        draw_points(result, min(total, sampled), 0)
        if sampled
        else few_points(result, engine.effort.draw_nodes or 2048)
    )
    theta, repeats = result.posterior.theta(points), -(-total // len(points))
    shares = np.arange(repeats)[:, None] + (rng.permutation(len(theta)) + 0.5) / len(theta)
    scores, given, found = ndtri(shares / repeats)[..., None], engine.given(theta), []
    for block in map(rows.take, chunks(len(rows), _ROWS * 24 / len(theta))):
        conditional = given([Ask(block)])[0].conditional

        def some(
            task: tuple[slice, np.random.Generator],
            block: Linear = block,
            conditional: Conditional = conditional,
        ) -> Floats:
            part = block.take(task[0])
            eta = _etas(conditional, task[0], scores + np.zeros(len(part)))
            with np.errstate(all="ignore"):
                return finish(task[1], np.asarray(part.size), eta, engine.own_at(theta, part))

        parts = chunks(len(block), 8 * CHUNK / total)
        found += each(some, list(zip(parts, rng.spawn(len(parts)), strict=True)))
    return np.concatenate(found, axis=-1)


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

    found = _over_rows(result, rows, finish)
    mean = mean * (rows.size if likelihood.counts else 1)
    return np.vstack([mean[0], np.sqrt(mean[1] ** 2 + found[0]), found[1:]])


def level_chances(result: Result, rows: Linear, wanted: Sequence[float]) -> Floats:
    """(2 + P, M levels), with each row's levels together."""
    likelihood, levels = result.engine.likelihood, result.engine.data.design.coding.levels

    def finish(rng: np.random.Generator, size: Floats, eta: Floats, own: list[Floats]) -> Floats:
        logs = (likelihood.log_density(np.full(1, k), size, eta, *own) for k in range(len(levels)))
        return np.array([summarise_draws(np.exp(x).reshape(-1, x.shape[-1]), wanted) for x in logs])

    return _over_rows(result, rows, finish).transpose(1, 2, 0).reshape(2 + len(wanted), -1)

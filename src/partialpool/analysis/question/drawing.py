"""How many joint draws an answer takes, and their summaries."""

from collections.abc import Sequence

import numpy as np

from partialpool.engines.base import Collapsed
from partialpool.inference.draws import draw_points, joint_draws
from partialpool.inference.result import Result
from partialpool.inference.tables import SUMMARY
from partialpool.model.values import Ask
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats

_QUICK = 2e6  # draws times values
_TAIL_ERROR = 2.7  # in SDs, of an interval's end from one draw


def enough_draws(engine: Collapsed, values: int) -> int:
    """For an interval's ends to meet the tolerance, or more where so few values make that quick."""
    return int(max(_QUICK / values, (_TAIL_ERROR / engine.request.tolerance.usual) ** 2))


def shared_points(result: Result, count: int) -> Floats:
    """Where the hyperparameters are costly they are also well known, so a few hundred are reused.

    Crossed factors pay for every draw, and so get fewer.
    """
    engine = result.engine
    distinct = (
        count
        if result.posterior.accuracy.draws or engine.effort.draw_nodes
        else min(count, max(400, int(costs.DRAWS / engine.effort.node)))
    )
    points = draw_points(result, distinct, engine.request.seed)
    return points if engine.effort.solves_each_ask else points[np.arange(count) * distinct // count]


def all_draws(
    result: Result, points: Floats, asks: Sequence[Ask], seed: int | None = None
) -> list[Floats]:
    """(points, M) for each ask. A summary takes the fit's own seed, and so repeats exactly."""
    seed = result.request.seed if seed is None else seed
    draws: list[Floats] = [np.empty((len(points), len(ask.linear))) for ask in asks]
    for batch, values in joint_draws(result, points, asks, seed):
        for out, drawn in zip(draws, values, strict=True):
            out[batch] = drawn
    return draws


def summarise_draws(values: Floats, probabilities: Sequence[float]) -> Floats:
    """(2 + P, M). Some draws may be infinite."""
    finite = np.isfinite(values).all(axis=0)
    quantiles = np.quantile(
        values, probabilities, 0, method="linear" if finite.all() else "nearest"
    )
    with np.errstate(invalid="ignore"):
        return np.vstack(
            [values.mean(axis=0), np.where(finite, values.std(axis=0), np.inf), quantiles]
        )


def summary_columns(summary: Floats) -> dict[str, Floats]:
    return dict(zip(SUMMARY, summary[: len(SUMMARY)], strict=True))


def order_statistics(values: Floats, probabilities: Sequence[float]) -> Floats:
    """(P, M), from draws (M, n) that may be whole numbers or infinite."""
    places = np.ceil(np.multiply(probabilities, values.shape[1])).astype(int) - 1
    return np.sort(values)[:, places].T

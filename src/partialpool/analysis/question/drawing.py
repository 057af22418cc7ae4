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

# How much the draws beyond this share at either end may add to a mean, in SDs, and multiply an SD.
_FAR = 0.001
_MEAN_SHIFT = 0.05
_SD_GROWTH = 1.3


def draws_for_tolerance(engine: Collapsed) -> int:
    """With which an interval's ends meet it."""
    return int((_TAIL_ERROR / engine.request.tolerance.usual) ** 2)


def enough_draws(engine: Collapsed, values: int) -> int:
    """For the tolerance, or more where so few values make that quick."""
    return max(int(_QUICK / values), draws_for_tolerance(engine))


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


def _without_wild_moments(summary: Floats, values: Floats) -> Floats:
    """A mean or SD that the farthest few draws decide counts as infinite."""
    ends = np.quantile(values, [_FAR, 1 - _FAR], axis=0, method="nearest")
    bulk = values.clip(*ends)
    with np.errstate(all="ignore"):
        mean_shift = summary[0] - bulk.mean(axis=0)
        bulk_sd = bulk.std(axis=0)
        is_tame = np.abs(mean_shift) <= _MEAN_SHIFT * bulk_sd + 1e-12 * np.abs(summary[0])
    summary[0] = np.where(is_tame, summary[0], np.copysign(np.inf, mean_shift))
    summary[1] = np.where(is_tame & (summary[1] <= _SD_GROWTH * bulk_sd), summary[1], np.inf)
    return summary


def summarise_draws(
    values: Floats, probabilities: Sequence[float], *, wild: bool = False
) -> Floats:
    """(2 + P, M). Some draws may be infinite, and `wild` ones may lack moments."""
    if wild:
        with np.errstate(over="ignore"):
            return _without_wild_moments(summarise_draws(values, probabilities), values)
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

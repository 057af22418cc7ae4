"""Ranks, contrasts and probabilities of the groups' own values."""

import math
from numbers import Real

import numpy as np
import polars as pl

from partialpool.analysis.question.drawing import (
    all_draws,
    enough_draws,
    shared_points,
    summarise_draws,
    summary_columns,
)
from partialpool.analysis.question.named import find_group
from partialpool.analysis.question.scale import transform_for
from partialpool.data.design import INTERCEPT
from partialpool.engines.base import Answer
from partialpool.engines.no_pooling import unpooled_estimates
from partialpool.errors import InputError, quoted
from partialpool.inference import mixture
from partialpool.inference.draws import joint_draws
from partialpool.inference.result import Result
from partialpool.inference.tables import over_asks, term_askers, term_means, with_places
from partialpool.model.count_data import totals
from partialpool.model.values import Ask, GroupValue
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, Ints
from partialpool.spec.options import choice, probabilities, whole

_RANK_DRAWS = 20_000
_FEWEST_RANK_DRAWS = 400
_RANK_NUMBERS = 1e8
_CONTRAST_DRAWS = 100_000


class _Smallest:
    """The `keep` smallest values in each column, among rows that arrive in batches."""

    def __init__(self, keep: int) -> None:
        self.keep = keep
        self.parts: list[Ints] = []

    def add(self, values: Ints) -> None:
        self.parts.append(values)
        if sum(map(len, self.parts)) > 2 * self.keep + 32:
            self.largest_kept()

    def largest_kept(self) -> Ints:
        self.parts = [
            np.partition(np.vstack(self.parts), self.keep - 1, axis=0)[: self.keep].copy()
        ]
        return np.asarray(self.parts[0][-1])


def rank(result: Result, term: GroupValue, best: str, top: int, level: float) -> pl.DataFrame:
    """Rank 1 is the best. Only the tails of each group's ranks are held, never all the draws."""
    engine = result.engine
    sign = -1 if choice("best", best, ("high", "low")) == "high" else 1
    factor = engine.data.factors[term.factor]
    tail = probabilities(level)[0]
    top = whole("top", top, 1)
    groups = len(factor)
    enough = enough_draws(engine, groups)
    count = np.clip(min(enough, _RANK_NUMBERS / groups), _FEWEST_RANK_DRAWS, _RANK_DRAWS)
    points = shared_points(result, int(count))
    lowest, highest = (_Smallest(math.ceil(tail * len(points))) for _ in range(2))
    sums = np.zeros((4, groups))  # of the rank, and of being first, last and among the top

    def ranked(drawn: list[Floats], rng: np.random.Generator) -> tuple[Ints, Ints]:
        values = sign * drawn[0]
        order = np.argsort(values, axis=1)
        ordered = np.sort(values)
        has_ties = (ordered[:, 1:] == ordered[:, :-1]).any(axis=1)
        for row in np.flatnonzero(has_ties):  # ties fall at random
            order[row] = np.lexsort((rng.random(groups), values[row]))
        ranks = np.empty(values.shape, dtype=np.int32)
        np.put_along_axis(ranks, order, np.arange(1, groups + 1, dtype=np.int32), axis=1)
        return order, ranks

    asks = [engine.model.ask(term)]
    seed = engine.request.seed
    for _, (order, ranks) in joint_draws(result, points, asks, seed, ranked):
        sums[0] += ranks.sum(axis=0)
        for row, chosen in zip(sums[1:], (order[:, 0], order[:, -1], order[:, :top]), strict=True):
            row += np.bincount(chosen.ravel(), minlength=groups)
        lowest.add(ranks)
        highest.add(-ranks)
    expected, first, last, leading = sums / len(points)
    raw = pl.Series(unpooled_estimates(engine, term, result.posterior.centre), nan_to_null=True)
    likelihood = engine.likelihood
    sized = {}
    if likelihood.counts and likelihood.size_terms:
        sized = {likelihood.size_name: totals(engine.data, term.factor)[1]}
    table = {
        "group": factor.labels,
        "rank": expected,
        "lower": lowest.largest_kept(),
        "upper": -highest.largest_kept(),
        "p_best": first,
        "p_worst": last,
        "p_top": leading,
        "mean": term_means(result.posterior, [term])[0],
        "raw_rank": (sign * raw).rank("min").cast(pl.Int64),
        "unpooled": raw,
        "n": factor.rows,
    }
    return with_places(pl.DataFrame(table | sized), engine, [term]).sort(
        "rank", maintain_order=True
    )


def _contrast_points(result: Result) -> Floats:
    """Two groups are quick to draw, but each distinct theta is a pass over all of them.

    So there are as many of those as take a moment, or as the tolerance needs, and each is reused.
    """
    engine = result.engine
    effort = engine.effort
    if result.posterior.accuracy.draws or effort.draw_nodes or effort.solves_each_ask:
        return shared_points(result, _CONTRAST_DRAWS)
    enough = max(costs.BRIEF / effort.node, enough_draws(engine, _CONTRAST_DRAWS))
    points = shared_points(result, int(min(enough, _CONTRAST_DRAWS)))
    return points[np.arange(_CONTRAST_DRAWS) * len(points) // _CONTRAST_DRAWS]


def contrast(result: Result, term: GroupValue, a: object, b: object, level: float) -> pl.DataFrame:
    engine = result.engine
    wanted = probabilities(level)
    pair = np.array([find_group(engine, term.factor, label) for label in (a, b)])
    if pair[0] == pair[1]:
        raise InputError(f"A contrast needs two groups, but both are {quoted(a)}.")
    (values,) = all_draws(result, _contrast_points(result), [engine.model.ask(term, pair)])
    difference = values[:, :1] - values[:, 1:]
    labels = engine.data.factors[term.factor].labels
    names = {"a": labels[pair[:1]], "b": labels[pair[1:]], "term": [term.name]}
    greater = (np.sign(difference).mean(axis=0) + 1) / 2
    table = {**names, **summary_columns(summarise_draws(difference, wanted)), "p_greater": greater}
    return with_places(pl.DataFrame(table), engine, [term])


def limits(above: float | None, below: float | None) -> tuple[float, float]:
    low = -math.inf if above is None else above
    high = math.inf if below is None else below
    if (above is None and below is None) or not (
        isinstance(low, Real) and isinstance(high, Real) and low < high
    ):
        raise InputError("Give a number for above=, below=, or both with above the smaller.")
    return low, high


def probability(
    result: Result, term: GroupValue, low: float, high: float, scale: str | None
) -> pl.DataFrame:
    posterior = result.posterior
    nodes = result.posterior.table_nodes
    transform = transform_for(result.engine, scale, None if term.name == INTERCEPT else "model")
    if transform and term.name != INTERCEPT:
        raise InputError(f"{quoted(term.name)} has a meaning only with scale='model'.")
    if transform:
        ends = np.array([low, high], float)
        open_ends = np.array([-np.inf, np.inf])
        open_ends *= 1 if transform.rises else -1
        low, high = np.sort(np.where(np.isinf(ends), open_ends, transform.working(ends)))

    def finish(ask: Ask, answer: Answer) -> Floats:
        def cdf(value: float) -> Floats:
            x = answer.conditional.link.working(np.full(len(ask.linear), float(value)))
            if np.isinf(x[0]):
                return (x > 0).astype(float)
            return mixture.mix(nodes.weights, answer.conditional.distribution(x, slice(None))[0])

        return np.clip(cdf(high) - cdf(low), 0, 1)[None]

    askers, (place,) = term_askers(posterior, [term])
    factor = result.engine.data.factors[term.factor]
    chances = over_asks(posterior, nodes, askers, finish)[0][0, place]
    table = pl.DataFrame({"group": factor.labels, "n": factor.rows, "probability": chances})
    return with_places(table, result.engine, [term])

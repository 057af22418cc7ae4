"""Where the response lies on the link's scale, and how widely, before any model is fitted."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, quoted
from partialpool.integrate.modes import climb
from partialpool.integrate.target import finite
from partialpool.likelihoods.counts import Counts
from partialpool.numerics.arrays import Floats, sum_by
from partialpool.numerics.links import LOG, LOGIT
from partialpool.spec.syntax import show
from partialpool.terms.priors.defaults import ROUNDS, response_spread

_ADDED_EVENTS = 15  # chosen by tests/default_coverage.py
# Few failures leave the distance from the limits to the level uncertain by a factor of about this.
_REACH = 3.0
_MOST_ROWS = 2_000  # of each kind of censoring, for the level and spread
# The SD of a prior on the log spread, so wide that it counts only where the rows say nothing.
_LOG_SPREAD_RANGE = 5.0
_WILD = 12  # median absolute deviations, beyond which a measurement has no more say


@dataclass(frozen=True)
class Level:
    """The overall eta, and the SD of the groups' raw etas about it.

    `centre` is that of the intercept's prior. For counts it is the level with _ADDED_EVENTS more.
    Where events are few the prior then adds about half of one, as Jeffreys's does, and keeps upper
    limits from being too low.
    """

    value: float
    centre: float
    spread: float
    unit: float = 1.0  # of the default priors
    reach: float = 0.0  # the unit of the intercept's prior, if the level lies far beyond the limits

    @classmethod
    def of(cls, data: Reduced) -> "Level":
        """For counts, it comes from the factor whose groups differ most."""
        likelihood = data.likelihood
        if not isinstance(likelihood, Counts):
            return cls._of_measurements(data)
        if not data.size.any():
            raise InputError(f"No row has any {likelihood.size_name}. Check the data.")
        y, size = data.outcomes.weighted(np.array(likelihood.tally(data.y, data.size)))
        levels = [
            cls._of_groups(sum_by(codes, y), sum_by(codes, size), likelihood.bounded)
            for codes in data.linear.codes or [np.zeros(len(data.y), dtype=np.int64)]
        ]
        widest = max(levels, key=lambda level: level.spread)
        if likelihood.link in (LOG, LOGIT):
            return widest
        proportions = LOGIT.value(np.array([widest.value, widest.centre]))
        value, centre = likelihood.link.working(proportions).tolist()
        return cls(value, centre, widest.spread)

    @classmethod
    def _of_measurements(cls, data: Reduced) -> "Level":
        values = data.likelihood.rough(data.y, data.size) - data.offset
        median = _median(values, data.count)
        if farthest := _WILD * _median(np.abs(values - median), data.count):
            values = np.clip(values, median - farthest, median + farthest)
        value = float(values @ data.row_weights)
        # The spread is that of normal rows on the link's scale, which carry the root of their weight.
        root = np.sqrt(data.count)
        precision = data.size * data.likelihood.link.slope(np.array(value)) ** 2
        on_link = replace(data, y=values * root, one=root, size=precision, offset=0 * root)
        unit = response_spread(on_link)
        if not unit > 1e-13 * abs(value):
            name = quoted(show(data.design.formula.response))
            raise InputError(
                f"{name} is the same in every row, so there is no noise to learn from. Check the data."
            )
        recorded = value
        if data.censored is not None:
            value, unit = _beyond_limits(data, value, unit)
        level = value + float(data.offset @ data.row_weights)
        return cls(level, level, spread=0.0, unit=unit, reach=_REACH * abs(value - recorded))

    @classmethod
    def _of_groups(cls, y: Floats, size: Floats, bounded: bool) -> "Level":
        """On the log scale or, if the counts are `bounded` by their size, the logit scale.

        No group weighs more than the median one, unless it takes more to expect one event.
        """
        y = y[size > 0]
        size = size[size > 0]
        middle = (len(size) - 1) // 2
        median_size = np.partition(size, middle)[middle]
        size_cap = math.inf
        for _ in range(ROUNDS):
            weights = np.minimum(size_cap / size, 1)
            events = np.einsum("j,j->", weights, y) + 0.5
            total = np.einsum("j,j->", weights, size) + (1 if bounded else 0)
            mean = events / total
            complement = (total - events) / total if bounded else 1.0
            last_cap = size_cap
            size_cap = max(median_size, 1 / (mean * complement))
            if size_cap > 0.95 * min(last_cap, size.max()):
                break
        ratios = (y + 0.5) / (size * mean + 0.5)  # of each group's rate or odds to the overall one
        if bounded:
            ratios *= (size * complement + 0.5) / (size - y + 0.5)
        spread = float(np.log(ratios).std(ddof=1)) if len(ratios) > 1 else 0.0
        added_failures = _ADDED_EVENTS if bounded else 0
        centre = math.log((events + _ADDED_EVENTS) / (total * complement + added_failures))
        return cls(math.log(mean / complement), centre, spread)


def _beyond_limits(data: Reduced, value: float, unit: float) -> tuple[float, float]:
    """The level and spread that suit censored rows best, from those of the values as recorded.

    Where few units have failed, the recorded values are nearly all the test's end, so their own mean
    and SD would put the priors far from any life.
    """
    assert data.censored is not None
    # Each kind of row is thinned by itself, since the rare kind may say nearly everything.
    kinds = [np.flatnonzero(data.censored == kind) for kind in np.unique(data.censored)]
    kept = [rows[:: len(rows) // _MOST_ROWS + 1] for rows in kinds]
    stands_for = [len(rows) / len(sample) for rows, sample in zip(kinds, kept, strict=True)]
    rows = np.concatenate(kept)
    weights = data.count[rows] * np.repeat(stands_for, list(map(len, kept)))
    outcomes = replace(data.outcomes.take(rows), weights=weights)

    def objective(points: Floats) -> Floats:
        """A point is the distance from `value` in spreads, and the log of the spread over `unit`."""
        spreads = unit * np.exp(points[:, 1])
        levels = value + points[:, 0] * spreads
        own = [
            data.likelihood.guess(outcomes.y, weights, level, spread)
            for level, spread in zip(levels, spreads, strict=True)
        ]
        etas = levels[:, None] + data.offset[rows]
        logs = outcomes.log_density(etas, list(np.transpose(own)[..., None]))
        return np.asarray(logs.sum(axis=1) - (points[:, 1] / _LOG_SPREAD_RANGE) ** 2 / 2)

    mode = climb(partial(finite, objective), np.zeros(2), cautious=np.ones(2, bool), gain=1e-3)
    if mode is None:
        return value, unit
    spread = unit * math.exp(mode.point[1])
    return value + float(mode.point[0]) * spread, spread


def _median(values: Floats, weights: Floats) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))

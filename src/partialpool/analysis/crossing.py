"""The x at which each group's curve first reaches a threshold."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import polars as pl

from partialpool.analysis.asking import all_draws, enough_draws, shared_points
from partialpool.analysis.curves import Curves
from partialpool.analysis.response import Mean, Transform, transform_for
from partialpool.errors import InputError, quoted
from partialpool.inference.result import Result
from partialpool.model.base import Family
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.links import Link
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.spec.options import choice, probabilities

_SPANS = 10  # the default horizon, in spans of the observed x
_DRAWS, _FEWEST_DRAWS, _NUMBERS = 10_000, 1_000, 1e7
_ROUGH_DRAWS = 100
_STEPS, _STRIDE = 240, 32  # steps of the scan, and the finer ones within each


@dataclass(frozen=True)
class Threshold:
    value: float
    relative: bool
    link: Link | Transform  # from the curves' scale to its own

    @classmethod
    def of(cls, model: Family, value: float, relative: bool, scale: str | None) -> "Threshold":
        if not isinstance(value, Real) or not math.isfinite(value):
            raise InputError("The threshold must be a finite number.")
        transform = transform_for(model, scale, "data" if relative else None)
        if transform and model.likelihood.scale:
            raise InputError(
                "In this family, give the threshold for the response as modelled: scale='model'."
            )
        return cls(float(value), relative, transform or model.likelihood.link)

    def at(self, result: Result, theta: Floats) -> "Threshold":
        """For curves that were drawn at these nodes."""
        return (
            self
            if isinstance(self.link, Transform)
            else replace(self, link=Mean.of(result.model, theta))
        )

    def height(self, first: Floats) -> Floats:
        """On the curves' scale, given their values at the start."""
        level = self.value * self.link.value(first) if self.relative else np.array(self.value)
        return np.clip(self.link.working(level), -1e300, 1e300)


def _numbers(result: Result, curves: Curves, points: Floats) -> Iterator[Floats]:
    """(curves, points, F), for some curves at a time."""
    for part in chunks(len(curves.labels), _NUMBERS / len(points)):
        yield np.stack(all_draws(result, points, curves.asks(part)), axis=-1).swapaxes(0, 1)


def _side(
    result: Result, curves: Curves, limit: Threshold, direction: str | None, start: float
) -> float:
    """1 if the curves come down to the threshold, and -1 if they go up to it.

    Where the groups start on both sides of it, that is the way in which most of them move.
    """
    if direction is not None:
        down = choice("direction", direction, ("up", "down")) == "down"
        return 1.0 if down == (isinstance(limit.link, Link) or limit.link.rises) else -1.0
    least, most = curves.observed_range
    basis = curves.basis(np.array([start, most if start < most else start + most - least]))
    every = Curves.of(curves.data, curves.factor, curves.x, curves.at)  # a picture shows only some
    numbers = _numbers(result, every, shared_points(result, _ROUGH_DRAWS))
    first, last = np.vstack([np.median(n @ basis, axis=1) for n in numbers])[: every.seen].T
    above = first >= limit.at(result, result.posterior.centre).height(first)
    down = above.all() if above.all() or not above.any() else np.median(last - first) < 0
    return 1.0 if down else -1.0


def _first_crossings(
    numbers: Floats, basis: Floats, x: Floats, limit: Threshold, side: float
) -> Floats:
    """Where the curves `numbers` (..., F) @ `basis` (F, n) first reach it; infinite if never.

    A coarse scan of x brackets each crossing, and halving narrows the bracket to one step.
    """
    first, stride = numbers @ basis[:, 0], min(_STRIDE, len(x) - 1)
    height = limit.height(first)
    if len(x) == 2:  # straight lines
        margin, last = side * (first - height), side * (numbers @ basis[:, 1] - height)
        crosses = (last <= 0) & (margin > 0)
        part = np.divide(margin, margin - last, out=np.where(margin > 0, np.inf, 0), where=crosses)
        return np.asarray(x[0] + part * (x[1] - x[0]))
    reached = side * (numbers @ basis[:, ::stride] - height[..., None]) <= 0

    def gap(index: Ints) -> Floats:
        return np.asarray(side * (np.einsum("...f,...f->...", numbers, basis.T[index]) - height))

    after = stride * reached.argmax(axis=-1)
    before = np.maximum(after - stride, 0)
    while stride := stride // 2:
        middle = (before + after) // 2
        past = gap(middle) <= 0
        before, after = np.where(past, before, middle), np.where(past, middle, after)
    high, low = gap(before), gap(after)
    share = np.divide(high, high - low, out=np.zeros_like(high), where=high > low)
    return np.where(reached.any(axis=-1), x[before] + share * (x[after] - x[before]), np.inf)


def crossing(
    result: Result,
    curves: Curves,
    limit: Threshold,
    direction: str | None,
    start: float | None,
    horizon: float | None,
    level: float,
) -> pl.DataFrame:
    wanted, model, (least, most) = probabilities(level), result.model, curves.observed_range
    if not model.has_curves:
        raise InputError(
            f"In the family {quoted(model.request.family)} a group has no curve. Use binomial or poisson."
        )
    if not all(n is None or (isinstance(n, Real) and math.isfinite(n)) for n in (start, horizon)):
        raise InputError(
            "start and horizon must be finite numbers; for dates, days from the first."
        )
    start = least if start is None else start
    horizon = start + _SPANS * (most - least) if horizon is None else horizon
    if horizon <= start:
        raise InputError("The horizon must lie beyond the start.")
    steps, stride = (1, 1) if curves.straight else (_STEPS, _STRIDE)
    x = start + (horizon - start) * np.linspace(0, 1, steps * stride + 1) ** 2
    basis, count = curves.basis(x), len(curves.labels)
    affordable = max(20 * _NUMBERS / count / (steps + 1) ** 0.5, _FEWEST_DRAWS)
    points = shared_points(result, int(min(enough_draws(model, count), affordable, _DRAWS)))
    rows, side = [], _side(result, curves, limit, direction, start)
    limit = limit.at(result, result.posterior.theta(points))
    for numbers in _numbers(result, curves, points):

        def summary(some: slice, numbers: Floats = numbers) -> Floats:
            times = np.sort(_first_crossings(numbers[some], basis, x, limit, side))
            quantiles = times[:, np.ceil(np.multiply(wanted, len(points))).astype(int) - 1].T
            return np.vstack([quantiles, np.isinf(times).mean(axis=1)])

        rows += each(summary, chunks(len(numbers), 8 * CHUNK / (len(points) * (steps + 1))))
    lower, median, upper, never = np.hstack(rows)
    last = curves.last_observed
    with np.errstate(all="ignore"):
        extrapolation = (median - least) / (last - least)
    table = {
        "group": curves.labels,
        "lower": lower,
        "median": median,
        "upper": upper,
        "p_not_crossed": never,
    }
    more = {
        "horizon": np.full(count, float(horizon)),
        "last_observed": last,
        "extrapolation": extrapolation,
    }
    found = pl.DataFrame(
        table | more | {"new_group": np.arange(count) >= curves.seen}, nan_to_null=True
    )
    return found.with_columns(at=pl.Series(places)) if (places := curves.places()) else found


def crossing_notes(table: pl.DataFrame, x: str) -> list[str]:
    ratios, notes = table.filter(~pl.col("new_group"))["extrapolation"], []
    if never := ratios.is_infinite().sum():
        notes.append(
            f"{never:,} of {len(ratios):,} groups will probably not cross before the horizon. Check the "
            "threshold (a relative one is a share, such as 0.8), or look further."
        )
    if len(far := ratios.filter((ratios > 1.5) & ratios.is_finite())):
        notes.append(
            f"For {len(far):,} of {len(ratios):,} groups the crossing lies far beyond the last {quoted(x)} observed, typically "
            f"{np.median(far.to_numpy()):.2g} times as far. That trusts the curve's shape where there are no data; see check()."
        )
    return notes

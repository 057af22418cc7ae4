"""Draws of the x at which curves first reach a threshold."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from partialpool.analysis.lives.misfit import misfit_near
from partialpool.analysis.question.curves import Curves
from partialpool.analysis.question.drawing import all_draws, shared_points
from partialpool.analysis.question.quantity import Mean
from partialpool.analysis.question.scale import Transform, transform_for
from partialpool.engines.base import Engine
from partialpool.errors import InputError, quoted
from partialpool.inference.draws import joint_draws
from partialpool.inference.result import Result
from partialpool.model.curve import has_normal_curve
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.links import Link
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.spec.options import choice

NUMBERS = 1e7  # draws times values, that are held at once
_SPANS = 10  # the default horizon, in spans of the observed x
_ROUGH_DRAWS = 48
_ROUGH_STEPS = 100
_STEPS = 240  # of the scan
_STRIDE = 32  # finer steps within each of those
_MARGINS = np.array([0.15, 0.5, 1.5, 4])  # beyond the rough crossings, in their range
_FINE = 14  # points within that range
_COARSE = 6  # points over the whole horizon


@dataclass(frozen=True)
class Threshold:
    value: float
    relative: bool
    link: Link | Transform  # from the curves' scale to its own

    @classmethod
    def of(cls, engine: Engine, value: float, relative: bool, scale: str | None) -> "Threshold":
        if not isinstance(value, Real) or not math.isfinite(value):
            raise InputError("The threshold must be a finite number.")
        transform = transform_for(engine, scale, "data" if relative else None)
        if transform and engine.likelihood.scale:
            raise InputError(
                "In this family, give the threshold for the response as modelled: scale='model'."
            )
        return cls(float(value), relative, transform or engine.likelihood.link)

    def at(self, result: Result, theta: Floats) -> "Threshold":
        """For curves that were drawn at these nodes."""
        if isinstance(self.link, Transform):
            return self
        return replace(self, link=Mean.of(result.engine, theta))

    def height(self, first: Floats) -> Floats:
        """On the curves' scale, given their values at the start."""
        level = self.value * self.link.value(first) if self.relative else np.array(self.value)
        return np.clip(self.link.working(level), -1e300, 1e300)


def _first_crossings(
    coefficients: Floats, basis: Floats, x: Floats, limit: Threshold, side: float
) -> Floats:
    """Where the curves `coefficients` (..., F) @ `basis` (F, n) first reach the limit; infinite if never.

    A coarse scan of x brackets each crossing, and halving narrows the bracket to one step.
    """
    first = coefficients @ basis[:, 0]
    stride = min(_STRIDE, len(x) - 1)
    height = limit.height(first)
    if len(x) == 2:  # straight lines
        first_gap = side * (first - height)
        last_gap = side * (coefficients @ basis[:, 1] - height)
        crosses = (last_gap <= 0) & (first_gap > 0)
        share = np.divide(
            first_gap, first_gap - last_gap, out=np.where(first_gap > 0, np.inf, 0), where=crosses
        )
        return np.asarray(x[0] + share * (x[1] - x[0]))
    reached = side * (coefficients @ basis[:, ::stride] - height[..., None]) <= 0

    def gap(index: Ints) -> Floats:
        return np.asarray(
            side * (np.einsum("...f,...f->...", coefficients, basis.T[index]) - height)
        )

    after = stride * reached.argmax(axis=-1)
    before = np.maximum(after - stride, 0)
    while stride := stride // 2:
        middle = (before + after) // 2
        past = gap(middle) <= 0
        before = np.where(past, before, middle)
        after = np.where(past, middle, after)
    gap_before = gap(before)
    gap_after = gap(after)
    share = np.divide(
        gap_before,
        gap_before - gap_after,
        out=np.zeros_like(gap_before),
        where=gap_before > gap_after,
    )
    return np.where(reached.any(axis=-1), x[before] + share * (x[after] - x[before]), np.inf)


def _on_points(gaps: Floats, x: Floats, wander: Floats | None, rng: np.random.Generator) -> Floats:
    """(draws, curves), from how far each curve has yet to go (draws, curves, n) at its x (curves, n).

    A path that can `wander` so far in a step may also cross and come back between two points.
    """
    reached = gaps <= 0
    if wander is not None:  # by the chance that a Brownian bridge does
        products = 2 * gaps[..., :-1] * gaps[..., 1:]
        reached[..., 1:] |= products < wander**2 * rng.standard_exponential(products.shape)
    after = reached.argmax(axis=-1)[..., None]
    before = np.maximum(after - 1, 0)
    gap_before, gap_after = (np.abs(np.take_along_axis(gaps, i, -1)) for i in (before, after))
    x_before, x_after = (np.take_along_axis(x[None], i, -1) for i in (before, after))
    times = x_before + (x_after - x_before) * gap_before / (gap_before + gap_after + 1e-300)
    return np.where(np.take_along_axis(reached, after, -1), times, np.inf)[..., 0]


@dataclass(frozen=True)
class Passage:
    result: Result
    limit: Threshold
    side: float  # 1 if the curves come down to the threshold, and -1 if they go up to it
    start: float
    horizon: float
    misfit: float  # the SD by which each real curve may lie off its formula, at the threshold
    rough: Floats  # a few draws of the hyperparameters, to see about where curves cross

    @classmethod
    def of(
        cls,
        result: Result,
        curves: Curves,
        limit: Threshold,
        direction: str | None,
        start: float | None,
        horizon: float | None,
    ) -> "Passage":
        engine = result.engine
        least, most = curves.observed_range
        if engine.model.conjugate:
            raise InputError(
                f"In the family {quoted(engine.request.family)} a group has no curve. Use binomial or poisson."
            )
        if not all(
            n is None or (isinstance(n, Real) and math.isfinite(n)) for n in (start, horizon)
        ):
            raise InputError(
                "start and horizon must be finite numbers; for dates, days from the first."
            )
        start = least if start is None else start
        horizon = start + _SPANS * (most - least) if horizon is None else horizon
        if horizon <= start:
            raise InputError("The horizon must lie beyond the start.")
        ends = np.array([start, most if start < most else start + most - least])
        rough = shared_points(result, _ROUGH_DRAWS)
        values = np.vstack(list(curve_values(result, curves, rough, ends)))[: curves.seen]
        central = limit.at(result, result.posterior.centre)
        if limit.relative and 0.2 < (central.link.value(values[..., 0]) > 0).mean() < 0.8:
            raise InputError(
                "The curves start at about zero, so a share of the start means nothing. Give an absolute threshold."
            )
        first, last = np.median(values, axis=1).T
        height = central.height(first)
        # Where the groups start on both sides of the threshold, they go as most of them move.
        above = first >= height
        down = above.all() if above.all() or not above.any() else np.median(last - first) < 0
        if direction is not None:
            down = choice("direction", direction, ("up", "down")) == "down"
            down = down == (isinstance(limit.link, Link) or limit.link.rises)
        nonlinear = has_normal_curve(engine.model) and not engine.likelihood.scale
        misfit = misfit_near(result, rough[::3], float(np.median(height))) if nonlinear else 0.0
        return cls(result, limit, 1.0 if down else -1.0, start, horizon, misfit, rough)

    def steps(self, curves: Curves) -> int:
        """The number of points at which each draw of a curve is evaluated."""
        if curves.pointwise:
            return _FINE + _COARSE + 2 * len(_MARGINS)
        return 2 if curves.straight else _STEPS

    def _scan(self, steps: int) -> Floats:
        return self.start + (self.horizon - self.start) * np.linspace(0, 1, steps + 1) ** 2

    def _grids(self, curves: Curves, chunk: slice, alike: bool) -> Floats:
        """(curves, n): points that lie close where a few rough draws of each curve cross."""
        count = chunk.stop - chunk.start
        pilot = slice(0, min(count, 16)) if alike else chunk
        x = np.tile(self._scan(_ROUGH_STEPS), (pilot.stop - pilot.start, 1))
        times = self._by_points(curves, pilot, self.rough, x)
        times = np.minimum(times.reshape(1, -1) if alike else times, self.horizon)
        fine = np.quantile(times, (1 - np.cos(np.linspace(0, np.pi, _FINE))) / 2, axis=1).T
        step = np.sqrt((fine[:, :1] - self.start) * (self.horizon - self.start)) / _ROUGH_STEPS
        reach = (fine[:, -1:] - fine[:, :1] + step / 2) * _MARGINS
        coarse = self._scan(_COARSE - 1) + 0 * step
        grids = np.hstack([fine, fine[:, :1] - reach, fine[:, -1:] + reach, coarse])
        return np.broadcast_to(
            np.sort(grids.clip(self.start, self.horizon)), (count, grids.shape[1])
        )

    def _by_points(self, curves: Curves, chunk: slice, points: Floats, x: Floats) -> Floats:
        """(curves, points): the crossings, from draws of each curve's values at its own `x`."""
        engine = self.result.engine
        times = np.empty((len(x), len(points)))
        theta = self.result.posterior.theta(points)
        rng = np.random.default_rng(engine.request.seed)
        ask = curves.ask_points(chunk, x)
        terms = engine.model.terms

        def wander(theta: Floats) -> Floats | None:
            values = [
                (term, terms.values(term, engine.of_model(theta))) for term in terms.processes
            ]
            variances = [
                term.step_variances(parameters, ask.linear, x.shape) for term, parameters in values
            ]
            return np.sqrt(sum(variances)) if variances else None

        for drawn, (values,) in joint_draws(self.result, points, [ask], engine.request.seed):
            drawn_theta = theta[drawn]
            values = values.reshape(len(values), *x.shape)
            first = values[..., 0].T
            height = np.broadcast_to(
                self.limit.at(self.result, drawn_theta).height(first), first.shape
            )
            height = height + self.misfit * rng.standard_normal(height.shape)
            gaps = self.side * (values - height.T[..., None])
            times[:, drawn] = _on_points(gaps, x, wander(drawn_theta), rng).T
        return times

    def _by_sums(self, curves: Curves, chunk: slice, points: Floats) -> Floats:
        """(curves, points): the crossings, from draws of the curves' coefficients on one basis."""
        x = self._scan(1 if curves.straight else _STEPS * _STRIDE)
        basis = curves.basis(x)
        limit = self.limit.at(self.result, self.result.posterior.theta(points))
        coefficients = np.stack(
            all_draws(self.result, points, curves.asks(chunk)), axis=-1
        ).swapaxes(0, 1)
        batches = chunks(len(coefficients), 8 * CHUNK / (len(points) * self.steps(curves)))
        return np.vstack(
            each(
                lambda batch: _first_crossings(coefficients[batch], basis, x, limit, self.side),
                batches,
            )
        )

    def times(self, curves: Curves, points: Floats, alike: bool = False) -> Iterator[Floats]:
        """(curves, points), for some curves at a time; for all at once if they are `alike`."""
        # Small chunks of points stay in the cache, but where nodes are costly each chunk pays for all.
        small = curves.pointwise and not self.result.engine.effort.draw_nodes
        each_curve = len(points) * (self.steps(curves) / 4 if small else 1)
        for chunk in chunks(
            len(curves.labels), len(curves.labels) if alike else NUMBERS / each_curve
        ):
            if curves.pointwise:
                yield self._by_points(curves, chunk, points, self._grids(curves, chunk, alike))
            else:
                yield self._by_sums(curves, chunk, points)


def curve_values(result: Result, curves: Curves, points: Floats, x: Floats) -> Iterator[Floats]:
    """(curves, points, len(x)), for some curves at a time."""
    for chunk in chunks(len(curves.labels), NUMBERS / (len(points) * len(x))):
        ask = curves.ask_points(chunk, np.tile(x, (chunk.stop - chunk.start, 1)))
        yield all_draws(result, points, [ask])[0].reshape(len(points), -1, len(x)).swapaxes(0, 1)

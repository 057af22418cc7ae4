"""What rw() and ar1() share: each group's effects form a Markov chain in time.

A level is a group at a time when it has a row. In units of the term's SD,

    effect = carried * the group's last effect + innovation

and the innovations are independent, so the precision joins only neighbours in time (Rue and Held, 2005).
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from partialpool.data.labels import distinct
from partialpool.data.reduced import Linear, Reduced
from partialpool.errors import InputError, counted, plain, quoted
from partialpool.numerics.arrays import Bools, Floats, Ints, consecutive, split_like
from partialpool.solvers.base import Design, LevelPrecision
from partialpool.spec.syntax import show
from partialpool.terms.base import Term
from partialpool.terms.by_rows import ByRows
from partialpool.terms.exact_rows import baseline_rows, refuse_repeats
from partialpool.terms.priors.space import Scale, Space, Warp

# Of an innovation's variance. Its inverse is added to numbers near 1, which must keep some digits.
_LEAST_VARIANCE = 1e-9
_NONE = -1  # in the place of a level


class _Neighbours(NamedTuple):
    """Of M points in time: their groups' levels on either side, and the times to those."""

    before: Ints  # at the point's own time or earlier
    after: Ints
    since: Floats  # from the origin, where there is no level before
    until: Floats  # infinite where there is none after


class _Gaps(NamedTuple):
    """The times from M points back to one known effect and on to the next. As a rule, few are distinct."""

    since: Floats
    until: Floats
    kinds: Ints  # (M,): which of those each point has

    @classmethod
    def of(cls, since: Floats, until: Floats) -> "_Gaps":
        examples, kinds = distinct([since, until])
        return cls(since[examples], until[examples], kinds)


class _Located(NamedTuple):
    """M rows among the fitted levels."""

    groups: Ints
    times: Floats
    present: Bools  # whether a row has a path
    levels: Ints  # (3, M): the slots of its design
    gaps: _Gaps


class _Bridges(NamedTuple):
    """The distinct points of some rows that lie off the fitted levels, in the order of drawing.

    The first point in each gap between levels comes first, then the second ones, and so on.
    """

    groups: Ints
    times: Floats
    gaps: _Gaps  # back to the last point of its bridge, and on to the next level
    steps: Sequence[tuple[slice, Ints]]  # points that continue a bridge, and the ones before them
    row_points: Ints  # each row's point, or one past the last if it has none


class Path(Term):
    factor: int
    origin = -math.inf  # the time at which every path is zero

    @abstractmethod
    def transition(self, values: Floats, gaps: Floats) -> tuple[Floats, Floats]:
        """(K or 1, n): over each gap, the share that is carried and the innovation's variance."""

    def signs(self, values: Floats, groups: Ints, times: Floats) -> Floats:
        """(K or 1, M or 1): by which the chain is multiplied at these points."""
        return np.ones((1, 1))

    def __init__(self, data: Reduced, place: int) -> None:
        """`place` is this term's among the formula's processes."""
        formula = data.design.formula
        assert data.linear.inputs is not None
        self.place = place
        self.process = formula.processes[place]
        self.factor = formula.factors.index(self.process.keys)
        codes = data.linear.codes[self.factor]
        times = data.linear.inputs[place]
        examples, self.row_levels = _in_order(codes, times)
        self.groups = codes[examples]  # (levels,), as are the times and `is_first`
        self.times = times[examples]
        self.count = len(examples)
        self.is_first = np.diff(self.groups, prepend=-1) > 0
        self.gaps = np.diff(self.times)[~self.is_first[1:]]
        if not len(self.gaps):
            raise InputError(
                f"{self.process.kind}() needs groups with rows at several values of "
                f"{quoted(show(self.process.time))}."
            )
        self.median_gap = float(np.quantile(self.gaps, 0.5, method="lower"))
        later = np.flatnonzero(~self.is_first)
        self.links = np.array([later - 1, later])
        self._row_loadings = data.one
        self._located: ByRows[_Located] = ByRows()
        self._bridges: ByRows[_Bridges | None] = ByRows()
        self._steps: ByRows[tuple[Floats, Ints]] = ByRows()

    @property
    def fitted(self) -> Design:
        started = self.times[self.row_levels] > self.origin
        return Design.of_groups(self.row_levels, (self._row_loadings * started)[None])

    @cached_property
    def _distinct_gaps(self) -> tuple[Floats, Ints]:
        """The distinct gaps since a group's last level or the origin, and which one each level has."""
        last_times = np.where(self.is_first, self.origin, np.roll(self.times, 1))
        return np.unique(self.times - last_times, return_inverse=True)

    @cached_property
    def _onward_gaps(self) -> Ints:
        """Which distinct gap follows each level; one past the last, if it carries nothing onward."""
        gaps, gap_of_level = self._distinct_gaps
        carries = ~np.roll(self.is_first, -1) & (self.times > self.origin)
        return np.where(carries, np.roll(gap_of_level, -1), len(gaps))

    def precision(self, values: Floats) -> LevelPrecision:
        """A level at the origin is in no row, so it may as well be an independent standard normal."""
        assert self.links is not None
        earlier, later = self.links
        gaps, gap_of_level = self._distinct_gaps
        carried, variances = self.transition(values, gaps)
        carried, variances, _ = np.broadcast_arrays(carried, variances, values[:, :1])  # to K rows
        variances = np.where(gaps > 0, np.maximum(variances, _LEAST_VARIANCE), 1)
        # Each level gets a part from its own innovation, and one from that of the next level, if any.
        to_next = np.pad(-carried / variances, [(0, 0), (0, 1)])
        from_next = np.pad(carried**2 / variances, [(0, 0), (0, 1)])
        diagonal = (1 / variances).take(gap_of_level, axis=1)
        diagonal += from_next.take(self._onward_gaps, axis=1)
        links = to_next.take(self._onward_gaps[earlier], axis=1)
        signs = self.signs(values, self.groups, self.times)
        if signs.shape[1] > 1:
            links *= signs[:, earlier] * signs[:, later]
        log_determinant: Floats = -np.log(variances) @ np.bincount(gap_of_level)
        return LevelPrecision(diagonal, links, log_determinant)

    def _points(self, rows: Linear) -> tuple[Ints, Floats]:
        """Each row's group and time. The time is NaN where the row has no path."""
        times = np.full(len(rows), np.nan) if rows.inputs is None else rows.inputs[self.place]
        return rows.codes[self.factor], np.maximum(times, self.origin)

    def _neighbours(self, groups: Ints, times: Floats) -> _Neighbours:
        # Complex numbers are ordered by their real parts first, as the levels are by their groups.
        following = np.searchsorted(self.groups + 1j * self.times, groups + 1j * times, "right")
        before = np.maximum(following - 1, 0)
        after = np.minimum(following, self.count - 1)
        has_before = (following > 0) & (self.groups[before] == groups)
        has_before &= self.times[before] > self.origin
        has_after = (following < self.count) & (self.groups[after] == groups)
        return _Neighbours(
            np.where(has_before, before, _NONE),
            np.where(has_after, after, _NONE),
            times - np.where(has_before, self.times[before], self.origin),
            np.where(has_after, self.times[after] - times, np.inf),
        )

    def _bridge(self, values: Floats, gaps: _Gaps) -> Floats:
        """(3, K or 1, M): between two known effects, the weight of each in the mean, and the SD left."""
        has_after = np.isfinite(gaps.until)
        carried, variance = self.transition(values, gaps.since)
        # Where no effect follows, any finite gap will do, since nothing is carried onward.
        finite_until = np.where(has_after, gaps.until, self.median_gap)
        onward, later_variance = self.transition(values, finite_until)
        onward = onward * has_after
        # The variance of the later effect, given the earlier.
        total = later_variance + onward**2 * variance + 1e-300
        unexplained = later_variance / total
        parts = carried * unexplained, onward * variance / total, np.sqrt(variance * unexplained)
        return np.array(np.broadcast_arrays(*parts)).take(gaps.kinds, axis=2)

    def _locate(self, rows: Linear) -> _Located:
        groups, times = self._points(rows)
        present = np.isfinite(times)
        times = np.where(present, times, self.times[0])
        before, after, since, until = self._neighbours(groups, times)
        between = since > 0  # a row at a level's own time needs no other
        levels = np.array([before, np.where(between, after, _NONE), np.full(len(rows), _NONE)])
        gaps = _Gaps.of(since, np.where(between, until, np.inf))
        return _Located(groups, times, present, levels, gaps)

    def design(self, rows: Linear, values: Floats) -> Design:
        """A row has three slots: the level before it, the one after it, and what those leave open."""
        if rows.inputs is None or not np.isfinite(rows.inputs[self.place]).any():
            return Design.of_groups(np.full(len(rows), _NONE), np.zeros((1, len(rows))))
        groups, times, present, levels, gaps = self._located.get([rows], lambda: self._locate(rows))
        shares = self._bridge(values, gaps)
        sign = self.signs(values, groups, times)
        for share, level in zip(shares[:2], levels, strict=False):
            share *= (level != _NONE) * (sign * self.signs(values, groups, self.times[level]))
        return Design(levels, shares.swapaxes(0, 1), 1.0 * present[None])

    def _lay_bridges(self, queries: Sequence[Linear]) -> _Bridges | None:
        of_queries = [self._points(rows) for rows in queries]
        row_groups = np.concatenate([groups for groups, _ in of_queries])
        row_times = np.concatenate([times for _, times in of_queries])
        open_rows = np.flatnonzero(np.concatenate([self.has_unseen(rows) for rows in queries]))
        if not len(open_rows):
            return None
        examples, points = _in_order(row_groups[open_rows], row_times[open_rows])
        groups = row_groups[open_rows[examples]]
        times = row_times[open_rows[examples]]

        # A point continues the bridge of the one before it, if both lie in the same gap.
        before, _, since, until = self._neighbours(groups, times)
        continues = np.append(False, (np.diff(groups) == 0) & (np.diff(before) == 0))
        since = np.where(continues, np.diff(times, prepend=0), since)

        numbers = np.arange(len(times))
        depths = numbers - np.maximum.accumulate(numbers * ~continues)
        order = np.argsort(depths, kind="stable")
        places = np.argsort(order)
        steps = [(span, places[order[span] - 1]) for span in consecutive(np.bincount(depths))[1:]]
        row_points = np.full(len(row_times), len(times))
        row_points[open_rows] = places[points]
        gaps = _Gaps.of(since[order], until[order])
        return _Bridges(groups[order], times[order], gaps, steps, row_points)

    def unseen(
        self, queries: Sequence[Linear], values: Floats, count: int, rng: np.random.Generator
    ) -> list[Floats]:
        """Within each gap between fitted levels, a bridge is drawn from one asked time to the next."""
        bridges = self._bridges.get(queries, lambda: self._lay_bridges(queries))
        if bridges is None:
            return super().unseen(queries, values, count, rng)
        of_last, _, sds = self._bridge(values, bridges.gaps)
        drawn = np.zeros((len(bridges.times) + 1, count))  # the last stays zero
        points = rng.standard_normal(out=drawn[:-1])
        points *= (sds * self.root(values)[:, 0]).T
        for step, last in bridges.steps:  # all bridges advance together, one point at a time
            points[step] += of_last.T[step] * points.take(last, axis=0)
        if (signs := self.signs(values, bridges.groups, bridges.times)).min() < 0:
            points *= signs.T
        return split_like(drawn.take(bridges.row_points, axis=0).T, map(len, queries))

    def has_unseen(self, rows: Linear) -> Bools:
        groups, times = self._points(rows)
        present = np.isfinite(times)
        since = self._neighbours(groups, np.where(present, times, self.times[0])).since
        return np.asarray(present & (since > 0))

    def step_variances(self, values: Floats, rows: Linear, shape: tuple[int, ...]) -> Floats:
        def distinct_steps() -> tuple[Floats, Ints]:
            steps = np.nan_to_num(np.abs(np.diff(self._points(rows)[1].reshape(shape))))
            return np.unique(steps.ravel(), return_inverse=True)

        steps, kinds = self._steps.get([rows], distinct_steps)
        carried, variance = self.transition(values, steps)
        changes = self.root(values)[:, 0] ** 2 * (variance + (1 - carried) ** 2)
        return np.asarray(changes.take(kinds, axis=1).reshape(len(values), *shape[:-1], -1))

    def dimensions(self, data: Reduced) -> float:
        return max(self.count - len(data.factors[self.factor]) - len(data.design.fixed), 0)

    def set_aside(self, data: Reduced) -> Bools:
        codes, times = self._points(data.linear)
        baselines = baseline_rows(data, codes, times)
        refuse_repeats(data, self.factor, self.row_levels, ~baselines, self.process.kind)
        return baselines

    def ridge(self, space: Space, noise: Scale) -> Warp | None:
        if not noise.axes == self.scales[0].axes == ["log"]:
            return None
        return _StepAndNoise(self, space.axes_of(self.blocks), space.axes_of([noise]).start)

    def notes(self, data: Reduced, set_aside: Bools) -> list[str]:
        return [
            f"The {counted(int(set_aside.sum()), 'row')} at the first {quoted(show(self.process.time))} are all the same, "
            "so they were taken to hold by definition, and not as measurements."
        ]

    @property
    def symbol(self) -> str:
        groups = plain(":".join(self.process.keys), 40)
        time = plain(show(self.process.time), 40)
        return f"{self.process.kind}[{groups}]({time})"


def _in_order(groups: Ints, times: Floats) -> tuple[Ints, Ints]:
    """One example of each distinct point, by group and then by time; and each point's place among those."""
    order = np.lexsort((times, groups))
    differs = np.append(True, (np.diff(groups[order]) != 0) | (np.diff(times[order]) != 0))
    places = np.empty(len(order), np.int64)
    places[order] = np.cumsum(differs) - 1
    return order[differs], places


class _StepAndNoise(NamedTuple):
    """The data tell well how much neighbouring rows differ, but not whether the path or the noise does it.

    With step the path's part in that difference, the SD's axis holds log hypot(step, noise), and the
    noise's axis holds log(noise / step).
    """

    path: Path
    path_axes: slice  # the SD's comes first
    noise_axis: int

    def _log_step(self, points: Floats) -> Floats:
        """Where the path's SD is 1. The step's square is half the variance of a change over the median gap."""
        coordinates = points[:, self.path_axes].copy()
        coordinates[:, 0] = 0
        values = self.path.space.values(coordinates)
        carried, variance = self.path.transition(values, np.array([self.path.median_gap]))
        change = (variance + (1 - carried) ** 2)[:, 0] * self.path.root(values)[:, 0, 0] ** 2
        return np.asarray(np.log(change / 2) / 2)

    def to_blocks(self, points: Floats) -> Floats:
        log_total = points[:, self.path_axes.start]
        log_ratio = points[:, self.noise_axis]
        log_noise = log_total - np.logaddexp(0, -2 * log_ratio) / 2
        log_sd = log_noise - log_ratio - self._log_step(points)
        return self._with(points, log_sd, log_noise)

    def from_blocks(self, points: Floats) -> Floats:
        log_step = points[:, self.path_axes.start] + self._log_step(points)
        log_noise = points[:, self.noise_axis]
        log_total = np.logaddexp(2 * log_step, 2 * log_noise) / 2
        return self._with(points, log_total, log_noise - log_step)

    def _with(self, points: Floats, on_sd_axis: Floats, on_noise_axis: Floats) -> Floats:
        changed = points.copy(order="K")
        changed[:, self.path_axes.start] = on_sd_axis
        changed[:, self.noise_axis] = on_noise_axis
        return changed

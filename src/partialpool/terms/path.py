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

from partialpool.data.reduced import Linear, Reduced
from partialpool.errors import InputError, counted, plain, quoted
from partialpool.numerics.arrays import Bools, Floats, Ints, split_like
from partialpool.solvers.base import Design, LevelPrecision
from partialpool.spec.syntax import show
from partialpool.terms.base import Term
from partialpool.terms.exact_rows import baseline_rows, refuse_repeats
from partialpool.terms.space import Scale, Space, Warp

# Of an innovation's variance. Its inverse is added to numbers near 1, which must keep some digits.
_LEAST_VARIANCE = 1e-9
_NONE = -1  # in the place of a level


class _Neighbours(NamedTuple):
    """Of M points in time: their groups' levels on either side, and the times to those."""

    before: Ints  # at the point's own time or earlier
    after: Ints
    since: Floats  # from the origin, where there is no level before
    until: Floats  # infinite where there is none after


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
        """`place` is that among the formula's processes."""
        formula = data.design.formula
        assert data.linear.inputs is not None
        self.place = place
        self.process = formula.processes[place]
        self.factor = formula.factors.index(self.process.keys)
        codes, times = data.linear.codes[self.factor], data.linear.inputs[place]
        examples, self.row_levels = _in_order(codes, times)
        self.groups, self.times = codes[examples], times[examples]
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

    @property
    def fitted(self) -> Design:
        started = self.times[self.row_levels] > self.origin
        return Design.of_groups(self.row_levels, (self._row_loadings * started)[None])

    @cached_property
    def _distinct_gaps(self) -> tuple[Floats, Ints]:
        """And which of them comes before each level."""
        last_times = np.where(self.is_first, self.origin, np.roll(self.times, 1))
        return np.unique(self.times - last_times, return_inverse=True)

    def precision(self, values: Floats) -> LevelPrecision:
        """A level at the origin is in no row, so it may as well be an independent standard normal."""
        assert self.links is not None
        earlier, later = self.links
        gaps, kinds = self._distinct_gaps
        carried, variances = np.broadcast_arrays(*self.transition(values, gaps), values[:, :1])[:2]
        variances = np.where(gaps > 0, np.maximum(variances, _LEAST_VARIANCE), 1)
        joined = self.times[earlier] > self.origin
        diagonal = (1 / variances).take(kinds, axis=1)
        diagonal[:, earlier] += (carried**2 / variances).take(kinds[later], axis=1) * joined
        links = (-carried / variances).take(kinds[later], axis=1) * joined
        signs = self.signs(values, self.groups, self.times)
        if signs.shape[1] > 1:
            links *= signs[:, earlier] * signs[:, later]
        return LevelPrecision(diagonal, links, -np.log(variances) @ np.bincount(kinds))

    def _points(self, rows: Linear) -> tuple[Ints, Floats]:
        """Each row's group and time. The time is NaN where the row has no path."""
        times = np.full(len(rows), np.nan) if rows.inputs is None else rows.inputs[self.place]
        return rows.codes[self.factor], np.maximum(times, self.origin)

    def _neighbours(self, groups: Ints, times: Floats) -> _Neighbours:
        # Complex numbers are ordered by their real parts first, as the levels are by their groups.
        following = np.searchsorted(self.groups + 1j * self.times, groups + 1j * times, "right")
        before, after = np.maximum(following - 1, 0), np.minimum(following, self.count - 1)
        has_before = (following > 0) & (self.groups[before] == groups)
        has_before &= self.times[before] > self.origin
        has_after = (following < self.count) & (self.groups[after] == groups)
        return _Neighbours(
            np.where(has_before, before, _NONE),
            np.where(has_after, after, _NONE),
            times - np.where(has_before, self.times[before], self.origin),
            np.where(has_after, self.times[after] - times, np.inf),
        )

    def _bridge(
        self, values: Floats, since: Floats, until: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Between two known effects: the weight of each in the mean, and the variance that they leave."""
        bounded = np.isfinite(until)
        carried, variance = self.transition(values, since)
        onward, later_variance = self.transition(values, np.where(bounded, until, self.median_gap))
        onward = onward * bounded
        total = later_variance + onward**2 * variance + 1e-300
        kept = later_variance / total
        return carried * kept, onward * variance / total, variance * kept

    def design(self, rows: Linear, values: Floats) -> Design:
        groups, times = self._points(rows)
        present = np.isfinite(times)
        if not present.any():
            return Design.of_groups(np.full(len(rows), _NONE), np.zeros((1, len(rows))))
        times = np.where(present, times, self.times[0])
        before, after, since, until = self._neighbours(groups, times)
        of_before, of_after, variance = self._bridge(values, since, until)
        sign = self.signs(values, groups, times)
        shares = [
            weight * (levels != _NONE) * sign * self.signs(values, groups, self.times[levels])
            for weight, levels in ((of_before, before), (of_after, after))
        ]
        by_slot = np.broadcast_arrays(*shares, np.sqrt(variance))
        levels = np.array([before, after, np.full(len(rows), _NONE)])
        return Design(levels, np.stack(by_slot, axis=1), 1.0 * present[None])

    def unseen(
        self, queries: Sequence[Linear], values: Floats, count: int, rng: np.random.Generator
    ) -> list[Floats]:
        """Within each gap between fitted levels, a bridge is drawn from one asked time to the next."""
        groups, times = map(np.concatenate, zip(*map(self._points, queries), strict=True))
        if not len(present := np.flatnonzero(np.isfinite(times))):
            return super().unseen(queries, values, count, rng)
        examples, points = _in_order(groups[present], times[present])
        drawn = np.zeros((count, len(times)))
        groups, times = groups[present[examples]], times[present[examples]]
        before, _, since, until = self._neighbours(groups, times)
        continues = np.append(False, (np.diff(groups) == 0) & (np.diff(before) == 0))
        since = np.where(continues, np.diff(times, prepend=0), since)
        of_last, _, variance = self._bridge(values, since, until)
        bridges = np.sqrt(variance).T * rng.standard_normal((len(times), count))
        step = np.flatnonzero(~continues)
        while len(step := step[np.append(continues, False)[step + 1]] + 1):
            bridges[step] += of_last.T[step] * bridges[step - 1]
        bridges = bridges.T * self.signs(values, groups, times) * self.root(values)[:, 0]
        drawn[:, present] = bridges[:, points]
        return split_like(drawn, map(len, queries))

    def has_unseen(self, rows: Linear) -> Bools:
        groups, times = self._points(rows)
        present = np.isfinite(times)
        since = self._neighbours(groups, np.where(present, times, self.times[0])).since
        return np.asarray(present & (since > 0))

    def step_variances(self, values: Floats, rows: Linear, shape: tuple[int, ...]) -> Floats:
        steps = np.nan_to_num(np.abs(np.diff(self._points(rows)[1].reshape(shape))))
        carried, variance = self.transition(values, steps.ravel())
        changes = self.root(values)[:, 0] ** 2 * (variance + (1 - carried) ** 2)
        return np.asarray(changes.reshape(len(values), *steps.shape))

    def dimensions(self, data: Reduced) -> float:
        return self.count - len(data.factors[self.factor]) - len(data.design.fixed)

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
        groups, time = plain(":".join(self.process.keys), 40), plain(show(self.process.time), 40)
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

    So the log SD gives way to the log of that total, and the log noise to the log of their ratio.
    """

    path: Path
    path_axes: slice  # the SD's comes first
    noise_axis: int

    def _log_step(self, points: Floats) -> Floats:
        """Of the path's part in that total, where its SD is 1."""
        coordinates = points[:, self.path_axes].copy()
        coordinates[:, 0] = 0
        values = self.path.space.values(coordinates)
        carried, variance = self.path.transition(values, np.array([self.path.median_gap]))
        change = (variance + (1 - carried) ** 2)[:, 0] * self.path.root(values)[:, 0, 0] ** 2
        return np.asarray(np.log(change / 2) / 2)

    def to_blocks(self, points: Floats) -> Floats:
        total, ratio = points[:, self.path_axes.start], points[:, self.noise_axis]
        noise = total - np.logaddexp(0, -2 * ratio) / 2
        return self._with(points, noise - ratio - self._log_step(points), noise)

    def from_blocks(self, points: Floats) -> Floats:
        step = points[:, self.path_axes.start] + self._log_step(points)
        noise = points[:, self.noise_axis]
        return self._with(points, np.logaddexp(2 * step, 2 * noise) / 2, noise - step)

    def _with(self, points: Floats, first: Floats, second: Floats) -> Floats:
        changed = points.copy(order="K")
        changed[:, self.path_axes.start] = first
        changed[:, self.noise_axis] = second
        return changed

"""The posterior of each group's one effect in a logistic or Poisson model, around the compiled `concave`."""

from dataclasses import dataclass, replace

import numpy as np

from partialpool.data.labels import distinct
from partialpool.engines.by_group import concave
from partialpool.numerics.arrays import Floats, Index, Ints, sum_by
from partialpool.numerics.links import Link


@dataclass(frozen=True)
class Grouped:
    """Rows in the order of their groups, from which `at` makes a `concave.GroupedRows`."""

    x: Floats  # (p, R)
    offset: Floats  # (R,)
    size: Floats  # (R,): trials or exposure
    z: Floats  # (R,)
    starts: Ints  # (J + 1,): group j has the rows from starts[j] to starts[j + 1]
    events: Floats  # (J,): the sum of y z
    guess: Floats  # (J,): the log odds or log rate, from the group's own counts
    weight: Floats  # (J,): that guess's precision
    logistic: bool
    intercept: bool  # whether z is 1 throughout

    @classmethod
    def of(
        cls,
        x: Floats,
        offset: Floats,
        y: Floats,
        size: Floats,
        z: Floats,
        codes: Ints,
        groups: int,
        logistic: bool,
    ) -> "Grouped":
        kept = np.flatnonzero(size > 0)
        is_sorted = (np.diff(codes) >= 0).all()
        order = kept if is_sorted else kept[np.argsort(codes[kept], kind="stable")]
        # Half an event, and half a failure, keep the guess finite.
        events = sum_by(codes, y, groups) + 0.5
        total = sum_by(codes, size, groups)
        if logistic:
            failures = total - events + 1
            guess = np.log(events / failures)
            weight = events * failures / (total + 1)
        else:
            guess = np.log(events / np.maximum(total, 1e-300))
            weight = events
        return cls(
            x=x.take(order, axis=1),
            offset=offset[order],
            size=size[order],
            z=z[order],
            starts=np.append(0, np.cumsum(np.bincount(codes[kept], minlength=groups))),
            events=sum_by(codes, y * z, groups),
            guess=guess,
            weight=weight,
            logistic=logistic,
            intercept=bool((z == 1).all()),
        )

    def __len__(self) -> int:
        return len(self.events)

    def take(self, groups: Index) -> "Grouped":
        """A negative group has no rows."""
        rows: Index
        if isinstance(groups, slice):
            starts = self.starts[groups.start : groups.stop + 1]
            rows = slice(starts[0], starts[-1])
            starts = starts - starts[0]
            x = self.x[:, rows]
            events = self.events[groups]
        else:
            seen = groups >= 0
            groups = np.maximum(groups, 0)
            lengths = np.where(seen, self.starts[groups + 1] - self.starts[groups], 0)
            starts = np.append(0, np.cumsum(lengths))
            rows = np.arange(starts[-1]) + np.repeat(self.starts[groups] - starts[:-1], lengths)
            x = self.x.take(rows, axis=1)
            events = np.where(seen, self.events[groups], 0)
        return replace(
            self,
            x=x,
            offset=self.offset[rows],
            size=self.size[rows],
            z=self.z[rows],
            starts=starts,
            events=events,
            guess=self.guess[groups],
            weight=self.weight[groups],
        )

    def kinds(self) -> tuple[Ints, Ints] | None:
        """Where no group has two rows: one group of each kind, and each group's kind."""
        if np.diff(self.starts).max() > 1 or not len(self.size):
            return None
        row = np.minimum(self.starts[:-1], len(self.size) - 1)
        keys = [key[row] for key in (*self.x, self.offset, self.z) if np.ptp(key) > 0]
        return distinct([*keys, self.size[row] * np.diff(self.starts), self.events])

    def at(self, gamma: Floats, fineness: float) -> concave.GroupedRows:
        """At K nodes, from the coefficients (K, p)."""
        linear = gamma * self.x if len(self.x) == 1 else gamma @ self.x
        eta = np.ascontiguousarray(linear + self.offset)
        return concave.GroupedRows(
            eta=eta,
            odds=np.exp(np.minimum(eta, 700)),
            size=self.size,
            z=self.z,
            starts=self.starts,
            events=self.events,
            guess=self.guess,
            weight=self.weight,
            logistic=self.logistic,
            intercept=self.intercept,
            fineness=fineness,
        )


@dataclass(frozen=True)
class Effect:
    """The `Conditional` of link^-1(shift + scale u), where u is a group's effect.

    u's prior has L precisions at each of K nodes. Results have K L rows, node by node.
    """

    rows: concave.GroupedRows
    precisions: Floats  # (K, L)
    shift: Floats  # (K, M)
    scale: Floats  # (M,)
    summaries: concave.Summaries
    link: Link
    smooth: bool = True

    @classmethod
    def of(
        cls, rows: concave.GroupedRows, precisions: Floats, shift: Floats, scale: Floats, link: Link
    ) -> "Effect":
        scale = np.where(scale == 0, 1e-100, scale)
        shape = (*precisions.shape, len(scale))
        summaries = concave.Summaries(*(np.empty(shape) for _ in concave.Summaries._fields))
        work = concave.Workspace.of(rows)
        concave.summarise(rows, precisions, np.ascontiguousarray(shift), scale, work, summaries)
        empty = np.diff(rows.starts) == 0
        if link.name == "log" and empty.any():  # a rate without rows is lognormal
            variance = np.minimum(scale[empty] ** 2 / precisions[..., None], 300)
            mean = np.exp(np.minimum(shift[:, None, empty] + variance / 2, 200))
            summaries.value_mean[..., empty] = mean
            summaries.value_variance[..., empty] = mean**2 * np.expm1(variance)
        return cls(rows, precisions, shift, scale, summaries, link)

    def _flat(self, *arrays: Floats) -> tuple[Floats, ...]:
        return tuple(array.reshape(self.precisions.size, -1) for array in arrays)

    def moments(self) -> tuple[Floats, Floats]:
        if self.link.name == "identity":
            mean, variance, *_ = self.cumulants()
        else:
            mean, variance = self._flat(self.summaries.value_mean, self.summaries.value_variance)
        return mean, variance

    def cumulants(self) -> tuple[Floats, ...]:
        return self._flat(
            self.shift[:, None] + self.scale * self.summaries.mean,
            self.scale**2 * self.summaries.variance,
            self.scale**3 * self.summaries.third_cumulant,
            self.scale**4 * self.summaries.fourth_cumulant,
        )

    def distribution(self, x: Floats, columns: Index) -> tuple[Floats, Floats]:
        groups = np.arange(len(self.scale))[columns]
        scale = self.scale[groups]
        if x.ndim > 1:  # it is the same for all of a node's precisions
            x = x[:: self.precisions.shape[1]]
        u = np.ascontiguousarray((x - self.shift[:, groups]) / scale)
        work = concave.Workspace.of(self.rows)
        cdf, density = np.empty((2, *self.precisions.shape, len(groups)))
        concave.distributions(
            self.rows, self.precisions, self.summaries, groups, u, work, cdf, density
        )
        cdf, density = self._flat(np.where(scale > 0, cdf, 1 - cdf), density / np.abs(scale))
        return cdf, density

"""The posterior of each group's one effect in a logistic or Poisson model, around the compiled `concave`."""

from dataclasses import dataclass

import numpy as np

from partialpool.data.labels import distinct
from partialpool.engines.by_group import concave
from partialpool.numerics.arrays import Bools, Floats, Index, Ints, sum_by
from partialpool.numerics.links import Link


@dataclass(frozen=True)
class Grouped:
    """Rows in the order of their groups; see `concave.Rows`. x is (p, R)."""

    x: Floats
    offset: Floats
    size: Floats
    z: Floats
    starts: Ints
    events: Floats
    guess: Floats
    weight: Floats
    logistic: bool
    intercept: bool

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
        order = (
            kept if (np.diff(codes) >= 0).all() else kept[np.argsort(codes[kept], kind="stable")]
        )
        starts = np.append(0, np.cumsum(np.bincount(codes[kept], minlength=groups)))
        events, total = sum_by(codes, y, groups) + 0.5, sum_by(codes, size, groups)
        rest = total - events + 1 if logistic else np.maximum(total, 1e-300)
        weight = events * rest / (total + 1) if logistic else events
        intercept = bool((z == 1).all())
        return cls(
            x.take(order, axis=1),
            offset[order],
            size[order],
            z[order],
            starts,
            sum_by(codes, y * z, groups),
            np.log(events / rest),
            weight,
            logistic,
            intercept,
        )

    def __len__(self) -> int:
        return len(self.events)

    def take(self, groups: Index) -> "Grouped":
        """A negative group has no rows."""
        rows: Index
        seen: Bools
        if isinstance(groups, slice):
            starts = self.starts[groups.start : groups.stop + 1]
            rows, starts, seen = (
                slice(starts[0], starts[-1]),
                starts - starts[0],
                np.ones(1, dtype=bool),
            )
        else:
            seen, groups = groups >= 0, np.maximum(groups, 0)
            lengths = (self.starts[groups + 1] - self.starts[groups]) * seen
            starts = np.append(0, np.cumsum(lengths))
            rows = np.arange(starts[-1]) + np.repeat(self.starts[groups] - starts[:-1], lengths)
        by_row = (
            self.x[:, rows] if isinstance(rows, slice) else self.x.take(rows, axis=1),
            self.offset[rows],
            self.size[rows],
            self.z[rows],
        )
        by_group = self.events[groups] * seen, self.guess[groups], self.weight[groups]
        return Grouped(*by_row, starts, *by_group, self.logistic, self.intercept)

    def kinds(self) -> tuple[Ints, Ints] | None:
        """Where no group has two rows: one group of each kind, and each group's kind."""
        if np.diff(self.starts).max() > 1 or not len(self.size):
            return None
        row = np.minimum(self.starts[:-1], len(self.size) - 1)
        keys = [key[row] for key in (*self.x, self.offset, self.z) if np.ptp(key) > 0]
        return distinct([*keys, self.size[row] * np.diff(self.starts), self.events])

    def at(self, gamma: Floats, fineness: float) -> concave.GroupedRows:
        eta = np.ascontiguousarray(
            (gamma * self.x if len(self.x) == 1 else gamma @ self.x) + self.offset
        )
        by_group = self.starts, self.events, self.guess, self.weight
        odds = np.exp(np.minimum(eta, 700))
        return concave.GroupedRows(
            eta, odds, self.size, self.z, *by_group, self.logistic, self.intercept, fineness
        )


@dataclass(frozen=True)
class Effect:
    """link^-1(shift + scale u), with K L rows: a node's precisions follow each other."""

    rows: concave.GroupedRows
    precisions: Floats  # (K, L)
    shift: Floats  # (K, M)
    scale: Floats  # (M,)
    known: Floats  # (SUMMARIES, K, L, M)
    link: Link
    smooth: bool = True

    @classmethod
    def of(
        cls, rows: concave.GroupedRows, precisions: Floats, shift: Floats, scale: Floats, link: Link
    ) -> "Effect":
        scale = np.where(scale == 0, 1e-100, scale)
        found = np.empty((*precisions.shape, len(scale), concave.SUMMARIES))
        concave.summaries(rows, precisions, np.ascontiguousarray(shift), scale, found)
        known = np.moveaxis(found, -1, 0)
        if link.name == "log" and (empty := np.diff(rows.starts) == 0).any():  # log-normal
            variance = np.minimum(scale[empty] ** 2 / precisions[..., None], 300)
            mean = np.exp(np.minimum(shift[:, None, empty] + variance / 2, 200))
            known[concave.VALUE][..., empty], known[concave.VALUE_VARIANCE][..., empty] = (
                mean,
                mean**2 * np.expm1(variance),
            )
        return cls(rows, precisions, shift, scale, known, link)

    def _flat(self, *arrays: Floats) -> tuple[Floats, ...]:
        return tuple(array.reshape(self.precisions.size, -1) for array in arrays)

    def moments(self) -> tuple[Floats, Floats]:
        if self.link.name == "identity":
            mean, variance, *_ = self.cumulants()
        else:
            mean, variance = self._flat(
                self.known[concave.VALUE], self.known[concave.VALUE_VARIANCE]
            )
        return mean, variance

    def cumulants(self) -> tuple[Floats, ...]:
        higher = [self.known[concave.MEAN + n - 1] * self.scale**n for n in (2, 3, 4)]
        return self._flat(self.shift[:, None] + self.scale * self.known[concave.MEAN], *higher)

    def distribution(self, x: Floats, columns: Index) -> tuple[Floats, Floats]:
        groups = np.arange(len(self.scale))[columns]
        scale, out = self.scale[groups], np.empty((2, *self.precisions.shape, len(groups)))
        x = x if x.ndim == 1 else x[:: self.precisions.shape[1]]
        u = np.ascontiguousarray((x - self.shift[:, groups]) / scale)
        concave.distributions(
            self.rows, self.precisions, np.moveaxis(self.known, 0, -1), groups, u, out
        )
        cdf, density = self._flat(np.where(scale > 0, out[0], 1 - out[0]), out[1] / np.abs(scale))
        return cdf, density
